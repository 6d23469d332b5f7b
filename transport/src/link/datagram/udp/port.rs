//! A port in a multicast group, on kernel UDP sockets.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZero;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use slab::Slab;
use socket2::{InterfaceIndexOrAddress, Socket};
use verbus_proto::retransmit::PeerAddress;

use super::batches::{ReceiveBatch, SendBatch, enable_gro};
use super::socket::{FLUSH_AGAIN, REST, datagram_len_max, depth, open, peer_address};
use crate::config::{Address, Options};
use crate::error::{Error, ErrorKind, Result};
use crate::link::FabricContext;
use crate::link::datagram::watch::{InterfaceChange, InterfaceWatch};
use crate::link::datagram::{
    Datagram, DatagramRoute, GroupRole, Interface, Multicast, PeerHandle, PortEvent,
};

/// A receiver's own socket gets only topic names, so while empty it is read on one poll in this many.
const OWN_SOCKET_TURN: u32 = 32;
/// The least time between two looks at whether the interface has changed.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// One membership of a group, with a socket of its own for sending and for single peers.
pub struct UdpPort {
    own: Socket,
    /// Bound to the group's address and port, so that the kernel keeps other groups out.
    member: Option<Socket>,
    /// A sender's way to the group. It has the address of `own`, and is connected, which makes each
    /// send a little cheaper.
    to_group: Option<(Socket, SendBatch)>,
    polls: u32,
    rests_until: Option<Instant>,
    group: SocketAddr,
    peers: Slab<SocketAddr>,
    incoming: ReceiveBatch,
    outgoing: SendBatch,
    events: VecDeque<PortEvent>,
    /// The last error that a send had. It is reported once.
    send_error: Option<i32>,
    interface: Interface,
    mtu: usize,
    depth: usize,
    rejoin: Box<Rejoin>,
}

/// What a port needs to join again when its interface or its address comes back.
struct Rejoin {
    watch: InterfaceWatch,
    check_at: Instant,
    /// The interface that it first joined on, and the option that chose it.
    first: Interface,
    wanted: Option<String>,
    options: Options,
    role: GroupRole,
    /// Whether the sockets belong to an interface or an address that has gone.
    is_needed: bool,
}

impl Multicast for UdpPort {
    fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.member.iter().chain([&self.own]).map(Socket::as_fd)
    }

    fn join(
        _: &FabricContext,
        address: &Address,
        mut group: SocketAddr,
        wanted: Option<&str>,
        role: GroupRole,
    ) -> Result<Self> {
        // First, so that no change is missed.
        let watch =
            InterfaceWatch::open().map_err(|cause| Error::io("watch the interfaces", cause))?;
        let (interface, options) = (Interface::choose(group, wanted)?, &address.options);
        if let SocketAddr::V6(group) = &mut group {
            group.set_scope_id(interface.index);
        }
        let failed = |cause| Error::io(format_args!("use interface {interface}"), cause);
        let mtu = datagram_len_max(interface.mtu().map_err(failed)?, group);
        let own = open_own(&interface, 0, options).map_err(failed)?;
        let member = (role == GroupRole::Receiver).then(|| open_member(group, &interface, options));
        let member = member.transpose().map_err(|cause| match cause.raw_os_error() {
            Some(libc::ENOBUFS) => Error::new(
                ErrorKind::Exhausted,
                "the kernel refused the join; raise `net.ipv4.igmp_max_memberships` or `net.core.optmem_max`",
            ),
            _ => Error::io(format_args!("join the group on {interface}"), cause),
        })?;
        let space = member
            .as_ref()
            .unwrap_or(&own)
            .recv_buffer_size()
            .map_err(failed)?;
        let depth = depth(space, mtu);
        let to_group =
            (role == GroupRole::Sender).then(|| open_to_group(&own, group, &interface, options));
        let to_group = to_group.transpose().map_err(failed)?.map(|socket| {
            let outgoing = SendBatch::new(&socket, mtu);
            (socket, outgoing)
        });
        let mut port = Self {
            outgoing: SendBatch::new(&own, mtu),
            own,
            member,
            to_group,
            polls: 0,
            rests_until: None,
            group,
            peers: Slab::new(),
            incoming: ReceiveBatch::new(),
            events: VecDeque::new(),
            send_error: None,
            rejoin: Box::new(Rejoin {
                watch,
                check_at: Instant::now() + CHECK_INTERVAL,
                first: interface.clone(),
                wanted: wanted.map(Into::into),
                options: Options::clone(options),
                role,
                is_needed: false,
            }),
            interface,
            mtu,
            depth,
        };
        let (granted, asked) = (space / 2, options.buffer);
        if role == GroupRole::Receiver && granted < asked {
            port.events.push_back(PortEvent::Warning(Error::new(
                ErrorKind::Exhausted,
                format!(
                    "the kernel granted a receive buffer of {granted} bytes, not {asked}, so bursts will \
                     need more retransmission; run `sysctl -w net.core.rmem_max={asked}`"
                ),
            )));
        }
        let route = port.route(group);
        port.events.push_back(PortEvent::Joined(route));
        Ok(port)
    }
}

