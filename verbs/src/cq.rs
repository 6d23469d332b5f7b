//! Completion queues.

use std::ffi::CStr;
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{fmt, mem};

use crate::sys::{self, ibv_wc_status as status};
use crate::{Device, Error, Result, set_nonblocking, work_id};

/// A completion queue with a channel, for sleeping on.
///
/// An overrun ruins it: it must have room for every request of every queue that feeds it,
/// unsignalled ones too, since a failed QP completes them all.
#[derive(Debug)]
pub struct Cq {
    raw: NonNull<sys::ibv_cq>,
    channel: Arc<CompletionChannel>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Cq {}
// SAFETY: as above.
unsafe impl Sync for Cq {}

#[derive(Debug)]
struct CompletionChannel {
    raw: NonNull<sys::ibv_comp_channel>,
    device: Arc<Device>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for CompletionChannel {}
// SAFETY: as above.
unsafe impl Sync for CompletionChannel {}

impl CompletionChannel {
    fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        // SAFETY: the context is open, and the new channel is ours.
        let (raw, fd) = unsafe {
            let raw = verbus_mempool::fork::postponed(|| {
                let raw = sys::ibv_create_comp_channel(device.as_raw());
                raw.as_ref().inspect(|it| crate::fork::withhold(it.fd));
                raw
            });
            let raw = Error::non_null("ibv_create_comp_channel", raw)?;
            (raw, raw.as_ref().fd)
        };
        let device = Arc::clone(device);
        let channel = Arc::new(Self { raw, device });
        set_nonblocking(fd).map(|()| channel)
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its CQs held an `Arc` to it, and so are gone.
        unsafe { sys::ibv_destroy_comp_channel(self.raw.as_ptr()) };
    }
}

impl Cq {
    /// Makes a queue of at least `depth` entries.
    pub fn new(device: &Arc<Device>, depth: u32) -> Result<Arc<Self>> {
        Self::on_vector(device, depth, None)
    }

    /// The same, with its interrupts on `vector`, modulo the device's number of them. Otherwise
    /// the queues of a host take them in turn, so that no one CPU has all the wake-ups.
    pub fn on_vector(device: &Arc<Device>, depth: u32, vector: Option<u32>) -> Result<Arc<Self>> {
        Self::on_channel(CompletionChannel::new(device)?, depth, vector)
    }

    /// Makes another on the same device, which notifies through the same descriptor.
    pub fn beside(&self, depth: u32, vector: Option<u32>) -> Result<Arc<Self>> {
        Self::on_channel(Arc::clone(&self.channel), depth, vector)
    }

    fn on_channel(
        channel: Arc<CompletionChannel>,
        depth: u32,
        vector: Option<u32>,
    ) -> Result<Arc<Self>> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let in_turn = || std::process::id().wrapping_add(MADE.fetch_add(1, Relaxed));
        let (context, depth) = (channel.device.as_raw(), depth.min(i32::MAX as u32) as i32);
        // SAFETY: the context is open, and `Self` keeps the channel for as long as the CQ.
        let raw = unsafe {
            let vector = vector.unwrap_or_else(in_turn) % (*context).num_comp_vectors.max(1) as u32;
            let channel = channel.raw.as_ptr();
            sys::ibv_create_cq(context, depth, ptr::null_mut(), channel, vector as i32)
        };
        let raw = Error::non_null("ibv_create_cq", raw)?;
        Ok(Arc::new(Self { raw, channel }))
    }

