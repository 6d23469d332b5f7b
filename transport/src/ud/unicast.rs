//! Finding single peers: a listener tells whoever asks which QP to send to, and keeps no state.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use verbus_cm::{Channel, EventKind, Id, PortSpace, Rejection, Whereabouts};

use super::home::{Home, Letter, Way};
use super::port::Port;
use super::sidr;
use crate::address::{Address, Options};
use crate::control::{Next, Task, Turn};
use crate::datagram::{Event, Unicast};
use crate::doors::{Doors, Listeners, OpenDoor};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Door, Surroundings, Ticket};
use crate::runtime::Runtime;

const PORTS: PortSpace = PortSpace::Udp;
/// If the kernel misses a quick ARP reply, it looks again only when this has passed.
const NEIGHBOUR_WAIT_MAX: Duration = Duration::from_secs(1);

/// One thread's port for `rdma+ud://`.
pub type UnicastPort = Port<Listening>;

/// The doors that a [`UnicastPort`] has open.
pub struct Listening {
    doors: HashMap<Ticket, OpenDoor<Host>>,
    runtime: Arc<Runtime>,
}

/// Who is behind a door.
#[derive(Clone)]
struct Host {
    home: Arc<Home>,
    key: u64,
    options: Arc<Options>,
}

impl UnicastPort {
    /// Makes a port. It opens no device until it listens or resolves.
    pub fn new(surroundings: &Surroundings) -> Result<Self> {
        let listening = Listening {
            doors: HashMap::new(),
            runtime: Arc::clone(&surroundings.runtime),
        };
        Ok(Self::with(Home::new(surroundings), listening))
    }
}

impl Unicast for UnicastPort {
    fn listen(&mut self, ticket: Ticket, address: &Address, door: Door, key: u64) -> Result<u16> {
        self.home.check_host(&address.options)?;
        let host = Host {
            home: Arc::clone(&self.home),
            key,
            options: Arc::new(address.options.clone()),
        };
        let runtime = &self.setup.runtime;
        let listeners = runtime.singleton::<Listeners<Host>>();
        let open = listeners.open(address, door, host, |doors| {
            let channel = super::endpoint::open_channel()?;
            let id = super::endpoint::listen(&channel, address, PORTS)?;
            if id.device().is_ok() {
                self.home.outlet(&id, &address.options)?;
            }
            let port = id.local_address().map_or(0, |local| local.port());
            let answerer = Answerer {
                _id: id,
                channel,
                doors,
                is_watching: false,
            };
            Ok((port, runtime.control.spawn(answerer)))
        })?;
        Ok(self
            .setup
            .doors
            .entry(ticket)
            .insert_entry(open)
            .get()
            .port())
    }

    fn resolve(&mut self, ticket: Ticket, address: &Address, door: Door) -> Result<()> {
        self.home.check_host(&address.options)?;
        let channel = super::endpoint::open_channel()?;
        let asker = Asker {
            id: super::endpoint::dialler(&channel, address, PORTS)?,
            channel,
            home: Arc::clone(&self.home),
            address: address.clone(),
            ticket,
            door,
            has_started: false,
        };
        self.resolving
            .insert(ticket, self.setup.runtime.control.spawn(asker));
        Ok(())
    }

    fn cancel(&mut self, ticket: Ticket) {
        self.setup.doors.remove(&ticket);
        self.resolving.remove(&ticket);
    }
}

struct Answerer {
    _id: Id,
    channel: Arc<Channel>,
    doors: Arc<Doors<Host>>,
    is_watching: bool,
}

impl Answerer {
    /// Returns the QP's number and the private data, or the reason to refuse.
    fn answer(&self, request: &Id, question: &[u8]) -> Result<(u32, Vec<u8>), String> {
        let host = self.doors.route(sidr::read_question(question)?)?;
        let answer = host
            .home
            .outlet(request, &host.options)
            .and_then(|outlet| Ok((outlet.qp.number(), sidr::answer(outlet.mtu()?, host.key))));
        answer.map_err(|error| {
            let _ = host.home.post(Letter::Event(Event::Warning(error.clone())));
            error.to_string()
        })
    }
}

