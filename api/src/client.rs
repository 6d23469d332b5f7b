//! Sending requests.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use verbus_transport::config::Wait;
use verbus_transport::fork::PerProcess;
use verbus_transport::rpc::{self, LaneChoice};
use verbus_transport::runtime::clock::after;
use verbus_transport::session::reactor::Shared;

use crate::{
    CallError, Codec, Error, OwnedPayload, Payload, Remote, Result, Schema, SendError, Span,
    SpanMut,
};

/// Names a request among those of its client. It converts to a number, and back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RequestId(u64);

impl From<RequestId> for u64 {
    fn from(id: RequestId) -> Self {
        id.0
    }
}

impl From<u64> for RequestId {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

/// Sends requests to one service, and sees each to exactly one end: a reply, or a [`CallError`].
///
/// Requests go to the server's lanes in turn, or by [key](Client::set_key), and keep their order
/// on each lane. One made while its lane is not connected waits for it, until its deadline.
/// Nothing is ever sent twice, and a server is not handed a request after its deadline.
///
/// With a list of addresses it uses the first server that is alive, or with `?pick=spread` the least
/// busy. Under `?answer=`, a server that does not poll for that long counts as lost.
///
/// ```
/// use std::time::{Duration, Instant};
/// use verbus::{Bincode, CallError, Context, Lanes, Schema};
///
/// const SUM: Schema<Vec<u32>, Bincode> = Schema::new("sum.v1");
/// const TOTAL: Schema<u32, Bincode> = Schema::new("total.v1");
///
/// let context = Context::new()?;
/// let server = Lanes::new(1).serve(&context, "shm://doc-client", "sum", |_lane| {
///     |request, reply| match request.decode(SUM) {
///         Ok(terms) => reply.send_typed(TOTAL, &terms.iter().sum()).unwrap(),
///         Err(cause) => reply.fail(&cause.to_string()),
///     }
/// })?;
/// let mut client = context.node(server.address())?.client("sum")?;
/// let timeout = Duration::from_secs(5);
///
/// // One at a time:
/// assert_eq!(client.call_typed(SUM, &vec![1, 2], timeout)?.decode(TOTAL)?, 3);
/// assert!(matches!(client.call(b"not a sum", timeout), Err(CallError::Failed(_))));
///
/// // Or many in flight:
/// let wanted = client.request_typed(SUM, &vec![3, 4], Instant::now() + timeout)?;
/// let unwanted = client.request_typed(SUM, &vec![5], Instant::now() + timeout)?;
/// client.cancel(unwanted);
/// while client.in_flight() > 0 {
///     client.wait(timeout);
///     client.poll(16, |id, outcome| {
///         assert_eq!((id, outcome.unwrap().decode(TOTAL).unwrap()), (wanted, 7));
///     });
/// }
/// # Ok::<(), verbus::Error>(())
/// ```
pub struct Client {
    pub(crate) inner: PerProcess<Shared<rpc::Client>>,
    pub(crate) mode: Wait,
    pub(crate) choice: LaneChoice,
}

impl Client {
    pub(crate) fn new(inner: rpc::Client, mode: Wait) -> Self {
        Self {
            inner: Shared::new(inner).into(),
            mode,
            choice: LaneChoice::Any,
        }
    }

    /// Sends a request, whose end comes from [`Client::poll`] by about `deadline`. Never waits.
    ///
    /// It is back-pressured when `?in_flight=` (1,024) requests have not ended, or the server is
    /// behind. Poll, then try again.
    #[inline]
    pub fn request(&mut self, bytes: &[u8], deadline: Instant) -> Result<RequestId, SendError> {
        self.inner
            .enter()
            .request(self.choice, 0, bytes.into(), deadline)
            .map(RequestId)
    }

    /// The same, with a value.
    pub fn request_typed<T, C: Codec<T>>(
        &mut self,
        schema: Schema<T, C>,
        value: &T,
        deadline: Instant,
    ) -> Result<RequestId, SendError> {
        schema.with_encoded(value, |bytes| {
            self.inner
                .enter()
                .request(self.choice, schema.id(), bytes.into(), deadline)
                .map(RequestId)
        })
    }

    /// The same, with a copy of `header`, of up to 256 bytes, and then `body` from where it lies.
    pub fn request_from(
        &mut self,
        header: &[u8],
        body: &Span,
        deadline: Instant,
    ) -> Result<RequestId, SendError> {
        let payload = rpc::Payload::of(header, &body.0);
        (self
            .inner
            .enter()
            .request(self.choice, 0, payload, deadline))
        .map(RequestId)
    }

    /// Lends the space for a request of `len` bytes, unless that would be back-pressured. It may hold
    /// earlier requests of this client, so write all of it.
    pub fn loan(&mut self, len: usize, deadline: Instant) -> Result<RequestLoan<'_>, SendError> {
        rpc::Client::loan(self.inner.enter(), self.choice, len, deadline).map(RequestLoan)
    }

    /// Sends a request and waits for its end. The ends of others are kept for [`Client::poll`].
    /// It allocates the reply, which [`Client::request`] does not.
    pub fn call(&mut self, bytes: &[u8], timeout: Duration) -> Result<OwnedPayload, CallError> {
        self.call_as(0, bytes.into(), timeout)
    }

