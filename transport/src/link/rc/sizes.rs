//! The sizes of the queues on one device, and of the rendezvous protocol's buffers.

use std::io;

use verbus_mempool::Buffer;
use verbus_proto::rc::sizes::{Capacity, Chosen, Sizes};
use verbus_proto::rc::{RENDEZVOUS_SLOTS, RendezvousClass};
use verbus_verbs::{Device, locked_memory_limit, registered_bytes};

use crate::config::Options;
use crate::devices::link_rate;

/// Bytes in one bounce buffer, and in all of a link's.
pub const BOUNCE_LEN: usize = 256 << 10;
pub const BOUNCE_BYTES: usize = BOUNCE_LEN * RENDEZVOUS_SLOTS as usize;

/// A link's windows. The extra ones open while those of fetched frames are still closing.
pub const WINDOWS: usize = RENDEZVOUS_SLOTS as usize + 2;

/// Locked memory that rendezvous frames leave for queues and QPs, which matter more.
const RENDEZVOUS_HEADROOM: usize = 3 << 20;

pub fn chosen(options: &Options) -> Chosen {
    Chosen {
        frame: options.frame.map(|frame| frame as u32),
        receives: options.receives,
        sends: options.sends,
    }
}

pub fn capacity(device: &Device) -> Capacity {
    let limits = device.limits();
    Capacity {
        link_rate: link_rate(device),
        locked_memory: locked_memory_limit(),
        qp_depth: limits.qp_depth,
        cq_depth: limits.cq_depth,
        srq_depth: limits.srq_depth,
    }
}

/// The sizes of a thread's first queues on the device.
pub fn for_device(device: &Device, chosen: Chosen) -> Sizes {
    Sizes::new(chosen, &capacity(device))
}

/// Fails unless rendezvous frames may have `bytes` more registered, under the locked-memory `limit`.
pub fn check_headroom(bytes: usize, limit: Option<usize>) -> io::Result<()> {
    if limit.is_none_or(|limit| registered_bytes() + bytes + RENDEZVOUS_HEADROOM <= limit) {
        return Ok(());
    }
    let reason = "the locked-memory limit is near; raise it with `ulimit -l unlimited`";
    Err(io::Error::new(io::ErrorKind::OutOfMemory, reason))
}

/// Whether it is a read buffer. No other is as large.
#[inline]
pub fn is_read_buffer(buffer: &Buffer) -> bool {
    buffer.capacity() >= RendezvousClass::SMALLEST.frame_len()
}
