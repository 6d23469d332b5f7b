//! Each limit can be reached, and one more is refused with the reason.
//!
//! Those on a message's size are in `sizes`, and on requests in flight in `requests`.

use std::io::Write;
use std::net::TcpStream;

use verbus::{Context, ErrorKind, Item, NodeOptions, wait_any};
use verbus_proto::wire::record::Kind;

use crate::bad_peers::{admitted_client, read_handshake, record_of};
use crate::harness::*;

conformance! {
    host:
        one_peer_too_many_is_refused_until_another_leaves,
        the_longest_names_work_and_one_byte_more_is_refused,
        the_most_patterns_work_and_one_more_is_refused,
        the_most_topics_work_and_one_more_is_refused,
        a_crowd_of_quiet_clients_is_heard_and_seen_to_leave;
    [Tcp]:
        a_request_past_the_reassembly_memory_fails_at_once,
        a_claimed_length_costs_no_memory;
    [Xrc]: a_connection_that_the_queues_cannot_hold_is_refused_and_the_rest_carry_on;
}

fn one_peer_too_many_is_refused_until_another_leaves(fixture: &Fixture) {
    let _server = fixture.echo("peers=1");
    let admitted = fixture.connected_caller("");
    let mut extra = fixture.caller("");
    let cause = never_sent(extra.call(b""));
    assert_eq!(cause.kind(), ErrorKind::Refused);
    assert_says(&cause, &[&fixture.address, "limit of 1 peers", "?peers="]);
    drop(admitted);
    repeat_until("the place to come free", || extra.call(b"").is_ok());

    let (source, admitted) = fixture.pair("peers=1");
    let extra = fixture.feed("");
    let cause = extra.node.take_warning(ErrorKind::Refused);
    assert_says(&cause, &["limit of 1 peers"]);
    drop(admitted);
    extra.node.take_arrival();
    source.await_subscribers(1);
}

#[cfg(feature = "rdma")]
fn a_connection_that_the_queues_cannot_hold_is_refused_and_the_rest_carry_on(fixture: &Fixture) {
    // So few receives make 8 slots.
    let mut source = fixture.source("receives=64&liveness=60s");
    let mut feeds = Vec::new();
    for count in 1..=8 {
        feeds.push(fixture.feed("liveness=60s"));
        source.await_subscribers(count);
    }
    let extra = fixture.feed("liveness=60s");
    let refusal = extra.node.take_warning(ErrorKind::Refused);
    assert_says(&refusal, &[&fixture.address, "8 connections", "receives"]);
    source.node.take_warning(ErrorKind::Exhausted);
    source.send(3, 100);
    feeds.iter_mut().for_each(|feed| feed.read_to(3));
}

/// Sends one message on `topic`, and checks that it arrives under that name.
#[track_caller]
fn assert_carries(node: &WatchedNode, patterns: impl Iterator<Item = String>, topic: &str) {
    let mut publisher = node.publisher(topic).unwrap();
    let mut subscriber = node.subscriber_of(patterns).unwrap();
    publisher.wait_for_subscribers(1, TIMEOUT).unwrap();
    publisher.send(b"").unwrap();
    repeat_until("the message", || {
        subscriber.wait(MOMENT * 10);
        let check =
            |item: Item<'_>| assert!(matches!(item, Item::Message(m) if m.topic() == topic));
        subscriber.poll(1, check) == 1
    });
}

fn the_longest_names_work_and_one_byte_more_is_refused(fixture: &Fixture) {
    let (node, longest, longer) = (fixture.node(""), "n".repeat(255), "n".repeat(256));
    assert_carries(&node, [longest.clone()].into_iter(), &longest);
    let _server = node.server(&longest).unwrap();
    let with_data = |len| NodeOptions::new().private_data(vec![0; len]);
    let mut client = fixture
        .node_with("", with_data(1024))
        .client(&longest)
        .unwrap();
    assert_eq!(client.wait_for_server(TIMEOUT), Ok(1));
    for cause in [
        node.publisher(&longer).unwrap_err(),
        node.subscriber(&longer).unwrap_err(),
        node.server(&longer).unwrap_err(),
        node.client(&longer).unwrap_err(),
    ] {
        assert_says(&cause, &["256 bytes", "limit is 255"]);
    }
    let wordy = Context::new()
        .unwrap()
        .node_with(&fixture.address, with_data(1025));
    assert_says(&wordy.unwrap_err(), &["1025 bytes", "limit of 1024"]);
}

fn the_most_patterns_work_and_one_more_is_refused(fixture: &Fixture) {
    let (node, name) = (fixture.node(""), |n: usize| format!("{n:x>255}"));
    assert_carries(&node, (0..16_384).map(name), &name(16_383));
    let cause = node.subscriber_of((0..16_385).map(name)).unwrap_err();
    assert_says(&cause, &["16384 patterns", "16385"]);
}

