//! Your own memory, to send from and receive into.

use std::marker::PhantomData;
use std::ops::{Bound, Deref, DerefMut, Range, RangeBounds};
use std::time::Duration;

use bytemuck::Pod;
use verbus_transport::endpoint::region::{self, Memory};

use crate::{Context, Error, ErrorKind, Result};

/// Memory of your own, such as a `Vec<f64>`, that verbus and a device use where it lies.
///
/// Calls take a [`Span`] or a [`SpanMut`] of it, and keep that for as long as they need the memory.
/// The region is *free* when no span is left, and only then can you change all of it or take it back. If you
/// drop it sooner, the memory goes with the last span.
///
/// ```
/// use std::time::Duration;
/// use verbus::{Context, Item};
///
/// let (context, timeout) = (Context::new()?, Duration::from_secs(5));
/// let node = context.node("shm://doc-region")?;
/// let (mut frames, mut feed) = (node.publisher("frames")?, node.subscriber("frames")?);
/// frames.wait_for_subscribers(1, timeout)?;
///
/// let mut theirs = context.register(vec![0_f32; 1 << 20]);
/// feed.receive_into(0, 8, theirs.span_mut(..)?)?; // after a header of 8 bytes
///
/// let mut ours = context.register(vec![1.5_f32; 1 << 20]);
/// frames.send_from(b"frame 17", &ours.span(..)?)?;
///
/// while !theirs.is_free() && feed.wait(timeout) {
///     feed.poll(1, |item| {
///         if let Item::Message(message) = item {
///             assert_eq!(message.bytes(), b"frame 17");
///             assert_eq!(message.placed().unwrap().len, 4 << 20);
///         }
///     });
/// }
/// assert_eq!(theirs.get().unwrap()[12_345], 1.5);
/// assert!(ours.wait(timeout));
/// ours.get_mut().unwrap().fill(2.5);
/// # Ok::<(), verbus::Error>(())
/// ```
pub struct Region<M> {
    pub(crate) inner: region::Region,
    holder: PhantomData<fn() -> M>,
}

/// A range of a [`Region`] for verbus to read. The range cannot change while this, or a call that was
/// given it, is using it.
#[derive(Debug, Clone)]
pub struct Span(pub(crate) region::Span);

/// A range of a [`Region`] for verbus to write. The range cannot be seen while this, or a call that
/// was given it, is using it.
#[derive(Debug)]
pub struct SpanMut(pub(crate) region::Span);

impl Context {
    /// Makes a [`Region`] of a vector, a boxed slice or anything else that holds plain values.
    ///
    /// An RDMA device registers the memory when it is first used there, which takes about a
    /// microsecond a page and counts against `ulimit -l`. So keep a region, and use it many times.
    pub fn register<T: Pod, M>(&self, memory: M) -> Region<M>
    where
        M: DerefMut<Target = [T]> + Send + 'static,
    {
        self.region(Memory::new(memory, |it| bytemuck::cast_slice_mut(it)))
    }

    /// The same for memory that is only to be sent, such as an `Arc<[u8]>` or a mapped file.
    pub fn register_read_only<T: Pod, M>(&self, memory: M) -> Region<M>
    where
        M: Deref<Target = [T]> + Send + 'static,
    {
        self.region(Memory::read_only(memory, |it| bytemuck::cast_slice(it)))
    }

    fn region<M>(&self, memory: Memory) -> Region<M> {
        Region {
            inner: region::Region::new(&self.0, memory),
            holder: PhantomData,
        }
    }
}

impl<M> Region<M> {
    /// Whether no span is left, so that neither verbus, a device nor a peer can use the memory.
    #[inline]
    pub fn is_free(&self) -> bool {
        self.inner.owner.is_free()
    }

    /// Waits until it is free, and returns false after `timeout`. It drives this thread's networks,
    /// but polls no handle, so memory that is posted for a message stays in use.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.inner.wait(timeout)
    }
}

impl<T: Pod, M: Deref<Target = [T]> + 'static> Region<M> {
    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.inner.owner.memory().len() / size_of::<T>().max(1)
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements, unless a [`SpanMut`] is in use.
    #[inline]
    pub fn get(&self) -> Option<&[T]> {
        self.inner.owner.get().map(bytemuck::cast_slice)
    }

    /// The elements to change, if the region is free and not read-only.
    #[inline]
    pub fn get_mut(&mut self) -> Option<&mut [T]> {
        self.inner.owner.get_mut().map(bytemuck::cast_slice_mut)
    }

    /// These elements, even while others are in use. Fails as [`Region::span`] does.
    pub fn part(&self, elements: impl RangeBounds<usize>) -> Result<&[T]> {
        let bytes = self.inner.owner.get_range(self.bytes_of(elements)?);
        bytes
            .map(bytemuck::cast_slice)
            .ok_or_else(|| in_use("written"))
    }

    /// The same to change. Fails if they are out of range, any span has any of them, or the region
    /// is read-only.
    pub fn part_mut(&mut self, elements: impl RangeBounds<usize>) -> Result<&mut [T]> {
        let range = self.writable_bytes_of(elements)?;
        let bytes = self.inner.owner.get_range_mut(range);
        bytes
            .map(bytemuck::cast_slice_mut)
            .ok_or_else(|| in_use("in use"))
    }

    /// These elements, to send. Fails if they are out of range, or a [`SpanMut`] has any of them.
    pub fn span(&self, elements: impl RangeBounds<usize>) -> Result<Span> {
        let span = self.inner.owner.span(self.bytes_of(elements)?);
        span.map(Span).ok_or_else(|| in_use("written"))
    }

    /// These elements, to receive into. Fails if they are out of range, a [`Span`] has any of them, or the
    /// region is read-only.
    pub fn span_mut(&mut self, elements: impl RangeBounds<usize>) -> Result<SpanMut> {
        let bytes = self.writable_bytes_of(elements)?;
        let span = self.inner.owner.span_mut(bytes);
        span.map(SpanMut).ok_or_else(|| in_use("read"))
    }

    /// Gives the memory back, if the region is free.
    pub fn into_inner(mut self) -> Result<M, Self> {
        self.inner.owner = match self.inner.owner.into_holder() {
            Ok(memory) => return Ok(memory),
            Err(owner) => owner,
        };
        Err(self)
    }

    fn writable_bytes_of(&self, elements: impl RangeBounds<usize>) -> Result<Range<usize>> {
        if !self.inner.owner.memory().is_writable() {
            let message = "the region is read-only; register memory that can be written";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        self.bytes_of(elements)
    }

    fn bytes_of(&self, elements: impl RangeBounds<usize>) -> Result<Range<usize>> {
        let start = match elements.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match elements.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => self.len(),
        };
        if start > end || end > self.len() {
            let message = format!(
                "{start}..{end} is not inside the region's 0..{}",
                self.len()
            );
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        Ok(start * size_of::<T>()..end * size_of::<T>())
    }
}

fn in_use(how: &str) -> Error {
    let message = format!(
        "that part of the region may still be {how}; wait until it is free, or use another"
    );
    Error::new(ErrorKind::InUse, message)
}

impl<M> std::fmt::Debug for Region<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Region")
            .field("is_free", &self.is_free())
            .finish_non_exhaustive()
    }
}
