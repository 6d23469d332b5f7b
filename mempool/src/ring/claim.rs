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

/// Copies up to 56 bytes in two overlapping runs of words. A call to `memcpy` would cost as much
/// as the rest of a send. So would a wider load: the caller has often only just stored the words,
/// and a load that spans two stores waits for every store before them, the ring's misses included.
#[inline(always)]
pub(super) fn copy_small(to: &mut [u8], from: &[u8]) {
    #[derive(Clone, Copy)]
    #[repr(C, packed)]
    struct Unaligned(u64);

    #[inline(always)]
    fn both_ends<const WORDS: usize>(to: &mut [u8], from: &[u8]) {
        for start in [0, from.len() - 8 * WORDS] {
            for at in (0..WORDS).map(|word| start + 8 * word) {
                let word = Unaligned(u64::from_ne_bytes(
                    from[at..][..8].try_into().expect("8 bytes"),
                ));
                // SAFETY: the slice has these 8 bytes. Volatile, or the words would be merged.
                unsafe {
                    to[at..][..8]
                        .as_mut_ptr()
                        .cast::<Unaligned>()
                        .write_volatile(word)
                };
            }
        }
    }
    match from.len() {
        49.. => both_ends::<4>(to, from),
        33.. => both_ends::<3>(to, from),
        16.. => both_ends::<2>(to, from),
        8.. => both_ends::<1>(to, from),
        _ => to.copy_from_slice(from),
    }
}
