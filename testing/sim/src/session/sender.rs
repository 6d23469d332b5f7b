//! The sending end of a session: a publisher's own, or a bridge's.

use std::cell::RefCell;
use std::rc::Rc;

use verbus_proto::stream::cursor::Cursor;
use verbus_proto::stream::log::Log;
use verbus_proto::stream::{Admitted, Change, Control, Origin, Publication, SavedCursors};
use verbus_proto::time::Nanos;
use verbus_proto::wire::SessionInfo;
use verbus_proto::wire::record::Kind;
use verbus_proto::wire::topic::{Filter, Topic, Topics};

use super::link::SessionLink;
use super::oracle::Script;
use super::{Fault, GRACE, TICK, World};

/// Frames that a link holds, on their way or unread.
const WINDOW: usize = 12;
const LINGER: Nanos = 40 * TICK;

struct Connection {
    key: u64,
    subscriber: u64,
    cursor: Cursor,
    link: Rc<RefCell<SessionLink>>,
}

/// What a subscriber says when it dials.
pub struct Hello<'a> {
    pub id: u64,
    pub age: Nanos,
    pub resume: Option<(u64, u64)>,
    pub filter: &'a Filter,
    pub may_drop: bool,
}

pub struct Sender {
    pub info: SessionInfo,
    pub address: usize,
    /// What it publishes, unless it is a bridge's.
    pub script: Option<Script>,
    pub publication: Publication<u64>,
    pub log: Log,
    /// Changes whenever a subscriber begins to count.
    pub joins: u64,
    is_lossy: bool,
    topics: Topics,
    connections: Vec<Connection>,
    saved: SavedCursors,
    keys: u64,
    /// Subscribers to wait for, and for how long.
    awaited: Option<(usize, Nanos)>,
    /// Once it no longer listens: when it gives up on those who take nothing.
    closes_at: Option<Nanos>,
}

impl Sender {
    pub fn new(world: &mut World, address: usize, is_relay: bool) -> Self {
        let info = SessionInfo {
            is_relay,
            ..SessionInfo::plain(world.rng.u64(1..))
        };
        world.oracle.begin_session(info.id, address, world.now);
        Self {
            info,
            address,
            script: None,
            publication: Publication::new(info.id, world.now, GRACE),
            log: Log::new(64 << 10, 0),
            joins: 0,
            is_lossy: world.setup.is_lossy,
            topics: Topics::default(),
            connections: Vec::new(),
            saved: SavedCursors::default(),
            keys: 0,
            awaited: None,
            closes_at: None,
        }
    }

    pub fn publisher(world: &mut World) -> Self {
        let sender = Self::new(world, 0, false);
        let script = Script::draw(sender.info.id, &world.setup, &mut world.rng);
        world.oracle.begin_stream(script);
        Self {
            script: Some(script),
            awaited: world.rng.bool().then_some((1, world.now + 4 * GRACE)),
            ..sender
        }
    }

    pub fn is_listening(&self) -> bool {
        self.closes_at.is_none()
    }

    /// Takes a subscriber, and returns its link and its first message.
    pub fn admit(&mut self, now: Nanos, hello: &Hello<'_>) -> (Rc<RefCell<SessionLink>>, u64) {
        let (id, has_first) = (hello.id, self.log.tail().position == 0);
        let start = (self.publication).start(now, hello.age, hello.resume, has_first);
        let old = self.connections.iter().position(|it| it.subscriber == id);
        let present = old.map(|index| &self.connections[index].cursor);
        let (log, filter) = ((&self.log, &self.topics), hello.filter.clone());
        let Admitted {
            next,
            owed,
            mut cursor,
        } = self.saved.admit(log, id, start, filter, present);
        cursor.may_drop = hello.may_drop;
        self.keys += 1;
        let first = cursor.at().sequence;
        self.publication.admit(self.keys, id, id, owed, first);
        if hello.may_drop {
            self.publication.on_control(self.keys, Control::Goodbye);
        }
        if let Some(old) = old.map(|index| self.connections.remove(index)) {
            self.publication.remove(old.key, self.log.head().sequence);
        }
        let link = Rc::new(RefCell::new(SessionLink {
            progress: next,
            ..SessionLink::default()
        }));
        self.connections.push(Connection {
            key: self.keys,
            subscriber: id,
            cursor,
            link: Rc::clone(&link),
        });
        (link, next)
    }

    /// Appends a message, or returns false for want of room. Its topic is held only meanwhile, so
    /// that ids are used again.
    pub fn send(&mut self, now: Nanos, (name, stamp): (&str, Option<u64>), bytes: &[u8]) -> bool {
        let bytes = &[stamp.map(u64::to_le_bytes).as_slice().as_flattened(), bytes].concat();
        let keeps_start = self
            .publication
            .keeps_start_until()
            .is_some_and(|it| now < it);
        let (len, connected) = (bytes.len(), self.connections.iter().map(|it| &it.cursor));
        let has_room = self.log.make_room(len, || 0)
            || self.saved.make_room(
                (&mut self.log, &self.topics),
                len,
                connected,
                keeps_start,
                self.is_lossy,
            );
        if !has_room {
            return false;
        }
        let topic = Topic::new(name, 0).stamped_if(stamp.is_some());
        let (head, tail) = (self.log.head().sequence, self.log.tail().sequence);
        let connected = self.connections.iter_mut().map(|it| &mut it.cursor);
        let id = self
            .saved
            .bind((&mut self.log, &mut self.topics), topic, tail, connected);
        let id = id.expect("few topics");
        self.log.append_copy(Kind::MESSAGE, id, bytes);
        self.topics.release(id, head + 1);
        true
    }

