//! Fetching each topic's last message in place of history.
//!
//! The pages are read while the archive goes on storing. So only what is older than its catalogue
//! counts, and what is newer is then read as history, in order.
//!
//! The archive that is furthest is read first, and then each other that may have what is lacking.

use super::CatchUp;
use super::last_values::LastValues;
use crate::history::archives::Asked;
use crate::history::queue::{Entry, Kind};
use crate::history::stream::Live;
use crate::history::wire::State;
use crate::stream::HOLD_MAX;
use crate::time::Nanos;
use crate::wire::record::Malformed;
use crate::wire::sequence::{distance, is_before, later};

#[derive(Debug, Default)]
pub(super) struct Snapshot {
    /// The round whose catalogues it starts from.
    round: u64,
    pub page: u64,
    /// The archive that sends the pages, and its run.
    source: Option<(usize, u64)>,
    /// Those that are done with.
    earlier: Vec<usize>,
    values: LastValues,
    /// How many replies hold them.
    replies: usize,
    /// Set, to when it began, if it is only for the topics of added patterns, and moves no stream on.
    pub for_added: Option<Nanos>,
}

impl Snapshot {
    pub fn after(round: u64) -> Self {
        Self {
            round,
            ..Self::default()
        }
    }
}

impl CatchUp {
    /// The archive to ask for the next page.
    pub(super) fn snapshot_archive(&mut self) -> Option<usize> {
        let (snapshot, all) = (self.snapshot.as_ref()?, &self.archives.all);
        match snapshot.source {
            Some((it, run)) if all[it].is_up() && all[it].version.run == run => return Some(it),
            Some((it, _)) if !snapshot.earlier.is_empty() => {
                let mut snapshot = self.snapshot.take()?;
                snapshot.values.forget(it);
                self.outdate_pages();
                self.leave_source(it, snapshot);
                return self.snapshot_archive();
            }
            Some(_) => self.restart_snapshot(),
            None => {}
        }
        if self.waiting.iter().any(|it| self.streams[*it].is_unplaced) {
            return None;
        }
        let (round, all) = (self.snapshot.as_ref()?.round, &self.archives.all);
        let lead = |archive: &usize| {
            let ahead = |it: &super::Stream| Some(distance(it.next, it.copy(*archive)?.info.next));
            (self.streams.iter().filter_map(ahead)).fold(0, u64::saturating_add)
        };
        // Else a value could be older than a message that the live stream has passed.
        let is_level = |archive: &usize| {
            let lags = |it: &super::Stream| {
                it.copy(*archive)
                    .is_some_and(|copy| is_before(copy.info.next, it.next))
            };
            let since = self.snapshot.as_ref().and_then(|it| it.for_added);
            since.is_none_or(|it| self.now - it >= HOLD_MAX) || !self.streams.iter().any(lags)
        };
        let listed = (0..all.len()).filter(|it| all[*it].is_up() && all[*it].round >= round);
        listed.filter(is_level).rev().max_by_key(lead)
    }

    /// Asks for the last values of added patterns, once those hold in every live stream.
    pub(super) fn start_snapshot_for_added(&mut self) {
        let is_changing =
            |it: &super::Stream| it.is_changing && it.live == Live::Yes && it.state == State::Open;
        if !self.streams.iter().any(is_changing) {
            self.snapshot = Some(Snapshot {
                for_added: Some(self.now),
                ..Snapshot::after(self.archives.want_round())
            });
            (self.is_caught_up, self.needs_step) = (false, true);
            self.hurry();
        }
    }

    pub(super) fn restart_snapshot(&mut self) {
        if let Some(snapshot) = &mut self.snapshot {
            (0..snapshot.replies).for_each(|_| self.queue.push(0, 0, Kind::Release));
            *snapshot = Snapshot {
                for_added: snapshot.for_added,
                ..Snapshot::after(snapshot.round)
            };
            self.outdate_pages();
        }
    }

    /// Keeps a late page from being taken for a first one.
    fn outdate_pages(&mut self) {
        for archive in &mut self.archives.all {
            if let Some((asked @ Asked::Last, _)) = &mut archive.asked {
                *asked = Asked::Outdated;
            }
        }
    }

    /// Whether the next page must be asked for before the archive's catalogue is again.
    pub(super) fn is_paging(&self) -> bool {
        (self.snapshot.as_ref()).is_some_and(|it| it.source.is_some())
    }

    /// Without an archive, a hole becomes a gap as it does for any subscriber.
    pub(super) fn give_up_snapshot(&mut self) {
        if (self.has_started || !self.config.is_required) && self.archives.are_all_lost(self.now) {
            self.restart_snapshot();
            (self.snapshot, self.before_adding) = (None, None);
            self.review_all();
        }
    }

