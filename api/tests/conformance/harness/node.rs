//! A node that keeps its events for a test to look through.

use std::cell::RefCell;
use std::ops::Deref;

use verbus::{Error, ErrorKind, Event, Node, Peer, Role, Stats, wait_any};

use super::{MOMENT, repeat_until};

pub struct WatchedNode {
    node: Node,
    events: RefCell<Vec<Event>>,
}

impl WatchedNode {
    pub(super) fn new(node: Node) -> Self {
        Self {
            node,
            events: RefCell::default(),
        }
    }

    /// The events so far that nobody has taken.
    pub fn events(&self) -> Vec<Event> {
        self.poll_events(|event| self.events.borrow_mut().push(event));
        self.events.borrow().clone()
    }

    pub fn forget_events(&self) {
        self.poll_events(drop);
        self.events.take();
    }

    /// Waits for an event that `pick` makes something of, and takes it.
    #[track_caller]
    pub fn take_event<T>(&self, what: &str, pick: impl Fn(&Event) -> Option<T>) -> T {
        let mut picked = None;
        repeat_until(what, || {
            let events = self.events();
            picked = events
                .iter()
                .enumerate()
                .find_map(|(index, event)| Some((index, pick(event)?)));
            if picked.is_none() {
                wait_any(&[&self.node], MOMENT * 50);
            }
            picked.is_some()
        });
        let (index, value) = picked.unwrap();
        self.events.borrow_mut().remove(index);
        value
    }

    #[track_caller]
    pub fn take_arrival(&self) -> Peer {
        self.take_event("a peer to arrive", |event| match event {
            Event::PeerUp(peer) => Some(peer.clone()),
            _ => None,
        })
    }

    #[track_caller]
    pub fn take_departure(&self) -> (Peer, Option<Error>) {
        self.take_event("a peer to leave", |event| match event {
            Event::PeerDown { peer, cause, .. } => Some((peer.clone(), cause.clone())),
            _ => None,
        })
    }

    #[track_caller]
    pub fn take_warning(&self, kind: ErrorKind) -> Error {
        self.take_event(&format!("a warning of {kind:?}"), |event| match event {
            Event::Warning(cause) if cause.kind() == kind => Some(cause.clone()),
            _ => None,
        })
    }

    #[track_caller]
    pub fn assert_nobody_left(&self) {
        let events = self.events();
        let is_departure = |event: &Event| matches!(event, Event::PeerDown { .. });
        assert!(!events.iter().any(is_departure), "{events:?}");
    }

    /// The counters of the node's one endpoint in `role`.
    #[track_caller]
    pub fn own_stats(&self, role: Role) -> Stats {
        let is_own = |stats: &Stats| stats.role == role && stats.peer.is_none();
        self.stats().into_iter().find(is_own).expect("an endpoint")
    }

    /// One counter, summed over the node's endpoints.
    pub fn total(&self, counter: impl Fn(&Stats) -> u64) -> u64 {
        self.stats()
            .iter()
            .filter(|stats| stats.peer.is_none())
            .map(counter)
            .sum()
    }

    /// Lets the network run for a moment.
    pub fn idle(&self) {
        self.poll_events(|event| self.events.borrow_mut().push(event));
        wait_any(&[&self.node], MOMENT);
    }
}

impl Deref for WatchedNode {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl Drop for WatchedNode {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let events = self.events();
            let latest = &events[events.len().saturating_sub(8)..];
            let lines: Vec<_> = latest.iter().map(Event::to_string).collect();
            eprintln!("the last events of {}: {lines:?}", self.address());
        }
    }
}
