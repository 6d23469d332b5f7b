//! From captured frames to messages.

use std::net::{IpAddr, SocketAddr};

use etherparse::{EtherType, NetSlice, SlicedPacket, TransportSlice};
use foldhash::HashMap;
use pcap_parser::Linktype;

use crate::packet::Packet;
use crate::sequence::Sequencer;
use crate::{Counts, Flow, NO_TIME, Sink, TopicId, field};

/// How long, in the capture's nanoseconds, another line or a retransmission has to fill a hole.
const PATIENCE: u64 = 1_000_000_000;

/// What comes before the IP header.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Link {
    Ethernet,
    /// Linux's header for `tcpdump -i any`, which has an Ethernet type somewhere in it.
    Cooked {
        type_at: usize,
        len: usize,
    },
    /// This many bytes of no interest.
    Ip(usize),
}

impl Link {
    pub fn of(kind: Linktype) -> Option<Self> {
        // The upper bits say whether frames end in a checksum, which IP's length leaves out anyway.
        Some(match Linktype(kind.0 & 0xffff) {
            Linktype::ETHERNET => Self::Ethernet,
            Linktype::LINUX_SLL => Self::Cooked {
                type_at: 14,
                len: 16,
            },
            Linktype::LINUX_SLL2 => Self::Cooked {
                type_at: 0,
                len: 20,
            },
            Linktype::RAW | Linktype::IPV4 | Linktype::IPV6 => Self::Ip(0),
            Linktype::NULL | Linktype::LOOP => Self::Ip(4),
            _ => return None,
        })
    }

    fn slice(self, bytes: &[u8]) -> Option<SlicedPacket<'_>> {
        match self {
            Self::Ethernet => SlicedPacket::from_ethernet(bytes),
            Self::Cooked { type_at, len } => {
                let rest = bytes.get(len..)?;
                SlicedPacket::from_ether_type(
                    EtherType(u16::from_be_bytes(field(bytes, type_at))),
                    rest,
                )
            }
            Self::Ip(len) => SlicedPacket::from_ip(bytes.get(len..)?),
        }
        .ok()
    }
}

/// One captured frame.
pub(crate) struct Frame<'a> {
    pub link: Link,
    pub interface: u32,
    pub time: u64,
    pub bytes: &'a [u8],
    pub len_on_wire: u32,
}

pub(crate) struct Unpacker {
    sequencer: Sequencer,
    others: HashMap<SocketAddr, TopicId>,
}

impl Unpacker {
    pub fn new() -> Self {
        Self {
            sequencer: Sequencer::new(PATIENCE, None),
            others: HashMap::default(),
        }
    }

    pub fn accept(&mut self, frame: &Frame<'_>, sink: &mut impl Sink, counts: &mut Counts) -> Flow {
        let Some((destination, payload)) = udp_of(frame, counts) else {
            return Ok(());
        };
        let now = if frame.time == NO_TIME { 0 } else { frame.time };
        let path = (destination, frame.interface);
        if let Some(packet) = Packet::iex(payload).or_else(|| Packet::mold(payload)) {
            self.sequencer
                .accept(path, &packet, frame.time, sink, counts)?;
            return self.sequencer.expire(now, sink, counts);
        }
        if self.sequencer.knows(path) {
            counts.damaged += 1;
            return Ok(());
        }
        self.sequencer.expire(now, sink, counts)?;
        let topic = match self.others.get(&destination) {
            Some(topic) => *topic,
            None => {
                let host = destination.ip().to_string().replace('.', "_");
                let topic = sink.topic(&format!("udp.{host}.{}", destination.port()), 0)?;
                *self.others.entry(destination).or_insert(topic)
            }
        };
        sink.message(topic, frame.time, payload)
    }

    /// Delivers whatever still waits behind a hole.
    pub fn finish(mut self, sink: &mut impl Sink, counts: &mut Counts) -> Flow {
        self.sequencer.expire(u64::MAX, sink, counts)
    }
}

/// The frame's destination and UDP payload. If it has none, counts why.
fn udp_of<'a>(frame: &Frame<'a>, counts: &mut Counts) -> Option<(SocketAddr, &'a [u8])> {
    let reason = match frame.link.slice(frame.bytes) {
        Some(SlicedPacket {
            net: Some(net),
            transport: Some(TransportSlice::Udp(udp)),
            ..
        }) => {
            let ip: IpAddr = match net {
                NetSlice::Ipv4(ip) => ip.header().destination_addr().into(),
                NetSlice::Ipv6(ip) => ip.header().destination_addr().into(),
                NetSlice::Arp(_) => unreachable!("ARP carries no UDP"),
            };
            return Some(((ip, udp.destination_port()).into(), udp.payload()));
        }
        Some(packet) if packet.is_ip_payload_fragmented() => &mut counts.fragments,
        Some(_) => &mut counts.not_udp,
        None if frame.bytes.len() < frame.len_on_wire as usize => &mut counts.snapped,
        None => &mut counts.damaged,
    };
    *reason += 1;
    None
}
