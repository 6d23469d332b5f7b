//! Reading a server's clients in turn.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use verbus_proto::wire::record::{Kind, Malformed, split_number};

use super::delivery::Replies;
use super::reply::{Common, Reply, ReplyPath};
use crate::config::{Options, Wait};
use crate::error::{Error, passed_over, protocol};
use crate::rpc::pipe::{Pipe, PipeReceiver, Received, Unread};
use crate::runtime::notifier::Notifier;
use crate::runtime::steady::{self, Epoch};
use crate::session::reactor::{Reactor, Ready};
use crate::session::{LingerSet, NetServer};
use crate::shm::ShmServer;
use crate::shm::parking::Parking;
use crate::state::node::EndpointCounters;
use crate::state::receives::{Placed, Receives};

/// The most requests and parts of requests that one client gets read in one poll.
const RECORDS_PER_TURN: usize = 256;

/// With more rings than this in the rotation, the quiet ones are parked.
const RINGS_POLLED_MAX: usize = 16;

pub(crate) enum ServerBackend {
    Shm(ShmServer),
    Net(NetServer),
}

struct ConnectedClient {
    receiver: PipeReceiver,
    path: Rc<ReplyPath>,
}

/// Answers the requests for one service that come to one lane.
pub struct Server {
    /// Indexed by the acceptor's number for each.
    clients: Vec<Option<ConnectedClient>>,
    /// The clients that may have requests, in the order of their turns.
    active: VecDeque<usize>,
    parking: Parking,
    common: Rc<Common>,
    linger_set: Arc<LingerSet>,
    backend: ServerBackend,
    /// The memory that is posted for requests.
    pub receives: Arc<Receives>,
    listed: EndpointCounters,
    reactor: Rc<Reactor>,
}

impl Server {
    pub(crate) fn new(
        reactor: &Rc<Reactor>,
        listed: EndpointCounters,
        backend: ServerBackend,
        replies: &Replies,
    ) -> Self {
        let options = &listed.node.address.options;
        let common = Rc::new(Common {
            len_max: options.max_message,
            wait: options.wait,
            unanswered_max: options.in_flight,
            pool: (Arc::clone(&reactor.pool), options.pool_len()),
            epoch: Epoch::get(),
            owner: Default::default(),
            reactor: Rc::downgrade(reactor),
            notifier: Arc::clone(&listed.node.notifier),
            paths: RefCell::default(),
            blocked: RefCell::default(),
            has_overflow: Cell::new(false),
        });
        replies.add(&common);
        let receives = Arc::default();
        if let ServerBackend::Net(backend) = &backend {
            backend.receive_into(&receives);
        }
        Self {
            clients: Vec::new(),
            active: VecDeque::new(),
            parking: Parking::default(),
            common,
            linger_set: Arc::clone(&replies.linger_set),
            backend,
            receives,
            listed,
            reactor: Rc::clone(reactor),
        }
    }

    /// Hands up to `limit` requests to `handle`, each with its schema id, until it returns false.
    /// Returns how many.
    #[inline]
    pub fn poll(
        &mut self,
        mut limit: usize,
        mut handle: impl FnMut(u32, &[u8], Option<Placed>, Reply) -> bool,
    ) -> usize {
        let has_arrivals = match &self.backend {
            ServerBackend::Shm(backend) => backend.has_updates(),
            ServerBackend::Net(backend) => {
                let can_be_read =
                    |next: &ConnectedClient| next.receiver.has_records() && next.path.is_clear();
                let has_records = self.active().next().is_some_and(can_be_read);
                backend.poll(has_records, &mut self.active)
            }
        };
        if has_arrivals {
            self.adopt();
        }
        if !self.parking.is_empty() {
            self.unpark();
        }
        if self.common.has_overflow.get() {
            self.common.flush();
        }
        let mut handled = 0;
        for _ in 0..self.active.len() {
            let Some(&index) = self.active.front().filter(|_| handled < limit) else {
                break;
            };
            let stays = self.serve(index, &mut limit, &mut handled, &mut handle);
            if !stays || self.active.len() > 1 {
                self.active.pop_front();
                self.active.extend(stays.then_some(index));
            }
        }
        handled
    }

