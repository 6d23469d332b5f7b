//! One thread's TCP links.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use slab::Slab;
use verbus_mempool::{Buffer, Pool, SizeClass, Unregistered};

use super::link::{FRAME_LEN_MAX, Link};
use super::setup::{self, Connecting, Outcome, Recipient};
use crate::address::Address;
use crate::clock::earlier;
use crate::control::TaskHandle;
use crate::doors::{Listeners, OpenDoor};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Door, Fabric, Frame, LinkId, NewLink, Notice, Surroundings, Ticket};
use crate::mailbox::Mailbox;

/// With this few links, reading each directly saves the call that asks which are ready.
const DIRECT_LINKS_MAX: usize = 1;

const EVENTS_MAX: usize = 256;
const MAILBOX_LEN: usize = 2048;

/// Buffers are added this many at a time, until there are as many as the links ever hold.
const BUFFERS: SizeClass = SizeClass {
    size: FRAME_LEN_MAX as u32,
    count: 8,
};

/// The kernel does not announce acknowledgements, so a draining link is looked at this often.
const DRAIN_PERIOD: Duration = Duration::from_millis(1);

pub(crate) struct Tcp {
    links: Slab<Link>,
    /// Links that can be read now.
    readable: Vec<usize>,
    spare: Vec<Buffer>,
    buffers: usize,
    poll: Poll,
    events: Events,
    /// Readiness must be fetched, even with few links.
    must_ask: bool,
    is_draining: bool,
    next_liveness_check: Option<Instant>,
    /// Links that the liveness check gave up, for the next poll to report.
    silent: Vec<usize>,
    doors: HashMap<Ticket, OpenDoor<Recipient>>,
    dials: HashMap<Ticket, TaskHandle>,
    mailbox: Arc<Mailbox<Outcome>>,
    surroundings: Surroundings,
}

impl Tcp {
    pub fn new(surroundings: Surroundings) -> Result<Self> {
        Ok(Self {
            links: Slab::new(),
            readable: Vec::new(),
            spare: Vec::new(),
            buffers: 0,
            poll: Poll::new().map_err(|cause| Error::io("make an epoll instance", cause))?,
            events: Events::with_capacity(EVENTS_MAX),
            must_ask: false,
            is_draining: false,
            next_liveness_check: None,
            silent: Vec::new(),
            doors: HashMap::new(),
            dials: HashMap::new(),
            mailbox: Mailbox::new(MAILBOX_LEN, Arc::clone(&surroundings.wakeup)),
            surroundings,
        })
    }

    fn recipient(&self, ticket: Ticket, address: &Address) -> Recipient {
        Recipient {
            mailbox: Arc::clone(&self.mailbox),
            ticket,
            liveness: address.options.liveness,
        }
    }

    #[cold]
    fn take_mail(&mut self, notices: &mut Vec<Notice>) {
        for _ in 0..EVENTS_MAX {
            let Some(outcome) = self.mailbox.take() else {
                return;
            };
            let ticket = outcome.ticket;
            let dial = self.dials.remove(&ticket).map(TaskHandle::detach);
            match self.adopt(outcome) {
                Ok(up) => notices.push(up),
                Err(cause) if dial.is_some() => {
                    notices.push(Notice::DialFailed(ticket, Box::new(cause)))
                }
                Err(_) => {}
            }
        }
    }

    fn adopt(
        &mut self,
        Outcome {
            ticket,
            stream,
            liveness,
        }: Outcome,
    ) -> Result<Notice> {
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
        let row = self.surroundings.runtime.counters.row();
        self.links.insert(Link::new(stream, liveness, row.clone()));
        self.readable.reserve(self.links.len());
        self.readable.push(key);
        self.next_liveness_check = Some(Instant::now());
        Ok(Notice::Up(
            key as LinkId,
            Box::new(NewLink {
                ticket,
                local: local.to_string(),
                remote,
                row,
            }),
        ))
    }

    /// Asks the kernel which links are ready, and returns how many can send again.
    fn ask(&mut self) -> usize {
        let _ = self.poll.poll(&mut self.events, Some(Duration::ZERO));
        let (mut unblocked, mut count) = (0, 0);
        for event in &self.events {
            count += 1;
            let Some(link) = self.links.get_mut(event.token().0) else {
                continue;
            };
            if event.is_writable() && std::mem::take(&mut link.is_blocked) {
                link.flush();
                unblocked += 1;
            }
            let was_listed = link.is_readable && link.may_receive();
            link.is_broken |= event.is_error() || event.is_write_closed();
            link.is_readable |= event.is_readable() || event.is_read_closed() || link.is_broken;
            if !was_listed && link.is_readable && link.may_receive() {
                self.readable.push(event.token().0);
            }
        }
        self.must_ask = count == EVENTS_MAX;
        unblocked
    }

    #[cold]
    fn add_buffers(&mut self) -> Result<()> {
        let mut pool =
            Pool::new(&[BUFFERS], &Unregistered).map_err(|e| Error::io("map buffers", e))?;
        self.buffers += BUFFERS.count as usize;
        self.spare.reserve(self.buffers);
        self.spare.extend(std::iter::from_fn(|| pool.take(0)));
        Ok(())
    }

