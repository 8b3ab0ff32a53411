//! The table behind all keyed state.
//!
//! Entries live in a slab, and a hash index points into it. A [`Slot`] therefore stays valid until its
//! key is removed, so timers need no copy of the key, and iteration does not depend on the hasher's seed.
//!
//! With many keys the cost is cache misses. The index is plain linear probing, and not hashbrown, so that
//! a pass without branches can read a whole column's buckets and entries ahead and overlap their misses.

use std::hash::{BuildHasher, Hash};
use std::hint::black_box;

use foldhash::fast::RandomState;

/// The number of buckets from which reading ahead pays.
const BEYOND_CACHE: usize = 1 << 13;

/// A table with fewer slots than this keeps them when it empties, since it is likely to fill again.
const SMALL_TABLE: usize = 1 << 16;

/// Where a key's entry is. A slot is used again once its key has been removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot(u32);

impl Slot {
    #[inline]
    pub(super) fn at(index: usize) -> Self {
        Self(index as u32)
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// The result of looking a key up ahead of its use. It holds until a key is removed.
#[derive(Clone, Copy)]
pub(crate) struct Lookup {
    hash: u32,
    slot: Slot,
}

/// The slot of an empty bucket, and of a key that was not found.
const NONE: Slot = Slot(u32::MAX);
const EMPTY: Lookup = Lookup {
    hash: 0,
    slot: NONE,
};

pub(crate) struct Table<K, V> {
    /// A power of two of buckets, at most three eighths of them full.
    index: Vec<Lookup>,
    entries: Vec<Option<(K, V)>>,
    free: Vec<Slot>,
    hasher: RandomState,
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self {
            index: vec![EMPTY; 8],
            entries: Vec::new(),
            free: Vec::new(),
            hasher: RandomState::default(),
        }
    }
}

impl<K: Hash + Eq, V> Table<K, V> {
    #[inline]
    fn hash(&self, key: &K) -> u32 {
        (self.hasher.hash_one(key) >> 32) as u32
    }

    #[inline]
    fn wrap(&self, bucket: usize) -> usize {
        bucket & (self.index.len() - 1)
    }

    /// The first bucket from the home of `hash` on that is empty or is the wanted one.
    #[inline]
    fn seek(&self, hash: u32, is_wanted: impl Fn(Lookup) -> bool) -> usize {
        let mut bucket = self.wrap(hash as usize);
        while self.index[bucket].slot != NONE && !is_wanted(self.index[bucket]) {
            bucket = self.wrap(bucket + 1);
        }
        bucket
    }

    #[inline]
    fn probe(&self, hash: u32, key: &K) -> Slot {
        let holds_key = |other: Lookup| {
            other.hash == hash && self.get(other.slot).is_some_and(|(k, _)| k == key)
        };
        self.index[self.seek(hash, holds_key)].slot
    }

    #[inline]
    pub(crate) fn look_up(&self, key: &K) -> Lookup {
        let hash = self.hash(key);
        Lookup {
            hash,
            slot: self.probe(hash, key),
        }
    }

    /// Looks up a column of keys.
    pub(crate) fn look_up_all<'k>(
        &self,
        keys: impl Iterator<Item = &'k K> + Clone,
        found: &mut Vec<Lookup>,
    ) where
        K: 'k,
    {
        found.clear();
        found.extend(keys.clone().map(|key| Lookup {
            hash: self.hash(key),
            slot: NONE,
        }));
        if self.index.len() >= BEYOND_CACHE {
            found
                .iter_mut()
                .for_each(|lookup| lookup.slot = self.index[self.wrap(lookup.hash as usize)].slot);
            self.touch(found.iter().map(|lookup| lookup.slot));
        }
        for (lookup, key) in found.iter_mut().zip(keys) {
            lookup.slot = self.probe(lookup.hash, key);
        }
    }

    /// Brings entries into the cache. [`NONE`] reads the last entry, which spares a branch.
    fn touch(&self, slots: impl Iterator<Item = Slot>) {
        let Some(last) = self.entries.len().checked_sub(1) else {
            return;
        };
        black_box(
            slots
                .filter(|slot| self.entries[last.min(slot.0 as usize)].is_some())
                .count(),
        );
    }

    /// Brings into the cache whatever `read` reaches from the entries that were found.
    pub(crate) fn warm(&self, found: &[Lookup], read: impl Fn(&V) -> i64) {
        if self.index.len() >= BEYOND_CACHE {
            black_box(
                found
                    .iter()
                    .filter_map(|lookup| self.get(lookup.slot))
                    .fold(0, |sum, (_, value)| sum ^ read(value)),
            );
        }
    }

