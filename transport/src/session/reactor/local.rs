//! What one thread's nodes share: its fabrics, and one way to sleep on all of them.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_mempool::biased_lock::{BiasedLock, OwnerGuard};
use verbus_mempool::large::LargePool;

use super::doorbell::Doorbell;
use super::progress::ProgressThread;
use super::set::Watchers;
use super::sleep::Sleep;
use super::wait::When;

use crate::config::Wait;
use crate::error::{Error, Result};
use crate::fork::Process;
use crate::link::FabricContext;
use crate::runtime::Runtime;
use crate::runtime::notifier::NotifierQueue;
use crate::runtime::pool::new_pool;
use crate::runtime::wakeup::Wakeup;
use crate::session::network::Network;
use crate::util::log;

thread_local! {
    static CURRENT: RefCell<Weak<Reactor>> = const { RefCell::new(Weak::new()) };
}

/// One thread's share of a context.
pub struct Reactor {
    // Stopped before the network that it drives is dropped.
    progress: OnceCell<ProgressThread>,
    pub(super) network: BiasedLock<Network>,
    /// Until then the thread has only shared memory, which needs no driving.
    pub(super) has_network: Cell<bool>,
    pub(super) sleep: RefCell<Sleep>,
    pub(super) doorbell: RefCell<Weak<Doorbell>>,
    pub(crate) notifiers: Arc<NotifierQueue>,
    pub(super) watchers: RefCell<Watchers>,
    this: Weak<Self>,
    pub(super) owner: Process,
    pub(crate) wakeup: Arc<Wakeup>,
    pub(crate) runtime: Arc<Runtime>,
    /// The buffers for large messages.
    pub(crate) pool: Arc<LargePool>,
}

impl Reactor {
    /// This thread's reactor, which lives as long as any of its nodes or handles.
    pub(crate) fn current(runtime: &Arc<Runtime>) -> Result<Rc<Self>> {
        let existing = CURRENT.with_borrow(Weak::upgrade);
        if let Some(reactor) = existing.filter(|reactor| Arc::ptr_eq(&reactor.runtime, runtime)) {
            return Ok(reactor);
        }
        let owner = Process::default();
        // The generator's first use would panic in a thread's last destructors, so it is now.
        let _ = fastrand::get_seed();
        if owner.is_child() {
            // Or it would draw the same member ids and ports as its parent and its siblings.
            fastrand::seed(crate::util::random_id());
        }
        let wakeup = Arc::new(Wakeup::new().map_err(|cause| Error::io("make an eventfd", cause))?);
        let context = FabricContext {
            runtime: Arc::clone(runtime),
            wakeup: Arc::clone(&wakeup),
        };
        let pool = new_pool(runtime);
        let reactor = Rc::new_cyclic(|this| Self {
            progress: OnceCell::new(),
            network: BiasedLock::new(Network::new(context, Arc::clone(&pool))),
            has_network: Cell::new(false),
            sleep: RefCell::default(),
            doorbell: RefCell::default(),
            notifiers: Arc::default(),
            watchers: RefCell::default(),
            this: this.clone(),
            owner,
            wakeup,
            pool: Arc::clone(&pool),
            runtime: Arc::clone(runtime),
        });
        CURRENT.set(Rc::downgrade(&reactor));
        Ok(reactor)
    }

    /// This thread's reactor, if it has one.
    pub(super) fn of_thread() -> Option<Rc<Self>> {
        let current = CURRENT.try_with(|it| it.borrow().upgrade());
        current.ok()?.filter(|reactor| reactor.owner.is_current())
    }

    /// The thread's network state. No application code may run while it is held.
    #[inline]
    pub(in crate::session) fn network(&self) -> OwnerGuard<'_, Network> {
        self.network.enter()
    }

    /// The same, unless that would take a wait or a panic.
    #[inline(always)]
    pub(in crate::session) fn try_network(&self) -> Option<OwnerGuard<'_, Network>> {
        self.network.try_enter()
    }

    /// Notes that waits must drive the network, and starts the progress thread if it is wanted.
    pub(crate) fn use_network(&self, with_progress_thread: bool) -> Result<()> {
        self.has_network.set(true);
        if with_progress_thread && self.progress.get().is_none() {
            let borrower = self.network.borrower(|error| {
                log!(warn, %error, "membarrier is refused, so each call now takes a lock");
            });
            let progress = ProgressThread::start(borrower, &self.wakeup, self.runtime.cpus);
            let _ = self
                .progress
                .set(progress.map_err(|e| Error::io("start the progress thread", e))?);
        }
        Ok(())
    }

    /// The descriptor on which another event loop waits for this thread.
    pub fn doorbell(&self) -> Result<Rc<Doorbell>> {
        Doorbell::of(&self.this.upgrade().expect("it is borrowed"))
    }

    /// Wakes the event loop that is waiting for this thread, if one is.
    pub(crate) fn ring_doorbell(&self) {
        self.network().ring_doorbell();
    }

    /// Takes the wake-ups that peers in shared memory have sent, which an event loop then misses.
    /// Returns whether there were any.
    pub(super) fn read_eventfds(&self) -> bool {
        let was_woken = self.notifiers.read_eventfds();
        if was_woken {
            self.ring_doorbell();
        }
        was_woken
    }

    /// Drops an endpoint's posted memory, and returns how many spans no message had claimed.
    pub fn cancel_receives(&self, receives: &crate::state::receives::Receives) -> usize {
        let count = receives.cancel();
        self.network().vacate_cancelled();
        count
    }

    /// Drives the network once, and returns how much work there was.
    #[inline]
    pub fn drive(&self) -> usize {
        if self.has_network.get() {
            self.network().turn()
        } else {
            0
        }
    }

    /// Drives it now and then, for a caller that has input in hand.
    #[inline]
    pub(crate) fn drive_occasionally(&self) {
        self.network().turn_occasionally();
    }

    /// Waits for connections that are closing. Each has its own deadline.
    pub(crate) fn await_closing(&self) {
        self.wait(
            Wait::Block,
            Duration::MAX,
            &When(|| !self.network().has_closing()),
        );
    }

    /// Waits until `time`, driving the network.
    pub(crate) fn pause_until(&self, time: Instant) {
        self.wait(
            Wait::Block,
            time.saturating_duration_since(Instant::now()),
            &When(|| false),
        );
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.await_closing();
    }
}
