//! Publishing and subscribing: loans, batches, topics, and who gets what.

use verbus::{Item, Role, SendError};

use crate::harness::Seen::{End, Gap, Messages};
use crate::harness::*;

conformance! {
    with_fallback: a_long_stream_reaches_two_subscribers_whole_and_in_order;
    every:
        a_loan_is_sent_or_aborted_and_only_one_is_open,
        a_batch_keeps_its_order_and_goes_when_it_ends,
        wildcards_pick_exactly_their_topics,
        thousands_of_topics_keep_their_names_for_early_and_late_subscribers,
        a_relayed_gap_arrives_in_order_with_its_count,
        a_poll_hands_over_no_more_than_its_limit,
        a_handler_can_publish;
    network: a_batch_shares_frames;
}

fn a_long_stream_reaches_two_subscribers_whole_and_in_order(fixture: &Fixture) {
    let mut source = fixture.source("");
    let readers = [fixture.reader(""), fixture.reader("")];
    source.await_subscribers(2);
    let lens: Vec<_> = (0..fixture.scale(100_000, 3000))
        .map(|n| n * 37 % 900)
        .collect();
    lens.iter().for_each(|len| source.send(1, *len));
    let stats = source.node.own_stats(Role::Publisher);
    assert_eq!(stats.messages_sent, source.next);
    assert_eq!(stats.bytes_sent, lens.iter().sum::<usize>() as u64);
    source.close();
    for heard in readers.map(|reader| reader.join().unwrap()) {
        assert_eq!(heard.seen(), [Messages(0..source.next), End]);
        assert_eq!(heard.story[0].0, source.publisher.stream());
        assert!(heard.lens == lens);
    }
    if fixture.fabric == Fabric::LossyUd {
        assert!(verbus_lab::packets_lost() > 0);
    } else if fixture.fabric == Fabric::LossyUdpHost {
        assert!(verbus_lab::namespaces::lost() > 0);
    }
}

fn a_loan_is_sent_or_aborted_and_only_one_is_open(fixture: &Fixture) {
    let (mut source, mut feed) = fixture.pair("");
    let mut other = source.node.publisher("other").unwrap();
    let lens = [48, 0, 5000, 300_000, 7];
    for (number, len) in (0..).zip(lens) {
        let mut aborted = source.publisher.loan(len + 1).unwrap();
        aborted.fill(0xff);
        assert_eq!(other.send(b"no"), Err(SendError::LoanOpen));
        assert_eq!(other.loan(1).err(), Some(SendError::LoanOpen));
        drop(aborted);

        let mut loan = source.publisher.loan(len).unwrap();
        fill_payload(number, &mut loan);
        feed.poll();
        assert_eq!(feed.heard.next, number, "an open loan was seen");
        loan.send();
        feed.read_to(number + 1);
    }
    source.close();
    assert_eq!(feed.read_stops(1), [Messages(0..5), End]);
    assert_eq!(feed.heard.lens, lens);
    assert_eq!(other.send(b"late"), Err(SendError::Closed));
}

fn a_batch_keeps_its_order_and_goes_when_it_ends(fixture: &Fixture) {
    let (mut source, mut feed) = fixture.pair("ring=64KiB");
    // The last is several times the ring, so it must go in pieces.
    for (count, len) in [(0, 8), (1, 0), (10, 24), (3, 20_000), (2000, 100)] {
        let (outer, inner) = (source.publisher.batch(), source.publisher.batch());
        source.send_to(&mut feed, count, len);
        drop(inner);
        drop(source.publisher.loan(8));
        source.send_to(&mut feed, count.min(1), 1);
        drop(outer);
        feed.read_to(source.next);
    }
    let _never_ended = source.publisher.batch();
    source.send(2, 16);
    source.close();
    assert_eq!(feed.read_stops(1), [Messages(0..source.next), End]);
}

fn a_batch_shares_frames(fixture: &Fixture) {
    let (mut source, mut feed) = fixture.pair("");
    let frames = |source: &Source| source.node.total(|stats| stats.frames_sent);
    let (before, batch) = (frames(&source), source.publisher.batch());
    for _ in 0..100 {
        let _inner = source.publisher.batch();
        source.send(5, 32);
    }
    drop(batch);
    feed.read_to(500);
    let used = frames(&source) - before;
    assert!((1..50).contains(&used), "{used} frames");
}

/// Reads to the end of the stream, and returns each message's number and topic.
fn topics_heard(mut subscriber: verbus::Subscriber) -> Vec<(u64, String)> {
    let (mut heard, mut has_ended) = (Vec::new(), false);
    repeat_until("the end", || {
        subscriber.wait(TIMEOUT);
        subscriber.poll(256, |item| match item {
            Item::Message(message) => {
                assert_eq!(message.bytes(), message.topic().as_bytes());
                heard.push((message.sequence(), message.topic().to_owned()));
            }
            Item::End(_) => has_ended = true,
            other => panic!("{other:?}"),
        });
        has_ended
    });
    heard
}

