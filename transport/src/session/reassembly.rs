//! A connection's records, whole: long ones are put together from parts, or taken once their
//! offered bodies have landed. Either way they are in the pool or in the application's own memory.

use std::rc::Rc;
use std::sync::Arc;

use verbus_mempool::large::NOBODY;
use verbus_proto::wire::bulk::HEAD_MAX;
use verbus_proto::wire::fragment::{Assembled, Start};
use verbus_proto::wire::record::{Kind, Malformed, Record};

use super::frames::Frames;
use super::network::budget::Charge;
use super::network::bulk::Landing;
use super::reactor::Reactor;
use crate::error::{Result, protocol};
use crate::state::lane::head_len;
use crate::state::receives::{Receives, count_copy};
use crate::stats::Counter;

/// A long record.
#[repr(C, align(8))]
struct Long {
    /// What is not in posted memory, or all that is kept of one that was discarded. First, since a
    /// payload is aligned.
    head: [u8; HEAD_MAX],
    kind: Kind,
    tag: u32,
    len: usize,
    /// How many bytes of its body have come.
    filled: usize,
    head_len: usize,
    landing: Option<Landing>,
    /// Whether a position has come since its start, after which the rest may never.
    may_be_cut: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Idle,
    Joining,
    /// The last record was an offer's.
    Awaiting,
    /// A long record has been handed over.
    Spent,
}

/// Makes long records whole for one connection.
pub(super) struct Reassembly {
    phase: Phase,
    /// Boxed, so that a poll strides over little.
    long: Box<Long>,
    reactor: Rc<Reactor>,
    connection: usize,
    /// Set while it has filled one of these, and that may not have been delivered.
    filled: Option<Arc<Receives>>,
}

impl Reassembly {
    pub fn new(frames: &Frames) -> Self {
        Self {
            phase: Phase::Idle,
            long: Box::new(Long {
                kind: Kind::PAD,
                tag: 0,
                len: 0,
                filled: 0,
                head: [0; HEAD_MAX],
                head_len: 0,
                landing: None,
                may_be_cut: false,
            }),
            reactor: Rc::clone(&frames.reactor),
            connection: frames.connection,
            filled: None,
        }
    }

