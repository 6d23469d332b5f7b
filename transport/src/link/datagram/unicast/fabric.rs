//! The links of one port, once they are up.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use verbus_proto::memory::OutOfMemory;
use verbus_proto::retransmit::packet::{HEADER_LEN, Offer, Packet};
use verbus_proto::retransmit::{CloseReason, Connection, PeerAddress};
use verbus_proto::time::{MILLISECOND, NEVER, Nanos};

use super::accept::{StrayPackets, UnicastListen};
use super::dial::{DialTarget, Dials};
use super::windows::{Pages, WindowPool};
use crate::config::{Address, Options, Wait};
use crate::error::{Error, ErrorKind, Result};
use crate::link::buffers::Buffers;
use crate::link::coalescing::{Coalescer, LinkBurst};
use crate::link::datagram::deadlines::Deadlines;
use crate::link::datagram::support::{Clock, count};
use crate::link::datagram::{BATCH_MAX, DatagramRoute, PeerHandle, Unicast};
use crate::link::{
    Fabric, FabricContext, Frame, LinkEvent, LinkId, LinkRequestId, NewLink, ServiceId,
};
use crate::runtime::clock::earlier;
use crate::stats::{Counter, Counters, Row};

/// How often a quiet link shows that it is alive. A dialler must notice a restart while the new
/// stream still has its start. On RDMA it does so by the listener's silence, and on sockets by the
/// answer to its own packets.
const KEEP_ALIVE: Nanos = 100 * MILLISECOND;
const KEEP_ALIVE_OF_DIALLED_SOCKET: Nanos = 350 * MILLISECOND;
const KEEP_ALIVE_OF_ACCEPTED_SOCKET: Nanos = 3 * KEEP_ALIVE_OF_DIALLED_SOCKET;
/// The most times that either end can have those doubled.
const DOUBLINGS_MAX: u16 = 8;
/// This many links do so in one wake-up. All at once would hold up messages, and overrun a peer.
const KEEP_ALIVE_COHORT: LinkId = 32;
const KEEP_ALIVE_COHORT_OF_SOCKETS: LinkId = 64;
/// The time between cohorts. It shares no factor with the intervals, so they spread evenly.
const COHORT_SPACING: Nanos = 61_803_399;

/// What is coalesced in a burst stays under one GSO packet.
const COALESCED_LEN_MAX: usize = 40 << 10;

pub(super) struct UnicastLink {
    pub(super) connection: Connection<Frame, Pages>,
    pub(super) id: u64,
    pub(super) ours: Offer,
    pub(super) their_channel: u32,
    pub(super) peer: PeerHandle,
    pub(super) row: Row,
    /// Where it was dialled. `None` if it was accepted.
    pub(super) target: Option<Box<DialTarget>>,
    /// Until an accepted link has brought a frame: its listen's key, and who asked for it.
    pub(super) half_open: Option<(u64, PeerAddress)>,
    pub(super) is_down: bool,
    /// Why we have ended it, if we have.
    shortage: Option<OutOfMemory>,
    /// Whether the caller is waiting for a claim.
    is_wanted: bool,
    /// Whether to touch all its memory once its peer is accepted.
    wants_prefault: bool,
    burst: LinkBurst,
}

/// The [`Fabric`] that makes ordered, reliable links of a lossy port.
pub struct UnicastFabric<P> {
    pub(super) port: P,
    /// A vacancy is kept for a dial that has sent its `Connect`.
    pub(super) links: Slab<Option<Box<UnicastLink>>>,
    deadlines: Deadlines,
    /// When the dials next need attention.
    pub(super) dials_due: Nanos,
    pub(super) is_due: bool,
    /// The links that the current poll had packets for.
    touched: Vec<LinkId>,
    /// Accepted links by connection id, so that a repeated `Connect` makes no second one.
    pub(super) accepted: HashMap<u64, LinkId>,
    /// Dialled ones, and the vacancies kept for them.
    pub(super) dialled: HashMap<u64, LinkId>,
    pub(super) by_peer: HashMap<u32, LinkId>,
    pub(super) listens: Vec<UnicastListen>,
    pub(super) dials: Dials,
    request_ids_used: u64,
    pub(super) strays: StrayPackets,
    buffers: Buffers,
    pub(super) windows: WindowPool,
    coalescer: Coalescer,
    pub(super) clock: Clock,
    counters: Counters,
}

