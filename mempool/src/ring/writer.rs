//! The writing end of a ring.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use verbus_proto::wire::record::{BODY_LEN_MAX, Header, Kind, footprint};

use super::arena::Arena;
use super::claim::Claim;
use super::cursors::Cursors;
use super::fast_writer::{FastWriter, PACKED_LEN_MAX};
use super::history::{Checkpoint, History, Oldest};
use super::idle_pages::{ClaimGuard, IdlePages};
use super::layout::{DESCRIPTOR_LEN, LINE, MORE, SLACK, SMALL_LEN_MAX, SharedWord, after, line_up};
use super::load::{LoadDetector, Sample};
use super::memory::{Bytes, Memory, fence, now};
use super::pipelining::Large;

/// How much is written between polls of the readers' cursors. In burst mode it is more, because
/// a longer `memset` is faster.
const SEGMENT: u64 = 32 << 10;
const SEGMENT_IN_BURST: u64 = 64 << 10;

/// Records are packed while even the fastest reader is this many bytes behind.
const BACKLOG_MIN: u64 = 128 * LINE;

/// The one writer of a ring.
#[derive(Debug)]
pub struct Writer {
    memory: Memory,
    /// Where the next record goes.
    position: u64,
    /// Records that end by here need no poll of the readers.
    limit: u64,
    /// Between these positions, the first word of a line may hold payload instead of a header.
    dirty: Range<u64>,
    /// The ring holds zeros up to here, but for what claims have written up to `claimed_until`.
    cleared_until: u64,
    claimed_until: u64,
    sequence: u64,
    batching: bool,
    load: LoadDetector,
    /// Whether records are packed outside a batch too.
    packs: bool,
    /// The position of the record whose body in the arena was last cleared.
    arena_cleared_at: Option<u64>,
    /// Whether the last body in the arena was a copy, which clearing would only delay, or all are.
    copies_bodies: bool,
    copies_all: bool,
    /// The position and header of a batch's first record, which hides the rest until it is stored.
    held: Option<(u64, u64)>,
    arena: Arena,
    idle_pages: Arc<IdlePages>,
    cursors: Cursors,
    keeps_start: bool,
    history: Option<Box<History>>,
    overwritten: u64,
    next_checkpoint: u64,
    checkpoint_end: Option<u64>,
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
            idle_pages: Arc::new(IdlePages::new(memory.clone())),
            memory,
            position: 0,
            limit: 0,
            dirty: 0..0,
            cleared_until: 0,
            claimed_until: 0,
            sequence,
            batching: false,
            packs: false,
            arena_cleared_at: None,
            copies_bodies: false,
            copies_all: false,
            load: LoadDetector::new(Sample {
                time: now(),
                bytes: 0,
                messages: sequence,
            }),
            held: None,
            cursors: Cursors::new(),
            keeps_start: false,
            history: None,
            overwritten: 0,
            next_checkpoint: 0,
            checkpoint_end: None,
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

    /// Lends `fast_writer` the next segment of the ring, if there is one and it would take a
    /// body of `len` bytes. Call it just after a commit, so that no message waits for the poll of the readers that it may need.
    ///
    /// # Safety
    /// `fast_writer` is for this ring, and the writer is not used again before
    /// [`Writer::close_fast_path`].
    #[inline]
    pub unsafe fn open_fast_path(&mut self, fast_writer: &FastWriter, len: usize) {
        // The fast writer stops this far short, which leaves a line for the record that comes here.
        const MARGIN: u64 = 2 * LINE;
        if len > SMALL_LEN_MAX && (self.packing() == 0 || len > PACKED_LEN_MAX) {
            return;
        }
        if self.position + MARGIN >= self.limit {
            self.refresh_limit(MARGIN, None);
        }
        let (position, geometry) = (self.position, self.memory.geometry());
        let lap_end = (position | (geometry.ring as u64 - 1)) + 1;
        let stop = self.limit.saturating_sub(MARGIN).min(lap_end);
        let is_ordinary = match self.batching {
            true => self.held.is_some(),
            false => self.packs || position.is_multiple_of(LINE),
        };
        if is_ordinary && position < stop {
            let flags = geometry.lap(position) | self.packing();
            if self.packing() != 0 || self.is_dirty_before(self.limit) {
                self.clear_until(self.limit);
            }
            fast_writer.open(position, stop - position, flags);
        }
    }

