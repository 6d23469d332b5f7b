//! Any object that has the buffer protocol, in the order that its `tobytes()` would give.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr::NonNull;

use pyo3::exceptions::{PyMemoryError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};
use pyo3::{Bound, ffi, intern};

use crate::local::{LARGE, without_gil};

/// Where Python describes a buffer. That may point into itself, so it cannot move.
pub type View = MaybeUninit<ffi::Py_buffer>;

/// An object's bytes, which it can neither free nor resize meanwhile.
pub struct Buffer<'a> {
    view: &'a mut ffi::Py_buffer,
    /// The elements row by row, if the object keeps them column by column.
    rows: Option<Vec<u8>>,
}

impl<'a> Buffer<'a> {
    #[inline(always)]
    fn new(object: &Bound<'_, PyAny>, view: &'a mut View, access: i32) -> PyResult<Self> {
        // SAFETY: `view` is borrowed, so it stays where it is until it is released.
        let mut fill = |flags| unsafe { export(object, view.as_mut_ptr(), flags | access) };
        // NumPy has no format for some elements, such as dates.
        if let Err(cause) = fill(ffi::PyBUF_RECORDS_RO).or_else(|_| fill(ffi::PyBUF_STRIDES)) {
            return Err(match object.is_instance_of::<PyString>() && access == 0 {
                true => PyTypeError::new_err("a message is bytes, not str; use .encode()"),
                false => cause,
            });
        }
        // SAFETY: the call succeeded.
        let view = unsafe { view.assume_init_mut() };
        let buffer = Self { view, rows: None };
        if !object.is_exact_instance_of::<PyBytes>() && buffer.holds_objects(object)? {
            return Err(PyTypeError::new_err(
                "an array of objects holds only their addresses; convert it with .astype(), \
                 or encode the objects",
            ));
        }
        Ok(buffer)
    }

    pub fn len(&self) -> usize {
        self.view.len as usize
    }

    fn item_len(&self) -> usize {
        self.view.itemsize as usize
    }

    /// The bytes in one step along the first axis.
    pub fn row_len(&self) -> usize {
        // SAFETY: a shape has `ndim` lengths, until the buffer is released.
        let length = |axis| unsafe { *self.view.shape.add(axis) } as usize;
        let axes = 1..self.view.ndim as usize;
        axes.map(length)
            .fold(self.item_len(), usize::saturating_mul)
    }

    /// The characters of its format, as `struct` has them, without the names of fields.
    pub fn codes(&self) -> Option<impl Iterator<Item = &u8>> {
        // SAFETY: a format is a C string, until the buffer is released.
        let format = unsafe { CStr::from_ptr(NonNull::new(self.view.format)?.as_ptr()) };
        let parts = format.to_bytes().split(|byte| *byte == b':');
        Some(parts.step_by(2).flatten())
    }

    /// The bytes. Without the GIL another Python thread may change them, so only copy them then.
    pub fn bytes(&self) -> &[u8] {
        match (&self.rows, self.view.len) {
            (Some(rows), _) => rows,
            (None, 0) => &[],
            // SAFETY: without `rows` it is `len` contiguous bytes, until it is released.
            (None, len) => unsafe {
                std::slice::from_raw_parts(self.view.buf.cast(), len as usize)
            },
        }
    }

    fn holds_objects(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        if let Some(mut codes) = self.codes() {
            return Ok(codes.any(|code| *code == b'O'));
        }
        let dtype = object.getattr_opt(intern!(object.py(), "dtype"))?;
        dtype.map_or(Ok(false), |dtype| dtype.getattr("hasobject")?.is_truthy())
    }

    fn is_in_order(&self, order: u8) -> bool {
        // SAFETY: it is filled.
        unsafe { ffi::PyBuffer_IsContiguous(&*self.view, order as c_char) == 1 }
    }

    #[cold]
    fn copy_rows(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        if !self.is_in_order(b'F') {
            let cause = "the buffer is not contiguous; use .tobytes()";
            return Err(PyValueError::new_err(cause));
        }
        let (mut rows, len) = (Vec::<u8>::new(), self.view.len);
        (rows.try_reserve_exact(len as usize)).map_err(|_| PyMemoryError::new_err(()))?;
        // The copy needs a format, though it goes by the size of an element alone.
        let format = c"B".as_ptr().cast_mut();
        let view = ffi::Py_buffer {
            format,
            ..*self.view
        };
        // SAFETY: we are attached, `view` is filled, and on success all `len` bytes are written.
        unsafe {
            if ffi::PyBuffer_ToContiguous(rows.as_mut_ptr().cast(), &view, len, b'C' as c_char) != 0
            {
                return Err(PyErr::fetch(py));
            }
            rows.set_len(len as usize);
        }
        Ok(rows)
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        // SAFETY: it is filled, and is dropped within a call from Python.
        unsafe { ffi::PyBuffer_Release(self.view) };
    }
}