impl<P: Unicast> UnicastFabric<P> {
    /// Makes the fabric of one thread.
    pub fn new(context: &FabricContext, port: P) -> Self {
        Self {
            port,
            links: Slab::new(),
            deadlines: Deadlines::new(),
            dials_due: NEVER,
            is_due: false,
            touched: Vec::with_capacity(2 * BATCH_MAX),
            accepted: HashMap::new(),
            dialled: HashMap::new(),
            by_peer: HashMap::new(),
            listens: Vec::new(),
            dials: Dials::default(),
            request_ids_used: 0,
            strays: StrayPackets::default(),
            buffers: Buffers::default(),
            windows: WindowPool::default(),
            coalescer: Coalescer::new(Arc::clone(&context.wakeup)),
            clock: Clock::start(),
            counters: context.runtime.counters.clone(),
        }
    }

    /// A request id for the port, which needs more of them than the caller gives us.
    pub(super) fn port_request_id(&mut self) -> LinkRequestId {
        self.request_ids_used += 1;
        LinkRequestId(self.request_ids_used)
    }

    #[inline]
    pub(super) fn link(&mut self, link: LinkId) -> &mut UnicastLink {
        self.links[link as usize]
            .as_mut()
            .expect("the link was reported up")
    }

    /// Fills the vacancy that `ours` names.
    pub(super) fn bring_up(
        &mut self,
        request_id: LinkRequestId,
        id: u64,
        [ours, theirs]: [Offer; 2],
        route: DatagramRoute,
        options: &Options,
        events: &mut Vec<LinkEvent>,
    ) {
        let (link, row, now) = (ours.channel, self.counters.row(), self.clock.now());
        let mut connection = Connection::idle(now, id, &ours, &theirs);
        let (keep_alive, cohort) = match (P::IS_ON_SOCKETS, self.dialled.get(&id) == Some(&link)) {
            (false, _) => (KEEP_ALIVE, KEEP_ALIVE_COHORT),
            (true, true) => (KEEP_ALIVE_OF_DIALLED_SOCKET, KEEP_ALIVE_COHORT_OF_SOCKETS),
            (true, false) => (KEEP_ALIVE_OF_ACCEPTED_SOCKET, KEEP_ALIVE_COHORT_OF_SOCKETS),
        };
        let phase = Nanos::from(link / cohort) * COHORT_SPACING;
        let doublings = ours.doublings.max(theirs.doublings).min(DOUBLINGS_MAX);
        connection.keep_alive_every(now, keep_alive << doublings, phase);
        let mut burst = LinkBurst::default();
        if P::IS_ON_SOCKETS {
            connection.control_congestion();
            burst = LinkBurst::new(options, COALESCED_LEN_MAX);
        }
        self.by_peer.insert(route.peer.0, link);
        self.links[link as usize] = Some(Box::new(UnicastLink {
            connection,
            burst,
            id,
            ours,
            their_channel: theirs.channel,
            peer: route.peer,
            row: row.clone(),
            target: None,
            half_open: None,
            is_down: false,
            shortage: None,
            is_wanted: false,
            wants_prefault: P::IS_ON_SOCKETS && options.wait == Wait::Spin,
        }));
        self.deadlines.reserve(link as usize);
        self.transmit(link, now);
        let DatagramRoute { local, remote, .. } = route;
        events.push(LinkEvent::Up(
            link,
            Box::new(NewLink {
                name: None,
                request_id,
                local,
                remote,
                row,
            }),
        ));
    }

    #[inline]
    fn take_packet(&mut self, index: usize, now: Nanos, events: &mut Vec<LinkEvent>) {
        if let Ok(packet) = Packet::parse(self.port.packet(index))
            && let Some(Some(link)) = self.links.get_mut(packet.header.channel as usize)
            && link.id == packet.header.stream
            && packet.header.kind.is_within_connection()
        {
            if link.connection.needs_memory_for(&packet) && link.shortage.is_none() {
                self.lend_windows(packet.header.channel);
                return self.take_packet(index, now, events);
            }
            link.connection
                .receive(now, &packet, |frame| self.buffers.store(frame));
            self.touch(packet.header.channel);
        } else {
            self.take_other(index, now, events);
        }
    }

    #[inline]
    pub(super) fn touch(&mut self, link: LinkId) {
        if !self.touched.contains(&link) {
            self.touched.push(link);
        }
    }

    /// Has a link ask whether its peer is still there.
    pub(super) fn doubt(&mut self, id: LinkId) {
        let now = self.clock.now();
        self.link(id).connection.doubt(now);
        self.transmit(id, now);
    }

