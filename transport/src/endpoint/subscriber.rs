//! A subscriber, on any fabric.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use verbus_mempool::user::Span;
pub use verbus_proto::stream::Origin;
pub use verbus_proto::stream::decoder::Delivery;
use verbus_proto::stream::{Change, Consumer, View};
use verbus_proto::wire::topic::{Filter, PATTERNS_MAX, check_pattern};

use super::history::{HistorySubscriber, Start};
use super::node::check;
use crate::error::{Error, ErrorKind, Result};
use crate::events::Event;
use crate::runtime::clock::earlier;
use crate::runtime::notifier::Notifier;
use crate::session::NetSubscriber;
use crate::session::reactor::{Reactor, Ready};
use crate::shm::ShmSubscriber;
use crate::state::receives::{Placed, Receives};
use crate::util::random_id;

#[allow(
    clippy::large_enum_variant,
    reason = "boxing would cost a network a load on every poll"
)]
// A tag of its own takes fewer instructions to test than a niche.
#[repr(u8)]
pub(crate) enum StreamReceiver {
    Shm(ShmSubscriber),
    Net(NetSubscriber),
    History(Box<HistorySubscriber>),
}

/// Receives the streams at one address.
pub struct Subscriber {
    pub(crate) receiver: StreamReceiver,
    reactor: Rc<Reactor>,
    /// Stands for its patterns in what a relay passes on.
    scope: u64,
    is_forwarded: bool,
    /// `None` until memory is posted.
    receives: Option<Arc<Receives>>,
}

/// Evaluates `$body` with `$it` as the subscriber of whichever fabric, or `$other` if it has archives.
macro_rules! on_either {
    ($receiver:expr, $it:ident => $body:expr, $other:expr) => {
        match $receiver {
            StreamReceiver::Shm($it) => $body,
            StreamReceiver::Net($it) => $body,
            StreamReceiver::History($it) => $other,
        }
    };
}

