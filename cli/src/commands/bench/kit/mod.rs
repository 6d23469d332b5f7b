//! `verbus bench kit`: every benchmark on every fabric, between hosts.
//!
//! The host that owns the address leads. It runs each case's server, has the others run the
//! clients, and keeps the results. Every end is a fresh process, so one that fails or hangs costs
//! only its own case.

mod bootstrap;
mod cases;
mod channel;
mod cluster;
pub mod counters;
mod fabric;
mod host;
mod reporter;
mod sweep;

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use verbus_harness::results::{Kind, Work};

use self::bootstrap::Role;
use self::cluster::Cluster;
use self::fabric::Fabric;
pub use self::host::{DEVICES, is_software};
use self::reporter::Reporter;
use super::plan::Plan;
use super::process::Command;
use crate::flags::{Wait, positive, seconds, size};
use crate::status::{Done, Failure, Outcome, Result};
use crate::stop;

/// Measure a whole fabric: run the same command on each host, or under mpirun or srun
///
/// The host that has the address leads: its flags decide what is measured, and it writes the
/// results. `verbus bench report` turns them into a page or a table. With the defaults it takes about fifteen
/// minutes. The exit status is 1 if a case failed; the others are kept.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  verbus bench kit 10.1.0.7                                  # on 10.1.0.7 and on one other host
  mpirun -n 2 --map-by node --bind-to none verbus bench kit 10.1.0.7 --out fabric.json
  srun -N 2 --ntasks-per-node 1 --exclusive --cpu-bind none verbus bench kit node1-ib
  verbus bench kit 10.1.0.7 --fabrics 'rc,rc?sends=64,tcp' --only latency,rate --sizes 32,1MiB")]
pub struct Args {
    /// The first host, by the address of its RDMA interface. The hosts connect to it over TCP
    #[arg(value_name = "HOST[:PORT]")]
    first: String,

    /// How many hosts take part [default: the launcher's ranks, or else 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(2..=1024))]
    hosts: Option<u16>,

    /// The result file [default: verbus-kit-TIME.json]
    #[arg(short, long, value_name = "FILE")]
    out: Option<PathBuf>,

    /// Overwrite the result file if it exists
    #[arg(long)]
    force: bool,

    /// What reports call this run [default: the hosts' names]
    #[arg(long)]
    name: Option<String>,

    /// Any of rc, xrc, ud, mc, tcp, udp, unicast and shm, each with address options if you like
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "rc,xrc,ud,mc"
    )]
    fabrics: Vec<Fabric>,

    /// Measure only these [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    only: Vec<Work>,

    /// Message sizes. What does not go by size uses the smallest
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = size,
          default_value = "32,128,512,2KiB,8KiB,64KiB,256KiB,1MiB,4MiB")]
    sizes: Vec<usize>,

    /// How long to measure each case
    #[arg(long, value_name = "S", default_value = "1", value_parser = seconds)]
    seconds: Duration,

    /// Messages a second, for latency at a fixed rate
    #[arg(long, value_name = "N", default_value = "100000", value_parser = positive)]
    rate: f64,

    /// Numbers of lanes. Each is measured with as many clients as the largest
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "1,2,4,8"
    )]
    lanes: Vec<usize>,

    /// Numbers of clients, subscribers, publishers and pairs
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "1,2,4,8"
    )]
    peers: Vec<usize>,

    /// The address options that the sweep tries [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = PossibleValuesParser::new(sweep::options()))]
    sweep: Vec<String>,

    /// The values of `inline` to try, up to the devices' limit
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = size,
          default_value = "64,128,236,256,512,1024")]
    inline: Vec<usize>,

    /// The values of `bulk` to try
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = size,
          default_value = "8KiB,16KiB,32KiB,64KiB,128KiB,256KiB,1MiB")]
    bulk: Vec<usize>,

    /// How often the sweep repeats each comparison. With fewer than 3 it recommends nothing
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,

    /// Leave perftest out
    #[arg(long)]
    no_perftest: bool,

    /// The multicast group [default: one made from the first host's address]
    #[arg(long, value_name = "IP")]
    group: Option<IpAddr>,

    /// The longest wait for the other hosts, and for a silent end [default: 600 and 30]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,

    /// How ends wait. Those that must share a CPU block rather than spin
    #[arg(long, value_name = "MODE", ignore_case = true, default_value = "spin")]
    wait: Wait,

    /// Run this host's ends from this CPU on [default: cores near the device]
    #[arg(long, value_name = "N")]
    cpu: Option<usize>,
}

impl Args {
    fn check(&self) -> Result<()> {
        let plan = Plan::new(Kind::Latency, 0, self.seconds);
        Plan {
            rate: Some(self.rate),
            ..plan
        }
        .check()?;
        if let Some(cpu) = self.cpu {
            // An isolated CPU is not among the allowed ones, so only trying tells.
            let tried = std::thread::spawn(move || verbus::pin_to_cpu(cpu)).join();
            tried.expect("pinning does not panic")?;
        }
        let within = |list: &[usize], min, max| list.iter().all(|it| (min..=max).contains(it));
        let fault = if !within(&self.sizes, 1, 1 << 30) {
            "--sizes must be from 1 byte to 1GiB"
        } else if !within(&self.lanes, 1, 256) {
            "--lanes must be from 1 to 256"
        } else if !within(&self.peers, 1, 1024) {
            "--peers must be from 1 to 1024"
        } else if !within(&self.inline, sweep::INLINE_MIN, sweep::INLINE_MAX) {
            "--inline must be from 64 to 1024"
        } else if !within(&self.bulk, 1 << 10, 1 << 30) {
            "--bulk must be from 1KiB to 1GiB"
        } else if self.group.is_some_and(|group| !group.is_multicast()) {
            "--group must be a multicast address, such as 239.1.1.1"
        } else if self
            .timeout
            .is_some_and(|it| it.is_zero() || it.as_secs() > 86_400)
        {
            "--timeout must be above 0, and at most a day"
        } else {
            return self.fabrics.iter().try_for_each(Fabric::check_options);
        };
        Err(Failure::usage(fault))
    }

    /// The longest silence of an end that is alive.
    fn silence_max(&self) -> Duration {
        let usual = Duration::from_secs(30) + Duration::from_secs_f64(1.0 / self.rate);
        self.timeout.unwrap_or(usual)
    }

    /// How long a case may take: starting, connecting and draining may each time out.
    fn case_limit(&self) -> Duration {
        self.seconds * 2 + self.silence_max() * 3
    }
}

pub fn run(args: &Args) -> Outcome {
    args.check()?;
    stop::catch()?;
    let listener = match bootstrap::find_role(args)? {
        Role::Leader(listener) => listener,
        Role::Worker(link) => return bootstrap::follow(args, link).map(|()| Done::Complete),
    };
    let path = reporter::choose_path(args)?;
    let mut cluster = Cluster::new(args, bootstrap::accept_hosts(args, listener)?);
    let mut reporter = Reporter::begin(args, path, &cluster)?;
    let measured = cases::measure_all(args, &mut cluster, &mut reporter);
    // Before the others leave, since a launcher may then end this process.
    let outcome = reporter.finish(measured.clone());
    if measured.is_ok() {
        cluster.orchestrator.broadcast(&Command::Leave);
    }
    outcome
}

/// `list` in rising order, without repeats.
fn sorted(list: &[usize]) -> Vec<usize> {
    Vec::from_iter(std::collections::BTreeSet::from_iter(list.iter().copied()))
}
