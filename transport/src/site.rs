//! The part of a node that every thread working for it can reach.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crossbeam::queue::ArrayQueue;
use slab::Slab;
use verbus_proto::cursor::is_before;
use verbus_proto::handshake::{Answer, Hello};

use crate::address::Address;
use crate::counters::{Counter, Counters, LagGauge, Row};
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
    endpoints: Mutex<Slab<(Label, Row)>>,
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
            endpoints: Mutex::default(),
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
        self.counters
            .stats_of(lock(&self.endpoints).iter().map(|(_, (_, row))| row))
    }

    /// The counters of one of the node's endpoints. Its peers find it by the name in the result,
    /// which is `name` unless the node has another such endpoint.
    pub fn endpoint(self: &Arc<Self>, role: Role, name: &str, address: &Address) -> Listed {
        let (mut endpoints, row) = (lock(&self.endpoints), self.counters.row());
        let mut label = Label {
            role,
            name: name.into(),
            address: address.to_string(),
            lane: (role == Role::Server).then_some(address.options.lane),
        };
        for twin in 2.. {
            if find(&endpoints, role, &label.name).is_none() {
                break;
            }
            label.name = format!("{name} #{twin}");
        }
        row.show_as_endpoint(&label);
        let (name, site) = (label.name.clone(), Arc::clone(self));
        let key = endpoints.insert((label, row.clone()));
        Listed {
            row,
            name,
            site,
            key,
        }
    }

    /// Notes that the node listens, on `address` with its real port.
    pub fn listening(&self, address: &Address, role: Role) {
        tracing::info!(%address, "{role} listening");
        for (_, (label, row)) in &mut *lock(&self.endpoints) {
            label.address = address.to_string();
            row.show_as_endpoint(label);
        }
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
            .inspect_err(
                |reason| tracing::info!(address = %self.address, "{peer} refused: {reason}"),
            )
            .map_err(Answer::Refused)
    }
}

fn find<'a>(endpoints: &'a Slab<(Label, Row)>, role: Role, name: &str) -> Option<&'a Row> {
    let mut all = endpoints.iter().map(|(_, endpoint)| endpoint);
    all.find_map(|(label, row)| (label.role == role && label.name == name).then_some(row))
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

/// An endpoint's counters, which show in the statistics for as long as this lives.
pub(crate) struct Listed {
    pub row: Row,
    pub name: String,
    pub site: Arc<Site>,
    key: usize,
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.row.hide();
        lock(&self.site.endpoints).remove(self.key);
    }
}

/// A peer's counters, likewise. What they count stays in its endpoint's totals.
pub(crate) struct ListedPeer(Row);

impl ListedPeer {
    /// `name` is that of our endpoint.
    pub fn new(site: &Site, name: &str, peer: &Peer, row: Row) -> Self {
        let role = match peer.role {
            Role::Publisher => Role::Subscriber,
            Role::Subscriber => Role::Publisher,
            Role::Server => Role::Client,
            Role::Client => Role::Server,
        };
        if let Some(endpoint) = find(&lock(&site.endpoints), role, name) {
            row.show_as_peer(endpoint, peer);
        }
        Self(row)
    }
}

impl Drop for ListedPeer {
    fn drop(&mut self) {
        self.0.hide();
    }
}

/// A connected peer. Making this reports its arrival, and dropping it its departure.
pub(crate) struct Presence {
    peer: Peer,
    listed: ListedPeer,
    site: Arc<Site>,
    /// Why it left, for the event.
    pub cause: Option<Error>,
    /// The stream's next message number when lag was last sampled.
    head_before: Option<u64>,
    is_slow: bool,
}

impl Presence {
    /// `name` is that of our endpoint.
    pub fn new(site: &Arc<Site>, name: &str, peer: Peer, row: Row) -> Self {
        let listed = ListedPeer::new(site, name, &peer, row);
        site.report(Event::PeerUp(peer.clone()));
        Self {
            peer,
            listed,
            site: Arc::clone(site),
            cause: None,
            head_before: None,
            is_slow: false,
        }
    }

    pub fn site(&self) -> &Site {
        &self.site
    }

    #[inline]
    pub fn row(&self) -> &Row {
        &self.listed.0
    }

    /// Takes our lag behind this publisher from `gauge`, whenever somebody asks.
    pub fn gauge_lag(&self, gauge: LagGauge) {
        self.row().gauge_lag(gauge);
    }

    /// Samples a subscriber that is at message `next` of a stream that has reached `head`. It is
    /// slow if it has yet to take what was already there at the sample before.
    pub fn sample_lag(&mut self, next: u64, head: u64) {
        let lag = lag(next, head);
        self.row().set(Counter::Lag, lag);
        let is_slow = self
            .head_before
            .replace(head)
            .is_some_and(|before| is_before(next, before));
        if is_slow && !self.is_slow {
            self.site.report(Event::SlowPeer {
                peer: self.peer.clone(),
                lag,
            });
        }
        self.is_slow = is_slow;
    }
}

/// How far message `next` is behind `head`.
pub(crate) fn lag(next: u64, head: u64) -> u64 {
    if is_before(next, head) {
        head.wrapping_sub(next)
    } else {
        0
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let (peer, cause) = (self.peer.clone(), self.cause.take());
        self.site.report(Event::PeerDown { peer, cause });
    }
}
