//! A client of one service, connected to each of its lanes.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;
use verbus_proto::pending::Pending;
use verbus_proto::record::{Kind, Malformed};

use super::pipe::{Arrival, Incoming, LaneInfo, Receiver, Sender};
use crate::clock::Occasionally;
use crate::counters::Counter;
use crate::error::{CallError, Error, ErrorKind, SendError, protocol, too_large};
use crate::events::Role;
use crate::net::NetDialler;
use crate::reactor::{Reactor, Ready};
use crate::shm::ShmDialler;
use crate::site::{Listed, Site};

/// A spinning client looks at the clock once in this many polls.
const POLLS_PER_CLOCK: u32 = 256;

/// A reply's schema id and bytes, or why there is none.
pub type Outcome<'a> = Result<(u32, &'a [u8]), CallError>;

/// The same, copied out of its buffer.
pub type KeptOutcome = Result<(u32, Vec<u8>), CallError>;

/// Which lane a request goes to.
#[derive(Debug, Clone, Copy)]
pub enum Route {
    /// Each connected lane in turn.
    Any,
    /// Lane number `key % lanes`.
    Key(u64),
}

pub(crate) enum Dialler {
    Shm(ShmDialler),
    Net(Box<NetDialler>),
}

struct Lane {
    sender: RefCell<Sender>,
    receiver: Receiver,
    info: LaneInfo,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// In `unsent`, for want of a connection.
    Unsent,
    /// On the connection with this key.
    Sent(usize),
    /// In `ended`, to be reported.
    Ended,
}

struct InFlight {
    deadline: Instant,
    stage: Stage,
}

struct Unsent {
    id: u64,
    route: Route,
    schema: u32,
    bytes: Vec<u8>,
}

/// Sends requests and sees each to exactly one end.
pub struct Client {
    pending: Pending<InFlight>,
    /// No deadline is earlier.
    earliest: Option<Instant>,
    connections: Slab<Lane>,
    /// The live connection of each lane.
    lanes: Vec<Option<usize>>,
    turn: usize,
    poll_turn: usize,
    /// Requests made before their lane was connected.
    unsent: VecDeque<Unsent>,
    /// Failures and kept replies that the application has yet to hear of.
    ended: VecDeque<(u64, KeptOutcome)>,
    /// The last request that was refused for want of room.
    refused: Option<(Route, usize)>,
    /// Why there is no connection, if that is known.
    failure: Option<Error>,
    clock: Occasionally,
    /// A wait may have ended at a deadline, so the next poll must look at the clock.
    has_waited: Cell<bool>,
    has_lost_a_lane: bool,
    len_max: usize,
    listed: Listed,
    dialler: Dialler,
    reactor: Rc<Reactor>,
}

impl Client {
    pub(crate) fn new(
        reactor: &Rc<Reactor>,
        site: &Arc<Site>,
        service: &str,
        dialler: Dialler,
    ) -> Self {
        Self {
            pending: Pending::new(site.address.options.in_flight, 0),
            earliest: None,
            connections: Slab::new(),
            lanes: Vec::new(),
            turn: 0,
            poll_turn: 0,
            unsent: VecDeque::new(),
            ended: VecDeque::new(),
            refused: None,
            failure: None,
            clock: Occasionally::default(),
            has_waited: Cell::new(false),
            has_lost_a_lane: false,
            len_max: site.address.options.max_message,
            listed: site.endpoint(Role::Client, service.into()),
            dialler,
            reactor: Rc::clone(reactor),
        }
    }

    /// Accepts a request, and returns its id.
    #[inline]
    pub fn request(
        &mut self,
        route: Route,
        schema: u32,
        bytes: &[u8],
        deadline: Instant,
    ) -> Result<u64, SendError> {
        SendError::check_len(bytes.len(), self.len_max)?;
        let Some(id) = self.pending.next_id() else {
            return Err(self.refuse(route, bytes.len()));
        };
        let sent = if self.unsent.is_empty() {
            self.send(route, schema, id, bytes)?
        } else {
            None
        };
        let stage = match sent {
            Some(connection) => Stage::Sent(connection),
            None => self.request_slowly(route, schema, id, bytes)?,
        };
        self.pending.insert(InFlight { deadline, stage });
        if self.earliest.is_none_or(|earliest| deadline < earliest) {
            self.earliest = Some(deadline);
        }
        self.refused = None;
        self.listed.count_sent(bytes.len());
        Ok(id)
    }

