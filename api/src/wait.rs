//! Waiting on several handles at once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_transport::config::Wait;
use verbus_transport::session::reactor::{self, Reactor, Ready};

use crate::{
    Client, Confirmations, Node, Publisher, Relay, Remote, Server, Subscriber, TypedPublisher,
};

/// A handle that [`wait_any`] takes.
///
/// | Handle | Ready when |
/// |---|---|
/// | [`Subscriber`], [`Server`], [`Client`], [`Confirmations`], [`Remote`] | a poll has something to do |
/// | [`Publisher`], [`TypedPublisher`] | the send that was last refused has room |
/// | [`Relay`] | the same, or a flush is due |
/// | [`Node`] | it has events |
/// | [`Region`](crate::Region) | it is free |
/// | [`Signal`] | it is raised |
pub trait Waitable: sealed::Sealed {}

mod sealed {
    use super::{Reactor, Ready, Wait};

    /// Opaque, so that no inner type becomes part of the interface.
    pub struct Parts<'a>(
        pub(crate) &'a dyn Ready,
        pub(crate) Option<(&'a Reactor, Wait)>,
    );

    pub trait Sealed {
        fn parts(&self) -> Parts<'_>;
    }
}

macro_rules! waitable {
    ($($type:ty: $this:ident => $ready:expr, $thread:expr;)+) => {$(
        impl Waitable for $type {}

        impl sealed::Sealed for $type {
            fn parts(&self) -> sealed::Parts<'_> {
                let $this = self;
                sealed::Parts($ready, $thread)
            }
        }
    )+};
}

waitable! {
    Subscriber: this => &this.inner, Some((this.inner.reactor(), this.mode));
    Server: this => &this.inner, Some((this.inner.reactor(), this.mode));
    Client: this => &this.inner, Some((this.inner.reactor(), this.mode));
    Confirmations: this => &this.inputs, Some((this.client().inner.reactor(), this.client().mode));
    Publisher: this => &**this.stream, Some((this.stream.reactor(), this.mode));
    Relay: this => &**this.inner, Some((this.inner.stream().reactor(), this.mode));
    Node: this => &this.0, Some((this.0.reactor(), this.0.wait_mode()));
    Remote: this => &*this.0, this.0.reactor();
    Signal: this => &*this.0, None;
}

impl<M> Waitable for crate::Region<M> {}

impl<M> sealed::Sealed for crate::Region<M> {
    fn parts(&self) -> sealed::Parts<'_> {
        sealed::Parts(&self.inner, None)
    }
}

impl<T, C> Waitable for TypedPublisher<T, C> {}

impl<T, C> sealed::Sealed for TypedPublisher<T, C> {
    fn parts(&self) -> sealed::Parts<'_> {
        (**self).parts()
    }
}

/// Waits until any of `handles` is ready, on whatever fabrics they are. Returns false after
/// `timeout`; `Duration::MAX` is for ever.
///
/// It spins if any of their addresses has `?wait=spin`, else yields if any has `?wait=yield`, else
/// sleeps at no cost in CPU.
///
/// # Panics
/// If `handles` holds nothing but signals. Add the node that made one.
///
/// ```
/// use std::time::Duration;
///
/// let context = verbus::Context::new()?;
/// let (local, remote) = (context.node("shm://doc-wait")?, context.node("tcp://127.0.0.1:0")?);
/// let (feed, orders) = (local.subscriber(">")?, remote.server("orders")?);
///
/// let stop = local.signal();
/// let theirs = stop.clone();
/// std::thread::spawn(move || theirs.raise());
/// assert!(verbus::wait_any(&[&feed, &orders, &stop], Duration::from_secs(5)));
/// assert!(stop.take());
/// # Ok::<(), verbus::Error>(())
/// ```
pub fn wait_any(handles: &[&dyn Waitable], timeout: Duration) -> bool {
    let threads = handles.iter().filter_map(|handle| handle.parts().1);
    let eagerness = |mode: Wait| {
        [Wait::Spin, Wait::Yield]
            .iter()
            .position(|eager| *eager == mode)
            .unwrap_or(2)
    };
    let (reactor, mode) = threads
        .min_by_key(|(_, mode)| eagerness(*mode))
        .expect("wait_any needs a node or an endpoint");
    reactor.wait(mode, timeout, &Any(handles))
}

pub(crate) struct Any<'a>(pub &'a [&'a dyn Waitable]);

impl Any<'_> {
    fn each(&self) -> impl Iterator<Item = &dyn Ready> {
        self.0.iter().map(|handle| handle.parts().0)
    }
}

impl Ready for Any<'_> {
    fn is_ready(&self) -> bool {
        self.each().any(Ready::is_ready)
    }

    fn request_wake(&self, on: bool) -> bool {
        self.each()
            .fold(false, |is_news, handle| handle.request_wake(on) | is_news)
    }

    fn ready_at(&self) -> Option<Instant> {
        self.each().filter_map(Ready::ready_at).min()
    }
}

/// A flag with which any thread ends a [`wait_any`] on the thread that made it.
#[derive(Debug, Clone)]
pub struct Signal(pub(crate) Arc<reactor::Signal>);

impl Signal {
    /// Raises the flag, which stays up until it is taken. Safe in a signal handler.
    pub fn raise(&self) {
        self.0.raise();
    }

    /// Lowers the flag, and returns whether it was up.
    pub fn take(&self) -> bool {
        self.0.take()
    }
}
