//! Comparing systems in short interleaved rounds, on cores that may move between them.
//!
//! A [`Runner`] starts two [`Worker`] processes for each [`System`] of a [`Group`], and gives them
//! each [`Case`] in turn. The rounds go into a [`Table`], which works out the ratios.

pub mod baseline;
mod curves;
mod hosts;
mod one_sided;
mod pair;
mod protocol;
mod ring;
mod runner;
mod shared;
mod summary;
mod worker;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use curves::{Curve, load_limits};
pub use hosts::{Hosts, serve_as_agent};
pub use one_sided::{Buffers, Transfer, Window};
pub use protocol::{Setup, Work};
pub use runner::Runner;
pub use shared::Side;
pub use summary::{Ratio, Row, Table, Target, Verdict};
pub use worker::Worker;

/// What a system is in a comparison.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// The one that the others are compared with.
    Verbus,
    /// Another messaging system.
    Peer,
    /// Does less than a messaging system must.
    #[serde(rename = "floor")]
    Baseline,
}

/// One system with one set of settings.
#[derive(Debug, Clone)]
pub struct System {
    /// As results show it.
    pub name: &'static str,
    /// Which ratios it counts in.
    pub role: Role,
    /// Its worker's command line. With none, it is `ib_send_lat`.
    pub command: Vec<String>,
    /// See [`Setup::transport`].
    pub transport: String,
    /// See [`Setup::window`].
    pub window: usize,
    /// What it does in place of each case's work.
    pub work: Option<Work>,
    /// Whether it takes part in such work.
    pub does: fn(Work) -> bool,
}

/// One figure of a case.
#[derive(Debug, Clone, Copy, Default)]
pub struct Metric {
    /// The median, p90, p99 or p99.9 of the times. With none, it is the rate.
    pub percentile: Option<f64>,
    /// The target against every peer.
    pub peers: Option<Target>,
    /// The target against the baseline.
    pub baseline: Option<Target>,
}

/// One kind of work.
#[derive(Debug, Clone)]
pub struct Case {
    /// As results show it.
    pub name: String,
    /// What the workers do.
    pub work: Work,
    /// About how long each system runs in a round.
    pub length: Duration,
    /// What is compared.
    pub metrics: Vec<Metric>,
}

/// The cases that one set of processes can run.
#[derive(Debug, Clone)]
pub struct Group {
    /// Of every message.
    pub size: usize,
    /// See [`Setup::has_second`].
    pub has_second: bool,
    /// The first is verbus.
    pub systems: Vec<System>,
    /// In the order in which they run.
    pub cases: Vec<Case>,
}
