//! The packets on the wire. All numbers are little-endian.
//!
//! | Bytes | Header field |
//! |---|---|
//! | 0..2 | `vb` |
//! | 2 | version |
//! | 3 | kind |
//! | 4..8 | channel |
//! | 8..16 | stream |
//! | 16..24 | sequence |
//! | 24..28 | stamp |
//! | 28..32 | extra |
//!
//! The first 16 bytes and the numbers of `Connect` and `Refuse` hold in every version, so that
//! peers of different versions can tell each other so. A body is a frame, text or 64-bit words.

use std::mem::offset_of;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::time::Nanos;
use crate::wire::handshake::NODE_NAME_LEN_MAX;
use crate::wire::session::{Mirror, SessionInfo};

/// The version of these packets.
pub const VERSION: u8 = 2;
/// The bytes before a packet's body.
pub const HEADER_LEN: usize = 32;
/// The least MTU that the protocol works with. Every packet without a frame fits it.
pub const MTU_MIN: usize = 512;
/// The greatest MTU that it uses.
pub const MTU_MAX: usize = 8960;
/// The most ranges in one NAK.
pub(super) const NAK_RANGES_MAX: usize = (MTU_MIN - HEADER_LEN) / 16;

const MAGIC: [u8; 2] = *b"vb";

/// What a packet is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Asks for a connection, with an [`Offer`]. On UDP `sequence` is the listener's cookie, and
    /// one without that only asks for the service `extra`.
    Connect = 1,
    /// Declines one, with the reason as text.
    Refuse,
    /// Grants one, with an [`Offer`].
    Accept,
    /// Says that the connection is not known here.
    Reset,
    /// A frame. `extra` is the low half of a connection's limit, or a group's catalogue length.
    Data,
    /// How far a receiver has got.
    Status,
    /// Pairs of first packet and count to send again. `extra` is the newest stamp seen.
    Nak,
    /// The state of a group's stream.
    Heartbeat,
    /// Asks for a group's catalogue from entry `extra` on.
    Fetch,
    /// Catalogue entries from `stamp` up to `extra`, which hold for frames from `sequence` on.
    Catalogue,
    /// A stream's last frame. Nothing is retransmitted after it.
    Fin,
    /// A UDP listener's key, with the cookie for a `Connect` in `sequence`.
    Cookie,
}

impl Kind {
    /// Whether it is the traffic of an open connection.
    #[inline]
    pub fn is_within_connection(self) -> bool {
        matches!(self, Self::Data | Self::Status | Self::Nak)
    }

    const ALL: [Self; 12] = [
        Self::Connect,
        Self::Refuse,
        Self::Accept,
        Self::Reset,
        Self::Data,
        Self::Status,
        Self::Nak,
        Self::Heartbeat,
        Self::Fetch,
        Self::Catalogue,
        Self::Fin,
        Self::Cookie,
    ];
}

/// The start of every packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    /// What the packet is for.
    pub kind: Kind,
    /// The receiver's number for the connection, or a tag for the group's address and port.
    pub channel: u32,
    /// The connection's or the stream's random id.
    pub stream: u64,
    /// The frame's number, or else that of the sender's next.
    pub sequence: u64,
    /// When it was sent, in units of 1,024 ns on the sender's clock.
    pub stamp: u32,
    /// As the kind says.
    pub extra: u32,
}

/// The part of the header that is the same in every version.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct RawPrefix {
    magic: [u8; 2],
    version: u8,
    kind: u8,
    channel: U32,
    stream: U64,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct RawHeader {
    prefix: RawPrefix,
    sequence: U64,
    stamp: U32,
    extra: U32,
}

const _: () = assert!(size_of::<RawHeader>() == HEADER_LEN);

impl Header {
    /// A header whose other fields are zero.
    pub fn new(kind: Kind, channel: u32, stream: u64) -> Self {
        Self {
            kind,
            channel,
            stream,
            sequence: 0,
            stamp: 0,
            extra: 0,
        }
    }

