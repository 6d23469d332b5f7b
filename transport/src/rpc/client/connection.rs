//! A client's connection to one lane, and the probes that tell the lane's time and that it is alive.

use std::cell::RefCell;
use std::sync::Arc;

use verbus_proto::offset::{ClockOffset, PERIOD_MIN, Sample};
use verbus_proto::time::{NEVER, Nanos};
use verbus_proto::wire::record::{Kind, Malformed};

use super::state::Request;
use crate::error::SendError;
use crate::rpc::pipe::{Pipe, PipeReceiver, PipeSender};
use crate::runtime::steady;
use crate::state::lane::LaneInfo;
use crate::state::receives::Receives;
use crate::stats::Row;

/// Under `?answer=`, a server is probed this many times within that bound.
const PROBES_PER_BOUND: Nanos = 4;

pub(super) struct LaneConnection {
    pub sender: RefCell<PipeSender>,
    pub receiver: PipeReceiver,
    pub info: LaneInfo,
    pub row: Row,
    /// Its server's place on the list.
    pub server: usize,
    /// The requests that the server has yet to answer, those that have ended here included.
    pub unanswered: usize,
    /// The id of the last request that it took.
    pub last_id: u64,
    /// Whether requests may go to it. Under `?answer=`, not before it has answered a probe.
    pub is_in_use: bool,
    /// Whether its requests wait for the answer to a probe.
    pub is_measuring: bool,
    /// When it was first probed after the last that it said.
    pub silent_since: Nanos,
    /// `None` if the server reads our own clock.
    pub offset: Option<ClockOffset>,
    /// When the probe that is under way was sent.
    probe: Option<Nanos>,
}

impl LaneConnection {
    pub fn new(receives: &Arc<Receives>, server: usize, info: LaneInfo, mut pipe: Pipe) -> Self {
        pipe.receiver.receive_into(receives);
        // On one host only a time namespace makes clocks differ, and nothing makes them drift.
        let is_ours = matches!(pipe.sender, PipeSender::Shm(_)) && info.clock.fits_our_clock();
        Self {
            sender: pipe.sender.into(),
            receiver: pipe.receiver,
            row: pipe.row,
            info,
            server,
            unanswered: 0,
            last_id: 0,
            is_in_use: false,
            is_measuring: false,
            silent_since: NEVER,
            offset: (!is_ours).then(|| ClockOffset::new(info.clock)),
            probe: None,
        }
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.sender.borrow().is_closed()
    }

    /// Whether it takes requests, as far as it has room.
    pub fn is_open(&self) -> bool {
        self.is_in_use && !self.is_measuring && !self.is_closed()
    }

    /// Returns whether it took the request.
    #[inline(always)]
    pub fn send(&mut self, request: &Request<'_>) -> Result<bool, SendError> {
        let len = request.payload.len();
        SendError::check_len(len, self.info.len_max)?;
        if self.sender.get_mut().is_closed() {
            return Ok(false);
        }
        let deadline = match &self.offset {
            None => Some(request.deadline),
            Some(_) if self.is_measuring => None,
            Some(offset) => {
                let now = steady::now_against(request.deadline);
                (offset.translate_fast(now, request.deadline))
                    .or_else(|| self.translate(now, request.deadline))
            }
        };
        let Some(deadline) = deadline else {
            return Ok(false);
        };
        let (sender, head) = (self.sender.get_mut(), [request.id, deadline]);
        if sender.send(Kind::REQUEST, request.schema, head, request.payload) {
            (self.unanswered, self.last_id) = (self.unanswered + 1, request.id);
            self.row.count_sent(len);
            return Ok(true);
        } else if !sender.is_closed() {
            sender.check_memory(Kind::REQUEST, len)?;
        }
        Ok(false)
    }

    /// The deadline on the server's clock, unless a probe must be answered first.
    #[cold]
    fn translate(&mut self, now: Nanos, deadline: Nanos) -> Option<Nanos> {
        let offset = self.offset.as_mut()?;
        let theirs = offset.translate(now, deadline);
        // Ahead of the request, so that a caller who polls only for the reply reads both.
        if theirs.is_none() || now >= offset.probe_at() {
            self.send_probe();
            self.is_measuring = theirs.is_none() && self.probe.is_some();
        }
        theirs
    }

    /// Sends a probe, unless one is under way or there is no room.
    #[cold]
    pub fn send_probe(&mut self) {
        let sender = self.sender.get_mut();
        if self.probe.is_none() && !sender.is_closed() {
            let now = steady::now();
            self.probe = sender
                .send(Kind::CLOCK, 0, [now], [][..].into())
                .then_some(now);
        }
    }

    /// Takes the answer to the probe sent at `asked`. It had not come at `looked`.
    #[cold]
    pub fn take_answer(
        &mut self,
        asked: Nanos,
        theirs: Nanos,
        looked: Nanos,
    ) -> Result<(), Malformed> {
        (self.probe.take_if(|sent| *sent == asked)).ok_or(Malformed("an answer to no probe"))?;
        let read = steady::now();
        if let Some(offset) = &mut self.offset {
            offset.measure(Sample {
                asked,
                looked,
                read,
                theirs,
            });
        }
        self.is_measuring = false;
        Ok(())
    }

    /// Probes if that is due, and returns when to look again. `bound` is `?answer=`.
    pub fn check(&mut self, now: Nanos, bound: Option<Nanos>) -> Nanos {
        if let Some(bound) = bound {
            self.send_probe();
            self.silent_since = self.silent_since.min(now);
            let next = now + bound / PROBES_PER_BOUND;
            return next.min(self.lost_at(bound).max(now));
        }
        match self.offset.as_ref().map_or(NEVER, ClockOffset::probe_at) {
            due if due <= now => {
                self.send_probe();
                now + PERIOD_MIN
            }
            due => due,
        }
    }

    /// When its silence passes `bound`. That may have begun a whole period before it was probed.
    pub fn lost_at(&self, bound: Nanos) -> Nanos {
        match self.is_in_use {
            true => (self.silent_since).saturating_add(bound - bound / PROBES_PER_BOUND),
            false => NEVER,
        }
    }
}
