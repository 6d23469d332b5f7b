//! The part of a node that every thread working for it can reach.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use slab::Slab;
use verbus_proto::wire::handshake::{Answer, Hello, Purpose};
use verbus_proto::wire::key::Key;

use super::event_queue::EventQueue;
use crate::config::{Address, PEERS_MAX, Scheme, keys};
use crate::error::{self, Error, ErrorKind};
use crate::events::{Event, Peer, Role};
use crate::runtime::discovery::{DiscoveryDir, TrustedUsers};
use crate::runtime::notifier::{Notifier, NotifierQueue};
use crate::runtime::wakeup::Wakeup;
use crate::stats::{Counters, Label, Row, Stats};
use crate::util::{lock, log};

/// Decides whether a peer, which shows these bytes, may connect. `None` has it dial again.
pub type AcceptHook = Arc<dyn Fn(&Peer, &[u8]) -> Option<Result<(), String>> + Send + Sync>;

/// What a node is given besides its address.
#[derive(Clone, Default)]
pub struct Hooks {
    /// Runs for each peer that dials the node.
    pub accept: Option<AcceptHook>,
    /// Shown to the accept hook of whoever the node dials.
    pub private_data: Vec<u8>,
}

/// A node, as it is seen by itself or by one of its endpoints.
pub(crate) struct NodeState {
    pub address: Arc<Address>,
    /// Marked when the node has events, or the endpoint may be ready.
    pub notifier: Arc<Notifier>,
    /// Wakes the node's thread. An endpoint in shared memory has its own, which marks its notifier.
    pub wakeup: Arc<Wakeup>,
    common: Arc<NodeCommon>,
}

impl Deref for NodeState {
    type Target = NodeCommon;

    fn deref(&self) -> &NodeCommon {
        &self.common
    }
}

/// A node's hooks, events and counters.
pub(crate) struct NodeCommon {
    pub hooks: Hooks,
    /// What every peer on a network must prove.
    pub key: Option<Key>,
    /// Whose processes may be peers in shared memory.
    pub trusted: TrustedUsers,
    pub counters: Counters,
    notifiers: Arc<NotifierQueue>,
    /// The node's own notifier and wake-up.
    on_event: (Arc<Notifier>, Arc<Wakeup>),
    events: EventQueue,
    has_warned_of_copying: AtomicBool,
    endpoints: Mutex<Endpoints>,
}

#[derive(Default)]
struct Endpoints {
    all: Slab<(Label, Row)>,
    /// Each one's key, and how many have asked for its name.
    by_name: HashMap<(Role, String), (usize, usize)>,
}

impl Endpoints {
    fn find(&self, role: Role, name: &str) -> Option<&Row> {
        let (key, _) = self.by_name.get(&(role, name.into()))?;
        Some(&self.all[*key].1)
    }
}

impl NodeState {
    /// Reads the key and looks up the group, if the address names them.
    pub fn new(
        address: Address,
        hooks: Hooks,
        wakeup: Arc<Wakeup>,
        notifiers: &Arc<NotifierQueue>,
        counters: Counters,
    ) -> error::Result<Self> {
        let notifier = notifiers.notifier();
        let common = Arc::new(NodeCommon {
            key: keys::load(&address.options).map_err(|cause| cause.at(&address))?,
            trusted: TrustedUsers::with(address.options.group.as_deref())
                .map_err(|cause| cause.at(&address))?,
            hooks,
            notifiers: Arc::clone(notifiers),
            on_event: (Arc::clone(&notifier), Arc::clone(&wakeup)),
            counters,
            events: EventQueue::default(),
            has_warned_of_copying: AtomicBool::new(false),
            endpoints: Mutex::default(),
        });
        Ok(Self {
            address: Arc::new(address),
            notifier,
            wakeup,
            common,
        })
    }

    /// The node as a new endpoint sees it.
    pub fn for_endpoint(&self) -> error::Result<Arc<Self>> {
        let notifier = match self.address.scheme {
            Scheme::Shm => (self.notifiers.notifier_with_eventfd())
                .map_err(|cause| Error::io("make an eventfd", cause).at(&self.address))?,
            _ => self.notifiers.notifier(),
        };
        Ok(Arc::new(Self {
            address: Arc::clone(&self.address),
            wakeup: Arc::clone(notifier.eventfd().unwrap_or(&self.wakeup)),
            notifier,
            common: Arc::clone(&self.common),
        }))
    }

