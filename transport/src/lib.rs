//! The fabrics of verbus, and the poll loops that drive them.
//!
//! Internal to verbus; not a stable interface.
//!
//! # Layers
//!
//! A module imports only those listed before it. `tests/layers.rs` holds the code to this table.
//!
//! | Module | Has |
//! |---|---|
//! | `error` | Errors |
//! | `util` | Logging, locking and random ids |
//! | `events` | What a node tells its application besides data |
//! | `config` | Addresses and their options |
//! | `stats` | Counters |
//! | `runtime` | What a process shares: the control thread, wake-ups, the discovery directory |
//! | `devices` | The host's RDMA devices |
//! | `listen` | Shared ports and accept queues |
//! | `link` | The `Fabric` trait, and TCP, RC and datagrams under it |
//! | `state` | What an endpoint keeps on every fabric: its node, peers and positions |
//! | `access` | Exposures, gets and puts, with no I/O |
//! | `session` | Publishing, subscribing and request pipes on links |
//! | `shm` | The same on shared-memory rings |
//! | `rpc` | Clients and servers, on either |
//! | `endpoint` | Nodes, streams and subscribers, on either |

pub mod access;
pub mod config;
pub mod devices;
pub mod endpoint;
pub mod error;
pub mod events;
pub mod link;
pub mod listen;
pub mod rpc;
pub mod runtime;
pub mod session;
mod shm;
mod state;
pub mod stats;
pub mod util;

pub use verbus_mempool::fork;
