//! The space that is lent for a request or a reply.

use std::ops::{Deref, DerefMut};

use verbus_mempool::large::Lease;
use verbus_mempool::ring::Reservation;
use verbus_mempool::user::{Owner, Span};

/// A payload that is being written in place. It is sent as a span.
pub enum LoanBytes {
    /// A network sends it from there.
    Pool(Lease),
    /// The peer of that ring reads it there. Any other gets a copy.
    Ring(Reservation),
}

impl LoanBytes {
    pub(super) fn into_span(self) -> Span {
        match self {
            Self::Pool(lease) => lease.into_span(),
            Self::Ring(bytes) => {
                let range = 0..bytes.len();
                let owner = Owner::read_only(bytes, |bytes| bytes);
                owner.span(range).expect("it has no other span")
            }
        }
    }
}

impl Deref for LoanBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Pool(bytes) => bytes,
            Self::Ring(bytes) => bytes,
        }
    }
}

impl DerefMut for LoanBytes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Pool(bytes) => bytes,
            Self::Ring(bytes) => bytes,
        }
    }
}
