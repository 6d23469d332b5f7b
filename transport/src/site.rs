//! The part of a node that every thread working for it can reach.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crossbeam::queue::ArrayQueue;
use slab::Slab;
use verbus_proto::cursor::is_before;
use verbus_proto::handshake::{Answer, Hello};

use crate::address::Address;
use crate::counters::{Counter, Counters, Row};
use crate::error::{Error, ErrorKind};
use crate::events::{Event, Peer, Role};
use crate::runtime::lock;
use crate::stats::{Label, Stats};
use crate::wakeup::Wakeup;

const EVENTS_MAX: usize = 1024;

/// How often a publisher samples its subscribers' lag.
pub(crate) const LAG_PERIOD: Duration = Duration::from_millis(250);

/// Decides whether a peer, which shows these bytes, may connect.
pub type AcceptHook = Arc<dyn Fn(&Peer, &[u8]) -> Result<(), String> + Send + Sync>;

/// What a node is given besides its address.
#[derive(Clone, Default)]
pub struct Hooks {
    /// Runs for each peer that dials the node.
    pub accept: Option<AcceptHook>,
    /// Shown to the accept hook of whoever the node dials.
    pub private_data: Vec<u8>,
}

/// A node's address, hooks, events and counters.
pub(crate) struct Site {
    pub address: Address,
    pub hooks: Hooks,
    /// Wakes the node's thread.
    pub wakeup: Arc<Wakeup>,
    pub counters: Counters,
    events: ArrayQueue<Event>,
    events_discarded: AtomicU64,
    rows: Mutex<Slab<(Label, Row)>>,
}

impl Site {
    pub fn new(address: Address, hooks: Hooks, wakeup: Arc<Wakeup>, counters: Counters) -> Self {
        let (events, events_discarded) = (ArrayQueue::new(EVENTS_MAX), AtomicU64::new(0));
        Self {
            address,
            hooks,
            wakeup,
            counters,
            events,
            events_discarded,
            rows: Mutex::default(),
        }
    }

    pub fn report(&self, event: Event) {
        match &event {
            Event::Warning(_) | Event::SlowPeer { .. } => {
                tracing::warn!(address = %self.address, "{event}")
            }
            _ => tracing::info!(address = %self.address, "{event}"),
        }
        if self.events.force_push(event).is_some() {
            self.events_discarded.fetch_add(1, Relaxed);
        }
        self.wakeup.wake();
    }

    /// Reports `cause`, unless it is the one in `last`.
    pub fn warn_once(&self, last: &mut Option<Error>, cause: Error) {
        if last.as_ref() != Some(&cause) {
            self.report(Event::Warning(last.insert(cause).clone()));
        }
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn next_event(&self) -> Option<Event> {
        if self.events_discarded.load(Relaxed) > 0 {
            return Some(Event::Overflow(self.events_discarded.swap(0, Relaxed)));
        }
        self.events.pop()
    }

    pub fn stats(&self) -> Vec<Stats> {
        lock(&self.rows)
            .iter()
            .map(|(_, (label, row))| Stats::read(label, row))
            .collect()
    }

    /// The counters of one of the node's endpoints.
    pub fn endpoint(self: &Arc<Self>, role: Role, name: String) -> Listed {
        Listed::new(
            self,
            Label {
                role,
                name,
                peer: None,
            },
            self.counters.row(),
        )
    }

    /// Asks the application's hook about a peer. The error is the answer that refuses it.
    pub fn screen(&self, peer: &Peer, hello: &Hello) -> Result<(), Answer> {
        let Some(accept) = &self.hooks.accept else {
            return Ok(());
        };
        // The hook runs on threads that serve other nodes too, and must not take them down.
        let call = std::panic::AssertUnwindSafe(|| accept(peer, &hello.private_data));
        let verdict = std::panic::catch_unwind(call);
        verdict
            .unwrap_or_else(|_| Err("the accept hook panicked".into()))
            .map_err(Answer::Refused)
    }
}

/// The error that an answer means, unless it is a welcome.
pub(crate) fn refusal(answer: &Answer) -> Option<Error> {
    Some(match answer {
        Answer::Stream { .. } | Answer::Ring { .. } | Answer::Lane { .. } => return None,
        Answer::Refused(reason) => Error::new(ErrorKind::Refused, format!("refused: {reason}")),
        Answer::UnknownService(text) => Error::new(ErrorKind::UnknownService, text),
        Answer::Absent(text) => Error::new(ErrorKind::Unreachable, text),
    })
}

/// A row of counters that shows in the node's statistics for as long as this lives.
pub(crate) struct Listed {
    pub row: Row,
    pub label: Label,
    pub site: Arc<Site>,
    key: usize,
}

impl Listed {
    pub fn new(site: &Arc<Site>, label: Label, row: Row) -> Self {
        let key = lock(&site.rows).insert((label.clone(), row.clone()));
        Self {
            row,
            label,
            site: Arc::clone(site),
            key,
        }
    }

    /// Counts messages accepted for sending.
    #[inline]
    pub fn count_sent(&self, bytes: usize) {
        self.row.add(Counter::MessagesSent, 1);
        self.row.add(Counter::BytesSent, bytes as u64);
    }

    /// Counts messages handed to the application.
    #[inline]
    pub fn count_received(&self, messages: usize, bytes: usize) {
        self.row.add(Counter::MessagesReceived, messages as u64);
        self.row.add(Counter::BytesReceived, bytes as u64);
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        lock(&self.site.rows).remove(self.key);
    }
}

/// A connected peer. Making this reports its arrival, and dropping it its departure.
pub(crate) struct Presence {
    peer: Peer,
    listed: Listed,
    /// Why it left, for the event.
    pub cause: Option<Error>,
    /// The stream's next message number when lag was last sampled.
    head_before: Option<u64>,
    is_slow: bool,
}

impl Presence {
    /// `name` is that of our endpoint.
    pub fn new(site: &Arc<Site>, name: &str, peer: Peer, row: Row) -> Self {
        let role = match peer.role {
            Role::Publisher => Role::Subscriber,
            Role::Subscriber => Role::Publisher,
            Role::Server => Role::Client,
            Role::Client => Role::Server,
        };
        let listed = Listed::new(
            site,
            Label {
                role,
                name: name.into(),
                peer: Some(peer.clone()),
            },
            row,
        );
        site.report(Event::PeerUp(peer.clone()));
        Self {
            peer,
            listed,
            cause: None,
            head_before: None,
            is_slow: false,
        }
    }

    pub fn site(&self) -> &Site {
        &self.listed.site
    }

    /// Samples a subscriber that is at message `next` of a stream that has reached `head`. It is
    /// slow if it has yet to take what was already there at the sample before.
    pub fn sample_lag(&mut self, next: u64, head: u64) {
        let lag = if is_before(next, head) {
            head.wrapping_sub(next)
        } else {
            0
        };
        self.listed.row.set(Counter::Lag, lag);
        let is_slow = self
            .head_before
            .replace(head)
            .is_some_and(|before| is_before(next, before));
        if is_slow && !self.is_slow {
            self.listed.site.report(Event::SlowPeer {
                peer: self.peer.clone(),
                lag,
            });
        }
        self.is_slow = is_slow;
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let (peer, cause) = (self.peer.clone(), self.cause.take());
        self.listed.site.report(Event::PeerDown { peer, cause });
    }
}
