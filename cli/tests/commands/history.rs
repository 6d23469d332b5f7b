//! `sub` with archives.

use std::fs::File;
use std::thread::sleep;
use std::time::Duration;

use verbus_feeds::synthetic;

use crate::harness::*;

const ARCHIVE: &str = "archive @ store --serve shm://history";

fn start_archive(host: &Host) -> Running {
    let archive = host.start(ARCHIVE);
    archive.await_notice("serving history on");
    archive
}

fn publish(host: &Host, topic: &str, lines: &str) {
    let line = format!("pub @grace=0 {topic} --archive shm://history");
    host.run(&line, lines).exits(0);
}

fn sub(host: &Host, flags: &str) -> Ended {
    let line = format!("sub @grace=0 > --archive shm://history --until-end {flags}");
    host.run(&line, "")
}

/// A day of ITCH, which `VERBUS_FEED` can name, as the file `day`. Returns what a subscriber prints.
fn day(host: &Host, messages: usize) -> Vec<u8> {
    let made = || synthetic::itch_file(synthetic::Day::new(50).take(messages));
    let file = std::env::var_os("VERBUS_FEED").map_or_else(made, |it| std::fs::read(it).unwrap());
    host.write("day", file);
    let copy = host.start("sub shm://copy > --until-end --format len16 --show-topic");
    let line = "replay shm://copy?grace=0 day --speed max --wait-for 1";
    host.run(line, "").exits(0);
    copy.finish().stdout
}

fn joins_in_the_middle(host: &Host) {
    let expected = day(
        host,
        if host.address.starts_with("rdma") {
            5000
        } else {
            100_000
        },
    );
    let file = std::fs::read(host.path().join("day")).unwrap();
    let _archive = start_archive(host);
    let mut replay = host.start("replay @ - --speed max --wait-for 1");
    replay.feed(&file[..file.len() / 2]);
    let line =
        "sub @ > --archive shm://history --from start --until-end --format len16 --show-topic";
    let late = host.start(line);
    late.await_notice("connected");
    replay.feed(&file[file.len() / 2..]);
    replay.finish().exits(0);
    late.finish().exits(0).prints(expected).says("caught up");
}

on!(shm, tcp, udp_host, lab_rc, lab_xrc, lab_ud => fn a_late_subscriber_gets_the_whole_day(host: &Host) {
    joins_in_the_middle(host)
});

#[test]
fn so_does_one_in_a_group_that_loses_packets() {
    verbus_lab::namespaces::in_private_network(|| {
        verbus_lab::namespaces::lose(5, "lo");
        joins_in_the_middle(&Host::at("udp://239.1.1.1:7000?slow=block"));
    });
}

on!(shm, tcp, udp => fn kills_of_a_subscriber_and_of_its_archive_cost_nothing(host: &Host) {
    let expected = day(host, 100_000);
    let file = std::fs::read(host.path().join("day")).unwrap();
    let (mut archive, mut rng) = (start_archive(host), fastrand::Rng::with_seed(1));
    let mut replay = host.start(match host.address.contains("239.") {
        // A group waits this long for each archive that was killed.
        true => "replay @liveness=2s - --speed max --archive shm://history",
        false => "replay @ - --speed max --archive shm://history",
    });
    let resume = || {
        let mut command = host.command(
            "sub @slow=drop > --archive shm://history --from start --resume place --until-end --format len16 --show-topic",
        );
        let output = File::options().append(true).create(true).open(host.path().join("out"));
        Running::new(command.stdout(output.unwrap()))
    };
    for part in file.chunks(file.len().div_ceil(100)) {
        let subscriber = resume();
        replay.feed(part);
        sleep(Duration::from_millis(rng.u64(..50)));
        if rng.u8(..8) == 0 {
            archive.stop(Signal::KILL);
            archive = host.start(ARCHIVE);
        }
        subscriber.stop([Signal::TERM, Signal::KILL][rng.usize(..2)]);
    }
    let last = resume();
    replay.finish().exits(0);
    let mut last = last.finish();
    last.stdout = std::fs::read(host.path().join("out")).unwrap();
    last.exits(0).prints(expected);
});

