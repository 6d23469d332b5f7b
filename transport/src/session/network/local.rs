//! `?local=shm`: moving a new connection to shared memory, before anything else is said on it.
//!
//! The dialler asks over the network for a ticket, which names a Unix socket at random. If it finds
//! that socket, the listener is on its host, whatever their addresses say. The handshake then
//! starts afresh on the new link, key and accept hook included, under the network's names for both
//! ends. In any other case it goes on over the network.

use verbus_proto::wire::handshake::{Answer, LocalStep, Ticket};
use verbus_proto::wire::sequence::digest;

use super::Network;
use super::turn::{Attempt, LinkRef, Owner};
use crate::config::keys;
use crate::error::{Error, Result, protocol};
use crate::link::{LinkRequestId, NewLink, ServiceId, local};
use crate::state::node::refusal;
use crate::util::log;

/// How far a half-open connection has got with that.
#[derive(Debug, Clone, Copy, Default)]
pub enum Move {
    #[default]
    Unasked,
    Asked,
    /// The listen or the dial in shared memory is under way.
    Trying(Attempt),
    /// It stays where it is.
    Settled,
}

impl Network {
    /// Opens the handshake on a link that we have dialled.
    pub fn dial_connected(&mut self, dial: usize, key: usize) {
        if !self.dials[dial].node.address.options.local {
            return self.open_handshake(dial, key);
        }
        self.connections[key].moving = Move::Asked;
        self.send_handshake(key, LocalStep::Ask.encode());
    }

    /// Takes a listener's message, unless it is to be one of the ordinary handshake.
    pub fn take_ticket(&mut self, dial: usize, key: usize, bytes: &[u8]) -> Result<bool> {
        let step = match self.connections[key].moving {
            Move::Unasked | Move::Settled => return Ok(false),
            _ => LocalStep::decode(bytes).map_err(protocol)?,
        };
        match (self.connections[key].moving, step) {
            (Move::Asked, Some(LocalStep::Offer(ticket))) => {
                if let Err(cause) = self.try_move(Owner::Dial(dial), key, &ticket) {
                    self.stay(dial, key, &cause);
                }
            }
            (Move::Asked, Some(LocalStep::Decline)) => {
                self.stay(dial, key, &"the listener offers none");
            }
            _ => {
                // A listener that is busy says so at any time.
                let answer = Answer::decode(bytes).map_err(protocol)?;
                let cause = refusal(&answer);
                return Err(cause.unwrap_or_else(|| protocol("the peer answered another question")));
            }
        }
        Ok(true)
    }

    fn stay(&mut self, dial: usize, key: usize, cause: &dyn std::fmt::Display) {
        let remote = &self.connections[key].remote;
        log!(debug, remote, "not using shared memory: {cause}");
        self.settle_move(key);
        self.open_handshake(dial, key);
    }

    /// Answers a dialler's message if it is the first, and asks for a ticket.
    pub fn offer_ticket(&mut self, owner: Owner, key: usize, bytes: &[u8]) -> bool {
        let is_first = matches!(self.connections[key].moving, Move::Unasked);
        self.settle_move(key);
        if !is_first || LocalStep::decode(bytes) != Ok(Some(LocalStep::Ask)) {
            return false;
        }
        let options = &self.node_of(owner).address.options;
        // Each group's socket has its own permissions.
        let group = options.group.as_deref().unwrap_or_default();
        let socket = digest(self.local_socket, group.as_bytes());
        let ticket = options
            .local
            .then(|| keys::nonce().map(|secret| Ticket { socket, secret }));
        let offered =
            ticket.map(|it| it.and_then(|it| self.try_move(owner, key, &it).map(|()| it)));
        let step = match offered {
            Some(Ok(ticket)) => LocalStep::Offer(ticket),
            Some(Err(cause)) => {
                log!(warn, "cannot offer shared memory: {cause}");
                LocalStep::Decline
            }
            None => LocalStep::Decline,
        };
        self.send_handshake(key, step.encode());
        true
    }

    fn try_move(&mut self, owner: Owner, key: usize, ticket: &Ticket) -> Result<()> {
        let local = local::address_of(&self.node_of(owner).address, ticket);
        // Errors name this one, which has no secret.
        let mut named = local.clone();
        named.name = "local".into();
        let (attempt, ()) = self.attempt(owner, &named, |fabric, id| match owner {
            Owner::Dial(_) => fabric.dial(id, &local, ServiceId::Stream),
            _ => fabric.listen(id, &local, ServiceId::Stream).map(drop),
        })?;
        self.connections[key].moving = Move::Trying(attempt);
        self.moves.insert(attempt.request_id, key);
        Ok(())
    }

    /// Ends any attempt to move a connection.
    pub fn settle_move(&mut self, key: usize) {
        let moving = &mut self.connections[key].moving;
        if let Move::Trying(attempt) = std::mem::replace(moving, Move::Settled) {
            self.moves.remove(&attempt.request_id);
            self.cancel(Some(attempt));
        }
    }

    /// Takes the link to which connection `old` moves.
    pub fn moved(&mut self, old: usize, link: LinkRef, mut new: NewLink) {
        self.settle_move(old);
        let connection = &self.connections[old];
        let Some(owner) = connection.owner else {
            return self.fabrics[link.fabric].fabric.close(link.id);
        };
        (new.local, new.remote) = (connection.local.clone(), connection.remote.clone());
        let key = self.link_up(owner, link, new);
        (self.connections[key].moving, self.connections[key].is_shm) = (Move::Settled, true);
        if let Owner::Dial(dial) = owner {
            // The listener keeps both until now, in case we could not use the new one.
            self.connections[old].owner = None;
            self.close(old, None);
            self.open_handshake(dial, key);
        } else {
            self.admit_half_open(owner, key);
        }
    }

    /// Takes the failure of an attempt to move, and returns whether `request_id` was one.
    pub fn failed_to_move(&mut self, request_id: LinkRequestId, cause: &Error) -> bool {
        let Some(&key) = self.moves.get(&request_id) else {
            return false;
        };
        if let Some(Owner::Dial(dial)) = self.connections[key].owner {
            self.stay(dial, key, cause);
        }
        true
    }
}
