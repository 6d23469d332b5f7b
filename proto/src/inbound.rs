//! A subscriber's view of one stream: records in; messages, gaps and the end out.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::cursor::is_before;
use crate::fragment::{Assembled, Assembler};
use crate::record::{self, Header, Kind, Malformed, Record, footprint};
use crate::topic::{self, Filter, TOPICS_MAX, Topic};

/// The longest message for [`Inbound::take_lone`].
pub const LONE_LEN_MAX: usize = 256;

/// The table of topics may have this many places, and four more for each topic that is named.
const FIRST_PLACES: usize = 1024;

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
}

#[derive(Debug, Clone)]
enum Binding {
    Unknown,
    Unwanted,
    Wanted(Topic),
}

/// The topics that a stream has named, and which of them the subscriber wants.
#[derive(Debug)]
pub struct Bindings {
    filter: Arc<Filter>,
    by_id: Vec<Binding>,
    /// Those whose ids are beyond the table, which a claimed id alone does not lengthen.
    beyond: BTreeMap<u32, Binding>,
    named: usize,
}

impl Bindings {
    /// Takes a [`Kind::BIND`] record.
    pub fn bind(&mut self, record: Record<'_>) -> Result<(), Malformed> {
        const BAD: Malformed = Malformed("a topic that is not valid");
        let (schema, name) = record.body.split_first_chunk().ok_or(BAD)?;
        let name = str::from_utf8(name).map_err(|_| BAD)?;
        let id = record.tag as usize;
        if id >= TOPICS_MAX || topic::check_topic(name).is_err() {
            return Err(BAD);
        }
        self.named += usize::from(!self.knows(record.tag));
        if (self.by_id.len()..FIRST_PLACES + 4 * self.named).contains(&id) {
            self.by_id.resize(id + 1, Binding::Unknown);
            while let Some(first) = self.beyond.first_entry()
                && let Some(place) = self.by_id.get_mut(*first.key() as usize)
            {
                *place = first.remove();
            }
        }
        let place = match self.by_id.get_mut(id) {
            Some(place) => place,
            None => self.beyond.entry(record.tag).or_insert(Binding::Unknown),
        };
        *place = match self.filter.wants(name) {
            true => Binding::Wanted(Topic {
                name: name.into(),
                schema: u32::from_le_bytes(*schema),
            }),
            false => Binding::Unwanted,
        };
        Ok(())
    }

    #[inline]
    fn get(&self, id: u32) -> Option<&Binding> {
        self.by_id.get(id as usize).or_else(|| self.get_beyond(id))
    }

    #[cold]
    fn get_beyond(&self, id: u32) -> Option<&Binding> {
        self.beyond.get(&id)
    }

    /// Whether the stream has named this id.
    #[inline]
    pub fn knows(&self, id: u32) -> bool {
        !matches!(self.get(id), None | Some(Binding::Unknown))
    }

    /// The topic, if it is named and wanted.
    #[inline]
    pub fn wanted(&self, id: u32) -> Option<&Topic> {
        match self.get(id) {
            Some(Binding::Wanted(topic)) => Some(topic),
            _ => None,
        }
    }
}

/// Numbers a stream's messages, so that each is delivered once or falls inside a gap.
#[derive(Debug)]
pub struct Inbound {
    /// The stream's topics so far.
    pub bindings: Bindings,
    /// The number of the next message.
    pub next: u64,
    /// After a reconnection, messages before this one have been delivered already.
    repeats_until: Option<u64>,
    len_max: usize,
    assembler: Assembler,
}

impl Inbound {
    /// Starts at message `next`. Messages over `len_max` bytes are reported, not delivered.
    pub fn new(filter: Arc<Filter>, next: u64, len_max: usize) -> Self {
        let bindings = Bindings {
            filter,
            by_id: Vec::new(),
            beyond: BTreeMap::new(),
            named: 0,
        };
        Self {
            bindings,
            next,
            repeats_until: None,
            len_max,
            assembler: Assembler::new(len_max),
        }
    }

    /// The stream goes on over a new link from message `next`, which may be one already seen.
    pub fn resume(&mut self, next: u64) {
        let seen = self.delivered_until();
        self.repeats_until = is_before(next, seen).then_some(seen);
        // Past what was seen, the position record that follows reports the gap.
        self.next = if is_before(next, seen) { next } else { seen };
        self.assembler.abandon();
    }

    /// Frees what only a connected stream needs.
    pub fn rest(&mut self) {
        self.assembler = Assembler::new(self.len_max);
    }

    /// Every message before this one has been delivered or reported.
    #[inline]
    pub fn delivered_until(&self) -> u64 {
        self.repeats_until
            .filter(|until| is_before(self.next, *until))
            .unwrap_or(self.next)
    }

