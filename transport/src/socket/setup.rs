//! Listening and connecting, on the control thread.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, TcpKeepalive, Type};
use verbus_proto::handshake::{Answer, GreetingError, VERSION};
use verbus_proto::record::{self, Kind, footprint};

use crate::address::Address;
use crate::control::{Control, Next, Task, TaskHandle, Turn};
use crate::doors::Doors;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Door, Ticket};
use crate::mailbox::Mailbox;

const MAGIC: [u8; 4] = *b"VBUS";

/// How long accepting pauses when the process is out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A connection, or why there is none, on its way to a polling thread.
pub(super) struct Outcome {
    pub ticket: Ticket,
    pub stream: Result<TcpStream>,
    pub liveness: Duration,
}

/// The polling thread that is to get connections, and under which ticket.
#[derive(Clone)]
pub(super) struct Recipient {
    pub mailbox: Arc<Mailbox<Outcome>>,
    pub ticket: Ticket,
    pub liveness: Duration,
}

impl Recipient {
    /// Returns false if its mailbox is full.
    fn deliver(&self, stream: Result<TcpStream>) -> bool {
        let stream = stream.and_then(|stream| match tune(&stream, self.liveness) {
            Ok(()) => Ok(stream),
            Err(cause) => Err(Error::io("set socket options", cause)),
        });
        self.mailbox
            .post(Outcome {
                ticket: self.ticket,
                stream,
                liveness: self.liveness,
            })
            .is_ok()
    }
}

/// Sends at once, and has the kernel probe a quiet peer, which answers however busy it is.
fn tune(stream: &TcpStream, liveness: Duration) -> io::Result<()> {
    stream.set_nonblocking(true)?;
    stream.set_nodelay(true)?;
    let quarter = Duration::from_secs((liveness.as_secs() / 4).clamp(1, 32_767));
    let probes = (liveness.as_secs() / quarter.as_secs()).clamp(2, 4) as u32 - 1;
    let keepalive = TcpKeepalive::new()
        .with_time(quarter)
        .with_interval(quarter);
    socket2::SockRef::from(stream).set_tcp_keepalive(&keepalive.with_retries(probes))
}

fn new_socket(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )
}

/// Binds the address and starts accepting on it. Returns the port too.
pub(super) fn listen(
    control: &Control,
    address: &Address,
    doors: Arc<Doors<Recipient>>,
) -> Result<(u16, TaskHandle)> {
    let bind = || {
        let socket = new_socket(address.socket)?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.socket.into())?;
        socket.listen(address.options.backlog as i32)?;
        let listener = std::net::TcpListener::from(socket);
        io::Result::Ok((listener.local_addr()?.port(), listener))
    };
    let (port, listener) = bind().map_err(|cause| Error::io("listen", cause))?;
    let (patience, strangers_max) = (address.options.liveness, address.options.backlog as usize);
    let task = Accepting {
        listener,
        doors,
        patience,
        strangers_max,
        strangers: Vec::new(),
        is_watched: false,
    };
    Ok((port, control.spawn(task)))
}

struct Accepting {
    listener: std::net::TcpListener,
    doors: Arc<Doors<Recipient>>,
    patience: Duration,
    /// Connections that have not sent their preamble, oldest first, with their deadlines.
    strangers: Vec<(TcpStream, Instant)>,
    strangers_max: usize,
    is_watched: bool,
}

impl Drop for Accepting {
    fn drop(&mut self) {
        // A child that is between fork and exec has a copy, which would keep the port.
        let _ = socket2::SockRef::from(&self.listener).shutdown(std::net::Shutdown::Both);
    }
}

impl Task for Accepting {
    fn run(&mut self, turn: &Turn<'_>) -> Next {
        self.is_watched = self.is_watched || turn.watch(&self.listener).is_ok();
        let mut is_stuck = !self.is_watched;
        for (stream, deadline) in std::mem::take(&mut self.strangers) {
            self.meet(turn, stream, deadline);
        }
        loop {
            match self.listener.accept() {
                Ok((stream, _)) => {
                    if stream
                        .set_nonblocking(true)
                        .and_then(|()| turn.watch(&stream))
                        .is_ok()
                    {
                        self.meet(turn, stream, turn.now + self.patience);
                    }
                }
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(cause) => {
                    is_stuck |= cause.kind() != io::ErrorKind::WouldBlock;
                    break;
                }
            }
        }
        match self.strangers.first() {
            _ if is_stuck => Next::At(turn.now + ACCEPT_PAUSE),
            Some((_, deadline)) => Next::At(*deadline),
            None => Next::Wait,
        }
    }
}

