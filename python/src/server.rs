//! Answering requests.

use std::cell::RefMut;
use std::time::Instant;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use verbus::{Payload, Reply, Waitable};

use crate::buffer::{export, to_bytes, with_buffer, with_header};
use crate::errors::{not_sent, raise};
use crate::loan::{Loan, Space};
use crate::local::{Held, Kind, Local, copying, with_gil, without_gil};
use crate::posted::Posted;
use crate::region::Span;
use crate::remote::Remote;
use crate::stats::Peer;
use crate::waiting::{Timeout, Waits};

/// Answers the requests for one service. Iterating gives them, for ever.
#[pyclass(frozen, module = "verbus")]
pub struct Server(pub Local<Serving>);

pub struct Serving {
    server: verbus::Server,
    posted: Posted,
}

impl Serving {
    pub fn new(server: verbus::Server) -> Self {
        let posted = Posted::default();
        Self { server, posted }
    }

    fn next(&mut self, py: Python<'_>) -> PyResult<Option<Request>> {
        let (is_quick, mut next) = (self.posted.is_quick(), None);
        let mut keep = |request: Payload<'_>, reply| {
            let (placed, data) = (
                self.posted
                    .take(py, request.bytes().len(), request.placed()),
                to_bytes(py, request.bytes()),
            );
            next = Some((placed, data, reply));
        };
        match is_quick {
            true => self.server.poll(1, keep),
            false => without_gil(py, || {
                (self.server).poll(1, |request, reply| with_gil(|| keep(request, reply)))
            }),
        };
        let Some((placed, data, reply)) = next else {
            return Ok(None);
        };
        Ok(Some(Request {
            data: data?,
            placed: placed?,
            reply: Local::new(py, Kind::Request, reply),
        }))
    }
}

impl Waits for Serving {
    fn handle(&self) -> &dyn Waitable {
        &self.server
    }
}

#[pymethods]
impl Server {
    /// The next request whose deadline has not passed. Raises TimedOutError after `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn receive(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Request> {
        let mut limit = Timeout::new(timeout)?;
        let request = limit.retry(py, &self.0, |serving| serving.next(py))?;
        request.ok_or_else(|| {
            raise(
                "TimedOutError",
                format!("no request came in {:?}", limit.total),
            )
        })
    }

    /// Posts a region or a span for a request, as `Subscriber.post` does for a message.
    #[pyo3(signature = (memory, header_size=0))]
    fn post(&self, memory: &Bound<'_, PyAny>, header_size: usize) -> PyResult<()> {
        let Serving { server, posted } = &mut *self.0.get()?;
        posted.add(Span::of(memory)?, |id, span| {
            server.receive_into(id, header_size, span)
        })
    }

    /// Takes back all that is posted.
    fn cancel_posts(&self) -> PyResult<()> {
        let Serving { server, posted } = &mut *self.0.get()?;
        posted.cancel(server.cancel_receives());
        Ok(())
    }

    /// Delivers the replies that were sent, and stops serving.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py)
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Request> {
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

/// A request, to answer at once or later. It has the buffer protocol.
#[pyclass(frozen, module = "verbus")]
pub struct Request {
    #[pyo3(get)]
    data: Py<PyBytes>,
    /// Where the rest went, if in memory that was posted. `data` is then only the header.
    #[pyo3(get)]
    placed: Option<Py<Span>>,
    reply: Local<Reply>,
}

impl Space for verbus::ReplyLoan {
    fn bytes(&mut self) -> &mut [u8] {
        self
    }

    fn send(self: Box<Self>, owner: &Bound<'_, PyAny>, _: Option<Held>) -> PyResult<Py<PyAny>> {
        copying(owner.py(), self.len(), || verbus::ReplyLoan::send(*self));
        Ok(owner.py().None())
    }
}

fn answered() -> PyErr {
    raise("ClosedError", "this request has been answered")
}

impl Request {
    fn take_reply(&self) -> PyResult<Reply> {
        self.reply.take()?.ok_or_else(answered)
    }

    fn unanswered(&self) -> PyResult<RefMut<'_, Reply>> {
        RefMut::filter_map(self.reply.slot()?, Option::as_mut).map_err(|_| answered())
    }
}

#[pymethods]
impl Request {
    /// The client that made it. Ask before answering.
    #[getter]
    fn peer(&self) -> PyResult<Peer> {
        Ok(Peer(self.unanswered()?.peer().clone()))
    }

    /// The seconds to its deadline, or 0 once that has passed. Ask before answering.
    #[getter]
    fn time_left(&self) -> PyResult<f64> {
        let deadline = self.unanswered()?.deadline();
        Ok((deadline.saturating_duration_since(Instant::now())).as_secs_f64())
    }

    /// Answers with a copy of any contiguous buffer. Never waits.
    fn reply(&self, py: Python<'_>, data: &Bound<'_, PyAny>) -> PyResult<()> {
        with_buffer(data, |data| {
            let (reply, bytes) = (self.take_reply()?, data.bytes());
            copying(py, bytes.len(), || reply.send(bytes)).map_err(not_sent)
        })
    }

    /// Answers with a header and then a region or a span, as `Publisher.send_from` sends them.
    #[pyo3(signature = (memory, header=None))]
    fn reply_from(
        &self,
        memory: &Bound<'_, PyAny>,
        header: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let (py, span) = (memory.py(), Span::of(memory)?);
        let (len, span) = (span.size, span.to_read()?);
        with_header(header, |header| {
            let reply = self.take_reply()?;
            copying(py, len, || reply.send_from(header, &span)).map_err(not_sent)
        })
    }

    /// Lends the space for a reply of `size` bytes. Discarding the loan answers with an error.
    fn loan(this: &Bound<'_, Self>, size: usize) -> PyResult<Loan> {
        let loan = this.get().take_reply()?.loan(size).map_err(not_sent)?;
        Ok(Loan::new(this, loan, None))
    }

    /// The connection on which it came, for get and put. Ask before answering.
    fn remote(&self, py: Python<'_>) -> PyResult<Remote> {
        Ok(Remote::new(py, self.unanswered()?.remote()))
    }

    /// Makes the client raise FailedError.
    fn fail(&self, reason: &str) -> PyResult<()> {
        self.take_reply().map(|reply| reply.fail(reason))
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: i32,
    ) -> PyResult<()> {
        // SAFETY: Python's own `view`.
        unsafe { export(this.get().data.bind(this.py()), view, flags) }
    }
}
