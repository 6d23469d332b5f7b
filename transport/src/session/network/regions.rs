//! Letting go of the application's memory in a log, before newer messages push it out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use verbus_mempool::large::{LargePool, Recipients};
use verbus_proto::stream::cursor::Cursor;
use verbus_proto::stream::log::Log;

use super::outbound::OutboundStream;
use super::pump::Body;
use crate::config::Slow;
use crate::runtime::clock::earlier;

/// A link that takes a message in parts takes no more while its reader is away. After this long the
/// rest is copied, or two ends that each wait for their regions before they read would never get on.
const STALL: Duration = Duration::from_millis(2);

/// Watches the links that are sending a log's regions in parts.
#[derive(Default)]
pub struct Stall(Option<(u64, Instant)>);

impl Stall {
    /// When they count as stalled, unless they move before. A region may be behind the message that
    /// they are sending.
    pub fn due<'a>(
        &mut self,
        log: &mut Log<Body>,
        cursors: impl Iterator<Item = &'a mut Cursor<Body>>,
    ) -> Option<Instant> {
        let places = cursors.filter_map(|cursor| {
            let position = cursor.at().position;
            let (body, sent) = cursor.large_in_part()?;
            let holds_region = body.is_borrowed || log.large_bodies().any(|it| it.is_borrowed);
            holds_region.then_some(position << 32 ^ sent as u64)
        });
        let place = places.reduce(u64::wrapping_add);
        self.0.take_if(|(before, _)| Some(*before) != place);
        let place = place?;
        Some(
            self.0
                .get_or_insert_with(|| (place, Instant::now() + STALL))
                .1,
        )
    }
}

/// Replaces the application's memory in a log and its cursors with copies, as far as there is memory.
pub fn copy_regions<'a>(
    log: &mut Log<Body>,
    cursors: impl Iterator<Item = &'a mut Cursor<Body>>,
    pool: &Arc<LargePool>,
    (recipients, limit): (Recipients, usize),
) {
    let in_part = cursors.filter_map(|cursor| Some(cursor.large_in_part()?.0));
    let mut copies: Vec<((u64, usize), Body)> = Vec::new();
    let mut copy = |body: &mut Body| {
        let (len, original) = (body.span.len(), (body.span.address(), body.span.len()));
        if let Some((_, copy)) = copies.iter().find(|(it, _)| *it == original) {
            *body = copy.clone();
        } else if body.is_borrowed
            && let Ok(mut copy) = pool.take(len, len, recipients, limit)
        {
            copy.copy_from_slice(body.span.bytes());
            *body = Body::of(copy.into_span());
            copies.push((original, body.clone()));
        }
    };
    log.large_bodies().for_each(&mut copy);
    in_part.for_each(copy);
}

impl OutboundStream {
    /// Who can see a message on `topic` that is sent now.
    pub fn recipients(&self, topic: u32) -> Recipients {
        [self.publication.info.id, topic.into(), self.log.joins()]
    }

    /// Whether a message may stay in the application's memory. It is copied if a subscriber must not
    /// hold that back, or has just been lost and may come back for it.
    pub fn may_borrow(&self) -> bool {
        let is_lossy = self.broadcast.is_none() && self.node.address.options.slow == Slow::Drop;
        let may_return = |at: Instant| at.elapsed() < self.node.address.options.liveness;
        !is_lossy
            && !self.subscriptions.iter().any(|it| it.cursor.may_drop)
            && (self.saved.is_empty() || !self.lost_at.is_some_and(may_return))
    }

    /// No subscriber that is there, or is still to come, needs the log before this position.
    fn passed(&self) -> u64 {
        let keeps_start = self.broadcast.is_none() && self.publication.grace_until().is_some();
        let positions = self.subscriptions.iter().map(|it| it.cursor.at().position);
        let held = positions.chain(keeps_start.then_some(0)).min();
        held.unwrap_or(self.log.head().position)
    }

    /// Forgets the messages in the application's memory that every link has finished with, and
    /// returns whether there were any. `timer` is brought forward to when it must be called again.
    #[cold]
    pub fn release_regions(&mut self, pool: &Arc<LargePool>, timer: &mut Option<Instant>) -> bool {
        let due = (self.stall).due(
            &mut self.log,
            self.subscriptions.iter_mut().map(|it| &mut it.cursor),
        );
        let is_stalled = due.is_some_and(|due| due <= Instant::now());
        if is_stalled {
            self.copy_regions(pool);
            self.stall = Stall::default();
        }
        *timer = earlier(*timer, earlier(due, self.publication.grace_until()));
        let is_done = |body: &Body| body.is_borrowed && body.span.is_unused();
        let has_released = self.log.drop_large(self.passed(), is_done);
        self.has_regions = due.is_some() || self.log.large_bodies().any(|body| body.is_borrowed);
        has_released || is_stalled
    }

    /// Copies them instead, since a subscriber has stalled, or is lost and may come back for them.
    pub fn copy_regions(&mut self, pool: &Arc<LargePool>) {
        let terms = (
            self.recipients(u32::MAX),
            self.node.address.options.pool_len(),
        );
        let cursors = self.subscriptions.iter_mut().map(|it| &mut it.cursor);
        copy_regions(&mut self.log, cursors, pool, terms);
    }
}
