//! The life of links and send QPs, from the control thread's event to their release, and their timers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_verbs::CompletionBatch;

use super::{AliasedBox, Engine};
use crate::error::{Error, ErrorKind};
use crate::link::rc::channel::{Command, ControlEvent};
use crate::link::rc::state::LinkPhase;
use crate::link::{LinkEvent, LinkId};
use crate::stats::Counter;
use verbus_cm::Slot;
use verbus_cm::error::{failed, lost};

/// A send QP is looked at this many times in its `liveness`.
const TICKS: u32 = 8;
/// Ticks of silence before a probe, and before the peer counts as lost.
const PROBE_AFTER: u32 = 2;
const LOST_AFTER: u32 = 7;

/// A connection that is over, whose last completions may still be in the CQ.
pub(super) struct Teardown {
    slot: Slot,
    queues_id: usize,
    error: Error,
    /// After this many polls they have been seen, even if the CQ is never empty.
    polls_left: u32,
    has_been_polled: bool,
}

fn place<T>(table: &mut Vec<Option<T>>, index: usize) -> &mut Option<T> {
    if table.len() <= index {
        table.resize_with(index + 1, || None);
    }
    &mut table[index]
}

impl Engine {
    #[cold]
    pub fn read_inbox(&mut self, events: &mut Vec<LinkEvent>) -> usize {
        let count = self.inbox.len();
        for _ in 0..count {
            match self.inbox.take() {
                Some(event) => self.read(event, events),
                None => break,
            }
        }
        count
    }

    fn read(&mut self, event: ControlEvent, events: &mut Vec<LinkEvent>) {
        match event {
            ControlEvent::Queues(queues_id, queues) => {
                *place(&mut self.polled_queues, queues_id) = Some(queues.into())
            }
            ControlEvent::Retire(queues_id) => {
                let gone = self.polled_queues[queues_id].take();
                self.commands.send(Command::Discard(Box::new(gone)));
            }
            ControlEvent::ReceivesExhausted(queues_id) => {
                let links = self.links.iter().flatten();
                (links.filter(|link| link.queues_id == queues_id))
                    .for_each(|link| link.row.add(Counter::ReceiverNotReady, 1));
            }
            ControlEvent::SendQp(slot, send_qp) => {
                if let Some(queues) = place(&mut self.polled_queues, send_qp.queues_id) {
                    queues.add_send_qp(send_qp.sends.qp().number(), slot);
                }
                self.fit_ticks_to(send_qp.liveness);
                place(&mut self.links, slot);
                *place(&mut self.send_qps, slot) = Some(send_qp.into());
            }
            ControlEvent::Link(slot, link) => {
                self.fit_ticks_to(link.time_left);
                place(&mut self.send_qps, slot);
                let link = place(&mut self.links, slot).insert(link.into());
                if link.sends_first {
                    link.flow.send_first();
                    self.announce(slot, events);
                    self.queue_control(slot);
                }
                // Each link is on the list once, and once more while the list is gone through.
                self.control_pending.reserve(2 * self.links.len());
            }
            ControlEvent::Ended(slot, error) => self.begin_teardown(slot, error),
            ControlEvent::Buffers(queues_id, buffers) => {
                if let Some(queues) = &mut self.polled_queues[queues_id] {
                    queues.free_buffers.extend(buffers);
                }
            }
            ControlEvent::Copying(request_id, reason) => {
                events.push(LinkEvent::Copying(request_id, Box::new(reason)))
            }
            ControlEvent::DialFailed(request_id, error) => {
                events.push(LinkEvent::DialFailed(request_id, Box::new(error)))
            }
            ControlEvent::Warning(request_id, error) => {
                events.push(LinkEvent::Warning(request_id, Box::new(error)))
            }
        }
    }

    pub fn announce(&mut self, slot: Slot, events: &mut Vec<LinkEvent>) {
        let Some(link) = &mut self.links[slot] else {
            return;
        };
        if let LinkPhase::Pending(announcement) = link.enter(LinkPhase::Up) {
            events.push(LinkEvent::Up(slot as LinkId, announcement));
        }
        if self.send_qps[link.send_qp]
            .as_ref()
            .is_none_or(|send_qp| send_qp.has_failed)
        {
            link.open_send_qp = Slot::MAX;
        }
    }

