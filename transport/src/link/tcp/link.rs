//! One TCP connection as a link.

use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Duration;

use super::receive::Incoming;
use super::send::Outgoing;
use crate::link::buffers::{BUFFER_LEN_MAX, Buffers};
use crate::link::coalescing::LinkBurst;
use crate::stats::Row;

/// The size of a buffer, and so the most that one record may take.
pub(super) const FRAME_LEN_MAX: usize = BUFFER_LEN_MAX;

/// It holds buffers only while bytes are waiting in them.
pub(super) struct TcpLink {
    pub stream: TcpStream,
    pub liveness: Duration,
    pub is_down: bool,
    pub incoming: Incoming,
    pub outgoing: Outgoing,
    pub burst: LinkBurst,
    pub row: Row,
}

impl TcpLink {
    pub fn new(stream: TcpStream, liveness: Duration, burst: LinkBurst, row: Row) -> Self {
        Self {
            stream,
            liveness,
            is_down: false,
            incoming: Incoming::default(),
            outgoing: Outgoing::default(),
            burst,
            row,
        }
    }

    /// Ends all traffic, and lets go of buffers and spans.
    pub fn stop(&mut self, buffers: &mut Buffers) {
        self.is_down = true;
        self.incoming.abandon(buffers);
        self.outgoing.abandon(buffers);
    }

    /// Whether the peer's kernel has acknowledged everything.
    pub fn is_drained(&self) -> bool {
        let mut queued: libc::c_int = 0;
        // SAFETY: this request writes one int.
        let status = unsafe { libc::ioctl(self.stream.as_raw_fd(), libc::TIOCOUTQ, &mut queued) };
        self.outgoing.is_empty() && status == 0 && queued == 0
    }

    /// Whether the peer's host has ignored our retransmissions or window probes for too long.
    /// Keep-alives cover only a quiet link, and `TCP_USER_TIMEOUT` would also kill a paused reader.
    pub fn has_gone_silent(&self) -> bool {
        // SAFETY: `tcp_info` is plain integers.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let (fd, mut len) = (
            self.stream.as_raw_fd(),
            size_of_val(&info) as libc::socklen_t,
        );
        // SAFETY: the kernel writes at most `len` bytes. On failure `info` stays zero.
        unsafe {
            libc::getsockopt(
                fd,
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut len,
            )
        };
        (info.tcpi_retransmits > 0 || info.tcpi_probes > 1)
            && Duration::from_millis(info.tcpi_last_ack_recv.into()) > self.liveness * 3 / 4
    }
}
