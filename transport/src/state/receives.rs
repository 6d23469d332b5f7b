//! The memory that an application has posted for the messages that come to one endpoint.
//!
//! A fabric that can put a message straight there claims the memory as the message begins to
//! arrive. Any other message is copied there as it is delivered.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use verbus_mempool::user::Span;
use verbus_proto::stream::log::INLINE_LEN_MAX;
use verbus_proto::wire::bulk::USER_HEADER_MAX;

use crate::error::{Error, ErrorKind, Result};
use crate::stats::{Counter, Row};
use crate::util::lock;

/// The most receives that an endpoint can have posted.
const POSTED_MAX: usize = 65_536;

/// Says that the rest of a message, after its header, is in memory that was posted for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placed {
    /// The number that the memory was posted with.
    pub id: u64,
    /// How many bytes it got.
    pub len: usize,
}

/// Memory for one message.
#[derive(Debug)]
pub(crate) struct Receive {
    /// Counts the endpoint's receives, so that one that is given back keeps its place.
    number: u64,
    id: u64,
    pub header_len: usize,
    pub span: Span,
}

impl Receive {
    fn takes(&self, len: usize) -> bool {
        len > self.header_len && len - self.header_len <= self.span.len()
    }
}

#[derive(Default)]
struct Queue {
    posted: VecDeque<Receive>,
    issued: u64,
    /// Receives before this number have been cancelled.
    first_valid: u64,
    /// A filled one, its length, and the address at which the header of its message ends.
    filled: Option<(Receive, usize, usize)>,
}

impl Queue {
    fn give_back(&mut self, receive: Receive) {
        if receive.number >= self.first_valid {
            let place = (self.posted).partition_point(|it| it.number < receive.number);
            self.posted.insert(place, receive);
        }
    }
}

/// An endpoint's receives. The progress thread claims them too.
#[derive(Default)]
pub struct Receives {
    is_used: AtomicBool,
    queue: Mutex<Queue>,
}

impl Receives {
    /// Queues memory for a message, less its first `header_len` bytes.
    pub fn post(&self, id: u64, header_len: usize, span: Span) -> Result<()> {
        let mut queue = lock(&self.queue);
        if header_len > USER_HEADER_MAX {
            let message = format!(
                "a header of {header_len} bytes is over the limit of {USER_HEADER_MAX}; receive the rest into the region"
            );
            return Err(Error::new(ErrorKind::TooLarge, message));
        } else if queue.posted.len() >= POSTED_MAX {
            let message = format!("{POSTED_MAX} receives are posted already; poll for them first");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let number = queue.issued;
        queue.issued += 1;
        queue.posted.push_back(Receive {
            number,
            id,
            header_len,
            span,
        });
        self.is_used.store(true, Relaxed);
        Ok(())
    }

    /// Drops the receives that no message has claimed, and returns how many.
    pub fn cancel(&self) -> usize {
        let mut queue = lock(&self.queue);
        queue.first_valid = queue.issued;
        let cancelled = std::mem::take(&mut queue.posted);
        drop(queue);
        cancelled.len()
    }

    /// Whether a receive that was claimed has been cancelled since.
    pub(crate) fn is_cancelled(&self, receive: &Receive) -> bool {
        receive.number < lock(&self.queue).first_valid
    }

    /// Whether any has ever been posted.
    #[inline(always)]
    pub fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    /// Whether none waits for a message.
    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.queue).posted.is_empty()
    }

    /// Takes the oldest for a payload of `len` bytes, if that fits it and its header is within the
    /// `known` bytes that have come.
    pub(crate) fn claim(&self, len: usize, known: usize) -> Option<Receive> {
        let mut queue = self.is_used().then(|| lock(&self.queue))?;
        let oldest = queue.posted.front()?;
        (oldest.takes(len) && oldest.header_len <= known).then(|| queue.posted.pop_front())?
    }

    /// Takes back one whose message will not be delivered.
    pub(crate) fn give_back(&self, receive: Receive) {
        lock(&self.queue).give_back(receive);
    }

    /// Says that a receive has got `len` bytes, of the message that is about to be delivered as
    /// just `header`. [`Receives::settle`] must follow, before `header` is reused.
    pub(crate) fn fill(&self, receive: Receive, len: usize, header: &[u8]) {
        let mut queue = lock(&self.queue);
        let end = header.as_ptr_range().end.addr();
        if let Some((undelivered, ..)) = queue.filled.replace((receive, len, end)) {
            queue.give_back(undelivered);
        }
    }

    /// Takes back the receive that was filled, if its message was dropped after all.
    pub(crate) fn settle(&self) {
        let mut queue = lock(&self.queue);
        if let Some((undelivered, ..)) = queue.filled.take() {
            queue.give_back(undelivered);
        }
    }

    /// What to deliver for a payload: itself, or its header once the rest is in posted memory.
    #[inline(always)]
    pub(crate) fn place<'a>(&self, bytes: &'a [u8], row: &Row) -> (&'a [u8], Option<Placed>) {
        match self.is_used() {
            true => self.place_slowly(bytes, row),
            false => (bytes, None),
        }
    }

    #[cold]
    fn place_slowly<'a>(&self, bytes: &'a [u8], row: &Row) -> (&'a [u8], Option<Placed>) {
        let filled = lock(&self.queue).filled.take();
        match filled {
            Some((Receive { id, .. }, len, end)) if end == bytes.as_ptr_range().end.addr() => {
                return (bytes, Some(Placed { id, len }));
            }
            Some((undelivered, ..)) => self.give_back(undelivered),
            None => {}
        }
        let Some(receive) = self.claim(bytes.len(), bytes.len()) else {
            return (bytes, None);
        };
        let (header, rest) = bytes.split_at(receive.header_len);
        receive.span.write(0, rest);
        count_copy(row, rest.len());
        let (id, len) = (receive.id, rest.len());
        (header, Some(Placed { id, len }))
    }

    /// Whether a poll goes on after this delivery. It stops once the posted memory has run out, so
    /// that the application can post more for the next message.
    #[inline(always)]
    pub(crate) fn goes_on_after(&self, placed: Option<Placed>) -> bool {
        placed.is_none() || !self.is_empty()
    }
}

/// Counts a payload of `len` bytes that the CPU has copied, if it is large.
#[inline]
pub(crate) fn count_copy(row: &Row, len: usize) {
    if len > INLINE_LEN_MAX {
        row.add(Counter::BytesCopied, len as u64);
    }
}
