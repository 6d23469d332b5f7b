//! What all the threads of one context share.
//!
//! The [`Runtime`] owns the `control` thread, which does whatever may block, and hands its results
//! to polling threads by `mailbox` and `wakeup`. Processes of one host find each other through
//! `discovery`, and `monitor` uses that to show their counters.

pub mod clock;
pub mod control;
pub mod discovery;
pub(crate) mod flush_request;
pub mod mailbox;
pub mod monitor;
pub mod notifier;
pub(crate) mod pool;
mod shared;
pub(crate) mod steady;
pub mod wakeup;

pub use shared::Runtime;
