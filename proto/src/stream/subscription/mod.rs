//! Merges any set of sources into messages, gaps, ends and interruptions.

mod changes;
mod slow_path;
mod source_state;
mod view;

use std::collections::VecDeque;

use self::changes::Changes;
use self::source_state::SourceState;
pub use self::view::View;
use super::announcement::Origin;
use super::arrivals::LostSession;
use super::decoder::{Decoder, Delivery};
use super::merge::Merge;
use super::rotation::{POLLED_MAX, Rotation};
use super::session::Session;
use super::source::Source;
use crate::time::{MILLISECOND, Nanos};
use crate::wire::SessionInfo;
use crate::wire::topic::SharedFilter;

/// How many lost relay sessions are remembered, in case they reconnect.
const PARKED_MAX: usize = 1024;

/// How many unreadable mirrors may wait for others to supply their messages.
const UNREADABLE_MAX: usize = 1024;

/// Who consumes a subscription's items.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Consumer {
    /// Any program.
    Application,
    /// The relay with this [mark](super::Relay::mark). It also gets [`Delivery::Opened`] and
    /// [`Delivery::Withdrawn`], and nothing that it has sent itself.
    Relay(u128),
    /// A relay that has been back-pressured for [`BLOCKED_AFTER`]. Relays in a loop may be waiting
    /// for each other, so it keeps reading from relays only, up to [`READ_AHEAD_MAX`] from each.
    BlockedRelay(u128),
}

/// See [`Consumer::BlockedRelay`].
pub const BLOCKED_AFTER: Nanos = 50 * MILLISECOND;
/// See [`Consumer::BlockedRelay`].
pub const READ_AHEAD_MAX: usize = 64 << 20;

/// A subscriber's view of all its sources.
pub struct Subscription<S> {
    sources: Vec<SourceState<S>>,
    /// The one that was read last.
    turn: usize,
    rotation: Rotation,
    /// Whether items or timers may be waiting in `merge`.
    has_pending: bool,
    is_blocked: bool,
    merge: Merge,
    /// Newest first.
    parked: VecDeque<Session>,
    /// Mirrors that could not be read, with their keys, while others may supply their messages.
    unreadable: VecDeque<(u64, Session)>,
    filter: SharedFilter,
    changes: Changes,
    len_max: usize,
    clock: Box<dyn Fn() -> Nanos>,
}

/// How many items a poll has delivered, and may deliver. A handler that stops it lowers the limit.
#[derive(Clone, Copy)]
struct Budget {
    count: usize,
    limit: usize,
}

impl Budget {
    #[inline(always)]
    fn left(self) -> usize {
        self.limit - self.count
    }

    #[inline(always)]
    fn spend(&mut self, count: usize, goes_on: bool) {
        self.count += count;
        if !goes_on {
            self.limit = self.count;
        }
    }
}

impl<S: Source> Subscription<S> {
    /// Messages over `len_max` bytes become gaps. `clock` is read only while one source waits
    /// for another.
    pub fn new(filter: SharedFilter, len_max: usize, clock: Box<dyn Fn() -> Nanos>) -> Self {
        Self {
            sources: Vec::new(),
            turn: 0,
            rotation: Rotation::default(),
            has_pending: false,
            is_blocked: false,
            merge: Merge::default(),
            parked: VecDeque::new(),
            unreadable: VecDeque::new(),
            filter,
            changes: Changes::default(),
            len_max,
            clock,
        }
    }

    /// Says who the next polls are for.
    pub fn set_consumer(&mut self, consumer: Consumer) {
        (self.merge.mark, self.is_blocked) = match consumer {
            Consumer::Application => (0, false),
            Consumer::Relay(mark) => {
                if self.is_blocked {
                    self.sources.iter_mut().for_each(|it| it.read_ahead = 0);
                }
                (mark, false)
            }
            Consumer::BlockedRelay(mark) => (mark, true),
        };
        self.has_pending |= self.is_blocked;
    }

