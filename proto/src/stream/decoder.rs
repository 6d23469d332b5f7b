//! Decodes one source's records into numbered messages, gaps and the end of the stream.

use std::collections::BTreeMap;

use super::announcement::ANNOUNCEMENT_LEN_MAX;
use crate::wire::fragment::{Assembled, Assembler};
use crate::wire::name_index::NameIndex;
use crate::wire::record::{self, Header, Kind, Malformed, Record, footprint};
use crate::wire::sequence::distance;
use crate::wire::topic::{self, STAMP_LEN, STAMPED, SharedFilter, TOPICS_MAX, Topic};

/// The longest message for [`Decoder::take_fast`].
pub const FAST_LEN_MAX: usize = 256;

/// The topic table may have this many slots, plus four for each bound topic.
const INITIAL_SLOTS: usize = 1024;

/// What a record means to the application.
#[derive(Debug, PartialEq, Eq)]
pub enum Delivery<'a> {
    /// A message that the subscriber asked for.
    Message {
        /// Its topic.
        topic: &'a Topic,
        /// Its number in the stream.
        sequence: u64,
        /// Its payload.
        bytes: &'a [u8],
    },
    /// Messages that will never arrive.
    Gap {
        /// The number of the first.
        first: u64,
        /// How many there are.
        count: u64,
    },
    /// A message that is lost because it is over this subscriber's limit, or memory has run out.
    TooLarge {
        /// Its number in the stream.
        sequence: u64,
        /// Its size.
        len: usize,
    },
    /// The publisher ended the stream.
    End,
    /// The publisher was lost before it ended the stream. No record says so; the transport does.
    Interrupted,
    /// Every change of patterns so far holds from this number on.
    Changed {
        /// That number.
        from: u64,
    },
    /// A subscriber with archives has had their history. It belongs to no stream.
    CaughtUp,
    /// A relay's announcement. A subscription takes these itself.
    Announcement {
        /// Its number in the session.
        sequence: u64,
        /// Its body.
        bytes: &'a [u8],
    },
    /// For a relay only: the stream is delivered from this number on.
    Opened {
        /// That number.
        first: u64,
    },
    /// For a relay only: a placeholder stream is over.
    Withdrawn,
}

impl Delivery<'_> {
    /// A copy that borrows nothing. A message or an announcement becomes a gap of one.
    pub fn without_message(&self) -> Delivery<'static> {
        match *self {
            Self::Message { sequence, .. }
            | Self::TooLarge { sequence, .. }
            | Self::Announcement { sequence, .. } => Delivery::Gap {
                first: sequence,
                count: 1,
            },
            Self::Gap { first, count } => Delivery::Gap { first, count },
            Self::End => Delivery::End,
            Self::CaughtUp => Delivery::CaughtUp,
            Self::Interrupted => Delivery::Interrupted,
            Self::Opened { first } => Delivery::Opened { first },
            Self::Changed { from } => Delivery::Changed { from },
            Self::Withdrawn => Delivery::Withdrawn,
        }
    }
}

#[derive(Debug, Clone)]
enum Binding {
    Unknown,
    Unwanted(Box<Topic>),
    Announcements,
    Wanted(Topic),
    /// Wanted too, but its messages take the slow path.
    Stamped(Box<Topic>),
}

impl Binding {
    fn of(topic: Topic, filter: &SharedFilter) -> Self {
        match filter.read().wants(&topic.name) {
            _ if topic.name.is_empty() => Self::Announcements,
            true if topic.stamp.is_some() => Self::Stamped(Box::new(topic)),
            true => Self::Wanted(topic),
            false => Self::Unwanted(Box::new(topic)),
        }
    }

    fn topic(&self) -> Option<&Topic> {
        match self {
            Self::Wanted(topic) => Some(topic),
            Self::Stamped(topic) | Self::Unwanted(topic) => Some(topic),
            Self::Unknown | Self::Announcements => None,
        }
    }
}

/// The topics that a stream has named, and which of them the subscriber wants.
#[derive(Debug)]
pub struct Bindings {
    filter: SharedFilter,
    by_id: Vec<Binding>,
    /// Bindings whose ids lie beyond the table. A peer cannot make the table large just by using a
    /// large id.
    overflow: BTreeMap<u32, Binding>,
    named: usize,
    /// Made at the first change of patterns.
    index: Option<NameIndex>,
}