    /// Takes back what is left of the segment that `fast_writer` has, in which it wrote `messages`.
    ///
    /// # Safety
    /// This writer opened it, and it is not claimed.
    #[inline]
    pub unsafe fn close_fast_path(&mut self, fast_writer: &FastWriter, messages: u64) {
        let start = self.position;
        self.position += fast_writer.close();
        self.sequence = self.sequence.wrapping_add(messages);
        if self.packing() != 0 {
            self.mark_dirty(start..self.position);
        }
    }

    /// `MORE` while records are packed.
    #[inline]
    fn packing(&self) -> u64 {
        if self.batching || self.packs { MORE } else { 0 }
    }

    /// Notes that lines within `range` may start with payload, and so will on the next lap.
    #[inline]
    fn mark_dirty(&mut self, range: Range<u64>) {
        let ring = self.memory.geometry().ring as u64;
        if range.start >= self.dirty.end {
            self.dirty.start = range.start + ring;
        }
        self.dirty.end = self.dirty.end.max(range.end + ring);
    }

    /// Whether a line between the position and `end` may start with payload.
    #[inline]
    fn is_dirty_before(&self, end: u64) -> bool {
        self.position < self.claimed_until
            || self.position < self.dirty.end && self.dirty.start < end
    }

    /// Zeros what follows the next header, up to `end`, which the readers have left room for.
    #[inline]
    fn clear_until(&mut self, end: u64) {
        // The header itself stays, since readers are polling it.
        let body = self.position + 8;
        let abandoned = body..std::mem::replace(&mut self.claimed_until, self.position);
        for range in [abandoned, self.cleared_until.max(body)..end] {
            if !range.is_empty() {
                // SAFETY: it is after the last record and within the room, so under a ring and no
                // borrowing reader's.
                unsafe {
                    clear(
                        self.memory
                            .in_ring(range.start, (range.end - range.start) as usize),
                    )
                };
            }
        }
        self.cleared_until = self.cleared_until.max(end);
    }

    /// Finds room for a body of `len` bytes. `None` if readers are in the way, or the arena could
    /// never hold it.
    #[inline]
    pub fn claim(&mut self, len: usize) -> Option<Claim> {
        // The limit is at most a step ahead, so a body that passes is short enough for the ring.
        if len > BODY_LEN_MAX || self.position + footprint(len) as u64 > self.limit {
            return self.claim_slow(len);
        }
        Some(self.claim_in_ring(len))
    }

    #[inline]
    fn claim_in_ring(&mut self, len: usize) -> Claim {
        // Noted now, because even an abandoned claim may have been written to.
        self.note_claim(len);
        // SAFETY: callers have checked that `len` is at most a quarter of the ring.
        let body = unsafe { self.memory.in_ring(self.position + 8, len) };
        Claim {
            body,
            len,
            in_arena: None,
        }
    }

    #[inline]
    fn note_claim(&mut self, len: usize) {
        let end = self.position + footprint(len) as u64;
        self.claimed_until = self.claimed_until.max(end);
        if len > SMALL_LEN_MAX || !self.position.is_multiple_of(LINE) {
            self.mark_dirty(self.position..end);
        }
    }

    #[cold]
    fn claim_slow(&mut self, len: usize) -> Option<Claim> {
        let is_large = len > self.memory.geometry().inline_len_max().min(BODY_LEN_MAX);
        let needed = footprint(if is_large { DESCRIPTOR_LEN } else { len }) as u64;
        if !self.refresh_limit(needed, is_large.then_some(len)) {
            return None;
        }
        if !is_large {
            return Some(self.claim_in_ring(len));
        }
        let offset = self.arena.find(len)?;
        let body = self.memory.in_arena(offset, len)?;
        let guard = self.idle_pages.note_claim(offset + len + LINE as usize);
        if self.load.is_bursting()
            && !self.copies_bodies
            && self.arena_cleared_at.replace(self.position) != Some(self.position)
        {
            // SAFETY: the arena has just found it free.
            unsafe { clear(body) };
        }
        Some(Claim {
            body,
            len,
            in_arena: Some((offset, guard)),
        })
    }

