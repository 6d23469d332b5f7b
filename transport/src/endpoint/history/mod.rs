//! A subscriber that reads archives too: it runs [`CatchUp`] on clients and a live subscriber.

mod archive;
mod start;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use verbus_proto::history::wire::Point;
use verbus_proto::history::{CatchUp, Config, Warning};
use verbus_proto::stream::Consumer;
use verbus_proto::time::since_1970;
use verbus_proto::wire::topic::Filter;

use self::archive::{ArchiveClient, archive_addresses};
pub use self::start::{Checkpoint, Start};
use super::node::open_subscriber;
use super::subscriber::{Delivery, Origin, Subscriber};
use crate::config::{Address, Listen, Scheme};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Event, StreamId};
use crate::runtime::clock::{Occasionally, after, earlier};
use crate::runtime::notifier::Notifier;
use crate::runtime::steady::nanos;
use crate::session::reactor::{Reactor, Ready};
use crate::state::node::EndpointCounters;
use crate::stats::Counter;

/// The mark of no relay. With it, a subscription tells where streams open.
const NO_RELAY: u128 = u128::MAX;

/// The pause before another try at a live subscriber that could not be made.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// How long an archive's streams are given to come live, before it may be of another feed.
const CHECK_AFTER: Duration = Duration::from_secs(2);

/// A subscriber's archives, and where it starts.
#[derive(Debug, Clone)]
pub struct History {
    archives: Vec<String>,
    start: Start,
    timeout: Duration,
    is_required: bool,
}

impl History {
    /// `archives` are the addresses on which they serve, with any options. The first that has a
    /// message supplies it, and one's gap is filled from another.
    pub fn new(archives: impl IntoIterator<Item = impl Into<String>>, start: Start) -> Self {
        Self {
            archives: archives.into_iter().map(Into::into).collect(),
            start,
            timeout: Duration::from_secs(10),
            is_required: true,
        }
    }

    /// How long missing messages are waited for while no archive brings any, before they become a
    /// gap. The default is 10 s.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Lets that limit hold for the start too, which otherwise waits for an archive however long.
    /// There need be no archive at all. To keep streams in order, what an archive that was silent
    /// turns out to have of a finished stream is a gap, once another stream has come live.
    #[must_use]
    pub fn optional(self) -> Self {
        let is_required = false;
        Self {
            is_required,
            ..self
        }
    }

    fn config(&self, address: &Address, archives: usize) -> Result<Config> {
        let invalid = |message: String| Err(Error::new(ErrorKind::Invalid, message));
        let (point, resume) = match &self.start {
            _ if archives == 0 && self.is_required => {
                return invalid("no archive is given; give the address that one serves on".into());
            }
            Start::Live => (Point::End, Checkpoint::new()),
            Start::First | Start::Last => (Point::First, Checkpoint::new()),
            Start::Time(time) if *time > SystemTime::now() => {
                let start = &self.start;
                return invalid(format!(
                    "start {start} is in the future; check its time zone"
                ));
            }
            Start::Time(time) => (Point::Time(since_1970(*time)), Checkpoint::new()),
            Start::Position(it) => {
                let point = Point::Position((it.stream.get(), it.sequence));
                (point, Checkpoint::new().at(*it))
            }
            Start::Checkpoint(it) => (it.since.map_or(Point::First, Point::Time), it.clone()),
        };
        Ok(Config {
            archives,
            resume: resume.streams,
            point,
            conflates: self.start == Start::Last,
            is_required: self.is_required,
            filters_itself: address.scheme == Scheme::Shm || address.scheme.is_group(),
            stays_connected: address.asks_to_drop() || address.options.listen == Listen::Subscriber,
            keeps_order: !self.is_required,
            started_at: since_1970(SystemTime::now()),
            timeout: nanos(self.timeout),
        })
    }
}

pub(crate) struct HistorySubscriber {
    pub catch_up: CatchUp,
    /// The checkpoint until an archive has turned it into positions.
    start: Start,
    live: Option<Subscriber>,
    archives: Vec<ArchiveClient>,
    /// When to make the live subscriber, after a failure.
    retry_at: Option<Instant>,
    last_failure: Option<Error>,
    /// Until then, a publisher that the new live subscriber has yet to reach may have more streams.
    settles_at: Option<Instant>,
    /// When the live subscriber was made.
    live_since: Instant,
    clock: Occasionally,
    has_waited: Cell<bool>,
    born: Instant,
    address: Address,
    pub listed: EndpointCounters,
    reactor: Rc<Reactor>,
}