    /// Ends a link for which there is no memory. The timers report that.
    #[cold]
    pub(super) fn abort(&mut self, id: LinkId, cause: OutOfMemory) {
        let link = self.links[id as usize].as_mut().expect("the link is up");
        link.shortage = Some(cause);
        let now = self.clock.now();
        (link.connection).close(now, &mut |packet: &mut [u8]| {
            self.port.send(link.peer, packet)
        });
        self.transmit(id, now);
    }

    /// Sends what a link has waiting, and notes when it next needs to.
    #[inline]
    fn transmit(&mut self, id: LinkId, now: Nanos) {
        let link = self.links[id as usize].as_mut().expect("the link is up");
        link.connection.transmit(now, &mut |packet: &mut [u8]| {
            self.port.send(link.peer, packet)
        });
        count(&link.row, link.connection.stats());
        // An ending is reported from the timers.
        let must_report = link.connection.close_reason().is_some() && !link.is_down;
        let due = if must_report {
            0
        } else {
            link.connection.due()
        };
        self.deadlines.set(id as usize, due);
    }

    #[inline]
    fn serve(&mut self, id: LinkId, now: Nanos, events: &mut Vec<LinkEvent>) {
        let link = self.links[id as usize].as_mut().expect("the link is up");
        while let Some(frame) = link.connection.pop() {
            events.push(LinkEvent::Frame(id, frame));
            if let Some(half_open) = link.half_open.take() {
                UnicastListen::forget(&mut self.listens, id, half_open);
            }
        }
        if let Some(ending) = link.connection.close_reason() {
            link.report_down(id, link.explain(ending), events);
        }
        let due = link.connection.due();
        if due <= now {
            return self.transmit(id, now);
        }
        // The usual case for a frame, which the application is waiting for.
        let stats = link.connection.stats();
        link.row.set(Counter::FramesReceived, stats.frames_received);
        self.deadlines.set(id as usize, due);
    }

    #[cold]
    fn run_timers(&mut self, now: Nanos, events: &mut Vec<LinkEvent>) -> usize {
        let mut work = 0;
        self.deadlines.collect(now);
        while let Some(id) = self.deadlines.pop().map(|key| key as LinkId) {
            self.serve(id, now, events);
            work += usize::from(self.link(id).is_wanted);
            if !P::IS_ON_SOCKETS {
                self.check_on(id, now);
            }
        }
        if now >= self.dials_due {
            self.dials_due = self.run_dials(now, events);
        }
        work
    }
}

impl UnicastLink {
    #[cold]
    pub(super) fn report_down(&mut self, id: LinkId, cause: String, events: &mut Vec<LinkEvent>) {
        if !std::mem::replace(&mut self.is_down, true) {
            events.push(LinkEvent::Down(
                id,
                Box::new(Error::new(ErrorKind::PeerLost, cause)),
            ));
        }
    }

    #[cold]
    fn explain(&self, ending: CloseReason) -> String {
        if let Some(cause) = self.shortage {
            return cause.to_string();
        }
        let liveness = Duration::from_nanos(self.ours.liveness);
        match ending {
            CloseReason::Closed => "the peer closed the connection".into(),
            CloseReason::Reset => "the peer no longer knows the connection".into(),
            CloseReason::Unreachable => "the peer's port has closed".into(),
            CloseReason::Silent => format!("nothing came from the peer for {liveness:?}"),
            CloseReason::Stuck => format!(
                "for {liveness:?} small packets came from the peer and a large one did not; the path \
                 may not carry {} bytes, so set `?mtu=` lower",
                self.connection.frame_len_max() + HEADER_LEN
            ),
        }
    }
}

impl<P: Unicast> Fabric for UnicastFabric<P> {
    fn listen(
        &mut self,
        request_id: LinkRequestId,
        address: &Address,
        service_id: ServiceId,
    ) -> Result<u16> {
        self.start_listen(request_id, address, service_id)
    }

    fn dial(
        &mut self,
        request_id: LinkRequestId,
        address: &Address,
        service_id: ServiceId,
    ) -> Result<()> {
        self.start_dial(request_id, address, service_id)
    }

    fn cancel(&mut self, request_id: LinkRequestId) {
        self.cancel_listen(request_id);
        self.cancel_dial(request_id);
    }