    /// Advances the limit, and returns whether the ring has `needed` bytes free. `large` is the
    /// length of a body that is to go in the arena.
    #[cold]
    fn refresh_limit(&mut self, needed: u64, large: Option<usize>) -> bool {
        self.flush();
        let geometry = *self.memory.geometry();
        let slowest = self.poll_readers();
        self.note_checkpoint();
        let free_from = if self.keeps_start {
            0
        } else if geometry.lossy {
            self.overtake(needed, large, u64::MAX)
        } else {
            self.reclaim(needed, large, slowest)
        };
        // A reader that may be overtaken cannot start behind that mark.
        while self.oldest() < self.overwritten && self.advance_history(slowest) {}
        self.arena.free_until(free_from);
        let room = free_from + geometry.ring as u64 - SLACK;
        let segment = match self.load.is_bursting() {
            true => SEGMENT_IN_BURST,
            false => SEGMENT,
        };
        self.limit = room.min(self.position + segment.min(geometry.step()));
        let has_room = self.position + needed <= room;
        if has_room && self.load.is_bursting() && large.is_none() {
            self.clear_until(self.limit.max(self.position + needed));
        }
        has_room
    }

    /// Frees what the readers of a lossless ring have read, but no more of its history than a claim
    /// needs. Returns the position from which nothing is free.
    fn reclaim(&mut self, needed: u64, large: Option<usize>, slowest: u64) -> u64 {
        let (ring, has_droppers) = (self.memory.geometry().ring, self.cursors.has_droppers());
        let keeps_more = has_droppers || self.history.as_ref().is_some_and(|it| it.keeps_unread);
        loop {
            let held = slowest.min(self.oldest());
            let free_from = match has_droppers {
                true => self.overtake(needed, large, held).min(held),
                false => held,
            };
            self.arena.free_until(free_from);
            // History alone takes at most a ring of the arena, so that bodies stay in the cache.
            let fits = |len| match self.arena.used() {
                0 => true,
                used => (keeps_more || used + len <= ring) && self.arena.find(len).is_some(),
            };
            let has_room = self.position + needed + SLACK <= free_from + ring as u64;
            if held == slowest
                || has_room && large.is_none_or(fits)
                || !self.advance_history(slowest)
            {
                return free_from;
            }
        }
    }

    /// Chooses the mode for the next segment, and returns the position of the slowest reader.
    fn poll_readers(&mut self) -> u64 {
        let (slowest, fastest) = self.cursors.load(&self.memory, self.position);
        let progress = Sample {
            time: now(),
            bytes: self.position + self.arena.bytes_ever(),
            messages: self.sequence,
        };
        let segment = SEGMENT.min(self.memory.geometry().step());
        self.load.note(progress, segment / 2);
        let is_bursting = self.load.is_bursting();
        self.packs = is_bursting || self.position - fastest >= BACKLOG_MIN.min(segment);
        let hint = self.memory.shared(SharedWord::Burst);
        // A store would take the line from every reader.
        if hint.load(Relaxed) != u64::from(is_bursting) {
            hint.store(is_bursting.into(), Relaxed);
        }
        slowest
    }

    /// Starts burst mode with the next segment, whatever the pace.
    #[cfg(test)]
    pub(super) fn force_burst(&mut self) {
        self.load.force_burst();
    }

