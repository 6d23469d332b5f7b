//! The record that announces a large one, whose body a link then moves by itself.

use super::record::{self, Kind, Malformed, Record, footprint};

/// The longest header that an application can send beside its own memory.
pub const USER_HEADER_MAX: usize = 256;

/// The most bytes of a large record that travel in its announcement: a request's id and deadline,
/// and such a header.
pub const HEAD_MAX: usize = 16 + USER_HEADER_MAX;

/// The longest announcement, with its header.
pub const OFFER_LEN_MAX: usize = 24 + HEAD_MAX;

/// A record whose body is `head` and then `len` more bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Offer<'a> {
    /// The whole record's kind.
    pub kind: Kind,
    /// Its tag.
    pub tag: u32,
    /// How many bytes of `head` come before the payload.
    pub prefix: usize,
    /// Its first bytes.
    pub head: &'a [u8],
    /// The bytes that the link moves.
    pub len: usize,
}

impl<'a> Offer<'a> {
    /// Reads a [`Kind::BULK`] record.
    pub fn parse(Record { tag, body, .. }: Record<'a>) -> Result<Self, Malformed> {
        let (len, rest) = record::split_number(body)?;
        let (description, head) = record::split_number(rest)?;
        let (kind, prefix) = (
            Kind(description as u8),
            usize::from((description >> 8) as u8),
        );
        if !(1..=u32::MAX.into()).contains(&len) || !(prefix..=HEAD_MAX).contains(&head.len()) {
            return Err(Malformed("an offer that is not valid"));
        }
        Ok(Self {
            kind,
            tag,
            prefix,
            head,
            len: len as usize,
        })
    }

    /// Writes it as one.
    pub fn write<'b>(&self, space: &'b mut [u8; OFFER_LEN_MAX]) -> &'b [u8] {
        let description = u64::from(self.kind.0) | (self.prefix as u64) << 8;
        let words = [self.len as u64, description].map(u64::to_le_bytes);
        record::write(space, Kind::BULK, self.tag, words.as_flattened(), self.head);
        &space[..footprint(16 + self.head.len())]
    }

    /// The start of the whole record, and the length of its body.
    pub fn start(&self) -> (Record<'a>, usize) {
        let (kind, tag, body) = (self.kind, self.tag, self.head);
        (Record { kind, tag, body }, body.len() + self.len)
    }
}
