//! What a subscription knows of each stream, however many sources bring it.
//!
//! The first copy of a message wins. Copies with one scope have the same messages in the same
//! order, so one range says what has been delivered. Across scopes, a message is a repeat only if
//! another scope is past it and has its topic.

use std::collections::{BTreeMap, HashSet, VecDeque};

use super::notice::{Finish, Origin};
use super::{digest, distance, is_before, later};
use crate::inbound::Delivery;
use crate::repair::{MILLISECOND, Nanos};
use crate::topic::TOPICS_MAX;

/// How long a gap or an end waits for another source that brings nothing meanwhile.
pub const HOLD_MAX: Nanos = 1_000 * MILLISECOND;

/// How many finished streams are remembered, so that a late copy is known for a repeat.
pub const STREAMS_REMEMBERED: usize = 16_384;

/// The latest gaps of a filtered stream, which its other scopes must not count again.
const GAPS_REMEMBERED: usize = 32;

/// What one source says of one stream.
#[derive(Debug, Clone, Copy)]
pub(super) struct Step {
    pub origin: Origin,
    /// It has brought everything before this number, and lost the rest up to `to`.
    pub from: u64,
    pub to: u64,
    pub finish: Option<Finish>,
    /// Whether the source is read from its very start.
    pub is_owed: bool,
}

/// One source's place in a stream.
#[derive(Debug)]
struct Track {
    source: u64,
    origin: Origin,
    next: u64,
    /// It is held, in the hope that another brings what it lacks before this number.
    lacks_until: Option<u64>,
    /// False if it only echoes a copy that has broken.
    is_live: bool,
}

/// Every message of this scope from `first` up to `next` has been delivered or reported.
#[derive(Debug)]
struct Range {
    origin: Origin,
    first: u64,
    next: u64,
}

#[derive(Debug, Default)]
struct Stream {
    tracks: Vec<Track>,
    ranges: Vec<Range>,
    gaps: VecDeque<(u64, u64)>,
    /// The copies that have ended, and the last that broke.
    ends: Vec<Origin>,
    broken: Option<Origin>,
    is_open: bool,
    /// What the application was last told, unless it is open.
    finish: Option<Finish>,
    /// How many sources have ever brought it.
    sources: usize,
}

impl Stream {
    fn track(&mut self, source: u64, scope: u64) -> Option<&mut Track> {
        let mut tracks = self.tracks.iter_mut();
        tracks.find(|track| track.source == source && track.origin.scope == scope)
    }

    fn range(&mut self, origin: Origin, first: u64) -> &mut Range {
        let is_same = |range: &Range| range.origin.scope == origin.scope;
        let index = self.ranges.iter().position(is_same).unwrap_or_else(|| {
            let next = first;
            self.ranges.reserve_exact(1);
            self.ranges.push(Range {
                origin,
                first,
                next,
            });
            self.ranges.len() - 1
        });
        &mut self.ranges[index]
    }

    fn has_ended(&self, copy: Origin) -> bool {
        (self.ends.iter()).any(|end| end.covers(copy.scope) || copy.derives_from(*end))
    }

    /// Whether another source may yet bring what `source` lacks before `to`.
    fn may_be_supplied(&self, source: u64, origin: Origin, to: u64) -> bool {
        self.tracks.iter().any(|other| {
            (other.source != source && other.is_live)
                && (other.origin.covers(origin.scope) && !other.origin.derives_from(origin))
                && is_before(other.lacks_until.unwrap_or(other.next), to)
        })
    }

    /// Reports the part of a loss that no other scope has brought or reported.
    fn lose(&mut self, origin: Origin, mut first: u64, end: u64, items: &mut Items) {
        while is_before(first, end) {
            let whole = (self.ranges.iter())
                .filter(|range| origin.scope != 0 && range.origin.scope == 0)
                .map(|range| (range.first, range.next));
            let (until, next) = (whole.chain(self.gaps.iter().copied()))
                .filter(|(from, to)| is_before(*from, end) && is_before(first, *to))
                .min_by_key(|(from, _)| distance(first, *from))
                .unwrap_or((end, end));
            let count = distance(first, until);
            if count > 0 {
                items.push_back((origin, Delivery::Gap { first, count }));
                if origin.scope != 0 {
                    self.gaps.truncate(GAPS_REMEMBERED - 1);
                    self.gaps.push_front((first, until));
                }
            }
            first = next;
        }
    }
}

