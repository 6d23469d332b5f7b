//! Gives an arena's idle pages back to the kernel, from a thread other than its writer's.

use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::arena::{Arena, BODIES_MAX, Body};
use super::history::Checkpoint;
use super::layout::{ControlWord, GRAIN};
use super::memory::Memory;

/// Pages go once no body has been written in them for one whole period.
const PERIOD: Duration = Duration::from_millis(900);

/// Held by a claim in the arena, so that a loan that stays open keeps its pages.
pub(super) type ClaimGuard = Arc<()>;

#[derive(Debug, Default)]
struct Usage {
    /// The bodies that the writer had not freed at its last commit, oldest first.
    bodies: Vec<Body>,
    /// Pages may be resident up to here.
    touched: usize,
    /// Claims of this period have reached here.
    recent: usize,
    claims: ClaimGuard,
    period_end: Option<Instant>,
    /// What the last period kept: `recent`, and how many bodies. `None` after a claim.
    kept: Option<(usize, usize)>,
}

/// What a writer tells of its arena's use. It takes the lock only for bodies in the arena.
#[derive(Debug)]
pub struct IdlePages {
    memory: Memory,
    usage: Mutex<Usage>,
}

impl IdlePages {
    pub(super) fn new(memory: Memory) -> Self {
        let usage = Usage {
            bodies: Vec::with_capacity(BODIES_MAX),
            ..Usage::default()
        };
        let usage = Mutex::new(usage);
        Self { memory, usage }
    }

    fn usage(&self) -> MutexGuard<'_, Usage> {
        self.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes a claim that reaches `end`.
    pub(super) fn note_claim(&self, end: usize) -> ClaimGuard {
        // In a forked child, nobody would release a lock that the parent held.
        self.memory.check_process();
        let mut usage = self.usage();
        (usage.recent, usage.touched) = (usage.recent.max(end), usage.touched.max(end));
        usage.kept = None;
        Arc::clone(&usage.claims)
    }

    /// Notes a commit, before its claim's guard is dropped.
    pub(super) fn note_commit(&self, arena: &Arena) {
        let mut usage = self.usage();
        usage.bodies.clear();
        usage.bodies.extend(arena.in_use());
    }

    /// If the arena is idle, and its bodies have more bytes than the ring, where a history must
    /// start to be rid of the excess. `head` is the next message's number, and the last one stays.
    pub fn excess_until(&self, now: Instant, head: u64) -> Option<Checkpoint> {
        let (usage, mut len) = (self.usage(), 0);
        let is_idle = usage.recent == 0 && usage.period_end.is_some_and(|end| end <= now);
        let excess = usage.bodies.iter().rev().find(|body| {
            len += body.end - body.offset;
            len > self.memory.geometry().ring && body.after.sequence < head
        });
        excess.filter(|_| is_idle).map(|body| body.after)
    }

    /// Frees the idle pages of the bodies that all of `readers` have read, and that precede
    /// `kept_from`. Call it at least once a second, on the thread that admits readers in the past.
    pub fn give_back(&self, now: Instant, readers: impl Iterator<Item = usize>, kept_from: u64) {
        let mut usage = self.usage();
        if usage.touched == 0 || usage.period_end.is_some_and(|end| now < end) {
            return;
        }
        usage.period_end = Some(now + PERIOD);
        let recent = match Arc::strong_count(&usage.claims) {
            1 => std::mem::take(&mut usage.recent),
            _ => usage.recent,
        };
        let needed_from = (readers.filter_map(|it| self.cursor(it))).fold(kept_from, u64::min);
        let needed = (usage.bodies.iter()).filter(|body| body.after.position > needed_from);
        let mut needed = Vec::from_iter(needed.map(|body| (body.offset, body.end)));
        let kept = Some((recent, needed.len()));
        if std::mem::replace(&mut usage.kept, kept) == kept {
            return;
        }
        needed.sort_unstable();
        let (mut from, touched) = (recent, usage.touched.next_multiple_of(GRAIN));
        for (offset, end) in needed.into_iter().chain([(touched, 0)]) {
            let idle = from.next_multiple_of(GRAIN)..offset / GRAIN * GRAIN;
            if !idle.is_empty() {
                // SAFETY: no reader has yet to read it, no claim is open in it, and the writer's
                // next claim waits for the lock.
                unsafe { self.memory.free_arena(idle) };
            }
            from = from.max(end);
        }
        usage.touched = from;
    }

    /// How far `reader` has read. One that is yet to be admitted will start after all that is written.
    fn cursor(&self, reader: usize) -> Option<u64> {
        let load = |word| self.memory.control(word).load(Acquire);
        let start = load(ControlWord::Start(reader)).checked_sub(1)?;
        Some(load(ControlWord::Cursor(reader)).max(start))
    }
}
