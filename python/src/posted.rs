//! The spans that a subscriber, a server or a client has posted to receive into.

use std::collections::HashMap;

use pyo3::prelude::*;
use verbus::{Placed, SpanMut};

use crate::errors::failed;
use crate::local::LARGE;
use crate::region::Span;

#[derive(Default)]
pub struct Posted {
    spans: HashMap<u64, Span>,
    next_id: u64,
    was_large: bool,
}

impl Posted {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// False if the next poll is likely to copy much, and so should run without the GIL.
    #[inline(always)]
    pub fn is_quick(&self) -> bool {
        self.is_empty() && !self.was_large
    }

    pub fn add(
        &mut self,
        span: Span,
        post: impl FnOnce(u64, SpanMut) -> verbus::Result<()>,
    ) -> PyResult<()> {
        post(self.next_id, span.to_write()?).map_err(failed)?;
        self.spans.insert(self.next_id, span);
        self.next_id += 1;
        Ok(())
    }

    /// Forgets what has been cancelled. A span that a message has begun to fill stays in use.
    pub fn cancel(&mut self, count: usize) {
        let is_all = count == self.spans.len();
        let is_free = |span: &Span| span.region.get().handle.get().is_ok_and(|it| it.is_free());
        self.spans.retain(|_, span| !is_all && !is_free(span));
    }

    /// The part of a span that a message has filled, beside the `len` bytes that came as usual.
    #[inline(always)]
    pub fn take(
        &mut self,
        py: Python<'_>,
        len: usize,
        placed: Option<Placed>,
    ) -> PyResult<Option<Py<Span>>> {
        self.was_large = len >= LARGE;
        let span = placed.and_then(|it| Some(self.spans.remove(&it.id)?.first(py, it.len)));
        span.map(|span| Py::new(py, span)).transpose()
    }
}
