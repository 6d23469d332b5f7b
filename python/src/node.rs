//! One thread's use of one address.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};
use verbus::{Context, Doorbell, NodeOptions, Waitable};

use crate::accept::Hook;
use crate::buffer::with_buffer;
use crate::client::Client;
use crate::doorbell::arm;
use crate::errors::{failed, is_of};
use crate::future::Calls;
use crate::history::history;
use crate::items::Event;
use crate::local::{Group, Kind, Local, without_gil};
use crate::peekable::Peekable;
use crate::publisher::Publisher;
use crate::server::{Server, Serving};
use crate::stats::Stats;
use crate::subscriber::Subscriber;
use crate::wait_set::{Members, WaitSet};
use crate::waiting::{Timeout, Waits};

/// Makes the publishers, subscribers, servers and clients of one address, for this thread.
///
/// Only `close`, or leaving `with` without a failure, ends its stream. Anything else interrupts it.
///
/// `private_data` is shown, unencrypted, to whoever the node dials. `accept(peer, private_data)` is
/// asked about each peer that dials the node, on a thread of its own. It returns True to accept,
/// and False or a reason to refuse.
#[pyclass(frozen, module = "verbus")]
pub struct Node(pub Local<Open>, Mutex<Vec<Event>>);

pub struct Open {
    node: verbus::Node,
    endpoints: Group,
    doorbell: Option<Doorbell>,
}

impl Waits for Open {
    fn handle(&self) -> &dyn Waitable {
        &self.node
    }
}

impl Node {
    fn endpoint<T>(
        &self,
        py: Python<'_>,
        kind: Kind,
        make: impl FnOnce(&verbus::Node) -> verbus::Result<T>,
    ) -> PyResult<Local<T>> {
        let Open {
            node, endpoints, ..
        } = &mut *self.0.get()?;
        let endpoint = Local::new(py, kind, make(node).map_err(failed)?);
        endpoint.join(endpoints)?;
        Ok(endpoint)
    }

    fn end(
        &self,
        py: Python<'_>,
        end_stream: fn(&verbus::Node) -> verbus::Result<()>,
    ) -> PyResult<()> {
        let Some(open) = self.0.take()? else {
            return Ok(());
        };
        let ended = without_gil(py, move || {
            let ended = end_stream(&open.node);
            *self.last_events() = events_of(&open.node);
            open.endpoints.close();
            drop((open.node, open.doorbell));
            ended
        });
        ended.map_err(failed)
    }

    /// The events that were unread when it closed. A subscriber may be lost in the close itself.
    fn last_events(&self) -> MutexGuard<'_, Vec<Event>> {
        self.1.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn doorbell(&self) -> PyResult<Doorbell> {
        let mut open = self.0.get()?;
        let doorbell = open.node.doorbell().map_err(failed)?;
        Ok(open.doorbell.insert(doorbell).clone())
    }
}

#[pymethods]
impl Node {
    #[new]
    #[pyo3(signature = (address, *, private_data=None, accept=None))]
    fn new(
        py: Python<'_>,
        address: &str,
        private_data: Option<Bound<'_, PyAny>>,
        accept: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let options = node_options(private_data, accept)?;
        let open = Open {
            node: without_gil(py, || Context::new()?.node_with(address, options))
                .map_err(failed)?,
            endpoints: Group::default(),
            doorbell: None,
        };
        Ok(Self(Local::new(py, Kind::Node, open), Mutex::default()))
    }

    /// The address without its options. Once the node listens, it has the real port in place of 0.
    #[getter]
    fn address(&self) -> PyResult<String> {
        Ok(self.0.get()?.node.address())
    }

    /// What a peer on another host dials: a wildcard is replaced by one of this host's addresses, and
    /// it has the options that both ends must share. Make the publisher or the server first.
    #[getter]
    fn advertised_address(&self) -> PyResult<String> {
        self.0.get()?.node.advertised_address().map_err(failed)
    }

    /// Gives a mirror's first message this number, as `?first=` does. Call it before `publisher`.
    fn set_first(&self, number: u64) -> PyResult<()> {
        self.0.get()?.node.set_first(number).map_err(failed)
    }

    /// Makes a publisher of `topic`: words with dots between them.
    fn publisher(&self, py: Python<'_>, topic: &str) -> PyResult<Publisher> {
        self.endpoint(py, Kind::Publisher, |node| node.publisher(topic))
            .map(Publisher)
    }

