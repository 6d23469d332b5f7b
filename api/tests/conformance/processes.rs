//! Forked children, and threads that end.

use std::io::Read;
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use verbus::{Context, ErrorKind, Position, StreamId};

use crate::harness::Seen::{End, Interrupted, Messages};
use crate::harness::*;

conformance! {
    every:
        a_child_can_neither_use_nor_end_its_parents_stream,
        a_child_makes_its_own_nodes_whatever_other_threads_were_doing,
        a_child_does_not_keep_its_parents_subscriber_or_address,
        a_killed_publisher_is_detected_though_its_child_lives,
        a_subscriber_whose_thread_has_ended_holds_nobody_back,
        a_child_can_neither_use_nor_end_its_parents_relay;
    unicast:
        a_child_can_neither_ask_nor_answer_for_its_parent;
    // XRC needs the mock provider, which has descriptors of its own.
    [Shm Tcp Rc LossyUd Udp Group]:
        a_child_keeps_no_descriptor_or_mapping_of_its_parents;
    [Udp]:
        children_are_distinct_members_of_a_group;
    [UdpHost]:
        children_are_distinct_clients;
}

#[track_caller]
fn assert_refused<T>(misuse: impl FnOnce() -> T) {
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| {}));
    let outcome = catch_unwind(AssertUnwindSafe(misuse));
    std::panic::set_hook(hook);
    let panic = outcome.err().expect("a panic");
    let words = panic.downcast_ref::<&str>().expect("words");
    assert_says(words, &["before a fork", "make a new Context"]);
}

