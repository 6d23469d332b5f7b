//! Copying a large body out of the arena while its writer is still copying it in.
//!
//! The writer announces the body in a record of its own, reports its progress in a shared word, and
//! then commits as usual. A reader that has memory for the body follows that word, so the two
//! copies overlap and the second finds its bytes in a cache. Any other reader skips the announcement.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use verbus_proto::wire::record::{Header, Kind, Record};

use super::claim::Claim;
use super::layout::{ANNOUNCEMENT_LEN, DESCRIPTOR_LEN, LINE, SharedWord};
use super::memory::{Memory, fence, now};
use super::{Reader, Writer};
use crate::user::Span;

/// Progress is reported this often. Up to four times this, glibc copies with an instruction that
/// overwrites lines without fetching them.
const PIECE: usize = 64 << 10;

/// A shorter body is written before a reader could begin.
const ANNOUNCED_LEN_MIN: usize = 3 * PIECE;

/// A reader spins for this long on a writer that has stalled, and then yields to it.
const SPIN: Duration = Duration::from_micros(20);

/// It gives up after this, plus about as long as it would take to copy its bytes again.
const STALL_MAX: Duration = Duration::from_micros(200);
const BYTES_PER_NANOSECOND: u64 = 8;

/// What a `LARGE` record says.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Large {
    /// Of the record that it stands for.
    pub kind: Kind,
    /// Likewise.
    pub tag: u32,
    /// The body's length.
    pub len: usize,
    pub(super) offset: usize,
    /// In an announcement, what [`SharedWord::Filled`] counts from.
    filled_before: Option<u64>,
}

impl Large {
    /// Reads the record at `position`, if it is such a one.
    pub(super) fn at(memory: &Memory, position: u64, header: Header) -> Option<Self> {
        let word = |index: u64| u64::from_le(memory.word(position + 8 * index).load(Relaxed));
        let filled_before = match (header.kind(), header.body_len()) {
            (Kind::LARGE, DESCRIPTOR_LEN) => None,
            (Kind::LARGE, ANNOUNCEMENT_LEN) => Some(word(3)),
            _ => return None,
        };
        let about = word(2);
        Some(Self {
            kind: Kind((about >> 32) as u8),
            tag: header.tag(),
            len: about as u32 as usize,
            offset: word(1) as usize,
            filled_before,
        })
    }

    /// The first two words of its body.
    pub(super) fn describe(offset: usize, len: usize, kind: Kind) -> [u64; 2] {
        [offset as u64, len as u64 | u64::from(kind.0) << 32]
    }
}

impl Writer {
    /// Announces the body of `claim`, if that is worth a reader's while. Wake the readers next.
    ///
    /// # Safety
    /// `claim` is this writer's latest, and will be committed with this kind and tag.
    pub unsafe fn announce(&mut self, claim: &Claim, kind: Kind, tag: u32) {
        if let Some((offset, _)) = claim.in_arena
            && claim.len >= ANNOUNCED_LEN_MIN
            && self.has_room_for(2 * LINE)
        {
            let [offset, about] = Large::describe(offset, claim.len, kind);
            let body = [offset, about, self.arena_bytes()].map(u64::to_le_bytes);
            self.write_small(Kind::LARGE, tag, body.as_flattened());
        }
    }

    /// Copies `bytes` to the end of the body of `claim`, for readers to follow.
    ///
    /// # Safety
    /// As for [`Claim::body`], but for an announcement.
    pub unsafe fn fill_end(&self, claim: &Claim, bytes: &[u8]) {
        let mut filled = claim.len - bytes.len();
        for piece in bytes.chunks(PIECE) {
            // SAFETY: as the caller promises. Readers look only at what has been reported.
            unsafe { claim.body.part(filled, piece.len()).borrow_mut() }.copy_from_slice(piece);
            filled += piece.len();
            if claim.in_arena.is_some() {
                // Release pairs with the fence in `Reader::follow`.
                let count = self.arena_bytes() + filled as u64;
                (self.memory().shared(SharedWord::Filled)).store(count, Release);
            }
        }
    }
}

impl Reader {
    /// The next record, if its body is in the arena or on its way there.
    pub fn peek_large(&self) -> Option<Large> {
        Large::at(self.memory(), self.position(), self.peek()?)
    }

    /// Reads the record that [`Reader::peek_large`] found, with all but the first `kept` bytes of its
    /// body going to `into`. If it returns true, [`Reader::kept`] has those. Otherwise the writer has
    /// stalled or overtaken us, `into` holds anything, and the record is still to be read.
    ///
    /// # Panics
    /// If the body is shorter than `kept`, or the rest does not fit.
    pub fn read_into(&mut self, large: Large, kept: usize, into: &Span) -> bool {
        assert!(into.is_writable() && kept <= large.len && large.len - kept <= into.len());
        let Some(body) = self.memory().in_arena(large.offset, large.len) else {
            return false;
        };
        let mut copied = kept;
        let mut copy_until = |end: usize| {
            while copied < end {
                let len = (end - copied).min(4 * PIECE);
                // SAFETY: both ranges have been checked, and a writable span has no references to it.
                unsafe { (body.part(copied, len)).copy_out(into.as_ptr().add(copied - kept)) };
                copied += len;
            }
        };
        if let Some(before) = large.filled_before
            && !self.follow(large, before, &mut copy_until)
        {
            return false;
        }
        copy_until(large.len);
        self.copy_in(body.part(0, kept), kept);
        self.pass_large(DESCRIPTOR_LEN)
    }

    /// The start of the record that [`Reader::read_into`] has just read.
    pub fn kept(&self, Large { kind, tag, .. }: Large, len: usize) -> Record<'_> {
        let body = &self.copied()[..len];
        Record { kind, tag, body }
    }

    /// Passes an announcement, and copies what is written until the body is committed. Returns
    /// whether it has been.
    fn follow(&mut self, large: Large, before: u64, copy_until: &mut impl FnMut(usize)) -> bool {
        if !self.pass_large(ANNOUNCEMENT_LEN) {
            return false;
        }
        let (mut seen, mut moved_at) = (0, now());
        while !self.is_ready() {
            let count = self.memory().shared(SharedWord::Filled).load(Relaxed);
            fence(Acquire);
            let filled = count.saturating_sub(before).min(large.len as u64);
            if filled > seen {
                copy_until(filled as usize);
                (seen, moved_at) = (filled, now());
            }
            match now() - moved_at {
                stall if stall < SPIN => std::hint::spin_loop(),
                stall if stall < STALL_MAX + Duration::from_nanos(seen / BYTES_PER_NANOSECOND) => {
                    std::thread::yield_now();
                }
                _ => break,
            }
        }
        let filled_before = None;
        self.peek_large()
            == Some(Large {
                filled_before,
                ..large
            })
    }
}
