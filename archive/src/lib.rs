//! Stores verbus streams on disk and serves their history, in threads of your own process.
//!
//! ```
//! use std::time::Duration;
//! use verbus_archive::Archive;
//!
//! let (context, folder) = (verbus::Context::new()?, tempfile::tempdir()?);
//! let archive = Archive::new(folder.path())
//!     .serve("tcp://127.0.0.1:0")
//!     .keep_bytes(10 << 30)
//!     .until_end()
//!     .start(&context, "shm://doc-archive")?;
//! println!("history is at {}", archive.served_address().unwrap());
//!
//! let node = context.node("shm://doc-archive")?;
//! let mut orders = node.publisher("orders")?;
//! orders.wait_for_subscribers(1, Duration::from_secs(5))?;
//! orders.send(b"buy 100 ACME")?;
//! node.close()?;
//!
//! assert!(archive.wait(Duration::from_secs(5))?);
//! assert_eq!(archive.totals().messages, 1);
//! archive.close()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod chunker;
mod control;
mod recorder;
mod running;
mod server;
mod settings;
mod store;
#[cfg(test)]
mod tests;
mod writing;

pub use running::{RunningArchive, Totals};
pub use settings::{Archive, Compression};
#[doc(hidden)]
pub use store::kept_segments;
