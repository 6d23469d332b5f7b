//! What the two ends tell each other before they start.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use verbus::{Bincode, Node, Schema};
use verbus_harness::machine;
use verbus_harness::results::Kind;
use verbus_harness::workload::Load;

use crate::cpus;
use crate::pace::offset_of;
use crate::status::{Failure, Result};

pub const PLAN: Schema<Plan, Bincode> = Schema::new("verbus.bench.plan.v2");
pub const LOCATION: Schema<Location, Bincode> = Schema::new("verbus.bench.location.v2");

pub const TIME_MAX: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Serialize, Deserialize, Debug, Clone, Copy, PartialEq)]
pub struct Plan {
    pub kind: Kind,
    pub size: usize,
    pub time: Duration,
    pub warmup: Duration,
    pub rate: Option<f64>,
    pub batch: u64,
    pub uses_requests: bool,
    /// How many subscribers or clients there are.
    pub peers: usize,
    pub lanes: usize,
    /// Where the client publishes, on fabrics where the server cannot work that out.
    pub way_back: Option<SocketAddr>,
}

impl Plan {
    /// One peer, flat out, with one send call for each message.
    pub fn new(kind: Kind, size: usize, time: Duration) -> Self {
        Self {
            kind,
            size,
            time,
            warmup: (time / 5).min(Duration::from_millis(500)),
            rate: None,
            batch: 1,
            uses_requests: kind == Kind::Requests || kind.is_one_sided(),
            peers: 1,
            lanes: 1,
            way_back: None,
        }
    }

    /// Whether the client has a stream too, which the server echoes.
    pub fn has_way_back(&self) -> bool {
        matches!(self.kind, Kind::Latency | Kind::Duplex) && !self.uses_requests
    }

    pub fn check(&self) -> Result<()> {
        let is_rate = |rate: f64| (1e-3..=1e12).contains(&rate);
        let fault = if self.time.is_zero() || self.time.max(self.warmup) > TIME_MAX {
            "--seconds must be above 0, and it and --warmup at most a year"
        } else if !self.rate.is_none_or(is_rate) {
            "--rate must be from 0.001 to 1e12"
        } else if !(1..=1 << 20).contains(&self.batch) {
            "--batch must be from 1 to 1048576"
        } else if !(1..=1024).contains(&self.peers) {
            "--subscribers and --clients must be from 1 to 1024"
        } else if !(1..=256).contains(&self.lanes) {
            "--lanes must be from 1 to 256"
        } else if self.rate.is_some()
            && !matches!(self.kind, Kind::Latency | Kind::Rate | Kind::Fanout)
        {
            "--rate is for `bench latency`, `rate` and `fanout`"
        } else if self.kind.is_one_sided() && (self.batch > 1 << 15 || self.size > 1 << 30) {
            "`bench get` and `put` take a --batch of up to 32768, and a --size of up to 1GiB"
        } else {
            return Ok(());
        };
        Err(Failure::usage(fault))
    }

    pub fn check_fits(&self, node: &Node) -> Result<()> {
        let (size, size_max) = (self.size, node.max_message());
        if size <= size_max || self.kind.is_one_sided() {
            return Ok(());
        }
        Err(Failure::usage(format!(
            "{}: --size {size} is over the limit of {size_max}; \
             raise `?max_message=` on both ends, up to 1GiB",
            node.address()
        )))
    }

    /// What its sender offers for `time`.
    pub fn load(&self, time: Duration) -> Load {
        let load = Load::lasting(time).in_batches(self.batch);
        self.rate.map_or(load, |rate| load.at(rate))
    }

    /// The longest silence of an end that is alive, unless `--timeout` says otherwise.
    pub fn silence_max(&self) -> Duration {
        let between_batches = self.rate.map(|rate| offset_of(self.batch, rate));
        Duration::from_secs(60).saturating_add(between_batches.unwrap_or_default())
    }
}

/// Where an end runs.
#[derive(Serialize, Deserialize, Debug, Clone, PartialEq, Eq)]
pub struct Location {
    machine: String,
    pub cpu: usize,
}

impl Location {
    /// The calling thread's, once it is pinned.
    pub fn here() -> Self {
        Self {
            machine: machine::id(),
            cpu: cpus::allowed().first().copied().unwrap_or(0),
        }
    }
}
