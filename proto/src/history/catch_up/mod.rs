//! One subscriber's history and live streams, joined into items that come once and in order.
//!
//! Each stream has a next number. Live items go straight to the application while they follow on
//! from it. Where they do not there is a *hole*, and the live subscription is left unread until an
//! archive has filled that, or none can. Nothing is buffered but two replies.

mod last_values;
mod live;
mod placing;
mod replies;
mod requests;
mod review;
mod snapshot;

use std::collections::BTreeSet;

use foldhash::HashMap;

use self::snapshot::Snapshot;
use super::archives::{Archives, Asked};
use super::queue::{Kind, Queue};
use super::stream::{Live, Stream};
use super::wire::{Point, Source, State};
use crate::stream::decoder::Delivery;
use crate::stream::{Origin, View};
use crate::time::{MILLISECOND, Nanos};
use crate::wire::topic::Filter;

/// The pauses between rounds double from the first to the second while a stream waits.
const PAUSE_MIN: Nanos = MILLISECOND / 5;
const PAUSE_MAX: Nanos = 100 * MILLISECOND;
/// Otherwise a round only looks for streams that the live subscription has missed.
const PAUSE_IDLE: Nanos = 1_000 * MILLISECOND;

/// Beyond this many streams, a checkpoint drops the finished ones that the archives have forgotten.
const STREAMS_KEPT: usize = 32_768;

/// How far a subscriber has got with a stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Progress {
    /// The stream.
    pub stream: u64,
    /// The first number that it has not had.
    pub next: u64,
    /// What it was last told.
    pub state: State,
}

/// Where a subscriber starts, and how it treats its archives.
#[derive(Debug, Clone)]
pub struct Config {
    /// How many archives there are.
    pub archives: usize,
    /// Where these streams start.
    pub resume: Vec<Progress>,
    /// Where the others do. At `End`, live items do not wait for an archive.
    pub point: Point,
    /// Whether it starts with each topic's last message, and takes those again after a gap.
    pub conflates: bool,
    /// Whether the start waits for an archive for however long.
    pub is_required: bool,
    /// Whether the live subscription gets every topic, so that a change of patterns holds at once.
    pub filters_itself: bool,
    /// Whether it keeps its live subscription even while it is far behind.
    pub stays_connected: bool,
    /// Whether what a silent archive later has of a finished stream is a gap, and not delivered
    /// behind newer streams.
    pub keeps_order: bool,
    /// The wall clock at time 0, in nanoseconds since 1970.
    pub started_at: u64,
    /// How long a hole waits for archives that bring nothing.
    pub timeout: Nanos,
}

/// What the application should know of a stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Warning {
    /// No archive has brought its messages in time, so they are a gap.
    Unrecovered,
    /// It comes through relays with different patterns.
    Mixed,
    /// Its history had been filtered by other patterns than the live stream is.
    Filtered,
    /// Its history had been filtered, and it finished without coming live.
    Partial,
    /// It has the start's position, and is at no archive.
    Unknown,
    /// A publisher sends it on after its end.
    AfterEnd,
}

/// See the module.
#[derive(Debug)]
pub struct CatchUp {
    config: Config,
    filter: Filter,
    archives: Archives,
    /// In the order in which they were met.
    streams: Vec<Stream>,
    by_id: HashMap<u64, usize>,
    /// That of the last live item.
    current: usize,
    /// The streams that an archive has more of, that wait for something else, and that have holes.
    behind: BTreeSet<usize>,
    waiting: BTreeSet<usize>,
    holes: BTreeSet<usize>,
    open: usize,
    interrupted: usize,
    has_any_finished: bool,
    queue: Queue,
    snapshot: Option<Snapshot>,
    /// The patterns whose last values it has had, while others have been added since.
    before_adding: Option<Filter>,
    /// The round after which every stream that is not live is read as far as the archives have it.
    sync_round: Option<u64>,
    /// Whether the last reply left more to read.
    is_far: bool,
    is_caught_up: bool,
    /// Whether it has ever caught up, and whether the application has heard of that.
    has_started: bool,
    has_told_start: bool,
    has_changed_patterns: bool,
    is_connected: bool,
    /// Since when live items have waited.
    held_since: Option<Nanos>,
    /// Until when they wait to hear what has become of a stream that broke.
    held_until: Option<Nanos>,
    reads_live: bool,
    /// See [`View::awaits_streams`].
    awaits_streams: bool,
    has_met_live: bool,
    /// When the live subscription is next asked how far it is, and a stream to ask about before that.
    consults_at: Nanos,
    just_broke: Option<usize>,
    needs_step: bool,
    /// Leaves out the times when the application did not poll, which say nothing of an archive.
    now: Nanos,
    wall: Nanos,
    pause: Nanos,
    next_round_at: Nanos,
    /// With their streams, for the caller to take.
    pub warnings: Vec<(u64, Warning)>,
}

