//! The path back to a client, and the replies that wait for room on it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Instant;

use verbus_mempool::large::LargePool;
use verbus_proto::memory::OutOfMemory;
use verbus_proto::time::Nanos;
use verbus_proto::wire::handshake::{REASON_LEN_MAX, cut};
use verbus_proto::wire::record::Kind;

use crate::access::{Ended, connection_ended};
use crate::config::Wait;
use crate::error::SendError;
use crate::events::Peer;
use crate::rpc::Remote;
use crate::rpc::loan::LoanBytes;
use crate::rpc::pipe::{KeptPayload, Payload, PipeSender};
use crate::runtime::notifier::Notifier;
use crate::runtime::steady::{self, Epoch};
use crate::session::reactor::Reactor;
use crate::stats::{Counter, Row};

/// What the server and all its reply handles share.
pub(super) struct Common {
    pub len_max: usize,
    pub wait: Wait,
    pub unanswered_max: usize,
    /// Where loans come from, and its limit.
    pub pool: (Arc<LargePool>, usize),
    pub epoch: Epoch,
    pub owner: crate::fork::Process,
    pub reactor: Weak<Reactor>,
    pub notifier: Arc<Notifier>,
    /// By the server's number for each client.
    pub paths: RefCell<Vec<Weak<ReplyPath>>>,
    /// The clients with replies that their pipes could not take, and whether there are any.
    pub blocked: RefCell<Vec<usize>>,
    pub has_overflow: Cell<bool>,
}

impl Common {
    pub fn paths(&self) -> Vec<Rc<ReplyPath>> {
        self.paths.borrow().iter().flat_map(Weak::upgrade).collect()
    }

    /// Changes while any client on a network takes its replies.
    pub fn frames_sent(&self) -> u64 {
        self.paths().iter().map(|path| path.frames_sent()).sum()
    }

    /// Sends the replies that have waited, as far as there is room.
    #[cold]
    pub fn flush(&self) {
        let (paths, mut blocked) = (self.paths.borrow(), self.blocked.borrow_mut());
        blocked.retain(|index| paths[*index].upgrade().is_some_and(|path| path.flush()));
        self.has_overflow.set(!blocked.is_empty());
    }

    /// A reply has given the server work, and a task may be waiting on it that did not send it.
    #[cold]
    fn wake_server(&self) {
        self.notifier.mark();
        if let Some(reactor) = self.reactor.upgrade() {
            reactor.ring_doorbell();
        }
    }
}

/// A reply that waits for room. No request of that client is read meanwhile, so these are bounded
/// by the replies that the application keeps.
struct Overflow {
    kind: Kind,
    schema: u32,
    id: u64,
    payload: KeptPayload,
}

impl Overflow {
    /// What the client gets in place of a reply for which there is no memory.
    fn failure(id: u64, cause: OutOfMemory) -> Self {
        Self {
            kind: Kind::FAILURE,
            schema: 0,
            id,
            payload: KeptPayload {
                bytes: cause.to_string().into(),
                body: None,
            },
        }
    }
}

#[derive(Default)]
struct ReplyQueue {
    /// `None` once the client or the server has gone.
    sender: Option<PipeSender>,
    overflow: VecDeque<Overflow>,
}

/// The path back to one client.
pub(super) struct ReplyPath {
    queue: RefCell<ReplyQueue>,
    pub row: Row,
    peer: Peer,
    /// The server's number for the client.
    index: usize,
    /// Tells its loans from those for other clients, whose bytes it must not see.
    loan_id: u64,
    common: Rc<Common>,
}

impl ReplyPath {
    pub fn new(
        sender: PipeSender,
        row: Row,
        peer: Peer,
        index: usize,
        common: &Rc<Common>,
    ) -> Rc<Self> {
        let (sender, overflow) = (Some(sender), VecDeque::new());
        let path = Rc::new(Self {
            queue: RefCell::new(ReplyQueue { sender, overflow }),
            row,
            peer,
            index,
            loan_id: crate::util::random_id(),
            common: Rc::clone(common),
        });
        let mut paths = common.paths.borrow_mut();
        let len = paths.len().max(index + 1);
        paths.resize_with(len, Weak::new);
        paths[index] = Rc::downgrade(&path);
        path
    }

