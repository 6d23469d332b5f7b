//! The requests that an archive serves, and its replies. `docs/protocol.md` has their layout.
//!
//! A request names positions, never files or offsets. So an archive keeps nothing for a client, and
//! any archive can answer the next request. One that cannot be served fails with a reason.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::wire::record::Malformed;
use crate::wire::topic::{NAME_LEN_MAX, PATTERNS_MAX, check_pattern};

/// The service under which an archive answers.
pub const SERVICE: &str = "verbus.history";

const VERSION: u8 = 2;

/// An archive adds no more to a reply of [`Record`]s once it has this many bytes.
pub const REPLY_LEN: usize = 256 << 10;

/// Such a reply is at most this much longer than the longest message.
pub const REPLY_OVERHEAD: usize = 1 << 20;

/// The most positions in a request.
pub const STREAMS_MAX: usize = 1024;

/// The most streams in a [`Catalogue`]. More than can be open, so that a listing comes to an end
/// though they all keep changing.
pub const LISTED_MAX: usize = 20_000;

/// A stream and a number in it.
pub type Position = (u64, u64);

/// A place in an archive's order of storing, which is a place in each of its streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Point {
    /// Before everything, even what is no longer kept.
    First,
    /// After everything so far.
    End,
    /// Before the first item stored at or after this time, in nanoseconds since 1970. It is `First`
    /// if deleted items may be that late.
    Time(u64),
    /// Before this position. It is `End` if the archive has yet to get there, and `First` if it
    /// keeps the position no longer or lacks the stream.
    Position(Position),
}

/// What a client asks.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Request<'a> {
    /// For a [`Catalogue`] of the streams that have changed since `since`, with each one's place at
    /// `at`. A `since` of another run, such as the default, asks for all.
    #[allow(missing_docs, reason = "described above")]
    Streams { since: Version, at: Point },
    /// For these streams' [`Record`]s from these positions on, in the order of storing.
    ///
    /// Each stream's records start with an `At` of exactly the position asked for, and account for
    /// every number that they pass: as a message, as a gap, or as skipped because no pattern fits.
    /// What is deleted, damaged or was never stored is a gap. A stream that the archive lacks, or
    /// has nothing new of, is left out. If the reply has more, it has moved some stream on.
    #[allow(missing_docs, reason = "described above")]
    Read {
        from: Vec<Position>,
        patterns: Vec<&'a str>,
    },
    /// For a page of the last message of each topic that fits, as [`Record`]s. The first page is
    /// number 0, and each names the next. A topic keeps its place in them while the archive runs.
    ///
    /// Each message or gap follows an `At` with its `order`. The first page also has the archive's
    /// latest gaps. What lies before a position in `from` may be left out.
    #[allow(missing_docs, reason = "described above")]
    Last {
        page: u64,
        from: Vec<Position>,
        patterns: Vec<&'a str>,
    },
    /// For [`Stored`], about the messages from `from` on. The archive syncs, and holds its reply
    /// until every number before `until` is on disk or it has a gap to report, or for `wait_ms`.
    /// With `has_digests`, the [`digest`] of each message that it confirms follows.
    #[allow(missing_docs, reason = "described above")]
    Stored {
        from: Position,
        until: u64,
        wait_ms: u32,
        has_digests: bool,
    },
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct RawRequest {
    version: u8,
    kind: u8,
    point: u8,
    reserved: u8,
    positions: U32,
    numbers: [U64; 4],
}

impl<'a> Request<'a> {
    /// Its bytes.
    pub fn encode(&self) -> Vec<u8> {
        let (kind, point, numbers, from, patterns) = match self {
            Self::Streams { since, at } => {
                let (point, a, b) = match *at {
                    Point::First => (0, 0, 0),
                    Point::End => (1, 0, 0),
                    Point::Time(time) => (2, time, 0),
                    Point::Position((stream, sequence)) => (3, stream, sequence),
                };
                (1, point, [since.run, since.change, a, b], &[][..], &[][..])
            }
            Self::Read { from, patterns } => (2, 0, [0; 4], &from[..], &patterns[..]),
            Self::Last {
                page,
                from,
                patterns,
            } => (3, 0, [*page, 0, 0, 0], &from[..], &patterns[..]),
            Self::Stored {
                from,
                until,
                wait_ms,
                has_digests,
            } => {
                let numbers = [from.0, from.1, *until, u64::from(*wait_ms)];
                (4, u8::from(*has_digests), numbers, &[][..], &[][..])
            }
        };
        let head = RawRequest {
            version: VERSION,
            kind,
            point,
            reserved: 0,
            positions: (from.len() as u32).into(),
            numbers: numbers.map(U64::new),
        };
        let mut bytes = head.as_bytes().to_vec();
        for (stream, sequence) in from {
            bytes.extend([*stream, *sequence].map(U64::new).as_bytes());
        }
        bytes.extend(patterns.join(" ").as_bytes());
        bytes
    }

