//! Sending from the user's own memory, and receiving into it.

use verbus::{
    Client, Context, ErrorKind, Item, Placed, Publisher, Region, SendError, Span, Subscriber,
};

use crate::harness::*;

conformance! {
    every: a_message_is_the_same_however_it_is_sent_and_received;
    unicast:
        requests_and_replies_go_between_regions_and_from_loans,
        a_part_that_was_sent_can_be_changed_while_another_is_posted,
        two_ends_can_each_wait_for_their_send_before_they_poll;
    [Shm Tcp UdpHost Rc]:
        a_region_is_freed_though_its_message_waits_for_the_application,
        cancelled_memory_is_freed_and_its_message_comes_whole;
    [Tcp Rc]: a_region_is_freed_when_its_peer_has_gone;
    [Tcp]: a_late_subscriber_gets_a_gap_for_just_the_messages_from_regions;
    [Tcp Rc]:
        a_large_message_is_never_copied,
        a_region_waits_for_a_subscriber_that_is_still_to_come;
    [Shm Tcp]: misuse_of_a_region_is_refused_and_loses_nothing;
}

type Bytes = Region<Vec<u8>>;

fn payload(number: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill_payload(number, &mut bytes);
    bytes
}

fn region(bytes: Vec<u8>) -> Bytes {
    Context::new().unwrap().register(bytes)
}

fn send_from(publisher: &mut Publisher, header: &[u8], body: &Span) {
    repeat_until("room", || match publisher.send_from(header, body) {
        Err(SendError::BackPressured) => {
            publisher.wait(MOMENT);
            false
        }
        outcome => outcome.map(|()| true).unwrap(),
    });
}

fn next_message(subscriber: &mut Subscriber) -> (Vec<u8>, Option<Placed>) {
    let mut taken = None;
    repeat_until("a message", || {
        subscriber.wait(MOMENT);
        subscriber.poll(1, |item| match item {
            Item::Message(it) => taken = Some((it.bytes().to_vec(), it.placed())),
            other => panic!("{other:?}"),
        }) == 1
    });
    taken.unwrap()
}

fn next_reply(client: &mut Client) -> (Vec<u8>, Option<Placed>) {
    let mut taken = None;
    repeat_until("a reply", || {
        client.wait(MOMENT);
        client.poll(1, |_, it| {
            taken = it
                .map(|it| Some((it.bytes().to_vec(), it.placed())))
                .unwrap()
        }) == 1
    });
    taken.unwrap()
}

/// The whole payload, of which `region` may have the rest.
fn joined((header, placed): (Vec<u8>, Option<Placed>), region: &Bytes) -> Vec<u8> {
    [
        &header[..],
        &region.get().unwrap()[..placed.map_or(0, |it| it.len)],
    ]
    .concat()
}

fn a_message_is_the_same_however_it_is_sent_and_received(fixture: &Fixture) {
    const ROOM: usize = 100_000;
    for options in ["", "stamp=on"] {
        let (mut source, mut feed) = fixture.another().pair(options);
        let (publisher, subscriber) = (&mut source.publisher, &mut feed.subscriber);
        let mut theirs = region(vec![0; ROOM]);
        // The length, the sender's header if it sends from a region, and the receiver's.
        let cases = [
            (ROOM + 24, Some(24), Some(24)),
            (ROOM + 25, Some(24), Some(24)),
            (ROOM, Some(256), Some(3)),
            (ROOM, Some(0), Some(256)),
            (ROOM, None, Some(256)),
            (ROOM, Some(5), None),
            (9_001, Some(1), Some(0)),
            (40, Some(8), Some(8)),
            (8, Some(8), Some(8)),
            (0, Some(0), Some(0)),
        ];
        for (number, (len, sent, wanted)) in (0..).zip(cases) {
            let whole = payload(number, len);
            if let Some(header_len) = wanted {
                let span = theirs.span_mut(..).unwrap();
                subscriber.receive_into(number, header_len, span).unwrap();
            }
            let ours = region(whole.clone());
            match sent {
                Some(at) => send_from(publisher, &whole[..at], &ours.span(at..).unwrap()),
                None => publisher.send_timeout(&whole, TIMEOUT).unwrap(),
            }
            let message = next_message(subscriber);
            let rest = wanted.map(|at| len - at);
            let expected = rest.filter(|rest| (1..=ROOM).contains(rest));
            assert_eq!(
                message.1.map(|it| (it.id, it.len)),
                expected.map(|len| (number, len))
            );
            let unused = usize::from(wanted.is_some() && expected.is_none());
            assert_eq!(subscriber.cancel_receives(), unused);
            assert!(joined(message, &theirs) == whole, "case {number}");
            assert!(ours.wait(TIMEOUT) && ours.into_inner().unwrap() == whole);
        }
    }
}

