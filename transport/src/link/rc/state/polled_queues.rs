//! The polling thread's half of the device queues: the CQ, the receives and the send buffers.

use std::sync::Arc;
use std::time::Duration;

use verbus_mempool::Buffer;
use verbus_proto::rc::CreditPool;
use verbus_verbs::{Cq, Pd, RecvQueue, Window};

use crate::link::rc::sizes::piece_len;
use verbus_cm::{Queues, Slot};
use verbus_proto::rc::sizes::REPOST_CHAIN;

/// Making a window is a slow command to an adapter, so this many are kept.
const SPARE_WINDOWS: usize = 16;

pub struct PolledQueues {
    pub cq: Arc<Cq>,
    pub receives: RecvQueue,
    pub credit_pool: CreditPool,
    /// Send buffers. The last is the one that is lent, and an inline send leaves it here.
    pub free_buffers: Vec<Buffer>,
    /// With fewer than this many, each link gets one at a time.
    pub free_low: usize,
    pub pd: Arc<Pd>,
    pub spare_windows: Vec<Window>,
    /// The longest READ or WRITE.
    pub piece_len: usize,
    /// QP numbers and their send QPs, sorted.
    send_qps: Vec<(u32, Slot)>,
    /// Whether the last poll left the CQ empty.
    pub was_emptied: bool,
    /// Whether the CQ has been armed, and its notification is yet to be taken.
    pub is_armed: bool,
    pub has_failed: bool,
    pub has_srq: bool,
    /// Connections that have ended, each of which may have lost a receive.
    pub ended_connections: u32,
    /// Adapters flush such a receive, and might still write to one that was taken for lost.
    loses_receives: bool,
    lost_below: u64,
    lost_for: Duration,
}

impl PolledQueues {
    pub fn new(
        queues: &Queues,
        receives: RecvQueue,
        free_buffers: Vec<Buffer>,
        shared_receives: u32,
    ) -> Self {
        Self {
            cq: Arc::clone(&queues.cq),
            pd: Arc::clone(&queues.pd),
            spare_windows: Vec::new(),
            piece_len: piece_len(queues.device()),
            receives,
            credit_pool: CreditPool::new(shared_receives),
            free_low: free_buffers.len() / 2,
            free_buffers,
            send_qps: Vec::new(),
            was_emptied: false,
            is_armed: false,
            has_failed: false,
            ended_connections: 0,
            has_srq: queues.srq().is_some(),
            loses_receives: queues.device().is_soft_roce(),
            lost_below: 0,
            lost_for: Duration::ZERO,
        }
    }

    /// Posts a receive again, with the next chain. Credits allow for the delay.
    #[inline]
    pub fn repost(&mut self, buffer: Buffer) {
        self.receives.receive(buffer);
        self.post_full_chain();
    }

    #[inline]
    pub fn post_full_chain(&mut self) {
        if self.receives.staged() >= REPOST_CHAIN {
            // The queue remembers a failure, and the next tick finds it.
            let _ = self.receives.flush();
        }
    }

    pub fn add_send_qp(&mut self, qp: u32, slot: Slot) {
        let place = self.send_qps.partition_point(|send_qp| send_qp.0 < qp);
        self.send_qps.insert(place, (qp, slot));
    }

    pub fn remove_send_qp(&mut self, slot: Slot) {
        self.send_qps.retain(|send_qp| send_qp.1 != slot);
    }

    /// The spare windows that are not worth keeping, if there are any.
    pub fn take_surplus_windows(&mut self) -> Option<Vec<Window>> {
        let kept = SPARE_WINDOWS * usize::from(!self.send_qps.is_empty());
        (self.spare_windows.len() > kept).then(|| self.spare_windows.split_off(kept))
    }

    #[inline]
    pub fn send_qp_of(&self, qp: u32) -> Option<Slot> {
        let place = self
            .send_qps
            .binary_search_by_key(&qp, |send_qp| send_qp.0)
            .ok()?;
        Some(self.send_qps[place].1)
    }

    /// Recovers receives that went down with a connection, in the middle of a message.
    /// `timeout` is longer than any live connection can spend on one message.
    pub fn recover_lost(&mut self, elapsed: Duration, timeout: Duration) {
        self.lost_for += elapsed;
        if !self.loses_receives
            || self.ended_connections == 0
            || self.lost_for < timeout
            || !self.was_emptied
        {
            return;
        }
        let mut lost = Vec::new();
        // SAFETY: the mark was taken at least `timeout` ago, and the CQ has been emptied.
        unsafe {
            self.receives
                .reclaim_lost(self.lost_below, |buffer| lost.push(buffer))
        };
        self.ended_connections = self.ended_connections.saturating_sub(lost.len() as u32);
        lost.into_iter().for_each(|buffer| self.repost(buffer));
        (self.lost_below, self.lost_for) = (self.receives.taken_mark(), Duration::ZERO);
    }
}
