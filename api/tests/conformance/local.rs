//! `?local=shm`: peers on one host use shared memory, and the others the address's fabric.

use std::io::Write;
use std::sync::mpsc;

use verbus::{Context, ErrorKind, NodeOptions, Role};

use crate::harness::*;

conformance! {
    [Tcp UdpHost Rc Xrc Ud]: local_and_other_subscribers_get_the_same_stream;
    [Tcp UdpHost Rc]: each_lane_and_each_listed_server_uses_what_it_can;
    [Tcp]:
        publishers_that_dial_use_what_they_can,
        a_peer_in_another_directory_stays_on_the_network,
        the_same_address_in_another_namespace_is_another_listener,
        a_key_an_allow_list_and_a_hook_hold_in_shared_memory,
        a_killed_peer_is_detected_and_its_successor_is_local_too,
        quiet_clients_of_a_crowd_are_heard,
        a_local_stream_allocates_nothing_in_steady_state,
        the_options_of_shared_memory_need_it;
}

const LOCAL: &str = "local=shm";

/// For each of the node's peers in the statistics, whether it uses shared memory. Sorted.
fn ways(node: &WatchedNode) -> Vec<bool> {
    let peers = node.stats().into_iter().filter_map(|stats| stats.peer);
    let mut ways = Vec::from_iter(peers.map(|peer| peer.is_shm));
    ways.sort_unstable();
    ways
}

fn local_and_other_subscribers_get_the_same_stream(fixture: &Fixture) {
    let mut source = fixture.source("local=shm&ring=64KiB");
    let mut feeds = ["local=shm&copy=on", "local=network"].map(|it| fixture.feed(it));
    source.await_subscribers(2);
    assert_eq!(ways(&source.node), [false, true]);
    let peer = feeds[0].node.take_arrival();
    assert!(peer.is_shm && !feeds[1].node.take_arrival().is_shm);
    assert_says(&peer, &[&fixture.socket.ip().to_string(), "via shm"]);
    for (count, len) in [
        (300, 0),
        (fixture.scale(300, 30), 1000),
        (3, 20_001),
        (2, 300_000),
    ] {
        for _ in 0..count {
            repeat_until("room", || {
                feeds.iter_mut().for_each(|feed| _ = feed.poll());
                source.try_send(len).is_ok()
            });
        }
    }
    repeat_until("every message", || {
        feeds.iter_mut().for_each(|feed| _ = feed.poll());
        feeds.iter().all(|feed| feed.heard.next == source.next)
    });
    source.close();
    feeds.iter_mut().for_each(|feed| _ = feed.read_stops(1));
    assert_eq!(feeds[0].heard.story, feeds[1].heard.story);
    assert_eq!(
        (feeds[0].heard.lost, &feeds[0].heard.lens),
        (0, &feeds[1].heard.lens)
    );
}

fn each_lane_and_each_listed_server_uses_what_it_can(fixture: &Fixture) {
    let says_how = |_| {
        |request: verbus::Payload<'_>, reply: verbus::Reply| {
            let answer = [&[reply.peer().is_shm.into()], request.bytes()].concat();
            reply.send(&answer).unwrap();
        }
    };
    let plain = fixture.another();
    let (first, _second) = (
        fixture.serve(2, LOCAL, says_how),
        plain.serve(1, "", says_how),
    );
    let list = format!("{},{}?{LOCAL}", fixture.address, plain.socket);
    let node = Context::new().unwrap().node(&list).unwrap();
    let mut client = node.client(SERVICE).unwrap();
    // On a busy machine the client may turn to the second server for a while.
    repeat_until("the first server", || {
        client.wait_for_server(TIMEOUT) == Ok(2)
    });
    for (key, len) in [(0, 8), (1, 100_000)] {
        let reply = client
            .set_key(Some(key))
            .call(&payload(key, len), TIMEOUT)
            .unwrap();
        assert_eq!(reply.bytes(), [&[1][..], &payload(key, len)].concat());
    }
    drop(first);
    repeat_until("the second server to answer", || {
        client
            .call(b"", TIMEOUT)
            .is_ok_and(|reply| reply.bytes() == [0])
    });
}

fn publishers_that_dial_use_what_they_can(fixture: &Fixture) {
    let mut feed = fixture.feed("listen=subscriber&local=shm");
    let options = ["listen=subscriber&local=shm", "listen=subscriber"];
    let mut sources = options.map(|it| fixture.source(it));
    sources.iter_mut().for_each(|source| source.send(50, 100));
    feed.read_until(|heard| heard.lens.len() == 100);
    assert_eq!(ways(&feed.node), [false, true]);
    assert_eq!(
        sources.each_ref().map(|it| ways(&it.node)),
        [[true], [false]]
    );
    sources.iter().for_each(Source::close);
    feed.read_stops(2);
    let [first, second] = sources.map(|it| feed.heard.seen_on(it.publisher.stream()));
    assert_eq!((first, feed.heard.lost), (second, 0));
}

fn a_peer_in_another_directory_stays_on_the_network(fixture: &Fixture) {
    let elsewhere = tempfile::tempdir().unwrap();
    let variable = format!("VERBUS_DIR={}", elsewhere.path().display());
    // The second is one in which no socket can be made.
    for variable in [&variable, "VERBUS_DIR=/proc/none"] {
        let mut feed = fixture.feed(LOCAL);
        let child = fixture.spawn_under(&["env", variable], publish_and_hold, LOCAL);
        let _child = child.expect("sent");
        feed.read_to(100);
        assert_eq!(
            (ways(&feed.node), feed.heard.lens.len()),
            (vec![false], 100)
        );
    }
}

