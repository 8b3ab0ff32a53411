//! The combiner that lists the distinct values of a key and window.

use std::collections::BTreeMap;

use super::CombineFn;
use crate::element::Data;
use crate::error::BoxError;
use crate::model::pane::machine::unmatched_retraction;

/// A combiner that lists each distinct value once, in ascending order.
#[derive(Clone, Copy, Debug)]
pub struct Distinct;

impl<V: Data + Ord> CombineFn<V> for Distinct {
    /// The number of occurrences of each value. With the counts, `retract` can remove one
    /// occurrence that was added earlier.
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
        for (value, count) in other {
            *counts.entry(value).or_default() += count;
        }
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
