//! A wait set: waiting on any number of handles, at a cost that follows the ready ones.
//!
//! An entry is either *polled*, and checked at every wait, or *parked*. A parked one is left alone
//! until one of its notifiers is marked or its timer is due.

use std::cell::{Cell, LazyCell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::wait::FIRST_SLEEP;
use super::{Member, Reactor, Ready};
use crate::config::Wait;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::clock::{Occasionally, after, earlier};
use crate::runtime::notifier::Notifier;

/// This many idle handles in shared memory stay polled. To end its parking, a peer needs a system call.
const IDLE_POLLED_MAX: usize = 16;

/// While some handle is always ready, one wait in this many looks for the others' input.
const WAITS_PER_DRIVE: u32 = 16;

/// The entries that watch each of a thread's notifiers, by the addresses of both.
pub(super) type Watchers = BTreeMap<(usize, usize), Rc<Entry>>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Polled,
    /// Polled for its timer alone, which is no sign that it will be busy.
    Due,
    Parked,
    Removed,
}

pub(super) struct Entry {
    key: u64,
    member: Member,
    state: Cell<State>,
    /// Whether peers in shared memory were asked to wake it, when it was last parked.
    has_asked_peers: Cell<bool>,
    /// It may be too early, which only costs a check.
    timer: Cell<Option<Instant>>,
    notifiers: RefCell<Vec<Arc<Notifier>>>,
    set: Weak<WaitSet>,
}

fn address_of(notifier: &Arc<Notifier>) -> usize {
    Arc::as_ptr(notifier).addr()
}

/// Handles of one thread, each under a key.
pub struct WaitSet {
    entries: RefCell<HashMap<u64, Rc<Entry>>>,
    /// The most recently unparked come first.
    polled: RefCell<VecDeque<Rc<Entry>>>,
    /// At this length, `add` takes the dropped and the removed out of `polled`.
    purge_at: Cell<usize>,
    timers: RefCell<BTreeSet<(Instant, u64)>>,
    /// How many entries have `has_asked_peers`.
    asking: Cell<usize>,
    /// The keys that the last scan found ready.
    ready: RefCell<Vec<u64>>,
    /// Whether a sleeper relies on what `request_wake` and `ready_at` did for the polled entries.
    is_armed: Cell<bool>,
    /// Whether an entry has been unparked since then.
    has_changed: Cell<bool>,
    waits: RefCell<Occasionally>,
    reactor: Rc<Reactor>,
}

impl WaitSet {
    pub(crate) fn new(reactor: &Rc<Reactor>) -> Rc<Self> {
        Rc::new(Self {
            entries: RefCell::default(),
            polled: RefCell::default(),
            purge_at: Cell::new(0),
            timers: RefCell::default(),
            asking: Cell::new(0),
            ready: RefCell::default(),
            is_armed: Cell::new(false),
            has_changed: Cell::new(false),
            waits: RefCell::default(),
            reactor: Rc::clone(reactor),
        })
    }

    /// Adds a handle, unless another has `key`.
    pub fn add(self: &Rc<Self>, member: Member, key: u64) -> Result<()> {
        let (mut is_ours, queue) = (true, &self.reactor.notifiers);
        member.with(|handle| handle.notifiers(&mut |it| is_ours &= it.belongs_to(queue)));
        if !is_ours {
            let message = "the handle is another thread's; make it from a node of this one";
            return Err(Error::new(ErrorKind::Invalid, message));
        } else if (self.entries.borrow().get(&key)).is_some_and(|it| !it.member.is_dropped()) {
            let message = format!("the wait set has key {key} already; remove it, or use another");
            return Err(Error::new(ErrorKind::InUse, message));
        }
        self.remove(key);
        if self.polled.borrow().len() >= self.purge_at.get() {
            self.purge();
        }
        let entry = Rc::new(Entry {
            key,
            member,
            state: Cell::new(State::Polled),
            has_asked_peers: Cell::new(false),
            timer: Cell::new(None),
            notifiers: RefCell::default(),
            set: Rc::downgrade(self),
        });
        self.entries.borrow_mut().insert(key, Rc::clone(&entry));
        self.polled.borrow_mut().push_front(entry);
        self.reactor.ring_doorbell();
        Ok(())
    }

