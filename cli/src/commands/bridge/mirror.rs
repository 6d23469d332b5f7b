//! An exchange's feed, sent under the positions that every mirror of it has.

use verbus::{Pattern, Position, Relay, StreamId};
use verbus_feeds::{Ending, TopicId};

use crate::feed_publisher::Outbound;
use crate::session::Session;
use crate::status::Result;

pub struct Mirrored {
    relay: Relay,
    /// By [`TopicId`].
    topics: Vec<Box<str>>,
    /// The stream and number of the next message or gap.
    next: (u64, u64),
}

fn position((stream, sequence): (u64, u64)) -> Position {
    let stream = StreamId::new(stream).expect("a feed names its stream first");
    Position { stream, sequence }
}

impl Outbound for Mirrored {
    fn open(session: &Session) -> Result<Self> {
        Ok(Self {
            relay: session.node.relay()?,
            topics: Vec::new(),
            next: (0, 0),
        })
    }

    fn declare_pattern(&mut self, pattern: &Pattern) {
        self.relay.declare_pattern(pattern);
    }

    fn wait_for_subscribers(&self, session: &Session, wanted: usize) -> Result<()> {
        session.wait_for_subscribers(&self.relay, wanted)
    }

    fn add_topic(&mut self, _session: &Session, name: &str, _schema: u32) -> Result<TopicId> {
        self.topics.push(name.into());
        Ok(TopicId(self.topics.len() as u32 - 1))
    }

    #[inline]
    fn send(&mut self, session: &Session, topic: TopicId, bytes: &[u8]) -> Result<()> {
        let (position, name) = (position(self.next), &self.topics[topic.0 as usize]);
        let send = |relay: &mut Relay| relay.send(position, name, 0, bytes);
        session.send_relayed(&mut self.relay, (position, bytes), send)
    }

    fn send_gap(&mut self, session: &Session, count: u64) -> Result<()> {
        let first = position(self.next);
        session.persist(&mut self.relay, |relay| relay.send_gap(first, count))
    }

    fn flush(&mut self, session: &Session) -> Result<()> {
        session.persist(&mut self.relay, Relay::flush)
    }

    #[inline]
    fn position(&mut self, stream: u64, sequence: u64) {
        self.next = (stream, sequence);
    }

    fn ending(&mut self, session: &Session, stream: u64, _ending: Ending) -> Result<()> {
        let stream = position((stream, 0)).stream;
        session.persist(&mut self.relay, |relay| relay.end(stream))
    }

    /// Only the exchange ends a stream. Closing breaks off those that are still open.
    fn finish(&mut self, session: &Session, sending: Result<()>) -> Result<()> {
        sending.and_then(|()| self.flush(session))
    }
}