impl Bindings {
    /// Takes a [`Kind::BIND`] record. One with no body takes the id's name away.
    pub fn bind(&mut self, record: Record<'_>) -> Result<(), Malformed> {
        const BAD: Malformed = Malformed("a topic that is not valid");
        if record.body.is_empty() {
            self.named -= usize::from(self.knows(record.tag));
            self.reindex(record.tag, None);
            self.overflow.remove(&record.tag);
            let slot = self.by_id.get_mut(record.tag as usize);
            slot.into_iter().for_each(|it| *it = Binding::Unknown);
            return Ok(());
        }
        let (schema, name) = record.body.split_first_chunk().ok_or(BAD)?;
        let stamped = name.strip_suffix(&[STAMPED]);
        let name = str::from_utf8(stamped.unwrap_or(name)).map_err(|_| BAD)?;
        let id = record.tag as usize;
        if id >= TOPICS_MAX || !name.is_empty() && topic::check_topic(name).is_err() {
            return Err(BAD);
        }
        self.named += usize::from(!self.knows(record.tag));
        self.reindex(record.tag, Some(name).filter(|name| !name.is_empty()));
        if (self.by_id.len()..INITIAL_SLOTS + 4 * self.named).contains(&id) {
            self.by_id.resize(id + 1, Binding::Unknown);
            while let Some(first) = self.overflow.first_entry()
                && let Some(slot) = self.by_id.get_mut(*first.key() as usize)
            {
                *slot = first.remove();
            }
        }
        let slot = match self.by_id.get_mut(id) {
            Some(slot) => slot,
            None => self.overflow.entry(record.tag).or_insert(Binding::Unknown),
        };
        let topic = Topic::new(name, u32::from_le_bytes(*schema)).stamped_if(stamped.is_some());
        *slot = Binding::of(topic, &self.filter);
        Ok(())
    }

    fn reindex(&mut self, id: u32, new: Option<&str>) {
        if let Some(mut index) = self.index.take() {
            let old = self.get(id).and_then(Binding::topic);
            index.rename(id, old.map(|topic| &*topic.name), new);
            self.index = Some(index);
        }
    }

    /// Asks the filter again about the topics that fit `pattern`.
    pub fn refilter(&mut self, pattern: &str) {
        let index = self.index.take().unwrap_or_else(|| {
            let overflow = self.overflow.iter().map(|(id, binding)| (*id, binding));
            let all = (0..).zip(&self.by_id).chain(overflow);
            NameIndex::new(all.filter_map(|(id, it)| Some((id, &*it.topic()?.name))))
        });
        let filter = self.filter.clone();
        for id in index.matching(pattern) {
            if let Some(slot) = self.get_mut(id)
                && let Some(topic) = slot.topic()
            {
                *slot = Binding::of(topic.clone(), &filter);
            }
        }
        self.index = Some(index);
    }

    #[inline]
    fn get(&self, id: u32) -> Option<&Binding> {
        self.by_id
            .get(id as usize)
            .or_else(|| self.get_overflow(id))
    }

    fn get_mut(&mut self, id: u32) -> Option<&mut Binding> {
        (self.by_id.get_mut(id as usize)).or_else(|| self.overflow.get_mut(&id))
    }

    #[cold]
    fn get_overflow(&self, id: u32) -> Option<&Binding> {
        self.overflow.get(&id)
    }

    /// Whether the stream has named this id.
    #[inline]
    pub fn knows(&self, id: u32) -> bool {
        !matches!(self.get(id), None | Some(Binding::Unknown))
    }

    /// Whether the topic is named, and its messages are only to be counted.
    #[inline]
    pub fn is_unwanted(&self, id: u32) -> bool {
        matches!(self.get(id), Some(Binding::Unwanted(_)))
    }

    /// Forgets every name.
    pub fn clear(&mut self) {
        self.by_id.clear();
        self.overflow.clear();
        (self.named, self.index) = (0, None);
    }

    /// The topic, if it is named and wanted.
    #[inline]
    pub fn wanted(&self, id: u32) -> Option<&Topic> {
        match self.get(id) {
            // One comparison, which also spares the callers a test for a stamp.
            Some(Binding::Wanted(topic @ Topic { stamp: None, .. })) => Some(topic),
            _ => None,
        }
    }

    /// Where the payload starts in a message on a topic that is named and wanted.
    pub fn payload_at(&self, id: u32) -> Option<usize> {
        match self.get(id)? {
            Binding::Wanted(_) => Some(0),
            Binding::Stamped(_) => Some(STAMP_LEN),
            _ => None,
        }
    }

