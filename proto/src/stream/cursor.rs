//! One link's position in a log, and the packing of its unsent records into frames.

use std::sync::Arc;

use super::Change;
use super::log::{Body, Large, Log, Mark};
use crate::wire::fragment::{self, Head};
use crate::wire::record::{self, HEADER_LEN, Kind, Malformed, Record, footprint};
use crate::wire::sequence::is_before;
use crate::wire::topic::{Filter, STAMPED, Topic, Topics};

/// How many runs of skipped messages are remembered. Frames may be in flight when a link breaks, so
/// the peer can resume from before several of them.
const SKIPPED_RUNS: usize = 16;

/// Room for the skip and position records that may come before a message.
const POSITION_LEN: usize = 3 * HEADER_LEN;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Interest {
    Unwanted,
    /// Wanted, and the peer has yet to learn its name.
    Unbound,
    Bound,
}

impl Interest {
    fn of(filter: &Filter, topic: &Topic) -> Self {
        match topic.name.is_empty() || filter.wants(&topic.name) {
            true => Self::Unbound,
            false => Self::Unwanted,
        }
    }
}

/// Reads a log for one peer. It filters out topics that the peer did not subscribe to, binds each
/// topic before its first use, fragments records that are longer than a frame, and reports a gap
/// when the log has overwritten unsent messages.
#[derive(Debug)]
pub struct Cursor<B = Arc<[u8]>> {
    at: Mark,
    filter: Filter,
    /// By topic id.
    interest: Vec<Interest>,
    /// Unwanted messages that the peer has not been told of.
    skipped: u64,
    /// The latest runs of unwanted messages: each one's first number, and the one after its last.
    skipped_runs: [(u64, u64); SKIPPED_RUNS],
    latest_run: usize,
    /// The next frame starts by giving the next message's number.
    needs_position: bool,
    /// Whether that is because messages were lost.
    has_gap: bool,
    /// The number of the peer's last change of patterns, which positions repeat.
    last_change: u32,
    numbers_every_frame: bool,
    /// Whether its peer has asked never to be waited for.
    pub may_drop: bool,
    /// Bytes already sent of the record at `at`.
    sent: usize,
    /// That record, if it is large. The log may drop it before it is fully sent.
    large: Option<Large<B>>,
    /// The bytes of large records that it has packed, until the caller takes the count.
    pub large_copied: u64,
}

impl<B: Body> Cursor<B> {
    /// A cursor for a peer that expects message `sequence` next. If the log no longer has that
    /// one, the peer is told of the gap and gets the oldest.
    pub fn new(log: &Log<B>, sequence: u64, filter: Filter) -> Self {
        let behind = |mark: &Mark| is_before(mark.sequence, sequence);
        let mut at = log.marks().rev().find(behind).unwrap_or(log.tail());
        while behind(&at) && at.position < log.head().position {
            at = step(at, log.record_at(at.position).0);
        }
        Self {
            at,
            filter,
            interest: Vec::new(),
            skipped: 0,
            skipped_runs: [(sequence, sequence); SKIPPED_RUNS],
            latest_run: 0,
            needs_position: at.sequence != sequence,
            has_gap: at.sequence != sequence,
            last_change: 0,
            numbers_every_frame: false,
            may_drop: false,
            sent: 0,
            large: None,
            large_copied: 0,
        }
    }

    /// Makes the cursor for a peer that has reconnected and expects message `sequence`. `self` is
    /// its previous cursor, which knows the messages that it filtered out, so they are not reported
    /// as a gap, unless the peer has changed its patterns since.
    pub fn resume(&self, log: &Log<B>, sequence: u64, filter: Filter) -> Self {
        let wanted = match filter.scope() == self.filter.scope() {
            true => self.next_wanted(sequence),
            false => sequence,
        };
        Self {
            skipped: wanted.wrapping_sub(sequence),
            skipped_runs: [(sequence, wanted); SKIPPED_RUNS],
            ..Self::new(log, wanted, filter)
        }
    }

