//! verbus's worker in a comparison, through the public API.
//!
//! The transport is a scheme, with any address options after a `?`. `multicast` is `udp` to a group.
//! Before it may come `send:` or `loan:` for the call that sends, `requests:`, or
//! `SUBSCRIBERS,TOPICS,PATTERNS:` for a stream with that many. `publish:`, `request:`, `get:` and `put:`
//! move buffers of the worker's own. A baseline is `bare:NAME`.

mod own_buffers;

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use verbus::{Client, Context, Item, Node, Publisher, SendError, Server, Subscriber};
use verbus_harness::compare::{Role, Side, System, Transfer, Worker, baseline};
use verbus_harness::{Fault, Inbox, Link, Result, SMALL, Size};

use crate::own_buffers::{OwnBuffers, serve_window};

const NAME: &str = "bench";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const TIMEOUT: Duration = Duration::from_secs(60);

/// Lossless on every fabric.
const OPTIONS: &str = "wait=spin&slow=block";

/// A network must wait for a process that is stopped while others run.
const NETWORK_OPTIONS: &str = "&liveness=600s";

/// The argument that makes a program a worker.
const WORKER: &str = "--worker";

/// Runs a program that compares systems, or else one of its workers.
pub fn main(name: &str, run: impl FnOnce() -> Result<()>) -> ExitCode {
    let is_worker = std::env::args_os().nth(1).is_some_and(|it| it == WORKER);
    match if is_worker { work() } else { run() } {
        Ok(()) => ExitCode::SUCCESS,
        Err(cause) => {
            eprintln!("{name}: {cause}");
            ExitCode::FAILURE
        }
    }
}

/// Writes a result file.
pub fn save(path: &Path, results: &serde_json::Value) -> Result<()> {
    let written = std::fs::write(path, format!("{results}\n"));
    Ok(written.map_err(|cause| format!("cannot write {}: {cause}", path.display()))?)
}

/// Raises the limit on open files as far as it goes.
pub fn allow_many_files() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current, maximum })?)
}

/// A system whose worker is this program.
pub fn system(name: &'static str, role: Role, transport: impl Into<String>) -> System {
    let program = std::env::current_exe().unwrap_or_default();
    let command = vec![program.display().to_string(), WORKER.into()];
    System {
        name,
        role,
        command,
        transport: transport.into(),
        window: 0,
        work: None,
        does: |_| true,
    }
}

fn work() -> Result<()> {
    let mut worker = Worker::start()?;
    let transport = worker.setup.transport.clone();
    let (address, options) = transport.split_once('?').unwrap_or((&transport, ""));
    let (shape, scheme) = address.split_once(':').unwrap_or(("", address));
    if shape == "bare" {
        worker.setup.transport = scheme.into();
        return baseline::serve(&worker);
    }
    let (side, context) = (worker.setup.side, Context::new()?);
    let (place, network) = match scheme {
        "shm" => (format!("shm://peers-{}", std::process::id()), ""),
        "multicast" => (
            format!("udp://239.1.1.{0}:700{0}", 1 + side as u8),
            NETWORK_OPTIONS,
        ),
        _ => (format!("{scheme}://{}:0", worker.setup.ip), NETWORK_OPTIONS),
    };
    let node = |address: &str| {
        context.node(format!("{address}?{OPTIONS}{network}&{options}").trim_end_matches('&'))
    };
    let own = node(&place)?;
    let dial = || -> Result<Node> { Ok(node(&worker.exchange(own.address())?)?) };
    if let Some(transfer) = Transfer::named(shape) {
        return serve_window(&worker, &context, transfer, &own, dial);
    }
    match (shape, side) {
        ("publish" | "request", _) => serve(
            &worker,
            OwnBuffers::open(&context, shape, worker.setup.size, &own, dial)?,
        ),
        ("" | "send" | "loan", _) => {
            let (publisher, other) = (own.publisher(NAME)?, dial()?);
            let mut ends = vec![(publisher, other.subscriber(NAME)?)];
            if worker.setup.has_second {
                let beside = |first: &Node| node(&format!("{}-second", first.address()));
                ends.push((
                    beside(&own)?.publisher(NAME)?,
                    beside(&other)?.subscriber(NAME)?,
                ));
            }
            match shape == "loan" || shape.is_empty() && worker.setup.size > SMALL {
                true => serve_streams::<true>(&worker, ends),
                false => serve_streams::<false>(&worker, ends),
            }
        }
        ("requests", Side::Timer) => {
            let mut client = dial()?.client(NAME)?;
            client.wait_for_server(TIMEOUT)?;
            serve(&worker, Requests(client, Instant::now() + 1000 * TIMEOUT))
        }
        ("requests", Side::Echo) => serve(&worker, Replies((own.server(NAME)?, dial()?).0)),
        _ => serve(&worker, Wide::open(shape, side, &own, dial)?),
    }
}

fn serve(worker: &Worker, mut link: impl Link) -> Result<()> {
    serve_both(worker, &mut link, None)
}

fn serve_streams<const LOANS: bool>(
    worker: &Worker,
    ends: Vec<(Publisher, Subscriber)>,
) -> Result<()> {
    let mut links = Vec::new();
    for (publisher, subscriber) in ends {
        publisher.wait_for_subscribers(1, TIMEOUT)?;
        let buffer = vec![1; worker.setup.size];
        links.push(Streams::<LOANS> {
            publisher,
            subscriber,
            buffer,
        });
    }
    serve_both(worker, &mut links.remove(0), links.first_mut())
}

