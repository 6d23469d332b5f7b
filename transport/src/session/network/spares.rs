//! The queues that a connection needs only while it is busy. An idle one has none of them.

use std::collections::VecDeque;
use std::time::Instant;

use verbus_proto::memory;

use super::Network;
use super::outbox::Outbox;
use crate::link::Frame;
use crate::runtime::clock::earlier;
use crate::runtime::pool::IDLE_PERIOD;

/// A thread keeps this many of each, so that a few peers never make it allocate.
const KEPT: usize = 4;

/// The frames that an idle connection's inbox holds.
const INBOX_FRAMES_MIN: usize = 4;

/// More frames than any fabric's window holds.
const INBOX_FRAMES_MAX: usize = 1024;

pub struct FreeList<T> {
    items: Vec<T>,
    stocked: usize,
    /// The fewest that it has had since it was last trimmed.
    unused: usize,
}

impl<T> Default for FreeList<T> {
    fn default() -> Self {
        Self {
            items: Vec::with_capacity(2 * KEPT),
            stocked: 0,
            unused: 0,
        }
    }
}

impl<T> FreeList<T> {
    /// The most recently used one that `suits`.
    pub fn take(&mut self, suits: impl Fn(&T) -> bool) -> Option<T> {
        let item = self.items.remove(self.items.iter().rposition(suits)?);
        self.unused = self.unused.min(self.items.len());
        Some(item)
    }

    pub fn put(&mut self, item: T) {
        self.items.push(item);
    }

    /// Adds one ahead of need, unless it has had those that are always kept.
    fn stock(&mut self, make: impl FnOnce() -> Option<T>) {
        if self.stocked < KEPT {
            self.stocked += 1;
            self.items.extend(make());
        }
    }

    /// Frees those that were not needed since the last call, and returns whether more may go later.
    fn trim(&mut self) -> bool {
        let surplus = self.items.len().saturating_sub(KEPT);
        self.items.drain(..self.unused.min(surplus));
        self.items.shrink_to(2 * self.items.len().max(KEPT));
        self.unused = self.items.len();
        self.items.len() > KEPT
    }
}

#[derive(Default)]
pub struct Spares {
    pub outboxes: FreeList<Box<Outbox>>,
    pub backlogs: FreeList<Vec<u8>>,
    inboxes: FreeList<VecDeque<Frame>>,
    /// The connections that may have a long inbox or a queue of offers.
    busy: Vec<usize>,
    trim_at: Option<Instant>,
}

fn new_backlog(capacity: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    memory::reserve(&mut bytes, capacity).ok().map(|()| bytes)
}

impl Spares {
    /// The connections that may have offers.
    pub fn busy(&self) -> &[usize] {
        &self.busy
    }

    /// Prepares for a new connection that may send requests or replies, and may have a backlog.
    pub fn stock(&mut self, ring: usize, sends: bool, has_backlog: bool) {
        self.busy.reserve(2 * KEPT);
        (self.inboxes).stock(|| Some(VecDeque::with_capacity(INBOX_FRAMES_MAX)));
        if sends {
            self.outboxes.stock(|| Outbox::new(ring).ok());
        }
        // One is filled while the other is read.
        for _ in 0..2 * usize::from(has_backlog) {
            self.backlogs.stock(|| new_backlog(ring));
        }
    }
}

impl Network {
    /// Queues a frame for the connection's reader.
    #[inline]
    pub fn queue_frame(&mut self, key: usize, frame: Frame) {
        let inbox = &self.connections[key].inbox;
        if inbox.len() == inbox.capacity() {
            self.lengthen_inbox(key);
        }
        self.connections[key].inbox.push_back(frame);
    }

    #[cold]
    fn lengthen_inbox(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        if connection.inbox.len() < INBOX_FRAMES_MIN {
            connection.inbox.reserve_exact(INBOX_FRAMES_MIN);
        } else if connection.short_inbox.is_none() {
            let spare = self.spares.inboxes.take(|_| true);
            let mut long = spare.unwrap_or_else(|| VecDeque::with_capacity(INBOX_FRAMES_MAX));
            long.append(&mut connection.inbox);
            connection.short_inbox = Some(std::mem::replace(&mut connection.inbox, long));
            self.note_busy(key);
        }
    }

    /// Has what the connection has taken on freed once it is idle.
    pub fn note_busy(&mut self, key: usize) {
        if !std::mem::replace(&mut self.connections[key].is_busy, true) {
            self.spares.busy.push(key);
        }
        self.expect_idle();
    }

    /// Has the spares trimmed in a while.
    #[inline]
    pub fn expect_idle(&mut self) {
        if self.spares.trim_at.is_none() {
            let due = Instant::now() + IDLE_PERIOD;
            self.spares.trim_at = Some(due);
            self.set_timer(due);
        }
    }

    /// Takes back a long inbox that is empty, and returns whether the connection now has none.
    pub fn shorten_inbox(&mut self, key: usize) -> bool {
        let connection = &mut self.connections[key];
        if connection.inbox.is_empty()
            && let Some(short) = connection.short_inbox.take()
        {
            (self.spares.inboxes).put(std::mem::replace(&mut connection.inbox, short));
        }
        connection.short_inbox.is_none()
    }

    /// Frees what has been idle, if that is due.
    pub fn trim_spares(&mut self, now: Instant) {
        if self.spares.trim_at.take_if(|due| *due <= now).is_none() {
            self.next_timer = earlier(self.next_timer, self.spares.trim_at);
            return;
        }
        let mut busy = std::mem::take(&mut self.spares.busy);
        busy.retain(|&key| {
            let Some(connection) = self.connections.get_mut(key).filter(|it| it.is_busy) else {
                return false;
            };
            connection.offers.take_if(|offers| offers.is_idle());
            let has_transfers = (connection.access.as_mut()).is_some_and(|it| !it.shrink_if_idle());
            let is_busy = has_transfers | connection.offers.is_some() | !self.shorten_inbox(key);
            self.connections[key].is_busy = is_busy;
            is_busy
        });
        let spares = &mut self.spares;
        spares.busy = busy;
        let has_busy = !spares.busy.is_empty();
        if spares.outboxes.trim() | spares.backlogs.trim() | spares.inboxes.trim() || has_busy {
            self.expect_idle();
        }
    }
}
