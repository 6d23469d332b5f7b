//! One thread's use of one address.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use verbus_proto::wire::SessionInfo;
use verbus_proto::wire::handshake::PRIVATE_DATA_MAX;
use verbus_proto::wire::sequence::digest;
use verbus_proto::wire::topic::{self, NameError, PATTERNS_MAX, Topic};

use crate::config::{Address, Listen, Options, Scheme, Wait};
use crate::endpoint::history::{History, HistorySubscriber};
use crate::endpoint::relay::Relay;
use crate::endpoint::stream::Stream;
use crate::endpoint::subscriber::{StreamReceiver, Subscriber};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Event, LostSubscriber, Role};
use crate::rpc::{Client, Replies, Server, ServerBackend};
use crate::runtime::Runtime;
use crate::runtime::monitor::CounterExport;
use crate::runtime::notifier::Notifier;
use crate::session::reactor::{Reactor, Ready, Signal, WaitSet};
use crate::session::{NetServer, NetSubscriber};
use crate::shm::{ShmServer, ShmSubscriber};
use crate::state::downstream::BOTH_ENDS;
use crate::state::mirror::NodeMirror;
use crate::state::node::{Hooks, NodeState};
use crate::state::subscription::Merged;
use crate::stats::Stats;
use crate::util::random_id;

/// Makes the endpoints of one address on one thread.
pub struct Node {
    relay: RefCell<Option<Rc<Relay>>>,
    stream: RefCell<Option<Rc<Stream>>>,
    /// Those of the last stream that was closed.
    lost: RefCell<Vec<LostSubscriber>>,
    /// The address's own, until a listener is given one in place of 0.
    port: Cell<u16>,
    /// Its part in the session of `?mirror=`.
    pub mirror: NodeMirror,
    replies: Replies,
    state: Arc<NodeState>,
    reactor: Rc<Reactor>,
}

impl Node {
    /// Checks the address. Nothing listens or dials until an endpoint is made.
    pub fn open(runtime: &Arc<Runtime>, address: &str, hooks: Hooks) -> Result<Self> {
        let address = Address::parse_unresolved(address)?;
        if hooks.private_data.len() > PRIVATE_DATA_MAX {
            let message = format!(
                "private data of {} bytes is over the limit of {PRIVATE_DATA_MAX}",
                hooks.private_data.len()
            );
            return Err(Error::new(ErrorKind::TooLarge, message).at(address));
        }
        if hooks.accept.is_some() && address.scheme.is_group() {
            let message = "anyone may join a group, so an accept hook cannot keep them out; use rdma:// or tcp://";
            return Err(Error::new(ErrorKind::Invalid, message).at(address));
        }
        let (reactor, port) = (Reactor::current(runtime)?, Cell::new(address.socket.port()));
        if address.scheme != Scheme::Shm {
            reactor.use_network(address.options.driver)?;
        }
        let state = Arc::new(NodeState::new(
            address,
            hooks,
            Arc::clone(&reactor.wakeup),
            &reactor.notifiers,
            runtime.counters.clone(),
        )?);
        // First, or the offer would make a missing `$VERBUS_DIR` for this user alone.
        if state.address.options.group.is_some() {
            state
                .discovery_dir()
                .map_err(|cause| cause.at(&state.address))?;
        }
        CounterExport::ensure(runtime);
        Ok(Self {
            relay: RefCell::default(),
            stream: RefCell::default(),
            lost: RefCell::default(),
            port,
            mirror: NodeMirror::new(&state.address)?,
            replies: Replies::default(),
            state,
            reactor,
        })
    }

    /// The address, with the port that it listens on.
    pub fn address(&self) -> Address {
        self.state.address.with_port(self.port.get())
    }

    /// What peers on any host dial to reach it.
    pub fn advertised_address(&self) -> Result<String> {
        let address = self.address();
        crate::devices::advertised(&address).map_err(|cause| cause.at(&address))
    }

