//! What an endpoint keeps whatever its fabric. `session` and `shm` both build on it.

pub mod downstream;
mod event_queue;
pub mod lane;
pub mod mirror;
pub mod node;
pub mod peer;
pub mod places;
pub mod publication;
pub mod receives;
pub mod subscription;
