//! The counting allocator, and other measures of memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

thread_local!(static IS_SHORT: Cell<bool> = const { Cell::new(false) });

static BYTES: AtomicUsize = AtomicUsize::new(0);

/// How often this thread has allocated.
pub fn thread_allocations() -> u64 {
    ALLOCATIONS.get()
}

/// How much the process has allocated and not freed.
pub fn heap_bytes() -> usize {
    BYTES.load(Relaxed)
}

/// While it lives, this thread's allocations of 1 MiB or more fail.
pub struct Shortage(());

impl Shortage {
    pub fn begin() -> Self {
        IS_SHORT.set(true);
        Self(())
    }

    fn refuses(size: usize) -> bool {
        size >= 1 << 20 && IS_SHORT.get() && !std::thread::panicking()
    }
}

impl Drop for Shortage {
    fn drop(&mut self) {
        IS_SHORT.set(false);
    }
}

/// Runs `work` in a [`Shortage`].
pub fn short_of_memory<T>(work: impl FnOnce() -> T) -> T {
    let _shortage = Shortage::begin();
    work()
}

fn count(size: usize) {
    ALLOCATIONS.set(ALLOCATIONS.get() + 1);
    BYTES.fetch_add(size, Relaxed);
}

struct Counting;

// SAFETY: every call fails, or goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if Shortage::refuses(layout.size()) {
            return std::ptr::null_mut();
        }
        count(layout.size());
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        if Shortage::refuses(layout.size()) {
            return std::ptr::null_mut();
        }
        count(layout.size());
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if Shortage::refuses(size) {
            return std::ptr::null_mut();
        }
        BYTES.fetch_sub(layout.size(), Relaxed);
        count(size);
        // SAFETY: as above.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// This process's resident memory, in bytes.
pub fn resident_bytes() -> usize {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
}
