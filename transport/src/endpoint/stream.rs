//! A node's stream, which all its publishers share, on any fabric.

use std::cell::{Cell, RefCell, RefMut};
use std::mem::MaybeUninit;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_mempool::ring::FastWriter;
use verbus_proto::wire::SessionInfo;
use verbus_proto::wire::topic::{TOPICS_MAX, Topic};

use crate::config::{Address, Scheme, Wait};
use crate::error::{Error, ErrorKind, Result, SendError};
use crate::events::{Position, Role, StreamId};
use crate::runtime::notifier::Notifier;
use crate::session::NetPublisher;
use crate::session::reactor::{Reactor, Ready, When};
use crate::shm::{ShmFastPath, ShmPublisher};
use crate::state::node::{EndpointCounters, NodeState};
use crate::state::publication::SharedPublication;
use crate::stats::Counter;

#[allow(
    clippy::large_enum_variant,
    reason = "boxing would cost the ring a load on every send"
)]
pub(super) enum StreamSender {
    Shm(ShmPublisher),
    Net(NetPublisher),
    Closed,
}

/// The one writer behind a node's publishers.
pub struct Stream {
    /// On shared memory. While it is open, it has the ring instead of the sender.
    pub(super) fast_path: Option<ShmFastPath>,
    /// Borrowed for as long as a loan is open, unless the fast path has that.
    sender: RefCell<StreamSender>,
    /// Messages shorter than this go as they are. It is 0 if they get a stamp.
    pub(super) plain_below: usize,
    pub(super) listed: EndpointCounters,
    /// The size of the last message that was refused for want of room.
    refused_len: Cell<usize>,
    batches: Cell<usize>,
    /// A batch began or ended while a loan was open, and the sender has yet to hear.
    pub(super) batching_is_stale: Cell<bool>,
    /// Topics whose publishers have gone, until the next is bound.
    released: RefCell<Vec<u32>>,
    pub(crate) publication: Arc<SharedPublication>,
    reactor: Rc<Reactor>,
}

/// Returns a copy of `bytes` in `spare` if they fit, and otherwise `bytes`.
///
/// A message whose address reaches a call must be built in memory, even when the fast path then
/// takes it. Passing a copy lets it go from registers to the ring, and a burst's rate follows its
/// stores.
#[inline(always)]
fn detach<'a>(bytes: &'a [u8], spare: &'a mut [MaybeUninit<u8>]) -> &'a [u8] {
    if bytes.len() > spare.len() {
        return bytes;
    }
    let copy = spare.as_mut_ptr().cast::<u8>();
    // SAFETY: `spare` is long enough and ours alone, and only what is written is shown.
    unsafe {
        copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        std::slice::from_raw_parts(copy, bytes.len())
    }
}

impl Stream {
    /// Starts a stream, and returns the port that it listens on.
    pub(crate) fn open(
        reactor: &Rc<Reactor>,
        node: &Arc<NodeState>,
        address: &Address,
        info: SessionInfo,
    ) -> Result<(Self, u16)> {
        let listed = node.endpoint(
            Role::Publisher,
            &StreamId(info.stream()).to_string(),
            address,
        );
        let publication = SharedPublication::new(info, node, listed.row.clone());
        let (sender, port) = if address.scheme == Scheme::Shm {
            let sender = ShmPublisher::open(&reactor.runtime, &publication);
            (
                StreamSender::Shm(sender.map_err(|cause| cause.at(address))?),
                0,
            )
        } else {
            let (sender, port) = NetPublisher::open(reactor, &publication, address)?;
            (StreamSender::Net(sender), port)
        };
        // A relay says for each message whether it has a stamp.
        let is_stamped = address.options.stamp && !info.is_relay;
        let plain_below = (address.options.max_message + 1) * usize::from(!is_stamped);
        let fast_path = match &sender {
            StreamSender::Shm(sender) if plain_below > FastWriter::LEN_MAX => {
                Some(sender.fast_path(listed.row.clone(), address.options.max_message))
            }
            _ => None,
        };
        let stream = Self {
            fast_path,
            sender: RefCell::new(sender),
            plain_below,
            listed,
            refused_len: Cell::new(0),
            batches: Cell::new(0),
            batching_is_stale: Cell::new(false),
            released: RefCell::default(),
            publication,
            reactor: Rc::clone(reactor),
        };
        Ok((stream, port))
    }

