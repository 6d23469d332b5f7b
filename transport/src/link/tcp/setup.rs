//! Listening and connecting, on the control thread.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::SendFlags;
use socket2::{Domain, Socket, TcpKeepalive, Type};
use verbus_proto::half_open::BUSY;
use verbus_proto::wire::handshake::{Answer, HandshakeError, VERSION};
use verbus_proto::wire::record::{self, Kind, footprint};

use crate::config::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::fork;
use crate::link::{LinkRequestId, ServiceId};
use crate::listen::accept_queue::{ACCEPT_PAUSE, ARRIVALS_PER_TURN, AcceptQueue, SpareDescriptor};
use crate::listen::ports::{ServiceTable, dial_error};
use crate::runtime::clock::earlier;
use crate::runtime::control::{ControlThread, Next, Task, TaskHandle, Turn};
use crate::runtime::mailbox::Mailbox;

const MAGIC: [u8; 4] = *b"VBUS";
const PREAMBLE_LEN: usize = 8;

/// A listener that keeps failing to accept says so this seldom.
const WARNING_PAUSE: Duration = Duration::from_secs(10);

/// A connection, or why there is none, on its way to a polling thread.
pub(super) struct NewSocket {
    pub request_id: LinkRequestId,
    pub stream: Result<TcpStream>,
    pub liveness: Duration,
}

/// The polling thread that is to get connections, and under which request id.
#[derive(Clone)]
pub(super) struct Recipient {
    pub mailbox: Arc<Mailbox<NewSocket>>,
    pub request_id: LinkRequestId,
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
            .post(NewSocket {
                request_id: self.request_id,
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
    let (domain, kind) = (Domain::for_address(address), Type::STREAM.nonblocking());
    fork::descriptor(|| Socket::new(domain, kind, None))
}

fn accept(listener: &std::net::TcpListener) -> io::Result<(TcpStream, SocketAddr)> {
    let withhold = |(stream, _): &(TcpStream, _)| fork::withhold(stream.as_raw_fd());
    fork::postponed(|| listener.accept().inspect(withhold))
}

/// Binds the address and starts accepting on it. Returns the port too.
pub(super) fn listen(
    control: &ControlThread,
    address: &Address,
    services: Arc<ServiceTable<Recipient>>,
) -> Result<(u16, TaskHandle)> {
    let bind = || {
        let socket = new_socket(address.socket)?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.socket.into())?;
        socket.listen(address.options.backlog as i32)?;
        let listener = std::net::TcpListener::from(socket);
        let accept_queue = AcceptQueue::new(address.options.backlog, address.options.liveness)?;
        io::Result::Ok((listener.local_addr()?.port(), listener, accept_queue))
    };
    let (port, listener, accept_queue) = bind().map_err(|cause| Error::io("listen", cause))?;
    let task = AcceptTask {
        listener,
        services,
        accept_queue,
        spare: SpareDescriptor::new(),
        is_watched: [false; 2],
        warn_from: Instant::now(),
    };
    Ok((port, control.spawn(task)))
}

struct AcceptTask {
    listener: std::net::TcpListener,
    services: Arc<ServiceTable<Recipient>>,
    /// Connections that have not sent their preamble.
    accept_queue: AcceptQueue<TcpStream, IpAddr>,
    spare: SpareDescriptor,
    /// The listener, and the accept queue.
    is_watched: [bool; 2],
    /// When a failure to accept is next worth reporting.
    warn_from: Instant,
}

impl Drop for AcceptTask {
    fn drop(&mut self) {
        // A child that is between fork and exec has a copy, which would keep the port.
        let _ = socket2::SockRef::from(&self.listener).shutdown(std::net::Shutdown::Both);
    }
}

impl Task for AcceptTask {
    fn run(&mut self, turn: &Turn<'_>) -> Next {
        let sources = [self.listener.as_fd(), self.accept_queue.as_fd()];
        turn.keep_watching(sources, &mut self.is_watched);
        for key in self.accept_queue.ready_keys() {
            if has_preamble(self.accept_queue.socket(key)) {
                let (stream, host) = self.accept_queue.remove(key);
                self.route(stream, host);
            }
        }
        let retry = self
            .is_watched
            .contains(&false)
            .then(|| turn.now + ACCEPT_PAUSE);
        let again = earlier(self.accept_some(turn.now), retry);
        earlier(again, self.accept_queue.expire(turn.now)).map_or(Next::Wait, Next::At)
    }
}

impl AcceptTask {
    /// Returns when to go on, unless nobody is left waiting.
    fn accept_some(&mut self, now: Instant) -> Option<Instant> {
        for _ in 0..ARRIVALS_PER_TURN {
            match self.spare.accept(|| accept(&self.listener)) {
                Ok(((stream, _), Some(cause))) => {
                    let cause = self.warn(cause, now);
                    reject(&stream, &Answer::Refused(format!("the listener {cause}")));
                }
                Ok(((stream, peer), None)) => self.screen(stream, peer.ip(), now),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return None,
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(cause) => {
                    self.warn(cause, now);
                    return Some(now + ACCEPT_PAUSE);
                }
            }
        }
        Some(now)
    }

