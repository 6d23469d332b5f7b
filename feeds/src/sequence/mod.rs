//! Turns numbered packets, from any number of lines, into each message once and in order.
//!
//! A *line* is one session on one destination. A *run* is one unbroken numbering, which several
//! lines may carry. This reads no clock and touches no socket: times are nanoseconds, passed in.

mod history;
mod line;
mod run;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Range;

use foldhash::HashMap;

use self::history::{Match, RECENT};
use self::line::{Line, REORDER_MAX, Relation};
use self::run::{Output, Run};
use crate::packet::{Packet, Session};
use crate::topics::IexTopics;
use crate::{Counts, Flow, Sink};

/// Beyond these, the one that has been silent longest is forgotten.
const RUNS_MAX: usize = 128;
const LINES_MAX: usize = 1024;
/// The most that waits behind holes. Beyond it the oldest hole is given up.
const HELD_BYTES_MAX: usize = 32 << 20;

/// Where a packet was sent, and the number of the interface that took it.
pub(crate) type Path = (SocketAddr, u32);

/// Messages that are missing, but not yet given up.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Hole {
    pub session: Session,
    pub numbers: Range<u64>,
    pub since: u64,
}

#[derive(Default)]
pub(crate) struct Sequencer {
    /// How long a hole may stay open with nothing filling it.
    patience: u64,
    /// Where the first run starts, if not at the first packet.
    start: Option<u64>,
    lines: HashMap<(Path, Session), Line>,
    /// By id, which rises.
    runs: BTreeMap<u64, Run>,
    newest: u64,
    iex: IexTopics,
}

impl Sequencer {
    pub fn new(patience: u64, start: Option<u64>) -> Self {
        Self {
            patience,
            start,
            ..Self::default()
        }
    }

    /// Whether a feed has come on this path.
    pub fn knows(&self, path: Path) -> bool {
        self.lines.keys().any(|key| key.0 == path)
    }

    /// Whether the latest session has ended, with nothing of it still awaited.
    pub fn is_ended(&self) -> bool {
        self.runs.get(&self.newest).is_some_and(|run| run.is_ended) && self.hole().is_none()
    }

    pub fn accept(
        &mut self,
        path: Path,
        packet: &Packet<'_>,
        now: u64,
        sink: &mut impl Sink,
        counts: &mut Counts,
    ) -> Flow {
        counts.heartbeats += u64::from(packet.count == 0);
        let key = (path, packet.session);
        let known = self
            .lines
            .get(&key)
            .and_then(|line| Some((line, self.runs.get(&line.run)?)));
        let id = match known {
            None => self.first_on_line(path, packet, sink, counts)?,
            Some((line, run)) => {
                let (id, relation) = (line.run, line.relation(packet, run, now));
                let restarted = !matches!(relation, Relation::Continues) || line.steps_back(packet);
                let successor = run
                    .successor
                    .filter(|id| restarted && self.takes(*id, packet, REORDER_MAX));
                match (successor, relation) {
                    (Some(successor), _) => successor,
                    (None, Relation::Continues) => id,
                    (None, Relation::Diverges) => {
                        self.open(Run::new(packet.session, packet.first), sink, counts)?
                    }
                    (None, Relation::Restarts(start)) => self.restart(id, start, sink, counts)?,
                }
            }
        };
        let line = self.lines.entry(key).or_insert_with(|| Line::new(id));
        line.run = id;
        line.note(packet, now);
        self.with_run(id, sink, counts, |run, out| run.accept(packet, now, out))
    }

    /// Takes a re-request server's answer, which can only add to a run that has a hole.
    pub fn repair(
        &mut self,
        packet: &Packet<'_>,
        now: u64,
        sink: &mut impl Sink,
        counts: &mut Counts,
    ) -> Flow {
        let mut runs = self.runs.iter().rev();
        let Some((&id, run)) = runs.find(|(_, run)| run.session == packet.session) else {
            counts.foreign += 1;
            return Ok(());
        };
        if let Some((hole, _)) = run.hole() {
            counts.recovered += packet
                .end()
                .min(hole.end)
                .saturating_sub(packet.first.max(hole.start));
        }
        self.with_run(id, sink, counts, |run, out| run.accept(packet, now, out))
    }

    /// The hole that has waited longest.
    pub fn hole(&self) -> Option<Hole> {
        let (id, (numbers, since)) = self.oldest_hole()?;
        Some(Hole {
            session: self.runs[&id].session,
            numbers,
            since,
        })
    }

