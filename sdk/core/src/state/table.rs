//! The hash table that holds the keyed state that is in memory.
//!
//! Entries live in a slab, and a hash index points into the slab. A [`Slot`] therefore stays valid
//! until its key is removed. As a result, a timer can refer to a slot and needs no copy of the key,
//! and the order of iteration does not depend on the hasher's seed.
//!
//! With many keys, cache misses dominate the cost. The index uses plain linear probing instead of
//! hashbrown, so that a branch-free pass can prefetch the buckets and entries of many keys and
//! overlap their cache misses.

use std::hash::{BuildHasher, Hash};
use std::hint::black_box;

use foldhash::fast::RandomState;

/// The number of buckets at which the table outgrows the CPU cache, so that prefetching is
/// worthwhile.
const MIN_BUCKETS_TO_PREFETCH: usize = 1 << 13;

/// The number of slots below which a table does not shrink, because the table is likely to fill
/// again.
const MIN_SLOTS_TO_SHRINK: usize = 1 << 16;

/// The position of a key's entry in the slab. A slot is reused after its key has been removed.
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

/// A key's hash and slot. A lookup is the result of searching for a key ahead of its use, and stays
/// valid until any key is removed. The buckets of the index are also stored as `Lookup`s.
#[derive(Clone, Copy)]
pub(crate) struct Lookup {
    hash: u32,
    slot: Slot,
}

/// The slot of an empty bucket, and of a key that was not found.
const NO_SLOT: Slot = Slot(u32::MAX);
/// An empty bucket.
const EMPTY_BUCKET: Lookup = Lookup {
    hash: 0,
    slot: NO_SLOT,
};

