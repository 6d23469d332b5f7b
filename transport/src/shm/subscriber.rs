//! A subscriber in shared memory: it finds every publisher on its name, and queues their rings.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use verbus_proto::stream::decoder::Delivery;
use verbus_proto::stream::{Arrivals, Control, LostSession, Origin, POLLED_MAX};
use verbus_proto::wire::SessionInfo;
use verbus_proto::wire::handshake::{Answer, Purpose};
use verbus_proto::wire::topic::SharedFilter;

use super::connector::{ConnectHandler, ConnectorHandle, start_connector};
use super::crowd::Crowd;
use super::fan_in;
use super::placing::Placing;
use super::publisher::socket_prefix;
use super::ring_end::{Gone, GoneGuard, open_ring};
use super::slots::{HangUpGuard, Slot, Slots};
use super::source::{RingGrant, RingSource};
use crate::config::Listen;
use crate::error::{Error, Result, protocol};
use crate::events::{Peer, Role, StreamId};
use crate::fork::Flag;
use crate::runtime::Runtime;
use crate::runtime::control::TaskHandle;
use crate::runtime::discovery::LocalSocket;
use crate::state::node::NodeState;
use crate::state::peer::ConnectedPeer;
use crate::state::places::Places;
use crate::state::receives::Receives;
use crate::state::subscription::Merged;
use crate::util::{lock, random_id};

/// Rings of departed publishers that wait for a poll. Each takes a descriptor and address space.
const RINGS_KEPT: usize = 256;

/// The rings that the control thread has found.
struct RingQueue {
    has_any: AtomicBool,
    /// Whether the next poll has more to do than read its sources. It changes under the lock.
    has_news: Flag,
    arrivals: Mutex<Arrivals<Box<RingSource>>>,
    node: Arc<NodeState>,
    filter: SharedFilter,
    places: Arc<Places>,
    receives: Arc<Receives>,
    /// Made for the first publisher that may have to be parked.
    slots: OnceLock<Arc<Slots>>,
}

impl RingQueue {
    fn change<T>(&self, change: impl FnOnce(&mut Arrivals<Box<RingSource>>) -> T) -> T {
        let mut arrivals = lock(&self.arrivals);
        let outcome = change(&mut arrivals);
        self.has_any.store(!arrivals.is_empty(), Ordering::Release);
        self.has_news.store(true, Ordering::Relaxed);
        outcome
    }
}

pub(crate) struct ShmSubscriber {
    // Dropped before we hang up, after which the writer reuses what its sources borrow.
    pub merged: Merged<RingSource>,
    queue: Arc<RingQueue>,
    crowd: Crowd,
    /// It listens, or else dials each place of the address.
    _acceptor: Option<TaskHandle>,
    _connectors: Vec<ConnectorHandle>,
}

impl ShmSubscriber {
    pub fn open(runtime: &Runtime, merged: Merged<RingSource>) -> Result<Self> {
        let node = &merged.listed.node;
        let queue = Arc::new(RingQueue {
            has_any: AtomicBool::new(false),
            has_news: Flag::default(),
            arrivals: Mutex::new(Arrivals::new(RINGS_KEPT)),
            node: Arc::clone(node),
            filter: merged.filter.clone(),
            places: Arc::clone(&merged.places),
            receives: Arc::clone(&merged.receives),
            slots: OnceLock::new(),
        });
        // SAFETY: nothing takes the queue out of its `Arc`.
        unsafe { queue.has_news.raise_in_children() };
        queue.has_news.store(true, Ordering::Relaxed);
        let handler = |place, older| SubscriberHandler {
            id: random_id(),
            name: merged.listed.name.clone(),
            place,
            older,
            queue: Arc::clone(&queue),
            tickets: Arc::default(),
            failure: None,
        };
        let (mut _acceptor, mut _connectors) = (None, Vec::new());
        for (place, member) in node.address.members().enumerate() {
            if member.options.listen == Listen::Subscriber {
                _acceptor = Some(fan_in::listen(runtime, handler(place, Vec::new()))?);
            } else {
                let prefix = socket_prefix(&member);
                let handler = handler(place, node.discovery_dir()?.list(&prefix));
                _connectors.push(start_connector(runtime, node, prefix, handler)?);
            }
        }
        Ok(Self {
            merged,
            queue,
            crowd: Crowd::default(),
            _acceptor,
            _connectors,
        })
    }

