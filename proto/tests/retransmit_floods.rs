//! One peer that asks for far too much gets a bounded share, and others still get theirs.

use verbus_proto::retransmit::group::{MEMBERS, Membership, Sender, SenderConfig};
use verbus_proto::retransmit::packet::{Header, Kind, Offer, Packet, PacketBuilder};
use verbus_proto::retransmit::{Connection, Exceeded, PeerAddress};
use verbus_proto::time::{MICROSECOND, MILLISECOND, Nanos};

const LIVENESS: Nanos = 800 * MILLISECOND;

fn packet(kind: Kind, now: Nanos, words: &[u64]) -> Vec<u8> {
    // It claims to have seen the very latest, which is what earns a second retransmission.
    let extra = (now >> 10) as u32;
    let mut builder = PacketBuilder::new(Header {
        extra,
        ..Header::new(kind, 0, 1)
    });
    for word in words {
        builder.push(&word.to_le_bytes());
    }
    builder.bytes().to_vec()
}

fn nak_for_everything(now: Nanos) -> Vec<u8> {
    packet(Kind::Nak, now, &[0, u64::MAX].repeat(30))
}

/// A sender that has sent so many packets.
fn sender(packets: u64) -> Sender {
    let config = SenderConfig {
        channel: 0,
        info: verbus_proto::wire::SessionInfo::plain(1),
        first: 0,
        first_message: 0,
        mtu: 512,
        history: 4 << 20,
        pace: 0,
        is_gated: false,
        liveness: LIVENESS,
        grace: 0,
    };
    let mut sender = Sender::new(0, config);
    for _ in 0..packets {
        sender.claim().unwrap();
        sender.commit(8);
        sender.transmit(0, &mut |_: &mut [u8]| true);
    }
    sender
}

#[test]
fn a_small_request_waits_behind_few_of_a_floods_retransmits() {
    let (mut sender, now) = (sender(20_000), MILLISECOND);
    let mut ask =
        |source, bytes: Vec<u8>| sender.receive(now, source, &Packet::parse(&bytes).unwrap());
    for first in (0..19_000).step_by(100) {
        ask(
            PeerAddress::numbered(1, 1),
            packet(Kind::Nak, now, &[first, 100]),
        );
    }
    ask(
        PeerAddress::numbered(1, 2),
        packet(Kind::Nak, now, &[19_999, 1]),
    );
    let mut retransmitted = Vec::new();
    while sender.due() <= now {
        sender.transmit(now, &mut |bytes: &mut [u8]| {
            let header = Packet::parse(bytes).unwrap().header;
            retransmitted.extend((header.kind == Kind::Data).then_some(header.sequence));
            true
        });
    }
    assert_eq!(
        (retransmitted.len(), retransmitted.last()),
        (513, Some(&19_999))
    );
}

/// The retransmit buffer twice, 256 besides, and then 10,000 a second.
fn assert_rate_limited(retransmits: u64, kept: u64) {
    let allowance = 2 * kept + 256 + 1000;
    assert!(
        (allowance - 5..=allowance + 5).contains(&retransmits),
        "{retransmits}"
    );
}

fn a_tenth_of_a_second() -> impl Iterator<Item = Nanos> {
    (0..100 * MILLISECOND).step_by(20 * MICROSECOND as usize)
}

#[test]
fn endless_requests_to_a_group_get_a_trickle() {
    let (mut sender, source, mut fetches) = (sender(100), PeerAddress::numbered(1, 1), 0);
    for now in a_tenth_of_a_second() {
        let nak = nak_for_everything(now);
        sender.receive(now, source, &Packet::parse(&nak).unwrap());
        sender.transmit(now, &mut |_: &mut [u8]| true);
        fetches += u32::from(sender.admits_fetch(now, PeerAddress::numbered(2, 1)));
    }
    assert_rate_limited(sender.stats().repairs, 100);
    assert_eq!(fetches, 32 + 100);
}

#[test]
fn so_do_those_on_a_link() {
    let offer = Offer {
        key: 0,
        service_id: 0,
        channel: 0,
        first: 0,
        mtu: 512,
        window: 16,
        liveness: LIVENESS,
        doublings: 0,
    };
    let mut link = Connection::<()>::new(0, 1, &offer, &offer);
    while link.claim().is_some() {
        link.commit(8);
    }
    for now in a_tenth_of_a_second() {
        link.receive(
            now,
            &Packet::parse(&nak_for_everything(now)).unwrap(),
            |_| None,
        );
        link.transmit(now, &mut |_: &mut [u8]| true);
    }
    assert_rate_limited(link.stats().repairs, 16);
}

#[test]
fn members_are_limited_by_socket_by_host_and_in_all_until_they_fall_silent() {
    let (mut sender, mut member) = (sender(0), 0);
    let mut join = |sender: &mut Sender, source| {
        member += 1;
        let status = packet(Kind::Status, 0, &[member, 0, 16, 0, 0, 0, 0, 0]);
        match sender.receive(0, source, &Packet::parse(&status).unwrap()) {
            Some(Membership::Refused(limit)) => Some(limit),
            _ => None,
        }
    };
    let mut refusal = |source: fn(u32) -> PeerAddress| {
        let limit = (0..).find_map(|turn| join(&mut sender, source(turn)));
        (limit.unwrap(), sender.members() as usize)
    };
    let host = PeerAddress::numbered(0, 0).host;
    assert_eq!(
        refusal(|_| PeerAddress::numbered(0, 0)),
        (Exceeded::Socket(16, host), 16)
    );
    assert_eq!(
        refusal(|turn| PeerAddress::numbered(0, 1 + turn)),
        (Exceeded::Host(4096, host), 4096)
    );
    assert_eq!(
        refusal(|turn| PeerAddress::numbered(1 + turn, 0)),
        (Exceeded::All(65_536), MEMBERS.in_all)
    );
    (1..=10).for_each(|check| sender.check_members(check * LIVENESS / 8, |_| {}));
    assert_eq!(
        (
            join(&mut sender, PeerAddress::numbered(0, 0)),
            sender.members()
        ),
        (None, 1)
    );
}
