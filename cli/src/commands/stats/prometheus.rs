//! `--prometheus`: the text exposition format, version 0.0.4.
//!
//! Peers have metrics of their own, since an endpoint's totals include them and a `sum` over both
//! would count everything twice.

use verbus::{ProcessStats, Stats};

use super::counters::{COUNTERS, Kind};

pub fn render(processes: &[ProcessStats]) -> Vec<String> {
    let mut lines = Vec::new();
    let mut family = |name: &str, kind: &str, help: &str, samples: Vec<(&String, u64)>| {
        if !samples.is_empty() {
            lines.extend([
                format!("# HELP {name} {help}."),
                format!("# TYPE {name} {kind}"),
            ]);
            lines.extend(
                samples
                    .iter()
                    .map(|(labels, value)| format!("{name}{{{labels}}} {value}")),
            );
        }
    };
    let labelled: Vec<_> = processes
        .iter()
        .map(|process| (process_labels(process), process))
        .collect();
    let flags = |get: fn(&ProcessStats) -> bool| {
        labelled
            .iter()
            .map(|(labels, process)| (labels, get(process).into()))
            .collect()
    };
    family(
        "verbus_process_responding",
        "gauge",
        "Whether the process answered in time",
        flags(|process| process.is_responding),
    );
    family(
        "verbus_process_readable",
        "gauge",
        "Whether all its counters could be read",
        flags(|process| process.problem.is_none()),
    );

    let rows = labelled.iter().flat_map(|(labels, process)| {
        process
            .stats
            .iter()
            .map(move |row| (format!("{labels},{}", row_labels(row)), row))
    });
    let (peers, endpoints): (Vec<_>, Vec<_>) = rows.partition(|(_, row)| row.peer.is_some());
    for (prefix, scope, rows) in [
        ("verbus", "endpoint", endpoints),
        ("verbus_peer", "peer", peers),
    ] {
        for counter in COUNTERS {
            let (suffix, kind) = if counter.kind == Kind::Lag {
                ("messages", "gauge")
            } else {
                ("total", "counter")
            };
            let samples = rows
                .iter()
                .filter_map(|(labels, row)| Some((labels, counter.of(row)?)));
            family(
                &format!("{prefix}_{}_{suffix}", counter.name),
                kind,
                &format!("{}, by {scope}", counter.help),
                samples.collect(),
            );
        }
    }
    lines
}

/// Prometheus keeps the label `instance` for itself.
fn process_labels(process: &ProcessStats) -> String {
    let instance = format!("{:016x}", process.instance);
    labels([
        ("command", process.command.clone()),
        ("pid", process.pid.to_string()),
        ("process", instance),
    ])
}

fn row_labels(row: &Stats) -> String {
    let always = [
        ("address", row.address.clone()),
        ("role", row.role.to_string()),
        ("name", row.name.clone()),
        ("id", row.id.to_string()),
    ];
    let lane = row.lane.map(|lane| ("lane", lane.to_string()));
    let peer = row.peer.as_ref().map(|peer| ("peer", peer.remote.clone()));
    labels(always.into_iter().chain(lane).chain(peer))
}

fn labels(pairs: impl IntoIterator<Item = (&'static str, String)>) -> String {
    let escape = |value: String| {
        value
            .replace('\\', r"\\")
            .replace('"', "\\\"")
            .replace('\n', r"\n")
    };
    let pairs = pairs
        .into_iter()
        .map(|(name, value)| format!("{name}=\"{}\"", escape(value)));
    pairs.collect::<Vec<_>>().join(",")
}