    /// The queue, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_cq {
        self.raw.as_ptr()
    }

    /// The device that it is on.
    pub fn device(&self) -> &Arc<Device> {
        &self.channel.device
    }

    /// The entries that the device granted.
    pub fn depth(&self) -> u32 {
        // SAFETY: live, and never resized.
        unsafe { (*self.as_raw()).cqe as u32 }
    }

    /// Takes the completions that are ready, as many as `batch` holds. Never waits.
    #[inline]
    pub fn poll<'a>(&self, batch: &'a mut CompletionBatch) -> Result<&'a [Completion]> {
        let count = self.fill(batch);
        Self::check(count).map(|count| &batch.0[..count])
    }

    /// The same for a caller that hopes for exactly one. Otherwise it gets how many `batch` has.
    #[inline(always)]
    pub fn poll_one<'a>(
        &self,
        batch: &'a mut CompletionBatch,
    ) -> std::result::Result<&'a Completion, Result<usize>> {
        match self.fill(batch) {
            1 => Ok(&batch.0[0]),
            count => Err(Self::check(count)),
        }
    }

    #[inline(always)]
    fn fill(&self, batch: &mut CompletionBatch) -> i32 {
        let entries = batch.0.as_mut_ptr().cast();
        // SAFETY: every provider can poll. `Completion` is a transparent `ibv_wc`, and the batch
        // holds that many.
        unsafe {
            let poll = (*(*self.as_raw()).context).ops.poll_cq.unwrap_unchecked();
            poll(self.as_raw(), CompletionBatch::LEN as _, entries)
        }
    }

    #[inline(always)]
    fn check(count: i32) -> Result<usize> {
        // A negative count is out of range too.
        let count = Some(count as usize).filter(|count| *count <= CompletionBatch::LEN);
        count.ok_or(Error {
            call: "ibv_poll_cq",
            errno: libc::EIO,
        })
    }

    /// Becomes readable at the first completion after [`arm`](Self::arm).
    pub fn fd(&self) -> RawFd {
        // SAFETY: the channel is live.
        unsafe { (*self.channel.raw.as_ptr()).fd }
    }

    /// Asks for one notification. Poll again before sleeping: earlier completions raise none.
    pub fn arm(&self) -> Result<()> {
        // SAFETY: the CQ is live.
        Error::check("ibv_req_notify_cq", unsafe {
            sys::ibv_req_notify_cq(self.as_raw(), 0)
        })
    }

    /// Takes and acknowledges one notification. Returns whether there was one.
    pub fn take_notification(&self) -> bool {
        self.take_any_notification().is_some()
    }

    /// The same, and says whether it was this queue's or that of which one [beside](Self::beside) it.
    /// The result is only for comparing with [`as_raw`](Self::as_raw).
    pub fn take_any_notification(&self) -> Option<*mut sys::ibv_cq> {
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and destroying a CQ waits until its events are acknowledged.
        unsafe {
            let status = sys::ibv_get_cq_event(self.channel.raw.as_ptr(), &mut cq, &mut context);
            (status == 0).then(|| {
                sys::ibv_ack_cq_events(cq, 1);
                cq
            })
        }
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: its queues held an `Arc` to it, and every notification taken was acknowledged.
        unsafe { sys::ibv_destroy_cq(self.as_raw()) };
    }
}

/// Space for the result of one [`Cq::poll`].
pub struct CompletionBatch([Completion; Self::LEN]);

impl CompletionBatch {
    /// The most completions that one poll returns.
    pub const LEN: usize = 32;

    /// The result of the last poll again, given its length.
    #[inline]
    pub fn first(&self, count: usize) -> &[Completion] {
        &self.0[..count]
    }

    /// Moves the completions in `range` to the front.
    pub fn keep(&mut self, range: std::ops::Range<usize>) {
        self.0[..range.end].rotate_left(range.start);
    }
}

impl Default for CompletionBatch {
    fn default() -> Self {
        // SAFETY: `ibv_wc` is all integers.
        unsafe { mem::zeroed() }
    }
}

/// The end of one request. Hand it to the queue that posted it to get the buffers back.
#[repr(transparent)]
pub struct Completion(sys::ibv_wc);

impl Completion {
    /// Whether it belongs to a [`RecvQueue`](crate::RecvQueue). Reliable even after a failure.
    #[inline]
    pub fn is_receive(&self) -> bool {
        work_id::is_receive(self.0.wr_id)
    }

    /// Whether the request succeeded, and if not, why.
    #[inline]
    pub fn status(&self) -> Status {
        Status(self.0.status)
    }

    /// The local QP's number.
    #[inline]
    pub fn qp_number(&self) -> u32 {
        self.0.qp_num
    }

    /// The bytes that a successful receive brought.
    #[inline]
    pub fn byte_len(&self) -> usize {
        self.0.byte_len as usize
    }

    /// Every field. Most are undefined after a failure.
    #[inline]
    pub fn as_raw(&self) -> &sys::ibv_wc {
        &self.0
    }
}

/// How a request ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Status(status::Type);

impl Status {
    /// It succeeded.
    pub const SUCCESS: Self = Self(status::IBV_WC_SUCCESS);
    /// The QP had already failed or been disconnected.
    pub const FLUSHED: Self = Self(status::IBV_WC_WR_FLUSH_ERR);
    /// The peer's adapter did not answer.
    pub const NO_ANSWER: Self = Self(status::IBV_WC_RETRY_EXC_ERR);
    /// The peer had no receive posted.
    pub const RECEIVER_NOT_READY: Self = Self(status::IBV_WC_RNR_RETRY_EXC_ERR);
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if sys::load().is_err() {
            return write!(f, "status {}", self.0);
        }
        // SAFETY: the library returns a static string for any value.
        let text = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(self.0)) };
        f.write_str(&text.to_string_lossy())
    }
}
