//! A two-way link between two peers: ordered, reliable and flow-controlled.

use super::buffer::{PacketBytes, RetransmitBuffer};
use super::congestion::CongestionWindow;
use super::memory::WindowMemory;
use super::packet::{HEADER_LEN, Header, Kind, MTU_MAX, Offer, Packet, Status};
use super::receive_window::{NakTiming, ReceiveWindow};
use super::send_window::{RETRANSMIT_COST, SendWindow};
use super::timers::{
    BackoffTimer, LivenessTimer, QUIET_MAX, RoundTrip, SINK_RETRY, Silence, TAIL_WAIT,
};
use super::{PacketSink, Stats};
use crate::time::{MILLISECOND, NEVER, Nanos};

/// How long a peer has to disprove a report that its port has closed, besides its round trips.
const DOUBT_TIME: Nanos = 100 * MILLISECOND;

/// Added to the limit in a frame's header, to ask for a status. No limit moves nearly so far.
const ASKS_FOR_STATUS: u32 = 1 << 30;

/// Why a connection is over.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CloseReason {
    /// The peer closed it.
    Closed,
    /// The peer does not know it.
    Reset,
    /// Nothing came for the liveness time.
    Silent,
    /// The network says that the peer's port has closed, and the peer does not answer.
    Unreachable,
    /// The peer is alive, but one frame could not be recovered within the liveness time.
    Stuck,
}

/// One end of a connection whose offers have been exchanged. Received frames are stored as `T`.
///
/// After `receive`, `commit` or `release`, take what `pop` has and call `transmit` when it is `due`.
#[derive(Debug)]
pub struct Connection<T, B = Box<[u8]>> {
    header: Header,
    send_window: SendWindow<B>,
    receive_window: ReceiveWindow<T>,
    frame_len_max: usize,
    peer_window: u64,
    /// The peer has every frame before `acknowledged`, and room for those before `limit`.
    acknowledged: u64,
    limit: u64,
    /// The last limit advertised to the peer.
    advertised: u64,
    is_blocked: bool,
    congestion: Option<CongestionWindow>,
    /// When the peer's retransmissions so far are paid for, on [`SendWindow::retransmit_clock`].
    retransmits_paid_at: Nanos,
    /// Runs while we wait for the peer to acknowledge or to make room.
    probe: BackoffTimer,
    status_due: Nanos,
    wants_answer: bool,
    checks: LivenessTimer,
    /// How many packets had been sent at the last check.
    sent_at_check: u64,
    silence: Silence,
    liveness: Nanos,
    /// The lesser of ours and the peer's.
    liveness_min: Nanos,
    /// When the peer counts as unreachable, unless it is heard before.
    doubt_ends: Nanos,
    round_trip: RoundTrip,
    close_reason: Option<CloseReason>,
    stats: Stats,
}

impl<T> Connection<T> {
    /// Opens connection `id`. Our window must be a power of two.
    pub fn new(now: Nanos, id: u64, ours: &Offer, theirs: &Offer) -> Self {
        let (mut connection, window) = (Self::idle(now, id, ours, theirs), ours.window as usize);
        let len = window.max(4) * (connection.frame_len_max + HEADER_LEN);
        let bytes = vec![0; len.next_power_of_two()].into();
        connection.attach(WindowMemory::new(bytes, 1));
        connection
    }
}

impl<T, B: PacketBytes> Connection<T, B> {
    /// The same without memory for its windows. It needs that before a claim, and before a packet
    /// that it [`needs_memory_for`](Self::needs_memory_for).
    pub fn idle(now: Nanos, id: u64, ours: &Offer, theirs: &Offer) -> Self {
        let mtu = ours.mtu.min(theirs.mtu).min(MTU_MAX) & !7;
        // The peer's window sizes our retransmit buffer, so we use no more of it than we offer
        // ourselves.
        let in_flight = theirs.window.min(ours.window) as usize;
        let mut connection = Self {
            header: Header::new(Kind::Data, theirs.channel, id),
            send_window: SendWindow::new(
                RetransmitBuffer::without_memory(in_flight, mtu),
                ours.first,
                in_flight,
                0,
            ),
            receive_window: ReceiveWindow::without_memory(
                ours.window,
                ours.window,
                theirs.first,
                0,
                id,
            ),
            frame_len_max: mtu - HEADER_LEN,
            peer_window: theirs.window,
            acknowledged: 0,
            limit: theirs.window,
            advertised: ours.window,
            is_blocked: false,
            congestion: None,
            retransmits_paid_at: 0,
            probe: BackoffTimer::STOPPED,
            status_due: NEVER,
            wants_answer: false,
            checks: LivenessTimer::new(now, ours.liveness.min(theirs.liveness)),
            sent_at_check: 0,
            silence: Silence::default(),
            liveness: ours.liveness,
            liveness_min: ours.liveness.min(theirs.liveness),
            doubt_ends: NEVER,
            round_trip: RoundTrip::UNKNOWN,
            close_reason: None,
            stats: Stats::default(),
        };
        connection.swap_memory(&mut WindowMemory::none());
        connection
    }

