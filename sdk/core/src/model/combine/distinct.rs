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
        // Values that compare as equal can still differ, as the decimals 1.0 and 1.00 do. Successive
        // sliding windows reuse one accumulator: they merge in newer values as `other`, and subtract
        // the oldest. The value from `other` is kept, so that a result never shows a value that has
        // left the window.
        if counts.len() < other.len() {
            std::mem::swap(counts, &mut other);
            for (earlier_value, count) in other {
                *counts.entry(earlier_value).or_default() += count;
            }
        } else {
            for (value, count) in other {
                let earlier_count = counts.remove(&value).unwrap_or(0);
                counts.insert(value, earlier_count + count);
            }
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

    fn can_subtract(&self) -> bool {
        true
    }

    /// Undoes an earlier merge of the accumulator `part` into `counts`.
    fn subtract(&self, counts: &mut BTreeMap<V, u64>, part: &BTreeMap<V, u64>) {
        for (value, part_count) in part {
            match counts.get_mut(value) {
                Some(count) if *count > *part_count => *count -= part_count,
                _ => _ = counts.remove(value),
            }
        }
    }
}
