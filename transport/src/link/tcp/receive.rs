//! Receiving on a link: cutting the byte stream into frames, and reading an offer's body into its span.

use std::io;
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::AsRawFd;

use libc::{SO_RCVLOWAT, SOL_SOCKET, c_int, iovec};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use verbus_mempool::user::Span;
use verbus_proto::memory::OutOfMemory;
use verbus_proto::wire::record::{self, Header, Kind, Malformed, footprint};

use super::link::{FRAME_LEN_MAX, TcpLink};
use super::send::byte_count;
use crate::error::{Error, ErrorKind, Result, protocol};
use crate::link::buffers::Buffers;
use crate::link::{Frame, LinkEvent, LinkId, OFFER_LEN_MAX};
use crate::stats::Counter;

/// A link stops reading while the application has this many of its frames.
pub(super) const FRAMES_LENT_MAX: u32 = 4;

/// After a read shorter than this, the link counts as carrying single messages.
const SMALL_READ_LEN: usize = 1 << 10;

/// The read that completes a record this long takes nothing more, so that the next record starts
/// in a buffer of its own and need not be moved there.
const LONG_RECORD_LEN: usize = FRAME_LEN_MAX / 2;

/// When buffers run short, a frame up to this long moves to a small one. Thousands of peers that all
/// send a little then cost little.
const SHORT_FRAME_LEN: usize = 4 << 10;

/// How much of an unwanted body one read takes.
const DISCARD_LEN: usize = 16 << 10;

/// The kernel announces a body once this much of it has come, or all the rest. Waking for each
/// segment costs the sender's CPU a quarter of its time on loopback.
const LOW_WATER_MAX: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Incoming {
    /// Frames that the application has not released.
    pub frames_lent: u32,
    /// The kernel may have bytes for us.
    pub is_readable: bool,
    /// The peer has said that it sends no more, or the connection has failed. What the kernel has left
    /// is read regardless, so that a reader who is behind still dials its successor in time.
    pub has_ended: bool,
    /// Bytes that have been read, and not handed over.
    early: Option<Frame>,
    /// Whether there is something to do with those before the next read.
    has_work: bool,
    /// The body that comes next in the stream.
    body: Option<Body>,
    /// Whether the last thing was a body. Another is then likely, so the next read takes little.
    follows_body: bool,
    /// Bytes that have been read with `MSG_PEEK`, and are still in the kernel's queue.
    peeked: usize,
    /// Whether the next read peeks. A read that empties the queue sends an acknowledgement before
    /// it returns, which takes as long as the message's whole way here. A link that answers
    /// needs none, since its answers carry them.
    peeks: bool,
    has_answered: bool,
    /// The socket's `SO_RCVLOWAT`, or 0 for the default.
    low_water: usize,
}

struct Body {
    /// With its padding.
    len: usize,
    received: usize,
    is_answered: bool,
    into: Option<Span>,
}

impl Body {
    /// The part of the span that has yet to be filled. Whatever comes after that is discarded.
    fn unfilled(&self) -> (*mut u8, usize) {
        self.into.as_ref().map_or((std::ptr::null_mut(), 0), |it| {
            let filled = self.received.min(it.len());
            (it.as_ptr().wrapping_add(filled), it.len() - filled)
        })
    }
}

impl Incoming {
    #[inline]
    pub fn note_answer(&mut self) {
        (self.peeks, self.has_answered) = (false, true);
    }

    /// Says where the body goes that is waiting.
    pub fn take_offer(&mut self, into: Option<Span>) {
        if let Some(body) = self.body.as_mut().filter(|body| !body.is_answered) {
            assert!((into.iter()).all(|it| it.is_writable() && it.len() <= body.len));
            (body.is_answered, body.into, self.has_work) = (true, into, true);
        }
    }

    pub fn abandon(&mut self, buffers: &mut Buffers) {
        self.body = None;
        (self.early.take().into_iter()).for_each(|early| buffers.give(early.buffer));
    }

    /// Takes the first `len` early bytes as a frame. The shorter part is copied, if there are two.
    #[inline]
    fn cut(&mut self, len: usize, buffers: &mut Buffers) -> Option<Frame> {
        let early = self.early.as_mut()?;
        let (first, rest) = early.bytes().split_at(len);
        if len < rest.len() || (len <= SHORT_FRAME_LEN && buffers.is_short_of(FRAME_LEN_MAX)) {
            let frame = buffers.store(first)?;
            self.skip(len, buffers);
            return Some(frame);
        }
        let mut next = None;
        if !rest.is_empty() {
            let (mut buffer, range) = (buffers.take(FRAME_LEN_MAX)?, 0..rest.len() as u32);
            buffer[..rest.len()].copy_from_slice(rest);
            next = Some(Frame { buffer, range });
        }
        early.range.end = early.range.start + len as u32;
        std::mem::replace(&mut self.early, next)
    }

