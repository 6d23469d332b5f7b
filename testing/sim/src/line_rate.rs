//! How much of a fast link the RC defaults fill, with the real sizes and the real flow control.
//!
//! The links are modelled: packets queue for the link's rate and then take half the round trip.
//! Hosts poll once a microsecond and take no time over a frame, so this finds the limits that
//! windows set, and not those of a CPU or of PCIe.

use std::collections::VecDeque;

use verbus_proto::rc::sizes::{Capacity, Chosen, Sizes};
use verbus_proto::rc::{CreditPool, Flow, Header, Kind, LinkName};
use verbus_proto::time::{MICROSECOND, MILLISECOND, Nanos};

/// Bytes a second of 4X EDR.
pub const EDR: u64 = 12_500_000_000;
const ONE_WAY: Nanos = 5 * MICROSECOND;
/// Long enough for a hundred windows to grow, and then to measure.
const WARM_UP: Nanos = 3 * MILLISECOND;
const MEASURED: Nanos = MILLISECOND;

/// Who sends what to whom. Every sender always has more to send.
#[derive(Debug, Clone, Copy)]
pub enum Traffic {
    /// Full frames on one RC connection.
    Rc,
    /// Full frames from one XRC initiator to this many lanes, each a thread with its own queues.
    Xrc(usize),
    /// Full frames from this many hosts to one thread.
    FanIn(usize),
    /// The shortest frames that are fetched by RDMA READ, on one RC connection.
    Rendezvous,
}

/// What a run measured.
#[derive(Debug, Clone, Copy)]
pub struct Fill {
    /// The share of the link's rate that arrived.
    pub utilisation: f64,
    /// The most frames that the worst-served sender ever had on their way at once.
    pub pipeline_min: usize,
}

struct Connection {
    sender: Flow,
    receiver: Flow,
    /// Indexes of its send queue and of its receiver's credit pool.
    qp: usize,
    pool: usize,
    /// Sends, each with the bytes of the frame that it holds or describes.
    forward: VecDeque<(Nanos, (Header, u64))>,
    backward: VecDeque<(Nanos, Header)>,
    /// When each RDMA READ reaches the sender's adapter, and its length.
    reads: VecDeque<(Nanos, u64)>,
    /// The answers to those, which an adapter interleaves with its sends.
    answers: VecDeque<(Nanos, u64)>,
    pipeline: usize,
}

/// The receiving host's link, which all senders share.
struct Wire {
    rate: u64,
    /// When it has sent all that is queued, in picoseconds.
    free_at: u64,
}

impl Wire {
    /// Queues `bytes`, and returns when they arrive.
    fn carry(&mut self, now: Nanos, bytes: u64) -> Nanos {
        self.free_at = self.free_at.max(now * 1000) + bytes * 1_000_000_000_000 / self.rate;
        self.free_at / 1000 + ONE_WAY
    }
}

/// The default sizes for an adapter that reports `link_rate`.
pub fn default_sizes(link_rate: u64, locked_memory: Option<usize>) -> Sizes {
    let capacity = Capacity {
        link_rate,
        locked_memory,
        qp_depth: 16_351,
        cq_depth: 1 << 22,
        srq_depth: 16_383,
    };
    Sizes::new(Chosen::default(), &capacity)
}

