//! The RC and XRC connections of one caller: takes its commands and the kernel's events, and
//! passes each to the step that it calls for.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use verbus_proto::rc::{ConnectData, Purpose, Refusal};
use verbus_verbs::Cq;

use crate::config::{Config, XrcUse};
use crate::connection::{
    ConnectRequest, ConnectionState, ConnectionTable, IdRole, ManagerEvent, QueueSource, Slot,
};
use crate::device::{self, ROUTE_RETRY, RouteCache};
use crate::error::{Error, ErrorKind, Result, failed, lost};
use crate::raw::{self, EventKind, Offer, PortSpace, Rejection};
use crate::{rc, xrc};

/// Sets up, watches and tears down RC and XRC connections on the queues that `Q` supplies.
///
/// After any other call, call [`poll`](Self::poll) until it returns `None`.
pub struct Manager<Q: QueueSource> {
    xrc: xrc::Handshakes,
    table: ConnectionTable<Q>,
}

impl<Q: QueueSource> Manager<Q> {
    /// Fails on a host with no RDMA device.
    pub fn new(source: Q, routes: Arc<RouteCache>) -> Result<Self> {
        Ok(Self {
            xrc: xrc::Handshakes::default(),
            table: ConnectionTable::new(source, routes)?,
        })
    }

    /// The source of its queues.
    pub fn source(&mut self) -> &mut Q {
        &mut self.table.source
    }

    /// Starts one attempt to connect, which ends in `NewConnection` or `DialFailed` within the
    /// configuration's timeout. The listener sees `service_id`.
    pub fn dial(&mut self, to: SocketAddr, service_id: u16, config: Arc<Config>, tag: Q::Tag) {
        let table = self.table_now();
        let role = match config.xrc {
            XrcUse::Never => IdRole::Dialled,
            XrcUse::Preferred | XrcUse::Required => IdRole::Bootstrap,
        };
        let id = device::dialling_id(&table.channel, PortSpace::Tcp, to, &config);
        match id.and_then(|id| table.add(id, role, to, config, tag.clone())) {
            Ok(slot) => {
                let connection = &mut table.connections[slot];
                (connection.service_id, connection.token) = (service_id, fastrand::u64(1..));
                let outcome = table.resolve_address(slot);
                table.end_on_error(slot, outcome);
            }
            Err(error) => table.events.push_back(ManagerEvent::DialFailed(tag, error)),
        }
    }

    /// Abandons the unfinished dials whose tag `wanted` picks.
    pub fn cancel(&mut self, wanted: impl Fn(&Q::Tag) -> bool) {
        for slot in
            (self.table).find_unsettled(|each| each.is_unfinished_dial() && wanted(&each.tag))
        {
            self.table.remove(slot);
        }
    }

    /// Accepts a listener's request, which ends in `NewConnection`, or refuses it for lack of room.
    pub fn accept(&mut self, request: ConnectRequest, config: Arc<Config>, tag: Q::Tag) {
        let table = self.table_now();
        match (table.admit(&request), request.data.purpose) {
            (Err(refusal), _) => request.reject(&refusal),
            (Ok(()), Purpose::Bootstrap) => xrc::Handshakes::bootstrap(table, request, config, tag),
            (Ok(()), _) => rc::accept(table, request, config, tag),
        }
    }

    /// Says that data has arrived on a connection. Until then one that a peer asked for is
    /// half-open, and may be ended to make room for another.
    pub fn confirm(&mut self, slot: Slot) {
        self.table.confirm(slot);
    }

    /// Disconnects, which ends in `Ended` with this reason.
    pub fn disconnect(&mut self, slot: Slot, reason: Error) {
        self.table_now().end(slot, reason);
    }

    /// Frees a slot that has `Ended`, once its completions have been polled. Ends in `Released`.
    pub fn release(&mut self, slot: Slot) {
        self.table.release(slot);
    }

    /// Ends every connection on the queues that have this CQ, which have failed.
    pub fn fail_queues(&mut self, cq: &Arc<Cq>, reason: &Error) {
        (self.table_now()).fail_queues(&|queues| Arc::ptr_eq(&queues.cq, cq), reason);
    }

    /// Does what is due, and returns the next event.
    pub fn poll(&mut self, now: Instant) -> Option<ManagerEvent<Q::Tag>> {
        self.table.now = self.table.now.max(now);
        let mut has_swept = false;
        loop {
            if let Some(event) = self.table.events.pop_front() {
                return Some(event);
            } else if self.table.send_acceptance() {
                continue;
            } else if let Some((name, event)) = self.table.devices.next() {
                self.table.device_event(&name, event);
            } else if let Ok(Some(event)) = self.table.channel.next_event() {
                self.handle(event);
            } else if has_swept {
                return None;
            } else {
                self.sweep();
                has_swept = true;
                continue;
            }
            has_swept = false;
        }
    }

