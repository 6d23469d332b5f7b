//! All the connections of one manager, and the events that wait for its caller.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;
use verbus_proto::rc::{ConnectData, LinkName};

use super::event::{ManagerEvent, NewConnection, Slot};
use super::queues::{Need, QueueSource, Reservation};
use super::state::{CmConnection, ConnectionState, IdRole};
use crate::config::Config;
use crate::device::{DeviceEvents, RouteCache};
use crate::error::{Error, ErrorKind, Result, failed};
use crate::raw::{EventChannel, Id, IdKey};

pub(crate) struct ConnectionTable<Q: QueueSource> {
    pub connections: Slab<CmConnection<Q::Tag>>,
    pub events: VecDeque<ManagerEvent<Q::Tag>>,
    /// The time of the step that is being taken.
    pub now: Instant,
    pub channel: Arc<EventChannel>,
    pub devices: DeviceEvents,
    pub routes: Arc<RouteCache>,
    pub source: Q,
    /// Slots in the state `ReadyToAccept`.
    pub(super) to_accept: VecDeque<Slot>,
    /// Released slots whose peers can be told only when their port has a link again.
    pub(super) unplugged: Vec<Slot>,
    /// Every slot that has a deadline or is half-open, so that no step looks at all the others.
    pub(super) unsettled: BTreeSet<Slot>,
    /// Whether a connection has stopped using an initiator since this was last cleared.
    pub has_left_initiator: bool,
    slots: HashMap<IdKey, Slot>,
    generation: u8,
}

impl<Q: QueueSource> ConnectionTable<Q> {
    pub fn new(source: Q, routes: Arc<RouteCache>) -> Result<Self> {
        let channel = EventChannel::new().map_err(failed)?;
        let devices = DeviceEvents::new(channel.as_fd());
        Ok(Self {
            connections: Slab::new(),
            events: VecDeque::new(),
            now: Instant::now(),
            devices: devices.map_err(|cause| Error::io("watch the devices", cause))?,
            channel,
            routes,
            source,
            to_accept: VecDeque::new(),
            unplugged: Vec::new(),
            unsettled: BTreeSet::new(),
            has_left_initiator: false,
            slots: HashMap::new(),
            generation: 0,
        })
    }

    pub fn add(
        &mut self,
        id: Id,
        role: IdRole,
        remote: SocketAddr,
        config: Arc<Config>,
        tag: Q::Tag,
    ) -> Result<Slot> {
        let slot = self.vacant_slot()?;
        self.generation = self.generation.wrapping_add(1);
        let name = LinkName {
            slot,
            generation: self.generation,
        };
        let slot = Slot::from(slot);
        self.slots.insert(id.key(), slot);
        self.unsettled.insert(slot);
        let is_asked_for = matches!(role, IdRole::Accepted | IdRole::Reverse | IdRole::Target);
        Ok(self.connections.insert(CmConnection {
            id,
            reservation: None,
            name,
            role,
            state: ConnectionState::ResolvingAddress,
            deadline: Some(self.now + config.timeout),
            half_open_since: is_asked_for.then_some(self.now),
            tag,
            config,
            remote,
            service_id: 0,
            was_redirected: false,
            peer: ConnectData::default(),
            token: 0,
            initiator: None,
            route: None,
            mtu_max: u32::MAX,
            is_handed_over: false,
            has_failed_queues: false,
        }))
    }

    fn vacant_slot(&self) -> Result<u16> {
        let message = "the thread already has its limit of 65,536 connections; add lanes";
        let too_many = |_| Error::new(ErrorKind::Exhausted, message);
        self.connections.vacant_key().try_into().map_err(too_many)
    }

    pub fn remove(&mut self, slot: Slot) {
        let connection = self.connections.remove(slot);
        self.slots.remove(&connection.id.key());
        self.unsettled.remove(&slot);
        self.has_left_initiator |= connection.initiator.is_some();
    }

    pub fn slot_of(&self, key: IdKey) -> Option<Slot> {
        self.slots.get(&key).copied()
    }

    pub fn replace_id(&mut self, slot: Slot, id: Id) {
        self.slots.insert(id.key(), slot);
        let old = std::mem::replace(&mut self.connections[slot].id, id);
        self.slots.remove(&old.key());
    }

    /// The slots of the connections that `wanted` picks.
    pub fn find(&self, wanted: impl Fn(&CmConnection<Q::Tag>) -> bool) -> Vec<Slot> {
        let found = self.connections.iter().filter(|(_, each)| wanted(each));
        found.map(|(slot, _)| slot).collect()
    }

    /// The connections that are being set up or torn down.
    pub fn unsettled(&self) -> impl Iterator<Item = (Slot, &CmConnection<Q::Tag>)> {
        (self.unsettled.iter()).map(|&slot| (slot, &self.connections[slot]))
    }

    /// The slots of those of them that `wanted` picks.
    pub fn find_unsettled(&self, wanted: impl Fn(&CmConnection<Q::Tag>) -> bool) -> Vec<Slot> {
        let found = self.unsettled().filter(|(_, each)| wanted(each));
        found.map(|(slot, _)| slot).collect()
    }

    /// Reserves room in the caller's queues on the id's device, and watches that device.
    pub fn reserve(&mut self, id: &Id, is_xrc: bool, tag: &Q::Tag) -> Result<Reservation> {
        self.vacant_slot()?;
        self.reserve_on(&id.device().map_err(failed)?, is_xrc, tag)
    }

    pub(super) fn reserve_on(
        &mut self,
        device: &Arc<verbus_verbs::Device>,
        is_xrc: bool,
        tag: &Q::Tag,
    ) -> Result<Reservation> {
        let watched = self.devices.watch(device);
        watched.map_err(|cause| Error::io("watch the device", cause))?;
        let queues = self.source.queues(device, is_xrc, tag);
        // Making queues can take long.
        self.now = Instant::now();
        let queues = queues?;
        if queues.is_unused() {
            // A device that cannot report this still works.
            let _ = queues.srq().map(|srq| srq.report_when_empty());
        }
        queues.reserve(Need::Link)
    }

    /// Gives the caller the slot's QP to send on.
    pub fn hand_over_qp(&mut self, slot: Slot) {
        let connection = &mut self.connections[slot];
        connection.is_handed_over = true;
        let qp = Arc::clone(connection.id.qp().expect("made before connecting"));
        let (queues, tag) = (Arc::clone(connection.reserved()), connection.tag.clone());
        self.events
            .push_back(ManagerEvent::SendQp(slot, qp, queues, tag));
    }

    /// Gives the caller a connection that sends on the QP of `send_slot`.
    pub fn hand_over(&mut self, slot: Slot, send_slot: Slot, receive_qp: u32, can_read: bool) {
        let connection = &mut self.connections[slot];
        connection.is_handed_over = true;
        let connected = NewConnection {
            tag: connection.tag.clone(),
            queues: Arc::clone(connection.reserved()),
            name: connection.name,
            peer: connection.peer,
            send_slot,
            receive_qp,
            can_read,
            sends_first: matches!(connection.role, IdRole::Dialled | IdRole::Reverse),
            is_dialled: connection.role.is_dialled(),
            local: connection.id.local_address(),
            remote: connection.remote,
        };
        (self.events).push_back(ManagerEvent::Connected(slot, Box::new(connected)));
    }
}
