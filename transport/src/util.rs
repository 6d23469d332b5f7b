//! Helpers that every layer uses.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use verbus_proto::time::{Nanos, since_1970};
use verbus_proto::wire::session::unique_id;

/// Like the `tracing` macro that `level` names, but a subscriber's panic ends here. Most callers
/// are on threads that serve every node of the process, or hold memory that peers rely on.
macro_rules! log {
    ($level:ident, $($event:tt)+) => {{
        let event = || tracing::$level!($($event)+);
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(event));
    }};
}
pub(crate) use log;

/// Locks past poisoning: clean-up must still run while a panic unwinds.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number, never 0, that no other process or host will pick.
pub(crate) fn random_id() -> u64 {
    let mut bytes = [0; 8];
    // Early in boot the kernel may have none to give, and the time will do.
    let _ = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::NONBLOCK);
    unique_id(u64::from_ne_bytes(bytes) ^ since_1970(SystemTime::now()))
}

/// A duration as the protocols count it. One too long for that becomes the longest.
#[inline]
pub(crate) fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos().try_into().unwrap_or(Nanos::MAX)
}

/// Marks its caller's path as rare.
#[cold]
#[inline]
pub(crate) fn cold() {}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use tracing::span::{Attributes, Id, Record};
    use tracing::{Event, Metadata, Subscriber};

    static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

    struct Panicking;

    impl Subscriber for Panicking {
        fn event(&self, _: &Event<'_>) {
            HAS_PANICKED.store(true, Ordering::Relaxed);
            std::panic::resume_unwind(Box::new("on purpose"));
        }

        fn enabled(&self, _: &Metadata<'_>) -> bool {
            true
        }

        fn new_span(&self, _: &Attributes<'_>) -> Id {
            Id::from_u64(1)
        }

        fn record(&self, _: &Id, _: &Record<'_>) {}
        fn record_follows_from(&self, _: &Id, _: &Id) {}
        fn enter(&self, _: &Id) {}
        fn exit(&self, _: &Id) {}
    }

    #[test]
    fn a_subscribers_panic_does_not_reach_the_caller() {
        tracing::subscriber::with_default(Panicking, || log!(info, "anything"));
        assert!(HAS_PANICKED.load(Ordering::Relaxed));
    }
}
