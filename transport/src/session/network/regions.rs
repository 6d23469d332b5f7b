//! Letting go of the large messages in a stream's log, before newer ones push them out.

use verbus_mempool::large::{LargePool, Recipients};

use std::sync::Arc;

use super::Network;
use super::outbound::OutboundStream;
use super::pump::Body;

impl OutboundStream {
    /// Who can see a message on `topic` that is sent now.
    pub fn recipients(&self, topic: u32) -> Recipients {
        [self.publication.info.id, topic.into(), self.log.joins()]
    }

    /// No subscriber that is there, or is still to come, needs the log before this position.
    fn passed(&self) -> u64 {
        let keeps_start = self.broadcast.is_none() && self.publication.grace_until().is_some();
        let positions = self.subscriptions.iter().map(|it| it.cursor.at().position);
        let held = positions.chain(keeps_start.then_some(0)).min();
        held.unwrap_or(self.log.head().position)
    }

    /// Forgets the messages in the application's memory that every link has finished with, and
    /// returns whether there were any.
    #[cold]
    pub fn release_regions(&mut self) -> bool {
        let is_done = |body: &Body| body.is_borrowed && body.span.is_unused();
        let has_released = self.log.forget_large(self.passed(), is_done);
        self.has_regions = self.log.large_bodies().any(|body| body.is_borrowed);
        has_released
    }

    /// Copies them instead, since a subscriber that has been lost may come back for them.
    pub fn copy_regions(&mut self, pool: &Arc<LargePool>) {
        let (recipients, limit) = (
            self.recipients(u32::MAX),
            self.node.address.options.pool_len(),
        );
        for body in self.log.large_bodies().filter(|body| body.is_borrowed) {
            let len = body.span.len();
            if let Ok(mut copy) = pool.take(len, len, recipients, limit) {
                copy.copy_from_slice(body.span.bytes());
                *body = Body::of(copy.into_span());
            }
        }
    }

    /// Forgets large messages beyond the log's usual share, if nothing has been sent since the last
    /// call. Returns whether to call again.
    fn trim(&mut self) -> bool {
        let head = self.log.head().position;
        if std::mem::replace(&mut self.trimmed_at, head) == head && self.log.is_oversized() {
            self.log
                .forget_large(self.passed(), |body| body.span.is_unused());
        }
        self.log.is_oversized()
    }
}

impl Network {
    /// Trims the logs of idle streams, and returns whether any may have more to give back.
    pub fn trim_streams(&mut self) -> bool {
        let streams = self.streams.iter_mut();
        streams.fold(false, |any, (_, stream)| stream.trim() | any)
    }
}