fn requests_and_replies_go_between_regions_and_from_loans(fixture: &Fixture) {
    let (mut responder, mut caller) = (fixture.responder(""), fixture.caller(""));
    let (mut asked, mut answered) = (region(vec![0; 100_000]), region(vec![0; 100_000]));
    // The first is made before there is a connection.
    for (number, len) in (0..).zip([100_008, 100_008, 60, 60]) {
        let (whole, is_loan) = (payload(number, len), number % 2 == 1);
        let (ours, client) = (region(whole[8..].to_vec()), &mut caller.client);
        let (server, span) = (&mut responder.server, asked.span_mut(..).unwrap());
        server.receive_into(number, 8, span).unwrap();
        (client.receive_into(number, 8, answered.span_mut(..).unwrap())).unwrap();
        if is_loan {
            drop(client.loan(len, distant()).unwrap());
            let mut loan = client.loan(len, distant()).unwrap();
            loan.copy_from_slice(&whole);
            loan.send();
        } else {
            (client.request_from(&whole[..8], &ours.span(..).unwrap(), distant())).unwrap();
        }
        let mut taken = None;
        repeat_until("a request", || {
            verbus::wait_any(&[server, client], MOMENT);
            assert_eq!(client.poll(1, |_, _| ()), 0);
            server.poll(1, |it, reply| {
                taken = Some(((it.bytes().to_vec(), it.placed()), reply))
            }) == 1
        });
        let (request, reply) = taken.unwrap();
        assert_eq!(request.1.map(|it| it.id), Some(number));
        assert!(joined(request, &asked) == whole);
        if is_loan {
            let mut loan = reply.loan(len).unwrap();
            loan.copy_from_slice(&whole);
            loan.send();
        } else {
            (reply.send_from(&whole[..8], &asked.span(..len - 8).unwrap())).unwrap();
        }
        let reply = next_reply(client);
        assert_eq!((reply.0.len(), client.in_flight()), (8, 0));
        assert!(joined(reply, &answered) == whole);
        assert!(ours.wait(TIMEOUT) && asked.wait(TIMEOUT));
    }
}

/// As with `MPI_Irecv`, `MPI_Isend` and a wait. The short message must take the first memory.
fn two_ends_can_each_wait_for_their_send_before_they_poll(fixture: &Fixture) {
    // More than a paused reader's host takes.
    let (len, options) = (fixture.scale(8 << 20, 600_000), "ring=64KiB");
    let mut ends = [fixture.pair(options), fixture.another().pair(options)];
    let mut theirs = [(); 2].map(|()| region(vec![0; 3 * len]));
    let ours = region(payload(7, len));
    for ((source, feed), theirs) in ends.iter_mut().zip(&mut theirs) {
        for id in 0..3 {
            let span = theirs.span_mut(id * len..(id + 1) * len).unwrap();
            feed.subscriber.receive_into(id as u64, 0, span).unwrap();
        }
        send_from(&mut source.publisher, &[], &ours.span(..).unwrap());
        // A link that sends in parts has stalled by now, and the last message comes behind a copy.
        assert!(ours.wait(TIMEOUT));
        send_from(&mut source.publisher, b"short", &ours.span(..0).unwrap());
        send_from(&mut source.publisher, &[], &ours.span(1..).unwrap());
    }
    assert!(ours.wait(TIMEOUT));
    let sent = ours.get().unwrap();
    for ((_, feed), theirs) in ends.iter_mut().zip(&theirs) {
        for (id, expected) in [sent, b"short", &sent[1..]].into_iter().enumerate() {
            let placed = next_message(&mut feed.subscriber).1.unwrap();
            assert_eq!(placed.id, id as u64);
            assert!(theirs.part(id * len..id * len + placed.len).unwrap() == expected);
        }
    }
}

