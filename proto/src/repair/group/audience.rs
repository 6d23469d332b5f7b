//! Where a receiver enters each stream that it hears, and what it says of those that it cannot.

use std::collections::{BTreeMap, VecDeque};

use crate::record::{self, Kind};
use crate::repair::packet::{Header, Heartbeat};
use crate::repair::{MILLISECOND, NEVER, Nanos, relative};
use crate::stream::{Remains, Start, is_before, start_of};

/// Streams remembered of each kind. Every restart of a publisher makes one.
const REMEMBERED_MAX: usize = 4096;

/// How often the streams that were put off are checked for silence.
const CHECK_EVERY: Nanos = 100 * MILLISECOND;

/// The place at which to enter a stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Entry {
    /// The first packet wanted, counted from 0.
    pub(super) packet: u64,
    /// The first message owed, unless only that packet can tell.
    pub(super) message: Option<u64>,
}

/// A stream that is owed, and cannot be followed for now.
#[derive(Debug)]
struct Deferred {
    entry: Entry,
    remains: Remains,
    /// The packet after those that `remains` counts.
    live: u64,
    heard_at: Nanos,
}

/// A receiver's memory of the streams that it is not following.
#[derive(Debug)]
pub struct Audience {
    listening_since: Nanos,
    from_oldest: bool,
    /// The first data packet seen of streams whose heartbeat is yet to come.
    glimpsed: BTreeMap<u64, u64>,
    deferred: BTreeMap<u64, Deferred>,
    check_at: Nanos,
    /// Streams that were followed, with the packet at which to resume unless they are over. One
    /// that is forgotten is entered again, and the subscription drops what it has had.
    parted: BTreeMap<u64, Option<u64>>,
    parting_order: VecDeque<u64>,
}

impl Audience {
    /// Starts listening. A stream that is older is entered live, or else `from_oldest` kept packet.
    pub fn new(now: Nanos, from_oldest: bool) -> Self {
        Self {
            listening_since: now,
            from_oldest,
            glimpsed: BTreeMap::new(),
            deferred: BTreeMap::new(),
            check_at: NEVER,
            parted: BTreeMap::new(),
            parting_order: VecDeque::new(),
        }
    }

    /// Takes a data packet of a stream that is not followed. It will be asked for again.
    pub fn glimpse(&mut self, header: &Header) {
        self.glimpsed
            .entry(header.stream)
            .or_insert(header.sequence);
        if self.glimpsed.len() > REMEMBERED_MAX {
            // A stream that is forgotten is entered a little later.
            self.glimpsed.pop_first();
        }
    }

    /// Takes a heartbeat of a stream that is not followed, and says where to enter it, if at all.
    pub fn admit(&mut self, now: Nanos, stream: u64, heartbeat: &Heartbeat) -> Option<Entry> {
        let count = |number| relative(number, heartbeat.first);
        let (oldest, live) = (count(heartbeat.oldest)?, count(heartbeat.live)?);
        let glimpsed = self.glimpsed.remove(&stream).and_then(count);
        if let Some(deferred) = self.deferred.remove(&stream) {
            return Some(deferred.entry);
        } else if self.parted.get(&stream) == Some(&None) {
            return None;
        }
        let resume = self.parted.remove(&stream).flatten();
        let packet = match start_of(resume, now - self.listening_since, heartbeat.age) {
            Start::At(packet) => packet,
            Start::First => {
                let (packet, message) = (0, Some(heartbeat.first_message));
                return Some(Entry { packet, message });
            }
            Start::Live if self.from_oldest => oldest,
            Start::Live => glimpsed.unwrap_or(live).min(live),
        };
        Some(Entry {
            packet,
            message: (packet == live).then_some(heartbeat.live_message),
        })
    }

    /// Takes a heartbeat of a stream that cannot be followed now. If it never can, its messages
    /// are reported. That is done at once for another such stream if there are too many.
    pub fn defer(&mut self, now: Nanos, stream: u64, heartbeat: &Heartbeat) -> Option<Remains> {
        let first = self.deferred.get(&stream).map(|it| it.remains.first);
        let entry = self.admit(now, stream, heartbeat)?;
        let remains = Remains {
            about: heartbeat.about(stream),
            first: first.or(entry.message).unwrap_or(heartbeat.live_message),
            end: heartbeat.live_message,
            has_ended: false,
        };
        let deferred = Deferred {
            entry,
            remains,
            live: relative(heartbeat.live, heartbeat.first)?,
            heard_at: now,
        };
        self.deferred.insert(stream, deferred);
        self.check_at = self.check_at.min(now + CHECK_EVERY);
        let is_full = self.deferred.len() > REMEMBERED_MAX;
        let other = *self.deferred.keys().next().filter(|_| is_full)?;
        self.give_up(other)
    }

    fn give_up(&mut self, stream: u64) -> Option<Remains> {
        let Deferred { remains, live, .. } = self.deferred.remove(&stream)?;
        self.part(stream, Some(live));
        is_before(remains.first, remains.end).then_some(remains)
    }

    /// Takes the last frame of a stream that is not followed.
    pub fn farewell(&mut self, stream: u64, mut frame: &[u8]) -> Option<Remains> {
        let mut remains = self.deferred.remove(&stream)?.remains;
        self.part(stream, None);
        while let Ok(record) = record::read(&mut frame) {
            match (record.kind, record::split_number(record.body)) {
                (Kind::POSITION, Ok((end, _))) => remains.end = end,
                (kind, _) => remains.has_ended |= kind == Kind::END,
            }
        }
        Some(remains)
    }

    /// When [`Audience::expire`] next has work.
    #[inline]
    pub fn due(&self) -> Nanos {
        self.check_at
    }

    /// Gives up the streams that were put off, and have been silent for `liveness` since.
    pub fn expire(&mut self, now: Nanos, liveness: Nanos) -> Vec<Remains> {
        let is_silent = |(_, it): &(&u64, &Deferred)| now - it.heard_at >= liveness;
        let silent = Vec::from_iter(self.deferred.iter().filter(is_silent).map(|(id, _)| *id));
        let lost = Vec::from_iter(silent.into_iter().filter_map(|id| self.give_up(id)));
        self.check_at = match self.deferred.is_empty() {
            true => NEVER,
            false => now + CHECK_EVERY,
        };
        lost
    }

    /// Remembers a stream that is no longer followed. If it is heard again it is entered at
    /// `resume`, or else not at all.
    pub fn part(&mut self, stream: u64, resume: Option<u64>) {
        if self.parting_order.len() == REMEMBERED_MAX
            && let Some(oldest) = self.parting_order.pop_front()
        {
            self.parted.remove(&oldest);
        }
        self.parting_order.push_back(stream);
        self.parted.insert(stream, resume);
    }
}
