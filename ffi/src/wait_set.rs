//! Wait sets.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use crate::arguments::{create, duration, required};
use crate::handles::{Lease, with};
use crate::node::{endpoint, verbus_node};
use crate::waiting::waitable;

/// Says which of any number of handles are ready, at a cost that follows the ready ones. It can be
/// waited on and armed like any other handle.
pub struct verbus_wait_set;

pub(crate) struct WaitSet {
    pub set: verbus::WaitSet,
    /// The last that C was given. A copy, since C may change the set as it reads them.
    keys: Vec<u64>,
}

/// Makes an empty set for this thread's handles, of any node. It waits as `node`'s `?wait=` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_wait_set_new(
    node: *mut verbus_node,
    set: *mut *mut verbus_wait_set,
) -> c_int {
    let make = |node: &verbus::Node| {
        let (set, keys) = (node.wait_set(), Vec::new());
        Ok(WaitSet { set, keys })
    };
    // SAFETY: the crate's contract.
    unsafe { create(set, || endpoint(node, make)) }
}

/// Adds any handle that verbus_wait() takes, under a key that no other has. Freeing the handle
/// removes it.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_wait_set_add(
    set: *mut verbus_wait_set,
    handle: *mut c_void,
    key: u64,
) -> c_int {
    with(set, |own| {
        own.set.add(waitable(&Lease::of(handle)?)?, key)?;
        Ok(0)
    })
}

/// Removes the handle that has `key`, and returns 1 if there was one.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_wait_set_remove(set: *mut verbus_wait_set, key: u64) -> c_int {
    with(set, |own| Ok(own.set.remove(key).into()))
}

/// Waits until some handles are ready, and returns how many, or 0 after the timeout. `*keys` then
/// points at their keys, until the set's next wait. A key comes again until its handle is polled dry.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_wait_set_wait(
    set: *mut verbus_wait_set,
    timeout_ns: i64,
    keys: *mut *const u64,
) -> c_int {
    with(set, |own| {
        let place = required("place for the keys", NonNull::new(keys))?;
        own.keys.clear();
        own.keys.extend(own.set.wait(duration(timeout_ns)));
        // SAFETY: the crate's contract.
        unsafe { place.write(own.keys.as_ptr()) };
        Ok(own.keys.len() as c_int)
    })
}
