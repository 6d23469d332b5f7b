//! One end of a link: what it may send, what it has allowed, and what the peer must be told.
//!
//! Credits travel in the headers of frames. When no frame is going that way they travel in an
//! *update*, a control message that needs a receive too. So only one update is ever unacknowledged,
//! and a bare acknowledgement answers only an update: two receives for each peer cover both, and
//! neither can set off an endless exchange.

use std::fmt;

use super::{CreditPool, Header, Kind, LinkName};

/// The offers that may be made and not yet fetched.
pub const RENDEZVOUS_SLOTS: u8 = 4;

/// A rule that the peer broke.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Violation(pub &'static str);

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the peer sent {}", self.0)
    }
}

/// A send that holds no frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Control([u8; 16]);

impl Control {
    #[inline]
    fn new(header: Header, count: u16) -> Self {
        Self((u128::from(header.0) | u128::from(count) << 64).to_le_bytes())
    }

    /// The whole send.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// The flow control of one end of a link.
#[derive(Debug)]
pub struct Flow {
    /// What the next frame's header would say.
    next: Header,
    /// What the last header said, each way.
    told: Header,
    heard: Header,
    /// The bits of a header whose change needs attention. An update's acknowledgement does only
    /// while another update waits for it.
    watched: u64,
    /// Credits spent, each way.
    sent: u16,
    received: u16,
    /// The peer's window is this plus one.
    extra: u32,
    extra_max: u32,
    rendezvous_sent: u8,
    rendezvous_received: u8,
    /// What the peer's `UPDATE_SEEN` will be once it has all our updates.
    update_sent: bool,
    received_at_tick: u16,
    must_send_first: bool,
    must_ack: bool,
    must_reclaim: bool,
    must_return: bool,
}

impl Flow {
    /// The most frames that a peer can be allowed at once.
    pub const WINDOW_MAX: u32 = 4096;

    /// Starts a link with one credit each way. The peer's window may grow to `window_max`.
    pub fn new(own: LinkName, peer: LinkName, window_max: u32) -> Self {
        Self {
            next: Header::first(peer),
            told: Header::first(peer),
            heard: Header::first(own),
            watched: Header::ALL_BUT_LIMIT,
            sent: 0,
            received: 0,
            extra: 0,
            extra_max: window_max.clamp(1, Self::WINDOW_MAX) - 1,
            rendezvous_sent: 0,
            rendezvous_received: 0,
            update_sent: false,
            received_at_tick: 0,
            must_send_first: false,
            must_ack: false,
            must_reclaim: false,
            must_return: false,
        }
    }

    /// Makes this end send first, even with nothing to say.
    pub fn send_first(&mut self) {
        self.must_send_first = true;
    }

    /// How many frames this end may send.
    #[inline]
    pub fn credit(&self) -> u16 {
        self.heard.limit().wrapping_sub(self.sent)
    }

    /// Spends a credit on a frame, and returns its header.
    #[inline]
    pub fn send_frame(&mut self) -> Header {
        self.sent = self.sent.wrapping_add(1);
        self.told = self.next;
        self.next
    }

    /// Takes the header of a frame that changes nothing but the limit, which is nearly every
    /// frame. Returns false, having done nothing, for anything else: see [`Flow::receive`].
    #[inline]
    pub fn receive_plain(&mut self, header: Header) -> bool {
        let is_plain = self.is_plain(header);
        if is_plain {
            self.take_plain(header);
        }
        is_plain
    }

    /// The first half of [`Flow::receive_plain`].
    #[inline]
    pub fn is_plain(&self, header: Header) -> bool {
        header.is_like(self.heard, self.watched) && self.received != self.told.limit()
    }

    /// The second half.
    #[inline]
    pub fn take_plain(&mut self, header: Header) {
        self.heard = header;
        self.received = self.received.wrapping_add(1);
    }

