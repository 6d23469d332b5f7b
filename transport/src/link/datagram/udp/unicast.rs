//! A port to single peers, with a connected socket for each.
//!
//! Such a socket keeps its route, knows the path's MTU, hears when the peer's port has closed, and
//! has a receive buffer that no other peer can fill.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Instant;

use rustix::net::sockopt;
use slab::Slab;
use socket2::Socket;
use verbus_proto::retransmit::PeerAddress;

use super::batches::{ReceiveBatch, SendBatch, SendLimits, enable_gro};
use super::listener::{ConnectRequest, Recipient, listen};
use super::query::{Found, Query};
use super::socket::{FLUSH_AGAIN, REST, datagram_len_max, depth, open, peer_address};
use super::socket_set::SocketSet;
use crate::config::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::link::datagram::{Datagram, DatagramRoute, PeerHandle, PortEvent, Unicast};
use crate::link::{FabricContext, LinkRequestId, ServiceId};
use crate::listen::ports::{ListenGuard, Listeners, dial_error};
use crate::runtime::Runtime;
use crate::runtime::clock::earlier;
use crate::runtime::mailbox::Mailbox;

/// Requests to connect that may wait for the polling thread.
const REQUESTS_MAX: usize = 1024;

/// The empty batches that are kept: one that all peers use in turn, and one for when the kernel has
/// had no room for that.
const SPARE_BATCHES_MAX: usize = 2;

struct Peer {
    socket: Socket,
    remote: SocketAddr,
    /// Known with the route. Until then the socket belongs to a query.
    limits: Option<SendLimits>,
    /// If it brings no messages, when it is next worth reading.
    rests_until: Option<Instant>,
}

/// Where the current batch came from.
enum Origin {
    Peer(usize, SocketAddr),
    Listener(Box<ConnectRequest>),
    Nowhere,
}

/// One thread's port for `udp://` with a host's address.
pub struct UdpUnicastPort {
    peers: Slab<Peer>,
    sockets: SocketSet,
    incoming: ReceiveBatch,
    origin: Origin,
    /// The peers that have packets queued, with those packets.
    unflushed: Vec<(usize, SendBatch)>,
    spare: Vec<SendBatch>,
    /// By the peer whose socket they use.
    queries: HashMap<usize, Query>,
    /// No query is to be repeated before this.
    queries_due: Option<Instant>,
    events: VecDeque<PortEvent>,
    requests: Arc<Mailbox<Box<ConnectRequest>>>,
    listens: HashMap<LinkRequestId, ListenGuard<Recipient>>,
    runtime: Arc<Runtime>,
}

impl UdpUnicastPort {
    /// Makes a port. It opens no socket until it listens or resolves.
    pub fn new(context: &FabricContext) -> Result<Self> {
        Ok(Self {
            peers: Slab::new(),
            sockets: SocketSet::new()
                .map_err(|cause| Error::io("make an epoll instance", cause))?,
            incoming: ReceiveBatch::new(),
            origin: Origin::Nowhere,
            unflushed: Vec::with_capacity(SPARE_BATCHES_MAX),
            spare: Vec::with_capacity(SPARE_BATCHES_MAX),
            queries: HashMap::new(),
            queries_due: None,
            events: VecDeque::new(),
            requests: Mailbox::new(REQUESTS_MAX, Arc::clone(&context.wakeup)),
            listens: HashMap::new(),
            runtime: Arc::clone(&context.runtime),
        })
    }

    fn add(&mut self, socket: Socket, remote: SocketAddr) -> io::Result<usize> {
        enable_gro(&socket);
        // What a whole window needs, where the kernel allows it.
        socket.set_send_buffer_size(socket.recv_buffer_size()? / 2)?;
        let key = self.peers.insert(Peer {
            socket,
            remote,
            limits: None,
            rests_until: None,
        });
        let inserted = self.sockets.insert(key, |key| &self.peers[key].socket);
        inserted.inspect_err(|_| self.remove(key)).map(|()| key)
    }