impl CatchUp {
    /// Starts at time 0.
    pub fn new(mut config: Config, filter: Filter) -> Self {
        let is_live = config.point == Point::End;
        config.is_required &= !is_live && config.archives > 0;
        config.stays_connected |= config.conflates;
        let mut this = Self {
            filter,
            archives: Archives::new(config.archives, config.timeout),
            streams: Vec::new(),
            by_id: HashMap::default(),
            current: 0,
            behind: BTreeSet::new(),
            waiting: BTreeSet::new(),
            holes: BTreeSet::new(),
            open: 0,
            interrupted: 0,
            has_any_finished: false,
            queue: Queue::default(),
            snapshot: config.conflates.then(|| Snapshot::after(1)),
            before_adding: None,
            sync_round: (!is_live).then_some(1),
            is_far: false,
            is_caught_up: is_live,
            has_started: is_live,
            has_told_start: false,
            has_changed_patterns: false,
            is_connected: !config.is_required || config.stays_connected && !config.conflates,
            held_since: None,
            held_until: None,
            reads_live: false,
            awaits_streams: false,
            has_met_live: false,
            consults_at: 0,
            just_broke: None,
            needs_step: true,
            now: 0,
            wall: 0,
            pause: PAUSE_MIN,
            next_round_at: 0,
            warnings: Vec::new(),
            config,
        };
        for it in std::mem::take(&mut this.config.resume).into_iter().rev() {
            if !this.by_id.contains_key(&it.stream) {
                let index = this.add(it.stream, it.next, it.state);
                this.review(index);
            }
        }
        this
    }

    fn add(&mut self, id: u64, next: u64, state: State) -> usize {
        let (index, archives) = (self.streams.len(), self.config.archives);
        (self.streams).push(Stream::new(id, next, state, archives, self.now));
        self.by_id.insert(id, index);
        self.open += usize::from(state == State::Open);
        self.has_any_finished |= state != State::Open && self.config.is_required;
        index
    }

    /// Does what is due at `wall`, the caller's time. Call [`Self::next_request`] afterwards.
    pub fn step(&mut self, wall: Nanos, live: Option<&mut dyn View>) {
        let passed = wall.saturating_sub(std::mem::replace(&mut self.wall, wall));
        self.now += passed.min(self.longest_pause());
        self.needs_step = false;
        if self.now >= self.next_round_at && !self.archives.is_in_round() {
            if self.behind.is_empty() && !self.is_paging() || self.reads_live {
                self.archives.want_round();
            }
            self.pause = (2 * self.pause).min(PAUSE_MAX);
            let pause = if self.is_idle() {
                PAUSE_IDLE
            } else {
                self.pause
            };
            self.next_round_at = self.now + pause;
        }
        if let Some(live) = live {
            self.consult(live);
        }
        if self.archives.advance(self.now) {
            self.review_all();
        }
        self.settle();
        // A round of an idle subscriber may have found a stream to wait for.
        self.next_round_at = self.next_round_at.min(self.now + self.longest_pause());
    }

    fn is_idle(&self) -> bool {
        self.is_caught_up && self.waiting.is_empty() && self.behind.is_empty()
    }

    /// Between rounds, and between steps. The clock leaves out any more, so [`Self::due`] keeps to it.
    fn longest_pause(&self) -> Nanos {
        if self.is_idle() {
            PAUSE_IDLE
        } else {
            PAUSE_MAX
        }
    }

