//! The packets of MoldUDP64 and IEX-TP, which both number their messages within a session.

use crate::field;

pub(crate) const MOLD_HEADER_LEN: usize = 20;
const IEX_HEADER_LEN: usize = 40;
/// The message count with which MoldUDP64 ends a session.
pub(crate) const END_OF_SESSION: u16 = 0xffff;
/// No feed gets this far, and below it sums cannot overflow.
pub(crate) const SEQUENCE_MAX: u64 = 1 << 56;

/// What a sequence number counts within.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Session {
    Mold([u8; 10]),
    /// The protocol, channel and session ids, as they lie in the header.
    Iex([u8; 10]),
}

/// A packet whose message blocks have been checked to fill it exactly.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Packet<'a> {
    pub session: Session,
    /// The number of the first message or, in a heartbeat, of the next one.
    pub first: u64,
    pub count: u16,
    pub ends_session: bool,
    /// The sender's clock. Only IEX-TP has it.
    pub sent: Option<u64>,
    pub blocks: &'a [u8],
}

impl<'a> Packet<'a> {
    pub fn mold(payload: &'a [u8]) -> Option<Self> {
        let (header, blocks) = payload.split_first_chunk::<MOLD_HEADER_LEN>()?;
        let (name, count) = (
            field::<10>(header, 0),
            u16::from_be_bytes(field(header, 18)),
        );
        let is_text = name[0] != 0 && name.iter().all(|byte| matches!(byte, 0 | b' '..=b'~'));
        let packet = Self {
            session: Session::Mold(name),
            first: u64::from_be_bytes(field(header, 10)),
            count: if count == END_OF_SESSION { 0 } else { count },
            ends_session: count == END_OF_SESSION,
            sent: None,
            blocks,
        };
        (is_text && packet.is_whole()).then_some(packet)
    }

    pub fn iex(payload: &'a [u8]) -> Option<Self> {
        let (header, blocks) = payload.split_first_chunk::<IEX_HEADER_LEN>()?;
        let packet = Self {
            session: Session::Iex(field(header, 2)),
            first: u64::from_le_bytes(field(header, 24)),
            count: u16::from_le_bytes(field(header, 14)),
            ends_session: false,
            sent: Some(u64::from_le_bytes(field(header, 32))),
            blocks,
        };
        let (version, len) = (header[0], u16::from_le_bytes(field(header, 12)));
        (version == 1 && usize::from(len) == blocks.len() && packet.is_whole()).then_some(packet)
    }

    fn is_whole(&self) -> bool {
        let mut messages = self.messages();
        self.first < SEQUENCE_MAX
            && messages.by_ref().count() == usize::from(self.count)
            && messages.rest.is_empty()
    }

    /// The number after its last message.
    pub fn end(&self) -> u64 {
        self.first + u64::from(self.count)
    }

    pub fn messages(&self) -> Messages<'a> {
        Messages::new(self.session, self.blocks)
    }
}

/// The messages in a packet's blocks, each of which is a two-byte length and that many bytes.
pub(crate) struct Messages<'a> {
    rest: &'a [u8],
    is_big_endian: bool,
}

impl<'a> Messages<'a> {
    pub fn new(session: Session, blocks: &'a [u8]) -> Self {
        Self {
            rest: blocks,
            is_big_endian: matches!(session, Session::Mold(_)),
        }
    }
}

impl<'a> Iterator for Messages<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        let (len, rest) = self.rest.split_first_chunk()?;
        let len = match self.is_big_endian {
            true => u16::from_be_bytes(*len),
            false => u16::from_le_bytes(*len),
        };
        let (message, rest) = rest.split_at_checked(len.into())?;
        self.rest = rest;
        Some(message)
    }
}

/// A MoldUDP64 header. Alone, with a count, it is a re-request for that many messages.
pub(crate) fn mold_header(session: [u8; 10], first: u64, count: u16) -> [u8; MOLD_HEADER_LEN] {
    let mut header = [0; MOLD_HEADER_LEN];
    header[..10].copy_from_slice(&session);
    header[10..18].copy_from_slice(&first.to_be_bytes());
    header[18..].copy_from_slice(&count.to_be_bytes());
    header
}
