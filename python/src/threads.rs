//! Which thread has which handles, and what becomes of them when it ends or the process forks.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::rc::{Rc, Weak};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};

use pyo3::ffi;
use pyo3::prelude::*;

use crate::local::{Close, Group, Kind, unlocked};

/// The next thread's number. None is used twice.
static NEXT: AtomicU64 = AtomicU64::new(1);
/// Lower numbers are of threads in an ancestor of this process.
static FIRST: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// Zero until the thread has handles.
    static THREAD: Cell<u64> = const { Cell::new(0) };
    // Ended by its `Sentinel`, while Python still runs.
    static HOME: ManuallyDrop<RefCell<Option<Home>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

struct Home {
    owner: Owner,
    handles: Group,
    /// It never holds more handles than were made.
    strays: Receiver<Stray>,
}

/// A handle that Python collected on another thread. Dropping this leaks it.
struct Stray(ManuallyDrop<Rc<dyn Close>>);

// SAFETY: only the thread that made the handle takes it out again.
unsafe impl Send for Stray {}

/// The thread that made a handle.
#[derive(Clone)]
pub struct Owner {
    thread: u64,
    strays: Sender<Stray>,
}

impl Owner {
    #[inline(always)]
    pub fn is_current(&self) -> bool {
        self.thread == THREAD.get()
    }

    pub fn is_inherited(&self) -> bool {
        self.thread < FIRST.load(Relaxed)
    }

    /// Returns a handle for its thread to drop. One that has ended has closed it already.
    pub fn hand_back(&self, handle: Rc<dyn Close>) {
        let stray = Stray(ManuallyDrop::new(handle));
        if !self.is_inherited() {
            let _ = self.strays.send(stray);
        }
    }
}

/// Makes a handle this thread's, to be closed when that ends.
pub fn adopt(py: Python<'_>, kind: Kind, handle: Weak<dyn Close>) -> Owner {
    if THREAD.get() == 0 {
        settle(py);
    }
    HOME.with(|home| {
        let mut home = home.borrow_mut();
        let home = home.as_mut().expect("a thread with a number has one");
        home.handles.add(kind, handle);
        home.owner.clone()
    })
}

#[cold]
fn settle(py: Python<'_>) {
    let (thread, (sender, strays)) = (NEXT.fetch_add(1, Relaxed), mpsc::channel());
    let home = Home {
        owner: Owner {
            thread,
            strays: sender,
        },
        handles: Group::default(),
        strays,
    };
    // A forked child has its parent's.
    std::mem::forget(HOME.with(|place| place.replace(Some(home))));
    THREAD.set(thread);
    // SAFETY: we are attached, and the result is borrowed or null.
    let state = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyThreadState_GetDict()) };
    if let (Some(state), Ok(sentinel)) = (state, Bound::new(py, Sentinel(Default::default())))
        && state.set_item("verbus", &sentinel).is_ok()
    {
        sentinel.get().0.store(thread, Relaxed);
    }
}

/// Lives in Python's state for the thread with this number. That is cleared before `join` returns,
/// and for the main thread after `atexit` has run.
#[pyclass(frozen, module = "verbus")]
struct Sentinel(AtomicU64);

impl Drop for Sentinel {
    fn drop(&mut self) {
        // Another thread clears a daemon's state at exit, and every other thread's after a fork.
        if THREAD.get() == 0 || THREAD.get() != *self.0.get_mut() {
            return;
        }
        let close_all = || {
            drop_strays();
            let home = HOME.with(|home| home.take());
            home.into_iter().for_each(|home| home.handles.close());
            THREAD.set(0);
        };
        // Ending a stream may wait for a subscriber on another Python thread.
        Python::try_attach(|py| unlocked(py, close_all)).unwrap_or_else(close_all);
    }
}

/// Drops this thread's handles that were collected elsewhere.
pub fn drop_strays() {
    let next = |home: &Home| {
        home.owner
            .is_current()
            .then(|| home.strays.try_recv().ok())?
    };
    while let Some(stray) = HOME.with(|home| home.borrow().as_ref().and_then(next)) {
        drop(ManuallyDrop::into_inner(stray.0));
    }
}

/// Makes a forked child a stranger to its parent's handles, so that it neither uses nor ends them.
#[pyfunction]
pub fn disown_inherited() {
    FIRST.store(NEXT.load(Relaxed), Relaxed);
    THREAD.set(0);
}
