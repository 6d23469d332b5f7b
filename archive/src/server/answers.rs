//! From a request to its reply, with no network and no clock.

use std::sync::Arc;

use foldhash::HashMap;
use verbus::{Result, StreamId};
use verbus_proto::history::wire::{
    Point, Position, Record, RecordWriter, Records, Stored, Version, digest,
};

use super::filters::PatternCache;
use super::read::{Read, write_gap};
use super::segments::Segments;
use super::streams;
use crate::store::Store;

/// The most topics that one page of last values looks at.
const PAGE_TOPICS_MAX: usize = 16_384;

/// The most messages that one answer with digests confirms.
const DIGESTS_MAX: u64 = 4096;

/// The read that would follow the last one.
struct NextRead {
    from: Vec<Position>,
    patterns: Vec<String>,
    /// Whether the last one followed its own predecessor, as those of a lone replay do.
    is_likely: bool,
    /// Set while the reply is already written: where the read after that starts.
    prepared: Option<Vec<Position>>,
}

pub struct Answers {
    store: Arc<Store>,
    run: u64,
    pub segments: Segments,
    patterns: PatternCache,
    reply: RecordWriter,
    next_read: Option<NextRead>,
}

impl Answers {
    pub fn new(store: &Arc<Store>) -> Self {
        Self {
            store: Arc::clone(store),
            run: StreamId::random().get(),
            segments: Segments::new(Arc::clone(store)),
            patterns: PatternCache::default(),
            reply: RecordWriter::default(),
            next_read: None,
        }
    }

    pub fn streams(&mut self, since: Version, at: Point) -> Result<Vec<u8>> {
        let change = if since.run == self.run {
            since.change
        } else {
            0
        };
        let since = Version {
            run: self.run,
            change,
        };
        Ok(streams::list(&self.store, &mut self.segments, since, at)?.encode())
    }

    /// Also returns whether the archive has more.
    pub fn read(&mut self, from: &[Position], patterns: &[&str]) -> Result<(&[u8], bool)> {
        let expected = self.next_read.take();
        let expected = expected.filter(|it| it.from == from && it.patterns == patterns);
        let is_likely = expected.is_some();
        let next = match expected.and_then(|it| it.prepared) {
            None => self.write_read(from, patterns)?,
            prepared => prepared,
        };
        self.next_read = next.map(|from| NextRead {
            from,
            patterns: patterns.iter().map(|it| (*it).into()).collect(),
            is_likely,
            prepared: None,
        });
        let has_more = self.next_read.is_some();
        Ok((self.reply.finish(has_more.into()), has_more))
    }

    /// Writes the reply that a replay is about to ask for, while its last is on the way. One that
    /// reaches the archive's end is not kept, since more may be stored meanwhile.
    pub fn read_ahead(&mut self) {
        if let Some(mut next) = self.next_read.take_if(|it| it.is_likely) {
            let patterns = Vec::from_iter(next.patterns.iter().map(String::as_str));
            // A failure shows again if the request comes.
            next.prepared = self.write_read(&next.from, &patterns).unwrap_or(None);
            next.is_likely = false;
            self.next_read = Some(next);
        }
    }

    fn write_read(
        &mut self,
        from: &[Position],
        patterns: &[&str],
    ) -> Result<Option<Vec<Position>>> {
        self.reply.begin();
        let patterns = self.patterns.get(patterns);
        Read::new(&self.store, from, patterns, &mut self.reply).run(&mut self.segments)
    }

    pub fn last(&mut self, page: u64, from: &[Position], patterns: &[&str]) -> Result<&[u8]> {
        self.next_read = None;
        let (reply, patterns) = (&mut self.reply, self.patterns.get(patterns));
        let from = HashMap::from_iter(from.iter().copied());
        let is_wanted = |stream, end| from.get(&stream).is_none_or(|from| *from < end);
        reply.begin();
        if page == 0 {
            let catalogue = self.store.catalogue();
            let gaps = catalogue.recent_gaps.iter();
            for gap in gaps.filter(|it| is_wanted(it.stream, it.numbers.end)) {
                let first = (gap.stream, gap.numbers.start);
                reply.at(first, gap.time);
                write_gap(reply, first, gap.numbers.end);
            }
        }
        let (last, mut slot) = (self.store.last(), page.try_into().unwrap_or(usize::MAX));
        let mut buffer = Vec::new();
        for (message, bytes) in last.from(slot).take(PAGE_TOPICS_MAX) {
            slot += 1;
            let position = (message.place.stream, message.place.sequence);
            if is_wanted(position.0, position.1.saturating_add(1)) && patterns.wants(message.topic)
            {
                reply.at(position, message.time);
                reply.topic(message.topic, message.schema);
                let bytes = last.read(&*self.store.disk, bytes, &mut buffer)?;
                reply.message(position, message.stamp, bytes);
                if reply.is_full() {
                    break;
                }
            }
        }
        Ok(reply.finish(if slot < last.len() { slot as u64 } else { 0 }))
    }

    /// The reply with digests. It confirms only what one read brings, and nothing that is deleted.
    pub fn with_digests(&mut self, from: Position, mut stored: Stored) -> Result<Vec<u8>> {
        self.next_read = None;
        self.write_read(&[from], &[">"])?;
        let (mut next, mut gap, mut digests) = (from.1, 0, Vec::new());
        let end = stored.next.min(next.saturating_add(DIGESTS_MAX));
        for record in Records::new(self.reply.finish(0))
            .into_iter()
            .flatten()
            .flatten()
        {
            match record {
                _ if next == end || gap > 0 => break,
                Record::Message { bytes, .. } => {
                    digests.extend(digest(bytes));
                    next += 1;
                }
                Record::Gap(count) => gap = count,
                _ => {}
            }
        }
        if next < stored.next {
            (stored.next, stored.gap_end) = (next, next + gap);
        }
        Ok([&stored.encode()[..], &digests].concat())
    }

    /// Also returns the number after the stream's last that is written.
    pub fn stored(&self, (id, from): Position) -> (Stored, u64) {
        let catalogue = self.store.catalogue();
        let stream = catalogue.streams.get(&id);
        let (next, gap_end) = stream.map_or((from, from), |it| it.confirmed(from));
        let id = catalogue.id;
        (Stored { id, next, gap_end }, stream.map_or(0, |it| it.next))
    }
}
