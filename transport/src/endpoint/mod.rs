//! What the public API wraps: a `node`, and its `stream` with its `loan`s, `subscriber`s and `relay`.
//!
//! Each picks `shm` or `session` by its address. A message's way starts at `Stream::send` and
//! ends in `Subscriber::poll`.

pub mod history;
pub mod loan;
pub mod node;
pub mod region;
pub mod relay;
pub mod stream;
pub mod subscriber;

pub use crate::state::node::Hooks;
pub use crate::state::receives::{Placed, Receives};
