//! Peers whose long records come in damaged parts and offers, at endpoints with posted memory.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use fastrand::Rng;
use verbus::{Client, Context, Item, Placed, Region, Server, SpanMut, Subscriber};
use verbus_proto::wire::SessionInfo;
use verbus_proto::wire::bulk::{HEAD_MAX, OFFER_LEN_MAX, Offer};
use verbus_proto::wire::fragment;
use verbus_proto::wire::handshake::Answer;
use verbus_proto::wire::record::{Kind, Record};

use super::{accept, admitted_client, read_handshake, record_of};
use crate::harness::*;

conformance! {
    [Tcp]:
        a_subscriber_survives_damaged_long_records,
        a_server_survives_damaged_long_records,
        a_client_survives_damaged_long_records;
}

const SEEDS: u64 = 300;
const OPTIONS: &str = "max_message=16KiB&ring=64KiB&redial=2ms";
const PAYLOAD_LEN_MAX: usize = 16 << 10;

/// The bytes on each side of a posted span, which nothing may touch.
const MARGIN: usize = 512;

/// The pieces in which a sound peer might send a record: its parts, or its offer and body.
fn pieces_of(rng: &mut Rng, kind: Kind, lead: &[u8], payload: &[u8]) -> Vec<Vec<u8>> {
    let (body, tag) = (&[lead, payload].concat(), 0);
    if rng.bool() {
        let prefix = lead.len();
        let (head, rest) = body.split_at(rng.usize(prefix..body.len().min(HEAD_MAX + 1)));
        let len = rest.len();
        let offer = Offer {
            kind,
            tag,
            prefix,
            head,
            len,
        };
        let mut rest = rest.to_vec();
        rest.resize(len.next_multiple_of(8), 0);
        return vec![offer.write(&mut [0; OFFER_LEN_MAX]).to_vec(), rest];
    }
    let (mut parts, mut sent) = (Vec::new(), 0);
    while sent < body.len() {
        let mut frame = vec![0; rng.usize(40..4000)];
        let (len, is_whole) = fragment::write(&mut frame, Record { kind, tag, body }, &mut sent);
        parts.push(frame[..len].to_vec());
        sent = if is_whole { body.len() } else { sent };
    }
    parts
}

/// Records of which pieces are missing, repeated, changed, or have other records between them.
fn damaged(rng: &mut Rng, kind: Kind, lead: &[u8]) -> Vec<u8> {
    let any_kind = |rng: &mut Rng| Kind(rng.u8(..=Kind::DROPPED.0 + 1));
    let mut bytes = Vec::new();
    for _ in 0..6 {
        let kind = if rng.u8(..8) > 0 { kind } else { any_kind(rng) };
        let lead = &lead[..if rng.u8(..8) > 0 { lead.len() } else { 0 }];
        let len_max = [300, PAYLOAD_LEN_MAX * 5 / 4][rng.usize(..2)];
        let payload = vec![rng.u8(..); rng.usize(1..len_max)];
        let mut pieces = pieces_of(rng, kind, lead, &payload);
        let (at, number) = (rng.usize(..pieces.len()), rng.u64(..20).to_le_bytes());
        match rng.u8(..8) {
            0 => drop(pieces.remove(at)),
            1 => pieces.insert(at, pieces[at].clone()),
            2 => pieces.insert(at, record_of(any_kind(rng), rng.u32(..2), &number)),
            3 => pieces.insert(at, record_of(Kind::POSITION, 0, &number)),
            4 => {
                let index = rng.usize(..pieces[0].len().min(24));
                pieces[0][index] ^= 1 << rng.u8(..8);
            }
            _ => {}
        }
        bytes.extend(pieces.concat());
    }
    bytes.truncate(
        bytes
            .len()
            .saturating_sub(rng.usize(..2) * rng.usize(..3000)),
    );
    bytes
}

trait Endpoint {
    fn post(&mut self, header_len: usize, span: SpanMut);
    fn cancel(&mut self);
    /// Takes at most one item after a short wait, and returns whether there was one.
    fn step(&mut self, take: &mut dyn FnMut(&[u8], Option<Placed>)) -> bool;
}

macro_rules! endpoint {
    ($type:ty, |$take:ident| $handler:expr) => {
        impl Endpoint for $type {
            fn post(&mut self, header_len: usize, span: SpanMut) {
                self.receive_into(0, header_len, span).unwrap();
            }

            fn cancel(&mut self) {
                self.cancel_receives();
            }

            fn step(&mut self, $take: &mut dyn FnMut(&[u8], Option<Placed>)) -> bool {
                self.wait(MOMENT);
                self.poll(1, $handler) > 0
            }
        }
    };
}