    /// Checks a client's bytes, and its patterns.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Malformed> {
        const MALFORMED: Malformed = Malformed("a malformed request for history");
        if bytes.first().is_some_and(|version| *version != VERSION) {
            return Err(Malformed(
                "a request for history in another version; use one release at both ends",
            ));
        }
        let (head, rest) = RawRequest::ref_from_prefix(bytes).map_err(|_| MALFORMED)?;
        let count = Some(head.positions.get() as usize).filter(|count| *count <= STREAMS_MAX);
        let (from, text) = <[[U64; 2]]>::ref_from_prefix_with_elems(rest, count.ok_or(MALFORMED)?)
            .map_err(|_| MALFORMED)?;
        let from = Vec::from_iter(from.iter().map(|[a, b]| (a.get(), b.get())));
        let text = str::from_utf8(text).map_err(|_| MALFORMED)?;
        let patterns = Vec::from_iter(text.split_terminator(' ').take(PATTERNS_MAX + 1));
        if patterns.len() > PATTERNS_MAX || patterns.iter().any(|it| check_pattern(it).is_err()) {
            return Err(MALFORMED);
        }
        let [a, b, c, d] = head.numbers.map(U64::get);
        Ok(match head.kind {
            1 => Self::Streams {
                since: Version { run: a, change: b },
                at: match head.point {
                    0 => Point::First,
                    1 => Point::End,
                    2 => Point::Time(c),
                    3 => Point::Position((c, d)),
                    _ => return Err(MALFORMED),
                },
            },
            2 => Self::Read { from, patterns },
            3 => Self::Last {
                page: a,
                from,
                patterns,
            },
            4 => Self::Stored {
                from: (a, b),
                until: c,
                wait_ms: d.try_into().map_err(|_| MALFORMED)?,
                has_digests: head.point != 0,
            },
            _ => return Err(MALFORMED),
        })
    }
}

const MALFORMED: Malformed = Malformed("a malformed reply with history");

/// A state of an archive's catalogue.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Version {
    /// Random for each run of the archive, and never 0.
    pub run: u64,
    /// Grows whenever a stream changes.
    pub change: u64,
}

/// Whether a stream goes on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum State {
    /// It may.
    #[default]
    Open,
    /// Its publisher was lost, and has brought nothing since.
    Interrupted,
    /// Its publisher closed it.
    Ended,
}

/// What an archive has of a stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StreamInfo {
    /// Its id.
    pub stream: u64,
    /// The [scope](crate::stream::Origin::scope) with which it arrived.
    pub scope: u64,
    /// Higher for a stream that the archive met later.
    pub order: u64,
    /// Its first number at or after the point asked about. At [`Point::First`] that is the first
    /// that was ever stored, as a message or in a gap.
    pub at: u64,
    /// The number after the last that can be read.
    pub next: u64,
    /// Its state there.
    pub state: State,
}

/// What an archive subscribes to.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Source {
    /// Without its options. It is empty until the archive has subscribed.
    pub address: String,
    /// A bit for each place of that list which is known never to have brought it a stream.
    pub silent: u64,
}

impl Source {
    /// Its index for a place, which is written as an address of its own.
    pub fn index_of(&self, place: &str) -> Option<usize> {
        let (scheme, list) = self.address.split_once("://")?;
        let place = place.strip_prefix(scheme)?.strip_prefix("://")?;
        list.split(',').take(64).position(|it| it == place)
    }
}

/// The reply to [`Request::Streams`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Catalogue {
    /// What to ask with next.
    pub version: Version,
    /// Whether streams have been left out that changed after `version`.
    pub has_more: bool,
    /// Up to [`LISTED_MAX`], in the order of their latest changes.
    pub streams: Vec<StreamInfo>,
    /// Where they come from.
    pub source: Source,
}

impl Catalogue {
    /// Its bytes.
    pub fn encode(&self) -> Vec<u8> {
        let (Version { run, change }, Source { address, silent }) = (self.version, &self.source);
        let count = self.streams.len() as u64;
        let head = [run, change, self.has_more.into(), *silent, count];
        let rows = (self.streams.iter()).flat_map(|it| {
            [
                it.stream,
                it.scope,
                it.order,
                it.at,
                it.next,
                it.state as u64,
            ]
        });
        let words = head.into_iter().chain(rows).flat_map(u64::to_le_bytes);
        Vec::from_iter(words.chain(address.bytes()))
    }