    /// Assigns the number `next` to a message of `len` bytes, and returns its delivery, if it has
    /// one.
    fn number<'a>(
        &'a mut self,
        next: &mut u64,
        Record { kind, tag, body }: Record<'a>,
        len: usize,
        len_max: usize,
    ) -> Result<Option<Delivery<'a>>, Malformed> {
        let (sequence, is_whole, bytes) = (*next, body.len() == len, body);
        let delivery = match self.get_mut(tag).filter(|_| kind == Kind::MESSAGE) {
            Some(Binding::Wanted(topic)) if is_whole && len <= len_max => Some(Delivery::Message {
                topic,
                sequence,
                bytes,
            }),
            Some(Binding::Wanted(_)) => Some(Delivery::TooLarge { sequence, len }),
            Some(Binding::Stamped(topic))
                if is_whole && len.saturating_sub(STAMP_LEN) <= len_max =>
            {
                let (stamp, bytes) = record::split_number(body)?;
                topic.stamp = Some(stamp);
                Some(Delivery::Message {
                    topic,
                    sequence,
                    bytes,
                })
            }
            Some(Binding::Stamped(_)) => {
                let len = len.saturating_sub(STAMP_LEN);
                Some(Delivery::TooLarge { sequence, len })
            }
            Some(Binding::Announcements) if is_whole => {
                Some(Delivery::Announcement { sequence, bytes })
            }
            Some(Binding::Announcements) => Some(Delivery::Gap {
                first: sequence,
                count: 1,
            }),
            Some(Binding::Unwanted(_)) => None,
            _ => return Err(Malformed("a message on a topic that it never named")),
        };
        *next = sequence.wrapping_add(1);
        Ok(delivery)
    }
}

/// Numbers a stream's messages, so that each is delivered once or falls inside a gap.
#[derive(Debug)]
pub struct Decoder {
    /// The stream's topics so far.
    pub bindings: Bindings,
    /// The number of the next message.
    pub next: u64,
    /// The number of the last [change](super::Change) that the publisher has applied, or 0.
    pub last_change: u32,
    /// Whether the next message has begun to arrive in parts.
    is_part_way: bool,
    len_max: usize,
    assembler: Assembler,
}

impl Decoder {
    /// Starts at message `next`. Messages over `len_max` bytes are reported, not delivered.
    pub fn new(filter: SharedFilter, next: u64, len_max: usize) -> Self {
        let bindings = Bindings {
            filter,
            by_id: Vec::new(),
            overflow: BTreeMap::new(),
            named: 0,
            index: None,
        };
        Self {
            bindings,
            next,
            last_change: 0,
            is_part_way: false,
            len_max,
            assembler: Assembler::new(len_max + STAMP_LEN),
        }
    }

    /// If the session `is_relay`, raises the size limit enough for its announcements.
    pub fn with_announcements(self, is_relay: bool) -> Self {
        let len_max = (self.len_max + STAMP_LEN).max(ANNOUNCEMENT_LEN_MAX * usize::from(is_relay));
        let assembler = Assembler::new(len_max);
        Self { assembler, ..self }
    }

    /// Takes the next record, and returns its delivery, if it has one.
    #[inline]
    pub fn take<'a>(&'a mut self, record: Record<'a>) -> Result<Option<Delivery<'a>>, Malformed> {
        let is_fast = record.kind == Kind::MESSAGE
            && record.body.len() <= self.len_max
            && self.bindings.wanted(record.tag).is_some();
        if !is_fast {
            return self.take_slow(record);
        }
        let sequence = self.next;
        self.next = sequence.wrapping_add(1);
        let topic = self.bindings.wanted(record.tag);
        Ok(topic.map(|topic| Delivery::Message {
            topic,
            sequence,
            bytes: record.body,
        }))
    }

    /// Delivers up to `limit` ordinary messages from `bytes[*at..]`, moving `at` past each first.
    /// Returns how many, and their bytes. It stops before any other record, and once `deliver` returns
    /// false.
    #[inline(always)]
    pub fn run(
        &mut self,
        bytes: &[u8],
        at: &mut u32,
        limit: usize,
        mut deliver: impl FnMut(&Topic, u64, &[u8]) -> bool,
    ) -> (usize, usize) {
        let (mut rest, mut count, mut len) = (&bytes[*at as usize..], 0, 0);
        while count < limit
            && let Ok(record) = record::read(&mut rest)
            && (record.kind == Kind::MESSAGE && record.body.len() <= self.len_max)
            && let Some(topic) = self.bindings.wanted(record.tag)
        {
            let sequence = self.next;
            (self.next, *at) = (sequence.wrapping_add(1), (bytes.len() - rest.len()) as u32);
            (count, len) = (count + 1, len + record.body.len());
            if !deliver(topic, sequence, record.body) {
                break;
            }
        }
        (count, len)
    }

    /// Whether [`Decoder::take_fast`] may be used.
    pub fn can_take_fast(&self) -> bool {
        self.len_max >= FAST_LEN_MAX
    }

