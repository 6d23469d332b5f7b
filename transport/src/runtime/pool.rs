//! A thread's pool for large messages, which the control thread trims.

use std::sync::{Arc, Weak};
use std::time::Duration;

use verbus_mempool::large::LargePool;

use super::Runtime;
use super::control::{Next, Task, Turn};

/// How often a thread's pools and spares give back what has gone unused.
pub(crate) const IDLE_PERIOD: Duration = Duration::from_secs(1);

struct Trimmer(Weak<LargePool>);

impl Task for Trimmer {
    fn run(&mut self, turn: &Turn<'_>) -> Next {
        match self.0.upgrade().is_some_and(|pool| pool.trim()) {
            true => Next::At(turn.now + IDLE_PERIOD),
            false => Next::Done,
        }
    }
}

/// Makes one. It costs the control thread nothing while it is empty.
pub(crate) fn new_pool(runtime: &Arc<Runtime>) -> Arc<LargePool> {
    // Weak, since the control thread may be the last to hold the pool, and cannot end itself.
    let runtime = Arc::downgrade(runtime);
    LargePool::new(move |pool| {
        if let Some(runtime) = runtime.upgrade() {
            runtime
                .control
                .spawn(Trimmer(Arc::downgrade(pool)))
                .detach();
        }
    })
}
