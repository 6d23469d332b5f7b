//! What a node tells its application besides data.

use std::fmt;
use std::time::SystemTime;

use crate::error::Error;

/// Names one run of one publisher. A publisher that restarts has a new one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StreamId(pub(crate) u64);

impl StreamId {
    pub(crate) fn random() -> Self {
        Self(random_id())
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

/// A number, never 0, that no other process or host will pick.
pub(crate) fn random_id() -> u64 {
    let mut bytes = [0; 8];
    // Early in boot the kernel may have none to give, and the time will do.
    let _ = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::NONBLOCK);
    let time = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_nanos() as u64;
    (u64::from_ne_bytes(bytes) ^ time).max(1)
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
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.role, self.remote)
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
    /// A subscriber has read a stream to its end.
    StreamEnded(StreamId),
    /// A subscriber's publisher has come back as a new stream, counting from the start.
    #[non_exhaustive]
    Restarted {
        /// The stream that it had.
        previous: StreamId,
        /// The new one.
        stream: StreamId,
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
            Self::StreamEnded(stream) => write!(f, "stream {stream} ended"),
            Self::Restarted { previous, stream } => {
                write!(f, "publisher restarted: stream {stream} follows {previous}")
            }
            Self::Joined { group, interface } => write!(f, "joined {group} through {interface}"),
            Self::Warning(cause) => write!(f, "{cause}"),
            Self::Overflow(count) => write!(f, "{count} events were not read in time"),
        }
    }
}
