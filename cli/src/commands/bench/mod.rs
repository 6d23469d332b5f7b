//! `verbus bench`.
//!
//! The server publishes at the address. The client sends it a [`Plan`], measures and reports.

mod client;
mod idle;
mod latency;
mod meeting;
mod payload;
mod plan;
mod process;
mod rate;
mod report;
mod server;
mod wire;

use std::time::Duration;

use clap::ValueEnum;

use self::plan::{Kind, Plan};
use self::process::End;
use crate::flags::{Common, Wait, positive, seconds};
use crate::notice::notice;
use crate::output::Output;
use crate::session::Session;
use crate::status::{Done, Failure, Outcome, Result};
use crate::{address, cpus, framing};

/// Measure round trips, message rate or fan-out
///
/// Both ends start here as pinned processes. Between hosts, run `--role server` on the host in
/// the address and `--role client` on the other. The client's flags decide what is measured.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  verbus bench latency shm://bench
  verbus bench rate tcp://127.0.0.1:0 --size 1KiB --batch 64 --json
  verbus bench latency rdma://10.1.0.7:7000 --role server                  # on 10.1.0.7
  verbus bench latency rdma://10.1.0.7:7000 --role client --rate 100000    # on another host")]
pub struct Args {
    /// What to measure
    #[arg(value_name = "BENCHMARK", ignore_case = true)]
    kind: Kind,

    /// Where the server listens. On a group, the next port up is used as well
    address: String,

    /// Run only this end
    #[arg(long, ignore_case = true)]
    role: Option<Role>,

    /// The size of each message, such as 32 or 1MiB
    #[arg(long, value_name = "BYTES", default_value = "32", value_parser = size)]
    size: usize,

    /// How long to measure
    #[arg(long, value_name = "S", default_value = "3", value_parser = seconds)]
    seconds: Duration,

    /// How long to run before measuring [default: a fifth of --seconds, at most 0.5]
    #[arg(long, value_name = "S", value_parser = seconds)]
    warmup: Option<Duration>,

    /// Send this many messages a second, and count latency from when each was due
    #[arg(long, value_name = "N", value_parser = positive)]
    rate: Option<f64>,

    /// Send this many messages in each batch
    #[arg(long, value_name = "N", default_value_t = 1)]
    batch: u64,

    /// With `latency`, measure request and reply rather than two streams
    #[arg(long)]
    request: bool,

    /// With `fanout`, how many subscribers there are [default: 4]
    #[arg(long, value_name = "N")]
    subscribers: Option<usize>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// The server's CPU, where --cpu is the client's [default: one on another core]
    #[arg(long, value_name = "N", conflicts_with = "role")]
    server_cpu: Option<usize>,

    /// The process that started this end, and whose death is its own
    #[arg(long, hide = true)]
    parent: Option<u32>,

    #[command(flatten)]
    common: Common,
}

#[derive(ValueEnum, Debug, Clone, Copy, PartialEq, Eq)]
enum Role {
    Server,
    Client,
}

fn size(text: &str) -> Result<usize, String> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = match text[digits.len()..].to_ascii_lowercase().as_str() {
        "" | "b" => Some(1),
        "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        "g" | "gib" => Some(1 << 30),
        _ => None,
    };
    unit.and_then(|unit| digits.trim().parse::<usize>().ok()?.checked_mul(unit))
        .ok_or_else(|| "it takes a size such as 32, 4KiB or 1MiB".into())
}

impl Args {
    fn plan(&self) -> Result<Plan> {
        if self.request && self.kind != Kind::Latency {
            return Err(Failure::usage("--request is for `bench latency`"));
        } else if self.subscribers.is_some() && self.kind != Kind::Fanout {
            return Err(Failure::usage("--subscribers is for `bench fanout`"));
        } else if self.request && address::is_group(&self.address) {
            let message = "a group carries no requests; leave out --request";
            return Err(Failure::usage(format!("{}: {message}", self.address)));
        }
        let warmup_default = (self.seconds / 5).min(Duration::from_millis(500));
        let subscribers_default = if self.kind == Kind::Fanout { 4 } else { 1 };
        let plan = Plan {
            kind: self.kind,
            size: self.size,
            time: self.seconds,
            warmup: self.warmup.unwrap_or(warmup_default),
            rate: self.rate,
            batch: self.batch,
            uses_requests: self.request,
            subscribers: self.subscribers.unwrap_or(subscribers_default),
            way_back: None,
        };
        plan.check().map(|()| plan)
    }

    /// One end's session on `address`, pinned to `cpu`.
    fn open(&self, address: &str, cpu: usize) -> Result<Session> {
        let common = Common {
            cpu: Some(cpu),
            ..self.common.clone()
        };
        let mut session = Session::open(&common, address)?;
        session.reports_peers = self.role.is_some();
        Ok(session)
    }
}

pub fn run(mut args: Args) -> Outcome {
    args.parent.map_or(Ok(()), process::die_with)?;
    let plan = args.plan()?;
    if address::option(&args.address, "wait").is_none() {
        args.common.wait.get_or_insert(Wait::Spin);
    }
    args.address = args.common.apply(&args.address);
    args.common.wait = None;

    let first = cpus::allowed().first().copied().unwrap_or(0);
    let cpu = args.common.cpu;
    let report = match args.role {
        Some(Role::Server) => {
            let cpu = cpu.unwrap_or_else(|| cpus::others(first).first().copied().unwrap_or(first));
            server::run(&mut args.open(&args.address, cpu)?, &args.address)?;
            return Ok(Done::Complete);
        }
        Some(Role::Client) => {
            let mut session = args.open(&args.address, cpu.unwrap_or(first))?;
            client::run(&mut session, &args.address, plan)?
        }
        None => run_all_ends(&mut args, plan, cpu.unwrap_or(first))?,
    };
    if report.shared_cpu {
        notice!(
            "warning: both ends share one core, so these figures are distorted; \
             give each a CPU of its own, or try `--wait yield`"
        );
    }
    let mut output = Output::open(framing::Format::Lines)?;
    for line in report.lines(args.json) {
        output.write(&[line.as_bytes()])?;
    }
    output.flush()?;
    Ok(Done::with_lost(report.lost))
}

/// This process is the client, or the first of them.
fn run_all_ends(args: &mut Args, plan: Plan, cpu: usize) -> Result<report::Report> {
    let timeout = *args.common.timeout.get_or_insert(plan.patience());
    let others = cpus::others(cpu);
    let server_cpu = args.server_cpu.or(others.first().copied()).unwrap_or(cpu);
    let mut client_cpus: Vec<_> = [cpu].into_iter().chain(others).collect();
    client_cpus.retain(|other| *other == cpu || *other != server_cpu);

    // All are started before this thread is pinned.
    let mut server = End::start(&plan, Role::Server, &args.address, server_cpu, timeout)?;
    let address = address::with_place(&args.address, &server.listening_on()?);
    let clients = (client_cpus.iter().cycle().take(plan.subscribers).skip(1))
        .map(|cpu| End::start(&plan, Role::Client, &address, *cpu, timeout))
        .collect::<Result<Vec<_>>>()?;
    let measured = client::run(&mut args.open(&address, cpu)?, &address, plan);
    let mut report = measured.map_err(|failure| server.explain(failure))?;
    report.shared_cpu |= plan.subscribers > client_cpus.len();
    for client in clients {
        report.merge(client.report()?);
    }
    server.let_finish();
    Ok(report)
}
