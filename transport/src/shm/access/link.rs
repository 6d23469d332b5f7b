//! One connection's machine and channel, which the application's thread and the control thread share.

use std::cell::OnceCell;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use verbus_mempool::ring::Memory;
use verbus_proto::time::{MILLISECOND, Nanos};

use super::channel::{RingChannel, Status};
use super::task::AccessTask;
use crate::access::{Channel, Driver, Machine, NoChannel};
use crate::error::{Error, Result, protocol};
use crate::runtime::control::Spawner;
use crate::runtime::discovery::LocalSocket;
use crate::runtime::notifier::Notifier;
use crate::runtime::steady;
use crate::shm::ring_end::{Gone, SLOT};
use crate::state::node::NodeState;
use crate::stats::Row;
use crate::util::lock;

/// How long a poll, or a turn of the control thread, goes on with transfers.
const TURN: Nanos = 200_000;

/// Within that, how long it waits for the next part of a long transfer, or for room for that.
const PART_WAIT: Nanos = 20_000;

/// After this long, a machine's queues shrink.
const IDLE: Nanos = 1000 * MILLISECOND;

pub(super) struct State {
    pub machine: Machine,
    /// From the first use until the end of the connection, or until the peer's last copy.
    pub channel: Option<Box<RingChannel>>,
    /// Kept until the machine is closed, so that the peer can take our hang-up as the end of our copies.
    pub socket: Option<LocalSocket>,
    /// Whether the task is to run within a tick.
    pub is_ticking: bool,
    /// Whether anything has happened since it last ran.
    pub is_active: bool,
    /// When anything last happened.
    active_at: Nanos,
    /// Whether the peer has been asked to wake it.
    pub is_armed: bool,
    /// The machine's deadline, as the task knows it.
    pub deadline: Option<Instant>,
}

impl State {
    pub fn is_closed(&self) -> bool {
        self.machine.check_open().is_err()
    }

    /// Runs the machine until it has nothing to do, or a turn has passed. `polled_at` hears the
    /// time of each round.
    pub fn work(&mut self, polled_at: impl Fn(Nanos)) {
        let Some(channel) = &mut self.channel else {
            return;
        };
        let (mut ends_at, mut waits_until) = (None, 0);
        loop {
            let has_worked = match channel.round(&mut self.machine) {
                Ok(has_worked) => has_worked,
                Err(fault) => return self.close(protocol(fault)),
            };
            let now = steady::now();
            polled_at(now);
            if has_worked {
                let goes_on = channel.expects_more || self.machine.has_output();
                waits_until = if goes_on { now + PART_WAIT } else { 0 };
                (self.is_active, self.active_at) = (true, now);
            }
            let is_idle = !has_worked && (now >= waits_until || self.machine.has_completions());
            if is_idle || now >= *ends_at.get_or_insert(now + TURN) {
                return;
            }
        }
    }

    /// See [`RingChannel::request_wake`].
    pub fn arm(&mut self, on: bool) -> bool {
        self.is_armed = on;
        (self.channel.as_ref()).is_some_and(|it| it.request_wake(on, self.machine.has_output()))
    }

    /// Fails the transfers, and ends the exposures and the connection.
    pub fn close(&mut self, cause: Error) {
        let Some(channel) = &mut self.channel else {
            return self.machine.close(cause, &mut NoChannel);
        };
        self.machine.close(cause, &mut **channel);
        channel.wakeup.wake();
        self.socket.iter().for_each(LocalSocket::stop_sending);
        self.release();
    }

    /// Lets go of what the peer's device can no longer touch.
    pub fn release(&mut self) {
        let (is_closed, socket) = (self.is_closed(), self.socket.as_ref());
        let Some(channel) = &mut self.channel else {
            return;
        };
        if !channel.kept.is_empty()
            && (!channel.is_peer_copying() || socket.is_some_and(LocalSocket::has_hung_up))
        {
            channel.kept.clear();
        }
        if is_closed && channel.kept.is_empty() {
            (self.channel, self.socket) = (None, None);
        }
    }
}

