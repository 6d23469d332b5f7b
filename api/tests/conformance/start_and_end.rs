//! The start and the end of a stream, and its restart.

use std::time::Duration;

use verbus::{ErrorKind, Event, Role, StreamId};

use crate::harness::Seen::{End, Interrupted, Messages};
use crate::harness::*;

conformance! {
    every:
        waiting_for_subscribers_counts_them_and_times_out,
        a_running_subscriber_misses_nothing_of_a_publisher_that_does_not_wait,
        a_late_subscriber_starts_at_the_next_message,
        wait_send_one_and_close_loses_nothing,
        wait_send_one_and_exit_loses_nothing,
        what_was_accepted_is_delivered_after_the_publisher_has_exited,
        the_last_message_before_each_quiet_spell_arrives,
        an_aborted_or_panicking_publisher_interrupts_its_stream,
        streams_that_restart_at_once_are_delivered_one_after_another,
        a_publisher_that_is_away_still_delivers_and_admits;
    network: a_close_that_cannot_flush_says_so;
    [Udp Group]: a_close_that_leaves_a_member_of_a_group_behind_says_so;
}

fn waiting_for_subscribers_counts_them_and_times_out(fixture: &Fixture) {
    let (source, first) = fixture.pair("");
    let timed_out = source
        .publisher
        .wait_for_subscribers(2, Duration::from_millis(20))
        .unwrap_err();
    assert_eq!(timed_out.kind(), ErrorKind::TimedOut);
    assert_says(&timed_out, &[&fixture.address, "1 of 2"]);
    let peer = source.node.take_arrival();
    assert_eq!(peer.role, Role::Subscriber);

    let _second = fixture.feed("");
    source.await_subscribers(2);
    assert_eq!(source.publisher.subscribers(), 2);
    drop(first);
    assert_eq!(source.node.take_departure().0, peer);
    source.await_departures(1);
    assert_eq!(source.publisher.subscribers(), 1);
}

fn a_running_subscriber_misses_nothing_of_a_publisher_that_does_not_wait(fixture: &Fixture) {
    let mut feed = fixture.feed("");
    // With no grace, a dialler counts as running once it has tried the address.
    if fixture.fabric != Fabric::Shm && !fixture.fabric.is_group() {
        feed.node.take_event("a first attempt", |event| {
            matches!(event, Event::Warning(_)).then_some(())
        });
    }
    let mut source = fixture.source("ring=64KiB&grace=0");
    source.send(20, 1000);
    feed.read_to(20);
    source.send_to(&mut feed, 100, 1000);
    feed.read_to(120);
    assert_eq!(feed.heard.seen(), [Messages(0..120)]);
    let peer = feed.node.take_arrival();
    assert_eq!(
        (peer.role, peer.stream),
        (Role::Publisher, Some(source.publisher.stream()))
    );
}

fn a_late_subscriber_starts_at_the_next_message(fixture: &Fixture) {
    let mut source = fixture.source("grace=0&ring=64KiB");
    // With nobody there, nothing holds it back.
    (0..200).for_each(|_| source.send_unheld(fixture, 1000));
    source.node.flush(TIMEOUT).unwrap();
    fixture.let_stream_age();
    let mut feed = fixture.feed("");
    source.await_subscribers(1);
    source.send(5, 16);
    source.close();
    assert_eq!(feed.read_stops(1), [Messages(200..205), End]);
}

/// Without a grace, only the wait stands between the message and its loss.
fn wait_and_send_one(source: &mut Source) {
    source.await_subscribers(1);
    source.try_send(32).unwrap();
    source.close();
}

/// Shares `runs` among a few addresses at once, since they are mostly waiting.
fn share_runs(fixture: &Fixture, runs: usize, some: fn(&Fixture, usize)) {
    let ways = fixture.scale(5, 1);
    std::thread::scope(|scope| {
        for _ in 0..ways {
            scope.spawn(|| some(&fixture.another(), runs / ways));
        }
    });
}

fn wait_send_one_and_close_loses_nothing(fixture: &Fixture) {
    share_runs(fixture, fixture.scale(500, 25), |fixture, runs| {
        // Keeps the thread's queues, which take the lab long to make.
        let _node = fixture.node("");
        for _ in 0..runs {
            let (mut source, mut feed) = (fixture.source("grace=0&ring=64KiB"), fixture.feed(""));
            wait_and_send_one(&mut source);
            assert_eq!(feed.read_stops(1), [Messages(0..1), End]);
        }
    });
}

fn wait_send_one_and_exit_loses_nothing(fixture: &Fixture) {
    share_runs(fixture, fixture.scale(500, 5), |fixture, runs| {
        let publish: ChildMain = |fixture, options| wait_and_send_one(&mut fixture.source(options));
        let mut feed = fixture.feed("");
        for run in 1..=runs {
            fixture.spawn(publish, "grace=0&ring=64KiB").finish();
            feed.read_stops(run);
        }
        assert_eq!(
            feed.heard.seen(),
            vec![[Messages(0..1), End]; runs].concat()
        );
    });
}

