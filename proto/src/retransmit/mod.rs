//! Reliable delivery over datagrams that may be lost, duplicated or reordered.
//!
//! A send window keeps sent packets in a bounded retransmit buffer. A receive window puts packets
//! in order and sends NAKs for those that are missing. [`Connection`] builds a two-way link from
//! the two, and [`group`] a stream to many receivers.
//!
//! Each state machine takes packets in through `receive`, sends them through `transmit`, and says
//! in `due` when `transmit` must next be called. Internally, packets are numbered from 0. On the
//! wire they start at a number that the sender chose, and wrap.

mod buffer;
mod congestion;
mod connection;
pub mod group;
mod limits;
mod memory;
pub mod packet;
mod receive_window;
mod send_window;
mod timers;

pub use buffer::PacketBytes;
pub use connection::{CloseReason, Connection};
pub use limits::{Exceeded, Host, Limits, PeerAddress, Quota, RateLimiter};
pub use memory::WindowMemory;
pub use timers::QUIET_MAX;

/// Where packets go. It returns `false` if it has no room, and is then offered the packet again.
pub trait PacketSink: FnMut(&mut [u8]) -> bool {}

impl<F: FnMut(&mut [u8]) -> bool> PacketSink for F {}

/// Totals for one end of a connection or a stream.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stats {
    /// Packets of any kind sent.
    pub sent: u64,
    /// Those that held a frame, new or retransmitted.
    pub frames_sent: u64,
    /// Packets received that held a frame.
    pub frames_received: u64,
    /// NAKs sent.
    pub naks_sent: u64,
    /// NAKs received.
    pub naks_received: u64,
    /// Packets sent again.
    pub repairs: u64,
    /// Packets received more than once.
    pub duplicates: u64,
}

impl Stats {
    /// Offers a packet to the sink, and counts it if it is taken.
    #[inline]
    fn send(&mut self, sink: &mut impl PacketSink, packet: &mut [u8]) -> bool {
        let taken = sink(packet);
        self.sent += u64::from(taken);
        taken
    }
}

/// Converts a number on the wire to an offset from `first`. `None` if it lies before that.
#[inline]
fn relative(number: u64, first: u64) -> Option<u64> {
    // The bound leaves room to add to the result without overflow.
    Some(number.wrapping_sub(first)).filter(|count| *count < 1 << 62)
}
