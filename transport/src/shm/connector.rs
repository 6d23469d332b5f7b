//! Finding listeners and connecting to them, on the control thread.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_proto::wire::handshake::Answer;

use super::acceptor::stays;
use super::watch::DirectoryWatch;
use crate::error::{Error, ErrorKind, Result, protocol};
use crate::events::{Peer, Role};
use crate::runtime::Runtime;
use crate::runtime::clock::in_step;
use crate::runtime::control::{Next, Task, TaskHandle, TaskWaker, Turn};
use crate::runtime::discovery::{DirectoryVersion, DiscoveryDir, Input, LocalSocket, label};
use crate::state::node::{NodeState, refusal};

/// How often the directory is read: if it has changed, where changes are also announced, and
/// regardless where they are not.
const SCAN_WATCHED: Duration = Duration::from_secs(1);
const SCAN_UNWATCHED: Duration = Duration::from_millis(25);

/// How long a listener that refused us is left alone.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// An endpoint that dials, as it connects to listeners.
pub(super) trait ConnectHandler: Send + 'static {
    /// What the listeners are.
    const PEER: Role;

    /// How often [`ConnectHandler::sample`] runs, and the directory is checked.
    const SAMPLE_PERIOD: Duration = SCAN_WATCHED;

    /// Kept from our hello until the answer.
    type Requested: Send;

    /// Kept from the acceptance until the listener hangs up.
    type Connected: Send;

    /// Sends our hello to the listener whose socket is called `name`.
    fn send_hello(&mut self, name: &str, connection: &LocalSocket) -> Result<Self::Requested>;

    /// Takes a listener's acceptance.
    fn accepted(
        &mut self,
        requested: Self::Requested,
        connection: &LocalSocket,
        peer: Peer,
        answer: Answer,
        files: Vec<OwnedFd>,
    ) -> Result<Self::Connected>;

    /// Takes what a listener sends after its acceptance, and returns whether we stay.
    fn hear(&mut self, _: &mut Self::Connected, _bytes: &[u8], _: Vec<OwnedFd>) -> bool {
        false
    }

    /// Whether the endpoint has given a listener up. We then hang up, and dial it again.
    fn has_given_up(_: &Self::Connected) -> bool {
        false
    }

    /// Runs every [`ConnectHandler::SAMPLE_PERIOD`].
    fn tick(&mut self) {}

    /// Runs as often for each listener that has accepted us.
    fn sample(&mut self, _: &mut Self::Connected) {}

    /// Hears that a listener has hung up after accepting us.
    fn hung_up(&mut self, _stay: Self::Connected) {}

    /// Hears that the listener called `name` has gone, and that we could never get in for a reason
    /// other than its refusal.
    fn missed(&mut self, _name: &str) {}

    /// Tells a listener that we are leaving on purpose.
    fn leave(_connection: &LocalSocket) {}

    /// Hears that a dial failed.
    fn failed(&mut self, _cause: &Error) {}

    /// Says what is wrong, if anything, with there being no listener.
    fn found_none(&mut self, _directory: &DiscoveryDir) -> Option<Error> {
        None
    }
}

enum DialState<V: ConnectHandler> {
    Requested(LocalSocket, V::Requested),
    Connected(LocalSocket, V::Connected),
    RetryAt(Instant),
    /// One of us does not trust the other. It is tried again at this time.
    Untrusted(Error, Instant),
}

/// Keeps a connector running.
pub(super) struct ConnectorHandle {
    task: TaskHandle,
    _waker: Arc<TaskWaker>,
}

impl ConnectorHandle {
    /// Has it look at its connections now.
    pub fn wake(&self) {
        self.task.wake();
    }
}