    pub(super) fn take_page(&mut self, archive: usize, bytes: &[u8]) -> Result<(), Malformed> {
        let source = (archive, self.archives.all[archive].version.run);
        let is_ours = |it: &mut Snapshot| *it.source.get_or_insert(source) == source;
        let Some(mut snapshot) = self.snapshot.take_if(is_ours) else {
            return Ok(());
        };
        if snapshot.page == 0 {
            let info =
                |it: &super::Stream| Some(it.copy(archive).filter(|_| !it.is_unplaced)?.info);
            (snapshot.values).begin(archive, self.streams.iter().map(info).collect());
        }
        let replies = self.queue.replies();
        let more = self.read_records(bytes, |this, entry, order| {
            let stream = &mut this.streams[entry.stream];
            if let Some(before) = this
                .before_adding
                .as_ref()
                .filter(|_| snapshot.for_added.is_some())
            {
                let is_wanted = match entry.kind {
                    Kind::Message(it) => !before.wants(&this.queue.message(it).0.name),
                    kind => matches!(kind, Kind::Gap(_)),
                };
                let is_passed = is_before(entry.sequence, stream.next);
                if is_wanted && is_passed {
                    snapshot.values.push(order, entry);
                }
                return Ok(true);
            }
            let end = (entry.sequence).wrapping_add(match entry.kind {
                _ if stream.state == State::Ended => return Ok(true),
                Kind::Skip => return Ok(true),
                Kind::Gap(count) => count,
                _ => 1,
            });
            match snapshot.values.furthest(entry.stream).map(|it| it.next) {
                Some(head) if is_before(head, end) => stream.until = later(stream.until, end),
                Some(_) if is_before(stream.next, end) => snapshot.values.push(order, entry),
                _ => {}
            }
            Ok(true)
        });
        snapshot.replies += self.queue.replies() - replies;
        match more {
            Ok(0) => self.leave_source(archive, snapshot),
            Ok(page) if page > snapshot.page => self.snapshot = Some(Snapshot { page, ..snapshot }),
            _ => {
                let is_first = snapshot.earlier.is_empty();
                self.snapshot = Some(snapshot);
                if is_first {
                    self.restart_snapshot();
                }
                return Err(more.err().unwrap_or(Malformed("pages out of order")));
            }
        }
        Ok(())
    }

    /// Goes on to an archive that may have what is lacking, or else queues the values.
    fn leave_source(&mut self, archive: usize, mut snapshot: Snapshot) {
        snapshot.earlier.push(archive);
        let (values, is_for_added) = (&snapshot.values, snapshot.for_added.is_some());
        let starts_earlier = |archive: usize| {
            self.streams.iter().enumerate().any(|(index, stream)| {
                let Some(copy) = stream.copy(archive).filter(|_| !stream.is_unplaced) else {
                    return false;
                };
                let first = values.first(index).unwrap_or(copy.info.next);
                is_before(copy.info.at, first) && (is_for_added || is_before(stream.next, first))
            })
        };
        let next = self.archives.all.iter().enumerate().find(|(index, it)| {
            (it.is_up() && it.round > 0 && !snapshot.earlier.contains(index))
                && (values.has_gap() || starts_earlier(*index))
        });
        match next {
            Some((index, it)) => {
                (snapshot.source, snapshot.page) = (Some((index, it.version.run)), 0);
                self.snapshot = Some(snapshot);
            }
            None => self.queue_snapshot(snapshot),
        }
    }

    fn queue_snapshot(&mut self, mut snapshot: Snapshot) {
        let is_news = |it: &Entry| match it.kind {
            Kind::Gap(count) if snapshot.for_added.is_none() => is_before(
                self.streams[it.stream].next,
                it.sequence.wrapping_add(count),
            ),
            _ => true,
        };
        let entries = snapshot.values.take().into_iter().filter(is_news);
        // A gap makes only older values doubtful.
        let is_first = !self.has_started || snapshot.for_added.is_some();
        let is_harmless = |it: &Entry| is_first && matches!(it.kind, Kind::Gap(_));
        self.queue.entries.extend(entries.skip_while(is_harmless));
        (0..snapshot.replies).for_each(|_| self.queue.push(0, 0, Kind::Release));
        if snapshot.for_added.is_some() {
            self.before_adding = None;
            return self.review_all();
        }
        for index in 0..self.streams.len() {
            let stream = &self.streams[index];
            if let Some(info) = snapshot.values.furthest(index) {
                if stream.state == State::Interrupted && is_before(stream.next, info.next) {
                    self.set_state(index, State::Open);
                }
                let stream = &mut self.streams[index];
                stream.reach(info.next);
                stream.since = self.now;
                self.queue.push(index, stream.next, Kind::Skip);
                if !self.has_started && stream.live == Live::No && !stream.has_hole() {
                    self.has_any_finished |= info.state != State::Open;
                    self.pass_over(index, info.state);
                }
            }
            self.review(index);
        }
        // The pages may have had streams that the catalogue did not.
        self.sync();
    }
}
