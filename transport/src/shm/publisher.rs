//! A stream in shared memory: the ring's writer, and the table of its readers.

use std::cell::Cell;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use verbus_mempool::ring::{
    Checkpoint, Claim, FastClaim, FastWriter, Files, Geometry, IdlePages, Memory, Oldest,
    READERS_MAX, TOPIC_TABLE_LEN_MAX, TopicTable, Writer,
};
use verbus_proto::stream::cursor::{bind_footprint, write_bind};
use verbus_proto::stream::{ANNOUNCEMENT_LEN_MAX, Control, Start, owed_from_oldest};
use verbus_proto::wire::handshake::{Answer, Hello, Purpose};
use verbus_proto::wire::record::Kind;
use verbus_proto::wire::topic::{Bound, STAMP_LEN, Topic, Topics};

use super::acceptor::{AcceptHandler, Acceptor, failure_answer};
use super::connector::ConnectorHandle;
use super::fan_in;
use super::ready_bitmap::{ReaderWakeup, ReadyBitmap};
use crate::config::{Address, Listen, Slow, Wait};
use crate::error::{Error, Result};
use crate::events::{Peer, Role};
use crate::runtime::Runtime;
use crate::runtime::control::TaskHandle;
use crate::runtime::discovery::LocalSocket;
use crate::runtime::wakeup::Wakeup;
use crate::session::reactor::{Reactor, Ready, When};
use crate::state::downstream::{Downstreams, ProgressGauge};
use crate::state::peer::ConnectedPeer;
use crate::state::publication::SharedPublication;
use crate::stats::{Counter, Row};
use crate::util::lock;

/// How the sockets of a name's publishers start.
pub(super) fn socket_prefix(address: &Address) -> String {
    format!("{}@pub.", address.name)
}

struct Admitted {
    wakeup: Arc<ReaderWakeup>,
    /// Where the control thread let it in. Otherwise the writer admits it.
    start: Option<Checkpoint>,
    may_drop: bool,
}

struct Readers {
    slots: [Option<Admitted>; READERS_MAX],
    is_closed: bool,
    /// No reader starts before this, since the pages of some bodies there have been given back.
    floor: Checkpoint,
}

/// The control thread changes it, and the writer copies it when it sees `has_changed`. A table
/// rather than a queue, so that it stays small however long the writer is idle.
struct ReaderTable {
    has_changed: AtomicBool,
    readers: Mutex<Readers>,
    /// Pinned and unpinned only under that lock.
    oldest: Arc<Oldest>,
}

impl ReaderTable {
    fn set(&self, readers: &mut Readers, slot: usize, admitted: Option<Admitted>) {
        readers.slots[slot] = admitted;
        self.has_changed.store(true, Ordering::Relaxed);
    }

    /// Holds the oldest record that is kept, until the writer has read the table.
    fn pin_oldest(&self, readers: &mut Readers) -> Checkpoint {
        // First, so that a writer which meets the pin sees this too.
        self.has_changed.store(true, Ordering::Relaxed);
        std::cmp::max_by_key(readers.floor, self.oldest.pin(), |it| it.position)
    }
}

/// The fast path to send small messages, which needs no access to its [`ShmPublisher`].
pub(crate) struct ShmFastPath {
    fast_path: FastWriter,
    table: Arc<ReaderTable>,
    row: Row,
    /// The row's count of messages when it was opened. The fast path keeps none of its own.
    sent_before: Cell<u64>,
}

impl ShmFastPath {
    /// Sends and counts a message if it is open and nothing needs attention, and returns whether
    /// it did. [`ShmFastPath::has_sleepers`] comes next.
    #[inline(always)]
    pub fn send(&self, topic: u32, bytes: &[u8]) -> bool {
        let is_sent = !self.table.has_changed.load(Ordering::Relaxed)
            && self.fast_path.write(Kind::MESSAGE, topic, None, bytes);
        if is_sent {
            self.row.count_sent(bytes.len());
        }
        is_sent
    }

