//! One unbroken numbering of a session's messages, put in order.

use std::collections::BTreeMap;
use std::ops::Range;

use super::history::{History, Match};
use crate::packet::{Messages, Packet, Session};
use crate::topics::{IexTopics, MoldTopics};
use crate::{Counts, Flow, Sink};

/// What holding a packet costs besides its bytes.
const HELD_OVERHEAD: usize = 128;

/// Where messages go.
pub(super) struct Output<'a, S> {
    pub sink: &'a mut S,
    pub counts: &'a mut Counts,
    pub iex: &'a mut IexTopics,
}

/// A packet that came after a hole. A heartbeat is held too, since it shows the hole.
struct Held {
    arrived: u64,
    count: u16,
    blocks: Vec<u8>,
}

pub(super) struct Run {
    pub session: Session,
    pub history: History,
    pub topics: MoldTopics,
    /// The run that took over when the sequence restarted.
    pub successor: Option<u64>,
    pub heard: u64,
    pub is_ended: bool,
    pub held_bytes: usize,
    held: BTreeMap<u64, Held>,
    /// When a message was last delivered. A hole that is being filled is given more time.
    advanced: u64,
}

impl Run {
    pub fn new(session: Session, start: u64) -> Self {
        Self {
            session,
            history: History::new(start),
            topics: MoldTopics::default(),
            successor: None,
            heard: 0,
            is_ended: false,
            held_bytes: 0,
            held: BTreeMap::new(),
            advanced: 0,
        }
    }

    /// How the packet's first message compares with the one of that number.
    pub fn compare(&self, packet: &Packet<'_>) -> Match {
        let first = packet.messages().next();
        first.map_or(Match::Unknown, |message| {
            self.history.compare(packet.first, message)
        })
    }

    /// The first missing numbers, and since when nothing has been done about them.
    pub fn hole(&self) -> Option<(Range<u64>, u64)> {
        let (first, held) = self.held.first_key_value()?;
        Some((self.history.next..*first, held.arrived.max(self.advanced)))
    }

    pub fn accept(
        &mut self,
        packet: &Packet<'_>,
        now: u64,
        out: &mut Output<'_, impl Sink>,
    ) -> Flow {
        self.heard = now;
        self.is_ended |= packet.ends_session;
        if packet.first > self.history.next {
            self.hold(packet, now, out.counts);
            return Ok(());
        }
        if packet.end() > self.history.next {
            self.advanced = now;
        }
        self.deliver(packet.first, packet.blocks, now, out)?;
        self.release(out)
    }

    #[cold]
    fn hold(&mut self, packet: &Packet<'_>, now: u64, counts: &mut Counts) {
        let held = self.held.entry(packet.first).or_insert_with(|| {
            self.held_bytes += HELD_OVERHEAD;
            Held {
                arrived: now,
                count: 0,
                blocks: Vec::new(),
            }
        });
        counts.duplicates += u64::from(held.count.min(packet.count));
        if packet.count > held.count {
            self.held_bytes = self.held_bytes - held.blocks.len() + packet.blocks.len();
            (held.count, held.blocks) = (packet.count, packet.blocks.into());
        }
    }

    /// Reports the first hole as a gap, and delivers what waited behind it.
    pub fn give_up(&mut self, out: &mut Output<'_, impl Sink>) -> Flow {
        if let Some((hole, _)) = self.hole() {
            self.history.lose(hole.end - hole.start);
            out.sink.gap(hole.end - hole.start)?;
        }
        self.release(out)
    }

    /// Gives up every hole.
    pub fn flush(&mut self, out: &mut Output<'_, impl Sink>) -> Flow {
        while !self.held.is_empty() {
            self.give_up(out)?;
        }
        Ok(())
    }

    fn release(&mut self, out: &mut Output<'_, impl Sink>) -> Flow {
        while let Some(entry) = self
            .held
            .first_entry()
            .filter(|it| *it.key() <= self.history.next)
        {
            let (first, held) = entry.remove_entry();
            self.held_bytes -= held.blocks.len() + HELD_OVERHEAD;
            self.deliver(first, &held.blocks, held.arrived, out)?;
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        first: u64,
        blocks: &[u8],
        time: u64,
        out: &mut Output<'_, impl Sink>,
    ) -> Flow {
        for (number, message) in (first..).zip(Messages::new(self.session, blocks)) {
            if number < self.history.next {
                let is_late = number < self.history.start
                    || self.history.compare(number, message) == Match::Lost;
                out.counts.late += u64::from(is_late);
                out.counts.duplicates += u64::from(!is_late);
                continue;
            }
            let (topic, is_unknown) = match &self.session {
                Session::Mold(name) => self.topics.topic(name, message, out.sink)?,
                Session::Iex(_) => out.iex.topic(message, out.sink)?,
            };
            out.counts.unknown += u64::from(is_unknown);
            self.history.deliver(message);
            out.sink.message(topic, time, message)?;
        }
        Ok(())
    }
}