impl Accepting {
    /// Passes a connection on once its preamble is here, or keeps it until its deadline.
    fn meet(&mut self, turn: &Turn<'_>, mut stream: TcpStream, deadline: Instant) {
        let mut preamble = [0; 8];
        match stream.peek(&mut preamble) {
            Ok(8) if stream.read_exact(&mut preamble).is_ok() && preamble[..4] == MAGIC => {}
            Ok(0 | 8) => return,
            Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => return,
            _ if turn.now >= deadline => return,
            _ => {
                if self.strangers.len() == self.strangers_max {
                    self.strangers.remove(0);
                }
                return self.strangers.push((stream, deadline));
            }
        }
        turn.unwatch(&stream);
        let [version, door] = [4, 6].map(|at| u16::from_le_bytes([preamble[at], preamble[at + 1]]));
        let refusal = match self.doors.route(Door::from_bits(door)) {
            _ if version != VERSION => Answer::Refused(GreetingError::Version(version).to_string()),
            Ok(recipient) => {
                // With no room, closing tells the dialler to try again.
                recipient.deliver(Ok(stream));
                return;
            }
            Err(reason) => Answer::Absent(reason),
        };
        let body = refusal.encode();
        let mut greeting = vec![0; footprint(body.len())];
        record::write(&mut greeting, Kind::GREETING, 0, &body, &[]);
        // If this fails the dialler sees only that we closed, and tries again.
        let _ = stream.write_all(&greeting);
    }
}

/// One attempt to connect.
pub(super) struct Connecting {
    address: SocketAddr,
    door: Door,
    recipient: Recipient,
    deadline: Instant,
    stream: Option<TcpStream>,
}

impl Connecting {
    pub fn new(address: &Address, door: Door, recipient: Recipient) -> Self {
        let deadline = Instant::now() + recipient.liveness;
        Self {
            address: address.socket,
            door,
            recipient,
            deadline,
            stream: None,
        }
    }

    /// The stream, once it is connected.
    fn advance(&mut self, turn: &Turn<'_>) -> io::Result<Option<TcpStream>> {
        let Some(stream) = &mut self.stream else {
            let socket = new_socket(self.address)?;
            match socket.connect(&self.address.into()) {
                Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => return Err(cause),
                _ => turn.watch_both_ways(&socket)?,
            }
            self.stream = Some(socket.into());
            return Ok(None);
        };
        if let Some(cause) = stream.take_error()? {
            return Err(cause);
        }
        let Ok(peer) = stream.peer_addr() else {
            return Ok(None);
        };
        // Redialling a dead local port can in the end be given that very port, and reach itself.
        if peer == stream.local_addr()? {
            socket2::SockRef::from(&*stream).set_linger(Some(Duration::ZERO))?;
            return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED));
        }
        stream.write_all(
            &[
                &MAGIC[..],
                &VERSION.to_le_bytes(),
                &self.door.to_bits().to_le_bytes(),
            ]
            .concat(),
        )?;
        turn.unwatch(&*stream);
        Ok(self.stream.take())
    }
}

impl Task for Connecting {
    fn run(&mut self, turn: &Turn<'_>) -> Next {
        let outcome = match self.advance(turn) {
            Ok(Some(stream)) => Ok(stream),
            Ok(None) if turn.now < self.deadline => return Next::At(self.deadline),
            Ok(None) => Err(Error::new(
                ErrorKind::Unreachable,
                "no answer; check the host and its firewall",
            )),
            Err(cause) => Err(Error::io("connect", cause)),
        };
        self.stream = None;
        if self.recipient.deliver(outcome) {
            Next::Done
        } else {
            Next::At(turn.now + ACCEPT_PAUSE)
        }
    }
}
