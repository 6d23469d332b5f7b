//! The application's end of a subscription on a network.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use verbus_proto::stream::decoder::{Bindings, Decoder, Delivery};
use verbus_proto::stream::{Change, Counted, Origin, Read, Source};
use verbus_proto::wire::fragment::Assembled;
use verbus_proto::wire::record::{HEADER_LEN, Header, Malformed};
use verbus_proto::wire::topic::Topic;

use super::frames::Frames;
use super::reassembly::Reassembly;
use crate::config::Address;
use crate::error::{Error, Result, protocol};
use crate::link::{FAST_PATH_LEN, FastPath};
use crate::session::reactor::Reactor;
use crate::state::node::NodeState;
use crate::state::subscription::{Merged, SourceCounters, report_restart};
use crate::stats::Counter;

/// A copy of a short message, which lets its receive go back before the application sees it.
#[repr(align(16))]
struct Short([u8; FAST_PATH_LEN - HEADER_LEN]);

impl Short {
    /// Takes the first `len` bytes or more. Pieces of fixed lengths up to 128 need no call.
    #[inline(always)]
    fn fill(&mut self, bytes: &[u8], len: usize) -> &[u8] {
        self.0[..32].copy_from_slice(&bytes[..32]);
        if len > 32 {
            self.0[32..128].copy_from_slice(&bytes[32..128]);
            if len > 128 {
                self.0[128..].copy_from_slice(&bytes[128..]);
            }
        }
        &self.0[..len]
    }
}

pub(crate) struct NetSubscriber {
    pub merged: Merged<LinkSource>,
    reactor: Rc<Reactor>,
    intake: usize,
    /// During this epoch of the network, the next frame is still in its link's queue. Set only
    /// while the subscription allows the fast path, and its source has a [`FastPath`].
    pub fast_path_epoch: Option<u64>,
}

impl NetSubscriber {
    /// Starts dialling or listening, and returns the port too.
    pub fn open(
        reactor: &Rc<Reactor>,
        address: &Address,
        merged: Merged<LinkSource>,
    ) -> Result<(Self, u16)> {
        let (intake, port) = reactor.network().open_intake(address, &merged)?;
        let subscriber = Self {
            merged,
            reactor: Rc::clone(reactor),
            intake,
            fast_path_epoch: None,
        };
        Ok((subscriber, port))
    }

