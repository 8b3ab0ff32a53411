//! The `co_group` transform, which groups several collections by key, like Beam's `CoGroupByKey`.
//!
//! Each value is tagged with its input, the inputs are flattened and grouped, and each group is
//! then split by tag.

use serde::{Deserialize, Serialize};

use crate::element::{Data, Key};
use crate::graph::{PCollection, Pipeline};
use crate::model::combine::Group;

/// A tuple of two to five collections with the same key type. See [`Pipeline::co_group`].
pub trait CoGroup {
    /// The result: a collection that pairs each key with a tuple of one [`Group`] per input.
    type Output;

    /// Adds the steps of the co-group.
    #[doc(hidden)]
    fn co_group(self, pipeline: &Pipeline) -> Self::Output;
}

/// Implements [`CoGroup`] for a tuple. The arguments are a name for the enum that tags the values,
/// and then each input's value type parameter and tuple index.
macro_rules! impl_co_group_for_tuple {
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
                    let mut by_input = ($(Vec::<$V>::new(),)+);
                    for tagged in group {
                        match tagged {
                            $($OneOf::$V(value) => by_input.$i.push(value)),+
                        }
                    }
                    ($(Group::of(by_input.$i),)+)
                })
            }
        }
    };
}

impl_co_group_for_tuple!(OneOf2 A 0 B 1);
impl_co_group_for_tuple!(OneOf3 A 0 B 1 C 2);
impl_co_group_for_tuple!(OneOf4 A 0 B 1 C 2 D 3);
impl_co_group_for_tuple!(OneOf5 A 0 B 1 C 2 D 3 E 4);

impl Pipeline {
    /// Groups two to five collections by key and window. Each result pairs a key with a tuple that
    /// has one [`Group`] of values per input.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let names = pipeline.create([(1, 'a')]);
    /// let visits = pipeline.create([(1, ()), (1, ()), (2, ())]);
    /// let users = pipeline
    ///     .co_group((names, visits))
    ///     .map_values(|(names, visits)| (names.into_vec(), visits.into_iter().count()))
    ///     .collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(users.take_sorted(), [(1, (vec!['a'], 2)), (2, (vec![], 1))]);
    /// ```
    ///
    /// In every other respect it behaves like [`group_by_key`](PCollection::group_by_key).
    #[track_caller]
    pub fn co_group<C: CoGroup>(&self, collections: C) -> C::Output {
        // Until this guard is dropped, new steps are part of the composite transform of this name.
        let _nesting = self.nest("co_group");
        collections.co_group(self)
    }
}
