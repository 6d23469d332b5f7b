//! Counters as users read them.

use crate::events::{Peer, Role};
use crate::stats::{Counter, Values};

/// Declares each field of [`Stats`] beside the counter that it reads.
macro_rules! stats {
    ($($(#[$doc:meta])+ $field:ident = $counter:ident;)+) => {
        /// The counters of one stream, subscriber, client or server, or of one of its peers.
        ///
        /// An endpoint's are totals that include its peers, past and present, and so never fall. Its
        /// `lag` is the largest of theirs. A stream's messages are the same for all its
        /// subscribers, and are counted only on the publisher's own.
        #[derive(Debug, Clone, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            /// Tells this endpoint or peer from all others of its process, past or present.
            pub id: u64,
            /// The node's address, without its options.
            pub address: String,
            /// The node's `?name=`.
            pub node: Option<String>,
            /// What our end is.
            pub role: Role,
            /// Its stream id, patterns or service. A node's second of a kind has ` #2` after it.
            pub name: String,
            /// A server's lane.
            pub lane: Option<u16>,
            /// The peer that these counters are about, if they are not the endpoint's own.
            pub peer: Option<Peer>,
            $($(#[$doc])+ pub $field: u64,)+
        }

        impl Stats {
            pub(crate) fn new(id: u64, label: &Label, peer: Option<Peer>, values: &Values) -> Self {
                let Label { role, name, address, node, lane } = label.clone();
                Self {
                    id, address, node, role, name, lane, peer,
                    $($field: values[Counter::$counter as usize],)+
                }
            }
        }
    };
}

stats! {
    /// Messages, requests or replies accepted for sending.
    messages_sent = MessagesSent;
    /// Their payload bytes.
    bytes_sent = BytesSent;
    /// Messages, requests or replies handed to the application.
    messages_received = MessagesReceived;
    /// Their payload bytes.
    bytes_received = BytesReceived;
    /// Sends refused for want of room, and replies that had to wait for it.
    back_pressured = BackPressured;
    /// Messages that a subscriber has yet to take, sampled four times a second. The publisher's
    /// counters have it on every fabric, and the subscriber's on shared memory.
    lag = Lag;
    /// Messages reported as gaps.
    lost = Lost;
    /// Connections that a subscriber or client made in place of one that was lost or ended.
    reconnects = Reconnects;
    /// Replies dropped because their request had already ended.
    late_replies = LateReplies;
    /// Frames or packets handed to the device or the kernel. Each holds one message or many.
    frames_sent = FramesSent;
    /// Frames or packets taken from it.
    frames_received = FramesReceived;
    /// RDMA sends whose bytes went inside the work request.
    inline_sends = InlineSends;
    /// Frames fetched by RDMA READ.
    remote_reads = RemoteReads;
    /// RDMA sends that found no receive posted. Credits keep this at 0.
    receiver_not_ready = ReceiverNotReady;
    /// Retransmission requests (NAKs) sent.
    naks_sent = NaksSent;
    /// Retransmission requests (NAKs) received.
    naks_received = NaksReceived;
    /// Packets sent again.
    repairs = Repairs;
    /// Packets received more than once.
    duplicates = Duplicates;
    /// Datagrams that were not ours.
    foreign = Foreign;
    /// Requests that the server dropped, since their deadline passed before it read them.
    expired = Expired;
    /// Bytes of payloads over 8 KiB that verbus copied with the CPU. The kernel's copies do not count.
    bytes_copied = BytesCopied;
    /// Gets that this end started, and that succeeded. Each of a batch counts.
    gets = Gets;
    /// The same for puts.
    puts = Puts;
    /// The bytes that they moved.
    bytes_transferred = BytesTransferred;
}

/// Which endpoint a row of counters belongs to.
#[derive(Debug, Clone)]
pub(crate) struct Label {
    pub role: Role,
    pub name: String,
    pub address: String,
    pub node: Option<String>,
    pub lane: Option<u16>,
}
