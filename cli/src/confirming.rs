//! `--archive` at a publishing command: holding it back until archives confirm what it has sent.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use verbus::{
    Confirmations, Context, ErrorKind, Position, Relay, Role, SendError, Stats, StreamId,
};
use verbus_proto::units::parse_size;
use verbus_proto::wire::sequence::{distance, is_before};

use crate::address::{is_group, option, with_option};
use crate::notice::{count, notice};
use crate::session::Session;
use crate::status::{Failure, Result};

/// Half of it may be unconfirmed, which must cover a sync at full speed.
const DEFAULT_RING: &str = "16MiB";
const DEFAULT_HISTORY: &str = "64MiB";

/// The most that a message takes beside its bytes: its header, padding and a relay's announcement.
const OVERHEAD: u64 = 256;

/// How often answers are taken in a full window, so that the archives sync while we send.
const POLLS_PER_WINDOW: u64 = 32;

/// When a wait is explained, and how long a command that is told to stop goes on waiting.
const EXPLAIN_AFTER: Duration = Duration::from_secs(2);
const STOPPING_MAX: Duration = Duration::from_millis(1500);
const REJOINING_MAX: Duration = Duration::from_secs(1);

#[derive(clap::Args, Debug, Clone, Default)]
pub struct ArchiveFlags {
    /// Keep each message until it is on disk at the archive that serves history here. Repeat it for each archive
    #[arg(long = "archive", value_name = "ADDRESS")]
    archives: Vec<String>,

    /// How many of those archives must have each message [default: all]
    #[arg(long, value_name = "N", requires = "archives")]
    copies: Option<usize>,
}

impl ArchiveFlags {
    /// Makes the session at `address`, with the archives if there are any.
    pub fn open(
        &self,
        address: &str,
        open: impl FnOnce(&str) -> Result<Session>,
    ) -> Result<Session> {
        if self.archives.is_empty() {
            return open(address);
        }
        let (name, default) = match is_group(address) {
            true => ("history", DEFAULT_HISTORY),
            false => ("ring", DEFAULT_RING),
        };
        let kept = option(address, name).unwrap_or(default);
        let mut session = open(&with_option(address, name, kept))?;
        let copies = self.copies.unwrap_or(self.archives.len());
        let unconfirmed = Unconfirmed {
            confirmations: Context::new()?.confirmations(&self.archives, copies)?,
            copies,
            streams: BTreeMap::new(),
            // The node has checked it.
            window: parse_size(kept).unwrap_or_default() as u64 / 2,
            sent: 0,
            oldest: None,
            poll_at: 0,
            lost: 0,
            gap: None,
        };
        session.unconfirmed = Some(unconfirmed.into());
        Ok(session)
    }
}

/// Consecutive messages of one stream.
struct Run {
    first: u64,
    next: u64,
    /// [`Unconfirmed::sent`] before the first.
    at: u64,
}

/// What a command has sent and the archives have yet to confirm.
pub struct Unconfirmed {
    confirmations: Confirmations,
    copies: usize,
    /// Only streams with such messages are here, and tracked.
    streams: BTreeMap<StreamId, VecDeque<Run>>,
    /// How much of the ring they may take. A publisher is sure to keep that much.
    window: u64,
    /// How much of it all messages have taken, and where the oldest unconfirmed one is in that.
    sent: u64,
    oldest: Option<u64>,
    poll_at: u64,
    /// The messages that can never be confirmed, and the last gap's error until it proves to be why.
    lost: u64,
    gap: Option<verbus::Error>,
}

impl Unconfirmed {
    /// Notes a message that has been sent.
    pub fn note(&mut self, position: Position, bytes: &[u8]) {
        self.confirmations.expect(position, bytes);
        let (at, first, next) = (
            self.sent,
            position.sequence,
            position.sequence.wrapping_add(1),
        );
        self.sent += bytes.len() as u64 + OVERHEAD;
        self.oldest.get_or_insert(at);
        let runs = self.streams.entry(position.stream).or_default();
        match runs.back_mut() {
            // Bridges with different patterns bring a stream out of order.
            Some(run) if is_before(first, run.next) => {}
            Some(run) if run.next == first && at - run.at < self.window / POLLS_PER_WINDOW => {
                run.next = next;
            }
            _ => runs.push_back(Run { first, next, at }),
        }
    }

