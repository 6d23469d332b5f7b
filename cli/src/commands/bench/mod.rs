//! `verbus bench`.
//!
//! In one run, the server publishes at the address. The client sends it a [`plan::Plan`], measures
//! and reports. The [`kit`] makes many such runs between hosts. The loops, statistics, result files
//! and charts are in `verbus_harness`.

mod client;
mod handshake;
mod idle;
mod job;
mod kit;
mod lanes;
mod links;
mod orchestrator;
mod plan;
mod process;
mod report;
mod server;
mod single;
mod transfers;

use crate::framing::Format;
use crate::output::Output;
use crate::status::{Outcome, Result};

/// Measure latency, rate, fan-out or remote memory, or a whole fabric
///
/// Both ends start here as pinned processes. Between hosts, run `--role server` on the host in
/// the address and `--role client` on the other. The client's flags decide what is measured.
#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    disable_help_subcommand = true,
    override_usage = "verbus bench <BENCHMARK> <ADDRESS> [OPTIONS]
       verbus bench kit <HOST[:PORT]> [OPTIONS]
       verbus bench report <FILE>... [OPTIONS]",
    after_help = "Examples:
  verbus bench latency shm://bench
  verbus bench rate tcp://127.0.0.1:0 --size 1KiB --batch 64 --json
  verbus bench latency rdma://10.1.0.7:7000 --role server                  # on 10.1.0.7
  verbus bench latency rdma://10.1.0.7:7000 --role client --rate 100000    # on another host
  verbus bench kit 10.1.0.7 --out fabric.json                              # on both
  verbus bench report fabric.json --out fabric.html"
)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,

    #[command(flatten)]
    single: single::Single,
}

#[derive(clap::Subcommand)]
enum Command {
    Kit(Box<kit::Args>),
    Report(report::Args),
    #[command(hide = true)]
    Job(job::Args),
}

pub fn run(args: Args) -> Outcome {
    match args.command {
        Some(Command::Kit(args)) => kit::run(&args),
        Some(Command::Report(args)) => report::run(&args),
        Some(Command::Job(args)) => job::run(&args),
        None => single::run(&args.single),
    }
}

fn print<T: AsRef<str>>(lines: impl IntoIterator<Item = T>) -> Result<()> {
    let mut output = Output::open(Format::Lines)?;
    for line in lines {
        output.write(&[line.as_ref().as_bytes()])?;
    }
    output.flush()
}
