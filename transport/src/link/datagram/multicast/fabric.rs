//! One thread's publishers and subscribers in groups.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;
use verbus_proto::retransmit::QUIET_MAX;
use verbus_proto::retransmit::group::Progress;
use verbus_proto::time::{NEVER, Nanos};
use verbus_proto::wire::SessionInfo;

use super::paths::Paths;
use super::publisher::GroupPublisher;
use super::readiness::Readiness;
use super::subscriber::GroupSubscriber;
use crate::config::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::link::buffers::Buffers;
use crate::link::coalescing::Coalescer;
use crate::link::datagram::support::Clock;
use crate::link::datagram::{GroupRole, Multicast};
use crate::link::{
    Fabric, FabricContext, Frame, GroupFabric, LinkEvent, LinkId, LinkRequestId, NewLink, ServiceId,
};

/// Where port 0 picks from. A group's port is never bound by its publisher, so none is taken.
const DYNAMIC_PORTS: std::ops::RangeInclusive<u16> = 61_000..=65_535;

/// The most endpoints whose sockets are all tried in each poll, which is quicker than asking epoll.
const TRIED_MAX: usize = 4;
/// The ports' timers run at least this often. It is in step with the protocol's quiet timers.
const TICK_INTERVAL: Nanos = 3 * QUIET_MAX;

/// Which part of the fabric a link belongs to.
#[derive(Debug, Clone, Copy)]
pub(super) enum LinkOwner {
    Publisher(usize),
    /// A subscriber, and its number for the stream.
    Subscriber(usize, usize),
}

/// The [`Fabric`] that makes ordered links, with exact gaps, of lossy groups.
pub struct MulticastFabric<P> {
    pub(super) publishers: Slab<GroupPublisher<P>>,
    pub(super) subscribers: Slab<GroupSubscriber<P>>,
    pub(super) links: Slab<LinkOwner>,
    pub(super) buffers: Buffers,
    pub(super) coalescer: Coalescer,
    /// While there are many endpoints.
    readiness: Option<Readiness>,
    pub(super) clock: Clock,
    pub(super) context: FabricContext,
}

impl<P: Multicast> MulticastFabric<P> {
    /// Makes the fabric of one thread.
    pub fn new(context: FabricContext) -> Self {
        Self {
            publishers: Slab::new(),
            subscribers: Slab::new(),
            links: Slab::new(),
            buffers: Buffers::default(),
            coalescer: Coalescer::new(Arc::clone(&context.wakeup)),
            readiness: None,
            clock: Clock::start(),
            context,
        }
    }

    #[inline]
    fn publisher(&mut self, link: LinkId) -> Option<&mut GroupPublisher<P>> {
        match self.links[link as usize] {
            LinkOwner::Publisher(key) => Some(&mut self.publishers[key]),
            LinkOwner::Subscriber(..) => None,
        }
    }

    /// Every endpoint's ports, with its token for epoll.
    fn each_paths(&mut self) -> impl Iterator<Item = (usize, &mut Paths<P>)> {
        let publishers = self.publishers.iter_mut();
        let subscribers = self.subscribers.iter_mut();
        (publishers.map(|(key, it)| (2 * key, &mut it.paths)))
            .chain(subscribers.map(|(key, it)| (2 * key + 1, &mut it.paths)))
    }

    /// Has epoll watch every endpoint's sockets if there are many, and none otherwise.
    fn update_readiness(&mut self) {
        if self.publishers.len() + self.subscribers.len() <= TRIED_MAX {
            return self.stop_watching();
        }
        let mut readiness = self.readiness.take();
        for (token, paths) in self.each_paths().filter(|(_, it)| it.is_unwatched()) {
            readiness = readiness.or_else(Readiness::new);
            paths.watch(readiness.as_ref(), token);
        }
        self.readiness = readiness;
    }

    fn stop_watching(&mut self) {
        if self.readiness.take().is_some() {
            (self.each_paths()).for_each(|(token, paths)| paths.watch(None, token));
        }
    }

    #[inline]
    fn poll_readiness(&mut self) {
        let Some(readiness) = &self.readiness else {
            return;
        };
        let has_answered = readiness.poll(|token| {
            let paths = match token % 2 {
                0 => self.publishers.get_mut(token / 2).map(|it| &mut it.paths),
                _ => self.subscribers.get_mut(token / 2).map(|it| &mut it.paths),
            };
            paths.into_iter().for_each(Paths::mark_readable);
        });
        if !has_answered {
            self.stop_watching();
        }
    }

    pub(super) fn join(
        &self,
        request_id: LinkRequestId,
        address: &Address,
        service_id: ServiceId,
        role: GroupRole,
    ) -> Result<Paths<P>> {
        if service_id != ServiceId::Stream {
            let message = "a group carries only published messages; for requests use rdma://, tcp:// or udp:// with a host's address";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Paths::join(&self.context, request_id, address, role)
    }
}

impl<P: Multicast> Fabric for MulticastFabric<P> {
    fn listen(
        &mut self,
        request_id: LinkRequestId,
        address: &Address,
        service_id: ServiceId,
    ) -> Result<u16> {
        let port = Some(address.socket.port()).filter(|port| *port != 0);
        let address = address.with_port(port.unwrap_or_else(|| fastrand::u16(DYNAMIC_PORTS)));
        let paths = self.join(request_id, &address, service_id, GroupRole::Sender)?;
        self.publishers
            .insert(GroupPublisher::new(paths, self.clock));
        Ok(address.socket.port())
    }

