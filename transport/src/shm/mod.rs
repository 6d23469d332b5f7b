//! `shm://`: rings straight under the public handles, with no daemon.
//!
//! Peers find each other through Unix sockets in the discovery directory, and pass their rings
//! as sealed memory files. The socket then stays open: its hang-up is how death is
//! noticed, without process ids or time-outs.

mod acceptor;
mod access;
mod backoff;
mod connector;
mod crowd;
mod fan_in;
pub(crate) mod parking;
mod pipe;
mod placing;
mod publisher;
mod ready_bitmap;
mod ring_end;
mod slots;
mod source;
mod subscriber;
mod watch;

pub(crate) use pipe::{ShmClient, ShmPipe, ShmReceiver, ShmSender, ShmServer};
pub(crate) use publisher::{ShmFastPath, ShmPublisher};
pub(crate) use subscriber::ShmSubscriber;
