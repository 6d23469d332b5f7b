//! The cursors of a session's disconnected subscribers.
//!
//! Each advances to the first message that its subscriber wants. A subscriber that reconnects is
//! then not told of a gap in topics that it had filtered out. Every change to a log or its topics that
//! affects cursors goes through here, so that the saved ones are not left out.

use std::collections::VecDeque;
use std::sync::Arc;

use super::cursor::Cursor;
use super::log::{Body, Log};
use super::{Control, Start};
use crate::wire::topic::{Bound, Filter, Topic, Topics};

/// How many are kept. A subscriber whose cursor was dropped gets a gap for everything that the log
/// no longer has.
const SAVED_MAX: usize = 64;

#[derive(Debug)]
struct Saved<B> {
    id: u64,
    cursor: Cursor<B>,
    is_caught_up: bool,
}

/// The cursors of the most recently disconnected subscribers.
#[derive(Debug)]
pub struct SavedCursors<B = Arc<[u8]>>(VecDeque<Saved<B>>);

impl<B> Default for SavedCursors<B> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

/// Where an admitted subscriber starts.
#[derive(Debug)]
pub struct Admitted<B> {
    /// The number at which its link starts.
    pub next: u64,
    /// The first message from there on that it may want.
    pub owed: u64,
    /// Its new cursor. That is past `owed` if the log no longer has that message.
    pub cursor: Cursor<B>,
}

impl<B: Body + 'static> SavedCursors<B> {
    /// Saves the cursor of subscriber `id`, which has confirmed everything before `progress`.
    /// Returns its final progress, which also covers the filtered-out messages that follow.
    pub fn save(&mut self, id: u64, mut cursor: Cursor<B>, progress: u64) -> Control {
        cursor.abandon_part();
        let confirmed = Control::Progress(cursor.next_wanted(progress));
        self.0.truncate(SAVED_MAX - 1);
        self.0.push_front(Saved {
            id,
            cursor,
            is_caught_up: true,
        });
        confirmed
    }

    /// Whether every subscriber that was lost has come back.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Makes the cursor of subscriber `id`. `connected` is its previous one, if that link is not
    /// yet known to be lost.
    pub fn admit(
        &mut self,
        (log, topics): (&Log<B>, &Topics),
        id: u64,
        start: Start,
        filter: Filter,
        connected: Option<&Cursor<B>>,
    ) -> Admitted<B> {
        self.advance(log, topics);
        let index = self.0.iter().position(|each| each.id == id);
        let saved = index.and_then(|index| self.0.remove(index));
        let previous = saved.as_ref().map(|each| &each.cursor).or(connected);
        let next = match start {
            Start::At(next) => next,
            Start::First => 0,
            Start::Live => log.head().sequence,
        };
        let cursor = match (start, previous) {
            (Start::At(_), Some(previous)) => previous.resume(log, next, filter),
            _ => Cursor::new(log, next, filter),
        };
        let owed = cursor.next_wanted(next);
        Admitted { next, owed, cursor }
    }

    /// Drops old records to make room for `len` bytes, and returns whether it could. Unless the
    /// stream `is_lossy`, it drops nothing that a lossless `connected` cursor needs, and nothing at
    /// all while it `keeps_start` for subscribers that are still to come.
    pub fn make_room<'a>(
        &mut self,
        (log, topics): (&mut Log<B>, &Topics),
        len: usize,
        connected: impl Iterator<Item = &'a Cursor<B>>,
        keeps_start: bool,
        is_lossy: bool,
    ) -> bool {
        self.advance(log, topics);
        let awaited = connected.filter(|cursor| !cursor.may_drop);
        let positions = awaited.map(|cursor| cursor.at().position);
        let held = positions.chain(keeps_start.then_some(0)).min();
        log.make_room(len, || held.filter(|_| !is_lossy).unwrap_or(u64::MAX))
    }

    /// Calls [`Topics::bind`], and tells the saved and the `connected` cursors if the id now stands
    /// for another topic.
    pub fn bind<'a>(
        &'a mut self,
        (log, topics): (&mut Log<B>, &mut Topics),
        topic: Topic,
        kept_from: u64,
        connected: impl Iterator<Item = &'a mut Cursor<B>>,
    ) -> Option<u32> {
        let (id, bound) = topics.bind(topic, log.head().sequence, kept_from)?;
        if bound != Bound::Known {
            let saved = self.0.iter_mut().map(|each| &mut each.cursor);
            (connected.chain(saved)).for_each(|cursor| cursor.rebind(id, topics));
        }
        if bound == Bound::Reused {
            // The new topic may have other subscribers than the old one.
            log.note_join();
        }
        Some(id)
    }

    fn advance(&mut self, log: &Log<B>, topics: &Topics) {
        for each in self.0.iter_mut().filter(|each| each.is_caught_up) {
            each.is_caught_up = each.cursor.waiting(log, topics) == 0;
        }
    }
}
