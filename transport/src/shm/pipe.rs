//! Requests and replies in shared memory: a pair of rings for each client and lane, so that no
//! two writers ever contend.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use verbus_mempool::ring::{
    FastWriter, Geometry, IdlePages, Memory, Read, Reader, Reservation, Writer,
};
use verbus_mempool::user::Span;
use verbus_proto::offset::Sample;
use verbus_proto::time::Nanos;
use verbus_proto::wire::handshake::{Answer, Hello, Purpose};
use verbus_proto::wire::record::{Kind, copy_short};

use super::acceptor::{AcceptHandler, Acceptor, failure_answer};
use super::access::{AccessGuard, AccessLink, DriverCell};
use super::connector::{ConnectHandler, ConnectorHandle, start_connector};
use super::placing::Placing;
use super::ring_end::{Gone, GoneGuard, SLOT, open_ring, read_pipe};
use super::slots::{HangUpGuard, Slot, Slots};
use crate::access::Driver;
use crate::config::Address;
use crate::error::{Error, ErrorKind, Result, protocol};
use crate::events::{Peer, Role};
use crate::runtime::Runtime;
use crate::runtime::control::{Spawner, TaskHandle};
use crate::runtime::discovery::{DiscoveryDir, LocalSocket};
use crate::runtime::mailbox::Mailbox;
use crate::runtime::steady;
use crate::runtime::wakeup::Wakeup;
use crate::shm::ready_bitmap::ReadyBitmap;
use crate::state::lane::{LaneInfo, body_len_max, head_len, service_taken};
use crate::state::node::{EndpointCounters, NodeState};
use crate::state::peer::ConnectedPeer;
use crate::state::receives::{Receives, count_copy};
use crate::stats::Row;

const ARRIVALS_MAX: usize = 1024;

pub(crate) struct ShmSender {
    writer: Writer,
    fast_path: FastWriter,
    peer: Arc<Wakeup>,
    gone: Gone,
    /// The longest body, for which loans must leave room.
    len_max: usize,
    row: Row,
    driver: DriverCell,
    /// A client's: the server's ready bitmap, and our slot in it.
    bitmap: Option<(ReadyBitmap, usize)>,
}

impl ShmSender {
    pub fn driver(&self) -> Rc<dyn Driver> {
        self.driver.get()
    }

    #[inline]
    pub fn send<const N: usize>(
        &mut self,
        kind: Kind,
        tag: u32,
        head: [u64; N],
        bytes: &[u8],
    ) -> bool {
        let is_sent =
            self.write_fast(kind, tag, head, bytes) || self.write_any(kind, tag, head, bytes);
        self.wake_if_asleep();
        is_sent
    }

    /// The same, with `body` after the `header`. The peer can copy it out as it is copied in.
    pub fn send_from<const N: usize>(
        &mut self,
        kind: Kind,
        tag: u32,
        head: [u64; N],
        header: &[u8],
        body: &Span,
    ) -> bool {
        let start = 8 * N + header.len();
        let reserved = self.writer().claim_reserved(start, body.bytes());
        let is_in_place = reserved.is_some();
        let claim = reserved.or_else(|| self.writer.claim(start + body.len()));
        let is_sent = claim.is_some();
        if let Some(mut claim) = claim {
            // SAFETY: the claim is the writer's latest throughout.
            unsafe {
                if is_in_place {
                    fill(claim.start(start), head, header);
                } else {
                    claim.align(start, body.address() as usize);
                    fill(claim.start(start), head, header);
                    self.writer.announce(&claim, kind, tag);
                    self.wake_if_asleep();
                    self.writer.fill_end(&claim, body.bytes());
                    count_copy(&self.row, body.len());
                }
                self.writer.commit(claim, kind, tag);
            }
        }
        self.wake_if_asleep();
        is_sent
    }

    /// Lends space for a large payload, which `send_from` then leaves where it is.
    pub fn reserve(&mut self, kind: Kind, len: usize) -> Option<Reservation> {
        let spare = self.len_max;
        self.writer().reserve(head_len(kind), len, spare)
    }

    #[inline(always)]
    fn wake_if_asleep(&self) {
        let memory = self.fast_path.memory();
        if memory.has_sleepers() && memory.take_sleepers().count() > 0 {
            self.wake_reader();
        }
    }

