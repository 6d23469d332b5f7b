//! The fast path for one small frame: straight to an RC link's queues, with no look-up.
//!
//! It takes only the usual case, and changes nothing otherwise. So the caller can always go on
//! through [`Fabric`](crate::link::Fabric).

use std::ptr::NonNull;

use verbus_proto::rc::{Control, HEADER_LEN, Header};
use verbus_verbs::{Completion, Status};

use super::{AliasedBox, Engine, Polled, PolledQueues, RcLink, SendQp};
use crate::link::FAST_PATH_LEN;
use crate::stats::Counter;
use crate::util::cold;
use verbus_cm::Slot;
use verbus_proto::rc::sizes::REPOST_CHAIN;

/// Pointers to what one link's frames touch.
///
/// Every method needs the same: the link has not been closed, and the caller has the fabric to
/// itself and holds no borrow of it.
#[derive(Debug)]
pub struct FastPath {
    link: NonNull<RcLink>,
    send_qp: NonNull<SendQp>,
    queues: NonNull<PolledQueues>,
    polled: NonNull<Polled>,
    engine: NonNull<Engine>,
    len_max: usize,
}

// SAFETY: the pointers are used only by whichever thread has the fabric.
unsafe impl Send for FastPath {}

impl FastPath {
    pub(in crate::link::rc) fn new(
        engine: &AliasedBox<Engine>,
        polled: &AliasedBox<Polled>,
        slot: Slot,
    ) -> Option<Self> {
        // An initiator may go before its links. A link's own send QP, and its queues, go after it.
        let link = engine.links.get(slot)?.as_ref().filter(|it| it.is_rc())?;
        let send_qp = engine.send_qps[slot].as_ref()?;
        Some(Self {
            link: link.as_ptr(),
            send_qp: send_qp.as_ptr(),
            len_max: send_qp.inline.saturating_sub(HEADER_LEN) & !7,
            queues: engine.polled_queues[link.queues_id].as_ref()?.as_ptr(),
            polled: polled.as_ptr(),
            engine: engine.as_ptr(),
        })
    }

    /// The longest frame that it sends.
    #[inline(always)]
    pub fn len_max(&self) -> usize {
        self.len_max
    }

    /// Whether a frame can leave now.
    ///
    /// # Safety
    /// See [`FastPath`].
    #[inline(always)]
    pub unsafe fn has_room(&self) -> bool {
        // SAFETY: both live until the link is closed, and nothing else has them now.
        let (link, send_qp) = unsafe { (self.link.as_ref(), self.send_qp.as_ref()) };
        send_qp.is_clear() && link.open_send_qp != Slot::MAX && link.flow.credit() > 0
    }

    /// Sends what follows the first 8 bytes of `bytes`, which it overwrites. Returns whether
    /// [`FastPath::reap`] or a poll of the fabric should follow.
    ///
    /// # Safety
    /// See [`FastPath`]. [`FastPath::has_room`] has just agreed, and the frame is not too long.
    #[inline(always)]
    pub unsafe fn send(&mut self, bytes: &mut [u8]) -> bool {
        // SAFETY: as in `has_room`.
        let (link, send_qp) = unsafe { (self.link.as_mut(), self.send_qp.as_mut()) };
        bytes[..HEADER_LEN].copy_from_slice(&link.flow.send_frame().to_bytes());
        link.has_sent_fast = true;
        link.row
            .add_each([(Counter::FramesSent, 1), (Counter::InlineSends, 1)]);
        if send_qp.sends.post_inline(bytes) {
            // The send that was signalled before this one has probably completed.
            return send_qp.sends.unsignalled() == 0;
        }
        // SAFETY: as in `has_room`, and the borrows above have ended.
        unsafe { self.with_engine(Engine::flush_send_qp) };
        true
    }

    /// # Safety
    /// See [`FastPath`].
    #[inline(always)]
    unsafe fn with_engine(&mut self, work: fn(&mut Engine, Slot)) {
        cold();
        // SAFETY: both live until the link is closed, and the link is read first.
        unsafe {
            let slot = self.reload_link().as_ref().send_qp;
            std::hint::black_box(work)(self.engine.as_mut(), slot);
        }
    }

    /// The link, read where it is needed so that no register holds it across a call.
    #[inline(always)]
    fn reload_link(&self) -> NonNull<RcLink> {
        // SAFETY: it is a reference.
        unsafe { std::ptr::read_volatile(&self.link) }
    }

    /// Leaves the result of a poll for the fabric's next.
    ///
    /// # Safety
    /// See [`FastPath`].
    #[inline(always)]
    unsafe fn leave(&mut self, count: verbus_verbs::Result<usize>) {
        cold();
        // SAFETY: both live until the link is closed, and nothing else has them now.
        unsafe {
            self.polled.as_mut().early = Some((self.reload_link().as_ref().queues_id, count))
        };
    }

