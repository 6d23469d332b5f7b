//! The state of one link.

use std::time::Duration;

use verbus_proto::rc::sizes::Sizes;
use verbus_proto::rc::{Flow, LinkName};
use verbus_verbs::RemoteSrq;

use super::one_sided::OneSided;
use super::send_qp::SendQp;
use crate::config::Options;
use crate::link::{LinkRequestId, NewLink};
use crate::stats::Row;
use verbus_cm::{NewConnection, Slot};

#[derive(Debug)]
pub enum LinkPhase {
    /// Waiting for the peer's first send.
    Pending(Box<NewLink>),
    Up,
    /// The peer broke a rule, so nothing more of its is delivered.
    Violated,
    /// The connection is over, and the caller has been told.
    Down,
    /// The caller has finished with the link, or never heard of it.
    Closed,
}

/// The id of some queues, and a QP number: where a receive came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReceiveQp(u64);

impl ReceiveQp {
    const NOWHERE: Self = Self(u64::MAX);

    #[inline]
    pub fn new(queues_id: usize, qp: u32) -> Self {
        Self((queues_id as u64) << 32 | u64::from(qp))
    }

    /// Whether it is this QP, where the queues are known to be the same.
    #[inline(always)]
    pub fn is_qp(self, qp: u32) -> bool {
        self.0 as u32 == qp
    }
}

pub struct RcLink {
    pub flow: Flow,
    /// `receive_qp` while a frame can go straight to the caller, so that one comparison tells.
    pub fast_qp: ReceiveQp,
    /// `send_qp` while the link can send, and else out of range.
    pub open_send_qp: Slot,
    pub queues_id: usize,
    pub to: RemoteSrq,
    /// The longest send, header included.
    pub frame_len: usize,
    /// The shortest body that is offered.
    pub rendezvous_from: usize,
    /// The send QP's position after the last frame, unless that is known to have arrived.
    pub sent_to: Option<u32>,
    /// The fast path has sent since `sent_to` was set.
    pub has_sent_fast: bool,
    pub row: Row,
    pub phase: LinkPhase,
    pub receive_qp: ReceiveQp,
    pub send_qp: Slot,
    pub name: LinkName,
    pub one_sided: Option<Box<OneSided>>,
    /// Whether it makes and takes READs and WRITEs.
    pub can_read: bool,
    /// Until its device is found to have no windows.
    pub can_bind: bool,
    /// Its listen or dial, until that has been told that the link copies large messages.
    pub unwarned: Option<LinkRequestId>,
    is_rc: bool,
    pub is_control_pending: bool,
    /// If not, the link is up only when the peer has sent.
    pub sends_first: bool,
    /// Whether the connection manager needs no word of the peer's first send, or has had it.
    pub is_confirmed: bool,
    /// The dial to fail if the link never comes up.
    pub dial: Option<LinkRequestId>,
    /// How much longer the peer has for its first send.
    pub time_left: Duration,
    /// Whether the device has finished with the connection.
    pub has_ended: bool,
}

impl RcLink {
    pub fn new<T>(
        connected: &NewConnection<T>,
        options: &Options,
        sizes: &Sizes,
        announcement: Box<NewLink>,
    ) -> Self {
        let (queues, peer) = (&connected.queues, &connected.peer);
        Self {
            flow: Flow::new(
                connected.name,
                peer.link,
                options.credits.unwrap_or(sizes.credits),
            ),
            fast_qp: ReceiveQp::NOWHERE,
            open_send_qp: Slot::MAX,
            queues_id: queues.id,
            to: RemoteSrq(peer.srq),
            frame_len: peer.receive_len.min(queues.receive_len) as usize & !7,
            rendezvous_from: if connected.can_read {
                options.bulk.unwrap_or(sizes.rendezvous_from)
            } else {
                usize::MAX
            },
            sent_to: None,
            has_sent_fast: false,
            row: announcement.row.clone(),
            receive_qp: ReceiveQp::new(queues.id, connected.receive_qp),
            send_qp: connected.send_slot,
            name: connected.name,
            one_sided: None,
            can_read: connected.can_read
                && options.bulk != Some(usize::MAX)
                && !queues.device().is_iwarp(),
            can_bind: true,
            unwarned: Some(announcement.request_id),
            is_rc: queues.xrc.is_none(),
            is_control_pending: false,
            sends_first: connected.sends_first,
            is_confirmed: connected.is_dialled && connected.sends_first,
            dial: connected.is_dialled.then_some(announcement.request_id),
            time_left: options.liveness,
            has_ended: false,
            phase: LinkPhase::Pending(announcement),
        }
    }

    /// Whether it has a QP of its own, which runs both ways.
    pub fn is_rc(&self) -> bool {
        self.is_rc
    }

    /// Its one-sided state, which is about to be used.
    pub fn one_sided(&mut self) -> &mut OneSided {
        let state = self.one_sided.get_or_insert_default();
        state.is_recent = true;
        state
    }

    /// Moves on to `phase`, and returns the one before.
    pub fn enter(&mut self, phase: LinkPhase) -> LinkPhase {
        self.open_send_qp = if matches!(phase, LinkPhase::Up) {
            self.send_qp
        } else {
            Slot::MAX
        };
        self.fast_qp = if matches!(phase, LinkPhase::Up) && self.is_confirmed {
            self.receive_qp
        } else {
            ReceiveQp::NOWHERE
        };
        std::mem::replace(&mut self.phase, phase)
    }

    /// Notes if every frame has arrived. Positions wrap, so an old one must not be kept.
    pub fn note_arrivals(&mut self, send_qp: &SendQp) {
        if std::mem::take(&mut self.has_sent_fast) {
            self.sent_to = Some(send_qp.sends.position());
        }
        self.sent_to.take_if(|position| {
            send_qp.sends.acknowledged_to().wrapping_sub(*position) as i32 >= 0
        });
    }

    /// Stops sending. `send_qp` is the link's, if it was open.
    pub fn shut(&mut self, send_qp: Option<&SendQp>) {
        send_qp.inspect(|send_qp| self.note_arrivals(send_qp));
        self.open_send_qp = Slot::MAX;
    }
}