    /// Whether it has memory for its windows.
    #[inline]
    pub fn has_memory(&self) -> bool {
        self.receive_window.has_memory()
    }

    /// Whether it has none, and the packet brings a frame or shows that one is missing.
    #[inline]
    pub fn needs_memory_for(&self, Packet { header, .. }: &Packet<'_>) -> bool {
        let window = &self.receive_window;
        !self.has_memory()
            && match header.kind {
                Kind::Status => window.count_of(header.sequence) > Some(window.next()),
                kind => kind == Kind::Data,
            }
    }

    /// Gives it memory, of which it has none.
    pub fn attach(&mut self, mut memory: WindowMemory<T, B>) {
        assert!(!self.has_memory());
        self.swap_memory(&mut memory);
    }

    /// Takes its memory, if no frame is in flight either way.
    pub fn detach(&mut self) -> Option<WindowMemory<T, B>> {
        (self.has_memory() && self.is_drained() && self.receive_window.is_settled()).then(|| {
            let mut memory = WindowMemory::none();
            self.swap_memory(&mut memory);
            memory
        })
    }

    fn swap_memory(&mut self, memory: &mut WindowMemory<T, B>) {
        self.send_window.swap_memory(memory);
        self.receive_window.swap_memory(memory);
    }

    /// Sends no more at once than the network has been seen to carry. Call it before the first claim.
    pub fn control_congestion(&mut self) {
        let window_max = self.peer_window.min(self.receive_window.window());
        self.congestion = Some(CongestionWindow::new(window_max));
    }

    /// While it is quiet, checks on the peer and shows that we are alive this often, or more often
    /// if a liveness time needs that. Connections with one `phase` do so together.
    pub fn keep_alive_every(&mut self, now: Nanos, interval: Nanos, phase: Nanos) {
        self.checks = LivenessTimer::in_step(now, self.liveness_min, interval, phase);
    }

    /// Takes the network's word that the peer's port has closed. That is easily forged, so the peer
    /// is asked first.
    pub fn doubt(&mut self, now: Nanos) {
        if self.doubt_ends == NEVER {
            self.doubt_ends = now + DOUBT_TIME + 4 * self.round_trip.get();
            self.probe = BackoffTimer::new(now, self.probe_wait());
        }
    }

    /// Touches the retransmit buffer's memory, so that no frame waits for a page fault.
    pub fn prefault(&mut self) {
        if self.has_memory() {
            self.send_window.prefault();
        }
    }

    /// The longest frame, in either direction.
    pub fn frame_len_max(&self) -> usize {
        self.frame_len_max
    }

    /// The space for the next frame, unless the peer or the sink has no room.
    #[inline]
    pub fn claim(&mut self) -> Option<&mut [u8]> {
        if self.close_reason.is_some() || self.send_window.is_backed_up() {
            return None;
        }
        self.is_blocked = self.send_window.committed() >= self.limit
            || self.is_congested()
            || !self.send_window.make_room(self.acknowledged);
        if self.is_blocked {
            self.keep_probing();
            return None;
        }
        Some(self.send_window.next_slot())
    }

    #[inline]
    fn is_congested(&self) -> bool {
        let in_flight = self.send_window.committed() - self.acknowledged;
        (self.congestion.as_ref()).is_some_and(|congestion| in_flight >= congestion.window())
    }

    #[inline]
    fn acknowledge(&mut self, count: u64) {
        if count > self.acknowledged {
            self.acknowledged = count;
            if let Some(congestion) = &mut self.congestion {
                congestion.on_acknowledged(count);
            }
        }
    }

    fn keep_probing(&mut self) {
        if self.probe.due == NEVER {
            self.probe = BackoffTimer::starting(self.probe_wait());
        }
    }

