//! Runs the connection manager for one fabric: passes it the engine's commands, and turns its
//! events into links.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use verbus_cm::{Manager, ManagerEvent, Slot};

use super::device_queues::QueueSets;
use crate::error::Result;
use crate::link::rc::channel::{Channel, Command, ControlEvent, LinkOrigin};
use crate::link::rc::state::{RcLink, SendQp, Tables};
use crate::link::{LINK_EVENTS_MAX, NewLink};
use crate::runtime::Runtime;
use crate::runtime::control::{Next, Task, Turn};
use crate::stats::Counters;

pub struct ControlTask {
    manager: Manager<QueueSets>,
    /// The QPs of released slots, until the manager has let go of them too.
    releasing: HashMap<Slot, SendQp>,
    counters: Counters,
    commands: Arc<Channel<Command>>,
    inbox: Arc<Channel<ControlEvent>>,
    is_watched: [bool; 2],
}

impl ControlTask {
    pub fn new(
        runtime: &Runtime,
        queues: QueueSets,
        commands: Arc<Channel<Command>>,
        inbox: Arc<Channel<ControlEvent>>,
    ) -> Result<Self> {
        Ok(Self {
            manager: Manager::new(queues, runtime.singleton())?,
            releasing: HashMap::new(),
            counters: runtime.counters.clone(),
            commands,
            inbox,
            is_watched: [false; 2],
        })
    }

    fn run_command(&mut self, command: Command) {
        let (manager, config) = (&mut self.manager, |it: &LinkOrigin| {
            it.address.cm_config().into()
        });
        match command {
            Command::Dial(service_id, origin) => {
                let to = origin.address.socket;
                manager.dial(to, service_id.to_bits(), config(&origin), origin);
            }
            Command::Accept(request, origin) => manager.accept(*request, config(&origin), origin),
            Command::Cancel(request_id) => manager.cancel(|it| it.request_id == request_id),
            Command::Warn(id, warning) => self.inbox.send(ControlEvent::Warning(id, warning)),
            Command::Confirm(slot) => manager.confirm(slot),
            Command::Discard(unwanted) => drop(unwanted),
            Command::Disconnect(slot, reason) => manager.disconnect(slot, reason),
            Command::Release(slot, parts) => {
                self.releasing.extend(parts.0.map(|qp| (slot, qp)));
                manager.release(slot);
            }
            Command::QueuesFailed(cq, reason) => manager.fail_queues(&cq, &reason),
        }
    }

    fn handle(&mut self, event: ManagerEvent<LinkOrigin>) -> Option<ControlEvent> {
        Some(match event {
            ManagerEvent::SendQp(slot, qp, queues, origin) => {
                if let Err(error) = self.manager.source().start_own(&queues, &qp) {
                    self.manager.disconnect(slot, error);
                }
                let mut qp = SendQp::new(qp, &queues, &origin.address.options);
                qp.shrink(slot, Tables::Small);
                ControlEvent::SendQp(slot, Box::new(qp))
            }
            ManagerEvent::Connected(slot, connected) => {
                let sizes = self.manager.source().sizes(&connected.queues);
                let announcement = Box::new(NewLink {
                    name: None,
                    request_id: connected.tag.request_id,
                    local: (connected.local).map_or_else(String::new, |local| local.to_string()),
                    remote: connected.remote.to_string(),
                    row: self.counters.row(),
                });
                let link = RcLink::new(
                    &connected,
                    &connected.tag.address.options,
                    &sizes,
                    announcement,
                );
                ControlEvent::Link(slot, Box::new(link))
            }
            ManagerEvent::Ended(slot, reason) => ControlEvent::Ended(slot, reason),
            ManagerEvent::Released(slot) => {
                let (queues_id, buffers) = self.releasing.remove(&slot)?.destroy();
                (!buffers.is_empty()).then_some(ControlEvent::Buffers(queues_id, buffers))?
            }
            ManagerEvent::ReceivesExhausted(id) => ControlEvent::ReceivesExhausted(id),
            ManagerEvent::DialFailed(origin, error) => {
                ControlEvent::DialFailed(origin.request_id, error)
            }
            // A flood of refused requests must not fill memory while nobody polls the fabric.
            ManagerEvent::Warning(..) if self.inbox.len() >= LINK_EVENTS_MAX => return None,
            ManagerEvent::Warning(origin, warning) => {
                ControlEvent::Warning(origin.request_id, warning)
            }
        })
    }
}

impl Task for ControlTask {
    fn run(&mut self, turn: &Turn<'_>) -> Next {
        self.commands.reader.clear();
        loop {
            if let Some(event) = self.manager.poll(Instant::now()) {
                self.handle(event)
                    .into_iter()
                    .for_each(|it| self.inbox.send(it));
            } else if let Some(command) = self.commands.take() {
                self.run_command(command);
            } else {
                break;
            }
        }
        self.manager.source().retire_closed();
        let [manager, commands] = &mut self.is_watched;
        let deadline = match turn.wait_for(&self.manager, manager, self.manager.deadline()) {
            Next::At(deadline) => Some(deadline),
            _ => None,
        };
        turn.wait_for(&*self.commands.reader, commands, deadline)
    }
}
