//! Fragmentation and reassembly of records that are longer than a frame.

use super::record::{self, BODY_LEN_MAX, HEADER_LEN, Kind, Malformed, Record, footprint};
use crate::memory;

/// What comes before the body of a record that is in two pieces.
#[derive(Debug, Clone, Copy)]
pub enum Head<'a> {
    /// These bytes, which all go in the first part.
    Bytes(&'a [u8]),
    /// This many, which have gone.
    Sent(usize),
}

/// Writes as much of `record` as `frame` holds, from byte `*sent` of its body on, and moves
/// `*sent` along. Returns the bytes written and whether the record is now complete.
pub fn write(frame: &mut [u8], record: Record<'_>, sent: &mut usize) -> (usize, bool) {
    write_after(frame, Head::Bytes(&[]), record, sent)
}

/// The same, for a record whose body follows `head`.
pub fn write_after(
    frame: &mut [u8],
    head: Head<'_>,
    Record { kind, tag, body }: Record<'_>,
    sent: &mut usize,
) -> (usize, bool) {
    let (head, head_len) = match head {
        Head::Bytes(head) => (head, head.len()),
        Head::Sent(len) => (&[][..], len),
    };
    let (len, room) = (head_len + body.len(), frame.len().min(BODY_LEN_MAX) & !7);
    if *sent == 0 && footprint(len) <= room {
        return (record::write(frame, kind, tag, head, body), true);
    }
    // The first part holds at least a request's id, so that even a refused one can be answered.
    if room < 3 * HEADER_LEN + head.len() {
        return (0, false);
    }
    let description = (len as u64 | u64::from(kind.0) << 32).to_le_bytes();
    let (kind, tag, lead) = match *sent {
        0 => (Kind::BEGIN, tag, [&description[..], head]),
        _ => (Kind::PART, (head_len + *sent) as u32, [&[][..]; 2]),
    };
    let lead_len = lead[0].len() + lead[1].len();
    let part = &body[*sent..body.len().min(*sent + room - HEADER_LEN - lead_len)];
    let space = record::start(frame, kind, tag, lead_len + part.len());
    space[..lead[0].len()].copy_from_slice(lead[0]);
    space[lead[0].len()..lead_len].copy_from_slice(lead[1]);
    space[lead_len..].copy_from_slice(part);
    *sent += part.len();
    (footprint(lead_len + part.len()), *sent == body.len())
}

/// What a [`Kind::BEGIN`] says.
#[derive(Debug, Clone, Copy)]
pub struct Start<'a> {
    /// The whole record, with only its first bytes.
    pub record: Record<'a>,
    /// The length of its body.
    pub len: usize,
}

impl<'a> Start<'a> {
    /// Reads one.
    pub fn parse(Record { tag, body, .. }: Record<'a>) -> Result<Self, Malformed> {
        let (description, body) = record::split_number(body)?;
        let (kind, len) = (Kind((description >> 32) as u8), description as u32 as usize);
        let record = Record { kind, tag, body };
        Ok(Self { record, len })
    }
}

