//! Sleeping on a few descriptors. `ppoll`, because retransmission timers are far shorter than the
//! millisecond that mio's waits round up to, and because it consumes nothing: the application
//! and the progress thread can both watch the same descriptors.
//!
//! Through libc, since rustix requires that they stay open, and the other thread may close one.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use crate::util::log;

/// While `ppoll` fails, a sleeper looks at everything this often.
const BLIND_SLEEP: Duration = Duration::from_millis(1);

/// Reusable space for one sleeper.
#[derive(Debug, Default)]
pub(super) struct Sleep {
    pub descriptors: Vec<RawFd>,
    polled: Vec<libc::pollfd>,
    has_failed: bool,
}

impl Sleep {
    /// Sleeps until a descriptor is readable, and returns whether one may be, or for `timeout`.
    pub fn until_readable(&mut self, timeout: Duration) -> bool {
        self.polled.clear();
        let request = |fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        };
        self.polled.extend(self.descriptors.drain(..).map(request));
        let time = libc::timespec {
            tv_sec: timeout.as_secs() as _,
            tv_nsec: timeout.subsec_nanos() as _,
        };
        let (polled, count) = (self.polled.as_mut_ptr(), self.polled.len() as _);
        // SAFETY: `polled` has `count` entries. A descriptor that has been closed meanwhile
        // only ends the sleep early.
        match unsafe { libc::ppoll(polled, count, &time, std::ptr::null()) } {
            ..0 => self.sleep_blindly(io::Error::last_os_error(), timeout),
            ready => ready > 0,
        }
    }

    /// Whether a descriptor that `is_wanted` may have ended the last sleep.
    pub fn was_woken_by(&self, is_wanted: impl Fn(RawFd) -> bool) -> bool {
        self.has_failed || (self.polled.iter()).any(|it| it.revents != 0 && is_wanted(it.fd))
    }

    #[cold]
    fn sleep_blindly(&mut self, error: io::Error, timeout: Duration) -> bool {
        if error.kind() == io::ErrorKind::Interrupted {
            return false;
        }
        if !std::mem::replace(&mut self.has_failed, true) {
            log!(warn, %error, "ppoll fails, so waits now poll every {BLIND_SLEEP:?}");
        }
        std::thread::sleep(timeout.min(BLIND_SLEEP));
        true
    }
}
