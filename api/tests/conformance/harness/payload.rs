//! Bytes that depend on a message's number, its length and their own offset, so that a swapped,
//! cut or half-overwritten message cannot pass for a good one.

fn words(number: u64, len: usize) -> impl Iterator<Item = [u8; 8]> {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let first = (number ^ (len as u64).rotate_left(40)).wrapping_mul(ODD);
    std::iter::successors(Some(first), |word| Some(word.wrapping_add(ODD))).map(u64::to_le_bytes)
}

pub fn fill_payload(number: u64, bytes: &mut [u8]) {
    let mut words = words(number, bytes.len());
    let (whole, rest) = bytes.as_chunks_mut::<8>();
    whole
        .iter_mut()
        .zip(&mut words)
        .for_each(|(chunk, word)| *chunk = word);
    rest.copy_from_slice(&words.next().unwrap()[..rest.len()]);
}

pub fn payload(number: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill_payload(number, &mut bytes);
    bytes
}

#[track_caller]
pub fn check_payload(number: u64, bytes: &[u8]) {
    let (len, mut words) = (bytes.len(), words(number, bytes.len()));
    let (whole, rest) = bytes.as_chunks::<8>();
    let wrong = whole
        .iter()
        .zip(&mut words)
        .position(|(chunk, word)| *chunk != word);
    assert_eq!(wrong, None, "a word of message {number}, of {len} bytes");
    assert_eq!(
        rest,
        &words.next().unwrap()[..rest.len()],
        "the end of message {number}"
    );
    assert!(len == 0 || bytes.as_ptr().cast::<u64>().is_aligned());
}
