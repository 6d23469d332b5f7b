//! The thread that subscribes. It only fills chunks, and hands them to the thread that writes.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant, SystemTime};

use verbus::{
    Checkpoint, Error, ErrorKind, History, Item, Node, OwnedItem, Position, Result, Signal, Start,
    StreamId, Subscriber, wait_any,
};
use verbus_proto::history::wire::{Source, State};
use verbus_recording::{Ending, Message, Place};

use crate::Archive;
use crate::chunker::Chunker;
use crate::control::Control;
use crate::store::{Batch, Store, lock};

const ITEMS_PER_POLL: usize = 1024;
/// How long what was missed is waited for from other archives, while none brings any.
const PEER_TIMEOUT: Duration = Duration::from_secs(3);
/// The longest that a message stays in a chunk that is not full.
const FLUSH_AFTER: Duration = Duration::from_millis(50);
/// The least time between two such chunks that someone waits for, so that they stay worth a write.
const FLUSH_INTERVAL_MIN: Duration = Duration::from_micros(200);
/// While messages trickle in, the thread sleeps for a set time and does not ask to be woken, which
/// would cost the publisher a system call each time. A trickle brings less than this between sleeps,
/// and is over after this long a silence.
const NAP: Duration = Duration::from_micros(100);
const TRICKLE_LEN_MAX: u64 = 32 << 10;
const TRICKLE_SILENCE: Duration = Duration::from_millis(2);
/// With this much waiting for the disk, so does the subscriber.
const QUEUED_LEN_MAX: usize = 4 << 20;
const QUEUED_MAX: usize = 64;
/// At a stop, what has already arrived is still taken: until this long a pause, or this long in all.
const DRAIN_PAUSE: Duration = Duration::from_millis(5);
const DRAIN_MAX: Duration = Duration::from_millis(500);

/// In nanoseconds since 1970.
pub fn wall_time() -> u64 {
    verbus_proto::time::since_1970(SystemTime::now())
}

/// The way to the thread that writes, which sends each batch back once it is in the catalogue.
pub struct Queue {
    filled: Sender<Batch>,
    written: Receiver<Batch>,
    count: usize,
    len: usize,
    spares: Vec<Batch>,
}

impl Queue {
    pub fn new(filled: Sender<Batch>, written: Receiver<Batch>) -> Self {
        Self {
            filled,
            written,
            count: 0,
            len: 0,
            spares: Vec::new(),
        }
    }

    /// Returns false if the writer has gone.
    fn push(&mut self, chunker: &mut Chunker) -> bool {
        loop {
            let is_full = self.count >= QUEUED_MAX || self.len >= QUEUED_LEN_MAX;
            let written = if is_full {
                self.written.recv().ok()
            } else {
                self.written.try_recv().ok()
            };
            match written {
                Some(batch) => {
                    (self.count, self.len) = (self.count - 1, self.len - batch.chunk.len());
                    self.spares.push(batch);
                }
                None if is_full => return false,
                None => break,
            }
        }
        self.spares
            .truncate(QUEUED_LEN_MAX / verbus_recording::CHUNK_LEN);
        let batch = chunker.take(self.spares.pop().unwrap_or_default(), self.count);
        (self.count, self.len) = (self.count + 1, self.len + batch.chunk.len());
        self.filled.send(batch).is_ok()
    }
}

pub struct Recorder {
    subscriber: Subscriber,
    pub node: Node,
    signal: Signal,
    chunker: Chunker,
    queue: Queue,
    store: Arc<Store>,
    control: Arc<Control>,
    until_end: bool,
}

impl Recorder {
    pub fn new(
        node: Node,
        settings: &Archive,
        store: Arc<Store>,
        control: Arc<Control>,
        queue: Queue,
    ) -> Result<Self> {
        let start = Start::Checkpoint(checkpoint(&store));
        let history = History::new(&settings.peers, start)
            .optional()
            .timeout(PEER_TIMEOUT);
        let subscriber = node.subscriber_with([">"], &history)?;
        let (address, silent) = (node.address(), subscriber.silent_places());
        *lock(&store.source) = Source { address, silent };
        Ok(Self {
            subscriber,
            signal: control.recorder.get_or_init(|| node.signal()).clone(),
            chunker: Chunker::new(&store),
            until_end: settings.until_end,
            node,
            queue,
            store,
            control,
        })
    }

