//! Ctrl-C and SIGTERM. The first asks the command to finish, and the second ends it at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use verbus::{Node, Signal};

use crate::status::{Failure, Result};

/// How long finishing may take: the default `?linger=`, and a little more.
const CLOSING_MAX: Duration = Duration::from_secs(7);

static REQUESTED: AtomicBool = AtomicBool::new(false);
static WAITERS: Mutex<Vec<Signal>> = Mutex::new(Vec::new());

/// Starts catching the signals. Call it before pinning, as it starts a thread.
pub fn catch() -> Result<()> {
    static CAUGHT: OnceLock<Result<()>> = OnceLock::new();
    let start = || {
        let signals = Signals::new([SIGINT, SIGTERM])?;
        let thread = thread::Builder::new().name("verbus-signals".into());
        thread.spawn(|| watch(signals)).map(drop)
    };
    let failed = |cause| Failure::new(format!("cannot catch Ctrl-C: {cause}"));
    CAUGHT.get_or_init(|| start().map_err(failed)).clone()
}

fn watch(mut signals: Signals) {
    let mut signals = signals.forever();
    signals.next();
    REQUESTED.store(true, Ordering::SeqCst);
    let waiters = WAITERS.lock().unwrap_or_else(PoisonError::into_inner);
    waiters.iter().for_each(Signal::raise);
    drop(waiters);
    // The command may be stuck, as in a write to a pipe that nobody reads.
    let _ = thread::Builder::new().spawn(|| {
        thread::sleep(CLOSING_MAX);
        // That pipe may be stderr, so the last words get a thread of their own.
        let _ = thread::Builder::new().spawn(|| {
            crate::notice::notice!("error: interrupted, and could not finish in {CLOSING_MAX:?}");
        });
        thread::sleep(Duration::from_millis(100));
        signal_hook::low_level::exit(1);
    });
    if let Some(again) = signals.next() {
        let _ = signal_hook::low_level::emulate_default_handler(again);
    }
}

/// Fails with [`Failure::Stopped`] once a stop has been asked for. It costs one load.
#[inline]
pub fn check() -> Result<()> {
    if REQUESTED.load(Ordering::Relaxed) {
        Err(Failure::Stopped)
    } else {
        Ok(())
    }
}

/// A flag that ends the waits of the node's thread at a stop. [`check`] before each wait.
pub fn signal(node: &Node) -> Signal {
    let signal = node.signal();
    let mut waiters = WAITERS.lock().unwrap_or_else(PoisonError::into_inner);
    waiters.push(signal.clone());
    signal
}
