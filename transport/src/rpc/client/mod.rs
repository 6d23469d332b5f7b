//! A client of one service, connected to each lane of each server on its list.
//!
//! `state` has its requests in flight, `servers` its list and `connection` one lane of one server.
//! `routing` says where a request may go. The other files are the client's activities.

mod connection;
mod loan;
mod receiving;
mod remote;
mod routing;
mod sending;
mod servers;
mod state;
mod timers;
mod waiting;

pub use loan::RequestLoan;
pub use state::{Client, LaneChoice, Outcome};
