//! What becomes of handles when their thread ends, and when the process forks.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::without_provenance;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicI32, AtomicU32};

use crate::status::guarded;
use crate::{handles, slots};

const NO_KEY: libc::pthread_key_t = !0;

/// A key's destructor runs after those of C++'s thread-locals, and not at `exit`, where statics
/// and `atexit` handlers may still close their nodes.
static KEY: AtomicU32 = AtomicU32::new(NO_KEY);

/// The key's values. The first round of destructors is left to the application's own keys.
const FIRST_ROUND: *const c_void = without_provenance(1);
const SECOND_ROUND: *const c_void = without_provenance(2);

type Lock = MutexGuard<'static, Vec<usize>>;

thread_local! {
    /// Held across a fork.
    static LOCK: ManuallyDrop<Cell<Option<Lock>>> = const { ManuallyDrop::new(Cell::new(None)) };
}

/// Has this thread's handles freed when it ends, and refused in a forked child.
pub(crate) fn watch_thread() {
    extern "C" fn set_up() {
        let mut key = NO_KEY;
        // SAFETY: none of these unwinds, and the library is never unloaded.
        unsafe {
            libc::pthread_key_create(&mut key, Some(at_thread_end));
            libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(in_child));
        }
        KEY.store(key, Release);
    }
    // Unlike Rust's `Once`, it starts again in a child that inherits it half run.
    static ONCE: AtomicI32 = AtomicI32::new(libc::PTHREAD_ONCE_INIT);
    // SAFETY: nothing else touches it.
    unsafe { libc::pthread_once(ONCE.as_ptr(), set_up) };
    set_round(FIRST_ROUND);
}

fn set_round(round: *const c_void) {
    let key = KEY.load(Acquire);
    if key != NO_KEY {
        // SAFETY: the key is ours, and its value is never followed.
        unsafe { libc::pthread_setspecific(key, round) };
    }
}

extern "C" fn at_thread_end(round: *mut c_void) {
    if round.cast_const() == FIRST_ROUND {
        return set_round(SECOND_ROUND);
    }
    guarded(|| {
        handles::free_all();
        slots::return_vacant();
        Ok(0)
    });
}

extern "C" fn before_fork() {
    LOCK.with(|lock| lock.set(lock.take().or_else(|| Some(slots::lock()))));
}

extern "C" fn after_fork() {
    LOCK.with(|lock| lock.set(None));
}

extern "C" fn in_child() {
    after_fork();
    slots::disown_all();
}
