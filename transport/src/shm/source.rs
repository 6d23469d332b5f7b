//! One publisher's ring, as a source of a subscription.

use std::sync::Arc;
use std::time::Instant;

use verbus_mempool::ring::{self, Memory, Reader};
use verbus_proto::stream::decoder::{Bindings, Decoder};
use verbus_proto::stream::{ANNOUNCEMENT_LEN_MAX, Counted, Read, Source};
use verbus_proto::wire::record::{self, Kind, Malformed, Record};
use verbus_proto::wire::topic::{STAMP_LEN, Topic};

use super::backoff::ReaderBackoff;
use super::placing::Placing;
use super::ring_end::Gone;
use super::slots::Slot;
use crate::error::protocol;
use crate::runtime::wakeup::Wakeup;
use crate::state::peer::ConnectedPeer;
use crate::state::subscription::SourceCounters;
use crate::util::cold;

/// Bounds a run through a ring that has much to read and nothing wanted.
const STRETCHES_MAX: u32 = 64;

/// The most bytes of a ring that are fetched ahead of its turn.
const PREFETCHED_MAX: u64 = 4096;

pub(crate) struct RingSource {
    /// `None` until the writer admits us.
    reader: Option<Reader>,
    pub(super) gone: Gone,
    pub(super) memory: Memory,
    pub(super) slot: usize,
    /// The publisher's in our ready bitmap.
    ready_slot: Option<Arc<Slot>>,
    owed: Option<u64>,
    is_relay: bool,
    renamings: u64,
    has_ended: bool,
    writer: Wakeup,
    counters: SourceCounters,
    presence: ConnectedPeer,
    placing: Option<Placing>,
    backoff: ReaderBackoff,
    /// How many the current run has read. Not a local, which would take a register from its loop.
    stretches: u32,
    /// Where the reader was at the last prefetch.
    prefetched_at: u64,
}

/// What a publisher's acceptance gives a subscriber.
pub(super) struct RingGrant {
    pub memory: Memory,
    pub writer: Wakeup,
    pub slot: usize,
    pub ready_slot: Option<Arc<Slot>>,
    pub owed: Option<u64>,
    pub is_relay: bool,
    pub placing: Option<Placing>,
}

impl RingSource {
    pub(super) fn new(grant: RingGrant, presence: ConnectedPeer) -> Self {
        Self {
            reader: None,
            gone: Gone::default(),
            memory: grant.memory,
            slot: grant.slot,
            ready_slot: grant.ready_slot,
            owed: grant.owed,
            is_relay: grant.is_relay,
            renamings: 0,
            has_ended: false,
            writer: grant.writer,
            counters: SourceCounters::new(presence.node(), presence.row().clone()),
            presence,
            placing: grant.placing,
            backoff: ReaderBackoff::default(),
            stretches: 0,
            prefetched_at: 0,
        }
    }

    #[cold]
    fn start(&mut self, is_gone: bool) -> Read<'static> {
        let options = &self.counters.node.address.options;
        let admitted = Reader::admitted(&self.memory, self.slot, options.max_message, options.copy);
        let Some((mut reader, first)) = admitted else {
            return if is_gone {
                Read::Broken(None)
            } else {
                Read::Empty
            };
        };
        reader.allow_longer(ANNOUNCEMENT_LEN_MAX * usize::from(self.is_relay));
        reader.allow_longer(options.max_message + STAMP_LEN);
        if self.counters.node.address.asks_to_drop() {
            reader.allow_overtaking();
        }
        self.reader = Some(reader);
        let owed = self.owed.unwrap_or(first);
        Read::Start { owed, first }
    }
}

impl Source for RingSource {
    #[inline(always)]
    fn run(
        &mut self,
        Decoder { bindings, next, .. }: &mut Decoder,
        mut limit: usize,
        mut deliver: impl FnMut(&Topic, u64, &[u8]) -> bool,
    ) -> (usize, bool) {
        if self.backoff.is_on() && !self.gone.get() && self.backoff.holds(Instant::now) {
            return (0, true);
        }
        let mut left = limit;
        self.stretches = 0;
        while let Some(reader) = &mut self.reader {
            let (mut left_before, mut bytes_read) = (left, 0);
            let mut run = reader.run(next);
            while left > 0
                && let Some(found) = run.peek()
            {
                if let Some(topic) = bindings.wanted(found.topic) {
                    let (sequence, bytes) = (run.pass(&found), found.bytes);
                    (left, bytes_read) = (left - 1, bytes_read + bytes.len());
                    if !deliver(topic, sequence, bytes) {
                        // Otherwise the next line is computed, without a branch, for every message.
                        cold();
                        (limit, left_before, left) = (limit - left, left_before - left, 0);
                        break;
                    }
                } else if bindings.is_unwanted(found.topic) {
                    run.pass(&found);
                } else {
                    break;
                }
            }
            let ran_dry = run.is_dry();
            drop(run);
            if left < left_before {
                (self.counters.row).count_received(left_before - left, bytes_read);
            }
            if left == 0 {
                reader.prefetch();
            }
            let is_dry = ran_dry || (left > 0 && !reader.is_ready());
            let is_stretch_end = !is_dry && reader.must_publish();
            if (is_dry || is_stretch_end) && reader.publish(*next) {
                self.writer.wake();
            }
            if is_dry && !self.gone.get() {
                (self.backoff).caught_up(reader.position(), || reader.is_in_burst(), Instant::now);
                return (limit - left, true);
            } else if left == 0 || !is_stretch_end {
                break;
            }
            self.stretches += 1;
            if self.stretches == STRETCHES_MAX {
                return (limit - left, true);
            }
        }
        (limit - left, false)
    }

