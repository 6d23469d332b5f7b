//! Decides what each stream waits for, and when the live subscription may be read.

use super::{CatchUp, Warning};
use crate::history::queue::Kind;
use crate::history::stream::Live;
use crate::history::wire::{Point, State};
use crate::stream::HOLD_MAX;
use crate::time::{MILLISECOND, Nanos};
use crate::wire::sequence::{distance, earlier, later};

/// A subscriber that is far behind for this long leaves its publishers, whom it may be holding back.
const LEAVE_AFTER: Nanos = 100 * MILLISECOND;

impl CatchUp {
    pub(super) fn set_state(&mut self, index: usize, state: State) {
        let stream = &mut self.streams[index];
        let was = std::mem::replace(&mut stream.state, state);
        if was == state {
            return;
        }
        let was_old = std::mem::take(&mut stream.is_old);
        self.open = self.open + usize::from(state == State::Open) - usize::from(was == State::Open);
        self.interrupted += usize::from(state == State::Interrupted);
        self.interrupted -= usize::from(was == State::Interrupted && !was_old);
        if state != State::Open {
            self.has_any_finished = true;
            self.queue.push(index, stream.next, Kind::Finish(state));
        }
    }

    /// Finishes a stream with no item.
    pub(super) fn pass_over(&mut self, index: usize, state: State) {
        let stream = &mut self.streams[index];
        if stream.state == State::Open && state != State::Open {
            (stream.state, stream.told.1, stream.is_old) = (state, state, true);
            self.open -= 1;
        }
    }

    /// Queues a gap from the stream's next number up to `end`.
    pub(super) fn lose_until(&mut self, index: usize, end: u64) {
        self.set_state(index, State::Open);
        let stream = &mut self.streams[index];
        (self.queue).push(index, stream.next, Kind::Gap(distance(stream.next, end)));
        stream.reach(end);
        stream.since = self.now;
    }

    pub(super) fn warn(&mut self, index: usize, warning: Warning) {
        let stream = &mut self.streams[index];
        if !std::mem::replace(&mut stream.has_warned, true) {
            self.warnings.push((stream.origin.stream, warning));
        }
    }

    pub(super) fn review_all(&mut self) {
        for index in Vec::from_iter(self.behind.union(&self.waiting).copied()) {
            self.review(index);
        }
    }

    /// Queues whatever gap or finish is now certain for a stream, and files it under what it needs.
    pub(super) fn review(&mut self, index: usize) {
        if self.streams[index].is_unplaced {
            self.place(index);
        }
        while (self.snapshot.is_none() && !self.streams[index].is_unplaced)
            && self.streams[index].wants_history()
            && self.supplier(&self.streams[index]).is_none()
            && self.resolve(index)
        {}
        let stream = &self.streams[index];
        let is_behind = stream.wants_history() && self.supplier(stream).is_some();
        let has_more = stream.state == State::Open || stream.head() != stream.next;
        let is_waiting = stream.has_hole() || stream.wants_history() && has_more;
        for (set, is_in) in [
            (&mut self.holes, stream.has_hole()),
            (&mut self.behind, is_behind),
            (&mut self.waiting, is_waiting && !is_behind),
        ] {
            let _ = if is_in {
                set.insert(index)
            } else {
                set.remove(&index)
            };
        }
    }

