//! What only `udp://` with a host's address has to get right. With loss, a test has its own network.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use verbus::ErrorKind;
use verbus_lab::namespaces;
use verbus_proto::retransmit::packet::{Header, Kind, MTU_MIN, Offer, Packet, PacketBuilder};

use crate::harness::Seen::{Interrupted, Messages};
use crate::harness::*;

conformance! {
    [LossyUdpHost]:
        a_wildcard_listener_answers_from_the_address_that_was_dialled,
        a_stream_goes_on_when_its_path_narrows,
        a_restarted_listener_resets_its_predecessors_links;
    [UdpHost]:
        a_closed_port_is_noticed_without_a_time_out,
        a_port_has_one_listener_and_is_free_while_old_links_last,
        a_source_that_has_not_proved_its_address_gets_no_link_and_no_more_than_it_sent;
}

const PATIENT: &str = "liveness=600s";

fn a_wildcard_listener_answers_from_the_address_that_was_dialled(fixture: &Fixture) {
    namespaces::sh("ip address add fd00::7/128 dev lo nodad");
    let (v4, v6) = (fixture.socket.ip(), "fd00::7".parse().unwrap());
    let (any_v4, any_v6): (IpAddr, IpAddr) =
        (Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into());
    for (any, dialled) in [(any_v4, v4), (any_v6, v4), (any_v6, v6)] {
        let source = fixture.at(any, 0).source("grace=0");
        let bound: SocketAddr = source.node.address()["udp://".len()..].parse().unwrap();
        let there = fixture.at(dialled, bound.port());
        let _feed = there.feed("");
        assert_eq!(source.node.take_arrival().local, there.socket.to_string());
    }
}

