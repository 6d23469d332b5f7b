//! The writing end of a ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use verbus_proto::record::{BODY_LEN_MAX, Header, Kind, footprint};

use super::arena::Arena;
use super::claim::{Claim, copy_small};
use super::layout::{Control, DESCRIPTOR_LEN, LINE, MORE, READERS_MAX, SLACK, Shared, line_up};
use super::memory::{Memory, fence};

/// The longest body that shares one line with its header.
const SMALL_LEN_MAX: usize = LINE as usize - 8;

/// How far ahead the writer asks for lines, so that its stores find them in its cache. It asks
/// twice, because a reader close behind prefetches some of them back.
const PREFETCH: [usize; 2] = [32 * LINE as usize, 4 * LINE as usize];

/// The frame that a batch is filling.
#[derive(Debug, Clone, Copy)]
struct OpenFrame {
    start: u64,
    /// Stored last, when the frame is complete.
    first: u64,
    /// Where its latest record starts.
    last: u64,
}

/// The one writer of a ring.
#[derive(Debug)]
pub struct Writer {
    memory: Memory,
    /// Where the next record goes.
    position: u64,
    /// Records that end by here need no look at the readers.
    limit: u64,
    /// The lap bits of all those records.
    lap: u64,
    /// Up to the limit there is no batch to join and no line head to clear.
    is_plain: bool,
    /// Line heads before here may hold last lap's payload instead of a header.
    dirty_until: u64,
    sequence: u64,
    batching: bool,
    frame: Option<OpenFrame>,
    arena: Arena,
    /// Each admitted reader's cursor as last seen. It never moves back or past us.
    cursors: [Option<u64>; READERS_MAX],
    keeps_start: bool,
    overwritten: u64,
    next_checkpoint: u64,
}

impl Writer {
    /// Starts writing to memory that [`Memory::create`] made, with message `sequence`.
    ///
    /// # Safety
    /// This is the ring's only writer.
    pub unsafe fn new(memory: Memory, sequence: u64) -> Self {
        assert!(memory.is_writable());
        Self {
            arena: Arena::new(memory.geometry()),
            memory,
            position: 0,
            limit: 0,
            lap: 0,
            is_plain: false,
            dirty_until: 0,
            sequence,
            batching: false,
            frame: None,
            cursors: [None; READERS_MAX],
            keeps_start: false,
            overwritten: 0,
            next_checkpoint: 0,
        }
    }

    /// The number of the next message.
    #[inline]
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// Writes a record of `len` bytes, which `fill` supplies, or returns false for want of room.
    #[inline]
    pub fn write(
        &mut self,
        kind: Kind,
        tag: u32,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(claim) = self.claim(len) else {
            return false;
        };
        // SAFETY: the claim is this writer's latest, here and below.
        unsafe {
            fill(claim.body());
            self.commit(claim, kind, tag);
        }
        true
    }

    /// Writes a record that fits one line, whose body is `head` then `tail`. Returns false, and
    /// leaves it to [`Writer::claim`], if it is longer or anything else needs attention.
    ///
    /// Stores wait in order behind the ring's cache misses, so how few a message takes decides
    /// how many misses overlap. That, not arithmetic, is why this way exists.
    #[inline(always)]
    pub fn write_small(&mut self, kind: Kind, tag: u32, head: &[u8], tail: &[u8]) -> bool {
        let (start, len) = (self.position, head.len() + tail.len());
        if len > SMALL_LEN_MAX || start + LINE > self.limit {
            return false;
        }
        let (place, header) = (
            self.memory.view().at(start),
            Header::new(kind, tag, len).0 | self.lap,
        );
        // SAFETY: within a line, and before the limit, so no borrowing reader is there.
        let body = unsafe {
            let body = place.body(len);
            let (first, second) = body.borrow_mut().split_at_mut(head.len());
            first.copy_from_slice(head);
            copy_small(second, tail);
            body
        };
        body.written();
        place.prefetch_for_writing(PREFETCH[0]);
        place.prefetch_for_writing(PREFETCH[1]);
        if self.is_plain {
            // Release pairs with the fence in `Reader::peek`.
            place.header().store(header, Release);
            self.position = start + LINE;
        } else if self.batching {
            self.add_to_frame(header, start + footprint(len) as u64);
        } else {
            self.publish(start, header, start + LINE);
        }
        self.count(kind);
        true
    }

    /// Finds room for a body of `len` bytes. `None` if readers are in the way, or the arena could
    /// never hold it.
    #[inline]
    pub fn claim(&mut self, len: usize) -> Option<Claim> {
        // The limit is at most a step ahead, so a body that passes is short enough for the ring.
        if len > BODY_LEN_MAX || self.position + footprint(len) as u64 > self.limit {
            return self.claim_slowly(len);
        }
        Some(self.claim_in_ring(len))
    }