    #[cold]
    fn wake_reader(&self) {
        if self
            .bitmap
            .as_ref()
            .is_none_or(|(bitmap, slot)| bitmap.mark(*slot))
        {
            self.peer.wake();
        }
    }

    #[inline(always)]
    fn write_fast<const N: usize>(
        &self,
        kind: Kind,
        tag: u32,
        head: [u64; N],
        bytes: &[u8],
    ) -> bool {
        if let [id] = head[..] {
            return self.fast_path.write(kind, tag, Some(id), bytes);
        }
        let Some(mut claim) = self.fast_path.claim(8 * N + bytes.len()) else {
            return false;
        };
        fill(claim.body_mut(), head, bytes);
        claim.commit(kind, tag);
        true
    }

    #[inline(never)]
    fn write_any<const N: usize>(
        &mut self,
        kind: Kind,
        tag: u32,
        head: [u64; N],
        bytes: &[u8],
    ) -> bool {
        let len = 8 * N + bytes.len();
        let is_sent = (self.writer()).write(kind, tag, len, |body| fill(body, head, bytes));
        if is_sent {
            // SAFETY: it is for this ring, and whatever writes goes through `writer`.
            unsafe { self.writer.open_fast_path(&self.fast_path, len) };
        }
        is_sent
    }

    fn writer(&mut self) -> &mut Writer {
        if self.fast_path.is_open() {
            // SAFETY: `write_any` had this writer open it.
            unsafe { self.writer.close_fast_path(&self.fast_path, 0) };
        }
        &mut self.writer
    }

    pub fn has_room(&mut self, len: usize) -> bool {
        self.writer().claim(len).is_some()
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.gone.get()
    }

    pub fn request_wake(&self, on: bool) -> bool {
        self.writer.request_wake(on)
    }
}

#[inline(always)]
fn fill<const N: usize>(body: &mut [u8], head: [u64; N], bytes: &[u8]) {
    let (first, rest) = body.split_at_mut(8 * N);
    first.copy_from_slice(head.map(u64::to_le_bytes).as_flattened());
    copy_short(rest, bytes);
}

pub(crate) struct ShmReceiver {
    reader: Reader,
    memory: Memory,
    peer: Arc<Wakeup>,
    gone: Gone,
    pub presence: ConnectedPeer,
    /// A server's: the client's slot.
    slot: Option<Arc<Slot>>,
    /// Set by the endpoint that adopts it.
    placing: Option<Placing>,
    access: Arc<AccessLink>,
}

impl ShmReceiver {
    #[inline(always)]
    pub fn next(&mut self) -> Result<Read<'_>> {
        if self.reader.must_publish() {
            self.pause();
        }
        if self.gone.get() && !self.reader.is_ready() {
            return Err(Gone::error());
        }
        let read = match self.placing.as_mut().filter(|it| it.is_used()) {
            Some(placing) => placing.read(&mut self.reader, |large| {
                matches!(large.kind, Kind::REQUEST | Kind::REPLY).then(|| head_len(large.kind))
            }),
            None => self.reader.read(),
        };
        if matches!(read, Ok(Read::Empty)) {
            self.access.poll();
        }
        read.map_err(protocol)
    }

    /// Has large payloads read straight into an endpoint's posted memory.
    pub fn receive_into(&mut self, receives: &Arc<Receives>) {
        self.placing = Some(Placing::new(receives, &self.presence));
    }

    #[inline(always)]
    pub fn pause(&mut self) {
        self.placing.iter_mut().for_each(Placing::settle);
        if self.reader.publish(0) {
            self.peer.wake();
        }
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        self.reader.is_ready() || self.gone.get() || {
            self.access.attend();
            false
        }
    }

    pub fn request_wake(&self, on: bool) -> bool {
        self.access.set_asleep(on);
        self.memory.request_wake(SLOT, on)
    }
}

/// Both halves of a connection, and who is at its other end.
pub(crate) struct ShmPipe(pub ShmSender, pub ShmReceiver, pub Peer);

/// What the control thread keeps of a pipe until the peer hangs up.
struct PipeGuard {
    // Dropped first, so that the thread which `gone` wakes finds its transfers ended.
    access: AccessGuard,
    gone: GoneGuard,
    idle_pages: Arc<IdlePages>,
}

