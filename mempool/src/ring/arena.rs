//! Hands out space for large bodies, which are freed in the order that they were sent.

use std::collections::VecDeque;

use super::history::Checkpoint;
use super::layout::{Geometry, LINE};

/// Enough for a full window of the smallest bodies that go in the arena.
pub(super) const BODIES_MAX: usize = 4 * Geometry::ARENA_RINGS + 2;

#[derive(Debug, Clone, Copy)]
pub(super) struct Body {
    pub offset: usize,
    pub end: usize,
    /// What follows its record. It is free once every reader is there.
    pub after: Checkpoint,
}

#[derive(Debug)]
pub(super) struct Arena {
    len: usize,
    window: usize,
    in_use: VecDeque<Body>,
    bytes_ever: u64,
}

impl Arena {
    pub(super) fn new(geometry: &Geometry) -> Self {
        let window = Geometry::ARENA_RINGS * geometry.ring;
        Self {
            len: geometry.arena,
            window,
            in_use: VecDeque::with_capacity(BODIES_MAX),
            bytes_ever: 0,
        }
    }

    /// Where `len` bytes fit now. The lowest place wins, so that few pages are ever touched.
    pub(super) fn find(&self, len: usize) -> Option<usize> {
        let (Some(oldest), Some(newest)) = (self.in_use.front(), self.in_use.back()) else {
            return (len <= self.len).then_some(0);
        };
        let used = self.used();
        if self.in_use.len() >= 2 && (used + len > self.window || self.in_use.len() == BODIES_MAX) {
            return None;
        }
        if newest.offset < oldest.offset {
            (newest.end + len <= oldest.offset).then_some(newest.end)
        } else if len <= oldest.offset {
            Some(0)
        } else {
            (newest.end + len <= self.len).then_some(newest.end)
        }
    }

    /// The bodies that are not free, oldest first.
    pub(super) fn in_use(&self) -> impl Iterator<Item = &Body> {
        self.in_use.iter()
    }

    /// Their bytes.
    pub(super) fn used(&self) -> usize {
        self.in_use.iter().map(|body| body.end - body.offset).sum()
    }

    /// The bytes of all bodies so far.
    pub(super) fn bytes_ever(&self) -> u64 {
        self.bytes_ever
    }

    pub(super) fn occupy(&mut self, offset: usize, len: usize, after: Checkpoint) {
        self.bytes_ever += len as u64;
        let end = (offset + len).next_multiple_of(LINE as usize);
        self.in_use.push_back(Body { offset, end, after });
    }

    /// The position that readers must reach to free the oldest body.
    pub(super) fn oldest(&self) -> Option<u64> {
        self.in_use.front().map(|body| body.after.position)
    }

    pub(super) fn free_until(&mut self, position: u64) {
        while self.oldest().is_some_and(|freed_at| freed_at <= position) {
            self.in_use.pop_front();
        }
    }
}
