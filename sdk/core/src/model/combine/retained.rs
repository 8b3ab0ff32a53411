//! An inverse for any combiner, at the price of keeping the values.
//!
//! Values are matched by their canonical encoding, so they need no `Eq`. Above them stands a tree of
//! cached accumulators, so a result after one change costs `log n` merges and not `n` additions.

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

/// The children of each node of the tree.
const FAN_OUT: usize = 16;

pub(crate) struct Retained<C>(pub(crate) Arc<C>);

/// It is stored as `{"retained": [values]}`, so that a value whose type has gained a field still matches.
#[derive(Clone)]
pub(crate) struct Multiset<V, A> {
    /// The leaves of the tree, in order of arrival. A retraction leaves a hole.
    values: Vec<Option<V>>,
    holes: usize,
    /// Where the values with each encoding are.
    positions: HashMap<Vec<u8>, SmallVec<[usize; 2]>>,
    /// The accumulators of the nodes that have not changed, by level from the bottom.
    cache: RefCell<Vec<Vec<Option<A>>>>,
}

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
        let (Stored::Retained(values), mut set) = (Stored::deserialize(deserializer)?, Self::new());
        values.into_iter().for_each(|value| set.insert(value));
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
        // A value that cannot be encoded is reported if it is ever retracted.
        if let Ok(encoding) = codec::encode(&value) {
            self.positions.entry(encoding).or_default().push(position);
        }
        self.set(position, Some(value));
    }

    fn close_holes(&mut self) {
        let holes_before = self.values.iter().scan(0, |holes, value| {
            Some(std::mem::replace(
                holes,
                *holes + usize::from(value.is_none()),
            ))
        });
        let holes_before = Vec::from_iter(holes_before);
        self.positions.shrink_to_fit();
        self.positions
            .values_mut()
            .flatten()
            .for_each(|position| *position -= holes_before[*position]);
        self.values.retain(Option::is_some);
        self.holes = 0;
        self.cache.get_mut().clear();
    }

    fn set(&mut self, position: usize, value: Option<V>) {
        self.values[position] = value;
        let mut node = position;
        for level in self.cache.get_mut() {
            node /= FAN_OUT;
            level.get_mut(node).map(Option::take);
        }
    }
}

impl<C> Retained<C> {
    fn fold<V>(&self, values: &[Option<V>]) -> C::Accumulator
    where
        C: CombineFn<V>,
    {
        let mut total = self.0.empty();
        values
            .iter()
            .flatten()
            .for_each(|value| self.0.add(&mut total, value));
        total
    }

    /// The accumulator of a node whose children are on the last of `levels`, or are values if there is none.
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
        other
            .values
            .into_iter()
            .flatten()
            .for_each(|value| self.add_owned(set, value));
    }

    fn result(&self, set: &Self::Accumulator) -> Result<C::Output, BoxError> {
        if !self.0.shrinks() {
            return self.0.finish(self.fold(&set.values));
        }
        let mut levels = set.cache.borrow_mut();
        let (mut width, mut height) = (set.values.len(), 0);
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
