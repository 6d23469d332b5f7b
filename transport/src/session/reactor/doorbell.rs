//! Waiting in somebody else's event loop: one descriptor that stands for all of a thread's.

use std::cell::RefCell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll;

use super::wait::FIRST_SLEEP;
use super::{Reactor, Ready};
use crate::error::{Error, Result};
use crate::runtime::wakeup::Alarm;

/// An alarm cannot be set a whole second ahead.
const SLEEP_MAX: Duration = Duration::from_millis(999);

/// Becomes readable when a blocking wait would wake up.
pub struct Doorbell {
    epoll: OwnedFd,
    /// Rings for timers, and for input that the progress thread or another call has taken in.
    alarm: Arc<Alarm>,
    watched: RefCell<Vec<RawFd>>,
    reactor: Rc<Reactor>,
}

impl Doorbell {
    /// The thread's doorbell, which is made if nobody holds it.
    pub(crate) fn of(reactor: &Rc<Reactor>) -> Result<Rc<Self>> {
        if let Some(existing) = reactor.doorbell.borrow().upgrade() {
            return Ok(existing);
        }
        let failed = |cause| Error::io("make a descriptor to wait on", cause);
        let epoll = crate::fork::descriptor(|| epoll::create(epoll::CreateFlags::CLOEXEC));
        let doorbell = Rc::new(Self {
            epoll: epoll.map_err(|e| failed(e.into()))?,
            alarm: Arc::new(Alarm::new().map_err(failed)?),
            watched: RefCell::default(),
            reactor: Rc::clone(reactor),
        });
        let alarm = doorbell.alarm.as_fd().as_raw_fd();
        (doorbell.control(libc::EPOLL_CTL_ADD, alarm)).map_err(failed)?;
        doorbell.alarm.ring();
        reactor.doorbell.replace(Rc::downgrade(&doorbell));
        Ok(doorbell)
    }

    /// Silences it. Whoever was waiting must arm it again.
    pub fn reset(&self) {
        let mut network = self.reactor.network();
        network.doorbell = None;
        network.woken();
        self.reactor.notifiers.read_eventfds();
        (self.alarm).set(self.alarm.now(), SLEEP_MAX.as_nanos() as u64);
    }

    /// Makes it ring when `what` may be ready, besides whatever it was armed for since its reset.
    /// Returns false if there is no time to sleep.
    pub fn arm(&self, what: &dyn Ready) -> bool {
        if what.is_ready() {
            return false;
        }
        let mut longest = match what.request_wake(true) {
            true => FIRST_SLEEP,
            false => SLEEP_MAX,
        };
        if let Some(time) = what.ready_at() {
            longest = longest.min(time.saturating_duration_since(Instant::now()));
        }
        let epoch = self.reactor.network().epoch();
        !what.is_ready() && !longest.is_zero() && self.arm_network(epoch, longest)
    }

    fn arm_network(&self, epoch: u64, longest: Duration) -> bool {
        let (mut network, mut sleep) = (self.reactor.network(), self.reactor.sleep.borrow_mut());
        // The progress thread may have taken the very thing that we are waiting for.
        if network.epoch() != epoch {
            return false;
        }
        let mut longest = longest.min(network.turn_or_arm(&mut sleep.descriptors));
        if longest.is_zero() {
            return false;
        }
        (sleep.descriptors).extend(self.reactor.notifiers.descriptor());
        if !self.watch(&sleep.descriptors) {
            longest = longest.min(FIRST_SLEEP);
        }
        let (now, delay) = (self.alarm.now(), longest.as_nanos() as u64);
        if now + delay < self.alarm.rings_at() {
            self.alarm.set(now, delay);
        }
        network.doorbell = Some(Arc::clone(&self.alarm));
        !self.alarm.has_failed()
    }

    /// Watches just these, and returns whether the kernel took them all.
    fn watch(&self, descriptors: &[RawFd]) -> bool {
        let mut watched = self.watched.borrow_mut();
        for stale in watched.drain(..).filter(|fd| !descriptors.contains(fd)) {
            let _ = self.control(libc::EPOLL_CTL_DEL, stale);
        }
        watched.extend(descriptors);
        // All are added every time, since a number may have been closed and used again.
        let is_watched = |fd: &&RawFd| match self.control(libc::EPOLL_CTL_ADD, **fd) {
            Ok(()) => true,
            Err(cause) => cause.raw_os_error() == Some(libc::EEXIST),
        };
        descriptors.iter().filter(is_watched).count() == descriptors.len()
    }

    fn control(&self, operation: i32, fd: RawFd) -> std::io::Result<()> {
        let mut event = libc::epoll_event {
            events: libc::EPOLLIN as u32,
            u64: 0,
        };
        // SAFETY: `event` outlives the call. A descriptor that has been closed only makes it fail.
        match unsafe { libc::epoll_ctl(self.epoll.as_raw_fd(), operation, fd, &mut event) } {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        }
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
