//! A client's state, and its requests in flight.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;
use verbus_proto::pending::{Pending, Table};
use verbus_proto::time::{NEVER, Nanos};

use super::connection::LaneConnection;
use super::servers::ListedServer;
use crate::config::{Address, Pick, Scheme};
use crate::error::{CallError, Error};
use crate::rpc::pipe::{KeptPayload, Payload};
use crate::runtime::clock::Occasionally;
use crate::runtime::steady::{self, Epoch};
use crate::session::reactor::Reactor;
use crate::state::node::EndpointCounters;
use crate::state::receives::{Placed, Receives};
use crate::util::random_id;

/// A reply's schema id and bytes and where the rest of them are, or why there is none.
pub type Outcome<'a> = Result<(u32, &'a [u8], Option<Placed>), CallError>;

/// The same, copied out of its buffer.
pub type KeptOutcome = Result<(u32, Vec<u8>, Option<Placed>), CallError>;

/// Which lane a request goes to.
#[derive(Debug, Clone, Copy)]
pub enum LaneChoice {
    /// Each connected lane in turn.
    Any,
    /// Lane number `key % lanes`.
    Key(u64),
}

/// A request on its way to a connection.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub id: u64,
    pub choice: LaneChoice,
    pub deadline: Nanos,
    pub schema: u32,
    pub payload: Payload<'a>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum RequestState {
    /// In `unsent`, for want of a connection.
    Unsent,
    /// On the connection with this key.
    Sent(usize),
    /// In `ended`, to be reported.
    Ended,
}

pub(super) struct InFlight {
    pub deadline: Nanos,
    pub choice: LaneChoice,
    pub state: RequestState,
}

pub(super) struct Unsent {
    pub id: u64,
    pub choice: LaneChoice,
    pub schema: u32,
    pub payload: KeptPayload,
    /// Its bytes and those of all that were kept before it, since none was.
    pub bytes_so_far: usize,
}

/// The most tables that a thread keeps for its clients.
const SPARE_TABLES_MAX: usize = 4;

thread_local! {
    /// A client has a long table only while it has many requests in flight.
    static SPARE_TABLES: RefCell<Vec<Table<InFlight>>> = const { RefCell::new(Vec::new()) };
}

/// Sends requests and sees each to exactly one end.
pub struct Client {
    pub(super) pending: Pending<InFlight>,
    /// No deadline is earlier.
    pub(super) earliest: Nanos,
    /// No connection needs a probe before this.
    pub(super) next_check: Nanos,
    /// When the servers that have yet to be heard of are no longer waited for.
    pub(super) opening_ends: Nanos,
    /// When the client last knew that nothing had come: `NEVER` after a wait, which input ends.
    pub(super) looked: Cell<Nanos>,
    pub(super) connections: Slab<LaneConnection>,
    /// In the order of the address's list.
    pub(super) servers: Box<[ListedServer]>,
    /// The keys that stay with a server while these requests are in flight there.
    pub(super) pinned: HashMap<u64, Vec<u64>>,
    pub(super) poll_turn: usize,
    /// Requests that wait for their lane.
    pub(super) unsent: VecDeque<Unsent>,
    /// Failures and kept replies that the application has yet to hear of.
    pub(super) ended: VecDeque<(u64, KeptOutcome)>,
    /// The last request that was refused for want of room.
    pub(super) refused: Option<(LaneChoice, usize)>,
    /// A wait has reported room for it, so it is forgotten at the next poll, retried or not.
    pub(super) has_told_of_room: Cell<bool>,
    pub(super) clock: Occasionally,
    /// A deadline may have passed, so the next poll must look at the clock.
    pub(super) has_waited: Cell<bool>,
    pub(super) epoch: Epoch,
    pub(super) is_on_network: bool,
    pub(super) pick: Pick,
    /// `?answer=`.
    pub(super) answer: Option<Nanos>,
    pub(super) service: String,
    pub(super) len_max: usize,
    /// The memory that is posted for replies.
    pub receives: Arc<Receives>,
    /// Tells its loans from those of others, whose bytes its servers must not see.
    pub(super) loan_id: u64,
    pub(super) listed: EndpointCounters,
    pub(super) reactor: Rc<Reactor>,
}

impl Client {
    pub(crate) fn open(
        reactor: &Rc<Reactor>,
        listed: EndpointCounters,
        address: &Address,
        service: &str,
    ) -> Result<Self, Error> {
        let dial = |member| ListedServer::dial(reactor, &listed, &member, service);
        let servers: Result<Box<[_]>, _> = address.members().map(dial).collect();
        Ok(Self {
            pending: Pending::new(address.options.in_flight, 0),
            earliest: NEVER,
            next_check: NEVER,
            opening_ends: NEVER,
            looked: Cell::new(0),
            connections: Slab::with_capacity(1),
            servers: servers?,
            pinned: HashMap::default(),
            poll_turn: 0,
            unsent: VecDeque::new(),
            ended: VecDeque::new(),
            refused: None,
            has_told_of_room: Cell::new(false),
            clock: Occasionally::default(),
            has_waited: Cell::new(false),
            epoch: Epoch::get(),
            is_on_network: address.scheme != Scheme::Shm,
            pick: address.options.pick,
            answer: address.options.answer.map(steady::nanos),
            service: service.into(),
            len_max: address.options.max_message,
            receives: Arc::default(),
            loan_id: random_id(),
            listed,
            reactor: Rc::clone(reactor),
        })
    }

    /// Adds the request that has the next id.
    #[inline(always)]
    pub(super) fn track(&mut self, request: InFlight) {
        if self.pending.must_lengthen() {
            let spare = SPARE_TABLES.try_with(|tables| tables.borrow_mut().pop());
            self.pending.lengthen(spare.ok().flatten());
        }
        self.pending.insert(request);
    }

    /// Gives up what it needed for many requests, once none is in flight.
    #[inline(always)]
    pub(super) fn shed_memory(&mut self) {
        if let Some(table) = self.pending.shorten() {
            self.ended.shrink_to(0);
            self.unsent.shrink_to(0);
            let _ = SPARE_TABLES.try_with(|tables| {
                let mut tables = tables.borrow_mut();
                tables.truncate(SPARE_TABLES_MAX - 1);
                tables.push(table);
            });
        }
    }

    /// Forgets a request, and returns whether it had yet to end.
    pub fn cancel(&mut self, id: u64) -> bool {
        let Some(request) = self.pending.remove(id) else {
            return false;
        };
        match request.state {
            RequestState::Unsent => self.unsent.retain(|unsent| unsent.id != id),
            RequestState::Ended => self.ended.retain(|(ended, _)| *ended != id),
            RequestState::Sent(_) => {}
        }
        true
    }

    pub(super) fn end(&mut self, id: u64, outcome: KeptOutcome) {
        if let Some(request) = self.pending.get_mut(id) {
            request.state = RequestState::Ended;
            self.ended.push_back((id, outcome));
        }
    }

    /// How many requests have not ended.
    pub fn in_flight(&self) -> usize {
        self.pending.len()
    }

    /// The thread's reactor.
    pub fn reactor(&self) -> &Reactor {
        &self.reactor
    }
}