fn the_most_topics_work_and_one_more_is_refused(fixture: &Fixture) {
    // Its memory would disturb the tests that measure theirs.
    fixture.alone(|fixture, _| {
        let node = fixture.node("");
        let _all = Vec::from_iter((0..1 << 20).map(|n| node.publisher(&format!("{n}")).unwrap()));
        let cause = node.publisher("another").unwrap_err();
        assert_eq!(cause.kind(), ErrorKind::Exhausted);
        assert_says(&cause, &[&fixture.address, "1048576 topics", "second node"]);
        assert_carries(&node, [">".into()].into_iter(), "1048575");
        node.abort().unwrap();
    });
}

/// A server polls only a few rings, and relies on a ready bitmap for the rest.
fn a_crowd_of_quiet_clients_is_heard_and_seen_to_leave(fixture: &Fixture) {
    let (mut responder, node) = (fixture.responder("ring=64KiB"), fixture.node("ring=64KiB"));
    let mut clients = [(); 40].map(|()| node.client(SERVICE).unwrap());
    for client in &mut clients {
        client.wait_for_server(TIMEOUT).unwrap();
    }
    for round in 0..3 {
        for (number, client) in (0..).zip(&mut clients) {
            // Until the server has taken its second looks, and would sleep.
            while responder.server.wait(MOMENT * round) {
                responder.server.poll(1, |_, _| panic!("nobody asks"));
            }
            client.request(&[number], distant()).unwrap();
            let (request, reply) = responder.take();
            assert_eq!(request, [number]);
            reply.send(b"").unwrap();
            repeat_until("the reply", || {
                wait_any(&[&*client], MOMENT);
                client.poll(1, |_, outcome| assert!(outcome.is_ok())) == 1
            });
        }
    }
    drop(clients);
    responder.await_no_clients();
}

/// A client that is admitted, and then begins a request of `len` bytes that it never finishes.
/// An empty request follows, whose answer shows that the server has read that far.
fn begin_request(fixture: &Fixture, len: u32) -> TcpStream {
    let mut stream = admitted_client(fixture);
    // The id, and a deadline that never comes.
    let (kind, head) = (u32::from(Kind::REQUEST.0), [0xff; 16]);
    let start = [&(16 + len).to_le_bytes()[..], &kind.to_le_bytes(), &head].concat();
    let records = [
        record_of(Kind::BEGIN, 0, &start),
        record_of(Kind::REQUEST, 0, &head),
    ];
    stream.write_all(&records.concat()).unwrap();
    stream
}

/// The reason in the next answer, which is empty for the reply to an empty request.
fn complaint(stream: &mut TcpStream) -> String {
    String::from_utf8_lossy(&read_handshake(stream).unwrap()[8..]).into()
}

fn a_request_past_the_reassembly_memory_fails_at_once(fixture: &Fixture) {
    const LEN: usize = 256 << 10;
    let _server = fixture.echo("max_message=256KiB&reassembly=512KiB");
    let long = payload(0, LEN);
    // Those who have finished do not use it up.
    let mut callers = [(); 4].map(|()| fixture.connected_caller(""));
    for caller in &mut callers {
        assert!(caller.call(&long).unwrap() == long);
    }
    // The first may keep its buffer, and so leave no room for the second of these.
    let hogs = [(); 2].map(|()| {
        let mut hog = begin_request(fixture, LEN as u32);
        complaint(&mut hog);
        hog
    });
    let mut late = fixture.connected_caller("");
    assert_says(
        &failed(late.call(&long)),
        &["262144 bytes", "524288", "?reassembly="],
    );
    assert_eq!(late.call(b"short").unwrap(), b"short");
    drop(hogs);
    repeat_until("the memory to come free", || {
        late.call(&long).as_ref() == Ok(&long)
    });

    let small = Context::new()
        .unwrap()
        .node(&fixture.with("reassembly=16MiB"));
    assert_says(&small.unwrap_err(), &["twice `max_message`"]);
}

fn a_claimed_length_costs_no_memory(fixture: &Fixture) {
    fixture.alone(|fixture, _| {
        let _server = fixture.echo("max_message=1GiB&ring=64KiB");
        let before = heap_bytes();
        let mut over = begin_request(fixture, u32::MAX - 16);
        assert_says(
            &complaint(&mut over),
            &["4294967279 bytes", "limit of 1073741824"],
        );
        let mut within = begin_request(fixture, 1 << 30);
        assert_eq!(complaint(&mut within), "");
        assert!(heap_bytes() < before + (16 << 20));
    });
}
