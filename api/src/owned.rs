//! Copies that outlive a poll's callback.

use verbus_proto::memory::{self, OutOfMemory};
use verbus_proto::wire::topic::Topic;

use crate::{
    CallError, Codec, Error, Gap, Item, Message, Payload, Placed, Position, Result, Schema,
    StreamId,
};

/// An [`Item`] that can be kept, and sent to other threads. `item.into()` makes one.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum OwnedItem {
    /// As [`Item::Message`].
    Message(OwnedMessage),
    /// As [`Item::Gap`].
    Gap(Gap),
    /// As [`Item::End`].
    End(StreamId),
    /// As [`Item::Interrupted`].
    Interrupted(StreamId),
    /// As [`Item::Changed`].
    Changed(Position),
    /// As [`Item::CaughtUp`].
    CaughtUp,
}

impl From<Item<'_>> for OwnedItem {
    fn from(item: Item<'_>) -> Self {
        match item {
            Item::Message(message) => Self::Message(message.into()),
            Item::Gap(gap) => Self::Gap(gap),
            Item::End(stream) => Self::End(stream),
            Item::Interrupted(stream) => Self::Interrupted(stream),
            Item::Changed(position) => Self::Changed(position),
            Item::CaughtUp => Self::CaughtUp,
        }
    }
}

/// A copy of a [`Message`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OwnedMessage {
    bytes: Aligned,
    topic: Topic,
    sequence: u64,
    stream: StreamId,
    placed: Option<Placed>,
}

impl OwnedMessage {
    fn with(message: Message<'_>, bytes: Aligned) -> Self {
        Self {
            bytes,
            topic: message.topic.clone(),
            sequence: message.sequence,
            stream: message.stream,
            placed: message.placed(),
        }
    }

    /// As `from`, but a lack of memory is an error.
    #[cfg(feature = "tokio")]
    pub(crate) fn try_copy(message: Message<'_>) -> Result<Self, OutOfMemory> {
        Ok(Self::with(message, Aligned::try_new(message.bytes)?))
    }

    /// The payload, aligned to 8 bytes.
    pub fn bytes(&self) -> &[u8] {
        self.bytes.get()
    }

    /// The topic that it was sent on.
    pub fn topic(&self) -> &str {
        &self.topic.name
    }

    /// Its stream and its number.
    pub fn position(&self) -> Position {
        self.as_message().position()
    }

    /// As [`Message::sent_at`].
    pub fn sent_at(&self) -> Option<std::time::SystemTime> {
        self.as_message().sent_at()
    }

    /// The whole message, for its number, its stream and decoding.
    pub fn as_message(&self) -> Message<'_> {
        Message {
            bytes: self.bytes(),
            topic: &self.topic,
            sequence: self.sequence,
            stream: self.stream,
            placed: self.placed.as_ref(),
        }
    }
}

impl From<Message<'_>> for OwnedMessage {
    fn from(message: Message<'_>) -> Self {
        Self::with(message, Aligned::new(message.bytes))
    }
}

/// A copy of a [`Payload`]: a request or a reply.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OwnedPayload {
    bytes: Aligned,
    schema: u32,
    placed: Option<Placed>,
}

impl OwnedPayload {
    /// As `from`, but a lack of memory is an error.
    pub(crate) fn try_copy(payload: Payload<'_>) -> Result<Self, OutOfMemory> {
        let (bytes, schema) = (Aligned::try_new(payload.bytes)?, payload.schema);
        let placed = payload.placed;
        Ok(Self {
            bytes,
            schema,
            placed,
        })
    }

    pub(crate) fn of_reply(reply: Payload<'_>) -> Result<Self, CallError> {
        Self::try_copy(reply).map_err(|cause| CallError::OutcomeUnknown(Error::from(cause)))
    }

    /// The bytes, aligned to 8.
    pub fn bytes(&self) -> &[u8] {
        self.bytes.get()
    }

    /// As [`Payload::placed`].
    pub fn placed(&self) -> Option<Placed> {
        self.placed
    }

    /// Whether it was sent with `schema`.
    pub fn is<T, C: Codec<T>>(&self, schema: Schema<T, C>) -> bool {
        self.schema == schema.id()
    }

    /// The value. Fails if it was not sent with `schema`, or its bytes make no such value.
    pub fn decode<T, C: Codec<T>>(&self, schema: Schema<T, C>) -> Result<C::Decoded<'_>> {
        schema.decode(self.schema, self.bytes())
    }
}

impl From<Payload<'_>> for OwnedPayload {
    fn from(payload: Payload<'_>) -> Self {
        Self {
            bytes: Aligned::new(payload.bytes),
            schema: payload.schema,
            placed: payload.placed,
        }
    }
}

/// Bytes in whole words, since an allocator owes a `Vec<u8>` no alignment.
#[derive(Clone, PartialEq, Eq)]
struct Aligned {
    words: Vec<u64>,
    len: usize,
}

impl Aligned {
    fn new(bytes: &[u8]) -> Self {
        Self::fill(Vec::with_capacity(bytes.len().div_ceil(8)), bytes)
    }

    fn try_new(bytes: &[u8]) -> Result<Self, OutOfMemory> {
        let mut words = Vec::new();
        memory::reserve(&mut words, bytes.len().div_ceil(8))?;
        Ok(Self::fill(words, bytes))
    }

    fn fill(mut words: Vec<u64>, bytes: &[u8]) -> Self {
        let (len, (whole, rest)) = (bytes.len(), bytes.as_chunks());
        words.extend(whole.iter().copied().map(u64::from_ne_bytes));
        if !rest.is_empty() {
            let mut last = [0; 8];
            last[..rest.len()].copy_from_slice(rest);
            words.push(u64::from_ne_bytes(last));
        }
        Self { words, len }
    }

    fn get(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }
}

impl std::fmt::Debug for Aligned {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.get().fmt(f)
    }
}
