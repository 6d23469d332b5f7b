//! Passing streams on under their own positions.

use std::rc::Rc;
use std::time::{Duration, SystemTime};

use verbus_proto::wire::topic::Filter;
use verbus_transport::config::Wait;
use verbus_transport::endpoint::relay;
use verbus_transport::endpoint::subscriber::{Delivery, Origin};
use verbus_transport::fork::Checked;
use verbus_transport::session::reactor::Shared;

use crate::{Item, Pattern, Position, Result, SendError, StreamId, Subscriber};

/// Sends other streams than its node's own, with their ids, numbers, gaps, ends and breaks. A
/// position then means the same behind it, and a subscriber that gets a stream by two paths takes
/// each message once.
///
/// It packs what it is given until [`Relay::flush`]. Subscribers get its streams in the order in
/// which it sent them. One that is still open when the node is closed or dropped is interrupted.
///
/// A bridge:
///
/// ```
/// use std::time::Duration;
///
/// let context = verbus::Context::new()?;
/// let (from, to) = (context.node("shm://doc-relay-in")?, context.node("shm://doc-relay-out")?);
/// let (mut feed, mut relay) = (from.subscriber(">")?, to.relay()?);
/// from.publisher("trades")?.send(b"100 ACME")?;
/// from.close()?;
///
/// while !feed.is_done() {
///     let forwarded = relay.forward(&mut feed, 1024, |item| println!("{item:?}"));
///     match forwarded.and_then(|_| relay.flush()) {
///         Err(verbus::SendError::BackPressured) => _ = relay.wait(Duration::from_secs(1)),
///         Err(other) => return Err(other.into()),
///         Ok(()) => _ = verbus::wait_any(&[&feed, &relay], Duration::from_millis(100)),
///     }
/// }
/// to.close()?;
/// # Ok::<(), verbus::Error>(())
/// ```
pub struct Relay {
    pub(crate) inner: Checked<Shared<Rc<relay::Relay>>>,
    pub(crate) mode: Wait,
    /// That of the pattern which it has declared, or 0.
    scope: u64,
}

impl Relay {
    pub(crate) fn new(inner: Rc<relay::Relay>, mode: Wait) -> Self {
        let inner = Shared::new(inner).into();
        let scope = 0;
        Self { inner, mode, scope }
    }

    /// Says that [`Relay::send`] is given only the topics that fit `pattern`. A subscriber then
    /// still takes a stream's other topics from other relays. Call it before sending.
    pub fn declare_pattern(&mut self, pattern: &Pattern) {
        self.scope = Filter::new(&pattern.0).scope();
    }

    #[inline]
    fn origin(&self, stream: StreamId) -> Origin {
        Origin::of(stream.get()).filtered(self.scope)
    }

    /// Passes on up to `limit` of the subscriber's items, shows each to `observe`, and returns
    /// about how many. It keeps the few that it has no room for, and then fails until it has.
    #[inline]
    pub fn forward(
        &mut self,
        subscriber: &mut Subscriber,
        limit: usize,
        mut observe: impl FnMut(Item<'_>),
    ) -> Result<usize, SendError> {
        if subscriber.inner.receives().is_some() {
            return Err(SendError::HasReceives);
        }
        (self.inner).forward(&mut subscriber.inner.enter(), limit, |origin, delivery| {
            Item::with(origin, delivery, &mut |item| {
                observe(item);
                true
            });
        })
    }

    /// Sends the message that has `position`, with the [`schema_id`](crate::Message::schema_id)
    /// that it came with. Numbers that are passed over count as filtered out, not as lost.
    #[inline]
    pub fn send(
        &mut self,
        position: Position,
        topic: &str,
        schema_id: u32,
        bytes: &[u8],
    ) -> Result<(), SendError> {
        let origin = self.origin(position.stream);
        (self.inner).send(origin, position.sequence, (topic, schema_id, None), bytes)
    }

    /// The same for a message that came with a [`sent_at`](crate::Message::sent_at).
    pub fn send_stamped(
        &mut self,
        position: Position,
        topic: &str,
        schema_id: u32,
        sent_at: SystemTime,
        bytes: &[u8],
    ) -> Result<(), SendError> {
        let stamp = Some(verbus_proto::time::since_1970(sent_at));
        let origin = self.origin(position.stream);
        (self.inner).send(origin, position.sequence, (topic, schema_id, stamp), bytes)
    }

    /// Sends a gap of `count` messages, from the one at `first`.
    pub fn send_gap(&mut self, first: Position, count: u64) -> Result<(), SendError> {
        let (origin, first) = (self.origin(first.stream), first.sequence);
        self.inner.pass(origin, &Delivery::Gap { first, count })
    }

    /// Ends a stream.
    pub fn end(&mut self, stream: StreamId) -> Result<(), SendError> {
        self.inner.pass(self.origin(stream), &Delivery::End)
    }

    /// Breaks a stream off. Its next message, if one comes, takes it up again.
    pub fn interrupt(&mut self, stream: StreamId) -> Result<(), SendError> {
        self.inner.pass(self.origin(stream), &Delivery::Interrupted)
    }

    /// Sends what is packed. Call it before each wait, and again whenever the relay is ready: a
    /// subscriber that has joined or had a gap learns from it where each stream is.
    pub fn flush(&mut self) -> Result<(), SendError> {
        self.inner.flush()
    }

    /// Waits until what was last refused has room, or a flush is due. Returns false after `timeout`.
    pub fn wait(&self, timeout: Duration) -> bool {
        let reactor = self.inner.stream().reactor();
        reactor.wait(self.mode, timeout, &**self.inner)
    }

    /// As [`Publisher::subscribers`](crate::Publisher::subscribers).
    pub fn subscribers(&self) -> usize {
        self.inner.stream().subscribers()
    }

    /// As [`Publisher::wait_for_subscribers`](crate::Publisher::wait_for_subscribers).
    pub fn wait_for_subscribers(&self, count: usize, timeout: Duration) -> Result<()> {
        self.inner.stream().wait_for_subscribers(count, timeout)
    }
}
