//! Memory that is sent from and received into where it lies: a user's own, or a pool's.
//!
//! It has one [`Owner`], and any number of [`Span`]s. Those that read never overlap those that write.
//! The owner sees the bytes only while no span could disturb that.

use std::any::{Any, TypeId};
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use crate::claims::{Claim, Claims};

/// What each kind of use adds to [`UserMemory::uses`].
const READER: u64 = 1;
const WRITER: u64 = 1 << 32;

type Attachment = Arc<dyn Any + Send + Sync>;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Bytes that stay where they are for as long as this lives.
pub struct UserMemory {
    // Declared first: a device must let go before the memory is freed.
    attachments: Mutex<Vec<(usize, Attachment)>>,
    start: NonNull<u8>,
    len: usize,
    is_writable: bool,
    uses: AtomicU64,
    is_pooled: bool,
    /// What the readers have, and the writers.
    claims: Mutex<[Claims; 2]>,
    has_waiter: AtomicBool,
    waiter: Mutex<Option<Waker>>,
    /// From a box. A pointer, since moving a box would invalidate `start` if that lies inside it.
    holder: Holder,
}

struct Holder(NonNull<dyn Any + Send>);

impl Drop for Holder {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and nothing refers to its bytes any more.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

// SAFETY: the holder is `Send`, and is touched only to be dropped or given back. `uses` guards the bytes.
unsafe impl Send for UserMemory {}
// SAFETY: as above.
unsafe impl Sync for UserMemory {}

#[allow(clippy::len_without_is_empty, reason = "nobody asks")]
impl UserMemory {
    /// The first byte's address.
    pub fn address(&self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its pages may be written.
    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// Whether no span is left.
    #[inline]
    pub fn is_free(&self) -> bool {
        self.uses.load(SeqCst) == 0
    }

    /// Has `waker` woken once when the last span goes, or withdraws that. Ask
    /// [`UserMemory::is_free`] afterwards.
    pub fn wake_when_free(&self, waker: Option<Waker>) {
        let has_waiter = waker.is_some();
        *lock(&self.waiter) = waker;
        self.has_waiter.store(has_waiter, SeqCst);
    }

    /// Whether it is a buffer of a [pool](crate::large), and not a user's own.
    pub fn is_pooled(&self) -> bool {
        self.is_pooled
    }

    /// What is kept with this memory under `key`, such as its registration with a device. `make`
    /// runs if there is none. Hold the result only while you hold a span.
    pub fn attachment<T: Any + Send + Sync>(
        &self,
        key: usize,
        make: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<Arc<T>> {
        let mut all = lock(&self.attachments);
        let under_key = all.iter().filter(|(other, _)| *other == key);
        if let Some(found) = { under_key }.find_map(|(_, it)| Arc::clone(it).downcast().ok()) {
            return Ok(found);
        }
        let made = Arc::new(make()?);
        all.push((key, Arc::clone(&made) as Attachment));
        Ok(made)
    }
}

/// The one handle through which memory is seen as a slice, and lent out.
pub struct Owner(Arc<UserMemory>);

impl Owner {
    /// Takes `holder`, and whatever bytes `bytes_of` finds in it or behind it.
    pub fn new<M: Any + Send>(holder: M, bytes_of: impl FnOnce(&mut M) -> &mut [u8]) -> Self {
        Self::holding(holder, true, |holder| bytes_of(holder).into())
    }

    /// The same for bytes that are never written.
    pub fn read_only<M: Any + Send>(holder: M, bytes_of: impl FnOnce(&M) -> &[u8]) -> Self {
        Self::holding(holder, false, |holder| bytes_of(holder).into())
    }

    fn holding<M: Any + Send>(
        holder: M,
        is_writable: bool,
        bytes_of: impl FnOnce(&mut M) -> NonNull<[u8]>,
    ) -> Self {
        let mut place = NonNull::from(Box::leak(Box::new(holder)));
        let holder = Holder(place);
        // SAFETY: just boxed. This borrow lasts, in effect, until the holder is dropped or taken.
        let bytes = bytes_of(unsafe { place.as_mut() });
        Self(Arc::new(UserMemory {
            attachments: Mutex::default(),
            start: bytes.cast(),
            len: bytes.len(),
            is_writable,
            uses: AtomicU64::new(0),
            is_pooled: TypeId::of::<M>() == TypeId::of::<crate::large::Pages>(),
            claims: Mutex::default(),
            has_waiter: AtomicBool::new(false),
            waiter: Mutex::default(),
            holder,
        }))
    }

    /// The memory.
    pub fn memory(&self) -> &UserMemory {
        &self.0
    }

    /// Whether no span is left.
    #[inline]
    pub fn is_free(&self) -> bool {
        self.0.is_free()
    }

    /// The bytes, unless a span may write them.
    #[inline]
    pub fn get(&self) -> Option<&[u8]> {
        // SAFETY: a writing span is made only from `&mut self`, or from another such span.
        let bytes = || unsafe { std::slice::from_raw_parts(self.0.start.as_ptr(), self.0.len) };
        (self.0.uses.load(Acquire) < WRITER).then(bytes)
    }

    /// The bytes to change, if they are writable and no span is left.
    #[inline]
    pub fn get_mut(&mut self) -> Option<&mut [u8]> {
        let (start, len) = (self.0.start.as_ptr(), self.0.len);
        // SAFETY: there is no span, and `&mut self` keeps any from being made.
        let bytes = || unsafe { std::slice::from_raw_parts_mut(start, len) };
        (self.0.is_writable && self.is_free()).then(bytes)
    }

    /// A span that reads `range`, unless another may write any of it.
    ///
    /// # Panics
    /// If the range is not inside the memory.
    pub fn span(&self, range: Range<usize>) -> Option<Span> {
        self.lend(range, READER)
    }

    /// A span that writes `range`, unless another only reads any of it, or the memory is read-only.
    ///
    /// # Panics
    /// If the range is not inside the memory.
    pub fn span_mut(&mut self, range: Range<usize>) -> Option<Span> {
        self.0.is_writable.then(|| self.lend(range, WRITER))?
    }

    fn lend(&self, range: Range<usize>, kind: u64) -> Option<Span> {
        let other = if kind == READER { WRITER } else { READER };
        (!self.is_lent(&range, other)).then(|| {
            let claims = &mut lock(&self.0.claims)[usize::from(kind == WRITER)];
            let claim = claims.add(range.clone(), !self.has_any(kind));
            Span::new(&self.0, claim, range, kind)
        })
    }

    fn has_any(&self, kind: u64) -> bool {
        !(self.0.uses.load(Acquire) / kind).is_multiple_of(WRITER)
    }

    /// Whether a span of that kind has any of `range`.
    fn is_lent(&self, range: &Range<usize>, kind: u64) -> bool {
        // The count falls first, and whoever has seen that must not then be refused.
        self.has_any(kind) && lock(&self.0.claims)[usize::from(kind == WRITER)].overlap(range)
    }

    /// The bytes in `range`, unless a span may write any of them.
    pub fn get_range(&self, range: Range<usize>) -> Option<&[u8]> {
        assert!(range.start <= range.end && range.end <= self.0.len);
        let start = self.0.start.as_ptr().wrapping_add(range.start);
        // SAFETY: as in `get`.
        let bytes = || unsafe { std::slice::from_raw_parts(start, range.len()) };
        (!self.is_lent(&range, WRITER)).then(bytes)
    }

    /// The same to change, if they are writable and no span has any of them.
    pub fn get_range_mut(&mut self, range: Range<usize>) -> Option<&mut [u8]> {
        assert!(range.start <= range.end && range.end <= self.0.len);
        let start = self.0.start.as_ptr().wrapping_add(range.start);
        let is_used = self.is_lent(&range, READER) || self.is_lent(&range, WRITER);
        // SAFETY: no span has them, and `&mut self` keeps any from being made.
        let bytes = || unsafe { std::slice::from_raw_parts_mut(start, range.len()) };
        (self.0.is_writable && !is_used).then(bytes)
    }

    /// The memory, for one that watches it and must not keep it.
    pub fn downgrade(&self) -> std::sync::Weak<UserMemory> {
        Arc::downgrade(&self.0)
    }

    /// See [`UserMemory::wake_when_free`].
    pub fn wake_when_free(&self, waker: Option<Waker>) {
        self.0.wake_when_free(waker);
    }

    /// Gives back what held the memory, unless a span is left or that is no `M`.
    pub fn into_holder<M: Any>(mut self) -> Result<M, Self> {
        if !self.is_free() {
            return Err(self);
        }
        // The last span may still be waking the waiter.
        let memory = loop {
            match Arc::try_unwrap(self.0) {
                Ok(memory) => break memory,
                Err(shared) => self.0 = shared,
            }
            std::thread::yield_now();
        };
        // SAFETY: nothing refers to the bytes, and the type is read from the pointer's table.
        if !unsafe { memory.holder.0.as_ref() }.is::<M>() {
            return Err(Self(Arc::new(memory)));
        }
        drop(memory.attachments);
        let holder = std::mem::ManuallyDrop::new(memory.holder);
        // SAFETY: it came from a box of that type, which nothing else will free.
        Ok(*unsafe { Box::from_raw(holder.0.cast::<M>().as_ptr()) })
    }
}

/// A range of memory that is in use until this and its clones are dropped.
pub struct Span {
    memory: Arc<UserMemory>,
    claim: Arc<Claim>,
    offset: usize,
    len: usize,
    /// `READER` or `WRITER`.
    kind: u64,
}

#[allow(clippy::len_without_is_empty, reason = "nobody asks")]
impl Span {
    fn new(memory: &Arc<UserMemory>, claim: Arc<Claim>, range: Range<usize>, kind: u64) -> Self {
        assert!(range.start <= range.end && range.end <= memory.len);
        // Only spans that are forgotten could make the counts run into each other.
        if memory.uses.fetch_add(kind, Relaxed) & (1 << 31 | 1 << 63) != 0 {
            std::process::abort();
        }
        Self {
            memory: Arc::clone(memory),
            claim,
            offset: range.start,
            len: range.len(),
            kind,
        }
    }

    /// The memory that it is part of.
    pub fn memory(&self) -> &UserMemory {
        &self.memory
    }

    /// The first byte's address.
    #[inline]
    pub fn address(&self) -> u64 {
        self.as_ptr().expose_provenance() as u64
    }

    /// The first byte, for a system call.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.start.as_ptr().wrapping_add(self.offset)
    }

    /// The size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it may be written.
    #[inline]
    pub fn is_writable(&self) -> bool {
        self.kind == WRITER
    }

    /// A span of the same kind on a part of this one.
    ///
    /// # Panics
    /// If the range is not inside it.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        let range = self.offset + range.start..self.offset + range.end;
        Self::new(&self.memory, Arc::clone(&self.claim), range, self.kind)
    }