    /// The same for a loan, which its sender counts.
    #[inline(always)]
    pub fn claim(&self, len: usize) -> Option<FastClaim<'_>> {
        match self.table.has_changed.load(Ordering::Relaxed) {
            true => None,
            false => self.fast_path.claim(len),
        }
    }

    #[inline(always)]
    pub fn is_claimed(&self) -> bool {
        self.fast_path.is_claimed()
    }

    #[inline(always)]
    pub fn has_sleepers(&self) -> bool {
        self.fast_path.memory().has_sleepers()
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.fast_path.is_open()
    }

    /// # Safety
    /// `publisher` made this, and writes nothing before [`ShmFastPath::close`].
    #[inline]
    pub unsafe fn open(&self, publisher: &mut ShmPublisher, len: usize) {
        self.sent_before.set(self.row.get(Counter::MessagesSent));
        // SAFETY: as the caller promises.
        unsafe { publisher.writer.open_fast_path(&self.fast_path, len) };
    }

    /// # Safety
    /// `publisher` made this, and it is open and not claimed.
    #[inline]
    pub unsafe fn close(&self, publisher: &mut ShmPublisher) {
        let sent = self.row.get(Counter::MessagesSent);
        let messages = sent.wrapping_sub(self.sent_before.get());
        // SAFETY: as the caller promises.
        unsafe { publisher.writer.close_fast_path(&self.fast_path, messages) };
    }
}

pub(crate) struct ShmPublisher {
    writer: Writer,
    table: Arc<ReaderTable>,
    /// The reader table as the writer last saw it. Weak, or an idle writer would keep the dead's
    /// descriptors.
    known: Box<[Option<Weak<ReaderWakeup>>; READERS_MAX]>,
    topics: Topics,
    topic_table: TopicTable,
    /// It listens, or else dials each of these.
    acceptor: Option<TaskHandle>,
    connectors: Vec<ConnectorHandle>,
    pub downstreams: Downstreams,
    publication: Arc<SharedPublication>,
}

impl ShmPublisher {
    pub fn open(runtime: &Runtime, publication: &Arc<SharedPublication>) -> Result<Self> {
        let (node, options) = (&publication.node, &publication.node.address.options);
        let geometry = Geometry::new(
            options.ring,
            (options.max_message + STAMP_LEN)
                .max(ANNOUNCEMENT_LEN_MAX * usize::from(publication.info.is_relay)),
            TOPIC_TABLE_LEN_MAX,
            options.slow == Slow::Drop,
        );
        let (memory, files) =
            Memory::create(geometry).map_err(|cause| Error::io("make the ring", cause))?;
        // SAFETY: the memory is new, and the handler below only admits readers.
        let mut writer = unsafe { Writer::new(memory.clone(), 0) };
        writer.keep_start(true);
        // A subscriber that we dial is owed all that the one before it had not read.
        let oldest = writer.keep_history(options.listen == Listen::Subscriber);
        let readers = Readers {
            slots: [const { None }; READERS_MAX],
            is_closed: false,
            floor: Checkpoint::default(),
        };
        let table = Arc::new(ReaderTable {
            has_changed: AtomicBool::new(false),
            readers: Mutex::new(readers),
            oldest,
        });
        let downstreams = Downstreams::of(publication, &node.address);
        let handler = PublisherHandler {
            publication: Arc::clone(publication),
            table: Arc::clone(&table),
            memory,
            files: Arc::new(files),
            idle_pages: writer.idle_pages(),
            dialled: downstreams.all.len(),
        };
        let dial = |downstream| fan_in::dial(runtime, handler.clone(), downstream);
        let connectors = downstreams
            .all
            .iter()
            .map(dial)
            .collect::<Result<Vec<_>>>()?;
        let listen = || -> Result<_> {
            let (prefix, id) = (socket_prefix(&node.address), publication.info.id);
            fan_in::check_none(
                node,
                Role::Subscriber,
                &fan_in::socket_prefix(&node.address),
            )?;
            let acceptor = Acceptor::open(node, prefix, id, handler)?;
            Ok(runtime.control.spawn(acceptor))
        };
        let acceptor = connectors.is_empty().then(listen).transpose()?;
        Ok(Self {
            writer,
            table,
            known: Box::new([const { None }; READERS_MAX]),
            topics: Topics::default(),
            topic_table: TopicTable::default(),
            acceptor,
            connectors,
            downstreams,
            publication: Arc::clone(publication),
        })
    }

