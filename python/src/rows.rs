//! Arrays with one message in each row.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use verbus::{Message, OwnedMessage};

use crate::buffer::{Buffer, Writable};
use crate::errors::raise;
use crate::local::copying;
use crate::peekable::Peekable;

/// A stream and a sequence number.
const POSITION_LEN: usize = 16;
const STAMP_LEN: usize = 8;

/// The bytes in a row: `size`, or else those of one step along the first axis.
pub fn row_len(array: &Buffer<'_>, size: Option<usize>) -> PyResult<usize> {
    let (total, len) = (array.len(), size.unwrap_or_else(|| array.row_len()));
    if len == 0 || !total.is_multiple_of(len) {
        let cause = format!("a buffer of {total} bytes cannot be cut into rows of {len}");
        return Err(PyValueError::new_err(cause));
    }
    Ok(len)
}

/// Where `receive_into` writes. No two of its arrays overlap, and each has `rows` rows or more.
pub struct Table<'a> {
    rows: usize,
    row_len: usize,
    data: Writable<'a>,
    positions: Option<Writable<'a>>,
    topics: Option<Writable<'a>>,
    stamps: Option<Writable<'a>>,
}

impl<'a> Table<'a> {
    pub fn new(
        data: Writable<'a>,
        size: Option<usize>,
        positions: Option<Writable<'a>>,
        topics: Option<Writable<'a>>,
        stamps: Option<Writable<'a>>,
    ) -> PyResult<Self> {
        if data.len() == 0 {
            return Err(PyValueError::new_err("the array has no room for a message"));
        }
        let row_len = row_len(&data, size)?;
        let rows = data.len() / row_len;
        let holds = |array: &Writable<'_>, allowed: &[u8]| {
            (array.codes()).is_some_and(|mut codes| codes.all(|code| allowed.contains(code)))
        };
        let check_rows = |name, array: &Writable<'_>, len| match array.len().checked_div(len) {
            Some(found) if found >= rows => Ok(()),
            _ => Err(PyValueError::new_err(format!(
                "`{name}` is too short for the array's {rows} rows"
            ))),
        };
        if let Some(positions) = &positions {
            if !holds(positions, b"T{}@=<LQ") || positions.row_len() != POSITION_LEN {
                let cause = "`positions` takes two uint64 a row, as in np.empty((rows, 2), 'u8')";
                return Err(PyTypeError::new_err(cause));
            }
            check_rows("positions", positions, POSITION_LEN)?;
        }
        if let Some(topics) = &topics {
            if !holds(topics, b"0123456789<sBc") {
                let cause = "`topics` takes a string of bytes a row, as in np.empty(rows, 'S32')";
                return Err(PyTypeError::new_err(cause));
            }
            check_rows("topics", topics, topics.row_len())?;
        }
        if let Some(stamps) = &stamps {
            if !holds(stamps, b"@=<LQlq") || stamps.row_len() != STAMP_LEN {
                let cause =
                    "`sent_at_ns` takes one 64-bit integer a row, as in np.empty(rows, 'i8')";
                return Err(PyTypeError::new_err(cause));
            }
            check_rows("sent_at_ns", stamps, STAMP_LEN)?;
        }
        let all = [
            Some(&data),
            positions.as_ref(),
            topics.as_ref(),
            stamps.as_ref(),
        ];
        let overlaps = |at: usize| {
            all[at].is_some_and(|one| all[..at].iter().flatten().any(|other| one.overlaps(other)))
        };
        if (1..all.len()).any(overlaps) {
            let cause = "two of the arrays overlap; give each its own memory";
            return Err(PyValueError::new_err(cause));
        }
        Ok(Self {
            rows,
            row_len,
            data,
            positions,
            topics,
            stamps,
        })
    }

    /// Copies the messages that have arrived into the first rows, and returns how many.
    pub fn fill(&mut self, py: Python<'_>, subscriber: &mut Peekable) -> usize {
        let (len, topic_len) = (self.row_len, self.topic_len());
        // SAFETY: `new` has checked that they do not overlap.
        let (data, mut positions, mut topics, mut stamps) = unsafe {
            (
                self.data.bytes_mut(),
                self.positions.as_mut().map(|it| it.bytes_mut()),
                self.topics.as_mut().map(|it| it.bytes_mut()),
                self.stamps.as_mut().map(|it| it.bytes_mut()),
            )
        };
        let has_columns = positions.is_some() || topics.is_some() || stamps.is_some();
        subscriber.take_while(
            self.rows,
            #[inline(always)]
            |row, message: Message<'_>| {
                if message.bytes().len() != len {
                    return false;
                }
                if has_columns {
                    if let Some(topics) = &mut topics {
                        let (topic, place) = (message.topic(), &mut topics[row * topic_len..]);
                        let Some((name, rest)) =
                            place[..topic_len].split_at_mut_checked(topic.len())
                        else {
                            return false;
                        };
                        name.copy_from_slice(topic.as_bytes());
                        rest.fill(0);
                    }
                    if let Some(positions) = &mut positions {
                        let words =
                            [message.stream().get(), message.sequence()].map(u64::to_ne_bytes);
                        positions.as_chunks_mut::<POSITION_LEN>().0[row]
                            .copy_from_slice(words.as_flattened());
                    }
                    if let Some(stamps) = &mut stamps {
                        let stamp = message.sent_at_ns().unwrap_or(0);
                        stamps.as_chunks_mut::<STAMP_LEN>().0[row] = stamp.to_ne_bytes();
                    }
                }
                let place = &mut data[row * len..][..len];
                copying(py, len, || place.copy_from_slice(message.bytes()));
                true
            },
        )
    }

    fn topic_len(&self) -> usize {
        self.topics.as_ref().map_or(0, |topics| topics.row_len())
    }

    /// Why `fill` refused this message.
    pub fn refusal(&self, message: &OwnedMessage) -> PyErr {
        let (topic, len) = (message.topic(), message.bytes().len());
        let cause = match len == self.row_len {
            false => format!(
                "the next message, on {topic}, has {len} bytes, and a row has {}; \
                 take it with receive(), or give an array or a `size` that fits",
                self.row_len
            ),
            true => format!(
                "the next message's topic, {topic}, has {} bytes, and a row of `topics` has {}; \
                 take it with receive(), or give a wider array",
                topic.len(),
                self.topic_len()
            ),
        };
        raise("WrongSizeError", cause)
    }
}
