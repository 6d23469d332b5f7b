//! Serving from several cores.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::thread::{CpuSet, sched_setaffinity};

use verbus_transport::fork::PerProcess;

use crate::{
    Context, Error, ErrorKind, Event, NodeOptions, Payload, Reply, Result, Signal, wait_any,
};

/// How many requests a lane takes between looks at its events and its stop signal.
const REQUESTS_PER_TURN: usize = 256;

/// Keeps the calling thread on one CPU.
///
/// ```
/// assert!(verbus::pin_to_cpu(100_000).is_err());
/// ```
pub fn pin_to_cpu(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        set.set(cpu);
    }
    sched_setaffinity(None, &set).map_err(|_| {
        let message = format!(
            "cannot run on CPU {cpu}; `taskset -cp {}` lists those allowed",
            std::process::id()
        );
        Error::new(ErrorKind::Invalid, message)
    })
}

/// Starts a server with one thread for each lane. Each has its own receive and completion queues.
///
/// To run the threads yourself, or to put lanes in separate processes, give each a node on the
/// same address with `?lanes=N&lane=K`.
///
/// ```
/// use std::time::Duration;
/// use verbus::{Context, Lanes};
///
/// let context = Context::new()?;
/// let server = Lanes::new(4).serve(&context, "tcp://127.0.0.1:0", "whoami", |lane| {
///     move |_request, reply| reply.send(&[lane as u8]).unwrap()
/// })?;
///
/// let mut client = context.node(server.address())?.client("whoami")?;
/// assert_eq!(client.set_key(Some(6)).call(b"", Duration::from_secs(5))?.bytes(), [6 % 4]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Lanes {
    count: usize,
    cpus: Vec<usize>,
    options: NodeOptions,
    on_event: Arc<dyn Fn(usize, Event) + Send + Sync>,
}

impl Lanes {
    /// A server of `count` lanes, from 1 to 256.
    pub fn new(count: usize) -> Self {
        Self {
            count,
            cpus: Vec::new(),
            options: NodeOptions::new(),
            on_event: Arc::new(|_, _| {}),
        }
    }

    /// Pins the lanes to `cpus`, in order, starting over if there are more lanes.
    #[must_use]
    pub fn pinned(self, cpus: impl IntoIterator<Item = usize>) -> Self {
        Self {
            cpus: cpus.into_iter().take(self.count).collect(),
            ..self
        }
    }

    /// Gives every lane's node these options.
    #[must_use]
    pub fn options(self, options: NodeOptions) -> Self {
        Self { options, ..self }
    }

    /// Hands each lane's events to `handle`, with the lane's number, on that lane's thread.
    #[must_use]
    pub fn on_event(self, handle: impl Fn(usize, Event) + Send + Sync + 'static) -> Self {
        Self {
            on_event: Arc::new(handle),
            ..self
        }
    }

    /// Starts serving, and returns once every lane listens. `handler_for` runs on each lane's
    /// thread with its number, and returns what handles that lane's requests.
    pub fn serve<H>(
        self,
        context: &Context,
        address: &str,
        service: &str,
        handler_for: impl Fn(usize) -> H + Send + Sync + 'static,
    ) -> Result<RunningLanes>
    where
        H: FnMut(Payload<'_>, Reply),
    {
        let (place, query) = address.split_once('?').unwrap_or((address, ""));
        let mut running = RunningLanes {
            address: place.into(),
            threads: Vec::new().into(),
        };
        let handler_for = Arc::new(handler_for);
        // Even with no lanes one is tried, for the error that says how many there may be.
        for lane in 0..self.count.max(1) {
            // Lane 0 turns port 0 into the port that the rest share.
            let address = format!(
                "{}?{query}&lanes={}&lane={lane}",
                running.address, self.count
            );
            let (lanes, context, service, handler_for) = (
                self.clone(),
                context.clone(),
                service.to_owned(),
                Arc::clone(&handler_for),
            );
            let (report, started) = mpsc::sync_channel(1);
            let thread = thread::Builder::new()
                .name(format!("verbus-lane-{lane}"))
                .spawn(move || {
                    let listening = |address, stop| _ = report.send(Ok((address, stop)));
                    if let Err(cause) = lanes.run(
                        lane,
                        &context,
                        &address,
                        &service,
                        || handler_for(lane),
                        listening,
                    ) {
                        let _ = report.send(Err(cause));
                    }
                });
            let failed = |cause: &dyn std::fmt::Display| {
                Error::new(ErrorKind::Io, format!("cannot start lane {lane}: {cause}"))
            };
            let thread = thread.map_err(|cause| failed(&cause))?;
            let (address, stop) = started
                .recv()
                .map_err(|_| failed(&"its thread panicked"))??;
            running.address = address;
            running.threads.push((stop, thread));
        }
        Ok(running)
    }

    fn run<H: FnMut(Payload<'_>, Reply)>(
        &self,
        lane: usize,
        context: &Context,
        address: &str,
        service: &str,
        make_handler: impl FnOnce() -> H,
        listening: impl FnOnce(String, Signal),
    ) -> Result<()> {
        // First, so that the lane's buffers are on its own NUMA node.
        self.cpus
            .iter()
            .cycle()
            .nth(lane)
            .map_or(Ok(()), |cpu| pin_to_cpu(*cpu))?;
        let node = context.node_with(address, self.options.clone())?;
        let (mut server, mut handle, stop) = (node.server(service)?, make_handler(), node.signal());
        listening(node.address(), stop.clone());
        while !stop.take() {
            if server.poll(REQUESTS_PER_TURN, &mut handle) == 0 {
                node.poll_events(|event| (self.on_event)(lane, event));
                wait_any(&[&server, &node, &stop], Duration::MAX);
            }
        }
        Ok(())
    }
}

/// A server that [`Lanes`] started. Dropping it stops the lanes and waits for them.
#[must_use = "dropping it stops the server"]
pub struct RunningLanes {
    address: String,
    threads: PerProcess<Vec<(Signal, JoinHandle<()>)>>,
}

impl RunningLanes {
    /// The address that it listens on, with the real port and without options.
    pub fn address(&self) -> &str {
        &self.address
    }
}

impl Drop for RunningLanes {
    fn drop(&mut self) {
        if self.threads.is_inherited() {
            return;
        }
        self.threads.iter().for_each(|(stop, _)| stop.raise());
        // A lane that panicked has said so, and its clients have seen it go.
        self.threads
            .drain(..)
            .for_each(|(_, thread)| _ = thread.join());
    }
}
