//! Which archives answer, and the rounds in which all are asked for their catalogues.

use super::wire::{Source, Version};
use crate::time::{MILLISECOND, Nanos};

/// Others do not wait for an archive whose answer takes longer.
const LATE_AFTER: Nanos = 250 * MILLISECOND;

/// The pause after a failed request.
const RETRY_AFTER: Nanos = 50 * MILLISECOND;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Asked {
    /// For this round.
    Streams(u64),
    Read,
    Last,
    /// With patterns that have changed since.
    Outdated,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Archive {
    /// The one request in flight, and its time.
    pub asked: Option<(Asked, Nanos)>,
    pub version: Version,
    pub source: Source,
    /// The last round whose catalogue it has given whole.
    pub round: u64,
    /// Whether it has given only a part of its catalogue.
    pub is_listing: bool,
    /// Set from a failure or a late answer until it next answers.
    silent_since: Option<Nanos>,
    retry_at: Nanos,
}

impl Archive {
    pub fn is_up(&self) -> bool {
        self.silent_since.is_none()
    }

    pub fn answered(&mut self) {
        self.silent_since = None;
    }

    pub fn failed(&mut self, now: Nanos) {
        self.silent_since.get_or_insert(now);
        self.retry_at = now + RETRY_AFTER;
    }
}

#[derive(Debug)]
pub(super) struct Archives {
    pub all: Vec<Archive>,
    /// The latest round that is wanted, that has begun, and that is over.
    wanted: u64,
    begun: u64,
    pub done: u64,
    timeout: Nanos,
}

impl Archives {
    pub fn new(count: usize, timeout: Nanos) -> Self {
        Self {
            all: vec![Archive::default(); count],
            wanted: 1,
            begun: 0,
            done: 0,
            timeout,
        }
    }

    /// Asks for a round that begins after now, and returns its number.
    pub fn want_round(&mut self) -> u64 {
        self.wanted = self.begun + 1;
        self.wanted
    }

    pub fn is_in_round(&self) -> bool {
        self.done < self.wanted
    }

    /// Notes who is late, and moves the rounds on. Returns whether either changed anything.
    pub fn advance(&mut self, now: Nanos) -> bool {
        let mut has_changed = false;
        for archive in self.all.iter_mut().filter(|it| it.is_up()) {
            if archive.asked.is_some_and(|(_, at)| now >= at + LATE_AFTER) {
                (archive.silent_since, has_changed) = (Some(now), true);
            }
        }
        loop {
            let owes = |it: &Archive| it.is_up() && it.round < self.begun;
            if self.all.iter().any(owes) {
                return has_changed;
            }
            has_changed |= std::mem::replace(&mut self.done, self.begun) < self.begun;
            if self.begun == self.wanted {
                return has_changed;
            }
            self.begun = self.wanted;
        }
    }

    /// Takes an archive that is to be asked for its catalogue now.
    pub fn next_to_list(&mut self, now: Nanos) -> Option<usize> {
        let is_due = |it: &Archive| {
            it.asked.is_none()
                && now >= it.retry_at
                && (it.round < self.begun || it.is_listing || !it.is_up())
        };
        let index = self.all.iter().position(is_due)?;
        self.all[index].asked = Some((Asked::Streams(self.begun), now));
        Some(index)
    }

    /// Whether an archive has been silent for so long that nothing more is hoped of it.
    pub fn is_lost(&self, index: usize, now: Nanos) -> bool {
        let since = self.all[index].silent_since;
        since.is_some_and(|since| now - since >= self.timeout)
    }

    pub fn are_all_lost(&self, now: Nanos) -> bool {
        (0..self.all.len()).all(|index| self.is_lost(index, now))
    }

    pub fn due(&self) -> Option<Nanos> {
        let due = |it: &Archive| match it.asked {
            Some((_, at)) => it.is_up().then_some(at + LATE_AFTER),
            None => (!it.is_up()).then_some(it.retry_at),
        };
        self.all.iter().filter_map(due).min()
    }
}