/// Connects to every listener whose name starts with `prefix`, now and as they appear.
pub(super) fn start_connector<V: ConnectHandler>(
    runtime: &Runtime,
    node: &Arc<NodeState>,
    prefix: String,
    handler: V,
) -> Result<ConnectorHandle> {
    let connector = Connector {
        directory: node.discovery_dir()?,
        watch: DirectoryWatch::start(runtime),
        node: Arc::clone(node),
        prefix: prefix.clone(),
        handler,
        dials: BTreeMap::new(),
        failed: BTreeSet::new(),
        failure: None,
        settled_at: None,
        next_sample: Instant::now(),
    };
    let watch = Arc::clone(&connector.watch);
    let task = runtime.control.spawn(connector);
    let waker = Arc::new(task.waker());
    // Listeners of other services matter too: they tell an unknown service from an absent server.
    watch.subscribe(prefix.split_inclusive('@').next().unwrap_or(""), &waker);
    // A listener may have appeared between the first scan and the subscription.
    task.wake();
    Ok(ConnectorHandle {
        task,
        _waker: waker,
    })
}

struct Connector<V: ConnectHandler> {
    directory: DiscoveryDir,
    watch: Arc<DirectoryWatch>,
    node: Arc<NodeState>,
    prefix: String,
    handler: V,
    dials: BTreeMap<String, DialState<V>>,
    /// The listeners that we have failed to get in to, through no refusal of theirs.
    failed: BTreeSet<String>,
    failure: Option<Error>,
    /// The directory as it was before the last scan, if that left nothing to try again.
    settled_at: Option<DirectoryVersion>,
    next_sample: Instant,
}

impl<V: ConnectHandler> Connector<V> {
    /// The dial's next state, or `None` if it is over.
    fn advance(&mut self, dial: DialState<V>, now: Instant) -> Result<Option<DialState<V>>> {
        let (connection, requested) = match dial {
            DialState::Requested(connection, requested) => (connection, requested),
            DialState::Connected(connection, mut connected) => {
                if stays(&connection, |bytes, files| {
                    self.handler.hear(&mut connected, bytes, files)
                }) {
                    return Ok(Some(match V::has_given_up(&connected) {
                        true => DialState::RetryAt(now + RETRY_PAUSE),
                        false => DialState::Connected(connection, connected),
                    }));
                }
                self.handler.hung_up(connected);
                // A subscriber hangs up on a ring that it cannot map, and would do so again.
                let pause = DialState::RetryAt(now + RETRY_PAUSE);
                return Ok((V::PEER == Role::Subscriber).then_some(pause));
            }
            DialState::RetryAt(time) | DialState::Untrusted(_, time) => {
                return Ok((now < time).then_some(dial));
            }
        };
        match connection
            .receive()
            .map_err(|cause| Error::io("receive a peer's files", cause))?
        {
            Input::Nothing => Ok(Some(DialState::Requested(connection, requested))),
            Input::HungUp => Ok(Some(DialState::RetryAt(now + RETRY_PAUSE))),
            Input::Message(bytes, files) => {
                let (answer, name) = Answer::decode_named(&bytes).map_err(protocol)?;
                if let Some(cause) = refusal(&answer) {
                    return Err(cause);
                }
                let (remote, local) = (connection.peer_label(), label(std::process::id()));
                let connected = self.handler.accepted(
                    requested,
                    &connection,
                    Peer {
                        role: V::PEER,
                        remote,
                        local,
                        stream: None,
                        name,
                        is_shm: true,
                    },
                    answer,
                    files,
                )?;
                self.failure = None;
                // It may have hung up already, and that edge has passed.
                self.advance(DialState::Connected(connection, connected), now)
            }
        }
    }

    fn begin(&mut self, name: &str, turn: &Turn<'_>) -> Result<Option<DialState<V>>> {
        let connection = match LocalSocket::dial_trusted(&self.directory, name) {
            Ok(Some(connection)) => connection,
            Ok(None) => return Ok(None),
            Err(cause) if cause.kind() == ErrorKind::Refused => {
                return Ok(Some(DialState::Untrusted(cause, turn.now + RETRY_PAUSE)));
            }
            Err(cause) => return Err(cause),
        };
        turn.watch(&connection)
            .map_err(|cause| Error::io("watch a socket", cause))?;
        // A listener that refuses us unheard may have hung up already, and has said why.
        let requested = self
            .handler
            .send_hello(name, &connection)
            .map_err(|cause| {
                let Ok(Input::Message(bytes, _)) = connection.receive() else {
                    return cause;
                };
                let answer = Answer::decode(&bytes).ok();
                answer.as_ref().and_then(refusal).unwrap_or(cause)
            })?;
        Ok(Some(DialState::Requested(connection, requested)))
    }

