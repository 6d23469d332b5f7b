//! Requests and replies that their link could not take at once.

use std::iter::once;
use std::time::Instant;

use verbus_mempool::user::Span;
use verbus_proto::memory::{self, OutOfMemory};
use verbus_proto::stream::cursor::Cursor;
use verbus_proto::stream::log::{INLINE_LEN_MAX, Log};
use verbus_proto::wire::bulk::HEAD_MAX;
use verbus_proto::wire::record::{self, Kind, Record, footprint};
use verbus_proto::wire::topic::{Filter, Topics};

use super::Network;
use super::backoff::ClaimBackoff;
use super::pump::{Body, pump};
use super::regions::{Stall, copy_regions};
use crate::link::{Fabric, LinkId};
use crate::state::receives::count_copy;
use crate::stats::Row;

/// A connection has one only while it is backed up.
pub struct Outbox {
    log: Log<Body>,
    cursor: Cursor<Body>,
    no_topics: Topics,
    backoff: ClaimBackoff,
    stall: Stall,
}

impl Outbox {
    pub fn new(capacity: usize) -> Result<Box<Self>, OutOfMemory> {
        memory::check(capacity)?;
        let log = Log::new(capacity, 0);
        Ok(Box::new(Self {
            cursor: Cursor::new(&log, 0, Filter::default()),
            log,
            no_topics: Topics::default(),
            backoff: ClaimBackoff::default(),
            stall: Stall::default(),
        }))
    }

    /// The records that the link has not had whole, each with the rest of its body if it is large.
    pub fn unsent(&self) -> impl Iterator<Item = (Record<'_>, Option<&Span>)> {
        let all = self.cursor.unsent(&self.log);
        all.map(|(record, body)| (record, body.map(|body| &*body.span)))
    }

    pub fn is_empty(&self) -> bool {
        self.cursor.is_caught_up(&self.log)
    }

    #[inline]
    fn has_room(&mut self, len: usize) -> bool {
        self.log.make_room(len, || self.cursor.at().position)
    }

    /// Sends what the link takes, and returns the number of frames.
    pub fn pump(&mut self, fabric: &mut dyn Fabric, link: LinkId, row: &Row) -> usize {
        let stream = (&self.log, &self.no_topics);
        let frames = pump(fabric, link, &mut self.cursor, stream, row);
        (self.backoff).note(!self.is_empty() && fabric.is_coalescing(link));
        if self.log.has_large() {
            // Nothing is sent twice, and the link keeps what it still needs.
            self.log.forget_large(self.cursor.at().position);
        }
        frames
    }
}

impl Network {
    /// Sends a request or a reply, or returns false if the connection has no room.
    #[inline]
    pub fn send<const N: usize>(
        &mut self,
        key: usize,
        kind: Kind,
        tag: u32,
        head: [u64; N],
        bytes: &[u8],
    ) -> bool {
        let (connection, head) = (&mut self.connections[key], head.map(u64::to_le_bytes));
        let (link, head, len) = (connection.link, head.as_flattened(), 8 * N + bytes.len());
        if len > INLINE_LEN_MAX {
            return self.send_copy(key, kind, tag, head, bytes);
        }
        let fabric = &mut *self.fabrics[link.fabric].fabric;
        if !connection.is_unsettled
            && let Some(frame) = fabric.claim(link.id, footprint(len))
            && frame.len() >= footprint(len)
        {
            let written = record::write(frame, kind, tag, head, bytes);
            fabric.commit(link.id, written);
            fabric.flush(link.id);
            return true;
        }
        let Ok(Some(outbox)) = self.outbox_for(key, len) else {
            return false;
        };
        outbox.log.append(kind, tag, len, |body| {
            body[..8 * N].copy_from_slice(head);
            record::copy_short(&mut body[8 * N..], bytes);
        });
        if !outbox.backoff.skips_claim(len) {
            self.push(key);
        }
        true
    }

