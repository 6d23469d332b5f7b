//! A subscriber's place in a group, and the streams that it follows there.

use std::time::Duration;

use slab::Slab;
use verbus_proto::handshake::Answer;
use verbus_proto::record;
use verbus_proto::repair::group::{Audience, Follower, FollowerConfig, Parting, Step};
use verbus_proto::repair::packet::{Header, Heartbeat, Kind};
use verbus_proto::repair::{MILLISECOND, NEVER, Nanos};

use super::Place;
use super::paths::{PATHS_MAX, Paths};
use crate::counters::Row;
use crate::datagram::support::{Clock, Stock, count, nanos};
use crate::datagram::{Multicast, Peer};
use crate::error::{Error, ErrorKind};
use crate::fabric::{Frame, LinkId, NOTICES_MAX, NewLink, Notice};

/// The most streams that one subscriber follows at a time.
const STREAMS_MAX: usize = 1024;
/// How long the copy on the other path has to arrive, unless `?reorder=` says.
const OTHER_PATH_WAIT: Duration = Duration::from_millis(1);
/// A stream that fell silent just before another began, and stays so for this long, has restarted.
const RESTART_SILENCE: Nanos = 1_000 * MILLISECOND;

struct Followed {
    stream: u64,
    follower: Follower<Frame>,
    /// The way to the publisher on each path on which it has been heard.
    back: [Option<Peer>; PATHS_MAX],
    /// Its description, until the link is up.
    new_link: Option<Box<NewLink>>,
    link: Option<LinkId>,
    /// Whether the frame that is released next is the greeting, which is no part of the window.
    is_greeting_out: bool,
    parting: Option<Parting>,
    heard_at: Nanos,
    /// The first stream that began after this one was last heard.
    successor: Option<u64>,
    due: Nanos,
    row: Row,
}

pub struct Subscribing<P> {
    pub paths: Paths<P>,
    /// Its own number in the fabric.
    key: usize,
    audience: Audience,
    followed: Slab<Followed>,
    /// The one that had the last packet, and so most likely has the next.
    latest: usize,
    is_cancelled: bool,
    clock: Clock,
}

impl<P: Multicast> Subscribing<P> {
    pub fn new(key: usize, paths: Paths<P>, clock: Clock) -> Self {
        let audience = Audience::new(clock.now(), paths.options.join);
        Self {
            paths,
            key,
            audience,
            followed: Slab::new(),
            latest: 0,
            is_cancelled: false,
            clock,
        }
    }

    #[inline]
    pub fn poll(
        &mut self,
        links: &mut Slab<Place>,
        stock: &mut Stock,
        notices: &mut Vec<Notice>,
    ) -> usize {
        self.paths.take_events(notices);
        let (mut work, mut now) = (0, None);
        for path in 0..self.paths.each.len() {
            let count = self.paths.each[path].port.receive();
            for index in 0..count {
                self.take_packet(
                    *now.get_or_insert_with(|| self.clock.now()),
                    (path, index),
                    stock,
                    notices,
                );
            }
            work += count;
        }
        if std::mem::take(&mut self.paths.is_due) || work > 0 {
            let now = now.unwrap_or_else(|| self.clock.now());
            self.paths.due = NEVER;
            for key in 0..self.followed.capacity() {
                if self
                    .followed
                    .get(key)
                    .is_some_and(|followed| followed.due <= now)
                {
                    self.serve(key, now, links, stock, notices);
                }
                self.paths.due = self
                    .followed
                    .get(key)
                    .map_or(NEVER, |it| it.due)
                    .min(self.paths.due);
            }
            self.paths.flush();
        }
        work
    }

    #[inline]
    fn take_packet(
        &mut self,
        now: Nanos,
        (path, index): (usize, usize),
        stock: &mut Stock,
        notices: &mut Vec<Notice>,
    ) {
        let packet = match self.paths.each[path].packet(index) {
            Ok(packet) => packet,
            Err(version) => return self.paths.count_foreign(version, notices),
        };
        let header = packet.header;
        if self
            .followed
            .get(self.latest)
            .is_none_or(|followed| followed.stream != header.stream)
        {
            match (
                self.followed
                    .iter()
                    .find(|(_, followed)| followed.stream == header.stream),
                header.kind,
            ) {
                (Some((key, _)), _) => self.latest = key,
                (None, Kind::Data) => return self.audience.glimpse(&header),
                (None, Kind::Heartbeat) => {
                    let heartbeat = Heartbeat::parse(packet.body);
                    if heartbeat
                        .and_then(|it| self.follow(now, (path, index), &header, it, notices))
                        .is_some()
                    {
                        self.take_packet(now, (path, index), stock, notices);
                    }
                    return;
                }
                _ => return,
            }
        }
        let followed = &mut self.followed[self.latest];
        followed
            .follower
            .receive(now, &packet, |frame| stock.store(frame));
        (followed.due, followed.heard_at, followed.successor) = (0, now, None);
        if followed.back[path].is_none() && header.kind == Kind::Heartbeat {
            followed.back[path] = self.paths.each[path]
                .port
                .route_back(index)
                .ok()
                .map(|route| route.peer);
        }
    }