    /// Checks an archive's bytes.
    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let (head, rest) = <[U64; 5]>::read_from_prefix(bytes).map_err(|_| MALFORMED)?;
        let [run, change, has_more, silent, count] = head.map(U64::get);
        let count = Some(count as usize).filter(|count| *count <= LISTED_MAX);
        let (rows, address) =
            <[[U64; 6]]>::ref_from_prefix_with_elems(rest, count.ok_or(MALFORMED)?)
                .map_err(|_| MALFORMED)?;
        let address = str::from_utf8(address).map_err(|_| MALFORMED)?.into();
        let streams = rows.iter().map(|row| {
            let [stream, scope, order, at, next, state] = row.map(U64::get);
            let states = [State::Open, State::Interrupted, State::Ended];
            let state = *states.get(state as usize).filter(|_| stream != 0)?;
            Some(StreamInfo {
                stream,
                scope,
                order,
                at,
                next,
                state,
            })
        });
        Ok(Self {
            version: Version { run, change },
            has_more: has_more != 0,
            streams: Option::from_iter(streams).ok_or(MALFORMED)?,
            source: Source { address, silent },
        })
    }
}

/// The reply to [`Request::Stored`]. An empty one says that the archive has the stream filtered.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stored {
    /// Random for each archive's folder, so that one archive under two addresses counts once.
    pub id: u64,
    /// Every message from the position asked about up to this number is synced. It is that
    /// position's own number if none is.
    pub next: u64,
    /// If the archive lacks message `next` for good, the number after that gap. Otherwise `next`.
    pub gap_end: u64,
}

impl Stored {
    /// Its bytes.
    pub fn encode(&self) -> [u8; 24] {
        zerocopy::transmute!([self.id, self.next, self.gap_end].map(U64::new))
    }

    /// Checks an archive's bytes. Also returns the digests.
    pub fn decode(bytes: &[u8]) -> Result<(Self, &[Digest]), Malformed> {
        let (words, rest) = <[U64; 3]>::read_from_prefix(bytes).map_err(|_| MALFORMED)?;
        let digests = <[Digest]>::ref_from_bytes(rest).map_err(|_| MALFORMED)?;
        let [id, next, gap_end] = words.map(U64::get);
        Ok((Self { id, next, gap_end }, digests))
    }
}

/// What a message's bytes are compared by.
pub type Digest = [u8; 8];

/// That of a message.
pub fn digest(bytes: &[u8]) -> Digest {
    crate::wire::sequence::digest(0, bytes).to_le_bytes()
}

