//! Making a link: the dialler sends its ticket and its ring, and the listener answers with its own.

use std::collections::HashMap;
use std::fmt::Write;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_mempool::ring::{Geometry, Memory, Reader, Writer};
use verbus_proto::wire::handshake::Ticket;

use super::link::SLOT;
use crate::config::{Address, Scheme};
use crate::error::{Error, ErrorKind, Result, protocol};
use crate::link::LinkRequestId;
use crate::link::buffers::BUFFER_LEN_MAX;
use crate::listen::accept_queue::{ARRIVALS_PER_TURN, AcceptQueue, SocketSet, SpareDescriptor};
use crate::runtime::discovery::{DiscoveryDir, Input, LocalListener, LocalSocket, TrustedUsers};

const SOCKET_PREFIX: &str = "@local.";

/// How many connections may have yet to show a ticket, and for how long.
const BACKLOG: u32 = 1024;
const TICKET_TIMEOUT: Duration = Duration::from_secs(10);

/// What to listen on or dial for `ticket`, with the options of `network`.
pub(crate) fn address_of(network: &Address, ticket: &Ticket) -> Address {
    let mut address = network.clone();
    (address.scheme, address.name) = (Scheme::Shm, format!("{:016x}-", ticket.socket));
    (ticket.secret.iter()).for_each(|byte| _ = write!(address.name, "{byte:02x}"));
    address
}

/// The socket's name and the secret in such an address.
fn parts_of(address: &Address) -> (String, &[u8]) {
    let (socket, secret) = address.name.split_once('-').unwrap_or_default();
    (format!("{SOCKET_PREFIX}{socket}"), secret.as_bytes())
}

/// The options that shape one end of a link.
#[derive(Clone, Copy)]
struct Shape {
    ring: usize,
    copies: bool,
}

impl Shape {
    fn of(address: &Address) -> Self {
        Self {
            // The sender keeps a whole `ring` behind this one.
            ring: (address.options.ring / 4).clamp(64 << 10, 4 << 20),
            copies: address.options.copy,
        }
    }

    /// Makes our ring, and sends it with `message`.
    fn send_ring(self, socket: &LocalSocket, message: &[u8]) -> io::Result<Writer> {
        let (memory, files) = Memory::create(Geometry::new(self.ring, 0, 0, false))?;
        // SAFETY: the memory is new.
        let mut writer = unsafe { Writer::new(memory, 0) };
        writer.admit(SLOT);
        socket.send(message, &files.each_ref().map(AsFd::as_fd))?;
        Ok(writer)
    }

    fn open_ring(self, files: Vec<OwnedFd>) -> Result<(Reader, Memory)> {
        let files = (files.try_into()).map_err(|_| protocol("the peer sent no ring"))?;
        let memory = Memory::open(&files).map_err(|it| Error::io("map the peer's ring", it))?;
        match Reader::admitted(&memory, SLOT, BUFFER_LEN_MAX, self.copies) {
            Some((reader, _)) if !memory.geometry().lossy => Ok((reader, memory)),
            _ => Err(protocol("the peer's ring is not a link's")),
        }
    }
}

/// What a link is made from.
pub(super) type Ends = (LocalSocket, Writer, (Reader, Memory));

/// One thread's listens and dials.
pub(super) struct Setup {
    /// By their names. A thread has one for each `?group=`.
    listeners: HashMap<String, (LocalListener, TrustedUsers)>,
    /// The listens, by their secrets.
    tickets: HashMap<Vec<u8>, (LinkRequestId, Shape)>,
    accepted: AcceptQueue<LocalSocket, u32>,
    spare: SpareDescriptor,
    dials: SocketSet<LocalSocket, (LinkRequestId, Shape, Writer)>,
    /// Each `?group=` is looked up once.
    groups: HashMap<Option<String>, TrustedUsers>,
}

