//! pcapng files.

use pcap_parser::{BOM_MAGIC, EPB_MAGIC, IDB_MAGIC, SHB_MAGIC, SPB_MAGIC};
use pcap_parser::{Block, InterfaceDescriptionBlock, Linktype, OptionCode};

use super::{Capture, Frame, NANOS, record, word_at};
use crate::input::Input;
use crate::{Counts, Error, NO_TIME, Sink};

const INTERFACES_MAX: usize = 1 << 16;
/// A block's type and length and, in a section header, the mark that gives the byte order.
const HEAD_LEN: usize = 12;
/// The packet block of the format's first years.
const OLD_PACKET: u32 = 2;
/// Names, statistics, journal entries, secrets, the two custom blocks and Apple's processes.
const WITHOUT_PACKETS: [u32; 7] = [4, 5, 9, 10, 0xbad, 0x4000_0bad, 0x8000_0001];

pub(crate) fn is_next(start: &[u8]) -> bool {
    start.starts_with(&SHB_MAGIC.to_le_bytes())
}

pub(crate) fn read(
    input: &mut Input<'_>,
    capture: &mut Capture<'_>,
    sink: &mut impl Sink,
    counts: &mut Counts,
) -> Result<(), Error> {
    let (mut interfaces, mut is_big_endian, mut time) = (Vec::new(), false, NO_TIME);
    while input.fill(1, sink)? {
        let head = input.need(HEAD_LEN, sink)?;
        if is_next(head) {
            is_big_endian = head.ends_with(&BOM_MAGIC.to_be_bytes());
            interfaces.clear();
        }
        let [kind, len] = [0, 4].map(|offset| word_at(head, offset, is_big_endian));
        let (kind, bytes) = (kind as u32, record(input, len, sink)?);
        if len < HEAD_LEN || word_at(bytes, len - 4, is_big_endian) != len {
            return Err(input.broken("the block's length is malformed"));
        }
        let is_packet = [EPB_MAGIC, SPB_MAGIC, OLD_PACKET].contains(&kind);
        if is_packet {
            let Some(packet) = Packet::of(kind, &bytes[8..len - 4], is_big_endian) else {
                return Err(input.broken("the block is malformed"));
            };
            let interface = packet.interface;
            let Some(described): Option<&Interface> = interfaces.get(interface) else {
                return Err(input.broken(format!(
                    "the packet's interface, {interface}, is not described"
                )));
            };
            time = packet.ticks.map_or(time, |ticks| described.nanos(ticks));
            let frame = Frame {
                link: described.kind.0 as u16,
                interface: interface as u32,
                time,
                bytes: packet.bytes,
            };
            capture.accept(&frame, sink, counts)?;
        // The parser never sees a kind that we have no use for, since it panics on some.
        } else if [SHB_MAGIC, IDB_MAGIC].contains(&kind) {
            let parse = match is_big_endian {
                true => pcap_parser::parse_block_be,
                false => pcap_parser::parse_block_le,
            };
            match parse(bytes) {
                Ok((_, Block::InterfaceDescription(block)))
                    if interfaces.len() < INTERFACES_MAX =>
                {
                    interfaces.push(Interface::new(&block, is_big_endian));
                }
                Ok(_) => {}
                Err(_) => return Err(input.broken("the block is malformed")),
            }
        } else if !WITHOUT_PACKETS.contains(&kind) {
            capture.unsupported(format!("pcapng blocks of type {kind:#x}"), sink, counts);
        }
        input.advance(len, is_packet.into());
    }
    Ok(())
}

/// The body of any of the three packet blocks. The parser lacks the old one.
struct Packet<'a> {
    interface: usize,
    ticks: Option<u64>,
    bytes: &'a [u8],
}

impl<'a> Packet<'a> {
    fn of(kind: u32, body: &'a [u8], is_big_endian: bool) -> Option<Self> {
        let word = |offset| word_at(body, offset, is_big_endian);
        if kind == SPB_MAGIC {
            let bytes = body.get(4..)?;
            return Some(Self {
                interface: 0,
                ticks: None,
                bytes: bytes.get(..word(0)).unwrap_or(bytes),
            });
        }
        let bytes = body.get(20..)?.get(..word(12))?;
        let interface = match (kind, is_big_endian) {
            // Its other half counts drops.
            (OLD_PACKET, true) => word(0) >> 16,
            (OLD_PACKET, false) => word(0) & 0xffff,
            _ => word(0),
        };
        Some(Self {
            interface,
            ticks: Some((word(4) as u64) << 32 | word(8) as u64),
            bytes,
        })
    }
}

/// What a pcapng file says of an interface.
struct Interface {
    kind: Linktype,
    ticks_per_second: u128,
    offset_seconds: i64,
}

impl Interface {
    fn new(block: &InterfaceDescriptionBlock<'_>, is_big_endian: bool) -> Self {
        // Worked out here, since the parser knows no binary resolutions and one order of offset.
        let exponent = u32::from(block.if_tsresol & 0x7f);
        let base: u128 = if block.if_tsresol & 0x80 == 0 { 10 } else { 2 };
        let offset = block
            .options
            .iter()
            .find(|it| it.code == OptionCode::IfTsoffset);
        let offset = offset
            .and_then(|it| it.value.first_chunk())
            .map_or(0, |it| i64::from_le_bytes(*it));
        Self {
            kind: block.linktype,
            ticks_per_second: base.saturating_pow(exponent),
            offset_seconds: if is_big_endian {
                offset.swap_bytes()
            } else {
                offset
            },
        }
    }

    fn nanos(&self, ticks: u64) -> u64 {
        let nanos = u128::from(ticks) * u128::from(NANOS) / self.ticks_per_second;
        let offset = self.offset_seconds.saturating_mul(NANOS as i64);
        u64::try_from(nanos)
            .unwrap_or(u64::MAX)
            .saturating_add_signed(offset)
    }
}
