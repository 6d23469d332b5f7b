//! What the archives bring.

use super::CatchUp;
use crate::history::archives::Asked;
use crate::history::queue::{Entry, Kind, Stored};
use crate::history::stream::{Copy, Live};
use crate::history::wire::{Catalogue, Point, Record, Records, State, StreamInfo};
use crate::wire::record::Malformed;
use crate::wire::sequence::{distance, is_before, later};

const OUT_OF_PLACE: Malformed = Malformed("history that is out of place");

impl CatchUp {
    /// Takes the reply to an archive's request, or `None` if that failed. Step afterwards.
    pub fn on_reply(&mut self, archive: usize, reply: Option<&[u8]>) -> Result<(), Malformed> {
        let state = &mut self.archives.all[archive];
        let (asked, was_up) = (state.asked.take(), state.is_up());
        self.needs_step = true;
        let outcome = reply.zip(asked).map(|(bytes, (asked, _))| match asked {
            Asked::Streams(round) => self.take_catalogue(archive, round, bytes),
            Asked::Read => self.take_history(archive, bytes),
            Asked::Last => self.take_page(archive, bytes),
            Asked::Outdated => Ok(()),
        });
        let state = &mut self.archives.all[archive];
        match outcome {
            Some(Ok(())) => state.answered(),
            _ => state.failed(self.now),
        }
        if state.is_up() != was_up {
            self.review_all();
        }
        outcome.unwrap_or(Ok(()))
    }

    fn take_catalogue(
        &mut self,
        archive: usize,
        round: u64,
        bytes: &[u8],
    ) -> Result<(), Malformed> {
        let mut catalogue = Catalogue::decode(bytes)?;
        let state = &mut self.archives.all[archive];
        let has_restarted = state.version.run != catalogue.version.run;
        let is_placing = state.round == 0 && self.config.point != Point::First;
        let is_late = !state.is_up() && self.has_started;
        (state.version, state.source) = (catalogue.version, catalogue.source);
        let was_listing = std::mem::replace(&mut state.is_listing, true) || state.round == 0;
        if has_restarted {
            // It may have lost what it had not synced.
            (self.streams.iter_mut()).for_each(|it| it.copies[archive] = None);
            self.review_all();
        }
        catalogue.streams.sort_unstable_by_key(|it| it.order);
        for info in catalogue.streams {
            let index = self.by_id.get(&info.stream).copied();
            let index = index.unwrap_or_else(|| self.add_unplaced(info.stream, info.at, round));
            let stream = &mut self.streams[index];
            let known = stream.copies[archive];
            let kept = known.filter(|it| it.is_placed && stream.is_unplaced);
            stream.copies[archive] = Some(Copy {
                info: StreamInfo {
                    at: kept.map_or(info.at, |it| it.info.at),
                    ..info
                },
                lacks_until: known.and_then(|it| it.lacks_until),
                is_placed: is_placing || kept.is_some(),
            });
            if is_late {
                self.take_late(index, info, known.is_none() && !is_placing);
            }
            self.review(index);
        }
        if !catalogue.has_more {
            let state = &mut self.archives.all[archive];
            (state.round, state.is_listing) = (round, false);
            if was_listing {
                self.review_all();
            }
        }
        Ok(())
    }

    /// Copies a reply, and gives `take` each of its records with its stream's index and its
    /// `order`, until that returns false. Returns the reply's `more`.
    #[inline(always)]
    pub(super) fn read_records(
        &mut self,
        bytes: &[u8],
        mut take: impl FnMut(&mut Self, Entry, u64) -> Result<bool, Malformed>,
    ) -> Result<u64, Malformed> {
        let records = Records::new(bytes)?;
        let reply = (self.queue.keep(bytes)).map_err(|_| Malformed("more than fits in memory"))?;
        let (more, mut topic, mut stamp) = (records.more, None, None);
        let (mut stream, mut next, mut order) = (None, 0, 0);
        for record in records {
            let (sequence, kind) = match record? {
                Record::At {
                    position,
                    order: at,
                } => {
                    (stream, next, order) = (self.by_id.get(&position.0).copied(), position.1, at);
                    (next, Kind::Skip)
                }
                Record::Topic { name, schema } => {
                    let index = self
                        .queue
                        .topic(name)
                        .ok_or(Malformed("an invalid topic"))?;
                    topic = Some((index, schema));
                    continue;
                }
                Record::Stamp(time) => {
                    stamp = Some(time);
                    continue;
                }
                Record::Message {
                    skipped,
                    bytes: body,
                } => {
                    let (topic, schema) = topic.ok_or(OUT_OF_PLACE)?;
                    let stored = Stored {
                        topic,
                        schema,
                        stamp: stamp.take(),
                        reply,
                        at: (body.as_ptr().addr() - bytes.as_ptr().addr()) as u32,
                        len: body.len() as u32,
                    };
                    next = next.wrapping_add(u64::from(skipped) + 1);
                    (next.wrapping_sub(1), Kind::Message(stored))
                }
                Record::Gap(count) => {
                    next = next.wrapping_add(count);
                    (next.wrapping_sub(count), Kind::Gap(count))
                }
            };
            if let Some(stream) = stream {
                let entry = Entry {
                    stream,
                    sequence,
                    kind,
                };
                if !take(self, entry, order)? {
                    return Ok(1);
                }
            }
        }
        Ok(more)
    }