    #[inline]
    pub fn has_arrivals(&self) -> bool {
        self.has_news() && {
            self.queue.has_news.check_process();
            self.queue.has_any.load(Ordering::Relaxed)
        }
    }

    /// Whether a poll would adopt a source, or unpark one.
    #[inline]
    pub fn has_new_input(&self) -> bool {
        let subscription = &self.merged.subscription;
        let has_marks = |slots: &Arc<Slots>| subscription.is_crowded() && slots.bitmap.has_marks();
        self.has_news()
            && (self.has_arrivals() && subscription.takes_sources()
                || self.queue.slots.get().is_some_and(has_marks))
    }

    /// When parked rings need a second look.
    pub fn second_look_at(&self) -> Option<Instant> {
        (self.crowd.due()).filter(|_| self.merged.subscription.is_crowded())
    }

    #[inline]
    fn has_news(&self) -> bool {
        self.queue.has_news.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn poll(
        &mut self,
        limit: usize,
        deliver: &mut impl FnMut(&Origin, Delivery<'_>) -> bool,
    ) -> usize {
        if self.has_news() {
            self.take_news();
        }
        self.merged.poll(limit, deliver)
    }

    #[cold]
    fn take_news(&mut self) {
        while self.has_arrivals()
            && (self.merged.subscription.takes_sources()
                || self.queue.change(|it| it.promote_overlapping()))
            && let Some(arrival) = self.queue.change(Arrivals::pop)
        {
            self.merged.adopt(arrival, |source| {
                self.crowd.make_room_for(&source);
                *source
            });
        }
        let is_crowded = self.merged.subscription.is_crowded();
        if let Some(slots) = self.queue.slots.get().filter(|_| is_crowded) {
            (self.crowd).update(&mut self.merged.subscription, &slots.bitmap);
        }
        if !self.merged.settle() && !is_crowded {
            let arrivals = lock(&self.queue.arrivals);
            (self.queue.has_news).store(!arrivals.is_empty(), Ordering::Relaxed);
        }
    }

    pub fn request_wake(&self, on: bool) -> bool {
        // First, so that a publisher who sees the request below sees this too.
        (self.queue.slots.get()).inspect(|slots| slots.bitmap.set_asleep(on));
        let sources = self.merged.subscription.polled();
        sources.fold(false, |is_new, source| {
            source.memory.request_wake(source.slot, on) | is_new
        })
    }
}

/// Kept for a publisher whose ring we have, until it hangs up.
pub(super) type Attached = (SessionInfo, Gone, (GoneGuard, Option<HangUpGuard>, Ticket));

/// Kept for a publisher from when we ask for its ring.
pub(super) struct Ticket {
    slot: Option<Arc<Slot>>,
    _counted: Arc<()>,
}

pub(super) struct SubscriberHandler {
    id: u64,
    name: String,
    /// Which place of the address it looks at.
    place: usize,
    /// The publishers that were there before us. We are older than any other.
    older: Vec<String>,
    queue: Arc<RingQueue>,
    /// Each [`Ticket`] holds a clone, which counts them.
    tickets: Arc<()>,
    failure: Option<Error>,
}

impl SubscriberHandler {
    pub fn node(&self) -> &Arc<NodeState> {
        &self.queue.node
    }

    pub fn warn(&mut self, cause: &Error) {
        let node = &self.queue.node;
        node.warn_once(&mut self.failure, cause.clone().at(&node.address));
    }

    /// A slot for the next publisher, if there may be many. Without one its ring is always polled.
    fn take_slot(&self) -> Option<Arc<Slot>> {
        let is_listening = self.node().address.options.listen == Listen::Subscriber;
        if !is_listening && Arc::strong_count(&self.tickets).max(self.older.len()) <= POLLED_MAX {
            return None;
        } else if self.queue.slots.get().is_none() {
            let _ = self.queue.slots.set(Slots::create().ok()?);
        }
        self.queue.slots.get()?.take()
    }

    /// Asks a publisher for its ring, in the message that `encode` makes.
    pub fn ask(
        &self,
        connection: &LocalSocket,
        is_older: bool,
        encode: impl FnOnce(&NodeState, Purpose) -> Vec<u8>,
    ) -> io::Result<Ticket> {
        let (slot, node) = (self.take_slot(), self.node());
        // Rings are filtered by their readers, so the publisher needs no patterns.
        let purpose = Purpose::Subscribe {
            id: self.id,
            patterns: Vec::new(),
            age: Duration::from_micros(if is_older { u64::MAX } else { 0 }),
            resume: None,
            may_drop: node.address.asks_to_drop(),
            from_oldest: node.address.options.join,
            slot: slot.as_ref().map_or(0, |slot| slot.0 as u16),
        };
        let mut files = vec![node.wakeup.as_fd()];
        files.extend(slot.as_ref().map(|slot| slot.1.file.as_fd()));
        connection.send(&encode(node, purpose), &files)?;
        let _counted = Arc::clone(&self.tickets);
        Ok(Ticket { slot, _counted })
    }
}

impl ConnectHandler for SubscriberHandler {
    const PEER: Role = Role::Publisher;
    type Requested = Ticket;
    type Connected = Attached;

    fn send_hello(&mut self, name: &str, connection: &LocalSocket) -> Result<Self::Requested> {
        let is_older = !self.older.iter().any(|other| other == name);
        let asked = self.ask(connection, is_older, |node, it| node.hello(it).encode());
        asked.map_err(|cause| Error::io("send the handshake", cause))
    }

    fn accepted(
        &mut self,
        ticket: Ticket,
        connection: &LocalSocket,
        peer: Peer,
        answer: Answer,
        mut files: Vec<OwnedFd>,
    ) -> Result<Self::Connected> {
        let (
            Answer::Ring {
                mut info,
                slot,
                owed,
            },
            Some(cursor),
        ) = (answer, files.pop())
        else {
            return Err(protocol("the peer is not a publisher"));
        };
        let ((memory, writer), slot, node) = (open_ring(files)?, slot.into(), &self.queue.node);
        let mapped = memory.map_cursor(slot, &cursor);
        mapped.map_err(|cause| Error::io("map the peer's ring", cause))?;
        // One program may publish at several places, and restarts at each by itself.
        info.publisher ^= self.place as u64;
        let stream = Some(StreamId(info.stream()));
        let peer = Peer { stream, ..peer };
        let presence = ConnectedPeer::new(node, &self.name, peer, node.counters.row());
        let ring = memory.clone();
        presence.gauge_lag(Box::new(move || {
            let next = ring.reader_sequence(slot);
            next.map_or(0, |next| {
                verbus_proto::wire::sequence::distance(next, ring.head())
            })
        }));
        let hang_up = (ticket.slot.clone()).map(|it| HangUpGuard(it, Arc::clone(&node.wakeup)));
        let grant = RingGrant {
            memory,
            writer,
            slot,
            ready_slot: ticket.slot.clone(),
            owed,
            is_relay: info.is_relay,
            // The messages of those are compared or kept, and so must stay whole.
            placing: (!info.is_relay && info.mirror.is_none())
                .then(|| Placing::new(&self.queue.receives, &presence)),
        };
        let source = Box::new(RingSource::new(grant, presence));
        let gone = source.gone.clone();
        self.queue.change(|arrivals| arrivals.push(info, source));
        self.queue.places.reached(self.place, &info);
        node.wakeup.wake();
        // Only now does the publisher count us. If it has gone, we hear of that next.
        let _ = connection.send(&Control::Progress(0).encode(), &[]);
        // Dropped in this order, so that the subscriber finds the publisher gone when it looks.
        Ok((
            info,
            gone.clone(),
            (gone.guard(&node.wakeup), hang_up, ticket),
        ))
    }

    fn hung_up(&mut self, (info, gone, guards): Self::Connected) {
        drop(guards);
        self.queue.change(|arrivals| {
            arrivals.note_departure(info);
            let reduce = |info, mut source: Box<RingSource>| {
                LostSession::of(info, &mut *source, &self.queue.filter)
            };
            arrivals.keep(|source| source.gone.is(&gone), 1, reduce)
        });
    }

    fn missed(&mut self, name: &str) {
        let id = name.rsplit('.').next().unwrap_or_default();
        let info = SessionInfo::plain(u64::from_str_radix(id, 16).unwrap_or(0).max(1));
        let remains = LostSession {
            info,
            first: 0,
            end: 0,
            has_ended: false,
        };
        self.queue.change(|arrivals| arrivals.push_lost(remains));
        self.queue.places.reached(self.place, &info);
        self.queue.node.wakeup.wake();
    }

    fn leave(connection: &LocalSocket) {
        let _ = connection.send(&Control::Goodbye.encode(), &[]);
    }
}
