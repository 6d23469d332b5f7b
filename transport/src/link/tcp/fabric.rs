//! One thread's TCP links.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use slab::Slab;
use verbus_mempool::Buffer;
use verbus_mempool::user::Span;
use verbus_proto::memory::OutOfMemory;

use super::key_queue::KeyQueue;
use super::link::{FRAME_LEN_MAX, TcpLink};
use super::receive::FRAMES_LENT_MAX;
use super::setup::{self, ConnectTask, NewSocket, Recipient};
use crate::config::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::link::buffers::Buffers;
use crate::link::coalescing::{Coalescer, LinkBurst};
use crate::link::{
    Fabric, FabricContext, Frame, LINK_EVENTS_MAX, LinkEvent, LinkId, LinkRequestId, NewLink,
    ServiceId,
};
use crate::listen::ports::{ListenGuard, Listeners};
use crate::runtime::clock::earlier;
use crate::runtime::control::TaskHandle;
use crate::runtime::mailbox::Mailbox;

/// With this few links, reading each directly saves the call that asks which are ready.
const BLIND_READ_LINKS_MAX: usize = 1;
/// Unless there once were many, and it would have to be searched for.
const BLIND_READ_SLOTS_MAX: usize = 64;

/// What is coalesced in a burst stays under a frame, so that it leaves in one call.
const COALESCED_LEN_MAX: usize = FRAME_LEN_MAX * 3 / 4;

const READY_MAX: usize = 256;
const MAILBOX_LEN: usize = 2048;

/// The kernel does not announce acknowledgements, so a draining link is looked at this often.
const DRAIN_PERIOD: Duration = Duration::from_millis(1);

pub(crate) struct TcpFabric {
    links: Slab<TcpLink>,
    /// Links that can be read now, in turn.
    readable: KeyQueue,
    buffers: Buffers,
    /// What a link without a buffer is lent for a claim. It keeps it only if it commits.
    claimed: Option<Buffer>,
    poll: Poll,
    readiness: Events,
    /// Readiness must be fetched, even with few links.
    must_ask: bool,
    /// The link that brought the last frame, and whether it brought the one before too.
    last_heard: Option<usize>,
    is_heard_alone: bool,
    /// The last poll read that link, and no other.
    has_skipped: bool,
    /// Links that the caller is waiting to see drained.
    draining: KeyQueue,
    /// Links that have sent since they were last seen drained. The kernel watches over the others.
    unacknowledged: KeyQueue,
    /// The shortest `liveness` of any link since there were none.
    liveness_min: Duration,
    next_liveness_check: Option<Instant>,
    /// Links that have been given up, for the next poll to report.
    failed: Vec<(usize, Error)>,
    services: HashMap<LinkRequestId, ListenGuard<Recipient>>,
    dials: HashMap<LinkRequestId, TaskHandle>,
    /// How the links of each listen and dial start out.
    bursts: HashMap<LinkRequestId, LinkBurst>,
    coalescer: Coalescer,
    mailbox: Arc<Mailbox<NewSocket>>,
    context: FabricContext,
}

impl TcpFabric {
    pub fn new(context: FabricContext) -> Result<Self> {
        Ok(Self {
            links: Slab::new(),
            readable: KeyQueue::default(),
            buffers: Buffers::default(),
            claimed: None,
            poll: Poll::new().map_err(|cause| Error::io("make an epoll instance", cause))?,
            readiness: Events::with_capacity(READY_MAX),
            must_ask: false,
            last_heard: None,
            is_heard_alone: false,
            has_skipped: false,
            draining: KeyQueue::default(),
            unacknowledged: KeyQueue::default(),
            liveness_min: Duration::MAX,
            next_liveness_check: None,
            failed: Vec::new(),
            services: HashMap::new(),
            dials: HashMap::new(),
            bursts: HashMap::new(),
            coalescer: Coalescer::new(Arc::clone(&context.wakeup)),
            mailbox: Mailbox::new(MAILBOX_LEN, Arc::clone(&context.wakeup)),
            context,
        })
    }

    fn recipient(&mut self, request_id: LinkRequestId, address: &Address) -> Recipient {
        let burst = LinkBurst::new(&address.options, COALESCED_LEN_MAX);
        self.bursts.insert(request_id, burst);
        Recipient {
            mailbox: Arc::clone(&self.mailbox),
            request_id,
            liveness: address.options.liveness,
        }
    }

