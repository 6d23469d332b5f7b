//! What to ask of which archive. Each has one request in flight at most.

use super::CatchUp;
use crate::history::archives::Asked;
use crate::history::stream::Stream;
use crate::history::wire::{Point, Position, Request, STREAMS_MAX};

impl CatchUp {
    /// A request to send, and its archive. [`Self::on_reply`] must get each one's end.
    pub fn next_request(&mut self) -> Option<(usize, Vec<u8>)> {
        let Some((archive, from)) = self.next_read() else {
            let archive = self.archives.next_to_list(self.now)?;
            let state = &self.archives.all[archive];
            let at = match self.config.point {
                _ if state.round > 0 => Point::First,
                // By now its end is no longer where the subscriber started.
                Point::End if !state.is_up() => Point::Time(self.config.started_at),
                point => point,
            };
            let since = state.version;
            return Some((archive, Request::Streams { since, at }.encode()));
        };
        let patterns = self.filter.patterns();
        let patterns = Vec::from_iter(patterns.iter().map(String::as_str));
        let (asked, request) = match self.snapshot.as_ref().map(|it| it.page) {
            Some(page) => (
                Asked::Last,
                Request::Last {
                    page,
                    from,
                    patterns,
                },
            ),
            None => (Asked::Read, Request::Read { from, patterns }),
        };
        self.archives.all[archive].asked = Some((asked, self.now));
        Some((archive, request.encode()))
    }

    /// Picks the archive to read from, with the positions. Rounds go first.
    fn next_read(&mut self) -> Option<(usize, Vec<Position>)> {
        let mut all = self.archives.all.iter();
        // One that is back lists its streams outside any round, and a checkpoint needs them all.
        let is_listing = all.clone().any(|it| it.is_up() && it.is_listing);
        let waits = (self.archives.is_in_round() || is_listing) && !self.is_paging();
        if waits || all.any(|it| it.is_up() && it.asked.is_some()) {
            return None;
        }
        let place = |it: &Stream| (it.origin.stream, it.next);
        if self.snapshot.is_some() {
            let archive = self.snapshot_archive()?;
            let latest = self.streams.iter().rev().take(STREAMS_MAX);
            let is_update = self.has_started && self.snapshot.as_ref()?.for_added.is_none();
            return Some((archive, latest.filter(|_| is_update).map(place).collect()));
        }
        let behind = self.behind.iter().map(|index| &self.streams[*index]);
        let first = behind.clone().next().filter(|_| self.queue.has_room())?;
        let archive = self.supplier(first)?;
        let there = behind.take(STREAMS_MAX).filter(|it| it.is_at(archive));
        Some((archive, there.map(place).collect()))
    }

    /// The first archive that answers, and may have a stream's next message.
    pub(super) fn supplier(&self, stream: &Stream) -> Option<usize> {
        (0..self.config.archives).find(|it| self.archives.all[*it].is_up() && stream.is_at(*it))
    }
}
