//! Peers of another release, and callers that are not verbus at all. The test plays them by hand.

#[cfg(feature = "rdma")]
mod bare;
mod floods;
mod long_records;
#[cfg(feature = "rdma")]
mod slots;
#[cfg(feature = "rdma")]
mod versions;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};
use verbus::ErrorKind;
use verbus_proto::wire::handshake::{Answer, Hello, Purpose};
use verbus_proto::wire::record::{self, Header, Kind};

use crate::harness::*;

conformance! {
    [Tcp]:
        a_dialler_of_another_version_is_refused_with_both_versions,
        a_listener_of_another_version_is_reported_with_both_versions,
        a_request_may_have_any_deadline_but_must_have_one,
        a_server_may_have_any_clock_but_must_not_tell_it_unasked,
        nonsense_on_the_port_disturbs_nobody;
    [Shm]: shared_memory_peers_of_other_versions_refuse_each_other_and_harm_nothing;
}

/// Every handshake message starts with its version, so this is all that one of another version
/// needs.
const FUTURE_HANDSHAKE: [u8; 8] = [99, 0, 1, 0, 0, 0, 0, 0];
const BOTH_VERSIONS: [&str; 2] = ["version 99", "version 3"];

pub const VERSION: u8 = 3;
pub const STREAM: u16 = 0xffff;
pub const LANE_0: u16 = 0;

/// Connects, and says nothing.
fn connect(fixture: &Fixture) -> TcpStream {
    let stream = TcpStream::connect(fixture.socket).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream
}

pub fn preamble(version: u8, service_id: u16) -> Vec<u8> {
    [&b"VBUS"[..], &[version, 0], &service_id.to_le_bytes()].concat()
}

/// Opens a connection to the publisher.
fn dial(fixture: &Fixture, version: u8) -> TcpStream {
    let mut stream = connect(fixture);
    stream.write_all(&preamble(version, STREAM)).unwrap();
    stream
}

pub fn dial_service(fixture: &Fixture, service_id: u16) -> TcpStream {
    let mut stream = connect(fixture);
    stream.write_all(&preamble(VERSION, service_id)).unwrap();
    stream
}

/// Connects to the server of `SERVICE`, and shakes hands.
pub fn admitted_client(fixture: &Fixture) -> TcpStream {
    let mut stream = dial_service(fixture, LANE_0);
    let service = SERVICE.into();
    let hello = Hello {
        purpose: Purpose::Call { service },
        private_data: Vec::new(),
        name: None,
    };
    write_handshake(&mut stream, &hello.encode());
    read_handshake(&mut stream).unwrap();
    stream
}

/// Takes the next dialler's handshake, and gives it `answer`.
fn accept(listener: &TcpListener, answer: &Answer) -> TcpStream {
    let (mut peer, _) = listener.accept().unwrap();
    peer.set_read_timeout(Some(TIMEOUT)).unwrap();
    peer.read_exact(&mut [0; 8]).unwrap();
    read_handshake(&mut peer).unwrap();
    write_handshake(&mut peer, &answer.encode());
    peer
}

pub fn record_of(kind: Kind, tag: u32, body: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; record::footprint(body.len())];
    record::write(&mut bytes, kind, tag, body, &[]);
    bytes
}

fn handshake_record(body: [u8; 8]) -> Vec<u8> {
    record_of(Kind::HANDSHAKE, 0, &body)
}

pub fn write_handshake(stream: &mut TcpStream, body: &[u8]) {
    stream
        .write_all(&record_of(Kind::HANDSHAKE, 0, body))
        .unwrap();
}

/// The next record's body, or `None` if the peer has hung up.
pub fn read_handshake(stream: &mut TcpStream) -> Option<Vec<u8>> {
    use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
    let mut header = [0; 8];
    match stream.read_exact(&mut header) {
        Err(cause) if matches!(cause.kind(), UnexpectedEof | ConnectionReset) => return None,
        outcome => outcome.unwrap(),
    }
    let len = Header(u64::from_le_bytes(header)).body_len();
    let mut body = vec![0; len.next_multiple_of(8)];
    stream.read_exact(&mut body).unwrap();
    body.truncate(len);
    Some(body)
}

/// What the listener says before it hangs up.
fn last_words(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    if let Err(cause) = stream.read_to_end(&mut bytes) {
        assert_eq!(cause.kind(), std::io::ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&bytes).into()
}

#[track_caller]
fn assert_still_works(fixture: &Fixture, mut source: Source) {
    assert_eq!(source.publisher.subscribers(), 0);
    let mut feed = fixture.feed("");
    source.await_subscribers(1);
    source.send(1, 8);
    feed.read_to(source.next);
}

fn a_dialler_of_another_version_is_refused_with_both_versions(fixture: &Fixture) {
    let source = fixture.source("");
    assert_says(&last_words(dial(fixture, 99)), &BOTH_VERSIONS);
    let mut stream = dial(fixture, VERSION);
    stream
        .write_all(&handshake_record(FUTURE_HANDSHAKE))
        .unwrap();
    assert_says(&last_words(stream), &BOTH_VERSIONS);
    assert_still_works(fixture, source);
}

fn a_listener_of_another_version_is_reported_with_both_versions(fixture: &Fixture) {
    let listener = TcpListener::bind(fixture.socket).unwrap();
    let mut caller = fixture.caller("");
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream.write_all(&handshake_record(FUTURE_HANDSHAKE));
            last_words(stream);
        }
    });
    // Neither waits for its deadline, since waiting cannot help.
    for cause in [
        never_sent(caller.call(b"")),
        caller.client.wait_for_server(TIMEOUT).unwrap_err(),
    ] {
        assert_eq!(cause.kind(), ErrorKind::Protocol);
        assert_says(&cause, &BOTH_VERSIONS);
        assert_says(&cause, &[&fixture.address]);
    }
}