    /// Reads one client's requests, and returns whether it may have more.
    #[inline]
    fn serve(
        &mut self,
        index: usize,
        limit: &mut usize,
        handled: &mut usize,
        handle: &mut impl FnMut(u32, &[u8], Option<Placed>, Reply) -> bool,
    ) -> bool {
        let Some(client) = &mut self.clients[index] else {
            return false;
        };
        let (mut records, mut is_dry) = (0, false);
        while *handled < *limit && records < RECORDS_PER_TURN && client.path.is_clear() {
            records += 1;
            let failure = match client.receiver.next() {
                Ok(Received::RpcMessage(message)) if message.kind == Kind::REQUEST => {
                    let Ok((deadline, bytes)) = split_number(message.bytes) else {
                        self.disconnect(index, protocol(Malformed("a request with no deadline")));
                        return false;
                    };
                    let (id, len, len_max) = (message.id, bytes.len(), self.common.len_max);
                    // For each request, since the handler of the one before may have taken long.
                    if steady::now_against(deadline) >= deadline {
                        client.path.expire(id);
                        continue;
                    }
                    *handled += 1;
                    if len > len_max {
                        client.path.fail(id, &passed_over(len, len_max).to_string());
                        continue;
                    }
                    let (bytes, placed) = self.receives.place(bytes, &self.listed.row);
                    if !handle(
                        message.schema,
                        bytes,
                        placed,
                        client.path.reply_to(id, deadline),
                    ) || !self.receives.goes_on_after(placed)
                    {
                        *limit = *handled;
                    }
                    client.path.row.count_received(1, len);
                    continue;
                }
                Ok(Received::RpcMessage(probe)) if probe.kind == Kind::CLOCK => {
                    client.path.answer_probe(probe.id);
                    continue;
                }
                Ok(Received::Unread(request)) if request.kind == Kind::REQUEST => {
                    *handled += 1;
                    let reason = unreadable(&request, &self.listed.node.address.options);
                    client.path.fail(request.id, &reason);
                    continue;
                }
                Ok(Received::Part) => continue,
                Ok(Received::Nothing) => {
                    is_dry = true;
                    break;
                }
                Ok(Received::RpcMessage(_) | Received::Unread(_)) => {
                    protocol(Malformed("something other than a request"))
                }
                Err(cause) => cause,
            };
            self.disconnect(index, failure);
            return false;
        }
        client.receiver.pause();
        match self.backend {
            ServerBackend::Net(_) => !is_dry,
            // Nothing tells of a ring's input, so a ring stays in the rotation unless that is
            // crowded.
            ServerBackend::Shm(_) => {
                let is_spare = self.active.len() > RINGS_POLLED_MAX && is_dry && records == 1;
                !(is_spare && self.park(index))
            }
        }
    }

    /// Returns false if the client has input after all.
    #[cold]
    fn park(&mut self, index: usize) -> bool {
        let is_quiet = self.clients[index].as_ref().is_some_and(|client| {
            client.receiver.request_wake(true);
            !client.receiver.is_ready()
        });
        if is_quiet {
            self.parking.park(index);
        }
        is_quiet
    }

    /// Puts the parked clients that have input back in the rotation.
    #[inline(never)]
    fn unpark(&mut self) {
        if let ServerBackend::Shm(backend) = &self.backend
            && backend.bitmap().has_marks()
        {
            let bitmap = backend.bitmap();
            bitmap.take_marks(|slot| {
                self.active
                    .extend(self.parking.unpark(slot).then_some(slot))
            });
        }
        if self.parking.due().is_some() {
            let is_ready = |client: &ConnectedClient| client.receiver.is_ready();
            let has_input = |index: usize| self.clients[index].as_ref().is_some_and(is_ready);
            self.parking
                .look_again(Instant::now(), has_input, &mut self.active);
        }
    }

    #[cold]
    fn disconnect(&mut self, index: usize, cause: Error) {
        if let Some(ConnectedClient { receiver, path }) = self.clients[index].take() {
            receiver.close(cause);
            path.close();
        }
    }

