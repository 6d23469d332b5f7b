//! One-sided access: exposing memory to a peer, and its gets and puts, with no I/O and no clock.
//!
//! Each end of a connection has a [`Machine`]. As an owner it keeps `exposures`, and as an
//! initiator `transfers`, whose ends wait in `completions`. Both send through `outgoing`, on the
//! [`Channel`] that a network or shared memory supplies.
//!
//! A channel may have a device, which moves bytes without their owner. It is used only within a
//! grant that the initiator has checked, because a device that refuses a transfer also breaks the
//! connection. Everything else is sent as operations, which the owner checks.

mod channel;
mod completions;
mod exposures;
mod machine;
mod outgoing;
#[cfg(test)]
mod tests;
mod transfers;

pub use channel::{Channel, Driver, Ended, NoChannel, Started};
pub use completions::TRANSFERS_MAX;
pub use machine::Machine;
pub(crate) use machine::connection_ended;
pub use transfers::Transfer;
pub use verbus_proto::access::{Access, DeviceKey, Direction, Token};

/// How many entries each queue of an idle machine has room for.
const KEPT: usize = 8;
