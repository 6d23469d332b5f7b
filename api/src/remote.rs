//! One-sided access to a peer's memory.

use std::cell::OnceCell;
use std::time::Duration;

use verbus_transport::access::{self, Direction};
use verbus_transport::fork::{Checked, PerProcess};
use verbus_transport::rpc;
use verbus_transport::session::reactor::Shared;

use crate::{Access, Result, Span, SpanMut};

/// One end of a connection between a client and a server, through which each can read and write
/// the memory that the other exposes.
///
/// It comes from [`Client::remote`](crate::Client::remote) or
/// [`Reply::remote`](crate::Reply::remote). All remotes of a connection share its completions, and
/// none keeps it open. When it ends, its transfers fail and its tokens stop working.
///
/// Transfers are not ordered, among themselves or with messages. The owner of the memory need not
/// call verbus while they run.
///
/// ```
/// use std::time::Duration;
/// use verbus::{Context, Lanes, Token};
///
/// const TIMEOUT: Duration = Duration::from_secs(5);
///
/// let context = Context::new()?;
/// let server = Lanes::new(1).serve(&context, "tcp://127.0.0.1:0", "sum", |_lane| {
///     let mut terms = Context::new().unwrap().register(vec![0_u8; 1000]);
///     move |request, reply| {
///         let (remote, token) = (reply.remote(), Token::from_bytes(request.bytes()).unwrap());
///         let id = remote.get(token, 0, terms.span_mut(..).unwrap()).unwrap();
///         remote.wait_for(id, TIMEOUT).unwrap();
///         let sum: u32 = terms.get().unwrap().iter().map(|term| u32::from(*term)).sum();
///         reply.send(&sum.to_le_bytes()).unwrap();
///     }
/// })?;
/// let mut client = context.node(server.address())?.client("sum")?;
/// client.wait_for_server(TIMEOUT)?;
///
/// let terms = context.register(vec![2_u8; 1000]);
/// let exposure = client.remote()?.expose(terms.span(..)?)?;
/// let sum = client.call(&exposure.token().to_bytes(), TIMEOUT)?;
/// assert_eq!(sum.bytes(), 2000_u32.to_le_bytes());
/// exposure.revoke();
/// assert!(terms.wait(TIMEOUT));
/// # Ok::<(), verbus::Error>(())
/// ```
pub struct Remote(
    pub(crate) Checked<rpc::Remote>,
    /// What wait sets keep. It is made on demand, so that taking a remote does not allocate.
    pub(crate) OnceCell<PerProcess<Shared<rpc::Remote>>>,
);

impl Clone for Remote {
    fn clone(&self) -> Self {
        Self::new(rpc::Remote::clone(&self.0))
    }
}

impl Remote {
    pub(crate) fn new(inner: rpc::Remote) -> Self {
        Self(inner.into(), OnceCell::new())
    }

    /// Lets the peer `get` from `span`, until the exposure is revoked or dropped.
    pub fn expose(&self, span: Span) -> Result<Exposure> {
        let exposure = self.0.expose(span.0, Access::Read)?;
        Ok(Exposure(exposure.into()))
    }

    /// Lets the peer use `span` as `access` says, until the exposure is revoked or dropped.
    pub fn expose_mut(&self, span: SpanMut, access: Access) -> Result<Exposure> {
        let exposure = self.0.expose(span.0, access)?;
        Ok(Exposure(exposure.into()))
    }

    /// Starts filling `into` from the peer's memory, `offset` bytes into the token's. Never waits.
    pub fn get(&self, token: Token, offset: usize, into: SpanMut) -> Result<TransferId> {
        (self.0.start(Transfer::get(token, offset, into).0)).map(TransferId)
    }

    /// Starts copying `from` into the peer's memory, `offset` bytes into the token's. Never waits.
    /// Its completion means that the bytes are there.
    pub fn put(&self, token: Token, offset: usize, from: impl AnySpan) -> Result<TransferId> {
        (self.0.start(Transfer::put(token, offset, from).0)).map(TransferId)
    }

    /// Starts all of `transfers`, or after an error none. They have one completion, when the last
    /// has ended, with the first error among them.
    pub fn batch(&self, transfers: impl IntoIterator<Item = Transfer>) -> Result<TransferId> {
        let transfers = transfers.into_iter().map(|transfer| transfer.0);
        self.0.start_batch(transfers).map(TransferId)
    }

