//! Requests in flight.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use verbus::{CallError, Error, ErrorKind, Payload, RequestId, Waitable};

use crate::buffer::to_bytes;
use crate::client::Client;
use crate::errors::{no_reply, raise};
use crate::local::{with_gil, without_gil};
use crate::posted::Posted;
use crate::region::Span;
use crate::waiting::{Timeout, Waits};

enum End {
    Reply(PyResult<(Py<PyBytes>, Option<Py<Span>>)>),
    Failed(CallError),
    Cancelled,
}

/// Where the ends of a client's requests go.
#[derive(Default)]
pub struct Ends(HashMap<RequestId, Arc<OnceLock<End>>>);

impl Ends {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn settle(
        &mut self,
        py: Python<'_>,
        id: RequestId,
        outcome: Result<Payload<'_>, CallError>,
        posted: &mut Posted,
    ) {
        let reply = outcome.as_ref().ok();
        let len = reply.map_or(0, |it| it.bytes().len());
        let placed = posted.take(py, len, reply.and_then(Payload::placed));
        // A future that was dropped needs no copy of its reply.
        if let Some(end) = self.0.remove(&id).filter(|end| Arc::strong_count(end) > 1) {
            let reply = |it: Payload<'_>| Ok((to_bytes(py, it.bytes())?, placed?));
            let _ = end.set(outcome.map(reply).map_or_else(End::Failed, End::Reply));
        }
    }
}

impl Drop for Ends {
    fn drop(&mut self) {
        for end in self.0.values() {
            let cause = Error::new(ErrorKind::Closed, "the client was closed before the reply");
            let _ = end.set(End::Failed(CallError::OutcomeUnknown(cause)));
        }
    }
}

/// A client with its futures.
pub struct Calls {
    pub client: verbus::Client,
    pub ends: Ends,
    pub posted: Posted,
}

impl Calls {
    pub fn new(client: verbus::Client) -> Self {
        Self {
            client,
            ends: Ends::default(),
            posted: Posted::default(),
        }
    }

    /// Gives their ends to the futures whose requests have ended, and tells `ended` of each.
    pub fn collect(&mut self, py: Python<'_>, mut ended: impl FnMut(RequestId)) {
        let is_quick = self.posted.is_quick();
        let mut settle = |id, outcome: Result<Payload<'_>, CallError>| {
            self.ends.settle(py, id, outcome, &mut self.posted);
            ended(id);
        };
        match is_quick {
            true => self.client.poll(usize::MAX, settle),
            false => without_gil(py, || {
                (self.client).poll(usize::MAX, |id, outcome| with_gil(|| settle(id, outcome)))
            }),
        };
    }
}

impl Waits for Calls {
    fn handle(&self) -> &dyn Waitable {
        &self.client
    }
}

/// A request in flight. It ends during a call on it, its client, or another of that client's
/// futures. Dropping it does not cancel the request.
#[pyclass(frozen, module = "verbus")]
pub struct Future {
    #[pyo3(get, name = "_client")]
    client: Py<Client>,
    id: RequestId,
    end: Arc<OnceLock<End>>,
}

impl Future {
    pub fn new(client: &Bound<'_, Client>, id: RequestId) -> PyResult<Self> {
        let end = Arc::default();
        client.get().0.get()?.ends.0.insert(id, Arc::clone(&end));
        let client = client.clone().unbind();
        Ok(Self { client, id, end })
    }

    /// Its end, unless `limit` passes first.
    fn end_within(&self, py: Python<'_>, mut limit: Timeout) -> PyResult<Option<&End>> {
        if let Some(end) = self.end.get() {
            return Ok(Some(end));
        }
        limit.retry(py, &self.client.get().0, |calls| {
            calls.collect(py, drop);
            Ok(self.end.get())
        })
    }
}

#[pymethods]
impl Future {
    /// Waits for the reply, or raises what `Client.call` would. After `timeout` seconds it raises
    /// TimedOutError, and the request stays in flight.
    #[pyo3(signature = (timeout=None))]
    fn result(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyBytes>> {
        let limit = Timeout::new(timeout)?;
        let total = limit.total;
        match self.end_within(py, limit)? {
            Some(End::Reply(Ok((reply, _)))) => Ok(reply.clone_ref(py)),
            Some(End::Reply(Err(cause))) => Err(cause.clone_ref(py)),
            Some(End::Failed(cause)) => Err(no_reply(cause.clone())),
            Some(End::Cancelled) => {
                let cause = "the request was cancelled, and the server may have acted on it";
                Err(raise("OutcomeUnknownError", cause))
            }
            None => {
                let cause = format!("the request is still in flight after {total:?}");
                Err(raise("TimedOutError", cause))
            }
        }
    }

    /// Where the rest of the reply went, if in memory that was posted. `result` is then only the header.
    #[getter]
    fn placed(&self) -> Option<&Py<Span>> {
        match self.end.get() {
            Some(End::Reply(Ok((_, placed)))) => placed.as_ref(),
            _ => None,
        }
    }

    /// Whether the request has ended. Never waits.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.end_within(py, Timeout::new(Some(0.0))?)?.is_some())
    }

    /// Gives up on the request, and returns whether it had yet to end. The server may still act.
    fn cancel(&self) -> PyResult<bool> {
        if self.end.get().is_some() {
            return Ok(false);
        }
        let mut calls = self.client.get().0.get()?;
        calls.client.cancel(self.id);
        calls.ends.0.remove(&self.id);
        Ok(self.end.set(End::Cancelled).is_ok())
    }

    #[getter(_id)]
    fn id(&self) -> u64 {
        self.id.into()
    }

    /// As `done`, without a poll.
    #[getter(_has_ended)]
    fn has_ended(&self) -> bool {
        self.end.get().is_some()
    }
}
