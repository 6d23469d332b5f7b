//! An archive's replies, as a subscriber takes them beside a live stream.

use std::collections::BTreeMap;

use verbus_proto::history::wire::{
    Catalogue, Point, RecordWriter, Request, State, StreamInfo, Version,
};
use verbus_proto::history::{CatchUp, Config};
use verbus_proto::stream::Origin;
use verbus_proto::stream::decoder::Delivery;
use verbus_proto::time::MILLISECOND;
use verbus_proto::wire::sequence::is_before;
use verbus_proto::wire::topic::Filter;

use crate::{SEPARATOR, Target, pieces, within};

/// The pieces of the input are two catalogues and two replies of records, which are given in turn.
pub const TARGET: Target = Target {
    seeds,
    check: |input| {
        within(4 << 20, || {
            catch_up(input, true).min(catch_up(input, false))
        })
    },
};

fn seeds() -> Vec<Vec<u8>> {
    let catalogue = |next, state| {
        let info = |stream| StreamInfo {
            stream,
            scope: 0,
            order: stream,
            at: 0,
            next,
            state,
        };
        let version = Version {
            run: 1,
            change: next,
        };
        Catalogue {
            version,
            streams: vec![info(7), info(8)],
            ..Catalogue::default()
        }
        .encode()
    };
    let records = |first| {
        let mut reply = RecordWriter::default();
        reply.begin();
        for stream in [7, 8] {
            reply.at((stream, first), first);
            reply.topic("a.b", 3);
            reply.message((stream, first + 1), Some(5), b"abc");
            reply.gap((stream, first + 2), 2);
        }
        reply.finish(0).to_vec()
    };
    let all = [
        catalogue(4, State::Open),
        catalogue(8, State::Ended),
        records(0),
        records(4),
    ];
    vec![all.join(SEPARATOR)]
}

fn catch_up(input: &[u8], conflates: bool) -> usize {
    let _ = Request::decode(input);
    let config = Config {
        archives: 1,
        resume: Vec::new(),
        point: Point::First,
        conflates,
        is_required: false,
        filters_itself: false,
        keeps_order: false,
        started_at: 0,
        stays_connected: false,
        timeout: 500 * MILLISECOND,
    };
    let (mut catch_up, pieces) = (
        CatchUp::new(config, Filter::new([">"])),
        Vec::from_iter(pieces(input)),
    );
    let live = [
        Delivery::Opened { first: 6 },
        Delivery::Gap { first: 6, count: 2 },
        Delivery::Interrupted,
    ];
    let (mut live, mut has_read, mut next, mut delivered) =
        (live.iter(), false, BTreeMap::new(), 0);
    for step in 0..30 {
        catch_up.step(step * 100 * MILLISECOND, None);
        for (archive, request) in Vec::from_iter(std::iter::from_fn(|| catch_up.next_request())) {
            let kind = usize::from(!matches!(
                Request::decode(&request).unwrap(),
                Request::Streams { .. }
            ));
            let reply = pieces.get(2 * kind + usize::from(has_read));
            has_read |= kind == 1;
            let _ = catch_up.on_reply(archive, reply.copied());
        }
        catch_up.poll(usize::MAX, |origin, item| {
            if let Delivery::Message { sequence, .. } = item {
                let before = next.insert(origin.stream, sequence);
                assert!(conflates || before != Some(sequence), "a repeat");
                delivered += usize::from(before.is_none_or(|it| is_before(it, sequence)));
            }
            true
        });
        if let Some(item) = catch_up.reads_live().then(|| live.next()).flatten() {
            catch_up.on_live(&Origin::of(7), item);
        }
    }
    delivered / 2
}
