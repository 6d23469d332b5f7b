//! A sender's bounded log of the records that it has accepted and its links have yet to carry.
//!
//! There is one log for a stream however many subscribers it has. Each has a
//! [`Cursor`](crate::stream::cursor::Cursor) into it.

use std::alloc::{Layout, handle_alloc_error};
use std::collections::VecDeque;
use std::sync::Arc;

use memmap2::MmapMut;

use crate::wire::bulk::HEAD_MAX;
use crate::wire::record::{self, HEADER_LEN, Header, Kind, Record, footprint};

/// Longer bodies are stored beside the ring, so that it need not be sized for them.
pub const INLINE_LEN_MAX: usize = 8 << 10;

/// The longest body for [`Log::append_short`].
const SHORT_LEN_MAX: usize = 1 << 10;

/// The ring is reclaimed in this many steps, so that appending seldom reads the cursors.
const STEPS: u64 = 8;

/// Room that only the end of the stream may use: a pad and the record itself.
const RESERVE: u64 = 2 * HEADER_LEN as u64;

/// A record boundary, with the number of the message that comes next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mark {
    /// Bytes appended before it.
    pub position: u64,
    /// Messages appended or declared lost before it.
    pub sequence: u64,
}

/// What holds the body of a large record.
pub trait Body: AsRef<[u8]> + Clone {}

impl<T: AsRef<[u8]> + Clone> Body for T {}

/// A record of which only the first bytes, if any, are in the ring. A cursor that is part-way through
/// one keeps it alive.
#[derive(Debug, Clone)]
pub struct Large<B> {
    position: u64,
    /// The record's.
    pub kind: Kind,
    /// The same.
    pub tag: u32,
    /// How many bytes are in the ring.
    pub(super) head_len: usize,
    /// The rest.
    pub body: B,
}

/// A ring of records that drops its oldest when new ones need the room.
#[derive(Debug)]
pub struct Log<B = Arc<[u8]>> {
    ring: MmapMut,
    head: Mark,
    /// Records that end by here need no wrap, no new mark and no reclaiming.
    limit: u64,
    /// Never empty. The first is the oldest record retained.
    marks: VecDeque<Mark>,
    large: VecDeque<Large<B>>,
    large_bytes: usize,
    /// How many readers have joined.
    joins: u64,
}

impl Log {
    /// Appends a copy of a body of any length, after [`Log::make_room`].
    pub fn append_copy(&mut self, kind: Kind, tag: u32, body: &[u8]) {
        match body.len() {
            len @ ..=INLINE_LEN_MAX => self.append(kind, tag, len, |it| it.copy_from_slice(body)),
            _ => self.append_large(kind, tag, &body[..16], body[16..].into()),
        }
    }
}

impl<B: Body> Log<B> {
    /// Makes a log of `capacity` bytes, a power of two of 64 KiB or more, whose first message
    /// is numbered `sequence`.
    pub fn new(capacity: usize, sequence: u64) -> Self {
        assert!(capacity.is_power_of_two() && capacity >= STEPS as usize * INLINE_LEN_MAX);
        let head = Mark {
            position: 0,
            sequence,
        };
        let mut marks = VecDeque::with_capacity(4 * STEPS as usize);
        marks.push_back(head);
        // Not from the heap, which would touch all of a recycled ring, and keep it when it is freed.
        let no_memory = |_| handle_alloc_error(Layout::array::<u8>(capacity).expect("it fits"));
        let ring = MmapMut::map_anon(capacity).unwrap_or_else(no_memory);
        Self {
            ring,
            head,
            limit: 0,
            marks,
            large: VecDeque::with_capacity(STEPS as usize),
            large_bytes: 0,
            joins: 0,
        }
    }

    /// Notes a new reader. Memory that has held earlier records must be wiped before it is lent again.
    pub fn note_join(&mut self) {
        self.joins += 1;
    }

    /// How many readers have joined.
    pub fn joins(&self) -> u64 {
        self.joins
    }

    /// The ring's size.
    pub fn capacity(&self) -> usize {
        self.ring.len()
    }

    /// Touches every page of the ring, so that no send pays for the fault.
    pub fn prefault(&mut self) {
        self.ring
            .chunks_mut(4096)
            .for_each(|page| *std::hint::black_box(&mut page[0]) = 0);
    }

