//! The messages of Nasdaq TotalView-ITCH 5.0.
//!
//! Each starts with its type (1 byte), stock locate (2), tracking number (2) and time (6).
//! Numbers are big-endian, and prices are in ten-thousandths of a dollar.

use crate::field;

/// The bytes that every type shares.
const HEADER_LEN: usize = 11;

const LENS: [u8; 256] = {
    let kinds = b"SRHYLVWKJhAFECXDUPQBINO";
    let sizes = [
        12, 39, 25, 20, 26, 35, 12, 28, 35, 21, 36, 40, 31, 36, 23, 19, 35, 44, 40, 19, 50, 20, 48,
    ];
    let (mut lens, mut index) = ([0; 256], 0);
    while index < kinds.len() {
        lens[kinds[index] as usize] = sizes[index];
        index += 1;
    }
    lens
};

/// The size of a message of this type, or 0 if the type is unknown.
#[inline]
pub fn len_of(kind: u8) -> usize {
    LENS[usize::from(kind)].into()
}

/// Whether the message has a known type and that type's size.
#[inline]
pub fn is_known(message: &[u8]) -> bool {
    message.len() >= HEADER_LEN && len_of(message[0]) == message.len()
}

/// Whether the message is known, and its time is one of day.
pub(crate) fn is_plausible(message: &[u8]) -> bool {
    is_known(message) && time(message).is_some_and(|time| time < 86_400_000_000_000)
}

/// The day's number for the message's stock. It is 0 for the whole market.
#[inline]
pub fn locate(message: &[u8]) -> u16 {
    match message {
        [_, high, low, ..] => u16::from_be_bytes([*high, *low]),
        _ => 0,
    }
}

/// The stock's symbol, padded, if the message is of a type that carries one and it is not blank.
pub(crate) fn symbol(message: &[u8]) -> Option<[u8; 8]> {
    let at = match message.first()? {
        b'R' => HEADER_LEN,
        _ if !is_known(message) => return None,
        b'H' | b'Y' | b'K' | b'J' | b'h' | b'N' | b'O' => HEADER_LEN,
        b'L' => 15,
        b'Q' => 19,
        b'A' | b'F' | b'P' => 24,
        b'I' => 28,
        _ => return None,
    };
    let symbol: [u8; 8] = *message.get(at..)?.first_chunk()?;
    symbol
        .iter()
        .any(|byte| !matches!(byte, b' ' | 0))
        .then_some(symbol)
}

/// Nanoseconds since midnight.
#[inline]
pub fn time(message: &[u8]) -> Option<u64> {
    let header: &[u8; HEADER_LEN] = message.first_chunk()?;
    Some(u64::from_be_bytes(field(header, 3)) & 0xffff_ffff_ffff)
}

/// The side of the book that an order rests on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    /// A bid.
    Buy,
    /// An offer.
    Sell,
}

/// What a message does to its stock's book. Orders are named by their reference numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are the specification's")]
pub enum Change {
    /// A new order: types `A` and `F`.
    Add {
        order: u64,
        side: Side,
        shares: u32,
        price: u32,
    },
    /// Shares were executed or cancelled: types `E`, `C` and `X`. An order with none left is gone.
    Reduce { order: u64, shares: u32 },
    /// The order is gone: type `D`.
    Delete { order: u64 },
    /// The order gives way to another on the same side: type `U`.
    Replace {
        order: u64,
        new_order: u64,
        shares: u32,
        price: u32,
    },
    /// The message is of a type that leaves the book alone, or of an unknown one.
    None,
    /// The message is about an order, but is too short or has an unknown side.
    Unreadable,
}

impl Change {
    /// Reads any bytes as a message.
    #[inline]
    pub fn of(message: &[u8]) -> Self {
        let Some(&kind @ (b'A' | b'F' | b'E' | b'C' | b'X' | b'D' | b'U')) = message.first() else {
            return Self::None;
        };
        if message.len() < len_of(kind) {
            return Self::Unreadable;
        }
        let number = |offset| u32::from_be_bytes(field(message, offset));
        let order = u64::from_be_bytes(field(message, 11));
        match kind {
            b'A' | b'F' => Self::Add {
                order,
                side: match message[19] {
                    b'B' => Side::Buy,
                    b'S' => Side::Sell,
                    _ => return Self::Unreadable,
                },
                shares: number(20),
                price: number(32),
            },
            b'D' => Self::Delete { order },
            b'U' => Self::Replace {
                order,
                new_order: u64::from_be_bytes(field(message, 19)),
                shares: number(27),
                price: number(31),
            },
            _ => Self::Reduce {
                order,
                shares: number(19),
            },
        }
    }
}
