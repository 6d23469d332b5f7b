//! Many datagrams in one system call, and in one pass through the kernel's stack where it can.
//!
//! A *GSO packet* is datagrams of one length, except that the last may be shorter, which the kernel
//! carries as one buffer: `UDP_SEGMENT` on the way out, `UDP_GRO` on the way in.
//!
//! The calls are made here since quinn-udp makes one for each GSO packet that it sends, and nix's
//! `sendmmsg` gives every packet of a batch the same segment size.

use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::{io, mem, ptr};

use libc::{c_int, cmsghdr, iovec, mmsghdr, sockaddr_in6};
use socket2::{SockAddr, SockAddrStorage, Socket};
use verbus_proto::retransmit::packet::MTU_MIN;

use crate::link::datagram::BATCH_MAX;

/// Holds any GSO packet. The odd cache line keeps slots from sharing a cache set.
const SLOT_LEN: usize = (64 << 10) + 64;
const SLOTS: usize = 32;
/// What one IP packet can carry, less room for any header.
const GSO_LEN_MAX: usize = 65_000;

/// The control message that gives the length of a GSO packet's datagrams.
#[repr(C)]
#[derive(Clone, Copy)]
struct SegmentSize<T> {
    header: cmsghdr,
    len: T,
}

/// What the kernel's header for one datagram or GSO packet points to, besides its bytes.
#[derive(Clone, Copy)]
struct HeaderParts<T> {
    address: sockaddr_in6,
    piece: iovec,
    segment_size: SegmentSize<T>,
}

/// The kernel's descriptions of a batch. They point to each other and into `bytes`, all on the
/// heap, so they survive a move.
struct Slots<T> {
    headers: Vec<mmsghdr>,
    parts: Vec<HeaderParts<T>>,
    bytes: Vec<u8>,
}

// SAFETY: every pointer in it leads to memory that it owns.
unsafe impl<T: Send> Send for Slots<T> {}

impl<T: Copy + Into<i64>> Slots<T> {
    fn new(count: usize, bytes: usize) -> Self {
        // SAFETY: all zeros is valid for these C structures, and `T` is an integer.
        let (header, parts) = unsafe { mem::zeroed() };
        Self {
            headers: vec![header; count],
            parts: vec![parts; count],
            bytes: vec![0; bytes],
        }
    }

    /// Points a slot's header at `bytes`, at `address_len` of its address, and perhaps at its
    /// segment size.
    #[inline]
    fn describe(
        &mut self,
        index: usize,
        bytes: Range<usize>,
        address_len: usize,
        has_segment_size: bool,
    ) {
        assert!(bytes.end <= self.bytes.len());
        self.parts[index].piece = iovec {
            iov_base: self.bytes.as_mut_ptr().wrapping_add(bytes.start).cast(),
            iov_len: bytes.len(),
        };
        let parts = self.parts.as_mut_ptr().wrapping_add(index);
        let field = |offset| parts.wrapping_byte_add(offset);
        let header = &mut self.headers[index].msg_hdr;
        header.msg_name = match address_len {
            0 => ptr::null_mut(),
            _ => field(mem::offset_of!(HeaderParts<T>, address)).cast(),
        };
        header.msg_namelen = address_len as _;
        header.msg_iov = field(mem::offset_of!(HeaderParts<T>, piece)).cast();
        header.msg_iovlen = 1;
        header.msg_control = field(mem::offset_of!(HeaderParts<T>, segment_size)).cast();
        // Without the padding, which is not initialised.
        let control_len = size_of::<cmsghdr>() + size_of::<T>();
        header.msg_controllen = (usize::from(has_segment_size) * control_len) as _;
    }
}

/// Sets an option of the UDP level, and returns whether the kernel has it.
fn set_option(socket: &Socket, name: c_int, value: c_int) -> bool {
    let (fd, len) = (socket.as_raw_fd(), size_of::<c_int>() as _);
    // SAFETY: the kernel reads one int.
    unsafe { libc::setsockopt(fd, libc::SOL_UDP, name, (&raw const value).cast(), len) == 0 }
}

