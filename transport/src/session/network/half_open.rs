//! Applying [`HalfOpen`] to accepted links, until their handshake admits them or they are closed.

use std::time::Instant;

use verbus_proto::half_open::{self, Admission, BUSY, HalfOpen, Requester};
use verbus_proto::wire::handshake::Answer;

use super::Network;
use super::connection::ConnectionState;
use super::turn::Owner;
use crate::config::{Address, Scheme};
use crate::listen::accept_queue::descriptors_max;

/// A handshake message counts as long from this many bytes, which is thousands of patterns.
pub const LONG_HANDSHAKE: usize = 64 << 10;

/// How many long ones may be arriving at once. Each takes up to 4 MiB.
const LONG_HANDSHAKES_MAX: usize = 8;

/// Connections by their keys and hosts.
pub type HalfOpenLinks = HalfOpen<usize, String>;

/// About how many connections one thread has the means for.
fn connections_max(address: &Address) -> usize {
    match address.scheme {
        Scheme::Tcp | Scheme::Udp => descriptors_max(),
        Scheme::Rdma | Scheme::Xrc => address.rdma_connections_max(),
        _ => usize::MAX,
    }
}

/// The host of `HOST:PORT` or `HOST/qpN`.
fn requester(remote: &str) -> Requester<String> {
    let split = remote.rsplit_once([':', '/']);
    (split.map_or(remote, |(host, _)| host).into(), 0)
}

/// Adds a connection, and returns the one to close if there is no room: that one, or another.
fn add(table: &mut HalfOpenLinks, key: usize, remote: &str, capacity: usize) -> Option<usize> {
    let (requester, now) = (requester(remote), Instant::now());
    let admission = table.admit(&requester, capacity, now);
    table.insert(key, requester, now);
    match admission {
        Admission::Accept => None,
        Admission::Evict(other) => Some(other),
        Admission::Refuse => Some(key),
    }
}

impl Network {
    /// Notes a link that `owner` has accepted, and closes it or another if there is no room.
    pub fn admit_half_open(&mut self, owner: Owner, key: usize) {
        let address = &self.node_of(owner).address;
        let backlog = address.options.backlog as usize;
        let capacity = half_open::capacity(backlog, connections_max(address));
        let connection = &self.connections[key];
        let table = &mut self.fabrics[connection.link.fabric].half_open;
        if let Some(unwanted) = add(table, key, &connection.remote, capacity) {
            self.evict(unwanted);
        }
    }

    /// The same among those whose handshake message is long.
    pub fn admit_long_handshake(&mut self, key: usize) {
        if let ConnectionState::Handshake(reader) = &mut self.connections[key].state
            && std::mem::replace(&mut reader.is_long, true)
        {
            return;
        }
        let (table, remote) = (&mut self.long_handshakes, &self.connections[key].remote);
        if let Some(unwanted) = add(table, key, remote, LONG_HANDSHAKES_MAX) {
            self.evict(unwanted);
        }
    }

    /// Notes that a connection has been admitted or is being closed.
    pub fn end_half_open(&mut self, key: usize) {
        let connection = &self.connections[key];
        let requester = requester(&connection.remote);
        (self.fabrics[connection.link.fabric].half_open).remove(key, &requester);
        self.long_handshakes.remove(key, &requester);
    }

    fn evict(&mut self, key: usize) {
        // It does not linger, so its peer may see only the close. Either way it dials again.
        if matches!(self.connections[key].state, ConnectionState::Handshake(_)) {
            self.send_handshake(key, Answer::Absent(BUSY.into()).encode());
        }
        self.close(key, None);
    }
}