impl PipeGuard {
    fn give_back_pages(&self) {
        let now = Instant::now();
        self.idle_pages.give_back(now, [SLOT].into_iter(), u64::MAX);
        self.access.give_back_pages(now);
    }
}

/// Makes our ring, and sends it with `handshake` and, from a server, its ready bitmap.
fn offer_ring(
    node: &NodeState,
    connection: &LocalSocket,
    handshake: &[u8],
    bitmap: Option<&OwnedFd>,
) -> std::io::Result<Writer> {
    let options = &node.address.options;
    // A server may have hundreds of these, and few requests are in flight on each.
    let ring = (options.ring / 4).max(64 << 10);
    let len_max = body_len_max(options);
    let geometry = Geometry::new(ring, len_max, 0, false).with_spare(len_max);
    let (memory, files) = Memory::create(geometry)?;
    // SAFETY: the memory is new.
    let mut writer = unsafe { Writer::new(memory, 0) };
    writer.admit(SLOT);
    let mut files = Vec::from_iter(files.iter().map(AsFd::as_fd));
    files.push(node.wakeup.as_fd());
    files.extend(bitmap.map(AsFd::as_fd));
    connection.send(handshake, &files)?;
    Ok(writer)
}

/// A peer's ring, ready to read.
struct PeerRing(Reader, Memory, Arc<Wakeup>);

impl PeerRing {
    fn open(node: &NodeState, files: Vec<OwnedFd>) -> Result<Self> {
        let ((memory, wakeup), options) = (open_ring(files)?, &node.address.options);
        let reader = read_pipe(&memory, body_len_max(options), options.copy)?;
        Ok(Self(reader, memory, Arc::new(wakeup)))
    }

    fn join(
        self,
        writer: Writer,
        node: &Arc<NodeState>,
        (socket, spawner): (&LocalSocket, &Spawner),
        name: &str,
        peer: Peer,
    ) -> (ShmPipe, PipeGuard) {
        let (Self(reader, memory, wakeup), gone) = (self, Gone::default());
        let presence = ConnectedPeer::new(node, name, peer.clone(), node.counters.row());
        let access = AccessLink::new(node, socket, spawner, presence.row());
        let guard = PipeGuard {
            access: AccessGuard(Arc::clone(&access)),
            gone: gone.guard(&node.wakeup),
            idle_pages: writer.idle_pages(),
        };
        let sender = ShmSender {
            fast_path: FastWriter::new(writer.memory(), usize::MAX),
            writer,
            peer: Arc::clone(&wakeup),
            gone: gone.clone(),
            len_max: body_len_max(&node.address.options),
            row: presence.row().clone(),
            driver: DriverCell::new(&access),
            bitmap: None,
        };
        (
            ShmPipe(
                sender,
                ShmReceiver {
                    reader,
                    memory,
                    peer: wakeup,
                    gone,
                    presence,
                    slot: None,
                    placing: None,
                    access,
                },
                peer,
            ),
            guard,
        )
    }
}

fn servers_prefix(address: &Address) -> String {
    format!("{}@srv.", address.name)
}

/// Service names are too long for a socket's path, so it has their hash.
fn service_prefix(address: &Address, service: &str) -> String {
    format!(
        "{}{:08x}.",
        servers_prefix(address),
        verbus_proto::wire::topic::hash(service.as_bytes())
    )
}

/// A server's source of clients.
pub(crate) struct ShmServer {
    arrivals: Arc<Mailbox<(usize, Box<ShmPipe>)>>,
    slots: Arc<Slots>,
    _task: TaskHandle,
}

impl ShmServer {
    pub fn open(runtime: &Runtime, node: &Arc<NodeState>, service: &str) -> Result<Self> {
        let arrivals = Mailbox::new(ARRIVALS_MAX, Arc::clone(&node.wakeup));
        let slots = Slots::create()
            .map_err(|cause| Error::io("make a ready bitmap", cause).at(&node.address))?;
        let handler = ServerHandler {
            node: Arc::clone(node),
            service: service.into(),
            arrivals: Arc::clone(&arrivals),
            slots: Arc::clone(&slots),
            spawner: runtime.control.spawner(),
        };
        let prefix = format!(
            "{}{}.",
            service_prefix(&node.address, service),
            node.address.options.lane
        );
        let acceptor = Acceptor::open(node, prefix, crate::util::random_id(), handler)
            .map_err(|cause| cause.at(&node.address))?;
        if acceptor.has_duplicate() {
            return Err(service_taken(&node.address, service));
        }
        Ok(Self {
            arrivals,
            slots,
            _task: runtime.control.spawn(acceptor),
        })
    }

