//! The counters of a node, and of the host.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::{from_ref, null};

use verbus::Stats;

use crate::arguments::{duration, required};
use crate::handles::with;
use crate::node::verbus_node;
use crate::peer::{Strings, verbus_peer, verbus_role};
use crate::status::guarded;

/// The counters of one endpoint, or of one of its peers. They are those of `verbus stats`.
/// An endpoint's include its peers, past and present.
#[repr(C)]
pub struct verbus_stats {
    /// Tells this endpoint or peer from all others of its process, past or present.
    pub id: u64,
    /// The node's address, without its options.
    pub address: *const c_char,
    /// The node's `?name=`, or "".
    pub node: *const c_char,
    /// What our end is.
    pub role: verbus_role,
    /// Its stream id, patterns or service.
    pub name: *const c_char,
    /// A server's lane, or -1.
    pub lane: i32,
    /// The peer that these counters are about, or null if they are the endpoint's own.
    pub peer: *const verbus_peer,
    pub messages_sent: u64,
    pub bytes_sent: u64,
    pub messages_received: u64,
    pub bytes_received: u64,
    pub back_pressured: u64,
    pub lag: u64,
    pub lost: u64,
    pub reconnects: u64,
    pub late_replies: u64,
    pub frames_sent: u64,
    pub frames_received: u64,
    pub inline_sends: u64,
    pub remote_reads: u64,
    pub receiver_not_ready: u64,
    pub naks_sent: u64,
    pub naks_received: u64,
    pub repairs: u64,
    pub duplicates: u64,
    pub foreign: u64,
    pub expired: u64,
    pub bytes_copied: u64,
    pub gets: u64,
    pub puts: u64,
    pub bytes_transferred: u64,
}

/// Shows `rows` to `show` as C has them.
fn with_rows(rows: &[Stats], show: impl FnOnce(&[verbus_stats])) {
    let mut strings = Strings::default();
    let peer = |row: &Stats| Some(verbus_peer::of(row.peer.as_ref()?, &mut strings));
    let peers: Vec<_> = rows.iter().map(peer).collect();
    let rows = rows.iter().zip(&peers).map(|(row, peer)| verbus_stats {
        id: row.id,
        address: strings.keep(&row.address),
        node: strings.keep(row.node.as_deref().unwrap_or_default()),
        role: row.role.into(),
        name: strings.keep(&row.name),
        lane: row.lane.map_or(-1, i32::from),
        peer: peer.as_ref().map_or(null(), from_ref),
        messages_sent: row.messages_sent,
        bytes_sent: row.bytes_sent,
        messages_received: row.messages_received,
        bytes_received: row.bytes_received,
        back_pressured: row.back_pressured,
        lag: row.lag,
        lost: row.lost,
        reconnects: row.reconnects,
        late_replies: row.late_replies,
        frames_sent: row.frames_sent,
        frames_received: row.frames_received,
        inline_sends: row.inline_sends,
        remote_reads: row.remote_reads,
        receiver_not_ready: row.receiver_not_ready,
        naks_sent: row.naks_sent,
        naks_received: row.naks_received,
        repairs: row.repairs,
        duplicates: row.duplicates,
        foreign: row.foreign,
        expired: row.expired,
        bytes_copied: row.bytes_copied,
        gets: row.gets,
        puts: row.puts,
        bytes_transferred: row.bytes_transferred,
    });
    show(&rows.collect::<Vec<_>>());
}

pub type verbus_on_stats =
    Option<unsafe extern "C" fn(context: *mut c_void, stats: *const verbus_stats)>;

/// Hands `callback` the counters of each of the node's endpoints, followed by those of the peers
/// that it has now. Returns how many there were.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_node_stats(
    node: *mut verbus_node,
    callback: verbus_on_stats,
    context: *mut c_void,
) -> c_int {
    with(node, |node| {
        let (callback, rows) = (required("callback", callback)?, node.node.stats());
        with_rows(&rows, |rows| {
            // SAFETY: the crate's contract.
            rows.iter()
                .for_each(|row| unsafe { callback(context, row) });
        });
        Ok(rows.len() as c_int)
    })
}

/// The counters of one process.
#[repr(C)]
pub struct verbus_process_stats {
    pub pid: u32,
    /// A random number that tells it from others with the same `pid`.
    pub instance: u64,
    /// The file name of its program, or "" if its counters could not be read.
    pub command: *const c_char,
    /// 1 if it answered in time. One that is stopped can usually be read all the same.
    pub is_responding: c_int,
    /// Why `stats` is empty or incomplete, or "".
    pub problem: *const c_char,
    /// Its endpoints, each followed by its peers.
    pub stats: *const *const verbus_stats,
    pub count: usize,
}

pub type verbus_on_process_stats =
    Option<unsafe extern "C" fn(context: *mut c_void, process: *const verbus_process_stats)>;

/// Hands `callback` the counters of each process that `verbus stats` would show, and returns how
/// many there were. It waits up to `timeout_ns` for those that do not answer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_host_stats(
    timeout_ns: i64,
    callback: verbus_on_process_stats,
    context: *mut c_void,
) -> c_int {
    guarded(|| {
        let callback = required("callback", callback)?;
        let processes = verbus::host_stats(duration(timeout_ns))?;
        for process in &processes {
            with_rows(&process.stats, |rows| {
                let (rows, mut strings) = (
                    Vec::from_iter(rows.iter().map(from_ref)),
                    Strings::default(),
                );
                let problem = process.problem.as_ref().map(ToString::to_string);
                let process = verbus_process_stats {
                    pid: process.pid,
                    instance: process.instance,
                    command: strings.keep(&process.command),
                    is_responding: process.is_responding.into(),
                    problem: strings.keep(problem.unwrap_or_default()),
                    stats: rows.as_ptr(),
                    count: rows.len(),
                };
                // SAFETY: the crate's contract.
                unsafe { callback(context, &process) };
            });
        }
        Ok(processes.len() as c_int)
    })
}
