//! The packets of connections and groups, over a network that the input controls.
//!
//! Real ends talk to each other, so that damage meets them in every state. If the network only
//! loses, repeats and reorders, each message must arrive once and in order or fall inside a gap.

use arbitrary::Unstructured;
use verbus_proto::retransmit::group::{
    JoinPolicy, Receiver, ReceiverConfig, ReceiverEvent, Sender, SenderConfig,
};
use verbus_proto::retransmit::packet::{
    self, Header, Heartbeat, MTU_MIN, Offer, Packet, PacketBuilder,
};
use verbus_proto::retransmit::{Connection, PacketSink, PeerAddress};
use verbus_proto::stream::decoder::{Decoder, Delivery};
use verbus_proto::time::{MILLISECOND, Nanos};
use verbus_proto::wire::record::{self, Kind};
use verbus_proto::wire::topic::Filter;

use crate::{Target, draw, within};

/// The input is a packet, and also the fate of each packet in a conversation.
pub const TARGET: Target = Target {
    seeds,
    check: |input| {
        let mut network = Network::new(input);
        let delivered = within(4 << 20, || match draw::<bool>(&mut network.script) {
            true => run_connection(&mut network),
            false => run_group(&mut network),
        });
        reread(input) + delivered
    },
};

const LIVENESS: Nanos = 400 * MILLISECOND;
const TURNS_MAX: usize = 300;
const OFFER: Offer = Offer {
    key: 0,
    service_id: 0,
    channel: 0,
    first: u64::MAX - 5,
    mtu: MTU_MIN,
    window: 8,
    liveness: LIVENESS,
    doublings: 0,
};

fn seeds() -> Vec<Vec<u8>> {
    let mut connect = OFFER.encode(Header::new(packet::Kind::Connect, 1, 2));
    let mut seeds = vec![connect.bytes().to_vec()];
    for start in [[0, 0], [0, 1], [1, 0], [1, 1]] {
        for fates in [&[1][..], &[1, 1, 1, 170, 1], &[1, 205, 215, 1, 225, 1, 170]] {
            seeds.push([&start[..], &[0; 12], &fates.repeat(30)].concat());
        }
    }
    seeds
}

/// What is accepted as a packet or an offer is written back the same.
fn reread(bytes: &[u8]) -> usize {
    let Ok(Packet { header, body }) = Packet::parse(bytes) else {
        return 0;
    };
    let mut builder = PacketBuilder::new(header);
    assert_eq!(
        builder.push(body).bytes(),
        &bytes[..bytes.len().min(MTU_MIN)]
    );
    if let Some(offer) = Offer::parse(body) {
        let mut builder = offer.encode(header);
        let again = Packet::parse(builder.bytes()).map(|packet| Offer::parse(packet.body));
        assert!(again.is_err() || again == Ok(Some(offer)));
    }
    1
}

struct Network<'a> {
    script: Unstructured<'a>,
    /// Whether it also changes packets. Then only safety is owed.
    is_hostile: bool,
    now: Nanos,
}

impl<'a> Network<'a> {
    fn new(input: &'a [u8]) -> Self {
        let mut script = Unstructured::new(input);
        Self {
            is_hostile: draw(&mut script),
            script,
            now: 0,
        }
    }

    /// Lets from a microsecond to 134 ms pass. Returns false once the script is used up.
    fn turn(&mut self) -> bool {
        self.now += 1024 << (draw::<u8>(&mut self.script) % 18);
        !self.script.is_empty()
    }

