//! Low-latency pub/sub and request/reply over RDMA, shared memory and kernel sockets.
//!
//! ```
//! use std::time::Duration;
//! use verbus::{Context, Item};
//!
//! let node = Context::new()?.node("shm://doc-first")?; // or "rdma://HOST:PORT"
//! let mut quotes = node.publisher("md.eq.ACME")?;
//! let mut feed = node.subscriber("md.eq.*")?;
//! quotes.wait_for_subscribers(1, Duration::from_secs(5))?;
//!
//! quotes.send(b"101.25")?;
//! let mut heard = Vec::new();
//! while heard.is_empty() && feed.wait(Duration::from_secs(5)) {
//!     feed.poll(64, |item| match item {
//!         Item::Message(message) => heard = message.bytes().to_vec(),
//!         other => eprintln!("{other:?}"),
//!     });
//! }
//! assert_eq!(heard, b"101.25");
//! # Ok::<(), verbus::Error>(())
//! ```
//!
//! # The model
//!
//! - A [`Node`] is one thread's use of one address. It makes [`Publisher`]s, [`Subscriber`]s,
//!   [`Server`]s and [`Client`]s, which all stay on that thread. The address alone picks the
//!   fabric and its tuning.
//! - Publishers and servers listen; subscribers and clients dial and redial. Start order is free.
//! - Sending never blocks, and success means accepted, not delivered. What is accepted arrives
//!   once and in order, or inside a [`Gap`] that counts it.
//! - Receiving is a `poll` with a callback, which returns how much it handled. Spin on it, or call
//!   `wait` between polls; [`wait_any`] waits on several handles, and a [`WaitSet`] on thousands.
//!   A [`Doorbell`] does that in
//!   your own event loop, and with the feature `tokio` there are `Async` and `AsyncClient`.
//! - A network is driven by these calls. When a thread makes none for about 20 ms, a progress
//!   thread takes over until it returns, so a busy application is never taken for a dead one.

#![forbid(unsafe_code)]

#[cfg(feature = "tokio")]
mod asynchronous;
mod client;
mod codec;
mod confirmations;
mod context;
pub mod devices;
mod doorbell;
mod item;
mod lanes;
mod node;
mod owned;
mod pattern;
mod payload;
mod publisher;
mod region;
mod relay;
mod remote;
mod server;
mod subscriber;
mod wait;
mod wait_set;

/// The crate whose `Pod` trait marks the types that [`Plain`] carries.
pub use bytemuck;
pub use verbus_transport::access::Access;
pub use verbus_transport::endpoint::Placed;
pub use verbus_transport::endpoint::history::{Checkpoint, History, Start};
pub use verbus_transport::error::{CallError, Error, ErrorKind, Result, SendError};
pub use verbus_transport::events::{Event, LostSubscriber, Peer, Position, Role, StreamId};
pub use verbus_transport::runtime::monitor::{ProcessStats, host_stats};
pub use verbus_transport::stats::Stats;

#[cfg(feature = "tokio")]
pub use asynchronous::{Async, AsyncClient};
pub use client::{Client, RequestId, RequestLoan};
pub use codec::{Bincode, Codec, Plain, Schema};
pub use confirmations::Confirmations;
pub use context::{Context, NodeOptions};
pub use doorbell::Doorbell;
pub use item::{Gap, Item, Message};
pub use lanes::{Lanes, RunningLanes, pin_to_cpu};
pub use node::Node;
pub use owned::{OwnedItem, OwnedMessage, OwnedPayload};
pub use pattern::Pattern;
pub use payload::Payload;
pub use publisher::{Batch, Loan, Publisher, TypedPublisher};
pub use region::{Region, Span, SpanMut};
pub use relay::Relay;
pub use remote::{AnySpan, Exposure, Remote, Token, Transfer, TransferId};
pub use server::{Reply, ReplyLoan, Server};
pub use subscriber::Subscriber;
pub use wait::{Signal, Waitable, wait_any};
pub use wait_set::WaitSet;

/// Gives handles a `Debug` that names the type, since their insides are not for reading.
macro_rules! opaque_debug {
    ($($name:ident $(<$lifetime:lifetime>)?),+) => {$(
        impl std::fmt::Debug for $name $(<$lifetime>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )+};
}

opaque_debug!(
    Batch,
    Client,
    Confirmations,
    Context,
    Lanes,
    Loan<'_>,
    Node,
    NodeOptions,
    Publisher,
    WaitSet
);
#[cfg(feature = "tokio")]
opaque_debug!(AsyncClient);
opaque_debug!(ReplyLoan, RequestLoan<'_>);
opaque_debug!(Doorbell, Relay, Reply, RunningLanes, Server, Subscriber);
opaque_debug!(Exposure, Remote, Transfer);
