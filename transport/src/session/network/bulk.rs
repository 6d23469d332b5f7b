//! Answering a link's offers: choosing where each large body goes.
//!
//! An offer's record keeps its place among the connection's frames, and the reader stops there until
//! the body has landed. Bodies are fetched ahead of the reader, so that a sender's memory is freed
//! while the application is away: into posted memory if it is sure to be theirs, and otherwise into
//! the pool.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_mempool::large::{LargePool, Lease, NOBODY};
use verbus_mempool::user::Span;
use verbus_proto::wire::bulk::{HEAD_MAX, Offer};
use verbus_proto::wire::record::{self, Kind, Malformed};

use super::Network;
use super::budget::Charge;
use super::connection::Connection;
use super::turn::LinkRef;
use crate::error::{Result, protocol};
use crate::link::Frame;
use crate::state::receives::{Receive, Receives};

/// How long an offer waits for the application to read the messages before it, which might take the
/// posted memory. After that it goes to the pool, and is copied later.
const BEHIND_WAIT: Duration = Duration::from_millis(5);

/// The same for an application that posts memory, and has none posted.
const UNPOSTED_WAIT: Duration = Duration::from_millis(20);

/// How much an offer may cost to answer now, since a get or a put may be behind it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Urgency {
    None,
    /// The peer may be waiting. It goes to the pool without waiting for the reader, if there is room.
    Peer,
    /// Our application is waiting, and may be what keeps the pool full. It goes there regardless.
    Application,
}

/// Where a large record's body goes.
pub enum Landing {
    /// The buffer has the whole record's body.
    Pool { buffer: Lease, _charge: Charge },
    /// The application's memory has all but the record's first bytes.
    Posted(Receive),
    /// Nowhere. It is over a limit, or else memory has run out.
    Discarded { is_too_large: bool },
}

impl Landing {
    /// Moves a record of `len` bytes that has all come to the pool, if it is in memory that has been
    /// cancelled. `head` starts with its bytes that are not there, of which `prefix` are no payload.
    pub fn vacate(
        &mut self,
        connection: (Option<&Arc<Receives>>, &Arc<LargePool>, usize),
        head: &[u8],
        prefix: usize,
        len: usize,
    ) {
        let (receives, pool, limit) = connection;
        if let Self::Posted(receive) = self
            && receives.is_some_and(|all| all.is_cancelled(receive))
            && let Ok(mut buffer) = pool.take(len, len, NOBODY, limit)
        {
            let (start, rest) = buffer.split_at_mut(prefix + receive.header_len);
            start.copy_from_slice(&head[..start.len()]);
            receive.span.read(0, rest);
            let _charge = Charge::default();
            *self = Self::Pool { buffer, _charge };
        }
    }
}

/// An offer, until its reader takes it.
pub struct Offered {
    kind: Kind,
    tag: u32,
    prefix: usize,
    head: [u8; HEAD_MAX],
    head_len: usize,
    len: usize,
    since: Option<Instant>,
    /// Whether the reader has come to it.
    is_reached: bool,
    /// `None` until it is answered.
    pub landing: Option<Landing>,
    has_landed: bool,
    /// Where the body of a get or a put is to go, until it is answered.
    access: Option<Span>,
}

impl Offered {
    pub fn offer(&self) -> Offer<'_> {
        Offer {
            kind: self.kind,
            tag: self.tag,
            prefix: self.prefix,
            head: &self.head[..self.head_len],
            len: self.len,
        }
    }

    /// Whether it is part of a get or a put, which no reader sees.
    fn is_access(&self) -> bool {
        self.kind == Kind::ACCESS
    }

    /// Claims posted memory for it, and returns where in that the link is to write.
    fn claim(&mut self, receives: &Receives) -> Option<Span> {
        let known = &self.head[self.prefix..self.head_len];
        let receive = receives.claim(known.len() + self.len, known.len())?;
        let early = &known[receive.header_len..];
        receive.span.write(0, early);
        let rest = receive.span.slice(early.len()..early.len() + self.len);
        self.landing = Some(Landing::Posted(receive));
        Some(rest)
    }
}

