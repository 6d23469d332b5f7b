//! Snapshots of counters.

use crate::counters::{Counter, Row};
use crate::events::{Peer, Role};

/// Declares each field of [`Stats`] beside the counter that it reads.
macro_rules! stats {
    ($($(#[$doc:meta])+ $field:ident = $counter:ident;)+) => {
        /// The counters of one stream, subscriber, client or server, or of one of its peers.
        ///
        /// Messages are counted without a peer; lag, frames and repairs for each peer.
        #[derive(Debug, Clone, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            /// What our end is.
            pub role: Role,
            /// Its stream id, patterns or service.
            pub name: String,
            /// The peer that these counters are about, if they are not the endpoint's own.
            pub peer: Option<Peer>,
            $($(#[$doc])+ pub $field: u64,)+
        }

        impl Stats {
            pub(crate) fn read(label: &Label, row: &Row) -> Self {
                let Label { role, name, peer } = label.clone();
                Self { role, name, peer, $($field: row.get(Counter::$counter),)+ }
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
    /// Sends refused for want of room.
    back_pressured = BackPressured;
    /// Messages that a subscriber has yet to take, sampled four times a second.
    lag = Lag;
    /// Messages reported as gaps.
    lost = Lost;
    /// Connections made to replace one that was lost.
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
    /// Requests for repair sent.
    naks_sent = NaksSent;
    /// Requests for repair received.
    naks_received = NaksReceived;
    /// Packets sent again.
    repairs = Repairs;
    /// Packets received more than once.
    duplicates = Duplicates;
    /// Datagrams that were not ours.
    foreign = Foreign;
}

/// Whose a row of counters is.
#[derive(Debug, Clone)]
pub(crate) struct Label {
    pub role: Role,
    pub name: String,
    pub peer: Option<Peer>,
}