    #[inline]
    fn claim_in_ring(&mut self, len: usize) -> Claim {
        let end = self.position + footprint(len) as u64;
        // Noted now, because even an abandoned claim may have been written to.
        if len > SMALL_LEN_MAX || self.batching {
            self.is_plain = false;
            self.dirty_until = self
                .dirty_until
                .max(end + self.memory.geometry().ring as u64);
        }
        // SAFETY: callers have checked that `len` is at most a quarter of the ring.
        let body = unsafe { self.memory.in_ring(self.position + 8, len) };
        Claim {
            body,
            len,
            arena_offset: None,
        }
    }

    #[cold]
    fn claim_slowly(&mut self, len: usize) -> Option<Claim> {
        self.flush();
        let geometry = *self.memory.geometry();
        let is_large = len > geometry.inline_len_max().min(BODY_LEN_MAX);
        let needed = footprint(if is_large { DESCRIPTOR_LEN } else { len }) as u64;
        let free_from = if geometry.lossy && !self.keeps_start {
            self.overtake(needed, is_large.then_some(len))
        } else {
            self.slowest()
        };
        self.arena.free_until(free_from);
        let room = free_from + geometry.ring as u64 - SLACK;
        let lap_end = (self.position + 1).next_multiple_of(geometry.ring as u64);
        self.limit = room.min(self.position + geometry.step()).min(lap_end);
        self.lap = geometry.lap(self.position);
        self.is_plain = !self.batching && self.position >= self.dirty_until;
        if self.position + needed > room {
            return None;
        }
        if !is_large {
            return Some(self.claim_in_ring(len));
        }
        let offset = self.arena.find(len)?;
        Some(Claim {
            body: self.memory.in_arena(offset, len)?,
            len,
            arena_offset: Some(offset),
        })
    }

    /// The position of the slowest reader.
    fn slowest(&mut self) -> u64 {
        if self.keeps_start {
            return 0;
        }
        let mut slowest = self.position;
        for (reader, cursor) in self.cursors.iter_mut().enumerate() {
            if let Some(cursor) = cursor {
                // Acquire pairs with `Reader::publish`: it is done with the bytes before there.
                let claimed = self.memory.control(Control::Cursor(reader)).load(Acquire);
                *cursor = claimed.min(self.position).max(*cursor) & !(LINE - 1);
                slowest = slowest.min(*cursor);
            }
        }
        slowest
    }

    /// Tells lossy readers what is about to be overwritten, and returns the position after that.
    fn overtake(&mut self, needed: u64, large: Option<usize>) -> u64 {
        let geometry = *self.memory.geometry();
        let end = self.position + LINE + line_up(needed).max(geometry.step());
        let mut overwritten = self
            .overwritten
            .max((end + SLACK).saturating_sub(geometry.ring as u64));
        while let Some(len) = large
            && self.arena.find(len).is_none()
            && let Some(freed_at) = self.arena.oldest()
        {
            overwritten = overwritten.max(freed_at);
            self.arena.free_until(freed_at);
        }
        if self.position >= self.next_checkpoint || large.is_some() {
            let checkpoint = self.position;
            self.write_in_slack(Kind::POSITION, &self.sequence.to_le_bytes());
            self.memory
                .shared(Shared::Resume)
                .store(checkpoint, Release);
            self.next_checkpoint = checkpoint + geometry.step() / 2;
        }
        self.overwritten = overwritten;
        self.memory
            .shared(Shared::Overwritten)
            .store(overwritten, Release);
        // Pairs with the fence in `Reader::is_overtaken`: whoever sees new bytes sees the mark.
        fence(Release);
        overwritten
    }

    /// Sends the claimed record.
    ///
    /// # Safety
    /// `claim` is this writer's latest, and nothing else was done with the writer since.
    #[inline]
    pub unsafe fn commit(&mut self, claim: Claim, kind: Kind, tag: u32) {
        claim.body.written();
        match claim.arena_offset {
            None => self.commit_in_ring(kind, tag, claim.len),
            Some(offset) => self.commit_large(offset, claim.len, kind, tag),
        }
    }

    #[inline(always)]
    fn commit_in_ring(&mut self, kind: Kind, tag: u32, len: usize) {
        let (start, end) = (self.position, self.position + footprint(len) as u64);
        let header = Header::new(kind, tag, len).0 | self.memory.geometry().lap(start);
        self.count(kind);
        if self.batching {
            self.add_to_frame(header, end);
        } else {
            self.publish(start, header, end);
        }
    }

    #[inline(always)]
    fn count(&mut self, kind: Kind) {
        if kind == Kind::MESSAGE {
            self.sequence = self.sequence.wrapping_add(1);
        }
    }

    #[cold]
    fn commit_large(&mut self, offset: usize, len: usize, kind: Kind, tag: u32) {
        self.count(kind);
        let descriptor =
            [offset as u64, len as u64 | u64::from(kind.0) << 32].map(u64::to_le_bytes);
        self.write_line(Kind::LARGE, tag, descriptor.as_flattened());
        self.arena.occupy(offset, len, self.position);
    }

    #[inline(always)]
    fn add_to_frame(&mut self, header: u64, end: u64) {
        let position = std::mem::replace(&mut self.position, end);
        if let Some(frame) = &mut self.frame {
            self.memory.word(position).store(header | MORE, Relaxed);
            frame.last = position;
        } else {
            self.frame = Some(OpenFrame {
                start: position,
                first: header,
                last: position,
            });
        }
    }

