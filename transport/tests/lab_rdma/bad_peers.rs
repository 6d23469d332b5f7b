//! Peers that break the link protocol get an error, and harm nobody else.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use verbus_cm::{Channel, EventKind, Id, Parameters, PortSpace};
use verbus_lab::{IP, resources};
use verbus_proto::rc::{Descriptor, Flow, Greeting, LinkName, Refusal};
use verbus_transport::address::Address;
use verbus_transport::error::ErrorKind;
use verbus_transport::fabric::Door;
use verbus_verbs::{Connected, Cq, Pd, QpCapacity, QpConfig, QpKind, SendQueue};

use crate::host::{Host, connect, exchange, listener, until};

/// A bare connection that has asked for a link, with the answer.
fn request(address: &str, data: &[u8]) -> (Id, EventKind) {
    let (channel, to): (_, SocketAddr) = (
        Channel::new().unwrap(),
        Address::parse(address).unwrap().socket,
    );
    let next = || verbus_lab::wait_for("an event", || channel.next_event().unwrap()).kind;
    let mut id = Id::new(&channel, PortSpace::Tcp).unwrap();
    id.resolve_address(to, Duration::from_secs(1)).unwrap();
    next();
    id.resolve_route(Duration::from_secs(1)).unwrap();
    next();
    let device = id.device().unwrap();
    let capacity = QpCapacity {
        sends: 8,
        receives: 1,
        inline: 64,
    };
    let (pd, cq) = (Pd::new(&device).unwrap(), Cq::new(&device, 16).unwrap());
    id.create_qp(&QpConfig {
        kind: QpKind::Rc,
        pd,
        cq,
        srq: None,
        capacity,
    })
    .unwrap();
    let parameters = Parameters {
        rnr_retries: 7,
        reads_issued: 1,
        reads_served: 1,
        ..Parameters::default()
    };
    id.connect(&parameters, data).unwrap();
    (id, next())
}

/// A connection that the listener has accepted, and the flow that an honest peer would keep.
fn accepted(address: &str) -> (Id, Flow) {
    let greeting = Greeting {
        door: Door::Stream.to_bits(),
        receive_len: 1024,
        ..Greeting::default()
    };
    let (id, EventKind::Established(offer)) = request(address, &greeting.to_bytes()) else {
        panic!("not accepted")
    };
    let name = Greeting::parse(&offer.data).unwrap().link;
    (id, Flow::new(LinkName::default(), name, 1))
}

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
    let descriptor: Send = |flow| {
        let descriptor = Descriptor {
            address: 0,
            key: 0,
            len: u32::MAX,
        };
        [&flow.send_bulk().to_bytes()[..], &descriptor.to_bytes()].concat()
    };
    let greeting: Send = |flow| {
        flow.greet();
        flow.next_control().unwrap().bytes().to_vec()
    };
    let cases: [(&[Send], &str); 4] = [
        (&[frame, frame], "more than its credit"),
        (&[for_another], "a frame for another link"),
        (&[descriptor], "a malformed descriptor"),
        (&[|_| vec![1, 2, 3]], "no header"),
    ];
    let ((mut server, address), mut honest) = (listener(&format!("rdma://{IP}:PORT")), Host::new());
    connect(&mut server, &mut honest, &address, 1);
    for (messages, complaint) in cases {
        let (id, mut flow) = accepted(&address);
        let mut sends = SendQueue::new(Arc::clone(id.qp().unwrap()));
        sends.send_inline(&greeting(&mut flow), &Connected).unwrap();
        until([&mut server], |[server]| server.peers.len() == 2);
        server.peers.values_mut().last().unwrap().is_paused = true;
        for message in messages {
            sends.send_inline(&message(&mut flow), &Connected).unwrap();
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
    let (_, EventKind::Rejected(_, data)) = request(&address, b"vb\x09") else {
        panic!("not rejected")
    };
    let refusal = Refusal::parse(&data);
    assert!(
        matches!(&refusal, Some(Refusal::Incompatible(why)) if why.contains("versions 1 and 9")),
        "{refusal:?}"
    );

    let qps = resources("qp");
    let _silent = accepted(&address);
    until([&mut server], |[server]| {
        for _ in 0..50 {
            server.turn();
            std::thread::sleep(Duration::from_millis(10));
        }
        resources("qp") == qps + 1
    });
    assert!(server.peers.is_empty());
}
