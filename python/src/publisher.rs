//! Sending messages.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use verbus::SendError;

use crate::buffer::{with_buffer, with_header};
use crate::errors::not_sent;
use crate::items::Position;
use crate::loan::{Loan, Space};
use crate::local::{Held, Local, copying};
use crate::region::Span;
use crate::rows::row_len;
use crate::waiting::Timeout;

/// Sends the messages of one topic.
#[pyclass(frozen, module = "verbus")]
pub struct Publisher(pub Local<verbus::Publisher>);

impl Publisher {
    fn retry<R>(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
        mut send: impl FnMut(&mut verbus::Publisher) -> Result<R, SendError>,
    ) -> PyResult<R> {
        let sent =
            Timeout::new(timeout)?.retry(py, &self.0, |publisher| match send(publisher) {
                Err(SendError::BackPressured) => Ok(None),
                outcome => outcome.map(Some).map_err(not_sent),
            })?;
        sent.ok_or_else(|| not_sent(SendError::BackPressured))
    }
}

impl Space for verbus::Loan<'static> {
    fn bytes(&mut self) -> &mut [u8] {
        self
    }

    fn send(self: Box<Self>, owner: &Bound<'_, PyAny>, _: Option<Held>) -> PyResult<Py<PyAny>> {
        copying(owner.py(), self.len(), || verbus::Loan::send(*self));
        Ok(owner.py().None())
    }
}

#[pymethods]
impl Publisher {
    /// Sends a copy of any contiguous buffer, as `tobytes()` gives it.
    /// Raises BackPressuredError after `timeout` seconds.
    #[pyo3(signature = (data, timeout=None))]
    fn send(&self, py: Python<'_>, data: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<()> {
        with_buffer(data, |data| {
            let bytes = data.bytes();
            self.retry(py, timeout, |publisher| {
                copying(py, bytes.len(), || publisher.send(bytes))
            })
        })
    }

    /// Sends one message: a copy of a header of up to 256 bytes, and then the bytes of a region or a
    /// span, which stays in use until they have been delivered. It waits for room as `send` does.
    #[pyo3(signature = (memory, header=None, timeout=None))]
    fn send_from(
        &self,
        memory: &Bound<'_, PyAny>,
        header: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let (py, span) = (memory.py(), Span::of(memory)?);
        let (len, span) = (span.size, span.to_read()?);
        with_header(header, |header| {
            self.retry(py, timeout, |publisher| {
                copying(py, len, || publisher.send_from(header, &span))
            })
        })
    }

    /// Lends the space for a message of `size` bytes, to write in place. Until the loan has ended,
    /// the node's other sends raise InUseError. Raises BackPressuredError after `timeout` seconds.
    #[pyo3(signature = (size, timeout=None))]
    fn loan(this: &Bound<'_, Self>, size: usize, timeout: Option<f64>) -> PyResult<Loan> {
        let loan = this.get().retry(this.py(), timeout, |publisher| {
            let loan = publisher.loan(size)?;
            // SAFETY: the publisher is held from now until the loan has ended.
            Ok(unsafe { std::mem::transmute::<verbus::Loan<'_>, verbus::Loan<'static>>(loan) })
        })?;
        Ok(Loan::new(this, loan, Some(this.get().0.hold()?)))
    }

    /// Sends each row of `array` as a message. A row is one step along the first axis, or `size`
    /// bytes. Raises BackPressuredError after `timeout` seconds. Whatever it raises, such as
    /// KeyboardInterrupt, has the number of rows that were sent as `rows_sent`. To resume, pass
    /// that as `start`, which skips those rows.
    #[pyo3(signature = (array, timeout=None, *, size=None, start=0))]
    fn send_rows(
        &self,
        array: &Bound<'_, PyAny>,
        timeout: Option<f64>,
        size: Option<usize>,
        start: usize,
    ) -> PyResult<()> {
        let (py, mut sent) = (array.py(), start);
        let outcome = with_buffer(array, |array| {
            let len = row_len(array, size)?;
            if start > array.len() / len {
                let cause = format!(
                    "`start` is {start}, and there are {} rows",
                    array.len() / len
                );
                return Err(PyValueError::new_err(cause));
            }
            self.retry(py, timeout, |publisher| {
                let rest = &array.bytes()[sent * len..];
                copying(py, rest.len(), || {
                    let _batch = publisher.batch();
                    let mut rows = rest.chunks_exact(len);
                    rows.try_for_each(|row| publisher.send(row).map(|()| sent += 1))
                })
            })
        });
        outcome.inspect_err(|error| _ = error.value(py).setattr("rows_sent", sent))
    }

    /// Tells subscribers that `count` messages were lost before they reached this publisher.
    #[pyo3(signature = (count, timeout=None))]
    fn send_gap(&self, py: Python<'_>, count: u64, timeout: Option<f64>) -> PyResult<()> {
        self.retry(py, timeout, |publisher| publisher.send_gap(count))
    }

    /// Waits until the next message will reach `count` subscribers.
    #[pyo3(signature = (count=1, timeout=None))]
    fn wait_for_subscribers(
        &self,
        py: Python<'_>,
        count: usize,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        Timeout::new(timeout)?.in_slices(py, &self.0, |publisher, slice| {
            publisher.wait_for_subscribers(count, slice)
        })
    }

    /// The position of the next message that any of the node's publishers sends.
    #[getter]
    fn next_position(&self) -> PyResult<Position> {
        Ok(Position(self.0.get()?.next_position()))
    }

    /// How many subscribers the node's stream has, whatever their patterns.
    #[getter]
    fn subscribers(&self) -> PyResult<usize> {
        Ok(self.0.get()?.subscribers())
    }
}