    /// Records until it is stopped or done, and then fails if a stream that should have ended has not.
    pub fn run(mut self) -> Result<()> {
        let (mut flushed, mut first_added) = (Instant::now(), None);
        let (mut stops_at, mut heard, mut slept_at) = (None, flushed, 0);
        let is_done = loop {
            self.signal.take();
            let count = self.poll();
            let now = Instant::now();
            if self.control.stops_recording.load(SeqCst) {
                let is_late = now >= *stops_at.get_or_insert(now + DRAIN_MAX);
                if is_late || (count == 0 && !self.subscriber.wait(DRAIN_PAUSE)) {
                    break false;
                }
            }
            let mut due = None;
            if !self.chunker.is_empty() {
                due = Some(match self.control.wants_flush.load(SeqCst) {
                    true => flushed + FLUSH_INTERVAL_MIN,
                    false => *first_added.get_or_insert(now) + FLUSH_AFTER,
                });
            }
            if self.chunker.is_full() || due.is_some_and(|due| due <= now) {
                if !self.flush() {
                    return Ok(());
                }
                (flushed, first_added, due) = (now, None, None);
                self.node.poll_events(&*self.store.on_event);
            }
            if self.until_end && self.subscriber.is_done() {
                break true;
            }
            if count > 0 {
                heard = now;
            } else if stops_at.is_none() {
                self.node.poll_events(&*self.store.on_event);
                let timeout = due.map_or(Duration::MAX, |due| due - now);
                let received = self.chunker.totals.bytes + 64 * self.chunker.totals.messages;
                let since_sleep = received - std::mem::replace(&mut slept_at, received);
                let is_trickle = since_sleep < TRICKLE_LEN_MAX && now - heard < TRICKLE_SILENCE;
                let is_next_awaited = due.is_none() && self.control.wants_flush.load(SeqCst);
                if is_trickle && !is_next_awaited {
                    std::thread::sleep(NAP.min(timeout));
                } else {
                    wait_any(&[&self.subscriber, &self.node, &self.signal], timeout);
                }
            }
        };
        self.node.poll_events(&*self.store.on_event);
        if !self.chunker.is_empty() {
            self.flush();
        }
        if is_done && !self.subscriber.is_complete() {
            let message =
                "a publisher was lost before the end of its stream, or a mirror was ignored";
            return Err(Error::new(ErrorKind::PeerLost, message).at(self.node.address()));
        }
        Ok(())
    }

    fn flush(&mut self) -> bool {
        self.control.wants_flush.store(false, SeqCst);
        if let silent @ 1.. = &mut lock(&self.store.source).silent {
            *silent &= self.subscriber.silent_places();
        }
        self.queue.push(&mut self.chunker)
    }

    fn poll(&mut self) -> usize {
        let (chunker, mut unusual) = (&mut self.chunker, None);
        let mut has_time = false;
        let count = self.subscriber.poll_while(ITEMS_PER_POLL, |item| {
            if !std::mem::replace(&mut has_time, true) {
                chunker.set_time(wall_time());
            }
            match item {
                Item::Message(it) if chunker.try_message(&message_of(it, 0)) => !chunker.is_full(),
                // The subscriber can be asked for the stream's scope only once the poll is over.
                item => {
                    unusual = Some(OwnedItem::from(item));
                    false
                }
            }
        });
        if let Some(item) = unusual {
            self.add_unusual(item);
        }
        if count > 0 {
            let totals = self.chunker.totals;
            self.control.messages.store(totals.messages, Relaxed);
            self.control.bytes.store(totals.bytes, Relaxed);
            self.control.lost.store(totals.lost, Relaxed);
        }
        count
    }

    #[cold]
    fn add_unusual(&mut self, item: OwnedItem) {
        let (chunker, scope) = (&mut self.chunker, |stream| self.subscriber.scope(stream));
        match item {
            OwnedItem::Message(it) => {
                chunker.message(&message_of(it.as_message(), scope(it.position().stream)))
            }
            OwnedItem::Gap(gap) => {
                let (stream, sequence, scope) = (gap.stream.get(), gap.first, scope(gap.stream));
                chunker.gap(
                    Place {
                        stream,
                        sequence,
                        scope,
                    },
                    gap.count,
                );
            }
            OwnedItem::End(id) => chunker.ending(id.get(), scope(id), Ending::End),
            OwnedItem::Interrupted(id) => chunker.ending(id.get(), scope(id), Ending::Interrupted),
            _ => {}
        }
    }
}

#[inline(always)]
fn message_of(message: verbus::Message<'_>, scope: u64) -> Message<'_> {
    let (stream, sequence) = (message.stream().get(), message.sequence());
    Message {
        place: Place {
            stream,
            sequence,
            scope,
        },
        topic: message.topic(),
        schema: message.schema_id(),
        time: 0,
        stamp: message.sent_at_ns(),
        bytes: message.bytes(),
    }
}

/// Just after what is stored.
fn checkpoint(store: &Store) -> Checkpoint {
    let catalogue = store.catalogue();
    let streams = catalogue
        .changed_since(0)
        .filter_map(|(id, it)| Some((StreamId::new(id)?, it)));
    streams.fold(Checkpoint::new(), |checkpoint, (stream, it)| {
        let next = Position {
            stream,
            sequence: it.next,
        };
        match it.state {
            State::Open => checkpoint.at(next),
            State::Interrupted => checkpoint.interrupted(next),
            State::Ended => checkpoint.ended(next),
        }
    })
}
