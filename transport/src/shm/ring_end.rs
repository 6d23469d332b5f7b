//! What a process holds of a peer's ring: the mapping, the way to wake the peer, and whether it
//! is still there.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use verbus_mempool::ring::{Memory, Reader};

use crate::error::{Error, ErrorKind, Result, protocol};
use crate::runtime::wakeup::Wakeup;

/// The slot of a pipe's one reader.
pub(super) const SLOT: usize = 0;

/// Maps the ring, and adopts the eventfd, that came with a handshake message.
pub(super) fn open_ring(files: Vec<OwnedFd>) -> Result<(Memory, Wakeup)> {
    let [data, control, arena, wakeup] = files
        .try_into()
        .map_err(|_| protocol("the peer sent no ring"))?;
    let memory = Memory::open(&[data, control, arena]).map_err(|cause| match cause.kind() {
        std::io::ErrorKind::InvalidData => {
            protocol(format_args!("cannot use the peer's ring: {cause}"))
        }
        _ => Error::io("map the peer's ring", cause),
    })?;
    Ok((
        memory,
        Wakeup::from_peer(wakeup).map_err(|cause| Error::io("use the peer's eventfd", cause))?,
    ))
}

/// Starts reading a ring of which we are the one reader.
pub(super) fn read_pipe(memory: &Memory, len_max: usize, copy: bool) -> Result<Reader> {
    let reader = Reader::admitted(memory, SLOT, len_max, copy).filter(|_| !memory.geometry().lossy);
    Ok(reader
        .ok_or_else(|| protocol("the peer's ring is not a pipe"))?
        .0)
}

/// Whether a peer has hung up.
#[derive(Clone, Default)]
pub(super) struct Gone(Arc<AtomicBool>);

impl Gone {
    /// Makes the guard that the control thread drops at the hang-up, which wakes `thread`.
    pub fn guard(&self, thread: &Arc<Wakeup>) -> GoneGuard {
        GoneGuard(self.clone(), Arc::clone(thread))
    }

    /// Once this is true, everything that the peer ever committed can be read.
    #[inline]
    pub fn get(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }

    /// Whether both are about one peer.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn error() -> Error {
        Error::new(
            ErrorKind::PeerLost,
            "its process closed the connection or died",
        )
    }
}

pub(super) struct GoneGuard(Gone, Arc<Wakeup>);

impl GoneGuard {
    /// Whether all that it could tell have been dropped.
    pub fn is_unheard(&self) -> bool {
        Arc::strong_count(&self.0.0) == 1
    }
}

impl Drop for GoneGuard {
    fn drop(&mut self) {
        self.0.0.store(true, Ordering::Release);
        self.1.wake();
    }
}