impl HistorySubscriber {
    /// `open_live` makes the first live subscriber, if that is wanted at once.
    pub fn open(
        reactor: &Rc<Reactor>,
        listed: EndpointCounters,
        (address, patterns): (Address, &[String]),
        history: &History,
        open_live: impl FnOnce(&str) -> Result<Subscriber>,
    ) -> Result<Self> {
        let addresses = archive_addresses(&history.archives, address.options.max_message)?;
        let config = history.config(&address, addresses.len())?;
        let open = |it: &String| ArchiveClient::open(reactor, it, history.timeout);
        let mut this = Self {
            archives: addresses.iter().map(open).collect::<Result<_>>()?,
            catch_up: CatchUp::new(config, Filter::new(patterns)),
            start: history.start.clone(),
            live: None,
            retry_at: None,
            last_failure: None,
            settles_at: None,
            live_since: Instant::now(),
            clock: Occasionally::default(),
            has_waited: Cell::new(false),
            born: Instant::now(),
            address,
            listed,
            reactor: Rc::clone(reactor),
        };
        if this.catch_up.is_connected() {
            this.adopt(open_live(&this.live_name())?);
        }
        this.step();
        Ok(this)
    }

    fn live_name(&self) -> String {
        format!("{} (live)", self.listed.name)
    }

    fn adopt(&mut self, mut live: Subscriber) {
        // Adding a pattern that it has makes it announce the earlier changes.
        if self.catch_up.has_changed_patterns()
            && let Some(pattern) = self.catch_up.filter().patterns().pop()
        {
            let _ = live.change(&pattern, true);
        }
        live.tell_openings(Consumer::Relay(NO_RELAY));
        self.live_since = Instant::now();
        self.settles_at = Some(after(self.live_since, self.address.options.grace));
        self.live = Some(live);
    }

    /// It is not generic, since the live subscriber's poll would make that endless.
    #[inline(never)]
    pub fn poll(
        &mut self,
        limit: usize,
        deliver: &mut dyn FnMut(&Origin, Delivery<'_>) -> bool,
    ) -> usize {
        let is_due = self.has_waited.take() || self.catch_up.needs_step() || self.clock.is_due(256);
        if is_due || !self.catch_up.reads_live() {
            self.step();
        }
        let (mut count, mut messages, mut len, row) = (0, 0, 0, &self.listed.row);
        let mut hand_over = |origin: &Origin, item: Delivery<'_>| {
            count += 1;
            match item {
                Delivery::Message { bytes, .. } => {
                    (messages, len) = (messages + 1, len + bytes.len())
                }
                Delivery::Gap { count, .. } => row.add(Counter::Lost, count),
                _ => {}
            }
            deliver(origin, item) && count < limit
        };
        let catch_up = &mut self.catch_up;
        let mut may_go_on = limit > 0;
        if let Some(live) = self.live.as_mut().filter(|_| catch_up.reads_live()) {
            live.poll(limit, |origin, item| {
                match catch_up.on_live(origin, &item) {
                    true => {
                        may_go_on = hand_over(origin, item);
                        may_go_on
                    }
                    false => catch_up.reads_live(),
                }
            });
        }
        catch_up.poll(if may_go_on { limit } else { 0 }, hand_over);
        row.count_received(messages, len);
        count
    }

    /// Takes replies, makes requests, and makes or drops the live subscriber.
    fn step(&mut self) {
        for (index, archive) in self.archives.iter_mut().enumerate() {
            archive.poll(&self.listed.node, |reply| {
                self.catch_up.on_reply(index, reply)
            });
        }
        let now = Instant::now();
        self.settles_at.take_if(|time| *time <= now);
        let live = self.live.as_mut().and_then(Subscriber::view);
        self.catch_up.step(nanos(now - self.born), live);
        while let Some((index, request)) = self.catch_up.next_request() {
            if !self.archives[index].request(&self.listed.node, &request, now) {
                let _ = self.catch_up.on_reply(index, None);
            }
        }
        for (stream, warning) in self.catch_up.warnings.drain(..) {
            let cause = describe(StreamId(stream), warning).at(&self.address);
            self.listed.node.report(Event::Warning(cause));
        }
        if self.live.is_some() && self.catch_up.reads_live() && now - self.live_since >= CHECK_AFTER
        {
            self.check_sources();
        }
        self.retry_at.take_if(|time| *time <= now);
        if !self.catch_up.is_connected() {
            self.live = None;
        } else if self.live.is_none() && self.retry_at.is_none() {
            let patterns = self.catch_up.filter().patterns();
            match open_subscriber(
                &self.reactor,
                &self.listed.node,
                &self.address,
                (&self.live_name(), &patterns),
            ) {
                Ok((live, _)) => self.adopt(live),
                Err(cause) => {
                    self.listed.node.warn_once(&mut self.last_failure, cause);
                    self.retry_at = Some(now + RETRY_AFTER);
                }
            }
        }
    }

    /// Adds a pattern or removes one, which the caller has checked.
    pub fn change(&mut self, pattern: &str, is_added: bool) -> Result<()> {
        (self.live.as_mut()).map_or(Ok(()), |live| live.change(pattern, is_added))?;
        self.catch_up.change(pattern, is_added);
        Ok(())
    }

    pub fn checkpoint(&self) -> Start {
        let Some((streams, others)) = self.catch_up.progress() else {
            return self.start.clone();
        };
        let since = match others {
            Point::Time(time) => Some(time),
            _ => None,
        };
        Start::Checkpoint(Checkpoint { streams, since })
    }

