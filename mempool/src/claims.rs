//! The ranges of one memory that are lent for one kind of use, and whether a range overlaps any.
//!
//! A strided exchange lends thousands of ranges of one array, so a search must not look at each. Nor
//! may steady use allocate, which rules out a tree. So the list is searched as sorted runs, one for
//! each set bit of its length, and a run is sorted only when a search first needs it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

/// The list is not swept to save less work than this.
const WASTE_MIN: usize = 8;

/// One lending of a range, which all of its spans share.
#[derive(Debug, Default)]
pub(crate) struct Claim {
    /// How many of those spans are only kept.
    pub kept: AtomicUsize,
}

struct Entry {
    range: Range<usize>,
    /// The furthest end among the entries of its run, up to this one.
    reach: usize,
    claim: Arc<Claim>,
}

impl Entry {
    fn has_ended(&mut self) -> bool {
        Arc::get_mut(&mut self.claim).is_some()
    }
}

#[derive(Default)]
pub(crate) struct Claims {
    entries: Vec<Entry>,
    /// How many there were when their runs were last sorted.
    sorted: usize,
    /// Work since the last sweep that ended entries may have caused. It pays for the next.
    waste: usize,
    spare: Vec<Arc<Claim>>,
    #[cfg(test)]
    steps: usize,
}

impl Claims {
    /// Adds a claim. `are_all_over` says that no earlier one has a span in use.
    pub fn add(&mut self, range: Range<usize>, are_all_over: bool) -> Arc<Claim> {
        // Two, so that it is swept by the time that it has doubled.
        self.waste += 2;
        self.sweep_if(are_all_over);
        if are_all_over {
            // Another thread may still be dropping a span that it has counted out.
            self.entries.clear();
        }
        let claim = self.spare.pop().unwrap_or_default();
        self.entries.push(Entry {
            range,
            reach: 0,
            claim: Arc::clone(&claim),
        });
        claim
    }

    /// Whether a claim that has a span left has any of `range`.
    pub fn overlap(&mut self, range: &Range<usize>) -> bool {
        self.sweep_if(false);
        self.sort();
        for run in runs(self.entries.len()) {
            let run = &mut self.entries[run];
            let candidates = run.partition_point(|it| it.range.start < range.end);
            let reaching = run[..candidates].iter_mut().rev();
            for entry in reaching.take_while(|it| it.reach > range.start) {
                let overlaps = entry.range.start.max(range.start) < entry.range.end.min(range.end);
                if overlaps && !entry.has_ended() {
                    return true;
                }
                self.waste += 1;
                #[cfg(test)]
                (self.steps += 1);
            }
        }
        false
    }

    fn sort(&mut self) {
        // A run that ends within those is one of theirs.
        let sorted = std::mem::replace(&mut self.sorted, self.entries.len());
        for run in runs(self.entries.len()).filter(|run| run.end > sorted) {
            #[cfg(test)]
            (self.steps += run.len());
            let (run, mut reach) = (&mut self.entries[run], 0);
            run.sort_unstable_by_key(|it| it.range.start);
            for entry in run {
                reach = reach.max(entry.range.end);
                entry.reach = reach;
            }
        }
    }

    /// Takes out the claims that have ended, if that is due in any case or has been paid for.
    fn sweep_if(&mut self, is_due: bool) {
        if is_due || self.waste >= self.entries.len() + WASTE_MIN {
            #[cfg(test)]
            (self.steps += self.entries.len());
            let ended = self.entries.extract_if(.., Entry::has_ended);
            self.spare.extend(ended.map(|it| it.claim));
            (self.sorted, self.waste) = (0, 0);
        }
    }
}

/// Splits `0..len` into ranges whose lengths are powers of two, longest first.
fn runs(len: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let end = start + (1 << (len - start).checked_ilog2()?);
        Some(std::mem::replace(&mut start, end)..end)
    })
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn it_finds_just_what_a_plain_search_does() {
        for seed in 0..200 {
            let (mut rng, mut claims) = (fastrand::Rng::with_seed(seed), Claims::default());
            let (size, len_max) = (rng.usize(1..3000), [3, 30, 1000][rng.usize(..3)]);
            let mut live: Vec<(Range<usize>, Arc<Claim>)> = Vec::new();
            for _ in 0..1000 {
                let start = rng.usize(..size);
                let range = start..start + rng.usize(..len_max);
                match rng.u8(..100) {
                    0 => live.truncate(rng.usize(..2)),
                    1..25 if !live.is_empty() => drop(live.swap_remove(rng.usize(..live.len()))),
                    1..60 => live.push((range.clone(), claims.add(range, live.is_empty()))),
                    _ => {
                        let has = |it: &Range<usize>| it.clone().any(|at| range.contains(&at));
                        let expected = live.iter().any(|(it, _)| has(it));
                        assert_eq!(claims.overlap(&range), expected, "seed {seed}");
                    }
                }
            }
        }
    }

    #[test]
    fn the_work_for_a_range_grows_only_with_the_logarithm_of_their_number() {
        const COUNT: usize = 1 << 15;
        let mut cells = Vec::from_iter((0..COUNT).map(|row| row * 16 + 1));
        fastrand::Rng::with_seed(1).shuffle(&mut cells);
        let mut claims = Claims::default();
        let _lasting = claims.add(0..1, true);
        // Each round's ranges are searched for in the next, when they have ended.
        for offset in [0, 8, 0] {
            let lend = |start: &usize| {
                assert!(!claims.overlap(&(start + 8 - offset..start + 16 - offset)));
                claims.add(start + offset..start + offset + 8, false)
            };
            drop(Vec::from_iter(cells.iter().map(lend)));
            drop(claims.add(1..COUNT * 16, false));
        }
        assert!(claims.steps < 3 * COUNT * 50, "{}", claims.steps);
        assert!(claims.entries.len() + claims.spare.len() < 3 * COUNT);
    }
}