    /// When to poll, even if the descriptor is not readable.
    pub fn deadline(&self) -> Option<Instant> {
        let table = &self.table;
        let routes = (!table.awaiting_routes().is_empty()).then(|| table.now + ROUTE_RETRY);
        let deadlines = table.unsettled().filter_map(|(_, each)| each.deadline);
        deadlines.chain(routes).min()
    }

    fn table_now(&mut self) -> &mut ConnectionTable<Q> {
        self.table.now = Instant::now();
        &mut self.table
    }

    /// Does what waits on time or on other connections.
    fn sweep(&mut self) {
        self.table.expire();
        for slot in self.table.awaiting_routes() {
            let outcome = self.table.request_route(slot);
            self.table.end_on_error(slot, outcome);
        }
        self.xrc.sweep(&mut self.table);
    }

    fn handle(&mut self, event: raw::CmEvent) {
        let table = &mut self.table;
        let Some(slot) = table.slot_of(event.key) else {
            if let EventKind::Request(id, offer) = event.kind {
                xrc::Handshakes::request(table, id, offer);
            }
            return;
        };
        let connection = &mut table.connections[slot];
        let outcome = match (event.kind, &connection.state) {
            (EventKind::DeviceRemoved, _) => {
                let name = connection.queues().map(|it| it.device().name().to_owned());
                name.inspect(|name| table.lose_device(name));
                Err(lost("the RDMA device was removed"))
            }
            (EventKind::AddressResolved, ConnectionState::ResolvingAddress) => {
                xrc::check_resolved(table, slot).and_then(|()| table.address_resolved(slot))
            }
            (EventKind::RouteResolved, ConnectionState::ResolvingRoute) => self.connect(slot),
            (EventKind::Established(offer), ConnectionState::Connecting) => {
                self.established(slot, &offer)
            }
            (EventKind::Established(_), ConnectionState::Accepting) => {
                connection.become_live();
                Ok(())
            }
            (EventKind::Rejected(why, data), ConnectionState::Connecting) => {
                self.rejected(slot, why, &data)
            }
            // A peer whose kernel still awaits the handshake's last message closes by rejecting.
            (EventKind::Disconnected, _) | (EventKind::Rejected(..), ConnectionState::Live) => {
                Err(lost("the peer closed the connection"))
            }
            (EventKind::Rejected(..), _) => Err(lost("the peer gave up connecting")),
            (EventKind::Failed(error), ConnectionState::ResolvingAddress)
                if error.errno == libc::ETIMEDOUT =>
            {
                table.resolve_address(slot)
            }
            (EventKind::Failed(error), _) => Err(failed(error)),
            (EventKind::AddressChanged, _) => {
                table.routes.clear();
                Err(lost("this host's address moved to another RDMA port"))
            }
            _ => Ok(()),
        };
        self.table.end_on_error(slot, outcome);
    }

    fn connect(&mut self, slot: Slot) -> Result<()> {
        let table = &mut self.table;
        if !table.route_resolved(slot)? {
            return Ok(());
        }
        match table.connections[slot].role {
            IdRole::Dialled => rc::connect(table, slot),
            _ => self.xrc.connect(table, slot),
        }
    }

    fn established(&mut self, slot: Slot, offer: &Offer) -> Result<()> {
        let table = &mut self.table;
        let answer = ConnectData::parse(&offer.data);
        let answer = answer.map_err(|why| Error::new(ErrorKind::Protocol, why))?;
        match table.connections[slot].role {
            IdRole::Dialled => rc::established(table, slot, answer, offer)?,
            _ => xrc::Handshakes::established(table, slot, answer)?,
        }
        table.connections[slot].become_live();
        Ok(())
    }

    fn rejected(&mut self, slot: Slot, why: Rejection, data: &[u8]) -> Result<()> {
        let table = &mut self.table;
        // The peer answered, so the route is good whatever becomes of this attempt.
        table.connections[slot].route = None;
        let refusal = Refusal::parse(data).filter(|_| why == Rejection::Refused);
        xrc::Handshakes::rejected(table, slot, refusal.as_ref())
            .unwrap_or_else(|| table.rejected(slot, why, refusal))
    }
}

impl<Q: QueueSource> AsFd for Manager<Q> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.table.devices.as_fd()
    }
}