fn a_large_message_is_never_copied(fixture: &Fixture) {
    let len = fixture.scale(17 << 20, 1 << 20);
    let (mut source, mut feed) = fixture.pair("max_message=32MiB");
    let (mut ours, mut theirs) = (region(vec![0; len]), region(vec![0; len]));
    for number in 0..3 {
        let (publisher, subscriber) = (&mut source.publisher, &mut feed.subscriber);
        fill_payload(number, ours.get_mut().unwrap());
        if number < 2 {
            (subscriber.receive_into(0, 4, theirs.span_mut(..).unwrap())).unwrap();
            send_from(publisher, b"head", &ours.span(..).unwrap());
            assert_eq!(next_message(subscriber).0, b"head");
            assert!(ours.wait(TIMEOUT) && theirs.get() == ours.get());
        } else {
            let mut loan = publisher.loan(len).unwrap();
            fill_payload(number, &mut loan);
            loan.send();
            assert!(next_message(subscriber).0 == ours.get().unwrap());
        }
    }
    let copied = |node: &WatchedNode| node.stats()[0].bytes_copied as usize;
    let copies = [copied(&source.node) / len, copied(&feed.node) / len];
    // Software iWARP has no memory windows.
    let is_copied = fixture.fabric.is_emulated() && verbus_lab::is_iwarp();
    assert_eq!(copies, [3 * usize::from(is_copied); 2]);
    assert_eq!(feed.node.stats()[0].bytes_received as usize, 3 * len + 8);
    source.publisher.send(ours.get().unwrap()).unwrap();
    assert!(copied(&source.node) / len > copies[0], "the counter counts");
}

fn a_part_that_was_sent_can_be_changed_while_another_is_posted(fixture: &Fixture) {
    let ((mut source, mut feed), len) = (fixture.pair(""), 100_000);
    let mut array = region(vec![0; 2 * len]);
    let _posted = array.span_mut(len..).unwrap();
    for number in 0..3 {
        repeat_until("the part", || {
            feed.poll();
            source.node.idle();
            array.part_mut(..len).is_ok()
        });
        fill_payload(number, array.part_mut(..len).unwrap());
        send_from(&mut source.publisher, &[], &array.span(..len).unwrap());
    }
    feed.read_to(3);
}

fn a_region_waits_for_a_subscriber_that_is_still_to_come(fixture: &Fixture) {
    let (mut feed, whole) = (fixture.feed("grace=3s"), payload(0, 100_000));
    let (mut source, ours) = (fixture.source("grace=3s"), region(whole.clone()));
    send_from(&mut source.publisher, &[], &ours.span(..).unwrap());
    feed.read_to(1);
    source.await_subscribers(1);
    assert!(ours.wait(TIMEOUT));
    assert_eq!(feed.heard.lens, [whole.len()]);
}

fn a_region_is_freed_though_its_message_waits_for_the_application(fixture: &Fixture) {
    let whole = payload(0, fixture.scale(4 << 20, 200_000));
    let ours = region(whole.clone());
    // A subscriber that may be dropped, and never reads.
    let mut source = fixture.source("ring=64KiB");
    let _feed = fixture.feed("slow=drop&ring=64KiB");
    source.await_subscribers(1);
    for _ in 0..8 {
        send_from(&mut source.publisher, &[], &ours.span(..).unwrap());
        assert!(ours.wait(TIMEOUT));
    }

    // A request with no server yet, and replies behind others that the client has not read.
    let fixture = fixture.another();
    let mut caller = fixture.caller("ring=64KiB");
    let first = (caller.client).request_from(&[], &ours.span(..).unwrap(), distant());
    assert!(ours.wait(TIMEOUT));
    let mut responder = fixture.responder("ring=64KiB");
    caller.client.wait_for_server(TIMEOUT).unwrap();
    let (request, reply) = responder.take();
    assert!(request == whole);
    let ids = [(); 6].map(|()| caller.request(b"", distant()));
    let replies = ids.map(|_| responder.take().1);
    replies
        .into_iter()
        .for_each(|reply| reply.send(&whole).unwrap());
    reply.send_from(&[], &ours.span(..).unwrap()).unwrap();
    let first = first.unwrap();
    repeat_until("the region", || {
        caller.step();
        ours.is_free()
    });
    repeat_until("the last reply", || {
        responder.server.poll(1, echo);
        caller.step();
        caller.ended.contains_key(&first)
    });
    assert!(caller.ended[&first].as_ref() == Ok(&whole));
}

