//! The owned handle to one buffer of a pool.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::{Arc, Weak};
use std::{fmt, io};

use crate::region::{Keys, Region, Unregistered};

/// Sole owner of a fixed range of a [`Pool`](crate::Pool)'s memory.
///
/// It is moved, never cloned: into a device's queue when posted, and out again on completion.
/// It keeps the memory mapped and registered, even if the pool goes first.
pub struct Buffer {
    start: NonNull<u8>,
    len: u32,
    local_key: u32,
    region: Arc<Region>,
}

// SAFETY: no other `Buffer` overlaps this one, so it is as thread-safe as a `Box<[u8]>`.
unsafe impl Send for Buffer {}
// SAFETY: as above; `&Buffer` gives only `&[u8]`.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Makes one of zeros, on pages of its own that no device knows yet.
    pub fn unregistered(len: usize) -> io::Result<Self> {
        let size = len.try_into().map_err(|_| io::ErrorKind::OutOfMemory)?;
        let region = Arc::new(Region::new(len, &Unregistered)?);
        // SAFETY: the region has that length, and no other buffer.
        Ok(unsafe { Self::new(&region, 0, size) })
    }

    /// A handle that has a strong count for as long as the buffer's memory is mapped.
    pub fn mapping(&self) -> Weak<dyn Send + Sync> {
        Arc::downgrade(&self.region) as _
    }

    /// # Safety
    /// The range lies inside `region` and belongs to no other `Buffer`.
    pub(crate) unsafe fn new(region: &Arc<Region>, offset: usize, len: u32) -> Self {
        Self {
            // SAFETY: inside a mapping, so neither null nor wrapped.
            start: unsafe { NonNull::new_unchecked(region.start().add(offset)) },
            len,
            local_key: region.keys().local,
            region: Arc::clone(region),
        }
    }

    /// The first byte's address, as a work request names it. Makes no reference to the bytes.
    #[inline]
    pub fn address(&self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    /// The size in bytes. Makes no reference to the bytes, so a device may be writing them.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.len as usize
    }

    /// The key for this host's work requests.
    #[inline]
    pub fn local_key(&self) -> u32 {
        self.local_key
    }

    /// Both keys of the pool's registration.
    pub fn keys(&self) -> Keys {
        self.region.keys()
    }

    #[inline]
    pub(crate) fn is_in(&self, region: &Arc<Region>) -> bool {
        Arc::ptr_eq(&self.region, region)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is ours alone, initialised by the kernel and kept mapped by `region`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.capacity()) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` excludes every other borrow.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.capacity()) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:p})", self.len, self.start)
    }
}
