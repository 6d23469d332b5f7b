//! Frames that a paused subscriber or client leaves unread.
//!
//! A link's window is counted in frames and may be only a few, whatever they hold. So those that
//! stay unread are copied out and given back. A reader's host then takes a ring's worth on every
//! fabric, its peer can close without waiting for it, and it hoards no shared receive buffers.

use std::time::{Duration, Instant};

use super::Network;
use super::spares::new_backlog;
use crate::runtime::clock::earlier;

/// A reader that has taken no frame for this long has paused.
const PAUSE: Duration = Duration::from_millis(5);

/// Whole records, which come before everything in their connection's inbox.
#[derive(Default)]
pub struct Backlog {
    /// It never grows, and is one of the spares from a pause until it has been read.
    bytes: Vec<u8>,
    read: u32,
    /// When frames were first seen waiting, if none has been taken since.
    pub unread_since: Option<Instant>,
}

impl Backlog {
    /// Whether it has memory.
    #[inline]
    pub fn has_space(&self) -> bool {
        self.bytes.capacity() > 0
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.read as usize == self.bytes.len()
    }

    /// Takes all that `other` has. This one has no memory.
    #[cold]
    pub fn refill(&mut self, other: &mut Self) {
        std::mem::swap(&mut self.bytes, &mut other.bytes);
    }

    /// One that has just these records.
    pub fn holding(bytes: Vec<u8>) -> Self {
        Self {
            bytes,
            ..Self::default()
        }
    }

    /// The records, of which none has been read.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The records, and how many of their bytes have been read.
    #[inline(always)]
    pub fn unread(&mut self) -> (&[u8], &mut u32) {
        (&self.bytes, &mut self.read)
    }
}

impl Network {
    /// Takes back the memory of a backlog that has been read.
    #[cold]
    pub fn free_backlog(&mut self, backlog: &mut Backlog) {
        let mut bytes = std::mem::take(backlog).bytes;
        if bytes.capacity().is_power_of_two() {
            bytes.clear();
            self.spares.backlogs.put(bytes);
            self.expect_idle();
        }
    }

    /// Has the timers look after a connection, which `sends` requests or nothing.
    pub fn open_reader(&mut self, key: usize, sends: bool) {
        (self.spares).stock(self.connections[key].limits.ring, sends, true);
        self.readers.reserve(self.connections.len());
        self.list_reader(key);
    }

    #[inline]
    pub fn list_reader(&mut self, key: usize) {
        self.connections[key].reader = Some(self.readers.len() as u32);
        self.readers.push(key);
    }

    #[inline]
    pub fn unlist_reader(&mut self, key: usize) {
        if let Some(index) = self.connections[key].reader.take() {
            self.readers.swap_remove(index as usize);
            if let Some(&moved) = self.readers.get(index as usize) {
                self.connections[moved].reader = Some(index);
            }
        }
    }

    /// Copies out the frames of readers that have paused, and returns when to look again.
    pub fn relieve_paused_readers(&mut self, now: Instant) -> Option<Instant> {
        let mut due = None;
        for &key in &self.readers {
            let connection = &mut self.connections[key];
            let ring = connection.limits.ring;
            let (inbox, backlog) = (&mut connection.inbox, &mut connection.backlog);
            while let Some(frame) = inbox.front()
                && frame.bytes().len() <= ring - backlog.bytes.len()
            {
                let paused_at = *backlog.unread_since.get_or_insert(now) + PAUSE;
                if now < paused_at {
                    due = earlier(due, Some(paused_at));
                    break;
                }
                if !backlog.has_space() {
                    let spare = self.spares.backlogs.take(|it| it.capacity() == ring);
                    // Without the memory, frames stay in the link's window.
                    let Some(bytes) = spare.or_else(|| new_backlog(ring)) else {
                        break;
                    };
                    backlog.bytes = bytes;
                }
                backlog.bytes.extend_from_slice(frame.bytes());
                let (link, frame) = (connection.link, inbox.pop_front().expect("just seen"));
                self.fabrics[link.fabric].fabric.release(link.id, frame);
                // The fabric may have a grant to send, so nobody may sleep yet.
                due = Some(now);
            }
        }
        due
    }
}