    fn remove(&mut self, key: usize) {
        self.sockets.remove(key, &self.peers.remove(key).socket);
        self.unflushed.retain(|(other, _)| *other != key);
        self.queries.remove(&key);
    }

    /// Makes a peer's socket ready for a link, or else removes it.
    fn route(&mut self, key: usize, cookie: u64) -> io::Result<DatagramRoute> {
        let route = self.peers[key].route(PeerHandle(key as u32), cookie);
        route.inspect_err(|_| self.remove(key))
    }

    fn start_query(&mut self, address: &Address, mut query: Query) -> io::Result<()> {
        let socket = open(address.socket, &address.options)?;
        socket.connect(&address.socket.into())?;
        let remote = socket.peer_addr()?;
        // Redialling a dead local port can in the end be given that very port, and reach itself.
        if remote == socket.local_addr()? {
            return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED));
        }
        query.send(&socket, Instant::now())?;
        let key = self.add(socket, remote.as_socket().unwrap_or(address.socket))?;
        self.queries_due = earlier(self.queries_due, Some(query.due));
        self.queries.insert(key, query);
        Ok(())
    }

    /// Takes the current batch, which is from a socket that belongs to a query.
    #[cold]
    fn take_answers(&mut self, key: usize, count: usize) {
        let (query, socket) = (&self.queries[&key], &self.peers[key].socket);
        let mut packets = (0..count).map(|index| self.incoming.packet(index));
        if let Some(outcome) = packets.find_map(|packet| query.take(socket, packet)) {
            self.finish_query(key, outcome);
        }
    }

    fn finish_query(&mut self, key: usize, outcome: Result<Found>) {
        let Some(Query { request_id, .. }) = self.queries.remove(&key) else {
            return;
        };
        let outcome = outcome.inspect_err(|_| self.remove(key));
        let resolved = outcome.and_then(|found| {
            let route = self.route(key, found.cookie).map_err(unreachable)?;
            Ok(PortEvent::Resolved(request_id, route, found.key))
        });
        let event = resolved.unwrap_or_else(|error| PortEvent::Unresolved(request_id, error));
        self.events.push_back(event);
    }

    /// Takes a socket's error. For a link, any but a closed port counts as a lost packet.
    #[cold]
    fn take_failure(&mut self, key: usize, cause: io::Error) {
        if self.queries.contains_key(&key) {
            self.finish_query(key, Err(unreachable(cause)));
        } else if cause.kind() == io::ErrorKind::ConnectionRefused {
            self.events
                .push_back(PortEvent::Closed(PeerHandle(key as u32)));
        }
    }

    #[cold]
    fn repeat_queries(&mut self, now: Instant) {
        let mut failures = Vec::new();
        for (key, query) in self.queries.iter_mut().filter(|(_, it)| it.due <= now) {
            let sent = query.send(&self.peers[*key].socket, now);
            failures.extend(sent.err().map(|cause| (*key, cause)));
        }
        for (key, cause) in failures {
            self.take_failure(key, cause);
        }
        self.queries_due = self.queries.values().map(|query| query.due).min();
    }

    /// Sends the batch at `place` among the unflushed, which it leaves if the kernel has room for all.
    #[inline]
    fn flush_batch(&mut self, place: usize) {
        let key = self.unflushed[place].0;
        while let Err(cause) = self.unflushed[place].1.send(&self.peers[key].socket) {
            self.take_failure(key, cause);
        }
        if self.unflushed[place].1.is_empty() {
            let (_, batch) = self.unflushed.swap_remove(place);
            self.peers[key].limits = Some(batch.limits);
            if self.spare.len() < SPARE_BATCHES_MAX {
                self.spare.push(batch);
            }
        }
    }

    #[inline]
    fn place_of(&self, key: usize) -> Option<usize> {
        self.unflushed.iter().rposition(|(other, _)| *other == key)
    }

    /// Starts a batch for a peer, and returns its place. The last peer's is sent first, since each
    /// socket takes a system call of its own anyway.
    #[inline]
    fn start_batch(&mut self, key: usize, limits: SendLimits) -> usize {
        if let Some(last) = self.unflushed.len().checked_sub(1) {
            self.flush_batch(last);
        }
        let spare = self.spare.pop().filter(|batch| batch.fits(limits));
        let mut batch = spare.unwrap_or_else(|| SendBatch::with(limits));
        batch.limits = limits;
        self.unflushed.push((key, batch));
        self.unflushed.len() - 1
    }

    /// Fetches a batch from some socket, and returns whose it is and its size.
    #[inline]
    fn fetch(&mut self) -> Option<(usize, usize)> {
        let mut fetched = None;
        self.sockets.read_one(|key| {
            let peer = &mut self.peers[key];
            let now = peer.rests_until.map(|_| Instant::now());
            if now < peer.rests_until {
                return false;
            }
            let count = self.incoming.receive(&peer.socket);
            if count == 0 {
                peer.rests_until = now.map(|now| now + REST);
            }
            fetched = (count > 0 || self.incoming.failure.is_some()).then_some((key, count));
            fetched.is_some()
        });
        fetched
    }
}