    /// Takes a frame of `len` bytes that starts with `header`, if that is one wanted message of up
    /// to [`FAST_LEN_MAX`] bytes. Returns its topic, number and length. Does nothing otherwise.
    #[inline(always)]
    pub fn take_fast(&mut self, header: Header, len: usize) -> Option<(&Topic, u64, usize)> {
        debug_assert!(self.can_take_fast());
        let (body_len, sequence) = (header.message_len(), self.next);
        if body_len > FAST_LEN_MAX || footprint(body_len) != len {
            return None;
        }
        let Binding::Wanted(topic) = self.bindings.by_id.get(header.tag() as usize)? else {
            return None;
        };
        self.next = sequence.wrapping_add(1);
        Some((topic, sequence, body_len))
    }

    fn take_slow<'a>(&'a mut self, record: Record<'a>) -> Result<Option<Delivery<'a>>, Malformed> {
        match record.kind {
            Kind::MESSAGE | Kind::BEGIN | Kind::PART => {}
            // Only a session that is merely counted has these, since a reader takes their bodies.
            Kind::BULK => {
                let (start, len) = crate::wire::bulk::Offer::parse(record)?.start();
                return self.take_whole(start, len);
            }
            Kind::BIND => return self.bindings.bind(record).map(|()| None),
            Kind::END if self.is_part_way => {
                return Err(Malformed("its end in the middle of a message"));
            }
            Kind::END => return Ok(Some(Delivery::End)),
            Kind::SKIP => {
                self.next = self.next.wrapping_add(record.tag.into());
                return Ok(None);
            }
            Kind::POSITION => {
                if record.tag != 0 {
                    self.last_change = record.tag;
                }
                return Ok(self.move_to(record::split_number(record.body)?.0));
            }
            _ => return Err(Malformed("a record that does not belong in a stream")),
        }
        let (message, len) = match self.assembler.take(record)? {
            Assembled::Whole(message) => (message, message.body.len()),
            Assembled::TooLarge(start, len) | Assembled::OutOfMemory(start, len) => (start, len),
            Assembled::Incomplete => {
                self.is_part_way |= record.kind == Kind::BEGIN;
                return Ok(None);
            }
        };
        self.is_part_way = false;
        (self.bindings).number(&mut self.next, message, len, self.len_max)
    }

    /// Takes a message of `len` bytes, of which `start` may have only the first.
    pub fn take_whole<'a>(
        &'a mut self,
        start: Record<'a>,
        len: usize,
    ) -> Result<Option<Delivery<'a>>, Malformed> {
        (self.bindings).number(&mut self.next, start, len, self.len_max)
    }

    /// Learns that the next message is number `next`, and returns the gap that this leaves.
    pub fn move_to(&mut self, next: u64) -> Option<Delivery<'static>> {
        // A frame in the middle of a message that was passed over still bears that one's number.
        let (first, count) = (self.next, distance(self.next, next));
        (count > 0).then(|| {
            (self.next, self.is_part_way) = (next, false);
            self.assembler.abandon();
            Delivery::Gap { first, count }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::topic::Filter;

    #[test]
    fn only_one_short_wanted_message_takes_the_fast_path() {
        let mut decoder = Decoder::new(Filter::new(["a"]).shared(), 7, FAST_LEN_MAX);
        for (tag, body) in [(0, b"\0\0\0\0a"), (1, b"\0\0\0\0b")] {
            let kind = Kind::BIND;
            decoder.take(Record { kind, tag, body }).unwrap();
        }
        let message = |tag, len| Header::new(Kind::MESSAGE, tag, len);
        for (header, len) in [
            (message(0, 9), 48),
            (message(0, 9), 16),
            (message(0, 257), 272),
            (message(1, 9), 24),
            (message(2, 9), 24),
            (Header::new(Kind::PART, 0, 9), 24),
        ] {
            assert_eq!(decoder.take_fast(header, len), None);
        }
        let (topic, sequence, len) = decoder.take_fast(message(0, 9), 24).unwrap();
        assert_eq!((&*topic.name, sequence, len), ("a", 7, 9));
    }

    #[test]
    fn the_table_of_topics_grows_with_their_number_and_not_their_ids() {
        let mut bindings = Decoder::new(Filter::new([">"]).shared(), 0, 0).bindings;
        let ids = || [TOPICS_MAX as u32 - 1, 3001].into_iter().chain(0..3000);
        for (count, tag) in ids().chain([3002]).enumerate() {
            let (kind, body) = (Kind::BIND, format!("\0\0\0\0t{tag}"));
            let body = body.as_bytes();
            bindings.bind(Record { kind, tag, body }).unwrap();
            assert!(bindings.by_id.len() <= count + 1);
        }
        assert!(ids().all(|id| *bindings.wanted(id).unwrap().name == format!("t{id}")));
        assert!(!bindings.knows(3000) && bindings.overflow.len() == 1);
    }
}
