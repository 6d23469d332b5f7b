//! Clients and the lanes of a server, streaming both ways over reliable connections.
//!
//! The adapter is modelled: it delivers each queue pair's sends in order, after any delay, into the
//! shared receive queue of the thread that they name. With XRC one queue pair carries a client's
//! sends to every lane, so a lane with no receive posted would stall them all. Here that panics.

use std::collections::VecDeque;

use fastrand::Rng;
use verbus_proto::rc::{
    CreditPool, Flow, HEADER_LEN, Header, Kind, LinkName, RECEIVES_PER_CONNECTION,
};
use verbus_proto::time::{MICROSECOND, MILLISECOND, Nanos};

use crate::network::{Impairments, Network};
use crate::traffic::{Backlog, Script, TrafficSink, TrafficSource};
use crate::{Outcome, first_number};

const FAULT_TIME: Nanos = 20 * MILLISECOND;
const TICK_EVERY: Nanos = MILLISECOND;
const FRAME_LEN: usize = 512;
const RENDEZVOUS_LEN: usize = 8192;

/// A send, and the end that it is for. Ends `2n` and `2n + 1` are a client's and a lane's.
type Send = (usize, Vec<u8>);

/// A client or a lane.
struct Thread {
    credit_pool: CreditPool,
    shared_receives: u32,
    receives: u32,
    posted: u32,
    completions: VecDeque<Send>,
    paused_until: Nanos,
    tick_at: Nanos,
}

struct End {
    thread: usize,
    queue_pair: usize,
    flow: Flow,
    source: TrafficSource,
    sink: TrafficSink,
    /// The bodies that the peer has yet to fetch.
    rendezvous: VecDeque<Vec<u8>>,
    backlog: Backlog<Vec<u8>>,
}

struct Run {
    network: Network,
    threads: Vec<Thread>,
    ends: Vec<End>,
    /// What each queue pair has yet to deliver, and until when it is clogged.
    queue_pairs: Vec<(VecDeque<Send>, Nanos)>,
    window_max: u32,
    outcome: Outcome,
}

/// Runs one seed. With odd seeds clients also reconnect, which flushes their queues.
pub fn run(seed: u64) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    let (clients, lanes) = (rng.usize(1..=6), rng.usize(1..=4));
    let mut run = Run::new(rng, clients, lanes);
    while !run.is_drained() {
        run.network.pass(MICROSECOND);
        for _ in 0..4 {
            let queue_pair = run.network.rng.usize(..run.queue_pairs.len());
            run.deliver(queue_pair);
        }
        let thread = run.network.rng.usize(..run.threads.len());
        run.poll(thread);
        if seed % 2 == 1 && run.network.happens(0.0005) {
            let client = run.network.rng.usize(..clients);
            run.reconnect(client, lanes);
            run.outcome.breaks += 1;
        }
    }
    let lost = run.ends.iter().map(|end| end.sink.lost).sum();
    assert!(
        lost == 0 || run.outcome.breaks > 0,
        "an unbroken link lost messages"
    );
    (0..clients).for_each(|client| run.reconnect(client, lanes));
    for thread in &run.threads {
        assert_eq!(thread.posted, thread.receives, "receives are not conserved");
        assert_eq!(
            thread.credit_pool.free(),
            thread.shared_receives,
            "credits are not conserved"
        );
    }
    Outcome {
        delivered: run.ends.iter().map(|end| end.sink.delivered).sum(),
        lost,
        ..run.outcome
    }
}

fn new_flow(window_max: u32) -> Flow {
    Flow::new(LinkName::default(), LinkName::default(), window_max)
}

impl Run {
    fn new(mut rng: Rng, clients: usize, lanes: usize) -> Self {
        let (is_xrc, window_max) = (rng.bool(), rng.u32(1..100));
        let threads = (0..clients + lanes).map(|index| {
            let connections = if index < clients { lanes } else { clients } as u32;
            let shared_receives = rng.u32(..4).min(1) * rng.u32(..100);
            let receives = connections * RECEIVES_PER_CONNECTION + shared_receives;
            let (credit_pool, completions) = (CreditPool::new(shared_receives), VecDeque::new());
            Thread {
                credit_pool,
                shared_receives,
                receives,
                posted: receives,
                completions,
                paused_until: 0,
                tick_at: 0,
            }
        });
        let threads = threads.collect();
        let scripts: Vec<_> = (0..2 * clients * lanes)
            .map(|_| Script {
                id: rng.u64(..),
                first: first_number(&mut rng),
                count: rng.u64(1..400),
            })
            .collect();
        let ends = (0..scripts.len()).map(|index| {
            let (client, lane, is_client) = (index / 2 / lanes, index / 2 % lanes, index % 2 == 0);
            End {
                thread: if is_client { client } else { clients + lane },
                queue_pair: if is_client && is_xrc {
                    2 * client * lanes
                } else {
                    index
                },
                flow: new_flow(window_max),
                source: TrafficSource::new(
                    scripts[index],
                    [MICROSECOND, FAULT_TIME][rng.usize(..2)],
                    false,
                ),
                sink: TrafficSink::new(scripts[index ^ 1], scripts[index ^ 1].first),
                rendezvous: Default::default(),
                backlog: Backlog::new(),
            }
        });
        Self {
            ends: ends.collect(),
            network: Network::new(rng, 0, 0, Impairments::default(), FAULT_TIME),
            threads,
            queue_pairs: vec![Default::default(); scripts.len()],
            window_max,
            outcome: Outcome::default(),
        }
    }