    fn is_shm(&self) -> bool {
        self.state.address.scheme == Scheme::Shm
    }

    /// Whether a stream's end in this role is the one that listens.
    fn listens_as(&self, role: Role) -> bool {
        (self.state.address.options.listen == Listen::Subscriber) == (role == Role::Subscriber)
    }

    /// What that end listens on or dials.
    fn address_of(&self, role: Role) -> Result<Address> {
        match self.listens_as(role) {
            true => self.address().for_listening(),
            false => Ok(self.address()),
        }
    }

    fn note_port(&self, role: Role, port: u16) {
        if self.listens_as(role) {
            self.port.set(port);
            self.state.listening(&self.address(), role);
        }
    }

    /// The node's stream, if it has one that has not ended.
    pub fn stream(&self) -> Option<Rc<Stream>> {
        self.stream
            .borrow()
            .clone()
            .filter(|stream| !stream.is_closed())
    }

    /// The node's stream, which this starts if need be. A relay's has no `first_topic`.
    fn start_stream(&self, first_topic: Option<&str>) -> Result<Rc<Stream>> {
        match self.stream() {
            Some(stream) if first_topic.is_some() && !stream.publication.info.is_relay => {
                return Ok(stream);
            }
            Some(_) => {
                let message = "a node has either publishers or one relay; close it, or use another";
                return Err(Error::new(ErrorKind::InUse, message).at(&self.state.address));
            }
            None => {}
        }
        let info = SessionInfo {
            id: random_id(),
            publisher: publisher_id(&self.state.address, first_topic.unwrap_or_default()),
            is_relay: first_topic.is_none(),
            mirror: self.mirror.of_session(first_topic.is_none())?,
        };
        let Options { ring, history, .. } = *self.state.address.options;
        self.check_heap("ring", 2 * ring)?;
        if self.state.address.scheme.is_group() {
            self.check_heap("history", 2 * ring + history / 2 * 3)?;
        }
        let address = self.address_of(Role::Publisher)?;
        let opened = Stream::open(&self.reactor, &self.state.for_endpoint()?, &address, info);
        let (stream, port) = opened.map_err(with_listen_hint)?;
        self.note_port(Role::Publisher, port);
        self.mirror.note_start(info);
        Ok(Rc::clone(self.stream.borrow_mut().insert(Rc::new(stream))))
    }

    /// The node's stream, and the id of `topic` on it.
    pub fn publisher(&self, topic: &str, schema: u32) -> Result<(Rc<Stream>, u32)> {
        check("topic", topic, topic::check_topic)?;
        let stream = self.start_stream(Some(topic))?;
        let id = stream
            .bind(Topic::new(topic, schema).stamped_if(self.state.address.options.stamp))
            .map_err(|cause| cause.at(&self.state.address))?;
        Ok((stream, id))
    }

    /// Makes the node carry other streams in place of its own.
    pub fn relay(&self, is_finite: bool) -> Result<Rc<Relay>> {
        let relay = Relay::new(self.start_stream(None)?, is_finite)?;
        Ok(Rc::clone(self.relay.borrow_mut().insert(Rc::new(relay))))
    }

    /// A subscriber to what fits any of `patterns`.
    pub fn subscriber(&self, patterns: Vec<String>) -> Result<Subscriber> {
        self.check_subscriber(&patterns)?;
        self.subscribe(&name_of(&patterns), &patterns)
    }

    fn subscribe(&self, name: &str, patterns: &[String]) -> Result<Subscriber> {
        let (subscriber, port) = open_subscriber(
            &self.reactor,
            &self.state,
            &self.address(),
            (name, patterns),
        )?;
        self.note_port(Role::Subscriber, port);
        Ok(subscriber)
    }

