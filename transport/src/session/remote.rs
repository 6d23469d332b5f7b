//! How the application's thread reaches a network connection's one-sided access.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::reactor::Reactor;
use crate::access::{Channel, Driver, Machine, NoChannel};
use crate::runtime::notifier::Notifier;

pub(super) struct NetDriver {
    reactor: Rc<Reactor>,
    connection: usize,
    notifier: Arc<Notifier>,
    /// The machine, once the connection has gone. Completions may still be taken from it.
    pub ended: RefCell<Option<Machine>>,
}

impl NetDriver {
    pub fn new(reactor: &Rc<Reactor>, connection: usize) -> Rc<Self> {
        let mut network = reactor.network();
        network.connections[connection].access().unread.is_wanted = true;
        network.watch_unread(connection);
        Rc::new(Self {
            reactor: Rc::clone(reactor),
            connection,
            notifier: reactor.notifiers.notifier(),
            ended: RefCell::default(),
        })
    }
}

impl Driver for NetDriver {
    fn with(&self, act: &mut dyn FnMut(&mut Machine, &mut dyn Channel)) {
        match &mut *self.ended.borrow_mut() {
            Some(machine) => act(machine, &mut NoChannel),
            None => self.reactor.network().with_access(self.connection, act),
        }
    }

    fn notifier(&self) -> Option<&Arc<Notifier>> {
        Some(&self.notifier)
    }

    fn peek(&self, look: &mut dyn FnMut(&mut Machine)) {
        if let Some(machine) = &mut *self.ended.borrow_mut() {
            return look(machine);
        }
        let mut network = self.reactor.network();
        look(&mut network.connections[self.connection].access().machine);
    }
}