    #[inline(always)]
    fn publish(&mut self, start: u64, header: u64, end: u64) {
        let next = line_up(end);
        if next < self.dirty_until {
            self.memory.word(next).store(0, Relaxed);
        }
        // Release pairs with the fence in `Reader::peek`, publishing the frame and the zero.
        self.memory.word(start).store(header, Release);
        self.position = next;
    }

    /// While on, records share frames, and readers see them only after [`Writer::flush`].
    pub fn set_batching(&mut self, on: bool) {
        self.flush();
        (self.batching, self.is_plain) = (on, false);
    }

    /// Publishes what a batch has written.
    pub fn flush(&mut self) {
        let Some(OpenFrame {
            start,
            mut first,
            last,
        }) = self.frame.take()
        else {
            return;
        };
        if last != start {
            let header = self.memory.word(last);
            header.store(header.load(Relaxed) & !MORE, Relaxed);
            first |= MORE;
            self.dirty_until = self
                .dirty_until
                .max(self.position + self.memory.geometry().ring as u64);
        }
        self.publish(start, first, self.position);
    }

    /// Declares `count` messages lost before they got here, or returns false for want of room.
    pub fn write_gap(&mut self, count: u64) -> bool {
        let next = self.sequence.wrapping_add(count);
        let written = self.write(Kind::POSITION, 0, 8, |body| {
            body.copy_from_slice(&next.to_le_bytes())
        });
        if written {
            self.sequence = next;
        }
        written
    }

    /// Ends the stream, for which there is always room.
    pub fn finish(mut self) -> Memory {
        self.write_in_slack(Kind::END, &[]);
        self.memory
    }

    fn write_in_slack(&mut self, kind: Kind, body: &[u8]) {
        self.flush();
        self.write_line(kind, 0, body);
    }

    /// Writes a frame of one line, outside any batch.
    fn write_line(&mut self, kind: Kind, tag: u32, body: &[u8]) {
        let start = self.position;
        // SAFETY: the body is within one line that no reader has reached, since callers either
        // hold a claim on it or use the slack.
        let bytes = unsafe {
            let bytes = self.memory.in_ring(start + 8, body.len());
            bytes.borrow_mut().copy_from_slice(body);
            bytes
        };
        bytes.written();
        let header = Header::new(kind, tag, body.len()).0 | self.memory.geometry().lap(start);
        self.publish(start, header, start + LINE);
    }

    /// Whether the topic table has room for `len` more bytes.
    pub fn has_topic_room(&self, len: usize) -> bool {
        self.memory
            .in_topics(
                self.memory.shared(Shared::TopicsLen).load(Relaxed) as usize,
                len,
            )
            .is_some()
    }

    /// Appends whole records to the topic table.
    ///
    /// # Panics
    /// If it has no room for them.
    pub fn add_topics(&mut self, records: &[u8]) {
        let used = self.memory.shared(Shared::TopicsLen);
        let offset = used.load(Relaxed) as usize;
        let bytes = self
            .memory
            .in_topics(offset, records.len())
            .expect("the caller checked");
        // SAFETY: readers look no further than `TopicsLen`.
        unsafe { bytes.borrow_mut() }.copy_from_slice(records);
        bytes.written();
        used.store((offset + records.len()) as u64, Release);
    }

    /// While on, nothing is overwritten, so a reader can still be admitted at the very start.
    /// Once off it stays off.
    ///
    /// # Panics
    /// If it is turned on after the first record.
    pub fn keep_start(&mut self, on: bool) {
        assert!(!on || self.position == 0);
        self.keeps_start = on;
    }

    /// Whether nothing has been overwritten or will be: see [`Writer::keep_start`].
    pub fn keeps_start(&self) -> bool {
        self.keeps_start
    }

    /// Admits `reader` at the next message.
    pub fn admit(&mut self, reader: usize) {
        self.flush();
        self.cursors[reader] = Some(self.position);
        self.memory.admit(reader, self.position, self.sequence);
    }

    /// Waits from now on for a reader that [`Memory::admit_at_start`] let in.
    pub fn follow_from_start(&mut self, reader: usize) {
        self.cursors[reader] = Some(0);
    }

    /// Stops waiting for a reader that has gone.
    pub fn evict(&mut self, reader: usize) {
        self.cursors[reader] = None;
    }

    /// Whether any reader wants waking: see [`Memory::take_sleepers`].
    ///
    /// No fence parts this from the commit before it, as that would stall every send until its
    /// cache lines arrived. A reader that goes to sleep in that instant looks again shortly.
    #[inline]
    pub fn has_sleepers(&self) -> bool {
        compiler_fence(SeqCst);
        self.memory.control(Control::Sleepers).load(Relaxed) != 0
    }

    /// Asks readers to report when they make room, and returns whether that is news.
    pub fn request_wake(&self, on: bool) -> bool {
        let was_on = self
            .memory
            .control(Control::WriterAsleep)
            .swap(on.into(), SeqCst)
            != 0;
        fence(SeqCst);
        on && !was_on
    }

    /// The ring.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }
}
