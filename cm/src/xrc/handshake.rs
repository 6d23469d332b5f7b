//! The three requests of an XRC connection.

use std::collections::HashSet;
use std::sync::Arc;

use verbus_proto::half_open::BUSY;
use verbus_proto::rc::{ConnectData, Purpose, Refusal};
use verbus_verbs::{QpCapacity, QpKind};

use super::fallback::fall_back;
use crate::config::{Config, XrcUse};
use crate::connection::{
    CmConnection, ConnectRequest, ConnectionState, ConnectionTable, IdRole, Need, QueueSource,
    Queues, Reservation, Slot, initiator_id, same_host,
};
use crate::error::{Error, ErrorKind, Result, failed, lost};
use crate::raw::{Id, Offer, PortSpace};

/// Each of a manager's connections has at most one request waiting.
const BACKLOG: u32 = 1024;

/// Extra send slots of an initiator, which give each of its connections a turn. The room that
/// those connections have reserved in the CQ covers them.
pub const INITIATOR_TURNS: u32 = 64;

/// The XRC handshakes of one manager.
#[derive(Default)]
pub(crate) struct Handshakes {
    /// Where reverse connections and initiators arrive: one for each local address that expects any.
    listeners: Vec<Id>,
}

impl Handshakes {
    /// Sends the request that the slot's role calls for, once its route is resolved.
    pub fn connect<Q: QueueSource>(
        &mut self,
        table: &mut ConnectionTable<Q>,
        slot: Slot,
    ) -> Result<()> {
        let connection = &table.connections[slot];
        let mut qp = connection.reserved().qp_config(connection.config.inline);
        let (purpose, port) = match connection.role {
            IdRole::Bootstrap => {
                // A request needs a QP number that is really ours, but this QP is never used.
                qp.kind = QpKind::Rc;
                qp.capacity = QpCapacity {
                    sends: 1,
                    receives: 1,
                    inline: 0,
                };
                (Purpose::Bootstrap, self.listen(table, slot)?)
            }
            IdRole::Reverse => (Purpose::Reverse, self.listen(table, slot)?),
            _ => {
                qp.capacity.sends += INITIATOR_TURNS;
                (Purpose::Initiator, 0)
            }
        };
        let data = ConnectData {
            port,
            ..connection.connect_data(purpose)
        };
        table.connect(slot, &qp, data)
    }

    /// Returns the port on which the slot's peer can reach this manager by XRC.
    fn listen<Q: QueueSource>(&mut self, table: &ConnectionTable<Q>, slot: Slot) -> Result<u16> {
        let connection = &table.connections[slot];
        let local = same_host(&connection.id)?;
        let port = |id: &Id| id.local_address().map_or(0, |bound| bound.port());
        if let Some(id) = self.listeners.iter().find(|id| same_host(id) == Ok(local)) {
            return Ok(port(id));
        }
        let local = connection.config.sockaddr(local, PortSpace::Ib);
        let id = Id::bound(&table.channel, QpKind::XrcRecv, local).map_err(failed)?;
        id.listen(BACKLOG).map_err(failed)?;
        let bound = port(&id);
        self.listeners.push(id);
        Ok(bound)
    }

    /// At the server: answers a bootstrap request by dialling back.
    pub fn bootstrap<Q: QueueSource>(
        table: &mut ConnectionTable<Q>,
        request: ConnectRequest,
        config: Arc<Config>,
        tag: Q::Tag,
    ) {
        let has_xrc = request.id.device().is_ok_and(|it| it.limits().xrc);
        if !has_xrc || config.xrc == XrcUse::Never {
            return request.reject(&Refusal::NoXrc);
        }
        let dialled = table.reserve(&request.id, true, &tag).and_then(|reserved| {
            dial_back(
                table,
                IdRole::Reverse,
                &request,
                reserved,
                config,
                tag.clone(),
            )
        });
        match dialled {
            Ok(_) => request.reject(&Refusal::DiallingBack),
            Err(error) => table.refuse(request, tag, error),
        }
    }

