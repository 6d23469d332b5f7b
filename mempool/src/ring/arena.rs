//! Hands out space for large bodies, which are freed in the order that they were sent.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Weak};

use super::history::Checkpoint;
use super::idle_pages::ClaimGuard;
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
    /// Each counts until its guard is dropped.
    reserved: Vec<(Range<usize>, Weak<ClaimGuard>)>,
    bytes_ever: u64,
}

impl Arena {
    pub(super) fn new(geometry: &Geometry) -> Self {
        let window = Geometry::ARENA_RINGS * geometry.ring;
        Self {
            len: geometry.arena,
            window,
            in_use: VecDeque::with_capacity(BODIES_MAX),
            reserved: Vec::new(),
            bytes_ever: 0,
        }
    }

    /// Where `len` bytes fit now. The lowest place wins, so that few pages are ever touched.
    pub(super) fn find(&self, len: usize) -> Option<usize> {
        if self.in_use.len() >= 2 && (self.used() + len > self.window || !self.has_place()) {
            return None;
        }
        let reserved = self.reserved.iter().filter(|it| it.1.strong_count() > 0);
        let bodies = self.in_use.iter().map(|body| body.offset..body.end);
        let taken = bodies.chain(reserved.map(|it| it.0.clone()));
        let is_free = |start: &usize| {
            // With room for `Claim::align`.
            let end = start + len + LINE as usize;
            end <= self.len && taken.clone().all(|it| it.end <= *start || end <= it.start)
        };
        let ends = taken
            .clone()
            .map(|it| it.end.next_multiple_of(LINE as usize));
        Some(0)
            .filter(is_free)
            .or_else(|| ends.filter(is_free).min())
    }

    /// Whether one more body can be noted.
    pub(super) fn has_place(&self) -> bool {
        self.in_use.len() < BODIES_MAX
    }

    /// Keeps a place that `find` gave for as long as `guard` lives, unless it is in the last `spare`
    /// bytes or too many are kept.
    pub(super) fn reserve(
        &mut self,
        offset: usize,
        len: usize,
        spare: usize,
        guard: &Arc<ClaimGuard>,
    ) -> bool {
        self.reserved.retain(|it| it.1.strong_count() > 0);
        let end = (offset + len).next_multiple_of(LINE as usize);
        let may = end + spare <= self.len && self.reserved.len() < BODIES_MAX;
        (self.reserved).extend(may.then(|| (offset..offset + len, Arc::downgrade(guard))));
        may
    }

    /// The guard of the reservation of just that place.
    pub(super) fn reservation_at(&self, offset: usize, len: usize) -> Option<ClaimGuard> {
        let mut there = self
            .reserved
            .iter()
            .filter(|it| it.0 == (offset..offset + len));
        there.find_map(|it| it.1.upgrade().as_deref().cloned())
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
