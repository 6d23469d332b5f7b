//! A source's turn by the slow path: one record at a time, through its session and the merge.

use std::collections::BTreeSet;

use super::{Budget, SourceState, Subscription};
use crate::stream::announcement::Origin;
use crate::stream::decoder::Delivery;
use crate::stream::kept::KeptRecord;
use crate::stream::session::Session;
use crate::stream::source::{Counted, Read, Source};
use crate::wire::record::{Malformed, Record};

/// Bounds a poll of a source that has much to read and nothing wanted.
const STEPS_MAX: usize = 1024;

enum StepResult {
    /// With whether the handler wants more.
    Delivered(bool),
    Passed,
    Idle,
    Removed,
}

impl<S: Source> Subscription<S> {
    /// Takes one record by the slow path, and returns whether to go on with this source.
    #[inline(never)]
    pub(super) fn take_turn(
        &mut self,
        budget: &mut Budget,
        steps: &mut usize,
        deliver: &mut impl FnMut(&Origin, Delivery<'_>) -> bool,
    ) -> bool {
        let turn = match budget.left() {
            0 => StepResult::Idle,
            _ => self.step(deliver),
        };
        match turn {
            StepResult::Delivered(goes_on) => budget.spend(1, goes_on),
            _ => *steps += 1,
        }
        if self.has_pending {
            self.deliver_pending(budget, deliver);
        }
        let goes_on = matches!(turn, StepResult::Delivered(_) | StepResult::Passed);
        if goes_on && budget.left() > 0 && *steps < STEPS_MAX {
            return true;
        } else if !matches!(turn, StepResult::Removed) {
            let state = &mut self.sources[self.turn];
            state.source.progress(state.decoder.next, false);
        }
        false
    }

    #[cold]
    pub(super) fn deliver_pending(
        &mut self,
        budget: &mut Budget,
        deliver: &mut impl FnMut(&Origin, Delivery<'_>) -> bool,
    ) {
        if !self.unreadable.is_empty() {
            self.retry_unreadable();
        }
        let is_changing = !self.changes.unconfirmed.is_empty();
        if is_changing {
            self.confirm_current();
        }
        if self.merge.due().is_some() {
            self.merge.expire((self.clock)());
        }
        while budget.left() > 0
            && let Some((origin, item)) = self.merge.items.pop_front()
        {
            budget.spend(1, deliver(&origin, item));
        }
        self.has_pending = is_changing
            || !self.merge.items.is_empty()
            || (self.merge.due().is_some() || !self.unreadable.is_empty());
    }

    #[inline]
    fn step(&mut self, deliver: &mut impl FnMut(&Origin, Delivery<'_>) -> bool) -> StepResult {
        let state = &mut self.sources[self.turn];
        if !state.is_fast && (state.next_step().is_some() || state.closing.is_some()) {
            return self.take_steps();
        }
        let SourceState {
            source, decoder, ..
        } = state;
        let (next, kept) = (decoder.next, state.kept.take());
        let read = match &kept {
            Some(kept) => Read::Record(kept.record()),
            None => source.read(&mut decoder.bindings),
        };
        let taken = match read {
            Read::Record(_) | Read::TooLarge(..) if state.has_ended => Ok(None),
            Read::Record(record) if state.is_dormant && KeptRecord::is_needed_for(&record) => {
                (state.is_dormant, state.kept) = (false, KeptRecord::of(record));
                if state.kept.is_some() {
                    return self.take_steps();
                }
                let start = Record {
                    body: &[],
                    ..record
                };
                decoder.take_whole(start, record.body.len()).map_err(Some)
            }
            Read::Record(record) => decoder.take(record).map_err(Some),
            Read::TooLarge(start, len) => decoder.take_whole(start, len).map_err(Some),
            Read::Part => Ok(None),
            Read::Empty => {
                state.is_unread = false;
                if !state.is_fast {
                    // It has sent something, though nothing that we want.
                    state.is_dormant &= next == 0;
                    state.sync(&mut self.merge);
                }
                return StepResult::Idle;
            }
            Read::Start { owed, first } => return self.start(owed, first),
            Read::Broken(fault) => Err(fault),
        };
        let session = state.session.as_mut();
        let outcome = match (taken, session) {
            (
                Ok(Some(Delivery::Message {
                    topic,
                    sequence,
                    bytes,
                })),
                Some(session),
            ) => {
                let place = match state.is_fast {
                    true => Some((state.origin, sequence.wrapping_add(state.offset))),
                    false => session.message(sequence).filter(|place| {
                        (self.merge).message(state.key, *place, (topic, bytes), &self.clock)
                    }),
                };
                let (len, mut result) = (bytes.len(), StepResult::Passed);
                if let Some((origin, sequence)) = place {
                    let message = Delivery::Message {
                        topic,
                        sequence,
                        bytes,
                    };
                    result = StepResult::Delivered(deliver(&origin, message));
                    state.source.count(Counted::Delivered(len));
                }
                if !state.is_fast {
                    state.sync(&mut self.merge);
                    if !self.merge.events.is_empty() {
                        state.report(&mut self.merge);
                        self.has_pending = true;
                    }
                }
                return result;
            }
            (Ok(None), Some(_)) => return StepResult::Passed,
            (Ok(Some(Delivery::Announcement { sequence, bytes })), Some(session)) => {
                session.announcement(sequence, bytes).map_err(Some)
            }
            (Ok(Some(Delivery::Gap { first, count })), Some(session)) => {
                session.place_at(first);
                session.lose_until(first.wrapping_add(count));
                Ok(())
            }
            (Ok(Some(Delivery::TooLarge { sequence, len })), Some(session)) => {
                session.lose_one(sequence);
                state.source.count(Counted::TooLarge(len));
                Ok(())
            }
            (Ok(Some(Delivery::End)), Some(_)) => {
                state.close_session(true);
                state.source.progress(state.decoder.next, true);
                (state.has_ended, self.merge.has_any_finished) = (true, true);
                Ok(())
            }
            (Ok(_), _) => Err(Some(Malformed("a record before its start"))),
            (Err(fault), _) => Err(fault),
        };
        state.is_dormant = false;
        if std::mem::take(&mut state.is_fast) {
            (self.merge).advance(state.key, state.origin, next.wrapping_add(state.offset));
        }
        if let Err(fault) = outcome {
            state.closing = Some(fault);
            if !state.has_ended {
                let is_replaced = state.info.is_relay && self.has_twin(self.turn);
                self.sources[self.turn].close_session(is_replaced);
            }
        }
        self.take_steps()
    }

    /// Whether a relay's streams have all ended, or come by another finite relay too. That one then
    /// speaks for the streams to come, so losing this one interrupts nothing.
    #[cold]
    fn has_twin(&mut self, index: usize) -> bool {
        let streams = |state: &mut SourceState<S>| {
            BTreeSet::from_iter(state.session.iter_mut().flat_map(Session::streams))
        };
        let (key, id) = (self.sources[index].key, self.sources[index].info.id);
        let mut ours = streams(&mut self.sources[index]);
        if !ours.remove(&id) || ours.is_empty() {
            return false;
        }
        ours.retain(|stream| !self.merge.has_ended(*stream));
        let mut others = (self.sources.iter_mut())
            .filter(|it| it.key != key && it.info.is_relay && it.closing.is_none());
        ours.is_empty()
            || others.any(|other| {
                let theirs = streams(other);
                theirs.contains(&other.info.id) && theirs.is_superset(&ours)
            })
    }

    #[cold]
    fn start(&mut self, owed: u64, first: u64) -> StepResult {
        let mut session = self.start_session(self.sources[self.turn].info, owed);
        session.lose_until(first);
        let state = &mut self.sources[self.turn];
        (state.decoder.next, state.session) = (first, Some(session));
        state.is_dormant = state.info.mirror.is_some() && first == 0;
        self.take_steps()
    }

    /// Gives the merge what the current source's session has for it, as far as it will take it.
    #[inline(never)]
    fn take_steps(&mut self) -> StepResult {
        let key = self.sources[self.turn].key;
        while let Some(&step) = self.sources[self.turn].next_step() {
            self.sources[self.turn].is_unread = false;
            // A relay that has just come may carry the stream on.
            let is_unread = |it: &SourceState<S>| it.is_unread && it.source.is_ready();
            if step.finish.is_some() && self.merge.relays > 0 && self.sources.iter().any(is_unread)
            {
                return StepResult::Idle;
            }
            self.share(step.origin.stream, key);
            let (state, clock) = (&mut self.sources[self.turn], &self.clock);
            let may_wait = &mut |progress| state.may_wait(progress, clock());
            let before = self.merge.items.len();
            let is_taken = self.merge.step(key, &step, may_wait, clock);
            for (_, item) in self.merge.items.range(before..) {
                if let Delivery::Gap { count, .. } = item {
                    state.source.count(Counted::Lost(*count));
                }
            }
            state.report(&mut self.merge);
            self.has_pending = true;
            if !is_taken {
                return StepResult::Idle;
            }
            self.changes.announce(&mut self.merge, step.origin.stream);
            state.hold = None;
            (state.session.iter_mut()).for_each(|session| _ = session.steps.pop_front());
        }
        let Some(fault) = self.sources[self.turn].closing else {
            self.sources[self.turn].sync(&mut self.merge);
            return StepResult::Passed;
        };
        let state = self.sources.remove(self.turn);
        self.rotation.remove(self.turn, self.sources.len());
        self.turn = self.turn.checked_sub(1).unwrap_or(self.sources.len());
        self.merge.relays -= usize::from(state.info.is_relay);
        self.stop_awaiting(key);
        state.source.close(state.has_ended, fault);
        if let Some(session) = state.session {
            self.park(session, state.has_ended);
        }
        StepResult::Removed
    }
}
