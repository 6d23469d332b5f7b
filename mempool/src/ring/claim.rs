//! The space for a record's body, and filling it.

use super::idle_pages::ClaimGuard;
use super::layout::LINE;
use super::memory::Bytes;

/// Room for one record. Dropping it sends nothing.
#[derive(Debug)]
pub struct Claim {
    pub(super) body: Bytes,
    pub(super) len: usize,
    /// Where the body is, if not in the ring.
    pub(super) in_arena: Option<(usize, ClaimGuard)>,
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

    /// Its first `len` bytes.
    ///
    /// # Safety
    /// As for [`Claim::body`], but the rest may be in use.
    #[inline]
    pub unsafe fn start<'a>(&self, len: usize) -> &'a mut [u8] {
        // SAFETY: as in `body`.
        unsafe { self.body.part(0, len).borrow_mut() }
    }

    /// Copies `bytes`, which are as long as the body, into it.
    ///
    /// # Safety
    /// As for [`Claim::body`].
    #[inline]
    pub unsafe fn fill(&self, bytes: &[u8]) {
        // Up to this, glibc copies with an instruction that overwrites lines without fetching them.
        const PIECE: usize = 256 << 10;
        // SAFETY: as the caller promises.
        let pieces = unsafe { self.body() }.chunks_mut(PIECE);
        (pieces.zip(bytes.chunks(PIECE))).for_each(|(to, from)| to.copy_from_slice(from));
    }

    /// Moves an unwritten body in the arena so that its byte at `start` has the place in a cache line
    /// that `source` has, as far as words allow. At some other distances `memcpy` is half as fast.
    ///
    /// # Safety
    /// The claim comes straight from [`Writer::claim`](super::Writer::claim).
    pub unsafe fn align(&mut self, start: usize, source: usize) {
        if let Some((offset, _)) = &mut self.in_arena {
            let shift = source.wrapping_sub(start) % LINE as usize / 8 * 8;
            (*offset, self.body) = (*offset + shift, self.body.shifted(shift));
        }
    }

    /// Shortens the body to at most `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// The body, to read.
    ///
    /// # Safety
    /// As for [`Claim::body`], but earlier results of this method may be in use.
    #[inline]
    pub unsafe fn body_ref<'a>(&self) -> &'a [u8] {
        // SAFETY: only the holder of the claim writes this range.
        unsafe { self.body.borrow() }
    }
}

/// Copies up to 56 bytes in overlapping runs of words. A call to `memcpy` would cost as much as the
/// rest of a send. So would a wider load: the caller has often only just stored the words, and a
/// load that spans two stores waits for every store before them, the ring's misses included.
///
/// # Safety
/// `to` starts on a word, and is as long as `from`.
#[inline(always)]
pub(super) unsafe fn copy_small(to: &mut [u8], from: &[u8]) {
    let (len, words) = (from.len(), from.len() / 8);
    let (target, source) = (to.as_mut_ptr().cast::<u64>(), from.as_ptr().cast::<u64>());
    // SAFETY: both have `words` words. Volatile, or they would be merged.
    let copy = |word| unsafe {
        target
            .add(word)
            .write_volatile(source.add(word).read_unaligned())
    };
    let both_ends = |count: usize| {
        (0..count).for_each(copy);
        (0..count).for_each(|word| copy(words - count + word));
    };
    match words {
        7.. => both_ends(4),
        5.. => both_ends(3),
        3.. => both_ends(2),
        1.. => both_ends(1),
        0 => return to.copy_from_slice(from),
    }
    if len % 8 != 0 {
        // SAFETY: the last 8 bytes of each.
        unsafe {
            let last = source.byte_add(len - 8).read_unaligned();
            target.byte_add(len - 8).write_unaligned(last);
        }
    }
}
