//! Children made by a bare `fork`. Make them only in a process that no other test shares.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::{MOMENT, repeat_until};

/// Killed when dropped.
pub struct Fork(Option<Pid>);

impl Fork {
    /// Gives the child `inherited` to `play` with, and the parent its own copy back.
    pub fn with<T>(inherited: T, play: impl FnOnce(T)) -> (Self, T) {
        // SAFETY: the child has a copy of everything, and never returns from here.
        match unsafe { libc::fork() } {
            0 => {
                let outcome = catch_unwind(AssertUnwindSafe(|| play(inherited)));
                // SAFETY: no preconditions.
                unsafe { libc::_exit(outcome.is_err().into()) }
            }
            pid => (Self(Some(Pid::from_raw(pid).expect("a child"))), inherited),
        }
    }

    pub fn run(play: impl FnOnce()) -> Self {
        Self::with((), |()| play()).0
    }

    /// Waits until the child has played its part.
    #[track_caller]
    pub fn finish(mut self) {
        let mut ended = None;
        repeat_until("the forked child to exit", || {
            std::thread::sleep(MOMENT);
            ended = waitpid(self.0, WaitOptions::NOHANG).unwrap();
            ended.is_some()
        });
        self.0 = None;
        assert_eq!(ended.unwrap().1.exit_status(), Some(0), "{ended:?}");
    }
}

impl Drop for Fork {
    fn drop(&mut self) {
        if let Some(pid) = self.0 {
            kill_process(pid, Signal::KILL).unwrap();
            waitpid(self.0, WaitOptions::empty()).unwrap();
        }
    }
}
