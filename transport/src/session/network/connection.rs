//! The life of a link above its fabric: handshake, traffic, close.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_proto::stream::Control;

use super::Network;
use super::access::LinkAccess;
use super::backlog::Backlog;
use super::budget::Budget;
use super::bulk::Offers;
use super::changes::LinkChanges;
use super::handshake_io::{HandshakeReader, HandshakeWriter};
use super::inbound::InboundStream;
use super::linger::Lingering;
use super::local::Move;
use super::outbox::Outbox;
use super::turn::{LinkRef, Owner};
use crate::config::Options;
use crate::error::{Error, ErrorKind};
use crate::events::{Peer, Role, StreamId};
use crate::link::{Fabric, Frame, NewLink};
use crate::runtime::clock::earlier;
use crate::runtime::notifier::Notifier;
use crate::state::peer::ConnectedPeer;
use crate::state::receives::Receives;
use crate::stats::Row;

pub enum ConnectionState {
    /// Waiting for the peer's handshake message.
    Handshake(Box<HandshakeReader>),
    /// A subscriber of one of our streams. It sends only control messages.
    Subscribed,
    /// A handle reads it, and will close it.
    Open,
    /// The same, but this intake's subscriber has stopped looking until it is told of input.
    Parked(usize),
    /// Sending what is left. Whatever arrives is dropped.
    Closing,
}

/// What a connection that a handle reads may take of the thread's memory.
#[derive(Clone, Copy, Default)]
pub struct Limits {
    /// The size of its outbox and its backlog.
    pub ring: usize,
    /// The longest body of a record that it takes.
    pub len_max: usize,
    pub pool: usize,
}

pub struct Connection {
    pub link: LinkRef,
    /// False once the fabric has it back, after which its id may be another's.
    pub has_link: bool,
    pub owner: Option<Owner>,
    /// The dial that made it, if it has become a stream's.
    pub dial: Option<usize>,
    /// The id of the publisher that dialled it, once that is admitted.
    pub publisher: Option<u64>,
    pub state: ConnectionState,
    /// When its link came up.
    pub up_at: Instant,
    /// When the handshake or the close is given up.
    pub deadline: Option<Instant>,
    pub lingering: Option<Box<Lingering>>,
    pub inbox: VecDeque<Frame>,
    /// Its own inbox, while it has a long one of the spares.
    pub short_inbox: Option<VecDeque<Frame>>,
    pub backlog: Backlog,
    /// Whether its reader has taken records from those that it has yet to finish with.
    pub is_reading: bool,
    pub offers: Option<Box<Offers>>,
    /// Its reader's posted memory, if messages may go straight there.
    pub receives: Option<Arc<Receives>>,
    pub limits: Limits,
    /// Its server's.
    pub budget: Option<Arc<Budget>>,
    /// Whether it is in the spares' list of those to look at.
    pub is_busy: bool,
    /// Tells its requests and replies in the pool from those of others.
    pub id: u64,
    /// Where it is among the network's readers.
    pub reader: Option<u32>,
    pub down: Option<Error>,
    /// What it brings, if it is a subscriber's.
    pub session: Option<Box<InboundStream>>,
    /// A subscriber's control message that the link has yet to take. A newer one replaces it.
    control: Option<Control>,
    /// They go behind that, which stays until they all have.
    pub changes: Option<Box<LinkChanges>>,
    pub handshake: Option<HandshakeWriter>,
    pub outbox: Option<Box<Outbox>>,
    pub access: Option<Box<LinkAccess>>,
    /// The service to tell of input, and whether it has been told.
    pub service: Option<(usize, bool)>,
    /// That of the endpoint which it is for.
    pub notifier: Arc<Notifier>,
    pub presence: Option<ConnectedPeer>,
    pub row: Row,
    pub moving: Move,
    /// Whether it has moved to shared memory.
    pub is_shm: bool,
    pub local: String,
    pub remote: String,
    /// The name that the peer has given.
    pub name: Option<String>,
    pub is_unsettled: bool,
}

impl Connection {
    pub fn peer(&self, role: Role, stream: Option<StreamId>) -> Peer {
        Peer {
            role,
            remote: self.remote.clone(),
            local: self.local.clone(),
            stream,
            name: self.name.clone(),
            is_shm: self.is_shm,
        }
    }

    /// Hands the connection to a handle, which takes bodies of up to `len_max` bytes.
    pub fn open(&mut self, options: &Options, len_max: usize) {
        (self.state, self.deadline) = (ConnectionState::Open, None);
        let (ring, pool) = (options.ring, options.pool_len());
        self.limits = Limits {
            ring,
            len_max,
            pool,
        };
    }

    /// Whether a handle has it.
    pub fn is_open(&self) -> bool {
        use ConnectionState::{Open, Parked};
        matches!(self.state, Open | Parked(_))
    }

    #[inline]
    pub fn has_input(&self) -> bool {
        !self.inbox.is_empty() || !self.backlog.is_empty() || self.down.is_some()
    }

