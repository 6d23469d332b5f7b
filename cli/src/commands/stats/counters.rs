//! The counters by name, for every format.

use verbus::{Role, Stats};

/// What a counter tells, which decides where it is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// What the application sent or received.
    Traffic,
    /// A gauge. The others are totals.
    Lag,
    Lost,
    /// How the fabric carried the traffic.
    Detail,
    /// Something to look into.
    Problem,
}

pub struct Counter {
    pub name: &'static str,
    pub kind: Kind,
    pub help: &'static str,
    get: fn(&Stats) -> u64,
}

impl Counter {
    /// Its value, unless such rows do not have it.
    pub fn of(&self, row: &Stats) -> Option<u64> {
        let is_streams_own = matches!(self.kind, Kind::Traffic | Kind::Lost);
        let is_to_subscriber = row.role == Role::Publisher && row.peer.is_some();
        (!(is_streams_own && is_to_subscriber)).then(|| (self.get)(row))
    }
}

macro_rules! counters {
    ($($name:ident, $kind:ident, $help:literal;)+) => {
        pub const COUNTERS: &[Counter] = &[$(Counter {
            name: stringify!($name),
            kind: Kind::$kind,
            help: $help,
            get: |row| row.$name,
        },)+];
    };
}

counters! {
    messages_sent, Traffic, "Messages, requests or replies sent";
    bytes_sent, Traffic, "Payload bytes sent";
    messages_received, Traffic, "Messages, requests or replies handed to the application";
    bytes_received, Traffic, "Payload bytes handed to the application";
    lag, Lag, "Messages that a subscriber has yet to take";
    lost, Lost, "Messages reported as gaps";
    back_pressured, Problem, "Sends that found no room";
    reconnects, Problem, "Connections made in place of one that was lost or ended";
    late_replies, Problem, "Replies that came after their request had ended";
    expired, Problem, "Requests that the server dropped, as their deadline had passed";
    naks_sent, Problem, "Retransmit requests (NAKs) sent";
    naks_received, Problem, "Retransmit requests (NAKs) received";
    repairs, Problem, "Packets retransmitted";
    duplicates, Problem, "Packets received more than once";
    foreign, Problem, "Datagrams that were not ours";
    receiver_not_ready, Problem, "RDMA sends that found no receive posted";
    frames_sent, Detail, "Frames or packets handed to the device or the kernel";
    frames_received, Detail, "Frames or packets taken from the device or the kernel";
    inline_sends, Detail, "RDMA sends whose bytes went inside the work request";
    remote_reads, Detail, "Frames fetched by RDMA READ";
    bytes_copied, Detail, "Bytes of large payloads that the CPU copied";
    gets, Detail, "Gets from a peer's memory that succeeded";
    puts, Detail, "Puts into a peer's memory that succeeded";
    bytes_transferred, Detail, "Bytes that those gets and puts moved";
}
