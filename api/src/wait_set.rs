//! Waiting on many handles, and learning which are ready.

use std::rc::Rc;
use std::time::Duration;

use verbus_transport::config::Wait;
use verbus_transport::fork::Checked;
use verbus_transport::session::reactor;

use crate::{Error, ErrorKind, Result, Waitable};

/// Any number of one thread's handles, each under a key of yours. A wait says which are ready, as
/// [`Waitable`] defines it, at a cost that follows those and not the total.
///
/// It borrows nothing. Poll and move your handles as usual, and one that is dropped leaves the
/// set. It is level-triggered: a key comes again for as long as its handle is ready. So add a
/// [`Publisher`](crate::Publisher) only while it has a refused send.
///
/// The set is itself a [`Waitable`], so a [`Doorbell`](crate::Doorbell) or an `Async` can wait for
/// it at the same cost. A wait of zero then gives the keys.
///
/// ```
/// use std::time::Duration;
///
/// let node = verbus::Context::new()?.node("shm://doc-wait-set")?;
/// let mut feeds = [node.subscriber("bids")?, node.subscriber("asks")?];
/// let mut set = node.wait_set();
/// for (key, feed) in (0..).zip(&feeds) {
///     set.add(feed, key)?;
/// }
/// node.publisher("asks")?.send(b"101.25")?;
///
/// let mut heard = None;
/// while heard.is_none() {
///     for &key in set.wait(Duration::from_secs(5)) {
///         feeds[key as usize].poll(64, |_item| heard = Some(key));
///     }
/// }
/// assert_eq!(heard, Some(1));
/// # Ok::<(), verbus::Error>(())
/// ```
pub struct WaitSet {
    pub(crate) inner: Checked<Rc<reactor::WaitSet>>,
    pub(crate) mode: Wait,
    keys: Vec<u64>,
}

impl WaitSet {
    pub(crate) fn new(inner: Rc<reactor::WaitSet>, mode: Wait) -> Self {
        Self {
            inner: inner.into(),
            mode,
            keys: Vec::new(),
        }
    }

    pub(crate) fn cannot_nest() -> Error {
        let message = "a wait set cannot hold a wait set; add its handles, or use `wait_any`";
        Error::new(ErrorKind::Invalid, message)
    }

    /// Adds a handle, which may be in other sets too. Fails if another handle has `key`, and for a
    /// wait set or another thread's [`Signal`](crate::Signal).
    pub fn add(&mut self, handle: &dyn Waitable, key: u64) -> Result<()> {
        self.inner.add(handle.member().0?, key)
    }

    /// Takes out the handle that has `key`, and returns whether there was one.
    pub fn remove(&mut self, key: u64) -> bool {
        self.inner.remove(key)
    }

    /// How many handles it has.
    pub fn len(&self) -> usize {
        self.inner.count()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Waits until some handles are ready, and returns their keys in no particular order. There
    /// are none after `timeout`; `Duration::MAX` is for ever.
    ///
    /// Called from a handle's own callback, it leaves that handle out.
    pub fn wait(&mut self, timeout: Duration) -> &[u64] {
        self.inner.wait(self.mode, timeout, &mut self.keys);
        &self.keys
    }
}
