//! A subscriber with archives, through the library.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use verbus::{
    Checkpoint, Context, Event, History, Node, OwnedItem, Pattern, Position, Publisher, Start,
    StreamId, Subscriber,
};
use verbus_archive::{Archive, RunningArchive};

const TIMEOUT: Duration = Duration::from_secs(60);

struct Rig {
    address: String,
    archive: RunningArchive,
    _folder: TempDir,
}

fn unique() -> String {
    static MADE: AtomicU32 = AtomicU32::new(0);
    let made = MADE.fetch_add(1, Ordering::Relaxed);
    format!("shm://subscribing-{}-{made}?grace=0", std::process::id())
}

fn node(address: &str) -> Node {
    Context::new().unwrap().node(address).unwrap()
}

impl Rig {
    fn new() -> Self {
        Self::at(unique())
    }

    fn at(address: String) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let archive = Archive::new(folder.path()).serve("tcp://127.0.0.1:0");
        Self {
            archive: archive.start(&Context::new().unwrap(), &address).unwrap(),
            address,
            _folder: folder,
        }
    }

    fn node(&self, options: &str) -> Node {
        node(&format!("{}&{options}", self.address))
    }

    fn history(&self, start: Start) -> History {
        History::new(self.archive.served_address(), start)
    }

    /// A node whose stream the archive has joined, and a publisher on it.
    fn publisher(&self, options: &str, topic: &str) -> (Node, Publisher) {
        let node = self.node(options);
        let publisher = node.publisher(topic).unwrap();
        publisher.wait_for_subscribers(1, TIMEOUT).unwrap();
        (node, publisher)
    }

    fn await_stored(&self, next: Position) {
        let archives = self.archive.served_address();
        let mut stored = Context::new().unwrap().confirmations(archives, 1).unwrap();
        let sequence = next.sequence - 1;
        stored.track(Position { sequence, ..next });
        stored.wait_until(next, TIMEOUT).unwrap();
    }
}

fn send(publisher: &mut Publisher, count: usize, len: usize) {
    (0..count).for_each(|_| publisher.send_timeout(&vec![7; len], TIMEOUT).unwrap());
}

#[track_caller]
fn read_until(
    feed: &mut Subscriber,
    is_over: impl Fn(&Subscriber, &[OwnedItem]) -> bool,
) -> Vec<OwnedItem> {
    let (mut items, start) = (Vec::new(), Instant::now());
    while !is_over(feed, &items) {
        assert!(
            start.elapsed() < TIMEOUT,
            "gave up after {}",
            show(&items[items.len().saturating_sub(9)..])
        );
        if feed.poll(1, |item| items.push(item.into())) == 0 && !is_over(feed, &items) {
            feed.wait(TIMEOUT);
        }
    }
    items
}

fn catch_up(feed: &mut Subscriber) -> Vec<OwnedItem> {
    read_until(feed, |_, items| items.last() == Some(&OwnedItem::CaughtUp))
}

fn finish(feed: &mut Subscriber) -> Vec<OwnedItem> {
    read_until(feed, |feed, _| feed.is_done())
}

fn show(items: &[OwnedItem]) -> String {
    let word = |item: &OwnedItem| match item {
        OwnedItem::Message(it) => format!("{}{}", it.topic(), it.position().sequence),
        OwnedItem::Gap(it) => format!("gap{}+{}", it.first, it.count),
        OwnedItem::Changed(_) => "changed".into(),
        OwnedItem::End(_) => "end".into(),
        OwnedItem::Interrupted(_) => "interrupted".into(),
        _ => "caught-up".into(),
    };
    Vec::from_iter(items.iter().map(word)).join(" ")
}

fn await_subscribers(publisher: &Publisher, feed: &mut Subscriber, count: usize) {
    let start = Instant::now();
    while publisher.subscribers() < count {
        assert!(start.elapsed() < TIMEOUT);
        feed.poll(1, |item| panic!("{item:?}"));
        feed.wait(Duration::from_millis(1));
    }
}

fn warnings(node: &Node) -> String {
    let mut text = String::new();
    node.poll_events(|event| {
        if let Event::Warning(cause) = event {
            text += &cause.to_string();
        }
    });
    text
}