    /// Tells lossy readers what is about to be overwritten, and returns the position after that.
    /// Others still need what follows `held`.
    fn overtake(&mut self, needed: u64, large: Option<usize>, held: u64) -> u64 {
        let geometry = *self.memory.geometry();
        let end = self.position + 2 * LINE + line_up(needed).max(geometry.step());
        let mut overwritten = self
            .overwritten
            .max((end + SLACK).saturating_sub(geometry.ring as u64));
        while let Some(len) = large
            && self.arena.find(len).is_none()
            && let Some(freed_at) = self.arena.oldest().filter(|at| *at <= held)
        {
            overwritten = overwritten.max(freed_at);
            self.arena.free_until(freed_at);
        }
        // Never two in a row, or the retries of a claim that is held back would use up the slack.
        let is_due = self.position >= self.next_checkpoint || large.is_some();
        if is_due && self.checkpoint_end != Some(self.position) {
            let checkpoint = self.position;
            self.write_in_slack(Kind::POSITION, &self.sequence.to_le_bytes());
            self.checkpoint_end = Some(self.position);
            self.memory
                .shared(SharedWord::Resume)
                .store(checkpoint, Release);
            self.next_checkpoint = checkpoint + geometry.step() / 2;
        }
        self.overwritten = overwritten;
        self.memory
            .shared(SharedWord::Overwritten)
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
        match claim.in_arena {
            None => self.commit_in_ring(kind, tag, claim.len),
            Some(place) => self.commit_large(place, claim.len, kind, tag),
        }
    }

    #[inline(always)]
    fn commit_in_ring(&mut self, kind: Kind, tag: u32, len: usize) {
        self.count(kind);
        let (start, header) = self.pass(Header(Header::new(kind, tag, len).0 | self.packing()));
        if self.batching && self.held.is_none() {
            self.held = Some((start, header));
        } else {
            self.publish(start, header);
        }
    }

    #[inline(always)]
    fn count(&mut self, kind: Kind) {
        if kind == Kind::MESSAGE {
            self.sequence = self.sequence.wrapping_add(1);
        }
    }

    #[cold]
    fn commit_large(&mut self, place: (usize, ClaimGuard), len: usize, kind: Kind, tag: u32) {
        let (offset, _guard) = place;
        self.count(kind);
        let descriptor = Large::describe(offset, len, kind).map(u64::to_le_bytes);
        self.write_small(Kind::LARGE, tag, descriptor.as_flattened());
        self.arena.occupy(offset, len, self.head());
        let filled = self.memory.shared(SharedWord::Filled).load(Relaxed);
        self.copies_bodies = self.copies_all || filled == self.arena.bytes_ever();
        self.idle_pages.note_commit(&self.arena);
        self.note_checkpoint();
    }

    /// Moves past a record whose body is written. Returns where its header goes, and what it is.
    #[inline(always)]
    fn pass(&mut self, header: Header) -> (u64, u64) {
        let start = self.position;
        self.position = after(start, header);
        let is_zero = (self.claimed_until..self.cleared_until).contains(&self.position);
        if !is_zero && (header.0 & MORE != 0 || self.is_dirty_before(self.position + 1)) {
            self.memory.word(self.position).store(0, Relaxed);
        }
        (start, header.0 | self.memory.geometry().lap(start))
    }

    #[inline(always)]
    fn publish(&self, start: u64, header: u64) {
        // Release pairs with the fence in `Reader::peek`, publishing the body and the zero after it.
        self.memory.word(start).store(header, Release);
    }

    /// While on, records are packed, and readers see them only after [`Writer::flush`].
    #[inline]
    pub fn set_batching(&mut self, on: bool) {
        self.flush();
        self.batching = on;
    }

    /// Publishes what a batch has written.
    #[inline]
    pub fn flush(&mut self) {
        if let Some((start, header)) = self.held.take() {
            self.publish(start, header);
        }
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
        self.write_small(kind, 0, body);
    }

    /// Writes a record of the ring's own, outside any batch.
    pub(super) fn write_small(&mut self, kind: Kind, tag: u32, body: &[u8]) {
        self.note_claim(body.len());
        // SAFETY: no reader has reached the body, since callers either hold a claim on it or use
        // the slack.
        let bytes = unsafe {
            let bytes = self.memory.in_ring(self.position + 8, body.len());
            bytes.borrow_mut().copy_from_slice(body);
            bytes
        };
        bytes.written();
        let (start, header) = self.pass(Header::new(kind, tag, body.len()));
        self.publish(start, header);
    }

    /// Whether records of `len` bytes in all need no poll of the readers.
    pub(super) fn has_room_for(&self, len: u64) -> bool {
        self.position + len <= self.limit
    }

