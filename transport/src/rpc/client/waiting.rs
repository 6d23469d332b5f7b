//! The client's blocking calls, and what ends a wait.

use std::sync::Arc;
use std::time::Instant;

use verbus_proto::memory;
use verbus_proto::time::NEVER;

use super::receiving::unread;
use super::servers::ListedServer;
use super::state::{KeptOutcome, RequestState, Unsent};
use super::{Client, LaneChoice};
use crate::config::Pick;
use crate::error::{CallError, Error, SendError};
use crate::rpc::pipe::Payload;
use crate::runtime::notifier::Notifier;
use crate::session::reactor::Ready;

impl Client {
    /// Sends a request and waits for its end. The ends of others are kept for `poll`.
    pub fn call(
        &mut self,
        choice: LaneChoice,
        schema: u32,
        payload: Payload<'_>,
        deadline: Instant,
    ) -> KeptOutcome {
        let mut ours = None;
        loop {
            if ours.is_none() {
                ours = match self.request(choice, schema, payload, deadline) {
                    Ok(id) => Some(id),
                    Err(SendError::BackPressured) if Instant::now() < deadline => None,
                    Err(cause) => {
                        self.refused = None;
                        return Err(CallError::NeverSent(
                            Error::from(cause).at(&self.listed.node.address),
                        ));
                    }
                };
            }
            self.receive_and_keep();
            let index = self.ended.iter().rposition(|(id, _)| Some(*id) == ours);
            if let Some((id, outcome)) = index.and_then(|index| self.ended.remove(index)) {
                self.pending.remove(id);
                return outcome;
            }
            let (mode, left) = (
                self.listed.node.address.options.wait,
                deadline.saturating_duration_since(Instant::now()),
            );
            self.reactor.wait(mode, left, &HasWork(self));
        }
    }

    /// Reads what has come, and keeps the ends of requests for `poll`.
    pub(super) fn receive_and_keep(&mut self) {
        let mut arrived = Vec::new();
        self.receive(usize::MAX, |pending, id, outcome| {
            pending
                .get_mut(id)
                .into_iter()
                .for_each(|request| request.state = RequestState::Ended);
            let kept = outcome.and_then(|(schema, bytes, placed)| match memory::copy(bytes) {
                Ok(copy) => Ok((schema, copy, placed)),
                Err(_) => Err(unread(bytes.len(), usize::MAX)),
            });
            arrived.push((id, kept));
            true
        });
        self.ended.extend(arrived);
    }

    /// Waits until every lane of a server is connected, and returns how many it has. The error says
    /// why there is no such server.
    pub fn wait_for_server(&mut self, deadline: Instant) -> Result<usize, Error> {
        self.start_dialling()?;
        loop {
            self.receive_and_keep();
            let left = deadline.saturating_duration_since(Instant::now());
            if let Some(lanes) = self.whole_server(left.is_zero()) {
                return Ok(lanes);
            } else if let Some(cause) = self.refusal() {
                return Err(cause);
            } else if left.is_zero() {
                let connected = self.servers.iter().map(|it| self.lanes_connected(it));
                let connected = connected.max().unwrap_or(0);
                let what = format!("timed out with {connected} of the server's lanes connected");
                return Err(self.timed_out(what));
            }
            let mode = self.listed.node.address.options.wait;
            self.reactor.wait(mode, left, &HasWork(self));
        }
    }

    /// The lanes of the first server that has them all connected. Until `is_last_look`, it does not
    /// count while requests would wait to hear of another.
    fn whole_server(&self, is_last_look: bool) -> Option<usize> {
        let is_whole = |it: &ListedServer| self.lanes_connected(it) == it.lanes.len().max(1);
        let index = self.servers.iter().position(is_whole)?;
        let rivals = match self.pick {
            Pick::First => &self.servers[..index],
            Pick::Spread => &self.servers[..],
        };
        (is_last_look || !rivals.iter().any(|it| it.is_opening))
            .then(|| self.servers[index].lanes.len())
    }
}

/// Ready when the client has work, not counting ends that wait to be reported.
struct HasWork<'a>(&'a Client);

impl Ready for HasWork<'_> {
    fn is_ready(&self) -> bool {
        let client = self.0;
        let can_retry = |(choice, len)| client.would_accept(choice, len);
        let can_go = |(index, unsent): (usize, &Unsent)| {
            client.has_room(unsent.choice, unsent.payload.len())
                && !client
                    .unsent
                    .iter()
                    .take(index)
                    .any(|before| client.must_precede(before.choice, unsent.choice))
        };
        client
            .has_told_of_room
            .set(client.refused.is_some_and(can_retry));
        client
            .connections
            .iter()
            .any(|(_, lane)| lane.receiver.is_ready())
            || client.has_updates()
            || client.has_told_of_room.get()
            || (!client.connections.is_empty() && client.unsent.iter().enumerate().any(can_go))
    }

    fn request_wake(&self, on: bool) -> bool {
        let wants_room = self.0.refused.is_some() || !self.0.unsent.is_empty();
        self.0.connections.iter().fold(false, |is_new, (_, lane)| {
            lane.receiver.request_wake(on)
                | (wants_room && lane.sender.borrow().request_wake(on))
                | is_new
        })
    }

    fn ready_at(&self) -> Option<Instant> {
        self.0.has_waited.set(true);
        self.0.looked.set(NEVER);
        let time = Some(self.0.wakes_at()).filter(|time| *time != NEVER);
        time.map(|time| self.0.epoch.instant_of(time))
    }
}

impl Ready for Client {
    fn is_ready(&self) -> bool {
        !self.ended.is_empty() || HasWork(self).is_ready()
    }

    fn request_wake(&self, on: bool) -> bool {
        HasWork(self).request_wake(on)
    }

    fn ready_at(&self) -> Option<Instant> {
        HasWork(self).ready_at()
    }

    fn notifiers(&self, visit: &mut dyn FnMut(&Arc<Notifier>)) {
        visit(&self.listed.node.notifier);
    }

    fn park(&self) -> bool {
        // Its input may now wait while the thread does something else.
        self.looked.set(0);
        // Nothing tells of room on a network.
        let wants_room =
            !self.unsent.is_empty() || self.refused.is_some() && self.pending.next_id().is_some();
        !(self.is_on_network && wants_room && !self.connections.is_empty())
    }
}