    /// The same, with a header and a span as for [`Client::request_from`].
    pub fn call_from(
        &mut self,
        header: &[u8],
        body: &Span,
        timeout: Duration,
    ) -> Result<OwnedPayload, CallError> {
        self.call_as(0, rpc::Payload::of(header, &body.0), timeout)
    }

    /// The same, with a value.
    pub fn call_typed<T, C: Codec<T>>(
        &mut self,
        schema: Schema<T, C>,
        value: &T,
        timeout: Duration,
    ) -> Result<OwnedPayload, CallError> {
        let called = schema.with_encoded(value, |bytes| {
            Ok(self.call_as(schema.id(), bytes.into(), timeout))
        });
        called.map_err(|cause| CallError::NeverSent(Error::from(cause)))?
    }

    fn call_as(
        &mut self,
        schema: u32,
        payload: rpc::Payload<'_>,
        timeout: Duration,
    ) -> Result<OwnedPayload, CallError> {
        let (schema, bytes, placed) = self.inner.enter().call(
            self.choice,
            schema,
            payload,
            after(Instant::now(), timeout),
        )?;
        let bytes = &bytes;
        OwnedPayload::of_reply(Payload {
            bytes,
            schema,
            placed,
        })
    }

    /// Sends the following requests to lane `key % lanes`, or with `None` to each connected lane
    /// in turn, as at first. Requests with one key, such as an account, stay in order.
    #[inline]
    pub fn set_key(&mut self, key: Option<u64>) -> &mut Self {
        self.choice = key.map_or(LaneChoice::Any, LaneChoice::Key);
        self
    }

    /// This end of the connection that the next request would take, for gets and puts. Never waits.
    ///
    /// It fails until that is connected, so call [`Client::wait_for_server`] first. With several
    /// lanes, or `?pick=spread`, it needs a [key](Client::set_key).
    pub fn remote(&mut self) -> Result<Remote> {
        self.inner.enter().remote(self.choice).map(Remote::new)
    }

    /// Hands the ends of up to `limit` requests to `handle`, and returns how many. Never waits.
    #[inline]
    pub fn poll(
        &mut self,
        limit: usize,
        mut handle: impl FnMut(RequestId, Result<Payload<'_>, CallError>),
    ) -> usize {
        self.poll_while(limit, |id, outcome| {
            handle(id, outcome);
            true
        })
    }

    /// As [`Client::poll`], but it ends once `handle` returns false. The other ends stay queued.
    #[inline]
    pub fn poll_while(
        &mut self,
        limit: usize,
        mut handle: impl FnMut(RequestId, Result<Payload<'_>, CallError>) -> bool,
    ) -> usize {
        self.inner.enter().poll(limit, |id, outcome| {
            handle(
                RequestId(id),
                outcome.map(|(schema, bytes, placed)| Payload {
                    bytes,
                    schema,
                    placed,
                }),
            )
        })
    }

    /// As [`Client::poll`], but it ends with `handle`'s first error. The other ends stay queued.
    #[inline]
    pub fn try_poll<E>(
        &mut self,
        limit: usize,
        mut handle: impl FnMut(RequestId, Result<Payload<'_>, CallError>) -> Result<(), E>,
    ) -> Result<usize, E> {
        let mut handled = Ok(());
        let count = self.poll_while(limit, |id, outcome| {
            handled = handle(id, outcome);
            handled.is_ok()
        });
        handled.map(|()| count)
    }

    /// Ends a request here, so that no poll reports it, and returns whether it had yet to end.
    /// The server may act on it all the same, and its reply is then dropped and counted.
    pub fn cancel(&mut self, id: RequestId) -> bool {
        self.inner.enter().cancel(id.0)
    }

    /// How many requests have not ended.
    pub fn in_flight(&self) -> usize {
        self.inner.in_flight()
    }

    /// Posts memory for a reply, as [`Subscriber::receive_into`](crate::Subscriber::receive_into) does.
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

    /// Waits, as `?wait=` says, until a poll has something to do or a refused request has room.
    /// Returns false after `timeout`.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.inner.reactor().wait(self.mode, timeout, &self.inner)
    }

    /// Waits until every lane of the server is connected, and returns how many there are. Fails
    /// at once if the server refuses this client or lacks the service.
    ///
    /// On a list one such server is enough, and it fails at once only if all refuse.
    pub fn wait_for_server(&mut self, timeout: Duration) -> Result<usize> {
        self.inner
            .enter()
            .wait_for_server(after(Instant::now(), timeout))
    }
}

/// The space for one request: a `[u8]` to fill and send. Dropping it sends nothing.
#[must_use = "a loan that is dropped sends nothing"]
pub struct RequestLoan<'a>(rpc::RequestLoan<'a>);

impl RequestLoan<'_> {
    /// Sends the request, whose end comes from [`Client::poll`].
    pub fn send(self) -> RequestId {
        RequestId(self.0.send())
    }
}

impl Deref for RequestLoan<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.bytes
    }
}

impl DerefMut for RequestLoan<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0.bytes
    }
}
