//! The two applications: one that publishes through the real log and packer, and one that decodes
//! frames and checks every message.

use std::collections::VecDeque;

use fastrand::Rng;
use verbus_proto::stream::cursor::Cursor;
use verbus_proto::stream::decoder::{Decoder, Delivery};
use verbus_proto::stream::log::Log;
use verbus_proto::time::{MICROSECOND, MILLISECOND, NEVER, Nanos};
use verbus_proto::wire::record::{self, Kind};
use verbus_proto::wire::sequence::{distance, is_before};
use verbus_proto::wire::topic::{Filter, Topic, Topics};

use crate::network::Network;

/// What a stream will say. Both ends can work out each message from its number.
#[derive(Debug, Clone, Copy)]
pub struct Script {
    pub id: u64,
    pub first: u64,
    pub count: u64,
}

impl Script {
    /// A message's topic and length. New topics keep appearing, and a few messages span packets.
    fn message(&self, index: u64) -> (u64, usize) {
        let mut rng = Rng::with_seed(self.id ^ index);
        let len_max = match rng.u8(..100) {
            0 => 12_000,
            1..8 => 1500,
            _ => 80,
        };
        (rng.u64(..=index / 4), rng.usize(..len_max))
    }

    fn topic(number: u64) -> String {
        format!("market.data.{number}")
    }
}

/// Publishes a script in bursts, and never drops a message itself.
pub struct TrafficSource {
    pub script: Script,
    log: Log,
    topics: Topics,
    cursor: Cursor,
    numbers_every_frame: bool,
    published: u64,
    has_ended: bool,
    pause_max: Nanos,
    /// When it next publishes.
    pub due: Nanos,
}

impl TrafficSource {
    /// Spreads the script over about `duration`.
    pub fn new(script: Script, duration: Nanos, numbers_every_frame: bool) -> Self {
        let log = Log::new(64 << 10, script.first);
        let mut source = Self {
            script,
            cursor: Cursor::new(&log, script.first, Filter::default()),
            log,
            topics: Topics::default(),
            numbers_every_frame,
            published: 0,
            has_ended: false,
            pause_max: 12 * duration / script.count,
            due: 0,
        };
        source.rewind(script.first);
        source
    }

    /// Starts over for a new link, whose subscriber expects message `next`.
    pub fn rewind(&mut self, next: u64) {
        let cursor = Cursor::new(&self.log, next, Filter::new([">"]));
        self.cursor = if self.numbers_every_frame {
            cursor.numbering_every_frame()
        } else {
            cursor
        };
    }

    /// Publishes a burst if one is due. Once all is published and `may_end`, ends the stream.
    pub fn publish(&mut self, network: &mut Network, may_end: bool) {
        if network.now < self.due {
            return;
        }
        self.due = network.now + MICROSECOND + network.rng.u64(..=self.pause_max);
        for index in self.published
            ..self
                .script
                .count
                .min(self.published + network.rng.u64(1..12))
        {
            let (topic, len) = self.script.message(index);
            if !self.log.make_room(len, || self.cursor.at().position) {
                return;
            }
            let topic = Topic::new(&Script::topic(topic), 0);
            let (id, _) = self.topics.bind(topic, 0, 0).expect("few topics");
            self.log
                .append_copy(Kind::MESSAGE, id, &vec![index as u8; len]);
            self.published += 1;
        }
        if self.published == self.script.count {
            self.due = if may_end {
                NEVER
            } else {
                network.now + MILLISECOND
            };
            if may_end {
                self.log.append_end();
                self.has_ended = true;
            }
        }
    }

    /// Whether there is something for `pack`.
    pub fn is_waiting(&mut self) -> bool {
        self.cursor.waiting(&self.log, &self.topics) > 0
    }

    pub fn pack(&mut self, frame: &mut [u8]) -> usize {
        let len = self.cursor.pack(&self.log, &self.topics, frame);
        assert!(len > 0, "the packer made no progress");
        len
    }

