//! One thread's links in shared memory.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use slab::Slab;
use verbus_mempool::user::Span;

use super::link::LocalLink;
use super::setup::{Ends, Setup};
use crate::config::Address;
use crate::error::{Error, Result};
use crate::link::buffers::{BUFFER_LEN_MAX, Buffers};
use crate::link::{
    FRAME_LEN_MIN, Fabric, FabricContext, Frame, LINK_EVENTS_MAX, LinkEvent, LinkId, LinkRequestId,
    NewLink, ServiceId,
};
use crate::runtime::clock::earlier;

/// This many idle links stay polled. The others are parked, and their peers wake them by socket.
const IDLE_POLLED_MAX: usize = 16;

/// While polled links are busy, one poll in this many looks for the parked ones' input.
const POLLS_PER_ASK: u32 = 16;

/// How often a thread that never sleeps looks for hang-ups.
const ASK_PERIOD: Duration = Duration::from_millis(10);

/// A reader does not fence before it looks for a sleeping writer, so that one looks again.
const SECOND_LOOK: Duration = Duration::from_millis(1);

/// Shorter bodies are packed into frames.
const OFFERED_LEN_MIN: usize = 16 << 10;

const READY_MAX: usize = 64;

pub(crate) struct LocalFabric {
    links: Slab<LocalLink>,
    /// The links that each poll looks at, the most recently woken first.
    polled: VecDeque<usize>,
    parked: usize,
    /// The links that have refused a claim, or have some of a body left to send.
    blocked: Vec<usize>,
    /// What a claim lends. A frame's length is known only once it is filled.
    claimed: Box<[u8]>,
    buffers: Buffers,
    /// Has the links' sockets.
    epoll: OwnedFd,
    must_ask: bool,
    must_set_up: bool,
    was_woken: bool,
    busy_polls: u32,
    next_ask: Instant,
    second_look: Option<Instant>,
    setup: Setup,
    context: FabricContext,
}

impl LocalFabric {
    pub fn new(context: FabricContext) -> Result<Self> {
        let failed = |cause| Error::io("make an epoll instance", cause);
        let epoll = crate::fork::descriptor(|| epoll::create(epoll::CreateFlags::CLOEXEC));
        Ok(Self {
            links: Slab::new(),
            polled: VecDeque::new(),
            parked: 0,
            blocked: Vec::new(),
            claimed: vec![0; BUFFER_LEN_MAX].into(),
            buffers: Buffers::default(),
            epoll: epoll.map_err(|cause| failed(cause.into()))?,
            must_ask: false,
            must_set_up: false,
            was_woken: false,
            busy_polls: 0,
            next_ask: Instant::now(),
            second_look: None,
            setup: Setup::new().map_err(failed)?,
            context,
        })
    }

    #[cold]
    fn set_up(&mut self, events: &mut Vec<LinkEvent>) {
        self.must_set_up = false;
        for (request_id, ends) in self.setup.poll() {
            let up = ends.and_then(|ends| self.adopt(request_id, ends));
            events.push(up.unwrap_or_else(|it| LinkEvent::DialFailed(request_id, Box::new(it))));
        }
    }

    fn adopt(&mut self, request_id: LinkRequestId, ends: Ends) -> Result<LinkEvent> {
        let ((socket, writer, theirs), key) = (ends, self.links.vacant_key());
        let data = epoll::EventData::new_u64(key as u64);
        epoll::add(&self.epoll, &socket, data, epoll::EventFlags::IN)
            .map_err(|cause| Error::io("watch a socket", cause))?;
        let row = self.context.runtime.counters.row();
        // The caller has the names of the network's ends.
        let (local, remote, name) = Default::default();
        (self.links).insert(LocalLink::new(socket, writer, theirs, row.clone()));
        self.polled.reserve(self.links.len());
        self.blocked.reserve(self.links.len());
        self.resume(key);
        let new = NewLink {
            request_id,
            local,
            remote,
            name,
            row,
        };
        Ok(LinkEvent::Up(key as LinkId, Box::new(new)))
    }

    /// Has polls look at a link again.
    #[inline]
    fn resume(&mut self, key: usize) {
        if let Some(link) = self.links.get_mut(key).filter(|it| !it.is_polled) {
            link.is_polled = true;
            self.parked -= usize::from(std::mem::take(&mut link.is_parked));
            self.polled.push_front(key);
        }
    }

