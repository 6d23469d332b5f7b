//! The listening end of the handshake, and packets that belong to no link.

use std::sync::Arc;
use std::time::Instant;

use verbus_proto::half_open::{Admission, BUSY, HalfOpen};
use verbus_proto::retransmit::packet::{Header, Kind, Offer, Packet, PacketBuilder, Unreadable};
use verbus_proto::retransmit::{Host, PeerAddress, RateLimiter};
use verbus_proto::time::{MICROSECOND, MILLISECOND, Nanos};

use super::UnicastFabric;
use crate::config::{Address, Options};
use crate::error::{Error, ErrorKind, Result};
use crate::link::datagram::support::{
    ABSENT, FIRST_PACKET, Spacing, WARNING_INTERVAL, refusal, refusal_error, secret, usable_mtu,
    version_mismatch,
};
use crate::link::datagram::{DatagramRoute, Unicast};
use crate::link::{LinkEvent, LinkId, LinkRequestId, ServiceId};
use crate::stats::Counter;
use crate::util::nanos;

/// On a thread with more links than this, new ones send keep-alives less often, so that the total
/// stays small. A subscriber must notice a restart in time for the stream's start, so streams wait
/// until there are far more.
const LINKS_AT_FULL_RATE: usize = 32;
const STREAMS_AT_FULL_RATE: usize = 1024;
/// The most links of one thread.
const LINKS_MAX: usize = 1 << 16;
/// The least time between answers to stray packets, each of which costs a route, and to any one.
const ANSWER_INTERVAL: Nanos = 100 * MICROSECOND;
const ANSWER_COST: Nanos = MILLISECOND;
/// The time that a `Connect` uses of its source's rate limit, and how far that may run ahead.
const CONNECT_COST: Nanos = 100 * MICROSECOND;
const CONNECT_BURST: Nanos = 100 * MILLISECOND;

/// What bounds the work that packets of no link can cause. Whoever is ignored asks again.
#[derive(Default)]
pub(super) struct StrayPackets {
    connects: RateLimiter,
    answers: RateLimiter,
    any_answer: Spacing,
    warnings: Spacing,
    /// The link on whose row foreign packets are counted, since they have none of their own.
    counting_link: usize,
}

pub(super) struct UnicastListen {
    request_id: LinkRequestId,
    port_request_id: LinkRequestId,
    /// Random, so that a dialler can tell a restarted listener from the one that it knew.
    key: u64,
    service_id: ServiceId,
    options: Arc<Options>,
    /// Accepted links that have brought no frame yet.
    half_open: HalfOpen<LinkId, Host>,
}

impl UnicastListen {
    /// Notes that a link is no longer half-open, if its listen is still there.
    #[cold]
    pub fn forget(listens: &mut [Self], link: LinkId, (key, source): (u64, PeerAddress)) {
        if let Some(listen) = listens.iter_mut().find(|listen| listen.key == key) {
            listen.half_open.remove(link, &(source.host, source.port));
        }
    }
}

impl<P: Unicast> UnicastFabric<P> {
    pub(super) fn start_listen(
        &mut self,
        request_id: LinkRequestId,
        address: &Address,
        service_id: ServiceId,
    ) -> Result<u16> {
        let (port_request_id, key) = (self.port_request_id(), secret());
        let number = self
            .port
            .listen(port_request_id, address, service_id, key)?;
        self.listens.push(UnicastListen {
            request_id,
            port_request_id,
            key,
            service_id,
            options: address.options.clone(),
            half_open: HalfOpen::default(),
        });
        Ok(number)
    }

    pub(super) fn cancel_listen(&mut self, request_id: LinkRequestId) {
        for listen in self
            .listens
            .extract_if(.., |listen| listen.request_id == request_id)
        {
            self.port.cancel(listen.port_request_id);
        }
    }

    pub(super) fn listen_request_ids(&self) -> impl Iterator<Item = LinkRequestId> {
        self.listens.iter().map(|listen| listen.request_id)
    }

