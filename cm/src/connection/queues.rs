//! The queues that the caller supplies to connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use verbus_verbs::{
    Cq, Device, Pd, ProbeMemory, QpCapacity, QpConfig, QpKind, RemoteSrq, Srq, XrcDomain,
};

use crate::error::{Result, not_locked, too_many_connections};

/// Gives a [`Manager`](crate::Manager) the CQ and SRQ for each connection, once its device is known.
pub trait QueueSource {
    /// The caller's note on a dial or a request. Each event of the connection brings it back.
    type Tag: Clone;

    /// The queues for a new connection on `device`. They must have an XRC SRQ if `is_xrc`.
    fn queues(
        &mut self,
        device: &Arc<Device>,
        is_xrc: bool,
        tag: &Self::Tag,
    ) -> Result<Arc<Queues>>;

    /// Says which queues have failed, and must not be supplied again.
    fn discard(&mut self, _has_failed: &dyn Fn(&Queues) -> bool) {}
}

/// A CQ and an SRQ that any number of connections on one device share.
pub struct Queues {
    /// The caller's number for them.
    pub id: usize,
    /// The domain of their buffers.
    pub pd: Arc<Pd>,
    /// Takes every completion, of both directions.
    pub cq: Arc<Cq>,
    /// Where connections find their receives.
    pub receives: Receives,
    /// The SRQ's place in an XRC domain, if it is an XRC SRQ.
    pub xrc: Option<XrcSrq>,
    /// The bytes in each receive buffer.
    pub receive_len: u32,
    /// The requests in each QP's send queue.
    pub send_depth: u32,
    /// The most connections that the CQ and the SRQ have room for. With XRC, the CQ must have room
    /// for as many initiators besides.
    pub connections_max: u32,
    /// How many they have. Start it at its default.
    pub connections: ConnectionCounts,
}

/// How many connections of each kind use some queues.
#[derive(Default)]
pub struct ConnectionCounts([AtomicU32; 3]);

/// What a connection needs of its queues.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// Receives, and room in the CQ.
    Link,
    /// An XRC initiator needs only the latter.
    Initiator,
    /// An XRC target needs only the domain. The limit on half-open connections bounds them.
    Target,
}

/// Where a connection finds its receives.
pub enum Receives {
    /// In an SRQ.
    Shared(Arc<Srq>),
    /// In its QP's own queue of this depth, which the caller fills when it gets that QP.
    Own(u32),
}

/// How peers reach an XRC SRQ.
pub struct XrcSrq {
    /// Its domain.
    pub domain: Arc<XrcDomain>,
    /// The domain's name, which is the same in every process that shares it.
    pub domain_name: u64,
    /// Its number.
    pub number: RemoteSrq,
}

impl Queues {
    /// The device that they are on.
    pub fn device(&self) -> &Arc<Device> {
        self.pd.device()
    }

    /// The SRQ, if they have one.
    pub fn srq(&self) -> Option<&Arc<Srq>> {
        match &self.receives {
            Receives::Shared(srq) => Some(srq),
            Receives::Own(_) => None,
        }
    }

    pub(crate) fn has_srq_at(&self, address: usize) -> bool {
        self.srq().is_some_and(|srq| srq.as_raw().addr() == address)
    }

    /// Whether no connection uses them.
    pub fn is_unused(&self) -> bool {
        (self.connections.0.iter()).all(|count| count.load(Relaxed) == 0)
    }

    /// How many count against `connections_max`.
    pub fn connection_count(&self) -> u32 {
        self.count_of(Need::Link).load(Relaxed)
    }

    fn count_of(&self, need: Need) -> &AtomicU32 {
        &self.connections.0[need as usize]
    }

    /// How to make a QP that sends from here.
    pub fn qp_config(&self, inline: u32) -> QpConfig {
        QpConfig {
            kind: match self.xrc {
                Some(_) => QpKind::XrcSend,
                None => QpKind::Rc,
            },
            pd: Arc::clone(&self.pd),
            cq: Arc::clone(&self.cq),
            srq: self.srq().filter(|_| self.xrc.is_none()).cloned(),
            capacity: QpCapacity {
                sends: self.send_depth,
                receives: match self.receives {
                    Receives::Shared(_) => 0,
                    Receives::Own(depth) => depth,
                },
                inline,
            },
        }
    }

    pub(crate) fn reserve(self: &Arc<Self>, need: Need) -> Result<Reservation> {
        let limit = self.connections_max;
        let next = |count| (count < limit || need == Need::Target).then_some(count + 1);
        if (self.count_of(need).fetch_update(Relaxed, Relaxed, next)).is_err() {
            return Err(too_many_connections(limit));
        }
        let mut reservation = Reservation {
            queues: Arc::clone(self),
            need,
            probe_memory: None,
        };
        let probe_memory = self.device().is_iwarp().then(|| ProbeMemory::of(&self.pd));
        reservation.probe_memory = probe_memory.transpose().map_err(not_locked)?;
        Ok(reservation)
    }
}

/// One connection's receives and its room in the CQ.
pub(crate) struct Reservation {
    pub queues: Arc<Queues>,
    need: Need,
    /// Only on iWARP.
    pub probe_memory: Option<Arc<ProbeMemory>>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.queues.count_of(self.need).fetch_sub(1, Relaxed);
    }
}
