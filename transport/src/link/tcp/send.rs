//! Sending on a link: frames from a borrowed buffer, and an offer's body from where it lies.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use libc::iovec;
use rustix::io::Errno;
use rustix::net::SendFlags;
use verbus_mempool::Buffer;
use verbus_mempool::user::Span;

use super::link::{FRAME_LEN_MAX, TcpLink};
use crate::link::buffers::Buffers;
use crate::stats::Counter;

static PADDING: [u8; 7] = [0; 7];

#[derive(Default)]
pub(super) struct Outgoing {
    /// Committed frames, and the part of them that the kernel has not taken.
    buffer: Option<Buffer>,
    unsent: Range<usize>,
    /// The body that follows those, and how much of it and its padding is left.
    pub body: Option<Span>,
    body_left: usize,
    /// The kernel's buffer was full, and it has not said since that there is room.
    pub is_blocked: bool,
}

impl Outgoing {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.unsent.is_empty() && self.body_left == 0
    }

    /// Where the next frame goes, unless it is the first.
    #[inline]
    pub fn room(&mut self) -> Option<&mut [u8]> {
        Some(&mut self.buffer.as_mut()?[self.unsent.end..])
    }

    /// Gives up what is unsent. The link then stays blocked, and does not count as drained.
    pub fn abandon(&mut self, buffers: &mut Buffers) {
        self.buffer
            .take()
            .into_iter()
            .for_each(|it| buffers.give(it));
        (self.body, self.is_blocked) = (None, true);
    }
}

impl TcpLink {
    /// Flushes if `want` more bytes need that, and returns whether they can be committed.
    #[inline]
    pub fn make_room(&mut self, want: usize, buffers: &mut Buffers) -> bool {
        let fits = |it: &Outgoing| it.unsent.end + want.min(FRAME_LEN_MAX) <= FRAME_LEN_MAX;
        if !fits(&self.outgoing) || self.outgoing.body_left > 0 {
            self.flush(buffers);
        }
        !self.outgoing.is_blocked && !self.is_down
    }

    /// Queues `len` bytes of the link's buffer, or of `claimed` if it has none.
    #[inline]
    pub fn commit(&mut self, len: usize, claimed: &mut Option<Buffer>) {
        if self.outgoing.buffer.is_none() {
            self.outgoing.buffer = claimed.take();
        }
        self.outgoing.unsent.end += len;
        self.row.add(Counter::FramesSent, 1);
    }

    /// Queues the body of the offer that has just been committed.
    pub fn commit_body(&mut self, body: &Span) {
        self.outgoing.body_left = body.len().next_multiple_of(8);
        self.outgoing.body = (body.len() > 0).then(|| body.clone());
    }

    /// Sends until nothing is left or the link is blocked.
    #[inline]
    pub fn flush(&mut self, buffers: &mut Buffers) {
        self.incoming.note_answer();
        while !self.outgoing.is_empty() && !self.outgoing.is_blocked {
            let frames = self.outgoing.buffer.as_deref();
            let frames = frames.map_or(&[][..], |it| &it[self.outgoing.unsent.clone()]);
            let sent = match &self.outgoing.body {
                Some(body) => self.send_with_body(frames, body),
                None => rustix::net::send(&self.stream, frames, SendFlags::NOSIGNAL),
            };
            match sent {
                Ok(0) | Err(Errno::PIPE | Errno::CONNRESET) => self.outgoing.abandon(buffers),
                Ok(len) => self.advance(len, buffers),
                Err(Errno::INTR) => {}
                // Every error is left for `receive`, which must first read what has arrived.
                Err(_) => self.outgoing.is_blocked = true,
            }
        }
    }

    #[inline]
    fn advance(&mut self, len: usize, buffers: &mut Buffers) {
        let outgoing = &mut self.outgoing;
        let of_body = len.saturating_sub(outgoing.unsent.len());
        outgoing.unsent.start += len - of_body;
        if let Some(buffer) = outgoing.buffer.take_if(|_| outgoing.unsent.is_empty()) {
            outgoing.unsent = 0..0;
            buffers.give(buffer);
        }
        if of_body > 0 {
            // Counted as if in frames, since that count shows a closing server that replies move.
            let frames_before = outgoing.body_left / FRAME_LEN_MAX;
            outgoing.body_left -= of_body;
            let frames = frames_before - outgoing.body_left / FRAME_LEN_MAX;
            self.row.add(Counter::FramesSent, frames as u64);
            outgoing.body.take_if(|_| outgoing.body_left == 0);
        }
    }

    /// Makes one system call for `frames`, the rest of `body` and its padding.
    fn send_with_body(&self, frames: &[u8], body: &Span) -> rustix::io::Result<usize> {
        let left = self.outgoing.body_left;
        let offset = (body.len().next_multiple_of(8) - left).min(body.len());
        let pieces = [
            (frames.as_ptr(), frames.len()),
            (body.as_ptr().wrapping_add(offset), body.len() - offset),
            (PADDING.as_ptr(), left - (body.len() - offset)),
        ];
        let mut pieces = pieces.map(|(start, iov_len)| iovec {
            iov_base: start.cast_mut().cast(),
            iov_len,
        });
        // SAFETY: all zeros is a valid header.
        let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
        (header.msg_iov, header.msg_iovlen) = (pieces.as_mut_ptr(), pieces.len() as _);
        // SAFETY: the kernel only reads the pieces, each of which lies in memory that is borrowed.
        byte_count(unsafe { libc::sendmsg(self.stream.as_raw_fd(), &header, libc::MSG_NOSIGNAL) })
    }
}

/// What a system call that moves bytes has just returned.
pub(super) fn byte_count(status: isize) -> rustix::io::Result<usize> {
    let cause = |_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
    usize::try_from(status).map_err(cause)
}
