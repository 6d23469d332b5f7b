//! The commands and events between the polling thread and the control thread.

use std::net::SocketAddr;
use std::sync::Arc;

use crossbeam::queue::SegQueue;
use verbus_cm::Slot;
use verbus_cm::rc::ConnectRequest;
use verbus_mempool::Buffer;
use verbus_verbs::Cq;

use super::state::{PolledQueues, RcLink, SendQp};
use crate::config::Address;
use crate::error::Error;
use crate::link::{LinkRequestId, ServiceId};
use crate::runtime::wakeup::Wakeup;

/// A queue that wakes its reader. Nothing in it may be dropped, so it has no capacity of its own.
/// The limit on connections and the listeners' backlogs bound it.
pub struct Channel<T> {
    queue: SegQueue<T>,
    pub reader: Arc<Wakeup>,
}

impl<T> Channel<T> {
    pub fn new(reader: Arc<Wakeup>) -> Arc<Self> {
        let queue = SegQueue::new();
        Arc::new(Self { queue, reader })
    }

    #[cold]
    pub fn send(&self, item: T) {
        self.queue.push(item);
        self.reader.wake();
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn take(&self) -> Option<T> {
        self.queue.pop()
    }
}

/// The listen or the dial that a connection comes from.
#[derive(Clone)]
pub struct LinkOrigin {
    pub request_id: LinkRequestId,
    pub address: Arc<Address>,
    /// For an accepted connection, the address that the server's lanes have in common.
    pub server: Option<SocketAddr>,
}

/// From the control thread to the engine. A link and its send QP have their connection's slot.
pub enum ControlEvent {
    /// New device queues, with their id.
    Queues(usize, Box<PolledQueues>),
    /// Those queues take no more connections, and their last has gone.
    Retire(usize),
    SendQp(Slot, Box<SendQp>),
    Link(Slot, Box<RcLink>),
    /// The connection is over, and all its completions are in the CQ by now.
    Ended(Slot, Error),
    /// Send buffers of those queues that came back only when their QP was destroyed.
    Buffers(usize, Vec<Buffer>),
    /// The SRQ of those queues has run out.
    ReceivesExhausted(usize),
    DialFailed(LinkRequestId, Error),
    Warning(LinkRequestId, Error),
    Copying(LinkRequestId, Error),
}

/// To the control thread, from the engine or a listener.
pub enum Command {
    Dial(ServiceId, LinkOrigin),
    Accept(Box<ConnectRequest>, LinkOrigin),
    Cancel(LinkRequestId),
    Warn(LinkRequestId, Error),
    /// The first send has arrived on an accepted connection.
    Confirm(Slot),
    /// Something that takes system calls to drop.
    Discard(Box<dyn Send>),
    Disconnect(Slot, Error),
    /// The engine has finished with the slot. Destroying what was in it takes system calls.
    Release(Slot, Box<(Option<SendQp>, Option<RcLink>)>),
    /// Named by their CQ, since their id may have been reused by now.
    QueuesFailed(Arc<Cq>, Error),
}
