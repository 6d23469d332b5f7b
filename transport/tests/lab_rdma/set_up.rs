//! Addresses, refusals and limits.

use verbus_lab::{FAR, IP, IP_B, IPV6, NEAR, NOBODY, resources};
use verbus_transport::error::{Error, ErrorKind};
use verbus_transport::link::ServiceId;
use verbus_transport::stats::Counter;
use verbus_verbs::registered_bytes;

use crate::host::{Host, connect, exchange, listener, not_ready_count, pair, until};

#[track_caller]
fn assert_says(error: Error, kind: ErrorKind, words: &[&str]) {
    let says_all = words.iter().all(|word| error.to_string().contains(word));
    assert!(error.kind() == kind && says_all, "{error:?}");
}

fn set_locked_memory_limit(bytes: u64) {
    let limit = libc::rlimit {
        rlim_cur: bytes,
        rlim_max: bytes,
    };
    // SAFETY: a plain system call, in a process that runs only this test.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) }, 0);
}

/// Root may lock any amount, so this gives up being root as well.
fn limit_locked_memory(bytes: u64) {
    verbus_lab::sh("chmod a+rw /dev/infiniband/*");
    set_locked_memory_limit(bytes);
    // SAFETY: as above.
    assert_eq!(unsafe { libc::setuid(65_534) }, 0);
}

#[test]
#[ignore = "needs the lab"]
fn a_wildcard_listener_serves_every_device_and_family() {
    let (mut server, mut client) = (Host::new(), Host::new());
    let port = server
        .listen("rdma://[::]:0?receives=64", ServiceId::Stream)
        .unwrap();
    for host in [IP.to_string(), IP_B.to_string(), format!("[{IPV6}]")] {
        connect(
            &mut server,
            &mut client,
            &format!("rdma://{host}:{port}?receives=64&tos=96"),
            1,
        );
    }
    exchange(&mut server, &mut client, 8000, 1000);
}

#[test]
#[ignore = "needs the lab"]
fn the_source_is_an_address_or_a_device() {
    let ((mut server, address), mut client) =
        (listener(&format!("rdma://{FAR}:PORT")), Host::new());
    for source in [NEAR.to_string(), "rxe_near".into()] {
        connect(
            &mut server,
            &mut client,
            &format!("{address}?source={source}"),
            1,
        );
    }
    assert!(client.all(|peer| peer.local.starts_with(&format!("{NEAR}:"))));
    let error = client.dial(&format!("{address}?source=mlx5_9"), ServiceId::Stream);
    assert_says(error.unwrap_err(), ErrorKind::Invalid, &["mlx5_9", "rxe0"]);
}

#[test]
#[ignore = "needs the lab"]
fn what_cannot_work_says_why() {
    let ((_server, address), mut other) = (listener(&format!("rdma://{IP}:PORT")), Host::new());
    let mut listen = |address: &str| other.listen(address, ServiceId::Stream).unwrap_err();
    assert_says(listen(&address), ErrorKind::InUse, &["choose another"]);
    assert_says(
        listen(&address.replace(&IP.to_string(), "0.0.0.0")),
        ErrorKind::InUse,
        &[],
    );
    assert_says(
        listen("rdma://127.0.0.1:0"),
        ErrorKind::Invalid,
        &["no RDMA device has"],
    );
    assert_says(
        listen(&format!("rdma://{NOBODY}:0")),
        ErrorKind::Invalid,
        &["no RDMA device has"],
    );

    assert_says(
        other.refusal(&address, ServiceId::Lane(3)),
        ErrorKind::Unreachable,
        &["lane 3 is not running"],
    );
    assert_says(
        other.refusal(&format!("rdma://{IP}:9"), ServiceId::Stream),
        ErrorKind::Unreachable,
        &["nothing listens"],
    );
    let silence = other.refusal(
        &format!("rdma://{NOBODY}:9?liveness=300ms"),
        ServiceId::Stream,
    );
    assert!(
        matches!(silence.kind(), ErrorKind::TimedOut | ErrorKind::Unreachable),
        "{silence:?}"
    );
}

