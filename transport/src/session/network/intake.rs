//! A subscriber's side of the network: what it asks of publishers, and the sessions that come.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use verbus_proto::stream::{Arrivals, Waiting};
use verbus_proto::wire::handshake::Purpose;
use verbus_proto::wire::topic::SharedFilter;

use super::Network;
use super::connection::ConnectionState;
use super::dial::DialPurpose;
use super::fan_in::Listener;
use super::inbound::KEPT_LEN_MAX;
use super::turn::Owner;
use crate::config::{Address, Listen};
use crate::error::Result;
use crate::link::ServiceId;
use crate::state::node::NodeState;
use crate::state::places::Places;
use crate::state::receives::Receives;
use crate::state::subscription::Merged;
use crate::util::random_id;

/// One subscriber's connections, however they are made.
pub struct Intake {
    pub node: Arc<NodeState>,
    /// The subscriber's name in the statistics.
    pub name: String,
    pub filter: SharedFilter,
    pub arrivals: Arrivals<usize>,
    pub places: Arc<Places>,
    pub receives: Arc<Receives>,
    /// Whether the subscriber's next poll has more to do than read its sources.
    pub has_news: bool,
    /// Parked connections that have since had input.
    pub unparked: Vec<usize>,
    /// It has no more sessions than this.
    pub sessions_max: usize,
    born: Instant,
    /// One for each place of the address, unless it listens.
    dials: Vec<usize>,
    pub listener: Option<Listener>,
}

/// What a subscriber keeps from one connection with a publisher to the next.
#[derive(Clone)]
pub struct Upstream {
    pub intake: usize,
    /// Which place of the address it is.
    pub place: usize,
    /// Our id there. Two places may lead to one publisher, which must not take them for one.
    id: u64,
    /// The last session, and the first of its messages that the application has not had.
    pub resume: Option<(u64, Arc<AtomicU64>)>,
}

impl Upstream {
    pub fn new(intake: usize, place: usize) -> Self {
        Self {
            intake,
            place,
            id: random_id(),
            resume: None,
        }
    }
}

impl Intake {
    /// What to ask of a publisher. `was_absent` says that we have found nobody there before.
    pub fn purpose(&self, upstream: &Upstream, was_absent: bool) -> Purpose {
        let (address, resume) = (&self.node.address, upstream.resume.as_ref());
        // The hello ages on its way, which can make us seem younger than a stream that began
        // just after us. Having found nobody there, or another stream, settles that.
        let allowance = match was_absent || resume.is_some() {
            true => address.options.liveness,
            false => Duration::ZERO,
        };
        Purpose::Subscribe {
            id: upstream.id,
            patterns: self.filter.read().patterns(),
            age: self.born.elapsed() + allowance,
            resume: resume.map(|(stream, next)| (*stream, next.load(Ordering::Relaxed))),
            may_drop: address.asks_to_drop(),
            from_oldest: address.options.join,
            slot: 0,
        }
    }
}

impl Network {
    /// Starts looking for a subscriber's publishers, and goes on until the intake is removed.
    /// Returns its key and the port.
    pub fn open_intake<S>(
        &mut self,
        address: &Address,
        merged: &Merged<S>,
    ) -> Result<(usize, u16)> {
        let (node, name) = (&merged.listed.node, &merged.listed.name);
        let key = self.intakes.insert(Intake {
            node: Arc::clone(node),
            name: name.clone(),
            filter: merged.filter.clone(),
            arrivals: Arrivals::new(KEPT_LEN_MAX),
            places: Arc::clone(&merged.places),
            receives: Arc::clone(&merged.receives),
            unparked: Vec::new(),
            sessions_max: 0,
            born: Instant::now(),
            dials: Vec::new(),
            listener: None,
            has_news: true,
        });
        if address.options.listen == Listen::Subscriber {
            let port = self.listen_for_publishers(key, address);
            return Ok((key, port.inspect_err(|_| self.remove_intake(key))?));
        }
        for (place, member) in address.members().enumerate() {
            let purpose = DialPurpose::Subscribe(Upstream::new(key, place));
            let dial = self.start_dial(node, &member, ServiceId::Stream, name, purpose);
            let dial = dial.inspect_err(|_| self.remove_intake(key))?;
            self.intakes[key].dials.push(dial);
        }
        Ok((key, address.socket.port()))
    }

    pub fn remove_intake(&mut self, key: usize) {
        for dial in std::mem::take(&mut self.intakes[key].dials) {
            self.remove_dial(dial);
        }
        if let Some(listener) = self.intakes[key].listener.take() {
            self.cancel(Some(listener.attempt));
            self.close_all_of(Owner::Intake(key));
        }
        let mut arrivals = self.intakes.remove(key).arrivals;
        while let Some(arrival) = arrivals.pop() {
            if let Waiting::Whole(_, connection) = arrival.waiting {
                self.close_session(connection, true);
            }
        }
    }

    /// Has a connection tell `intake` of its next input, unless it has some now.
    pub fn park(&mut self, intake: usize, key: usize) -> bool {
        let connection = &mut self.connections[key];
        let is_quiet = !connection.has_input();
        if is_quiet {
            connection.state = ConnectionState::Parked(intake);
            // It is empty. This has it reuse its first line, which may still be cached.
            connection.inbox.clear();
        }
        is_quiet
    }

    /// Tells a connection's intake of input if it is parked, and returns whether it was.
    pub fn unpark(&mut self, key: usize) -> bool {
        let state = &mut self.connections[key].state;
        let ConnectionState::Parked(intake) = *state else {
            return false;
        };
        *state = ConnectionState::Open;
        if let Some(intake) = self.intakes.get_mut(intake) {
            intake.unparked.push(key);
            intake.has_news = true;
            intake.node.notifier.mark();
        }
        true
    }

    /// The intake that `owner` brings sessions for, if it does.
    pub fn intake_of(&self, owner: Option<Owner>) -> Option<usize> {
        match owner? {
            Owner::Dial(dial) => match &self.dials[dial].purpose {
                DialPurpose::Subscribe(upstream) => Some(upstream.intake),
                _ => None,
            },
            Owner::Intake(intake) => Some(intake),
            _ => None,
        }
    }
}