    pub fn has_output(&self) -> bool {
        let queued = |outbox: &Outbox| !outbox.is_empty();
        self.down.is_none()
            && (self.handshake.is_some()
                || self.control.is_some()
                || self.outbox.as_deref().is_some_and(queued)
                || (self.access.as_ref()).is_some_and(|it| it.machine.has_output()))
    }

    fn pump(&mut self, fabric: &mut dyn Fabric) -> usize {
        let mut frames = 0;
        if let Some(handshake) = &mut self.handshake {
            frames += handshake.send(fabric, self.link.id);
            self.handshake.take_if(|handshake| handshake.is_sent());
        }
        if let Some(control) = self.control {
            frames += self.pump_control(fabric, control);
        }
        if self.handshake.is_none() {
            let (link, outbox, row) = (self.link.id, &mut self.outbox, &self.row);
            let mut messages = |fabric: &mut dyn Fabric| {
                outbox.as_mut().map_or(0, |it| it.pump(fabric, link, row))
            };
            frames += match &mut self.access {
                Some(access) => access.pump(fabric, link, messages),
                None => messages(fabric),
            };
        }
        frames
    }

    fn pump_control(&mut self, fabric: &mut dyn Fabric, control: Control) -> usize {
        let mut changes = self.changes.as_mut().map(|it| &mut it.queue);
        let want = Control::LEN + changes.as_ref().map_or(0, |it| it.waiting());
        let Some(frame) = fabric.claim(self.link.id, want) else {
            return 0;
        };
        let (first, rest) = frame.split_at_mut(Control::LEN);
        first.copy_from_slice(&control.encode());
        let len = Control::LEN + changes.as_mut().map_or(0, |it| it.pack(rest));
        fabric.commit(self.link.id, len);
        fabric.flush(self.link.id);
        (self.control).take_if(|_| changes.is_none_or(|it| it.waiting() == 0));
        1
    }
}

impl Network {
    pub fn link_up(&mut self, owner: Owner, link: LinkRef, new: NewLink) -> usize {
        let up_at = Instant::now();
        let deadline = up_at + self.node_of(owner).address.options.liveness;
        self.set_timer(deadline);
        let key = self.connections.insert(Connection {
            link,
            owner: Some(owner),
            dial: None,
            publisher: None,
            state: ConnectionState::Handshake(Box::default()),
            up_at,
            deadline: Some(deadline),
            lingering: None,
            inbox: VecDeque::new(),
            short_inbox: None,
            backlog: Backlog::default(),
            is_reading: false,
            offers: None,
            receives: None,
            limits: Limits::default(),
            budget: None,
            is_busy: false,
            id: fastrand::u64(1..),
            reader: None,
            down: None,
            has_link: true,
            session: None,
            control: None,
            changes: None,
            handshake: None,
            outbox: None,
            access: None,
            service: None,
            notifier: Arc::clone(&self.node_of(owner).notifier),
            presence: None,
            row: new.row,
            moving: Move::Unasked,
            is_shm: false,
            local: new.local,
            remote: new.remote,
            name: new.name,
            is_unsettled: false,
        });
        // Room for all of them now, so that back-pressure never allocates.
        self.unsettled.reserve(self.connections.len());
        let routes = &mut self.fabrics[link.fabric].routes;
        routes.resize(routes.len().max(link.id as usize + 1), None);
        routes[link.id as usize] = Some(key);
        if let Owner::Dial(dial) = owner {
            self.note_link(dial, key);
        }
        key
    }

    #[inline]
    pub fn route(&self, link: LinkRef) -> Option<usize> {
        self.fabrics[link.fabric]
            .routes
            .get(link.id as usize)
            .copied()
            .flatten()
    }

    #[inline]
    pub fn receive(&mut self, link: LinkRef, frame: Frame) {
        match self.route(link) {
            Some(key) if matches!(self.connections[key].state, ConnectionState::Open) => {
                if self.connections[key].is_access(&frame) {
                    return self.receive_access(key, frame);
                }
                self.queue_frame(key, frame);
                self.watch_unread(key);
                self.tell_service(key);
            }
            Some(key) => self.receive_internal(key, frame),
            // Reported in the same poll as the event that made us close the link.
            None => self.fabrics[link.fabric].fabric.release(link.id, frame),
        }
    }

    /// Ends a connection that no handle has, and keeps its owner informed.
    pub fn give_up(&mut self, key: usize, cause: Error) {
        if let Some(Owner::Dial(dial)) = self.connections[key].owner {
            self.dial_failed(dial, cause.clone());
        }
        self.close(key, Some(cause));
    }

    pub fn link_down(&mut self, link: LinkRef, cause: Error) {
        let Some(key) = self.route(link) else { return };
        self.unpark(key);
        let connection = &mut self.connections[key];
        if !connection.is_open() {
            return self.give_up(key, cause);
        }
        connection.down.get_or_insert(cause);
        (connection.offers.iter_mut()).for_each(|offers| offers.drop_access());
        self.vacate_outbox(key);
        self.fail_access(key);
        self.unlist_reader(key);
        self.tell_service(key);
        self.end_session(key);
    }

    #[inline]
    pub fn release(&mut self, key: usize, frame: Frame) {
        let link = self.connections[key].link;
        self.fabrics[link.fabric].fabric.release(link.id, frame);
    }