    #[inline]
    fn receive(&mut self, key: usize, notices: &mut Vec<Notice>) {
        let has_buffers = if self.spare.len() < 2 {
            self.add_buffers()
        } else {
            Ok(())
        };
        match has_buffers.and_then(|()| self.links[key].receive(&mut self.spare)) {
            Ok(frame) => notices.extend(frame.map(|frame| Notice::Frame(key as LinkId, frame))),
            Err(cause) => self.bring_down(key, cause, notices),
        }
    }

    #[cold]
    fn bring_down(&mut self, key: usize, cause: Error, notices: &mut Vec<Notice>) {
        if !std::mem::replace(&mut self.links[key].is_down, true) {
            notices.push(Notice::Down(key as LinkId, Box::new(cause)));
        }
    }
}

impl Fabric for Tcp {
    fn listen(&mut self, ticket: Ticket, address: &Address, door: Door) -> Result<u16> {
        let (runtime, recipient) = (&self.surroundings.runtime, self.recipient(ticket, address));
        let listeners = runtime.singleton::<Listeners<Recipient>>();
        let door = listeners.open(address, door, recipient, |doors| {
            setup::listen(&runtime.control, address, doors)
        })?;
        Ok(self.doors.entry(ticket).or_insert(door).port())
    }

    fn dial(&mut self, ticket: Ticket, address: &Address, door: Door) -> Result<()> {
        let task = Connecting::new(address, door, self.recipient(ticket, address));
        self.dials
            .insert(ticket, self.surroundings.runtime.control.spawn(task));
        Ok(())
    }

    fn cancel(&mut self, ticket: Ticket) {
        self.doors.remove(&ticket);
        self.dials.remove(&ticket);
    }

    fn poll(&mut self, notices: &mut Vec<Notice>) -> usize {
        if self.mailbox.has_mail() {
            self.take_mail(notices);
        }
        let mut unblocked = 0;
        if self.must_ask
            || self.links.len() > DIRECT_LINKS_MAX
            || self.links.iter().any(|(_, l)| l.is_blocked)
        {
            unblocked = self.ask();
        } else {
            for (key, link) in self.links.iter_mut().filter(|(_, link)| link.may_receive()) {
                if !std::mem::replace(&mut link.is_readable, true) {
                    self.readable.push(key);
                }
            }
        }
        for index in (0..self.readable.len().min(EVENTS_MAX)).rev() {
            let key = self.readable[index];
            if self.links[key].may_receive() {
                self.receive(key, notices);
            }
            if !self.links[key].is_readable || !self.links[key].may_receive() {
                self.readable.swap_remove(index);
            }
        }
        while let Some(key) = self.silent.pop() {
            let cause = Error::new(ErrorKind::PeerLost, "its host stopped answering");
            self.bring_down(key, cause, notices);
        }
        // A link that is still readable gets no new event, so nobody may sleep on it.
        notices.len() + unblocked + self.readable.len()
    }

    fn claim(&mut self, link: LinkId, want: usize) -> Option<&mut [u8]> {
        self.links[link as usize].claim(want)
    }

    fn commit(&mut self, link: LinkId, len: usize) {
        self.links[link as usize].commit(len);
    }

    fn flush(&mut self, link: LinkId) {
        self.links[link as usize].flush();
    }

    fn release(&mut self, key: LinkId, frame: Frame) {
        self.spare.push(frame.buffer);
        if let Some(link) = self.links.get_mut(key as usize) {
            let was_paused = !link.may_receive();
            link.frames_lent -= 1;
            if was_paused && link.may_receive() && link.is_readable {
                self.readable.push(key as usize);
            }
        }
    }

    fn is_drained(&mut self, link: LinkId) -> bool {
        let is_drained = self.links[link as usize].is_drained();
        self.is_draining |= !is_drained;
        is_drained
    }

    fn close(&mut self, key: LinkId) {
        let link = self.links.remove(key as usize);
        // A child that is between fork and exec has a copy, which would keep it registered.
        let _ = self
            .poll
            .registry()
            .deregister(&mut SourceFd(&link.stream.as_raw_fd()));
        self.spare.extend(link.partial.map(|(buffer, _)| buffer));
        self.readable.retain(|readable| *readable != key as usize);
        self.silent.retain(|silent| *silent != key as usize);
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        if self.next_liveness_check.is_some_and(|due| due <= now) {
            let silent = self
                .links
                .iter()
                .filter(|(_, link)| !link.is_down && link.has_gone_silent());
            self.silent.extend(silent.map(|(key, _)| key));
            self.next_liveness_check = self
                .links
                .iter()
                .map(|(_, link)| now + link.liveness / 4)
                .min();
        }
        if !self.silent.is_empty() {
            return Some(now);
        }
        earlier(
            self.next_liveness_check,
            self.is_draining.then(|| now + DRAIN_PERIOD),
        )
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) {
        descriptors.push(self.poll.as_raw_fd());
        if self.is_draining {
            self.is_draining = self
                .links
                .iter()
                .any(|(_, link)| !link.is_down && !link.is_drained());
            if !self.is_draining {
                // It has just finished, so the caller must look again rather than sleep.
                self.surroundings.wakeup.wake();
            }
        }
    }

    fn woken(&mut self) {
        self.must_ask = true;
    }
}
