//! Closing at any stage, leaks, and child processes.

use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use verbus::{ErrorKind, NodeOptions};

use crate::harness::Seen::{End, Messages};
use crate::harness::*;

conformance! {
    unicast:
        closing_while_connecting_refused_idle_or_loaded_is_prompt_and_leaves_nothing,
        peers_that_connect_and_die_leave_nothing_behind,
        a_server_that_is_dropped_delivers_the_replies_that_it_sent;
    [Shm Tcp UdpHost Udp Group]: members_that_come_and_go_leave_nothing_behind;
    every:
        children_spawned_during_traffic_disturb_nothing,
        a_child_does_not_keep_its_dead_parents_address;
}

/// What the process holds.
#[derive(Debug, PartialEq)]
struct Levels {
    descriptors: usize,
    threads: usize,
    shared_mappings: usize,
    /// The host's QPs, CQs, SRQs, registrations and connection ids.
    rdma: String,
}

impl Levels {
    fn now(fixture: &Fixture) -> Self {
        let count = |directory| std::fs::read_dir(directory).unwrap().count();
        let rdma = fixture
            .fabric
            .is_emulated()
            .then(|| verbus_lab::sh("rdma resource"));
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let is_shared = |line: &&str| line.split(' ').nth(1).unwrap().ends_with('s');
        Self {
            descriptors: count("/proc/self/fd"),
            threads: count("/proc/self/task"),
            shared_mappings: maps.lines().filter(is_shared).count(),
            rdma: rdma.unwrap_or_default(),
        }
    }

    #[track_caller]
    fn await_return(&self, fixture: &Fixture, mut idle: impl FnMut()) {
        let deadline = Instant::now() + TIMEOUT;
        while Self::now(fixture) != *self {
            if Instant::now() > deadline {
                return assert_eq!(Self::now(fixture), *self);
            }
            idle();
        }
    }
}

fn closing_while_connecting_refused_idle_or_loaded_is_prompt_and_leaves_nothing(fixture: &Fixture) {
    fixture.alone(|fixture, _| {
        // Prompt means well under the linger, which none of these has reason to wait for.
        fn close<T>(stage: &str, handles: T) {
            let start = Instant::now();
            drop(handles);
            assert!(start.elapsed() < TIMEOUT, "closing {stage}");
        }
        let options = "linger=60s&grace=0&ring=64KiB";
        let stages = || {
            close(
                "with nobody there",
                (fixture.feed(options), fixture.caller(options)),
            );
            let listeners = (fixture.source(options), fixture.responder(options));
            for turns in 0..fixture.scale(20, 4) {
                let diallers = (fixture.feed(options), fixture.caller(options));
                (0..turns * 3)
                    .for_each(|_| _ = diallers.0.subscriber.wait(Duration::from_micros(50)));
                close("while connecting", diallers);
            }
            close("listeners", listeners);

            let picky = Source::on(
                fixture.node_with(options, NodeOptions::new().accept(|_, _| Err("no".into()))),
            );
            let refused = fixture.feed(options);
            refused.node.take_warning(ErrorKind::Refused);
            close("after a refusal", (refused, picky));
            close("an idle stream", fixture.pair(options));

            let (mut source, feed) = fixture.pair(options);
            source.send_until_held(2000);
            close("a loaded stream", (feed, source));
            let (responder, mut caller) = (
                fixture.responder(options),
                fixture.connected_caller(options),
            );
            while caller.client.request(&[0; 30_000], distant()).is_ok() {}
            close("a loaded service", (responder, caller));
        };
        // The RDMA libraries keep each device open from its first use.
        close("at first", fixture.pair(options));
        let before = Levels::now(fixture);
        stages();
        before.await_return(fixture, || std::thread::sleep(MOMENT));
    });
}

fn peers_that_connect_and_die_leave_nothing_behind(fixture: &Fixture) {
    const PAIRS: usize = 5;
    fn connect_and_hold(fixture: &Fixture, _: &str) {
        let mut peers =
            [(); PAIRS].map(|()| (fixture.feed("ring=64KiB"), fixture.caller("ring=64KiB")));
        for (_, caller) in &mut peers {
            caller.client.wait_for_server(TIMEOUT).unwrap();
            caller.request(&[0; 10_000], distant());
        }
        hold();
    }
    fixture.alone(|fixture, _| {
        let options = &format!("ring=64KiB&{}", fixture.short_liveness());
        let (mut source, mut responder) = (fixture.source(options), fixture.responder(options));
        fixture.let_stream_age();
        let mut cycle = || {
            let mut child = fixture.spawn(connect_and_hold, "");
            source.await_subscribers(PAIRS);
            source.send(5, 8000);
            let mut replies = Vec::from([(); PAIRS].map(|()| responder.take().1));
            replies.pop().unwrap().send(&[0; 10_000]).unwrap();
            child.kill();
            source.await_departures(0);
            responder.await_no_clients();
            // Kept events would count as a leak.
            responder.node.forget_events();
            source.node.forget_events();
        };
        let before = Levels::now(fixture);
        let (warm_up, cycles) = fixture.scale((5, 100), (1, 1));
        (0..warm_up).for_each(|_| cycle());
        let (heap, resident) = (heap_bytes(), resident_bytes());
        (0..cycles).for_each(|_| cycle());
        before.await_return(fixture, || source.node.idle());
        assert!(
            heap_bytes() < heap + (64 << 10),
            "{heap} bytes grew to {}",
            heap_bytes()
        );
        // The allocator keeps some of what is freed, which a ring for each peer would far exceed.
        assert!(resident_bytes() < resident + (16 << 20));
    });
}