    /// Returns whether a handle had `key`.
    pub fn remove(&self, key: u64) -> bool {
        let Some(entry) = self.entries.borrow_mut().remove(&key) else {
            return false;
        };
        entry.state.set(State::Removed);
        self.set_asking(&entry, false);
        self.set_timer(&entry, None);
        self.unwatch(&entry);
        !entry.member.is_dropped()
    }

    /// How many handles it has.
    pub fn count(&self) -> usize {
        self.purge();
        self.entries.borrow().len()
    }

    /// Takes out the handles that have been dropped, which has unparked them.
    fn purge(&self) {
        self.reactor.unpark_marked();
        let mut polled = self.polled.borrow_mut();
        polled.retain(|entry| self.keeps(entry));
        self.purge_at.set(2 * polled.len() + IDLE_POLLED_MAX);
    }

    fn keeps(&self, entry: &Entry) -> bool {
        if entry.state.get() != State::Removed && entry.member.is_dropped() {
            self.remove(entry.key);
        }
        entry.state.get() != State::Removed
    }

    /// Waits until some handles are ready or for `timeout`, and leaves their keys in `keys`.
    pub fn wait(&self, mode: Wait, timeout: Duration, keys: &mut Vec<u64>) {
        let is_ready = !timeout.is_zero() && self.scan();
        if timeout.is_zero() || is_ready && self.waits.borrow_mut().is_due(WAITS_PER_DRIVE) {
            self.reactor.drive();
            self.is_ready();
        }
        if self.ready.borrow().is_empty() && !timeout.is_zero() {
            let (deadline, mut left) = (after(Instant::now(), timeout), timeout);
            // A timer ends the reactor's wait, and may turn out to have been too early.
            while self.reactor.wait(mode, left, self) && self.ready.borrow().is_empty() {
                left = deadline.saturating_duration_since(Instant::now());
            }
        }
        keys.clone_from(&self.ready.borrow());
    }

    /// Checks the entries that are polled, and returns whether any is ready.
    fn scan(&self) -> bool {
        self.reactor.unpark_marked();
        let time = LazyCell::new(Instant::now);
        let now = || *time;
        while let Some(entry) = self.due_entry(now) {
            self.set_timer(&entry, None);
            self.unpark(&entry, State::Due);
        }
        let (mut ready, mut idle) = (self.ready.borrow_mut(), 0);
        ready.clear();
        self.polled.borrow_mut().retain(|entry| {
            let check = |handle: &dyn Ready| self.check(entry, handle, now, &mut idle);
            if self.keeps(entry) && entry.member.with(check) == Some(true) {
                ready.push(entry.key);
            }
            matches!(entry.state.get(), State::Polled | State::Due)
        });
        !ready.is_empty()
    }

    fn due_entry(&self, now: impl Fn() -> Instant) -> Option<Rc<Entry>> {
        let (due, key) = *self.timers.borrow().first()?;
        (due <= now()).then(|| Rc::clone(&self.entries.borrow()[&key]))
    }

