//! The application's end of a stream on a network.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use verbus_mempool::large::Lease;
use verbus_mempool::user::Span;
use verbus_proto::memory::OutOfMemory;
use verbus_proto::stream::DROPPER_LINGER;
use verbus_proto::stream::log::INLINE_LEN_MAX;
use verbus_proto::wire::record::Kind;
use verbus_proto::wire::topic::Topic;

use super::network::Network;
use super::network::pump::Body;
use crate::config::{Address, Scheme, Wait};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Peer, Role};
use crate::session::reactor::{Reactor, When};
use crate::state::downstream::Downstreams;
use crate::state::publication::SharedPublication;
use crate::state::receives::count_copy;

/// The most subscribers that the error of a close names.
const NAMED_MAX: usize = 8;

/// How often a close waits for the subscribers that it dials, whose links may break meanwhile.
const CLOSE_ATTEMPTS: usize = 3;

pub(crate) struct NetPublisher {
    reactor: Rc<Reactor>,
    key: usize,
    is_batching: bool,
    /// Whether its links free their send slots only when they are polled.
    is_connected_rdma: bool,
    /// Whether a message may find a fast path.
    may_use_fast_path: bool,
    has_progress_thread: bool,
    /// A loan is filled here and then appended, as the progress thread may be reading the log
    /// meanwhile.
    small_loan: Box<[u8]>,
    large_loan: Option<Lease>,
    downstreams: Downstreams,
}

impl NetPublisher {
    /// Starts listening or dialling, and returns the port too.
    pub fn open(
        reactor: &Rc<Reactor>,
        publication: &Arc<SharedPublication>,
        address: &Address,
    ) -> Result<(Self, u16)> {
        let downstreams = Downstreams::of(publication, address);
        let (key, port) = (reactor.network()).open_stream(publication, address, &downstreams)?;
        let (reactor, small_loan) = (Rc::clone(reactor), vec![0; INLINE_LEN_MAX].into());
        let is_connected_rdma = matches!(address.scheme, Scheme::Rdma | Scheme::Xrc);
        Ok((
            Self {
                reactor,
                key,
                is_batching: false,
                is_connected_rdma,
                may_use_fast_path: is_connected_rdma,
                has_progress_thread: address.options.driver,
                small_loan,
                large_loan: None,
                downstreams,
            },
            port,
        ))
    }

    pub fn bind(&mut self, topic: Topic, released: impl Iterator<Item = u32>) -> Option<u32> {
        let network = &mut *self.reactor.network();
        network.streams[self.key].bind(&mut network.fabrics, topic, released)
    }

    /// Tries the single-subscriber fast path, on which no other code runs, and calls `count` if it
    /// sends. Returns whether [`NetPublisher::reap`] must follow. `None` means that nothing has
    /// happened, and that [`NetPublisher::send`] may do it.
    #[inline(always)]
    pub fn send_single(&self, topic: u32, bytes: &[u8], count: impl FnOnce()) -> Option<bool> {
        let mut network = self.reactor.try_network()?;
        // SAFETY: our stream is there until we are dropped. We have the network, and have
        // borrowed only its streams.
        unsafe {
            let stream = network.streams.get_mut(self.key).unwrap_unchecked();
            stream.send_single(topic, bytes, count)
        }
    }

    #[inline]
    pub fn reap(&self) {
        self.reactor.network().reap(self.key);
    }

    /// Sends a short message straight to subscribers that are all waiting for it, or does nothing.
    #[inline(always)]
    fn send_fast(&self, network: &mut Network, topic: u32, bytes: &[u8]) -> bool {
        if !self.may_use_fast_path {
            return false;
        }
        let stream = &mut network.streams[self.key];
        // SAFETY: we have the network, and have borrowed only its streams.
        let Some(is_turn_due) = (unsafe { stream.send_fast(topic, bytes) }) else {
            return false;
        };
        stream.open_single();
        if is_turn_due {
            network.reap(self.key);
        } else if !self.has_progress_thread {
            network.turn_occasionally();
        }
        true
    }

    /// Sends a message, or returns false for want of room.
    pub fn send(&mut self, topic: u32, bytes: &[u8]) -> Result<bool, OutOfMemory> {
        let network = &mut *self.reactor.network();
        if self.send_fast(network, topic, bytes) {
            return Ok(true);
        } else if !self.make_room(network, bytes.len()) {
            return Ok(false);
        }
        if bytes.len() > INLINE_LEN_MAX {
            let mut copy = self.lease(network, topic, bytes.len(), bytes.len())?;
            copy.copy_from_slice(bytes);
            count_copy(&network.streams[self.key].publication.row, bytes.len());
            self.append_large(network, topic, &[], copy.into_span());
            return Ok(true);
        }
        let log = &mut network.streams[self.key].log;
        log.append(Kind::MESSAGE, topic, bytes.len(), |body| {
            body.copy_from_slice(bytes)
        });
        self.appended(network, bytes.len());
        Ok(true)
    }

