//! Spans that a device can use where they lie.

use std::sync::Arc;
use std::{io, ptr};

use verbus_mempool::Registration;
use verbus_mempool::user::Span;

use crate::memory::Mr;
use crate::sys::{self, ibv_access_flags as flags};
use crate::{Pd, locked_memory_limit, registered_bytes};

/// Locked memory that spans leave for queues and QPs, which cannot fall back to copying.
const HEADROOM: usize = 3 << 20;

/// A span with its registration. No peer reaches it except through a window.
pub struct Registered {
    // Declared first: the device must let go before the memory does.
    mr: Arc<Mr>,
    span: Span,
}

impl Registered {
    /// Registers the whole of the span's memory, unless that has been done in this domain. The
    /// registration lasts as long as the memory.
    pub fn new(pd: &Arc<Pd>, span: &Span) -> io::Result<Self> {
        let memory = span.memory();
        // SAFETY: the memory drops its attachments before it goes, and `Self` keeps the memory.
        let make = || unsafe { register(pd, memory.address(), memory.len(), memory.is_writable()) };
        Ok(Self {
            // The registration keeps the domain, so no other can have its address.
            mr: memory.attachment(Arc::as_ptr(pd).addr(), make)?,
            span: span.clone(),
        })
    }

    /// Registers the span's own bytes and no others, until the result is dropped.
    pub fn exactly(pd: &Arc<Pd>, span: &Span) -> io::Result<Self> {
        if span.len() == span.memory().len() {
            return Self::new(pd, span);
        }
        // SAFETY: `Self` keeps the memory, and drops the registration first.
        let mr = unsafe { register(pd, span.address(), span.len(), span.is_writable()) }?;
        Ok(Self {
            mr: Arc::new(mr),
            span: span.clone(),
        })
    }

    /// The bytes.
    pub fn span(&self) -> &Span {
        &self.span
    }

    /// A part of it.
    pub fn slice(&self, range: std::ops::Range<usize>) -> Self {
        Self {
            mr: Arc::clone(&self.mr),
            span: self.span.slice(range),
        }
    }

    pub(crate) fn as_raw(&self) -> *mut sys::ibv_mr {
        self.mr.as_raw()
    }

    pub(crate) fn entry(&self) -> sys::ibv_sge {
        sys::ibv_sge {
            addr: self.span.address(),
            length: (self.span.len().try_into()).expect("a request is under 4 GiB"),
            lkey: self.mr.keys().local,
        }
    }
}

/// # Safety
/// The range stays mapped until the result is dropped.
unsafe fn register(pd: &Arc<Pd>, address: u64, len: usize, is_writable: bool) -> io::Result<Mr> {
    let is_too_near = |limit: &usize| registered_bytes() + len + HEADROOM > *limit;
    if let Some(limit) = locked_memory_limit().filter(is_too_near) {
        let reason = format!(
            "{} KiB more do not fit the locked-memory limit of {} KiB; raise it with \
             `ulimit -l unlimited`",
            len.div_ceil(1 << 10),
            limit >> 10
        );
        return Err(io::Error::new(io::ErrorKind::OutOfMemory, reason));
    }
    let access = match is_writable {
        true => flags::IBV_ACCESS_MW_BIND | flags::IBV_ACCESS_LOCAL_WRITE,
        false => flags::IBV_ACCESS_MW_BIND,
    };
    let start = ptr::with_exposed_provenance_mut(address as usize);
    // SAFETY: as the caller promises.
    unsafe { Mr::new(pd, start, len, access) }.map_err(|error| {
        let errno = |it: &(dyn std::error::Error + Send + Sync + 'static)| {
            it.downcast_ref().map(|it: &crate::Error| it.errno)
        };
        match error.get_ref().and_then(errno) {
            // The kernel pins for writing whatever a window may be bound to.
            Some(libc::EFAULT) => io::Error::other(
                "the kernel cannot pin a read-only or a file's mapping; use anonymous memory",
            ),
            _ => error,
        }
    })
}
