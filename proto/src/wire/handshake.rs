//! The handshake that opens every connection: a [`Hello`] from the dialler, and its [`Answer`].
//! With a [key](super::key), four [`AuthStep`]s come before them. A subscriber that listens answers
//! with what it wants, and the publisher answers that as if it had been dialled.
//!
//! All start with a 16-bit version and a byte that says which they are. Numbers are little-endian,
//! and text and bytes follow a 16-bit length. Bytes after the last known field are ignored, so
//! later releases can add some.

use std::time::Duration;

use super::record::Malformed;
use super::session::{Mirror, SessionInfo};
use super::topic::{NAME_LEN_MAX, PATTERNS_MAX};

/// The version of the records and handshake messages. Peers that differ refuse each other.
pub const VERSION: u16 = 3;

/// The most bytes of its own that an application may show to an accept hook.
pub const PRIVATE_DATA_MAX: usize = 1024;

/// The longest name of a node, in bytes.
pub const NODE_NAME_LEN_MAX: usize = 48;

/// The longest reason for a refusal, in bytes.
pub const REASON_LEN_MAX: usize = 1024;

/// The longest handshake message.
pub const HANDSHAKE_LEN_MAX: usize = PATTERNS_MAX * (NAME_LEN_MAX + 2) + 2 * PRIVATE_DATA_MAX;

/// Random bytes that one end picks for one link.
pub type Nonce = [u8; 32];

/// Why a handshake message cannot be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum HandshakeError {
    /// The peer is of another release.
    #[error("protocol version {0} cannot talk to version {VERSION}; run one release on both ends")]
    Version(u16),
    /// The bytes make no sense.
    #[error(transparent)]
    Malformed(#[from] Malformed),
}

/// What the dialler wants.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Purpose {
    /// A publisher's messages.
    Subscribe {
        /// Its random id, the same on each of its connections.
        id: u64,
        /// The topics that it wants.
        patterns: Vec<String>,
        /// How long it has existed. One that is older than the stream is owed all of it.
        age: Duration,
        /// The stream that it last had, and the message that it needs next from that one.
        resume: Option<(u64, u64)>,
        /// It takes gaps, and must never hold the publisher back.
        may_drop: bool,
        /// If it is late, it starts at the oldest message kept, and not at the next.
        from_oldest: bool,
        /// In shared memory, the publisher's slot in the ready bitmap, if one comes with this.
        slot: u16,
    },
    /// A service's replies.
    Call {
        /// The service's name.
        service: String,
    },
    /// A subscriber for its messages.
    Publish {
        /// Its random id, the same on each of its connections.
        id: u64,
    },
}

/// The dialler's handshake message.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hello {
    /// What it wants.
    pub purpose: Purpose,
    /// The application's bytes for the listener's accept hook.
    pub private_data: Vec<u8>,
    /// Its node's name.
    pub name: Option<String>,
}

/// The listener's reply to a [`Hello`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Answer {
    /// The subscriber is accepted.
    Stream {
        /// The session.
        info: SessionInfo,
        /// The first message that it is owed.
        next: u64,
    },
    /// The subscriber is accepted, on shared memory. The ring's files come with this.
    Ring {
        /// The session.
        info: SessionInfo,
        /// Which of the ring's readers it is.
        slot: u8,
        /// The first message that it is owed, unless it joins live. What the ring lacks from
        /// there on is a gap.
        owed: Option<u64>,
    },
    /// The publisher is accepted, and is to answer this.
    Subscriber(Box<Purpose>),
    /// The client is accepted.
    Lane {
        /// The lane that took the connection.
        lane: u16,
        /// How many the server has.
        lanes: u16,
        /// The largest request that it takes.
        len_max: u32,
        /// In shared memory, the client's slot in the server's ready bitmap. Otherwise 0.
        slot: u16,
        /// Its steady clock as it answered, in nanoseconds.
        clock: u64,
    },
    /// The dialler is refused, for this reason.
    Refused(String),
    /// There is a server, without this service. The text says what it has.
    UnknownService(String),
    /// What the dialler wants is not here now, and may be later.
    Absent(String),
}

/// Why a connection is rejected. Each fabric carries the variant as a code.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RejectReason {
    /// A temporary condition. The dialler may retry.
    Absent(String),
    /// The dialler is refused.
    Refused(String),
}

impl From<RejectReason> for Answer {
    fn from(rejection: RejectReason) -> Self {
        match rejection {
            RejectReason::Absent(reason) => Self::Absent(reason),
            RejectReason::Refused(reason) => Self::Refused(reason),
        }
    }
}

