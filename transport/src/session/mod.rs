//! Publishing, subscribing and request pipes on links.
//!
//! A thread has one `network`, with all its fabrics and connections. Its `reactor` drives that from
//! the application's calls or, in their absence, from the progress thread. The handles here,
//! `publisher`, `subscriber` and `pipe`, are the application's alone.

mod frames;
mod network;
mod pipe;
mod publisher;
pub mod reactor;
mod reassembly;
mod remote;
mod subscriber;

pub(crate) use network::linger::LingerSet;
pub(crate) use pipe::{NetClient, NetPipe, NetReceiver, NetSender, NetServer};
pub(crate) use publisher::NetPublisher;
pub(crate) use subscriber::NetSubscriber;