    /// The only way to a sender that is to write, since it closes the fast path.
    #[inline]
    pub(super) fn sender(&self) -> Result<RefMut<'_, StreamSender>, SendError> {
        let sender = self.sender.try_borrow_mut();
        let mut sender = sender.map_err(|_| SendError::LoanOpen)?;
        if let Some(fast_path) = &self.fast_path
            && fast_path.is_open()
            && let StreamSender::Shm(sender) = &mut *sender
        {
            if fast_path.is_claimed() {
                return Err(SendError::LoanOpen);
            }
            // SAFETY: this sender made it.
            unsafe { fast_path.close(sender) };
        }
        Ok(sender)
    }

    /// Lets go of a topic that `bind` gave, so that its id can be used again.
    pub fn release(&self, topic: u32) {
        self.released.borrow_mut().push(topic);
    }

    /// Holds the id of a topic on this stream.
    pub(crate) fn bind(&self, topic: Topic) -> Result<u32> {
        let released = std::iter::from_fn(|| self.released.borrow_mut().pop());
        let id = match &mut *self.sender()? {
            StreamSender::Shm(sender) => sender.bind(topic, released),
            StreamSender::Net(sender) => sender.bind(topic, released),
            StreamSender::Closed => return Err(SendError::Closed.into()),
        };
        let full = || {
            format!(
                "the stream has its limit of {TOPICS_MAX} topics, or of 64 MiB of their names; drop publishers, or use a second node"
            )
        };
        id.ok_or_else(|| Error::new(ErrorKind::Exhausted, full()))
    }

    /// Sends a copy of `bytes`.
    #[inline(always)]
    pub fn send(&self, topic: u32, bytes: &[u8]) -> Result<(), SendError> {
        if let Some(fast_path) = &self.fast_path
            && fast_path.send(topic, bytes)
        {
            if fast_path.has_sleepers() {
                self.wake_sleepers();
            }
            return Ok(());
        }
        let mut spare = [MaybeUninit::uninit(); FastWriter::LEN_MAX];
        let bytes = detach(bytes, &mut spare);
        if self.fast_path.is_none() && self.send_fast_net(topic, bytes) {
            return Ok(());
        }
        self.send_any(topic, bytes)
    }

    /// The fast path on a network, in one straight function. False means that nothing happened.
    #[inline(never)]
    fn send_fast_net(&self, topic: u32, bytes: &[u8]) -> bool {
        // SAFETY: no hook or logger runs here, so nothing can reach the cell. A guard would cost
        // two stores.
        let sender = unsafe { self.sender.try_borrow_unguarded() };
        let count = || self.listed.row.count_sent(bytes.len());
        let Ok(StreamSender::Net(sender)) = sender else {
            return false;
        };
        (sender.send_single(topic, bytes, count)).is_some_and(|must_reap| !must_reap || self.reap())
    }

    /// Returns true, so that its caller can end with it.
    #[cold]
    #[inline(never)]
    fn reap(&self) -> bool {
        if let Ok(StreamSender::Net(sender)) = self.sender.try_borrow_mut().as_deref() {
            sender.reap();
        }
        true
    }

    #[cold]
    pub(super) fn wake_sleepers(&self) {
        if let Ok(StreamSender::Shm(sender)) = self.sender().as_deref_mut() {
            sender.wake_sleepers();
        }
    }

    #[inline(never)]
    fn send_any(&self, topic: u32, bytes: &[u8]) -> Result<(), SendError> {
        if bytes.len() >= self.plain_below {
            // It is too large, unless this stream has stamps.
            return self.send_stamped(topic, None, bytes);
        }
        match &mut *self.sender()? {
            StreamSender::Shm(sender) => {
                let Some(claim) = sender.claim(bytes.len()) else {
                    return Err(self.refuse(bytes.len()));
                };
                // SAFETY: the claim was made just now, and the sender is borrowed throughout.
                unsafe {
                    claim.fill(bytes);
                    sender.commit(claim, topic);
                }
                self.listed.row.count_sent(bytes.len());
                self.open_fast_path(sender, bytes.len());
            }
            StreamSender::Net(sender) => {
                if !sender.send(topic, bytes)? {
                    return Err(self.refuse(bytes.len()));
                }
                self.listed.row.count_sent(bytes.len());
            }
            StreamSender::Closed => return Err(SendError::Closed),
        }
        Ok(())
    }

    /// Lets the next messages take the fast path, if one of `len` bytes that is now counted could have.
    #[inline]
    pub(super) fn open_fast_path(&self, sender: &mut ShmPublisher, len: usize) {
        if let Some(fast_path) = &self.fast_path {
            // SAFETY: the stream's sender made it, and `Stream::sender` closes it.
            unsafe { fast_path.open(sender, len) };
        }
    }

    /// Tells subscribers that `count` messages were lost before they reached this publisher.
    pub fn send_gap(&self, count: u64) -> Result<(), SendError> {
        // Numbers wrap, so a longer jump would read as a step back.
        let count = count.min(i64::MAX as u64 / 2);
        let is_sent = match &mut *self.sender()? {
            StreamSender::Shm(sender) => sender.send_gap(count),
            StreamSender::Net(sender) => sender.send_gap(count),
            StreamSender::Closed => return Err(SendError::Closed),
        };
        if !is_sent {
            return Err(self.refuse(8));
        }
        self.listed.row.add(Counter::Lost, count);
        self.publication.skip(count);
        Ok(())
    }

    /// Sends a relay's announcement, which takes a number and is not counted as a message.
    pub(crate) fn send_announcement(&self, topic: u32, bytes: &[u8]) -> Result<(), SendError> {
        let is_sent = match &mut *self.sender()? {
            StreamSender::Shm(sender) => sender.send(topic, bytes),
            StreamSender::Net(sender) => sender.send(topic, bytes)?,
            StreamSender::Closed => return Err(SendError::Closed),
        };
        if !is_sent {
            return Err(self.refuse(bytes.len()));
        }
        self.publication.skip(1);
        Ok(())
    }

    /// Sends what a batch has so far.
    pub(crate) fn send_batch(&self) {
        match self.sender().as_deref_mut() {
            Ok(StreamSender::Shm(sender)) => sender.send_batch(),
            Ok(StreamSender::Net(sender)) => sender.send_batch(),
            _ => {}
        }
    }

    #[cold]
    pub(super) fn refuse(&self, len: usize) -> SendError {
        self.refused_len.set(len);
        self.listed.node.notifier.mark();
        self.listed.row.add(Counter::BackPressured, 1);
        SendError::BackPressured
    }

    /// Opens or closes a batch. Batches nest.
    pub fn batch(&self, opens: bool) {
        let others = self.batches.get() - usize::from(!opens);
        self.batches.set(others + usize::from(opens));
        if others == 0 {
            self.sync_batching();
        }
    }

    pub(super) fn sync_batching(&self) {
        let (on, mut sender) = (self.batches.get() > 0, self.sender());
        self.batching_is_stale.set(sender.is_err());
        match sender.as_deref_mut() {
            Ok(StreamSender::Shm(sender)) => sender.set_batching(on),
            Ok(StreamSender::Net(sender)) => sender.set_batching(on),
            _ => {}
        }
    }

    /// How many subscribers the next message will reach.
    pub fn subscribers(&self) -> usize {
        self.publication.count()
    }

    /// Waits for `count` subscribers. From then on no send waits for those that are yet to come.
    pub fn wait_for_subscribers(&self, count: usize, timeout: Duration) -> Result<()> {
        let address = &self.listed.node.address;
        if matches!(*self.sender()?, StreamSender::Closed) {
            return Err(SendError::Closed.into());
        }
        if !self.reactor.wait(
            address.options.wait,
            timeout,
            &When(|| self.subscribers() >= count),
        ) {
            let message = format!(
                "timed out after {timeout:?} with {} of {count} subscribers",
                self.subscribers()
            );
            return Err(Error::new(ErrorKind::TimedOut, message).at(address));
        }
        if count > 0 {
            self.publication.note_wait();
            if let StreamSender::Net(sender) = &mut *self.sender()? {
                sender.end_grace();
            }
        }
        Ok(())
    }

    /// Waits until everything accepted would survive this process, and returns whether it would.
    pub fn flush(&self, timeout: Duration) -> Result<bool, SendError> {
        match &mut *self.sender()? {
            StreamSender::Shm(sender) => {
                sender.send_batch();
                let are_reached = When(|| sender.downstreams.are_reached());
                return Ok(self.reactor.wait(Wait::Block, timeout, &are_reached));
            }
            StreamSender::Net(sender) => {
                sender.send_batch();
                return Ok(self
                    .reactor
                    .wait(Wait::Block, timeout, &When(|| sender.is_drained())));
            }
            StreamSender::Closed => {}
        }
        Ok(true)
    }

    /// Delivers what was accepted and, if `cleanly`, the end of the stream.
    pub(crate) fn close(&self, cleanly: bool) -> Result<()> {
        let address = &self.listed.node.address;
        self.flush(Duration::ZERO)?;
        // A subscriber that was running must find the stream, whoever else has.
        if !self.is_closed() && (cleanly || self.publication.head() > 0) {
            self.reactor.pause_until(self.publication.listens_until());
        }
        let sender = std::mem::replace(&mut *self.sender()?, StreamSender::Closed);
        self.listed.node.notifier.mark();
        match sender {
            StreamSender::Shm(sender) => sender.close(cleanly, &self.reactor),
            StreamSender::Net(sender) => sender.close(cleanly, address.options.linger),
            StreamSender::Closed => Ok(()),
        }
        .map_err(|cause| cause.at(address))
    }

    pub(crate) fn is_closed(&self) -> bool {
        matches!(
            self.sender.try_borrow().as_deref(),
            Ok(StreamSender::Closed)
        )
    }

    /// The stream's id.
    pub fn id(&self) -> StreamId {
        StreamId(self.publication.info.stream())
    }

    /// The position that the next message will have.
    pub fn next_position(&self) -> Position {
        let sequence = self.publication.info.sequence(self.publication.head());
        let stream = self.id();
        Position { stream, sequence }
    }

    /// The thread's reactor.
    pub fn reactor(&self) -> &Reactor {
        &self.reactor
    }
}

