//! The control thread: it listens, dials and tears down while the application is busy.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::queue::SegQueue;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token, Waker};
use rustix::thread::{Pid, gettid};

use crate::fork;
use crate::util::log;

const WAKER: Token = Token(usize::MAX);

/// How long dropping a [`TaskHandle`] waits for the task to go.
const CANCEL_WAIT_MAX: Duration = Duration::from_secs(10);

/// A state machine on the control thread. It must not block.
pub trait Task: Send {
    /// Runs at the start, and then whenever a watched descriptor becomes ready, the task is woken
    /// or its time comes. Readiness is edge-triggered: read until `WouldBlock`.
    fn run(&mut self, turn: &Turn<'_>) -> Next;
}

/// When a task runs again, besides readiness and wake-ups.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Next {
    /// At no set time.
    Wait,
    /// At this time.
    At(Instant),
    /// Never: drop the task.
    Done,
}

/// What a task can use while it runs.
pub struct Turn<'a> {
    /// When this turn began.
    pub now: Instant,
    /// Whether it runs only because its time has come, so that no watched descriptor has news.
    pub is_timer: bool,
    registry: &'a Registry,
    token: Token,
    commands: &'a Arc<CommandQueue>,
}

impl Turn<'_> {
    /// Runs the task when `fd` becomes readable or hangs up, until it is closed or unwatched.
    pub fn watch(&self, fd: impl AsFd) -> io::Result<()> {
        self.register(fd, Interest::READABLE)
    }

    /// Watches each of `fds` that `is_watched` does not show as watched yet, and notes which are.
    pub fn keep_watching<const N: usize>(
        &self,
        fds: [BorrowedFd<'_>; N],
        is_watched: &mut [bool; N],
    ) {
        for (fd, is_watched) in fds.into_iter().zip(is_watched) {
            *is_watched = *is_watched || self.watch(fd).is_ok();
        }
    }

    /// Has the task run again when `fd` is readable, or at `deadline`. If the kernel will not watch
    /// the descriptor, the task is polled.
    pub fn wait_for(
        &self,
        fd: impl AsFd,
        is_watched: &mut bool,
        deadline: Option<Instant>,
    ) -> Next {
        *is_watched = *is_watched || self.watch(fd).is_ok();
        let poll = (!*is_watched).then(|| self.now + BLIND_PAUSE);
        deadline
            .into_iter()
            .chain(poll)
            .min()
            .map_or(Next::Wait, Next::At)
    }

    /// Like [`Turn::watch`], and also when `fd` becomes writable.
    pub fn watch_both_ways(&self, fd: impl AsFd) -> io::Result<()> {
        self.register(fd, Interest::READABLE | Interest::WRITABLE)
    }

    /// Stops watching a descriptor that lives on elsewhere.
    pub fn unwatch(&self, fd: impl AsFd) {
        let _ = self
            .registry
            .deregister(&mut SourceFd(&fd.as_fd().as_raw_fd()));
    }

    /// Starts another task.
    pub fn spawn(&self, task: impl Task + 'static) -> TaskHandle {
        self.commands.spawn(Box::new(task))
    }

    fn register(&self, fd: impl AsFd, interest: Interest) -> io::Result<()> {
        self.registry
            .register(&mut SourceFd(&fd.as_fd().as_raw_fd()), self.token, interest)
    }
}

enum TaskCommand {
    Start(usize, Box<dyn Task>),
    Wake(TaskWaker),
    /// The sender is dropped after the task, which tells the canceller.
    Cancel(usize, Sender<()>),
    Stop,
}

struct CommandQueue {
    /// Holds at most one order of each kind for each task.
    queue: SegQueue<TaskCommand>,
    waker: Waker,
    next_id: AtomicUsize,
    /// Set while the thread takes commands.
    running: AtomicBool,
    /// Not a `ThreadId`, which cannot be had in the last destructors of a thread.
    thread: std::sync::OnceLock<Pid>,
}

impl CommandQueue {
    fn send(&self, command: TaskCommand) {
        if self.running.load(Ordering::Acquire) {
            self.queue.push(command);
            let _ = self.waker.wake();
        }
    }

    fn spawn(self: &Arc<Self>, task: Box<dyn Task>) -> TaskHandle {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.send(TaskCommand::Start(id, task));
        let waker = TaskWaker {
            id,
            commands: Arc::clone(self),
            queued: Arc::default(),
        };
        TaskHandle {
            waker,
            detached: false,
        }
    }

