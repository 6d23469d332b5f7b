//! Thousands of peers on one listener: what an idle one costs at each end, and whether it slows a
//! request.
//!
//! This process dials, with a node for each peer as if each had its own address. A child listens.
//! Every figure is relative to the same two processes with [`FEW`] peers.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Signal, set_parent_process_death_signal};
use serde_json::{Map, Value};
use verbus::{Client, Context, Item, Subscriber, wait_any};
use verbus_harness::stats::median;

use crate::{PAYLOAD, Result, cpu_ms, memory_mib};

pub const FEW: usize = 10;
/// How many clients have a large request under way at once.
const CONCURRENT: usize = 32;
/// Long enough for every pool to give its memory back.
const SETTLING: Duration = Duration::from_secs(3);
/// Requests are timed for at least this long.
const TIMING: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(300);

/// Echoes requests, and publishes those for the service `publish`, until it is killed.
pub fn listen(address: &str) -> Result {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let node = Context::new()?.node(address)?;
    let (mut echo, mut orders) = (node.server("echo")?, node.server("publish")?);
    let mut publisher = node.publisher("feed")?;
    println!("{}", node.address());
    loop {
        wait_any(&[&echo, &orders, &node], TIMEOUT);
        if echo.poll(64, |request, reply| _ = reply.send(request.bytes())) > 0 {
            continue;
        }
        node.poll_events(drop);
        orders.poll(1, |request, reply| {
            match publisher.send_timeout(request.bytes(), TIMEOUT) {
                Ok(()) => _ = reply.send(&[]),
                Err(cause) => reply.fail(&cause.to_string()),
            }
        });
    }
}

struct Listener(Child);

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

struct Peers {
    clients: Vec<Client>,
    subscribers: Vec<Subscriber>,
    orders: Client,
    context: Context,
    address: String,
    listener: Listener,
}

impl Peers {
    fn start(address: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--listen", address]).stdout(Stdio::piped());
        let (mut listener, mut place) = (Listener(command.spawn()?), String::new());
        BufReader::new(listener.0.stdout.take().ok_or("no pipe")?).read_line(&mut place)?;
        let options = address.find('?').map_or("", |at| &address[at..]);
        let (context, address) = (Context::new()?, format!("{}{options}", place.trim()));
        Ok(Self {
            clients: Vec::new(),
            subscribers: Vec::new(),
            orders: context.node(&address)?.client("publish")?,
            context,
            address,
            listener,
        })
    }

    /// Dials all at once until there are `count`, and waits for them.
    fn connect(&mut self, are_clients: bool, count: usize) -> Result {
        let mut nodes = Vec::new();
        for _ in self.clients.len() + self.subscribers.len()..count {
            let node = self.context.node(&self.address)?;
            if are_clients {
                self.clients.push(node.client("echo")?);
            } else {
                self.subscribers.push(node.subscriber("feed")?);
                nodes.push(node);
            }
        }
        for client in &mut self.clients {
            client.wait_for_server(TIMEOUT)?;
        }
        for node in nodes {
            let mut is_up = false;
            while !is_up {
                if !wait_any(&[&node], TIMEOUT) {
                    return Err("a subscriber did not connect".into());
                }
                node.poll_events(|event| is_up |= matches!(event, verbus::Event::PeerUp(_)));
            }
        }
        Ok(())
    }

    /// Has every client send `bytes` and get them back, and every subscriber receive them.
    fn exchange(&mut self, bytes: &[u8]) -> Result {
        for group in self.clients.chunks_mut(CONCURRENT) {
            for client in group.iter_mut() {
                client.request(bytes, Instant::now() + TIMEOUT)?;
            }
            while group.iter().any(|client| client.in_flight() > 0) {
                wait_any(&Vec::from_iter(group.iter().map(|it| it as _)), TIMEOUT);
                (group.iter_mut()).try_for_each(|client| take_reply(client, bytes))?;
            }
        }
        if !self.subscribers.is_empty() {
            self.orders.call(bytes, TIMEOUT)?;
        }
        let (mut waiting, start) = (Vec::from_iter(&mut self.subscribers), Instant::now());
        while !waiting.is_empty() {
            waiting.retain_mut(|subscriber| {
                let mut has_come = false;
                subscriber.poll(16, |item| {
                    has_come |= matches!(item, Item::Message(it) if it.bytes() == bytes);
                });
                !has_come
            });
            if start.elapsed() > TIMEOUT {
                return Err(format!("{} subscribers missed a message", waiting.len()).into());
            }
        }
        Ok(())
    }

