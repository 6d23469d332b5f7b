//! Memory for verbus: buffer pools that are registered once, and the shared-memory ring.
//!
//! Internal to verbus; not a stable interface.

pub mod biased_lock;
mod buffer;
mod claims;
pub mod fork;
pub mod large;
mod pool;
mod region;
pub mod ring;
pub mod user;

pub use buffer::Buffer;
pub use pool::{Pool, SizeClass};
pub use region::{Keys, Registrar, Registration, Unregistered};
