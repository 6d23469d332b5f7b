//! What the live subscription brings.

use super::snapshot::Snapshot;
use super::{CatchUp, Warning};
use crate::history::queue::Kind;
use crate::history::stream::Live;
use crate::history::wire::{Point, State};
use crate::stream::decoder::Delivery;
use crate::stream::{Origin, View};
use crate::time::{MILLISECOND, Nanos};
use crate::wire::sequence::{distance, is_before, later};

/// How long other streams wait to hear what has become of one that broke, so that a restarted
/// publisher's messages follow its predecessor's.
const BREAK_HOLD: Nanos = 250 * MILLISECOND;

const CONSULT_EVERY: Nanos = 100 * MILLISECOND;

impl CatchUp {
    /// Takes an item of a subscription that tells where streams open. Returns whether it is a
    /// message to hand over. Any other is queued, so ask [`Self::reads_live`] again.
    #[inline]
    pub fn on_live(&mut self, origin: &Origin, item: &Delivery<'_>) -> bool {
        if let Delivery::Message { sequence, .. } = *item
            && let Some(stream) = self.streams.get_mut(self.current)
            && stream.origin == *origin
            && (stream.live == Live::Yes && stream.state == State::Open)
        {
            let is_new = !is_before(sequence, stream.floor);
            if is_new {
                stream.next = later(stream.next, sequence.wrapping_add(1));
                stream.told = (stream.next, State::Open);
            }
            return is_new;
        }
        self.on_other(origin, item)
    }

    #[inline(never)]
    fn on_other(&mut self, origin: &Origin, item: &Delivery<'_>) -> bool {
        let first = match *item {
            Delivery::Opened { first } | Delivery::Gap { first, .. } => Some(first),
            Delivery::Message { sequence, .. } => Some(sequence),
            _ => None,
        };
        let is_opening = matches!(item, Delivery::Opened { .. });
        let index = match (self.by_id.get(&origin.stream), first) {
            (Some(index), _) => *index,
            (None, Some(first)) => self.meet(origin.stream, first, is_opening),
            (None, None) => return false,
        };
        (self.current, self.streams[index].is_heard) = (index, true);
        let stream = &self.streams[index];
        if stream.state == State::Ended {
            if matches!(*item, Delivery::Message { sequence, .. } if !is_before(sequence, stream.next))
            {
                self.warn(index, Warning::AfterEnd);
            }
            return false;
        }
        let is_as_before = stream.live == Live::Yes && stream.state == State::Open;
        if let Some(first) = first {
            self.open(index, origin, first, is_opening);
        }
        let stream = &mut self.streams[index];
        match *item {
            Delivery::Message { .. } if is_as_before => return self.on_live(origin, item),
            Delivery::Message { .. } => {
                self.review(index);
                return self.on_live(origin, item);
            }
            Delivery::Gap { first, count } if stream.is_mixed => {
                self.queue.push(index, first, Kind::Gap(count))
            }
            Delivery::Gap { first, count } => {
                // The numbers before it were filtered out.
                stream.next = later(stream.next, first);
                self.queue.push(index, stream.next, Kind::Skip);
                if self.find_hole(index, first.wrapping_add(count)) && self.config.archives > 0 {
                    (self.is_caught_up, self.is_far) = (false, false);
                    if self.config.conflates {
                        self.snapshot = Some(Snapshot::after(self.archives.want_round()));
                    }
                }
            }
            Delivery::Changed { from } => {
                (stream.next, stream.is_changing) = (later(stream.next, from), false);
                self.queue.push(index, stream.next, Kind::Changed)
            }
            Delivery::End if stream.live != Live::No => self.set_state(index, State::Ended),
            Delivery::Interrupted if stream.live == Live::Yes => {
                (stream.live, stream.since) = (Live::Broken(self.archives.want_round()), self.now);
                self.just_broke = Some(index);
                self.held_until = Some(self.now + BREAK_HOLD);
                self.sync();
                self.hurry();
            }
            Delivery::Withdrawn => {
                self.pass_over(index, State::Ended);
                self.streams[index].told.1 = State::Open;
            }
            _ => {}
        }
        self.review(index);
        self.needs_step = true;
        self.settle();
        false
    }

    /// Adds a stream that no archive has listed.
    fn meet(&mut self, id: u64, first: u64, is_opening: bool) -> usize {
        let has_answer = self.archives.all.iter().any(|it| it.round > 0);
        if !is_opening || self.config.point == Point::End && !has_answer {
            return self.add(id, first, State::Open);
        }
        let round = self.archives.want_round();
        self.add_unplaced(id, first, round)
    }

    /// Notes that the live subscription brings a stream, from `first` on if it did not before.
    fn open(&mut self, index: usize, origin: &Origin, first: u64, is_opening: bool) {
        self.set_state(index, State::Open);
        let stream = &mut self.streams[index];
        let (scope, was) = (stream.origin.scope, stream.live);
        (stream.origin, stream.live) = (*origin, Live::Yes);
        if was == Live::No {
            let from = stream
                .filtered_from
                .take()
                .filter(|_| scope != origin.scope);
            if let Some(from) = from.filter(|from| is_before(*from, stream.next)) {
                let count = distance(from, stream.next);
                self.queue.push(index, from, Kind::Gap(count));
                self.warn(index, Warning::Filtered);
            }
            // The archives may have its start, and earlier streams that have been missed.
            if self.streams[index].is_unplaced {
                self.sync();
            }
            self.has_met_live = true;
            let stream = &mut self.streams[index];
            // A live start is where the publisher took us, though an archive was further by then.
            if std::mem::take(&mut stream.is_skipped)
                && (self.config.point == Point::End && is_before(first, stream.next))
            {
                (stream.next, stream.floor, stream.told.0) = (first, first, first);
            }
            self.streams[index].opened_at = first;
            self.find_hole(index, first);
        } else if scope != origin.scope && is_opening {
            stream.is_mixed = true;
            self.warn(index, Warning::Mixed);
        }
    }

    /// Learns where new streams start, and how far the filter has passed over others. Otherwise a
    /// rare pattern would leave its position far back, where the archives may keep nothing.
    pub(super) fn consult(&mut self, live: &mut dyn View) {
        self.awaits_streams = !self.waiting.is_empty() && live.awaits_streams();
        for index in &self.waiting {
            let stream = &mut self.streams[*index];
            if stream.is_unplaced && stream.live != Live::No {
                stream.start = live.start_of(stream.origin.stream);
            }
        }
        let mut all = self.just_broke.take().map_or(0..0, |it| it..it + 1);
        if self.now >= self.consults_at && self.filter.scope() != 0 {
            (all, self.consults_at) = (0..self.streams.len(), self.now + CONSULT_EVERY);
            live.sync();
        }
        for index in all {
            let stream = &mut self.streams[index];
            let is_level = !stream.is_unplaced && !stream.has_hole() && stream.live != Live::No;
            if let Some(next) = is_level
                .then(|| live.reached(stream.origin.stream))
                .flatten()
                && is_before(stream.next, next)
            {
                stream.next = next;
                self.queue.push(index, next, Kind::Skip);
                self.review(index);
            }
        }
    }

    /// Has everything before `end` fetched first. Returns whether there is any such.
    fn find_hole(&mut self, index: usize, end: u64) -> bool {
        let stream = &mut self.streams[index];
        (stream.until, stream.since) = (later(stream.next, end), self.now);
        let has_hole = stream.has_hole();
        if has_hole {
            self.archives.want_round();
            self.hurry();
        }
        has_hole
    }
}
