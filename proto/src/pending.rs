//! The requests in flight, under ids that a late reply cannot be mistaken for.

use slab::Slab;

/// The low bits of an id are its slot. The rest count requests, and take years to wrap.
const SLOT_BITS: u32 = 20;

/// The most requests that can be in flight.
pub const IN_FLIGHT_MAX: usize = 1 << SLOT_BITS;

/// What a table holds without a long one's memory.
const SHORT: usize = 16;

/// An empty table's memory.
#[derive(Debug)]
pub struct Table<T>(Slab<(u64, T)>);

/// A bounded table of requests. Removing one ends it, so each ends once.
#[derive(Debug)]
pub struct Pending<T> {
    slots: Slab<(u64, T)>,
    /// Its own memory, while `slots` has a long table's.
    short: Option<Table<T>>,
    capacity: usize,
    issued: u64,
}

impl<T> Pending<T> {
    /// Makes a table for `capacity` requests, which counts on from `issued`.
    pub fn new(capacity: usize, issued: u64) -> Self {
        assert!(capacity <= IN_FLIGHT_MAX);
        Self {
            slots: Slab::with_capacity(capacity.min(SHORT)),
            short: None,
            capacity,
            issued,
        }
    }

    /// Whether the next insertion would allocate.
    #[inline]
    pub fn must_lengthen(&self) -> bool {
        self.slots.len() == self.slots.capacity()
    }

    /// Then moves it to memory for all its requests: `spare`, or new.
    pub fn lengthen(&mut self, spare: Option<Table<T>>) {
        let mut long = spare.map_or_else(Slab::new, |spare| spare.0);
        long.reserve_exact(self.capacity);
        // It is full, so each keeps its slot.
        self.slots.drain().for_each(|slot| _ = long.insert(slot));
        self.short = Some(Table(std::mem::replace(&mut self.slots, long)));
    }

    /// Gives that memory up, if it has it and is empty.
    #[inline]
    pub fn shorten(&mut self) -> Option<Table<T>> {
        let short = self.short.take_if(|_| self.slots.is_empty())?;
        self.slots.clear();
        Some(Table(std::mem::replace(&mut self.slots, short.0)))
    }

    /// The id that the next insertion will have, unless the table is full.
    #[inline]
    pub fn next_id(&self) -> Option<u64> {
        (self.slots.len() < self.capacity).then(|| self.vacant_id())
    }

    #[inline]
    fn vacant_id(&self) -> u64 {
        self.issued << SLOT_BITS | self.slots.vacant_key() as u64
    }

    /// Adds the request that [`Pending::next_id`] named.
    #[inline]
    pub fn insert(&mut self, request: T) {
        self.slots.insert((self.vacant_id(), request));
        self.issued = self.issued.wrapping_add(1);
    }

    /// The request, if it has not ended.
    #[inline]
    pub fn get(&self, id: u64) -> Option<&T> {
        let (found, request) = self.slots.get(id as usize % IN_FLIGHT_MAX)?;
        (*found == id).then_some(request)
    }

    /// The same, to change.
    #[inline]
    pub fn get_mut(&mut self, id: u64) -> Option<&mut T> {
        let (found, request) = self.slots.get_mut(id as usize % IN_FLIGHT_MAX)?;
        (*found == id).then_some(request)
    }

    /// Ends the request, if it has not ended.
    #[inline]
    pub fn remove(&mut self, id: u64) -> Option<T> {
        self.get_mut(id)?;
        Some(self.slots.remove(id as usize % IN_FLIGHT_MAX).1)
    }

    /// Every request in flight, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.slots.iter().map(|(_, (id, request))| (*id, request))
    }

    /// The same, to change.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u64, &mut T)> {
        self.slots
            .iter_mut()
            .map(|(_, (id, request))| (*id, request))
    }

    /// How many are in flight.
    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// Whether none is.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_id_never_ends_the_request_that_took_its_slot() {
        for issued in [0, u32::MAX.into(), (1 << 44) - 1, u64::MAX] {
            let mut pending = Pending::new(1, issued);
            let old = pending.next_id().unwrap();
            pending.insert("old");
            assert_eq!(
                (pending.next_id(), pending.remove(old)),
                (None, Some("old"))
            );
            let new = pending.next_id().unwrap();
            pending.insert("new");
            assert_eq!(
                (pending.remove(old), pending.remove(new)),
                (None, Some("new"))
            );
        }
    }
}
