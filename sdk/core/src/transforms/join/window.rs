//! Co-groups and the join by window: a flatten and a grouping, whose groups are then taken apart.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Join, Row};
use crate::element::{Data, Key};
use crate::error::BoxError;
use crate::graph::PCollection;
use crate::graph::Pipeline;
use crate::model::combine::{CombineFn, Group, ToGroup};
use crate::model::pane::Pane;
use crate::model::window::Mode;

/// The values of both sides. Most keys have few, which then need no allocation.
type Values<V> = SmallVec<[V; 4]>;

/// As [`ToGroup`], and stored alike, for groups that must be in memory anyway.
struct ToValues;

impl<V: Data> CombineFn<V> for ToValues {
    type Accumulator = Values<V>;
    type Output = Values<V>;

    #[inline]
    fn empty(&self) -> Values<V> {
        Values::new()
    }

    fn add(&self, values: &mut Values<V>, value: &V) {
        values.push(value.clone());
    }

    #[inline]
    fn add_owned(&self, values: &mut Values<V>, value: V) {
        values.push(value);
    }

    fn merge(&self, values: &mut Values<V>, mut other: Values<V>) {
        if values.len() < other.len() {
            std::mem::swap(values, &mut other);
        }
        values.extend(other);
    }

    fn append(&self, values: &mut Values<V>, later: Values<V>) {
        values.extend(later);
    }

    fn result(&self, values: &Values<V>) -> Result<Values<V>, BoxError> {
        Ok(values.clone())
    }

    #[inline]
    fn finish(&self, values: Values<V>) -> Result<Values<V>, BoxError> {
        Ok(values)
    }

    fn shrinks(&self) -> bool {
        false
    }

    fn is_exact(&self) -> bool {
        false
    }

    fn name(&self) -> String {
        CombineFn::<V>::name(&ToGroup)
    }
}

#[track_caller]
pub(super) fn join<K: Key, L: Data, R: Data, T: Data>(
    join: Join<K, L, R>,
    keeps: [bool; 2],
    shape: impl Fn(Row<L, R>) -> Option<T> + Copy + Send + Sync + 'static,
) -> PCollection<(K, T)> {
    let (pipeline, wanted) = (
        join.left.pipeline.clone(),
        [join.left.too_late.clone(), join.right.too_late.clone()],
    );
    let (left, right) = join.tagged();
    let both = left.flatten_with(right);
    let (input, keeps_too_late) = (both.shape(), wanted.iter().any(Option::is_some));
    let groups = both.grouping("match", ToValues, None, keeps_too_late);
    let step = groups.port.step;
    if keeps_too_late {
        Join::<K, L, R>::hand_over(PCollection::<Pane<_>>::at(&pipeline, step, 1), &wanted);
    }
    if keeps_too_late && wanted.iter().any(Option::is_none) {
        let cause = "the too-late elements of only one input are kept, and those of the other would be lost";
        pipeline.builder().refuse(
            step,
            "missing_too_late",
            cause,
            "call `with_too_late` on both inputs, or on neither",
        );
    } else if !input.bounded
        && input.strategy.is_multi_pane()
        && input
            .strategy
            .mode
            .is_some_and(|mode| mode != Mode::Retracting)
    {
        let cause = "its windows have several panes that do not retract, so rows would be missed or repeated";
        pipeline.builder().refuse(
            step,
            "join_needs_retractions",
            cause,
            "make the windows `retracting()`, or leave out early firings and lateness",
        );
    }

    groups.flat_map(move |(key, mut sides)| {
        // The left ones go to the front, without a branch.
        let (mut lefts, all) = (0, &mut sides[..]);
        for next in 0..all.len() {
            all.swap(lefts, next);
            lefts += 1 - all[lefts].index();
        }
        // A side without values counts as one that is absent, if the other is kept.
        let [height, width] = [
            lefts.max(keeps[1].into()),
            (sides.len() - lefts).max(keeps[0].into()),
        ];
        let mut count = if sides.is_empty() { 0 } else { height * width };
        let (mut left, mut right) = (0, 0);
        std::iter::from_fn(move || {
            count = count.checked_sub(1)?;
            let row = (
                sides[..lefts]
                    .get(left)
                    .and_then(|side| side.clone().alone().0),
                sides
                    .get(lefts + right)
                    .and_then(|side| side.clone().alone().1),
            );
            (left, right) = if right + 1 == width {
                (left + 1, 0)
            } else {
                (left, right + 1)
            };
            Some((key.clone(), shape(row)?))
        })
    })
}

/// A tuple of two to five collections with one type of key. See [`Pipeline::co_group`].
pub trait CoGroup {
    /// Each key with a tuple of groups.
    type Output;

    #[doc(hidden)]
    fn co_group(self, pipeline: &Pipeline) -> Self::Output;
}

macro_rules! tuple {
    ($OneOf:ident $($V:ident $i:tt)+) => {
        #[derive(Clone, Serialize, Deserialize)]
        enum $OneOf<$($V),+> {
            $($V($V)),+
        }

        impl<K: Key, $($V: Data),+> CoGroup for ($(PCollection<(K, $V)>,)+) {
            type Output = PCollection<(K, ($(Group<$V>,)+))>;

            #[track_caller]
            fn co_group(self, pipeline: &Pipeline) -> Self::Output {
                let inputs = [$(self.$i.map_as("tag", |(key, value)| (key, $OneOf::$V(value)))),+];
                pipeline.flatten(inputs).group_by_key().map_values(|group| {
                    let mut parts = ($(Vec::<$V>::new(),)+);
                    group.into_iter().for_each(|value| match value {
                        $($OneOf::$V(value) => parts.$i.push(value)),+
                    });
                    ($(Group::of(parts.$i),)+)
                })
            }
        }
    };
}

tuple!(OneOf2 A 0 B 1);
tuple!(OneOf3 A 0 B 1 C 2);
tuple!(OneOf4 A 0 B 1 C 2 D 3);
tuple!(OneOf5 A 0 B 1 C 2 D 3 E 4);

impl Pipeline {
    /// The values of each key and window in each of several collections. It is a grouping like
    /// [`group_by_key`](PCollection::group_by_key) in every other way.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let (names, visits) = (pipeline.create([(1, 'a')]), pipeline.create([(1, ()), (1, ()), (2, ())]));
    /// let users = pipeline.co_group((names, visits)).map_values(|(names, visits)| (names.into_vec(), visits.into_iter().count())).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(users.take_sorted(), [(1, (vec!['a'], 2)), (2, (vec![], 1))]);
    /// ```
    #[track_caller]
    pub fn co_group<C: CoGroup>(&self, collections: C) -> C::Output {
        let _nesting = self.nest("co_group");
        collections.co_group(self)
    }
}
