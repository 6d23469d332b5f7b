//! One private mapping, faulted in and registered with a device for as long as it lives.

use std::io;
use std::ptr::NonNull;

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::fork::Withheld;

const HUGE_PAGE: usize = 2 << 20;

/// What a device needs to name registered memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Keys {
    /// For this host's work requests.
    pub local: u32,
    /// For a peer's RDMA READ, where the registration allows one.
    pub remote: u32,
}

/// Memory that a device knows. Dropping it deregisters the memory.
pub trait Registration: Send + Sync {
    /// The keys that the device gave.
    fn keys(&self) -> Keys;
}

/// Makes memory known to a device.
pub trait Registrar {
    /// Registers `len` bytes at `start`.
    ///
    /// # Safety
    /// The range stays mapped and writable until the result is dropped.
    unsafe fn register(&self, start: NonNull<u8>, len: usize) -> io::Result<Box<dyn Registration>>;
}

/// The registrar of fabrics that have no device.
#[derive(Debug, Clone, Copy)]
pub struct Unregistered;

impl Registration for Unregistered {
    fn keys(&self) -> Keys {
        Keys::default()
    }
}

impl Registrar for Unregistered {
    unsafe fn register(&self, _: NonNull<u8>, _: usize) -> io::Result<Box<dyn Registration>> {
        Ok(Box::new(Self))
    }
}

pub(crate) struct Region {
    // Declared first: the device must let go before the memory is unmapped.
    registration: Box<dyn Registration>,
    _withheld: Withheld,
    map: MmapRaw,
    on_huge_pages: bool,
}

impl Region {
    pub(crate) fn new(len: usize, registrar: &dyn Registrar) -> io::Result<Self> {
        let (map, on_huge_pages) = match map_huge(len) {
            Some(map) => (map, true),
            None => (map_ordinary(len)?, false),
        };
        // A child must not share pages that a device writes, nor make ours copy-on-write.
        // SAFETY: `Self` drops the mapping after this, and it holds plain bytes.
        let _withheld = unsafe { Withheld::new(map.as_mut_ptr(), map.len(), None) }?;
        let start = NonNull::new(map.as_mut_ptr()).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: `Self` owns the mapping and drops it after the registration.
        let registration = unsafe { registrar.register(start, len) }?;
        Ok(Self {
            registration,
            _withheld,
            map,
            on_huge_pages,
        })
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    pub(crate) fn keys(&self) -> Keys {
        self.registration.keys()
    }

    pub(crate) fn on_huge_pages(&self) -> bool {
        self.on_huge_pages
    }
}

/// Takes reserved huge pages, unless most of one would be wasted.
fn map_huge(len: usize) -> Option<MmapRaw> {
    if len < HUGE_PAGE / 2 {
        return None;
    }
    let mut options = MmapOptions::new();
    options
        .len(len.next_multiple_of(HUGE_PAGE))
        .huge(Some(HUGE_PAGE.ilog2() as u8))
        .populate();
    options.map_anon().ok().map(MmapRaw::from)
}

fn map_ordinary(len: usize) -> io::Result<MmapRaw> {
    let mut map = MmapOptions::new().len(len).map_anon()?;
    // Asked for before the first touch, or it comes too late. Kernels may lack the feature.
    let _ = map.advise(Advice::HugePage);
    for page in map.chunks_mut(rustix::param::page_size()) {
        // SAFETY: a chunk is never empty. Volatile, because the store's only job is to fault.
        unsafe { page.as_mut_ptr().write_volatile(0) };
    }
    Ok(map.into())
}
