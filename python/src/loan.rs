//! Loans. Python cannot take a view back, so a loan ends only once its last view has gone.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::{PyMemoryView, PyTuple};
use pyo3::{ffi, intern};

use crate::errors::raise;
use crate::local::{Held, Kind, Local};

/// A loan of any kind.
pub trait Space {
    fn bytes(&mut self) -> &mut [u8];
    /// Sends it. `owner` is the object that lent it, and the result is what `Loan.send` returns.
    fn send(self: Box<Self>, owner: &Bound<'_, PyAny>, held: Option<Held>) -> PyResult<Py<PyAny>>;
}

/// The space, and then the handle from which it borrows.
type Parts = (Box<dyn Space>, Option<Held>);

struct Lent {
    parts: ManuallyDrop<Option<Parts>>,
    bytes: NonNull<[u8]>,
    /// Each `View` has a clone.
    views: Arc<()>,
}

impl Lent {
    fn has_views(&self) -> bool {
        Arc::strong_count(&self.views) > 1
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        // Only the end of its thread closes a loan that has views. They keep their memory for ever.
        if !self.has_views() {
            *self.parts = None;
        }
    }
}

/// What a loan's views refer to. Its life counts, and not that of its exports, since
/// `numpy.ndarray(buffer=)` releases its export at once and keeps only the exporter.
#[pyclass(frozen, module = "verbus", name = "_View")]
struct View {
    address: usize,
    len: usize,
    // In this order, so that the last view ends a loan that was discarded.
    _count: Arc<()>,
    _loan: Arc<Local<Lent>>,
}

#[pymethods]
impl View {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: i32,
    ) -> PyResult<()> {
        let Self { address, len, .. } = *this.get();
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: Python's own `view`. It refers to `this`, which keeps the loan open.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len as _, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// The space for one message, request or reply. Fill `data`, and then `send`. Leaving `with` sends
/// it, or after an exception discards it.
#[pyclass(frozen, generic, module = "verbus")]
pub struct Loan {
    // Dropped before its owner.
    state: Mutex<State>,
    owner: Py<PyAny>,
}

struct State {
    data: Option<Py<PyMemoryView>>,
    lent: Option<Arc<Local<Lent>>>,
}

impl Loan {
    pub fn new(owner: &Bound<'_, PyAny>, space: impl Space + 'static, held: Option<Held>) -> Self {
        let mut space = Box::new(space);
        let lent = Lent {
            bytes: space.bytes().into(),
            parts: ManuallyDrop::new(Some((space, held))),
            views: Arc::default(),
        };
        let lent = Some(Arc::new(Local::new(owner.py(), Kind::Loan, lent)));
        Self {
            state: Mutex::new(State { data: None, lent }),
            owner: owner.clone().unbind(),
        }
    }

    /// Python code must not run while this is held.
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lent(&self) -> PyResult<Arc<Local<Lent>>> {
        let lent = self.state().lent.clone();
        lent.ok_or_else(|| raise("ClosedError", "this loan has been sent or discarded"))
    }

    /// Invalidates `data`. Views that were made from it are not affected.
    fn release_data(&self, py: Python<'_>) {
        let data = self.state().data.take();
        if let Some(data) = data {
            // It refuses while it has exports, which then count as views.
            let _ = data.call_method0(py, intern!(py, "release"));
        }
    }
}

#[pymethods]
impl Loan {
    /// The bytes, aligned to 8, as a writable memoryview. They are stale, so write them all.
    #[getter]
    fn data(&self, py: Python<'_>) -> PyResult<Py<PyMemoryView>> {
        let loan = self.lent()?;
        let (bytes, count) = loan.get().map(|it| (it.bytes, Arc::clone(&it.views)))?;
        let view = View {
            address: bytes.cast::<u8>().as_ptr().expose_provenance(),
            len: bytes.len(),
            _count: count,
            _loan: loan,
        };
        // The program may have released it.
        if let Some(data) = &self.state().data
            && data.bind(py).len().is_ok()
        {
            return Ok(data.clone_ref(py));
        }
        let data = PyMemoryView::from(Bound::new(py, view)?.as_any())?.unbind();
        self.state().data = Some(data.clone_ref(py));
        Ok(data)
    }

    /// Sends it, and for a request returns the Future. While an array or a view that was made from
    /// `data` exists, it raises InUseError and the loan stays open.
    fn send(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let loan = self.lent()?;
        drop(loan.get()?);
        self.release_data(py);
        if loan.get()?.has_views() {
            let cause = "an array or a view of this loan still exists, and could change the \
                         message after it is sent; `del` it, and then call send()";
            return Err(raise("InUseError", cause));
        }
        self.state().lent = None;
        let parts = loan.take()?.and_then(|mut lent| lent.parts.take());
        let (space, held) = parts.expect("an open loan has its parts");
        space.send(self.owner.bind(py), held)
    }

    /// Sends nothing. The space goes back once no array or view of it is left.
    fn discard(&self, py: Python<'_>) {
        self.release_data(py);
        let lent = self.state().lent.take();
        drop(lent);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*cause))]
    fn __exit__(&self, py: Python<'_>, cause: &Bound<'_, PyTuple>) -> PyResult<()> {
        let is_open = (self.state().lent.as_ref()).is_some_and(|it| !it.is_inherited());
        if is_open && cause.iter().all(|part| part.is_none()) {
            self.send(py)?;
        }
        self.discard(py);
        Ok(())
    }
}
