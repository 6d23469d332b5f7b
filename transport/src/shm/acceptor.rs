//! Accepting peers, on the control thread.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_proto::half_open::BUSY;
use verbus_proto::wire::handshake::{Answer, Hello};

use crate::error::{Error, ErrorKind};
use crate::events::{Peer, Role};
use crate::listen::accept_queue::{ARRIVALS_PER_TURN, AcceptQueue, SocketSet, SpareDescriptor};
use crate::runtime::clock::in_step;
use crate::runtime::control::{Next, Task, Turn};
use crate::runtime::discovery::{Input, LocalListener, LocalSocket, label};
use crate::state::node::{NodeState, too_many_peers};
use crate::state::peer::LAG_PERIOD;

/// How long a connection may take to send its hello.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// How often a listener looks whether somebody has removed its socket.
const CHECK_PERIOD: Duration = Duration::from_secs(1);

/// A peer that has sent this many messages at once is disconnected.
const MESSAGES_MAX: usize = 16;

/// An endpoint that listens, as it accepts peers.
pub(super) trait AcceptHandler: Send + 'static {
    /// What the peers are.
    const PEER: Role;

    /// Kept for each peer, and dropped when it hangs up.
    type Accepted: Send;

    /// Accepts a peer and tells it so, or returns the answer that refuses it.
    fn admit(
        &mut self,
        connection: &LocalSocket,
        peer: Peer,
        hello: Hello,
        files: Vec<OwnedFd>,
    ) -> Result<Self::Accepted, Answer>;

    /// Takes what a peer sends after it is accepted, and returns whether it may stay.
    fn hear(&mut self, _: &mut Self::Accepted, _: &LocalSocket, _: &[u8], _: Vec<OwnedFd>) -> bool {
        false
    }

    /// Hears that a peer has gone.
    fn hung_up(&mut self, _: Self::Accepted) {}

    /// Tells a peer that we are leaving on purpose.
    fn leave(_: &LocalSocket) {}

    /// Runs every [`LAG_PERIOD`].
    fn tick(&mut self) {}

    /// Runs for each peer every [`LAG_PERIOD`].
    fn sample(&mut self, _: &mut Self::Accepted) {}
}

/// Starts the answer of a listener that has run out of descriptors.
const SHORTAGE: &str = "the listener ";

/// The answer to a failure of our own. A lack of descriptors may pass, so that is no refusal.
pub(super) fn failure_answer(action: &str, cause: io::Error) -> Answer {
    let is_shortage = matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
    let cause = Error::io(action, cause);
    if is_shortage {
        Answer::Absent(format!("{SHORTAGE}{cause}"))
    } else {
        Answer::Refused(cause.to_string())
    }
}

/// Hands what a peer has sent to `hear`, and returns whether both keep the connection.
pub(super) fn stays(
    connection: &LocalSocket,
    mut hear: impl FnMut(&[u8], Vec<OwnedFd>) -> bool,
) -> bool {
    let verdict = (0..MESSAGES_MAX).find_map(|_| match connection.receive() {
        Ok(Input::Nothing) => Some(true),
        Ok(Input::Message(bytes, files)) => (!hear(&bytes, files)).then_some(false),
        _ => Some(false),
    });
    verdict == Some(true)
}

pub(super) struct Acceptor<H: AcceptHandler> {
    // Dropped first, so that a peer who sees us hang up does not find us again.
    listener: LocalListener,
    /// Connections that have sent no hello, by their process.
    accept_queue: AcceptQueue<LocalSocket, u32>,
    peers: SocketSet<LocalSocket, H::Accepted>,
    spare: SpareDescriptor,
    handler: H,
    node: Arc<NodeState>,
    prefix: String,
    /// The listener, the accept queue and the peers.
    is_watched: [bool; 3],
    next_sample: Instant,
    next_check: Instant,
    /// Whether connections may be waiting that no descriptor will announce.
    must_accept: bool,
    failure: Option<Error>,
}

impl<H: AcceptHandler> Acceptor<H> {
    /// Listens under the name that `prefix` and a random `id` make.
    pub fn open(node: &Arc<NodeState>, prefix: String, id: u64, handler: H) -> Result<Self, Error> {
        let failed = |cause| Error::io("make an epoll instance", cause);
        Ok(Self {
            listener: LocalListener::open(&Arc::new(node.discovery_dir()?), &prefix, id)?,
            accept_queue: AcceptQueue::new(node.address.options.backlog, HANDSHAKE_TIMEOUT)
                .map_err(failed)?,
            peers: SocketSet::new().map_err(failed)?,
            spare: SpareDescriptor::new(),
            handler,
            node: Arc::clone(node),
            prefix,
            is_watched: [false; 3],
            next_sample: in_step(Instant::now(), LAG_PERIOD),
            next_check: in_step(Instant::now(), CHECK_PERIOD),
            must_accept: true,
            failure: None,
        })
    }

