//! The error of everything off the hot path.

use std::{fmt, io};

use verbus_proto::memory::OutOfMemory;

/// The result of an operation that is off the hot path.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong, for programs. People read the [`Error`] itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An address, option, topic, pattern or service name is not valid.
    Invalid,
    /// This build, host or device cannot do what the address asks for.
    Unsupported,
    /// Someone else has the address, lane or service.
    InUse,
    /// A limit was reached: memory, locked memory, descriptors, peers or topics.
    Exhausted,
    /// The time allowed ran out.
    TimedOut,
    /// Nobody answers at the address.
    Unreachable,
    /// The peer said no, and the error gives its reason.
    Refused,
    /// The peer died or the link to it broke.
    PeerLost,
    /// The peer has another version, or sent bytes that make no sense.
    Protocol,
    /// The server does not have the service.
    UnknownService,
    /// A message, request or reply is over a size limit.
    TooLarge,
    /// A message is not of the type asked for, or cannot be encoded or decoded.
    Codec,
    /// The stream has ended.
    Closed,
    /// Any other failure of the operating system or the device.
    Io,
}

/// A failure, worded for people: it names the endpoint, the cause and, where there is one, the fix.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// Makes an error that displays as `message`.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
        }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether a listener is there and says no, so that waiting cannot help.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(
            self.kind,
            ErrorKind::UnknownService | ErrorKind::Refused | ErrorKind::Protocol
        )
    }

    /// Puts the endpoint or the operation in front of the message.
    pub(crate) fn at(self, place: impl fmt::Display) -> Self {
        Self {
            kind: self.kind,
            message: format!("{place}: {}", self.message),
        }
    }

    /// Words the failure of `action`, such as "listen", with the fix where the cause is common.
    pub(crate) fn io(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause: io::Error = cause.into();
        let (kind, fix) = match cause.raw_os_error() {
            Some(libc::EADDRINUSE) => (
                ErrorKind::InUse,
                "; stop the process that has the port, or choose another",
            ),
            Some(libc::EADDRNOTAVAIL) => (ErrorKind::Invalid, "; use an address of this host"),
            Some(libc::EMFILE | libc::ENFILE) => {
                (ErrorKind::Exhausted, "; raise the limit with `ulimit -n`")
            }
            Some(libc::ENOMEM | libc::ENOSPC | libc::ENOBUFS) => (ErrorKind::Exhausted, ""),
            Some(libc::ECONNREFUSED | libc::EHOSTUNREACH | libc::ENETUNREACH) => {
                (ErrorKind::Unreachable, "")
            }
            Some(libc::ECONNRESET | libc::EPIPE | libc::ETIMEDOUT) => (ErrorKind::PeerLost, ""),
            _ => (ErrorKind::Io, ""),
        };
        Self::new(kind, format!("cannot {action}: {cause}{fix}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// `main` prints a returned error with `Debug`, so that form is for people too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?})", self.message, self.kind)
    }
}

impl std::error::Error for Error {}

/// Why a message or request was not accepted. Nothing of it was sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendError {
    /// There is no room now. Wait for the handle to be ready, then try again.
    BackPressured,
    /// Retrying cannot help. Split the message, or raise `max_message` on both ends.
    #[non_exhaustive]
    TooLarge {
        /// The message's size in bytes.
        len: usize,
        /// The limit.
        len_max: usize,
    },
    /// The process could not allocate the memory for it. A later or a smaller one may succeed.
    #[non_exhaustive]
    OutOfMemory {
        /// The bytes that were needed.
        len: usize,
    },
    /// Another publisher of this node has a loan open. Send or drop that first.
    LoanOpen,
    /// The value cannot be encoded by its schema's codec.
    Unencodable,
    /// The stream has ended. Make a new publisher.
    Closed,
    /// A relay was given a position that its stream has passed.
    OutOfOrder,
    /// A relay was given a topic that is not valid.
    InvalidTopic,
    /// A relay has its limit of open streams or of topics.
    Full,
}

impl SendError {
    /// Refuses `len` if it is over `len_max`.
    #[inline]
    pub(crate) fn check_len(len: usize, len_max: usize) -> Result<(), Self> {
        if len > len_max {
            Err(Self::TooLarge { len, len_max })
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TooLarge { len, len_max } => return f.write_str(&too_large(*len, *len_max)),
            Self::OutOfMemory { len } => return OutOfMemory(*len).fmt(f),
            Self::BackPressured => "no room: the receiver is behind; wait, then try again",
            Self::LoanOpen => "another loan is open on this node; send or drop it first",
            Self::Unencodable => "the value cannot be encoded by its schema's codec",
            Self::Closed => "the stream has ended; make a new publisher",
            Self::OutOfOrder => "the stream is past that position; send its messages in order",
            Self::InvalidTopic => "the topic is not valid; write words with a dot between them",
            Self::Full => "the relay has its limit of open streams or of topics; use a second",
        })
    }
}

impl std::error::Error for SendError {}

impl From<SendError> for Error {
    fn from(error: SendError) -> Self {
        let kind = match error {
            SendError::BackPressured | SendError::OutOfMemory { .. } => ErrorKind::Exhausted,
            SendError::TooLarge { .. } => ErrorKind::TooLarge,
            SendError::LoanOpen => ErrorKind::InUse,
            SendError::Unencodable => ErrorKind::Codec,
            SendError::Closed => ErrorKind::Closed,
            SendError::OutOfOrder | SendError::InvalidTopic => ErrorKind::Invalid,
            SendError::Full => ErrorKind::Exhausted,
        };
        Self::new(kind, error.to_string())
    }
}

impl From<OutOfMemory> for SendError {
    fn from(OutOfMemory(len): OutOfMemory) -> Self {
        Self::OutOfMemory { len }
    }
}

impl From<OutOfMemory> for Error {
    fn from(cause: OutOfMemory) -> Self {
        SendError::from(cause).into()
    }
}

/// Why a message of `len` bytes was passed over by a receiver whose limit is `len_max`.
#[cold]
pub(crate) fn passed_over(len: usize, len_max: usize) -> Error {
    match SendError::check_len(len, len_max) {
        Ok(()) => OutOfMemory(len).into(),
        Err(too_large) => too_large.into(),
    }
}

fn too_large(len: usize, len_max: usize) -> String {
    format!(
        "a message of {len} bytes is over the limit of {len_max}; \
         split it, or raise `?max_message=` on both ends, up to 1GiB"
    )
}

/// Why a request ended without a reply. It is never retried behind the caller's back.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallError {
    /// No server saw the request, so it is safe to send again.
    NeverSent(Error),
    /// The server may or may not have acted on it: the deadline passed or the server was lost.
    OutcomeUnknown(Error),
    /// The server answered with this error. That includes dropping the request's `Reply` and
    /// answering with something unsendable, so only the server's own words say whether it acted.
    Failed(String),
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NeverSent(cause) => write!(f, "request never sent: {cause}"),
            Self::OutcomeUnknown(cause) => write!(f, "request's outcome unknown: {cause}"),
            Self::Failed(reason) => write!(f, "the server answered with an error: {reason}"),
        }
    }
}

impl std::error::Error for CallError {}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        let kind = match &error {
            CallError::NeverSent(cause) | CallError::OutcomeUnknown(cause) => cause.kind,
            CallError::Failed(_) => ErrorKind::Refused,
        };
        Self::new(kind, error.to_string())
    }
}

/// Words a peer's nonsense.
pub(crate) fn protocol(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, cause.to_string())
}
