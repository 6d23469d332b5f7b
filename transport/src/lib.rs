//! The fabrics of verbus, and the poll loops that drive them.
//!
//! Internal to verbus; not a stable interface.

pub mod address;
pub mod control;
pub mod counters;
pub mod datagram;
pub mod devices;
pub mod doors;
pub mod error;
pub mod fabric;
pub mod mailbox;
#[cfg(feature = "rdma")]
pub mod rdma;
pub mod rendezvous;
pub mod runtime;
#[cfg(feature = "rdma")]
pub mod ud;
pub mod wakeup;
