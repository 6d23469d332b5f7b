//! The one or two ports by which an endpoint is in a group.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::time::Instant;

use verbus_proto::retransmit::packet::{Packet, Unreadable, set_channel};
use verbus_proto::retransmit::{Host, PacketSink, PeerAddress};
use verbus_proto::time::{NEVER, Nanos};

use super::readiness::Readiness;
use crate::config::{Address, Allowed, Options};
use crate::error::{Error, ErrorKind, Result};
use crate::link::datagram::support::{
    Clock, Spacing, WARNING_INTERVAL, usable_mtu, version_mismatch,
};
use crate::link::datagram::{DatagramRoute, GroupRole, Multicast, PeerHandle, PortEvent};
use crate::link::{FabricContext, LinkEvent, LinkRequestId, NewLink};
use crate::stats::{Counter, Counters, Row};

/// A and B.
pub const PATHS_MAX: usize = 2;

/// Distinct warnings that an endpoint gives. Each is given once, until a rejoin.
const WARNINGS_MAX: usize = 64;

/// Why a datagram is not taken.
pub enum Unwanted {
    Foreign,
    /// It is one of ours in this other version.
    Version(u8),
    /// Its host is not in the `allow` list.
    NotAllowed(Host),
}

pub struct GroupPath<P> {
    pub port: P,
    /// The way to the group, while it is joined.
    pub route: Option<DatagramRoute>,
    group: SocketAddr,
    /// Marks the packets of this address and port, since a device does not keep ports apart.
    tag: u32,
    allow: Allowed,
    /// Whether the first join has had an outcome.
    pub is_settled: bool,
    /// Where each route back leads, by its peer's number, if it was made since the last join.
    sources: Vec<Option<PeerAddress>>,
}

impl<P: Multicast> GroupPath<P> {
    /// A packet of the current batch. One from a host that is not allowed is not even looked at.
    #[inline]
    pub fn packet(&self, index: usize) -> Result<Packet<'_>, Unwanted> {
        if !self.allow.is_everyone() {
            match self.port.source(index).host {
                Host::Ip(ip) if self.allow.admits(ip) => {}
                host => return Err(Unwanted::NotAllowed(host)),
            }
        }
        match Packet::parse(self.port.packet(index)) {
            Ok(packet) if packet.header.channel == self.tag => Ok(packet),
            Err(Unreadable::Version {
                version, channel, ..
            }) if channel == self.tag => Err(Unwanted::Version(version)),
            _ => Err(Unwanted::Foreign),
        }
    }

    /// Makes `back` lead to the sender of a packet of the current batch. It is made anew only if
    /// that sender has moved, or we have joined again.
    pub fn renew_route_back(&mut self, index: usize, back: &mut Option<PeerHandle>) {
        let source = Some(self.port.source(index));
        if back.is_some_and(|peer| self.sources.get(peer.0 as usize) == Some(&source)) {
            return;
        }
        if let Ok(DatagramRoute { peer, .. }) = self.port.route_back(index) {
            let len = self.sources.len().max(peer.0 as usize + 1);
            self.sources.resize(len, None);
            self.sources[peer.0 as usize] = source;
            if let Some(old) = back.replace(peer) {
                self.port.forget(old);
            }
        }
    }

    fn settle(&mut self, route: Option<DatagramRoute>) {
        self.sources.clear();
        self.is_settled = true;
        if let Some(old) = std::mem::replace(&mut self.route, route) {
            self.port.forget(old.peer);
        }
    }

    #[inline]
    pub fn send(&mut self, to: PeerHandle, packet: &mut [u8]) -> bool {
        set_channel(packet, self.tag);
        self.port.send(to, packet)
    }
}

pub struct Paths<P> {
    pub each: Vec<GroupPath<P>>,
    pub request_id: LinkRequestId,
    pub options: Options,
    /// A subscriber's own `slow=drop`.
    pub may_drop: bool,
    /// The counters of the group as a whole.
    pub row: Row,
    pub counters: Counters,
    /// When the endpoint's timers next have work, and whether `tick` has seen that time come.
    pub due: Nanos,
    pub is_due: bool,
    /// Whether epoll has all its sockets, and whether it says that they are worth reading.
    is_watched: bool,
    is_readable: bool,
    warnings: Vec<Error>,
    limit_warnings: Spacing,
    unwanted_warnings: Spacing,
}

