//! The last message of each topic.

use indexmap::IndexMap;
use verbus::Result;
use verbus_recording::{Chunk, Message, Place};

use super::disk::Disk;
use super::overflow::{Bytes, Room};

#[derive(Debug, Default)]
struct Value {
    stream: u64,
    sequence: u64,
    /// No two items of an archive have the same time, so it is also their order.
    time: u64,
    stamp: Option<u64>,
    schema: u32,
    bytes: Bytes,
}

/// A topic keeps its slot, so a reader can page through them while they change.
#[derive(Default)]
pub struct LastValues {
    values: IndexMap<Box<str>, Value, foldhash::fast::RandomState>,
    /// The slot of each topic id that the chunks have had, so that a name is hashed only once.
    slots: Vec<Option<u32>>,
    room: Room,
}

impl LastValues {
    /// Takes the last values in a chunk. All chunks must come from one builder.
    pub fn add_chunk(&mut self, disk: &dyn Disk, chunk: &Chunk) -> Result<()> {
        let mut outcome = Ok(());
        chunk.for_each_last(|topic, message| {
            let topic = topic as usize;
            if self.slots.len() <= topic {
                self.slots.resize(topic + 1, None);
            }
            let slot = self.slots[topic].unwrap_or_else(|| self.slot_of(message.topic) as u32);
            self.slots[topic] = Some(slot);
            // One name with two schemas has two ids, which come in any order.
            if outcome.is_ok() && self.values[slot as usize].time <= message.time {
                outcome = self.set(disk, slot as usize, &message);
            }
        });
        outcome
    }

    pub fn add(&mut self, disk: &dyn Disk, message: &Message<'_>) -> Result<()> {
        let slot = self.slot_of(message.topic);
        self.set(disk, slot, message)
    }

    fn slot_of(&mut self, topic: &str) -> usize {
        let known = self.values.get_index_of(topic);
        known.unwrap_or_else(|| self.values.insert_full(topic.into(), Value::default()).0)
    }

    fn set(&mut self, disk: &dyn Disk, slot: usize, message: &Message<'_>) -> Result<()> {
        let value = &mut self.values[slot];
        self.room.set(disk, &mut value.bytes, message.bytes)?;
        *value = Value {
            stream: message.place.stream,
            sequence: message.place.sequence,
            time: message.time,
            stamp: message.stamp,
            schema: message.schema,
            bytes: std::mem::take(&mut value.bytes),
        };
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// The values from a slot on. Their scopes are not kept, and their bytes come from [`Self::read`].
    pub fn from(&self, slot: usize) -> impl Iterator<Item = (Message<'_>, &Bytes)> {
        let values = self.values.get_range(slot..).into_iter().flatten();
        values.map(|(topic, value)| {
            let message = Message {
                place: Place {
                    stream: value.stream,
                    sequence: value.sequence,
                    scope: 0,
                },
                topic,
                schema: value.schema,
                time: value.time,
                stamp: value.stamp,
                bytes: &[],
            };
            (message, &value.bytes)
        })
    }

    pub fn read<'a>(
        &self,
        disk: &dyn Disk,
        bytes: &'a Bytes,
        buffer: &'a mut Vec<u8>,
    ) -> Result<&'a [u8]> {
        self.room.read(disk, bytes, buffer)
    }
}
