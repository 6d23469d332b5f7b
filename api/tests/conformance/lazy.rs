//! `?connect=lazy`: a client dials when it is first needed.

use verbus::{CallError, Context, Role};

use crate::harness::*;

conformance! {
    [Shm Tcp UdpHost Rc]: a_lazy_client_connects_when_it_is_first_needed;
    host: ten_thousand_lazy_clients_are_one_wait_set;
    [Tcp]: an_address_that_cannot_be_dialled_fails_the_first_request;
}

const LAZY: &str = "connect=lazy";

fn peers(node: &WatchedNode) -> usize {
    node.stats().iter().filter(|it| it.peer.is_some()).count()
}

fn a_lazy_client_connects_when_it_is_first_needed(fixture: &Fixture) {
    let (_server, node) = (fixture.echo(""), fixture.node(LAZY));
    let mut clients = [(); 4].map(|()| node.client(SERVICE).unwrap());
    assert_eq!(clients[0].poll(1, |_, _| ()), 0);
    // One that is made later and is eager has had the time to connect.
    let _eager = fixture.connected_caller("");
    assert_eq!(peers(&node), 0);

    assert_eq!(
        clients[0].call(b"first", TIMEOUT).unwrap().bytes(),
        b"first"
    );
    assert_eq!(clients[1].wait_for_server(TIMEOUT), Ok(1));
    clients[2].remote().unwrap();
    assert_eq!(peers(&node), 3);
}

fn ten_thousand_lazy_clients_are_one_wait_set(fixture: &Fixture) {
    // In a process of its own, since they fill much of the counters' table.
    fixture.alone(|fixture, _| {
        let (_server, node) = (fixture.echo(""), fixture.node(LAZY));
        // Each takes a descriptor in shared memory.
        let count = if fixture.fabric == Fabric::Shm {
            500
        } else {
            10_000
        };
        let mut clients = Vec::from_iter((0..count).map(|_| node.client(SERVICE).unwrap()));
        let mut set = node.wait_set();
        (0..)
            .zip(&clients)
            .for_each(|(key, client)| set.add(client, key).unwrap());
        assert!(set.wait(MOMENT).is_empty());
        for key in [count - 1, 0, count / 2] {
            clients[key].request(b"", distant()).unwrap();
            repeat_until("the reply", || {
                let keys = set.wait(TIMEOUT);
                assert_eq!(keys, [key as u64]);
                clients[key].poll(1, |_, outcome| assert!(outcome.is_ok())) == 1
            });
        }
        let is_client = |it: &&verbus::Stats| it.role == Role::Client && it.peer.is_some();
        assert_eq!(node.stats().iter().filter(is_client).count(), 3);
    });
}

fn an_address_that_cannot_be_dialled_fails_the_first_request(_: &Fixture) {
    let node = Context::new()
        .unwrap()
        .node("tcp://127.0.0.1:0?connect=lazy");
    let mut client = node.unwrap().client(SERVICE).unwrap();
    let Err(CallError::NeverSent(cause)) = client.call(b"", TIMEOUT) else {
        panic!("it cannot have been sent");
    };
    assert_says(&cause, &["port 0"]);
    assert_eq!(client.wait_for_server(TIMEOUT), Err(cause));
}
