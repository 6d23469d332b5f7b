//! Drives a connection's one-sided access on its link.

use std::collections::VecDeque;
use std::time::Instant;

use verbus_mempool::user::Span;
use verbus_proto::wire::bulk::{OFFER_LEN_MAX, Offer};
use verbus_proto::wire::record::{self, HEADER_LEN, Header, Kind};

use super::Network;
use super::connection::Connection;
use super::turn::LinkRef;
use super::unread::Unread;
use crate::access::{Access, Channel, DeviceKey, Direction, Machine, Started, connection_ended};
use crate::error::{Error, protocol};
use crate::link::{Fabric, Frame, LinkId, Transfer, Window};

/// What a connection keeps once either end has used one-sided access.
pub struct LinkAccess {
    pub machine: Machine,
    pub unread: Unread,
    /// The transfers that the device has, in the order in which it ends them.
    on_device: VecDeque<u32>,
    /// Transfers and messages take turns at the link's room.
    is_messages_turn: bool,
    has_been_used: bool,
}

impl LinkAccess {
    fn new(machine: Machine) -> Box<Self> {
        Box::new(Self {
            machine,
            unread: Unread::default(),
            on_device: VecDeque::new(),
            is_messages_turn: false,
            has_been_used: false,
        })
    }

    /// Frees its spare room unless it has been used since the last call, and returns whether it did.
    pub fn shrink_if_idle(&mut self) -> bool {
        let is_idle = !std::mem::take(&mut self.has_been_used);
        if is_idle {
            self.machine.shrink();
            self.on_device.shrink_to_fit();
        }
        is_idle
    }

    fn on<T>(
        &mut self,
        fabric: &mut dyn Fabric,
        link: LinkId,
        act: impl FnOnce(&mut Machine, &mut dyn Channel) -> T,
    ) -> T {
        let mut channel = LinkChannel {
            fabric,
            link,
            on_device: &mut self.on_device,
        };
        act(&mut self.machine, &mut channel)
    }

    /// Sends operations and, with `messages`, requests or replies. Returns how much it did.
    pub fn pump(
        &mut self,
        fabric: &mut dyn Fabric,
        link: LinkId,
        mut messages: impl FnMut(&mut dyn Fabric) -> usize,
    ) -> usize {
        let mut sent = 0;
        if self.is_messages_turn && !self.machine.holds_messages() {
            sent = messages(fabric);
        }
        let work = self.on(fabric, link, Machine::pump);
        if work > 0 {
            fabric.flush(link);
            if self.machine.has_output() {
                fabric.left_queued();
            }
        }
        if sent == 0 && !self.machine.holds_messages() {
            sent = messages(fabric);
        }
        if sent + work > 0 {
            self.is_messages_turn = sent == 0;
        }
        sent + work
    }
}

struct LinkChannel<'a> {
    fabric: &'a mut dyn Fabric,
    link: LinkId,
    on_device: &'a mut VecDeque<u32>,
}

fn window(DeviceKey { address, key }: DeviceKey) -> Window {
    let key = key as u32;
    Window { address, key }
}

impl Channel for LinkChannel<'_> {
    fn send(&mut self, want: usize, _: usize, pack: &mut dyn FnMut(&mut [u8]) -> usize) -> bool {
        let Some(frame) = self.fabric.claim(self.link, HEADER_LEN + want) else {
            return false;
        };
        let (header, body) = frame.split_at_mut(HEADER_LEN);
        let len = pack(body);
        header.copy_from_slice(&Header::new(Kind::ACCESS, 0, len).0.to_le_bytes());
        self.fabric.commit(self.link, HEADER_LEN + len);
        true
    }

    fn can_offer(&mut self, body: &Span) -> bool {
        // What a device cannot read or write, it cannot fetch either.
        body.len() > 0 && !self.has_device() && self.fabric.can_offer(self.link, body)
    }

    fn offer(&mut self, head: &[u8], body: &Span) -> bool {
        let offer = Offer {
            kind: Kind::ACCESS,
            tag: 0,
            prefix: head.len(),
            head,
            len: body.len(),
        };
        (self.fabric).offer(self.link, offer.write(&mut [0; OFFER_LEN_MAX]), body)
    }

    fn unsent_body(&self) -> Option<&Span> {
        self.fabric.unsent_body(self.link)
    }

    fn has_device(&mut self) -> bool {
        self.fabric.remote_memory(self.link).is_some()
    }

    fn expose(&mut self, span: &Span, access: Access) -> Option<DeviceKey> {
        let (reads, writes) = (access != Access::Write, access != Access::Read);
        let device = self.fabric.remote_memory(self.link)?;
        let Window { address, key } = device.expose(self.link, span, reads, writes)?;
        let key = key.into();
        Some(DeviceKey { address, key })
    }

    fn revoke(&mut self, key: DeviceKey, _: Span, _: bool) {
        if let Some(device) = self.fabric.remote_memory(self.link) {
            device.revoke(self.link, window(key));
        }
    }

    fn start(&mut self, id: u32, direction: Direction, local: &Span, remote: DeviceKey) -> Started {
        let Some(device) = self.fabric.remote_memory(self.link) else {
            return Started::Unable;
        };
        if !device.can_transfer(self.link, local) {
            return Started::Unable;
        }
        let transfer = Transfer {
            is_write: direction == Direction::Put,
            local: local.clone(),
            remote: window(remote),
        };
        if device.transfer(self.link, transfer).is_some() {
            return Started::Busy;
        }
        self.on_device.push_back(id);
        Started::Pending
    }
}