/// Lets the kernel hand over GSO packets whole. One before Linux 5.0 splits them itself.
pub fn enable_gro(socket: &Socket) {
    set_option(socket, libc::UDP_GRO, 1);
}

/// The datagrams of the last system call, handed out at most [`BATCH_MAX`] at a time.
pub struct ReceiveBatch {
    slots: Slots<c_int>,
    /// The slots that have not been handed out in full, and how much of the first has.
    unread: Range<usize>,
    offset: usize,
    /// The current batch: the slot of each packet, and where its bytes are.
    packets: Vec<(usize, Range<usize>)>,
    /// Why a receive failed, until that is taken.
    pub failure: Option<io::Error>,
}

impl ReceiveBatch {
    pub fn new() -> Self {
        let mut incoming = Self {
            slots: Slots::new(SLOTS, SLOTS * SLOT_LEN),
            unread: 0..0,
            offset: 0,
            packets: Vec::with_capacity(BATCH_MAX),
            failure: None,
        };
        (0..SLOTS).for_each(|slot| incoming.prepare(slot));
        incoming
    }

    #[inline]
    fn prepare(&mut self, slot: usize) {
        let bytes = slot * SLOT_LEN..(slot + 1) * SLOT_LEN;
        (self.slots).describe(slot, bytes, size_of::<sockaddr_in6>(), true);
    }

    /// Replaces the batch, from `socket` unless some of the last call's are left, and returns its
    /// size. After an error there are none.
    #[inline]
    pub fn receive(&mut self, socket: &Socket) -> usize {
        if self.unread.is_empty() {
            self.fetch(socket);
        }
        self.packets.clear();
        while !self.unread.is_empty() && self.packets.len() < BATCH_MAX {
            let slot = self.unread.start;
            let len = self.slots.headers[slot].msg_len as usize;
            let end = len.min(self.offset + self.segment_size(slot).unwrap_or(len));
            let start = slot * SLOT_LEN;
            self.packets.push((slot, start + self.offset..start + end));
            (self.unread.start, self.offset) = if end == len {
                (slot + 1, 0)
            } else {
                (slot, end)
            };
        }
        self.packets.len()
    }

    /// Whether the next `receive` hands out more of the last call's, whatever socket it is given.
    #[inline]
    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    pub fn discard_unread(&mut self) {
        (self.unread.start, self.offset) = (self.unread.end, 0);
    }

    #[inline]
    fn fetch(&mut self, socket: &Socket) {
        let used = self.unread.end;
        (0..used).for_each(|slot| self.prepare(slot));
        let (fd, headers) = (socket.as_raw_fd(), &mut self.slots.headers);
        let count = if used > 0 {
            // SAFETY: each of the headers describes memory of its own slot.
            unsafe { libc::recvmmsg(fd, headers.as_mut_ptr(), SLOTS as _, 0, ptr::null_mut()) }
        } else {
            // The first after an idle spell is not kept waiting while the kernel looks for a
            // second.
            // SAFETY: as above.
            let len = unsafe { libc::recvmsg(fd, &mut headers[0].msg_hdr, 0) };
            headers[0].msg_len = len as _;
            c_int::from(len >= 0)
        };
        if count <= 0 {
            let error = io::Error::last_os_error();
            if !matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) {
                self.failure = Some(error);
            }
        }
        self.unread = 0..count.max(0) as usize;
    }

    #[inline]
    fn segment_size(&self, slot: usize) -> Option<usize> {
        let SegmentSize { header, len } = &self.slots.parts[slot].segment_size;
        let is_segmented = self.slots.headers[slot].msg_hdr.msg_controllen > 0
            && (header.cmsg_level, header.cmsg_type) == (libc::SOL_UDP, libc::UDP_GRO);
        (is_segmented && *len > 0).then_some(*len as usize)
    }

    #[inline]
    pub fn packet(&self, index: usize) -> &[u8] {
        &self.slots.bytes[self.packets[index].1.clone()]
    }

    pub fn sender(&self, index: usize) -> Option<SocketAddr> {
        let (slot, mut storage) = (self.packets[index].0, SockAddrStorage::zeroed());
        // SAFETY: the storage holds any address, and the kernel wrote one of that length.
        let address = unsafe {
            *storage.view_as::<sockaddr_in6>() = self.slots.parts[slot].address;
            SockAddr::new(storage, self.slots.headers[slot].msg_hdr.msg_namelen)
        };
        address.as_socket()
    }
}