    /// Brings into the cache the entries that are about to be visited, what `read` reaches from them, and the buckets that
    /// removing them needs.
    pub(crate) fn read_ahead(&self, slots: &[Slot], read: impl Fn(&V) -> i64) {
        if self.index.len() >= BEYOND_CACHE {
            self.touch(slots.iter().copied());
            let keys = slots.iter().filter_map(|&slot| self.get(slot));
            black_box(keys.fold(0, |sum, (key, value)| {
                sum ^ read(value) ^ i64::from(self.index[self.wrap(self.hash(key) as usize)].hash)
            }));
        }
    }

    /// The slot of a key that was looked up, unless it is still absent.
    #[inline(always)]
    pub(crate) fn find(&self, lookup: Lookup, key: &K) -> Option<Slot> {
        Some(if lookup.slot == NONE {
            self.probe(lookup.hash, key)
        } else {
            lookup.slot
        })
        .filter(|&slot| slot != NONE)
    }

    /// Adds a key that [`Self::find`] did not find.
    pub(crate) fn insert(&mut self, lookup: Lookup, key: K, value: V) -> Slot {
        let slot = self.free.pop().unwrap_or_else(|| {
            assert!(
                self.entries.len() < NONE.0 as usize,
                "one worker holds fewer than 2^32 keys"
            );
            self.entries.push(None);
            Slot(self.entries.len() as u32 - 1)
        });
        self.entries[slot.0 as usize] = Some((key, value));
        if self.entries.len() > self.index.len() / 8 * 3 {
            let larger = vec![EMPTY; self.index.len() * 2];
            let old = std::mem::replace(&mut self.index, larger);
            old.into_iter()
                .filter(|bucket| bucket.slot != NONE)
                .for_each(|bucket| self.place(bucket));
        }
        self.place(Lookup { slot, ..lookup });
        slot
    }

    fn place(&mut self, lookup: Lookup) {
        let bucket = self.seek(lookup.hash, |_| false);
        self.index[bucket] = lookup;
    }

    #[inline]
    pub(crate) fn get(&self, slot: Slot) -> Option<&(K, V)> {
        self.entries.get(slot.0 as usize)?.as_ref()
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, slot: Slot) -> Option<(&K, &mut V)> {
        self.entries
            .get_mut(slot.0 as usize)?
            .as_mut()
            .map(|(key, value)| (&*key, value))
    }

    pub(crate) fn remove(&mut self, slot: Slot) {
        let Some((key, _)) = self.entries.get_mut(slot.0 as usize).and_then(Option::take) else {
            return;
        };
        self.free.push(slot);
        let mut hole = self.seek(self.hash(&key), |bucket| bucket.slot == slot);
        // Each later bucket of the run moves back into the hole, unless that lies before its home.
        let mut next = self.wrap(hole + 1);
        while self.index[hole].slot != NONE && self.index[next].slot != NONE {
            if self.wrap(next.wrapping_sub(self.index[next].hash as usize))
                >= self.wrap(next.wrapping_sub(hole))
            {
                self.index[hole] = self.index[next];
                hole = next;
            }
            next = self.wrap(next + 1);
        }
        self.index[hole] = EMPTY;
    }

    /// Every slot that may be in use.
    pub(crate) fn slots(
        &self,
    ) -> impl DoubleEndedIterator<Item = Slot> + ExactSizeIterator + use<K, V> {
        (0..self.entries.len() as u32).map(Slot)
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Gives back the memory of a large table that is nearly empty. If it says that it did, every slot has changed.
    pub(super) fn shrink(&mut self) -> bool {
        if self.entries.len() < SMALL_TABLE || self.len() > self.entries.len() / 8 {
            return false;
        }
        for (key, value) in std::mem::take(self).entries.into_iter().flatten() {
            self.insert(self.look_up(&key), key, value);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn it_agrees_with_a_hash_map_and_reuses_its_slots() {
        for keys in [3, 50, 30_000] {
            let mut random = SmallRng::seed_from_u64(keys);
            let (mut table, mut model, mut found) = (Table::default(), HashMap::new(), Vec::new());
            for _ in 0..60_000 {
                let key = random.random_range(0..keys);
                table.look_up_all([&key].into_iter(), &mut found);
                assert_eq!(table.find(found[0], &key), model.get(&key).copied());
                match model.remove(&key) {
                    Some(slot) => table.remove(slot),
                    None => _ = model.insert(key, table.insert(found[0], key, ())),
                }
                assert_eq!(table.is_empty(), model.is_empty());
            }
            assert!(table.slots().count() as u64 <= keys);
        }
    }
}