/// A message of the challenge and response that proves a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AuthStep {
    /// The sender's challenge.
    Nonce(Nonce),
    /// Its response to both challenges.
    Proof([u8; 32]),
}

impl AuthStep {
    /// The message's bytes.
    pub fn encode(self) -> Vec<u8> {
        match self {
            Self::Nonce(nonce) => Out::new().put([16]).put(nonce).0,
            Self::Proof(proof) => Out::new().put([17]).put(proof).0,
        }
    }

    /// Reads a handshake message, or returns `None` for one of another kind.
    pub fn decode(bytes: &[u8]) -> Result<Option<Self>, HandshakeError> {
        let mut input = In::new(bytes)?;
        Ok(match input.take()? {
            [16] => Some(Self::Nonce(input.take()?)),
            [17] => Some(Self::Proof(input.take()?)),
            _ => None,
        })
    }
}

/// Lets one dialler into shared memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ticket {
    /// Names the listener's Unix socket.
    pub socket: u64,
    /// What the dialler shows there.
    pub secret: Nonce,
}

/// A message about moving to shared memory. The question comes first on its link, or not at all.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LocalStep {
    /// The dialler asks for a ticket.
    Ask,
    /// The listener has none to give.
    Decline,
    /// It gives one.
    Offer(Ticket),
}

impl LocalStep {
    /// The message's bytes.
    pub fn encode(self) -> Vec<u8> {
        match self {
            Self::Ask => Out::new().put([18]).0,
            Self::Decline => Out::new().put([19]).0,
            Self::Offer(it) => {
                Out::new()
                    .put([20])
                    .put(it.socket.to_le_bytes())
                    .put(it.secret)
                    .0
            }
        }
    }

    /// Reads a handshake message, or returns `None` for one of another kind.
    pub fn decode(bytes: &[u8]) -> Result<Option<Self>, HandshakeError> {
        let mut input = In::new(bytes)?;
        Ok(match input.take()? {
            [18] => Some(Self::Ask),
            [19] => Some(Self::Decline),
            [20] => Some(Self::Offer(Ticket {
                socket: input.u64()?,
                secret: input.take()?,
            })),
            _ => None,
        })
    }
}

impl Purpose {
    fn kind(&self) -> u8 {
        match self {
            Self::Subscribe { .. } => 1,
            Self::Call { .. } => 2,
            Self::Publish { .. } => 3,
        }
    }

    fn write(&self, out: Out) -> Out {
        match self {
            Self::Subscribe {
                id,
                patterns,
                age,
                resume,
                may_drop,
                from_oldest,
                slot,
            } => {
                let (stream, next) = resume.unwrap_or((0, 0));
                let out = out.put(id.to_le_bytes());
                let out = out.put((age.as_micros() as u64).to_le_bytes());
                let out = out.put(stream.to_le_bytes()).put(next.to_le_bytes());
                let flags = u8::from(*may_drop) | u8::from(*from_oldest) << 1;
                let out = out.put([flags]).put(slot.to_le_bytes());
                let out = out.put((patterns.len() as u16).to_le_bytes());
                (patterns.iter()).fold(out, |out, pattern| out.bytes(pattern.as_bytes()))
            }
            Self::Call { service } => out.bytes(service.as_bytes()),
            Self::Publish { id } => out.put(id.to_le_bytes()),
        }
    }

    fn read([kind]: [u8; 1], input: &mut In<'_>) -> Result<Self, Malformed> {
        Ok(match kind {
            1 => {
                let (id, age) = (input.u64()?, Duration::from_micros(input.u64()?));
                let resume = Some((input.u64()?, input.u64()?)).filter(|(stream, _)| *stream != 0);
                let ([flags], slot) = (input.take()?, input.u16()?);
                let count = Some(input.u16()?.into())
                    .filter(|n| *n <= PATTERNS_MAX)
                    .ok_or(BAD)?;
                let patterns = (0..count).map(|_| input.text(NAME_LEN_MAX));
                Self::Subscribe {
                    id,
                    patterns: patterns.collect::<Result<_, _>>()?,
                    age,
                    resume,
                    may_drop: flags & 1 != 0,
                    from_oldest: flags & 2 != 0,
                    slot,
                }
            }
            2 => Self::Call {
                service: input.text(NAME_LEN_MAX)?,
            },
            3 => Self::Publish { id: input.u64()? },
            _ => return Err(BAD),
        })
    }
}

