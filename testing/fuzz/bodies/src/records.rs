//! Frames of records as a subscriber reads them, parts, and the headers of an RDMA link.

use verbus_proto::rc::{self, CreditPool, Flow, LinkName};
use verbus_proto::stream::decoder::{Decoder, Delivery};
use verbus_proto::wire::fragment::{self, Assembled, Assembler};
use verbus_proto::wire::record::{self, Kind, Record};
use verbus_proto::wire::sequence::is_before;
use verbus_proto::wire::topic::{self, Filter, TOPICS_MAX};

use crate::{SEPARATOR, Target, pieces, within};

/// The input is a stream's frames, and also the sends of a link.
pub const TARGET: Target = Target {
    seeds,
    check: |input| {
        parts_join_again(input);
        within(1 << 20, || subscribe(input)) + within(0, || take_sends(input))
    },
};

const MESSAGE_LEN_MAX: usize = 200;
const WANTED: &str = "md.*";

fn seeds() -> Vec<Vec<u8>> {
    let frames = |kind, tag, body: &[u8], frame_len| {
        cut(Record { kind, tag, body }, frame_len).join(SEPARATOR)
    };
    let whole = |kind, tag, body: &[u8]| frames(kind, tag, body, 512);
    let start = [
        whole(Kind::BIND, 0, b"\0\0\0\0md.ACME"),
        whole(Kind::BIND, 1, b"\x07\0\0\0news"),
        whole(Kind::MESSAGE, 0, b"first"),
    ]
    .concat();
    let rests = [
        whole(Kind::MESSAGE, 1, b"unwanted"),
        whole(Kind::SKIP, 3, b""),
        whole(Kind::POSITION, 0, &9_u64.to_le_bytes()),
        frames(Kind::MESSAGE, 0, &[1; 100], 48),
        frames(Kind::MESSAGE, 0, &[2; MESSAGE_LEN_MAX + 1], 128),
        [whole(Kind::BIND, 0, b""), start.clone()].concat(),
    ];
    let end = [whole(Kind::MESSAGE, 0, b""), whole(Kind::END, 0, b"")].concat();
    let mut seeds: Vec<_> = rests.map(|rest| [&start[..], &rest, &end].concat()).into();

    let mut peer = Flow::new(LinkName::default(), LinkName::default(), 8);
    let frame = peer.send_frame().to_bytes();
    peer.send_first();
    let update = peer.next_control().expect("a first update");
    seeds.push([&frame[..], update.bytes()].join(SEPARATOR));
    seeds
}

fn cut(record: Record<'_>, frame_len: usize) -> Vec<Vec<u8>> {
    let (mut frames, mut sent, mut is_done) = (Vec::new(), 0, false);
    while !is_done {
        let mut frame = vec![0xff; frame_len];
        let len;
        (len, is_done) = fragment::write(&mut frame, record, &mut sent);
        assert!(len > 0, "a frame of {frame_len} bytes makes progress");
        frame.truncate(len);
        frames.push(frame);
    }
    frames
}

fn parts_join_again(body: &[u8]) {
    let record = Record {
        kind: Kind::REPLY,
        tag: 7,
        body,
    };
    let frames = cut(record, 24 + usize::from(*body.last().unwrap_or(&0)) * 3);
    let mut assembler = Assembler::new(body.len());
    for (index, frame) in frames.iter().enumerate() {
        let expected = match index + 1 == frames.len() {
            true => Assembled::Whole(record),
            false => Assembled::Incomplete,
        };
        let part = record::read(&mut &frame[..]).expect("our own record");
        assert_eq!(assembler.take(part), Ok(expected));
    }
}

/// Whatever is sent, no number is reported twice and only wanted messages within the limit arrive.
fn subscribe(input: &[u8]) -> usize {
    let mut decoder = Decoder::new(Filter::new([WANTED]).shared(), 0, MESSAGE_LEN_MAX);
    let mut delivered = 0;
    for mut frame in pieces(input) {
        while let Ok(mut record) = record::read(&mut frame) {
            // The table of topics grows to the highest id, and megabytes of it would slow each run.
            if record.kind == Kind::BIND && (record.tag as usize) < TOPICS_MAX {
                record.tag %= 1024;
            }
            let first_new = decoder.next;
            let reported = match decoder.take(record) {
                Err(_) => return delivered,
                Ok(Some(Delivery::Message {
                    topic,
                    sequence,
                    bytes,
                })) => {
                    assert_eq!(topic::check_topic(&topic.name), Ok(()));
                    assert!(topic::matches(WANTED, &topic.name));
                    assert!(bytes.len() <= MESSAGE_LEN_MAX);
                    (sequence, 1)
                }
                Ok(Some(Delivery::TooLarge { sequence, len })) => {
                    assert!(len > MESSAGE_LEN_MAX);
                    (sequence, 1)
                }
                Ok(Some(Delivery::Gap { first, count })) => (first, count),
                Ok(Some(Delivery::Announcement { sequence, .. })) => (sequence, 1),
                Ok(_) => {
                    assert!(!is_before(decoder.next, first_new));
                    continue;
                }
            };
            let count = decoder.next.wrapping_sub(first_new);
            assert_eq!(reported, (first_new, count));
            assert!(count > 0);
            delivered += 1;
        }
    }
    delivered
}

/// A peer never has more frames here than its window, and every lent receive comes back.
fn take_sends(input: &[u8]) -> usize {
    const LENDABLE: u32 = 12;
    const WINDOW: u32 = 8;
    let mut credit_pool = CreditPool::new(LENDABLE);
    let mut flow = Flow::new(LinkName::default(), LinkName::default(), WINDOW);
    let (mut unread, mut taken) = (0, 0);
    for send in pieces(input) {
        if let Some((header, body)) = send.split_first_chunk() {
            let header = rc::Header::from_bytes(*header);
            let kind = match flow.receive_plain(header) {
                true => Ok(rc::Kind::Frame),
                false => flow.receive(header, body, &mut credit_pool),
            };
            let Ok(kind) = kind else { break };
            unread += usize::from(matches!(kind, rc::Kind::Frame | rc::Kind::Rendezvous));
            taken += 1;
        } else {
            // A piece that is too short for a send is the application's turn.
            for _ in 0..std::mem::take(&mut unread) {
                flow.release(&mut credit_pool);
            }
            if send.len() % 2 == 1 {
                flow.tick(&credit_pool);
            }
        }
        assert!(unread <= WINDOW as usize);
        let controls = std::iter::from_fn(|| flow.next_control());
        assert!(controls.take(4).count() < 4, "an endless exchange");
    }
    flow.close(&mut credit_pool);
    assert_eq!(credit_pool.free(), LENDABLE);
    taken
}