    /// Whether [`NetPublisher::send_from`] may be used.
    pub fn may_borrow(&self) -> bool {
        self.reactor.network().streams[self.key].may_borrow()
    }

    /// Sends a large message of `head` and then `body` as it lies, or returns false for want of room.
    pub fn send_from(&mut self, topic: u32, head: &[u8], body: &Span) -> bool {
        let network = &mut *self.reactor.network();
        let has_room = self.make_room(network, head.len() + body.len());
        if has_room {
            self.append_large(network, topic, head, body.clone());
        }
        has_room
    }

    /// A buffer for a message of `len` bytes, of which the first `written` are sure to be.
    fn lease(
        &self,
        network: &Network,
        topic: u32,
        len: usize,
        written: usize,
    ) -> Result<Lease, OutOfMemory> {
        let stream = &network.streams[self.key];
        let limit = stream.node.address.options.pool_len();
        (network.pool).take(len, written, stream.recipients(topic), limit)
    }

    #[inline(never)]
    fn append_large(&self, network: &mut Network, topic: u32, head: &[u8], body: Span) {
        let (stream, len) = (&mut network.streams[self.key], head.len() + body.len());
        let body = Body::of(body);
        stream.has_regions |= body.is_borrowed;
        stream.log.append_large(Kind::MESSAGE, topic, head, body);
        self.appended(network, len);
    }

    pub fn send_gap(&mut self, count: u64) -> bool {
        let network = &mut *self.reactor.network();
        let has_room = self.make_room(network, 8);
        if has_room {
            network.streams[self.key].log.append_gap(count);
            self.appended(network, 0);
        }
        has_room
    }

    /// Reserves room for a loan. Nothing else is appended until it is sent, so the room stays.
    ///
    /// It holds zeros, or what is left of a message that this topic's subscribers were sent.
    pub fn open_loan(&mut self, topic: u32, len: usize) -> Result<bool, OutOfMemory> {
        let network = &mut *self.reactor.network();
        if !self.make_room(network, len) {
            return Ok(false);
        }
        self.large_loan = None;
        match self.small_loan.get_mut(..len) {
            Some(small) => small.fill(0),
            None => self.large_loan = Some(self.lease(network, topic, len, 0)?),
        }
        Ok(true)
    }

    pub fn loan(&self, len: usize) -> &[u8] {
        (self.large_loan.as_deref()).unwrap_or_else(|| &self.small_loan[..len])
    }

    pub fn loan_mut(&mut self, len: usize) -> &mut [u8] {
        (self.large_loan.as_deref_mut()).unwrap_or_else(|| &mut self.small_loan[..len])
    }

    pub fn send_loan(&mut self, topic: u32, len: usize) {
        let small = self.large_loan.is_none().then(|| &self.small_loan[..len]);
        if self.may_use_fast_path
            && let Some(must_reap) = small.and_then(|bytes| self.send_single(topic, bytes, || ()))
        {
            if must_reap {
                self.reap();
            }
            return;
        }
        let network = &mut *self.reactor.network();
        if small.is_some_and(|bytes| self.send_fast(network, topic, bytes)) {
            return;
        }
        if let Some(large) = self.large_loan.take() {
            return self.append_large(network, topic, &[], large.into_span());
        }
        let log = &mut network.streams[self.key].log;
        log.append(Kind::MESSAGE, topic, len, |body| {
            body.copy_from_slice(&self.small_loan[..len])
        });
        self.appended(network, len);
    }

    #[inline]
    fn make_room(&self, network: &mut Network, len: usize) -> bool {
        network.streams[self.key].make_room(len) || {
            // A batch that fills the log must go, or nothing ever makes room.
            network.streams[self.key].is_backed_up = true;
            network.turn();
            network.streams[self.key].make_room(len)
        }
    }

    #[inline]
    fn appended(&self, network: &mut Network, len: usize) {
        if !network.streams[self.key].backoff.skips_claim(len) {
            self.pass_on(network, len);
        }
    }

    fn pass_on(&self, network: &mut Network, len: usize) {
        let stream = &mut network.streams[self.key];
        // A batch goes early once it is long, so that a dropping log never outruns its cursors.
        let step = stream.node.address.options.ring as u64 / 8;
        let is_long = || {
            let head = stream.log.head().position;
            let unsent = |at| head - at + stream.log.large_bytes_from(at) as u64;
            stream
                .subscriptions
                .iter()
                .any(|each| unsent(each.cursor.at().position) >= step)
        };
        if !self.is_batching || is_long() {
            let was_backed_up = stream.is_backed_up;
            stream.pump(&mut network.fabrics);
            // Room may be just a poll away, and a large message costs far more than one.
            let is_worth_a_poll = stream.is_backed_up && !was_backed_up || len > INLINE_LEN_MAX;
            if self.is_connected_rdma && is_worth_a_poll {
                network.turn();
            } else {
                network.turn_occasionally();
            }
        }
    }