    /// Where the next record goes.
    #[inline]
    pub fn head(&self) -> Mark {
        self.head
    }

    /// The oldest record retained.
    #[inline]
    pub fn tail(&self) -> Mark {
        self.marks[0]
    }

    /// The retained marks, oldest first.
    pub fn marks(&self) -> impl DoubleEndedIterator<Item = Mark> {
        self.marks.iter().copied()
    }

    /// Makes room for a body of `len` bytes, and returns whether it could. It drops nothing from
    /// position `held()` on, and calls `held` only on the slow path.
    #[inline]
    pub fn make_room(&mut self, len: usize, held: impl FnOnce() -> u64) -> bool {
        (len <= INLINE_LEN_MAX && self.head.position + footprint(len) as u64 <= self.limit)
            || self.make_room_slow(len, held())
    }

    #[cold]
    fn make_room_slow(&mut self, len: usize, held: u64) -> bool {
        let (capacity, is_large) = (self.ring.len() as u64, len > INLINE_LEN_MAX);
        let needed = footprint(if is_large { HEAD_MAX } else { len }) as u64;
        let to_wrap = capacity - self.head.position % capacity;
        let padding = if needed > to_wrap { to_wrap } else { 0 };
        if self.head.position >= self.marks[self.marks.len() - 1].position + capacity / STEPS {
            self.marks.push_back(self.head);
        }
        let end = self.head.position + padding + needed;
        // Two at least, so that one can be filled while the other is sent.
        let has_too_many_large =
            |log: &Self| log.large.len() >= 2 && log.large_bytes + len > 4 * log.ring.len();
        while end + RESERVE > self.tail().position + capacity
            || (is_large && has_too_many_large(self))
        {
            if self.marks.get(1).is_none_or(|next| next.position > held) {
                return false;
            }
            self.forget_oldest();
        }
        if padding > 0 {
            self.start(Kind::PAD, 0, padding as usize - HEADER_LEN);
        }
        let position = self.head.position;
        let step = self.marks[self.marks.len() - 1].position + capacity / STEPS;
        let wrap = position - position % capacity + capacity;
        self.limit = step
            .max(end)
            .min(wrap)
            .min(self.tail().position + capacity - RESERVE);
        true
    }

    fn forget_oldest(&mut self) {
        self.marks.pop_front();
        while self
            .large
            .front()
            .is_some_and(|large| large.position < self.tail().position)
        {
            let large = self.large.pop_front().expect("just seen");
            self.large_bytes -= large.body.as_ref().len();
        }
    }

    /// Drops everything up to the newest large record before position `passed`.
    pub fn forget_large(&mut self, passed: u64) {
        // A mark follows each.
        while self.large.front().is_some_and(|it| it.position < passed) {
            self.forget_oldest();
        }
    }

    /// Drops just the large messages before position `passed` whose bodies `is_done`, and returns
    /// whether there were any. A cursor that comes to one later reports a gap.
    pub fn drop_large(&mut self, passed: u64, is_done: impl Fn(&B) -> bool) -> bool {
        let before = self.large.len();
        self.large.retain(|large| {
            let is_dropped = large.position < passed && is_done(&large.body);
            if is_dropped {
                let offset = large.position as usize & (self.ring.len() - 1);
                record::start(
                    &mut self.ring[offset..],
                    Kind::DROPPED,
                    large.tag,
                    large.head_len,
                );
                self.large_bytes -= large.body.as_ref().len();
            }
            !is_dropped
        });
        self.large.len() < before
    }

    /// The retained bodies. One may be replaced by a copy.
    pub fn large_bodies(&mut self) -> impl Iterator<Item = &mut B> {
        self.large.iter_mut().map(|large| &mut large.body)
    }

    /// Appends a record of up to [`INLINE_LEN_MAX`] bytes, after [`Log::make_room`], and has `fill`
    /// write its body.
    #[inline]
    pub fn append(&mut self, kind: Kind, tag: u32, len: usize, fill: impl FnOnce(&mut [u8])) {
        debug_assert!(len <= INLINE_LEN_MAX);
        fill(self.start(kind, tag, len));
        self.count(kind);
    }

