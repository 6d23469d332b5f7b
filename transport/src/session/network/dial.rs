//! Keeping an endpoint connected to a listener: dial, shake hands, and dial again after a pause.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_proto::backoff::Backoff;
use verbus_proto::wire::handshake::{Answer, Hello, Purpose};

use super::Network;
use super::intake::Upstream;
use super::turn::{Attempt, Owner};
use crate::config::Address;
use crate::error::{Error, ErrorKind, Result, protocol};
use crate::events::Role;
use crate::link::ServiceId;
use crate::runtime::clock::earlier;
use crate::session::network::resolver::{Destination, Destinations};
use crate::state::downstream::{Downstream, START_ONE};
use crate::state::node::{NodeState, refusal};
use crate::state::peer::{ConnectedPeer, PeerCounters};

const FIRST_PAUSE: Duration = Duration::from_millis(2);

/// A client's dialling pauses while this many connections wait for the application.
const ACCEPTED_MAX: usize = 64;

/// A client's connection that a listener has accepted.
pub struct Accepted {
    pub connection: usize,
    pub answer: Answer,
    /// When the answer came.
    pub at: Instant,
}

/// What a dial is for.
pub enum DialPurpose {
    Call(Purpose),
    Subscribe(Upstream),
    /// For the stream with this key.
    Publish(usize, Arc<Downstream>),
}

pub struct Dial {
    pub node: Arc<NodeState>,
    pub accepted: VecDeque<Accepted>,
    /// The keys of all its connections, and perhaps of some that it no longer owns.
    links: Vec<usize>,
    /// Why the last attempt failed, until one succeeds.
    pub failure: Option<Error>,
    /// Whether the handle has seen that failure.
    pub failure_is_new: bool,
    address: Address,
    destinations: Destinations,
    service_id: ServiceId,
    pub name: String,
    /// The counters of its group, if it is in one.
    pub group_row: Option<PeerCounters>,
    pub purpose: DialPurpose,
    attempt: Option<Attempt>,
    retry_at: Option<Instant>,
    backoff: Backoff,
}

impl Network {
    /// Starts dialling for the client called `name`, and goes on until the dial is removed.
    pub fn open_dial(
        &mut self,
        node: &Arc<NodeState>,
        address: &Address,
        service_id: ServiceId,
        name: &str,
        purpose: Purpose,
    ) -> Result<usize> {
        self.start_dial(node, address, service_id, name, DialPurpose::Call(purpose))
    }

    /// What a dial says to its listener.
    pub fn hello(&self, key: usize) -> Hello {
        let dial = &self.dials[key];
        dial.node.hello(match &dial.purpose {
            DialPurpose::Call(purpose) => purpose.clone(),
            DialPurpose::Publish(_, downstream) => Purpose::Publish { id: downstream.id },
            DialPurpose::Subscribe(upstream) => {
                self.intakes[upstream.intake].purpose(upstream, dial.failure.is_some())
            }
        })
    }

    /// The same as [`Network::open_dial`], for any endpoint.
    pub(super) fn start_dial(
        &mut self,
        node: &Arc<NodeState>,
        address: &Address,
        service_id: ServiceId,
        name: &str,
        purpose: DialPurpose,
    ) -> Result<usize> {
        if address.socket.port() == 0 {
            let message = "port 0 is for listening; dial the port that the listener reports";
            return Err(Error::new(ErrorKind::Invalid, message).at(address));
        }
        let key = self.dials.insert(Dial {
            node: Arc::clone(node),
            accepted: VecDeque::with_capacity(usize::from(matches!(purpose, DialPurpose::Call(_)))),
            links: Vec::new(),
            failure: None,
            failure_is_new: false,
            address: address.clone(),
            destinations: Destinations::new(&self.context.runtime, address)?,
            service_id,
            name: name.into(),
            group_row: None,
            purpose,
            attempt: None,
            retry_at: None,
            backoff: Backoff::new(FIRST_PAUSE, address.options.redial),
        });
        self.dial(key)
            .inspect_err(|_| drop(self.dials.remove(key)))?;
        Ok(key)
    }

    /// Notes a new connection, so that removing a dial need not search all of the thread's.
    pub fn note_link(&mut self, key: usize, connection: usize) {
        let (links, owner) = (&mut self.dials[key].links, Some(Owner::Dial(key)));
        links.retain(|link| {
            self.connections
                .get(*link)
                .is_some_and(|held| held.owner == owner)
        });
        links.push(connection);
    }

