//! Learning how far a stream is on disk at archives.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use verbus::Context;

use crate::buffer::with_buffer;
use crate::errors::failed;
use crate::history::addresses;
use crate::items::{Position, stream_id};
use crate::local::{Kind, Local, without_gil};
use crate::waiting::Timeout;

/// Tells a publisher which of its messages are synced to disk at `copies` of `archives`, which are
/// the addresses on which they serve.
#[pyclass(frozen, module = "verbus")]
pub struct Confirmations(pub Local<verbus::Confirmations>);

#[pymethods]
impl Confirmations {
    #[new]
    fn new(archives: &Bound<'_, PyAny>, copies: usize) -> PyResult<Self> {
        let (py, archives) = (archives.py(), addresses(archives)?);
        let made = without_gil(py, || Context::new()?.confirmations(archives, copies));
        let made = made.map_err(failed)?;
        Ok(Self(Local::new(py, Kind::Confirmations, made)))
    }

    /// Follows a stream from `first`, which is usually `publisher.next_position` before it sends.
    fn track(&self, first: &Position) -> PyResult<()> {
        self.0.get().map(|mut it| it.track(first.0))
    }

    /// Gives the bytes that a mirror has sent at `position`, in order, so that only archives with the
    /// same bytes confirm them. It follows the stream from there if need be.
    fn expect(&self, position: &Position, data: &Bound<'_, PyAny>) -> PyResult<()> {
        with_buffer(data, |data| {
            (self.0.get()).map(|mut it| it.expect(position.0, data.bytes()))
        })
    }

    /// Stops following a stream.
    fn untrack(&self, stream: u64) -> PyResult<()> {
        self.0.get()?.untrack(stream_id(stream)?);
        Ok(())
    }

    /// Takes the archives' answers, and returns how many of them confirmed more. Never waits. When
    /// gaps leave too few archives for a message, it raises LostError once, and goes on after them.
    fn poll(&self) -> PyResult<usize> {
        self.0.get()?.poll().map_err(failed)
    }

    /// The range of a stream's numbers that is on disk as of the last poll or wait, or None if it is
    /// not tracked. It starts after the last gap that was raised.
    fn confirmed<'py>(&self, py: Python<'py>, stream: u64) -> PyResult<Option<Bound<'py, PyAny>>> {
        let numbers = self.0.get()?.confirmed(stream_id(stream)?);
        // `PyRange::new` stops at 2**63, and a mirror's numbers need not.
        let range = py.get_type::<pyo3::types::PyRange>();
        (numbers.map(|it| range.call1((it.start, it.end)))).transpose()
    }

    /// Waits until every tracked message before `next`, which is usually `publisher.next_position`,
    /// is on disk. Raises TimedOutError after `timeout` seconds, or as `poll` does.
    #[pyo3(signature = (next, timeout=None))]
    fn wait_until(&self, py: Python<'_>, next: &Position, timeout: Option<f64>) -> PyResult<()> {
        Timeout::new(timeout)?.in_slices(py, &self.0, |it, slice| it.wait_until(next.0, slice))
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
