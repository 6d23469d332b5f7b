//! The sending half of a QP: chained posts, selective signalling, and custody of buffers.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::{mem, ptr};

use verbus_mempool::Buffer;

use crate::custody::Custody;
use crate::sys::{self, ibv_send_flags as flags, ibv_wr_opcode as opcode};
use crate::work_id::QueueId;
use crate::{Binding, Completion, Error, Qp, Registered, Result, Status, Window};

/// The most requests behind one doorbell.
const CHAIN_LEN: usize = 16;
/// The most requests between signalled ones, unless the queue is short.
const SIGNAL_INTERVAL: u32 = 32;

const NOTHING: sys::ibv_sge = sys::ibv_sge {
    addr: 0,
    length: 0,
    lkey: 0,
};

/// Where a request goes.
///
/// # Safety
/// `address` sets only the fields that address a request, and any pointer that it stores stays
/// valid while the result of `keep_alive` lives.
pub unsafe trait SendTarget {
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
pub struct ConnectedPeer;

// SAFETY: it sets nothing.
unsafe impl SendTarget for ConnectedPeer {
    #[inline]
    fn address(&self, _: &mut sys::ibv_send_wr) {}
}

/// An SRQ behind the other end of an XRC connection. Other kinds of QP ignore the number.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RemoteSrq(pub u32);

// SAFETY: it sets one integer.
unsafe impl SendTarget for RemoteSrq {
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

struct SendRequest {
    work: sys::ibv_send_wr,
    data: sys::ibv_sge,
}

impl SendRequest {
    fn blank() -> Self {
        // SAFETY: a request is integers and pointers.
        unsafe { mem::zeroed() }
    }

    fn chain(len: usize) -> Box<[Self]> {
        (0..len).map(|_| Self::blank()).collect()
    }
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
    /// Made at first use.
    custody: Option<Box<Custody>>,
    qp: Arc<Qp>,
    raw: *mut sys::ibv_qp,
    id: QueueId,
    depth: u32,
    staged_to: u32,
    signalled_to: u32,
    completed_to: u32,
    acknowledged_to: u32,
    is_iwarp: bool,
    /// On iWARP a send completes as soon as TCP has it, and only this RDMA READ shows an answer.
    probe_read: Option<(sys::ibv_sge, Remote)>,
    /// The position of such a READ that waits for its answer.
    probe: Option<u32>,
    /// The position of the next request to signal.
    signal_at: u32,
    signal_interval: u32,
    /// The positions after the last request that opens or closes a window, and after the last READ
    /// of a span.
    windows_to: u32,
    reads_to: Option<u32>,
    /// Oldest first. Inline sends hold nothing and have no entry.
    held: VecDeque<Held>,
    /// Of [`CHAIN_LEN`], or of one after [`SendQueue::shrink`].
    chain: Box<[SendRequest]>,
    chain_len: usize,
    /// An inline send, of which `post_inline` sets only what changes.
    inline_request: SendRequest,
    failure: Option<Error>,
}

// SAFETY: the pointers lead to the QP and the chain, which move with the queue.
unsafe impl Send for SendQueue {}

impl SendQueue {
    /// Takes charge of the QP's send queue.
    pub fn new(qp: Arc<Qp>) -> Self {
        let depth = qp.capacity().sends;
        let signal_interval = SIGNAL_INTERVAL.min(depth / 2).max(1);
        let mut inline_request = SendRequest::blank();
        (inline_request.work.opcode, inline_request.work.num_sge) = (opcode::IBV_WR_SEND, 1);
        Self {
            custody: None,
            inline_request,
            raw: qp.as_raw(),
            is_iwarp: qp.is_iwarp(),
            probe_read: qp.probe_read.get().copied(),
            qp,
            id: QueueId::for_sends(),
            depth,
            staged_to: 0,
            signalled_to: 0,
            completed_to: 0,
            acknowledged_to: 0,
            probe: None,
            signal_at: signal_interval - 1,
            signal_interval,
            windows_to: 0,
            reads_to: None,
            held: VecDeque::with_capacity(depth as usize),
            chain: SendRequest::chain(CHAIN_LEN),
            chain_len: 0,
            failure: None,
        }
    }

