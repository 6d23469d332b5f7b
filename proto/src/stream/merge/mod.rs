//! Per-stream state of a subscription, which deduplicates a stream that arrives from several
//! sources.
//!
//! The first copy of a message is delivered. A *scope* identifies the patterns that filtered a copy
//! on its way. Copies with one scope have the same messages in the same order, so one range records
//! what has been delivered. Across scopes, a message is a duplicate only if another scope is past
//! it and carries its topic.

mod fingerprints;
mod mirrors;

use std::collections::{BTreeMap, HashSet, VecDeque};

use self::fingerprints::{Fingerprint, Fingerprints};
pub use self::mirrors::MirrorEvent;
use self::mirrors::Mirrors;
use super::announcement::{Finish, Origin};
use super::decoder::Delivery;
use crate::time::{MILLISECOND, Nanos};
use crate::wire::sequence::{digest, distance, is_before, later};
use crate::wire::session::is_mirrored;
use crate::wire::topic::{TOPICS_MAX, Topic};

/// How long a gap or an end is held back for another source, while that source makes no progress.
pub const HOLD_MAX: Nanos = 1_000 * MILLISECOND;

/// How many finished streams are remembered, so that a late copy is known for a repeat.
pub const STREAMS_REMEMBERED: usize = 16_384;

/// The latest gaps of a filtered stream, which its other scopes must not count again.
const GAPS_REMEMBERED: usize = 32;

/// What one source says of one stream.
#[derive(Debug, Clone, Copy)]
pub(super) struct SourceStep {
    pub origin: Origin,
    /// The source has delivered everything before this number, and lost the rest up to `to`.
    pub from: u64,
    pub to: u64,
    pub finish: Option<Finish>,
    /// The first number that the source's session ever sent of it.
    pub start: u64,
    /// Whether the source is read from its very start.
    pub is_owed: bool,
    /// The id of the source's session, and whether this step comes of that session's going.
    pub session: u64,
    pub is_closing: bool,
}

/// One source's position in a stream.
#[derive(Debug)]
struct Track {
    source: u64,
    session: u64,
    origin: Origin,
    next: u64,
    /// Set while the source is paused, so that another can supply what it lacks before this number.
    lacks_until: Option<u64>,
    /// False for a mirror that has sent nothing. It may then start after `next`.
    has_started: bool,
    /// Whether it is a mirror that was waited for in vain, and has not moved since.
    is_stalled: bool,
}

impl Track {
    fn new(source: u64, session: u64, origin: Origin, next: u64) -> Self {
        Self {
            source,
            session,
            origin,
            next,
            lacks_until: None,
            has_started: true,
            is_stalled: false,
        }
    }

    /// Whether it may yet bring a message before number `to`.
    fn is_behind(&self, to: u64) -> bool {
        is_before(self.lacks_until.unwrap_or(self.next), to)
    }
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
    /// The copies that have ended.
    ends: Vec<Origin>,
    is_open: bool,
    /// What the application was last told, unless it is open.
    finish: Option<Finish>,
    /// How far it had got at its last break, unless it has brought something since.
    broke_at: Option<u64>,
    /// How many sources have ever brought it.
    sources: usize,
    /// How many changes of patterns the application knows to hold in it.
    changes: u64,
    /// The earliest [start](SourceStep::start) of its sources.
    start: Option<u64>,
    mirrors: Option<Box<Mirrors>>,
}

impl Stream {
    fn entry(streams: &mut BTreeMap<u64, Box<Self>>, id: u64) -> &mut Self {
        streams.entry(id).or_insert_with(|| {
            Box::new(Self {
                mirrors: is_mirrored(id).then(Box::default),
                ..Self::default()
            })
        })
    }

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

    /// Whether every scope of it has ended.
    fn is_over(&self) -> bool {
        !self.ends.is_empty() && self.ranges.iter().all(|it| self.has_ended(it.origin))
    }

    /// The tracks that have every topic of `origin`, and do not depend on it. A mirror's path does
    /// not say which mirror it began at, so any may be independent.
    fn suppliers(&self, origin: Origin) -> impl Iterator<Item = &Track> {
        self.tracks.iter().filter(move |it| {
            it.origin.covers(origin.scope)
                && (self.mirrors.is_some() || !it.origin.derives_from(origin))
        })
    }