impl Peer {
    fn route(&mut self, peer: PeerHandle, cookie: u64) -> io::Result<DatagramRoute> {
        // If the path narrows later, the kernel splits our packets into fragments.
        let path_mtu = match self.remote {
            SocketAddr::V4(_) => sockopt::ip_mtu(&self.socket)?,
            SocketAddr::V6(_) => sockopt::ipv6_mtu(&self.socket)?,
        };
        let mtu = datagram_len_max(path_mtu as usize, self.remote);
        self.limits = Some(SendLimits::of(&self.socket, mtu));
        let name =
            |end: SocketAddr| SocketAddr::new(end.ip().to_canonical(), end.port()).to_string();
        Ok(DatagramRoute {
            peer,
            mtu,
            depth: depth(self.socket.recv_buffer_size()?, mtu),
            cookie,
            local: (self.socket.local_addr()?.as_socket()).map_or_else(String::new, name),
            remote: name(self.remote),
        })
    }
}

fn unreachable(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::ConnectionRefused => {
            Error::new(ErrorKind::Unreachable, "nothing listens on that UDP port")
        }
        _ => dial_error(cause),
    }
}

impl Datagram for UdpUnicastPort {
    #[inline]
    fn send(&mut self, to: PeerHandle, packet: &[u8]) -> bool {
        let key = to.0 as usize;
        if let Some(place) = self.place_of(key)
            && self.unflushed[place].1.is_full()
        {
            self.flush_batch(place);
        }
        let Some(limits) = self.peers[key].limits else {
            return true;
        };
        let place = (self.place_of(key)).unwrap_or_else(|| self.start_batch(key, limits));
        self.unflushed[place].1.push(None, packet)
    }

    #[inline]
    fn flush(&mut self) {
        for place in (0..self.unflushed.len()).rev() {
            self.flush_batch(place);
        }
    }

    #[inline]
    fn receive(&mut self) -> usize {
        if self.incoming.has_unread()
            && let Origin::Peer(key, _) = self.origin
        {
            match self.peers.get(key).filter(|peer| peer.limits.is_some()) {
                Some(peer) => return self.incoming.receive(&peer.socket),
                None => self.incoming.discard_unread(),
            }
        }
        // By turns, so that neither a flood of requests nor a busy link starves the other.
        let was_listener = matches!(self.origin, Origin::Listener(_));
        if was_listener {
            self.origin = Origin::Nowhere;
        } else if self.requests.has_mail()
            && let Some(request) = self.requests.take()
        {
            self.origin = Origin::Listener(request);
            return 1;
        }
        let Some((key, count)) = self.fetch() else {
            return if was_listener { self.receive() } else { 0 };
        };
        self.origin = Origin::Peer(key, self.peers[key].remote);
        if let Some(cause) = self.incoming.failure.take() {
            self.take_failure(key, cause);
        } else if self.peers[key].limits.is_none() {
            self.take_answers(key, count);
        } else {
            return count;
        }
        0
    }

