//! Start-up: the state file, then the segments after it, of which the last may have a torn tail.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::{Arc, Mutex, RwLock};

use verbus::{Error, ErrorKind, Result};
use verbus_recording::{self as recording, ChunkReader, FileWriter, Index, Item, Items, folder};

use super::catalogue::{Catalogue, Gap};
use super::disk::{Access, Appender, Disk, DiskFile};
use super::index::OpenSegment;
use super::last::LastValues;
use super::mark::{self, Mark, MarkFile};
use super::syncer::Syncer;
use super::writer::Saved;
use super::{Store, Writer, lock, state, write};
use crate::Archive;

impl Writer {
    /// Opens a folder. All that it then has is synced, and in closed segments.
    pub fn open(disk: Box<dyn Disk>, settings: &Archive, now: u64) -> Result<Self> {
        // A predecessor that was killed may have left any name unsynced.
        let listed = MarkFile::open(&*disk)
            .and_then(|it| disk.sync().and(disk.list()).map(|names| (it, names)));
        let ((mark_file, mark), names) = listed.map_err(|cause| disk.error("", "open", cause))?;
        let mut numbers = Vec::from_iter(names.iter().filter_map(|name| folder::number(name)));
        numbers.sort_unstable();

        let (state, unusable) = match load_state(&*disk)? {
            Ok(state) => (Some(state), None),
            Err(cause) => (None, Some(cause)),
        };
        let mark = mark.filter(|mark| state.as_ref().is_none_or(|it| it.0.id == mark.id));
        let has_mark = mark.is_some();
        let mut mark = mark.unwrap_or_else(|| Mark {
            id: (state.as_ref()).map_or_else(|| RandomState::new().hash_one(now), |it| it.0.id),
            ..Mark::default()
        });
        let (mut catalogue, last, len) = state.unwrap_or_else(|| {
            let first = numbers.first().filter(|_| !has_mark);
            mark.oldest = *first.unwrap_or(&mark.oldest).max(&1);
            let (id, newest) = (mark.id, mark.oldest - 1);
            (
                Catalogue {
                    id,
                    newest,
                    ..Catalogue::default()
                },
                LastValues::default(),
                0,
            )
        });
        catalogue.delete_before(mark.oldest);
        let saved = Saved {
            segment: catalogue.newest,
            len,
            lacking_len: 0,
        };
        let store = Store {
            disk,
            on_event: Arc::clone(&settings.on_event),
            syncer: Mutex::new(Syncer::new(mark_file, mark.clone(), catalogue.change)),
            last: RwLock::new(last),
            catalogue: Mutex::new(catalogue),
            writing: Mutex::default(),
            source: Mutex::default(),
        };
        let is_new = numbers.is_empty() && mark.segment == 0;
        if let Some(cause) = unusable.as_ref().filter(|_| !is_new) {
            let lost = "without the last values and numbers of what has been deleted";
            store.report(
                state::NAME,
                format_args!("{cause}; rebuilding it from the segments, {lost}"),
            );
        }
        if !has_mark && !is_new {
            store.report(
                mark::NAME,
                "missing or damaged, so a torn tail counts as damage",
            );
        }
        let mut writer = Self::new(store, settings.limits(), saved);
        writer.recover(&numbers, has_mark.then_some(&mark), unusable.is_some(), now)?;
        Ok(writer)
    }

    fn recover(
        &mut self,
        numbers: &[u64],
        mark: Option<&Mark>,
        must_save: bool,
        now: u64,
    ) -> Result<()> {
        let (store, saved) = (Arc::clone(&self.store), self.saved.segment);
        let oldest = mark.map_or(0, |mark| mark.oldest.min(saved + 1));
        let mut deleted = numbers.iter().take_while(|it| **it < oldest);
        deleted.try_for_each(|number| store.remove_segment(*number))?;
        // Before anything needs room, so that keeping less is a cure for a full disk.
        self.delete_old(now)?;
        store.check_segments()?;

        let (holes, unsaved) = (
            store.catalogue().holes,
            &numbers[numbers.partition_point(|it| *it <= saved)..],
        );
        for &number in unsaved {
            store.skip_to(number);
            // With no mark, nothing is known to be unconfirmed, so nothing is cut off.
            let mark = mark.filter(|it| Some(&number) == unsaved.last() && it.segment <= number);
            store.replay(
                number,
                mark.map(|it| if it.segment == number { it.len } else { 0 }),
            )?;
        }
        if let Some(mark) = mark.filter(|mark| mark.segment > saved) {
            store.skip_to(mark.segment.saturating_add(1));
            let mut catalogue = store.catalogue();
            mark.streams
                .iter()
                .rev()
                .for_each(|it| catalogue.restore(it));
        }
        let mut catalogue = store.catalogue();
        catalogue
            .streams
            .values_mut()
            .for_each(|it| it.synced = it.next);
        let must_save = std::mem::take(&mut catalogue.has_unsaved_damage) || must_save;
        let (change, must_save) = (catalogue.change, must_save || catalogue.holes != holes);
        drop(catalogue);
        lock(&store.syncer).synced_change = change;
        // The mark may say less than has been found and can now be confirmed.
        if must_save || !unsaved.is_empty() {
            self.save()?;
        }
        // A new folder needs a mark before its first segment.
        store.change_mark(|_| {})
    }
}