    /// If other sources may yet bring what `source` lacks before `step.to`, a number that changes
    /// whenever they get nearer to that.
    fn supply(&self, source: u64, step: &SourceStep) -> Option<u64> {
        let mut ranges = self.ranges.iter();
        let reached = match ranges.find(|it| it.origin.scope == step.origin.scope) {
            Some(range) => Some(range.next).filter(|next| is_before(*next, step.to))?,
            // A late mirror lets one that has the stream's start go first.
            None => step.is_owed.then_some(step.to)?,
        };
        (self.suppliers(step.origin))
            .filter(|it| it.source != source && !it.is_stalled && it.is_behind(step.to))
            .map(|it| it.next.wrapping_add(reached))
            .reduce(u64::wrapping_add)
    }

    /// Reports the part of a loss that no other scope has brought or reported.
    fn lose(&mut self, origin: Origin, mut first: u64, end: u64, items: &mut Items) {
        if let Some(mirrors) = self.mirrors.as_mut().filter(|_| is_before(first, end)) {
            mirrors.note_whole_from(end);
        }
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
    /// The mark of the relay that consumes the items, or 0 for an application. A relay also gets
    /// openings and withdrawals.
    pub mark: u128,
    /// How many of the sources are relays.
    pub relays: usize,
    pub open: usize,
    pub interrupted: usize,
    pub has_any_finished: bool,
    /// What has become of the source that was last dealt with. The caller takes them at once.
    pub events: Vec<MirrorEvent>,
    /// Whether a mirror has ever been ignored.
    pub has_conflict: bool,
    /// The latest source to be added. They are numbered in that order.
    pub newest: u64,
    /// How many changes of patterns there have been.
    pub changes: u64,
    fingerprints: Fingerprints,
    /// Boxed, since even a map of one has room for eleven.
    streams: BTreeMap<u64, Box<Stream>>,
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

    /// The first number that a source of `stream` ever sent.
    pub fn start_of(&self, stream: u64) -> Option<u64> {
        self.streams.get(&stream)?.start
    }

    /// The number up to which the application has had `stream`, if that is one number.
    pub fn reached(&self, stream: u64) -> Option<u64> {
        match &self.streams.get(&stream)?.ranges[..] {
            [only] if self.items.is_empty() => Some(only.next),
            _ => None,
        }
    }

    /// Whether the application has been told of the end of `stream`.
    pub fn has_ended(&self, stream: u64) -> bool {
        (self.streams.get(&stream)).is_some_and(|it| it.finish == Some(Finish::Ended))
    }

    /// Notes that `source` has brought everything before `next`. Returns whether all that it
    /// brings from now on can go straight to the application.
    pub fn advance(&mut self, source: u64, origin: Origin, next: u64) -> bool {
        let Some(stream) = self.streams.get_mut(&origin.stream) else {
            return false;
        };
        let track = stream.track(source, origin.scope);
        let Some(track) = track.filter(|it| it.has_started) else {
            return false;
        };
        track.is_stalled &= track.next == next;
        track.next = next;
        let range = stream.range(origin, next);
        range.next = later(range.next, next);
        let is_ahead = |range: &Range| is_before(next, range.next);
        // Each message of a mirrored stream is remembered, for the mirrors that are yet to come.
        (origin.scope == 0 && stream.is_open && stream.tracks.len() == 1)
            && (stream.mirrors.is_none() && !stream.ranges.iter().any(is_ahead))
    }

    /// Whether our own relay sent this copy, and a loop brought it back.
    fn is_echo(&self, copy: Origin) -> bool {
        (self.mark != 0 && copy.path & self.mark == self.mark)
            && self.streams.contains_key(&copy.stream)
    }

    /// Takes a message, and returns whether it is the first copy.
    pub fn message(
        &mut self,
        source: u64,
        (origin, sequence): (Origin, u64),
        (topic, bytes): (&Topic, &[u8]),
        now: &dyn Fn() -> Nanos,
    ) -> bool {
        let is_echo = self.is_echo(origin);
        let Some(stream) = self.streams.get_mut(&origin.stream).filter(|_| !is_echo) else {
            return false;
        };
        let fingerprint = match stream.mirrors.is_some() {
            true if stream.track(source, origin.scope).is_none() => return false,
            true => Some(Fingerprint::of(origin.stream, sequence, topic, bytes)),
            false => None,
        };
        let topic = &topic.name;
        let has_topic = |scope| self.topics.contains(&digest(scope, topic.as_bytes()));
        let is_repeat = stream.ranges.iter().any(|range| {
            let (scope, is_past) = (range.origin.scope, is_before(sequence, range.next));
            let is_inside = is_past && !is_before(sequence, range.first);
            is_past && scope == origin.scope || is_inside && (scope == 0 || has_topic(scope))
        });
        if !is_repeat {
            stream.broke_at = None;
            if !stream.is_open {
                self.reopen(origin.stream);
            }
            if origin.scope != 0 {
                if self.topics.len() >= TOPICS_MAX {
                    self.topics.clear();
                }
                self.topics.insert(digest(origin.scope, topic.as_bytes()));
            }
        }
        self.advance(source, origin, sequence.wrapping_add(1));
        match fingerprint {
            Some(it) if !is_repeat => self.remember(origin, it),
            Some(it) if self.differs(origin, sequence, it) => {
                let stream = origin.stream;
                self.expel(
                    source,
                    origin,
                    MirrorEvent::Differs { stream, sequence },
                    now,
                )
            }
            _ => {}
        }
        !is_repeat
    }

    fn reopen(&mut self, id: u64) {
        let stream = Stream::entry(&mut self.streams, id);
        if !std::mem::replace(&mut stream.is_open, true) {
            self.open += 1;
            self.interrupted -= usize::from(stream.finish.take() == Some(Finish::Interrupted));
        }
    }

    /// Tells a relay the path of each scope of an open stream, which is that of the scope's oldest
    /// track.
    fn advertise(&mut self, id: u64) {
        let stream = Stream::entry(&mut self.streams, id);
        for (index, Track { origin, .. }) in stream.tracks.iter().enumerate() {
            let is_same = |other: Origin| other.scope == origin.scope;
            if (self.mark != 0 && stream.is_open && !stream.has_ended(*origin))
                && !stream.tracks[..index].iter().any(|it| is_same(it.origin))
                && let Some(range) = stream.ranges.iter().find(|it| is_same(it.origin))
            {
                (self.items).push_back((*origin, Delivery::Opened { first: range.next }));
            }
        }
    }

    /// Applies a step of `source`, and returns whether it did. It holds the step back if another
    /// source may still supply the loss and `may_wait` agrees. That is given a number that changes
    /// as the others make progress.
    pub fn step(
        &mut self,
        source: u64,
        step: &SourceStep,
        may_wait: &mut dyn FnMut(u64) -> bool,
        now: &dyn Fn() -> Nanos,
    ) -> bool {
        let (origin, to, is_echo) = (step.origin, step.to, self.is_echo(step.origin));
        let stream = Stream::entry(&mut self.streams, origin.stream);
        let is_mirrored = stream.mirrors.is_some();
        match stream.track(source, origin.scope) {
            None if is_echo => return true,
            Some(&mut Track { origin, .. }) if is_echo => {
                self.remove_track(source, origin, Finish::Interrupted, now);
                return true;
            }
            None
            | Some(Track {
                has_started: false, ..
            }) => {
                if is_mirrored && self.meet(source, step, now) {
                    return true;
                }
                let is_first = self.streams[&origin.stream].ranges.is_empty();
                if is_first && self.must_wait(source, step, may_wait) {
                    return false;
                }
                self.join(source, step);
            }
            Some(track) if track.lacks_until.is_some() => {}
            Some(track) => {
                let has_moved = std::mem::replace(&mut track.origin, origin) != origin;
                self.advance(source, origin, step.from);
                if has_moved {
                    self.advertise(origin.stream);
                }
            }
        }
        let is_held = self.must_wait(source, step, may_wait);
        let stream = Stream::entry(&mut self.streams, origin.stream);
        if let Some(track) = stream.track(source, origin.scope) {
            track.lacks_until = is_held.then_some(to);
        }
        if is_held {
            return false;
        }
        let first = stream.range(origin, to).next;
        self.lose(origin, first, to);
        self.advance(source, origin, to);
        if let Some(finish) = step.finish {
            self.leave(source, step, finish, now);
        }
        true
    }

    fn must_wait(
        &mut self,
        source: u64,
        step: &SourceStep,
        may_wait: &mut dyn FnMut(u64) -> bool,
    ) -> bool {
        let stream = Stream::entry(&mut self.streams, step.origin.stream);
        let verdict = stream.supply(source, step).map(may_wait);
        // Otherwise a frozen mirror would delay each of the others' gaps.
        if verdict == Some(false) && stream.mirrors.is_some() {
            let others = stream.tracks.iter_mut().filter(|it| it.source != source);
            others.for_each(|it| it.is_stalled |= it.is_behind(step.to));
        }
        verdict == Some(true)
    }

    fn lose(&mut self, origin: Origin, first: u64, end: u64) {
        let count = self.items.len();
        Stream::entry(&mut self.streams, origin.stream).lose(origin, first, end, &mut self.items);
        if self.items.len() > count {
            self.reopen(origin.stream);
        }
    }

    /// Whether a step that was held back, with `progress` as its `may_wait` saw it, must still be.
    pub fn holds(&self, source: u64, step: &SourceStep, progress: u64) -> bool {
        let stream = self.streams.get(&step.origin.stream);
        stream.and_then(|it| it.supply(source, step)) == Some(progress)
    }

    fn join(&mut self, source: u64, step: &SourceStep) {
        let (origin, next) = (step.origin, step.from);
        let stream = Stream::entry(&mut self.streams, origin.stream);
        let first = stream.range(origin, next).first;
        stream.sources += 1;
        let start = stream.start.filter(|it| is_before(*it, step.start));
        stream.start = start.or(Some(step.start));
        let track = Track::new(source, step.session, origin, next);
        if let Some(expected) = stream.track(source, origin.scope) {
            *expected = track;
        } else {
            stream.tracks.reserve_exact(1);
            stream.tracks.push(track);
        }
        let (mut is_owed, mut has_ended) = (step.is_owed, stream.has_ended(origin));
        if let Some(mirrors) = &mut stream.mirrors {
            // To be older than one mirror is not to be older than the stream.
            mirrors.is_joined_late |= !is_owed;
            has_ended = stream.finish == Some(Finish::Ended);
            is_owed = !mirrors.is_joined_late && !has_ended;
        }
        if !has_ended {
            self.reopen(origin.stream);
            self.advertise(origin.stream);
        }
        // Later messages have been delivered, so these no longer can be.
        let is_empty = step.finish.is_some() && step.from == step.to;
        if is_owed && !is_empty && is_before(next, first) {
            self.lose(origin, next, first);
            let stream = Stream::entry(&mut self.streams, origin.stream);
            stream.range(origin, next).first = next;
        }
    }

    /// Takes a source's last step in a stream.
    fn leave(&mut self, source: u64, step: &SourceStep, finish: Finish, now: &dyn Fn() -> Nanos) {
        let (origin, id) = (step.origin, step.origin.stream);
        let stream = Stream::entry(&mut self.streams, id);
        let is_passed = |it: &Range| it.origin.scope == origin.scope && is_before(step.to, it.next);
        let is_lost = match (finish == Finish::Interrupted, &mut stream.mirrors) {
            // A break that a relay passes on is its publisher's, which every other copy will have.
            (true, mirrors) => mirrors.is_some() || step.is_closing,
            (false, Some(mirrors)) => {
                mirrors.note_close(origin, step.to);
                stream.ranges.iter().any(is_passed)
            }
            (false, None) => {
                if !stream.has_ended(origin) {
                    stream.ends.reserve_exact(1);
                    stream.ends.push(origin);
                }
                false
            }
        };
        self.remove_track(source, origin, finish, now);
        if let Some(stream) = self.streams.get(&id).filter(|it| is_lost && it.is_open)
            && let left @ 1.. = stream.suppliers(origin).count()
        {
            self.events.push(MirrorEvent::Lost { stream: id, left });
        }
    }

    fn remove_track(
        &mut self,
        source: u64,
        origin: Origin,
        finish: Finish,
        now: &dyn Fn() -> Nanos,
    ) {
        let id = origin.stream;
        let stream = Stream::entry(&mut self.streams, id);
        (stream.tracks).retain(|it| it.source != source || it.origin.scope != origin.scope);
        stream.settle_closes();
        if stream.tracks.is_empty() {
            self.idle.push_back(id);
        }
        let tracks = || stream.tracks.iter().map(|track| track.origin);
        if stream.is_over() {
            let finish = match finish {
                Finish::Interrupted => Finish::Ended,
                other => other,
            };
            // A relay with other patterns, or from another mirror, may be about to announce it.
            let is_final = stream.mirrors.is_none() && stream.has_ended(Origin::of(id));
            match is_final || stream.sources >= self.relays {
                true => self.finish(id, finish),
                false => self.ends.push_back((now() + HOLD_MAX, id, finish)),
            }
        } else if tracks().all(|it| stream.has_ended(it)) {
            self.finish(id, Finish::Interrupted);
        } else {
            let is_supplied = |it: Origin| it.covers(origin.scope) || origin.derives_from(it);
            if (finish == Finish::Interrupted && stream.is_open)
                && (!stream.has_ended(origin) && !tracks().any(is_supplied))
            {
                // Its topics have broken off, while those of other scopes go on.
                self.items.push_back((origin, Delivery::Interrupted));
            }
            self.advertise(id);
        }
        if self.idle.len() > STREAMS_REMEMBERED {
            self.forget_oldest();
        }
    }

    fn finish(&mut self, id: u64, finish: Finish) {
        let stream = Stream::entry(&mut self.streams, id);
        // An end from one path overrides an interruption from another.
        let is_recovered =
            stream.finish == Some(Finish::Interrupted) && finish != Finish::Interrupted;
        if !stream.is_open && !is_recovered {
            return;
        }
        self.open -= usize::from(std::mem::take(&mut stream.is_open));
        self.interrupted -= usize::from(is_recovered);
        self.interrupted += usize::from(finish == Finish::Interrupted);
        (stream.finish, self.has_any_finished) = (Some(finish), true);
        if let Some(mirrors) = &mut stream.mirrors {
            mirrors.newest_at_end = self.newest;
        }
        let reached = stream.ranges.iter().map(|range| range.next).reduce(later);
        let broke_at = reached.filter(|_| finish == Finish::Interrupted);
        let broke_before = std::mem::replace(&mut stream.broke_at, broke_at);
        let is_told = reached.is_some() && broke_before == reached;
        let item = match finish {
            Finish::Ended => Some(Delivery::End),
            // A late copy repeats the break too.
            Finish::Interrupted if is_told && self.mark == 0 => None,
            Finish::Interrupted => Some(Delivery::Interrupted),
            Finish::Withdrawn => (self.mark != 0).then_some(Delivery::Withdrawn),
        };
        self.items.extend(item.map(|item| (Origin::of(id), item)));
    }

    fn forget_oldest(&mut self) {
        let is_idle = |stream: &Stream| stream.tracks.is_empty() && !stream.is_open;
        if let Some(id) = self.idle.pop_front()
            && self.streams.get(&id).is_some_and(|it| is_idle(it))
        {
            self.streams.remove(&id);
        }
    }

    /// Says that the changes of patterns hold in an open stream from its next message on,
    /// unless that has been said or one of its sources `is_unconfirmed`.
    pub fn announce_changes(&mut self, id: u64, is_unconfirmed: impl Fn(u64) -> bool) {
        if let Some(stream) = self.streams.get_mut(&id)
            && (stream.is_open && stream.changes != self.changes)
            && !stream.tracks.iter().any(|it| is_unconfirmed(it.source))
            && let Some(from) = stream.ranges.iter().map(|it| it.next).reduce(later)
        {
            stream.changes = self.changes;
            (stream.mirrors.iter_mut()).for_each(|mirrors| mirrors.note_whole_from(from));
            (self.items).push_back((Origin::of(id), Delivery::Changed { from }));
        }
    }

    /// Counts a change of patterns, and takes back the news of those before it.
    pub fn note_change(&mut self) {
        self.changes += 1;
        (self.items).retain(|(_, item)| !matches!(item, Delivery::Changed { .. }));
    }

    /// When [`Merge::expire`] next has work.
    pub fn due(&self) -> Option<Nanos> {
        self.ends.front().map(|(due, ..)| *due)
    }

    /// Delivers the ends that have waited long enough.
    pub fn expire(&mut self, now: Nanos) {
        while let Some(&(_, id, finish)) = self.ends.front().filter(|(due, ..)| *due <= now) {
            self.ends.pop_front();
            if self.streams.get(&id).is_some_and(|it| it.is_over()) {
                self.finish(id, finish);
            }
        }
    }
}