/// In a forked child, waits for the end of the input that its parent was started with.
fn linger() {
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

fn a_child_can_neither_use_nor_end_its_parents_stream(fixture: &Fixture) {
    fixture.alone(|fixture, _| {
        let (mut source, mut feed) = fixture.pair("");
        source.send_to(&mut feed, 3, 16);
        feed.read_to(1);
        let batch = source.publisher.batch();
        source.send(1, 16);
        let handles = (source, feed, batch, Context::new().unwrap());
        let (child, handles) = Fork::with(handles, |(mut source, mut feed, batch, context)| {
            drop(batch);
            for len in [16, 16, 1000, 300_000] {
                assert_refused(|| source.try_send(len));
                assert_refused(|| source.publisher.loan(len).map(|loan| loan.send()));
            }
            assert_refused(|| source.publisher.send_gap(1));
            assert_refused(|| source.publisher.wait_for_subscribers(2, TIMEOUT));
            assert_refused(|| feed.poll());
            assert_refused(|| source.node.publisher("other"));
            assert_refused(|| source.node.close());
            assert_refused(|| source.node.abort());
            assert_refused(|| context.node(&fixture.address));
            drop((source, feed, context));
        });
        child.finish();
        let (mut source, mut feed, batch, _) = handles;
        drop(batch);
        source.send_to(&mut feed, 96, 16);
        feed.read_to(100);
        source.node.assert_nobody_left();
        assert_eq!(source.node.total(|stats| stats.messages_sent), 100);

        // A new subscriber still finds it.
        let _newcomer = fixture.feed("");
        source.await_subscribers(2);
        source.close();
        assert_eq!(feed.read_stops(1), [Messages(0..100), End]);
    });
}

fn a_child_can_neither_use_nor_end_its_parents_relay(fixture: &Fixture) {
    fixture.alone(|fixture, _| {
        let (node, stream) = (fixture.node(""), StreamId::random());
        let (relay, mut feed) = (node.relay().unwrap(), fixture.feed(""));
        relay.wait_for_subscribers(1, TIMEOUT).unwrap();
        let at = |sequence| Position { stream, sequence };
        let (child, (node, mut relay)) = Fork::with((node, relay), |(_node, mut relay)| {
            assert_refused(|| relay.send(at(0), "data", 0, b"child"));
            assert_refused(|| relay.end(stream));
        });
        child.finish();
        relay.send(at(0), "data", 0, &payload(0, 16)).unwrap();
        relay.end(stream).unwrap();
        node.close().unwrap();
        assert_eq!(feed.read_stops(1), [Messages(0..1), End]);
    });
}

fn a_child_can_neither_ask_nor_answer_for_its_parent(fixture: &Fixture) {
    fixture.alone(|fixture, _| {
        let (mut responder, mut caller) = (fixture.responder(""), fixture.caller(""));
        let ids = [b"1", b"2"].map(|bytes| caller.request(bytes, distant()));
        let mut replies = Vec::new();
        repeat_until("the requests", || {
            caller.step();
            responder.server.poll(2, |_, reply| replies.push(reply));
            replies.len() == 2
        });
        let lanes = fixture.another().echo("");
        let handles = (responder, caller, replies, lanes);
        let (child, handles) = Fork::with(
            handles,
            |(mut responder, mut caller, mut replies, lanes)| {
                assert_refused(|| replies.remove(0).send(b"child"));
                assert_refused(|| caller.client.request(b"child", distant()));
                assert_refused(|| caller.poll());
                assert_refused(|| responder.server.poll(1, echo));
                drop((replies, responder, caller, lanes));
            },
        );
        child.finish();
        let (mut responder, mut caller, replies, _lanes) = handles;
        for (id, reply) in ids.into_iter().zip(replies) {
            reply.send(b"parent").unwrap();
            assert_eq!(caller.outcome(id).unwrap(), b"parent");
        }
        caller.request(b"3", distant());
        assert_eq!(responder.take().0, b"3");
    });
}

fn pass_one_message(fixture: &Fixture) {
    let (mut source, mut feed) = fixture.pair("grace=0ms");
    source.send(1, 16);
    feed.read_to(1);
    assert_eq!(feed.heard.seen(), [Messages(0..1)]);
}

fn a_child_makes_its_own_nodes_whatever_other_threads_were_doing(fixture: &Fixture) {
    fixture.alone(|fixture, _| {
        let [first, second, own] = [(); 3].map(|()| fixture.another());
        let is_over = AtomicBool::new(false);
        // Before this process has opened a device, a child can use any fabric.
        Fork::run(|| pass_one_message(&own)).finish();
        pass_one_message(&own);
        let make_own = || {
            if !fixture.fabric.is_emulated() {
                return pass_one_message(&own);
            }
            let node = Context::new().unwrap().node(&own.with(""));
            let refusal = node.and_then(|node| node.publisher("data")).unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::Unsupported);
            assert_says(&refusal, &["forked", "fork before the first RDMA node"]);
            pass_one_message(&fixture.another_on(Fabric::Shm));
        };
        thread::scope(|scope| {
            let running = std::sync::Arc::new(std::sync::Barrier::new(3));
            for busy in [&first, &second] {
                let (is_over, running) = (&is_over, running.clone());
                scope.spawn(move || {
                    running.wait();
                    while !is_over.load(Relaxed) {
                        busy.source("grace=0ms").node.stats();
                    }
                });
            }
            running.wait();
            let forks = || (0..fixture.scale(20, 3)).for_each(|_| Fork::run(make_own).finish());
            let outcome = catch_unwind(AssertUnwindSafe(forks));
            is_over.store(true, Relaxed);
            outcome.unwrap();
        });
    });
}

/// What this process has open or mapped that a peer could notice, or that holds shared memory.
fn holdings() -> Vec<String> {
    let links = std::fs::read_dir("/proc/self/fd").unwrap();
    let links = links.filter_map(|entry| entry.unwrap().path().read_link().ok());
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let kinds = ["socket:", "memfd:", "infiniband", "inotify", "/rdma."];
    (links.map(|link| link.display().to_string()))
        .chain(maps.lines().map(String::from))
        .filter(|held| kinds.iter().any(|kind| held.contains(kind)))
        .collect()
}