    fn on_control_thread(&self) -> bool {
        self.thread.get() == Some(&gettid())
    }
}

/// Makes a task run, from any thread. It does not keep the task alive.
#[derive(Clone)]
pub struct TaskWaker {
    id: usize,
    commands: Arc<CommandQueue>,
    queued: Arc<AtomicBool>,
}

impl TaskWaker {
    /// Runs the task soon. A system call.
    pub fn wake(&self) {
        if !self.queued.swap(true, Ordering::AcqRel) {
            self.commands.send(TaskCommand::Wake(self.clone()));
        }
    }
}

/// Owns a task. Dropping it drops the task on the control thread and waits for that, so a
/// listener's port is free afterwards.
#[must_use = "dropping the handle cancels the task"]
pub struct TaskHandle {
    waker: TaskWaker,
    detached: bool,
}

impl TaskHandle {
    /// Runs the task soon. A system call.
    pub fn wake(&self) {
        self.waker.wake();
    }

    /// A waker that may outlive this handle.
    pub fn waker(&self) -> TaskWaker {
        self.waker.clone()
    }

    /// Lets the task run until it is done or the control thread stops.
    pub fn detach(mut self) {
        self.detached = true;
    }
}

impl Drop for TaskHandle {
    fn drop(&mut self) {
        if self.detached {
            return;
        }
        let (gone, wait) = mpsc::channel();
        self.waker
            .commands
            .send(TaskCommand::Cancel(self.waker.id, gone));
        if !self.waker.commands.on_control_thread() {
            let _ = wait.recv_timeout(CANCEL_WAIT_MAX);
        }
    }
}

/// Owns the control thread. Dropping it drops every task and ends the thread.
pub struct ControlThread {
    commands: Arc<CommandQueue>,
    thread: Option<JoinHandle<()>>,
}

impl ControlThread {
    /// Starts the thread, which inherits the caller's CPU affinity.
    pub fn start() -> io::Result<Self> {
        let poll = Poll::new()?;
        let commands = Arc::new(CommandQueue {
            queue: SegQueue::new(),
            waker: Waker::new(poll.registry(), WAKER)?,
            next_id: AtomicUsize::new(0),
            running: AtomicBool::new(true),
            thread: std::sync::OnceLock::new(),
        });
        let (tasks, timers) = Default::default();
        let scheduler = Scheduler {
            poll,
            commands: Arc::clone(&commands),
            tasks,
            timers,
        };
        let thread = thread::Builder::new().name("verbus-control".into());
        Ok(Self {
            commands,
            thread: Some(fork::spawn(thread, || scheduler.run())?),
        })
    }

    /// Starts a task.
    pub fn spawn(&self, task: impl Task + 'static) -> TaskHandle {
        self.commands.spawn(Box::new(task))
    }

    /// What a task can keep, to start others.
    pub fn spawner(&self) -> Spawner {
        Spawner(Arc::clone(&self.commands))
    }
}

/// Starts tasks from any thread, and does not keep the control thread alive.
#[derive(Clone)]
pub struct Spawner(Arc<CommandQueue>);

impl Spawner {
    /// Starts a task.
    pub fn spawn(&self, task: impl Task + 'static) -> TaskHandle {
        self.0.spawn(Box::new(task))
    }
}

impl Drop for ControlThread {
    fn drop(&mut self) {
        let stop = || self.commands.send(TaskCommand::Stop);
        match self.thread.take() {
            Some(thread) if !self.commands.on_control_thread() => fork::join(thread, stop),
            _ => stop(),
        }
    }
}

/// Between turns of every task, while the system refuses to say which has work.
const BLIND_PAUSE: std::time::Duration = std::time::Duration::from_millis(10);

struct Scheduler {
    poll: Poll,
    commands: Arc<CommandQueue>,
    /// Ids are never reused, so a late event cannot reach another task.
    tasks: HashMap<usize, (Box<dyn Task>, Option<Instant>)>,
    timers: BTreeSet<(Instant, usize)>,
}

