//! The traits for a grouping that computes its keys and aggregates a batch at a time, as suits
//! columnar data.
//!
//! A *partial aggregate* is the accumulator of some of a key's values, which is computed before the
//! shuffle. A *slice* is a stretch of event time that lies wholly inside or outside any window.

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
    /// The table of one worker's partial aggregates.
    type Partials: PartialAggregates<T, Self::Key, <Self::Combiner as CombineFn<Self::Value>>::Accumulator>;

    /// Returns the combiner.
    fn combiner(&self) -> Self::Combiner;

    /// Returns the key and the value of each element.
    fn pairs(&self, elements: &[T]) -> Result<Vec<(Self::Key, Self::Value)>>;

    /// Returns an empty table of partial aggregates.
    fn partials(&self) -> Self::Partials;
}

/// A table of accumulators of type `A`, by slice and key. No element is ever retracted from it.
///
/// Slices have small numbers, and a number is used again after its slice has been taken.
pub trait PartialAggregates<T, K, A>: Send + 'static {
    /// Adds each element to its key's accumulator in the slice at the same position in `slices`.
    fn add(&mut self, elements: &[T], slices: &[u32]) -> Result<()>;

    /// Removes and returns the keys and accumulators of a slice. A key may be listed several times.
    fn take(&mut self, slice: u32) -> impl Iterator<Item = (K, A)>;

    /// Returns an estimate of the table's size in memory.
    fn bytes(&self) -> usize;
}