fn a_child_keeps_no_descriptor_or_mapping_of_its_parents(fixture: &Fixture) {
    let fork_and_look: ChildMain = |fixture, _| {
        let before = holdings();
        pass_one_message(fixture);
        // It takes a number that verbus has used.
        let file = std::fs::File::open("/proc/self/status").unwrap();
        let _pair = fixture.pair("");
        let _calls = (!fixture.fabric.is_group()).then(|| {
            let fixture = fixture.another();
            (fixture.serve(2, "", |_| echo), fixture.connected_caller(""))
        });
        assert_ne!(holdings(), before);
        let check = || {
            assert_eq!(holdings(), before);
            let name = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
            assert!(name.unwrap().ends_with("status"));
        };
        let child_and_grandchild = || {
            check();
            Fork::run(check).finish();
        };
        Fork::run(child_and_grandchild).finish();
    };
    let without_mock_provider = ["env", "-u", "LD_PRELOAD"];
    (fixture.spawn_under(&without_mock_provider, fork_and_look, "")).finish();
}

fn a_child_does_not_keep_its_parents_subscriber_or_address(fixture: &Fixture) {
    fixture.alone(|fixture, _| {
        let (source, feed) = fixture.pair("");
        let _child = Fork::run(linger);
        drop(feed);
        source.await_departures(0);
        source.close();
        drop(source);
        pass_one_message(fixture);
    });
}

fn a_killed_publisher_is_detected_though_its_child_lives(fixture: &Fixture) {
    let publish_and_fork: ChildMain = |fixture, options| {
        let mut source = fixture.source(options);
        source.await_subscribers(1);
        source.send(100, 64);
        source.node.flush(TIMEOUT).unwrap();
        let _child = Fork::run(|| {
            say("forked");
            linger();
        });
        hold();
    };
    let mut feed = fixture.feed(fixture.short_liveness());
    let mut parent = fixture.spawn(publish_and_fork, fixture.short_liveness());
    feed.read_to(100);
    assert_eq!(parent.hear(), "forked");
    parent.kill();
    assert_eq!(feed.read_stops(1), [Messages(0..100), Interrupted]);

    // The address is free for a successor.
    let mut successor = fixture.source(fixture.short_liveness());
    successor.await_subscribers(1);
    successor.send(1, 64);
    feed.read_until(|heard| heard.lens.len() == 101);
}

fn a_subscriber_whose_thread_has_ended_holds_nobody_back(fixture: &Fixture) {
    thread_local!(static KEPT: std::cell::OnceCell<Feed> = const { std::cell::OnceCell::new() });
    let (mut source, theirs) = (fixture.source("ring=64KiB"), fixture.clone());
    let reader = thread::spawn(move || {
        let mut feed = theirs.feed("ring=64KiB");
        feed.read_to(1);
        KEPT.with(|kept| assert!(kept.set(feed).is_ok()));
    });
    source.await_subscribers(1);
    source.send(1, 16);
    reader.join().unwrap();
    source.send(300, 1000);
    source.await_departures(0);
}

fn children_are_distinct_clients(fixture: &Fixture) {
    fixture.alone(|fixture, _| {
        let mut responder = fixture.responder("");
        let call = || assert_eq!(fixture.caller("").call(b"").unwrap(), b"all");
        let children = [(); 3].map(|()| Fork::run(call));
        // None is answered until all are connected at once.
        let replies = [(); 3].map(|()| responder.take().1);
        (replies.into_iter()).for_each(|reply| reply.send(b"all").unwrap());
        children.into_iter().for_each(Fork::finish);
    });
}

fn children_are_distinct_members_of_a_group(fixture: &Fixture) {
    fixture.alone(|fixture, _| {
        // The children inherit whatever this leaves in the thread, such as a generator's state.
        pass_one_message(&fixture.another());
        let read = || assert_eq!(fixture.feed("").read_stops(1), [Messages(0..10), End]);
        let children = [(); 2].map(|()| Fork::run(read));
        let mut source = fixture.source("");
        source.await_subscribers(2);
        source.send(10, 16);
        source.close();
        children.into_iter().for_each(Fork::finish);
    });
}
