//! Datagram connections that always have more to send, through one router with a bounded queue.
//!
//! Flow N's sender is host 2N and its receiver 2N + 1. The way back does not pass the router.

use std::collections::VecDeque;
use std::rc::Rc;

use fastrand::Rng;
use verbus_proto::retransmit::Connection;
use verbus_proto::retransmit::packet::{Offer, Packet};
use verbus_proto::time::{MICROSECOND, MILLISECOND, Nanos};

use crate::first_number;
use crate::network::{Impairments, Network};

const MTU: usize = 1472;
/// 1 Gb/s.
const NANOS_PER_BYTE: Nanos = 8;
/// Of each hop. A round trip has three, and holds 25 packets.
const DELAY: Nanos = 100 * MICROSECOND;
/// Each flow starts this long after the one before, which has filled the queue by then.
const STAGGER: Nanos = 5 * MILLISECOND;
const WARM_UP: Nanos = 60 * MILLISECOND;
const MEASURED: Nanos = 200 * MILLISECOND;

/// What a run is like.
#[derive(Debug, Clone, Copy)]
pub struct Setup {
    /// How many connections there are.
    pub flows: usize,
    /// The packets that can wait in the router.
    pub queue: usize,
    /// The chance that a hop loses a packet besides.
    pub loss: f64,
    /// Whether senders have a congestion window.
    pub is_controlled: bool,
}

/// What a run measured.
#[derive(Debug, Clone)]
pub struct Shares {
    /// The share of the router's rate that each flow delivered in order.
    pub delivered: Vec<f64>,
    /// The share of its packets for which the router had no room.
    pub dropped: f64,
}

struct End {
    connection: Connection<u64>,
    /// Frames sent, or else delivered.
    count: u64,
}

#[derive(Default)]
struct Router {
    queue: VecDeque<(usize, Rc<[u8]>)>,
    free_at: Nanos,
    offered: u64,
    dropped: u64,
}

/// Runs one seed. It panics if a frame is out of order or a connection breaks.
pub fn run(seed: u64, setup: Setup) -> Shares {
    let impairments = Impairments {
        delay: DELAY,
        loss: setup.loss,
        ..Impairments::default()
    };
    let (rng, hosts) = (Rng::with_seed(seed), 2 * setup.flows + 1);
    let mut network = Network::new(rng, hosts, usize::MAX, impairments, WARM_UP + MEASURED);
    let mut ends = Vec::from_iter((0..setup.flows).flat_map(|_| connect(&mut network, setup)));
    let starts = Vec::from_iter(
        (0..setup.flows as u64)
            .map(|flow| network.now + flow * STAGGER + network.rng.u64(..STAGGER)),
    );
    let (mut router, mut before) = (Router::default(), None);
    let counts = |ends: &[End]| Vec::from_iter(ends.iter().skip(1).step_by(2).map(|end| end.count));
    while network.is_faulty() {
        if before.is_none() && network.elapsed() >= WARM_UP {
            (before, router.offered, router.dropped) = (Some(counts(&ends)), 0, 0);
        }
        let host = network.next_turn();
        match ends.get_mut(host) {
            Some(end) => end.turn(&mut network, host, hosts - 1, starts[host / 2]),
            None => router.turn(&mut network, host, setup.queue),
        }
    }
    let share =
        |(after, before)| ((after - before) * MTU as u64 * NANOS_PER_BYTE) as f64 / MEASURED as f64;
    let measured = counts(&ends)
        .into_iter()
        .zip(before.expect("the warm-up is over"));
    Shares {
        delivered: measured.map(|counts: (u64, u64)| share(counts)).collect(),
        dropped: router.dropped as f64 / router.offered as f64,
    }
}

fn connect(network: &mut Network, setup: Setup) -> [End; 2] {
    let offers = [(); 2].map(|()| Offer {
        key: 0,
        service_id: 0,
        channel: 0,
        first: first_number(&mut network.rng),
        mtu: MTU,
        window: 512,
        liveness: 10_000 * MILLISECOND,
        doublings: 0,
    });
    [0, 1].map(|end| {
        let mut connection = Connection::new(network.now, 1, &offers[end], &offers[1 - end]);
        if setup.is_controlled {
            connection.control_congestion();
        }
        End {
            connection,
            count: 0,
        }
    })
}

impl End {
    fn turn(&mut self, network: &mut Network, host: usize, router: usize, start: Nanos) {
        let (now, is_sender, connection) =
            (network.now, host.is_multiple_of(2), &mut self.connection);
        while let Some((_, bytes)) = network.receive(host) {
            let packet = Packet::parse(&bytes).expect("a valid packet");
            connection.receive(now, &packet, |frame| {
                frame.first_chunk().copied().map(u64::from_le_bytes)
            });
        }
        while let Some(number) = connection.pop() {
            assert_eq!(number, self.count, "a frame is out of order");
            self.count += 1;
            connection.release();
        }
        let count_before = self.count;
        while is_sender
            && now >= start
            && let Some(frame) = connection.claim()
        {
            frame[..8].copy_from_slice(&self.count.to_le_bytes());
            let len = frame.len();
            connection.commit(len);
            self.count += 1;
        }
        let to = if is_sender { router } else { host - 1 };
        connection.transmit(now, &mut |packet: &mut [u8]| {
            network.send(host, to..to + 1, packet);
            true
        });
        assert_eq!(connection.close_reason(), None);
        network.wake(
            host,
            if self.count > count_before {
                now
            } else {
                connection.due()
            },
        );
        if now < start {
            network.wake(host, start);
        }
    }
}

impl Router {
    fn turn(&mut self, network: &mut Network, host: usize, queue_max: usize) {
        while let Some(datagram) = network.receive(host) {
            self.offered += 1;
            match self.queue.len() < queue_max {
                true => self.queue.push_back(datagram),
                false => self.dropped += 1,
            }
        }
        while network.now >= self.free_at
            && let Some((from, packet)) = self.queue.pop_front()
        {
            self.free_at = network.now + packet.len() as u64 * NANOS_PER_BYTE;
            network.send(host, from + 1..from + 2, &packet);
        }
        if !self.queue.is_empty() {
            network.wake(host, self.free_at);
        }
    }
}
