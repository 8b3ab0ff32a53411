//! Combiners that keep the values themselves.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::CombineFn;
use crate::element::Data;
use crate::error::BoxError;
use crate::pane::machine::unmatched_retraction;

/// The values of one key and window, in no particular order.
///
/// It is an iterable and not a slice, so that code written against it does not assume that a group is
/// in memory.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Group<V>(Vec<V>);

/// Lists the values by the length and then the order of their text, so that equal groups print alike.
impl<V: fmt::Debug> fmt::Debug for Group<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut texts = Vec::from_iter(self.0.iter().map(|value| format!("{value:?}")));
        texts.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        write!(f, "[{}]", texts.join(", "))
    }
}

impl<V> Group<V> {
    pub(crate) fn of(values: Vec<V>) -> Self {
        Self(values)
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none, as in an on-time pane with nothing new in discarding mode.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// All the values in memory, to sort or index.
    pub fn into_vec(self) -> Vec<V> {
        self.0
    }
}

impl<V> IntoIterator for Group<V> {
    type Item = V;
    type IntoIter = GroupIter<V>;

    fn into_iter(self) -> GroupIter<V> {
        GroupIter(self.0.into_iter())
    }
}

/// The iterator over a [`Group`].
#[derive(Debug)]
pub struct GroupIter<V>(std::vec::IntoIter<V>);

impl<V> Iterator for GroupIter<V> {
    type Item = V;

    fn next(&mut self) -> Option<V> {
        self.0.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

/// All the values, as a [`Group`].
#[derive(Clone, Copy, Debug)]
pub struct ToGroup;

impl<V: Data> CombineFn<V> for ToGroup {
    type Accumulator = Vec<V>;
    type Output = Group<V>;

    fn empty(&self) -> Vec<V> {
        Vec::new()
    }

    fn add(&self, values: &mut Vec<V>, value: &V) {
        values.push(value.clone());
    }

    fn add_owned(&self, values: &mut Vec<V>, value: V) {
        values.push(value);
    }

    fn merge(&self, values: &mut Vec<V>, mut other: Vec<V>) {
        // Copying the shorter one keeps a long run of session merges at n log n.
        if values.len() < other.len() {
            std::mem::swap(values, &mut other);
        }
        values.append(&mut other);
    }

    fn result(&self, values: &Vec<V>) -> Result<Group<V>, BoxError> {
        Ok(Group(values.clone()))
    }

    fn finish(&self, values: Vec<V>) -> Result<Group<V>, BoxError> {
        Ok(Group(values))
    }

    fn shrinks(&self) -> bool {
        false
    }

    fn is_exact(&self) -> bool {
        false
    }
}

/// Each different value once, in ascending order.
#[derive(Clone, Copy, Debug)]
pub struct Distinct;

impl<V: Data + Ord> CombineFn<V> for Distinct {
    /// How often each value occurs.
    type Accumulator = BTreeMap<V, u64>;
    type Output = Vec<V>;

    fn empty(&self) -> BTreeMap<V, u64> {
        BTreeMap::new()
    }

    fn add(&self, counts: &mut BTreeMap<V, u64>, value: &V) {
        self.add_owned(counts, value.clone());
    }

    fn add_owned(&self, counts: &mut BTreeMap<V, u64>, value: V) {
        *counts.entry(value).or_default() += 1;
    }

    fn merge(&self, counts: &mut BTreeMap<V, u64>, mut other: BTreeMap<V, u64>) {
        if counts.len() < other.len() {
            std::mem::swap(counts, &mut other);
        }
        other.into_iter().for_each(|(value, count)| *counts.entry(value).or_default() += count);
    }

    fn result(&self, counts: &BTreeMap<V, u64>) -> Result<Vec<V>, BoxError> {
        Ok(counts.keys().cloned().collect())
    }

    fn has_inverse(&self) -> bool {
        true
    }

    fn retract(&self, counts: &mut BTreeMap<V, u64>, value: &V) -> Result<(), BoxError> {
        let count = counts.get_mut(value).ok_or_else(unmatched_retraction)?;
        *count -= 1;
        if *count == 0 {
            counts.remove(value);
        }
        Ok(())
    }
}
