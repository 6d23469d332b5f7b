//! The shared-memory ring: one writer, up to 64 readers, no locks and no system calls.
//!
//! A record's header is stored last, and a reader polls that word. While readers keep up, each
//! record starts a cache line, so a small one costs them one miss. In a batch, behind a backlog
//! and in burst mode, records are *packed*: each follows the one before, and fewer lines travel.
//!
//! A header carries the lap's parity, which tells it from last lap's header. Where last lap may
//! have left payload instead, the writer clears the word before it commits the record in front.
//! The fast path clears a whole segment first, so that it need not touch the line that is polled next.
//!
//! A lossless ring's readers borrow in place and hold the writer back. A lossy ring's readers copy,
//! then check that the writer had not lapped them.

mod arena;
mod claim;
mod cursors;
mod fast_writer;
mod history;
mod idle_pages;
mod layout;
mod load;
#[cfg(all(test, loom))]
mod loom_tests;
mod membership;
#[cfg_attr(all(test, loom), path = "loom_memory.rs")]
mod memory;
mod pipelining;
mod reader;
mod reservation;
mod run;
#[cfg(test)]
mod testing;
#[cfg(all(test, not(loom)))]
mod tests;
mod topics;
mod writer;

pub use claim::Claim;
pub use fast_writer::{FastClaim, FastWriter};
pub use history::{Checkpoint, Oldest};
pub use idle_pages::IdlePages;
pub use layout::{Geometry, LAYOUT_VERSION, READERS_MAX, TOPIC_TABLE_LEN_MAX};
#[cfg(not(all(test, loom)))]
pub use memory::Files;
pub use memory::Memory;
pub use pipelining::Large;
pub use reader::{Read, Reader};
pub use reservation::Reservation;
pub use run::{Found, Run};
pub use topics::TopicTable;
pub use writer::Writer;
