//! Reads any object that has the buffer protocol, in the order that its `tobytes()` would give.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use pyo3::exceptions::{PyMemoryError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};
use pyo3::{Bound, ffi, intern};

/// An object's bytes, which it can neither free nor resize meanwhile.
pub struct Buffer<'a> {
    view: &'a mut ffi::Py_buffer,
    /// The elements row by row, if the object keeps them column by column.
    rows: Option<Vec<u8>>,
}

impl Buffer<'_> {
    /// The bytes. Another Python thread may change them, so keep the GIL while you hold these.
    pub fn bytes(&self, _: Python<'_>) -> &[u8] {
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
        if self.view.format.is_null() {
            let dtype = object.getattr_opt(intern!(object.py(), "dtype"))?;
            return dtype.map_or(Ok(false), |dtype| dtype.getattr("hasobject")?.is_truthy());
        }
        // SAFETY: a format is a C string, until the buffer is released.
        let format = unsafe { CStr::from_ptr(self.view.format) }.to_bytes();
        // The names of fields are between colons.
        let mut codes = format.split(|byte| *byte == b':').step_by(2);
        Ok(codes.any(|codes| codes.contains(&b'O')))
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
        // SAFETY: filled by `with_buffer`, which is attached when it drops this.
        unsafe { ffi::PyBuffer_Release(self.view) };
    }
}

pub fn with_buffer<R>(
    object: &Bound<'_, PyAny>,
    read: impl FnOnce(&Buffer<'_>) -> PyResult<R>,
) -> PyResult<R> {
    let mut view = MaybeUninit::uninit();
    // SAFETY: `view` stays where it is until it is released.
    let mut fill = |flags| unsafe { export(object, view.as_mut_ptr(), flags) };
    // NumPy has no format for some elements, such as dates.
    if let Err(cause) = fill(ffi::PyBUF_RECORDS_RO).or_else(|_| fill(ffi::PyBUF_STRIDES)) {
        return Err(match object.is_instance_of::<PyString>() {
            true => PyTypeError::new_err("a message is bytes, not str; use .encode()"),
            false => cause,
        });
    }
    // SAFETY: the call succeeded.
    let view = unsafe { view.assume_init_mut() };
    let mut buffer = Buffer { view, rows: None };
    if !object.is_exact_instance_of::<PyBytes>() {
        if buffer.holds_objects(object)? {
            return Err(PyTypeError::new_err(
                "an array of objects holds only their addresses; convert it with .astype(), \
                 or encode the objects",
            ));
        }
        if !buffer.is_in_order(b'C') {
            buffer.rows = Some(buffer.copy_rows(object.py())?);
        }
    }
    read(&buffer)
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