    /// Leaves the peers idle, and returns the KiB that the listener and this process then hold.
    fn weigh(&mut self) -> Result<[f64; 2]> {
        let start = Instant::now();
        while let Some(left) = SETTLING.checked_sub(start.elapsed()) {
            self.orders.wait(left);
            self.orders.poll(1, |_, _| {});
        }
        let processes = [self.listener.0.id(), std::process::id()];
        let [listener, dialler] = processes.map(memory_mib);
        Ok([listener? * 1024.0, dialler? * 1024.0])
    }

    /// The median and the mean round trip in µs, while the first `count` clients ask in turn.
    fn time(&mut self, count: usize) -> Result<[f64; 2]> {
        let (start, mut times) = (Instant::now(), Vec::new());
        while start.elapsed() < TIMING || times.len() < (20 * FEW).max(5 * count) {
            for client in &mut self.clients[..count] {
                let asked = Instant::now();
                client.request(&PAYLOAD, asked + TIMEOUT)?;
                while client.in_flight() > 0 {
                    client.wait(TIMEOUT);
                    take_reply(client, &PAYLOAD)?;
                }
                times.push(asked.elapsed().as_secs_f64() * 1e6);
            }
        }
        let mean = times.iter().sum::<f64>() / times.len() as f64;
        Ok([median(times), mean])
    }
}

fn take_reply(client: &mut Client, expected: &[u8]) -> Result {
    let mut outcome = Ok(true);
    client.poll(1, |_, end| outcome = end.map(|it| it.bytes() == expected));
    match outcome? {
        true => Ok(()),
        false => Err("a reply differs from its request".into()),
    }
}

/// Runs the job with `count` clients or subscribers, and returns its figures by name.
pub fn run(address: &str, are_clients: bool, count: usize, large_len: usize) -> Result<Value> {
    let (mut peers, large) = (Peers::start(address)?, vec![7; large_len]);
    let (mut figures, added) = (Map::new(), (count - FEW) as f64);
    let mut note = |name: String, value: f64| figures.insert(name, value.into());
    peers.connect(are_clients, FEW)?;
    peers.exchange(&large)?;
    let before = are_clients.then(|| peers.time(FEW)).transpose()?;
    let few = peers.weigh()?;

    let started = cpu_ms();
    peers.connect(are_clients, count)?;
    note("open_cpu_us".into(), (cpu_ms() - started) * 1e3 / added);
    for (stage, bytes) in [("fresh", &PAYLOAD[..]), ("after_large", &large)] {
        peers.exchange(bytes)?;
        let many = peers.weigh()?;
        for (end, name) in ["listener", "dialler"].into_iter().enumerate() {
            note(
                format!("{name}_{stage}_kib"),
                (many[end] - few[end]) / added,
            );
        }
    }
    let among_many = match are_clients {
        true => Some([peers.time(FEW)?, peers.time(count)?]),
        false => None,
    };

    let started = cpu_ms();
    peers.clients.truncate(FEW);
    peers.subscribers.truncate(FEW);
    peers.exchange(&PAYLOAD)?;
    note("close_cpu_us".into(), (cpu_ms() - started) * 1e3 / added);
    if let Some((before, [others_idle, all_in_turn])) = before.zip(among_many) {
        // The listener has its own closing to do. Timing on both sides evens out drift.
        peers.weigh()?;
        let after = peers.time(FEW)?;
        for (index, name) in ["median", "mean"].into_iter().enumerate() {
            let among_few = f64::midpoint(before[index], after[index]);
            note(format!("request_{name}_us"), among_few);
            for (case, times) in [("others_idle", others_idle), ("all_in_turn", all_in_turn)] {
                note(
                    format!("request_{name}_ratio_{case}"),
                    times[index] / among_few,
                );
            }
        }
    }
    Ok(figures.into())
}
