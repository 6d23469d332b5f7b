//! `tcp://`: links on kernel TCP, for hosts with no adapter.
//!
//! A connection opens with a preamble that names the service id, and then carries the same records
//! as every other link. It needs no credits or frame headers: TCP has a window, and records say how
//! long they are. An offer's body follows its record, so the stream waits until the offer is answered.

mod fabric;
mod key_queue;
mod link;
mod receive;
mod send;
mod setup;
#[cfg(test)]
mod tests;

pub(crate) use fabric::TcpFabric;
