//! Counters: single-writer words in a mapped file, one row for each stream and each peer.

use std::fs::File;
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::runtime::lock;

/// Rows past this many still count, but in private memory.
const ROWS: usize = 16_384;
const WORDS_PER_ROW: usize = 32;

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
    /// Requests for repair sent.
    NaksSent,
    /// Requests for repair received.
    NaksReceived,
    /// Packets sent again.
    Repairs,
    /// Packets received more than once.
    Duplicates,
    /// Datagrams that were not ours.
    Foreign,
}

type Words = [AtomicU64; WORDS_PER_ROW];

struct Table {
    map: MmapRaw,
    free: Mutex<FreeRows>,
}

#[derive(Default)]
struct FreeRows {
    returned: Vec<usize>,
    ever_used: usize,
}

/// One context's table of rows.
#[derive(Clone)]
pub struct Counters(Arc<Table>);

impl Counters {
    /// Maps an empty table. Memory is spent only on rows in use.
    pub fn new() -> io::Result<Self> {
        let file = File::from(memfd_create("verbus-counters", MemfdFlags::CLOEXEC)?);
        file.set_len((ROWS * size_of::<Words>()) as u64)?;
        Ok(Self(Arc::new(Table {
            map: MmapRaw::map_raw(&file)?,
            free: Mutex::default(),
        })))
    }

    /// A row of zeros, which returns to the table when its last clone is dropped.
    pub fn row(&self) -> Row {
        let mut free = lock(&self.0.free);
        let unused = (free.ever_used < ROWS).then_some(free.ever_used);
        let Some(index) = free.returned.pop().or(unused) else {
            return Row::private();
        };
        free.ever_used = free.ever_used.max(index + 1);
        // SAFETY: `index < ROWS`, so the row is inside the page-aligned mapping.
        let words = unsafe { &*self.0.map.as_mut_ptr().cast::<Words>().add(index) };
        words.iter().for_each(|word| word.store(0, Relaxed));
        Row {
            words: words.into(),
            _home: Arc::new(Home::Table(Arc::clone(&self.0), index)),
        }
    }
}

enum Home {
    Table(Arc<Table>, usize),
    Private(Box<Words>),
}

impl Drop for Home {
    fn drop(&mut self) {
        if let Self::Table(table, index) = self {
            lock(&table.free).returned.push(*index);
        }
    }
}

/// The counters of one stream or peer. Each word has one writer at a time, so counting is a
/// plain load and store.
#[derive(Clone)]
pub struct Row {
    words: NonNull<Words>,
    _home: Arc<Home>,
}

// SAFETY: a `Row` is a shared reference to atomics that `_home` keeps alive.
unsafe impl Send for Row {}
// SAFETY: as above.
unsafe impl Sync for Row {}

impl Row {
    /// A row in no table.
    pub fn private() -> Self {
        let home = Arc::new(Home::Private(Box::default()));
        let Home::Private(words) = &*home else {
            unreachable!("made just above")
        };
        Self {
            words: NonNull::from(&**words),
            _home: home,
        }
    }

    /// Adds to a total.
    #[inline]
    pub fn add(&self, counter: Counter, amount: u64) {
        self.set(counter, self.get(counter).wrapping_add(amount));
    }

    /// Sets a level, or a total that the caller keeps.
    #[inline]
    pub fn set(&self, counter: Counter, value: u64) {
        self.word(counter).store(value, Relaxed);
    }

    /// Reads a word, from any thread.
    #[inline]
    pub fn get(&self, counter: Counter) -> u64 {
        self.word(counter).load(Relaxed)
    }

    #[inline]
    fn word(&self, counter: Counter) -> &AtomicU64 {
        // SAFETY: `_home` keeps the words alive, and they are only ever shared.
        unsafe { &self.words.as_ref()[counter as usize] }
    }
}

impl std::fmt::Debug for Row {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Row").finish_non_exhaustive()
    }
}
