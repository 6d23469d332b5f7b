//! Links over one unicast port: `rdma+ud://`.

mod accept;
mod dial;
mod fabric;
mod windows;

pub use fabric::UnicastFabric;