    #[inline]
    fn probe_wait(&self) -> Nanos {
        TAIL_WAIT.max(2 * self.round_trip.get())
    }

    /// Queues the first `len` bytes of the claim: a multiple of 8, not 0.
    #[inline]
    pub fn commit(&mut self, len: usize) {
        let committed = self.send_window.committed() + 1;
        let asks = (self.congestion.as_mut()).is_some_and(|it| it.on_commit(committed));
        self.send_window
            .commit(len, if asks { ASKS_FOR_STATUS } else { 0 });
    }

    /// Takes a packet of this connection. `store` is called for a frame that is to be kept.
    #[inline]
    pub fn receive(
        &mut self,
        now: Nanos,
        packet: &Packet<'_>,
        store: impl FnOnce(&[u8]) -> Option<T>,
    ) {
        if self.close_reason.is_some() {
            return;
        }

        self.silence.heard();
        self.doubt_ends = NEVER;
        let header = &packet.header;
        match header.kind {
            Kind::Data if packet.body.len() <= self.frame_len_max => {
                let mut ahead = header
                    .extra
                    .wrapping_sub(self.send_window.to_wire(self.limit) as u32);
                if ahead.wrapping_add(ASKS_FOR_STATUS / 2) / ASKS_FOR_STATUS == 1 {
                    (ahead, self.status_due) = (ahead.wrapping_sub(ASKS_FOR_STATUS), 0);
                }
                self.on_limit(self.limit + u64::from(ahead));
                self.receive_window
                    .on_data(now, header, &mut self.stats, || store(packet.body));
            }
            Kind::Status => self.on_status(now, packet),
            Kind::Nak => self.on_nak(now, packet),
            Kind::Reset => self.close_reason = Some(CloseReason::Reset),
            _ => {}
        }
    }

    #[inline]
    fn on_limit(&mut self, limit: u64) {
        // Anything else is stale, or claims room for frames that were never sent.
        if (self.limit..=self.send_window.sent() + self.peer_window).contains(&limit) {
            self.limit = limit;
            self.acknowledge(limit - self.peer_window);
        }
    }

    #[cold]
    fn on_nak(&mut self, now: Nanos, nak: &Packet<'_>) {
        self.stats.naks_received += 1;
        let clock = self.send_window.retransmit_clock(now);
        let debt = self.retransmits_paid_at.saturating_sub(clock);
        let allowed = self.send_window.retransmit_credit(debt);
        // Retransmissions must not swamp a path that has just shown itself full.
        let window = self.congestion.as_ref().map(CongestionWindow::window);
        let allowed = window.map_or(allowed, |window| allowed.min(window as usize));
        let (queued, _) = self.send_window.on_nak(now, nak, allowed);
        if let Some(congestion) = &mut self.congestion
            && let Some(lost) = self.send_window.newest_retransmit().filter(|_| queued > 0)
        {
            congestion.on_loss(lost, self.send_window.sent());
        }
        self.retransmits_paid_at = clock.saturating_add(debt + queued * RETRANSMIT_COST);
    }

    fn on_status(&mut self, now: Nanos, packet: &Packet<'_>) {
        let Some(status) = Status::parse(packet.body) else {
            return;
        };
        self.receive_window.on_progress(now, &packet.header);
        self.on_limit(self.send_window.count_of(status.limit).unwrap_or(0));
        let received = self
            .send_window
            .count_of(status.received)
            .filter(|count| *count <= self.send_window.sent());
        self.acknowledge(received.unwrap_or(0));
        if let Some(echo) = status.echo {
            self.round_trip.sample(now, echo);
        }
        if status.is_leaving {
            self.close_reason = Some(CloseReason::Closed);
        } else if status.wants_answer {
            self.status_due = 0;
        }
    }

