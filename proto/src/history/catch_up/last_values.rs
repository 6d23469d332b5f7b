//! The last values of several archives, joined.

use std::ops::Range;

use foldhash::HashMap;

use crate::history::queue::{Entry, Kind};
use crate::history::wire::StreamInfo;
use crate::wire::sequence::{distance, earlier, is_before, later};

/// A message or a gap.
#[derive(Debug, Clone, Copy)]
struct Value {
    /// The index of its [`Part`].
    part: usize,
    /// When that archive stored it.
    order: u64,
    entry: Entry,
}

/// What one archive has.
#[derive(Debug)]
struct Part {
    archive: usize,
    /// By stream, as of before its first page.
    streams: Vec<Option<StreamInfo>>,
    gaps: Vec<(usize, Range<u64>)>,
}

impl Part {
    fn info(&self, stream: usize) -> Option<StreamInfo> {
        *self.streams.get(stream)?
    }

    /// The numbers of a stream whose messages it has had.
    fn held(&self, stream: usize) -> Vec<Range<u64>> {
        let all = Vec::from_iter(self.info(stream).map(|it| it.at..it.next));
        let gaps = self.gaps.iter().filter(|it| it.0 == stream);
        gaps.fold(all, |held, (_, gap)| without(held, gap))
    }

    fn has_had(&self, entry: Entry) -> bool {
        let has = |it: &Range<u64>| {
            !is_before(entry.sequence, it.start) && is_before(entry.sequence, it.end)
        };
        self.info(entry.stream)
            .is_some_and(|it| has(&(it.at..it.next)))
            && !self
                .gaps
                .iter()
                .any(|(stream, gap)| *stream == entry.stream && has(gap))
    }
}

fn without(ranges: Vec<Range<u64>>, cut: &Range<u64>) -> Vec<Range<u64>> {
    let sides = |it: Range<u64>| {
        [
            it.start..earlier(it.end, cut.start),
            later(it.start, cut.end)..it.end,
        ]
    };
    let sides = ranges.into_iter().flat_map(sides);
    sides.filter(|it| is_before(it.start, it.end)).collect()
}

#[derive(Debug, Default)]
pub(super) struct LastValues {
    parts: Vec<Part>,
    values: Vec<Value>,
}

impl LastValues {
    /// Starts on an archive's pages.
    pub fn begin(&mut self, archive: usize, streams: Vec<Option<StreamInfo>>) {
        self.forget(archive);
        let gaps = Vec::new();
        self.parts.push(Part {
            archive,
            streams,
            gaps,
        });
    }

    /// Drops the last archive's pages, if it is this one.
    pub fn forget(&mut self, archive: usize) {
        self.parts.pop_if(|it| it.archive == archive);
        self.values.retain(|it| it.part < self.parts.len());
    }

    pub fn push(&mut self, order: u64, entry: Entry) {
        let part = self.parts.len() - 1;
        if let Kind::Gap(count) = entry.kind {
            let numbers = entry.sequence..entry.sequence.wrapping_add(count);
            self.parts[part].gaps.push((entry.stream, numbers));
        }
        self.values.push(Value { part, order, entry });
    }

    pub fn has_gap(&self) -> bool {
        self.parts.iter().any(|it| !it.gaps.is_empty())
    }

    /// The earliest number that any has of a stream.
    pub fn first(&self, stream: usize) -> Option<u64> {
        (self.parts.iter().filter_map(|it| Some(it.info(stream)?.at))).reduce(earlier)
    }

    /// A stream as the archive that has most of it lists it.
    pub fn furthest(&self, stream: usize) -> Option<StreamInfo> {
        let all = self.parts.iter().filter_map(|it| it.info(stream));
        all.reduce(|a, b| if is_before(a.next, b.next) { b } else { a })
    }

    /// Each topic's last message, and the gaps that all have, in the order of storing.
    pub fn take(&mut self) -> Vec<Entry> {
        let mut values = std::mem::take(&mut self.values);
        let are_several = self.parts.len() > 1;
        if are_several {
            values = [self.latest(&values), self.common_gaps(&values)].concat();
        }
        values.sort_unstable_by_key(|it| it.order);
        let mut entries = Vec::from_iter(values.iter().map(|it| it.entry));
        if are_several {
            // Their clocks differ, so each stream's entries are sorted among the places they have.
            let (mut sorted, mut places) = (entries.clone(), Vec::from_iter(0..entries.len()));
            sorted.sort_unstable_by_key(|it| {
                let first = self.first(it.stream).unwrap_or(0);
                (it.stream, it.sequence.wrapping_sub(first) as i64)
            });
            places.sort_by_key(|it| entries[*it].stream);
            (places.into_iter().zip(sorted)).for_each(|(place, entry)| entries[place] = entry);
        }
        entries
    }

    fn latest(&self, values: &[Value]) -> Vec<Value> {
        let mut by_topic = HashMap::default();
        for new in values {
            if let Kind::Message(message) = new.entry.kind {
                let old = by_topic.entry(message.topic).or_insert(*new);
                if self.replaces(new, old) {
                    *old = *new;
                }
            }
        }
        by_topic.into_values().collect()
    }

    /// Between streams, an archive that has had both messages knows which came later.
    fn replaces(&self, new: &Value, old: &Value) -> bool {
        if new.entry.stream == old.entry.stream {
            return is_before(old.entry.sequence, new.entry.sequence);
        }
        !self.parts[old.part].has_had(new.entry)
            && (self.parts[new.part].has_had(old.entry) || new.order > old.order)
    }

    fn common_gaps(&self, values: &[Value]) -> Vec<Value> {
        // By stream, the numbers that some archive has had, or that are already in a gap.
        let (mut settled, mut gaps) = (HashMap::<_, Vec<_>>::default(), Vec::new());
        // A page may have messages that came after its archive's catalogue.
        let newer = Vec::from_iter(values.iter().filter(|it| {
            let info = self.parts[it.part].info(it.entry.stream);
            matches!(it.entry.kind, Kind::Message(_))
                && info.is_none_or(|info| !is_before(it.entry.sequence, info.next))
        }));
        for value in values {
            let Entry {
                stream,
                sequence,
                kind: Kind::Gap(count),
            } = value.entry
            else {
                continue;
            };
            let held = || {
                let newer = newer
                    .iter()
                    .map(|it| it.entry)
                    .filter(|it| it.stream == stream);
                let newer = newer.map(|it| it.sequence..it.sequence.wrapping_add(1));
                self.parts
                    .iter()
                    .flat_map(|it| it.held(stream))
                    .chain(newer)
                    .collect()
            };
            let settled = settled.entry(stream).or_insert_with(held);
            let gap = sequence..sequence.wrapping_add(count);
            for left in settled.iter().fold(vec![gap.clone()], without) {
                let (sequence, kind) = (left.start, Kind::Gap(distance(left.start, left.end)));
                let entry = Entry {
                    stream,
                    sequence,
                    kind,
                };
                gaps.push(Value { entry, ..*value });
            }
            settled.push(gap);
        }
        gaps
    }
}
