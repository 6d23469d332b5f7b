//! The record: the unit that every fabric carries.
//!
//! An 8-byte little-endian header (length 24 bits, kind 8, tag 32) comes before the body, which
//! is padded with zeros to a multiple of 8. A frame holds one or more whole records.

/// Bytes in a header, and the alignment of every record.
pub const HEADER_LEN: usize = 8;

/// The longest body that a header can describe. Longer ones travel in parts.
pub const BODY_LEN_MAX: usize = (1 << 24) - 1;

/// The error for a peer's bytes that cannot be parsed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the peer sent {0}")]
pub struct Malformed(pub &'static str);

/// What a record is. Not an enum, since a peer can send any value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Kind(pub u8);

impl Kind {
    /// A published message. The tag is its topic's id.
    pub const MESSAGE: Self = Self(1);
    /// The body is the next message's number. Any that are missing before it are lost.
    pub const POSITION: Self = Self(2);
    /// The tag counts messages that the subscriber did not ask for.
    pub const SKIP: Self = Self(3);
    /// Names the topic id in the tag. The body is a 32-bit schema id, then the name, then a
    /// byte of 1 if its messages start with a stamp.
    pub const BIND: Self = Self(4);
    /// The publisher has ended the stream.
    pub const END: Self = Self(5);
    /// Opens a record that no frame holds. The body is its 32-bit length and 32-bit kind, then
    /// its first bytes. The tag is its own.
    pub const BEGIN: Self = Self(6);
    /// More of that record. The tag is the offset.
    pub const PART: Self = Self(7);
    /// In a ring or a log, stands for a record that is stored beside it.
    pub const LARGE: Self = Self(8);
    /// In a log, fills the space up to the wrap.
    pub const PAD: Self = Self(9);
    /// The body is a 64-bit id, a 64-bit deadline on the server's clock, then the request. The tag
    /// is its schema id.
    pub const REQUEST: Self = Self(10);
    /// The body is the request's id, then the reply. The tag is its schema id.
    pub const REPLY: Self = Self(11);
    /// The body is the request's id, then the server's reason in UTF-8.
    pub const FAILURE: Self = Self(12);
    /// The first record each way on a link: see [`handshake`](crate::wire::handshake).
    pub const HANDSHAKE: Self = Self(13);
    /// From a subscriber to its publisher: see [`Control`](crate::stream::Control).
    pub const CONTROL: Self = Self(14);
    /// A client's probe is a 64-bit number. The server's answer is that number, then its clock.
    pub const CLOCK: Self = Self(20);
    /// The body is the id of a request that the server read after its deadline, and dropped.
    pub const EXPIRED: Self = Self(21);
    /// Announces a record whose body the link moves by itself: see [`bulk`](crate::wire::bulk).
    pub const BULK: Self = Self(22);
    /// A step of a get, a put or an exposure. It is alone in its frame.
    pub const ACCESS: Self = Self(23);
    /// In a log, stands for a large message that it no longer has.
    pub const DROPPED: Self = Self(24);
}

/// A record's first word.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header(pub u64);

impl Header {
    /// The header for a body of `len` bytes, at most [`BODY_LEN_MAX`].
    #[inline]
    pub fn new(kind: Kind, tag: u32, len: usize) -> Self {
        debug_assert!(len <= BODY_LEN_MAX);
        Self(len as u64 | u64::from(kind.0) << 24 | u64::from(tag) << 32)
    }

    /// The body's length, without padding.
    #[inline]
    pub fn body_len(self) -> usize {
        self.0 as usize & BODY_LEN_MAX
    }

    /// The body's length if this is a message with no flags, and otherwise more than
    /// [`BODY_LEN_MAX`].
    #[inline]
    pub fn message_len(self) -> usize {
        (self.0 as u32 ^ u32::from(Kind::MESSAGE.0) << 24) as usize
    }

    /// The kind. Only five bits: the ring keeps flags in the other three.
    #[inline]
    pub fn kind(self) -> Kind {
        Kind((self.0 >> 24) as u8 & 0x1f)
    }

    /// A topic id for a message; otherwise as the kind says.
    #[inline]
    pub fn tag(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// A record that has been read, or is to be written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Record<'a> {
    /// What it is.
    pub kind: Kind,
    /// See [`Header::tag`].
    pub tag: u32,
    /// The body, without padding.
    pub body: &'a [u8],
}

/// The bytes that a record with a body of `len` takes.
#[inline]
pub fn footprint(len: usize) -> usize {
    (HEADER_LEN + len + 7) & !7
}

/// Takes the first record off `bytes`.
#[inline]
pub fn read<'a>(bytes: &mut &'a [u8]) -> Result<Record<'a>, Malformed> {
    const CUT: Malformed = Malformed("a record that runs past its frame");
    let header = Header(u64::from_le_bytes(*bytes.first_chunk().ok_or(CUT)?));
    let (record, rest) = bytes
        .split_at_checked(footprint(header.body_len()))
        .ok_or(CUT)?;
    *bytes = rest;
    let body = &record[HEADER_LEN..HEADER_LEN + header.body_len()];
    Ok(Record {
        kind: header.kind(),
        tag: header.tag(),
        body,
    })
}