    /// The same with a `header`, and then a `body` that is copied only if it is short.
    pub fn send_from<const N: usize>(
        &mut self,
        (key, kind, tag): (usize, Kind, u32),
        head: [u64; N],
        header: &[u8],
        body: &Span,
    ) -> bool {
        if self.connections[key].down.is_some() {
            // A reply goes nowhere, and a request may go elsewhere.
            return self.connections[key].service.is_some();
        }
        let mut start = [0; HEAD_MAX];
        start[..8 * N].copy_from_slice(head.map(u64::to_le_bytes).as_flattened());
        start[8 * N..][..header.len()].copy_from_slice(header);
        let start = &start[..8 * N + header.len()];
        let len = start.len() + body.len();
        // The application's memory is not ours to limit, and needs only the ring's room for its start.
        let outbox = self.connections[key].outbox.as_mut();
        let has_copies = outbox.is_some_and(|it| it.log.large_bodies().any(|it| !it.is_borrowed));
        let counted = match has_copies || body.memory().is_pooled() {
            true => len,
            false => len.min(INLINE_LEN_MAX),
        };
        let Ok(Some(outbox)) = self.outbox_for(key, counted) else {
            return false;
        };
        match len {
            ..=INLINE_LEN_MAX => outbox.log.append(kind, tag, len, |space| {
                space[..start.len()].copy_from_slice(start);
                space[start.len()..].copy_from_slice(body.bytes());
            }),
            _ => (outbox.log).append_large(kind, tag, start, Body::of(body.clone())),
        }
        self.push(key);
        true
    }

    #[inline(never)]
    fn send_copy(&mut self, key: usize, kind: Kind, tag: u32, head: &[u8], bytes: &[u8]) -> bool {
        let (connection, len) = (&mut self.connections[key], head.len() + bytes.len());
        let (recipients, limit) = ([connection.id, 0, 0], connection.limits.pool);
        if self.has_room(key, len)
            && let Ok(mut copy) = self.pool.take(bytes.len(), bytes.len(), recipients, limit)
            && let Ok(Some(outbox)) = self.outbox_for(key, len)
        {
            copy.copy_from_slice(bytes);
            (outbox.log).append_large(kind, tag, head, Body::of(copy.into_span()));
            count_copy(&self.connections[key].row, bytes.len());
            self.push(key);
            return true;
        }
        false
    }

    /// The connection's outbox, if it has room for a body of `len` bytes.
    #[inline]
    fn outbox_for(&mut self, key: usize, len: usize) -> Result<Option<&mut Outbox>, OutOfMemory> {
        let connection = &mut self.connections[key];
        if connection.outbox.is_none() {
            let ring = connection.limits.ring;
            let spare = self.spares.outboxes.take(|it| it.log.capacity() == ring);
            connection.outbox = Some(spare.map_or_else(|| Outbox::new(ring), Ok)?);
        }
        let outbox = connection.outbox.as_deref_mut();
        Ok(outbox.and_then(|outbox| outbox.has_room(len).then_some(outbox)))
    }

    /// Whether the connection takes a body of `len` bytes.
    pub fn has_room(&mut self, key: usize, len: usize) -> bool {
        let outbox = self.connections[key].outbox.as_deref_mut();
        outbox.is_none_or(|outbox| outbox.has_room(len))
    }

    /// Fails if it has room for that body, but there is no memory.
    pub fn check_memory(&mut self, key: usize, len: usize) -> Result<(), OutOfMemory> {
        let has_room = self.outbox_for(key, len)?.is_some();
        self.free_outbox(key);
        if has_room && len > INLINE_LEN_MAX {
            let limit = self.connections[key].limits.pool;
            self.pool
                .take(len, 0, verbus_mempool::large::NOBODY, limit)?;
        }
        Ok(())
    }

    /// Frees the regions of a connection that has stalled, and returns whether it has.
    #[inline]
    pub fn relieve_outbox(&mut self, key: usize) -> Option<()> {
        let connection = &mut self.connections[key];
        let outbox = connection.outbox.as_deref_mut()?;
        let due = outbox
            .stall
            .due(&mut outbox.log, once(&mut outbox.cursor))?;
        if Instant::now() < due {
            self.set_timer(due);
            return None;
        }
        let terms = ([connection.id, 0, 0], connection.limits.pool);
        copy_regions(&mut outbox.log, once(&mut outbox.cursor), &self.pool, terms);
        outbox.stall = Stall::default();
        Some(())
    }

    /// Frees the regions of a connection that is down. A client may take its requests back.
    pub fn vacate_outbox(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        connection.outbox.take_if(|_| connection.service.is_some());
        if let Some(outbox) = connection.outbox.as_deref_mut() {
            let terms = ([connection.id, 0, 0], connection.limits.pool);
            copy_regions(&mut outbox.log, once(&mut outbox.cursor), &self.pool, terms);
        }
    }

    /// Lets other connections have this one's outbox, if that is empty.
    #[inline]
    pub fn free_outbox(&mut self, key: usize) {
        if let Some(outbox) = self.connections[key].outbox.take_if(|it| it.is_empty()) {
            self.spares.outboxes.put(outbox);
            self.expect_idle();
        }
    }
}
