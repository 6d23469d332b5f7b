//! The eight bytes that start every send.
//!
//! ```text
//! byte  0-1   2           3              4        5     6-7
//!       slot  generation  kind and flag  fetched  zero  limit
//! ```
//!
//! The first three name the link at the receiver. `fetched` and `limit` are the sender's running
//! totals, which wrap: offers that it has fetched, and sends that it allows. So any header supersedes
//! all before it. Numbers are little-endian.

/// Bytes in a header.
pub const HEADER_LEN: usize = 8;

/// What a send holds after its header.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A frame. Costs a credit.
    Frame = 0,
    /// A [`Descriptor`] of a body to fetch, and then the record that offers it. Costs a credit.
    Rendezvous = 1,
    /// A 16-bit count of credits given back. They pay for this send.
    Return = 2,
    /// Nothing: the header could not wait for a frame. One at a time may be unacknowledged.
    Update = 3,
    /// An update that also asks for unused credits.
    Reclaim = 4,
    /// Nothing: it acknowledges an update that no frame has.
    Ack = 5,
}

/// One end's name for a link.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LinkName {
    /// Its index.
    pub slot: u16,
    /// Tells it from the slot's earlier links.
    pub generation: u8,
}

/// A header, as one word.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header(pub(super) u64);

impl Header {
    const KIND: u32 = 24;
    /// Flips with each update received.
    pub(super) const UPDATE_SEEN: u64 = 1 << 27;
    const FETCHED: u32 = 32;
    /// What a sender of offers waits to hear.
    pub(super) const RENDEZVOUS_UPDATE: u64 = 0xff << Self::FETCHED;
    pub(super) const LIMIT: u32 = 48;
    pub(super) const ALL_BUT_LIMIT: u64 = (1 << Self::LIMIT) - 1;

    /// The first header of a link, which allows the one send that every connection is sure of.
    pub(super) fn first(to: LinkName) -> Self {
        Self(u64::from(to.slot) | u64::from(to.generation) << 16 | 1 << Self::LIMIT)
    }

    /// Reads a header.
    #[inline]
    pub fn from_bytes(bytes: [u8; HEADER_LEN]) -> Self {
        Self(u64::from_le_bytes(bytes))
    }

    /// Writes a header.
    #[inline]
    pub fn to_bytes(self) -> [u8; HEADER_LEN] {
        self.0.to_le_bytes()
    }

    /// The receiver's name for the link.
    #[inline]
    pub fn link(self) -> LinkName {
        LinkName {
            slot: self.0 as u16,
            generation: (self.0 >> 16) as u8,
        }
    }

    pub(super) fn kind(self) -> Option<Kind> {
        use Kind::*;
        let kinds = [Frame, Rendezvous, Return, Update, Reclaim, Ack];
        kinds.get((self.0 >> Self::KIND) as usize & 7).copied()
    }

    #[inline]
    pub(super) fn with_kind(self, kind: Kind) -> Self {
        Self(self.0 & !(7 << Self::KIND) | (kind as u64) << Self::KIND)
    }

    #[inline]
    pub(super) fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }

    #[inline]
    pub(super) fn limit(self) -> u16 {
        (self.0 >> Self::LIMIT) as u16
    }

    #[inline]
    pub(super) fn fetched(self) -> u8 {
        (self.0 >> Self::FETCHED) as u8
    }

    pub(super) fn count_fetched(&mut self) {
        let total = self.fetched().wrapping_add(1);
        self.0 = self.0 & !(0xff << Self::FETCHED) | u64::from(total) << Self::FETCHED;
    }

    /// Whether the two agree in these bits.
    #[inline]
    pub(super) fn is_like(self, other: Self, bits: u64) -> bool {
        (self.0 ^ other.0) & bits == 0
    }
}

/// Where an offer's body waits in its sender's memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Descriptor {
    /// The first byte's address.
    pub address: u64,
    /// The key that allows reading it.
    pub key: u32,
    /// The body's length.
    pub len: u32,
}

impl Descriptor {
    /// Bytes in a descriptor.
    pub const LEN: usize = 16;

    /// Reads one from a body of exactly its length.
    pub fn parse(body: &[u8]) -> Option<Self> {
        let bits = u128::from_le_bytes(body.try_into().ok()?);
        Some(Self {
            address: bits as u64,
            key: (bits >> 64) as u32,
            len: (bits >> 96) as u32,
        })
    }

    /// Writes it.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        (u128::from(self.address) | u128::from(self.key) << 64 | u128::from(self.len) << 96)
            .to_le_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::super::{CreditPool, Flow};
    use super::*;

    #[test]
    fn a_rendezvous_offer_and_its_receipt_have_these_bytes() {
        let [near, far] =
            [(0x0102, 3), (4, 5)].map(|(slot, generation)| LinkName { slot, generation });
        let (mut sender, mut receiver) = (Flow::new(far, near, 1), Flow::new(near, far, 1));
        let offer = sender.send_rendezvous();
        assert_eq!(offer.to_bytes(), [2, 1, 3, 1, 0, 0, 1, 0]);

        let mut credit_pool = CreditPool::new(0);
        assert_eq!(
            receiver.receive(offer, &[], &mut credit_pool),
            Ok(Kind::Rendezvous)
        );
        receiver.rendezvous_fetched();
        receiver.release(&mut credit_pool);
        assert_eq!(
            receiver.next_control().unwrap().bytes(),
            [4, 0, 5, 3, 1, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0]
        );
    }
}