/// A connection's offers, oldest first.
#[derive(Default)]
pub struct Offers {
    queue: VecDeque<Offered>,
    /// Whether it is in the network's list of those with an unanswered one.
    is_listed: bool,
    has_been_used: bool,
}

impl Offers {
    /// Whether it has been empty since the last call.
    pub fn is_idle(&mut self) -> bool {
        !std::mem::take(&mut self.has_been_used) && self.queue.is_empty() && !self.is_listed
    }

    /// Lets go of the memory that gets and puts were to fill, since the link is down.
    pub fn drop_access(&mut self) {
        self.queue.iter_mut().for_each(|it| it.access = None);
    }

    /// The bytes that it has in the pool.
    pub fn pooled_len(&self) -> usize {
        self.pooled().sum()
    }

    fn pooled(&self) -> impl Iterator<Item = usize> {
        let is_pooled = |it: &&Offered| matches!(it.landing, Some(Landing::Pool { .. }));
        self.queue.iter().filter(is_pooled).map(|it| it.len)
    }

    pub fn has_unanswered(&self) -> bool {
        self.first_unanswered().is_some()
    }

    fn first_unanswered(&self) -> Option<usize> {
        self.queue.iter().position(|it| it.landing.is_none())
    }

    fn first_message(&self) -> Option<usize> {
        self.queue.iter().position(|it| !it.is_access())
    }
}

impl Connection {
    /// Whether a message that may yet take posted memory comes before the offer at `index`.
    fn has_message_before(&self, offers: &Offers, index: usize) -> bool {
        let earlier = offers.queue.range(..index).filter(|it| !it.is_access());
        let is_pooled = |it: &Offered| matches!(it.landing, Some(Landing::Pool { .. }));
        if self.is_reading || earlier.clone().any(is_pooled) {
            return true;
        }
        let mut offers_ahead = earlier.filter(|it| !it.is_reached).count();
        let frames = self.inbox.iter().map(Frame::bytes);
        for mut bytes in [self.backlog.bytes()].into_iter().chain(frames) {
            while let Ok(record) = record::read(&mut bytes) {
                match record.kind {
                    Kind::BULK if offers_ahead == 0 => return false,
                    Kind::BULK => offers_ahead -= 1,
                    Kind::BIND | Kind::POSITION | Kind::SKIP | Kind::CLOCK => {}
                    _ => return true,
                }
            }
        }
        true
    }

    /// Whether the reader, which has come to an offer, has anything to do.
    pub fn has_offer_ready(&self) -> bool {
        let offers = self.offers.as_ref();
        let first = offers.and_then(|offers| offers.queue.get(offers.first_message()?));
        self.down.is_some() || first.is_none_or(|it| it.has_landed || !it.is_reached)
    }

    /// Moves what has landed in cancelled memory to the pool.
    fn vacate_cancelled(&mut self, pool: &Arc<LargePool>) {
        let all = self.offers.iter_mut().flat_map(|offers| &mut offers.queue);
        for it in all.filter(|it| it.has_landed) {
            let terms = (self.receives.as_ref(), pool, self.limits.pool);
            if let Some(landing) = &mut it.landing {
                landing.vacate(terms, &it.head, it.prefix, it.head_len + it.len);
            }
        }
    }

    /// Gives back the posted memory of messages that will never be read. The link has been closed.
    pub fn abandon_offers(&mut self) {
        for offered in self.offers.take().into_iter().flat_map(|it| it.queue) {
            if let (Some(Landing::Posted(receive)), Some(all)) = (offered.landing, &self.receives) {
                all.give_back(receive);
            }
        }
    }
}