    /// At the client: takes the rejection of a bootstrap request. `None` if it is an ordinary one.
    pub fn rejected<Q: QueueSource>(
        table: &mut ConnectionTable<Q>,
        slot: Slot,
        refusal: Option<&Refusal>,
    ) -> Option<Result<()>> {
        let connection = &mut table.connections[slot];
        match (connection.role, refusal?) {
            (IdRole::Bootstrap, Refusal::DiallingBack) => {
                connection.state = ConnectionState::AwaitingReverse;
                Some(Ok(()))
            }
            (IdRole::Bootstrap, Refusal::NoXrc) => {
                Some(fall_back(table, slot, "the listener").and_then(|()| table.redial(slot)))
            }
            _ => None,
        }
    }

    /// Takes a reverse connection or an initiator, if it has the token of one that is expected.
    pub fn request<Q: QueueSource>(table: &mut ConnectionTable<Q>, id: Id, offer: Offer) {
        let data = ConnectData::parse(&offer.data).unwrap_or_default();
        let expects = |each: &CmConnection<_>| {
            let is_waiting = matches!(
                each.state,
                ConnectionState::Connecting | ConnectionState::AwaitingReverse
            );
            let purpose = match each.role {
                IdRole::Bootstrap => Purpose::Reverse,
                IdRole::Reverse => Purpose::Initiator,
                _ => return false,
            };
            is_waiting && (purpose, each.token) == (data.purpose, data.token)
        };
        let request = ConnectRequest { id, offer, data };
        match table.find_unsettled(expects).first() {
            Some(&slot) if data.purpose == Purpose::Reverse => {
                let outcome = take_reverse(table, slot, request);
                table.end_on_error(slot, outcome);
            }
            Some(&reverse) => take_initiator(table, reverse, request),
            None => request.reject(&Refusal::Because(
                "nobody here asked for this connection".into(),
            )),
        }
    }

    /// Takes the acceptance of a reverse connection or an initiator.
    pub fn established<Q: QueueSource>(
        table: &mut ConnectionTable<Q>,
        slot: Slot,
        answer: ConnectData,
    ) -> Result<()> {
        let connection = &mut table.connections[slot];
        match connection.role {
            IdRole::Reverse => {
                connection.peer = answer.checked()?;
                table.hand_over_qp(slot);
                table.hand_over(slot, slot, answer.target, false);
            }
            IdRole::Initiator => {
                connection.peer.target = answer.target;
                table.hand_over_qp(slot);
            }
            _ => {
                let message = "the peer accepted an XRC bootstrap request";
                return Err(Error::new(ErrorKind::Protocol, message));
            }
        }
        Ok(())
    }

    /// Accepts the reverse connections whose initiator is up, and drops the initiators and
    /// listeners that nothing needs.
    pub fn sweep<Q: QueueSource>(&mut self, table: &mut ConnectionTable<Q>) {
        for slot in
            table.find_unsettled(|each| matches!(each.state, ConnectionState::AwaitingInitiator))
        {
            let is_live = |it: &Slot| matches!(table.connections[*it].state, ConnectionState::Live);
            if let Some(initiator) = table.connections[slot].initiator.filter(is_live) {
                let outcome = accept_reverse(table, slot, initiator);
                table.end_on_error(slot, outcome);
            }
        }
        if std::mem::take(&mut table.has_left_initiator) {
            let live = table.connections.iter().filter(|(_, each)| !each.is_over());
            let in_use: HashSet<Slot> = live.filter_map(|(_, each)| each.initiator).collect();
            let initiators = table.find(|each| each.role == IdRole::Initiator && !each.is_over());
            for slot in initiators.into_iter().filter(|it| !in_use.contains(it)) {
                let error = Error::new(ErrorKind::Closed, "its last connection has ended");
                table.end(slot, error);
            }
        }
        let expects_request = |each: &CmConnection<_>| {
            matches!(each.role, IdRole::Bootstrap | IdRole::Reverse) && !each.is_handed_over
        };
        if !self.listeners.is_empty() && table.find_unsettled(expects_request).is_empty() {
            self.listeners.clear();
        }
    }
}

