//! Groupings: the transforms that aggregate elements by window, either per key or globally.
//!
//! A grouping emits a *pane* each time the trigger fires for a key and window. An element is
//! *too late* for a grouping if its window has already expired.
//!
//! `with_too_late` asks for those elements by putting a channel sender in the input collection's
//! `too_late` field. The grouping then adds a second output, and sends back that output's *port*:
//! the step's index and the output's number.

use std::sync::mpsc;

use crate::element::{Data, Element, Key};
use crate::graph::status::KeyInspector;
use crate::graph::{GroupingInfo, Kind, PCollection, Port, Sampler};
use crate::model::combine::{
    Aggregates, CombineFn, Count, Group, Max, Mean, Min, Number, Sum, ToGroup, Top,
};
use crate::model::pane::Pane;
use crate::operators::grouping;

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Adds a grouping step, and returns its panes.
    ///
    /// If `keeps_too_late` is set, the step's output 1 carries the too-late elements. `seed`, if
    /// given, returns a key that gets a result in the global window even if the input is empty.
    #[track_caller]
    pub(super) fn grouping<C: CombineFn<V>>(
        self,
        name: &str,
        combiner: C,
        seed: Option<fn() -> K>,
        keeps_too_late: bool,
    ) -> PCollection<(K, C::Output)> {
        // A restore uses this information to detect a changed pipeline. The sampler stores samples
        // of the grouping's input and output, which show whether the closures between two groupings
        // have changed.
        let info = GroupingInfo {
            combiner: combiner.name(),
            sampler: Sampler::new::<(K, V), (K, C::Output)>(),
        };
        // A step's body holds the factories of its operators.
        let body = grouping::body(combiner, seed);
        let outputs = if keeps_too_late { 2 } else { 1 };
        let step = self.add_step(name, Kind::Grouping, outputs, body);
        self.pipeline.builder().steps[step].grouping = Some(info);
        // `key_inspector` holds the functions that show the step's keys and values in status
        // reports.
        self.pipeline.builder().steps[step].key_inspector =
            Some(KeyInspector::of_grouping::<K, V, C::Output>());
        PCollection::at(&self.pipeline, step, 0)
    }

    /// Adds a grouping step with the given name, and answers any `with_too_late` request.
    #[track_caller]
    pub(super) fn combine_as<C: CombineFn<V>>(
        mut self,
        name: &str,
        combiner: C,
    ) -> PCollection<(K, C::Output)> {
        let too_late_sender = self.too_late.take();
        let panes = self.grouping(name, combiner, None, too_late_sender.is_some());
        if let Some(sender) = too_late_sender {
            _ = sender.send(Port {
                output: 1,
                ..panes.port
            });
        }
        panes
    }

    /// Collects all values of each key and window into a [`Group`].
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let groups = pipeline.create([('a', 9), ('a', 1), ('a', 4)]).group_by_key();
    /// let medians = groups.map_values(|group| {
    ///     let mut values = group.into_vec();
    ///     values.sort();
    ///     values[values.len() / 2]
    /// });
    /// # let medians = medians.collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// # assert_eq!(medians.take(), [('a', 4)]);
    /// ```
    #[track_caller]
    pub fn group_by_key(self) -> PCollection<(K, Group<V>)> {
        self.combine_as("group_by_key", ToGroup)
    }

    /// Combines the values of each key and window with a [`CombineFn`].
    #[track_caller]
    pub fn combine_per_key<C: CombineFn<V>>(self, combiner: C) -> PCollection<(K, C::Output)> {
        self.combine_as("combine_per_key", combiner)
    }

    /// Computes several aggregates for each key and window in one pass.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let trips = pipeline.create([('a', (10, 2.5)), ('a', (30, 0.5))]);
    /// let totals = trips
    ///     .aggregate_per_key(|a| (a.count(), a.max(|trip| trip.0), a.mean(|trip| trip.1)))
    ///     .collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(totals.take(), [('a', (2, Some(30), Some(1.5)))]);
    /// ```
    ///
    /// `build` returns one of the [`Aggregates`], or a tuple of up to eight. For more than eight,
    /// nest the tuples.
    #[track_caller]
    pub fn aggregate_per_key<C: CombineFn<V>>(
        self,
        build: impl FnOnce(Aggregates<V>) -> C,
    ) -> PCollection<(K, C::Output)> {
        self.combine_as("aggregate_per_key", build(Aggregates::new()))
    }

    /// Counts the values of each key and window.
    #[track_caller]
    pub fn count_per_key(self) -> PCollection<(K, u64)> {
        self.combine_as("count_per_key", Count)
    }
}