    fn dial(
        &mut self,
        request_id: LinkRequestId,
        address: &Address,
        service_id: ServiceId,
    ) -> Result<()> {
        let paths = self.join(request_id, address, service_id, GroupRole::Receiver)?;
        let key = self.subscribers.vacant_key();
        self.subscribers
            .insert(GroupSubscriber::new(key, paths, self.clock));
        Ok(())
    }

    fn cancel(&mut self, request_id: LinkRequestId) {
        self.publishers
            .retain(|_, it| it.paths.request_id != request_id || it.link().is_some());
        self.subscribers
            .retain(|_, it| it.paths.request_id != request_id || it.cancel(&mut self.buffers));
    }

    fn poll(&mut self, events: &mut Vec<LinkEvent>) -> usize {
        let (mut work, events_before) = (0, events.len());
        self.coalescer.polled();
        self.poll_readiness();
        for (_, publisher) in &mut self.publishers {
            work += publisher.poll(events);
        }
        for (_, subscriber) in &mut self.subscribers {
            work += subscriber.poll(&mut self.links, &mut self.buffers, events);
        }
        work + (events.len() - events_before)
    }

    fn claim(&mut self, link: LinkId, want: usize) -> Option<&mut [u8]> {
        match self.links[link as usize] {
            LinkOwner::Publisher(key) => self.publishers[key].claim(&mut self.coalescer, want),
            LinkOwner::Subscriber(..) => None,
        }
    }

    fn is_coalescing(&self, link: LinkId) -> bool {
        matches!(self.links[link as usize], LinkOwner::Publisher(key) if self.coalescer.is_coalescing(&self.publishers[key].burst))
    }

    fn commit(&mut self, link: LinkId, len: usize) {
        if let Some(publisher) = self.publisher(link) {
            publisher.commit(len);
        }
    }

    fn flush(&mut self, link: LinkId) {
        if let LinkOwner::Publisher(key) = self.links[link as usize] {
            self.publishers[key].flush(&mut self.coalescer);
        }
    }

    fn left_queued(&mut self) {
        self.coalescer.left_queued();
    }

    fn release(&mut self, link: LinkId, frame: Frame) {
        self.buffers.give(frame.buffer);
        if let Some(LinkOwner::Subscriber(key, stream)) = self.links.get(link as usize) {
            self.subscribers[*key].release(*stream);
        }
    }

    fn is_drained(&mut self, link: LinkId) -> bool {
        self.publisher(link).is_none_or(GroupPublisher::is_drained)
    }

    fn close(&mut self, link: LinkId) {
        match self.links.remove(link as usize) {
            LinkOwner::Publisher(key) => self.publishers.remove(key).close(),
            LinkOwner::Subscriber(key, stream) => {
                if !self.subscribers[key].close(stream, &mut self.buffers) {
                    self.subscribers.remove(key);
                }
            }
        }
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        self.update_readiness();
        let clock = self.clock;
        let time = clock.at(now);
        let step = time - time % TICK_INTERVAL + TICK_INTERVAL;
        let trim_at = self.buffers.tick(now);
        let due = self.each_paths().map(|(_, it)| it.tick(clock, now, time));
        clock.earliest(due.min().map_or(NEVER, |due| due.min(step)), trim_at)
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) {
        self.coalescer.end();
        self.update_readiness();
        descriptors.extend(self.readiness.as_ref().map(Readiness::descriptor));
        self.each_paths().for_each(|(_, it)| it.arm(descriptors));
    }

    fn woken(&mut self) {
        self.each_paths().for_each(|(_, it)| it.woken());
    }

    fn as_group(&mut self) -> Option<&mut dyn GroupFabric> {
        Some(self)
    }
}

impl<P: Multicast> GroupFabric for MulticastFabric<P> {
    fn broadcast(&mut self, request_id: LinkRequestId, info: SessionInfo) -> (LinkId, NewLink) {
        let listening = self
            .publishers
            .iter_mut()
            .find(|(_, it)| it.paths.request_id == request_id);
        let (key, publisher) = listening.expect("the request is a listen's");
        let link = self.links.insert(LinkOwner::Publisher(key)) as LinkId;
        (link, publisher.begin(link, info))
    }

    fn end_grace(&mut self, link: LinkId) {
        if let Some(publisher) = self.publisher(link) {
            publisher.end_grace();
        }
    }

    fn progress_of(&mut self, link: LinkId, member: u64) -> Option<Progress> {
        self.publisher(link)?.sender.as_ref()?.progress_of(member)
    }

    fn oldest_message(&mut self, link: LinkId) -> u64 {
        let sender = self.publisher(link).and_then(|it| it.sender.as_mut());
        sender.map_or(0, |sender| sender.oldest_message())
    }
}