    /// The first message from `sequence` on that the peer may want.
    pub fn next_wanted(&self, sequence: u64) -> u64 {
        let has_it = |run: &&(u64, u64)| !is_before(sequence, run.0) && is_before(sequence, run.1);
        let ends = self.skipped_runs.iter().filter(has_it).map(|run| run.1);
        (ends.max_by_key(|end| end.wrapping_sub(sequence))).unwrap_or(sequence)
    }

    /// Starts every frame with a position record, for a network that may lose whole frames.
    pub fn numbering_every_frame(self) -> Self {
        Self {
            numbers_every_frame: true,
            ..self
        }
    }

    /// The body of the large record that it is part-way through, and how much of that has gone. The
    /// body may be replaced by a copy.
    pub fn large_in_part(&mut self) -> Option<(&mut B, usize)> {
        Some((&mut self.large.as_mut()?.body, self.sent))
    }

    /// Lets go of a record that it was part-way through, since its link is gone.
    pub(super) fn abandon_part(&mut self) {
        (self.sent, self.large) = (0, None);
    }

    /// The first record that is not wholly sent.
    #[inline]
    pub fn at(&self) -> Mark {
        self.at
    }

    /// The records that are not wholly sent, in a log that has overwritten none of them. A large one
    /// has its first bytes, and the rest beside them.
    pub fn unsent<'a>(
        &self,
        log: &'a Log<B>,
    ) -> impl Iterator<Item = (Record<'a>, Option<&'a B>)> + use<'a, B> {
        let mut position = self.at.position;
        std::iter::from_fn(move || {
            let at = Some(position).filter(|at| *at < log.head().position)?;
            let (record, bytes) = log.record_at(at);
            position += bytes.len() as u64;
            Some(match record.kind {
                Kind::LARGE => {
                    let Large { kind, body, .. } = log.large_at(at);
                    (
                        Record {
                            kind: *kind,
                            ..record
                        },
                        Some(body),
                    )
                }
                _ => (record, None),
            })
        })
    }

    /// Whether everything in the log has been packed.
    #[inline]
    pub fn is_caught_up(&self, log: &Log<B>) -> bool {
        self.at.position == log.head().position && !self.needs_position
    }

    /// Whether a message on `topic`, if appended now, would make the whole of the next frame.
    #[inline(always)]
    pub fn is_at_head(&self, log: &Log<B>, topic: u32) -> bool {
        !self.needs_position && self.skipped == 0 && self.is_still_at_head(log, topic)
    }

    /// A cheaper [`Cursor::is_at_head`], for a cursor that passed that check and has only been
    /// moved by [`Cursor::stay_at_head`] since.
    #[inline(always)]
    pub fn is_still_at_head(&self, log: &Log<B>, topic: u32) -> bool {
        self.at.position == log.head().position && self.is_bound(topic)
    }

    #[inline(always)]
    fn is_bound(&self, topic: u32) -> bool {
        self.interest.get(topic as usize) == Some(&Interest::Bound)
    }

    /// Passes the one message that was appended since [`Cursor::is_at_head`], and has been sent.
    #[inline(always)]
    pub fn stay_at_head(&mut self, head: Mark) {
        self.at = head;
    }

    /// The next record's first bytes and its rest, if it is large and none of it has gone. Call after
    /// [`Cursor::waiting`].
    #[inline]
    pub fn large_ahead<'a>(&self, log: &'a Log<B>) -> Option<(&'a [u8], &'a Large<B>)> {
        let position = self.at.position;
        let is_ahead = log.has_large()
            && self.large.is_none()
            && position < log.head().position
            && log.record_at(position).0.kind == Kind::LARGE;
        is_ahead.then(|| (log.record_at(position).0.body, log.large_at(position)))
    }

    /// Whether a position, skip or bind record must be sent before this large record.
    pub fn owes_preface(&self, large: &Large<B>) -> bool {
        let Large { kind, tag, .. } = *large;
        self.needs_position || kind == Kind::MESSAGE && (self.skipped > 0 || !self.is_bound(tag))
    }

    /// Writes the records that [`Cursor::owes_preface`] asks for, and returns the bytes written.
    pub fn pack_preface(&mut self, large: &Large<B>, topics: &Topics, frame: &mut [u8]) -> usize {
        let mut len = match self.needs_position {
            true => self.write_position(frame),
            false => self.write_skip(frame),
        };
        let tag = large.tag;
        if let Some(interest @ Interest::Unbound) = self.interest.get_mut(tag as usize) {
            len += write_bind(&mut frame[len..], tag, &topics.all()[tag as usize]);
            *interest = Interest::Bound;
        }
        len
    }

    /// Moves past a large record that has been sent as a frame of its own.
    pub fn pass_large(&mut self, large: &Large<B>) {
        self.at = past_large(self.at, large);
    }

    /// About how many bytes wait to be packed, or 0 if none do. A frame of this size makes
    /// progress. Moves past whatever is not to be sent.
    #[inline]
    pub fn waiting(&mut self, log: &Log<B>, topics: &Topics) -> usize {
        if self.at.position < log.tail().position && self.large.is_none() {
            self.catch_up(log);
        }
        let mut extra = 0;
        // A message that has been begun is finished, though its pattern has been removed.
        while self.at.position < log.head().position && self.sent == 0 {
            let (record, _) = log.record_at(self.at.position);
            match self.interest_in(record, log, topics) {
                Interest::Unwanted => self.pass_over(record),
                _ if record.kind == Kind::DROPPED => {
                    self.at = step(self.at, record);
                    (self.needs_position, self.has_gap) = (true, true);
                }
                Interest::Unbound => {
                    extra = bind_footprint(&topics.all()[record.tag as usize]);
                    break;
                }
                Interest::Bound => break,
            }
        }
        if self.is_caught_up(log) {
            return 0;
        }
        if self.needs_position || self.numbers_every_frame || self.skipped > 0 {
            extra += POSITION_LEN;
        }
        let large = match &self.large {
            Some(large) => {
                let rest = large.body.as_ref().len() - self.sent;
                rest + 3 * HEADER_LEN + log.large_bytes_from(self.at.position + 1)
            }
            None => log.large_bytes_from(self.at.position),
        };
        ((log.head().position - self.at.position) as usize + large + extra + 7) & !7
    }

    /// Fills `frame` from the log, right after [`Cursor::waiting`]. Returns the bytes written.
    #[inline]
    pub fn pack(&mut self, log: &Log<B>, topics: &Topics, frame: &mut [u8]) -> usize {
        let (mut len, start) = (0, self.at.position);
        if self.needs_position || self.numbers_every_frame {
            len = self.write_position(frame);
        }
        if self.sent > 0 {
            let (written, done) = self.write_part(log, &mut frame[len..]);
            len += written;
            // A peer that lacks an earlier part cannot count this message, so it needs a new position.
            if !done || self.numbers_every_frame || self.at.position < log.tail().position {
                return len;
            }
        }
        while self.at.position < log.head().position {
            let (record, _) = log.record_at(self.at.position);
            let is_message = record.kind == Kind::MESSAGE;
            let is_fast = self.skipped == 0
                && (is_message && self.is_bound(record.tag)
                    || matches!(record.kind, Kind::REQUEST | Kind::REPLY));
            if is_fast && let (run, count @ 1..) = log.run_at(self.at.position, frame.len() - len) {
                frame[len..][..run.len()].copy_from_slice(run);
                len += run.len();
                self.at.position += run.len() as u64;
                self.at.sequence =
                    (self.at.sequence).wrapping_add(count as u64 * u64::from(is_message));
            } else if record.kind == Kind::LARGE
                && len > 0
                && self.at.position != start
                && !self.fits(log, record, frame.len() - len)
            {
                // The link may be able to send it from where it lies.
                break;
            } else if !self.pack_slow(record, log, topics, frame, &mut len) {
                break;
            }
        }
        len
    }

    /// Whether the large record at the cursor, of which the ring has `head`, fits in `room`.
    fn fits(&self, log: &Log<B>, head: Record<'_>, room: usize) -> bool {
        let body = log.large_at(self.at.position).body.as_ref();
        footprint(head.body.len() + body.len()) <= room
    }

    /// Packs any record, and returns whether the frame may have room for another.
    fn pack_slow(
        &mut self,
        record: Record<'_>,
        log: &Log<B>,
        topics: &Topics,
        frame: &mut [u8],
        len: &mut usize,
    ) -> bool {
        let interest = self.interest_in(record, log, topics);
        if interest == Interest::Unwanted {
            self.pass_over(record);
            return true;
        } else if record.kind == Kind::DROPPED {
            // The next frame starts with the gap.
            return false;
        }
        *len += self.write_skip(&mut frame[*len..]);
        if self.skipped > 0 {
            return false;
        }
        if interest == Interest::Unbound {
            let topic = &topics.all()[record.tag as usize];
            if bind_footprint(topic) > frame.len() - *len {
                return false;
            }
            *len += write_bind(&mut frame[*len..], record.tag, topic);
            self.interest[record.tag as usize] = Interest::Bound;
        }
        // Fragmenting costs the receiver a copy, so a record that fits a whole frame waits for the
        // next one.
        let needed = footprint(record.body.len());
        if needed > frame.len() - *len && needed + POSITION_LEN <= frame.len() {
            return false;
        }
        if record.kind == Kind::LARGE {
            if *len > POSITION_LEN && !self.fits(log, record, frame.len() - *len) {
                return false;
            }
            self.large = Some(log.large_at(self.at.position).clone());
        }
        let (written, done) = self.write_part(log, &mut frame[*len..]);
        *len += written;
        done
    }

    /// Writes what fits of the record at the cursor.
    fn write_part(&mut self, log: &Log<B>, frame: &mut [u8]) -> (usize, bool) {
        let (written, done, next) = match &self.large {
            Some(large) => {
                // The first part takes all that is in the ring, which may be overwritten after that.
                let head = match self.sent {
                    0 => Head::Bytes(log.record_at(self.at.position).0.body),
                    _ => Head::Sent(large.head_len),
                };
                let (kind, tag, body) = (large.kind, large.tag, large.body.as_ref());
                let record = Record { kind, tag, body };
                let (written, done) = fragment::write_after(frame, head, record, &mut self.sent);
                self.large_copied += body.len() as u64 * u64::from(done);
                (written, done, past_large(self.at, large))
            }
            None => {
                let record = log.record_at(self.at.position).0;
                let (written, done) = fragment::write(frame, record, &mut self.sent);
                (written, done, step(self.at, record))
            }
        };
        if done {
            (self.at, self.sent) = (next, 0);
        }
        if self.sent == 0 {
            self.large = None;
        }
        (written, done)
    }

    fn write_skip(&mut self, frame: &mut [u8]) -> usize {
        if self.skipped == 0 || frame.len() < HEADER_LEN {
            return 0;
        }
        let count = self.skipped.min(u32::MAX.into());
        self.skipped -= count;
        record::write(frame, Kind::SKIP, count as u32, &[], &[])
    }

    fn write_position(&mut self, frame: &mut [u8]) -> usize {
        let len = self.write_skip(frame);
        (self.skipped, self.needs_position, self.has_gap) = (0, false, false);
        let next = self.at.sequence.to_le_bytes();
        len + record::write(
            &mut frame[len..],
            Kind::POSITION,
            self.last_change,
            &next,
            &[],
        )
    }

    /// Handles the log overwriting our position. It resumes near the head, since a peer that
    /// resumed at the tail would be overrun again at once.
    #[cold]
    fn catch_up(&mut self, log: &Log<B>) {
        let recent = log
            .marks()
            .rev()
            .find(|mark| mark.position < log.head().position);
        (self.at, self.sent) = (recent.unwrap_or(log.tail()), 0);
        (self.needs_position, self.has_gap) = (true, true);
    }

    fn pass_over(&mut self, record: Record<'_>) {
        // Skips are reported before the gap, so those that come after it become part of it.
        self.skipped += u64::from(record.kind != Kind::PAD && !self.has_gap);
        let before = self.at.sequence;
        self.at = step(self.at, record);
        if self.skipped_runs[self.latest_run].1 != before {
            self.latest_run = (self.latest_run + 1) % SKIPPED_RUNS;
            self.skipped_runs[self.latest_run].0 = before;
        }
        self.skipped_runs[self.latest_run].1 = self.at.sequence;
    }

    #[inline]
    fn interest_in(&mut self, record: Record<'_>, log: &Log<B>, topics: &Topics) -> Interest {
        let kind = match record.kind {
            Kind::LARGE => log.large_at(self.at.position).kind,
            Kind::DROPPED => Kind::MESSAGE,
            kind => kind,
        };
        match (kind, self.interest.get(record.tag as usize)) {
            (Kind::MESSAGE, Some(interest)) => *interest,
            (Kind::MESSAGE, None) => self.filter_new_topics(topics)[record.tag as usize],
            (Kind::PAD, _) => Interest::Unwanted,
            _ => Interest::Bound,
        }
    }

    #[cold]
    fn filter_new_topics(&mut self, topics: &Topics) -> &[Interest] {
        let new = topics.all()[self.interest.len()..].iter();
        (self.interest).extend(new.map(|topic| Interest::of(&self.filter, topic)));
        &self.interest
    }

    /// Applies the peer's change `number` to all that has yet to be packed, and tells it where
    /// that is.
    pub fn change(
        &mut self,
        (log, topics): (&mut Log<B>, &mut Topics),
        (number, Change { pattern, is_added }): (u32, Change<'_>),
    ) -> Result<(), Malformed> {
        if is_added && !self.filter.has_room_for(pattern) {
            return Err(Malformed("more patterns than a subscriber may have"));
        }
        self.filter.apply(pattern, is_added);
        for (id, topic) in topics.matching(pattern) {
            if let Some(interest) = self.interest.get_mut(id as usize) {
                *interest = match (*interest, Interest::of(&self.filter, topic)) {
                    (Interest::Bound, Interest::Unbound) => Interest::Bound,
                    (_, new) => new,
                };
            }
        }
        if is_added {
            // A peer that resumes before this point may want what was passed over.
            self.skipped_runs = [(self.at.sequence, self.at.sequence); SKIPPED_RUNS];
        }
        // Its storage may hold what this peer was not to see.
        log.note_join();
        (self.last_change, self.needs_position) = (number, true);
        Ok(())
    }

    /// Notes that `id` now stands for another topic.
    pub fn rebind(&mut self, id: u32, topics: &Topics) {
        if let Some(interest) = self.interest.get_mut(id as usize) {
            *interest = Interest::of(&self.filter, &topics.all()[id as usize]);
        }
    }
}