    #[cold]
    fn take_mail(&mut self, events: &mut Vec<LinkEvent>) {
        for _ in 0..READY_MAX {
            let Some(outcome) = self.mailbox.take() else {
                return;
            };
            let request_id = outcome.request_id;
            let dial = self.dials.remove(&request_id).map(TaskHandle::detach);
            match self.adopt(outcome) {
                Ok(up) => events.push(up),
                Err(cause) if dial.is_some() => {
                    events.push(LinkEvent::DialFailed(request_id, Box::new(cause)))
                }
                Err(cause) => events.push(LinkEvent::Warning(request_id, Box::new(cause))),
            }
        }
    }

    fn adopt(
        &mut self,
        NewSocket {
            request_id,
            stream,
            liveness,
        }: NewSocket,
    ) -> Result<LinkEvent> {
        let (stream, key) = (stream?, self.links.vacant_key());
        let both_ways = Interest::READABLE | Interest::WRITABLE;
        let registered = self.poll.registry().register(
            &mut SourceFd(&stream.as_raw_fd()),
            Token(key),
            both_ways,
        );
        let local = registered
            .and_then(|()| stream.local_addr())
            .map_err(|e| Error::io("watch a socket", e))?;
        // A peer that has reset the connection has no address, but may have left its reason.
        let remote = stream
            .peer_addr()
            .map_or_else(|_| "(gone)".into(), |peer| peer.to_string());
        let row = self.context.runtime.counters.row();
        let burst = self.bursts.get(&request_id).cloned().unwrap_or_default();
        let mut link = TcpLink::new(stream, liveness, burst, row.clone());
        link.incoming.is_readable = true;
        if self.links.is_empty() || liveness < self.liveness_min {
            (self.liveness_min, self.next_liveness_check) = (liveness, None);
        }
        self.links.insert(link);
        for queue in [
            &mut self.readable,
            &mut self.draining,
            &mut self.unacknowledged,
        ] {
            queue.reserve(key);
        }
        self.readable.push(key);
        Ok(LinkEvent::Up(
            key as LinkId,
            Box::new(NewLink {
                name: None,
                request_id,
                local: local.to_string(),
                remote,
                row,
            }),
        ))
    }

    /// Asks the kernel which links are ready, and returns how many can send again.
    fn ask(&mut self) -> usize {
        if self
            .poll
            .poll(&mut self.readiness, Some(Duration::ZERO))
            .is_err()
        {
            return self.try_all();
        }
        let (mut unblocked, mut count) = (0, 0);
        for event in &self.readiness {
            count += 1;
            let Some(link) = self.links.get_mut(event.token().0) else {
                continue;
            };
            if event.is_writable() && std::mem::take(&mut link.outgoing.is_blocked) {
                link.flush(&mut self.buffers);
                unblocked += 1;
            }
            let incoming = &mut link.incoming;
            incoming.has_ended |=
                event.is_error() || event.is_write_closed() || event.is_read_closed();
            incoming.is_readable |= event.is_readable() || incoming.has_ended;
            queue_if_readable(&mut self.readable, event.token().0, link);
        }
        self.must_ask = count == READY_MAX;
        unblocked
    }

    /// Does as `ask` when the kernel will not say, by trying every link.
    #[cold]
    fn try_all(&mut self) -> usize {
        let mut unblocked = 0;
        for (key, link) in &mut self.links {
            if std::mem::take(&mut link.outgoing.is_blocked) {
                link.flush(&mut self.buffers);
                unblocked += usize::from(!link.outgoing.is_blocked);
            }
            link.incoming.is_readable = true;
            queue_if_readable(&mut self.readable, key, link);
        }
        unblocked
    }

    #[inline]
    fn receive(&mut self, key: usize, events: &mut Vec<LinkEvent>) {
        let (link, before) = (&mut self.links[key], events.len());
        match link.receive(key as LinkId, &mut self.buffers, events) {
            Ok(()) if events.len() == before => {}
            Ok(()) => self.is_heard_alone = self.last_heard.replace(key) == Some(key),
            Err(cause) => self.bring_down(key, cause, events),
        }
    }

    /// Reads the link that has been the only one to bring frames, without asking first whether
    /// it is ready. Returns whether it had one. The other links then wait, but only for one poll.
    #[inline]
    fn receive_first(&mut self, events: &mut Vec<LinkEvent>) -> bool {
        let (before, may_skip) = (events.len(), !std::mem::take(&mut self.has_skipped));
        if let Some(key) = self.last_heard
            && self.is_heard_alone
            && may_skip
            && self.links[key].may_receive()
        {
            self.links[key].incoming.is_readable = true;
            self.receive(key, events);
            queue_if_readable(&mut self.readable, key, &self.links[key]);
            self.has_skipped = events.len() > before;
        }
        self.has_skipped
    }