/// A datagram or a GSO packet that waits to be sent.
struct GsoPacket {
    bytes: Range<usize>,
    segment_size: usize,
    /// `None` for where the socket is connected to.
    to: Option<SocketAddr>,
}

/// What one socket can send.
#[derive(Clone, Copy)]
pub struct SendLimits {
    mtu: usize,
    uses_gso: bool,
}

impl SendLimits {
    pub fn of(socket: &Socket, mtu: usize) -> Self {
        // A kernel before Linux 4.18 would ignore the segment size, and send one long datagram.
        let uses_gso = set_option(socket, libc::UDP_SEGMENT, 0);
        Self { mtu, uses_gso }
    }
}

/// Datagrams that wait for one socket.
pub struct SendBatch {
    slots: Slots<u16>,
    gso_packets: Vec<GsoPacket>,
    /// How many of them have gone.
    sent: usize,
    packets: usize,
    /// An empty batch can be given another socket's, if that [`fits`](Self::fits).
    pub limits: SendLimits,
}

impl SendBatch {
    pub fn new(socket: &Socket, mtu: usize) -> Self {
        Self::with(SendLimits::of(socket, mtu))
    }

    pub fn with(limits: SendLimits) -> Self {
        Self {
            slots: Slots::new(BATCH_MAX, BATCH_MAX * limits.mtu),
            gso_packets: Vec::with_capacity(BATCH_MAX),
            sent: 0,
            packets: 0,
            limits,
        }
    }

    #[inline]
    pub fn fits(&self, limits: SendLimits) -> bool {
        self.slots.bytes.len() >= BATCH_MAX * limits.mtu
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.gso_packets.is_empty()
    }

