//! A subscription, with the counters and events that it has on every fabric.

use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_proto::stream::Origin;
use verbus_proto::stream::decoder::Delivery;
use verbus_proto::stream::{Arrival, Counted, Source, Subscription, Waiting};
use verbus_proto::wire::sequence::distance;
use verbus_proto::wire::topic::{Filter, SharedFilter};

use crate::config::Listen;
use crate::error::{Error, passed_over};
use crate::events::{Event, StreamId};
use crate::runtime::clock::{after, earlier};
use crate::state::mirror;
use crate::state::node::{EndpointCounters, NodeState};
use crate::state::places::Places;
use crate::state::receives::Receives;
use crate::stats::{Counter, Row};

/// A subscription with its counters and its clock.
pub(crate) struct Merged<S> {
    pub subscription: Subscription<S>,
    pub listed: EndpointCounters,
    pub filter: SharedFilter,
    pub places: Arc<Places>,
    pub receives: Arc<Receives>,
    born: Instant,
    /// Until a poll after this time, publishers that were waiting for it to listen may yet dial.
    settles_at: Option<Instant>,
}

impl<S: Source> Merged<S> {
    pub fn new(listed: EndpointCounters, patterns: &[String]) -> Self {
        let (filter, born) = (Filter::new(patterns).shared(), Instant::now());
        let clock = Box::new(move || born.elapsed().as_nanos() as u64);
        let options = &listed.node.address.options;
        let len_max = options.max_message;
        Self {
            subscription: Subscription::new(filter.clone(), len_max, clock),
            settles_at: (options.listen == Listen::Subscriber).then(|| after(born, options.grace)),
            places: Places::of(&listed.node.address),
            receives: Arc::default(),
            listed,
            filter,
            born,
        }
    }

    /// Takes a session, whose source `open` makes.
    pub fn adopt<T>(&mut self, arrival: Arrival<T>, open: impl FnOnce(T) -> S) {
        let info = match arrival.waiting {
            Waiting::Whole(info, session) => {
                self.subscription.add(info, open(session));
                info
            }
            Waiting::Lost(remains) => {
                let lost = distance(remains.first, remains.end);
                self.listed.row.add(Counter::Lost, lost);
                self.subscription.add_lost(remains);
                remains.info
            }
        };
        if let Some(previous) = arrival.follows {
            self.listed.row.add(Counter::Reconnects, 1);
            // A relay that restarts may well go on with the same streams.
            if previous != info.stream() && !info.is_relay {
                report_restart(&self.listed.node, previous, info.stream());
            }
        }
    }

    #[inline(always)]
    pub fn poll(
        &mut self,
        limit: usize,
        deliver: &mut impl FnMut(&Origin, Delivery<'_>) -> bool,
    ) -> usize {
        let node = &self.listed.node;
        self.subscription.poll_while(
            limit,
            #[inline(always)]
            |origin: &Origin, delivery: Delivery<'_>| {
                if let Delivery::End = delivery {
                    node.report(Event::StreamEnded(StreamId(origin.stream)));
                }
                deliver(origin, delivery)
            },
        )
    }

    pub fn is_done(&self) -> bool {
        self.subscription.is_done() && self.settles_at.is_none() && self.places.unheard() == 0
    }

    /// Returns whether polls must go on calling this.
    pub fn settle(&mut self) -> bool {
        self.settles_at.take_if(|time| *time <= Instant::now());
        self.settles_at.is_some()
    }

    pub fn ready_at(&self) -> Option<Instant> {
        let due = self.subscription.due().map(Duration::from_nanos);
        earlier(due.map(|due| self.born + due), self.settles_at)
    }
}

pub(crate) fn report_restart(node: &NodeState, previous: u64, stream: u64) {
    let (previous, stream) = (StreamId(previous), StreamId(stream));
    node.report(Event::Restarted { previous, stream });
}

/// What a source counts and warns of.
pub(crate) struct SourceCounters {
    /// The publisher's counters.
    pub row: Row,
    pub node: Arc<NodeState>,
    last_warning: Option<Error>,
}

impl SourceCounters {
    pub fn new(node: &Arc<NodeState>, row: Row) -> Self {
        Self {
            row,
            node: Arc::clone(node),
            last_warning: None,
        }
    }

    #[inline]
    pub fn count(&mut self, counted: Counted) {
        match counted {
            Counted::Delivered(len) => self.row.count_received(1, len),
            Counted::Lost(count) => self.row.add(Counter::Lost, count),
            Counted::TooLarge(len) => self.warn_too_large(len),
            Counted::Mirror(event) => mirror::report(&self.node, &self.row, event),
        }
    }

    #[cold]
    fn warn_too_large(&mut self, len: usize) {
        let address = &self.node.address;
        let cause = passed_over(len, address.options.max_message).at(address);
        self.node.warn_once(&mut self.last_warning, cause);
    }
}