    fn take_history(&mut self, archive: usize, bytes: &[u8]) -> Result<(), Malformed> {
        if self.snapshot.is_some() {
            return Ok(());
        }
        let mut starts = Vec::new();
        let (mut current, mut is_taken) = (usize::MAX, false);
        let replies = self.queue.replies();
        let more = self.read_records(bytes, |this, entry, _| {
            if entry.stream != current {
                if is_taken {
                    this.leave_history(archive, current);
                }
                current = entry.stream;
                is_taken = this.enter_history(archive, entry, &mut starts)?;
            }
            Ok(!is_taken || this.take_record(archive, entry))
        });
        if is_taken {
            self.leave_history(archive, current);
        }
        if self.queue.replies() > replies {
            self.queue.push(0, 0, Kind::Release);
        }
        self.is_far = more? != 0;
        self.hurry();
        if (starts.iter()).all(|(index, start)| self.streams[*index].read_to == *start) {
            // Its catalogue promised more.
            self.archives.all[archive].version = Default::default();
            return Err(Malformed("less history than it has listed"));
        }
        Ok(())
    }

    /// Returns whether a reply's records for this stream are of use.
    fn enter_history(
        &mut self,
        archive: usize,
        entry: Entry,
        starts: &mut Vec<(usize, u64)>,
    ) -> Result<bool, Malformed> {
        let stream = &mut self.streams[entry.stream];
        if stream.read_in.replace(self.queue.newest()) != Some(self.queue.newest()) {
            starts.push((entry.stream, entry.sequence));
            // So that a reply which is of no use to us does not pass for an empty one.
            stream.read_to = entry.sequence.wrapping_sub(1);
            if is_before(stream.next, entry.sequence) {
                return Err(OUT_OF_PLACE);
            }
        }
        let Some(scope) = stream.copy(archive).map(|it| it.info.scope) else {
            return Ok(false);
        };
        if scope != 0 && stream.live == Live::No {
            stream.origin.scope = scope;
            stream.filtered_from.get_or_insert(stream.next);
        }
        Ok(stream.state != State::Ended)
    }

    fn leave_history(&mut self, archive: usize, index: usize) {
        let stream = &mut self.streams[index];
        if let Some(Copy { info, .. }) = &mut stream.copies[archive]
            && is_before(info.next, stream.read_to)
        {
            (info.next, info.state) = (stream.read_to, State::Open);
        }
        // It may have reached its end, which then comes before the next stream's messages.
        if !stream.is_at(archive) || !stream.has_hole() && self.holes.contains(&index) {
            self.review(index);
        }
    }

    /// Returns whether to read on.
    #[inline(always)]
    fn take_record(&mut self, archive: usize, entry: Entry) -> bool {
        let (index, sequence) = (entry.stream, entry.sequence);
        let stream = &mut self.streams[index];
        let end = match entry.kind {
            Kind::Gap(count) => return self.take_gap(archive, index, sequence, count),
            Kind::Skip => sequence,
            _ => sequence.wrapping_add(1),
        };
        stream.read_to = end;
        if is_before(stream.next, end) {
            stream.reach(end);
            stream.since = self.now;
            if stream.state != State::Open {
                self.set_state(index, State::Open);
            }
            self.queue.entries.push_back(entry);
        }
        true
    }

    #[cold]
    fn take_gap(&mut self, archive: usize, index: usize, first: u64, count: u64) -> bool {
        let (stream, end) = (&mut self.streams[index], first.wrapping_add(count));
        stream.read_to = end;
        if distance(stream.next, end) == 0 {
            return true;
        }
        if let Some(copy) = &mut stream.copies[archive] {
            copy.lacks_until = Some(end);
            copy.info.next = later(copy.info.next, end);
        }
        let is_unheard = |it: usize| !stream.is_at(it) && stream.lack(it).is_none();
        if (0..self.config.archives).any(is_unheard) {
            stream.round = self.archives.want_round();
        }
        self.leave_history(archive, index);
        self.review(index);
        !is_before(self.streams[index].next, end)
    }
}
