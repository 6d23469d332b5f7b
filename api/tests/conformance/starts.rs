//! A subscriber that was running is owed the stream.

use verbus::{Event, Role};

use crate::harness::Seen::{End, Messages};
use crate::harness::*;

conformance! {
    every:
        a_wait_for_one_subscriber_does_not_cost_the_others_the_stream,
        a_reader_that_is_behind_gets_the_next_stream,
        a_busy_reader_gets_many_short_streams;
    [Shm Tcp Udp]: a_frozen_subscriber_is_not_counted;
    [Udp Group]: a_frozen_member_gets_the_streams_that_came_and_went;
    [Shm Udp Group]: another_publisher_is_not_taken_for_a_restart;
}

/// Waits for a subscriber, sends `count` messages and closes.
fn short_stream(fixture: &Fixture, options: &str, count: u64) -> verbus::StreamId {
    let mut source = fixture.source(options);
    source.await_subscribers(1);
    source.send(count, 100);
    source.close();
    source.publisher.stream()
}

fn a_wait_for_one_subscriber_does_not_cost_the_others_the_stream(fixture: &Fixture) {
    let mut feeds = [(); 3].map(|()| fixture.feed(""));
    for run in 1..=fixture.scale(5, 2) {
        let stream = short_stream(fixture, ample_grace(fixture), 3);
        for feed in &mut feeds {
            feed.read_stops(run);
            assert_eq!(feed.heard.seen_on(stream), [Messages(0..3), End]);
        }
    }
}

fn a_reader_that_is_behind_gets_the_next_stream(fixture: &Fixture) {
    let (mut first, mut feed) = fixture.pair("");
    first.send(2000, 100);
    feed.read_until(|heard| !heard.lens.is_empty());
    first.close();
    // This one waits for nobody.
    let mut second = fixture.source(ample_grace(fixture));
    second.send(3, 100);
    second.close();
    let expected = [Messages(0..2000), End, Messages(0..3), End];
    assert_eq!(feed.read_stops(2), expected);
}

fn a_busy_reader_gets_many_short_streams(fixture: &Fixture) {
    let (mut feed, runs) = (fixture.feed(""), fixture.scale(100, 20));
    let streams = Vec::from_iter((0..runs).map(|_| short_stream(fixture, "grace=0&ring=64KiB", 2)));
    feed.read_stops(runs);
    for stream in streams {
        assert_eq!(feed.heard.seen_on(stream), [Messages(0..2), End]);
    }
}

/// A part that says `subscribed`, and then all that it saw of as many streams as `options` says.
fn read_streams(fixture: &Fixture, options: &str) {
    let mut feed = fixture.feed("");
    say("subscribed");
    feed.read_stops(options.parse().unwrap());
    let count = feed.heard.lens.len() as u64 + feed.heard.lost;
    say(format_args!("{count} accounted for"));
}

fn a_frozen_subscriber_is_not_counted(fixture: &Fixture) {
    let subscriber = fixture.spawn(read_streams, "1").expect("subscribed");
    subscriber.freeze();
    let mut source = fixture.source("");
    assert!((source.publisher.wait_for_subscribers(1, MOMENT * 200)).is_err());
    subscriber.thaw();
    source.await_subscribers(1);
    source.send(4, 8);
    source.close();
    subscriber.expect("4 accounted for").finish();
}

fn a_frozen_member_gets_the_streams_that_came_and_went(fixture: &Fixture) {
    let member = fixture.spawn(read_streams, "21").expect("subscribed");
    // This shows that it has joined.
    short_stream(fixture, "", 2);
    member.freeze();
    for _ in 0..20 {
        let mut source = fixture.source("grace=20ms");
        source.send(2, 8);
        source.close();
    }
    member.thaw();
    member.expect("42 accounted for").finish();
}

fn another_publisher_is_not_taken_for_a_restart(fixture: &Fixture) {
    let mut feed = fixture.feed("");
    for (run, topic) in [(1, "orders"), (2, "quotes")] {
        let node = fixture.node("");
        (node
            .publisher(topic)
            .unwrap()
            .wait_for_subscribers(1, TIMEOUT))
        .unwrap();
        node.close().unwrap();
        feed.read_stops(run);
        feed.await_hang_up();
    }
    let events = feed.node.events();
    let is_restart = |event: &Event| matches!(event, Event::Restarted { .. });
    assert!(!events.iter().any(is_restart), "{events:?}");
    assert_eq!(feed.node.own_stats(Role::Subscriber).reconnects, 0);
}

/// The option with which subscribers have time to connect, where that is slow.
fn ample_grace(fixture: &Fixture) -> &'static str {
    if fixture.fabric.is_emulated() {
        "grace=3s"
    } else {
        ""
    }
}
