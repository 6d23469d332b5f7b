//! What a writer keeps for readers that are yet to come.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

/// More than the ring and the arena need. Beyond it, checkpoints are only further apart.
const CHECKPOINTS_MAX: usize = 64;

/// The low bits of [`Oldest::word`], which a record's position leaves free.
const SIDE: u64 = 1;
const PINNED: u64 = 2;

/// A place where a reader can start.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Checkpoint {
    /// The position of a record.
    pub position: u64,
    /// The number of the first message from there on.
    pub sequence: u64,
}

/// Where a ring's history starts. Another thread admits readers there while the writer is idle or
/// busy, and the writer takes no lock to move it.
#[derive(Debug)]
pub struct Oldest {
    /// The position, with which of `sequences` belongs to it, and whether it may move.
    word: AtomicU64,
    /// The writer fills the other one before it moves, so a pinned one never changes.
    sequences: [AtomicU64; 2],
}

impl Oldest {
    /// Stops it from moving until [`Oldest::unpin`]. A lossless writer overwrites nothing from
    /// there on meanwhile, and may therefore find no room.
    pub fn pin(&self) -> Checkpoint {
        // Pairs with the exchange in `try_move`, in both directions.
        let word = self.word.fetch_or(PINNED, AcqRel);
        Checkpoint {
            position: word & !(SIDE | PINNED),
            sequence: self.sequences[(word & SIDE) as usize].load(Relaxed),
        }
    }

    /// Where it is now. It only moves on.
    pub fn position(&self) -> u64 {
        self.word.load(Acquire) & !(SIDE | PINNED)
    }

    /// For the writer, once it follows the readers that were admitted there.
    pub fn unpin(&self) {
        self.word.fetch_and(!PINNED, Relaxed);
    }

    fn try_move(&self, to: Checkpoint) -> bool {
        let word = self.word.load(Relaxed) & !PINNED;
        let side = !word & SIDE;
        self.sequences[side as usize].store(to.sequence, Relaxed);
        let moved = (self.word).compare_exchange(word, to.position | side, AcqRel, Acquire);
        moved.is_ok()
    }
}

#[derive(Debug)]
pub(super) struct History {
    /// The writer's copy of `shared`.
    pub oldest: Checkpoint,
    pub shared: Arc<Oldest>,
    /// Whether it keeps all that a reader has yet to read, though that takes room from the writer.
    pub keeps_unread: bool,
    later: VecDeque<Checkpoint>,
    /// The count of bytes written at which the next checkpoint is due.
    due_at: u64,
}

impl History {
    pub fn new(oldest: Checkpoint, keeps_unread: bool) -> Self {
        Self {
            oldest,
            shared: Arc::new(Oldest {
                word: oldest.position.into(),
                sequences: [oldest.sequence.into(), 0.into()],
            }),
            keeps_unread,
            later: VecDeque::with_capacity(CHECKPOINTS_MAX),
            due_at: 0,
        }
    }

    /// Takes `head` as a checkpoint if `step` bytes have been written since the last.
    pub fn note(&mut self, head: Checkpoint, written: u64, step: u64) {
        if written >= self.due_at && self.later.len() < CHECKPOINTS_MAX {
            self.later.push_back(head);
            self.due_at = written + step;
        }
    }

    /// Lets go of what precedes the next checkpoint, and returns whether it could.
    pub fn advance(&mut self, head: Checkpoint, slowest: u64) -> bool {
        let next = self.later.front().copied().unwrap_or(head);
        let has_moved = (next != self.oldest || !self.later.is_empty())
            && (next.position <= slowest || !self.keeps_unread)
            && self.shared.try_move(next);
        if has_moved {
            self.later.pop_front();
            self.oldest = next;
        }
        has_moved
    }
}
