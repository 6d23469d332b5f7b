//! One service on one lane.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use verbus_proto::handshake::{REASON_LEN_MAX, cut};
use verbus_proto::record::{Kind, Malformed};

use super::pipe::{Incoming, Pipe, Receiver, Sender};
use crate::address::Wait;
use crate::counters::{Counter, Row};
use crate::error::{Error, ErrorKind, Result, SendError, protocol, too_large};
use crate::events::Event;
use crate::net::NetAcceptor;
use crate::reactor::{Reactor, Ready};
use crate::shm::ShmAcceptor;
use crate::site::Listed;

pub(crate) enum Acceptor {
    Shm(ShmAcceptor),
    Net(NetAcceptor),
}

/// What the server and all its reply handles share.
struct Common {
    len_max: usize,
    /// Some client has replies that its pipe could not take.
    has_overflow: Cell<bool>,
}

/// A reply that waits for room. No request of that client is read meanwhile, so these are bounded
/// by the replies that the application keeps.
struct Overflow {
    kind: Kind,
    schema: u32,
    id: u64,
    bytes: Vec<u8>,
}

/// The way back to one client.
struct Outlet {
    /// `None` once the client or the server has gone.
    sender: Option<Sender>,
    overflow: VecDeque<Overflow>,
}

struct Return {
    outlet: RefCell<Outlet>,
    row: Row,
    common: Rc<Common>,
}

impl Return {
    #[inline]
    fn send(&self, kind: Kind, schema: u32, id: u64, bytes: &[u8]) {
        let Outlet {
            sender: Some(sender),
            overflow,
        } = &mut *self.outlet.borrow_mut()
        else {
            return;
        };
        if !overflow.is_empty() || !sender.send(kind, schema, id, bytes) {
            overflow.push_back(Overflow {
                kind,
                schema,
                id,
                bytes: bytes.to_vec(),
            });
            self.common.has_overflow.set(true);
            self.row.add(Counter::BackPressured, 1);
        }
        self.row.count_sent(bytes.len());
    }

    /// Sends what has waited, and returns whether some still does.
    fn flush(&self) -> bool {
        let Outlet {
            sender: Some(sender),
            overflow,
        } = &mut *self.outlet.borrow_mut()
        else {
            return false;
        };
        while let Some(Overflow {
            kind,
            schema,
            id,
            bytes,
        }) = overflow.front()
            && (sender.is_closed() || sender.send(*kind, *schema, *id, bytes))
        {
            overflow.pop_front();
        }
        !overflow.is_empty()
    }

    fn can_flush(&self) -> bool {
        let Outlet {
            sender: Some(sender),
            overflow,
        } = &mut *self.outlet.borrow_mut()
        else {
            return false;
        };
        overflow
            .front()
            .is_some_and(|first| sender.is_closed() || sender.has_room(first.bytes.len()))
    }

    fn request_wake(&self, on: bool) -> bool {
        let outlet = self.outlet.borrow();
        !outlet.overflow.is_empty()
            && outlet
                .sender
                .as_ref()
                .is_some_and(|sender| sender.request_wake(on))
    }
}

/// The right, and the duty, to answer one request.
pub struct Reply {
    /// Taken by the answer.
    way: Option<Rc<Return>>,
    id: u64,
}

impl Reply {
    /// Answers. A reply that is too large becomes an error for the client too.
    #[inline]
    pub fn send(mut self, schema: u32, bytes: &[u8]) -> Result<(), SendError> {
        let Some(way) = self.way.take() else {
            return Ok(());
        };
        let checked = SendError::check_len(bytes.len(), way.common.len_max);
        match checked {
            Ok(()) => way.send(Kind::REPLY, schema, self.id, bytes),
            Err(cause) => Self {
                way: Some(way),
                id: self.id,
            }
            .fail(&cause.to_string()),
        }
        checked
    }

    /// Answers with an error.
    pub fn fail(mut self, reason: &str) {
        if let Some(way) = self.way.take() {
            way.send(
                Kind::FAILURE,
                0,
                self.id,
                cut(reason, REASON_LEN_MAX).as_bytes(),
            );
        }
    }
}

