//! A two-way connection between a client and one lane, on any fabric.

use std::rc::Rc;
use std::sync::Arc;

use verbus_mempool::ring::Read;
use verbus_mempool::user::Span;
use verbus_proto::memory::{self, OutOfMemory};
use verbus_proto::wire::fragment::Assembled;
use verbus_proto::wire::record::{self, Kind, Record};

use super::loan::LoanBytes;
use crate::access::Driver;
use crate::error::{Error, Result, SendError, protocol};
use crate::events::Peer;
use crate::session::{LingerSet, NetPipe, NetReceiver, NetSender};
use crate::shm::{ShmPipe, ShmReceiver, ShmSender};
use crate::state::lane::head_len;
use crate::state::node::NodeState;
use crate::state::receives::Receives;
use crate::stats::Row;

/// The halves are apart so that a handler can send while it reads.
pub(crate) struct Pipe {
    pub sender: PipeSender,
    pub receiver: PipeReceiver,
    /// The peer's counters.
    pub row: Row,
    pub peer: Peer,
}

impl From<ShmPipe> for Pipe {
    fn from(ShmPipe(sender, receiver, peer): ShmPipe) -> Self {
        Self {
            row: receiver.presence.row().clone(),
            peer,
            sender: PipeSender::Shm(sender),
            receiver: PipeReceiver::Shm(receiver),
        }
    }
}

impl From<NetPipe> for Pipe {
    fn from(pipe: NetPipe) -> Self {
        Self {
            row: pipe.row,
            peer: pipe.peer,
            sender: PipeSender::Net(pipe.sender),
            receiver: PipeReceiver::Net(pipe.receiver),
        }
    }
}

/// What a request or a reply carries: bytes to copy, and then perhaps memory to send where it lies.
#[derive(Clone, Copy)]
pub struct Payload<'a> {
    bytes: &'a [u8],
    body: Option<&'a Span>,
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self { bytes, body: None }
    }
}

impl<'a> Payload<'a> {
    /// A header and a span.
    pub fn of(bytes: &'a [u8], body: &'a Span) -> Self {
        let body = Some(body);
        Self { bytes, body }
    }

    /// Fails if it is over a limit.
    #[inline(always)]
    pub(crate) fn check(&self, len_max: usize) -> Result<(), SendError> {
        if self.body.is_some() {
            SendError::check_header(self.bytes)?;
        }
        SendError::check_len(self.len(), len_max)
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.bytes.len() + self.body.map_or(0, Span::len)
    }

    /// Copies all but a buffer of the pool. What is kept moves only in calls on its client or server,
    /// and the application may be waiting for its region instead.
    pub(crate) fn keep(&self) -> Result<KeptPayload, OutOfMemory> {
        let body = self.body.filter(|it| it.memory().is_pooled()).cloned();
        let copied = (self.body.filter(|_| body.is_none())).map_or(&[][..], Span::bytes);
        let mut bytes = Vec::new();
        memory::reserve(&mut bytes, self.bytes.len() + copied.len())?;
        bytes.extend_from_slice(self.bytes);
        bytes.extend_from_slice(copied);
        Ok(KeptPayload { bytes, body })
    }
}

/// A payload that waits for a pipe.
pub(crate) struct KeptPayload {
    pub bytes: Vec<u8>,
    pub body: Option<Span>,
}

impl KeptPayload {
    pub fn get(&self) -> Payload<'_> {
        let (bytes, body) = (&self.bytes[..], self.body.as_ref());
        Payload { bytes, body }
    }

    pub fn len(&self) -> usize {
        self.get().len()
    }
}

#[allow(
    clippy::large_enum_variant,
    reason = "boxing would cost the ring a load on every send"
)]
pub(crate) enum PipeSender {
    Shm(ShmSender),
    Net(NetSender),
}

impl PipeSender {
    /// Sends a record whose body is `head` and then the payload, or returns false for want of room or
    /// of memory.
    #[inline(always)]
    pub fn send<const N: usize>(
        &mut self,
        kind: Kind,
        tag: u32,
        head: [u64; N],
        Payload { bytes, body }: Payload<'_>,
    ) -> bool {
        match (self, body) {
            (Self::Shm(sender), None) => sender.send(kind, tag, head, bytes),
            (Self::Net(sender), None) => sender.send(kind, tag, head, bytes),
            (Self::Shm(sender), Some(body)) => sender.send_from(kind, tag, head, bytes, body),
            (Self::Net(sender), Some(body)) => sender.send_from(kind, tag, head, bytes, body),
        }
    }

    /// Space for a payload that the peer will read where it is, if this pipe has such.
    pub fn lend(&mut self, kind: Kind, len: usize) -> Option<LoanBytes> {
        match self {
            Self::Shm(sender) => sender.reserve(kind, len).map(LoanBytes::Ring),
            Self::Net(_) => None,
        }
    }

    /// Whether `send` would take a payload of `len` bytes.
    pub fn has_room(&mut self, kind: Kind, len: usize) -> bool {
        match self {
            Self::Shm(sender) => sender.has_room(head_len(kind) + len),
            Self::Net(sender) => sender.has_room(head_len(kind) + len),
        }
    }

    /// Fails if `send` has room for `len` bytes, but no memory.
    #[cold]
    pub fn check_memory(&self, kind: Kind, len: usize) -> Result<(), OutOfMemory> {
        match self {
            Self::Shm(_) => Ok(()),
            Self::Net(sender) => sender.check_memory(head_len(kind) + len),
        }
    }

