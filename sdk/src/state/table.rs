//! The table behind all keyed state.
//!
//! Entries live in a slab, and a hash index points into it. A [`Slot`] therefore stays valid until its
//! key is removed, so timers need no copy of the key, and iteration does not depend on the hasher's seed.
//! Every change passes through `insert`, `get_mut` or `remove`.

use std::hash::{BuildHasher, Hash};

use foldhash::fast::RandomState;
use hashbrown::HashTable;

/// Where a key's entry is. A slot is used again once its key has been removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot(u32);

/// The result of looking a key up ahead of its use. It holds until a key is removed.
#[derive(Clone, Copy)]
pub(crate) struct Lookup {
    hash: u32,
    slot: Option<Slot>,
}

pub(crate) struct Table<K, V> {
    /// Each key's hash is kept here, so that growing the index touches no entry.
    index: HashTable<(u32, Slot)>,
    entries: Vec<Option<(K, V)>>,
    free: Vec<Slot>,
    hasher: RandomState,
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self {
            index: HashTable::new(),
            entries: Vec::new(),
            free: Vec::new(),
            hasher: RandomState::default(),
        }
    }
}

/// hashbrown reads the top and the bottom bits of a hash.
#[inline]
fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl<K: Hash + Eq, V> Table<K, V> {
    #[inline]
    fn hash(&self, key: &K) -> u32 {
        (self.hasher.hash_one(key) >> 32) as u32
    }

    #[inline]
    fn probe(&self, hash: u32, key: &K) -> Option<Slot> {
        let holds_key = |&(_, slot): &(u32, Slot)| self.get(slot).is_some_and(|(other, _)| other == key);
        self.index.find(widen(hash), holds_key).map(|&(_, slot)| slot)
    }

    #[inline]
    pub(crate) fn look_up(&self, key: &K) -> Lookup {
        let hash = self.hash(key);
        Lookup { hash, slot: self.probe(hash, key) }
    }

    /// Looks up a column of keys: first all the hashes, then all the probes, whose cache misses overlap.
    pub(crate) fn look_up_all<'k>(&self, keys: impl Iterator<Item = &'k K> + Clone, found: &mut Vec<Lookup>)
    where
        K: 'k,
    {
        found.clear();
        found.extend(keys.clone().map(|key| Lookup { hash: self.hash(key), slot: None }));
        for (lookup, key) in found.iter_mut().zip(keys) {
            lookup.slot = self.probe(lookup.hash, key);
        }
    }

    /// The slot of a key that was looked up, unless it is still absent.
    #[inline]
    pub(crate) fn find(&self, lookup: Lookup, key: &K) -> Option<Slot> {
        lookup.slot.or_else(|| self.probe(lookup.hash, key))
    }

    /// Adds a key that [`Self::find`] did not find.
    pub(crate) fn insert(&mut self, lookup: Lookup, key: K, value: V) -> Slot {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.entries.push(None);
            Slot(u32::try_from(self.entries.len() - 1).expect("one worker holds at most 2^32 keys"))
        });
        self.entries[slot.0 as usize] = Some((key, value));
        self.index.insert_unique(widen(lookup.hash), (lookup.hash, slot), |&(hash, _)| widen(hash));
        slot
    }

    #[inline]
    pub(crate) fn get(&self, slot: Slot) -> Option<&(K, V)> {
        self.entries.get(slot.0 as usize)?.as_ref()
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, slot: Slot) -> Option<(&K, &mut V)> {
        self.entries.get_mut(slot.0 as usize)?.as_mut().map(|(key, value)| (&*key, value))
    }

    pub(crate) fn remove(&mut self, slot: Slot) {
        let Some((key, _)) = self.entries.get_mut(slot.0 as usize).and_then(Option::take) else { return };
        if let Ok(indexed) = self.index.find_entry(widen(self.hash(&key)), |&(_, other)| other == slot) {
            indexed.remove();
        }
        self.free.push(slot);
    }

    /// Every slot that may be in use.
    pub(crate) fn slots(&self) -> impl DoubleEndedIterator<Item = Slot> + use<K, V> {
        (0..self.entries.len() as u32).map(Slot)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.index.is_empty()
    }
}
