//! The counters' file: a header, then the rows, then a label for each that says whose it is.
//!
//! Everything is a 64-bit word in the host's byte order. A row's words change at any time. The
//! rest changes only while [`Header::generation`] is odd, so a reader that sees one even value
//! before and after its copy has whole labels, and has each departed peer counted exactly once.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memmap2::{MmapOptions, MmapRaw};
use verbus_mempool::fork::Withheld;

use crate::events::{Peer, Role, StreamId};
use crate::stats::Label;

pub(super) const MAGIC: u64 = u64::from_le_bytes(*b"verbusCT");

/// Changes when a word moves or changes its meaning. A new counter in a spare word is no change.
pub(super) const VERSION: u64 = 3;

/// Rows past this many still count, but in private memory. A client or a subscriber takes two.
pub(super) const ROWS: usize = 65_536;

pub(super) type Words = [AtomicU64; 32];

/// The first two words keep their place in every version.
#[repr(C, align(4096))]
pub(super) struct Header {
    pub magic: AtomicU64,
    pub version: AtomicU64,
    pub generation: AtomicU64,
    /// No row from this one on has ever been used.
    pub rows_used: AtomicU64,
    /// Rows now in private memory.
    pub rows_missing: AtomicU64,
    pub command: Text<9>,
}

/// What a row is, as [`RowLabel::state`] has it.
pub(super) mod state {
    /// Free, or not yet anybody's.
    pub const HIDDEN: u64 = 0;
    pub const ENDPOINT: u64 = 1;
    pub const PEER: u64 = 2;
    /// The peer has left, but its row may still be counting.
    pub const LEAVING: u64 = 3;
}

/// The order is part of the format.
const ROLES: [Role; 4] = [
    Role::Publisher,
    Role::Subscriber,
    Role::Server,
    Role::Client,
];

/// Marks a peer in shared memory.
const IS_SHM: u64 = 1 << 8;

#[repr(C)]
pub(super) struct RowLabel {
    pub state: AtomicU64,
    /// Counts up, and is never reused.
    pub id: AtomicU64,
    /// The id of the endpoint that a peer's row adds to.
    pub endpoint: AtomicU64,
    /// An endpoint's role, or a peer's with [`IS_SHM`].
    role: AtomicU64,
    /// One more than a server's lane, or a peer's stream. Zero for none.
    detail: AtomicU64,
    /// An endpoint's name, or a peer's end of the connection.
    first: Text<33>,
    /// An endpoint's address, or our end.
    second: Text<26>,
    /// The name of an endpoint's node, or of a peer's.
    node: Text<8>,
    /// The totals of an endpoint's peers that have left.
    pub departed: Words,
}

#[repr(C)]
pub(super) struct Layout {
    pub header: Header,
    pub rows: [Words; ROWS],
    pub labels: [RowLabel; ROWS],
}

const _: () = assert!(size_of::<RowLabel>() == 832 && size_of::<Layout>() == 4096 + ROWS * 1088);

impl RowLabel {
    pub fn write_endpoint(&self, label: &Label) {
        self.write(
            label.role,
            label.lane.map_or(0, |lane| u64::from(lane) + 1),
            &label.name,
            &label.address,
        );
        self.node.write(label.node.as_deref().unwrap_or_default());
    }

    pub fn write_peer(&self, peer: &Peer) {
        self.write(
            peer.role,
            peer.stream.map_or(0, StreamId::get),
            &peer.remote,
            &peer.local,
        );
        (self.role).fetch_or(IS_SHM * u64::from(peer.is_shm), Relaxed);
        self.node.write(peer.name.as_deref().unwrap_or_default());
    }

    fn write(&self, role: Role, detail: u64, first: &str, second: &str) {
        let role = ROLES.iter().position(|known| *known == role);
        self.role
            .store(role.map_or(u64::MAX, |role| role as u64), Relaxed);
        self.detail.store(detail, Relaxed);
        self.first.write(first);
        self.second.write(second);
    }

    pub fn read_endpoint(&self) -> Option<Label> {
        let lane = self.detail.load(Relaxed).checked_sub(1);
        Some(Label {
            role: self.role()?,
            name: self.first.read(),
            address: self.second.read(),
            node: self.node(),
            lane: lane.and_then(|lane| lane.try_into().ok()),
        })
    }

    pub fn read_peer(&self) -> Option<Peer> {
        Some(Peer {
            role: self.role()?,
            remote: self.first.read(),
            local: self.second.read(),
            stream: Some(self.detail.load(Relaxed))
                .filter(|id| *id != 0)
                .map(StreamId),
            name: self.node(),
            is_shm: self.role.load(Relaxed) & IS_SHM != 0,
        })
    }

    fn node(&self) -> Option<String> {
        Some(self.node.read()).filter(|name| !name.is_empty())
    }

    fn role(&self) -> Option<Role> {
        ROLES
            .get(usize::try_from(self.role.load(Relaxed) & !IS_SHM).ok()?)
            .copied()
    }
}

/// UTF-8 up to the first zero byte. What does not fit is cut.
#[repr(C)]
pub(super) struct Text<const WORDS: usize>([AtomicU64; WORDS]);

impl<const WORDS: usize> Text<WORDS> {
    pub fn write(&self, text: &str) {
        let mut bytes = text.bytes();
        for word in &self.0 {
            let next = std::array::from_fn(|_| bytes.next().unwrap_or(0));
            word.store(u64::from_ne_bytes(next), Relaxed);
        }
    }

    /// Whatever the bytes are, the result is safe to print on a terminal.
    pub fn read(&self) -> String {
        let bytes = self
            .0
            .iter()
            .flat_map(|word| word.load(Relaxed).to_ne_bytes());
        let bytes: Vec<u8> = bytes.take_while(|byte| *byte != 0).collect();
        String::from_utf8_lossy(&bytes).replace(char::is_control, "\u{fffd}")
    }
}

/// A counters' file in memory.
pub(super) struct Mapped {
    _withheld: Withheld,
    map: MmapRaw,
}

impl Mapped {
    /// # Safety
    /// `file` is at least as long as a [`Layout`], and sealed against shrinking. Unless
    /// `is_writable`, the result is used only for relaxed loads, which read-only memory allows.
    pub unsafe fn new(file: &File, is_writable: bool) -> io::Result<Self> {
        let mut options = MmapOptions::new();
        options.len(size_of::<Layout>());
        let map = if is_writable {
            options.map_raw(file)
        } else {
            options.map_raw_read_only(file)
        };
        Self::withhold(map?)
    }

    fn withhold(map: MmapRaw) -> io::Result<Self> {
        // SAFETY: the mapping is dropped after this, and any bytes are valid in it.
        let _withheld = unsafe { Withheld::new(map.as_mut_ptr(), map.len(), None) }?;
        Ok(Self { _withheld, map })
    }

    /// A table of zeros that no other process can map.
    pub fn private() -> io::Result<Self> {
        let map = MmapOptions::new().len(size_of::<Layout>()).map_anon()?;
        Self::withhold(map.into())
    }
}

impl std::ops::Deref for Mapped {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        // SAFETY: the mapping is page-aligned and stays a `Layout` long. That is nothing but
        // atomics, so any bytes are valid, and another process may change them.
        unsafe { &*self.map.as_ptr().cast() }
    }
}
