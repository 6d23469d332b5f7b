//! What verbus is compared with, in which work, and the targets.

use std::time::Duration;

use verbus_benches::system;
use verbus_harness::compare::Target::{self, AtLeast, AtMost, Below};
use verbus_harness::compare::{Case, Group, Metric, Role, System, Work};
use verbus_harness::workload::{Pause, Traffic, steps_in};
use verbus_harness::{SMALL, units};

use crate::Arguments;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const M: u32 = 1_000_000;

const FASTER: Option<Target> = Some(Below(1.0));
const NO_SLOWER: Option<Target> = Some(AtMost(1.0));
const NEAR_BASELINE: Option<Target> = Some(AtMost(1.1));

/// For the highest load that a fabric bears, against the best peer's.
pub const LOAD_LIMITS: [(&str, Option<Target>); 3] =
    [("shm", Some(AtLeast(2.0))), ("udp", None), ("tcp", None)];

#[rustfmt::skip]
const SHM_RATES: [u32; 12] =
    [10_000, 100_000, M, 2 * M, 5 * M, 10 * M, 15 * M, 20 * M, 30 * M, 50 * M, 100 * M, 200 * M];
const SOCKET_RATES: [u32; 6] = [10_000, 100_000, M, 5 * M, 10 * M, 20 * M];

/// Between bursts, in microseconds: long enough for each to find the system idle.
const SHM_PAUSE: u32 = 100;
const SOCKET_PAUSE: u32 = 500;

const READER_WORK: Duration = Duration::from_nanos(50);

fn time(percentile: f64, peers: Option<Target>, baseline: Option<Target>) -> Metric {
    Metric {
        percentile: Some(percentile),
        peers,
        baseline,
    }
}

/// Its name is what follows the fabric and the size.
fn case(name: impl Into<String>, work: Work, millis: u64, metrics: &[Metric]) -> Case {
    Case {
        name: name.into(),
        work,
        length: Duration::from_millis(millis),
        metrics: metrics.into(),
    }
}

fn throughput(name: &str, work: Work, millis: u64, [peers, baseline]: [Option<f64>; 2]) -> Case {
    let metric = Metric {
        percentile: None,
        peers: peers.map(AtLeast),
        baseline: baseline.map(AtLeast),
    };
    case(name, work, millis, &[metric])
}

/// The targets are for p50 and p90, against the peers and the baseline.
fn one_way(
    traffic: Traffic,
    steps: u32,
    millis: u64,
    [peers, baseline]: [Option<Target>; 2],
) -> Case {
    let name = match traffic {
        Traffic::Steady(rate) => format!("load of {}", units::rate(rate.into())),
        Traffic::Recorded(rate) => format!("ITCH pace at {}", units::rate(rate.into())),
        Traffic::Bursts(size, Pause::Polls, _) => format!("burst of {size}"),
        Traffic::Bursts(size, Pause::Computes, _) => format!("burst of {size}, sender computes"),
        Traffic::Bursts(size, Pause::Sleeps, _) => format!("burst of {size}, sender sleeps"),
    };
    let reader = if steps > 0 { ", reader works" } else { "" };
    let metrics = [
        time(50.0, peers, baseline),
        time(90.0, peers, baseline),
        time(99.0, None, None),
    ];
    case(
        name + reader,
        Work::OneWay(traffic, steps),
        millis,
        &metrics,
    )
}

/// At least a hundred messages, for a p99.
fn steady(rate: u32, millis: u64, targets: [Option<Target>; 2]) -> Case {
    one_way(
        Traffic::Steady(rate),
        0,
        millis.max(150_000 / u64::from(rate)),
        targets,
    )
}

fn bare(name: &'static str, transport: &str) -> System {
    system(name, Role::Baseline, format!("bare:{transport}"))
}

/// Nothing holds its sender back, so it would lose datagrams in any but light work.
fn bare_udp(transport: &str) -> System {
    let does = |work: Work| {
        work.is_round_trip()
            || matches!(
                work,
                Work::OneWay(Traffic::Steady(..=10_000) | Traffic::Bursts(..=16, ..), _)
            )
    };
    System {
        does,
        ..bare("socket", transport)
    }
}

/// With a system call for each message, the longest bursts would take minutes in all.
fn unpacked(system: System) -> System {
    let does = |work| !matches!(work, Work::OneWay(Traffic::Bursts(257.., ..), _));
    System { does, ..system }
}

impl Arguments {
    /// Aeron, iceoryx2 and UCX have the windows that suited them best, of 64 KiB to 16 MiB.
    fn peer(&self, name: &'static str, transport: &str, window: usize) -> System {
        let worker = format!("{}-worker", name.split('-').next().unwrap_or(name));
        System {
            command: vec![self.workers.join(worker).display().to_string()],
            window: self.window.unwrap_or(window),
            ..system(name, Role::Peer, transport)
        }
    }

