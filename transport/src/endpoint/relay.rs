//! A node that carries other streams under their own positions.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use verbus_proto::memory;
use verbus_proto::stream::decoder::Delivery;
use verbus_proto::stream::{self as proto, BLOCKED_AFTER, Consumer, Origin, RelayError};
use verbus_proto::wire::topic::{TOPICS_MAX, Topic, check_topic};

use crate::config::Wait;
use crate::endpoint::stream::Stream;
use crate::endpoint::subscriber::Subscriber;
use crate::error::{Error, ErrorKind, Result, SendError};
use crate::events::Event;
use crate::runtime::notifier::Notifier;
use crate::session::reactor::Ready;
use crate::stats::Counter;

/// Items in one poll while blocked, all of which are copied.
const ITEMS_PER_POLL: usize = 16;

/// Polls in one call while blocked. One that delivers nothing may have passed over repeats.
const POLLS_AHEAD: usize = 1024;

/// With this many topics it lets all go, so that those no longer in use are reclaimed.
const TOPICS_HELD_MAX: usize = TOPICS_MAX / 2;

/// An item that was refused.
enum QueuedItem {
    Message(Topic, u64, Vec<u8>),
    Other(Delivery<'static>),
}

/// A topic's schema, and whether it is stamped.
type Layout = (u32, bool);

struct RelayState {
    announcer: proto::Relay,
    announcement_topic: u32,
    /// By name, each with its topic's id.
    topics: HashMap<Box<str>, Vec<(Layout, u32)>>,
    queue: VecDeque<(Origin, QueuedItem)>,
    joins: u64,
    is_refused: bool,
    /// When the first of `queue` was found to have no room.
    blocked_since: Option<Instant>,
}

/// Sends streams that are not its node's own. It packs what it is given until [`Relay::flush`].
pub struct Relay {
    stream: Rc<Stream>,
    state: RefCell<RelayState>,
    /// Whether it stamps the messages that come without.
    stamps: bool,
    born: Instant,
}

impl Relay {
    /// With `is_finite`, subscribers wait for more streams until the node is closed.
    pub(crate) fn new(stream: Rc<Stream>, is_finite: bool) -> Result<Self> {
        let id = stream.id().get();
        let state = RelayState {
            announcer: proto::Relay::new(id),
            announcement_topic: stream.bind(Topic::of_announcements())?,
            topics: HashMap::default(),
            queue: VecDeque::new(),
            joins: 0,
            is_refused: false,
            blocked_since: None,
        };
        stream.batch(true);
        let relay = Self {
            stamps: stream.publication.node.address.options.stamp,
            stream,
            state: RefCell::new(state),
            born: Instant::now(),
        };
        if is_finite {
            relay.pass(Origin::of(id), &Delivery::Opened { first: 0 })?;
        }
        Ok(relay)
    }

    /// The session that carries the streams.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Has `write` send announcements, after any that a new subscriber needs.
    #[inline]
    fn announce(
        &self,
        state: &mut RelayState,
        write: impl FnOnce(&mut proto::Relay, &mut dyn FnMut(&[u8]) -> bool) -> Result<(), RelayError>,
    ) -> Result<(), SendError> {
        // Whatever is sent changes when a flush is due.
        self.stream.listed.node.notifier.mark();
        let joins = self.stream.publication.joins();
        if std::mem::replace(&mut state.joins, joins) != joins {
            state.announcer.note_join();
        }
        let mut failure = SendError::BackPressured;
        let written = write(&mut state.announcer, &mut |announcement| {
            let sent = self
                .stream
                .send_announcement(state.announcement_topic, announcement);
            sent.map_err(|cause| failure = cause).is_ok()
        });
        state.is_refused = written == Err(RelayError::NoRoom);
        written.map_err(|refusal| match refusal {
            RelayError::NoRoom => failure,
            RelayError::OutOfOrder => SendError::OutOfOrder,
            RelayError::TooManyStreams => SendError::Full,
        })
    }

