//! An archive with no threads and no network.

use std::collections::BTreeMap;
use std::iter::{once, once_with};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use verbus::Result;
use verbus_proto::history::wire::{
    Catalogue, Point, Position, Record, Records, StreamInfo, Version,
};
use verbus_recording::{Message, Place};

use super::simulated_disk::SimulatedDisk;
use crate::Archive;
use crate::chunker::Chunker;
use crate::server::answers::Answers;
use crate::store::{Batch, Store, Writer, lock};

/// What a reply says.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Got {
    Message(Position, String, Vec<u8>),
    Gap(u64, Range<u64>),
}

/// The message that [`Rig::publish`] makes.
pub fn numbered((stream, sequence): Position) -> Got {
    let bytes = format!("message {sequence} of {stream}").into_bytes();
    Got::Message((stream, sequence), format!("topic.{}", sequence % 3), bytes)
}

pub fn all_numbered(stream: u64, numbers: Range<u64>) -> Vec<Got> {
    numbers.map(|it| numbered((stream, it))).collect()
}

pub fn small_segments() -> Archive {
    Archive::new("folder").segment_bytes(4 << 10)
}

pub struct Rig {
    pub writer: Writer,
    pub store: Arc<Store>,
    pub chunker: Chunker,
    pub answers: Answers,
    pub now: u64,
    warnings: Arc<Mutex<Vec<String>>>,
}

impl Rig {
    pub fn open(disk: &SimulatedDisk, settings: &Archive) -> Result<Self> {
        let warnings = Arc::new(Mutex::new(Vec::new()));
        let settings = settings.clone().on_event({
            let warnings = Arc::clone(&warnings);
            move |event| lock(&warnings).push(event.to_string())
        });
        let writer = Writer::open(Box::new(disk.clone()), &settings, 0)?;
        let store = Arc::clone(writer.store());
        let (chunker, answers) = (Chunker::new(&store), Answers::new(&store));
        Ok(Self {
            writer,
            store,
            chunker,
            answers,
            now: 0,
            warnings,
        })
    }

    pub fn new(disk: &SimulatedDisk) -> Self {
        Self::open(disk, &small_segments()).unwrap()
    }

    /// This one, and then the one that starts after it is killed.
    pub fn and_restarted(
        self,
        disk: &SimulatedDisk,
        settings: &Archive,
    ) -> impl Iterator<Item = Self> {
        once(self).chain(once_with(|| Self::open(disk, settings).unwrap()))
    }

