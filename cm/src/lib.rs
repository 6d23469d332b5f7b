//! RDMA connection management: sets up, watches and tears down RC, XRC, UD and multicast.
//!
//! This crate never sends or receives data. Its caller supplies the queues, and gets queue pairs
//! that are ready for use. `examples/echo.rs` is a whole program on it.
//!
//! | To get | Use |
//! |---|---|
//! | An RC or XRC connection | [`Manager`], with an [`rc::Listener`] on the passive side |
//! | The address of a peer's UD queue pair | [`ud::Resolver`], which asks a [`ud::Responder`] |
//! | Membership of a multicast group | [`multicast::GroupMembership`] |
//! | The devices, and which of them reach a host | [`device`] |
//!
//! Each is a state machine that has no thread and never waits for the network. Call its `poll`
//! until that returns `None`, and again when its descriptor is readable or its `deadline` comes.
//!
//! Internal to verbus; not a stable interface.

// Each module uses only those above it.
pub mod raw;

pub mod error;

mod config;

pub mod device;

mod connection;

pub mod rc;

pub mod xrc;

mod manager;

pub mod ud;

pub mod multicast;

pub use config::{Config, XrcUse};
pub use connection::{
    ConnectionCounts, ManagerEvent, NewConnection, QueueSource, Queues, Receives, Slot, XrcSrq,
};
pub use manager::Manager;