    /// Whether the stream has ended and is all packed.
    pub fn is_done(&self) -> bool {
        self.has_ended && self.cursor.is_caught_up(&self.log)
    }
}

/// Decodes one stream, over any number of links, and checks it against its script.
pub struct TrafficSink {
    script: Script,
    decoder: Decoder,
    /// The index of the first message that it was owed.
    pub start: u64,
    pub delivered: u64,
    pub lost: u64,
    pub has_ended: bool,
    /// Whether it has had a second link, which may repeat what the first brought.
    is_resumed: bool,
}

impl TrafficSink {
    pub fn new(script: Script, next: u64) -> Self {
        let decoder = Decoder::new(Filter::new([">"]).shared(), next, 1 << 20);
        Self {
            script,
            decoder,
            start: next.wrapping_sub(script.first),
            delivered: 0,
            lost: 0,
            is_resumed: false,
            has_ended: false,
        }
    }

    /// The number of the message that it needs next.
    pub fn next(&self) -> u64 {
        let seen = self.start + self.delivered + self.lost;
        self.script.first.wrapping_add(seen)
    }

    /// Goes on over a new link, on which `next` is the first message.
    pub fn resume(&mut self, next: u64) {
        self.is_resumed = true;
        let (needed, decoder) = (self.next(), &mut self.decoder);
        *decoder = Decoder::new(Filter::new([">"]).shared(), needed, 1 << 20);
        // Past what is needed, the position record that follows reports the gap.
        if is_before(next, needed) {
            decoder.next = next;
        }
    }

    pub fn take(&mut self, mut frame: &[u8]) {
        while !frame.is_empty() {
            let record = record::read(&mut frame).expect("whole records");
            let index = self.start + self.delivered + self.lost;
            let expected = self.script.first.wrapping_add(index);
            match self.decoder.take(record).expect("valid records") {
                None => {}
                Some(Delivery::Message { sequence, .. }) if is_before(sequence, expected) => {
                    assert!(self.is_resumed, "a message is repeated");
                }
                Some(Delivery::Message {
                    topic,
                    sequence,
                    bytes,
                }) => {
                    assert_eq!(
                        sequence, expected,
                        "a message is repeated, early or silently lost"
                    );
                    let (number, len) = self.script.message(index);
                    assert_eq!((&*topic.name, bytes.len()), (&*Script::topic(number), len));
                    assert!(
                        bytes.iter().all(|byte| *byte == index as u8),
                        "a message is damaged"
                    );
                    self.delivered += 1;
                }
                Some(Delivery::Gap { first, count }) => {
                    let is_repeat = self.is_resumed && is_before(first, expected);
                    assert!(first == expected || is_repeat, "a gap is misplaced");
                    self.lost += distance(expected, first.wrapping_add(count));
                }
                Some(Delivery::End) => {
                    assert_eq!(
                        index, self.script.count,
                        "delivered plus lost is not what was sent"
                    );
                    self.has_ended = true;
                }
                Some(other) => panic!("{other:?}"),
            }
        }
    }
}

/// Frames that an application has been given and not yet used. It sometimes stops reading.
pub struct Backlog<F> {
    pub frames: VecDeque<F>,
    reads_at: Nanos,
}

impl<F> Backlog<F> {
    pub fn new() -> Self {
        Self {
            frames: VecDeque::new(),
            reads_at: 0,
        }
    }

    /// The next frame, unless the application is away or now goes away for up to `stall_max`.
    pub fn read(&mut self, network: &mut Network, stall_max: Nanos) -> Option<F> {
        if network.now < self.reads_at || self.frames.is_empty() {
            return None;
        }
        if network.happens(0.005) {
            self.reads_at = network.now + network.rng.u64(..=stall_max);
        }
        self.frames.pop_front()
    }

    pub fn due(&self) -> Nanos {
        if self.frames.is_empty() {
            NEVER
        } else {
            self.reads_at
        }
    }
}
