//! Arithmetic on sequence numbers, which wrap, and the hash that derives ids.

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

/// The earlier of two message numbers.
pub fn earlier(a: u64, b: u64) -> u64 {
    if is_before(a, b) { a } else { b }
}

/// The later of two message numbers.
pub fn later(a: u64, b: u64) -> u64 {
    if is_before(a, b) { b } else { a }
}

/// Folds `bytes` into a hash that is the same on every host.
pub fn digest(seed: u64, bytes: &[u8]) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    let start = fastrand::Rng::with_seed(seed).u64(..);
    fastrand::Rng::with_seed(bytes.iter().fold(start, step)).u64(1..)
}
