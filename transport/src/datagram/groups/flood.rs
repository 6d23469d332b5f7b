//! Packing for a publisher that does little but send.
//!
//! Messages share a frame when the link is backed up, and a kernel socket seldom is: it makes the
//! caller wait instead. So once flushes have come back to back for a while, a frame that is not full
//! is held for about as long as a flush takes, or until the caller polls.

use verbus_proto::repair::{MICROSECOND, Nanos};

/// Flushes back to back that make a flood. Shorter bursts are never held.
const FLOOD: u32 = 64;
/// The longest hold, since a flush may have been slow only because the thread was descheduled.
const HOLD_MAX: Nanos = 100 * MICROSECOND;

#[derive(Debug, Default)]
pub struct Flood {
    /// Rises with each flush that follows at once, and halves with any other.
    score: u32,
    flushed_at: Nanos,
    hold_until: Nanos,
    has_held: bool,
    polls_since_flush: u32,
}

impl Flood {
    /// Whether to refuse a frame that would not be full.
    #[inline]
    pub fn holds(&mut self, now: impl FnOnce() -> Nanos) -> bool {
        let holds = self.score >= FLOOD && self.polls_since_flush == 0 && now() < self.hold_until;
        self.has_held |= holds;
        holds
    }

    #[inline]
    pub fn polled(&mut self) {
        self.polls_since_flush = self.polls_since_flush.saturating_add(1);
    }

    #[inline]
    pub fn flushed(&mut self, start: Nanos, end: Nanos) {
        let follows_at_once = self.has_held || start - self.flushed_at <= (end - start) / 2;
        // A caller that only sends polls once in a while. One that polls on is waiting for something.
        let score = match (self.polls_since_flush, follows_at_once) {
            (2.., _) => 0,
            (_, true) => (self.score + 1).min(4 * FLOOD),
            (_, false) => self.score / 2,
        };
        let hold_until = end + (end - start).min(HOLD_MAX);
        *self = Self {
            score,
            flushed_at: end,
            hold_until,
            has_held: false,
            polls_since_flush: 0,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends a message every `period` ns, where a flush takes 2 µs, and returns the first held.
    fn first_held(period: Nanos, polls_between: u32) -> Option<u32> {
        let (mut flood, mut now) = (Flood::default(), 0);
        (0..1000).find(|_| {
            now += period;
            (0..polls_between).for_each(|_| flood.polled());
            let is_held = flood.holds(|| now);
            flood.flushed(now, now + 2000);
            now += 2000;
            is_held
        })
    }

    #[test]
    fn only_a_long_run_of_nothing_but_sends_is_held() {
        assert_eq!(first_held(100, 0), Some(FLOOD));
        assert_eq!(first_held(1500, 0), None);
        assert_eq!(first_held(100, 1), None);
    }
}