    /// Drops the first `len` early bytes, and with the last of them their buffer.
    #[inline]
    fn skip(&mut self, len: usize, buffers: &mut Buffers) {
        let is_used_up = |early: &mut Frame| {
            early.range.start += len as u32;
            early.range.is_empty()
        };
        if let Some(early) = self.early.take_if(is_used_up) {
            buffers.give(early.buffer);
        }
    }

    /// Has the kernel announce input only from `len` bytes on, or at once if that is 0.
    fn announce_at(&mut self, stream: &TcpStream, len: usize) {
        if len != self.low_water {
            let (fd, value, size) = (stream.as_raw_fd(), len as c_int, size_of::<c_int>() as _);
            // SAFETY: the kernel reads one int.
            unsafe {
                libc::setsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, (&raw const value).cast(), size)
            };
            // Before Linux 4.18, what came since the last read would not be announced now.
            self.is_readable |= len < std::mem::replace(&mut self.low_water, len);
        }
    }

    /// Notes how a read of up to `asked` bytes went, and returns how many it brought.
    #[inline]
    fn note_read(&mut self, outcome: rustix::io::Result<usize>, asked: usize) -> Result<usize> {
        match outcome {
            Ok(0) => return Err(Error::new(ErrorKind::PeerLost, "the connection was closed")),
            // A short read took everything, and whatever comes later is announced.
            Ok(len) => self.is_readable = len == asked || self.has_ended,
            Err(Errno::AGAIN) => self.is_readable = false,
            Err(Errno::INTR) => {}
            Err(cause) => return Err(lost(cause)),
        }
        Ok(outcome.unwrap_or(0))
    }
}

impl TcpLink {
    #[inline]
    pub fn may_receive(&self) -> bool {
        let incoming = &self.incoming;
        !self.is_down
            && match &incoming.body {
                Some(body) => body.is_answered,
                None => incoming.frames_lent < FRAMES_LENT_MAX || incoming.has_ended,
            }
    }

    /// Whether [`TcpLink::receive`] has something to do, of which no event will tell.
    #[inline]
    pub fn must_receive(&self) -> bool {
        let incoming = &self.incoming;
        (incoming.is_readable || incoming.has_work || incoming.peeked > 0) && self.may_receive()
    }

    /// Reads at most once, and reports what that completes: at most [`FRAMES_LENT_MAX`] events.
    #[inline]
    pub fn receive(
        &mut self,
        id: LinkId,
        buffers: &mut Buffers,
        events: &mut Vec<LinkEvent>,
    ) -> Result<()> {
        self.discard_peeked().map_err(lost)?;
        if self.incoming.body.is_some() {
            events.extend(self.receive_body(buffers)?.then_some(LinkEvent::Landed(id)));
            return Ok(());
        } else if !std::mem::take(&mut self.incoming.has_work) && !self.read(buffers)? {
            return Ok(());
        }
        let incoming = &mut self.incoming;
        while let Some(early) = &incoming.early
            && let (len @ 1.., body_len) = first_frame(early.bytes()).map_err(protocol)?
        {
            let frame = (incoming.cut(len, buffers)).ok_or(OutOfMemory(FRAME_LEN_MAX))?;
            incoming.frames_lent += 1;
            self.row.add(Counter::FramesReceived, 1);
            if let Some(len) = body_len {
                incoming.body = Some(Body {
                    len,
                    received: 0,
                    is_answered: false,
                    into: None,
                });
                events.push(LinkEvent::Offer(id, frame));
                break;
            }
            events.push(LinkEvent::Frame(id, frame));
            if incoming.frames_lent >= FRAMES_LENT_MAX {
                incoming.has_work = incoming.early.is_some();
                break;
            }
        }
        Ok(())
    }

    /// Adds to the early bytes, which are less than a record. Returns whether there are more.
    #[inline]
    fn read(&mut self, buffers: &mut Buffers) -> Result<bool> {
        let incoming = &mut self.incoming;
        if !incoming.is_readable {
            return Ok(false);
        }
        let (mut buffer, len) = match incoming.early.take() {
            Some(Frame { mut buffer, range }) => {
                if range.start > 0 {
                    buffer.copy_within(range.start as usize..range.end as usize, 0);
                }
                (buffer, range.len())
            }
            None => (
                buffers
                    .take(FRAME_LEN_MAX)
                    .ok_or(OutOfMemory(FRAME_LEN_MAX))?,
                0,
            ),
        };
        let end = match header_of(&buffer[..len]).map(|header| footprint(header.body_len())) {
            Some(end @ LONG_RECORD_LEN..FRAME_LEN_MAX) => end,
            _ if incoming.peeks || incoming.follows_body => FRAME_LEN_MAX.min(len + SMALL_READ_LEN),
            _ => FRAME_LEN_MAX,
        };
        let flags = match incoming.peeks {
            true => RecvFlags::PEEK,
            false => RecvFlags::empty(),
        };
        let outcome = rustix::net::recv(&self.stream, &mut buffer[len..end], flags);
        let outcome = outcome.map(|(received, _)| received);
        match len + outcome.unwrap_or(0) {
            0 => buffers.give(buffer),
            len => {
                let range = 0..len as u32;
                incoming.early = Some(Frame { buffer, range });
            }
        }
        let received = incoming.note_read(outcome, end - len)?;
        if received > 0 {
            incoming.peeked = if incoming.peeks { received } else { 0 };
            incoming.peeks =
                !std::mem::take(&mut incoming.has_answered) && received < SMALL_READ_LEN;
            incoming.follows_body = false;
        }
        Ok(received > 0)
    }

