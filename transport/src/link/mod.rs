//! The data paths of the networks, under one trait.
//!
//! A [`Fabric`] makes *links*: two-way pipes that deliver frames whole, once and in order, or
//! break. Flow control, liveness and retransmission are its business. What a frame holds is not:
//! records, topics, packing, fragments, the handshake and redialling sit above, once for all.
//!
//! A new fabric gets a folder beside `tcp`, `rc` and `datagram`, and a line in `schemes`.

mod buffers;
mod coalescing;
pub mod datagram;
mod fabric;
pub(crate) mod local;
#[cfg(not(feature = "rdma"))]
mod no_rdma;
#[cfg(feature = "rdma")]
pub mod rc;
pub(crate) mod schemes;
mod tcp;

pub use fabric::*;
// A concrete type and not a trait, so that its calls are inlined.
#[cfg(not(feature = "rdma"))]
pub use no_rdma::FastPath;
#[cfg(feature = "rdma")]
pub use rc::FastPath;

pub use crate::listen::ServiceId;
