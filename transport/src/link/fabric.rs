//! What a network must do to carry verbus.

use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Instant;

use verbus_mempool::Buffer;
use verbus_mempool::user::Span;
use verbus_proto::retransmit::group::Progress;
use verbus_proto::stream::LostSession;
use verbus_proto::stream::decoder::FAST_LEN_MAX;
use verbus_proto::wire::SessionInfo;
pub use verbus_proto::wire::bulk::OFFER_LEN_MAX;
use verbus_proto::wire::record;

use super::FastPath;
use crate::config::Address;
use crate::error::{Error, Result};
use crate::listen::ServiceId;
use crate::runtime::Runtime;
use crate::runtime::wakeup::Wakeup;
use crate::stats::Row;

/// No claim is shorter than this, unless less was wanted. It holds a binding of any topic.
pub const FRAME_LEN_MIN: usize = 384;

/// The bytes of a frame that a [`FastPath`] shows: one short message.
pub const FAST_PATH_LEN: usize = record::HEADER_LEN + FAST_LEN_MAX;

/// The fabric's name for a link: a small index, reused only after [`Fabric::close`].
pub type LinkId = u32;

/// The caller's name for one listen or one dial. Never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct LinkRequestId(pub u64);

/// Received bytes, still in the fabric's buffer. The link's window stays shorter by this frame
/// until [`Fabric::release`] gets it back.
#[derive(Debug)]
pub struct Frame {
    /// The buffer that it arrived in.
    pub buffer: Buffer,
    /// Where the bytes of one commit are, or of several in a row. The start is a multiple of 8.
    pub range: Range<u32>,
}

impl Frame {
    /// The frame's bytes.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.range.start as usize..self.range.end as usize]
    }
}

/// A link that has just come up.
#[derive(Debug)]
pub struct NewLink {
    /// The listen that accepted it, or the dial that made it.
    pub request_id: LinkRequestId,
    /// Our end, as `HOST:PORT`.
    pub local: String,
    /// The peer's end.
    pub remote: String,
    /// In a group, which has no handshake, the name that the peer has given.
    pub name: Option<String>,
    /// The link's counters. The fabric keeps a clone, for the words from `FramesSent` on.
    pub row: Row,
}

/// What a fabric reports. For each link the order is `Up`, frames, then at most one `Down`.
#[derive(Debug)]
pub enum LinkEvent {
    /// A frame arrived.
    Frame(LinkId, Frame),
    /// A frame that is one [`Kind::BULK`](record::Kind::BULK) record. Its body waits for
    /// [`Fabric::take_offer`], and later frames need not wait for that.
    Offer(LinkId, Frame),
    /// The oldest answered offer's body has arrived or been discarded, and the link has dropped its span.
    Landed(LinkId),
    /// The oldest unfinished [`Transfer`] of the link is done, and the link has dropped its span.
    Transferred(LinkId),
    /// A link is ready for `claim`.
    Up(LinkId, Box<NewLink>),
    /// The peer closed the link or is lost. Every frame that arrived has been reported. The id
    /// stays taken, and the frames valid, until the caller closes the link.
    Down(LinkId, Box<Error>),
    /// A dial ended without a link. The caller dials again after a pause.
    DialFailed(LinkRequestId, Box<Error>),
    /// Something that the application should hear of, such as an address change or a fall-back.
    Warning(LinkRequestId, Box<Error>),
    /// One of its links has to copy large messages, for this reason.
    Copying(LinkRequestId, Box<Error>),
    /// A listen or a dial is in its group, on one path. The row counts for the group as a whole.
    Joined(Box<NewLink>),
    /// In place of `Up`, a dial has a link from a group's publisher, from this message on.
    Heard(LinkId, Box<(NewLink, SessionInfo, u64)>),
    /// A session in a dial's group is over, and could not be followed.
    Missed(LinkRequestId, Box<LostSession>),
    /// A subscriber with this number now gets what is sent on a group's link.
    MemberUp(LinkId, u64, Box<NewLink>),
    /// It has left, or is lost for this reason before it read this message.
    MemberDown(LinkId, u64, Option<Box<(Error, u64)>>),
    /// A link from a group is about to go down, since this stream has taken its publisher's place.
    Replaced(LinkId, u64),
}

