//! The retransmission protocols, fed each other's packets with words changed at random.

use fastrand::Rng;
use verbus_proto::retransmit::group::{
    JoinPolicy, Receiver, ReceiverConfig, ReceiverEvent, Sender, SenderConfig,
};
use verbus_proto::retransmit::packet::{self, Heartbeat, Offer, Packet};
use verbus_proto::retransmit::{Connection, PacketSink, PeerAddress};
use verbus_proto::time::MILLISECOND;
use verbus_proto::wire::record::{self, Kind};

const LIVENESS: u64 = 50 * MILLISECOND;

/// Loses some packets and damages some.
fn rough<'a>(rng: &'a mut Rng, arrived: &'a mut Vec<Vec<u8>>) -> impl PacketSink + 'a {
    |packet: &mut [u8]| {
        let mut packet = packet.to_vec();
        let place = 8 * rng.usize(..packet.len() / 8);
        let extreme =
            [0, 1, 1 << 32, (1 << 62) - 1, 1 << 63, u64::MAX, rng.u64(..)][rng.usize(..7)];
        match rng.u8(..40) {
            0..4 => return true,
            4 => packet.truncate(place),
            5 => packet[3] = rng.u8(..13),
            6 | 7 => packet[place..place + 8].copy_from_slice(&extreme.to_le_bytes()),
            _ => {}
        }
        arrived.push(packet);
        true
    }
}

fn parsed(packets: &[Vec<u8>]) -> impl Iterator<Item = Packet<'_>> {
    packets.iter().filter_map(|bytes| Packet::parse(bytes).ok())
}

fn fill(frame: &mut [u8], number: u64) -> usize {
    let len = record::write(frame, Kind::POSITION, 0, &number.to_le_bytes(), &[]);
    len + record::write(
        &mut frame[len..],
        Kind::BIND,
        number as u32,
        &[0; 4],
        b"topic",
    )
}

#[test]
fn a_connection_never_panics() {
    let mut frames = 0;
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let offer = Offer {
            key: 0,
            service_id: 0,
            channel: 0,
            first: 0,
            mtu: 512,
            window: 8,
            liveness: LIVENESS,
            doublings: 0,
        };
        let mut ends = [(); 2].map(|()| Connection::new(0, 1, &offer, &offer));
        let mut in_flight = Vec::new();
        for turn in 0..400 {
            let (now, end) = (turn * MILLISECOND / 4, &mut ends[turn as usize % 2]);
            parsed(&std::mem::take(&mut in_flight))
                .for_each(|packet| end.receive(now, &packet, |_| Some(())));
            while end.pop().is_some() {
                end.release();
                frames += 1;
            }
            if let Some(len) = end.claim().map(|frame| fill(frame, turn)) {
                end.commit(len);
            }
            end.transmit(now, &mut rough(&mut rng, &mut in_flight));
        }
    }
    assert!(frames > 1000);
}

#[test]
fn a_group_never_panics() {
    let mut frames = 0;
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let mut sender = Sender::new(
            0,
            SenderConfig {
                channel: 0,
                info: verbus_proto::wire::SessionInfo::plain(1),
                first: 0,
                first_message: 0,
                mtu: 512,
                history: 0,
                pace: 0,
                is_gated: rng.bool(),
                liveness: LIVENESS,
                grace: 0,
            },
        );
        let config = ReceiverConfig {
            member: 1,
            is_counted: true,
            window: 8,
            depth: 8,
            reorder: 0,
            liveness: LIVENESS,
        };
        let (mut join_policy, mut receiver) = (JoinPolicy::new(0, rng.bool()), None);
        for turn in 0..400 {
            let (now, mut down, mut up) = (turn * MILLISECOND / 4, Vec::new(), Vec::new());
            if let Some(len) = sender.claim().map(|frame| fill(frame, turn)) {
                sender.commit(len);
            }
            sender.transmit(now, &mut rough(&mut rng, &mut down));
            if let Some(receiver) = &mut receiver {
                Receiver::transmit(receiver, now, &mut rough(&mut rng, &mut up));
            }
            for packet in parsed(&up) {
                sender.receive(now, PeerAddress::numbered(1, 1), &packet);
                if packet.header.kind == packet::Kind::Fetch {
                    sender.send_catalogue(&packet.header, &mut rough(&mut rng, &mut down));
                }
            }
            sender.check_members(now, |_| {});
            sender.progress_of(1);
            for packet in parsed(&down) {
                receiver = receiver.or_else(|| {
                    let heartbeat = Heartbeat::parse(packet.body)?;
                    let entry = join_policy.admit(now, 1, &heartbeat)?;
                    Some(Receiver::new(now, config, &packet.header, heartbeat, entry))
                });
                receiver
                    .iter_mut()
                    .for_each(|it| it.receive(now, &packet, |_| Some(())));
            }
            while let Some(it) = &mut receiver
                && let Some(step) = it.pop()
            {
                match step {
                    ReceiverEvent::Frame(()) => {
                        it.release();
                        frames += 1;
                    }
                    ReceiverEvent::Left(_) => receiver = None,
                    _ => {}
                }
            }
        }
    }
    assert!(frames > 1000);
}
