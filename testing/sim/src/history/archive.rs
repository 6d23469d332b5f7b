//! An archive in memory, which answers as the protocol says in very short replies.

use std::collections::BTreeMap;

use verbus_proto::history::wire::{
    Catalogue, Point, RecordWriter, Request, State, StreamInfo, Version,
};
use verbus_proto::wire::topic::Filter;

use super::world::{Stream, TOPICS};

#[derive(Debug, Clone, Copy)]
pub struct Record {
    pub stream: usize,
    pub count: u64,
    pub is_lost: bool,
    pub time: u64,
}

#[derive(Debug, Default)]
pub struct Archive {
    pub log: Vec<Record>,
    /// How many records retention has deleted.
    pub deleted: usize,
    /// For each stream: how far it has it, its state, and its last change.
    streams: BTreeMap<usize, (u64, State, u64)>,
    version: Version,
    pub up_at: u64,
}

impl Archive {
    pub fn restart(&mut self) {
        self.version.run += 1;
    }

    /// Stores what is new, but for anything over `kept` messages behind.
    pub fn store(&mut self, streams: &[Stream], kept: u64, time: u64) {
        for (index, stream) in streams.iter().enumerate() {
            let (next, state, change) = self.streams.entry(index).or_insert((0, State::Open, 0));
            if (*next, *state) != (stream.len, stream.state) || *change == 0 {
                self.log.extend((*next..stream.len).map(|count| Record {
                    stream: index,
                    count,
                    is_lost: stream.len - count > kept,
                    time,
                }));
                self.version.change += 1;
                (*next, *state, *change) = (stream.len, stream.state, self.version.change);
            }
        }
    }

    /// Whether it keeps a message, and had it by `time`.
    pub fn had(&self, stream: usize, count: u64, time: u64) -> bool {
        let is_it = |it: &Record| (it.stream, it.count, it.is_lost) == (stream, count, false);
        (self.log[self.deleted..].iter()).any(|it| is_it(it) && it.time <= time)
    }

    /// A stream's first message at or after `point`.
    pub fn place(&self, streams: &[Stream], point: Point, stream: usize) -> u64 {
        let is_there = |it: &Record| match point {
            Point::First => true,
            Point::End => false,
            Point::Time(time) => it.time >= time,
            Point::Position((id, number)) => {
                (streams[it.stream].id, streams[it.stream].number(it.count)) == (id, number)
            }
        };
        let mut later = self.log.iter().skip_while(|it| !is_there(it));
        (later.find(|it| it.stream == stream)).map_or(self.streams[&stream].0, |it| it.count)
    }

    pub fn answer(&self, streams: &[Stream], request: &[u8], budget: usize) -> Vec<u8> {
        let mut reply = RecordWriter::default();
        reply.begin();
        let write = |reply: &mut RecordWriter, it: &Record, is_gap: bool| {
            let stream = &streams[it.stream];
            let position = (stream.id, stream.number(it.count));
            if is_gap {
                return reply.gap(position, 1);
            }
            reply.topic(stream.topic(it.count), 0);
            reply.message(position, None, &stream.bytes(it.count));
        };
        let topic = |it: &Record| streams[it.stream].topic(it.count);
        let position = |it: &Record, after| {
            (
                streams[it.stream].id,
                streams[it.stream].number(it.count + after),
            )
        };
        let more = match Request::decode(request).expect("a valid request") {
            Request::Streams { since, at } => {
                return self.catalogue(streams, since, at, budget).encode();
            }
            Request::Read { from, patterns } => {
                let (filter, mut last) = (Filter::new(patterns), BTreeMap::new());
                let is_wanted = |(_, it): &(usize, &Record)| {
                    let stream = &streams[it.stream];
                    (from.iter())
                        .any(|(id, next)| *id == stream.id && stream.count(*next) <= it.count)
                };
                let mut wanted = self.log.iter().enumerate().filter(is_wanted);
                for (offset, it) in wanted.by_ref().take(budget) {
                    if last.insert(it.stream, it).is_none() {
                        reply.at(position(it, 0), 0);
                    }
                    let is_gap = it.is_lost || offset < self.deleted;
                    if is_gap || filter.wants(topic(it)) {
                        write(&mut reply, it, is_gap);
                    }
                }
                last.values().for_each(|it| reply.at(position(it, 1), 0));
                wanted.next().is_some().into()
            }
            Request::Last { page, patterns, .. } => {
                let (name, all) = (TOPICS[page as usize], || self.log.iter().enumerate());
                let gaps = all().filter(|(_, it)| it.is_lost && page == 0);
                let last = all().rfind(|(_, it)| !it.is_lost && topic(it) == name);
                for (order, it) in gaps.chain(last.filter(|_| Filter::new(patterns).wants(name))) {
                    reply.at(position(it, 0), order as u64);
                    write(&mut reply, it, it.is_lost);
                }
                (page + 1) % TOPICS.len() as u64
            }
            Request::Stored { .. } => unreachable!("only publishers ask"),
        };
        reply.finish(more).to_vec()
    }

    fn catalogue(&self, streams: &[Stream], since: Version, at: Point, budget: usize) -> Catalogue {
        let since = if since.run == self.version.run {
            since.change
        } else {
            0
        };
        let mut changed = Vec::from_iter(self.streams.iter().filter(|(_, it)| it.2 > since));
        changed.sort_by_key(|(_, it)| it.2);
        let has_more = changed.len() > budget;
        changed.truncate(budget);
        let change = changed.last().map_or(since, |(_, it)| it.2);
        let info = |(index, (next, state, _)): (&usize, &(u64, State, u64))| StreamInfo {
            stream: streams[*index].id,
            scope: 0,
            order: *index as u64,
            at: streams[*index].number(self.place(streams, at, *index)),
            next: streams[*index].number(*next),
            state: *state,
        };
        Catalogue {
            version: Version {
                change,
                ..self.version
            },
            has_more,
            streams: changed.into_iter().map(info).collect(),
            ..Catalogue::default()
        }
    }
}
