//! Frames that a paused subscriber or client leaves unread.
//!
//! A link's window is counted in frames and may be only a few, whatever they hold. So those that
//! stay unread are copied out and given back. A reader's host then takes a ring's worth on every
//! fabric, its peer can close without waiting for it, and it hoards no shared receive buffers.

use std::time::{Duration, Instant};

use verbus_proto::memory;

use super::Network;
use crate::runtime::clock::earlier;

/// A reader that has taken no frame for this long has paused.
const PAUSE: Duration = Duration::from_millis(5);

/// Whole records, which come before everything in their connection's inbox.
#[derive(Default)]
pub struct Backlog {
    /// One of the spares, from a pause until it has been read. If there is none, it starts small and grows.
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
    /// Takes back the memory of a backlog that has been read. A small one would displace a better spare.
    #[cold]
    pub fn free_backlog(&mut self, key: usize, backlog: &mut Backlog) {
        let mut bytes = std::mem::take(backlog).bytes;
        if bytes.capacity() >= self.connections[key].limits.ring {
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
        for index in 0..self.readers.len() {
            let key = self.readers[index];
            while let connection = &mut self.connections[key]
                && let Some(frame) = connection.inbox.front()
                && connection.backlog.bytes.len() + frame.bytes().len() <= connection.limits.ring
            {
                let paused_at = *connection.backlog.unread_since.get_or_insert(now) + PAUSE;
                if now < paused_at {
                    due = earlier(due, Some(paused_at));
                    break;
                } else if self.move_to_backlog(key).is_none() {
                    break;
                }
                // The fabric may have a grant to send, so nobody may sleep yet.
                due = Some(now);
            }
        }
        due
    }

    /// Copies out the connection's oldest frame, and returns its length. Without the memory, frames
    /// stay in the link's window.
    pub fn move_to_backlog(&mut self, key: usize) -> Option<usize> {
        let connection = &mut self.connections[key];
        let frame = connection.inbox.front()?.bytes();
        let (bytes, len) = (&mut connection.backlog.bytes, frame.len());
        if bytes.capacity() == 0 {
            let suits = |spare: &Vec<u8>| spare.capacity() >= connection.limits.ring;
            *bytes = self.spares.backlogs.take(suits).unwrap_or_default();
        }
        if len > bytes.capacity() - bytes.len() {
            memory::reserve(bytes, (bytes.len() + len).next_power_of_two()).ok()?;
        }
        bytes.extend_from_slice(frame);
        let frame = connection.inbox.pop_front()?;
        self.release(key, frame);
        Some(len)
    }
}
