//! What the market-data examples share.

pub mod book;
pub mod market;
