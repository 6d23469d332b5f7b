//! Wait sets.

use std::collections::HashMap;
use std::time::Duration;

use pyo3::prelude::*;
use verbus::Waitable;

use crate::client::Client;
use crate::doorbell::waitable;
use crate::errors::{failed, is_of, raise};
use crate::local::{Local, without_gil};
use crate::peekable;
use crate::waiting::{Timeout, Waits};

pub struct Members {
    set: verbus::WaitSet,
    /// By the address of the object.
    objects: HashMap<u64, Py<PyAny>>,
}

impl Members {
    pub fn new(set: verbus::WaitSet) -> Self {
        let objects = HashMap::new();
        Self { set, objects }
    }

    /// The subscribers that have an item of which the set does not know.
    fn peeked(&self) -> Vec<u64> {
        peekable::peeked(|key| self.objects.contains_key(&key))
    }
}

impl Waits for Members {
    fn handle(&self) -> &dyn Waitable {
        &self.set
    }

    fn is_ready(&self) -> bool {
        !self.peeked().is_empty()
    }
}

pub fn key_of(object: &Bound<'_, PyAny>) -> u64 {
    object.as_ptr().addr() as u64
}

/// Says which of any number of handles are ready, at a cost that follows the ready ones.
#[pyclass(frozen, module = "verbus")]
pub struct WaitSet(pub Local<Members>);

#[pymethods]
impl WaitSet {
    /// Adds a handle of this thread, and keeps it alive. Closing it takes it out.
    fn add(&self, handle: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, key) = (handle.py(), key_of(handle));
        let (Members { set, objects }, mut closed) = (&mut *self.0.get()?, Vec::new());
        let member = waitable(handle)?;
        if objects.contains_key(&key) {
            return Err(raise(
                "InUseError",
                "the handle is in this wait set already",
            ));
        }
        set.add(member.handle(), key).map_err(failed)?;
        if objects.len() > 2 * set.len() {
            let is_closed = |it: &Py<PyAny>| {
                waitable(it.bind(py)).is_err_and(|cause| is_of(py, &cause, "ClosedError"))
            };
            closed.extend(objects.extract_if(|_, it| is_closed(it)));
        }
        objects.insert(key, handle.clone().unbind());
        Ok(())
    }

    /// Takes a handle out, and returns whether it was there.
    fn remove(&self, handle: &Bound<'_, PyAny>) -> PyResult<bool> {
        let mut members = self.0.get()?;
        members.objects.remove(&key_of(handle));
        Ok(members.set.remove(key_of(handle)))
    }

    /// Waits until some handles are ready, and returns them. The list is empty after `timeout`
    /// seconds. A handle comes again until it has been read dry, but a client's futures get their ends here.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<Py<PyAny>>> {
        let mut limit = Timeout::new(timeout)?;
        loop {
            py.check_signals()?;
            let mut members = self.0.get()?;
            let mut keys = members.peeked();
            let slice = match keys.is_empty() {
                true => limit.next_slice(),
                false => Duration::ZERO,
            };
            without_gil(py, || keys.extend(members.set.wait(slice)));
            if !keys.is_empty() || slice.is_zero() {
                let mut seen = std::collections::HashSet::new();
                let once = keys.iter().filter(|key| seen.insert(**key));
                let objects = once.filter_map(|key| members.objects.get(key));
                let ready = Vec::from_iter(objects.map(|it| it.clone_ref(py)));
                drop(members);
                // Only its futures poll a client, and it would stay ready if it had none.
                for client in ready
                    .iter()
                    .filter_map(|it| it.bind(py).cast::<Client>().ok())
                {
                    client.get().0.get()?.collect(py, |_| ());
                }
                return Ok(ready);
            }
        }
    }

    fn __len__(&self) -> PyResult<usize> {
        Ok(self.0.get()?.set.len())
    }
}
