//! A QP to send on. An RC link has its own; an XRC client's links to one server share one.

use std::sync::Arc;
use std::time::Duration;

use verbus_mempool::Buffer;
use verbus_proto::rc::RENDEZVOUS_SLOTS;
use verbus_verbs::{Qp, RemoteSrq, SendQueue};

use crate::config::Options;
use verbus_cm::{Queues, Slot};
use verbus_proto::rc::sizes::{CONTROL_SENDS, EXTRA_SENDS};

/// So many of a thread's QPs keep their tables while idle, and so never allocate.
const ROOMY_SLOTS: Slot = 8;

/// What has become of the tables that only a busy QP needs: see `engine::tables`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tables {
    Small,
    /// Small again, to make way for another QP's.
    GivenBack,
    /// Grown, until enough others have.
    Listed,
    /// Grown, until the QP is idle.
    Kept,
}

pub struct SendQp {
    pub sends: SendQueue,
    pub queues_id: usize,
    /// The most unfinished sends at which a frame may still follow.
    backed_up_at: u32,
    /// The same, unless frames are held back.
    data_depth: u32,
    pub inline: usize,
    /// When Soft-RoCE resends a packet it repeats every later request, and opening a window twice
    /// fails the QP.
    repeats_openings: bool,
    pub tables: Tables,
    pub has_failed: bool,
    /// How far the peer's adapter had answered at the last tick.
    pub acknowledged_at_tick: u32,
    pub liveness: Duration,
    /// Time, as ticks count it, since the peer's adapter last answered.
    pub silence: Duration,
}

impl SendQp {
    pub fn new(qp: Arc<Qp>, queues: &Queues, options: &Options) -> Self {
        let sends = queues.send_depth - EXTRA_SENDS;
        let inline = options.inline.min(qp.capacity().inline as usize);
        let mut queue = SendQueue::new(qp);
        // Half of them finish while the other half keep the link busy.
        queue.set_signal_interval(sends / 2);
        Self {
            sends: queue,
            queues_id: queues.id,
            repeats_openings: queues.device().is_soft_roce(),
            backed_up_at: sends,
            data_depth: sends,
            inline,
            tables: Tables::Kept,
            has_failed: false,
            acknowledged_at_tick: 0,
            liveness: options.liveness,
            silence: Duration::ZERO,
        }
    }

    /// Gives back what an idle QP does not need, unless it is one of the thread's first.
    pub fn shrink(&mut self, slot: Slot, tables: Tables) {
        if slot >= ROOMY_SLOTS {
            self.sends.shrink();
            self.tables = tables;
        }
    }

    /// Whether it has tables that [`SendQp::tables`] does not show yet.
    #[inline]
    pub fn has_grown(&self) -> bool {
        matches!(self.tables, Tables::Small | Tables::GivenBack) && self.sends.has_tables()
    }

    /// Destroys the QP. Returns the id of its queues, and the buffers that were still posted.
    pub fn destroy(self) -> (usize, Vec<Buffer>) {
        (self.queues_id, self.sends.destroy())
    }

    #[inline]
    pub fn is_backed_up(&self) -> bool {
        self.sends.outstanding() >= self.backed_up_at
    }

    /// Whether a send can be posted by itself.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        !self.is_backed_up() && !self.sends.has_staged()
    }

    /// Makes the QP count as backed up, or as what it is.
    pub fn hold_frames(&mut self, is_held: bool) {
        self.backed_up_at = if is_held { 0 } else { self.data_depth };
    }

    /// Whether there is room to open a window and to send its offer.
    pub fn has_window_room(&self) -> bool {
        self.sends.room() >= u32::from(RENDEZVOUS_SLOTS) + 2
    }

    /// Whether a READ or a WRITE may follow `posted` others. The first few have slots of their own,
    /// and the rest leave some for frames.
    pub fn has_piece_room(&self, posted: usize) -> bool {
        match posted < RENDEZVOUS_SLOTS.into() {
            true => self.sends.room() > 0,
            false => !self.is_backed_up() && posted < self.data_depth as usize * 3 / 4,
        }
    }

    /// Whether a window may not open until more has completed. Soft-RoCE holds the closing of one
    /// back until all before it is acknowledged, so it is safe just after that, or after an opening.
    pub fn must_settle_first(&self) -> bool {
        self.repeats_openings
            && self.sends.outstanding() > 0
            && !self.sends.has_just_changed_window()
    }

    /// Whether a link may send one frame although the send QP is backed up or buffers are few. One that has
    /// nothing on its way may, so that busy links cannot keep an initiator or the buffers to themselves.
    #[cold]
    pub fn owes_turn(&self, sent_to: Option<u32>) -> bool {
        let awaits_nothing = self.sends.outstanding() == self.sends.unsignalled();
        let is_idle =
            awaits_nothing || sent_to.is_none_or(|position| self.sends.has_completed(position));
        is_idle
            && self.backed_up_at > 0
            && self.sends.room() > CONTROL_SENDS + u32::from(RENDEZVOUS_SLOTS)
    }

    /// Whether an update or a probe fits, leaving a slot for every RDMA READ that may be asked of us.
    pub fn has_control_room(&self) -> bool {
        self.sends.room() > RENDEZVOUS_SLOTS.into()
    }

    /// Sends the first `len` bytes of the last free buffer. Short ones leave at once; others
    /// take the buffer with them, and wait for [`flush`](Self::flush).
    #[inline(always)]
    pub fn send(&mut self, free_buffers: &mut Vec<Buffer>, len: usize, to: RemoteSrq) -> Sent {
        if len <= self.inline
            && let Some(buffer) = free_buffers.last()
        {
            if self.sends.holds_buffers() {
                self.sends.signal_staged();
            }
            return match self.sends.send_inline(&buffer[..len], &to) {
                Ok(()) => Sent::Inline,
                Err(_) => Sent::Refused,
            };
        }
        self.stage(free_buffers, len, to);
        Sent::Staged
    }

    fn stage(&mut self, free_buffers: &mut Vec<Buffer>, len: usize, to: RemoteSrq) {
        let buffer = free_buffers.pop().expect("a claim found a free buffer");
        self.sends.send(buffer, len, &to);
    }

    /// Posts what is staged. Fails if any post has. The buffers are everyone's, so the last is
    /// always signalled: none is left waiting for a completion that never comes.
    #[inline]
    pub fn flush(&mut self) -> verbus_verbs::Result<()> {
        self.sends.signal_staged();
        self.sends.flush()
    }
}

/// What became of a send.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sent {
    Inline,
    Staged,
    /// The device refused it, and [`SendQp::flush`] says why.
    Refused,
}
