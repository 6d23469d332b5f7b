//! A fabric with a caller that sends numbered frames and checks those that it gets.

use std::collections::{BTreeMap, VecDeque};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_lab::TIMEOUT;
use verbus_mempool::user::{Owner, Span};
use verbus_transport::config::Address;
use verbus_transport::error::{Error, Result};
use verbus_transport::link::rc::RdmaFabric;
use verbus_transport::link::{
    Fabric, FabricContext, Frame, LinkEvent, LinkId, LinkRequestId, ServiceId,
};
use verbus_transport::runtime::Runtime;
use verbus_transport::runtime::wakeup::Wakeup;
use verbus_transport::stats::{Counter, Row};

/// The longest body that is offered, unless a test says otherwise.
const BODY_LEN: usize = 256 << 10;

/// What has arrived and is yet to be read.
enum Held {
    Frame(Frame),
    /// An offer's memory, which is `None` if it is discarded, and its length.
    Body(Option<Owner>, usize),
}

impl std::fmt::Debug for Held {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(["a frame", "a body"][usize::from(matches!(self, Self::Body(..)))])
    }
}

/// The record of an offer of `len` bytes. A link does not read it.
pub fn record(len: usize) -> Vec<u8> {
    [0, len as u64].map(u64::to_le_bytes).concat()
}

/// One link. Each way carries a stream of words that count up from 0.
#[derive(Debug)]
pub struct Peer {
    pub row: Row,
    pub local: String,
    pub sent: u64,
    pub received: u64,
    /// Bytes to have sent in the end.
    pub goal: u64,
    /// The most to put in one frame.
    pub frame_len: usize,
    /// The most to put in one offer.
    pub body_len: usize,
    pub is_paused: bool,
    /// Whether it discards the bodies that are offered.
    pub discards: bool,
    pub transferred: usize,
    /// How many of the held bodies have landed.
    landed: usize,
    /// A body that the link has had no room for.
    body: Option<Span>,
    /// The end of the last body that could not be offered.
    copies_to: u64,
    pub down: Option<Error>,
    held: VecDeque<Held>,
}

pub struct Host {
    pub fabric: RdmaFabric,
    pub runtime: Arc<Runtime>,
    pub peers: BTreeMap<LinkId, Peer>,
    pub failures: Vec<Error>,
    pub warnings: Vec<Error>,
    /// What each new link is to send.
    pub goal: u64,
    request_ids: u64,
    dials: BTreeMap<u64, (String, ServiceId)>,
}

impl Host {
    pub fn new() -> Self {
        Self::on(Runtime::new().unwrap())
    }

    /// Another thread's fabric in the same context.
    pub fn on(runtime: Arc<Runtime>) -> Self {
        let wakeup = Arc::new(Wakeup::new().unwrap());
        let fabric = RdmaFabric::new(FabricContext {
            runtime: runtime.clone(),
            wakeup,
        })
        .unwrap();
        let (peers, failures, warnings) = Default::default();
        Self {
            fabric,
            runtime,
            peers,
            failures,
            warnings,
            goal: 0,
            request_ids: 0,
            dials: BTreeMap::new(),
        }
    }

    pub fn listen(&mut self, address: &str, service_id: ServiceId) -> Result<u16> {
        self.request_ids += 1;
        self.fabric.listen(
            LinkRequestId(self.request_ids),
            &Address::parse(address)?,
            service_id,
        )
    }

    pub fn dial(&mut self, address: &str, service_id: ServiceId) -> Result<()> {
        self.request_ids += 1;
        self.dials
            .insert(self.request_ids, (address.into(), service_id));
        self.fabric.dial(
            LinkRequestId(self.request_ids),
            &Address::parse(address)?,
            service_id,
        )
    }

    /// Dials, and returns why that came to nothing.
    pub fn refusal(&mut self, address: &str, service_id: ServiceId) -> Error {
        self.dial(address, service_id).unwrap();
        until([self], |[host]| !host.failures.is_empty());
        self.failures.remove(0)
    }

    /// The link with the lowest id.
    pub fn peer(&mut self) -> &mut Peer {
        self.peers.values_mut().next().unwrap()
    }

    pub fn all(&self, holds: impl Fn(&Peer) -> bool) -> bool {
        self.peers.values().all(holds)
    }

    pub fn count(&self, counter: Counter) -> u64 {
        self.peers.values().map(|peer| peer.row.get(counter)).sum()
    }

    pub fn is_drained(&mut self) -> bool {
        let is_drained = |(link, peer): (&LinkId, &Peer)| {
            peer.sent == peer.goal && self.fabric.is_drained(*link)
        };
        self.peers.iter().all(is_drained)
    }

