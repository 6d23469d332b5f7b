//! The state of one connection.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use verbus_proto::rc::{ConnectData, LinkName, Purpose};
use verbus_verbs::ProbeMemory;

use super::event::Slot;
use super::queues::{Queues, Reservation};
use crate::config::Config;
use crate::device::RouteRequest;
use crate::error::Error;
use crate::raw::{Id, Offer, Parameters};

/// Credits make these unnecessary. They only ride out a faulty peer that empties the SRQ.
const RNR_RETRIES: u8 = 6;

/// What a connection's id is for. [`crate::xrc`] explains the last four.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum IdRole {
    /// An RC connection that this end dials.
    Dialled,
    /// An RC connection that this end accepted.
    Accepted,
    /// A client's XRC connection. Its id is the bootstrap's, and then the reverse connection's.
    Bootstrap,
    /// A server's XRC connection, which it dials back to the client.
    Reverse,
    /// A client's QP to a server's XRC domain.
    Initiator,
    /// The server's end of an initiator.
    Target,
}

impl IdRole {
    /// Whether it starts with the caller's `dial`.
    pub fn is_dialled(self) -> bool {
        matches!(self, Self::Dialled | Self::Bootstrap)
    }

    /// Whether its id makes an XRC sending QP.
    pub fn is_xrc_sender(self) -> bool {
        matches!(self, Self::Reverse | Self::Initiator)
    }
}

pub(crate) enum ConnectionState {
    ResolvingAddress,
    ResolvingRoute,
    Connecting,
    /// XRC: the server has taken the bootstrap request, and is about to dial back.
    AwaitingReverse,
    /// XRC: the reverse connection has arrived, and is accepted once the initiator is up.
    AwaitingInitiator,
    /// To be accepted, as soon as the caller has taken its events.
    ReadyToAccept(Parameters, ConnectData),
    /// Accepted, and not yet known to be established.
    Accepting,
    Live,
    /// Disconnected, and waiting for the device to finish with the SRQ.
    Ending(Error),
    /// The caller has been told, and has yet to release the slot.
    Ended,
}

pub(crate) struct CmConnection<T> {
    // Before the reservation: the QP must be gone before its room in the CQ is given away.
    pub id: Id,
    pub reservation: Option<Reservation>,
    pub name: LinkName,
    pub role: IdRole,
    pub state: ConnectionState,
    /// When the state has taken too long.
    pub deadline: Option<Instant>,
    /// When a peer asked for it, until that peer's first send arrives.
    pub half_open_since: Option<Instant>,
    pub tag: T,
    pub config: Arc<Config>,
    /// Where the peer is.
    pub remote: SocketAddr,
    /// The service that a dial asks for.
    pub service_id: u16,
    pub was_redirected: bool,
    pub peer: ConnectData,
    /// XRC: ties a bootstrap request to its reverse connection and its initiator.
    pub token: u64,
    /// XRC: the initiator that a client's connection sends on.
    pub initiator: Option<Slot>,
    pub route: Option<RouteRequest>,
    /// The largest packet that both ends are known to take.
    pub mtu_max: u32,
    /// Whether the caller has had an event for this slot.
    pub is_handed_over: bool,
    pub has_failed_queues: bool,
}

impl<T> CmConnection<T> {
    /// The queues, which a connection has from the moment that its device is known.
    pub fn queues(&self) -> Option<&Arc<Queues>> {
        self.reservation
            .as_ref()
            .map(|reservation| &reservation.queues)
    }

    /// The same, in a state that comes after that moment.
    pub fn reserved(&self) -> &Arc<Queues> {
        self.queues().expect("reserved once its device was known")
    }

    pub fn probe_memory(&self) -> Option<&Arc<ProbeMemory>> {
        self.reservation.as_ref()?.probe_memory.as_ref()
    }

    /// Whether its port has no link. A message for the peer would then be lost, and on Soft-RoCE
    /// sending one stops the device's connection manager for good.
    pub fn is_unplugged(&self) -> bool {
        let port = (self.queues()).map(|queues| queues.device().port(self.id.device_port()));
        port.is_some_and(|port| port.is_ok_and(|port| !port.active))
    }

    pub fn is_over(&self) -> bool {
        matches!(
            self.state,
            ConnectionState::Ending(_) | ConnectionState::Ended
        )
    }

    /// Whether the caller of `dial` is still waiting for its outcome.
    pub fn is_unfinished_dial(&self) -> bool {
        self.role.is_dialled() && !self.is_handed_over
    }

    pub fn become_live(&mut self) {
        (self.state, self.deadline) = (ConnectionState::Live, None);
    }

    /// The private data of a request or an acceptance from this end.
    pub fn connect_data(&self, purpose: Purpose) -> ConnectData {
        let queues = self.reserved();
        let (srq, domain) = match (&queues.xrc, self.probe_memory().map(|it| it.source())) {
            (Some(xrc), _) => (xrc.number.0, xrc.domain_name),
            (None, Some(source)) => (source.key, source.address),
            (None, None) => (0, 0),
        };
        ConnectData {
            purpose,
            service_id: self.service_id,
            link: self.name,
            receive_len: queues.receive_len,
            srq,
            domain,
            token: self.token,
            mtu: self.id.route().map_or(0, |route| route.mtu() as u16),
            ..ConnectData::default()
        }
    }

    /// The parameters for connecting, or for accepting `offer`.
    pub fn parameters(&self, offer: Option<&Offer>) -> Parameters {
        let queues = self.reserved();
        let limits = queues.device().limits();
        let reads = match queues.xrc {
            Some(_) => 0,
            // Probes are READs on iWARP.
            None => (self.config.reads).max(queues.device().is_iwarp().into()),
        };
        let (issued, served) = offer.map_or((u8::MAX, u8::MAX), |offer| {
            (offer.reads_issued, offer.reads_served)
        });
        Parameters {
            retransmission: self.config.retransmission,
            rnr_retries: RNR_RETRIES,
            reads_issued: reads.min(limits.reads_issued).min(issued),
            reads_served: reads.min(limits.reads_served).min(served),
        }
    }
}
