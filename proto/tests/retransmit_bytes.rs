//! The bytes of every kind of retransmission packet, as the protocols themselves send them.

use verbus_proto::retransmit::group::{JoinPolicy, Receiver, ReceiverConfig, Sender, SenderConfig};
use verbus_proto::retransmit::packet::{Header, Heartbeat, Kind, Offer, Packet, PacketBuilder};
use verbus_proto::retransmit::{Connection, PacketSink, PeerAddress};
use verbus_proto::time::{MILLISECOND, Nanos};
use verbus_proto::wire::record::{self, Kind as RecordKind};

/// Its stamp is 7.
const NOW: Nanos = 7 << 10;
const LIVENESS: Nanos = 8_000 * MILLISECOND;

fn sent(send: impl FnOnce(&mut &mut dyn PacketSink)) -> Vec<Vec<u8>> {
    let mut packets = Vec::new();
    let mut keep = |packet: &mut [u8]| {
        packets.push(packet.to_vec());
        true
    };
    send(&mut (&mut keep as &mut dyn PacketSink));
    packets
}

fn parse(bytes: &[u8]) -> Packet<'_> {
    Packet::parse(bytes).unwrap()
}

/// Compares with hexadecimal, in which white space does not count.
#[track_caller]
fn assert_bytes(packet: &[u8], expected: &str) {
    let actual: String = packet.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(actual, expected.replace(char::is_whitespace, ""));
}

fn offer(channel: u32, first: u64) -> Offer {
    Offer {
        key: 0xaa,
        service_id: 0xffff,
        channel,
        first,
        mtu: 1024,
        window: 64,
        liveness: LIVENESS,
        doublings: 0,
    }
}

#[test]
fn a_handshake() {
    let body = "aa00000000000000 01000000ffff0000 1000000000000000
                0004000000000000 4000000000000000 0050d6dc01000000";
    for (kind, channel, start) in [
        (Kind::Connect, 0, "76620201 00000000"),
        (Kind::Accept, 2, "76620203 02000000"),
    ] {
        let mut packet = offer(1, 0x10).encode(Header::new(kind, channel, 0x1d));
        let expected =
            format!("{start} 1d00000000000000 0000000000000000 00000000 00000000 {body}");
        assert_bytes(packet.bytes(), &expected);
        assert_eq!(
            Offer::parse(parse(packet.bytes()).body),
            Some(offer(1, 0x10))
        );
    }
    assert_bytes(
        PacketBuilder::new(Header::new(Kind::Refuse, 0, 0x1d))
            .push(b"no")
            .bytes(),
        "76620202 00000000 1d00000000000000 0000000000000000 00000000 00000000 6e6f",
    );
    assert_bytes(
        PacketBuilder::new(Header::new(Kind::Reset, 2, 0x1d)).bytes(),
        "76620204 02000000 1d00000000000000 0000000000000000 00000000 00000000",
    );
}

#[test]
fn a_link_that_loses_its_first_frame_and_closes() {
    let offers = [offer(1, 0x10), offer(2, 0x80)];
    let [mut near, mut far] =
        [0, 1].map(|end| Connection::new(0, 0x1d, &offers[end], &offers[1 - end]));
    for byte in [0xd0, 0xd1] {
        near.claim().unwrap()[..8].fill(byte);
        near.commit(8);
    }
    let data = sent(|sink| near.transmit(NOW, sink));
    assert_bytes(
        &data[1],
        "76620205 02000000 1d00000000000000 1100000000000000 07000000 c0000000 d1d1d1d1d1d1d1d1",
    );
    far.receive(NOW, &parse(&data[1]), |_| Some(()));
    assert_bytes(
        &sent(|sink| far.transmit(8 * NOW, sink))[0],
        "76620207 01000000 1d00000000000000 0000000000000000 38000000 07000000
         1000000000000000 0100000000000000",
    );
    assert_bytes(
        &sent(|sink| far.close(8 * NOW, sink))[0],
        "76620206 01000000 1d00000000000000 8000000000000000 38000000 00000000
         0000000000000000 1000000000000000 5000000000000000 0700000000000000
         00c4000000000000 0500000000000000 0000000000000000 0000000000000000",
    );
}