    /// Gives back the tables that only a busy queue needs. They grow again by themselves.
    pub fn shrink(&mut self) {
        self.held.shrink_to(0);
        if !self.has_staged() && self.chain.len() > 1 {
            self.chain = SendRequest::chain(1);
        }
    }

    /// Whether it has more tables than a few requests at a time need.
    #[inline]
    pub fn has_tables(&self) -> bool {
        self.chain.len() > 1 || self.held.capacity() > 4 || self.custody.is_some()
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

    /// The position before which every request is known to have reached the peer's host.
    #[inline]
    pub fn acknowledged_to(&self) -> u32 {
        self.acknowledged_to
    }

    /// Whether a completion is due that will move [`acknowledged_to`](Self::acknowledged_to).
    pub fn awaits_acknowledgement(&self) -> bool {
        match self.probe_read {
            Some(_) => self.probe.is_some(),
            None => self.outstanding() > self.unsignalled(),
        }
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

    /// Whether any request that has not ended has a buffer or a span.
    #[inline]
    pub fn holds_buffers(&self) -> bool {
        !self.held.is_empty()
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
    pub fn send_inline(&mut self, bytes: &[u8], to: &impl SendTarget) -> Result<()> {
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

    /// The same on an RC connection, with the least work: nothing may be staged, there must be
    /// room, and `bytes` is not empty. After false, [`flush`](Self::flush) says what failed.
    #[inline(always)]
    pub fn post_inline(&mut self, bytes: &[u8]) -> bool {
        debug_assert!(!self.has_staged() && self.room() > 0 && !bytes.is_empty());
        let (position, signal) = self.next_position();
        let SendRequest { work, data } = &mut self.inline_request;
        data.addr = bytes.as_ptr().expose_provenance() as u64;
        data.length = bytes.len() as u32;
        work.sg_list = data;
        work.wr_id = self.id.work_id(position);
        work.send_flags = flags::IBV_SEND_INLINE.0 | signal;
        // SAFETY: the request names bytes that are inline and still borrowed.
        let status = unsafe { post_send(self.raw, work) };
        if status != 0 {
            self.note_failure(status);
        }
        status == 0
    }

    /// Stages a send of the buffer's first `len` bytes.
    #[inline]
    pub fn send(&mut self, buffer: Buffer, len: usize, to: &impl SendTarget) {
        if self.is_iwarp {
            // Software iWARP gives TCP the very pages of an unsignalled send, and TCP still reads
            // them after a later send has completed.
            self.signal_next();
        }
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
    pub fn send_as_inline(&mut self, buffer: Buffer, len: usize, to: &impl SendTarget) {
        let (data, inline) = (entry(&buffer, len), flags::IBV_SEND_INLINE.0);
        self.stage(opcode::IBV_WR_SEND, inline, data, Some(buffer), to);
    }

    /// Stages a signalled RDMA READ of `len` bytes into the start of the buffer.
    pub fn read(&mut self, buffer: Buffer, len: usize, from: Remote, to: &impl SendTarget) {
        self.signal_next();
        let data = entry(&buffer, len);
        let work = self.stage(opcode::IBV_WR_RDMA_READ, 0, data, Some(buffer), to);
        work.wr.rdma = sys::rdma_t {
            remote_addr: from.address,
            rkey: from.key,
        };
    }

    /// Stages a signalled RDMA WRITE of no bytes, or on iWARP a READ of one. The peer's adapter
    /// answers it without a receive or its CPU, so it tells whether that host is there.
    pub fn probe(&mut self, to: &impl SendTarget) {
        self.signal_next();
        let (opcode, data, remote) = match self.probe_read {
            Some((sink, source)) => (opcode::IBV_WR_RDMA_READ, sink, source),
            None => (opcode::IBV_WR_RDMA_WRITE, NOTHING, Remote::default()),
        };
        self.probe = self.probe_read.map(|_| self.staged_to);
        self.stage(opcode, 0, data, None, to).wr.rdma = sys::rdma_t {
            remote_addr: remote.address,
            rkey: remote.key,
        };
    }

    /// Stages an RDMA READ that fills `into`, on an RC connection.
    ///
    /// # Panics
    /// If the span is not writable.
    pub fn read_span(&mut self, into: Registered, from: Remote) {
        assert!(into.span().is_writable());
        self.stage_span(opcode::IBV_WR_RDMA_READ, 0, into, from);
        self.reads_to = Some(self.staged_to);
    }

    /// Stages an RDMA WRITE of `from`, on an RC connection. It waits for earlier READs of spans,
    /// which could otherwise see its bytes.
    pub fn write_span(&mut self, from: Registered, to: Remote) {
        let is_reading = (self.reads_to.take()).is_some_and(|it| !self.has_completed(it));
        let fence = flags::IBV_SEND_FENCE.0 * u32::from(is_reading);
        self.stage_span(opcode::IBV_WR_RDMA_WRITE, fence, from, to);
    }

    fn stage_span(&mut self, opcode: opcode::Type, fence: u32, local: Registered, at: Remote) {
        let position = self.staged_to;
        let work = self.stage(opcode, fence, local.entry(), None, &ConnectedPeer);
        work.wr.rdma = sys::rdma_t {
            remote_addr: at.address,
            rkey: at.key,
        };
        self.held.push_back(Held {
            position,
            buffer: None,
            _destination: None,
        });
        self.custody().spans.push_back((position, local));
    }

    fn custody(&mut self) -> &mut Custody {
        self.custody.get_or_insert_default()
    }

    /// Stages the opening of a window, for this RC QP's peer and no other. Its memory is kept until
    /// it has closed.
    pub fn open_window(&mut self, binding: Binding) {
        let work = self.stage(opcode::IBV_WR_BIND_MW, 0, NOTHING, None, &ConnectedPeer);
        work.bind_mw_tso_union.bind_mw = binding.request();
        // Soft-RoCE refuses the request if this is left over from another.
        work.imm_data_invalidated_rkey_union.invalidated_rkey = 0;
        self.windows_to = self.staged_to;
        self.custody().open.insert(binding.remote().key, binding);
    }

    /// Stages the signalled closing of the window with this key, if it is open.
    pub fn close_window(&mut self, key: u32) {
        let (position, custody) = (self.staged_to, self.custody());
        let Some(binding) = custody.open.remove(&key) else {
            return;
        };
        custody.closing.push_back((position, binding));
        self.signal_next();
        let work = self.stage(opcode::IBV_WR_LOCAL_INV, 0, NOTHING, None, &ConnectedPeer);
        work.imm_data_invalidated_rkey_union.invalidated_rkey = key;
        self.windows_to = self.staged_to;
    }

    /// Whether the last request opens or closes a window.
    pub fn has_just_changed_window(&self) -> bool {
        self.windows_to == self.staged_to
    }

    /// Whether the closing of a window has yet to complete.
    pub fn is_closing_windows(&self) -> bool {
        (self.custody.as_ref()).is_some_and(|it| !it.closing.is_empty())
    }

    /// The windows that completions have shown to be closed.
    pub fn take_closed_windows(&mut self) -> impl Iterator<Item = Window> {
        self.custody.iter_mut().flat_map(|it| it.closed.drain(..))
    }

    /// Whether the device or the peer may use any span.
    pub fn holds_spans(&self) -> bool {
        self.custody.as_ref().is_some_and(|it| !it.is_empty())
    }

    /// Gives back the tables of spans and windows, if they are empty.
    pub fn shrink_custody(&mut self) {
        self.custody.take_if(|it| it.is_empty());
    }

    /// Fails the QP if it has windows, and lets their memory go.
    pub fn destroy_windows(&mut self) {
        if let Some(custody) = self.custody.as_mut().filter(|it| !it.is_empty()) {
            // First, so that no request of either end is still at work on them.
            let _ = self.qp.fail();
            custody.destroy_windows();
            // A staged request may name one.
            self.chain_len = 0;
        }
    }

    /// Counts a request, and returns its position and the flag that signals it, or 0.
    #[inline(always)]
    fn next_position(&mut self) -> (u32, u32) {
        let position = self.staged_to;
        self.staged_to = position.wrapping_add(1);
        if position != self.signal_at {
            return (position, 0);
        }
        self.signalled_to = self.staged_to;
        self.signal_at = position.wrapping_add(self.signal_interval);
        (position, flags::IBV_SEND_SIGNALED.0)
    }

    #[inline(always)]
    fn stage(
        &mut self,
        opcode: opcode::Type,
        send_flags: u32,
        data: sys::ibv_sge,
        buffer: Option<Buffer>,
        to: &impl SendTarget,
    ) -> &mut sys::ibv_send_wr {
        assert!(self.outstanding() < self.depth, "the send queue is full");
        if self.chain_len >= self.chain.len() {
            self.make_room_in_chain();
        }
        let (position, signal) = self.next_position();
        let destination = to.keep_alive();
        if buffer.is_some() || destination.is_some() {
            self.held.push_back(Held {
                position,
                buffer,
                _destination: destination,
            });
        }
        let request = &mut self.chain[self.chain_len];
        self.chain_len += 1;
        request.data = data;
        request.work.wr_id = self.id.work_id(position);
        request.work.opcode = opcode;
        request.work.send_flags = send_flags | signal;
        // Some adapters read an entry of length 0 as 2 GiB.
        request.work.num_sge = (data.length > 0).into();
        to.address(&mut request.work);
        &mut request.work
    }

    #[inline(never)]
    fn make_room_in_chain(&mut self) {
        if self.chain.len() == CHAIN_LEN {
            return self.post();
        }
        let mut short = mem::replace(&mut self.chain, SendRequest::chain(CHAIN_LEN));
        self.chain[..short.len()].swap_with_slice(&mut short);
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
        // SAFETY: `chain_len` is within the chain. Each request names bytes that are inline and
        // still borrowed, or memory that `held` or `custody` keeps until the request has ended.
        let status = unsafe {
            for index in (0..mem::take(&mut self.chain_len)).rev() {
                let request = requests.add(index);
                (*request).work.sg_list = &raw mut (*request).data;
                (*request).work.next = next;
                next = &raw mut (*request).work;
            }
            post_send(self.raw, next)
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
        // Software iWARP may complete a READ after the sends that followed it.
        let is_probe = self.probe.take_if(|probe| *probe == position).is_some();
        if position.wrapping_sub(self.completed_to) < self.outstanding() {
            self.completed_to = position.wrapping_add(1);
        } else if !is_probe {
            return false;
        }
        let has_succeeded = completion.status() == Status::SUCCESS;
        if has_succeeded && (is_probe || self.probe_read.is_none()) {
            self.acknowledged_to = position.wrapping_add(1);
        }
        if let Some(custody) = &mut self.custody {
            custody.settle(position, has_succeeded);
        }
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
        // A device may refuse to destroy a QP that has an open window.
        self.destroy_windows();
        if let Some(custody) = self.custody.take().filter(|it| !it.is_empty()) {
            self.qp.dependents.keep(custody);
        }
        if !self.held.is_empty() {
            self.qp.dependents.keep(mem::take(&mut self.held));
        }
    }
}

/// # Safety
/// The QP is live, and so is all that the requests name, for as long as the device needs it.
#[inline(always)]
unsafe fn post_send(qp: *mut sys::ibv_qp, first: *mut sys::ibv_send_wr) -> i32 {
    // SAFETY: every provider can post, and only writes the refused request's address.
    unsafe {
        let post = (*(*qp).context).ops.post_send.unwrap_unchecked();
        post(qp, first, mem::MaybeUninit::uninit().as_mut_ptr())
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
