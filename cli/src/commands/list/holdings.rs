//! What recordings hold. It reads their indexes, and of their data only the chunks with gaps,
//! unless a file has no index.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::Path;

use verbus_archive::kept_segments;
use verbus_recording::sequential::{self, HEAD_LEN, MAGIC};
use verbus_recording::{ChunkReader, Error, Index, Item, Items, Result, Span, Summary, folder};

/// The earliest and the latest, in nanoseconds since 1970.
pub type Times = Option<(u64, u64)>;

pub struct Segment {
    pub name: String,
    pub len: u64,
    pub times: Times,
    /// Whether it has its index, which it lacks while it is written.
    pub is_indexed: bool,
}

pub struct Stream {
    pub span: Span,
    /// Each gap's first number and count.
    pub gaps: Vec<(u64, u64)>,
    /// How many errors there had been when it last grew.
    errors: usize,
}

#[derive(Default)]
pub struct Holdings {
    pub segments: Vec<Segment>,
    /// In the order of their first appearances. A recording of version 1 has one, with the id 0.
    pub streams: Vec<Stream>,
    pub errors: Vec<String>,
    places: HashMap<u64, usize>,
    /// Those of the file that is being read.
    times: Times,
}

pub fn widen(times: Times, (from, to): (u64, u64)) -> Times {
    Some(times.map_or((from, to), |(first, last)| (first.min(from), last.max(to))))
}

impl Holdings {
    pub fn of(path: &Path) -> Result<Self> {
        let mut holdings = Self::default();
        if !path.metadata()?.is_dir() {
            holdings.add_file(path, &File::open(path)?, true)?;
            return Ok(holdings);
        }
        // An archive marks a segment as synced after making it, and as deleted before deleting it.
        let newest = kept_segments(path).map_or(0, |it| *it.end());
        let files = folder::list(path)?;
        let oldest = kept_segments(path).map(|it| *it.start());
        if files.is_empty() && !path.join(folder::ARCHIVE_LOCK).exists() {
            let cause = "it has no recordings; name an archive's or a recorder's folder, or a file";
            return Err(Error::Unsupported(cause.into()));
        }
        let mut expected = oldest;
        for (index, (number, file_path)) in files.iter().enumerate() {
            if let Some(missing) = expected.replace(number + 1).filter(|it| it < number) {
                holdings.report(&path.join(folder::name(missing)), "missing");
            }
            let added = match File::open(file_path) {
                // Retention deletes the oldest, even now.
                Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
                Err(cause) => Err(cause.into()),
                Ok(file) => holdings.add_file(file_path, &file, index + 1 == files.len()),
            };
            added.unwrap_or_else(|cause| holdings.report(file_path, cause));
        }
        if let Some(missing) = expected.max(oldest).filter(|it| *it <= newest) {
            holdings.report(&path.join(folder::name(missing)), "missing");
        }
        Ok(holdings)
    }

    fn report(&mut self, path: &Path, what: impl std::fmt::Display) {
        self.errors.push(format!("{}: {what}", path.display()));
    }

    fn add_file(&mut self, path: &Path, file: &File, may_be_open: bool) -> Result<()> {
        let (len, summary) = (file.metadata()?.len(), Summary::read(file).ok().flatten());
        let (is_indexed, mut outcome) = (summary.is_some(), Ok(()));
        match summary.filter(|it| it.spans().iter().all(|span| span.lost == 0)) {
            Some(summary) => {
                self.times = (summary.chunks > 0).then_some((summary.time_min, summary.time_max));
                summary.spans().iter().for_each(|span| self.add_span(span));
            }
            None => match Index::read(file)
                .ok()
                .flatten()
                .map_or_else(|| Index::scan(file), Ok)
            {
                Ok(index) if !index.entries.is_empty() || index.data_len > 0 || len == 0 => {
                    self.add_chunks(path, file, &index);
                    if !is_indexed && !may_be_open {
                        self.report(path, "damaged: it has no index");
                    }
                }
                Ok(_) | Err(Error::Unsupported(_)) => outcome = self.add_unindexed(file),
                Err(cause) => return Err(cause),
            },
        }
        let name = path.file_name().unwrap_or_default().display().to_string();
        let times = self.times.take();
        self.segments.push(Segment {
            name,
            len,
            times,
            is_indexed,
        });
        match outcome {
            Err(Error::Damaged(cause)) => self.report(path, format_args!("damaged: {cause}")),
            other => other?,
        }
        Ok(())
    }

