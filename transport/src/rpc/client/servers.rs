//! The servers on a client's list, as their lanes come and go.

use std::collections::BTreeSet;
use std::rc::Rc;

use verbus_proto::time::{MILLISECOND, NEVER, Nanos};
use verbus_proto::wire::record::{Kind, split_number};
use verbus_proto::wire::sequence::digest;

use super::Client;
use super::connection::LaneConnection;
use super::state::{RequestState, Unsent};
use crate::config::{Address, Scheme};
use crate::error::{CallError, Error, ErrorKind, Result};
use crate::rpc::pipe::{Payload, Pipe, PipeSender};
use crate::runtime::steady;
use crate::session::NetClient;
use crate::session::reactor::Reactor;
use crate::shm::ShmClient;
use crate::state::lane::{LaneInfo, head_len};
use crate::state::node::EndpointCounters;
use crate::stats::Counter;

/// Once one server has connected, a new client waits this long to hear of the others. Without
/// that, its first requests would go to whichever shook hands fastest.
const OPENING_MAX: Nanos = 250 * MILLISECOND;

enum Dialler {
    Shm(ShmClient),
    Net(Box<NetClient>),
    /// It dials this address when it is first needed.
    Lazy(Box<Address>),
}

impl Dialler {
    fn open(
        reactor: &Rc<Reactor>,
        client: &EndpointCounters,
        address: &Address,
        service: &str,
    ) -> Result<Self> {
        Ok(match address.scheme {
            Scheme::Shm => {
                let opened = ShmClient::open(&reactor.runtime, client, address, service);
                Self::Shm(opened.map_err(|cause| cause.at(address))?)
            }
            _ => Self::Net(NetClient::open(reactor, client, address, service)?.into()),
        })
    }
}

pub(super) struct ListedServer {
    /// The connection in use for each lane.
    pub lanes: Vec<Option<usize>>,
    /// The lane for the next request that has no key.
    pub turn: usize,
    /// The client is new, and does not know yet whether this server is there.
    pub is_opening: bool,
    /// Why there is no connection, if that is known.
    failure: Option<Error>,
    /// The lanes that have ever been connected.
    lanes_seen: BTreeSet<u16>,
    pub address: String,
    pub address_hash: u64,
    dialler: Dialler,
}

impl ListedServer {
    pub fn dial(
        reactor: &Rc<Reactor>,
        client: &EndpointCounters,
        address: &Address,
        service: &str,
    ) -> Result<Self> {
        let dialler = match address.options.connect {
            true => Dialler::Lazy(Box::new(address.clone())),
            false => Dialler::open(reactor, client, address, service)?,
        };
        let address = address.to_string();
        Ok(Self {
            lanes: Vec::new(),
            turn: 0,
            is_opening: client.node.address.is_list(),
            failure: None,
            lanes_seen: BTreeSet::new(),
            address_hash: digest(0, address.as_bytes()),
            address,
            dialler,
        })
    }

    #[inline]
    fn has_updates(&self) -> bool {
        match &self.dialler {
            Dialler::Shm(dialler) => dialler.has_updates(),
            Dialler::Net(dialler) => dialler.has_updates(),
            Dialler::Lazy(_) => false,
        }
    }

    /// A lane that has connected, or why one has not.
    fn next_update(&mut self) -> Option<Result<(LaneInfo, Pipe)>> {
        Some(match &mut self.dialler {
            Dialler::Shm(dialler) => dialler.next()?.map(|(info, pipe)| (info, pipe.into())),
            Dialler::Lazy(_) => return None,
            Dialler::Net(dialler) => dialler.next()?.map(|(info, pipe)| (info, pipe.into())),
        })
    }
}

impl Client {
    /// Whether it has yet to dial, under `?connect=lazy`.
    #[inline]
    pub(super) fn is_lazy(&self) -> bool {
        (self.servers.last()).is_some_and(|it| matches!(it.dialler, Dialler::Lazy(_)))
    }

    pub(super) fn has_ever_connected(&self) -> bool {
        self.servers.iter().any(|it| !it.lanes_seen.is_empty())
    }

