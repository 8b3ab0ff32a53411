//! The least and the greatest values.
//!
//! Of values that compare equal yet differ, any may be kept. NaN is the extreme in either direction, so
//! that it is not lost.

use std::cmp::Ordering;

use super::CombineFn;
use crate::element::Data;
use crate::error::BoxError;

/// Whether `a` is further than `b` towards `extreme`, as `Greater`.
#[inline]
fn towards<V: PartialOrd>(extreme: Ordering, a: &V, b: &V) -> Ordering {
    match a.partial_cmp(b) {
        Some(order) if extreme == Ordering::Greater => order,
        Some(order) => order.reverse(),
        None => a.partial_cmp(a).is_none().cmp(&b.partial_cmp(b).is_none()),
    }
}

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
                if best.as_ref().is_none_or(|best| towards($extreme, value, best).is_gt()) {
                    *best = Some(value.clone());
                }
            }

            fn merge(&self, best: &mut Option<V>, other: Option<V>) {
                other.iter().for_each(|value| self.add(best, value));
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
    /// The least value, or `None` of no values.
    Min,
    Ordering::Less
);
extreme!(
    /// The greatest value, or `None` of no values.
    Max,
    Ordering::Greater
);

/// This many of the greatest values, greatest first. For the least, wrap them in [`std::cmp::Reverse`].
#[derive(Clone, Copy, Debug)]
pub struct Top(pub usize);

impl Top {
    fn trim<V: PartialOrd>(&self, best: &mut Vec<V>) {
        best.sort_by(|a, b| towards(Ordering::Greater, b, a));
        best.truncate(self.0);
    }
}

impl<V: Data + PartialOrd> CombineFn<V> for Top {
    /// Up to twice the number wanted, so that trimming is rare.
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
        other
            .into_iter()
            .for_each(|value| self.add_owned(best, value));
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

/// All the values for which a function gives the greatest result, in no particular order.
#[derive(Clone, Copy, Debug)]
pub struct AllMaxBy<F>(pub F);

impl<F> AllMaxBy<F> {
    /// Whether a value belongs among the best, which are forgotten if it is better.
    #[inline]
    fn admits<V, P: PartialOrd>(&self, best: &mut Vec<V>, value: &V) -> bool
    where
        F: Fn(&V) -> P,
    {
        let order = best.first().map_or(Ordering::Equal, |best| {
            towards(Ordering::Greater, &self.0(value), &self.0(best))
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
        if other.first().is_some_and(|value| self.admits(best, value)) {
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
