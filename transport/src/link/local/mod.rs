//! Links in shared memory, to which `?local=shm` moves a network's peers on this host.
//!
//! A link is a ring each way, and a Unix socket that carries wake-ups and, by its hang-up, the end.
//! There is no address to dial. A listen waits for one dialler, who shows the ticket that it was
//! given over the network.

mod fabric;
mod link;
mod setup;

pub(crate) use fabric::LocalFabric;
pub(crate) use setup::address_of;
