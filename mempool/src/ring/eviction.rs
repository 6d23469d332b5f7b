//! Dropping lines from the caches.
//!
//! On AMD's processors, a store to a line that another core has read waits for that copy to be
//! invalidated, 15 ns within a complex and 70 ns between two, and prefetching does not make those
//! waits overlap. A line that is only in memory costs 5 ns. No other maker's processors have been
//! measured, so they do without.

/// # Safety
/// The `len` bytes from `start` are mapped.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn evict(start: *const u8, len: usize) {
    use std::arch::x86_64::{__cpuid, __cpuid_count};
    use std::sync::OnceLock;

    const AMD: u32 = u32::from_le_bytes(*b"Auth");
    const CLFLUSHOPT: u32 = 1 << 23;
    static HELPS: OnceLock<bool> = OnceLock::new();
    #[allow(unused_unsafe, reason = "older compilers need it")]
    // SAFETY: every x86-64 processor has `cpuid`, and leaf 0 says whether it has leaf 7.
    let ask = || unsafe {
        __cpuid(0).ebx == AMD && __cpuid(0).eax >= 7 && __cpuid_count(7, 0).ebx & CLFLUSHOPT != 0
    };
    // A child that inherited it half made would wait for ever.
    let first_time = || crate::fork::postponed(|| HELPS.get_or_init(ask));
    if *HELPS.get().unwrap_or_else(first_time) {
        for offset in (0..len).step_by(super::layout::LINE as usize) {
            // SAFETY: the processor has it, the line is mapped, and its contents do not change.
            unsafe {
                std::arch::asm!("clflushopt [{}]", in(reg) start.add(offset), options(nostack, preserves_flags, readonly));
            }
        }
    }
}

/// # Safety
/// As on x86-64.
#[cfg(not(target_arch = "x86_64"))]
pub(super) unsafe fn evict(_start: *const u8, _len: usize) {}
