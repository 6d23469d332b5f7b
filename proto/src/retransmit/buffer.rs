//! The retransmit buffer: the packets that a sender can still send again.

use std::collections::VecDeque;
use std::hint::black_box;
use std::ops::DerefMut;

use crate::time::Nanos;

/// Bytes of buffer for each entry of its index. With shorter packets the index fills first.
const BYTES_PER_ENTRY: usize = 128;
const PAGE_LEN_MIN: usize = 4096;

/// What is known of one kept packet.
#[derive(Debug, Default)]
pub struct PacketEntry {
    /// Bytes written before it, counting those skipped at the ring's end.
    start: u64,
    len: u32,
    pub extra: u32,
    pub retransmitted_at: Option<Nanos>,
    pub awaits_retransmit: bool,
}

/// Memory for a ring of packets. The default is empty.
pub trait PacketBytes: DerefMut<Target = [u8]> + Default {}

impl<B: DerefMut<Target = [u8]> + Default> PacketBytes for B {}

/// A ring of whole packets, numbered from 0. New ones push out the oldest.
#[derive(Debug)]
pub struct RetransmitBuffer<B = Box<[u8]>> {
    bytes: B,
    entries: VecDeque<PacketEntry>,
    entries_max: usize,
    mtu: usize,
    oldest: u64,
    /// Where the next packet goes. A whole MTU always fits between here and the ring's end.
    head: u64,
}

impl RetransmitBuffer {
    /// Rounds `bytes` up to a power of two that holds at least a few packets.
    pub fn new(bytes: usize, mtu: usize) -> Self {
        let bytes = bytes.max(4 * mtu).next_power_of_two();
        let entries_max = bytes / BYTES_PER_ENTRY;
        Self {
            bytes: vec![0; bytes].into(),
            entries: VecDeque::with_capacity(entries_max),
            entries_max,
            mtu,
            oldest: 0,
            head: 0,
        }
    }

    /// The same, with all its memory touched, so that no packet waits for a page fault.
    pub fn prefaulted(bytes: usize, mtu: usize) -> Self {
        let mut buffer = Self::new(bytes, mtu);
        buffer.prefault();
        buffer
    }
}

impl<B: PacketBytes> RetransmitBuffer<B> {
    /// One for `entries_max` packets, which takes none until it is given memory.
    pub fn without_memory(entries_max: usize, mtu: usize) -> Self {
        Self {
            bytes: B::default(),
            entries: VecDeque::new(),
            entries_max,
            mtu,
            oldest: 0,
            head: 0,
        }
    }

    /// Forgets every packet, and exchanges its memory. The length of `bytes` is a power of two.
    pub fn swap_memory(&mut self, bytes: &mut B, entries: &mut VecDeque<PacketEntry>) {
        (self.oldest, self.head) = (self.next(), 0);
        self.entries.clear();
        std::mem::swap(&mut self.bytes, bytes);
        std::mem::swap(&mut self.entries, entries);
    }

    /// Touches all its memory, and keeps what it holds.
    pub fn prefault(&mut self) {
        // The compiler would drop stores that it knows to change nothing.
        for byte in self.bytes.iter_mut().step_by(PAGE_LEN_MIN) {
            *byte = black_box(*byte);
        }
        let len = self.entries.len();
        (self.entries).resize_with(self.entries_max, PacketEntry::default);
        black_box(&mut self.entries).truncate(len);
    }

    #[inline]
    pub fn oldest(&self) -> u64 {
        self.oldest
    }

    #[inline]
    pub fn next(&self) -> u64 {
        self.oldest + self.entries.len() as u64
    }

    /// Makes room for a packet, unless that would push out `keep_from` or a later one.
    #[inline]
    pub fn make_room(&mut self, keep_from: u64) -> bool {
        while let Some(front) = self.entries.front() {
            let span = (self.head - front.start) as usize + self.mtu;
            if span <= self.bytes.len() && self.entries.len() < self.entries_max {
                break;
            }
            if self.oldest >= keep_from {
                return false;
            }
            self.entries.pop_front();
            self.oldest += 1;
        }
        true
    }

    /// The space for the next packet, once there is room.
    #[inline]
    pub fn next_slot(&mut self) -> &mut [u8] {
        let offset = self.offset(self.head);
        &mut self.bytes[offset..offset + self.mtu]
    }

    /// Keeps the first `len` bytes of the next slot as the next packet.
    #[inline]
    pub fn push(&mut self, len: usize, extra: u32) {
        assert!(len <= self.mtu, "committed more than was claimed");
        let (start, len) = (self.head, len as u32);
        self.entries.push_back(PacketEntry {
            start,
            len,
            extra,
            retransmitted_at: None,
            awaits_retransmit: false,
        });
        self.head += u64::from(len);
        if self.offset(self.head) + self.mtu > self.bytes.len() {
            self.head = self.head.next_multiple_of(self.bytes.len() as u64);
        }
    }

    #[inline]
    pub fn get(&mut self, number: u64) -> Option<(&mut PacketEntry, &mut [u8])> {
        let entry = self
            .entries
            .get_mut(number.checked_sub(self.oldest)? as usize)?;
        let mask = self.bytes.len() - 1;
        let packet = &mut self.bytes[entry.start as usize & mask..][..entry.len as usize];
        Some((entry, packet))
    }

    #[inline]
    fn offset(&self, position: u64) -> usize {
        position as usize & (self.bytes.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kept_packet_stays_intact_as_the_ring_turns() {
        let (mut buffer, mut rng) = (
            RetransmitBuffer::new(4096, 600),
            fastrand::Rng::with_seed(1),
        );
        for number in 0..2000 {
            assert!(buffer.make_room(number));
            buffer.next_slot().fill(number as u8);
            buffer.push(rng.usize(1..=600), 0);
            if number % 100 == 0 {
                buffer.prefault();
            }
            assert!(buffer.next() - buffer.oldest() > number.min(4));
            for kept in buffer.oldest()..buffer.next() {
                assert!(
                    buffer
                        .get(kept)
                        .unwrap()
                        .1
                        .iter()
                        .all(|&byte| byte == kept as u8)
                );
            }
        }
    }

    #[test]
    fn a_packet_that_is_still_needed_is_never_pushed_out() {
        let mut buffer = RetransmitBuffer::new(4096, 512);
        while buffer.make_room(0) {
            buffer.push(512, 0);
        }
        assert_eq!((buffer.oldest(), buffer.next()), (0, 8));
        assert!(buffer.make_room(1) && buffer.get(0).is_none());
    }
}
