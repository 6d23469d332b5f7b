//! Where streams start, resume, merge and end, for every fabric.
//!
//! A *stream* is one run of one publisher, and a *position* names one of its messages everywhere.
//! A *session* is what one node sends: a numbered sequence of messages in a log or a ring. A plain
//! session is its node's own stream. A relay's carries other streams, and says which in notices.
//!
//! ```text
//! Publication, Relay ── log or ring ──▶ Source ─┐
//!        ▲                                      ├─ Arrivals ─▶ Subscription ─▶ items
//!        └──────────── Control ──────── Source ─┘
//! ```

mod absent;
mod arrivals;
mod control;
mod merge;
mod notice;
mod publication;
mod relay;
mod session;
mod source;
mod subscription;

pub use absent::Absent;
pub use arrivals::{Arrival, Arrivals, Remains, Waiting};
pub use control::Control;
pub use merge::{HOLD_MAX, STREAMS_REMEMBERED};
pub use notice::{NOTICE_LEN_MAX, Origin};
pub use publication::{Lost, Publication, Start, start_of};
pub use relay::{RELAYED_MAX, Refusal, Relay};
pub use source::{Counted, Read, Source};
pub use subscription::{BLOCKED_AFTER, Consumer, READ_AHEAD_MAX, Subscription};

/// What a subscriber is told of a session before its first record.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct About {
    /// Random, and never 0. A plain session's is its stream's.
    pub id: u64,
    /// The same for each run of one publisher, and so tells a restart from a newcomer.
    pub publisher: u64,
    /// Whether it carries other streams in place of its own.
    pub is_relay: bool,
}

impl About {
    /// A stream's own session, from a publisher that has no other.
    pub fn plain(id: u64) -> Self {
        Self {
            id,
            publisher: id,
            is_relay: false,
        }
    }
}

/// Whether message number `a` comes before `b`. Numbers wrap.
#[inline]
pub fn is_before(a: u64, b: u64) -> bool {
    (a.wrapping_sub(b) as i64) < 0
}

/// How many messages there are from number `from` up to `to`, or 0 if that is not ahead.
#[inline]
pub fn distance(from: u64, to: u64) -> u64 {
    if is_before(from, to) {
        to.wrapping_sub(from)
    } else {
        0
    }
}

fn later(a: u64, b: u64) -> u64 {
    if is_before(a, b) { b } else { a }
}

/// Folds `bytes` into a hash that is the same on every host.
pub fn digest(seed: u64, bytes: &[u8]) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    let start = fastrand::Rng::with_seed(seed).u64(..);
    fastrand::Rng::with_seed(bytes.iter().fold(start, step)).u64(1..)
}