impl Setup {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            listeners: HashMap::new(),
            tickets: HashMap::new(),
            accepted: AcceptQueue::new(BACKLOG, TICKET_TIMEOUT)?,
            spare: SpareDescriptor::new(),
            dials: SocketSet::new()?,
            groups: HashMap::new(),
        })
    }

    fn trusted(&mut self, address: &Address) -> Result<TrustedUsers> {
        let group = &address.options.group;
        if !self.groups.contains_key(group) {
            let trusted = TrustedUsers::with(group.as_deref())?;
            self.groups.insert(group.clone(), trusted);
        }
        Ok(self.groups[group])
    }

    pub fn listen(&mut self, request_id: LinkRequestId, address: &Address) -> Result<()> {
        let (name, secret) = parts_of(address);
        if let Some((listener, _)) = self.listeners.get_mut(&name) {
            listener.restore();
        } else {
            let trusted = self.trusted(address)?;
            let directory = Arc::new(DiscoveryDir::open_for(trusted)?);
            directory.sweep();
            let listener = LocalListener::open_as(&directory, &name)?;
            self.listeners.insert(name, (listener, trusted));
        }
        (self.tickets).insert(secret.into(), (request_id, Shape::of(address)));
        Ok(())
    }

    /// Fails at once if the listener is on another host, or out of reach in any other way.
    pub fn dial(&mut self, request_id: LinkRequestId, address: &Address) -> Result<()> {
        let ((name, secret), shape) = (parts_of(address), Shape::of(address));
        let directory = DiscoveryDir::open_for(self.trusted(address)?)?;
        let absent = || Error::new(ErrorKind::Unreachable, "its socket is not on this host");
        let socket = LocalSocket::dial_trusted(&directory, &name)?.ok_or_else(absent)?;
        let writer =
            (shape.send_ring(&socket, secret)).map_err(|it| Error::io("offer a ring", it))?;
        let watched = self.dials.insert(socket, (request_id, shape, writer));
        watched
            .map(drop)
            .ok_or_else(|| Error::new(ErrorKind::Exhausted, "cannot watch a socket"))
    }

    pub fn cancel(&mut self, request_id: LinkRequestId) {
        self.tickets.retain(|_, (other, _)| *other != request_id);
        let dial = self
            .dials
            .all
            .iter()
            .find(|(_, (_, it))| it.0 == request_id);
        if let Some((key, _)) = dial {
            self.dials.remove(key);
        }
    }

    /// Whether a link may be about to come up.
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.tickets.is_empty() || !self.dials.all.is_empty()
    }

    /// What becomes readable when [`Setup::poll`] has work.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let listeners = self.listeners.values().map(|(it, _)| it.as_fd());
        (listeners.chain([self.accepted.as_fd(), self.dials.as_fd()])).map(|it| it.as_raw_fd())
    }

    /// Returns the links that have come up, and the dials that have failed.
    #[cold]
    pub fn poll(&mut self) -> Vec<(LinkRequestId, Result<Ends>)> {
        let (now, mut outcomes) = (Instant::now(), Vec::new());
        self.accepted.expire(now);
        for (listener, trusted) in self.listeners.values() {
            let arrivals = std::iter::from_fn(|| self.spare.accept(|| listener.accept()).ok());
            // Whoever is dropped here goes on over the network.
            for (socket, shortage) in arrivals.take(ARRIVALS_PER_TURN) {
                if shortage.is_none() && trusted.check(&socket).is_ok() {
                    let process = socket.peer_process();
                    self.accepted.push(socket, process, now);
                }
            }
        }
        for key in self.accepted.ready_keys() {
            let input = self.accepted.socket(key).receive();
            if !matches!(input, Ok(Input::Nothing)) {
                let (socket, _) = self.accepted.remove(key);
                outcomes.extend(self.admit(socket, input).map(|(id, ends)| (id, Ok(ends))));
            }
        }
        for key in self.dials.ready_keys() {
            let files = match self.dials.all[key].0.receive() {
                Ok(Input::Nothing) => continue,
                Ok(Input::Message(_, files)) => Ok(files),
                Ok(Input::HungUp) => Err(Error::new(ErrorKind::Refused, "the listener hung up")),
                Err(cause) => Err(Error::io("receive the peer's ring", cause)),
            };
            let (socket, (request_id, shape, writer)) = self.dials.remove(key);
            let theirs = files.and_then(|files| shape.open_ring(files));
            outcomes.push((request_id, theirs.map(|theirs| (socket, writer, theirs))));
        }
        outcomes
    }

    fn admit(
        &mut self,
        socket: LocalSocket,
        input: io::Result<Input>,
    ) -> Option<(LinkRequestId, Ends)> {
        let Ok(Input::Message(secret, files)) = input else {
            return None;
        };
        let (request_id, shape) = self.tickets.remove(&secret)?;
        let theirs = shape.open_ring(files).ok()?;
        let writer = shape.send_ring(&socket, &[0]).ok()?;
        Some((request_id, (socket, writer, theirs)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_lets_in_one_dialler_and_no_other_secret_does() {
        let network = Address::parse("tcp://127.0.0.1:1?ring=64KiB").unwrap();
        let socket = crate::util::random_id();
        let address = |byte| {
            address_of(
                &network,
                &Ticket {
                    socket,
                    secret: [byte; 32],
                },
            )
        };
        let mut setup = Setup::new().unwrap();
        assert!(setup.dial(LinkRequestId(1), &address(7)).is_err());
        setup.listen(LinkRequestId(0), &address(7)).unwrap();
        for (secret, expected) in [(8, &[false][..]), (7, &[true, true]), (7, &[false])] {
            setup.dial(LinkRequestId(1), &address(secret)).unwrap();
            let outcomes = [setup.poll(), setup.poll()].into_iter().flatten();
            assert_eq!(Vec::from_iter(outcomes.map(|(_, it)| it.is_ok())), expected);
        }
    }
}