fn nonsense_on_the_port_disturbs_nobody(fixture: &Fixture) {
    let source = fixture.source("liveness=500ms");
    let mut browser = connect(fixture);
    browser.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let babblers = [0, 3, 16, 1000, 100_000].map(|len| {
        let mut stream = dial(fixture, VERSION);
        // The listener may hang up before it has all of it.
        let _ = stream.write_all(&payload(7, len));
        stream
    });
    for stream in babblers.into_iter().chain([browser]) {
        last_words(stream);
    }
    assert_still_works(fixture, source);
}

fn shared_memory_peers_of_other_versions_refuse_each_other_and_harm_nothing(fixture: &Fixture) {
    let meet_other_versions: ChildMain = |fixture, _| {
        let directory = PathBuf::from(std::env::var("VERBUS_DIR").unwrap());
        let socket = || net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        let source = fixture.source("");
        let paths = std::fs::read_dir(&directory)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let path = paths
            .into_iter()
            .find(|path| path.to_str().unwrap().contains("@pub."))
            .unwrap();
        let (address, subscriber, mut answer) =
            (SocketAddrUnix::new(path).unwrap(), socket(), [0; 256]);
        net::connect(&subscriber, &address).unwrap();
        net::send(&subscriber, &FUTURE_HANDSHAKE, SendFlags::empty()).unwrap();
        net::recv(&subscriber, &mut answer, RecvFlags::empty()).unwrap();
        assert_says(&String::from_utf8_lossy(&answer), &BOTH_VERSIONS);
        assert_still_works(fixture, source);

        let (name, publisher) = (fixture.address.strip_prefix("shm://").unwrap(), socket());
        let path = directory.join(format!("{name}@pub.{:016x}", 99));
        net::bind(&publisher, &SocketAddrUnix::new(&path).unwrap()).unwrap();
        net::listen(&publisher, 1).unwrap();
        let feed = fixture.feed("");
        // Others connect too, only to see whether it lives.
        let answer_a_handshake = || {
            let connection = net::accept(&publisher).unwrap();
            let (len, _) = net::recv(&connection, &mut answer, RecvFlags::empty()).unwrap();
            (len > 0)
                .then(|| net::send(&connection, &FUTURE_HANDSHAKE, SendFlags::empty()).unwrap())
        };
        std::iter::repeat_with(answer_a_handshake).flatten().next();
        assert_says(&feed.node.take_warning(ErrorKind::Protocol), &BOTH_VERSIONS);
        assert!(path.exists());
    };
    let directory = tempfile::tempdir().unwrap();
    let variable = format!("VERBUS_DIR={}", directory.path().display());
    fixture
        .spawn_under(&["env", &variable], meet_other_versions, "")
        .finish();
}

fn a_request_may_have_any_deadline_but_must_have_one(fixture: &Fixture) {
    let (mut responder, mut client) = (fixture.responder(""), admitted_client(fixture));
    let heads = [&[0; 16][..], &[0xff; 16], &[1; 15]];
    let records = heads.map(|head| record_of(Kind::REQUEST, 0, head));
    client.write_all(&records.concat()).unwrap();
    assert!(responder.take().1.deadline() > distant());
    responder.await_no_clients();
    let (_, cause) = responder.node.take_departure();
    assert_says(&cause.unwrap(), &["a request with no deadline"]);
    assert_eq!(responder.node.total(|stats| stats.expired), 1);
}

fn a_server_may_have_any_clock_but_must_not_tell_it_unasked(fixture: &Fixture) {
    let listener = TcpListener::bind(fixture.socket).unwrap();
    let mut caller = fixture.caller("");
    for clock in [0, u64::MAX] {
        let answer = Answer::Lane {
            lane: 0,
            lanes: 1,
            len_max: 100,
            slot: 0,
            clock,
        };
        let mut server = accept(&listener, &answer);
        caller.client.wait_for_server(TIMEOUT).unwrap();
        let id = caller.request(b"", distant());
        let unasked = record_of(Kind::CLOCK, 0, &[0; 16]);
        server.write_all(&unasked).unwrap();
        let cause = outcome_unknown(caller.outcome(id));
        assert_says(&cause, &["an answer to no probe"]);
    }
}