impl<K: Key, N: Number> PCollection<(K, N)> {
    /// Computes the [`Sum`] of the values of each key and window.
    #[track_caller]
    pub fn sum_per_key(self) -> Self {
        self.combine_as("sum_per_key", Sum)
    }

    /// Computes the [`Mean`] of the values of each key and window.
    ///
    /// The result is `None` only for a pane that has no elements.
    #[track_caller]
    pub fn mean_per_key(self) -> PCollection<(K, Option<f64>)> {
        self.combine_as("mean_per_key", Mean)
    }
}

impl<K: Key, V: Data + PartialOrd> PCollection<(K, V)> {
    /// Finds the smallest value of each key and window.
    ///
    /// The result is `None` only for a pane that has no elements.
    #[track_caller]
    pub fn min_per_key(self) -> PCollection<(K, Option<V>)> {
        self.combine_as("min_per_key", Min)
    }

    /// Finds the largest value of each key and window.
    ///
    /// The result is `None` only for a pane that has no elements.
    #[track_caller]
    pub fn max_per_key(self) -> PCollection<(K, Option<V>)> {
        self.combine_as("max_per_key", Max)
    }

    /// Finds the `count` largest values of each key and window, in descending order.
    #[track_caller]
    pub fn top_per_key(self, count: usize) -> PCollection<(K, Vec<V>)> {
        self.combine_as("top_per_key", Top(count))
    }
}

impl<T: Data> PCollection<T> {
    /// Adds a grouping over elements that are not key-value pairs. `pair` turns each element into a
    /// pair, and `unpair` turns a too-late pair back into the original element.
    #[track_caller]
    fn combine_paired<K: Key, V: Data, C: CombineFn<V>>(
        mut self,
        pair: impl Fn(T) -> (K, V) + Send + Sync + 'static,
        unpair: fn((K, V)) -> T,
        combiner: C,
        seed: Option<fn() -> K>,
    ) -> PCollection<(K, C::Output)> {
        let too_late_sender = self.too_late.take();
        let pairs = self.map_as("pair", pair);
        let panes = pairs.grouping("combine", combiner, seed, too_late_sender.is_some());
        if let Some(sender) = too_late_sender {
            let too_late = PCollection::<Pane<(K, V)>>::at(&panes.pipeline, panes.port.step, 1);
            let unpaired = too_late.map_as("unpair", move |pane| pane.map(unpair));
            _ = sender.send(unpaired.port);
        }
        panes
    }

    /// Adds a grouping with the given name over all the elements of each window, by giving every
    /// element the key `()`.
    #[track_caller]
    fn combine_globally_as<C: CombineFn<T>>(
        self,
        name: &str,
        combiner: C,
    ) -> PCollection<C::Output> {
        // Until this guard is dropped, new steps are part of the composite transform of this name.
        let _nesting = self.pipeline.nest(name);
        self.combine_paired(
            |value| ((), value),
            |((), value)| value,
            combiner,
            // The seed key, which gives the global window a result even for an empty input.
            Some(|| ()),
        )
        .values()
    }

    /// Combines all elements of each window with a [`CombineFn`].
    ///
    /// A window without elements produces no result. The exception is the global window, which
    /// always produces a result when the input ends: the count of an empty file is 0.
    #[track_caller]
    pub fn combine_globally<C: CombineFn<T>>(self, combiner: C) -> PCollection<C::Output> {
        self.combine_globally_as("combine_globally", combiner)
    }

    /// Computes several aggregates over all elements of each window in one pass. See
    /// [`aggregate_per_key`](Self::aggregate_per_key) for an example.
    #[track_caller]
    pub fn aggregate_globally<C: CombineFn<T>>(
        self,
        build: impl FnOnce(Aggregates<T>) -> C,
    ) -> PCollection<C::Output> {
        self.combine_globally_as("aggregate_globally", build(Aggregates::new()))
    }

    /// Counts the elements of each window.
    #[track_caller]
    pub fn count_globally(self) -> PCollection<u64> {
        self.combine_globally_as("count_globally", Count)
    }
}

impl<N: Number> PCollection<N> {
    /// Computes the [`Sum`] of the elements of each window.
    #[track_caller]
    pub fn sum_globally(self) -> Self {
        self.combine_globally_as("sum_globally", Sum)
    }

