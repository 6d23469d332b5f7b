//! Waiting: by spinning, yielding or sleeping, and always driving the thread's network.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::{Reactor, Shared};
use crate::config::Wait;
use crate::fork::PerProcess;
use crate::runtime::Runtime;
use crate::runtime::clock::{after, earlier};
use crate::runtime::notifier::Notifier;
use crate::runtime::wakeup::Wakeup;

/// A blocking wait polls this long first, as a prompt answer costs less than a sleep.
pub const SPIN_FIRST: Duration = Duration::from_micros(20);

/// A ring's writer does not fence before it looks for sleepers, so a commit that is under way
/// as we ask to be woken can miss us. It is visible long before this first sleep is over.
pub(super) const FIRST_SLEEP: Duration = Duration::from_millis(1);

const SLEEP_MAX: Duration = Duration::from_secs(1);

/// Something that a thread can wait for.
pub trait Ready {
    /// Whether the wait is over.
    fn is_ready(&self) -> bool;

    /// Asks peers in shared memory to wake us, or withdraws that. Returns whether that changed it.
    fn request_wake(&self, _on: bool) -> bool {
        false
    }

    /// When it becomes ready just by time passing.
    fn ready_at(&self) -> Option<Instant> {
        None
    }

    /// Shows the notifiers that are marked when it may have become ready.
    fn notifiers(&self, _visit: &mut dyn FnMut(&Arc<Notifier>)) {}

    /// Says that a wait set means to leave it unchecked until one of those is marked, or until
    /// [`Ready::ready_at`]. Returns false if it could become ready in another way.
    fn park(&self) -> bool {
        false
    }
}

macro_rules! ready_by_deref {
    ($(impl[$($generics:tt)+] $pointer:ty;)+) => {$(
        impl<$($generics)+> Ready for $pointer {
            #[inline]
            fn is_ready(&self) -> bool {
                (**self).is_ready()
            }

            fn request_wake(&self, on: bool) -> bool {
                (**self).request_wake(on)
            }

            fn ready_at(&self) -> Option<Instant> {
                (**self).ready_at()
            }

            fn notifiers(&self, visit: &mut dyn FnMut(&Arc<Notifier>)) {
                (**self).notifiers(visit);
            }

            fn park(&self) -> bool {
                (**self).park()
            }
        }
    )+};
}

ready_by_deref! {
    impl[T: Ready, const CHECKS: bool] PerProcess<T, CHECKS>;
    impl[T: Ready] Shared<T>;
    impl[T: Ready] Rc<T>;
}

/// A condition that changes only through the thread's network or its eventfd.
pub struct When<F>(pub F);

impl<F: Fn() -> bool> Ready for When<F> {
    fn is_ready(&self) -> bool {
        self.0()
    }
}

/// A flag that any thread can raise to end a wait.
#[derive(Debug)]
pub struct Signal {
    raised: AtomicBool,
    notifier: Arc<Notifier>,
    wakeup: Arc<Wakeup>,
}

impl Signal {
    pub(crate) fn new(reactor: &Reactor) -> Self {
        Self {
            raised: AtomicBool::new(false),
            notifier: reactor.notifiers.notifier(),
            wakeup: Arc::clone(&reactor.wakeup),
        }
    }

    /// Raises it. Safe to call from a signal handler.
    pub fn raise(&self) {
        if !self.raised.swap(true, Ordering::SeqCst) {
            self.notifier.notify();
            self.wakeup.wake();
        }
    }

    /// Lowers it, and returns whether it was raised.
    pub fn take(&self) -> bool {
        self.is_ready() && self.raised.swap(false, Ordering::SeqCst)
    }
}

impl Ready for Signal {
    fn is_ready(&self) -> bool {
        self.raised.load(Ordering::Acquire)
    }

    fn notifiers(&self, visit: &mut dyn FnMut(&Arc<Notifier>)) {
        visit(&self.notifier);
    }

    fn park(&self) -> bool {
        true
    }
}

impl Drop for Signal {
    fn drop(&mut self) {
        self.notifier.notify();
    }
}

impl Reactor {
    /// Waits until `what` is ready, and returns whether it is, or for `timeout`.
    pub fn wait(&self, mode: Wait, timeout: Duration, what: &dyn Ready) -> bool {
        if what.is_ready() {
            return true;
        }
        self.owner.check();
        let start = Instant::now();
        let (deadline, mut busy_until) = (after(start, timeout), start + SPIN_FIRST);
        let turns = if mode == Wait::Yield || timeout.is_zero() || self.has_network.get() {
            1
        } else {
            32
        };
        loop {
            let mut work = 0;
            for _ in 0..turns {
                work += self.drive();
                if what.is_ready() {
                    return true;
                }
                std::hint::spin_loop();
            }
            let now = Instant::now();
            if what.ready_at().is_some_and(|time| time <= now) {
                return true;
            } else if now >= deadline {
                return false;
            }
            match mode {
                Wait::Block if work > 0 => busy_until = now + SPIN_FIRST,
                Wait::Block if now >= busy_until => self.sleep(what, now, deadline),
                Wait::Yield => std::thread::yield_now(),
                _ => {}
            }
        }
    }

    /// The same, for what belongs to no node. If the thread can get no reactor, it does not wait.
    pub fn wait_on_this_thread(timeout: Duration, what: &dyn Ready) -> bool {
        let reactor = || Self::current(&Runtime::shared()?);
        what.is_ready() || reactor().is_ok_and(|it| it.wait(Wait::Block, timeout, what))
    }

    /// Sleeps until something may have changed.
    fn sleep(&self, what: &dyn Ready, now: Instant, deadline: Instant) {
        let until = earlier(Some(deadline), what.ready_at()).unwrap_or(deadline);
        let mut left = until.saturating_duration_since(now).min(SLEEP_MAX);
        if what.request_wake(true) && left > FIRST_SLEEP {
            left = if self.sleep_once(what, FIRST_SLEEP) {
                left - FIRST_SLEEP
            } else {
                Duration::ZERO
            };
        }
        if !left.is_zero() {
            self.sleep_once(what, left);
        }
        self.withdraw_wake(what);
    }

    /// Withdraws a request to be woken, and tells wait sets and event loops, which may have made
    /// the same one.
    pub(super) fn withdraw_wake(&self, what: &dyn Ready) {
        what.request_wake(false);
        what.notifiers(&mut |notifier| notifier.mark());
        self.ring_doorbell();
    }

    /// Returns whether the whole time passed with nothing happening.
    fn sleep_once(&self, what: &dyn Ready, timeout: Duration) -> bool {
        let epoch = self.network().epoch();
        if what.is_ready() {
            return false;
        }
        let (mut network, mut sleep) = (self.network(), self.sleep.borrow_mut());
        // The progress thread may have taken the very thing that we are waiting for.
        if network.epoch() != epoch {
            return false;
        }
        let idle_for = network.turn_or_arm(&mut sleep.descriptors);
        if idle_for.is_zero() {
            return false;
        }
        let eventfds = self.notifiers.descriptor();
        sleep.descriptors.extend(eventfds);
        let woken = sleep.until_readable(timeout.min(idle_for));
        if woken && sleep.was_woken_by(|fd| Some(fd) != eventfds) {
            network.woken();
        }
        if woken && sleep.was_woken_by(|fd| Some(fd) == eventfds) {
            self.notifiers.read_eventfds();
        }
        !woken && timeout <= idle_for
    }
}
