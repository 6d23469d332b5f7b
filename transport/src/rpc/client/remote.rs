//! Which of a client's connections its remote is.

use std::time::Instant;

use super::routing::Route;
use super::{Client, LaneChoice};
use crate::error::{Error, ErrorKind, Result};
use crate::rpc::Remote;
use crate::runtime::clock::after;

impl Client {
    /// Our end of the connection that the next request with `choice` would take.
    pub fn remote(&mut self, choice: LaneChoice) -> Result<Remote> {
        let options = &self.listed.node.address.options;
        if options.connect && !self.has_ever_connected() {
            self.wait_for_server(after(Instant::now(), options.liveness))?;
        }
        // A connection may have come up since the last poll.
        let key = self.fixed_connection(choice).or_else(|_| {
            self.receive_and_keep();
            self.fixed_connection(choice)
        });
        let address = &self.listed.node.address;
        let lane = &self.connections[key.map_err(|cause| cause.at(address))?];
        let (driver, reactor) = (lane.sender.borrow().driver(), self.reactor.clone());
        Ok(Remote::new(driver, Some(reactor), address.options.wait))
    }

    fn fixed_connection(&self, choice: LaneChoice) -> Result<usize> {
        let key = match self.route(choice) {
            Route::Server(index) => match self.servers[index].candidates(choice) {
                (_, 0) => None,
                (lane, 1) => self.servers[index].lanes[lane],
                _ => return Err(not_fixed("lanes")),
            },
            Route::LeastBusy => return Err(not_fixed("servers")),
            Route::Nowhere => None,
        };
        let key = key.filter(|key| !self.connections[*key].is_closed());
        let message =
            "a remote needs a connection, and there is none; call `wait_for_server` first";
        key.ok_or_else(|| Error::new(ErrorKind::Closed, message))
    }
}

fn not_fixed(what: &str) -> Error {
    let message = format!(
        "a remote is one connection, and the next request may go to any of several {what}; \
         choose one with `set_key`"
    );
    Error::new(ErrorKind::Invalid, message)
}