    /// Computes the [`Mean`] of the elements of each window.
    ///
    /// The result is `None` only for a pane that has no elements.
    #[track_caller]
    pub fn mean_globally(self) -> PCollection<Option<f64>> {
        self.combine_globally_as("mean_globally", Mean)
    }
}

impl<T: Data + PartialOrd> PCollection<T> {
    /// Finds the smallest element of each window.
    ///
    /// The result is `None` only for a pane that has no elements.
    #[track_caller]
    pub fn min_globally(self) -> PCollection<Option<T>> {
        self.combine_globally_as("min_globally", Min)
    }

    /// Finds the largest element of each window.
    ///
    /// The result is `None` only for a pane that has no elements.
    #[track_caller]
    pub fn max_globally(self) -> PCollection<Option<T>> {
        self.combine_globally_as("max_globally", Max)
    }

    /// Finds the `count` largest elements of each window, in descending order.
    #[track_caller]
    pub fn top_globally(self, count: usize) -> PCollection<Vec<T>> {
        self.combine_globally_as("top_globally", Top(count))
    }
}

impl<T: Key> PCollection<T> {
    /// Counts how often each distinct element occurs in each window.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let counts = pipeline.create("noon".chars()).count_per_element().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(counts.take_sorted(), [('n', 2), ('o', 2)]);
    /// ```
    #[track_caller]
    pub fn count_per_element(self) -> PCollection<(T, u64)> {
        let _nesting = self.pipeline.nest("count_per_element");
        self.combine_paired(
            |element| (element, ()),
            |(element, ())| element,
            Count,
            None,
        )
    }

    /// Emits each distinct element once per window.
    ///
    /// If the trigger fires several times for a window, an element is emitted once for each pane
    /// that contains it.
    #[track_caller]
    pub fn distinct(self) -> Self {
        let _nesting = self.pipeline.nest("distinct");
        // A pane that has no elements has the count 0.
        self.count_per_element()
            .filter_map(|(element, count)| (count > 0).then_some(element))
    }
}

impl<T: Element> PCollection<T> {
    /// Captures the elements that are too late for a grouping or join, which usually means that
    /// their window has expired.
    ///
    /// The closure receives this collection, and must apply the grouping or join to it. Returns the
    /// closure's result and a collection of the too-late elements.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let script = TestStream::new()
    ///     .element(3, at("12:00"))
    ///     .watermark(at("12:30"))
    ///     .element(4, at("12:01"));
    /// let (sums, too_late) = pipeline
    ///     .read(script)
    ///     .window_into(Window::fixed(mins(5)))
    ///     .with_too_late(|points| points.sum_globally());
    /// let sums = sums.collect();
    /// let too_late = too_late.map(|late| (late.value, late.window.end)).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(sums.take(), [3]);
    /// assert_eq!(too_late.take(), [(4, at("12:05"))]);
    /// ```
    ///
    /// This method overrides the window's [`too_late`](crate::window::Window::too_late) policy,
    /// which would drop such elements or fail the job.
    ///
    /// An element produces one [`Pane`] record for each window that it missed. The record holds
    /// that window, the element's event time, and whether the element is a retraction (a copy that
    /// cancels an earlier element). The records themselves are in the global window.
    #[track_caller]
    pub fn with_too_late<R>(mut self, group: impl FnOnce(Self) -> R) -> (R, PCollection<Pane<T>>) {
        let pipeline = self.pipeline.clone();
        let (port_sender, port_receiver) = mpsc::channel();
        self.too_late = Some(port_sender);
        let result = group(self);
        let mut outputs: Vec<_> = port_receiver
            .try_iter()
            .map(|port| PCollection::at(&pipeline, port.step, port.output))
            .collect();
        if outputs.is_empty() {
            // Add an empty source, so that there is a step to report the error on.
            let placeholder = pipeline.create([]).named("with_too_late");
            pipeline.builder().add_validation_error(
                placeholder.port.step,
                "no_grouping",
                "the closure does not group the collection that it is given",
                "only `window_into` may come before the grouping or join; move other steps ahead \
                 of `with_too_late`",
            );
            outputs.push(placeholder);
        }
        let too_late = if outputs.len() == 1 {
            outputs.remove(0)
        } else {
            pipeline.flatten(outputs)
        };
        (result, too_late)
    }
}
