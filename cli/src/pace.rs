//! Sending on a schedule. Every time counts from the start, so lateness does not add up.

use std::time::{Duration, Instant};

use crate::session::Session;
use crate::status::Result;

#[derive(Debug, Clone, Copy)]
pub struct Schedule {
    start: Instant,
}

impl Schedule {
    pub fn starting_now() -> Self {
        Self {
            start: Instant::now(),
        }
    }

    /// How long it is until `offset` after the start; zero if that has passed.
    #[inline]
    pub fn until(self, offset: Duration) -> Duration {
        offset.saturating_sub(self.start.elapsed())
    }

    /// How long ago `offset` after the start was; zero if it is yet to come.
    #[inline]
    pub fn since(self, offset: Duration) -> Duration {
        self.start.elapsed().saturating_sub(offset)
    }

    /// Waits until `offset` after the start. End any batch first.
    pub fn wait(self, session: &Session, offset: Duration) -> Result<()> {
        while !self.until(offset).is_zero() {
            session.wait(&[], self.until(offset))?;
        }
        Ok(())
    }
}

/// When message `index` is due at `rate` messages a second.
#[inline]
pub fn offset_of(index: u64, rate: f64) -> Duration {
    Duration::try_from_secs_f64(index as f64 / rate).unwrap_or(Duration::MAX)
}
