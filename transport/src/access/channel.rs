//! What a fabric supplies for one-sided access.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use verbus_mempool::user::Span;

use super::{Access, DeviceKey, Direction, Machine};
use crate::error::Error;
use crate::runtime::notifier::Notifier;
use crate::stats::Row;

/// What a device did with a transfer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Started {
    /// The bytes have moved.
    Done,
    /// This many of them have, and it will be asked again for the rest.
    Partly(usize),
    /// [`Machine::device_done`] will follow.
    Pending,
    /// It has no room until the next pump.
    Busy,
    /// It cannot, so the bytes go in messages.
    Unable,
}

/// Carries a machine's messages to its peer whole, once and in order.
pub trait Channel {
    /// Sends a message, unless it is backed up. `pack` is lent at least 128 bytes, and returns how
    /// many it filled, a multiple of 8. It would fill `want`. Its copy is fastest if those start at
    /// the same place in a cache line as the address `source`.
    fn send(
        &mut self,
        want: usize,
        source: usize,
        pack: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> bool;

    /// Whether it sends `body` from where it lies.
    fn can_offer(&mut self, _body: &Span) -> bool {
        false
    }

    /// Sends such a body, for the peer's [`Machine::offered`]. False means that it is backed up.
    fn offer(&mut self, _head: &[u8], _body: &Span) -> bool {
        false
    }

    /// The one that it keeps until the peer reads on, if any.
    fn unsent_body(&self) -> Option<&Span> {
        None
    }

    /// Whether it has a device, so that exposures are announced.
    fn has_device(&mut self) -> bool {
        false
    }

    /// Lets the peer's device reach `span`. With `None` it is served in messages.
    fn expose(&mut self, _span: &Span, _access: Access) -> Option<DeviceKey> {
        None
    }

    /// Ends that, and keeps `span` for as long as the peer could still touch it. If `is_answered`,
    /// the peer has said that it no longer will.
    fn revoke(&mut self, _key: DeviceKey, _span: Span, _is_answered: bool) {}

    /// Has the device move all of `local`, which is not empty, to or from `remote`.
    fn start(
        &mut self,
        _id: u32,
        _direction: Direction,
        _local: &Span,
        _remote: DeviceKey,
    ) -> Started {
        Started::Unable
    }
}

/// The channel of a connection that has ended.
pub struct NoChannel;

impl Channel for NoChannel {
    fn send(&mut self, _: usize, _: usize, _: &mut dyn FnMut(&mut [u8]) -> usize) -> bool {
        false
    }
}

/// How the application's thread reaches a machine. No application code runs in the closures.
pub trait Driver {
    /// Runs `act`, then pumps and notes the machine's deadline.
    fn with(&self, act: &mut dyn FnMut(&mut Machine, &mut dyn Channel));

    /// Runs `look`, which gives the machine no work.
    fn peek(&self, look: &mut dyn FnMut(&mut Machine));

    /// Takes the input that driving the thread's network does not, without waiting.
    fn drive(&self) {}

    /// Asks to be woken for a completion, or withdraws that. Returns whether that changed it.
    fn request_wake(&self, _on: bool) -> bool {
        false
    }

    /// What the application's calls mark, if the connection needs none of them while it is idle.
    fn notifier(&self) -> Option<&Arc<Notifier>> {
        None
    }
}

/// The driver of a machine that is closed.
pub struct Ended(RefCell<Machine>);

impl Ended {
    /// One on which everything fails with `cause`.
    pub fn driver(row: Row, cause: Error) -> Rc<dyn Driver> {
        Rc::new(Self(Machine::closed(row, cause).into()))
    }
}

impl Driver for Ended {
    fn with(&self, act: &mut dyn FnMut(&mut Machine, &mut dyn Channel)) {
        act(&mut self.0.borrow_mut(), &mut NoChannel);
    }

    fn peek(&self, look: &mut dyn FnMut(&mut Machine)) {
        look(&mut self.0.borrow_mut());
    }
}
