//! Completions: frames that have arrived, and sends that have finished.

use verbus_mempool::Buffer;
use verbus_proto::rc::{HEADER_LEN, Header, Kind, Violation};
use verbus_verbs::{Completion, CompletionBatch, Status};

use super::Engine;
use crate::error::{Error, ErrorKind};
use crate::link::rc::channel::Command;
use crate::link::rc::state::{LinkPhase, ReceiveQp};
use crate::link::{Frame, LinkEvent, LinkId};
use crate::stats::Counter;
use verbus_cm::Slot;
use verbus_cm::error::lost;

impl Engine {
    /// Takes the result of polling a set of queues, and returns how many completions it has.
    #[inline(always)]
    pub fn complete(
        &mut self,
        queues_id: usize,
        polled: verbus_verbs::Result<&[Completion]>,
        events: &mut Vec<LinkEvent>,
    ) -> usize {
        let completions = polled.unwrap_or_default();
        if let Some(Some(queues)) = self.polled_queues.get_mut(queues_id) {
            queues.was_emptied = completions.len() < CompletionBatch::LEN;
        }
        if let Err(error) = polled {
            self.fail_queues(queues_id, error);
        }
        for completion in completions {
            if completion.is_receive() {
                self.received(queues_id, completion, events);
            } else {
                self.sent(queues_id, completion, events);
            }
        }
        completions.len()
    }

    #[inline]
    fn received(
        &mut self,
        queues_id: usize,
        completion: &Completion,
        events: &mut Vec<LinkEvent>,
    ) -> Option<()> {
        let buffer = self
            .polled_queues
            .get_mut(queues_id)?
            .as_mut()?
            .receives
            .complete(completion)?;
        let len = completion.byte_len();
        if completion.status() == Status::SUCCESS
            && len > HEADER_LEN
            && let Some(header) = buffer.first_chunk().copied().map(Header::from_bytes)
            && let Some(Some(link)) = self.links.get_mut(usize::from(header.link().slot))
            && link.fast_qp == ReceiveQp::new(queues_id, completion.qp_number())
            && link.flow.receive_plain(header)
        {
            link.row.add(Counter::FramesReceived, 1);
            let range = HEADER_LEN as u32..len as u32;
            events.push(LinkEvent::Frame(
                header.link().slot.into(),
                Frame { buffer, range },
            ));
        } else if let Some(buffer) = self.received_other(queues_id, completion, buffer, events) {
            self.polled_queues[queues_id].as_mut()?.repost(buffer);
        }
        Some(())
    }

    /// Handles any receive but a plain frame. Returns the buffer unless a frame keeps it.
    #[cold]
    fn received_other(
        &mut self,
        queues_id: usize,
        completion: &Completion,
        buffer: Buffer,
        events: &mut Vec<LinkEvent>,
    ) -> Option<Buffer> {
        let (receive_qp, status) = (
            ReceiveQp::new(queues_id, completion.qp_number()),
            completion.status(),
        );
        let bytes = buffer
            .get(..completion.byte_len())
            .filter(|_| status == Status::SUCCESS);
        let Some((header, body)) = bytes.and_then(<[u8]>::split_first_chunk) else {
            match status {
                // Posted to its failed QP again, it would only come straight back.
                Status::FLUSHED if !self.polled_queues[queues_id].as_ref()?.has_srq => return None,
                Status::FLUSHED => {}
                Status::SUCCESS => self.end_links_from(receive_qp, "a send with no header"),
                _ => self.end_links_from(
                    receive_qp,
                    format_args!("something that could not be received ({status})"),
                ),
            }
            return Some(buffer);
        };
        let header = Header::from_bytes(*header);
        let Some(slot) = self.find_link(header, receive_qp, events) else {
            return Some(buffer);
        };
        let (Some(link), Some(queues)) = (
            self.links[slot].as_deref_mut(),
            &mut self.polled_queues[queues_id],
        ) else {
            return Some(buffer);
        };
        let range = HEADER_LEN as u32..completion.byte_len() as u32;
        let kind = link.flow.receive(header, body, &mut queues.credit_pool);
        let offer = (kind == Ok(Kind::Rendezvous)).then(|| Self::check_offer(link.can_read, body));
        let mut unused = Some(buffer);
        let mut frame = || {
            unused.take().map(|buffer| Frame {
                buffer,
                range: range.clone(),
            })
        };
        match (kind, offer) {
            (Err(violation), _) | (_, Some(Err(violation))) => {
                self.end_for_broken_rule(slot, violation);
            }
            (Ok(Kind::Frame), _) if range.is_empty() => {
                self.end_for_broken_rule(slot, Violation("an empty frame"));
            }
            (Ok(Kind::Frame), _) => {
                link.row.add(Counter::FramesReceived, 1);
                events.push(LinkEvent::Frame(slot as LinkId, frame()?));
            }
            (_, Some(Ok(descriptor))) => {
                _ = self.take_descriptor(slot, descriptor, frame()?, events)
            }
            _ => {}
        }
        self.take_receipts(slot);
        self.queue_control(slot);
        unused
    }

