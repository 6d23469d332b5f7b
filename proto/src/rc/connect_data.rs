//! The private data of connection requests, acceptances and rejections.
//!
//! All start with `vb` and the version. The connection manager pads them with zeros.

use super::{HEADER_LEN, LinkName};
use crate::error::{Error, ErrorKind};

/// The version of everything in this module, headers included.
pub const VERSION: u8 = 2;

/// The least that a link's receives must hold: a header, and a frame that can name any topic.
pub const RECEIVE_LEN_MIN: usize = HEADER_LEN + 384;

const PREFIX: [u8; 3] = [b'v', b'b', VERSION];

/// What a connection is for.
///
/// An XRC connection runs one way, so a link over XRC takes the last three: see `verbus_cm::xrc`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Purpose {
    /// An RC link.
    #[default]
    Rc = 0,
    /// Asks for a reverse connection. It is always rejected, at best with [`Refusal::DiallingBack`].
    Bootstrap = 1,
    /// An XRC link's way from the lane to the client.
    Reverse = 2,
    /// The way from a client to every SRQ of an XRC domain.
    Initiator = 3,
}

/// What one end tells the other. Fields that a purpose does not use are zero.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ConnectData {
    /// What the connection is for.
    pub purpose: Purpose,
    /// Which service at the address it is for.
    pub service_id: u16,
    /// What to put in headers that are sent to this end.
    pub link: LinkName,
    /// The size of this end's receives.
    pub receive_len: u32,
    /// The payload bytes in one packet of a request's path; 0 if it has no such limit.
    pub mtu: u16,
    /// XRC: where this end listens for the next connection.
    pub port: u16,
    /// XRC: the number of this end's SRQ. iWARP: the key of the byte that probes read.
    pub srq: u32,
    /// XRC: the initiator's QP at the server, as the server's completions name it.
    pub target: u32,
    /// XRC: chosen at random by the bootstrap request, and repeated by the reverse connection and the initiator.
    pub token: u64,
    /// XRC: names the domain of this end's SRQ. iWARP: that byte's address.
    pub domain: u64,
}

impl ConnectData {
    /// Writes it, in fewer than the 56 bytes that a request may carry.
    pub fn to_bytes(&self) -> Vec<u8> {
        [
            &PREFIX[..],
            &[self.purpose as u8],
            &self.service_id.to_le_bytes(),
            &self.link.slot.to_le_bytes(),
            &[self.link.generation],
            &self.receive_len.to_le_bytes(),
            &self.mtu.to_le_bytes(),
            &self.port.to_le_bytes(),
            &self.srq.to_le_bytes(),
            &self.target.to_le_bytes(),
            &self.token.to_le_bytes(),
            &self.domain.to_le_bytes(),
        ]
        .concat()
    }

    /// Reads one. The error is worded to make sense at either end.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        match bytes {
            [b'v', b'b', VERSION, fields @ ..] => Self::parse_fields(fields),
            [b'v', b'b', other, ..] => {
                return Err(format!(
                    "the two ends speak versions {VERSION} and {other} of the RDMA link protocol; \
                     run the same release on both"
                ));
            }
            _ => None,
        }
        .ok_or_else(|| "one end does not speak verbus; check the port".into())
    }

    /// Fails unless it can be the other end of a link.
    pub fn checked(self) -> Result<Self, Error> {
        let message = "the peer's receives are too small for a frame";
        match self.receive_len as usize >= RECEIVE_LEN_MIN {
            true => Ok(self),
            false => Err(Error::new(ErrorKind::Protocol, message)),
        }
    }

    fn parse_fields(mut bytes: &[u8]) -> Option<Self> {
        fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
            let (field, rest) = bytes.split_first_chunk()?;
            *bytes = rest;
            Some(*field)
        }
        let bytes = &mut bytes;
        let purposes = [
            Purpose::Rc,
            Purpose::Bootstrap,
            Purpose::Reverse,
            Purpose::Initiator,
        ];
        Some(Self {
            purpose: *purposes.get(usize::from(u8::from_le_bytes(take(bytes)?)))?,
            service_id: u16::from_le_bytes(take(bytes)?),
            link: LinkName {
                slot: u16::from_le_bytes(take(bytes)?),
                generation: u8::from_le_bytes(take(bytes)?),
            },
            receive_len: u32::from_le_bytes(take(bytes)?),
            mtu: u16::from_le_bytes(take(bytes)?),
            port: u16::from_le_bytes(take(bytes)?),
            srq: u32::from_le_bytes(take(bytes)?),
            target: u32::from_le_bytes(take(bytes)?),
            token: u64::from_le_bytes(take(bytes)?),
            domain: u64::from_le_bytes(take(bytes)?),
        })
    }
}