    fn sink<'b>(&'b mut self, arrived: &'b mut Vec<Vec<u8>>) -> impl PacketSink + use<'a, 'b> {
        |packet: &mut [u8]| {
            let mut packet = packet.to_vec();
            let mut place = arrived.len();
            match draw::<u8>(&mut self.script) {
                160..200 => return true,
                200..210 => arrived.push(packet.clone()),
                210..220 => place = 0,
                220..230 => return false,
                harm @ 230.. if self.is_hostile => self.damage(harm, &mut packet),
                _ => {}
            }
            arrived.insert(place, packet);
            true
        }
    }

    fn damage(&mut self, harm: u8, packet: &mut Vec<u8>) {
        let choice = draw::<u8>(&mut self.script);
        let words = packet.as_chunks_mut::<8>().0;
        let word = &mut words[usize::from(choice) % words.len()];
        let value = u64::from_le_bytes(*word);
        match harm {
            230..238 => *word = draw(&mut self.script),
            238..246 => {
                let step = draw::<i8>(&mut self.script);
                *word = value.wrapping_add_signed(step.into()).to_le_bytes();
            }
            246..250 => *word = (value ^ 1 << (draw::<u8>(&mut self.script) % 64)).to_le_bytes(),
            250 | 251 => packet[3] = choice % 16,
            252 => packet.truncate(choice.into()),
            _ => packet.extend(self.script.bytes(choice.into()).unwrap_or_default()),
        }
    }

    /// The peer's offer as it arrives.
    fn offer(&mut self) -> Offer {
        let mut arrived = Vec::new();
        self.sink(&mut arrived)(
            OFFER
                .encode(Header::new(packet::Kind::Accept, 0, 1))
                .bytes(),
        );
        let offer = parsed(&arrived).find_map(|packet| Offer::parse(packet.body));
        offer.unwrap_or(OFFER)
    }
}

fn parsed(packets: &[Vec<u8>]) -> impl Iterator<Item = Packet<'_>> {
    packets.iter().filter_map(|bytes| Packet::parse(bytes).ok())
}

/// One end of a connection, which sends the numbers from 0 up.
struct Peer {
    connection: Connection<Vec<u8>>,
    arrived: Vec<Vec<u8>>,
    sent: u64,
    received: u64,
}

fn run_connection(network: &mut Network<'_>) -> usize {
    let mut peers = [(); 2].map(|()| Peer {
        connection: Connection::new(0, 1, &OFFER, &network.offer()),
        arrived: Vec::new(),
        sent: 0,
        received: 0,
    });
    for _ in 0..TURNS_MAX {
        if !network.turn() {
            break;
        }
        let frames = draw::<u8>(&mut network.script) % 4;
        take_turn(network, &mut peers, frames);
    }
    if !network.is_hostile {
        // Once the network is whole again, everything that was sent arrives.
        network.script = Unstructured::new(&[]);
        let has_all = |[a, b]: &[Peer; 2]| (a.received, b.received) == (b.sent, a.sent);
        let is_over = |peers: &[Peer; 2]| {
            peers
                .iter()
                .any(|this| this.connection.close_reason().is_some())
        };
        let deadline = network.now + 10 * LIVENESS;
        while !has_all(&peers) && !is_over(&peers) {
            assert!(network.now < deadline, "a frame is never retransmitted");
            network.now += 10 * MILLISECOND;
            take_turn(network, &mut peers, 0);
        }
    }
    peers.iter().map(|this| this.received as usize).sum()
}

fn take_turn(network: &mut Network<'_>, peers: &mut [Peer; 2], frames: u8) {
    let ([this, peer], now) = (&mut *peers, network.now);
    for packet in parsed(&std::mem::take(&mut this.arrived)) {
        let store = |frame: &[u8]| Some(frame.to_vec());
        this.connection.receive(now, &packet, store);
    }
    while let Some(frame) = this.connection.pop() {
        assert!(network.is_hostile || frame == this.received.to_le_bytes());
        this.connection.release();
        this.received += 1;
    }
    for _ in 0..frames {
        if let Some(frame) = this.connection.claim() {
            frame[..8].copy_from_slice(&this.sent.to_le_bytes());
            this.connection.commit(8);
            this.sent += 1;
        }
    }
    this.connection
        .transmit(now, &mut network.sink(&mut peer.arrived));
    peers.swap(0, 1);
}

/// Writes a frame with message `number`. Every fourth is on a new topic.
fn fill(frame: &mut [u8], number: u64) -> usize {
    let (bytes, topic) = (number.to_le_bytes(), number as u32 / 4);
    let mut len = record::write(frame, Kind::POSITION, 0, &bytes, &[]);
    if number.is_multiple_of(4) {
        len += record::write(&mut frame[len..], Kind::BIND, topic, &[0; 4], b"topic");
    }
    len + record::write(&mut frame[len..], Kind::MESSAGE, topic, &bytes, &[])
}

