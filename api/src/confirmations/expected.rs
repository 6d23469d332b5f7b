//! Comparing a mirror's messages with those that archives have under the same numbers.

use std::collections::VecDeque;

use verbus_proto::history::wire::{Digest, Stored, digest};
use verbus_proto::wire::sequence::{distance, earlier, is_before, later};

/// How far an address has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Comparison {
    Going,
    /// It has everything so far. It is not asked meanwhile, since it may have much more.
    Level,
    /// It has another message under this number.
    Differs(u64),
}

#[derive(Debug)]
pub(super) struct Expected {
    /// Those of the messages that are not confirmed, with their numbers.
    digests: VecDeque<(u64, Digest)>,
    /// The number after the last. Nothing is confirmed beyond it.
    end: u64,
    pub by_address: Vec<Comparison>,
}

impl Expected {
    pub fn new(first: u64, addresses: usize) -> Self {
        Self {
            digests: VecDeque::new(),
            end: first,
            by_address: vec![Comparison::Going; addresses],
        }
    }

    pub fn add(&mut self, sequence: u64, bytes: &[u8]) {
        if !is_before(sequence, self.end) {
            self.digests.push_back((sequence, digest(bytes)));
            self.end = sequence.wrapping_add(1);
        }
    }

    /// Cuts an address's answer about the messages from `from` on down to those that match.
    pub fn check(&mut self, index: usize, from: u64, stored: &mut Stored, theirs: &[Digest]) {
        let end = earlier(stored.next, later(self.end, from));
        let ours = self
            .digests
            .range(self.count_before(from)..self.count_before(end));
        let mut different = ours.filter(|(sequence, digest)| {
            theirs.get(distance(from, *sequence) as usize) != Some(digest)
        });
        let different = different.next().map(|it| it.0);
        let next = different.unwrap_or(end);
        if next != stored.next {
            (stored.next, stored.gap_end) = (next, next);
        }
        self.by_address[index] = match different {
            Some(sequence) => Comparison::Differs(sequence),
            None if stored.gap_end == next && !is_before(next, self.end) => Comparison::Level,
            None => Comparison::Going,
        };
    }

    pub fn forget_before(&mut self, sequence: u64) {
        self.digests.drain(..self.count_before(sequence));
    }

    fn count_before(&self, sequence: u64) -> usize {
        self.digests.partition_point(|it| is_before(it.0, sequence))
    }
}
