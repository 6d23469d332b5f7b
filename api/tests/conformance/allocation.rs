//! In steady state, a thread that sends and receives does not allocate.

use std::time::{Duration, Instant};

use verbus::{Item, Plain, Schema};

use crate::harness::*;

conformance! {
    every: a_stream_allocates_nothing_in_steady_state;
    unicast: requests_allocate_nothing_in_steady_state;
}

const NUMBER: Schema<u64, Plain> = Schema::new("number");
const LENS: [usize; 5] = [0, 32, 3000, 20_000, 100_000];

/// Longer than the period of every timer, so that they are counted too.
const SPELL: Duration = Duration::from_millis(1100);

/// A pool grows at a new peak, which a stall of the machine can bring after the warm-up.
const PEAKS_MAX: usize = 2;

/// Warms up with `round`, then counts this thread's allocations over a spell of it.
#[track_caller]
pub fn assert_steady(nodes: [&WatchedNode; 2], mut round: impl FnMut()) {
    let mut spell = |length| {
        let (start, before) = (Instant::now(), thread_allocations());
        (0..30).for_each(|_| round());
        while start.elapsed() < length {
            round();
        }
        thread_allocations() - before
    };
    spell(SPELL / 4);
    let mut peaks = Vec::with_capacity(PEAKS_MAX + 1);
    let events = || nodes.map(|node| node.events().len());
    // An event, such as a slow peer when the machine stalls, is allocated and is not steady state.
    repeat_until("a spell without events or allocations", || {
        let (before, allocations) = (events(), spell(SPELL));
        let is_steady = events() == before;
        peaks.extend((is_steady && allocations > 0).then_some(allocations));
        assert!(peaks.len() <= PEAKS_MAX, "{peaks:?} allocations");
        is_steady && allocations == 0
    });
    let before = thread_allocations();
    drop(std::hint::black_box(Box::new(0)));
    assert_eq!(thread_allocations(), before + 1, "the counter counts");
}

fn a_stream_allocates_nothing_in_steady_state(fixture: &Fixture) {
    let (mut source, mut feed) = fixture.pair("ring=256KiB");
    let mut numbers = source.node.typed_publisher("numbers", NUMBER).unwrap();
    let (publisher, bytes) = (&mut source.publisher, vec![0; 100_000]);
    let mut read = |mut count: usize| {
        while count > 0 {
            assert!(feed.subscriber.wait(TIMEOUT));
            count -= feed
                .subscriber
                .poll(16, |item| assert!(matches!(item, Item::Message(_))));
        }
    };
    assert_steady([&source.node, &feed.node], || {
        for len in LENS {
            publisher.send_timeout(&bytes[..len], TIMEOUT).unwrap();
            read(1);
        }
        let batch = publisher.batch();
        for number in 0..20 {
            numbers.send_timeout(&number, TIMEOUT).unwrap();
        }
        drop(batch);
        read(20);
        publisher.loan(48).unwrap().send();
        read(1);
    });
}

fn requests_allocate_nothing_in_steady_state(fixture: &Fixture) {
    let (mut responder, mut caller) = (
        fixture.responder("ring=256KiB"),
        fixture.connected_caller("ring=256KiB"),
    );
    let (server, client, bytes) = (&mut responder.server, &mut caller.client, vec![0; 100_000]);
    let mut settle = |client: &mut verbus::Client| {
        while client.in_flight() > 0 {
            assert!(verbus::wait_any(&[server, client], TIMEOUT));
            server.poll(16, echo);
            client.poll(16, |_, outcome| assert!(outcome.is_ok()));
        }
    };
    assert_steady([&responder.node, &caller.node], || {
        for len in LENS {
            client.request(&bytes[..len], distant()).unwrap();
            settle(client);
        }
        for number in 0..20 {
            client.request_typed(NUMBER, &number, distant()).unwrap();
        }
        settle(client);
    });
}
