//! One stream to any number of receivers.
//!
//! The [`Sender`] multicasts frames, repairs and heartbeats. A receiver's [`Audience`] decides where
//! it enters each stream that it hears, and a [`Follower`] then puts that stream in order. Receivers
//! speak only to the sender, by unicast.
//!
//! Every frame starts with a position record, so whoever decodes them counts lost messages exactly.

mod audience;
mod follower;
mod members;
mod outline;
mod sender;

pub use audience::{Audience, Entry};
pub use follower::{Follower, FollowerConfig, Parting, Step};
pub use members::{MEMBERS, Membership, Progress};
pub use sender::{Sender, SenderConfig};

/// The member id under which a subscriber follows a stream for the `count`th time.
pub fn member_id(subscriber: u64, count: u16) -> u64 {
    subscriber << 16 | u64::from(count)
}

/// What is the same in all the member ids of one subscriber.
pub fn subscriber_of(member: u64) -> u64 {
    member >> 16
}

/// Catalogue packets sent for one `Fetch`.
const CATALOGUE_BURST: usize = 16;