    /// Whether all is delivered, and control traffic has died down too.
    fn is_drained(&self) -> bool {
        self.ends
            .iter()
            .all(|end| end.sink.has_ended && end.flow.is_rendezvous_delivered())
            && self.queue_pairs.iter().all(|(sends, _)| sends.is_empty())
            && self
                .threads
                .iter()
                .all(|thread| thread.completions.is_empty())
    }

    fn deliver(&mut self, queue_pair: usize) {
        let (sends, clogged_until) = &mut self.queue_pairs[queue_pair];
        if self.network.happens(0.001) {
            *clogged_until = self.network.now + self.network.rng.u64(..2 * MILLISECOND);
        }
        if self.network.now >= *clogged_until
            && let Some(send) = sends.pop_front()
        {
            let thread = &mut self.threads[self.ends[send.0].thread];
            thread.posted = thread
                .posted
                .checked_sub(1)
                .expect("a send found no receive posted");
            thread.completions.push_back(send);
            self.outcome.packets += 1;
        }
    }

    fn poll(&mut self, index: usize) {
        let (now, thread) = (self.network.now, &mut self.threads[index]);
        if self.network.happens(0.001) {
            thread.paused_until = now + self.network.rng.u64(..3 * MILLISECOND);
        }
        if now < thread.paused_until {
            return;
        }
        let ticks = now >= thread.tick_at;
        if ticks {
            thread.tick_at = now + TICK_EVERY;
        }
        while let Some(send) = self.threads[index].completions.pop_front() {
            self.receive(send);
        }
        for end in 0..self.ends.len() {
            if self.ends[end].thread == index {
                self.read(end);
                self.write(end);
                if ticks {
                    self.ends[end].flow.tick(&self.threads[index].credit_pool);
                    self.send_controls(end);
                }
            }
        }
    }

    fn receive(&mut self, (index, bytes): Send) {
        let [end, peer] = self
            .ends
            .get_disjoint_mut([index, index ^ 1])
            .expect("two ends");
        let thread = &mut self.threads[end.thread];
        let (header, body) = bytes.split_first_chunk::<HEADER_LEN>().expect("a header");
        let header = Header::from_bytes(*header);
        if end.flow.receive_plain(header) {
            return end.backlog.frames.push_back(body.to_vec());
        }
        match end
            .flow
            .receive(header, body, &mut thread.credit_pool)
            .expect("no violation")
        {
            Kind::Frame => end.backlog.frames.push_back(body.to_vec()),
            Kind::Rendezvous => {
                let frame = peer.rendezvous.pop_front().expect("an offered body");
                end.backlog.frames.push_back(frame);
                end.flow.rendezvous_fetched();
            }
            _ => thread.posted += 1,
        }
        self.send_controls(index);
    }

    fn read(&mut self, index: usize) {
        while let Some(frame) = self.ends[index]
            .backlog
            .read(&mut self.network, 5 * MILLISECOND)
        {
            let end = &mut self.ends[index];
            let thread = &mut self.threads[end.thread];
            end.sink.take(&frame);
            thread.posted += 1;
            if end.flow.release(&mut thread.credit_pool) {
                self.send_controls(index);
            }
        }
    }

    fn write(&mut self, index: usize) {
        let end = &mut self.ends[index];
        end.source.publish(&mut self.network, true);
        while end.flow.credit() > 0 && end.source.is_waiting() {
            let is_offered = self.network.rng.u8(..8) == 0 && end.flow.has_rendezvous_slot();
            let mut frame = vec![0; [FRAME_LEN, RENDEZVOUS_LEN][usize::from(is_offered)]];
            let len = end.source.pack(&mut frame);
            frame.truncate(len);
            let (header, body) = if is_offered {
                end.rendezvous.push_back(frame);
                (end.flow.send_rendezvous(), Vec::new())
            } else {
                (end.flow.send_frame(), frame)
            };
            let send = [&header.to_bytes()[..], &body].concat();
            self.queue_pairs[end.queue_pair]
                .0
                .push_back((index ^ 1, send));
        }
    }

    fn send_controls(&mut self, index: usize) {
        let end = &mut self.ends[index];
        while let Some(control) = end.flow.next_control() {
            self.queue_pairs[end.queue_pair]
                .0
                .push_back((index ^ 1, control.bytes().to_vec()));
        }
    }

    /// Flushes everything between a client and the lanes, and starts its links afresh.
    fn reconnect(&mut self, client: usize, lanes: usize) {
        let links = 2 * client * lanes..2 * (client + 1) * lanes;
        for index in links.clone() {
            let end = &mut self.ends[index];
            let thread = &mut self.threads[end.thread];
            self.queue_pairs[index].0.clear();
            let taken = thread.completions.len() + end.backlog.frames.len();
            thread.completions.retain(|(to, _)| *to != index);
            thread.posted += (taken - thread.completions.len()) as u32;
            end.backlog
                .frames
                .drain(..)
                .for_each(|frame| end.sink.take(&frame));
            end.rendezvous = Default::default();
            std::mem::replace(&mut end.flow, new_flow(self.window_max))
                .close(&mut thread.credit_pool);
        }
        for index in links {
            let next = self.ends[index].sink.next();
            self.ends[index].sink.resume(next);
            self.ends[index ^ 1].source.rewind(next);
        }
    }
}
