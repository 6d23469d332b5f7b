//! Sending requests.

use std::time::{Duration, Instant};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use verbus::{CallError, RequestId, RequestLoan, SendError};

use crate::buffer::{to_bytes, with_header};
use crate::errors::{failed, no_reply, raise};
use crate::future::{Calls, Future};
use crate::loan::{Loan, Space};
use crate::local::{Held, Local, copying};
use crate::region::Span;
use crate::remote::Remote;
use crate::waiting::{Timeout, wait};

/// Sends requests to one service. Nothing is ever sent twice.
#[pyclass(frozen, module = "verbus")]
pub struct Client(pub Local<Calls>);

fn never_sent(cause: SendError) -> PyErr {
    no_reply(CallError::NeverSent(cause.into()))
}

fn accepted<R>(outcome: Result<R, SendError>) -> PyResult<Option<R>> {
    match outcome {
        Err(SendError::BackPressured) => Ok(None),
        outcome => outcome.map(Some).map_err(never_sent),
    }
}

/// Runs `send` with a function that tries to make a request: of `data`, or of `data` as the header
/// of `memory`.
#[inline(always)]
fn with_request<R>(
    py: Python<'_>,
    data: Option<&Bound<'_, PyAny>>,
    memory: Option<&Bound<'_, PyAny>>,
    send: impl FnOnce(&Request<'_>) -> PyResult<R>,
) -> PyResult<R> {
    let span = memory.map(Span::of).transpose()?;
    let len = span.as_ref().map_or(0, |span| span.size);
    let span = span.map(|span| span.to_read()).transpose()?;
    with_header(data, |data| {
        send(&|client, deadline| {
            copying(py, data.len() + len, || match &span {
                None => client.request(data, deadline),
                Some(span) => client.request_from(data, span, deadline),
            })
        })
    })
}

type Request<'a> = dyn Fn(&mut verbus::Client, Instant) -> Result<RequestId, SendError> + 'a;

impl Client {
    /// Repeats `attempt` until there is room.
    #[inline(always)]
    fn with_room<R>(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
        key: Option<u64>,
        attempt: impl Fn(&mut verbus::Client, Instant) -> Result<R, SendError>,
    ) -> PyResult<R> {
        let mut limit = Timeout::new(timeout)?;
        let deadline = limit.deadline();
        let done = limit.retry(py, &self.0, |calls| {
            let attempt =
                |calls: &mut Calls| accepted(attempt(calls.client.set_key(key), deadline));
            // A pipeline polls only when it must. An idle client may have lost its server.
            if !calls.ends.is_empty()
                && let Some(done) = attempt(calls)?
            {
                return Ok(Some(done));
            }
            calls.collect(py, drop);
            attempt(calls)
        })?;
        done.ok_or_else(|| never_sent(SendError::BackPressured))
    }

    #[inline(always)]
    fn send(
        &self,
        data: &Bound<'_, PyAny>,
        timeout: Option<f64>,
        key: Option<u64>,
    ) -> PyResult<RequestId> {
        with_request(data.py(), Some(data), None, |request| {
            self.with_room(data.py(), timeout, key, request)
        })
    }
}

impl Space for verbus::RequestLoan<'static> {
    fn bytes(&mut self) -> &mut [u8] {
        self
    }

    fn send(self: Box<Self>, owner: &Bound<'_, PyAny>, held: Option<Held>) -> PyResult<Py<PyAny>> {
        let id = copying(owner.py(), self.len(), || verbus::RequestLoan::send(*self));
        drop(held);
        Future::new(owner.cast()?, id)?.into_py_any(owner.py())
    }
}

#[pymethods]
impl Client {
    /// Sends a request, to lane `key % lanes` if there is a key, and returns its reply.
    #[pyo3(signature = (data, timeout=Some(5.0), *, key=None), text_signature = "($self, data, timeout=5.0, *, key=None)")]
    fn call(
        &self,
        py: Python<'_>,
        data: &Bound<'_, PyAny>,
        timeout: Option<f64>,
        key: Option<u64>,
    ) -> PyResult<Py<PyBytes>> {
        if !self.0.get()?.posted.is_empty() {
            let cause = "memory is posted, so a reply may be placed there; use request(), whose \
                         future has `placed`";
            return Err(raise("InUseError", cause));
        }
        let id = self.send(data, timeout, key)?;
        // Held throughout, or a signal handler's own call could take this reply.
        let (
            Calls {
                client,
                ends,
                posted,
            },
            mut end,
        ) = (&mut *self.0.get()?, None);
        loop {
            let polled = client.poll(1, |ended, it| match ended == id {
                true => end = Some(it.map(|reply| to_bytes(py, reply.bytes()))),
                false => ends.settle(py, ended, it, posted),
            });
            if let Some(end) = end {
                return end.map_err(no_reply)?;
            } else if polled == 0 {
                wait(py, &[&*client], Duration::MAX);
            }
            py.check_signals().inspect_err(|_| _ = client.cancel(id))?;
        }
    }