    /// The handle that answers request `id`.
    #[inline]
    pub fn reply_to(self: &Rc<Self>, id: u64, deadline: Nanos) -> Reply {
        let path = Some(Rc::clone(self));
        Reply { path, id, deadline }
    }

    /// Answers with an error. With no memory even for that, the request ends at its deadline.
    pub fn fail(self: &Rc<Self>, id: u64, reason: &str) {
        let _ = self.answer(
            Kind::FAILURE,
            0,
            id,
            cut(reason, REASON_LEN_MAX).as_bytes().into(),
        );
    }

    #[cold]
    fn abandon(self: Rc<Self>, id: u64) {
        match self.common.owner.is_current() {
            true => self.fail(id, "the server dropped the request unanswered"),
            false => std::mem::forget(self),
        }
    }

    /// Tells the client that request `id` came too late, and was not acted on.
    #[cold]
    pub fn expire(self: &Rc<Self>, id: u64) {
        self.row.add(Counter::Expired, 1);
        let _ = self.send(Kind::EXPIRED, 0, id, [][..].into());
    }

    #[cold]
    pub fn answer_probe(self: &Rc<Self>, probe: u64) {
        let _ = self.send(
            Kind::CLOCK,
            0,
            probe,
            steady::now().to_le_bytes()[..].into(),
        );
    }

    /// Whether the client's requests may be read: it takes its replies, and has not too many
    /// unanswered.
    #[inline(always)]
    pub fn is_clear(self: &Rc<Self>) -> bool {
        let queue = self.queue.borrow();
        (queue.overflow.is_empty() && !self.is_owed_too_many())
            || queue.sender.as_ref().is_none_or(PipeSender::is_closed)
    }

    #[inline]
    fn is_owed_too_many(self: &Rc<Self>) -> bool {
        // Each unanswered request's `Reply` holds one reference, and the server the other.
        Rc::strong_count(self) > self.common.unanswered_max
    }

    /// Gives up the connection, which replies that are still kept must not keep.
    pub fn close(&self) -> Option<PipeSender> {
        let ReplyQueue { sender, overflow } = self.queue.take();
        if !overflow.is_empty() {
            let mut blocked = self.common.blocked.borrow_mut();
            blocked.retain(|index| *index != self.index);
        }
        sender
    }

    #[inline]
    fn answer(
        self: &Rc<Self>,
        kind: Kind,
        schema: u32,
        id: u64,
        payload: Payload<'_>,
    ) -> Result<(), OutOfMemory> {
        if self.send(kind, schema, id, payload)? {
            self.row.count_sent(payload.len());
            if self.is_owed_too_many() {
                self.common.wake_server();
            }
        }
        Ok(())
    }

    /// Returns false if the client has gone.
    #[inline]
    fn send(
        self: &Rc<Self>,
        kind: Kind,
        schema: u32,
        id: u64,
        payload: Payload<'_>,
    ) -> Result<bool, OutOfMemory> {
        let ReplyQueue {
            sender: Some(sender),
            overflow,
        } = &mut *self.queue.borrow_mut()
        else {
            return Ok(false);
        };
        if !overflow.is_empty() || !sender.send(kind, schema, [id], payload) {
            let copy = sender.check_memory(kind, payload.len());
            let reply = copy.and_then(|()| payload.keep()).map(|payload| Overflow {
                kind,
                schema,
                id,
                payload,
            });
            self.keep(overflow, reply?);
            crate::state::receives::count_copy(&self.row, payload.len());
        }
        Ok(true)
    }

    #[cold]
    fn keep(&self, overflow: &mut VecDeque<Overflow>, reply: Overflow) {
        if overflow.is_empty() {
            self.common.blocked.borrow_mut().push(self.index);
            self.common.wake_server();
        }
        overflow.push_back(reply);
        self.common.has_overflow.set(true);
        self.row.add(Counter::BackPressured, 1);
    }

    /// Sends what has waited, and returns whether some still does.
    fn flush(&self) -> bool {
        let ReplyQueue {
            sender: Some(sender),
            overflow,
        } = &mut *self.queue.borrow_mut()
        else {
            return false;
        };
        while let Some(first) = overflow.front_mut() {
            if sender.is_closed()
                || sender.send(first.kind, first.schema, [first.id], first.payload.get())
            {
                overflow.pop_front();
            } else if let Err(cause) = sender.check_memory(first.kind, first.payload.len()) {
                *first = Overflow::failure(first.id, cause);
            } else {
                break;
            }
        }
        !overflow.is_empty()
    }

