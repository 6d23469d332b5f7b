//! The links that need one kind of attention, so that nothing has to look at them all.

use std::collections::VecDeque;

/// Keys in the order in which they came, each at most once. Closing a link leaves its key in, so
/// whoever takes one must allow for a link that is gone or new.
#[derive(Default)]
pub(super) struct KeyQueue {
    keys: VecDeque<u32>,
    is_queued: Vec<bool>,
}

impl KeyQueue {
    /// Makes room for `key`. Nothing else allocates.
    pub fn reserve(&mut self, key: usize) {
        let len = self.is_queued.len().max(key + 1);
        self.is_queued.resize(len, false);
        self.keys.reserve(len - self.keys.len());
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    #[inline]
    pub fn push(&mut self, key: usize) {
        if !std::mem::replace(&mut self.is_queued[key], true) {
            self.keys.push_back(key as u32);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<usize> {
        let key = self.keys.pop_front()? as usize;
        self.is_queued[key] = false;
        Some(key)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(usize) -> bool) {
        self.keys.retain(|&key| {
            self.is_queued[key as usize] = keep(key as usize);
            self.is_queued[key as usize]
        });
    }
}
