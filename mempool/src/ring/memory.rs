//! The mappings behind a ring. All of the ring's unsafe code that touches memory is here.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
pub(super) use std::sync::atomic::fence;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::layout::{
    ControlWord, GRAIN, Geometry, LAYOUT_VERSION, SLOT_LEN, SharedWord, TOPIC_TABLE_LEN_MAX,
};
use crate::fork::{self, Withheld};

/// The time, which the model checker must be able to hold still.
pub(super) fn now() -> std::time::Instant {
    std::time::Instant::now()
}

const MAGIC: u64 = u64::from_le_bytes(*b"verbring");

/// No part of a data file is larger.
const PART_LEN_MAX: u64 = 1 << 33;

/// No ring is larger.
const RING_LEN_MAX: u64 = 1 << 30;

/// A ring's data, control and arena files.
pub type Files = [OwnedFd; 3];

/// A shared mapping that is unmapped on drop.
#[derive(Debug)]
struct Mapping {
    start: NonNull<u8>,
    len: usize,
    withheld: Option<Withheld>,
}

// SAFETY: it only owns address space; what is done with the bytes is `Memory`'s concern.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `len` bytes of `file`, followed by its last `mirrored` bytes again. A forked child
    /// has zeros there, but for the byte at `flag`.
    fn new(
        file: BorrowedFd<'_>,
        len: usize,
        mirrored: usize,
        access: ProtFlags,
        flag: Option<usize>,
    ) -> io::Result<Self> {
        // SAFETY: the kernel picks unused addresses. Those past the file are replaced below.
        let start = unsafe {
            mm::mmap(
                ptr::null_mut(),
                len + mirrored,
                access,
                MapFlags::SHARED,
                file,
                0,
            )
        }?;
        let start = NonNull::new(start.cast::<u8>()).ok_or(io::ErrorKind::OutOfMemory)?;
        let mut mapping = Self {
            start,
            len: len + mirrored,
            withheld: None,
        };
        if mirrored > 0 {
            // Faulted in now, so that no message pays for it.
            let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::POPULATE;
            let offset = len - mirrored;
            for at in [offset, len] {
                // SAFETY: replaces a part of the mapping just made, which nothing refers to yet.
                unsafe {
                    mm::mmap(
                        start.as_ptr().add(at).cast(),
                        mirrored,
                        access,
                        flags,
                        file,
                        offset as u64,
                    )
                }?;
            }
        }
        // SAFETY: `drop` ends this before it unmaps, and a peer could write zeros too.
        mapping.withheld = Some(unsafe { Withheld::new(start.as_ptr(), mapping.len, flag) }?);
        Ok(mapping)
    }

    /// A pointer to `len` bytes at `offset`.
    #[inline]
    fn range(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: inside the mapping, as just checked.
        unsafe { self.start.as_ptr().add(offset) }
    }

    /// `len` bytes at `offset` of `part`, if they are inside it and start on a word.
    fn bytes_in(&self, part: Range<usize>, offset: usize, len: usize) -> Option<Bytes> {
        let inside = offset.is_multiple_of(8) && offset.checked_add(len)? <= part.len();
        inside.then(|| Bytes(self.range(part.start + offset, len), len))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.withheld = None;
        // SAFETY: ours, and every reference into it borrowed a `Memory` that is gone.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// One process's view of a ring. Clones share the mappings.
#[derive(Debug, Clone)]
pub struct Memory {
    geometry: Geometry,
    /// The ring, mapped twice in a row so that no record wraps.
    ring: NonNull<u8>,
    control: NonNull<u8>,
    writable: bool,
    mappings: Arc<[Mapping; 3]>,
}

// SAFETY: the pointers are into `mappings`. Words are accessed atomically, and bytes only under
// the contracts of the unsafe methods.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// Makes a ring, with the files to pass to readers.
    ///
    /// The files have no name, so the kernel frees them with their last user, and no full
    /// file system can fault them. They are sealed against resizing, and the data file against
    /// any writing but ours. The arena's is passed for reading only.
    pub fn create(geometry: Geometry) -> io::Result<(Self, Files)> {
        assert!(geometry.ring.is_power_of_two() && geometry.ring >= GRAIN);
        let mut files = [
            make_file("verbus-ring", data_len(&geometry))?,
            make_file("verbus-control", ControlWord::LEN)?,
            make_file("verbus-arena", geometry.arena)?,
        ];
        let Geometry {
            ring,
            arena,
            topics,
            lossy,
        } = geometry;
        let preamble = [
            MAGIC,
            LAYOUT_VERSION,
            ring as u64,
            arena as u64,
            topics as u64,
            lossy.into(),
        ];
        rustix::io::pwrite(&files[0], preamble.map(u64::to_le_bytes).as_flattened(), 0)?;
        let memory = Self::map(&files, geometry, true)?;
        // Kernels before 5.1 lack this seal. Readers then map read-only of their own accord.
        let _ = fs::fcntl_add_seals(&files[0], SealFlags::FUTURE_WRITE);
        files[2] = read_only(&files[2])?;
        Ok((memory, files))
    }

    /// Maps a peer's ring to read it, after checking that its files are what they claim.
    pub fn open(files: &Files) -> io::Result<Self> {
        let refuse = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
        let mut preamble = [[0; 8]; 6];
        rustix::io::pread(&files[0], preamble.as_flattened_mut(), 0)?;
        let [magic, version, ring, arena, topics, lossy] = preamble.map(u64::from_le_bytes);
        if magic == MAGIC && version != LAYOUT_VERSION {
            return Err(refuse(format!(
                "its layout has version {version} and ours {LAYOUT_VERSION}; \
                 run one release on both ends"
            )));
        }
        let sane = |len: &u64| *len <= PART_LEN_MAX && len.is_multiple_of(GRAIN as u64);
        let is_ring =
            ring.is_power_of_two() && ring <= RING_LEN_MAX && topics <= TOPIC_TABLE_LEN_MAX as u64;
        if magic != MAGIC || !is_ring || arena == 0 || ![ring, arena, topics].iter().all(sane) {
            return Err(refuse("it is not a verbus ring".into()));
        }
        let (ring, arena, topics) = (ring as usize, arena as usize, topics as usize);
        let geometry = Geometry {
            ring,
            arena,
            topics,
            lossy: lossy != 0,
        };
        let lens = [data_len(&geometry), ControlWord::LEN, arena];
        for (file, len) in files.iter().zip(lens) {
            check_sealed(file, len)?;
        }
        // The writer faults its ring in. Faulting in a ring that it has not would be charged to us.
        if (fs::fstat(&files[0])?.st_blocks as u64).saturating_mul(512) < ring as u64 {
            return Err(refuse("it claims more memory than it has".into()));
        }
        Self::map(files, geometry, false)
    }

    fn map(files: &Files, geometry: Geometry, writable: bool) -> io::Result<Self> {
        let both = ProtFlags::READ | ProtFlags::WRITE;
        let (len, access) = (
            data_len(&geometry),
            if writable { both } else { ProtFlags::READ },
        );
        let data = Mapping::new(files[0].as_fd(), len, geometry.ring, access, None)?;
        // Every send looks for sleepers, so that is where a forked child is stopped.
        let sleepers = Some(ControlWord::Sleepers.offset());
        let control = Mapping::new(files[1].as_fd(), ControlWord::LEN, 0, both, sleepers)?;
        let arena = Mapping::new(files[2].as_fd(), geometry.arena, 0, access, None)?;
        let ring = data.range(len - geometry.ring, 2 * geometry.ring);
        let ring = NonNull::new(ring).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self {
            geometry,
            ring,
            control: control.start,
            writable,
            mappings: Arc::new([data, control, arena]),
        })
    }

    /// Gives `reader`'s slot to a new reader, which then waits to be admitted. Returns its cursor
    /// file, to pass to it and to nobody else.
    pub fn attach_reader(&self, reader: usize) -> io::Result<OwnedFd> {
        let file = make_file("verbus-cursor", SLOT_LEN)?;
        self.map_cursor(reader, &file).map(|()| file)
    }

    /// Keeps `reader`'s words in the file from [`Memory::attach_reader`].
    pub fn map_cursor(&self, reader: usize, file: &OwnedFd) -> io::Result<()> {
        check_sealed(file, SLOT_LEN)?;
        self.map_slot(reader, file, 0)
    }

    /// Lets go of a departed reader's cursor file. `control` is the ring's control file.
    pub fn detach_reader(&self, reader: usize, control: &OwnedFd) -> io::Result<()> {
        check_sealed(control, ControlWord::LEN)?;
        self.map_slot(reader, control, ControlWord::Cursor(reader).offset() as u64)
    }

    fn map_slot(&self, reader: usize, file: &OwnedFd, offset: u64) -> io::Result<()> {
        let slot = self.mappings[1].range(ControlWord::Cursor(reader).offset(), SLOT_LEN);
        let (access, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::SHARED | MapFlags::FIXED,
        );
        // SAFETY: it replaces pages of our own mapping in one step. They hold only atomics.
        Ok(fork::postponed(|| unsafe {
            mm::mmap(slot.cast(), SLOT_LEN, access, flags, file, offset)?;
            mm::madvise(slot.cast(), SLOT_LEN, mm::Advice::LinuxDontFork)
        })?)
    }

    /// The ring's sizes and policy.
    #[inline]
    pub fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    /// Panics in a forked child.
    pub(super) fn check_process(&self) {
        if let Some(withheld) = &self.mappings[0].withheld {
            withheld.owner().check();
        }
    }

    pub(super) fn is_writable(&self) -> bool {
        self.writable
    }

    #[inline]
    pub(super) fn control(&self, word: ControlWord) -> &AtomicU64 {
        // SAFETY: every offset is aligned and under `ControlWord::LEN`; all access is atomic.
        unsafe { self.control.add(word.offset()).cast().as_ref() }
    }

    /// One of three words that the writer's process and the readers' may use as they agree.
    #[inline]
    pub fn spare_word(&self, index: usize) -> &AtomicU64 {
        self.control(ControlWord::Spare(index))
    }

    /// Readers map this read-only, and so may only load it, relaxed.
    #[inline]
    pub(super) fn shared(&self, word: SharedWord) -> &AtomicU64 {
        // SAFETY: aligned and inside the preamble's grain; all access is atomic.
        unsafe { self.mappings[0].start.add(word.offset()).cast().as_ref() }
    }

    /// Starts fetching the line of one of its words.
    #[inline]
    pub(super) fn prefetch(&self, word: &AtomicU64) {
        RecordPtr(word.as_ptr().cast()).prefetch();
    }

    /// The word at `position`, rounded down. Readers may only load it, relaxed.
    #[inline]
    pub(super) fn word(&self, position: u64) -> &AtomicU64 {
        // SAFETY: masked into the ring and aligned.
        unsafe {
            self.ring
                .add(position as usize & (self.geometry.ring - 8))
                .cast()
                .as_ref()
        }
    }

    /// The address of `position`, rounded down to a word, in the first copy of the ring.
    #[inline(always)]
    pub(super) fn ptr(&self, position: u64) -> RecordPtr {
        let offset = position as usize & (self.geometry.ring - 8);
        RecordPtr(self.ring.as_ptr().wrapping_add(offset))
    }

    /// `len` bytes of the ring from `position`.
    ///
    /// # Safety
    /// `len` is at most the ring's size.
    #[inline]
    pub(super) unsafe fn in_ring(&self, position: u64, len: usize) -> Bytes {
        // SAFETY: masked into the first copy of the ring, and the second follows it.
        Bytes(
            unsafe {
                self.ring
                    .as_ptr()
                    .add(position as usize & (self.geometry.ring - 1))
            },
            len,
        )
    }

    /// `len` bytes of the arena from `offset`, if they are inside it and start on a word.
    pub(super) fn in_arena(&self, offset: usize, len: usize) -> Option<Bytes> {
        self.mappings[2].bytes_in(0..self.geometry.arena, offset, len)
    }

    /// Frees whole pages of the arena, in every process. They then read as zeros.
    ///
    /// # Safety
    /// Nobody has borrowed the range.
    pub(super) unsafe fn free_arena(&self, range: Range<usize>) {
        let start = self.mappings[2].range(range.start, range.len());
        // SAFETY: inside the mapping, and as the caller promises. A failure only keeps the pages.
        let _ = unsafe { mm::madvise(start.cast(), range.len(), mm::Advice::LinuxRemove) };
    }

    /// The same for the topic table.
    pub(super) fn in_topics(&self, offset: usize, len: usize) -> Option<Bytes> {
        self.mappings[0].bytes_in(GRAIN..GRAIN + self.geometry.topics, offset, len)
    }
}