on!(shm, tcp, udp => fn a_frozen_subscriber_holds_nobody_back_and_loses_nothing(host: &Host) {
    let (_archive, lines) = (start_archive(host), numbered_lines(50_000, 200));
    let slow = host.start("sub @slow=drop&ring=64KiB t --archive shm://history --until-end");
    let small = if host.address.contains("239.") { "history=64KiB" } else { "ring=64KiB" };
    let mut publisher = host.start(&format!("pub @{small} t --wait-for 2"));
    publisher.feed(&lines[..201]);
    slow.await_output(&lines[..201]).signal(Signal::STOP);
    publisher.feed(&lines[201..]);
    slow.signal(Signal::CONT);
    publisher.finish().exits(0);
    slow.finish().exits(0).prints(&lines).says("caught up");
});

#[test]
fn it_starts_at_a_time_a_position_or_the_last_values() {
    let host = &Host::shm();
    let _archive = start_archive(host);
    publish(host, "a", "1\n2\n3\n");
    let between = humantime::format_rfc3339_nanos(std::time::SystemTime::now());
    publish(host, "b", "4\n5\n");
    let all = sub(host, "--from start --show-position");
    let second = all.exits(0).text().lines().nth(1).unwrap();
    let position = second.strip_suffix("\t2").unwrap();
    sub(host, &format!("--from {position}"))
        .exits(0)
        .prints("2\n3\n4\n5\n");
    sub(host, &format!("--from {between}"))
        .exits(0)
        .prints("4\n5\n");
    sub(host, "--from 2001-02-03T04:05:06-05:00").prints("1\n2\n3\n4\n5\n");
    sub(host, "--from last --show-topic")
        .exits(0)
        .prints("a\t3\nb\t5\n");
    let line = "sub @ b --archive shm://history --from start --count 1";
    host.run(line, "").exits(0).prints("4\n");
    let line = "record @grace=0 > copy --archive shm://history --from start --until-end";
    host.run(line, "").exits(0).says("recorded 5 messages");
}

#[test]
fn one_archive_fills_the_gap_of_another() {
    let host = &Host::shm();
    let mut publisher = host.start("pub @ring=64KiB t --archive shm://whole");
    let _whole = host.start("archive @ other --serve shm://whole");
    let (lines, seen) = (
        numbered_lines(2000, 200),
        "sub @ t --archive shm://whole --from start",
    );
    publisher.feed(&lines);
    host.run(&format!("{seen} --count 2000"), "").exits(0);
    let late = start_archive(host);
    late.await_notice("connected");
    publisher.finish().exits(0);
    let alone = sub(host, "--from start");
    let kept = alone.text().lines().count();
    alone
        .exits(3)
        .says(&format!("gap: {} messages lost", 2000 - kept));
    sub(host, "--from start --archive shm://whole")
        .exits(0)
        .prints(&lines);
}

#[test]
fn no_one_archive_decides_where_a_stream_starts() {
    let host = &Host::shm();
    let _whole = host.start("archive @ other --serve shm://whole");
    let line = "pub @grace=0&mirror=day&first=5 t --archive shm://whole";
    let mut mirror = host.start(line);
    mirror.feed("1\n2\n");
    let seen = "sub @ t --archive shm://whole --from start --count 2 --show-position";
    let second = host
        .run(seen, "")
        .exits(0)
        .text()
        .lines()
        .nth(1)
        .unwrap()
        .replace("\t2", "");
    mirror.stop(Signal::KILL);
    let _late = start_archive(host);
    host.run(
        &format!("{} --archive shm://history", line.replace("=5", "=7")),
        "3\n",
    )
    .exits(0);
    sub(host, "--from start --archive shm://whole")
        .exits(0)
        .prints("1\n2\n3\n");
    publish(host, "t", "4\n");
    sub(host, &format!("--from {second} --archive shm://whole"))
        .exits(0)
        .prints("2\n3\n4\n");
}

#[test]
fn an_archive_of_another_address_is_warned_of_unless_its_streams_come_live() {
    let host = &Host::shm();
    let archive = start_archive(host);
    publish(host, "t", "1\n");
    sub(host, "--from start").exits(0).never_says("warning");
    let elsewhere = "sub shm://elsewhere t --archive shm://history --from start --until-end";
    host.run(elsewhere, "")
        .says("stores shm://test")
        .says("another feed");

    let _bridge = host.start("bridge @ shm://elsewhere");
    let mut publisher = host.start("pub @ t --wait-for 2");
    publisher.feed("2\n");
    host.run(
        "sub shm://none t --archive shm://history --from start --count 2",
        "",
    )
    .exits(0);
    let behind = host.start(elsewhere);
    behind.await_output("1\n2\n").await_notice("connected");
    archive.stop(Signal::TERM);
    publisher.feed("3\n");
    behind.await_output("1\n2\n3\n");
    publisher.finish().exits(0);
    behind.finish().exits(0).never_says("another feed");
}

