//! How messages are told apart in files and pipes.

use std::ops::Range;

#[derive(clap::Args, Debug, Clone, Copy)]
pub struct Framing {
    /// How messages are told apart: by newlines, or by big-endian lengths of 2 or 4 bytes
    #[arg(long, default_value = "lines", ignore_case = true)]
    pub format: Format,
}

#[derive(clap::ValueEnum, Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Lines,
    Len16,
    Len32,
}

/// What some bytes start with.
#[derive(Debug, PartialEq, Eq)]
pub enum Record {
    /// A message at `body`, in a record of `len` bytes.
    Whole { body: Range<usize>, len: usize },
    /// Part of a record, whose message has this many bytes if its prefix is there.
    Partial(Option<usize>),
}

impl Format {
    pub fn prefix_len(self) -> usize {
        match self {
            Self::Lines => 0,
            Self::Len16 => 2,
            Self::Len32 => 4,
        }
    }

    /// Finds the first record. The first `searched` bytes are known to hold no newline.
    #[inline]
    pub fn first_record(self, bytes: &[u8], searched: usize) -> Record {
        if self == Self::Lines {
            let newline = memchr::memchr(b'\n', &bytes[searched..]);
            return newline.map_or(Record::Partial(None), |at| Record::Whole {
                body: 0..searched + at,
                len: searched + at + 1,
            });
        }
        let Some((prefix, rest)) = bytes.split_at_checked(self.prefix_len()) else {
            return Record::Partial(None);
        };
        let body_len = prefix
            .iter()
            .fold(0, |len, byte| len << 8 | usize::from(*byte));
        if rest.len() < body_len {
            return Record::Partial(Some(body_len));
        }
        let len = prefix.len() + body_len;
        Record::Whole {
            body: prefix.len()..len,
            len,
        }
    }
}
