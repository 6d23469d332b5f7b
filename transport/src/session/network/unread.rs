//! Getting past requests and replies that lie unread in front of gets and puts.
//!
//! They fill the link's window, and their reader may be waiting for a transfer behind them. So they
//! are moved to memory. Once they are more than a ring, the peer is asked to pause them.

use std::time::{Duration, Instant};

use super::Network;
use super::bulk::Urgency;
use super::connection::Connection;

/// What may be on its way when a peer is asked to pause: the kernel's buffers at both ends, or a
/// link's window. A peer that sends more stalls its own transfers.
const IN_TRANSIT_MAX: usize = 32 << 20;

/// While only the peer may be waiting, the reader has this long to make room by itself.
const READER_WAIT: Duration = Duration::from_millis(5);

/// A connection's part in that.
#[derive(Default)]
pub struct Unread {
    /// Whether the application has a remote. Otherwise a peer alone could have memory spent on it.
    pub is_wanted: bool,
    is_listed: bool,
    has_paused_peer: bool,
}

impl Connection {
    /// Whether the link may be holding something back until the reader acts.
    fn is_obstructed(&self) -> bool {
        !self.inbox.is_empty() || self.offers.as_ref().is_some_and(|it| it.has_unanswered())
    }

    fn unread_len(&self) -> usize {
        self.backlog.bytes().len() + self.offers.as_ref().map_or(0, |it| it.pooled_len())
    }
}

impl Network {
    /// Has the turns look at a connection that may have unread messages.
    #[inline]
    pub fn watch_unread(&mut self, key: usize) {
        if let Some(access) = &mut self.connections[key].access
            && access.unread.is_wanted
            && !std::mem::replace(&mut access.unread.is_listed, true)
        {
            self.obstructed.push(key);
        }
    }

    /// Clears the way on those connections, and returns how much that did.
    #[inline(never)]
    pub fn clear_unread(&mut self) -> usize {
        let (mut keys, mut work) = (std::mem::take(&mut self.obstructed), 0);
        keys.retain(|&key| {
            let is_listed = |it: &Connection| it.access.as_ref().map(|it| it.unread.is_listed);
            if self.connections.get(key).and_then(is_listed) != Some(true) {
                return false;
            }
            if self.must_spill(key) {
                work += self.spill(key);
            }
            work += self.pause_or_resume(key);
            let connection = &mut self.connections[key];
            let is_obstructed = connection.down.is_none() && connection.is_obstructed();
            let unread = &mut connection.access().unread;
            unread.is_listed = is_obstructed || unread.has_paused_peer;
            unread.is_listed
        });
        keys.append(&mut self.obstructed);
        self.obstructed = keys;
        work
    }

    fn must_spill(&mut self, key: usize) -> bool {
        let connection = &mut self.connections[key];
        if connection.down.is_some() || !connection.is_obstructed() {
            return false;
        } else if connection.access().machine.awaits_peer() {
            return true;
        }
        let now = Instant::now();
        let due = *connection.backlog.unread_since.get_or_insert(now) + READER_WAIT;
        if now < due {
            self.set_timer(due);
        }
        now >= due
    }

    fn spill(&mut self, key: usize) -> usize {
        let connection = &mut self.connections[key];
        let (link, len_max) = (connection.link, connection.limits.ring + IN_TRANSIT_MAX);
        let urgency = match connection.access().machine.awaits_peer() {
            true => Urgency::Application,
            false => Urgency::Peer,
        };
        let (mut work, mut len) = (0, connection.unread_len());
        // On a link with a device, frames pass an offer that is unanswered.
        let has_device = (self.fabrics[link.fabric].fabric.remote_memory(link.id)).is_some();
        if !has_device && len < len_max {
            work += self.answer_offers_of(key, urgency);
        }
        while len < len_max
            && let Some(moved) = self.move_to_backlog(key)
        {
            (work, len) = (work + 1, len + moved);
        }
        work
    }

    fn pause_or_resume(&mut self, key: usize) -> usize {
        let connection = &mut self.connections[key];
        let is_crowded =
            connection.down.is_none() && connection.unread_len() > connection.limits.ring;
        let access = connection.access();
        if std::mem::replace(&mut access.unread.has_paused_peer, is_crowded) == is_crowded {
            return 0;
        }
        access.machine.pause_peer(is_crowded);
        self.push(key);
        1
    }
}
