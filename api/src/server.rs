//! Answering requests.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use verbus_transport::config::Wait;
use verbus_transport::fork::PerProcess;
use verbus_transport::rpc;
use verbus_transport::session::reactor::Shared;

use crate::{Codec, Payload, Peer, Remote, Result, Schema, SendError, Span, SpanMut};

/// Answers the requests for one service that come to one lane.
///
/// It takes its clients in turn, up to 256 requests of each in a poll, and each one's in order. It
/// stops reading from a client that does not take its replies, or has `?in_flight=` (1,024)
/// requests unanswered, and goes on with the others. A [`Reply`] that you keep counts until it is
/// sent or dropped, even after its caller has given up. Dropping the server delivers the replies
/// that were sent, within `?linger=`.
///
/// A request whose deadline has passed is not handed over. It counts in
/// [`Stats::expired`](crate::Stats::expired), and its client is told.
///
/// ```
/// use std::time::{Duration, Instant};
///
/// let node = verbus::Context::new()?.node("shm://doc-server")?;
/// let mut server = node.server("orders")?;
/// let mut client = node.client("orders")?;
/// client.wait_for_server(Duration::from_secs(5))?;
/// client.request(b"buy 100 ACME", Instant::now() + Duration::from_secs(5))?;
///
/// let mut kept = Vec::new();
/// while kept.is_empty() && server.wait(Duration::from_secs(5)) {
///     server.poll(16, |request, reply| match request.bytes().starts_with(b"buy") {
///         true => kept.push(reply), // to answer when the exchange has
///         false => reply.fail("only buying today"),
///     });
/// }
/// kept.remove(0).send(b"filled")?;
///
/// let answered = client.poll(16, |_id, outcome| assert_eq!(outcome.unwrap().bytes(), b"filled"));
/// assert_eq!(answered, 1);
/// # Ok::<(), verbus::Error>(())
/// ```
pub struct Server {
    pub(crate) inner: PerProcess<Shared<rpc::Server>>,
    pub(crate) mode: Wait,
}

impl Server {
    /// Hands up to `limit` requests to `handle`, and returns how many. Never waits.
    #[inline]
    pub fn poll(&mut self, limit: usize, mut handle: impl FnMut(Payload<'_>, Reply)) -> usize {
        self.poll_while(limit, |request, reply| {
            handle(request, reply);
            true
        })
    }

    /// As [`Server::poll`], but it ends once `handle` returns false. The other requests stay queued.
    #[inline]
    pub fn poll_while(
        &mut self,
        limit: usize,
        mut handle: impl FnMut(Payload<'_>, Reply) -> bool,
    ) -> usize {
        self.inner
            .enter()
            .poll(limit, |schema, bytes, placed, reply| {
                handle(
                    Payload {
                        bytes,
                        schema,
                        placed,
                    },
                    Reply(reply),
                )
            })
    }

    /// As [`Server::poll`], but it ends with `handle`'s first error. The other requests stay queued.
    #[inline]
    pub fn try_poll<E>(
        &mut self,
        limit: usize,
        mut handle: impl FnMut(Payload<'_>, Reply) -> Result<(), E>,
    ) -> Result<usize, E> {
        let mut outcome = Ok(());
        let count = self.poll_while(limit, |request, reply| {
            outcome = handle(request, reply);
            outcome.is_ok()
        });
        outcome.map(|()| count)
    }

    /// Posts memory for a request, as [`Subscriber::receive_into`](crate::Subscriber::receive_into) does.
    pub fn receive_into(&mut self, id: u64, header_len: usize, span: SpanMut) -> Result<()> {
        self.inner.enter().receives.post(id, header_len, span.0)?;
        self.inner.reactor().drive();
        Ok(())
    }

    /// As [`Subscriber::cancel_receives`](crate::Subscriber::cancel_receives).
    pub fn cancel_receives(&mut self) -> usize {
        let inner = self.inner.enter();
        inner.reactor().cancel_receives(&inner.receives)
    }

    /// Waits, as `?wait=` says, until a poll has something to do. Returns false after `timeout`.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.inner.reactor().wait(self.mode, timeout, &self.inner)
    }
}

/// Answers one request, at once or later. Dropping it answers with an error.
///
/// Answering never waits and is never refused for want of room. If the client has gone, the
/// answer goes nowhere.
pub struct Reply(rpc::Reply);

impl Reply {
    /// The client that made the request, as events and statistics name it.
    pub fn peer(&self) -> &Peer {
        self.0.peer()
    }

    /// This end of the client's connection, for gets and puts. It may be kept after the reply.
    pub fn remote(&self) -> Remote {
        Remote::new(self.0.remote())
    }

    /// When the client gives the request up, on this host's clock. Check it before you act on a
    /// request that you have kept.
    ///
    /// Between hosts it errs on the early side, by the link's delay and a margin for drift.
    pub fn deadline(&self) -> Instant {
        self.0.deadline()
    }

    /// Answers with `bytes`. If they are over `?max_message=`, both ends get that error.
    #[inline]
    pub fn send(self, bytes: &[u8]) -> Result<(), SendError> {
        self.0.send(0, bytes.into())
    }

    /// Answers with a copy of `header`, of up to 256 bytes, and then `body` from where it lies.
    pub fn send_from(self, header: &[u8], body: &Span) -> Result<(), SendError> {
        self.0.send(0, rpc::Payload::of(header, &body.0))
    }

    /// Lends the space for an answer of `len` bytes. It may hold earlier answers to this client, so
    /// write all of it. If there is no such space, both ends get the error.
    pub fn loan(self, len: usize) -> Result<ReplyLoan, SendError> {
        self.0.loan(len).map(ReplyLoan)
    }

    /// Answers with a value.
    pub fn send_typed<T, C: Codec<T>>(
        self,
        schema: Schema<T, C>,
        value: &T,
    ) -> Result<(), SendError> {
        schema.with_encoded(value, |bytes| self.0.send(schema.id(), bytes.into()))
    }

    /// Answers with [`CallError::Failed`](crate::CallError::Failed). `reason` is cut to 1,024 bytes.
    pub fn fail(self, reason: &str) {
        self.0.fail(reason);
    }
}

/// The space for one answer: a `[u8]` to fill and send. Dropping it answers with an error.
#[must_use = "a loan that is dropped answers with an error"]
pub struct ReplyLoan(rpc::ReplyLoan);

impl ReplyLoan {
    /// Sends the answer.
    pub fn send(self) {
        self.0.send();
    }
}

impl Deref for ReplyLoan {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.bytes
    }
}

impl DerefMut for ReplyLoan {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0.bytes
    }
}