impl Hello {
    /// The message's bytes.
    pub fn encode(&self) -> Vec<u8> {
        let out = Out::new().put([self.purpose.kind()]);
        let out = out.bytes(&self.private_data).name(self.name.as_deref());
        self.purpose.write(out).0
    }

    /// Reads a handshake message.
    pub fn decode(bytes: &[u8]) -> Result<Self, HandshakeError> {
        let mut input = In::new(bytes)?;
        let kind = input.take()?;
        let private_data = input.bytes(PRIVATE_DATA_MAX)?.to_vec();
        let name = input.name()?;
        Ok(Self {
            purpose: Purpose::read(kind, &mut input)?,
            private_data,
            name,
        })
    }
}

impl Answer {
    /// The message's bytes. A reason that is too long is cut.
    pub fn encode(&self) -> Vec<u8> {
        self.encode_named(None)
    }

    /// The same, from a node that has this name.
    pub fn encode_named(&self, name: Option<&str>) -> Vec<u8> {
        let out = Out::new();
        let out = match self {
            Self::Stream { info, next } => out.put([1]).info(info).put(next.to_le_bytes()),
            Self::Lane {
                lane,
                lanes,
                len_max,
                slot,
                clock,
            } => {
                let out = out
                    .put([2])
                    .put(lane.to_le_bytes())
                    .put(lanes.to_le_bytes());
                let out = out.put(len_max.to_le_bytes()).put(slot.to_le_bytes());
                out.put(clock.to_le_bytes())
            }
            Self::Refused(reason) => out.put([3]).bytes(cut(reason, REASON_LEN_MAX).as_bytes()),
            Self::UnknownService(has) => out.put([4]).bytes(cut(has, REASON_LEN_MAX).as_bytes()),
            Self::Absent(what) => out.put([5]).bytes(cut(what, REASON_LEN_MAX).as_bytes()),
            Self::Ring { info, slot, owed } => {
                let out = out.put([6]).info(info).put([*slot, owed.is_some().into()]);
                out.put(owed.unwrap_or(0).to_le_bytes())
            }
            Self::Subscriber(purpose) => purpose.write(out.put([7, purpose.kind()])),
        };
        out.name(name).0
    }

    /// Reads a handshake message.
    pub fn decode(bytes: &[u8]) -> Result<Self, HandshakeError> {
        Ok(Self::decode_named(bytes)?.0)
    }

    /// The same, with its sender's name.
    pub fn decode_named(bytes: &[u8]) -> Result<(Self, Option<String>), HandshakeError> {
        let mut input = In::new(bytes)?;
        let answer = match input.take()? {
            [1] => Self::Stream {
                info: input.info()?,
                next: input.u64()?,
            },
            [2] => {
                let (lane, lanes) = (input.u16()?, input.u16()?);
                if lane >= lanes || lanes > 256 {
                    return Err(BAD.into());
                }
                Self::Lane {
                    lane,
                    lanes,
                    len_max: u32::from_le_bytes(input.take()?),
                    slot: input.u16()?,
                    clock: input.u64()?,
                }
            }
            [3] => Self::Refused(input.text(REASON_LEN_MAX)?),
            [4] => Self::UnknownService(input.text(REASON_LEN_MAX)?),
            [5] => Self::Absent(input.text(REASON_LEN_MAX)?),
            [6] => {
                let (info, [slot, is_owed]) = (input.info()?, input.take()?);
                let owed = Some(input.u64()?).filter(|_| is_owed != 0);
                Self::Ring { info, slot, owed }
            }
            [7] => Self::Subscriber(Box::new(Purpose::read(input.take()?, &mut input)?)),
            _ => return Err(BAD.into()),
        };
        Ok((answer, input.name()?))
    }
}

/// The longest start of `text` that has at most `len_max` bytes.
pub fn cut(text: &str, len_max: usize) -> &str {
    let end = (0..=len_max.min(text.len())).rfind(|end| text.is_char_boundary(*end));
    &text[..end.unwrap_or(0)]
}

const BAD: Malformed = Malformed("a handshake that is not verbus's");

struct Out(Vec<u8>);

impl Out {
    fn new() -> Self {
        Self(VERSION.to_le_bytes().to_vec())
    }

    fn put(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.0.extend_from_slice(bytes.as_ref());
        self
    }

    fn info(self, info: &SessionInfo) -> Self {
        let words = [info.id, info.publisher].map(u64::to_le_bytes);
        let flags = u8::from(info.is_relay) | u8::from(info.mirror.is_some()) << 1;
        let out = self.put(words.as_flattened()).put([flags]);
        (info.mirror.iter()).fold(out, |out, mirror| out.put(mirror.encode()))
    }