#[test]
fn a_run_that_was_missed_comes_before_the_next() {
    let host = &Host::tcp();
    let _archive = start_archive(host);
    let frozen = host.start("sub @ t --archive shm://history --from start --count 3");
    publish(host, "t", "1\n");
    frozen.await_output("1\n").signal(Signal::STOP);
    publish(host, "t", "2\n");
    let mut third = host.start("pub @ t --wait-for 2");
    third.await_notice("connected");
    third.feed("3\n");
    frozen.signal(Signal::CONT);
    frozen.finish().exits(0).prints("1\n2\n3\n");
}

#[test]
fn a_live_start_resumes_with_nothing_older_though_no_archive_had_answered() {
    let host = &Host::shm();
    let archive = start_archive(host);
    publish(host, "t", "old\n");
    archive.stop(Signal::TERM).exits(0);
    let live = host.start("sub @ t --archive shm://history --resume place --count 1");
    let mut publisher = host.start("pub @ t --wait-for 1 --archive shm://history");
    publisher.feed("1\n2\n");
    live.finish().exits(0).prints("1\n");
    let _archive = start_archive(host);
    publisher.finish().exits(0);
    sub(host, "--resume place").exits(0).prints("2\n");
}

#[test]
fn a_rare_topic_keeps_its_place_ahead_of_retention() {
    let host = &Host::shm();
    let _archive = host.start(&format!("{ARCHIVE} --keep-size 64KiB"));
    let line = "sub @ rare --archive shm://history --from start --resume place";
    let rare = host.start(line);
    rare.await_notice("caught up");
    let mut publisher = host.start("pub @ common --wait-for 2");
    publisher.feed(numbered_lines(5000, 200));
    let place = || std::fs::read_to_string(host.path().join("place")).unwrap();
    wait_until(place, || place().contains(":5000,"));
    rare.stop(Signal::TERM).exits(0);
    publisher.finish().exits(0);
    host.run(&format!("{line} --until-end"), "")
        .exits(0)
        .says("0 lost");
}

#[test]
fn a_resume_file_keeps_its_place_before_a_message_that_was_not_written() {
    let host = &Host::shm();
    let _archive = start_archive(host);
    let line = "pub @grace=0 t --format len16 --archive shm://history";
    host.run(line, b"\0\x01a\0\x01\n\0\x01c").exits(0);
    sub(host, "--from start --resume place --count 1")
        .exits(0)
        .prints("a\n");
    sub(host, "--resume place").exits(1).says("newline");
    let place = std::fs::read_to_string(host.path().join("place")).unwrap();
    host.write("place", format!("\u{feff}{}\r\n\r\n", place.trim()));
    sub(host, "--resume place --format len16")
        .exits(0)
        .prints(b"\0\x01\n\0\x01c");
    sub(host, "--resume place").exits(0).prints("");
}

#[test]
fn bad_starts_and_files_are_refused() {
    let host = &Host::shm();
    host.run("sub @ t --from start", "")
        .exits(2)
        .says("--archive");
    sub(host, "--from 2027-01-04T14:30:00")
        .exits(2)
        .says("with its zone");
    sub(host, "--from 9000-01-01T00:00:00Z")
        .exits(2)
        .says("in the future");
    sub(host, "--archive udp://239.1.1.1:7000")
        .exits(2)
        .says("carries no requests");
    sub(host, "--from start --timeout 0.1")
        .exits(1)
        .says("waiting for an archive");
    for text in ["my notes\n", "resume:00c0ffee00c0ffee:17"] {
        host.write("place", text);
        sub(host, "--resume place")
            .exits(1)
            .says("place holds no place to resume from");
        assert_eq!(
            std::fs::read(host.path().join("place")).unwrap(),
            text.as_bytes()
        );
    }
    let first = host.start("sub @ t --archive shm://history --resume busy");
    wait_until(String::new, || {
        std::fs::read(host.path().join("busy")).is_ok_and(|it| !it.is_empty())
    });
    sub(host, "--resume busy")
        .exits(1)
        .says("in use by another subscriber");
    first.stop(Signal::TERM).exits(0);
}
