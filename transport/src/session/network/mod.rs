//! One thread's fabrics and connections.
//!
//! `turn` has the state and the poll loop. A `connection` comes from a `dial` or a listen, goes
//! through the `handshake`, and then carries an `outbound` stream, an `inbound` one, or the
//! requests of a `lane`. A subscriber's `intake` gathers its inbound streams. `pump` packs records
//! into frames, or offers large ones, which `bulk` answers at the other end. With `fan_in`, it is the publishers that dial.

mod access;
pub(super) mod backlog;
mod backoff;
pub(super) mod budget;
pub(super) mod bulk;
mod changes;
mod connection;
pub(super) mod dial;
mod fan_in;
mod group;
mod half_open;
mod handshake;
mod handshake_io;
mod inbound;
mod intake;
mod lane;
pub(super) mod linger;
mod local;
mod outbound;
mod outbox;
pub(super) mod pump;
mod regions;
mod resolver;
mod spares;
mod turn;
mod unread;

pub(super) use turn::Network;
