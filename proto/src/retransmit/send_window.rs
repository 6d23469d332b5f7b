//! The send window: numbers frames, keeps them, and retransmits them on a NAK.

use std::collections::VecDeque;

use super::buffer::{PacketBytes, RetransmitBuffer};
use super::memory::WindowMemory;
use super::packet::{HEADER_LEN, Header, Kind, Packet, stamped_at};
use super::timers::{Pacer, SINK_RETRY};
use super::{PacketSink, Stats, relative};
use crate::time::{MICROSECOND, NEVER, Nanos};

/// Committed frames that may wait for the sink. Beyond this the caller packs its messages.
const UNSENT_MAX: u64 = 32;
/// Retransmissions in one `transmit`, so that a large request cannot keep the caller from new data.
const RETRANSMIT_BURST: usize = 16;
/// The packets of one NAK that are looked at. A receiver asks again for the rest.
const NAK_PACKETS_MAX: usize = 2048;
/// What one retransmission costs the peer that asked for it, on [`SendWindow::retransmit_clock`].
pub const RETRANSMIT_COST: Nanos = 100 * MICROSECOND;
/// A peer may owe for this many retransmissions, plus twice the packets in the buffer.
const RETRANSMIT_CREDIT_MIN: u64 = 256;

#[derive(Debug)]
pub struct SendWindow<B = Box<[u8]>> {
    buffer: RetransmitBuffer<B>,
    first: u64,
    /// Every packet before this one has been sent once.
    sent: u64,
    retransmits: VecDeque<u64>,
    retransmits_max: usize,
    data_pace: Pacer,
    retransmit_pace: Pacer,
    /// Whether a retransmission goes before new data. They alternate while both wait.
    is_retransmits_turn: bool,
    retry_at: Nanos,
}

impl<B: PacketBytes> SendWindow<B> {
    /// `pace` is bytes a second of new data, or 0 for no limit. Retransmissions get half as much on
    /// top.
    pub fn new(buffer: RetransmitBuffer<B>, first: u64, retransmits_max: usize, pace: u64) -> Self {
        Self {
            buffer,
            first,
            sent: 0,
            retransmits: VecDeque::with_capacity(retransmits_max),
            retransmits_max,
            data_pace: Pacer::new(pace),
            retransmit_pace: Pacer::new(pace.div_ceil(2)),
            is_retransmits_turn: true,
            retry_at: 0,
        }
    }

    /// Forgets every packet, and exchanges its part of `memory`.
    pub fn swap_memory<T>(&mut self, memory: &mut WindowMemory<T, B>) {
        (self.buffer).swap_memory(&mut memory.bytes, &mut memory.entries);
        self.retransmits.clear();
        std::mem::swap(&mut self.retransmits, &mut memory.retransmits);
    }

    pub fn prefault(&mut self) {
        self.buffer.prefault();
    }

    #[inline]
    pub fn committed(&self) -> u64 {
        self.buffer.next()
    }

    #[inline]
    pub fn sent(&self) -> u64 {
        self.sent
    }

    pub fn oldest(&self) -> u64 {
        self.buffer.oldest()
    }

    #[inline]
    pub fn to_wire(&self, number: u64) -> u64 {
        self.first.wrapping_add(number)
    }

    #[inline]
    pub fn count_of(&self, wire_number: u64) -> Option<u64> {
        relative(wire_number, self.first)
    }

    /// Whether frames are waiting for the sink, and not for a receiver.
    #[inline]
    pub fn is_backed_up(&self) -> bool {
        self.committed() - self.sent >= UNSENT_MAX
    }

    /// Makes room for a frame, if that spares every packet from `keep_from` on.
    #[inline]
    pub fn make_room(&mut self, keep_from: u64) -> bool {
        self.buffer.make_room(keep_from.min(self.sent))
    }

    #[inline]
    pub fn next_slot(&mut self) -> &mut [u8] {
        &mut self.buffer.next_slot()[HEADER_LEN..]
    }

    #[inline]
    pub fn commit(&mut self, len: usize, extra: u32) {
        self.buffer.push(HEADER_LEN + len, extra);
    }

    /// A frame that is still kept.
    pub fn frame(&mut self, number: u64) -> Option<&[u8]> {
        self.buffer
            .get(number)
            .map(|(_, packet)| &packet[HEADER_LEN..])
    }