    /// Returns whether a handle is ready, and may park it if not. `idle` counts those spared that.
    fn check(
        &self,
        entry: &Rc<Entry>,
        handle: &dyn Ready,
        now: impl Fn() -> Instant,
        idle: &mut usize,
    ) -> bool {
        let is_ready = handle.is_ready();
        let mut due = if is_ready { None } else { handle.ready_at() };
        if is_ready || due.is_some_and(|due| due <= now()) {
            if self.set_asking(entry, false) {
                self.reactor.withdraw_wake(handle);
            }
            entry.state.set(State::Polled);
            return true;
        }
        let mut has_peers = false;
        handle.notifiers(&mut |it| has_peers |= it.eventfd().is_some());
        if has_peers && entry.state.get() == State::Polled && *idle < IDLE_POLLED_MAX {
            *idle += 1;
            self.set_asking(entry, false);
            return false;
        } else if !handle.park() {
            return false;
        }
        self.watch(entry, handle);
        self.set_asking(entry, has_peers);
        if handle.request_wake(true) {
            due = earlier(due, Some(Instant::now() + FIRST_SLEEP));
        }
        if handle.is_ready() {
            return true;
        }
        self.set_timer(entry, earlier(entry.timer.get(), due));
        entry.member.watch();
        entry.state.set(State::Parked);
        false
    }

    fn unpark(&self, entry: &Rc<Entry>, state: State) {
        if entry.state.get() == State::Parked {
            entry.state.set(state);
            self.has_changed.set(true);
            self.polled.borrow_mut().push_front(Rc::clone(entry));
        }
    }

    /// Arms a handle's notifiers, and has their marks unpark its entry.
    fn watch(&self, entry: &Rc<Entry>, handle: &dyn Ready) {
        let (known, mut is_same) = (entry.notifiers.borrow(), true);
        let mut rest = known.iter();
        handle.notifiers(&mut |notifier| {
            is_same &= rest.next().is_some_and(|it| Arc::ptr_eq(it, notifier));
            notifier.arm();
        });
        drop(known);
        if !is_same {
            self.unwatch(entry);
            handle.notifiers(&mut |notifier| {
                let key = (address_of(notifier), Rc::as_ptr(entry).addr());
                (self.reactor.watchers.borrow_mut()).insert(key, Rc::clone(entry));
                entry.notifiers.borrow_mut().push(Arc::clone(notifier));
            });
        }
    }

    fn unwatch(&self, entry: &Rc<Entry>) {
        for notifier in entry.notifiers.take() {
            let key = (address_of(&notifier), Rc::as_ptr(entry).addr());
            self.reactor.watchers.borrow_mut().remove(&key);
        }
    }

    /// Returns what it was.
    fn set_asking(&self, entry: &Entry, is_asking: bool) -> bool {
        let was = entry.has_asked_peers.replace(is_asking);
        (self.asking).set(self.asking.get() + usize::from(is_asking) - usize::from(was));
        was
    }

    fn set_timer(&self, entry: &Entry, due: Option<Instant>) {
        let (before, mut timers) = (entry.timer.replace(due), self.timers.borrow_mut());
        if before != due {
            before.map(|before| timers.remove(&(before, entry.key)));
            timers.extend(due.map(|due| (due, entry.key)));
        }
    }

    fn for_each_polled(&self, mut visit: impl FnMut(&Member, &dyn Ready)) {
        let polled = self.polled.borrow();
        for entry in polled.iter().filter(|it| it.state.get() != State::Removed) {
            entry.member.with(|handle| visit(&entry.member, handle));
        }
    }

    /// The thread's reactor.
    pub fn reactor(&self) -> &Reactor {
        &self.reactor
    }
}

impl Ready for WaitSet {
    fn is_ready(&self) -> bool {
        let was_woken = self.asking.get() > 0 && self.reactor.read_eventfds();
        // A sleeper must start again if a peer has used up its request, or there is another timer.
        self.scan() || (was_woken || self.has_changed.get()) && self.is_armed.take()
    }

    fn request_wake(&self, on: bool) -> bool {
        self.is_armed.set(on);
        self.has_changed.set(false);
        let mut is_new = false;
        self.for_each_polled(|member, handle| match on {
            true => {
                member.watch();
                is_new |= handle.request_wake(true);
            }
            false => self.reactor.withdraw_wake(handle),
        });
        is_new
    }

    fn ready_at(&self) -> Option<Instant> {
        let mut due = self.timers.borrow().first().map(|(due, _)| *due);
        self.for_each_polled(|_, handle| due = earlier(due, handle.ready_at()));
        due
    }
}

