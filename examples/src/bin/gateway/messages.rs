//! What trader and gateway say to each other: plain structs, read in place.

use bytemuck::{Pod, Zeroable};
use verbus::{Plain, Schema};

pub const SERVICE: &str = "orders";

/// Buys `quantity` shares. An account has one order at the exchange at a time.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Order {
    pub account: u64,
    pub id: u64,
    pub quantity: u64,
}

/// The answer to an order or a query.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Fill {
    /// The account's shares, with this order's.
    pub position: u64,
    pub lane: u64,
}

/// Places the order.
pub const PLACE: Schema<Order, Plain> = Schema::new("order.place.v1");
/// Asks what became of the order. It changes nothing, so it is always safe to send again.
pub const QUERY: Schema<Order, Plain> = Schema::new("order.query.v1");
pub const FILL: Schema<Fill, Plain> = Schema::new("order.fill.v1");