impl Scheduler {
    fn run(mut self) {
        let _ = self.commands.thread.set(gettid());
        let (mut events, mut has_failed) = (Events::with_capacity(256), false);
        loop {
            let next = self.timers.first();
            let timeout = next.map(|(due, _)| due.saturating_duration_since(Instant::now()));
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    if !std::mem::replace(&mut has_failed, true) {
                        log!(error, %error, "the control thread cannot wait, and polls instead");
                    }
                    std::thread::sleep(BLIND_PAUSE);
                    (Vec::from_iter(self.tasks.keys().copied()).into_iter())
                        .for_each(|id| self.step(id));
                }
                _ => {}
            }
            while let Some(command) = self.commands.queue.pop() {
                match command {
                    TaskCommand::Start(id, task) => {
                        self.tasks.insert(id, (task, None));
                        self.step(id);
                    }
                    TaskCommand::Wake(waker) => {
                        waker.queued.swap(false, Ordering::AcqRel);
                        self.step(waker.id);
                    }
                    TaskCommand::Cancel(id, _gone) => drop(self.tasks.remove(&id)),
                    TaskCommand::Stop => return,
                }
            }
            events.iter().for_each(|event| self.step(event.token().0));
            let now = Instant::now();
            while let Some(&(due, id)) = self.timers.first().filter(|(due, _)| *due < now) {
                self.timers.remove(&(due, id));
                self.step_at(id, now, true);
            }
        }
    }

    fn step(&mut self, id: usize) {
        self.step_at(id, Instant::now(), false);
    }

    fn step_at(&mut self, id: usize, now: Instant, is_timer: bool) {
        let Some((task, timer)) = self.tasks.get_mut(&id) else {
            return;
        };
        if let Some(due) = timer.take() {
            self.timers.remove(&(due, id));
        }
        let registry = self.poll.registry();
        let turn = Turn {
            now,
            is_timer,
            registry,
            token: Token(id),
            commands: &self.commands,
        };
        // The other tasks keep other nodes' listeners and rings alive.
        let next = catch_unwind(AssertUnwindSafe(|| task.run(&turn))).unwrap_or_else(|_| {
            log!(
                error,
                "a task of the control thread panicked, and has ended"
            );
            Next::Done
        });
        match next {
            Next::Wait => {}
            Next::At(due) => {
                // Not before `now`, so that one task cannot keep the timer loop to itself.
                self.timers.insert((*timer.insert(due.max(now)), id));
            }
            Next::Done => drop(self.tasks.remove(&id)),
        }
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        self.commands.running.store(false, Ordering::Release);
        self.tasks.clear();
        while self.commands.queue.pop().is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::wakeup::Wakeup;

    /// Reports each run, and asks once for a timer.
    struct Probe(Sender<usize>, Arc<Wakeup>, usize);

    impl Task for Probe {
        fn run(&mut self, turn: &Turn<'_>) -> Next {
            self.2 += 1;
            if self.2 == 1 {
                turn.watch(&*self.1).unwrap();
            }
            self.0.send(self.2).unwrap();
            if self.2 == 1 {
                Next::At(turn.now + Duration::from_millis(1))
            } else {
                Next::Wait
            }
        }
    }

    #[test]
    fn a_task_that_panics_ends_alone() {
        struct Panicking;
        impl Task for Panicking {
            fn run(&mut self, _: &Turn<'_>) -> Next {
                std::panic::resume_unwind(Box::new("on purpose"))
            }
        }
        let (control, (report, runs)) = (ControlThread::start().unwrap(), mpsc::channel());
        let _doomed = control.spawn(Panicking);
        let _probe = control.spawn(Probe(report, Arc::new(Wakeup::new().unwrap()), 0));
        assert_eq!(runs.recv_timeout(Duration::from_secs(30)), Ok(1));
    }

    #[test]
    fn a_task_runs_for_timers_wakes_and_descriptors_until_it_is_dropped() {
        let (control, fd) = (
            ControlThread::start().unwrap(),
            Arc::new(Wakeup::new().unwrap()),
        );
        let (report, runs) = mpsc::channel();
        let task = control.spawn(Probe(report, Arc::clone(&fd), 0));
        let next = || runs.recv_timeout(Duration::from_secs(30));
        assert_eq!((next(), next()), (Ok(1), Ok(2)));
        task.wake();
        assert_eq!(next(), Ok(3));
        fd.wake();
        assert_eq!(next(), Ok(4));
        drop(task);
        assert_eq!(Arc::strong_count(&fd), 1);
    }
}
