//! One end of a connection's one-sided access: its inputs, and what each sets off.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use verbus_mempool::user::Span;
use verbus_proto::access::{Op, Refusal};
use verbus_proto::wire::record::Malformed;

use super::exposures::{EXPOSURES_MAX, Exposures};
use super::outgoing::{Body, Outgoing};
use super::transfers::{Transfers, WINDOW};
use super::{Access, Channel, Direction, KEPT, NoChannel, Token, Transfer};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::clock::after;
use crate::stats::{Counter, Row};

/// How many messages one pump sends before other connections get their turn.
const MESSAGES_PER_PUMP: usize = 64;

/// No exposure is added while this many operations wait for the channel.
const BACKED_UP: usize = 2 * EXPOSURES_MAX;

/// Only a peer that asks and does not read makes this many wait.
const QUEUED_MAX: usize = 3 * BACKED_UP;

/// What must wait until the bodies that were offered before it have landed.
enum Deferred {
    /// Such a body, and the address that it goes to.
    Landing(Option<u64>),
    /// The answer to the peer's put.
    Answer(u64, Option<Refusal>),
    /// The end of our transfer.
    Finish(u64, Option<Refusal>),
}

/// One end of a connection's one-sided access.
///
/// Give it the peer's messages, [`pump`](Self::pump) it while it [has output](Self::has_output),
/// and call [`expire`](Self::expire) at its [deadline](Self::deadline). After an error from any of
/// those, end the connection and [`close`](Self::close) it.
pub struct Machine {
    exposures: Exposures,
    transfers: Transfers,
    outgoing: Outgoing,
    deferred: VecDeque<Deferred>,
    revoke_timeout: Duration,
    /// Whether the peer has asked for no more requests or replies.
    is_paused: bool,
    closed: Option<Error>,
    /// Where a handle gathers a batch, kept so that the next allocates nothing.
    pub scratch: Vec<Transfer>,
}

impl Machine {
    /// `row` counts transfers. A revocation waits for the peer for `revoke_timeout`.
    pub fn new(row: Row, revoke_timeout: Duration) -> Self {
        Self {
            exposures: Exposures::new(),
            transfers: Transfers::new(row),
            outgoing: Outgoing::default(),
            deferred: VecDeque::new(),
            revoke_timeout,
            is_paused: false,
            closed: None,
            scratch: Vec::new(),
        }
    }

    /// One whose connection has ended for `cause`.
    pub fn closed(row: Row, cause: Error) -> Self {
        Self {
            closed: Some(cause),
            ..Self::new(row, Duration::ZERO)
        }
    }

    /// Fails once the connection has ended, with the reason.
    pub fn check_open(&self) -> Result<()> {
        self.closed.clone().map_or(Ok(()), Err)
    }