    fn verbus(&self, transport: &str) -> System {
        let joint = if transport.contains('?') { '&' } else { '?' };
        let mut verbus = system(
            "verbus",
            Role::Verbus,
            format!("{transport}{joint}{}", self.options),
        );
        verbus.command[0] = self.verbus.clone().unwrap_or(verbus.command[0].clone());
        verbus
    }

    fn group(
        &self,
        (fabric, transport): (&str, &str),
        size: usize,
        rivals: &[System],
        mut cases: Vec<Case>,
    ) -> Group {
        cases.retain(|it| {
            self.itch.is_some() || !matches!(it.work, Work::OneWay(Traffic::Recorded(_), _))
        });
        for case in &mut cases {
            case.name = format!("{fabric} {} {}", units::size(size), case.name);
        }
        Group {
            size,
            has_second: false,
            systems: [&[self.verbus(transport)], rivals].concat(),
            cases,
        }
    }

    pub fn on_one_host(&self) -> Vec<Group> {
        [
            self.shm_latency(),
            self.shm_streams(),
            self.own_buffers(),
            self.udp(),
            self.tcp(),
        ]
        .concat()
    }

    fn shm_rivals(&self, size: usize) -> Vec<System> {
        let baseline = if size == SMALL { "ring" } else { "memcpy" };
        let mut rivals = vec![
            self.peer("aeron", "ipc", 256 * KIB),
            self.peer("aeron-offer", "ipc+offer", 256 * KIB),
            self.peer("iceoryx2", "", 256 * KIB),
            self.peer("openmpi", "sm", 256 * KIB),
            self.peer("ucx", "sm,self", MIB),
            self.peer("zeromq", "ipc", 2 * MIB),
            bare(baseline, baseline),
        ];
        // Aeron cannot claim so much, and offers it anyway.
        rivals.retain(|it| size < 64 * KIB || it.name != "aeron-offer");
        rivals
    }

    fn shm_latency(&self) -> Vec<Group> {
        let (targets, steps) = ([Some(AtMost(1.25)); 2], steps_in(READER_WORK));
        let burst = |size, pause, steps| {
            one_way(Traffic::Bursts(size, pause, SHM_PAUSE), steps, 14, targets)
        };
        let trip = [
            time(50.0, NO_SLOWER, NEAR_BASELINE),
            time(99.0, None, None),
            time(99.9, None, None),
        ];
        let mut cases = vec![case("ping-pong", Work::PingPong, 15, &trip)];
        cases.extend(SHM_RATES.map(|rate| steady(rate, 6, targets)));
        cases.extend([16, 64, 256, 1024, 4096].map(|size| burst(size, Pause::Polls, 0)));
        cases.extend([
            burst(256, Pause::Computes, 0),
            burst(256, Pause::Sleeps, 0),
            burst(256, Pause::Polls, steps),
            one_way(Traffic::Steady(10 * M), steps, 6, targets),
            one_way(Traffic::Recorded(M), 0, 10, targets),
            one_way(Traffic::Recorded(5 * M), 0, 4, targets),
        ]);
        let mut rivals = self.shm_rivals(SMALL);
        let one = self.group(("shm", "shm"), SMALL, &rivals, cases);

        rivals.retain(|it| it.name.starts_with("aeron") || it.role == Role::Baseline);
        let beside = |rate: u32| Case {
            name: format!("second address, beside {}", units::rate(rate.into())),
            ..steady(rate, 6, targets)
        };
        let two = self.group(
            ("shm", "shm"),
            SMALL,
            &rivals,
            vec![beside(10 * M), beside(30 * M)],
        );
        vec![
            one,
            Group {
                has_second: true,
                ..two
            },
        ]
    }

    fn shm_streams(&self) -> Vec<Group> {
        let mut groups = Vec::new();
        for size in [SMALL, 256, KIB, 4 * KIB, 32 * KIB, 256 * KIB, MIB, 4 * MIB] {
            let (calls, target): (&[&str], _) = match size {
                ..=KIB => (&["send", "loan"], 2.0),
                4096 => (&["loan"], 1.5),
                _ => (&["loan"], 1.0),
            };
            for call in calls {
                let name = format!("stream by {call}");
                let mut cases = vec![throughput(&name, Work::Stream, 15, [Some(target), None])];
                if (size, *call) == (SMALL, "send") {
                    cases.push(throughput(
                        "batches",
                        Work::Batches(64),
                        15,
                        [Some(target), None],
                    ));
                }
                groups.push(self.group(
                    ("shm", &format!("{call}:shm")),
                    size,
                    &self.shm_rivals(size),
                    cases,
                ));
            }
        }
        groups
    }