    /// Sends message `sequence` of a stream.
    #[inline]
    pub fn send(
        &self,
        origin: Origin,
        sequence: u64,
        (name, schema, stamp): (&str, u32, Option<u64>),
        bytes: &[u8],
    ) -> Result<(), SendError> {
        let state = &mut *self.state.borrow_mut();
        let kind @ (_, is_stamped) = (schema, stamp.is_some() | self.stamps);
        let schemas = state.topics.get(name).map_or(&[][..], Vec::as_slice);
        let topic = match schemas.iter().find(|(known, _)| *known == kind) {
            Some((_, id)) => *id,
            None => self.bind(state, name, kind)?,
        };
        self.announce(state, |it, mut send| it.seek(origin, sequence, &mut send))?;
        let sent = match is_stamped {
            true => self.stream.send_stamped(topic, stamp, bytes),
            false => self.stream.send(topic, bytes),
        };
        state.is_refused = sent == Err(SendError::BackPressured);
        sent.map(|()| state.announcer.sent(bytes.len()))
    }

    #[cold]
    fn bind(&self, state: &mut RelayState, name: &str, kind: Layout) -> Result<u32, SendError> {
        check_topic(name).map_err(|_| SendError::InvalidTopic)?;
        if state.topics.len() >= TOPICS_HELD_MAX {
            let held = state.topics.drain().flat_map(|(_, schemas)| schemas);
            held.for_each(|(_, id)| self.stream.release(id));
        }
        let id = self
            .stream
            .bind(Topic::new(name, kind.0).stamped_if(kind.1));
        let id = id.map_err(|cause| match cause.kind() {
            ErrorKind::Closed => SendError::Closed,
            _ => SendError::Full,
        })?;
        let schemas = state.topics.entry(name.into()).or_default();
        schemas.push((kind, id));
        Ok(id)
    }

    /// Passes on anything that a subscription delivers.
    #[inline]
    pub fn pass(&self, origin: Origin, item: &Delivery<'_>) -> Result<(), SendError> {
        if let Delivery::Message {
            topic,
            sequence,
            bytes,
        } = *item
        {
            return self.send(
                origin,
                sequence,
                (&topic.name, topic.schema, topic.stamp),
                bytes,
            );
        }
        let state = &mut *self.state.borrow_mut();
        self.announce(state, |it, mut send| it.pass(origin, item, &mut send))?;
        if let Delivery::Gap { count, .. } = *item {
            self.stream.publication.row.add(Counter::Lost, count);
        }
        Ok(())
    }