    /// A GSO packet may have no more than this many either.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.packets == BATCH_MAX
    }

    /// Copies a packet in, if there is room. One over the MTU is dropped, as a wire would drop it.
    #[inline]
    pub fn push(&mut self, to: Option<SocketAddr>, packet: &[u8]) -> bool {
        if self.is_full() || packet.len() > self.limits.mtu {
            return !self.is_full();
        }
        let start = self.gso_packets.last().map_or(0, |last| last.bytes.end);
        let bytes = start..start + packet.len();
        self.slots.bytes[bytes.clone()].copy_from_slice(packet);
        self.packets += 1;
        match self.gso_packets.last_mut() {
            // Short packets go apart, since those that are sent thrice must not be lost as one.
            Some(last)
                if self.limits.uses_gso
                    && last.to == to
                    && last.segment_size >= packet.len().max(MTU_MIN / 2)
                    && last.bytes.len().is_multiple_of(last.segment_size)
                    && bytes.end - last.bytes.start <= GSO_LEN_MAX =>
            {
                last.bytes.end = bytes.end;
            }
            _ => {
                let segment_size = packet.len();
                self.gso_packets.push(GsoPacket {
                    bytes,
                    segment_size,
                    to,
                });
            }
        }
        true
    }

    /// Sends until all are gone or the kernel has no room. A packet that fails is dropped.
    #[inline]
    pub fn send(&mut self, socket: &Socket) -> io::Result<()> {
        while let Some(first) = self.gso_packets.get(self.sent) {
            let is_segmented = first.bytes.len() > first.segment_size;
            let outcome = match &self.gso_packets[self.sent..] {
                [GsoPacket { to: None, .. }] if !is_segmented => {
                    (socket.send(&self.slots.bytes[first.bytes.clone()])).map(|_| 1)
                }
                _ => self.send_many(socket),
            };
            match outcome.map_err(|error| (error.raw_os_error(), error)) {
                Ok(count) => self.sent += count,
                Err((Some(libc::EAGAIN), _)) => return Ok(()),
                // The device computes no checksums, or the route is narrower than the interface.
                Err((Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE), _)) if is_segmented => {
                    self.disable_gso();
                }
                Err((_, error)) => {
                    self.sent += 1;
                    return Err(error);
                }
            }
        }
        self.gso_packets.clear();
        (self.sent, self.packets) = (0, 0);
        Ok(())
    }

    fn send_many(&mut self, socket: &Socket) -> io::Result<usize> {
        let waiting = &self.gso_packets[self.sent..];
        for (index, gso_packet) in waiting.iter().enumerate() {
            let (parts, to) = (
                &mut self.slots.parts[index],
                gso_packet.to.map(SockAddr::from),
            );
            if let Some(to) = &to {
                // SAFETY: a `SockAddr` is initialised storage, large and aligned enough for any.
                parts.address = unsafe { to.as_ptr().cast::<sockaddr_in6>().read() };
            }
            let SegmentSize { header, len } = &mut parts.segment_size;
            (header.cmsg_level, header.cmsg_type) = (libc::SOL_UDP, libc::UDP_SEGMENT);
            header.cmsg_len = (size_of::<cmsghdr>() + size_of::<u16>()) as _;
            *len = gso_packet.segment_size as u16;
            let (bytes, address_len) = (
                gso_packet.bytes.clone(),
                to.map_or(0, |to| to.len() as usize),
            );
            let is_segmented = bytes.len() > gso_packet.segment_size;
            self.slots.describe(index, bytes, address_len, is_segmented);
        }
        let (headers, count) = (self.slots.headers.as_mut_ptr(), waiting.len() as _);
        // SAFETY: that many headers have just been made to describe memory of `slots`.
        let sent = unsafe { libc::sendmmsg(socket.as_raw_fd(), headers, count, 0) };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    /// Sends every packet apart from now on, those that wait included.
    #[cold]
    fn disable_gso(&mut self) {
        self.limits.uses_gso = false;
        for GsoPacket {
            bytes,
            segment_size,
            to,
        } in self.gso_packets.split_off(self.sent)
        {
            let starts = bytes.clone().step_by(segment_size);
            self.gso_packets.extend(starts.map(|start| GsoPacket {
                bytes: start..bytes.end.min(start + segment_size),
                segment_size,
                to,
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;

    /// Sends packets of many lengths over loopback, and returns in how many GSO packets they
    /// arrived.
    fn gro_packets_arrived(uses_gro: bool, has_checksums: bool) -> usize {
        let [sender, receiver] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let (from, to) = (sender.local_addr().ok(), receiver.local_addr().ok());
        let [sender, receiver] = [sender, receiver].map(Socket::from);
        receiver.set_nonblocking(true).unwrap();
        if uses_gro {
            enable_gro(&receiver);
        }
        if !has_checksums {
            const SO_NO_CHECK: c_int = 11;
            let (fd, on) = (sender.as_raw_fd(), ptr::from_ref::<c_int>(&1).cast());
            // SAFETY: the kernel reads one int.
            let status = unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, SO_NO_CHECK, on, 4) };
            assert_eq!(status, 0);
        }
        let lens = [600, 600, 600, 40, 40, 700, 600, 600, 1000, 1000, 8];
        let packets: Vec<_> = (0..).zip(lens).map(|(byte, len)| vec![byte; len]).collect();
        let (mut outgoing, mut incoming) = (SendBatch::new(&sender, 1000), ReceiveBatch::new());
        assert!(packets.iter().all(|packet| outgoing.push(to, packet)));
        outgoing.send(&sender).unwrap();
        let (mut arrived, mut gso_packets) = (Vec::new(), 0);
        verbus_lab::wait_for("the packets", || {
            for index in 0..incoming.receive(&receiver) {
                assert_eq!(incoming.sender(index), from);
                arrived.push(incoming.packet(index).to_vec());
                gso_packets +=
                    usize::from(incoming.packets[index].1.start.is_multiple_of(SLOT_LEN));
            }
            (arrived.len() >= packets.len()).then_some(())
        });
        // Two cores may each have carried some.
        arrived.sort();
        assert_eq!(arrived, packets);
        gso_packets
    }

    #[test]
    fn packets_arrive_as_they_were_sent_with_or_without_gso() {
        assert_eq!(gro_packets_arrived(true, true), 5);
        assert_eq!(gro_packets_arrived(false, true), 11);
        assert_eq!(gro_packets_arrived(true, false), 11);
    }
}
