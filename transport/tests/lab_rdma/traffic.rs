//! Frames, credits and rendezvous transfers.

use verbus_lab::{Change, FAR, IP, packets_lost};
use verbus_transport::link::{Fabric, ServiceId};
use verbus_transport::stats::Counter;

use crate::host::{Host, connect, exchange, listener, not_ready_count, pair, until};

fn carries_every_size(scheme: &str) {
    let not_ready = not_ready_count();
    for inline in [256, 0] {
        let (mut server, mut client) = pair(&format!("{scheme}://{IP}:PORT?inline={inline}"));
        for frame_len in [8, 248, 256, 4088, 4096, 100_000] {
            exchange(&mut server, &mut client, frame_len as u64 * 20, frame_len);
        }
        let inline_sends = client.count(Counter::InlineSends);
        assert!(if inline > 0 {
            inline_sends >= 40
        } else {
            inline_sends == 0
        });
    }
    assert_eq!(not_ready_count(), not_ready);
}

#[test]
#[ignore = "needs the lab"]
fn frames_of_every_size_arrive_in_order() {
    carries_every_size("rdma");
}

#[test]
#[ignore = "needs the lab"]
fn xrc_frames_of_every_size_arrive_in_order() {
    carries_every_size("rdma+xrc");
}

#[test]
#[ignore = "needs the lab"]
fn large_frames_are_read_remotely_and_keep_their_place_under_loss() {
    let (mut server, mut client) =
        pair(&format!("rdma://{FAR}:PORT?ack_timeout=40ms&liveness=60s"));
    let _loss = Change::wire_loss(1.0);
    for _ in 0..6 {
        // One offer, and a small frame straight behind it.
        exchange(&mut server, &mut client, (256 << 10) + 64, usize::MAX);
    }
    assert_eq!(client.count(Counter::RemoteReads), 6);
    assert!(packets_lost() > 0);
}

#[test]
#[ignore = "needs the lab"]
fn a_body_longer_than_a_request_arrives_uncopied_and_discarded_ones_keep_their_place() {
    let (mut server, mut client) = pair(&format!("rdma://{IP}:PORT?liveness=600s"));
    // Soft-RoCE takes 8 MiB in a request.
    let long = (8 << 20) + 8;
    server.peer().body_len = long;
    server.peer().send(long as u64, usize::MAX);
    until([&mut server, &mut client], |[server, _]| {
        server.is_drained()
    });
    server.peer().body_len = 64 << 10;
    server.peer().send(12 << 16, usize::MAX);
    until([&mut server, &mut client], |[server, client]| {
        client.peer().discards = client.count(Counter::FramesReceived) % 3 == 1;
        server.is_drained() && client.peer().received == server.peer().goal
    });
    assert!((1..13).contains(&client.count(Counter::RemoteReads)));
    let counts = [Counter::FramesReceived, Counter::BytesCopied].map(|it| client.count(it));
    assert_eq!(counts, [13, 0]);
}

#[test]
#[ignore = "needs the lab"]
fn paused_readers_hold_back_only_their_own_senders() {
    let not_ready = not_ready_count();
    let (mut server, address) = listener(&format!("rdma://{IP}:PORT?receives=96"));
    let mut client = Host::new();
    connect(&mut server, &mut client, &address, 12);
    exchange(&mut server, &mut client, 800, 8);
    server
        .peers
        .values_mut()
        .skip(1)
        .for_each(|peer| peer.is_paused = true);
    client
        .peers
        .values_mut()
        .for_each(|peer| peer.send(1600, 8));
    until([&mut server, &mut client], |[server, _]| {
        server.peer().received == 2400
    });
    let held: usize = server.peers.values().map(|peer| peer.unread()).sum();
    assert!((11..=64).contains(&held), "{held}");
    assert_eq!(
        client
            .peers
            .values()
            .filter(|peer| peer.sent < peer.goal)
            .count(),
        11
    );

    server
        .peers
        .values_mut()
        .for_each(|peer| peer.is_paused = false);
    until([&mut server, &mut client], |[server, _]| {
        server.all(|peer| peer.received == 2400)
    });
    assert_eq!(
        (not_ready_count(), client.count(Counter::ReceiverNotReady)),
        (not_ready, 0)
    );
}