impl Drop for Reply {
    #[inline]
    fn drop(&mut self) {
        if self.way.is_some() {
            Self {
                way: self.way.take(),
                id: self.id,
            }
            .fail("the server dropped the request unanswered");
        }
    }
}

struct Guest {
    receiver: Receiver,
    way: Rc<Return>,
}

impl Guest {
    /// Whether its requests may be read: it takes its replies, and has not too many unanswered.
    #[inline]
    fn is_heard(&self, unanswered_max: usize) -> bool {
        let outlet = self.way.outlet.borrow();
        // Each unanswered request's `Reply` holds one reference, and we hold the other.
        (outlet.overflow.is_empty() && Rc::strong_count(&self.way) <= unanswered_max)
            || outlet.sender.as_ref().is_none_or(Sender::is_closed)
    }
}

/// Answers the requests for one service that come to one lane.
pub struct Server {
    /// Indexed by the acceptor's number for each, or by the first free place.
    guests: Vec<Option<Guest>>,
    /// The guests that may have requests, in the order of their turns.
    active: VecDeque<usize>,
    unanswered_max: usize,
    common: Rc<Common>,
    acceptor: Acceptor,
    listed: Listed,
    reactor: Rc<Reactor>,
}

impl Server {
    pub(crate) fn new(reactor: &Rc<Reactor>, listed: Listed, acceptor: Acceptor) -> Self {
        let options = &listed.site.address.options;
        Self {
            guests: Vec::new(),
            active: VecDeque::new(),
            unanswered_max: options.in_flight,
            common: Rc::new(Common {
                len_max: options.max_message,
                has_overflow: Cell::new(false),
            }),
            acceptor,
            listed,
            reactor: Rc::clone(reactor),
        }
    }

    /// Hands up to `limit` requests to `handle`, each with its schema id, and returns how many.
    #[inline]
    pub fn poll(&mut self, limit: usize, mut handle: impl FnMut(u32, &[u8], Reply)) -> usize {
        let has_arrivals = match &self.acceptor {
            Acceptor::Shm(acceptor) => acceptor.has_news(),
            Acceptor::Net(acceptor) => acceptor.poll(&mut self.active),
        };
        if has_arrivals {
            self.adopt();
        }
        if self.common.has_overflow.get() {
            self.flush();
        }
        let mut handled = 0;
        for _ in 0..self.active.len() {
            let Some(&index) = self.active.front().filter(|_| handled < limit) else {
                break;
            };
            let stays = self.serve(index, limit, &mut handled, &mut handle);
            if !stays || self.active.len() > 1 {
                self.active.pop_front();
                self.active.extend(stays.then_some(index));
            }
        }
        handled
    }

    /// Reads one guest's requests, and returns whether it may have more.
    #[inline]
    fn serve(
        &mut self,
        index: usize,
        limit: usize,
        handled: &mut usize,
        handle: &mut impl FnMut(u32, &[u8], Reply),
    ) -> bool {
        let Some(guest) = &mut self.guests[index] else {
            return false;
        };
        let mut has_more = true;
        while *handled < limit && guest.is_heard(self.unanswered_max) {
            let failure = match guest.receiver.next() {
                Ok(Incoming::Letter(letter)) if letter.kind == Kind::REQUEST => {
                    let reply = Reply {
                        way: Some(Rc::clone(&guest.way)),
                        id: letter.id,
                    };
                    *handled += 1;
                    if letter.len > self.common.len_max {
                        reply.fail(&too_large(letter.len, self.common.len_max));
                    } else {
                        handle(letter.schema, letter.bytes, reply);
                        guest.way.row.count_received(1, letter.len);
                    }
                    continue;
                }
                Ok(Incoming::Part) => continue,
                Ok(Incoming::Nothing) => {
                    // Nothing tells of a ring's input, so rings stay in the rota.
                    has_more = matches!(self.acceptor, Acceptor::Shm(_));
                    break;
                }
                Ok(Incoming::Letter(_)) => protocol(Malformed("something other than a request")),
                Err(cause) => cause,
            };
            self.dismiss(index, failure);
            return false;
        }
        guest.receiver.pause();
        has_more
    }

