//! Sending messages.

use std::cell::OnceCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::time::{Duration, Instant};

use verbus_transport::config::Wait;
use verbus_transport::endpoint::loan;
use verbus_transport::endpoint::node::Node;
use verbus_transport::endpoint::stream::Stream;
use verbus_transport::fork::PerProcess;
use verbus_transport::session::reactor::Shared;

use crate::{Codec, Position, Result, SendError, Span, StreamId};

/// Sends the messages of one topic.
///
/// With `?slow=block` a subscriber that falls a ring behind holds it back, and sends return
/// [`SendError::BackPressured`]. With `?slow=drop` no subscriber does, and a slow one gets a gap.
/// On a multicast group the wire itself can still hold a publisher back.
///
/// A subscriber normally starts at the next message. So that one which is already running misses
/// nothing, a new stream keeps its start for `?grace=` (200 ms on shared memory, else 500 ms), even
/// if that delays a send or a close. After [`Publisher::wait_for_subscribers`] it delays no send.
///
/// ```
/// use std::time::Duration;
///
/// let node = verbus::Context::new()?.node("shm://doc-publisher")?;
/// let mut quotes = node.publisher("md.eq.ACME")?;
///
/// quotes.send(b"copied in")?;
/// quotes.send_timeout(b"waits for room", Duration::from_secs(1))?;
///
/// let mut loan = quotes.loan(8)?; // written in place
/// loan.copy_from_slice(&101_25_u64.to_le_bytes());
/// loan.send();
///
/// let batch = quotes.batch(); // these two travel together
/// quotes.send(b"bid")?;
/// quotes.send(b"ask")?;
/// drop(batch);
/// assert_eq!(node.stats()[0].messages_sent, 5);
/// # Ok::<(), verbus::Error>(())
/// ```
pub struct Publisher {
    pub(crate) stream: PerProcess<Rc<Stream>>,
    /// What wait sets refer to, since the stream outlives this handle.
    pub(crate) member: OnceCell<PerProcess<Shared<Rc<Stream>>>>,
    topic: u32,
    pub(crate) mode: Wait,
}

impl Publisher {
    pub(crate) fn new(node: &Node, topic: &str, schema: u32) -> Result<Self> {
        let (stream, topic) = node.publisher(topic, schema)?;
        Ok(Self {
            stream: stream.into(),
            member: OnceCell::new(),
            topic,
            mode: node.wait_mode(),
        })
    }

    /// Sends a copy of `bytes`, from 0 bytes to `?max_message=` (16 MiB). Never waits.
    #[inline(always)]
    pub fn send(&mut self, bytes: &[u8]) -> Result<(), SendError> {
        self.stream.send(self.topic, bytes)
    }

    /// Like [`Publisher::send`], but waits for room for up to `timeout`.
    #[inline(always)]
    pub fn send_timeout(&mut self, bytes: &[u8], timeout: Duration) -> Result<(), SendError> {
        match self.send(bytes) {
            Err(SendError::BackPressured) => self.retry(timeout, |publisher| publisher.send(bytes)),
            outcome => outcome,
        }
    }

    #[cold]
    fn retry(
        &mut self,
        timeout: Duration,
        mut send: impl FnMut(&mut Self) -> Result<(), SendError>,
    ) -> Result<(), SendError> {
        let start = Instant::now();
        loop {
            let left = timeout.saturating_sub(start.elapsed());
            self.wait(left);
            match send(self) {
                Err(SendError::BackPressured) if !left.is_zero() => {}
                outcome => return outcome,
            }
        }
    }

    /// Sends one message: a copy of `header`, of up to 256 bytes, and then `body` from where it lies.
    /// Never waits. Its [`Region`](crate::Region) is free again once every subscriber's host has it.
    pub fn send_from(&mut self, header: &[u8], body: &Span) -> Result<(), SendError> {
        self.stream.send_from(self.topic, header, &body.0)
    }

