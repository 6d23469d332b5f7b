//! The reply to `Streams`: the streams that have changed, and each one's place at a point.

use std::sync::Arc;

use foldhash::HashMap;
use verbus::Result;
use verbus_proto::history::wire::{self, LISTED_MAX, Point, StreamInfo, Version};
use verbus_recording::Item;

use super::segments::Segments;
use crate::store::catalogue::{Catalogue, Stream};
use crate::store::index::OpenSegment;
use crate::store::{Store, lock};

/// Where a [`Point`] is.
enum Location {
    First,
    End,
    Inside {
        segment: Arc<OpenSegment>,
        chunk: usize,
        /// The streams that have something before it in that chunk, and their next numbers.
        passed: HashMap<u64, u64>,
    },
}

impl Location {
    /// The number after the stream's last item before it. So what cannot be read there is not
    /// passed over, and comes as a gap.
    fn of(&self, id: u64, stream: &Stream) -> u64 {
        let (segment, chunk, passed) = match self {
            Self::First => return stream.first,
            Self::End => return stream.next,
            Self::Inside {
                segment,
                chunk,
                passed,
            } => (segment, *chunk, passed),
        };
        let in_segment = || {
            let index = segment.index();
            let chunks = index.chunks_of(id);
            Some(
                chunks[..chunks.partition_point(|it| it.chunk < chunk)]
                    .last()?
                    .next,
            )
        };
        let before_segment = || {
            let index = stream.extents_before(segment.number).checked_sub(1)?;
            Some(stream.extents[index].next)
        };
        let next = (passed.get(&id).copied())
            .or_else(in_segment)
            .or_else(before_segment);
        next.unwrap_or(stream.kept_from).min(stream.next)
    }
}

/// The segment that has a point, or else its location.
fn segment_of(catalogue: &Catalogue, point: Point) -> Result<u64, Location> {
    match point {
        Point::First => Err(Location::First),
        Point::End => Err(Location::End),
        Point::Time(time) if Some(time) <= catalogue.deleted_time_max => Err(Location::First),
        Point::Time(time) => {
            let all = &catalogue.segments;
            let segment = all.get(all.partition_point(|it| it.time_max < time));
            segment.map(|it| it.number).ok_or(Location::End)
        }
        Point::Position((id, sequence)) => {
            let stream = catalogue.streams.get(&id).ok_or(Location::First)?;
            let stream = Some(stream)
                .filter(|it| sequence < it.next)
                .ok_or(Location::End)?;
            let extent = stream.extent_from(sequence).or(stream.extents.back());
            let kept = extent.filter(|_| sequence >= stream.kept_from);
            kept.map(|it| it.segment).ok_or(Location::First)
        }
    }
}

fn locate(segments: &mut Segments, number: u64, point: Point) -> Result<Location> {
    let (segment, _) = segments.get(number)?;
    let index = segment.index();
    let chunk = match point {
        Point::Time(time) => index.entries.partition_point(|it| it.time_max < time),
        Point::Position((id, sequence)) => index
            .chunk_from(id, sequence)
            .unwrap_or(index.entries.len()),
        Point::First | Point::End => 0,
    };
    let (entry, mut passed) = (index.entries.get(chunk).cloned(), HashMap::default());
    drop(index);
    if let Some(entry) = entry {
        segments.read(&segment, &entry, |item| {
            let (place, count, time) = match item {
                Item::Message { message, .. } => (message.place, 1, message.time),
                Item::Gap { first, count, time } => (first, count, time),
                Item::Ending { next, time, .. } => (next, 0, time),
            };
            let next = place.sequence.saturating_add(count);
            let is_before = match point {
                Point::Position((id, sequence)) => id != place.stream || next <= sequence,
                Point::Time(wanted) => time < wanted,
                Point::First | Point::End => false,
            };
            if is_before {
                passed.insert(place.stream, next);
            }
            is_before
        })?;
    }
    if let Point::Position((id, sequence)) = point {
        passed.insert(id, sequence);
    }
    Ok(Location::Inside {
        segment,
        chunk,
        passed,
    })
}

pub fn list(
    store: &Store,
    segments: &mut Segments,
    since: Version,
    at: Point,
) -> Result<wire::Catalogue> {
    let catalogue = store.catalogue();
    // The end is only the end while the lock is held, but a point inside a segment stays where it is.
    let (location, catalogue) = match segment_of(&catalogue, at) {
        Err(location) => (location, catalogue),
        Ok(number) => {
            drop(catalogue);
            (locate(segments, number, at)?, store.catalogue())
        }
    };
    let mut changed = catalogue.changed_since(since.change);
    let mut version = Version {
        change: catalogue.change,
        ..since
    };
    let streams = Vec::from_iter(changed.by_ref().take(LISTED_MAX).map(|(id, it)| {
        version.change = it.change;
        StreamInfo {
            stream: id,
            scope: it.scope,
            order: it.order,
            at: location.of(id, it),
            next: it.next,
            state: it.state,
        }
    }));
    let has_more = changed.next().is_some();
    Ok(wire::Catalogue {
        version,
        has_more,
        streams,
        source: lock(&store.source).clone(),
    })
}
