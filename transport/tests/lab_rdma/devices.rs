//! Devices that lack a feature, and the options for those that are fast.

use std::time::Duration;

use verbus_lab::{FAR, IP, resources, wait_for};
use verbus_mempool::user::Owner;
use verbus_transport::error::ErrorKind;
use verbus_transport::link::Fabric;
use verbus_transport::stats::Counter;
use verbus_verbs::registered_bytes;

use crate::host::{Host, connect, exchange, listener, pair, until};
use crate::raw_peer::RawPeer;

#[test]
#[ignore = "needs the lab"]
fn a_device_with_no_srq_carries_links_and_gives_their_queues_back() {
    verbus_lab::mock("no-srq");
    // A wildcard, so that only a request shows which device it is.
    let ((mut server, address), mut client) = (listener("rdma://0.0.0.0:PORT"), Host::new());
    let (address, queues) = (
        address.replace("0.0.0.0", &FAR.to_string()),
        resources("cq"),
    );
    for _ in 0..2 {
        connect(&mut server, &mut client, &address, 3);
        assert_eq!((resources("srq"), resources("cq")), (0, queues + 6));
        for (bytes, frame_len) in [(2400, 8), (40_000, 4096), (256 << 10, usize::MAX)] {
            exchange(&mut server, &mut client, bytes, frame_len);
        }
        client.close(|_| true);
        until([&mut server, &mut client], |[server, _]| {
            server.close(|peer| peer.down.is_some());
            server.peers.is_empty() && resources("cq") == queues
        });
    }
}

fn copies_and_says_so_once(switch: &str, cause: &str) {
    verbus_lab::mock(switch);
    let ((mut server, address), mut client) = (listener(&format!("rdma://{IP}:PORT")), Host::new());
    connect(&mut server, &mut client, &address, 2);
    exchange(&mut server, &mut client, 128 << 10, usize::MAX);
    exchange(&mut server, &mut client, 128 << 10, usize::MAX);
    // One for each link.
    assert_eq!((server.warnings.len(), client.warnings.len()), (2, 2));
    let (kind, text) = (server.warnings[0].kind(), server.warnings[0].to_string());
    assert!(
        text.contains("large messages are copied") && text.contains(cause),
        "{text}"
    );
    assert_eq!(
        (kind, client.count(Counter::RemoteReads)),
        (ErrorKind::Unsupported, 0)
    );
}

#[test]
#[ignore = "needs the lab"]
fn a_device_with_no_windows_copies_and_says_so_once() {
    copies_and_says_so_once("no-windows", "ibv_alloc_mw failed");
}

#[test]
#[ignore = "needs the lab"]
fn a_device_that_refuses_to_bind_copies_and_says_so_once() {
    copies_and_says_so_once("refuse-bind", "binding one is refused");
}

#[test]
#[ignore = "needs the lab"]
fn a_device_whose_binds_fail_copies_and_says_so_once() {
    copies_and_says_so_once("fail-bind", "binding one fails");
}

#[test]
#[ignore = "needs the lab"]
fn siw_copies_and_says_so_once() {
    copies_and_says_so_once("", "speaks iWARP");
}

#[test]
#[ignore = "needs the lab"]
fn a_low_locked_memory_limit_copies_and_says_so() {
    verbus_lab::limit_locked_memory(5 << 20);
    let (mut server, mut client) = pair(&format!("rdma://{IP}:PORT"));
    while server.warnings.is_empty() {
        exchange(&mut server, &mut client, 128 << 10, usize::MAX);
    }
    assert!(server.warnings[0].to_string().contains("ulimit -l"));
}

#[test]
#[ignore = "needs the lab"]
fn a_receiver_that_cannot_register_its_span_still_gets_the_body_and_says_why() {
    verbus_lab::limit_locked_memory(16 << 20);
    let (mut server, mut client) = pair(&format!("rdma://{IP}:PORT"));
    // Both ends are in this process, so this leaves room for the sender's span alone.
    let len = 192 << 10;
    let ballast = (13 << 20) - registered_bytes() - len * 3 / 2;
    let ballast = Owner::from(vec![0; ballast]).span(0..ballast).unwrap();
    let link = *server.peers.keys().next().unwrap();
    assert!(server.fabric.can_offer(link, &ballast));
    for _ in 0..2 {
        server.peer().send(len as u64, usize::MAX);
        let all = registered_bytes();
        until([&mut server, &mut client], |[server, client]| {
            client.peer().received == server.peer().goal && registered_bytes() == all
        });
    }
    assert_eq!(client.count(Counter::BytesCopied), 2 * len as u64);
    assert_eq!((server.warnings.len(), client.warnings.len()), (0, 1));
    assert!(client.warnings[0].to_string().contains("ulimit -l"));
}

#[test]
#[ignore = "needs the lab"]
fn an_srq_that_runs_out_is_counted_while_its_links_live() {
    let (mut server, mut client) = pair(&format!("rdma://{IP}:PORT?receives=64"));
    exchange(&mut server, &mut client, 4000, 8);
    assert_eq!(server.count(Counter::ReceiverNotReady), 0);
    let local = server.peer().local.clone();
    // Each ignores its credits, while the server is not polling.
    let floods = [(); 2].map(|()| RawPeer::accepted(&format!("rdma://{local}")));
    let _floods = floods.map(|mut peer| {
        peer.flood(32);
        peer
    });
    std::thread::sleep(Duration::from_millis(100));
    wait_for("the count", || {
        server.turn();
        (server.peer().row.get(Counter::ReceiverNotReady) > 0).then_some(())
    });
    assert_eq!(server.peer().down, None);
}

fn carries_with_the_sizes_for_edr(scheme: &str) {
    let options = "sends=128&credits=128&receives=3328&bulk=128KiB&relaxed=on&vector=5";
    let (mut server, mut client) = pair(&format!("{scheme}://{IP}:PORT?{options}"));
    for (bytes, frame_len) in [(4000, 8), (1 << 20, 4088), (1 << 20, usize::MAX)] {
        exchange(&mut server, &mut client, bytes, frame_len);
    }
}

#[test]
#[ignore = "needs the lab"]
fn rc_carries_with_the_sizes_for_edr() {
    carries_with_the_sizes_for_edr("rdma");
}

#[test]
#[ignore = "needs the lab"]
fn xrc_carries_with_the_sizes_for_edr() {
    carries_with_the_sizes_for_edr("rdma+xrc");
}
