//! The address that a listener gives to its peers.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use verbus::Context;
use verbus_lab::namespaces;

use crate::harness::*;

conformance! {
    [Tcp UdpHost Rc Xrc Ud]: a_wildcard_listener_tells_an_address_that_can_be_dialled;
    [Tcp]: it_has_the_options_that_a_dialler_needs_and_no_key;
}

fn a_wildcard_listener_tells_an_address_that_can_be_dialled(fixture: &Fixture) {
    let dial = |wildcard: std::net::IpAddr| {
        let responder = fixture.at(wildcard, 0).responder("");
        let address = responder.node.advertised_address().unwrap();
        let place = address.split(['/', '?']).nth(2).unwrap();
        let socket: SocketAddr = place.parse().unwrap();
        assert!(
            responder
                .node
                .address()
                .ends_with(&format!(":{}", socket.port()))
        );
        let node = Context::new().unwrap().node(&address).unwrap();
        assert_eq!(
            node.client(SERVICE).unwrap().wait_for_server(TIMEOUT),
            Ok(1)
        );
        socket.ip()
    };
    let wildcards = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    if fixture.fabric.is_emulated() {
        return assert!(wildcards.map(dial).iter().all(|it| !it.is_loopback()));
    }
    namespaces::in_private_network(|| {
        assert!(wildcards.map(dial).iter().all(|it| it.is_loopback()));
        namespaces::sh(
            "ip -batch - <<< '
                link add off type veth peer name unplugged
                address add 203.0.113.1/24 dev off
                link add eth0 up type veth peer name eth1
                link set eth1 up
                address add 198.51.100.1/24 dev eth0
                address add 192.0.2.1/24 dev eth1
                address add fd00::1/64 dev eth1 nodad
                route add default dev eth1'",
        );
        let expected = [verbus_lab::IP, verbus_lab::IPV6];
        // The kernel takes a moment to call a link up.
        repeat_until("the default route's address", || {
            wildcards.map(dial) == expected
        });
    });
}

fn it_has_the_options_that_a_dialler_needs_and_no_key(fixture: &Fixture) {
    let key = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&key, "9f2c41d07be3a865-swordfish").unwrap();
    let options = format!(
        "max_message=1MiB&wait=yield&key_file={}&Listen=publisher&listen=subscriber&local=shm",
        key.path().display()
    );
    let node = fixture.at(fixture.socket.ip(), 0).node(&options);
    assert_says(&node.advertised_address().unwrap_err(), &["no port yet"]);
    let _subscriber = node.subscriber(">").unwrap();
    let expected = node.address() + "?listen=subscriber&local=shm&max_message=1MiB";
    assert_eq!(node.advertised_address().unwrap(), expected);
    let shm = fixture.another_on(Fabric::Shm);
    assert_eq!(
        shm.node("ring=64KiB").advertised_address().unwrap(),
        shm.address
    );
}