    #[inline(always)]
    pub fn poll(
        &mut self,
        limit: usize,
        deliver: &mut impl FnMut(&Origin, Delivery<'_>) -> bool,
    ) -> usize {
        match self.fast_path_epoch {
            Some(epoch) if limit > 0 => {
                let mut has_turned = false;
                match self.poll_fast(epoch, &mut has_turned, deliver) {
                    true => 1,
                    false => self.poll_after_miss(limit, has_turned, deliver),
                }
            }
            _ => self.poll_frames(limit, false, deliver),
        }
    }

    /// Cold, so that the fast path's checks count as likely to pass and its values keep their registers.
    #[cold]
    #[inline(never)]
    fn poll_after_miss(
        &mut self,
        limit: usize,
        has_turned: bool,
        deliver: &mut impl FnMut(&Origin, Delivery<'_>) -> bool,
    ) -> usize {
        self.poll_frames(limit, has_turned, deliver)
    }

    /// Delivers a single short message straight from its completion, and returns whether it did.
    #[inline(always)]
    fn poll_fast(
        &mut self,
        epoch: u64,
        has_turned: &mut bool,
        deliver: &mut impl FnMut(&Origin, Delivery<'_>) -> bool,
    ) -> bool {
        let Some(mut network) = self.reactor.try_network().filter(|it| it.epoch() == epoch) else {
            return false;
        };
        // SAFETY: `fast_path_epoch` vouches for it. The hint spares a test that is otherwise kept.
        let (source, inbound, origin) = unsafe {
            std::hint::assert_unchecked(self.merged.subscription.has_sources());
            self.merged.subscription.first().unwrap_unchecked()
        };
        let LinkSource {
            fast_path,
            counters,
            progress,
            short,
            lacks_progress_thread,
            ..
        } = source;
        // SAFETY: as above. The source has not closed its link, and we are inside the network.
        let received = unsafe {
            fast_path.as_mut().unwrap_unchecked().receive(
                #[inline(always)]
                move |frame, len| {
                    let (header, body) = frame.split_first_chunk()?;
                    let header = Header(u64::from_le_bytes(*header));
                    let (topic, sequence, len) = { inbound }.take_fast(header, len)?;
                    progress.store(sequence.wrapping_add(1), Ordering::Relaxed);
                    counters.row.count_received(1, len);
                    Some((topic, sequence, { short }.fill(body, len)))
                },
            )
        };
        let Some(((topic, sequence, bytes), is_turn_due)) = received else {
            network.turn();
            *has_turned = true;
            return false;
        };
        drop(network);
        let message = Delivery::Message {
            topic,
            sequence,
            bytes,
        };
        deliver(origin, message);
        if is_turn_due | *lacks_progress_thread {
            self.replenish();
        }
        true
    }

    #[cold]
    fn replenish(&mut self) {
        let mut network = self.reactor.network();
        let source = self.merged.subscription.first();
        let fast_path = source.and_then(|(only, ..)| only.fast_path.as_mut());
        // SAFETY: the source has not closed its link, and we are inside the network.
        let is_done = fast_path.is_some_and(|it| unsafe { it.replenish() });
        network.turn_after_fast_path(!is_done);
        if self.fast_path_epoch != Some(network.epoch()) {
            drop(network);
            self.prepare_fast_path();
        }
    }

    #[inline]
    fn prepare_fast_path(&mut self) {
        let subscription = &mut self.merged.subscription;
        self.fast_path_epoch = match (subscription.has_fast_path(), subscription.first()) {
            (true, Some((only, inbound, _)))
                if only.fast_path.is_some() && inbound.can_take_fast() && only.is_idle() =>
            {
                only.frames.dry_during()
            }
            _ => None,
        };
    }

    #[inline(never)]
    fn poll_frames(
        &mut self,
        limit: usize,
        has_turned: bool,
        deliver: &mut impl FnMut(&Origin, Delivery<'_>) -> bool,
    ) -> usize {
        self.fast_path_epoch = None;
        let has_frames = !has_turned && self.merged.subscription.is_ready();
        let mut network = self.reactor.network();
        match (has_turned, has_frames) {
            (true, _) => {}
            (_, true) => network.turn_occasionally(),
            _ => _ = network.turn(),
        }
        let has_news = network.intakes[self.intake].has_news;
        drop(network);
        if has_news {
            self.take_news();
        }
        let items = self.merged.poll(limit, deliver);
        self.prepare_fast_path();
        items
    }

    #[inline]
    pub fn has_arrivals(&self) -> bool {
        !self.reactor.network().intakes[self.intake]
            .arrivals
            .is_empty()
    }

    /// Whether a poll would adopt a source, unpark one, or announce a change.
    #[inline]
    pub fn has_new_input(&self) -> bool {
        let has_news = self.reactor.network().intakes[self.intake].has_news;
        let has_unparked = || !(self.reactor.network().intakes[self.intake].unparked).is_empty();
        has_news
            && (has_unparked()
                || self.can_end_stale_sessions()
                || self.has_arrivals() && self.merged.subscription.takes_sources())
    }

    #[cold]
    fn take_news(&mut self) {
        if self.has_arrivals() {
            self.adopt();
        }
        if self.can_end_stale_sessions() {
            self.merged.subscription.end_stale_sessions();
        }
        let (subscription, reactor) = (&mut self.merged.subscription, &self.reactor);
        subscription.park_quiet(|source, key| {
            !source.is_ready() && reactor.network().park(self.intake, key)
        });
        let intake = &mut reactor.network().intakes[self.intake];
        (intake.unparked.drain(..)).for_each(|key| subscription.unpark(key));
        let is_crowded = subscription.is_crowded();
        intake.has_news = self.merged.settle() || is_crowded || !intake.arrivals.is_empty();
        intake.has_news |= self.merged.subscription.awaits_stale_sessions();
    }

    pub fn change(&mut self, change: Change<'_>) {
        self.fast_path_epoch = None;
        let mut network = self.reactor.network();
        network.send_change(self.intake, change);
        let has_stale_sessions = network.has_stale_sessions(self.intake);
        network.intakes[self.intake].has_news |= has_stale_sessions;
        drop(network);
        self.merged
            .subscription
            .change(change.pattern, has_stale_sessions);
    }

    /// Whether a change waits only for sessions that have since been adopted, or have failed.
    #[inline]
    fn can_end_stale_sessions(&self) -> bool {
        self.merged.subscription.awaits_stale_sessions()
            && !self.reactor.network().has_stale_sessions(self.intake)
    }

    #[cold]
    fn adopt(&mut self) {
        let node = Arc::clone(&self.merged.listed.node);
        let overlaps = || {
            self.reactor.network().intakes[self.intake]
                .arrivals
                .promote_overlapping()
        };
        while self.merged.subscription.takes_sources() || overlaps() {
            let Some(arrival) = self.reactor.network().next_session(self.intake) else {
                return;
            };
            let open = |connection| LinkSource::new(&self.reactor, &node, connection);
            self.merged.adopt(arrival, open);
        }
    }
}

impl Drop for NetSubscriber {
    fn drop(&mut self) {
        self.reactor.network().remove_intake(self.intake);
    }
}

/// A link from a publisher, as a source of the subscription.
pub(crate) struct LinkSource {
    frames: Frames,
    /// `None` in a group, where frames may be missing and the decoder joins the parts.
    long: Option<Reassembly>,
    counters: SourceCounters,
    /// Kept at the first message that the application has not had.
    progress: Arc<AtomicU64>,
    /// It goes with the source, which alone closes the link.
    fast_path: Option<FastPath>,
    /// These two are here so that the fast path needs no pointer to the subscriber as well.
    short: Short,
    lacks_progress_thread: bool,
    /// The first message, until that has been said.
    first: Option<u64>,
    /// Why it has nothing more.
    cause: Option<Error>,
}

impl LinkSource {
    fn new(reactor: &Rc<Reactor>, node: &Arc<NodeState>, connection: usize) -> Self {
        let network = reactor.network();
        let session = network.connections[connection].session.as_ref();
        let session = session.expect("it was queued as one");
        let (first, progress) = (session.first, Arc::clone(&session.progress));
        drop(network);
        let frames = Frames::new(reactor, connection);
        Self {
            counters: SourceCounters::new(node, frames.row()),
            fast_path: frames.fast_path(),
            long: (!node.address.scheme.is_group()).then(|| Reassembly::new(&frames)),
            frames,
            progress,
            short: Short([0; FAST_PATH_LEN - HEADER_LEN]),
            lacks_progress_thread: !node.address.options.driver,
            first: Some(first),
            cause: None,
        }
    }

    /// Whether it is not in the middle of a long message.
    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.long.as_ref().is_none_or(Reassembly::is_idle)
    }
}

impl Source for LinkSource {
    #[inline(always)]
    fn run(
        &mut self,
        inbound: &mut Decoder,
        limit: usize,
        mut deliver: impl FnMut(&Topic, u64, &[u8]) -> bool,
    ) -> (usize, bool) {
        if !self.is_idle() {
            return (0, false);
        }
        let (mut count, mut len, mut is_dry) = (0, 0, false);
        let mut goes_on = true;
        while count < limit && goes_on {
            let Ok(unread) = self.frames.unread() else {
                break;
            };
            let Some((bytes, at)) = unread else {
                is_dry = true;
                break;
            };
            let ran = inbound.run(
                bytes,
                at,
                limit - count,
                #[inline(always)]
                |topic, number, bytes| {
                    goes_on = deliver(topic, number, bytes);
                    goes_on
                },
            );
            (count, len) = (count + ran.0, len + ran.1);
            if (*at as usize) < bytes.len() {
                break;
            }
        }
        self.frames.pause();
        self.progress.store(inbound.next, Ordering::Relaxed);
        self.counters.row.count_received(count, len);
        (count, is_dry)
    }

    #[inline]
    fn read(&mut self, bindings: &mut Bindings) -> Read<'_> {
        if let Some(first) = self.first.take() {
            return Read::Start { owed: first, first };
        }
        let next = match &mut self.long {
            Some(long) => long.next(&mut self.frames, |topic| bindings.wanted(topic).is_some()),
            None => self.frames.next().map(|it| it.map(Assembled::Whole)),
        };
        match next {
            Ok(Some(Assembled::Whole(record))) => Read::Record(record),
            Ok(Some(Assembled::TooLarge(start, len) | Assembled::OutOfMemory(start, len))) => {
                Read::TooLarge(start, len)
            }
            Ok(Some(Assembled::Incomplete)) => Read::Part,
            Ok(None) => Read::Empty,
            Err(cause) => {
                self.cause = Some(cause);
                Read::Broken(None)
            }
        }
    }

    #[inline]
    fn count(&mut self, counted: Counted) {
        self.counters.count(counted);
    }

    fn progress(&mut self, next: u64, has_ended: bool) {
        self.frames.pause();
        self.long.iter_mut().for_each(Reassembly::pause);
        if self.first.is_none() {
            self.progress.store(next, Ordering::Relaxed);
        }
        // At once, since the application may now exit without another call.
        if has_ended {
            let mut network = self.frames.reactor.network();
            network.report_progress(self.frames.connection);
        }
    }

    #[inline]
    fn is_ready(&self) -> bool {
        let is_ready = |long: &Reassembly| long.is_ready(&self.frames);
        self.first.is_some()
            || (self.long.as_ref()).map_or_else(|| self.frames.is_ready(), is_ready)
    }

    fn slot(&self) -> Option<usize> {
        Some(self.frames.connection)
    }

    fn last_change(&self) -> u32 {
        let network = self.frames.reactor.network();
        let changes = network.connections[self.frames.connection].changes.as_ref();
        changes.map_or(0, |it| it.queue.last())
    }

    fn is_gone(&self) -> bool {
        let network = self.frames.reactor.network();
        network.connections[self.frames.connection].down.is_some()
    }

    fn close(mut self, has_ended: bool, fault: Option<Malformed>) {
        let cause = fault.map(protocol).or(self.cause.take());
        self.cause = cause.filter(|_| !has_ended);
        let network = self.frames.reactor.network();
        let session = network.connections[self.frames.connection].session.as_ref();
        if let Some((info, Some(successor))) = session.map(|it| (it.info, it.successor))
            && (!info.is_relay && info.mirror.is_none())
        {
            self.counters.row.add(Counter::Reconnects, 1);
            report_restart(&self.counters.node, info.id, successor);
        }
    }
}

impl Drop for LinkSource {
    fn drop(&mut self) {
        let is_leaving = self.cause.is_none();
        self.long = None;
        self.frames.finish(self.cause.take());
        let mut network = self.frames.reactor.network();
        network.close_session(self.frames.connection, is_leaving);
    }
}
