//! A client with a list of servers that freeze, lose their links, and have clocks of their own.
//!
//! The outbox, the table of requests and the clock offset are the real ones. No request may be
//! handed over twice, after its deadline, or once its caller was told that it was never sent.

use std::collections::{HashMap, HashSet, VecDeque};

use fastrand::Rng;
use verbus_proto::offset::{ClockOffset, Sample};
use verbus_proto::pending::Pending;
use verbus_proto::stream::cursor::Cursor;
use verbus_proto::stream::log::Log;
use verbus_proto::time::{MICROSECOND, MILLISECOND, Nanos};
use verbus_proto::wire::fragment::{Assembled, Assembler};
use verbus_proto::wire::record::{self, Kind, split_number};
use verbus_proto::wire::topic::{Filter, Topics};

use crate::{Outcome, first_number};

const SERVERS: usize = 3;
const STEPS: usize = 2000;
const REQUEST_LEN_MAX: usize = 1 << 14;
const FRAME_LEN: usize = 2048;
/// The frames that a link holds while its server does not read.
const WINDOW: usize = 8;

/// A bug to put in, which the checks must catch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The client takes back every request that a lost link has not answered.
    TakesBackAll,
    /// The client takes a server to have read its clock as the probe left.
    TrustsTheWayThere,
}

struct Server {
    clock_start: Nanos,
    ppm: i64,
    frozen_until: Nanos,
}

impl Server {
    fn clock(&self, now: Nanos) -> Nanos {
        (self.clock_start + now).saturating_add_signed(now as i64 * self.ppm / 1_000_000)
    }
}

struct Link {
    server: usize,
    /// Once the client has given it up, its server may still read what is on it.
    is_lost: bool,
    log: Log,
    cursor: Cursor,
    frames: VecDeque<Vec<u8>>,
    assembler: Assembler,
    /// Each has its kind, its id and the server's clock.
    answers: VecDeque<(Kind, u64, Nanos)>,
    offset: ClockOffset,
    is_probing: bool,
}

impl Link {
    fn send(&mut self, kind: Kind, head: [u64; 2], len: usize) -> bool {
        let has_room = self.log.make_room(16 + len, || self.cursor.at().position);
        if has_room {
            let mut body = vec![0; 16 + len];
            body[..16].copy_from_slice(head.map(u64::to_le_bytes).as_flattened());
            self.log.append_copy(kind, 0, &body);
        }
        has_room
    }

    fn pump(&mut self) {
        let topics = Topics::default();
        while self.frames.len() < WINDOW && self.cursor.waiting(&self.log, &topics) > 0 {
            let mut frame = vec![0; FRAME_LEN];
            let len = self.cursor.pack(&self.log, &topics, &mut frame);
            frame.truncate(len);
            self.frames.push_back(frame);
        }
    }
}

struct Request {
    deadline: Nanos,
    len: usize,
    link: Option<usize>,
}

struct World {
    rng: Rng,
    now: Nanos,
    fault: Option<Fault>,
    servers: [Server; SERVERS],
    links: Vec<Link>,
    pending: Pending<Request>,
    /// By id, each request's deadline, and whether its caller has been told that it was never sent.
    requests: HashMap<u64, (Nanos, bool)>,
    served: HashSet<u64>,
    outcome: Outcome,
}

/// Runs one seed. `lost` counts the requests that expired at a server, and `retransmits` those that
/// moved to another.
pub fn run(seed: u64) -> Outcome {
    run_with(seed, None)
}

/// The same, with a bug.
pub fn run_with(seed: u64, fault: Option<Fault>) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    let mut world = World {
        servers: [(); SERVERS].map(|()| Server {
            clock_start: rng.u64(..1 << 55),
            ppm: rng.i64(-499..500),
            frozen_until: 0,
        }),
        pending: Pending::new(64, first_number(&mut rng)),
        now: rng.u64(..1 << 40),
        rng,
        fault,
        links: Vec::new(),
        requests: HashMap::new(),
        served: HashSet::new(),
        outcome: Outcome::default(),
    };
    (0..SERVERS).for_each(|server| world.connect(server));
    for step in 0.. {
        world.now += world.rng.u64(..200 * MICROSECOND);
        if step < STEPS {
            world.disrupt();
            world.make_request();
        } else if world.pending.is_empty() && world.links.iter().all(|it| it.frames.is_empty()) {
            break;
        }
        assert!(step < 10 * STEPS, "the run does not drain");
        world.send();
        (0..world.links.len()).for_each(|link| world.serve(link));
        world.receive();
    }
    let never_sent = |id| world.requests[id].1;
    assert!(
        !world.served.iter().any(never_sent),
        "served, though never sent"
    );
    world.outcome
}

impl World {
    fn connect(&mut self, server: usize) {
        let log = Log::new(64 << 10, 0);
        self.links.push(Link {
            server,
            is_lost: false,
            cursor: Cursor::new(&log, 0, Filter::default()),
            log,
            frames: VecDeque::new(),
            assembler: Assembler::new(16 + REQUEST_LEN_MAX),
            answers: VecDeque::new(),
            offset: ClockOffset::new(Sample {
                asked: self.now - self.rng.u64(..10 * MILLISECOND).min(self.now),
                looked: 0,
                read: self.now,
                theirs: self.servers[server].clock(self.now),
            }),
            is_probing: false,
        });
    }

