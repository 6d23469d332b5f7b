//! A node's unread events.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::events::Event;
use crate::util::lock;

const EVENTS_MAX: usize = 1024;

/// It takes memory only for the events that it has, since a process may have thousands of nodes.
#[derive(Default)]
pub(super) struct EventQueue {
    /// The events, and how many before them were dropped.
    unread: Mutex<(VecDeque<Event>, u64)>,
    /// Lets a poll that finds none take no lock.
    has_events: AtomicBool,
}

impl EventQueue {
    /// Adds an event, in place of the oldest if there is no room.
    pub fn push(&self, event: Event) {
        let (events, dropped) = &mut *lock(&self.unread);
        if events.len() == EVENTS_MAX {
            events.pop_front();
            *dropped += 1;
        }
        // Many nodes only ever hear of their one peer.
        events.reserve_exact(usize::from(events.is_empty()));
        events.push_back(event);
        self.has_events.store(true, SeqCst);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.has_events.load(SeqCst)
    }

    /// The oldest event, or first [`Event::Overflow`] if any were dropped.
    #[inline]
    pub fn pop(&self) -> Option<Event> {
        if self.is_empty() {
            return None;
        }
        let (events, dropped) = &mut *lock(&self.unread);
        if *dropped > 0 {
            return Some(Event::Overflow(std::mem::take(dropped)));
        }
        let event = events.pop_front();
        if events.is_empty() {
            *events = VecDeque::new();
            self.has_events.store(false, SeqCst);
        }
        event
    }
}
