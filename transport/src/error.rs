//! The errors of sending and calling, beside the general [`Error`].

use std::fmt;

pub use verbus_proto::error::{Error, ErrorKind, Result};
use verbus_proto::memory::OutOfMemory;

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
    /// The header that goes beside a span is over 256 bytes.
    HeaderTooLong,
    /// A relay was given a subscriber that receives into regions.
    HasReceives,
}

impl SendError {
    /// Refuses a header that is too long to go beside a span.
    pub(crate) fn check_header(header: &[u8]) -> Result<(), Self> {
        let fits = header.len() <= verbus_proto::wire::bulk::USER_HEADER_MAX;
        fits.then_some(()).ok_or(Self::HeaderTooLong)
    }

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
            Self::HeaderTooLong => "a header is at most 256 bytes; put the rest in the region",
            Self::HasReceives => "the subscriber receives into regions; forward another",
        })
    }
}

impl std::error::Error for SendError {}

impl From<SendError> for Error {
    fn from(error: SendError) -> Self {
        let kind = match error {
            SendError::BackPressured | SendError::OutOfMemory { .. } => ErrorKind::Exhausted,
            SendError::TooLarge { .. } | SendError::HeaderTooLong => ErrorKind::TooLarge,
            SendError::LoanOpen | SendError::HasReceives => ErrorKind::InUse,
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
            CallError::NeverSent(cause) | CallError::OutcomeUnknown(cause) => cause.kind(),
            CallError::Failed(_) => ErrorKind::Refused,
        };
        Self::new(kind, error.to_string())
    }
}

/// Words a peer's nonsense.
pub(crate) fn protocol(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, cause.to_string())
}
