//! Receiving messages.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use verbus::OwnedItem;

use crate::buffer::{View, Writable};
use crate::errors::{failed, raise};
use crate::items::{CaughtUp, End, Gap, Interrupted, Message, to_python};
use crate::local::Local;
use crate::peekable::Peekable;
use crate::region::Span;
use crate::rows::Table;
use crate::wait_set::key_of;
use crate::waiting::Timeout;

/// Receives the messages that match its patterns. Iterating gives every item, for ever.
#[pyclass(frozen, module = "verbus")]
pub struct Subscriber(pub Local<Peekable>, AtomicU8);

impl Subscriber {
    pub fn new(handle: Local<Peekable>) -> Self {
        Self(handle, AtomicU8::new(0))
    }

    /// An item that is waiting. One call in 256 gives none, so that its caller looks at signals.
    #[inline(always)]
    fn waiting_item<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let calls = self.1.load(Relaxed).wrapping_add(1);
        self.1.store(calls, Relaxed);
        match calls {
            0 => Ok(None),
            _ => poll_one(py, &mut *self.0.get()?),
        }
    }

    #[inline(always)]
    fn next_item<'py>(&self, py: Python<'py>, limit: &Timeout) -> PyResult<Bound<'py, PyAny>> {
        match self.waiting_item(py)? {
            Some(item) => Ok(item),
            None => self.await_some(py, limit, |subscriber| poll_one(py, subscriber)),
        }
    }

    #[cold]
    fn await_some<R>(
        &self,
        py: Python<'_>,
        limit: &Timeout,
        attempt: impl FnMut(&mut Peekable) -> PyResult<Option<R>>,
    ) -> PyResult<R> {
        let total = limit.total;
        let item = limit.clone().retry(py, &self.0, attempt)?;
        item.ok_or_else(|| raise("TimedOutError", format!("nothing came in {total:?}")))
    }
}

#[inline(always)]
fn poll_one<'py>(
    py: Python<'py>,
    subscriber: &mut Peekable,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let mut next = None;
    poll(py, subscriber, 1, |item| next = Some(item))?;
    Ok(next)
}

#[inline(always)]
fn poll<'py>(
    py: Python<'py>,
    subscriber: &mut Peekable,
    limit: usize,
    mut keep: impl FnMut(Bound<'py, PyAny>),
) -> PyResult<()> {
    // Boxed, because moving a whole `PyResult` about is slow.
    let mut failure = None;
    subscriber.poll_while(
        py,
        limit,
        #[inline(always)]
        |item, posted| match to_python(py, item, posted) {
            Ok(object) => {
                object.into_iter().for_each(&mut keep);
                true
            }
            Err(cause) => {
                failure = Some(Box::new(cause));
                false
            }
        },
    );
    failure.map_or(Ok(()), |cause| Err(*cause))
}

/// One try of `receive_into`. Rows come back before whatever stopped them, which stays queued.
fn fill(
    py: Python<'_>,
    subscriber: &mut Peekable,
    table: &mut Table<'_>,
) -> PyResult<Option<usize>> {
    loop {
        let rows = table.fill(py, subscriber);
        match subscriber.peek() {
            _ if rows > 0 => return Ok(Some(rows)),
            Some(OwnedItem::Message(message)) => return Err(table.refusal(message)),
            Some(OwnedItem::CaughtUp) => subscriber.has_seen_end |= subscriber.has_ended_stream(),
            Some(item) => subscriber.has_seen_end |= matches!(item, OwnedItem::End(_)),
            None if subscriber.has_seen_end && subscriber.is_done() => {
                subscriber.has_seen_end = false;
                return Ok(Some(0));
            }
            None => return Ok(None),
        }
        poll_one(py, subscriber)?
            .iter()
            .try_for_each(raise_if_loss)?;
    }
}