    pub fn end_for_broken_rule(&mut self, slot: Slot, violation: Violation) {
        self.end_for_violation(slot, Error::new(ErrorKind::Protocol, violation.to_string()));
    }

    /// The link that a header names, if that is up and the send came through its QP.
    fn find_link(
        &mut self,
        header: Header,
        receive_qp: ReceiveQp,
        events: &mut Vec<LinkEvent>,
    ) -> Option<Slot> {
        // The link's event was sent before its peer could send, but may still be unread.
        if !self.inbox.is_empty() {
            self.read_inbox(events);
        }
        let slot = usize::from(header.link().slot);
        let link = self.links.get(slot).and_then(Option::as_ref);
        let Some(link) =
            link.filter(|link| link.name == header.link() && link.receive_qp == receive_qp)
        else {
            // An XRC initiator may still carry frames for a link that has gone.
            let is_own_qp = |engine: &Self, slot: &Slot| {
                engine.links[*slot]
                    .as_ref()
                    .is_some_and(|link| link.is_rc())
            };
            if let Some(slot) = self
                .links_from(receive_qp)
                .into_iter()
                .find(|slot| is_own_qp(self, slot))
            {
                self.end_for_broken_rule(slot, Violation("a frame for another link"));
            }
            return None;
        };
        if !matches!(link.phase, LinkPhase::Up | LinkPhase::Pending(_)) {
            return None;
        }
        if !link.is_confirmed {
            self.links[slot].as_mut()?.is_confirmed = true;
            self.commands.send(Command::Confirm(slot));
            // An XRC server's link is up already, and this only opens its fast path.
            self.announce(slot, events);
        }
        Some(slot)
    }

    fn links_from(&self, receive_qp: ReceiveQp) -> Vec<Slot> {
        let is_from = |slot: &Slot| {
            self.links[*slot]
                .as_ref()
                .is_some_and(|link| link.receive_qp == receive_qp)
        };
        (0..self.links.len()).filter(is_from).collect()
    }

    fn end_links_from(&mut self, receive_qp: ReceiveQp, what: impl std::fmt::Display) {
        for slot in self.links_from(receive_qp) {
            self.end_for_violation(
                slot,
                Error::new(ErrorKind::Protocol, format!("the peer sent {what}")),
            );
        }
    }

    #[inline]
    pub fn release(&mut self, slot: Slot, frame: Frame) -> Option<()> {
        let link = self.links.get_mut(slot)?.as_deref_mut()?;
        let queues = self.polled_queues.get_mut(link.queues_id)?.as_mut()?;
        queues.repost(frame.buffer);
        if link.flow.release(&mut queues.credit_pool) {
            self.queue_control(slot);
        }
        Some(())
    }

    #[inline(never)]
    fn sent(
        &mut self,
        queues_id: usize,
        completion: &Completion,
        events: &mut Vec<LinkEvent>,
    ) -> Option<()> {
        let queues = self.polled_queues[queues_id].as_deref_mut()?;
        let slot = queues.send_qp_of(completion.qp_number())?;
        let send_qp = self.send_qps[slot].as_mut()?;
        let status = completion.status();
        let link = self.links[slot].as_deref();
        let reader = link.and_then(|it| it.one_sided.as_deref());
        let is_ours = send_qp.sends.complete(completion, |position, buffer| {
            if let Some(reader) = reader.filter(|_| status == Status::SUCCESS) {
                reader.copy_out(position, &buffer);
            }
            queues.free_buffers.push(buffer);
        });
        let has_grown = send_qp.has_grown();
        if is_ours && status != Status::SUCCESS {
            self.send_failed(slot, status);
        } else if is_ours && reader.is_some() && !send_qp.has_failed {
            self.finish_one_sided(slot, events);
        }
        if has_grown {
            self.note_growth(slot);
        }
        Some(())
    }

    #[cold]
    fn send_failed(&mut self, send_qp: Slot, status: Status) {
        let error = match status {
            // Whatever failed the QP has a better reason, if it is still to come.
            Status::FLUSHED => lost("the connection was closed"),
            Status::NO_ANSWER => {
                Error::new(ErrorKind::TimedOut, "the peer's host stopped answering")
            }
            _ => lost(format!("the connection failed: {status}")),
        };
        if status == Status::RECEIVER_NOT_READY {
            let links = self
                .links
                .iter()
                .flatten()
                .filter(|link| link.open_send_qp == send_qp);
            links.for_each(|link| link.row.add(Counter::ReceiverNotReady, 1));
        }
        self.fail_send_qp(send_qp, error);
    }
}
