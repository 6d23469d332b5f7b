//! The memory of one large record, laid out so that a peer can fetch it as a frame.
#![allow(dead_code)]

use std::any::Any;
use std::fmt;
use std::ops::{DerefMut, Range};

use crate::memory::{self, OutOfMemory};
use crate::wire::record::{BODY_LEN_MAX, HEADER_LEN, Header, Kind, Record, footprint};

/// The body starts on a cache line, with the record's header just before it.
const BODY_AT: usize = 64;

/// Bytes that a log may keep a large record in.
pub trait Memory: DerefMut<Target = [u8]> + Any + Send + Sync {}

impl<T: DerefMut<Target = [u8]> + Any + Send + Sync> Memory for T {}

/// Makes this many bytes of zeros, if there is memory for them.
pub type Allocator = fn(usize) -> Option<Box<dyn Memory>>;

pub(super) fn on_the_heap(len: usize) -> Option<Box<dyn Memory>> {
    let mut bytes = Vec::<u8>::new();
    memory::resize(&mut bytes, len).ok()?;
    Some(Box::new(bytes))
}

/// Identifies who could read a record: its tag, and how many readers had joined the log by then.
pub(super) type Recipients = (u32, u64);

/// Holds one large record at a time. Whatever else is in it is zeros, or is left from a record with
/// the same recipients.
pub struct Block {
    memory: Box<dyn Memory>,
    len: usize,
    /// From here on the body's space has only zeros.
    used: usize,
    /// `None` while its contents have not been sent to anyone.
    recipients: Option<Recipients>,
}

impl Block {
    pub(super) fn new(len: usize, allocate: Allocator) -> Result<Self, OutOfMemory> {
        let size = Self::size_for(len);
        let memory = memory::check(size).ok().and_then(|()| allocate(size));
        Ok(Self {
            memory: memory.ok_or(OutOfMemory(len))?,
            len,
            used: 0,
            recipients: None,
        })
    }

    fn size_for(len: usize) -> usize {
        BODY_AT + len.next_power_of_two()
    }

    pub(super) fn suits(&self, len: usize) -> bool {
        self.memory.len() == Self::size_for(len)
    }

    pub(super) fn was_for(&self, recipients: Recipients) -> bool {
        self.recipients == Some(recipients)
    }

    /// Starts a body of `len` bytes, of which the caller is sure to write the first `written`.
    pub(super) fn start(&mut self, recipients: Recipients, len: usize, written: usize) {
        if self.recipients.take() != Some(recipients) {
            self.memory[BODY_AT..][written.min(self.used)..self.used].fill(0);
            self.used = 0;
        }
        (self.len, self.used) = (len, self.used.max(len));
    }

    /// Puts the header and the padding around the body.
    pub(super) fn seal(&mut self, kind: Kind, recipients: Recipients) {
        self.recipients = Some(recipients);
        if let Some(frame) = self.frame() {
            let header = Header::new(kind, recipients.0, self.len);
            self.memory[frame.start..BODY_AT].copy_from_slice(&header.0.to_le_bytes());
            self.memory[BODY_AT + self.len..frame.end].fill(0);
        }
    }

    /// The record's body.
    pub fn body(&self) -> &[u8] {
        &self.memory[BODY_AT..][..self.len]
    }

    pub(super) fn body_mut(&mut self) -> &mut [u8] {
        &mut self.memory[BODY_AT..][..self.len]
    }

    /// All of its memory, as the [`Allocator`] made it.
    pub fn memory(&self) -> &dyn Memory {
        &*self.memory
    }

    /// Where in that memory the whole record is, unless no header can describe it.
    pub fn frame(&self) -> Option<Range<usize>> {
        let start = BODY_AT - HEADER_LEN;
        (self.len <= BODY_LEN_MAX).then(|| start..start + footprint(self.len))
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes)", self.len)
    }
}
/// What one frame carries of a record: the whole of it if it fits.
#[derive(Debug, Clone, Copy)]
pub struct Part<'a> {
    /// The header, and after it the description if this is the first of several parts.
    head: [[u8; 8]; 2],
    head_words: usize,
    /// Its share of the record's body.
    pub body: &'a [u8],
}

impl<'a> Part<'a> {
    /// The part from byte `offset` of the body on, for a frame of `len` bytes. Unless the record
    /// fits, `len` is at least 24.
    #[inline]
    pub fn at(Record { kind, tag, body }: Record<'a>, offset: usize, len: usize) -> Self {
        let len = len.min(BODY_LEN_MAX) & !7;
        let description = body.len() as u64 | u64::from(kind.0) << 32;
        let (kind, tag, head_words) = match offset {
            0 if footprint(body.len()) <= len => (kind, tag, 1),
            0 => (Kind::BEGIN, tag, 2),
            _ => (Kind::PART, offset as u32, 1),
        };
        let body = &body[offset..body.len().min(offset + len - 8 * head_words)];
        let header = Header::new(kind, tag, 8 * head_words - HEADER_LEN + body.len());
        let head = [header.0, description].map(u64::to_le_bytes);
        Self {
            head,
            head_words,
            body,
        }
    }

    /// Its bytes on the wire: the head, the body and the padding.
    #[inline]
    pub fn pieces(&self) -> [&[u8]; 3] {
        let padding = &[0; 8][..self.body.len().wrapping_neg() % 8];
        [
            self.head[..self.head_words].as_flattened(),
            self.body,
            padding,
        ]
    }

    /// How many bytes those are.
    #[inline]
    pub fn footprint(&self) -> usize {
        8 * self.head_words + self.body.len().next_multiple_of(8)
    }
}
