//! A subscriber's place in a group, and the streams that it follows there.

use std::collections::HashMap;
use std::time::Duration;

use slab::Slab;
use verbus_proto::memory;
use verbus_proto::retransmit::group::{
    JoinPolicy, LeaveReason, Receiver, ReceiverConfig, ReceiverEvent, member_id,
};
use verbus_proto::retransmit::packet::{Header, Heartbeat, Kind};
use verbus_proto::retransmit::{Limits, PeerAddress, Quota, RateLimiter};
use verbus_proto::stream::LostSession;
use verbus_proto::time::{MILLISECOND, NEVER, Nanos};
use verbus_proto::wire::SessionInfo;

use super::fabric::LinkOwner;
use super::paths::{PATHS_MAX, Paths};
use crate::error::{Error, ErrorKind};
use crate::link::buffers::Buffers;
use crate::link::datagram::deadlines::Deadlines;
use crate::link::datagram::support::{Clock, count};
use crate::link::datagram::{Multicast, PeerHandle};
use crate::link::{Frame, LINK_EVENTS_MAX, LinkEvent, LinkId, NewLink};
use crate::stats::Row;
use crate::util::{nanos, random_id};

/// The most streams that one subscriber follows at a time.
const STREAMS: Limits = Limits {
    of_socket: 16,
    of_host: 512,
    in_all: 1024,
};
/// The time that a new stream uses of its source's rate limit, and how far that may run ahead. One
/// that is put off is taken up at a later heartbeat, or reported as lost if it is over by then.
const STREAM_COST: Nanos = MILLISECOND;
const STREAM_BURST: Nanos = 32 * MILLISECOND;
/// How many windows of frames all streams together may hold. Each may hold no more than is left
/// of that, so those that hoard never use it up.
const WINDOWS_IN_ALL: u64 = 4;
/// Frames that a stream may hold regardless.
const ROOM_MIN: u64 = 16;
/// How long the copy on the other path has to arrive, unless `?reorder=` says.
const OTHER_PATH_WAIT: Duration = Duration::from_millis(1);
/// A stream that fell silent just before another began, and stays so for this long, has restarted.
const RESTART_SILENCE: Nanos = 1_000 * MILLISECOND;

struct FollowedStream {
    info: SessionInfo,
    source: PeerAddress,
    receiver: Receiver<Frame>,
    /// Frames stored and not yet released.
    held: u64,
    /// The way to the publisher on each path on which it has been heard.
    back: [Option<PeerHandle>; PATHS_MAX],
    /// Its description, until the link is up.
    new_link: Option<Box<NewLink>>,
    link: Option<LinkId>,
    leave_reason: Option<LeaveReason>,
    heard_at: Nanos,
    /// Its publisher's first stream that began after this one was last heard.
    successor: Option<u64>,
    row: Row,
}

pub struct GroupSubscriber<P> {
    pub paths: Paths<P>,
    /// Its own number in the fabric.
    key: usize,
    /// Our id, and how many streams we have followed.
    identity: (u64, u16),
    join_policy: JoinPolicy,
    followed: Slab<FollowedStream>,
    by_stream: HashMap<u64, usize>,
    deadlines: Deadlines,
    quota: Quota,
    rate_limiter: RateLimiter,
    /// Frames held, over all streams.
    held: u64,
    /// The one that had the last packet, and so most likely has the next.
    latest: usize,
    is_cancelled: bool,
    clock: Clock,
}

impl<P: Multicast> GroupSubscriber<P> {
    pub fn new(key: usize, paths: Paths<P>, clock: Clock) -> Self {
        let join_policy = JoinPolicy::new(clock.now(), paths.options.join);
        Self {
            paths,
            key,
            identity: (random_id(), 0),
            join_policy,
            followed: Slab::new(),
            by_stream: HashMap::new(),
            deadlines: Deadlines::new(),
            quota: Quota::new(STREAMS),
            rate_limiter: RateLimiter::default(),
            held: 0,
            latest: 0,
            is_cancelled: false,
            clock,
        }
    }

