//! What the control thread makes, and the polling thread then owns.

mod link;
mod one_sided;
mod polled_queues;
mod send_qp;

pub use link::{LinkPhase, RcLink, ReceiveQp};
pub use one_sided::{Job, Local, Piece, Purpose, WindowStep};
pub use polled_queues::PolledQueues;
pub use send_qp::{SendQp, Sent, Tables};
