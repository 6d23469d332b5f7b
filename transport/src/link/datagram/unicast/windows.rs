//! Lending the memory for windows to the links that have packets in flight.
//!
//! A link keeps it between packets, so that a busy one pays nothing. It goes to another link or back
//! to the system only once its holder has settled.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::time::Instant;

use memmap2::{MmapMut, UncheckedAdvice};
use verbus_proto::memory::OutOfMemory;
use verbus_proto::retransmit::WindowMemory;
use verbus_proto::retransmit::packet::MTU_MAX;

use super::UnicastFabric;
use crate::link::datagram::Unicast;
use crate::link::{Frame, LinkId};
use crate::runtime::clock::in_step;
use crate::runtime::pool::IDLE_PERIOD;

/// Up to this many links may each have their own. More take it from those that have settled.
const HOLDERS_UNSHARED: usize = 16;
/// How many holders a link asks before the pool grows.
const HOLDERS_ASKED: usize = 4;
/// What an idle thread keeps, so that a link each way starts again without a system call.
const KEPT: usize = 2;

/// A retransmit buffer's bytes. Only the pages that packets have been in are resident.
#[derive(Debug, Default)]
pub(super) struct Pages(Option<MmapMut>);

impl Deref for Pages {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }
}

impl DerefMut for Pages {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.as_deref_mut().unwrap_or_default()
    }
}

type Memory = WindowMemory<Frame, Pages>;

#[derive(Default)]
pub(super) struct WindowPool {
    /// The links that have memory, in the order in which they are asked for it. Each comes with its
    /// count of frames at the last trim.
    holders: VecDeque<(LinkId, u64)>,
    spare: Vec<Memory>,
    /// Whether the spare ones stay resident, for a thread that cannot wait for page faults.
    is_prefaulted: bool,
    next_trim: Option<Instant>,
}

impl<P: Unicast> UnicastFabric<P> {
    /// The most frames in any link's window, and the most bytes that they take.
    pub(super) const WINDOW_MAX: usize = if P::IS_ON_SOCKETS { 512 } else { 64 };
    pub(super) const WINDOW_LEN_MAX: usize = if P::IS_ON_SOCKETS { 1 << 20 } else { 256 << 10 };

    fn new_memory(&self) -> Result<Memory, OutOfMemory> {
        const { assert!(Self::WINDOW_LEN_MAX >= 4 * MTU_MAX) };
        let len = Self::WINDOW_LEN_MAX;
        let pages = MmapMut::map_anon(len).map_err(|_| OutOfMemory(len))?;
        // The heap may keep what thousands of links give back, so theirs starts small.
        let is_unshared = self.windows.holders.len() < HOLDERS_UNSHARED;
        let window = if is_unshared { Self::WINDOW_MAX } else { 4 };
        Ok(Memory::new(Pages(Some(pages)), window))
    }

    /// Gives memory to a link that has none. If there is none to be had, the link ends.
    #[cold]
    pub(super) fn lend_windows(&mut self, id: LinkId) {
        let reused = self.windows.spare.pop().or_else(|| self.take_from_holder());
        match reused.map_or_else(|| self.new_memory(), Ok) {
            Ok(memory) => {
                self.link(id).connection.attach(memory);
                self.windows.holders.push_back((id, 0));
            }
            Err(cause) => self.abort(id, cause),
        }
    }

    fn take_from_holder(&mut self) -> Option<Memory> {
        if self.windows.holders.len() < HOLDERS_UNSHARED {
            return None;
        }
        (0..HOLDERS_ASKED).find_map(|_| {
            let holder = self.windows.holders.pop_front()?;
            let memory = self.link(holder.0).connection.detach();
            (self.windows.holders).extend(memory.is_none().then_some(holder));
            memory
        })
    }

    /// Takes back the memory of a link that is being closed.
    pub(super) fn forget_holder(&mut self, id: LinkId) {
        if self.link(id).connection.has_memory() {
            self.windows.holders.retain(|(holder, _)| *holder != id);
            let memory = self.link(id).connection.detach();
            self.windows.keep(memory);
        }
    }

    /// Makes the pages resident that the first few links will use, and keeps them so.
    pub(super) fn prefault_windows(&mut self, id: LinkId) {
        self.windows.is_prefaulted = true;
        if self.windows.holders.len() <= HOLDERS_UNSHARED {
            self.link(id).connection.prefault();
        }
    }

    /// Takes back the memory of links that have been idle, and returns when to look again.
    #[inline]
    pub(super) fn trim_windows(&mut self, now: Instant) -> Option<Instant> {
        if self.windows.next_trim.take_if(|due| *due <= now).is_some() {
            self.take_from_idle_holders();
        }
        if self.windows.next_trim.is_none() && !self.windows.holders.is_empty() {
            self.windows.next_trim = Some(in_step(now, IDLE_PERIOD));
        }
        self.windows.next_trim
    }

    #[cold]
    fn take_from_idle_holders(&mut self) {
        for _ in 0..self.windows.holders.len() {
            let (id, frames_before) = self.windows.holders.pop_front().expect("just counted");
            let connection = &mut self.link(id).connection;
            let frames = connection.stats().frames_sent + connection.stats().frames_received;
            match (frames == frames_before).then(|| connection.detach()) {
                Some(memory @ Some(_)) => self.windows.keep(memory),
                _ => self.windows.holders.push_back((id, frames)),
            }
        }
    }
}

impl WindowPool {
    fn keep(&mut self, memory: Option<Memory>) {
        let is_needed = self.spare.len() + self.holders.len() < KEPT;
        let Some(mut memory) = memory.filter(|_| is_needed) else {
            return;
        };
        if let (Pages(Some(pages)), false) = (memory.bytes(), self.is_prefaulted) {
            // SAFETY: the mapping is private and ours alone, and no packet in it is needed.
            let _ = unsafe { pages.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
        self.spare.push(memory);
    }
}