    pub fn remove_dial(&mut self, key: usize) {
        let dial = self.dials.remove(key);
        for link in dial.links {
            // One that a handle has stays open, with no owner.
            if let Some(held) = self.connections.get_mut(link)
                && held
                    .owner
                    .take_if(|owner| *owner == Owner::Dial(key))
                    .is_some()
                && !held.is_open()
            {
                self.close(link, None);
            }
        }
        self.cancel(dial.attempt);
        dial.accepted
            .into_iter()
            .for_each(|take_accept| self.close(take_accept.connection, None));
    }

    fn dial(&mut self, key: usize) -> Result<()> {
        let (dial, runtime) = (&mut self.dials[key], &self.context.runtime);
        let (address, service_id) = match dial.destinations.next(runtime, &dial.address)? {
            Destination::Ready(address) => (address, dial.service_id),
            Destination::Pending(due) => {
                dial.retry_at = Some(due);
                self.set_timer(due);
                return Ok(());
            }
        };
        let started = self.attempt(Owner::Dial(key), &address, |fabric, request_id| {
            fabric.dial(request_id, &address, service_id)
        });
        self.dials[key].attempt = Some(started?.0);
        Ok(())
    }

    /// Takes the listener's answer. The error is why it is not an acceptance.
    pub fn take_accept(&mut self, key: usize, connection: usize, answer: Answer) -> Result<()> {
        let dial = &mut self.dials[key];
        match (&answer, &dial.purpose) {
            (&Answer::Stream { info, next }, DialPurpose::Subscribe(upstream)) => {
                let (intake, place) = (upstream.intake, upstream.place);
                let progress = self.open_session((intake, place), connection, info, next);
                if let DialPurpose::Subscribe(upstream) = &mut self.dials[key].purpose {
                    upstream.resume = Some((info.id, progress));
                }
            }
            (Answer::Subscriber(purpose), DialPurpose::Publish(stream, downstream)) => {
                let (stream, downstream) = (*stream, Arc::clone(downstream));
                self.serve_subscriber((key, connection), (stream, &downstream), *purpose.clone())?;
            }
            (&Answer::Lane { lane, .. }, DialPurpose::Call(_))
                if [ServiceId::AnyLane, ServiceId::Lane(lane)].contains(&dial.service_id) =>
            {
                let (held, options) = (&mut self.connections[connection], &dial.address.options);
                verbus_proto::memory::check(options.ring)?;
                dial.service_id = ServiceId::Lane(lane);
                held.open(options, crate::state::lane::body_len_max(options));
                let (peer, row) = (held.peer(Role::Server, None), held.row.clone());
                held.presence = Some(ConnectedPeer::new(&dial.node, &dial.name, peer, row));
                dial.accepted.push_back(Accepted {
                    connection,
                    answer,
                    at: Instant::now(),
                });
                dial.node.notifier.mark();
                self.open_reader(connection, true);
            }
            _ => {
                return Err(refusal(&answer)
                    .unwrap_or_else(|| protocol("the peer answered another question")));
            }
        }
        let dial = &mut self.dials[key];
        dial.failure = None;
        dial.backoff.reset();
        dial.destinations.connected();
        Ok(())
    }

    pub fn dial_failed(&mut self, key: usize, mut cause: Error) {
        if let DialPurpose::Publish(..) = self.dials[key].purpose
            && cause.kind() == ErrorKind::Unreachable
        {
            cause = Error::new(cause.kind(), format!("{cause}; {START_ONE}"));
        }
        let cause = cause.at(&self.dials[key].address);
        self.note_failure(key, cause);
    }

    fn note_failure(&mut self, key: usize, cause: Error) {
        let dial = &mut self.dials[key];
        if let Some(cause) = dial.destinations.failed(cause) {
            dial.node.warn_once(&mut dial.failure, cause);
            dial.failure_is_new = true;
            dial.node.notifier.mark();
        } else {
            dial.retry_at = Some(Instant::now());
        }
        self.dial_again(key);
    }

    pub fn dial_again(&mut self, key: usize) {
        let dial = &mut self.dials[key];
        // It stays in its group, whichever publishers come and go.
        if dial.address.scheme.is_group() {
            return;
        }
        let attempt = dial.attempt.take();
        let due = *dial
            .retry_at
            .get_or_insert_with(|| Instant::now() + dial.backoff.delay(fastrand::f64()));
        self.cancel(attempt);
        self.set_timer(due);
    }

    pub fn redial(&mut self, now: Instant) {
        for key in 0..self.dials.capacity() {
            let Some(dial) = self.dials.get_mut(key) else {
                continue;
            };
            if dial.retry_at.take_if(|due| *due <= now).is_none() {
                self.next_timer = earlier(self.next_timer, dial.retry_at);
            } else if dial.accepted.len() >= ACCEPTED_MAX {
                self.dial_again(key);
            } else if let Err(cause) = self.dial(key) {
                self.note_failure(key, cause);
            }
        }
    }
}