    /// Holds a topic's id, once those in `released` are let go.
    pub fn bind(&mut self, topic: Topic, released: impl Iterator<Item = u32>) -> Option<u32> {
        released.for_each(|id| self.topics.release(id, self.writer.position()));
        let mut record = vec![0; bind_footprint(&topic)];
        let is_known = self.topics.id_of(&topic).is_some();
        if !is_known
            && !self
                .topic_table
                .has_room(self.writer.memory(), record.len())
        {
            return None;
        }
        // An id is used again only if the ring has room to say so.
        let has_room = !is_known && self.claim(0).is_some();
        // With all ids taken, history gives way to the new topic.
        while has_room
            && self.topics.is_full(self.writer.kept_from())
            && self.writer.forget_oldest()
        {}
        let kept_from = if has_room { self.writer.kept_from() } else { 0 };
        let (id, bound) = self.topics.bind(topic, self.writer.position(), kept_from)?;
        if bound != Bound::Known {
            write_bind(&mut record, id, &self.topics.all()[id as usize]);
            self.topic_table.set(self.writer.memory(), id, &record);
        }
        if bound == Bound::Reused {
            self.writer.write(Kind::BIND, id, 0, |_| {});
            self.topics.note_unused(id, self.writer.position());
        }
        Some(id)
    }

    /// Makes the fast path to this publisher's ring. `row` is the stream's.
    pub fn fast_path(&self, row: Row, len_max: usize) -> ShmFastPath {
        ShmFastPath {
            fast_path: FastWriter::new(self.writer.memory(), len_max),
            table: Arc::clone(&self.table),
            row,
            sent_before: Cell::new(0),
        }
    }

    #[inline]
    pub fn claim(&mut self, len: usize) -> Option<Claim> {
        if self.table.has_changed.load(Ordering::Relaxed) {
            self.sync_readers();
        }
        match self.writer.claim(len) {
            Some(claim) => Some(claim),
            None => self.claim_again(len),
        }
    }

    /// The ring is full. That may be only because its start is kept, or its history is pinned.
    #[cold]
    fn claim_again(&mut self, len: usize) -> Option<Claim> {
        self.wake_sleepers();
        if self.writer.keeps_start() {
            let is_lossy = self.writer.memory().geometry().lossy;
            if !is_lossy && self.publication.grace_until().is_some() {
                return None;
            }
            self.writer.keep_start(false);
        }
        // Only a subscriber's coming or going repeats this.
        loop {
            let claim = self.writer.claim(len);
            if claim.is_some() || !self.table.has_changed.load(Ordering::Relaxed) {
                return claim;
            }
            self.sync_readers();
        }
    }

    /// # Safety
    /// `claim` is the latest, and this publisher has not been used since.
    #[inline]
    pub unsafe fn commit(&mut self, claim: Claim, topic: u32) {
        // SAFETY: as the caller promises.
        unsafe { self.writer.commit(claim, Kind::MESSAGE, topic) };
        self.wake_sleepers();
    }

