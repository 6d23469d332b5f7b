//! Appending chunks, beginning and closing segments, and deleting old ones.

use std::io;
use std::sync::Arc;

use verbus::Result;
use verbus_recording::{Chunk, FileWriter, Index, folder};

use super::catalogue::Gap;
use super::disk::{Access, Appender};
use super::index::OpenSegment;
use super::{Store, lock, state, write};
use crate::settings::Limits;

/// A segment is closed at this many spans, which bounds its index however small its chunks are.
const SPANS_MAX: usize = 16_384;
/// The state file is written once the segments that it lacks are this many times its size.
const STATE_RATIO: u64 = 8;

/// Room is taken this far ahead. On ext4 that stores large messages about 15 % faster.
const RESERVED_LEN: u64 = 32 << 20;

/// A chunk, and the gaps in it.
#[derive(Default)]
pub struct Batch {
    pub chunk: Chunk,
    pub gaps: Vec<Gap>,
}

struct Output {
    segment: Arc<OpenSegment>,
    file: FileWriter<Appender>,
    spans: usize,
    reserved: u64,
}

/// What the state file has.
#[derive(Debug, Default)]
pub(super) struct Saved {
    /// The newest segment.
    pub segment: u64,
    pub len: u64,
    /// The size of the closed segments after that.
    pub lacking_len: u64,
}

pub struct Writer {
    pub(super) store: Arc<Store>,
    limits: Limits,
    output: Option<Output>,
    pub(super) saved: Saved,
}