/// Takes off `bytes` its first record and those after it that have the same header, and returns
/// how many. No step waits for a length that the step before has loaded, as with [`read`].
#[inline]
pub fn skip_run(bytes: &mut &[u8]) -> usize {
    let Some(&first) = bytes.first_chunk() else {
        return 0;
    };
    let (len, mut count) = (footprint(Header(u64::from_le_bytes(first)).body_len()), 0);
    while let Some((record, rest)) = bytes.split_at_checked(len)
        && record.first_chunk() == Some(&first)
    {
        (*bytes, count) = (rest, count + 1);
    }
    count
}

/// Writes a header at the start of `frame`, and returns the body for the caller to fill.
#[inline]
pub fn start(frame: &mut [u8], kind: Kind, tag: u32, len: usize) -> &mut [u8] {
    let record = &mut frame[..footprint(len)];
    // Buffers are reused, so padding would otherwise carry an older message's bytes.
    let last_word = record.len() - 8;
    record[last_word..].fill(0);
    record[..HEADER_LEN].copy_from_slice(&Header::new(kind, tag, len).0.to_le_bytes());
    &mut record[HEADER_LEN..HEADER_LEN + len]
}

/// Copies between slices of one length. Up to 64 bytes it takes a few moves, and no call.
#[inline(always)]
pub fn copy_short(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..][..N].copy_from_slice(&from[last..]);
    }
    match from.len() {
        16..=32 => ends::<16>(to, from),
        len if len > 64 => to.copy_from_slice(from),
        len if len > 32 => ends::<32>(to, from),
        len if len >= 8 => ends::<8>(to, from),
        len if len >= 4 => ends::<4>(to, from),
        len if len >= 2 => ends::<2>(to, from),
        1 => to[0] = from[0],
        _ => {}
    }
}

/// Writes a record whose body is `head` then `tail`, and returns its footprint.
#[inline]
pub fn write(frame: &mut [u8], kind: Kind, tag: u32, head: &[u8], tail: &[u8]) -> usize {
    let len = head.len() + tail.len();
    let (first, second) = start(frame, kind, tag, len).split_at_mut(head.len());
    first.copy_from_slice(head);
    second.copy_from_slice(tail);
    footprint(len)
}

/// Splits a body into its leading 64-bit number and the rest.
#[inline]
pub fn split_number(body: &[u8]) -> Result<(u64, &[u8]), Malformed> {
    let (number, rest) = body
        .split_first_chunk()
        .ok_or(Malformed("a record that is too short"))?;
    Ok((u64::from_le_bytes(*number), rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_has_these_bytes() {
        let mut frame = [0xff; 16];
        assert_eq!(write(&mut frame, Kind::MESSAGE, 0x0a0b, b"a", b"bc"), 16);
        assert_eq!(&frame, b"\x03\0\0\x01\x0b\x0a\0\0abc\0\0\0\0\0");
        let record = Record {
            kind: Kind::MESSAGE,
            tag: 0x0a0b,
            body: b"abc",
        };
        assert_eq!(read(&mut &frame[..]), Ok(record));
    }

    #[test]
    fn a_run_ends_at_another_header_or_a_record_that_is_cut() {
        let (mut frame, mut len) = ([0; 128], 0);
        for (tag, body) in [
            (1, "abc"),
            (1, "def"),
            (2, "ghi"),
            (2, ""),
            (2, "jkl"),
            (2, "mno"),
        ] {
            len += write(&mut frame[len..], Kind::MESSAGE, tag, body.as_bytes(), &[]);
        }
        let mut rest = &frame[..len - 1];
        assert_eq!([(); 5].map(|()| skip_run(&mut rest)), [2, 1, 1, 1, 0]);
        assert_eq!(rest.len(), 15);
    }

    #[test]
    fn a_short_copy_of_any_length_is_exact() {
        for len in 0..100 {
            let (from, mut to): (Vec<u8>, _) = ((1..=len).collect(), vec![0; len.into()]);
            copy_short(&mut to, &from);
            assert_eq!(to, from);
        }
    }

    #[test]
    fn a_cut_record_is_an_error() {
        let mut frame = [0; 16];
        write(&mut frame, Kind::MESSAGE, 0, b"abc", b"");
        assert!((0..16).all(|len| read(&mut &frame[..len]).is_err()));
    }
}
