//! What a subscriber receives.

use std::time::{Duration, SystemTime};

use verbus_proto::wire::topic::Topic;
use verbus_transport::endpoint::subscriber::{Delivery, Origin};
use verbus_transport::events::stream_of;

use crate::{Codec, Placed, Position, Result, Schema, StreamId};

/// The next thing on a stream. A stream's items come in order.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Item<'a> {
    /// A message, borrowed until the callback returns.
    Message(Message<'a>),
    /// Messages that will never arrive.
    Gap(Gap),
    /// The publisher ended the stream, and everything before that has been seen.
    End(StreamId),
    /// The publisher was lost before it ended the stream. If it is reached again the stream goes
    /// on where it stopped, after a gap if the publisher no longer has all that was missed.
    Interrupted(StreamId),
    /// Every [`add`](crate::Subscriber::add) and [`remove`](crate::Subscriber::remove) so far
    /// holds from this position on. Only a subscriber that calls those gets it.
    Changed(Position),
    /// A subscriber [with archives](crate::Node::subscriber_with) has had all their history, or the
    /// last values. It comes again after each return to them.
    CaughtUp,
}

impl<'a> Item<'a> {
    /// Hands `handle` the item that `delivery` is, unless that is only for a relay. Returns whether
    /// to go on.
    #[inline(always)]
    pub(crate) fn with(
        origin: &Origin,
        delivery: Delivery<'a>,
        handle: &mut impl FnMut(Self) -> bool,
    ) -> bool {
        Self::with_placed(origin, delivery, None, handle)
    }

    /// The same, for a message whose rest may be in posted memory.
    #[inline(always)]
    pub(crate) fn with_placed(
        origin: &Origin,
        delivery: Delivery<'a>,
        placed: Option<&'a Placed>,
        handle: &mut impl FnMut(Self) -> bool,
    ) -> bool {
        let stream = stream_of(origin);
        handle(match delivery {
            Delivery::Message {
                topic,
                sequence,
                bytes,
            } => Self::Message(Message {
                bytes,
                topic,
                sequence,
                stream,
                placed,
            }),
            Delivery::Gap { first, count } => Self::Gap(Gap {
                stream,
                first,
                count,
            }),
            Delivery::End => Self::End(stream),
            Delivery::Interrupted => Self::Interrupted(stream),
            Delivery::Changed { from: sequence } => Self::Changed(Position { stream, sequence }),
            Delivery::CaughtUp => Self::CaughtUp,
            _ => return true,
        })
    }
}

/// A published message.
#[derive(Debug, Clone, Copy)]
pub struct Message<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) topic: &'a Topic,
    pub(crate) sequence: u64,
    pub(crate) stream: StreamId,
    pub(crate) placed: Option<&'a Placed>,
}

impl<'a> Message<'a> {
    /// The payload, aligned to 8 bytes.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Where the rest is, if [`Message::bytes`] is only the header of one that went into
    /// [posted memory](crate::Subscriber::receive_into).
    #[inline]
    pub fn placed(&self) -> Option<Placed> {
        self.placed.copied()
    }

    /// The topic that it was sent on.
    #[inline]
    pub fn topic(&self) -> &'a str {
        &self.topic.name
    }

    /// Its number in its stream, which counts from 0 across all the stream's topics.
    #[inline]
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// The stream that it came on, which tells publishers apart.
    #[inline]
    pub fn stream(&self) -> StreamId {
        self.stream
    }

    /// Its stream and its number, which name it behind any bridge too.
    #[inline]
    pub fn position(&self) -> Position {
        let (stream, sequence) = (self.stream, self.sequence);
        Position { stream, sequence }
    }

    /// When it was sent, by its publisher's clock, if that has `?stamp=on`.
    #[inline]
    pub fn sent_at(&self) -> Option<SystemTime> {
        Some(SystemTime::UNIX_EPOCH + Duration::from_nanos(self.sent_at_ns()?))
    }

    /// The same in nanoseconds since 1970.
    #[inline]
    pub fn sent_at_ns(&self) -> Option<u64> {
        self.topic.stamp
    }

    /// The number that stands for its schema, or 0 for plain bytes. A relay passes it on with
    /// [`Relay::send`](crate::Relay::send).
    #[inline]
    pub fn schema_id(&self) -> u32 {
        self.topic.schema
    }

    /// Whether it was published with `schema`.
    #[inline]
    pub fn is<T, C: Codec<T>>(&self, schema: Schema<T, C>) -> bool {
        self.topic.schema == schema.id()
    }

    /// The value. Fails if it was not published with `schema`, or its bytes make no such value.
    #[inline]
    pub fn decode<T, C: Codec<T>>(&self, schema: Schema<T, C>) -> Result<C::Decoded<'a>> {
        schema.decode(self.topic.schema, self.bytes)
    }
}

/// A run of messages that a subscriber has lost.
///
/// It counts the stream's messages on every topic, since which of them would have fitted the
/// pattern is lost with them. With `>`, delivered plus lost is exactly what was sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gap {
    /// The stream that they were on.
    pub stream: StreamId,
    /// The sequence number of the first.
    pub first: u64,
    /// How many there are.
    pub count: u64,
}
