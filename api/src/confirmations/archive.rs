//! Asking one archive about each tracked stream in turn.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_proto::history::SERVICE;
use verbus_proto::history::wire::{Digest, Request, Stored};
use verbus_proto::wire::sequence::is_before;
use verbus_transport::runtime::notifier::Notifier;
use verbus_transport::session::reactor::Ready;

use crate::{CallError, Client, Context, Error, ErrorKind, Position, RequestId, Result, StreamId};

/// How many streams an archive is asked about at once.
const ASKED_MAX: usize = 16;

/// How long it holds a request that it has no news for: alone, and while other streams wait.
const HOLD: Duration = Duration::from_secs(1);
const HOLD_IN_TURNS: Duration = Duration::from_millis(5);

/// How much later than that an answer may come, and the pause after a failure.
const PATIENCE: Duration = Duration::from_secs(4);
const RETRY_AFTER: Duration = Duration::from_millis(50);

/// A refusal is believed once it has lasted this long, since a dying RDMA listener refuses too.
const REFUSAL_MIN: Duration = Duration::from_secs(1);

pub(super) struct Archive {
    pub address: String,
    pub client: Client,
    /// Why the last request failed, if it did.
    pub failure: Option<Error>,
    /// Since when every request has been refused.
    refused_since: Option<Instant>,
    /// A stream is in one of these, unless it waits for its gap here to be passed, or for
    /// a message to compare.
    due: VecDeque<StreamId>,
    asked: Vec<(RequestId, Position)>,
    retry_at: Option<Instant>,
}

impl Archive {
    pub fn dial(context: &Context, address: &str) -> Result<Self> {
        let node = context.node(address)?;
        Ok(Self {
            client: node.client(SERVICE)?,
            address: node.address(),
            failure: None,
            refused_since: None,
            due: VecDeque::new(),
            asked: Vec::with_capacity(ASKED_MAX),
            retry_at: None,
        })
    }

    pub fn add(&mut self, stream: StreamId) {
        self.due.push_back(stream);
    }

    pub fn remove(&mut self, stream: StreamId) {
        self.due.retain(|it| *it != stream);
        if let Some(index) = self.asked.iter().position(|it| it.1.stream == stream) {
            self.client.cancel(self.asked.swap_remove(index).0);
        }
    }

    /// Sends the requests that are due. `next` gives the first number that is not known to be here,
    /// and whether digests are wanted.
    #[inline]
    pub fn ask(&mut self, next: impl Fn(StreamId) -> (u64, bool)) {
        while self.asked.len() < ASKED_MAX
            && let Some(&stream) = self.due.front()
        {
            let now = Instant::now();
            if self.retry_at.is_some_and(|time| now < time) {
                return;
            }
            let is_crowded = self.asked.len() + self.due.len() > ASKED_MAX;
            let hold = if is_crowded { HOLD_IN_TURNS } else { HOLD };
            let (sequence, has_digests) = next(stream);
            let request = Request::Stored {
                from: (stream.get(), sequence),
                until: sequence.wrapping_add(1),
                wait_ms: hold.as_millis() as u32,
                has_digests,
            };
            match self
                .client
                .request(&request.encode(), now + hold + PATIENCE)
            {
                Ok(id) => {
                    self.asked.push((id, Position { stream, sequence }));
                    self.due.pop_front();
                    self.retry_at = None;
                }
                Err(cause) => self.fail(Error::from(cause).at(&self.address)),
            }
        }
    }

    fn fail(&mut self, cause: Error) {
        let now = Instant::now();
        self.refused_since = cause
            .is_refusal()
            .then(|| self.refused_since.unwrap_or(now));
        (self.failure, self.retry_at) = (Some(cause), Some(now + RETRY_AFTER));
    }

    /// Why it will not confirm anything, if that has lasted.
    pub fn refusal(&self) -> Option<&Error> {
        let has_lasted = self
            .refused_since
            .is_some_and(|it| it.elapsed() >= REFUSAL_MIN);
        self.failure.as_ref().filter(|_| has_lasted)
    }

    /// The next answer, with the position that it is about. Its stream must be added again.
    #[inline]
    pub fn answer(&mut self) -> Option<(Position, Stored, Vec<Digest>)> {
        let mut ended = None;
        self.client.poll(1, |id, outcome| {
            let decode = |bytes: &[u8]| {
                (!bytes.is_empty()).then(|| {
                    Stored::decode(bytes).map(|(stored, digests)| (stored, digests.to_vec()))
                })
            };
            ended = Some((id, outcome.map(|reply| decode(reply.bytes()))));
        });
        let (id, outcome) = ended?;
        let index = self.asked.iter().position(|it| it.0 == id)?;
        let (_, from) = self.asked.swap_remove(index);
        let is_sound =
            |it: &Stored| !is_before(it.next, from.sequence) && !is_before(it.gap_end, it.next);
        let cause = match outcome {
            Ok(Some(Ok((stored, digests)))) if is_sound(&stored) => {
                (self.failure, self.refused_since) = (None, None);
                return Some((from, stored, digests));
            }
            Ok(None) => {
                let message = format!(
                    "stream {} comes to this archive through a relay with patterns, so it cannot \
                     confirm it; archive the whole stream",
                    from.stream
                );
                Error::new(ErrorKind::Refused, message).at(&self.address)
            }
            Ok(_) => {
                let message = "its answer makes no sense; use one release at both ends";
                Error::new(ErrorKind::Protocol, message).at(&self.address)
            }
            Err(CallError::NeverSent(cause) | CallError::OutcomeUnknown(cause)) => cause,
            Err(other) => Error::new(ErrorKind::Io, other.to_string()).at(&self.address),
        };
        self.fail(cause);
        self.add(from.stream);
        None
    }
}

impl Ready for Archive {
    fn is_ready(&self) -> bool {
        self.client.inner.is_ready()
    }

    fn request_wake(&self, on: bool) -> bool {
        self.client.inner.request_wake(on)
    }

    fn ready_at(&self) -> Option<Instant> {
        let retry_at = self.retry_at.filter(|_| !self.due.is_empty());
        self.client
            .inner
            .ready_at()
            .into_iter()
            .chain(retry_at)
            .min()
    }

    fn notifiers(&self, visit: &mut dyn FnMut(&Arc<Notifier>)) {
        self.client.inner.notifiers(visit);
    }

    fn park(&self) -> bool {
        self.client.inner.park()
    }
}
