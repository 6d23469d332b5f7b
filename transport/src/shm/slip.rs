//! Keeps a reader off the writer's heels during a flood.
//!
//! A reader that is faster than the writer polls each line while it is being written, and so makes
//! the writer fetch it twice. A short pause lets the writer get clear. It is taken only while
//! messages come faster than a line can travel, when they are queueing already.

/// The pause doubles from the first to the last, which is a few microseconds.
const PAUSES_FIRST: u32 = 8;
const PAUSES_MAX: u32 = 256;

/// A flood is over after this many polls that find one message or none.
const CALM_POLLS: u8 = 8;

#[derive(Debug, Default)]
pub(super) struct Slip {
    /// Counts down from the last poll that found several messages.
    flood: u8,
    /// The next poll's pause, and the last one's.
    pauses: u32,
    paused: u32,
}

impl Slip {
    /// Notes a poll that caught up with the writer after `messages`.
    #[inline]
    pub fn ran_dry(&mut self, messages: usize) {
        let paused = std::mem::take(&mut self.paused);
        if messages <= 1 {
            self.flood = self.flood.saturating_sub(1);
        } else if std::mem::replace(&mut self.flood, CALM_POLLS) > 0
            && messages >= paused as usize / 4
        {
            // A message for every four pauses is some ten million a second.
            self.pauses = (2 * paused).clamp(PAUSES_FIRST, PAUSES_MAX);
        }
    }

    #[inline]
    pub fn before_poll(&mut self) {
        if self.pauses > 0 {
            self.paused = std::mem::take(&mut self.pauses);
            (0..self.paused).for_each(|_| std::hint::spin_loop());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pauses_after(polls: &[usize]) -> u32 {
        let mut slip = Slip::default();
        for messages in polls {
            slip.before_poll();
            slip.ran_dry(*messages);
        }
        slip.pauses
    }

    #[test]
    fn a_reader_pauses_only_as_long_as_a_flood_lasts() {
        assert_eq!(pauses_after(&[1; 100]), 0);
        assert_eq!(pauses_after(&[50, 0, 0, 0, 0, 0, 0, 0, 0, 50]), 0);
        assert_eq!(pauses_after(&[3, 0, 1, 2]), PAUSES_FIRST);
        assert_eq!(pauses_after(&[500; 10]), PAUSES_MAX);
        assert_eq!(pauses_after(&[500, 500, 500, 500, 500, 3]), 0);
    }
}
