//! The protocols of verbus. Nothing here does I/O or reads a clock.
//!
//! Internal to verbus; not a stable interface.

#![forbid(unsafe_code)]

pub mod backoff;
