//! Waiting without the GIL, in slices, so that signal handlers run and Ctrl-C is answered.

use std::time::{Duration, Instant};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use verbus::{ErrorKind, Waitable};

use crate::errors::failed;
use crate::local::{Local, without_gil};

const SLICE: Duration = Duration::from_millis(50);

/// Effectively no timeout, but small enough not to overflow a clock.
const TIMEOUT_MAX: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A handle that a call can wait on.
pub trait Waits {
    fn handle(&self) -> &dyn Waitable;

    /// Whether it has something of which its handle does not know.
    fn is_ready(&self) -> bool {
        false
    }

    /// `None` if it is ready already.
    fn waitable(&self) -> Option<&dyn Waitable> {
        (!self.is_ready()).then(|| self.handle())
    }
}

impl<T: Waitable> Waits for T {
    fn handle(&self) -> &dyn Waitable {
        self
    }
}

/// A timeout, which runs from the first wait, so that a call that need not wait reads no clock.
#[derive(Clone)]
pub struct Timeout {
    pub total: Duration,
    deadline: Option<Instant>,
}

impl Timeout {
    pub fn new(seconds: Option<f64>) -> PyResult<Self> {
        let total = match seconds {
            None => TIMEOUT_MAX,
            Some(seconds @ 0.0..) => {
                Duration::from_secs_f64(seconds.min(TIMEOUT_MAX.as_secs_f64()))
            }
            Some(other) => {
                let cause = format!("a timeout is 0 seconds or more, or None, not {other}");
                return Err(PyValueError::new_err(cause));
            }
        };
        Ok(Self {
            total,
            deadline: None,
        })
    }

    pub fn deadline(&mut self) -> Instant {
        *(self.deadline).get_or_insert_with(|| Instant::now() + self.total)
    }

    pub fn next_slice(&mut self) -> Duration {
        (self.deadline().saturating_duration_since(Instant::now())).min(SLICE)
    }

    /// Repeats `attempt` until it gives something, and waits on the handle between tries.
    pub fn retry<T: Waits, R>(
        &mut self,
        py: Python<'_>,
        handle: &Local<T>,
        mut attempt: impl FnMut(&mut T) -> PyResult<Option<R>>,
    ) -> PyResult<Option<R>> {
        loop {
            py.check_signals()?;
            let mut handle = handle.get()?;
            if let Some(outcome) = attempt(&mut handle)? {
                return Ok(Some(outcome));
            }
            let slice = self.next_slice();
            if slice.is_zero() {
                return Ok(None);
            }
            if let Some(handle) = handle.waitable() {
                wait(py, &[handle], slice);
            }
        }
    }

    /// Runs a call that takes a timeout of its own.
    pub fn in_slices<T, R>(
        mut self,
        py: Python<'_>,
        handle: &Local<T>,
        call: impl Fn(&mut T, Duration) -> verbus::Result<R>,
    ) -> PyResult<R> {
        loop {
            py.check_signals()?;
            let (mut handle, slice) = (handle.get()?, self.next_slice());
            match without_gil(py, || call(&mut handle, slice)) {
                Err(cause) if cause.kind() != ErrorKind::TimedOut => return Err(failed(cause)),
                Err(cause) if slice.is_zero() => {
                    let whole = format!("after {:?}", self.total);
                    let message = cause.to_string().replace("after 0ns", &whole);
                    return Err(failed(verbus::Error::new(cause.kind(), message)));
                }
                Err(_) => {}
                Ok(outcome) => return Ok(outcome),
            }
        }
    }
}

/// Waits for `longest`, or for one slice.
pub fn wait(py: Python<'_>, handles: &[&dyn Waitable], longest: Duration) {
    without_gil(py, || verbus::wait_any(handles, longest.min(SLICE)));
}
