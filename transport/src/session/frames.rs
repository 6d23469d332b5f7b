//! Reading a connection's records on the application's thread.
//!
//! The frame being read is taken out of the network, so that a handler can send, and so that
//! the progress thread can work while a handler is slow.

use std::rc::Rc;

use verbus_proto::wire::record::{self, Record};

use crate::error::{Error, Result, protocol};
use crate::link::{FastPath, Frame};
use crate::session::network::backlog::Backlog;
use crate::session::reactor::Reactor;
use crate::stats::Row;

pub(super) struct Frames {
    pub reactor: Rc<Reactor>,
    pub connection: usize,
    /// Its range shrinks from the front as it is read.
    frame: Option<Frame>,
    /// Read while there is no frame.
    backlog: Backlog,
}

impl Frames {
    pub fn new(reactor: &Rc<Reactor>, connection: usize) -> Self {
        let mut network = reactor.network();
        let held = &network.connections[connection];
        let (link, has_link) = (held.link, held.has_link);
        if has_link {
            network.fabrics[link.fabric].fabric.admit(link.id, true);
        }
        Self {
            reactor: Rc::clone(reactor),
            connection,
            frame: None,
            backlog: Backlog::default(),
        }
    }

    /// The peer's counters.
    pub fn row(&self) -> Row {
        self.reactor.network().connections[self.connection]
            .row
            .clone()
    }

    /// The fast path of the connection's link.
    pub fn fast_path(&self) -> Option<FastPath> {
        let mut network = self.reactor.network();
        let held = &network.connections[self.connection];
        let link = held.has_link.then_some(held.link)?;
        network.fabrics[link.fabric].fabric.fast_path(link.id)
    }

    /// If all that has arrived has been read and given back, the network's epoch. Nothing more
    /// arrives while that lasts.
    pub fn dry_during(&self) -> Option<u64> {
        let network = self.reactor.network();
        let has_input = network.connections[self.connection].has_input();
        (self.frame.is_none() && self.backlog.is_empty() && !has_input).then(|| network.epoch())
    }

    /// The next record that has arrived. The error says why there will be no more.
    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<Record<'_>>> {
        let Some((bytes, at)) = self.unread()? else {
            return Ok(None);
        };
        let mut rest = &bytes[*at as usize..];
        let record = record::read(&mut rest).map_err(protocol)?;
        *at = (bytes.len() - rest.len()) as u32;
        Ok(Some(record))
    }

    /// Bytes that have records from the offset on, which the caller moves along.
    #[inline(always)]
    pub fn unread(&mut self) -> Result<Option<(&[u8], &mut u32)>> {
        while !self.has_bytes() {
            if !self.backlog.is_empty() {
                return Ok(Some(self.backlog.unread()));
            } else if !self.next_frame()? {
                return Ok(None);
            }
        }
        let frame = self.frame.as_mut();
        Ok(frame.map(|Frame { buffer, range }| (&buffer[..range.end as usize], &mut range.start)))
    }

    /// Whether the frame in hand has more records.
    #[inline]
    pub fn has_bytes(&self) -> bool {
        self.frame
            .as_ref()
            .is_some_and(|frame| !frame.range.is_empty())
    }

    fn next_frame(&mut self) -> Result<bool> {
        let mut network = self.reactor.network();
        if let Some(frame) = self.frame.take() {
            network.release(self.connection, frame);
        }
        if self.backlog.has_space() {
            network.free_backlog(self.connection, &mut self.backlog);
        }
        let connection = &mut network.connections[self.connection];
        connection.backlog.unread_since = None;
        connection.is_reading = !connection.backlog.is_empty() || !connection.inbox.is_empty();
        if !connection.backlog.is_empty() {
            self.backlog.refill(&mut connection.backlog);
            return Ok(true);
        }
        self.frame = connection.inbox.pop_front();
        match (&self.frame, &connection.down, &mut connection.service) {
            (Some(_), _, _) => Ok(true),
            (None, Some(cause), _) => Err(cause.clone()),
            (None, None, service) => {
                // Run dry, so a server stops looking here until it is told again.
                service.iter_mut().for_each(|(_, told)| *told = false);
                Ok(false)
            }
        }
    }

    /// Gives back a frame that has been read to its end, so that a pause holds no credit.
    #[inline]
    pub fn pause(&mut self) {
        if let Some(frame) = self.frame.take_if(|frame| frame.range.is_empty()) {
            let mut network = self.reactor.network();
            network.connections[self.connection].is_reading = false;
            network.release(self.connection, frame);
        } else if self.backlog.has_space() && self.backlog.is_empty() {
            let mut network = self.reactor.network();
            network.connections[self.connection].is_reading = false;
            network.free_backlog(self.connection, &mut self.backlog);
        }
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        self.has_bytes()
            || !self.backlog.is_empty()
            || self.reactor.network().connections[self.connection].has_input()
    }

    /// Gives back the frame in hand, before the connection is closed for `cause`.
    pub fn finish(&mut self, cause: Option<Error>) {
        let mut network = self.reactor.network();
        if let Some(frame) = self.frame.take() {
            network.release(self.connection, frame);
        }
        let presence = network.connections[self.connection].presence.take();
        presence
            .into_iter()
            .for_each(|mut presence| presence.cause = cause.clone());
    }
}
