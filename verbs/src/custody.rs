//! The spans and windows that a send queue keeps while the device may use them.

use std::collections::{HashMap, VecDeque};

use crate::{Binding, Registered, Window};

/// Positions are those of requests, oldest first.
#[derive(Default)]
pub(crate) struct Custody {
    /// The local sides of READs and WRITEs.
    pub spans: VecDeque<(u32, Registered)>,
    /// By key.
    pub open: HashMap<u32, Binding>,
    pub closing: VecDeque<(u32, Binding)>,
    pub closed: Vec<Window>,
}

impl Custody {
    /// Lets go of what the requests up to `position` used. A failed request closes no window.
    #[inline(never)]
    pub fn settle(&mut self, position: u32, has_succeeded: bool) {
        let has_ended = |at: u32| position.wrapping_sub(at) as i32 >= 0;
        while self.spans.front().is_some_and(|it| has_ended(it.0)) {
            self.spans.pop_front();
        }
        while has_succeeded && self.closing.front().is_some_and(|it| has_ended(it.0)) {
            let closed = self.closing.pop_front();
            (self.closed).extend(closed.map(|(_, binding)| binding.into_window()));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty() && self.open.is_empty() && self.closing.is_empty()
    }

    /// Destroys the windows, which closes them without a request.
    pub fn destroy_windows(&mut self) {
        self.open.clear();
        self.closing.clear();
        self.closed.clear();
    }
}
