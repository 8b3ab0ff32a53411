//! Groupings: by key and globally, into groups or through combiners.

use std::sync::mpsc;

use crate::element::{Data, Element, Key};
use crate::graph::PCollection;
use crate::graph::status::KeyInspector;
use crate::graph::{GroupingInfo, Kind, Port, Sampler};
use crate::model::combine::{
    Aggregates, CombineFn, Count, Group, Max, Mean, Min, Number, Sum, ToGroup, Top,
};
use crate::model::pane::Pane;
use crate::operators::grouping;

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Adds a grouping, whose too-late elements are its output 1 if `keeps_too_late`.
    #[track_caller]
    pub(crate) fn grouping<C: CombineFn<V>>(
        self,
        name: &str,
        combiner: C,
        seed: Option<fn() -> K>,
        keeps_too_late: bool,
    ) -> PCollection<(K, C::Output)> {
        let info = GroupingInfo {
            combiner: combiner.name(),
            sampler: Sampler::new::<(K, V), (K, C::Output)>(),
        };
        let body = grouping::body(combiner, seed);
        let step = self.add_step(name, Kind::Grouping, 1 + usize::from(keeps_too_late), body);
        self.pipeline.builder().steps[step].grouping = Some(info);
        self.pipeline.builder().steps[step].peek =
            Some(KeyInspector::of_grouping::<K, V, C::Output>());
        PCollection::at(&self.pipeline, step, 0)
    }

    #[track_caller]
    pub(crate) fn combine_as<C: CombineFn<V>>(
        mut self,
        name: &str,
        combiner: C,
    ) -> PCollection<(K, C::Output)> {
        let wanted = self.too_late.take();
        let panes = self.grouping(name, combiner, None, wanted.is_some());
        wanted.map(|wanted| {
            wanted.send(Port {
                output: 1,
                ..panes.port
            })
        });
        panes
    }

    /// All the values of each key and window.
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

    /// Reduces the values of each key and window with a [`CombineFn`].
    #[track_caller]
    pub fn combine_per_key<C: CombineFn<V>>(self, combiner: C) -> PCollection<(K, C::Output)> {
        self.combine_as("combine_per_key", combiner)
    }

    /// Computes up to eight results for each key and window in one pass. Tuples nest, for more.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let trips = pipeline.create([('a', (10, 2.5)), ('a', (30, 0.5))]);
    /// let totals = trips.aggregate_per_key(|a| (a.count(), a.max(|trip| trip.0), a.mean(|trip| trip.1))).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(totals.take(), [('a', (2, Some(30), Some(1.5)))]);
    /// ```
    #[track_caller]
    pub fn aggregate_per_key<C: CombineFn<V>>(
        self,
        build: impl FnOnce(Aggregates<V>) -> C,
    ) -> PCollection<(K, C::Output)> {
        self.combine_as("aggregate_per_key", build(Aggregates::new()))
    }

    /// The number of values of each key and window.
    #[track_caller]
    pub fn count_per_key(self) -> PCollection<(K, u64)> {
        self.combine_as("count_per_key", Count)
    }
}

impl<K: Key, N: Number> PCollection<(K, N)> {
    /// The [`Sum`] of each key and window.
    #[track_caller]
    pub fn sum_per_key(self) -> Self {
        self.combine_as("sum_per_key", Sum)
    }

    /// The [`Mean`] of each key and window. It is `None` only in a pane without elements.
    #[track_caller]
    pub fn mean_per_key(self) -> PCollection<(K, Option<f64>)> {
        self.combine_as("mean_per_key", Mean)
    }
}

impl<K: Key, V: Data + PartialOrd> PCollection<(K, V)> {
    /// The least value of each key and window. It is `None` only in a pane without elements.
    #[track_caller]
    pub fn min_per_key(self) -> PCollection<(K, Option<V>)> {
        self.combine_as("min_per_key", Min)
    }

    /// The greatest value of each key and window. It is `None` only in a pane without elements.
    #[track_caller]
    pub fn max_per_key(self) -> PCollection<(K, Option<V>)> {
        self.combine_as("max_per_key", Max)
    }

    /// The `count` greatest values of each key and window, greatest first.
    #[track_caller]
    pub fn top_per_key(self, count: usize) -> PCollection<(K, Vec<V>)> {
        self.combine_as("top_per_key", Top(count))
    }
}

impl<T: Data> PCollection<T> {
    /// Groups elements that `pair` turns into keys and values, and that `unpair` turns back.
    #[track_caller]
    fn combine_paired<K: Key, V: Data, C: CombineFn<V>>(
        mut self,
        pair: impl Fn(T) -> (K, V) + Send + Sync + 'static,
        unpair: fn((K, V)) -> T,
        combiner: C,
        seed: Option<fn() -> K>,
    ) -> PCollection<(K, C::Output)> {
        let wanted = self.too_late.take();
        let panes = self
            .map_as("pair", pair)
            .grouping("combine", combiner, seed, wanted.is_some());
        if let Some(wanted) = wanted {
            let too_late = PCollection::<Pane<(K, V)>>::at(&panes.pipeline, panes.port.step, 1);
            _ = wanted.send(
                too_late
                    .map_as("unpair", move |element| element.map(unpair))
                    .port,
            );
        }
        panes
    }