#[test]
fn history_has_what_a_live_subscriber_gets() {
    let rig = Rig::new();
    let mut live = rig.node("").subscriber(">").unwrap();
    let (node, mut plain) = rig.publisher("stamp=on", "plain");
    let mut typed = node.publisher_with_schema_id("typed", 77).unwrap();
    await_subscribers(&plain, &mut live, 2);
    [0, 1, 9, node.max_message()]
        .into_iter()
        .for_each(|len| send(&mut plain, 1, len));
    typed.send_gap(3).unwrap();
    send(&mut typed, 2, 8);
    let mut expected = read_until(&mut live, |_, items| items.len() == 7);
    node.close().unwrap();
    expected.extend(finish(&mut live));
    let mut late = rig
        .node("")
        .subscriber_with([">"], &rig.history(Start::First))
        .unwrap();
    let mut items = finish(&mut late);
    items.retain(|it| *it != OwnedItem::CaughtUp);
    assert_eq!(
        show(&items),
        "plain0 plain1 plain2 plain3 gap4+3 typed7 typed8 end"
    );
    assert!(items == expected);
}

#[test]
fn a_checkpoint_follows_each_item_across_a_publishers_restart() {
    let rig = Rig::new();
    for is_killed in [true, false] {
        let (node, mut publisher) = rig.publisher("", "t");
        send(&mut publisher, 2, 8);
        rig.await_stored(publisher.next_position());
        if is_killed {
            node.abort()
        } else {
            node.close()
        }
        .unwrap();
    }
    finish(
        &mut rig
            .node("")
            .subscriber_with([">"], &rig.history(Start::First))
            .unwrap(),
    );
    let (mut start, mut items) = (Start::First, Vec::new());
    while items.last() != Some(&OwnedItem::CaughtUp) {
        let mut feed = rig
            .node("")
            .subscriber_with([">"], &rig.history(start))
            .unwrap();
        items.extend(read_until(&mut feed, |_, items| !items.is_empty()));
        start = feed.checkpoint().unwrap().to_string().parse().unwrap();
    }
    assert_eq!(show(&items), "t0 t1 interrupted t0 t1 end caught-up");
    assert!(rig.node("").subscriber(">").unwrap().checkpoint().is_err());
}

#[test]
fn a_replay_holds_no_publisher_back() {
    let rig = Rig::new();
    let (_node, mut publisher) = rig.publisher("ring=64KiB", "t");
    send(&mut publisher, 2000, 1000);
    rig.await_stored(publisher.next_position());
    let mut feed = rig
        .node("")
        .subscriber_with([">"], &rig.history(Start::First))
        .unwrap();
    read_until(&mut feed, |_, items| items.len() == 10);
    send(&mut publisher, 2000, 1000);
    rig.await_stored(publisher.next_position());
    assert!(!feed.is_caught_up());
    assert_eq!(catch_up(&mut feed).len(), 3990 + 1);
}

#[test]
fn a_slow_screen_gets_the_last_values_again() {
    let rig = Rig::new();
    let (node, mut a) = rig.publisher("ring=64KiB", "a");
    let [mut b, mut c] = ["b", "c"].map(|it| node.publisher(it).unwrap());
    [&mut c, &mut a, &mut b]
        .into_iter()
        .for_each(|it| send(it, 2, 8));
    rig.await_stored(a.next_position());
    let mut screen = rig
        .node("slow=drop")
        .subscriber_with([">"], &rig.history(Start::Last))
        .unwrap();
    assert_eq!(screen.checkpoint().unwrap(), Start::Last);
    assert_eq!(show(&catch_up(&mut screen)), "c1 a3 b5 caught-up");
    await_subscribers(&a, &mut screen, 2);
    send(&mut a, 1, 8);
    assert_eq!(
        show(&read_until(&mut screen, |_, items| !items.is_empty())),
        "a6"
    );
    [&mut b, &mut a]
        .into_iter()
        .for_each(|it| send(it, 1000, 1000));
    rig.await_stored(a.next_position());
    assert_eq!(show(&catch_up(&mut screen)), "b1006 a2006 caught-up");
    send(&mut c, 1, 8);
    node.close().unwrap();
    assert_eq!(show(&finish(&mut screen)), "c2007 end");
}