    /// The clock by which retransmissions are rate-limited. Each new packet advances it by one
    /// retransmission's cost, so a peer can have the whole stream retransmitted, but not much more
    /// than that.
    pub fn retransmit_clock(&self, now: Nanos) -> Nanos {
        now.saturating_add(self.sent.saturating_mul(RETRANSMIT_COST))
    }

    /// How many more retransmissions a peer with this debt may have.
    pub fn retransmit_credit(&self, debt: Nanos) -> usize {
        let kept = self.committed() - self.oldest();
        (2 * kept + RETRANSMIT_CREDIT_MIN).saturating_sub(debt / RETRANSMIT_COST) as usize
    }

    pub fn retransmits_queued(&self) -> usize {
        self.retransmits.len()
    }

    /// The packet that was last queued for retransmission.
    pub fn newest_retransmit(&self) -> Option<u64> {
        self.retransmits.back().copied()
    }

    /// Queues up to `allowed` of the packets that a NAK asks for. Returns how many, and whether it
    /// asks for some that are gone.
    ///
    /// A packet is retransmitted again only for a receiver that has seen something sent *after* its
    /// last retransmission. For any other receiver that one is still in flight, however far behind
    /// the receiver is.
    #[cold]
    pub fn on_nak(&mut self, now: Nanos, nak: &Packet<'_>, allowed: usize) -> (u64, bool) {
        let seen_until = stamped_at(nak.header.extra, now);
        let (first, oldest, sent) = (self.first, self.oldest(), self.sent);
        let ranges = || {
            nak.ranges()
                .filter_map(move |[start, count]| Some((relative(start, first)?, count)))
        };
        let numbers = ranges()
            .flat_map(|(start, count)| start.max(oldest)..sent.min(start.saturating_add(count)));
        let queued_before = self.retransmits.len();
        let queued_max = self.retransmits_max.min(queued_before + allowed);
        for number in numbers.take(NAK_PACKETS_MAX) {
            if self.retransmits.len() == queued_max {
                break;
            }
            if let Some((entry, _)) = self.buffer.get(number)
                && !entry.awaits_retransmit
                && entry.retransmitted_at < Some(seen_until)
            {
                entry.awaits_retransmit = true;
                self.retransmits.push_back(number);
            }
        }
        let is_too_late = ranges().any(|(start, _)| start < oldest);
        ((self.retransmits.len() - queued_before) as u64, is_too_late)
    }

    /// Sends new frames and retransmissions by turns, and returns whether any went. A header's
    /// `extra` is `header`'s added to what the frame was committed with.
    #[inline]
    pub fn transmit(
        &mut self,
        now: Nanos,
        header: Header,
        stats: &mut Stats,
        sink: &mut impl PacketSink,
    ) -> bool {
        let (sent_before, mut retransmits_left) = (stats.sent, RETRANSMIT_BURST);
        loop {
            let has_data = self.sent < self.committed() && now >= self.data_pace.due();
            let may_retransmit = retransmits_left > 0 && now >= self.retransmit_pace.due();
            let retransmit = self.retransmits.front().copied();
            let retransmit =
                retransmit.filter(|_| may_retransmit && (self.is_retransmits_turn || !has_data));
            let Some(number) = retransmit.or(has_data.then_some(self.sent)) else {
                break;
            };
            let mut header = header.with(Kind::Data, self.to_wire(number), now);
            let Some((entry, packet)) = self.buffer.get(number) else {
                // Only a retransmission can have been pushed out while it waited.
                self.retransmits.pop_front();
                continue;
            };
            header.extra = header.extra.wrapping_add(entry.extra);
            header.write(packet);
            if !stats.send(sink, packet) {
                self.retry_at = now + SINK_RETRY;
                break;
            }
            self.is_retransmits_turn = retransmit.is_none();
            stats.frames_sent += 1;
            if retransmit.is_some() {
                (entry.retransmitted_at, entry.awaits_retransmit) = (Some(now), false);
                self.retransmits.pop_front();
                self.retransmit_pace.spend(now, packet.len());
                stats.repairs += 1;
                retransmits_left -= 1;
            } else {
                self.sent += 1;
                self.data_pace.spend(now, packet.len());
            }
        }
        stats.sent != sent_before
    }

    #[inline]
    pub fn due(&self) -> Nanos {
        let when = |waits: bool, pace: &Pacer| if waits { pace.due() } else { NEVER };
        let data = when(self.sent < self.committed(), &self.data_pace);
        data.min(when(!self.retransmits.is_empty(), &self.retransmit_pace))
            .max(self.retry_at)
    }
}
