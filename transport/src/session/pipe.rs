//! Connections on a network as pipes for requests and replies.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use verbus_mempool::user::Span;
use verbus_proto::memory::OutOfMemory;
use verbus_proto::offset::Sample;
use verbus_proto::wire::fragment::Assembled;
use verbus_proto::wire::handshake::{Answer, Purpose};
use verbus_proto::wire::record::{Kind, Record};

use super::frames::Frames;
use super::reassembly::Reassembly;
use super::remote::NetDriver;
use crate::access::Driver;
use crate::config::Address;
use crate::error::{Error, Result};
use crate::events::{Peer, Role};
use crate::link::ServiceId;
use crate::runtime::steady::Epoch;
use crate::session::network::dial::Accepted;
use crate::session::network::linger::LingerSet;
use crate::session::reactor::Reactor;
use crate::state::lane::LaneInfo;
use crate::state::node::{EndpointCounters, NodeState};
use crate::state::receives::Receives;
use crate::stats::Row;

/// Keeps a connection until both halves of its pipe are gone.
struct ConnectionGuard {
    reactor: Rc<Reactor>,
    connection: usize,
    linger: Cell<Duration>,
    driver: OnceCell<Rc<NetDriver>>,
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        let mut network = self.reactor.network();
        let machine = network.end_access(self.connection);
        if let Some(driver) = self.driver.get() {
            driver.ended.replace(machine);
        }
        network.close_when_drained(self.connection, self.linger.get());
    }
}

pub(crate) struct NetSender(Rc<ConnectionGuard>);

impl NetSender {
    #[inline]
    pub fn send<const N: usize>(
        &mut self,
        kind: Kind,
        tag: u32,
        head: [u64; N],
        bytes: &[u8],
    ) -> bool {
        let (mut network, key) = (self.0.reactor.network(), self.0.connection);
        network.send(key, kind, tag, head, bytes)
            || (network.turn() > 0 && network.send(key, kind, tag, head, bytes))
    }

    pub fn send_from<const N: usize>(
        &mut self,
        kind: Kind,
        tag: u32,
        head: [u64; N],
        header: &[u8],
        body: &Span,
    ) -> bool {
        let (mut network, record) = (self.0.reactor.network(), (self.0.connection, kind, tag));
        network.send_from(record, head, header, body)
            || (network.turn() > 0 && network.send_from(record, head, header, body))
    }

    pub fn has_room(&self, len: usize) -> bool {
        self.0.reactor.network().has_room(self.0.connection, len)
    }

    pub fn check_memory(&self, len: usize) -> Result<(), OutOfMemory> {
        (self.0.reactor.network()).check_memory(self.0.connection, len)
    }

    pub fn driver(&self) -> Rc<dyn Driver> {
        let make = || NetDriver::new(&self.0.reactor, self.0.connection);
        self.0.driver.get_or_init(make).clone()
    }

    pub fn is_delivered(&self) -> bool {
        self.0.reactor.network().is_delivered(self.0.connection)
    }

    pub fn linger(&self, node: &Arc<NodeState>, linger_set: &Arc<LingerSet>) {
        (self.0.reactor.network()).linger(self.0.connection, node, linger_set);
    }

    pub fn abort(self, mut unsent: impl FnMut(Record<'_>, Option<&Span>)) {
        self.0.linger.set(Duration::ZERO);
        // Taken out first, or the progress thread could still send some of them.
        let outbox = self.0.reactor.network().connections[self.0.connection]
            .outbox
            .take();
        outbox
            .iter()
            .flat_map(|outbox| outbox.unsent())
            .for_each(|(record, body)| unsent(record, body));
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.0.reactor.network().connections[self.0.connection]
            .down
            .is_some()
    }
}

pub(crate) struct NetReceiver {
    frames: Frames,
    assembler: Reassembly,
    /// Why the connection ended, for the event.
    pub cause: Option<Error>,
    _shared: Rc<ConnectionGuard>,
}

impl NetReceiver {
    /// What the next record comes to, if there is one.
    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<Assembled<'_>>> {
        self.assembler.next(&mut self.frames, |_| false)
    }

    /// Lets large payloads go straight into this memory.
    pub fn receive_into(&self, receives: &Arc<Receives>) {
        let mut network = self.frames.reactor.network();
        network.connections[self.frames.connection].receives = Some(Arc::clone(receives));
    }

    #[inline(always)]
    pub fn pause(&mut self) {
        self.frames.pause();
        self.assembler.pause();
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        self.assembler.is_ready(&self.frames)
    }

    #[inline]
    pub fn has_records(&self) -> bool {
        self.frames.has_bytes() && !self.assembler.is_awaiting()
    }
}

impl Drop for NetReceiver {
    fn drop(&mut self) {
        self.frames.finish(self.cause.take());
    }
}

/// Both halves of a connection.
pub(crate) struct NetPipe {
    pub sender: NetSender,
    pub receiver: NetReceiver,
    /// The peer's counters.
    pub row: Row,
    pub peer: Peer,
}

fn pipe(reactor: &Rc<Reactor>, node: &NodeState, connection: usize, role: Role) -> NetPipe {
    let peer = reactor.network().connections[connection].peer(role, None);
    let options = &node.address.options;
    let shared = Rc::new(ConnectionGuard {
        reactor: Rc::clone(reactor),
        connection,
        linger: options.linger.into(),
        driver: OnceCell::new(),
    });
    let frames = Frames::new(reactor, connection);
    let assembler = Reassembly::new(&frames);
    let sender = NetSender(Rc::clone(&shared));
    NetPipe {
        row: frames.row(),
        peer,
        sender,
        receiver: NetReceiver {
            frames,
            assembler,
            cause: None,
            _shared: shared,
        },
    }
}