#[test]
fn an_added_pattern_brings_its_last_values() {
    let rig = Rig::new();
    let (node, mut a) = rig.publisher("", "a");
    let mut b = node.publisher("b").unwrap();
    [&mut a, &mut b].into_iter().for_each(|it| send(it, 2, 8));
    rig.await_stored(a.next_position());
    let reader = rig.node("");
    let mut screen = reader
        .subscriber_with(["a"], &rig.history(Start::Last))
        .unwrap();
    assert_eq!(show(&catch_up(&mut screen)), "a1 caught-up");
    await_subscribers(&a, &mut screen, 2);
    [&mut b, &mut a].into_iter().for_each(|it| send(it, 1, 8));
    assert_eq!(
        show(&read_until(&mut screen, |_, items| !items.is_empty())),
        "a5"
    );
    screen.add("*").unwrap();
    send(&mut a, 2, 8);
    assert_eq!(show(&catch_up(&mut screen)), "changed b4 caught-up");
    node.close().unwrap();
    assert_eq!(show(&finish(&mut screen)), "a6 a7 end");
    let counted = reader
        .stats()
        .into_iter()
        .find(|it| it.name == "a" && it.peer.is_none());
    assert_eq!(counted.unwrap().messages_received, 5);
}

#[test]
fn patterns_change_in_history_and_live() {
    let rig = Rig::new();
    let (node, mut a) = rig.publisher("", "a");
    let mut b = node.publisher("b").unwrap();
    let mut send_both = || {
        [&mut a, &mut b].into_iter().for_each(|it| send(it, 1, 8));
        rig.await_stored(a.next_position());
    };
    (0..3).for_each(|_| send_both());
    let mut feed = rig
        .node("")
        .subscriber_with(["a", "b"], &rig.history(Start::First))
        .unwrap();
    assert_eq!(
        show(&read_until(&mut feed, |_, items| items.len() == 2)),
        "a0 b1"
    );
    feed.remove("b").unwrap();
    let is_changed =
        |_: &Subscriber, items: &[OwnedItem]| matches!(items.last(), Some(OwnedItem::Changed(_)));
    assert_eq!(show(&catch_up(&mut feed)), "a2 a4 changed caught-up");
    feed.add("b").unwrap();
    assert_eq!(show(&read_until(&mut feed, is_changed)), "changed");
    send_both();
    node.close().unwrap();
    assert_eq!(
        show(&finish(&mut feed)).replace("changed ", ""),
        "a6 b7 end"
    );
}

#[test]
fn a_gap_that_no_archive_fills_is_delivered_with_a_warning() {
    let address = unique();
    let (from, to) = (
        node(&format!("{address}&ring=64KiB")),
        node(&format!("{address}&slow=drop")),
    );
    let history = History::new([unique()], Start::Live).timeout(Duration::from_millis(50));
    let (mut feed, mut publisher) = (
        to.subscriber_with([">"], &history).unwrap(),
        from.publisher("t").unwrap(),
    );
    await_subscribers(&publisher, &mut feed, 1);
    send(&mut publisher, 1000, 1000);
    from.close().unwrap();
    let count = |item: &OwnedItem| match item {
        OwnedItem::Message(_) => 1,
        OwnedItem::Gap(gap) => gap.count,
        _ => 0,
    };
    assert_eq!(finish(&mut feed).iter().map(count).sum::<u64>(), 1000);
    assert!(warnings(&to).contains("no archive has brought"));
}