    fn poll(&mut self, events: &mut Vec<LinkEvent>) -> usize {
        let events_before = events.len();
        self.coalescer.polled();
        while let Some(event) = self.port.event() {
            self.take_event(event, events);
        }
        let mut work = self.port.receive();
        if work > 0 || self.is_due {
            let now = self.clock.now();
            (0..work).for_each(|index| self.take_packet(index, now, events));
            while (1..BATCH_MAX).contains(&work) && self.port.has_more() {
                let count = self.port.receive();
                (0..count).for_each(|index| self.take_packet(index, now, events));
                work += count.max(1);
            }
            while let Some(link) = self.touched.pop() {
                self.serve(link, now, events);
            }
            if std::mem::take(&mut self.is_due) {
                work += self.run_timers(now, events);
            }
            self.port.flush();
        }
        work + (events.len() - events_before)
    }

    fn claim(&mut self, id: LinkId, want: usize) -> Option<&mut [u8]> {
        let connection = &self.links[id as usize].as_ref()?.connection;
        if !connection.has_memory() && connection.close_reason().is_none() {
            self.lend_windows(id);
        }
        let link = self.links[id as usize].as_mut()?;
        if P::IS_ON_SOCKETS && self.coalescer.defers(&mut link.burst, want) {
            return None;
        }
        link.is_wanted = link.connection.claim().is_none();
        if link.is_wanted {
            self.coalescer.refused(&link.burst);
            // The refusal may have started a timer.
            self.deadlines.hasten(id as usize, link.connection.due());
            return None;
        }
        link.connection.claim()
    }

    fn is_coalescing(&self, id: LinkId) -> bool {
        let link = self.links[id as usize].as_ref();
        link.is_some_and(|link| self.coalescer.is_coalescing(&link.burst))
    }

    fn commit(&mut self, link: LinkId, len: usize) {
        self.link(link).connection.commit(len);
    }

    fn flush(&mut self, id: LinkId) {
        let link = self.links[id as usize].as_ref().expect("the link is up");
        let start = self.coalescer.start(&link.burst);
        self.transmit(id, self.clock.now());
        self.port.flush();
        let link = self.links[id as usize].as_mut().expect("the link is up");
        self.coalescer.flushed(&mut link.burst, start);
    }

    fn left_queued(&mut self) {
        if P::IS_ON_SOCKETS {
            self.coalescer.left_queued();
        }
    }

    fn release(&mut self, link: LinkId, frame: Frame) {
        self.buffers.give(frame.buffer);
        // The link may have been closed over an earlier event of the same poll.
        let Some(Some(open)) = self.links.get_mut(link as usize) else {
            return;
        };
        open.connection.release();
        if open.connection.due() != 0 {
            return;
        }
        if P::IS_ON_SOCKETS && !open.connection.is_peer_short_of_room() {
            // A system call now would delay the application's answer to this frame.
            self.deadlines.set(link as usize, 0);
            self.is_due = true;
        } else {
            self.transmit(link, self.clock.now());
            self.port.flush();
        }
    }

    fn is_drained(&mut self, link: LinkId) -> bool {
        self.link(link).connection.is_drained()
    }

    fn close(&mut self, id: LinkId) {
        self.forget_holder(id);
        let mut link = self
            .links
            .remove(id as usize)
            .expect("the link was reported up");
        link.connection
            .close(self.clock.now(), &mut |packet: &mut [u8]| {
                self.port.send(link.peer, packet)
            });
        self.port.flush();
        self.port.forget(link.peer);
        self.by_peer.remove(&link.peer.0);
        self.deadlines.set(id as usize, NEVER);
        match link.target {
            Some(_) => self.dialled.remove(&link.id),
            None => self.accepted.remove(&link.id),
        };
        if let Some(half_open) = link.half_open {
            UnicastListen::forget(&mut self.listens, id, half_open);
        }
        link.connection
            .into_held()
            .for_each(|frame| self.buffers.give(frame.buffer));
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        // Timers run in the next poll, after packets that may make them needless.
        let due = self.deadlines.earliest().min(self.dials_due);
        self.is_due = self.clock.at(now) >= due;
        let trim_at = earlier(self.trim_windows(now), self.buffers.tick(now));
        (self.clock).earliest(due, earlier(trim_at, self.port.tick(now)))
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) {
        self.coalescer.end();
        self.port.arm(descriptors);
    }

    fn admit(&mut self, id: LinkId, is_read: bool) {
        if std::mem::take(&mut self.link(id).wants_prefault) {
            self.prefault_windows(id);
        }
        if !is_read {
            let peer = self.link(id).peer;
            self.port.expect_no_messages(peer);
        }
    }

    fn woken(&mut self) {
        self.port.woken();
    }
}