    /// Stops sending on a send QP. Its links still deliver what has arrived.
    #[cold]
    pub fn fail_send_qp(&mut self, slot: Slot, error: Error) {
        if self.shut_send_qp(slot) {
            self.commands.send(Command::Disconnect(slot, error));
        }
    }

    /// Returns whether the send QP was open until now.
    fn shut_send_qp(&mut self, slot: Slot) -> bool {
        let Some(send_qp) = self.send_qps[slot]
            .as_mut()
            .filter(|send_qp| !send_qp.has_failed)
        else {
            return false;
        };
        send_qp.has_failed = true;
        // Only an initiator, which has no link in its slot, serves any other.
        let users = match self.links[slot] {
            Some(_) => slot..slot + 1,
            None => 0..self.links.len(),
        };
        let links = self.links[users].iter_mut().flatten();
        (links.filter(|link| link.open_send_qp == slot)).for_each(|link| link.shut(Some(send_qp)));
        true
    }

    #[cold]
    pub fn end_for_violation(&mut self, slot: Slot, error: Error) {
        if let Some(link) = &mut self.links[slot] {
            if matches!(link.phase, LinkPhase::Up) {
                link.enter(LinkPhase::Violated);
            }
            self.commands.send(Command::Disconnect(slot, error));
        }
    }

    pub fn close(&mut self, slot: Slot) {
        self.flush(slot);
        let Some(Some(link)) = self.links.get_mut(slot) else {
            return;
        };
        link.enter(LinkPhase::Closed);
        let error = Error::new(ErrorKind::Closed, "the link was closed");
        if link.has_ended {
            // Not at once: frames from this round's poll may still be released.
            self.begin_teardown(slot, error);
        } else {
            self.commands.send(Command::Disconnect(slot, error));
            self.stop_one_sided(slot);
        }
    }

    fn begin_teardown(&mut self, slot: Slot, error: Error) {
        let of_link = self.links[slot].as_ref().map(|link| link.queues_id);
        let Some(queues_id) = of_link.or(self.send_qps[slot]
            .as_ref()
            .map(|send_qp| send_qp.queues_id))
        else {
            return;
        };
        let depth = self.polled_queues[queues_id]
            .as_ref()
            .map_or(0, |queues| queues.cq.depth());
        let polls_left = depth / CompletionBatch::LEN as u32 + 2;
        self.teardowns.push(Teardown {
            slot,
            queues_id,
            error,
            polls_left,
            has_been_polled: false,
        });
    }

    /// Finishes the connections whose completions have all been seen. Call after polling the CQs.
    #[cold]
    pub fn finish_teardowns(&mut self, events: &mut Vec<LinkEvent>) -> usize {
        let mut teardowns = std::mem::take(&mut self.teardowns);
        let count = teardowns.len();
        teardowns.retain_mut(|teardown| {
            let is_empty = self.polled_queues[teardown.queues_id]
                .as_ref()
                .is_none_or(|queues| queues.was_emptied);
            teardown.polls_left -= 1;
            // The event may have been read after this round's poll began.
            let is_done = std::mem::replace(&mut teardown.has_been_polled, true) && is_empty
                || teardown.polls_left == 0;
            if is_done {
                self.finish(teardown.slot, teardown.error.clone(), events);
            }
            !is_done
        });
        self.teardowns = teardowns;
        count
    }

    fn finish(&mut self, slot: Slot, error: Error, events: &mut Vec<LinkEvent>) {
        self.shut_send_qp(slot);
        self.end_one_sided(slot);
        let Some(link) = &mut self.links[slot] else {
            return self.release_slot(slot);
        };
        let send_qp = self
            .send_qps
            .get(link.open_send_qp)
            .and_then(Option::as_deref);
        link.shut(send_qp);
        link.has_ended = true;
        match link.enter(LinkPhase::Down) {
            LinkPhase::Up | LinkPhase::Violated => {
                let error = if error.kind() == ErrorKind::TimedOut {
                    lost(error.to_string())
                } else {
                    error
                };
                return events.push(LinkEvent::Down(slot as LinkId, Box::new(error)));
            }
            LinkPhase::Pending(_) => events.extend(
                link.dial
                    .map(|request_id| LinkEvent::DialFailed(request_id, Box::new(error))),
            ),
            LinkPhase::Down | LinkPhase::Closed => {}
        }
        self.release_slot(slot);
    }