    /// The answer to a packet of a connection that is not known.
    pub fn reset(&self) -> Self {
        Self::new(Kind::Reset, self.channel, self.stream)
    }

    /// The same connection or stream, for another packet.
    #[inline]
    pub(super) fn with(self, kind: Kind, sequence: u64, now: Nanos) -> Self {
        Self {
            kind,
            sequence,
            stamp: stamp(now),
            ..self
        }
    }

    #[inline]
    pub(super) fn write(&self, packet: &mut [u8]) {
        let prefix = RawPrefix {
            magic: MAGIC,
            version: VERSION,
            kind: self.kind as u8,
            channel: self.channel.into(),
            stream: self.stream.into(),
        };
        let raw = RawHeader {
            prefix,
            sequence: self.sequence.into(),
            stamp: self.stamp.into(),
            extra: self.extra.into(),
        };
        packet[..HEADER_LEN].copy_from_slice(raw.as_bytes());
    }
}

/// Readdresses a packet, for a stream that is sent on several groups.
#[inline]
pub fn set_channel(packet: &mut [u8], channel: u32) {
    packet[offset_of!(RawPrefix, channel)..][..4].copy_from_slice(&channel.to_le_bytes());
}

#[inline]
pub(super) fn stamp(now: Nanos) -> u32 {
    (now >> 10) as u32
}

/// When one of our own stamps was made, rounded down.
pub(super) fn stamped_at(echo: u32, now: Nanos) -> Nanos {
    (now >> 10).saturating_sub(stamp(now).wrapping_sub(echo).into()) << 10
}

/// Why bytes are not a packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unreadable {
    /// They are not ours, or are damaged.
    Foreign,
    /// They are of another version.
    Version {
        /// Which.
        version: u8,
        /// Whether they ask for a connection.
        is_connect: bool,
        /// As in [`Header`].
        channel: u32,
        /// As in [`Header`].
        stream: u64,
    },
}

/// A received packet.
#[derive(Debug, Clone, Copy)]
pub struct Packet<'a> {
    /// Its header.
    pub header: Header,
    /// The rest. Where that is a frame, its length is a multiple of 8 and not 0.
    pub body: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Checks and splits received bytes.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Unreadable> {
        let (prefix, _) = RawPrefix::ref_from_prefix(bytes).map_err(|_| Unreadable::Foreign)?;
        let (version, kind) = (prefix.version, prefix.kind);
        let (channel, stream) = (prefix.channel.get(), prefix.stream.get());
        if prefix.magic != MAGIC {
            return Err(Unreadable::Foreign);
        }
        if version != VERSION {
            let is_connect = kind == Kind::Connect as u8;
            return Err(Unreadable::Version {
                version,
                is_connect,
                channel,
                stream,
            });
        }
        let (raw, body) = RawHeader::ref_from_prefix(bytes).map_err(|_| Unreadable::Foreign)?;
        let kind = Kind::ALL.get(usize::from(kind).wrapping_sub(1));
        let kind = *kind.ok_or(Unreadable::Foreign)?;
        let is_frame = matches!(kind, Kind::Data | Kind::Catalogue | Kind::Fin);
        if bytes.len() > MTU_MAX || is_frame && (body.is_empty() || !body.len().is_multiple_of(8)) {
            return Err(Unreadable::Foreign);
        }
        let header = Header {
            kind,
            channel,
            stream,
            sequence: raw.sequence.get(),
            stamp: raw.stamp.get(),
            extra: raw.extra.get(),
        };
        Ok(Self { header, body })
    }

    /// The name of its sender's node, which may follow a group's heartbeat or report.
    pub fn name(&self) -> Option<String> {
        let name = self.body.get(
            match self.header.kind {
                Kind::Heartbeat => {
                    let is_mirror = Heartbeat::parse(self.body)?.mirror.is_some();
                    size_of::<RawHeartbeat>() + Mirror::LEN * usize::from(is_mirror)
                }
                _ => size_of::<RawStatus>(),
            }..,
        )?;
        let name = str::from_utf8(name)
            .ok()
            .filter(|it| (1..=NODE_NAME_LEN_MAX).contains(&it.len()))?;
        Some(name.replace(char::is_control, " "))
    }

    /// A NAK's ranges, as first packet and count.
    pub(super) fn ranges(&self) -> impl Iterator<Item = [u64; 2]> {
        let ranges = self.body.chunks_exact(size_of::<[U64; 2]>());
        let ranges = ranges
            .take(NAK_RANGES_MAX)
            .flat_map(<[U64; 2]>::read_from_bytes);
        ranges.map(|range| range.map(U64::get))
    }
}

