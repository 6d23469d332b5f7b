//! Many datagrams in one system call.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::{io, mem, ptr};

use socket2::{SockAddr, SockAddrStorage, Socket};
use verbus_proto::repair::packet::MTU_MAX;

use super::BATCH_MAX;

/// Longer than any packet of ours, so that a datagram which was cut short is seen to be foreign.
const SLOT_LEN: usize = MTU_MAX + 64;

/// The kernel's descriptions of a batch: a header, an address and one piece for each datagram.
/// They point to each other and into `bytes`, all on the heap, so they survive a move.
struct Slots {
    headers: Vec<libc::mmsghdr>,
    addresses: Vec<libc::sockaddr_in6>,
    pieces: Vec<libc::iovec>,
    bytes: Vec<u8>,
    slot_len: usize,
}

// SAFETY: every pointer in it leads to memory that it owns.
unsafe impl Send for Slots {}

impl Slots {
    fn new(slot_len: usize) -> Self {
        // SAFETY: all zeros is valid for these C structures.
        let (header, address, piece) = unsafe { mem::zeroed() };
        let mut slots = Self {
            headers: vec![header; BATCH_MAX],
            addresses: vec![address; BATCH_MAX],
            pieces: vec![piece; BATCH_MAX],
            bytes: vec![0; BATCH_MAX * slot_len],
            slot_len,
        };
        (0..BATCH_MAX)
            .for_each(|index| slots.describe(index, slot_len, size_of::<libc::sockaddr_in6>()));
        slots
    }

    /// Points a slot's header at the first `len` of its bytes and `address_len` of its address.
    #[inline]
    fn describe(&mut self, index: usize, len: usize, address_len: usize) {
        let start = self.bytes.as_mut_ptr().wrapping_add(index * self.slot_len);
        self.pieces[index] = libc::iovec {
            iov_base: start.cast(),
            iov_len: len,
        };
        let header = &mut self.headers[index].msg_hdr;
        header.msg_name = self.addresses.as_mut_ptr().wrapping_add(index).cast();
        header.msg_namelen = address_len as _;
        (header.msg_iov, header.msg_iovlen) = (self.pieces.as_mut_ptr().wrapping_add(index), 1);
    }
}

/// The datagrams of the last `recvmmsg`.
pub struct Incoming(Slots);

impl Incoming {
    pub fn new() -> Self {
        Self(Slots::new(SLOT_LEN))
    }

    /// Replaces the batch, and returns its size. An error is the same as no packets.
    #[inline]
    pub fn receive(&mut self, socket: &Socket) -> usize {
        let (fd, headers) = (socket.as_raw_fd(), self.0.headers.as_mut_ptr());
        // SAFETY: each of the `BATCH_MAX` headers describes memory of its own slot. The kernel
        // shortens an address's length only to that of the socket's family, which stays enough.
        let count = unsafe { libc::recvmmsg(fd, headers, BATCH_MAX as _, 0, ptr::null_mut()) };
        count.max(0) as usize
    }

    #[inline]
    pub fn packet(&self, index: usize) -> &[u8] {
        &self.0.bytes[index * SLOT_LEN..][..self.0.headers[index].msg_len as usize]
    }

    pub fn sender(&self, index: usize) -> Option<SocketAddr> {
        let mut storage = SockAddrStorage::zeroed();
        // SAFETY: the storage holds any address, and the kernel wrote one of that length.
        let address = unsafe {
            *storage.view_as::<libc::sockaddr_in6>() = self.0.addresses[index];
            SockAddr::new(storage, self.0.headers[index].msg_hdr.msg_namelen)
        };
        address.as_socket()
    }
}

/// Datagrams that wait for a `sendmmsg`.
pub struct Outgoing {
    slots: Slots,
    waiting: std::ops::Range<usize>,
}

impl Outgoing {
    pub fn new(mtu: usize) -> Self {
        Self {
            slots: Slots::new(mtu),
            waiting: 0..0,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.waiting.end == BATCH_MAX
    }

    /// Copies a packet in, if there is room. One over the MTU is dropped, as a wire would drop it.
    #[inline]
    pub fn push(&mut self, to: &SockAddr, packet: &[u8]) -> bool {
        if self.is_full() {
            return false;
        }
        let (index, slots) = (self.waiting.end, &mut self.slots);
        if packet.len() <= slots.slot_len {
            slots.bytes[index * slots.slot_len..][..packet.len()].copy_from_slice(packet);
            // SAFETY: a `SockAddr` is initialised storage that is large and aligned enough for any.
            slots.addresses[index] = unsafe { to.as_ptr().cast::<libc::sockaddr_in6>().read() };
            slots.describe(
                index,
                packet.len(),
                size_of::<libc::sockaddr_in6>().min(to.len() as usize),
            );
            self.waiting.end += 1;
        }
        true
    }

    /// Sends until all are gone or the kernel has no room. A packet that fails is dropped.
    #[inline]
    pub fn send(&mut self, socket: &Socket) -> io::Result<()> {
        while !self.is_empty() {
            let headers = &mut self.slots.headers[self.waiting.clone()];
            // SAFETY: `push` made each of these headers describe memory of its own slot.
            let sent = unsafe {
                libc::sendmmsg(
                    socket.as_raw_fd(),
                    headers.as_mut_ptr(),
                    headers.len() as _,
                    0,
                )
            };
            self.waiting.start += sent.max(0) as usize;
            if sent < 0 {
                let error = io::Error::last_os_error();
                if error.kind() == io::ErrorKind::WouldBlock {
                    return Ok(());
                }
                self.waiting.start += 1;
                return Err(error);
            }
        }
        self.waiting = 0..0;
        Ok(())
    }
}
