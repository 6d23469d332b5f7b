//! One row of counters, as its writer sees it.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::layout::Words;
use super::table::RowOwner;

/// A word of a row. The numbers are part of the file's format: append, never reorder.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Counter {
    /// Messages, requests or replies accepted for sending.
    MessagesSent,
    /// Their payload bytes.
    BytesSent,
    /// Messages, requests or replies handed to the application.
    MessagesReceived,
    /// Their payload bytes.
    BytesReceived,
    /// Sends refused for want of room.
    BackPressured,
    /// Messages that the peer has yet to take: a level, not a total.
    Lag,
    /// Messages reported as gaps.
    Lost,
    /// Connections made after the first.
    Reconnects,
    /// Replies that came after their request had ended.
    LateReplies,
    /// Frames or packets handed to the device or the kernel.
    FramesSent,
    /// Frames or packets taken from it.
    FramesReceived,
    /// Frames sent inside the work request.
    InlineSends,
    /// Frames fetched by RDMA READ.
    RemoteReads,
    /// Sends that found no receive posted. Anything but zero is a bug.
    ReceiverNotReady,
    /// Retransmission requests (NAKs) sent.
    NaksSent,
    /// Retransmission requests (NAKs) received.
    NaksReceived,
    /// Packets sent again.
    Repairs,
    /// Packets received more than once.
    Duplicates,
    /// Datagrams that were not ours.
    Foreign,
    /// Requests whose deadline passed before the server read them.
    Expired,
    /// Payload bytes of large messages that verbus copied with the CPU.
    BytesCopied,
    /// Gets that we started, and that succeeded.
    Gets,
    /// The same for puts.
    Puts,
    /// The bytes that they moved.
    BytesTransferred,
}

/// The counters of one stream or peer. Each word has one writer at a time, so counting is a
/// plain load and store.
#[derive(Clone)]
pub struct Row {
    pub(super) words: NonNull<Words>,
    pub(super) owner: Arc<RowOwner>,
}

// SAFETY: a `Row` is a shared reference to atomics that `owner` keeps alive.
unsafe impl Send for Row {}
// SAFETY: as above.
unsafe impl Sync for Row {}

impl Row {
    pub(super) fn new(owner: RowOwner) -> Self {
        let owner = Arc::new(owner);
        Self {
            words: owner.words().into(),
            owner,
        }
    }

    /// Counts a message accepted for sending.
    #[inline]
    pub(crate) fn count_sent(&self, bytes: usize) {
        self.add_each([
            (Counter::MessagesSent, 1),
            (Counter::BytesSent, bytes as u64),
        ]);
    }

    /// Counts messages handed to the application.
    #[inline]
    pub(crate) fn count_received(&self, messages: usize, bytes: usize) {
        self.add_each([
            (Counter::MessagesReceived, messages as u64),
            (Counter::BytesReceived, bytes as u64),
        ]);
    }

    /// Adds to a total.
    #[inline]
    pub fn add(&self, counter: Counter, amount: u64) {
        self.add_each([(counter, amount)]);
    }

    /// Adds to several totals, and finds the row only once.
    #[inline(always)]
    pub(crate) fn add_each<const N: usize>(&self, amounts: [(Counter, u64); N]) {
        let words = self.words();
        for (counter, amount) in amounts {
            let word = &words[counter as usize];
            word.store(word.load(Relaxed).wrapping_add(amount), Relaxed);
        }
    }

    /// Sets a level, or a total that the caller keeps.
    #[inline]
    pub fn set(&self, counter: Counter, value: u64) {
        self.words()[counter as usize].store(value, Relaxed);
    }

    /// Reads a word, from any thread.
    #[inline]
    pub fn get(&self, counter: Counter) -> u64 {
        self.words()[counter as usize].load(Relaxed)
    }

    #[inline]
    pub(super) fn words(&self) -> &Words {
        // SAFETY: `owner` keeps the words alive, and they are only ever shared.
        unsafe { self.words.as_ref() }
    }
}

impl std::fmt::Debug for Row {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Row").finish_non_exhaustive()
    }
}
