//! Links over one unicast port: `rdma+ud://`.

mod accept;
mod dial;

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use slab::Slab;
use verbus_proto::repair::packet::{HEADER_LEN, Offer, Packet};
use verbus_proto::repair::{Connection, Ending, NEVER, Nanos};

use self::accept::Listen;
use self::dial::{Dials, Origin};
use super::support::{Clock, Stock, count};
use super::{BATCH_MAX, Peer, Route, Unicast};
use crate::address::Address;
use crate::counters::{Counters, Row};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Door, Fabric, Frame, LinkId, NewLink, Notice, Surroundings, Ticket};

/// Frames that a peer may have on their way here or unread.
const WINDOW: u64 = 64;

struct Link {
    connection: Connection<Frame>,
    id: u64,
    ours: Offer,
    their_channel: u32,
    peer: Peer,
    row: Row,
    /// Where it was dialled. `None` if it was accepted.
    origin: Option<Box<Origin>>,
    is_down: bool,
    /// Whether the caller is waiting for a claim.
    is_wanted: bool,
}

/// The [`Fabric`] that makes ordered, reliable links of a lossy port.
pub struct Links<P> {
    port: P,
    /// A vacancy is kept for a dial that has sent its `Connect`.
    links: Slab<Option<Box<Link>>>,
    /// By link, and apart from them so that a scan is quick.
    dues: Vec<Nanos>,
    /// No timer is due before this.
    due: Nanos,
    is_due: bool,
    /// The links that the current batch had packets for.
    touched: Vec<LinkId>,
    /// Accepted links by connection id, so that a repeated `Connect` makes no second one.
    accepted: HashMap<u64, LinkId>,
    listens: Vec<Listen>,
    dials: Dials,
    tickets_used: u64,
    /// When a stranger may next be answered.
    rebuff_at: Nanos,
    stock: Stock,
    clock: Clock,
    counters: Counters,
}

impl<P: Unicast> Links<P> {
    /// Makes the fabric of one thread.
    pub fn new(surroundings: &Surroundings, port: P) -> Self {
        Self {
            port,
            links: Slab::new(),
            dues: Vec::new(),
            due: NEVER,
            is_due: false,
            touched: Vec::with_capacity(BATCH_MAX),
            accepted: HashMap::new(),
            listens: Vec::new(),
            dials: Dials::default(),
            tickets_used: 0,
            rebuff_at: 0,
            stock: Stock::default(),
            clock: Clock::start(),
            counters: surroundings.runtime.counters.clone(),
        }
    }

    /// A ticket for the port, which needs more of them than the caller gives us.
    fn port_ticket(&mut self) -> Ticket {
        self.tickets_used += 1;
        Ticket(self.tickets_used)
    }

    #[inline]
    fn link(&mut self, link: LinkId) -> &mut Link {
        self.links[link as usize]
            .as_mut()
            .expect("the link was reported up")
    }

    /// Fills the vacancy that `ours` names.
    fn bring_up(
        &mut self,
        ticket: Ticket,
        id: u64,
        [ours, theirs]: [Offer; 2],
        route: Route,
        notices: &mut Vec<Notice>,
    ) {
        let (link, row, now) = (ours.channel, self.counters.row(), self.clock.now());
        self.links[link as usize] = Some(Box::new(Link {
            connection: Connection::new(now, id, &ours, &theirs),
            id,
            ours,
            their_channel: theirs.channel,
            peer: route.peer,
            row: row.clone(),
            origin: None,
            is_down: false,
            is_wanted: false,
        }));
        self.dues
            .resize(self.dues.len().max(link as usize + 1), NEVER);
        self.transmit(link, now);
        let Route { local, remote, .. } = route;
        notices.push(Notice::Up(
            link,
            Box::new(NewLink {
                ticket,
                local,
                remote,
                row,
            }),
        ));
    }

    #[inline]
    fn take_packet(&mut self, index: usize, now: Nanos, notices: &mut Vec<Notice>) {
        if let Ok(packet) = Packet::parse(self.port.packet(index))
            && let Some(Some(link)) = self.links.get_mut(packet.header.channel as usize)
            && link.id == packet.header.stream
            && packet.header.kind.is_within_connection()
        {
            link.connection
                .receive(now, &packet, |frame| self.stock.store(frame));
            if !self.touched.contains(&packet.header.channel) {
                self.touched.push(packet.header.channel);
            }
        } else {
            self.take_other(index, now, notices);
        }
    }

    /// Sends what a link has waiting, and notes when it next needs to.
    #[inline]
    fn transmit(&mut self, id: LinkId, now: Nanos) {
        let link = self.links[id as usize].as_mut().expect("the link is up");
        link.connection.transmit(now, &mut |packet: &mut [u8]| {
            self.port.send(link.peer, packet)
        });
        count(&link.row, link.connection.stats());
        // An ending is reported from the timers.
        let must_report = link.connection.ending().is_some() && !link.is_down;
        self.dues[id as usize] = if must_report {
            0
        } else {
            link.connection.due()
        };
        self.due = self.due.min(self.dues[id as usize]);
    }

