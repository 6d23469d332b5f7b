//! A command's subscription: passing messages on, reporting gaps, and knowing when to stop.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use verbus::{Event, Gap, Item, Message, StreamId, Subscriber};

use crate::notice::{Progress, Tally, notice};
use crate::session::{Session, report};
use crate::status::{Done, Failure, Outcome, Result};
use crate::stop;

const ITEMS_PER_POLL: u64 = 1024;

/// When to stop.
#[derive(clap::Args, Debug, Clone, Copy, Default)]
pub struct Until {
    /// Stop after this many messages
    #[arg(long, value_name = "N")]
    pub count: Option<u64>,

    /// Stop when the publisher ends its stream; with several, when all have
    #[arg(long)]
    pub until_end: bool,
}

/// Where a subscription's messages go.
pub trait Sink {
    fn message(&mut self, message: Message<'_>) -> Result<()>;

    /// The gap has been reported and counted already.
    fn gap(&mut self, _gap: Gap) -> Result<()> {
        Ok(())
    }

    /// Called before each wait, and last of all.
    fn flush(&mut self) -> Result<()>;

    /// The wait itself, for a sink that has its own reasons to end it early.
    fn pause(&self, session: &Session, subscriber: &Subscriber, timeout: Duration) {
        session.pause(&[subscriber], timeout);
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stream {
    Live,
    Ended,
    Interrupted,
}

pub struct Subscription<'a> {
    session: &'a Session,
    until: Until,
    pub received: Tally,
    pub lost: u64,
    /// Kept for `--until-end` only.
    streams: HashMap<StreamId, Stream>,
    /// The stream of the last message, while that is live.
    current: Option<StreamId>,
    first_heard: Option<Instant>,
    last_heard: Instant,
    has_met_publisher: bool,
}

impl<'a> Subscription<'a> {
    pub fn new(session: &'a Session, until: Until) -> Self {
        Self {
            session,
            until,
            received: Tally::default(),
            lost: 0,
            streams: HashMap::new(),
            current: None,
            first_heard: None,
            last_heard: Instant::now(),
            has_met_publisher: false,
        }
    }

    /// Feeds `sink` until it is time to stop. Ctrl-C is a failure only if an end was asked for.
    pub fn run(
        &mut self,
        subscriber: &mut Subscriber,
        sink: &mut impl Sink,
        progress: Progress,
    ) -> Outcome {
        let outcome = match self.receive(subscriber, sink, &progress) {
            Err(Failure::Stopped) if self.until.count.is_none() && !self.until.until_end => Ok(()),
            outcome => outcome,
        };
        let flushed = sink.flush();
        outcome.and(flushed).map(|()| Done::with_lost(self.lost))
    }

    /// `3 messages (96 bytes) in 0.002 s, 0 lost`.
    pub fn summary(&self) -> String {
        let time = self
            .first_heard
            .map_or(Duration::ZERO, |first| self.last_heard - first);
        format!("{}, {} lost", self.received.over(time), self.lost)
    }

    fn receive(
        &mut self,
        subscriber: &mut Subscriber,
        sink: &mut impl Sink,
        progress: &Progress,
    ) -> Result<()> {
        loop {
            self.take_events();
            let wanted = self.until.count.unwrap_or(u64::MAX) - self.received.messages;
            if wanted == 0 {
                return Ok(());
            } else if let Some(outcome) = self.ending() {
                return outcome;
            }
            stop::check()?;
            let mut outcome = Ok(());
            let items = subscriber.poll(wanted.min(ITEMS_PER_POLL) as usize, |item| {
                if outcome.is_ok()
                    && let Err(failure) = self.take(item, sink)
                {
                    outcome = Err(failure);
                }
            });
            if items > 0 {
                self.last_heard = Instant::now();
                self.first_heard.get_or_insert(self.last_heard);
                progress.show(self.received.messages, self.received.messages);
                outcome?;
                continue;
            }
            let left = self.session.time_left(self.last_heard, || {
                let what = ["a publisher", "a message"];
                what[usize::from(self.has_met_publisher)].into()
            })?;
            // A slow reader of our output is no silence of the publisher's: the poll comes next.
            sink.flush()?;
            sink.pause(self.session, subscriber, left);
        }
    }

    fn take_events(&mut self) {
        self.session.node.poll_events(|event| {
            report(&event);
            if let Event::PeerUp(peer) = event {
                if !std::mem::replace(&mut self.has_met_publisher, true) {
                    self.last_heard = Instant::now();
                }
                // Its end may have been read before this news of its start.
                if let Some(stream) = peer.stream.filter(|_| self.until.until_end) {
                    self.streams.entry(stream).or_insert(Stream::Live);
                }
            }
        });
    }

    #[inline]
    fn take(&mut self, item: Item<'_>, sink: &mut impl Sink) -> Result<()> {
        match item {
            Item::Message(message) => {
                if self.current != Some(message.stream()) {
                    self.note(message.stream(), Stream::Live);
                }
                sink.message(message)?;
                self.received.add(message.bytes().len());
            }
            Item::Gap(gap) => {
                self.note(gap.stream, Stream::Live);
                self.lost = self.lost.saturating_add(gap.count);
                notice!("gap: {} messages lost", gap.count);
                sink.gap(gap)?;
            }
            Item::End(stream) => self.note(stream, Stream::Ended),
            Item::Interrupted(stream) => self.note(stream, Stream::Interrupted),
            _ => {}
        }
        Ok(())
    }

    fn note(&mut self, stream: StreamId, state: Stream) {
        self.current = (state == Stream::Live).then_some(stream);
        if self.until.until_end {
            self.streams.insert(stream, state);
        }
    }

    /// How `--until-end` turned out, once no stream is live.
    fn ending(&self) -> Option<Result<()>> {
        let any = |state| self.streams.values().any(|stream| *stream == state);
        if self.streams.is_empty() || any(Stream::Live) {
            None
        } else if any(Stream::Interrupted) {
            Some(Err(Failure::new(format!(
                "{}: the publisher was lost before the end of its stream; \
                 without --until-end this would wait for its return",
                self.session.node.address()
            ))))
        } else {
            Some(Ok(()))
        }
    }
}
