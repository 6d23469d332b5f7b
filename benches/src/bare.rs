//! The floor for shared memory: one writer, one reader and one cache line for each message, with
//! the sequence number in that line, stored last. No topics, sizes or liveness.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::work::Words;

/// As many lines as verbus's default ring.
const SLOTS: u64 = 16_384;

/// The slots, then a page for the reader's cursor.
pub const RING_WORDS: usize = 8 * SLOTS as usize + 512;

/// Either end of a ring.
#[derive(Clone, Copy)]
pub struct End<'a> {
    words: &'a [AtomicU64; RING_WORDS],
    next: u64,
    /// The writer's: it may write up to here without looking at the cursor.
    limit: u64,
}

impl<'a> End<'a> {
    pub fn new(words: &'a [AtomicU64]) -> Self {
        Self {
            words: words.try_into().expect("a whole ring"),
            next: 0,
            limit: 0,
        }
    }

    #[inline]
    fn slot(&self) -> &'a [AtomicU64] {
        &self.words[8 * (self.next % SLOTS) as usize..][..8]
    }

    #[inline]
    fn cursor(&self) -> &'a AtomicU64 {
        &self.words[8 * SLOTS as usize + 256]
    }

    #[inline]
    pub fn send(&mut self, payload: Words) {
        while self.next == self.limit {
            self.limit = self.cursor().load(Acquire) + SLOTS;
        }
        let slot = self.slot();
        slot[1..]
            .iter()
            .zip(payload)
            .for_each(|(word, value)| word.store(value, Relaxed));
        self.next += 1;
        slot[0].store(self.next, Release);
    }

    #[inline]
    pub fn receive(&mut self) -> Words {
        let slot = self.slot();
        self.next += 1;
        while slot[0].load(Acquire) != self.next {}
        let payload = std::array::from_fn(|index| slot[1 + index].load(Relaxed));
        if self.next.is_multiple_of(SLOTS / 8) {
            self.cursor().store(self.next, Release);
        }
        payload
    }
}
