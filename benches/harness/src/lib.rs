//! What `verbus bench`, its kit, the baselines and the peers are all measured with.
//!
//! A system implements [`Link`], and the loops of [`workload`] run on it. [`stats`] sums up their
//! times, `results` stores the figures and `report` shows them. [`compare`] runs several systems
//! in interleaved rounds.

pub mod compare;
mod link;
pub mod machine;
mod payload;
pub mod perftest;
#[cfg(feature = "report")]
pub mod report;
#[cfg(feature = "report")]
pub mod results;
pub mod stats;
pub mod units;
pub mod workload;

pub use link::{Fault, Inbox, Link};
pub use payload::{SMALL, Size, fill, is_intact};

/// A benchmark that fails can only say why, and stop.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Each value once, in the order of first appearance.
pub fn distinct<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for value in values {
        if !kept.contains(&value) {
            kept.push(value);
        }
    }
    kept
}
