//! What a benchmark's loop does when it has nothing to do.

use std::time::{Duration, Instant};

use verbus::Waitable;

use crate::address;
use crate::session::Session;
use crate::status::{Failure, Result};

/// Empty polls between a spinning loop's looks at the clock, its events and Ctrl-C.
const SPINS_PER_LOOK: u32 = 4096;

pub struct Idle<'a> {
    session: &'a Session,
    /// How many empty polls go by for each look.
    stride: u32,
    spins: u32,
    /// The first look since the last work.
    since: Option<Instant>,
    /// The service that must keep its peer, once it has heard from one.
    service: Option<&'static str>,
}

impl<'a> Idle<'a> {
    pub fn new(session: &'a Session, address: &str) -> Self {
        let spins =
            address::option(address, "wait").is_some_and(|w| w.eq_ignore_ascii_case("spin"));
        Self {
            session,
            stride: if spins { SPINS_PER_LOOK } else { 1 },
            spins: 0,
            since: None,
            service: None,
        }
    }

    /// Makes waiting fail once `service` has had a peer and has none.
    pub fn needs_peer_of(&mut self, service: &'static str) {
        self.service = Some(service);
    }

    fn has_lost_peer(&self) -> bool {
        let mut rows = self.session.node.stats();
        rows.retain(|row| Some(row.name.as_str()) == self.service);
        matches!(&rows[..], [own] if own.messages_received > 0)
    }

    #[inline(always)]
    pub fn worked(&mut self) {
        (self.spins, self.since) = (0, None);
    }

    /// Waits for `handles` as `--wait` says, for no longer than `limit`.
    #[inline(always)]
    pub fn wait(&mut self, handles: &[&dyn Waitable], limit: Duration) -> Result<()> {
        self.spins += 1;
        if self.spins < self.stride {
            return Ok(());
        }
        self.look(handles, limit)
    }

    #[cold]
    fn look(&mut self, handles: &[&dyn Waitable], limit: Duration) -> Result<()> {
        self.spins = 0;
        let since = *self.since.get_or_insert_with(Instant::now);
        let left = self.session.time_left(since, || "the other end".into())?;
        let mut has_news = false;
        self.session.attend_with(|_| has_news = true)?;
        if has_news && self.has_lost_peer() {
            return Err(self.fail(LOST_PEER));
        } else if self.stride == 1 {
            self.session.pause(handles, left.min(limit));
        }
        Ok(())
    }

    /// Words a failure of the run.
    #[cold]
    pub fn fail(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::new(format!("{}: {cause}", self.session.node.address()))
    }
}

pub const LOST_PEER: &str = "the other end was lost before the benchmark was over";
pub const DAMAGED: &str = "a message arrived with other bytes than were sent";
