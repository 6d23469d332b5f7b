//! A process that runs one end of one system, at the runner's commands.

use std::fs::File;
use std::io::{stdin, stdout};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::protocol::{self, Command, Job, Outcome, PERCENTILES, Report, Setup, Work};
use super::shared::{Shared, Side};
use crate::stats::Times;
use crate::workload::{Endpoint, Load, OneWay, Traffic};
use crate::{Inbox, Link, Result, SMALL};

/// How often a link is driven while the other worker may still need it.
const DRIVE_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 500_000,
};

/// Each job numbers its messages from a multiple of this, so that an earlier job's fail the check.
const NUMBERS_PER_JOB: u64 = 1 << 40;

/// How many messages of a pipeline the echo takes in one poll.
const ECHOES_MAX: u64 = 256;

/// Call [`Worker::start`], [`Worker::exchange`] and [`Worker::serve`], in that order.
pub struct Worker {
    /// What the runner asked for.
    pub setup: Setup,
    /// Memory shared with the other worker, if that is on this host.
    pub(super) shared: Option<Shared>,
}

impl Worker {
    /// Takes its set-up from standard input.
    pub fn start() -> Result<Self> {
        // A worker spins, so it must not outlive a runner that is interrupted.
        set_parent_process_death_signal(Some(Signal::KILL))?;
        let setup = protocol::read::<Setup>(stdin().lock())?;
        let setup = setup.ok_or("benches/peers/run starts this program")?;
        let map = |path| {
            Shared::map(
                &File::options().read(true).write(true).open(path)?,
                setup.side,
            )
        };
        let shared = setup.shared.as_ref().map(map).transpose()?;
        Ok(Self { setup, shared })
    }

    /// Gives the other worker `address`, and returns its own.
    pub fn exchange(&self, address: impl ToString) -> Result<String> {
        protocol::write(stdout(), &Report::Address(address.to_string()))?;
        match protocol::read(stdin().lock())? {
            Some(Command::Connect(address)) => Ok(address),
            other => Err(format!("expected an address, not {other:?}").into()),
        }
    }

    /// Pins this thread, and runs jobs on `link` until standard input ends. Threads that the
    /// system has started by now stay free to use any CPU.
    pub fn serve(&self, version: &str, link: &mut impl Link) -> Result<()> {
        self.serve_both(version, link, None)
    }

    /// Like [`Worker::serve`], for a system that can have a [second](Setup::has_second) link.
    pub fn serve_both<L: Link>(
        &self,
        version: &str,
        link: &mut L,
        mut second: Option<&mut L>,
    ) -> Result<()> {
        if second.is_some() != self.setup.has_second {
            return Err("this worker opens only one link".into());
        }
        let (mut first, mut times) = (0, Times::default());
        self.serve_with(version, link, |link, job| {
            first += NUMBERS_PER_JOB;
            let elapsed_ns = match job.work {
                Work::OneWay(traffic, steps) => {
                    let run = self.one_way(traffic, steps, job.count, first)?;
                    let elapsed = self.run_one_way(run, link, second.as_deref_mut(), &mut times)?;
                    elapsed.as_nanos() as f64 * job.count as f64 / run.count() as f64
                }
                _ => self.run(link, job, first, &mut times)?,
            };
            let percentiles_ns = PERCENTILES.map(|percentile| times.percentile_ns(percentile));
            times.clear();
            Ok(Outcome {
                elapsed_ns,
                percentiles_ns,
                bounce_ns: None,
            })
        })
    }

    /// Like [`Worker::serve`], with a loop of the caller's own.
    pub(super) fn serve_with<L: Link>(
        &self,
        version: &str,
        link: &mut L,
        mut run: impl FnMut(&mut L, Job) -> Result<Outcome>,
    ) -> Result<()> {
        self.pin()?;
        let (input, mut report) = (stdin(), Report::Ready(version.to_owned()));
        let commands = || {
            poll(
                &mut [PollFd::new(&input, PollFlags::IN)],
                Some(&DRIVE_INTERVAL),
            )
        };
        loop {
            protocol::write(stdout(), &report)?;
            while !matches!(report, Report::Resting) && retry_on_intr(commands)? == 0 {
                drive(link);
            }
            report = match protocol::read(input.lock())? {
                None => return Ok(()),
                Some(Command::Rest) => Report::Resting,
                Some(Command::Connect(_)) => return Err("already connected".into()),
                Some(Command::Run(job)) => {
                    let (before, count) = (self.bounce(link), job.count.div_ceil(8));
                    run(link, Job { count, ..job })?;
                    let outcome = run(link, job)?;
                    let bounce_ns = before.zip(self.bounce(link)).map(Into::into);
                    Report::Done(Outcome {
                        bounce_ns,
                        ..outcome
                    })
                }
            };
        }
    }

