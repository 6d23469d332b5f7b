//! Two peers that stream to each other over one datagram connection, and reconnect if it breaks.

use fastrand::Rng;
use verbus_proto::retransmit::Connection;
use verbus_proto::retransmit::packet::{Offer, Packet};
use verbus_proto::time::{MILLISECOND, Nanos};

use crate::network::{Impairments, Network};
use crate::traffic::{Backlog, Script, TrafficSink, TrafficSource};
use crate::{Outcome, first_number};

const LIVENESS: Nanos = 80 * MILLISECOND;
const FAULT_TIME: Nanos = 200 * MILLISECOND;

struct Peer {
    connection: Connection<Vec<u8>>,
    window: u64,
    source: TrafficSource,
    sink: TrafficSink,
    backlog: Backlog<Vec<u8>>,
    /// Frames stored and not yet used.
    buffers: u64,
}

/// Runs one seed. With odd seeds, faults can outlast the liveness time.
pub fn run(seed: u64) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    let is_harsh = seed % 2 == 1;
    let (impairments, depth) = (Impairments::random(&mut rng), rng.usize(8..100));
    let scripts = [(); 2].map(|()| Script {
        id: rng.u64(..),
        first: first_number(&mut rng),
        count: rng.u64(1..1500),
    });
    let durations = [(); 2].map(|()| [MILLISECOND, FAULT_TIME][rng.usize(..2)]);
    let mut network = Network::new(rng, 2, depth, impairments, FAULT_TIME);
    let (mut id, mut outcome) = (0, Outcome::default());
    let mut connections = connect(&mut network, id).into_iter();
    let mut peers = [0, 1].map(|host| {
        let (connection, window) = connections.next().expect("two ends");
        let (source, theirs) = (
            TrafficSource::new(scripts[host], durations[host], false),
            scripts[1 - host],
        );
        Peer {
            connection,
            window,
            source,
            sink: TrafficSink::new(theirs, theirs.first),
            backlog: Backlog::new(),
            buffers: 0,
        }
    });
    while !peers
        .iter()
        .all(|peer| peer.sink.has_ended && peer.connection.is_drained())
    {
        let host = network.next_turn();
        peers[host].turn(&mut network, host, id);
        if network.happens(0.003) {
            network.disrupt(
                host,
                if is_harsh {
                    2 * LIVENESS
                } else {
                    LIVENESS / 16
                },
            );
        }
        let has_restarted = is_harsh && network.happens(0.0005);
        if has_restarted || peers[host].connection.close_reason().is_some() {
            assert!(
                is_harsh,
                "a live peer was given up: {:?}",
                peers[host].connection.close_reason()
            );
            (id, outcome.breaks) = (id + 1, outcome.breaks + 1);
            for (peer, (connection, window)) in peers.iter_mut().zip(connect(&mut network, id)) {
                peer.replace(connection, &mut outcome);
                peer.window = window;
            }
            for host in 0..2 {
                let next = peers[1 - host].sink.next();
                peers[1 - host].sink.resume(next);
                peers[host].source.rewind(next);
                network.wake(host, 0);
            }
        }
    }
    for (peer, (connection, _)) in peers.iter_mut().zip(connect(&mut network, id)) {
        peer.replace(connection, &mut outcome);
        outcome.delivered += peer.sink.delivered;
        outcome.lost += peer.sink.lost;
    }
    assert!(
        outcome.lost == 0 || outcome.breaks > 0,
        "an unbroken link lost messages"
    );
    outcome
}

fn connect(network: &mut Network, id: u64) -> [(Connection<Vec<u8>>, u64); 2] {
    let offers = [(); 2].map(|()| Offer {
        key: 0,
        service_id: 0,
        channel: 0,
        first: first_number(&mut network.rng),
        mtu: network.rng.usize(512..=4096),
        window: 1 << network.rng.u8(..7),
        liveness: LIVENESS,
        doublings: 0,
    });
    let is_controlled = network.rng.bool();
    [0, 1].map(|host| {
        let mut connection = Connection::new(network.now, id, &offers[host], &offers[1 - host]);
        if is_controlled {
            connection.control_congestion();
        }
        (connection, offers[host].window)
    })
}

impl Peer {
    fn turn(&mut self, network: &mut Network, host: usize, id: u64) {
        let now = network.now;
        while let Some((_, bytes)) = network.receive(host) {
            let packet = Packet::parse(&bytes).expect("a valid packet");
            if packet.header.stream == id {
                self.connection.receive(now, &packet, |frame| {
                    self.buffers += 1;
                    Some(frame.to_vec())
                });
            }
        }
        self.backlog
            .frames
            .extend(std::iter::from_fn(|| self.connection.pop()));
        assert!(
            self.buffers <= self.window,
            "more frames are held than the window allows"
        );
        while let Some(frame) = self.backlog.read(network, 2 * LIVENESS) {
            self.sink.take(&frame);
            self.connection.release();
            self.buffers -= 1;
        }
        self.source.publish(network, true);
        let sent_before = self.connection.stats().sent;
        while self.source.is_waiting()
            && let Some(frame) = self.connection.claim()
        {
            let len = self.source.pack(frame);
            self.connection.commit(len);
        }
        self.connection.transmit(now, &mut |packet: &mut [u8]| {
            let has_room = !network.is_queue_full();
            if has_room {
                network.send(host, 1 - host..2 - host, packet);
            }
            has_room
        });
        let may_claim_again =
            self.source.is_waiting() && self.connection.stats().sent > sent_before;
        let due = self
            .connection
            .due()
            .min(self.source.due)
            .min(self.backlog.due());
        network.wake(host, if may_claim_again { now } else { due });
    }

    /// Uses what the old connection delivered, and checks that no buffer is left over.
    fn replace(&mut self, connection: Connection<Vec<u8>>, outcome: &mut Outcome) {
        let old = std::mem::replace(&mut self.connection, connection);
        outcome.packets += old.stats().sent;
        outcome.naks += old.stats().naks_sent;
        outcome.retransmits += old.stats().repairs;
        let unused = self.backlog.frames.len() + old.into_held().count();
        assert_eq!(
            std::mem::take(&mut self.buffers),
            unused as u64,
            "buffers are not conserved"
        );
        self.backlog
            .frames
            .drain(..)
            .for_each(|frame| self.sink.take(&frame));
    }
}
