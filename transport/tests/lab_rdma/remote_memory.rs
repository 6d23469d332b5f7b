//! Exposed memory, and the gets and puts that reach it.

use verbus_lab::{Change, FAR, IP, packets_lost, resources};
use verbus_mempool::user::{Owner, Span};
use verbus_proto::rc::Descriptor;
use verbus_transport::link::{Fabric, LinkId, RemoteMemory, Transfer, Window};
use verbus_transport::stats::Counter;

use crate::host::{Host, exchange, listener, pair, until};
use crate::raw_peer::RawPeer;

fn device(host: &mut Host) -> (&mut dyn RemoteMemory, LinkId) {
    let link = *host.peers.keys().last().unwrap();
    (host.fabric.remote_memory(link).unwrap(), link)
}

/// Exposes a span on the newest link, and sends a frame after it.
fn expose(host: &mut Host, span: &Span, reads: bool, writes: bool) -> Window {
    let (device, link) = device(host);
    let window = device.expose(link, span, reads, writes).unwrap();
    host.peers.get_mut(&link).unwrap().send(8, 8);
    window
}

/// Starts the transfers, each at its offset, and waits for them all.
fn run(owner: &mut Host, peer: &mut Host, window: Window, all: Vec<(bool, Span, usize)>) {
    until([&mut *owner, &mut *peer], |[owner, peer]| {
        peer.peer().received == owner.peer().goal
    });
    let goal = peer.peer().transferred + all.len();
    let mut all = all.into_iter().map(|(is_write, local, offset)| Transfer {
        is_write,
        local,
        remote: Window {
            address: window.address + offset as u64,
            ..window
        },
    });
    let mut refused = None;
    // The owner's CPU has no part in it.
    until([peer], |[peer]| {
        let (device, link) = device(peer);
        while let Some(transfer) = refused.take().or_else(|| all.next()) {
            assert!(device.can_transfer(link, &transfer.local));
            refused = device.transfer(link, transfer);
            if refused.is_some() {
                break;
            }
        }
        peer.peer().transferred == goal
    });
}

