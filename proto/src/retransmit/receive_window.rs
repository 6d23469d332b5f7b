//! The receive window: puts packets in order, and sends NAKs for those that are missing.

use std::collections::VecDeque;
use std::ops::Range;

use super::memory::WindowMemory;
use super::packet::{Header, NAK_RANGES_MAX, PacketBuilder, Status};
use super::timers::{QUIET_MAX, TAIL_WAIT};
use super::{PacketSink, Stats, relative};
use crate::time::{MICROSECOND, MILLISECOND, NEVER, Nanos};

/// The most gaps with timers of their own. Further ones are merged into the last.
pub const GAPS_MAX: usize = 128;
/// The least time between two NAKs. Gaps that fall due meanwhile share the next.
const NAK_INTERVAL: Nanos = 50 * MICROSECOND;

/// Too many unanswered NAKs for random loss to explain.
const NAKS_BEFORE_GIVING_UP: u32 = 16;

/// The inputs that decide when to send a NAK.
#[derive(Debug, Clone, Copy)]
pub struct NakTiming {
    /// How long a missing packet may just be reordered.
    pub reorder: Nanos,
    /// How long an answer takes.
    pub round_trip: Nanos,
    /// How many receivers may be about to send the same NAK.
    pub members: u64,
}

impl NakTiming {
    /// NAK suppression: a random delay in which another receiver's NAK may cause the
    /// retransmission.
    ///
    /// Its density grows exponentially, so whatever the group's size a few receivers ask about a
    /// round trip before the rest would. A group too small for a NAK storm does not wait.
    fn suppression_delay(&self, rng: &mut fastrand::Rng) -> Nanos {
        if self.members < 8 {
            return 0;
        }
        let scale = self.round_trip as f64 * 1.5;
        (scale * (1.0 + rng.f64() * self.members as f64).ln()) as Nanos
    }
}

/// Packets that were missing when it was made. Some may have come since.
#[derive(Debug)]
pub struct Gap {
    packets: Range<u64>,
    due: Nanos,
    /// Since its first packet last came: NAKs, the pause after the latest, and earlier pauses.
    naks: u32,
    pause: Nanos,
    waited: Nanos,
}

/// A window of packets, each stored as a `T`.
#[derive(Debug)]
pub struct ReceiveWindow<T> {
    /// A ring for the packets from `next` on: a power of two, or none while it has no memory.
    slots: Box<[Option<T>]>,
    window: u64,
    /// How many of them may be used for now.
    room: u64,
    first: u64,
    /// The next packet to hand over.
    next: u64,
    /// The sender has sent every packet before this one.
    known: u64,
    /// Every missing packet before this one is in `gaps`.
    tracked: u64,
    /// Missing packets before this one are given up.
    abandoned_until: u64,
    held: usize,
    /// Handed over and not yet released.
    lent: u64,
    has_skipped: bool,
    gaps: VecDeque<Gap>,
    nak_due: Nanos,
    nak_sent_at: Nanos,
    /// The most packets of one gap to ask for at once.
    nak_packets_max: u64,
    /// The sender's newest stamp, and when it came.
    newest: Option<(u32, Nanos)>,
    rng: fastrand::Rng,
}

impl<T> ReceiveWindow<T> {
    /// `window` is a power of two. Packets count from `first`, and those before `start` are unwanted.
    pub fn new(window: u64, nak_packets_max: u64, first: u64, start: u64, seed: u64) -> Self {
        Self {
            slots: (0..window).map(|_| None).collect(),
            gaps: VecDeque::with_capacity(GAPS_MAX),
            ..Self::without_memory(window, nak_packets_max, first, start, seed)
        }
    }

