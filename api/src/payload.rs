//! The bytes of a request or a reply.

use crate::{Codec, Placed, Result, Schema};

/// A request as a server gets it, or a reply as a client does. Borrowed until the callback returns.
#[derive(Debug, Clone, Copy)]
pub struct Payload<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) schema: u32,
    pub(crate) placed: Option<Placed>,
}

impl<'a> Payload<'a> {
    /// The bytes, aligned to 8.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Where the rest is, if [`Payload::bytes`] is only the header of one that went into posted memory.
    #[inline]
    pub fn placed(&self) -> Option<Placed> {
        self.placed
    }

    /// Whether it was sent with `schema`.
    #[inline]
    pub fn is<T, C: Codec<T>>(&self, schema: Schema<T, C>) -> bool {
        self.schema == schema.id()
    }

    /// The value. Fails if it was not sent with `schema`, or its bytes make no such value.
    #[inline]
    pub fn decode<T, C: Codec<T>>(&self, schema: Schema<T, C>) -> Result<C::Decoded<'a>> {
        schema.decode(self.schema, self.bytes)
    }
}