/// A short packet, built on the stack.
pub struct PacketBuilder {
    bytes: [u8; MTU_MIN],
    len: usize,
}

impl PacketBuilder {
    /// A packet with no body yet.
    pub fn new(header: Header) -> Self {
        let mut bytes = [0; MTU_MIN];
        header.write(&mut bytes);
        Self {
            bytes,
            len: HEADER_LEN,
        }
    }

    /// Adds to the body as much as fits.
    pub fn push(&mut self, bytes: &[u8]) -> &mut Self {
        let len = bytes.len().min(MTU_MIN - self.len);
        self.bytes[self.len..][..len].copy_from_slice(&bytes[..len]);
        self.len += len;
        self
    }

    fn with_body(header: Header, body: &(impl IntoBytes + Immutable)) -> Self {
        let mut builder = Self::new(header);
        builder.push(body.as_bytes());
        builder
    }

    /// Adds a range to a NAK.
    pub(super) fn push_range(&mut self, first: u64, count: u64) {
        self.push([first, count].map(U64::new).as_bytes());
    }

    /// The packet.
    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }
}

/// One end's terms for a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Offer {
    /// The key that the listener gave when it was resolved.
    pub key: u64,
    /// The service at the listener's address that the connection is for.
    pub service_id: u16,
    /// This end's number for the connection.
    pub channel: u32,
    /// The number of its first frame.
    pub first: u64,
    /// The longest packet that it can take.
    pub mtu: usize,
    /// How many frames it can hold.
    pub window: u64,
    /// How long it waits for a silent peer.
    pub liveness: Nanos,
    /// How many times it would double the interval between keep-alives, as it has many links.
    pub doublings: u16,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct RawOffer {
    key: U64,
    channel: U32,
    service_id: U16,
    doublings: U16,
    first: U64,
    mtu: U64,
    window: U64,
    liveness: U64,
}

impl Offer {
    /// The `Connect` or `Accept` that carries it.
    pub fn encode(&self, header: Header) -> PacketBuilder {
        let raw = RawOffer {
            key: self.key.into(),
            channel: self.channel.into(),
            service_id: self.service_id.into(),
            doublings: self.doublings.into(),
            first: self.first.into(),
            mtu: (self.mtu as u64).into(),
            window: self.window.into(),
            liveness: self.liveness.into(),
        };
        PacketBuilder::with_body(header, &raw)
    }

    /// Reads the body of a `Connect` or an `Accept`.
    pub fn parse(body: &[u8]) -> Option<Self> {
        let (raw, _) = RawOffer::ref_from_prefix(body).ok()?;
        let offer = Self {
            key: raw.key.get(),
            service_id: raw.service_id.get(),
            channel: raw.channel.get(),
            first: raw.first.get(),
            mtu: raw.mtu.get().try_into().ok()?,
            window: raw.window.get(),
            liveness: raw.liveness.get(),
            doublings: raw.doublings.get(),
        };
        (offer.mtu >= MTU_MIN && (1..=1 << 20).contains(&offer.window)).then_some(offer)
    }
}

