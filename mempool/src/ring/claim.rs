//! The space for a record's body, and filling it.

use super::memory::Bytes;

/// Room for one record. Dropping it sends nothing.
#[derive(Debug)]
pub struct Claim {
    pub(super) body: Bytes,
    pub(super) len: usize,
    /// Where the body is, if not in the ring.
    pub(super) arena_offset: Option<usize>,
}

impl Claim {
    /// The body, to fill.
    ///
    /// # Safety
    /// The claim is its writer's latest, that writer is alive and otherwise unused while the
    /// result lives, and no earlier result is still in use.
    #[inline]
    pub unsafe fn body<'a>(&self) -> &'a mut [u8] {
        // SAFETY: the writer has checked that no borrowing reader is in this range.
        unsafe { self.body.borrow_mut() }
    }

    /// The same, to read.
    ///
    /// # Safety
    /// As for [`Claim::body`], but earlier results of this method may be in use.
    #[inline]
    pub unsafe fn body_ref<'a>(&self) -> &'a [u8] {
        // SAFETY: only the holder of the claim writes this range.
        unsafe { self.body.borrow() }
    }
}

/// Copies up to a line in two overlapping moves, where a call to `memcpy` would cost as much as
/// the rest of a send.
#[inline(always)]
pub(super) fn copy_small(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..][..N].copy_from_slice(&from[last..][..N]);
    }
    match from.len() {
        33.. => both_ends::<32>(to, from),
        16.. => both_ends::<16>(to, from),
        8.. => both_ends::<8>(to, from),
        4.. => both_ends::<4>(to, from),
        2.. => both_ends::<2>(to, from),
        1 => both_ends::<1>(to, from),
        0 => {}
    }
}