    /// Whether to [`add`](Self::add) now. Sources whose publishers have gone are first read to
    /// their end, so that a restarted publisher's messages do not mix with its predecessor's.
    pub fn takes_sources(&self) -> bool {
        self.merge.items.is_empty() && !self.sources.iter().any(|it| it.source.is_gone())
    }

    /// Reads `source` from now on.
    pub fn add(&mut self, info: SessionInfo, source: S) {
        self.rotation.add(self.sources.len(), source.slot());
        let decoder = Decoder::new(self.filter.clone(), 0, self.len_max);
        let key = self.next_key(info);
        self.merge.relays += usize::from(info.is_relay);
        let mut state = SourceState {
            source,
            decoder: decoder.with_announcements(info.is_relay),
            is_fast: false,
            origin: Origin::of(info.id),
            offset: 0,
            key,
            info,
            session: None,
            hold: None,
            is_dormant: false,
            kept: None,
            is_unread: info.is_relay,
            has_ended: false,
            closing: None,
            read_ahead: 0,
        };
        state.report(&mut self.merge);
        // Most have one source, and a process may have thousands of them.
        (self.sources).reserve_exact(usize::from(self.sources.is_empty()));
        self.sources.push(state);
        self.await_confirmation(self.sources.len() - 1);
    }

    /// Numbers a new source. A mirror counts as live from here on, before anything of it is read.
    fn next_key(&mut self, info: SessionInfo) -> u64 {
        self.merge.newest += 1;
        if let Some(mirror) = info.mirror {
            let (key, origin) = (self.merge.newest, Origin::of(mirror.stream));
            self.merge.expect(key, info.id, origin, mirror.first);
            self.has_pending = true;
        }
        self.merge.newest
    }

    /// Reports a session that could not be read.
    pub fn add_lost(&mut self, lost_session: LostSession) {
        let mut session = self.start_session(lost_session.info, lost_session.first);
        session.lose_until(lost_session.end);
        session.close(lost_session.has_ended);
        let key = self.next_key(lost_session.info);
        if lost_session.info.mirror.is_some() && self.unreadable.len() < UNREADABLE_MAX {
            self.merge.events.clear();
            return self.unreadable.push_back((key, session));
        }
        self.apply_lost(key, &mut session, false);
        self.merge.has_any_finished |= lost_session.has_ended;
        self.has_pending = true;
        self.park(session, lost_session.has_ended);
    }

    /// Gives the merge the steps of a session that has no source, as far as it will take them.
    fn apply_lost(&mut self, key: u64, session: &mut Session, may_wait: bool) {
        while let Some(step) = session.steps.front() {
            self.share(step.origin.stream, key);
            if !(self.merge).step(key, step, &mut |_| may_wait, &self.clock) {
                break;
            }
            session.steps.pop_front();
        }
        self.merge.events.clear();
    }

    #[cold]
    fn retry_unreadable(&mut self) {
        let mut unreadable = std::mem::take(&mut self.unreadable);
        loop {
            let before = unreadable.len();
            unreadable.retain_mut(|(key, session)| {
                self.apply_lost(*key, session, true);
                !session.steps.is_empty()
            });
            if unreadable.len() == before {
                break self.unreadable = unreadable;
            }
        }
    }

    fn start_session(&mut self, info: SessionInfo, next: u64) -> Session {
        let known = self.parked.iter().position(|it| it.info.id == info.id);
        match known.and_then(|index| self.parked.remove(index)) {
            Some(mut session) => {
                session.resume(next);
                session
            }
            None => Session::new(info, next),
        }
    }

    /// A plain session needs no memory but its stream's.
    fn park(&mut self, session: Session, has_ended: bool) {
        if session.info.is_relay && !has_ended {
            self.parked.truncate(PARKED_MAX - 1);
            self.parked.push_front(session);
        }
    }

    /// Takes a stream off the fast path before source `key` brings it too.
    fn share(&mut self, stream: u64, key: u64) {
        if let Some(other) = self.merge.only_source(stream).filter(|other| *other != key)
            && let Some(state) = self.sources.iter_mut().find(|it| it.key == other)
        {
            state.sync(&mut self.merge);
            state.is_fast = false;
        }
    }