    #[inline]
    fn serve(&mut self, id: LinkId, now: Nanos, notices: &mut Vec<Notice>) {
        let link = self.link(id);
        while let Some(frame) = link.connection.pop() {
            notices.push(Notice::Frame(id, frame));
        }
        if let Some(ending) = link.connection.ending() {
            link.report_down(id, link.explain(ending), notices);
        }
        self.transmit(id, now);
    }

    #[cold]
    fn run_timers(&mut self, now: Nanos, notices: &mut Vec<Notice>) -> usize {
        let mut work = 0;
        for id in 0..self.dues.len() as LinkId {
            if self.dues[id as usize] <= now {
                self.serve(id, now, notices);
                work += usize::from(self.link(id).is_wanted);
                self.check_on(id, now);
            }
        }
        let dials_due = self.run_dials(now, notices);
        self.due = self.dues.iter().copied().fold(dials_due, Nanos::min);
        work
    }
}

impl Link {
    #[cold]
    fn report_down(&mut self, id: LinkId, cause: String, notices: &mut Vec<Notice>) {
        if !std::mem::replace(&mut self.is_down, true) {
            notices.push(Notice::Down(
                id,
                Box::new(Error::new(ErrorKind::PeerLost, cause)),
            ));
        }
    }

    #[cold]
    fn explain(&self, ending: Ending) -> String {
        let liveness = Duration::from_nanos(self.ours.liveness);
        match ending {
            Ending::Closed => "the peer closed the connection".into(),
            Ending::Reset => "the peer no longer knows the connection".into(),
            Ending::Silent => format!("nothing came from the peer for {liveness:?}"),
            Ending::Stuck => format!(
                "for {liveness:?} small packets came from the peer and a large one did not; the path \
                 may not carry {} bytes, so set `?mtu=` lower",
                self.connection.frame_len_max() + HEADER_LEN
            ),
        }
    }
}

impl<P: Unicast> Fabric for Links<P> {
    fn listen(&mut self, ticket: Ticket, address: &Address, door: Door) -> Result<u16> {
        self.start_listen(ticket, address, door)
    }

    fn dial(&mut self, ticket: Ticket, address: &Address, door: Door) -> Result<()> {
        self.start_dial(ticket, address, door)
    }

    fn cancel(&mut self, ticket: Ticket) {
        self.cancel_listen(ticket);
        self.cancel_dial(ticket);
    }

    fn poll(&mut self, notices: &mut Vec<Notice>) -> usize {
        let notices_before = notices.len();
        while let Some(event) = self.port.event() {
            self.take_event(event, notices);
        }
        let mut work = self.port.receive();
        if work > 0 || self.is_due {
            let now = self.clock.now();
            for index in 0..work {
                self.take_packet(index, now, notices);
            }
            while let Some(link) = self.touched.pop() {
                self.serve(link, now, notices);
            }
            if std::mem::take(&mut self.is_due) {
                work += self.run_timers(now, notices);
            }
            self.port.flush();
        }
        work + (notices.len() - notices_before)
    }

    fn claim(&mut self, link: LinkId, _want: usize) -> Option<&mut [u8]> {
        let (due, own_due) = (&mut self.due, &mut self.dues[link as usize]);
        let link = self.links[link as usize].as_mut()?;
        link.is_wanted = link.connection.claim().is_none();
        if link.is_wanted {
            // The refusal may have started a timer.
            *own_due = link.connection.due().min(*own_due);
            *due = (*due).min(*own_due);
            return None;
        }
        link.connection.claim()
    }

    fn commit(&mut self, link: LinkId, len: usize) {
        self.link(link).connection.commit(len);
    }

    fn flush(&mut self, link: LinkId) {
        self.transmit(link, self.clock.now());
        self.port.flush();
    }

    fn release(&mut self, link: LinkId, frame: Frame) {
        self.stock.give(frame);
        // The link may have been closed over an earlier notice of the same poll.
        let Some(Some(open)) = self.links.get_mut(link as usize) else {
            return;
        };
        open.connection.release();
        if open.connection.due() == 0 {
            self.flush(link);
        }
    }

    fn is_drained(&mut self, link: LinkId) -> bool {
        self.link(link).connection.is_drained()
    }

    fn close(&mut self, id: LinkId) {
        let mut link = self
            .links
            .remove(id as usize)
            .expect("the link was reported up");
        link.connection
            .close(self.clock.now(), &mut |packet: &mut [u8]| {
                self.port.send(link.peer, packet)
            });
        self.port.flush();
        self.port.forget(link.peer);
        self.dues[id as usize] = NEVER;
        if link.origin.is_none() {
            self.accepted.remove(&link.id);
        }
        link.connection
            .into_held()
            .for_each(|frame| self.stock.give(frame));
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        // Timers run in the next poll, after packets that may make them needless.
        self.is_due = self.clock.at(now) >= self.due;
        self.clock.earliest(self.due, self.port.tick(now))
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) {
        self.port.arm(descriptors);
    }

    fn woken(&mut self) {
        self.port.woken();
    }
}
