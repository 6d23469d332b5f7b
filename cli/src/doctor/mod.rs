//! `verbus doctor`: what this host can do, and why an address is quiet.

mod devices;
mod fabrics;
mod group;
mod host;
mod report;
mod unicast;

use std::io::Write;
use std::time::Duration;

use verbus::Context;

use self::host::Host;
use self::report::{Finding, Report, Status};
use crate::status::{Done, Failure, Outcome};
use crate::{address, flags};

/// Check this host's devices, limits and settings, and say how to fix what is wrong
///
/// Given an address, it also finds the route and asks whether anyone is there. Given a group, it
/// joins, listens and names the stage that fails. Publishers do not count it as a subscriber.
/// The exit status is 1 if it finds a problem; warnings leave it 0.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  verbus doctor
  verbus doctor rdma://10.1.0.7:7000")]
pub struct Args {
    /// The address to examine
    address: Option<String>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// The longest wait at each stage
    #[arg(long, value_name = "SECONDS", value_parser = flags::seconds, default_value = "2")]
    timeout: Duration,
}

pub fn run(args: Args) -> Outcome {
    let (context, host) = (Context::new()?, Host { root: "/".into() });
    if let Some(address) = &args.address {
        context.node(address)?;
    }
    let mut report = Report::new();
    let found = verbus::devices::list().unwrap_or_else(|error| {
        report.findings.push(Finding::from_error(
            "device",
            &error,
            "look for the driver's reason in `dmesg`",
        ));
        Vec::new()
    });
    if found.is_empty() && report.findings.is_empty() {
        report.findings.push(no_device());
    }
    report.findings.extend(devices::findings(&host, &found));
    report.devices = found.iter().map(devices::device_json).collect();
    fabrics::try_each(&context, &host, &found, &mut report);
    report.findings.extend(host.findings());

    if let Some(address) = &args.address {
        let first = report.findings.len();
        match address::is_group(address) {
            true => group::examine(&context, &host, address, args.timeout, &mut report),
            false => unicast::examine(&context, address, args.timeout, &mut report),
        }
        let failure = report.findings[first..].iter().find(|it| it.is_problem());
        report.failed_stage = failure.map(|finding| finding.check);
    }
    print(&report, args.json)?;
    match report.count(Status::Problem) {
        0 => Ok(Done::Complete),
        1 => Err(Failure::new("found a problem")),
        count => Err(Failure::new(format!("found {count} problems"))),
    }
}

fn no_device() -> Finding {
    if cfg!(feature = "rdma") {
        let fix = "to try RDMA without one: rdma link add rxe0 type rxe netdev INTERFACE";
        Finding::note("device", "this host has no RDMA adapter").with_fix(fix)
    } else {
        let fix = "build with the default features";
        Finding::note("device", "this build of verbus has no RDMA").with_fix(fix)
    }
}

fn print(report: &Report, json: bool) -> Result<(), Failure> {
    let text = match json {
        true => serde_json::to_string(report).map_err(Failure::new)? + "\n",
        false => report.to_string(),
    };
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Failure::new(format!("cannot write the report: {cause}")))
        }
        _ => Ok(()),
    }
}
