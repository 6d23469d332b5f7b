//! Frames and offers between two links on loopback.

use std::collections::VecDeque;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use verbus_mempool::user::Owner;
use verbus_proto::wire::record::{self, Kind, footprint};

use super::link::{FRAME_LEN_MAX, TcpLink};
use crate::error::{ErrorKind, Result};
use crate::link::buffers::Buffers;
use crate::link::{LinkEvent, OFFER_LEN_MAX};
use crate::stats::Counters;

/// Both ends of a connection whose kernel buffers are small, so that it cuts everything up.
fn pair() -> [TcpLink; 2] {
    let (listener, counters) = (TcpListener::bind("127.0.0.1:0").unwrap(), Counters::new());
    let dialled = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    [dialled, listener.accept().unwrap().0].map(|stream| {
        stream.set_nonblocking(true).unwrap();
        stream.set_nodelay(true).unwrap();
        let socket = socket2::SockRef::from(&stream);
        socket.set_send_buffer_size(100_001).unwrap();
        let row = counters.as_ref().unwrap().row();
        TcpLink::new(stream, Duration::MAX, Default::default(), row)
    })
}

fn receive(link: &mut TcpLink, buffers: &mut Buffers) -> Result<Vec<LinkEvent>> {
    let mut events = Vec::new();
    link.incoming.is_readable = true;
    if link.may_receive() {
        link.receive(0, buffers, &mut events)?;
    }
    Ok(events)
}

fn record_of(kind: Kind, body: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; footprint(body.len())];
    record::write(&mut bytes, kind, 0, body, &[]);
    bytes
}

/// A record, and for an offer its body.
fn any_item(rng: &mut fastrand::Rng) -> (Vec<u8>, Option<Owner>) {
    let kind = rng.choice([Kind::MESSAGE, Kind::MESSAGE, Kind::ACCESS, Kind::BULK]);
    let len_max = if kind == Some(Kind::BULK) {
        5 * FRAME_LEN_MAX
    } else {
        FRAME_LEN_MAX - 8
    };
    let len_max = rng.choice([9, 2000, 2000, len_max]).unwrap();
    let mut bytes = vec![0; rng.usize(..=len_max)];
    rng.fill(&mut bytes);
    match kind.unwrap() {
        Kind::BULK => (
            record_of(Kind::BULK, &(bytes.len() as u64).to_le_bytes()),
            Some(bytes.into()),
        ),
        kind => (record_of(kind, &bytes), None),
    }
}

#[test]
fn records_and_bodies_arrive_whole_and_in_order_however_the_stream_is_cut() {
    let ([mut sender, mut receiver], mut buffers) = (pair(), Buffers::default());
    let mut rng = fastrand::Rng::with_seed(1);
    let mut unsent = VecDeque::from_iter((0..2000).map(|_| any_item(&mut rng)));
    let (mut sent, mut landing, mut claimed) = (VecDeque::new(), None, None);
    while !(unsent.is_empty() && sent.is_empty() && landing.is_none()) {
        sender.outgoing.is_blocked = false;
        for _ in 0..rng.usize(..8) {
            if !(unsent.front()).is_some_and(|it| sender.make_room(it.0.len(), &mut buffers)) {
                break;
            }
            let (record, body) = unsent.pop_front().unwrap();
            let fresh = claimed.get_or_insert_with(|| buffers.take(FRAME_LEN_MAX).unwrap());
            sender.outgoing.room().unwrap_or(fresh)[..record.len()].copy_from_slice(&record);
            sender.commit(record.len(), &mut claimed);
            if let Some(body) = &body {
                sender.commit_body(&body.span(0..body.memory().len()).unwrap());
            }
            sent.push_back((record, body));
        }
        sender.flush(&mut buffers);
        for event in receive(&mut receiver, &mut buffers).unwrap() {
            let is_offer = matches!(event, LinkEvent::Offer(..));
            let (LinkEvent::Frame(_, frame) | LinkEvent::Offer(_, frame)) = event else {
                let (body, into): (Owner, Option<Owner>) = landing.take().unwrap();
                assert!(body.is_free() && into.is_none_or(|it| it.get() == body.get()));
                continue;
            };
            let mut rest = frame.bytes();
            while !rest.is_empty() {
                let (record, body) = sent.pop_front().unwrap();
                let kind = record::read(&mut &record[..]).unwrap().kind;
                assert!(kind == Kind::MESSAGE || frame.bytes() == record);
                assert!(body.is_some() == is_offer && landing.is_none());
                rest = rest.strip_prefix(&record[..]).unwrap();
                landing = body.map(|body| {
                    let len = body.memory().len();
                    let mut into = (rng.u8(..4) > 0).then(|| Owner::from(vec![0; len]));
                    assert!(!receiver.may_receive());
                    let span = into.as_mut().and_then(|it| it.span_mut(0..len));
                    receiver.incoming.take_offer(span);
                    (body, into)
                });
            }
            receiver.incoming.frames_lent -= 1;
            buffers.give(frame.buffer);
        }
    }
}

#[test]
fn a_bad_or_unfinished_offer_ends_the_link_and_frees_the_span() {
    let offer = |len: u64| record_of(Kind::BULK, &len.to_le_bytes());
    for (bytes, kind) in [
        (record_of(Kind::BULK, &[0; 7]), ErrorKind::Protocol),
        (
            record_of(Kind::BULK, &[0; OFFER_LEN_MAX]),
            ErrorKind::Protocol,
        ),
        (offer(u64::MAX), ErrorKind::Protocol),
        ([offer(100), vec![1; 99]].concat(), ErrorKind::PeerLost),
    ] {
        let ([mut sender, mut receiver], mut buffers) = (pair(), Buffers::default());
        sender.stream.write_all(&bytes).unwrap();
        drop(sender);
        let mut into = Owner::from(vec![0; 100]);
        let cause = verbus_lab::wait_for("the link to end", || {
            receiver.incoming.take_offer(into.span_mut(0..100));
            let outcome = receive(&mut receiver, &mut buffers);
            assert!(
                !outcome
                    .iter()
                    .flatten()
                    .any(|it| matches!(it, LinkEvent::Landed(_)))
            );
            outcome.err()
        });
        assert!(cause.kind() == kind && into.is_free(), "{cause}");
    }
}