    /// Appends a short message if that needs no [`Log::make_room`]. Returns the new head, and the
    /// record with the 8 bytes before it. The caller may use those for a header if it restores
    /// them.
    #[inline(always)]
    pub fn append_short(&mut self, tag: u32, body: &[u8]) -> Option<(&mut [u8], Mark)> {
        let (position, len) = (self.head.position, body.len());
        let head = Mark {
            position: position + footprint(len) as u64,
            sequence: self.head.sequence.wrapping_add(1),
        };
        if len > SHORT_LEN_MAX || head.position > self.limit {
            return None;
        }
        // A window of fixed size needs one check of bounds for all that follows.
        let start = (position as usize & (self.ring.len() - 1)).wrapping_sub(8);
        let prefixed: &mut [u8; SHORT_LEN_MAX + 32] =
            self.ring.get_mut(start..)?.first_chunk_mut()?;
        self.head = head;
        prefixed[footprint(len)..][..8].fill(0);
        prefixed[8..16].copy_from_slice(&Header::new(Kind::MESSAGE, tag, len).0.to_le_bytes());
        record::copy_short(&mut prefixed[16..16 + len], body);
        Some((&mut prefixed[..8 + footprint(len)], head))
    }

    /// Appends a longer one, after [`Log::make_room`]: up to [`HEAD_MAX`] bytes, and then `body`.
    pub fn append_large(&mut self, kind: Kind, tag: u32, head: &[u8], body: B) {
        self.large_bytes += body.as_ref().len();
        self.large.push_back(Large {
            position: self.head.position,
            kind,
            tag,
            head_len: head.len(),
            body,
        });
        self.start(Kind::LARGE, tag, head.len())
            .copy_from_slice(head);
        self.count(kind);
        self.marks.push_back(self.head);
    }

    /// Declares `count` messages lost before they got here. Needs room for 8 bytes.
    pub fn append_gap(&mut self, count: u64) {
        self.head.sequence = self.head.sequence.wrapping_add(count);
        let next = self.head.sequence.to_le_bytes();
        self.start(Kind::POSITION, 0, 8).copy_from_slice(&next);
    }

    /// Ends the stream. There is always room for that, once.
    pub fn append_end(&mut self) {
        self.start(Kind::END, 0, 0);
    }

    #[inline]
    fn start(&mut self, kind: Kind, tag: u32, len: usize) -> &mut [u8] {
        let offset = self.head.position as usize & (self.ring.len() - 1);
        self.head.position += footprint(len) as u64;
        record::start(&mut self.ring[offset..], kind, tag, len)
    }

    #[inline]
    fn count(&mut self, kind: Kind) {
        self.head.sequence = self
            .head
            .sequence
            .wrapping_add(u64::from(kind == Kind::MESSAGE));
    }

    /// The record at `position`, a retained boundary before the head, and its bytes in the ring.
    #[inline]
    pub fn record_at(&self, position: u64) -> (Record<'_>, &[u8]) {
        let bytes = &self.ring[position as usize & (self.ring.len() - 1)..];
        let record = record::read(&mut &*bytes).expect("the log wrote it");
        (record, &bytes[..footprint(record.body.len())])
    }

    /// The bytes of that record and of those after it that have the same header, as far as whole
    /// ones fit in `len_max`, and how many they are.
    #[inline]
    pub fn run_at(&self, position: u64, len_max: usize) -> (&[u8], usize) {
        let bytes = &self.ring[position as usize & (self.ring.len() - 1)..];
        let len = bytes
            .len()
            .min(len_max)
            .min((self.head.position - position) as usize);
        let mut rest = &bytes[..len];
        let count = record::skip_run(&mut rest);
        (&bytes[..len - rest.len()], count)
    }

    /// Whether any retained record is stored beside the ring.
    #[inline]
    pub fn has_large(&self) -> bool {
        !self.large.is_empty()
    }

    /// What the [`Kind::LARGE`] record at `position` stands for.
    pub fn large_at(&self, position: u64) -> &Large<B> {
        &self.large[self
            .large
            .partition_point(|large| large.position < position)]
    }

    /// Bytes stored beside the ring for records from `position` on.
    #[inline]
    pub fn large_bytes_from(&self, position: u64) -> usize {
        if self.large.is_empty() {
            return 0;
        }
        let waiting = self
            .large
            .iter()
            .rev()
            .take_while(|large| large.position >= position);
        waiting
            .map(|large| large.body.as_ref().len() + 2 * HEADER_LEN)
            .sum()
    }
}
