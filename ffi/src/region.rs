//! Regions of the caller's own memory, and receiving into them.

use std::ffi::{c_int, c_void};
use std::ops::{Deref, DerefMut, Range};
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, OnceLock};

use verbus::{Context, ErrorKind, Placed, Span, SpanMut, Token, Transfer};

use crate::accept::{Hook, verbus_on_release};
use crate::arguments::{create, duration, required, slice};
use crate::handles::{Lease, Object, with, wrong_type};
use crate::status::{Failure, Result, guarded, verbus_status};

/// Memory of your own that verbus sends from, receives into or exposes, with no copy where the
/// fabric allows. Each such call uses a span of it. Do not write a span that is in use, nor read one
/// that verbus or a peer may write. verbus_wait() on a region waits until no span is in use.
pub struct verbus_region;

/// Some bytes of a region. A call gives VERBUS_IN_USE if it would write bytes that are being read,
/// or read bytes that are being written. Only a put may do the latter.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct verbus_span {
    pub region: *mut verbus_region,
    pub offset: usize,
    pub len: usize,
}

pub(crate) struct Memory {
    bytes: NonNull<[u8]>,
    /// Dropped with the last use of the memory.
    _release: Arc<OnceLock<Hook>>,
}

// SAFETY: the caller has promised that the bytes last, on every thread, until they are released.
unsafe impl Send for Memory {}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the crate's contract.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the crate's contract. A read-only region never comes here.
        unsafe { self.bytes.as_mut() }
    }
}

pub(crate) struct Region {
    pub region: verbus::Region<Memory>,
    start: u64,
    release: Arc<OnceLock<Hook>>,
}

impl Region {
    /// # Safety
    /// As for [`slice`], until the region is released.
    unsafe fn new(
        start: *mut c_void,
        len: usize,
        register: fn(&Context, Memory) -> verbus::Region<Memory>,
    ) -> Result<Box<Self>> {
        // SAFETY: as the caller promises.
        unsafe { slice(start.cast::<u8>(), len) }?;
        let first = NonNull::new(start.cast()).unwrap_or(NonNull::dangling());
        let release = Arc::default();
        let memory = Memory {
            bytes: NonNull::slice_from_raw_parts(first, len),
            _release: Arc::clone(&release),
        };
        Ok(Box::new(Self {
            region: register(&Context::new()?, memory),
            start: first.as_ptr().expose_provenance() as u64,
            release,
        }))
    }

    /// Fails if freeing the handle would leave the caller not knowing when the memory is free.
    pub fn check_free(&self, status: verbus_status) -> Result<()> {
        let cause = "the region is still in use: wait for its sends and transfers, free its \
                     exposures and cancel its receives, or call verbus_region_release_later()";
        match self.region.is_free() {
            true => Ok(()),
            false => Err(Failure::new(status, cause)),
        }
    }
}

impl verbus_span {
    fn with<R>(
        self,
        take: impl FnOnce(&mut Region, Range<usize>) -> verbus::Result<R>,
    ) -> Result<R> {
        let range = self.offset..self.offset.saturating_add(self.len);
        Ok(take(
            Lease::of(self.region)?.typed::<verbus_region>()?,
            range,
        )?)
    }

    pub(crate) fn to_read(self) -> Result<Span> {
        self.with(|own, range| own.region.span(range))
    }

    /// A put can also read bytes that are exposed for writing.
    pub(crate) fn to_put(self, token: Token, offset: usize) -> Result<Transfer> {
        self.with(|own, range| match own.region.span(range.clone()) {
            Err(cause) if cause.kind() == ErrorKind::InUse => {
                Ok(Transfer::put(token, offset, own.region.span_mut(range)?))
            }
            span => Ok(Transfer::put(token, offset, span?)),
        })
    }

    pub(crate) fn to_write(self) -> Result<SpanMut> {
        self.with(|own, range| own.region.span_mut(range))
    }
}

