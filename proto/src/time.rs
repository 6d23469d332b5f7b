//! Time as the protocols see it. Callers read the clock and pass it in.

use std::time::SystemTime;

/// Nanoseconds: a span, or a time on any steady clock.
pub type Nanos = u64;

/// A microsecond.
pub const MICROSECOND: Nanos = 1_000;
/// A millisecond.
pub const MILLISECOND: Nanos = 1_000_000;
/// The time of a timer that is not set.
pub const NEVER: Nanos = Nanos::MAX;

/// A wall-clock time in nanoseconds since 1970, or the nearest that fits.
#[inline]
pub fn since_1970(time: SystemTime) -> u64 {
    let since = time
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default();
    since.as_nanos().try_into().unwrap_or(u64::MAX)
}
