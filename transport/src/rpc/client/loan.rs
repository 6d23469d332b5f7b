//! The space for one request.

use std::time::Instant;

use verbus_proto::wire::record::Kind;

use super::{Client, LaneChoice};
use crate::error::SendError;
use crate::rpc::loan::LoanBytes;
use crate::rpc::pipe::Payload;
use crate::session::reactor::Entered;

/// A request that is being written in place.
pub struct RequestLoan<'a> {
    /// The request.
    pub bytes: LoanBytes,
    choice: LaneChoice,
    deadline: Instant,
    client: Entered<'a, Client>,
}

impl Client {
    /// Lends the space for a request, if one of that size would be accepted now.
    pub fn loan(
        mut client: Entered<'_, Self>,
        choice: LaneChoice,
        len: usize,
        deadline: Instant,
    ) -> Result<RequestLoan<'_>, SendError> {
        SendError::check_len(len, client.len_max)?;
        if !client.would_accept(choice, len) {
            client.reactor.drive();
            client.take_updates();
            client.send_unsent();
            if !client.would_accept(choice, len) {
                return Err(client.refuse(choice, len));
            }
        }
        let (options, recipients) = (&client.listed.node.address.options, [client.loan_id, 0, 0]);
        let in_ring = (client.connections_for(choice))
            .find_map(|lane| lane.sender.borrow_mut().lend(Kind::REQUEST, len));
        let in_pool = || (client.reactor.pool).take(len, 0, recipients, options.pool_len());
        let bytes = in_ring.map_or_else(|| in_pool().map(LoanBytes::Pool), Ok)?;
        Ok(RequestLoan {
            bytes,
            choice,
            deadline,
            client,
        })
    }
}

impl RequestLoan<'_> {
    /// Sends it, and returns its id.
    pub fn send(mut self) -> u64 {
        let body = self.bytes.into_span();
        (self.client).insist(self.choice, Payload::of(&[], &body), self.deadline)
    }
}
