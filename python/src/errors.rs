//! Turns failures into the exceptions of `verbus/_errors.py`.

use pyo3::prelude::*;
use verbus::{CallError, Error, ErrorKind, SendError};

#[cold]
pub fn raise(class: &str, cause: impl ToString) -> PyErr {
    Python::attach(|py| {
        let errors = py.import("verbus._errors");
        let made = errors.and_then(|errors| errors.call_method1(class, (cause.to_string(),)));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

pub fn failed(error: Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::Invalid => "InvalidError",
        ErrorKind::Unsupported => "UnsupportedError",
        ErrorKind::InUse => "InUseError",
        ErrorKind::Exhausted => "ExhaustedError",
        ErrorKind::TimedOut => "TimedOutError",
        ErrorKind::Unreachable => "UnreachableError",
        ErrorKind::Refused => "RefusedError",
        ErrorKind::PeerLost => "PeerLostError",
        ErrorKind::Protocol => "ProtocolError",
        ErrorKind::UnknownService => "UnknownServiceError",
        ErrorKind::TooLarge => "TooLargeError",
        ErrorKind::Closed => "ClosedError",
        ErrorKind::Lost => "LostError",
        _ => "Error",
    };
    raise(class, error)
}

pub fn not_sent(error: SendError) -> PyErr {
    match error {
        SendError::BackPressured => raise("BackPressuredError", error),
        _ => failed(error.into()),
    }
}

pub fn no_reply(error: CallError) -> PyErr {
    let class = match error {
        CallError::NeverSent(_) => "NeverSentError",
        CallError::Failed(_) => "FailedError",
        _ => "OutcomeUnknownError",
    };
    raise(class, error)
}

pub fn is_of(py: Python<'_>, error: &PyErr, class: &str) -> bool {
    error.get_type(py).name().is_ok_and(|it| it == class)
}
