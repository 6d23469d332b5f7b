//! Wait sets: they name the handles that are ready, and miss none.

use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use verbus::{Client, ErrorKind, Item, WaitSet};

use crate::harness::*;

conformance! {
    every: a_set_names_the_subscribers_that_have_messages;
    unicast: a_set_names_the_clients_that_have_replies;
    [Shm Tcp Rc]:
        a_deadline_that_is_set_while_a_client_is_parked_ends_a_wait,
        a_set_wakes_for_servers_publishers_nodes_and_signals;
    host:
        a_set_rings_a_doorbell,
        a_set_wakes_when_another_thread_frees_a_region,
        a_handle_leaves_when_it_is_dropped_or_removed,
        a_wait_from_a_callback_leaves_that_handle_out;
}

/// More than a set goes on polling in shared memory.
const MANY: u64 = 24;

/// Hands each ready key to `poll`, until that returns true. No wait may time out.
#[track_caller]
fn serve(set: &mut WaitSet, mut poll: impl FnMut(usize) -> bool) {
    repeat_until("a handle to be done", || {
        let keys = set.wait(TIMEOUT);
        assert!(!keys.is_empty(), "a wake-up was lost");
        keys.iter().filter(|key| poll(**key as usize)).count() > 0
    });
}

/// Polls until a wait sleeps and times out, by when the idle handles are parked.
#[track_caller]
fn settle(set: &mut WaitSet, mut poll: impl FnMut(usize)) {
    repeat_until("the set to be quiet", || {
        let keys = set.wait(MOMENT * 2);
        keys.iter().for_each(|key| poll(*key as usize));
        keys.is_empty()
    });
}

/// Connected clients under their indexes, in a set that is quiet.
fn clients_in_a_set(node: &WatchedNode, count: u64) -> (Vec<Client>, WaitSet) {
    let mut clients = Vec::from_iter((0..count).map(|_| node.client(SERVICE).unwrap()));
    let mut set = node.wait_set();
    for (key, client) in (0..).zip(&mut clients) {
        set.add(client, key).unwrap();
        client.wait_for_server(TIMEOUT).unwrap();
    }
    settle(&mut set, |key| {
        _ = clients[key].poll(1, |_, _| panic!("nothing was asked"))
    });
    (clients, set)
}

fn a_set_names_the_subscribers_that_have_messages(fixture: &Fixture) {
    let (count, node) = (fixture.scale(MANY, 4), fixture.node("ring=64KiB"));
    let subscribe = |key| node.subscriber(&format!("t{key}")).unwrap();
    let (mut feeds, mut set) = (Vec::from_iter((0..count).map(subscribe)), node.wait_set());
    (0..)
        .zip(&feeds)
        .for_each(|(key, feed)| set.add(feed, key).unwrap());
    let (go, turns) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            let source = fixture.source("ring=64KiB");
            source.await_subscribers(count as usize);
            for key in turns {
                thread::sleep(MOMENT);
                let mut publisher = source.node.publisher(&format!("t{key}")).unwrap();
                publisher.send_timeout(&[key], TIMEOUT).unwrap();
            }
        });
        for wanted in (0..count as u8).rev().chain(0..count as u8) {
            go.send(wanted).unwrap();
            serve(&mut set, |key| {
                let mut has_come = false;
                feeds[key].poll(8, |item| {
                    if let Item::Message(message) = item {
                        assert_eq!((message.bytes(), key), (&[wanted][..], wanted.into()));
                        has_come = true;
                    }
                });
                has_come
            });
        }
        drop(go);
    });
}

fn a_set_names_the_clients_that_have_replies(fixture: &Fixture) {
    let late = |request: verbus::Payload<'_>, reply| {
        thread::sleep(MOMENT * u32::from(request.bytes()[0] % 2));
        echo(request, reply);
    };
    let (_server, node) = (fixture.serve(1, "", move |_| late), fixture.node(""));
    let (mut clients, mut set) = clients_in_a_set(&node, fixture.scale(MANY, 4));
    for wanted in (0..clients.len()).chain(0..clients.len()) {
        // A client's own wait must not undo what the set has asked of its peer.
        clients[wanted].wait(MOMENT / 4);
        // Some are large enough to land after their announcement.
        let request = vec![wanted as u8; if wanted % 4 == 3 { 200_000 } else { 1 }];
        clients[wanted].request(&request, distant()).unwrap();
        serve(&mut set, |key| {
            clients[key].poll(8, |_, reply| assert_eq!(reply.unwrap().bytes(), request)) > 0
        });
    }
    settle(&mut set, |key| {
        assert_eq!(clients[key].poll(1, |_, _| ()), 0)
    });
}

fn a_deadline_that_is_set_while_a_client_is_parked_ends_a_wait(fixture: &Fixture) {
    let (_silent, node) = (fixture.responder(""), fixture.node(""));
    let (mut clients, mut set) = clients_in_a_set(&node, fixture.scale(MANY, 2));
    clients[0].request(b"", distant()).unwrap();
    settle(&mut set, |key| {
        _ = clients[key].poll(1, |_, _| panic!("nobody answers"))
    });
    let deadline = Instant::now() + MOMENT * 10;
    let id = clients[0].request(b"", deadline).unwrap();
    serve(&mut set, |key| {
        clients[key].poll(1, |ended, outcome| assert!(ended == id && outcome.is_err())) > 0
    });
    assert!(Instant::now() >= deadline);
}