    /// Whether the client's host has every reply, or the client has gone.
    pub fn is_delivered(&self) -> bool {
        let ReplyQueue { sender, overflow } = &*self.queue.borrow();
        overflow.is_empty() && sender.as_ref().is_none_or(PipeSender::is_delivered)
    }

    pub fn frames_sent(&self) -> u64 {
        self.row.get(Counter::FramesSent)
    }

    pub fn can_flush(&self) -> bool {
        let ReplyQueue {
            sender: Some(sender),
            overflow,
        } = &mut *self.queue.borrow_mut()
        else {
            return false;
        };
        overflow.front().is_some_and(|first| {
            sender.is_closed() || sender.has_room(first.kind, first.payload.len())
        })
    }

    pub fn request_wake(&self, on: bool) -> bool {
        let queue = self.queue.borrow();
        !queue.overflow.is_empty()
            && queue
                .sender
                .as_ref()
                .is_some_and(|sender| sender.request_wake(on))
    }
}

/// The right, and the duty, to answer one request.
pub struct Reply {
    /// Taken by the answer.
    path: Option<Rc<ReplyPath>>,
    id: u64,
    deadline: Nanos,
}

impl Reply {
    fn path(&self) -> &ReplyPath {
        self.path.as_ref().expect("an answer consumes the reply")
    }

    /// The client.
    pub fn peer(&self) -> &Peer {
        &self.path().peer
    }

    /// Our end of the client's connection.
    pub fn remote(&self) -> Remote {
        let path = self.path();
        let driver = match &path.queue.borrow().sender {
            Some(sender) => sender.driver(),
            None => Ended::driver(path.row.clone(), connection_ended()),
        };
        Remote::new(driver, path.common.reactor.upgrade(), path.common.wait)
    }

    /// When the client gives up.
    pub fn deadline(&self) -> Instant {
        self.path().common.epoch.instant_of(self.deadline)
    }

    /// Answers. A reply that is too large, or finds no memory, becomes an error for the client too.
    #[inline]
    pub fn send(mut self, schema: u32, payload: Payload<'_>) -> Result<(), SendError> {
        let Some(path) = self.path.take() else {
            return Ok(());
        };
        let checked = (payload.check(path.common.len_max))
            .and_then(|()| Ok(path.answer(Kind::REPLY, schema, self.id, payload)?));
        if let Err(cause) = checked {
            path.fail(self.id, &cause.to_string());
        }
        checked
    }

    /// Lends the space for the answer. If there is none, the client gets that error too.
    pub fn loan(self, len: usize) -> Result<ReplyLoan, SendError> {
        let (path, (pool, limit)) = (self.path(), &self.path().common.pool);
        let in_ring = || (path.queue.borrow_mut().sender.as_mut())?.lend(Kind::REPLY, len);
        let in_pool = || {
            Ok(LoanBytes::Pool(pool.take(
                len,
                0,
                [path.loan_id, 0, 0],
                *limit,
            )?))
        };
        let taken = SendError::check_len(len, path.common.len_max)
            .and_then(|()| in_ring().map_or_else(in_pool, Ok));
        match taken {
            Ok(bytes) => Ok(ReplyLoan { bytes, reply: self }),
            Err(cause) => {
                self.fail(&cause.to_string());
                Err(cause)
            }
        }
    }

    /// Answers with an error.
    pub fn fail(mut self, reason: &str) {
        if let Some(path) = self.path.take() {
            path.fail(self.id, reason);
        }
    }
}

/// An answer that is being written in place.
pub struct ReplyLoan {
    /// The answer.
    pub bytes: LoanBytes,
    reply: Reply,
}

impl ReplyLoan {
    /// Sends it. Only a lack of memory could stop that, and the client would then get the error.
    pub fn send(self) {
        let _ = (self.reply).send(0, Payload::of(&[], &self.bytes.into_span()));
    }
}

impl Drop for Reply {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(path) = self.path.take() {
            path.abandon(self.id);
        }
    }
}
