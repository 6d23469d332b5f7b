//! How cost grows with peers and with topics, and what idle nodes cost. Each run has a fresh process.
//!
//! The topics' job has both ends on one thread, so its CPU time is all work and no waiting.

mod peers;

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use clap::Parser;
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Map, Value, json};
use verbus::{Context, Item, Node, SendError, Waitable};
use verbus_harness::stats::{median, rounded};

type Result<T = ()> = verbus_harness::Result<T>;

/// The topics' job runs with this many, and with `FACTOR` times as many.
const TOPICS: usize = 10_000;
const FABRICS: [&str; 2] = ["tcp", "shm"];
const FACTOR: usize = 10;

/// The peers' job on the fabrics that need no device: the listener's address, and how many dial it.
const PEERS: [(&str, usize); 2] = [("tcp://127.0.0.1:0", 10_000), ("udp://127.0.0.1:0", 2_000)];
const ROLES: [&str; 2] = ["clients", "subscribers"];

/// The fabrics of the idle job that need no device, with the address of each node.
const IDLE_FABRICS: [&str; 4] = [
    "shm://",
    "tcp://127.0.0.1:0",
    "udp://127.0.0.1:0",
    "udp://239.255.0.1:0?iface=lo&ttl=0",
];
/// What the idle thread does: it is blocked in a wait, or it makes no call.
const IDLE_MODES: [&str; 2] = ["waiting", "away"];
const IDLE_NODES: usize = 100;
/// Long enough for a stream's grace to end, and for timers to slow down.
const SETTLING: Duration = Duration::from_millis(1500);
const IDLING: Duration = Duration::from_secs(2);

/// The version of the JSON file.
const FORMAT: u32 = 2;

const MESSAGES_PER_TOPIC: usize = 10;
const PATTERNS: usize = 100;
const PAYLOAD: [u8; 32] = [7; 32];
const TIMEOUT: Duration = Duration::from_secs(60);

/// Measures how CPU time and memory grow with peers and with topics, and what idle nodes cost.
#[derive(Parser)]
struct Args {
    /// Runs of each job at each size. The median is reported.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Also writes the results to this file.
    #[arg(long)]
    json: Option<PathBuf>,
    /// Runs only the idle job, with every node at this address, such as rdma://10.0.0.1:0.
    #[arg(long, value_name = "ADDRESS")]
    idle: Vec<String>,
    /// Runs only the peers' job, with the listener at this address.
    #[arg(long, value_name = "ADDRESS")]
    peers: Vec<String>,
    /// How many peers dial it.
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u16).range(11..))]
    count: u16,
    /// Has the peers be only clients, or only subscribers.
    #[arg(long, value_parser = ROLES)]
    role: Option<String>,
    /// The bytes of a large request, reply or message in the peers' job.
    #[arg(long, default_value_t = 256 << 10)]
    large: usize,
    /// Is the peers' listener at this address.
    #[arg(long, hide = true)]
    listen: Option<String>,
    /// Runs one job here: its name, fabric and size.
    #[arg(long, hide = true, num_args = 3)]
    run: Option<Vec<String>>,
}

/// One run's figures: the CPU time of each phase, on all threads, and the memory.
struct Meter {
    figures: Map<String, Value>,
    cpu_before: f64,
    memory_before: f64,
}

impl Meter {
    fn start() -> Result<Self> {
        Ok(Self {
            figures: Map::new(),
            memory_before: memory_mib(std::process::id())?,
            cpu_before: cpu_ms(),
        })
    }

    fn end_phase(&mut self, name: &str) {
        let now = cpu_ms();
        let spent = now - std::mem::replace(&mut self.cpu_before, now);
        self.figures.insert(format!("{name}_ms"), spent.into());
    }

    /// Call it between phases. Its own time counts towards none.
    fn weigh(&mut self) -> Result {
        let grown = memory_mib(std::process::id())? - self.memory_before;
        self.figures.insert("memory_mib".into(), grown.into());
        self.cpu_before = cpu_ms();
        Ok(())
    }
}

fn cpu_ms() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 * 1e3 + time.tv_nsec as f64 / 1e6
}

/// Resident memory but for the program's files. A page that is mapped twice counts once.
fn memory_mib(process: u32) -> Result<f64> {
    let summary = std::fs::read_to_string(format!("/proc/{process}/smaps_rollup"))?;
    let kib = |field: &str| {
        let rest = summary.lines().find_map(|line| line.strip_prefix(field))?;
        rest.split_whitespace().next()?.parse::<f64>().ok()
    };
    let total: Option<f64> = ["Pss_Anon:", "Pss_Shmem:"].map(kib).into_iter().sum();
    Ok(total.ok_or("this needs Linux 5.3 or later")? / 1024.0)
}

