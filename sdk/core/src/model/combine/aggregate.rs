//! Computes several results in one pass, with combiners over parts of a value and tuples of
//! combiners.
//!
//! A *part* of a value is whatever a user's closure extracts from it, such as one field. Only in
//! `subtract` does `part` mean something else: an accumulator that was merged in earlier, and is
//! now taken out again.

use std::marker::PhantomData;

use super::{
    AllMaxBy, ApproxDistinct, ApproxQuantiles, CombineFn, Count, Distinct, Max, Mean, Min, Sample,
    Sum, Top,
};
use crate::error::{BoxError, Result};
use crate::spill::SpillWriter;

/// A builder of combiners over values of the type `V`. The builder pins down `V`, so that the
/// closures need no type annotations. See
/// [`aggregate_per_key`](crate::PCollection::aggregate_per_key).
#[derive(Debug)]
pub struct Aggregates<V>(PhantomData<fn(V)>);

impl<V> Aggregates<V> {
    pub(crate) fn new() -> Self {
        Self(PhantomData)
    }

    /// Applies any combiner to the part of each value that `part` extracts.
    pub fn combine<C, P, F: Fn(&V) -> P>(&self, combiner: C, part: F) -> Over<C, F> {
        Over { combiner, part }
    }

    /// Counts the values. See [`Count`].
    pub fn count(&self) -> Count {
        Count
    }

    /// Sums a part of each value. See [`Sum`].
    pub fn sum<P, F: Fn(&V) -> P>(&self, part: F) -> Over<Sum, F> {
        self.combine(Sum, part)
    }

    /// Averages a part of each value. See [`Mean`].
    pub fn mean<P, F: Fn(&V) -> P>(&self, part: F) -> Over<Mean, F> {
        self.combine(Mean, part)
    }

    /// Finds the least part. See [`Min`].
    pub fn min<P, F: Fn(&V) -> P>(&self, part: F) -> Over<Min, F> {
        self.combine(Min, part)
    }

    /// Finds the greatest part. See [`Max`].
    pub fn max<P, F: Fn(&V) -> P>(&self, part: F) -> Over<Max, F> {
        self.combine(Max, part)
    }

    /// Finds the whole values whose part is the greatest, including all ties. For the least part,
    /// wrap the part in [`std::cmp::Reverse`].
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let bids = pipeline.create([('a', 5), ('b', 9), ('c', 2), ('d', 9)]);
    /// let highest = bids.aggregate_globally(|a| a.all_max_by(|bid| bid.1)).flat_map(|bids| bids).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(highest.take_sorted(), [('b', 9), ('d', 9)]);
    /// ```
    pub fn all_max_by<P, F: Fn(&V) -> P>(&self, part: F) -> AllMaxBy<F> {
        AllMaxBy(part)
    }

    /// Finds the `count` greatest parts. See [`Top`].
    pub fn top<P, F: Fn(&V) -> P>(&self, count: usize, part: F) -> Over<Top, F> {
        self.combine(Top(count), part)
    }

    /// Lists the distinct parts. See [`Distinct`].
    pub fn distinct<P, F: Fn(&V) -> P>(&self, part: F) -> Over<Distinct, F> {
        self.combine(Distinct, part)
    }

    /// Estimates the number of distinct parts. See [`ApproxDistinct`].
    pub fn approx_distinct<P, F: Fn(&V) -> P>(&self, part: F) -> Over<ApproxDistinct, F> {
        self.combine(ApproxDistinct, part)
    }

    /// Estimates quantiles of the parts. See [`ApproxQuantiles`].
    pub fn approx_quantiles<F: Fn(&V) -> f64>(
        &self,
        fractions: impl Into<Vec<f64>>,
        part: F,
    ) -> Over<ApproxQuantiles, F> {
        self.combine(ApproxQuantiles(fractions.into()), part)
    }

    /// Picks `count` parts at random. See [`Sample`].
    pub fn sample<P, F: Fn(&V) -> P>(&self, count: usize, part: F) -> Over<Sample, F> {
        self.combine(Sample(count), part)
    }
}

/// A combiner that applies another combiner to a part of each value.
#[derive(Clone, Copy, Debug)]
pub struct Over<C, F> {
    combiner: C,
    part: F,
}

