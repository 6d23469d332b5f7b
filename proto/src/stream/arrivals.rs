//! The queue of connected sessions that the subscriber has yet to poll.
//!
//! It never refuses a session. When those whose publishers have gone hold too much memory, it keeps
//! only their message counts, which the application gets as gaps.

use std::collections::{BTreeMap, VecDeque};

use super::decoder::{Decoder, Delivery};
use super::overlaps::Overlaps;
use super::{Read, Source};
use crate::wire::SessionInfo;
use crate::wire::record::{self, Record};
use crate::wire::sequence::{digest, distance};
use crate::wire::topic::SharedFilter;

/// The most queued sessions. The counts of further lost ones are added together.
const QUEUED_MAX: usize = 65_536;

/// Publishers whose last session is remembered, to tell that they have restarted.
const DEPARTED_MAX: usize = 1024;

/// What is known of a session whose messages can no longer be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LostSession {
    /// The session.
    pub info: SessionInfo,
    /// The first message that is lost.
    pub first: u64,
    /// The number after the last.
    pub end: u64,
    /// Whether its node closed it.
    pub has_ended: bool,
}

impl LostSession {
    /// Counts what is left in a source whose publisher has gone.
    pub fn of(info: SessionInfo, source: &mut impl Source, filter: &SharedFilter) -> Self {
        let mut count = Count::new(info, 0, filter);
        loop {
            match source.read(&mut count.decoder.bindings) {
                Read::Part => {}
                Read::Start { owed, first } => {
                    (count.first, count.decoder.next) = (owed, first);
                    count.is_wanted = owed != first;
                }
                Read::Record(record) => count.take(record, record.body.len()),
                Read::TooLarge(start, len) => count.take(start, len),
                Read::Empty | Read::Broken(_) => return count.finish(),
            }
        }
    }

    /// Counts the frames of a session that starts at message `first`.
    pub fn of_frames<'a>(
        info: SessionInfo,
        first: u64,
        frames: impl Iterator<Item = &'a [u8]>,
        filter: &SharedFilter,
    ) -> Self {
        let mut count = Count::new(info, first, filter);
        for mut frame in frames {
            while let Ok(record) = record::read(&mut frame) {
                count.take(record, record.body.len());
            }
        }
        count.finish()
    }
}

struct Count {
    info: SessionInfo,
    first: u64,
    decoder: Decoder,
    /// Nothing is lost if the subscriber wants none of it.
    is_wanted: bool,
    has_ended: bool,
}

impl Count {
    fn new(info: SessionInfo, first: u64, filter: &SharedFilter) -> Self {
        Self {
            info,
            first,
            decoder: Decoder::new(filter.clone(), first, 0),
            is_wanted: false,
            has_ended: false,
        }
    }

    fn take(&mut self, record: Record<'_>, len: usize) {
        let taken = match record.body.len() == len {
            true => self.decoder.take(record),
            false => self.decoder.take_whole(record, len),
        };
        match taken {
            Ok(Some(Delivery::End)) => self.has_ended = true,
            Ok(None) => {}
            _ => self.is_wanted = true,
        }
    }

    fn finish(self) -> LostSession {
        let end = self.decoder.next;
        LostSession {
            info: self.info,
            first: if self.is_wanted { self.first } else { end },
            end,
            has_ended: self.has_ended,
        }
    }
}

/// A queued session.
#[derive(Debug)]
pub enum Waiting<T> {
    /// It can be read.
    Whole(SessionInfo, T),
    /// It cannot.
    Lost(LostSession),
}

impl<T> Waiting<T> {
    fn info(&self) -> SessionInfo {
        match self {
            Self::Whole(info, _) | Self::Lost(LostSession { info, .. }) => *info,
        }
    }
}

/// The next session to take.
#[derive(Debug)]
pub struct Arrival<T> {
    /// The session.
    pub waiting: Waiting<T>,
    /// The stream of its publisher's last session, if that had gone when this one came.
    pub follows: Option<u64>,
}

/// A queue of sessions. Each is a `T` until it is reduced to a [`LostSession`].
#[derive(Debug)]
pub struct Arrivals<T> {
    /// With the cost of each whose publisher has gone.
    queue: VecDeque<(Arrival<T>, usize)>,
    /// The budget that is left for those.
    budget: usize,
    /// By publisher.
    departed: BTreeMap<u64, u64>,
    overlaps: Overlaps,
}