/// The state and its file's size, or why it must be rebuilt.
fn load_state(disk: &dyn Disk) -> Result<Result<(Catalogue, LastValues, u64), String>> {
    let loaded = disk.open(state::NAME, Access::Read).and_then(|file| {
        let (catalogue, last) = state::load(disk, &*file)?;
        Ok((catalogue, last, file.size()?))
    });
    match loaded {
        Ok(state) => Ok(Ok(state)),
        Err(cause) => match cause.kind() {
            io::ErrorKind::NotFound => Ok(Err("missing".into())),
            io::ErrorKind::InvalidData => Ok(Err(format!("damaged: {cause}"))),
            io::ErrorKind::UnexpectedEof => Ok(Err("damaged: it is cut short".into())),
            _ => Err(disk.error(state::NAME, "read", cause)),
        },
    }
}

impl Store {
    /// Finds the catalogue's segments that are missing or have changed their size. It reads none
    /// of the others.
    fn check_segments(&self) -> Result<()> {
        let segments = Vec::from_iter(
            self.catalogue()
                .segments
                .iter()
                .map(|it| (it.number, it.len)),
        );
        for (number, len) in segments {
            let size =
                (self.disk.open(&folder::name(number), Access::Read)).and_then(|it| it.size());
            if size.ok() != Some(len) {
                self.open_segment(number)?;
            }
        }
        Ok(())
    }

    /// Reports the segments that should have come before this one.
    fn skip_to(&self, number: u64) {
        let mut catalogue = self.catalogue();
        let expected = catalogue.newest + 1;
        if expected < number {
            catalogue.newest = number - 1;
            catalogue.holes += 1;
            drop(catalogue);
            self.report_missing(expected, number - expected);
        }
    }

    /// Adds a segment that the state file lacks. It may be torn beyond `synced_len`.
    fn replay(&self, number: u64, synced_len: Option<u64>) -> Result<()> {
        let name = folder::name(number);
        let failed = |cause| self.disk.error(&name, "recover", cause);
        let access = synced_len.map_or(Access::Read, |_| Access::Write);
        let file = self.disk.open(&name, access).map_err(failed)?;
        let (index, is_whole) = match synced_len {
            Some(len) => self.repair_tail(number, &file, len)?,
            None => self.read_index(number, &*file)?,
        };
        if synced_len.is_some() && is_whole && index.entries.is_empty() {
            self.remove_segment(number)?;
            return self.disk.sync().map_err(failed);
        }
        file.sync().map_err(failed)?;
        self.catalogue().begin_segment(number);
        self.add_chunks(&OpenSegment::new(number, None, index), &*file, is_whole)?;
        let len = file.size().map_err(failed)?;
        self.catalogue().set_segment_len(len);
        Ok(())
    }

    /// Cuts off what a crash has torn, and closes the segment unless it is damaged, which is false.
    ///
    /// Even one that has its index may be torn, since unsynced writes land in any order.
    fn repair_tail(
        &self,
        number: u64,
        file: &Arc<dyn DiskFile>,
        synced_len: u64,
    ) -> Result<(Index, bool)> {
        let name = folder::name(number);
        let failed = |cause| self.disk.error(&name, "recover", cause);
        let mut index = match Index::scan(&**file) {
            Err(recording::Error::Unsupported(what)) if synced_len == 0 => {
                let path = self.disk.path().join(&name);
                return Err(Error::new(ErrorKind::Unsupported, what).at(path.display()));
            }
            scanned => self.or_empty(number, scanned)?,
        };
        if let Some(tear) = index.damaged.iter().find(|it| it.end > synced_len) {
            file.set_len(tear.start.max(synced_len)).map_err(failed)?;
            index = self.or_empty(number, Index::scan(&**file))?;
        }
        let damage = index.damaged.first().map(|it| it.start);
        let damage = damage.or((index.data_len < synced_len).then_some(index.data_len));
        if let Some(offset) = damage {
            self.report_damage(
                number,
                format_args!("at byte offset {offset}, which had been synced"),
            );
            return Ok((index, false));
        }
        file.set_len(index.data_len).map_err(failed)?;
        let output = Appender(Arc::clone(file), index.data_len);
        let writer = FileWriter::resume(output, recording::Compression::None, &index);
        writer.and_then(FileWriter::finish).map_err(failed)?;
        Ok((index, true))
    }

    /// Reads a segment's chunks for their gaps and last values.
    fn add_chunks(&self, segment: &OpenSegment, file: &dyn DiskFile, is_whole: bool) -> Result<()> {
        let (index, mut reader, mut end) = (segment.index(), ChunkReader::default(), None);
        for entry in &index.entries {
            let (mut gaps, mut last) = (Vec::new(), write(&self.last));
            let mut added = Ok(());
            let read = reader.read(file, entry).and_then(|records| {
                Items::new(records, &index.channels).try_for_each(|item| {
                    match item? {
                        Item::Message { message, .. } if added.is_ok() => {
                            added = last.add(&*self.disk, &message)
                        }
                        Item::Gap { first, count, time } if count > 0 => gaps.push(Gap {
                            stream: first.stream,
                            numbers: first.sequence..first.sequence.saturating_add(count),
                            time,
                        }),
                        _ => {}
                    }
                    Ok(())
                })
            });
            drop(last);
            added?;
            if read.is_err() {
                // The last values may lack what was in it.
                let spans = entry.spans.iter().filter(|it| it.first < it.next);
                gaps.extend(spans.map(|it| Gap {
                    stream: it.stream,
                    numbers: it.first..it.next,
                    time: entry.time_max,
                }));
            }
            let mut catalogue = self.catalogue();
            let follows = end.replace(entry.end()) == Some(entry.offset);
            catalogue.holes += u64::from(!is_whole && !follows);
            catalogue.add(entry, &gaps);
            drop(catalogue);
            read.or_else(|cause| self.note_damage(segment, entry, cause))?;
        }
        self.catalogue().holes += u64::from(!is_whole);
        Ok(())
    }
}
