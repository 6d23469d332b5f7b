//! A subscriber with archives, which restarts from its checkpoints while publishers come and go and
//! archives lag, die, hang, miss messages and delete old ones.

mod archive;
mod oracle;
mod world;

use verbus_proto::history::wire::{Point, State};
use verbus_proto::history::{CatchUp, Config, Progress};
use verbus_proto::stream::Origin;
use verbus_proto::stream::decoder::Delivery;
use verbus_proto::time::{MILLISECOND, Nanos};
use verbus_proto::wire::topic::Filter;

use self::archive::Archive;
use self::oracle::Oracle;
use self::world::{Live, Seen, Stream, Subscription, TOPICS, topic_of};
use crate::Outcome;

/// Publishers and faults stop after this many steps of a millisecond.
const BUSY_STEPS: u64 = 2000;
/// After those, it waits at most for an archive's outage and an idle subscriber's next round.
const STALL_STEPS_MAX: u64 = 2000;
/// Longer than any outage, so that nothing that an archive has may be lost.
const TIMEOUT: Nanos = 3000 * MILLISECOND;

struct Subscriber {
    catch_up: CatchUp,
    born: u64,
    wakes_at: u64,
    live: Option<Subscription>,
    /// For each archive, a request or its reply, and when that arrives.
    in_flight: Vec<Option<(u64, Option<Vec<u8>>)>>,
}

struct Run {
    rng: fastrand::Rng,
    now: u64,
    streams: Vec<Stream>,
    archives: Vec<Archive>,
    config: Config,
    filter: Filter,
    oracle: Oracle,
    /// Where each stream was to start, as the one archive first said.
    starts: Option<Vec<u64>>,
}

/// Runs one seed.
pub fn run(seed: u64) -> Outcome {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (mode, joins_at) = (rng.u8(..6), rng.u64(..BUSY_STEPS));
    let count = if mode < 2 { 1 } else { rng.usize(1..4) };
    let mut run = Run {
        now: 0,
        streams: Vec::new(),
        archives: Vec::from_iter((0..count).map(|_| Archive::default())),
        config: Config {
            archives: count,
            resume: Vec::new(),
            point: Point::First,
            conflates: mode == 2,
            is_required: mode != 3,
            filters_itself: false,
            keeps_order: false,
            started_at: 0,
            stays_connected: rng.bool(),
            timeout: TIMEOUT,
        },
        filter: Filter::new([[">", "a.*", "*.rare"][rng.usize(..3)]]),
        oracle: Oracle::default(),
        starts: None,
        rng,
    };
    run.archives.iter_mut().for_each(Archive::restart);
    let (kept, mut subscriber) = ([u64::MAX, 20][run.rng.usize(..2)], None);
    let mut moved_at = BUSY_STEPS;
    for now in 0.. {
        (run.now, run.oracle.now) = (now, now);
        run.publish();
        run.store(kept, now < joins_at && mode > 1);
        if now == joins_at {
            run.choose_start(mode);
            subscriber = Some(run.subscribe());
        }
        let Some(it) = subscriber.as_mut().filter(|it| it.wakes_at <= now) else {
            continue;
        };
        let before = run.oracle.outcome.delivered + run.oracle.outcome.lost;
        run.poll(it);
        if run.oracle.outcome.delivered + run.oracle.outcome.lost > before {
            assert!(now < moved_at + STALL_STEPS_MAX, "it stalls at {moved_at}");
            moved_at = moved_at.max(now);
        }
        // With optional archives, streams that had finished before a restart do not make it done.
        let is_idle = mode == 3 && now > BUSY_STEPS + 5000 && it.catch_up.is_caught_up();
        if now > BUSY_STEPS + 2500 && it.catch_up.is_done() || is_idle {
            break;
        }
        assert!(
            now < 100 * BUSY_STEPS,
            "it never finishes: {:#?}",
            it.catch_up
        );
        if now < BUSY_STEPS && mode != 2 && run.rng.u16(..400) == 0 {
            if let Some(progress) = it.catch_up.progress() {
                (run.config.resume, run.config.point) = progress;
            }
            *it = run.subscribe();
        }
    }
    run.check();
    run.oracle.outcome
}

impl Run {
    fn publish(&mut self) {
        if self.now == 0 || self.now < BUSY_STEPS && self.rng.u16(..400) == 0 {
            self.streams.push(Stream::new(&mut self.rng));
        }
        for stream in self.streams.iter_mut().filter(|it| it.state == State::Open) {
            stream.len += [1, 8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0][self.rng.usize(..16)];
            if self.now >= BUSY_STEPS || self.rng.u16(..600) == 0 {
                stream.state = [State::Ended, State::Interrupted][self.rng.usize(..2)];
            }
        }
    }

    fn store(&mut self, kept: u64, may_delete: bool) {
        for archive in self.archives.iter_mut().filter(|it| it.up_at <= self.now) {
            if self.rng.u8(..4) == 0 {
                archive.store(&self.streams, kept, self.now);
            }
            if may_delete && self.rng.u16(..1500) == 0 {
                archive.deleted = archive.log.len() / 2;
            }
            if self.now < BUSY_STEPS && self.rng.u16(..700) == 0 {
                archive.up_at = self.now + self.rng.u64(1..600);
                archive.restart();
            }
        }
    }

