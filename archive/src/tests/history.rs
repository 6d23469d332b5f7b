//! The replies, against what was stored.

use std::collections::BTreeMap;

use fastrand::Rng;
use verbus_proto::history::wire::{Catalogue, Point, REPLY_LEN, State, Version};
use verbus_proto::wire::topic::matches;
use verbus_recording::Ending;

use super::rig::{Got, Rig, all_numbered, numbered, small_segments};
use super::simulated_disk::SimulatedDisk;
use crate::store::disk::{Access, Disk};
use crate::{Archive, Compression};

const PATTERNS: [&[&str]; 5] = [
    &[">"],
    &["a.*"],
    &["none"],
    &["*.1", "b.2"],
    &["a.0", "a.1", "a.2", "b.3", "c.>"],
];

fn extent(got: &Got) -> (u64, u64, u64) {
    match got {
        Got::Message((stream, sequence), ..) => (*stream, *sequence, sequence + 1),
        Got::Gap(stream, numbers) => (*stream, numbers.start, numbers.end),
    }
}

fn fits(got: &Got, patterns: &[&str]) -> bool {
    !matches!(got, Got::Message(_, topic, _) if !patterns.iter().any(|it| matches(it, topic)))
}

#[test]
fn every_start_and_pattern_gets_what_was_stored_in_its_order() {
    for seed in 0..12 {
        let (mut rng, disk) = (Rng::with_seed(seed), SimulatedDisk::default());
        let compression =
            [Compression::None, Compression::Lz4, Compression::Zstd][seed as usize % 3];
        let settings = small_segments().compression(compression);
        let mut rig = Rig::open(&disk, &settings).unwrap();
        // The third crosses the 32 bits that MCAP has for a number.
        let firsts = [0, 77, (1 << 32) - 50];
        let (mut next, mut stored) = (firsts, Vec::new());
        for step in 0..600 {
            let index = if step < 3 { step } else { rng.usize(..3) };
            let (stream, sequence) = (index as u64 + 1, next[index]);
            let topic = format!("{}.{}", rng.char('a'..='c'), rng.u8(..4));
            let len = if rng.u8(..200) == 0 {
                REPLY_LEN
            } else {
                rng.usize(..40)
            };
            let got = match rng.u8(..20) {
                0 => Got::Gap(stream, sequence..sequence + rng.u64(1..9)),
                _ => Got::Message((stream, sequence), topic, vec![step as u8; len]),
            };
            rig.now = 1000 * step as u64;
            rig.add(0, &got);
            next[index] = extent(&got).2;
            stored.push(got);
            if rng.u8(..8) == 0 || step == 599 {
                rig.flush().unwrap();
                if rng.u8(..20) == 0 {
                    rig = Rig::open(&disk, &settings).unwrap();
                }
            }
        }
        for _ in 0..20 {
            let (step, patterns) = (rng.usize(..600), PATTERNS[rng.usize(..PATTERNS.len())]);
            let (stream, first, _) = extent(&stored[step]);
            let point = [
                Point::Time(1000 * step as u64),
                Point::Position((stream, first)),
            ][rng.usize(..2)];
            let from = Vec::from_iter(rig.streams(point).iter().map(|it| (it.stream, it.at)));
            let mut expected: Vec<Got> = Vec::new();
            for got in stored[step..].iter().filter(|it| fits(it, patterns)) {
                match (got, expected.last_mut()) {
                    (Got::Gap(a, new), Some(Got::Gap(b, old)))
                        if (a, new.start) == (b, old.end) =>
                    {
                        old.end = new.end
                    }
                    _ => expected.push(got.clone()),
                }
            }
            assert!(
                rig.read_matching(&from, patterns) == expected,
                "seed {seed}, {point:?}"
            );

            let is_last = |(index, got): &(usize, &Got)| {
                let has_topic = |it: &Got| matches!((it, got), (Got::Message(_, a, _), Got::Message(_, b, _)) if a == b);
                fits(got, patterns) && !stored[index + 1..].iter().any(has_topic)
            };
            let last = stored
                .iter()
                .enumerate()
                .filter(is_last)
                .map(|it| it.1.clone());
            assert!(
                rig.last(&[], patterns) == Vec::from_iter(last),
                "seed {seed}"
            );
        }
        for (point, expected) in [
            (Point::First, firsts),
            (Point::End, next),
            (Point::Time(u64::MAX), next),
        ] {
            let by_order =
                BTreeMap::from_iter(rig.streams(point).iter().map(|it| (it.order, it.at)));
            assert_eq!(Vec::from_iter(by_order.into_values()), expected);
        }
    }
}

#[test]
fn a_position_is_stored_once_and_never_after_its_stream_s_end() {
    let disk = SimulatedDisk::default();
    let mut rig = Rig::new(&disk);
    rig.publish(1, 0..5);
    rig.publish(2, 0..5);
    rig.chunker.ending(2, 0, Ending::End);
    rig.flush().unwrap();
    for mut rig in rig.and_restarted(&disk, &small_segments()) {
        for position in [(1, 3), (1, 4), (2, 5), (3, u64::MAX)] {
            rig.add(0, &Got::Message(position, "other".into(), Vec::new()));
        }
        rig.add(0, &Got::Gap(1, 0..5));
        assert!(rig.chunker.is_empty());
        rig.assert_warned(&["0000000000000001:3", "0000000000000002:5", "run out"]);
        assert_eq!(rig.chunker.totals.lost, 4);
    }
}

