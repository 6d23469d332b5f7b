//! Sleeping on a few descriptors. `ppoll`, because repair timers are far shorter than the
//! millisecond that mio's waits round up to, and because it consumes nothing: the application
//! and the driver can both watch the same descriptors.

use std::os::fd::RawFd;
use std::time::Duration;

/// Reusable space for one sleeper.
#[derive(Debug, Default)]
pub(super) struct Sleep {
    pub descriptors: Vec<RawFd>,
    polled: Vec<libc::pollfd>,
}

impl Sleep {
    /// Sleeps until a descriptor is readable, and returns whether one is, or for `timeout`.
    pub fn until_readable(&mut self, timeout: Duration) -> bool {
        self.polled.clear();
        let request = |fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        };
        self.polled.extend(self.descriptors.drain(..).map(request));
        let timeout = libc::timespec {
            tv_sec: timeout.as_secs() as _,
            tv_nsec: timeout.subsec_nanos() as _,
        };
        let (polled, count) = (self.polled.as_mut_ptr(), self.polled.len() as _);
        // SAFETY: `polled` has `count` entries. A descriptor that has been closed meanwhile
        // only ends the sleep early.
        unsafe { libc::ppoll(polled, count, &timeout, std::ptr::null()) > 0 }
    }
}