#[test]
#[ignore = "needs the lab"]
fn a_device_without_xrc_is_an_error_unless_rc_is_allowed() {
    let (mut host, address) = (Host::new(), format!("rdma+xrc://{IP}:0"));
    assert_says(
        host.listen(&address, ServiceId::Stream).unwrap_err(),
        ErrorKind::Unsupported,
        &["rxe0", "fallback=rc"],
    );
    assert_says(
        host.dial(&address, ServiceId::Stream).unwrap_err(),
        ErrorKind::Unsupported,
        &["fallback=rc"],
    );
    let (mut server, mut client) = pair(&format!("rdma+xrc://{IP}:PORT?fallback=rc"));
    exchange(&mut server, &mut client, 800, 8);
    assert_eq!((server.warnings.len(), client.warnings.len()), (1, 1));
}

#[test]
#[ignore = "needs the lab"]
fn an_xrc_client_of_an_rc_listener_falls_back_only_if_allowed() {
    let ((mut server, address), mut client) = (listener(&format!("rdma://{IP}:PORT")), Host::new());
    let address = address.replace("rdma", "rdma+xrc");
    assert_says(
        client.refusal(&address, ServiceId::Stream),
        ErrorKind::Unsupported,
        &["the listener has no XRC"],
    );
    connect(
        &mut server,
        &mut client,
        &format!("{address}?fallback=rc"),
        1,
    );
    exchange(&mut server, &mut client, 800, 8);
}

#[test]
#[ignore = "needs the lab"]
fn sixty_four_connections_share_one_srq_and_no_more_memory() {
    let ((mut server, address), mut client) = (listener(&format!("rdma://{IP}:PORT")), Host::new());
    connect(&mut server, &mut client, &address, 1);
    let shared = || {
        (
            registered_bytes(),
            ["srq", "cq", "mr"].map(resources),
            not_ready_count(),
        )
    };
    let (with_one, qps) = (shared(), resources("qp"));
    connect(&mut server, &mut client, &address, 63);
    exchange(&mut server, &mut client, 20 * 512, 512);
    assert_eq!((shared(), resources("qp")), (with_one, qps + 2 * 63));
}

#[test]
#[ignore = "needs the lab"]
fn a_connection_past_the_limit_is_refused_and_the_rest_carry_on() {
    let ((mut server, address), mut client) = (
        listener(&format!("rdma://{IP}:PORT?receives=64")),
        Host::new(),
    );
    let address = address.replace("=64", "=128");
    connect(&mut server, &mut client, &address, 8);
    assert_says(
        client.refusal(&address, ServiceId::Stream),
        ErrorKind::Refused,
        &["limit of 8", "receives="],
    );
    exchange(&mut server, &mut client, 800, 8);
    assert_says(
        server.warnings.remove(0),
        ErrorKind::Exhausted,
        &["refused 192.0.2.1"],
    );
}

fn adds_queues_and_gives_them_back(scheme: &str) {
    // The first queues then hold 128 connections. Root may pass it, as the mock provider must.
    set_locked_memory_limit(64 << 20);
    let not_ready = not_ready_count();
    let (mut server, address) = listener(&format!("{scheme}://{IP}:PORT?liveness=600s"));
    let mut client = Host::new();
    connect(&mut server, &mut client, &address, 1);
    exchange(&mut server, &mut client, 8, 8);
    let with_one = registered_bytes();
    connect(&mut server, &mut client, &address, 130);
    exchange(&mut server, &mut client, 8, 8);
    assert!(registered_bytes() > with_one && not_ready_count() == not_ready);
    // The first link has had one more exchange than any other.
    assert_eq!(client.close(|peer| peer.sent == 8), 130);
    until([&mut server, &mut client], |[server, _]| {
        server.close(|peer| peer.down.is_some());
        server.peers.len() == 1 && registered_bytes() == with_one
    });
    exchange(&mut server, &mut client, 8, 8);
}