impl<V, P, C: CombineFn<P>, F: Fn(&V) -> P + Send + Sync + 'static> CombineFn<V> for Over<C, F> {
    type Accumulator = C::Accumulator;
    type Output = C::Output;

    fn empty(&self) -> C::Accumulator {
        self.combiner.empty()
    }

    fn add(&self, accumulator: &mut C::Accumulator, value: &V) {
        self.combiner.add_owned(accumulator, (self.part)(value));
    }

    fn merge(&self, accumulator: &mut C::Accumulator, other: C::Accumulator) {
        self.combiner.merge(accumulator, other);
    }

    fn append(&self, accumulator: &mut C::Accumulator, later: C::Accumulator) {
        self.combiner.append(accumulator, later);
    }

    fn spill(&self, accumulator: &mut C::Accumulator, writer: &mut SpillWriter) -> Result<()> {
        self.combiner.spill(accumulator, writer)
    }

    fn finish(&self, accumulator: C::Accumulator) -> Result<C::Output, BoxError> {
        self.combiner.finish(accumulator)
    }

    fn result(&self, accumulator: &C::Accumulator) -> Result<C::Output, BoxError> {
        self.combiner.result(accumulator)
    }

    fn has_inverse(&self) -> bool {
        self.combiner.has_inverse()
    }

    fn retract(&self, accumulator: &mut C::Accumulator, value: &V) -> Result<(), BoxError> {
        self.combiner.retract(accumulator, &(self.part)(value))
    }

    fn can_subtract(&self) -> bool {
        self.combiner.can_subtract()
    }

    fn subtract(&self, accumulator: &mut C::Accumulator, part: &C::Accumulator) {
        self.combiner.subtract(accumulator, part);
    }

    fn shrinks(&self) -> bool {
        self.combiner.shrinks()
    }

    fn is_exact(&self) -> bool {
        self.combiner.is_exact()
    }

    fn name(&self) -> String {
        self.combiner.name()
    }
}

/// Implements [`CombineFn`] for a tuple. The arguments are the type parameter and the index of each
/// of the tuple's fields.
macro_rules! tuple {
    ($($C:ident $i:tt)+) => {
        /// A tuple of combiners gives the tuple of their results.
        impl<V, $($C: CombineFn<V>),+> CombineFn<V> for ($($C,)+) {
            type Accumulator = ($($C::Accumulator,)+);
            type Output = ($($C::Output,)+);

            fn empty(&self) -> Self::Accumulator {
                ($(self.$i.empty(),)+)
            }

            fn add(&self, accumulator: &mut Self::Accumulator, value: &V) {
                $(self.$i.add(&mut accumulator.$i, value);)+
            }

            fn merge(&self, accumulator: &mut Self::Accumulator, other: Self::Accumulator) {
                $(self.$i.merge(&mut accumulator.$i, other.$i);)+
            }

            fn append(&self, accumulator: &mut Self::Accumulator, later: Self::Accumulator) {
                $(self.$i.append(&mut accumulator.$i, later.$i);)+
            }

            fn spill(
                &self,
                accumulator: &mut Self::Accumulator,
                writer: &mut SpillWriter,
            ) -> Result<()> {
                $(self.$i.spill(&mut accumulator.$i, writer)?;)+
                Ok(())
            }

            fn finish(&self, accumulator: Self::Accumulator) -> Result<Self::Output, BoxError> {
                Ok(($(self.$i.finish(accumulator.$i)?,)+))
            }

            fn result(&self, accumulator: &Self::Accumulator) -> Result<Self::Output, BoxError> {
                Ok(($(self.$i.result(&accumulator.$i)?,)+))
            }

            fn has_inverse(&self) -> bool {
                $(self.$i.has_inverse())&&+
            }

            fn retract(
                &self,
                accumulator: &mut Self::Accumulator,
                value: &V,
            ) -> Result<(), BoxError> {
                $(self.$i.retract(&mut accumulator.$i, value)?;)+
                Ok(())
            }

            fn can_subtract(&self) -> bool {
                $(self.$i.can_subtract())&&+
            }

            fn subtract(&self, accumulator: &mut Self::Accumulator, part: &Self::Accumulator) {
                $(self.$i.subtract(&mut accumulator.$i, &part.$i);)+
            }

            fn shrinks(&self) -> bool {
                $(self.$i.shrinks())&&+
            }

            fn is_exact(&self) -> bool {
                $(self.$i.is_exact())&&+
            }

            fn name(&self) -> String {
                format!("({})", [$(self.$i.name()),+].join(", "))
            }
        }
    };
}

tuple!(A 0 B 1);
tuple!(A 0 B 1 C 2);
tuple!(A 0 B 1 C 2 D 3);
tuple!(A 0 B 1 C 2 D 3 E 4);
tuple!(A 0 B 1 C 2 D 3 E 4 F 5);
tuple!(A 0 B 1 C 2 D 3 E 4 F 5 G 6);
tuple!(A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7);