    /// Takes an update that only grants credits, and can be acknowledged by the next frame. Returns
    /// false, having done nothing, for anything else.
    #[inline]
    pub fn receive_grant(&mut self, header: Header) -> bool {
        let is_grant = header.is_like(self.heard.with_kind(Kind::Update), self.watched)
            && header.limit() != self.sent
            && !(self.owes_ack() || self.must_ack || self.rendezvous_unfetched() > 0);
        if is_grant {
            self.next.0 ^= Header::UPDATE_SEEN;
            self.heard = header.with_kind(Kind::Frame);
        }
        is_grant
    }

    /// Takes any send. A `Frame` or a `Rendezvous` needs a [`Flow::release`] later; the receives of
    /// other kinds are posted again at once.
    pub fn receive(
        &mut self,
        header: Header,
        body: &[u8],
        credit_pool: &mut CreditPool,
    ) -> Result<Kind, Violation> {
        let kind = header.kind().ok_or(Violation("an unknown kind of frame"))?;
        if self.rendezvous_sent.wrapping_sub(header.fetched()) > self.rendezvous_unfetched() {
            return Err(Violation("a receipt for offers that were never made"));
        }
        match kind {
            Kind::Frame => self.take_credits(1)?,
            Kind::Rendezvous => {
                if self.rendezvous_received.wrapping_sub(self.next.fetched()) >= RENDEZVOUS_SLOTS {
                    return Err(Violation("too many offers"));
                }
                self.take_credits(1)?;
                self.rendezvous_received = self.rendezvous_received.wrapping_add(1);
            }
            Kind::Return => {
                let count = body
                    .first_chunk()
                    .map_or(0, |count| u16::from_le_bytes(*count));
                if !(1..=self.extra).contains(&count.into()) {
                    return Err(Violation("back credits that it did not have"));
                }
                self.take_credits(count)?;
                credit_pool.take_back(&mut self.extra, count.into());
            }
            Kind::Update | Kind::Reclaim if self.owes_ack() => {
                return Err(Violation("an update out of turn"));
            }
            Kind::Update | Kind::Reclaim => {
                self.next.0 ^= Header::UPDATE_SEEN;
                self.must_return |= kind == Kind::Reclaim;
            }
            Kind::Ack
                if self.may_send_update()
                    || header.has(Header::UPDATE_SEEN) != self.update_sent =>
            {
                return Err(Violation("an acknowledgement of nothing"));
            }
            Kind::Ack => {}
        }
        self.heard = header.with_kind(Kind::Frame);
        Ok(kind)
    }

    fn take_credits(&mut self, count: u16) -> Result<(), Violation> {
        if count > self.told.limit().wrapping_sub(self.received) {
            return Err(Violation("more than its credit"));
        }
        self.received = self.received.wrapping_add(count);
        Ok(())
    }

    /// Notes that a frame's receive is posted again. Returns whether the grant is now worth an update.
    #[inline(always)]
    pub fn release(&mut self, credit_pool: &mut CreditPool) -> bool {
        match credit_pool.is_settled(self.extra, self.extra_max) {
            true => self.grant(1),
            false => self.renew(credit_pool),
        }
    }

    #[cold]
    #[inline(never)]
    fn renew(&mut self, credit_pool: &mut CreditPool) -> bool {
        let credits = credit_pool.renew(&mut self.extra, self.extra_max);
        self.grant(credits)
    }

    #[inline(always)]
    fn grant(&mut self, credits: u16) -> bool {
        self.next.0 = (self.next.0).wrapping_add(u64::from(credits) << Header::LIMIT);
        self.has_grant()
    }

    /// Whether half the peer's window is waiting to be announced.
    #[inline]
    pub fn has_grant(&self) -> bool {
        self.next.limit().wrapping_sub(self.told.limit()) > (self.extra / 2) as u16
    }

    #[inline]
    fn owes_ack(&self) -> bool {
        self.next.has(Header::UPDATE_SEEN) != self.told.has(Header::UPDATE_SEEN)
    }