fn serve_both<L: Link>(worker: &Worker, link: &mut L, second: Option<&mut L>) -> Result<()> {
    worker.serve_both(VERSION, link, second)?;
    // The other end is gone, so an orderly close would only wait for it.
    std::process::exit(0)
}

#[inline(always)]
fn is_sent(outcome: std::result::Result<(), SendError>) -> bool {
    match outcome {
        Ok(()) => true,
        Err(SendError::BackPressured) => false,
        Err(cause) => panic!("{cause}"),
    }
}

#[inline(always)]
fn send_small(publisher: &mut Publisher, fill: impl FnOnce(&mut [u8])) -> bool {
    let mut bytes = [0; SMALL];
    fill(&mut bytes);
    is_sent(publisher.send(&bytes))
}

#[inline(always)]
fn receive(subscriber: &mut Subscriber, limit: usize, inbox: &mut Inbox<impl Size>) {
    subscriber.poll(
        limit,
        #[inline(always)]
        |item| match item {
            Item::Message(message) => inbox.message(message.bytes()),
            _ => panic!("the stream broke"),
        },
    );
}

/// A stream each way.
struct Streams<const LOANS: bool> {
    publisher: Publisher,
    subscriber: Subscriber,
    /// Where a large message is written before `send` copies it.
    buffer: Vec<u8>,
}

impl<const LOANS: bool> Link for Streams<LOANS> {
    #[inline(always)]
    fn try_send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        if LOANS {
            is_sent(self.publisher.loan(len).map(|mut loan| {
                fill(&mut loan);
                loan.send();
            }))
        } else if len == SMALL {
            send_small(&mut self.publisher, fill)
        } else {
            fill(&mut self.buffer[..len]);
            is_sent(self.publisher.send(&self.buffer[..len]))
        }
    }

    #[inline(always)]
    fn poll(&mut self, limit: usize, inbox: &mut Inbox<impl Size>) {
        receive(&mut self.subscriber, limit, inbox);
    }

    #[inline(always)]
    fn batch(&mut self, sends: impl FnOnce(&mut Self)) {
        let _batch = self.publisher.batch();
        sends(self);
    }
}

/// The same, where the timer goes round many topics or the echo has many subscribers.
struct Wide {
    publishers: Vec<Publisher>,
    turn: usize,
    subscribers: Vec<Subscriber>,
}

impl Wide {
    fn open(shape: &str, side: Side, own: &Node, dial: impl Fn() -> Result<Node>) -> Result<Self> {
        let counts = shape
            .split(',')
            .map(str::parse)
            .collect::<std::result::Result<Vec<usize>, _>>()?;
        let wide: [usize; 3] = counts.as_slice().try_into()?;
        let ([awaited, topics, groups], [subscribers, _, patterns]) = match side {
            Side::Timer => (wide, [1; 3]),
            Side::Echo => ([1; 3], wide),
        };
        let publisher = |topic| own.publisher(&format!("md.{}.{topic}", topic % groups));
        let publishers = (0..topics)
            .map(publisher)
            .collect::<verbus::Result<Vec<_>>>()?;
        let other = dial()?;
        let subscriber =
            |_| other.subscriber_of((0..patterns).map(|group| format!("md.{group}.*")));
        let subscribers = (0..subscribers)
            .map(subscriber)
            .collect::<verbus::Result<_>>()?;
        publishers[0].wait_for_subscribers(awaited, TIMEOUT)?;
        Ok(Self {
            publishers,
            turn: 0,
            subscribers,
        })
    }
}

impl Link for Wide {
    #[inline(always)]
    fn try_send(&mut self, _: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let turn = self.turn;
        self.turn = if turn + 1 < self.publishers.len() {
            turn + 1
        } else {
            0
        };
        send_small(&mut self.publishers[turn], fill)
    }

    /// The subscribers take turns, and each gets as far as the first.
    #[inline(always)]
    fn poll(&mut self, limit: usize, inbox: &mut Inbox<impl Size>) {
        let before = *inbox;
        receive(&mut self.subscribers[0], limit, inbox);
        for subscriber in &mut self.subscribers[1..] {
            let mut own = before;
            while own.next < inbox.next {
                receive(subscriber, (inbox.next - own.next) as usize, &mut own);
            }
            inbox.fault = inbox.fault.or(own.fault);
        }
    }
}

/// A client, and the deadline of all its small requests.
struct Requests(Client, Instant);

impl Link for Requests {
    #[inline(always)]
    fn try_send(&mut self, _: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let mut bytes = [0; SMALL];
        fill(&mut bytes);
        is_sent(self.0.request(&bytes, self.1).map(drop))
    }

    #[inline(always)]
    fn poll(&mut self, limit: usize, inbox: &mut Inbox<impl Size>) {
        self.0.poll(limit, |_, reply| match reply {
            Ok(reply) => inbox.message(reply.bytes()),
            Err(_) => inbox.stop(Fault::Broken),
        });
    }
}

/// A server answers within its poll, which leaves the echo's send nothing to do.
struct Replies(Server);

impl Link for Replies {
    #[inline(always)]
    fn try_send(&mut self, _: usize, _: impl FnOnce(&mut [u8])) -> bool {
        true
    }

    #[inline(always)]
    fn poll(&mut self, limit: usize, inbox: &mut Inbox<impl Size>) {
        self.0.poll(limit, |request, reply| {
            is_sent(reply.send(request.bytes()));
            inbox.message(request.bytes());
        });
    }
}