fn random(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

#[test]
#[ignore = "needs the lab"]
fn gets_and_puts_of_any_length_and_number_copy_nothing() {
    // More than Soft-RoCE takes in one request.
    const LEN: usize = (8 << 20) + 3;
    let (mut server, mut client) = pair(&format!("rdma://{IP}:PORT?liveness=600s"));
    let [mut exposed, mut copy] = [(); 2].map(|()| Owner::from(vec![0; LEN]));
    let source = Owner::read_only(random(LEN), |it| it);
    let window = expose(&mut server, &exposed.span_mut(0..LEN).unwrap(), true, true);
    let long = vec![
        (true, source.span(0..LEN).unwrap(), 0),
        (false, copy.span_mut(0..LEN).unwrap(), 0),
    ];
    run(&mut server, &mut client, window, long);
    assert!(source.is_free() && copy.get() == source.get());

    // Each get is followed by a put to the same place, and must not see it.
    copy.get_mut().unwrap()[..1200].fill(0);
    let short = (0..400).flat_map(|index| {
        let at = 3 * index;
        let get = (false, copy.span_mut(at..at + 3).unwrap(), at);
        [get, (true, source.span(0..3).unwrap(), at)]
    });
    let short = short.collect();
    run(&mut server, &mut client, window, short);
    assert!(copy.get() == source.get() && exposed.get().is_none());

    let (device, link) = device(&mut server);
    device.revoke(link, window);
    until([&mut server], |_| exposed.is_free());
    let (exposed, source) = (exposed.get().unwrap(), source.get().unwrap());
    assert!(exposed[..1200] == source[..3].repeat(400) && exposed[1200..] == source[1200..]);
    assert_eq!(client.count(Counter::BytesCopied), 0);
}

#[test]
#[ignore = "needs the lab"]
fn windows_open_and_close_among_traffic_under_loss() {
    let (mut server, mut client) =
        pair(&format!("rdma://{FAR}:PORT?ack_timeout=40ms&liveness=60s"));
    let (exposed, mut copy) = (Owner::from(random(9000)), Owner::from(vec![0; 9000]));
    let _loss = Change::wire_loss(2.0);
    while packets_lost() < 5 {
        for host in [&mut server, &mut client] {
            host.peer().send(80 << 10, usize::MAX);
            host.turn();
        }
        let windows = [(); 3].map(|()| {
            let window = expose(&mut server, &exposed.span(0..9000).unwrap(), true, false);
            server.turn();
            window
        });
        copy.get_mut().unwrap().fill(0);
        let get = vec![(false, copy.span_mut(0..9000).unwrap(), 0)];
        run(&mut server, &mut client, windows[1], get);
        assert!(copy.get() == exposed.get());
        let (device, link) = device(&mut server);
        windows.into_iter().for_each(|it| device.revoke(link, it));
    }
    until([&mut server, &mut client], |_| exposed.is_free());
    assert!(server.all(|peer| peer.down.is_none()));
}

const START: usize = 5000;
const LEN: u32 = 100;

/// A new peer to which part of `memory` is exposed, and where that is.
fn granted(
    server: &mut Host,
    address: &str,
    memory: &mut Owner,
    (reads, writes): (bool, bool),
) -> (RawPeer, Descriptor) {
    let mut peer = RawPeer::accepted(address);
    let link = peer.send_first(server);
    let span = memory.span_mut(START..START + LEN as usize).unwrap();
    let device = server.fabric.remote_memory(link).unwrap();
    let Window { address, key } = device.expose(link, &span, reads, writes).unwrap();
    server.peers.get_mut(&link).unwrap().send(8, 8);
    until([server], |[it]| {
        it.peers[&link].sent == 8 && it.fabric.is_drained(link)
    });
    let len = LEN;
    (peer, Descriptor { address, key, len })
}

#[test]
#[ignore = "needs the lab"]
fn the_device_keeps_a_peer_to_its_own_window_and_its_bounds_direction_and_life() {
    let (mut server, address) = listener(&format!("rdma://{IP}:PORT?liveness=600s"));
    let (server, memory) = (&mut server, &mut Owner::from(vec![7; 3 * START]));
    let (reading, writing, both) = ((true, false), (false, true), (true, true));

    let (mut peer, place) = granted(server, &address, memory, reading);
    assert_eq!(peer.read(place).unwrap(), [7; LEN as usize]);
    assert!(!peer.write(place), "a window for reading");
    drop(peer);

    let (mut peer, place) = granted(server, &address, memory, writing);
    assert!(peer.write(Descriptor { len: 1, ..place }));
    assert_eq!(peer.read(place), None, "a window for writing");
    drop(peer);

    for (shift, is_write) in [(1, false), (1, true), (-1, false), (-1, true)] {
        let (mut peer, mut place) = granted(server, &address, memory, both);
        place.address = place.address.wrapping_add_signed(shift);
        let has_reached = if is_write {
            peer.write(place)
        } else {
            peer.read(place).is_some()
        };
        assert!(!has_reached, "{shift} bytes off");
    }

    let (mut insider, place) = granted(server, &address, memory, both);
    assert_eq!(RawPeer::accepted(&address).read(place), None);
    assert!(!RawPeer::accepted(&address).write(place));
    assert!(insider.read(place).is_some());

    drop(insider);
    until([&mut *server], |[it]| it.all(|peer| peer.down.is_some()));
    assert!(memory.is_free(), "a link that is down holds nothing");
    server.close(|_| true);

    let (
        mut peer,
        place @ Descriptor {
            address: at, key, ..
        },
    ) = granted(server, &address, memory, both);
    let (device, link) = device(server);
    device.revoke(link, Window { address: at, key });
    until([&mut *server], |_| memory.is_free());
    assert!(!peer.write(place), "after it was revoked");

    let mut expected = vec![7; 3 * START];
    expected[START] = 0;
    assert!(memory.get().unwrap() == expected);
}

#[test]
#[ignore = "needs the lab"]
fn spans_outlast_the_devices_use_of_them_however_a_link_ends() {
    let registrations = resources("mr");
    for drops_the_fabric in [false, true] {
        let (mut server, mut client) = pair(&format!("rdma://{IP}:PORT?liveness=600s"));
        let [mut exposed, mut into] = [(); 2].map(|()| Owner::from(vec![0; 1 << 20]));
        let remote = expose(
            &mut server,
            &exposed.span_mut(1..1 << 20).unwrap(),
            true,
            true,
        );
        until([&mut server, &mut client], |[_, it]| {
            it.peer().received == 8
        });
        let transfer = Transfer {
            is_write: false,
            local: into.span_mut(1..1 << 20).unwrap(),
            remote,
        };
        let (device, link) = device(&mut client);
        assert!(device.transfer(link, transfer).is_none());
        client.fabric.flush(link);
        assert!(!exposed.is_free() && !into.is_free());
        // The mock provider objects if memory is deregistered under a request or a window.
        if drops_the_fabric {
            drop((server, client));
            verbus_lab::wait_for("the spans", || {
                (exposed.is_free() && into.is_free()).then_some(())
            });
        } else {
            assert_eq!(server.close(|_| true) + client.close(|_| true), 2);
            until([&mut server, &mut client], |_| {
                exposed.is_free() && into.is_free()
            });
        }
    }
    assert_eq!(resources("mr"), registrations);
}

fn leaves_it_to_software(address: &str) {
    let (mut server, mut client) = pair(address);
    exchange(&mut server, &mut client, 128 << 10, usize::MAX);
    for mut host in [server, client] {
        let link = *host.peers.keys().next().unwrap();
        assert!(host.fabric.remote_memory(link).is_none());
        assert_eq!(host.count(Counter::RemoteReads), 0);
    }
}

#[test]
#[ignore = "needs the lab"]
fn xrc_and_links_with_bulk_off_leave_gets_and_puts_to_software() {
    leaves_it_to_software(&format!("rdma+xrc://{IP}:PORT"));
    leaves_it_to_software(&format!("rdma://{IP}:PORT?bulk=off"));
}
