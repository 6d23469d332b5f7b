//! Taking the systems through their rounds.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use super::hosts::{Hosts, retry};
use super::pair::Pair;
use super::protocol::{Job, Outcome, Work};
use super::summary::{Sample, Table};
use super::{Case, Group, Side, System};
use crate::Result;
use crate::perftest::{self, Perftest, Tool};
use crate::stats::samples_for;
use crate::workload::Traffic;

/// On one host, processes are started afresh this often. Each start lands on other pages, which
/// moves a figure by several per cent, and it spreads every case over the whole run.
const ROUNDS_PER_START: usize = 5;

/// Long enough for ping-pong to go round a ring.
const TOUCHING: Duration = Duration::from_millis(20);

/// A job that is too short may be followed by one this many times as long.
const GROWTH_MAX: f64 = 16.0;

/// The fewest messages in a job. With fewer than its own minimum, perftest reports no percentiles.
const COUNT_MIN: u64 = 32;
/// For messages over 4 MiB, of which that many would take too long.
const LARGE_COUNT_MIN: u64 = 8;
const PERFTEST_COUNT_MIN: u64 = 200;
const PERFTEST_PORT: u16 = 18515;

/// Runs comparisons.
pub struct Runner {
    pub(super) hosts: Hosts,
    /// What the names of temporary files start with.
    pub(super) scratch: PathBuf,
    /// Each program's version, once it has run.
    pub versions: BTreeMap<&'static str, String>,
    /// See [`OneWay::gaps`](crate::workload::OneWay::gaps).
    pub gaps: Vec<f32>,
    /// How many messages fill a case's length, by case and system.
    counts: BTreeMap<(String, &'static str), u64>,
}

impl Runner {
    /// The names of its temporary files will start with `scratch`.
    pub fn new(hosts: Hosts, scratch: PathBuf) -> Self {
        Self {
            hosts,
            scratch,
            versions: BTreeMap::new(),
            gaps: Vec::new(),
            counts: BTreeMap::new(),
        }
    }

    /// Adds rounds to the `tables`, which are [those of the groups](Table::all).
    pub fn run(&mut self, groups: &[Group], tables: &mut [Table], rounds: usize) -> Result<()> {
        let per_start = if self.hosts.are_one() {
            ROUNDS_PER_START
        } else {
            rounds
        };
        for first in (0..rounds).step_by(per_start) {
            let mut tables = tables.iter_mut();
            for group in groups {
                let mut pairs = self.start(group)?;
                self.touch_rings(group, &mut pairs)?;
                for table in tables.by_ref().take(group.cases.len()) {
                    self.run_case(table, &mut pairs, first..rounds.min(first + per_start))?;
                }
            }
        }
        Ok(())
    }

    fn start(&mut self, group: &Group) -> Result<BTreeMap<&'static str, Pair>> {
        let mut pairs = BTreeMap::new();
        for system in &group.systems {
            let version = if system.command.is_empty() {
                perftest::version().unwrap_or_default()
            } else {
                let pair = Pair::start(self, system, group);
                let pair =
                    pair.map_err(|cause| format!("cannot start {}: {cause}", system.name))?;
                pairs.entry(system.name).or_insert(pair).version.clone()
            };
            let program = system.name.split('-').next().unwrap_or_default();
            self.versions
                .extend((!version.is_empty()).then_some((program, version)));
        }
        Ok(pairs)
    }

    /// A job on a schedule may be too slow to touch all of a ring, but ping-pong is not.
    fn touch_rings(&mut self, group: &Group, pairs: &mut BTreeMap<&str, Pair>) -> Result<()> {
        let is_paced = |case: &Case| matches!(case.work, Work::OneWay(..));
        let Some(case) = group.cases.iter().find(|case| is_paced(case)) else {
            return Ok(());
        };
        let warm_up = Case {
            name: format!("{} warm-up", case.name),
            work: Work::PingPong,
            length: TOUCHING,
            metrics: Vec::new(),
        };
        let mut systems = group.systems.iter();
        systems.try_for_each(|system| self.warm_up(&warm_up, system, group.size, pairs))
    }

    /// Runs untimed jobs, until they are about as long as they should be.
    fn warm_up(
        &mut self,
        case: &Case,
        system: &System,
        size: usize,
        pairs: &mut BTreeMap<&str, Pair>,
    ) -> Result<()> {
        let enough = case.length.as_nanos() as f64 / 2.0;
        while self.turn(case, system, size, pairs)?.0.elapsed_ns < enough {}
        Ok(())
    }

