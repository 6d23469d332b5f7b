//! The application's handles for one-sided access on one connection.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_mempool::user::Span;

use crate::access::{Access, Channel, Driver, Machine};
use crate::access::{TRANSFERS_MAX, Token, Transfer};
use crate::config::Wait;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::notifier::Notifier;
use crate::session::reactor::{Reactor, Ready};

/// One end of a connection between a client and a server.
#[derive(Clone)]
pub struct Remote {
    driver: Rc<dyn Driver>,
    /// `None` if all of the thread's nodes had gone when it was made.
    reactor: Option<Rc<Reactor>>,
    mode: Wait,
}

impl Remote {
    pub(super) fn new(driver: Rc<dyn Driver>, reactor: Option<Rc<Reactor>>, mode: Wait) -> Self {
        Self {
            driver,
            reactor,
            mode,
        }
    }

    fn with<T>(&self, act: impl FnOnce(&mut Machine, &mut dyn Channel) -> T) -> T {
        self.driver.notifier().inspect(|it| it.mark());
        let (mut act, mut outcome) = (Some(act), None);
        (self.driver).with(&mut |it, channel| outcome = act.take().map(|act| act(it, channel)));
        outcome.expect("a driver runs it once")
    }

    fn peek<T>(&self, look: impl FnOnce(&mut Machine) -> T) -> T {
        let (mut look, mut outcome) = (Some(look), None);
        (self.driver).peek(&mut |it| outcome = look.take().map(|look| look(it)));
        outcome.expect("a driver runs it once")
    }

    /// Lets the peer reach `span`, which is writable unless `access` is only for reading.
    pub fn expose(&self, span: Span, access: Access) -> Result<Exposure> {
        let token = self.with(|machine, channel| machine.expose(span, access, channel))?;
        let remote = self.clone();
        Ok(Exposure { token, remote })
    }

    /// Starts one transfer, and returns the id of its completion.
    pub fn start(&self, transfer: Transfer) -> Result<u64> {
        transfer.check(transfer.token)?;
        self.with(|machine, _| machine.start(std::iter::once(transfer)))
    }

    /// Starts all of `transfers` or none, and returns the id of their one completion.
    pub fn start_batch(&self, transfers: impl Iterator<Item = Transfer>) -> Result<u64> {
        // The iterator is the application's code, which may not run while the machine is held.
        let mut batch = self.peek(|machine| std::mem::take(&mut machine.scratch));
        batch.extend(transfers.take(TRANSFERS_MAX + 1));
        for (index, transfer) in batch.iter().enumerate() {
            let place =
                |cause| Error::from(cause).at(format_args!("transfer {index} of the batch"));
            transfer.check(transfer.token).map_err(place)?;
        }
        self.with(|machine, _| {
            let started = machine.start(batch.drain(..));
            machine.scratch = batch;
            started
        })
    }

    /// Hands up to `limit` completions to `handle`, and returns how many.
    pub fn poll(&self, limit: usize, mut handle: impl FnMut(u64, Result<()>)) -> usize {
        self.reactor.as_deref().map(Reactor::drive);
        self.driver.drive();
        let completions = std::iter::from_fn(|| self.peek(Machine::next_completion));
        let handled = completions.take(limit).map(|(id, end)| handle(id, end));
        handled.count()
    }

    /// Waits until `what` is ready, and returns whether it is.
    pub fn wait(&self, timeout: Duration, what: &dyn Ready) -> bool {
        match &self.reactor {
            Some(reactor) => reactor.wait(self.mode, timeout, what),
            None => what.is_ready(),
        }
    }

    /// Waits for the completion of `id`, and takes it.
    pub fn wait_for(&self, id: u64, timeout: Duration) -> Result<()> {
        if !self.wait(timeout, &HasEnded(self, id)) {
            let message = format!(
                "the transfer has not completed after {timeout:?}; it goes on, so wait again"
            );
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        (self.peek(|machine| machine.take_completion(id))).unwrap_or_else(|| {
            let message = "no such transfer: it is another connection's, or its completion has \
                           been taken";
            Err(Error::new(ErrorKind::Invalid, message))
        })
    }

    /// How many completions are still to be taken.
    pub fn in_flight(&self) -> usize {
        self.peek(|machine| machine.in_flight())
    }

    /// Whether the connection is not known to have ended.
    pub fn is_connected(&self) -> bool {
        self.peek(|machine| machine.check_open().is_ok())
    }

    /// The thread's reactor, and how to wait on it.
    pub fn reactor(&self) -> Option<(&Reactor, Wait)> {
        Some((self.reactor.as_deref()?, self.mode))
    }
}

impl Ready for Remote {
    fn is_ready(&self) -> bool {
        self.driver.drive();
        self.peek(|machine| machine.has_completions())
    }

    fn request_wake(&self, on: bool) -> bool {
        self.driver.request_wake(on)
    }

    fn notifiers(&self, visit: &mut dyn FnMut(&Arc<Notifier>)) {
        self.driver.notifier().into_iter().for_each(visit);
    }

    fn park(&self) -> bool {
        self.driver.notifier().is_some() && self.in_flight() == 0
    }
}

/// Ready once a batch is not under way.
struct HasEnded<'a>(&'a Remote, u64);

impl Ready for HasEnded<'_> {
    fn is_ready(&self) -> bool {
        self.0.driver.drive();
        !self.0.peek(|machine| machine.is_under_way(self.1))
    }

    fn request_wake(&self, on: bool) -> bool {
        self.0.request_wake(on)
    }
}

/// Memory that the peer may reach until this is dropped.
pub struct Exposure {
    token: Token,
    remote: Remote,
}

impl Exposure {
    /// What the peer needs for that.
    pub fn token(&self) -> Token {
        self.token
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        let now = Instant::now();
        (self.remote).with(|machine, _| machine.revoke(self.token, now));
    }
}
