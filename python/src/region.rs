//! Regions: Python's own buffers, which verbus uses where they lie.

use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use verbus::{Context, Token, Transfer};

use crate::buffer::Export;
use crate::errors::{failed, raise};
use crate::local::{Kind, Local, drop_later, without_gil};
use crate::waiting::Timeout;

/// A buffer's bytes, which its object can neither free nor resize until the last use has ended.
pub struct Memory {
    bytes: NonNull<[u8]>,
    export: Option<Py<Export>>,
}

// SAFETY: the export keeps the bytes, whichever thread has it.
unsafe impl Send for Memory {}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the export keeps them.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. A read-only region never comes here.
        unsafe { self.bytes.as_mut() }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        drop_later(self.export.take().map(Py::into_any));
    }
}

/// Any C-contiguous buffer, such as a NumPy array, for verbus to send from, receive into or expose
/// with no copy where the fabric allows. It is read-only if the buffer is.
///
/// The buffer stays alive for as long as it is in use. Do not change a part that is in use,
/// nor read one that is being written. A device registers it at its first use, so keep a region and reuse it.
#[pyclass(frozen, module = "verbus")]
pub struct Region {
    pub handle: Local<verbus::Region<Memory>>,
    /// The object that it was made from.
    #[pyo3(get)]
    buffer: Py<PyAny>,
    /// In bytes.
    #[pyo3(get)]
    size: usize,
}

#[pymethods]
impl Region {
    #[new]
    fn new(buffer: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, export) = (buffer.py(), Export::new(buffer)?);
        let (bytes, is_read_only) = (export.bytes(), export.is_read_only());
        let export = Some(Py::new(py, export)?);
        let region = without_gil(py, || {
            let (context, memory) = (Context::new()?, Memory { bytes, export });
            Ok(match is_read_only {
                true => context.register_read_only(memory),
                false => context.register(memory),
            })
        });
        Ok(Self {
            handle: Local::new(py, Kind::Region, region.map_err(failed)?),
            buffer: buffer.clone().unbind(),
            size: bytes.len(),
        })
    }

    /// `size` bytes from `offset`, or all the rest. Every call that takes a region takes a span too.
    #[pyo3(signature = (offset, size=None))]
    fn span(this: Py<Self>, offset: usize, size: Option<usize>) -> PyResult<Span> {
        let whole = this.get().size;
        let size = size.unwrap_or(whole.saturating_sub(offset));
        if offset > whole || size > whole - offset {
            let cause = format!("{size} bytes from {offset} are not inside the region's {whole}");
            return Err(PyValueError::new_err(cause));
        }
        Ok(Span {
            region: this,
            offset,
            size,
        })
    }

    /// Whether no send, receive, transfer or exposure is using it.
    #[getter]
    fn is_free(&self) -> PyResult<bool> {
        Ok(self.handle.get()?.is_free())
    }

    /// Waits until it is free. Raises TimedOutError after `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let mut limit = Timeout::new(timeout)?;
        let freed = limit.retry(py, &self.handle, |it| Ok(it.is_free().then_some(())))?;
        freed.ok_or_else(|| {
            let cause = format!(
                "the region is still in use after {:?}: a peer is behind, or it is posted or exposed",
                limit.total
            );
            raise("TimedOutError", cause)
        })
    }

    /// Lets go of the buffer: at once if it is free, and otherwise when its last use has ended.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.handle.close(py)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_cause))]
    fn __exit__(&self, py: Python<'_>, _cause: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.handle.exit(py)
    }
}

/// Some bytes of a region. It only names them, and does not count as a use.
#[pyclass(frozen, get_all, module = "verbus")]
pub struct Span {
    pub region: Py<Region>,
    pub offset: usize,
    pub size: usize,
}

impl Span {
    /// What a region or a span stands for.
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(span) = object.cast::<Self>() {
            return Ok(span.get().first(object.py(), span.get().size));
        }
        let cause =
            "this takes a Region or a Span; make one with verbus.Region(array), and keep it";
        let region = (object.cast::<Region>()).map_err(|_| PyTypeError::new_err(cause))?;
        Region::span(region.clone().unbind(), 0, None)
    }

    pub fn first(&self, py: Python<'_>, size: usize) -> Self {
        Self {
            region: self.region.clone_ref(py),
            offset: self.offset,
            size,
        }
    }

    fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.size
    }

    pub fn to_read(&self) -> PyResult<verbus::Span> {
        let region = self.region.get().handle.get()?;
        region.span(self.range()).map_err(failed)
    }

    /// A put can also read bytes that are exposed for writing.
    pub fn to_put(&self, token: Token, offset: usize) -> PyResult<Transfer> {
        match self.to_read() {
            Ok(span) => Ok(Transfer::put(token, offset, span)),
            Err(_) => Ok(Transfer::put(token, offset, self.to_write()?)),
        }
    }

    pub fn to_write(&self) -> PyResult<verbus::SpanMut> {
        let mut region = self.region.get().handle.get()?;
        region.span_mut(self.range()).map_err(failed)
    }
}

#[pymethods]
impl Span {
    fn __repr__(&self) -> String {
        format!("<Span of {} bytes from {}>", self.size, self.offset)
    }
}