    /// The same, but it returns a Future once the request is accepted. It waits only for room:
    /// when `?in_flight=` requests have not ended, or the server is behind.
    #[pyo3(signature = (data, timeout=Some(5.0), *, key=None), text_signature = "($self, data, timeout=5.0, *, key=None)")]
    fn request(
        this: &Bound<'_, Self>,
        data: &Bound<'_, PyAny>,
        timeout: Option<f64>,
        key: Option<u64>,
    ) -> PyResult<Future> {
        Future::new(this, this.get().send(data, timeout, key)?)
    }

    /// The same with a header and then a region or a span, as `Publisher.send_from` sends them.
    #[pyo3(signature = (memory, header=None, timeout=Some(5.0), *, key=None), text_signature = "($self, memory, header=None, timeout=5.0, *, key=None)")]
    fn request_from(
        this: &Bound<'_, Self>,
        memory: &Bound<'_, PyAny>,
        header: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
        key: Option<u64>,
    ) -> PyResult<Future> {
        let id = with_request(this.py(), header, Some(memory), |request| {
            this.get().with_room(this.py(), timeout, key, request)
        })?;
        Future::new(this, id)
    }

    /// Lends the space for a request of `size` bytes, whose `send` returns the Future. Until the
    /// loan has ended, the client and its futures raise InUseError.
    #[pyo3(signature = (size, timeout=Some(5.0), *, key=None), text_signature = "($self, size, timeout=5.0, *, key=None)")]
    fn loan(
        this: &Bound<'_, Self>,
        size: usize,
        timeout: Option<f64>,
        key: Option<u64>,
    ) -> PyResult<Loan> {
        let loan = this
            .get()
            .with_room(this.py(), timeout, key, |client, deadline| {
                let loan = client.loan(size, deadline)?;
                // SAFETY: the client is held from now until the loan has ended.
                Ok(unsafe { std::mem::transmute::<RequestLoan<'_>, RequestLoan<'static>>(loan) })
            })?;
        Ok(Loan::new(this, loan, Some(this.get().0.hold()?)))
    }

    /// Posts a region or a span for a reply, as `Subscriber.post` does for a message.
    #[pyo3(signature = (memory, header_size=0))]
    fn post(&self, memory: &Bound<'_, PyAny>, header_size: usize) -> PyResult<()> {
        let Calls { client, posted, .. } = &mut *self.0.get()?;
        posted.add(Span::of(memory)?, |id, span| {
            client.receive_into(id, header_size, span)
        })
    }

    /// Takes back all that is posted.
    fn cancel_posts(&self) -> PyResult<()> {
        let Calls { client, posted, .. } = &mut *self.0.get()?;
        posted.cancel(client.cancel_receives());
        Ok(())
    }

    /// The connection that a request with `key` would take, for get and put. It must be up, so call
    /// `wait_for_server` first.
    #[pyo3(signature = (*, key=None))]
    fn remote(&self, py: Python<'_>, key: Option<u64>) -> PyResult<Remote> {
        let remote = self.0.get()?.client.set_key(key).remote();
        Ok(Remote::new(py, remote.map_err(failed)?))
    }

    /// For asyncio: it neither waits nor polls, and gives None if there is no room.
    #[pyo3(name = "_try_request", signature = (data, memory, timeout, key))]
    fn try_request(
        this: &Bound<'_, Self>,
        data: Option<&Bound<'_, PyAny>>,
        memory: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
        key: Option<u64>,
    ) -> PyResult<Option<Future>> {
        let deadline = Timeout::new(timeout)?.deadline();
        let id = with_request(this.py(), data, memory, |request| {
            accepted(request(this.get().0.get()?.client.set_key(key), deadline))
        })?;
        id.map(|id| Future::new(this, id)).transpose()
    }

    #[getter(_has_posted)]
    fn has_posted(&self) -> PyResult<bool> {
        Ok(!self.0.get()?.posted.is_empty())
    }

    /// Polls, and returns the ids of the futures that this ended.
    #[pyo3(name = "_collect")]
    fn collect(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        let mut ended = Vec::new();
        self.0.get()?.collect(py, |id| ended.push(id.into()));
        Ok(ended)
    }

    /// Waits until every lane of the server is connected, and returns how many there are.
    #[pyo3(signature = (timeout=None))]
    fn wait_for_server(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<usize> {
        Timeout::new(timeout)?.in_slices(py, &self.0, |calls, slice| {
            calls.client.wait_for_server(slice)
        })
    }

    /// Disconnects.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_cause))]
    fn __exit__(&self, py: Python<'_>, _cause: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.0.exit(py)
    }
}