#[pymethods]
impl Subscriber {
    /// The next item. Raises TimedOutError after `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn receive<'py>(&self, py: Python<'py>, timeout: Option<f64>) -> PyResult<Bound<'py, PyAny>> {
        self.next_item(py, &Timeout::new(timeout)?)
    }

    /// Waits for an item, and returns up to `limit`. The list is empty after `timeout` seconds.
    // With many more objects alive at once, Python's allocator is slower than one at a time.
    #[pyo3(signature = (limit=64, timeout=None))]
    fn receive_batch<'py>(
        &self,
        py: Python<'py>,
        limit: usize,
        timeout: Option<f64>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        if limit == 0 {
            return Err(PyValueError::new_err("a batch's limit is 1 or more"));
        }
        let batch = Timeout::new(timeout)?.retry(py, &self.0, |subscriber| {
            let mut items = Vec::new();
            poll(py, subscriber, limit, |item| items.push(item))?;
            Ok((!items.is_empty()).then_some(items))
        })?;
        Ok(batch.unwrap_or_default())
    }

    /// Waits for a message, copies those that have arrived into the rows of `array`, and returns
    /// how many. A row is one step along the first axis, or `size` bytes of any writable buffer.
    ///
    /// It stops before anything but a message of that size. Then, like `messages`, the next call
    /// raises MessagesLostError or PeerLostError, or returns 0 once every publisher is done. A
    /// message of another size raises WrongSizeError, and stays queued.
    /// Raises TimedOutError after `timeout` seconds.
    ///
    /// `positions` gets each row's stream and sequence number, as two uint64. `topics` gets its
    /// topic, in an array of bytes such as NumPy's "S32". `sent_at_ns` gets its send time or 0, as
    /// one 64-bit integer.
    #[pyo3(signature = (array, timeout=None, *, size=None, positions=None, topics=None, sent_at_ns=None))]
    fn receive_into(
        this: &Bound<'_, Self>,
        array: &Bound<'_, PyAny>,
        timeout: Option<f64>,
        size: Option<usize>,
        positions: Option<&Bound<'_, PyAny>>,
        topics: Option<&Bound<'_, PyAny>>,
        sent_at_ns: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<usize> {
        let (py, [first, second, third, fourth]) = (array.py(), &mut [const { View::uninit() }; 4]);
        let data = Writable::new(array, first)?;
        let positions = positions.map(|it| Writable::new(it, second)).transpose()?;
        let topics = topics.map(|it| Writable::new(it, third)).transpose()?;
        let stamps = sent_at_ns.map(|it| Writable::new(it, fourth)).transpose()?;
        let mut table = Table::new(data, size, positions, topics, stamps)?;
        if !this.get().0.get()?.posted.is_empty() {
            let cause = "memory is posted, so rows would lack what is placed there; use receive()";
            return Err(raise("InUseError", cause));
        }
        this.get()
            .await_some(py, &Timeout::new(timeout)?, |subscriber| {
                let rows = fill(py, subscriber, &mut table);
                subscriber.list_if_peeked(key_of(this));
                rows
            })
    }

    /// Posts a region or a span to receive into. The next message that is longer than `header_size`,
    /// and whose rest fits, goes in the oldest: its `data` is the header, and `placed` is the rest.
    #[pyo3(signature = (memory, header_size=0))]
    fn post(&self, memory: &Bound<'_, PyAny>, header_size: usize) -> PyResult<()> {
        let own = &mut *self.0.get()?;
        let post = |id, span| own.subscriber.receive_into(id, header_size, span);
        own.posted.add(Span::of(memory)?, post)
    }

    /// Takes back all that is posted.
    fn cancel_posts(&self) -> PyResult<()> {
        let own = &mut *self.0.get()?;
        own.posted.cancel(own.subscriber.cancel_receives());
        Ok(())
    }

    /// Iterates over messages until every publisher is done, and raises if any are lost.
    #[pyo3(signature = (timeout=None))]
    fn messages(this: Py<Self>, timeout: Option<f64>) -> PyResult<Messages> {
        Ok(Messages {
            subscriber: this,
            limit: Timeout::new(timeout)?,
            has_seen_end: AtomicBool::new(false),
            is_done: AtomicBool::new(false),
        })
    }

    /// Adds a pattern, without waiting. The others lose and repeat nothing. Each stream then brings
    /// a Changed, from whose position on every message that fits is delivered.
    fn add(&self, pattern: &str) -> PyResult<()> {
        self.0.get()?.change(|it| it.add(pattern)).map_err(failed)
    }

    /// Removes a pattern, written as it was added. Changed follows.
    fn remove(&self, pattern: &str) -> PyResult<()> {
        self.0
            .get()?
            .change(|it| it.remove(pattern))
            .map_err(failed)
    }

    /// Whether every publisher is done: some stream has ended or been interrupted, none is open,
    /// and nothing waits to be read. Ask after each receive, even one that found nothing.
    #[getter]
    fn is_done(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_done())
    }

    /// Whether no stream is interrupted and no mirrors conflict.
    #[getter]
    fn is_complete(&self) -> PyResult<bool> {
        Ok(self.0.get()?.subscriber.is_complete())
    }

    /// The `start` with which a later subscriber goes on just after all that this one has returned
    /// or raised. Store it together with their effects. Raises InvalidError unless it has archives.
    fn checkpoint(&self) -> PyResult<String> {
        Ok(self.0.get()?.checkpoint().map_err(failed)?.to_string())
    }

    /// False while it has history from archives to hand over, or waits for some.
    #[getter]
    fn is_caught_up(&self) -> PyResult<bool> {
        Ok(self.0.get()?.subscriber.is_caught_up())
    }

    /// Disconnects.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py)
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.receive(py, None)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_cause))]
    fn __exit__(&self, py: Python<'_>, _cause: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.0.exit(py)
    }
}

