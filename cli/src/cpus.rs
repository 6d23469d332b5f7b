//! The CPUs that this thread may use.

use rustix::thread::{CpuSet, sched_getaffinity};

pub fn allowed() -> Vec<usize> {
    let set = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU)
        .filter(|cpu| set.is_set(*cpu))
        .collect()
}

/// `first`, allowed or not, then the allowed ones after it, then those before it.
pub fn starting_at(first: usize) -> Vec<usize> {
    let mut cpus = allowed();
    cpus.retain(|cpu| *cpu != first);
    cpus.sort_by_key(|cpu| *cpu < first);
    cpus.insert(0, first);
    cpus
}

/// The allowed CPUs other than `cpu`, with those that share its core last.
pub fn others(cpu: usize) -> Vec<usize> {
    let core = |cpu| {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        std::fs::read(path).ok()
    };
    let (mut others, own_core) = (starting_at(cpu).split_off(1), core(cpu));
    others.sort_by_cached_key(|other| core(*other) == own_core);
    others
}