impl<T> Arrivals<T> {
    /// Keeps sessions whose publishers have gone whole while they cost `budget` or less in all.
    pub fn new(budget: usize) -> Self {
        Self {
            queue: VecDeque::new(),
            budget,
            departed: BTreeMap::new(),
            overlaps: Overlaps::default(),
        }
    }

    /// Whether none waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Returns whether the oldest mirror or relay came while a possible mirror of it was connected.
    /// It is then moved to the front, to be taken at once, even if that one has gone since.
    pub fn promote_overlapping(&mut self) -> bool {
        let sessions = self.queue.iter().map(|(it, _)| it.waiting.info());
        let Some(index) = self.overlaps.find(sessions) else {
            return false;
        };
        let promoted = self.queue.remove(index).expect("just found");
        self.queue.push_front(promoted);
        true
    }

    /// Queues a session that has just been reached.
    pub fn push(&mut self, info: SessionInfo, session: T) {
        let follows = self.departed.remove(&info.publisher);
        self.overlaps.note_arrival(info, follows.is_some());
        let waiting = Waiting::Whole(info, session);
        self.queue.push_back((Arrival { waiting, follows }, 0));
    }

    /// Queues a session that came and went unread.
    pub fn push_lost(&mut self, lost_session: LostSession) {
        let follows = self.departed.remove(&lost_session.info.publisher);
        (self.overlaps).note_arrival(lost_session.info, follows.is_some());
        self.note_departure(lost_session.info);
        self.insert(self.queue.len(), lost_session, follows);
    }

    fn insert(&mut self, index: usize, lost_session: LostSession, follows: Option<u64>) {
        let is_full = self.queue.len() >= QUEUED_MAX;
        let mut earlier = self.queue.range_mut(..index).rev();
        let last = earlier.find_map(|(arrival, _)| match &mut arrival.waiting {
            Waiting::Lost(last) => Some(last),
            Waiting::Whole(..) => None,
        });
        let Some(last) = last.filter(|_| is_full) else {
            let waiting = Waiting::Lost(lost_session);
            return self.queue.insert(index, (Arrival { waiting, follows }, 0));
        };
        self.overlaps.note_taken(last.info);
        self.overlaps.note_taken(lost_session.info);
        last.info.mirror = None;
        let len = |it: &LostSession| distance(it.first, it.end);
        (last.first, last.end) = (0, len(last).saturating_add(len(&lost_session)).min(1 << 62));
        last.info.id = digest(last.info.id, &lost_session.info.id.to_le_bytes());
        (last.info.is_relay, last.has_ended) = (false, last.has_ended && lost_session.has_ended);
    }

    /// Notes that a session's publisher has gone, so that its next is known for a restart.
    pub fn note_departure(&mut self, info: SessionInfo) {
        if self.departed.len() >= DEPARTED_MAX {
            self.departed.pop_first();
        }
        self.departed.insert(info.publisher, info.stream());
        self.overlaps.note_departure(info);
    }

    /// Handles the loss of the publisher of the queued session that `is_it` picks. Keeping it takes
    /// `cost` from the budget, and if that is too much it goes to `reduce`. Returns whether it was
    /// kept.
    pub fn keep(
        &mut self,
        is_it: impl Fn(&T) -> bool,
        cost: usize,
        reduce: impl FnOnce(SessionInfo, T) -> LostSession,
    ) -> bool {
        let is_it = |(arrival, _): &(Arrival<T>, _)| match &arrival.waiting {
            Waiting::Whole(_, session) => is_it(session),
            Waiting::Lost(_) => false,
        };
        let Some(index) = self.queue.iter().rposition(is_it) else {
            return false;
        };
        if let Some(left) = self.budget.checked_sub(cost) {
            (self.budget, self.queue[index].1) = (left, cost);
            return true;
        }
        if let Some((Arrival { waiting, follows }, _)) = self.queue.remove(index)
            && let Waiting::Whole(info, session) = waiting
        {
            self.insert(index, reduce(info, session), follows);
        }
        false
    }

    /// Takes the oldest.
    pub fn pop(&mut self) -> Option<Arrival<T>> {
        let (arrival, cost) = self.queue.pop_front()?;
        self.budget += cost;
        self.overlaps.note_taken(arrival.waiting.info());
        Some(arrival)
    }
}