pub fn with_buffer<R>(
    object: &Bound<'_, PyAny>,
    read: impl FnOnce(&Buffer<'_>) -> PyResult<R>,
) -> PyResult<R> {
    let mut view = MaybeUninit::uninit();
    let mut buffer = Buffer::new(object, &mut view, 0)?;
    if !object.is_exact_instance_of::<PyBytes>() && !buffer.is_in_order(b'C') {
        buffer.rows = Some(buffer.copy_rows(object.py())?);
    }
    read(&buffer)
}

pub fn with_header<R>(
    header: Option<&Bound<'_, PyAny>>,
    read: impl FnOnce(&[u8]) -> PyResult<R>,
) -> PyResult<R> {
    match header {
        Some(header) => with_buffer(header, |header| read(header.bytes())),
        None => read(&[]),
    }
}

/// A buffer that may be written, and is stored row by row.
pub struct Writable<'a>(Buffer<'a>);

impl<'a> Writable<'a> {
    pub fn new(object: &Bound<'_, PyAny>, view: &'a mut View) -> PyResult<Self> {
        let buffer = Buffer::new(object, view, ffi::PyBUF_WRITABLE)?;
        if !buffer.is_in_order(b'C') {
            let cause = "the array's rows are not contiguous; make one in C order, with no steps";
            return Err(PyValueError::new_err(cause));
        }
        Ok(Self(buffer))
    }

    /// The bytes. Without the GIL, only copy into them.
    ///
    /// # Safety
    /// Nothing else in Rust refers to them meanwhile, as another buffer that overlaps might.
    pub unsafe fn bytes_mut(&mut self) -> &mut [u8] {
        match self.len() {
            0 => &mut [],
            // SAFETY: it is `len` contiguous and writable bytes, until it is released.
            len => unsafe { std::slice::from_raw_parts_mut(self.0.view.buf.cast(), len) },
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.0.view.buf.addr(), other.0.view.buf.addr());
        ours < theirs + other.len() && theirs < ours + self.len()
    }
}

impl<'a> Deref for Writable<'a> {
    type Target = Buffer<'a>;

    fn deref(&self) -> &Buffer<'a> {
        &self.0
    }
}

/// A C-contiguous buffer that stays exported until Python drops this.
#[pyclass(frozen, module = "verbus", name = "_Export")]
pub struct Export {
    // Released before the view that it borrows is freed.
    buffer: Buffer<'static>,
    _view: Vec<View>,
}

// SAFETY: it is only read, and Python drops it with the GIL.
unsafe impl Send for Export {}
// SAFETY: as above.
unsafe impl Sync for Export {}

impl Export {
    pub fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut view = vec![View::uninit()];
        // SAFETY: the vector's element stays where it is, and outlives the buffer.
        let place = unsafe { view.as_mut_ptr().as_mut() }.expect("never null");
        let buffer = Buffer::new(object, place, 0)?;
        if !buffer.is_in_order(b'C') {
            let cause = "a region must be contiguous in C order; use numpy.ascontiguousarray(), \
                         or for an array in Fortran order its transpose";
            return Err(PyValueError::new_err(cause));
        }
        Ok(Self {
            buffer,
            _view: view,
        })
    }

    pub fn bytes(&self) -> NonNull<[u8]> {
        let start = NonNull::new(self.buffer.view.buf.cast()).unwrap_or(NonNull::dangling());
        NonNull::slice_from_raw_parts(start, self.buffer.len())
    }

    pub fn is_read_only(&self) -> bool {
        self.buffer.view.readonly != 0
    }
}

/// A copy of `bytes`, made without the GIL if they are many.
#[inline(always)]
pub fn to_bytes(py: Python<'_>, bytes: &[u8]) -> PyResult<Py<PyBytes>> {
    match bytes.len() < LARGE {
        true => Ok(PyBytes::new(py, bytes).unbind()),
        false => to_large_bytes(py, bytes),
    }
}

#[inline(never)]
fn to_large_bytes(py: Python<'_>, bytes: &[u8]) -> PyResult<Py<PyBytes>> {
    // SAFETY: given null, Python makes an object with that many bytes, which its maker must write.
    // No other thread can reach it yet.
    unsafe {
        let made = ffi::PyBytes_FromStringAndSize(std::ptr::null(), bytes.len() as _);
        let made = Bound::from_owned_ptr_or_err(py, made)?;
        let start = ffi::PyBytes_AsString(made.as_ptr()).cast::<u8>();
        without_gil(py, || {
            start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        });
        Ok(made.cast_into_unchecked().unbind())
    }
}

/// Fills `view` with the buffer of `owner`, which it then keeps alive.
///
/// # Safety
/// `view` is writable, as is the one that Python passes to `__getbuffer__`.
pub unsafe fn export(
    owner: &Bound<'_, PyAny>,
    view: *mut ffi::Py_buffer,
    flags: i32,
) -> PyResult<()> {
    // SAFETY: we are attached, and the caller vouches for `view`.
    match unsafe { ffi::PyObject_GetBuffer(owner.as_ptr(), view, flags) } {
        0 => Ok(()),
        _ => Err(PyErr::fetch(owner.py())),
    }
}
