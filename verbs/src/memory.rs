//! Protection domains and the memory registered in them.

use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use verbus_mempool::{Keys, Pool, Registrar, Registration, SizeClass};

use crate::sys::{self, ibv_access_flags as flags};
use crate::{Device, Error, Result};

/// Room for the device's own queues, which count against the same limit as our pools.
const QUEUE_ALLOWANCE: usize = 512 << 10;

/// `IBV_ACCESS_RELAXED_ORDERING`, which a device that lacks it ignores.
const RELAXED_ORDERING: u32 = 1 << 20;

static REGISTERED: AtomicUsize = AtomicUsize::new(0);

/// Who may touch a pool's memory. A peer may never write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Only this host's requests.
    Local,
    /// Also RDMA READs from peers that are connected to the domain and know the key.
    RemoteRead,
}

/// A protection domain: its queues can use its memory and no other.
#[derive(Debug)]
pub struct Pd {
    raw: NonNull<sys::ibv_pd>,
    device: Arc<Device>,
    is_relaxed: bool,
    pub(crate) probe_memory: Mutex<Weak<crate::ProbeMemory>>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Pd {}
// SAFETY: as above.
unsafe impl Sync for Pd {}

impl Pd {
    /// Allocates a domain.
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        Self::with_ordering(device, false)
    }

    /// The same. If `is_relaxed`, the device may reorder its PCIe writes to the domain's memory.
    /// Completions still follow their data, and nothing reads a buffer before its completion.
    pub fn with_ordering(device: &Arc<Device>, is_relaxed: bool) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = unsafe { sys::ibv_alloc_pd(device.as_raw()) };
        Ok(Arc::new(Self {
            raw: Error::non_null("ibv_alloc_pd", raw)?,
            device: Arc::clone(device),
            is_relaxed,
            probe_memory: Mutex::default(),
        }))
    }

    /// The same, but one for the whole process, so that memory is registered once for all its QPs.
    pub fn shared(device: &Arc<Device>, is_relaxed: bool) -> Result<Arc<Self>> {
        let shared = &device.shared_pds[usize::from(is_relaxed)];
        let mut shared = shared.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pd) = shared.upgrade() {
            return Ok(pd);
        }
        Self::with_ordering(device, is_relaxed).inspect(|pd| *shared = Arc::downgrade(pd))
    }

    /// The domain, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_pd {
        self.raw.as_ptr()
    }

    /// The device that it is on.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// Makes a pool registered in this domain. If the locked-memory limit forbids it, the error
    /// is [`io::ErrorKind::OutOfMemory`] and gives the limit, the need and the fix.
    pub fn pool(self: &Arc<Self>, classes: &[SizeClass], access: Access) -> io::Result<Pool> {
        Pool::new(classes, &Grant { pd: self, access })
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: everything made in the domain held an `Arc` to it, and so is gone.
        unsafe { sys::ibv_dealloc_pd(self.as_raw()) };
    }
}

struct Grant<'a> {
    pd: &'a Arc<Pd>,
    access: Access,
}

impl Registrar for Grant<'_> {
    unsafe fn register(&self, start: NonNull<u8>, len: usize) -> io::Result<Box<dyn Registration>> {
        let access = match self.access {
            Access::Local => flags::IBV_ACCESS_LOCAL_WRITE,
            Access::RemoteRead => flags::IBV_ACCESS_LOCAL_WRITE | flags::IBV_ACCESS_REMOTE_READ,
        };
        // SAFETY: the caller keeps the range mapped until the result is dropped.
        let mr = unsafe { Mr::new(self.pd, start.as_ptr(), len, access) }?;
        Ok(Box::new(mr))
    }
}

pub(crate) struct Mr {
    raw: NonNull<sys::ibv_mr>,
    len: usize,
    _pd: Arc<Pd>,
}

// SAFETY: libibverbs is thread-safe, and the keys never change.
unsafe impl Send for Mr {}
// SAFETY: as above.
unsafe impl Sync for Mr {}

impl Mr {
    /// # Safety
    /// The range stays mapped until the result is dropped.
    pub(crate) unsafe fn new(
        pd: &Arc<Pd>,
        start: *mut u8,
        len: usize,
        access: flags,
    ) -> io::Result<Self> {
        let access = access.0 | if pd.is_relaxed { RELAXED_ORDERING } else { 0 };
        // SAFETY: the domain is live, and the caller vouches for the range.
        let raw = unsafe { sys::ibv_reg_mr(pd.as_raw(), start.cast(), len, access as _) };
        let raw = Error::non_null("ibv_reg_mr", raw).map_err(|error| error.explain_locking(len))?;
        REGISTERED.fetch_add(len, Relaxed);
        Ok(Self {
            raw,
            len,
            _pd: Arc::clone(pd),
        })
    }

    pub(crate) fn as_raw(&self) -> *mut sys::ibv_mr {
        self.raw.as_ptr()
    }
}

impl Registration for Mr {
    fn keys(&self) -> Keys {
        // SAFETY: registered until `drop`.
        let mr = unsafe { self.raw.as_ref() };
        Keys {
            local: mr.lkey,
            remote: mr.rkey,
        }
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        // SAFETY: posted buffers and open windows keep their registration alive, so it has none.
        unsafe { sys::ibv_dereg_mr(self.raw.as_ptr()) };
        REGISTERED.fetch_sub(self.len, Relaxed);
    }
}

/// The bytes that this process has registered through this crate.
pub fn registered_bytes() -> usize {
    REGISTERED.load(Relaxed)
}

/// The most memory that this process may lock, or `None` if there is no limit.
pub fn locked_memory_limit() -> Option<usize> {
    let mut limit = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: libc::RLIM_INFINITY,
    };
    // SAFETY: `limit` is a valid place for the answer.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as usize)
}

impl Error {
    /// Explains the failure of a call that had to lock `len` more bytes, if the limit is to blame.
    pub fn explain_locking(self, len: usize) -> io::Error {
        match (self.errno, locked_memory_limit()) {
            (libc::ENOMEM | libc::EPERM, Some(limit)) => {
                // The queues of many connections may have taken more than their allowance.
                let needed = (registered_bytes() + QUEUE_ALLOWANCE + len).max(limit + 1);
                io::Error::new(io::ErrorKind::OutOfMemory, limit_advice(limit, needed))
            }
            _ => self.into(),
        }
    }
}

fn limit_advice(limit: usize, needed: usize) -> String {
    format!(
        "the locked-memory limit is {} KiB and RDMA needs {} KiB; raise it with \
         `ulimit -l unlimited`, `memlock` in /etc/security/limits.conf, `LimitMEMLOCK=infinity` \
         in a systemd unit or `--ulimit memlock=-1` for a container",
        limit >> 10,
        needed.div_ceil(1 << 10),
    )
}