impl Writer {
    pub(super) fn new(store: Store, limits: Limits, saved: Saved) -> Self {
        Self {
            store: Arc::new(store),
            limits,
            output: None,
            saved,
        }
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    /// Makes a chunk readable. After any error of the writer's, call only [`Writer::abandon`].
    pub fn append(&mut self, batch: &Batch) -> Result<()> {
        let output = match &mut self.output {
            Some(output) => output,
            none => none.insert(begin_segment(&self.store, &self.limits)?),
        };
        let (store, number) = (&self.store, output.segment.number);
        if output.file.len() >= output.reserved {
            let start = output.file.len();
            output.reserved = (start + RESERVED_LEN)
                .min(self.limits.segment_len)
                .max(start);
            output.file.get_mut().0.reserve(start..output.reserved);
        }
        let written = output.file.write(&batch.chunk);
        let written =
            written.map_err(|cause| store.disk.error(&folder::name(number), "write", cause))?;
        let entry = written.entry.clone();
        output.spans += entry.spans.len();
        // The catalogue comes last, since a reader relies on finding all that it has.
        output.segment.push(written);
        write(&store.last).add_chunk(&*store.disk, &batch.chunk)?;
        let mut catalogue = store.catalogue();
        if catalogue.newest != number {
            catalogue.begin_segment(number);
        }
        catalogue.add(&entry, &batch.gaps);
        Ok(())
    }

    /// Closes the segment if it is full or old, and deletes what is no longer to be kept. `now` is
    /// in nanoseconds since 1970. Returns whether it did any of that.
    pub fn maintain(&mut self, now: u64) -> Result<bool> {
        let is_full = self.output.as_ref().is_some_and(|it| {
            let age = now.saturating_sub(it.file.summary().time_min);
            (it.file.len() >= self.limits.segment_len || it.spans >= SPANS_MAX)
                || age >= self.limits.segment_age
        });
        let has_damage = std::mem::take(&mut self.store.catalogue().has_unsaved_damage);
        if has_damage {
            self.save()?;
        } else if is_full {
            self.close_segment()?;
            if self.saved.lacking_len >= STATE_RATIO * self.saved.len {
                self.save()?;
            }
        }
        Ok(self.delete_old(now)? || has_damage || is_full)
    }

    /// Leaves a folder from which the next start has to read no segment.
    pub fn close(&mut self) -> Result<()> {
        let catalogue = self.store.catalogue();
        let is_saved = catalogue.newest == self.saved.segment && !catalogue.has_unsaved_damage;
        drop(catalogue);
        if !is_saved {
            self.save()?;
        }
        self.store.sync_mark()
    }

    /// Keeps what it can after a failure. What a failed sync covered is cut off, because the page
    /// cache would go on showing it, and the next run would confirm it.
    pub fn abandon(&mut self) {
        let _ = self.store.sync().and_then(|()| self.store.sync_mark());
        let syncer = lock(&self.store.syncer);
        if let Some(segment) = lock(&self.store.writing).as_ref() {
            let is_marked = syncer.mark.segment == segment.number;
            let len = if is_marked { syncer.mark.len } else { 0 };
            let _ = segment.file.as_ref().map(|file| file.set_len(len));
        }
    }

    fn close_segment(&mut self) -> Result<()> {
        let Some(Output { segment, file, .. }) = self.output.take() else {
            return Ok(());
        };
        let failed = |cause| {
            self.store
                .disk
                .error(&folder::name(segment.number), "write", cause)
        };
        let Appender(file, len) = file.finish().map_err(failed)?;
        file.set_len(len).map_err(failed)?;
        self.store.sync()?;
        // Under the catalogue's lock, so that no sync marks the index as data.
        let mut catalogue = self.store.catalogue();
        catalogue.set_segment_len(len);
        *lock(&self.store.writing) = None;
        self.saved.lacking_len += len;
        Ok(())
    }

    /// Closes the segment, and writes the state file.
    pub(super) fn save(&mut self) -> Result<()> {
        self.close_segment()?;
        let catalogue = self.store.catalogue().clone();
        self.saved = Saved {
            segment: catalogue.newest,
            len: state::save(&*self.store.disk, &catalogue, &self.store.last())?,
            lacking_len: 0,
        };
        lock(&self.store.syncer).saved_change = catalogue.change;
        Ok(())
    }

    /// The oldest segment that is to be kept, if there is one before it.
    pub(super) fn oldest_to_keep(&self, now: u64) -> Option<u64> {
        let catalogue = self.store.catalogue();
        let closed = catalogue.segments.len() - usize::from(self.output.is_some());
        let mut len = catalogue.len;
        let old = catalogue.segments.range(..closed).take_while(|it| {
            len -= it.len;
            len + it.len > self.limits.keep_len
                || now.saturating_sub(it.time_max) > self.limits.keep_age
        });
        old.last().map(|it| it.number + 1)
    }

    pub(super) fn delete_old(&mut self, now: u64) -> Result<bool> {
        let Some(oldest) = self.oldest_to_keep(now) else {
            return Ok(false);
        };
        if oldest > self.saved.segment + 1 {
            self.save()?;
        }
        self.store.change_mark(|mark| mark.oldest = oldest)?;
        let mut catalogue = self.store.catalogue();
        let numbers = catalogue.segments.iter().map(|it| it.number);
        let old = Vec::from_iter(numbers.take_while(|it| *it < oldest));
        catalogue.delete_before(oldest);
        drop(catalogue);
        old.into_iter()
            .try_for_each(|number| self.store.remove_segment(number))?;
        Ok(true)
    }
}

fn begin_segment(store: &Store, limits: &Limits) -> Result<Output> {
    let number = store.catalogue().newest + 1;
    let name = folder::name(number);
    let begin = || {
        let file = store.disk.open(&name, Access::Write)?;
        store.disk.sync()?;
        let segment = OpenSegment::new(number, Some(Arc::clone(&file)), Index::default());
        Ok(Output {
            segment: Arc::new(segment),
            file: FileWriter::create(Appender(file, 0), limits.compression)?,
            spans: 0,
            reserved: 0,
        })
    };
    let output = begin().map_err(|cause| store.disk.error(&name, "write", cause))?;
    *lock(&store.writing) = Some(Arc::clone(&output.segment));
    Ok(output)
}

impl Store {
    pub(super) fn remove_segment(&self, number: u64) -> Result<()> {
        let name = folder::name(number);
        match self.disk.remove(&name) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(self.disk.error(&name, "delete", cause))
            }
            _ => Ok(()),
        }
    }
}
