//! The traits for a *grouping* (a step that aggregates by key and window) that computes its keys
//! and aggregates for a whole batch (bundle) of elements at a time, as suits columnar data.
//!
//! A *partial aggregate* is the accumulator of some of a key's values, which is computed before the
//! shuffle. A *slice* is a stretch of event time that no window boundary crosses.

use super::CombineFn;
use crate::element::{Data, Key};
use crate::error::Result;

/// The keys, values and combiner of a grouping of elements of type `T`. See
/// [`combine_batches`](crate::PCollection::combine_batches).
///
/// Adding elements to [`Partials`](Self::Partials) and merging the accumulators must give the same
/// results as adding the elements' [`pairs`](Self::pairs) to the combiner one at a time.
pub trait BatchGrouping<T>: Send + Sync + 'static {
    /// The type of the keys.
    type Key: Key;
    /// The type of the values that the combiner takes.
    type Value: Data;
    /// The type of the combiner.
    type Combiner: CombineFn<Self::Value>;
    /// The table of partial aggregates that each parallel instance keeps before the shuffle.
    type Partials: PartialAggregates<T, Self::Key, <Self::Combiner as CombineFn<Self::Value>>::Accumulator>;

    /// Returns the combiner.
    fn combiner(&self) -> Self::Combiner;

    /// Returns the key and the value of each element.
    fn pairs(&self, elements: &[T]) -> Result<Vec<(Self::Key, Self::Value)>>;

    /// Returns an empty table of partial aggregates.
    fn partials(&self) -> Self::Partials;
}

/// A table of accumulators of type `A`, by slice and key. Elements are only ever added to an
/// accumulator, and are never retracted (removed again).
///
/// The caller identifies each slice by a small number, and reuses a number after `take` has removed
/// its slice.
pub trait PartialAggregates<T, K, A>: Send + 'static {
    /// Adds each element to the accumulator for its key and slice. `slices[i]` is the slice of
    /// `elements[i]`.
    fn add(&mut self, elements: &[T], slices: &[u32]) -> Result<()>;

    /// Removes and returns the keys and accumulators of a slice. A key may be listed several times.
    fn take(&mut self, slice: u32) -> impl Iterator<Item = (K, A)>;

    /// Returns an estimate of the table's size in memory.
    fn bytes(&self) -> usize;
}