    fn disrupt(&mut self) {
        let link = self.rng.usize(..self.links.len());
        match self.rng.u8(..100) {
            0 => {
                let server = &mut self.servers[self.links[link].server];
                server.frozen_until = self.now + self.rng.u64(..50 * MILLISECOND);
            }
            1..4 if !self.links[link].is_lost => self.lose(link),
            // The client is idle for up to a minute, over which the clocks drift.
            4 if self.rng.u8(..10) == 0 => self.now += 1 << self.rng.u32(..36),
            _ => {}
        }
    }

    fn lose(&mut self, key: usize) {
        let link = &mut self.links[key];
        link.is_lost = true;
        if self.rng.bool() {
            link.frames.truncate(self.rng.usize(..WINDOW));
        }
        let requests = link
            .cursor
            .unsent(&link.log)
            .map(|(record, _)| record)
            .filter(|it| it.kind == Kind::REQUEST);
        let unsent = Vec::from_iter(requests.map(|it| split_number(it.body).unwrap().0));
        let on_it = self.pending.iter().filter(|(_, it)| it.link == Some(key));
        for id in Vec::from_iter(on_it.map(|(id, _)| id)) {
            if unsent.contains(&id) || self.fault == Some(Fault::TakesBackAll) {
                self.pending.get_mut(id).unwrap().link = None;
                self.outcome.retransmits += 1;
            } else {
                self.end(id, false);
            }
        }
        self.outcome.breaks += 1;
        self.connect(self.links[key].server);
    }

    fn make_request(&mut self) {
        if let Some(id) = self.pending.next_id() {
            let deadline = self.now + (1 << self.rng.u32(18..28));
            self.requests.insert(id, (deadline, false));
            self.pending.insert(Request {
                deadline,
                len: self.rng.usize(..REQUEST_LEN_MAX) >> self.rng.u32(..10),
                link: None,
            });
        }
    }

    fn send(&mut self) {
        let now = self.now;
        let live = self.links.iter_mut().enumerate();
        let mut live = Vec::from_iter(live.filter(|(_, link)| !link.is_lost));
        for (id, request) in self.pending.iter_mut() {
            let (key, link) = &mut live[self.rng.usize(..SERVERS)];
            if request.link.is_some() || request.deadline <= now {
                continue;
            }
            let theirs = link.offset.translate(now, request.deadline);
            if !link.is_probing && (theirs.is_none() || now >= link.offset.probe_at()) {
                link.is_probing = link.send(Kind::CLOCK, [now, 0], 0);
            }
            if theirs.is_some_and(|due| link.send(Kind::REQUEST, [id, due], request.len)) {
                request.link = Some(*key);
            }
        }
        live.iter_mut().for_each(|(_, link)| link.pump());
    }

    fn serve(&mut self, key: usize) {
        let link = &mut self.links[key];
        let server = &self.servers[link.server];
        if self.now < server.frozen_until || self.rng.u8(..4) == 0 {
            return;
        }
        let (frame, clock) = (link.frames.pop_front(), server.clock(self.now));
        let mut bytes = frame.as_deref().unwrap_or_default();
        while !bytes.is_empty() {
            let record = record::read(&mut bytes).unwrap();
            let Assembled::Whole(record) = link.assembler.take(record).unwrap() else {
                continue;
            };
            let answer = match (record.kind, split_number(record.body)) {
                (Kind::CLOCK, Ok((id, _))) => (Kind::CLOCK, id, clock),
                (Kind::REQUEST, Ok((id, rest))) if clock >= split_number(rest).unwrap().0 => {
                    self.outcome.lost += 1;
                    (Kind::EXPIRED, id, clock)
                }
                (Kind::REQUEST, Ok((id, _))) => {
                    assert!(
                        self.now <= self.requests[&id].0,
                        "served after its deadline"
                    );
                    assert!(self.served.insert(id), "served twice");
                    self.outcome.delivered += 1;
                    (Kind::REPLY, id, clock)
                }
                other => panic!("{other:?}"),
            };
            link.answers.push_back(answer);
        }
    }

    fn receive(&mut self) {
        for key in 0..self.links.len() {
            while !self.links[key].is_lost
                && self.rng.u8(..4) > 0
                && let Some((kind, id, theirs)) = self.links[key].answers.pop_front()
            {
                if kind != Kind::CLOCK {
                    self.end(id, kind == Kind::EXPIRED);
                    continue;
                }
                let is_trusting = self.fault == Some(Fault::TrustsTheWayThere);
                let read = if is_trusting { id } else { self.now };
                self.links[key].is_probing = false;
                self.links[key].offset.measure(Sample {
                    asked: id,
                    looked: read,
                    read,
                    theirs,
                });
            }
        }
        let late = self
            .pending
            .iter()
            .filter(|(_, it)| it.deadline <= self.now);
        for (id, is_unsent) in Vec::from_iter(late.map(|(id, it)| (id, it.link.is_none()))) {
            self.end(id, is_unsent);
        }
    }

    fn end(&mut self, id: u64, was_never_sent: bool) {
        if self.pending.remove(id).is_some() {
            self.requests.get_mut(&id).unwrap().1 = was_never_sent;
        }
    }
}