fn a_region_is_freed_when_its_peer_has_gone(fixture: &Fixture) {
    let ours = region(vec![7; fixture.scale(4 << 20, 200_000)]);
    let (mut responder, mut caller) = (fixture.responder(""), fixture.connected_caller(""));
    let ids = [(); 24].map(|()| caller.request(b"", distant()));
    let mut replies = Vec::from(ids.map(|_| responder.take().1));
    let late = replies.pop().unwrap();
    for reply in replies {
        reply.send_from(&[], &ours.span(..).unwrap()).unwrap();
    }
    drop(caller);
    assert!(ours.wait(TIMEOUT));
    late.send_from(&[], &ours.span(..).unwrap()).unwrap();
    assert!(ours.wait(TIMEOUT));
}

fn cancelled_memory_is_freed_and_its_message_comes_whole(fixture: &Fixture) {
    let ((mut source, mut feed), len) = (fixture.pair(""), 200_000);
    let mut theirs = region(vec![0; len]);
    for has_arrived in [true, false] {
        (feed
            .subscriber
            .receive_into(0, 8, theirs.span_mut(..).unwrap()))
        .unwrap();
        source.send(1, len);
        if has_arrived {
            source.node.flush(TIMEOUT).unwrap();
            feed.subscriber.wait(TIMEOUT);
        }
        feed.subscriber.cancel_receives();
        assert!(theirs.wait(TIMEOUT));
        feed.read_to(source.next);
    }
    assert_eq!(feed.heard.lens, [len; 2]);
}

fn a_late_subscriber_gets_a_gap_for_just_the_messages_from_regions(fixture: &Fixture) {
    let mut source = fixture.source("grace=0s");
    source.send(2, 32);
    for _ in 0..2 {
        let ours = region(payload(source.next, 100_000));
        send_from(&mut source.publisher, &[], &ours.span(..).unwrap());
        assert!(ours.wait(TIMEOUT));
        source.next += 1;
        source.send(1, 100_000);
    }
    let mut feed = fixture.feed("join=oldest");
    feed.read_to(source.next);
    use Seen::{Gap, Messages};
    let expected = [
        Messages(0..2),
        Gap(2..3),
        Messages(3..4),
        Gap(4..5),
        Messages(5..6),
    ];
    assert_eq!(feed.heard.seen(), expected);
}

fn misuse_of_a_region_is_refused_and_loses_nothing(fixture: &Fixture) {
    let (mut source, mut feed) = fixture.pair("max_message=64KiB");
    let (mut ours, publisher) = (region(payload(0, 70_000)), &mut source.publisher);
    let all = ours.span(..).unwrap();
    assert!(matches!(
        publisher.send_from(&[], &all),
        Err(SendError::TooLarge { .. })
    ));
    assert_eq!(
        publisher.send_from(&[0; 257], &all),
        Err(SendError::HeaderTooLong)
    );
    assert_eq!(ours.span_mut(5..6).unwrap_err().kind(), ErrorKind::InUse);
    assert!(ours.get_mut().is_none());
    drop(all);
    assert_says(&ours.span(..70_001).unwrap_err(), &["0..70001", "0..70000"]);
    let refusal = feed
        .subscriber
        .receive_into(0, 257, ours.span_mut(..).unwrap());
    assert_says(&refusal.unwrap_err(), &["257", "256"]);
    let mut fixed = Context::new()
        .unwrap()
        .register_read_only(std::sync::Arc::<[u8]>::from(payload(0, 60_000)));
    assert_says(&fixed.span_mut(..).unwrap_err(), &["read-only"]);

    // A region that is dropped lasts until it has been sent.
    send_from(publisher, &[], &fixed.span(..).unwrap());
    drop(fixed);
    feed.read_to(1);
    (feed
        .subscriber
        .receive_into(0, 0, ours.span_mut(..).unwrap()))
    .unwrap();
    let mut relay = fixture.another().node("").relay().unwrap();
    assert_eq!(
        relay.forward(&mut feed.subscriber, 1, |_| ()),
        Err(SendError::HasReceives)
    );
    assert!(ours.get().is_none());
    drop(feed);
    assert!(ours.wait(TIMEOUT));
}