fn a_stream_goes_on_when_its_path_narrows(fixture: &Fixture) {
    namespaces::sh("ip link set lo mtu 1500");
    let fragments = || {
        let counters = namespaces::sh("nstat -asz IpFragCreates");
        counters
            .split_whitespace()
            .nth(2)
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    let (mut source, mut feed) = fixture.pair("");
    source.send_to(&mut feed, 20, 20_000);
    feed.read_to(20);
    assert_eq!(fragments(), 0);
    namespaces::sh("ip link set lo mtu 1280");
    source.send_to(&mut feed, 20, 20_000);
    feed.read_to(40);
    assert_eq!(feed.heard.seen(), [Messages(0..40)]);
    assert!(fragments() > 0);
}

fn a_restarted_listener_resets_its_predecessors_links(fixture: &Fixture) {
    namespaces::sh(
        "nft 'table inet quiet { chain out { type filter hook output priority 0; meta l4proto icmp drop; }; }'",
    );
    let mut feed = fixture.feed(PATIENT);
    let publisher = fixture.spawn(publish_and_hold, PATIENT).expect("sent");
    feed.read_to(100);
    drop(publisher);
    let successor = fixture.source(PATIENT);
    successor.await_subscribers(1);
    assert_eq!(feed.read_stops(1), [Messages(0..100), Interrupted]);
    assert_says(&feed.node.take_departure().1.unwrap(), &["no longer knows"]);
}

fn a_closed_port_is_noticed_without_a_time_out(fixture: &Fixture) {
    let mut feed = fixture.feed(PATIENT);
    let warning = feed.node.take_warning(ErrorKind::Unreachable);
    assert_says(&warning, &[&fixture.address, "nothing listens"]);
    let publisher = fixture.spawn(publish_and_hold, PATIENT).expect("sent");
    feed.read_to(100);
    drop(publisher);
    assert_eq!(feed.read_stops(1), [Messages(0..100), Interrupted]);
    assert_says(&feed.node.take_departure().1.unwrap(), &["port has closed"]);
}

fn a_port_has_one_listener_and_is_free_while_old_links_last(fixture: &Fixture) {
    let refused: ChildMain = |fixture, _| {
        let everywhere = fixture.at(Ipv4Addr::UNSPECIFIED.into(), fixture.socket.port());
        for rival in [fixture, &everywhere] {
            let error = rival.node("").publisher("t").err().unwrap();
            assert_eq!(error.kind(), ErrorKind::InUse);
        }
    };
    let (_source, _feed) = fixture.pair("");
    fixture.spawn(refused, "").finish();

    // What a link leaves of a listener that has closed.
    let other = fixture.another();
    let family = rustix::net::AddressFamily::INET;
    let flags = rustix::net::SocketFlags::CLOEXEC;
    let link =
        rustix::net::socket_with(family, rustix::net::SocketType::DGRAM, flags, None).unwrap();
    rustix::net::sockopt::set_socket_reuseaddr(&link, true).unwrap();
    rustix::net::sockopt::set_socket_reuseport(&link, true).unwrap();
    rustix::net::bind(&link, &other.socket).unwrap();
    rustix::net::connect(&link, &fixture.socket).unwrap();
    let _successor = other.pair("");
    other.spawn(refused, "").finish();
}

/// A socket that speaks to the test's listener packet by packet.
struct Stranger(UdpSocket);

impl Stranger {
    fn new(fixture: &Fixture) -> Self {
        let socket = UdpSocket::bind((fixture.socket.ip(), 0)).unwrap();
        socket.connect(fixture.socket).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(socket)
    }

    fn receive(&self) -> Vec<u8> {
        let mut bytes = [0; MTU_MIN];
        let len = self.0.recv(&mut bytes).unwrap();
        bytes[..len].into()
    }

    /// Sends a packet, and returns the listener's answers and then the cookie and key that it gives.
    /// It answers in order, so the answer to a query marks the end.
    fn send(&self, packet: &[u8]) -> (Vec<Vec<u8>>, u64, u64) {
        const ID: u64 = 0x1d;
        let query = Header {
            extra: u16::MAX.into(),
            ..Header::new(Kind::Connect, 0, ID)
        };
        self.0.send(packet).unwrap();
        self.0
            .send(PacketBuilder::new(query).push(&[0; 8]).bytes())
            .unwrap();
        let mut answers = Vec::new();
        loop {
            let answer = self.receive();
            match Packet::parse(&answer) {
                Ok(Packet { header, body }) if header.stream == ID => {
                    let key = u64::from_le_bytes(body.try_into().unwrap());
                    return (answers, header.sequence, key);
                }
                _ => answers.push(answer),
            }
        }
    }
}

fn a_source_that_has_not_proved_its_address_gets_no_link_and_no_more_than_it_sent(
    fixture: &Fixture,
) {
    let (mut source, mut feed) = fixture.pair("");
    let (stranger, forger) = (Stranger::new(fixture), Stranger::new(fixture));
    let (mut rng, mut answered) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..2000 {
        let mut packet = vec![b'v', b'b', rng.u8(2..4), rng.u8(..14)];
        let is_zeros = rng.bool();
        packet.resize_with(rng.usize(..120), || if is_zeros { 0 } else { rng.u8(..) });
        let (answers, ..) = forger.send(&packet);
        assert!(answers.iter().map(Vec::len).sum::<usize>() <= packet.len());
        for answer in answers {
            assert!(forger.send(&answer).0.is_empty(), "an answer was answered");
            answered += 1;
        }
    }
    assert!(answered > 100);

    let (_, sequence, key) = stranger.send(b"");
    let offer = Offer {
        key,
        service_id: u16::MAX,
        channel: 0,
        first: 0,
        mtu: MTU_MIN,
        window: 1,
        liveness: Duration::from_secs(10).as_nanos() as u64,
        doublings: 0,
    };
    let mut connect = offer.encode(Header {
        sequence,
        ..Header::new(Kind::Connect, 0, 7)
    });
    let kind = |answer: &[u8]| Packet::parse(answer).unwrap().header.kind;
    assert_eq!(kind(&forger.send(connect.bytes()).0[0]), Kind::Refuse);
    stranger.0.send(connect.bytes()).unwrap();
    assert_eq!(kind(&stranger.receive()), Kind::Accept);
    source.send(1, 8);
    feed.read_to(1);
}
