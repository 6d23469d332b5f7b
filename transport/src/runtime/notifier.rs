//! Telling a thread which of its endpoints may have work, so that it need not check them all.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU8, fence};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use rustix::event::{Timespec, epoll};
use slab::Slab;

use super::wakeup::Wakeup;
use crate::util::lock;

/// A notifier's states. Only the step from armed to queued can be another thread's.
const IDLE: u8 = 0;
const ARMED: u8 = 1;
const QUEUED: u8 = 2;

/// Eventfds that one system call reports.
const EVENTS_MAX: usize = 64;

/// Marked whenever an endpoint may have become ready. That costs one load, unless it is armed.
#[derive(Debug)]
pub struct Notifier {
    state: AtomicU8,
    /// The next in its queue.
    next: AtomicPtr<Notifier>,
    queue: Weak<NotifierQueue>,
    /// The eventfd by which other processes mark it, and its key in the queue.
    eventfd: Option<(Arc<Wakeup>, usize)>,
}

impl Notifier {
    /// Queues it if it is armed. For the thread itself, or whoever holds that thread's network.
    #[inline]
    pub fn mark(self: &Arc<Self>) {
        if self.state.load(Relaxed) == ARMED {
            self.enqueue();
        }
    }

    /// The same for any thread, or a signal handler. It does not end a sleep.
    pub fn notify(self: &Arc<Self>) {
        // Pairs with the fence in `arm`: either we see it armed, or its thread sees our change.
        fence(SeqCst);
        self.mark();
    }

    #[cold]
    fn enqueue(self: &Arc<Self>) {
        if (self.state.compare_exchange(ARMED, QUEUED, SeqCst, Relaxed)).is_ok()
            && let Some(queue) = self.queue.upgrade()
        {
            let this = Arc::into_raw(Arc::clone(self)).cast_mut();
            // Release pairs with the swap in `take_marked`.
            let _ = queue.head.fetch_update(Release, Relaxed, |head| {
                self.next.store(head, Relaxed);
                Some(this)
            });
        }
    }

    /// Has the next mark queue it. The caller then checks the endpoint once more.
    pub(crate) fn arm(&self) {
        let _ = self.state.compare_exchange(IDLE, ARMED, SeqCst, Relaxed);
        fence(SeqCst);
    }

    /// What peers in shared memory write to, if it has any.
    pub(crate) fn eventfd(&self) -> Option<&Arc<Wakeup>> {
        self.eventfd.as_ref().map(|(eventfd, _)| eventfd)
    }

    pub(crate) fn belongs_to(&self, queue: &Arc<NotifierQueue>) -> bool {
        self.queue.as_ptr() == Arc::as_ptr(queue)
    }
}

impl Drop for Notifier {
    fn drop(&mut self) {
        if let (Some((eventfd, key)), Some(queue)) = (&self.eventfd, self.queue.upgrade()) {
            // Closing it would not do this, while a peer has a copy.
            let _ = queue.epoll.get().map(|it| epoll::delete(it, eventfd));
            lock(&queue.with_eventfds).remove(*key);
        }
    }
}

/// One thread's notifiers that have been marked. Queueing neither locks nor allocates.
#[derive(Debug, Default)]
pub(crate) struct NotifierQueue {
    /// A stack, which holds one reference to each.
    head: AtomicPtr<Notifier>,
    epoll: OnceLock<OwnedFd>,
    with_eventfds: Mutex<Slab<Weak<Notifier>>>,
}

impl NotifierQueue {
    /// Makes a notifier that only this process can mark.
    pub fn notifier(self: &Arc<Self>) -> Arc<Notifier> {
        self.notifier_with(None)
    }

    /// Makes one with an eventfd, which also ends the thread's sleep.
    pub fn notifier_with_eventfd(self: &Arc<Self>) -> io::Result<Arc<Notifier>> {
        if self.epoll.get().is_none() {
            let epoll = crate::fork::descriptor(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
            let _ = self.epoll.set(epoll);
        }
        let (eventfd, mut all) = (Arc::new(Wakeup::new()?), lock(&self.with_eventfds));
        let key = all.vacant_key();
        let data = epoll::EventData::new_u64(key as u64);
        epoll::add(self.epoll.wait(), &eventfd, data, epoll::EventFlags::IN)?;
        let notifier = self.notifier_with(Some((eventfd, key)));
        all.insert(Arc::downgrade(&notifier));
        Ok(notifier)
    }

    fn notifier_with(self: &Arc<Self>, eventfd: Option<(Arc<Wakeup>, usize)>) -> Arc<Notifier> {
        Arc::new(Notifier {
            state: AtomicU8::new(IDLE),
            next: AtomicPtr::default(),
            queue: Arc::downgrade(self),
            eventfd,
        })
    }

    /// It is readable while any of the eventfds is.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.epoll.get().map(AsRawFd::as_raw_fd)
    }

    /// Clears the eventfds that are readable and marks their notifiers. Returns whether any was.
    pub fn read_eventfds(&self) -> bool {
        let Some(epoll) = self.epoll.get() else {
            return false;
        };
        let (mut space, mut total) = ([MaybeUninit::uninit(); EVENTS_MAX], 0);
        while let Ok((events, _)) = epoll::wait(epoll, &mut space, Some(&Timespec::default())) {
            for event in &*events {
                let key = { event.data }.u64() as usize;
                let notifier = lock(&self.with_eventfds).get(key).and_then(Weak::upgrade);
                if let Some(notifier) = notifier {
                    notifier.eventfd().map(|it| it.clear());
                    notifier.mark();
                }
            }
            total += events.len();
            // Peers that keep writing must not keep us here.
            if events.len() < EVENTS_MAX || total >= lock(&self.with_eventfds).len() {
                break;
            }
        }
        total > 0
    }

    /// Empties the queue into `visit`.
    #[inline]
    pub fn take_marked(&self, mut visit: impl FnMut(&Arc<Notifier>)) {
        if self.head.load(Relaxed).is_null() {
            return;
        }
        let mut next = self.head.swap(std::ptr::null_mut(), Acquire);
        while !next.is_null() {
            // SAFETY: `enqueue` left this reference, once, since only we end the queued state.
            let notifier = unsafe { Arc::from_raw(next) };
            next = notifier.next.load(Relaxed);
            notifier.state.store(IDLE, SeqCst);
            visit(&notifier);
        }
    }
}

impl Drop for NotifierQueue {
    fn drop(&mut self) {
        self.take_marked(|_| {});
    }
}