    /// Lets the peer reach `span`, which is writable unless `access` is only for reading.
    pub fn expose(
        &mut self,
        span: Span,
        access: Access,
        channel: &mut dyn Channel,
    ) -> Result<Token> {
        self.check_open()?;
        if self.exposures.len() >= EXPOSURES_MAX || self.outgoing.control.len() >= BACKED_UP {
            let message = format!(
                "a connection takes {EXPOSURES_MAX} exposures, with those whose revocation the \
                 peer has yet to answer; revoke some, or expose fewer and larger spans"
            );
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        Ok((self.exposures).add(span, access, &mut self.outgoing, channel))
    }

    /// Starts revoking an exposure. Its memory is let go when nothing can touch it.
    pub fn revoke(&mut self, token: Token, now: Instant) {
        let deadline = after(now, self.revoke_timeout);
        (self.exposures).revoke(token.key, deadline, &mut self.outgoing);
    }

    /// Queues a batch whose tokens allow it, and returns the id of its completion.
    pub fn start(&mut self, batch: impl ExactSizeIterator<Item = Transfer>) -> Result<u64> {
        self.check_open()?;
        self.transfers.add(batch)
    }

    /// Takes a message of the peer's.
    pub fn receive(
        &mut self,
        mut message: &[u8],
        channel: &mut dyn Channel,
    ) -> Result<(), Malformed> {
        while !message.is_empty() && self.closed.is_none() {
            let (op, data) = Op::read(&mut message)?;
            if let Op::Put { .. } | Op::Data { .. } = op {
                let (span, next) = self.place(op, data.len())?;
                if let Some(span) = span {
                    span.write(0, data);
                    self.count_copied(data.len());
                }
                self.defer(next);
            } else {
                self.handle(op, channel)?;
            }
            self.check_queues()?;
        }
        Ok(())
    }

    /// Takes the head of a body of `len` bytes, and returns where that goes, if anywhere. Call
    /// [`landed`](Self::landed) once for each, in order.
    pub fn offered(&mut self, mut head: &[u8], len: usize) -> Result<Option<Span>, Malformed> {
        if self.closed.is_some() {
            return Ok(None);
        }
        let (op, _) = Op::read(&mut head)?;
        let (span, next) = self.place(op, len)?;
        if let (Op::Put { key, .. }, Some(_)) = (op, &span) {
            self.exposures.note_lent(key);
        }
        (self.deferred).push_back(Deferred::Landing(span.as_ref().map(Span::address)));
        self.defer(next);
        self.check_queues().map(|()| span)
    }

    /// Says that the oldest body that was offered is in place, or has been discarded.
    pub fn landed(&mut self) {
        self.deferred.pop_front();
        self.run_deferred();
    }

    /// Ends a transfer that the device has had.
    pub fn device_done(&mut self, id: u32, outcome: Result<()>) {
        (self.transfers).device_done(id as usize, outcome, &mut self.outgoing);
    }

    /// Where the `len` bytes of data that `op` has go, and what follows once they are there.
    fn place(&mut self, op: Op, len: usize) -> Result<(Option<Span>, Option<Deferred>), Malformed> {
        match op {
            Op::Put {
                id,
                key,
                offset,
                left,
            } if len as u64 <= left => {
                // Each part is checked to the put's end, so the last is refused if any was.
                let reached = self.exposures.reach(key, Direction::Put, offset, left);
                let answer = Deferred::Answer(id, reached.as_ref().err().copied());
                let span = reached.ok().map(|span| span.slice(0..len));
                Ok((span, (len as u64 == left).then_some(answer)))
            }
            Op::Data { id, offset } => {
                let (span, is_last) = self.transfers.data(id, offset, len)?;
                Ok((Some(span), is_last.then_some(Deferred::Finish(id, None))))
            }
            _ => Err(Malformed("bytes that belong to no get or put")),
        }
    }

    fn handle(&mut self, op: Op, channel: &mut dyn Channel) -> Result<(), Malformed> {
        let outgoing = &mut self.outgoing;
        match op {
            Op::Grant(token, device) => self.transfers.grant(token, device)?,
            Op::Revoke { key, nonce } => self.transfers.revoke(key, nonce, outgoing),
            Op::Revoked { key, nonce } => self.exposures.revoked(key, nonce, channel),
            Op::Ask { id, key } => self.answer(id, self.exposures.refusal(key)),
            Op::Get {
                id,
                key,
                offset,
                len,
            } => match self.exposures.reach(key, Direction::Get, offset, len) {
                Ok(span) => outgoing.bodies.push_back(Body::new(id, key, None, span)),
                Err(refusal) => self.answer(id, Some(refusal)),
            },
            Op::Done { id, refusal } => {
                let is_over = self.transfers.done(id, refusal.is_some())?;
                self.defer(is_over.then_some(Deferred::Finish(id, refusal)));
            }
            Op::Pause(is_paused) => self.is_paused = is_paused,
            Op::Put { .. } | Op::Data { .. } => unreachable!("their data is placed"),
        }
        Ok(())
    }

    fn answer(&mut self, id: u64, refusal: Option<Refusal>) {
        self.outgoing.control.push_back(Op::Done { id, refusal });
    }

    fn defer(&mut self, next: Option<Deferred>) {
        self.deferred.extend(next);
        self.run_deferred();
    }

    fn run_deferred(&mut self) {
        loop {
            match self.deferred.front() {
                None | Some(Deferred::Landing(_)) => return,
                Some(&Deferred::Answer(id, refusal)) => self.answer(id, refusal),
                Some(&Deferred::Finish(id, refusal)) => {
                    let outcome = refusal.map_or(Ok(()), |it| Err(it.into()));
                    self.transfers.finish(id as usize, outcome);
                }
            }
            self.deferred.pop_front();
        }
    }

    fn count_copied(&self, len: usize) {
        if len > 0 {
            self.transfers.row.add(Counter::BytesCopied, len as u64);
        }
    }

    fn check_queues(&self) -> Result<(), Malformed> {
        // A window of the peer's gets, and one of our puts.
        let is_bounded = self.outgoing.bodies.len() <= 2 * WINDOW
            && self.outgoing.control.len() + self.deferred.len() <= QUEUED_MAX;
        (is_bounded.then_some(())).ok_or(Malformed("more gets and puts than it may have under way"))
    }

    /// Whether [`pump`](Self::pump) has something to start or to send.
    pub fn has_output(&self) -> bool {
        !self.outgoing.is_empty() || self.transfers.can_start()
    }

    /// Starts transfers and sends messages, a bounded number of each, and returns how many.
    pub fn pump(&mut self, channel: &mut dyn Channel) -> usize {
        let started = self.transfers.start(&mut self.outgoing, channel);
        let mut sent = 0;
        while sent < MESSAGES_PER_PUMP
            && (self.outgoing).send(channel, |key| self.exposures.note_lent(key))
        {
            sent += 1;
        }
        let copied = std::mem::take(&mut self.outgoing.copied);
        self.count_copied(copied);
        started + sent
    }

    /// Whether requests and replies must wait: for a grant or a revocation that they must not
    /// overtake, or because the peer has asked.
    pub fn holds_messages(&self) -> bool {
        self.is_paused || !self.outgoing.control.is_empty()
    }

    /// Whether a transfer or a revocation waits for the peer's next messages.
    pub fn awaits_peer(&self) -> bool {
        self.transfers.unanswered > 0 || self.exposures.is_revoking() || !self.deferred.is_empty()
    }

    /// Asks the peer to stop its requests or replies, or to go on with them.
    pub fn pause_peer(&mut self, is_paused: bool) {
        (self.outgoing.control).extend(self.closed.is_none().then_some(Op::Pause(is_paused)));
    }

    /// When to call [`expire`](Self::expire).
    pub fn deadline(&self) -> Option<Instant> {
        self.exposures.deadline
    }

    /// Ends the revocations that the peer has not answered in time. Fails if only the end of the
    /// connection can free their memory.
    pub fn expire(&mut self, now: Instant, channel: &mut dyn Channel) -> Result<()> {
        let landing = match self.deferred.front() {
            Some(Deferred::Landing(address)) => *address,
            _ => None,
        };
        let busy = [landing, channel.unsent_body().map(Span::address)];
        if self.deadline().is_some_and(|deadline| deadline <= now)
            && self.exposures.expire(now, busy, channel)
        {
            let message = format!(
                "the peer stalled in a transfer for {:?} after its token was revoked; \
                 allow longer with `?liveness=`",
                self.revoke_timeout
            );
            return Err(Error::new(ErrorKind::PeerLost, message));
        }
        Ok(())
    }

    /// Frees the room that its queues have grown by, for a connection that has gone idle.
    pub fn shrink(&mut self) {
        self.outgoing.control.shrink_to(KEPT);
        self.outgoing.bodies.shrink_to(KEPT);
        self.deferred.shrink_to(KEPT);
        self.scratch.shrink_to(KEPT);
        self.exposures.shrink();
        self.transfers.shrink();
    }

    /// Fails every transfer with `cause`, and ends every exposure.
    pub fn close(&mut self, cause: Error, channel: &mut dyn Channel) {
        (self.outgoing, self.deferred, self.is_paused) = Default::default();
        self.exposures.close(channel);
        self.transfers.close(self.closed.get_or_insert(cause));
    }

    /// Closes it, and returns a closed one that has only to send its last answers and revocations.
    pub fn split_off_revocations(&mut self, cause: Error) -> Self {
        let mut rest = Self::closed(self.transfers.row.clone(), cause.clone());
        rest.outgoing.control = std::mem::take(&mut self.outgoing.control);
        self.exposures.announce_end(&mut rest.outgoing);
        self.close(cause, &mut NoChannel);
        rest
    }

    /// Whether a completion waits to be taken.
    pub fn has_completions(&self) -> bool {
        self.transfers.completions.first().is_some()
    }

    /// Takes the oldest completion.
    pub fn next_completion(&mut self) -> Option<(u64, Result<()>)> {
        let id = self.transfers.completions.first()?;
        Some((id, self.take_completion(id)?))
    }

    /// Takes the completion of batch `id`, if it waits.
    pub fn take_completion(&mut self, id: u64) -> Option<Result<()>> {
        self.transfers.completions.take(id)
    }

    /// Whether batch `id` has started and not ended.
    pub fn is_under_way(&self, id: u64) -> bool {
        self.transfers.completions.is_under_way(id)
    }

    /// How many batches have started and not been taken.
    pub fn in_flight(&self) -> usize {
        self.transfers.completions.len()
    }
}

/// Why a remote whose client or server has let go of the connection fails.
pub(crate) fn connection_ended() -> Error {
    let message = "the connection has ended; get a new remote, and new tokens";
    Error::new(ErrorKind::Closed, message)
}
