//! Space in the arena for a body that is written in place while other records are sent.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::Writer;
use super::claim::Claim;
use super::idle_pages::ClaimGuard;
use super::layout::DESCRIPTOR_LEN;
use super::memory::{Bytes, Memory};

/// The end of a body, to fill. The arena keeps the space until this is dropped.
#[derive(Debug)]
pub struct Reservation {
    bytes: Bytes,
    /// Keeps them mapped.
    _memory: Memory,
    _guard: Arc<ClaimGuard>,
}

impl Deref for Reservation {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the arena gives the range to nobody else while the guard lives.
        unsafe { self.bytes.borrow() }
    }
}

impl DerefMut for Reservation {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. It is committed only by a caller who holds a shared borrow.
        unsafe { self.bytes.borrow_mut() }
    }
}

impl Writer {
    /// Sets aside a body of `head_len` bytes and then `len`, if that belongs in the arena and could
    /// be sent now. The arena's last `spare` bytes stay free, so that no other record is shut out.
    pub fn reserve(&mut self, head_len: usize, len: usize, spare: usize) -> Option<Reservation> {
        let is_large = head_len + len > self.memory().geometry().inline_len_max();
        let claim = is_large.then(|| self.claim(head_len + len))??;
        let (offset, guard) = claim.in_arena?;
        let guard = Arc::new(guard);
        (self.arena_mut().reserve(offset, claim.len, spare, &guard)).then(|| Reservation {
            bytes: claim.body.part(head_len, len),
            _memory: self.memory().clone(),
            _guard: guard,
        })
    }

    /// If `bytes` are those of a reservation of ours with that `head_len`, and the ring has room,
    /// claims its body. They must not be written once that is committed.
    pub fn claim_reserved(&mut self, head_len: usize, bytes: &[u8]) -> Option<Claim> {
        let (len, start) = (
            head_len + bytes.len(),
            self.memory().in_arena(0, 0)?.address(),
        );
        let offset = bytes.as_ptr().addr().checked_sub(start + head_len)?;
        let guard = self.arena_mut().reservation_at(offset, len)?;
        self.claim(DESCRIPTOR_LEN)?;
        self.arena_mut().has_place().then_some(Claim {
            body: self.memory().in_arena(offset, len)?,
            len,
            in_arena: Some((offset, guard)),
        })
    }
}