    #[inline]
    pub fn has_updates(&self) -> bool {
        self.arrivals.has_mail()
    }

    #[inline]
    pub fn bitmap(&self) -> &ReadyBitmap {
        &self.slots.bitmap
    }

    /// A new client, and its slot.
    pub fn next(&self) -> Option<(usize, ShmPipe)> {
        let (slot, halves) = self.arrivals.take()?;
        Some((slot, *halves))
    }
}

struct ServerHandler {
    node: Arc<NodeState>,
    service: String,
    arrivals: Arc<Mailbox<(usize, Box<ShmPipe>)>>,
    slots: Arc<Slots>,
    spawner: Spawner,
}

impl AcceptHandler for ServerHandler {
    const PEER: Role = Role::Client;
    /// Dropped in this order, so that the server finds the client gone when it looks.
    type Accepted = (PipeGuard, HangUpGuard);

    fn admit(
        &mut self,
        connection: &LocalSocket,
        peer: Peer,
        hello: Hello,
        files: Vec<OwnedFd>,
    ) -> Result<Self::Accepted, Answer> {
        if !matches!(&hello.purpose, Purpose::Call { service } if *service == self.service) {
            return Err(Answer::UnknownService(format!(
                "unknown service; the server has: {}",
                self.service
            )));
        }
        let slot = self.slots.take().filter(|_| self.arrivals.room() > 0);
        let slot = slot.ok_or_else(|| Answer::Absent("the server is not polling".into()))?;
        let theirs = PeerRing::open(&self.node, files)
            .map_err(|cause| Answer::Refused(cause.to_string()))?;
        let options = &self.node.address.options;
        let answer = Answer::Lane {
            lane: options.lane,
            lanes: options.lanes,
            len_max: options.max_message as u32,
            slot: slot.0 as u16,
            clock: steady::now(),
        };
        let writer = offer_ring(
            &self.node,
            connection,
            &self.node.acceptance(&answer),
            Some(&self.slots.file),
        )
        .map_err(|cause| failure_answer("make a ring", cause))?;
        let (mut halves, guard) = theirs.join(
            writer,
            &self.node,
            (connection, &self.spawner),
            &self.service,
            peer,
        );
        halves.1.slot = Some(Arc::clone(&slot));
        // There was room just now, and only this thread posts.
        let _ = self.arrivals.post((slot.0, Box::new(halves)));
        Ok((guard, HangUpGuard(slot, Arc::clone(&self.node.wakeup))))
    }

    fn hear(
        &mut self,
        (pipe, _): &mut Self::Accepted,
        _: &LocalSocket,
        bytes: &[u8],
        files: Vec<OwnedFd>,
    ) -> bool {
        pipe.access.hear(bytes, files).is_ok()
    }

    fn sample(&mut self, (pipe, _): &mut Self::Accepted) {
        pipe.give_back_pages();
    }
}

type LaneUpdate = Result<(LaneInfo, Box<ShmPipe>)>;

/// A client's source of lanes.
pub(crate) struct ShmClient {
    updates: Arc<Mailbox<LaneUpdate>>,
    connector: ConnectorHandle,
}

impl ShmClient {
    pub fn open(
        runtime: &Runtime,
        client: &EndpointCounters,
        address: &Address,
        service: &str,
    ) -> Result<Self> {
        let node = &client.node;
        let updates = Mailbox::new(ARRIVALS_MAX, Arc::clone(&node.wakeup));
        let handler = ClientHandler {
            node: Arc::clone(node),
            service: service.into(),
            address: address.clone(),
            name: client.name.clone(),
            has_looked: false,
            spawner: runtime.control.spawner(),
            updates: Arc::clone(&updates),
        };
        Ok(Self {
            updates,
            connector: start_connector(runtime, node, service_prefix(address, service), handler)?,
        })
    }

    #[inline]
    pub fn has_updates(&self) -> bool {
        self.updates.has_mail()
    }

