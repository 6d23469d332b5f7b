//! The active side, from an address to the peer's answer.

use std::net::SocketAddr;
use std::sync::Arc;

use verbus_proto::rc::{ConnectData, Refusal};
use verbus_verbs::{QpConfig, QpKind};

use super::event::Slot;
use super::queues::QueueSource;
use super::state::{ConnectionState, IdRole};
use super::table::ConnectionTable;
use crate::config::Config;
use crate::device::{self, RouteRequest};
use crate::error::{Error, ErrorKind, Result, failed, lost};
use crate::raw::{EventChannel, Id, PortSpace, Rejection};

impl<Q: QueueSource> ConnectionTable<Q> {
    pub fn resolve_address(&mut self, slot: Slot) -> Result<()> {
        let connection = &mut self.connections[slot];
        connection.state = ConnectionState::ResolvingAddress;
        let ports = match connection.role.is_xrc_sender() {
            true => PortSpace::Ib,
            false => PortSpace::Tcp,
        };
        device::resolve_address(&connection.id, ports, connection.remote, &connection.config)
    }

    /// Starts again with a fresh id, within the same deadline.
    pub fn redial(&mut self, slot: Slot) -> Result<()> {
        let connection = &self.connections[slot];
        let (config, is_xrc) = (&connection.config, connection.role.is_xrc_sender());
        let id = match is_xrc {
            true => initiator_id(&self.channel, &connection.id, config)?,
            false => device::dialling_id(&self.channel, PortSpace::Tcp, connection.remote, config)?,
        };
        self.replace_id(slot, id);
        // The new id may resolve to another device.
        self.connections[slot].reservation.take_if(|_| !is_xrc);
        self.resolve_address(slot)
    }

    pub fn address_resolved(&mut self, slot: Slot) -> Result<()> {
        let connection = &self.connections[slot];
        let device = connection.id.device().map_err(failed)?;
        if connection.reservation.is_none() {
            let (is_xrc, tag) = (connection.role == IdRole::Bootstrap, connection.tag.clone());
            self.connections[slot].reservation = Some(self.reserve_on(&device, is_xrc, &tag)?);
        }
        let connection = &mut self.connections[slot];
        let port = connection.id.device_port();
        let state = device.port(port).map_err(failed)?;
        // A cached route may be older than the port's MTU.
        connection.mtu_max = connection.mtu_max.min(state.mtu);
        if !state.active {
            let message = format!(
                "port {port} of {} has no link; check its cable, and on InfiniBand the subnet manager",
                device.name()
            );
            return Err(Error::new(ErrorKind::Unreachable, message));
        }
        let (id, config) = (&connection.id, &connection.config);
        let route = RouteRequest::new(&self.routes, id, connection.remote, config, self.now);
        (connection.route, connection.state) = (Some(route), ConnectionState::ResolvingRoute);
        Ok(())
    }

    /// The dials that have not been able to ask for their route yet.
    pub fn awaiting_routes(&self) -> Vec<Slot> {
        self.find_unsettled(|each| each.route.as_ref().is_some_and(RouteRequest::is_waiting))
    }

    pub fn request_route(&mut self, slot: Slot) -> Result<()> {
        let Some(each) = self.connections.get_mut(slot) else {
            return Ok(());
        };
        (each.route.as_mut()).map_or(Ok(()), |route| {
            route.start(&each.id, each.mtu_max, &each.config, self.now)
        })
    }

    /// Returns whether the route can be used. If not, the dial has started again.
    pub fn route_resolved(&mut self, slot: Slot) -> Result<bool> {
        let connection = &mut self.connections[slot];
        if let Some(route) = &mut connection.route {
            route.finish(&connection.id, self.now);
        }
        let mtu_max = connection.mtu_max.max(256);
        if (connection.id.route()).is_some_and(|route| route.mtu() > mtu_max) {
            // Only a route from the cache can be changed, and only on a fresh id.
            return self.redial(slot).map(|()| false);
        }
        Ok(true)
    }

    /// Makes the QP and sends the connection request.
    pub fn connect(&mut self, slot: Slot, qp: &QpConfig, data: ConnectData) -> Result<()> {
        let connection = &mut self.connections[slot];
        connection.state = ConnectionState::Connecting;
        connection.id.create_qp(qp).map_err(failed)?;
        let parameters = connection.parameters(None);
        (connection.id.connect(&parameters, &data.to_bytes())).map_err(failed)
    }

    /// Dials again if the listener has said how, and otherwise returns its reason.
    pub fn rejected(&mut self, slot: Slot, why: Rejection, refusal: Option<Refusal>) -> Result<()> {
        let connection = &mut self.connections[slot];
        let may_redirect = connection.is_unfinished_dial() && !connection.was_redirected;
        let (kind, reason) = match refusal {
            Some(Refusal::Redirect(port)) if may_redirect => {
                connection.remote.set_port(port);
                connection.was_redirected = true;
                return self.redial(slot);
            }
            Some(Refusal::Mtu(bytes)) if u32::from(bytes) < connection.mtu_max => {
                connection.mtu_max = bytes.into();
                return self.redial(slot);
            }
            Some(Refusal::Because(reason)) => (
                ErrorKind::Refused,
                format!("the listener refused: {reason}"),
            ),
            Some(Refusal::Absent(reason)) => (ErrorKind::Unreachable, reason),
            Some(Refusal::Incompatible(reason)) => (ErrorKind::Protocol, reason),
            None if why == Rejection::Refused => (ErrorKind::Refused, why.to_string()),
            _ => (ErrorKind::Unreachable, why.to_string()),
        };
        Err(Error::new(kind, reason))
    }
}

/// The id's own address, with port 0.
pub(crate) fn same_host(id: &Id) -> Result<SocketAddr> {
    let local = id.local_address();
    let mut local = local.ok_or_else(|| lost("the connection has no address"))?;
    local.set_port(0);
    Ok(local)
}

/// An id for an XRC sending QP, from the same address as `other`.
pub(crate) fn initiator_id(channel: &Arc<EventChannel>, other: &Id, config: &Config) -> Result<Id> {
    let local = config.sockaddr(same_host(other)?, PortSpace::Ib);
    Id::bound(channel, QpKind::XrcSend, local).map_err(failed)
}