    /// Hands up to `limit` completions to `handle`, and returns how many. Never waits.
    ///
    /// A transfer that succeeded has let go of its span. One that failed may have moved some bytes.
    pub fn poll(&self, limit: usize, mut handle: impl FnMut(TransferId, Result<()>)) -> usize {
        (self.0).poll(limit, |id, outcome| handle(TransferId(id), outcome))
    }

    /// Waits, as `?wait=` says, until a poll has a completion. Returns false after `timeout`.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.0.wait(timeout, &*self.0)
    }

    /// Waits for one completion and takes it. The others are kept for [`Remote::poll`].
    ///
    /// After `timeout` it fails with [`TimedOut`](crate::ErrorKind::TimedOut), and the transfer
    /// goes on.
    pub fn wait_for(&self, id: TransferId, timeout: Duration) -> Result<()> {
        self.0.wait_for(id.0, timeout)
    }

    /// How many transfers and batches have started, and have not had their completion taken.
    pub fn in_flight(&self) -> usize {
        self.0.in_flight()
    }

    /// False once the connection is known to have ended. A client's next connection needs a new
    /// remote, and new tokens.
    pub fn is_connected(&self) -> bool {
        self.0.is_connected()
    }
}

/// Memory that one peer may reach. Dropping it revokes that.
#[must_use = "dropping an exposure revokes its token"]
pub struct Exposure(PerProcess<rpc::Exposure>);

impl Exposure {
    /// What the peer needs to reach the memory.
    pub fn token(&self) -> Token {
        Token(self.0.token())
    }

    /// Ends the peer's access, without waiting. The [`Region`](crate::Region) is free once nothing
    /// can touch it, so wait on that.
    ///
    /// The token fails from then on, and as soon as the peer has a message that was sent after
    /// this call. A transfer that is under way either completes or fails.
    pub fn revoke(self) {}
}

/// Names exposed memory. It works only at the other end of the connection that it was made on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Token(access::Token);

impl Token {
    /// The length of a token's bytes.
    pub const LEN: usize = access::Token::LEN;

    /// The bytes to send to the peer, in a message or in any other way.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        self.0.encode()
    }

    /// Reads exactly the bytes of [`Token::to_bytes`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        access::Token::decode(bytes).map(Self)
    }

    /// How many bytes are exposed.
    pub fn len(&self) -> usize {
        self.0.len as usize
    }

    /// Whether none are.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// What its holder may do.
    pub fn access(&self) -> Access {
        self.0.access
    }
}

/// One get or put of a [batch](Remote::batch).
pub struct Transfer(access::Transfer);

impl Transfer {
    /// As [`Remote::get`].
    pub fn get(token: Token, offset: usize, into: SpanMut) -> Self {
        Self::new(Direction::Get, token, offset, into)
    }

    /// As [`Remote::put`].
    pub fn put(token: Token, offset: usize, from: impl AnySpan) -> Self {
        Self::new(Direction::Put, token, offset, from)
    }

    fn new(direction: Direction, token: Token, offset: usize, local: impl AnySpan) -> Self {
        Self(access::Transfer {
            direction,
            token: token.0,
            offset: offset as u64,
            local: local.into_inner().0,
        })
    }
}

/// A [`Span`] or a [`SpanMut`]. A put takes either, so that a region which is being written, such as
/// a grid with exposed edges, can also be sent from.
pub trait AnySpan: sealed::Sealed {}

impl AnySpan for Span {}
impl AnySpan for SpanMut {}

mod sealed {
    use verbus_transport::endpoint::region;

    /// Opaque, so that no inner type becomes part of the interface.
    pub struct Inner(pub(crate) region::Span);

    pub trait Sealed {
        fn into_inner(self) -> Inner;
    }

    impl Sealed for crate::Span {
        fn into_inner(self) -> Inner {
            Inner(self.0)
        }
    }

    impl Sealed for crate::SpanMut {
        fn into_inner(self) -> Inner {
            Inner(self.0)
        }
    }
}

/// Names a transfer or a batch among those of its connection. It converts to a number, and back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TransferId(u64);

impl From<TransferId> for u64 {
    fn from(id: TransferId) -> Self {
        id.0
    }
}

impl From<u64> for TransferId {
    fn from(number: u64) -> Self {
        Self(number)
    }
}
