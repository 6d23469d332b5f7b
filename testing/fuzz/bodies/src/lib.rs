//! Feeds arbitrary bytes to each parser, and checks what it makes of them.
//!
//! `testing/fuzz/run` drives these checks with libFuzzer, and this crate's tests with seeded mutations.

pub mod access;
pub mod addresses;
pub mod datagrams;
pub mod feeds;
pub mod handshakes;
pub mod history;
mod recording;
pub mod records;
pub mod rings;
pub mod streams;

use std::path::Path;

use arbitrary::{Arbitrary, Unstructured};

/// A family of parsers.
pub struct Target {
    /// Makes valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Panics if the input breaks a property. Returns how many things were accepted, which shows
    /// a test that inputs get past the first check.
    pub check: fn(&[u8]) -> usize,
}

impl Target {
    /// Writes the seeds into the folder that `VERBUS_FUZZ_CORPUS` names, if it names one.
    pub fn plant_seeds(&self) {
        let Some(corpus) = std::env::var_os("VERBUS_FUZZ_CORPUS") else {
            return;
        };
        for (index, seed) in (self.seeds)().iter().enumerate() {
            let path = Path::new(&corpus).join(format!("seed-{index}"));
            std::fs::write(path, seed).expect("a corpus that can be written");
        }
    }
}

/// Separates the pieces of an input. Unlike a length, it survives insertions in the piece before
/// it.
const SEPARATOR: &[u8] = b"\xfe\xed\xfa\xce";

fn pieces(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(input);
    std::iter::from_fn(move || {
        let bytes = rest?;
        let end = bytes
            .windows(SEPARATOR.len())
            .position(|window| window[0] == SEPARATOR[0] && window == SEPARATOR);
        rest = end.map(|end| &bytes[end + SEPARATOR.len()..]);
        Some(&bytes[..end.unwrap_or(bytes.len())])
    })
}

/// The next of an input's choices. Once it is used up they are all zero.
fn draw<'a, T: Arbitrary<'a>>(script: &mut Unstructured<'a>) -> T {
    script.arbitrary().expect("numbers are padded with zeros")
}

/// Runs `work`, which may never hold more than `bytes_max` of the heap.
#[track_caller]
fn within<T>(bytes_max: usize, work: impl FnOnce() -> T) -> T {
    let mut outcome = None;
    let peak = allocation_counter::measure(|| outcome = Some(work())).bytes_max;
    assert!(
        peak <= bytes_max as u64,
        "it held {peak} bytes, and may hold {bytes_max}"
    );
    outcome.expect("the work ran")
}

#[cfg(test)]
mod tests {
    #[test]
    #[should_panic(expected = "it held 1001 bytes")]
    fn an_allocation_over_the_bound_fails_the_check() {
        super::within(1000, || drop(std::hint::black_box(vec![0_u8; 1001])));
    }
}
