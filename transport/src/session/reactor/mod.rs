//! Driving one thread's network, and waiting on it.
//!
//! The thread's [`Reactor`] keeps the network under a biased lock, which the `progress` thread
//! takes while the application is away. `wait` spins, yields or `sleep`s, and the `doorbell` lets
//! another event loop do the sleeping. A `set` waits on many `member`s at the cost of the ready ones.

mod doorbell;
mod local;
mod member;
mod progress;
mod set;
mod sleep;
mod wait;
mod watch;

pub use doorbell::Doorbell;
pub use local::Reactor;
pub use member::{Entered, Member, Shared};
pub use set::WaitSet;
pub use wait::{Ready, SPIN_FIRST, Signal, When};