    pub fn is_done(&self) -> bool {
        let is_quiet = |it: &Subscriber| {
            it.is_done() || self.settles_at.is_none() && !it.is_ready() && self.has_all_places(it)
        };
        let is_done = self.catch_up.is_done() && self.live.as_ref().is_some_and(is_quiet);
        if is_done {
            self.check_sources();
        }
        is_done
    }

    /// A place whose publisher has gone is heard of only through history, which does not say where
    /// a stream came from. So each needs some stream, and an archive that does not deny it.
    fn has_all_places(&self, live: &Subscriber) -> bool {
        let (silent, mut count) = (live.silent_places(), 0);
        let places = self.address.members().enumerate();
        for (_, place) in places.filter(|(index, _)| silent >> index & 1 != 0) {
            let place = place.to_string();
            let says_silent = |archive| {
                let source = self.catch_up.source(archive)?;
                Some(source.silent >> source.index_of(&place)? & 1 != 0)
            };
            if (0..self.archives.len()).filter_map(says_silent).min() == Some(true) {
                return false;
            }
            count += 1;
        }
        self.catch_up.streams_from_history().take(count).count() == count
    }

    /// None is known to be silent if any stream came from elsewhere.
    pub fn silent_places(&self) -> u64 {
        let silent = self.live.as_ref().map_or(0, Subscriber::silent_places);
        match silent != 0 && self.catch_up.streams_from_history().next().is_none() {
            true => silent,
            false => 0,
        }
    }

    /// Warns once of each archive that shares neither a place nor a stream with the live address.
    fn check_sources(&self) {
        for (index, archive) in self.archives.iter().enumerate() {
            let Some(source) = self.catch_up.source(index) else {
                continue;
            };
            let is_shared = |it: Address| source.index_of(&it.to_string()).is_some();
            if archive.is_checked.replace(true)
                || self.address.members().any(is_shared)
                || self.catch_up.has_live_stream(index)
            {
                continue;
            }
            let message = format!(
                "the archive at {} stores {}, and none of its streams has come live here; unless \
                 that is a relay's other side or another name for this address, its history is of \
                 another feed, so give this address's own archives",
                archive.address(),
                source.address.escape_debug(),
            );
            let cause = Error::new(ErrorKind::Invalid, message).at(&self.address);
            self.listed.node.report(Event::Warning(cause));
        }
    }

    pub fn is_complete(&self) -> bool {
        self.catch_up.is_complete() && !self.live.as_ref().is_some_and(Subscriber::has_conflict)
    }

    /// The handles whose readiness is its own.
    fn handles(&self) -> impl Iterator<Item = &dyn Ready> {
        let live = self.live.as_ref().filter(|_| self.catch_up.reads_live());
        let archives = self.archives.iter().map(|it| it as &dyn Ready);
        live.map(|it| it as &dyn Ready).into_iter().chain(archives)
    }
}

impl Ready for HistorySubscriber {
    fn is_ready(&self) -> bool {
        self.has_waited.set(true);
        self.catch_up.has_queued()
            || self.catch_up.needs_step()
            || self.handles().any(Ready::is_ready)
    }

    fn request_wake(&self, on: bool) -> bool {
        (self.handles()).fold(false, |is_news, it| it.request_wake(on) | is_news)
    }

    fn ready_at(&self) -> Option<Instant> {
        self.has_waited.set(true);
        let due = self.born + Duration::from_nanos(self.catch_up.due());
        let ours = earlier(Some(due), earlier(self.retry_at, self.settles_at));
        self.handles().map(Ready::ready_at).fold(ours, earlier)
    }

    fn notifiers(&self, visit: &mut dyn FnMut(&Arc<Notifier>)) {
        visit(&self.listed.node.notifier);
        self.handles().for_each(|it| it.notifiers(visit));
    }

    fn park(&self) -> bool {
        self.handles().all(Ready::park)
    }
}

fn describe(stream: StreamId, warning: Warning) -> Error {
    let (kind, what) = match warning {
        Warning::Unrecovered => (
            ErrorKind::TimedOut,
            "lacks messages that no archive has brought in time, so they are a gap; check that the \
             archives are running, and store this address",
        ),
        Warning::Mixed => (
            ErrorKind::Unsupported,
            "comes through relays with different patterns, so it is out of order: its gaps are not \
             filled, and resuming repeats messages. Give the relays the same patterns",
        ),
        Warning::Filtered => (
            ErrorKind::Unsupported,
            "was archived behind a relay that left out topics which come live, so its history \
             counts as a gap too; archive the address that you subscribe to",
        ),
        Warning::Partial => (
            ErrorKind::Unsupported,
            "was archived behind a relay with patterns, so its history lacks any topics that those \
             left out; for all of them, archive the publisher's address",
        ),
        Warning::Unknown => (
            ErrorKind::Invalid,
            "is at no archive, so the other streams start with their next messages; check the position",
        ),
        Warning::AfterEnd => (
            ErrorKind::Protocol,
            "has ended, so what a publisher now sends as it is ignored; give the mirrors a new session",
        ),
    };
    Error::new(kind, format!("stream {stream} {what}"))
}