    /// From one process's `malloc`'d memory into another's. Each peer runs with the kernel's single
    /// copy, which is its default, and with two copies through shared memory.
    fn own_buffers(&self) -> Vec<Group> {
        let mut groups = Vec::new();
        for (call, shape) in [
            ("publish", "own"),
            ("request", "own"),
            ("get", "get"),
            ("put", "put"),
        ] {
            let rivals = [
                ("openmpi", "sm"),
                ("openmpi-copy", "sm+copy"),
                ("ucx", "sm,self"),
                ("ucx-copy", "posix,self"),
            ];
            let rivals = rivals.map(|(name, it)| self.peer(name, &format!("{shape}:{it}"), 0));
            groups.extend([MIB, 4 * MIB, 16 * MIB, 64 * MIB].map(|size| {
                let name = |work| format!("own buffer by {call}, {work}");
                let cases = vec![
                    throughput(&name("stream"), Work::Stream, 15, [Some(1.0), None]),
                    case(
                        name("ping-pong"),
                        Work::PingPong,
                        15,
                        &[time(50.0, NO_SLOWER, None)],
                    ),
                ];
                self.group(
                    ("shm", &format!("{call}:shm?max_message=64MiB")),
                    size,
                    &rivals,
                    cases,
                )
            }));
        }
        groups
    }

    /// The work of small messages on sockets, with the targets of its round trips.
    fn socket_cases(trip: [Metric; 2]) -> Vec<Case> {
        let burst = |size, pause| {
            let target = NO_SLOWER.filter(|_| pause != Pause::Polls);
            one_way(
                Traffic::Bursts(size, pause, SOCKET_PAUSE),
                0,
                15,
                [target, None],
            )
        };
        let mut cases = vec![
            case("ping-pong", Work::PingPong, 25, &trip),
            throughput("stream", Work::Stream, 30, [Some(2.0), None]),
        ];
        cases.extend(SOCKET_RATES.map(|rate| steady(rate, 10, [None; 2])));
        cases.push(one_way(Traffic::Recorded(M), 0, 10, [None; 2]));
        cases.push(burst(256, Pause::Polls));
        for pause in [Pause::Computes, Pause::Sleeps] {
            cases.extend([16, 256, 4096].map(|size| burst(size, pause)));
        }
        cases
    }

    fn udp(&self) -> Vec<Group> {
        let cases = Self::socket_cases([time(50.0, FASTER, None), time(99.0, FASTER, None)]);
        let group = |fabric, medium, cases| {
            let rivals = [
                self.peer("aeron", medium, 256 * KIB),
                self.peer("aeron-offer", &format!("{medium}+offer"), 256 * KIB),
                bare_udp(fabric),
            ];
            self.group((fabric, fabric), SMALL, &rivals, cases)
        };
        // Multicast has one steady load, and no curve.
        let mut fewer = cases.clone();
        fewer.retain(|it| !matches!(it.work, Work::OneWay(Traffic::Steady(rate), _) if rate != M));
        vec![
            group("udp", "unicast", cases),
            group("multicast", "multicast", fewer),
        ]
    }

    fn tcp(&self) -> Vec<Group> {
        let rivals = [
            self.peer("zeromq", "tcp", 2 * MIB),
            self.peer("zeromq-polling", "tcp+yield", 2 * MIB),
            self.peer("omq", "throughput", 2 * MIB),
            unpacked(self.peer("omq-latency", "latency", 2 * MIB)),
            unpacked(self.peer("openmpi", "tcp", 256 * KIB)),
            unpacked(bare("socket", "tcp")),
        ];
        let cases = Self::socket_cases([
            time(50.0, FASTER, Some(AtMost(1.2))),
            time(99.0, FASTER, None),
        ]);
        let mut groups = vec![self.group(("tcp", "tcp"), SMALL, &rivals, cases)];

        let stream = System {
            name: "verbus-stream",
            role: Role::Baseline,
            work: Some(Work::Stream),
            ..self.verbus("tcp")
        };
        let requests = throughput(
            "requests, many in flight",
            Work::Pipeline,
            30,
            [None, Some(0.3)],
        );
        groups.push(self.group(("tcp", "requests:tcp"), SMALL, &[stream], vec![requests]));
        // A polling receiver only takes a CPU from the I/O threads.
        let mut rivals = Vec::from(rivals);
        rivals.retain(|it| !it.name.contains('-'));
        rivals.push(bare("socket-blocking", "tcp+block"));
        groups.extend([64 * KIB, MIB, 8 * MIB].map(|size| {
            let cases = vec![throughput("stream", Work::Stream, 30, [None, Some(0.9)])];
            self.group(("tcp", "tcp"), size, &rivals, cases)
        }));
        groups
    }

    pub fn in_the_lab(&self) -> Vec<Group> {
        let trip = [time(50.0, FASTER, NEAR_BASELINE), time(99.0, None, None)];
        let group = |(fabric, scheme): (&str, &str)| {
            let perftest = System {
                command: Vec::new(),
                ..system("perftest", Role::Baseline, fabric.to_uppercase())
            };
            let rivals = [self.peer("ucx", &format!("{fabric}_v"), 4 * KIB), perftest];
            let cases = vec![case("ping-pong", Work::PingPong, 400, &trip)];
            self.group((fabric, scheme), SMALL, &rivals, cases)
        };
        [("rc", "rdma"), ("ud", "rdma+ud")].map(group).into()
    }
}