    #[inline]
    pub fn poll(
        &mut self,
        links: &mut Slab<LinkOwner>,
        buffers: &mut Buffers,
        events: &mut Vec<LinkEvent>,
    ) -> usize {
        self.paths.take_events(events);
        let (mut work, mut now) = (0, None);
        if self.paths.may_receive() {
            for path in 0..self.paths.each.len() {
                let count = self.paths.each[path].port.receive();
                for index in 0..count {
                    self.take_packet(
                        *now.get_or_insert_with(|| self.clock.now()),
                        (path, index),
                        buffers,
                        events,
                    );
                }
                work += count;
            }
            self.paths.received(work);
        }
        if std::mem::take(&mut self.paths.is_due) || work > 0 {
            let now = now.unwrap_or_else(|| self.clock.now());
            self.deadlines.collect(now);
            while let Some(key) = self.deadlines.pop() {
                self.serve(key, now, links, buffers, events);
            }
            if now >= self.join_policy.due() {
                let lost = self
                    .join_policy
                    .expire(now, nanos(self.paths.options.liveness));
                self.report_lost(lost, events);
            }
            self.paths.due = self.deadlines.earliest().min(self.join_policy.due());
            self.paths.flush();
        }
        work
    }

    #[inline]
    fn take_packet(
        &mut self,
        now: Nanos,
        (path, index): (usize, usize),
        buffers: &mut Buffers,
        events: &mut Vec<LinkEvent>,
    ) {
        let packet = match self.paths.each[path].packet(index) {
            Ok(packet) => packet,
            Err(why) => return self.paths.count_unwanted(now, why, events),
        };
        let header = packet.header;
        if self
            .followed
            .get(self.latest)
            .is_none_or(|followed| followed.info.id != header.stream)
        {
            match (self.by_stream.get(&header.stream), header.kind) {
                (Some(key), _) => self.latest = *key,
                (None, Kind::Data) => return self.join_policy.note_data(&header),
                (None, Kind::Heartbeat) => {
                    let Some(heartbeat) = Heartbeat::parse(packet.body) else {
                        return;
                    };
                    if (self.follow(now, (path, index), &header, heartbeat, events)).is_some() {
                        return self.take_packet(now, (path, index), buffers, events);
                    }
                    let lost = self.join_policy.defer(now, header.stream, &heartbeat);
                    return self.report_lost(lost, events);
                }
                (None, Kind::Fin) => {
                    let lost = self.join_policy.on_fin(header.stream, packet.body);
                    return self.report_lost(lost, events);
                }
                _ => return,
            }
        }
        let room = self.room();
        let followed = &mut self.followed[self.latest];
        followed.receiver.set_room(room);
        followed.receiver.receive(now, &packet, |frame| {
            let frame = buffers.store(frame)?;
            (followed.held, self.held) = (followed.held + 1, self.held + 1);
            Some(frame)
        });
        followed.heard_at = now;
        if followed.successor.is_some() && !followed.receiver.has_fin() {
            followed.successor = None;
        }
        self.deadlines.set(self.latest, 0);
        if header.kind == Kind::Heartbeat {
            self.paths.each[path].renew_route_back(index, &mut followed.back[path]);
        }
    }

    #[cold]
    fn report_lost(
        &self,
        lost: impl IntoIterator<Item = LostSession>,
        events: &mut Vec<LinkEvent>,
    ) {
        let missed = |remains| LinkEvent::Missed(self.paths.request_id, Box::new(remains));
        events.extend(lost.into_iter().map(missed));
    }

    /// How many frames any one stream may hold now.
    #[inline]
    fn room(&self) -> u64 {
        let in_all = WINDOWS_IN_ALL * self.paths.options.window;
        in_all.saturating_sub(self.held).max(ROOM_MIN)
    }

