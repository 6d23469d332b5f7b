//! The memory that a server's clients may hold between them, for requests that it has yet to read.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use verbus_proto::wire::record::Kind;

use crate::state::lane::head_len;

pub struct Budget {
    limit: usize,
    used: AtomicUsize,
}

/// A share of a budget, until it is dropped. A record is charged whole as it begins, so one that has
/// begun can always be finished.
#[derive(Default)]
pub struct Charge(Option<(Arc<Budget>, usize)>);

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        let used = AtomicUsize::new(0);
        Arc::new(Self { limit, used })
    }
}

impl Charge {
    /// Charges a record of `len` bytes to `budget`, if there is one and that has room. One that
    /// `is_early`, ahead of the reader, may use only half.
    pub fn of(
        budget: Option<&Arc<Budget>>,
        kind: Kind,
        len: usize,
        is_early: bool,
    ) -> Option<Self> {
        let Some(budget) = budget else {
            return Some(Self(None));
        };
        // Limits count a payload, without the head before it.
        let len = len.saturating_sub(head_len(kind));
        let limit = budget.limit >> u32::from(is_early);
        let add = |used: usize| Some(used + len).filter(|sum| *sum <= limit);
        budget.used.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(Self(Some((Arc::clone(budget), len))))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Some((budget, len)) = &self.0 {
            budget.used.fetch_sub(*len, Relaxed);
        }
    }
}
