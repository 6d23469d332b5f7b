//! A link made of gets or of puts.
//!
//! Each end exposes two buffers, and has a third of its own. The ends tell each other which are
//! full through the harness's shared memory, so that the systems differ only in their transfers.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Worker;
use crate::{Inbox, Link, Result, Size};

const EXPOSED: usize = 2;

/// Which end moves a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transfer {
    /// The receiver reads it from the sender's memory.
    Get,
    /// The sender writes it into the receiver's memory.
    Put,
}

impl Transfer {
    /// The one that is called `get` or `put`.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "get" => Some(Self::Get),
            "put" => Some(Self::Put),
            _ => None,
        }
    }
}

/// Three buffers in a row from `malloc`, which are never freed. The last is not exposed.
#[derive(Debug, Clone, Copy)]
pub struct Buffers {
    /// Of the first.
    pub start: *mut u8,
    /// Of each.
    pub size: usize,
}

impl Buffers {
    /// Allocates them, and touches every page.
    pub fn new(size: usize) -> Self {
        let start = vec![1; (EXPOSED + 1) * size].leak().as_mut_ptr();
        Self { start, size }
    }

    /// The offsets of the one that is not exposed.
    pub fn own(self) -> Range<usize> {
        EXPOSED * self.size..(EXPOSED + 1) * self.size
    }
}

/// A system's access to the other end's [`Buffers`].
pub trait Window {
    /// Moves `len` bytes between our own buffer and `offset` of the other end's, and waits for that.
    fn transfer(&mut self, transfer: Transfer, offset: usize, len: usize);

    /// Drives the system, as an end does while it waits.
    fn progress(&mut self);
}

/// What one end tells the other, a cache line apart.
struct Counts<'a> {
    sent: &'a AtomicU64,
    /// Of the message in each exposed buffer.
    lens: &'a [AtomicU64],
    taken: &'a AtomicU64,
}

struct OneSided<'a, W> {
    window: W,
    transfer: Transfer,
    buffers: Buffers,
    ours: Counts<'a>,
    theirs: Counts<'a>,
}

impl<W> OneSided<'_, W> {
    /// Where a message lies at this end: in exposed buffer `slot`, or else in our own.
    fn bytes(&mut self, slot: Option<usize>, len: usize) -> &mut [u8] {
        let Buffers { start, size } = self.buffers;
        // SAFETY: one of the three buffers. The counts keep the other end out of it, and a
        // transfer of ours has ended before it returns.
        unsafe {
            &mut std::slice::from_raw_parts_mut(start.add(slot.unwrap_or(EXPOSED) * size), size)
                [..len]
        }
    }
}

impl<W: Window> Link for OneSided<'_, W> {
    fn try_send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let sent = self.ours.sent.load(Relaxed);
        if sent - self.theirs.taken.load(Acquire) == EXPOSED as u64 {
            return false;
        }
        let (slot, is_get) = (sent as usize % EXPOSED, self.transfer == Transfer::Get);
        fill(self.bytes(is_get.then_some(slot), len));
        if !is_get {
            (self.window).transfer(Transfer::Put, slot * self.buffers.size, len);
        }
        self.ours.lens[slot].store(len as u64, Relaxed);
        self.ours.sent.store(sent + 1, Release);
        true
    }

    fn poll(&mut self, _: usize, inbox: &mut Inbox<impl Size>) {
        let taken = self.ours.taken.load(Relaxed);
        if self.theirs.sent.load(Acquire) == taken {
            return self.window.progress();
        }
        let slot = taken as usize % EXPOSED;
        let len = self.theirs.lens[slot].load(Relaxed) as usize;
        if self.transfer == Transfer::Get {
            (self.window).transfer(Transfer::Get, slot * self.buffers.size, len);
            self.ours.taken.store(taken + 1, Release);
            inbox.message(self.bytes(None, len));
        } else {
            inbox.message(self.bytes(Some(slot), len));
            self.ours.taken.store(taken + 1, Release);
        }
    }
}

impl Worker {
    /// Like [`Worker::serve`], on a link that moves each message with one `transfer`.
    pub fn serve_window(
        &self,
        version: &str,
        window: impl Window,
        transfer: Transfer,
        buffers: Buffers,
    ) -> Result<()> {
        let (shared, side) = (self.shared()?, self.setup.side);
        let [ours, theirs] = [side, side.other()].map(|side| {
            let words = shared.ring(side, 0);
            Counts {
                sent: &words[0],
                lens: &words[1..=EXPOSED],
                taken: &words[16],
            }
        });
        let mut link = OneSided {
            window,
            transfer,
            buffers,
            ours,
            theirs,
        };
        self.serve(version, &mut link)
    }
}
