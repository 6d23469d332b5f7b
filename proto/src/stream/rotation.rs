//! Which of a crowded subscription's sources get a turn, so that quiet ones cost a poll nothing.
//!
//! A source is *active*, then *quiet* when it has long had nothing, then *parked* once its fabric
//! has promised to tell of its next input. The fabric does that by the source's slot.

use std::collections::VecDeque;

/// With more sources than this, the quiet ones are parked.
pub const POLLED_MAX: usize = 16;

/// A source is quiet once about this many turns, its own and the others', have passed since it
/// last had something. They cost about as much as parking it and finding it again.
const QUIET_AFTER: usize = 64;

/// A source starts fetching its memory this many turns before its own.
const PREFETCH_AHEAD: usize = 4;

/// Sources by their indices. It is empty unless there are more than [`POLLED_MAX`].
#[derive(Debug, Default)]
pub(super) struct Rotation {
    /// In the order of their turns, each with the turns since it last had something.
    active: VecDeque<(usize, usize)>,
    quiet: Vec<usize>,
    /// By slot.
    parked: Vec<Option<usize>>,
    /// No source has had a slot from this one on.
    slots: usize,
}

impl Rotation {
    /// Makes all of `count` sources active.
    pub fn restart(&mut self, count: usize) {
        self.active.clear();
        self.quiet.clear();
        self.parked.fill(None);
        if count > POLLED_MAX {
            self.active.extend((0..count).map(|index| (index, 0)));
            self.quiet.reserve(count);
        }
    }

    /// Adds the source at `index`, the last. It makes room now, so that parking never allocates.
    pub fn add(&mut self, index: usize, slot: Option<usize>) {
        self.slots = slot.map_or(0, |slot| slot + 1).max(self.slots);
        // Slots count all of a thread's connections, so only a subscription that parks pays for them.
        if index >= POLLED_MAX {
            self.parked.resize(self.slots, None);
        }
        if index == POLLED_MAX {
            self.restart(index + 1);
        } else if index > POLLED_MAX {
            self.active.reserve(index + 1);
            self.quiet.reserve(index + 1);
            self.active.push_back((index, 0));
        }
    }

    /// Removes the source at `index`, which moves the later ones down and leaves `count`.
    pub fn remove(&mut self, index: usize, count: usize) {
        let stays = |other: &mut usize| {
            let is_other = *other != index;
            *other -= usize::from(*other > index);
            is_other
        };
        if count == POLLED_MAX {
            self.restart(count);
        } else if count > POLLED_MAX {
            self.active.retain_mut(|(other, _)| stays(other));
            self.quiet.retain_mut(stays);
            (self.parked.iter_mut()).for_each(|it| _ = it.take_if(|other| !stays(other)));
        }
    }

    /// How many are active.
    #[inline]
    pub fn len(&self) -> usize {
        self.active.len()
    }

    /// The source whose turn it is.
    #[inline]
    pub fn current(&self) -> Option<usize> {
        self.active.front().map(|(index, _)| *index)
    }

    /// The source that should start fetching its memory, if too many are active to stay cached.
    #[inline]
    pub fn upcoming(&self) -> Option<usize> {
        (self.active.len() > POLLED_MAX).then(|| self.active[PREFETCH_AHEAD].0)
    }

    /// Ends the current source's turn. One that `is_busy` is not on its way to being parked.
    #[inline]
    pub fn advance(&mut self, is_busy: bool) {
        let round = self.active.len();
        match self.active.pop_front() {
            Some((index, _)) if is_busy => self.active.push_back((index, 0)),
            Some((index, idle)) if idle + round >= QUIET_AFTER => self.quiet.push(index),
            Some((index, idle)) => self.active.push_back((index, idle + round)),
            None => {}
        }
    }

    /// Parks each quiet source under the slot that `park` returns, or else makes it active.
    pub fn park_quiet(&mut self, mut park: impl FnMut(usize) -> Option<usize>) {
        for index in self.quiet.drain(..) {
            match park(index) {
                Some(slot) => self.parked[slot] = Some(index),
                None => self.active.push_back((index, 0)),
            }
        }
    }

    /// The source that is parked under `slot`, which may be anything.
    pub fn parked(&self, slot: usize) -> Option<usize> {
        *self.parked.get(slot)?
    }

    /// Makes that source active, if there is one.
    #[inline]
    pub fn unpark(&mut self, slot: usize) {
        if let Some(index) = self.parked.get_mut(slot).and_then(Option::take) {
            self.active.push_back((index, 0));
        }
    }

    /// Those that are not parked.
    pub fn polled(&self) -> impl Iterator<Item = usize> {
        let active = self.active.iter().map(|(index, _)| *index);
        active.chain(self.quiet.iter().copied())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Polls until only `busy` is left. A source's slot is 100 more than its first index.
    fn crowd(count: usize, busy: usize) -> Rotation {
        let mut rotation = Rotation::default();
        (0..count).for_each(|index| rotation.add(index, Some(100 + index)));
        for _ in 0..count * QUIET_AFTER {
            rotation.advance(rotation.current() == Some(busy));
            rotation.park_quiet(|index| Some(100 + index));
        }
        rotation
    }

    #[test]
    fn a_parked_source_gets_no_turn_until_it_is_unparked() {
        let mut rotation = crowd(1000, 7);
        assert_eq!(Vec::from_iter(rotation.polled()), [7]);
        for slot in [600, 600, 107, 5, usize::MAX] {
            rotation.unpark(slot);
        }
        assert_eq!(Vec::from_iter(rotation.polled()), [7, 500]);
    }

    #[test]
    fn a_few_sources_take_no_memory_however_high_their_slots() {
        assert_eq!(crowd(POLLED_MAX, 0).parked.capacity(), 0);
    }

    #[test]
    fn slots_follow_their_sources_when_one_is_removed() {
        let mut rotation = crowd(20, 7);
        rotation.remove(3, 19);
        let found = [102, 103, 104].map(|slot| rotation.parked(slot));
        assert_eq!(found, [Some(2), None, Some(3)]);
        assert_eq!(rotation.current(), Some(6));
        (POLLED_MAX..19).rev().for_each(|it| rotation.remove(0, it));
        assert_eq!((rotation.len(), rotation.parked(110)), (0, None));
    }
}
