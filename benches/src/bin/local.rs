//! What do a wait set and `?local=shm` cost?
//!
//! The first table has a server and its clients on one thread, so a request is all work and no
//! waiting. The second has an echo server on a thread of its own, and both threads spin.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Parser;
use serde_json::{Value, json};
use verbus::{Client, Context, Lanes, Server, WaitSet, Waitable, wait_any};
use verbus_harness::Result;
use verbus_harness::stats::{median, rounded};

/// Each fabric, with as many clients as 20,000 descriptors allow.
const CROWDS: [(&str, usize); 2] = [("tcp", 9000), ("shm", 1000)];
const FEW: usize = 10;
const SIZES: [usize; 2] = [32, 4 << 20];
const ROUNDS: usize = 7;
const ROUND: Duration = Duration::from_millis(40);
const TIMEOUT: Duration = Duration::from_secs(60);

/// The version of the JSON file.
const FORMAT: u32 = 1;

/// Measures a request among few and many clients in a wait set, and by each way between two threads.
#[derive(Parser)]
struct Args {
    /// Also writes the results to this file.
    #[arg(long)]
    json: Option<PathBuf>,
}

fn address_of(fabric: &str, options: &str) -> String {
    match fabric {
        "shm" => format!("shm://local-{}?{options}", std::process::id()),
        _ => format!("{fabric}://127.0.0.1:0?{options}"),
    }
}

/// The median over the rounds of the microseconds that `step` takes.
fn time(mut step: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let (mut times, mut turn) = (Vec::new(), 0);
    for _ in 0..ROUNDS {
        let (start, first) = (Instant::now(), turn);
        while start.elapsed() < ROUND {
            step(turn)?;
            turn += 1;
        }
        times.push(start.elapsed().as_secs_f64() * 1e6 / (turn - first) as f64);
    }
    Ok(rounded(median(times)))
}

struct Crowd {
    clients: Vec<Client>,
    server: Server,
    set: WaitSet,
}

impl Crowd {
    fn open(fabric: &str, count: usize) -> Result<Self> {
        let node = Context::new()?.node(&address_of(fabric, "ring=64KiB"))?;
        let (mut server, mut set, mut clients) =
            (node.server("echo")?, node.wait_set(), Vec::new());
        for key in 0..count {
            let mut client = node.client("echo")?;
            client.wait_for_server(TIMEOUT)?;
            server.poll(1, |_, _| ());
            set.add(&client, key as u64)?;
            clients.push(client);
        }
        Ok(Self {
            clients,
            server,
            set,
        })
    }

    fn ask(&mut self, index: usize) -> Result<()> {
        self.clients[index].request(&[0; 32], Instant::now() + TIMEOUT)?;
        while self
            .server
            .poll(1, |request, reply| _ = reply.send(request.bytes()))
            == 0
        {}
        Ok(())
    }

    fn request_by_set(&mut self, index: usize) -> Result<()> {
        self.ask(index)?;
        while self.clients[index].in_flight() > 0 {
            for &key in self.set.wait(TIMEOUT) {
                self.clients[key as usize].poll(1, |_, _| ());
            }
        }
        Ok(())
    }

    /// It is told which client has its reply, which a program would have to find out as well.
    fn request_by_wait_any(&mut self, index: usize) -> Result<()> {
        self.ask(index)?;
        while self.clients[index].in_flight() > 0 {
            let handles = self.clients.iter().map(|it| it as &dyn Waitable);
            wait_any(&Vec::from_iter(handles), TIMEOUT);
            self.clients[index].poll(1, |_, _| ());
        }
        Ok(())
    }
}

fn among(fabric: &str, count: usize) -> Result<Value> {
    let mut crowd = Crowd::open(fabric, count)?;
    let few = |turn| turn % FEW * (count / FEW);
    let set = time(|turn| crowd.request_by_set(few(turn)))?;
    let in_turn = time(|turn| crowd.request_by_set(turn % count))?;
    let any = time(|turn| crowd.request_by_wait_any(few(turn)))?;
    println!("{fabric:<8}{count:>8}{set:>12}{in_turn:>12}{any:>12}");
    Ok(
        json!({"fabric": fabric, "clients": count, "set_us": set, "set_in_turn_us": in_turn, "wait_any_us": any}),
    )
}

fn between_threads(fabric: &str, option: &str) -> Result<Value> {
    let (context, options) = (Context::new()?, format!("wait=spin&{option}"));
    let server = Lanes::new(1).serve(&context, &address_of(fabric, &options), "sink", |_| {
        |_, reply| _ = reply.send(&[0; 32])
    })?;
    let mut client = (context.node(&format!("{}?{options}", server.address()))?).client("sink")?;
    let region = context.register(vec![7_u8; SIZES[1]]);
    let span = region.span(..)?;
    let small = time(|_| Ok(client.call(&[0; SIZES[0]], TIMEOUT).map(drop)?))?;
    let large = time(|_| Ok(client.call_from(&[], &span, TIMEOUT).map(drop)?))?;
    println!("{fabric:<4}{option:<12}{small:>12}{large:>12}");
    Ok(json!({"fabric": fabric, "option": option, "small_us": small, "large_us": large}))
}

fn main() -> Result<()> {
    let args = Args::parse();
    verbus_benches::allow_many_files()?;
    println!("µs for a request  clients  set, 10 busy  all in turn  wait_any");
    let mut sets = Vec::new();
    for (fabric, many) in CROWDS {
        sets.extend([among(fabric, FEW)?, among(fabric, many)?]);
    }
    println!("µs for a call           32 B       4 MiB");
    let ways = [("tcp", ""), ("tcp", "local=shm"), ("shm", "")];
    let ways = ways.map(|(fabric, option)| between_threads(fabric, option));
    let ways = ways.into_iter().collect::<Result<Vec<_>>>()?;
    let results =
        json!({"benchmark": "local", "format": FORMAT, "wait_sets": sets, "between_threads": ways});
    (args.json).map_or(Ok(()), |path| verbus_benches::save(&path, &results))
}
