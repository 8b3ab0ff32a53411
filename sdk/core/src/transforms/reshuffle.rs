//! Methods that redistribute elements among workers, and that set the parallelism of a stage.
//!
//! A *stage* is a chain of steps that run together on one thread. A *worker* is one of a stage's
//! parallel instances. Each source, *grouping* (a step that groups by key and window) or reshuffle
//! starts a new stage.

use std::sync::Arc;

use crate::element::{Data, Key};
use crate::graph::{BatchCodec, Kind, OperatorFactory, PCollection};
use crate::operators::keyed::KeyRouter;
use crate::operators::reshuffle::{body, round_robin, routed_by};

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Sends all elements with the same key to the same worker, so that a following `DoFn` can keep
    /// a cache by key.
    ///
    /// Elements that come from the same upstream worker stay in order.
    #[track_caller]
    pub fn reshuffle_by_key(self) -> Self {
        // The router chooses each element's receiving worker. `None` means that it need not check
        // for late elements. The codec encodes the batches that go to another process. Its second
        // type parameter is for a second element type, which a reshuffle does not have.
        let router = KeyRouter::<K, V>::factory(None);
        let codec = BatchCodec::of::<(K, V), ()>();
        self.then(
            "reshuffle_by_key",
            Kind::Reshuffle,
            routed_by(router, Some(codec)),
        )
    }
}

impl<T: Data> PCollection<T> {
    /// Spreads the elements evenly over the workers, so that the following steps run in parallel.
    ///
    /// Use it after a stream that only one worker can read (such as a Kafka topic with one
    /// partition), or after a step that expands a few elements into many.
    ///
    /// The order of the elements is lost. A later grouping still has a deterministic net result
    /// (what remains once each pane has replaced the earlier panes that it retracts), but its
    /// individual panes can differ between runs.
    ///
    /// The exception is an input from a grouping that emits several panes per window. Those panes
    /// must stay in order, and the grouping has already spread them by key. So each upstream worker
    /// sends all of its panes to one downstream worker.
    #[track_caller]
    pub fn reshuffle(self) -> Self {
        let codec = BatchCodec::of::<T, ()>();
        self.then("reshuffle", Kind::Reshuffle, body::<T>(Some(codec)))
    }

    /// Starts a new stage without spreading the elements: each worker sends all of its elements, in
    /// order, to one worker of the following steps.
    ///
    /// The following steps can then run concurrently with the preceding steps, or on [fewer
    /// workers](Self::parallelism). Batches (bundles) of elements are passed on without being
    /// divided.
    #[track_caller]
    pub fn reshuffle_locally(self) -> Self {
        // `true` keeps the order, by sending all of a worker's batches to one receiver.
        let router: OperatorFactory = Arc::new(|setup| Ok(round_robin::<T>(setup, true)));
        let codec = BatchCodec::of::<T, ()>();
        self.then(
            "reshuffle_locally",
            Kind::Reshuffle,
            routed_by(router, Some(codec)),
        )
    }
}

impl<T> PCollection<T> {
    /// Sets the number of workers for the step that produced this collection, overriding
    /// `--parallelism`.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// # let fetch = |page: u32| page;
    /// pipeline
    ///     .create(0..100)
    ///     .reshuffle()
    ///     .map(fetch)
    ///     .parallelism(16)
    ///     .reshuffle_locally()
    ///     .parallelism(1)
    ///     .discard();
    /// let stages = pipeline.plan(&RunOptions::default().with_parallelism(1))?.describe().stages;
    /// let workers: Vec<_> = stages.iter().map(|stage| stage.parallelism).collect();
    /// assert_eq!(workers, [1, 16, 1]);
    /// # Ok::<(), BoxError>(())
    /// ```
    ///
    /// The setting applies to the step's whole stage: all steps from one source, grouping or
    /// reshuffle up to the next. To change the parallelism of a single step, put a reshuffle before
    /// and after that step.
    pub fn parallelism(self, workers: usize) -> Self {
        self.pipeline.builder().steps[self.port.step].parallelism = Some(workers);
        self
    }
}