    fn add_chunks(&mut self, path: &Path, file: &File, index: &Index) {
        let (mut reader, mut damaged) = (ChunkReader::default(), index.damaged.iter().peekable());
        let mut damaged_until = 0;
        for entry in &index.entries {
            while let Some(bytes) = damaged.next_if(|it| it.start <= entry.offset) {
                self.report(path, format_args!("damaged at byte offset {}", bytes.start));
                damaged_until = bytes.end;
            }
            if entry.offset < damaged_until {
                continue;
            }
            if entry.spans.iter().all(|span| span.lost == 0) {
                self.times = widen(self.times, (entry.time_min, entry.time_max));
                entry.spans.iter().for_each(|span| self.add_span(span));
                continue;
            }
            let added = reader.read(file, entry).and_then(|records| {
                let mut items = Items::new(records, &index.channels);
                items.try_for_each(|item| item.map(|it| self.add_item(it)))
            });
            added.unwrap_or_else(|cause| self.report(path, format_args!("damaged: {cause}")));
        }
    }

    /// Reads a recording of version 1 or 2, or one that another tool has rewritten.
    fn add_unindexed(&mut self, file: &File) -> Result<()> {
        let (mut input, mut record) = (BufReader::with_capacity(1 << 20, file), Vec::new());
        let mut magic = [0; MAGIC.len()];
        if input.read_exact(&mut magic).is_err() || magic != *MAGIC {
            return Err(Error::Unsupported("it is not a verbus recording".into()));
        }
        let (mut reader, mut version) = (sequential::Reader::default(), None);
        while read_record(&mut input, &mut record)? {
            let version = match version {
                Some(version) => version,
                None => *version.insert(sequential::version(&record)?),
            };
            let goes_on = reader.take_record::<Error>(&record, &mut |mut item| {
                if let (1, Item::Gap { first, .. }) = (version, &mut item) {
                    first.stream = 0;
                }
                self.add_item(item);
                Ok(())
            })?;
            if !goes_on {
                break;
            }
        }
        Ok(())
    }

    fn add_item(&mut self, item: Item<'_>) {
        let (mut place, time, messages, lost, ending) = match item {
            Item::Message { message, .. } => (message.place, message.time, 1, 0, None),
            Item::Gap { first, count, time } => (first, time, 0, count, None),
            Item::Ending { next, ending, time } => (next, time, 0, 0, Some(ending)),
        };
        // Version 2 gives an ending no number.
        if let Some(known) = self.places.get(&place.stream).filter(|_| ending.is_some()) {
            place.sequence = place.sequence.max(self.streams[*known].span.next);
        }
        let (stream, scope, first) = (place.stream, place.scope, place.sequence);
        let next = first.saturating_add(messages + lost);
        self.times = widen(self.times, (time, time));
        self.add_span(&Span {
            stream,
            scope,
            first,
            next,
            messages,
            lost,
            ending,
        });
        if lost > 0 {
            self.streams[self.places[&stream]].gaps.push((first, lost));
        }
    }

    /// After an error, numbers that a stream passes over are a gap.
    fn add_span(&mut self, span: &Span) {
        let errors = self.errors.len();
        let Some(place) = self.places.get(&span.stream) else {
            self.places.insert(span.stream, self.streams.len());
            return self.streams.push(Stream {
                span: *span,
                gaps: Vec::new(),
                errors,
            });
        };
        let stream = &mut self.streams[*place];
        let passed = span.first.saturating_sub(stream.span.next);
        if std::mem::replace(&mut stream.errors, errors) != errors && passed > 0 {
            stream.gaps.push((stream.span.next, passed));
            stream.span.lost = stream.span.lost.saturating_add(passed);
        }
        stream.span.extend(span);
    }
}

/// Returns false where the file ends, which may be inside a record.
fn read_record(input: &mut impl Read, record: &mut Vec<u8>) -> Result<bool> {
    let mut read = |record: &mut Vec<u8>, len: usize| -> io::Result<bool> {
        Ok(input.take(len as u64).read_to_end(record)? == len)
    };
    record.clear();
    read(record, HEAD_LEN)?;
    let Some(&head) = record.first_chunk() else {
        return Ok(false);
    };
    Ok(read(record, sequential::record_len(head)? - HEAD_LEN)?)
}
