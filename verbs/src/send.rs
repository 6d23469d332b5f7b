//! The sending half of a QP: chained posts, selective signalling, and custody of buffers.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::{mem, ptr};

use rdma_sys::{self as sys, ibv_send_flags as flags, ibv_wr_opcode as opcode};
use verbus_mempool::Buffer;

use crate::work_id::QueueId;
use crate::{Completion, Error, Qp, Result};

/// The most requests behind one doorbell.
const CHAIN_LEN: usize = 16;
/// The most requests between signalled ones, unless the queue is short.
const SIGNAL_INTERVAL: u32 = 32;

/// Where a request goes.
///
/// # Safety
/// `address` sets only the fields that address a request, and any pointer that it stores stays
/// valid while the result of `keep_alive` lives.
pub unsafe trait Destination {
    /// Writes the address into a request.
    fn address(&self, request: &mut sys::ibv_send_wr);

    /// What the queue must hold until the request completes.
    #[inline]
    fn keep_alive(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        None
    }
}

/// The other end of an RC or UC connection.
#[derive(Debug, Clone, Copy)]
pub struct Connected;

// SAFETY: it sets nothing.
unsafe impl Destination for Connected {
    #[inline]
    fn address(&self, _: &mut sys::ibv_send_wr) {}
}

/// An SRQ behind the other end of an XRC connection. Other kinds of QP ignore the number.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RemoteSrq(pub u32);

// SAFETY: it sets one integer.
unsafe impl Destination for RemoteSrq {
    #[inline]
    fn address(&self, request: &mut sys::ibv_send_wr) {
        request.qp_type.xrc.remote_srqn = self.0;
    }
}

/// A place in a peer's memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Remote {
    /// The first byte's address.
    pub address: u64,
    /// The key of its registration.
    pub key: u32,
}

struct Request {
    work: sys::ibv_send_wr,
    data: sys::ibv_sge,
}

struct Held {
    position: u32,
    buffer: Option<Buffer>,
    _destination: Option<Arc<dyn Any + Send + Sync>>,
}

/// Posts to a QP and owns what is posted.
///
/// Requests are staged, and reach the device as one chain on [`flush`](Self::flush). Positions
/// count requests and wrap. A slot is free only once a completion at or after it has been seen,
/// as adapters require, so some requests are signalled without being asked.
///
/// Staging a request with no [`room`](Self::room) panics. A failed post moves the QP to the
/// error state and is reported by this and every later `flush`.
pub struct SendQueue {
    qp: Arc<Qp>,
    raw: *mut sys::ibv_qp,
    id: QueueId,
    depth: u32,
    staged_to: u32,
    signalled_to: u32,
    completed_to: u32,
    /// The position of the next request to signal.
    signal_at: u32,
    signal_interval: u32,
    /// Oldest first. Inline sends hold nothing and have no entry.
    held: VecDeque<Held>,
    chain: Box<[Request; CHAIN_LEN]>,
    chain_len: usize,
    failure: Option<Error>,
}

// SAFETY: the pointers lead to the QP and the chain, which move with the queue.
unsafe impl Send for SendQueue {}

impl SendQueue {
    /// Takes charge of the QP's send queue.
    pub fn new(qp: Arc<Qp>) -> Self {
        let depth = qp.capacity().sends;
        let signal_interval = SIGNAL_INTERVAL.min(depth / 2).max(1);
        Self {
            raw: qp.as_raw(),
            qp,
            id: QueueId::for_sends(),
            depth,
            staged_to: 0,
            signalled_to: 0,
            completed_to: 0,
            signal_at: signal_interval - 1,
            signal_interval,
            held: VecDeque::with_capacity(depth as usize),
            // SAFETY: requests are integers and pointers.
            chain: Box::new(unsafe { mem::zeroed() }),
            chain_len: 0,
            failure: None,
        }
    }

    /// The QP.
    pub fn qp(&self) -> &Arc<Qp> {
        &self.qp
    }

    /// The position that the next request will have.
    #[inline]
    pub fn position(&self) -> u32 {
        self.staged_to
    }

    /// Whether every request before `position` is known to have ended.
    #[inline]
    pub fn has_completed(&self, position: u32) -> bool {
        self.completed_to.wrapping_sub(position) as i32 >= 0
    }