    pub fn has_room(&mut self, len: usize) -> bool {
        self.reactor.network().streams[self.key].make_room(len)
    }

    pub fn set_batching(&mut self, on: bool) {
        (self.is_batching, self.may_use_fast_path) = (on, self.is_connected_rdma && !on);
        self.send_batch();
    }

    /// Sends what a batch has so far.
    pub fn send_batch(&mut self) {
        let network = &mut *self.reactor.network();
        network.streams[self.key].pump(&mut network.fabrics);
        network.turn_occasionally();
    }

    pub fn end_grace(&mut self) {
        let network = &mut *self.reactor.network();
        network.streams[self.key].end_grace(&mut network.fabrics);
    }

    /// Whether the host of every subscriber that is waited for has everything.
    pub fn is_drained(&self) -> bool {
        self.are_links_drained() && self.downstreams.are_reached()
    }

    fn are_links_drained(&self) -> bool {
        (self.reactor.network().undrained(self.key)).all(|each| each.cursor.may_drop)
    }

    /// Delivers what was accepted and, if `cleanly`, the end of the stream. Gives up on
    /// subscribers that take nothing for `linger`.
    pub fn close(mut self, cleanly: bool, linger: Duration) -> Result<()> {
        let listening = self.reactor.network().streams[self.key].listening.take();
        self.reactor.network().cancel(listening);
        if cleanly {
            self.reactor.network().streams[self.key].log.append_end();
        }
        self.send_batch();
        if cleanly && !self.downstreams.all.is_empty() {
            self.drain_links(linger)?;
            (self.downstreams).await_confirmation(linger, |has_moved| {
                self.reactor.wait(Wait::Block, linger, &When(has_moved))
            })?;
        }
        for _ in 0..CLOSE_ATTEMPTS {
            let are_reached = When(|| self.downstreams.are_reached());
            let were_reached = self.reactor.wait(Wait::Block, linger, &are_reached);
            self.drain(linger)?;
            if !were_reached || self.is_drained() {
                break;
            }
        }
        self.downstreams.check_reached(linger)
    }

    fn drain_links(&self, linger: Duration) -> Result<()> {
        let before = Cell::new(self.progress());
        let has_moved = When(|| self.are_links_drained() || self.progress() != before.get());
        while !self.are_links_drained() {
            if !self.reactor.wait(Wait::Block, linger, &has_moved) {
                return Err(self.give_up(linger));
            }
            before.set(self.progress());
        }
        Ok(())
    }

    /// The same, and gives subscribers that asked to be dropped a moment.
    fn drain(&self, linger: Duration) -> Result<()> {
        self.drain_links(linger)?;
        let all_have_it = When(|| self.reactor.network().undrained(self.key).next().is_none());
        let patience = linger.min(Duration::from_nanos(DROPPER_LINGER));
        self.reactor.wait(Wait::Block, patience, &all_have_it);
        Ok(())
    }

    /// Changes whenever any subscriber takes something, or goes.
    fn progress(&self) -> (usize, u64) {
        let network = self.reactor.network();
        let subscriptions = &network.streams[self.key].subscriptions;
        let frames = subscriptions.iter().map(|each| {
            let row = &network.connections[each.connection].row;
            row.get(crate::stats::Counter::FramesSent)
                .wrapping_add(each.cursor.at().position)
        });
        (subscriptions.len(), frames.fold(0, u64::wrapping_add))
    }

    fn give_up(&self, linger: Duration) -> Error {
        let network = &mut *self.reactor.network();
        let members = network.streams[self.key].members_behind(&mut network.fabrics);
        let head = network.streams[self.key].log.head().sequence;
        let stuck: Vec<_> = network
            .undrained(self.key)
            .filter(|each| !each.cursor.may_drop)
            .map(|each| (each.connection, each.sent_until))
            .collect();
        let describe = |(connection, sent_until): &(usize, u64)| {
            let peer = network.connections[*connection].peer(Role::Subscriber, None);
            match head.wrapping_sub(*sent_until) {
                0 => format!("{peer} has not confirmed the last messages"),
                unsent => format!("{peer} was never sent the last {unsent} messages"),
            }
        };
        let lacks = |(count, peer): &(u64, Peer)| format!("{peer} lacks the last {count} messages");
        let mut who: Vec<_> = match members.is_empty() {
            true => stuck.iter().map(describe).collect(),
            false => members.iter().map(lacks).collect(),
        };
        if who.len() > NAMED_MAX {
            let others = who.split_off(NAMED_MAX).len();
            who.push(format!("{others} more are behind"));
        }
        let who = who.join(", and ");
        let message = format!(
            "closed after {linger:?} without progress: {who}; allow longer with `?linger=`"
        );
        Error::new(ErrorKind::TimedOut, message)
    }
}

impl Drop for NetPublisher {
    fn drop(&mut self) {
        self.reactor.network().remove_stream(self.key);
    }
}
