//! What only `shm://` promises.

use std::collections::HashSet;

use verbus::ErrorKind;

use crate::harness::Seen::{End, Interrupted, Messages};
use crate::harness::*;

conformance! {
    [Shm]:
        a_subscriber_merges_several_publishers_and_tells_them_apart,
        sixty_four_subscribers_fit_and_the_next_waits_for_a_slot,
        a_copying_subscriber_gets_the_same_messages,
        processes_that_start_together_in_an_empty_directory_all_connect,
        peers_with_one_pid_in_separate_namespaces_connect_and_detect_a_hang_up,
        a_service_stays_with_its_living_server_whoever_has_the_same_pid,
        a_tiny_and_full_shared_memory_filesystem_costs_nothing,
        peers_connect_again_after_their_directory_is_removed;
}

fn a_subscriber_merges_several_publishers_and_tells_them_apart(fixture: &Fixture) {
    let (mut feed, counts) = (fixture.feed(""), [30_000, 20_000, 1, 25_000]);
    std::thread::scope(|scope| {
        let publishers = counts.map(|count| {
            scope.spawn(move || {
                let mut source = fixture.source("ring=64KiB");
                source.await_subscribers(1);
                source.send(count, 40);
                source.close();
                source.publisher.stream()
            })
        });
        feed.read_stops(counts.len());
        for (publisher, count) in publishers.into_iter().zip(counts) {
            assert_eq!(
                feed.heard.seen_on(publisher.join().unwrap()),
                [Messages(0..count), End]
            );
        }
    });
}

fn sixty_four_subscribers_fit_and_the_next_waits_for_a_slot(fixture: &Fixture) {
    fixture.alone(|fixture, _| {
        let mut source = fixture.source("");
        let mut feeds: Vec<_> = (0..64).map(|_| fixture.feed("")).collect();
        source.await_subscribers(64);
        fixture.let_stream_age();
        let mut extra = fixture.feed("");
        assert_says(
            &extra.node.take_warning(ErrorKind::Refused),
            &[&fixture.address, "limit of 64"],
        );
        source.send(100, 1000);
        drop(feeds.swap_remove(17));
        source.node.take_departure();
        source.await_subscribers(64);
        source.send(10, 8);
        source.close();
        for feed in &mut feeds {
            assert_eq!(feed.read_stops(1), [Messages(0..110), End]);
        }
        assert_eq!(extra.read_stops(1), [Messages(100..110), End]);
    });
}

fn a_copying_subscriber_gets_the_same_messages(fixture: &Fixture) {
    let (mut source, mut feed) = fixture.pair("copy=on&ring=64KiB");
    for len in [0, 1, 56, 57, 5000, 100_000].repeat(50) {
        source.send_to(&mut feed, 1, len);
    }
    source.close();
    assert_eq!(feed.read_stops(1), [Messages(0..300), End]);
}

fn processes_that_start_together_in_an_empty_directory_all_connect(fixture: &Fixture) {
    const PROCESSES: usize = 12;
    let meet_all: ChildMain = |fixture, _| {
        say("ready");
        hold();
        let (mut source, mut feed) = (fixture.source(""), fixture.feed(""));
        source.await_subscribers(PROCESSES);
        source.send(10, 8);
        source.close();
        feed.read_stops(PROCESSES);
        let streams: HashSet<_> = feed.heard.story.iter().map(|(stream, _)| *stream).collect();
        assert_eq!(streams.len(), PROCESSES);
        for stream in streams {
            assert_eq!(feed.heard.seen_on(stream), [Messages(0..10), End]);
        }
    };
    let parent = tempfile::tempdir().unwrap();
    for round in 0..3 {
        let directory = parent.path().join(format!("{round}/not/yet"));
        let variable = format!("VERBUS_DIR={}", directory.display());
        let start = |()| {
            fixture
                .spawn_under(&["env", &variable], meet_all, "")
                .expect("ready")
        };
        let mut children = [(); PROCESSES].map(start);
        children.iter_mut().for_each(Child::release);
        children.into_iter().for_each(Child::finish);
        assert_eq!(std::fs::read_dir(directory).unwrap().count(), 0);
    }
}