fn delivers_what_was_drained(scheme: &str) {
    let (mut server, mut client) = pair(&format!("{scheme}://{IP}:PORT"));
    exchange(&mut server, &mut client, 1 << 20, usize::MAX);
    exchange(&mut server, &mut client, 800, 8);
    client.peer().is_paused = true;
    server.peer().send((64 << 10) + 24, 64 << 10);
    until([&mut server, &mut client], |[server, _]| {
        server.is_drained()
    });
    let sent = server.peer().sent;
    drop(server);
    until([&mut client], |[client]| client.peer().down.is_some());
    client.peer().is_paused = false;
    client.turn();
    assert_eq!(client.peer().received, sent);
}

#[test]
#[ignore = "needs the lab"]
fn what_was_drained_outlives_its_sender() {
    delivers_what_was_drained("rdma");
}

#[test]
#[ignore = "needs the lab"]
fn xrc_what_was_drained_outlives_its_sender() {
    delivers_what_was_drained("rdma+xrc");
}

#[test]
#[ignore = "needs the lab"]
fn a_frame_wakes_a_sleeper_and_nothing_else_does() {
    let (mut server, mut client) = pair(&format!("rdma://{IP}:PORT?liveness=600s"));
    let mut descriptors = Vec::new();
    until([&mut server], |[server]| {
        descriptors.clear();
        server.fabric.woken();
        server.fabric.arm(&mut descriptors);
        server.turn() == 0
    });
    let wakes_within = |milliseconds| {
        let mut entry = libc::pollfd {
            fd: descriptors[0],
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: one valid entry.
        unsafe { libc::poll(&mut entry, 1, milliseconds) == 1 }
    };
    assert!(!wakes_within(100));
    client.peer().send(8, 8);
    client.turn();
    assert!(wakes_within(60_000));
}

fn uses_the_smaller_mtu_and_frame(scheme: &str) {
    for interface in ["far0", "near0"] {
        let _small = Change::mtu(interface, 1500);
        let (mut server, address) = listener(&format!("{scheme}://{FAR}:PORT"));
        let mut client = Host::new();
        connect(
            &mut server,
            &mut client,
            &format!("{address}?frame=16KiB&receives=128"),
            2,
        );
        exchange(&mut server, &mut client, 128 << 10, usize::MAX);
    }
}

#[test]
#[ignore = "needs the lab"]
fn ends_with_different_mtus_and_frame_sizes_use_the_smaller() {
    uses_the_smaller_mtu_and_frame("rdma");
}

#[test]
#[ignore = "needs the lab"]
fn xrc_ends_with_different_mtus_and_frame_sizes_use_the_smaller() {
    uses_the_smaller_mtu_and_frame("rdma+xrc");
}

#[test]
#[ignore = "needs the lab"]
fn a_frame_that_the_fast_path_declines_is_delivered_while_another_queue_is_busy() {
    let ((mut server, first), mut client) = (listener(&format!("rdma://{IP}:PORT")), Host::new());
    // Another size, so another completion queue.
    let port = server.listen(&format!("rdma://{IP}:0?receives=128"), ServiceId::Stream);
    for address in [first, format!("rdma://{IP}:{}", port.unwrap())] {
        connect(&mut server, &mut client, &address, 1);
    }
    // Each link starts with one credit, so both frames arrive while the server does nothing.
    client.peers.values_mut().for_each(|peer| peer.send(8, 8));
    until([&mut client], |[client]| client.is_drained());
    let second = *server.peers.keys().last().unwrap();
    let mut fast_path = server.fabric.fast_path(second).unwrap();
    // SAFETY: the link is open, and nothing else has the fabric.
    assert_eq!(unsafe { fast_path.receive(|_, _| None::<()>) }, None);
    until([&mut server], |[it]| it.all(|peer| peer.received == 8));
}