    fn choose_start(&mut self, mode: u8) {
        let log = &self.archives[0].log;
        let Some(at) = self.rng.choice(log).filter(|_| mode < 2) else {
            return;
        };
        let stream = &self.streams[at.stream];
        let (id, next, state) = (stream.id, stream.number(at.count), State::Open);
        self.config.point = [Point::Time(at.time), Point::Position((id, next))][mode as usize];
        if mode == 1 {
            self.config.resume = vec![Progress {
                stream: id,
                next,
                state,
            }];
        }
        let archive = &mut self.archives[0];
        archive.store(&self.streams, u64::MAX, self.now);
        let place = |index| archive.place(&self.streams, self.config.point, index);
        self.starts = Some(Vec::from_iter((0..self.streams.len()).map(place)));
    }

    fn subscribe(&self) -> Subscriber {
        Subscriber {
            catch_up: CatchUp::new(self.config.clone(), self.filter.clone()),
            born: self.now,
            wakes_at: 0,
            live: None,
            in_flight: vec![None; self.archives.len()],
        }
    }

    /// As the transport does, and it steps only when it has been asked to.
    fn poll(&mut self, it: &mut Subscriber) {
        let (catch_up, wall) = (&mut it.catch_up, (self.now - it.born) * MILLISECOND);
        for (index, slot) in it.in_flight.iter_mut().enumerate() {
            if let Some((_, reply)) = slot.take_if(|(at, _)| *at <= self.now) {
                catch_up
                    .on_reply(index, reply.as_deref())
                    .expect("a valid reply");
            }
        }
        if catch_up.needs_step() || catch_up.due() <= wall {
            let mut view = it.live.as_ref().map(|live| Seen(live, &self.streams));
            catch_up.step(wall, view.as_mut().map(|it| it as _));
            while let Some((index, request)) = catch_up.next_request() {
                let (archive, budget) = (&self.archives[index], self.rng.usize(2..60));
                let is_up = archive.up_at <= self.now;
                let reply = is_up.then(|| archive.answer(&self.streams, &request, budget));
                let delay = self.rng.u64(1..if is_up { 3 } else { 500 });
                assert!(
                    it.in_flight[index]
                        .replace((self.now + delay, reply))
                        .is_none()
                );
                self.oracle.outcome.packets += 1;
            }
            it.live = catch_up.is_connected().then(|| {
                let new = || Subscription::new(&self.streams, self.rng.u64(5..200));
                it.live.take().unwrap_or_else(new)
            });
        }
        let (mut limit, is_busy) = (self.rng.usize(1..20), self.now < BUSY_STEPS);
        let mut take =
            |id, item: &Delivery<'_>| self.oracle.take(&self.streams, &self.filter, id, item);
        if let Some(live) = &mut it.live {
            live.run(&self.streams, &self.filter, &mut self.rng, is_busy);
            while (limit > 0 && catch_up.reads_live())
                && let Some((index, item)) = live.items.pop_front()
            {
                let (stream, topic, bytes) = (&self.streams[index], &mut None, &mut None);
                let item = match item {
                    Live::Other(item) => item,
                    Live::Message(count) => Delivery::Message {
                        topic: topic.insert(topic_of(stream, count)),
                        sequence: stream.number(count),
                        bytes: &bytes.insert(stream.bytes(count))[..],
                    },
                };
                if catch_up.on_live(&Origin::of(stream.id), &item) {
                    take(stream.id, &item);
                    limit -= 1;
                }
            }
        }
        catch_up.poll(limit, |origin, item| {
            take(origin.stream, &item);
            true
        });
        if is_busy && self.rng.u16(..200) == 0 {
            it.wakes_at = self.now + self.rng.u64(..300);
        }
    }

    fn check(&mut self) {
        let is_kept = |stream, count, at| self.archives.iter().any(|it| it.had(stream, count, at));
        for (index, stream) in self.streams.iter().enumerate() {
            let heard = self.oracle.streams.entry(index).or_default();
            let start = (self.starts.as_ref()).and_then(|it| it.get(index).copied());
            let start = start.unwrap_or(0);
            assert!(!heard.has_ended || stream.state == State::Ended);
            if self.config.conflates {
                continue;
            }
            assert!(
                heard.has_ended || stream.state != State::Ended || start == stream.len,
                "{stream:?} never ends"
            );
            assert_eq!(
                heard.messages.range(..start).next(),
                None,
                "before the start"
            );
            for count in start..stream.len {
                let (lost_at, is_wanted) = (
                    heard.lost.get(&count),
                    self.filter.wants(stream.topic(count)),
                );
                assert!(
                    !is_wanted || lost_at.is_some() || heard.messages.contains(&count),
                    "{count} of {stream:?} is missing"
                );
                assert!(
                    lost_at.is_none_or(|at| !is_kept(index, count, *at)),
                    "{count} of {stream:?} is a needless gap"
                );
            }
        }
        assert!(self.oracle.markers > 0);
        if self.config.conflates && self.oracle.outcome.lost == 0 {
            TOPICS
                .iter()
                .filter(|it| self.filter.wants(it))
                .for_each(|it| self.check_last(it));
        }
    }

    /// Archives differ in how they order streams, so any one's last message will do.
    fn check_last(&self, topic: &str) {
        let has_last = |archive: &Archive| {
            let mut log = archive.log.iter();
            let last = log.rfind(|it| self.streams[it.stream].topic(it.count) == topic);
            last.is_none_or(|it| {
                it.is_lost || self.oracle.streams[&it.stream].messages.contains(&it.count)
            })
        };
        assert!(
            self.archives.iter().any(has_last),
            "the last of {topic} is missing"
        );
    }
}