    pub(super) fn shared(&self) -> Result<&Shared> {
        Ok(self.shared.as_ref().ok_or("this work needs one host")?)
    }

    fn one_way(&self, traffic: Traffic, steps: u32, count: u64, first: u64) -> Result<OneWay<'_>> {
        let arrivals = self.shared()?.arrivals(count.div_ceil(traffic.stride()));
        Ok(OneWay {
            traffic,
            gaps: &self.setup.gaps,
            steps,
            first,
            arrivals,
        })
    }

    fn run_one_way<L: Link>(
        &self,
        run: OneWay,
        link: &mut L,
        second: Option<&mut L>,
        times: &mut Times,
    ) -> Result<Duration> {
        // The timer has read the last run's arrivals before they are cleared.
        self.shared()?.barrier(|| drive(link));
        if self.setup.side == Side::Echo {
            run.arrivals
                .iter()
                .for_each(|it| it.store(0, Ordering::Relaxed));
        }
        self.shared()?.barrier(|| {});
        let start = Instant::now();
        match self.setup.side {
            Side::Timer => run.send(link, second, times)?,
            Side::Echo => run.receive(link, second)?,
        }
        Ok(start.elapsed())
    }

    /// Returns the nanoseconds that it took.
    fn run(
        &self,
        link: &mut impl Link,
        Job { work, count }: Job,
        first: u64,
        times: &mut Times,
    ) -> Result<f64> {
        let (mut end, mut receipts) = (
            Endpoint::new(self.setup.size, first),
            Endpoint::new(SMALL, first),
        );
        let (part, load) = match work {
            Work::Batches(each) => (count, Load::of(count).in_batches(each.into())),
            Work::Bursts(each) => (each.into(), Load::of(each.into())),
            _ => (count, Load::of(count)),
        };
        let (parts, mut elapsed) = (count.div_ceil(part), Duration::ZERO);
        for _ in 0..parts {
            let start = Instant::now();
            match (self.setup.side, work.is_round_trip()) {
                (Side::Timer, _) if work == Work::Pipeline => end.pipeline(link, load)?,
                (Side::Echo, _) if work == Work::Pipeline => end.echo(link, load, ECHOES_MAX)?,
                (Side::Timer, true) => end.round_trips(link, load, times)?,
                (Side::Echo, true) => end.echo(link, load, 1)?,
                (Side::Timer, false) => end.stream(link, load)?,
                (Side::Echo, false) => end.drain(link, part)?,
            }
            let sending = start.elapsed();
            // A stream's clock stops when its reader says that it has had it all.
            match (
                self.setup.side,
                work.is_round_trip() || work == Work::Pipeline,
            ) {
                (Side::Timer, false) => receipts.drain(link, 1)?,
                (Side::Echo, false) => receipts.stream(link, Load::of(1))?,
                (_, true) => {}
            }
            elapsed += if matches!(work, Work::Bursts(_)) {
                sending
            } else {
                start.elapsed()
            };
        }
        Ok(elapsed.as_nanos() as f64 * count as f64 / (parts * part) as f64)
    }

    fn pin(&self) -> Result<()> {
        let (cpu, mut set) = (self.setup.cpu, CpuSet::new());
        if cpu < CpuSet::MAX_CPU {
            set.set(cpu);
        }
        sched_setaffinity(None, &set)
            .map_err(|_| format!("cannot run on CPU {cpu}; choose others with --cpus").into())
    }

    fn bounce(&self, link: &mut impl Link) -> Option<f64> {
        let shared = self.shared.as_ref()?;
        drive(link);
        shared.barrier(|| drive(link));
        Some(shared.bounce())
    }
}

/// Gets a job's last message out, where that takes more than its send.
fn drive(link: &mut impl Link) {
    let mut inbox = Inbox::new(SMALL, 0);
    link.maintain();
    link.poll(1, &mut inbox);
    assert!(inbox.next == 0, "a message arrived that nobody sent");
}
