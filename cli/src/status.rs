//! How a command ends, and the exit status that says so.

use std::fmt::Display;
use std::process::ExitCode;

use verbus::ErrorKind;

use crate::notice::notice;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// What a command returns.
pub type Outcome = Result<Done>;

/// A command ran to its end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Done {
    Complete,
    WithLoss,
}

impl Done {
    pub fn with_lost(count: u64) -> Self {
        if count == 0 {
            Self::Complete
        } else {
            Self::WithLoss
        }
    }
}

/// A command stopped short.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Failure {
    Failed(String),
    /// Wrong usage or address.
    Usage(String),
    /// Ctrl-C or SIGTERM. A command that runs until it is stopped turns this into [`Done`].
    Stopped,
    /// The reader of stdout has all that it wants.
    OutputClosed,
}

impl Failure {
    pub fn new(message: impl Display) -> Self {
        Self::Failed(message.to_string())
    }

    pub fn usage(message: impl Display) -> Self {
        Self::Usage(message.to_string())
    }
}

impl From<verbus::Error> for Failure {
    fn from(error: verbus::Error) -> Self {
        match error.kind() {
            ErrorKind::Invalid => Self::usage(error),
            _ => Self::new(error),
        }
    }
}

/// Prints the failure, if there is one.
pub fn conclude(outcome: Outcome) -> ExitCode {
    let (status, message) = match &outcome {
        Ok(Done::Complete) | Err(Failure::OutputClosed) => return ExitCode::SUCCESS,
        Ok(Done::WithLoss) => return ExitCode::from(3),
        Err(Failure::Failed(message)) => (1, message.as_str()),
        Err(Failure::Stopped) => (1, "interrupted before the end"),
        Err(Failure::Usage(message)) => (2, message.as_str()),
    };
    notice!("error: {message}");
    ExitCode::from(status)
}