    /// Those since the last call.
    pub fn warnings(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.warnings))
    }

    #[track_caller]
    pub fn assert_warned(&self, texts: &[&str]) {
        let warnings = self.warnings();
        let fits = warnings.len() == texts.len()
            && warnings
                .iter()
                .zip(texts)
                .all(|(it, text)| it.contains(text));
        assert!(fits, "{warnings:#?} should have {texts:?}");
    }

    pub fn add(&mut self, scope: u64, got: &Got) {
        self.chunker.set_time(self.now);
        match *got {
            Got::Message((stream, sequence), ref topic, ref bytes) => {
                let place = Place {
                    stream,
                    sequence,
                    scope,
                };
                let message = Message {
                    place,
                    topic,
                    schema: 0,
                    time: 0,
                    stamp: None,
                    bytes,
                };
                if !self.chunker.try_message(&message) {
                    self.chunker.message(&message);
                }
            }
            Got::Gap(
                stream,
                Range {
                    start: sequence,
                    end,
                },
            ) => {
                self.chunker.gap(
                    Place {
                        stream,
                        sequence,
                        scope,
                    },
                    end - sequence,
                );
            }
        }
    }

    pub fn flush(&mut self) -> Result<()> {
        if !self.chunker.is_empty() {
            self.writer
                .append(&self.chunker.take(Batch::default(), 0))?;
        }
        self.writer.maintain(self.now).map(drop)
    }

    /// Writes [`numbered`] messages, in chunks that start at each tenth.
    pub fn publish(&mut self, stream: u64, numbers: Range<u64>) {
        for sequence in numbers {
            self.add(0, &numbered((stream, sequence)));
            if sequence % 10 == 9 {
                self.flush().unwrap();
            }
        }
        self.flush().unwrap();
    }

    pub fn close(mut self) {
        self.flush().and_then(|()| self.writer.close()).unwrap();
    }

    /// Up to where it confirms, and the end of a gap there.
    pub fn confirmed(&self, from: Position) -> (u64, u64) {
        let (stored, _) = self.answers.stored(from);
        (stored.next, stored.gap_end)
    }

    pub fn streams(&mut self, at: Point) -> Vec<StreamInfo> {
        let (mut since, mut all) = (Version::default(), Vec::new());
        loop {
            let page = Catalogue::decode(&self.answers.streams(since, at).unwrap()).unwrap();
            all.extend(page.streams);
            since = page.version;
            if !page.has_more {
                return all;
            }
        }
    }

    /// Reads to the end, and holds each reply to its contract. Gaps that touch are joined.
    pub fn read_matching(&mut self, from: &[Position], patterns: &[&str]) -> Vec<Got> {
        let (mut next, mut all) = (BTreeMap::from_iter(from.iter().copied()), Vec::new());
        loop {
            let from = Vec::from_iter(next.clone());
            let (bytes, _) = self.answers.read(&from, patterns).unwrap();
            let mut reached = BTreeMap::new();
            let more = decode(bytes, |(stream, sequence), got| {
                let before = reached.insert(stream, sequence);
                assert!(before.map_or(sequence == next[&stream], |it| it <= sequence));
                match (got, all.last_mut()) {
                    (Some((_, Got::Gap(stream, new))), Some(Got::Gap(other, old)))
                        if (stream, new.start) == (*other, old.end) =>
                    {
                        old.end = new.end
                    }
                    (got, _) => all.extend(got.map(|it| it.1)),
                }
            });
            next.extend(reached);
            // As a server does when it is idle, or is asked for something else, between two reads.
            if all.len() % 3 != 0 {
                self.answers.read_ahead();
            }
            if all.len() % 5 == 0 {
                self.answers.last(0, &[], patterns).unwrap();
            }
            if more == 0 {
                return all;
            }
            assert_ne!(
                Vec::from_iter(next.clone()),
                from,
                "it has more, and moved no stream on"
            );
        }
    }

    pub fn read(&mut self, stream: u64, from: u64) -> Vec<Got> {
        self.read_matching(&[(stream, from)], &[">"])
    }

    /// All pages of last values and gaps, in the order of storing.
    pub fn last(&mut self, from: &[Position], patterns: &[&str]) -> Vec<Got> {
        let (mut page, mut all) = (0, Vec::new());
        loop {
            page = decode(
                self.answers.last(page, from, patterns).unwrap(),
                |_, got| all.extend(got),
            );
            if page == 0 {
                all.sort_by_key(|(order, _)| *order);
                return all.into_iter().map(|(_, got)| got).collect();
            }
        }
    }
}

/// Shows the position after each record, and any item with its order. Returns the reply's `more`.
pub fn decode(bytes: &[u8], mut show: impl FnMut(Position, Option<(u64, Got)>)) -> u64 {
    let (records, mut at, mut topic) = (Records::new(bytes).unwrap(), None, None);
    let more = records.more;
    for record in records.map(Result::unwrap) {
        if let Record::At { position, order } = record {
            at = Some((position, order));
        }
        let ((stream, next), order) = at.as_mut().expect("a reply starts with a position");
        let got = match record {
            Record::Topic { name, .. } => {
                topic = Some(String::from_utf8(name.to_vec()).unwrap());
                None
            }
            Record::Message { skipped, bytes } => {
                *next += u64::from(skipped) + 1;
                Some(Got::Message(
                    (*stream, *next - 1),
                    topic.clone().unwrap(),
                    bytes.to_vec(),
                ))
            }
            Record::Gap(count) => {
                *next += count;
                Some(Got::Gap(*stream, *next - count..*next))
            }
            Record::At { .. } | Record::Stamp(_) => None,
        };
        show((*stream, *next), got.map(|got| (*order, got)));
    }
    more
}