type Items = VecDeque<(Origin, Delivery<'static>)>;

#[derive(Debug, Default)]
pub(super) struct Merge {
    /// What the application has yet to be given, before any further message.
    pub items: Items,
    /// Whether that includes openings and withdrawals, for a relay.
    pub is_relayed: bool,
    /// How many of the sources are relays.
    pub relays: usize,
    pub open: usize,
    pub interrupted: usize,
    pub has_any_finished: bool,
    streams: BTreeMap<u64, Stream>,
    /// Those that no source brings, oldest first.
    idle: VecDeque<u64>,
    /// A digest of each topic that a filtered scope has been seen to have.
    topics: HashSet<u64>,
    /// Ends that wait for other relays, with when they are due.
    ends: VecDeque<(Nanos, u64, Finish)>,
}

impl Merge {
    /// The one source that brings `stream`, if there is just one.
    pub fn only_source(&self, stream: u64) -> Option<u64> {
        match &self.streams.get(&stream)?.tracks[..] {
            [only] => Some(only.source),
            _ => None,
        }
    }

    /// Notes that `source` has brought everything before `next`. Returns whether all that it
    /// brings from now on can go straight to the application.
    pub fn advance(&mut self, source: u64, origin: Origin, next: u64) -> bool {
        let Some(stream) = self.streams.get_mut(&origin.stream) else {
            return false;
        };
        if let Some(track) = stream.track(source, origin.scope) {
            track.next = next;
        }
        let range = stream.range(origin, next);
        range.next = later(range.next, next);
        let is_ahead = |range: &Range| is_before(next, range.next);
        (origin.scope == 0 && stream.is_open && stream.tracks.len() == 1)
            && !stream.ranges.iter().any(is_ahead)
    }

    /// Takes a message, and returns whether it is the first copy.
    pub fn message(&mut self, source: u64, origin: Origin, sequence: u64, topic: &str) -> bool {
        let Some(stream) = self.streams.get_mut(&origin.stream) else {
            return false;
        };
        let has_topic = |scope| self.topics.contains(&digest(scope, topic.as_bytes()));
        let is_repeat = stream.ranges.iter().any(|range| {
            let (scope, is_past) = (range.origin.scope, is_before(sequence, range.next));
            let is_inside = is_past && !is_before(sequence, range.first);
            is_past && scope == origin.scope || is_inside && (scope == 0 || has_topic(scope))
        });
        if !is_repeat {
            if let Some(track) = stream.track(source, origin.scope) {
                track.is_live = true;
            }
            if !stream.is_open {
                self.reopen(origin, None);
            }
            if origin.scope != 0 {
                if self.topics.len() >= TOPICS_MAX {
                    self.topics.clear();
                }
                self.topics.insert(digest(origin.scope, topic.as_bytes()));
            }
        }
        self.advance(source, origin, sequence.wrapping_add(1));
        !is_repeat
    }

    /// Opens the stream unless this copy has ended, and tells a relay where if that is known.
    fn reopen(&mut self, origin: Origin, first: Option<u64>) {
        let stream = self.streams.entry(origin.stream).or_default();
        if stream.has_ended(origin) {
            return;
        }
        if !std::mem::replace(&mut stream.is_open, true) {
            self.open += 1;
            self.interrupted -= usize::from(stream.finish.take() == Some(Finish::Interrupted));
        }
        let opened = first.filter(|_| self.is_relayed);
        (self.items).extend(opened.map(|first| (origin, Delivery::Opened { first })));
    }

    /// Takes a step of `source`, and returns whether it has. It has not if the loss may yet be made
    /// good and `may_wait`, which is shown how far the stream has got, agrees.
    pub fn step(
        &mut self,
        source: u64,
        step: &Step,
        may_wait: impl FnOnce(u64) -> bool,
        now: impl FnOnce() -> Nanos,
    ) -> bool {
        let (origin, to) = (step.origin, step.to);
        let stream = self.streams.entry(origin.stream).or_default();
        match stream.track(source, origin.scope) {
            Some(track) if track.lacks_until.is_some() => {}
            Some(_) => _ = self.advance(source, origin, step.from),
            None => self.join(source, step),
        }
        let stream = self.streams.entry(origin.stream).or_default();
        let first = stream.range(origin, to).next;
        let is_held =
            is_before(first, to) && stream.may_be_supplied(source, origin, to) && may_wait(first);
        if let Some(track) = stream.track(source, origin.scope) {
            track.lacks_until = is_held.then_some(to);
        }
        if is_held {
            return false;
        }
        stream.lose(origin, first, to, &mut self.items);
        self.advance(source, origin, to);
        if let Some(finish) = step.finish {
            self.leave(source, origin, finish, now);
        }
        true
    }

    /// Whether a step that was held when the stream had `reached` some number still would be.
    pub fn holds(&self, source: u64, step: &Step, reached: u64) -> bool {
        self.streams.get(&step.origin.stream).is_some_and(|stream| {
            let is_there = |it: &Range| it.origin.scope == step.origin.scope && it.next == reached;
            stream.ranges.iter().any(is_there)
                && stream.may_be_supplied(source, step.origin, step.to)
        })
    }

    fn join(&mut self, source: u64, step: &Step) {
        let (origin, next) = (step.origin, step.from);
        let stream = self.streams.entry(origin.stream).or_default();
        let is_live = !stream.broken.is_some_and(|it| origin.derives_from(it));
        let is_echo = |other: &Track| origin.derives_from(other.origin);
        let scopes = stream.ranges.len();
        let Range {
            first, next: end, ..
        } = *stream.range(origin, next);
        let is_new_scope = stream.ranges.len() > scopes && !stream.tracks.iter().any(is_echo);
        stream.sources += 1;
        stream.tracks.reserve_exact(1);
        stream.tracks.push(Track {
            source,
            origin,
            next,
            lacks_until: None,
            is_live,
        });
        if is_live && (!stream.is_open || is_new_scope) {
            self.reopen(origin, Some(end));
        }
        // Later messages have been delivered, so these no longer can be.
        let is_empty = step.finish.is_some() && step.from == step.to;
        if step.is_owed && !is_empty && is_before(next, first) {
            let stream = self.streams.entry(origin.stream).or_default();
            stream.lose(origin, next, first, &mut self.items);
            stream.range(origin, next).first = next;
        }
    }

    fn leave(&mut self, source: u64, origin: Origin, finish: Finish, now: impl FnOnce() -> Nanos) {
        let id = origin.stream;
        let stream = self.streams.entry(id).or_default();
        let was_live = (stream.track(source, origin.scope)).is_some_and(|track| track.is_live);
        (stream.tracks).retain(|it| it.source != source || it.origin.scope != origin.scope);
        for echo in (stream.tracks.iter_mut()).filter(|it| it.origin.derives_from(origin)) {
            echo.is_live = false;
        }
        if finish != Finish::Interrupted && !stream.has_ended(origin) {
            stream.ends.reserve_exact(1);
            stream.ends.push(origin);
        } else if finish == Finish::Interrupted && was_live {
            stream.broken = Some(origin);
        }
        if stream.tracks.is_empty() {
            self.idle.push_back(id);
        }
        let live = || stream.tracks.iter().filter(|track| track.is_live);
        let is_supplied =
            stream.has_ended(origin) || live().any(|it| it.origin.covers(origin.scope));
        if !stream.ranges.iter().all(|it| stream.has_ended(it.origin)) {
            if live().all(|track| stream.has_ended(track.origin)) {
                self.finish(id, Finish::Interrupted);
            } else if was_live && !is_supplied {
                // Its topics have broken off, while those of other scopes go on.
                self.items.push_back((origin, Delivery::Interrupted));
            }
        } else if finish != Finish::Interrupted {
            // A relay with other patterns may be about to speak of the stream.
            match stream.has_ended(Origin::of(id)) || stream.sources >= self.relays {
                true => self.finish(id, finish),
                false => self.ends.push_back((now() + HOLD_MAX, id, finish)),
            }
        }
        if self.idle.len() > STREAMS_REMEMBERED {
            self.forget_oldest();
        }
    }

    fn finish(&mut self, id: u64, finish: Finish) {
        let stream = self.streams.entry(id).or_default();
        // A path that broke does not spoil an end that another brings.
        let is_mended = stream.finish == Some(Finish::Interrupted) && finish != Finish::Interrupted;
        if !stream.is_open && !is_mended {
            return;
        }
        self.open -= usize::from(std::mem::take(&mut stream.is_open));
        self.interrupted -= usize::from(is_mended);
        self.interrupted += usize::from(finish == Finish::Interrupted);
        (stream.finish, self.has_any_finished) = (Some(finish), true);
        let item = match finish {
            Finish::Ended => Some(Delivery::End),
            Finish::Interrupted => Some(Delivery::Interrupted),
            Finish::Withdrawn => self.is_relayed.then_some(Delivery::Withdrawn),
        };
        self.items.extend(item.map(|item| (Origin::of(id), item)));
    }

    fn forget_oldest(&mut self) {
        let is_idle = |stream: &Stream| stream.tracks.is_empty() && !stream.is_open;
        if let Some(id) = self.idle.pop_front()
            && self.streams.get(&id).is_some_and(is_idle)
        {
            self.streams.remove(&id);
        }
    }

    /// When [`Merge::expire`] next has work.
    pub fn due(&self) -> Option<Nanos> {
        self.ends.front().map(|(due, ..)| *due)
    }

    /// Delivers the ends that have waited long enough.
    pub fn expire(&mut self, now: Nanos) {
        while let Some(&(_, id, finish)) = self.ends.front().filter(|(due, ..)| *due <= now) {
            self.ends.pop_front();
            let has_ended = |it: &Stream| it.ranges.iter().all(|range| it.has_ended(range.origin));
            if self.streams.get(&id).is_some_and(has_ended) {
                self.finish(id, finish);
            }
        }
    }
}
