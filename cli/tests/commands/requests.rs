//! `serve` and `request`.

use crate::harness::{Host, Running, Signal, numbered_lines, records, wait_until};

on!(shm, tcp => fn one_request_is_echoed(host: &Host) {
    let early = host.start("request @ echo hello --timeout 60");
    let server = host.start("serve @ echo");
    early.finish().exits(0).prints("hello\n");
    let empty = Running::new(host.command("request @ echo --timeout 60").arg(""));
    empty.finish().exits(0).prints("\n");
    host.run("request @ echo -1.5 --format len16", "").exits(0).prints(b"\0\x04-1.5");
    host.run("request @ echo", "").exits(0).prints("");
    host.run("request @ other x --timeout 600", "").exits(1).says("unknown service `other`");
    server.stop(Signal::TERM).exits(0).prints("").says("answered 3 requests");
});

on!(shm, tcp => fn replies_keep_the_order_of_requests_across_lanes(host: &Host) {
    let server = host.start("serve @ echo --lanes 3");
    server.await_notice("listening");
    let lines = numbered_lines(10_000, 1);
    host.run("request @ echo --timeout 60", &lines).exits(0).prints(lines);
    let mixed = records(4, [0, 16 << 20, 1, 70_000, 0, 3]);
    host.run("request @ echo --timeout 60 --format len32", &mixed).exits(0).prints(mixed);
    server.stop(Signal::INT).exits(0).says("answered 10006 requests; by lane");
});

#[test]
fn a_wildcard_listener_says_what_to_dial() {
    let server = Host::at("tcp://0.0.0.0:0");
    server
        .start("serve @local=shm echo")
        .await_notice("other hosts dial tcp://")
        .await_notice("?local=shm");
}

#[test]
fn lanes_can_be_processes_and_port_0_is_announced() {
    let host = Host::at("tcp://127.0.0.1:0");
    let server = host.start("serve @ echo --lanes 2");
    let line = format!("request {} echo x --timeout 60", server.listening_on());
    host.run(&line, "").exits(0).prints("x\n");

    let host = Host::shm();
    let lanes = [0, 1].map(|lane| host.start(&format!("serve @lanes=2&lane={lane} echo")));
    let mut client = host.start("request @ echo --timeout 60");
    client.await_notices(" connected", 2);
    // The notice can come just before the client takes a lane into use.
    for line in numbered_lines(20, 2).split_inclusive('\n') {
        client.feed(line);
        client.await_output(line);
    }
    client.finish().exits(0).prints(numbered_lines(20, 2));
    for lane in lanes {
        let ended = lane.stop(Signal::INT);
        ended.exits(0).says("answered ").never_says("answered 0");
    }
}

on!(shm, tcp => fn a_lost_or_stalled_server_leaves_the_outcome_unknown(host: &Host) {
    let server = host.start("serve @ echo");
    let mut client = host.start("request @ echo --timeout 600");
    let mut hasty = host.start("request @ echo --timeout 0.2");
    client.feed("answered\n");
    client.await_output("answered\n");
    hasty.await_notice(" connected");
    server.signal(Signal::STOP);
    client.feed("in flight\n");
    hasty.feed("late\n");
    hasty.finish().exits(1).prints("").says("outcome unknown");
    server.stop(Signal::KILL);
    client.finish().exits(1).prints("answered\n").says("message 2: request's outcome unknown");
});

on!(shm, tcp => fn a_request_that_expires_at_a_frozen_server_is_counted_and_not_echoed(host: &Host) {
    let server = host.start("serve @ echo");
    let mut hasty = host.start("request @ echo --timeout 1");
    hasty.await_notice(" connected");
    server.signal(Signal::STOP);
    hasty.feed("late\n");
    hasty.finish().exits(1).prints("").says("timed out");
    server.signal(Signal::CONT);
    for (format, shown) in [
        ("", "expired=1"),
        ("--json", "\"expired\":1"),
        ("--prometheus", "verbus_expired_total{"),
    ] {
        let stats = || host.run(&format!("stats {format} --timeout 60"), "").exits(0).text().to_owned();
        wait_until(stats, || stats().contains(shown));
    }
    server.stop(Signal::INT).exits(0).says("answered 0 requests");
});

#[test]
fn a_list_passes_over_a_server_that_is_absent_or_frozen() {
    let host = Host::at("shm://absent,frozen,alive?answer=2s");
    let [frozen, alive] =
        ["frozen", "alive"].map(|it| host.start(&format!("serve shm://{it} echo")));
    frozen.await_notice("listening");
    frozen.signal(Signal::STOP);
    host.run("request @ echo --timeout 60", "a\nb\n")
        .exits(0)
        .prints("a\nb\n");
    alive.stop(Signal::INT).exits(0).says("answered 2 requests");
    host.run("serve @ echo", "")
        .exits(2)
        .says("a list is for the end that dials");
}

#[test]
fn bad_input_is_reported_after_the_replies_before_it() {
    let host = Host::shm();
    let _server = host.start("serve @ echo");
    let line = "request @max_message=1KiB echo --format len16 --timeout 60";
    let (whole, large) = (records(2, [5, 1024]), records(2, [1025]));
    let cut = host.run(line, [&whole[..], b"\0\x09abc"].concat());
    cut.exits(1).prints(&whole).says("at byte offset 1033");
    let over = host.run(line, [&whole[..], &large].concat());
    over.exits(1)
        .prints(&whole)
        .says("1025 bytes, over the limit of 1024");
    let over = host.run(&format!("{line} {}", "x".repeat(1025)), "");
    over.exits(1).says("1025 bytes is over the limit of 1024");
}