fn what_was_accepted_is_delivered_after_the_publisher_has_exited(fixture: &Fixture) {
    let mut feed = fixture.feed("");
    let publish: ChildMain = |fixture, _| {
        let mut source = fixture.source("");
        source.await_subscribers(1);
        source.send(3000, 100);
        source.close();
    };
    fixture.spawn(publish, "").finish();
    assert_eq!(feed.read_stops(1), [Messages(0..3000), End]);
    let stream = feed.heard.story[0].0;
    feed.node.take_event("the end", |event| {
        (*event == Event::StreamEnded(stream)).then_some(())
    });
    feed.await_hang_up();
    let (peer, cause) = feed.node.take_departure();
    assert_eq!((peer.stream, cause), (Some(stream), None));
}

fn the_last_message_before_each_quiet_spell_arrives(fixture: &Fixture) {
    let (mut source, mut feed) = fixture.pair("");
    for _ in 0..300 {
        source.send(1, 32);
        feed.read_to(source.next);
    }
    assert_eq!(feed.heard.seen(), [Messages(0..300)]);
    if matches!(fixture.fabric, Fabric::LossyUd | Fabric::LossyUdpHost) {
        assert!(source.node.total(|stats| stats.repairs) > 0);
    }
}

fn an_aborted_or_panicking_publisher_interrupts_its_stream(fixture: &Fixture) {
    let (mut source, mut feed) = fixture.pair("");
    source.send(3, 16);
    source.node.abort().unwrap();
    assert_eq!(feed.read_stops(1), [Messages(0..3), Interrupted]);
    assert!(feed.node.take_departure().1.is_some());

    let fixture = fixture.clone();
    let panicking = std::thread::spawn(move || {
        let mut source = fixture.source("");
        source.await_subscribers(1);
        source.send(2, 16);
        std::panic::resume_unwind(Box::new("on purpose"));
    });
    assert_eq!(feed.read_stops(2)[2..], [Messages(0..2), Interrupted]);
    assert!(panicking.join().is_err());
}

#[track_caller]
pub fn take_restart(feed: &Feed) -> [StreamId; 2] {
    feed.node.take_event("a restart", |event| match event {
        Event::Restarted {
            previous, stream, ..
        } => Some([*previous, *stream]),
        _ => None,
    })
}

fn streams_that_restart_at_once_are_delivered_one_after_another(fixture: &Fixture) {
    // It reads nothing until they have all come and gone.
    let mut feed = fixture.feed("");
    let counts = [50, 3, 0, 70];
    let streams = counts.map(|count| {
        let mut source = fixture.source("");
        source.await_subscribers(1);
        let _batch = source.publisher.batch();
        source.send(count, 16);
        source.close();
        source.publisher.stream()
    });
    let expected = [
        Messages(0..50),
        End,
        Messages(0..3),
        End,
        End,
        Messages(0..70),
        End,
    ];
    assert_eq!(feed.read_stops(counts.len()), expected);
    feed.await_hang_up();
    let restarts = [(); 3].map(|()| take_restart(&feed));
    for pair in streams.windows(2) {
        assert!(restarts.iter().any(|it| it == pair), "{restarts:?}");
    }
    assert_eq!(feed.node.own_stats(Role::Subscriber).reconnects, 3);
}

fn a_publisher_that_is_away_still_delivers_and_admits(fixture: &Fixture) {
    let publish: ChildMain = |fixture, _| {
        let mut source = fixture.source("grace=60s");
        source.send(400, 2000);
        say("sent");
        hold();
    };
    let _away = fixture.spawn(publish, "").expect("sent");
    let mut feed = fixture.feed("");
    feed.read_to(400);
    assert_eq!(feed.heard.seen(), [Messages(0..400)]);
}

fn a_close_that_cannot_flush_says_so(fixture: &Fixture) {
    let (mut source, mut paused) = fixture.pair("ring=64KiB&linger=300ms");
    let peer = source.node.take_arrival();
    source.send_until_held(2000);
    assert_eq!(
        source.node.flush(MOMENT).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    let failure = source.node.close().unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::TimedOut);
    assert_says(
        &failure,
        &[
            &fixture.address,
            &peer.remote,
            "never sent the last",
            "linger",
        ],
    );
    let seen = paused.read_stops(1);
    assert!(
        matches!(&seen[..], [Messages(run), Interrupted] if run.start == 0),
        "{seen:?}"
    );
}

fn a_close_that_leaves_a_member_of_a_group_behind_says_so(fixture: &Fixture) {
    let (mut source, mut paused) = fixture.pair("ring=64KiB&linger=300ms");
    let peer = source.node.take_arrival();
    source.send_until_held(2000);
    let failure = source.node.close().unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::TimedOut);
    assert_says(&failure, &[&fixture.address, &peer.remote, "linger"]);
    let seen = paused.read_stops(1);
    assert!(
        paused.heard.lost > 0 || seen.last() == Some(&Interrupted),
        "{seen:?}"
    );
    paused.heard.assert_accounts_for(0..paused.heard.next);
}