    #[track_caller]
    fn combine_all_as<C: CombineFn<T>>(self, name: &str, combiner: C) -> PCollection<C::Output> {
        let _nesting = self.pipeline.nest(name);
        self.combine_paired(
            |value| ((), value),
            |((), value)| value,
            combiner,
            Some(|| ()),
        )
        .values()
    }

    /// Reduces all the elements of each window with a [`CombineFn`].
    ///
    /// A window without elements has no result, except the global window when the input ends: the
    /// count of an empty file is 0.
    #[track_caller]
    pub fn combine_globally<C: CombineFn<T>>(self, combiner: C) -> PCollection<C::Output> {
        self.combine_all_as("combine_globally", combiner)
    }

    /// As [`aggregate_per_key`](Self::aggregate_per_key), over all the elements of each window.
    #[track_caller]
    pub fn aggregate_globally<C: CombineFn<T>>(
        self,
        build: impl FnOnce(Aggregates<T>) -> C,
    ) -> PCollection<C::Output> {
        self.combine_all_as("aggregate_globally", build(Aggregates::new()))
    }

    /// The number of elements in each window.
    #[track_caller]
    pub fn count_globally(self) -> PCollection<u64> {
        self.combine_all_as("count_globally", Count)
    }
}

impl<N: Number> PCollection<N> {
    /// The [`Sum`] of each window.
    #[track_caller]
    pub fn sum_globally(self) -> Self {
        self.combine_all_as("sum_globally", Sum)
    }

    /// The [`Mean`] of each window. It is `None` only in a pane without elements.
    #[track_caller]
    pub fn mean_globally(self) -> PCollection<Option<f64>> {
        self.combine_all_as("mean_globally", Mean)
    }
}

impl<T: Data + PartialOrd> PCollection<T> {
    /// The least element of each window. It is `None` only in a pane without elements.
    #[track_caller]
    pub fn min_globally(self) -> PCollection<Option<T>> {
        self.combine_all_as("min_globally", Min)
    }

    /// The greatest element of each window. It is `None` only in a pane without elements.
    #[track_caller]
    pub fn max_globally(self) -> PCollection<Option<T>> {
        self.combine_all_as("max_globally", Max)
    }

    /// The `count` greatest elements of each window, greatest first.
    #[track_caller]
    pub fn top_globally(self, count: usize) -> PCollection<Vec<T>> {
        self.combine_all_as("top_globally", Top(count))
    }
}

impl<T: Key> PCollection<T> {
    /// How often each different element occurs in each window.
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

    /// Each different element once for each window, and for each pane in which it occurs.
    #[track_caller]
    pub fn distinct(self) -> Self {
        let _nesting = self.pipeline.nest("distinct");
        self.count_per_element()
            .filter_map(|(element, count)| (count > 0).then_some(element))
    }
}

impl<T: Element> PCollection<T> {
    /// Groups this collection in the closure, and also returns the elements that came too late for that
    /// grouping, in place of its [`too_late`](crate::window::Window::too_late) policy.
    ///
    /// There is one record for each element and window that it missed, with that window, the element's own
    /// time, and its sign. The records themselves are in the global window.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let script = TestStream::new().element(3, at("12:00")).watermark(at("12:30")).element(4, at("12:01"));
    /// let (sums, too_late) =
    ///     pipeline.read(script).window_into(Window::fixed(mins(5))).with_too_late(|points| points.sum_globally());
    /// let (sums, too_late) = (sums.collect(), too_late.map(|late| (late.value, late.window.end)).collect());
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!((sums.take(), too_late.take()), (vec![3], vec![(4, at("12:05"))]));
    /// ```
    #[track_caller]
    pub fn with_too_late<R>(mut self, group: impl FnOnce(Self) -> R) -> (R, PCollection<Pane<T>>) {
        let (pipeline, (wanted, handed_over)) = (self.pipeline.clone(), mpsc::channel());
        self.too_late = Some(wanted);
        let result = group(self);
        let mut outputs: Vec<_> = handed_over
            .try_iter()
            .map(|port| PCollection::at(&pipeline, port.step, port.output))
            .collect();
        if outputs.is_empty() {
            let nothing = pipeline.create([]).named("with_too_late");
            let help = "only `window_into` may come before the grouping or join; move other steps ahead of `with_too_late`";
            pipeline.builder().refuse(
                nothing.port.step,
                "no_grouping",
                "its closure does not group the collection that it is given",
                help,
            );
            outputs.push(nothing);
        }
        (
            result,
            if outputs.len() == 1 {
                outputs.remove(0)
            } else {
                pipeline.flatten(outputs)
            },
        )
    }
}
