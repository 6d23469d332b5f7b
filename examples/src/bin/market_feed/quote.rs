//! The feed's one kind of message.

use rustix::time::{ClockId, clock_gettime};
use verbus::{Plain, Schema};

pub const QUOTE: Schema<Quote, Plain> = Schema::new("market_feed.quote.v1");

/// One topic for each instrument.
pub const TOPICS: [&str; 4] = [
    "md.eq.ACME",
    "md.eq.GLOBEX",
    "md.eq.INITECH",
    "md.fx.EURUSD",
];

#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Quote {
    /// When it was due to be sent, by [`now_ns`]; 0 when the feed runs flat out.
    pub due_ns: u64,
    /// Counts the instrument's quotes, from 1.
    pub number: u64,
    /// An index into [`TOPICS`].
    pub instrument: u32,
    pub bid_ticks: u32,
    pub ask_ticks: u32,
    pub size: u32,
}

/// A clock that all the processes of one host share.
pub fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
