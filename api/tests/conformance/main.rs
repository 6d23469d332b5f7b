//! The conformance suite: what the public API promises, checked on every fabric.
//!
//! A test is a function of a [`harness::Fixture`], listed under the fabrics that it applies to in its
//! file's `conformance!` table. It runs as `SUBJECT::PROMISE::FABRIC`:
//!
//! ```sh
//! cargo test -p verbus --test conformance            # shm and tcp
//! testing/lab/test -p verbus -T conformance 'lab_ud_lossy$'  # one of the lab's fabrics
//! ```

#[macro_use]
mod harness;

mod access;
mod advertising;
mod allocation;
#[cfg(feature = "tokio")]
mod asynchronous;
mod bad_peers;
mod bulk;
mod changes;
mod closing;
mod confirmations;
mod connections;
mod counters_and_clocks;
mod crashes;
mod deadlines;
mod delivery;
mod ends;
mod exhaustion;
mod failover;
mod fan_in;
mod idle_memory;
mod lanes;
mod lazy;
mod limits;
mod local;
mod mirrors;
mod misuse;
#[cfg(feature = "rdma")]
mod multicast;
mod names;
mod oldest;
mod processes;
mod regions;
mod relays;
mod remote_memory;
mod requests;
mod shared_memory;
mod shared_regions;
mod sizes;
mod slow;
mod stamps;
mod start_and_end;
mod starts;
mod stopping;
mod streams;
mod tables;
mod teardown;
mod typed;
mod udp_host;
mod vanishing;
mod wait_sets;
mod waiting;