impl Task for Answerer {
    fn run(&mut self, turn: &Turn<'_>) -> Next {
        self.is_watching = self.is_watching || turn.watch(&*self.channel).is_ok();
        while let Ok(Some(event)) = self.channel.next_event() {
            if let EventKind::Request(request, question) = event.kind {
                // If the reply cannot be sent, the peer asks again.
                let _ = match self.answer(&request, &question.data) {
                    Ok((qp_number, data)) => request.answer(qp_number, &data),
                    Err(reason) => {
                        tracing::info!(peer = ?request.peer_address(), reason, "refused a UD peer");
                        request.reject(reason.as_bytes())
                    }
                };
            }
        }
        Next::Wait
    }
}

struct Asker {
    id: Id,
    channel: Arc<Channel>,
    home: Arc<Home>,
    address: Address,
    ticket: Ticket,
    door: Door,
    has_started: bool,
}

impl Asker {
    fn advance(&mut self, turn: &Turn<'_>) -> Result<Option<(Way, u64)>> {
        let (address, id) = (&self.address, &self.id);
        let patience = address.options.liveness;
        if !std::mem::replace(&mut self.has_started, true) {
            turn.watch(&*self.channel)
                .map_err(|cause| Error::io("watch for RDMA events", cause))?;
            let destination = address.for_cm(address.socket, PORTS);
            id.resolve_address(destination, patience.min(NEIGHBOUR_WAIT_MAX))
                .map_err(unreachable)?;
        }
        while let Some(event) = self.channel.next_event().map_err(unreachable)? {
            match event.kind {
                EventKind::AddressResolved => {
                    self.home.outlet(id, &address.options)?;
                    id.resolve_route(patience).map_err(unreachable)?;
                }
                EventKind::RouteResolved => id
                    .ask_for_qp(&sidr::question(self.door))
                    .map_err(unreachable)?,
                EventKind::Found(found, answer) => return self.way(found, &answer).map(Some),
                EventKind::Rejected(rejection, data) => return Err(refusal(rejection, &data)),
                EventKind::Failed(cause) => return Err(unreachable(cause)),
                EventKind::DeviceRemoved => {
                    return Err(Error::new(
                        ErrorKind::Unreachable,
                        "the RDMA device was removed",
                    ));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn way(&self, found: Whereabouts, answer: &[u8]) -> Result<(Way, u64)> {
        let answer = sidr::read_answer(answer);
        let (their_mtu, key) = answer.map_err(|why| Error::new(ErrorKind::Protocol, why))?;
        let outlet = self.home.outlet(&self.id, &self.address.options)?;
        let our_mtu = outlet.mtu()?;
        let path_mtu = self
            .id
            .route()
            .map_or(our_mtu, |route| route.mtu() as usize);
        let mtu = our_mtu.min(their_mtu).min(path_mtu);
        if our_mtu != their_mtu {
            let message = format!(
                "the RDMA MTU is {our_mtu} here and {their_mtu} at the listener, so packets hold \
                 {mtu} bytes; give both interfaces the same MTU"
            );
            let warning = Error::new(ErrorKind::Unsupported, message).at(&self.address);
            self.home.post(Letter::Event(Event::Warning(warning)))?;
        }
        let local = self.id.local_address().map(|local| local.ip().to_string());
        let way = Way {
            to: outlet.reach(found)?,
            mtu,
            local: format!("{}/qp{}", local.unwrap_or_default(), outlet.qp.number()),
            remote: self.address.socket.to_string(),
            outlet,
        };
        Ok((way, key))
    }
}

impl Task for Asker {
    fn run(&mut self, turn: &Turn<'_>) -> Next {
        let Some(outcome) = self.advance(turn).transpose() else {
            return Next::Wait;
        };
        // If the mailbox is full the caller times out, and asks again.
        let _ = self.home.post(Letter::Resolved(self.ticket, outcome));
        Next::Done
    }
}

fn refusal(rejection: Rejection, data: &[u8]) -> Error {
    match (rejection, sidr::read_refusal(data)) {
        (Rejection::NoListener, _) => Error::new(
            ErrorKind::Unreachable,
            "nothing listens for datagrams on that port; both ends must use rdma+ud://",
        ),
        (_, reason) if reason.is_empty() => Error::new(ErrorKind::Refused, rejection.to_string()),
        (_, reason) => Error::new(ErrorKind::Refused, reason),
    }
}

fn unreachable(cause: verbus_cm::Error) -> Error {
    let message =
        format!("no RDMA device reaches that host ({cause}); run `verbus doctor ADDRESS`");
    Error::new(ErrorKind::Unreachable, message)
}