    /// Copies `header` and `body` to the end of a new claim. Subscribers can copy the body out meanwhile.
    ///
    /// # Safety
    /// As for [`ShmPublisher::commit`], which must follow.
    pub unsafe fn fill_end(&mut self, claim: &mut Claim, topic: u32, header: &[u8], body: &[u8]) {
        // SAFETY: as the caller promises. Waking and admitting readers writes no record.
        unsafe {
            let start = claim.body().len() - body.len();
            claim.align(start, body.as_ptr().addr());
            claim.start(start)[start - header.len()..].copy_from_slice(header);
            self.writer.announce(claim, Kind::MESSAGE, topic);
            self.wake_sleepers();
            self.writer.fill_end(claim, body);
        }
    }

    /// Sends a copy of `bytes`, or returns false for want of room.
    pub fn send(&mut self, topic: u32, bytes: &[u8]) -> bool {
        let fill = |body: &mut [u8]| body.copy_from_slice(bytes);
        let is_sent = self.claim(bytes.len()).is_some()
            && self.writer.write(Kind::MESSAGE, topic, bytes.len(), fill);
        self.wake_sleepers();
        is_sent
    }

    pub fn send_gap(&mut self, count: u64) -> bool {
        let is_sent = self.claim(8).is_some() && self.writer.write_gap(count);
        self.wake_sleepers();
        is_sent
    }

    #[inline(always)]
    pub fn wake_sleepers(&mut self) {
        if self.writer.memory().has_sleepers() {
            self.wake_each_sleeper();
        }
    }

    #[cold]
    fn wake_each_sleeper(&mut self) {
        let sleepers = self.writer.memory().take_sleepers();
        // A sleeper may be newer than our copy of the reader table.
        if self.table.has_changed.load(Ordering::Acquire) {
            self.sync_readers();
        }
        sleepers
            .filter_map(|slot| self.known[slot].as_ref()?.upgrade())
            .for_each(|wakeup| wakeup.wake());
    }

    /// Admits and evicts readers to match the reader table.
    #[cold]
    fn sync_readers(&mut self) {
        let readers = lock(&self.table.readers);
        self.table.has_changed.store(false, Ordering::Relaxed);
        for (slot, (known, admitted)) in self.known.iter_mut().zip(&readers.slots).enumerate() {
            match (&*known, admitted) {
                (Some(known), Some(admitted))
                    if known.as_ptr() == Arc::as_ptr(&admitted.wakeup) =>
                {
                    continue;
                }
                (
                    _,
                    Some(Admitted {
                        start: Some(start), ..
                    }),
                ) => self.writer.follow_from(slot, *start),
                (_, Some(admitted)) => {
                    self.writer.admit(slot);
                    admitted.wakeup.wake();
                }
                (_, None) => self.writer.remove_reader(slot),
            }
            if admitted.as_ref().is_some_and(|it| it.may_drop) {
                self.writer.allow_overtaking(slot);
            }
            *known = admitted
                .as_ref()
                .map(|admitted| Arc::downgrade(&admitted.wakeup));
        }
        self.table.oldest.unpin();
    }

    pub fn set_batching(&mut self, on: bool) {
        self.writer.set_batching(on);
        self.wake_sleepers();
    }

    /// Sends what a batch has so far.
    pub fn send_batch(&mut self) {
        self.writer.flush();
        self.wake_sleepers();
    }

    pub fn request_wake(&self, on: bool) -> bool {
        self.writer.request_wake(on)
    }

    /// The ring lives on in its readers, so only those that it has dialled are waited for.
    pub fn close(mut self, cleanly: bool, reactor: &Reactor) -> Result<()> {
        let linger = self.publication.node.address.options.linger;
        let mut outcome = Ok(());
        if !cleanly {
            reactor.wait(
                Wait::Block,
                linger,
                &When(|| self.downstreams.are_reached()),
            );
            outcome = self.downstreams.check_reached(linger);
        }
        let awaits_confirmation = cleanly && outcome.is_ok() && !self.connectors.is_empty();
        lock(&self.table.readers).is_closed = !awaits_confirmation;
        self.sync_readers();
        self.writer.flush();
        if cleanly {
            let memory = self.writer.finish();
            if awaits_confirmation {
                (self.known.iter().flatten().filter_map(Weak::upgrade)).for_each(|it| it.wake());
                outcome = self.downstreams.await_confirmation(linger, |has_moved| {
                    reactor.wait(Wait::Block, linger, &OnRead(&memory, has_moved))
                });
            }
        }
        self.publication.close();
        // The hang-up wakes the readers.
        drop((self.acceptor, self.connectors));
        outcome
    }
}