/// A receiver's report. Numbers are as on the wire.
#[derive(Debug, Clone, Copy)]
pub(super) struct Status {
    /// The receiver's random id in a group.
    pub member: u64,
    /// It needs no packet before this one.
    pub received: u64,
    /// It has room for every packet before this one.
    pub limit: u64,
    /// In a group, the number of a message in the last frame that it handed over.
    pub position: u64,
    /// In a group, how many frames it has handed over that the application has yet to read.
    pub unread: u64,
    /// Whether it has given up packets since then.
    pub has_skipped: bool,
    /// The newest stamp that it has seen, and how long ago.
    pub echo: Option<(u32, Nanos)>,
    pub wants_answer: bool,
    pub is_leaving: bool,
    /// Whether it leaves because it has lost the sender, and not on purpose.
    pub has_failed: bool,
    /// Whether it has asked never to be waited for.
    pub may_drop: bool,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct RawStatus {
    member: U64,
    received: U64,
    limit: U64,
    echo: U64,
    held: U64,
    flags: U64,
    position: U64,
    unread: U64,
}

impl Status {
    pub fn encode(&self, header: Header) -> PacketBuilder {
        let (echo, held) = self.echo.unwrap_or_default();
        let flags = pack([
            self.echo.is_some(),
            self.wants_answer,
            self.is_leaving,
            self.has_skipped,
            self.has_failed,
            self.may_drop,
        ]);
        let raw = RawStatus {
            member: self.member.into(),
            received: self.received.into(),
            limit: self.limit.into(),
            echo: U64::new(echo.into()),
            held: held.into(),
            flags: flags.into(),
            position: self.position.into(),
            unread: self.unread.into(),
        };
        PacketBuilder::with_body(header, &raw)
    }

    pub fn parse(body: &[u8]) -> Option<Self> {
        let (raw, _) = RawStatus::ref_from_prefix(body).ok()?;
        let [
            has_echo,
            wants_answer,
            is_leaving,
            has_skipped,
            has_failed,
            may_drop,
        ] = unpack(raw.flags.get());
        Some(Self {
            member: raw.member.get(),
            received: raw.received.get(),
            limit: raw.limit.get(),
            position: raw.position.get(),
            unread: raw.unread.get(),
            has_failed,
            may_drop,
            has_skipped,
            echo: has_echo.then_some((raw.echo.get() as u32, raw.held.get())),
            wants_answer,
            is_leaving,
        })
    }
}

/// What a group's sender tells all its receivers. Numbers are as on the wire.
#[derive(Debug, Clone, Copy)]
pub struct Heartbeat {
    /// The number of the stream's first packet.
    pub first: u64,
    /// The oldest packet that can still be retransmitted.
    pub oldest: u64,
    /// The first packet that is yet to be filled.
    pub live: u64,
    /// The number of the stream's first message.
    pub first_message: u64,
    /// The number of the first message that begins in `live` or later.
    pub live_message: u64,
    /// How long ago the stream began.
    pub age: Nanos,
    /// The longest packet that it sends.
    pub mtu: u64,
    /// How many receivers it knows.
    pub members: u64,
    /// Their smoothed round-trip time.
    pub round_trip: Nanos,
    /// How often each is to report.
    pub report_every: Nanos,
    /// Whether the sender waits for the slowest receiver. Receivers must then also report progress.
    pub is_gated: bool,
    /// Whether it is waiting for reports now.
    pub wants_answer: bool,
    /// As in [`SessionInfo`].
    pub is_relay: bool,
    /// As in [`SessionInfo`].
    pub publisher: u64,
    /// As in [`SessionInfo`].
    pub mirror: Option<Mirror>,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct RawHeartbeat {
    first: U64,
    oldest: U64,
    live: U64,
    first_message: U64,
    live_message: U64,
    age: U64,
    mtu: U64,
    members: U64,
    round_trip: U64,
    report_every: U64,
    flags: U64,
    publisher: U64,
}

impl Heartbeat {
    /// The session, whose id is in the packet's header.
    pub fn info(&self, id: u64) -> SessionInfo {
        SessionInfo {
            id,
            publisher: self.publisher,
            is_relay: self.is_relay,
            mirror: self.mirror,
        }
    }

