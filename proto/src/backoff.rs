//! How long to wait before the next attempt.

use std::time::Duration;

/// Delays that double up to a cap, each shortened at random so that peers spread out.
#[derive(Debug, Clone)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
    next: Duration,
}

impl Backoff {
    /// Starts at `first` and never exceeds `cap`.
    pub fn new(first: Duration, cap: Duration) -> Self {
        let first = first.min(cap);
        Self {
            first,
            cap,
            next: first,
        }
    }

    /// The next delay: from half its nominal length to all of it, as `random` runs from 0 to 1.
    pub fn delay(&mut self, random: f64) -> Duration {
        let nominal = self.next;
        self.next = nominal.saturating_mul(2).min(self.cap);
        nominal.mul_f64(0.5 + random.clamp(0.0, 1.0) / 2.0)
    }

    /// Starts over, after a success.
    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubles_to_the_cap_and_starts_over() {
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(6));
        assert_eq!(
            [1.0, 1.0, 1.0, 0.0].map(|r| backoff.delay(r).as_secs()),
            [2, 4, 6, 3]
        );
        backoff.reset();
        assert_eq!(backoff.delay(1.0).as_secs(), 2);
    }
}