    #[cold]
    fn adopt(&mut self) {
        while let Some((index, pipe)) = match &self.backend {
            ServerBackend::Shm(backend) => backend.next().map(|(key, it)| (key, Pipe::from(it))),
            ServerBackend::Net(backend) => backend.next().map(|(key, it)| (key, Pipe::from(it))),
        } {
            let Pipe {
                sender,
                mut receiver,
                row,
                peer,
            } = pipe;
            receiver.receive_into(&self.receives);
            let (path, states) = (
                ReplyPath::new(sender, row, peer, index, &self.common),
                index + 1,
            );
            self.clients
                .resize_with(self.clients.len().max(states), || None);
            self.clients[index] = Some(ConnectedClient { receiver, path });
            self.parking.grow(self.clients.len());
            self.active.reserve(self.clients.len());
            self.active.push_back(index);
        }
    }

    fn active(&self) -> impl Iterator<Item = &ConnectedClient> {
        self.active.iter().flat_map(|index| &self.clients[*index])
    }

    /// Asks about the way to each client that has replies waiting, and returns whether any said yes.
    fn ask_blocked(&self, ask: impl Fn(&ReplyPath) -> bool) -> bool {
        let blocked = self.common.blocked.borrow();
        let clients = blocked.iter().flat_map(|index| &self.clients[*index]);
        clients.fold(false, |any, client| ask(&client.path) | any)
    }

    /// The thread's reactor.
    pub fn reactor(&self) -> &Reactor {
        &self.reactor
    }
}

/// Why a request was passed over.
#[cold]
fn unreadable(request: &Unread, options: &Options) -> String {
    let len = request.len;
    if len > options.max_message || !request.may_be_crowded_out {
        return passed_over(len, options.max_message).to_string();
    }
    format!(
        "a request of {len} bytes does not fit in the {} that the server has for those still \
         arriving; it was not read, so send it again, or raise the server's `?reassembly=`",
        options.reassembly_len()
    )
}

impl Ready for Server {
    fn is_ready(&self) -> bool {
        let has_updates = match &self.backend {
            ServerBackend::Shm(backend) => {
                backend.has_updates() || (!self.parking.is_empty() && backend.bitmap().has_marks())
            }
            ServerBackend::Net(backend) => backend.has_updates(),
        };
        // On a network, a client stays in the rotation until a poll has found it dry.
        let is_net = matches!(self.backend, ServerBackend::Net(_));
        has_updates
            || self
                .active()
                .any(|client| (is_net || client.receiver.is_ready()) && client.path.is_clear())
            || (self.common.has_overflow.get() && Flushable(self).is_ready())
    }

    fn request_wake(&self, on: bool) -> bool {
        let ServerBackend::Shm(backend) = &self.backend else {
            return false;
        };
        // First, so that a client who sees the request below sees this too.
        backend.bitmap().set_asleep(on);
        self.active()
            .fold(Flushable(self).request_wake(on), |is_new, client| {
                client.receiver.request_wake(on) | is_new
            })
    }

    fn ready_at(&self) -> Option<Instant> {
        self.parking.due()
    }

    fn notifiers(&self, visit: &mut dyn FnMut(&Arc<Notifier>)) {
        visit(&self.listed.node.notifier);
    }

    fn park(&self) -> bool {
        // Nothing tells of room on a network.
        matches!(self.backend, ServerBackend::Shm(_)) || !self.common.has_overflow.get()
    }
}

/// Ready when a reply that has waited can go.
struct Flushable<'a>(&'a Server);

impl Ready for Flushable<'_> {
    fn is_ready(&self) -> bool {
        self.0.ask_blocked(ReplyPath::can_flush)
    }

    fn request_wake(&self, on: bool) -> bool {
        self.0.ask_blocked(|path| path.request_wake(on))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let node = &self.listed.node;
        self.common.flush();
        while self.common.has_overflow.get() {
            let (before, linger) = (self.common.frames_sent(), node.address.options.linger);
            if !self.reactor.wait(Wait::Block, linger, &Flushable(self))
                && self.common.frames_sent() == before
            {
                self.linger_set.give_up(node);
                break;
            }
            self.common.flush();
        }
        for ConnectedClient { receiver, path } in self.clients.drain(..).flatten() {
            drop(receiver);
            if let Some(sender) = path.close() {
                sender.linger(node, &self.linger_set);
            }
        }
    }
}
