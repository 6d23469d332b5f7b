//! A log, its cursors and their subscribers together, under seeded random traffic.

use fastrand::Rng;
use verbus_proto::stream::cursor::Cursor;
use verbus_proto::stream::decoder::{Decoder, Delivery};
use verbus_proto::stream::log::Log;
use verbus_proto::wire::record::{self, Kind, Record};
use verbus_proto::wire::topic::{Filter, Topic, Topics};

const TOPICS: [&str; 3] = ["a.x", "a.y", "b"];

/// What became of each message number: its topic and size, or `None` if the source lost it.
type Sent = Vec<Option<(usize, usize)>>;

struct Peer {
    filter: Filter,
    cursor: Cursor,
    decoder: Decoder,
    /// Offset in `Sent` up to which everything is accounted for.
    seen: usize,
    lost: usize,
    ended: bool,
}

impl Peer {
    fn new(log: &Log, pattern: &str) -> Self {
        let (filter, first) = (Filter::new([pattern]), log.head().sequence);
        let cursor = Cursor::new(log, first, filter.clone());
        let decoder = Decoder::new(filter.clone().shared(), first, 1 << 20);
        Self {
            filter,
            cursor,
            decoder,
            seen: 0,
            lost: 0,
            ended: false,
        }
    }

    /// Carries one frame of a random size, if anything waits.
    fn carry(&mut self, rng: &mut Rng, log: &Log, topics: &Topics, sent: &Sent, base: u64) -> bool {
        let want = self.cursor.waiting(log, topics);
        if want == 0 {
            return false;
        }
        let mut frame = vec![0xee; want.min(8 * rng.usize(48..3000))];
        let len = self.cursor.pack(log, topics, &mut frame);
        assert!(
            len > 0 && len.is_multiple_of(8),
            "no progress with {} of {want}",
            frame.len()
        );
        let mut bytes = &frame[..len];
        while !bytes.is_empty() {
            let offset = |sequence: u64| sequence.wrapping_sub(base) as usize;
            let (from, until) = match self
                .decoder
                .take(record::read(&mut bytes).unwrap())
                .unwrap()
            {
                None => continue,
                Some(Delivery::Message {
                    topic,
                    sequence,
                    bytes,
                }) => {
                    let (id, len) = sent[offset(sequence)].unwrap();
                    assert_eq!((&*topic.name, bytes.len()), (TOPICS[id], len));
                    assert!(bytes.iter().all(|byte| *byte == sequence as u8));
                    (offset(sequence), offset(sequence) + 1)
                }
                Some(Delivery::Gap { first, count }) => {
                    let gap = offset(first)..offset(first) + count as usize;
                    self.lost += sent[gap.clone()].iter().flatten().count();
                    (gap.start, gap.end)
                }
                Some(Delivery::End) => {
                    self.ended = true;
                    (sent.len(), sent.len())
                }
                Some(other) => panic!("{other:?}"),
            };
            let unwanted = |m: &Option<_>| m.is_some_and(|(id, _)| !self.filter.wants(TOPICS[id]));
            assert!(
                sent[self.seen..from].iter().all(unwanted),
                "a silent loss before {from}"
            );
            self.seen = until;
        }
        true
    }
}

/// Returns how many messages the subscribers lost.
fn run(seed: u64, lossless: bool) -> usize {
    let mut rng = Rng::with_seed(seed);
    let base = [0, u64::from(u32::MAX) - 100, u64::MAX - 100][seed as usize % 3];
    let (mut log, mut topics, mut sent) =
        (Log::new(64 << 10, base), Topics::default(), Sent::new());
    for name in TOPICS {
        topics.bind(
            Topic {
                stamp: None,
                name: name.into(),
                schema: 0,
            },
            0,
            0,
        );
    }
    let mut peers = [">", "a.*", "b"].map(|pattern| Peer::new(&log, pattern));
    for _ in 0..1500 {
        let len_max = [1, 64, 64, 64, 3000, 9000, 150_000][rng.usize(..7)];
        let (id, len) = (rng.usize(..3), rng.usize(..len_max));
        let slowest = peers
            .iter()
            .map(|peer| peer.cursor.at().position)
            .min()
            .unwrap();
        if log.make_room(len.max(8), || if lossless { slowest } else { u64::MAX }) {
            if len == 7 {
                log.append_gap(2);
                sent.extend([None, None]);
            } else {
                let mark = log.head().sequence as u8;
                log.append_copy(Kind::MESSAGE, id as u32, &vec![mark; len]);
                sent.push(Some((id, len)));
            }
        }
        let peer = &mut peers[rng.usize(..3)];
        for _ in 0..rng.usize(..4) {
            peer.carry(&mut rng, &log, &topics, &sent, base);
        }
        if rng.usize(..100) == 0 {
            // A reconnection.
            let next = peer.decoder.next;
            if !lossless || !verbus_proto::wire::sequence::is_before(next, log.tail().sequence) {
                peer.cursor = peer.cursor.resume(&log, next, peer.filter.clone());
                peer.decoder = Decoder::new(peer.filter.clone().shared(), next, 1 << 20);
            }
        }
    }
    log.append_end();
    for peer in &mut peers {
        while peer.carry(&mut rng, &log, &topics, &sent, base) {}
        assert!(peer.ended, "seed {seed}");
    }
    peers.iter().map(|peer| peer.lost).sum()
}

#[test]
fn a_log_that_waits_loses_nothing() {
    assert_eq!((0..60).map(|seed| run(seed, true)).sum::<usize>(), 0);
}

#[test]
fn a_log_that_moves_on_reports_every_loss() {
    assert!((0..60).map(|seed| run(seed, false)).sum::<usize>() > 0);
}

#[test]
fn random_records_are_errors_and_never_panics() {
    let mut rng = Rng::with_seed(1);
    let mut decoder = Decoder::new(Filter::new([">"]).shared(), 0, 64);
    let mut refused = 0;
    for _ in 0..200_000 {
        let body: Vec<u8> = (0..rng.usize(..24))
            .map(|_| [0, 0, 1, 8, b'a', 255][rng.usize(..6)])
            .collect();
        let record = record::Record {
            kind: Kind(rng.u8(..16)),
            tag: rng.u32(..10),
            body: &body,
        };
        refused += usize::from(decoder.take(record).is_err());
    }
    assert!(refused > 0);
}

#[test]
fn an_end_inside_a_message_is_an_error() {
    let mut decoder = Decoder::new(Filter::new([">"]).shared(), 0, 1000);
    let start = [100, u32::from(Kind::MESSAGE.0), 0, 0].map(u32::to_le_bytes);
    let mut take = |kind, body| decoder.take(Record { kind, tag: 0, body }).map(|_| ());
    take(Kind::BIND, b"\0\0\0\0t").unwrap();
    take(Kind::BEGIN, start.as_flattened()).unwrap();
    assert!(take(Kind::END, b"").is_err());
}
