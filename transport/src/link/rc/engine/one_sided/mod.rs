//! What moves by RDMA READ and WRITE: the bodies of offers, and gets and puts.
//!
//! All are between spans where they lie. A peer reaches a span only through a memory window, which
//! works for its link alone.
//!
//! | Module | Has |
//! |---|---|
//! | `rendezvous` | Offers, from both ends |
//! | `windows` | Opening and closing windows, for offers and for exposures |
//! | `jobs` | READs and WRITEs, in pieces |

mod jobs;
mod rendezvous;
mod windows;

use std::io;

use verbus_cm::Slot;
use verbus_mempool::user::Span;
use verbus_verbs::Registered;

use super::Engine;
use crate::error::{Error, ErrorKind};
use crate::link::rc::channel::{Command, ControlEvent};
use crate::util::log;

impl Engine {
    /// Whether the link can send, and both its ends allow READs and WRITEs.
    pub fn has_one_sided(&self, slot: Slot) -> bool {
        let link = self.links.get(slot).and_then(Option::as_deref);
        link.is_some_and(|link| link.can_read && link.open_send_qp != Slot::MAX)
    }

    /// The span with its registration on the link's device, or else a warning.
    pub fn register(&mut self, slot: Slot, span: &Span) -> Option<Registered> {
        let link = self.links[slot].as_ref()?;
        let pd = &self.polled_queues[link.queues_id].as_ref()?.pd;
        self.or_warn(slot, Registered::new(pd, span))
    }

    /// Reports, once for each link, why it has to copy.
    fn or_warn<T>(&mut self, slot: Slot, outcome: io::Result<T>) -> Option<T> {
        if let Err(reason) = &outcome
            && let Some(request_id) = self.links[slot].as_mut()?.unwarned.take()
        {
            log!(info, target: "verbus_transport::rdma", %reason, "large messages are copied");
            let message = format!("large messages are copied, not read in place: {reason}");
            let warning = Error::new(ErrorKind::Unsupported, message);
            self.inbox.send(ControlEvent::Copying(request_id, warning));
        }
        outcome.ok()
    }

    /// Stages what there is room for. The next poll flushes it, and tries the rest again.
    pub fn advance_one_sided(&mut self, slot: Slot) -> Option<()> {
        self.links[slot].as_ref()?.one_sided.as_ref()?;
        if self.advance_windows(slot)? {
            self.advance_jobs(slot)?;
        } else {
            self.queue_control(slot);
        }
        Some(())
    }

    /// Keeps the device and the peer off the link's spans from now on, if it has any.
    pub fn stop_one_sided(&mut self, slot: Slot) -> Option<()> {
        self.links[slot].as_mut()?.one_sided = None;
        let sends = &self.send_qps[slot].as_ref()?.sends;
        if sends.holds_spans() {
            // If this fails, so has the device.
            let _ = sends.qp().fail();
        }
        Some(())
    }

    /// Drops the spans of a connection that the device has finished with.
    pub fn end_one_sided(&mut self, slot: Slot) -> Option<()> {
        self.links[slot].as_mut()?.one_sided = None;
        self.send_qps[slot].as_mut()?.sends.destroy_windows();
        Some(())
    }

    /// Has the control thread destroy the windows that a burst has left over.
    pub fn trim_windows(&mut self) {
        for queues in self.polled_queues.iter_mut().flatten() {
            if let Some(unwanted) = queues.take_surplus_windows() {
                self.commands.send(Command::Discard(Box::new(unwanted)));
            }
        }
    }
}
