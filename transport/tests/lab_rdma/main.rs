//! The RC and XRC fabric on real verbs, below the layers that use it.

#![cfg(feature = "rdma")]

mod bad_peers;
mod devices;
mod faults;
mod host;
mod lanes;
mod raw_peer;
mod remote_memory;
mod set_up;
mod traffic;
