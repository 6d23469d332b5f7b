//! A peer's counters, and the events of its arrival, slowness and departure.

use std::sync::Arc;
use std::time::Duration;

use verbus_proto::wire::sequence::{distance, is_before};

use super::node::NodeState;
use crate::error::Error;
use crate::events::{Event, Peer, Role};
use crate::stats::{Counter, LagGauge, Row};

/// How often a publisher samples its subscribers' lag.
pub(crate) const LAG_PERIOD: Duration = Duration::from_millis(250);

/// A peer's counters, which show in the statistics for as long as this lives.
/// What they count stays in its endpoint's totals.
pub(crate) struct PeerCounters(Row);

impl PeerCounters {
    /// `name` is that of our endpoint.
    pub fn new(node: &NodeState, name: &str, peer: &Peer, row: Row) -> Self {
        let role = match peer.role {
            Role::Publisher => Role::Subscriber,
            Role::Subscriber => Role::Publisher,
            Role::Server => Role::Client,
            Role::Client => Role::Server,
        };
        if let Some(endpoint) = node.row_of(role, name) {
            row.show_as_peer(&endpoint, peer);
        }
        node.warn_if_unlisted(&row);
        Self(row)
    }
}

impl Drop for PeerCounters {
    fn drop(&mut self) {
        self.0.hide();
    }
}

/// A connected peer. Making this reports its arrival, and dropping it its departure.
pub(crate) struct ConnectedPeer {
    peer: Peer,
    listed: PeerCounters,
    node: Arc<NodeState>,
    /// Why it left, for the event.
    pub cause: Option<Error>,
    /// The stream's next message number when lag was last sampled.
    head_before: Option<u64>,
    is_slow: bool,
}

impl ConnectedPeer {
    /// `name` is that of our endpoint.
    pub fn new(node: &Arc<NodeState>, name: &str, peer: Peer, row: Row) -> Self {
        let listed = PeerCounters::new(node, name, &peer, row);
        node.report(Event::PeerUp(peer.clone()));
        Self {
            peer,
            listed,
            node: Arc::clone(node),
            cause: None,
            head_before: None,
            is_slow: false,
        }
    }

    pub fn node(&self) -> &Arc<NodeState> {
        &self.node
    }

    #[inline]
    pub fn row(&self) -> &Row {
        &self.listed.0
    }

    /// Takes our lag behind this publisher from `gauge`, whenever somebody asks.
    pub fn gauge_lag(&self, gauge: LagGauge) {
        self.row().gauge_lag(gauge);
    }

    /// Samples a subscriber that is at message `next` of a stream that has reached `head`. It is
    /// slow if it has yet to take what was already there at the sample before.
    pub fn sample_lag(&mut self, next: u64, head: u64) {
        let lag = distance(next, head);
        self.row().set(Counter::Lag, lag);
        let is_slow = self
            .head_before
            .replace(head)
            .is_some_and(|before| is_before(next, before));
        if is_slow && !self.is_slow {
            self.node.report(Event::SlowPeer {
                peer: self.peer.clone(),
                lag,
            });
        }
        self.is_slow = is_slow;
    }
}

impl Drop for ConnectedPeer {
    fn drop(&mut self) {
        let (peer, cause) = (self.peer.clone(), self.cause.take());
        self.node.report(Event::PeerDown { peer, cause });
    }
}