/// A part of the reply to [`Request::Read`] or [`Request::Last`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Record<'a> {
    /// What follows starts at `position`, and its stream's numbers before that are skipped. In a
    /// reply to `Last`, `order` is higher for what was stored later. Otherwise it is 0.
    #[allow(missing_docs, reason = "described above")]
    At { position: Position, order: u64 },
    /// The topic of the messages that follow.
    #[allow(missing_docs, reason = "described above")]
    Topic { name: &'a [u8], schema: u32 },
    /// The next message's send time.
    Stamp(u64),
    /// A message, after `skipped` numbers.
    #[allow(missing_docs, reason = "described above")]
    Message { skipped: u32, bytes: &'a [u8] },
    /// This many messages that the archive lacks.
    Gap(u64),
}

const AT: u32 = 1;
const TOPIC: u32 = 2;
const STAMP: u32 = 3;
const MESSAGE: u32 = 4;
const GAP: u32 = 5;

/// The most that a message's header can skip.
const SKIPPED_MAX: u64 = (1 << 24) - 1;

/// Writes a reply of [`Record`]s.
#[derive(Debug, Default)]
pub struct RecordWriter {
    bytes: Vec<u8>,
    /// That of a message that would skip nothing.
    next: Option<Position>,
}

impl RecordWriter {
    /// Starts a reply, in the memory of the last.
    pub fn begin(&mut self) {
        self.bytes.clear();
        self.bytes.extend([0; 8]);
        self.next = None;
    }

    /// Whether the reply is [long enough](REPLY_LEN).
    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes.len() >= REPLY_LEN
    }

    /// Each record is padded to 8 bytes, which aligns every message.
    #[inline(always)]
    fn put(&mut self, kind: u32, tag: u32, head: &[u8], body: &[u8]) {
        let len = head.len() + body.len();
        let end = self.bytes.len() + 8 + len.next_multiple_of(8);
        let header = u64::from(tag << 8 | kind) << 32 | len as u64;
        self.bytes.extend_from_slice(&header.to_le_bytes());
        self.bytes.extend_from_slice(head);
        self.bytes.extend_from_slice(body);
        self.bytes.extend_from_slice(&[0; 8]);
        self.bytes.truncate(end);
    }

    /// Writes a [`Record::At`]. A stream needs one before its first record, and one after its last
    /// if later numbers were skipped. The other calls write any that they need in between.
    #[inline]
    pub fn at(&mut self, position: Position, order: u64) {
        let words = [position.0, position.1, order].map(U64::new);
        self.put(AT, 0, words.as_bytes(), &[]);
        self.next = Some(position);
    }

    /// Writes a [`Record::Topic`]. Call it before the first message, and when the topic changes.
    #[inline]
    pub fn topic(&mut self, name: &str, schema: u32) {
        self.put(TOPIC, 0, &schema.to_le_bytes(), name.as_bytes());
    }

    /// Writes a message. Its stream's numbers since its last record count as skipped.
    #[inline]
    pub fn message(&mut self, position: Position, stamp: Option<u64>, bytes: &[u8]) {
        let (stream, sequence) = position;
        let next = self.next.filter(|next| next.0 == stream);
        let skipped = next.map(|next| sequence.wrapping_sub(next.1));
        let skipped = skipped.filter(|it| *it <= SKIPPED_MAX).unwrap_or_else(|| {
            self.at(position, 0);
            0
        });
        if let Some(stamp) = stamp {
            self.put(STAMP, 0, &stamp.to_le_bytes(), &[]);
        }
        self.put(MESSAGE, skipped as u32, &[], bytes);
        self.next = Some((stream, sequence.wrapping_add(1)));
    }

    /// Writes a gap of `count` messages from `first` on.
    pub fn gap(&mut self, first: Position, count: u64) {
        if self.next != Some(first) {
            self.at(first, 0);
        }
        self.put(GAP, 0, &count.to_le_bytes(), &[]);
        self.next = Some((first.0, first.1.wrapping_add(count)));
    }

    /// The reply. `more` is 0 if the archive has nothing further for the request. Otherwise it is
    /// the next page's number for `Last`, and 1 for `Read`.
    pub fn finish(&mut self, more: u64) -> &[u8] {
        self.bytes[..8].copy_from_slice(&more.to_le_bytes());
        &self.bytes
    }
}

/// Reads a reply of [`Record`]s.
#[derive(Debug, Clone)]
pub struct Records<'a> {
    /// See [`RecordWriter::finish`].
    pub more: u64,
    rest: &'a [u8],
}

impl<'a> Records<'a> {
    /// Starts on an archive's bytes.
    pub fn new(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let (more, rest) = bytes.split_first_chunk().ok_or(MALFORMED)?;
        let more = u64::from_le_bytes(*more);
        Ok(Self { more, rest })
    }

    #[inline(always)]
    fn take(&mut self) -> Option<Record<'a>> {
        let (header, rest) = std::mem::take(&mut self.rest).split_first_chunk()?;
        let header = u64::from_le_bytes(*header);
        let (len, kind) = (header as u32 as usize, (header >> 32) as u32 & 0xff);
        let (body, rest) = rest.split_at_checked(len.next_multiple_of(8))?;
        let bytes = &body[..len];
        let number = || Some(u64::from_le_bytes(bytes.try_into().ok()?));
        let record = match kind {
            MESSAGE => Record::Message {
                skipped: (header >> 40) as u32,
                bytes,
            },
            TOPIC => {
                let (schema, name) = bytes.split_first_chunk()?;
                let schema = u32::from_le_bytes(*schema);
                (1..=NAME_LEN_MAX).contains(&name.len()).then_some(())?;
                Record::Topic { name, schema }
            }
            AT => {
                let [stream, sequence, order] =
                    <[U64; 3]>::read_from_bytes(bytes).ok()?.map(U64::get);
                let position = (stream, sequence);
                Record::At { position, order }
            }
            STAMP => Record::Stamp(number()?),
            GAP => Record::Gap(number().filter(|count| (1..1 << 63).contains(count))?),
            _ => return None,
        };
        self.rest = rest;
        Some(record)
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Result<Record<'a>, Malformed>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        (!self.rest.is_empty()).then(|| self.take().ok_or(MALFORMED))
    }
}
