//! The other ends of a benchmark, as child processes that never outlive this one.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Signal, set_parent_process_death_signal};

use super::Role;
use super::plan::{Kind, Plan};
use super::report::Report;
use crate::notice::notice;
use crate::status::{Failure, Result};
use crate::stop;

/// How long an end has to exit by itself once its work is over.
const EXIT_WAIT: Duration = Duration::from_secs(5);

/// How long a failed client waits to hear that the server failed first.
const LAST_WORDS_WAIT: Duration = Duration::from_millis(200);

/// Has the kernel kill this process when `parent` dies, even by SIGKILL.
pub fn die_with(parent: u32) -> Result<()> {
    let asked = set_parent_process_death_signal(Some(Signal::KILL));
    asked.map_err(|cause| Failure::new(format!("cannot follow the parent process: {cause}")))?;
    if std::os::unix::process::parent_id() == parent {
        Ok(())
    } else {
        Err(Failure::Stopped)
    }
}

/// Dropping it kills the process.
pub struct End {
    child: Child,
    /// Its lines that say where it listens or why it failed. Closed when it exits.
    words: Receiver<String>,
}

impl End {
    pub(super) fn start(
        plan: &Plan,
        role: Role,
        address: &str,
        cpu: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let failed = |cause| Failure::new(format!("cannot start the other end: {cause}"));
        let mut command = Command::new(std::env::current_exe().map_err(failed)?);
        let kind = match plan.kind {
            Kind::Latency => "latency",
            Kind::Rate => "rate",
            Kind::Fanout => "fanout",
        };
        command.args(["bench", kind, address, "--json"]).args([
            format!("--cpu={cpu}"),
            format!("--timeout={}", timeout.as_secs_f64()),
            format!("--parent={}", std::process::id()),
        ]);
        match role {
            Role::Server => command.arg("--role=server"),
            Role::Client => command
                .args([
                    "--role=client".into(),
                    format!("--size={}", plan.size),
                    format!("--seconds={}", plan.time.as_secs_f64()),
                    format!("--warmup={}", plan.warmup.as_secs_f64()),
                    format!("--batch={}", plan.batch),
                    format!("--subscribers={}", plan.subscribers),
                ])
                .args(plan.rate.map(|rate| format!("--rate={rate}"))),
        };
        let command = command.stdin(Stdio::null()).stdout(Stdio::piped());
        let mut child = command.stderr(Stdio::piped()).spawn().map_err(failed)?;
        let stderr = BufReader::new(child.stderr.take().expect("it is piped"));
        let (sender, words) = mpsc::sync_channel(4);
        let end = Self { child, words };
        let listen = move || {
            for line in stderr.lines().map_while(|line| line.ok()) {
                if line.starts_with("listening on ") || line.starts_with("error: ") {
                    let _ = sender.try_send(line);
                } else if role == Role::Server && line.starts_with("warning: ") {
                    notice!("{line} (at the server)");
                }
            }
        };
        thread::Builder::new().spawn(listen).map_err(failed)?;
        Ok(end)
    }

    /// Waits until the server listens, and returns where.
    pub fn listening_on(&mut self) -> Result<String> {
        let line = self.words.recv().unwrap_or_default();
        match line.strip_prefix("listening on ") {
            Some(address) => Ok(address.into()),
            None => Err(self.failure(&line)),
        }
    }

    /// Its failure, from its last line and its exit status.
    fn failure(&mut self, line: &str) -> Failure {
        let status = self.child.wait().ok();
        match (line.strip_prefix("error: "), status) {
            (Some(message), Some(status)) if status.code() == Some(2) => Failure::usage(message),
            (Some(message), _) => Failure::new(message),
            (None, Some(status)) => Failure::new(format!("the other end stopped: {status}")),
            (None, None) => Failure::new("the other end stopped"),
        }
    }

    /// Adds what the server has to say about the client's failure.
    pub fn explain(&mut self, failure: Failure) -> Failure {
        let Failure::Failed(message) = &failure else {
            return failure;
        };
        // Ctrl-C reaches every end, and the server may have been the quicker.
        let words = self.words.recv_timeout(LAST_WORDS_WAIT);
        match (stop::check(), words) {
            (Err(stopped), _) => stopped,
            (_, Ok(line)) => Failure::new(format!("{message}; the server's {line}")),
            _ => failure,
        }
    }

    /// Waits for a client to finish, and returns its report.
    pub fn report(mut self) -> Result<Report> {
        let (mut last, mut text) = (String::new(), String::new());
        loop {
            stop::check()?;
            match self.words.recv_timeout(LAST_WORDS_WAIT) {
                Ok(line) => last = line,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        let stdout = self.child.stdout.as_mut().expect("it is piped");
        let _ = stdout.read_to_string(&mut text);
        serde_json::from_str(&text).map_err(|_| self.failure(&last))
    }

    /// Gives the end time to clear up after itself.
    pub fn let_finish(self) {
        let start = Instant::now();
        let left = || EXIT_WAIT.saturating_sub(start.elapsed());
        while self.words.recv_timeout(left()).is_ok() {}
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