    /// Asks the kernel which links have been woken or hung up on, and returns how many.
    fn ask(&mut self) -> usize {
        let mut space = [MaybeUninit::uninit(); READY_MAX];
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()))
        else {
            return 0;
        };
        for key in ready.iter().map(|event| { event.data }.u64() as usize) {
            if !self.links[key].read_socket() {
                let _ = epoll::delete(&self.epoll, &self.links[key].socket);
            }
            self.resume(key);
        }
        (self.must_ask, self.busy_polls) = (ready.len() == READY_MAX, 0);
        ready.len()
    }

    /// Gives each polled link a turn, and returns how many had input.
    #[inline]
    fn receive(&mut self, events: &mut Vec<LinkEvent>) -> usize {
        let (mut work, mut idle) = (0, 0);
        self.polled.retain(|&key| {
            let link = &mut self.links[key];
            if !link.may_receive() {
                link.is_polled = false;
            } else if link.has_input() {
                work += 1;
                if events.len() < LINK_EVENTS_MAX {
                    let received = link.receive(key as LinkId, &mut self.buffers);
                    events.extend(received.unwrap_or_else(|cause| {
                        link.bring_down();
                        Some(LinkEvent::Down(key as LinkId, Box::new(cause)))
                    }));
                }
            } else if idle < IDLE_POLLED_MAX {
                idle += 1;
            } else {
                link.await_input();
                link.is_parked = !link.has_input();
                link.is_polled = !link.is_parked;
                self.parked += usize::from(link.is_parked);
                work += usize::from(link.is_polled);
            }
            link.is_polled
        });
        work
    }

    /// Moves bodies along, and drops from the list the links that have room again.
    fn unblock(&mut self) -> usize {
        let mut work = 0;
        self.blocked.retain(|&key| {
            let link = &mut self.links[key];
            let pieces = if link.can_send() { link.send_body() } else { 0 };
            link.is_blocked = link.can_send() && !link.has_room(link.frame_len_max());
            work += pieces + usize::from(!link.is_blocked);
            link.is_blocked
        });
        work
    }

    #[cold]
    fn block(&mut self, key: usize) {
        let link = &mut self.links[key];
        if link.can_send() && !std::mem::replace(&mut link.is_blocked, true) {
            self.blocked.push(key);
        }
    }

    #[inline]
    fn has_room(&mut self, key: usize, len: usize) -> bool {
        self.links[key].has_room(len) || {
            self.block(key);
            false
        }
    }
}

impl Fabric for LocalFabric {
    fn listen(
        &mut self,
        request_id: LinkRequestId,
        address: &Address,
        _: ServiceId,
    ) -> Result<u16> {
        self.setup.listen(request_id, address).map(|()| 0)
    }

    fn dial(&mut self, request_id: LinkRequestId, address: &Address, _: ServiceId) -> Result<()> {
        self.setup.dial(request_id, address)
    }

    fn cancel(&mut self, request_id: LinkRequestId) {
        self.setup.cancel(request_id);
    }

    fn poll(&mut self, events: &mut Vec<LinkEvent>) -> usize {
        let mut work = if self.must_ask { self.ask() } else { 0 };
        // If both have ended a sleep, the set-up's descriptors end the next one too.
        if std::mem::take(&mut self.was_woken) && work == 0 || self.must_set_up {
            self.set_up(events);
        }
        work += self.receive(events);
        if self.parked > 0 {
            self.busy_polls += 1;
            if (work == 0 || self.busy_polls >= POLLS_PER_ASK) && self.ask() > 0 {
                work += 1 + self.receive(events);
            }
        }
        if !self.blocked.is_empty() {
            work += self.unblock();
        }
        work + events.len()
    }

    fn claim(&mut self, link: LinkId, want: usize) -> Option<&mut [u8]> {
        let len_max = self.links[link as usize].frame_len_max();
        let len = want.clamp(FRAME_LEN_MIN, len_max).next_multiple_of(8);
        (self.has_room(link as usize, len)).then(|| &mut self.claimed[..len])
    }

    fn commit(&mut self, link: LinkId, len: usize) {
        self.links[link as usize].write_frame(&self.claimed[..len]);
    }

    fn flush(&mut self, link: LinkId) {
        self.links[link as usize].wake_reader();
    }

    fn can_offer(&mut self, _: LinkId, body: &Span) -> bool {
        body.len() >= OFFERED_LEN_MIN
    }

    fn offer(&mut self, link: LinkId, record: &[u8], body: &Span) -> bool {
        let key = link as usize;
        if !self.has_room(key, record.len()) {
            return false;
        }
        self.links[key].write_offer(record, body);
        self.links[key].send_body();
        if self.links[key].has_body_to_send() {
            self.block(key);
        }
        true
    }

    fn take_offer(&mut self, link: LinkId, into: Option<Span>) {
        self.links[link as usize].take_offer(into);
        self.resume(link as usize);
    }

    fn release(&mut self, link: LinkId, frame: Frame) {
        self.buffers.give(frame.buffer);
        if let Some(held) = self.links.get_mut(link as usize) {
            held.frames_lent -= 1;
            if !held.is_parked {
                self.resume(link as usize);
            }
        }
    }

    fn is_drained(&mut self, link: LinkId) -> bool {
        !self.links[link as usize].has_body_to_send()
    }

    fn abort(&mut self, link: LinkId) {
        self.links[link as usize].hang_up();
        self.links[link as usize].bring_down();
    }

    fn close(&mut self, link: LinkId) {
        let (key, mut link) = (link as usize, self.links.remove(link as usize));
        // A child that is between fork and exec has a copy, which would keep it open and registered.
        let _ = epoll::delete(&self.epoll, &link.socket);
        link.hang_up();
        self.parked -= usize::from(link.is_parked);
        if link.is_polled {
            self.polled.retain(|other| *other != key);
        }
        if link.is_blocked {
            self.blocked.retain(|other| *other != key);
        }
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        self.must_set_up |= self.setup.is_busy();
        if now >= self.next_ask {
            (self.must_ask, self.next_ask) = (true, now + ASK_PERIOD);
        }
        self.second_look.take_if(|due| *due <= now);
        earlier(self.second_look, self.buffers.tick(now))
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) {
        descriptors.push(self.epoll.as_raw_fd());
        descriptors.extend(self.setup.descriptors());
        (self.polled.iter()).for_each(|key| self.links[*key].await_input());
        let new = (self.blocked.iter()).filter(|key| self.links[**key].await_room());
        if new.count() > 0 {
            self.second_look = Some(Instant::now() + SECOND_LOOK);
        }
    }

    fn woken(&mut self) {
        (self.must_ask, self.was_woken) = (true, true);
    }
}