    /// Takes the next record, and returns what the application must see of it.
    #[inline]
    pub fn take<'a>(&'a mut self, record: Record<'a>) -> Result<Option<Delivery<'a>>, Malformed> {
        let is_usual = record.kind == Kind::MESSAGE
            && record.body.len() <= self.len_max
            && self.repeats_until.is_none()
            && self.bindings.wanted(record.tag).is_some();
        if !is_usual {
            return self.take_unusual(record);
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

    /// Whether [`Inbound::take_lone`] may be used from now until the next [`Inbound::resume`].
    pub fn takes_lone(&self) -> bool {
        self.repeats_until.is_none() && self.len_max >= LONE_LEN_MAX
    }

    /// Takes a frame of `len` bytes that starts with `header`, if that is one wanted message of up
    /// to [`LONE_LEN_MAX`] bytes. Returns its topic, number and length. Does nothing otherwise.
    #[inline(always)]
    pub fn take_lone(&mut self, header: Header, len: usize) -> Option<(&Topic, u64, usize)> {
        debug_assert!(self.takes_lone());
        let (body_len, sequence) = (header.message_len(), self.next);
        if body_len > LONE_LEN_MAX || footprint(body_len) != len {
            return None;
        }
        let Binding::Wanted(topic) = self.bindings.by_id.get(header.tag() as usize)? else {
            return None;
        };
        self.next = sequence.wrapping_add(1);
        Some((topic, sequence, body_len))
    }

    fn take_unusual<'a>(
        &'a mut self,
        record: Record<'a>,
    ) -> Result<Option<Delivery<'a>>, Malformed> {
        let (sequence, first_new) = (self.next, self.delivered_until());
        if sequence == first_new {
            self.repeats_until = None;
        }
        match record.kind {
            Kind::MESSAGE | Kind::BEGIN | Kind::PART => {}
            Kind::BIND => return self.bindings.bind(record).map(|()| None),
            Kind::END => return Ok(Some(Delivery::End)),
            Kind::SKIP => {
                self.next = sequence.wrapping_add(record.tag.into());
                return Ok(None);
            }
            Kind::POSITION => return Ok(self.move_to(record::split_number(record.body)?.0)),
            _ => return Err(Malformed("a record that does not belong in a stream")),
        }
        let (message, len) = match self.assembler.take(record)? {
            Assembled::Whole(message) => (message, message.body.len()),
            Assembled::TooLarge(start, len) | Assembled::OutOfMemory(start, len) => (start, len),
            Assembled::Incomplete => return Ok(None),
        };
        if message.kind != Kind::MESSAGE || !self.bindings.knows(message.tag) {
            return Err(Malformed("a message on a topic that it never named"));
        }
        self.next = sequence.wrapping_add(1);
        let topic = self
            .bindings
            .wanted(message.tag)
            .filter(|_| sequence == first_new);
        Ok(topic.map(
            |topic| match len <= self.len_max && len == message.body.len() {
                true => Delivery::Message {
                    topic,
                    sequence,
                    bytes: message.body,
                },
                false => Delivery::TooLarge { sequence, len },
            },
        ))
    }

    /// Learns that the next message is number `next`, and returns the gap that this leaves.
    pub fn move_to(&mut self, next: u64) -> Option<Delivery<'static>> {
        // A frame in the middle of a message that was passed over still bears that one's number.
        if !is_before(self.next, next) {
            return None;
        }
        let first = self.delivered_until();
        self.next = next;
        self.assembler.abandon();
        is_before(first, next).then(|| Delivery::Gap {
            first,
            count: next.wrapping_sub(first),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_short_wanted_message_is_taken_alone() {
        let mut inbound = Inbound::new(Arc::new(Filter::new(["a"])), 7, LONE_LEN_MAX);
        for (tag, body) in [(0, b"\0\0\0\0a"), (1, b"\0\0\0\0b")] {
            let kind = Kind::BIND;
            inbound.take(Record { kind, tag, body }).unwrap();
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
            assert_eq!(inbound.take_lone(header, len), None);
        }
        let (topic, sequence, len) = inbound.take_lone(message(0, 9), 24).unwrap();
        assert_eq!((&*topic.name, sequence, len), ("a", 7, 9));
        inbound.resume(7);
        assert!(!inbound.takes_lone());
    }

    #[test]
    fn the_table_of_topics_grows_with_their_number_and_not_their_ids() {
        let mut bindings = Inbound::new(Arc::new(Filter::new([">"])), 0, 0).bindings;
        let ids = || [TOPICS_MAX as u32 - 1, 3001].into_iter().chain(0..3000);
        for (count, tag) in ids().chain([3002]).enumerate() {
            let (kind, body) = (Kind::BIND, format!("\0\0\0\0t{tag}"));
            let body = body.as_bytes();
            bindings.bind(Record { kind, tag, body }).unwrap();
            assert!(bindings.by_id.len() <= count + 1);
        }
        assert!(ids().all(|id| *bindings.wanted(id).unwrap().name == format!("t{id}")));
        assert!(!bindings.knows(3000) && bindings.beyond.len() == 1);
    }
}