    /// Starts to follow the stream of a heartbeat, if it should be followed.
    #[cold]
    fn follow(
        &mut self,
        now: Nanos,
        (path, index): (usize, usize),
        header: &Header,
        heartbeat: Heartbeat,
        notices: &mut Vec<Notice>,
    ) -> Option<()> {
        let route = self.paths.each[path]
            .route
            .as_ref()
            .filter(|_| !self.is_cancelled)?;
        let (ours, theirs, depth) = (route.mtu as u64, heartbeat.mtu, route.depth as u64);
        let refusal = if theirs > ours {
            let message = format!(
                "MTU mismatch: a publisher sends packets of up to {theirs} bytes, and {} takes {ours}; \
                 raise that MTU, or give the publisher `?mtu={ours}`",
                route.local
            );
            Some(Error::new(ErrorKind::Unsupported, message))
        } else {
            let message = || {
                format!(
                    "the group has over {STREAMS_MAX} publishers, and the rest are not heard; split it"
                )
            };
            (self.followed.len() == STREAMS_MAX)
                .then(|| Error::new(ErrorKind::Exhausted, message()))
        };
        let back = refusal.map_or_else(|| self.paths.each[path].port.route_back(index), Err);
        let back = back.map_err(|error| self.paths.warn(error, notices)).ok()?;
        let Some(entry) = self.audience.admit(now, header.stream, &heartbeat) else {
            self.paths.each[path].port.forget(back.peer);
            return None;
        };
        let (options, row) = (&self.paths.options, self.paths.counters.row());
        let reorder = options
            .reorder
            .or((self.paths.each.len() > 1).then_some(OTHER_PATH_WAIT));
        let config = FollowerConfig {
            member: fastrand::u64(..),
            is_counted: options.counted,
            window: options.window,
            depth,
            reorder: reorder.map_or(0, nanos),
            liveness: nanos(options.liveness),
        };
        for (_, older) in self
            .followed
            .iter_mut()
            .filter(|(_, it)| heartbeat.age <= now - it.heard_at)
        {
            older.successor.get_or_insert(header.stream);
        }
        let new_link = NewLink {
            ticket: self.paths.ticket,
            local: back.local,
            remote: back.remote,
            row: row.clone(),
        };
        self.followed.insert(Followed {
            stream: header.stream,
            follower: Follower::new(now, config, header, heartbeat, entry),
            back: std::array::from_fn(|each| (each == path).then_some(back.peer)),
            new_link: Some(Box::new(new_link)),
            link: None,
            is_greeting_out: false,
            parting: None,
            heard_at: now,
            successor: None,
            due: 0,
            row,
        });
        Some(())
    }

    /// Runs a stream's timers, and hands over what it has.
    #[inline]
    fn serve(
        &mut self,
        key: usize,
        now: Nanos,
        links: &mut Slab<Place>,
        stock: &mut Stock,
        notices: &mut Vec<Notice>,
    ) {
        let followed = &mut self.followed[key];
        if followed.successor.is_some() && followed.follower.silent_for() >= RESTART_SILENCE {
            followed.follower.give_up();
        }
        // Frames first, so that a report acknowledges them. The timers may then end the stream.
        self.hand_over(key, links, stock, notices);
        self.transmit(key, now);
        let is_all = self.hand_over(key, links, stock, notices);
        let followed = &mut self.followed[key];
        followed.due = if is_all { followed.follower.due() } else { 0 };
        self.paths.is_due |= followed.due <= now;
        if followed.parting.is_some() && followed.link.is_none() {
            self.close(key, stock);
        }
    }

    #[inline]
    fn transmit(&mut self, key: usize, now: Nanos) {
        let followed = &mut self.followed[key];
        if followed.follower.due() <= now {
            followed
                .follower
                .transmit(now, &mut self.paths.wire(followed.back));
        }
        count(&followed.row, followed.follower.stats());
    }