    /// Returns the slot's credits and receives to its queues, and the rest to the control thread.
    fn release_slot(&mut self, slot: Slot) {
        let (send_qp, mut link) = (
            self.send_qps[slot].take().map(AliasedBox::into_inner),
            self.links[slot].take().map(AliasedBox::into_inner),
        );
        if let Some(queues) = send_qp
            .as_ref()
            .and_then(|send_qp| self.polled_queues[send_qp.queues_id].as_mut())
        {
            queues.remove_send_qp(slot);
        }
        if let Some(link) = &mut link
            && let Some(queues) = &mut self.polled_queues[link.queues_id]
        {
            link.flow.close(&mut queues.credit_pool);
            queues.ended_connections = queues.ended_connections.saturating_add(1);
        }
        self.control_pending.retain(|other| *other != slot);
        self.commands
            .send(Command::Release(slot, Box::new((send_qp, link))));
        self.trim_windows();
    }

    #[cold]
    pub fn fail_queues(&mut self, queues_id: usize, error: verbus_verbs::Error) {
        if let Some(queues) = self.polled_queues[queues_id]
            .as_mut()
            .filter(|queues| !queues.has_failed)
        {
            queues.has_failed = true;
            self.commands.send(Command::QueuesFailed(
                Arc::clone(&queues.cq),
                lost(failed(error).to_string()),
            ));
        }
    }

    fn fit_ticks_to(&mut self, liveness: Duration) {
        self.liveness_max = self.liveness_max.max(liveness);
        if self
            .tick_interval
            .is_none_or(|interval| liveness / TICKS < interval)
        {
            (self.tick_interval, self.next_tick) = (Some(liveness / TICKS), None);
        }
    }

    #[inline]
    pub fn tick(&mut self, now: Instant) -> Option<Instant> {
        let interval = self.tick_interval?;
        if now >= *self.next_tick.get_or_insert(now + interval) {
            self.next_tick = Some(now + interval);
            self.run_tick(interval);
        }
        self.next_tick
    }

    /// Counts one interval however long it really was: if this process was frozen, that says
    /// nothing of its peers.
    #[cold]
    fn run_tick(&mut self, interval: Duration) {
        for slot in 0..self.send_qps.len() {
            let Some(send_qp) = self.send_qps[slot].as_deref_mut() else {
                continue;
            };
            let acknowledged_to = send_qp.sends.acknowledged_to();
            let is_quiet = std::mem::replace(&mut send_qp.acknowledged_at_tick, acknowledged_to)
                == acknowledged_to;
            if !is_quiet {
                send_qp.silence = Duration::ZERO;
            }
            send_qp.silence += interval;
            if send_qp.silence >= send_qp.liveness / TICKS * LOST_AFTER {
                let message = format!(
                    "the peer's host gave no answer within {:?}",
                    send_qp.liveness
                );
                self.fail_send_qp(slot, Error::new(ErrorKind::TimedOut, message));
            }
            self.tick_tables(slot, is_quiet);
        }
        (0..self.links.len()).for_each(|slot| _ = self.tick_link(slot, interval));
        for queues_id in 0..self.polled_queues.len() {
            let Some(queues) = &mut self.polled_queues[queues_id] else {
                continue;
            };
            queues.recover_lost(interval, 2 * self.liveness_max);
            if let Err(error) = queues.receives.flush() {
                self.fail_queues(queues_id, error);
            }
        }
        self.trim_windows();
        if self.send_qps.iter().all(Option::is_none) {
            (self.tick_interval, self.next_tick) = (None, None);
        }
    }

    fn tick_link(&mut self, slot: Slot, interval: Duration) -> Option<()> {
        let link = self.links[slot].as_deref_mut()?;
        if matches!(link.phase, LinkPhase::Pending(_)) && !link.time_left.is_zero() {
            link.time_left = link.time_left.saturating_sub(interval);
            if link.time_left.is_zero() {
                let error = Error::new(
                    ErrorKind::TimedOut,
                    "the peer connected and then sent nothing",
                );
                self.commands.send(Command::Disconnect(slot, error));
            }
        }
        let send_qp = self.send_qps.get(link.open_send_qp)?.as_ref()?;
        let is_quiet = send_qp.silence >= send_qp.liveness / TICKS * PROBE_AFTER;
        link.note_arrivals(send_qp);
        link.flow
            .tick(&self.polled_queues[link.queues_id].as_ref()?.credit_pool);
        self.send_control(slot);
        self.flush(slot);
        if is_quiet {
            self.probe(slot);
        }
        Some(())
    }
}