fn the_same_address_in_another_namespace_is_another_listener(fixture: &Fixture) {
    fn call_own_server(fixture: &Fixture, name: &str) {
        let script = "PATH=$PATH:/usr/sbin:/sbin ip link set lo up";
        let status = std::process::Command::new("sh")
            .args(["-c", script])
            .status();
        assert!(status.unwrap().success());
        let own = name.as_bytes().to_vec();
        let _server = fixture.serve(1, LOCAL, move |_| {
            let own = own.clone();
            move |_, reply| reply.send(&own).unwrap()
        });
        // The second time, both have their sockets in the directory.
        for _ in 0..2 {
            let mut caller = fixture.caller(LOCAL);
            assert_eq!(caller.call(b"").unwrap(), name.as_bytes());
            assert_eq!(ways(&caller.node), [true]);
            say("answered");
            hold();
        }
    }
    if !may_unshare("-rn") {
        return;
    }
    let shared = tempfile::tempdir().unwrap();
    let variable = format!("VERBUS_DIR={}", shared.path().display());
    let wrapper = ["unshare", "-rn", "env", &variable];
    let mut children = ["a", "b"].map(|it| fixture.spawn_under(&wrapper, call_own_server, it));
    for _ in 0..2 {
        children
            .iter()
            .for_each(|it| assert_eq!(it.hear(), "answered"));
        children.iter_mut().for_each(Child::release);
    }
    children.into_iter().for_each(Child::finish);
}

fn a_key_an_allow_list_and_a_hook_hold_in_shared_memory(fixture: &Fixture) {
    let refusal = |at: &Fixture| {
        let cause = never_sent(at.caller(LOCAL).call(b""));
        assert_eq!(cause.kind(), ErrorKind::Refused);
        cause
    };
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(b"9f2c41d07be3a865-swordfish").unwrap();
    let keyed = format!("{LOCAL}&key_file={}", file.path().display());
    let _keyed = fixture.echo(&keyed);
    assert_says(&refusal(fixture), &["needs a key"]);
    assert_eq!(ways(&fixture.connected_caller(&keyed).node), [true]);

    let listed = fixture.another();
    let _listed = listed.echo("local=shm&allow=100.64.0.0/10");
    assert_says(&refusal(&listed), &["`allow` list"]);

    let (hooked, (tell, told)) = (fixture.another(), mpsc::channel());
    let hook = NodeOptions::new().accept(move |peer, _| {
        let _ = tell.send(peer.clone());
        Err("not you".into())
    });
    let _hooked = hooked.node_with(LOCAL, hook).server(SERVICE).unwrap();
    assert_says(&refusal(&hooked), &["not you"]);
    // A hook that goes by the host sees what it would have seen on the network.
    let peer = told.recv().unwrap();
    assert!(peer.is_shm && peer.remote.starts_with("127."), "{peer}");
}

fn a_killed_peer_is_detected_and_its_successor_is_local_too(fixture: &Fixture) {
    let mut feed = fixture.feed(LOCAL);
    for run in 1..=2 {
        let mut child = fixture.spawn(publish_and_hold, LOCAL).expect("sent");
        assert!(feed.node.take_arrival().is_shm);
        child.kill();
        feed.read_stops(run);
        assert_eq!((feed.heard.lens.len(), feed.heard.lost), (100 * run, 0));
    }
    assert!(!feed.subscriber.is_complete());
}

fn quiet_clients_of_a_crowd_are_heard(fixture: &Fixture) {
    for options in ["local=shm&ring=64KiB", "local=shm&ring=64KiB&wait=yield"] {
        let (_server, node) = (fixture.echo(options), fixture.node(options));
        let mut clients = Vec::from_iter((0..40).map(|_| node.client(SERVICE).unwrap()));
        for round in 0..3 {
            for client in &mut clients {
                assert_eq!(client.call(&[round], TIMEOUT).unwrap().bytes(), [round]);
            }
        }
        assert_eq!(ways(&node), [true; 40]);
    }
}

fn a_local_stream_allocates_nothing_in_steady_state(fixture: &Fixture) {
    let (mut source, mut feed) = fixture.pair(LOCAL);
    crate::allocation::assert_steady([&source.node, &feed.node], || {
        for len in [32, 20_000] {
            source.publisher.send(&[0; 20_000][..len]).unwrap();
            while feed.subscriber.poll(1, |_| ()) == 0 {
                assert!(feed.subscriber.wait(TIMEOUT));
            }
        }
    });
    assert!(feed.node.own_stats(Role::Subscriber).messages_received > 0);
}

fn the_options_of_shared_memory_need_it(fixture: &Fixture) {
    let context = Context::new().unwrap();
    let node = |options| context.node(&format!("{}?{options}", fixture.address));
    assert!(node("copy=on&liveness=3s&local=shm").is_ok());
    assert_says(&node("copy=on").unwrap_err(), &["`copy` does not apply"]);
    assert_says(&node("local=yes").unwrap_err(), &["shm", "network"]);
    let group = context.node("udp://239.1.1.1:7000?local=shm");
    assert_says(&group.unwrap_err(), &["`local` does not apply"]);
}
