//! Everything that goes to stderr: notices, the progress bar and summaries.

use std::fmt;
use std::io::{IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Prints a line to stderr, above the progress bar.
macro_rules! notice {
    ($($format:tt)+) => {
        $crate::notice::print(format_args!($($format)+))
    };
}
pub(crate) use notice;

static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

fn bar() -> MutexGuard<'static, Option<ProgressBar>> {
    BAR.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn print(line: fmt::Arguments<'_>) {
    // One write keeps the line whole among other processes'. Having no reader is no reason to stop.
    let write = || _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
    match &*bar() {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

/// A progress bar if stderr is a terminal, and otherwise nothing. Dropping it erases it.
pub struct Progress(Option<ProgressBar>);

impl Progress {
    /// A bar that fills as the position nears `end`, or with no end a spinner.
    pub fn new(end: Option<u64>) -> Self {
        if !std::io::stderr().is_terminal() {
            return Self::hidden();
        }
        let (shown, template) = match end {
            Some(end) => (
                ProgressBar::new(end),
                "{wide_bar} {percent:>3}% {msg}, {eta} left",
            ),
            None => (ProgressBar::no_length(), "{spinner} {msg}, {elapsed}"),
        };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let shown = shown
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        *bar() = Some(shown.clone());
        Self(Some(shown))
    }

    /// For a command whose data is on the terminal.
    pub fn hidden() -> Self {
        Self(None)
    }

    /// Call it for each batch, not each message.
    pub fn show(&self, position: u64, messages: u64) {
        if let Some(bar) = &self.0 {
            bar.set_position(position);
            bar.set_message(count(messages, "message"));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.0.is_some() {
            *bar() = None;
        }
    }
}

/// `1 message`, `2 messages`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// What a command has moved.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    pub messages: u64,
    pub bytes: u64,
}

impl Tally {
    #[inline]
    pub fn add(&mut self, len: usize) {
        self.messages += 1;
        self.bytes += len as u64;
    }

    /// `3 messages (96 bytes) in 0.002 s`.
    pub fn over(self, time: Duration) -> String {
        let (messages, bytes) = (count(self.messages, "message"), count(self.bytes, "byte"));
        format!("{messages} ({bytes}) in {:.3} s", time.as_secs_f64())
    }
}
