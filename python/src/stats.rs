//! Peers, and the counters of a node and of the host.

use pyo3::prelude::*;

use crate::errors::failed;
use crate::local::without_gil;
use crate::waiting::Timeout;

/// The other end of a connection.
#[pyclass(frozen, eq, hash, module = "verbus")]
#[derive(PartialEq, Eq, Hash)]
pub struct Peer(pub verbus::Peer);

#[pymethods]
impl Peer {
    /// "publisher", "subscriber", "server" or "client".
    #[getter]
    fn role(&self) -> String {
        self.0.role.to_string()
    }

    /// Its HOST:PORT. On shared memory it is a label with its process id.
    #[getter]
    fn remote(&self) -> &str {
        &self.0.remote
    }

    /// Our end of the connection, in the same form.
    #[getter]
    fn local(&self) -> &str {
        &self.0.local
    }

    /// Its stream, if it is a publisher.
    #[getter]
    fn stream(&self) -> Option<u64> {
        self.0.stream.map(verbus::StreamId::get)
    }

    /// Its `?name=`. The peer chose it, so it proves nothing.
    #[getter]
    fn name(&self) -> Option<&str> {
        self.0.name.as_deref()
    }

    /// Whether it uses shared memory, by `shm://` or by `?local=shm`.
    #[getter]
    fn is_shm(&self) -> bool {
        self.0.is_shm
    }

    fn __repr__(&self) -> String {
        format!("<Peer {}>", self.0)
    }
}

/// The counters of one endpoint, or of one of its peers. They are those of `verbus stats`.
#[pyclass(frozen, module = "verbus")]
pub struct Stats(pub verbus::Stats);

macro_rules! stats_with {
    ($($counter:ident)+) => {
        #[pymethods]
        impl Stats {
            /// Tells this endpoint or peer from all others of its process, past or present.
            #[getter]
            fn id(&self) -> u64 {
                self.0.id
            }

            /// The node's address, without its options.
            #[getter]
            fn address(&self) -> &str {
                &self.0.address
            }

            /// The node's `?name=`.
            #[getter]
            fn node(&self) -> Option<&str> {
                self.0.node.as_deref()
            }

            /// What our end is.
            #[getter]
            fn role(&self) -> String {
                self.0.role.to_string()
            }

            /// Its stream id, patterns or service.
            #[getter]
            fn name(&self) -> &str {
                &self.0.name
            }

            /// A server's lane.
            #[getter]
            fn lane(&self) -> Option<u16> {
                self.0.lane
            }

            /// The peer that these counters are about, or None if they are the endpoint's own.
            #[getter]
            fn peer(&self) -> Option<Peer> {
                self.0.peer.clone().map(Peer)
            }

            $(#[getter]
            fn $counter(&self) -> u64 {
                self.0.$counter
            })+

            fn __repr__(&self) -> String {
                let row = &self.0;
                let mut text = format!("<Stats of {} {} {}", row.role, row.address, row.name);
                text.extend(row.peer.iter().map(|peer| format!(", for {peer}")));
                let counters = [$((stringify!($counter), row.$counter)),+];
                let counted = counters.iter().filter(|(_, value)| *value > 0);
                text.extend(counted.map(|(name, value)| format!(" {name}={value}")));
                text + ">"
            }
        }
    };
}

stats_with! {
    messages_sent bytes_sent messages_received bytes_received back_pressured lag lost reconnects
    late_replies frames_sent frames_received inline_sends remote_reads receiver_not_ready naks_sent
    naks_received repairs duplicates foreign expired bytes_copied gets puts bytes_transferred
}

/// The counters of one process.
#[pyclass(frozen, module = "verbus")]
pub struct ProcessStats(verbus::ProcessStats);

#[pymethods]
impl ProcessStats {
    #[getter]
    fn pid(&self) -> u32 {
        self.0.pid
    }

    /// A random number that tells it from others with the same pid.
    #[getter]
    fn instance(&self) -> u64 {
        self.0.instance
    }

    /// The file name of its program.
    #[getter]
    fn command(&self) -> &str {
        &self.0.command
    }

    /// Its endpoints, each followed by its peers.
    #[getter]
    fn stats(&self) -> Vec<Stats> {
        self.0.stats.iter().cloned().map(Stats).collect()
    }

    /// Whether it answered in time. One that is stopped can usually be read all the same.
    #[getter]
    fn is_responding(&self) -> bool {
        self.0.is_responding
    }

    /// Why `stats` is empty or incomplete, if it is.
    #[getter]
    fn problem(&self) -> Option<String> {
        self.0.problem.as_ref().map(ToString::to_string)
    }

    fn __repr__(&self) -> String {
        format!("<ProcessStats of pid {} {}>", self.0.pid, self.0.command)
    }
}

/// The counters of each process that `verbus stats` would show. It waits up to `timeout` seconds
/// for those that do not answer.
#[pyfunction]
#[pyo3(signature = (timeout=1.0))]
pub fn host_stats(py: Python<'_>, timeout: f64) -> PyResult<Vec<ProcessStats>> {
    let timeout = Timeout::new(Some(timeout))?.total;
    let processes = without_gil(py, || verbus::host_stats(timeout)).map_err(failed)?;
    Ok(processes.into_iter().map(ProcessStats).collect())
}