    /// Asks the archives soon, and often at first.
    fn hurry(&mut self) {
        self.pause = PAUSE_MIN;
        self.next_round_at = self.next_round_at.min(self.now + PAUSE_MIN);
    }

    /// When to [step](Self::step) next, in the caller's time.
    pub fn due(&self) -> Nanos {
        let round = (!self.archives.is_in_round()).then_some(self.next_round_at);
        let all = [round, self.archives.due(), self.held_until];
        let due = all.into_iter().flatten().min().unwrap_or(Nanos::MAX);
        self.wall + due.saturating_sub(self.now).min(self.longest_pause())
    }

    /// Hands over up to `limit` queued items, until `deliver` returns false. Returns how many.
    #[inline]
    pub fn poll(
        &mut self,
        limit: usize,
        mut deliver: impl FnMut(&Origin, Delivery<'_>) -> bool,
    ) -> usize {
        let (mut count, mut goes_on) = (0, limit > 0);
        while let Some(&entry) = self.queue.entries.front() {
            // What is no item is passed even so, which keeps a checkpoint as late as can be.
            if !goes_on && !matches!(entry.kind, Kind::Skip | Kind::Release) {
                break;
            }
            self.queue.entries.pop_front();
            let sequence = entry.sequence;
            let (after, item) = match entry.kind {
                Kind::Message(stored) => {
                    let (topic, bytes) = self.queue.message(stored);
                    let message = Delivery::Message {
                        topic,
                        sequence,
                        bytes,
                    };
                    (1, message)
                }
                Kind::Gap(count) => {
                    let first = sequence;
                    (count, Delivery::Gap { first, count })
                }
                Kind::Changed => (0, Delivery::Changed { from: sequence }),
                Kind::Finish(State::Ended) => (0, Delivery::End),
                Kind::Finish(_) => (0, Delivery::Interrupted),
                Kind::Skip => {
                    self.streams[entry.stream].tell(sequence, None);
                    continue;
                }
                Kind::Release => {
                    self.queue.release();
                    self.needs_step = true;
                    continue;
                }
                Kind::CaughtUp => {
                    (count, self.has_told_start) = (count + 1, true);
                    goes_on = deliver(&Origin::of(0), Delivery::CaughtUp) && count < limit;
                    continue;
                }
            };
            let stream = &mut self.streams[entry.stream];
            let state = match entry.kind {
                Kind::Finish(state) => state,
                _ => State::Open,
            };
            stream.tell(sequence.wrapping_add(after), Some(state));
            count += 1;
            goes_on = deliver(&stream.origin, item) && count < limit;
        }
        count
    }

    /// Whether [`Self::poll`] has anything to do.
    #[inline]
    pub fn has_queued(&self) -> bool {
        !self.queue.entries.is_empty()
    }

    /// Whether a [step](Self::step) is due whatever the time.
    #[inline]
    pub fn needs_step(&self) -> bool {
        self.needs_step
    }

    /// Whether the caller is to have a live subscription. It drops or makes one after a step.
    pub fn is_connected(&self) -> bool {
        self.is_connected
    }

    /// Whether live items are to be read now, and given to [`Self::on_live`].
    #[inline]
    pub fn reads_live(&self) -> bool {
        self.reads_live && !self.has_queued()
    }

    /// Whether what is handed over next is live, or as good as.
    pub fn is_caught_up(&self) -> bool {
        self.is_caught_up && !self.has_queued()
    }

    /// Whether it has caught up, some stream has finished, and none is open.
    pub fn is_done(&self) -> bool {
        (self.is_caught_up() && self.reads_live && self.behind.is_empty())
            && (self.has_any_finished && self.open == 0)
    }

    /// The streams that the live subscription has not brought, but for those before a live start.
    pub fn streams_from_history(&self) -> impl Iterator<Item = u64> {
        let is_before_start = |it: &Stream| it.is_skipped && self.config.point == Point::End;
        (self.streams.iter())
            .filter(move |it| !it.is_heard && !is_before_start(it))
            .map(|it| it.origin.stream)
    }

    /// What an archive subscribes to, once it has stored anything.
    pub fn source(&self, archive: usize) -> Option<&Source> {
        let archive = &self.archives.all[archive];
        (archive.version.change > 0 && !archive.source.address.is_empty())
            .then_some(&archive.source)
    }

    /// Whether an archive has any stream that comes live.
    pub fn has_live_stream(&self, archive: usize) -> bool {
        (self.streams.iter()).any(|it| it.is_heard && it.copies[archive].is_some())
    }

    /// Whether no stream stands interrupted.
    pub fn is_complete(&self) -> bool {
        self.interrupted == 0
    }

    /// The scope with which a stream arrives.
    pub fn scope(&self, id: u64) -> u64 {
        (self.by_id.get(&id)).map_or(0, |index| self.streams[*index].origin.scope)
    }

    /// Its patterns.
    pub fn filter(&self) -> &Filter {
        &self.filter
    }

    /// Whether they have ever changed.
    pub fn has_changed_patterns(&self) -> bool {
        self.has_changed_patterns
    }

    /// Adds a pattern or removes it. The caller does the same to its live subscription, if any.
    pub fn change(&mut self, pattern: &str, is_added: bool) {
        if !is_added {
            (self.before_adding.iter_mut()).for_each(|it| it.apply(pattern, false));
        } else if self.config.conflates && (self.has_started || self.snapshot.is_none()) {
            self.before_adding
                .get_or_insert_with(|| self.filter.clone());
        }
        self.filter.apply(pattern, is_added);
        self.restart_snapshot();
        self.snapshot.take_if(|it| it.for_added.is_some());
        self.queue.apply(&self.filter);
        for archive in &mut self.archives.all {
            if let Some((asked @ (Asked::Read | Asked::Last), _)) = &mut archive.asked {
                *asked = Asked::Outdated;
            }
        }
        (self.has_changed_patterns, self.needs_step) = (true, true);
        for index in 0..self.streams.len() {
            self.streams[index].is_changing = self.streams[index].live == Live::Yes;
            self.announce_change(index);
        }
    }

    /// A live subscription announces changes itself, once its publishers have them.
    fn announce_change(&mut self, index: usize) {
        let stream = &self.streams[index];
        let holds = !self.is_connected || self.config.filters_itself && stream.live == Live::No;
        if self.has_changed_patterns && holds && !stream.is_unplaced && stream.state == State::Open
        {
            self.queue.push(index, stream.next, Kind::Changed);
        }
    }

    /// How far each stream has been handed over, and where any other stream starts. It is `None`
    /// while the start that was asked for is still the best account.
    pub fn progress(&self) -> Option<(Vec<Progress>, Point)> {
        let rounds = || self.archives.all.iter().map(|it| it.round);
        let is_unplaced = |index: &usize| self.streams[*index].is_unplaced;
        let is_placed = (self.can_start() && rounds().any(|round| round > 0))
            && !self.waiting.iter().any(is_unplaced);
        let others = match self.config.point {
            _ if self.config.conflates => self.has_told_start.then_some(Point::First)?,
            Point::First => Point::First,
            Point::Position(_) => {
                // A stream that was met after the first round must not undo what has been handed over.
                let is_later = |it: &usize| !is_unplaced(it) || self.streams[*it].round > 1;
                let is_past = self.archives.done > 1
                    || self.archives.done == 1 && self.waiting.iter().all(is_later);
                (is_placed || is_past && self.can_start()).then_some(Point::First)?
            }
            // An archive that has yet to answer may have older streams.
            _ if is_placed && rounds().all(|round| round > 0) => Point::First,
            Point::End => Point::Time(self.config.started_at),
            time => time,
        };
        let may_forget = self.streams.len() > STREAMS_KEPT && rounds().all(|round| round > 0);
        let matters = |it: &&Stream| {
            let is_forgotten = may_forget && it.is_old && it.copies.iter().all(Option::is_none);
            !(it.is_at_start() && others == Point::First || it.is_unplaced || is_forgotten)
        };
        let progress = |it: &Stream| Progress {
            stream: it.origin.stream,
            next: if it.is_mixed { it.floor } else { it.told.0 },
            state: it.told.1,
        };
        Some((
            self.streams.iter().filter(matters).map(progress).collect(),
            others,
        ))
    }
}
