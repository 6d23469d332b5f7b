//! Confines each handle to the thread that made it, wherever Python passes the object.

use std::cell::{Cell, RefCell, RefMut};
use std::mem::ManuallyDrop;
use std::rc::{Rc, Weak};

use pyo3::prelude::*;

use crate::errors::raise;
use crate::threads::{self, Owner};

thread_local! {
    static IS_DETACHED: Cell<bool> = const { Cell::new(false) };
    static TO_DROP: RefCell<Vec<Py<PyAny>>> = const { RefCell::new(Vec::new()) };
}

/// False on verbus's own threads, and inside [`without_gil`].
pub fn may_have_gil() -> bool {
    threads::has_handles() && !IS_DETACHED.get()
}

/// Runs `work` here, while other Python threads run. It must not touch a Python object.
pub fn without_gil<R>(py: Python<'_>, work: impl FnOnce() -> R) -> R {
    struct Unmoved<T>(T);
    // SAFETY: `detach` runs its closure on this thread, and no other can enter a `Local` of ours.
    unsafe impl<T> Send for Unmoved<T> {}
    let work = Unmoved(|| {
        let before = IS_DETACHED.replace(true);
        threads::drop_orphans();
        let _ = TO_DROP.try_with(RefCell::take);
        let outcome = work();
        IS_DETACHED.set(before);
        outcome
    });
    py.detach(move || Unmoved({ work }.0())).0
}

/// Takes the GIL back for `work`, inside [`without_gil`].
pub fn with_gil<R>(work: impl FnOnce() -> R) -> R {
    Python::attach(|_| {
        let before = IS_DETACHED.replace(false);
        let outcome = work();
        IS_DETACHED.set(before);
        outcome
    })
}

/// Drops an object from the middle of verbus's own work, where its finalizers must not run. Without
/// the GIL, PyO3 defers that already.
pub fn drop_later(object: Option<Py<PyAny>>) {
    if may_have_gil() {
        let _ = TO_DROP.try_with(|objects| objects.borrow_mut().extend(object));
    }
}

/// From this size a copy takes longer than handing the GIL over does.
pub const LARGE: usize = 256 << 10;

/// Runs `work`, which copies `len` bytes, without the GIL if those are many.
#[inline(always)]
pub fn copying<R>(py: Python<'_>, len: usize, work: impl FnOnce() -> R) -> R {
    match len < LARGE {
        true => work(),
        false => without_gil(py, work),
    }
}

/// What a handle is. Several are closed in this order, so that none waits for a reader that will
/// never read.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Loan,
    Exposure,
    Remote,
    WaitSet,
    Subscriber,
    Client,
    Confirmations,
    Request,
    Server,
    Publisher,
    Node,
    Region,
    Archive,
    Doorbell,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Loan => "loan",
            Self::Exposure => "exposure",
            Self::Remote => "remote",
            Self::WaitSet => "wait set",
            Self::Region => "region",
            Self::Subscriber => "subscriber",
            Self::Client => "client",
            Self::Confirmations => "confirmations object",
            Self::Request => "request",
            Self::Server => "server",
            Self::Publisher => "publisher",
            Self::Node => "node",
            Self::Archive => "archive",
            Self::Doorbell => "event loop",
        }
    }
}

/// A handle, until it is closed.
pub struct Local<T: 'static> {
    owner: Owner,
    kind: Kind,
    slot: ManuallyDrop<Rc<RefCell<Option<T>>>>,
}

// SAFETY: `slot` is reached, and dropped, only after `owner` has been checked.
unsafe impl<T> Send for Local<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Local<T> {}

impl<T> Local<T> {
    pub fn new(py: Python<'_>, kind: Kind, handle: T) -> Self {
        let slot = Rc::new(RefCell::new(Some(handle)));
        Self {
            owner: threads::adopt(py, kind, Rc::<RefCell<Option<T>>>::downgrade(&slot)),
            kind,
            slot: ManuallyDrop::new(slot),
        }
    }