fn open_own(interface: &Interface, port: u16, options: &Options) -> io::Result<Socket> {
    let socket = open(interface.socket(0), options)?;
    socket.bind(&interface.socket(port).into())?;
    set_multicast_egress(&socket, interface, options)?;
    Ok(socket)
}

fn open_to_group(
    own: &Socket,
    group: SocketAddr,
    interface: &Interface,
    options: &Options,
) -> io::Result<Socket> {
    let socket = open(group, options)?;
    let share = |on| (own.set_reuse_address(on)).and_then(|()| socket.set_reuse_address(on));
    share(true)?;
    socket.bind(&own.local_addr()?)?;
    // No third socket may have the port.
    share(false)?;
    set_multicast_egress(&socket, interface, options)?;
    socket.connect(&group.into())?;
    Ok(socket)
}

/// Says by which interface, and how far, the socket's multicast goes.
fn set_multicast_egress(
    socket: &Socket,
    interface: &Interface,
    options: &Options,
) -> io::Result<()> {
    match interface.ip {
        IpAddr::V4(ip) => {
            socket.set_multicast_if_v4(&ip)?;
            socket.set_multicast_ttl_v4(options.ttl.into())?;
        }
        IpAddr::V6(_) => {
            socket.set_multicast_if_v6(interface.index)?;
            socket.set_multicast_hops_v6(options.ttl.into())?;
        }
    }
    Ok(())
}

fn open_member(group: SocketAddr, interface: &Interface, options: &Options) -> io::Result<Socket> {
    let socket = open(group, options)?;
    socket.set_reuse_address(true)?;
    enable_gro(&socket);
    match group.ip() {
        IpAddr::V4(ip) => {
            // Otherwise it would also hear the group on any interface where someone else joined.
            socket.set_multicast_all_v4(false)?;
            socket.bind(&group.into())?;
            socket.join_multicast_v4_n(&ip, &InterfaceIndexOrAddress::Index(interface.index))?;
        }
        IpAddr::V6(ip) => {
            // For the same reason. Before Linux 5.7 this needs a privilege.
            let _ = socket.bind_device_by_index_v6(NonZero::new(interface.index));
            socket.bind(&group.into())?;
            socket.join_multicast_v6(&ip, interface.index)?;
        }
    }
    Ok(socket)
}

impl UdpPort {
    fn route(&mut self, to: SocketAddr) -> DatagramRoute {
        DatagramRoute {
            peer: PeerHandle(self.peers.insert(to) as u32),
            mtu: self.mtu,
            depth: self.depth,
            cookie: 0,
            local: self.interface.to_string(),
            remote: to.to_string(),
        }
    }

    /// Joins again if the interface or its address has gone and come back.
    #[cold]
    fn check_interface(&mut self) {
        let (rejoin, old) = (&mut *self.rejoin, &self.interface);
        let change = rejoin.watch.take(old.index);
        if change == InterfaceChange::None && !rejoin.is_needed {
            return;
        }
        let found = (rejoin.first).find_again(self.group, rejoin.wanted.as_deref());
        let is_same = |new: &Interface| (new.index, new.ip) == (old.index, old.ip);
        if !rejoin.is_needed
            && change != InterfaceChange::Removed
            && found.as_ref().is_ok_and(is_same)
        {
            return;
        }
        let outcome = found.and_then(|interface| {
            let action = format!("join the group on {interface}");
            (self.reopen(interface)).map_err(|cause| Error::io(action, cause))
        });
        let was_needed = std::mem::replace(&mut self.rejoin.is_needed, outcome.is_err());
        let event = match outcome {
            Ok(()) => PortEvent::Joined(self.route(self.group)),
            Err(_) if was_needed => return,
            // Not `Left`, which would hold a publisher back: its packets are lost as on a wire.
            Err(cause) => PortEvent::Warning(Error::new(
                ErrorKind::Unreachable,
                format!("out of the group until its interface is back: {cause}"),
            )),
        };
        self.events.push_back(event);
    }

