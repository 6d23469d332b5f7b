//! Frames and control messages on their way out.

use verbus_proto::rc::HEADER_LEN;

use super::{Engine, RcLink};
use crate::link::rc::state::Sent;
use crate::stats::Counter;
use verbus_cm::Slot;
use verbus_cm::error::{failed, lost};

impl Engine {
    /// Whether the link has a credit and a buffer, and is not backed up. An offer needs the
    /// buffer too, on a device that sends nothing inline.
    #[inline]
    pub fn may_send(&self, slot: Slot) -> Option<&RcLink> {
        let link = self.links.get(slot)?.as_deref()?;
        let send_qp = self.send_qps.get(link.open_send_qp)?.as_ref()?;
        let queues = self.polled_queues.get(link.queues_id)?.as_ref()?;
        let is_backed_up = send_qp.is_backed_up() || queues.free_buffers.len() < queues.free_low;
        let has_means = link.flow.credit() > 0 && !queues.free_buffers.is_empty();
        (has_means && (!is_backed_up || send_qp.owes_turn(link.sent_to))).then_some(link)
    }

    #[inline]
    pub fn claim(&mut self, slot: Slot) -> Option<&mut [u8]> {
        let link = self.may_send(slot)?;
        let (queues_id, frame_len) = (link.queues_id, link.frame_len);
        let buffer = self
            .polled_queues
            .get_mut(queues_id)?
            .as_mut()?
            .free_buffers
            .last_mut()?;
        buffer.get_mut(HEADER_LEN..frame_len)
    }

    #[inline]
    pub fn commit(&mut self, slot: Slot, len: usize) -> Option<()> {
        let link = self.links.get_mut(slot)?.as_mut()?;
        let send_qp = self.send_qps.get_mut(link.open_send_qp)?.as_mut()?;
        let free_buffers = &mut self
            .polled_queues
            .get_mut(link.queues_id)?
            .as_mut()?
            .free_buffers;
        *free_buffers.last_mut()?.first_chunk_mut()? = link.flow.send_frame().to_bytes();
        let sent = send_qp.send(free_buffers, HEADER_LEN + len, link.to);
        link.sent_to = Some(send_qp.sends.position());
        link.row.add(Counter::FramesSent, 1);
        match sent {
            Sent::Inline => link.row.add(Counter::InlineSends, 1),
            Sent::Staged => {}
            Sent::Refused => self.flush_send_qp(slot),
        }
        Some(())
    }

    #[inline]
    pub fn flush(&mut self, slot: Slot) -> Option<()> {
        let link = self.links.get(slot)?.as_ref()?;
        if self
            .send_qps
            .get(link.open_send_qp)?
            .as_ref()?
            .sends
            .has_staged()
        {
            self.flush_send_qp(slot);
        }
        Some(())
    }

    /// Flushes the link's send QP, and ends it if the device has refused a post.
    pub fn flush_send_qp(&mut self, slot: Slot) {
        let send_qp = self.links[slot]
            .as_ref()
            .map_or(Slot::MAX, |link| link.open_send_qp);
        if let Some(Err(error)) = self
            .send_qps
            .get_mut(send_qp)
            .and_then(Option::as_mut)
            .map(|send_qp| send_qp.flush())
        {
            self.fail_send_qp(send_qp, lost(failed(error).to_string()));
        }
    }

    /// Sends a header and its body at once. The queues has a free buffer, and the send QP room.
    pub fn send_small(&mut self, slot: Slot, bytes: &[u8]) -> Option<()> {
        let link = self.links[slot].as_ref()?;
        let send_qp = self.send_qps.get_mut(link.open_send_qp)?.as_mut()?;
        let free_buffers = &mut self.polled_queues[link.queues_id].as_mut()?.free_buffers;
        free_buffers.last_mut()?[..bytes.len()].copy_from_slice(bytes);
        send_qp.send(free_buffers, bytes.len(), link.to);
        self.flush_send_qp(slot);
        Some(())
    }

    /// Has the next poll send the link's control messages, unless a frame has made them needless by then.
    #[inline]
    pub fn queue_control(&mut self, slot: Slot) {
        if let Some(link) = self.links[slot]
            .as_mut()
            .filter(|link| !link.is_control_pending)
        {
            link.is_control_pending = true;
            self.control_pending.push(slot);
        }
    }

    #[inline(never)]
    pub fn send_pending_control(&mut self) {
        let count = self.control_pending.len();
        for index in 0..count {
            let slot = self.control_pending[index];
            if let Some(link) = &mut self.links[slot] {
                link.is_control_pending = false;
                self.send_control(slot);
                self.flush(slot);
            }
        }
        self.control_pending.drain(..count);
    }

    /// Sends whatever the link's flow control cannot leave for a frame, and stages one-sided work.
    pub fn send_control(&mut self, slot: Slot) -> Option<()> {
        self.send_updates(slot);
        self.advance_one_sided(slot)
    }

    fn send_updates(&mut self, slot: Slot) -> Option<()> {
        loop {
            let link = self.links[slot].as_mut()?;
            let send_qp = self.send_qps.get(link.open_send_qp)?.as_ref()?;
            if !send_qp.has_control_room()
                || self.polled_queues[link.queues_id]
                    .as_ref()?
                    .free_buffers
                    .is_empty()
            {
                // A completion is due, and the poll after it tries again.
                self.queue_control(slot);
                return None;
            }
            let control = link.flow.next_control()?;
            self.send_small(slot, control.bytes());
        }
    }

    /// Asks the peer's adapter for an answer, unless one is due anyway.
    pub fn probe(&mut self, slot: Slot) -> Option<()> {
        let link = self.links[slot].as_ref()?;
        let send_qp = self.send_qps.get_mut(link.open_send_qp)?.as_mut()?;
        if !send_qp.sends.awaits_acknowledgement() && send_qp.has_control_room() {
            send_qp.sends.probe(&link.to);
        }
        self.flush_send_qp(slot);
        Some(())
    }

    pub fn is_drained(&mut self, slot: Slot) -> bool {
        let Some(Some(link)) = self.links.get_mut(slot) else {
            return true;
        };
        if let Some(Some(send_qp)) = self.send_qps.get(link.open_send_qp) {
            link.note_arrivals(send_qp);
        }
        let has_arrived = link.sent_to.is_none() && !link.has_sent_fast;
        let is_fetched = link.flow.is_rendezvous_delivered()
            && (link.one_sided.as_ref()).is_none_or(|it| !it.has_unsent_offer());
        if !has_arrived {
            self.probe(slot);
        }
        has_arrived && is_fetched
    }
}
