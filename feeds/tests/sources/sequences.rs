//! Duplicates, gaps and restarts, in captures.

use verbus_feeds::Counts;
use verbus_feeds::synthetic::{Day, Heard, mold_end, mold_packet, pcap, udp_frame};

use crate::{SESSION, day, read, topics};

const A: u16 = 5000;
const B: u16 = 5001;

/// Reads a capture of these ports' packets, `spacing` nanoseconds apart.
fn spaced(spacing: u64, packets: impl IntoIterator<Item = (u16, Vec<u8>)>) -> (Heard, Counts) {
    let frame = |(port, packet): (u16, Vec<u8>)| {
        udp_frame(format!("239.1.1.1:{port}").parse().unwrap(), &packet)
    };
    read(&pcap(
        (0..)
            .map(|index| index * spacing)
            .zip(packets.into_iter().map(frame)),
    ))
}

fn heard(packets: impl IntoIterator<Item = (u16, Vec<u8>)>) -> (Heard, Counts) {
    spaced(1000, packets)
}

/// Messages `first` up to `end` of `all`, which count from 1.
fn mold(all: &[Vec<u8>], first: usize, end: usize) -> Vec<u8> {
    mold_packet(SESSION, first as u64, &all[first - 1..end - 1])
}

fn other_day(messages: usize) -> Vec<Vec<u8>> {
    Day::new(3).spaced(7).skip(1).take(messages).collect()
}

pub fn iex(first: u64, sent: u64, messages: &[&[u8]]) -> Vec<u8> {
    let blocks: Vec<u8> = messages
        .iter()
        .flat_map(|it| [&(it.len() as u16).to_le_bytes(), *it].concat())
        .collect();
    let sizes = [blocks.len() as u16, messages.len() as u16]
        .map(u16::to_le_bytes)
        .concat();
    [
        &b"\x01\x00\x04\x80\x01\x00\x00\x00\x00\x00\x81\x43"[..],
        &sizes,
        &[0, first, sent].map(u64::to_le_bytes).concat(),
        &blocks,
    ]
    .concat()
}

#[test]
fn lines_that_lose_lag_repeat_and_pack_differently_give_what_either_had() {
    let all = day(600);
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut packets, mut had) = (vec![(0, A, mold(&all, 1, 1))], vec![false; all.len()]);
        for port in [A, B] {
            let (mut first, lag) = (1, random.usize(1..60));
            while first <= all.len() {
                let end = (first + random.usize(..6)).min(all.len() + 1);
                for _ in 0..[0, 1, 1, 1, 2][random.usize(..5)] {
                    // A heartbeat at 1 that comes after messages would announce a restart.
                    let jitter = if end == 1 { 0 } else { random.usize(1..12) };
                    packets.push((first + lag + jitter, port, mold(&all, first, end)));
                    had[first - 1..end - 1].fill(true);
                }
                first = end;
            }
        }
        packets.push((usize::MAX, B, mold_end(SESSION, 601)));
        packets.sort_by_key(|packet| packet.0);
        let (heard, counts) = heard(packets.into_iter().map(|(_, port, packet)| (port, packet)));

        let mut got: Vec<_> = heard.payloads().into_iter().map(Some).collect();
        for (at, count) in heard.gaps.iter().rev() {
            got.splice(at..at, vec![None; *count as usize]);
        }
        let expected = all
            .iter()
            .zip(had)
            .map(|(message, had)| had.then_some(&message[..]));
        assert!(
            got.into_iter().eq(expected) && counts.restarts == 0,
            "seed {seed}: {counts}"
        );
    }
}

#[test]
fn a_hole_is_given_up_in_time_and_its_late_packet_is_counted() {
    let all = day(5);
    let (heard, counts) = spaced(
        2_000_000_000,
        [1, 3, 4, 2, 5].map(|at| (A, mold(&all, at, at + 1))),
    );
    assert_eq!(
        (
            heard.all.len(),
            &heard.gaps[..],
            counts.late,
            counts.restarts
        ),
        (4, &[(1, 1)][..], 1, 0)
    );
}

#[test]
fn a_gap_of_millions_is_one_gap() {
    let (heard, _) =
        heard([14_000_000, 19_000_001].map(|first| (A, mold_packet(SESSION, first, &day(1)))));
    assert_eq!(
        (heard.all.len(), &heard.gaps[..]),
        (2, &[(1, 5_000_000)][..])
    );
}

