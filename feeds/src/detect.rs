//! Telling a file's format from its content.

use std::io::Read;

use crate::input::Input;
use crate::{Counts, Error, Sink, capture, itch_file, recording};

const GZIP: &[u8] = b"\x1f\x8b";
const PCAP: [u32; 2] = [0xa1b2_c3d4, 0xa1b2_3c4d];

/// Files that users are likely to try, and what to do about each.
const OTHERS: [(&[u8], &str); 7] = [
    (b"\x28\xb5\x2f\xfd", "zstd data; pipe it in from `zstdcat`"),
    (b"\xfd7zXZ", "xz data; pipe it in from `xzcat`"),
    (b"BZh", "bzip2 data; pipe it in from `bzcat`"),
    (b"\x04\x22\x4d\x18", "LZ4 data; pipe it in from `lz4cat`"),
    (b"PK\x03\x04", "a zip archive; pipe it in from `unzip -p`"),
    (GZIP, "gzip inside gzip; pipe it in from `zcat`"),
    (b"\x00\x05T", "ITCH 4.1, by its first record"),
];

/// Reads an ITCH 5.0 file, a pcap or pcapng capture or a recording, gzipped or not, into `sink`.
///
/// Memory does not grow with the file. Before any error, all that precedes its cause is delivered.
pub fn read(source: impl Read, sink: &mut impl Sink, counts: &mut Counts) -> Result<(), Error> {
    let mut input = Input::new(source);
    input.fill(mcap::MAGIC.len(), sink)?;
    if input.window().starts_with(GZIP) {
        input = input.unpacked();
        input.fill(mcap::MAGIC.len(), sink)?;
    }
    let start = input.window();
    let magic = start.first_chunk().map_or(0, |it| u32::from_le_bytes(*it));
    if start.starts_with(mcap::MAGIC) {
        recording::read(&mut input, sink)
    } else if PCAP.contains(&magic) || PCAP.contains(&magic.swap_bytes()) {
        capture::read_pcap(&mut input, sink, counts)
    } else if magic == pcap_parser::SHB_MAGIC {
        capture::read_pcapng(&mut input, sink, counts)
    } else if let Some((_, other)) = OTHERS.iter().find(|(magic, _)| start.starts_with(magic)) {
        Err(unsupported(other))
    } else if itch_file::is_next(&mut input, sink)? {
        itch_file::read(&mut input, sink, counts)
    } else {
        Err(unsupported(&describe(input.window())))
    }
}

pub(crate) fn unsupported(found: &str) -> Error {
    Error::Unsupported(format!(
        "expected ITCH 5.0, pcap, pcapng or a verbus recording, but found {found}"
    ))
}

fn describe(bytes: &[u8]) -> String {
    let start = &bytes[..bytes.len().min(32)];
    let is_text = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
    if start.is_empty() {
        "nothing: it is empty".into()
    } else if start.iter().all(is_text) {
        let start = start.escape_ascii();
        format!("text that starts \"{start}\"; `verbus pub` sends lines")
    } else {
        let hex: Vec<_> = start
            .iter()
            .take(16)
            .map(|it| format!("{it:02x}"))
            .collect();
        format!("bytes that start {}", hex.join(" "))
    }
}
