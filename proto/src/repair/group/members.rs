//! The receivers that a sender knows of.

use std::collections::BTreeMap;

use crate::repair::Nanos;
use crate::repair::packet::Status;
use crate::repair::timers::Silence;

/// Receivers beyond this many are served, but not counted or waited for.
const MEMBERS_MAX: usize = 1 << 16;

/// A change in who is listening. Receivers are named by their random ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Membership {
    /// The next frame will reach it, or be reported to it as lost.
    Joined(u64),
    /// It said that it was going.
    Left(u64),
    /// It was silent for the liveness time.
    Lost(u64),
}

#[derive(Debug, Default)]
struct Member {
    received: u64,
    limit: u64,
    /// As in its last report.
    position: u64,
    has_skipped: bool,
    silence: Silence,
    /// It is remembered for a while, so that a late report does not bring it back.
    has_left: bool,
}

#[derive(Debug, Default)]
pub struct Members {
    by_id: BTreeMap<u64, Member>,
    present: u64,
    /// The least `received` and `limit` when they were last worked out.
    slowest: Option<(u64, u64)>,
    has_moved: bool,
}

impl Members {
    pub fn count(&self) -> u64 {
        self.present
    }

    /// Takes a report whose `received` and `limit` count from 0.
    pub fn report(&mut self, status: Status) -> Option<Membership> {
        let Status {
            member: id,
            received,
            limit,
            is_leaving,
            ..
        } = status;
        let is_new = !self.by_id.contains_key(&id);
        if is_new && (is_leaving || self.by_id.len() == MEMBERS_MAX) {
            return None;
        }
        let member = Some(self.by_id.entry(id).or_default()).filter(|member| !member.has_left)?;
        member.silence.heard();
        (member.received, member.limit) = (member.received.max(received), member.limit.max(limit));
        (member.position, member.has_skipped) = (status.position, status.has_skipped);
        member.has_left = is_leaving;
        self.has_moved = true;
        if is_new {
            let (least_received, least_limit) = self.slowest.unwrap_or((received, limit));
            self.slowest = Some((least_received.min(received), least_limit.min(limit)));
            self.present += 1;
            return Some(Membership::Joined(id));
        }
        self.present -= u64::from(is_leaving);
        is_leaving.then_some(Membership::Left(id))
    }

    /// Counts `time` towards each one's silence, and drops those that have had too much.
    pub fn check(&mut self, time: Nanos, liveness: Nanos, mut changed: impl FnMut(Membership)) {
        self.by_id.retain(|id, member| {
            let is_alive = member.silence.check(time) < liveness;
            if !is_alive && !member.has_left {
                (self.present, self.has_moved) = (self.present - 1, true);
                changed(Membership::Lost(*id));
            }
            is_alive
        });
    }

    /// The least `received` and the least `limit`, or something lower.
    #[inline]
    pub fn slowest(&self) -> (u64, u64) {
        self.slowest.unwrap_or((u64::MAX, u64::MAX))
    }

    /// Makes `slowest` exact, and returns whether that may have changed it.
    pub fn refresh(&mut self) -> bool {
        if self.has_moved {
            let progress = self.each().map(|member| (member.received, member.limit));
            self.slowest = progress.reduce(|a, b| (a.0.min(b.0), a.1.min(b.1)));
        }
        std::mem::take(&mut self.has_moved)
    }

    /// Whether each has everything before `number`, or has been silent for `patience`.
    pub fn all_have(&self, number: u64, patience: Nanos) -> bool {
        self.each()
            .all(|member| member.received >= number || member.silence.length >= patience)
    }

    /// The packet that follows what a member has, unless it has skipped some, and a message near there.
    pub fn place_of(&self, id: u64) -> Option<(Option<u64>, u64)> {
        let member = self.by_id.get(&id)?;
        Some((
            (!member.has_skipped).then_some(member.received),
            member.position,
        ))
    }

    fn each(&self) -> impl Iterator<Item = &Member> {
        self.by_id.values().filter(|member| !member.has_left)
    }
}
