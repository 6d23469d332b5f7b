//! The initiator's side: the grants that it knows, and the way that each get and put takes.

use std::collections::VecDeque;

use foldhash::HashMap;
use slab::Slab;
use verbus_mempool::user::Span;
use verbus_proto::access::{Op, Refusal};
use verbus_proto::wire::record::Malformed;

use super::completions::Completions;
use super::exposures::EXPOSURES_MAX;
use super::outgoing::{Body, Outgoing};
use super::{Channel, DeviceKey, Direction, KEPT, Started, Token};
use crate::error::{Error, Result};
use crate::stats::{Counter, Row};

/// The most transfers that wait for the owner's answer, which bounds what the owner queues.
pub const WINDOW: usize = 256;

/// The most transfers that one pump starts.
const STARTS_PER_PUMP: usize = 256;

const UNASKED: Malformed = Malformed("an answer to no get or put");

/// One get or put.
pub struct Transfer {
    /// Which it is.
    pub direction: Direction,
    /// The peer's memory.
    pub token: Token,
    /// Where in that it starts.
    pub offset: u64,
    /// Our memory, all of which is moved.
    pub local: Span,
}

impl Transfer {
    /// Whether `token` allows it.
    pub fn check(&self, token: Token) -> Result<(), Refusal> {
        token.check(self.direction, self.offset, self.local.len() as u64)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Queued,
    /// Its token came before its grant, or is a bad one. The owner will say which.
    Asking,
    /// Queued again, now that the owner has said.
    Asked,
    OnDevice,
    /// Sent to the owner. This many bytes of a get have come.
    Sent(usize),
    /// Answered, and waiting for its last bytes to land.
    Landing,
}

struct Active {
    transfer: Transfer,
    batch: u64,
    state: State,
}

struct Grant {
    token: Token,
    device: Option<DeviceKey>,
    on_device: usize,
    /// The nonce of a revocation that waits for those transfers.
    revoked: Option<u64>,
}

pub struct Transfers {
    active: Slab<Active>,
    queue: VecDeque<usize>,
    /// How many are `Asking` or `Sent`.
    pub unanswered: usize,
    /// The first in the queue waits for an answer to make room in the window.
    is_window_full: bool,
    grants: HashMap<u64, Grant>,
    pub completions: Completions,
    pub row: Row,
}

impl Transfers {
    pub fn new(row: Row) -> Self {
        Self {
            active: Slab::new(),
            queue: VecDeque::new(),
            unanswered: 0,
            is_window_full: false,
            grants: HashMap::default(),
            completions: Completions::new(),
            row,
        }
    }

    pub fn add(&mut self, transfers: impl ExactSizeIterator<Item = Transfer>) -> Result<u64> {
        let (batch, state) = (self.completions.open(transfers.len())?, State::Queued);
        for transfer in transfers {
            self.queue.push_back(self.active.insert(Active {
                transfer,
                batch,
                state,
            }));
        }
        Ok(batch)
    }

    pub fn can_start(&self) -> bool {
        !self.queue.is_empty() && !self.is_window_full
    }

    /// Starts the transfers that there is room for, and returns how many.
    pub fn start(&mut self, outgoing: &mut Outgoing, channel: &mut dyn Channel) -> usize {
        let mut count = 0;
        while count < STARTS_PER_PUMP
            && let Some(&id) = self.queue.front()
            && self.start_one(id, outgoing, channel)
        {
            count += 1;
        }
        count
    }

    /// Moves the first in the queue along, unless there is no room.
    fn start_one(&mut self, id: usize, outgoing: &mut Outgoing, channel: &mut dyn Channel) -> bool {
        let Active {
            transfer, state, ..
        } = &mut self.active[id];
        let Some(grant) = self.grants.get_mut(&transfer.token.key) else {
            let must_ask = *state == State::Queued && channel.has_device();
            return self.send(id, must_ask, outgoing);
        };
        let allowed = match grant.revoked {
            Some(_) => Err(Refusal::Revoked),
            None => transfer.check(grant.token),
        };
        let started = match grant.device {
            _ if allowed.is_err() || transfer.local.len() == 0 => Started::Done,
            Some(DeviceKey { address, key }) => {
                let address = address.wrapping_add(transfer.offset);
                let remote = DeviceKey { address, key };
                channel.start(id as u32, transfer.direction, &transfer.local, remote)
            }
            None => Started::Unable,
        };
        match started {
            Started::Done => self.finish(id, allowed.map_err(Error::from)),
            Started::Pending => (*state, grant.on_device) = (State::OnDevice, grant.on_device + 1),
            Started::Partly(len) => {
                transfer.local = transfer.local.slice(len..transfer.local.len());
                transfer.offset += len as u64;
                self.row.add(Counter::BytesTransferred, len as u64);
                return true;
            }
            Started::Busy => return false,
            Started::Unable => return self.send(id, false, outgoing),
        }
        self.queue.pop_front();
        true
    }

