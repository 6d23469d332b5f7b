//! The rings that carry a machine's messages, and the choice between them and the device.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use verbus_mempool::ring::{Geometry, Memory, Read, Reader, Writer};
use verbus_mempool::user::Span;
use verbus_proto::access::Op;
use verbus_proto::time::Nanos;
use verbus_proto::wire::record::{self, Kind, Malformed, split_number};

use super::device::{Device, GuardPage};
use crate::access::{Access, Channel, DeviceKey, Direction, Machine, Started};
use crate::error::{Result, protocol};
use crate::runtime::discovery::LocalSocket;
use crate::runtime::steady;
use crate::runtime::wakeup::Wakeup;
use crate::shm::ring_end::{SLOT, open_ring, read_pipe};
use crate::state::receives::count_copy;
use crate::stats::Row;
use crate::util::log;

/// Its arena then holds four of the longest messages, which stay in the cache.
const RING_LEN: usize = 128 << 10;
const MESSAGE_LEN_MAX: usize = Op::LEN + (124 << 10);

/// A message that wants this much is part of a long transfer, and gets the most.
const LONG_MESSAGE_LEN: usize = 60 << 10;

/// Room for a few operations, while data fills the arena.
const SHORT_MESSAGE_LEN: usize = 256;

/// More than the ring and the arena hold, so a round takes all that had come when it began.
const READ_PER_ROUND: usize = 8 * RING_LEN;

/// The device copies about this much in a round, and at most this much in a call.
const COPIED_PER_ROUND: usize = 256 << 10;

/// It looks whether the owner is polling after each sixteenth of a transfer, but after at least this.
const COPIED_MIN: usize = 64 << 10;

/// Below this, one system call is over before two ends would be under way.
const PIPELINED_LEN_MIN: usize = 128 << 10;

/// Up to this, a system call costs more than both ends' copies, so the ring is faster for many.
const SHORT_LEN_MAX: usize = 4 << 10;

/// A round's first few still take the device, which is as quick and does not depend on the owner.
const CALLS_BEFORE_RING: usize = 8;

/// An application's thread counts as polling for this long after it has.
const POLLING_FOR: Nanos = 20_000;

/// The words in which an end tells of itself, beside its ring.
#[derive(Clone, Copy)]
pub(super) enum Status {
    /// When its application's thread last ran its machine.
    PolledAt,
    /// Not zero once the peer's device may start no copy.
    IsShut,
    /// The peer's. Not zero while its device is at work.
    IsCopying,
}

impl Status {
    pub fn of(self, memory: &Memory) -> &AtomicU64 {
        memory.spare_word(self as usize)
    }
}

/// Whether the application's thread of the end that writes `memory` is polling.
pub(super) fn is_polling(memory: &Memory) -> bool {
    steady::now().abs_diff(Status::PolledAt.of(memory).load(Relaxed)) < POLLING_FOR
}

struct PeerEnd {
    memory: Memory,
    /// Wakes its control thread.
    wakeup: Wakeup,
    device: Option<Device>,
}

pub(super) struct RingChannel {
    pub writer: Writer,
    /// Both come with the peer's offer. The reader is taken out while a message is handled.
    reader: Option<Reader>,
    peer: Option<PeerEnd>,
    /// Our control thread's.
    pub wakeup: Arc<Wakeup>,
    _guard_page: GuardPage,
    /// The peer's process, if it is of our user and visible from here.
    process: Option<u32>,
    /// Memory that the peer's device may still be using.
    pub kept: Vec<Span>,
    /// What the device may still copy in this round.
    allowance: usize,
    /// How many calls it has made in this round.
    calls: usize,
    /// Whether operations wait that must not be held up by data.
    is_urgent: bool,
    /// Whether the last message that this round read was full, so that another will follow.
    pub expects_more: bool,
    /// Whether the device stopped in this round with more to copy.
    pub is_unfinished: bool,
    row: Row,
}

