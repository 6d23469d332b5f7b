//! Copying to and from another process with `process_vm_readv` and `process_vm_writev`.
//!
//! They name the process by its id, which another may have by the time of the call. So each call
//! first touches the peer's *guard page*, which is at a random address. In any other process that
//! faults, and the kernel then copies nothing more.

use std::ffi::c_void;
use std::io;
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use verbus_mempool::user::Span;

use crate::access::Direction;
use crate::util::random_id;

/// The guard page's first word holds its own address, inverted. Peers write only the second.
const WORD: usize = 8;

/// A page that marks this process for one peer.
pub(super) struct GuardPage(usize);

impl GuardPage {
    pub fn new() -> io::Result<Self> {
        // The kernel's own choice would be the same in every process where ASLR is off. This is in
        // the half of the address space below the stack's.
        let span = 1 << (ptr::from_ref(&Self(0)).addr().ilog2() - 1);
        let hint = ptr::without_provenance_mut((span + random_id() as usize % span) & !0xffff);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping that replaces none, and its first word.
        unsafe {
            let start = mm::mmap_anonymous(hint, 2 * WORD, access, MapFlags::PRIVATE)?;
            let page = Self(start.expose_provenance());
            start.cast::<u64>().write(!page.address());
            mm::madvise(start, 2 * WORD, Advice::LinuxDontFork)?;
            Ok(page)
        }
    }

    pub fn address(&self) -> u64 {
        self.0 as u64
    }
}

impl Drop for GuardPage {
    fn drop(&mut self) {
        // SAFETY: ours, and nothing refers to it.
        let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.0), 2 * WORD) };
    }
}

/// A process whose memory the kernel lets us reach.
pub(super) struct Device {
    process: libc::pid_t,
    guard_page: u64,
}

impl Device {
    /// Fails unless `process` can be read, and has that guard page.
    pub fn open(process: u32, guard_page: u64) -> io::Result<Self> {
        let process = process as libc::pid_t;
        let device = Self {
            process,
            guard_page,
        };
        // SAFETY: there are no bytes.
        unsafe { device.call(Direction::Get, ptr::null_mut(), 0, 0) }.map(|()| device)
    }

    /// Copies `len` bytes between the start of `local` and the peer's `address`.
    pub fn copy(
        &self,
        direction: Direction,
        local: &Span,
        len: usize,
        address: u64,
    ) -> io::Result<()> {
        assert!(len <= local.len() && (direction == Direction::Put || local.is_writable()));
        // SAFETY: the span has the bytes, and nothing refers to those of a writable one.
        unsafe { self.call(direction, local.as_ptr(), len, address) }
    }

    /// # Safety
    /// `local` has `len` bytes, which a get may write.
    unsafe fn call(
        &self,
        direction: Direction,
        local: *mut u8,
        len: usize,
        address: u64,
    ) -> io::Result<()> {
        let part = |iov_base: *mut c_void, iov_len| libc::iovec { iov_base, iov_len };
        let there = |address: u64, len| part(ptr::without_provenance_mut(address as usize), len);
        let mut word = !self.guard_page;
        let (call, guard_at): (unsafe extern "C" fn(_, _, _, _, _, _) -> _, _) = match direction {
            Direction::Get => (libc::process_vm_readv, 0),
            Direction::Put => (libc::process_vm_writev, WORD as u64),
        };
        let ours = [part((&raw mut word).cast(), WORD), part(local.cast(), len)];
        let theirs = [
            there(self.guard_page.wrapping_add(guard_at), WORD),
            there(address, len),
        ];
        // SAFETY: it touches only `word` and the caller's bytes in this process, unless that is
        // also the peer, which has then exposed the others.
        match unsafe { call(self.process, ours.as_ptr(), 2, theirs.as_ptr(), 2, 0) } {
            ..0 => Err(io::Error::last_os_error()),
            moved if moved as usize == WORD + len && word == !self.guard_page => Ok(()),
            _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        }
    }
}

#[cfg(test)]
mod tests {
    use verbus_mempool::user::Owner;

    use super::*;

    #[test]
    fn a_process_without_the_guard_page_is_neither_read_nor_written() {
        let page = GuardPage::new().unwrap();
        let device = Device::open(std::process::id(), page.address()).unwrap();
        let [mut ours, theirs] = [1, 2].map(|byte| Owner::from(vec![byte; 4]));
        let (span, address) = (ours.span_mut(0..4).unwrap(), theirs.memory().address());
        device.copy(Direction::Get, &span, 1, address).unwrap();
        drop(page);
        for direction in [Direction::Get, Direction::Put] {
            assert!(device.copy(direction, &span, 4, address).is_err());
        }
        drop(span);
        assert_eq!(
            [ours.get().unwrap(), theirs.get().unwrap()],
            [[2, 1, 1, 1], [2; 4]]
        );
    }
}
