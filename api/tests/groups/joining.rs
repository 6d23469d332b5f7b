//! Publishers and subscribers come and go.

use std::sync::mpsc;
use std::thread::sleep;
use std::time::Duration;

use verbus::Event;
use verbus_lab::namespaces::{host, in_private_network, sh};
use verbus_lab::wait_for;

use crate::support::{GROUP, Reader, TIMEOUT, Tally, await_event, node, publish, publish_all};

/// A subscriber that takes as long to read a heartbeat as the stream is old counts as early.
const AGE: Duration = Duration::from_millis(500);

#[test]
fn a_late_subscriber_starts_live_or_from_the_oldest_and_learns_earlier_topics() {
    in_private_network(|| {
        let node = node(GROUP, "grace=0&mtu=512");
        let topic = |number| node.publisher(&format!("topic.{number}")).unwrap();
        (0..2000).for_each(|number| publish(&mut topic(number), number..number + 1, 8));
        node.flush(TIMEOUT).unwrap();
        sleep(AGE);
        let (mut live, mut oldest) = (Reader::new(GROUP, ""), Reader::new(GROUP, "join=oldest"));
        topic(0).wait_for_subscribers(2, TIMEOUT).unwrap();
        publish(&mut topic(1234), 2000..2001, 8);
        assert!(live.subscriber.wait(TIMEOUT));
        let mut heard = Vec::new();
        wait_for("the message", || {
            live.subscriber
                .poll(1, |item| heard.push(format!("{item:?}")));
            heard.first().cloned()
        });
        assert!(
            heard[0].contains("topic.1234") && heard[0].contains("2000"),
            "{heard:?}"
        );
        node.close().unwrap();
        assert_eq!(oldest.read_to_end(), Tally::whole(0..2001));
    });
}

#[test]
fn the_oldest_message_is_a_whole_one_even_if_the_history_starts_inside_another() {
    in_private_network(|| {
        let node = node(GROUP, "grace=0&history=64KiB&mtu=1024");
        let mut publisher = node.publisher("t").unwrap();
        publish(&mut publisher, 0..100, 10_000);
        node.flush(TIMEOUT).unwrap();
        sleep(AGE);
        let mut reader = Reader::new(GROUP, "join=oldest");
        publisher.wait_for_subscribers(1, TIMEOUT).unwrap();
        node.close().unwrap();
        let tally = reader.read_to_end();
        assert!((90..99).contains(&tally.first), "{tally:?}");
        assert_eq!(tally, Tally::whole(tally.first..100));
    });
}

#[test]
fn many_publishers_share_a_group_and_are_told_apart() {
    in_private_network(|| {
        let mut reader = Reader::new(GROUP, "");
        let publishers = [0; 5]
            .map(|_| std::thread::spawn(|| publish_all(&node(GROUP, ""), &[(0..20_000, 40)])));
        reader.read_until(|reader| reader.streams.values().filter(|it| it.has_ended).count() == 5);
        for publisher in publishers {
            assert_eq!(
                reader.streams[&publisher.join().unwrap()],
                Tally::whole(0..20_000)
            );
        }
    });
}

#[test]
fn a_publisher_counts_its_subscribers_as_they_come_and_go() {
    in_private_network(|| {
        let node = node(GROUP, "");
        let publisher = node.publisher("t").unwrap();
        let onlooker = Reader::new(GROUP, "counted=off");
        await_event(&onlooker.node, "connected");
        let readers = [(); 3].map(|()| Reader::new(GROUP, ""));
        publisher.wait_for_subscribers(3, TIMEOUT).unwrap();
        drop(readers);
        wait_for("them to leave", || {
            (publisher.subscribers() == 0).then_some(())
        });
        assert!(matches!(
            await_event(&node, "left"),
            Event::PeerDown { cause: None, .. }
        ));
    });
}

#[test]
fn a_publisher_that_vanishes_and_starts_again_is_reported_long_before_the_liveness_time() {
    in_private_network(|| {
        let (read, is_read) = mpsc::channel();
        let subscriber = host(3, move || {
            let mut reader = Reader::new(GROUP, "liveness=600s");
            reader.read_count(10);
            read.send(()).unwrap();
            reader.read_until(|reader| reader.interruptions == 1);
            reader.read_count(30);
            (
                await_event(&reader.node, "publisher restarted"),
                reader.streams,
            )
        });
        let vanishing = host(1, move || {
            let mut publisher = node(GROUP, "linger=1ms").publisher("t").unwrap();
            publisher.wait_for_subscribers(1, TIMEOUT).unwrap();
            publish(&mut publisher, 0..10, 8);
            is_read.recv().unwrap();
            sh("ip link set eth0 down");
            publisher.stream()
        });
        let first = vanishing.join().unwrap();
        let restarted = host(2, move || {
            let mut publisher = node(GROUP, "").publisher("t").unwrap();
            publish(&mut publisher, 0..20, 8);
            (publisher.stream(), subscriber.join().unwrap())
        });
        let (second, (event, streams)) = restarted.join().unwrap();
        assert!(
            matches!(event, Event::Restarted { previous, stream, .. } if (previous, stream) == (first, second))
        );
        assert_eq!(
            [first, second].map(|id| (streams[&id].first, streams[&id].delivered)),
            [(0, 10), (0, 20)]
        );
    });
}

#[test]
fn a_stream_that_was_given_up_goes_on_where_it_stopped() {
    in_private_network(|| {
        let mut reader = Reader::new(GROUP, "liveness=1s");
        let node = node(GROUP, "");
        let mut publisher = node.publisher("t").unwrap();
        publish(&mut publisher, 0..10, 8);
        reader.read_count(10);
        verbus_lab::namespaces::lose(100, "lo");
        publish(&mut publisher, 10..20, 8);
        reader.read_until(|reader| reader.interruptions > 0);
        sh("nft delete table netdev loss");
        reader.read_count(20);
        node.close().unwrap();
        assert_eq!(reader.read_to_end(), Tally::whole(0..20));
    });
}