/// Where a message's rest was placed, and its length. A posted span's id is its address.
#[inline(always)]
pub(crate) fn placed(placed: Option<Placed>) -> (*mut c_void, usize) {
    placed.map_or((null_mut(), 0), |it| {
        (
            std::ptr::with_exposed_provenance_mut(it.id as usize),
            it.len,
        )
    })
}

/// Makes a region of `len` bytes, which must last until it is released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_region_new(
    data: *mut c_void,
    len: usize,
    region: *mut *mut verbus_region,
) -> c_int {
    // SAFETY: the crate's contract.
    unsafe { create(region, || Region::new(data, len, Context::register)) }
}

/// The same for memory that verbus must never write, such as a file that is mapped for reading.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_region_new_read_only(
    data: *const c_void,
    len: usize,
    region: *mut *mut verbus_region,
) -> c_int {
    let register = Context::register_read_only;
    // SAFETY: the crate's contract.
    unsafe { create(region, || Region::new(data.cast_mut(), len, register)) }
}

/// Returns 1 if no span of it is in use.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_region_is_free(region: *mut verbus_region) -> c_int {
    with(region, |own| Ok(own.region.is_free().into()))
}

/// Waits until no span is in use, and frees the handle. After success you may free() the memory.
/// After VERBUS_TIMED_OUT the handle and its uses remain. verbus_free() is the same with no wait,
/// and gives VERBUS_IN_USE.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_region_release(region: *mut verbus_region, timeout_ns: i64) -> c_int {
    guarded(|| {
        let mut lease = Lease::of(region)?;
        let own = lease.typed::<verbus_region>()?;
        own.region.wait(duration(timeout_ns));
        own.check_free(verbus_status::VerbusTimedOut)?;
        end(lease);
        Ok(0)
    })
}

/// Frees the handle of a region that is free.
pub(crate) fn end(lease: Lease) {
    if let Object::Region(own) = lease.remove() {
        // Unlike a drop, this waits for a thread that is still letting go of its span.
        drop(own.region.into_inner());
    }
}

/// Frees the handle now, and calls `release` once no span is in use: perhaps at once, perhaps on
/// another thread. It must not call verbus. With `free` and the memory as `context`, verbus owns it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn verbus_region_release_later(
    region: *mut verbus_region,
    release: verbus_on_release,
    context: *mut c_void,
) -> c_int {
    guarded(|| {
        required("callback", release)?;
        let mut lease = Lease::of(region)?;
        let own = lease.typed::<verbus_region>()?;
        own.release.get_or_init(|| Hook {
            accept: None,
            release,
            context,
        });
        drop(lease.remove());
        Ok(0)
    })
}

const RECEIVERS: &str = "subscriber, a server or a client";

/// Posts `span` on a subscriber, a server or a client. The next message that is longer than
/// `header_len`, and whose rest fits, goes in the oldest posted span: its `data` is the header, and
/// `placed` is the rest. The span is no longer in use when your callback runs.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_receive_into(
    handle: *mut c_void,
    header_len: usize,
    span: verbus_span,
) -> c_int {
    guarded(|| {
        let id = span.with(|own, range| Ok(own.start.wrapping_add(range.start as u64)))?;
        let span = span.to_write()?;
        match Lease::of(handle)?.object_mut() {
            Object::Subscriber(own) => own.subscriber.receive_into(id, header_len, span),
            Object::Server(server) => server.receive_into(id, header_len, span),
            Object::Client(own) => own.idle_mut()?.receive_into(id, header_len, span),
            other => return Err(wrong_type(other, RECEIVERS)),
        }?;
        Ok(0)
    })
}

/// Takes back the spans that are posted on a subscriber, a server or a client.
#[unsafe(no_mangle)]
pub extern "C" fn verbus_cancel_receives(handle: *mut c_void) -> c_int {
    guarded(|| {
        match Lease::of(handle)?.object_mut() {
            Object::Subscriber(own) => own.subscriber.cancel_receives(),
            Object::Server(server) => server.cancel_receives(),
            Object::Client(own) => own.idle_mut()?.cancel_receives(),
            other => return Err(wrong_type(other, RECEIVERS)),
        };
        Ok(0)
    })
}
