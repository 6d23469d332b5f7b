//! A subscriber that can leave one item for the next call. A poll can stop only after an item, and
//! `receive_into` must stop before one that is not a row.

use std::cell::RefCell;
use std::collections::BTreeSet;

use pyo3::Python;
use verbus::{Item, Message, OwnedItem, Position, Start, Waitable};

use crate::local::{with_gil, without_gil};
use crate::posted::Posted;
use crate::waiting::Waits;

/// After a shorter poll, another would keep the first messages waiting for a slow stream.
const FULL_POLL: usize = 64;

thread_local! {
    /// The keys, in wait sets, of the subscribers that have a peeked item.
    static PEEKED: RefCell<BTreeSet<u64>> = const { RefCell::new(BTreeSet::new()) };
}

pub fn peeked(is_wanted: impl Fn(u64) -> bool) -> Vec<u64> {
    PEEKED.with_borrow(|keys| keys.iter().copied().filter(|key| is_wanted(*key)).collect())
}

/// A key's place in `PEEKED`.
struct Listed(u64);

impl Drop for Listed {
    fn drop(&mut self) {
        let _ = PEEKED.try_with(|keys| keys.borrow_mut().remove(&self.0));
    }
}

pub struct Peekable {
    pub subscriber: verbus::Subscriber,
    /// The item at which `take_while` stopped. It comes first.
    peeked: Option<OwnedItem>,
    listed: Option<Listed>,
    pub posted: Posted,
    /// Whether `receive_into` has passed an end since it last returned 0.
    pub has_seen_end: bool,
}

impl Peekable {
    pub fn new(subscriber: verbus::Subscriber) -> Self {
        Self {
            subscriber,
            peeked: None,
            listed: None,
            posted: Posted::default(),
            has_seen_end: false,
        }
    }

    #[inline(always)]
    pub fn poll_while(
        &mut self,
        py: Python<'_>,
        limit: usize,
        mut handle: impl FnMut(Item<'_>, &mut Posted) -> bool,
    ) {
        if self.peeked.is_some() || !self.posted.is_quick() {
            return self.poll_slowly(py, limit, &mut handle);
        }
        let posted = &mut self.posted;
        self.subscriber.poll_while(
            limit,
            #[inline(always)]
            |item| handle(item, posted),
        );
    }

    #[cold]
    fn poll_slowly(
        &mut self,
        py: Python<'_>,
        limit: usize,
        handle: &mut dyn FnMut(Item<'_>, &mut Posted) -> bool,
    ) {
        let mut handle = |item: Item<'_>| handle(item, &mut self.posted);
        self.listed = None;
        match self.peeked.take() {
            Some(OwnedItem::Message(message)) => handle(Item::Message(message.as_message())),
            Some(OwnedItem::Gap(gap)) => handle(Item::Gap(gap)),
            Some(OwnedItem::End(stream)) => handle(Item::End(stream)),
            Some(OwnedItem::Interrupted(stream)) => handle(Item::Interrupted(stream)),
            Some(OwnedItem::Changed(from)) => handle(Item::Changed(from)),
            Some(OwnedItem::CaughtUp) => handle(Item::CaughtUp),
            _ => without_gil(py, || {
                (self.subscriber).poll_while(limit, |item| with_gil(|| handle(item))) > 0
            }),
        };
    }

    /// Has wait sets report it under `key` for as long as it has a peeked item.
    pub fn list_if_peeked(&mut self, key: u64) {
        self.listed = None;
        if self.peeked.is_some() {
            PEEKED.with_borrow_mut(|keys| keys.insert(key));
            self.listed = Some(Listed(key));
        }
    }

    /// Offers `take` up to `limit` of the messages that have arrived, each with its index, and
    /// returns how many it took. It stops before one that is refused, and before any other item.
    #[inline(always)]
    pub fn take_while(
        &mut self,
        limit: usize,
        mut take: impl FnMut(usize, Message<'_>) -> bool,
    ) -> usize {
        let (mut taken, peeked) = (0, &mut self.peeked);
        if let Some(OwnedItem::Message(message)) = peeked
            && take(0, message.as_message())
        {
            (*peeked, taken) = (None, 1);
        }
        while taken < limit && peeked.is_none() {
            let polled = self.subscriber.poll_while(
                limit - taken,
                #[inline(always)]
                |item| match item {
                    Item::Message(message) if take(taken, message) => {
                        taken += 1;
                        true
                    }
                    _ => {
                        keep(peeked, item);
                        false
                    }
                },
            );
            if polled < FULL_POLL {
                break;
            }
        }
        taken
    }

    /// Adds or removes a pattern, and drops a peeked item that this has outdated.
    pub fn change(
        &mut self,
        apply: impl FnOnce(&mut verbus::Subscriber) -> verbus::Result<()>,
    ) -> verbus::Result<()> {
        apply(&mut self.subscriber)?;
        self.peeked.take_if(|item| match item {
            OwnedItem::Message(message) => !self.subscriber.matches(message.topic()),
            item => matches!(item, OwnedItem::Changed(_)),
        });
        self.listed.take_if(|_| self.peeked.is_none());
        Ok(())
    }

    /// The item at which `take_while` stopped.
    pub fn peek(&self) -> Option<&OwnedItem> {
        self.peeked.as_ref()
    }

    /// Just before a peeked item, which the subscriber counts as handed over.
    pub fn checkpoint(&self) -> verbus::Result<Start> {
        let checkpoint = match self.subscriber.checkpoint()? {
            Start::Checkpoint(checkpoint) => checkpoint,
            unmoved => return Ok(unmoved),
        };
        let (stream, first) = match &self.peeked {
            Some(OwnedItem::Message(message)) => {
                let at = message.as_message().position();
                (at.stream, Some(at.sequence))
            }
            Some(OwnedItem::Gap(gap)) => (gap.stream, Some(gap.first)),
            Some(OwnedItem::End(stream) | OwnedItem::Interrupted(stream)) => (*stream, None),
            _ => return Ok(Start::Checkpoint(checkpoint)),
        };
        let Some(next) = checkpoint.positions().find(|it| it.stream == stream) else {
            return Ok(Start::Checkpoint(checkpoint));
        };
        // A stream that is out of order resumes from further back. Numbers wrap.
        let is_earlier = |first: &u64| (first.wrapping_sub(next.sequence) as i64) < 0;
        let sequence = first.filter(is_earlier).unwrap_or(next.sequence);
        Ok(Start::Checkpoint(
            checkpoint.at(Position { stream, sequence }),
        ))
    }

    /// Whether a stream has ended, even before the start in the archives, which brings no item.
    pub fn has_ended_stream(&self) -> bool {
        matches!(self.checkpoint(), Ok(Start::Checkpoint(it)) if it.has_ended_stream())
    }

    pub fn is_done(&self) -> bool {
        self.peeked.is_none() && self.subscriber.is_done()
    }
}

#[cold]
fn keep(peeked: &mut Option<OwnedItem>, item: Item<'_>) {
    *peeked = Some(item.into());
}

impl Waits for Peekable {
    fn handle(&self) -> &dyn Waitable {
        &self.subscriber
    }

    fn is_ready(&self) -> bool {
        self.peeked.is_some()
    }
}
