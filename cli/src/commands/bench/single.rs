//! One benchmark: both its ends on this host, or one of them.

use std::time::Duration;

use clap::ValueEnum;
use verbus_harness::results::{Kind, Report};

use super::job::{End, Job};
use super::orchestrator::{Orchestrator, Side};
use super::plan::Plan;
use super::{client, print, server};
use crate::flags::{Common, Wait, positive, seconds, size};
use crate::notice::notice;
use crate::status::{Done, Failure, Outcome, Result};
use crate::{address, cpus};

#[derive(clap::Args)]
pub struct Single {
    /// What to measure
    #[arg(value_name = "BENCHMARK", ignore_case = true, required = true)]
    kind: Option<Kind>,

    /// Where the server listens. On a group, the next port up is used as well
    #[arg(required = true)]
    address: Option<String>,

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

    /// With `requests`, how many clients there are [default: 1]
    #[arg(long, value_name = "N")]
    clients: Option<usize>,

    /// With `requests`, how many threads the server has [default: 1]
    #[arg(long, value_name = "N")]
    lanes: Option<usize>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// The server's CPU, where --cpu is the client's [default: one on another core]
    #[arg(long, value_name = "N", conflicts_with = "role")]
    server_cpu: Option<usize>,

    #[command(flatten)]
    common: Common,
}

#[derive(ValueEnum, Debug, Clone, Copy, PartialEq, Eq)]
enum Role {
    Server,
    Client,
}

impl Single {
    fn plan(&self, kind: Kind, address: &str) -> Result<Plan> {
        let usual = Plan::new(kind, self.size, self.seconds);
        let subscribers_default = if kind == Kind::Fanout { 4 } else { 1 };
        let plan = Plan {
            warmup: self.warmup.unwrap_or(usual.warmup),
            rate: self.rate,
            batch: self.batch,
            uses_requests: usual.uses_requests || self.request,
            peers: (self.subscribers.or(self.clients)).unwrap_or(subscribers_default),
            lanes: self.lanes.unwrap_or(1),
            ..usual
        };
        let fault = if self.request && kind != Kind::Latency {
            "--request is for `bench latency`; `bench requests` measures their rate".into()
        } else if self.subscribers.is_some() && kind != Kind::Fanout {
            "--subscribers is for `bench fanout`".into()
        } else if self.clients.or(self.lanes).is_some() && kind != Kind::Requests {
            "--clients and --lanes are for `bench requests`".into()
        } else if plan.uses_requests && address::is_group(address) {
            format!("{address}: a group carries no requests; measure streams, or use unicast")
        } else {
            return plan.check().map(|()| plan);
        };
        Err(Failure::Usage(fault))
    }
}

pub fn run(args: &Single) -> Outcome {
    let (Some(kind), Some(address)) = (args.kind, &args.address) else {
        return Err(Failure::usage("name a benchmark and an address"));
    };
    let plan = args.plan(kind, address)?;
    let mut common = args.common.clone();
    if address::option(address, "wait").is_none() {
        common.wait.get_or_insert(Wait::Spin);
    }
    let first = cpus::allowed().first().copied().unwrap_or(0);
    let end = End {
        address: common.apply(address),
        cpus: vec![common.cpu.unwrap_or(first)],
        timeout: common.timeout,
    };
    let report = match args.role {
        Some(Role::Server) => {
            let cpu = common.cpu.or(cpus::others(first).first().copied());
            let cpus = cpus::starting_at(cpu.unwrap_or(first));
            let end = End { cpus, ..end };
            server::run(&mut end.open()?, &end.address, &end.cpus, || {})?;
            return Ok(Done::Complete);
        }
        Some(Role::Client) => client::run(&mut [(end.open()?, &*end.address)], plan)?,
        None => run_all_ends(&end, args.server_cpu, plan)?,
    };
    if report.shared_cpu {
        notice!(
            "warning: two ends share one core, so these figures are distorted; \
             give each a CPU of its own, or try `--wait yield`"
        );
    }
    print(report.lines(args.json))?;
    Ok(Done::with_lost(report.lost))
}

/// Runs every end as a child, so that the death of any shows at once on every fabric.
fn run_all_ends(first_client: &End, server_cpu: Option<usize>, plan: Plan) -> Result<Report> {
    let cpu = first_client.cpus[0];
    let mut spare = cpus::others(cpu);
    let server_cpu = server_cpu.or(spare.first().copied()).unwrap_or(cpu);
    spare.retain(|other| *other != server_cpu);
    let (for_lanes, for_clients) = spare.split_at(spare.len().min(plan.lanes - 1));
    let lane_cpus = [&[server_cpu], for_lanes].concat();
    let client_cpus = [&[cpu], for_clients].concat();
    let is_crowded = plan.peers > client_cpus.len() || plan.lanes > lane_cpus.len();

    let timeout = Some(first_client.timeout.unwrap_or(plan.silence_max()));
    let end = |address, cpus| End {
        address,
        cpus,
        timeout,
    };
    let clients = |places: &[String]| {
        let address = address::with_place(&first_client.address, &places[0]);
        let cpus = client_cpus.iter().cycle().take(plan.peers);
        cpus.map(|cpu| (0, Job::Client(vec![end(address.clone(), vec![*cpu])], plan)))
            .collect()
    };
    let mut has_begun = false;
    let relay = |side, line: &str| match side {
        Side::Server => notice!("{line} (at the server)"),
        Side::Client if line.starts_with("warning: ") => notice!("{line}"),
        Side::Client if !std::mem::replace(&mut has_begun, true) => notice!("{line}"),
        Side::Client => {}
    };
    let server = Job::Server(end(first_client.address.clone(), lane_cpus));
    let outputs = Orchestrator::new()?.run(vec![(0, server)], clients, Duration::MAX, relay)?;
    let mut report = Report::of_clients(&outputs).map_err(Failure::new)?;
    report.shared_cpu |= is_crowded;
    Ok(report)
}