    /// Polls the link's queue. If all that it finds is a frame of this link's, `take` gets the
    /// first bytes of its buffer, and its length, which is unchecked. Unless `take` declines, the
    /// frame is then released, and the result says whether [`FastPath::replenish`] should follow.
    ///
    /// After `None` the fabric must be polled before anything else is done with it.
    ///
    /// # Safety
    /// See [`FastPath`].
    #[inline(always)]
    pub unsafe fn receive<T>(
        &mut self,
        take: impl FnOnce(&[u8; FAST_PATH_LEN], usize) -> Option<T>,
    ) -> Option<(T, bool)> {
        // SAFETY: all live until the link is closed, and nothing else has them now.
        let (queues, polled) = unsafe { (self.queues.as_mut(), self.polled.as_mut()) };
        let completion = match queues.cq.poll_one(&mut polled.batch) {
            Ok(completion) => completion,
            Err(count) => {
                // SAFETY: as above, and those borrows have ended.
                unsafe { self.leave(count) };
                return None;
            }
        };
        // SAFETY: as above.
        let link = unsafe { self.reload_link().as_mut() };
        let mut taken = None;
        if completion.status() == Status::SUCCESS && link.fast_qp.is_qp(completion.qp_number()) {
            taken = queues.receives.recycle(
                completion,
                #[inline(always)]
                |bytes| {
                    let bytes: &[u8; HEADER_LEN + FAST_PATH_LEN] = bytes.first_chunk()?;
                    let header = Header::from_bytes(*bytes.first_chunk()?);
                    if !link.flow.is_plain(header) {
                        return None;
                    }
                    let len = completion.byte_len().wrapping_sub(HEADER_LEN);
                    let taken = take(bytes.last_chunk()?, len)?;
                    link.flow.take_plain(header);
                    Some(taken)
                },
            );
        }
        let Some(taken) = taken else {
            // SAFETY: as above, and those borrows have ended.
            unsafe { self.leave(Ok(1)) };
            return None;
        };
        link.row.add(Counter::FramesReceived, 1);
        let is_due =
            link.flow.release(&mut queues.credit_pool) || queues.receives.staged() >= REPOST_CHAIN;
        Some((taken, is_due))
    }

    /// Posts a full chain of receives, and grants the credits that are due. Returns false if the
    /// fabric must be polled as well.
    ///
    /// # Safety
    /// See [`FastPath`].
    #[inline]
    pub unsafe fn replenish(&mut self) -> bool {
        // SAFETY: all live until the link is closed, and nothing else has them now.
        let (link, send_qp, queues) = unsafe { self.parts() };
        queues.post_full_chain();
        if !link.flow.has_grant() {
            return true;
        }
        let can_post = link.open_send_qp != Slot::MAX && send_qp.is_clear();
        if (can_post && send_qp.inline >= size_of::<Control>())
            && let Some(update) = link.flow.next_grant()
            && send_qp.sends.post_inline(update.bytes())
        {
            return true;
        }
        // SAFETY: as above, and those borrows have ended.
        unsafe { self.with_engine(Engine::queue_control) };
        false
    }

    /// Takes the completions of the link's inline sends, and its peer's grants. After false the
    /// fabric must be polled before anything else is done with it.
    ///
    /// # Safety
    /// See [`FastPath`].
    #[inline]
    pub unsafe fn reap(&mut self) -> bool {
        // SAFETY: all live until the link is closed, and nothing else has them now.
        let (polled, (link, send_qp, queues)) = unsafe { (self.polled.as_mut(), self.parts()) };
        let has_more = send_qp.sends.holds_buffers() || link.one_sided.is_some();
        if has_more || link.open_send_qp == Slot::MAX {
            return false;
        }
        let completions = queues.cq.poll(&mut polled.batch);
        let mut take = |completion: &Completion| match completion.is_receive() {
            _ if completion.status() != Status::SUCCESS => false,
            false => send_qp.sends.complete(completion, |_, _| ()),
            true => {
                let grant = |bytes: &[u8]| {
                    let header = Header::from_bytes(*bytes.first_chunk()?);
                    link.flow.receive_grant(header).then_some(())
                };
                (link.fast_qp.is_qp(completion.qp_number()) && completion.byte_len() >= HEADER_LEN)
                    && queues.receives.recycle(completion, grant).is_some()
            }
        };
        let left =
            completions.map(|all| all.iter().position(|it| !take(it)).map(|at| at..all.len()));
        let Some(left) = left.transpose() else {
            queues.post_full_chain();
            return true;
        };
        cold();
        let count = left.map(|range| {
            polled.batch.keep(range.clone());
            range.len()
        });
        polled.early = Some((link.queues_id, count));
        false
    }

    /// # Safety
    /// See [`FastPath`]. The results end before it is next used.
    #[inline(always)]
    unsafe fn parts<'a>(&mut self) -> (&'a mut RcLink, &'a mut SendQp, &'a mut PolledQueues) {
        // SAFETY: as the caller promises.
        unsafe {
            (
                self.link.as_mut(),
                self.send_qp.as_mut(),
                self.queues.as_mut(),
            )
        }
    }
}
