//! One service on one lane.
//!
//! `polling` reads its clients in turn, less the parked ones. A `reply` goes back at
//! once or is queued, and `delivery` waits until all have arrived.

mod delivery;
mod polling;
mod reply;

pub(crate) use delivery::Replies;
pub use polling::Server;
pub(crate) use polling::ServerBackend;
pub use reply::{Reply, ReplyLoan};