    /// Hands up to `limit` items to `deliver`, and returns how many.
    #[inline(always)]
    pub fn poll(&mut self, limit: usize, mut deliver: impl FnMut(&Origin, Delivery<'_>)) -> usize {
        self.poll_while(limit, |origin, item| {
            deliver(origin, item);
            true
        })
    }

    /// The same, but it stops once `deliver` returns false.
    #[inline(always)]
    pub fn poll_while(
        &mut self,
        limit: usize,
        mut deliver: impl FnMut(&Origin, Delivery<'_>) -> bool,
    ) -> usize {
        let mut budget = Budget { count: 0, limit };
        if let [only] = &mut self.sources[..]
            && only.is_fast
            && !self.has_pending
            && (only.run(&mut budget, &mut deliver) || budget.count == budget.limit)
        {
            return budget.count;
        }
        budget.count + self.poll_each(budget.left(), deliver)
    }

    #[inline(never)]
    fn poll_each(
        &mut self,
        limit: usize,
        mut deliver: impl FnMut(&Origin, Delivery<'_>) -> bool,
    ) -> usize {
        let (budget, deliver) = (&mut Budget { count: 0, limit }, &mut deliver);
        if self.has_pending {
            self.deliver_pending(budget, deliver);
            if self.is_blocked {
                self.read_ahead(budget, deliver);
                return budget.count;
            }
        }
        if self.is_crowded() {
            self.poll_rotation(budget, deliver);
            return budget.count;
        }
        for _ in 0..self.sources.len() {
            self.turn = if self.turn + 1 < self.sources.len() {
                self.turn + 1
            } else {
                0
            };
            self.read_current(budget, deliver);
            if budget.left() == 0 || self.sources.is_empty() {
                break;
            }
        }
        budget.count
    }

    #[inline(never)]
    fn poll_rotation(
        &mut self,
        budget: &mut Budget,
        deliver: &mut impl FnMut(&Origin, Delivery<'_>) -> bool,
    ) {
        for _ in 0..self.rotation.len() {
            let Some(index) = self.rotation.current().filter(|_| budget.left() > 0) else {
                break;
            };
            if let Some(upcoming) = self.rotation.upcoming() {
                self.sources[upcoming].source.prefetch();
            }
            let (sources, count) = (self.sources.len(), budget.count);
            self.turn = index;
            self.read_current(budget, deliver);
            if self.sources.len() == sources {
                let has_no_slot = || self.sources[index].source.slot().is_none();
                (self.rotation).advance(budget.count > count || has_no_slot());
            }
        }
    }

    /// Gives one source its turn.
    #[inline(always)]
    fn read_current(
        &mut self,
        budget: &mut Budget,
        deliver: &mut impl FnMut(&Origin, Delivery<'_>) -> bool,
    ) {
        let mut steps = 0;
        loop {
            let state = &mut self.sources[self.turn];
            if state.is_fast && (state.run(budget, deliver) || budget.left() == 0)
                || !self.take_turn(budget, &mut steps, deliver)
            {
                break;
            }
        }
    }

    #[cold]
    fn read_ahead(
        &mut self,
        budget: &mut Budget,
        deliver: &mut dyn FnMut(&Origin, Delivery<'_>) -> bool,
    ) {
        for index in (0..self.sources.len()).rev() {
            let state = &self.sources[index];
            let (key, mut len, mut steps) = (state.key, state.read_ahead, 0);
            if !state.info.is_relay || len >= READ_AHEAD_MAX {
                continue;
            }
            let mut count = |origin: &Origin, item: Delivery<'_>| {
                len += 256;
                if let Delivery::Message { bytes, .. } = item {
                    len += bytes.len();
                }
                deliver(origin, item)
            };
            self.turn = index;
            while self.take_turn(budget, &mut steps, &mut count) {}
            if let Some(state) = self.sources.get_mut(index).filter(|it| it.key == key) {
                state.read_ahead = len;
            }
        }
        self.has_pending = true;
    }

    /// Whether a poll has something to do now.
    #[inline]
    pub fn is_ready(&self) -> bool {
        let is_ready = |state: &SourceState<S>| match state.is_fast {
            true => state.source.is_ready(),
            false => self.is_ready_slow(state),
        };
        self.has_pending && !self.merge.items.is_empty()
            || match &self.sources[..] {
                [only] => is_ready(only),
                _ => self.polled_states().any(is_ready),
            }
    }

    fn is_ready_slow(&self, state: &SourceState<S>) -> bool {
        match (state.next_step(), state.hold) {
            (Some(step), Some((progress, ..))) => !self.merge.holds(state.key, step, progress),
            (Some(_), None) => true,
            (None, _) => state.closing.is_some() || state.kept.is_some() || state.source.is_ready(),
        }
    }

    /// When a poll next has something to do, whatever its sources bring.
    pub fn due(&self) -> Option<Nanos> {
        let holds = self.polled_states().filter_map(|it| Some(it.hold?.1));
        holds.chain(self.merge.due()).min()
    }

    /// Whether some stream has finished, none is open, and nothing waits to be read.
    pub fn is_done(&self) -> bool {
        let may_open = |it: &SourceState<S>| {
            !it.has_ended && (it.session.is_none() || it.hold.is_some() || it.source.is_ready())
        };
        (self.merge.has_any_finished && self.merge.open == 0 && self.merge.items.is_empty())
            && !self.sources.iter().any(may_open)
    }

    /// Whether no stream is interrupted at present, and no mirror has been in conflict.
    pub fn is_complete(&self) -> bool {
        self.merge.interrupted == 0 && !self.merge.has_conflict
    }

    /// Whether a mirror has been in conflict.
    pub fn has_conflict(&self) -> bool {
        self.merge.has_conflict
    }

    /// Whether it has so many sources that its fabric must [park](Self::park_quiet) and
    /// [unpark](Self::unpark) them before each poll.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.sources.len() > POLLED_MAX
    }

    /// Offers `park` the sources that have long had nothing. If it returns true, the source has
    /// nothing now, and gets no turn until its slot is unparked.
    pub fn park_quiet(&mut self, mut park: impl FnMut(&S, usize) -> bool) {
        let mut rotation = std::mem::take(&mut self.rotation);
        rotation.park_quiet(|index| {
            let state = &self.sources[index];
            let is_idle = state.is_fast || state.hold.is_none() && !self.is_ready_slow(state);
            (state.source.slot()).filter(|slot| is_idle && park(&state.source, *slot))
        });
        self.rotation = rotation;
    }

    /// Gives turns again to the source that is parked under `slot`, if one is.
    #[inline]
    pub fn unpark(&mut self, slot: usize) {
        self.rotation.unpark(slot);
    }

    /// The source that is parked under `slot`.
    pub fn parked(&self, slot: usize) -> Option<&S> {
        Some(&self.sources[self.rotation.parked(slot)?].source)
    }

    /// The sources that are not parked.
    pub fn polled(&self) -> impl Iterator<Item = &S> {
        self.polled_states().map(|state| &state.source)
    }

    #[inline]
    fn polled_states(&self) -> impl Iterator<Item = &SourceState<S>> {
        let few = self.sources.get(..).filter(|_| !self.is_crowded());
        let many = self.rotation.polled().map(|index| &self.sources[index]);
        few.unwrap_or_default().iter().chain(many)
    }

    /// Whether there is just one source, a plain session, and its messages need no merging.
    pub fn has_fast_path(&self) -> bool {
        !self.has_pending && matches!(&self.sources[..], [it] if it.is_fast && !it.info.is_relay)
    }

    /// The first source, with its decoder and its stream, for a fabric's own fast path. That may be
    /// used while [`Subscription::has_fast_path`] holds.
    #[inline(always)]
    pub fn first(&mut self) -> Option<(&mut S, &mut Decoder, &Origin)> {
        let state = self.sources.first_mut()?;
        Some((&mut state.source, &mut state.decoder, &state.origin))
    }

    /// Whether [`Subscription::first`] has one.
    #[inline(always)]
    pub fn has_sources(&self) -> bool {
        !self.sources.is_empty()
    }
}