    /// Starts to follow the stream of a heartbeat, if it should be followed.
    #[cold]
    fn follow(
        &mut self,
        now: Nanos,
        (path, index): (usize, usize),
        header: &Header,
        heartbeat: Heartbeat,
        events: &mut Vec<LinkEvent>,
    ) -> Option<()> {
        let source = self.paths.each[path].port.source(index);
        if let Err(limit) = self.quota.check(source) {
            self.paths.warn_of_limit(now, events, || {
                format!(
                    "the subscriber follows its limit of publishers, {limit}, and reports \
                     the messages of more as lost; stop those that do not belong, or split the group"
                )
            });
            return None;
        }
        if !self
            .rate_limiter
            .take(now, source, STREAM_COST, STREAM_BURST)
        {
            return None;
        }
        let route = self.paths.each[path]
            .route
            .as_ref()
            .filter(|_| !self.is_cancelled)?;
        let (ours, theirs, depth) = (route.mtu as u64, heartbeat.mtu, route.depth as u64);
        let window_len = self.paths.options.window as usize * size_of::<Option<Frame>>();
        let back = if theirs > ours {
            let message = format!(
                "MTU mismatch: a publisher sends packets of up to {theirs} bytes, and {} takes {ours}; \
                 raise that MTU, or give the publisher `?mtu={ours}`",
                route.local
            );
            Err(Error::new(ErrorKind::Unsupported, message))
        } else if let Err(cause) = memory::check(window_len) {
            Err(cause.into())
        } else {
            self.paths.each[path].port.route_back(index)
        };
        let back = back.map_err(|error| self.paths.warn(error, events)).ok()?;
        let Some(entry) = self.join_policy.admit(now, header.stream, &heartbeat) else {
            self.paths.each[path].port.forget(back.peer);
            return None;
        };
        let (options, row) = (&self.paths.options, self.paths.counters.row());
        let reorder = options
            .reorder
            .or((self.paths.each.len() > 1).then_some(OTHER_PATH_WAIT));
        self.identity.1 = self.identity.1.wrapping_add(1);
        let config = ReceiverConfig {
            member: member_id(self.identity.0, self.identity.1),
            is_counted: options.counted,
            window: options.window,
            depth,
            reorder: reorder.map_or(0, nanos),
            liveness: nanos(options.liveness),
        };
        for (_, older) in self
            .followed
            .iter_mut()
            .filter(|(_, it)| it.info.publisher == heartbeat.publisher)
            .filter(|(_, it)| it.leave_reason.is_none())
            .filter(|(_, it)| it.receiver.has_fin() || heartbeat.age <= now - it.heard_at)
        {
            older.successor.get_or_insert(header.stream);
        }
        let new_link = NewLink {
            request_id: self.paths.request_id,
            local: back.local,
            remote: back.remote,
            name: self.paths.each[path]
                .packet(index)
                .ok()
                .and_then(|it| it.name()),
            row: row.clone(),
        };
        let mut receiver = Receiver::new(now, config, header, heartbeat, entry);
        receiver.name = options.name.clone().unwrap_or_default();
        receiver.may_drop = self.paths.may_drop;
        let key = self.followed.insert(FollowedStream {
            info: heartbeat.info(header.stream),
            source,
            held: 0,
            receiver,
            back: std::array::from_fn(|each| (each == path).then_some(back.peer)),
            new_link: Some(Box::new(new_link)),
            link: None,
            leave_reason: None,
            heard_at: now,
            successor: None,
            row,
        });
        self.by_stream.insert(header.stream, key);
        self.deadlines.reserve(key);
        self.quota.add(source);
        Some(())
    }

    /// Runs a stream's timers, and hands over what it has.
    #[inline]
    fn serve(
        &mut self,
        key: usize,
        now: Nanos,
        links: &mut Slab<LinkOwner>,
        buffers: &mut Buffers,
        events: &mut Vec<LinkEvent>,
    ) {
        let followed = &mut self.followed[key];
        if followed.successor.is_some() && followed.receiver.silent_for() >= RESTART_SILENCE {
            followed.receiver.give_up();
        }
        // Frames first, so that a report acknowledges them. The timers may then end the stream.
        self.hand_over(key, links, buffers, events);
        self.transmit(key, now);
        let is_all = self.hand_over(key, links, buffers, events);
        let followed = &mut self.followed[key];
        let due = if is_all { followed.receiver.due() } else { 0 };
        self.deadlines.set(key, due);
        self.paths.is_due |= due <= now;
        if followed.leave_reason.is_some() && followed.link.is_none() {
            self.close(key, buffers);
        }
    }

    #[inline]
    fn transmit(&mut self, key: usize, now: Nanos) {
        let followed = &mut self.followed[key];
        if followed.receiver.due() <= now {
            followed
                .receiver
                .transmit(now, &mut self.paths.sink(followed.back));
        }
        count(&followed.row, followed.receiver.stats());
    }

    /// Returns whether `events` had room for everything.
    #[inline]
    fn hand_over(
        &mut self,
        key: usize,
        links: &mut Slab<LinkOwner>,
        buffers: &mut Buffers,
        events: &mut Vec<LinkEvent>,
    ) -> bool {
        while events.len() < LINK_EVENTS_MAX - 1 {
            let followed = &mut self.followed[key];
            let step = followed
                .leave_reason
                .is_none()
                .then(|| followed.receiver.pop());
            match (step.flatten(), followed.link) {
                (None, _) => return true,
                (Some(ReceiverEvent::Frame(frame)), Some(link)) => {
                    events.push(LinkEvent::Frame(link, frame))
                }
                (Some(step), _) => self.take_step(key, step, links, buffers, events),
            }
        }
        false
    }