endpoint!(Server, |take| |it, _| take(it.bytes(), it.placed()));
endpoint!(Client, |take| |_, end| end
    .into_iter()
    .for_each(|it| take(it.bytes(), it.placed())));
endpoint!(Subscriber, |take| |item| if let Item::Message(it) = item {
    take(it.bytes(), it.placed());
});

/// Sends one sound record and then damaged ones, and hangs up. The first must arrive whole, nothing
/// outside the posted span may change, and that must come free.
fn play(
    seed: u64,
    mut peer: TcpStream,
    (kind, lead): (Kind, &[u8]),
    (node, endpoint): (&WatchedNode, &mut dyn Endpoint),
) {
    let mut rng = Rng::with_seed(seed);
    let sound = payload(seed, rng.usize(16..=PAYLOAD_LEN_MAX));
    let mut bytes = pieces_of(&mut rng, kind, lead, &sound).concat();
    bytes.extend(damaged(&mut rng, kind, lead));
    let (end, context) = (MARGIN + rng.usize(1..2 * PAYLOAD_LEN_MAX), Context::new());
    let mut region: Region<Vec<u8>> = context.unwrap().register(vec![0xa5; end + MARGIN]);
    let mut has_come = false;
    std::thread::scope(|scope| {
        scope.spawn(move || {
            // The endpoint may hang up before it has all of it.
            let _ = (peer.write_all(&bytes)).and_then(|()| peer.shutdown(Shutdown::Write));
            peer.read_to_end(&mut Vec::new())
        });
        repeat_until(&format!("the end of seed {seed}"), || {
            if region.is_free() {
                let header_len = [0, 8, 256][rng.usize(..3)];
                endpoint.post(header_len, region.span_mut(MARGIN..end).unwrap());
            }
            let mut taken = None;
            let is_busy = endpoint.step(&mut |bytes, placed| {
                taken = Some((bytes.to_vec(), placed.map_or(0, |it| it.len)));
            });
            if let Some((mut whole, placed)) = taken.filter(|_| !has_come) {
                if placed > 0 {
                    whole.extend(&region.get().unwrap()[MARGIN..][..placed]);
                }
                assert!(whole == sound, "seed {seed}");
                has_come = true;
            }
            node.forget_events();
            has_come && !is_busy && node.stats().iter().all(|it| it.peer.is_none())
        });
    });
    endpoint.cancel();
    assert!(region.wait(TIMEOUT), "seed {seed}");
    let memory = region.get().unwrap();
    let margins = [&memory[..MARGIN], &memory[end..]];
    assert!(margins == [[0xa5; MARGIN]; 2], "seed {seed}");
}

fn a_subscriber_survives_damaged_long_records(fixture: &Fixture) {
    let (listener, node) = (TcpListener::bind(fixture.socket), fixture.node(OPTIONS));
    let (listener, mut subscriber) = (listener.unwrap(), node.subscriber(">").unwrap());
    for seed in 0..SEEDS {
        let info = SessionInfo::plain(seed + 1);
        let mut peer = accept(&listener, &Answer::Stream { info, next: 0 });
        (peer.write_all(&record_of(Kind::BIND, 0, b"\0\0\0\0t"))).unwrap();
        play(seed, peer, (Kind::MESSAGE, &[]), (&node, &mut subscriber));
    }
}

fn a_server_survives_damaged_long_records(fixture: &Fixture) {
    let Responder { mut server, node } = fixture.responder(OPTIONS);
    for seed in 0..SEEDS {
        let (peer, request) = (admitted_client(fixture), (Kind::REQUEST, &[0xff; 16][..]));
        play(seed, peer, request, (&node, &mut server));
    }
}

fn a_client_survives_damaged_long_records(fixture: &Fixture) {
    let listener = TcpListener::bind(fixture.socket).unwrap();
    let mut caller = fixture.caller(OPTIONS);
    let answer = Answer::Lane {
        lane: 0,
        lanes: 1,
        len_max: 100,
        slot: 0,
        clock: 0,
    };
    for seed in 0..SEEDS {
        let mut peer = accept(&listener, &answer);
        caller.client.wait_for_server(TIMEOUT).unwrap();
        caller.request(b"", distant());
        let reply = (Kind::REPLY, &read_handshake(&mut peer).unwrap()[..8]);
        play(seed, peer, reply, (&caller.node, &mut caller.client));
    }
}
