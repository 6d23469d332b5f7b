//! Running `archive` on a real folder, and `list`.

use serde_json::{Value, json};

use crate::harness::{Host, Running, Signal, numbered_lines, wait_until};

const SERVED: &str = "shm://history";

fn start(host: &Host, flags: &str) -> Running {
    let archive = host.start(&format!("archive @ kept --serve {SERVED} {flags}"));
    archive.await_notice("serving history on");
    archive
}

fn list(host: &Host, path: &str, status: i32) -> Value {
    let listed = host.run(&format!("list {path} --json"), "");
    serde_json::from_str(listed.exits(status).text()).unwrap()
}

/// Stores 40,000 messages in several segments, and returns them.
fn fill(host: &Host, flags: &str) -> String {
    let archive = start(host, &format!("--until-end --segment-size 4KiB {flags}"));
    let lines = numbered_lines(40_000, 20);
    host.run("pub @ orders --wait-for 1", &lines).exits(0);
    archive.finish().exits(0).says("stored 40000 messages");
    lines
}

#[test]
fn a_folder_that_is_in_use_is_listed_but_not_shared() {
    let host = Host::shm();
    let archive = start(&host, "");
    assert_eq!(list(&host, "kept", 0)["segments"], json!([]));
    host.run("pub @ orders --wait-for 1", "a\nb\n").exits(0);
    let stream = || list(&host, "kept", 0)["streams"][0].clone();
    wait_until(|| stream().to_string(), || stream()["state"] == "ended");
    assert_eq!(
        (&stream()["first"], &stream()["next"]),
        (&json!(0), &json!(2))
    );
    assert_eq!(list(&host, "kept", 0)["segments"][0]["indexed"], false);
    (host.run("archive @ kept", "").exits(1)).says("another archive or recorder has this folder");
    archive
        .stop(Signal::TERM)
        .exits(0)
        .says("stored 2 messages");
    let listed = host.run("list kept/000000000001.mcap", "");
    assert!(
        listed
            .exits(0)
            .text()
            .contains("\n2 messages, 0 lost, in 1 file of ")
    );
}

#[test]
fn a_missing_segment_is_an_error_for_the_operator_and_a_gap_for_readers() {
    let host = Host::shm();
    let lines = fill(&host, "--compress zstd");
    let name = "kept/000000000002.mcap";
    let held = list(&host, name, 0)["streams"][0].clone();
    std::fs::remove_file(host.path().join(name)).unwrap();
    let gap = json!([{ "first": held["first"], "count": held["messages"] }]);
    assert_eq!(list(&host, "kept", 3)["streams"][0]["gaps"], gap);

    let archive = start(&host, "");
    let read = host.run(
        &format!("sub @ > --archive {SERVED} --from start --until-end"),
        "",
    );
    let [first, next] = ["first", "next"].map(|key| held[key].as_u64().unwrap() as usize);
    let lines = Vec::from_iter(lines.split_inclusive('\n'));
    read.exits(3)
        .prints([&lines[..first], &lines[next..]].concat().concat());
    let stopped = archive.stop(Signal::TERM);
    stopped
        .exits(3)
        .says("error: ")
        .says(&format!("{name}: missing"));
}

#[test]
fn a_file_that_cannot_grow_stops_the_archive_which_starts_again() {
    let host = Host::shm();
    let archive = host.start_after("ulimit -f 400", "archive @ kept");
    let mut publisher = host.start("pub @ring=16MiB orders --wait-for 1");
    let lines = numbered_lines(20_000, 20);
    publisher.feed(&lines);
    (archive.finish().exits(1))
        .says("000000000001.mcap: cannot write")
        .says("ulimit -f");

    let archive = start(&host, "--until-end");
    archive.await_notice("connected");
    publisher.finish();
    archive.finish().exits(0).never_says("error");
    host.run("replay @ kept --speed max", "")
        .exits(0)
        .says("20000 messages");
}

#[test]
fn recordings_of_every_version_are_listed_and_other_files_are_refused() {
    let host = Host::shm();
    for version in 1..=3 {
        let path = format!(
            "{}/../feeds/tests/fixtures/version-{version}.mcap",
            env!("CARGO_MANIFEST_DIR")
        );
        let listed = list(&host, &path, 0);
        let replayed = host.run(&format!("replay @ {path} --speed max"), "");
        replayed.says(&format!(" {} messages", listed["messages"]));
        let gaps = listed["streams"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|it| it["gaps"].as_array().unwrap());
        let lost: u64 = gaps.map(|gap| gap["count"].as_u64().unwrap()).sum();
        assert!(lost > 0 && listed["lost"] == lost, "{listed}");
    }
    host.write("notes", "not a recording");
    for (path, cause) in [
        ("notes", "not a verbus recording"),
        (".", "no recordings"),
        ("none", "No such file"),
    ] {
        host.run(&format!("list {path}"), "").exits(1).says(cause);
    }
    for (flag, fix) in [
        ("--keep-size 1", "keep more"),
        ("--keep-age 7", "7d"),
        ("--compress zip", "zstd"),
    ] {
        host.run(&format!("archive @ kept {flag}"), "")
            .exits(2)
            .says(fix);
    }
}

#[test]
fn a_missing_first_or_last_segment_is_an_error_unless_retention_took_it() {
    for flags in ["", "--keep-size 1MiB"] {
        let host = Host::shm();
        fill(&host, flags);
        let listed = list(&host, "kept", 0);
        let segments = listed["segments"].as_array().unwrap();
        assert_eq!(segments[0]["file"] == "000000000001.mcap", flags.is_empty());
        for segment in [&segments[0], segments.last().unwrap()] {
            let name = format!("kept/{}", segment["file"].as_str().unwrap());
            let (path, away) = (host.path().join(&name), host.path().join("away"));
            std::fs::rename(&path, &away).unwrap();
            assert_eq!(
                list(&host, "kept", 3)["errors"],
                json!([format!("{name}: missing")])
            );
            std::fs::rename(away, path).unwrap();
        }
    }
}