    /// Whether it was made before this process was forked.
    pub fn is_inherited(&self) -> bool {
        self.owner.is_inherited()
    }

    #[cold]
    fn refuse(&self, class: &str, cause: &str) -> PyErr {
        raise(class, format!("this {} {cause}", self.kind.name()))
    }

    /// The handle, unless it is closed.
    #[inline(always)]
    pub fn slot(&self) -> PyResult<RefMut<'_, Option<T>>> {
        if !self.owner.is_current() {
            let cause = match self.is_inherited() {
                true => "was made before a fork, and belongs to the parent; make a new Node",
                false => "belongs to another thread; make a Node in each",
            };
            return Err(self.refuse("WrongThreadError", cause));
        }
        let busy = |_| {
            self.refuse(
                "InUseError",
                "is in the middle of a call, or has a loan open",
            )
        };
        self.slot.try_borrow_mut().map_err(busy)
    }

    #[inline(always)]
    pub fn get(&self) -> PyResult<RefMut<'_, T>> {
        let closed = |_| self.refuse("ClosedError", "is closed");
        RefMut::filter_map(self.slot()?, Option::as_mut).map_err(closed)
    }

    /// Keeps the handle where it is, and every call out of it, for as long as the result lasts.
    pub fn hold(&self) -> PyResult<Held> {
        let guard: Box<dyn Guard + '_> = Box::new(self.slot()?);
        Ok(Held {
            // SAFETY: `_slot` keeps what it borrows, and is dropped after it.
            _guard: unsafe { std::mem::transmute::<Box<dyn Guard + '_>, Box<dyn Guard>>(guard) },
            _slot: Rc::<RefCell<Option<T>>>::clone(&self.slot),
        })
    }

    /// The handle, unless it has been taken already.
    pub fn take(&self) -> PyResult<Option<T>> {
        Ok(self.slot()?.take())
    }

    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        let handle = self.take()?;
        without_gil(py, || drop(handle));
        Ok(())
    }

    /// Closes it at the end of a `with`, which a forked child may be leaving too.
    pub fn exit(&self, py: Python<'_>) -> PyResult<()> {
        match self.is_inherited() {
            true => Ok(()),
            false => self.close(py),
        }
    }

    /// Has it closed with the rest of `group`.
    pub fn join(&self, group: &mut Group) -> PyResult<()> {
        drop(self.slot()?);
        group.add(self.kind, Rc::<RefCell<Option<T>>>::downgrade(&self.slot));
        Ok(())
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        // SAFETY: `slot` is not used again, and on another thread it is only moved.
        let slot = unsafe { ManuallyDrop::take(&mut self.slot) };
        if !self.owner.is_current() {
            self.owner.hand_back(slot);
        } else if slot.try_borrow().is_ok_and(|slot| slot.is_some()) {
            // Ending a stream may wait for a subscriber on another Python thread.
            Python::try_attach(|py| without_gil(py, || drop(slot)));
        }
    }
}

trait Guard {}

impl<T> Guard for RefMut<'_, T> {}

/// A handle that a loan borrows.
pub struct Held {
    _guard: Box<dyn Guard>,
    _slot: Rc<dyn Close>,
}

pub trait Close {
    /// Drops the handle, unless a call has it.
    fn close(&self);
}

impl<T> Close for RefCell<Option<T>> {
    fn close(&self) {
        drop(self.try_borrow_mut().ok().and_then(|mut slot| slot.take()));
    }
}

/// Handles of one thread that are closed together.
#[derive(Default)]
pub struct Group(Vec<(Kind, Weak<dyn Close>)>);

impl Group {
    pub fn add(&mut self, kind: Kind, handle: Weak<dyn Close>) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|(_, handle)| handle.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        self.0.push((kind, handle));
    }

    pub fn close(mut self) {
        self.0.sort_by_key(|(kind, _)| *kind);
        let handles = self.0.iter().filter_map(|(_, handle)| handle.upgrade());
        handles.for_each(|handle| handle.close());
    }
}
