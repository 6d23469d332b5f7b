//! Reading what the servers say, and reporting the ends of requests.

use verbus_proto::pending::Pending;
use verbus_proto::time::NEVER;
use verbus_proto::wire::handshake::REASON_LEN_MAX;
use verbus_proto::wire::record::{Kind, Malformed, split_number};

use super::connection::LaneConnection;
use super::state::{InFlight, RequestState};
use super::{Client, Outcome};
use crate::error::{CallError, Error, ErrorKind, passed_over, protocol};
use crate::rpc::pipe::Received;
use crate::runtime::steady;
use crate::stats::Counter;

/// A spinning client looks at the clock once in this many polls.
const POLLS_PER_CLOCK: u32 = 256;

impl Client {
    /// Hands up to `limit` outcomes to `handle`, until it returns false, and returns how many.
    #[inline]
    pub fn poll(
        &mut self,
        limit: usize,
        mut handle: impl FnMut(u64, Outcome<'_>) -> bool,
    ) -> usize {
        let (mut handled, mut goes_on) = (0, true);
        // Those that a blocking call set aside came first.
        if !self.ended.is_empty() {
            (handled, goes_on) = self.report_ended(limit, &mut handle);
        }
        let left = if goes_on { limit - handled } else { 0 };
        handled += self.receive(left, |pending, id, outcome| {
            pending.remove(id);
            goes_on = handle(id, outcome);
            goes_on
        });
        if !self.ended.is_empty() && goes_on {
            handled += self.report_ended(limit - handled, &mut handle).0;
        }
        self.shed_memory();
        handled
    }

    /// Returns how many it reported, and whether `handle` wants more.
    fn report_ended(
        &mut self,
        limit: usize,
        handle: &mut impl FnMut(u64, Outcome<'_>) -> bool,
    ) -> (usize, bool) {
        let (mut count, mut goes_on) = (0, true);
        while goes_on
            && count < limit
            && let Some((id, outcome)) = self.ended.pop_front()
        {
            self.pending.remove(id);
            count += 1;
            goes_on = match outcome {
                Ok((schema, bytes, placed)) => handle(id, Ok((schema, &bytes, placed))),
                Err(cause) => handle(id, Err(cause)),
            };
        }
        (count, goes_on)
    }

    /// Reads replies until `handle` returns false, and ends in `ended` the requests that will get
    /// none.
    #[inline]
    pub(super) fn receive(
        &mut self,
        mut limit: usize,
        mut handle: impl FnMut(&mut Pending<InFlight>, u64, Outcome<'_>) -> bool,
    ) -> usize {
        if self.is_on_network {
            // The lane at which the last poll reached its limit, if it did.
            let last = self.connections.get(self.poll_turn).filter(|_| limit > 0);
            match last.is_some_and(|lane| lane.receiver.has_records()) {
                true => self.reactor.drive_occasionally(),
                false => _ = self.reactor.drive(),
            }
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
            let mut has_answered_probe = false;
            let failure = loop {
                if handled == limit {
                    break None;
                }
                let received = match lane.receiver.next() {
                    Ok(Received::Nothing) => break None,
                    Ok(received) => received,
                    Err(cause) => break Some(cause),
                };
                lane.silent_since = NEVER;
                let (id, len, outcome) = match received {
                    Received::RpcMessage(message) => {
                        let (id, len) = (message.id, message.bytes.len());
                        match message.kind {
                            Kind::REPLY if len <= self.len_max => {
                                (id, Some(len), Ok((message.schema, message.bytes)))
                            }
                            Kind::REPLY => (id, Some(len), Err(unread(len, self.len_max))),
                            Kind::FAILURE => (id, Some(len), Err(failed(message.bytes))),
                            Kind::EXPIRED => {
                                let address = &self.servers[lane.server].address;
                                (id, None, Err(expired(lane, self.pending.get(id), address)))
                            }
                            Kind::CLOCK => {
                                let looked = self.looked.get();
                                let theirs = split_number(message.bytes).map(|(it, _)| it);
                                match theirs.and_then(|it| lane.take_answer(id, it, looked)) {
                                    Ok(()) => has_answered_probe = true,
                                    Err(cause) => break Some(protocol(cause)),
                                }
                                continue;
                            }
                            _ => break Some(not_a_reply()),
                        }
                    }
                    Received::Unread(it) if matches!(it.kind, Kind::REPLY | Kind::FAILURE) => {
                        (it.id, Some(it.len), Err(unread(it.len, self.len_max)))
                    }
                    Received::Unread(_) => break Some(not_a_reply()),
                    Received::Part | Received::Nothing => continue,
                };
                lane.unanswered = lane.unanswered.saturating_sub(1);
                if (self.pending.get(id)).is_some_and(|it| it.state == RequestState::Sent(key)) {
                    handled += 1;
                    let mut placed = None;
                    let outcome = outcome.map(|(schema, mut bytes)| {
                        (bytes, placed) = self.receives.place(bytes, &self.listed.row);
                        (schema, bytes, placed)
                    });
                    if !handle(&mut self.pending, id, outcome)
                        || !self.receives.goes_on_after(placed)
                    {
                        limit = handled;
                    }
                    len.inspect(|len| lane.row.count_received(1, *len));
                } else if len.is_some() {
                    lane.row.add(Counter::LateReplies, 1);
                }
            };
            lane.receiver.pause();
            if let Some(cause) = failure {
                self.lose(key, cause);
            } else if has_answered_probe && !lane.is_in_use {
                self.start_using(key);
            }
            if handled == limit {
                break;
            }
        }
        if self.has_told_of_room.get() {
            self.has_told_of_room.set(false);
            self.refused = None;
        }
        if self.has_updates() {
            self.take_updates();
        }
        if !self.unsent.is_empty() {
            self.send_unsent();
        }
        // A poll that has a reply to return leaves the clock alone, as far as it can.
        if self.has_timers()
            && (self.has_waited.get() || self.clock.is_due_lazily(handled > 0, POLLS_PER_CLOCK))
        {
            self.run_timers();
        }
        handled
    }
}

/// The end of a request that the server dropped at its deadline.
#[cold]
fn expired(lane: &mut LaneConnection, request: Option<&InFlight>, address: &str) -> CallError {
    lane.row.add(Counter::Expired, 1);
    if let (Some(offset), Some(request)) = (&mut lane.offset, request)
        && steady::now() < request.deadline
    {
        offset.distrust();
    }
    let message = "timed out: the deadline passed before the server took the request";
    CallError::NeverSent(Error::new(ErrorKind::TimedOut, message).at(address))
}

#[cold]
fn failed(reason: &[u8]) -> CallError {
    let reason = &reason[..reason.len().min(REASON_LEN_MAX)];
    CallError::Failed(String::from_utf8_lossy(reason).into())
}

/// Why a reply of `len` bytes was passed over.
#[cold]
pub(super) fn unread(len: usize, len_max: usize) -> CallError {
    CallError::OutcomeUnknown(passed_over(len, len_max).at("the reply"))
}

#[cold]
fn not_a_reply() -> Error {
    protocol(Malformed("something other than a reply"))
}
