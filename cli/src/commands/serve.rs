//! `verbus serve`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use verbus::{Context, Lanes, Payload, Reply};

use crate::address::{option, with_option};
use crate::cpus;
use crate::flags::{Common, Wait};
use crate::framing::Format;
use crate::notice::{count, notice};
use crate::session::{Session, advertise_place, report};
use crate::status::{Done, Failure, Outcome, Result};

const REQUESTS_PER_POLL: usize = 256;

/// How often `--timeout` looks at the lanes' counts.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Answer each request with its own bytes, until stopped
#[derive(clap::Args)]
#[command(after_help = "Examples:
  verbus serve shm://demo echo
  verbus serve rdma://0.0.0.0:7000 echo --lanes 4 --cpu 2 --wait spin
  verbus serve 'rdma+xrc://0.0.0.0:7000?lanes=2&lane=1' echo    # one lane in this process")]
pub struct Args {
    /// Where to listen, such as shm://NAME or rdma://HOST:PORT
    address: String,

    /// The service's name: words with dots between them
    service: String,

    /// Receiving threads. With --cpu they take a CPU each, from that one on [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    lanes: Option<u16>,

    /// Accepted so that a script can give both ends the same flags
    #[arg(long, hide = true, ignore_case = true)]
    format: Option<Format>,

    #[command(flatten)]
    common: Common,
}

/// One lane's count of requests, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Answered(AtomicU64);

impl Answered {
    #[inline]
    fn echo(&self, request: Payload<'_>, reply: Reply) {
        self.0.store(self.get() + 1, Ordering::Relaxed);
        // It fitted as a request, and the client hears of any failure.
        let _ = reply.send(request.bytes());
    }

    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

pub fn run(args: Args) -> Outcome {
    let address = match args.lanes {
        Some(lanes) => with_option(&args.address, "lanes", lanes),
        None => args.address.clone(),
    };
    let lanes = option(&address, "lanes").map_or(Some(1), |lanes| lanes.parse().ok());
    let threads = lanes.filter(|lanes| (2..=256).contains(lanes));
    let threads = threads.filter(|_| option(&address, "lane").is_none());
    let answered: Arc<[Answered]> = (0..threads.unwrap_or(1))
        .map(|_| Answered::default())
        .collect();
    let ending = match threads {
        Some(_) => serve_on_threads(&args, &address, &answered)?,
        None => serve_here(&args, &address, &answered[0])?,
    };
    let each: Vec<_> = answered.iter().map(Answered::get).collect();
    let total = count(each.iter().sum(), "request");
    match threads {
        Some(_) => notice!("answered {total}; by lane: {each:?}"),
        None => notice!("answered {total}"),
    }
    match ending {
        Failure::Stopped => Ok(Done::Complete),
        failure => Err(failure),
    }
}

/// Repeats `turn`, and returns what ended it.
fn until_failure(mut turn: impl FnMut() -> Result<()>) -> Failure {
    loop {
        if let Err(failure) = turn() {
            return failure;
        }
    }
}

fn serve_here(args: &Args, address: &str, answered: &Answered) -> Result<Failure> {
    let session = Session::open(&args.common, address)?;
    let mut server = session.node.server(&args.service)?;
    session.announce(verbus::Role::Server);
    let mut idle_since = None;
    Ok(until_failure(|| {
        if server.poll(REQUESTS_PER_POLL, |request, reply| {
            answered.echo(request, reply)
        }) > 0
        {
            idle_since = None;
            return session.poll_events();
        }
        let since = *idle_since.get_or_insert_with(Instant::now);
        session.wait(&[&server], session.time_left(since, || "a request".into())?)
    }))
}

fn serve_on_threads(args: &Args, address: &str, answered: &Arc<[Answered]>) -> Result<Failure> {
    // This thread only waits to be stopped.
    let idle = Common {
        timeout: args.common.timeout,
        wait: Some(Wait::Block),
        cpu: None,
    };
    let session = Session::open(&idle, address)?;
    let counts = Arc::clone(answered);
    let lanes = Lanes::new(answered.len())
        .pinned(args.common.cpu.map_or(Vec::new(), cpus::starting_at))
        .on_event(|_, event| report(&event));
    let address = args.common.apply(address);
    let running = lanes.serve(&Context::new()?, &address, &args.service, move |lane| {
        let counts = Arc::clone(&counts);
        move |request, reply| counts[lane].echo(request, reply)
    })?;
    notice!("listening on {}", running.address());
    advertise_place(running.address(), &address);
    let (mut total, mut idle_since) = (0, Instant::now());
    let pause = idle.timeout.map_or(Duration::MAX, |_| IDLE_CHECK_INTERVAL);
    Ok(until_failure(|| {
        if std::mem::replace(&mut total, answered.iter().map(Answered::get).sum::<u64>()) != total {
            idle_since = Instant::now();
        }
        session.time_left(idle_since, || "a request".into())?;
        session.wait(&[], pause)
    }))
}