/// One end of a connection's gets and puts.
pub(in crate::shm) struct AccessLink {
    pub(super) state: Mutex<State>,
    /// Our ring, once there is one.
    pub(super) memory: OnceLock<Memory>,
    pub(super) node: Arc<NodeState>,
    /// Whether the application's thread is about to sleep, so that its last look is no polling.
    is_asleep: AtomicBool,
    spawner: Spawner,
    row: Row,
}

impl AccessLink {
    /// It takes no descriptor or mapping before it is used.
    pub fn new(
        node: &Arc<NodeState>,
        socket: &LocalSocket,
        spawner: &Spawner,
        row: &Row,
    ) -> Arc<Self> {
        let state = State {
            machine: Machine::new(row.clone(), node.address.options.liveness),
            channel: None,
            socket: Some(socket.clone()),
            is_ticking: true,
            is_active: false,
            active_at: 0,
            is_armed: false,
            deadline: None,
        };
        Arc::new(Self {
            state: Mutex::new(state),
            memory: OnceLock::new(),
            node: Arc::clone(node),
            is_asleep: AtomicBool::new(false),
            spawner: spawner.clone(),
            row: row.clone(),
        })
    }

    /// Makes the channel, unless there is one or the machine is closed.
    fn open(self: &Arc<Self>, state: &mut State) {
        let Some(socket) = state.socket.as_ref().filter(|_| state.channel.is_none()) else {
            return;
        };
        match RingChannel::open(socket, &self.row) {
            Ok(channel) => {
                let _ = self.memory.set(channel.writer.memory().clone());
                let task = AccessTask::new(Arc::clone(self), Arc::clone(&channel.wakeup));
                state.channel = Some(Box::new(channel));
                self.spawner.spawn(task).detach();
            }
            Err(cause) => {
                state.close(match socket.has_hung_up() {
                    true => Gone::error(),
                    false => Error::io("make a ring for gets and puts", cause),
                });
                state.socket = None;
            }
        }
    }

    /// For a poll of the connection, which also ends a sleep.
    #[inline(always)]
    pub fn poll(&self) {
        if self.memory.get().is_some() {
            self.is_asleep.store(false, Relaxed);
            self.take_turn();
        }
    }

    /// Has the application's thread take its turn, as it looks whether its wait is over.
    #[inline(always)]
    pub fn attend(&self) {
        if self.memory.get().is_some() {
            self.take_turn();
        }
    }

    #[inline(never)]
    fn take_turn(&self) {
        let is_asleep = self.is_asleep.load(Relaxed);
        let note_poll = |now| self.note_poll(if is_asleep { 0 } else { now });
        let Ok(mut state) = self.state.try_lock() else {
            // The control thread then leaves the rest to us.
            return note_poll(steady::now());
        };
        if state.is_ticking && state.is_armed && !is_asleep {
            state.arm(false);
        }
        state.work(note_poll);
        if is_asleep {
            self.leave(&mut state);
        } else if !state.is_ticking {
            Self::hand_over(&mut state);
        }
    }

    fn note_poll(&self, now: Nanos) {
        (self.memory.get()).inspect(|it| Status::PolledAt.of(it).store(now, Relaxed));
    }

    /// Says that the application's thread is about to sleep, or is back.
    pub fn set_asleep(&self, on: bool) {
        self.is_asleep.store(on, Relaxed);
        if on && self.memory.get().is_some() {
            self.leave(&mut lock(&self.state));
        }
    }

