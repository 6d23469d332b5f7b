//! `bench`: what it counts and how it ends. No test here judges a speed.

use std::time::Duration;

use serde_json::Value;

use crate::harness::{Ended, Host, Running, Signal, send, wait_until};

/// Keeps the tests from spinning.
const BRIEFLY: &str = "--seconds 0.1 --wait block --json";

fn report(ended: &Ended) -> Value {
    serde_json::from_slice(&ended.stdout).unwrap_or_else(|_| panic!("{}", ended.stderr))
}

fn number(report: &Value, name: &str) -> f64 {
    report[name]
        .as_f64()
        .unwrap_or_else(|| panic!("no {name} in {report}"))
}

fn check_run(host: &Host, what: &str, size: u64) {
    let ended = host.run(&format!("bench {what} @ --size {size} {BRIEFLY}"), "");
    let report = report(ended.exits(0));
    let figure = |name| number(&report, name);
    assert_eq!(
        [figure("format_version"), figure("size"), figure("lost")],
        [1.0, size as f64, 0.0]
    );
    assert!(figure("messages") > 0.0, "{report}");
    assert!((figure("msgs_per_s") * figure("seconds") / figure("messages") - 1.0).abs() < 1e-6);
    if what.starts_with("latency") {
        let times = ["min_ns", "p50_ns", "p99_ns", "p999_ns", "max_ns"].map(figure);
        assert!(times[0] > 0.0 && times.is_sorted(), "{report}");
    }
}

on!(shm, tcp, udp, lab_rc, lab_xrc, lab_ud, lab_mc => fn it_runs_on_the_fabric(host: &Host) {
    check_run(host, "latency", 32);
    check_run(host, "rate", 32);
});

on!(shm, tcp => fn every_shape_of_run_reports(host: &Host) {
    for (what, size) in [
        ("latency --batch 7", 0),
        ("latency --batch 40", 300_001),
        ("latency --request", 32),
        ("latency --request --batch 2000", 0),
        ("latency --rate 1e9", 5),
        ("rate --batch 7", 0),
        ("rate", 3 << 20),
        ("fanout --subscribers 3", 33),
    ] {
        check_run(host, what, size);
    }
});

on!(shm, tcp => fn the_ends_can_be_started_apart_and_the_client_decides(host: &Host) {
    for what in ["latency", "latency --request", "rate"] {
        let client = host.start(&format!("bench {what} @ --role client --size 100 --rate 50 {BRIEFLY}"));
        host.run("bench latency @ --role server --wait block", "").exits(0).prints("");
        let report = report(client.finish().exits(0));
        assert_eq!((number(&report, "size"), number(&report, "requested_msgs_per_s")), (100.0, 50.0));
        assert!((1.0..=5.0).contains(&number(&report, "messages")), "{report}");
    }
});

/// A server, and a client that has begun.
fn start_apart(host: &Host, what: &str) -> (Running, Running) {
    let server = host.start("bench latency @ --role server --wait block");
    let client = host.start(&format!(
        "bench {what} @ --role client --wait block --warmup 0 --json"
    ));
    client.await_notice("measuring");
    (server, client)
}

#[test]
fn a_stall_counts_against_every_message_that_it_delays() {
    let host = Host::shm();
    let (server, client) = start_apart(&host, "latency --rate 1000 --seconds 3");
    // These sleeps are the input: well inside the run, the server stalls for a sixth of it.
    std::thread::sleep(Duration::from_secs(1));
    server.signal(Signal::STOP);
    std::thread::sleep(Duration::from_millis(500));
    server.signal(Signal::CONT);
    let report = report(client.finish().exits(0));
    assert!(number(&report, "p99_ns") > 400e6, "{report}");
    assert!(number(&report, "p90_ns") > 150e6, "{report}");
}

#[test]
fn lost_messages_are_counted_and_exit_3() {
    let host = Host::at("shm://test?slow=drop&ring=64KiB");
    let (_server, client) = start_apart(&host, "rate --size 1000 --rate 10000 --seconds 1");
    client.signal(Signal::STOP);
    std::thread::sleep(Duration::from_millis(700));
    client.signal(Signal::CONT);
    let report = report(client.finish().exits(3));
    assert!(number(&report, "lost") > 0.0, "{report}");
    assert!(number(&report, "lost") + number(&report, "messages") <= 10_001.0);
}

on!(shm, tcp => fn an_end_fails_when_the_other_is_killed(host: &Host) {
    for what in ["latency", "latency --request", "rate"] {
        for victim in 0..2 {
            let line = format!("{what} --rate 100 --seconds 600");
            let mut ends = Vec::from(<[Running; 2]>::from(start_apart(host, &line)));
            ends.remove(victim).stop(Signal::KILL);
            ends.remove(0).finish().exits(1).prints("").says(&host.address);
        }
    }
});

#[test]
fn two_spinning_ends_on_one_cpu_make_progress_and_warn() {
    let cpu = rustix::thread::sched_getcpu();
    let line = format!("bench latency @ --seconds 0.1 --cpu {cpu} --server-cpu {cpu}");
    let ended = Host::shm().run(&line, "");
    ended.exits(0).says("share one core");
    assert!(ended.text().contains("round trip"), "{}", ended.text());
}

/// The processes whose parent is `parent`.
fn children(parent: u32) -> Vec<u32> {
    let all = std::fs::read_dir("/proc").unwrap();
    let ids = all.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    ids.filter(|id| parent_of_living(*id) == Some(parent))
        .collect()
}

fn parent_of_living(process: u32) -> Option<u32> {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| *state != "Z")?;
    fields.next()?.parse().ok()
}

#[test]
fn no_process_is_left_behind() {
    let host = Host::shm();
    let start = || {
        let bench =
            host.start("bench fanout @ --subscribers 2 --seconds 600 --rate 10 --wait block");
        wait_until(|| "its children".into(), || children(bench.id()).len() == 2);
        (children(bench.id()), bench)
    };
    let await_end = |children: Vec<u32>| {
        let are_gone = || {
            children
                .iter()
                .all(|child| parent_of_living(*child).is_none())
        };
        wait_until(|| format!("the end of {children:?}"), are_gone);
    };
    for signal in [Signal::INT, Signal::KILL] {
        let (children, bench) = start();
        bench.stop(signal).prints("");
        await_end(children);
    }
    let (children, bench) = start();
    children.iter().for_each(|child| send(*child, Signal::KILL));
    bench.finish().exits(1).prints("");
}
