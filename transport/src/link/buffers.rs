//! The buffers that a thread's links share, on fabrics that need no registered memory.
//!
//! A link takes one only while it has bytes to keep. The pool grows by chunks to what the links hold
//! at once, which their windows bound, and unmaps the chunks that go unused.

use std::time::Instant;

use verbus_mempool::{Buffer, Pool, SizeClass, Unregistered};
use verbus_proto::retransmit::packet::MTU_MAX;

use super::Frame;
use crate::runtime::clock::in_step;
use crate::runtime::pool::IDLE_PERIOD;

/// The longest buffer.
pub const BUFFER_LEN_MAX: usize = 64 << 10;

/// The size of each class's buffers, and how many make a chunk.
const CLASSES: [(usize, usize); 5] = [
    (256, 64),
    (1536, 64),
    (4096, 64),
    (MTU_MAX, 64),
    (BUFFER_LEN_MAX, 8),
];

#[derive(Debug, Default)]
struct Class {
    /// A stack, so the warmest is reused first. It has room for all, so giving never allocates.
    free: Vec<Buffer>,
    /// The fewest that were free since the last trim.
    unused: usize,
    /// Each chunk's lowest address, in order.
    chunks: Vec<u64>,
}

#[derive(Debug, Default)]
pub struct Buffers {
    classes: [Class; CLASSES.len()],
    /// Whether some class has more than the one chunk that it keeps.
    has_grown: bool,
    next_trim: Option<Instant>,
}

impl Buffers {
    /// The smallest buffer that holds `len` bytes, unless memory has run out.
    #[inline]
    pub fn take(&mut self, len: usize) -> Option<Buffer> {
        let index = class_of(len);
        let buffer = self.classes[index].free.pop().or_else(|| self.grow(index));
        let class = &mut self.classes[index];
        class.unused = class.unused.min(class.free.len());
        buffer
    }

    /// Whether taking one for `len` bytes would make the pool grow.
    #[inline]
    pub fn is_short_of(&self, len: usize) -> bool {
        self.classes[class_of(len)].free.is_empty()
    }

    /// A copy of `bytes`, unless memory has run out.
    #[inline]
    pub fn store(&mut self, bytes: &[u8]) -> Option<Frame> {
        let mut buffer = self.take(bytes.len())?;
        buffer[..bytes.len()].copy_from_slice(bytes);
        Some(Frame {
            buffer,
            range: 0..bytes.len() as u32,
        })
    }

    #[inline]
    pub fn give(&mut self, buffer: Buffer) {
        self.classes[class_of(buffer.capacity())].free.push(buffer);
    }

    #[cold]
    fn grow(&mut self, index: usize) -> Option<Buffer> {
        let ((size, count), class) = (CLASSES[index], &mut self.classes[index]);
        let chunk = SizeClass {
            size: size as u32,
            count: count as u32,
        };
        let mut pool = Pool::new(&[chunk], &Unregistered).ok()?;
        class.free.reserve((class.chunks.len() + 1) * count);
        class.free.extend(std::iter::from_fn(|| pool.take(0)));
        let start = class.free.iter().map(Buffer::address).min()?;
        let place = class.chunks.partition_point(|other| *other < start);
        class.chunks.insert(place, start);
        self.has_grown |= class.chunks.len() > 1;
        class.free.pop()
    }

    /// Gives back what has gone unused, and returns when to look again.
    #[inline]
    pub fn tick(&mut self, now: Instant) -> Option<Instant> {
        if self.has_grown && self.next_trim.is_none_or(|due| due <= now) {
            for (class, (_, count)) in self.classes.iter_mut().zip(CLASSES) {
                class.trim(count);
            }
            self.has_grown = self.classes.iter().any(|class| class.chunks.len() > 1);
            self.next_trim = self.has_grown.then(|| in_step(now, IDLE_PERIOD));
        }
        self.next_trim
    }
}

impl Class {
    /// Unmaps whole chunks of `count` free buffers, as many as the unused buffers amount to.
    #[cold]
    fn trim(&mut self, count: usize) {
        let mut surplus = (self.unused / count).min(self.chunks.len().saturating_sub(1));
        if surplus > 0 {
            self.free.sort_unstable_by_key(Buffer::address);
            let mut end = self.free.len();
            for chunk in (0..self.chunks.len()).rev() {
                let start =
                    self.free[..end].partition_point(|it| it.address() < self.chunks[chunk]);
                if surplus > 0 && end - start == count {
                    self.free.drain(start..end);
                    self.chunks.remove(chunk);
                    surplus -= 1;
                }
                end = start;
            }
            self.free.shrink_to((self.chunks.len() * count).max(1024));
        }
        self.unused = self.free.len();
    }
}

#[inline]
fn class_of(len: usize) -> usize {
    CLASSES.iter().filter(|(size, _)| *size < len).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_go_when_they_are_unused_for_a_period_and_not_while_any_buffer_is_out() {
        let (mut buffers, mut now) = (Buffers::default(), Instant::now());
        let take = |buffers: &mut Buffers, count| {
            Vec::from_iter((0..count).map(|_| buffers.take(BUFFER_LEN_MAX).unwrap()))
        };
        let mut taken = take(&mut buffers, 40);
        let mappings = Vec::from_iter(taken.iter().step_by(8).map(Buffer::mapping));
        let kept = [taken.remove(39), taken.remove(0)];
        taken.into_iter().for_each(|buffer| buffers.give(buffer));
        let mut chunks_after_period = |buffers: &mut Buffers| {
            now = buffers.tick(now).unwrap_or(now);
            mappings.iter().filter(|it| it.strong_count() > 0).count()
        };
        assert_eq!(chunks_after_period(&mut buffers), 5);
        for buffer in take(&mut buffers, 22) {
            buffers.give(buffer);
        }
        assert_eq!(chunks_after_period(&mut buffers), 3);
        assert_eq!(chunks_after_period(&mut buffers), 2);
        kept.into_iter().for_each(|buffer| buffers.give(buffer));
        assert_eq!(chunks_after_period(&mut buffers), 1);
        assert_eq!(buffers.tick(Instant::now()), None);
    }
}
