//! One thread's fabrics, and the loop that drives them.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use verbus_mempool::large::LargePool;
use verbus_proto::stream::POLLED_MAX;

use super::connection::Connection;
use super::dial::{Dial, DialPurpose};
use super::half_open::HalfOpenLinks;
use super::intake::Intake;
use super::lane::{Lane, Service};
use super::outbound::OutboundStream;
use super::spares::Spares;
use crate::config::{Address, Scheme};
use crate::error::Result;
use crate::events::Event;
use crate::link::{
    Fabric, FabricContext, LINK_EVENTS_MAX, LinkEvent, LinkId, LinkRequestId, ServiceId, schemes,
};
use crate::runtime::clock::{Occasionally, earlier};
use crate::runtime::wakeup::Alarm;
use crate::state::node::NodeState;

/// A spinning thread reads the clock once in this many turns.
const TURNS_PER_TICK: u32 = 32;

/// A thread that only sends, or has plenty to read, drives once in this many calls.
const CALLS_PER_TURN: u32 = 32;

/// Sweeps of many readers are this far apart for each, so they take a small, fixed share of the time.
const SWEEP_PAUSE: Duration = Duration::from_micros(4);

/// The same for runs of the timers, which look at every connection and dial.
const TIMERS_PAUSE: Duration = Duration::from_micros(1);

/// What a listen, a dial or a connection is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Stream(usize),
    Lane(usize),
    Dial(usize),
    /// A subscriber that listens.
    Intake(usize),
}

pub struct FabricSlot {
    pub fabric: Box<dyn Fabric>,
    family: Scheme,
    /// The connection of each link.
    pub routes: Vec<Option<usize>>,
    /// Boxed, so that the hot path strides over little of it.
    pub half_open: Box<HalfOpenLinks>,
}

/// A link, and the fabric that has it.
#[derive(Debug, Clone, Copy)]
pub struct LinkRef {
    pub fabric: usize,
    pub id: LinkId,
}

/// A listen or a dial, and the fabric that has it.
#[derive(Debug, Clone, Copy)]
pub struct Attempt {
    pub fabric: usize,
    pub request_id: LinkRequestId,
}

/// All of a thread's network state.
pub struct Network {
    // Frames go before the fabrics that they came from.
    pub connections: Slab<Connection>,
    pub streams: Slab<OutboundStream>,
    pub lanes: Slab<Lane>,
    pub services: Slab<Service>,
    pub dials: Slab<Dial>,
    pub intakes: Slab<Intake>,
    /// The unicast connections of subscribers and clients, which the timers look after.
    pub readers: Vec<usize>,
    /// The half-open connections that hold much memory.
    pub long_handshakes: HalfOpenLinks,
    /// Connections that have a handshake message or requests to send, or are closing.
    pub unsettled: Vec<usize>,
    /// Connections on which unread messages may be in the way of gets and puts.
    pub obstructed: Vec<usize>,
    /// Connections that have an offer which waits for its answer.
    pub unanswered: Vec<usize>,
    pub spares: Box<Spares>,
    pub pool: Arc<LargePool>,
    /// No timer of ours is due before this.
    pub next_timer: Option<Instant>,
    next_sweep: Instant,
    timers_rest_until: Instant,
    events: Vec<LinkEvent>,
    pub fabrics: Vec<FabricSlot>,
    pub request_ids: HashMap<LinkRequestId, Owner>,
    /// The connections that are moving to shared memory, by their listens and dials there.
    pub moves: HashMap<LinkRequestId, usize>,
    /// Names the thread's socket for that.
    pub local_socket: u64,
    request_ids_issued: u64,
    tick: Occasionally,
    calls: Occasionally,
    epoch: u64,
    /// Rings when the epoch next changes, for an event loop that is waiting.
    pub doorbell: Option<Arc<Alarm>>,
    pub context: FabricContext,
}

impl Network {
    pub fn new(context: FabricContext, pool: Arc<LargePool>) -> Self {
        Self {
            connections: Slab::new(),
            streams: Slab::new(),
            lanes: Slab::new(),
            services: Slab::new(),
            dials: Slab::new(),
            intakes: Slab::new(),
            readers: Vec::new(),
            long_handshakes: HalfOpenLinks::default(),
            unsettled: Vec::new(),
            obstructed: Vec::new(),
            unanswered: Vec::with_capacity(16),
            spares: Box::default(),
            pool,
            next_timer: None,
            next_sweep: Instant::now(),
            timers_rest_until: Instant::now(),
            events: Vec::with_capacity(LINK_EVENTS_MAX),
            fabrics: Vec::new(),
            request_ids: HashMap::new(),
            moves: HashMap::new(),
            local_socket: crate::util::random_id(),
            request_ids_issued: 0,
            tick: Occasionally::default(),
            calls: Occasionally::default(),
            epoch: 0,
            doorbell: None,
            context,
        }
    }