/// Runs `traffic` on a link of `rate` bytes a second with a round trip of 10 µs.
pub fn run(traffic: Traffic, rate: u64, sizes: &Sizes) -> Fill {
    let (qps, pools) = match traffic {
        Traffic::Rc | Traffic::Rendezvous => (1, 1),
        Traffic::Xrc(lanes) => (1, lanes),
        Traffic::FanIn(hosts) => (hosts, 1),
    };
    let flow = || Flow::new(LinkName::default(), LinkName::default(), sizes.credits);
    let mut connections = Vec::from_iter((0..qps.max(pools)).map(|index| Connection {
        sender: flow(),
        receiver: flow(),
        qp: index % qps,
        pool: index % pools,
        forward: VecDeque::new(),
        backward: VecDeque::new(),
        reads: VecDeque::new(),
        answers: VecDeque::new(),
        pipeline: 0,
    }));
    let mut pools = Vec::from_iter((0..pools).map(|_| CreditPool::new(sizes.shared_receives)));
    // When each unfinished send of a QP is acknowledged.
    let mut qps = vec![VecDeque::<Nanos>::new(); qps];
    let (mut wire, mut arrived) = (Wire { rate, free_at: 0 }, 0);
    for now in (0..WARM_UP + MEASURED).step_by(MICROSECOND as usize) {
        for qp in &mut qps {
            // Only every half window is signalled.
            let half = sizes.sends as usize / 2;
            while qp
                .get(half - 1)
                .is_some_and(|acknowledged| *acknowledged <= now)
            {
                qp.drain(..half);
            }
        }
        let first = (now / MICROSECOND) as usize % connections.len();
        let (before, after) = connections.split_at_mut(first);
        for each in after.iter_mut().chain(before) {
            let bytes = each.receive(now, &mut pools[each.pool]);
            each.send(now, traffic, sizes, &mut qps[each.qp], &mut wire);
            if now >= WARM_UP {
                arrived += bytes;
                each.pipeline = each.pipeline.max(each.forward.len());
            }
        }
    }
    Fill {
        utilisation: arrived as f64 / (rate as f64 * MEASURED as f64 / 1e9),
        pipeline_min: connections.iter().map(|it| it.pipeline).min().unwrap_or(0),
    }
}

impl Connection {
    /// Returns the bytes of the frames that have arrived.
    fn receive(&mut self, now: Nanos, pool: &mut CreditPool) -> u64 {
        let mut arrived = 0;
        while let Some((_, (header, len))) = take_due(&mut self.forward, now) {
            let kind = self.receiver.receive(header, &[], pool);
            match kind.expect("no violation") {
                Kind::Frame => {
                    arrived += len;
                    self.receiver.release(pool);
                }
                Kind::Rendezvous => self.reads.push_back((now + ONE_WAY, len)),
                _ => {}
            }
        }
        while let Some((_, len)) = take_due(&mut self.answers, now) {
            arrived += len;
            self.receiver.rendezvous_fetched();
            self.receiver.release(pool);
        }
        while let Some(header) = next_control(&mut self.receiver) {
            self.backward.push_back((now + ONE_WAY, header));
        }
        arrived
    }

    fn send(
        &mut self,
        now: Nanos,
        traffic: Traffic,
        sizes: &Sizes,
        qp: &mut VecDeque<Nanos>,
        wire: &mut Wire,
    ) {
        while let Some((_, header)) = take_due(&mut self.backward, now) {
            let taken = self.sender.receive(header, &[], &mut CreditPool::new(0));
            taken.expect("no violation");
        }
        while let Some((asked, len)) = take_due(&mut self.reads, now) {
            self.answers.push_back((wire.carry(asked, len), len));
        }
        while self.sender.credit() > 0 && qp.len() < sizes.sends as usize {
            let (arrival, send) = match traffic {
                Traffic::Rendezvous if !self.sender.has_rendezvous_slot() => break,
                Traffic::Rendezvous => {
                    let len = sizes.rendezvous_from as u64;
                    (now + ONE_WAY, (self.sender.send_rendezvous(), len))
                }
                _ => {
                    let len = sizes.frame.into();
                    (wire.carry(now, len), (self.sender.send_frame(), len))
                }
            };
            self.forward.push_back((arrival, send));
            qp.push_back(arrival + ONE_WAY);
        }
        while let Some(header) = next_control(&mut self.sender) {
            self.forward.push_back((now + ONE_WAY, (header, 0)));
        }
    }
}

fn next_control(flow: &mut Flow) -> Option<Header> {
    Some(Header::from_bytes(
        *flow.next_control()?.bytes().first_chunk()?,
    ))
}

fn take_due<T>(queue: &mut VecDeque<(Nanos, T)>, now: Nanos) -> Option<(Nanos, T)> {
    queue.front().filter(|(due, _)| *due <= now)?;
    queue.pop_front()
}