    #[cold]
    fn take_step(
        &mut self,
        key: usize,
        step: ReceiverEvent<Frame>,
        links: &mut Slab<LinkOwner>,
        buffers: &mut Buffers,
        events: &mut Vec<LinkEvent>,
    ) {
        let (followed, liveness) = (&mut self.followed[key], self.paths.options.liveness);
        let unanswered = format!(
            "a publisher is heard, but for {liveness:?} did not answer; check that unicast packets \
             reach it, and that the path carries its `?mtu=`"
        );
        match step {
            ReceiverEvent::Start(next) => {
                let link = links.insert(LinkOwner::Subscriber(self.key, key)) as LinkId;
                followed.link = Some(link);
                let heard = |new: Box<NewLink>| Box::new((*new, followed.info, next));
                let new_link = followed.new_link.take();
                events.extend(new_link.map(|new| LinkEvent::Heard(link, heard(new))));
            }
            ReceiverEvent::Stale(frame) => {
                buffers.give(frame.buffer);
                (followed.held, self.held) = (followed.held - 1, self.held - 1);
            }
            ReceiverEvent::Frame(_) => unreachable!("a start comes first"),
            ReceiverEvent::GaveUp => self
                .paths
                .warn(Error::new(ErrorKind::TimedOut, unanswered), events),
            ReceiverEvent::Left(leave_reason) => {
                followed.leave_reason = Some(leave_reason);
                let replaced = followed.link.zip(followed.successor);
                events.extend(replaced.map(|(link, stream)| LinkEvent::Replaced(link, stream)));
                let cause = match (leave_reason, followed.successor) {
                    (LeaveReason::Closed, _) => "the peer closed the stream".into(),
                    (LeaveReason::Unanswered, _) => unanswered,
                    (LeaveReason::Silent, None) => {
                        format!("nothing came from the peer for {liveness:?}")
                    }
                    (LeaveReason::Silent, Some(_)) => "the peer has restarted".into(),
                };
                let cause = Box::new(Error::new(ErrorKind::PeerLost, cause));
                events.extend(followed.link.map(|link| LinkEvent::Down(link, cause)));
            }
        }
    }

    #[inline]
    pub fn release(&mut self, key: usize) {
        self.held -= 1;
        let room = self.room();
        let followed = &mut self.followed[key];
        followed.held -= 1;
        followed.receiver.set_room(room);
        followed.receiver.release();
        // The room is for a gated publisher to hear of, or for packets that found none.
        if followed.receiver.due() == 0 {
            self.transmit(key, self.clock.now());
            self.paths.flush();
            (self.deadlines).hasten(key, self.followed[key].receiver.due());
            self.paths.due = self.deadlines.earliest().min(self.join_policy.due());
        }
    }

    /// Stops following a stream. Returns whether the subscriber is still needed.
    pub fn close(&mut self, key: usize, buffers: &mut Buffers) -> bool {
        let (mut followed, now) = (self.followed.remove(key), self.clock.now());
        self.by_stream.remove(&followed.info.id);
        self.deadlines.set(key, NEVER);
        self.quota.remove(followed.source);
        self.held -= followed.held;
        followed
            .receiver
            .leave(now, &mut self.paths.sink(followed.back));
        self.paths.flush();
        for (path, back) in self.paths.each.iter_mut().zip(followed.back) {
            back.into_iter().for_each(|peer| path.port.forget(peer));
        }
        let may_return = followed
            .leave_reason
            .is_some_and(|leave_reason| leave_reason != LeaveReason::Closed);
        self.join_policy.note_left(
            followed.info.id,
            may_return.then(|| followed.receiver.next_packet()),
        );
        followed
            .receiver
            .into_held()
            .for_each(|frame| buffers.give(frame.buffer));
        !self.is_cancelled || !self.followed.is_empty()
    }

    /// Takes on no more streams. Returns whether the subscriber is still needed.
    pub fn cancel(&mut self, buffers: &mut Buffers) -> bool {
        self.is_cancelled = true;
        while let Some((key, _)) = self
            .followed
            .iter()
            .find(|(_, followed)| followed.link.is_none())
        {
            self.close(key, buffers);
        }
        !self.followed.is_empty()
    }
}
