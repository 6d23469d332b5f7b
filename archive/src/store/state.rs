//! The state file: the catalogue and the last values as of the end of a closed segment. It spares
//! start-up the reading of every segment, and it is all that is left of deleted ones.

use std::io;

use verbus::Result;
use verbus_recording::{Message, Place};

use super::catalogue::{Catalogue, Extent, Gap, Segment, Stream};
use super::disk::{Access, Disk, DiskFile};
use super::encoding::{Decoder, Encoder, NUMBER_LIMIT, Tag, invalid, state_of};
use super::last::LastValues;

pub const NAME: &str = "archive.state";
const NEW_NAME: &str = "archive.state.new";
const TAG: Tag = *b"vbsstate";

/// Replaces the file, durably, and returns its size.
pub fn save(disk: &dyn Disk, catalogue: &Catalogue, last: &LastValues) -> Result<u64> {
    let write = || {
        let file = disk.open(NEW_NAME, Access::Write)?;
        let mut output = Encoder::new(&file, 0, TAG)?;
        write_catalogue(&mut output, catalogue)?;
        write_last(disk, &mut output, last)?;
        let len = output.finish()?;
        file.set_len(len)?;
        file.sync()?;
        disk.rename(NEW_NAME, NAME)?;
        disk.sync().map(|()| len)
    };
    write().map_err(|cause| {
        let _ = disk.remove(NEW_NAME);
        disk.error(NAME, "write", cause)
    })
}

pub fn load(disk: &dyn Disk, file: &dyn DiskFile) -> io::Result<(Catalogue, LastValues)> {
    let mut input = Decoder::new(file, 0, TAG)?;
    let loaded = (read_catalogue(&mut input)?, read_last(disk, &mut input)?);
    input.finish().map(|()| loaded)
}

fn write_option(value: Option<u64>) -> [u64; 2] {
    [value.is_some().into(), value.unwrap_or(0)]
}

fn read_option([is_some, value]: [u64; 2]) -> Option<u64> {
    (is_some != 0).then_some(value)
}

fn write_catalogue(output: &mut Encoder, it: &Catalogue) -> io::Result<()> {
    output.words([it.id, it.newest, it.change, it.time_max, it.holes])?;
    output.words(write_option(it.deleted_time_max))?;
    output.count(it.streams.len())?;
    for (id, it) in it.changed_since(0) {
        output.words([id, it.scope, it.order, it.change, it.holes])?;
        output.words([it.first, it.kept_from, it.next, it.state as u64])?;
        output.count(it.gaps.len())?;
        (it.gaps.iter()).try_for_each(|gap| output.words([gap.start, gap.end]))?;
    }
    output.count(it.segments.len())?;
    for segment in &it.segments {
        output.words([segment.number, segment.len, segment.time_max])?;
        let extents = it.extents_in(segment.number);
        output.count(extents.len())?;
        (extents.iter()).try_for_each(|(id, it)| output.words([*id, it.first, it.next]))?;
    }
    output.count(it.recent_gaps.len())?;
    let mut gaps = it.recent_gaps.iter();
    gaps.try_for_each(|it| output.words([it.stream, it.numbers.start, it.numbers.end, it.time]))
}

/// It checks what the catalogue's methods rely on, since a checksum is no proof of that.
fn read_catalogue(input: &mut Decoder<'_>) -> io::Result<Catalogue> {
    let check = |is_so: bool| {
        is_so
            .then_some(())
            .ok_or_else(|| invalid("it contradicts itself"))
    };
    let mut it = Catalogue::default();
    [it.id, it.newest, it.change, it.time_max, it.holes] = input.words()?;
    it.deleted_time_max = read_option(input.words()?);
    check(it.newest.max(it.change).max(it.holes) < NUMBER_LIMIT)?;
    for _ in 0..input.count()? {
        let [id, scope, order, change, holes] = input.words()?;
        let [first, kept_from, next, state] = input.words()?;
        let mut stream = Stream {
            scope,
            order,
            first,
            kept_from,
            next,
            synced: next,
            state: state_of(state)?,
            change,
            holes,
            ..Stream::default()
        };
        for _ in 0..input.count()? {
            let [start, end] = input.words()?;
            check(start < end && stream.gaps.last().is_none_or(|gap| gap.end < start))?;
            stream.gaps.push(start..end);
        }
        check((1..=it.change).contains(&change) && it.changes.insert(change, id).is_none())?;
        check(it.streams.insert(id, stream).is_none())?;
    }
    for _ in 0..input.count()? {
        let [number, len, time_max] = input.words()?;
        check(number <= it.newest && it.segments.back().is_none_or(|last| last.number < number))?;
        let mut streams = Vec::new();
        for _ in 0..input.count()? {
            let ([id, first, next], segment) = (input.words()?, number);
            check(first < next && it.streams.contains_key(&id))?;
            let extents = &mut it.streams.entry(id).or_default().extents;
            extents.push_back(Extent {
                segment,
                first,
                next,
            });
            streams.push(id);
        }
        it.len = it.len.saturating_add(len);
        check(it.len < NUMBER_LIMIT)?;
        it.segments.push_back(Segment {
            number,
            len,
            time_max,
            streams,
        });
    }
    for _ in 0..input.count()? {
        let [stream, start, end, time] = input.words()?;
        check(start < end)?;
        let numbers = start..end;
        it.recent_gaps.push_back(Gap {
            stream,
            numbers,
            time,
        });
    }
    Ok(it)
}

fn write_last(disk: &dyn Disk, output: &mut Encoder, last: &LastValues) -> io::Result<()> {
    output.count(last.len())?;
    let mut buffer = Vec::new();
    last.from(0).try_for_each(|(it, bytes)| {
        let [is_stamped, stamp] = write_option(it.stamp);
        let Place {
            stream, sequence, ..
        } = it.place;
        output.words([
            stream,
            sequence,
            it.time,
            it.schema.into(),
            is_stamped,
            stamp,
        ])?;
        output.bytes(it.topic.as_bytes())?;
        output.bytes(
            last.read(disk, bytes, &mut buffer)
                .map_err(io::Error::other)?,
        )
    })
}

fn read_last(disk: &dyn Disk, input: &mut Decoder<'_>) -> io::Result<LastValues> {
    let (mut last, mut topic, mut bytes) = (LastValues::default(), Vec::new(), Vec::new());
    for _ in 0..input.count()? {
        let [stream, sequence, time, schema, is_stamped, stamp] = input.words()?;
        input.bytes(&mut topic)?;
        input.bytes(&mut bytes)?;
        let message = Message {
            place: Place {
                stream,
                sequence,
                scope: 0,
            },
            topic: str::from_utf8(&topic).map_err(|_| invalid("a topic is not text"))?,
            schema: schema as u32,
            time,
            stamp: read_option([is_stamped, stamp]),
            bytes: &bytes,
        };
        last.add(disk, &message).map_err(io::Error::other)?;
    }
    Ok(last)
}
