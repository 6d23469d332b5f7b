//! `--json`: processes, their endpoints, and their peers.

use serde_json::{Value, json};
use verbus::{ProcessStats, Stats};

use super::counters::COUNTERS;

/// Changes only when a key goes or changes its meaning.
const FORMAT: u32 = 1;

pub fn render(processes: &[ProcessStats]) -> String {
    let processes: Value = processes.iter().map(process).collect();
    json!({ "format": FORMAT, "processes": processes }).to_string()
}

fn process(process: &ProcessStats) -> Value {
    let endpoints = process.stats.chunk_by(|_, next| next.peer.is_some());
    json!({
        "pid": process.pid,
        "instance": format!("{:016x}", process.instance),
        "command": process.command,
        "responding": process.is_responding,
        "problem": process.problem.as_ref().map(ToString::to_string),
        "endpoints": endpoints.map(|rows| endpoint(&rows[0], &rows[1..])).collect::<Value>(),
    })
}

fn endpoint(row: &Stats, peers: &[Stats]) -> Value {
    json!({
        "id": row.id,
        "role": row.role.to_string(),
        "address": row.address,
        "node": row.node,
        "name": row.name,
        "lane": row.lane,
        "counters": counters(row),
        "peers": peers.iter().filter_map(peer).collect::<Value>(),
    })
}

fn peer(row: &Stats) -> Option<Value> {
    let peer = row.peer.as_ref()?;
    Some(json!({
        "id": row.id,
        "role": peer.role.to_string(),
        "node": peer.name,
        "remote": peer.remote,
        "local": peer.local,
        "shm": peer.is_shm,
        "stream": peer.stream.map(|stream| stream.to_string()),
        "counters": counters(row),
    }))
}

fn counters(row: &Stats) -> Value {
    COUNTERS
        .iter()
        .map(|counter| (counter.name, counter.of(row)))
        .collect()
}
