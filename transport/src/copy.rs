//! Copying small messages without a call.

/// Copies `from` to `to`, which is as long. Up to 64 bytes take two overlapping moves, where a
/// call to `memcpy` would cost as much as the rest of a send.
#[inline(always)]
pub(crate) fn bytes(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..][..N].copy_from_slice(&from[last..][..N]);
    }
    assert_eq!(to.len(), from.len());
    match from.len() {
        16..=32 => both_ends::<16>(to, from),
        33..=64 => both_ends::<32>(to, from),
        8..16 => both_ends::<8>(to, from),
        _ => to.copy_from_slice(from),
    }
}

#[test]
fn copies_every_length() {
    let from: Vec<u8> = (1..=100).collect();
    for len in 0..=from.len() {
        let mut to = vec![0; len];
        bytes(&mut to, &from[..len]);
        assert_eq!(to, from[..len]);
    }
}
