//! Waiting on handles, here or in the caller's own event loop.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;

use smallvec::SmallVec;
use verbus::Waitable;

use crate::arguments::{duration, slice};
use crate::handles::{Lease, Object, with};
use crate::node::verbus_node;
use crate::status::{Failure, Result, guarded};

/// A wait takes any number of handles, and allocates nothing for up to this many.
pub const VERBUS_WAIT_MAX: usize = 64;

pub(crate) fn waitable(lease: &Lease) -> Result<&dyn Waitable> {
    Ok(match lease.object() {
        Object::Node(node) => &node.node,
        Object::Publisher(publisher) => publisher.idle()?,
        Object::Subscriber(subscriber) => &subscriber.subscriber,
        Object::Server(server) => &**server,
        Object::Client(client) => client.idle()?,
        Object::Region(own) => &own.region,
        Object::Remote(remote) => &**remote,
        Object::WaitSet(own) => &own.set,
        Object::Exposure(_) => return Err(Failure::misuse("wait on an exposure's region")),
        Object::Confirmations(confirmations) => &**confirmations,
        Object::Archive(_) => return Err(Failure::misuse("an archive has verbus_archive_wait()")),
        Object::Reply(_) => return Err(Failure::misuse("a reply cannot be waited on")),
    })
}

fn with_all(handles: &[*mut c_void], wait: impl FnOnce(&[&dyn Waitable]) -> bool) -> Result {
    if handles.is_empty() {
        return Err(Failure::misuse("a wait takes 1 or more handles, not 0"));
    }
    let mut leases = SmallVec::<[_; VERBUS_WAIT_MAX]>::new();
    for handle in handles {
        leases.push(Lease::of(*handle)?);
    }
    let mut all = SmallVec::<[_; VERBUS_WAIT_MAX]>::new();
    for lease in &leases {
        all.push(waitable(lease)?);
    }
    Ok(wait(&all).into())
}

/// Waits, as `?wait=` says, until a poll of `handle` has something to do, or its refused send has
/// room. Returns 1 then, or 0 after the timeout. A signal does not end it.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_wait(handle: *mut c_void, timeout_ns: i64) -> c_int {
    guarded(|| {
        let lease = Lease::of(handle)?;
        Ok(verbus::wait_any(&[waitable(&lease)?], duration(timeout_ns)).into())
    })
}

/// The same for any of `count` handles, on whatever fabrics they are. For many, a verbus_wait_set
/// is quicker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_wait_any(
    handles: *const *mut c_void,
    count: usize,
    timeout_ns: i64,
) -> c_int {
    guarded(|| {
        // SAFETY: the crate's contract.
        let handles = unsafe { slice(handles, count) }?;
        with_all(handles, |all| verbus::wait_any(all, duration(timeout_ns)))
    })
}

/// A descriptor for your own event loop to watch for reading, which all the thread's nodes share.
/// It lasts as long as the node. Do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_node_fd(node: *mut verbus_node) -> c_int {
    with(node, |node| Ok(node.doorbell()?.as_raw_fd()))
}

/// Clears that descriptor, and makes it readable once any of `count` handles may be ready. Call it
/// before each sleep. Returns 1 if you may sleep, or 0 if you must poll them and call it again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_node_arm(
    node: *mut verbus_node,
    handles: *const *mut c_void,
    count: usize,
) -> c_int {
    guarded(|| {
        let doorbell = Lease::of(node)?.typed::<verbus_node>()?.doorbell()?.clone();
        // SAFETY: the crate's contract.
        with_all(unsafe { slice(handles, count) }?, |all| doorbell.arm(all))
    })
}
