//! UCX: active messages on one endpoint. The transport is a value for `UCX_TLS`. Before it may
//! come `own:` for buffers from `malloc`, or `get:` or `put:` to move those with that call.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::slice::from_raw_parts;

use verbus_harness::compare::{Buffers, Transfer, Window, Worker};
use verbus_harness::{Inbox, Link, Result, Size};

type Handler = unsafe extern "C" fn(*mut c_void, *const u8, usize);

// All but the first are in ucx.c.
unsafe extern "C" {
    fn ucp_get_version_string() -> *const c_char;
    fn link_open(
        transports: *const c_char,
        size: usize,
        depth: usize,
        buffers: *mut u8,
        is_one_sided: c_int,
        address_len: &mut usize,
    ) -> *const u8;
    fn link_connect(address: *const u8);
    fn link_key(key_len: &mut usize) -> *const u8;
    fn link_take_key(key: *const u8);
    fn link_progress();
    fn link_transfer(is_put: c_int, address: u64, len: usize);
    fn link_claim() -> *mut u8;
    fn link_send(len: usize);
    fn link_finish();
    fn link_poll(handler: Handler, state: *mut c_void);
}

/// Proof that the link is connected, with buffers of this size.
struct Ucx(usize);

impl Link for Ucx {
    #[inline(always)]
    fn try_send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        assert!(len <= self.0);
        // SAFETY: a claimed buffer has `self.0` bytes, and is ours until it is sent.
        unsafe {
            let buffer = link_claim();
            if !buffer.is_null() {
                fill(std::slice::from_raw_parts_mut(buffer, len));
                link_send(len);
            }
            !buffer.is_null()
        }
    }

    #[inline(always)]
    fn poll(&mut self, _: usize, inbox: &mut Inbox<impl Size>) {
        poll(
            #[inline(always)]
            |bytes| inbox.message(bytes),
        );
    }

    fn before_leaving(&mut self) {
        // SAFETY: see the type. Nothing comes to the sender of a burst, so no handler is called.
        unsafe { link_finish() }
    }
}

#[inline(always)]
fn poll<F: FnMut(&[u8])>(mut handle: F) {
    unsafe extern "C" fn call<F: FnMut(&[u8])>(state: *mut c_void, bytes: *const u8, len: usize) {
        // SAFETY: `state` is the closure below, and UCX lends `len` bytes for this call.
        unsafe { (*state.cast::<F>())(from_raw_parts(bytes, len)) }
    }
    // SAFETY: the handler is only called during this call.
    unsafe { link_poll(call::<F>, (&raw mut handle).cast()) }
}

/// Proof that the link has the other end's key, and where that end's buffers start.
struct Remote(u64);

impl Window for Remote {
    fn transfer(&mut self, transfer: Transfer, offset: usize, len: usize) {
        let is_put = transfer == Transfer::Put;
        // SAFETY: see the type. The harness stays within both ends' buffers.
        unsafe { link_transfer(is_put.into(), self.0 + offset as u64, len) }
    }

    fn progress(&mut self) {
        // SAFETY: see the type. No active message comes, so no handler is called.
        unsafe { link_progress() }
    }
}

fn main() -> Result<()> {
    let worker = Worker::start()?;
    let setup = &worker.setup;
    let (shape, transports) = (setup.transport.split_once(':')).unwrap_or(("", &setup.transport));
    let (transports, transfer) = (CString::new(transports)?, Transfer::named(shape));
    let buffers = (!shape.is_empty()).then(|| Buffers::new(setup.size));
    let (start, depth) =
        buffers.map_or((null_mut(), setup.window / setup.size), |it| (it.start, 2));
    // SAFETY: the strings are terminated, there are three buffers if any, and the address and
    // the key are those that UCX gave.
    let (version, theirs) = unsafe {
        let (mut len, mut key_len, is_one_sided) = (0, 0, transfer.is_some().into());
        let (transports, depth) = (transports.as_ptr(), depth.max(2));
        let own = link_open(transports, setup.size, depth, start, is_one_sided, &mut len);
        let key = link_key(&mut key_len);
        let own = (
            from_raw_parts(own, len),
            from_raw_parts(key, key_len),
            start.addr(),
        );
        let other = worker.exchange(serde_json::to_string(&own)?)?;
        let (address, key, theirs): (Vec<u8>, Vec<u8>, u64) = serde_json::from_str(&other)?;
        link_connect(address.as_ptr());
        transfer.inspect(|_| link_take_key(key.as_ptr()));
        (CStr::from_ptr(ucp_get_version_string()).to_str()?, theirs)
    };
    match transfer.zip(buffers) {
        Some((transfer, buffers)) => {
            worker.serve_window(version, Remote(theirs), transfer, buffers)
        }
        None => worker.serve(version, &mut Ucx(setup.size)),
    }
}
