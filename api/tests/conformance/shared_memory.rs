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
        processes_that_start_together_in_an_empty_directory_all_meet,
        peers_with_one_pid_in_separate_namespaces_meet_and_miss_each_other,
        a_service_stays_with_its_living_server_whoever_has_the_same_pid,
        a_tiny_and_full_shared_memory_filesystem_costs_nothing,
        peers_meet_again_after_their_directory_is_removed;
}

fn a_subscriber_merges_several_publishers_and_tells_them_apart(place: &Place) {
    let (mut feed, counts) = (place.feed(""), [30_000, 20_000, 1, 25_000]);
    std::thread::scope(|scope| {
        let publishers = counts.map(|count| {
            scope.spawn(move || {
                let mut source = place.source("ring=64KiB");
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

fn sixty_four_subscribers_fit_and_the_next_waits_for_a_slot(place: &Place) {
    place.alone(|place, _| {
        let mut source = place.source("");
        let mut feeds: Vec<_> = (0..64).map(|_| place.feed("")).collect();
        source.await_subscribers(64);
        let mut extra = place.feed("");
        assert_says(
            &extra.node.take_warning(ErrorKind::Refused),
            &[&place.address, "limit of 64"],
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

fn a_copying_subscriber_gets_the_same_messages(place: &Place) {
    let (mut source, mut feed) = place.pair("copy=on&ring=64KiB");
    for len in [0, 1, 56, 57, 5000, 100_000].repeat(50) {
        source.send_to(&mut feed, 1, len);
    }
    source.close();
    assert_eq!(feed.read_stops(1), [Messages(0..300), End]);
}

fn processes_that_start_together_in_an_empty_directory_all_meet(place: &Place) {
    const PROCESSES: usize = 12;
    let meet_all: Part = |place, _| {
        say("ready");
        hold();
        let (mut source, mut feed) = (place.source(""), place.feed(""));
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
            place
                .spawn_under(&["env", &variable], meet_all, "")
                .expect("ready")
        };
        let mut children = [(); PROCESSES].map(start);
        children.iter_mut().for_each(Child::release);
        children.into_iter().for_each(Child::finish);
        assert_eq!(std::fs::read_dir(directory).unwrap().count(), 0);
    }
}

fn peers_with_one_pid_in_separate_namespaces_meet_and_miss_each_other(place: &Place) {
    if !may_unshare("-Urpf") {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let variable = format!("VERBUS_DIR={}", directory.path().display());
    let contained = ["env", &variable, "unshare", "-Urpf", "--kill-child"];
    let publish: Part = |place, options| {
        assert_eq!(std::process::id(), 1);
        publish_and_hold(place, options);
    };
    let publisher = place.spawn_under(&contained, publish, "");
    let subscriber = place.spawn_under(&contained, subscribe, "").expect("heard");
    let publisher = publisher.expect("sent");
    // A third process 1 clears away the dead as it starts, and must spare the living.
    place
        .spawn_under(
            &contained,
            |place, _| drop(place.another().source("grace=0")),
            "",
        )
        .finish();
    let latecomer: Part = |place, _| _ = place.feed("").node.take_arrival();
    place.spawn_under(&contained, latecomer, "").finish();
    drop(publisher);
    subscriber
        .expect(&format!("{:?}", [Messages(0..100), Interrupted]))
        .finish();
}

fn a_service_stays_with_its_living_server_whoever_has_the_same_pid(place: &Place) {
    if !may_unshare("-Urpf") {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let variable = format!("VERBUS_DIR={}", directory.path().display());
    let contained = ["env", &variable, "unshare", "-Urpf", "--kill-child"];
    let rival: Part = |place, _| {
        let mut caller = place.connected_caller("");
        let refusal = place.node("").server(SERVICE).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::InUse);
        assert_eq!(caller.call(b"alive").unwrap(), b"alive");
        say("refused");
        repeat_until("the server's death", || {
            caller.step();
            place.node("").server(SERVICE).is_ok()
        });
    };
    let server = place
        .spawn_under(&contained, serve_echo, "")
        .expect("serving");
    let rival = place.spawn_under(&contained, rival, "").expect("refused");
    drop(server);
    rival.finish();
}

fn a_tiny_and_full_shared_memory_filesystem_costs_nothing(place: &Place) {
    if !may_unshare("-Urm") {
        return;
    }
    let script = "unset VERBUS_DIR; mount -t tmpfs -o size=4k none /dev/shm \
                  && head -c 4096 /dev/zero >/dev/shm/full && exec \"$@\"";
    let send_much: Part = |place, _| {
        assert!(std::fs::write("/dev/shm/more", [0]).is_err());
        let (mut source, mut feed) = place.pair("ring=16MiB");
        source.send_to(&mut feed, 3, 16 << 20);
        feed.read_to(3);
    };
    place
        .spawn_under(
            &["unshare", "-Urm", "sh", "-c", script, "sh"],
            send_much,
            "",
        )
        .finish();
}

fn peers_meet_again_after_their_directory_is_removed(place: &Place) {
    let parent = tempfile::tempdir().unwrap();
    let variable = format!("VERBUS_DIR={}/made", parent.path().display());
    let survive: Part = |place, _| {
        let (mut source, mut early) = place.pair("");
        let directory = std::env::var("VERBUS_DIR").unwrap();
        std::fs::rename(&directory, format!("{directory}.old")).unwrap();
        std::fs::remove_dir_all(format!("{directory}.old")).unwrap();
        let mut late = place.feed("");
        source.await_subscribers(2);
        source.send(3, 8);
        source.close();
        for feed in [&mut early, &mut late] {
            assert_eq!(feed.read_stops(1), [Messages(0..3), End]);
        }
    };
    place.spawn_under(&["env", &variable], survive, "").finish();
}
