//! RDMA and `fork`.
//!
//! librdmacm opens each device once and never closes it, and the kernel refuses a child the use of
//! its parent's. So a child is given none of them, and cannot use RDMA if its parent has.

use std::ffi::c_void;
use std::sync::OnceLock;

pub use verbus_mempool::fork::withhold;
use verbus_mempool::fork::{self, Process};

use crate::{Error, Result};

/// The process in which librdmacm first found a device.
static OWNER: OnceLock<Process> = OnceLock::new();

impl Error {
    /// The libraries' devices belong to an ancestor of this process.
    pub const FORKED: Self = Self {
        call: "using RDMA after a fork",
        errno: libc::EPERM,
    };
}

/// Runs a call that makes librdmacm open something, unless its devices are an ancestor's.
pub fn opening<T>(open: impl FnOnce() -> Result<T>) -> Result<T> {
    fork::postponed(|| {
        if OWNER.get().is_some_and(|owner| !owner.is_current()) {
            return Err(Error::FORKED);
        }
        let opened = open()?;
        OWNER.get_or_init(|| {
            // SAFETY: the handler does not unwind.
            unsafe { libc::pthread_atfork(Some(withhold_device_mappings), None, None) };
            Process::default()
        });
        Ok(opened)
    })
}

/// Providers map their queues from the device's file. A child that had those mappings would keep
/// the file open, and with it every queue pair and pinned page of a parent that has died.
extern "C" fn withhold_device_mappings() {
    if !OWNER.get().is_some_and(|owner| owner.is_current()) {
        return;
    }
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    for (start, end) in String::from_utf8_lossy(&maps).lines().filter_map(on_device) {
        // SAFETY: it changes nothing in this process.
        unsafe { libc::madvise(start as *mut c_void, end - start, libc::MADV_DONTFORK) };
    }
}

/// The addresses in a line of `/proc/self/maps`, if it is of a device.
fn on_device(line: &str) -> Option<(usize, usize)> {
    let (range, rest) = line.split_once(' ')?;
    let (start, end) = range.split_once('-')?;
    let address = |digits| usize::from_str_radix(digits, 16).ok();
    (address(start).zip(address(end))).filter(|_| rest.contains(" /dev/infiniband/uverbs"))
}
