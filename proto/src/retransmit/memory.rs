//! The memory of a connection's windows, which an idle connection does without.

use std::collections::VecDeque;

use super::buffer::{PacketBytes, PacketEntry};
use super::receive_window::{GAPS_MAX, Gap};

/// What a [`Connection`](super::Connection) needs while frames are in flight either way.
#[derive(Debug)]
pub struct WindowMemory<T, B> {
    pub(super) bytes: B,
    pub(super) entries: VecDeque<PacketEntry>,
    pub(super) retransmits: VecDeque<u64>,
    pub(super) slots: Box<[Option<T>]>,
    pub(super) gaps: VecDeque<Gap>,
}

impl<T, B: PacketBytes> WindowMemory<T, B> {
    /// `bytes` is the retransmit buffer: a power of two that holds a few packets at least. The rest
    /// has room for `window` frames, also a power of two, and grows if a window needs more.
    pub fn new(bytes: B, window: usize) -> Self {
        assert!(bytes.len().is_power_of_two() && window.is_power_of_two());
        Self {
            bytes,
            entries: VecDeque::with_capacity(window),
            retransmits: VecDeque::with_capacity(window),
            slots: (0..window).map(|_| None).collect(),
            gaps: VecDeque::with_capacity(GAPS_MAX.min(window)),
        }
    }

    pub(super) fn none() -> Self {
        Self {
            bytes: B::default(),
            entries: VecDeque::new(),
            retransmits: VecDeque::new(),
            slots: Box::default(),
            gaps: VecDeque::new(),
        }
    }

    /// The retransmit buffer, whose contents do not matter.
    pub fn bytes(&mut self) -> &mut B {
        &mut self.bytes
    }
}
