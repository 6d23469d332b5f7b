//! Where everything is in a ring's three files.
//!
//! The *data* file, which only the writer can change, holds a preamble, the topic table and the
//! ring. The *arena* is a file of its own, since a file that is sealed against writing cannot give
//! pages back. The *control* file holds what readers write. Where there are several, each has a
//! *cursor* file in place of its page of that, so that no other can move it.

use verbus_proto::wire::record::{Header, footprint};

/// The version of this layout. Peers that differ refuse each other.
pub const LAYOUT_VERSION: u64 = 3;

/// The most readers of one ring.
pub const READERS_MAX: usize = 64;

/// The topic table: its index, and 64 MiB of names. Only what is used takes memory.
pub const TOPIC_TABLE_LEN_MAX: usize = super::topics::INDEX_LEN + (64 << 20);

/// Each reader's part of the control file, which is a multiple of the page size.
pub(super) const SLOT_LEN: usize = match (cfg!(loom), cfg!(target_arch = "x86_64")) {
    (true, _) => 256,
    (_, true) => 4 << 10,
    _ => GRAIN,
};

/// A cache line.
pub(super) const LINE: u64 = 64;

/// The longest body that shares one line with its header.
pub(super) const SMALL_LEN_MAX: usize = LINE as usize - 8;

/// Kept free behind the slowest reader: for the cleared word, and for the records that the
/// writer must always be able to write.
pub(super) const SLACK: u64 = 4 * LINE;

/// Set in a header when the next record starts at the next word, and not at the next line.
pub(super) const MORE: u64 = 1 << 29;

/// The two header bits that tell even laps from odd ones, and both from zeros.
pub(super) const LAP_BITS: u64 = 3 << 30;

/// Parts of the data file are multiples of this, which is a multiple of every page size.
pub(super) const GRAIN: usize = 64 << 10;

/// The sizes of a ring, and its policy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Geometry {
    /// Bytes in the ring: a power of two.
    pub ring: usize,
    /// Bytes for the bodies that are too long for the ring. Only those in use take memory.
    pub arena: usize,
    /// Bytes for topic names, likewise.
    pub topics: usize,
    /// Whether the writer overtakes slow readers instead of waiting.
    pub lossy: bool,
}

impl Geometry {
    /// A ring of `ring` bytes for bodies of up to `len_max`, with `topics` bytes for names.
    pub fn new(ring: usize, len_max: usize, topics: usize, lossy: bool) -> Self {
        let arena = (2 * len_max + Self::ARENA_RINGS * ring).next_multiple_of(GRAIN);
        Self {
            ring,
            arena,
            topics: topics.next_multiple_of(GRAIN),
            lossy,
        }
    }

    /// The same, with `len` more bytes of arena.
    pub fn with_spare(self, len: usize) -> Self {
        let arena = self.arena + len.next_multiple_of(GRAIN);
        Self { arena, ..self }
    }

    /// Past two bodies, the arena in use is held to this many rings, so that it stays in cache.
    pub(super) const ARENA_RINGS: usize = 4;

    /// The longest body that goes in the ring itself.
    #[inline]
    pub(super) fn inline_len_max(&self) -> usize {
        self.ring / 4
    }

    /// How far a reader gets before it publishes its cursor, and a writer before it polls the
    /// cursors.
    #[inline]
    pub(super) fn step(&self) -> u64 {
        self.ring as u64 / 8
    }

    /// The lap bits of a header at `position`.
    #[inline]
    pub(super) fn lap(&self, position: u64) -> u64 {
        if position & self.ring as u64 == 0 {
            1 << 30
        } else {
            2 << 30
        }
    }
}

/// A word that the writer shares with all readers.
#[derive(Debug, Clone, Copy)]
pub(super) enum SharedWord {
    /// Lossy: positions before this may be overwritten.
    Overwritten,
    /// Lossy: the latest position record, where an overtaken reader goes on.
    Resume,
    /// How often an id in the topic table has been given another name.
    Renamings,
    /// Not zero while the writer is in burst mode, and readers should stay behind it.
    Burst,
    /// The bytes of all earlier bodies in the arena, plus those written of an announced one.
    Filled,
}

impl SharedWord {
    /// Its offset in the data file, after the geometry. Each has its own pair of lines.
    #[inline]
    pub(super) fn offset(self) -> usize {
        128 * (1 + self as usize)
    }
}

/// A word of the control file.
#[derive(Debug, Clone, Copy)]
pub(super) enum ControlWord {
    /// A bit for each reader that wants waking.
    Sleepers,
    /// Not zero while the writer wants waking.
    WriterAsleep,
    /// The number of the writer's next message, as of its last sample. Only for statistics.
    Head,
    /// One of three that the ring's users give a meaning to.
    #[cfg_attr(loom, allow(dead_code))]
    Spare(usize),
    /// How far a reader has read.
    Cursor(usize),
    /// The number of the next message that it will read.
    Sequence(usize),
    /// One more than the position where it starts, or zero until it is admitted.
    Start(usize),
}

impl ControlWord {
    /// The file's length.
    #[cfg_attr(loom, allow(dead_code))]
    pub(super) const LEN: usize = SLOT_LEN * (1 + READERS_MAX);

    /// Its offset.
    #[inline]
    pub(super) fn offset(self) -> usize {
        let slot = |slot: usize| SLOT_LEN * (1 + slot % READERS_MAX);
        match self {
            Self::Sleepers => 0,
            Self::WriterAsleep => 128,
            Self::Head => 136,
            Self::Spare(index) => 256 + 128 * (index % 3),
            Self::Cursor(reader) => slot(reader),
            Self::Sequence(reader) => slot(reader) + 8,
            Self::Start(reader) => slot(reader) + 16,
        }
    }
}

/// The first line at or after `position`.
#[inline(always)]
pub(super) fn line_up(position: u64) -> u64 {
    (position + LINE - 1) & !(LINE - 1)
}

/// Where the record after the one at `position` starts.
#[inline(always)]
pub(super) fn after(position: u64, header: Header) -> u64 {
    let end = position + footprint(header.body_len()) as u64;
    if header.0 & MORE == 0 {
        line_up(end)
    } else {
        end
    }
}

/// The body of a [`Kind::LARGE`](verbus_proto::wire::record::Kind::LARGE) record: offset in the arena,
/// then length and kind as 32 bits each.
pub(super) const DESCRIPTOR_LEN: usize = 16;

/// A longer one only announces that body. It ends with what [`SharedWord::Filled`] counts from.
pub(super) const ANNOUNCEMENT_LEN: usize = DESCRIPTOR_LEN + 8;