    /// Returns whether it lives on.
    pub fn turn(&mut self, world: &mut World) -> bool {
        self.serve(world);
        let Some(script) = self.script else {
            return true;
        };
        if world.happens(world.setup.kills) {
            self.disconnect();
            return false;
        }
        if let Some((count, until)) = self.awaited {
            if self.publication.count() >= count {
                self.publication.note_wait();
                let keys = self.connections.iter().map(|it| (it.key, it.subscriber));
                let counted = keys.filter(|(key, _)| self.publication.progress_of(*key).is_some());
                (world.oracle).note_wait(self.info.id, counted.map(|(_, id)| id));
            } else if world.now < until {
                return true;
            }
            self.awaited = None;
        }
        for _ in 0..world.rng.u32(..60) {
            let sequence = self.log.head().sequence;
            let (topic, bytes) = script.message(sequence);
            if sequence == script.count
                || !self.send(world.now, (topic, script.stamp(sequence)), &bytes)
            {
                break;
            }
            let id = self.info.id;
            world
                .oracle
                .note_sent(id, sequence, Origin::of(id), sequence);
        }
        self.log.head().sequence < script.count || self.close(world, script.is_closed)
    }

    /// Returns whether it is still closing.
    pub fn close(&mut self, world: &mut World, cleanly: bool) -> bool {
        let is_hasty =
            world.has(Fault::WaitEndsGrace) && self.publication.keeps_start_until().is_none();
        if world.now < self.publication.listens_until() && !is_hasty {
            return true;
        }
        if self.is_listening() {
            self.closes_at = Some(world.now + LINGER);
            world.oracle.note_close(self.info.id, cleanly);
            if cleanly || world.has(Fault::EndOnDrop) {
                self.log.append_end();
            }
        }
        let is_drained = |it: &Connection| {
            it.cursor.is_caught_up(&self.log) && it.link.borrow().in_flight.is_empty()
                || it.cursor.may_drop && self.closes_at < Some(world.now)
        };
        let is_late = self.closes_at < Some(world.now) && !world.setup.is_lossless();
        if !self.connections.iter().all(is_drained) && !is_late {
            return true;
        }
        let (head, present) = (self.log.head().sequence, &self.connections);
        let present = Vec::from_iter(present.iter().map(|it| it.subscriber));
        (world.oracle).check_lost(self.info.id, &self.publication.lost(head), &present);
        self.disconnect();
        false
    }

    pub fn disconnect(&mut self) {
        for connection in self.connections.drain(..) {
            let link = &mut *connection.link.borrow_mut();
            link.in_flight.clear();
            link.is_closed = true;
        }
    }

    /// Reads each subscriber's control messages, and sends it frames.
    fn serve(&mut self, world: &mut World) {
        for index in (0..self.connections.len()).rev() {
            let Connection {
                key, cursor, link, ..
            } = &mut self.connections[index];
            let (key, mut link) = (*key, link.borrow_mut());
            let before = self.publication.count();
            (link.controls.drain(..)).for_each(|control| self.publication.on_control(key, control));
            if self.publication.count() > before {
                self.joins += 1;
            }
            // Changes take a while on their way, and come a few at a time.
            let mut frame = [0; 48];
            if !link.is_down && link.changes.waiting() > 0 && world.rng.bool() {
                let len = link.changes.pack(&mut frame);
                for change in Change::all_in(&frame[..len]) {
                    let stream = (&mut self.log, &mut self.topics);
                    change
                        .and_then(|it| cursor.change(stream, it))
                        .expect("a valid change");
                }
            }
            while cursor.waiting(&self.log, &self.topics) > 0
                && link.in_flight.len() + link.arrived.len() < WINDOW
            {
                let mut frame = vec![0; 8 * world.rng.usize(48..1000)];
                let len = cursor.pack(&self.log, &self.topics, &mut frame);
                frame.truncate(len);
                link.in_flight.push_back((frame, cursor.at().sequence));
                world.has_moved = true;
            }
            let is_detected = link.detected_at.is_some_and(|time| time <= world.now);
            drop(link);
            if is_detected {
                let connection = self.connections.remove(index);
                self.lose(connection, world);
            }
        }
    }

    fn lose(&mut self, connection: Connection, world: &World) {
        let (key, cursor) = (connection.key, connection.cursor);
        if let Some(next) = self.publication.progress_of(key) {
            let saved = match world.has(Fault::ForgetfulResume) {
                true => &mut SavedCursors::default(),
                false => &mut self.saved,
            };
            let confirmed = saved.save(connection.subscriber, cursor, next);
            self.publication.on_control(key, confirmed);
        }
        self.publication.remove(key, self.log.head().sequence);
    }
}
