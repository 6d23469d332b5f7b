//! The owner's side: the memory that it exposes, and how an exposure is revoked.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::time::Instant;

use foldhash::HashMap;
use verbus_mempool::user::Span;
use verbus_proto::access::{Op, Refusal};

use super::outgoing::Outgoing;
use super::{Access, Channel, DeviceKey, Direction, KEPT, Token};
use crate::runtime::clock::earlier;
use crate::util::random_id;

/// The most exposures of one connection, with those whose revocation is under way.
pub const EXPOSURES_MAX: usize = 16_384;

struct Exposed {
    token: Token,
    span: Span,
    device: Option<DeviceKey>,
    is_announced: bool,
    /// Whether the channel has been given its memory, to send from or to receive into.
    is_lent: bool,
}

/// A revocation that the peer has yet to answer.
struct Revoking {
    deadline: Instant,
    device: Option<(DeviceKey, Span)>,
    addresses: Range<u64>,
}

impl Revoking {
    fn finish(&mut self, channel: &mut dyn Channel, is_answered: bool) {
        if let Some((key, span)) = self.device.take() {
            channel.revoke(key, span, is_answered);
        }
    }
}

pub struct Exposures {
    live: HashMap<u64, Exposed>,
    revoking: HashMap<u64, Revoking>,
    /// Keys count up from this random one, so another connection's is not taken for a revoked one.
    first_key: u64,
    issued: u64,
    /// Makes a key's nonce, which the peer cannot guess.
    secret: RandomState,
    /// No revocation is given up before this.
    pub deadline: Option<Instant>,
}

impl Exposures {
    pub fn new() -> Self {
        Self {
            live: HashMap::default(),
            revoking: HashMap::default(),
            first_key: random_id(),
            issued: 0,
            secret: RandomState::new(),
            deadline: None,
        }
    }

    pub fn len(&self) -> usize {
        self.live.len() + self.revoking.len()
    }

    pub fn is_revoking(&self) -> bool {
        !self.revoking.is_empty()
    }

    pub fn add(
        &mut self,
        span: Span,
        access: Access,
        outgoing: &mut Outgoing,
        channel: &mut dyn Channel,
    ) -> Token {
        let (key, len) = (self.first_key.wrapping_add(self.issued), span.len() as u64);
        self.issued += 1;
        let (token, is_announced) = (Token { key, len, access }, channel.has_device());
        let device = (is_announced && len > 0).then(|| channel.expose(&span, access));
        let device = device.flatten();
        (outgoing.control).extend(is_announced.then_some(Op::Grant(token, device)));
        let exposed = Exposed {
            token,
            span,
            device,
            is_announced,
            is_lent: false,
        };
        self.live.insert(key, exposed);
        token
    }

    fn find(&self, key: u64) -> Result<&Exposed, Refusal> {
        let was_ours = key.wrapping_sub(self.first_key) < self.issued;
        self.live.get(&key).ok_or(match was_ours {
            true => Refusal::Revoked,
            false => Refusal::Unknown,
        })
    }

    /// Why `key` allows nothing, if so.
    pub fn refusal(&self, key: u64) -> Option<Refusal> {
        self.find(key).err()
    }

    /// The `len` bytes at `offset`, if the peer may have them.
    pub fn reach(
        &self,
        key: u64,
        direction: Direction,
        offset: u64,
        len: u64,
    ) -> Result<Span, Refusal> {
        let exposed = self.find(key)?;
        exposed.token.check(direction, offset, len)?;
        Ok(exposed.span.slice(offset as usize..(offset + len) as usize))
    }

    pub fn note_lent(&mut self, key: u64) {
        self.live.entry(key).and_modify(|it| it.is_lent = true);
    }

    /// Refuses `key` from now on. If a device or the channel may be using it, the peer is told, and
    /// has until `deadline` to finish.
    pub fn revoke(&mut self, key: u64, deadline: Instant, outgoing: &mut Outgoing) {
        let Some(exposed) = self.live.remove(&key) else {
            return;
        };
        outgoing.refuse_gets(key);
        if exposed.is_announced || exposed.is_lent {
            let (nonce, start) = (self.secret.hash_one(key), exposed.span.address());
            outgoing.control.push_back(Op::Revoke { key, nonce });
            let revoking = Revoking {
                deadline,
                addresses: start..start + exposed.token.len,
                device: exposed.device.zip(Some(exposed.span)),
            };
            self.revoking.insert(key, revoking);
            self.deadline = earlier(self.deadline, Some(deadline));
        }
    }

    /// Takes the peer's answer, which may be too late to matter.
    pub fn revoked(&mut self, key: u64, nonce: u64, channel: &mut dyn Channel) {
        if nonce == self.secret.hash_one(key)
            && let Some(mut revoking) = self.revoking.remove(&key)
        {
            revoking.finish(channel, true);
        }
    }

    /// Ends the revocations that are overdue. Returns whether any of them has an address in `busy`.
    pub fn expire(
        &mut self,
        now: Instant,
        busy: [Option<u64>; 2],
        channel: &mut dyn Channel,
    ) -> bool {
        let mut is_stalled = false;
        self.revoking.retain(|_, revoking| {
            if revoking.deadline <= now {
                is_stalled |= busy
                    .iter()
                    .flatten()
                    .any(|it| revoking.addresses.contains(it));
                revoking.finish(channel, false);
            }
            revoking.deadline > now
        });
        self.deadline = self.revoking.values().map(|it| it.deadline).min();
        is_stalled
    }

    /// Tells the peer that everything is revoked, and awaits no answer.
    pub fn announce_end(&self, outgoing: &mut Outgoing) {
        let announced = self.live.iter().filter(|(_, it)| it.is_announced);
        (outgoing.control).extend(announced.map(|(&key, _)| Op::Revoke { key, nonce: 0 }));
    }

    pub fn shrink(&mut self) {
        self.live.shrink_to(2 * self.live.len().max(KEPT));
        self.revoking.shrink_to(KEPT);
    }

    pub fn close(&mut self, channel: &mut dyn Channel) {
        for exposed in std::mem::take(&mut self.live).into_values() {
            if let Some(key) = exposed.device {
                channel.revoke(key, exposed.span, false);
            }
        }
        let revoking = std::mem::take(&mut self.revoking).into_values();
        revoking.for_each(|mut it| it.finish(channel, false));
        self.deadline = None;
    }
}