    #[cold]
    fn bring_down(&mut self, key: usize, cause: Error, events: &mut Vec<LinkEvent>) {
        if !self.links[key].is_down {
            self.links[key].stop(&mut self.buffers);
            events.push(LinkEvent::Down(key as LinkId, Box::new(cause)));
        }
    }

    /// The space for the link's next frame, unless it is backed up.
    #[inline]
    fn room(&mut self, key: usize, want: usize) -> Option<&mut [u8]> {
        let link = &mut self.links[key];
        if link.outgoing.is_blocked {
            self.coalescer.refused(&link.burst);
        }
        if !link.make_room(want, &mut self.buffers) {
            return None;
        }
        link.outgoing.room().or_else(|| {
            if self.claimed.is_none() {
                self.claimed = self.buffers.take(FRAME_LEN_MAX);
            }
            if self.claimed.is_none() && self.failed.iter().all(|(other, _)| *other != key) {
                self.failed.push((key, OutOfMemory(FRAME_LEN_MAX).into()));
            }
            self.claimed.as_deref_mut()
        })
    }

    #[cold]
    fn check_liveness(&mut self) {
        self.unacknowledged.retain(|key| {
            let link = self.links.get(key);
            let link = link.filter(|link| !link.is_down && !link.is_drained());
            if link.is_some_and(TcpLink::has_gone_silent) {
                let cause = Error::new(ErrorKind::PeerLost, "its host stopped answering");
                self.failed.push((key, cause));
            }
            link.is_some()
        });
    }
}

#[inline]
fn queue_if_readable(readable: &mut KeyQueue, key: usize, link: &TcpLink) {
    if link.must_receive() {
        readable.push(key);
    }
}

impl Fabric for TcpFabric {
    fn listen(
        &mut self,
        request_id: LinkRequestId,
        address: &Address,
        service_id: ServiceId,
    ) -> Result<u16> {
        let (recipient, runtime) = (self.recipient(request_id, address), &self.context.runtime);
        let listeners = runtime.singleton::<Listeners<Recipient>>();
        let service_id = listeners.open(address, service_id, recipient, |services| {
            setup::listen(&runtime.control, address, services)
        });
        let service_id = service_id.inspect_err(|_| _ = self.bursts.remove(&request_id))?;
        Ok(self.services.entry(request_id).or_insert(service_id).port())
    }

    fn dial(
        &mut self,
        request_id: LinkRequestId,
        address: &Address,
        service_id: ServiceId,
    ) -> Result<()> {
        let task = ConnectTask::new(address, service_id, self.recipient(request_id, address));
        self.dials
            .insert(request_id, self.context.runtime.control.spawn(task));
        Ok(())
    }

    fn cancel(&mut self, request_id: LinkRequestId) {
        self.services.remove(&request_id);
        self.dials.remove(&request_id);
        self.bursts.remove(&request_id);
    }

    fn poll(&mut self, events: &mut Vec<LinkEvent>) -> usize {
        if self.mailbox.has_mail() {
            self.take_mail(events);
        }
        while let Some((key, cause)) = self.failed.pop() {
            self.bring_down(key, cause, events);
        }
        self.coalescer.polled();
        let mut unblocked = 0;
        if self.must_ask
            || self.links.len() > BLIND_READ_LINKS_MAX
            || self.links.capacity() > BLIND_READ_SLOTS_MAX && !self.links.is_empty()
            || self.links.iter().any(|(_, l)| l.outgoing.is_blocked)
        {
            if self.receive_first(events) {
                return events.len();
            }
            unblocked = self.ask();
        } else {
            for (key, link) in &mut self.links {
                link.incoming.is_readable = true;
                queue_if_readable(&mut self.readable, key, link);
            }
        }
        for _ in 0..self.readable.len().min(READY_MAX) {
            if events.len() + FRAMES_LENT_MAX as usize >= LINK_EVENTS_MAX {
                break;
            }
            let key = self.readable.pop().expect("just counted");
            if self.links.get(key).is_some_and(TcpLink::may_receive) {
                self.receive(key, events);
                queue_if_readable(&mut self.readable, key, &self.links[key]);
            }
        }
        // A link that is still readable gets no new event, so nobody may sleep on it.
        events.len() + unblocked + self.readable.len()
    }