impl<P: Multicast> Paths<P> {
    pub fn join(
        context: &FabricContext,
        request_id: LinkRequestId,
        address: &Address,
        role: GroupRole,
    ) -> Result<Self> {
        let options = &address.options;
        let a = (address.socket, options.iface.as_deref());
        let b = (options.b.unwrap_or(a.0), options.b_iface.as_deref().or(a.1));
        if a == b && (options.b.is_some() || options.b_iface.is_some()) {
            let message = "the second path is the same as the first; give `b=` another group or `b_iface=` another interface";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let each = [a, b]
            .into_iter()
            .take(1 + usize::from(a != b))
            .map(|(group, interface)| {
                let port = P::join(context, address, group, interface, role)?;
                Ok(GroupPath {
                    port,
                    route: None,
                    group,
                    tag: tag(group),
                    allow: options.allow.clone(),
                    is_settled: false,
                    sources: Vec::new(),
                })
            });
        let counters = context.runtime.counters.clone();
        Ok(Self {
            each: each.collect::<Result<_>>()?,
            request_id,
            options: Options::clone(options),
            may_drop: address.asks_to_drop(),
            row: counters.row(),
            counters,
            due: NEVER,
            is_due: false,
            is_watched: false,
            is_readable: true,
            warnings: Vec::new(),
            limit_warnings: Spacing::default(),
            unwanted_warnings: Spacing::default(),
        })
    }

    /// Takes the ports' events, and returns whether there were any.
    #[inline]
    pub fn take_events(&mut self, events: &mut Vec<LinkEvent>) -> bool {
        let mut any = false;
        for index in 0..self.each.len() {
            while let Some(event) = self.each[index].port.event() {
                self.take_event(index, event, events);
                any = true;
            }
        }
        // A port that has joined again has new sockets.
        self.is_watched &= !any;
        any
    }

    /// Whether its ports may have packets.
    #[inline]
    pub fn may_receive(&self) -> bool {
        self.is_readable || !self.is_watched
    }

    /// Says how many packets its ports had, just now. After a single one, more are unlikely.
    #[inline]
    pub fn received(&mut self, count: usize) {
        self.is_readable = count > 1;
    }

    /// Takes epoll's word that a socket has packets.
    pub fn mark_readable(&mut self) {
        if !std::mem::replace(&mut self.is_readable, true) {
            self.each.iter_mut().for_each(|path| path.port.woken());
        }
    }

    /// Whether it has sockets that epoll does not watch.
    #[inline]
    pub fn is_unwatched(&self) -> bool {
        !self.is_watched && self.each[0].port.sockets().next().is_some()
    }

    /// Leaves it to `readiness` to say when it has packets, or with `None` takes that back.
    #[cold]
    pub fn watch(&mut self, readiness: Option<&Readiness>, token: usize) {
        let mut sockets = self.each.iter().flat_map(|path| path.port.sockets());
        self.is_watched = readiness.is_some_and(|it| sockets.all(|socket| it.watch(socket, token)));
    }

    #[cold]
    fn take_event(&mut self, index: usize, event: PortEvent, events: &mut Vec<LinkEvent>) {
        let path = &mut self.each[index];
        let error = match event {
            PortEvent::Joined(route) => match usable_mtu(&route, &self.options) {
                Ok(_) => {
                    let (local, remote) = (route.local.clone(), path.group.to_string());
                    let link = NewLink {
                        name: None,
                        request_id: self.request_id,
                        local,
                        remote,
                        row: self.row.clone(),
                    };
                    // After a rejoin, the next outage is reported again.
                    if path.is_settled {
                        self.warnings.clear();
                    }
                    path.settle(Some(route));
                    return events.push(LinkEvent::Joined(Box::new(link)));
                }
                Err(error) => {
                    path.port.forget(route.peer);
                    error
                }
            },
            PortEvent::Left(error) | PortEvent::Unresolved(_, error) => error,
            PortEvent::Warning(error) => return self.warn(error, events),
            PortEvent::Closed(_) => return,
            PortEvent::Resolved(_, route, _) => return path.port.forget(route.peer),
        };
        path.settle(None);
        self.warn(error, events);
    }

    /// The group as a peer, before it is known how it is reached.
    pub fn describe(&self) -> NewLink {
        let (local, remote) = (String::new(), self.each[0].group.to_string());
        NewLink {
            name: None,
            request_id: self.request_id,
            local,
            remote,
            row: self.row.clone(),
        }
    }

    pub fn routes(&self) -> impl Iterator<Item = &DatagramRoute> {
        self.each.iter().filter_map(|path| path.route.as_ref())
    }

    /// Counts a datagram that [`GroupPath::packet`] turned down.
    #[cold]
    pub fn count_unwanted(&mut self, now: Nanos, why: Unwanted, events: &mut Vec<LinkEvent>) {
        self.row.add(Counter::Foreign, 1);
        let mut is_time = || self.unwanted_warnings.allows(now, WARNING_INTERVAL);
        let (kind, message) = match why {
            Unwanted::Version(theirs) if is_time() => {
                (ErrorKind::Protocol, version_mismatch(theirs))
            }
            Unwanted::NotAllowed(host) if is_time() => (
                ErrorKind::Refused,
                format!("packets from {host} are ignored, since it is not in the `allow` list"),
            ),
            _ => return,
        };
        self.warn(Error::new(kind, message), events);
    }

    #[cold]
    pub fn warn(&mut self, error: Error, events: &mut Vec<LinkEvent>) {
        if self.warnings.len() < WARNINGS_MAX && !self.warnings.contains(&error) {
            self.warnings.push(error.clone());
            events.push(LinkEvent::Warning(self.request_id, Box::new(error)));
        }
    }

    /// Says that a limit kept somebody out. A flood does not pay for the words of each refusal.
    #[cold]
    pub fn warn_of_limit(
        &mut self,
        now: Nanos,
        events: &mut Vec<LinkEvent>,
        message: impl FnOnce() -> String,
    ) {
        if self.limit_warnings.allows(now, WARNING_INTERVAL) {
            self.warn(Error::new(ErrorKind::Exhausted, message()), events);
        }
    }

    /// Sends on every path that has a destination. A packet has gone if any path took it, so a
    /// path that is stuck does not hold up the other.
    #[inline]
    pub fn sink(&mut self, to: [Option<PeerHandle>; PATHS_MAX]) -> impl PacketSink {
        move |packet: &mut [u8]| {
            let paths = self.each.iter_mut().zip(to);
            paths.fold(false, |has_gone, (path, to)| {
                to.is_some_and(|to| path.send(to, packet)) | has_gone
            })
        }
    }

    #[inline]
    pub fn group_sink(&mut self) -> impl PacketSink {
        self.sink(std::array::from_fn(|index| {
            Some(self.each.get(index)?.route.as_ref()?.peer)
        }))
    }

    #[inline]
    pub fn flush(&mut self) {
        self.each.iter_mut().for_each(|path| path.port.flush());
    }

    /// Returns when it is next needed. Timers run in the next poll, after the packets that wait.
    /// `time` is `now` on `clock`.
    pub fn tick(&mut self, clock: Clock, now: Instant, time: Nanos) -> Nanos {
        self.is_due = time >= self.due;
        let ports = self.each.iter_mut().filter_map(|path| path.port.tick(now));
        ports.map(|due| clock.at(due)).fold(self.due, Nanos::min)
    }

    pub fn arm(&mut self, descriptors: &mut Vec<RawFd>) {
        if !self.is_watched {
            (self.each.iter_mut()).for_each(|path| path.port.arm(descriptors));
        }
    }

    pub fn woken(&mut self) {
        if !self.is_watched {
            self.each.iter_mut().for_each(|path| path.port.woken());
        }
    }
}

/// The port, under 16 bits of the address. IPv4 groups that share a MAC address differ in these.
fn tag(group: SocketAddr) -> u32 {
    let address = match group.ip() {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    let folded = (0..8).fold(0, |folded, half| folded ^ (address >> (16 * half)) as u16);
    u32::from(folded) << 16 | u32::from(group.port())
}