fn peers_with_one_pid_in_separate_namespaces_connect_and_detect_a_hang_up(fixture: &Fixture) {
    if !may_unshare("-Urpf") {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let variable = format!("VERBUS_DIR={}", directory.path().display());
    let contained = ["env", &variable, "unshare", "-Urpf", "--kill-child"];
    let publish: ChildMain = |fixture, options| {
        assert_eq!(std::process::id(), 1);
        publish_and_hold(fixture, options);
    };
    let publisher = fixture.spawn_under(&contained, publish, "");
    let subscriber = fixture
        .spawn_under(&contained, subscribe, "")
        .expect("heard");
    let publisher = publisher.expect("sent");
    // A third process 1 clears away the dead as it starts, and must spare the living.
    fixture
        .spawn_under(
            &contained,
            |fixture, _| drop(fixture.another().source("grace=0")),
            "",
        )
        .finish();
    let latecomer: ChildMain = |fixture, _| _ = fixture.feed("").node.take_arrival();
    fixture.spawn_under(&contained, latecomer, "").finish();
    drop(publisher);
    subscriber
        .expect(&format!("{:?}", [Messages(0..100), Interrupted]))
        .finish();
}

fn a_service_stays_with_its_living_server_whoever_has_the_same_pid(fixture: &Fixture) {
    if !may_unshare("-Urpf") {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let variable = format!("VERBUS_DIR={}", directory.path().display());
    let contained = ["env", &variable, "unshare", "-Urpf", "--kill-child"];
    let rival: ChildMain = |fixture, _| {
        let mut caller = fixture.connected_caller("");
        let refusal = fixture.node("").server(SERVICE).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::InUse);
        assert_eq!(caller.call(b"alive").unwrap(), b"alive");
        say("refused");
        repeat_until("the server's death", || {
            caller.step();
            fixture.node("").server(SERVICE).is_ok()
        });
    };
    let server = fixture
        .spawn_under(&contained, serve_echo, "")
        .expect("serving");
    let rival = fixture.spawn_under(&contained, rival, "").expect("refused");
    drop(server);
    rival.finish();
}

fn a_tiny_and_full_shared_memory_filesystem_costs_nothing(fixture: &Fixture) {
    if !may_unshare("-Urm") {
        return;
    }
    let script = "unset VERBUS_DIR; mount -t tmpfs -o size=4k none /dev/shm \
                  && head -c 4096 /dev/zero >/dev/shm/full && exec \"$@\"";
    let send_much: ChildMain = |fixture, _| {
        assert!(std::fs::write("/dev/shm/more", [0]).is_err());
        let (mut source, mut feed) = fixture.pair("ring=16MiB");
        source.send_to(&mut feed, 3, 16 << 20);
        feed.read_to(3);
    };
    fixture
        .spawn_under(
            &["unshare", "-Urm", "sh", "-c", script, "sh"],
            send_much,
            "",
        )
        .finish();
}

fn peers_connect_again_after_their_directory_is_removed(fixture: &Fixture) {
    let parent = tempfile::tempdir().unwrap();
    let variable = format!("VERBUS_DIR={}/made", parent.path().display());
    let survive: ChildMain = |fixture, _| {
        let (mut source, mut early) = fixture.pair("");
        let directory = std::env::var("VERBUS_DIR").unwrap();
        std::fs::rename(&directory, format!("{directory}.old")).unwrap();
        std::fs::remove_dir_all(format!("{directory}.old")).unwrap();
        let mut late = fixture.feed("");
        source.await_subscribers(2);
        source.send(3, 8);
        source.close();
        for feed in [&mut early, &mut late] {
            assert_eq!(feed.read_stops(1), [Messages(0..3), End]);
        }
    };
    fixture
        .spawn_under(&["env", &variable], survive, "")
        .finish();
}
