//! Batches of transfers, from their start until the application has heard of their end.

use std::collections::VecDeque;

use verbus_proto::pending::Pending;

use crate::error::{Error, ErrorKind, Result};
use crate::util::random_id;

/// The most transfers of one connection that have started and not been reported.
pub const TRANSFERS_MAX: usize = 65_536;

struct Batch {
    /// What it counts for against [`TRANSFERS_MAX`].
    weight: usize,
    /// Its transfers that have not ended.
    left: usize,
    /// The first failure.
    outcome: Result<()>,
}

pub struct Completions {
    batches: Pending<Batch>,
    weight: usize,
    /// The batches that have ended, oldest first. Behind the first, some may have been taken.
    ended: VecDeque<u64>,
}

impl Completions {
    pub fn new() -> Self {
        Self {
            // So that another connection's ids are not taken for ours.
            batches: Pending::new(TRANSFERS_MAX, random_id() >> 40),
            weight: 0,
            ended: VecDeque::new(),
        }
    }

    /// Starts a batch of `count` transfers.
    pub fn open(&mut self, count: usize) -> Result<u64> {
        let weight = count.max(1);
        let id = self.batches.next_id();
        let id = id.filter(|_| weight <= TRANSFERS_MAX - self.weight);
        let id = id.ok_or_else(|| too_many(count))?;
        self.weight += weight;
        self.batches.insert(Batch {
            weight,
            left: count,
            outcome: Ok(()),
        });
        self.ended.extend((count == 0).then_some(id));
        Ok(id)
    }

    /// Ends one transfer of batch `id`.
    pub fn end_one(&mut self, id: u64, outcome: Result<()>) {
        let batch = self.batches.get_mut(id).expect("it has transfers left");
        batch.left -= 1;
        if batch.outcome.is_ok() {
            batch.outcome = outcome;
        }
        self.ended.extend((batch.left == 0).then_some(id));
    }

    pub fn shrink(&mut self) {
        if self.batches.is_empty() {
            *self = Self::new();
        }
    }

    /// How many batches have not been reported.
    pub fn len(&self) -> usize {
        self.batches.len()
    }

    /// The batch that ended first.
    pub fn first(&self) -> Option<u64> {
        self.ended.front().copied()
    }

    /// Whether batch `id` has transfers that have not ended.
    pub fn is_under_way(&self, id: u64) -> bool {
        self.batches.get(id).is_some_and(|batch| batch.left > 0)
    }

    /// Reports batch `id`, if it has ended and has not been reported.
    pub fn take(&mut self, id: u64) -> Option<Result<()>> {
        self.batches.get(id).filter(|batch| batch.left == 0)?;
        let batch = self.batches.remove(id)?;
        self.weight -= batch.weight;
        let is_kept = |id: &u64| self.batches.get(*id).is_some();
        while self.ended.front().is_some_and(|id| !is_kept(id)) {
            self.ended.pop_front();
        }
        if self.ended.len() > 2 * self.batches.len() {
            self.ended.retain(is_kept);
        }
        Some(batch.outcome)
    }
}

#[cold]
fn too_many(count: usize) -> Error {
    let (kind, fix) = match count > TRANSFERS_MAX {
        true => (ErrorKind::TooLarge, "split the batch"),
        false => (ErrorKind::Exhausted, "poll the remote, then try again"),
    };
    let message = format!("a connection takes {TRANSFERS_MAX} transfers at a time; {fix}");
    Error::new(kind, message)
}