    /// Tells the application now and then, and returns the error.
    fn warn(&mut self, cause: io::Error, now: Instant) -> Error {
        let error = Error::io("accept a connection", cause);
        if now >= self.warn_from {
            self.warn_from = now + WARNING_PAUSE;
            for recipient in self.services.all() {
                recipient.deliver(Err(error.clone()));
            }
        }
        error
    }

    fn screen(&mut self, stream: TcpStream, host: IpAddr, now: Instant) {
        if stream.set_nonblocking(true).is_err() {
            return;
        }
        if let Err(reason) = self.services.screen(host) {
            reject(&stream, &reason.into());
        } else if has_preamble(&stream) {
            self.route(stream, host);
        } else if let Some(unwanted) = self.accept_queue.push(stream, host, now) {
            reject(&unwanted, &Answer::Absent(BUSY.into()));
        }
    }

    /// Reads the preamble, and passes the connection to the thread that has its service id.
    fn route(&self, mut stream: TcpStream, host: IpAddr) {
        let mut preamble = [0; PREAMBLE_LEN];
        if stream.read_exact(&mut preamble).is_err() || preamble[..4] != MAGIC {
            return;
        }
        let [version, service_id] =
            [4, 6].map(|at| u16::from_le_bytes([preamble[at], preamble[at + 1]]));
        let refusal = match self.services.route(ServiceId::from_bits(service_id), host) {
            _ if version != VERSION => {
                Answer::Refused(HandshakeError::Version(version).to_string())
            }
            // With no room, closing tells the dialler to try again.
            Ok(recipient) => {
                recipient.deliver(Ok(stream));
                return;
            }
            Err(reason) => reason.into(),
        };
        reject(&stream, &refusal);
    }
}

/// Whether the preamble is here, or never will be.
fn has_preamble(stream: &TcpStream) -> bool {
    match stream.peek(&mut [0; PREAMBLE_LEN]) {
        Ok(len) => len == 0 || len == PREAMBLE_LEN,
        Err(cause) => cause.kind() != io::ErrorKind::WouldBlock,
    }
}

fn reject(stream: &TcpStream, answer: &Answer) {
    let body = answer.encode();
    let mut handshake = vec![0; footprint(body.len())];
    record::write(&mut handshake, Kind::HANDSHAKE, 0, &body, &[]);
    // If this fails the dialler sees only that we closed, and tries again.
    let _ = rustix::net::send(
        stream,
        &handshake,
        SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
    );
}

/// One attempt to connect.
pub(super) struct ConnectTask {
    address: SocketAddr,
    service_id: ServiceId,
    recipient: Recipient,
    deadline: Instant,
    stream: Option<TcpStream>,
}

impl ConnectTask {
    pub fn new(address: &Address, service_id: ServiceId, recipient: Recipient) -> Self {
        let deadline = Instant::now() + recipient.liveness;
        Self {
            address: address.socket,
            service_id,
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
                &self.service_id.to_bits().to_le_bytes(),
            ]
            .concat(),
        )?;
        turn.unwatch(&*stream);
        Ok(self.stream.take())
    }
}

impl Task for ConnectTask {
    fn run(&mut self, turn: &Turn<'_>) -> Next {
        let outcome = match self.advance(turn) {
            Ok(Some(stream)) => Ok(stream),
            Ok(None) if turn.now < self.deadline => return Next::At(self.deadline),
            Ok(None) => Err(Error::new(
                ErrorKind::Unreachable,
                "no answer; check the host and its firewall",
            )),
            Err(cause) => Err(dial_error(cause)),
        };
        self.stream = None;
        if self.recipient.deliver(outcome) {
            Next::Done
        } else {
            Next::At(turn.now + ACCEPT_PAUSE)
        }
    }
}
