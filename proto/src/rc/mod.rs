//! The link protocol of RDMA reliable connections, RC and XRC.
//!
//! The adapter orders and retransmits. What is left is never to send without a receive posted at the
//! other end, when all of a thread's peers draw on one queue of receives.

mod connect_data;
mod credit_pool;
mod flow;
mod header;
pub mod sizes;

pub use connect_data::{ConnectData, Purpose, RECEIVE_LEN_MIN, Refusal, VERSION};
pub use credit_pool::{CreditPool, RECEIVES_PER_CONNECTION};
pub use flow::{Control, Flow, RENDEZVOUS_SLOTS, Violation};
pub use header::{Descriptor, HEADER_LEN, Header, Kind, LinkName};
