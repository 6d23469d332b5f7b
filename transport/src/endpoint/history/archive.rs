//! A subscriber's client of one archive.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_proto::history::SERVICE;
use verbus_proto::history::wire::REPLY_OVERHEAD;
use verbus_proto::wire::record::Malformed;

use crate::config::Address;
use crate::endpoint::node::Node;
use crate::error::{Error, ErrorKind, Result};
use crate::events::Event;
use crate::rpc::{Client, LaneChoice};
use crate::runtime::clock::after;
use crate::runtime::notifier::Notifier;
use crate::session::reactor::{Reactor, Ready};
use crate::state::node::{Hooks, NodeState};

const ARCHIVES_MAX: usize = 8;

/// The least time for a request. An archive that has never answered is warned of after this.
const DEADLINE_MIN: Duration = Duration::from_secs(2);

/// One address for each archive, lists taken apart, that lets messages of `len_max` bytes through.
pub(super) fn archive_addresses(given: &[String], len_max: usize) -> Result<Vec<String>> {
    let (mut all, len_max) = (Vec::new(), (len_max + REPLY_OVERHEAD).min(1 << 30));
    for text in given {
        for member in Address::parse_unresolved(text)?.members() {
            let text = member.with_query();
            // Of two values the last holds, so the user's does.
            all.push(match text.split_once('?') {
                Some((place, query)) => format!("{place}?max_message={len_max}&{query}"),
                None => format!("{text}?max_message={len_max}"),
            });
        }
    }
    if all.len() > ARCHIVES_MAX {
        let message = format!(
            "{} archives are given, and the limit is {ARCHIVES_MAX}",
            all.len()
        );
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    Ok(all)
}

pub(super) struct ArchiveClient {
    client: Client,
    node: Node,
    timeout: Duration,
    has_answered: bool,
    last_warning: Option<Error>,
    failed_at: Instant,
    /// Whether what it stores has been compared with the live address.
    pub is_checked: Cell<bool>,
}

impl ArchiveClient {
    pub fn open(reactor: &Reactor, address: &str, timeout: Duration) -> Result<Self> {
        let node = Node::open(&reactor.runtime, address, Hooks::default())?;
        Ok(Self {
            client: node.client(SERVICE)?,
            node,
            timeout: timeout.max(DEADLINE_MIN),
            has_answered: false,
            last_warning: None,
            failed_at: Instant::now(),
            is_checked: Cell::new(false),
        })
    }

    pub fn address(&self) -> String {
        self.node.address().to_string()
    }

    /// Returns whether the request was taken.
    pub fn request(&mut self, owner: &NodeState, bytes: &[u8], now: Instant) -> bool {
        let timeout = if self.has_answered {
            self.timeout
        } else {
            DEADLINE_MIN
        };
        let sent = (self.client).request(LaneChoice::Any, 0, bytes.into(), after(now, timeout));
        (sent.map_err(|cause| self.warn(owner, Error::from(cause).at(self.node.address())))).is_ok()
    }

    /// Gives `take` the request's end if it has come, and passes warnings on to `owner`.
    pub fn poll(
        &mut self,
        owner: &NodeState,
        mut take: impl FnMut(Option<&[u8]>) -> Result<(), Malformed>,
    ) {
        let (mut outcome, node) = (None, &self.node);
        self.client.poll(1, |_, reply| {
            let taken = take(reply.as_ref().ok().map(|(_, bytes, _)| *bytes));
            let fault = |it: Malformed| Error::new(ErrorKind::Protocol, it.to_string());
            let taken = taken.map_err(|it| fault(it).at(node.address()));
            outcome = Some(reply.map_err(Error::from).and(taken));
            true
        });
        match outcome {
            Some(Ok(())) => self.has_answered = true,
            Some(Err(cause)) => self.warn(owner, cause),
            None => {}
        }
        while let Some(event) = self.node.next_event() {
            if matches!(event, Event::Warning(_)) {
                owner.report(event);
            }
        }
    }

    fn warn(&mut self, owner: &NodeState, cause: Error) {
        let cause = Error::new(cause.kind(), format!("cannot read an archive: {cause}"));
        // A failure that comes after a long quiet is news again.
        let last = std::mem::replace(&mut self.failed_at, Instant::now());
        self.last_warning
            .take_if(|_| last.elapsed() / 2 > self.timeout);
        owner.warn_once(&mut self.last_warning, cause);
    }
}

impl Ready for ArchiveClient {
    fn is_ready(&self) -> bool {
        self.client.is_ready() || self.node.is_ready()
    }

    fn request_wake(&self, on: bool) -> bool {
        self.client.request_wake(on)
    }

    fn ready_at(&self) -> Option<Instant> {
        self.client.ready_at()
    }

    fn notifiers(&self, visit: &mut dyn FnMut(&Arc<Notifier>)) {
        self.client.notifiers(visit);
        self.node.notifiers(visit);
    }

    fn park(&self) -> bool {
        self.client.park()
    }
}