    /// Polls every fabric once, sends what has been waiting, and returns how much was done.
    pub fn turn(&mut self) -> usize {
        let mut work = 0;
        // Before the poll, so that a reader has had its chance at what the last one brought.
        if !self.obstructed.is_empty() {
            work += self.clear_unread();
        }
        for index in 0..self.fabrics.len() {
            work += self.fabrics[index].fabric.poll(&mut self.events);
            if !self.events.is_empty() {
                work += self.dispatch(index);
            }
        }
        for (_, stream) in &mut self.streams {
            if stream.is_backed_up {
                work += stream.pump(&mut self.fabrics);
            }
            if stream.has_regions {
                work += usize::from(stream.release_regions(&self.pool, &mut self.next_timer));
            }
        }
        if !self.unanswered.is_empty() {
            work += self.answer_offers();
        }
        if !self.unsettled.is_empty() {
            work += self.settle();
        }
        // Not while the application has something to read, which must not wait for a clock.
        // But a thread that always has work must still get to its timers.
        let is_overdue = (self.epoch + work as u64) / 64 != self.epoch / 64;
        if is_overdue || work == 0 && self.tick.is_due(TURNS_PER_TICK) {
            let (now, _) = self.run_timers();
            self.sweep_readers(now);
        }
        self.advance(work as u64);
        work
    }

    #[inline]
    fn advance(&mut self, work: u64) {
        self.epoch += work;
        if self.doorbell.is_some() && work > 0 {
            self.ring_doorbell();
        }
    }

    /// Wakes the event loop that is waiting, if one is.
    #[cold]
    pub fn ring_doorbell(&mut self) {
        self.doorbell.take().inspect(|alarm| alarm.ring());
    }

    /// Keeps connections and timers going for a caller that has no need of a turn itself.
    #[inline]
    pub fn turn_occasionally(&mut self) {
        if self.calls.is_due(CALLS_PER_TURN) {
            self.turn();
        }
    }

    /// Returns zero after doing some work. If there is none, adds the descriptors to sleep on
    /// and returns how long the sleep may be.
    pub fn turn_or_arm(&mut self, descriptors: &mut Vec<RawFd>) -> Duration {
        // A timer that was already due left the last call's unused.
        descriptors.clear();
        let epoch = self.epoch;
        if self.turn() == 0 {
            descriptors.push(self.context.wakeup.as_fd().as_raw_fd());
            self.fabrics
                .iter_mut()
                .for_each(|slot| slot.fabric.arm(descriptors));
            // Timers on both sides: the turn sees what they did, and they see what it set.
            self.run_timers();
            self.turn();
            let (now, due) = self.run_timers();
            let due = earlier(due, self.sweep_readers(now));
            if self.epoch == epoch {
                return due.map_or(Duration::MAX, |due| due.saturating_duration_since(now));
            }
        }
        descriptors.clear();
        Duration::ZERO
    }

    /// Resets the descriptors after a sleep that one of them ended.
    pub fn woken(&mut self) {
        self.context.wakeup.clear();
        self.fabrics.iter_mut().for_each(|slot| slot.fabric.woken());
        self.advance(1);
    }

