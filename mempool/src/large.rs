//! The buffers for large messages, which all of a thread's peers share.
//!
//! A buffer is mapped when none is free, returns when its last use ends, and is unmapped once it
//! has been idle. A device's registration stays with it meanwhile.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use memmap2::{Advice, MmapMut};
use verbus_proto::memory::{self, OutOfMemory};

use crate::fork::Withheld;
use crate::user::{Owner, Span, lock};

const SIZE_MIN: usize = 16 << 10;

/// How many free buffers are searched for one that needs no wiping.
const SEARCHED_MAX: usize = 8;

/// A free buffer goes after this many rounds of trimming in which nothing was taken, or else after the
/// longer time in which it was not. Steady traffic then never maps one again.
const IDLE_ROUNDS: u64 = 2;
const UNUSED_ROUNDS: u64 = 30;

/// Has [`LargePool::trim`] called now and then, until that returns false.
type StartTrimming = Box<dyn Fn(&Arc<LargePool>) + Send + Sync>;

/// Who may see what a buffer holds. Bytes that had other recipients are wiped before it is lent.
pub type Recipients = [u64; 3];

/// For bytes that are not to be sent at all.
pub const NOBODY: Recipients = [0; 3];

pub(crate) struct Pages {
    _withheld: Withheld,
    map: MmapMut,
}

struct Entry {
    owner: Owner,
    recipients: Recipients,
    /// From here on it has only zeros.
    used: usize,
    /// The round of trimming in which it was last taken.
    round: u64,
    home: Arc<Home>,
}

/// Where an entry waits for its last span to go.
struct Home {
    pool: std::sync::Weak<LargePool>,
    entry: Mutex<Option<Entry>>,
}

impl Wake for Home {
    fn wake(self: Arc<Self>) {
        let entry = lock(&self.entry).take_if(|entry| entry.owner.is_free());
        if let (Some(entry), Some(pool)) = (entry, self.pool.upgrade()) {
            pool.put(entry);
        }
    }
}

#[derive(Default)]
struct State {
    /// By size, with the most recently used last.
    free: BTreeMap<usize, Vec<Entry>>,
    /// The bytes of all buffers, and of those that are free.
    total: usize,
    unused: usize,
    /// No buffer is kept while there are more bytes than this.
    limit: usize,
    round: u64,
    /// The round in which a buffer was last taken.
    busy_round: u64,
    is_trimmed: bool,
}

/// A pool of buffers of any size.
pub struct LargePool {
    state: Mutex<State>,
    start_trimming: StartTrimming,
}

/// Four sizes for each doubling, since a device locks all of a buffer.
fn size_for(len: usize) -> usize {
    let len = len.max(SIZE_MIN);
    len.next_multiple_of(len.next_power_of_two() / 8)
}

impl LargePool {
    /// Makes an empty one.
    pub fn new(start_trimming: impl Fn(&Arc<Self>) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            start_trimming: Box::new(start_trimming),
        })
    }

    /// The bytes that are in use.
    pub fn in_use(&self) -> usize {
        let state = lock(&self.state);
        state.total - state.unused
    }

    /// Lends `len` bytes, of which the caller is sure to write the first `written`. The rest of the
    /// buffer has zeros, or bytes for the same `recipients`. From now on the pool keeps buffers for
    /// reuse only while it has at most `limit` bytes.
    pub fn take(
        self: &Arc<Self>,
        len: usize,
        written: usize,
        recipients: Recipients,
        limit: usize,
    ) -> Result<Lease, OutOfMemory> {
        let (size, mut state) = (size_for(len), lock(&self.state));
        let found = state.free.get_mut(&size).and_then(|free| {
            let mut latest = (0..free.len()).rev().take(SEARCHED_MAX);
            let same = latest.find(|index| free[*index].recipients == recipients);
            Some(free.remove(same.or(free.len().checked_sub(1))?))
        });
        state.unused -= found.as_ref().map_or(0, |_| size);
        state.limit = limit;
        let round = state.round;
        state.busy_round = round;
        drop(state);
        let mut entry = found.or_else(|| self.grow(size)).ok_or(OutOfMemory(len))?;
        if entry.recipients != recipients && recipients != NOBODY {
            let bytes = entry.owner.get_mut().expect("it was free");
            bytes[written.min(entry.used)..entry.used].fill(0);
            entry.used = 0;
        }
        (entry.recipients, entry.used, entry.round) = (NOBODY, entry.used.max(len), round);
        let entry = Some(entry);
        Ok(Lease {
            entry,
            len,
            recipients,
        })
    }

    #[cold]
    fn grow(self: &Arc<Self>, size: usize) -> Option<Entry> {
        let map = || memory::check(size).ok().and_then(|()| map(size));
        let pages = map().or_else(|| {
            self.release(|_| true);
            map()
        })?;
        let mut state = lock(&self.state);
        state.total += size;
        let (is_over, is_trimmed) = (state.total > state.limit, state.is_trimmed);
        state.is_trimmed = true;
        drop(state);
        if is_over {
            self.release(|_| true);
        }
        if !is_trimmed {
            (self.start_trimming)(self);
        }
        Some(Entry {
            owner: Owner::new(pages, |pages| &mut pages.map[..]),
            recipients: NOBODY,
            used: 0,
            round: 0,
            home: Arc::new(Home {
                pool: Arc::downgrade(self),
                entry: Mutex::default(),
            }),
        })
    }

    fn put(&self, entry: Entry) {
        let (size, mut state) = (entry.owner.memory().len(), lock(&self.state));
        if state.total > state.limit {
            state.total -= size;
        } else {
            state.unused += size;
            state.free.entry(size).or_default().push(entry);
        }
    }

    /// Unmaps free buffers, outside the lock.
    fn release(&self, is_unwanted: impl Fn(&Entry) -> bool) {
        let mut state = lock(&self.state);
        let all = state.free.values_mut();
        let unwanted = all.flat_map(|free| free.extract_if(.., |entry| is_unwanted(entry)));
        let unwanted = Vec::from_iter(unwanted);
        let bytes: usize = unwanted.iter().map(|it| it.owner.memory().len()).sum();
        (state.total, state.unused) = (state.total - bytes, state.unused - bytes);
        drop(state);
    }

    /// Unmaps the free buffers that have been idle. Returns whether the pool still has any.
    pub fn trim(&self) -> bool {
        let State {
            round, busy_round, ..
        } = *lock(&self.state);
        let is_idle = round >= busy_round + IDLE_ROUNDS;
        self.release(|entry| is_idle || round >= entry.round + UNUSED_ROUNDS);
        let mut state = lock(&self.state);
        (state.round, state.is_trimmed) = (round + 1, state.total > 0);
        state.is_trimmed
    }
}

