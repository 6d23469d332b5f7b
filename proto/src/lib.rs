//! The protocols of verbus. Nothing here does I/O or reads a clock.
//!
//! | Module | Holds | Uses |
//! |---|---|---|
//! | [`wire`] | Records, handshakes, keys, topic names | |
//! | [`stream`] | Logs, cursors, publications, subscriptions, relays | `wire` |
//! | [`retransmit`] | Reliable links and groups over datagrams | `wire`, `stream` |
//! | [`history`] | Archives' requests and replies, and joining history to live streams | `wire`, `stream` |
//! | [`access`] | Tokens, and the operations of gets and puts | `wire` |
//! | [`rc`] | Headers and credits of RDMA reliable connections | |
//!
//! Internal to verbus; not a stable interface.

#![forbid(unsafe_code)]

pub mod access;
pub mod backoff;
pub mod error;
pub mod half_open;
pub mod history;
pub mod memory;
pub mod offset;
pub mod pending;
pub mod rc;
pub mod retransmit;
pub mod sidr;
pub mod stream;
pub mod time;
pub mod units;
pub mod wire;