    /// Makes a subscriber. In a pattern `*` is one word, and a final `>` is one or more.
    ///
    /// With `archives`, the addresses on which they serve, it replays from `start`, goes on live,
    /// and fills its gaps from them. `start` is "start", "last", "live", a time with its zone, a
    /// position or a checkpoint. Messages that no archive brings for `archive_timeout` seconds
    /// become a gap. The start waits for an archive however long, unless they are `optional`.
    #[pyo3(signature = (*patterns, archives=None, start=None, archive_timeout=None, optional=false))]
    fn subscriber(
        &self,
        py: Python<'_>,
        patterns: Vec<String>,
        archives: Option<Bound<'_, PyAny>>,
        start: Option<Bound<'_, PyAny>>,
        archive_timeout: Option<f64>,
        optional: bool,
    ) -> PyResult<Subscriber> {
        let history = history(archives, start, archive_timeout, optional)?;
        let make = |node: &verbus::Node| match history {
            Some(history) => node.subscriber_with(patterns, &history),
            None => node.subscriber_of(patterns),
        };
        self.endpoint(py, Kind::Subscriber, |node| make(node).map(Peekable::new))
            .map(Subscriber::new)
    }

    /// Makes a server of `service`, which is named like a topic.
    fn server(&self, py: Python<'_>, service: &str) -> PyResult<Server> {
        self.endpoint(py, Kind::Server, |node| {
            node.server(service).map(Serving::new)
        })
        .map(Server)
    }

    /// Makes a client of `service`.
    fn client(&self, py: Python<'_>, service: &str) -> PyResult<Client> {
        self.endpoint(py, Kind::Client, |node| {
            node.client(service).map(Calls::new)
        })
        .map(Client)
    }

    /// Makes a wait set for this thread's handles, of any node.
    fn wait_set(&self, py: Python<'_>) -> PyResult<WaitSet> {
        self.endpoint(py, Kind::WaitSet, |node| Ok(Members::new(node.wait_set())))
            .map(WaitSet)
    }

    /// The events since the last call. It works after a close.
    fn events(&self) -> PyResult<Vec<Event>> {
        Ok(match &*self.0.slot()? {
            Some(open) => events_of(&open.node),
            None => std::mem::take(&mut self.last_events()),
        })
    }

    /// The counters of the node's endpoints, each followed by those of the peers that it has now.
    fn stats(&self) -> PyResult<Vec<Stats>> {
        Ok(self.0.get()?.node.stats().into_iter().map(Stats).collect())
    }

    /// Waits until all that the publishers accepted has reached every subscriber's host.
    #[pyo3(signature = (timeout=None))]
    fn flush(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        Timeout::new(timeout)?.in_slices(py, &self.0, |open, slice| open.node.flush(slice))
    }

    /// Delivers what was accepted, ends the stream, and closes all that the node made.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.end(py, verbus::Node::close)
    }

    /// The same for a stream that is incomplete: subscribers get Interrupted.
    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        self.end(py, verbus::Node::abort)
    }

    /// A descriptor for an event loop to watch for reading, which all the thread's nodes share.
    fn fileno(&self) -> PyResult<RawFd> {
        Ok(self.doorbell()?.as_raw_fd())
    }

    /// Makes that descriptor readable once any of these may be ready. False means: receive first.
    #[pyo3(signature = (*handles))]
    fn arm(&self, handles: Vec<Bound<'_, PyAny>>) -> PyResult<bool> {
        arm(&self.doorbell()?, &handles)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// Closes. Any exception but `sys.exit(0)` aborts instead, so that the stream does not look complete.
    #[pyo3(signature = (*cause))]
    fn __exit__(&self, py: Python<'_>, cause: &Bound<'_, PyTuple>) -> PyResult<()> {
        if self.0.is_inherited() {
            Ok(())
        } else if is_success(cause) {
            self.close(py)
        } else {
            // It fails if the exception has left a loan open, and the stream is interrupted anyway.
            let is_loan = |cause: &PyErr| is_of(py, cause, "InUseError");
            (self.abort(py)).or_else(|cause| if is_loan(&cause) { Ok(()) } else { Err(cause) })
        }
    }
}

pub fn node_options(
    private_data: Option<Bound<'_, PyAny>>,
    accept: Option<Bound<'_, PyAny>>,
) -> PyResult<NodeOptions> {
    let mut options = NodeOptions::new();
    if let Some(data) = private_data {
        options = with_buffer(&data, |data| Ok(options.private_data(data.bytes())))?;
    }
    if let Some(hook) = accept.map(Hook::start).transpose()? {
        options = options.accept_or_defer(move |peer, data| hook.ask(peer, data));
    }
    Ok(options)
}

fn events_of(node: &verbus::Node) -> Vec<Event> {
    let mut events = Vec::new();
    node.poll_events(|event| events.push(event.into()));
    events
}

/// Whether the arguments of `__exit__` tell of no exception, or of an exit with status 0.
fn is_success(cause: &Bound<'_, PyTuple>) -> bool {
    let is_zero = |code: Bound<'_, PyAny>| {
        code.is_none() || (code.is_instance_of::<PyInt>() && code.eq(0).unwrap_or(false))
    };
    match (cause.iter()).find(|part| part.is_instance_of::<PySystemExit>()) {
        Some(exit) => exit.getattr("code").is_ok_and(is_zero),
        None => cause.iter().all(|part| part.is_none()),
    }
}
