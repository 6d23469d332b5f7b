//! Publishing what comes from elsewhere, on whatever topics it has.

use verbus::{Batch, Publisher};
use verbus_feeds::{Counts, Flow, Sink, Stop, TopicId, TopicMap};

use crate::notice::{Tally, notice};
use crate::session::Session;
use crate::status::{Failure, Result};

/// A stream needs a topic in order to listen before any is known. Nothing is sent on this one.
const OWN_TOPIC: &str = "_verbus";

/// A stream of many topics. It packs whatever it is given until [`Relay::flush`].
pub struct Relay<'a> {
    pub session: &'a Session,
    own: Publisher,
    /// By [`TopicId`].
    publishers: Vec<Publisher>,
    ids: TopicMap<TopicId>,
    batch: Option<Batch>,
    pub sent: Tally,
    /// What the source lacked.
    pub lost: u64,
    /// Why a source was told to stop.
    failure: Option<Failure>,
}

impl<'a> Relay<'a> {
    /// Starts listening.
    pub fn open(session: &'a Session) -> Result<Self> {
        let own = session.node.publisher(OWN_TOPIC)?;
        session.announce();
        Ok(Self {
            session,
            batch: Some(own.batch()),
            own,
            publishers: Vec::new(),
            ids: TopicMap::default(),
            sent: Tally::default(),
            lost: 0,
            failure: None,
        })
    }

    pub fn wait_for_subscribers(&self, wanted: usize) -> Result<()> {
        self.session.wait_for_subscribers(&self.own, wanted)
    }

    #[inline]
    pub fn id_of(&mut self, topic: &str, schema: u32) -> Result<TopicId> {
        self.ids.get_or_make(topic, schema, || {
            // A bad name is the source's fault, not wrong usage.
            let publisher = self.session.node.publisher_with_schema_id(topic, schema);
            self.publishers.push(publisher.map_err(Failure::new)?);
            Ok(TopicId(self.publishers.len() as u32 - 1))
        })
    }

    #[inline(always)]
    pub fn send(&mut self, topic: TopicId, bytes: &[u8]) -> Result<()> {
        self.session
            .send(&mut self.publishers[topic.0 as usize], bytes)?;
        self.sent.add(bytes.len());
        Ok(())
    }

    pub fn send_gap(&mut self, count: u64) -> Result<()> {
        self.lost = self.lost.saturating_add(count);
        self.session
            .persist(&mut self.own, |own| own.send_gap(count))
    }

    /// Sends what is packed, and reports peers. Call it before anything that may take time.
    pub fn flush(&mut self) -> Result<()> {
        drop(self.batch.take());
        self.batch = Some(self.own.batch());
        self.session.attend()
    }

    /// Ends the stream if `sending` went well, and otherwise breaks it off.
    pub fn end(&mut self, sending: Result<()>) -> Result<()> {
        self.batch = None;
        self.session.end_stream(sending)
    }

    /// Tells a source to stop if there is a failure, and keeps that for [`Relay::explain`].
    #[inline(always)]
    pub fn flow<T>(&mut self, outcome: Result<T>) -> Flow<T> {
        outcome.map_err(|failure| {
            self.failure = Some(failure);
            Stop
        })
    }

    /// The failure for an error of the source called `name`.
    pub fn explain(&mut self, name: &str, error: &verbus_feeds::Error) -> Failure {
        self.failure
            .take()
            .unwrap_or_else(|| source_failure(name, error))
    }

    /// `3 messages (96 bytes) in 0.002 s, 0 lost; heartbeats: 4`.
    pub fn summary(&self, time: std::time::Duration, counts: &Counts) -> String {
        let joint = if *counts == Counts::default() {
            ""
        } else {
            "; "
        };
        format!(
            "{}, {} lost{joint}{counts}",
            self.sent.over(time),
            self.lost
        )
    }
}

pub fn source_failure(name: &str, error: &verbus_feeds::Error) -> Failure {
    match error {
        verbus_feeds::Error::Invalid(_) => Failure::usage(format!("{name}: {error}")),
        _ => Failure::new(format!("{name}: {error}")),
    }
}

impl Sink for Relay<'_> {
    fn topic(&mut self, name: &str, schema: u32) -> Flow<TopicId> {
        let id = self.id_of(name, schema);
        self.flow(id)
    }

    #[inline(always)]
    fn message(&mut self, topic: TopicId, _time: u64, bytes: &[u8]) -> Flow {
        let sent = self.send(topic, bytes);
        self.flow(sent)
    }

    fn gap(&mut self, count: u64) -> Flow {
        notice!("gap: {count} messages lost");
        let sent = self.send_gap(count);
        self.flow(sent)
    }
}
