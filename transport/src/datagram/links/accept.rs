//! The listening end of the handshake, and packets that belong to no link.

use verbus_proto::repair::packet::{Draft, Header, Kind, MTU_MIN, Offer, Packet, Unreadable};
use verbus_proto::repair::{MILLISECOND, Nanos};

use super::{Links, WINDOW};
use crate::address::{Address, Options};
use crate::counters::Counter;
use crate::datagram::support::{FIRST_PACKET, nanos, usable_mtu, version_mismatch};
use crate::datagram::{Route, Unicast};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Door, Notice, Ticket};

/// The most links of one thread.
const LINKS_MAX: usize = 1 << 16;
/// The least time between answers to strangers, each of which costs a route.
const REBUFF_INTERVAL: Nanos = MILLISECOND;

pub(super) struct Listen {
    ticket: Ticket,
    port_ticket: Ticket,
    /// Random, so that a dialler can tell a restarted listener from the one that it knew.
    key: u64,
    door: Door,
    options: Options,
}

impl<P: Unicast> Links<P> {
    pub(super) fn start_listen(
        &mut self,
        ticket: Ticket,
        address: &Address,
        door: Door,
    ) -> Result<u16> {
        let (port_ticket, key) = (self.port_ticket(), fastrand::u64(..));
        let number = self.port.listen(port_ticket, address, door, key)?;
        self.listens.push(Listen {
            ticket,
            port_ticket,
            key,
            door,
            options: address.options.clone(),
        });
        Ok(number)
    }

    pub(super) fn cancel_listen(&mut self, ticket: Ticket) {
        for listen in self
            .listens
            .extract_if(.., |listen| listen.ticket == ticket)
        {
            self.port.cancel(listen.port_ticket);
        }
    }

    pub(super) fn listen_tickets(&self) -> impl Iterator<Item = Ticket> {
        self.listens.iter().map(|listen| listen.ticket)
    }

    /// Our terms for a link over `route`, for which it keeps a vacancy.
    pub(super) fn offer(
        &mut self,
        route: &Route,
        options: &Options,
        key: u64,
        door: Door,
    ) -> Result<Offer> {
        let mtu = usable_mtu(route, options)?;
        if self.links.len() == LINKS_MAX {
            let message =
                format!("one thread has {LINKS_MAX} links already; spread them over lanes");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        Ok(Offer {
            key,
            door: door.to_bits(),
            channel: self.links.insert(None) as u32,
            first: FIRST_PACKET,
            mtu,
            // A port with few receives gives each peer less of them.
            window: WINDOW.min(1 << (route.depth / 2).max(1).ilog2()),
            liveness: nanos(options.liveness),
        })
    }

    /// Takes a packet that is not the traffic of a link.
    #[cold]
    pub(super) fn take_other(&mut self, index: usize, now: Nanos, notices: &mut Vec<Notice>) {
        let (header, body) = match Packet::parse(self.port.packet(index)) {
            Ok(Packet { header, body }) => (header, body),
            Err(Unreadable::Version {
                version,
                is_connect: true,
                stream,
                ..
            }) => {
                return self.refuse(index, now, stream, &version_mismatch(version));
            }
            Err(Unreadable::Version {
                version, stream, ..
            }) => {
                let error = Error::new(ErrorKind::Protocol, version_mismatch(version));
                return self.take_refusal(stream, error, notices);
            }
            Err(Unreadable::Foreign) => {
                // They have no link, so the first stands for the port.
                let first = self.links.iter().find_map(|(_, link)| link.as_ref());
                return first
                    .into_iter()
                    .for_each(|link| link.row.add(Counter::Foreign, 1));
            }
        };
        match (header.kind, Offer::parse(body)) {
            (Kind::Connect, Some(theirs)) => {
                if let Err(error) = self.take_connect(index, header.stream, theirs, notices) {
                    self.refuse(index, now, header.stream, &error.to_string());
                }
            }
            (Kind::Accept, Some(theirs)) => self.take_accept(header.stream, theirs, notices),
            (Kind::Refuse, _) => {
                let reason = String::from_utf8_lossy(&body[..body.len().min(MTU_MIN)]);
                let error = Error::new(ErrorKind::Refused, reason.replace(char::is_control, " "));
                self.take_refusal(header.stream, error, notices);
            }
            (Kind::Reset, _) => {
                for (id, link) in self
                    .links
                    .iter_mut()
                    .filter_map(|(id, link)| Some((id, link.as_mut()?)))
                {
                    if (link.id, link.their_channel) == (header.stream, header.channel) {
                        link.connection
                            .receive(now, &Packet { header, body: &[] }, |_| None);
                        self.touched.push(id as u32);
                    }
                }
            }
            // Every live peer sends these. One that overtook its `Accept` is no stranger.
            (Kind::Status, _) if !self.dials.is_connecting(header.stream) => {
                self.rebuff(
                    index,
                    now,
                    &mut Draft::new(Header::new(Kind::Reset, header.channel, header.stream)),
                );
            }
            _ => {}
        }
    }

    fn take_connect(
        &mut self,
        index: usize,
        id: u64,
        theirs: Offer,
        notices: &mut Vec<Notice>,
    ) -> Result<()> {
        if !self.accepted.contains_key(&id) {
            let listen = self.listens.iter().find(|listen| listen.key == theirs.key);
            let listen = listen
                .ok_or_else(|| Error::new(ErrorKind::Refused, "the listener has just closed"))?;
            let (ticket, door, options) = (listen.ticket, listen.door, listen.options.clone());
            let route = self.port.route_back(index)?;
            let ours = self
                .offer(&route, &options, theirs.key, door)
                .inspect_err(|_| self.port.forget(route.peer))?;
            self.accepted.insert(id, ours.channel);
            self.bring_up(ticket, id, [ours, theirs], route, notices);
        }
        let link = self.link(self.accepted[&id]);
        let (peer, mut accept) = (
            link.peer,
            link.ours
                .draft(Header::new(Kind::Accept, theirs.channel, id)),
        );
        // If this is lost, the `Connect` comes again.
        self.port.send(peer, accept.bytes());
        Ok(())
    }

    fn refuse(&mut self, index: usize, now: Nanos, id: u64, reason: &str) {
        self.rebuff(
            index,
            now,
            Draft::new(Header::new(Kind::Refuse, 0, id)).push(reason.as_bytes()),
        );
    }

    fn rebuff(&mut self, index: usize, now: Nanos, answer: &mut Draft) {
        if now >= self.rebuff_at
            && let Ok(route) = self.port.route_back(index)
        {
            self.rebuff_at = now + REBUFF_INTERVAL;
            self.port.send(route.peer, answer.bytes());
            self.port.forget(route.peer);
        }
    }
}
