//! Memory windows: how one peer gets to read or write one range, for a while.
//!
//! A key of registered memory works for every QP of its protection domain. A domain for each peer
//! would mend that, but Soft-RoCE needs an SRQ's buffers in the domain of each QP that draws on
//! it. The key of a type 2 window works only for the QP that opened it.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use crate::sys::{self, ibv_access_flags as flags};
use crate::{Error, Pd, Registered, Remote, Result};

/// What a peer may do through a window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rights {
    /// RDMA READ.
    pub reads: bool,
    /// RDMA WRITE.
    pub writes: bool,
}

impl Rights {
    /// Reading alone.
    pub const READ: Self = Self {
        reads: true,
        writes: false,
    };
}

/// A window that shows nothing. Any RC QP of its domain can open it.
pub struct Window {
    raw: NonNull<sys::ibv_mw>,
    _pd: Arc<Pd>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Window {}

impl Window {
    /// Fails on a device that has no type 2 windows, or no more.
    pub fn new(pd: &Arc<Pd>) -> Result<Self> {
        // SAFETY: the domain is live.
        let raw = unsafe { sys::ibv_alloc_mw(pd.as_raw(), sys::ibv_mw_type::IBV_MW_TYPE_2) };
        Ok(Self {
            raw: Error::non_null("ibv_alloc_mw", raw.unwrap_or(ptr::null_mut()))?,
            _pd: Arc::clone(pd),
        })
    }

    /// Chooses what it will show, for [`SendQueue::open_window`](crate::SendQueue::open_window).
    ///
    /// # Panics
    /// If the span is empty, or the peer is to write one that is not writable.
    pub fn on(self, memory: Registered, rights: Rights) -> Binding {
        assert!(memory.span().len() > 0 && (memory.span().is_writable() || !rights.writes));
        // SAFETY: ours alone.
        let old = unsafe { self.raw.as_ref().rkey };
        Binding {
            window: self,
            memory,
            rights,
            // Only the low byte is ours to choose. A new one each time retires the old key.
            key: old & !0xff | old.wrapping_add(1) & 0xff,
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: ours alone. This closes it too.
        unsafe { sys::ibv_dealloc_mw(self.raw.as_ptr()) };
    }
}

/// A window with the memory that it shows, or is about to.
pub struct Binding {
    // Declared first: the window must close before the memory goes.
    window: Window,
    memory: Registered,
    rights: Rights,
    key: u32,
}

impl Binding {
    /// How the peer names the first byte.
    pub fn remote(&self) -> Remote {
        Remote {
            address: self.memory.span().address(),
            key: self.key,
        }
    }

    /// The part of a request that opens the window.
    pub(crate) fn request(&self) -> sys::bind_mw_t {
        let flag = |is_set, flag: flags| flag.0 * u32::from(is_set);
        sys::bind_mw_t {
            mw: self.window.raw.as_ptr(),
            rkey: self.key,
            bind_info: sys::ibv_mw_bind_info {
                mr: self.memory.as_raw(),
                addr: self.memory.span().address(),
                length: self.memory.span().len() as u64,
                mw_access_flags: flag(self.rights.reads, flags::IBV_ACCESS_REMOTE_READ)
                    | flag(self.rights.writes, flags::IBV_ACCESS_REMOTE_WRITE),
            },
        }
    }

    /// Lets the memory go, once the device has closed the window.
    pub(crate) fn into_window(mut self) -> Window {
        // SAFETY: ours alone. The provider names the window by this, and leaves keeping it to us.
        unsafe { self.window.raw.as_mut().rkey = self.key };
        self.window
    }
}
