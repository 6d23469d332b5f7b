//! When to ask a re-request server, and for what. This reads no clock and touches no socket.

use crate::packet::{END_OF_SESSION, MOLD_HEADER_LEN, Session, mold_header};
use crate::sequence::Hole;

/// The nanoseconds before an unanswered request is repeated. They double up to the limit.
const RETRY_FIRST: u64 = 20_000_000;
const RETRY_MAX: u64 = 160_000_000;

/// Keeps one request in flight. A server answers each with one packet, however many messages were
/// asked for, so a long hole takes a request for each packet.
#[derive(Debug, Default)]
pub(super) struct Requests {
    /// How long the other line has to fill a new hole first.
    delay: u64,
    asked: Option<Asked>,
    /// Counts on whenever a server has not answered, so that the next one is tried.
    server: usize,
}

#[derive(Debug, Clone, Copy)]
struct Asked {
    session: Session,
    numbers: (u64, u64),
    again: u64,
    interval: u64,
}

impl Requests {
    pub fn new(delay: u64) -> Self {
        Self {
            delay,
            ..Self::default()
        }
    }

    fn unanswered(&self, hole: &Hole) -> Option<Asked> {
        self.asked
            .filter(|asked| asked.session == hole.session && asked.numbers.0 == hole.numbers.start)
    }

    /// When the next request for `hole` is due.
    pub fn due(&self, hole: &Hole) -> u64 {
        let is_partly_answered = self
            .asked
            .is_some_and(|asked| (asked.numbers.0..asked.numbers.1).contains(&hole.numbers.start));
        match self.unanswered(hole) {
            Some(asked) => asked.again,
            None if is_partly_answered => hole.since,
            None => hole.since + self.delay,
        }
    }

    /// The request to send now, if any, and the count from which to choose its server.
    pub fn poll(&mut self, hole: &Hole, now: u64) -> Option<([u8; MOLD_HEADER_LEN], usize)> {
        let (Session::Mold(name), true) = (hole.session, now >= self.due(hole)) else {
            return None;
        };
        let unanswered = self.unanswered(hole);
        let interval = unanswered.map_or(RETRY_FIRST, |asked| (asked.interval * 2).min(RETRY_MAX));
        self.server += usize::from(unanswered.is_some());
        let numbers = (hole.numbers.start, hole.numbers.end);
        self.asked = Some(Asked {
            session: hole.session,
            numbers,
            again: now + interval,
            interval,
        });
        let count = (numbers.1 - numbers.0).min(u64::from(END_OF_SESSION - 1));
        Some((mold_header(name, numbers.0, count as u16), self.server))
    }
}
