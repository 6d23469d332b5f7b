//! With `?join=oldest`, a late subscriber starts at the oldest message that is kept.

use verbus::StreamId;

use crate::harness::Seen::{End, Messages};
use crate::harness::*;
use crate::mirrors::places;
use crate::relays::send;

conformance! {
    every:
        a_late_subscriber_gets_the_latest_messages_without_a_gap,
        a_relay_keeps_its_latest_messages_too;
    unicast: a_subscriber_that_listens_goes_back_too;
    [Shm Tcp UdpHost Rc]: a_successor_gets_what_a_killed_subscriber_had_read;
    host:
        a_large_message_is_kept_whole,
        the_mirror_that_is_left_gives_its_oldest_messages,
        subscribers_join_a_publisher_at_full_speed;
    [Shm]: history_gives_way_to_new_topics;
}

const SMALL: &str = "ring=64KiB&grace=0";
const OLDEST: &str = "join=oldest";

/// How many messages of 200 bytes half of that ring holds.
const KEPT_MIN: u64 = (32 << 10) / 264;

/// Checks that `seen` is the messages up to `end` and then the end, and returns the first's number.
#[track_caller]
fn first_of(seen: &[Seen], end: u64) -> u64 {
    match seen {
        [Messages(run), End] if run.end == end => run.start,
        _ => panic!("{seen:?} is not a whole run up to {end}"),
    }
}

fn a_late_subscriber_gets_the_latest_messages_without_a_gap(fixture: &Fixture) {
    for slow in ["block", "drop"] {
        let fixture = fixture.another();
        let mut source = fixture.source(&format!("{SMALL}&slow={slow}"));
        source.send(1000, 200);
        source.node.flush(TIMEOUT).unwrap();
        fixture.let_stream_age();
        let (mut oldest, mut live) = (fixture.feed(OLDEST), fixture.feed(""));
        source.await_subscribers(2);
        oldest.read_to(1000);
        source.send(3, 200);
        source.close();
        let first = first_of(&oldest.read_stops(1), 1003);
        assert!((1..=1000 - KEPT_MIN).contains(&first), "{slow}: {first}");
        // A group's last packets may have been on their way still.
        let first = first_of(&live.read_stops(1), 1003);
        assert!(first == 1000 || first < 1000 && fixture.fabric.is_group());
    }
}

fn a_relay_keeps_its_latest_messages_too(fixture: &Fixture) {
    let (node, stream) = (fixture.node(SMALL), StreamId::random());
    let mut relay = node.relay().unwrap();
    send(&mut relay, stream, 5000..6000, 200);
    relay.end(stream).unwrap();
    relay.flush().unwrap();
    node.flush(TIMEOUT).unwrap();
    fixture.let_stream_age();
    let mut feed = fixture.feed(OLDEST);
    relay.wait_for_subscribers(1, TIMEOUT).unwrap();
    feed.read_stops(1);
    let first = first_of(&feed.heard.seen_on(stream), 6000);
    assert!((5001..=6000 - KEPT_MIN).contains(&first), "{first}");
}

fn a_subscriber_that_listens_goes_back_too(fixture: &Fixture) {
    let options = format!("{SMALL}&listen=subscriber&{OLDEST}");
    let (mut source, mut feed) = fixture.pair(&options);
    source.send_to(&mut feed, 1000, 200);
    feed.read_to(1000);
    drop(feed);
    source.await_departures(0);
    let mut feed = fixture.feed(&options);
    feed.read_to(1000);
    let [Messages(run)] = &feed.heard.seen()[..] else {
        panic!("{:?}", feed.heard.seen());
    };
    assert!((1..=1000 - KEPT_MIN).contains(&run.start), "{run:?}");
}

fn a_successor_gets_what_a_killed_subscriber_had_read(fixture: &Fixture) {
    let read = |fixture: &Fixture, _: &str| {
        let mut feed = fixture.feed("");
        feed.read_to(1000);
        say("read");
        hold();
    };
    let (mut source, child) = (fixture.source(SMALL), fixture.spawn(read, ""));
    source.await_subscribers(1);
    source.send(1000, 200);
    drop(child.expect("read"));
    source.await_departures(0);
    source.send(20, 200);
    let mut feed = fixture.feed(OLDEST);
    feed.read_to(1020);
    source.close();
    assert!(first_of(&feed.read_stops(1), 1020) <= 1020 - KEPT_MIN);
}

fn a_large_message_is_kept_whole(fixture: &Fixture) {
    for (slow, len) in [("block", 20_000), ("block", 300_000), ("drop", 300_000)] {
        let (fixture, stream) = (fixture.another(), StreamId::random());
        let node = fixture.node(&format!("{SMALL}&slow={slow}"));
        let mut relay = node.relay().unwrap();
        send(&mut relay, stream, 0..30, len);
        relay.end(stream).unwrap();
        relay.flush().unwrap();
        let mut feed = fixture.feed(OLDEST);
        let first = first_of(&feed.read_stops(1), 30);
        assert!((1..30).contains(&first), "{slow}, {len}: {first}");
    }
}

fn the_mirror_that_is_left_gives_its_oldest_messages(fixture: &Fixture) {
    let ([_, place], both) = places(fixture);
    let mut mirror = place.source(&format!("{SMALL}&mirror=day&first=7000"));
    mirror.next = 7000;
    mirror.send(1000, 200);
    let mut feed = both.feed(OLDEST);
    feed.read_to(8000);
    mirror.close();
    let first = first_of(&feed.read_stops(1), 8000);
    assert!((7001..=8000 - KEPT_MIN).contains(&first), "{first}");
}

fn subscribers_join_a_publisher_at_full_speed(fixture: &Fixture) {
    let mut source = fixture.source(SMALL);
    source.send(5000, 40);
    let fixture = fixture.clone();
    let joining = std::thread::spawn(move || {
        for _ in 0..30 {
            let mut feed = fixture.feed(OLDEST);
            feed.read_until(|heard| heard.lens.len() > 3000);
            let seen = feed.heard.seen();
            assert!(matches!(seen[..], [Messages(_)]), "{seen:?}");
        }
    });
    while !joining.is_finished() {
        source.send(100, 40);
    }
    joining.join().unwrap();
}

fn history_gives_way_to_new_topics(fixture: &Fixture) {
    // Its memory would disturb the tests that measure theirs.
    fixture.alone(|fixture, _| {
        let source = fixture.source("ring=16MiB&grace=0");
        let filler = vec![0; 1 << 20];
        let mut publisher = source.node.publisher("filler").unwrap();
        (0..17).for_each(|_| publisher.send(&filler).unwrap());
        for number in 0..70_000 {
            let publisher = source.node.publisher(&format!("t{number}"));
            publisher.unwrap().send(b"").unwrap();
        }
    });
}
