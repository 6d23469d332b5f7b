//! The sync mark, which says how far the segments have been synced. With it, start-up tells a torn
//! tail from damage, and a segment that retention deleted from one that is missing.
//!
//! It is written after each sync and before that is confirmed, so it never claims too much. Syncing
//! it as well would double a confirmation's latency, so that is done about once a second. The file
//! has two slots, and the one that was synced last is not written to.

use std::fs::File;
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use super::catalogue::Progress;
use super::disk::{Access, Appender, Disk, DiskFile};
use super::encoding::{Decoder, Encoder, NUMBER_LIMIT, Tag, invalid, state_of};

pub const NAME: &str = "archive.synced";
const TAG: Tag = *b"vbsynced";
const SLOT_LEN: u64 = 48 << 10;
/// As many as fit a slot with room to spare.
pub const STREAMS_MAX: usize = 1024;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Mark {
    /// The folder's id.
    pub id: u64,
    /// Retention has deleted the segments before this one.
    pub oldest: u64,
    /// This segment is synced up to `len`, and those before it wholly.
    pub segment: u64,
    pub len: u64,
    /// The streams that changed last, if that was after the state file.
    pub streams: Vec<Progress>,
}

pub struct MarkFile {
    file: Arc<dyn DiskFile>,
    /// Higher in the slot that was written later.
    serial: u64,
    slot: u64,
    pub is_synced: bool,
}

impl MarkFile {
    /// Also returns the latest mark, if either slot is whole.
    pub fn open(disk: &dyn Disk) -> io::Result<(Self, Option<Mark>)> {
        let file = disk.open(NAME, Access::Write)?;
        // It takes its room now, since deleting segments from a full disk needs it.
        let len = file.size()?;
        let zeros = vec![0; (2 * SLOT_LEN).saturating_sub(len) as usize];
        Appender(Arc::clone(&file), len).write_all(&zeros)?;
        file.sync()?;
        let latest = read_latest(&*file);
        let (serial, slot) = (latest.as_ref()).map_or((0, 0), |((it, _), slot)| (*it, slot ^ 1));
        let file = Self {
            file,
            serial,
            slot,
            is_synced: true,
        };
        Ok((file, latest.map(|((_, mark), _)| mark)))
    }

    pub fn write(&mut self, mark: &Mark) -> io::Result<()> {
        (self.serial, self.is_synced) = (self.serial.wrapping_add(1), false);
        let mut output = Encoder::new(&self.file, self.slot * SLOT_LEN, TAG)?;
        output.words([self.serial, mark.id, mark.oldest, mark.segment, mark.len])?;
        output.count(mark.streams.len())?;
        for it in &mark.streams {
            output.words([it.stream, it.scope, it.first, it.next, it.state as u64])?;
        }
        output.finish().map(drop)
    }

    pub fn sync(&mut self) -> io::Result<()> {
        if !self.is_synced {
            self.file.sync()?;
            (self.slot, self.is_synced) = (self.slot ^ 1, true);
        }
        Ok(())
    }
}

/// The numbers of the segments that an archive's folder must have, if it says. It may be in use.
pub fn kept_segments(folder: &Path) -> Option<RangeInclusive<u64>> {
    let ((_, mark), _) = read_latest(&File::open(folder.join(NAME)).ok()?)?;
    Some(mark.oldest.max(1)..=mark.segment)
}

/// Also returns its serial number and its slot.
fn read_latest(file: &dyn DiskFile) -> Option<((u64, Mark), u64)> {
    let marks = (0..2).filter_map(|slot| Some((read(file, slot).ok()?, slot)));
    marks.max_by_key(|((serial, _), _)| *serial)
}

fn read(file: &dyn DiskFile, slot: u64) -> io::Result<(u64, Mark)> {
    let mut input = Decoder::new(file, slot * SLOT_LEN, TAG)?;
    let [serial, id, oldest, segment, len] = input.words()?;
    let mut streams = Vec::new();
    for _ in 0..input.count()?.min(STREAMS_MAX as u64) {
        let [stream, scope, first, next, state] = input.words()?;
        let state = state_of(state)?;
        streams.push(Progress {
            stream,
            scope,
            first,
            next,
            state,
        });
    }
    input.finish()?;
    if oldest.max(segment) >= NUMBER_LIMIT {
        return Err(invalid("a segment's number is wrong"));
    }
    Ok((
        serial,
        Mark {
            id,
            oldest,
            segment,
            len,
            streams,
        },
    ))
}