    pub(super) fn encode(&self, header: Header) -> PacketBuilder {
        let is_mirror = self.mirror.is_some();
        let flags = pack([self.is_gated, self.wants_answer, self.is_relay, is_mirror]);
        let raw = RawHeartbeat {
            first: self.first.into(),
            oldest: self.oldest.into(),
            live: self.live.into(),
            first_message: self.first_message.into(),
            live_message: self.live_message.into(),
            age: self.age.into(),
            mtu: self.mtu.into(),
            members: self.members.into(),
            round_trip: self.round_trip.into(),
            report_every: self.report_every.into(),
            flags: flags.into(),
            publisher: self.publisher.into(),
        };
        let mut packet = PacketBuilder::with_body(header, &raw);
        if let Some(mirror) = self.mirror {
            packet.push(&mirror.encode());
        }
        packet
    }

    /// Reads the body of a `Heartbeat`.
    pub fn parse(body: &[u8]) -> Option<Self> {
        let (raw, rest) = RawHeartbeat::ref_from_prefix(body).ok()?;
        let mirror = rest.first_chunk().and_then(|it| Mirror::decode(*it));
        let [is_gated, wants_answer, is_relay, is_mirror] = unpack(raw.flags.get());
        Some(Self {
            first: raw.first.get(),
            oldest: raw.oldest.get(),
            live: raw.live.get(),
            first_message: raw.first_message.get(),
            live_message: raw.live_message.get(),
            age: raw.age.get(),
            mtu: raw.mtu.get(),
            members: raw.members.get(),
            round_trip: raw.round_trip.get(),
            report_every: raw.report_every.get(),
            publisher: raw.publisher.get(),
            mirror: mirror.filter(|_| is_mirror && !is_relay),
            is_gated,
            wants_answer,
            is_relay,
        })
    }
}

fn pack<const N: usize>(flags: [bool; N]) -> u64 {
    flags
        .iter()
        .rfold(0, |bits, flag| bits << 1 | u64::from(*flag))
}

fn unpack<const N: usize>(bits: u64) -> [bool; N] {
    std::array::from_fn(|index| bits >> index & 1 == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn data() -> Vec<u8> {
        let header = Header {
            extra: 5,
            ..Header::new(Kind::Data, 1, 2)
        };
        PacketBuilder::new(header.with(Kind::Data, 3, 4 << 10))
            .push(b"8 bytes!")
            .bytes()
            .to_vec()
    }

    #[test]
    fn the_layout_is_fixed() {
        let expected =
            b"vb\x02\x05\x01\0\0\0\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x04\0\0\0\x05\0\0\08 bytes!";
        assert_eq!(data(), expected);
        let Packet { header, body } = Packet::parse(expected).unwrap();
        assert_eq!(PacketBuilder::new(header).push(body).bytes(), expected);
        assert!(
            Kind::ALL
                .iter()
                .zip(1..)
                .all(|(kind, number)| *kind as u8 == number)
        );
    }

    #[test]
    fn a_cut_packet_is_foreign_and_another_version_is_named() {
        let mut bytes = data();
        for len in 0..bytes.len() {
            assert_eq!(
                Packet::parse(&bytes[..len]).unwrap_err(),
                Unreadable::Foreign
            );
        }
        bytes[2] = 9;
        let error = Packet::parse(&bytes[..16]).unwrap_err();
        assert!(matches!(
            error,
            Unreadable::Version {
                version: 9,
                stream: 2,
                ..
            }
        ));
    }

    #[test]
    fn a_stamp_is_dated_across_its_wrap() {
        let then = (1 << 42) - 2048;
        assert_eq!(stamped_at(stamp(then), then + 1_000_000), then);
    }
}
