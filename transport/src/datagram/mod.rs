//! Lossy datagram ports, and the fabrics that repair them.

mod interface;
mod port;

pub use interface::Interface;
pub use port::{BATCH_MAX, Datagram, Event, Multicast, Peer, Role, Route, Unicast};