    /// Whether all that was sent would reach the peer if this process died now, or never can.
    pub fn is_delivered(&self) -> bool {
        match self {
            Self::Shm(_) => true,
            Self::Net(sender) => sender.is_delivered(),
        }
    }

    /// Lets go of the connection, and has `linger_set` answer for what it has yet to deliver.
    pub fn linger(self, node: &Arc<NodeState>, linger_set: &Arc<LingerSet>) {
        if let Self::Net(sender) = self {
            sender.linger(node, linger_set);
        }
    }

    /// Lets go of the connection without delivering any more, and shows the records that never left.
    pub fn abort(self, unsent: impl FnMut(Record<'_>, Option<&Span>)) {
        if let Self::Net(sender) = self {
            sender.abort(unsent);
        }
    }

    /// The connection's one-sided access.
    pub fn driver(&self) -> Rc<dyn Driver> {
        match self {
            Self::Shm(sender) => sender.driver(),
            Self::Net(sender) => sender.driver(),
        }
    }

    /// Whether the peer is known to be gone.
    #[inline]
    pub fn is_closed(&self) -> bool {
        match self {
            Self::Shm(sender) => sender.is_closed(),
            Self::Net(sender) => sender.is_closed(),
        }
    }

    /// See [`Ready::request_wake`](crate::session::reactor::Ready::request_wake): for room.
    pub fn request_wake(&self, on: bool) -> bool {
        matches!(self, Self::Shm(sender) if sender.request_wake(on))
    }
}

/// A record that starts with an id.
pub(crate) struct RpcMessage<'a> {
    pub kind: Kind,
    pub schema: u32,
    pub id: u64,
    pub bytes: &'a [u8],
}

impl<'a> RpcMessage<'a> {
    #[inline(always)]
    fn parse(record: Record<'a>) -> Result<Self> {
        let (id, bytes) = record::split_number(record.body).map_err(protocol)?;
        Ok(Self {
            kind: record.kind,
            schema: record.tag,
            id,
            bytes,
        })
    }
}

/// A message that was passed over, since it is over a limit or memory has run out.
pub(crate) struct Unread {
    pub kind: Kind,
    pub id: u64,
    /// The payload's length.
    pub len: usize,
    /// Whether it is the server's `reassembly` that may have had no room.
    pub may_be_crowded_out: bool,
}

impl Unread {
    #[cold]
    fn parse(start: Record<'_>, len: usize, may_be_crowded_out: bool) -> Result<Self> {
        let RpcMessage { kind, id, .. } = RpcMessage::parse(start)?;
        Ok(Self {
            kind,
            id,
            len: len.saturating_sub(head_len(kind)),
            may_be_crowded_out,
        })
    }
}

/// What a receiver has next.
pub(crate) enum Received<'a> {
    RpcMessage(RpcMessage<'a>),
    Unread(Unread),
    /// A part of a message; ask again.
    Part,
    Nothing,
}

#[allow(clippy::large_enum_variant, reason = "as for `Sender`")]
pub(crate) enum PipeReceiver {
    Shm(ShmReceiver),
    Net(NetReceiver),
}

impl PipeReceiver {
    /// The error says why there will be no more.
    #[inline(always)]
    pub fn next(&mut self) -> Result<Received<'_>> {
        let unread = |start, len, may_be_crowded_out| {
            Unread::parse(start, len, may_be_crowded_out).map(Received::Unread)
        };
        let record = match self {
            Self::Shm(receiver) => match receiver.next()? {
                Read::Record(record) => record,
                Read::TooLarge(start, len) => return unread(start, len, false),
                Read::Empty => return Ok(Received::Nothing),
            },
            Self::Net(receiver) => match receiver.next()? {
                Some(Assembled::Whole(record)) => record,
                Some(Assembled::TooLarge(start, len)) => return unread(start, len, true),
                Some(Assembled::OutOfMemory(start, len)) => return unread(start, len, false),
                Some(Assembled::Incomplete) => return Ok(Received::Part),
                None => return Ok(Received::Nothing),
            },
        };
        RpcMessage::parse(record).map(Received::RpcMessage)
    }

    /// Lets large payloads go straight into this memory.
    pub fn receive_into(&mut self, receives: &Arc<Receives>) {
        match self {
            Self::Shm(receiver) => receiver.receive_into(receives),
            Self::Net(receiver) => receiver.receive_into(receives),
        }
    }

    /// Gives the peer back the room of what has been read.
    #[inline(always)]
    pub fn pause(&mut self) {
        match self {
            Self::Shm(receiver) => receiver.pause(),
            Self::Net(receiver) => receiver.pause(),
        }
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        match self {
            Self::Shm(receiver) => receiver.is_ready(),
            Self::Net(receiver) => receiver.is_ready(),
        }
    }

    /// Whether it is part-way through a network's frame.
    #[inline]
    pub fn has_records(&self) -> bool {
        matches!(self, Self::Net(receiver) if receiver.has_records())
    }

    /// See [`Ready::request_wake`](crate::session::reactor::Ready::request_wake): for input.
    pub fn request_wake(&self, on: bool) -> bool {
        matches!(self, Self::Shm(receiver) if receiver.request_wake(on))
    }

    /// Drops the receiver, and reports that the peer left for `cause`.
    pub fn close(mut self, cause: Error) {
        match &mut self {
            Self::Shm(receiver) => receiver.presence.cause = Some(cause),
            Self::Net(receiver) => receiver.cause = Some(cause),
        }
    }
}