    fn name(self, name: Option<&str>) -> Self {
        self.bytes(name.unwrap_or_default().as_bytes())
    }

    fn bytes(self, bytes: &[u8]) -> Self {
        self.put((bytes.len() as u16).to_le_bytes()).put(bytes)
    }
}

struct In<'a>(&'a [u8]);

impl<'a> In<'a> {
    fn new(bytes: &'a [u8]) -> Result<Self, HandshakeError> {
        let mut input = Self(bytes);
        match input.u16()? {
            VERSION => Ok(input),
            other => Err(HandshakeError::Version(other)),
        }
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (taken, rest) = self.0.split_first_chunk().ok_or(BAD)?;
        self.0 = rest;
        Ok(*taken)
    }

    fn u16(&mut self) -> Result<u16, Malformed> {
        self.take().map(u16::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, Malformed> {
        self.take().map(u64::from_le_bytes)
    }

    fn info(&mut self) -> Result<SessionInfo, Malformed> {
        let id = Some(self.u64()?).filter(|id| *id != 0).ok_or(BAD)?;
        let (publisher, [flags]) = (self.u64()?, self.take()?);
        Ok(SessionInfo {
            id,
            publisher,
            is_relay: flags & 1 == 1,
            mirror: match flags & 3 {
                2 => Some(Mirror::decode(self.take()?).ok_or(BAD)?),
                _ => None,
            },
        })
    }

    fn bytes(&mut self, len_max: usize) -> Result<&'a [u8], Malformed> {
        let len = usize::from(self.u16()?);
        self.0
            .split_off(..len)
            .filter(|_| len <= len_max)
            .ok_or(BAD)
    }

    fn name(&mut self) -> Result<Option<String>, Malformed> {
        Ok(Some(self.text(NODE_NAME_LEN_MAX)?).filter(|name| !name.is_empty()))
    }

    fn text(&mut self, len_max: usize) -> Result<String, Malformed> {
        let text = str::from_utf8(self.bytes(len_max)?).map_err(|_| BAD)?;
        // Control characters are replaced, since the text ends up on terminals and in logs.
        Ok(text.replace(char::is_control, " "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_survive_and_their_cut_forms_are_errors() {
        let patterns = vec!["a.*".into(), "b".into()];
        let (age, resume) = (Duration::from_micros(5), Some((3, u64::MAX)));
        for purpose in [
            Purpose::Subscribe {
                id: 1,
                patterns,
                age,
                resume,
                may_drop: true,
                from_oldest: true,
                slot: 5,
            },
            Purpose::Publish { id: 4 },
            Purpose::Call {
                service: "s".into(),
            },
        ] {
            let answer = Answer::Subscriber(Box::new(purpose.clone()));
            assert_eq!(Answer::decode(&answer.encode()), Ok(answer));
            let hello = Hello {
                purpose,
                private_data: vec![1, 2],
                name: Some("risk".into()),
            };
            let bytes = hello.encode();
            assert!((0..bytes.len()).all(|len| Hello::decode(&bytes[..len]).is_err()));
            assert_eq!(Hello::decode(&bytes), Ok(hello));
        }
        for answer in [
            Answer::Stream {
                info: SessionInfo::plain(1),
                next: 2,
            },
            Answer::Lane {
                lane: 1,
                lanes: 4,
                len_max: 9,
                slot: 3,
                clock: 5,
            },
            Answer::Refused("no".into()),
            Answer::Absent("later".into()),
            Answer::Ring {
                info: SessionInfo::plain(1),
                slot: 63,
                owed: Some(8),
            },
            Answer::UnknownService("echo".into()),
        ] {
            let bytes = answer.encode_named(Some("feed"));
            assert!((0..bytes.len()).all(|len| Answer::decode(&bytes[..len]).is_err()));
            assert_eq!(
                Answer::decode_named(&bytes),
                Ok((answer, Some("feed".into())))
            );
        }
    }

    #[test]
    fn another_version_is_refused_with_both_numbers() {
        let error = Hello::decode(&[7, 0, 0, 0]).unwrap_err().to_string();
        assert!(
            error.contains("version 7") && error.contains("version 3"),
            "{error}"
        );
    }

    #[test]
    fn a_long_reason_is_cut_between_characters() {
        let answer = Answer::decode(&Answer::Refused("€".repeat(1000)).encode());
        assert_eq!(answer, Ok(Answer::Refused("€".repeat(REASON_LEN_MAX / 3))));
    }
}