/// A subscriber whose patterns cover every topic gets a few messages on each.
fn topics(node: &Node, count: usize, meter: &mut Meter) -> Result {
    let names = (0..count).map(|n| format!("md.venue{}.symbol{n}", n % PATTERNS));
    let publishers = names.map(|name| node.publisher(&name));
    let mut publishers = publishers.collect::<verbus::Result<Vec<_>>>()?;
    let mut feed = node.subscriber_of((0..PATTERNS).map(|n| format!("md.venue{n}.*")))?;
    publishers[0].wait_for_subscribers(1, TIMEOUT)?;
    meter.end_phase("open");
    let (total, deadline) = (count * MESSAGES_PER_TOPIC, Instant::now() + TIMEOUT);
    let (mut sent, mut received) = (0, 0);
    while received < total {
        for _ in 0..(total - sent).min(64) {
            match publishers[sent % count].send(&PAYLOAD) {
                Err(SendError::BackPressured) => break,
                outcome => sent += outcome.map(|()| 1)?,
            }
        }
        feed.poll(256, |item| {
            received += usize::from(matches!(item, Item::Message(m) if m.bytes() == PAYLOAD));
        });
        if Instant::now() > deadline {
            return Err(format!("only {received} of {total} messages came").into());
        }
    }
    meter.end_phase("use");
    meter.weigh()?;
    node.close()?;
    drop((publishers, feed));
    meter.end_phase("close");
    Ok(())
}

/// How often the process's threads have gone to sleep.
fn sleeps() -> Result<f64> {
    let mut total = 0.0;
    for thread in std::fs::read_dir("/proc/self/task")? {
        let status = std::fs::read_to_string(thread?.path().join("status"))?;
        let count = (status.lines()).find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        total += count
            .ok_or("no count of context switches")?
            .trim()
            .parse::<f64>()?;
    }
    Ok(total)
}

/// Each node has a publisher and its subscriber. A message passes before the quiet and after it.
fn idle(address: &str, is_waiting: bool, count: usize) -> Result<Value> {
    let (context, mut ends) = (Context::new()?, Vec::new());
    for number in 0..count {
        // Nodes that start at different times have their timers apart, unless verbus aligns them.
        std::thread::sleep(Duration::from_millis(3));
        let node = context.node(&match address {
            "shm://" => format!("shm://growth-{}-{number}", std::process::id()),
            // A group's port 0 is drawn at random, so two nodes could get the same.
            _ if address == IDLE_FABRICS[3] => {
                address.replace(":0", &format!(":{}", 61_000 + number))
            }
            _ => address.into(),
        })?;
        let (publisher, subscriber) = (node.publisher("idle")?, node.subscriber("idle")?);
        publisher.wait_for_subscribers(1, TIMEOUT)?;
        ends.push((publisher, subscriber));
    }
    pass_one_each(&mut ends)?;
    let subscribers = Vec::from_iter(ends.iter().map(|(_, it)| it as &dyn Waitable));
    let pass = |time| match is_waiting {
        true => _ = verbus::wait_any(&subscribers, time),
        false => std::thread::sleep(time),
    };
    pass(SETTLING);
    let (sleeps_before, started, cpu_before) = (sleeps()?, Instant::now(), cpu_ms());
    pass(IDLING);
    let (spent, elapsed) = (cpu_ms() - cpu_before, started.elapsed());
    let wake_ups = sleeps()? - sleeps_before;
    if elapsed < IDLING {
        return Err("a wait ended with nothing sent".into());
    }
    pass_one_each(&mut ends)?;
    let seconds = elapsed.as_secs_f64();
    Ok(json!({"cpu_percent": spent / seconds / 10.0, "wake_ups_per_s": wake_ups / seconds}))
}

fn pass_one_each(ends: &mut [(verbus::Publisher, verbus::Subscriber)]) -> Result {
    for (publisher, subscriber) in ends {
        publisher.send(&PAYLOAD)?;
        let mut has_come = false;
        while !has_come && subscriber.wait(TIMEOUT) {
            subscriber.poll(1, |item| has_come = matches!(item, Item::Message(_)));
        }
        if !has_come {
            return Err("an idle node lost a message".into());
        }
    }
    Ok(())
}

fn run_here(name: &str, fabric: &str, size: usize, large_len: usize) -> Result<Value> {
    if IDLE_MODES.contains(&name) {
        return idle(fabric, name == IDLE_MODES[0], size);
    } else if ROLES.contains(&name) {
        return peers::run(fabric, name == ROLES[0], size, large_len);
    }
    let node = Context::new()?.node(&match fabric {
        "shm" => format!("shm://growth-{}?grace=0", std::process::id()),
        _ => "tcp://127.0.0.1:0?grace=0".into(),
    })?;
    let mut meter = Meter::start()?;
    topics(&node, size, &mut meter)?;
    Ok(meter.figures.into())
}