fn make_file(name: &str, len: usize) -> io::Result<OwnedFd> {
    // Exceeding it would be fatal.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    if limit.is_some_and(|limit| len as u64 > limit) {
        let message = format!("it takes a file of {len} bytes in memory; raise `ulimit -f`");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = fork::descriptor(|| fs::memfd_create(name, flags))?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(file)
}

/// Opens a file again for reading. With its new mode, no other user can open it for writing.
fn read_only(file: &OwnedFd) -> io::Result<OwnedFd> {
    fs::fchmod(file, Mode::RUSR)?;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    Ok(fork::descriptor(|| fs::open(&path, flags, Mode::empty()))?)
}

/// Otherwise the peer could shrink the file and have us killed by SIGBUS.
fn check_sealed(file: &OwnedFd, len: usize) -> io::Result<()> {
    let sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
    if !sealed || (fs::fstat(file)?.st_size as u64) < len as u64 {
        let why = "its files are not sealed at the size that it claims";
        return Err(io::Error::new(io::ErrorKind::InvalidData, why));
    }
    Ok(())
}

fn data_len(geometry: &Geometry) -> usize {
    GRAIN + geometry.topics + geometry.ring
}

/// Where a record starts: a word of the ring.
#[derive(Debug, Clone, Copy)]
pub(super) struct RecordPtr(*mut u8);