#[test]
fn history_from_behind_a_filter_is_a_gap_for_who_gets_more() {
    let (rig, whole) = (Rig::new(), unique());
    let (filtered, unfiltered) = (rig.node(""), node(&whole));
    let (mut some, mut all) = (filtered.relay().unwrap(), unfiltered.relay().unwrap());
    some.declare_pattern(&Pattern::new("a").unwrap());
    some.wait_for_subscribers(1, TIMEOUT).unwrap();
    let stream = StreamId::random();
    let at = |sequence| Position { stream, sequence };
    for (sequence, topic) in (0..).zip(["a", "b", "a"]) {
        all.send(at(sequence), topic, 0, b"").unwrap();
    }
    [0, 2]
        .into_iter()
        .for_each(|it| some.send(at(it), "a", 0, b"").unwrap());
    some.flush().unwrap();
    let mut behind = rig
        .node("")
        .subscriber_with([">"], &rig.history(Start::First))
        .unwrap();
    read_until(&mut behind, |_, items| show(items).contains("a2"));
    let mut stored = Context::new()
        .unwrap()
        .confirmations(rig.archive.served_address(), 1)
        .unwrap();
    stored.track(at(0));
    let refusal = stored.wait_until(at(3), TIMEOUT).unwrap_err();
    assert_eq!(refusal.kind(), verbus::ErrorKind::Refused, "{refusal}");
    let reader = node(&whole);
    let mut feed = reader
        .subscriber_with([">"], &rig.history(Start::First))
        .unwrap();
    assert_eq!(show(&catch_up(&mut feed)), "a0 a2 caught-up");
    all.wait_for_subscribers(1, TIMEOUT).unwrap();
    all.send(at(3), "b", 0, b"").unwrap();
    all.end(stream).unwrap();
    unfiltered.close().unwrap();
    assert_eq!(show(&finish(&mut feed)), "gap0+3 b3 end");
    assert!(warnings(&reader).contains("left out topics"));
}

#[test]
fn an_idle_publisher_is_not_taken_for_lost() {
    let rig = Rig::new();
    let (node, mut publisher) = rig.publisher("", "t");
    send(&mut publisher, 1, 8);
    rig.await_stored(publisher.next_position());
    let history = rig
        .history(Start::First)
        .timeout(Duration::from_millis(300));
    let mut feed = rig.node("").subscriber_with([">"], &history).unwrap();
    let start = Instant::now();
    let items = read_until(&mut feed, |_, _| {
        start.elapsed() > Duration::from_millis(900)
    });
    assert_eq!(show(&items), "t0 caught-up");
    node.close().unwrap();
    assert_eq!(show(&finish(&mut feed)), "end");
}

#[test]
fn a_mirror_starts_at_its_own_first_number() {
    let rig = Rig::new();
    let (node, mut publisher) = rig.publisher("mirror=day&first=100", "t");
    send(&mut publisher, 2, 8);
    rig.await_stored(publisher.next_position());
    let mut feed = rig
        .node("")
        .subscriber_with([">"], &rig.history(Start::First))
        .unwrap();
    assert_eq!(show(&catch_up(&mut feed)), "t100 t101 caught-up");
    send(&mut publisher, 1, 8);
    node.close().unwrap();
    assert_eq!(show(&finish(&mut feed)), "t102 end");
}

#[test]
fn thousands_of_open_streams_come_whole() {
    let (rig, count) = (Rig::new(), 3000);
    let node = rig.node("");
    let mut relay = node.relay().unwrap();
    relay.wait_for_subscribers(1, TIMEOUT).unwrap();
    let streams = Vec::from_iter((0..count).map(|_| StreamId::random()));
    let at = |stream: &StreamId, sequence| Position {
        stream: *stream,
        sequence,
    };
    for position in (0..2).flat_map(|sequence| streams.iter().map(move |it| at(it, sequence))) {
        while relay.send(position, "t", 0, b"").is_err() {
            relay.wait(TIMEOUT);
        }
    }
    while relay.flush().is_err() {
        relay.wait(TIMEOUT);
    }
    rig.await_stored(at(&streams[count - 1], 2));
    let start = Checkpoint::from_iter(streams[..1000].iter().map(|it| at(it, 1)));
    let history = rig.history(Start::Checkpoint(start));
    let items = catch_up(&mut rig.node("").subscriber_with([">"], &history).unwrap());
    assert_eq!(items.len(), 2 * count - 1000 + 1);
}

