//! The passive side: admitting a request, and accepting or refusing it.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::net::IpAddr;

use verbus_proto::half_open::{self, Admission, BUSY, HalfOpen};
use verbus_proto::rc::{ConnectData, Purpose, Refusal};

use super::event::{ManagerEvent, Slot};
use super::queues::QueueSource;
use super::state::{ConnectionState, IdRole};
use super::table::ConnectionTable;
use crate::device::peer_ip;
use crate::error::{Error, ErrorKind, failed};
use crate::raw::{Id, Offer};

/// A peer's request for a connection. Give it to [`Manager::accept`](crate::Manager::accept), on
/// any thread. Dropping it rejects it.
pub struct ConnectRequest {
    pub(crate) id: Id,
    pub(crate) offer: Offer,
    pub(crate) data: ConnectData,
}

impl ConnectRequest {
    /// Where it comes from. With native addresses that is a GID.
    pub fn host(&self) -> IpAddr {
        peer_ip(&self.id)
    }

    /// The service that it asks for.
    pub fn service_id(&self) -> u16 {
        self.data.service_id
    }

    /// Tells the peer no, and why.
    pub fn reject(self, refusal: &Refusal) {
        // If this cannot be sent, the peer's own timeout ends its attempt.
        let _ = self.id.reject(&refusal.to_bytes());
    }
}

impl<Q: QueueSource> ConnectionTable<Q> {
    /// Checks that the request's packets fit the port, and that another handshake may start.
    pub fn admit(&mut self, request: &ConnectRequest) -> Result<(), Refusal> {
        let device = request.id.device();
        match device.and_then(|device| device.port(request.id.device_port())) {
            // On RoCE the dialler's kernel picks the MTU from its own interface alone.
            Ok(port) if port.mtu < request.data.mtu.into() => Err(Refusal::Mtu(port.mtu as u16)),
            _ => self.make_room_for(request.host(), 0),
        }
    }

    /// Applies the limit on half-open connections, which may end another in favour of `host`'s.
    /// `admitted` of those that wait belong to the same handshake.
    pub fn make_room_for(&mut self, host: IpAddr, admitted: usize) -> Result<(), Refusal> {
        // A target receives nothing itself. Each reverse connection that has vouches for one.
        let mut vouchers = LazyCell::new(|| {
            let all = self.connections.iter().map(|(_, each)| each);
            all.filter(|each| each.role == IdRole::Reverse && !each.is_over())
                .filter(|reverse| reverse.half_open_since.is_none())
                .map(|reverse| reverse.peer.domain)
                .collect::<HashSet<u64>>()
        });
        let (mut waiting, mut capacity) = (HalfOpen::default(), usize::MAX);
        for (slot, each) in self.unsettled().filter(|(_, each)| !each.is_over()) {
            if let Some(since) = each.half_open_since
                && !(each.role == IdRole::Target && vouchers.remove(&each.peer.domain))
            {
                waiting.insert(slot, (each.remote.ip(), 0), since);
                let room = each.queues().map_or(u32::MAX, |it| it.connections_max);
                let room = room.max(each.config.connections_expected);
                let own = half_open::capacity(each.config.backlog as usize, room as usize);
                capacity = capacity.min(own);
            }
        }
        match waiting.admit(&(host, 0), capacity.saturating_add(admitted), self.now) {
            Admission::Accept => {}
            Admission::Evict(slot) => self.end(slot, Error::new(ErrorKind::Exhausted, BUSY)),
            Admission::Refuse => return Err(Refusal::Absent(BUSY.into())),
        }
        Ok(())
    }

    /// Tells both the peer and the caller why a request was refused.
    pub fn refuse(&mut self, request: ConnectRequest, tag: Q::Tag, error: Error) {
        let host = request.host();
        request.reject(&Refusal::Because(error.to_string()));
        let warning = error.at(format_args!("refused {host}"));
        self.events.push_back(ManagerEvent::Warning(tag, warning));
    }

    /// Has the connection accepted once the caller has taken its events. Its id has its QP.
    pub fn accept(&mut self, slot: Slot, offer: &Offer, purpose: Purpose, target: u32) {
        let connection = &mut self.connections[slot];
        let data = ConnectData {
            target,
            service_id: 0,
            ..connection.connect_data(purpose)
        };
        connection.state = ConnectionState::ReadyToAccept(connection.parameters(Some(offer)), data);
        self.to_accept.push_back(slot);
    }

    /// Sends the next acceptance that is due. Returns whether there was one.
    pub fn send_acceptance(&mut self) -> bool {
        let Some(slot) = self.to_accept.pop_front() else {
            return false;
        };
        if let Some(connection) = self.connections.get_mut(slot)
            && let ConnectionState::ReadyToAccept(parameters, data) = connection.state
        {
            connection.state = ConnectionState::Accepting;
            let accepted = connection.id.accept(&parameters, &data.to_bytes());
            // iWARP has no such timer.
            let _ = connection.id.qp().map(|qp| qp.shorten_rnr_wait());
            self.end_on_error(slot, accepted.map_err(failed));
        }
        true
    }

    /// Data has arrived, so the connection is up even if the handshake's last message was lost.
    ///
    /// The kernel is not told, though the manual advises `rdma_notify`: if either end disconnects
    /// just after that call, the kernel never cancels its reply, and destroying the id blocks
    /// through 70 s of retries. Untold, it repeats the reply and gets the lost message again.
    pub fn confirm(&mut self, slot: Slot) {
        let connection = &mut self.connections[slot];
        connection.half_open_since = None;
        if matches!(connection.state, ConnectionState::Accepting) {
            connection.become_live();
        }
    }
}