    #[inline]
    fn packet(&self, index: usize) -> &[u8] {
        match &self.origin {
            Origin::Listener(request) => &request.packet,
            _ => self.incoming.packet(index),
        }
    }

    fn source(&self, _index: usize) -> PeerAddress {
        peer_address(match &self.origin {
            Origin::Peer(_, remote) => Some(*remote),
            Origin::Listener(request) => Some(request.ends.remote),
            Origin::Nowhere => None,
        })
    }

    fn route_back(&mut self, _index: usize) -> Result<DatagramRoute> {
        let Origin::Listener(request) = &self.origin else {
            let message = "that socket has a link already; dial from another";
            return Err(Error::new(ErrorKind::InUse, message));
        };
        let (socket, remote) = (request.socket.connect(&request.ends), request.ends.remote);
        let key = socket.and_then(|socket| self.add(socket, remote));
        (key.and_then(|key| self.route(key, 0)))
            .map_err(|cause| Error::io("accept a connection", cause))
    }

    fn answer(&mut self, _index: usize, packet: &[u8]) {
        match &self.origin {
            Origin::Listener(request) => request.socket.answer(&request.ends, packet),
            Origin::Peer(key, _) if self.peers.contains(*key) => {
                self.send(PeerHandle(*key as u32), packet);
            }
            _ => {}
        }
    }

    fn forget(&mut self, peer: PeerHandle) {
        if let Some(place) = self.place_of(peer.0 as usize) {
            self.flush_batch(place);
        }
        self.remove(peer.0 as usize);
        // Its number may be used again.
        (self.events)
            .retain(|event| !matches!(event, PortEvent::Closed(closed) if *closed == peer));
    }

    #[inline]
    fn event(&mut self) -> Option<PortEvent> {
        self.events.pop_front()
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        self.flush();
        if self.queries_due.is_some_and(|due| due <= now) {
            self.repeat_queries(now);
        }
        if !self.events.is_empty() || self.incoming.has_unread() {
            return Some(now);
        }
        let flush_at = (!self.unflushed.is_empty()).then(|| now + FLUSH_AGAIN);
        earlier(self.queries_due, flush_at)
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) {
        self.sockets.arm(descriptors, |key| &self.peers[key].socket);
    }
}

impl Unicast for UdpUnicastPort {
    const IS_ON_SOCKETS: bool = true;

    fn listen(
        &mut self,
        request_id: LinkRequestId,
        address: &Address,
        service_id: ServiceId,
        key: u64,
    ) -> Result<u16> {
        let mailbox = Arc::clone(&self.requests);
        let listeners = self.runtime.singleton::<Listeners<Recipient>>();
        let guard = listeners.open(
            address,
            service_id,
            Recipient { mailbox, key },
            |services| listen(&self.runtime.control, address, services),
        )?;
        let port = guard.port();
        self.listens.insert(request_id, guard);
        Ok(port)
    }

    fn resolve(
        &mut self,
        request_id: LinkRequestId,
        address: &Address,
        service_id: ServiceId,
    ) -> Result<()> {
        let query = Query::new(request_id, service_id, &address.options);
        // A route or a descriptor may be there for the next attempt.
        if let Err(cause) = self.start_query(address, query) {
            self.events
                .push_back(PortEvent::Unresolved(request_id, unreachable(cause)));
        }
        Ok(())
    }

    #[inline]
    fn has_more(&self) -> bool {
        self.sockets.has_ready()
    }

    fn expect_no_messages(&mut self, peer: PeerHandle) {
        self.peers[peer.0 as usize].rests_until = Some(Instant::now());
    }

    fn cancel(&mut self, request_id: LinkRequestId) {
        self.listens.remove(&request_id);
        let query = self
            .queries
            .iter()
            .find(|(_, it)| it.request_id == request_id);
        if let Some((&key, _)) = query {
            self.remove(key);
        }
    }
}