    fn run_case(
        &mut self,
        table: &mut Table,
        pairs: &mut BTreeMap<&str, Pair>,
        rounds: Range<usize>,
    ) -> Result<()> {
        let Table {
            case,
            systems,
            size,
            ..
        } = table;
        for (system, _) in &*systems {
            self.warm_up(case, system, *size, pairs)?;
        }
        let count = systems.len();
        for (round, step) in rounds.flat_map(|round| (0..count).map(move |step| (round, step))) {
            // The order turns, so that nobody always follows the same system.
            let place = (round + step) % count;
            let (system, samples) = &mut systems[[place, count - 1 - place][round % 2]];
            let (outcome, messages) = self.turn(case, system, *size, pairs)?;
            samples.push(Sample {
                percentiles_ns: outcome.percentiles_ns,
                rate: messages as f64 * 1e9 / outcome.elapsed_ns,
                bounce_ns: outcome.bounce_ns,
            });
        }
        Ok(())
    }

    /// Runs one job, and sizes the next from it. Returns the outcome, and the count of messages.
    fn turn(
        &mut self,
        case: &Case,
        system: &System,
        size: usize,
        pairs: &mut BTreeMap<&str, Pair>,
    ) -> Result<(Outcome, u64)> {
        let (key, work) = (
            (case.name.clone(), system.name),
            system.work.unwrap_or(case.work),
        );
        let fitting = self.counts.get(&key).copied().unwrap_or(0);
        let due = |per_second: u32| (case.length * per_second).as_secs();
        let filling = match work {
            Work::OneWay(Traffic::Recorded(rate), _) => due(rate),
            // A system that cannot keep up gets fewer messages, and not more time.
            Work::OneWay(Traffic::Steady(rate), _) => due(rate).min(fitting),
            _ => fitting,
        };
        // However slow the system, it gets the samples that the case's percentiles need. A hundred
        // bursts would take too long, so one-way work is only sure of its p90.
        let percentiles = case.metrics.iter().filter_map(|it| it.percentile);
        let needed = percentiles.map(|percentile| match work {
            Work::OneWay(traffic, _) => samples_for(percentile.min(90.0)) * traffic.stride(),
            _ => samples_for(percentile),
        });
        let count_min = if size > 4 << 20 {
            LARGE_COUNT_MIN
        } else {
            COUNT_MIN
        };
        let count = needed.fold(filling.max(count_min), u64::max);
        let outcome = match pairs.get_mut(system.name) {
            Some(pair) => pair.run(Job { work, count }),
            None => self.run_perftest(system, size, count),
        };
        let outcome =
            outcome.map_err(|cause| format!("{} in {}: {cause}", system.name, case.name))?;
        let growth = (case.length.as_nanos() as f64 / outcome.elapsed_ns).min(GROWTH_MAX);
        self.counts.insert(key, (count as f64 * growth) as u64);
        Ok((outcome, count))
    }

    fn run_perftest(&self, system: &System, size: usize, count: u64) -> Result<Outcome> {
        let mut end = Perftest {
            tool: Tool::SendLatency,
            connection: system.transport.clone(),
            size,
            iterations: count.max(PERFTEST_COUNT_MIN),
            device: None,
            port: PERFTEST_PORT,
            server: None,
        };
        let server = self.hosts.start(Side::Echo, &end.command())?;
        end.server = Some(self.hosts.ips[Side::Echo as usize].into());
        // The client fails, and says so, until the server listens.
        let mut client = ["sh", "-c", "exec \"$@\" 2>&1", "sh"]
            .map(String::from)
            .to_vec();
        client.extend(end.command());
        let measured = retry(Duration::from_secs(30), || {
            let text = self.hosts.start(Side::Timer, &client)?.output()?;
            Ok(end
                .tool
                .figures(&text)
                .ok_or(format!("ib_send_lat printed no figures:\n{text}"))?)
        })?;
        server.output()?;
        let times = measured.round_trip.unwrap_or_default();
        let percentiles = [
            Some(times.p50_ns),
            times.p90_ns,
            times.p99_ns,
            times.p999_ns,
        ];
        Ok(Outcome {
            elapsed_ns: count as f64 * 1e9 / measured.msgs_per_s,
            percentiles_ns: percentiles.map(|nanos| nanos.map(|it| it as f64)),
            bounce_ns: None,
        })
    }
}