    /// Moves the answered body along, and returns whether it has landed.
    fn receive_body(&mut self, buffers: &mut Buffers) -> Result<bool> {
        let incoming = &mut self.incoming;
        let mut body = incoming.body.take().expect("the caller has seen it");
        if let Some(early) = &incoming.early {
            let len = early.bytes().len().min(body.len - body.received);
            if let (Some(into), (_, room @ 1..)) = (&body.into, body.unfilled()) {
                into.write(body.received, &early.bytes()[..len.min(room)]);
            }
            body.received += len;
            incoming.skip(len, buffers);
        }
        if body.received < body.len && incoming.is_readable {
            let mut scratch = [MaybeUninit::<u8>::uninit(); DISCARD_LEN];
            let (start, wanted) = body.unfilled();
            let unwanted = (body.len - body.received - wanted).min(DISCARD_LEN);
            let pieces = [(start, wanted), (scratch.as_mut_ptr().cast(), unwanted)];
            let pieces = pieces.map(|(start, iov_len)| iovec {
                iov_base: start.cast(),
                iov_len,
            });
            // SAFETY: the pieces lie in a writable span, to whose memory there is no reference, and
            // in `scratch`.
            let status = unsafe { libc::readv(self.stream.as_raw_fd(), pieces.as_ptr(), 2) };
            body.received += incoming.note_read(byte_count(status), wanted + unwanted)?;
        }
        incoming.announce_at(&self.stream, (body.len - body.received).min(LOW_WATER_MAX));
        incoming.body = (body.received < body.len).then_some(body);
        (incoming.has_work, incoming.follows_body) = (incoming.early.is_some(), true);
        incoming.peeks = false;
        Ok(incoming.body.is_none())
    }

    /// Takes from the kernel what has been peeked at, which lets it acknowledge that.
    #[inline]
    pub fn discard_peeked(&mut self) -> rustix::io::Result<()> {
        let mut scratch = [MaybeUninit::uninit(); SMALL_READ_LEN];
        while self.incoming.peeked > 0 {
            let len = self.incoming.peeked.min(scratch.len());
            match rustix::net::recv(&self.stream, &mut scratch[..len], RecvFlags::empty()) {
                Ok((_, 0)) => return Err(Errno::CONNRESET),
                Ok((_, len)) => self.incoming.peeked -= len,
                Err(Errno::INTR) => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }
}

#[inline]
fn header_of(bytes: &[u8]) -> Option<Header> {
    Some(Header(u64::from_le_bytes(*bytes.first_chunk()?)))
}

/// The length of the frame that `bytes` start with, or 0 if it has yet to arrive. If it is an offer,
/// also the length of its body with padding.
#[inline]
fn first_frame(bytes: &[u8]) -> Result<(usize, Option<usize>), Malformed> {
    let goes_alone = |header: Header| matches!(header.kind(), Kind::BULK | Kind::ACCESS);
    let mut rest = bytes;
    while header_of(rest).is_some_and(|it| !goes_alone(it)) && record::skip_run(&mut rest) > 0 {}
    let Some(header) = header_of(bytes).filter(|_| rest.len() == bytes.len()) else {
        return Ok((bytes.len() - rest.len(), None));
    };
    let len = footprint(header.body_len());
    if len > FRAME_LEN_MAX || (header.kind() == Kind::BULK && len > OFFER_LEN_MAX) {
        return Err(Malformed("a record that no frame holds"));
    }
    match record::read(&mut rest) {
        Ok(offer) if offer.kind == Kind::BULK => {
            let body_len = usize::try_from(record::split_number(offer.body)?.0).ok();
            let padded = body_len.and_then(|len| len.checked_next_multiple_of(8));
            Ok((
                len,
                Some(padded.ok_or(Malformed("an offer that is too long"))?),
            ))
        }
        Ok(_) => Ok((len, None)),
        Err(_) => Ok((0, None)),
    }
}

#[cold]
fn lost(cause: Errno) -> Error {
    Error::new(ErrorKind::PeerLost, io::Error::from(cause).to_string())
}
