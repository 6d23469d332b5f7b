//! The space for one message, lent by a stream.

use std::cell::RefMut;
use std::time::SystemTime;

use verbus_mempool::ring::{Claim, FastClaim};
use verbus_mempool::user::Span;
use verbus_proto::stream::log::INLINE_LEN_MAX;
use verbus_proto::time::since_1970;
use verbus_proto::wire::bulk::HEAD_MAX;
use verbus_proto::wire::record::Kind;
use verbus_proto::wire::topic::STAMP_LEN;

use super::stream::{Stream, StreamSender};
use crate::error::SendError;
use crate::state::receives::count_copy;

/// A message that is being written in place.
pub struct Loan<'a> {
    space: Space<'a>,
    topic: u32,
    len: usize,
    // Dropped last, once the sender is free again.
    stream: Returning<'a>,
}

enum Space<'a> {
    Fast(FastClaim<'a>),
    Sender(Reserved<'a>),
    /// The message follows the room for its stamp.
    Stamped(Reserved<'a>),
}

/// A ring's has a claim, and a network's sender keeps the space itself.
struct Reserved<'a>(RefMut<'a, StreamSender>, Option<Claim>);

impl Reserved<'_> {
    #[inline(always)]
    fn bytes(&self, len: usize) -> &[u8] {
        match (&self.1, &*self.0) {
            // SAFETY: this has had the sender to itself since the claim.
            (Some(claim), _) => unsafe { claim.body_ref() },
            (None, StreamSender::Net(sender)) => sender.loan(len),
            _ => &[],
        }
    }

    #[inline(always)]
    fn bytes_mut(&mut self, len: usize) -> &mut [u8] {
        match (&mut self.1, &mut *self.0) {
            // SAFETY: as in `bytes`, and `&mut self` ends every earlier borrow.
            (Some(claim), _) => unsafe { claim.body() },
            (None, StreamSender::Net(sender)) => sender.loan_mut(len),
            _ => &mut [],
        }
    }
}

struct Returning<'a>(&'a Stream);

impl Drop for Returning<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.0.batching_is_stale.get() {
            self.0.sync_batching();
        }
    }
}

fn stamp_now() -> u64 {
    since_1970(SystemTime::now())
}

