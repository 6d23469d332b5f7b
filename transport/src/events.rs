//! What a node tells its application besides data.

use std::fmt;
use std::str::FromStr;

use verbus_proto::stream::Origin;
use verbus_proto::wire::session::mirrored_stream;

use crate::error::{Error, ErrorKind};
use crate::util::random_id;

/// Names one run of one publisher. A publisher that restarts has a new one, unless it is a mirror.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StreamId(pub(crate) u64);

impl StreamId {
    /// An id that no other stream has.
    pub fn random() -> Self {
        Self(random_id())
    }

    /// The stream that every publisher with `?mirror=SESSION` sends. Relays that send under this id
    /// are its mirrors too.
    pub fn of_mirror(session: &str) -> Self {
        Self(mirrored_stream(session))
    }

    /// The id whose number [`StreamId::get`] gave, unless that is 0.
    #[inline]
    pub fn new(number: u64) -> Option<Self> {
        (number != 0).then_some(Self(number))
    }

    /// The id as a number, never 0.
    pub fn get(self) -> u64 {
        self.0
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// The id of a stream that a subscription has delivered, which is never 0.
#[inline(always)]
pub fn stream_of(origin: &Origin) -> StreamId {
    StreamId(origin.stream)
}

/// Names one message everywhere: at its publisher, behind a bridge, on a second path.
///
/// It displays and parses as the stream's id, a colon and the number: `00c0ffee00c0ffee:17`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Position {
    /// The message's stream.
    pub stream: StreamId,
    /// Its number, which counts from 0 across all the stream's topics.
    pub sequence: u64,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.stream, self.sequence)
    }
}

impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parsed = text.trim().split_once(':').and_then(|(stream, sequence)| {
            let stream = u64::from_str_radix(stream, 16)
                .ok()
                .filter(|_| stream.len() == 16);
            Some((StreamId::new(stream?)?, sequence.parse().ok()?))
        });
        let (stream, sequence) = parsed.ok_or_else(|| {
            let message = format!(
                "position {text:?} is not valid; write a stream's 16 hex digits, a colon and a \
                 number, as in 00c0ffee00c0ffee:17"
            );
            Error::new(ErrorKind::Invalid, message)
        })?;
        Ok(Self { stream, sequence })
    }
}

/// A subscriber that went without a goodbye, and lacks messages that were accepted.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct LostSubscriber {
    /// Who.
    pub peer: Peer,
    /// The messages, on whatever topics, that it never confirmed. It may have had the first few.
    pub undelivered: u64,
    /// Whether a wait for subscribers counted it.
    pub was_awaited: bool,
}

/// The part that an endpoint plays.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Sends a stream.
    Publisher,
    /// Receives streams.
    Subscriber,
    /// Answers requests.
    Server,
    /// Sends requests.
    Client,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Publisher => "publisher",
            Self::Subscriber => "subscriber",
            Self::Server => "server",
            Self::Client => "client",
        })
    }
}

/// The other end of a connection.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Peer {
    /// What the peer is.
    pub role: Role,
    /// Its `HOST:PORT`. On shared memory it is a label with its process id, and a UD end that has
    /// no port is `HOST/qpN`. An XRC listener gives the ports of its connection back to the dialler.
    pub remote: String,
    /// Our end of the connection, in the same form.
    pub local: String,
    /// Its stream, if it is a publisher.
    pub stream: Option<StreamId>,
    /// Its node's `?name=`, which is the peer's own word and no proof of who it is.
    pub name: Option<String>,
    /// Whether its messages go through shared memory: on `shm://`, or by `?local=shm`. With the
    /// latter, `remote` and `local` are the ends of the network connection by which it came.
    pub is_shm: bool,
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => write!(f, "{} {name} ({})", self.role, self.remote),
            None => write!(f, "{} {}", self.role, self.remote),
        }?;
        // A process id says as much.
        match self.is_shm && !self.remote.starts_with("pid ") {
            true => f.write_str(" via shm"),
            false => Ok(()),
        }
    }
}

/// Something that happened to a node's connections. It displays as a line for a log.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A peer connected.
    PeerUp(Peer),
    /// A peer left or was lost.
    #[non_exhaustive]
    PeerDown {
        /// Who.
        peer: Peer,
        /// Why, where more is known than that the connection closed.
        cause: Option<Error>,
    },
    /// A subscriber is alive but has fallen behind. Reported again only after it has caught up.
    #[non_exhaustive]
    SlowPeer {
        /// Who.
        peer: Peer,
        /// By how many messages.
        lag: u64,
    },
    /// Under `slow=block`, a subscriber went without a goodbye before it had confirmed everything.
    #[non_exhaustive]
    SubscriberLost {
        /// Who.
        peer: Peer,
        /// The messages that it had not confirmed by then.
        undelivered: u64,
    },
    /// A subscriber has read a stream to its end.
    StreamEnded(StreamId),
    /// A subscriber's publisher has come back as a new stream, counting from the start. Where an
    /// address has several, that is the same program on the same host, with the same first topic.
    #[non_exhaustive]
    Restarted {
        /// The stream that it had.
        previous: StreamId,
        /// The new one.
        stream: StreamId,
    },
    /// A subscriber has lost one of a stream's mirrors, and the stream goes on. A mirror that closes
    /// is lost once another goes further.
    #[non_exhaustive]
    MirrorLost {
        /// The stream.
        stream: StreamId,
        /// How many mirrors are left.
        left: usize,
    },
    /// An error: a mirror has sent another message than the one that was delivered, or has reused a
    /// session that had ended. The subscriber ignores that mirror, and is no longer complete.
    #[non_exhaustive]
    MirrorConflict {
        /// The stream.
        stream: StreamId,
        /// Which mirror, and what it did. The kind is `Protocol` or, for a reuse, `InUse`.
        cause: Error,
    },
    /// A publisher or a subscriber is in its multicast group. It comes for each path, and again
    /// after a rejoin.
    #[non_exhaustive]
    Joined {
        /// The group, as `GROUP:PORT`.
        group: String,
        /// The interface that was named or chosen, with its address.
        interface: String,
    },
    /// Something went wrong that the node is working round, such as a failed connection attempt.
    /// A cause that persists is reported once.
    Warning(Error),
    /// This many events were discarded because nobody polled them.
    Overflow(u64),
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PeerUp(peer) => write!(f, "{peer} connected"),
            Self::PeerDown { peer, cause: None } => write!(f, "{peer} left"),
            Self::PeerDown {
                peer,
                cause: Some(cause),
            } => write!(f, "{peer} left: {cause}"),
            Self::SlowPeer { peer, lag } => write!(f, "{peer} is slow: {lag} messages behind"),
            Self::SubscriberLost { peer, undelivered } => {
                write!(f, "{peer} was lost with {undelivered} messages undelivered")
            }
            Self::StreamEnded(stream) => write!(f, "stream {stream} ended"),
            Self::Restarted { previous, stream } => {
                write!(f, "publisher restarted: stream {stream} follows {previous}")
            }
            Self::Joined { group, interface } => write!(f, "joined {group} through {interface}"),
            Self::MirrorLost { stream, left } => {
                write!(f, "stream {stream} lost a mirror, and has {left} left")
            }
            Self::Warning(cause) | Self::MirrorConflict { cause, .. } => write!(f, "{cause}"),
            Self::Overflow(count) => write!(f, "{count} events were not read in time"),
        }
    }
}