    /// Closes the links that `wanted` picks, and returns how many.
    pub fn close(&mut self, wanted: impl Fn(&Peer) -> bool) -> usize {
        let before = self.peers.len();
        self.peers.retain(|&link, peer| {
            let closes = wanted(peer);
            if closes {
                for held in peer.held.drain(..) {
                    if let Held::Frame(frame) = held {
                        self.fabric.release(link, frame);
                    }
                }
                self.fabric.close(link);
            }
            !closes
        });
        before - self.peers.len()
    }

    pub fn turn(&mut self) -> usize {
        let mut events = Vec::new();
        let work = self.fabric.poll(&mut events);
        self.fabric.tick(Instant::now());
        events.into_iter().for_each(|event| self.take(event));
        for (&link, peer) in &mut self.peers {
            peer.read(link, &mut self.fabric);
            peer.write(link, &mut self.fabric);
        }
        work
    }

    fn take(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Up(link, new) => {
                let peer = Peer {
                    row: new.row,
                    local: new.local,
                    sent: 0,
                    received: 0,
                    goal: self.goal,
                    frame_len: usize::MAX,
                    body_len: BODY_LEN,
                    is_paused: false,
                    discards: false,
                    transferred: 0,
                    landed: 0,
                    body: None,
                    copies_to: 0,
                    down: None,
                    held: VecDeque::new(),
                };
                assert!(self.peers.insert(link, peer).is_none());
            }
            LinkEvent::Frame(link, frame) => {
                let peer = self.peers.get_mut(&link).unwrap();
                assert!(peer.down.is_none());
                peer.held.push_back(Held::Frame(frame));
            }
            LinkEvent::Offer(link, frame) => {
                let len = usize::from_le_bytes(*frame.bytes().last_chunk().unwrap());
                self.fabric.release(link, frame);
                let peer = self.peers.get_mut(&link).unwrap();
                let mut memory = (!peer.discards).then(|| Owner::from(vec![0; len]));
                let into = memory.as_mut().and_then(|it| it.span_mut(0..len));
                self.fabric.take_offer(link, into);
                peer.held.push_back(Held::Body(memory, len));
            }
            LinkEvent::Landed(link) => self.peers.get_mut(&link).unwrap().landed += 1,
            LinkEvent::Transferred(link) => self.peers.get_mut(&link).unwrap().transferred += 1,
            LinkEvent::Down(link, error) => assert!(
                self.peers
                    .get_mut(&link)
                    .unwrap()
                    .down
                    .replace(*error)
                    .is_none()
            ),
            // A listener lets only so many shake hands at once, and the layer above dials again.
            LinkEvent::DialFailed(request_id, error)
                if error.to_string().contains("their handshake") =>
            {
                let (address, service_id) = self.dials.remove(&request_id.0).unwrap();
                self.dial(&address, service_id).unwrap();
            }
            LinkEvent::DialFailed(_, error) => self.failures.push(*error),
            LinkEvent::Warning(_, error) | LinkEvent::Copying(_, error) => {
                self.warnings.push(*error)
            }
            other => panic!("only a group reports {other:?}"),
        }
    }
}

impl Peer {
    pub fn send(&mut self, bytes: u64, frame_len: usize) {
        (self.goal, self.frame_len) = (self.goal + bytes, frame_len);
    }

    pub fn unread(&self) -> usize {
        self.held.len()
    }

    pub fn first_unread(&self) -> &Frame {
        let Held::Frame(frame) = &self.held[0] else {
            panic!("it is a body")
        };
        frame
    }

    fn read(&mut self, link: LinkId, fabric: &mut RdmaFabric) {
        let can_read = |it: &Self| match it.held.front() {
            Some(Held::Body(..)) => it.landed > 0,
            other => other.is_some(),
        };
        while !self.is_paused && can_read(self) {
            match self.held.pop_front().unwrap() {
                Held::Frame(frame) => {
                    self.check(frame.bytes());
                    fabric.release(link, frame);
                }
                Held::Body(memory, len) => {
                    self.landed -= 1;
                    match memory {
                        Some(memory) => self.check(memory.get().expect("let go of")),
                        None => self.received += len as u64,
                    }
                }
            }
        }
    }

    fn check(&mut self, bytes: &[u8]) {
        for word in bytes.chunks(8) {
            assert_eq!(word, self.received.to_le_bytes());
            self.received += 8;
        }
    }