/// A hash table whose entries have stable [`Slot`]s.
pub(crate) struct Table<K, V> {
    /// The buckets. Their number is a power of two, and at most three eighths of them are occupied.
    index: Vec<Lookup>,
    /// The slab of entries, indexed by slot.
    entries: Vec<Option<(K, V)>>,
    /// The slots whose entries are `None`.
    free: Vec<Slot>,
    hasher: RandomState,
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self {
            index: vec![EMPTY_BUCKET; 8],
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

    /// Wraps a hash or a bucket number into the range of the index.
    #[inline]
    fn wrap(&self, bucket: usize) -> usize {
        bucket & (self.index.len() - 1)
    }

    /// Probes from the *home* bucket of `hash`, which is the bucket that the hash wraps to, and
    /// returns the first bucket that is empty or satisfies `is_wanted`.
    #[inline]
    fn seek(&self, hash: u32, is_wanted: impl Fn(Lookup) -> bool) -> usize {
        let mut bucket = self.wrap(hash as usize);
        while self.index[bucket].slot != NO_SLOT && !is_wanted(self.index[bucket]) {
            bucket = self.wrap(bucket + 1);
        }
        bucket
    }

    /// Returns the slot of a key, or [`NO_SLOT`] if the key is absent.
    #[inline]
    fn probe(&self, hash: u32, key: &K) -> Slot {
        let holds_key = |other: Lookup| {
            other.hash == hash && self.get(other.slot).is_some_and(|(k, _)| k == key)
        };
        self.index[self.seek(hash, holds_key)].slot
    }

    /// Looks up one key. Pass the result to [`Self::find`] or [`Self::insert`].
    #[inline]
    pub(crate) fn look_up(&self, key: &K) -> Lookup {
        let hash = self.hash(key);
        Lookup {
            hash,
            slot: self.probe(hash, key),
        }
    }

    /// Looks up many keys with prefetching, and replaces the content of `found` with the results.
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
            slot: NO_SLOT,
        }));
        if self.index.len() >= MIN_BUCKETS_TO_PREFETCH {
            for lookup in found.iter_mut() {
                lookup.slot = self.index[self.wrap(lookup.hash as usize)].slot;
            }
            self.prefetch_entries(found.iter().map(|lookup| lookup.slot));
        }
        for (lookup, key) in found.iter_mut().zip(keys) {
            lookup.slot = self.probe(lookup.hash, key);
        }
    }

    /// Prefetches entries into the CPU cache. For [`NO_SLOT`], the last entry is read instead,
    /// which avoids a branch.
    fn prefetch_entries(&self, slots: impl Iterator<Item = Slot>) {
        let Some(last) = self.entries.len().checked_sub(1) else {
            return;
        };
        black_box(
            slots
                .filter(|slot| self.entries[last.min(slot.0 as usize)].is_some())
                .count(),
        );
    }

    /// Prefetches the memory that `read` accesses for each entry that was found. The number that
    /// `read` returns only keeps the compiler from removing the access.
    pub(crate) fn prefetch_found(&self, found: &[Lookup], read: impl Fn(&V) -> i64) {
        if self.index.len() >= MIN_BUCKETS_TO_PREFETCH {
            black_box(
                found
                    .iter()
                    .filter_map(|lookup| self.get(lookup.slot))
                    .fold(0, |sum, (_, value)| sum ^ read(value)),
            );
        }
    }

    /// Prefetches the entries that are about to be visited, the memory that `read` accesses for
    /// them, and the buckets that removing them would need.
    pub(crate) fn prefetch_slots(&self, slots: &[Slot], read: impl Fn(&V) -> i64) {
        if self.index.len() >= MIN_BUCKETS_TO_PREFETCH {
            self.prefetch_entries(slots.iter().copied());
            let keys = slots.iter().filter_map(|&slot| self.get(slot));
            black_box(keys.fold(0, |sum, (key, value)| {
                sum ^ read(value) ^ i64::from(self.index[self.wrap(self.hash(key) as usize)].hash)
            }));
        }
    }

    /// Returns the slot of a key that was looked up. A key that was absent at the time of the
    /// lookup is searched again, because it may have been inserted since.
    #[inline(always)]
    pub(crate) fn find(&self, lookup: Lookup, key: &K) -> Option<Slot> {
        let slot = if lookup.slot == NO_SLOT {
            self.probe(lookup.hash, key)
        } else {
            lookup.slot
        };
        (slot != NO_SLOT).then_some(slot)
    }

    /// Returns the slot of a key that was looked up, even if keys have been removed since.
    #[inline(always)]
    pub(crate) fn find_again(&self, lookup: Lookup, key: &K) -> Option<Slot> {
        if self.get(lookup.slot).is_some_and(|(held, _)| held == key) {
            return Some(lookup.slot);
        }
        let slot = self.probe(lookup.hash, key);
        (slot != NO_SLOT).then_some(slot)
    }

    /// Adds a key that [`Self::find`] did not find.
    pub(crate) fn insert(&mut self, lookup: Lookup, key: K, value: V) -> Slot {
        let slot = match self.free.pop() {
            Some(slot) => slot,
            None => {
                assert!(
                    self.entries.len() < NO_SLOT.0 as usize,
                    "one worker holds fewer than 2^32 keys"
                );
                self.entries.push(None);
                Slot::at(self.entries.len() - 1)
            }
        };
        self.entries[slot.0 as usize] = Some((key, value));
        if self.entries.len() > self.index.len() / 8 * 3 {
            let larger = vec![EMPTY_BUCKET; self.index.len() * 2];
            let old = std::mem::replace(&mut self.index, larger);
            for bucket in old {
                if bucket.slot != NO_SLOT {
                    self.place(bucket);
                }
            }
        }
        self.place(Lookup { slot, ..lookup });
        slot
    }

    /// Puts a hash and slot into the first empty bucket from the hash's home bucket on.
    fn place(&mut self, lookup: Lookup) {
        // No occupied bucket is wanted, so the search stops only at an empty bucket.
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

    /// Removes the key in a slot, if there is one, and frees the slot.
    pub(crate) fn remove(&mut self, slot: Slot) {
        let Some((key, _)) = self.entries.get_mut(slot.0 as usize).and_then(Option::take) else {
            return;
        };
        self.free.push(slot);
        let mut hole = self.seek(self.hash(&key), |bucket| bucket.slot == slot);
        // Backward-shift deletion: each following occupied bucket moves back into the hole, unless
        // the hole lies before that bucket's home.
        let mut next = self.wrap(hole + 1);
        while self.index[hole].slot != NO_SLOT && self.index[next].slot != NO_SLOT {
            let distance_from_home = self.wrap(next.wrapping_sub(self.index[next].hash as usize));
            let distance_from_hole = self.wrap(next.wrapping_sub(hole));
            if distance_from_home >= distance_from_hole {
                self.index[hole] = self.index[next];
                hole = next;
            }
            next = self.wrap(next + 1);
        }
        self.index[hole] = EMPTY_BUCKET;
    }

    /// Returns every slot that may be in use.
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

    /// Frees the memory of a large table that is nearly empty. Returns true if the table was
    /// rebuilt, which invalidates every slot.
    pub(super) fn shrink(&mut self) -> bool {
        if self.entries.len() < MIN_SLOTS_TO_SHRINK || self.len() > self.entries.len() / 8 {
            return false;
        }
        let empty = Self {
            hasher: self.hasher.clone(),
            ..Self::default()
        };
        for (key, value) in std::mem::replace(self, empty).entries.into_iter().flatten() {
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
            let mut table = Table::default();
            let mut model = HashMap::new();
            let mut found = Vec::new();
            for _ in 0..60_000 {
                let key = random.random_range(0..keys);
                table.look_up_all([&key].into_iter(), &mut found);
                assert_eq!(table.find(found[0], &key), model.get(&key).copied());
                match model.remove(&key) {
                    Some(slot) => table.remove(slot),
                    None => {
                        model.insert(key, table.insert(found[0], key, ()));
                    }
                }
                assert_eq!(table.is_empty(), model.is_empty());
            }
            assert!(table.slots().count() as u64 <= keys);
        }
    }
}