    /// Marks it as only held.
    pub fn keep(self) -> Kept {
        self.claim.kept.fetch_add(1, Relaxed);
        Kept(self)
    }

    /// The bytes.
    ///
    /// # Panics
    /// If it is writable, since they could then change.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        assert!(!self.is_writable());
        // SAFETY: in bounds, and nothing writes a range while it has a reader.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) }
    }

    /// Copies out the bytes from `offset` on. Those that are being written may be old or new.
    ///
    /// # Panics
    /// If they are not all inside it.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        assert!(offset <= self.len && into.len() <= self.len - offset);
        // SAFETY: in bounds, and the owner has no `&mut` to a span's range.
        unsafe { (self.as_ptr().add(offset)).copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) }
    }

    /// Copies `bytes` in at `offset`.
    ///
    /// # Panics
    /// If it is not writable, or they do not fit.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(self.is_writable() && offset <= self.len && bytes.len() <= self.len - offset);
        // SAFETY: in bounds, and no reference to a range exists while it has a writer.
        unsafe { (self.as_ptr().add(offset)).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }
}

/// A span that is held only in case it is needed again.
#[derive(Debug)]
pub struct Kept(Span);

impl Kept {
    /// Whether all the spans that came from the same lending are such.
    pub fn is_unused(&self) -> bool {
        // The memory's list has one reference.
        Arc::strong_count(&self.0.claim) - 1 <= self.0.claim.kept.load(Relaxed)
    }
}

