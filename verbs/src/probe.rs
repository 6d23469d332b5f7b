//! The memory for probes on iWARP, where only an RDMA READ shows that the peer's host is there.
//!
//! The READ is of one byte. An empty one would need no memory, but software iWARP ends the
//! connection if that arrives while it is sending.

use std::sync::{Arc, PoisonError};
use std::{io, ptr};

use verbus_mempool::{Buffer, Registration};

use crate::memory::Mr;
use crate::sys::{self, ibv_access_flags as flags};
use crate::{Pd, Remote};

/// A zero that the peer may read, and a byte that takes its answer. Neither is ever looked at.
pub struct ProbeMemory {
    // Declared first: the device must let go before the memory is unmapped.
    source: Mr,
    sink: Mr,
    buffer: Buffer,
}

impl ProbeMemory {
    /// The domain's, which its connections share. It is registered if none of them has it.
    pub fn of(pd: &Arc<Pd>) -> io::Result<Arc<Self>> {
        let mut shared = (pd.probe_memory.lock()).unwrap_or_else(PoisonError::into_inner);
        let memory = shared.upgrade().map_or_else(|| Self::new(pd), Ok)?;
        *shared = Arc::downgrade(&memory);
        Ok(memory)
    }

    fn new(pd: &Arc<Pd>) -> io::Result<Arc<Self>> {
        let buffer = Buffer::unregistered(2)?;
        let register = |offset: u64, access| {
            let start = ptr::with_exposed_provenance_mut((buffer.address() + offset) as usize);
            // SAFETY: `buffer` keeps the byte mapped, and is dropped after the registration.
            unsafe { Mr::new(pd, start, 1, access) }
        };
        Ok(Arc::new(Self {
            source: register(0, flags::IBV_ACCESS_REMOTE_READ)?,
            // iWARP delivers the answer to a READ as a remote write.
            sink: register(
                1,
                flags::IBV_ACCESS_LOCAL_WRITE | flags::IBV_ACCESS_REMOTE_WRITE,
            )?,
            buffer,
        }))
    }

    /// What the peer's probes read.
    pub fn source(&self) -> Remote {
        Remote {
            address: self.buffer.address(),
            key: self.source.keys().remote,
        }
    }

    pub(crate) fn sink(&self) -> sys::ibv_sge {
        sys::ibv_sge {
            addr: self.buffer.address() + 1,
            length: 1,
            lkey: self.sink.keys().local,
        }
    }
}
