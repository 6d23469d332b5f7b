//! The bytes of one-sided access: tokens, and the operations that an `ACCESS` record holds.
//!
//! An operation is five little-endian words, and then its data, padded with zeros to a multiple
//! of 8. The first word has its code (8 bits), a detail (8), 16 zeros and the data's length (32).

use crate::error::{Error, ErrorKind, Result};
use crate::wire::record::Malformed;

/// What a peer may do with exposed memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Access {
    /// It may `get`.
    Read = 1,
    /// It may `put`.
    Write = 2,
    /// It may do both.
    ReadWrite = 3,
}

impl Access {
    fn from_bits(bits: u8) -> Option<Self> {
        [Self::Read, Self::Write, Self::ReadWrite]
            .into_iter()
            .find(|access| *access as u8 == bits)
    }
}

/// Which way a transfer's bytes go, as its initiator sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// From the exposed memory.
    Get = 1,
    /// Into it.
    Put = 2,
}

/// Why an owner does not allow a transfer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// It never made the token for this connection.
    Unknown = 1,
    /// It has revoked the token.
    Revoked = 2,
    /// The transfer does not lie within the exposed memory.
    OutOfRange = 3,
    /// The memory is not exposed in that direction.
    WrongDirection = 4,
}

impl Refusal {
    const ALL: [Self; 4] = [
        Self::Unknown,
        Self::Revoked,
        Self::OutOfRange,
        Self::WrongDirection,
    ];
}

impl From<Refusal> for Error {
    #[cold]
    fn from(refusal: Refusal) -> Self {
        let (kind, message) = match refusal {
            Refusal::Unknown => (
                ErrorKind::Refused,
                "the token is for another connection, or for one that has ended; \
                 use the remote that it came on, or ask for a new token",
            ),
            Refusal::Revoked => (
                ErrorKind::Refused,
                "the token has been revoked; its owner must keep the exposure until the \
                 transfer has completed",
            ),
            Refusal::OutOfRange => (
                ErrorKind::Invalid,
                "the transfer is out of the token's range; keep offset + length within its length",
            ),
            Refusal::WrongDirection => (
                ErrorKind::Refused,
                "the token does not allow that direction; a get needs memory that is exposed \
                 for reading, and a put for writing",
            ),
        };
        Self::new(kind, message)
    }
}

/// Names exposed memory, and says what may be done with it. Its owner trusts only the key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Token {
    /// The owner's name for the exposure.
    pub key: u64,
    /// The exposed bytes.
    pub len: u64,
    /// What the peer may do.
    pub access: Access,
}

impl Token {
    /// The length of its bytes.
    pub const LEN: usize = 24;

    /// The last byte is the format's version.
    const MAGIC: [u8; 7] = *b"verbus\x01";

    /// The magic, the access, the key and the length.
    pub fn encode(self) -> [u8; Self::LEN] {
        let mut bytes = [self.access as u8; Self::LEN];
        bytes[..7].copy_from_slice(&Self::MAGIC);
        bytes[8..16].copy_from_slice(&self.key.to_le_bytes());
        bytes[16..].copy_from_slice(&self.len.to_le_bytes());
        bytes
    }

    /// Reads exactly one token.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        if let ([[magic @ .., access], key, len], []) = bytes.as_chunks::<8>()
            && *magic == Self::MAGIC
            && let Some(access) = Access::from_bits(*access)
        {
            let (key, len) = (u64::from_le_bytes(*key), u64::from_le_bytes(*len));
            return Ok(Self { key, len, access });
        }
        let (len, expected) = (bytes.len(), Self::LEN);
        let message =
            format!("these {len} bytes are not a token; pass exactly the {expected} that it gave");
        Err(Error::new(ErrorKind::Invalid, message))
    }

    /// Whether it allows a transfer of `len` bytes at `offset`.
    pub fn check(self, direction: Direction, offset: u64, len: u64) -> Result<(), Refusal> {
        if self.access as u8 & direction as u8 == 0 {
            Err(Refusal::WrongDirection)
        } else if offset.checked_add(len).is_none_or(|end| end > self.len) {
            Err(Refusal::OutOfRange)
        } else {
            Ok(())
        }
    }
}

/// How a device reaches exposed memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeviceKey {
    /// The address of its first byte.
    pub address: u64,
    /// On RDMA, the remote key.
    pub key: u64,
}

/// One step of the protocol. An `id` is the initiator's, and is free again once it is answered.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Op {
    /// Announces an exposure, with the device's key if it has one.
    Grant(Token, Option<DeviceKey>),
    /// Ends an exposure.
    Revoke { key: u64, nonce: u64 },
    /// Answers that, once the device's transfers are over. The nonce shows that it was read.
    Revoked { key: u64, nonce: u64 },
    /// Asks whether the key is exposed. Its grant, if any, comes before the `Done`.
    Ask { id: u64, key: u64 },
    /// Is answered by `len` bytes of `Data`, which a refusal may cut short.
    Get {
        id: u64,
        key: u64,
        offset: u64,
        len: u64,
    },
    /// Has the first of the `left` bytes that go at `offset`. The last part is answered by `Done`.
    Put {
        id: u64,
        key: u64,
        offset: u64,
        left: u64,
    },
    /// Has a get's bytes from `offset` on.
    Data { id: u64, offset: u64 },
    /// Ends a transfer or answers an `Ask`.
    Done { id: u64, refusal: Option<Refusal> },
    /// Stops the peer's requests or replies, which lie unread in the way of operations, or with
    /// `false` restarts them.
    Pause(bool),
}