    pub fn send_handshake(&mut self, key: usize, handshake: Vec<u8>) {
        self.connections[key].handshake = Some(HandshakeWriter::new(handshake));
        self.push(key);
    }

    pub fn send_control(&mut self, key: usize, control: Control) {
        self.connections[key].control = Some(control);
        self.push(key);
    }

    /// Sends what the connection has waiting, now or in later turns.
    pub(super) fn push(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        if connection.has_output() {
            connection.pump(&mut *self.fabrics[connection.link.fabric].fabric);
        }
        self.unsettle(key);
    }

    /// Has the turns look after the connection, if it has something to send or is closing.
    #[inline]
    pub(super) fn unsettle(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        let has_work = connection.has_output()
            || connection.is_paused()
            || matches!(connection.state, ConnectionState::Closing);
        if has_work && !std::mem::replace(&mut connection.is_unsettled, true) {
            self.unsettled.push(key);
        }
        self.free_outbox(key);
    }

    /// Moves every unsettled connection along, and returns how much was done.
    pub fn settle(&mut self) -> usize {
        let mut work = 0;
        for index in (0..self.unsettled.len()).rev() {
            let key = self.unsettled[index];
            let connection = &mut self.connections[key];
            let fabric = &mut *self.fabrics[connection.link.fabric].fabric;
            if connection.has_output() {
                work += connection.pump(fabric);
            }
            if connection.has_output() || connection.is_paused() {
                work += usize::from(self.relieve_outbox(key).is_some());
                continue;
            }
            if !matches!(connection.state, ConnectionState::Closing) {
                connection.is_unsettled = false;
                self.unsettled.swap_remove(index);
                self.free_outbox(key);
                self.start_subscription(key);
            } else if connection.down.is_some() || fabric.is_drained(connection.link.id) {
                self.close(key, None);
                work += 1;
            }
        }
        work
    }

    /// Closes the connection once it has sent what it has, or after `linger`.
    pub fn close_when_drained(&mut self, key: usize, linger: Duration) {
        self.disown(key);
        while let Some(frame) = self.connections[key].inbox.pop_front() {
            self.release(key, frame);
        }
        let deadline = Instant::now() + linger;
        self.set_timer(deadline);
        (self.connections[key].state, self.connections[key].deadline) =
            (ConnectionState::Closing, Some(deadline));
        self.push(key);
    }

    pub fn has_closing(&self) -> bool {
        self.unsettled
            .iter()
            .any(|key| matches!(self.connections[*key].state, ConnectionState::Closing))
    }

    pub fn close(&mut self, key: usize, cause: Option<Error>) {
        self.disown(key);
        self.settle_move(key);
        self.forget_service(key);
        self.end_half_open(key);
        self.detach(key);
        let mut connection = self.connections.remove(key);
        connection.abandon_offers();
        if let Some(presence) = &mut connection.presence {
            presence.cause = cause.or(connection.down);
        }
    }

    /// Gives the connection's link and frames back to the fabric.
    pub fn detach(&mut self, key: usize) {
        self.unlist_reader(key);
        if let Some(index) = self.unsettled.iter().rposition(|other| *other == key) {
            self.unsettled.swap_remove(index);
        }
        let connection = &mut self.connections[key];
        if std::mem::take(&mut connection.has_link) {
            let LinkRef { fabric, id } = connection.link;
            let slot = &mut self.fabrics[fabric];
            slot.routes[id as usize] = None;
            for frame in connection.inbox.drain(..) {
                slot.fabric.release(id, frame);
            }
            slot.fabric.close(id);
        }
        self.shorten_inbox(key);
    }

    /// Parts a connection from its owner, which goes on without it.
    pub fn disown(&mut self, key: usize) {
        match self.connections[key].owner.take() {
            Some(Owner::Stream(stream)) => self.subscriber_left(stream, key),
            Some(Owner::Intake(intake)) => self.publisher_left(intake, key),
            Some(Owner::Dial(dial)) => self.dial_again(dial),
            Some(Owner::Lane(_)) | None => {}
        }
    }

    /// Closes an owner's connections, except those that a handle has.
    pub fn close_all_of(&mut self, owner: Owner) {
        let owned = self
            .connections
            .iter()
            .filter(|(_, connection)| connection.owner == Some(owner));
        for key in owned.map(|(key, _)| key).collect::<Vec<_>>() {
            self.connections[key].owner = None;
            if !self.connections[key].is_open() {
                self.close(key, None);
            }
        }
    }

    pub fn expire_connections(&mut self, now: Instant) {
        for key in 0..self.connections.capacity() {
            self.expire_access(key, now);
            match self
                .connections
                .get(key)
                .and_then(|connection| connection.deadline)
            {
                Some(deadline) if deadline <= now && !self.lingers_on(key, now) => {
                    self.give_up(
                        key,
                        Error::new(ErrorKind::TimedOut, "the peer did not answer in time"),
                    );
                }
                deadline => self.next_timer = earlier(self.next_timer, deadline),
            }
        }
    }
}