    #[cold]
    fn dismiss(&mut self, index: usize, cause: Error) {
        if let Some(Guest { receiver, way }) = self.guests[index].take() {
            receiver.close(cause);
            way.outlet.replace(Outlet {
                sender: None,
                overflow: VecDeque::new(),
            });
        }
    }

    #[cold]
    fn adopt(&mut self) {
        loop {
            let free = || {
                self.guests
                    .iter()
                    .position(Option::is_none)
                    .unwrap_or(self.guests.len())
            };
            let arrival = match &self.acceptor {
                Acceptor::Shm(acceptor) => acceptor.next().map(|pipe| (free(), pipe)),
                Acceptor::Net(acceptor) => acceptor.next(),
            };
            let Some((
                index,
                Pipe {
                    sender,
                    receiver,
                    row,
                },
            )) = arrival
            else {
                return;
            };
            let outlet = RefCell::new(Outlet {
                sender: Some(sender),
                overflow: VecDeque::new(),
            });
            let way = Rc::new(Return {
                outlet,
                row,
                common: Rc::clone(&self.common),
            });
            self.guests
                .resize_with(self.guests.len().max(index + 1), || None);
            self.guests[index] = Some(Guest { receiver, way });
            self.active.reserve(self.guests.len());
            self.active.push_back(index);
        }
    }

    fn ways(&self) -> impl Iterator<Item = &Return> {
        self.guests.iter().flatten().map(|guest| &*guest.way)
    }

    #[cold]
    fn flush(&self) {
        self.common
            .has_overflow
            .set(self.ways().fold(false, |waits, way| way.flush() | waits));
    }

    /// The thread's reactor.
    pub fn reactor(&self) -> &Reactor {
        &self.reactor
    }
}

impl Ready for Server {
    fn is_ready(&self) -> bool {
        let has_news = match &self.acceptor {
            Acceptor::Shm(acceptor) => acceptor.has_news(),
            Acceptor::Net(acceptor) => acceptor.has_news(),
        };
        let mut active = self
            .active
            .iter()
            .filter_map(|index| self.guests[*index].as_ref());
        // On a network, a guest stays in the rota until a poll has found it dry.
        let is_net = matches!(self.acceptor, Acceptor::Net(_));
        has_news
            || active.any(|guest| {
                (is_net || guest.receiver.is_ready()) && guest.is_heard(self.unanswered_max)
            })
            || (self.common.has_overflow.get() && Flushable(self).is_ready())
    }

    fn request_wake(&self, on: bool) -> bool {
        if matches!(self.acceptor, Acceptor::Net(_)) {
            return false;
        }
        let guests = self.guests.iter().flatten();
        guests.fold(Flushable(self).request_wake(on), |is_news, guest| {
            guest.receiver.request_wake(on) | is_news
        })
    }
}

/// Ready when a reply that has waited can go.
struct Flushable<'a>(&'a Server);

impl Ready for Flushable<'_> {
    fn is_ready(&self) -> bool {
        self.0.ways().any(Return::can_flush)
    }

    fn request_wake(&self, on: bool) -> bool {
        self.0
            .ways()
            .fold(false, |is_news, way| way.request_wake(on) | is_news)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let site = &self.listed.site;
        self.flush();
        while self.common.has_overflow.get() {
            if !self
                .reactor
                .wait(Wait::Block, site.address.options.linger, &Flushable(self))
            {
                let cause = Error::new(
                    ErrorKind::TimedOut,
                    "closed with replies that a client did not take",
                );
                site.report(Event::Warning(cause.at(&site.address)));
                break;
            }
            self.flush();
        }
        // Replies that are still kept must not keep the connections.
        for Guest { receiver, way } in self.guests.drain(..).flatten() {
            drop(receiver);
            way.outlet.replace(Outlet {
                sender: None,
                overflow: VecDeque::new(),
            });
        }
    }
}
