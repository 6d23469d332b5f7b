//! The thread that serves history and confirmations.

pub mod answers;
mod filters;
mod read;
mod segments;
mod streams;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use verbus::{Node, Reply, Result, Signal, wait_any};
use verbus_proto::history::wire::{Position, Request, SERVICE};

use self::answers::Answers;
use crate::control::Control;
use crate::store::Store;

/// Beyond this many confirmations that wait, one is answered at once with what is so now.
const HELD_MAX: usize = 16_384;
/// Nor does one wait longer than this, since its client may have gone.
const HOLD_MAX: Duration = Duration::from_secs(60);
/// How often events are taken and deleted segments closed, however busy or idle the server is.
const TICK: Duration = Duration::from_millis(500);

/// A confirmation that waits.
struct Held {
    from: Position,
    until: u64,
    has_digests: bool,
    due: Instant,
    reply: Reply,
}

pub struct Server {
    server: verbus::Server,
    pub node: Node,
    signal: Signal,
    store: Arc<Store>,
    control: Arc<Control>,
    answers: Answers,
    held: Vec<Held>,
    /// No later than the first of those is due.
    due: Instant,
}

impl Server {
    pub fn new(node: Node, store: Arc<Store>, control: Arc<Control>) -> Result<Self> {
        Ok(Self {
            server: node.server(SERVICE)?,
            signal: control.server.get_or_init(|| node.signal()).clone(),
            answers: Answers::new(&store),
            held: Vec::new(),
            due: Instant::now(),
            node,
            store,
            control,
        })
    }

    pub fn run(mut self) -> Result<()> {
        loop {
            let (now, is_raised) = (Instant::now(), self.signal.take());
            let must_stop = self.control.stops_serving.load(SeqCst);
            if is_raised || must_stop || now >= self.due {
                self.due = now + TICK;
                for held in std::mem::take(&mut self.held) {
                    let due = if must_stop { now } else { held.due };
                    self.confirm(Held { due, ..held }, now);
                }
                self.control.has_held.store(!self.held.is_empty(), SeqCst);
                self.answers.segments.close_deleted();
                self.node.poll_events(&*self.store.on_event);
            }
            if must_stop {
                return Ok(());
            }
            if !self.serve_one() {
                self.node.poll_events(&*self.store.on_event);
                self.answers.read_ahead();
                let timeout = self.due.saturating_duration_since(now);
                wait_any(&[&self.server, &self.node, &self.signal], timeout);
            }
        }
    }

    /// A poll for one request moves on to the next client, so each has its turn.
    fn serve_one(&mut self) -> bool {
        let (answers, control, mut held) = (&mut self.answers, &self.control, None);
        let count = self
            .server
            .poll(1, |request, reply| match Request::decode(request.bytes()) {
                Err(cause) => reply.fail(cause.0),
                Ok(Request::Streams { since, at }) => {
                    control.want_flush();
                    answer(reply, answers.streams(since, at));
                }
                Ok(Request::Read { from, patterns }) => {
                    let read = answers.read(&from, &patterns);
                    if let Ok((_, false)) = read {
                        control.want_flush();
                    }
                    answer(reply, read.map(|(bytes, _)| bytes));
                }
                Ok(Request::Last {
                    page,
                    from,
                    patterns,
                }) => {
                    answer(reply, answers.last(page, &from, &patterns));
                }
                Ok(Request::Stored {
                    from,
                    until,
                    wait_ms,
                    has_digests,
                }) => {
                    let due = Instant::now() + Duration::from_millis(wait_ms.into()).min(HOLD_MAX);
                    let due = due.min(reply.deadline());
                    held = Some(Held {
                        from,
                        until,
                        has_digests,
                        due,
                        reply,
                    });
                }
            });
        if let Some(held) = held {
            // First, so that whoever changes the catalogue after the look below raises the signal.
            self.control.has_held.store(true, SeqCst);
            self.confirm(held, Instant::now());
        }
        count > 0
    }

    /// Answers, or holds the request and asks the other threads for what it waits for.
    fn confirm(&mut self, held: Held, now: Instant) {
        let stream = held.from.0;
        // Its skipped numbers would pass for stored.
        if (self.store.catalogue().streams.get(&stream)).is_some_and(|it| it.scope != 0) {
            return answer(held.reply, Ok([]));
        }
        let (stored, written) = self.answers.stored(held.from);
        let is_settled = stored.next >= held.until || stored.gap_end != stored.next;
        let may_wait = now < held.due && self.held.len() < HELD_MAX;
        if !is_settled {
            if written < held.until {
                self.control.want_flush();
            }
            self.control.want_sync();
        }
        if is_settled || !may_wait {
            return match held.has_digests && stored.next != held.from.1 {
                true => answer(held.reply, self.answers.with_digests(held.from, stored)),
                false => answer(held.reply, Ok(stored.encode())),
            };
        }
        self.due = self.due.min(held.due);
        self.held.push(held);
    }
}

/// A reply that is too large reaches the client as an error.
fn answer(reply: Reply, bytes: Result<impl AsRef<[u8]>>) {
    match bytes {
        Ok(bytes) => _ = reply.send(bytes.as_ref()),
        Err(cause) => reply.fail(&cause.to_string()),
    }
}