fn members_that_come_and_go_leave_nothing_behind(fixture: &Fixture) {
    fixture.alone(|fixture, _| {
        let mut lasting = fixture.feed("ring=64KiB");
        let mut cycle = |turns: u32| {
            let mut source = fixture.source("ring=64KiB&grace=0");
            source.await_subscribers(1);
            // One that goes at some stage of joining.
            let passing = fixture.feed("ring=64KiB");
            (0..turns).for_each(|_| _ = passing.subscriber.wait(Duration::from_micros(200)));
            drop(passing);
            // Large, so that whatever joined its parts shows if it is kept.
            source.send_to(&mut lasting, 1, 200_000);
            let stream = source.publisher.stream();
            lasting.read_until(|heard| heard.seen_on(stream) == [Messages(0..1)]);
            source.node.abort().unwrap();
            lasting.read_stops(lasting.heard.stops + 1);
            lasting.await_hang_up();
            lasting.node.forget_events();
        };
        cycle(0);
        let (before, heap) = (Levels::now(fixture), heap_bytes());
        let cycles = fixture.scale(20, 5);
        (0..cycles).for_each(&mut cycle);
        repeat_until("descriptors and mappings to be given back", || {
            lasting.node.idle();
            let now = Levels::now(fixture);
            now.descriptors <= before.descriptors && now.shared_mappings <= before.shared_mappings
        });
        let growth = heap_bytes().saturating_sub(heap);
        assert!(
            growth < cycles as usize * 100_000,
            "it grew by {growth} bytes"
        );
    });
}

fn a_server_that_is_dropped_delivers_the_replies_that_it_sent(fixture: &Fixture) {
    let answer_and_exit: ChildMain = |fixture, _| {
        let mut responder = fixture.responder("ring=64KiB");
        let mut replies = Vec::from([(); 21].map(|()| responder.take().1));
        let kept = replies.pop();
        for (number, reply) in (0..).zip(replies) {
            reply.send(&payload(number, 50_000)).unwrap();
        }
        drop((responder, kept));
    };
    let (server, mut caller) = (fixture.spawn(answer_and_exit, ""), fixture.caller(""));
    let [ids @ .., unanswered] = [(); 21].map(|()| caller.request(b"", distant()));
    for (number, id) in (0..).zip(ids) {
        assert!(caller.outcome(id).unwrap() == payload(number, 50_000));
    }
    outcome_unknown(caller.outcome(unanswered));
    server.finish();
}

fn children_spawned_during_traffic_disturb_nothing(fixture: &Fixture) {
    let is_spawning = AtomicBool::new(true);
    std::thread::scope(|scope| {
        let spawner = scope.spawn(|| {
            let statuses = (0..fixture.scale(100, 5)).map(|_| {
                let mut command = Command::new("true");
                // SAFETY: it only sleeps. Having it makes the spawn a real, and slow, `fork`.
                unsafe {
                    std::os::unix::process::CommandExt::pre_exec(&mut command, || {
                        std::thread::sleep(MOMENT);
                        Ok(())
                    })
                };
                command.status()
            });
            let all_ran = statuses
                .collect::<Vec<_>>()
                .into_iter()
                .all(|status| status.is_ok_and(|s| s.success()));
            is_spawning.store(false, Ordering::Relaxed);
            all_ran
        });
        // Each round takes the address again, while a child may have a copy of its last socket.
        let mut feed = fixture.feed("");
        while is_spawning.load(Ordering::Relaxed) {
            let mut source = fixture.source("");
            source.await_subscribers(1);
            source.send_to(&mut feed, 50, 20_000);
            feed.read_until(|heard| heard.seen_on(source.publisher.stream()) == [Messages(0..50)]);
            source.close();
            feed.read_stops(feed.heard.stops + 1);
            assert_eq!(
                feed.heard.seen_on(source.publisher.stream()),
                [Messages(0..50), End]
            );
        }
        assert!(spawner.join().unwrap());
    });
}

fn a_child_does_not_keep_its_dead_parents_address(fixture: &Fixture) {
    let spawn_and_hold: ChildMain = |fixture, _| {
        let mut source = fixture.source("");
        source.await_subscribers(1);
        source.send(1, 8);
        // It shares this process's input, and so lives until the test closes that.
        let mut orphan = Command::new("cat").stdout(Stdio::null()).spawn().unwrap();
        say(orphan.id());
        orphan.wait().unwrap();
    };
    let (mut feed, mut parent) = (
        fixture.feed(fixture.short_liveness()),
        fixture.spawn(spawn_and_hold, ""),
    );
    let orphan = format!("/proc/{}/fd/0", parent.hear());
    // Until then the parent's acceptance may be lost, and the feed would have no stream to miss.
    feed.read_to(1);
    parent.kill();
    assert_eq!(feed.read_stops(1), [Messages(0..1), Seen::Interrupted]);
    let mut successor = fixture.source("");
    successor.send(1, 8);
    feed.read_until(|heard| heard.seen_on(successor.publisher.stream()) == [Messages(0..1)]);
    assert!(std::fs::read_link(orphan).is_ok(), "the orphan lives");
}
