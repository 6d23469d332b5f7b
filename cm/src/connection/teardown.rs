//! How connections end, and what ends them.
//!
//! Destroying a QP erases its completions, and with them receives of the shared SRQ. So the QP is
//! failed, the device says when it has taken its last receive, the caller empties the CQ and
//! releases the slot, and only then is the QP destroyed.

use std::time::Duration;

use verbus_verbs::AsyncEvent;

use super::event::{ManagerEvent, Slot};
use super::queues::{QueueSource, Queues};
use super::state::{CmConnection, ConnectionState, IdRole};
use super::table::ConnectionTable;
use crate::error::{Error, ErrorKind, Result, lost};
use crate::raw;

/// How long to wait for the last-WQE event, which some devices and all XRC QPs never send.
const LAST_RECEIVE_WAIT: Duration = Duration::from_millis(50);

impl<Q: QueueSource> ConnectionTable<Q> {
    pub fn end_on_error(&mut self, slot: Slot, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.end(slot, error);
        }
    }

    pub fn end(&mut self, slot: Slot, error: Error) {
        let Some(connection) = self.connections.get_mut(slot).filter(|it| !it.is_over()) else {
            return;
        };
        if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Unreachable) {
            connection.route.take().inspect(|route| route.invalidate());
        }
        let (role, client) = (connection.role, connection.peer.domain);
        let error = match error.kind() {
            ErrorKind::Unreachable if connection.is_handed_over => lost(error.to_string()),
            _ => error,
        };
        // An XRC target that is destroyed in the middle of a frame would not flush its receive.
        if connection.is_handed_over || role == IdRole::Target {
            // Disconnecting fails the QP too, but only on a connection that got far enough.
            if !connection.is_unplugged() {
                let _ = connection.id.disconnect();
            }
            let _ = connection.id.qp().map(|qp| qp.fail());
            connection.state = ConnectionState::Ending(error.clone());
            connection.deadline = Some(self.now + LAST_RECEIVE_WAIT);
            self.unsettled.insert(slot);
            self.has_left_initiator |= connection.initiator.is_some();
        } else {
            if connection.is_unfinished_dial() {
                let tag = connection.tag.clone();
                self.events
                    .push_back(ManagerEvent::DialFailed(tag, error.clone()));
            }
            self.remove(slot);
        }
        if role == IdRole::Initiator {
            self.end_all(|each| each.initiator == Some(slot), &error);
        } else if role == IdRole::Reverse && error.kind() == ErrorKind::TimedOut {
            // A target cannot send, so only a reverse connection finds that its client has vanished.
            self.end_all(
                |each| each.role == IdRole::Target && each.peer.domain == client,
                &error,
            );
        }
    }

    fn end_all(&mut self, wanted: impl Fn(&CmConnection<Q::Tag>) -> bool, error: &Error) {
        for slot in self.find(wanted) {
            self.end(slot, error.clone());
        }
    }

    /// Moves on the connections whose state has taken too long.
    pub fn expire(&mut self) {
        let now = self.now;
        let is_due = |each: &CmConnection<_>| each.deadline.is_some_and(|deadline| deadline <= now);
        self.unsettled.retain(|&slot| {
            let each = &self.connections[slot];
            each.deadline.or(each.half_open_since).is_some()
        });
        for slot in self.find_unsettled(is_due) {
            match self.connections.get(slot).filter(|each| is_due(each)) {
                Some(each) if each.is_over() => self.report_ended(slot),
                Some(each) => {
                    let message = format!(
                        "no answer within {:?}; check that the host is up and has RDMA",
                        each.config.timeout
                    );
                    self.end(slot, Error::new(ErrorKind::TimedOut, message));
                }
                None => {}
            }
        }
    }

    fn report_ended(&mut self, slot: Slot) {
        let connection = &mut self.connections[slot];
        if !connection.is_handed_over {
            return self.remove(slot);
        }
        connection.deadline = None;
        if let ConnectionState::Ending(error) =
            std::mem::replace(&mut connection.state, ConnectionState::Ended)
        {
            self.events.push_back(ManagerEvent::Ended(slot, error));
        }
    }

    pub fn release(&mut self, slot: Slot) {
        let connection = &self.connections[slot];
        if connection.is_unplugged() && !connection.has_failed_queues {
            return self.unplugged.push(slot);
        }
        self.remove(slot);
        self.events.push_back(ManagerEvent::Released(slot));
    }

    /// Releases the connections whose port is back, or gone for good.
    fn release_unplugged(&mut self) {
        for slot in std::mem::take(&mut self.unplugged) {
            self.release(slot);
        }
    }

    pub fn device_event(&mut self, name: &str, event: AsyncEvent) {
        let is_here = |each: &CmConnection<_>| {
            (each.queues()).is_some_and(|queues| queues.device().name() == name)
        };
        let has_qp = |each: &CmConnection<_>, number| {
            is_here(each) && each.id.qp().is_some_and(|qp| qp.number() == number)
        };
        match event {
            AsyncEvent::FirstData(qp) => {
                for slot in self.find_unsettled(|each| has_qp(each, qp)) {
                    self.confirm(slot);
                }
            }
            AsyncEvent::QpFailed(qp) => self.end_all(
                |each| has_qp(each, qp),
                &lost("the device reported an error on the connection"),
            ),
            AsyncEvent::LastReceive(qp) => {
                // A QP that is not ending has failed by itself, and the caller will say why.
                for slot in self.find_unsettled(|each| has_qp(each, qp) && each.is_over()) {
                    self.report_ended(slot);
                }
            }
            AsyncEvent::QueueFailed(address) => self.fail_queues(
                &|it| it.cq.as_raw().addr() == address || it.has_srq_at(address),
                &lost(format!("a shared queue on {name} failed")),
            ),
            AsyncEvent::SrqEmpty(address) => {
                let mut all = self
                    .connections
                    .iter()
                    .filter_map(|(_, each)| each.queues());
                if let Some(queues) = all.find(|it| it.has_srq_at(address)) {
                    let _ = queues.srq().map(|srq| srq.report_when_empty());
                    self.events
                        .push_back(ManagerEvent::ReceivesExhausted(queues.id));
                }
            }
            AsyncEvent::PortDown(port) => {
                self.routes.clear();
                self.end_all(
                    |each| is_here(each) && each.id.device_port() == port,
                    &lost(format!("port {port} of {name} lost its link")),
                );
            }
            AsyncEvent::PortUp(_) | AsyncEvent::PortChanged(_) => {
                self.routes.clear();
                self.release_unplugged();
            }
            AsyncEvent::DeviceFailed => self.lose_device(name),
        }
    }

    pub fn lose_device(&mut self, name: &str) {
        let error = lost(format!("the RDMA device {name} failed or was removed"));
        self.fail_queues(&|queues| queues.device().name() == name, &error);
        self.devices.forget(name);
        raw::close_removed_devices();
        self.routes.clear();
    }

    pub fn fail_queues(&mut self, has_failed: &dyn Fn(&Queues) -> bool, error: &Error) {
        self.source.discard(has_failed);
        for (_, each) in &mut self.connections {
            each.has_failed_queues |= each.queues().is_some_and(|queues| has_failed(queues));
        }
        self.end_all(|each| each.has_failed_queues, error);
        self.release_unplugged();
    }
}