#[test]
fn a_group_that_is_joined_late() {
    let mut sender = Sender::new(
        0,
        SenderConfig {
            channel: 0xc4,
            info: verbus_proto::wire::SessionInfo::plain(0x1d),
            first: 0x10,
            first_message: 3,
            mtu: 1024,
            history: 0,
            pace: 0,
            is_gated: true,
            liveness: LIVENESS,
            grace: 0,
        },
    );
    let mut publish = |number: u64, binding: Option<&[u8]>| {
        let frame = sender.claim().unwrap();
        let mut len = record::write(frame, RecordKind::POSITION, 0, &number.to_le_bytes(), &[]);
        if let Some(name) = binding {
            len += record::write(&mut frame[len..], RecordKind::BIND, 0, &[0; 4], name);
        }
        len += record::write(&mut frame[len..], RecordKind::MESSAGE, 0, b"hi", &[]);
        sender.commit(len);
        sent(|sink| sender.transmit(NOW, sink))
    };
    let (start, data) = (publish(3, Some(b"t")), publish(4, None));
    assert_bytes(
        &start[0],
        "76620208 c4000000 1d00000000000000 1000000000000000 07000000 00000000
         1000000000000000 1000000000000000 1100000000000000 0300000000000000
         0400000000000000 001c000000000000 0004000000000000 0000000000000000
         a086010000000000 80b2e60e00000000 0100000000000000 1d00000000000000",
    );
    assert_bytes(
        &data[0][..32],
        "76620205 c4000000 1d00000000000000 1100000000000000 07000000 01000000",
    );

    let Packet { header, body } = parse(&start[0]);
    let heartbeat = Heartbeat::parse(body).unwrap();
    let entry = JoinPolicy::new(NOW, false).admit(NOW, 0x1d, &heartbeat);
    let config = ReceiverConfig {
        member: 0xee,
        is_counted: true,
        window: 16,
        depth: 64,
        reorder: 0,
        liveness: LIVENESS,
    };
    let mut receiver = Receiver::new(NOW, config, &header, heartbeat, entry.unwrap());
    receiver.receive(NOW, &parse(&data[0]), |_| Some(()));
    while receiver.pop().is_some() {}
    let requests = sent(|sink| receiver.transmit(NOW, sink));
    assert_bytes(
        &requests[0],
        "76620209 c4000000 1d00000000000000 0000000000000000 07000000 00000000",
    );
    assert_bytes(
        &requests[1],
        "76620206 c4000000 1d00000000000000 0000000000000000 07000000 00000000
         ee00000000000000 1100000000000000 2100000000000000 0700000000000000
         0000000000000000 0900000000000000 0400000000000000 0000000000000000",
    );

    sender.receive(NOW, PeerAddress::numbered(1, 1), &parse(&requests[1]));
    let pages = sent(|sink| sender.send_catalogue(&parse(&requests[0]).header, sink));
    assert_bytes(
        &pages[0][..32],
        "7662020a c4000000 1d00000000000000 1000000000000000 00000000 01000000",
    );
    assert_eq!(
        pages[0][32..],
        start[1][48..64],
        "the binding, as first sent"
    );
    let [heartbeat, fin, ..] = &sent(|sink| sender.close(NOW, sink))[..] else {
        panic!("too few packets");
    };
    assert_eq!(parse(heartbeat).header.kind, Kind::Heartbeat);
    assert_bytes(
        &fin[..32],
        "7662020b c4000000 1d00000000000000 1200000000000000 07000000 00000000",
    );
    assert_eq!(fin[32..40], data[0][32..40], "a position record");
    assert_bytes(&fin[40..], "0500000000000000");
}