impl Drop for WaitSet {
    fn drop(&mut self) {
        (self.entries.take().values()).for_each(|entry| self.unwatch(entry));
    }
}

impl Reactor {
    /// Unparks the entries, of any of the thread's sets, whose notifiers have been marked.
    fn unpark_marked(&self) {
        self.notifiers.take_marked(|notifier| {
            let (address, watchers) = (address_of(notifier), self.watchers.borrow());
            for (_, entry) in watchers.range((address, 0)..=(address, usize::MAX)) {
                (entry.set.upgrade()).inspect(|set| set.unpark(entry, State::Polled));
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::endpoint::node::Node;
    use crate::rpc::{Client, LaneChoice};
    use crate::runtime::Runtime;
    use crate::session::reactor::Shared;

    const TIMEOUT: Duration = Duration::from_secs(30);

    /// A client that counts how often it is checked.
    struct Counted(Client, Rc<Cell<usize>>);

    impl Ready for Counted {
        fn is_ready(&self) -> bool {
            self.1.set(self.1.get() + 1);
            self.0.is_ready()
        }

        fn request_wake(&self, on: bool) -> bool {
            self.0.request_wake(on)
        }

        fn ready_at(&self) -> Option<Instant> {
            self.0.ready_at()
        }

        fn notifiers(&self, visit: &mut dyn FnMut(&Arc<Notifier>)) {
            self.0.notifiers(visit);
        }

        fn park(&self) -> bool {
            self.0.park()
        }
    }

    /// Makes one request of each of `count` clients, and returns the most checks that a wait took.
    fn checks_for_a_wait(address: &str, count: u64) -> usize {
        let node = Node::open(&Runtime::shared().unwrap(), address, Default::default()).unwrap();
        let (mut server, checks) = (node.server("echo").unwrap(), Rc::new(Cell::new(0)));
        let (set, mut keys, mut clients) = (node.wait_set(), Vec::new(), Vec::new());
        for key in 0..count {
            let mut client = node.client("echo").unwrap();
            client.wait_for_server(Instant::now() + TIMEOUT).unwrap();
            clients.push(Shared::new(Counted(client, Rc::clone(&checks))));
            set.add(clients[key as usize].member(), key).unwrap();
        }
        set.wait(Wait::Block, Duration::ZERO, &mut keys);
        let mut most = 0;
        for (key, client) in (0..).zip(&mut clients) {
            // Second looks are a cost of the handles that were parked, and not of this wait.
            while (set.timers.borrow().first())
                .is_some_and(|it| it.0 < Instant::now() + 2 * FIRST_SLEEP)
            {
                set.wait(Wait::Block, FIRST_SLEEP, &mut keys);
            }
            let deadline = Instant::now() + TIMEOUT;
            (client
                .enter()
                .0
                .request(LaneChoice::Any, 0, [][..].into(), deadline))
            .unwrap();
            let mut replies = 0;
            while replies == 0 {
                assert!(Instant::now() < deadline);
                server.poll(1, |_, _, _, reply| reply.send(0, [][..].into()).is_ok());
                checks.set(0);
                set.wait(Wait::Block, Duration::ZERO, &mut keys);
                most = most.max(checks.get());
                if keys.contains(&key) {
                    replies = client.enter().0.poll(1, |_, outcome| outcome.is_ok());
                }
            }
        }
        most
    }

    #[test]
    fn a_wait_checks_the_busy_handles_and_not_the_others() {
        let name = format!("shm://set-{}?ring=64KiB", std::process::id());
        assert!((1..=IDLE_POLLED_MAX + 8).contains(&checks_for_a_wait(&name, 100)));
        for address in ["tcp://127.0.0.1:0", "udp://127.0.0.1:0"] {
            assert!(
                (1..=4).contains(&checks_for_a_wait(address, 100)),
                "{address}"
            );
        }
    }
}
