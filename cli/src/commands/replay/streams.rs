//! A recording's streams, published as a new run of each.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use verbus::{Pattern, Position, Relay, StreamId};
use verbus_feeds::{Ending, TopicId};

use crate::feed_publisher::Outbound;
use crate::session::Session;
use crate::status::{Failure, Result};

/// What stands for one recorded stream.
struct Replayed {
    /// A new one, or subscribers that had the recorded stream would drop this as old.
    id: StreamId,
    next: u64,
    /// What is added to recorded numbers. It grows when they go back: with each pass, and where
    /// bridges with different patterns brought the stream.
    offset: u64,
    is_interrupted: bool,
}

pub struct Streams {
    relay: Relay,
    /// By [`TopicId`], each name and schema.
    topics: Vec<(Box<str>, u32)>,
    /// By recorded id, those that have not been ended.
    streams: HashMap<u64, Replayed>,
    /// The recorded stream and number of the next message or gap.
    recorded: (u64, u64),
    /// The next message's stamp.
    sent_at: Option<SystemTime>,
    is_last_pass: bool,
    /// Replays with the same one give a recorded stream the same new id.
    mirror: Option<String>,
}

impl Streams {
    fn stream(&mut self, recorded: u64) -> &mut Replayed {
        self.streams.entry(recorded).or_insert_with(|| Replayed {
            id: (self.mirror.as_ref()).map_or_else(StreamId::random, |name| {
                StreamId::of_mirror(&format!("{name} {recorded:x}"))
            }),
            next: 0,
            offset: 0,
            is_interrupted: false,
        })
    }

    /// Gives the next `count` messages their numbers, and returns the first's position.
    fn take(&mut self, count: u64) -> Result<Position> {
        let (stream, recorded) = self.recorded;
        let stream = self.stream(stream);
        let sequence = recorded.saturating_add(stream.offset).max(stream.next);
        let next = sequence.checked_add(count).ok_or_else(|| {
            Failure::new("a stream's numbers pass 2^64, so the recording is damaged")
        })?;
        (stream.offset, stream.next) = (sequence - recorded, next);
        stream.is_interrupted = false;
        Ok(Position {
            stream: stream.id,
            sequence,
        })
    }
}

impl Outbound for Streams {
    fn open(session: &Session) -> Result<Self> {
        Ok(Self {
            relay: session.node.finite_relay()?,
            topics: Vec::new(),
            streams: HashMap::new(),
            recorded: (0, 0),
            sent_at: None,
            is_last_pass: true,
            mirror: session.node.mirror(),
        })
    }

    fn wait_for_subscribers(&self, session: &Session, wanted: usize) -> Result<()> {
        session.wait_for_subscribers(&self.relay, wanted)
    }

    fn add_topic(&mut self, _session: &Session, name: &str, schema: u32) -> Result<TopicId> {
        self.topics.push((name.into(), schema));
        Ok(TopicId(self.topics.len() as u32 - 1))
    }

    #[inline]
    fn send(&mut self, session: &Session, topic: TopicId, bytes: &[u8]) -> Result<()> {
        let position = self.take(1)?;
        let (name, schema) = &self.topics[topic.0 as usize];
        let sent_at = self.sent_at.take();
        let send = |relay: &mut Relay| match sent_at {
            Some(sent_at) => relay.send_stamped(position, name, *schema, sent_at, bytes),
            None => relay.send(position, name, *schema, bytes),
        };
        session.send_relayed(&mut self.relay, (position, bytes), send)
    }

    fn send_gap(&mut self, session: &Session, count: u64) -> Result<()> {
        let first = self.take(count)?;
        session.persist(&mut self.relay, |relay| relay.send_gap(first, count))
    }

    fn flush(&mut self, session: &Session) -> Result<()> {
        session.persist(&mut self.relay, Relay::flush)
    }

    fn wait(&self, session: &Session, timeout: Duration) -> Result<()> {
        session.wait(&[&self.relay], timeout)
    }

    fn begin_pass(&mut self, is_last: bool) {
        self.is_last_pass = is_last;
    }

    fn declare_pattern(&mut self, pattern: &Pattern) {
        self.relay.declare_pattern(pattern);
    }

    #[inline]
    fn position(&mut self, stream: u64, sequence: u64) {
        self.recorded = (stream, sequence);
    }

    fn stamp(&mut self, sent_at: u64) {
        self.sent_at = Some(SystemTime::UNIX_EPOCH + Duration::from_nanos(sent_at));
    }

    fn ending(&mut self, session: &Session, recorded: u64, ending: Ending) -> Result<()> {
        let stream = self.stream(recorded);
        stream.is_interrupted = ending == Ending::Interrupted;
        let id = stream.id;
        match ending {
            Ending::Interrupted => session.persist(&mut self.relay, |relay| relay.interrupt(id)),
            Ending::End if self.is_last_pass => {
                self.streams.remove(&recorded);
                session.persist(&mut self.relay, |relay| relay.end(id))
            }
            Ending::End => Ok(()),
        }
    }

    /// The recording was stopped in good order, so streams that were still open end with it.
    fn finish(&mut self, session: &Session, sending: Result<()>) -> Result<()> {
        sending?;
        for stream in self.streams.values().filter(|it| !it.is_interrupted) {
            session.persist(&mut self.relay, |relay| relay.end(stream.id))?;
        }
        self.flush(session)
    }
}
