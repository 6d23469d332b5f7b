//! Counting the copies of one stream.

use std::ops::Range;

use verbus_proto::history::wire::Stored;
use verbus_proto::wire::sequence::{distance, is_before, later};

use super::expected::{Comparison, Expected};
use crate::Error;

/// What one address has said of a stream.
#[derive(Debug, Clone, Copy)]
pub(super) struct Holding {
    /// Its archive has every message from the tally's start up to here.
    pub next: u64,
    /// The end of the gap that follows, if one does.
    pub gap_end: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Tally {
    pub confirmed: Range<u64>,
    /// By address.
    pub holdings: Vec<Holding>,
    /// Where the first gap stopped confirmation, and the latest gap's error.
    pub loss: Option<(u64, Error)>,
    /// Set if bytes are compared.
    pub expected: Option<Expected>,
}

/// Which addresses lead to one archive, and how many archives must have a message.
#[derive(Debug)]
pub(super) struct Quorum {
    /// By address, the id of its archive once that has answered.
    pub ids: Vec<Option<u64>>,
    pub copies: usize,
}

impl Quorum {
    /// The addresses that lead to the same archive as this one, which is among them.
    pub fn aliases(&self, index: usize) -> impl Iterator<Item = usize> + Clone {
        let is_alias = move |other: &usize| {
            *other == index || self.ids[index].is_some() && self.ids[*other] == self.ids[index]
        };
        (0..self.ids.len()).filter(is_alias)
    }

    /// The first address of each archive.
    pub fn archives(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.ids.len()).filter(|index| self.aliases(*index).next() == Some(*index))
    }

    /// The highest value that enough archives reach.
    fn reached(&self, value: impl Fn(usize) -> u64) -> Option<u64> {
        let values = self.archives().map(&value);
        let is_reached =
            |it: &u64| values.clone().filter(|other| other >= it).count() >= self.copies;
        values.clone().filter(is_reached).max()
    }
}

impl Tally {
    pub fn new(first: u64, addresses: usize) -> Self {
        let (next, gap_end) = (first, None);
        Self {
            confirmed: first..first,
            holdings: vec![Holding { next, gap_end }; addresses],
            loss: None,
            expected: None,
        }
    }

    fn offset(&self, number: u64) -> u64 {
        distance(self.confirmed.start, number)
    }

    /// What the archive at an address has, by whichever of its addresses has said most.
    pub fn holding(&self, quorum: &Quorum, index: usize) -> Holding {
        let said = quorum.aliases(index).map(|alias| self.holdings[alias]);
        let most = said.max_by_key(|it| (self.offset(it.next), it.gap_end.is_some()));
        most.unwrap_or(self.holdings[index])
    }

    /// Takes an address's answer about the messages from `from` on, and returns whether more are
    /// confirmed.
    pub fn hear(&mut self, quorum: &Quorum, index: usize, from: u64, stored: Stored) -> bool {
        let holding = &mut self.holdings[index];
        if !is_before(holding.next, from) {
            holding.next = later(holding.next, stored.next);
            holding.gap_end = Some(stored.gap_end).filter(|end| is_before(holding.next, *end));
        }
        let reached = quorum.reached(|index| self.offset(self.holding(quorum, index).next));
        let end = self.confirmed.start.wrapping_add(reached.unwrap_or(0));
        let before = self.confirmed.end;
        self.confirmed.end = later(before, end);
        (self.expected.iter_mut()).for_each(|it| it.forget_before(self.confirmed.end));
        self.confirmed.end != before
    }

    /// Forgets what an address has said, since another archive is there now.
    pub fn forget(&mut self, index: usize) {
        let (next, gap_end) = (self.confirmed.start, None);
        self.holdings[index] = Holding { next, gap_end };
        (self.expected.iter_mut()).for_each(|it| it.by_address[index] = Comparison::Going);
    }

    pub fn comparison(&self, index: usize) -> Comparison {
        (self.expected.as_ref()).map_or(Comparison::Going, |it| it.by_address[index])
    }

    /// Whether there is anything to ask of an address.
    pub fn is_asked(&self, index: usize) -> bool {
        self.holdings[index].gap_end.is_none() && self.comparison(index) == Comparison::Going
    }

    /// Whether gaps keep the messages before `next` from ever being confirmed.
    pub fn is_barred(&self, quorum: &Quorum, next: u64) -> bool {
        let ceiling = quorum.reached(|index| match self.holding(quorum, index) {
            Holding { gap_end: None, .. } => u64::MAX,
            holding => self.offset(holding.next),
        });
        is_before(self.confirmed.end, next) && ceiling.is_some_and(|it| it < self.offset(next))
    }

    /// Whether they keep the very next message from it.
    pub fn is_stuck(&self, quorum: &Quorum) -> bool {
        self.is_barred(quorum, self.confirmed.end.wrapping_add(1))
    }

    /// Starts again after the earliest gap from which confirmation can go on.
    pub fn pass_gap(&mut self, quorum: &Quorum, error: Error) {
        let stopped_at = self.loss.take().map_or(self.confirmed.end, |(at, _)| at);
        self.loss = Some((stopped_at, error));
        while let Some(start) =
            (self.holdings.iter().filter_map(|it| it.gap_end)).min_by_key(|end| self.offset(*end))
        {
            self.confirmed = start..later(start, self.confirmed.end);
            for holding in &mut self.holdings {
                holding.next = later(holding.next, start);
                holding.gap_end = holding.gap_end.filter(|end| is_before(start, *end));
            }
            if !self.is_stuck(quorum) {
                break;
            }
        }
    }
}