    #[inline]
    fn may_send_update(&self) -> bool {
        self.heard.has(Header::UPDATE_SEEN) == self.update_sent
    }

    /// Returns the update that a `release` has asked for, and counts it as sent, if nothing else is
    /// due. Otherwise it does nothing, and [`Flow::next_control`] is needed.
    #[inline]
    pub fn next_grant(&mut self) -> Option<Control> {
        let is_usual = self.has_grant()
            && self.may_send_update()
            && !(self.must_return || self.must_reclaim || self.must_send_first);
        is_usual.then(|| {
            (self.update_sent, self.told, self.must_ack) = (!self.update_sent, self.next, false);
            Control::new(self.next.with_kind(Kind::Update), 0)
        })
    }

    /// Returns a send that cannot wait for a frame, and counts it as sent. Call it until `None`
    /// after anything but a plain frame or a `release` that returned false.
    pub fn next_control(&mut self) -> Option<Control> {
        let rendezvous_changed = (self.next.0 ^ self.told.0) & Header::RENDEZVOUS_UPDATE;
        let has_update = self.has_grant()
            || rendezvous_changed != 0
            || self.must_send_first
            || self.must_reclaim;
        let awaits_update = self.credit() == 0 || self.rendezvous_unfetched() > 0 || self.must_ack;
        let is_waiting = has_update && !self.may_send_update();
        self.watched = Header::ALL_BUT_LIMIT ^ (Header::UPDATE_SEEN * u64::from(!is_waiting));
        let mut count = 0;
        let kind = if std::mem::take(&mut self.must_return) && self.credit() > 1 {
            count = self.credit() - 1;
            self.sent = self.sent.wrapping_add(count);
            Kind::Return
        } else if has_update && self.may_send_update() {
            (self.update_sent, self.must_send_first) = (!self.update_sent, false);
            if std::mem::take(&mut self.must_reclaim) {
                Kind::Reclaim
            } else {
                Kind::Update
            }
        } else if self.owes_ack() && awaits_update {
            Kind::Ack
        } else {
            return None;
        };
        (self.told, self.must_ack) = (self.next, false);
        Some(Control::new(self.next.with_kind(kind), count))
    }

    /// Call now and then. Settles what no frame has carried, and asks an idle peer for credits
    /// that others need.
    pub fn tick(&mut self, credit_pool: &CreditPool) {
        let was_idle =
            std::mem::replace(&mut self.received_at_tick, self.received) == self.received;
        let unspent = self.next.limit().wrapping_sub(self.received);
        self.must_reclaim = was_idle && unspent > 1 && credit_pool.is_excessive(self.extra);
        self.must_ack = self.owes_ack();
    }

    /// Ends the link, once nothing more can arrive and all its receives are posted again.
    pub fn close(&mut self, credit_pool: &mut CreditPool) {
        let extra = self.extra;
        credit_pool.take_back(&mut self.extra, extra);
    }

    /// Whether the peer has fetched enough offers for another to be made.
    pub fn has_rendezvous_slot(&self) -> bool {
        self.rendezvous_unfetched() < RENDEZVOUS_SLOTS
    }

    /// Spends a credit and that slot on an offer, and returns its header.
    pub fn send_rendezvous(&mut self) -> Header {
        self.rendezvous_sent = self.rendezvous_sent.wrapping_add(1);
        self.send_frame().with_kind(Kind::Rendezvous)
    }

    /// Notes that the oldest offer's body has been read from the peer, or is not wanted.
    pub fn rendezvous_fetched(&mut self) {
        self.next.count_fetched();
    }

    /// Whether the peer has fetched every offer.
    pub fn is_rendezvous_delivered(&self) -> bool {
        self.rendezvous_unfetched() == 0
    }

    /// How many offers the peer has yet to fetch.
    #[inline]
    pub fn rendezvous_unfetched(&self) -> u8 {
        self.rendezvous_sent.wrapping_sub(self.heard.fetched())
    }
}