    /// Changes whenever something happens that a waiter may care about.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    fn dispatch(&mut self, fabric: usize) -> usize {
        let mut events = std::mem::take(&mut self.events);
        let count = events.len();
        for event in events.drain(..) {
            match event {
                LinkEvent::Frame(id, frame) => self.receive(LinkRef { fabric, id }, frame),
                other => self.dispatch_rare(fabric, other),
            }
        }
        self.events = events;
        count
    }

    #[cold]
    fn dispatch_rare(&mut self, fabric: usize, event: LinkEvent) {
        match event {
            LinkEvent::Frame(id, frame) => self.receive(LinkRef { fabric, id }, frame),
            LinkEvent::Offer(id, frame) => self.offered(LinkRef { fabric, id }, frame),
            LinkEvent::Landed(id) => _ = self.landed(LinkRef { fabric, id }),
            LinkEvent::Transferred(id) => self.transferred(LinkRef { fabric, id }),
            LinkEvent::Up(id, link) if self.moves.contains_key(&link.request_id) => {
                self.moved(self.moves[&link.request_id], LinkRef { fabric, id }, *link);
            }
            LinkEvent::Up(id, link) => match self.request_ids.get(&link.request_id) {
                Some(&owner) => {
                    let key = self.link_up(owner, LinkRef { fabric, id }, *link);
                    match owner {
                        Owner::Dial(dial) => self.dial_connected(dial, key),
                        _ => self.admit_half_open(owner, key),
                    }
                }
                None => self.fabrics[fabric].fabric.close(id),
            },
            LinkEvent::Heard(id, heard) => self.heard(LinkRef { fabric, id }, *heard),
            LinkEvent::Missed(request_id, remains) => {
                if let Some(Owner::Dial(dial)) = self.request_ids.get(&request_id)
                    && let DialPurpose::Subscribe(upstream) = &self.dials[*dial].purpose
                {
                    let intake = &mut self.intakes[upstream.intake];
                    intake.places.reached(upstream.place, &remains.info);
                    intake.arrivals.push_lost(*remains);
                    intake.has_news = true;
                    intake.node.notifier.mark();
                }
            }
            LinkEvent::Down(id, cause) => self.link_down(LinkRef { fabric, id }, *cause),
            LinkEvent::DialFailed(request_id, cause) => {
                if !self.failed_to_move(request_id, &cause)
                    && let Some(Owner::Dial(dial)) = self.request_ids.get(&request_id)
                {
                    self.dial_failed(*dial, *cause);
                }
            }
            LinkEvent::Joined(group) => {
                if let Some(owner) = self.request_ids.get(&group.request_id) {
                    self.joined(*owner, *group);
                }
            }
            LinkEvent::MemberUp(id, member, new) => {
                self.member_changed(LinkRef { fabric, id }, member, Ok(*new))
            }
            LinkEvent::MemberDown(id, member, cause) => self.member_changed(
                LinkRef { fabric, id },
                member,
                Err(cause.map(|cause| *cause)),
            ),
            LinkEvent::Replaced(id, successor) => {
                if let Some(key) = self.route(LinkRef { fabric, id })
                    && let Some(session) = &mut self.connections[key].session
                {
                    session.successor = Some(successor);
                }
            }
            LinkEvent::Copying(request_id, cause) => {
                if let Some(owner) = self.request_ids.get(&request_id) {
                    self.node_of(*owner).warn_of_copying(*cause);
                }
            }
            LinkEvent::Warning(request_id, cause) => {
                if let Some(node) = self
                    .request_ids
                    .get(&request_id)
                    .map(|owner| self.node_of(*owner))
                {
                    node.report(Event::Warning(cause.at(&node.address)));
                }
            }
        }
    }

    /// Returns the time, and when the next timer is due.
    #[cold]
    fn run_timers(&mut self) -> (Instant, Option<Instant>) {
        let now = Instant::now();
        if self.timers_due().is_some_and(|due| due <= now) {
            let count = self.connections.capacity() + self.dials.capacity();
            (self.next_timer, self.timers_rest_until) = (None, now + TIMERS_PAUSE * count as u32);
            self.expire_connections(now);
            self.redial(now);
            self.sample_streams(now);
            self.trim_spares(now);
            self.advance(1);
        }
        let due = self.timers_due();
        let fabrics = self.fabrics.iter_mut().map(|slot| slot.fabric.tick(now));
        (now, fabrics.fold(due, earlier))
    }

    fn timers_due(&self) -> Option<Instant> {
        self.next_timer.map(|due| due.max(self.timers_rest_until))
    }

    /// Looks after the readers, and returns when to do that again.
    #[cold]
    fn sweep_readers(&mut self, now: Instant) -> Option<Instant> {
        if self.readers.len() > POLLED_MAX {
            if now < self.next_sweep {
                return Some(self.next_sweep);
            }
            self.next_sweep = now + SWEEP_PAUSE * self.readers.len() as u32;
        }
        let relieved = self.relieve_paused_readers(now);
        earlier(relieved, self.report_all_progress(now))
    }

    pub fn set_timer(&mut self, due: Instant) {
        self.next_timer = earlier(self.next_timer, Some(due));
    }

    pub fn node_of(&self, owner: Owner) -> &Arc<NodeState> {
        match owner {
            Owner::Stream(key) => &self.streams[key].node,
            Owner::Lane(key) => &self.lanes[key].node,
            Owner::Dial(key) => &self.dials[key].node,
            Owner::Intake(key) => &self.intakes[key].node,
        }
    }

    /// Listens for `owner`, and returns the port too.
    pub fn listen(
        &mut self,
        owner: Owner,
        address: &Address,
        service_id: ServiceId,
    ) -> Result<(Attempt, u16)> {
        self.attempt(owner, address, |fabric, request_id| {
            fabric.listen(request_id, address, service_id)
        })
    }

    /// Starts a listen or a dial under a new request id, opening the fabric on first use.
    pub fn attempt<T>(
        &mut self,
        owner: Owner,
        address: &Address,
        start: impl FnOnce(&mut dyn Fabric, LinkRequestId) -> Result<T>,
    ) -> Result<(Attempt, T)> {
        let family = schemes::family(address.scheme);
        let known = self.fabrics.iter().position(|slot| slot.family == family);
        if known.is_none() {
            let fabric = schemes::open(address, self.context.clone());
            let fabric = fabric.map_err(|cause| cause.at(address))?;
            self.fabrics.push(FabricSlot {
                fabric,
                family,
                routes: Vec::new(),
                half_open: Box::default(),
            });
        }
        let fabric = known.unwrap_or(self.fabrics.len() - 1);
        self.request_ids_issued += 1;
        let request_id = LinkRequestId(self.request_ids_issued);
        let started =
            start(&mut *self.fabrics[fabric].fabric, request_id).map_err(|e| e.at(address))?;
        self.request_ids.insert(request_id, owner);
        Ok((Attempt { fabric, request_id }, started))
    }

    pub fn cancel(&mut self, attempt: Option<Attempt>) {
        if let Some(Attempt { fabric, request_id }) = attempt {
            self.request_ids.remove(&request_id);
            self.fabrics[fabric].fabric.cancel(request_id);
        }
    }
}