impl Network {
    /// Takes a link's offer.
    pub fn offered(&mut self, link: LinkRef, frame: Frame) {
        let Some(key) = self.route(link) else {
            return self.receive(link, frame);
        };
        let offer = record::read(&mut frame.bytes()).and_then(Offer::parse);
        let Ok(offer) = offer else {
            // The reader fails on the record, since it finds no offer for it.
            return self.receive(link, frame);
        };
        let mut offered = Offered {
            kind: offer.kind,
            tag: offer.tag,
            prefix: offer.prefix,
            head: [0; HEAD_MAX],
            head_len: offer.head.len(),
            len: offer.len,
            since: None,
            is_reached: false,
            landing: None,
            has_landed: false,
            access: None,
        };
        offered.head[..offer.head.len()].copy_from_slice(offer.head);
        let (connection, is_access) = (&self.connections[key], offered.is_access());
        if is_access && connection.is_open() && connection.session.is_none() {
            offered.access = self.access_landing(key, &offer);
        }
        let offers = &mut self.connections[key].offers;
        let offers = offers.get_or_insert_default();
        offers.queue.push_back(offered);
        offers.has_been_used = true;
        self.note_busy(key);
        match is_access {
            true => self.release(key, frame),
            false => self.receive(link, frame),
        }
        self.answer_offers_of(
            key,
            if is_access {
                Urgency::Peer
            } else {
                Urgency::None
            },
        );
    }

    /// Takes the end of the oldest unfinished offer's transfer.
    pub fn landed(&mut self, link: LinkRef) -> Option<()> {
        let key = self.route(link)?;
        let connection = &mut self.connections[key];
        let is_read = connection.is_open();
        let queue = &mut connection.offers.as_mut()?.queue;
        let index = queue.iter().position(|it| !it.has_landed)?;
        queue[index].has_landed = true;
        if queue[index].is_access() {
            queue.remove(index);
            if is_read && connection.access.is_some() {
                self.access_landed(key);
            }
        } else if is_read {
            connection.vacate_cancelled(&self.pool);
            self.unpark(key);
            self.tell_service(key);
        } else if let (Some(Landing::Posted(receive)), Some(all)) =
            (queue.remove(index)?.landing, &connection.receives)
        {
            all.give_back(receive);
        }
        Some(())
    }

    /// Frees the cancelled memory that has unread messages in it.
    pub fn vacate_cancelled(&mut self) {
        for key in self.spares.busy() {
            if let Some(connection) = self.connections.get_mut(*key) {
                connection.vacate_cancelled(&self.pool);
            }
        }
    }

    /// Answers the offers that have been waiting, as far as they now can be. Returns how many.
    #[cold]
    pub fn answer_offers(&mut self) -> usize {
        let (mut waiting, mut answered) = (std::mem::take(&mut self.unanswered), 0);
        waiting.retain(|&key| {
            answered += self.answer_in_turn(key, Urgency::None);
            let offers = self
                .connections
                .get_mut(key)
                .and_then(|it| it.offers.as_mut());
            offers.is_some_and(|offers| {
                offers.is_listed &= offers.first_unanswered().is_some();
                offers.is_listed
            })
        });
        waiting.append(&mut self.unanswered);
        self.unanswered = waiting;
        answered
    }

    /// Answers those of a connection's offers that can be, and returns how many.
    pub fn answer_offers_of(&mut self, key: usize, urgency: Urgency) -> usize {
        let answered = self.answer_in_turn(key, urgency);
        if let Some(offers) = self
            .connections
            .get_mut(key)
            .and_then(|it| it.offers.as_mut())
            && offers.first_unanswered().is_some()
            && !std::mem::replace(&mut offers.is_listed, true)
        {
            self.unanswered.push(key);
        }
        answered
    }