    /// Sends a transfer to the owner, or only asks about its token. False if the window is full.
    fn send(&mut self, id: usize, must_ask: bool, outgoing: &mut Outgoing) -> bool {
        self.is_window_full = self.unanswered == WINDOW;
        if self.is_window_full {
            return false;
        }
        self.queue.pop_front();
        self.unanswered += 1;
        let (active, id) = (&mut self.active[id], id as u64);
        let (local, offset) = (&active.transfer.local, active.transfer.offset);
        let (key, len) = (active.transfer.token.key, local.len() as u64);
        active.state = State::Sent(0);
        match active.transfer.direction {
            _ if must_ask => {
                active.state = State::Asking;
                outgoing.control.push_back(Op::Ask { id, key });
            }
            Direction::Get => outgoing.control.push_back(Op::Get {
                id,
                key,
                offset,
                len,
            }),
            Direction::Put => {
                let body = Body::new(id, key, Some(offset), local.clone());
                outgoing.bodies.push_back(body);
            }
        }
        true
    }

    /// Where `len` bytes of get `id` go, and whether they are its last. Then call `finish`.
    pub fn data(&mut self, id: u64, offset: u64, len: usize) -> Result<(Span, bool), Malformed> {
        let Active {
            transfer, state, ..
        } = self.active.get_mut(id as usize).ok_or(UNASKED)?;
        let start = offset as usize;
        if *state != State::Sent(start)
            || transfer.direction != Direction::Get
            || len > transfer.local.len() - start
        {
            return Err(UNASKED);
        }
        let (span, end) = (transfer.local.slice(start..start + len), start + len);
        *state = State::Sent(end);
        let is_last = end == transfer.local.len();
        if is_last {
            self.answered(id as usize, State::Landing);
        }
        Ok((span, is_last))
    }

    /// Takes the owner's `Done`, and returns whether that ends the transfer. Then call `finish`.
    pub fn done(&mut self, id: u64, is_refused: bool) -> Result<bool, Malformed> {
        let active = self.active.get(id as usize).ok_or(UNASKED)?;
        let is_put = active.transfer.direction == Direction::Put;
        let next = match active.state {
            State::Asking if !is_refused => State::Asked,
            State::Asking | State::Sent(_) if is_refused || is_put => State::Landing,
            _ => return Err(UNASKED),
        };
        self.answered(id as usize, next);
        (self.queue).extend((next == State::Asked).then_some(id as usize));
        Ok(next == State::Landing)
    }

    fn answered(&mut self, id: usize, next: State) {
        self.active[id].state = next;
        (self.unanswered, self.is_window_full) = (self.unanswered - 1, false);
    }

    pub fn device_done(&mut self, id: usize, outcome: Result<()>, outgoing: &mut Outgoing) {
        let Some(active) = (self.active.get(id)).filter(|it| it.state == State::OnDevice) else {
            return;
        };
        let key = active.transfer.token.key;
        self.finish(id, outcome);
        let grant = self.grants.get_mut(&key).expect("its transfers keep it");
        grant.on_device -= 1;
        if let Some(nonce) = grant.revoked {
            self.revoke(key, nonce, outgoing);
        }
    }

    /// Lets go of a transfer's memory, and then reports it.
    pub fn finish(&mut self, id: usize, outcome: Result<()>) {
        let Active {
            transfer, batch, ..
        } = self.active.remove(id);
        if outcome.is_ok() {
            let counter = match transfer.direction {
                Direction::Get => Counter::Gets,
                Direction::Put => Counter::Puts,
            };
            let len = transfer.local.len() as u64;
            (self.row).add_each([(counter, 1), (Counter::BytesTransferred, len)]);
        }
        drop(transfer);
        self.completions.end_one(batch, outcome);
    }

    pub fn grant(&mut self, token: Token, device: Option<DeviceKey>) -> Result<(), Malformed> {
        // Each transfer may keep a grant that its owner has stopped waiting for.
        let len_max = EXPOSURES_MAX + self.active.len();
        if self.grants.len() >= len_max || self.grants.contains_key(&token.key) {
            return Err(Malformed("more exposures than it may have"));
        }
        let grant = Grant {
            token,
            device,
            on_device: 0,
            revoked: None,
        };
        self.grants.insert(token.key, grant);
        Ok(())
    }

    /// Starts no more transfers on `key`, and answers once the device has none.
    pub fn revoke(&mut self, key: u64, nonce: u64, outgoing: &mut Outgoing) {
        match self.grants.get_mut(&key) {
            Some(grant) if grant.on_device > 0 => grant.revoked = Some(nonce),
            _ => {
                self.grants.remove(&key);
                outgoing.control.push_back(Op::Revoked { key, nonce });
            }
        }
    }

    pub fn shrink(&mut self) {
        if self.active.capacity() > KEPT {
            self.active.shrink_to_fit();
        }
        self.queue.shrink_to(KEPT);
        self.grants.shrink_to(2 * self.grants.len().max(KEPT));
        self.completions.shrink();
    }

    pub fn close(&mut self, cause: &Error) {
        for (_, Active { batch, .. }) in std::mem::take(&mut self.active) {
            self.completions.end_one(batch, Err(cause.clone()));
        }
        (self.queue, self.grants) = Default::default();
    }
}