    /// Whether a message of `len` bytes can be sent without a look at the archives.
    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        self.sent < self.poll_at && self.fits(len)
    }

    fn fits(&self, len: usize) -> bool {
        (self.oldest).is_none_or(|oldest| self.sent - oldest + len as u64 + OVERHEAD <= self.window)
    }

    /// Takes the archives' answers.
    pub fn poll(&mut self) -> Result<()> {
        self.poll_at = self.sent + self.window / POLLS_PER_WINDOW;
        match self.confirmations.poll() {
            Ok(0) => Ok(()),
            outcome => self.settle(outcome.map(drop)),
        }
    }

    /// Lets go of what is confirmed or lost. A gap is no loss of ours if we sent it ourselves.
    fn settle(&mut self, outcome: verbus::Result<()>) -> Result<()> {
        match outcome {
            Err(cause) if cause.kind() == ErrorKind::Lost => self.gap = Some(cause),
            outcome => outcome?,
        }
        let lost_before = self.lost;
        self.streams.retain(|stream, runs| {
            let confirmed = self.confirmations.confirmed(*stream).unwrap_or_default();
            while let Some(run) = runs
                .front_mut()
                .filter(|it| is_before(it.first, confirmed.end))
            {
                self.lost +=
                    distance(run.first, confirmed.start).min(distance(run.first, run.next));
                run.first = confirmed.end;
                if !is_before(run.first, run.next) {
                    runs.pop_front();
                }
            }
            if runs.is_empty() {
                self.confirmations.untrack(*stream);
            }
            !runs.is_empty()
        });
        self.oldest = self.streams.values().map(|runs| runs[0].at).min();
        if let Some(gap) = self.gap.take().filter(|_| self.lost > lost_before) {
            notice!("error: {gap}");
        }
        Ok(())
    }

    /// Which archives the oldest message waits for, unless one has just answered.
    fn hindrance(&mut self) -> Result<Option<String>> {
        let oldest = self.streams.iter().min_by_key(|(_, runs)| runs[0].at);
        let Some((&stream, _)) = oldest else {
            return Ok(None);
        };
        let end = self.confirmations.confirmed(stream).unwrap_or_default().end;
        let sequence = end.wrapping_add(1);
        match (self.confirmations).wait_until(Position { stream, sequence }, Duration::ZERO) {
            Err(cause) if cause.kind() == ErrorKind::TimedOut => {
                let text = cause.to_string();
                let (_, archives) = text.split_once(": ").unwrap_or_default();
                Ok(Some(format!("confirmation: {archives}")))
            }
            outcome => self.settle(outcome).map(|()| None),
        }
    }

    /// Fails unless every message is confirmed.
    fn check(&self) -> Result<()> {
        let runs = self.streams.values().flatten();
        match self.lost + runs.map(|run| distance(run.first, run.next)).sum::<u64>() {
            0 => Ok(()),
            missing => Err(Failure::new(format!(
                "the archives have not confirmed {}",
                count(missing, "message")
            ))),
        }
    }
}

impl Session {
    /// Has `send` send the message at `position`, once that pushes no unconfirmed one out of the ring.
    #[inline]
    pub fn send_relayed(
        &self,
        relay: &mut Relay,
        (position, bytes): (Position, &[u8]),
        send: impl Fn(&mut Relay) -> Result<(), SendError>,
    ) -> Result<()> {
        self.await_window(Some(relay), bytes.len())?;
        send(relay).or_else(|_| self.persist(relay, send))?;
        self.note_sent(position, bytes);
        Ok(())
    }

    #[inline]
    pub fn note_sent(&self, position: Position, bytes: &[u8]) {
        if let Some(unconfirmed) = &self.unconfirmed {
            unconfirmed.borrow_mut().note(position, bytes);
        }
    }

    /// Waits until a message of `len` bytes would push no unconfirmed one out of the ring.
    #[inline]
    pub fn await_window(&self, relay: Option<&mut Relay>, len: usize) -> Result<()> {
        match &self.unconfirmed {
            Some(it) if !it.borrow().has_room(len) => self.await_archives(relay, |it| it.fits(len)),
            _ => Ok(()),
        }
    }

    /// Waits until nothing more can be confirmed.
    pub fn await_confirmations(&self, relay: Option<&mut Relay>) -> Result<()> {
        self.await_archives(relay, |it| it.oldest.is_none())
    }

    /// An archive that has just restarted confirms what it had before it subscribes again, and would
    /// miss the stream's end. The wait is short, since archives behind a relay are not subscribers.
    pub fn await_rejoining(&self) -> Result<()> {
        let copies = self.unconfirmed.as_ref().map_or(0, |it| it.borrow().copies);
        let is_subscriber = |it: &Stats| it.role == Role::Publisher && it.peer.is_some();
        let since = Instant::now();
        while copies > 0
            && self.node.stats().into_iter().filter(is_subscriber).count() < copies
            && let Some(left) = REJOINING_MAX.checked_sub(since.elapsed())
        {
            self.wait(&[], left.min(Duration::from_millis(10)))?;
        }
        Ok(())
    }

    /// Fails unless everything is confirmed, which is given a moment if we were told to stop.
    pub fn check_confirmations(&self, is_stopped: bool) -> Result<()> {
        let Some(mut unconfirmed) = self.unconfirmed.as_ref().map(|it| it.borrow_mut()) else {
            return Ok(());
        };
        let since = Instant::now();
        let _ = self.node.flush(Duration::ZERO);
        while let Some(left) = STOPPING_MAX.checked_sub(since.elapsed())
            && is_stopped
            && unconfirmed.oldest.is_some()
        {
            unconfirmed.confirmations.wait(left);
            unconfirmed.poll()?;
        }
        unconfirmed.check()
    }

    #[cold]
    fn await_archives(
        &self,
        mut relay: Option<&mut Relay>,
        is_done: impl Fn(&Unconfirmed) -> bool,
    ) -> Result<()> {
        let Some(cell) = &self.unconfirmed else {
            return Ok(());
        };
        let (mut since, mut oldest, mut has_explained) = (Instant::now(), None, false);
        loop {
            self.poll_events()?;
            let mut unconfirmed = cell.borrow_mut();
            if is_done(&unconfirmed) {
                return Ok(());
            } else if std::mem::replace(&mut oldest, unconfirmed.oldest) != unconfirmed.oldest {
                since = Instant::now();
            }
            // The archives cannot store what a batch holds. These fail while a subscriber is behind.
            let _ = relay.as_mut().map(|relay| relay.flush());
            let _ = self.node.flush(Duration::ZERO);
            let waited = since.elapsed();
            if waited >= self.timeout || waited >= EXPLAIN_AFTER && !has_explained {
                let Some(hindrance) = unconfirmed.hindrance()? else {
                    continue;
                };
                self.time_left(since, || hindrance.clone())?;
                notice!("waiting for {hindrance}");
                has_explained = true;
            }
            let left = self.timeout.saturating_sub(waited).min(EXPLAIN_AFTER);
            match &relay {
                Some(relay) => self.pause(&[&unconfirmed.confirmations, &**relay], left),
                None => self.pause(&[&unconfirmed.confirmations], left),
            }
        }
    }
}
