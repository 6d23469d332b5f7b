//! A link's READs, WRITEs and memory windows. It has this state only while it uses them.

use std::collections::VecDeque;

use verbus_mempool::user::Span;
use verbus_proto::rc::Descriptor;
use verbus_verbs::{Binding, Registered, Remote};

/// A change to a window that is yet to be posted.
pub enum WindowStep {
    Expose(Binding),
    /// Opens it, and sends [`OneSided::offer`].
    Offer(Binding),
    Close(u32),
}

/// What a job is for, which decides the event at its end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The body of an offer.
    Fetch,
    Get,
    Put,
}

/// This end of a job.
pub enum Local {
    Registered(Registered),
    /// It is read through send buffers.
    Copied(Span),
    Discarded,
}

/// A READ or a WRITE of any length.
pub struct Job {
    pub purpose: Purpose,
    pub local: Local,
    pub remote: Remote,
    /// The bytes of it that have been posted.
    pub offset: usize,
}

/// One request of a job.
pub struct Piece {
    pub position: u32,
    pub len: usize,
    pub purpose: Purpose,
    pub is_last: bool,
    /// Where its bytes belong, if they arrive in a send buffer.
    pub copy_to: Option<Span>,
}

/// Every queue is oldest first.
#[derive(Default)]
pub struct OneSided {
    pub steps: VecDeque<WindowStep>,
    /// The send of the one offer among the steps, whose header is still to be written.
    pub offer: Vec<u8>,
    /// The keys of the offers that the peer has yet to fetch.
    pub offered: VecDeque<u32>,
    /// The peer's offers that the caller has yet to answer.
    pub unanswered: VecDeque<Descriptor>,
    pub jobs: VecDeque<Job>,
    pub pieces: VecDeque<Piece>,
    /// The sum of their lengths.
    pub bytes_posted: usize,
    /// Whether it has been used since the last tick.
    pub is_recent: bool,
}

impl OneSided {
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
            && self.offered.is_empty()
            && self.unanswered.is_empty()
            && self.jobs.is_empty()
            && self.pieces.is_empty()
    }

    pub fn has_unsent_offer(&self) -> bool {
        (self.steps.iter()).any(|step| matches!(step, WindowStep::Offer(_)))
    }

    /// Copies what the request at `position` has read into a send buffer, if it did.
    pub fn copy_out(&self, position: u32, bytes: &[u8]) {
        let piece = self.pieces.iter().find(|it| it.position == position);
        if let Some(span) = piece.and_then(|it| it.copy_to.as_ref()) {
            span.write(0, &bytes[..span.len()]);
        }
    }
}
