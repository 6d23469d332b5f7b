//! A ring's memory for the model checker: the same interface, on loom's atomics.
//!
//! Bodies go through relaxed atomics, so that a missing ordering shows as stale bytes. Borrowed
//! ones are tracked as well, so that overwriting a borrower shows as a data race.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
pub(super) use loom::sync::atomic::fence;

use super::layout::{ControlWord, Geometry, SharedWord};

/// A clock that stands still, since a model must be repeatable. The writer therefore takes any
/// traffic for a burst.
pub(super) fn now() -> std::time::Instant {
    static START: std::sync::LazyLock<std::time::Instant> =
        std::sync::LazyLock::new(std::time::Instant::now);
    *START
}

struct Word {
    value: AtomicU64,
    borrowers: UnsafeCell<()>,
}

/// One model's ring. Loom runs its threads on one real thread.
#[derive(Clone)]
pub struct Memory {
    geometry: Geometry,
    words: &'static [Word],
    control: Rc<[AtomicU64]>,
    shared: Rc<[AtomicU64; 5]>,
}

impl std::fmt::Debug for Memory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.geometry.fmt(f)
    }
}

impl Memory {
    /// A ring with no arena, no topics and two readers.
    pub fn for_model(ring: usize, lossy: bool) -> Self {
        let word = |_| Word {
            value: AtomicU64::new(0),
            borrowers: UnsafeCell::new(()),
        };
        Self {
            geometry: Geometry {
                ring,
                arena: 0,
                topics: 0,
                lossy,
            },
            words: Vec::leak((0..ring / 8).map(word).collect()),
            control: (0..ControlWord::Cursor(2).offset() / 8)
                .map(|_| AtomicU64::new(0))
                .collect(),
            shared: Rc::default(),
        }
    }

    /// The ring's sizes and policy.
    pub fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    pub(super) fn check_process(&self) {}

    pub(super) fn is_writable(&self) -> bool {
        true
    }

    pub(super) fn prefetch(&self, _: &AtomicU64) {}

    pub(super) fn control(&self, word: ControlWord) -> &AtomicU64 {
        &self.control[word.offset() / 8]
    }

    pub(super) fn shared(&self, word: SharedWord) -> &AtomicU64 {
        &self.shared[word.offset() / 128 - 1]
    }

    pub(super) fn word(&self, position: u64) -> &AtomicU64 {
        &self.words[position as usize / 8 % self.words.len()].value
    }

    pub(super) fn ptr(&self, position: u64) -> RecordPtr {
        RecordPtr(self.words, position as usize)
    }

    pub(super) unsafe fn in_ring(&self, position: u64, len: usize) -> Bytes {
        self.ptr(position).bytes(len)
    }

    pub(super) fn in_arena(&self, _: usize, _: usize) -> Option<Bytes> {
        None
    }

    pub(super) unsafe fn free_arena(&self, _: std::ops::Range<usize>) {}

    pub(super) fn in_topics(&self, _: usize, _: usize) -> Option<Bytes> {
        None
    }
}

#[derive(Clone, Copy)]
pub(super) struct RecordPtr(&'static [Word], usize);

impl std::fmt::Debug for RecordPtr {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.1.fmt(f)
    }
}

impl RecordPtr {
    pub(super) fn address(self) -> usize {
        // No real address is zero.
        4096 + self.1
    }

    pub(super) fn add(self, len: usize) -> Self {
        Self(self.0, self.1 + len)
    }

    pub(super) unsafe fn header(self) -> &'static AtomicU64 {
        &self.0[self.1 / 8 % self.0.len()].value
    }

    pub(super) unsafe fn body(self, len: usize) -> Bytes {
        self.add(8).bytes(len)
    }

    fn bytes(self, len: usize) -> Bytes {
        Bytes {
            words: self.0,
            first: self.1 / 8,
            scratch: Vec::leak(vec![0; len]),
        }
    }

    pub(super) fn prefetch(self) {}

    pub(super) fn prefetch_for_writing(self, _: usize) {}
}

/// A range of whole words, seen through a private copy.
#[derive(Clone, Copy)]
pub(super) struct Bytes {
    words: &'static [Word],
    first: usize,
    scratch: *mut [u8],
}

impl std::fmt::Debug for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.first.fmt(f)
    }
}

impl Bytes {
    fn words(self) -> impl Iterator<Item = &'static Word> {
        self.words
            .iter()
            .cycle()
            .skip(self.first % self.words.len())
            .take(self.scratch.len() / 8)
    }

    pub(super) unsafe fn borrow<'a>(self) -> &'a [u8] {
        // SAFETY: the copy is leaked, and this range's alone.
        let scratch = unsafe { self.borrow_mut() };
        for (word, bytes) in self.words().zip(scratch.chunks_mut(8)) {
            word.borrowers
                .with(|_| bytes.copy_from_slice(&word.value.load(Relaxed).to_ne_bytes()));
        }
        scratch
    }

    pub(super) unsafe fn borrow_mut<'a>(self) -> &'a mut [u8] {
        // SAFETY: as above.
        unsafe { &mut *self.scratch }
    }

    pub(super) fn address(self) -> usize {
        self.first
    }

    pub(super) fn shifted(self, len: usize) -> Self {
        self.part(len, 0)
    }

    pub(super) fn part(self, _: usize, _: usize) -> Self {
        unreachable!("a model has no arena")
    }

    pub(super) unsafe fn copy_out(self, _: *mut u8) {}

    pub(super) fn written(self) {
        // SAFETY: as above.
        for (word, bytes) in self.words().zip(unsafe { self.borrow_mut() }.chunks(8)) {
            let value = u64::from_ne_bytes(bytes.try_into().expect("whole words"));
            word.borrowers
                .with_mut(|_| word.value.store(value, Relaxed));
        }
    }

    pub(super) unsafe fn copy_to(self, copy: &mut [u64]) {
        self.words()
            .zip(copy)
            .for_each(|(word, copy)| *copy = word.value.load(Relaxed));
    }
}
