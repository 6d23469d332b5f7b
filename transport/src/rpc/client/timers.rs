//! What a client does as time passes: it ends late requests, probes, and gives up silent servers.

use std::time::Duration;

use verbus_proto::time::{NEVER, Nanos};

use super::Client;
use super::state::RequestState;
use crate::error::{CallError, Error, ErrorKind};
use crate::runtime::steady;

impl Client {
    #[inline]
    pub(super) fn has_timers(&self) -> bool {
        self.earliest & self.next_check & self.opening_ends != NEVER
    }

    /// When a wait must end. Only `?answer=` is worth waking an idle client for a probe.
    pub(super) fn wakes_at(&self) -> Nanos {
        let check = self.answer.map_or(NEVER, |_| self.next_check);
        let deadline = if self.pending.is_empty() {
            NEVER
        } else {
            self.earliest
        };
        deadline.min(self.opening_ends).min(check)
    }

    #[cold]
    pub(super) fn run_timers(&mut self) {
        self.has_waited.set(false);
        let now = steady::now();
        self.looked.set(now);
        if now >= self.opening_ends {
            self.opening_ends = NEVER;
            self.servers.iter_mut().for_each(|it| it.is_opening = false);
        }
        if now >= self.next_check {
            self.check_connections(now);
        }
        if now >= self.earliest {
            self.expire(now);
        }
    }

    fn check_connections(&mut self, now: Nanos) {
        self.next_check = NEVER;
        for key in 0..self.connections.capacity() {
            let Some(lane) = self.connections.get_mut(key) else {
                continue;
            };
            if let Some(bound) = self.answer.filter(|bound| now >= lane.lost_at(*bound)) {
                // It may be we who were held up, just after the poll had read.
                self.reactor.drive();
                if !lane.receiver.is_ready() {
                    let message = format!(
                        "it did not answer within `?answer={:?}`",
                        Duration::from_nanos(bound)
                    );
                    self.lose(key, Error::new(ErrorKind::PeerLost, message));
                    continue;
                }
                lane.silent_since = NEVER;
            }
            self.next_check = self.next_check.min(lane.check(now, self.answer));
        }
    }

    fn expire(&mut self, now: Nanos) {
        self.earliest = NEVER;
        let mut late = Vec::new();
        for (id, request) in self.pending.iter() {
            match request.state {
                RequestState::Ended => {}
                _ if now < request.deadline => self.earliest = self.earliest.min(request.deadline),
                state => late.push((id, state)),
            }
        }
        for (id, state) in late {
            let service = &self.service;
            let cause = if state == RequestState::Unsent {
                let what = format!("timed out: no server of `{service}` is there");
                CallError::NeverSent(self.timed_out(what))
            } else {
                let message = format!("timed out: no reply from `{service}`");
                let cause = Error::new(ErrorKind::TimedOut, message);
                CallError::OutcomeUnknown(cause.at(&self.listed.node.address))
            };
            self.end(id, Err(cause));
        }
        self.unsent.retain(|unsent| {
            let request = self.pending.get(unsent.id);
            request.is_some_and(|request| request.state == RequestState::Unsent)
        });
    }
}