    /// The same, but it stores no packet until it is given memory.
    pub fn without_memory(
        window: u64,
        nak_packets_max: u64,
        first: u64,
        start: u64,
        seed: u64,
    ) -> Self {
        assert!(window.is_power_of_two());
        Self {
            slots: Box::default(),
            window,
            room: window,
            first,
            next: start,
            known: start,
            tracked: start,
            abandoned_until: start,
            held: 0,
            lent: 0,
            has_skipped: false,
            gaps: VecDeque::new(),
            nak_due: NEVER,
            nak_sent_at: 0,
            nak_packets_max,
            newest: None,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    #[inline]
    pub fn has_memory(&self) -> bool {
        !self.slots.is_empty()
    }

    /// Whether it has handed over every packet that it knows of.
    pub fn is_settled(&self) -> bool {
        self.known <= self.next
    }

    /// Exchanges its part of `memory`. Either it has none, or it is settled.
    pub fn swap_memory<B>(&mut self, memory: &mut WindowMemory<T, B>) {
        self.gaps.clear();
        (self.tracked, self.nak_due) = (self.next, NEVER);
        std::mem::swap(&mut self.slots, &mut memory.slots);
        std::mem::swap(&mut self.gaps, &mut memory.gaps);
    }

    #[inline]
    pub fn window(&self) -> u64 {
        self.window
    }

    #[inline]
    pub fn room(&self) -> u64 {
        self.room
    }

    /// Uses no more than `room` of the window from now on. What is held stays.
    #[inline]
    pub fn set_room(&mut self, room: u64) {
        self.room = room.clamp(1, self.window());
    }

    #[inline]
    pub fn next(&self) -> u64 {
        self.next
    }

    #[inline]
    pub fn known(&self) -> u64 {
        self.known
    }

    /// There is room for every packet before this one.
    #[inline]
    pub fn limit(&self) -> u64 {
        self.next + self.room.saturating_sub(self.lent)
    }

    #[inline]
    pub fn to_wire(&self, number: u64) -> u64 {
        self.first.wrapping_add(number)
    }

    #[inline]
    pub fn count_of(&self, wire_number: u64) -> Option<u64> {
        relative(wire_number, self.first)
    }

    /// A report that advertises room up to `limit`.
    pub fn status(&self, now: Nanos, limit: u64) -> Status {
        Status {
            member: 0,
            position: 0,
            unread: self.lent,
            has_failed: false,
            may_drop: false,
            has_skipped: false,
            received: self.to_wire(self.next),
            limit: self.to_wire(limit),
            echo: self
                .newest
                .map(|(stamp, at)| (stamp, now.saturating_sub(at))),
            wants_answer: false,
            is_leaving: false,
        }
    }

    /// Takes the header of a packet that names the sender's next one.
    pub fn on_progress(&mut self, now: Nanos, header: &Header) {
        self.on_stamp(now, header.stamp);
        self.known = self.known.max(self.count_of(header.sequence).unwrap_or(0));
    }

    /// Takes a data packet, calling `store` if it is new and there is room.
    #[inline]
    pub fn on_data(
        &mut self,
        now: Nanos,
        header: &Header,
        stats: &mut Stats,
        store: impl FnOnce() -> Option<T>,
    ) {
        self.on_stamp(now, header.stamp);
        stats.frames_received += 1;
        let Some(number) = self.count_of(header.sequence) else {
            return;
        };
        self.known = self.known.max(number + 1);
        if number >= self.limit() {
            return;
        }
        if number >= self.next + self.slots.len() as u64 && !self.lengthen_for(number) {
            return;
        }
        let Some(slot) = self.slots.get_mut(self.index(number)) else {
            return;
        };
        if number < self.next || slot.is_some() {
            stats.duplicates += 1;
            return;
        }
        *slot = store();
        if slot.is_some() {
            self.held += 1;
            self.tracked += u64::from(self.tracked == number);
        }
    }

    /// Returns false if it has no memory to lengthen.
    #[cold]
    fn lengthen_for(&mut self, number: u64) -> bool {
        if self.has_memory() {
            let len = (number + 1 - self.next).next_power_of_two();
            let mut old = std::mem::replace(&mut self.slots, (0..len).map(|_| None).collect());
            for held in self.next..self.next + old.len() as u64 {
                self.slots[self.index(held)] = old[held as usize & (old.len() - 1)].take();
            }
        }
        self.has_memory()
    }

    #[inline]
    fn on_stamp(&mut self, now: Nanos, stamp: u32) {
        // After a long pause the comparison may have wrapped, so any stamp will do.
        let is_newer = |(newest, at): (u32, Nanos)| {
            stamp.wrapping_sub(newest) as i32 > 0 || now > at + QUIET_MAX
        };
        if self.newest.is_none_or(is_newer) {
            self.newest = Some((stamp, now));
        }
    }

    /// The next packet in order, if it is here.
    #[inline]
    pub fn front(&mut self) -> Option<&T> {
        while self.next < self.abandoned_until && !self.has(self.next) {
            self.next = if self.held == 0 {
                self.abandoned_until
            } else {
                self.next + 1
            };
            self.has_skipped = true;
        }
        self.slots[self.index(self.next)].as_ref()
    }

    /// Hands over the next packet in order. The window is shorter by it until `release`.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let packet = self.slots.get_mut(self.index(self.next))?.take()?;
        (self.next, self.held, self.lent) = (self.next + 1, self.held - 1, self.lent + 1);
        Some(packet)
    }

    /// Shortens the window, until `release`, for something handed over besides packets.
    pub fn lend(&mut self) {
        self.lent += 1;
    }

    #[inline]
    pub fn release(&mut self) {
        self.lent -= 1;
    }

    /// The first packet that is neither here nor given up.
    pub fn first_wanted(&self) -> u64 {
        let held = self.next..self.next + self.window();
        let missing = self.first_missing(held.clone());
        missing.map_or(held.end.max(self.abandoned_until), |missing| missing.start)
    }

    /// Gives up whatever is missing before `number`.
    pub fn abandon(&mut self, number: u64) {
        self.abandoned_until = self.abandoned_until.max(number.min(self.known));
    }

    /// Whether `front` has passed over packets since the last call.
    #[inline]
    pub fn take_skipped(&mut self) -> bool {
        std::mem::take(&mut self.has_skipped)
    }

    /// Everything that is held, in no order.
    pub fn into_held(self) -> impl Iterator<Item = T> {
        self.slots.into_iter().flatten()
    }

    /// The end of the first gap, if asking for it has brought nothing for `time`.
    pub fn stuck_for(&self, time: Nanos) -> Option<u64> {
        let gap = self.gaps.front()?;
        let is_first = gap.packets.start == self.next && !self.has(self.next);
        (is_first && gap.waited >= time && gap.naks >= NAKS_BEFORE_GIVING_UP)
            .then_some(gap.packets.end)
    }

    /// When `send_naks` next has work.
    #[inline]
    pub fn due(&self) -> Nanos {
        if self.untracked().is_empty() {
            self.nak_due
        } else {
            0
        }
    }

    #[inline]
    fn untracked(&self) -> Range<u64> {
        self.tracked.max(self.next)..self.known.min(self.limit())
    }

    /// Starts timers for new gaps, and sends one NAK for all that are due.
    #[cold]
    pub fn send_naks(
        &mut self,
        now: Nanos,
        timing: NakTiming,
        header: Header,
        stats: &mut Stats,
        sink: &mut impl PacketSink,
    ) {
        self.track(now, timing);
        if now < self.nak_due {
            return;
        }
        let extra = self.newest.map_or(0, |(stamp, _)| stamp);
        let (mut nak, mut ranges) = (PacketBuilder::new(Header { extra, ..header }), 0);
        let (mut gaps, limit) = (std::mem::take(&mut self.gaps), self.limit());
        gaps.retain_mut(|gap| {
            let Some(missing) = self.first_missing(gap.packets.clone()) else {
                return false;
            };
            if missing.start > gap.packets.start {
                (gap.packets.start, gap.naks, gap.pause, gap.waited) = (missing.start, 0, 0, 0);
            }
            // The retransmission and the heartbeat behind it must have had time to come.
            let least = 2 * (timing.round_trip + TAIL_WAIT);
            if now >= gap.due && missing.start >= limit {
                // The room has shrunk. That is no fault of the sender's, so it is not counted.
                gap.due = now + least.max(MILLISECOND);
            } else if now >= gap.due && ranges < NAK_RANGES_MAX {
                let end = gap.packets.end.min(limit);
                let mut rest = missing.start..end.min(missing.start + self.nak_packets_max);
                while let Some(run) = self
                    .first_missing(rest.clone())
                    .filter(|_| ranges < NAK_RANGES_MAX)
                {
                    nak.push_range(self.to_wire(run.start), run.end - run.start);
                    (rest.start, ranges) = (run.end, ranges + 1);
                }
                (gap.naks, gap.waited) = (gap.naks.saturating_add(1), gap.waited + gap.pause);
                gap.pause = (gap.pause + gap.pause / 2).max(least).min(QUIET_MAX);
                gap.due = now + gap.pause + timing.suppression_delay(&mut self.rng);
            }
            true
        });
        self.gaps = gaps;
        self.nak_due = self.gaps.iter().map(|gap| gap.due).min().unwrap_or(NEVER);
        if ranges > 0 {
            // A NAK that the sink refuses is treated as lost, and is repeated like one.
            stats.naks_sent += u64::from(stats.send(sink, nak.bytes()));
            self.nak_sent_at = now;
        }
        self.nak_due = self.nak_due.max(self.nak_sent_at + NAK_INTERVAL);
    }

    fn track(&mut self, now: Nanos, timing: NakTiming) {
        let mut rest = self.untracked();
        self.tracked = self.tracked.max(rest.end);
        while let Some(packets) = self.first_missing(rest.clone()) {
            rest.start = packets.end;
            let is_full = self.gaps.len() == GAPS_MAX;
            match self.gaps.back_mut() {
                Some(last) if is_full => last.packets.end = packets.end,
                _ => {
                    let due = now + timing.reorder + timing.suppression_delay(&mut self.rng);
                    self.gaps.push_back(Gap {
                        packets,
                        due,
                        naks: 0,
                        pause: 0,
                        waited: 0,
                    });
                    self.nak_due = self.nak_due.min(due.max(self.nak_sent_at + NAK_INTERVAL));
                }
            }
        }
    }

    /// The first run of packets among these that is still wanted.
    fn first_missing(&self, among: Range<u64>) -> Option<Range<u64>> {
        let mut numbers = among.start.max(self.next).max(self.abandoned_until)..among.end;
        let start = numbers.find(|number| !self.has(*number))?;
        Some(
            start
                ..numbers
                    .find(|number| self.has(*number))
                    .unwrap_or(among.end),
        )
    }

    #[inline]
    fn has(&self, number: u64) -> bool {
        number < self.next + self.slots.len() as u64 && self.slots[self.index(number)].is_some()
    }

    #[inline]
    fn index(&self, number: u64) -> usize {
        number as usize & self.slots.len().wrapping_sub(1)
    }
}
