//! What both datagram fabrics need around the protocol: a clock, counters and refusals.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use verbus_proto::retransmit::Stats;
use verbus_proto::retransmit::packet::{Header, Kind, MTU_MIN, PacketBuilder, VERSION};
use verbus_proto::time::{MILLISECOND, NEVER, Nanos};

use super::DatagramRoute;
use crate::config::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::stats::{Counter, Row};
use crate::util::{nanos, random_id};

/// Every stream starts just short of the wrap, so that no run fails to test it.
pub const FIRST_PACKET: u64 = 0u64.wrapping_sub(100);

/// The least time between warnings that a peer can cause at will.
pub const WARNING_INTERVAL: Nanos = 1_000 * MILLISECOND;

/// The `extra` of a `Refuse` whose cause may pass, such as a service that has yet to start.
pub const ABSENT: u32 = 1;

/// The protocol's time.
#[derive(Debug, Clone, Copy)]
pub struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    #[inline]
    pub fn now(self) -> Nanos {
        self.at(Instant::now())
    }

    #[inline]
    pub fn at(self, instant: Instant) -> Nanos {
        nanos(instant.saturating_duration_since(self.0))
    }

    /// The earlier of a protocol's timer and a port's.
    #[inline]
    pub fn earliest(self, time: Nanos, other: Option<Instant>) -> Option<Instant> {
        let time = (time != NEVER).then(|| self.0 + Duration::from_nanos(time));
        time.into_iter().chain(other).min()
    }
}

/// A number that nobody can work out from others that they were given.
pub fn secret() -> u64 {
    // The standard library keys its hashes from the kernel's randomness, but a forked child has its
    // parent's keys.
    RandomState::new().hash_one(random_id())
}

/// Keeps occurrences apart.
#[derive(Debug, Default)]
pub struct Spacing {
    next: Nanos,
}

impl Spacing {
    pub fn is_ready(&self, now: Nanos) -> bool {
        now >= self.next
    }

    /// Whether one may happen now. If so, the next may after `interval`.
    pub fn allows(&mut self, now: Nanos, interval: Nanos) -> bool {
        let is_ready = self.is_ready(now);
        if is_ready {
            self.next = now + interval;
        }
        is_ready
    }
}

#[inline]
pub fn count(row: &Row, stats: &Stats) {
    row.set(Counter::FramesSent, stats.frames_sent);
    row.set(Counter::FramesReceived, stats.frames_received);
    row.set(Counter::NaksSent, stats.naks_sent);
    row.set(Counter::NaksReceived, stats.naks_received);
    row.set(Counter::Repairs, stats.repairs);
    row.set(Counter::Duplicates, stats.duplicates);
}

/// The longest packet to use on a route.
pub fn usable_mtu(route: &DatagramRoute, options: &Options) -> Result<usize> {
    if route.mtu < MTU_MIN {
        let (local, mtu) = (&route.local, route.mtu);
        let message = format!(
            "{local} carries packets of only {mtu} bytes; raise its MTU to carry {MTU_MIN}"
        );
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok(route.mtu.min(options.mtu))
}

/// What a `Refuse` says.
pub fn refusal_error(header: &Header, body: &[u8]) -> Error {
    let kind = match header.extra {
        ABSENT => ErrorKind::Unreachable,
        _ => ErrorKind::Refused,
    };
    let reason = String::from_utf8_lossy(&body[..body.len().min(MTU_MIN)]);
    Error::new(kind, reason.replace(char::is_control, " "))
}

pub fn refusal(id: u64, extra: u32, reason: &str) -> PacketBuilder {
    let mut refusal = PacketBuilder::new(Header {
        extra,
        ..Header::new(Kind::Refuse, 0, id)
    });
    refusal.push(reason.as_bytes());
    refusal
}

pub fn version_mismatch(theirs: u8) -> String {
    format!(
        "the two ends speak versions {VERSION} and {theirs} of the datagram protocol; run the same release on both"
    )
}