    fn claim(&mut self, link: LinkId, want: usize) -> Option<&mut [u8]> {
        let key = link as usize;
        if self.coalescer.defers(&mut self.links[key].burst, want) {
            return None;
        }
        self.room(key, want)
    }

    fn can_offer(&mut self, _: LinkId, body: &Span) -> bool {
        body.len() >= COALESCED_LEN_MAX
    }

    fn offer(&mut self, link: LinkId, record: &[u8], body: &Span) -> bool {
        let key = link as usize;
        // It is too long to wait, and ends the wait of what is queued before it.
        (self.coalescer).defers(&mut self.links[key].burst, usize::MAX);
        let Some(room) = self.room(key, record.len()) else {
            return false;
        };
        room[..record.len()].copy_from_slice(record);
        self.commit(link, record.len());
        self.links[key].commit_body(body);
        true
    }

    fn take_offer(&mut self, key: LinkId, into: Option<Span>) {
        if let Some(link) = self.links.get_mut(key as usize) {
            link.incoming.take_offer(into);
            queue_if_readable(&mut self.readable, key as usize, link);
        }
    }

    fn is_coalescing(&self, link: LinkId) -> bool {
        self.coalescer
            .is_coalescing(&self.links[link as usize].burst)
    }

    fn commit(&mut self, link: LinkId, len: usize) {
        self.links[link as usize].commit(len, &mut self.claimed);
        self.unacknowledged.push(link as usize);
    }

    fn flush(&mut self, link: LinkId) {
        let link = &mut self.links[link as usize];
        let start = self.coalescer.start(&link.burst);
        link.flush(&mut self.buffers);
        self.coalescer.flushed(&mut link.burst, start);
        if link.outgoing.is_blocked {
            self.coalescer.left_queued();
        }
    }

    fn left_queued(&mut self) {
        self.coalescer.left_queued();
    }

    fn release(&mut self, key: LinkId, frame: Frame) {
        self.buffers.give(frame.buffer);
        if let Some(link) = self.links.get_mut(key as usize) {
            link.incoming.frames_lent -= 1;
            queue_if_readable(&mut self.readable, key as usize, link);
        }
    }

    fn is_drained(&mut self, key: LinkId) -> bool {
        let is_drained = self.links[key as usize].is_drained();
        if !is_drained {
            self.draining.push(key as usize);
        }
        is_drained
    }

    fn close(&mut self, key: LinkId) {
        let mut link = self.links.remove(key as usize);
        // Unread bytes would turn the close into a reset.
        let _ = link.discard_peeked();
        self.last_heard.take_if(|last| *last == key as usize);
        // A child that is between fork and exec has a copy, which would keep it registered.
        let _ = self
            .poll
            .registry()
            .deregister(&mut SourceFd(&link.stream.as_raw_fd()));
        link.stop(&mut self.buffers);
        self.failed.retain(|(other, _)| *other != key as usize);
    }

    fn unsent_body(&self, link: LinkId) -> Option<&Span> {
        self.links[link as usize].outgoing.body.as_ref()
    }

    fn abort(&mut self, key: LinkId) {
        let link = &mut self.links[key as usize];
        link.incoming.abandon(&mut self.buffers);
        link.outgoing.abandon(&mut self.buffers);
        let _ = link.stream.shutdown(std::net::Shutdown::Both);
        let cause = Error::new(ErrorKind::PeerLost, "the connection was aborted");
        self.failed.push((key as usize, cause));
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        if self
            .next_liveness_check
            .take_if(|due| *due <= now)
            .is_some()
        {
            self.check_liveness();
        }
        if self.next_liveness_check.is_none() && !self.unacknowledged.is_empty() {
            self.next_liveness_check = Some(now + self.liveness_min / 4);
        }
        if !self.failed.is_empty() {
            return Some(now);
        }
        let drain_check = (!self.draining.is_empty()).then(|| now + DRAIN_PERIOD);
        earlier(
            earlier(self.next_liveness_check, drain_check),
            self.buffers.tick(now),
        )
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) {
        descriptors.push(self.poll.as_raw_fd());
        self.coalescer.end();
        let draining_before = self.draining.len();
        let is_draining = |link: &TcpLink| !link.is_down && !link.is_drained();
        (self.draining).retain(|key| self.links.get(key).is_some_and(is_draining));
        if self.draining.len() < draining_before {
            // One has just finished, so the caller must look again rather than sleep.
            self.context.wakeup.wake();
        }
    }

    fn woken(&mut self) {
        self.must_ask = true;
    }
}
