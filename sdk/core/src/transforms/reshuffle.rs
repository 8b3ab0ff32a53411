//! The methods that say where elements go, and on how many workers steps run.

use std::sync::Arc;

use crate::element::{Data, Key};
use crate::graph::{BatchCodec, Kind, PCollection};
use crate::operators::keyed::KeyRouter;
use crate::operators::reshuffle::{body, round_robin, routed_by};

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Sends all the elements of one key to one worker, in the order in which each sender has them. So a `DoFn` that follows
    /// can keep a cache by key.
    #[track_caller]
    pub fn reshuffle_by_key(self) -> Self {
        self.then(
            "reshuffle_by_key",
            Kind::Reshuffle,
            routed_by(
                KeyRouter::<K, V>::factory(None),
                Some(BatchCodec::of::<(K, V), ()>()),
            ),
        )
    }
}

impl<T: Data> PCollection<T> {
    /// Spreads the elements evenly over the workers, so that the steps that follow run in parallel.
    ///
    /// Use it after a stream with one split, or after a step that multiplies a few elements into many.
    /// Their order is lost, so only the net result of a later grouping is fixed, and not its panes. The
    /// panes of a multi-pane grouping, which are spread by key already, stay together and in order.
    #[track_caller]
    pub fn reshuffle(self) -> Self {
        self.then(
            "reshuffle",
            Kind::Reshuffle,
            body::<T>(Some(BatchCodec::of::<T, ()>())),
        )
    }

    /// Hands each worker's elements, in order, to one worker of the steps that follow. So those run beside the steps before, or
    /// on [fewer workers](Self::parallelism), and no batch is taken apart.
    #[track_caller]
    pub fn reshuffle_locally(self) -> Self {
        self.then(
            "reshuffle_locally",
            Kind::Reshuffle,
            routed_by(
                Arc::new(|setup| Ok(round_robin::<T>(setup, true))),
                Some(BatchCodec::of::<T, ()>()),
            ),
        )
    }
}

impl<T> PCollection<T> {
    /// Runs the step that produced it on this many workers, in place of `--parallelism`.
    ///
    /// Steps run together from one source, grouping or reshuffle to the next, so this applies to all of those. Put a reshuffle
    /// before and after a step that alone should differ.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// # let fetch = |page: u32| page;
    /// pipeline.create(0..100).reshuffle().map(fetch).parallelism(16).reshuffle_locally().parallelism(1).discard();
    /// let stages = pipeline.plan(&RunOptions::default().with_parallelism(1))?.describe().stages;
    /// assert_eq!(Vec::from_iter(stages.iter().map(|stage| stage.parallelism)), [1, 16, 1]);
    /// # Ok::<(), BoxError>(())
    /// ```
    pub fn parallelism(self, workers: usize) -> Self {
        self.pipeline.builder().steps[self.port.step].parallelism = Some(workers);
        self
    }
}
