//! `--archive` at the commands that publish.

use crate::harness::{Host, Running, Signal, numbered_lines};
use crate::recordings::write_recording;

fn archive(host: &Host, name: &str, flags: &str) -> Running {
    let archive = host.start(&format!("archive @ {name} --serve shm://{name} {flags}"));
    archive.await_notice("serving history on");
    archive
}

/// Checks that the archive has just these lines.
#[track_caller]
fn assert_stored(host: &Host, name: &str, lines: &str) {
    let line = format!("sub @ t --archive shm://{name} --from start --until-end");
    host.start(&line).finish().exits(0).prints(lines);
}

on!(shm, tcp => fn killing_the_archives_loses_nothing(host: &Host) {
    let lines = numbered_lines(3000, 100);
    let _b = archive(host, "b", "");
    let mut publisher = host.start("pub @ring=64KiB&grace=0 t --slow drop --archive shm://a --archive shm://b");
    // Each part is more than the ring holds, and all come while the archive is down or dying.
    for (run, part) in lines.as_bytes().chunks(600 * 101).enumerate() {
        publisher.feed(part);
        let a = archive(host, "a", "");
        let count = 600 * run + 300;
        host.run(&format!("sub @ t --archive shm://a --from start --count {count}"), "").exits(0);
        a.stop(Signal::KILL).never_says("gap");
    }
    let _a = archive(host, "a", "");
    publisher.finish().exits(0);
    assert_stored(host, "a", &lines);
});

#[test]
fn what_is_unconfirmed_is_a_failure_that_names_the_archive() {
    let host = Host::shm();
    let _a = archive(&host, "a", "");
    let both = "pub @grace=0 t --archive shm://a --archive shm://b";
    host.run(&format!("{both} --copies 1"), "0\n").exits(0);
    let late = host.run(&format!("{both} --timeout 0.3"), "0\n");
    late.exits(1).says("timed out").says("shm://b");
    host.run(&format!("{both} --copies 3"), "")
        .exits(2)
        .says("at most the 2");
    host.run("pub @ t --copies 1", "")
        .exits(2)
        .says("--archive");
    let twice = host.run("pub @grace=0 t --archive shm://a --archive shm://a", "0\n");
    twice.exits(2).says("are one archive");
    host.run("bridge shm://up @ t --archive shm://a", "")
        .exits(2)
        .says("patterns");
}

#[test]
fn a_gap_at_the_archive_is_an_error_and_the_rest_is_still_confirmed() {
    let host = Host::shm();
    let _a = archive(&host, "a", "");
    let mut late = host.start("pub @mirror=day&first=2&grace=0 t --wait-for 1");
    late.feed("2\n");
    host.run("sub @ t --archive shm://a --from start --count 1", "")
        .exits(0);
    let whole = host.run(
        "pub @mirror=day&grace=0 t --archive shm://a",
        "0\n1\n2\n3\n",
    );
    whole
        .exits(1)
        .says("shm://a lacks messages 0 to 1")
        .says("have not confirmed 2 messages");
}

#[test]
fn a_mirror_is_confirmed_only_where_the_archive_has_its_bytes() {
    let (host, lines) = (Host::shm(), numbered_lines(10_000, 20));
    let (line, a) = (
        "pub @mirror=day&grace=0 t --archive shm://a",
        archive(&host, "a", ""),
    );
    host.run(line, &lines).exits(0);
    // After a restart it has only its disk to compare with.
    a.stop(Signal::TERM);
    let _a = archive(&host, "a", "");
    let last = lines.lines().last().unwrap();
    (host.run(line, lines.replace(last, "other")).exits(1))
        .says("shm://a: this archive has another message under")
        .says(":9999,");
    host.run(line, &lines).exits(0);
    assert_stored(&host, "a", &lines);
}

#[test]
fn a_replay_waits_for_a_late_archive_and_its_own_gaps_are_no_error() {
    let host = Host::shm();
    write_recording(&host, "a5 b0 a6 a7+2 b! a9 a. c0+3 c3 c.");
    let replay = host.start("replay @grace=0 r.mcap --speed max --archive shm://a");
    replay.await_notice("listening on");
    let _a = archive(&host, "a", "");
    replay.finish().exits(3).never_says("error");
}

#[test]
fn a_bridge_holds_its_source_back_for_the_archive() {
    let (host, lines) = (Host::shm(), numbered_lines(3000, 100));
    let bridge = host.start("bridge shm://up @ring=64KiB&grace=0 --until-end --archive shm://a");
    host.run("pub shm://up t --wait-for 1", &lines).exits(0);
    let a = archive(&host, "a", "--until-end");
    bridge.finish().exits(0);
    a.finish().exits(0);
    let _a = archive(&host, "a", "");
    assert_stored(&host, "a", &lines);
}

#[test]
fn a_bridge_that_is_stopped_fails_if_anything_is_unconfirmed() {
    let host = Host::shm();
    let sub = host.start("sub @ t");
    let bridge = host.start("bridge shm://up @grace=0 --archive shm://a --wait-for 1");
    host.run("pub shm://up t --wait-for 1", "0\n").exits(0);
    sub.await_output("0\n");
    bridge
        .stop(Signal::INT)
        .exits(1)
        .says("have not confirmed 1 message");
}
