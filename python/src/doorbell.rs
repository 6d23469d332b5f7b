//! Waiting on several handles: in another event loop, or here.

use std::cell::RefMut;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use verbus::Waitable;

use crate::client::Client;
use crate::confirmations::Confirmations;
use crate::local::{Kind, Local, without_gil};
use crate::node::Node;
use crate::publisher::Publisher;
use crate::region::Region;
use crate::remote::Remote;
use crate::server::Server;
use crate::subscriber::Subscriber;
use crate::wait_set::WaitSet;
use crate::waiting::{Timeout, Waits, wait};

/// As in a blocking wait: a prompt answer costs less than a sleep.
const SPIN_FIRST: Duration = Duration::from_micros(20);

pub fn waitable<'a>(handle: &'a Bound<'_, PyAny>) -> PyResult<RefMut<'a, dyn Waits>> {
    fn erase<T: Waits>(local: &Local<T>) -> PyResult<RefMut<'_, dyn Waits>> {
        Ok(RefMut::map(local.get()?, |handle| handle as _))
    }
    if let Ok(subscriber) = handle.cast::<Subscriber>() {
        erase(&subscriber.get().0)
    } else if let Ok(server) = handle.cast::<Server>() {
        erase(&server.get().0)
    } else if let Ok(client) = handle.cast::<Client>() {
        erase(&client.get().0)
    } else if let Ok(publisher) = handle.cast::<Publisher>() {
        erase(&publisher.get().0)
    } else if let Ok(node) = handle.cast::<Node>() {
        erase(&node.get().0)
    } else if let Ok(confirmations) = handle.cast::<Confirmations>() {
        erase(&confirmations.get().0)
    } else if let Ok(region) = handle.cast::<Region>() {
        erase(&region.get().handle)
    } else if let Ok(remote) = handle.cast::<Remote>() {
        erase(&remote.get().0)
    } else if let Ok(set) = handle.cast::<WaitSet>() {
        erase(&set.get().0)
    } else {
        let cause = "a wait takes subscribers, servers, clients, publishers, nodes, confirmations, \
                     regions, remotes and wait sets";
        Err(PyTypeError::new_err(cause))
    }
}

/// Runs `wait` on `handles`, unless one is known to be ready.
fn with_all<R>(
    handles: &[Bound<'_, PyAny>],
    wait: impl FnOnce(&[&dyn Waitable]) -> R,
) -> PyResult<Option<R>> {
    let held: Vec<_> = handles.iter().map(waitable).collect::<PyResult<_>>()?;
    let handles: Option<Vec<_>> = held.iter().map(|handle| handle.waitable()).collect();
    Ok(handles.map(|handles| wait(&handles)))
}

pub fn arm(doorbell: &verbus::Doorbell, handles: &[Bound<'_, PyAny>]) -> PyResult<bool> {
    Ok(with_all(handles, |handles| doorbell.arm(handles))? == Some(true))
}

/// Waits until one of `handles` is ready, for `timeout` seconds, or for one slice.
#[pyfunction(name = "_wait_any")]
pub fn wait_any(
    py: Python<'_>,
    handles: Vec<Bound<'_, PyAny>>,
    timeout: Option<f64>,
) -> PyResult<()> {
    let longest = Timeout::new(timeout)?.total;
    if !handles.is_empty() {
        with_all(&handles, |handles| wait(py, handles, longest))?;
    }
    Ok(())
}

/// The thread's descriptor, which stays open for as long as asyncio watches it.
#[pyclass(frozen, module = "verbus", name = "_Doorbell")]
pub struct Doorbell(Local<verbus::Doorbell>);

#[pymethods]
impl Doorbell {
    #[new]
    fn new(py: Python<'_>, node: &Node) -> PyResult<Self> {
        Ok(Self(Local::new(py, Kind::Doorbell, node.doorbell()?)))
    }

    fn fileno(&self) -> PyResult<RawFd> {
        Ok(self.0.get()?.as_raw_fd())
    }

    /// Those of `handles` that are ready or closed, after polling for a moment if none is.
    #[staticmethod]
    fn ready<'py>(py: Python<'py>, mut handles: Vec<Bound<'py, PyAny>>) -> Vec<Bound<'py, PyAny>> {
        let is_ready = |handles: &[Bound<'_, PyAny>], longest| {
            let poll = |all: &[&dyn Waitable]| without_gil(py, || verbus::wait_any(all, longest));
            !matches!(with_all(handles, poll), Ok(Some(false)))
        };
        if handles.is_empty() || !is_ready(&handles, SPIN_FIRST) {
            handles.clear();
        } else if handles.len() > 1 {
            handles.retain(|handle| is_ready(std::slice::from_ref(handle), Duration::ZERO));
        }
        handles
    }

    fn arm(&self, handles: Vec<Bound<'_, PyAny>>) -> PyResult<bool> {
        arm(&*self.0.get()?, &handles)
    }
}