    /// Lends the space for a message of `len` bytes, which on shared memory is what subscribers
    /// read. It holds leftovers of earlier messages, so write all of it.
    #[inline(always)]
    pub fn loan(&mut self, len: usize) -> Result<Loan<'_>, SendError> {
        self.stream.loan(self.topic, len).map(Loan)
    }

    /// Packs what all this node's publishers send, until the result is dropped. A long batch goes
    /// out in pieces as it grows, and one inside another ends with the outer one.
    pub fn batch(&self) -> Batch {
        self.stream.batch(true);
        Batch(self.stream.clone())
    }

    /// Gives every subscriber a [`Gap`](crate::Gap) of `count`, in order with the messages. It is
    /// for a publisher that relays a feed, and has itself missed some of it.
    pub fn send_gap(&self, count: u64) -> Result<(), SendError> {
        self.stream.send_gap(count)
    }

    /// Waits until the send that was last refused has room, and returns whether it may have.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.stream
            .reactor()
            .wait(self.mode, timeout, &**self.stream)
    }

    /// How many subscribers the node's stream has, whatever their patterns.
    pub fn subscribers(&self) -> usize {
        self.stream.subscribers()
    }

    /// Waits until `count` subscribers are there, in that the next message will reach them.
    pub fn wait_for_subscribers(&self, count: usize, timeout: Duration) -> Result<()> {
        self.stream.wait_for_subscribers(count, timeout)
    }

    /// The stream that this publisher sends on.
    pub fn stream(&self) -> StreamId {
        self.stream.id()
    }

    /// The position of the next message that any of the node's publishers sends.
    pub fn next_position(&self) -> Position {
        self.stream.next_position()
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        self.stream.release(self.topic);
    }
}

/// The space for one message: a `[u8]` to fill and send. Dropping it sends nothing.
///
/// A node's publishers share one writer, so the others get [`SendError::LoanOpen`] meanwhile.
#[must_use = "a loan that is dropped sends nothing"]
pub struct Loan<'a>(loan::Loan<'a>);

impl Loan<'_> {
    /// Sends the message. It cannot fail, since the room is already its own.
    #[inline(always)]
    pub fn send(self) {
        self.0.send();
    }
}

impl Deref for Loan<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl DerefMut for Loan<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.bytes_mut()
    }
}

/// Holds a node's messages back so that they share frames. Dropping it sends them.
#[must_use = "the batch ends when this is dropped"]
pub struct Batch(PerProcess<Rc<Stream>>);

impl Drop for Batch {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            self.0.batch(false);
        }
    }
}

/// Sends values of one type on one topic. See [`Schema`](crate::Schema) for an example.
///
/// It dereferences to its [`Publisher`], for waiting, batching and gaps.
#[derive(Debug)]
pub struct TypedPublisher<T, C>(Publisher, PhantomData<fn(&T) -> C>);

impl<T, C: Codec<T>> TypedPublisher<T, C> {
    pub(crate) fn new(publisher: Publisher) -> Self {
        Self(publisher, PhantomData)
    }

    /// Encodes `value` straight into a loan, and sends it. Never waits.
    #[inline]
    pub fn send(&mut self, value: &T) -> Result<(), SendError> {
        Self::send_on(&mut self.0, value)
    }

    /// Like [`TypedPublisher::send`], but waits for room for up to `timeout`.
    #[inline]
    pub fn send_timeout(&mut self, value: &T, timeout: Duration) -> Result<(), SendError> {
        match self.send(value) {
            Err(SendError::BackPressured) => self
                .0
                .retry(timeout, |publisher| Self::send_on(publisher, value)),
            outcome => outcome,
        }
    }

    #[inline]
    fn send_on(publisher: &mut Publisher, value: &T) -> Result<(), SendError> {
        let mut loan = publisher.loan(C::encoded_len(value).ok_or(SendError::Unencodable)?)?;
        C::encode(value, &mut loan).ok_or(SendError::Unencodable)?;
        loan.send();
        Ok(())
    }
}

impl<T, C> Deref for TypedPublisher<T, C> {
    type Target = Publisher;

    fn deref(&self) -> &Publisher {
        &self.0
    }
}
