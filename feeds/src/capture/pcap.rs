//! Classic pcap files, one or several joined.

use super::{Capture, Frame, NANOS, record, word_at};
use crate::input::Input;
use crate::{Counts, Error, Sink};

const FILE_HEADER_LEN: usize = 24;

/// What a file's header says of its records.
#[derive(Debug, Clone, Copy, Default)]
struct Layout {
    is_big_endian: bool,
    /// The nanoseconds in a unit of the fraction of a second.
    tick: u64,
    header_len: usize,
}

impl Layout {
    fn of(start: &[u8]) -> Option<Self> {
        let magic = start.get(..4)?;
        let is_big_endian = magic[0] == 0xa1;
        let (tick, header_len) = match word_at(magic, 0, is_big_endian) {
            0xa1b2_c3d4 => (1000, 16),
            0xa1b2_3c4d => (1, 16),
            // A patched libpcap of old, which some appliances still have.
            0xa1b2_cd34 => (1000, 24),
            _ => return None,
        };
        Some(Self {
            is_big_endian,
            tick,
            header_len,
        })
    }
}

pub(crate) fn is_next(start: &[u8]) -> bool {
    Layout::of(start).is_some()
}

pub(crate) fn read(
    input: &mut Input<'_>,
    capture: &mut Capture<'_>,
    sink: &mut impl Sink,
    counts: &mut Counts,
) -> Result<(), Error> {
    let (mut layout, mut link) = (Layout::default(), 0);
    while input.fill(1, sink)? {
        // As a record's time, a magic number would be after 2055.
        if let Some(next) = Layout::of(input.need(4, sink)?) {
            // The upper bits say whether frames end in a checksum, which IP's length leaves out.
            link = word_at(input.need(FILE_HEADER_LEN, sink)?, 20, next.is_big_endian) as u16;
            layout = next;
            input.advance(FILE_HEADER_LEN, 0);
            continue;
        }
        let header = input.need(layout.header_len, sink)?;
        let [seconds, ticks, len] = [0, 4, 8].map(|at| word_at(header, at, layout.is_big_endian));
        let len = layout.header_len + len;
        let frame = Frame {
            link,
            interface: 0,
            time: seconds as u64 * NANOS + ticks as u64 * layout.tick,
            bytes: &record(input, len, sink)?[layout.header_len..],
        };
        capture.accept(&frame, sink, counts)?;
        input.advance(len, 1);
    }
    Ok(())
}