/// What `Subscriber.messages` returns. It can go on after it has raised.
#[pyclass(frozen, module = "verbus")]
pub struct Messages {
    subscriber: Py<Subscriber>,
    /// Never started: each wait has a copy of its own.
    limit: Timeout,
    has_seen_end: AtomicBool,
    is_done: AtomicBool,
}

#[pymethods]
impl Messages {
    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        loop {
            let item = match self.has_seen_end.load(Relaxed) {
                false => self.subscriber.get().next_item(py, &self.limit)?,
                true => match self.item_unless_done(py)? {
                    Some(item) => item,
                    None => return Ok(None),
                },
            };
            if item.is_exact_instance_of::<Message>() {
                return Ok(Some(item));
            }
            raise_if_loss(&item)?;
            let has_ended = match item.is_exact_instance_of::<CaughtUp>() {
                true => self.subscriber.get().0.get()?.has_ended_stream(),
                false => item.is_exact_instance_of::<End>(),
            };
            self.has_seen_end.fetch_or(has_ended, Relaxed);
        }
    }
}

impl Messages {
    /// Until a stream has ended, an interruption leaves it waiting for the publisher to come back.
    fn item_unless_done<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        if self.is_done.load(Relaxed) {
            return Ok(None);
        }
        let subscriber = self.subscriber.get();
        let item = subscriber.await_some(py, &self.limit, |subscriber| {
            let item = poll_one(py, subscriber)?;
            Ok((item.is_some() || subscriber.is_done()).then_some(item))
        })?;
        self.is_done.store(item.is_none(), Relaxed);
        Ok(item)
    }
}

#[cold]
fn raise_if_loss(item: &Bound<'_, PyAny>) -> PyResult<()> {
    if let Ok(gap) = item.cast_exact::<Gap>() {
        let Gap { stream, count, .. } = gap.get();
        let cause = format!("{count} messages of stream {stream:016x} were lost");
        let error = raise("MessagesLostError", cause);
        error.value(item.py()).setattr("gap", gap)?;
        return Err(error);
    } else if let Ok(interrupted) = item.cast_exact::<Interrupted>() {
        let stream = interrupted.get().stream;
        let cause = format!("the publisher of stream {stream:016x} was lost before it ended");
        return Err(raise("PeerLostError", cause));
    }
    Ok(())
}