#[test]
fn numbers_that_are_passed_over_are_a_gap_unless_the_stream_s_own_relay_filtered_them() {
    let mut rig = Rig::new(&SimulatedDisk::default());
    let [a, b, c, d] = [0, 5, 10, 15].map(|it| numbered((1, it)));
    rig.add(7, &a);
    rig.add(7, &b);
    rig.chunker.ending(1, 7, Ending::Interrupted);
    rig.add(8, &c);
    rig.add(8, &d);
    rig.flush().unwrap();
    assert_eq!(
        rig.read(1, 0),
        [a, b, Got::Gap(1, 6..10), c, Got::Gap(1, 11..15), d]
    );
    assert_eq!(rig.streams(Point::End)[0].scope, 7);
}

#[test]
fn a_confirmation_stops_at_each_gap() {
    let mut rig = Rig::new(&SimulatedDisk::default());
    assert_eq!(rig.confirmed((1, 3)), (3, 3));
    rig.publish(1, 10..20);
    rig.publish(1, 30..40);
    rig.assert_warned(&["gap: 10 messages from 0000000000000001:20"]);
    rig.store.sync().unwrap();
    let confirmed = [0, 10, 25, 30, 50].map(|from| rig.confirmed((1, from)));
    assert_eq!(confirmed, [(0, 10), (20, 30), (25, 30), (40, 40), (50, 50)]);
    // However many there are, none is forgotten.
    (0..1000).for_each(|it| rig.add(0, &numbered((1, 41 + 2 * it))));
    rig.flush().and_then(|()| rig.store.sync()).unwrap();
    assert!(
        (0..1000)
            .map(|it| 40 + 2 * it)
            .all(|it| rig.confirmed((1, it)).0 == it)
    );
    assert_eq!(rig.confirmed((1, 2039)), (2040, 2040));
}

#[test]
fn the_catalogue_has_only_what_has_changed_in_this_run() {
    let disk = SimulatedDisk::default();
    let mut rig = Rig::new(&disk);
    let ask = |rig: &mut Rig, since| {
        Catalogue::decode(&rig.answers.streams(since, Point::End).unwrap()).unwrap()
    };
    rig.publish(1, 0..5);
    rig.publish(2, 0..5);
    let version = ask(&mut rig, Version::default()).version;
    assert_eq!(
        ask(&mut rig, version),
        Catalogue {
            version,
            ..Catalogue::default()
        }
    );
    rig.chunker.ending(1, 0, Ending::Interrupted);
    rig.flush().unwrap();
    let changed = ask(&mut rig, version).streams;
    assert_eq!(
        Vec::from_iter(changed.iter().map(|it| (it.stream, it.state))),
        [(1, State::Interrupted)]
    );
    assert_eq!(ask(&mut Rig::new(&disk), version).streams.len(), 2);
}

#[test]
fn a_pattern_that_matches_nothing_costs_bounded_work() {
    let disk = SimulatedDisk::default();
    let mut rig = Rig::open(&disk, &Archive::new("folder")).unwrap();
    for sequence in 0..64 {
        rig.add(
            0,
            &Got::Message((1, sequence), "large".into(), vec![0; 100_000]),
        );
        rig.flush().unwrap();
    }
    disk.state().bytes_read = 0;
    assert!(rig.answers.read(&[(1, 0)], &["other"]).unwrap().1);
    assert!(disk.state().bytes_read < 1_200_000);
    assert_eq!(rig.read_matching(&[(1, 0)], &["other"]), []);
}

#[test]
fn there_may_be_more_topics_than_mcap_has_channels() {
    let (disk, settings) = (SimulatedDisk::default(), Archive::new("folder"));
    let mut rig = Rig::open(&disk, &settings).unwrap();
    let message = |it: u64| Got::Message((1, it), format!("option.{it}"), it.to_le_bytes().into());
    let all = Vec::from_iter((0..70_000).map(message));
    for some in all.chunks(5000) {
        some.iter().for_each(|it| rig.add(0, it));
        rig.flush().unwrap();
    }
    rig.publish(2, 0..3);
    for mut rig in rig.and_restarted(&disk, &settings) {
        assert!(rig.read(1, 0) == all && rig.last(&[], &["option.*"]) == all);
        assert_eq!(
            rig.read_matching(&[(1, 0)], &["option.5", "option.69999"]),
            [5, 69_999].map(message)
        );
        assert_eq!(rig.last(&[(1, 70_000)], &[">"]), all_numbered(2, 0..3));
    }
}

#[test]
fn last_values_beyond_the_memory_limit_are_served_from_a_file() {
    let (disk, settings) = (SimulatedDisk::default(), Archive::new("folder"));
    let mut rig = Rig::open(&disk, &settings).unwrap();
    let value = |sequence: u64, topic: u64| {
        let bytes = vec![sequence as u8; (1 << 20) - sequence as usize];
        Got::Message((1, sequence), format!("t{topic}"), bytes)
    };
    let topics = (0..35).chain([33; 5]).chain([34, 0]);
    let stored = Vec::from_iter((0..).zip(topics).map(|(sequence, it)| value(sequence, it)));
    for message in &stored {
        rig.add(0, message);
        rig.flush().unwrap();
    }
    let last = [&stored[1..33], &stored[39..]].concat();
    for _ in 0..2 {
        assert!(rig.last(&[], &[">"]) == last);
        // Three values, and the slot in which the next replaces one.
        let file = disk.open("archive.last", Access::Read).unwrap();
        assert!((3 << 20..=4 << 20).contains(&file.size().unwrap()));
        rig.writer.close().unwrap();
        rig = Rig::open(&disk, &settings).unwrap();
    }
}