    /// Our terms for a link over `route`, for which it keeps a vacancy.
    pub(super) fn offer(
        &mut self,
        route: &DatagramRoute,
        options: &Options,
        key: u64,
        service_id: ServiceId,
    ) -> Result<Offer> {
        let mtu = usable_mtu(route, options)?;
        if self.links.len() == LINKS_MAX {
            let message =
                format!("one thread has {LINKS_MAX} links already; spread them over lanes");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let window = match P::IS_ON_SOCKETS {
            true => Self::WINDOW_MAX.min(Self::WINDOW_LEN_MAX / mtu.next_power_of_two()),
            false => Self::WINDOW_MAX,
        } as u64;
        // A port with few receives gives each peer less of them.
        let window = window.min(1 << (route.depth / 2).max(1).ilog2());
        // For the retransmit buffer. What else a link needs fits in the headroom.
        verbus_proto::memory::check(Self::WINDOW_LEN_MAX)?;
        let at_full_rate = match service_id {
            ServiceId::Stream => STREAMS_AT_FULL_RATE,
            _ => LINKS_AT_FULL_RATE,
        };
        Ok(Offer {
            key,
            doublings: (2 * (self.links.len() / at_full_rate) + 1).ilog2() as u16,
            service_id: service_id.to_bits(),
            channel: self.links.insert(None) as u32,
            first: FIRST_PACKET,
            mtu,
            window,
            liveness: nanos(options.liveness),
        })
    }

    /// Takes a packet that is not the traffic of a link.
    #[cold]
    pub(super) fn take_other(&mut self, index: usize, now: Nanos, events: &mut Vec<LinkEvent>) {
        let (header, body) = match Packet::parse(self.port.packet(index)) {
            Ok(Packet { header, body }) => (header, body),
            Err(Unreadable::Version {
                version,
                is_connect: true,
                stream,
                ..
            }) => {
                return self.answer_stray(
                    index,
                    now,
                    refusal(stream, 0, &version_mismatch(version)),
                );
            }
            Err(Unreadable::Version {
                version, stream, ..
            }) => {
                let error = Error::new(ErrorKind::Protocol, version_mismatch(version));
                return self.take_refusal(stream, error, events);
            }
            Err(Unreadable::Foreign) => return self.count_foreign(),
        };
        match (header.kind, Offer::parse(body)) {
            (Kind::Connect, Some(theirs)) => {
                if let Err(error) = self.take_connect(index, now, header.stream, theirs, events) {
                    let extra = if error.is_refusal() { 0 } else { ABSENT };
                    self.answer_stray(
                        index,
                        now,
                        refusal(header.stream, extra, &error.to_string()),
                    );
                }
            }
            (Kind::Accept, Some(theirs)) => self.take_accept(header.stream, theirs, events),
            (Kind::Refuse, _) => {
                self.take_refusal(header.stream, refusal_error(&header, body), events)
            }
            (Kind::Reset, _) => {
                // A thread that has dialled itself has both ends under one id.
                let ends =
                    [&self.accepted, &self.dialled].map(|it| it.get(&header.stream).copied());
                for id in ends.into_iter().flatten() {
                    if let Some(link) = &mut self.links[id as usize]
                        && link.their_channel == header.channel
                    {
                        link.connection
                            .receive(now, &Packet { header, body: &[] }, |_| None);
                        self.touch(id);
                    }
                }
            }
            // Every live peer sends these. One that overtook its `Accept` is not stray.
            (Kind::Status, _) if self.connecting(header.stream).is_none() => {
                self.answer_stray(index, now, PacketBuilder::new(header.reset()));
            }
            _ => {}
        }
    }

    fn count_foreign(&mut self) {
        let counting_link = &mut self.strays.counting_link;
        if !matches!(self.links.get(*counting_link), Some(Some(_))) {
            let any = (self.accepted.values().chain(self.dialled.values()))
                .find(|link| self.links[**link as usize].is_some());
            *counting_link = any.map_or(0, |link| *link as usize);
        }
        if let Some(Some(link)) = self.links.get(*counting_link) {
            link.row.add(Counter::Foreign, 1);
        }
    }

    fn take_connect(
        &mut self,
        index: usize,
        now: Nanos,
        id: u64,
        theirs: Offer,
        events: &mut Vec<LinkEvent>,
    ) -> Result<()> {
        let source = self.port.source(index);
        if !(self.strays.connects).take(now, source, CONNECT_COST, CONNECT_BURST) {
            return Ok(());
        }
        if !self.accepted.contains_key(&id) {
            let place = (self.listens.iter())
                .position(|listen| listen.key == theirs.key)
                .ok_or_else(|| Error::new(ErrorKind::Refused, "the listener has just closed"))?;
            let listen = &self.listens[place];
            // On InfiniBand the key is the proof: only a host that the list admits was told it.
            if let Host::Ip(ip) = source.host {
                let admitted = listen.options.allow.check(ip);
                admitted.map_err(|reason| Error::new(ErrorKind::Refused, reason))?;
            }
            let (request_id, service_id, options) =
                (listen.request_id, listen.service_id, listen.options.clone());
            if !self.make_room(place, source, now, events) {
                return Ok(());
            }
            let route = self.port.route_back(index).map_err(|error| {
                if error.kind() != ErrorKind::Exhausted {
                    return error;
                } else if self.strays.warnings.allows(now, WARNING_INTERVAL) {
                    events.push(LinkEvent::Warning(request_id, Box::new(error.clone())));
                }
                Error::new(ErrorKind::Refused, format!("the listener {error}"))
            })?;
            let ours = self
                .offer(&route, &options, theirs.key, service_id)
                .inspect_err(|_| self.port.forget(route.peer))?;
            self.accepted.insert(id, ours.channel);
            self.bring_up(request_id, id, [ours, theirs], route, &options, events);
            let half_open = &mut self.listens[place].half_open;
            half_open.insert(ours.channel, (source.host, source.port), Instant::now());
            self.link(ours.channel).half_open = Some((theirs.key, source));
        }
        let link = self.link(self.accepted[&id]);
        let (peer, mut accept) = (
            link.peer,
            link.ours
                .encode(Header::new(Kind::Accept, theirs.channel, id)),
        );
        // If this is lost, the `Connect` comes again.
        self.port.send(peer, accept.bytes());
        Ok(())
    }

    /// Whether a listen takes another half-open link from `source`, perhaps in place of one.
    fn make_room(
        &mut self,
        listen: usize,
        source: PeerAddress,
        now: Nanos,
        events: &mut Vec<LinkEvent>,
    ) -> bool {
        let (listen, requester) = (&self.listens[listen], (source.host, source.port));
        let backlog = listen.options.backlog as usize;
        match listen.half_open.admit(&requester, backlog, Instant::now()) {
            Admission::Accept => true,
            Admission::Evict(id) => {
                let link = self.links[id as usize].as_mut().expect("the link is up");
                if let Some(half_open) = link.half_open.take() {
                    UnicastListen::forget(&mut self.listens, id, half_open);
                }
                // The caller closes it.
                link.report_down(id, BUSY.into(), events);
                true
            }
            Admission::Refuse => {
                if self.strays.warnings.allows(now, WARNING_INTERVAL) {
                    let message = format!(
                        "half-open connections are at their limit, {backlog}, so more from {} \
                         must wait; stop that peer if it does not belong, or raise `?backlog=`",
                        source.host
                    );
                    let error = Error::new(ErrorKind::Exhausted, message);
                    events.push(LinkEvent::Warning(listen.request_id, Box::new(error)));
                }
                false
            }
        }
    }

    fn answer_stray(&mut self, index: usize, now: Nanos, mut answer: PacketBuilder) {
        let (source, strays) = (self.port.source(index), &mut self.strays);
        if strays.any_answer.is_ready(now)
            && strays.answers.take(now, source, ANSWER_COST, 0)
            && strays.any_answer.allows(now, ANSWER_INTERVAL)
        {
            self.port.answer(index, answer.bytes());
        }
    }
}
