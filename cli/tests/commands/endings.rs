//! How streams start and end, and how commands stop.

use std::io::{BufRead, BufReader};
use std::time::Instant;

use crate::harness::{Host, Running, Signal, numbered_lines, wait_until};

on!(shm, tcp => fn wait_send_one_and_exit_loses_nothing(host: &Host) {
    let subscriber = host.start(&format!("sub @{} t --count 100", quick(host)));
    let expected = numbered_lines(100, 2);
    for line in expected.lines() {
        host.run("pub @ t --wait-for 1", line).exits(0);
    }
    subscriber.finish().exits(0).prints(expected);
});

/// Options that make a subscriber find each new publisher soon.
fn quick(host: &Host) -> &'static str {
    if host.address.starts_with("shm") {
        ""
    } else {
        "redial=5ms"
    }
}

on!(shm, tcp, lab_rc => fn a_publisher_may_exit_before_its_subscriber_has_read(host: &Host) {
    let mut publisher = host.start("pub @linger=100ms t --wait-for 1");
    let subscriber = host.start("sub @ t --until-end");
    publisher.feed("first\n");
    subscriber.await_output("first\n").signal(Signal::STOP);
    let rest = numbered_lines(1000, 20);
    publisher.feed(&rest);
    publisher.close_input();
    // On a network it may have to stay for the subscriber, and then for longer than `linger`.
    let start = Instant::now();
    wait_until(String::new, || {
        !publisher.is_running() || start.elapsed().as_millis() > 500
    });
    subscriber.signal(Signal::CONT);
    subscriber.finish().exits(0).prints(format!("first\n{rest}"));
    publisher.finish().exits(0);
});

#[test]
fn until_end_waits_for_every_publisher() {
    let host = Host::shm();
    let subscriber = host.start("sub @ > --until-end");
    let mut silent = host.start("pub @ late --wait-for 1");
    subscriber.await_notice("connected");
    host.run("pub @ early --wait-for 1", "a").exits(0);
    subscriber.await_notice("ended");
    silent.feed("b");
    silent.finish().exits(0);
    subscriber.finish().exits(0).prints("a\nb\n");
}

#[test]
fn count_stops_at_exactly_that_many() {
    let host = Host::shm();
    let subscriber = host.start("sub @ t --count 3");
    host.run("pub @ t --wait-for 1", numbered_lines(5000, 1))
        .exits(0);
    subscriber.finish().exits(0).prints("0\n1\n2\n");
}

on!(shm, tcp => fn each_wait_can_time_out(host: &Host) {
    let place = &host.address;
    host.run("sub @ t --timeout 0.1", "").exits(1).says(place).says("waiting for a publisher");
    let publisher = host.run("pub @ t --wait-for 2 --timeout 0.1", "x");
    publisher.exits(1).says(place).says("waiting for 2 subscribers; 0 came");
    for lanes in [1, 2] {
        let server = host.run(&format!("serve @ s --timeout 0.1 --lanes {lanes}"), "");
        server.exits(1).says("waiting for a request");
    }
    host.run("request @ s x --timeout 0.1", "").exits(1).says(place).says("never sent");
});

on!(shm, tcp, udp, lab_rc => fn an_interrupted_publisher_does_not_end_its_stream(host: &Host) {
    for signal in [Signal::INT, Signal::TERM] {
        let mut publisher = host.start("pub @ t --wait-for 1");
        let subscriber = host.start("sub @ t --until-end");
        publisher.feed("part\n");
        subscriber.await_output("part\n");
        publisher.stop(signal).exits(1).says("published 1 message ").says("interrupted");
        subscriber.finish().exits(1).prints("part\n").says("before the end of its stream");
    }
});

on!(shm, tcp, lab_rc => fn a_publisher_fails_if_an_awaited_subscriber_is_lost(host: &Host) {
    for (signal, status) in [(Signal::KILL, 1), (Signal::TERM, 0)] {
        let mut publisher = host.start("pub @ t --wait-for 1");
        let subscriber = host.start("sub @ t");
        publisher.feed("first\n");
        subscriber.await_output("first\n").signal(signal);
        publisher.await_notice("left");
        publisher.feed("second\n");
        let ended = publisher.finish();
        match status {
            0 => ended.exits(0).never_says("undelivered"),
            _ => ended.exits(1).says("undelivered"),
        };
    }
});

#[test]
fn a_bridge_passes_on_positions_and_breaks() {
    let host = Host::shm();
    let direct = host.start("sub @ > --until-end --show-position --show-topic");
    let behind = host.start("sub shm://behind > --until-end --show-position --show-topic");
    let bridge = host.start("bridge @ shm://behind --wait-for 1 --until-end");
    host.run(
        "pub @ t --wait-for 2 --format len16",
        b"\0\x01a\0\x01b\0\x09cut",
    )
    .exits(1);
    let direct = direct.finish();
    let (stream, _) = direct.text().split_once(':').unwrap();
    let expected = format!("{stream}:0\tt\ta\n{stream}:1\tt\tb\n");
    direct.exits(1).prints(&expected);
    behind.finish().exits(1).prints(&expected);
    bridge.finish().exits(1);
}

on!(shm, tcp => fn ctrl_c_ends_every_wait(host: &Host) {
    let waiting = host.start("pub @ t --wait-for 1");
    waiting.await_notice("waiting for");
    waiting.stop(Signal::INT).exits(1).never_says("could not finish");

    let mut publisher = host.start("pub @ t --wait-for 2");
    let [open_ended, unfinished] = ["", "--count 2"].map(|end| host.start(&format!("sub @ t {end}")));
    publisher.feed("x\n");
    open_ended.await_output("x\n");
    unfinished.await_output("x\n");
    open_ended.stop(Signal::INT).exits(0).says("received 1 message ");
    unfinished.stop(Signal::TERM).exits(1).says("interrupted before the end");
});

#[test]
fn ctrl_c_ends_a_subscriber_whose_output_is_stuck() {
    let host = Host::shm();
    host.write("input", numbered_lines(100_000, 99));
    let (_unread, pipe) = std::io::pipe().unwrap();
    let subscriber = Running::new(host.command("sub @ t").stdout(pipe));
    let publisher = host.start("pub @ t input --wait-for 1");
    publisher.await_notice("is slow");
    publisher
        .stop(Signal::INT)
        .exits(1)
        .never_says("could not finish");
    subscriber
        .stop(Signal::TERM)
        .exits(1)
        .says("could not finish");
}

#[test]
fn a_closed_pipe_ends_the_subscriber_quietly() {
    let host = Host::shm();
    host.write("input", numbered_lines(100_000, 9));
    let (reader, pipe) = std::io::pipe().unwrap();
    let subscriber = Running::new(host.command("sub @ t").stdout(pipe));
    let publisher = host.start("pub @ t input --wait-for 1");
    let first = BufReader::new(reader).lines().next();
    assert_eq!(first.unwrap().unwrap(), "000000000");
    subscriber.finish().exits(0).never_says("error");
    publisher.finish().exits(0);
}

#[test]
fn a_full_disk_is_an_error() {
    let host = Host::shm();
    let full = std::fs::File::options().write(true).open("/dev/full");
    let subscriber = Running::new(host.command("sub @ t --count 1").stdout(full.unwrap()));
    host.run("pub @ t --wait-for 1", "x").exits(0);
    subscriber.finish().exits(1).says("cannot write to stdout");
}
