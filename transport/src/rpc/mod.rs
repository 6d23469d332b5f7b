//! Request and reply: a `client` and a `server`, over a `pipe` that hides the fabric.

mod client;
mod loan;
mod pipe;
mod remote;
mod server;

pub use client::{Client, LaneChoice, Outcome, RequestLoan};
pub use pipe::Payload;
pub use remote::{Exposure, Remote};
pub(crate) use server::{Replies, ServerBackend};
pub use server::{Reply, ReplyLoan, Server};
