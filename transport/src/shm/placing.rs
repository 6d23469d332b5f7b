//! Reading a ring's large bodies straight into the memory that is posted for them.

use std::sync::Arc;

use verbus_mempool::ring::{Large, Read, Reader};
use verbus_proto::wire::record::Malformed;

use crate::state::peer::ConnectedPeer;
use crate::state::receives::{Receives, count_copy};
use crate::stats::{Counter, Row};

/// One ring's way to its endpoint's posted memory.
pub(super) struct Placing {
    receives: Arc<Receives>,
    /// The peer's.
    row: Row,
    /// The longest payload that the endpoint takes.
    len_max: usize,
    /// Whether a receive has been filled that may not have been delivered.
    is_unsettled: bool,
}

impl Placing {
    pub fn new(receives: &Arc<Receives>, peer: &ConnectedPeer) -> Self {
        Self {
            receives: Arc::clone(receives),
            row: peer.row().clone(),
            len_max: peer.node().address.options.max_message,
            is_unsettled: false,
        }
    }

    /// Whether memory has ever been posted.
    #[inline(always)]
    pub fn is_used(&self) -> bool {
        self.receives.is_used()
    }

    /// Reads the next record. If its payload goes in posted memory, it ends after the user's header.
    /// `payload_at` says where a record's payload starts, if that will be delivered.
    #[inline(never)]
    pub fn read<'a>(
        &mut self,
        reader: &'a mut Reader,
        payload_at: impl FnOnce(Large) -> Option<usize>,
    ) -> Result<Read<'a>, Malformed> {
        self.settle();
        let claimed = reader.peek_large().and_then(|large| {
            let start = payload_at(large)?;
            let len = (large.len.checked_sub(start)).filter(|len| *len <= self.len_max)?;
            Some((large, start, self.receives.claim(len, len)?))
        });
        let Some((large, start, receive)) = claimed else {
            return reader.read();
        };
        let kept = start + receive.header_len;
        if !reader.read_into(large, kept, &receive.span) {
            self.receives.give_back(receive);
            // The body may be committed by now, and is then copied as it is delivered.
            return reader.read();
        }
        let (record, placed) = (reader.kept(large, kept), large.len - kept);
        count_copy(&self.row, placed);
        self.row.add(Counter::BytesReceived, placed as u64);
        self.receives.fill(receive, placed, record.body);
        self.is_unsettled = true;
        Ok(Read::Record(record))
    }

    /// Posts the last receive again if its message was dropped after all.
    #[inline(always)]
    pub fn settle(&mut self) {
        if self.is_unsettled {
            self.is_unsettled = false;
            self.receives.settle();
        }
    }
}