    /// Whether the frames' next records can be taken as they are.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.phase == Phase::Idle
    }

    /// Whether nothing can be read until a body has landed.
    #[inline]
    pub fn is_awaiting(&self) -> bool {
        self.phase == Phase::Awaiting
    }

    #[inline]
    pub fn is_ready(&self, frames: &Frames) -> bool {
        match self.is_awaiting() {
            true => self.reactor.network().connections[self.connection].has_offer_ready(),
            false => frames.is_ready(),
        }
    }

    /// What the next record comes to, if there is one. One that the budget cannot hold is `TooLarge`
    /// too. `is_plain` says whether a topic's messages have nothing before their payload.
    #[inline(always)]
    pub fn next<'a>(
        &'a mut self,
        frames: &'a mut Frames,
        is_plain: impl FnOnce(u32) -> bool,
    ) -> Result<Option<Assembled<'a>>> {
        if self.is_awaiting() {
            frames.pause();
            return self.take_offered();
        }
        self.pause();
        let Some(record) = frames.next()? else {
            return Ok(None);
        };
        if self.is_idle() && !matches!(record.kind, Kind::BEGIN | Kind::PART | Kind::BULK) {
            return Ok(Some(Assembled::Whole(record)));
        }
        let is_plain = record.kind == Kind::BEGIN && is_plain(record.tag);
        self.take(record, is_plain).map(Some).map_err(protocol)
    }

    /// Gives back the memory of a record that has been read.
    #[inline(always)]
    pub fn pause(&mut self) {
        if self.phase == Phase::Spent {
            self.reset();
        }
    }

    #[inline(never)]
    fn reset(&mut self) {
        self.phase = Phase::Idle;
        self.filled.take().inspect(|receives| receives.settle());
        if let Some(Landing::Posted(receive)) = self.long.landing.take()
            && let Some(all) = self.receives()
        {
            all.give_back(receive);
        }
    }

    fn receives(&self) -> Option<Arc<Receives>> {
        let network = self.reactor.network();
        network.connections.get(self.connection)?.receives.clone()
    }

    #[inline(never)]
    fn take<'a>(
        &'a mut self,
        record: Record<'a>,
        is_plain: bool,
    ) -> Result<Assembled<'a>, Malformed> {
        match record.kind {
            Kind::BEGIN => {
                self.reset();
                self.begin(Start::parse(record)?, is_plain)
            }
            Kind::PART if !self.is_idle() && record.tag as usize == self.long.filled => {
                self.append(record.body)
            }
            Kind::PART => Ok(Assembled::Incomplete),
            Kind::POSITION => {
                self.long.may_be_cut = true;
                Ok(Assembled::Whole(record))
            }
            Kind::END if !self.long.may_be_cut => {
                Err(Malformed("its end in the middle of a message"))
            }
            Kind::BULK => {
                self.reset();
                self.phase = Phase::Awaiting;
                Ok(Assembled::Incomplete)
            }
            _ => {
                if self.long.may_be_cut {
                    self.reset();
                }
                Ok(Assembled::Whole(record))
            }
        }
    }

    fn begin<'a>(
        &'a mut self,
        Start { record, len }: Start<'a>,
        is_plain: bool,
    ) -> Result<Assembled<'a>, Malformed> {
        let network = self.reactor.network();
        let connection = &network.connections[self.connection];
        if len > connection.limits.len_max {
            return Ok(Assembled::TooLarge(record, len));
        }
        let prefix = match record.kind {
            Kind::MESSAGE => is_plain.then_some(0),
            Kind::REQUEST | Kind::REPLY => Some(head_len(record.kind)),
            _ => None,
        };
        let posted = prefix
            .zip(connection.receives.as_ref())
            .and_then(|(prefix, receives)| {
                let receive = receives.claim(len.checked_sub(prefix)?, usize::MAX)?;
                Some((prefix + receive.header_len, Landing::Posted(receive)))
            });
        let (head_len, landing) = if let Some(posted) = posted {
            posted
        } else {
            let Some(_charge) = Charge::of(connection.budget.as_ref(), record.kind, len, false)
            else {
                return Ok(Assembled::TooLarge(record, len));
            };
            let Ok(buffer) = network.pool.take(len, len, NOBODY, connection.limits.pool) else {
                return Ok(Assembled::OutOfMemory(record, len));
            };
            (0, Landing::Pool { buffer, _charge })
        };
        drop(network);
        let long = &mut *self.long;
        (long.kind, long.tag, long.len, long.filled) = (record.kind, record.tag, len, 0);
        (long.head_len, long.landing, long.may_be_cut) = (head_len, Some(landing), false);
        self.phase = Phase::Joining;
        self.append(record.body)
    }

    fn append(&mut self, part: &[u8]) -> Result<Assembled<'_>, Malformed> {
        let long = &mut *self.long;
        let at = long.filled;
        if part.len() > long.len - at {
            return Err(Malformed("more parts than it announced"));
        }
        match &mut long.landing {
            Some(Landing::Pool { buffer, .. }) => buffer[at..][..part.len()].copy_from_slice(part),
            Some(Landing::Posted(receive)) => {
                let (head, rest) = part.split_at(part.len().min(long.head_len.saturating_sub(at)));
                long.head[at.min(long.head_len)..][..head.len()].copy_from_slice(head);
                (receive.span).write((at + head.len()).saturating_sub(long.head_len), rest);
            }
            _ => {}
        }
        long.filled += part.len();
        if long.filled < long.len {
            return Ok(Assembled::Incomplete);
        }
        let network = self.reactor.network();
        let connection = &network.connections[self.connection];
        count_copy(&connection.row, long.len);
        if let Some(landing @ Landing::Posted(_)) = &mut long.landing {
            let prefix = head_len(long.kind) * usize::from(long.kind != Kind::MESSAGE);
            let terms = (
                connection.receives.as_ref(),
                &network.pool,
                connection.limits.pool,
            );
            landing.vacate(terms, &long.head, prefix, long.len);
        }
        drop(network);
        Ok(self.finish())
    }

    #[inline(never)]
    fn take_offered(&mut self) -> Result<Option<Assembled<'_>>> {
        let reached = self.reactor.network().reach_offer(self.connection)?;
        let Some(mut offered) = reached else {
            return Ok(None);
        };
        let (landing, long) = (offered.landing.take(), &mut *self.long);
        let (offer, (start, len)) = (offered.offer(), offered.offer().start());
        long.head[..start.body.len()].copy_from_slice(start.body);
        long.head_len = match &landing {
            Some(Landing::Posted(receive)) => offer.prefix + receive.header_len,
            _ => start.body.len(),
        };
        (long.kind, long.tag, long.len, long.landing) = (start.kind, start.tag, len, landing);
        Ok(Some(self.finish()))
    }

    /// Hands over the long record, which has all come.
    fn finish(&mut self) -> Assembled<'_> {
        self.phase = Phase::Spent;
        let is_posted = |landing: &mut Landing| matches!(landing, Landing::Posted(_));
        if let Some(Landing::Posted(receive)) = self.long.landing.take_if(is_posted) {
            let (long, placed) = (&self.long, self.long.len - self.long.head_len);
            let network = self.reactor.network();
            let connection = &network.connections[self.connection];
            connection.row.add(Counter::BytesReceived, placed as u64);
            self.filled = connection.receives.clone();
            if let Some(all) = &self.filled {
                all.fill(receive, placed, &long.head[..long.head_len]);
            }
        }
        let Long { kind, tag, len, .. } = *self.long;
        let body = match &self.long.landing {
            Some(Landing::Pool { buffer, .. }) => &buffer[..],
            _ => &self.long.head[..self.long.head_len],
        };
        let record = Record { kind, tag, body };
        match self.long.landing {
            Some(Landing::Discarded { is_too_large: true }) => Assembled::TooLarge(record, len),
            Some(Landing::Discarded { .. }) => Assembled::OutOfMemory(record, len),
            _ => Assembled::Whole(record),
        }
    }
}

impl Drop for Reassembly {
    fn drop(&mut self) {
        self.reset();
    }
}
