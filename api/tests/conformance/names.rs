//! Host names, which resolve only through a hosts file of the test's own.

use std::net::{IpAddr, Ipv4Addr};
use std::process::Command;
use std::time::Duration;

use tempfile::NamedTempFile;
use verbus::{ErrorKind, Event};

use crate::harness::Seen::{End, Messages};
use crate::harness::*;

conformance! {
    network:
        a_name_is_waited_for_and_followed_when_it_moves,
        every_address_of_a_name_is_tried,
        a_listener_resolves_its_name_when_it_listens;
}

const NAME: &str = "feed.test";

/// Runs `part` in a mount namespace of its own.
fn with_own_mounts(place: &Place, part: Part) {
    let flags = if place.fabric.is_emulated() {
        "-m"
    } else {
        "-rm"
    };
    if may_unshare(flags) {
        place.spawn_under(&["unshare", flags], part, "").finish();
    }
}

/// The only source of names in this mount namespace.
struct Hosts(NamedTempFile);

impl Hosts {
    fn mount() -> Self {
        let [switch, hosts] = ["/etc/nsswitch.conf", "/etc/hosts"].map(|target| {
            let file = NamedTempFile::new().unwrap();
            let mut mount = Command::new("mount");
            mount.arg("--bind").arg(file.path()).arg(target);
            assert!(mount.env_remove("LD_PRELOAD").status().unwrap().success());
            file
        });
        std::fs::write(switch.path(), "hosts: files\n").unwrap();
        Self(hosts)
    }

    fn point_at(&self, places: &[&Place]) {
        let line = |place: &&Place| format!("{} {NAME}\n", place.socket.ip());
        std::fs::write(self.0.path(), places.iter().map(line).collect::<String>()).unwrap();
    }
}

fn by_name(place: &Place) -> Place {
    let mut named = place.clone();
    named.address = (place.address).replace(&place.socket.ip().to_string(), NAME);
    named
}

/// The same port on another address of this host.
fn elsewhere(place: &Place) -> Place {
    let host = match place.socket.ip() {
        _ if place.fabric.is_emulated() => verbus_lab::IP_B,
        IpAddr::V4(ip) => Ipv4Addr::from(ip.to_bits() | 0x80_0000).into(),
        IpAddr::V6(_) => unreachable!("the fabrics have IPv4 addresses"),
    };
    place.at(host, place.socket.port())
}

fn publish_three(place: &Place, feed: &mut Feed) {
    let mut source = place.source("");
    source.await_subscribers(1);
    source.send(3, 64);
    source.close();
    let seen = feed.read_stops(feed.heard.stops + 1);
    assert!(seen.ends_with(&[Messages(0..3), End]), "{seen:?}");
}

fn a_name_is_waited_for_and_followed_when_it_moves(place: &Place) {
    with_own_mounts(place, |place, _| {
        let (hosts, named) = (Hosts::mount(), by_name(place));
        let mut feed = named.feed("redial=20ms&liveness=3s");
        let warning = feed.node.take_warning(ErrorKind::Unreachable);
        assert_says(&warning, &[&named.address, "cannot resolve host"]);
        // Long enough for several more look-ups.
        assert!(!feed.subscriber.wait(Duration::from_millis(400)));
        let events = feed.node.events();
        let is_warning = |event| matches!(event, &Event::Warning(_));
        assert!(!events.iter().any(is_warning), "{events:?}");

        for host in [place, &elsewhere(place)] {
            hosts.point_at(&[host]);
            publish_three(host, &mut feed);
        }
    });
}

fn every_address_of_a_name_is_tried(place: &Place) {
    with_own_mounts(place, |place, _| {
        let (hosts, named, other) = (Hosts::mount(), by_name(place), elsewhere(place));
        hosts.point_at(&[place, &other]);
        for host in [place, &other] {
            let _server = host.echo("");
            assert_eq!(named.caller("liveness=3s").call(b"ping").unwrap(), b"ping");
            // What the listener says counts for more than that nobody is at the other address.
            let node = named.node("liveness=3s");
            let refusal = node.client("absent").unwrap().wait_for_server(PATIENCE);
            assert_eq!(refusal.unwrap_err().kind(), ErrorKind::UnknownService);
        }
    });
}

fn a_listener_resolves_its_name_when_it_listens(place: &Place) {
    with_own_mounts(place, |place, _| {
        let (hosts, named) = (Hosts::mount(), by_name(place));
        let node = named.node("");
        for refusal in [node.publisher("t").err(), node.server(SERVICE).err()] {
            assert_says(&refusal.unwrap(), &[&named.address, "cannot resolve host"]);
        }
        // It sorts first, and is not this host's.
        let foreign = place.at(Ipv4Addr::new(100, 64, 0, 1).into(), 0);
        hosts.point_at(&[&foreign, place]);
        let (mut source, mut feed) = (Source::on(node), place.feed(""));
        source.await_subscribers(1);
        source.send(3, 64);
        feed.read_to(3);
    });
}
