//! Adds support for retractions to any combiner, at the cost of keeping all the values.
//!
//! A *retraction* removes a value that was added earlier. The retraction is matched with that value
//! by comparing their canonical encodings (equal values encode to equal bytes), so values need no
//! `Eq`. The values are the leaves of a tree of cached accumulators, so a result after one change
//! costs O(log n) merges instead of n additions.

use std::cell::RefCell;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

use super::CombineFn;
use crate::codec;
use crate::element::Data;
use crate::error::BoxError;
use crate::model::pane::machine::unmatched_retraction;

/// The number of children of each node of the tree.
const FAN_OUT: usize = 16;

/// A combiner that keeps all the values, and computes its result with the wrapped combiner.
pub(crate) struct Retained<C>(pub(crate) Arc<C>);

/// The accumulator of [`Retained`]: the values, an index of the values, and the cached tree.
///
/// A checkpoint stores only `{"retained": [values]}`. A restore encodes the values again, so a
/// value whose type has gained a field still matches its retraction.
#[derive(Clone)]
pub(crate) struct Multiset<V, A> {
    /// The leaves of the tree, in order of arrival. A retraction leaves a *hole* (`None`).
    values: Vec<Option<V>>,
    /// The number of holes in `values`.
    holes: usize,
    /// For each encoding, the positions in `values` of the values with that encoding.
    positions: HashMap<Vec<u8>, SmallVec<[usize; 2]>>,
    /// The accumulators of the tree's nodes, level by level from the bottom. A node is `None` if a
    /// value below it has changed.
    cache: RefCell<Vec<Vec<Option<A>>>>,
}

/// The form of a [`Multiset`] in a checkpoint.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stored<V> {
    Retained(Vec<V>),
}

impl<V: Serialize, A> Serialize for Multiset<V, A> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Stored::Retained(self.values.iter().flatten().collect()).serialize(serializer)
    }
}

impl<'de, V: Data, A> Deserialize<'de> for Multiset<V, A> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Stored::Retained(values) = Stored::deserialize(deserializer)?;
        let mut set = Self::new();
        for value in values {
            set.insert(value);
        }
        Ok(set)
    }
}

impl<V: Data, A> Multiset<V, A> {
    fn new() -> Self {
        Self {
            values: Vec::new(),
            holes: 0,
            positions: HashMap::default(),
            cache: RefCell::default(),
        }
    }

    fn insert(&mut self, value: V) {
        let position = self.values.len();
        self.values.push(None);
        // A value that cannot be encoded causes an error only if the value is ever retracted.
        if let Ok(encoding) = codec::encode(&value) {
            self.positions.entry(encoding).or_default().push(position);
        }
        self.set(position, Some(value));
    }

    /// Compacts `values` by removing the holes, and discards the cached tree.
    fn close_holes(&mut self) {
        let mut holes_before = Vec::with_capacity(self.values.len());
        let mut holes = 0;
        for value in &self.values {
            holes_before.push(holes);
            if value.is_none() {
                holes += 1;
            }
        }
        self.positions.shrink_to_fit();
        for position in self.positions.values_mut().flatten() {
            *position -= holes_before[*position];
        }
        self.values.retain(Option::is_some);
        self.holes = 0;
        self.cache.get_mut().clear();
    }

    /// Replaces a leaf, and invalidates the cached accumulators above the leaf.
    fn set(&mut self, position: usize, value: Option<V>) {
        self.values[position] = value;
        let mut node = position;
        for level in self.cache.get_mut() {
            node /= FAN_OUT;
            if let Some(cached) = level.get_mut(node) {
                *cached = None;
            }
        }
    }
}

impl<C> Retained<C> {
    /// Returns the accumulator of `values`, skipping the holes.
    fn fold<V>(&self, values: &[Option<V>]) -> C::Accumulator
    where
        C: CombineFn<V>,
    {
        let mut total = self.0.empty();
        for value in values.iter().flatten() {
            self.0.add(&mut total, value);
        }
        total
    }

    /// Returns the accumulator of a node, and fills the cache below the node. `levels` holds the
    /// cache's levels below the node, bottom first, so the node's children are on the last level.
    /// If `levels` is empty, the children are values.
    fn node<V>(
        &self,
        values: &[Option<V>],
        levels: &mut [Vec<Option<C::Accumulator>>],
        node: usize,
    ) -> C::Accumulator
    where
        C: CombineFn<V>,
    {
        let children = |count: usize| node * FAN_OUT..count.min((node + 1) * FAN_OUT);
        let Some((level, below)) = levels.split_last_mut() else {
            return self.fold(&values[children(values.len())]);
        };
        let mut total = self.0.empty();
        for child in children(level.len()) {
            let part = level[child].get_or_insert_with(|| self.node(values, below, child));
            self.0.merge(&mut total, part.clone());
        }
        total
    }
}

impl<V: Data, C: CombineFn<V>> CombineFn<V> for Retained<C> {
    type Accumulator = Multiset<V, C::Accumulator>;
    type Output = C::Output;

    fn empty(&self) -> Self::Accumulator {
        Multiset::new()
    }

    fn add(&self, set: &mut Self::Accumulator, value: &V) {
        self.add_owned(set, value.clone());
    }

    fn add_owned(&self, set: &mut Self::Accumulator, value: V) {
        set.insert(value);
    }

    fn merge(&self, set: &mut Self::Accumulator, other: Self::Accumulator) {
        for value in other.values.into_iter().flatten() {
            self.add_owned(set, value);
        }
    }

    fn result(&self, set: &Self::Accumulator) -> Result<C::Output, BoxError> {
        // `shrinks` is false if an accumulator is as large as its values. Cached accumulators would
        // then only copy the values.
        if !self.0.shrinks() {
            return self.0.finish(self.fold(&set.values));
        }
        let mut levels = set.cache.borrow_mut();
        // Grow the tree until the root has at most `FAN_OUT` children.
        let mut width = set.values.len();
        let mut height = 0;
        while width > FAN_OUT {
            width = width.div_ceil(FAN_OUT);
            if levels.len() == height {
                levels.push(Vec::new());
            }
            levels[height].resize_with(width, || None);
            height += 1;
        }
        self.0.finish(self.node(&set.values, &mut levels, 0))
    }

    fn has_inverse(&self) -> bool {
        true
    }

    fn retract(&self, set: &mut Self::Accumulator, value: &V) -> Result<(), BoxError> {
        let encoding = codec::encode(value)?;
        let positions = set
            .positions
            .get_mut(&encoding)
            .ok_or_else(unmatched_retraction)?;
        let position = positions.pop().ok_or_else(unmatched_retraction)?;
        if positions.is_empty() {
            set.positions.remove(&encoding);
        }
        set.holes += 1;
        set.set(position, None);
        if set.holes > set.values.len() / 2 {
            set.close_holes();
        }
        Ok(())
    }
}
