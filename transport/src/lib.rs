//! The fabrics of verbus, and the poll loops that drive them.
//!
//! Internal to verbus; not a stable interface.

pub mod address;
pub mod clock;
pub mod control;
pub mod counters;
pub mod datagram;
pub mod devices;
pub mod doors;
pub mod error;
pub mod events;
pub mod fabric;
mod fabrics;
mod keys;
mod lobby;
mod logging;
pub mod mailbox;
pub mod monitor;
mod net;
pub mod node;
#[cfg(feature = "rdma")]
pub mod rdma;
pub mod reactor;
pub mod relay;
pub mod rendezvous;
mod roster;
pub mod rpc;
pub mod runtime;
mod shm;
pub mod site;
mod socket;
pub mod stats;
pub mod stream;
pub mod subscriber;
#[cfg(feature = "rdma")]
pub mod ud;
pub mod wakeup;

pub use verbus_mempool::fork;
