//! What one child process of a benchmark does. It never outlives the process that started it.

use std::os::unix::process::{CommandExt, parent_id};
use std::time::Duration;

use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};

use super::perftest::Perftest;
use super::plan::Plan;
use super::{client, print, server};
use crate::flags::Common;
use crate::session::Session;
use crate::status::{Done, Failure, Outcome, Result};

/// Another host may ask for one, so none names a program or a file.
#[derive(Serialize, Deserialize, Debug, Clone)]
pub enum Job {
    Server(End),
    /// It prints its report as JSON.
    Client(End, Plan),
    Perftest(Perftest),
}

#[derive(Serialize, Deserialize, Debug, Clone)]
pub struct End {
    pub address: String,
    /// It runs on the first, and a server's lanes on one each.
    pub cpus: Vec<usize>,
    pub timeout: Option<Duration>,
}

impl End {
    /// Pins this thread, and makes its node.
    pub fn open(&self) -> Result<Session> {
        let common = Common {
            timeout: self.timeout,
            wait: None,
            cpu: self.cpus.first().copied(),
        };
        Session::open(&common, &super::meeting::without_grace(&self.address))
    }
}

/// Run one end for another `verbus bench`
#[derive(clap::Args)]
pub struct Args {
    /// The process that started this one
    parent: u32,
    /// The job, as JSON
    job: String,
}

pub fn run(args: &Args) -> Outcome {
    die_with(args.parent)?;
    match serde_json::from_str(&args.job).map_err(Failure::usage)? {
        Job::Server(end) => server::run(&mut end.open()?, &end.address, &end.cpus)?,
        Job::Client(end, plan) => {
            plan.check()?;
            print(client::run(&mut end.open()?, &end.address, plan)?.lines(true))?;
        }
        Job::Perftest(perftest) => {
            // The program inherits both the CPU and the death signal.
            verbus::pin_to_cpu(perftest.cpu)?;
            let (cause, program) = (perftest.command().exec(), perftest.tool.program());
            return Err(Failure::new(format!("cannot start {program}: {cause}")));
        }
    }
    Ok(Done::Complete)
}

/// Has the kernel kill this process when `parent` dies, even by SIGKILL.
fn die_with(parent: u32) -> Result<()> {
    let asked = set_parent_process_death_signal(Some(Signal::KILL));
    asked.map_err(|cause| Failure::new(format!("cannot follow the parent process: {cause}")))?;
    if parent_id() == parent {
        Ok(())
    } else {
        Err(Failure::Stopped)
    }
}
