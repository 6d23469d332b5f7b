//! One path on which a session arrives, and whether it has started again.

use super::history::{Match, RECENT};
use super::run::Run;
use crate::packet::Packet;

/// More messages than a network reorders.
pub(super) const REORDER_MAX: u64 = 1024;
/// More nanoseconds than it does.
const DELAY_MAX: u64 = 1_000_000_000;

/// Lines lag one another, so only a step back within one line says anything.
pub(super) struct Line {
    pub run: u64,
    pub heard: u64,
    /// The number after its last packet.
    position: u64,
    /// The latest of the sender's times.
    sent: Option<u64>,
    /// A heartbeat went back to this number. The next message shows whether it was only stale.
    rewound_to: Option<u64>,
}

/// What a packet is to the run that its line has carried so far.
#[derive(Debug, Clone, Copy)]
pub(super) enum Relation {
    /// Part of it, whether new or repeated.
    Continues,
    /// Part of a new numbering, which began at this number.
    Restarts(u64),
    /// Part of another feed, which only shares the session's name.
    Diverges,
}

impl Line {
    pub fn new(run: u64) -> Self {
        Self {
            run,
            heard: 0,
            position: 0,
            sent: None,
            rewound_to: None,
        }
    }

    pub fn steps_back(&self, packet: &Packet<'_>) -> bool {
        packet.first < self.position
    }

    /// Whether the sender's clock, if there is one, shows that the packet is no copy.
    fn is_fresh(&self, packet: &Packet<'_>) -> Option<bool> {
        packet.sent.map(|sent| Some(sent) > self.sent)
    }

    pub fn relation(&self, packet: &Packet<'_>, run: &Run, now: u64) -> Relation {
        if packet.count == 0 || packet.first >= run.history.next {
            return Relation::Continues;
        }
        let found = run.compare(packet);
        if !self.steps_back(packet) {
            return if found == Match::Different {
                Relation::Diverges
            } else {
                Relation::Continues
            };
        }
        let (is_first, back) = (packet.first == 1, self.position - packet.first);
        let is_past_reordering = back > REORDER_MAX || now.saturating_sub(self.heard) > DELAY_MAX;
        let restarts = match (found, self.is_fresh(packet)) {
            (_, Some(false)) => false,
            (Match::Different, _) => true,
            _ if self.rewound_to.is_some() => true,
            (_, Some(true)) if is_first => true,
            (Match::Unknown, _) => back > RECENT || (is_first && is_past_reordering),
            _ => false,
        };
        match restarts {
            true => Relation::Restarts(self.rewound_to.unwrap_or(1).min(packet.first)),
            false => Relation::Continues,
        }
    }

    pub fn note(&mut self, packet: &Packet<'_>, now: u64) {
        if packet.count > 0 || !self.steps_back(packet) {
            (self.position, self.rewound_to) = (packet.end(), None);
        } else if self.is_fresh(packet).unwrap_or(packet.first == 1) {
            self.rewound_to.get_or_insert(packet.first);
        }
        (self.heard, self.sent) = (now, self.sent.max(packet.sent));
    }
}