    /// Moves a stream on that no archive can supply now. Returns whether it did.
    fn resolve(&mut self, index: usize) -> bool {
        let (stream, archives) = (&self.streams[index], &self.archives);
        let all = || 0..self.config.archives;
        let may_return = |it: usize| {
            (!archives.all[it].is_up() || archives.all[it].is_listing)
                && !archives.is_lost(it, self.now)
                && stream.lack(it).is_none()
        };
        let hole_end = (stream.live == Live::Yes).then_some(stream.until);
        if let Some(end) = all().filter_map(|it| stream.lack(it)).reduce(earlier) {
            let is_certain = archives.done >= stream.round && !all().any(may_return);
            if is_certain {
                self.lose_until(index, hole_end.map_or(end, |it| earlier(it, end)));
            }
            return is_certain;
        }
        let waited = self.now - stream.since;
        let is_hopeless = archives.are_all_lost(self.now) || waited >= self.config.timeout;
        if stream.has_hole() {
            if !is_hopeless || self.config.is_required && !self.has_started {
                return false;
            } else if let Some(end) = hole_end {
                if self.config.archives > 0 {
                    self.warnings
                        .push((stream.origin.stream, Warning::Unrecovered));
                }
                self.lose_until(index, end);
            } else {
                // Nothing is lost until a live item has to pass it.
                self.streams[index].until = self.streams[index].next;
            }
            return true;
        }
        let state = match (stream.live, stream.stored_state()) {
            (Live::Broken(round), _) if archives.done < round => return false,
            (_, Some(state)) if state != State::Open => state,
            // The archives may be a moment behind, or still hear the publisher.
            (Live::Broken(_), _) if waited >= HOLD_MAX => State::Interrupted,
            (Live::Broken(_), _) if !archives.all.iter().any(|it| it.is_up()) => State::Interrupted,
            (Live::No, _) if self.awaits_streams => return false,
            (Live::No, _) if self.is_connected && waited >= self.config.timeout => {
                State::Interrupted
            }
            _ => return false,
        };
        let stream = &self.streams[index];
        if stream.is_skipped && self.config.point == Point::End {
            self.pass_over(index, state);
        } else {
            if stream.filtered_from.is_some() && stream.origin.scope != self.filter.scope() {
                self.warn(index, Warning::Partial);
            }
            self.set_state(index, state);
        }
        false
    }

    /// Has the streams that are not live read to the archives' ends before the next live item.
    pub(super) fn sync(&mut self) {
        self.sync_round = Some(self.archives.want_round());
        self.needs_step = true;
    }

    /// Works out whether it has caught up, and what is to be done with the live subscription.
    pub(super) fn settle(&mut self) {
        if self.snapshot.is_some() {
            self.give_up_snapshot();
        } else if self.before_adding.is_some() && self.is_caught_up {
            self.start_snapshot_for_added();
        }
        let is_over = |round: &mut u64| self.archives.done >= *round;
        if self.can_start() && self.sync_round.take_if(is_over).is_some() {
            self.is_far = false;
            for index in Vec::from_iter(self.behind.union(&self.waiting).copied()) {
                let stream = &mut self.streams[index];
                if stream.live != Live::Yes && self.snapshot.is_none() && !stream.is_unplaced {
                    stream.until = later(stream.until, stream.head());
                    self.review(index);
                }
            }
        }
        let is_level =
            self.holes.is_empty() && self.sync_round.is_none() && self.snapshot.is_none();
        if is_level && !self.is_caught_up {
            if !self.is_connected {
                if !self.is_far || self.config.conflates {
                    self.connect();
                }
                // A stream may have begun and ended since the last round, unseen by any subscription.
                return self.sync();
            }
            self.check_start();
            (self.is_caught_up, self.has_started) = (true, true);
            self.queue.push(0, 0, Kind::CaughtUp);
        }
        let is_broken = |index: &usize| matches!(self.streams[*index].live, Live::Broken(_));
        let unsettled = || self.waiting.iter().chain(&self.behind);
        (self.held_until).take_if(|until| self.now >= *until || !unsettled().any(is_broken));
        self.reads_live = is_level && self.is_connected && self.held_until.is_none();
        if self.reads_live || !self.is_connected {
            self.held_since = None;
        } else if self.now - *self.held_since.get_or_insert(self.now) >= LEAVE_AFTER
            && (self.is_far && !self.config.stays_connected)
        {
            self.disconnect();
        }
    }

    fn connect(&mut self) {
        self.is_connected = true;
        (self.waiting.iter()).for_each(|index| self.streams[*index].since = self.now);
        self.hurry();
    }

    fn disconnect(&mut self) {
        (self.is_connected, self.is_caught_up, self.held_until) = (false, false, None);
        for index in 0..self.streams.len() {
            let stream = &mut self.streams[index];
            stream.is_heard = false;
            if std::mem::replace(&mut stream.live, Live::No) != Live::No {
                stream.floor = stream.next;
                // A relay's placeholder is in no archive, and would wait for ever.
                if stream.until == 0 && stream.start == Some(stream.next) {
                    self.pass_over(index, State::Interrupted);
                }
                self.announce_change(index);
                self.review(index);
            }
        }
    }
}
