//! The formats that every fabric shares: records, handshakes, keys and topic names.

pub mod bulk;
pub mod fragment;
pub mod handshake;
pub mod key;
pub(crate) mod name_index;
pub mod record;
pub mod sequence;
pub mod session;
pub mod topic;

pub use session::SessionInfo;