/// A condition that also changes as a ring is read.
struct OnRead<'a>(&'a Memory, &'a dyn Fn() -> bool);

impl Ready for OnRead<'_> {
    fn is_ready(&self) -> bool {
        self.1()
    }

    fn request_wake(&self, on: bool) -> bool {
        self.0.request_writer_wake(on)
    }
}

#[derive(Clone)]
pub(super) struct PublisherHandler {
    pub publication: Arc<SharedPublication>,
    table: Arc<ReaderTable>,
    memory: Memory,
    files: Arc<Files>,
    idle_pages: Arc<IdlePages>,
    /// How many subscribers it dials.
    dialled: usize,
}

pub(super) struct ReaderSlot {
    slot: usize,
    table: Arc<ReaderTable>,
    presence: ConnectedPeer,
    publication: Arc<SharedPublication>,
    memory: Memory,
    files: Arc<Files>,
}

impl ReaderSlot {
    /// The next message that the reader will read, as of its last report, once it is admitted.
    pub fn next(&self) -> Option<u64> {
        self.memory.reader_sequence(self.slot)
    }

    /// [`ReaderSlot::next`] for another thread, until this is dropped.
    pub fn gauge(&self) -> ProgressGauge {
        let (memory, slot) = (self.memory.clone(), self.slot);
        Box::new(move || memory.reader_sequence(slot))
    }

    pub fn hear(&self, bytes: &[u8]) {
        Control::all_in(bytes).for_each(|control| self.publication.hear(self.slot as u64, control));
    }
}

impl Drop for ReaderSlot {
    fn drop(&mut self) {
        let key = self.slot as u64;
        if self.publication.progress_of(key).is_some() {
            // One that the writer has yet to admit would have started at the next message.
            let next = self.next().unwrap_or(self.publication.head());
            self.publication.hear(key, Control::Progress(next));
        }
        self.publication.remove(key);
        self.table
            .set(&mut lock(&self.table.readers), self.slot, None);
        // If this fails, the slot's next reader replaces the page.
        let _ = self.memory.detach_reader(self.slot, &self.files[1]);
        self.publication.node.wakeup.wake();
    }
}

impl Drop for PublisherHandler {
    /// Subscribers may be reading for a long time yet, and measure their lag against this.
    fn drop(&mut self) {
        self.memory.note_head(self.publication.head());
    }
}