impl Connection {
    /// Whether `frame` is for the connection's machine.
    #[inline]
    pub fn is_access(&self, frame: &Frame) -> bool {
        let kind = |word: &[u8; 8]| Header(u64::from_le_bytes(*word)).kind();
        frame.bytes().first_chunk().map(kind) == Some(Kind::ACCESS) && self.session.is_none()
    }

    /// Whether the peer has asked for no more messages, so that none may be sent directly.
    #[inline]
    pub fn is_paused(&self) -> bool {
        (self.access.as_ref()).is_some_and(|it| it.machine.holds_messages())
    }

    /// Its machine, which is made at first use.
    pub fn access(&mut self) -> &mut LinkAccess {
        self.access.get_or_insert_with(|| {
            let (row, node) = (self.row.clone(), self.presence.as_ref().map(|it| it.node()));
            LinkAccess::new(match (node, &self.down) {
                (Some(node), None) => Machine::new(row, node.address.options.liveness),
                (_, down) => Machine::closed(row, down.clone().unwrap_or_else(connection_ended)),
            })
        })
    }
}

impl Network {
    fn on_machine<T>(
        &mut self,
        key: usize,
        act: impl FnOnce(&mut Machine, &mut dyn Channel) -> T,
    ) -> T {
        if !std::mem::replace(&mut self.connections[key].access().has_been_used, true) {
            self.note_busy(key);
        }
        let LinkRef { fabric, id } = self.connections[key].link;
        let fabric = &mut *self.fabrics[fabric].fabric;
        self.connections[key].access().on(fabric, id, act)
    }

    /// Runs `act` on the connection's machine, and then sends what that gave it.
    pub fn with_access<T>(
        &mut self,
        key: usize,
        act: impl FnOnce(&mut Machine, &mut dyn Channel) -> T,
    ) -> T {
        let outcome = self.on_machine(key, act);
        if let Some(deadline) = self.connections[key].access().machine.deadline() {
            self.set_timer(deadline);
        }
        self.push(key);
        outcome
    }

    /// Takes an [`Kind::ACCESS`] frame. Its answers go at the end of the turn, with any others.
    #[inline(never)]
    pub fn receive_access(&mut self, key: usize, frame: Frame) {
        let outcome = self.on_machine(key, |machine, channel| {
            let mut bytes = frame.bytes();
            let body = record::read(&mut bytes)?.body;
            match bytes.is_empty() {
                true => machine.receive(body, channel),
                false => Err(record::Malformed(
                    "other records in a frame of gets and puts",
                )),
            }
        });
        self.release(key, frame);
        match outcome {
            Ok(()) => self.unsettle(key),
            Err(cause) => self.abort(key, protocol(cause)),
        }
    }

    /// Takes an offer for the connection's machine as it arrives, and returns where its body goes.
    pub fn access_landing(&mut self, key: usize, offer: &Offer<'_>) -> Option<Span> {
        let machine = &mut self.connections[key].access().machine;
        let placed = machine.offered(offer.head, offer.len);
        (placed.map_err(|cause| self.abort(key, protocol(cause)))).ok()?
    }

    /// Notes that the oldest such body has landed.
    pub fn access_landed(&mut self, key: usize) {
        self.connections[key].access().machine.landed();
        self.unsettle(key);
    }

    /// Notes that the link's device has ended its oldest transfer.
    pub fn transferred(&mut self, link: LinkRef) {
        if let Some(key) = self.route(link)
            && let Some(access) = &mut self.connections[key].access
            && let Some(id) = access.on_device.pop_front()
        {
            access.machine.device_done(id, Ok(()));
            self.unsettle(key);
        }
    }

    /// Ends the overdue revocations of the connection that has `key`, if one has.
    pub fn expire_access(&mut self, key: usize, now: Instant) {
        let access = self.connections.get(key).and_then(|it| it.access.as_ref());
        if access.is_some_and(|it| it.machine.deadline().is_some())
            && let Err(cause) = self.with_access(key, |it, channel| it.expire(now, channel))
        {
            self.abort(key, cause);
        }
    }

    fn abort(&mut self, key: usize, cause: Error) {
        let link = self.connections[key].link;
        self.fabrics[link.fabric].fabric.abort(link.id);
        self.link_down(link, cause);
    }

    /// Fails the transfers of a connection that has gone down, and ends its exposures.
    pub fn fail_access(&mut self, key: usize) {
        let connection = &self.connections[key];
        if let (Some(_), Some(cause)) = (&connection.access, &connection.down) {
            let cause = cause.clone().at(&connection.remote);
            self.on_machine(key, |machine, channel| machine.close(cause, channel));
        }
    }

    /// Takes the closed machine of a connection that is about to close. The peer is told that its
    /// tokens are revoked, ahead of the last messages. The device's keys go with the link, since
    /// a transfer that they refused would lose those messages.
    pub fn end_access(&mut self, key: usize) -> Option<Machine> {
        let slot = &mut self.connections[key].access;
        let mut machine = slot.take()?.machine;
        *slot = Some(LinkAccess::new(
            machine.split_off_revocations(connection_ended()),
        ));
        Some(machine)
    }
}