impl Ready for Stream {
    fn is_ready(&self) -> bool {
        match self.sender().as_deref_mut() {
            Ok(StreamSender::Shm(sender)) => sender.claim(self.refused_len.get()).is_some(),
            Ok(StreamSender::Net(sender)) => sender.has_room(self.refused_len.get()),
            // A send would fail at once, and say why.
            _ => true,
        }
    }

    fn request_wake(&self, on: bool) -> bool {
        matches!(self.sender.try_borrow().as_deref(), Ok(StreamSender::Shm(sender)) if sender.request_wake(on))
    }

    fn ready_at(&self) -> Option<Instant> {
        self.publication.grace_until()
    }

    fn notifiers(&self, visit: &mut dyn FnMut(&Arc<Notifier>)) {
        visit(&self.listed.node.notifier);
    }

    fn park(&self) -> bool {
        // Nothing tells of room on a network.
        matches!(
            self.sender.try_borrow().as_deref(),
            Ok(StreamSender::Shm(_))
        )
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // Whoever has finished says so, and subscribers must not think that of any other.
        if let Err(cause) = self.close(false) {
            // Nobody is left to return it to, and a log may have no reader.
            let _ = std::io::Write::write_fmt(
                &mut std::io::stderr(),
                format_args!("verbus: {cause}\n"),
            );
        }
    }
}
