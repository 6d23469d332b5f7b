//! Writing and checking every byte of a message. Each word follows from the message's number and
//! its own place, so a lost, repeated, stale or shifted message fails the check.

/// The usual size, for which the loops are compiled apart, as an application's are for its struct.
pub const SMALL: usize = 32;

/// Odd and large, so that no two nearby messages have a word in common.
const STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;
const STRIDE_INVERSE: u64 = 0xf1de_83e1_9937_733d;

/// A message size that the compiler may know.
pub trait Size: Copy {
    /// In bytes.
    fn get(self) -> usize;

    /// Hears of each message while its system hands it over. Only one-way timing uses this.
    #[inline(always)]
    fn on_message(&mut self, _number: u64) {}
}

#[derive(Clone, Copy)]
pub struct Small;

impl Size for Small {
    #[inline(always)]
    fn get(self) -> usize {
        SMALL
    }
}

impl Size for usize {
    #[inline(always)]
    fn get(self) -> usize {
        self
    }
}

/// Runs `work` with wide vectors unless the message is small, or the time would be spent here and
/// not in the system under test. Those are out of line, so every system runs the same instructions.
#[inline(always)]
fn vectorised<T>(len: usize, work: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn wide<T>(work: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            // SAFETY: this CPU has AVX2.
            return unsafe { with_avx2(work) };
        }
        work()
    }
    if len == SMALL { work() } else { wide(work) }
}

/// Writes message `number`.
#[inline(always)]
pub fn fill(bytes: &mut [u8], size: impl Size, number: u64) {
    let (bytes, first) = (&mut bytes[..size.get()], number.wrapping_mul(STRIDE));
    vectorised(
        size.get(),
        #[inline(always)]
        move || {
            let (words, tail) = bytes.as_chunks_mut();
            for (place, word) in words.iter_mut().enumerate() {
                *word = first.wrapping_add(place as u64).to_le_bytes();
            }
            tail.fill(first as u8);
        },
    );
}

/// Whether `bytes` are that message.
#[inline(always)]
pub fn is_intact(bytes: &[u8], size: impl Size, number: u64) -> bool {
    let first = number.wrapping_mul(STRIDE);
    bytes.len() == size.get()
        && vectorised(
            size.get(),
            #[inline(always)]
            move || {
                let (words, tail) = bytes.as_chunks();
                let wrong = words.iter().enumerate().fold(0, |wrong, (place, word)| {
                    wrong | (u64::from_le_bytes(*word) ^ first.wrapping_add(place as u64))
                });
                wrong == 0 && tail.iter().all(|byte| *byte == first as u8)
            },
        )
}

/// The number that a message gives for itself. A short one gives only the low byte.
#[inline(always)]
pub fn number_in(bytes: &[u8]) -> u64 {
    let low_byte = || bytes.first().map_or(0, |byte| u64::from(*byte));
    let first = bytes.first_chunk().copied().map(u64::from_le_bytes);
    first.unwrap_or_else(low_byte).wrapping_mul(STRIDE_INVERSE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_or_length_shows() {
        for size in 1..40_usize {
            let mut bytes = vec![0; size];
            fill(&mut bytes, size, 263);
            assert!(is_intact(&bytes, size, 263) && is_intact(&bytes, size, number_in(&bytes)));
            assert!(!is_intact(&bytes, size, 264) && !is_intact(&bytes, size - 1, 263));
            for at in 0..size {
                bytes[at] ^= 1;
                assert!(!is_intact(&bytes, size, 263));
                bytes[at] ^= 1;
            }
        }
    }
}