    /// The same, with archives.
    pub fn subscriber_with(&self, patterns: Vec<String>, history: &History) -> Result<Subscriber> {
        self.check_subscriber(&patterns)?;
        let node = self.state.for_endpoint()?;
        let listed = node.endpoint(Role::Subscriber, &name_of(&patterns), &self.address());
        let (wanted, live) = ((self.address(), &patterns[..]), |name: &str| {
            self.subscribe(name, &patterns)
        });
        let receiver = HistorySubscriber::open(&self.reactor, listed, wanted, history, live)?;
        let receiver = StreamReceiver::History(Box::new(receiver));
        Ok(Subscriber::new(receiver, &self.reactor))
    }

    fn check_subscriber(&self, patterns: &[String]) -> Result<()> {
        if !(1..=PATTERNS_MAX).contains(&patterns.len()) {
            let message = format!(
                "a subscriber takes 1 to {PATTERNS_MAX} patterns, not {}",
                patterns.len()
            );
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        patterns
            .iter()
            .try_for_each(|pattern| check("pattern", pattern, topic::check_pattern))?;
        self.check_heap("ring", 2 * self.state.address.options.ring)
    }

    /// A server of `service`, on the address's lane.
    pub fn server(&self, service: &str) -> Result<Server> {
        self.check_service(service)?;
        let address = self.address().for_listening()?;
        let node = self.state.for_endpoint()?;
        let listed = node.endpoint(Role::Server, service, &self.address());
        let acceptor = if self.is_shm() {
            ServerBackend::Shm(ShmServer::open(&self.reactor.runtime, &node, service)?)
        } else {
            let (acceptor, port) = NetServer::open(&self.reactor, &node, &address, service)?;
            self.port.set(port);
            ServerBackend::Net(acceptor)
        };
        self.state.listening(&self.address(), Role::Server);
        Ok(Server::new(&self.reactor, listed, acceptor, &self.replies))
    }

    /// A client of `service`.
    pub fn client(&self, service: &str) -> Result<Client> {
        self.check_service(service)?;
        self.check_heap("ring", 2 * self.state.address.options.ring)?;
        let node = self.state.for_endpoint()?;
        let listed = node.endpoint(Role::Client, service, &self.address());
        Client::open(&self.reactor, listed, &self.address(), service)
    }

    /// A network's buffers come from the heap, where a failure would abort the process.
    fn check_heap(&self, option: &str, bytes: usize) -> Result<()> {
        if self.is_shm() || verbus_proto::memory::check(bytes).is_ok() {
            return Ok(());
        }
        let message = format!(
            "cannot allocate {bytes} bytes; lower `?{option}=`, or raise the limit with `ulimit -v`"
        );
        Err(Error::new(ErrorKind::Exhausted, message).at(&self.state.address))
    }

    fn check_service(&self, service: &str) -> Result<()> {
        if self.state.address.scheme.is_group() {
            let message = "a group carries no requests; use rdma://, rdma+ud://, tcp:// or shm://";
            return Err(Error::new(ErrorKind::Invalid, message).at(&self.state.address));
        }
        check("service", service, topic::check_topic)
    }

    /// Ends the stream, if there is one, and delivers the replies that were accepted.
    pub fn close(&self, cleanly: bool) -> Result<()> {
        let drained = self.relay.take().map_or(Ok(()), |relay| relay.drain());
        let closed = self.stream().map_or(Ok(()), |stream| {
            let closed = stream.close(cleanly && drained.is_ok());
            self.lost.replace(stream.publication.lost());
            drained.and(closed)
        });
        self.stream
            .borrow_mut()
            .take_if(|stream| stream.is_closed());
        let address = &self.state.address;
        let replied = self.replies.close(&self.reactor, address.options.linger);
        self.reactor.await_closing();
        closed.and(replied.map_err(|cause| cause.at(address)))
    }

    /// Waits until the replies that the node's servers have accepted would survive this process.
    pub fn flush_replies(&self, timeout: std::time::Duration) -> Result<()> {
        let flushed = self.replies.flush(&self.reactor, timeout);
        flushed.map_err(|cause| cause.at(&self.state.address))
    }

    /// Those of the node's stream, or of its last.
    pub fn lost_subscribers(&self) -> Vec<LostSubscriber> {
        let stream = self.stream();
        stream.map_or_else(|| self.lost.borrow().clone(), |it| it.publication.lost())
    }

    /// The oldest event that has not been taken.
    pub fn next_event(&self) -> Option<Event> {
        self.state.next_event()
    }

    /// The counters of the node's endpoints and their peers.
    pub fn stats(&self) -> Vec<Stats> {
        self.state.stats()
    }

    /// A flag that ends this thread's waits.
    pub fn signal(&self) -> Signal {
        Signal::new(&self.reactor)
    }

    /// An empty set, for this thread's handles.
    pub fn wait_set(&self) -> Rc<WaitSet> {
        WaitSet::new(&self.reactor)
    }

    /// How the node's handles wait.
    pub fn wait_mode(&self) -> Wait {
        self.state.address.options.wait
    }

    /// The thread's reactor.
    pub fn reactor(&self) -> &Reactor {
        &self.reactor
    }
}

impl Ready for Node {
    fn is_ready(&self) -> bool {
        self.state.has_events()
    }