fn run_apart(name: &str, fabric: &str, size: usize) -> Result<Value> {
    let output = Command::new(std::env::current_exe()?)
        .args(["--run", name, fabric, &size.to_string()])
        .args(std::env::args_os().skip(1))
        .stderr(std::process::Stdio::inherit())
        .output()?;
    let failed = |_| format!("{size} {name} on {fabric} failed").into();
    serde_json::from_slice(&output.stdout).map_err(failed)
}

/// One figure of each run.
fn values(runs: &[Value], figure: &str) -> Vec<f64> {
    Vec::from_iter(
        runs.iter()
            .flat_map(|run| run[figure].as_f64().map(rounded)),
    )
}

/// Runs the peers' job, prints a line for each figure, and returns the same as a row.
fn measure_peers(address: &str, role: &str, count: usize, args: &Args) -> Result<Value> {
    let runs = (0..args.rounds).map(|_| run_apart(role, address, count));
    let runs = runs.collect::<Result<Vec<_>>>()?;
    println!(
        "{count} {role} at {address}, for each beyond {}:",
        peers::FEW
    );
    let mut row = json!({"address": address, "role": role, "count": count, "large": args.large});
    for figure in runs[0].as_object().into_iter().flat_map(Map::keys) {
        let rounds = values(&runs, figure);
        println!("  {figure:36} {:10.2}", median(rounds.clone()));
        row[figure] = rounds.into();
    }
    Ok(row)
}

/// Runs a job at both sizes, prints a line for each figure, and returns the same as rows.
fn compare(name: &str, fabric: &str, small: usize, rounds: u16) -> Result<Vec<Value>> {
    let (sizes, mut runs) = ([small, small * FACTOR], [Vec::new(), Vec::new()]);
    for _ in 0..rounds {
        for (size, runs) in sizes.into_iter().zip(&mut runs) {
            runs.push(run_apart(name, fabric, size)?);
        }
    }
    let row = |figure: &str| {
        let rounds = runs.each_ref().map(|runs| values(runs, figure));
        let [few, many] = rounds.clone().map(median);
        let ratio = rounded(many / few);
        println!("{name:8} {fabric:6} {figure:11} {few:10.2} {many:10.2} {ratio:6.1}");
        json!({"job": name, "fabric": fabric, "figure": figure, "sizes": sizes, "rounds": rounds, "ratio": ratio})
    };
    Ok(["open_ms", "use_ms", "close_ms", "memory_mib"]
        .map(row)
        .into())
}

/// Runs the idle job, prints its line, and returns the same as a row.
fn measure_idle(address: &str, mode: &str, rounds: u16) -> Result<Value> {
    let runs = (0..rounds).map(|_| run_apart(mode, address, IDLE_NODES));
    let runs = runs.collect::<Result<Vec<_>>>()?;
    let [cpu, wake_ups] = ["cpu_percent", "wake_ups_per_s"].map(|figure| values(&runs, figure));
    let [cpu_median, wake_ups_median] = [cpu.clone(), wake_ups.clone()].map(median);
    println!("{address:36} {mode:8} {cpu_median:6.2} {wake_ups_median:12.0}");
    Ok(
        json!({"address": address, "thread": mode, "nodes": IDLE_NODES, "cpu_percent": cpu, "wake_ups_per_s": wake_ups}),
    )
}

fn main() -> Result {
    let args = Args::parse();
    verbus_benches::allow_many_files()?;
    if let Some(address) = &args.listen {
        return peers::listen(address);
    } else if let Some([name, fabric, size]) = args.run.as_deref() {
        println!("{}", run_here(name, fabric, size.parse()?, args.large)?);
        return Ok(());
    }
    let (mut rows, mut peer_rows, mut idle_rows) = (Vec::new(), Vec::new(), Vec::new());
    let mut listeners = Vec::from_iter(args.peers.iter().map(|it| (&**it, args.count.into())));
    let mut addresses = args.idle.clone();
    if addresses.is_empty() && listeners.is_empty() {
        (listeners, addresses) = (PEERS.into(), IDLE_FABRICS.map(String::from).into());
        println!("job      fabric figure           small      large  ratio (linear is {FACTOR})");
        for fabric in FABRICS {
            rows.extend(compare("topics", fabric, TOPICS, args.rounds)?);
        }
    }
    for (address, count) in listeners {
        for role in args.role.as_deref().map_or(ROLES.into(), |role| vec![role]) {
            peer_rows.push(measure_peers(address, role, count, &args)?);
        }
    }
    if !addresses.is_empty() {
        let title = format!("{IDLE_NODES} idle nodes at");
        println!("{title:36} thread    CPU %   wake-ups/s");
    }
    for address in &addresses {
        for mode in IDLE_MODES {
            idle_rows.push(measure_idle(address, mode, args.rounds)?);
        }
    }
    if let Some(path) = args.json {
        let results = json!({"benchmark": "growth", "format": FORMAT, "rows": rows, "peers": peer_rows, "idle": idle_rows});
        verbus_benches::save(&path, &results)?;
    }
    Ok(())
}