    pub fn is_same_node(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.common, &other.common)
    }

    /// The directory where its peers in shared memory are.
    pub fn discovery_dir(&self) -> error::Result<DiscoveryDir> {
        DiscoveryDir::open_for(self.trusted)
    }

    pub fn report(&self, event: Event) {
        let name = self.address.options.name.as_deref();
        match &event {
            Event::Warning(_) | Event::SlowPeer { .. } | Event::SubscriberLost { .. } => {
                log!(warn, address = %self.address, name, "{event}")
            }
            Event::MirrorLost { .. } => log!(warn, address = %self.address, name, "{event}"),
            Event::MirrorConflict { .. } => log!(error, address = %self.address, name, "{event}"),
            _ => log!(info, address = %self.address, name, "{event}"),
        }
        self.events.push(event);
        self.on_event.0.notify();
        self.on_event.1.wake();
    }

    /// Reports `cause`, unless it is the one in `last`.
    pub fn warn_once(&self, last: &mut Option<Error>, cause: Error) {
        if last.as_ref() != Some(&cause) {
            self.report(Event::Warning(last.insert(cause).clone()));
        }
    }

    /// Says that large messages are copied, unless it has said so before.
    pub fn warn_of_copying(&self, cause: Error) {
        if !self.has_warned_of_copying.swap(true, Relaxed) {
            self.report(Event::Warning(cause.at(&self.address)));
        }
    }

    /// Says that the statistics lack a row, if the table was full and nobody has been told.
    pub fn warn_if_unlisted(&self, row: &Row) {
        if let Some(cause) = row.take_shortage() {
            self.report(Event::Warning(cause.at(&self.address)));
        }
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn next_event(&self) -> Option<Event> {
        self.events.pop()
    }

    pub fn stats(&self) -> Vec<Stats> {
        self.counters
            .stats_of(lock(&self.endpoints).all.iter().map(|(_, (_, row))| row))
    }

    /// The counters of one of the node's endpoints. Its peers find it by the name in the result,
    /// which is `name` unless the node has another such endpoint.
    pub fn endpoint(
        self: &Arc<Self>,
        role: Role,
        name: &str,
        address: &Address,
    ) -> EndpointCounters {
        let (mut endpoints, row) = (lock(&self.endpoints), self.counters.row());
        let mut label = Label {
            role,
            name: name.into(),
            address: address.to_string(),
            node: address.options.name.clone(),
            lane: (role == Role::Server).then_some(address.options.lane),
        };
        while endpoints.find(role, &label.name).is_some() {
            if let Some((_, uses)) = endpoints.by_name.get_mut(&(role, name.into())) {
                *uses += 1;
                label.name = format!("{name} #{uses}");
            }
        }
        row.show_as_endpoint(&label);
        self.warn_if_unlisted(&row);
        let (name, node) = (label.name.clone(), Arc::clone(self));
        let key = endpoints.all.insert((label, row.clone()));
        endpoints.by_name.insert((role, name.clone()), (key, 1));
        EndpointCounters {
            row,
            name,
            node,
            key,
        }
    }

    /// The counters of the endpoint that has this role and name.
    pub(super) fn row_of(&self, role: Role, name: &str) -> Option<Row> {
        lock(&self.endpoints).find(role, name).cloned()
    }

    /// Notes that the node listens, on `address` with its real port.
    pub fn listening(&self, address: &Address, role: Role) {
        log!(info, %address, "{role} listening");
        for (_, (label, row)) in &mut lock(&self.endpoints).all {
            label.address = address.to_string();
            row.show_as_endpoint(label);
        }
    }

    /// What the node says to a listener that it dials.
    pub fn hello(&self, purpose: Purpose) -> Hello {
        Hello {
            purpose,
            private_data: self.hooks.private_data.clone(),
            name: self.address.options.name.clone(),
        }
    }

    /// The bytes by which it accepts a dialler.
    pub fn acceptance(&self, answer: &Answer) -> Vec<u8> {
        answer.encode_named(self.address.options.name.as_deref())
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
            .unwrap_or_else(|_| Some(Err("the accept hook panicked".into())))
            .ok_or_else(|| Answer::Absent("the listener's accept hook has yet to decide".into()))?
            .map_err(Answer::Refused)
    }

    /// Only logs it: as events, an unknown peer's attempts would push out those that matter.
    pub fn log_refusal(&self, remote: &str, answer: &Answer) {
        if let Some(cause) = refusal(answer) {
            log!(info, address = %self.address, "{remote}: {cause}");
        }
    }
}

/// The answer of an endpoint that has `peers_max` peers already.
pub(crate) fn too_many_peers(peers_max: usize) -> Answer {
    Answer::Refused(format!(
        "the listener has its limit of {peers_max} peers; raise its `?peers=`, up to {PEERS_MAX}, \
         or spread them over more addresses"
    ))
}

/// The error that an answer means, unless it is an acceptance.
pub(crate) fn refusal(answer: &Answer) -> Option<Error> {
    Some(match answer {
        Answer::Stream { .. }
        | Answer::Ring { .. }
        | Answer::Lane { .. }
        | Answer::Subscriber(_) => return None,
        Answer::Refused(reason) => Error::new(ErrorKind::Refused, format!("refused: {reason}")),
        Answer::UnknownService(text) => Error::new(ErrorKind::UnknownService, text),
        Answer::Absent(text) => Error::new(ErrorKind::Unreachable, text),
    })
}

/// An endpoint's counters, which show in the statistics for as long as this lives.
pub(crate) struct EndpointCounters {
    pub row: Row,
    pub name: String,
    pub node: Arc<NodeState>,
    key: usize,
}

impl Drop for EndpointCounters {
    fn drop(&mut self) {
        self.row.hide();
        let mut endpoints = lock(&self.node.endpoints);
        let (label, _) = endpoints.all.remove(self.key);
        endpoints.by_name.remove(&(label.role, label.name));
    }
}
