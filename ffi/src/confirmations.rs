//! Learning how far a stream is on disk at archives.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::NonNull;

use verbus::{Context, Position, StreamId};

use crate::arguments::{countable, create, duration, required, slice, texts};
use crate::handles::with;
use crate::status::{Failure, Result, verbus_status};
use crate::subscriber::verbus_position;

/// Tells a publisher which of its messages are synced to disk at enough archives.
pub struct verbus_confirmations;

fn invalid(cause: impl std::fmt::Display) -> Failure {
    Failure::new(verbus_status::VerbusInvalid, cause)
}

fn stream_id(stream: u64) -> Result<StreamId> {
    StreamId::new(stream).ok_or_else(|| invalid("no stream is 0"))
}

fn position(verbus_position { stream, sequence }: verbus_position) -> Result<Position> {
    stream_id(stream).map(|stream| Position { stream, sequence })
}

/// Asks `count` archives, by the addresses on which they serve, what is on disk at `copies` of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_confirmations_new(
    archives: *const *const c_char,
    count: usize,
    copies: usize,
    confirmations: *mut *mut verbus_confirmations,
) -> c_int {
    // SAFETY: the crate's contract.
    unsafe {
        create(confirmations, || {
            let archives = texts("archive", archives, count)?;
            Ok(Context::new()?.confirmations(archives, copies)?.into())
        })
    }
}

/// Follows a stream from `first`, which is usually the publisher's next position before it sends.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_confirmations_track(
    confirmations: *mut verbus_confirmations,
    first: verbus_position,
) -> c_int {
    with(confirmations, |own| {
        own.track(position(first)?);
        Ok(0)
    })
}

/// Gives the bytes that a mirror has sent at `at`, in order, so that only archives with the same bytes
/// confirm them. It follows the stream from there if need be.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_confirmations_expect(
    confirmations: *mut verbus_confirmations,
    at: verbus_position,
    data: *const c_void,
    len: usize,
) -> c_int {
    with(confirmations, |own| {
        // SAFETY: the crate's contract.
        own.expect(position(at)?, unsafe { slice(data.cast(), len) }?);
        Ok(0)
    })
}

/// Stops following a stream.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_confirmations_untrack(
    confirmations: *mut verbus_confirmations,
    stream: u64,
) -> c_int {
    with(confirmations, |own| {
        own.untrack(stream_id(stream)?);
        Ok(0)
    })
}

/// Takes the archives' answers, and returns how many of them confirmed more. Never waits. When gaps
/// leave too few archives for a message, it gives VERBUS_LOST once, and goes on after them.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_confirmations_poll(confirmations: *mut verbus_confirmations) -> c_int {
    with(confirmations, |own| Ok(countable(own.poll()?) as c_int))
}

/// Gives the numbers that are on disk as of the last poll or wait: from `first`, which follows the
/// last gap that was reported, to just before `next`. Fails if the stream is not tracked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_confirmations_confirmed(
    confirmations: *mut verbus_confirmations,
    stream: u64,
    first: *mut u64,
    next: *mut u64,
) -> c_int {
    with(confirmations, |own| {
        let first = required("place for the first number", NonNull::new(first))?;
        let next = required("place for the next number", NonNull::new(next))?;
        let stream = stream_id(stream)?;
        let untracked = || {
            invalid(format_args!(
                "stream {stream} is not tracked; track it first"
            ))
        };
        let range = own.confirmed(stream).ok_or_else(untracked)?;
        // SAFETY: the crate's contract.
        unsafe { (first.write(range.start), next.write(range.end)) };
        Ok(0)
    })
}

/// Waits until every tracked message before `next`, which is usually the publisher's next position,
/// is on disk. End any batch first. Fails with VERBUS_TIMED_OUT, or as a poll does.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_confirmations_wait_until(
    confirmations: *mut verbus_confirmations,
    next: verbus_position,
    timeout_ns: i64,
) -> c_int {
    with(confirmations, |own| {
        own.wait_until(position(next)?, duration(timeout_ns))?;
        Ok(0)
    })
}
