//! A session's subscribers, as every thread that works for its node sees them.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use verbus_proto::stream::{Control, Lost, Publication, Start};
use verbus_proto::wire::SessionInfo;

use crate::config::Slow;
use crate::events::{Event, LostSubscriber, Peer, StreamId};
use crate::state::node::NodeState;
use crate::stats::{Counter, Row};
use crate::util::{lock, nanos};

/// Runs a [`Publication`] for any fabric. It is locked when a subscriber comes, goes or reports.
pub(crate) struct SharedPublication {
    pub info: SessionInfo,
    pub node: Arc<NodeState>,
    /// The session's counters.
    pub row: Row,
    born: Instant,
    inner: Mutex<Publication<Peer>>,
    /// Copies of what `inner` says, for the hot path. The end of the grace is 0 once it is cut short.
    grace_until: AtomicU64,
    count: AtomicUsize,
    joins: AtomicU64,
    /// Numbers that gaps and announcements have taken.
    skipped: AtomicU64,
    is_closed: AtomicBool,
}

impl SharedPublication {
    pub fn new(info: SessionInfo, node: &Arc<NodeState>, row: Row) -> Arc<Self> {
        let grace = nanos(node.address.options.grace);
        Arc::new(Self {
            info,
            node: Arc::clone(node),
            row,
            born: Instant::now(),
            inner: Mutex::new(Publication::new(info.id, 0, grace)),
            grace_until: AtomicU64::new(grace),
            count: AtomicUsize::new(0),
            joins: AtomicU64::new(0),
            skipped: AtomicU64::new(0),
            is_closed: AtomicBool::new(false),
        })
    }

    /// The session's name in the statistics.
    pub fn name(&self) -> String {
        StreamId(self.info.stream()).to_string()
    }

    /// The number of the next message.
    pub fn head(&self) -> u64 {
        let skipped = self.skipped.load(Ordering::Relaxed);
        self.row.get(Counter::MessagesSent).wrapping_add(skipped)
    }

    /// Notes that `count` numbers have gone to something other than messages.
    pub fn skip(&self, count: u64) {
        self.skipped.fetch_add(count, Ordering::Relaxed);
    }

    /// See [`Publication::listens_until`].
    pub fn listens_until(&self) -> Instant {
        self.born + Duration::from_nanos(lock(&self.inner).listens_until())
    }

    /// While subscribers that are yet to come may hold sends back, when that ends.
    pub fn grace_until(&self) -> Option<Instant> {
        let until = self.grace_until.load(Ordering::Relaxed);
        let until = (until > 0).then(|| self.born + Duration::from_nanos(until));
        until.filter(|until| Instant::now() < *until)
    }

    /// See [`Publication::start`].
    pub fn start(&self, age: Duration, resume: Option<(u64, u64)>, has_first: bool) -> Start {
        let now = nanos(self.born.elapsed());
        lock(&self.inner).start(now, nanos(age), resume, has_first)
    }

    fn change<T>(&self, change: impl FnOnce(&mut Publication<Peer>) -> T) -> T {
        let mut inner = lock(&self.inner);
        let (before, outcome) = (inner.count(), change(&mut inner));
        let grace_until = inner.keeps_start_until().unwrap_or(0);
        self.grace_until.store(grace_until, Ordering::Relaxed);
        let is_more = inner.count() > before;
        self.joins.fetch_add(is_more.into(), Ordering::Relaxed);
        // Release: whoever counts a subscriber also sees what its fabric did to admit it.
        self.count.store(inner.count(), Ordering::Release);
        if is_more {
            self.node.notifier.notify();
            self.node.wakeup.wake();
        }
        outcome
    }

    /// See [`Publication::admit`].
    pub fn admit(&self, key: u64, id: u64, peer: Peer, [owed, first]: [u64; 2]) {
        self.change(|inner| inner.admit(key, id, peer, owed, first));
    }

    /// A subscriber that `may_drop` is owed nothing, and so is never lost with messages undelivered.
    pub fn excuse_if(&self, may_drop: bool, key: u64) {
        if may_drop {
            self.hear(key, Control::Goodbye);
        }
    }

    /// See [`Publication::key_of`].
    pub fn key_of(&self, id: u64) -> Option<u64> {
        lock(&self.inner).key_of(id)
    }

    pub fn hear(&self, key: u64, control: Control) {
        self.change(|inner| inner.on_control(key, control));
    }

    /// See [`Publication::progress_of`].
    pub fn progress_of(&self, key: u64) -> Option<u64> {
        lock(&self.inner).progress_of(key)
    }

    /// Notes that a subscriber has gone, and reports it if it was lost with messages undelivered.
    pub fn remove(&self, key: u64) {
        if self.is_closed.load(Ordering::Relaxed) {
            return;
        }
        let lost = self.change(|inner| inner.remove(key, self.head()));
        if let Some(Lost {
            peer, undelivered, ..
        }) = lost.filter(|_| self.is_lossless())
        {
            let event = Event::SubscriberLost { peer, undelivered };
            self.node.report(event);
        }
    }

    fn is_lossless(&self) -> bool {
        self.node.address.options.slow == Slow::Block
    }

    /// How many subscribers can read.
    pub fn count(&self) -> usize {
        self.count.load(Ordering::Acquire)
    }

    /// Changes whenever one begins to count.
    #[inline]
    pub fn joins(&self) -> u64 {
        self.joins.load(Ordering::Relaxed)
    }

    pub fn note_wait(&self) {
        self.change(Publication::note_wait);
    }

    /// From now on it is we who hang up.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        self.count.store(0, Ordering::Release);
    }

    pub fn lost(&self) -> Vec<LostSubscriber> {
        let lost = lock(&self.inner).lost(self.head()).into_iter();
        let public = |lost: Lost<Peer>| LostSubscriber {
            peer: lost.peer,
            undelivered: lost.undelivered,
            was_awaited: lost.was_awaited,
        };
        lost.filter(|_| self.is_lossless()).map(public).collect()
    }
}
