//! The shared-memory ring: one writer, up to 64 readers, no locks and no system calls.
//!
//! A frame starts on a cache line and its first header is stored last, so a reader that polls
//! that word gets a small message in one cache miss. The header carries the lap's parity, which
//! tells it from last lap's header; where last lap left payload instead, the writer clears the
//! word before it commits the frame in front.
//!
//! A lossless ring's readers borrow in place and hold the writer back. A lossy ring's readers
//! copy, then check that the writer had not come round.

mod arena;
mod claim;
mod layout;
#[cfg(all(test, loom))]
mod loom_tests;
mod membership;
#[cfg_attr(all(test, loom), path = "loom_memory.rs")]
mod memory;
mod reader;
#[cfg(all(test, not(loom)))]
mod tests;
mod writer;

pub use claim::Claim;
pub use layout::{Geometry, LAYOUT_VERSION, READERS_MAX};
pub use memory::Memory;
pub use reader::{Found, Read, Reader, Run};
pub use writer::Writer;
