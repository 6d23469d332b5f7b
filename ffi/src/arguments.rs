//! Checks on what C passes.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::time::Duration;

use crate::handles::{self, Opaque};
use crate::status::{Failure, Result, verbus_status};

/// A timeout that never expires.
pub const VERBUS_FOREVER: i64 = -1;

#[inline(always)]
pub(crate) fn required<T>(what: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(move || missing(what))
}

#[cold]
fn missing(what: &str) -> Failure {
    Failure::misuse(format_args!("the {what} is null"))
}

/// # Safety
/// `start` is null, or a C string that outlives the result.
pub(crate) unsafe fn text<'a>(what: &str, start: *const c_char) -> Result<&'a str> {
    // SAFETY: as the caller promises.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) });
    required(what, text)?.to_str().map_err(|_| {
        let cause = format_args!("the {what} is not UTF-8");
        Failure::new(verbus_status::VerbusInvalid, cause)
    })
}

/// # Safety
/// `start` is null, or has `len` elements that outlive the result.
#[inline(always)]
pub(crate) unsafe fn slice<'a, T>(start: *const T, len: usize) -> Result<&'a [T]> {
    if len == 0 {
        Ok(&[])
    } else if start.is_null() || len > isize::MAX as usize / size_of::<T>() {
        Err(bad_slice(start.is_null(), len))
    } else {
        // SAFETY: as the caller promises.
        Ok(unsafe { std::slice::from_raw_parts(start, len) })
    }
}

#[cold]
fn bad_slice(is_null: bool, len: usize) -> Failure {
    match is_null {
        true => Failure::misuse(format_args!("a null pointer has a length of {len}")),
        false => Failure::misuse(format_args!("a length of {len} is more than there can be")),
    }
}

/// # Safety
/// As for [`slice`], and as for [`text`] for each element.
pub(crate) unsafe fn texts<'a>(
    what: &str,
    start: *const *const c_char,
    len: usize,
) -> Result<Vec<&'a str>> {
    // SAFETY: as the caller promises.
    unsafe { slice(start, len)?.iter().map(|it| text(what, *it)) }.collect()
}

/// A struct to which later releases may add fields. Those that this one lacks must be zeros.
///
/// # Safety
/// `start` is null, or has `size` bytes that begin with a `T` and outlive the result.
pub(crate) unsafe fn settings<'a, T>(what: &str, start: *const T, size: usize) -> Result<&'a T> {
    required(what, std::ptr::NonNull::new(start.cast_mut()))?;
    let Some(extra) = size.checked_sub(size_of::<T>()) else {
        let cause = format_args!("the {what} cannot have {size} bytes; pass its sizeof");
        return Err(Failure::misuse(cause));
    };
    // SAFETY: as the caller promises.
    let (known, rest) = unsafe { (&*start, slice(start.add(1).cast::<u8>(), extra)?) };
    if rest.iter().any(|byte| *byte != 0) {
        let cause = format_args!("the {what} has a field that this library lacks; upgrade it");
        return Err(Failure::new(verbus_status::VerbusUnsupported, cause));
    }
    Ok(known)
}

pub(crate) fn duration(nanoseconds: i64) -> Duration {
    match nanoseconds {
        ..=VERBUS_FOREVER => Duration::MAX,
        _ => Duration::from_nanos(nanoseconds as u64),
    }
}

/// A poll's limit, clamped to what its result can count.
#[inline(always)]
pub(crate) fn countable(limit: usize) -> usize {
    limit.min(c_int::MAX as usize)
}

/// Where a loan's address goes. It is null until the loan is made.
///
/// # Safety
/// `place` is null, or writable for as long as the result lasts.
#[inline(always)]
pub(crate) unsafe fn loan_place<'a>(place: *mut *mut c_void) -> Result<&'a mut *mut c_void> {
    // SAFETY: as the caller promises. It may be uninitialised.
    let place = unsafe { place.cast::<std::mem::MaybeUninit<_>>().as_mut() };
    Ok(required("place for the loan", place)?.write(std::ptr::null_mut()))
}

/// Stores the id of what has been started, if the caller wants it.
///
/// # Safety
/// `place` is null or writable.
#[inline(always)]
pub(crate) unsafe fn give(place: *mut u64, id: impl Into<u64>) -> Result {
    if !place.is_null() {
        // SAFETY: as the caller promises.
        unsafe { place.write(id.into()) };
    }
    Ok(0)
}

/// Stores a handle for what `make` gives, or null if that fails.
///
/// # Safety
/// `out` is null or writable.
pub(crate) unsafe fn create<T: Opaque>(
    out: *mut *mut T,
    make: impl FnOnce() -> Result<T::Inner>,
) -> c_int {
    crate::status::guarded(|| {
        // SAFETY: as the caller promises. It may be uninitialised.
        let out = unsafe { out.cast::<std::mem::MaybeUninit<*mut T>>().as_mut() };
        let out = required("place for the new handle", out)?.write(std::ptr::null_mut());
        *out = handles::insert(make()?)?;
        Ok(0)
    })
}
