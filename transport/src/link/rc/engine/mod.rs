//! The polling thread's side of the fabric: it posts and polls, and never waits.

mod aliased_box;
mod fast_path;
mod lifecycle;
mod one_sided;
mod receive;
mod send;
mod tables;

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_cm::Slot;
use verbus_verbs::CompletionBatch;

pub use self::aliased_box::AliasedBox;
pub use self::fast_path::FastPath;
use super::channel::{Channel, Command, ControlEvent};
use super::state::{PolledQueues, RcLink, SendQp};
use crate::link::LinkEvent;

/// The result of the last poll of a CQ.
#[derive(Default)]
pub struct Polled {
    batch: CompletionBatch,
    /// A queues that a [`FastPath`] has just polled, and how many completions that left in the batch.
    early: Option<(usize, verbus_verbs::Result<usize>)>,
}

/// Everything that a completion can touch. Its methods are in this folder's files.
pub struct Engine {
    /// Both by slot, and of one length.
    links: Vec<Option<AliasedBox<RcLink>>>,
    send_qps: Vec<Option<AliasedBox<SendQp>>>,
    /// By queues.
    polled_queues: Vec<Option<AliasedBox<PolledQueues>>>,
    /// Links that may have control messages to send.
    control_pending: Vec<Slot>,
    /// The send QPs whose tables have grown most recently, oldest first.
    grown: VecDeque<Slot>,
    teardowns: Vec<lifecycle::Teardown>,
    /// `None` while there is nothing to watch.
    tick_interval: Option<Duration>,
    next_tick: Option<Instant>,
    liveness_max: Duration,
    pub inbox: Arc<Channel<ControlEvent>>,
    pub commands: Arc<Channel<Command>>,
}

impl Engine {
    pub fn new(inbox: Arc<Channel<ControlEvent>>, commands: Arc<Channel<Command>>) -> Self {
        Self {
            links: Vec::new(),
            send_qps: Vec::new(),
            polled_queues: Vec::new(),
            control_pending: Vec::new(),
            grown: VecDeque::new(),
            teardowns: Vec::new(),
            tick_interval: None,
            next_tick: None,
            liveness_max: Duration::ZERO,
            inbox,
            commands,
        }
    }

    #[inline(always)]
    pub fn poll(&mut self, polled: &mut Polled, events: &mut Vec<LinkEvent>) -> usize {
        let mut work = 0;
        if !self.inbox.is_empty() {
            work += self.read_inbox(events);
        }
        if !self.control_pending.is_empty() {
            self.send_pending_control();
        }
        let Polled { batch, early } = polled;
        // First, since the poll of any other queues overwrites the batch.
        let done = early.take().map(|(queues_id, count)| {
            work += self.complete(queues_id, count.map(|count| batch.first(count)), events);
            queues_id
        });
        for queues_id in 0..self.polled_queues.len() {
            if let Some(Some(queues)) = self.polled_queues.get_mut(queues_id) {
                queues.post_full_chain();
                if done != Some(queues_id) {
                    let polled = queues.cq.poll(batch);
                    work += self.complete(queues_id, polled, events);
                }
            }
        }
        if !self.teardowns.is_empty() {
            work += self.finish_teardowns(events);
        }
        work
    }

    /// A device's CQs share a descriptor, and idle ones stay armed, so a sleep costs no more system
    /// calls with many queues than with one.
    pub fn arm(&mut self, descriptors: &mut Vec<RawFd>) {
        let first = descriptors.len();
        for queues_id in 0..self.polled_queues.len() {
            let Some(queues) = &mut self.polled_queues[queues_id] else {
                continue;
            };
            let fd = queues.cq.fd();
            match (!queues.is_armed).then(|| queues.cq.arm()) {
                Some(Err(error)) => self.fail_queues(queues_id, error),
                _ => {
                    queues.is_armed = true;
                    if !descriptors[first..].contains(&fd) {
                        descriptors.push(fd);
                    }
                }
            }
        }
    }

    pub fn woken(&mut self) {
        let mut emptied = None;
        for queues_id in 0..self.polled_queues.len() {
            while let Some(queues) = &self.polled_queues[queues_id]
                && emptied != Some(queues.cq.fd())
            {
                let Some(cq) = queues.cq.take_any_notification() else {
                    emptied = Some(queues.cq.fd());
                    break;
                };
                let all = self.polled_queues.iter_mut().flatten();
                (all.filter(|it| it.cq.as_raw() == cq)).for_each(|it| it.is_armed = false);
            }
        }
    }
}
