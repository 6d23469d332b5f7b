//! The space for one request.

use std::time::Instant;

use verbus_mempool::large::Lease;

use super::{Client, LaneChoice};
use crate::error::SendError;
use crate::rpc::pipe::Payload;

/// A request that is being written in place.
pub struct RequestLoan<'a> {
    /// The request.
    pub bytes: Lease,
    choice: LaneChoice,
    deadline: Instant,
    client: &'a mut Client,
}

impl Client {
    /// Lends the space for a request, if one of that size would be accepted now.
    pub fn loan(
        &mut self,
        choice: LaneChoice,
        len: usize,
        deadline: Instant,
    ) -> Result<RequestLoan<'_>, SendError> {
        SendError::check_len(len, self.len_max)?;
        if !self.would_accept(choice, len) {
            self.reactor.drive();
            self.take_updates();
            self.send_unsent();
            if !self.would_accept(choice, len) {
                return Err(self.refuse(choice, len));
            }
        }
        let (options, recipients) = (&self.listed.node.address.options, [self.loan_id, 0, 0]);
        let bytes = (self.reactor.pool).take(len, 0, recipients, options.pool_len())?;
        Ok(RequestLoan {
            bytes,
            choice,
            deadline,
            client: self,
        })
    }
}

impl RequestLoan<'_> {
    /// Sends it, and returns its id.
    pub fn send(self) -> u64 {
        let body = self.bytes.into_span();
        (self.client).insist(self.choice, Payload::of(&[], &body), self.deadline)
    }
}