    /// Whether another live socket has the same prefix.
    pub fn has_duplicate(&self) -> bool {
        self.listener.has_duplicate(&self.prefix)
    }

    /// Returns whether more may be waiting. After a failure, the next sample tries again.
    fn accept_some(&mut self, now: Instant) -> bool {
        for _ in 0..ARRIVALS_PER_TURN {
            match self.spare.accept(|| self.listener.accept()) {
                Ok((connection, None)) => self.screen(connection, now),
                Ok((connection, Some(cause))) => {
                    self.refuse(&connection, &failure_answer("accept a connection", cause));
                }
                Err(cause) => {
                    self.must_accept = cause.kind() != io::ErrorKind::WouldBlock;
                    return false;
                }
            }
        }
        self.must_accept = true;
        true
    }

    fn screen(&mut self, connection: LocalSocket, now: Instant) {
        if let Err(reason) = self.node.trusted.check(&connection) {
            return self.refuse(&connection, &Answer::Refused(reason));
        }
        match connection.receive() {
            Ok(Input::Nothing) => {
                let process = connection.peer_process();
                if let Some(unwanted) = self.accept_queue.push(connection, process, now) {
                    self.refuse(&unwanted, &Answer::Absent(BUSY.into()));
                }
            }
            input => self.hear(connection, input),
        }
    }

    fn hear(&mut self, connection: LocalSocket, input: io::Result<Input>) {
        let admitted = match input {
            Ok(Input::Message(bytes, files)) => self.admit(&connection, &bytes, files),
            Ok(_) => return,
            Err(cause) => Err(failure_answer("receive a peer's files", cause)),
        };
        match admitted {
            Ok(accepted) => {
                self.failure = None;
                self.peers.insert(connection, accepted);
            }
            Err(answer) => self.refuse(&connection, &answer),
        }
    }

    fn admit(
        &mut self,
        connection: &LocalSocket,
        bytes: &[u8],
        files: Vec<OwnedFd>,
    ) -> Result<H::Accepted, Answer> {
        let hello = Hello::decode(bytes).map_err(|cause| Answer::Refused(cause.to_string()))?;
        let peer = Peer {
            role: H::PEER,
            remote: connection.peer_label(),
            local: label(std::process::id()),
            stream: None,
            name: hello.name.clone(),
            is_shm: true,
        };
        self.node.screen(&peer, &hello)?;
        let peers_max = self.node.address.options.peers;
        if self.peers.all.len() >= peers_max {
            return Err(too_many_peers(peers_max));
        }
        self.handler.admit(connection, peer, hello, files)
    }

    fn refuse(&mut self, connection: &LocalSocket, answer: &Answer) {
        if let Answer::Absent(reason) = answer
            && let Some(cause) = reason.strip_prefix(SHORTAGE)
        {
            let cause = Error::new(ErrorKind::Exhausted, cause).at(&self.node.address);
            self.node.warn_once(&mut self.failure, cause);
        }
        self.node.log_refusal(&connection.peer_label(), answer);
        let _ = connection.send(&answer.encode(), &[]);
    }
}

impl<H: AcceptHandler> Drop for Acceptor<H> {
    fn drop(&mut self) {
        (self.peers.all.iter()).for_each(|(_, (connection, _))| H::leave(connection));
    }
}

impl<H: AcceptHandler> Task for Acceptor<H> {
    fn run(&mut self, turn: &Turn<'_>) -> Next {
        if turn.now >= self.next_sample {
            self.next_sample = in_step(turn.now, LAG_PERIOD);
            for (_, (_, accepted)) in &mut self.peers.all {
                self.handler.sample(accepted);
            }
            self.handler.tick();
            self.accept_queue.expire(turn.now);
        }
        if turn.now >= self.next_check {
            self.next_check = in_step(turn.now, CHECK_PERIOD);
            self.is_watched[0] &= !self.listener.restore();
        } else if turn.is_timer && !self.must_accept && !self.is_watched.contains(&false) {
            return Next::At(self.next_sample);
        }
        let sources = [
            self.listener.as_fd(),
            self.accept_queue.as_fd(),
            self.peers.as_fd(),
        ];
        turn.keep_watching(sources, &mut self.is_watched);
        // Departures first: they free the places that arrivals need.
        for key in self.peers.ready_keys() {
            let (connection, accepted) = &mut self.peers.all[key];
            let hear = |bytes: &[u8], files| self.handler.hear(accepted, connection, bytes, files);
            if !stays(connection, hear) {
                self.handler.hung_up(self.peers.remove(key).1);
            }
        }
        for key in self.accept_queue.ready_keys() {
            let input = self.accept_queue.socket(key).receive();
            if !matches!(input, Ok(Input::Nothing)) {
                let (connection, _) = self.accept_queue.remove(key);
                self.hear(connection, input);
            }
        }
        let has_more = self.accept_some(turn.now);
        Next::At(if has_more { turn.now } else { self.next_sample })
    }
}
