//! The rendezvous protocol: the sender opens a window on a body and says where it is, and the
//! receiver fetches it by RDMA READ once its caller has said where it goes.

use verbus_cm::Slot;
use verbus_mempool::user::Span;
use verbus_proto::rc::{Descriptor, HEADER_LEN, RECEIVE_LEN_MIN, Violation};
use verbus_verbs::{Remote, Rights};

use super::windows::lacks;
use crate::link::rc::engine::Engine;
use crate::link::rc::sizes::WINDOW_LEN_MAX;
use crate::link::rc::state::{Job, Local, Purpose, WindowStep};
use crate::link::{Frame, LinkEvent, LinkId, OFFER_LEN_MAX};
use crate::stats::Counter;

const _: () = assert!(HEADER_LEN + Descriptor::LEN + OFFER_LEN_MAX <= RECEIVE_LEN_MIN);

impl Engine {
    pub fn can_offer(&mut self, slot: Slot, body: &Span) -> Option<()> {
        let link = self.links.get(slot)?.as_ref()?;
        if !(link.rendezvous_from.max(1)..=WINDOW_LEN_MAX).contains(&body.len()) {
            return None;
        }
        let device = self.polled_queues[link.queues_id].as_ref()?.pd.device();
        // The answer to a READ is a write there, and no peer may write to a message's memory.
        if device.is_iwarp() {
            let name = device.name();
            let reason = lacks(format_args!(
                "{name} speaks iWARP, on which verbus does not fetch them"
            ));
            self.links[slot].as_mut()?.rendezvous_from = usize::MAX;
            return self.or_warn(slot, Err(reason));
        }
        self.prepare_window(slot)?;
        self.register(slot, body).map(drop)
    }

    pub fn offer(&mut self, slot: Slot, record: &[u8], body: &Span) -> Option<()> {
        (self.may_send(slot)).filter(|link| link.flow.has_rendezvous_slot())?;
        // A buffer of the pool has nothing around the body that this peer may not see.
        let memory = match body.memory().is_pooled() {
            true => self.register(slot, body),
            false => self.register_for_window(slot, body),
        };
        let Some(memory) = memory else {
            // Or `can_offer` would go on saying yes.
            self.links[slot].as_mut()?.rendezvous_from = usize::MAX;
            self.queue_control(slot);
            return None;
        };
        let binding = self.take_window(slot)?.on(memory, Rights::READ);
        let (Remote { address, key }, len) = (binding.remote(), body.len() as u32);
        let bytes = &mut self.links[slot].as_mut()?.one_sided().offer;
        bytes.resize(HEADER_LEN, 0);
        bytes.extend_from_slice(&Descriptor { address, key, len }.to_bytes());
        bytes.extend_from_slice(record);
        self.add_step(slot, WindowStep::Offer(binding));
        Some(())
    }

    /// Closes the windows whose bodies have been fetched. The next offer takes the requests along.
    pub fn take_receipts(&mut self, slot: Slot) -> Option<()> {
        let link = self.links[slot].as_deref_mut()?;
        let state = link.one_sided.as_mut()?;
        let unfetched = usize::from(link.flow.rendezvous_unfetched());
        let fetched = state.offered.drain(..state.offered.len() - unfetched);
        state.steps.extend(fetched.map(WindowStep::Close));
        self.advance_one_sided(slot)
    }

    /// Checks a send that should be an offer, and returns its descriptor.
    pub fn check_offer(can_read: bool, body: &[u8]) -> Result<Descriptor, Violation> {
        if !can_read {
            return Err(Violation("an offer on a connection that allows no READs"));
        }
        let parts = body.split_at_checked(Descriptor::LEN);
        let parts = parts.filter(|(_, record)| (1..=OFFER_LEN_MAX).contains(&record.len()));
        (parts.and_then(|(descriptor, _)| Descriptor::parse(descriptor)))
            .filter(|descriptor| descriptor.len > 0)
            .ok_or(Violation("a malformed offer"))
    }

    /// Reports an offer. `frame` still starts with its descriptor.
    pub fn take_descriptor(
        &mut self,
        slot: Slot,
        descriptor: Descriptor,
        mut frame: Frame,
        events: &mut Vec<LinkEvent>,
    ) -> Option<()> {
        let link = self.links[slot].as_mut()?;
        link.one_sided().unanswered.push_back(descriptor);
        link.row.add(Counter::FramesReceived, 1);
        frame.range.start += Descriptor::LEN as u32;
        events.push(LinkEvent::Offer(slot as LinkId, frame));
        Some(())
    }

    pub fn take_offer(&mut self, slot: Slot, into: Option<Span>) -> Option<()> {
        if !self.has_one_sided(slot) {
            return None;
        }
        let state = self.links[slot].as_mut()?.one_sided();
        let Descriptor { address, key, len } = state.unanswered.pop_front()?;
        let local = match into {
            None => Local::Discarded,
            Some(span) if span.len() != len as usize => {
                self.end_for_broken_rule(slot, Violation("an offer with two lengths"));
                return None;
            }
            Some(span) => {
                (self.register(slot, &span)).map_or(Local::Copied(span), Local::Registered)
            }
        };
        let job = Job {
            purpose: Purpose::Fetch,
            local,
            remote: Remote { address, key },
            offset: 0,
        };
        self.add_job(slot, job);
        self.flush(slot)
    }
}
