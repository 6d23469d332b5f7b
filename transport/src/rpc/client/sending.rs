//! Giving a request to a lane, and keeping the request while that lane is away.

use std::time::Instant;

use slab::Slab;
use verbus_proto::wire::record::Kind;

use super::connection::LaneConnection;
use super::routing::Route;
use super::servers::ListedServer;
use super::state::{InFlight, Request, RequestState, Unsent};
use super::{Client, LaneChoice};
use crate::error::{CallError, SendError};
use crate::rpc::pipe::Payload;
use crate::runtime::steady;
use crate::stats::Counter;

/// The connection that took a request, if one did.
type Taken = Result<Option<usize>, SendError>;

impl ListedServer {
    /// Offers a request to one lane, and moves the turn on if that takes it.
    #[inline(always)]
    fn send_on(
        &mut self,
        lane: usize,
        connections: &mut Slab<LaneConnection>,
        request: &Request<'_>,
    ) -> Taken {
        let Some(&Some(key)) = self.lanes.get(lane) else {
            return Ok(None);
        };
        let is_taken = connections[key].send(request)?;
        if is_taken && matches!(request.choice, LaneChoice::Any) {
            self.turn = if lane + 1 < self.lanes.len() {
                lane + 1
            } else {
                0
            };
        }
        Ok(is_taken.then_some(key))
    }
}

impl Client {
    /// Accepts a request, and returns its id.
    #[inline(always)]
    pub fn request(
        &mut self,
        choice: LaneChoice,
        schema: u32,
        payload: Payload<'_>,
        deadline: Instant,
    ) -> Result<u64, SendError> {
        payload.check(self.len_max)?;
        let Some(id) = self.pending.next_id() else {
            return Err(self.refuse(choice, payload.len()));
        };
        let deadline = self.epoch.time_of(deadline);
        let request = Request {
            id,
            choice,
            deadline,
            schema,
            payload,
        };
        let state = match self.send_fast(&request)? {
            Some(connection) => RequestState::Sent(connection),
            None => self.request_slowly(request)?,
        };
        self.track(InFlight {
            deadline,
            choice,
            state,
        });
        (self.earliest, self.refused) = (self.earliest.min(deadline), None);
        Ok(id)
    }

    /// Accepts a request that had room when its loan was made, whatever has happened since.
    pub(super) fn insist(
        &mut self,
        choice: LaneChoice,
        payload: Payload<'_>,
        deadline: Instant,
    ) -> u64 {
        let cause = match self.request(choice, 0, payload, deadline) {
            Ok(id) => return id,
            Err(cause) => cause,
        };
        let id = self.pending.next_id().expect("the loan has had the client");
        let (deadline, state) = (self.epoch.time_of(deadline), RequestState::Unsent);
        self.track(InFlight {
            deadline,
            choice,
            state,
        });
        (self.earliest, self.refused) = (self.earliest.min(deadline), None);
        if cause != SendError::BackPressured || self.keep(id, choice, 0, payload).is_err() {
            self.end(id, Err(CallError::NeverSent(cause.into())));
        }
        id
    }

    /// Whether a request of `len` bytes would be accepted.
    pub(super) fn would_accept(&self, choice: LaneChoice, len: usize) -> bool {
        self.pending.next_id().is_some()
            && ((self.has_room(choice, len) && !self.is_behind_unsent(choice))
                || self.may_keep(choice, len))
    }

    /// The fast path: with one server and nothing waiting, tries the lane whose turn it is.
    #[inline(always)]
    fn send_fast(&mut self, request: &Request<'_>) -> Taken {
        match &mut self.servers[..] {
            [server] if self.unsent.is_empty() => {
                let (lane, _) = server.candidates(request.choice);
                server.send_on(lane, &mut self.connections, request)
            }
            _ => Ok(None),
        }
    }

    fn send(&mut self, request: &Request<'_>) -> Taken {
        match self.is_list() {
            true => self.send_to_list(request),
            false => self.send_to(0, request),
        }
    }

