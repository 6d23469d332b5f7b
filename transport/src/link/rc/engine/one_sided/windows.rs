//! Opening and closing memory windows, in order with the link's frames.

use std::io;

use verbus_cm::Slot;
use verbus_mempool::user::Span;
use verbus_proto::rc::HEADER_LEN;
use verbus_verbs::{Registered, Remote, Rights, Window};

use crate::link::rc::engine::Engine;
use crate::link::rc::sizes::WINDOW_LEN_MAX;
use crate::link::rc::state::WindowStep;
use crate::stats::Counter;

/// The warning for a device that lacks something.
pub(super) fn lacks(what: std::fmt::Arguments<'_>) -> io::Error {
    io::Error::other(format!(
        "{what}; add `?bulk=off` to copy without this warning"
    ))
}

impl Engine {
    /// Makes sure that the link's queues have a spare window, or else warns.
    pub(super) fn prepare_window(&mut self, slot: Slot) -> Option<()> {
        let link = self.links[slot].as_deref_mut().filter(|it| it.can_bind)?;
        let queues = self.polled_queues[link.queues_id].as_deref_mut()?;
        if !queues.spare_windows.is_empty() {
            return Some(());
        }
        let made = Window::for_qp(&queues.pd, self.send_qps[slot].as_ref()?.sends.qp());
        let made = made.map(|window| queues.spare_windows.push(window));
        let made = made.map_err(|cause| {
            link.can_bind = cause.kind() == io::ErrorKind::OutOfMemory;
            let name = queues.pd.device().name();
            lacks(format_args!(
                "{name} has no usable type 2 memory windows ({cause})"
            ))
        });
        self.or_warn(slot, made)
    }

    pub(super) fn take_window(&mut self, slot: Slot) -> Option<Window> {
        self.prepare_window(slot)?;
        let queues_id = self.links[slot].as_ref()?.queues_id;
        self.polled_queues[queues_id].as_mut()?.spare_windows.pop()
    }

    /// A registration through which a window on `span` shows nothing else, or else a warning.
    pub(super) fn register_for_window(&mut self, slot: Slot, span: &Span) -> Option<Registered> {
        let link = self.links[slot].as_ref()?;
        let pd = &self.polled_queues[link.queues_id].as_ref()?.pd;
        let memory = match pd.device().is_soft_roce() {
            // It checks the bounds of the registration, and not those of the window.
            true => Registered::exactly(pd, span),
            false => Registered::new(pd, span),
        };
        self.or_warn(slot, memory)
    }

    pub fn expose(&mut self, slot: Slot, span: &Span, rights: Rights) -> Option<Remote> {
        if !self.has_one_sided(slot) || !(1..=WINDOW_LEN_MAX).contains(&span.len()) {
            return None;
        }
        self.prepare_window(slot)?;
        let memory = self.register_for_window(slot, span)?;
        let binding = self.take_window(slot)?.on(memory, rights);
        let remote = binding.remote();
        self.add_step(slot, WindowStep::Expose(binding));
        self.queue_control(slot);
        Some(remote)
    }

    /// If the link cannot send any more, its end closes the window instead.
    pub fn revoke(&mut self, slot: Slot, key: u32) {
        if self.has_one_sided(slot) {
            self.add_step(slot, WindowStep::Close(key));
            self.flush(slot);
        }
    }

    pub(super) fn add_step(&mut self, slot: Slot, step: WindowStep) -> Option<()> {
        self.links[slot].as_mut()?.one_sided().steps.push_back(step);
        self.advance_one_sided(slot)
    }

    /// Stages the steps that can go now, and returns whether that was all. Frames wait for the rest.
    pub(super) fn advance_windows(&mut self, slot: Slot) -> Option<bool> {
        loop {
            let link = self.links[slot].as_deref_mut()?;
            let send_qp = self.send_qps.get_mut(link.open_send_qp)?.as_deref_mut()?;
            let state = link.one_sided.as_deref_mut()?;
            send_qp.hold_frames(!state.steps.is_empty());
            let Some(step) = state.steps.front() else {
                return Some(true);
            };
            let has_buffer =
                !(self.polled_queues[link.queues_id].as_ref()?.free_buffers).is_empty();
            if !send_qp.has_window_room() || matches!(step, WindowStep::Offer(_)) && !has_buffer {
                return Some(false);
            }
            if !matches!(step, WindowStep::Close(_)) && send_qp.must_settle_first() {
                self.probe(slot);
                return Some(false);
            }
            match state.steps.pop_front()? {
                WindowStep::Close(key) => send_qp.sends.close_window(key),
                WindowStep::Expose(binding) => send_qp.sends.open_window(binding),
                WindowStep::Offer(binding) => {
                    state.offered.push_back(binding.remote().key);
                    send_qp.sends.open_window(binding);
                    let mut bytes = std::mem::take(&mut state.offer);
                    bytes[..HEADER_LEN].copy_from_slice(&link.flow.send_rendezvous().to_bytes());
                    link.row.add(Counter::FramesSent, 1);
                    self.send_small(slot, &bytes);
                    self.links[slot].as_mut()?.one_sided().offer = bytes;
                }
            }
        }
    }
}
