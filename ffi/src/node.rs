//! Nodes.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{NonNull, null, null_mut};

use verbus::{Context, Doorbell, StreamId};

use crate::accept::{Hook, verbus_on_accept, verbus_on_release};
use crate::arguments::{create, duration, required, slice, text};
use crate::handles::{Lease, with};
use crate::peer::c_string;
use crate::status::{Result, guarded};

/// One thread's use of one address. Its handles go on working after it is freed.
pub struct verbus_node;

pub(crate) struct Node {
    pub node: verbus::Node,
    address: CString,
    advertised: CString,
    doorbell: Option<Doorbell>,
}

impl Node {
    pub fn doorbell(&mut self) -> Result<&Doorbell> {
        let doorbell = self.node.doorbell()?;
        Ok(self.doorbell.insert(doorbell))
    }
}

/// Makes an endpoint of `node`.
pub(crate) fn endpoint<T>(
    node: *const verbus_node,
    make: impl FnOnce(&verbus::Node) -> verbus::Result<T>,
) -> Result<Box<T>> {
    Ok(make(&Lease::of(node)?.typed::<verbus_node>()?.node)?.into())
}

/// Makes a node on `address`, such as "shm://prices" or "rdma://10.1.0.7:7000?slow=drop".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_node_new(
    address: *const c_char,
    node: *mut *mut verbus_node,
) -> c_int {
    // SAFETY: the crate's contract.
    unsafe { verbus_node_new_with(address, null(), 0, None, None, null_mut(), node) }
}

/// The same, with the settings that an address cannot hold. Each may be null.
///
/// Up to 1,024 bytes of `private_data` are shown, unencrypted, to whoever this node dials.
/// `accept` is asked about each peer that dials this node. It gets `context`, which must last until
/// `release` gets it: after the node and all that it made are freed, or when this call fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_node_new_with(
    address: *const c_char,
    private_data: *const c_void,
    len: usize,
    accept: verbus_on_accept,
    release: verbus_on_release,
    context: *mut c_void,
    node: *mut *mut verbus_node,
) -> c_int {
    let hook = Hook {
        accept,
        release,
        context,
    };
    // SAFETY: the crate's contract.
    unsafe {
        create(node, || {
            let private_data = slice(private_data.cast::<u8>(), len)?;
            let options = hook.into_options().private_data(private_data);
            Ok(Box::new(Node {
                node: Context::new()?.node_with(text("address", address)?, options)?,
                address: CString::default(),
                advertised: CString::default(),
                doorbell: None,
            }))
        })
    }
}

/// The address without its options, or null on failure. Once the node listens, it has the real port
/// in place of 0. It lasts until the node is freed, or until that port changes.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_node_address(node: *mut verbus_node) -> *const c_char {
    let mut address = null();
    with(node, |node| {
        let current = c_string(node.node.address());
        if node.address != current {
            node.address = current;
        }
        address = node.address.as_ptr();
        Ok(0)
    });
    address
}

/// Stores the address that a peer on another host dials: a wildcard is replaced by one of this host's
/// addresses, and it has the options that both ends must share. Make the publisher or the server
/// first. It lasts until the node is freed, or until it changes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_node_advertised_address(
    node: *mut verbus_node,
    address: *mut *const c_char,
) -> c_int {
    with(node, |node| {
        let place = required("place for the address", NonNull::new(address))?;
        let current = c_string(node.node.advertised_address()?);
        if node.advertised != current {
            node.advertised = current;
        }
        // SAFETY: the crate's contract.
        unsafe { place.write(node.advertised.as_ptr()) };
        Ok(0)
    })
}

/// Waits until all that the node's publishers accepted has reached every subscriber's host.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_node_flush(node: *mut verbus_node, timeout_ns: i64) -> c_int {
    with(node, |node| {
        Ok(node.node.flush(duration(timeout_ns)).map(|()| 0)?)
    })
}

/// Delivers what was accepted, and ends the stream. Fails if a subscriber takes nothing for
/// `?linger=`. It frees nothing.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_node_close(node: *mut verbus_node) -> c_int {
    with(node, |node| Ok(node.node.close().map(|()| 0)?))
}

/// The same for a stream that is incomplete: subscribers get VERBUS_ITEM_INTERRUPTED.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_node_abort(node: *mut verbus_node) -> c_int {
    with(node, |node| Ok(node.node.abort().map(|()| 0)?))
}

/// Gives a mirror's first message this number, as `?first=` does. Call it before making a publisher.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_node_set_first(node: *mut verbus_node, number: u64) -> c_int {
    with(node, |node| Ok(node.node.set_first(number).map(|()| 0)?))
}

/// Gives the stream that every publisher with `?mirror=SESSION` sends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_mirror_stream(session: *const c_char, stream: *mut u64) -> c_int {
    guarded(|| {
        let out = required("place for the stream", NonNull::new(stream))?;
        // SAFETY: the crate's contract.
        unsafe { out.write(StreamId::of_mirror(text("session", session)?).get()) };
        Ok(0)
    })
}