// SAFETY: only an address. Using it is unsafe, on any thread.
unsafe impl Send for RecordPtr {}

impl RecordPtr {
    /// A number that grows with the position, and is a multiple of a line where that is.
    #[inline(always)]
    pub(super) fn address(self) -> usize {
        self.0.addr()
    }

    /// The address `len` bytes on, which is a multiple of 8.
    #[inline(always)]
    pub(super) fn add(self, len: usize) -> Self {
        Self(self.0.wrapping_add(len))
    }

    /// Readers may only load it, relaxed.
    ///
    /// # Safety
    /// The address is in either copy of a ring that stays mapped while the result lives.
    #[inline(always)]
    pub(super) unsafe fn header<'a>(self) -> &'a AtomicU64 {
        // SAFETY: aligned, and mapped as the caller promises.
        unsafe { &*self.0.cast() }
    }

    /// # Safety
    /// The address is in the first copy of the ring, and `len` is at most half the ring.
    #[inline(always)]
    pub(super) unsafe fn body(self, len: usize) -> Bytes {
        // SAFETY: inside the ring or its second copy.
        Bytes(unsafe { self.0.add(8) }, len)
    }

    /// Starts fetching its line.
    #[inline(always)]
    pub(super) fn prefetch(self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a hint, which changes nothing that a program can see.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(self.0.cast());
        }
    }

    /// Starts taking a later line from the readers that cached it on the last lap.
    #[inline(always)]
    pub(super) fn prefetch_for_writing(self, _ahead: usize) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a hint, which changes nothing that a program can see. The intrinsic would emit
        // a read prefetch unless the whole build were for a newer processor.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) self.0.wrapping_add(_ahead), options(nostack, preserves_flags, readonly));
        }
    }
}