impl PublisherHandler {
    /// Gives a subscriber the ring. Unless it is `owed` messages from some number, its age decides.
    pub fn grant(
        &self,
        connection: &LocalSocket,
        peer: Peer,
        purpose: Purpose,
        files: Vec<OwnedFd>,
        owed: Option<u64>,
    ) -> Result<ReaderSlot, Answer> {
        let mut files = files.into_iter();
        let (
            Purpose::Subscribe {
                id,
                age,
                may_drop,
                from_oldest,
                slot,
                ..
            },
            Some(wakeup),
        ) = (purpose, files.next())
        else {
            return Err(Answer::Absent("this is a publisher".into()));
        };
        let wakeup = Arc::new(ReaderWakeup {
            eventfd: Wakeup::from_peer(wakeup)
                .map_err(|it| failure_answer("use the eventfd", it))?,
            bitmap: (files
                .next()
                .map(|file| ReadyBitmap::open(&file))
                .transpose())
            .map_err(|it| failure_answer("map the ready bitmap", it))?
            .map(|bitmap| (bitmap, slot.into())),
        });
        let (publication, mut readers) = (&self.publication, lock(&self.table.readers));
        if readers.is_closed {
            return Err(Answer::Absent("the publisher is closing".into()));
        }
        let slot = readers.slots.iter().position(Option::is_none).ok_or_else(|| {
            Answer::Refused(format!("the publisher has its limit of {READERS_MAX} subscribers; bridge to a second name"))
        })?;
        let oldest = self.table.pin_oldest(&mut readers);
        let is_owed_all = publication.start(age, None, oldest.position == 0) == Start::First;
        let owed = match owed.or(is_owed_all.then_some(0)) {
            owed if from_oldest => Some(owed_from_oldest(owed, oldest.sequence)),
            owed => owed,
        };
        let start = owed.map(|_| oldest);
        let cursor =
            (self.memory.attach_reader(slot)).map_err(|it| failure_answer("make a cursor", it))?;
        if let Some(start) = start {
            // SAFETY: it is pinned until the writer has read the reader table under this lock.
            unsafe { self.memory.admit_at(slot, start) };
        }
        let answer = Answer::Ring {
            info: publication.info,
            slot: slot as u8,
            owed,
        };
        let [data, control, arena] = self.files.each_ref().map(AsFd::as_fd);
        let files = [
            data,
            control,
            arena,
            publication.node.wakeup.as_fd(),
            cursor.as_fd(),
        ];
        connection
            .send(&publication.node.acceptance(&answer), &files)
            .map_err(|cause| failure_answer("send the ring", cause))?;
        self.table.set(
            &mut readers,
            slot,
            Some(Admitted {
                wakeup,
                start,
                may_drop,
            }),
        );
        drop(readers);
        publication.admit(slot as u64, id, peer.clone(), [0; 2]);
        publication.excuse_if(may_drop, slot as u64);
        let row = publication.node.counters.row();
        Ok(ReaderSlot {
            slot,
            table: Arc::clone(&self.table),
            presence: ConnectedPeer::new(&publication.node, &publication.name(), peer, row),
            publication: Arc::clone(publication),
            memory: self.memory.clone(),
            files: Arc::clone(&self.files),
        })
    }
}

impl AcceptHandler for PublisherHandler {
    const PEER: Role = Role::Subscriber;
    type Accepted = ReaderSlot;

    fn admit(
        &mut self,
        connection: &LocalSocket,
        peer: Peer,
        hello: Hello,
        files: Vec<OwnedFd>,
    ) -> Result<ReaderSlot, Answer> {
        self.grant(connection, peer, hello.purpose, files, None)
    }

    fn hear(
        &mut self,
        reader: &mut ReaderSlot,
        _: &LocalSocket,
        bytes: &[u8],
        _: Vec<OwnedFd>,
    ) -> bool {
        reader.hear(bytes);
        true
    }

    /// Gives back the arena's idle pages.
    fn tick(&mut self) {
        let (now, publication) = (Instant::now(), &self.publication);
        let mut readers = lock(&self.table.readers);
        // A subscriber that is still expected is owed all that is kept, and a relay's newcomers
        // need the summary before the last message.
        let may_shorten = readers.slots.iter().flatten().count() >= self.dialled
            && publication.grace_until().is_none()
            && !publication.info.is_relay;
        if may_shorten && let Some(floor) = self.idle_pages.excess_until(now, publication.head()) {
            readers.floor = floor;
        }
        let kept_from = self.table.oldest.position().max(readers.floor.position);
        let admitted = (0..READERS_MAX).filter(|slot| readers.slots[*slot].is_some());
        self.idle_pages.give_back(now, admitted, kept_from);
    }

    fn sample(&mut self, reader: &mut ReaderSlot) {
        let head = self.publication.head();
        self.memory.note_head(head);
        if let Some(next) = reader.next() {
            reader.presence.sample_lag(next, head);
        }
    }
}