    /// Offers the next `want` bytes. Returns whether they went, unless they must be copied.
    fn offer(&mut self, link: LinkId, fabric: &mut RdmaFabric, want: usize) -> Option<bool> {
        let len = want.min(self.body_len);
        let body = self.body.take().unwrap_or_else(|| {
            let words = (self.sent..).step_by(8).take(len / 8);
            let bytes: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
            Owner::read_only(bytes, |it| it).span(0..len).unwrap()
        });
        if !fabric.can_offer(link, &body) {
            self.copies_to = self.sent + body.len() as u64;
            return None;
        }
        let has_gone = fabric.offer(link, &record(body.len()), &body);
        match has_gone {
            true => self.sent += body.len() as u64,
            false => self.body = Some(body),
        }
        Some(has_gone)
    }

    fn write(&mut self, link: LinkId, fabric: &mut RdmaFabric) {
        while self.sent < self.goal {
            let want = self.frame_len.min((self.goal - self.sent) as usize);
            if self.body.is_some() || want >= 64 << 10 && self.sent >= self.copies_to {
                match self.offer(link, fabric, want) {
                    Some(true) => continue,
                    Some(false) => break,
                    None => {}
                }
            }
            let Some(claim) = fabric.claim(link, want) else {
                break;
            };
            let len = want.min(claim.len());
            for word in claim[..len].chunks_mut(8) {
                word.copy_from_slice(&self.sent.to_le_bytes());
                self.sent += 8;
            }
            fabric.commit(link, len);
        }
        fabric.flush(link);
    }
}

/// Drives the hosts until `is_done`.
#[track_caller]
pub fn until<const N: usize>(
    mut hosts: [&mut Host; N],
    mut is_done: impl FnMut(&mut [&mut Host; N]) -> bool,
) {
    let deadline = Instant::now() + TIMEOUT;
    while !is_done(&mut hosts) {
        if hosts.iter_mut().map(|host| host.turn()).sum::<usize>() == 0 {
            std::thread::sleep(Duration::from_micros(200));
        }
        assert!(
            Instant::now() < deadline,
            "gave up: {:#?}",
            hosts.map(|host| (&host.peers, &host.failures))
        );
    }
}

/// A listener on `address`, whose `PORT` stands for the port, and the address to dial.
pub fn listener(address: &str) -> (Host, String) {
    let mut host = Host::new();
    let port = host
        .listen(&address.replace("PORT", "0"), ServiceId::Stream)
        .unwrap();
    (host, address.replace("PORT", &port.to_string()))
}

/// Adds `count` links between the two.
#[track_caller]
pub fn connect(server: &mut Host, client: &mut Host, address: &str, count: usize) {
    let goals = (server.peers.len() + count, client.peers.len() + count);
    (0..count).for_each(|_| client.dial(address, ServiceId::Stream).unwrap());
    until([server, client], |[server, client]| {
        assert_eq!(client.failures, []);
        (server.peers.len(), client.peers.len()) == goals
    });
}

/// A server and a client with one link between them.
pub fn pair(address: &str) -> (Host, Host) {
    let ((mut server, address), mut client) = (listener(address), Host::new());
    connect(&mut server, &mut client, &address, 1);
    (server, client)
}

/// Sends `bytes` each way on every link, and waits for them.
#[track_caller]
pub fn exchange(one: &mut Host, other: &mut Host, bytes: u64, frame_len: usize) {
    let peers = one.peers.values_mut().chain(other.peers.values_mut());
    peers.for_each(|peer| peer.send(bytes, frame_len));
    until([one, other], |hosts| {
        let is_done = |peer: &Peer| {
            assert_eq!(peer.down, None);
            peer.received == peer.goal
        };
        hosts.iter().all(|host| host.all(is_done))
    });
}

/// How often any of this host's devices has answered "receiver not ready".
pub fn not_ready_count() -> u64 {
    let counts =
        verbus_lab::sh("cat /sys/class/infiniband/*/ports/1/hw_counters/{send,rcvd}_rnr_err");
    counts
        .lines()
        .map(|count| count.parse::<u64>().unwrap())
        .sum()
}

/// Another process, which runs the calling test with [`role`] set. It is killed on drop.
pub struct Process(pub Child);

impl Process {
    pub fn start(role: &str) -> Self {
        let test = std::thread::current().name().unwrap().to_owned();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--ignored", "--exact", "--nocapture", &test])
            .env("ROLE", role);
        Self(command.stdout(Stdio::null()).spawn().unwrap())
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: the child has not been waited for, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.0.id() as i32, signal) }, 0);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

pub fn role() -> Option<String> {
    std::env::var("ROLE").ok()
}