    /// Requests that are not yet known to have ended.
    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.staged_to.wrapping_sub(self.completed_to)
    }

    /// Requests after the last signalled one. No completion will come for these by itself.
    #[inline]
    pub fn unsignalled(&self) -> u32 {
        self.staged_to.wrapping_sub(self.signalled_to)
    }

    /// How many more requests fit.
    #[inline]
    pub fn room(&self) -> u32 {
        self.depth - self.outstanding()
    }

    /// Whether requests are waiting for [`flush`](Self::flush).
    #[inline]
    pub fn has_staged(&self) -> bool {
        self.chain_len > 0
    }

    /// Signals at least every `interval`th request from now on.
    pub fn set_signal_interval(&mut self, interval: u32) {
        self.signal_interval = interval.min(self.depth / 2).max(1);
        self.signal_at = self.staged_to.wrapping_add(self.signal_interval - 1);
    }

    /// Signals the next request.
    #[inline]
    pub fn signal_next(&mut self) {
        self.signal_at = self.staged_to;
    }

    /// Signals the last staged request, if any is staged.
    #[inline]
    pub fn signal_staged(&mut self) {
        if let Some(last) = self.chain.get_mut(self.chain_len.wrapping_sub(1)) {
            last.work.send_flags |= flags::IBV_SEND_SIGNALED.0;
            self.signalled_to = self.staged_to;
            self.signal_at = self.staged_to.wrapping_add(self.signal_interval - 1);
        }
    }

    /// Sends `bytes` from within the request itself, and flushes, since they are only borrowed.
    /// The post fails if they exceed the QP's inline size.
    #[inline]
    pub fn send_inline(&mut self, bytes: &[u8], to: &impl Destination) -> Result<()> {
        let data = sys::ibv_sge {
            addr: bytes.as_ptr().expose_provenance() as u64,
            length: bytes.len().min(u32::MAX as usize) as u32,
            lkey: 0,
        };
        self.stage(
            opcode::IBV_WR_SEND,
            flags::IBV_SEND_INLINE.0,
            data,
            None,
            to,
        );
        self.flush()
    }

    /// Stages a send of the buffer's first `len` bytes.
    #[inline]
    pub fn send(&mut self, buffer: Buffer, len: usize, to: &impl Destination) {
        self.stage(
            opcode::IBV_WR_SEND,
            0,
            entry(&buffer, len),
            Some(buffer),
            to,
        );
    }

    /// The same, but the bytes travel within the request, which saves the device fetching them.
    /// The post fails if they exceed the QP's inline size.
    #[inline]
    pub fn send_as_inline(&mut self, buffer: Buffer, len: usize, to: &impl Destination) {
        let (data, inline) = (entry(&buffer, len), flags::IBV_SEND_INLINE.0);
        self.stage(opcode::IBV_WR_SEND, inline, data, Some(buffer), to);
    }

    /// Stages a signalled RDMA READ of `len` bytes into the start of the buffer.
    pub fn read(&mut self, buffer: Buffer, len: usize, from: Remote, to: &impl Destination) {
        self.signal_next();
        let data = entry(&buffer, len);
        let work = self.stage(opcode::IBV_WR_RDMA_READ, 0, data, Some(buffer), to);
        work.wr.rdma = sys::rdma_t {
            remote_addr: from.address,
            rkey: from.key,
        };
    }

    /// Stages a signalled RDMA WRITE of no bytes. The peer's adapter answers it without a key, a
    /// receive or its CPU, so it tells whether that host is there.
    pub fn probe(&mut self, to: &impl Destination) {
        self.signal_next();
        let nothing = sys::ibv_sge {
            addr: 0,
            length: 0,
            lkey: 0,
        };
        let work = self.stage(opcode::IBV_WR_RDMA_WRITE, 0, nothing, None, to);
        work.wr.rdma = sys::rdma_t {
            remote_addr: 0,
            rkey: 0,
        };
    }

    #[inline(always)]
    fn stage(
        &mut self,
        opcode: opcode::Type,
        mut send_flags: u32,
        data: sys::ibv_sge,
        buffer: Option<Buffer>,
        to: &impl Destination,
    ) -> &mut sys::ibv_send_wr {
        assert!(self.outstanding() < self.depth, "the send queue is full");
        if self.chain_len >= CHAIN_LEN {
            self.post();
        }
        let position = self.staged_to;
        self.staged_to = position.wrapping_add(1);
        if position == self.signal_at {
            send_flags |= flags::IBV_SEND_SIGNALED.0;
            self.signalled_to = self.staged_to;
            self.signal_at = position.wrapping_add(self.signal_interval);
        }
        let destination = to.keep_alive();
        if buffer.is_some() || destination.is_some() {
            self.held.push_back(Held {
                position,
                buffer,
                _destination: destination,
            });
        }
        let request = &mut self.chain[self.chain_len % CHAIN_LEN];
        self.chain_len += 1;
        request.data = data;
        request.work.wr_id = self.id.work_id(position);
        request.work.opcode = opcode;
        request.work.send_flags = send_flags;
        // Some adapters read an entry of length 0 as 2 GiB.
        request.work.num_sge = (data.length > 0).into();
        to.address(&mut request.work);
        &mut request.work
    }

    /// Posts the staged requests behind one doorbell.
    #[inline]
    pub fn flush(&mut self) -> Result<()> {
        if self.chain_len > 0 {
            self.post();
        }
        self.failure.map_or(Ok(()), Err)
    }

    #[inline(always)]
    fn post(&mut self) {
        let requests = self.chain.as_mut_ptr();
        let mut next = ptr::null_mut();
        // SAFETY: `chain_len` is at most `CHAIN_LEN`. Each request names bytes that are inline and
        // still borrowed, or a buffer that `held` keeps until the request has ended.
        let status = unsafe {
            for index in (0..mem::take(&mut self.chain_len)).rev() {
                let request = requests.add(index);
                (*request).work.sg_list = &raw mut (*request).data;
                (*request).work.next = next;
                next = &raw mut (*request).work;
            }
            let post = (*(*self.raw).context).ops.post_send.unwrap_unchecked();
            post(self.raw, next, &mut ptr::null_mut())
        };
        if status != 0 {
            self.note_failure(status);
        }
    }

    #[cold]
    fn note_failure(&mut self, status: i32) {
        self.failure = self.failure.or(Error::check("ibv_post_send", status).err());
        // Later requests must not overtake the refused one.
        let _ = self.qp.fail();
    }

    /// Ends every request up to the completed one, and gives `release` the position and buffer of
    /// those that had one, in order. Returns false if the completion is another queue's.
    #[inline]
    pub fn complete(
        &mut self,
        completion: &Completion,
        mut release: impl FnMut(u32, Buffer),
    ) -> bool {
        let Some(position) = self.id.position(completion.as_raw().wr_id) else {
            return false;
        };
        if position.wrapping_sub(self.completed_to) >= self.outstanding() {
            return false;
        }
        self.completed_to = position.wrapping_add(1);
        while (self.held.front())
            .is_some_and(|held| position.wrapping_sub(held.position) as i32 >= 0)
        {
            if let Some(Held {
                position,
                buffer: Some(buffer),
                ..
            }) = self.held.pop_front()
            {
                release(position, buffer);
            }
        }
        true
    }

    /// Gives `release` the buffers of every request that has not completed.
    ///
    /// # Safety
    /// The QP has been reset since they were posted.
    pub(crate) unsafe fn abandon(mut self, release: impl FnMut(Buffer)) {
        let buffers = self.held.drain(..).filter_map(|held| held.buffer);
        buffers.for_each(release);
    }

    /// Destroys the QP and returns the buffers that no completion did. If the QP has another
    /// owner, they stay with it instead.
    pub fn destroy(mut self) -> Vec<Buffer> {
        let held = mem::take(&mut self.held);
        let qp = Arc::clone(&self.qp);
        drop(self);
        match Arc::try_unwrap(qp) {
            Ok(qp) => {
                drop(qp);
                held.into_iter().filter_map(|held| held.buffer).collect()
            }
            Err(qp) => {
                qp.dependents.keep(held);
                Vec::new()
            }
        }
    }
}

impl Drop for SendQueue {
    fn drop(&mut self) {
        if !self.held.is_empty() {
            self.qp.dependents.keep(mem::take(&mut self.held));
        }
    }
}

#[inline]
fn entry(buffer: &Buffer, len: usize) -> sys::ibv_sge {
    assert!(len <= buffer.capacity(), "a request overruns its buffer");
    sys::ibv_sge {
        addr: buffer.address(),
        length: len as u32,
        lkey: buffer.local_key(),
    }
}