    /// The lanes that `route` may use, as a first one and a count.
    #[inline]
    fn candidates(&self, route: Route) -> (usize, usize) {
        match route {
            Route::Key(key) if !self.lanes.is_empty() => {
                ((key % self.lanes.len() as u64) as usize, 1)
            }
            _ => (self.turn, self.lanes.len()),
        }
    }

    fn connections_for(&self, route: Route) -> impl Iterator<Item = &Lane> {
        let (first, count) = self.candidates(route);
        let keys = self.lanes.iter().cycle().skip(first).take(count).flatten();
        keys.map(|key| &self.connections[*key])
            .filter(|lane| !lane.sender.borrow().is_closed())
    }

    /// Returns the connection that took the request, if one did.
    #[inline]
    fn send(
        &mut self,
        route: Route,
        schema: u32,
        id: u64,
        bytes: &[u8],
    ) -> Result<Option<usize>, SendError> {
        let (mut index, count) = self.candidates(route);
        for _ in 0..count {
            let key = self.lanes[index];
            index = if index + 1 < self.lanes.len() {
                index + 1
            } else {
                0
            };
            let Some((key, lane)) = key.and_then(|key| Some((key, self.connections.get_mut(key)?)))
            else {
                continue;
            };
            SendError::check_len(bytes.len(), lane.info.len_max)?;
            let sender = lane.sender.get_mut();
            if !sender.is_closed() && sender.send(Kind::REQUEST, schema, id, bytes) {
                if matches!(route, Route::Any) {
                    self.turn = index;
                }
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    /// Sends behind what waits for the same lane, or keeps the request until there is a connection.
    #[cold]
    fn request_slowly(
        &mut self,
        route: Route,
        schema: u32,
        id: u64,
        bytes: &[u8],
    ) -> Result<Stage, SendError> {
        self.take_news();
        self.send_unsent();
        if !self.is_behind_unsent(route)
            && let Some(connection) = self.send(route, schema, id, bytes)?
        {
            return Ok(Stage::Sent(connection));
        }
        if !self.may_keep(route, bytes.len()) {
            return Err(self.refuse(route, bytes.len()));
        }
        self.unsent.push_back(Unsent {
            id,
            route,
            schema,
            bytes: bytes.to_vec(),
        });
        Ok(Stage::Unsent)
    }

    fn is_behind_unsent(&self, route: Route) -> bool {
        self.unsent
            .iter()
            .any(|unsent| self.must_precede(unsent.route, route))
    }

    /// Whether two requests must keep their order, as they may be for one lane.
    fn must_precede(&self, earlier: Route, later: Route) -> bool {
        match (earlier, later) {
            (Route::Key(_), Route::Any) => self.lanes.len() == 1,
            (Route::Key(_), Route::Key(_)) => self.candidates(earlier) == self.candidates(later),
            (Route::Any, _) => true,
        }
    }

    /// Requests are kept only while their lane is away, and up to a ring's worth.
    fn may_keep(&self, route: Route, len: usize) -> bool {
        let kept: usize = self.unsent.iter().map(|unsent| unsent.bytes.len()).sum();
        self.connections_for(route).next().is_none()
            && (self.unsent.is_empty() || kept + len <= self.listed.site.address.options.ring)
    }

    #[cold]
    fn refuse(&mut self, route: Route, len: usize) -> SendError {
        self.refused = Some((route, len));
        self.listed.row.add(Counter::BackPressured, 1);
        SendError::BackPressured
    }

    #[cold]
    fn send_unsent(&mut self) {
        if self.connections.is_empty() {
            return;
        }
        for unsent in std::mem::take(&mut self.unsent) {
            let Unsent {
                id,
                route,
                schema,
                ref bytes,
            } = unsent;
            // The caller has given up on it, and must be able to trust "never sent".
            let is_late = self
                .pending
                .get_mut(id)
                .is_some_and(|request| request.deadline <= Instant::now());
            self.has_waited.set(self.has_waited.get() || is_late);
            match if is_late || self.is_behind_unsent(route) {
                Ok(None)
            } else {
                self.send(route, schema, id, bytes)
            } {
                Ok(Some(connection)) => self
                    .pending
                    .get_mut(id)
                    .into_iter()
                    .for_each(|r| r.stage = Stage::Sent(connection)),
                Ok(None) => self.unsent.push_back(unsent),
                Err(cause) => self.end(id, Err(CallError::NeverSent(cause.into()))),
            }
        }
    }

    /// Forgets a request, and returns whether it had yet to end.
    pub fn cancel(&mut self, id: u64) -> bool {
        let Some(request) = self.pending.remove(id) else {
            return false;
        };
        match request.stage {
            Stage::Unsent => self.unsent.retain(|unsent| unsent.id != id),
            Stage::Ended => self.ended.retain(|(ended, _)| *ended != id),
            Stage::Sent(_) => {}
        }
        true
    }

    /// Hands up to `limit` outcomes to `handle`, and returns how many.
    #[inline]
    pub fn poll(&mut self, limit: usize, mut handle: impl FnMut(u64, Outcome<'_>)) -> usize {
        let mut handled = 0;
        // Those that a blocking call set aside came first.
        if !self.ended.is_empty() {
            handled = self.report_ended(limit, &mut handle);
        }
        handled += self.receive(limit - handled, |pending, id, outcome| {
            pending.remove(id);
            handle(id, outcome);
        });
        if !self.ended.is_empty() {
            handled += self.report_ended(limit - handled, &mut handle);
        }
        handled
    }

    fn report_ended(&mut self, limit: usize, handle: &mut impl FnMut(u64, Outcome<'_>)) -> usize {
        let count = limit.min(self.ended.len());
        for _ in 0..count {
            let Some((id, outcome)) = self.ended.pop_front() else {
                break;
            };
            self.pending.remove(id);
            match outcome {
                Ok((schema, bytes)) => handle(id, Ok((schema, &bytes))),
                Err(cause) => handle(id, Err(cause)),
            }
        }
        count
    }

    /// Reads replies, and ends in `ended` the requests that will get none.
    #[inline]
    fn receive(
        &mut self,
        limit: usize,
        mut handle: impl FnMut(&mut Pending<InFlight>, u64, Outcome<'_>),
    ) -> usize {
        if matches!(self.dialler, Dialler::Net(_)) {
            self.reactor.drive();
        }
        let (mut handled, places) = (0, self.connections.capacity());
        for _ in 0..places {
            self.poll_turn = if self.poll_turn + 1 < places {
                self.poll_turn + 1
            } else {
                0
            };
            let key = self.poll_turn;
            let Some(lane) = self.connections.get_mut(key) else {
                continue;
            };
            let failure = loop {
                if handled == limit {
                    break None;
                }
                let letter = match lane.receiver.next() {
                    Ok(Incoming::Letter(letter)) => letter,
                    Ok(Incoming::Part) => continue,
                    Ok(Incoming::Nothing) => break None,
                    Err(cause) => break Some(cause),
                };
                let outcome = match letter.kind {
                    Kind::REPLY if letter.len <= self.len_max => Ok((letter.schema, letter.bytes)),
                    Kind::REPLY | Kind::FAILURE => {
                        Err(failed(letter.kind, letter.bytes, letter.len, self.len_max))
                    }
                    _ => break Some(protocol(Malformed("something other than a reply"))),
                };
                if self
                    .pending
                    .get_mut(letter.id)
                    .is_some_and(|request| request.stage == Stage::Sent(key))
                {
                    handle(&mut self.pending, letter.id, outcome);
                    self.listed.count_received(1, letter.len);
                    handled += 1;
                } else {
                    self.listed.row.add(Counter::LateReplies, 1);
                }
            };
            lane.receiver.pause();
            if let Some(cause) = failure {
                self.lose(key, cause);
            }
            if handled == limit {
                break;
            }
        }
        if self.has_news() {
            self.take_news();
        }
        if !self.unsent.is_empty() {
            self.send_unsent();
        }
        // A poll that has a reply to return leaves the clock alone, as far as it can.
        if self.earliest.is_some()
            && (self.has_waited.get() || self.clock.is_due_lazily(handled > 0, POLLS_PER_CLOCK))
        {
            self.expire();
        }
        handled
    }

    #[inline]
    fn has_news(&self) -> bool {
        match &self.dialler {
            Dialler::Shm(dialler) => dialler.has_news(),
            Dialler::Net(dialler) => dialler.has_news(),
        }
    }

    #[cold]
    fn take_news(&mut self) {
        let mut verdict = None;
        while let Some(arrival) = match &mut self.dialler {
            Dialler::Shm(dialler) => dialler.next(),
            Dialler::Net(dialler) => dialler.next(),
        } {
            verdict = match arrival {
                Arrival::Lane(info, pipe) => {
                    let key = self.connections.insert(Lane {
                        sender: pipe.sender.into(),
                        receiver: pipe.receiver,
                        info,
                    });
                    self.lanes.resize(info.lanes.into(), None);
                    (self.lanes[usize::from(info.lane)], self.turn) = (Some(key), 0);
                    self.listed.row.add(
                        Counter::Reconnects,
                        std::mem::take(&mut self.has_lost_a_lane).into(),
                    );
                    None
                }
                Arrival::Failure(cause) => Some(cause),
            };
            self.failure.clone_from(&verdict);
        }
        // Waiting cannot help when the server is there and says no.
        let is_final = |cause: &Error| {
            matches!(
                cause.kind(),
                ErrorKind::UnknownService | ErrorKind::Refused | ErrorKind::Protocol
            )
        };
        if let Some(cause) = verdict
            .filter(is_final)
            .filter(|_| self.connections.is_empty())
        {
            for unsent in std::mem::take(&mut self.unsent) {
                self.end(unsent.id, Err(CallError::NeverSent(cause.clone())));
            }
        }
    }

    #[cold]
    fn lose(&mut self, key: usize, cause: Error) {
        self.connections.remove(key).receiver.close(cause.clone());
        self.lanes
            .iter_mut()
            .for_each(|lane| _ = lane.take_if(|live| *live == key));
        self.has_lost_a_lane = true;
        let cause = cause.at(format_args!(
            "{}: lost the server",
            self.listed.site.address
        ));
        for (id, request) in self
            .pending
            .iter_mut()
            .filter(|(_, request)| request.stage == Stage::Sent(key))
        {
            request.stage = Stage::Ended;
            self.ended
                .push_back((id, Err(CallError::OutcomeUnknown(cause.clone()))));
        }
    }

    #[cold]
    fn expire(&mut self) {
        self.has_waited.set(false);
        let now = Instant::now();
        if self.earliest.is_some_and(|earliest| now < earliest) {
            return;
        }
        let (address, service) = (&self.listed.site.address, &self.listed.label.name);
        let timed_out = |what: String| Error::new(ErrorKind::TimedOut, what).at(address);
        self.earliest = None;
        for (id, request) in self
            .pending
            .iter_mut()
            .filter(|(_, request)| request.stage != Stage::Ended)
        {
            if now < request.deadline {
                self.earliest = crate::clock::earlier(self.earliest, Some(request.deadline));
                continue;
            }
            let cause = match (
                std::mem::replace(&mut request.stage, Stage::Ended),
                &self.failure,
            ) {
                (Stage::Unsent, Some(why)) => CallError::NeverSent(Error::new(
                    ErrorKind::TimedOut,
                    format!("timed out: {why}"),
                )),
                (Stage::Unsent, None) => CallError::NeverSent(timed_out(format!(
                    "timed out: no server of `{service}` is there"
                ))),
                _ => CallError::OutcomeUnknown(timed_out(format!(
                    "timed out: no reply from `{service}`"
                ))),
            };
            self.ended.push_back((id, Err(cause)));
        }
        let pending = &mut self.pending;
        self.unsent.retain(|unsent| {
            pending
                .get_mut(unsent.id)
                .is_some_and(|request| request.stage == Stage::Unsent)
        });
    }

    fn end(&mut self, id: u64, outcome: KeptOutcome) {
        if let Some(request) = self.pending.get_mut(id) {
            request.stage = Stage::Ended;
            self.ended.push_back((id, outcome));
        }
    }

    /// Sends a request and waits for its end. The ends of others are kept for `poll`.
    pub fn call(
        &mut self,
        route: Route,
        schema: u32,
        bytes: &[u8],
        deadline: Instant,
    ) -> KeptOutcome {
        let mut ours = None;
        loop {
            if ours.is_none() {
                ours = match self.request(route, schema, bytes, deadline) {
                    Ok(id) => Some(id),
                    Err(SendError::BackPressured) if Instant::now() < deadline => None,
                    Err(cause) => {
                        self.refused = None;
                        return Err(CallError::NeverSent(
                            Error::from(cause).at(&self.listed.site.address),
                        ));
                    }
                };
            }
            let mut arrived = Vec::new();
            self.receive(usize::MAX, |pending, id, outcome| {
                pending
                    .get_mut(id)
                    .into_iter()
                    .for_each(|request| request.stage = Stage::Ended);
                arrived.push((id, outcome.map(|(schema, bytes)| (schema, bytes.to_vec()))));
            });
            self.ended.extend(arrived);
            let index = self.ended.iter().rposition(|(id, _)| Some(*id) == ours);
            if let Some((id, outcome)) = index.and_then(|index| self.ended.remove(index)) {
                self.pending.remove(id);
                return outcome;
            }
            let (mode, left) = (
                self.listed.site.address.options.wait,
                deadline.saturating_duration_since(Instant::now()),
            );
            self.reactor.wait(mode, left, &Stirring(self));
        }
    }

    /// How many requests have not ended.
    pub fn in_flight(&self) -> usize {
        self.pending.len()
    }

    /// How many lanes are connected, and how many the server last said that it has.
    pub fn lanes(&mut self) -> (usize, usize) {
        self.receive(0, |_, _, _| {});
        (self.connections_for(Route::Any).count(), self.lanes.len())
    }

    /// Waits until every lane is connected. The error says why one is not.
    pub fn wait_for_server(&mut self, deadline: Instant) -> Result<usize, Error> {
        loop {
            let ((connected, lanes), address) = (self.lanes(), &self.listed.site.address);
            let left = deadline.saturating_duration_since(Instant::now());
            let has_news = crate::reactor::When(|| self.has_news());
            match &self.failure {
                _ if connected == lanes && lanes > 0 => return Ok(lanes),
                Some(cause)
                    if matches!(cause.kind(), ErrorKind::UnknownService | ErrorKind::Refused) =>
                {
                    return Err(cause.clone());
                }
                _ if !left.is_zero()
                    && self.reactor.wait(address.options.wait, left, &has_news) => {}
                Some(why) => {
                    return Err(Error::new(ErrorKind::TimedOut, format!("timed out: {why}")));
                }
                None => {
                    let message =
                        format!("timed out with {connected} of the server's lanes connected");
                    return Err(Error::new(ErrorKind::TimedOut, message).at(address));
                }
            }
        }
    }

    /// The thread's reactor.
    pub fn reactor(&self) -> &Reactor {
        &self.reactor
    }

    fn has_room(&self, route: Route, len: usize) -> bool {
        self.connections_for(route)
            .any(|lane| lane.sender.borrow_mut().has_room(len))
    }
}

#[cold]
fn failed(kind: Kind, bytes: &[u8], len: usize, len_max: usize) -> CallError {
    match kind {
        Kind::FAILURE => CallError::Failed(String::from_utf8_lossy(bytes).into()),
        _ => CallError::OutcomeUnknown(
            Error::new(ErrorKind::TooLarge, too_large(len, len_max)).at("the reply"),
        ),
    }
}

/// Ready when the client has work, not counting ends that wait to be reported.
struct Stirring<'a>(&'a Client);

impl Ready for Stirring<'_> {
    fn is_ready(&self) -> bool {
        let client = self.0;
        let can_retry = |(route, len)| {
            client.pending.next_id().is_some()
                && ((client.has_room(route, len) && !client.is_behind_unsent(route))
                    || client.may_keep(route, len))
        };
        let can_go = |(index, unsent): (usize, &Unsent)| {
            client.has_room(unsent.route, unsent.bytes.len())
                && !client
                    .unsent
                    .iter()
                    .take(index)
                    .any(|before| client.must_precede(before.route, unsent.route))
        };
        client
            .connections
            .iter()
            .any(|(_, lane)| lane.receiver.is_ready())
            || client.has_news()
            || client.refused.is_some_and(can_retry)
            || (!client.connections.is_empty() && client.unsent.iter().enumerate().any(can_go))
    }

    fn request_wake(&self, on: bool) -> bool {
        let wants_room = self.0.refused.is_some() || !self.0.unsent.is_empty();
        self.0.connections.iter().fold(false, |is_news, (_, lane)| {
            lane.receiver.request_wake(on)
                | (wants_room && lane.sender.borrow().request_wake(on))
                | is_news
        })
    }

    fn ready_at(&self) -> Option<Instant> {
        self.0.has_waited.set(true);
        self.0.earliest
    }
}

impl Ready for Client {
    fn is_ready(&self) -> bool {
        !self.ended.is_empty() || Stirring(self).is_ready()
    }

    fn request_wake(&self, on: bool) -> bool {
        Stirring(self).request_wake(on)
    }

    fn ready_at(&self) -> Option<Instant> {
        Stirring(self).ready_at()
    }
}
