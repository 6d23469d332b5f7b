//! Receiving messages.

use std::time::Duration;

use verbus_transport::config::Wait;
use verbus_transport::endpoint::subscriber;
use verbus_transport::fork::PerProcess;
use verbus_transport::session::reactor::Shared;

use crate::{Item, Result, SpanMut, Start, StreamId};

/// Receives the messages that fit its patterns, from every publisher at its address and across
/// their restarts.
///
/// ```
/// use std::time::Duration;
/// use verbus::Item;
///
/// let node = verbus::Context::new()?.node("shm://doc-subscriber")?;
/// let mut feed = node.subscriber_of(["md.eq.>", "status"])?;
/// for topic in ["md.eq.ACME", "md.fx.EURUSD", "status"] {
///     node.publisher(topic)?.send(b"")?;
/// }
/// node.publisher("status")?.wait_for_subscribers(1, Duration::from_secs(5))?;
/// node.close()?;
///
/// let (mut topics, mut ended) = (Vec::new(), false);
/// while !ended && feed.wait(Duration::from_secs(5)) {
///     feed.poll(64, |item| match item {
///         Item::Message(message) => topics.push(message.topic().to_owned()),
///         Item::Gap(gap) => eprintln!("lost {} messages", gap.count),
///         _ => ended = true,
///     });
/// }
/// assert_eq!(topics, ["md.eq.ACME", "status"]);
/// # Ok::<(), verbus::Error>(())
/// ```
pub struct Subscriber {
    pub(crate) inner: PerProcess<Shared<subscriber::Subscriber>>,
    pub(crate) mode: Wait,
}

impl Subscriber {
    /// Hands up to `limit` items to `handle`, and returns how many. Never waits.
    ///
    /// Behind a shared-memory publisher that is sending flat out, a poll that has caught up leaves
    /// the ring alone for up to 16 µs, during which polls return 0 at once.
    ///
    /// `handle` may use any other handle of this thread: it can publish, request and reply.
    #[inline]
    pub fn poll(&mut self, limit: usize, mut handle: impl FnMut(Item<'_>)) -> usize {
        self.poll_while(
            limit,
            #[inline(always)]
            move |item| {
                handle(item);
                true
            },
        )
    }

    /// As [`Subscriber::poll`], but it ends once `handle` returns false. What follows that item
    /// stays queued.
    #[inline(always)]
    pub fn poll_while(&mut self, limit: usize, mut handle: impl FnMut(Item<'_>) -> bool) -> usize {
        self.inner.enter().poll_placing(
            limit,
            #[inline(always)]
            move |origin, delivery, placed| {
                Item::with_placed(origin, delivery, placed, &mut handle)
            },
        )
    }

    /// Posts memory for a message, less a header of `header_len` bytes (up to 256).
    ///
    /// A message goes in the oldest posted span if it is longer than that one's header and the rest
    /// fits. A poll then hands over just the header, and [`placed`](crate::Message::placed) has `id`
    /// and the rest's length. The span has been dropped by then. Any other message comes as usual.
    ///
    /// A poll ends once it has used the last posted span, so that you can post another.
    pub fn receive_into(&mut self, id: u64, header_len: usize, span: SpanMut) -> Result<()> {
        self.inner.enter().receive_into(id, header_len, span.0)
    }

    /// Drops the posted spans, and returns how many. One that a large message has begun to fill is
    /// not counted, and is dropped once that has arrived or its sender is lost. That message comes whole.
    pub fn cancel_receives(&mut self) -> usize {
        self.inner.enter().cancel_receives()
    }

    /// As [`Subscriber::poll`], but it ends with `handle`'s first error. What follows that item
    /// stays queued.
    #[inline]
    pub fn try_poll<E>(
        &mut self,
        limit: usize,
        mut handle: impl FnMut(Item<'_>) -> Result<(), E>,
    ) -> Result<usize, E> {
        let mut failure = None;
        let count = self.poll_while(limit, |item| {
            handle(item).map_err(|cause| failure = Some(cause)).is_ok()
        });
        failure.map_or(Ok(count), Err)
    }

    /// Adds a pattern, without waiting. The others lose and repeat nothing.
    ///
    /// Each stream then brings an [`Item::Changed`], with the position from which every message
    /// that fits is delivered. One such item covers all the changes that were made before it.
    ///
    /// Fails if the pattern is not valid or is one too many, or if a [`Relay`](crate::Relay) has
    /// forwarded from this subscriber. To add one that it has changes nothing, but brings the item.
    pub fn add(&mut self, pattern: &str) -> Result<()> {
        self.inner.enter().change(pattern, true)
    }

    /// Removes a pattern, written as it was added. From the next poll on, no message comes that
    /// fits only that one. [`Item::Changed`] follows, as for [`Subscriber::add`].
    ///
    /// Fails if the subscriber has no such pattern, or if a relay has forwarded from it.
    pub fn remove(&mut self, pattern: &str) -> Result<()> {
        self.inner.enter().change(pattern, false)
    }

    /// Whether `topic` fits one of the patterns that it has now. A program that keeps messages can
    /// ask this after a [`remove`](Subscriber::remove).
    pub fn matches(&self, topic: &str) -> bool {
        self.inner.matches(topic)
    }

    /// Where a later subscriber goes on just after the items that this one has handed over. Store it
    /// together with their effects, and each message has its effect exactly once.
    ///
    /// Fails unless it was made [with archives](crate::Node::subscriber_with).
    pub fn checkpoint(&self) -> Result<Start> {
        self.inner.checkpoint()
    }

    /// False while it has history from archives to hand over, or waits for some.
    pub fn is_caught_up(&self) -> bool {
        self.inner.is_caught_up()
    }

    /// For a subscriber with archives, a hash of the patterns by which relays have filtered a stream
    /// on its way here, or 0 if none has. An archive stores it with the stream.
    pub fn scope(&self, stream: StreamId) -> u64 {
        self.inner.scope(stream.get())
    }

    /// A bit for each place of its list that is known never to have brought a stream.
    #[doc(hidden)]
    pub fn silent_places(&self) -> u64 {
        self.inner.silent_places()
    }

    /// Whether every publisher is done: some stream has ended or been interrupted, none is open,
    /// and nothing waits to be read. Ask after each poll, even one that handed over nothing.
    pub fn is_done(&self) -> bool {
        self.inner.is_done()
    }

    /// Whether no stream stands interrupted: each has ended, or is still going.
    pub fn is_complete(&self) -> bool {
        self.inner.is_complete()
    }

    /// Waits, as `?wait=` says, until a poll has something to do. Returns false after `timeout`.
    ///
    /// That poll may still have nothing to hand over: it may have taken a connection, say.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.inner.reactor().wait(self.mode, timeout, &self.inner)
    }
}