    /// Has the control thread woken for what comes, as the application's has stopped polling.
    fn leave(&self, state: &mut State) {
        self.note_poll(0);
        if state.is_ticking {
            // A thread that has only started a transfer is likely to wait for it next.
            let is_asleep = self.is_asleep.load(Relaxed);
            state.arm(true);
            let has_work = |it: &&RingChannel| it.has_input() || it.is_unfinished && is_asleep;
            (state.channel.as_deref().filter(has_work)).inspect(|it| it.wakeup.wake());
        } else {
            Self::hand_over(state);
        }
    }

    /// Wakes a task that sleeps, if it has a new reason to run.
    fn hand_over(state: &mut State) {
        if let Some(channel) = &state.channel
            && (state.machine.has_output() || state.machine.deadline() != state.deadline)
        {
            state.is_ticking = true;
            channel.wakeup.wake();
        }
    }
}

/// Gives out a link's one driver, which is made at its first use.
pub(in crate::shm) struct DriverCell(Arc<AccessLink>, OnceCell<Rc<dyn Driver>>);

// SAFETY: a pipe changes threads only on its way to its endpoint, and the cell is then still empty.
unsafe impl Send for DriverCell {}

impl DriverCell {
    pub fn new(link: &Arc<AccessLink>) -> Self {
        Self(Arc::clone(link), OnceCell::new())
    }

    pub fn get(&self) -> Rc<dyn Driver> {
        Rc::clone(
            self.1
                .get_or_init(|| Rc::new(ShmDriver(Arc::clone(&self.0)))),
        )
    }
}

struct ShmDriver(Arc<AccessLink>);

impl Driver for ShmDriver {
    fn with(&self, act: &mut dyn FnMut(&mut Machine, &mut dyn Channel)) {
        let state = &mut *lock(&self.0.state);
        self.0.open(state);
        match &mut state.channel {
            Some(channel) => act(&mut state.machine, &mut **channel),
            None => act(&mut state.machine, &mut NoChannel),
        }
        state.work(|_| {});
        self.0.is_asleep.store(false, Relaxed);
        self.0.leave(state);
    }

    fn peek(&self, look: &mut dyn FnMut(&mut Machine)) {
        look(&mut lock(&self.0.state).machine);
    }

    fn drive(&self) {
        self.0.attend();
    }

    fn request_wake(&self, on: bool) -> bool {
        self.0.set_asleep(on);
        false
    }

    fn notifier(&self) -> Option<&Arc<Notifier>> {
        Some(&self.0.node.notifier)
    }
}

/// What the control thread keeps of a link until the connection ends.
pub(in crate::shm) struct AccessGuard(pub Arc<AccessLink>);

impl AccessGuard {
    /// Takes the peer's offer of its ring, and answers with ours. After an error, hang up.
    pub fn hear(&self, offer: &[u8], files: Vec<OwnedFd>) -> Result<()> {
        let state = &mut *lock(&self.0.state);
        self.0.open(state);
        state.machine.check_open()?;
        let channel = state.channel.as_mut().expect("an open machine has one");
        channel.wakeup.wake();
        let joined = channel.join(offer, files, self.0.node.address.options.copy);
        joined.inspect_err(|cause| state.close(cause.clone()))
    }

    /// Frees idle memory.
    pub fn give_back_pages(&self, now: Instant) {
        if let Ok(mut state) = self.0.state.try_lock()
            && let Some(pages) = state.channel.as_ref().map(|it| it.writer.idle_pages())
        {
            pages.give_back(now, [SLOT].into_iter(), u64::MAX);
            if steady::now() > state.active_at + IDLE {
                state.machine.shrink();
            }
        }
    }
}

impl Drop for AccessGuard {
    fn drop(&mut self) {
        let state = &mut *lock(&self.0.state);
        let has_peer_left = state.socket.as_ref().is_some_and(LocalSocket::has_hung_up);
        if has_peer_left {
            // What it sent before it left still counts.
            state.work(|_| {});
        }
        state.close(match has_peer_left {
            true => Gone::error(),
            false => crate::access::connection_ended(),
        });
        state.socket.take_if(|_| state.channel.is_none());
    }
}