/// Dials the port that a request names, on the host that it came from.
fn dial_back<Q: QueueSource>(
    table: &mut ConnectionTable<Q>,
    role: IdRole,
    request: &ConnectRequest,
    reservation: Reservation,
    config: Arc<Config>,
    tag: Q::Tag,
) -> Result<Slot> {
    let remote = request.id.peer_address();
    let mut remote = remote.ok_or_else(|| lost("the request has no address"))?;
    remote.set_port(request.data.port);
    let id = initiator_id(&table.channel, &request.id, &config)?;
    let slot = table.add(id, role, remote, config, tag)?;
    let connection = &mut table.connections[slot];
    (connection.reservation, connection.peer) = (Some(reservation), request.data);
    (connection.token, connection.mtu_max) = (request.data.token, request.data.mtu.into());
    (table.resolve_address(slot)).inspect_err(|_| table.remove(slot))?;
    Ok(slot)
}

/// At the client: keeps a reverse connection waiting, and finds or dials its initiator.
fn take_reverse<Q: QueueSource>(
    table: &mut ConnectionTable<Q>,
    slot: Slot,
    request: ConnectRequest,
) -> Result<()> {
    let data = request.data.checked()?;
    let client = &table.connections[slot];
    let queues = client.reserved();
    let serves = |each: &CmConnection<_>| {
        each.role == IdRole::Initiator
            && !each.is_over()
            && each.queues().is_some_and(|it| Arc::ptr_eq(it, queues))
            && (each.remote.ip(), each.peer.domain) == (request.host(), data.domain)
    };
    let initiator = match table.find(serves).first() {
        Some(&initiator) => initiator,
        None => {
            let (config, tag) = (Arc::clone(&client.config), client.tag.clone());
            let reservation = queues.reserve(Need::Initiator)?;
            dial_back(table, IdRole::Initiator, &request, reservation, config, tag)?
        }
    };
    table.replace_id(slot, request.id);
    let client = &mut table.connections[slot];
    (client.peer, client.initiator) = (data, Some(initiator));
    client.state = ConnectionState::AwaitingInitiator;
    Ok(())
}

/// At the server: makes the target for a client's initiator.
fn take_initiator<Q: QueueSource>(
    table: &mut ConnectionTable<Q>,
    reverse: Slot,
    mut request: ConnectRequest,
) {
    // Making room may end the very connection that this initiator is for.
    let room = table.make_room_for(table.connections[reverse].remote.ip(), 1);
    let Some(reverse) = table.connections.get(reverse).filter(|_| room.is_ok()) else {
        return request.reject(&Refusal::Absent(BUSY.into()));
    };
    let (config, tag) = (Arc::clone(&reverse.config), reverse.tag.clone());
    let (remote, peer, queues) = (reverse.remote, reverse.peer, reverse.reserved());
    let prepared = (queues.reserve(Need::Target))
        .and_then(|reservation| Ok((reservation, create_target(&mut request.id, queues)?)));
    let (reservation, target) = match prepared {
        Ok(prepared) => prepared,
        Err(error) => return table.refuse(request, tag, error),
    };
    if let Ok(slot) = table.add(request.id, IdRole::Target, remote, config, tag) {
        let connection = &mut table.connections[slot];
        (connection.reservation, connection.peer) = (Some(reservation), peer);
        // Its data goes to other threads, so nothing here would make up for a lost last message.
        connection.deadline = None;
        table.accept(slot, &request.offer, Purpose::Initiator, target);
    }
}

fn accept_reverse<Q: QueueSource>(
    table: &mut ConnectionTable<Q>,
    slot: Slot,
    initiator: Slot,
) -> Result<()> {
    let connection = &mut table.connections[slot];
    let queues = Arc::clone(connection.reserved());
    let receive_qp = create_target(&mut connection.id, &queues)?;
    table.hand_over(slot, initiator, receive_qp, false);
    let target = table.connections[initiator].peer.target;
    table.accept(slot, &Offer::default(), Purpose::Reverse, target);
    Ok(())
}

/// Makes the id's target QP in the domain of `queues`, and returns its number.
fn create_target(id: &mut Id, queues: &Queues) -> Result<u32> {
    let xrc = queues.xrc.as_ref().expect("asked for as XRC queues");
    Ok(id.create_xrc_target(&xrc.domain).map_err(failed)?.number())
}