    /// Passes on up to `limit` of the subscriber's items, and shows each to `observe`.
    #[inline]
    pub fn forward(
        &self,
        subscriber: &mut Subscriber,
        limit: usize,
        mut observe: impl FnMut(&Origin, Delivery<'_>),
    ) -> Result<usize, SendError> {
        let mark = self.state.borrow().announcer.mark();
        if let Err(cause) = self.send_queued() {
            self.read_ahead(subscriber, mark, &mut observe);
            return Err(cause);
        }
        let scope = subscriber.set_consumer(Consumer::Relay(mark));
        let count = subscriber.poll(limit, |origin, item| {
            let is_sent = self.pass(origin.filtered(scope), &item).is_ok();
            if !is_sent {
                self.queue(origin.filtered(scope), &item);
            }
            observe(origin, item);
            is_sent
        });
        subscriber.set_consumer(Consumer::Application);
        Ok(count)
    }

    /// See [`Consumer::BlockedRelay`].
    #[cold]
    fn read_ahead(
        &self,
        subscriber: &mut Subscriber,
        mark: u128,
        observe: &mut dyn FnMut(&Origin, Delivery<'_>),
    ) {
        let since = *(self.state.borrow_mut().blocked_since).get_or_insert_with(Instant::now);
        if since.elapsed() < Duration::from_nanos(BLOCKED_AFTER) {
            return;
        }
        let scope = subscriber.set_consumer(Consumer::BlockedRelay(mark));
        for _ in 0..POLLS_AHEAD {
            subscriber.poll(ITEMS_PER_POLL, |origin, item| {
                self.queue(origin.filtered(scope), &item);
                observe(origin, item);
                true
            });
        }
        subscriber.set_consumer(Consumer::Application);
    }

    #[cold]
    fn queue(&self, origin: Origin, item: &Delivery<'_>) {
        let queued = match *item {
            Delivery::Message {
                topic,
                sequence,
                bytes,
            } => match memory::copy(bytes) {
                Ok(copy) => QueuedItem::Message(topic.clone(), sequence, copy),
                Err(cause) => self.lose(sequence, cause.into()),
            },
            _ => QueuedItem::Other(item.without_message()),
        };
        self.state.borrow_mut().queue.push_back((origin, queued));
    }

    /// Warns that a forwarded message has found no memory, and returns the gap to send instead.
    #[cold]
    fn lose(&self, first: u64, cause: Error) -> QueuedItem {
        let node = &self.stream.publication.node;
        node.report(Event::Warning(cause.at(&node.address)));
        QueuedItem::Other(Delivery::Gap { first, count: 1 })
    }

    /// Sends what [`Relay::forward`] had no room for.
    pub fn send_queued(&self) -> Result<(), SendError> {
        loop {
            let Some((origin, queued)) = self.state.borrow_mut().queue.pop_front() else {
                return Ok(());
            };
            let sent = match &queued {
                QueuedItem::Message(topic, sequence, bytes) => self.send(
                    origin,
                    *sequence,
                    (&topic.name, topic.schema, topic.stamp),
                    bytes,
                ),
                QueuedItem::Other(item) => self.pass(origin, item),
            };
            if let (
                Err(cause @ SendError::OutOfMemory { .. }),
                QueuedItem::Message(_, sequence, _),
            ) = (sent, &queued)
            {
                let gap = self.lose(*sequence, cause.into());
                self.state.borrow_mut().queue.push_front((origin, gap));
            } else if sent.is_err() {
                self.state.borrow_mut().queue.push_front((origin, queued));
                return sent;
            }
            self.state.borrow_mut().blocked_since = None;
        }
    }

    /// Sends what is packed, and any announcement that is due.
    pub fn flush(&self) -> Result<(), SendError> {
        let now = self.born.elapsed().as_nanos() as u64;
        let sent = self.send_queued().and_then(|()| {
            let state = &mut *self.state.borrow_mut();
            self.announce(state, |it, mut send| it.poll(now, &mut send))
        });
        self.stream.send_batch();
        sent
    }

    /// Sends all that it holds, and a last summary, before the session is closed.
    pub(crate) fn drain(&self) -> Result<()> {
        let address = &self.stream.publication.node.address;
        while let Err(cause) = self.send_queued() {
            self.stream.send_batch();
            let (reactor, linger) = (self.stream.reactor(), address.options.linger);
            if cause != SendError::BackPressured {
                self.state.borrow_mut().queue.clear();
                return Err(cause.into());
            } else if !reactor.wait(Wait::Block, linger, &*self.stream) {
                let unsent = std::mem::take(&mut self.state.borrow_mut().queue).len();
                let message = format!(
                    "closed after {linger:?} without progress: a subscriber left no room for the \
                     last {unsent} items; allow longer with `?linger=`"
                );
                return Err(Error::new(ErrorKind::TimedOut, message).at(address));
            }
        }
        // Where there is no room, subscribers hold the relay back and need none.
        let state = &mut *self.state.borrow_mut();
        let _ = self.announce(state, |it, mut send| it.summarise(&mut send));
        Ok(())
    }
}

impl Ready for Relay {
    fn is_ready(&self) -> bool {
        let state = self.state.borrow();
        match state.is_refused {
            true => self.stream.is_ready(),
            false => state.joins != self.stream.publication.joins(),
        }
    }

    fn request_wake(&self, on: bool) -> bool {
        (!on || self.state.borrow().is_refused) && self.stream.request_wake(on)
    }

    fn ready_at(&self) -> Option<Instant> {
        let state = self.state.borrow();
        match state.is_refused {
            true => self.stream.ready_at(),
            false => Some(self.born + Duration::from_nanos(state.announcer.due()?)),
        }
    }

    fn notifiers(&self, visit: &mut dyn FnMut(&Arc<Notifier>)) {
        self.stream.notifiers(visit);
    }

    fn park(&self) -> bool {
        !self.state.borrow().is_refused || self.stream.park()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // What is not sent lies after the break that subscribers are about to get.
        let _ = self.drain();
    }
}