#[test]
fn a_long_feed_that_is_repeated_whole_is_dropped() {
    let all = day(80_000);
    let pass = (1..=80_000)
        .step_by(40)
        .map(|first| (A, mold(&all, first, first + 40)));
    let (heard, counts) = heard(pass.clone().chain(pass));
    assert_eq!(
        (heard.all.len(), counts.duplicates, counts.restarts),
        (80_000, 80_000, 0)
    );
}

#[test]
fn other_messages_under_old_numbers_are_a_restart_which_a_lagging_line_follows() {
    let (old, new) = (day(6), other_day(6));
    let a = [
        mold(&old, 1, 4),
        mold(&old, 4, 7),
        mold(&new, 3, 5),
        mold(&new, 5, 7),
    ];
    let b = [
        mold(&old, 1, 4),
        mold(&old, 4, 7),
        mold(&new, 1, 3),
        mold(&new, 3, 5),
    ];
    let (heard, counts) = heard(a.map(|it| (A, it)).into_iter().chain(b.map(|it| (B, it))));
    assert_eq!(heard.payloads(), [old, new].concat());
    assert_eq!(
        (counts.restarts, counts.duplicates, heard.gaps.len()),
        (1, 8, 0)
    );
}

#[test]
fn a_restart_is_seen_by_a_capture_that_began_mid_session() {
    let (heard, counts) =
        heard([9_000_000, 3].map(|first| (A, mold_packet(SESSION, first, &day(2)))));
    assert_eq!(
        (heard.all.len(), counts.restarts, &heard.gaps[..]),
        (4, 1, &[(2, 2)][..])
    );
}

#[test]
fn a_heartbeat_at_one_is_a_restart_only_if_the_messages_follow_it() {
    let all = day(4);
    let [beat, early, late] = [mold(&all, 1, 1), mold(&all, 1, 3), mold(&all, 3, 5)];
    let (heard, counts) =
        heard([&early, &beat, &late, &late, &beat, &early, &late].map(|it| (A, it.clone())));
    assert_eq!(heard.payloads(), [&all[..], &all].concat());
    assert_eq!((counts.restarts, counts.duplicates), (1, 2));
}

#[test]
fn a_new_session_follows_all_of_the_old_one() {
    let all = day(4);
    let next = mold_packet(b"SESSION002", 2, &all[1..2]);
    let (heard, _) = heard([mold(&all, 1, 2), mold(&all, 3, 5), next].map(|it| (A, it)));
    assert_eq!(heard.payloads(), [0, 2, 3, 1].map(|at| &all[at][..]));
    assert_eq!(heard.gaps, [(1, 1), (3, 1)]);
}

#[test]
fn feeds_that_only_share_a_session_name_are_kept_apart() {
    let (one, two) = (day(4), other_day(4));
    let (heard, counts) = heard(
        [1, 3]
            .into_iter()
            .flat_map(|at| [(A, mold(&one, at, at + 2)), (B, mold(&two, at, at + 2))]),
    );
    assert_eq!((heard.all.len(), counts), (8, Counts::default()));
}

#[test]
fn iex_goes_by_symbol_and_its_clock_tells_restarts_from_repeats() {
    let (event, trade, new) = (
        &b"SO12345678"[..],
        &b"T 12345678BRK.B   and the rest"[..],
        &b"? 12345678ACME    "[..],
    );
    let run = |time| {
        [
            iex(1, time, &[]),
            iex(1, time + 1, &[event, trade]),
            iex(3, time + 2, &[new]),
        ]
    };
    let without_heartbeat = run(30).into_iter().skip(1);
    let packets = [run(10), run(10), run(20), run(20)]
        .into_iter()
        .flatten()
        .chain(without_heartbeat)
        .chain([iex(9, 40, &[])]);
    let (heard, counts) = heard(packets.flat_map(|it| [(A, it.clone()), (B, it)]));
    assert_eq!(heard.payloads(), [event, trade, new].repeat(3));
    assert_eq!(
        topics(&heard)[..3],
        ["iex._market", "iex.BRK_B", "iex._market"]
    );
    assert_eq!(
        (counts.restarts, counts.unknown, &heard.gaps[..]),
        (2, 3, &[(9, 5)][..])
    );
}