    /// Dials what it has yet to.
    #[cold]
    pub(super) fn start_dialling(&mut self) -> Result<()> {
        for server in &mut self.servers {
            if let Dialler::Lazy(address) = &server.dialler {
                server.dialler =
                    Dialler::open(&self.reactor, &self.listed, address, &self.service)?;
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn has_updates(&self) -> bool {
        match &self.servers[..] {
            [server] => server.has_updates(),
            list => list.iter().any(ListedServer::has_updates),
        }
    }

    #[cold]
    pub(super) fn take_updates(&mut self) {
        let mut has_failed = false;
        for index in 0..self.servers.len() {
            while let Some(update) = self.servers[index].next_update() {
                let server = &mut self.servers[index];
                server.failure = update.as_ref().err().cloned();
                match update {
                    Ok((mut info, pipe)) => {
                        info.clock.looked = self.looked.get();
                        self.connect(LaneConnection::new(&self.receives, index, info, pipe));
                    }
                    Err(_) => (server.is_opening, has_failed) = (false, true),
                }
            }
        }
        if has_failed
            && self.connections.is_empty()
            && let Some(cause) = self.refusal()
        {
            for unsent in std::mem::take(&mut self.unsent) {
                self.end(unsent.id, Err(CallError::NeverSent(cause.clone())));
            }
        }
    }

    fn connect(&mut self, mut lane: LaneConnection) {
        if !self.servers[lane.server].lanes_seen.insert(lane.info.lane) {
            self.listed.row.add(Counter::Reconnects, 1);
        }
        // A process that hangs still shakes hands, since other threads do that.
        if self.answer.is_some() {
            self.next_check = self.next_check.min(lane.check(steady::now(), self.answer));
        } else if let Some(offset) = &lane.offset {
            self.next_check = self.next_check.min(offset.probe_at());
        }
        let key = self.connections.insert(lane);
        if self.answer.is_none() {
            self.start_using(key);
        }
    }

    pub(super) fn start_using(&mut self, key: usize) {
        let lane = &mut self.connections[key];
        let server = &mut self.servers[lane.server];
        server.lanes.resize(lane.info.lanes.into(), None);
        server.lanes[usize::from(lane.info.lane)] = Some(key);
        (server.turn, lane.is_in_use) = (0, true);
        server.is_opening &= server.lanes.contains(&None);
        if self.servers.iter().any(|server| server.is_opening) {
            let grace = self.answer.unwrap_or(NEVER).min(OPENING_MAX);
            self.opening_ends = self.opening_ends.min(steady::now() + grace);
        }
        if self.is_list() {
            self.pin_keys();
        }
    }

    #[cold]
    pub(super) fn lose(&mut self, key: usize, cause: Error) {
        let lane = self.connections.remove(key);
        match self.is_list() {
            true => self.take_back(key, lane.sender.into_inner()),
            false => lane.sender.into_inner().abort(|_, _| {}),
        }
        lane.receiver.close(cause.clone());
        let server = &mut self.servers[lane.server];
        if let Dialler::Shm(dialler) = &server.dialler {
            dialler.redial();
        }
        server.is_opening = false;
        for live in &mut server.lanes {
            live.take_if(|live| *live == key);
        }
        let cause = cause.at(format_args!("{}: lost the server", server.address));
        for (id, request) in self.pending.iter_mut() {
            if request.state == RequestState::Sent(key) {
                request.state = RequestState::Ended;
                let unknown = CallError::OutcomeUnknown(cause.clone());
                self.ended.push_back((id, Err(unknown)));
            }
        }
    }

    /// Puts the requests that never left a lost connection in front of those that wait.
    fn take_back(&mut self, key: usize, sender: PipeSender) {
        let mut taken = Vec::new();
        sender.abort(|record, body| {
            if let (Kind::REQUEST, Ok((id, _))) = (record.kind, split_number(record.body))
                && let Some(request) = self.pending.get_mut(id)
                && request.state == RequestState::Sent(key)
                && let header = &record.body[head_len(Kind::REQUEST)..]
                && let Ok(payload) = body
                    .map_or(header.into(), |it| Payload::of(header, it))
                    .keep()
            {
                request.state = RequestState::Unsent;
                taken.push(Unsent {
                    id,
                    choice: request.choice,
                    schema: record.tag,
                    payload,
                    bytes_so_far: 0,
                });
            }
        });
        taken.extend(self.unsent.drain(..));
        self.unsent = taken.into();
        self.unsent.iter_mut().fold(0, |before, unsent| {
            unsent.bytes_so_far = before + unsent.payload.len();
            unsent.bytes_so_far
        });
    }

    /// Why the servers that are not connected are not, as far as that is known.
    pub(super) fn failure(&self) -> Option<Error> {
        let failures = self.servers.iter().filter_map(|it| it.failure.clone());
        failures.reduce(|all, next| Error::new(all.kind(), format!("{all}; {next}")))
    }

    /// The same, if every server has refused this client or is beyond a limit of this process.
    pub(super) fn refusal(&self) -> Option<Error> {
        let is_final = |it: &Error| it.is_refusal() || it.kind() == ErrorKind::Exhausted;
        let refuses = |it: &ListedServer| it.failure.as_ref().is_some_and(is_final);
        self.servers.iter().all(refuses).then(|| self.failure())?
    }

    /// The error of a wait for a server that has timed out. `what` is said if no cause is known.
    pub(super) fn timed_out(&self, what: String) -> Error {
        let is_silent = self
            .connections
            .iter()
            .any(|(_, lane)| !lane.is_in_use || lane.is_measuring);
        let timed_out = |message: String| Error::new(ErrorKind::TimedOut, message);
        match self.failure() {
            _ if is_silent => {
                let message = format!(
                    "timed out: the server of `{}` does not answer",
                    self.service
                );
                timed_out(message).at(&self.listed.node.address)
            }
            Some(why) => timed_out(format!("timed out: {why}")),
            None => timed_out(what).at(&self.listed.node.address),
        }
    }
}