impl Op {
    /// The bytes before an operation's data.
    pub const LEN: usize = 40;

    /// The bytes that go before `data_len` of data.
    pub fn encode(self, data_len: u32) -> [u8; Self::LEN] {
        let (code, detail, [a, b, c, d]) = match self {
            Self::Grant(Token { key, len, access }, None) => (1, access as u8, [key, len, 0, 0]),
            Self::Grant(Token { key, len, access }, Some(device)) => {
                (2, access as u8, [key, len, device.address, device.key])
            }
            Self::Revoke { key, nonce } => (3, 0, [key, nonce, 0, 0]),
            Self::Revoked { key, nonce } => (4, 0, [key, nonce, 0, 0]),
            Self::Ask { id, key } => (5, 0, [id, key, 0, 0]),
            Self::Get {
                id,
                key,
                offset,
                len,
            } => (6, 0, [id, key, offset, len]),
            Self::Put {
                id,
                key,
                offset,
                left,
            } => (7, 0, [id, key, offset, left]),
            Self::Data { id, offset } => (8, 0, [id, offset, 0, 0]),
            Self::Done { id, refusal } => (9, refusal.map_or(0, |it| it as u8), [id, 0, 0, 0]),
            Self::Pause(is_paused) => (10, is_paused.into(), [0; 4]),
        };
        let first = code | u64::from(detail) << 8 | u64::from(data_len) << 32;
        let words = [first, a, b, c, d].map(u64::to_le_bytes);
        words.as_flattened().try_into().expect("five words")
    }

    /// Takes the first operation and its data off `bytes`.
    pub fn read<'a>(bytes: &mut &'a [u8]) -> Result<(Self, &'a [u8]), Malformed> {
        const CUT: Malformed = Malformed("a memory operation that runs past its record");
        const UNKNOWN: Malformed = Malformed("a memory operation that is not known");
        let words = bytes.as_chunks().0.first_chunk().ok_or(CUT)?;
        let [first, a, b, c, d] = words.map(u64::from_le_bytes);
        let (detail, data_len) = ((first >> 8) as u8, (first >> 32) as usize);
        let token = || {
            let (key, len, access) = (a, b, Access::from_bits(detail).ok_or(UNKNOWN)?);
            Ok(Token { key, len, access })
        };
        let op = match first as u8 {
            1 => Self::Grant(token()?, None),
            2 => Self::Grant(token()?, Some(DeviceKey { address: c, key: d })),
            3 => Self::Revoke { key: a, nonce: b },
            4 => Self::Revoked { key: a, nonce: b },
            5 => Self::Ask { id: a, key: b },
            6 => Self::Get {
                id: a,
                key: b,
                offset: c,
                len: d,
            },
            7 => Self::Put {
                id: a,
                key: b,
                offset: c,
                left: d,
            },
            8 => Self::Data { id: a, offset: b },
            9 => Self::Done {
                id: a,
                refusal: match detail.checked_sub(1) {
                    Some(index) => Some(*Refusal::ALL.get(usize::from(index)).ok_or(UNKNOWN)?),
                    None => None,
                },
            },
            10 => Self::Pause(detail != 0),
            _ => return Err(UNKNOWN),
        };
        let padded = bytes[Self::LEN..].split_at_checked(data_len.next_multiple_of(8));
        let (data, rest) = padded.ok_or(CUT)?;
        *bytes = rest;
        Ok((op, &data[..data_len]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKEN: Token = Token {
        key: 0x0102,
        len: 16,
        access: Access::Read,
    };

    #[test]
    fn a_token_has_these_bytes_and_no_others_are_one() {
        let bytes = TOKEN.encode();
        assert_eq!(
            &bytes,
            b"verbus\x01\x01\x02\x01\0\0\0\0\0\0\x10\0\0\0\0\0\0\0"
        );
        assert_eq!(Token::decode(&bytes), Ok(TOKEN));
        for other in [&bytes[..23], &[&bytes[..], &[0]].concat(), &[1; 24], &[]] {
            assert_eq!(Token::decode(other).unwrap_err().kind(), ErrorKind::Invalid);
        }
    }

    #[test]
    fn a_token_allows_only_its_range_and_direction() {
        let get = |offset, len| TOKEN.check(Direction::Get, offset, len);
        assert_eq!([get(0, 16), get(16, 0)], [Ok(()); 2]);
        let outside = [get(1, 16), get(17, 0), get(u64::MAX, 2)];
        assert_eq!(outside, [Err(Refusal::OutOfRange); 3]);
        let put = TOKEN.check(Direction::Put, 0, 0);
        assert_eq!(put, Err(Refusal::WrongDirection));
    }

    #[test]
    fn an_operation_has_these_bytes_and_a_cut_one_is_an_error() {
        let op = Op::Put {
            id: 1,
            key: 2,
            offset: 3,
            left: 4,
        };
        let words = [0x3_0000_0007, 1, 2, 3, 4, 0x63_6261].map(u64::to_le_bytes);
        let bytes = words.as_flattened();
        assert_eq!(op.encode(3), bytes[..Op::LEN]);
        assert_eq!(Op::read(&mut &*bytes), Ok((op, &b"abc"[..])));
        assert!((0..bytes.len()).all(|len| Op::read(&mut &bytes[..len]).is_err()));
    }
}