/// Why a request was rejected. The layout holds for all versions, so that a mismatch can be told.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Refusal {
    /// A reason for people.
    Because(String),
    /// The lane is in another process, which listens on this port.
    Redirect(u16),
    /// The bootstrap request was taken, and a reverse connection follows.
    DiallingBack,
    /// The listener cannot use XRC.
    NoXrc,
    /// The listener did not understand the request, for this reason.
    Incompatible(String),
    /// The listener's port takes packets of only this many bytes.
    Mtu(u16),
    /// What the dialler wants is not here now, for this reason, and may be later.
    Absent(String),
}

impl Refusal {
    /// Writes it. A reason ends at the first zero byte, or where the rejection has no more room.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (code, detail) = match self {
            Self::Because(reason) => (0, reason.as_bytes()),
            Self::Redirect(port) => (1, &port.to_le_bytes()[..]),
            Self::Mtu(bytes) => (5, &bytes.to_le_bytes()[..]),
            Self::Absent(reason) => (6, reason.as_bytes()),
            Self::DiallingBack => (2, &[][..]),
            Self::NoXrc => (3, &[][..]),
            Self::Incompatible(reason) => (4, reason.as_bytes()),
        };
        [&PREFIX[..], &[code], detail].concat()
    }

    /// Reads one, if the bytes are one.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let [b'v', b'b', _, code, detail @ ..] = bytes else {
            return None;
        };
        let reason = || {
            let text = detail.split(|&byte| byte == 0).next().unwrap_or_default();
            String::from_utf8_lossy(text).replace(char::is_control, " ")
        };
        Some(match code {
            1 => Self::Redirect(u16::from_le_bytes(*detail.first_chunk()?)),
            2 => Self::DiallingBack,
            3 => Self::NoXrc,
            4 => Self::Incompatible(reason()),
            5 => Self::Mtu(u16::from_le_bytes(*detail.first_chunk()?)),
            6 => Self::Absent(reason()),
            _ => Self::Because(reason()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn padded(mut bytes: Vec<u8>, len: usize) -> Vec<u8> {
        assert!(bytes.len() <= len);
        bytes.resize(len, 0);
        bytes
    }

    #[test]
    fn connect_data_survives_padding_and_not_truncation() {
        let connect_data = ConnectData {
            purpose: Purpose::Reverse,
            service_id: 1,
            link: LinkName {
                slot: 2,
                generation: 3,
            },
            receive_len: 4,
            mtu: 1024,
            port: 5,
            srq: 6,
            target: 7,
            token: 8,
            domain: u64::MAX,
        };
        let bytes = connect_data.to_bytes();
        assert!((0..bytes.len()).all(|len| ConnectData::parse(&bytes[..len]).is_err()));
        assert_eq!(ConnectData::parse(&padded(bytes, 56)), Ok(connect_data));
    }

    #[test]
    fn another_version_is_refused_with_both_numbers() {
        let reason = ConnectData::parse(b"vb\x09").unwrap_err();
        assert!(reason.contains("versions 2 and 9"), "{reason}");
        let refusal = Refusal::Incompatible(reason);
        assert_eq!(
            Refusal::parse(&padded(refusal.to_bytes(), 148)),
            Some(refusal)
        );
    }

    #[test]
    fn refusals_survive_padding() {
        use Refusal::*;
        for refusal in [
            Because("full".into()),
            Absent("later".into()),
            Redirect(7000),
            DiallingBack,
            NoXrc,
            Mtu(1024),
        ] {
            assert_eq!(
                Refusal::parse(&padded(refusal.to_bytes(), 148)),
                Some(refusal)
            );
        }
        assert_eq!(Refusal::parse(&[0; 148]), None);
    }
}
