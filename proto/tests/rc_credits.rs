//! Many links on one queue of receives, in seeded random orders.

use std::collections::VecDeque;

use verbus_proto::rc::{
    CreditPool, Flow, Header, Kind, LinkName, RECEIVES_PER_CONNECTION, RENDEZVOUS_SLOTS,
};

const WINDOW: u32 = 32;

struct End {
    flow: Flow,
    /// Sends on their way to this end. Each will need a receive.
    inbound: VecDeque<Vec<u8>>,
    /// Frames that the application has not released, and whether a rendezvous one is fetched yet.
    held: VecDeque<(Kind, bool)>,
    to_send: u32,
    delivered: u32,
    is_paused: bool,
}

/// Two threads, each with one credit pool, and links between them.
struct World {
    credit_pools: [CreditPool; 2],
    links: Vec<[End; 2]>,
    shared_receives: u32,
    controls: u32,
    rendezvous_percent: u8,
    random: fastrand::Rng,
}

impl World {
    fn new(links: usize, shared_receives: u32, seed: u64) -> Self {
        let end = |_| {
            let mut flow = Flow::new(LinkName::default(), LinkName::default(), WINDOW);
            flow.send_first();
            let (inbound, held) = Default::default();
            End {
                flow,
                inbound,
                held,
                to_send: 0,
                delivered: 0,
                is_paused: false,
            }
        };
        Self {
            credit_pools: [(); 2].map(|()| CreditPool::new(shared_receives)),
            links: (0..links).map(|_| [0, 1].map(end)).collect(),
            shared_receives,
            controls: 0,
            rendezvous_percent: 0,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// Does one of the things that an end can do, and returns whether there was any of it to do.
    fn step(&mut self, link: usize, side: usize, action: u8) -> bool {
        let [end, peer] = self.links[link].get_disjoint_mut([side, 1 - side]).unwrap();
        let credit_pool = &mut self.credit_pools[side];
        let needs_attention = match action {
            0 if end.to_send > 0 && end.flow.credit() > 0 => {
                let header = if self.random.u8(..100) >= self.rendezvous_percent {
                    end.flow.send_frame()
                } else if end.flow.has_rendezvous_slot() {
                    end.flow.send_rendezvous()
                } else {
                    return true;
                };
                end.to_send -= 1;
                peer.inbound.push_back(header.to_bytes().into());
                false
            }
            1 if !end.inbound.is_empty() => {
                let bytes = end.inbound.pop_front().unwrap();
                let (header, body) = bytes.split_first_chunk().unwrap();
                let header = Header::from_bytes(*header);
                if self.random.bool() && end.flow.receive_grant(header) {
                    return true;
                }
                let is_plain = end.flow.receive_plain(header);
                let kind = if is_plain {
                    Kind::Frame
                } else {
                    end.flow.receive(header, body, credit_pool).unwrap()
                };
                if matches!(kind, Kind::Frame | Kind::Rendezvous) {
                    end.held.push_back((kind, kind == Kind::Frame));
                }
                !is_plain
            }
            2 if end.held.iter().any(|held| !held.1) => {
                end.held.iter_mut().find(|held| !held.1).unwrap().1 = true;
                end.flow.rendezvous_fetched();
                true
            }
            3 if !end.is_paused && end.held.front().is_some_and(|held| held.1) => {
                end.held.pop_front();
                end.delivered += 1;
                let is_due = end.flow.release(credit_pool);
                let grant = (is_due && self.random.bool()).then(|| end.flow.next_grant());
                grant.flatten().map_or(is_due, |update| {
                    self.controls += 1;
                    peer.inbound.push_back(update.bytes().into());
                    false
                })
            }
            4 => {
                end.flow.tick(credit_pool);
                true
            }
            _ => return false,
        };
        while let Some(control) = needs_attention.then(|| end.flow.next_control()).flatten() {
            self.controls += 1;
            peer.inbound.push_back(control.bytes().into());
        }
        let unfetched = end.held.iter().filter(|held| !held.1).count();
        assert!(unfetched <= RENDEZVOUS_SLOTS.into());
        self.check_receives(1 - side);
        true
    }

    /// Every send in flight has a receive, even with no help from other peers' connections.
    fn check_receives(&self, side: usize) {
        let ends = self.links.iter().map(|link| &link[side]);
        let taken = ends.map(|end| (end.inbound.len() + end.held.len()) as u32);
        let borrowed: u32 = taken
            .map(|taken| taken.saturating_sub(RECEIVES_PER_CONNECTION))
            .sum();
        assert!(borrowed + self.credit_pools[side].free() <= self.shared_receives);
    }

    fn wander(&mut self, steps: u32, actions: u8) {
        for _ in 0..steps {
            let (link, side) = (
                self.random.usize(..self.links.len()),
                self.random.usize(..2),
            );
            let action = self.random.u8(..actions);
            self.step(link, side, action);
        }
    }

    /// Runs, without timers, until nothing is left to do.
    fn settle(&mut self) {
        for _ in 0..1_000_000 {
            let moves = 0..self.links.len() * 8;
            if moves
                .filter(|n| self.step(n / 8, n / 4 % 2, *n as u8 % 4))
                .count()
                == 0
            {
                return;
            }
        }
        panic!("the links never fall quiet");
    }
}

#[test]
fn everything_arrives_with_a_receive_for_every_send() {
    for seed in 0..300 {
        let mut world = World::new(1 + seed as usize % 5, seed as u32 % 7 * 6, seed);
        world.rendezvous_percent = [0, 30, 100][seed as usize % 3];
        let counts: Vec<_> = (0..10).map(|_| world.random.u32(..3) * 150).collect();
        for (end, count) in world.links.iter_mut().flatten().zip(&counts) {
            end.to_send = *count;
        }
        world.wander(5000, 4 + seed as u8 % 2);
        world.settle();
        for (link, counts) in world.links.drain(..).zip(counts.chunks(2)) {
            assert_eq!(
                [link[1].delivered, link[0].delivered],
                counts,
                "seed {seed}"
            );
            for (mut end, credit_pool) in link.into_iter().zip(&mut world.credit_pools) {
                assert!(end.flow.is_rendezvous_delivered(), "seed {seed}");
                end.flow.close(credit_pool);
            }
        }
        assert_eq!(
            world.credit_pools.map(|credit_pool| credit_pool.free()),
            [world.shared_receives; 2]
        );
    }
}

#[test]
fn a_stream_costs_two_grants_a_window_and_its_counters_wrap() {
    let mut world = World::new(1, 100, 0);
    world.links[0][0].to_send = 160_000;
    world.settle();
    assert_eq!(world.links[0][1].delivered, 160_000);
    assert!(
        world.controls <= 160_000 / (WINDOW / 2) + 10,
        "{}",
        world.controls
    );
}

#[test]
fn paused_peers_cannot_starve_another() {
    let mut world = World::new(300, 64, 1);
    world.links.iter_mut().for_each(|link| link[0].to_send = 20);
    world.settle();
    for link in &mut world.links {
        (link[0].to_send, link[1].is_paused) = (500, true);
    }
    world.settle();
    world.links[299][1].is_paused = false;
    world.settle();
    assert_eq!(world.links[299][1].delivered, 520);
}

#[test]
fn idle_peers_give_back_what_a_busy_one_needs() {
    let mut world = World::new(9, 40, 2);
    let mut burst = |link: usize, reviews: usize| {
        for n in 0..reviews * 18 {
            world.step(n / 2 % 9, n % 2, 4);
            world.settle();
        }
        world.links[link][0].to_send = 200;
        world.settle();
        world.links[link][0].flow.credit()
    };
    let starved = (0..8).map(|link| burst(link, 0)).last().unwrap();
    assert!(starved <= 2, "{starved}");
    assert!(burst(8, 3) >= 6);
}

#[test]
fn a_peer_that_breaks_a_rule_is_caught_and_nothing_panics() {
    let fresh = || Flow::new(LinkName::default(), LinkName::default(), WINDOW);
    let (mut flow, mut credit_pool, frame) = (fresh(), CreditPool::new(8), fresh().send_frame());
    assert!(flow.receive_plain(frame) && !flow.receive_plain(frame));
    assert_eq!(
        flow.receive(frame, &[], &mut credit_pool).unwrap_err().0,
        "more than its credit"
    );

    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..100_000 {
        let header = Header::from_bytes((random.u64(..) & !(0xff << 32)).to_le_bytes());
        let kind = flow.receive(header, &[random.u8(..4), 0], &mut credit_pool);
        if matches!(kind, Ok(Kind::Frame | Kind::Rendezvous)) {
            flow.release(&mut credit_pool);
        }
        while flow.next_control().is_some() {}
    }
    flow.close(&mut credit_pool);
    assert_eq!(credit_pool.free(), 8);
}
