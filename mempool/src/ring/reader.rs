//! The reading end of a ring. It trusts nothing that it loads.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use verbus_proto::wire::record::{Header, Kind, Malformed, Record};

use super::layout::{
    ANNOUNCEMENT_LEN, ControlWord, DESCRIPTOR_LEN, LAP_BITS, LINE, READERS_MAX, SharedWord, after,
};
use super::memory::{Bytes, Memory, fence};
use super::pipelining::Large;
use super::run::{Run, Segment};

/// No claim of the writer's can misalign or overflow a position that is masked with this.
const POSITION_BITS: u64 = (u64::MAX >> 1) & !7;

/// What [`Reader::read`] found.
#[derive(Debug, PartialEq, Eq)]
pub enum Read<'a> {
    /// The next record. A reader that was overtaken gets a position record first.
    Record(Record<'a>),
    /// A record whose body has this many bytes, over the reader's limit or its memory. It has only
    /// the first 8.
    TooLarge(Record<'a>, usize),
    /// Nothing, for now.
    Empty,
}

/// One reader of a ring.
#[derive(Debug)]
pub struct Reader {
    memory: Memory,
    slot: usize,
    position: u64,
    published: u64,
    /// The cursor is due to be published on reaching here.
    publish_at: u64,
    /// Whether bodies are borrowed where they lie, rather than copied.
    borrows: bool,
    /// Whether the writer may overtake it.
    pub(super) is_lossy: bool,
    len_max: usize,
    /// The longest body for the fast path, plus one. It is 0 if there is no fast path.
    fast_len_end: usize,
    segment: Segment,
    copy: Vec<u64>,
}

impl Reader {
    /// Starts reading as `slot`, and returns the first message's number, or `None` if the writer
    /// has not admitted that reader yet. With `copy`, even a lossless ring's bodies are copied.
    ///
    /// Borrowed bodies stay unchanged as long as the writer follows the protocol. That is the one
    /// thing taken on trust, and copying removes it.
    pub fn admitted(
        memory: &Memory,
        slot: usize,
        len_max: usize,
        copy: bool,
    ) -> Option<(Self, u64)> {
        let slot = slot % READERS_MAX;
        let start = memory
            .control(ControlWord::Start(slot))
            .load(Acquire)
            .checked_sub(1)?;
        let position = start & POSITION_BITS;
        let geometry = memory.geometry();
        let borrows = !copy && !geometry.lossy;
        let reader = Self {
            memory: memory.clone(),
            slot,
            position,
            published: position,
            publish_at: position + geometry.step(),
            borrows,
            is_lossy: geometry.lossy,
            len_max,
            fast_len_end: if borrows {
                len_max.min(geometry.inline_len_max()) + 1
            } else {
                0
            },
            segment: Segment::new(memory, position, position, 0),
            copy: Vec::new(),
        };
        Some((
            reader,
            memory.control(ControlWord::Sequence(slot)).load(Relaxed),
        ))
    }

    /// Lets [`Reader::read`] take bodies of up to `len_max` bytes too. Runs still stop at them.
    pub fn allow_longer(&mut self, len_max: usize) {
        self.len_max = self.len_max.max(len_max);
    }

    /// Reads as on a lossy ring, for a writer that does not wait for this reader. Call it first.
    pub fn allow_overtaking(&mut self) {
        (self.is_lossy, self.borrows, self.fast_len_end) = (true, false, 0);
    }

    /// Starts fetching the next record's line, so that the next poll does not begin with a miss.
    #[inline(always)]
    pub fn prefetch(&self) {
        self.memory.ptr(self.position).prefetch();
    }

    /// Starts fetching all that a run through the next `len` bytes will touch.
    #[inline]
    pub fn prefetch_run(&self, len: u64) {
        let memory = &self.memory;
        memory.prefetch(memory.control(ControlWord::Cursor(self.slot)));
        memory.prefetch(memory.control(ControlWord::WriterAsleep));
        if len > LINE {
            memory.prefetch(memory.shared(SharedWord::Burst));
        }
        for line in 0..=len / LINE {
            memory.ptr(self.position + line * LINE).prefetch();
        }
    }

    /// The topic id of the next record, if that is a message.
    pub fn next_topic(&self) -> Option<u32> {
        let is_message = |header: &Header| matches!(header.kind(), Kind::MESSAGE | Kind::LARGE);
        self.peek().filter(is_message).map(Header::tag)
    }

    /// Whether a lossy writer has lapped this reader, so that nothing loaded so far can be trusted.
    #[inline]
    pub fn is_behind(&self) -> bool {
        self.is_lossy && self.is_overtaken()
    }

    /// The header at the cursor, if it has been committed.
    #[inline]
    pub(super) fn peek(&self) -> Option<Header> {
        let word = self.memory.word(self.position).load(Relaxed);
        if word & LAP_BITS != self.memory.geometry().lap(self.position) {
            return None;
        }
        // Pairs with `Writer::publish`. A fence, since only relaxed loads suit read-only memory.
        fence(Acquire);
        Some(Header(word))
    }

    /// Whether `read` has something to do.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.peek().is_some() || self.is_behind()
    }

    /// The fast path for ordinary messages. `sequence` numbers the first, and is moved along.
    #[inline(always)]
    pub fn run<'a>(&'a mut self, sequence: &'a mut u64) -> Run<'a> {
        if self.position >= self.segment.end {
            self.next_segment();
        }
        Run::new(&self.memory, &self.segment, &mut self.position, sequence)
    }

    #[cold]
    fn next_segment(&mut self) {
        let end = self.publish_at.max(self.position);
        self.segment = Segment::new(&self.memory, self.position, end, self.fast_len_end);
    }

    /// Reads the next record. It stays valid until the reader is next used.
    #[inline]
    pub fn read(&mut self) -> Result<Read<'_>, Malformed> {
        let header = match self.peek() {
            Some(header)
                if header.body_len() < self.fast_len_end && header.kind() != Kind::LARGE =>
            {
                header
            }
            None if self.borrows => return Ok(Read::Empty),
            header => return self.read_slow(header),
        };
        // SAFETY: at most a quarter ring, and the writer stays behind the published cursor,
        // which moves past this record only in a later call.
        let body = unsafe {
            self.memory
                .in_ring(self.position + 8, header.body_len())
                .borrow()
        };
        self.position = after(self.position, header);
        Ok(Read::Record(Record {
            kind: header.kind(),
            tag: header.tag(),
            body,
        }))
    }

    fn read_slow(&mut self, mut header: Option<Header>) -> Result<Read<'_>, Malformed> {
        if header.is_some_and(|it| (it.kind(), it.body_len()) == (Kind::LARGE, ANNOUNCEMENT_LEN))
            && self.pass_large(ANNOUNCEMENT_LEN)
        {
            header = self.peek();
        }
        let found = header.map(|header| self.fetch(header)).transpose();
        // Checked first: what an overtaken reader loaded is not the writer's fault.
        if self.is_behind() {
            self.position = self.memory.shared(SharedWord::Resume).load(Relaxed) & POSITION_BITS;
            // A faulty writer can send us backwards, out of the segment.
            self.segment.end = 0;
            fence(Acquire);
            return Ok(Read::Empty);
        }
        let (Some(header), Some((kind, len, is_whole, bytes))) = (header, found?) else {
            return Ok(Read::Empty);
        };
        self.position = after(self.position, header);
        if header.kind() == Kind::LARGE {
            // The writer may be waiting for this very body.
            (self.publish_at, self.segment.end) = (0, 0);
        }
        let kept = if is_whole { len } else { len.min(8) };
        let body = if self.borrows {
            // SAFETY: as in `read`.
            unsafe { bytes.borrow() }
        } else {
            &self.copied()[..kept]
        };
        let record = Record {
            kind,
            tag: header.tag(),
            body,
        };
        Ok(if is_whole {
            Read::Record(record)
        } else {
            Read::TooLarge(record, len)
        })
    }

    /// Moves past a `LARGE` record of `len` bytes, unless the writer has overtaken us.
    pub(super) fn pass_large(&mut self, len: usize) -> bool {
        let is_intact = !self.is_behind();
        if is_intact {
            self.position = after(self.position, Header::new(Kind::LARGE, 0, len));
            (self.publish_at, self.segment.end) = (0, 0);
        }
        is_intact
    }

    pub(super) fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Copies a range of `len` bytes for [`Reader::copied`].
    pub(super) fn copy_in(&mut self, bytes: Bytes, len: usize) {
        if self.copy.len() < len.div_ceil(8) {
            self.copy.resize(len.div_ceil(8), 0);
        }
        // SAFETY: `self.memory` is alive.
        unsafe { bytes.copy_to(&mut self.copy) };
    }

    /// Starts with the last copy.
    pub(super) fn copied(&self) -> &[u8] {
        // SAFETY: any word is eight valid bytes.
        unsafe { std::slice::from_raw_parts(self.copy.as_ptr().cast(), 8 * self.copy.len()) }
    }

    /// Whether there is the memory to copy a body of `len` bytes.
    fn can_copy(&mut self, len: usize) -> bool {
        let words = len.div_ceil(8);
        words <= self.copy.capacity()
            || verbus_proto::memory::reserve(&mut self.copy, words.next_power_of_two()).is_ok()
    }

    fn is_too_large(&self, kind: Kind, len: usize) -> bool {
        len > if kind == Kind::POSITION {
            8
        } else {
            self.len_max
        }
    }

    /// Finds the record's kind and length, whether it is kept whole, and its body, which this copies
    /// unless we borrow.
    fn fetch(&mut self, header: Header) -> Result<(Kind, usize, bool, Bytes), Malformed> {
        const OUTSIDE: Malformed = Malformed("a record that lies outside its ring");
        let (mut kind, mut len, mut arena_offset) = (header.kind(), header.body_len(), None);
        if len > self.memory.geometry().inline_len_max()
            || (kind == Kind::LARGE && len != DESCRIPTOR_LEN)
        {
            return Err(OUTSIDE);
        }
        if let Some(large) = Large::at(&self.memory, self.position, header) {
            (kind, len, arena_offset) = (large.kind, large.len, Some(large.offset));
        }
        let is_whole = !self.is_too_large(kind, len) && (self.borrows || self.can_copy(len));
        let kept = if is_whole { len } else { len.min(8) };
        let bytes = match arena_offset {
            Some(offset) => self.memory.in_arena(offset, kept).ok_or(OUTSIDE)?,
            // SAFETY: at most a quarter ring, as checked above.
            None => unsafe { self.memory.in_ring(self.position + 8, kept) },
        };
        if !self.borrows {
            self.copy_in(bytes, kept);
        }
        Ok((kind, len, is_whole, bytes))
    }

    #[inline]
    fn is_overtaken(&self) -> bool {
        // Pairs with the fence in `Writer::overtake`.
        fence(Acquire);
        let overwritten = self.memory.shared(SharedWord::Overwritten).load(Relaxed);
        fence(Acquire);
        self.position < overwritten
    }

    /// How many bytes of the ring lie behind it.
    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Whether the writer is in burst mode, and so asks readers to stay behind it.
    #[inline]
    pub fn is_in_burst(&self) -> bool {
        self.memory.shared(SharedWord::Burst).load(Relaxed) != 0
    }

    /// Whether so much has been read that the writer should hear of it at once.
    #[inline]
    pub fn must_publish(&self) -> bool {
        self.position >= self.publish_at
    }

    /// Gives the writer what has been read, with the number of the next message. Returns whether
    /// the writer is asleep and must be woken.
    #[inline]
    pub fn publish(&mut self, sequence: u64) -> bool {
        if self.position == self.published {
            return false;
        }
        self.published = self.position;
        self.publish_at = self.position + self.memory.geometry().step();
        self.memory
            .control(ControlWord::Sequence(self.slot))
            .store(sequence, Relaxed);
        // Release pairs with `Cursors::load`.
        self.memory
            .control(ControlWord::Cursor(self.slot))
            .store(self.position, Release);
        // Unfenced, like `Memory::has_sleepers` and for the same reason.
        compiler_fence(SeqCst);
        let asleep = self.memory.control(ControlWord::WriterAsleep);
        asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0
    }
}
