//! What the market-data examples share.

pub mod archives;
pub mod book;
pub mod market;

/// Makes the Rust snippets of the manual into tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    mod readme {}
    #[doc = include_str!("../../docs/archive.md")]
    mod archive {}
    #[doc = include_str!("../../docs/archive-operation.md")]
    mod archive_operation {}
    #[doc = include_str!("../../docs/confirmations.md")]
    mod confirmations {}
    #[doc = include_str!("../../docs/languages.md")]
    mod languages {}
    #[doc = include_str!("../../docs/memory.md")]
    mod memory {}
    #[doc = include_str!("../../docs/remote-memory.md")]
    mod remote_memory {}
    #[doc = include_str!("../../docs/requests.md")]
    mod requests {}
    #[doc = include_str!("../../docs/tuning.md")]
    mod tuning {}
    #[doc = include_str!("../../testing/lab/README.md")]
    mod lab {}
}
