//! The combiners that find the least and the greatest values.
//!
//! If values compare as equal but differ, any of them may be kept. The result can thus depend on
//! the order of the values, which is why `is_exact` is false. NaN counts as both the least and the
//! greatest value, so a NaN in the input always shows in the result.

use std::cmp::Ordering;

use super::CombineFn;
use crate::element::Data;
use crate::error::BoxError;

/// Compares how far two values are in the direction `extreme`, which is `Less` for a minimum and
/// `Greater` for a maximum. Returns `Greater` if `a` is further in that direction than `b`.
#[inline]
fn compare_towards<V: PartialOrd>(extreme: Ordering, a: &V, b: &V) -> Ordering {
    match a.partial_cmp(b) {
        Some(order) if extreme == Ordering::Greater => order,
        Some(order) => order.reverse(),
        None => {
            // NaN is the only value that cannot be compared with itself.
            let a_is_nan = a.partial_cmp(a).is_none();
            let b_is_nan = b.partial_cmp(b).is_none();
            a_is_nan.cmp(&b_is_nan)
        }
    }
}

/// Defines a combiner that keeps the value that is furthest in the direction `$extreme`.
macro_rules! extreme {
    ($(#[$doc:meta])* $name:ident, $extreme:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name;

        impl<V: Data + PartialOrd> CombineFn<V> for $name {
            type Accumulator = Option<V>;
            type Output = Option<V>;

            fn empty(&self) -> Option<V> {
                None
            }

            fn add(&self, best: &mut Option<V>, value: &V) {
                if best.as_ref().is_none_or(|best| compare_towards($extreme, value, best).is_gt()) {
                    *best = Some(value.clone());
                }
            }

            fn merge(&self, best: &mut Option<V>, other: Option<V>) {
                if let Some(value) = &other {
                    self.add(best, value);
                }
            }

            fn result(&self, best: &Option<V>) -> Result<Option<V>, BoxError> {
                Ok(best.clone())
            }

            fn is_exact(&self) -> bool {
                false
            }
        }
    };
}

extreme!(
    /// A combiner that finds the least value, or `None` if there are no values.
    Min,
    Ordering::Less
);
extreme!(
    /// A combiner that finds the greatest value, or `None` if there are no values.
    Max,
    Ordering::Greater
);

/// A combiner that finds the `n` greatest values, greatest first, where `n` is its field. For the
/// least values, wrap them in [`std::cmp::Reverse`].
#[derive(Clone, Copy, Debug)]
pub struct Top(pub usize);

impl Top {
    /// Sorts the candidates, greatest first, and keeps only the wanted number.
    fn trim<V: PartialOrd>(&self, best: &mut Vec<V>) {
        best.sort_by(|a, b| compare_towards(Ordering::Greater, b, a));
        best.truncate(self.0);
    }
}

impl<V: Data + PartialOrd> CombineFn<V> for Top {
    /// The candidates. There are up to twice as many as wanted, so that trimming is rare.
    type Accumulator = Vec<V>;
    type Output = Vec<V>;

    fn name(&self) -> String {
        format!("Top({})", self.0)
    }

    fn empty(&self) -> Vec<V> {
        Vec::new()
    }

    fn add(&self, best: &mut Vec<V>, value: &V) {
        self.add_owned(best, value.clone());
    }

    fn add_owned(&self, best: &mut Vec<V>, value: V) {
        best.push(value);
        if best.len() / 2 >= self.0 {
            self.trim(best);
        }
    }

    fn merge(&self, best: &mut Vec<V>, other: Vec<V>) {
        for value in other {
            self.add_owned(best, value);
        }
    }

    fn result(&self, best: &Vec<V>) -> Result<Vec<V>, BoxError> {
        self.finish(best.clone())
    }

    fn finish(&self, mut best: Vec<V>) -> Result<Vec<V>, BoxError> {
        self.trim(&mut best);
        Ok(best)
    }

    fn is_exact(&self) -> bool {
        false
    }
}

/// A combiner that finds all the values for which a function gives the greatest result, in no
/// particular order.
#[derive(Clone, Copy, Debug)]
pub struct AllMaxBy<F>(pub F);

impl<F> AllMaxBy<F> {
    /// Returns whether `value` ties with or beats the values in `best`. Clears `best` if `value`
    /// beats them.
    #[inline]
    fn admits<V, P: PartialOrd>(&self, best: &mut Vec<V>, value: &V) -> bool
    where
        F: Fn(&V) -> P,
    {
        let order = best.first().map_or(Ordering::Equal, |best| {
            compare_towards(Ordering::Greater, &self.0(value), &self.0(best))
        });
        if order.is_gt() {
            best.clear();
        }
        order.is_ge()
    }
}

impl<V: Data, P: PartialOrd, F: Fn(&V) -> P + Send + Sync + 'static> CombineFn<V> for AllMaxBy<F> {
    type Accumulator = Vec<V>;
    type Output = Vec<V>;

    fn empty(&self) -> Vec<V> {
        Vec::new()
    }

    fn add(&self, best: &mut Vec<V>, value: &V) {
        if self.admits(best, value) {
            best.push(value.clone());
        }
    }

    fn merge(&self, best: &mut Vec<V>, mut other: Vec<V>) {
        if let Some(value) = other.first()
            && self.admits(best, value)
        {
            best.append(&mut other);
        }
    }

    fn result(&self, best: &Vec<V>) -> Result<Vec<V>, BoxError> {
        Ok(best.clone())
    }

    fn is_exact(&self) -> bool {
        false
    }
}