#[test]
fn last_values_come_from_whichever_archive_has_them() {
    let (rigs, stream) = ([Rig::new(), Rig::new()], StreamId::random());
    let at = |sequence| Position { stream, sequence };
    // What each has of one stream. A dash is a gap, and the first joined late.
    for (rig, topics) in rigs.iter().zip(["  c--f--ch", "abcde--b-"]) {
        let node = rig.node("");
        let mut relay = node.relay().unwrap();
        relay.wait_for_subscribers(1, TIMEOUT).unwrap();
        for (sequence, topic) in (0..).zip(topics.chars()) {
            match topic {
                ' ' => {}
                '-' => relay.send_gap(at(sequence), 1).unwrap(),
                _ => relay
                    .send(at(sequence), &topic.to_string(), 0, b"")
                    .unwrap(),
            }
        }
        node.close().unwrap();
        finish(
            &mut rig
                .node("")
                .subscriber_with([">"], &rig.history(Start::First))
                .unwrap(),
        );
    }
    let mut archives = rigs
        .each_ref()
        .map(|it| it.archive.served_address().unwrap());
    for _ in 0..2 {
        let history = History::new(archives, Start::Last);
        let items = catch_up(&mut rigs[0].node("").subscriber_with([">"], &history).unwrap());
        assert_eq!(show(&items), "a0 d3 e4 f5 gap6+1 b7 c8 h9 caught-up");
        archives.reverse();
    }
}

#[test]
fn a_list_is_done_only_when_each_place_has_brought_a_stream() {
    let places = [unique(), unique()];
    let list = places[0].replace("?grace=0", &places[1].replace("shm://", ","));
    let rig = Rig::at(list);
    let run = |place: &str| {
        let node = node(place);
        let mut publisher = node.publisher("t").unwrap();
        publisher.wait_for_subscribers(1, TIMEOUT).unwrap();
        send(&mut publisher, 1, 8);
        rig.await_stored(publisher.next_position());
        node.close().unwrap();
    };
    let feed = |start| {
        rig.node("")
            .subscriber_with([">"], &rig.history(start))
            .unwrap()
    };
    let read_ends = |feed: &mut Subscriber, count| {
        read_until(feed, |feed, items| {
            let ends = items.iter().filter(|it| matches!(it, OwnedItem::End(_)));
            ends.count() == count && feed.is_caught_up()
        });
        while feed.wait(Duration::from_millis(50)) {
            feed.poll(1, |_| {});
        }
    };
    (0..2).for_each(|_| run(&places[0]));
    let mut all = feed(Start::First);
    read_ends(&mut all, 2);
    assert!(!all.is_done());
    run(&places[1]);
    assert!(show(&finish(&mut all)).ends_with("end"));
    drop(all);
    assert_eq!(
        show(&finish(&mut feed(Start::First)))
            .matches("end")
            .count(),
        3
    );

    // For a live start, no earlier stream stands for a place.
    let mut live = feed(Start::Live);
    run(&places[0]);
    read_ends(&mut live, 1);
    assert!(!live.is_done());
    run(&places[1]);
    assert!(show(&finish(&mut live)).ends_with("end"));
}

#[test]
fn a_mirror_is_confirmed_only_as_far_as_its_bytes_are_compared() {
    let rig = Rig::new();
    let (_node, mut publisher) = rig.publisher("mirror=day", "t");
    send(&mut publisher, 4, 8);
    rig.await_stored(publisher.next_position());
    let (archives, stream) = (rig.archive.served_address(), publisher.stream());
    let at = |sequence| Position { stream, sequence };
    let mut stored = Context::new().unwrap().confirmations(archives, 1).unwrap();
    stored.track(at(0));
    for sequence in 0..2 {
        stored.expect(at(sequence), &[7; 8]);
        stored.wait_until(at(sequence + 1), TIMEOUT).unwrap();
        assert_eq!(stored.confirmed(stream), Some(0..sequence + 1));
    }
    stored.expect(at(2), &[7; 9]);
    let conflict = stored.wait_until(at(3), TIMEOUT).unwrap_err();
    assert!(
        conflict.to_string().contains("has another message"),
        "{conflict}"
    );
    assert_eq!(stored.confirmed(stream), Some(0..2));
    stored.untrack(stream);
    assert_eq!(stored.poll().unwrap(), 0);
}