    /// What is wrong, if there is no listener to be had. Another user's socket counts only then, so
    /// that it cannot spoil the dials to ours.
    fn problem(&mut self) -> Option<Error> {
        let untrusted = self.dials.values().map(|dial| match dial {
            DialState::Untrusted(cause, _) => Some(cause.clone()),
            _ => None,
        });
        let first = untrusted.collect::<Option<Vec<_>>>()?.into_iter().next();
        first.or_else(|| self.handler.found_none(&self.directory))
    }

    fn record(&mut self, name: String, outcome: Result<Option<DialState<V>>>, now: Instant) {
        match &outcome {
            Err(cause) if matches!(cause.kind(), ErrorKind::Exhausted | ErrorKind::Io) => {
                self.failed.insert(name.clone());
            }
            Ok(Some(DialState::Connected(..))) => _ = self.failed.remove(&name),
            _ => {}
        }
        let dial = outcome.unwrap_or_else(|cause| {
            self.fail(cause);
            Some(DialState::RetryAt(now + RETRY_PAUSE))
        });
        self.dials.extend(dial.map(|dial| (name, dial)));
    }

    fn fail(&mut self, cause: Error) {
        let name = self.prefix.split('@').next().unwrap_or_default();
        let cause = cause.at(format_args!("shm://{name}"));
        self.handler.failed(&cause);
        self.node.warn_once(&mut self.failure, cause);
    }
}

impl<V: ConnectHandler> Drop for Connector<V> {
    fn drop(&mut self) {
        for dial in self.dials.values() {
            if let DialState::Connected(connection, _) = dial {
                V::leave(connection);
            }
        }
    }
}

impl<V: ConnectHandler> Task for Connector<V> {
    fn run(&mut self, turn: &Turn<'_>) -> Next {
        if turn.now >= self.next_sample {
            self.next_sample = in_step(turn.now, V::SAMPLE_PERIOD);
            self.handler.tick();
            for dial in self.dials.values_mut() {
                if let DialState::Connected(_, connected) = dial {
                    self.handler.sample(connected);
                }
            }
        }
        let version = self.directory.version();
        if turn.is_timer && version.is_some() && version == self.settled_at {
            return Next::At(self.next_sample);
        }
        // Departures first, so that a listener's successor is never heard of before its end.
        let dials = std::mem::take(&mut self.dials).into_iter();
        let (live, others): (Vec<_>, Vec<_>) =
            dials.partition(|(_, dial)| matches!(dial, DialState::Connected(..)));
        for (name, dial) in live.into_iter().chain(others) {
            let outcome = self.advance(dial, turn.now);
            self.record(name, outcome, turn.now);
        }
        match self.directory.reopen() {
            Ok(directory) => self.directory = directory,
            Err(cause) => self.fail(cause),
        }
        let is_watched = self.watch.add(self.directory.path());
        let is_gone = |name: &&String| !self.directory.entry(name).exists();
        for name in Vec::from_iter(self.failed.iter().filter(is_gone).cloned()) {
            self.failed.remove(&name);
            self.handler.missed(&name);
        }
        let names = self.directory.try_list(&self.prefix);
        let has_listed = names.is_ok();
        for name in names.unwrap_or_default() {
            if !self.dials.contains_key(&name) {
                let outcome = self.begin(&name, turn);
                self.record(name, outcome, turn.now);
            }
        }
        let must_retry = self.problem().map(|cause| self.fail(cause)).is_some()
            || self
                .dials
                .values()
                .any(|dial| matches!(dial, DialState::RetryAt(_)));
        let is_connected = |dial: &DialState<V>| matches!(dial, DialState::Connected(..));
        let is_settled = is_watched && !must_retry && self.dials.values().all(is_connected);
        self.settled_at = version.filter(|_| is_settled && has_listed);
        Next::At(match (is_watched, must_retry) {
            (false, _) => turn.now + SCAN_UNWATCHED,
            (true, true) => turn.now + RETRY_PAUSE,
            (true, false) => self.next_sample,
        })
    }
}