fn map(size: usize) -> Option<Pages> {
    let mut map = MmapMut::map_anon(size).ok()?;
    // Kernels may lack the feature.
    let _ = map.advise(Advice::HugePage);
    // A child must not share pages that a device writes, nor make ours copy-on-write.
    // SAFETY: `Pages` drops the mapping after this, and it holds plain bytes.
    let _withheld = unsafe { Withheld::new(map.as_mut_ptr(), size, None) }.ok()?;
    Some(Pages { _withheld, map })
}

/// A pool's buffer. It goes back once this and its spans have been dropped.
pub struct Lease {
    entry: Option<Entry>,
    len: usize,
    /// They are the entry's only once it is sent.
    recipients: Recipients,
}

impl Lease {
    fn owner(&mut self) -> &mut Owner {
        &mut self.entry.as_mut().expect("only `drop` takes it").owner
    }

    /// A span for a link to fill. The bytes cannot be seen until that has been dropped.
    pub fn span_mut(&mut self, from: usize) -> Span {
        let range = from..self.len;
        self.owner().span_mut(range).expect("it has no reader yet")
    }

    /// The bytes, to send.
    pub fn into_span(mut self) -> Span {
        let (range, recipients) = (0..self.len, self.recipients);
        self.entry
            .iter_mut()
            .for_each(|it| it.recipients = recipients);
        self.owner().span(range).expect("nothing is filling it")
    }
}

impl Deref for Lease {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let bytes = self.entry.as_ref().and_then(|entry| entry.owner.get());
        &bytes.expect("nothing is filling it")[..self.len]
    }
}

impl DerefMut for Lease {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let len = self.len;
        &mut self.owner().get_mut().expect("it has no span")[..len]
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(entry) = self.entry.take() else {
            return;
        };
        let home = Arc::clone(&entry.home);
        let mut place = lock(&home.entry);
        let owner = &place.insert(entry).owner;
        owner.wake_when_free(Some(Waker::from(Arc::clone(&home))));
        if owner.is_free() {
            owner.wake_when_free(None);
            drop(place);
            home.wake();
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_reused_after_its_last_span_and_wiped_for_other_recipients() {
        let (pool, len) = (LargePool::new(|_| {}), 20_000);
        let take = |recipient| pool.take(len, 0, [recipient; 3], usize::MAX).unwrap();
        let mut first = take(1);
        first.fill(7);
        let sent = first.into_span();
        let address = sent.address();
        assert_eq!(pool.in_use(), size_for(len));
        drop(sent);
        assert_eq!(pool.in_use(), 0);
        assert!(take(1).into_span().bytes().iter().all(|byte| *byte == 7));
        let other = take(2);
        assert!(other.iter().all(|byte| *byte == 0));
        assert_eq!(other.into_span().address(), address);
    }

    #[test]
    fn buffers_go_when_they_are_idle_or_over_the_limit() {
        let pool = LargePool::new(|_| {});
        drop(pool.take(1 << 20, 0, NOBODY, 1 << 20));
        assert!(pool.trim() && pool.trim() && !pool.trim());
        drop(pool.take(1 << 20, 0, NOBODY, 1 << 19));
        assert!(!pool.trim());
    }
}
