//! What a grouping computes: the [`CombineFn`] trait and the built-in combiners.

mod aggregate;
mod distinct;
mod exact_sum;
mod group;
mod laws;
mod numeric;
mod order;
pub(crate) mod retained;
mod sketches;

use crate::element::Data;
use crate::error::BoxError;
use crate::spill::SpillWriter;

pub use aggregate::{Aggregates, Over};
pub use distinct::Distinct;
pub use group::{Group, GroupIter, ToGroup};
pub use laws::check_laws;
pub use numeric::{Count, Mean, Number, Sum};
pub use order::{AllMaxBy, Max, Min, Top};
pub use sketches::{ApproxDistinct, ApproxQuantiles, Cardinality, Histogram, Sample};

/// Reduces the values of one key and window to a result, a piece at a time.
///
/// # Laws
/// The engine adds and merges in any order and grouping, so the result must depend on neither, and
/// merging an [`empty`](Self::empty) accumulator must change nothing. [`check_laws`] tests this, as does the
/// `direct` runner.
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
    /// What is kept for each key and window.
    type Accumulator: Data;
    /// What a pane holds.
    type Output: Data;

    /// The accumulator of no values.
    fn empty(&self) -> Self::Accumulator;

    /// Adds a value.
    fn add(&self, accumulator: &mut Self::Accumulator, value: &V);

    /// Adds all the values of another accumulator.
    fn merge(&self, accumulator: &mut Self::Accumulator, other: Self::Accumulator);

    /// The result so far. A pane in discarding mode may ask for that of no values.
    fn result(&self, accumulator: &Self::Accumulator) -> Result<Self::Output, BoxError>;

    /// As [`add`](Self::add), for a combiner that would otherwise clone the value.
    #[inline]
    fn add_owned(&self, accumulator: &mut Self::Accumulator, value: V) {
        self.add(accumulator, &value);
    }

    /// As [`merge`](Self::merge), where the other's values came later, for a combiner that keeps their order.
    #[doc(hidden)]
    #[inline]
    fn append(&self, accumulator: &mut Self::Accumulator, later: Self::Accumulator) {
        self.merge(accumulator, later);
    }

    /// Moves values out of memory, if it can do without them there.
    #[doc(hidden)]
    fn shelve(
        &self,
        _accumulator: &mut Self::Accumulator,
        _shelf: &mut SpillWriter,
    ) -> crate::Result<()> {
        Ok(())
    }

    /// As [`result`](Self::result), for a combiner that would otherwise clone the accumulator.
    #[inline]
    fn finish(&self, accumulator: Self::Accumulator) -> Result<Self::Output, BoxError> {
        self.result(&accumulator)
    }

    /// Whether [`retract`](Self::retract) is implemented. Without it, a grouping whose input has
    /// retractions keeps every value of each window.
    fn has_inverse(&self) -> bool {
        false
    }

    /// Takes out a value that was added, leaving no trace of it in the result.
    fn retract(&self, _accumulator: &mut Self::Accumulator, _value: &V) -> Result<(), BoxError> {
        Err("the combiner says that it has an inverse, but does not implement `retract`".into())
    }

    /// Whether an accumulator is smaller than its values, so that combining early saves memory.
    fn shrinks(&self) -> bool {
        true
    }

    /// Whether the laws hold to the last bit. Say no if order can show in rounding or in a tie.
    fn is_exact(&self) -> bool {
        true
    }

    /// What a checkpoint knows it by. A restore refuses the accumulators of a combiner with another name.
    /// The default is the name of the type.
    fn name(&self) -> String {
        let path = std::any::type_name::<Self>();
        path.split('<')
            .next()
            .and_then(|path| path.rsplit("::").next())
            .unwrap_or(path)
            .into()
    }
}