/// A range of a [`Memory`] that starts on a word, unless it is a part. Every method needs that memory to be alive.
#[derive(Debug, Clone, Copy)]
pub(super) struct Bytes(*mut u8, usize);

// SAFETY: only a range of addresses. Using it is unsafe, on any thread.
unsafe impl Send for Bytes {}

impl Bytes {
    /// # Safety
    /// Nobody writes the range while the result lives.
    #[inline]
    pub(super) unsafe fn borrow<'a>(self) -> &'a [u8] {
        // SAFETY: mapped and initialised; the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts(self.0, self.1) }
    }

    /// # Safety
    /// The memory is writable, and nobody else has borrowed the range while the result lives.
    #[inline]
    pub(super) unsafe fn borrow_mut<'a>(self) -> &'a mut [u8] {
        // SAFETY: mapped and initialised; the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts_mut(self.0, self.1) }
    }

    pub(super) fn address(self) -> usize {
        self.0.addr()
    }

    /// As many bytes, `len` further on. The caller knows that they are mapped.
    pub(super) fn shifted(self, len: usize) -> Self {
        Self(self.0.wrapping_add(len), self.1)
    }

    /// `len` of its bytes from `offset`.
    #[inline]
    pub(super) fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.1 && len <= self.1 - offset);
        Self(self.0.wrapping_add(offset), len)
    }

    /// Copies it with `memcpy`. If the writer is overwriting it, the result is arbitrary.
    ///
    /// # Safety
    /// `to` has room, and nothing refers to those bytes.
    #[inline]
    pub(super) unsafe fn copy_out(self, to: *mut u8) {
        // SAFETY: mapped, and as the caller promises.
        unsafe { to.copy_from_nonoverlapping(self.0, self.1) }
    }

    /// Ends the writing that `borrow_mut` began. Only the model checker has anything to do.
    #[inline]
    pub(super) fn written(self) {}

    /// Copies a range that the writer may be overwriting, in whole words.
    ///
    /// # Safety
    /// The memory is alive.
    #[inline]
    pub(super) unsafe fn copy_to(self, words: &mut [u64]) {
        for (index, word) in words[..self.1.div_ceil(8)].iter_mut().enumerate() {
            // SAFETY: aligned, and parts of the file end on a word, so the last one is mapped.
            *word = unsafe { &*self.0.cast::<AtomicU64>().add(index) }.load(Ordering::Relaxed);
        }
    }
}
