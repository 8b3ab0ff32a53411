//! The combiners for counts, sums and means. Their results do not depend on the order of the
//! values.
//!
//! Each combiner here has an *inverse*: `retract` removes a value that was added earlier. `Count`
//! also has `subtract`, which undoes the merge of a whole accumulator.

use std::any::type_name;

use serde::{Deserialize, Serialize};

use super::CombineFn;
use super::exact_sum::ExactSum;
use crate::element::Data;
use crate::error::{BoxError, Error};

/// A number that [`Sum`] and [`Mean`] can add up exactly.
pub trait Number: Data + Copy {
    /// A running total that neither overflows nor rounds. The default total is zero.
    type Total: Data + Default;

    /// Adds the number to a total.
    fn add_to(self, total: &mut Self::Total);

    /// Subtracts the number from a total.
    fn take_from(self, total: &mut Self::Total);

    /// Adds one total to another.
    fn merge(total: &mut Self::Total, other: Self::Total);

    /// Converts a total to this type. Fails if the total does not fit.
    fn from_total(total: &Self::Total) -> Result<Self, BoxError>;

    /// Returns the `f64` that is nearest to the total.
    fn to_f64(total: &Self::Total) -> f64;
}

/// A sum of integers. The struct is packed, because an `i128` is aligned to 16 bytes, which would
/// add padding to every entry of the hash table that holds the accumulators.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[repr(Rust, packed(8))]
pub struct WideSum(pub(super) i128);

/// Implements [`Number`] for integer types.
macro_rules! integers {
    ($($integer:ty)*) => {$(
        impl Number for $integer {
            type Total = WideSum;

            #[inline]
            fn add_to(self, total: &mut WideSum) {
                total.0 += self as i128;
            }

            #[inline]
            fn take_from(self, total: &mut WideSum) {
                total.0 -= self as i128;
            }

            #[inline]
            fn merge(total: &mut WideSum, other: WideSum) {
                total.0 += other.0;
            }

            #[inline]
            fn from_total(&WideSum(total): &WideSum) -> Result<Self, BoxError> {
                Self::try_from(total).map_err(|_| overflow(total, type_name::<Self>()))
            }

            fn to_f64(total: &WideSum) -> f64 {
                total.0 as f64
            }
        }
    )*};
}

integers!(i8 i16 i32 i64 isize u8 u16 u32 u64 usize);

/// Returns the error for a sum that does not fit in the type called `integer`.
#[cold]
fn overflow(total: i128, integer: &str) -> BoxError {
    let cause = format!("the sum {total} does not fit in `{integer}`");
    Error::failed(cause)
        .help("convert the values to a wider type before the sum")
        .into()
}

/// Implements [`Number`] for floating-point types.
macro_rules! floats {
    ($($float:ty)*) => {$(
        impl Number for $float {
            type Total = ExactSum;

            #[inline]
            fn add_to(self, total: &mut ExactSum) {
                // The second argument is the sign: 1 adds the value, and -1 removes it.
                total.add(self.into(), 1);
            }

            fn take_from(self, total: &mut ExactSum) {
                total.add(self.into(), -1);
            }

            fn merge(total: &mut ExactSum, other: ExactSum) {
                total.merge(&other);
            }

            fn from_total(total: &ExactSum) -> Result<Self, BoxError> {
                // `round` passes the sum's leading 64 bits to the closure, which rounds them to
                // this type's precision.
                Ok(total.round(|digits| (digits as Self).into()) as Self)
            }

            fn to_f64(total: &ExactSum) -> f64 {
                total.round(|digits| digits as f64)
            }
        }
    )*};
}

floats!(f32 f64);

/// A combiner that counts the values.
#[derive(Clone, Copy, Debug)]
pub struct Count;

impl<V> CombineFn<V> for Count {
    type Accumulator = u64;
    type Output = u64;

    fn empty(&self) -> u64 {
        0
    }

    fn add(&self, count: &mut u64, _: &V) {
        *count += 1;
    }

    fn merge(&self, count: &mut u64, other: u64) {
        *count += other;
    }

    fn result(&self, count: &u64) -> Result<u64, BoxError> {
        Ok(*count)
    }

    fn has_inverse(&self) -> bool {
        true
    }

    fn retract(&self, count: &mut u64, _: &V) -> Result<(), BoxError> {
        *count = count.saturating_sub(1);
        Ok(())
    }

    fn can_subtract(&self) -> bool {
        true
    }

    fn subtract(&self, count: &mut u64, part: &u64) {
        *count -= part;
    }
}

/// A combiner that sums the values. A sum of integers fails only if a pane's result does not fit in
/// the values' integer type. A sum of floats is exact, and is rounded once.
#[derive(Clone, Copy, Debug)]
pub struct Sum;

impl<N: Number> CombineFn<N> for Sum {
    type Accumulator = N::Total;
    type Output = N;

    fn empty(&self) -> N::Total {
        N::Total::default()
    }

    fn add(&self, total: &mut N::Total, value: &N) {
        value.add_to(total);
    }

    fn merge(&self, total: &mut N::Total, other: N::Total) {
        N::merge(total, other);
    }

    fn result(&self, total: &N::Total) -> Result<N, BoxError> {
        N::from_total(total)
    }

    fn has_inverse(&self) -> bool {
        true
    }

    fn retract(&self, total: &mut N::Total, value: &N) -> Result<(), BoxError> {
        value.take_from(total);
        Ok(())
    }
}

/// A combiner that computes the arithmetic mean, or `None` if there are no values.
#[derive(Clone, Copy, Debug)]
pub struct Mean;

impl<N: Number> CombineFn<N> for Mean {
    /// The total and the number of values.
    type Accumulator = (N::Total, u64);
    type Output = Option<f64>;

    fn empty(&self) -> Self::Accumulator {
        Default::default()
    }

    fn add(&self, (total, count): &mut Self::Accumulator, value: &N) {
        value.add_to(total);
        *count += 1;
    }

    fn merge(&self, (total, count): &mut Self::Accumulator, other: Self::Accumulator) {
        let (other_total, other_count) = other;
        N::merge(total, other_total);
        *count += other_count;
    }

    fn result(&self, (total, count): &Self::Accumulator) -> Result<Option<f64>, BoxError> {
        Ok((*count > 0).then(|| N::to_f64(total) / *count as f64))
    }

    fn has_inverse(&self) -> bool {
        true
    }

    fn retract(&self, (total, count): &mut Self::Accumulator, value: &N) -> Result<(), BoxError> {
        value.take_from(total);
        Count.retract(count, value)
    }
}
