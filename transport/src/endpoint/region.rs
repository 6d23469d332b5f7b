//! Waiting for a user's memory to be free.

use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

pub use verbus_mempool::user::{Owner as Memory, Span};
use verbus_mempool::user::{Owner, UserMemory};

use crate::config::Wait;
use crate::error::Result;
use crate::runtime::Runtime;
use crate::runtime::notifier::Notifier;
use crate::runtime::wakeup::Wakeup;
use crate::session::reactor::{Member, Reactor, Ready};
use crate::util::lock;

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        Wakeup::wake(&self);
    }
}

/// A user's memory. It is ready when it is free.
pub struct Region {
    /// Sees the bytes, and lends them.
    pub owner: Owner,
    /// What wait sets have of it. They are one thread's: the last that has added it.
    watch: Mutex<Option<Arc<Watch>>>,
    runtime: Arc<Runtime>,
}

impl Region {
    /// Takes the memory. A device registers it when it is first used there.
    pub fn new(runtime: &Arc<Runtime>, owner: Owner) -> Self {
        let runtime = Arc::clone(runtime);
        Self {
            owner,
            watch: Mutex::default(),
            runtime,
        }
    }

    /// What a wait set of this thread keeps of it.
    pub fn member(&self) -> Result<Member> {
        let (reactor, mut watch) = (Reactor::current(&self.runtime)?, lock(&self.watch));
        watch.take_if(|it| !it.alert.notifier.belongs_to(&reactor.notifiers));
        Ok(Member::of(watch.get_or_insert_with(|| {
            let (notifier, wakeup) = (reactor.notifiers.notifier(), Arc::clone(&reactor.wakeup));
            Arc::new(Watch {
                memory: self.owner.downgrade(),
                alert: Arc::new(Alert { notifier, wakeup }),
            })
        })))
    }

    /// Drives this thread's network until the memory is free, and returns whether it is.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.is_ready()
            || Reactor::current(&self.runtime).is_ok_and(|it| it.wait(Wait::Block, timeout, self))
    }
}

impl Ready for Region {
    fn is_ready(&self) -> bool {
        self.owner.is_free()
    }

    fn request_wake(&self, on: bool) -> bool {
        // Another thread may drop the last span.
        let reactor = on.then(|| Reactor::current(&self.runtime).ok()).flatten();
        match (&*lock(&self.watch), reactor) {
            // The memory has room for one waker, and this one does for both.
            (Some(watch), Some(it)) if watch.alert.notifier.belongs_to(&it.notifiers) => {
                watch.request_wake(true);
            }
            (watch, reactor) => {
                (self.owner).wake_when_free(reactor.map(|it| Waker::from(Arc::clone(&it.wakeup))));
                watch
                    .iter()
                    .filter(|_| !on)
                    .for_each(|it| it.alert.wake_by_ref());
            }
        }
        false
    }
}

/// Tells a thread's wait sets that a region is free.
struct Alert {
    notifier: Arc<Notifier>,
    wakeup: Arc<Wakeup>,
}

impl Wake for Alert {
    fn wake(self: Arc<Self>) {
        self.notifier.notify();
        Wakeup::wake(&self.wakeup);
    }
}

/// A region as a member of wait sets.
struct Watch {
    memory: Weak<UserMemory>,
    alert: Arc<Alert>,
}

impl Ready for Watch {
    fn is_ready(&self) -> bool {
        self.memory.upgrade().is_none_or(|it| it.is_free())
    }

    fn request_wake(&self, on: bool) -> bool {
        if let Some(memory) = self.memory.upgrade().filter(|_| on) {
            memory.wake_when_free(Some(Arc::clone(&self.alert).into()));
        }
        false
    }

    fn notifiers(&self, visit: &mut dyn FnMut(&Arc<Notifier>)) {
        visit(&self.alert.notifier);
    }

    fn park(&self) -> bool {
        true
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.alert.notifier.notify();
    }
}