    /// Returns whether `notices` had room for everything.
    #[inline]
    fn hand_over(
        &mut self,
        key: usize,
        links: &mut Slab<Place>,
        stock: &mut Stock,
        notices: &mut Vec<Notice>,
    ) -> bool {
        while notices.len() < NOTICES_MAX - 1 {
            let followed = &mut self.followed[key];
            let step = followed.parting.is_none().then(|| followed.follower.pop());
            match (step.flatten(), followed.link) {
                (None, _) => return true,
                (Some(Step::Frame(frame)), Some(link)) => notices.push(Notice::Frame(link, frame)),
                (Some(step), _) => self.take_step(key, step, links, stock, notices),
            }
        }
        false
    }

    #[cold]
    fn take_step(
        &mut self,
        key: usize,
        step: Step<Frame>,
        links: &mut Slab<Place>,
        stock: &mut Stock,
        notices: &mut Vec<Notice>,
    ) {
        let (followed, liveness) = (&mut self.followed[key], self.paths.options.liveness);
        let unanswered = format!(
            "a publisher is heard, but for {liveness:?} did not answer; check that unicast packets \
             reach it, and that the path carries its `?mtu=`"
        );
        match step {
            Step::Start(next) => {
                let link = links.insert(Place::Subscriber(self.key, key)) as LinkId;
                followed.link = Some(link);
                notices.extend(followed.new_link.take().map(|new| Notice::Up(link, new)));
                // What a publisher would have answered on a link of its own.
                let (answer, mut frame) = (
                    Answer::Stream {
                        id: followed.stream,
                        next,
                    }
                    .encode(),
                    [0; 64],
                );
                let len = record::write(&mut frame, record::Kind::GREETING, 0, &answer, &[]);
                let greeting = stock.store(&frame[..len]);
                followed.is_greeting_out = greeting.is_some();
                notices.extend(greeting.map(|frame| Notice::Frame(link, frame)));
            }
            Step::Frame(_) => unreachable!("a start comes first"),
            Step::GaveUp => self
                .paths
                .warn(Error::new(ErrorKind::TimedOut, unanswered), notices),
            Step::Parted(parting) => {
                followed.parting = Some(parting);
                let cause = match (parting, followed.successor) {
                    (Parting::Closed, _) => "the peer closed the stream".into(),
                    (Parting::Unanswered, _) => unanswered,
                    (Parting::Silent, None) => {
                        format!("nothing came from the peer for {liveness:?}")
                    }
                    (Parting::Silent, Some(stream)) => {
                        notices.extend(followed.link.map(|link| Notice::Replaced(link, stream)));
                        "the peer has restarted".into()
                    }
                };
                let cause = Box::new(Error::new(ErrorKind::PeerLost, cause));
                notices.extend(followed.link.map(|link| Notice::Down(link, cause)));
            }
        }
    }

    #[inline]
    pub fn release(&mut self, key: usize) {
        let followed = &mut self.followed[key];
        if std::mem::take(&mut followed.is_greeting_out) {
            return;
        }
        followed.follower.release();
        // The room is for a gated publisher to hear of, or for packets that found none.
        if followed.follower.due() == 0 {
            self.transmit(key, self.clock.now());
            self.paths.flush();
            let followed = &mut self.followed[key];
            followed.due = followed.due.min(followed.follower.due());
            self.paths.due = self.paths.due.min(followed.due);
        }
    }

    /// Stops following a stream. Returns whether the subscriber is still needed.
    pub fn close(&mut self, key: usize, stock: &mut Stock) -> bool {
        let (mut followed, now) = (self.followed.remove(key), self.clock.now());
        followed
            .follower
            .leave(now, &mut self.paths.wire(followed.back));
        self.paths.flush();
        for (path, back) in self.paths.each.iter_mut().zip(followed.back) {
            back.into_iter().for_each(|peer| path.port.forget(peer));
        }
        let may_return = followed
            .parting
            .is_some_and(|parting| parting != Parting::Closed);
        self.audience.part(
            now,
            followed.stream,
            may_return.then(|| followed.follower.next_packet()),
        );
        followed
            .follower
            .into_held()
            .for_each(|frame| stock.give(frame));
        !self.is_cancelled || !self.followed.is_empty()
    }

    /// Takes on no more streams. Returns whether the subscriber is still needed.
    pub fn cancel(&mut self, stock: &mut Stock) -> bool {
        self.is_cancelled = true;
        while let Some((key, _)) = self
            .followed
            .iter()
            .find(|(_, followed)| followed.link.is_none())
        {
            self.close(key, stock);
        }
        !self.followed.is_empty()
    }
}
