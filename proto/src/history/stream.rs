//! What a subscriber with archives knows of one stream.

use super::wire::{State, StreamInfo};
use crate::stream::Origin;
use crate::time::Nanos;
use crate::wire::sequence::{is_before, later};

/// What one archive has of the stream.
#[derive(Debug, Clone, Copy)]
pub(super) struct Copy {
    pub info: StreamInfo,
    /// It has said that it lacks the stream's next message, and all others before this number.
    pub lacks_until: Option<u64>,
    /// Whether `info.at` is at the subscriber's start, and not simply the first number.
    pub is_placed: bool,
}

/// Whether the live subscription brings the stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Live {
    No,
    Yes,
    /// It has lost the publisher. The archives say in this round whether they have too.
    Broken(u64),
}

#[derive(Debug)]
pub(super) struct Stream {
    pub origin: Origin,
    /// Everything before this number has been queued or handed over, and then `state`.
    pub next: u64,
    pub state: State,
    /// The same for what has been handed over.
    pub told: (u64, State),
    /// Its first number, if it is wanted from there. A checkpoint there need not list it.
    pub start: Option<u64>,
    /// Live messages before this number are repeats. The live subscription drops its own.
    pub floor: u64,
    /// No live item is read before `next` has reached this.
    pub until: u64,
    pub live: Live,
    /// Whether the live subscription has had any of it, even after history had ended it.
    pub is_heard: bool,
    /// The first number that the live subscription brought.
    pub opened_at: u64,
    /// By archive.
    pub copies: Vec<Option<Copy>>,
    /// The round that must be over before it is placed, or an archive's gap is believed.
    pub round: u64,
    /// The last reply that had its history, and how far that has been read.
    pub read_in: Option<u32>,
    pub read_to: u64,
    /// When it last moved, or began to wait.
    pub since: Nanos,
    /// Where history from a filtered copy began.
    pub filtered_from: Option<u64>,
    /// Whether it waits for `round` to learn where it starts. That may be at `start`, if it is live.
    pub is_unplaced: bool,
    /// Whether relays with different patterns bring it, so that its numbers are not in order.
    pub is_mixed: bool,
    /// Whether it finished before this subscriber started.
    pub is_old: bool,
    /// Whether the live subscription has yet to say where a change of patterns holds in it.
    pub is_changing: bool,
    /// Whether the start has passed over all of it so far.
    pub is_skipped: bool,
    pub has_warned: bool,
}

impl Stream {
    pub fn new(id: u64, next: u64, state: State, archives: usize, now: Nanos) -> Self {
        Self {
            origin: Origin::of(id),
            next,
            state,
            told: (next, state),
            start: None,
            floor: next,
            until: next,
            live: Live::No,
            is_heard: false,
            opened_at: next,
            copies: vec![None; archives],
            round: 0,
            read_in: None,
            read_to: next,
            since: now,
            filtered_from: None,
            is_unplaced: false,
            is_mixed: false,
            is_old: state != State::Open,
            is_changing: false,
            is_skipped: false,
            has_warned: false,
        }
    }

    pub fn is_at_start(&self) -> bool {
        self.start.is_some_and(|it| self.told == (it, State::Open))
    }

    pub fn has_hole(&self) -> bool {
        self.state != State::Ended && is_before(self.next, self.until)
    }

    /// Whether history is to be read for it.
    pub fn wants_history(&self) -> bool {
        self.is_unplaced || self.has_hole() || self.live != Live::Yes && self.state != State::Ended
    }

    /// An archive's copy, if it has every topic that the stream is to have here.
    pub fn copy(&self, archive: usize) -> Option<&Copy> {
        let is_whole = |it: &Copy| it.info.scope == 0;
        let is_open_to_any = (self.live == Live::No && self.filtered_from.is_none())
            && !self.copies.iter().flatten().any(is_whole);
        let fits = |it: &&Copy| is_open_to_any || [0, self.origin.scope].contains(&it.info.scope);
        self.copies[archive].as_ref().filter(fits)
    }

    fn fitting(&self) -> impl Iterator<Item = &Copy> {
        (0..self.copies.len()).filter_map(|archive| self.copy(archive))
    }

    /// The end of the gap that an archive has where the next message would be.
    pub fn lack(&self, archive: usize) -> Option<u64> {
        (self.copy(archive)?.lacks_until).filter(|end| is_before(self.next, *end))
    }

    /// Whether an archive may have the next message.
    pub fn is_at(&self, archive: usize) -> bool {
        let goes_further = |it: &Copy| is_before(self.next, it.info.next);
        !self.is_unplaced
            && self.copy(archive).is_some_and(goes_further)
            && self.lack(archive).is_none()
    }

    /// How far the archives have it.
    pub fn head(&self) -> u64 {
        (self.fitting().map(|it| it.info.next)).fold(self.next, later)
    }

    /// Its state at the archives that are as far as `next`, unless one goes further or none is.
    pub fn stored_state(&self) -> Option<State> {
        let has_ended = |it: &Copy| it.info.state == State::Ended;
        if self.head() != self.next {
            None
        } else if self.fitting().any(has_ended) {
            Some(State::Ended)
        } else {
            let level = self.fitting().filter(|it| it.info.next == self.next);
            // One that still hears the publisher is right.
            level.map(|it| it.info.state).min_by_key(|it| *it as u8)
        }
    }

    /// Notes that the application has had everything before `next`. One that finished before the
    /// start stays so, though its last values are handed over.
    #[inline]
    pub fn tell(&mut self, next: u64, state: Option<State>) {
        let state = state.filter(|_| !self.is_old && self.told.1 != State::Ended);
        self.told = (later(self.told.0, next), state.unwrap_or(self.told.1));
    }

    /// Notes that history has accounted for everything before `next`.
    #[inline]
    pub fn reach(&mut self, next: u64) {
        self.next = later(self.next, next);
        (self.floor, self.is_skipped) = (self.next, false);
    }
}