fn past_large<B>(at: Mark, large: &Large<B>) -> Mark {
    Mark {
        position: at.position + footprint(large.head_len) as u64,
        sequence: at.sequence.wrapping_add(1),
    }
}

/// The boundary after `record`, as it is stored in a stream's log.
fn step(at: Mark, record: Record<'_>) -> Mark {
    let sequence = match record.kind {
        Kind::MESSAGE | Kind::LARGE | Kind::DROPPED => at.sequence.wrapping_add(1),
        Kind::POSITION => {
            record::split_number(record.body)
                .expect("the log wrote it")
                .0
        }
        _ => at.sequence,
    };
    Mark {
        position: at.position + footprint(record.body.len()) as u64,
        sequence,
    }
}

/// The bytes that [`write_bind`] takes.
pub fn bind_footprint(topic: &Topic) -> usize {
    footprint(bind_len(topic))
}

fn bind_len(topic: &Topic) -> usize {
    4 + topic.name.len() + usize::from(topic.stamp.is_some())
}

/// Writes the record that gives `topic` its `id`, and returns its footprint.
pub fn write_bind(frame: &mut [u8], id: u32, topic: &Topic) -> usize {
    let (schema, rest) = record::start(frame, Kind::BIND, id, bind_len(topic)).split_at_mut(4);
    let (name, flag) = rest.split_at_mut(topic.name.len());
    schema.copy_from_slice(&topic.schema.to_le_bytes());
    name.copy_from_slice(topic.name.as_bytes());
    flag.fill(STAMPED);
    bind_footprint(topic)
}