#[test]
#[ignore = "needs the lab"]
fn queues_are_added_as_connections_come_and_go_with_them() {
    adds_queues_and_gives_them_back("rdma");
}

#[test]
#[ignore = "needs the lab"]
fn xrc_queues_are_added_as_connections_come_and_go_with_them() {
    adds_queues_and_gives_them_back("rdma+xrc");
}

#[test]
#[ignore = "needs the lab"]
fn the_devices_limit_of_queue_pairs_is_explained_at_both_ends() {
    // Both ends are in this process, so the third client gets one and its server none.
    verbus_lab::mock("max-qps=5");
    let ((mut server, address), mut client) = (listener(&format!("rdma://{IP}:PORT")), Host::new());
    connect(&mut server, &mut client, &address, 2);
    let words = ["limit of queue pairs", "rdma+ud://"];
    let refusal = client.refusal(&address, ServiceId::Stream);
    assert_says(refusal, ErrorKind::Refused, &words);
    exchange(&mut server, &mut client, 8, 8);
    assert_says(server.warnings.remove(0), ErrorKind::Exhausted, &words);
}

#[test]
#[ignore = "needs the lab"]
fn connections_end_at_the_locked_memory_limit_and_both_ends_are_told() {
    // Room for two threads' first queues, and for a few more of the client's.
    limit_locked_memory(3 << 20);
    let (mut server, address) = listener(&format!("rdma://{IP}:PORT?liveness=600s"));
    let (mut client, words) = (Host::new(), ["limit is 3072 KiB", "ulimit -l"]);
    (0..4).for_each(|_| connect(&mut server, &mut client, &address, 32));
    let refusal = client.refusal(&address, ServiceId::Stream);
    assert_says(refusal, ErrorKind::Refused, &words);
    until([&mut server], |[it]| !it.warnings.is_empty());
    assert_says(server.warnings.remove(0), ErrorKind::Exhausted, &words);
}

#[test]
#[ignore = "needs the lab"]
fn a_64_kib_lock_limit_is_explained() {
    limit_locked_memory(64 << 10);
    let (mut host, words) = (
        Host::new(),
        ["limit is 64 KiB", "needs 1700 KiB", "ulimit -l"],
    );
    for address in [format!("rdma://{IP}:0"), "rdma://0.0.0.0:0".into()] {
        assert_says(
            host.listen(&address, ServiceId::Stream).unwrap_err(),
            ErrorKind::Exhausted,
            &words,
        );
    }
    assert_says(
        host.dial(&format!("rdma://{IP}:9"), ServiceId::Stream)
            .unwrap_err(),
        ErrorKind::Exhausted,
        &words,
    );
}

#[test]
#[ignore = "needs the lab"]
fn four_threads_fit_in_8_mib_and_send_large_frames_in_pieces() {
    limit_locked_memory(8 << 20);
    let mut pairs = [(); 2].map(|()| pair(&format!("rdma://{IP}:PORT")));
    for (server, client) in &mut pairs {
        server.peer().body_len = 1 << 20;
        exchange(server, client, 1 << 20, usize::MAX);
        until([&mut *server, &mut *client], |[server, _]| {
            server.is_drained()
        });
        assert!(registered_bytes() <= 5 << 20);
        assert!(client.count(Counter::FramesReceived) > 4);
    }
}

#[test]
#[ignore = "needs the lab"]
fn xrc_clients_that_have_sent_are_not_taken_for_half_open() {
    // Room for 17 connections, of which four may be half-open.
    let (mut server, address) = listener(&format!("rdma+xrc://{IP}:PORT?receives=96"));
    let clients = [(); 4].map(|()| {
        let mut client = Host::new();
        connect(&mut server, &mut client, &address, 1);
        client.peer().send(8, 8);
        until([&mut server, &mut client], |[server, _]| {
            server.all(|peer| peer.received == 8 || peer.down.is_some())
        });
        std::thread::sleep(verbus_proto::half_open::STALE_AFTER);
        client
    });
    server.turn();
    assert!(server.peers.len() == clients.len() && server.all(|peer| peer.down.is_none()));
}
