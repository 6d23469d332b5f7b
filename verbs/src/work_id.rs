//! The `wr_id` of a request: the only reliable field of a failed completion.
//!
//! The high half names the queue, so that a completion left behind by a destroyed QP can never
//! release another queue's buffer. The low half is the queue's own.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const RECEIVE: u64 = 1 << 63;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct QueueId(u64);

impl QueueId {
    pub(crate) fn for_sends() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self((NEXT.fetch_add(1, Relaxed) << 32) & !RECEIVE)
    }

    pub(crate) fn for_receives() -> Self {
        Self(Self::for_sends().0 | RECEIVE)
    }

    #[inline]
    pub(crate) fn work_id(self, position: u32) -> u64 {
        self.0 | u64::from(position)
    }

    /// The position in `work_id`, if that is one of this queue's.
    #[inline]
    pub(crate) fn position(self, work_id: u64) -> Option<u32> {
        u32::try_from(work_id ^ self.0).ok()
    }
}

#[inline]
pub(crate) fn is_receive(work_id: u64) -> bool {
    work_id & RECEIVE != 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_knows_only_its_own_work() {
        let (sends, receives) = (QueueId::for_sends(), QueueId::for_receives());
        assert_eq!(sends.position(sends.work_id(u32::MAX)), Some(u32::MAX));
        assert_eq!(sends.position(QueueId::for_sends().work_id(0)), None);
        assert_eq!(receives.position(sends.work_id(0)), None);
        assert!(is_receive(receives.work_id(7)) && !is_receive(sends.work_id(7)));
    }
}
