//! An idle peer costs little at each end, whatever it sent earlier.

use std::time::{Duration, Instant};

use verbus::{Item, Subscriber, wait_any};

use crate::harness::*;

conformance! {
    [Tcp UdpHost Rc Xrc Ud]: an_idle_peer_holds_at_most_16_kib_at_each_end;
}

const PEER_LEN_MAX: usize = 16 << 10;

/// The first clients, and as many subscribers, make a thread set up what it keeps however many
/// peers it has. The others are measured.
const FIRST_PAIRS: usize = 4;
const PAIRS: usize = 20;

/// Long enough for the pools to give back the rest.
const SETTLING: Duration = Duration::from_millis(4500);

const SHORT_LENS: [usize; 4] = [8, 1000, 3000, 20_000];
const LARGE_LEN: usize = 100_000;

/// The heap, the anonymous mappings in full, and what is resident of files in memory.
fn held_bytes(fixture: &Fixture) -> usize {
    let (heap, mut mapped) = (heap_bytes(), 0);
    // The mock provider does a device's work for XRC in threads and mappings of this process.
    if fixture.with("").starts_with("rdma+xrc") {
        return heap;
    }
    let (mut name, mut size, mut resident) = (None, 0, 0);
    let mappings = std::fs::read_to_string("/proc/self/smaps").unwrap();
    for words in mappings
        .lines()
        .map(|line| Vec::from_iter(line.split_whitespace()))
    {
        match words[0] {
            "Size:" => size = words[1].parse::<usize>().unwrap() << 10,
            "Rss:" => resident = words[1].parse::<usize>().unwrap() << 10,
            // The allocator's arenas reserve no swap, and its other mappings are taken off below.
            "VmFlags:" if name.is_none() && !words.contains(&"nr") => mapped += size,
            "VmFlags:" if name.is_some_and(|it: &str| it.contains("memfd:")) => mapped += resident,
            first if !first.ends_with(':') => name = words.get(5).copied(),
            _ => {}
        }
    }
    // SAFETY: it takes no arguments.
    heap + mapped - unsafe { libc::mallinfo2() }.hblkhd
}

/// Echoes and publishes each request. It answers an empty one with the bytes that it holds.
fn listen(fixture: &Fixture, _: &str) {
    let mut responder = fixture.responder("");
    let mut publisher = responder.node.publisher("t").unwrap();
    say("listening");
    loop {
        wait_any(&[&responder.server, &*responder.node], TIMEOUT);
        responder.node.forget_events();
        responder.server.poll(16, |request, reply| {
            let answer = match request.bytes() {
                [] => reply.send(&held_bytes(fixture).to_le_bytes()),
                [1, ..] => (publisher.send_timeout(request.bytes(), TIMEOUT)).and(reply.send(&[])),
                bytes => reply.send(bytes),
            };
            answer.unwrap();
        });
    }
}

/// Each has a node of its own, as peers at different addresses do.
#[derive(Default)]
struct Peers(Vec<(Caller, Subscriber)>);

impl Peers {
    fn add(&mut self, fixture: &Fixture) {
        let node = fixture.node("");
        let subscriber = node.subscriber("t").unwrap();
        node.take_arrival();
        self.0.push((fixture.connected_caller(""), subscriber));
    }

    fn exchange(&mut self, len: usize) {
        let bytes = vec![0; len];
        for (caller, _) in &mut self.0 {
            assert!(caller.call(&bytes).unwrap() == bytes);
        }
        self.0[0].0.call(&vec![1; len]).unwrap();
        let mut waiting = Vec::from_iter(self.0.iter_mut().map(|(_, subscriber)| subscriber));
        repeat_until("the message", || {
            wait_any(&Vec::from_iter(waiting.iter().map(|it| &**it as _)), MOMENT);
            waiting
                .retain_mut(|it| it.poll(1, |item| assert!(matches!(item, Item::Message(_)))) == 0);
            waiting.is_empty()
        });
    }

    /// What the listener holds, and what this process does.
    fn held_bytes(&mut self, fixture: &Fixture) -> [usize; 2] {
        let theirs = self.0[0].0.call(&[]).unwrap().try_into().unwrap();
        [usize::from_le_bytes(theirs), held_bytes(fixture)]
    }
}

fn an_idle_peer_holds_at_most_16_kib_at_each_end(fixture: &Fixture) {
    let _listener = fixture.spawn(listen, "").expect("listening");
    fixture.alone(|fixture, _| {
        let mut peers = Peers::default();
        (0..FIRST_PAIRS).for_each(|_| peers.add(fixture));
        SHORT_LENS.into_iter().for_each(|len| peers.exchange(len));
        peers.exchange(LARGE_LEN);
        // Some memory goes back only after the next call, and would otherwise hide the others'.
        let (settled, mut before) = (Instant::now() + SETTLING, [usize::MAX; 2]);
        while Instant::now() < settled {
            for (caller, subscriber) in &mut peers.0 {
                assert_eq!(caller.poll() + subscriber.poll(1, |_| ()), 0);
            }
            std::thread::sleep(200 * MOMENT);
            let now = peers.held_bytes(fixture);
            before = [0, 1].map(|end| before[end].min(now[end]));
        }
        (0..PAIRS).for_each(|_| peers.add(fixture));
        peers.exchange(LARGE_LEN);
        let deadline = Instant::now() + TIMEOUT;
        let each = loop {
            let now = peers.held_bytes(fixture);
            let each = [0, 1].map(|end| now[end].saturating_sub(before[end]) / (2 * PAIRS));
            if each.iter().all(|len| *len <= PEER_LEN_MAX) || Instant::now() > deadline {
                break each;
            }
            std::thread::sleep(100 * MOMENT);
        };
        eprintln!("a peer holds {each:?} bytes at the listener and the dialler");
        assert!(each.iter().all(|len| *len <= PEER_LEN_MAX));
    });
}