    fn send_to(&mut self, server: usize, request: &Request<'_>) -> Taken {
        let server = &mut self.servers[server];
        let (first, count) = server.candidates(request.choice);
        for lane in (first..server.lanes.len()).chain(0..first).take(count) {
            if let Some(key) = server.send_on(lane, &mut self.connections, request)? {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    fn send_to_list(&mut self, request: &Request<'_>) -> Taken {
        // With nothing in flight the caller may not have polled since a server died or returned.
        if self.pending.is_empty() {
            self.reactor.drive();
            if self.has_updates() {
                self.take_updates();
            }
        }
        let taken = match self.route(request.choice) {
            Route::Server(server) => self.send_to(server, request)?,
            Route::LeastBusy => self.send_to_least_busy(request)?,
            Route::Nowhere => None,
        };
        if let (LaneChoice::Key(key), Some(_)) = (request.choice, taken)
            && !self.pinned.is_empty()
        {
            self.extend_pin(key, request.id);
        }
        Ok(taken)
    }

    fn send_to_least_busy(&mut self, request: &Request<'_>) -> Taken {
        let mut tried = None;
        loop {
            let in_use = self.connections.iter().filter(|(_, lane)| lane.is_in_use);
            let loads = in_use.map(|(key, lane)| Some((lane.unanswered, lane.last_id, key)));
            tried = loads.filter(|load| *load > tried).min().flatten();
            match tried {
                Some((.., key)) if !self.connections[key].send(request)? => {}
                taken => return Ok(taken.map(|(.., key)| key)),
            }
        }
    }

    /// Sends behind what waits for the same lane, or keeps the request until that lane is back.
    #[inline(never)]
    fn request_slowly(&mut self, request: Request<'_>) -> Result<RequestState, SendError> {
        let Request {
            id,
            choice,
            schema,
            payload,
            ..
        } = request;
        if self.is_lazy()
            && let Err(cause) = self.start_dialling()
        {
            self.ended.push_back((id, Err(CallError::NeverSent(cause))));
            return Ok(RequestState::Ended);
        }
        if self.unsent.is_empty()
            && let Some(connection) = self.send(&request)?
        {
            return Ok(RequestState::Sent(connection));
        }
        self.take_updates();
        self.send_unsent();
        if !self.is_behind_unsent(choice)
            && let Some(connection) = self.send(&request)?
        {
            return Ok(RequestState::Sent(connection));
        }
        if !self.may_keep(choice, payload.len()) {
            return Err(self.refuse(choice, payload.len()));
        }
        self.keep(id, choice, schema, payload)?;
        Ok(RequestState::Unsent)
    }

    fn keep(
        &mut self,
        id: u64,
        choice: LaneChoice,
        schema: u32,
        payload: Payload<'_>,
    ) -> Result<(), SendError> {
        let before = self.unsent.back().map_or(0, |last| last.bytes_so_far);
        self.unsent.push_back(Unsent {
            bytes_so_far: before + payload.len(),
            id,
            choice,
            schema,
            payload: payload.keep()?,
        });
        Ok(())
    }

    pub(super) fn is_behind_unsent(&self, choice: LaneChoice) -> bool {
        self.unsent
            .iter()
            .any(|unsent| self.must_precede(unsent.choice, choice))
    }

    /// Requests are kept only while their lane is away, and up to a ring's worth.
    pub(super) fn may_keep(&self, choice: LaneChoice, len: usize) -> bool {
        let ends = self.unsent.front().zip(self.unsent.back());
        let kept = ends.map_or(0, |(first, last)| {
            first.payload.len() + last.bytes_so_far - first.bytes_so_far
        });
        self.connections_for(choice).next().is_none()
            && (self.unsent.is_empty() || kept + len <= self.listed.node.address.options.ring)
    }

    #[cold]
    pub(super) fn refuse(&mut self, choice: LaneChoice, len: usize) -> SendError {
        self.refused = Some((choice, len));
        self.has_told_of_room.set(false);
        self.listed.row.add(Counter::BackPressured, 1);
        SendError::BackPressured
    }

    #[cold]
    pub(super) fn send_unsent(&mut self) {
        if self.connections.is_empty() {
            return;
        }
        for unsent in std::mem::take(&mut self.unsent) {
            let (id, choice) = (unsent.id, unsent.choice);
            let request = Request {
                id,
                choice,
                deadline: self.pending.get(id).map_or(0, |it| it.deadline),
                schema: unsent.schema,
                payload: unsent.payload.get(),
            };
            // The caller has given up on it, and must be able to trust "never sent".
            let is_late = request.deadline <= steady::now_against(request.deadline);
            self.has_waited.set(self.has_waited.get() || is_late);
            match if is_late || self.is_behind_unsent(choice) {
                Ok(None)
            } else {
                self.send(&request)
            } {
                Ok(Some(connection)) => self
                    .pending
                    .get_mut(id)
                    .into_iter()
                    .for_each(|r| r.state = RequestState::Sent(connection)),
                Ok(None) => self.unsent.push_back(unsent),
                Err(cause) => self.end(id, Err(CallError::NeverSent(cause.into()))),
            }
        }
    }

    pub(super) fn has_room(&self, choice: LaneChoice, len: usize) -> bool {
        self.connections_for(choice)
            .any(|lane| lane.sender.borrow_mut().has_room(Kind::REQUEST, len))
    }
}