    fn answer_in_turn(&mut self, key: usize, urgency: Urgency) -> usize {
        let mut answered = 0;
        while let Some(connection) = self.connections.get_mut(key)
            && connection.has_link
            && connection.down.is_none()
            && let Some(index) = connection
                .offers
                .as_ref()
                .and_then(|it| it.first_unanswered())
        {
            let (link, mut offers) = (connection.link, connection.offers.take().expect("seen"));
            let answer = self.choose(key, &mut offers, index, urgency);
            self.connections[key].offers = Some(offers);
            let Some(into) = answer else { break };
            self.fabrics[link.fabric].fabric.take_offer(link.id, into);
            answered += 1;
        }
        answered
    }

    /// Gives an offer its landing and returns the link's answer, unless it is to wait.
    fn choose(
        &mut self,
        key: usize,
        offers: &mut Offers,
        index: usize,
        urgency: Urgency,
    ) -> Option<Option<Span>> {
        let (connection, offered) = (&self.connections[key], &mut offers.queue[index]);
        let (limits, len) = (connection.limits, offered.head_len + offered.len);
        if !connection.is_open() || offered.is_access() || len > limits.len_max {
            offered.landing = Some(Landing::Discarded { is_too_large: true });
            return Some(offered.access.take().filter(|_| connection.is_open()));
        }
        let (is_reached, is_urgent) = (offered.is_reached, urgency > Urgency::None);
        if let Some(receives) = connection.receives.as_ref().filter(|it| it.is_used()) {
            let is_behind = !is_reached && connection.has_message_before(offers, index);
            let offered = &mut offers.queue[index];
            if let Some(into) = (!is_behind).then(|| offered.claim(receives)).flatten() {
                return Some(Some(into));
            }
            let wait = match (receives.is_empty(), is_behind) {
                (true, _) => UNPOSTED_WAIT,
                (false, true) => BEHIND_WAIT,
                (false, false) => Duration::ZERO,
            };
            let now = Instant::now();
            let due = *offered.since.get_or_insert(now) + wait;
            if !is_reached && !is_urgent && now < due {
                self.set_timer(due);
                return None;
            }
        }
        // As much as the sender's log holds, so that a slow reader still holds its sender back.
        let is_ahead = offers.pooled().count() >= 2 && offers.pooled_len() + len > 4 * limits.ring;
        let in_use = self.pool.in_use();
        let is_full = urgency < Urgency::Application && in_use > 0 && in_use + len > limits.pool;
        if !is_reached && (is_ahead && !is_urgent || is_full) {
            return None;
        }
        let offered = &mut offers.queue[index];
        let charge = Charge::of(connection.budget.as_ref(), offered.kind, len, !is_reached);
        let is_too_large = charge.is_none();
        let take = |charge| Some((self.pool.take(len, len, NOBODY, limits.pool).ok()?, charge));
        let Some((mut buffer, _charge)) = charge.and_then(take) else {
            offered.landing = is_reached.then_some(Landing::Discarded { is_too_large });
            return is_reached.then_some(None);
        };
        buffer[..offered.head_len].copy_from_slice(offered.offer().head);
        let into = buffer.span_mut(offered.head_len);
        offered.landing = Some(Landing::Pool { buffer, _charge });
        Some(Some(into))
    }

    /// For a reader that has come to an offer: returns it once it has landed.
    pub fn reach_offer(&mut self, key: usize) -> Result<Option<Offered>> {
        let connection = &mut self.connections[key];
        let offers = connection.offers.as_deref_mut();
        let (index, offers) = (offers.and_then(|it| Some((it.first_message()?, it))))
            .ok_or_else(|| protocol(Malformed("an offer with no body")))?;
        let offered = &mut offers.queue[index];
        if offered.has_landed {
            return Ok(offers.queue.remove(index));
        } else if let Some(cause) = &connection.down {
            return Err(cause.clone());
        }
        // A server stops looking here until it is told again.
        (connection.service.iter_mut()).for_each(|(_, told)| *told = false);
        if !std::mem::replace(&mut offered.is_reached, true) && offered.landing.is_none() {
            self.answer_in_turn(key, Urgency::None);
        }
        Ok(None)
    }
}
