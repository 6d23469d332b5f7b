//! Runs a link on the control thread while the application's thread is not polling it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::channel::is_polling;
use super::link::{AccessLink, State};
use crate::runtime::clock::earlier;
use crate::runtime::control::{Next, Task, Turn};
use crate::runtime::wakeup::Wakeup;
use crate::util::lock;

/// While transfers go on, the peer does not wake us for each. We look this often instead whether the
/// application's thread is still there. It is also the second look after a request to be woken.
const TICK: Duration = Duration::from_millis(1);

/// How often we look whether a peer that stalled in a copy has finished it.
const STALL_CHECK: Duration = Duration::from_millis(10);

pub(super) struct AccessTask {
    link: Arc<AccessLink>,
    wakeup: Arc<Wakeup>,
    is_watched: bool,
}

impl AccessTask {
    pub fn new(link: Arc<AccessLink>, wakeup: Arc<Wakeup>) -> Self {
        let is_watched = false;
        Self {
            link,
            wakeup,
            is_watched,
        }
    }

    /// Does what is due, and returns when to run again if nothing wakes us.
    fn take_turn(&self, state: &mut State, now: Instant) -> Option<Instant> {
        if let Some(channel) = &mut state.channel
            && let Err(cause) = state.machine.expire(now, &mut **channel)
        {
            state.close(cause);
        }
        state.release();
        let is_active = std::mem::take(&mut state.is_active);
        if state.is_closed() {
            return Some(now + STALL_CHECK);
        }
        let has_input = |state: &State| state.channel.as_ref().is_some_and(|it| it.has_input());
        if (is_active || has_input(state)) && self.link.memory.get().is_some_and(is_polling) {
            state.is_ticking = true;
            return Some(now + TICK);
        }
        state.work(|_| {});
        let (has_worked, is_new) = (std::mem::take(&mut state.is_active), state.arm(true));
        (state.is_ticking, state.deadline) = (true, state.machine.deadline());
        if has_worked {
            Some(now)
        } else if is_new || is_active {
            Some(now + TICK)
        } else {
            state.is_ticking = false;
            let is_stalled = state.channel.as_ref().is_some_and(|it| !it.kept.is_empty());
            earlier(state.deadline, is_stalled.then(|| now + STALL_CHECK))
        }
    }
}

impl Task for AccessTask {
    fn run(&mut self, turn: &Turn<'_>) -> Next {
        if !turn.is_timer {
            self.wakeup.clear();
        }
        let is_attended = self.link.memory.get().is_some_and(is_polling);
        let (next, must_wake, is_over) = match self.link.state.try_lock() {
            // The application's thread is at work, and other tasks must not wait for it.
            Err(_) if is_attended => (Some(turn.now + TICK), false, false),
            attempt => {
                let attempt = attempt.ok();
                let mut state = attempt.unwrap_or_else(|| lock(&self.link.state));
                let next = self.take_turn(&mut state, turn.now);
                (
                    next,
                    state.machine.has_completions(),
                    state.channel.is_none(),
                )
            }
        };
        if must_wake {
            self.link.node.wakeup.wake();
        }
        if is_over {
            turn.unwatch(&*self.wakeup);
            return Next::Done;
        }
        turn.wait_for(&*self.wakeup, &mut self.is_watched, next)
    }
}