fn run_group(network: &mut Network<'_>) -> usize {
    let [is_gated, from_oldest, is_late] = draw(&mut network.script);
    let config = SenderConfig {
        channel: 0,
        info: verbus_proto::wire::SessionInfo::plain(1),
        first: OFFER.first,
        first_message: 0,
        mtu: MTU_MIN,
        history: 0,
        pace: 0,
        is_gated,
        liveness: LIVENESS,
        grace: 0,
    };
    let (mut sender, mut sent) = (Sender::new(0, config), 0);
    let mut listener = Listener {
        join_policy: JoinPolicy::new(if is_late { 1000 } else { 0 }, from_oldest),
        receiver: None,
        decoder: None,
        delivered: 0,
    };
    for turn in 1..=TURNS_MAX {
        let is_last = !network.turn() || turn == TURNS_MAX;
        let (now, mut down, mut up) = (network.now, Vec::new(), Vec::new());
        for _ in 0..draw::<u8>(&mut network.script) % 4 {
            if let Some(len) = sender.claim().map(|frame| fill(frame, sent)) {
                sender.commit(len);
                sent += 1;
            }
        }
        if let Some(receiver) = &mut listener.receiver {
            receiver.transmit(now, &mut network.sink(&mut up));
        }
        for packet in parsed(&up) {
            // Only a hostile network changes the channel, and then the packet's source with it.
            let [host, port] = [packet.header.channel >> 8, packet.header.channel & 0xff];
            sender.receive(now, PeerAddress::numbered(host, port), &packet);
            if packet.header.kind == packet::Kind::Fetch {
                sender.send_catalogue(&packet.header, &mut network.sink(&mut down));
            }
        }
        sender.transmit(now, &mut network.sink(&mut down));
        sender.check_members(now, |_| {});
        let progress = sender.progress_of(MEMBER).unwrap_or_default();
        assert!(progress.head.wrapping_sub(progress.read) <= sent || network.is_hostile);
        if is_last {
            sender.close(now, &mut network.sink(&mut down));
        }
        parsed(&down).for_each(|packet| listener.receive(now, &packet));
        listener.read(network.is_hostile);
        if is_last {
            break;
        }
    }
    listener.delivered
}

const MEMBER: u64 = 1;

struct Listener {
    join_policy: JoinPolicy,
    receiver: Option<Receiver<Vec<u8>>>,
    decoder: Option<Decoder>,
    delivered: usize,
}

impl Listener {
    fn receive(&mut self, now: Nanos, packet: &Packet<'_>) {
        let config = ReceiverConfig {
            member: MEMBER,
            is_counted: true,
            window: 8,
            depth: 8,
            reorder: 0,
            liveness: LIVENESS,
        };
        match (&self.receiver, packet.header.kind) {
            (None, packet::Kind::Data) => self.join_policy.note_data(&packet.header),
            (None, packet::Kind::Heartbeat) => {
                self.receiver = Heartbeat::parse(packet.body).and_then(|heartbeat| {
                    let entry = self
                        .join_policy
                        .admit(now, packet.header.stream, &heartbeat)?;
                    Some(Receiver::new(now, config, &packet.header, heartbeat, entry))
                });
            }
            _ => {}
        }
        if let Some(receiver) = &mut self.receiver {
            receiver.receive(now, packet, |frame| Some(frame.to_vec()));
        }
    }

    fn read(&mut self, is_hostile: bool) {
        while let Some(receiver) = &mut self.receiver
            && let Some(step) = receiver.pop()
        {
            match step {
                ReceiverEvent::Start(next) => {
                    self.decoder = Some(Decoder::new(Filter::new([">"]).shared(), next, 8));
                }
                ReceiverEvent::Frame(frame) => {
                    receiver.release();
                    let decoder = self.decoder.as_mut().expect("a start before any frame");
                    self.delivered += if is_hostile {
                        1
                    } else {
                        decode(decoder, &frame)
                    };
                }
                ReceiverEvent::Left(_) => {
                    self.join_policy.note_left(1, Some(receiver.next_packet()));
                    (self.receiver, self.decoder) = (None, None);
                }
                ReceiverEvent::GaveUp | ReceiverEvent::Stale(_) => {}
            }
        }
    }
}

/// Every message bears the number that it is delivered under, on a topic that has been named.
fn decode(decoder: &mut Decoder, mut frame: &[u8]) -> usize {
    let mut messages = 0;
    while let Ok(record) = record::read(&mut frame) {
        let delivery = decoder.take(record).expect("an undamaged stream");
        if let Some(Delivery::Message {
            sequence, bytes, ..
        }) = delivery
        {
            assert_eq!(bytes, sequence.to_le_bytes());
            messages += 1;
        }
    }
    messages
}
