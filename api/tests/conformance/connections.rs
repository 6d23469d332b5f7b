//! Addresses, and who may connect.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use verbus::{ErrorKind, NodeOptions, Role};

use crate::harness::Seen::Messages;
use crate::harness::*;

conformance! {
    [Xrc Ud Group]: too_little_locked_memory_fails_the_start_with_the_limit_and_the_fix;
    [Tcp UdpHost Rc]: connections_that_end_as_they_begin_hold_up_no_other;
    unicast: an_accept_hook_sees_private_data_and_its_reason_reaches_the_peer;
    network:
        port_0_and_wildcards_listen_on_ipv4_and_ipv6,
        both_ends_agree_on_the_addresses_of_a_connection,
        a_taken_port_and_an_absent_listener_are_explained;
}

fn an_accept_hook_sees_private_data_and_its_reason_reaches_the_peer(fixture: &Fixture) {
    let password = payload(0, 1024);
    let hook = NodeOptions::new().accept({
        let password = password.clone();
        move |peer, data| match data {
            b"panic" => std::panic::resume_unwind(Box::new("on purpose")),
            _ if data == password => Ok(()),
            _ => Err(format!("no {} without the password", peer.role)),
        }
    });
    let mut source = Source::on(fixture.node_with("", hook));
    let _server = source.node.server(SERVICE).unwrap();
    let showing = |data: &[u8]| fixture.node_with("", NodeOptions::new().private_data(data));

    let mut outsider = Feed::on(showing(b"guess"), ">");
    let refusal = outsider.node.take_warning(ErrorKind::Refused);
    assert_says(
        &refusal,
        &[&fixture.address, "no subscriber without the password"],
    );
    for (data, reason) in [
        (&b""[..], "no client without the password"),
        (b"panic", "hook panicked"),
    ] {
        let refusal = never_sent(showing(data).client(SERVICE).unwrap().call(b"", TIMEOUT));
        assert_eq!(refusal.kind(), ErrorKind::Refused);
        assert_says(&refusal, &[&fixture.address, reason]);
    }

    let mut friend = Feed::on(showing(&password), ">");
    assert_eq!(
        friend
            .node
            .client(SERVICE)
            .unwrap()
            .wait_for_server(TIMEOUT),
        Ok(1)
    );
    source.await_subscribers(1);
    source.send(1, 8);
    friend.read_to(1);
    assert_eq!((source.publisher.subscribers(), outsider.poll()), (1, 0));
}

/// On RC, closing races the kernel's handshake, and a lost race can block a thread for over a minute.
fn connections_that_end_as_they_begin_hold_up_no_other(fixture: &Fixture) {
    let refusals = Arc::new(AtomicUsize::new(0));
    let hook = NodeOptions::new().accept({
        let refusals = Arc::clone(&refusals);
        move |_, _| Err(refusals.fetch_add(1, Relaxed).to_string())
    });
    let (listener, dialler) = (fixture.node_with("", hook), fixture.node("redial=2ms"));
    let _server = listener.server(SERVICE).unwrap();
    let _clients = [(); 4].map(|()| dialler.client(SERVICE).unwrap());
    for count in 0..fixture.scale(1000, 400) {
        repeat_until("the next connection", || {
            refusals.load(Relaxed) > count || {
                dialler.idle();
                dialler.forget_events();
                false
            }
        });
    }
}

fn port_0_and_wildcards_listen_on_ipv4_and_ipv6(fixture: &Fixture) {
    let v4 = fixture.socket.ip();
    let v6 = if fixture.fabric.is_emulated() {
        verbus_lab::IPV6
    } else {
        IpAddr::from(Ipv6Addr::LOCALHOST)
    };
    let (any_v4, any_v6) = (Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into());
    for (listen, dial) in [(v4, v4), (any_v4, v4), (v6, v6), (any_v6, v6)] {
        let mut source = fixture.at(listen, 0).source("");
        let bound: SocketAddr = source
            .node
            .address()
            .split_once("://")
            .unwrap()
            .1
            .parse()
            .unwrap();
        assert!(bound.ip() == listen && bound.port() != 0);
        let mut feed = fixture.at(dial, bound.port()).feed("");
        source.await_subscribers(1);
        source.send(3, 5000);
        feed.read_to(3);
        assert_eq!(feed.heard.seen(), [Messages(0..3)], "{listen}");
    }
    let refusal = fixture.at(v4, 0).node("").subscriber(">").unwrap_err();
    assert_says(&refusal, &["port 0"]);
}

fn both_ends_agree_on_the_addresses_of_a_connection(fixture: &Fixture) {
    let (source, feed) = fixture.pair("");
    let (responder, caller) = (fixture.responder(""), fixture.connected_caller(""));
    for (listener, dialler, roles) in [
        (
            &source.node,
            &feed.node,
            [Role::Subscriber, Role::Publisher],
        ),
        (&responder.node, &caller.node, [Role::Client, Role::Server]),
    ] {
        let (theirs, ours) = (listener.take_arrival(), dialler.take_arrival());
        assert_eq!([theirs.role, ours.role], roles);
        assert_eq!(ours.remote, fixture.socket.to_string());
        let socket = |end: &str| end.parse::<SocketAddr>().unwrap();
        match fixture.fabric {
            Fabric::Ud | Fabric::LossyUd => {
                let queue_pair = |end: &str| end.split_once("/qp").unwrap().1.to_owned();
                assert_eq!(queue_pair(&ours.local), queue_pair(&theirs.remote));
            }
            // The listener's end is its call back, which has ports of its own.
            Fabric::Xrc => {
                assert_eq!(socket(&theirs.local).ip(), fixture.socket.ip());
                assert_eq!(socket(&ours.local).ip(), socket(&theirs.remote).ip());
            }
            _ => {
                assert_eq!(socket(&theirs.local), fixture.socket);
                assert_eq!(ours.local, theirs.remote);
                assert_ne!(socket(&ours.local), fixture.socket);
            }
        }
        assert!(
            dialler
                .stats()
                .iter()
                .any(|stats| stats.peer.as_ref() == Some(&ours))
        );
    }
}

fn a_taken_port_and_an_absent_listener_are_explained(fixture: &Fixture) {
    let feed = fixture.feed(fixture.short_liveness());
    assert_says(
        &feed.node.take_warning(ErrorKind::Unreachable),
        &[&fixture.address],
    );

    let _holder = fixture.spawn(serve_echo, "").expect("serving");
    let taken = fixture.node("").server(SERVICE).unwrap_err();
    assert_eq!(taken.kind(), ErrorKind::InUse);
    assert_says(&taken, &[&fixture.address]);
    let asks_for_a_publisher = fixture.feed("");
    let absent = asks_for_a_publisher
        .node
        .take_warning(ErrorKind::Unreachable);
    assert_says(&absent, &[&fixture.address, "no publisher"]);
}

#[cfg(feature = "rdma")]
fn too_little_locked_memory_fails_the_start_with_the_limit_and_the_fix(fixture: &Fixture) {
    verbus_lab::limit_locked_memory(64 << 10);
    let failure = fixture.node("").publisher("data").unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::Exhausted, "{failure}");
    assert_says(
        &failure,
        &[&fixture.address, "64 KiB", "needs", "ulimit -l"],
    );
}