    fn oldest_hole(&self) -> Option<(u64, (Range<u64>, u64))> {
        let holes = self
            .runs
            .iter()
            .filter_map(|(id, run)| Some((*id, run.hole()?)));
        holes.min_by_key(|(_, (_, since))| *since)
    }

    /// Gives up the holes whose time has run out. With `u64::MAX` that is all of them.
    pub fn expire(&mut self, now: u64, sink: &mut impl Sink, counts: &mut Counts) -> Flow {
        while let Some((id, (_, since))) = self.oldest_hole() {
            let held: usize = self.runs.values().map(|run| run.held_bytes).sum();
            if now < since.saturating_add(self.patience) && held <= HELD_BYTES_MAX {
                break;
            }
            self.with_run(id, sink, counts, Run::give_up)?;
        }
        Ok(())
    }

    fn with_run<S: Sink>(
        &mut self,
        id: u64,
        sink: &mut S,
        counts: &mut Counts,
        act: impl FnOnce(&mut Run, &mut Output<'_, S>) -> Flow,
    ) -> Flow {
        let mut out = Output {
            sink,
            counts,
            iex: &mut self.iex,
        };
        self.runs
            .get_mut(&id)
            .map_or(Ok(()), |run| act(run, &mut out))
    }

    /// Whether the packet could belong to the run, being at most `reach` messages from its end.
    fn takes(&self, id: u64, packet: &Packet<'_>, reach: u64) -> bool {
        self.runs.get(&id).is_some_and(|run| {
            run.session == packet.session
                && match run.compare(packet) {
                    Match::Same => true,
                    Match::Different => false,
                    Match::Lost | Match::Unknown => {
                        run.history.next.abs_diff(packet.first) <= reach
                    }
                }
        })
    }

    /// Finds the run that another line already carries, or starts one.
    #[cold]
    fn first_on_line(
        &mut self,
        path: Path,
        packet: &Packet<'_>,
        sink: &mut impl Sink,
        counts: &mut Counts,
    ) -> Flow<u64> {
        if self.lines.len() >= LINES_MAX {
            let oldest = self
                .lines
                .iter()
                .min_by_key(|(_, line)| line.heard)
                .map(|(key, _)| *key);
            self.lines.retain(|key, _| Some(*key) != oldest);
        }
        let likely = self
            .runs
            .iter()
            .filter(|(id, _)| self.takes(**id, packet, RECENT));
        if let Some((id, _)) = likely.max_by_key(|(_, run)| run.compare(packet) == Match::Same) {
            return Ok(*id);
        }
        let mut start = self.start.take().unwrap_or(packet.first);
        let earlier = self.lines.iter().filter(|(key, _)| key.0 == path);
        if let Some(previous) = earlier.map(|(_, line)| line.run).max() {
            // One session follows another, and we were listening when it began.
            self.with_run(previous, sink, counts, Run::flush)?;
            start = if start <= REORDER_MAX {
                start.min(1)
            } else {
                start
            };
        }
        self.open(Run::new(packet.session, start), sink, counts)
    }

    #[cold]
    fn restart(
        &mut self,
        id: u64,
        start: u64,
        sink: &mut impl Sink,
        counts: &mut Counts,
    ) -> Flow<u64> {
        counts.restarts += 1;
        self.with_run(id, sink, counts, Run::flush)?;
        let old = self.runs.get_mut(&id).expect("the line's run");
        let mut run = Run::new(old.session, start);
        (run.topics, old.successor) = (old.topics.clone(), Some(self.newest + 1));
        self.open(run, sink, counts)
    }

    fn open(&mut self, run: Run, sink: &mut impl Sink, counts: &mut Counts) -> Flow<u64> {
        // Every packet looks at every run, so those that no line carries must not pile up.
        let lines = &self.lines;
        self.runs
            .retain(|id, run| run.hole().is_some() || lines.values().any(|line| line.run == *id));
        let oldest = self
            .runs
            .iter()
            .min_by_key(|(_, run)| run.heard)
            .map(|(id, _)| *id);
        if let Some(oldest) = oldest.filter(|_| self.runs.len() >= RUNS_MAX) {
            self.with_run(oldest, sink, counts, Run::flush)?;
            self.runs.remove(&oldest);
        }
        self.newest += 1;
        self.runs.insert(self.newest, run);
        Ok(self.newest)
    }
}
