//! Combiners, which define what a grouping computes: the [`CombineFn`] trait and its built-in
//! implementations.
//!
//! A *grouping* is a step that groups by key and window. A *retraction* is an input element that
//! cancels an earlier, equal element.

mod aggregate;
mod by_batch;
mod distinct;
mod exact_sum;
mod group;
mod laws;
mod numeric;
mod order;
pub(crate) mod retained;
mod sketches;

use crate::element::Data;
use crate::error::{BoxError, Result};
use crate::spill::SpillWriter;

pub use aggregate::{Aggregates, Over};
pub use by_batch::{BatchGrouping, PartialAggregates};
pub use distinct::Distinct;
pub use group::{Group, GroupIter, ToGroup};
pub use laws::check_laws;
pub use numeric::{Count, Mean, Number, Sum};
pub use order::{AllMaxBy, Max, Min, Top};
pub use sketches::{ApproxDistinct, ApproxQuantiles, Cardinality, Histogram, Sample};

/// A combiner, which incrementally reduces the values of one key and window to a result.
///
/// # Laws
/// A runner may add values in any order, and may divide them among accumulators and merge those in
/// any way. The result must not depend on these choices. Merging an [`empty`](Self::empty)
/// accumulator must change nothing. Both [`check_laws`] and the `direct` runner (which is meant for
/// tests) check these laws.
///
/// ```
/// use panewise::prelude::*;
///
/// /// The bitwise or of all values.
/// struct AnyBits;
///
/// impl CombineFn<u32> for AnyBits {
///     type Accumulator = u32;
///     type Output = u32;
///
///     fn empty(&self) -> u32 {
///         0
///     }
///     fn add(&self, bits: &mut u32, value: &u32) {
///         *bits |= value;
///     }
///     fn merge(&self, bits: &mut u32, other: u32) {
///         *bits |= other;
///     }
///     fn result(&self, bits: &u32) -> Result<u32, BoxError> {
///         Ok(*bits)
///     }
/// }
///
/// let pipeline = Pipeline::new();
/// let bits = pipeline.create([1, 4, 5]).combine_globally(AnyBits).collect();
/// pipeline.run(&RunOptions::default())?;
/// assert_eq!(bits.take(), [5]);
/// # Ok::<(), BoxError>(())
/// ```
pub trait CombineFn<V>: Send + Sync + 'static {
    /// The state that is kept for each key and window.
    type Accumulator: Data;
    /// The result that a pane holds.
    type Output: Data;

    /// Returns an accumulator that holds no values.
    fn empty(&self) -> Self::Accumulator;

    /// Adds a value.
    fn add(&self, accumulator: &mut Self::Accumulator, value: &V);

    /// Adds all the values of another accumulator.
    fn merge(&self, accumulator: &mut Self::Accumulator, other: Self::Accumulator);

    /// Returns the result so far. In discarding mode, the accumulator may hold no values.
    fn result(&self, accumulator: &Self::Accumulator) -> Result<Self::Output, BoxError>;

    /// Adds an owned value. Override this method if [`add`](Self::add) has to clone the value.
    #[inline]
    fn add_owned(&self, accumulator: &mut Self::Accumulator, value: V) {
        self.add(accumulator, &value);
    }

    /// Merges an accumulator whose values arrived later. A combiner that keeps values in order
    /// overrides this method.
    #[doc(hidden)]
    #[inline]
    fn append(&self, accumulator: &mut Self::Accumulator, later: Self::Accumulator) {
        self.merge(accumulator, later);
    }

    /// Moves the accumulator's values to disk to save memory, if the combiner does not need them in
    /// memory.
    #[doc(hidden)]
    fn spill(&self, _accumulator: &mut Self::Accumulator, _writer: &mut SpillWriter) -> Result<()> {
        Ok(())
    }

    /// Returns the result of an owned accumulator. Override this method if [`result`](Self::result)
    /// has to clone the accumulator.
    #[inline]
    fn finish(&self, accumulator: Self::Accumulator) -> Result<Self::Output, BoxError> {
        self.result(&accumulator)
    }

    /// Returns whether [`retract`](Self::retract) is implemented. If it is not, a grouping whose
    /// input has retractions keeps every value of each window.
    fn has_inverse(&self) -> bool {
        false
    }

    /// Removes a value that was added, so that the result is as if the value had never been added.
    fn retract(&self, _accumulator: &mut Self::Accumulator, _value: &V) -> Result<(), BoxError> {
        Err("the combiner says that it has an inverse, but does not implement `retract`".into())
    }

    /// Returns whether [`subtract`](Self::subtract) is implemented.
    #[doc(hidden)]
    fn can_subtract(&self) -> bool {
        false
    }

    /// Undoes an earlier merge of the accumulator `part` into `accumulator`. Sliding windows use
    /// this method to keep a running total.
    #[doc(hidden)]
    fn subtract(&self, _accumulator: &mut Self::Accumulator, _part: &Self::Accumulator) {}

    /// Returns whether an accumulator is smaller than its values, so that combining values as they
    /// arrive takes less memory than keeping them.
    fn shrinks(&self) -> bool {
        true
    }

    /// Returns whether the laws hold exactly. Return false if the order of the values can affect
    /// rounding or the choice between ties.
    fn is_exact(&self) -> bool {
        true
    }

    /// Returns the name that identifies the combiner in a checkpoint. A restore fails validation if
    /// the accumulators were stored under another name. The default is the name of the combiner's
    /// Rust type.
    fn name(&self) -> String {
        let path = std::any::type_name::<Self>();
        path.split('<')
            .next()
            .and_then(|path| path.rsplit("::").next())
            .unwrap_or(path)
            .into()
    }
}
