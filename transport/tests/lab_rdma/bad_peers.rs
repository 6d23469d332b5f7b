//! Peers that break the link protocol get an error, and harm nobody else.

use std::time::Duration;

use verbus_cm::raw::EventKind;
use verbus_lab::{IP, resources};
use verbus_mempool::user::{Owner, Span};
use verbus_proto::rc::{Descriptor, Flow, LinkName, Refusal};
use verbus_transport::error::ErrorKind;
use verbus_transport::link::Fabric;

use crate::host::{Host, connect, exchange, listener, record, until};
use crate::raw_peer::{RawPeer, request};

#[test]
#[ignore = "needs the lab"]
fn each_broken_rule_ends_only_the_link_that_broke_it() {
    type Send = fn(&mut Flow) -> Vec<u8>;
    let frame: Send = |flow| [flow.send_frame().to_bytes(), [0; 8]].concat();
    let for_another: Send = |_| {
        let honest = LinkName {
            slot: 0,
            generation: 1,
        };
        [Flow::new(honest, honest, 1).send_frame().to_bytes(), [9; 8]].concat()
    };
    fn offer(flow: &mut Flow, len: u32, record: &[u8]) -> Vec<u8> {
        let (address, key) = (0, 0);
        let descriptor = Descriptor { address, key, len }.to_bytes();
        [&flow.send_rendezvous().to_bytes()[..], &descriptor, record].concat()
    }
    let cases: [(&[Send], &str); 6] = [
        (&[frame, frame], "more than its credit"),
        (&[for_another], "a frame for another link"),
        (&[|it| offer(it, 0, &record(0))], "a malformed offer"),
        (&[|it| offer(it, 8, &[])], "a malformed offer"),
        (&[|it| offer(it, 8, &record(16))], "two lengths"),
        (&[|_| vec![1, 2, 3]], "no header"),
    ];
    let ((mut server, address), mut honest) = (listener(&format!("rdma://{IP}:PORT")), Host::new());
    connect(&mut server, &mut honest, &address, 1);
    for (messages, complaint) in cases {
        let mut peer = RawPeer::accepted(&address);
        peer.send_first(&mut server);
        server.peers.values_mut().last().unwrap().is_paused = true;
        for message in messages {
            let bytes = message(&mut peer.flow);
            peer.send(&bytes);
        }
        until([&mut server], |[server]| {
            !server.all(|peer| peer.down.is_none())
        });
        let error = server
            .peers
            .values_mut()
            .last()
            .unwrap()
            .down
            .clone()
            .unwrap();
        assert!(
            error.kind() == ErrorKind::Protocol && error.to_string().contains(complaint),
            "{error:?}"
        );
        server.close(|peer| peer.down.is_some());
        exchange(&mut server, &mut honest, 80, 8);
    }
}

#[test]
#[ignore = "needs the lab"]
fn another_version_is_refused_and_a_silent_peer_is_dropped() {
    let (mut server, address) = listener(&format!("rdma://{IP}:PORT?liveness=1s"));
    let (_, _, EventKind::Rejected(_, data)) = request(&address, b"vb\x09") else {
        panic!("not rejected")
    };
    let refusal = Refusal::parse(&data);
    assert!(
        matches!(&refusal, Some(Refusal::Incompatible(why)) if why.contains("versions 2 and 9")),
        "{refusal:?}"
    );

    let qps = resources("qp");
    let _silent = RawPeer::accepted(&address);
    until([&mut server], |[server]| {
        for _ in 0..50 {
            server.turn();
            std::thread::sleep(Duration::from_millis(10));
        }
        resources("qp") == qps + 1
    });
    assert!(server.peers.is_empty());
}

const SECRET: u8 = 0x5e;
const OFFERED: u8 = 0x0f;
const OFFERED_LEN: usize = 70_001;

/// A peer that has been offered `body`, and where it was told to read.
fn offered(server: &mut Host, address: &str, body: Span) -> (RawPeer, Descriptor) {
    let mut peer = RawPeer::accepted(address);
    let link = peer.send_first(server);
    assert!(server.fabric.can_offer(link, &body));
    assert!(server.fabric.offer(link, &record(body.len()), &body));
    let descriptor = peer.hear(server, |_, descriptor| descriptor.is_some());
    (peer, descriptor.unwrap())
}

#[test]
#[ignore = "needs the lab"]
fn a_peer_reads_only_what_it_is_offered_and_writes_nothing() {
    let (mut server, address) = listener(&format!("rdma://{IP}:PORT?liveness=600s"));
    let server = &mut server;
    let parts = [SECRET, OFFERED, SECRET].map(|byte| vec![byte; OFFERED_LEN]);
    let memory = Owner::from(parts.concat());
    let part =
        |index: usize| (memory.span(index * OFFERED_LEN..(index + 1) * OFFERED_LEN)).unwrap();

    let (mut peer, place) = offered(server, &address, part(1));
    assert!(peer.read(place).unwrap() == parts[1] && !memory.is_free());
    peer.flow.rendezvous_fetched();
    peer.send_update();
    until([&mut *server], |_| memory.is_free());
    assert_eq!(peer.read(place), None, "after it said that it had fetched");

    let (mut insider, secret_place) = offered(server, &address, part(0));
    let (mut peer, _) = offered(server, &address, part(1));
    assert_eq!(peer.read(secret_place), None, "with another peer's key");

    for shift in [-1, 1] {
        let (mut peer, mut place) = offered(server, &address, part(1));
        place.address = place.address.wrapping_add_signed(shift);
        assert_eq!(peer.read(place), None, "{shift} bytes off");
    }

    let (mut peer, place) = offered(server, &address, part(1));
    assert!(!peer.write(place) && memory.get().unwrap() == parts.concat());

    assert!(insider.read(secret_place).unwrap() == parts[0]);
}

#[test]
#[ignore = "needs the lab"]
fn a_peer_that_guesses_address_and_key_reaches_none_of_anothers_frames() {
    let (mut server, address) = listener(&format!("rdma://{IP}:PORT?liveness=600s"));
    let mut honest = Host::new();
    connect(&mut server, &mut honest, &address, 1);
    server.peer().is_paused = true;
    honest.peer().send(64, 64);
    until([&mut server, &mut honest], |[it, _]| it.peer().unread() > 0);
    let buffer = &server.peer().first_unread().buffer;
    let place = Descriptor {
        address: buffer.address(),
        key: buffer.local_key(),
        len: 64,
    };
    assert_eq!(RawPeer::accepted(&address).read(place), None);
    assert!(!RawPeer::accepted(&address).write(place));
    server.peer().is_paused = false;
    until([&mut server], |[it]| it.peer().received == 64);
}