    fn notifiers(&self, visit: &mut dyn FnMut(&Arc<Notifier>)) {
        visit(&self.state.notifier);
    }

    fn park(&self) -> bool {
        true
    }
}

fn name_of(patterns: &[String]) -> String {
    match patterns {
        [first, rest @ ..] if rest.len() > 3 => format!("{first} and {} more", rest.len()),
        few => few.join(" "),
    }
}

/// Subscribes at `address`, and returns the port too if that listens.
pub(super) fn open_subscriber(
    reactor: &Rc<Reactor>,
    state: &Arc<NodeState>,
    address: &Address,
    (name, patterns): (&str, &[String]),
) -> Result<(Subscriber, u16)> {
    let listed = state
        .for_endpoint()?
        .endpoint(Role::Subscriber, name, address);
    let address = match address.options.listen {
        Listen::Subscriber => address.clone().for_listening()?,
        Listen::Publisher => address.clone(),
    };
    let opened = if address.scheme == Scheme::Shm {
        let opened = ShmSubscriber::open(&reactor.runtime, Merged::new(listed, patterns));
        (opened.map(|it| (StreamReceiver::Shm(it), 0))).map_err(|cause| cause.at(&address))
    } else {
        let opened = NetSubscriber::open(reactor, &address, Merged::new(listed, patterns));
        opened.map(|(it, port)| (StreamReceiver::Net(it), port))
    };
    let (receiver, port) = opened.map_err(with_listen_hint)?;
    Ok((Subscriber::new(receiver, reactor), port))
}

/// Two ends that differ on who listens may both try to.
fn with_listen_hint(cause: Error) -> Error {
    match cause.kind() {
        ErrorKind::InUse => Error::new(ErrorKind::InUse, format!("{cause}; {BOTH_ENDS}")),
        _ => cause,
    }
}

/// What a publisher has in common with its own earlier runs, and seldom with others.
fn publisher_id(address: &Address, first_topic: &str) -> u64 {
    if let Some(name) = &address.options.name {
        return digest(digest(0, name.as_bytes()), first_topic.as_bytes());
    }
    let host = digest(0, rustix::system::uname().nodename().to_bytes());
    let program = std::env::args_os().next().unwrap_or_default();
    let program = std::path::Path::new(&program)
        .file_name()
        .unwrap_or_default();
    let program = digest(host, program.as_encoded_bytes());
    digest(program, first_topic.as_bytes())
}

pub(super) fn check(what: &str, name: &str, rule: fn(&str) -> Result<(), NameError>) -> Result<()> {
    rule(name).map_err(|cause| {
        Error::new(
            ErrorKind::Invalid,
            format!("{what} {name:?} is not valid: {cause}"),
        )
    })
}
