//! A command's node, and waiting on it in a way that reacts to Ctrl-C and reports peers.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use verbus::{Context, Event, Node, Role, Signal, Waitable};

use crate::confirming::Unconfirmed;
use crate::flags::Common;
use crate::notice::notice;
use crate::status::{Failure, Result};
use crate::{address, stop};

const DEFAULT_LINGER: Duration = Duration::from_secs(5);

pub struct Session {
    pub node: Node,
    /// `--timeout`, or `Duration::MAX`.
    pub timeout: Duration,
    pub is_lossless: bool,
    pub is_fan_in: bool,
    pub has_timed_out: Cell<bool>,
    /// If not, of all events only warnings are printed.
    pub reports_peers: bool,
    /// With a publisher's `--archive`.
    pub unconfirmed: Option<RefCell<Unconfirmed>>,
    stop: Signal,
}

impl Session {
    /// Catches Ctrl-C, pins this thread if asked to, and makes a node.
    pub fn open(common: &Common, address: &str) -> Result<Self> {
        stop::catch()?;
        // First, so that its thread does not share our CPU.
        let context = Context::new()?;
        common.cpu.map_or(Ok(()), verbus::pin_to_cpu)?;
        let node = context.node(&common.apply(&limit_linger(address, common.timeout)))?;
        Ok(Self {
            stop: stop::signal(&node),
            timeout: common.timeout.unwrap_or(Duration::MAX),
            is_lossless: address::is_lossless(address),
            is_fan_in: address::is_fan_in(address),
            has_timed_out: Cell::new(false),
            reports_peers: true,
            unconfirmed: None,
            node,
        })
    }

    /// Says where the node listens. Call it once it has an endpoint in `role`.
    pub fn announce(&self, role: Role) {
        if role == Role::Server || self.is_fan_in == (role == Role::Subscriber) {
            notice!("listening on {}", self.node.address());
            advertise(&self.node);
        }
    }

    /// Prints the node's events, and fails if a stop has been asked for. A loop that may never
    /// have to wait calls it for each batch.
    pub fn poll_events(&self) -> Result<()> {
        self.poll_events_with(|_| {})
    }

    /// The same, and shows each event to `observe`.
    pub fn poll_events_with(&self, mut observe: impl FnMut(&Event)) -> Result<()> {
        self.node.poll_events(|event| {
            if self.reports_peers || matches!(event, Event::Warning(_)) {
                report(&event);
            }
            observe(&event);
        });
        (self.unconfirmed.iter()).try_for_each(|it| it.borrow_mut().poll())?;
        stop::check()
    }

    /// Waits until one of `handles` is ready, the node has events, a stop is asked for, or
    /// `timeout` is over. The caller finds out which.
    pub fn pause(&self, handles: &[&dyn Waitable], timeout: Duration) {
        let mut all: [&dyn Waitable; 6] = [&self.stop; 6];
        all[1] = &self.node;
        all[2..][..handles.len()].copy_from_slice(handles);
        verbus::wait_any(&all[..2 + handles.len()], timeout);
    }

    /// [`Session::poll_events`], then [`Session::pause`].
    pub fn wait(&self, handles: &[&dyn Waitable], timeout: Duration) -> Result<()> {
        self.poll_events()?;
        self.pause(handles, timeout);
        stop::check()
    }

    /// What is left of `--timeout` for a wait that began at `since`, or else the failure:
    /// "timed out waiting for `what`".
    pub fn time_left(&self, since: Instant, what: impl FnOnce() -> String) -> Result<Duration> {
        let left = self.timeout.checked_sub(since.elapsed());
        left.ok_or_else(|| {
            self.has_timed_out.set(true);
            let (address, timeout) = (self.node.address(), self.timeout);
            Failure::new(format!(
                "{address}: timed out after {timeout:?} waiting for {}",
                what()
            ))
        })
    }
}

/// A close waits `linger` for a subscriber to listen, so a short `--timeout` lowers its default.
fn limit_linger(address: &str, timeout: Option<Duration>) -> String {
    let is_open = address::is_fan_in(address) && address::option(address, "linger").is_none();
    match timeout.filter(|timeout| is_open && *timeout < DEFAULT_LINGER) {
        Some(it) => address::with_option(address, "linger", format!("{}ms", it.as_millis())),
        None => address.into(),
    }
}

/// For a node that listens on a wildcard, says what to dial.
fn advertise(node: &Node) {
    if let Ok(dialled) = node.advertised_address()
        && address::place(&dialled) != node.address()
    {
        notice!("other hosts dial {dialled}");
    }
}

/// The same for another thread's node, which was `given` that address and listens at `place`.
pub fn advertise_place(place: &str, given: &str) {
    let node = Context::new().and_then(|it| it.node(&address::with_place(given, place)));
    node.iter().for_each(advertise);
}

pub fn report(event: &Event) {
    match event {
        Event::Warning(cause) => notice!("warning: {cause}"),
        Event::MirrorConflict { cause, .. } => notice!("error: {cause}"),
        event => notice!("{event}"),
    }
}
