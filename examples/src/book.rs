//! One stock's order book.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use verbus_feeds::itch::{Change, Side};

/// The shares at one price, which is in ten-thousandths of a dollar.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Level {
    /// The price.
    pub price: u32,
    /// The sum of its orders.
    pub shares: u64,
}

/// The best prices. It displays as `bid 300 @ 99.9900 ask 100 @ 100.0100`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Top {
    /// The highest bid.
    pub bid: Option<Level>,
    /// The lowest offer.
    pub ask: Option<Level>,
}

impl fmt::Display for Top {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, level) in [("bid", self.bid), (" ask", self.ask)] {
            match level {
                Some(Level { price, shares }) => write!(
                    f,
                    "{name} {shares} @ {}.{:04}",
                    price / 10_000,
                    price % 10_000
                )?,
                None => write!(f, "{name} -")?,
            }
        }
        Ok(())
    }
}

#[derive(Debug, Clone, Copy)]
struct Order {
    side: Side,
    price: u32,
    shares: u32,
}

/// The resting orders that we know of.
#[derive(Debug, Default)]
pub struct Book {
    orders: HashMap<u64, Order>,
    bids: BTreeMap<u32, u64>,
    asks: BTreeMap<u32, u64>,
}

impl Book {
    /// Applies a change. Returns false if it is about an order that the book lacks.
    pub fn apply(&mut self, change: Change) -> bool {
        match change {
            Change::Add {
                order,
                side,
                shares,
                price,
            } => {
                self.add(
                    order,
                    Order {
                        side,
                        price,
                        shares,
                    },
                );
                Some(())
            }
            Change::Reduce { order, shares } => self.remove(order).map(|old| {
                self.add(
                    order,
                    Order {
                        shares: old.shares.saturating_sub(shares),
                        ..old
                    },
                );
            }),
            Change::Delete { order } => self.remove(order).map(drop),
            Change::Replace {
                order,
                new_order,
                shares,
                price,
            } => self.remove(order).map(|old| {
                self.add(
                    new_order,
                    Order {
                        price,
                        shares,
                        ..old
                    },
                )
            }),
            Change::None => Some(()),
            Change::Unreadable => None,
        }
        .is_some()
    }

    /// The best prices.
    pub fn top(&self) -> Top {
        let level = |(&price, &shares)| Level { price, shares };
        Top {
            bid: self.bids.last_key_value().map(level),
            ask: self.asks.first_key_value().map(level),
        }
    }

    fn levels(&mut self, side: Side) -> &mut BTreeMap<u32, u64> {
        match side {
            Side::Buy => &mut self.bids,
            Side::Sell => &mut self.asks,
        }
    }

    fn add(&mut self, reference: u64, order: Order) {
        self.remove(reference);
        if order.shares > 0 {
            *self.levels(order.side).entry(order.price).or_default() += u64::from(order.shares);
            self.orders.insert(reference, order);
        }
    }

    fn remove(&mut self, reference: u64) -> Option<Order> {
        let order = self.orders.remove(&reference)?;
        let levels = self.levels(order.side);
        let shares = levels.get_mut(&order.price)?;
        *shares -= u64::from(order.shares);
        if *shares == 0 {
            levels.remove(&order.price);
        }
        Some(order)
    }
}