    /// Moves the sockets to `interface`. Peers know us by our port, so that stays if it can.
    fn reopen(&mut self, interface: Interface) -> io::Result<()> {
        let Rejoin { options, role, .. } = &*self.rejoin;
        let peers = self.peers.iter_mut().map(|(_, peer)| peer);
        for address in peers.chain([&mut self.group]) {
            if let SocketAddr::V6(address) = address
                && address.scope_id() != 0
            {
                address.set_scope_id(interface.index);
            }
        }
        // First: closing a member leaves the group on whatever interface has its index by then.
        // The close alone may come late, since the other thread's `ppoll` keeps a socket open.
        if let Some(member) = self.member.take() {
            let index = self.interface.index;
            let _ = match self.group.ip() {
                IpAddr::V4(ip) => {
                    member.leave_multicast_v4_n(&ip, &InterfaceIndexOrAddress::Index(index))
                }
                IpAddr::V6(ip) => member.leave_multicast_v6(&ip, index),
            };
        }
        self.to_group = None;
        let bound = self.own.local_addr()?.as_socket();
        let port = bound.map_or(0, |bound| bound.port());
        if bound == Some(interface.socket(port)) {
            set_multicast_egress(&self.own, &interface, options)?;
        } else {
            let own = open_own(&interface, port, options);
            self.own = own.or_else(|_| open_own(&interface, 0, options))?;
        }
        match role {
            GroupRole::Receiver => {
                self.member = Some(open_member(self.group, &interface, options)?)
            }
            GroupRole::Sender => {
                let socket = open_to_group(&self.own, self.group, &interface, options)?;
                let outgoing = SendBatch::new(&socket, self.mtu);
                self.to_group = Some((socket, outgoing));
            }
        }
        (self.interface, self.send_error) = (interface, None);
        Ok(())
    }

    /// The queue that leads to `to`, and the address to give it.
    #[inline]
    fn queue_for(&mut self, to: PeerHandle) -> (&mut SendBatch, Option<SocketAddr>) {
        match (self.peers[to.0 as usize], &mut self.to_group) {
            (to, Some((_, outgoing))) if to == self.group => (outgoing, None),
            (to, _) => (&mut self.outgoing, Some(to)),
        }
    }

    #[cold]
    fn report(&mut self, cause: io::Error) {
        if std::mem::replace(&mut self.send_error, cause.raw_os_error()) != self.send_error {
            let error = Error::io(format_args!("send on {}", self.interface), cause);
            self.events.push_back(PortEvent::Warning(error));
        }
    }
}

impl Datagram for UdpPort {
    #[inline]
    fn send(&mut self, to: PeerHandle, packet: &[u8]) -> bool {
        if self.queue_for(to).0.is_full() {
            self.flush();
        }
        let (outgoing, to) = self.queue_for(to);
        outgoing.push(to, packet)
    }

    #[inline]
    fn flush(&mut self) {
        while let Some((socket, outgoing)) = &mut self.to_group
            && let Err(cause) = outgoing.send(socket)
        {
            self.report(cause);
        }
        while let Err(cause) = self.outgoing.send(&self.own) {
            self.report(cause);
        }
    }

    fn receive(&mut self) -> usize {
        let Some(member) = &self.member else {
            let now = Instant::now();
            if self.rests_until.is_some_and(|until| now < until) {
                return 0;
            }
            let count = self.incoming.receive(&self.own);
            self.rests_until = (count == 0).then(|| now + REST);
            return count;
        };
        self.polls += 1;
        if self.polls >= OWN_SOCKET_TURN {
            let count = self.incoming.receive(&self.own);
            // Names come in bursts. While they do, the group still has every third poll.
            self.polls = match (count, self.polls) {
                (0, _) => 0,
                (_, OWN_SOCKET_TURN) => OWN_SOCKET_TURN,
                _ => OWN_SOCKET_TURN - 2,
            };
            if count > 0 {
                return count;
            }
        }
        self.incoming.receive(member)
    }

    #[inline]
    fn packet(&self, index: usize) -> &[u8] {
        self.incoming.packet(index)
    }

    fn source(&self, index: usize) -> PeerAddress {
        peer_address(self.incoming.sender(index))
    }

    fn route_back(&mut self, index: usize) -> Result<DatagramRoute> {
        let sender = self.incoming.sender(index);
        Ok(self.route(sender.ok_or_else(|| Error::new(ErrorKind::Io, "a packet has no sender"))?))
    }

    fn forget(&mut self, peer: PeerHandle) {
        self.peers.remove(peer.0 as usize);
    }

    #[inline]
    fn event(&mut self) -> Option<PortEvent> {
        self.events.pop_front()
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        self.flush();
        let is_group_flushed = self
            .to_group
            .iter()
            .all(|(_, outgoing)| outgoing.is_empty());
        if now >= self.rejoin.check_at {
            self.rejoin.check_at = now + CHECK_INTERVAL;
            self.check_interface();
            if let Some(cause) = self.incoming.failure.take() {
                let error = Error::io(format_args!("receive on {}", self.interface), cause);
                self.events.push_back(PortEvent::Warning(error));
            }
            // Nobody may sleep on the old sockets.
            if !self.events.is_empty() {
                return Some(now);
            }
        }
        (!is_group_flushed || !self.outgoing.is_empty()).then(|| now + FLUSH_AGAIN)
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) {
        descriptors.extend(self.sockets().map(|socket| socket.as_raw_fd()));
        // The poll before the sleep must look at both.
        (self.polls, self.rests_until) = (OWN_SOCKET_TURN - 1, None);
    }

    fn woken(&mut self) {
        (self.polls, self.rests_until) = (OWN_SOCKET_TURN - 1, None);
    }
}
