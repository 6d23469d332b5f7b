//! How a wait set reaches handles that the application owns, moves and polls.

use std::cell::{Cell, UnsafeCell};
use std::ops::{Deref, DerefMut};
use std::rc::{self, Rc};
use std::sync::{self, Arc};

use super::{Reactor, Ready};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    /// Somebody relies on its readiness and its timer staying as they are.
    Watched,
    Entered,
}

struct Slot<T: ?Sized> {
    state: Cell<State>,
    handle: UnsafeCell<T>,
}

/// Owns a handle, which wait sets may check whenever it is not [entered](Shared::enter).
pub struct Shared<T: Ready>(Rc<Slot<T>>);

impl<T: Ready> Shared<T> {
    /// Moves the handle to where it can be found.
    pub fn new(handle: T) -> Self {
        Self(Rc::new(Slot {
            state: Cell::new(State::Idle),
            handle: UnsafeCell::new(handle),
        }))
    }

    /// Borrows the handle mutably. Its wait sets check it again afterwards.
    #[inline(always)]
    pub fn enter(&mut self) -> Entered<'_, T> {
        let slot = &*self.0;
        if slot.state.get() == State::Watched {
            // SAFETY: it is not entered.
            tell_watchers(unsafe { &*slot.handle.get() });
        }
        slot.state.set(State::Entered);
        Entered(slot)
    }

    /// What a wait set keeps of it.
    pub fn member(&self) -> Member
    where
        T: 'static,
    {
        Member(Reference::Local(Rc::<Slot<T>>::downgrade(&self.0)))
    }
}

#[cold]
#[inline(never)]
fn tell_watchers(handle: &dyn Ready) {
    handle.notifiers(&mut |notifier| notifier.mark());
    Reactor::of_thread().inspect(|reactor| reactor.ring_doorbell());
}

impl<T: Ready> Deref for Shared<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: only `Entered` borrows it mutably, and that needs `self` mutably.
        unsafe { &*self.0.handle.get() }
    }
}

impl<T: Ready> Drop for Shared<T> {
    fn drop(&mut self) {
        self.enter();
    }
}

/// A mutable borrow of a [`Shared`] handle.
pub struct Entered<'a, T>(&'a Slot<T>);

impl<T> Deref for Entered<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: as for `deref_mut`.
        unsafe { &*self.0.handle.get() }
    }
}

impl<T> DerefMut for Entered<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: its owner is borrowed mutably, and members keep out while it is entered.
        unsafe { &mut *self.0.handle.get() }
    }
}

impl<T> Drop for Entered<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.state.set(State::Idle);
    }
}

enum Reference {
    Local(rc::Weak<Slot<dyn Ready>>),
    AnyThread(sync::Weak<dyn Ready>),
}

/// A reference to a handle that does not keep it alive.
pub struct Member(Reference);

impl Member {
    /// For a handle that is never borrowed mutably. If it parks, its drop must mark its notifier.
    pub fn of<T: Ready + 'static>(handle: &Arc<T>) -> Self {
        Self(Reference::AnyThread(Arc::<T>::downgrade(handle)))
    }

    pub(super) fn is_dropped(&self) -> bool {
        match &self.0 {
            Reference::Local(slot) => slot.strong_count() == 0,
            Reference::AnyThread(handle) => handle.strong_count() == 0,
        }
    }

    /// Shows the handle to `check`, unless it is dropped or entered. No code of the application's
    /// may run in there.
    pub(super) fn with<R>(&self, check: impl FnOnce(&dyn Ready) -> R) -> Option<R> {
        match &self.0 {
            Reference::Local(slot) => {
                let slot = slot.upgrade()?;
                // SAFETY: it is not entered, and nothing that could enter it runs meanwhile.
                (slot.state.get() != State::Entered).then(|| check(unsafe { &*slot.handle.get() }))
            }
            Reference::AnyThread(handle) => Some(check(&*handle.upgrade()?)),
        }
    }

    /// Has the handle's next use or its drop mark its notifiers, and ring the doorbell.
    pub(super) fn watch(&self) {
        if let Reference::Local(slot) = &self.0
            && let Some(slot) = slot.upgrade().filter(|it| it.state.get() == State::Idle)
        {
            slot.state.set(State::Watched);
        }
    }
}