fn a_set_wakes_for_servers_publishers_nodes_and_signals(fixture: &Fixture) {
    let (mut responder, stream) = (fixture.responder(""), fixture.another());
    let (mut set, signal) = (responder.node.wait_set(), responder.node.signal());
    let (mut source, mut feed) = stream.pair("ring=64KiB");
    source.send_until_held(1000);
    responder.node.forget_events();
    set.add(&responder.server, 0).unwrap();
    set.add(&source.publisher, 1).unwrap();
    set.add(&*responder.node, 2).unwrap();
    set.add(&signal, 3).unwrap();
    settle(&mut set, |key| match key {
        1 => source.send_until_held(1000),
        _ => _ = responder.server.poll(1, |_, _| panic!("nobody asks")),
    });
    thread::scope(|scope| {
        scope.spawn(|| {
            assert_eq!(fixture.caller("").call(b"ping").unwrap(), b"ping");
            thread::sleep(MOMENT);
            signal.raise();
        });
        let mut events = 0;
        serve(&mut set, |key| {
            match key {
                0 => _ = responder.server.poll(1, echo),
                1 => source.send_until_held(1000),
                2 => events += responder.node.poll_events(drop),
                _ => return signal.take(),
            }
            false
        });
        assert!(events > 0);
    });
    assert!(set.remove(0) && set.remove(2));
    feed.read_to(source.next);
    serve(&mut set, |key| key == 1);
}

fn a_set_rings_a_doorbell(fixture: &Fixture) {
    let (_server, node) = (fixture.echo(""), fixture.node(""));
    let ((mut clients, mut set), doorbell) =
        (clients_in_a_set(&node, MANY), node.doorbell().unwrap());
    for wanted in 0..clients.len() {
        repeat_until("time to sleep", || doorbell.arm(&[&set]));
        clients[wanted].request(b"", distant()).unwrap();
        // Its timers ring within a second.
        let within = Timespec::try_from(Duration::from_millis(900)).unwrap();
        repeat_until("the reply", || {
            let rings = || poll(&mut [PollFd::new(&doorbell, PollFlags::IN)], Some(&within));
            assert!(!doorbell.arm(&[&set]) || rings() == Ok(1));
            let keys = set.wait(Duration::ZERO).iter();
            keys.map(|key| clients[*key as usize].poll(1, |_, _| ()))
                .sum::<usize>()
                == 1
        });
    }
}

fn a_set_wakes_when_another_thread_frees_a_region(fixture: &Fixture) {
    let region = verbus::Context::new().unwrap().register(vec![0_u8; 8]);
    let (mut set, span) = (fixture.node("").wait_set(), region.span(..).unwrap());
    set.add(&region, 5).unwrap();
    assert!(set.wait(MOMENT).is_empty() && !region.wait(MOMENT) && set.wait(MOMENT).is_empty());
    thread::spawn(|| {
        thread::sleep(MOMENT);
        drop(span);
    });
    assert_eq!(set.wait(TIMEOUT), [5]);
    assert!(region.into_inner().is_ok() && set.is_empty());
}

fn a_handle_leaves_when_it_is_dropped_or_removed(fixture: &Fixture) {
    let (_server, node) = (fixture.echo(""), fixture.node(""));
    let (mut clients, mut set) = clients_in_a_set(&node, MANY);
    let (source, signal) = (fixture.another().source(""), node.signal());
    let publisher = source.node.publisher("other").unwrap();
    assert_eq!(set.add(&signal, 0).unwrap_err().kind(), ErrorKind::InUse);
    assert_says(&set.add(&node.wait_set(), 99).unwrap_err(), &["wait_any"]);
    let foreign = thread::scope(|scope| scope.spawn(|| fixture.node("").signal()).join());
    assert_says(&set.add(&foreign.unwrap(), 99).unwrap_err(), &["thread"]);

    set.add(&signal, 100).unwrap();
    set.add(&publisher, 101).unwrap();
    assert_eq!(
        (set.len(), set.wait(TIMEOUT)),
        (MANY as usize + 2, &[101][..])
    );
    clients.drain(1..);
    drop((signal, publisher));
    assert_eq!((set.len(), set.remove(1)), (1, false));

    let mut other = node.wait_set();
    other.add(&clients[0], 7).unwrap();
    assert!(set.remove(0) && set.is_empty());
    clients[0].request(b"", distant()).unwrap();
    assert_eq!(other.wait(TIMEOUT), [7]);
    assert!(set.wait(MOMENT).is_empty());
}

fn a_wait_from_a_callback_leaves_that_handle_out(fixture: &Fixture) {
    let (mut source, mut feed) = fixture.pair("");
    let mut set = feed.node.wait_set();
    set.add(&feed.subscriber, 0).unwrap();
    source.send(2, 8);
    for _ in 0..2 {
        repeat_until("a message", || {
            assert_eq!(set.wait(TIMEOUT), [0]);
            (feed.subscriber).poll(1, |_| assert!(set.wait(MOMENT).is_empty())) == 1
        });
    }
}