/// What a fabric is made from.
#[derive(Clone)]
pub struct FabricContext {
    /// The context: control thread, counters and per-context state.
    pub runtime: Arc<Runtime>,
    /// Wakes the thread that polls this fabric. Give it to each mailbox.
    pub wakeup: Arc<Wakeup>,
}

/// One thread's share of a network: its queues, buffers and links, for all its nodes.
///
/// Only one thread calls at a time, though not always the same one. From `poll` to `release`
/// is the hot path. Errors need not name the address: the caller adds it.
pub trait Fabric: Send {
    /// Accepts links for `service_id` from now on, and returns the port. Other threads may have
    /// other service ids on the same address: see [`Listeners`](crate::listen::ports::Listeners).
    fn listen(
        &mut self,
        request_id: LinkRequestId,
        address: &Address,
        service_id: ServiceId,
    ) -> Result<u16>;

    /// Starts one attempt to connect, which ends in `Up` or `DialFailed` within the address's
    /// `liveness`. An error here means that no attempt can work: no device, say.
    fn dial(
        &mut self,
        request_id: LinkRequestId,
        address: &Address,
        service_id: ServiceId,
    ) -> Result<()>;

    /// Ends a listen or an unfinished dial. Links that are up stay up. An `Up` that was already
    /// on its way may still be reported, and the caller then closes that link.
    fn cancel(&mut self, request_id: LinkRequestId);

    /// Takes a bounded amount of finished work, appends what the caller must know, and returns
    /// how much it did. `events` has room for [`LINK_EVENTS_MAX`] without allocating.
    fn poll(&mut self, events: &mut Vec<LinkEvent>) -> usize;

    /// Lends the buffer for the link's next frame. `want` is how many bytes are waiting, and the
    /// buffer may be shorter or longer. A claim that is not committed is lent again.
    ///
    /// `None` means that the link is backed up or down. The caller keeps its messages, packs
    /// them, and asks again after each `poll`; it must be woken when that is worth doing.
    fn claim(&mut self, link: LinkId, want: usize) -> Option<&mut [u8]>;

    /// Whether the link refuses claims only to coalesce a burst. The caller may then put off the
    /// next claim, since the progress thread has been woken, and makes it if none comes.
    fn is_coalescing(&self, _link: LinkId) -> bool {
        false
    }

    /// Queues the first `len` bytes of the claim as a frame. `len` is a multiple of 8, not 0.
    fn commit(&mut self, link: LinkId, len: usize);

    /// Hands the link's committed frames to the device or the kernel, in one go.
    fn flush(&mut self, link: LinkId);

    /// Says that the caller has more than it could commit before that flush, and may not be back.
    fn left_queued(&mut self) {}

    /// Takes back a frame, which opens the peer's window. One that is being read may return late.
    fn release(&mut self, link: LinkId, frame: Frame);

    /// Whether every committed frame has reached the peer's host, so that it is delivered even
    /// if this process exits now. While not, the fabric works towards that; callers ask again.
    fn is_drained(&mut self, link: LinkId) -> bool;

    /// Ends the link, up or down, without waiting. The caller has released all its frames, and
    /// hears no more of it. The peer gets the frames that had reached it, then `Down`.
    fn close(&mut self, link: LinkId);

    /// The offered body that the link keeps until the peer reads on, if any.
    fn unsent_body(&self, _link: LinkId) -> Option<&Span> {
        None
    }

    /// Breaks the link now, if it may be holding a span for a peer that has stalled. It is still to
    /// be closed.
    fn abort(&mut self, _link: LinkId) {}

    /// Runs timers, and returns when it next needs to. Called every few polls and before each
    /// sleep, so it must be cheap when nothing is due.
    fn tick(&mut self, now: Instant) -> Option<Instant>;