    pub(super) fn arena_mut(&mut self) -> &mut Arena {
        &mut self.arena
    }

    /// The bytes of all bodies that have been committed in the arena.
    pub(super) fn arena_bytes(&self) -> u64 {
        self.arena.bytes_ever()
    }

    /// Where the next record goes.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// No reader gets a record from before this position any more.
    pub fn kept_from(&mut self) -> u64 {
        let slowest = self.cursors.load(&self.memory, self.position).0;
        let slowest = slowest.min(self.oldest());
        match (self.keeps_start, self.memory.geometry().lossy) {
            (true, _) => 0,
            (_, true) => self.overwritten,
            _ if self.cursors.has_droppers() => self.overwritten.min(slowest),
            _ => slowest,
        }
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

    fn head(&self) -> Checkpoint {
        Checkpoint {
            position: self.position,
            sequence: self.sequence,
        }
    }

    /// From now on it keeps about a ring of the latest records, so that a reader can be admitted in
    /// the past. With `keeps_unread`, that includes all that any reader has yet to read, at the cost
    /// of up to an eighth of the writer's room.
    pub fn keep_history(&mut self, keeps_unread: bool) -> Arc<Oldest> {
        let is_lossless = !self.memory.geometry().lossy;
        let history = History::new(self.head(), keeps_unread && is_lossless);
        Arc::clone(&self.history.insert(Box::new(history)).shared)
    }

    /// The position at which the history starts, or else one that is after all others.
    fn oldest(&self) -> u64 {
        (self.history.as_ref()).map_or(u64::MAX, |it| it.oldest.position)
    }

    fn note_checkpoint(&mut self) {
        let (head, step) = (self.head(), self.memory.geometry().step());
        if let Some(history) = &mut self.history {
            history.note(head, head.position + self.arena.bytes_ever(), step);
        }
    }

    fn advance_history(&mut self, slowest: u64) -> bool {
        let head = self.head();
        (self.history.as_mut()).is_some_and(|it| it.advance(head, slowest))
    }

    /// Lets the oldest eighth or so of the history go, and returns whether it could.
    pub fn forget_oldest(&mut self) -> bool {
        let slowest = self.cursors.load(&self.memory, self.position).0;
        self.oldest() < slowest && self.advance_history(slowest)
    }

    /// Admits `reader` at the next message.
    pub fn admit(&mut self, reader: usize) {
        self.flush();
        self.cursors.admit(reader, self.position);
        self.memory.admit(reader, self.position, self.sequence);
    }

    /// Waits from now on for a reader that [`Memory::admit_at`] let in.
    pub fn follow_from(&mut self, reader: usize, start: Checkpoint) {
        self.cursors.admit(reader, start.position);
    }

    /// Never waits for `reader`, which has been admitted and has called
    /// [`Reader::allow_overtaking`](super::Reader::allow_overtaking).
    pub fn allow_overtaking(&mut self, reader: usize) {
        self.cursors.allow_overtaking(reader);
    }

    /// Stops waiting for a reader that has gone.
    pub fn remove_reader(&mut self, reader: usize) {
        self.cursors.remove(reader);
    }

    /// Asks readers to report when they make room, and returns whether the request is new.
    pub fn request_wake(&self, on: bool) -> bool {
        self.memory.request_writer_wake(on)
    }

    /// Says that every body in the arena will be written by `memcpy`.
    pub fn expect_copies(&mut self) {
        self.copies_all = true;
    }

    /// What gives the arena's pages back.
    pub fn idle_pages(&self) -> Arc<IdlePages> {
        Arc::clone(&self.idle_pages)
    }

    /// The ring.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }
}

/// Zeros a range, which also takes its lines from the readers that cached them on the last lap.
/// Stores do that one line at a time, at up to 70 ns each. `memset` does it for many at once.
///
/// # Safety
/// The range is writable, and no reader has borrowed it.
unsafe fn clear(range: Bytes) {
    // SAFETY: as the caller promises.
    unsafe { range.borrow_mut() }.fill(0);
    range.written();
}
