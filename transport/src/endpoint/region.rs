//! Waiting for a user's memory to be free.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use verbus_mempool::user::Owner;
pub use verbus_mempool::user::{Owner as Memory, Span};

use crate::config::Wait;
use crate::runtime::Runtime;
use crate::runtime::wakeup::Wakeup;
use crate::session::reactor::{Reactor, Ready};

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        Wakeup::wake(&self);
    }
}

/// A user's memory. It is ready when it is free.
pub struct Region {
    /// Sees the bytes, and lends them.
    pub owner: Owner,
    runtime: Arc<Runtime>,
}

impl Region {
    /// Takes the memory. A device registers it when it is first used there.
    pub fn new(runtime: &Arc<Runtime>, owner: Owner) -> Self {
        let runtime = Arc::clone(runtime);
        Self { owner, runtime }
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
        (self.owner).wake_when_free(reactor.map(|it| Waker::from(Arc::clone(&it.wakeup))));
        false
    }
}