    /// The next frame in order. The peer's window is shorter by it until `release`.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        self.receive_window.pop()
    }

    /// Says that a popped frame has been used.
    #[inline]
    pub fn release(&mut self) {
        self.receive_window.release();
        if self.receive_window.limit() >= self.advertised + self.receive_window.window().div_ceil(2)
        {
            self.status_due = 0;
        }
    }

    /// Whether the peer has used over three quarters of the room that it last heard of.
    #[inline]
    pub fn is_peer_short_of_room(&self) -> bool {
        self.receive_window.known() + self.receive_window.window() / 4 > self.advertised
    }

    /// Runs the timers and sends whatever is waiting.
    #[inline]
    pub fn transmit(&mut self, now: Nanos, sink: &mut impl PacketSink) {
        if self.close_reason.is_some() {
            return;
        }
        let (limit, repairs_before) = (self.receive_window.limit(), self.stats.repairs);
        let header = Header {
            extra: self.receive_window.to_wire(limit) as u32,
            ..self.header
        };
        if self
            .send_window
            .transmit(now, header, &mut self.stats, sink)
        {
            self.advertised = limit;
            self.probe = BackoffTimer::new(now, self.probe_wait());
            // Frames behind a gap are acknowledged only when it is filled, so that is worth asking.
            if self.congestion.is_some() && self.stats.repairs > repairs_before {
                (self.status_due, self.wants_answer) = (now, true);
            }
        }
        if now >= self.control_due() {
            self.control(now, sink);
        }
    }

    #[cold]
    fn control(&mut self, now: Nanos, sink: &mut impl PacketSink) {
        if now >= self.doubt_ends {
            self.close_reason = Some(CloseReason::Unreachable);
            return;
        }
        let timing = NakTiming {
            reorder: 0,
            round_trip: self.round_trip.get(),
            members: 1,
        };
        self.receive_window.send_naks(
            now,
            timing,
            self.header.with(Kind::Nak, 0, now),
            &mut self.stats,
            sink,
        );
        if self.probe.poll(now, QUIET_MAX) {
            let is_waiting = self.is_blocked || self.doubt_ends != NEVER;
            if self.acknowledged < self.send_window.sent() || is_waiting {
                (self.status_due, self.wants_answer) = (now, true);
            } else {
                self.probe = BackoffTimer::STOPPED;
            }
        }
        if let Some(counted) = self.checks.poll(now) {
            // Any packet shows that we are alive, but a rare check cannot be left out.
            if self.stats.sent == self.sent_at_check || counted > 2 * QUIET_MAX {
                self.status_due = now;
            }
            self.sent_at_check = self.stats.sent + u64::from(now >= self.status_due);
            if self.silence.check(counted) >= self.liveness {
                self.close_reason = Some(CloseReason::Silent);
            } else if self.silence.length == 0
                && self.receive_window.stuck_for(self.liveness).is_some()
            {
                self.close(now, sink);
                self.close_reason = Some(CloseReason::Stuck);
            }
        }
        if now >= self.status_due {
            let is_sent = self.send_status(now, false, sink);
            self.status_due = if is_sent { NEVER } else { now + SINK_RETRY };
            self.wants_answer &= !is_sent;
        }
    }

    fn send_status(&mut self, now: Nanos, is_leaving: bool, sink: &mut impl PacketSink) -> bool {
        self.advertised = self.receive_window.limit();
        let status = Status {
            wants_answer: self.wants_answer,
            is_leaving,
            ..self.receive_window.status(now, self.advertised)
        };
        let header = self.header.with(
            Kind::Status,
            self.send_window.to_wire(self.send_window.sent()),
            now,
        );
        self.stats.send(sink, status.encode(header).bytes())
    }

    /// When `transmit` next has work.
    #[inline]
    pub fn due(&self) -> Nanos {
        if self.close_reason.is_some() {
            NEVER
        } else {
            self.send_window.due().min(self.control_due())
        }
    }

    #[inline]
    fn control_due(&self) -> Nanos {
        self.receive_window
            .due()
            .min(self.probe.due)
            .min(self.status_due)
            .min(self.checks.due)
            .min(self.doubt_ends)
    }

    /// Whether the peer has every committed frame.
    pub fn is_drained(&self) -> bool {
        self.acknowledged == self.send_window.committed()
    }

    /// Why the connection is over, if it is. Frames that came in order can still be popped.
    #[inline]
    pub fn close_reason(&self) -> Option<CloseReason> {
        self.close_reason
    }

    /// How long the peer has been silent, to within a check.
    pub fn silent_for(&self) -> Nanos {
        self.silence.length
    }

    /// The totals so far.
    #[inline]
    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    /// Tells the peer that we are closing. It is sent three times, since it cannot be
    /// retransmitted.
    pub fn close(&mut self, now: Nanos, sink: &mut impl PacketSink) {
        if self.close_reason.replace(CloseReason::Closed).is_none() {
            for _ in 0..3 {
                self.send_status(now, true, sink);
            }
        }
    }

    /// The frames that were stored and never popped.
    pub fn into_held(self) -> impl Iterator<Item = T> {
        self.receive_window.into_held()
    }
}