impl RingChannel {
    /// Makes our ring, and offers it to the peer.
    pub fn open(socket: &LocalSocket, row: &Row) -> io::Result<Self> {
        let (memory, files) = Memory::create(Geometry::new(RING_LEN, MESSAGE_LEN_MAX, 0, false))?;
        // SAFETY: the memory is new.
        let mut writer = unsafe { Writer::new(memory, 0) };
        writer.admit(SLOT);
        writer.expect_copies();
        let (wakeup, guard_page, mut offer) = (Wakeup::new()?, GuardPage::new()?, [0; 16]);
        let process = socket.peer_process_of_our_user();
        let address = process.map_or(0, |_| guard_page.address());
        record::write(&mut offer, Kind::ACCESS, 0, &address.to_le_bytes(), &[]);
        let files = files.iter().map(AsFd::as_fd).chain([wakeup.as_fd()]);
        socket.send(&offer, &Vec::from_iter(files))?;
        Ok(Self {
            writer,
            reader: None,
            peer: None,
            wakeup: Arc::new(wakeup),
            _guard_page: guard_page,
            process,
            kept: Vec::new(),
            allowance: 0,
            calls: 0,
            is_urgent: false,
            expects_more: false,
            is_unfinished: false,
            row: row.clone(),
        })
    }

    /// Takes the peer's offer.
    pub fn join(&mut self, mut offer: &[u8], files: Vec<OwnedFd>, copy: bool) -> Result<()> {
        let offer = record::read(&mut offer).map_err(protocol)?;
        if offer.kind != Kind::ACCESS || self.peer.is_some() {
            return Err(protocol(
                "the peer sent something other than its one ring for gets and puts",
            ));
        }
        let (guard_page, _) = split_number(offer.body).map_err(protocol)?;
        let (memory, wakeup) = open_ring(files)?;
        self.reader = Some(read_pipe(&memory, MESSAGE_LEN_MAX, copy)?);
        let device = self.process.and_then(|process| {
            Device::open(process, guard_page)
                .inspect_err(
                    |error| log!(debug, %error, process, "gets and puts will go through a ring"),
                )
                .ok()
        });
        self.peer = Some(PeerEnd {
            memory,
            wakeup,
            device,
        });
        // It may have gone to sleep before we could wake it.
        self.wake_peer();
        Ok(())
    }

    fn wake_peer(&self) {
        self.peer.iter().for_each(|peer| peer.wakeup.wake());
    }

    pub fn has_input(&self) -> bool {
        self.reader.as_ref().is_some_and(Reader::is_ready)
    }

    /// Gives `machine` what has come, and has it start and send what it can. Returns whether
    /// anything happened.
    pub fn round(&mut self, machine: &mut Machine) -> Result<bool, Malformed> {
        (self.expects_more, self.is_unfinished, self.calls) = (false, false, 0);
        let has_input = self.has_input();
        if has_input && let Some(mut reader) = self.reader.take() {
            let outcome = self.read(&mut reader, machine);
            self.reader = Some(reader);
            outcome?;
        }
        (self.allowance, self.is_urgent) = (COPIED_PER_ROUND, machine.holds_messages());
        Ok(machine.has_output() && machine.pump(self) > 0 || has_input)
    }

    fn read(&mut self, reader: &mut Reader, machine: &mut Machine) -> Result<(), Malformed> {
        let mut total = 0;
        while total < READ_PER_ROUND {
            let message = match reader.read()? {
                Read::Record(record) if record.kind == Kind::ACCESS => record.body,
                Read::Empty => break,
                _ => return Err(Malformed("something other than a get or a put")),
            };
            machine.receive(message, self)?;
            self.expects_more = message.len() + 128 > MESSAGE_LEN_MAX;
            total += message.len().max(64);
            if reader.publish(0) {
                self.wake_peer();
            }
        }
        Ok(())
    }

