//! Waiting on several handles at once.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_transport::config::Wait;
use verbus_transport::runtime::notifier::Notifier;
use verbus_transport::session::reactor::{self, Member, Reactor, Ready, Shared};

use crate::{
    Client, Confirmations, Node, Publisher, Relay, Remote, Server, Subscriber, TypedPublisher,
    WaitSet,
};

/// A handle that [`wait_any`] and a [`WaitSet`] take.
///
/// | Handle | Ready when |
/// |---|---|
/// | [`Subscriber`], [`Server`], [`Client`], [`Confirmations`], [`Remote`] | a poll has something to do |
/// | [`Publisher`], [`TypedPublisher`] | the send that was last refused has room |
/// | [`Relay`] | the same, or a flush is due |
/// | [`Node`] | it has events |
/// | [`Region`](crate::Region) | it is free |
/// | [`Signal`] | it is raised |
/// | [`WaitSet`] | one of its handles may be |
pub trait Waitable: sealed::Sealed {}

mod sealed {
    use super::{Member, Reactor, Ready, Wait};

    /// Opaque, so that no inner type becomes part of the interface.
    pub struct Parts<'a>(
        pub(crate) &'a dyn Ready,
        pub(crate) Option<(&'a Reactor, Wait)>,
    );

    /// What a wait set keeps of a handle, or why it cannot be in one.
    pub struct Membership(pub(crate) crate::Result<Member>);

    pub trait Sealed {
        fn parts(&self) -> Parts<'_>;

        fn member(&self) -> Membership;
    }
}

macro_rules! waitable {
    ($($type:ty: $this:ident => $ready:expr, $thread:expr, $member:expr;)+) => {$(
        impl Waitable for $type {}

        impl sealed::Sealed for $type {
            fn parts(&self) -> sealed::Parts<'_> {
                let $this = self;
                sealed::Parts($ready, $thread)
            }

            fn member(&self) -> sealed::Membership {
                let $this = self;
                sealed::Membership($member)
            }
        }
    )+};
}

waitable! {
    Subscriber: this => &this.inner, Some((this.inner.reactor(), this.mode)), Ok(this.inner.member());
    Server: this => &this.inner, Some((this.inner.reactor(), this.mode)), Ok(this.inner.member());
    Client: this => &this.inner, Some((this.inner.reactor(), this.mode)), Ok(this.inner.member());
    Confirmations: this => &this.inputs, this.client().parts().1, Ok(this.inputs.member());
    Publisher: this => &**this.stream, Some((this.stream.reactor(), this.mode)),
        Ok(this.member.get_or_init(|| Shared::new(Rc::clone(&this.stream)).into()).member());
    Relay: this => &**this.inner, Some((this.inner.stream().reactor(), this.mode)), Ok(this.inner.member());
    Node: this => &this.0, Some((this.0.reactor(), this.0.wait_mode())), Ok(this.0.member());
    Remote: this => &*this.0, this.0.reactor(),
        Ok(this.1.get_or_init(|| Shared::new((*this.0).clone()).into()).member());
    Signal: this => &*this.0, None, Ok(Member::of(&this.0));
    WaitSet: _this => &_this.inner, Some((_this.inner.reactor(), _this.mode)), Err(WaitSet::cannot_nest());
}

impl<M> Waitable for crate::Region<M> {}

impl<M> sealed::Sealed for crate::Region<M> {
    fn parts(&self) -> sealed::Parts<'_> {
        sealed::Parts(&self.inner, None)
    }

    fn member(&self) -> sealed::Membership {
        sealed::Membership(self.inner.member())
    }
}

impl<T, C> Waitable for TypedPublisher<T, C> {}

impl<T, C> sealed::Sealed for TypedPublisher<T, C> {
    fn parts(&self) -> sealed::Parts<'_> {
        (**self).parts()
    }

    fn member(&self) -> sealed::Membership {
        (**self).member()
    }
}

/// Waits until any of `handles` is ready, on whatever fabrics they are. Returns false after
/// `timeout`; `Duration::MAX` is for ever.
///
/// It spins if any of their addresses has `?wait=spin`, else yields if any has `?wait=yield`, else
/// sleeps at no cost in CPU.
///
/// Its cost grows with the handles. For more than a few dozen, use a [`WaitSet`].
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
    match threads.min_by_key(|(_, mode)| eagerness(*mode)) {
        Some((reactor, mode)) => reactor.wait(mode, timeout, &Any(handles)),
        None => Reactor::wait_on_this_thread(timeout, &Any(handles)),
    }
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

    fn notifiers(&self, visit: &mut dyn FnMut(&Arc<Notifier>)) {
        self.each().for_each(|handle| handle.notifiers(visit));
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
