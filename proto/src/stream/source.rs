//! The interface through which a subscription reads from a fabric.

use super::decoder::{Bindings, Decoder};
use super::merge::MirrorEvent;
use crate::wire::record::{Malformed, Record};
use crate::wire::topic::Topic;

/// What a source has next.
#[derive(Debug)]
pub enum Read<'a> {
    /// Always first. Messages are owed from number `owed`, and come from number `first`.
    #[allow(missing_docs, reason = "described above")]
    Start { owed: u64, first: u64 },
    /// A record.
    Record(Record<'a>),
    /// The start of a record whose body has this many bytes, over the limit.
    TooLarge(Record<'a>, usize),
    /// A part of a record, which it has kept. Ask again.
    Part,
    /// Nothing, for now.
    Empty,
    /// Nothing more, and what was wrong with its bytes if that is why.
    Broken(Option<Malformed>),
}

/// An event for a source's statistics.
#[derive(Debug, Clone, Copy)]
pub enum Counted {
    /// A message of this many bytes was delivered.
    Delivered(usize),
    /// It has caused a gap of this many messages.
    Lost(u64),
    /// A message of this many bytes is over the limit.
    TooLarge(usize),
    /// Something has happened to it, or to another source of its stream.
    Mirror(MirrorEvent),
}

/// One session's records from some number on: a ring, a link, a group.
pub trait Source {
    /// The fast path. Delivers up to `limit` ordinary messages with their numbers, moving `decoder`
    /// along. It stops before anything else, and once `deliver` returns false. Returns how many, and
    /// whether the source is now empty.
    fn run(
        &mut self,
        decoder: &mut Decoder,
        limit: usize,
        deliver: impl FnMut(&Topic, u64, &[u8]) -> bool,
    ) -> (usize, bool);

    /// Takes whatever is next. A source that names topics apart from its records adds them.
    fn read(&mut self, bindings: &mut Bindings) -> Read<'_>;

    /// Is told the result of [`Source::read`], for its statistics.
    fn count(&mut self, _counted: Counted) {}

    /// Is told that everything before number `next` has been consumed, and whether the stream has
    /// ended.
    fn progress(&mut self, next: u64, has_ended: bool);

    /// Whether [`Source::read`] has anything but `Empty`.
    fn is_ready(&self) -> bool;

    /// Is told that its turn is near, and that its memory is unlikely to be in the cache.
    fn prefetch(&mut self) {}

    /// The number by which its fabric can tell of its input, so that it can be parked. No two
    /// sources of a subscription have the same.
    fn slot(&self) -> Option<usize> {
        None
    }

    /// The number of the last [change](super::Change) for its publisher, if that filters for us.
    fn last_change(&self) -> u32 {
        0
    }

    /// Whether its publisher is known to have gone, so that only what is here remains.
    fn is_gone(&self) -> bool;

    /// Closes the source, after `Broken` or after a `fault` in its bytes.
    fn close(self, has_ended: bool, fault: Option<Malformed>);
}