/// A client's dials to one server: one for each lane.
pub(crate) struct NetClient {
    reactor: Rc<Reactor>,
    node: Arc<NodeState>,
    address: Address,
    service: String,
    /// The client's name in the statistics.
    name: String,
    dials: BTreeMap<ServiceId, usize>,
}

impl NetClient {
    pub fn open(
        reactor: &Rc<Reactor>,
        client: &EndpointCounters,
        address: &Address,
        service: &str,
    ) -> Result<Self> {
        let (reactor, node, address) = (
            Rc::clone(reactor),
            Arc::clone(&client.node),
            address.clone(),
        );
        let mut client = Self {
            reactor,
            node,
            address,
            service: service.into(),
            name: client.name.clone(),
            dials: BTreeMap::new(),
        };
        client.add(ServiceId::AnyLane)?;
        Ok(client)
    }

    fn add(&mut self, service_id: ServiceId) -> Result<()> {
        let purpose = Purpose::Call {
            service: self.service.clone(),
        };
        let key = self.reactor.network().open_dial(
            &self.node,
            &self.address,
            service_id,
            &self.name,
            purpose,
        )?;
        self.dials.insert(service_id, key);
        Ok(())
    }

    #[inline]
    pub fn has_updates(&self) -> bool {
        let network = self.reactor.network();
        let mut dials = self.dials.values().map(|key| &network.dials[*key]);
        dials.any(|dial| dial.failure_is_new || !dial.accepted.is_empty())
    }

    /// A lane that has connected, or why one has not.
    pub fn next(&mut self) -> Option<Result<(LaneInfo, NetPipe)>> {
        let updates = self.dials.values().find_map(|key| {
            let dial = &mut self.reactor.network().dials[*key];
            let accepted = dial.accepted.pop_front().map(Ok);
            accepted.or_else(|| {
                std::mem::take(&mut dial.failure_is_new).then(|| dial.failure.clone().map(Err))?
            })
        });
        match updates? {
            Ok(Accepted {
                connection,
                answer:
                    Answer::Lane {
                        lane,
                        lanes,
                        len_max,
                        clock,
                        ..
                    },
                at,
            }) => {
                self.dial_lanes(lane, lanes);
                let up_at = self.reactor.network().connections[connection].up_at;
                let [asked, read] = [up_at, at].map(|instant| Epoch::get().time_of(instant));
                let info = LaneInfo {
                    lane,
                    lanes,
                    len_max: len_max as usize,
                    clock: Sample {
                        asked,
                        looked: asked,
                        read,
                        theirs: clock,
                    },
                };
                Some(Ok((
                    info,
                    pipe(&self.reactor, &self.node, connection, Role::Server),
                )))
            }
            Ok(_) => unreachable!("only a lane accepts a lane's service id"),
            Err(cause) => Some(Err(cause)),
        }
    }

    /// Keeps one dial for each lane, now that lane `heard` has said how many there are.
    fn dial_lanes(&mut self, heard: u16, lanes: u16) {
        if let Some(first) = self.dials.remove(&ServiceId::AnyLane) {
            self.dials.insert(ServiceId::Lane(heard), first);
        }
        for key in self.dials.split_off(&ServiceId::Lane(lanes)).into_values() {
            self.reactor.network().remove_dial(key);
        }
        for service_id in (0..lanes).map(ServiceId::Lane) {
            if !self.dials.contains_key(&service_id)
                && let Err(cause) = self.add(service_id)
            {
                self.node.report(crate::events::Event::Warning(cause));
            }
        }
    }
}

impl Drop for NetClient {
    fn drop(&mut self) {
        self.dials
            .values()
            .for_each(|key| self.reactor.network().remove_dial(*key));
    }
}

/// A server's source of clients.
pub(crate) struct NetServer {
    reactor: Rc<Reactor>,
    node: Arc<NodeState>,
    service: usize,
}

impl NetServer {
    /// Starts listening, and returns the port too.
    pub fn open(
        reactor: &Rc<Reactor>,
        node: &Arc<NodeState>,
        address: &Address,
        name: &str,
    ) -> Result<(Self, u16)> {
        let (service, port) = reactor.network().open_service(node, address, name)?;
        Ok((
            Self {
                reactor: Rc::clone(reactor),
                node: Arc::clone(node),
                service,
            },
            port,
        ))
    }

    #[inline]
    pub fn has_updates(&self) -> bool {
        let service = &self.reactor.network().services[self.service];
        !service.arrivals.is_empty() || !service.ready.is_empty()
    }

    /// Lets the large requests of clients that it has yet to take go straight into this memory.
    pub fn receive_into(&self, receives: &Arc<Receives>) {
        self.reactor.network().services[self.service].receives = Some(Arc::clone(receives));
    }

    /// Drives the network, appends the clients that have got input, and returns whether there
    /// are new ones. A server that `has_records` to read drives it only now and then.
    #[inline]
    pub fn poll(&self, has_records: bool, ready: &mut impl Extend<usize>) -> bool {
        let mut network = self.reactor.network();
        if has_records || !network.services[self.service].ready.is_empty() {
            network.turn_occasionally();
        } else {
            network.turn();
        }
        let service = &mut network.services[self.service];
        ready.extend(std::iter::from_fn(|| service.ready.pop_front()));
        !service.arrivals.is_empty()
    }

    /// A new client, and the small number by which `poll` names it.
    pub fn next(&self) -> Option<(usize, NetPipe)> {
        let connection = self.reactor.network().services[self.service]
            .arrivals
            .pop_front()?;
        Some((
            connection,
            pipe(&self.reactor, &self.node, connection, Role::Client),
        ))
    }
}

impl Drop for NetServer {
    fn drop(&mut self) {
        self.reactor.network().remove_service(self.service);
    }
}
