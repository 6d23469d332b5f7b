//! A live MoldUDP64 feed, from one or two lines and any re-request servers.

mod address;
mod requests;
mod sockets;

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

pub use self::address::Address;
use self::requests::Requests;
use crate::packet::{Packet, Session};
use crate::sequence::Sequencer;
use crate::{Counts, Error, Sink};

/// The most packets that one poll takes from each socket.
const PACKETS_PER_POLL: usize = 32;
/// The nanoseconds that a second line has to fill a hole before a server is asked.
const OTHER_LINE_DELAY: u64 = 1_000_000;

/// Receives a feed. Call [`Receiver::poll`], and [`Receiver::wait`] whenever that finds nothing.
pub struct Receiver {
    address: Address,
    /// One for each line, then one for the servers if there are any.
    sockets: Vec<UdpSocket>,
    sequencer: Sequencer,
    requests: Requests,
    buffer: Vec<u8>,
    started: Instant,
    warnings: Vec<String>,
    has_failed_to_ask: bool,
}

impl Receiver {
    /// Joins the groups.
    pub fn join(address: Address) -> Result<Self, Error> {
        let (mut sockets, mut granted) = (Vec::new(), sockets::BUFFER);
        for line in &address.lines {
            let (socket, buffer) = sockets::join(line)?;
            sockets.push(socket);
            granted = granted.min(buffer);
        }
        let small_buffer = (granted < sockets::BUFFER).then(|| {
            format!(
                "the kernel granted a receive buffer of {granted} bytes, so a burst may be lost; run `sysctl -w net.core.rmem_max={}`",
                sockets::BUFFER
            )
        });
        if let Some(server) = address.servers.first() {
            sockets.push(sockets::for_requests(*server)?);
        }
        Ok(Self {
            sockets,
            sequencer: Sequencer::new(address.patience.as_nanos() as u64, address.sequence),
            requests: Requests::new(if address.lines.len() > 1 {
                OTHER_LINE_DELAY
            } else {
                0
            }),
            buffer: vec![0; 1 << 16],
            started: Instant::now(),
            warnings: small_buffer.into_iter().collect(),
            has_failed_to_ask: false,
            address,
        })
    }

    fn now(&self) -> u64 {
        self.started.elapsed().as_nanos() as u64
    }

    /// Delivers what has come, asks for what has not, and returns how many packets it took.
    pub fn poll(&mut self, sink: &mut impl Sink, counts: &mut Counts) -> Result<usize, Error> {
        let (mut packets, mut drained_at) = (0, None);
        for _ in 0..PACKETS_PER_POLL {
            let (before, now) = (packets, self.now());
            for index in 0..self.sockets.len() {
                packets += usize::from(self.take(index, now, sink, counts)?);
            }
            if packets == before {
                drained_at = Some(now);
                break;
            }
        }
        // After a stall, what fills a hole may be in a socket already. So while they have more, a
        // hole gets twice its time.
        let busy = || {
            self.now()
                .saturating_sub(self.address.patience.as_nanos() as u64)
        };
        self.sequencer
            .expire(drained_at.unwrap_or_else(busy), sink, counts)?;
        self.ask(counts);
        Ok(packets)
    }

    /// Takes one packet from a socket, and returns whether it had one.
    fn take(
        &mut self,
        index: usize,
        now: u64,
        sink: &mut impl Sink,
        counts: &mut Counts,
    ) -> Result<bool, Error> {
        let len = match self.sockets[index].recv(&mut self.buffer) {
            Ok(len) => len,
            Err(cause)
                if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                return Ok(false);
            }
            Err(cause) => return Err(Error::Io(format!("cannot receive: {cause}"))),
        };
        let is_foreign = |packet: &Packet<'_>| match (self.address.session, packet.session) {
            (Some(wanted), Session::Mold(name)) => wanted.trim_ascii() != name.trim_ascii(),
            _ => false,
        };
        match (
            Packet::mold(&self.buffer[..len]),
            self.address.lines.get(index),
        ) {
            (None, _) => counts.damaged += 1,
            (Some(packet), _) if is_foreign(&packet) => counts.foreign += 1,
            (Some(packet), Some(line)) => {
                self.sequencer
                    .accept((line.group, index as u32), &packet, now, sink, counts)?
            }
            (Some(packet), None) => self.sequencer.repair(&packet, now, sink, counts)?,
        }
        Ok(true)
    }

    fn ask(&mut self, counts: &mut Counts) {
        let (servers, socket) = (
            &self.address.servers,
            self.sockets.get(self.address.lines.len()),
        );
        let Some((socket, hole)) = socket.zip(self.sequencer.hole()) else {
            return;
        };
        if let Some((request, turn)) = self.requests.poll(&hole, self.now()) {
            let server = servers[turn % servers.len()];
            match socket.send_to(&request, server) {
                Ok(_) => counts.requests += 1,
                Err(_) if self.has_failed_to_ask => {}
                Err(cause) => {
                    self.has_failed_to_ask = true;
                    self.warnings
                        .push(format!("cannot send a re-request to {server}: {cause}"));
                }
            }
        }
    }

    /// Sleeps until a poll has something to do, a signal comes, or `timeout` has passed.
    pub fn wait(&self, timeout: Duration) {
        let due = self.sequencer.hole().map(|hole| {
            let expiry = hole.since + self.address.patience.as_nanos() as u64;
            if self.address.servers.is_empty() {
                expiry
            } else {
                expiry.min(self.requests.due(&hole))
            }
        });
        let left = due.map_or(timeout, |due| {
            timeout.min(Duration::from_nanos(due.saturating_sub(self.now())))
        });
        // There are at most three, and naming the last again does no harm.
        let mut fds = [0, 1, 2].map(|index| {
            PollFd::new(
                &self.sockets[index.min(self.sockets.len() - 1)],
                PollFlags::IN,
            )
        });
        // Whatever ended the sleep, the next poll finds out.
        let _ = rustix::event::poll(&mut fds, Timespec::try_from(left).ok().as_ref());
    }

    /// Whether the exchange has ended the session, and all of it has been delivered or given up.
    pub fn is_ended(&self) -> bool {
        self.sequencer.is_ended()
    }

    /// Gives up every hole, and delivers what waited behind them.
    pub fn flush(&mut self, sink: &mut impl Sink, counts: &mut Counts) -> Result<(), Error> {
        Ok(self.sequencer.expire(u64::MAX, sink, counts)?)
    }

    /// Troubles that it is working round. Each is given once.
    pub fn warnings(&mut self) -> impl Iterator<Item = String> {
        self.warnings.drain(..)
    }
}