impl Deref for Kept {
    type Target = Span;

    #[inline]
    fn deref(&self) -> &Span {
        &self.0
    }
}

impl Clone for Kept {
    fn clone(&self) -> Self {
        self.0.clone().keep()
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.0.claim.kept.fetch_sub(1, Relaxed);
    }
}

impl Clone for Span {
    fn clone(&self) -> Self {
        self.slice(0..self.len)
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        let memory = &self.memory;
        // Sequentially consistent with the waiter's request and its look at the count.
        if memory.uses.fetch_sub(self.kind, SeqCst) == self.kind
            && memory.has_waiter.load(SeqCst)
            && memory.has_waiter.swap(false, SeqCst)
        {
            let waiter = lock(&memory.waiter).take();
            waiter.into_iter().for_each(Waker::wake);
        }
    }
}

impl std::fmt::Debug for Span {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Span({} bytes at {:p})", self.len, self.as_ptr())
    }
}

impl<M: DerefMut + Deref<Target = [u8]> + Any + Send> From<M> for Owner {
    fn from(holder: M) -> Self {
        Self::new(holder, |holder| &mut **holder)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_owner_sees_the_bytes_only_while_no_span_could_disturb_them() {
        let mut owner = Owner::from(vec![1_u8; 8]);
        let reader = owner.span(2..6).unwrap();
        assert!(owner.get().is_some() && owner.get_mut().is_none());
        assert!(owner.span_mut(0..3).is_none() && owner.span_mut(0..2).is_some());
        assert!(owner.get_range_mut(5..8).is_none() && owner.get_range_mut(6..8).is_some());
        drop(reader);
        let writer = owner.span_mut(2..6).unwrap();
        let part = writer.slice(1..3);
        drop(writer);
        assert!(owner.get().is_none() && owner.span(5..8).is_none());
        assert!(owner.get_range(0..3).is_none() && owner.get_range(0..2).is_some());
        part.write(1, &[7]);
        let owner = owner.into_holder::<Vec<u8>>().unwrap_err();
        drop(part);
        let bytes = owner.into_holder::<Vec<u8>>().ok();
        assert_eq!(bytes.unwrap(), [1, 1, 1, 1, 7, 1, 1, 1]);
    }

    #[test]
    fn a_span_keeps_the_memory_and_its_attachments_after_the_owner_has_gone() {
        let (owner, witness) = (Owner::from(vec![3_u8; 4]), Arc::new(()));
        let span = owner.span(0..4).unwrap();
        let attach = || span.memory().attachment(1, || Ok(Arc::clone(&witness)));
        drop((attach(), attach(), owner));
        assert_eq!(
            (span.bytes(), Arc::strong_count(&witness)),
            (&[3; 4][..], 2)
        );
        drop(span);
        assert_eq!(Arc::strong_count(&witness), 1);
    }
}