    #[inline]
    fn read(&mut self, bindings: &mut Bindings) -> Read<'_> {
        // First, since something may be committed between our look and the hang-up.
        let is_gone = self.gone.get();
        if self.reader.is_none() {
            return self.start(is_gone);
        }
        let is_over = is_gone || self.has_ended;
        let Some(reader) = (self.reader.as_mut()).filter(|it| !self.has_ended && it.is_ready())
        else {
            return if is_over {
                Read::Broken(None)
            } else {
                Read::Empty
            };
        };
        if let Some(id) = reader.next_topic().filter(|id| !bindings.knows(*id)) {
            look_up(&self.memory, reader, id, bindings);
        }
        let read = match self.placing.as_mut().filter(|it| it.is_used()) {
            Some(placing) => placing.read(reader, |large| {
                (bindings.payload_at(large.tag)).filter(|_| large.kind == Kind::MESSAGE)
            }),
            None => reader.read(),
        };
        match read {
            Ok(ring::Read::Record(record)) => {
                if record.kind == Kind::POSITION {
                    let renamings = self.memory.renamings();
                    if std::mem::replace(&mut self.renamings, renamings) != renamings {
                        bindings.clear();
                    }
                }
                self.has_ended = record.kind == Kind::END;
                Read::Record(record)
            }
            Ok(ring::Read::TooLarge(start, len)) => Read::TooLarge(start, len),
            // It has passed an announcement, or was overtaken and has moved on to a position record.
            Ok(ring::Read::Empty) => Read::Record(Record {
                kind: Kind::SKIP,
                tag: 0,
                body: &[],
            }),
            Err(fault) => Read::Broken(Some(fault)),
        }
    }

    #[inline]
    fn count(&mut self, counted: Counted) {
        self.counters.count(counted);
    }

    fn progress(&mut self, next: u64, has_ended: bool) {
        self.placing.iter_mut().for_each(Placing::settle);
        if let Some(reader) = &mut self.reader
            && (has_ended || reader.must_publish() || !reader.is_ready())
            && reader.publish(next)
        {
            self.writer.wake();
        }
    }

    #[inline]
    fn is_ready(&self) -> bool {
        let is_admitted = || self.memory.has_admitted(self.slot);
        // A look at the ring would defeat the back-off, and the next poll may end that.
        self.backoff.is_on()
            || self.gone.get()
            || self.has_ended
            || (self.reader.as_ref()).map_or_else(is_admitted, Reader::is_ready)
    }

    #[inline]
    fn prefetch(&mut self) {
        if let Some(reader) = &self.reader {
            // Its next turn is likely to bring as much as its last.
            let before = std::mem::replace(&mut self.prefetched_at, reader.position());
            reader.prefetch_run(reader.position().wrapping_sub(before).min(PREFETCHED_MAX));
        }
    }

    fn slot(&self) -> Option<usize> {
        self.ready_slot.as_ref().map(|slot| slot.0)
    }

    fn is_gone(&self) -> bool {
        self.gone.get()
    }

    fn close(mut self, has_ended: bool, fault: Option<Malformed>) {
        self.placing.iter_mut().for_each(Placing::settle);
        self.presence.cause = fault.map(protocol).or((!has_ended).then(Gone::error));
    }
}

/// Learns the name of the topic of the reader's next message. A faulty table leaves it unknown.
#[cold]
fn look_up(memory: &Memory, reader: &Reader, id: u32, bindings: &mut Bindings) {
    let bytes = memory.topic(id).filter(|_| !reader.is_behind());
    let record = record::read(&mut bytes.as_deref().unwrap_or_default());
    if let Some(record) = record.ok().filter(|record| record.tag == id) {
        let _ = bindings.bind(record);
    }
}
