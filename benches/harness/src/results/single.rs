//! One run's result, as text or JSON.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::stats::RoundTrip;
use crate::units::count;

#[derive(clap::ValueEnum, Serialize, Deserialize, Debug, Clone, Copy, PartialEq, Eq, Default)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Round trips
    #[default]
    Latency,
    /// Messages a second to one subscriber
    Rate,
    /// Messages a second to the slowest of several subscribers
    Fanout,
    /// Messages a second both ways at once
    Duplex,
    /// Requests answered a second, with many in flight
    Requests,
    /// Gets a second from the server's memory, with many in flight
    Get,
    /// Puts a second into it
    Put,
}

impl Kind {
    pub fn is_one_sided(self) -> bool {
        matches!(self, Self::Get | Self::Put)
    }
}

#[derive(Serialize, Deserialize, Debug, Clone, Default)]
pub struct Report {
    pub format_version: u32,
    pub benchmark: Kind,
    pub address: String,
    pub size: usize,
    pub batch: u64,
    pub request: bool,
    pub subscribers: usize,
    pub clients: usize,
    pub lanes: usize,
    pub seconds: f64,
    pub messages: u64,
    pub lost: u64,
    pub msgs_per_s: f64,
    pub bytes_per_s: f64,
    pub requested_msgs_per_s: Option<f64>,
    #[serde(flatten)]
    pub round_trips: Option<RoundTrip>,
    pub client_cpu: usize,
    pub server_cpu: usize,
    pub shared_cpu: bool,
    pub emulated: bool,
}

impl Report {
    pub fn with_counts(self, messages: u64, lost: u64, time: Duration) -> Self {
        let seconds = time.as_secs_f64().max(1e-9);
        let msgs_per_s = messages as f64 / seconds;
        Self {
            seconds,
            messages,
            lost,
            msgs_per_s,
            bytes_per_s: msgs_per_s * self.size as f64,
            ..self
        }
    }

    /// The report of a run, from what each of its clients printed.
    pub fn of_clients(outputs: &[String]) -> Result<Self, String> {
        let reports = outputs.iter().map(|text| serde_json::from_str(text));
        let reports = reports.collect::<Result<Vec<Self>, _>>();
        let reports = reports.map_err(|cause| format!("cannot read a client's result: {cause}"))?;
        reports
            .into_iter()
            .reduce(Self::merge)
            .ok_or("no client ran".into())
    }

    /// Adds up two clients' messages, or in a fan-out keeps the slower one's. Losses add up.
    fn merge(self, other: Self) -> Self {
        let (lost, shared_cpu) = (self.lost + other.lost, self.shared_cpu || other.shared_cpu);
        let emulated = self.emulated || other.emulated;
        let merged = if self.benchmark != Kind::Fanout {
            let messages = self.messages + other.messages;
            let time = Duration::try_from_secs_f64(self.seconds.max(other.seconds));
            self.with_counts(messages, lost, time.unwrap_or(Duration::MAX))
        } else if other.msgs_per_s < self.msgs_per_s {
            other
        } else {
            self
        };
        Self {
            lost,
            shared_cpu,
            emulated,
            ..merged
        }
    }

    pub fn lines(&self, as_json: bool) -> Vec<String> {
        if as_json {
            return vec![serde_json::to_string(self).expect("a report is plain data")];
        }
        let what = match (self.benchmark, self.request) {
            (Kind::Latency, false) => "pub/sub latency".into(),
            (Kind::Latency, true) => "request latency".into(),
            (Kind::Rate, _) => "rate".into(),
            (Kind::Get, _) => "gets".into(),
            (Kind::Put, _) => "puts".into(),
            (Kind::Duplex, _) => "rate each way".into(),
            (Kind::Requests, _) => format!(
                "requests from {} to {}",
                count(self.clients, "client"),
                count(self.lanes, "lane")
            ),
            (Kind::Fanout, _) => format!("fan-out to {}", count(self.subscribers, "subscriber")),
        };
        let requested = self.requested_msgs_per_s;
        let requested = requested.map_or(String::new(), |rate| format!(" of {rate} requested"));
        let mut lines = vec![
            format!(
                "{what} on {}: {} bytes, batches of {}, CPUs {} and {}",
                self.address, self.size, self.batch, self.client_cpu, self.server_cpu
            ),
            format!(
                "messages    {} in {:.3} s, {} lost",
                self.messages, self.seconds, self.lost
            ),
            format!(
                "rate        {:.0} messages a second{requested}, {:.2} MB/s",
                self.msgs_per_s,
                self.bytes_per_s / 1e6
            ),
        ];
        if let Some(times) = self.round_trips.clone() {
            let figures =
                times
                    .supported_by(self.messages)
                    .named()
                    .map(|(name, nanos)| match nanos {
                        ..1000 => format!("{name} {nanos} ns"),
                        _ => format!("{name} {:.2?}", Duration::from_nanos(nanos)),
                    });
            lines.push(format!(
                "round trip  {}",
                Vec::from_iter(figures).join(", ")
            ));
        }
        if self.emulated {
            lines.push("emulated    these are not the speeds of real hardware".into());
        }
        lines
    }
}