    /// Prepares to sleep: appends the descriptors that are or become readable when `poll` has
    /// work. The caller then polls once more, and sleeps only if that did nothing.
    fn arm(&mut self, descriptors: &mut Vec<RawFd>);

    /// Called after a sleep in which one of those descriptors became readable, to reset them.
    fn woken(&mut self) {}

    /// Says that the link's peer has been accepted, and whether anything reads its frames. Until
    /// then the fabric spends no more on it than on a half-open connection.
    fn admit(&mut self, _link: LinkId, _is_read: bool) {}

    /// Whether the link would move `body` from where it lies. If not, the caller copies it into claims.
    fn can_offer(&mut self, _link: LinkId, _body: &Span) -> bool {
        false
    }

    /// Commits `record`, a [`Kind::BULK`](record::Kind::BULK) record of at most [`OFFER_LEN_MAX`]
    /// bytes whose first word is the length of `body`. The link keeps a clone of that until it is sent
    /// or fetched. False means what `None` from [`Fabric::claim`] does.
    fn offer(&mut self, _link: LinkId, _record: &[u8], _body: &Span) -> bool {
        false
    }

    /// Answers the oldest unanswered offer with a span of its body's length, or with `None` to discard
    /// the body. Nothing is written there after `Landed`, `Down` or [`Fabric::close`].
    fn take_offer(&mut self, _link: LinkId, _into: Option<Span>) {}

    /// What the link's device does for gets and puts, if it can.
    fn remote_memory(&mut self, _link: LinkId) -> Option<&mut dyn RemoteMemory> {
        None
    }

    /// The fast path for the link's small frames, if it has one. Valid until the link is closed.
    fn fast_path(&mut self, _link: LinkId) -> Option<FastPath> {
        None
    }

    /// The rest of the fabric, if it carries groups.
    fn as_group(&mut self) -> Option<&mut dyn GroupFabric> {
        None
    }
}

/// How a peer's device names memory that has been exposed to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    /// The first byte's address.
    pub address: u64,
    /// The device's key.
    pub key: u32,
}

/// One read or write of a peer's memory, as long as `local`.
#[derive(Debug)]
pub struct Transfer {
    /// Whether it writes the peer's memory.
    pub is_write: bool,
    /// Our side.
    pub local: Span,
    /// The peer's, with the offset added.
    pub remote: Window,
}

/// Gets and puts by a device, without the peer's CPU.
pub trait RemoteMemory {
    /// Lets the link's peer, and no other, read or write `span`, before any later frame reaches it.
    /// `None` means that the device cannot, and that software must serve it.
    fn expose(&mut self, link: LinkId, span: &Span, reads: bool, writes: bool) -> Option<Window>;

    /// Ends that. The link keeps its clone of the span until the device has let go.
    fn revoke(&mut self, link: LinkId, window: Window);

    /// Whether the device can use `local` for a transfer. It registers the memory if need be.
    fn can_transfer(&mut self, link: LinkId, local: &Span) -> bool;

    /// Queues a transfer for the next [`Fabric::flush`], or gives it back if the link is backed up.
    /// It ends in [`LinkEvent::Transferred`], or with the link.
    fn transfer(&mut self, link: LinkId, transfer: Transfer) -> Option<Transfer>;
}

/// What a fabric of groups does besides.
///
/// Its links run one way and may skip frames, so each frame must start with a position record. A
/// dial lasts until it is cancelled. It brings up a link for each publisher heard.
pub trait GroupFabric {
    /// Makes a listen's one link, which reaches every member. Closing it leaves the group.
    fn broadcast(&mut self, request_id: LinkRequestId, info: SessionInfo) -> (LinkId, NewLink);

    /// From now on a new member gets the stream live, and not from its start.
    fn end_grace(&mut self, link: LinkId);

    /// Where a member was when it last said.
    fn progress_of(&mut self, link: LinkId, member: u64) -> Option<Progress>;

    /// No message before this one can reach a member any more.
    fn oldest_message(&mut self, link: LinkId) -> u64;
}

/// How many events one `poll` may append without allocating.
pub const LINK_EVENTS_MAX: usize = 1024;
