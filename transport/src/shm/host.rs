//! The listening side of a meeting, on the control thread.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_proto::handshake::{Answer, Hello};

use crate::control::{Next, Task, Turn};
use crate::error::Error;
use crate::events::{Peer, Role};
use crate::rendezvous::{Connection, Input, Listener, Rendezvous, label};
use crate::site::{LAG_PERIOD, Site};

/// How long a connection may take to greet, and how many may be doing so.
const PATIENCE: Duration = Duration::from_secs(10);
const STRANGERS_MAX: usize = 256;

/// A publisher or a server, as its guests meet it.
pub(super) trait Host: Send + 'static {
    /// What the guests are.
    const GUEST: Role;

    /// Kept for each guest, and dropped when it hangs up.
    type Guest: Send;

    /// Takes a guest in and sends it the welcome, or returns the answer that refuses it.
    fn admit(
        &mut self,
        connection: &Connection,
        peer: Peer,
        hello: Hello,
        files: Vec<OwnedFd>,
    ) -> Result<Self::Guest, Answer>;

    /// Runs for each guest every [`LAG_PERIOD`].
    fn sample(&mut self, _: &mut Self::Guest) {}
}

/// The refusal for a failure of our own.
pub(super) fn apology(action: &str, cause: io::Error) -> Answer {
    Answer::Refused(Error::io(action, cause).to_string())
}

pub(super) struct Hosting<H: Host> {
    // Dropped first, so that a guest who sees us hang up does not find us again.
    listener: Listener,
    strangers: Vec<(Connection, Instant)>,
    guests: Vec<(Connection, H::Guest)>,
    host: H,
    site: Arc<Site>,
    prefix: String,
    is_watched: bool,
    next_sample: Instant,
}

impl<H: Host> Hosting<H> {
    /// Listens under a new name that starts with `prefix`.
    pub fn open(site: &Arc<Site>, prefix: String, host: H) -> Result<Self, Error> {
        let directory = Arc::new(Rendezvous::open()?);
        Ok(Self {
            listener: Listener::open(&directory, &prefix)?,
            strangers: Vec::new(),
            guests: Vec::new(),
            host,
            site: Arc::clone(site),
            prefix,
            is_watched: false,
            next_sample: Instant::now() + LAG_PERIOD,
        })
    }

    /// Whether another live socket has the same prefix.
    pub fn has_rival(&self) -> bool {
        self.listener.has_rival(&self.prefix)
    }

    fn meet(&mut self, connection: Connection, deadline: Instant, now: Instant) {
        let admitted = match connection.receive() {
            Ok(Input::Greeting(bytes, files)) => self.admit(&connection, &bytes, files),
            Ok(Input::Nothing) if now < deadline => {
                if self.strangers.len() == STRANGERS_MAX {
                    self.strangers.remove(0);
                }
                return self.strangers.push((connection, deadline));
            }
            Ok(_) => return,
            Err(cause) => Err(apology("receive a peer's files", cause)),
        };
        match admitted {
            Ok(guest) => self.guests.push((connection, guest)),
            Err(answer) => _ = connection.send(&answer.encode(), &[]),
        }
    }

    fn admit(
        &mut self,
        connection: &Connection,
        bytes: &[u8],
        files: Vec<OwnedFd>,
    ) -> Result<H::Guest, Answer> {
        let hello = Hello::decode(bytes).map_err(|cause| Answer::Refused(cause.to_string()))?;
        let peer = Peer {
            role: H::GUEST,
            remote: connection.peer_label(),
            local: label(std::process::id()),
            stream: None,
        };
        self.site.screen(&peer, &hello)?;
        self.host.admit(connection, peer, hello, files)
    }
}

impl<H: Host> Task for Hosting<H> {
    fn run(&mut self, turn: &Turn<'_>) -> Next {
        if turn.now >= self.next_sample {
            self.next_sample = turn.now + LAG_PERIOD;
            self.guests
                .iter_mut()
                .for_each(|(_, guest)| self.host.sample(guest));
            self.is_watched &= !self.listener.restore();
        }
        self.is_watched = self.is_watched || turn.watch(&self.listener).is_ok();
        // Departures first: they free the places that arrivals need.
        self.guests
            .retain(|(connection, _)| matches!(connection.receive(), Ok(Input::Nothing)));
        for (connection, deadline) in std::mem::take(&mut self.strangers) {
            self.meet(connection, deadline, turn.now);
        }
        while let Ok(connection) = self.listener.accept() {
            if turn.watch(&connection).is_ok() {
                self.meet(connection, turn.now + PATIENCE, turn.now);
            }
        }
        Next::At(self.next_sample)
    }
}