#[inline(always)]
fn unplaced(
    mut deliver: impl FnMut(&Origin, Delivery<'_>, Option<&Placed>) -> bool,
) -> impl FnMut(&Origin, Delivery<'_>) -> bool {
    #[inline(always)]
    move |origin, delivery| deliver(origin, delivery, None)
}

impl Subscriber {
    pub(crate) fn new(receiver: StreamReceiver, reactor: &Rc<Reactor>) -> Self {
        let mut this = Self {
            scope: 0,
            receiver,
            reactor: Rc::clone(reactor),
            is_forwarded: false,
            receives: None,
        };
        this.scope = this.with_filter(Filter::scope);
        this
    }

    fn with_filter<T>(&self, read: impl FnOnce(&Filter) -> T) -> T {
        on_either!(&self.receiver, it => read(&it.merged.filter.read()), read(it.catch_up.filter()))
    }

    /// Adds a pattern, or removes one.
    pub fn change(&mut self, pattern: &str, is_added: bool) -> Result<()> {
        check("pattern", pattern, check_pattern)?;
        let change = Change { pattern, is_added };
        if let Some(message) = self.with_filter(|it| self.objection_to(it, change)) {
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        // No one set of patterns describes what it delivers any more.
        self.scope = random_id();
        // First, since the progress thread may begin a handshake at any time.
        on_either!(&self.receiver, _it => _it.merged.filter.apply(pattern, is_added), ());
        match &mut self.receiver {
            StreamReceiver::Shm(it) => it.merged.subscription.change(pattern, false),
            StreamReceiver::Net(it) => it.change(change),
            StreamReceiver::History(it) => it.change(pattern, is_added)?,
        }
        Ok(())
    }

    /// Whether `topic` fits one of its patterns.
    pub fn matches(&self, topic: &str) -> bool {
        self.with_filter(|it| it.wants(topic))
    }

    fn objection_to(&self, filter: &Filter, change: Change<'_>) -> Option<String> {
        let Change { pattern, is_added } = change;
        Some(match is_added {
            _ if self.is_forwarded => "a relay has announced this subscriber's patterns, so they \
                cannot change; forward a second subscriber"
                .into(),
            true if !filter.has_room_for(pattern) => format!(
                "the subscriber has its limit of {PATTERNS_MAX} patterns; remove one, or use a wildcard"
            ),
            false if !filter.contains(pattern) => format!(
                "the subscriber has no pattern {pattern:?}; remove a pattern just as it was added"
            ),
            _ => return None,
        })
    }

    /// Hands up to `limit` items to `deliver`, until that returns false. Returns how many.
    #[inline]
    pub fn poll(
        &mut self,
        limit: usize,
        mut deliver: impl FnMut(&Origin, Delivery<'_>) -> bool,
    ) -> usize {
        // By value, or the other fabrics' handlers would have to live in memory.
        #[cold]
        #[inline(never)]
        fn poll_history(
            it: &mut HistorySubscriber,
            limit: usize,
            mut deliver: impl FnMut(&Origin, Delivery<'_>) -> bool,
        ) -> usize {
            it.poll(limit, &mut deliver)
        }
        on_either!(&mut self.receiver, it => it.poll(limit, &mut deliver), poll_history(it, limit, deliver))
    }

    /// Posts memory for a message. From now on only [`Subscriber::poll_placing`] may poll.
    pub fn receive_into(&mut self, id: u64, header_len: usize, span: Span) -> Result<()> {
        if self.is_forwarded {
            let message = "a relay forwards from this subscriber; receive into regions on another";
            return Err(Error::new(ErrorKind::InUse, message));
        }
        let shared =
            || on_either!(&self.receiver, _it => Arc::clone(&_it.merged.receives), Arc::default());
        (self.receives.get_or_insert_with(shared)).post(id, header_len, span)?;
        self.reactor.drive();
        Ok(())
    }

    /// Its posted memory, if it has ever had any.
    #[inline(always)]
    pub fn receives(&self) -> Option<&Receives> {
        self.receives.as_deref()
    }

    /// Drops the memory that is posted, and returns how many spans.
    pub fn cancel_receives(&self) -> usize {
        (self.receives.as_ref()).map_or(0, |it| self.reactor.cancel_receives(it))
    }

    /// As [`Subscriber::poll`], and puts messages in the posted memory.
    #[inline(always)]
    pub fn poll_placing(
        &mut self,
        limit: usize,
        deliver: impl FnMut(&Origin, Delivery<'_>, Option<&Placed>) -> bool,
    ) -> usize {
        // By value, as in `poll`.
        #[cold]
        #[inline(never)]
        fn poll_slowly(
            this: &mut Subscriber,
            limit: usize,
            mut deliver: impl FnMut(&Origin, Delivery<'_>, Option<&Placed>) -> bool,
        ) -> usize {
            this.poll_and_place(limit, &mut deliver)
        }
        match (&mut self.receiver, &self.receives) {
            (StreamReceiver::Shm(it), None) => it.poll(limit, &mut unplaced(deliver)),
            (StreamReceiver::Net(it), None) => it.poll(limit, &mut unplaced(deliver)),
            _ => poll_slowly(self, limit, deliver),
        }
    }

    fn poll_and_place(
        &mut self,
        limit: usize,
        deliver: &mut dyn FnMut(&Origin, Delivery<'_>, Option<&Placed>) -> bool,
    ) -> usize {
        let row = on_either!(&self.receiver, it => &it.merged.listed.row, &it.listed.row);
        let posted = self.receives.clone().map(|it| (it, row.clone()));
        self.poll(limit, |origin, mut delivery| {
            let Some((receives, row)) = &posted else {
                return deliver(origin, delivery, None);
            };
            let mut placed = None;
            if let Delivery::Message { bytes, .. } = &mut delivery {
                (*bytes, placed) = receives.place(bytes, row);
            }
            deliver(origin, delivery, placed.as_ref()) && receives.goes_on_after(placed)
        })
    }

    /// Says who the next polls are for. Returns the scope of its patterns.
    pub(crate) fn set_consumer(&mut self, consumer: Consumer) -> u64 {
        if let (StreamReceiver::Net(it), Consumer::BlockedRelay(_)) = (&mut self.receiver, consumer)
        {
            it.fast_path_epoch = None;
        }
        self.tell_openings(consumer);
        self.is_forwarded = true;
        self.scope
    }

    /// The same for a consumer that may still change the patterns.
    pub(super) fn tell_openings(&mut self, consumer: Consumer) {
        on_either!(&mut self.receiver, _it => _it.merged.subscription.set_consumer(consumer), ());
    }

    fn history(&self) -> Option<&HistorySubscriber> {
        on_either!(&self.receiver, _it => None, Some(_it))
    }

    /// Where a later subscriber goes on just after everything that this one has handed over.
    pub fn checkpoint(&self) -> Result<Start> {
        let message = "only a subscriber with archives has a checkpoint; give it some";
        let history = self
            .history()
            .ok_or_else(|| Error::new(ErrorKind::Invalid, message));
        Ok(history?.checkpoint())
    }

    /// Whether it is not reading history.
    pub fn is_caught_up(&self) -> bool {
        self.history().is_none_or(|it| it.catch_up.is_caught_up())
    }

    /// The scope with which a stream comes to a subscriber with archives.
    pub fn scope(&self, stream: u64) -> u64 {
        self.history().map_or(0, |it| it.catch_up.scope(stream))
    }

    pub(super) fn view(&mut self) -> Option<&mut dyn View> {
        on_either!(&mut self.receiver, _it => Some(&mut _it.merged.subscription), None)
    }

    /// A bit for each place of its list that is known never to have brought a stream.
    pub fn silent_places(&self) -> u64 {
        on_either!(&self.receiver, it => it.merged.places.unheard(), it.silent_places())
    }

    pub(super) fn has_conflict(&self) -> bool {
        on_either!(&self.receiver, _it => _it.merged.subscription.has_conflict(), false)
    }

    /// Warns that the caller has had to make a gap of a message that it was handed.
    pub fn report_loss(&self, cause: Error) {
        let node = on_either!(&self.receiver, it => &it.merged.listed.node, &it.listed.node);
        node.report(Event::Warning(cause.at(&node.address)));
    }

    /// See [`verbus_proto::stream::Subscription::is_done`]. A list also waits for each place.
    pub fn is_done(&self) -> bool {
        on_either!(&self.receiver, it => it.merged.is_done() && !it.has_arrivals(), it.is_done())
    }

    /// See [`verbus_proto::stream::Subscription::is_complete`].
    pub fn is_complete(&self) -> bool {
        on_either!(&self.receiver, it => it.merged.subscription.is_complete(), it.is_complete())
    }

    /// The thread's reactor.
    pub fn reactor(&self) -> &Reactor {
        &self.reactor
    }
}

impl Ready for Subscriber {
    fn is_ready(&self) -> bool {
        on_either!(&self.receiver, it => it.merged.subscription.is_ready() || it.has_new_input(), it.is_ready())
    }

    fn request_wake(&self, on: bool) -> bool {
        match &self.receiver {
            StreamReceiver::Shm(it) => it.request_wake(on),
            StreamReceiver::Net(_) => false,
            StreamReceiver::History(it) => it.request_wake(on),
        }
    }

    fn ready_at(&self) -> Option<Instant> {
        match &self.receiver {
            StreamReceiver::Shm(it) => earlier(it.merged.ready_at(), it.second_look_at()),
            StreamReceiver::Net(it) => it.merged.ready_at(),
            StreamReceiver::History(it) => it.ready_at(),
        }
    }

    fn notifiers(&self, visit: &mut dyn FnMut(&Arc<Notifier>)) {
        on_either!(&self.receiver, it => visit(&it.merged.listed.node.notifier), it.notifiers(visit));
    }

    fn park(&self) -> bool {
        on_either!(&self.receiver, it => !it.merged.subscription.awaits_stale_sessions(), it.park())
    }
}
