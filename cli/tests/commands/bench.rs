//! `bench`: what it counts and how it ends. No test here judges a speed.

mod kit;
mod page;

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
        let mut times = vec![figure("min_ns"), figure("p50_ns")];
        for (name, samples) in [("p99_ns", 100.0), ("p999_ns", 1000.0)] {
            assert_eq!(
                report[name].is_u64(),
                figure("messages") >= samples,
                "{report}"
            );
            times.extend(report[name].as_f64());
        }
        times.push(figure("max_ns"));
        assert!(times[0] > 0.0 && times.is_sorted(), "{report}");
    }
}

on!(shm, tcp, udp, lab_rc, lab_xrc, lab_ud, lab_mc => fn it_runs_on_the_fabric(host: &Host) {
    check_run(host, "latency", 32);
    check_run(host, "rate", 32);
    check_run(host, "duplex", 32);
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
        ("duplex", 300_001),
        ("duplex --batch 7", 0),
        ("requests", 5),
        ("get", 300_001),
        ("put --batch 7", 33),
        ("requests --lanes 3 --clients 2", 33),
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
    let (server, client) = start_apart(&host, "latency --rate 1000 --seconds 5");
    // These sleeps are the input: well inside the run, the server stalls for a tenth of it.
    std::thread::sleep(Duration::from_secs(1));
    server.signal(Signal::STOP);
    std::thread::sleep(Duration::from_millis(500));
    server.signal(Signal::CONT);
    let report = report(client.finish().exits(0));
    assert!(number(&report, "p99_ns") > 400e6, "{report}");
    // A loop that waited for each answer would show one slow round trip, and not a ramp of them.
    let curve = report["percentiles"].as_array().unwrap();
    let p95 = curve.iter().find(|point| point[0] == 95.0).unwrap();
    assert!(p95[1].as_f64().unwrap() > 200e6, "{report}");
    let rates = ["requested_msgs_per_s", "lost"].map(|name| number(&report, name));
    assert!(
        rates == [1000.0, 0.0] && number(&report, "msgs_per_s") <= 1000.0,
        "{report}"
    );
}

#[test]
fn lost_messages_are_counted_and_exit_3() {
    let host = Host::at("shm://test?slow=drop&ring=64KiB");
    let (_server, client) = start_apart(&host, "rate --size 1000 --rate 10000 --seconds 3");
    client.signal(Signal::STOP);
    std::thread::sleep(Duration::from_millis(700));
    client.signal(Signal::CONT);
    let report = report(client.finish().exits(3));
    assert!(number(&report, "lost") > 0.0, "{report}");
    assert!(number(&report, "lost") + number(&report, "messages") <= 30_001.0);
}

on!(shm, tcp => fn an_end_fails_when_the_other_is_killed(host: &Host) {
    for what in ["latency --rate 100", "latency --request --rate 100", "rate --rate 100", "requests"] {
        for victim in 0..2 {
            let line = format!("{what} --seconds 600");
            let mut ends = Vec::from(<[Running; 2]>::from(start_apart(host, &line)));
            ends.remove(victim).stop(Signal::KILL);
            ends.remove(0).finish().exits(1).prints("").says("error: ").says(host.address.rsplit_once(':').unwrap().0);
        }
    }
});

// With every request answered, no failed request tells the client that its server is gone.
on!(shm, tcp => fn a_client_fails_when_its_server_is_killed_between_requests(host: &Host) {
    for what in ["latency --request", "requests", "requests --lanes 2"].repeat(2) {
        let (server, client) = start_apart(host, &format!("{what} --seconds 600"));
        client.signal(Signal::STOP);
        await_rest(&[&server]);
        server.stop(Signal::KILL);
        client.stop(Signal::CONT).exits(1).prints("").says("lost");
    }
});

on!(shm, tcp, udp => fn two_spinning_ends_on_one_cpu_make_progress_and_warn(host: &Host) {
    let cpu = rustix::thread::sched_getcpu();
    let line = format!("bench latency @ --seconds 0.1 --cpu {cpu} --server-cpu {cpu}");
    let ended = host.run(&line, "");
    ended.exits(0).says("share one core");
    assert!(ended.text().contains("round trip"), "{}", ended.text());
});

/// The fields of `/proc/PID/stat` from the state on, unless the process is gone or a zombie.
fn stat_of_living(process: u32) -> Option<Vec<String>> {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let fields: Vec<_> = stat
        .rsplit_once(") ")?
        .1
        .split(' ')
        .map(String::from)
        .collect();
    (fields[0] != "Z").then_some(fields)
}

/// Waits for half a second in which each of `processes` uses under a twentieth of a core.
fn await_rest(processes: &[&Running]) {
    let ticks = |process: &&Running| -> u64 {
        let stat = stat_of_living(process.id()).expect("it is still running");
        stat[11..13]
            .iter()
            .map(|field| field.parse::<u64>().unwrap())
            .sum()
    };
    let tick_max = rustix::param::clock_ticks_per_second() / 40;
    // One that spins may get little CPU on a loaded machine, but it is never asleep.
    let is_asleep = |process: &&Running| stat_of_living(process.id()).unwrap()[0] == "S";
    wait_until(
        || "the processes to rest".into(),
        || {
            let before: Vec<_> = processes.iter().map(ticks).collect();
            std::thread::sleep(Duration::from_millis(500));
            let mut spent = processes
                .iter()
                .map(ticks)
                .zip(before)
                .map(|(now, then)| now - then);
            spent.all(|spent| spent <= tick_max) && processes.iter().all(is_asleep)
        },
    );
}

on!(shm, tcp, udp => fn a_blocking_wait_uses_no_cpu_and_misses_no_message(host: &Host) {
    let subscriber = host.start("sub @ t");
    await_rest(&[&subscriber]);
    for word in ["first\n", "second\n"] {
        let mut publisher = host.start("pub @ t --wait-for 1");
        publisher.await_notice("listening on");
        await_rest(&[&subscriber, &publisher]);
        publisher.feed(word);
        subscriber.await_output(word);
        publisher.finish().exits(0);
        await_rest(&[&subscriber]);
    }
    let server = host.start("bench latency @ --role server --wait block");
    await_rest(&[server.await_notice("listening on")]);
});

/// The processes whose parent is `parent`.
fn children(parent: u32) -> Vec<u32> {
    let all = std::fs::read_dir("/proc").unwrap();
    let ids = all.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    ids.filter(|id| parent_of_living(*id) == Some(parent))
        .collect()
}

fn parent_of_living(process: u32) -> Option<u32> {
    stat_of_living(process)?[1].parse().ok()
}

fn await_end(processes: &[u32]) {
    let are_gone = || processes.iter().all(|id| stat_of_living(*id).is_none());
    wait_until(|| format!("the end of {processes:?}"), are_gone);
}

/// The child of `parent` whose job has `word` in it.
fn child_doing(parent: &Running, word: &str) -> u32 {
    let has_word = |id: &u32| {
        let line = std::fs::read_to_string(format!("/proc/{id}/cmdline"));
        line.is_ok_and(|line| line.contains(word))
    };
    let mut found = None;
    wait_until(
        || format!("a child with {word}"),
        || {
            found = children(parent.id()).into_iter().find(has_word);
            found.is_some()
        },
    );
    found.unwrap()
}

#[test]
fn no_spinning_process_is_left_behind() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let host = Host::shm();
        let bench = host.start("bench fanout @ --subscribers 2 --seconds 600 --rate 10");
        let ends = children(bench.await_notice("measuring").id());
        assert_eq!(ends.len(), 3);
        bench.stop(signal).prints("");
        await_end(&ends);
    }
}

on!(shm, tcp, udp => fn the_death_of_its_own_end_is_noticed_without_a_time_out(host: &Host) {
    let never = if host.address.starts_with("shm") { "" } else { "liveness=3600s" };
    for (victim, words) in [("Server", "the server failed"), ("Client", "a client failed")] {
        let bench = host.start(&format!("bench latency @{never} --seconds 600 --rate 10 --wait block --timeout 3600"));
        let ends = children(bench.await_notice("measuring").id());
        send(child_doing(&bench, victim), Signal::KILL);
        bench.finish().exits(1).prints("").says(words);
        await_end(&ends);
    }
});

#[test]
fn flags_of_another_benchmark_are_refused() {
    for (line, fix) in [
        ("rate @ --lanes 2", "`bench requests`"),
        ("requests @ --subscribers 2", "`bench fanout`"),
        ("requests @ --lanes 0", "from 1 to 256"),
        ("duplex @ --rate 5", "--rate is for"),
        ("requests udp://239.1.1.1:1", "a group carries no requests"),
    ] {
        Host::shm()
            .run(&format!("bench {line}"), "")
            .exits(2)
            .says(fix);
    }
}