fn wildcards_pick_exactly_their_topics(fixture: &Fixture) {
    let topics = [
        "md",
        "md.eq",
        "md.eq.ACME",
        "md.eq.ACME.depth",
        "md.fx.ACME",
        "mdx.eq",
        "status",
    ];
    let wanted: [(&[&str], &[usize]); 7] = [
        (&[">"], &[0, 1, 2, 3, 4, 5, 6]),
        (&["*"], &[0, 6]),
        (&["md.>"], &[1, 2, 3, 4]),
        (&["md.*.ACME"], &[2, 4]),
        (&["md.eq"], &[1]),
        (&["md.eq.*", "*.eq.ACME", "status"], &[2, 6]),
        (&["nothing.>"], &[]),
    ];
    let (sender, receiver) = (fixture.node(""), fixture.node(""));
    let mut publishers = topics.map(|topic| sender.publisher(topic).unwrap());
    let subscribers =
        wanted.map(|(patterns, _)| receiver.subscriber_of(patterns.iter().copied()).unwrap());
    publishers[0]
        .wait_for_subscribers(wanted.len(), TIMEOUT)
        .unwrap();
    for (publisher, topic) in publishers.iter_mut().zip(topics) {
        publisher.send(topic.as_bytes()).unwrap();
    }
    sender.close().unwrap();
    for (subscriber, (patterns, numbers)) in subscribers.into_iter().zip(wanted) {
        let expected: Vec<_> = numbers
            .iter()
            .map(|n| (*n as u64, topics[*n].to_owned()))
            .collect();
        assert_eq!(topics_heard(subscriber), expected, "{patterns:?}");
    }
}

fn thousands_of_topics_keep_their_names_for_early_and_late_subscribers(fixture: &Fixture) {
    let count = fixture.scale(10_000, 2000);
    let mut topics: Vec<_> = (1..count).map(|n| format!("md.{}.S{n}", n % 7)).collect();
    topics.push("x".repeat(255));
    let subscribe = || {
        let fixture = fixture.clone();
        std::thread::spawn(move || topics_heard(fixture.node("").subscriber(">").unwrap()))
    };
    let source = fixture.source("");
    let early = subscribe();
    source.await_subscribers(1);
    let mut publishers = Vec::new();
    for topic in &topics {
        let mut publisher = source.node.publisher(topic).unwrap();
        publisher.send_timeout(topic.as_bytes(), TIMEOUT).unwrap();
        publishers.push(publisher);
    }
    if fixture.fabric.is_group() {
        // A new subscriber starts from what is on the wire, which may lag behind what was accepted.
        source.node.flush(TIMEOUT).unwrap();
    }
    fixture.let_stream_age();
    let late = subscribe();
    source.await_subscribers(2);
    for (publisher, topic) in publishers.iter_mut().zip(&topics).rev() {
        publisher.send_timeout(topic.as_bytes(), TIMEOUT).unwrap();
    }
    source.close();
    let all: Vec<_> = (0..)
        .zip(topics.iter().chain(topics.iter().rev()).cloned())
        .collect();
    assert!(early.join().unwrap() == all);
    assert!(late.join().unwrap() == all[count..]);
}

fn a_relayed_gap_arrives_in_order_with_its_count(fixture: &Fixture) {
    let (mut source, mut feed) = fixture.pair("");
    // The second carries the numbers past 2^32.
    for count in [5, (1 << 32) - 13, 0, 1] {
        source.publisher.send_gap(count).unwrap();
        source.next += count;
        source.send(4, 16);
    }
    source.publisher.send_gap(2).unwrap();
    source.close();
    let near = (1 << 32) - 4;
    let expected = [
        Gap(0..5),
        Messages(5..9),
        Gap(9..near),
        Messages(near..near + 8),
        Gap(near + 8..near + 9),
        Messages(near + 9..near + 13),
        Gap(near + 13..near + 15),
        End,
    ];
    assert_eq!(feed.read_stops(1), expected);
    let stats = feed.node.own_stats(Role::Subscriber);
    assert_eq!((stats.messages_received, stats.lost), (16, near - 1));
}

fn a_poll_hands_over_no_more_than_its_limit(fixture: &Fixture) {
    let (mut source, mut feed) = fixture.pair("");
    let batch = source.publisher.batch();
    source.send(40, 8);
    drop(batch);
    source.close();
    let mut limits = [0, 1, 3].into_iter().cycle();
    repeat_until("the end", || {
        let (limit, mut handed) = (limits.next().unwrap(), 0);
        feed.subscriber.wait(TIMEOUT);
        let reported = feed.subscriber.poll(limit, |item| {
            handed += 1;
            feed.heard.note(item);
        });
        assert!(reported == handed && handed <= limit);
        feed.heard.stops > 0
    });
    assert_eq!(feed.heard.seen(), [Messages(0..40), End]);
}

fn a_handler_can_publish(fixture: &Fixture) {
    let count = fixture.scale(2000, 100);
    let (mut source, mut feed) = fixture.pair("");
    let (mut relay, mut relayed) = fixture.another().pair("");
    source.send(1, 64);
    repeat_until("the chain to finish", || {
        feed.subscriber.wait(TIMEOUT);
        feed.subscriber.poll(16, |item| {
            let Item::Message(message) = item else {
                panic!("{item:?}")
            };
            relay.publisher.send(message.bytes()).unwrap();
            if source.next < count {
                source.send(1, 64);
            }
            // Still intact, after sends on its own stream.
            feed.heard.note(item);
        });
        relayed.poll();
        feed.heard.next == count
    });
    relay.close();
    assert_eq!(relayed.read_stops(1), [Messages(0..count), End]);
}