    /// A lane that has connected, or why one has not.
    pub fn next(&self) -> Option<Result<(LaneInfo, ShmPipe)>> {
        Some(self.updates.take()?.map(|(info, halves)| (info, *halves)))
    }

    /// Hangs up on the lanes whose pipes have been dropped, and dials them again.
    pub fn redial(&self) {
        self.connector.wake();
    }
}

struct ClientHandler {
    node: Arc<NodeState>,
    service: String,
    /// The server's, which may be one place of the node's list.
    address: Address,
    /// The client's name in the statistics.
    name: String,
    /// Whether the client has been told of a look that found no server.
    has_looked: bool,
    spawner: Spawner,
    updates: Arc<Mailbox<LaneUpdate>>,
}

impl ConnectHandler for ClientHandler {
    const PEER: Role = Role::Server;
    /// Our ring, and when we offered it.
    type Requested = (Writer, Nanos);
    type Connected = PipeGuard;

    fn send_hello(&mut self, _: &str, connection: &LocalSocket) -> Result<Self::Requested> {
        let asked = steady::now();
        let purpose = Purpose::Call {
            service: self.service.clone(),
        };
        let hello = self.node.hello(purpose);
        offer_ring(&self.node, connection, &hello.encode(), None)
            .map(|writer| (writer, asked))
            .map_err(|cause| Error::io("offer a ring", cause))
    }

    fn accepted(
        &mut self,
        (writer, asked): Self::Requested,
        connection: &LocalSocket,
        peer: Peer,
        answer: Answer,
        mut files: Vec<OwnedFd>,
    ) -> Result<PipeGuard> {
        let Answer::Lane {
            lane,
            lanes,
            len_max,
            slot,
            clock,
        } = answer
        else {
            return Err(protocol("the peer is not a server"));
        };
        let clock = Sample {
            asked,
            looked: asked,
            read: steady::now(),
            theirs: clock,
        };
        let bitmap = files
            .pop()
            .ok_or_else(|| protocol("the server sent no ready bitmap"))?;
        let bitmap = ReadyBitmap::open(&bitmap)
            .map_err(|cause| Error::io("map the server's ready bitmap", cause))?;
        let (mut halves, guard) = PeerRing::open(&self.node, files)?.join(
            writer,
            &self.node,
            (connection, &self.spawner),
            &self.name,
            peer,
        );
        halves.0.bitmap = Some((bitmap, slot.into()));
        let posted = self.updates.post(Ok((
            LaneInfo {
                lane,
                lanes,
                len_max: len_max as usize,
                clock,
            },
            Box::new(halves),
        )));
        posted.map_err(|_| Error::new(ErrorKind::Exhausted, "the client is not being polled"))?;
        Ok(guard)
    }

    fn hear(&mut self, pipe: &mut PipeGuard, bytes: &[u8], files: Vec<OwnedFd>) -> bool {
        pipe.access.hear(bytes, files).is_ok()
    }

    fn has_given_up(pipe: &PipeGuard) -> bool {
        pipe.gone.is_unheard()
    }

    fn sample(&mut self, pipe: &mut PipeGuard) {
        pipe.give_back_pages();
    }

    fn failed(&mut self, cause: &Error) {
        // Failures repeat, and must leave room for the lanes that end them.
        if self.updates.room() > ARRIVALS_MAX - 8 {
            let _ = self.updates.post(Err(cause.clone()));
        }
    }

    fn found_none(&mut self, directory: &DiscoveryDir) -> Option<Error> {
        let ours = service_prefix(&self.address, &self.service);
        let is_live = |name: &String| matches!(LocalSocket::dial(directory, name), Ok(Some(_)));
        let servers = directory.list(&servers_prefix(&self.address));
        let is_unknown =
            !servers.iter().any(|name| name.starts_with(&ours)) && servers.iter().any(is_live);
        // No warning, as for one server, but a client with a list goes on to the next at once.
        if !is_unknown
            && self.node.address.is_list()
            && !std::mem::replace(&mut self.has_looked, true)
        {
            let message = format!("no server of `{}` is there", self.service);
            self.failed(&Error::new(ErrorKind::Unreachable, message).at(&self.address));
        }
        self.has_looked &= !is_unknown;
        is_unknown.then(|| {
            let service = &self.service;
            let message = format!("unknown service `{service}`; the servers here have other names");
            Error::new(ErrorKind::UnknownService, message)
        })
    }
}
