//! The operations that wait for the channel, and how they are packed into messages.

use std::collections::VecDeque;

use verbus_mempool::user::Span;
use verbus_proto::access::{Op, Refusal};

use super::Channel;

/// The most of a body that is offered at once. A revocation or a message waits for no more.
const OFFER_LEN_MAX: usize = 4 << 20;

/// The most that one message asks for. With its header it fits the largest frame.
const MESSAGE_LEN_MAX: usize = (64 << 10) - 8;

/// Bytes on their way: a put's, or the answer to a get.
pub struct Body {
    /// The initiator's name for the transfer.
    id: u64,
    /// The exposure that they come from or go to.
    key: u64,
    /// Where a put's go.
    put_at: Option<u64>,
    span: Span,
    sent: usize,
}

impl Body {
    pub fn new(id: u64, key: u64, put_at: Option<u64>, span: Span) -> Self {
        Self {
            id,
            key,
            put_at,
            span,
            sent: 0,
        }
    }

    fn left(&self) -> usize {
        self.span.len() - self.sent
    }

    /// The operation that carries its next bytes.
    fn op(&self) -> Op {
        let (id, key, sent) = (self.id, self.key, self.sent as u64);
        match self.put_at {
            Some(offset) => Op::Put {
                id,
                key,
                offset: offset + sent,
                left: self.left() as u64,
            },
            None => Op::Data { id, offset: sent },
        }
    }
}

#[derive(Default)]
pub struct Outgoing {
    /// Operations without data, which go first.
    pub control: VecDeque<Op>,
    pub bodies: VecDeque<Body>,
    /// The bytes of bodies that have been copied into messages, and not yet counted.
    pub copied: usize,
}

impl Outgoing {
    pub fn is_empty(&self) -> bool {
        self.control.is_empty() && self.bodies.is_empty()
    }

    /// Refuses what is left of the gets from exposure `key`.
    pub fn refuse_gets(&mut self, key: u64) {
        self.bodies.retain(|body| {
            let is_refused = body.key == key && body.put_at.is_none();
            let (id, refusal) = (body.id, Some(Refusal::Revoked));
            (self.control).extend(is_refused.then_some(Op::Done { id, refusal }));
            !is_refused
        });
    }

    /// Sends one message, and returns whether it did. `offered` hears of each exposure whose
    /// memory the channel keeps.
    pub fn send(&mut self, channel: &mut dyn Channel, offered: impl FnOnce(u64)) -> bool {
        if self.control.is_empty() {
            let Some(body) = self.bodies.front() else {
                return false;
            };
            // Equal parts, since a short last one would be copied.
            let parts = body.left().div_ceil(OFFER_LEN_MAX).max(1);
            let end = body.sent + body.left().div_ceil(parts);
            let part = body.span.slice(body.sent..end);
            if channel.can_offer(&part) {
                let is_sent = channel.offer(&body.op().encode(0), &part);
                if is_sent {
                    body.put_at.is_none().then(|| offered(body.key));
                    self.advance(part.len());
                }
                return is_sent;
            }
        }
        let (count, want) = self.plan(channel);
        let data = (self.bodies.front()).map_or(0, |it| it.span.as_ptr().addr() + it.sent);
        let source = data.wrapping_sub((self.control.len() + 1) * Op::LEN);
        channel.send(want, source, &mut |message| self.pack(message, count))
    }

    /// How many bodies the next message may copy, and the bytes that it wants for them.
    fn plan(&self, channel: &mut dyn Channel) -> (usize, usize) {
        let (mut count, mut want) = (0, self.control.len() * Op::LEN);
        for body in &self.bodies {
            if want >= MESSAGE_LEN_MAX || (want > 0 && channel.can_offer(&body.span)) {
                break;
            }
            (count, want) = (count + 1, want + Op::LEN + body.left().next_multiple_of(8));
        }
        (count, want.min(MESSAGE_LEN_MAX))
    }

    /// Fills `message` with control operations and up to `count` bodies, and returns its length.
    fn pack(&mut self, message: &mut [u8], count: usize) -> usize {
        let (mut len, capacity) = (0, message.len() & !7);
        while capacity - len >= Op::LEN
            && let Some(op) = self.control.pop_front()
        {
            message[len..][..Op::LEN].copy_from_slice(&op.encode(0));
            len += Op::LEN;
        }
        for _ in 0..count {
            let body = &self.bodies[0];
            let Some(room) = (capacity - len).checked_sub(Op::LEN).filter(|it| *it > 0) else {
                break;
            };
            // Parts end on cache lines, so that the next keeps its alignment for `memcpy`.
            let data_len = if body.left() > room {
                room & !63
            } else {
                body.left()
            };
            if data_len == 0 && body.left() > 0 {
                break;
            }
            let end = len + Op::LEN + data_len.next_multiple_of(8);
            let (head, data) = message[len..end].split_at_mut(Op::LEN);
            head.copy_from_slice(&body.op().encode(data_len as u32));
            body.span.read(body.sent, &mut data[..data_len]);
            data[data_len..].fill(0);
            (len, self.copied) = (end, self.copied + data_len);
            self.advance(data_len);
        }
        len
    }

    /// Notes that `len` more bytes of the first body have gone.
    fn advance(&mut self, len: usize) {
        self.bodies[0].sent += len;
        if self.bodies[0].left() == 0 {
            self.bodies.pop_front();
        }
    }
}
