//! The life of a command's stream: waiting for subscribers, sending, and ending.

use std::time::{Duration, Instant};

use verbus::{ErrorKind, Publisher, Relay, SendError, Waitable};

use crate::confirming::ArchiveFlags;
use crate::flags::{Common, Slow, with_choice};
use crate::notice::{count, notice};
use crate::session::Session;
use crate::status::{Failure, Result};

/// How often a wait that Ctrl-C cannot interrupt checks for it.
pub const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// How long a subscriber's lag may take to show in the statistics.
const LAG_DELAY: Duration = Duration::from_millis(300);

#[derive(clap::Args, Debug, Clone, Default)]
pub struct SubscriberFlags {
    /// Wait for this many subscribers before the first message
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub wait_for: usize,

    /// Wait for a slow subscriber, or go on and tell it what it lost [default: block; drop on multicast]
    #[arg(long, value_name = "POLICY", ignore_case = true)]
    pub slow: Option<Slow>,

    #[command(flatten)]
    archives: ArchiveFlags,
}

impl SubscriberFlags {
    /// Makes the session that publishes at `address` as these flags say.
    pub fn open(&self, common: &Common, address: &str) -> Result<Session> {
        let address = with_choice(address, "slow", self.slow);
        (self.archives).open(&address, |address| Session::open(common, address))
    }
}

/// A publisher or a relay.
pub trait Sender: Waitable {
    fn subscribers(&self) -> usize;
    fn wait_for_subscribers(&self, count: usize, timeout: Duration) -> verbus::Result<()>;
}

macro_rules! sender {
    ($($type:ty),+) => {$(
        impl Sender for $type {
            fn subscribers(&self) -> usize {
                <$type>::subscribers(self)
            }

            fn wait_for_subscribers(&self, count: usize, timeout: Duration) -> verbus::Result<()> {
                <$type>::wait_for_subscribers(self, count, timeout)
            }
        }
    )+};
}

sender!(Publisher, Relay);

impl Session {
    pub fn wait_for_subscribers(&self, publisher: &impl Sender, wanted: usize) -> Result<()> {
        let (since, all) = (Instant::now(), count(wanted as u64, "subscriber"));
        if publisher.subscribers() < wanted && self.reports_peers {
            notice!("waiting for {all}");
        }
        loop {
            match publisher.wait_for_subscribers(wanted, Duration::ZERO) {
                Err(cause) if cause.kind() == ErrorKind::TimedOut => {}
                outcome => return outcome.map_err(Failure::from).and(self.poll_events()),
            }
            let left =
                self.time_left(since, || format!("{all}; {} came", publisher.subscribers()))?;
            self.poll_events()?;
            let _ = publisher.wait_for_subscribers(wanted, left.min(STOP_CHECK_INTERVAL));
        }
    }

    /// Sends a message, waiting for room as long as `--timeout` allows.
    #[inline]
    pub fn send(&self, publisher: &mut Publisher, bytes: &[u8]) -> Result<()> {
        if self.unconfirmed.is_some() {
            return self.send_confirmed(publisher, bytes);
        }
        match publisher.send(bytes) {
            Ok(()) => Ok(()),
            Err(_) => self.persist(publisher, |publisher| publisher.send(bytes)),
        }
    }

    #[inline(never)]
    fn send_confirmed(&self, publisher: &mut Publisher, bytes: &[u8]) -> Result<()> {
        self.await_window(None, bytes.len())?;
        let (position, send) = (publisher.next_position(), |it: &mut Publisher| {
            it.send(bytes)
        });
        send(publisher).or_else(|_| self.persist(publisher, send))?;
        self.note_sent(position, bytes);
        Ok(())
    }

    /// Tries `send` until it is no longer back-pressured.
    #[cold]
    pub fn persist<S: Sender, T>(
        &self,
        publisher: &mut S,
        mut send: impl FnMut(&mut S) -> Result<T, SendError>,
    ) -> Result<T> {
        let since = Instant::now();
        loop {
            match send(publisher) {
                Ok(sent) => return Ok(sent),
                Err(SendError::BackPressured) => {}
                Err(cause) => {
                    return Err(Failure::new(format!("{}: {cause}", self.node.address())));
                }
            }
            // Releases what an open batch holds. It times out, as the subscriber is behind.
            let _ = self.node.flush(Duration::ZERO);
            let left = self.time_left(since, || self.slowest_subscriber())?;
            self.wait(&[&*publisher], left)?;
        }
    }

    fn slowest_subscriber(&self) -> String {
        let peers = self.node.stats().into_iter();
        let slowest = peers
            .filter_map(|stats| Some((stats.lag, stats.peer?)))
            .max_by_key(|(lag, _)| *lag);
        if self.is_fan_in && slowest.as_ref().is_none_or(|(lag, _)| *lag == 0) {
            return "a subscriber to listen there".into();
        }
        let who = slowest.map_or("a subscriber".into(), |(_, peer)| peer.to_string());
        format!("{who} to catch up; `--slow drop` goes on without it")
    }

    /// Ends the stream if `sending` went well, and otherwise breaks it off, so that no subscriber
    /// mistakes a partial stream for a complete one. It fails if one that was waited for was lost
    /// on the way, or if archives have not confirmed everything.
    pub fn end_stream(&self, sending: Result<()>) -> Result<()> {
        // What came before a fault in the input is still owed.
        let has_given_up = self.has_timed_out.get() || matches!(sending, Err(Failure::Stopped));
        let owed = || {
            self.await_confirmations(None)?;
            self.await_rejoining()?;
            self.drain()
        };
        let outcome = sending.and(if has_given_up { Ok(()) } else { owed() });
        let is_stopped = outcome == Err(Failure::Stopped);
        let confirmed = self.check_confirmations(is_stopped);
        let closed = match outcome {
            Ok(()) => self.node.close(),
            Err(_) => self.node.abort(),
        };
        let _ = self.poll_events();
        // Some commands count being stopped as success.
        let outcome = if is_stopped {
            confirmed.and(outcome)
        } else {
            outcome.and(confirmed)
        };
        outcome.and(closed.map_err(Failure::from))?;
        let mut lost = self.node.lost_subscribers().into_iter();
        lost.find(|lost| lost.was_awaited).map_or(Ok(()), |lost| {
            Err(Failure::new(format!(
                "{}: {}, which --wait-for counted, was lost with {} undelivered",
                self.node.address(),
                lost.peer,
                count(lost.undelivered, "message")
            )))
        })
    }

    /// Closing waits only `?linger=` for a stalled subscriber, and `--slow block` promises more.
    /// A place where nobody listens is left to the close, which names it and ends the others.
    fn drain(&self) -> Result<()> {
        let lag = || -> u64 { self.node.stats().iter().map(|stats| stats.lag).sum() };
        let (mut since, mut behind) = (Instant::now(), u64::MAX);
        while self.is_lossless && self.node.flush(STOP_CHECK_INTERVAL).is_err() {
            self.poll_events()?;
            if std::mem::replace(&mut behind, lag()) > behind {
                since = Instant::now();
            }
            if !self.is_fan_in || behind > 0 {
                self.time_left(since, || self.slowest_subscriber())?;
            } else if since.elapsed() > LAG_DELAY {
                break;
            }
        }
        Ok(())
    }
}
