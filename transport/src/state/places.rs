//! Which places of a subscriber's address list have brought a stream.

use std::sync::{Arc, Mutex};

use verbus_proto::wire::SessionInfo;

use crate::config::Address;
use crate::util::lock;

/// The places that a subscriber waits for before it is done.
pub(crate) struct Places {
    has_brought: Mutex<Vec<bool>>,
    /// The address says that they all carry one stream.
    are_mirrors: bool,
}

impl Places {
    pub fn of(address: &Address) -> Arc<Self> {
        Arc::new(Self {
            has_brought: Mutex::new(address.members().map(|_| !address.is_list()).collect()),
            are_mirrors: address.options.mirror.is_some(),
        })
    }

    /// Notes a session from place `index`.
    pub fn reached(&self, index: usize, _: &SessionInfo) {
        lock(&self.has_brought)[index] = true;
    }

    /// A bit for each that is left to wait for.
    pub fn unheard(&self) -> u64 {
        let has_brought = lock(&self.has_brought);
        let left = (0..has_brought.len()).filter(|it| !has_brought[*it] && !self.are_mirrors);
        left.map(|index| 1 << index).sum()
    }
}
