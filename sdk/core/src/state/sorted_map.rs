//! An ordered map that is compact when it is small, and fast when it is used as a queue.
//!
//! The map holds the part of a stateful step's state that may be large, such as a join's waiting
//! elements, and there is one map for each key and window of the pipeline's data. Most such maps
//! have few entries, while a B-tree's smallest node has room for eleven. Maps with many entries
//! usually gain them at the back and lose them at the front. So a map starts as a sorted deque, and
//! becomes a B-tree only when a change is too far from both ends.

use std::cmp::Ordering;
use std::collections::{BTreeMap, VecDeque};
use std::ops::{Bound, RangeBounds};

use either::Either;

/// The most bytes that an insertion or a removal may move in the deque. A map that would need to
/// move more becomes a tree.
const MAX_MOVED_BYTES: usize = 4096;

/// An ordered map from keys of the type `K` to values of the type `V`.
pub(super) enum SortedMap<K, V> {
    /// The entries in ascending order of their keys.
    Deque(VecDeque<(K, V)>),
    Tree(BTreeMap<K, V>),
}

/// Moves the entries of a deque into a tree. `collect` is not used, because it sorts its input, and
/// that sort would be compiled again for each type of entry.
fn drain_to_tree<K: Ord, V>(deque: &mut VecDeque<(K, V)>) -> BTreeMap<K, V> {
    let mut tree = BTreeMap::new();
    while let Some((key, value)) = deque.pop_front() {
        tree.insert(key, value);
    }
    tree
}

impl<K, V> Default for SortedMap<K, V> {
    fn default() -> Self {
        Self::Deque(VecDeque::new())
    }
}

/// Returns the position of a key, or else the position at which the key belongs. The two ends are
/// tried first.
#[inline]
fn search<K: Ord, V>(deque: &VecDeque<(K, V)>, key: &K) -> Result<usize, usize> {
    let Some((last, _)) = deque.back() else {
        return Err(0);
    };
    match last.cmp(key) {
        Ordering::Less => return Err(deque.len()),
        Ordering::Equal => return Ok(deque.len() - 1),
        Ordering::Greater => {}
    }
    match deque[0].0.cmp(key) {
        Ordering::Less => deque.binary_search_by(|(other, _)| other.cmp(key)),
        Ordering::Equal => Ok(0),
        Ordering::Greater => Err(0),
    }
}

/// Returns whether an insertion or a removal at `position` moves few enough entries.
fn is_near_an_end<T>(deque: &VecDeque<T>, position: usize) -> bool {
    position.min(deque.len() - position) <= (MAX_MOVED_BYTES / size_of::<T>().max(1)).max(1)
}

/// Frees most of the unused capacity of a deque that has become much shorter.
fn shrink_if_sparse<T>(deque: &mut VecDeque<T>) {
    if deque.len() < deque.capacity() / 4 {
        deque.shrink_to(deque.len() * 2);
    }
}

