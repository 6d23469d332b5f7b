//! Gets and puts between a client and a server on one host.
//!
//! At its first use, a connection gets a second pair of rings, the `channel` of its
//! [`Machine`](crate::access::Machine). The initiator moves the bytes alone with its `device`,
//! `process_vm_readv` or `process_vm_writev`, if the kernel allows that and the owner is not polling.
//! Otherwise they go through the channel, with both ends copying at once. The application's thread
//! runs the `link` while it polls, and a `task` on the control thread does when it is away.

mod channel;
mod device;
mod link;
mod task;

pub(super) use link::{AccessGuard, AccessLink, DriverCell};
