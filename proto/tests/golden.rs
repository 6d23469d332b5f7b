//! The code writes the very bytes that the examples in docs/protocol.md show.

use std::collections::BTreeMap;
use std::time::Duration;

use verbus_proto::history;
use verbus_proto::rc::{self, ConnectData, Descriptor, Flow, LinkName, Refusal};
use verbus_proto::retransmit::packet::{Heartbeat, Offer};
use verbus_proto::sidr;
use verbus_proto::stream::cursor::write_bind;
use verbus_proto::stream::{Change, ChangeQueue, Control};
use verbus_proto::wire::SessionInfo;
use verbus_proto::wire::fragment;
use verbus_proto::wire::handshake::{Answer, AuthStep, Hello, Purpose};
use verbus_proto::wire::key::{Exchange, Key};
use verbus_proto::wire::record::{self, Kind, Record};
use verbus_proto::wire::session::{Mirror, mirrored_stream};
use verbus_proto::wire::topic::Topic;

type Examples = Vec<(&'static str, Vec<u8>)>;

fn written(write: impl FnOnce(&mut [u8]) -> usize) -> Vec<u8> {
    let mut frame = [0xff; 32];
    let len = write(&mut frame);
    frame[..len].to_vec()
}

fn records() -> Examples {
    let plain = |kind, tag, body: &[u8]| written(|f| record::write(f, kind, tag, body, &[]));
    let with_id = |kind, body: &[u8]| plain(kind, 0, &[&9_u64.to_le_bytes(), body].concat());
    let bind = written(|frame| write_bind(frame, 2, &Topic::new("a.b", 7)));
    let (stamped, mut changes) = (
        Topic::new("a.b", 7).stamped_if(true),
        ChangeQueue::default(),
    );
    let (pattern, is_added) = ("a.*", true);
    assert!(changes.push(Change { pattern, is_added }));
    let (kind, tag, body, mut sent) = (Kind::MESSAGE, 2, &b"abcdefghijklmnopq"[..], 0);
    let long = Record { kind, tag, body };
    let parts =
        [(); 2].map(|()| written(|frame| fragment::write(&mut frame[..24], long, &mut sent).0));
    let position = plain(Kind::POSITION, 0, &300_u64.to_le_bytes());
    vec![
        ("Message `abc`", plain(Kind::MESSAGE, 2, b"abc")),
        ("Topic 2", bind),
        (
            "The same topic",
            written(|frame| write_bind(frame, 2, &stamped)),
        ),
        ("Change 1", written(|frame| changes.pack(frame))),
        ("The next message", position),
        ("Skip", plain(Kind::SKIP, 5, b"")),
        ("End", plain(Kind::END, 0, b"")),
        ("Progress", Control::Progress(300).encode().into()),
        ("Goodbye", Control::Goodbye.encode().into()),
        ("Request", with_id(Kind::REQUEST, b"\x05\0\0\0\0\0\0\0hi")),
        ("Reply", with_id(Kind::REPLY, b"ok")),
        ("Failure", with_id(Kind::FAILURE, b"no")),
        ("Message `abcd", parts.concat()),
    ]
}

fn handshakes() -> Examples {
    let hello = |purpose, private_data: &[u8]| {
        let private_data = private_data.to_vec();
        Hello {
            purpose,
            private_data,
            name: Some("desk".into()),
        }
        .encode()
    };
    let subscribe = Purpose::Subscribe {
        id: 9,
        patterns: vec!["a.*".into()],
        age: Duration::from_micros(5),
        resume: Some((3, 4)),
        may_drop: false,
        from_oldest: false,
        slot: 0,
    };
    let (service, no) = ("echo".into(), || "no".into());
    let lane = Answer::Lane {
        lane: 1,
        lanes: 4,
        len_max: 1024,
        slot: 6,
        clock: 5,
    };
    let info = SessionInfo {
        id: 3,
        publisher: 7,
        is_relay: true,
        mirror: None,
    };
    let mirror = SessionInfo {
        is_relay: false,
        mirror: Some(Mirror {
            stream: mirrored_stream("day"),
            first: 5,
        }),
        ..info
    };
    let ring = Answer::Ring {
        info,
        slot: 2,
        owed: Some(0),
    };
    vec![
        ("Subscribe to", hello(subscribe.clone(), b"")),
        ("Publish as", hello(Purpose::Publish { id: 8 }, b"")),
        ("Subscriber", Answer::Subscriber(subscribe.into()).encode()),
        ("Call", hello(Purpose::Call { service }, b"me")),
        ("Stream", Answer::Stream { info, next: 4 }.encode()),
        (
            "Mirror",
            Answer::Stream {
                info: mirror,
                next: 4,
            }
            .encode(),
        ),
        ("Lane", lane.encode()),
        ("Refused", Answer::Refused(no()).encode()),
        ("Unknown service", Answer::UnknownService(no()).encode()),
        ("Absent", Answer::Absent(no()).encode()),
        ("Ring", ring.encode()),
    ]
}

fn proofs() -> Examples {
    let key = Key::parse(b"correct horse battery").unwrap();
    let (mut dialler, nonce) = Exchange::dial(&key, [1; 32]);
    let mut listener = Exchange::listen(&key, [2; 32]);
    let challenge = listener.take(nonce).unwrap().unwrap();
    let proof = dialler.take(challenge).unwrap().unwrap();
    let answer = listener.take(proof).unwrap().unwrap();
    vec![
        ("D", nonce.encode()),
        ("The dialler's proof", proof.encode()),
        ("The listener's proof", answer.encode()),
    ]
}

fn rendezvous_header(flow: &mut Flow) -> Vec<u8> {
    flow.rendezvous_fetched();
    flow.send_rendezvous().to_bytes().to_vec()
}

fn reliable_connections() -> Examples {
    let link = LinkName {
        slot: 2,
        generation: 3,
    };
    let call = ConnectData {
        purpose: rc::Purpose::Reverse,
        service_id: 1,
        link,
        receive_len: 4,
        mtu: 5,
        port: 6,
        srq: 7,
        target: 8,
        token: 9,
        domain: 10,
    };
    let rejections = [
        Refusal::Because("no".into()),
        Refusal::Redirect(7000),
        Refusal::DiallingBack,
        Refusal::NoXrc,
        Refusal::Incompatible("no".into()),
        Refusal::Mtu(1024),
        Refusal::Absent("no".into()),
    ];
    let mut flow = Flow::new(LinkName::default(), link, 1);
    flow.send_first();
    let descriptor = Descriptor {
        address: 1,
        key: 2,
        len: 3,
    };
    vec![
        ("An XRC reverse connection", call.to_bytes()),
        (
            "Rejections",
            rejections.map(|each| each.to_bytes()).concat(),
        ),
        (
            "The first update",
            flow.next_control().unwrap().bytes().to_vec(),
        ),
        ("The first frame", flow.send_frame().to_bytes().to_vec()),
        ("A rendezvous header", rendezvous_header(&mut flow)),
        ("A descriptor", descriptor.to_bytes().to_vec()),
    ]
}

fn history() -> Vec<(&'static str, Vec<u8>)> {
    let (from, patterns) = (vec![(3, 4)], vec!["a.*", "b"]);
    let mut reply = history::wire::RecordWriter::default();
    reply.begin();
    reply.at((3, 4), 0);
    reply.topic("b", 0);
    reply.message((3, 6), None, b"abc");
    reply.gap((3, 7), 2);
    vec![
        (
            "History of",
            history::wire::Request::Read { from, patterns }.encode(),
        ),
        ("Its reply", reply.finish(1).to_vec()),
    ]
}

#[test]
fn every_example_in_the_manual_is_what_the_code_writes() {
    let manual = include_str!("../../docs/protocol.md");
    let (_, table) = manual.split_once("\n## Examples\n").unwrap();
    let rows = table.lines().filter_map(|line| {
        let (what, bytes) = line
            .strip_prefix("| ")?
            .strip_suffix("` |")?
            .split_once(" | `")?;
        Some((what, bytes.replace(' ', "")))
    });
    let mut shown = BTreeMap::from_iter(rows);
    for (start, bytes) in [
        records(),
        handshakes(),
        proofs(),
        reliable_connections(),
        history(),
    ]
    .concat()
    {
        let what = *shown
            .keys()
            .find(|what| what.starts_with(start))
            .expect(start);
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(shown.remove(what), Some(hex), "{what}");
    }
    assert_eq!(shown, BTreeMap::new(), "examples that nothing checks");
}

#[test]
fn fields_that_a_later_release_appends_are_ignored() {
    let longer = |bytes: &[u8]| [bytes, &[0xa5; 8]].concat();
    for (what, bytes) in [handshakes(), proofs()].concat() {
        let read = |bytes: &[u8]| match what {
            "Subscribe to" | "Publish as" | "Call" => Hello::decode(bytes).unwrap().encode(),
            _ => match AuthStep::decode(bytes).unwrap() {
                Some(step) => step.encode(),
                None => Answer::decode(bytes).unwrap().encode(),
            },
        };
        assert_eq!(read(&longer(&bytes)), bytes, "{what}");
    }
    let private_data = &reliable_connections()[0].1;
    let read = ConnectData::parse(&longer(private_data)).unwrap();
    assert_eq!(read.to_bytes(), *private_data);
    let answer = sidr::read_answer(&longer(&sidr::answer(1024, 7)));
    assert_eq!(answer, Ok((1024, 7)));
    let words = [1024_u64; 12].map(u64::to_le_bytes);
    let offer = Offer::parse(words[..6].as_flattened()).unwrap();
    assert_eq!(Offer::parse(words.as_flattened()), Some(offer));
    let heartbeat = Heartbeat::parse(&longer(words.as_flattened()));
    assert_eq!(heartbeat.unwrap().report_every, 1024);
}
