//! The private data of the question "which QP serves this door?" and of its answers.
//!
//! ```text
//! question  "vbud", version u8, 0, door u16
//! answer    "vbud", version u8, 0, mtu u16, key u64
//! refusal   the reason, in UTF-8
//! ```
//!
//! Numbers are little-endian, and the connection manager pads everything with zeros.

use crate::fabric::Door;

const MAGIC: [u8; 4] = *b"vbud";
const VERSION: u8 = 1;
/// No port has a smaller MTU.
const MTU_MIN: u16 = 256;

fn header(value: u16) -> Vec<u8> {
    [&MAGIC[..], &[VERSION, 0], &value.to_le_bytes()].concat()
}

fn read_header<'a>(data: &'a [u8], sender: &str) -> Result<(u16, &'a [u8]), String> {
    match data.strip_prefix(&MAGIC) {
        Some([VERSION, _, low, high, rest @ ..]) => Ok((u16::from_le_bytes([*low, *high]), rest)),
        Some([version, ..]) if *version != VERSION => Err(format!(
            "the {sender} speaks version {version} of rdma+ud:// and its peer version {VERSION}"
        )),
        _ => Err(format!("the {sender} does not speak verbus's rdma+ud://")),
    }
}

pub(super) fn question(door: Door) -> Vec<u8> {
    header(door.to_bits())
}

pub(super) fn read_question(data: &[u8]) -> Result<Door, String> {
    read_header(data, "dialler").map(|(door, _)| Door::from_bits(door))
}

pub(super) fn answer(mtu: usize, key: u64) -> Vec<u8> {
    [&header(mtu as u16)[..], &key.to_le_bytes()].concat()
}

/// Returns the listener's MTU and key.
pub(super) fn read_answer(data: &[u8]) -> Result<(usize, u64), String> {
    let (mtu, rest) = read_header(data, "listener")?;
    match rest.first_chunk() {
        Some(key) if mtu >= MTU_MIN => Ok((mtu.into(), u64::from_le_bytes(*key))),
        _ => Err("the listener's answer makes no sense".into()),
    }
}

pub(super) fn read_refusal(data: &[u8]) -> String {
    let text = data.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padded_messages_read_back() {
        let padded = |mut data: Vec<u8>| {
            data.resize(136, 0);
            data
        };
        assert_eq!(
            read_question(&padded(question(Door::Lane(3)))),
            Ok(Door::Lane(3))
        );
        assert_eq!(
            read_answer(&padded(answer(4096, u64::MAX))),
            Ok((4096, u64::MAX))
        );
        assert_eq!(read_refusal(&padded(b"no\x1bway".to_vec())), "no way");
    }

    #[test]
    fn strangers_other_versions_and_nonsense_are_refused() {
        assert!(
            read_question(&[0; 180])
                .unwrap_err()
                .contains("does not speak")
        );
        let newer = read_question(b"vbud\x09\0\0\0").unwrap_err();
        assert!(newer.contains("version 9") && newer.contains("version 1"));
        assert!(read_answer(&answer(8, 0)).is_err());
        let whole = answer(1024, 7);
        assert!((0..whole.len()).all(|len| read_answer(&whole[..len]).is_err()));
    }
}
