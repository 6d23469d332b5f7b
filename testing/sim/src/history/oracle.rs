//! What a subscriber with archives has been given, over all its restarts.

use std::collections::{BTreeMap, BTreeSet};

use verbus_proto::stream::decoder::Delivery;
use verbus_proto::wire::topic::Filter;

use super::world::Stream;
use crate::Outcome;

#[derive(Debug, Default)]
pub struct Receipts {
    /// No message may come again before this one.
    pub next: u64,
    pub messages: BTreeSet<u64>,
    /// Each with the step at which it was reported.
    pub lost: BTreeMap<u64, u64>,
    pub has_ended: bool,
}

#[derive(Debug, Default)]
pub struct Oracle {
    pub streams: BTreeMap<usize, Receipts>,
    pub now: u64,
    pub markers: u64,
    pub outcome: Outcome,
}

impl Oracle {
    pub fn take(&mut self, streams: &[Stream], filter: &Filter, id: u64, item: &Delivery<'_>) {
        let Some(index) = streams.iter().position(|it| it.id == id) else {
            assert_eq!(*item, Delivery::CaughtUp);
            return self.markers += 1;
        };
        let (stream, heard) = (&streams[index], self.streams.entry(index).or_default());
        assert!(!heard.has_ended, "{item:?} after the end of {stream:?}");
        let (first, len) = match *item {
            Delivery::Message {
                topic,
                sequence,
                bytes,
            } => {
                let count = stream.count(sequence);
                assert_eq!(
                    (&*topic.name, bytes),
                    (stream.topic(count), &stream.bytes(count)[..])
                );
                assert!(filter.wants(&topic.name));
                heard.messages.insert(count);
                self.outcome.delivered += 1;
                (count, 1)
            }
            Delivery::Gap { first, count } => {
                let first = stream.count(first);
                assert!(
                    first
                        .checked_add(count)
                        .is_some_and(|end| end <= stream.len),
                    "{item:?} of {stream:?}"
                );
                heard
                    .lost
                    .extend((first..first + count).map(|it| (it, self.now)));
                self.outcome.lost += count;
                (first, count)
            }
            Delivery::End => return heard.has_ended = true,
            Delivery::Interrupted => return self.outcome.breaks += 1,
            _ => unreachable!("{item:?}"),
        };
        assert!(
            first >= heard.next,
            "{item:?} is a repeat, or out of order, in {stream:?}"
        );
        heard.next = first + len;
    }
}
