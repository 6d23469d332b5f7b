//! The links fabric on a network in memory that loses and alters packets.

use std::collections::{HashMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use verbus_proto::retransmit::PeerAddress;
use verbus_proto::retransmit::packet::{Header, Kind, Offer, PacketBuilder};
use verbus_transport::config::Address;
use verbus_transport::error::{Error, ErrorKind, Result};
use verbus_transport::link::datagram::{
    BATCH_MAX, Datagram, DatagramRoute, PeerHandle, PortEvent, Unicast, UnicastFabric,
};
use verbus_transport::link::{
    Fabric, FabricContext, Frame, LinkEvent, LinkId, LinkRequestId, ServiceId,
};
use verbus_transport::runtime::Runtime;
use verbus_transport::runtime::wakeup::Wakeup;

type Packet = (u32, Vec<u8>);

/// Decides whether a packet arrives, and may change it.
type Filter = Box<dyn FnMut(&mut Vec<u8>) -> bool + Send>;

#[derive(Default)]
struct Network {
    queues: HashMap<u32, VecDeque<Packet>>,
    /// The host and key of the one listener.
    listener: Option<(u32, u64)>,
    filter: Option<Filter>,
    routes: usize,
}

struct Port {
    network: Arc<Mutex<Network>>,
    host: u32,
    batch: Vec<Packet>,
    events: VecDeque<PortEvent>,
}

impl Port {
    fn route(&self, to: u32) -> DatagramRoute {
        self.network.lock().unwrap().routes += 1;
        // Each host has another MTU.
        let mtu = 1024 << (self.host % 3);
        DatagramRoute {
            peer: PeerHandle(to),
            cookie: 0,
            mtu,
            depth: 512,
            local: String::new(),
            remote: String::new(),
        }
    }
}

impl Datagram for Port {
    fn send(&mut self, to: PeerHandle, packet: &[u8]) -> bool {
        let (network, mut packet) = (&mut *self.network.lock().unwrap(), packet.to_vec());
        if network
            .filter
            .as_mut()
            .is_none_or(|filter| filter(&mut packet))
        {
            network
                .queues
                .entry(to.0)
                .or_default()
                .push_back((self.host, packet));
        }
        true
    }

    fn flush(&mut self) {}

    fn receive(&mut self) -> usize {
        let mut network = self.network.lock().unwrap();
        let queue = network.queues.entry(self.host).or_default();
        self.batch = queue.drain(..queue.len().min(BATCH_MAX)).collect();
        self.batch.len()
    }

    fn packet(&self, index: usize) -> &[u8] {
        &self.batch[index].1
    }

    fn source(&self, index: usize) -> PeerAddress {
        PeerAddress::numbered(self.batch[index].0, 0)
    }

    fn route_back(&mut self, index: usize) -> Result<DatagramRoute> {
        Ok(self.route(self.batch[index].0))
    }

    fn forget(&mut self, _: PeerHandle) {
        self.network.lock().unwrap().routes -= 1;
    }

    fn event(&mut self) -> Option<PortEvent> {
        self.events.pop_front()
    }

    fn arm(&mut self, _: &mut Vec<RawFd>) {}
}

impl Unicast for Port {
    fn listen(&mut self, _: LinkRequestId, _: &Address, _: ServiceId, key: u64) -> Result<u16> {
        self.network.lock().unwrap().listener = Some((self.host, key));
        Ok(1)
    }

    fn resolve(&mut self, request_id: LinkRequestId, _: &Address, _: ServiceId) -> Result<()> {
        let listener = self.network.lock().unwrap().listener;
        self.events.push_back(match listener {
            Some((host, key)) => PortEvent::Resolved(request_id, self.route(host), key),
            None => PortEvent::Unresolved(request_id, Error::new(ErrorKind::Unreachable, "nobody")),
        });
        Ok(())
    }

    fn cancel(&mut self, _: LinkRequestId) {}
}

struct Host {
    fabric: UnicastFabric<Port>,
    links: Vec<LinkId>,
    frames: VecDeque<(LinkId, Frame)>,
    errors: Vec<Error>,
    warnings: Vec<Error>,
}

struct Rig {
    network: Arc<Mutex<Network>>,
    context: FabricContext,
    address: Address,
    hosts: Vec<Host>,
}

impl Rig {
    /// Host 0 listens, and the others have begun to dial it.
    fn new(
        diallers: usize,
        query: &str,
        filter: impl FnMut(&mut Vec<u8>) -> bool + Send + 'static,
    ) -> Self {
        let mut rig = Self {
            network: Arc::new(Mutex::new(Network {
                filter: Some(Box::new(filter)),
                ..Network::default()
            })),
            context: FabricContext {
                runtime: Runtime::new().unwrap(),
                wakeup: Arc::new(Wakeup::new().unwrap()),
            },
            address: Address::parse(&format!("rdma+ud://192.0.2.1:1?{query}")).unwrap(),
            hosts: Vec::new(),
        };
        rig.hosts = (0..=diallers as u32).map(|host| rig.host(host)).collect();
        rig.hosts[0]
            .fabric
            .listen(LinkRequestId(0), &rig.address, ServiceId::Stream)
            .unwrap();
        for host in &mut rig.hosts[1..] {
            host.fabric
                .dial(LinkRequestId(1), &rig.address, ServiceId::Stream)
                .unwrap();
        }
        rig
    }

    fn host(&self, host: u32) -> Host {
        let port = Port {
            network: Arc::clone(&self.network),
            host,
            batch: Vec::new(),
            events: VecDeque::new(),
        };
        let fabric = UnicastFabric::new(&self.context, port);
        Host {
            fabric,
            links: Vec::new(),
            frames: VecDeque::new(),
            errors: Vec::new(),
            warnings: Vec::new(),
        }
    }

    fn connected(mut self) -> Self {
        self.run_until(|hosts| hosts.iter().all(|host| !host.links.is_empty()));
        self
    }

    fn run_until(&mut self, mut is_done: impl FnMut(&mut [Host]) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !is_done(&mut self.hosts) {
            assert!(Instant::now() < deadline, "gave up waiting");
            if self.hosts.iter_mut().map(Host::poll).sum::<usize>() == 0 {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
    }

    fn first_error_of(&mut self, host: usize) -> String {
        self.run_until(|hosts| !hosts[host].errors.is_empty());
        self.hosts[host].errors[0].to_string()
    }
}

impl Host {
    fn poll(&mut self) -> usize {
        let mut events = Vec::new();
        self.fabric.tick(Instant::now());
        let work = self.fabric.poll(&mut events);
        for event in events {
            match event {
                LinkEvent::Up(link, _) => self.links.push(link),
                LinkEvent::Frame(link, frame) => self.frames.push_back((link, frame)),
                LinkEvent::Down(_, error) | LinkEvent::DialFailed(_, error) => {
                    self.errors.push(*error)
                }
                LinkEvent::Warning(_, error) => self.warnings.push(*error),
                other => panic!("{other:?}"),
            }
        }
        work
    }

    /// Sends a whole frame of one byte's value on the first link, if there is room.
    fn send(&mut self, value: u8) -> bool {
        let link = self.links[0];
        let Some(frame) = self.fabric.claim(link, usize::MAX) else {
            return false;
        };
        frame.fill(value);
        let len = frame.len();
        self.fabric.commit(link, len);
        self.fabric.flush(link);
        true
    }
}

#[test]
fn many_peers_deliver_in_order_under_loss_while_one_is_not_read() {
    const FRAMES: usize = 1000;
    let mut rng = fastrand::Rng::with_seed(1);
    let mut rig = Rig::new(8, "", move |_| rng.u8(..100) >= 10).connected();
    assert_eq!(rig.hosts[0].links.len(), 8);
    let (mut sent, mut read, mut unread) = ([0; 8], HashMap::new(), Vec::new());
    rig.run_until(|hosts| {
        let (server, clients) = hosts.split_first_mut().unwrap();
        for (client, sent) in clients.iter_mut().zip(&mut sent) {
            while *sent < FRAMES && client.send(*sent as u8) {
                *sent += 1;
            }
        }
        while let Some((link, frame)) = server.frames.pop_front() {
            if link == server.links[0] {
                unread.push(frame);
                continue;
            }
            let count: &mut usize = read.entry(link).or_default();
            // The smaller of the two ends' MTUs, less the header.
            assert_eq!(frame.bytes(), [*count as u8; 1024 - 32]);
            *count += 1;
            server.fabric.release(link, frame);
        }
        let is_drained = |client: &mut Host| client.fabric.is_drained(client.links[0]);
        read.values().sum::<usize>() == 7 * FRAMES && clients.iter_mut().all(is_drained)
    });
    assert_eq!((unread.len(), sent.into_iter().min()), (64, Some(64)));
    for host in &mut rig.hosts {
        host.links.iter().for_each(|link| host.fabric.close(*link));
    }
    assert_eq!(rig.network.lock().unwrap().routes, 0);
}

#[test]
fn a_close_comes_after_the_frames_and_is_noticed_even_if_it_is_lost() {
    let mut rig = Rig::new(1, "liveness=600s", |_| true).connected();
    let client = &mut rig.hosts[1];
    assert!(client.send(7));
    rig.network.lock().unwrap().filter = Some(Box::new(|_| false));
    client.fabric.close(client.links[0]);
    rig.network.lock().unwrap().filter = None;
    assert!(rig.first_error_of(0).contains("no longer knows"));
    assert_eq!(rig.hosts[0].frames.len(), 1);
}

#[test]
fn a_silent_peer_is_lost_and_a_quiet_one_is_not() {
    let mut rig = Rig::new(2, "liveness=300ms", |_| true).connected();
    rig.hosts.pop();
    assert!(
        rig.first_error_of(0)
            .contains("nothing came from the peer for 300ms")
    );
    assert!(rig.hosts[0].errors.len() == 1 && rig.hosts[1].errors.is_empty());
}

#[test]
fn a_restarted_listener_is_noticed_long_before_the_liveness_time() {
    let mut rig = Rig::new(1, "liveness=600s", |_| true).connected();
    rig.hosts[0] = rig.host(9);
    rig.hosts[0]
        .fabric
        .listen(LinkRequestId(0), &rig.address, ServiceId::Stream)
        .unwrap();
    assert!(rig.first_error_of(1).contains("restarted"));
}

#[test]
fn a_path_that_drops_large_packets_is_reported() {
    let mut rig = Rig::new(1, "liveness=300ms", |packet| packet.len() < 600).connected();
    assert!(rig.hosts[1].send(0));
    assert!(
        rig.first_error_of(0)
            .contains("may not carry 1024 bytes, so set `?mtu=`")
    );
}

#[test]
fn another_version_is_refused_with_both_numbers() {
    let mut rig = Rig::new(1, "", |packet| {
        packet[2] = 9;
        true
    });
    assert!(rig.first_error_of(1).contains("versions 2 and 9"));
    assert!(rig.hosts[0].links.is_empty());
}

#[test]
fn a_listener_that_has_just_closed_refuses_with_a_reason() {
    let mut rig = Rig::new(1, "", |_| true);
    rig.hosts[0].fabric.cancel(LinkRequestId(0));
    assert!(rig.first_error_of(1).contains("just closed"));
}

/// A host that is none of the rig's, and only sends.
const OUTSIDER: u32 = 99;

fn inject(network: &Mutex<Network>, to: u32, mut packet: PacketBuilder) {
    let queues = &mut network.lock().unwrap().queues;
    let packet = (OUTSIDER, packet.bytes().to_vec());
    queues.entry(to).or_default().push_back(packet);
}

fn connect(network: &Mutex<Network>, id: u64) -> PacketBuilder {
    let offer = Offer {
        key: network.lock().unwrap().listener.unwrap().1,
        service_id: 0,
        channel: 0,
        first: 0,
        mtu: 512,
        window: 1,
        liveness: 1 << 40,
        doublings: 0,
    };
    offer.encode(Header::new(Kind::Connect, 0, id))
}

#[test]
fn a_flood_of_connections_that_never_speak_fills_the_backlog_and_still_lets_others_in() {
    let mut rig = Rig::new(1, "backlog=32&liveness=600s", |_| true);
    let (network, mut ids) = (Arc::clone(&rig.network), 0..);
    let mut flood =
        || (ids.by_ref().take(20)).for_each(|id| inject(&network, 0, connect(&network, id)));
    // Each one that is evicted goes down with an error.
    let live = |host: &Host| host.links.len() - host.errors.len();
    for _ in 0..4 {
        flood();
        rig.hosts[0].poll();
    }
    rig.run_until(|hosts| {
        flood();
        !hosts[1].links.is_empty()
    });
    let listener = &mut rig.hosts[0];
    assert_eq!(live(listener), 32);
    let warning = listener.warnings[0].to_string();
    assert!(warning.contains("32, so more from 0.0.0.99"), "{warning}");

    // Closing one frees its place.
    listener.fabric.close(listener.links.remove(31));
    rig.run_until(|hosts| {
        flood();
        live(&hosts[0]) == 32
    });
}

#[test]
fn links_that_have_spoken_take_none_of_the_backlog() {
    let mut rig = Rig::new(6, "backlog=1&liveness=600s", |_| true);
    rig.run_until(|hosts| {
        for client in hosts[1..].iter_mut().filter(|it| !it.links.is_empty()) {
            client.send(0);
        }
        hosts[0].links.len() == 6
    });
}

#[test]
fn a_flood_of_packets_of_no_link_breaks_none_and_leaves_answers_for_others() {
    let mut rig = Rig::new(2, "liveness=600s", |_| true).connected();
    // The listener forgets one link, and that peer can learn it only from a reset.
    rig.network.lock().unwrap().filter = Some(Box::new(|_| false));
    let listener = &mut rig.hosts[0];
    listener.fabric.close(listener.links[0]);
    rig.network.lock().unwrap().filter = None;
    let (network, began, mut rng) = (
        Arc::clone(&rig.network),
        Instant::now(),
        fastrand::Rng::with_seed(1),
    );
    rig.run_until(|hosts| {
        for kind in [Kind::Status, Kind::Reset, Kind::Refuse, Kind::Nak].repeat(8) {
            inject(
                &network,
                0,
                PacketBuilder::new(Header::new(kind, rng.u32(..3), rng.u64(..))),
            );
        }
        !hosts[1].errors.is_empty()
    });
    assert!(rig.first_error_of(1).contains("no longer knows"));
    assert!(rig.hosts[0].errors.is_empty() && rig.hosts[2].errors.is_empty());
    let answers = network.lock().unwrap().queues[&OUTSIDER].len();
    assert!(
        answers as u128 <= began.elapsed().as_millis() + 1,
        "{answers}"
    );
}

#[test]
fn a_host_that_is_not_allowed_is_refused_even_if_it_knows_the_key() {
    let mut rig = Rig::new(2, "allow=0.0.0.1", |_| true);
    assert!(rig.first_error_of(2).contains("0.0.0.2 is not in"));
    rig.run_until(|hosts| !hosts[1].links.is_empty());
    assert_eq!(rig.hosts[0].links.len(), 1);
}