    /// Asks the peer to wake our control thread for input, and for room if `needs_room`. Returns
    /// whether either request is new, so that the peer may have missed it.
    pub fn request_wake(&self, on: bool, needs_room: bool) -> bool {
        let for_input = |peer: &PeerEnd| peer.memory.request_wake(SLOT, on);
        self.peer.as_ref().is_some_and(for_input) | self.writer.request_wake(on && needs_room)
    }

    /// Whether the peer's device is at work on our memory.
    pub fn is_peer_copying(&self) -> bool {
        Status::IsCopying.of(self.writer.memory()).load(SeqCst) != 0
    }
}

impl Channel for RingChannel {
    fn send(
        &mut self,
        want: usize,
        source: usize,
        pack: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> bool {
        let claim = self.writer.claim(match want {
            LONG_MESSAGE_LEN.. => MESSAGE_LEN_MAX,
            _ => want.max(128),
        });
        let short =
            || std::mem::take(&mut self.is_urgent).then(|| self.writer.claim(SHORT_MESSAGE_LEN))?;
        let Some(mut claim) = claim.or_else(short) else {
            return false;
        };
        // SAFETY: the claim is the writer's latest, here and below.
        let len = pack(unsafe {
            claim.align(0, source);
            claim.body()
        });
        claim.truncate(len);
        // SAFETY: as above.
        unsafe { self.writer.commit(claim, Kind::ACCESS, 0) };
        let memory = self.writer.memory();
        if memory.has_sleepers() && self.peer.is_some() && memory.take_sleepers().count() > 0 {
            self.wake_peer();
        }
        true
    }

    fn has_device(&mut self) -> bool {
        self.process.is_some()
    }

    fn expose(&mut self, span: &Span, _: Access) -> Option<DeviceKey> {
        let address = span.address();
        Some(DeviceKey { address, key: 0 })
    }

    fn revoke(&mut self, _: DeviceKey, span: Span, is_answered: bool) {
        if !is_answered {
            // The peer sets its word before it reads ours, so one of us sees the other's.
            Status::IsShut.of(self.writer.memory()).store(1, SeqCst);
            let is_in_use = self.is_peer_copying();
            self.kept.extend(is_in_use.then_some(span));
        }
    }

    fn start(&mut self, _: u32, direction: Direction, local: &Span, remote: DeviceKey) -> Started {
        let Some(PeerEnd {
            memory,
            device: Some(device),
            ..
        }) = &self.peer
        else {
            return Started::Unable;
        };
        let is_one_of_many = local.len() <= SHORT_LEN_MAX && self.calls >= CALLS_BEFORE_RING;
        if (local.len() >= PIPELINED_LEN_MIN || is_one_of_many) && is_polling(memory) {
            return Started::Unable;
        } else if self.allowance == 0 {
            self.is_unfinished = true;
            return Started::Busy;
        }
        let part = (local.len() / 16).next_multiple_of(COPIED_MIN);
        let len = match local.len() < PIPELINED_LEN_MIN {
            true => local.len(),
            false => part.min(COPIED_PER_ROUND),
        };
        Status::IsCopying.of(memory).store(1, SeqCst);
        let is_copied = Status::IsShut.of(memory).load(SeqCst) == 0
            && device.copy(direction, local, len, remote.address).is_ok();
        Status::IsCopying.of(memory).store(0, Release);
        if !is_copied {
            // The owner can still reach memory that the kernel will not pin, or it has gone.
            return Started::Unable;
        }
        count_copy(&self.row, len);
        (self.allowance, self.calls) = (self.allowance.saturating_sub(len), self.calls + 1);
        match len < local.len() {
            true => Started::Partly(len),
            false => Started::Done,
        }
    }
}

impl Drop for RingChannel {
    fn drop(&mut self) {
        // Nothing is left to learn when the peer has finished, so the memory can never be reused.
        if self.is_peer_copying() {
            std::mem::forget(std::mem::take(&mut self.kept));
        }
    }
}