impl<K: Ord, V> SortedMap<K, V> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Deque(deque) => deque.len(),
            Self::Tree(tree) => tree.len(),
        }
    }

    /// Returns roughly how many entries the allocated memory has room for.
    pub(super) fn capacity(&self) -> usize {
        match self {
            Self::Deque(deque) => deque.capacity(),
            // A B-tree's nodes are about two thirds full.
            Self::Tree(tree) => tree.len() * 3 / 2,
        }
    }

    #[inline]
    pub(super) fn get(&self, key: &K) -> Option<&V> {
        match self {
            Self::Deque(deque) => Some(&deque[search(deque, key).ok()?].1),
            Self::Tree(tree) => tree.get(key),
        }
    }

    #[inline]
    pub(super) fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        match self {
            Self::Deque(deque) => {
                let position = search(deque, key).ok()?;
                Some(&mut deque[position].1)
            }
            Self::Tree(tree) => tree.get_mut(key),
        }
    }

    /// Sets a key's value, and returns the previous value.
    #[inline]
    pub(super) fn insert(&mut self, key: K, value: V) -> Option<V> {
        let deque = match self {
            Self::Deque(deque) => deque,
            Self::Tree(tree) => return tree.insert(key, value),
        };
        match search(deque, &key) {
            Ok(position) => Some(std::mem::replace(&mut deque[position].1, value)),
            Err(position) if is_near_an_end(deque, position) => {
                // Left to itself, an empty `VecDeque` would allocate room for four entries.
                if deque.len() == deque.capacity() {
                    deque.reserve_exact(deque.len().max(1));
                }
                if position == deque.len() {
                    deque.push_back((key, value));
                } else {
                    deque.insert(position, (key, value));
                }
                None
            }
            Err(_) => {
                let mut tree = drain_to_tree(deque);
                tree.insert(key, value);
                *self = Self::Tree(tree);
                None
            }
        }
    }

    pub(super) fn remove(&mut self, key: &K) -> Option<V> {
        let deque = match self {
            Self::Deque(deque) => deque,
            Self::Tree(tree) => return tree.remove(key),
        };
        let position = search(deque, key).ok()?;
        if is_near_an_end(deque, position) {
            let (_, value) = deque.remove(position)?;
            shrink_if_sparse(deque);
            return Some(value);
        }
        let mut tree = drain_to_tree(deque);
        let value = tree.remove(key);
        *self = Self::Tree(tree);
        value
    }

    #[inline]
    pub(super) fn first(&self) -> Option<(&K, &V)> {
        match self {
            Self::Deque(deque) => deque.front().map(|(key, value)| (key, value)),
            Self::Tree(tree) => tree.first_key_value(),
        }
    }

    #[inline]
    pub(super) fn last(&self) -> Option<(&K, &V)> {
        match self {
            Self::Deque(deque) => deque.back().map(|(key, value)| (key, value)),
            Self::Tree(tree) => tree.last_key_value(),
        }
    }

    #[inline]
    pub(super) fn pop_first(&mut self) -> Option<(K, V)> {
        match self {
            Self::Deque(deque) => {
                let first = deque.pop_front();
                shrink_if_sparse(deque);
                first
            }
            Self::Tree(tree) => tree.pop_first(),
        }
    }

    /// Returns the entries whose keys are in a range, which must not end before it starts.
    #[inline]
    pub(super) fn range(
        &self,
        keys: impl RangeBounds<K>,
    ) -> impl DoubleEndedIterator<Item = (&K, &V)> {
        let deque = match self {
            Self::Deque(deque) => deque,
            Self::Tree(tree) => return Either::Right(tree.range(keys)),
        };
        let count_before = |key| search(deque, key).unwrap_or_else(|position| position);
        let count_through = |key| search(deque, key).map_or_else(|position| position, |at| at + 1);
        let start = match keys.start_bound() {
            Bound::Included(key) => count_before(key),
            Bound::Excluded(key) => count_through(key),
            Bound::Unbounded => 0,
        };
        let end = match keys.end_bound() {
            Bound::Included(key) => count_through(key),
            Bound::Excluded(key) => count_before(key),
            Bound::Unbounded => deque.len(),
        };
        let entries = deque.range(start..end.max(start));
        Either::Left(entries.map(|(key, value)| (key, value)))
    }

    /// Returns all entries in order, for a change to their values.
    pub(super) fn iter_mut(&mut self) -> impl DoubleEndedIterator<Item = (&K, &mut V)> {
        match self {
            Self::Deque(deque) => Either::Left(deque.iter_mut().map(|(key, value)| (&*key, value))),
            Self::Tree(tree) => Either::Right(tree.iter_mut()),
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn it_agrees_with_a_tree_in_both_of_its_forms() {
        let mut trees = 0;
        for seed in 0..40 {
            let mut random = SmallRng::seed_from_u64(seed);
            let key_count = [4, 40, 400][seed as usize % 3];
            let mut map = SortedMap::<u32, [u64; 16]>::default();
            let mut expected = BTreeMap::new();
            for step in 0..1000 {
                let key = random.random_range(0..key_count);
                match random.random_range(0..8) {
                    0 => assert_eq!(map.pop_first(), expected.pop_first()),
                    1 | 2 => assert_eq!(map.remove(&key), expected.remove(&key)),
                    _ => assert_eq!(
                        map.insert(key, [step; 16]),
                        expected.insert(key, [step; 16])
                    ),
                }
                let from = random.random_range(0..key_count);
                assert_eq!(map.get(&from), expected.get(&from), "seed {seed}");
                assert!(map.range(from..from + 5).eq(expected.range(from..from + 5)));
                assert!(
                    map.range(from..=from + 5)
                        .eq(expected.range(from..=from + 5))
                );
                assert_eq!(map.first(), expected.first_key_value());
                assert_eq!(map.last(), expected.last_key_value());
            }
            trees += usize::from(matches!(map, SortedMap::Tree(_)));
        }
        assert!(
            (10..20).contains(&trees),
            "{trees} of the maps became trees"
        );
    }
}