/// What [`Assembler::take`] made of a record.
#[derive(Debug, PartialEq, Eq)]
pub enum Assembled<'a> {
    /// A whole record.
    Whole(Record<'a>),
    /// The start of a record whose body has this many bytes, which is over the limit. The rest
    /// of it will be passed over.
    TooLarge(Record<'a>, usize),
    /// The same for a record within the limit, when memory has run out.
    OutOfMemory(Record<'a>, usize),
    /// Nothing yet.
    Incomplete,
}

/// Reassembles parts. Its buffer grows only as bytes arrive, whatever length a peer claims, and is
/// reused.
#[derive(Debug)]
pub struct Assembler {
    len_max: usize,
    body: Vec<u8>,
    /// The kind, tag and full length of the record being joined.
    open: Option<(Kind, u32, usize)>,
    /// What is kept of a record for which there was no memory: enough for a request's id.
    start: [u8; 8],
}

impl Assembler {
    /// Makes one that refuses bodies longer than `len_max`.
    pub fn new(len_max: usize) -> Self {
        Self {
            len_max,
            body: Vec::new(),
            open: None,
            start: [0; 8],
        }
    }

    /// Takes the next record of a link, whole or a part.
    #[inline]
    pub fn take<'a>(&'a mut self, record: Record<'a>) -> Result<Assembled<'a>, Malformed> {
        match record.kind {
            Kind::BEGIN | Kind::PART => self.take_part(record),
            _ => Ok(Assembled::Whole(record)),
        }
    }

    /// Forgets a record whose other parts will never come.
    pub fn abandon(&mut self) {
        self.open = None;
    }

    fn take_part<'a>(&'a mut self, record: Record<'a>) -> Result<Assembled<'a>, Malformed> {
        let mut part = record.body;
        if record.kind == Kind::BEGIN {
            let Start { record: start, len } = Start::parse(record)?;
            self.body.clear();
            self.open = (len <= self.len_max).then_some((start.kind, start.tag, len));
            if self.open.is_none() {
                return Ok(Assembled::TooLarge(start, len));
            }
            part = start.body;
        } else if record.tag as usize != self.body.len() {
            // A part was lost. The next position record counts the message.
            self.abandon();
        }
        let Some((kind, tag, len)) = self.open else {
            return Ok(Assembled::Incomplete);
        };
        if part.len() > len - self.body.len() {
            return Err(Malformed("more parts than it announced"));
        }
        let needed = self.body.len() + part.len();
        if needed > self.body.capacity()
            && memory::reserve(&mut self.body, len.min(2 * needed)).is_err()
        {
            let bytes = std::mem::take(&mut self.body).into_iter();
            let bytes = bytes.chain(part.iter().copied());
            (self.start.iter_mut().zip(bytes)).for_each(|(to, byte)| *to = byte);
            let body = &self.start[..needed.min(8)];
            self.open = None;
            return Ok(Assembled::OutOfMemory(Record { kind, tag, body }, len));
        }
        self.body.extend_from_slice(part);
        if self.body.len() < len {
            return Ok(Assembled::Incomplete);
        }
        self.open = None;
        Ok(Assembled::Whole(Record {
            kind,
            tag,
            body: &self.body,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frames(body: &[u8], frame_len: usize) -> Vec<Vec<u8>> {
        let (mut frames, mut sent) = (Vec::new(), 0);
        loop {
            let mut frame = vec![0; frame_len];
            let record = Record {
                kind: Kind::REPLY,
                tag: 9,
                body,
            };
            let (len, done) = write(&mut frame, record, &mut sent);
            frames.push(frame[..len].to_vec());
            if done {
                return frames;
            }
        }
    }

    fn join(frames: &[Vec<u8>], len_max: usize) -> Vec<Result<Vec<u8>, usize>> {
        let mut assembler = Assembler::new(len_max);
        let outcomes = frames.iter().filter_map(|frame| {
            match assembler
                .take(record::read(&mut &frame[..]).unwrap())
                .unwrap()
            {
                Assembled::Whole(record) => Some(Ok(record.body.to_vec())),
                Assembled::TooLarge(_, len) | Assembled::OutOfMemory(_, len) => Some(Err(len)),
                Assembled::Incomplete => None,
            }
        });
        outcomes.collect()
    }

    #[test]
    fn every_length_survives_every_frame_size() {
        for len in 0..200 {
            let body: Vec<u8> = (0..len).collect();
            for frame_len in 24..80 {
                assert_eq!(join(&frames(&body, frame_len), 200), [Ok(body.clone())]);
            }
        }
    }

    #[test]
    fn a_record_over_the_limit_is_reported_once() {
        assert_eq!(join(&frames(&[1; 101], 32), 100), [Err(101)]);
    }

    #[test]
    fn a_record_with_a_missing_part_is_never_delivered() {
        let mut frames = frames(&[1; 100], 32);
        frames.remove(2);
        assert_eq!(join(&frames, 100), []);
    }
}