impl Stream {
    /// Lends the space for a message.
    #[inline(always)]
    pub fn loan(&self, topic: u32, len: usize) -> Result<Loan<'_>, SendError> {
        let space = match self.fast_path.as_ref().and_then(|it| it.claim(len)) {
            Some(claim) => Space::Fast(claim),
            None if len < self.plain_below => Space::Sender(self.reserve(topic, len)?),
            // It is too large, unless this stream has stamps.
            None => Space::Stamped(self.reserve_stamped(topic, len)?),
        };
        Ok(Loan {
            space,
            topic,
            len,
            stream: Returning(self),
        })
    }

    #[inline]
    fn reserve(&self, topic: u32, len: usize) -> Result<Reserved<'_>, SendError> {
        let mut sender = self.sender()?;
        let claim = match &mut *sender {
            StreamSender::Shm(sender) => sender.claim(len).map(Some),
            StreamSender::Net(sender) => sender.open_loan(topic, len)?.then_some(None),
            StreamSender::Closed => return Err(SendError::Closed),
        };
        Ok(Reserved(sender, claim.ok_or_else(|| self.refuse(len))?))
    }

    #[cold]
    fn reserve_stamped(&self, topic: u32, len: usize) -> Result<Reserved<'_>, SendError> {
        SendError::check_len(len, self.listed.node.address.options.max_message)?;
        self.reserve(topic, STAMP_LEN + len)
    }

    /// Sends a copy of `bytes` on a stamped topic, with this stamp or else the time now.
    #[inline(never)]
    pub(super) fn send_stamped(
        &self,
        topic: u32,
        stamp: Option<u64>,
        bytes: &[u8],
    ) -> Result<(), SendError> {
        let mut space = self.reserve_stamped(topic, bytes.len())?;
        space.bytes_mut(STAMP_LEN + bytes.len())[STAMP_LEN..].copy_from_slice(bytes);
        self.commit_stamped(space, topic, stamp, bytes.len());
        Ok(())
    }

    /// Sends a message of `header` and then `body`, without copying that if the fabric can.
    pub fn send_from(&self, topic: u32, header: &[u8], body: &Span) -> Result<(), SendError> {
        SendError::check_header(header)?;
        let (options, len) = (&self.listed.node.address.options, header.len() + body.len());
        SendError::check_len(len, options.max_message)?;
        if len > INLINE_LEN_MAX
            && let StreamSender::Net(sender) = &mut *self.sender()?
            && sender.may_borrow()
        {
            let (mut head, start) = ([0; HEAD_MAX], STAMP_LEN * usize::from(options.stamp));
            if options.stamp {
                head[..start].copy_from_slice(&stamp_now().to_le_bytes());
            }
            head[start..][..header.len()].copy_from_slice(header);
            if !sender.send_from(topic, &head[..start + header.len()], body) {
                return Err(self.refuse(start + len));
            }
            self.listed.row.count_sent(len);
            return Ok(());
        }
        let mut loan = self.loan(topic, len)?;
        loan.fill(header, body.bytes());
        loan.send();
        count_copy(&self.listed.row, body.len());
        Ok(())
    }

    #[inline(never)]
    fn commit_stamped(&self, mut space: Reserved<'_>, topic: u32, stamp: Option<u64>, len: usize) {
        let stamp = stamp.unwrap_or_else(stamp_now);
        space.bytes_mut(STAMP_LEN + len)[..STAMP_LEN].copy_from_slice(&stamp.to_le_bytes());
        self.commit(space, topic, len, STAMP_LEN);
    }

    /// Sends a message of `len` bytes, which has `extra` bytes before it.
    #[inline]
    fn commit(
        &self,
        Reserved(mut sender, claim): Reserved<'_>,
        topic: u32,
        len: usize,
        extra: usize,
    ) {
        match (claim, &mut *sender) {
            (Some(claim), StreamSender::Shm(sender)) => {
                // SAFETY: the loan has had the sender to itself since the claim.
                unsafe { sender.commit(claim, topic) };
                self.listed.row.count_sent(len);
                self.open_fast_path(sender, len);
            }
            (_, StreamSender::Net(sender)) => {
                sender.send_loan(topic, extra + len);
                self.listed.row.count_sent(len);
            }
            _ => {}
        }
    }
}

impl Loan<'_> {
    /// The message so far.
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        match &self.space {
            Space::Fast(claim) => claim.body(),
            Space::Sender(space) => space.bytes(self.len),
            Space::Stamped(space) => &space.bytes(STAMP_LEN + self.len)[STAMP_LEN..],
        }
    }

    /// The message, to fill.
    #[inline(always)]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.space {
            Space::Fast(claim) => claim.body_mut(),
            Space::Sender(space) => space.bytes_mut(self.len),
            Space::Stamped(space) => &mut space.bytes_mut(STAMP_LEN + self.len)[STAMP_LEN..],
        }
    }

    /// Fills a new loan, which must then be sent.
    fn fill(&mut self, header: &[u8], body: &[u8]) {
        if let Space::Sender(space) | Space::Stamped(space) = &mut self.space
            && let (StreamSender::Shm(sender), Some(claim)) = (&mut *space.0, &mut space.1)
        {
            // SAFETY: the loan has had the sender to itself since the claim.
            return unsafe { sender.fill_end(claim, self.topic, header, body) };
        }
        let (first, rest) = self.bytes_mut().split_at_mut(header.len());
        first.copy_from_slice(header);
        rest.copy_from_slice(body);
    }

    /// Sends it.
    #[inline(always)]
    pub fn send(self) {
        let stream = self.stream.0;
        match self.space {
            Space::Fast(claim) => {
                claim.commit(Kind::MESSAGE, self.topic);
                stream.listed.row.count_sent(self.len);
                if (stream.fast_path.as_ref()).is_some_and(|it| it.has_sleepers()) {
                    stream.wake_sleepers();
                }
            }
            Space::Sender(space) => stream.commit(space, self.topic, self.len, 0),
            Space::Stamped(space) => stream.commit_stamped(space, self.topic, None, self.len),
        }
    }
}
