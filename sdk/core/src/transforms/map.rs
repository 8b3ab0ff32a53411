//! Element-wise transforms that produce at most one output per input, such as `map` and `filter`.
//! Each transform runs as a tight loop over a whole batch.
//!
//! Elements move between steps in *batches*, which are like Beam's bundles. A batch's `columns`
//! hold the event time, window and pane of each element (or *row*), and the *control messages*,
//! such as watermarks, between the elements.

use crate::element::Element;
use crate::error::{BoxError, Result};
use crate::graph::{Kind, Mapping, PCollection};
use crate::model::batch::{Batch, ElementInfo};
use crate::model::window::Interval;
use crate::operators::each_batch::EachBatch;

/// The step kind of a map that may change elements in any way, but does not read their metadata.
const PLAIN_MAP: Kind = Kind::Map(Mapping::Any);

/// Removes the elements for which `keep` returns false.
#[inline]
fn retain<T, E>(batch: Batch<T>, keep: impl Fn(&T) -> Result<bool, E>) -> Result<Batch<T>, E> {
    let Batch {
        mut values,
        columns,
    } = batch;
    let mut kept_rows = vec![0; values.len()];
    let mut kept_count = 0;
    // This hot loop has no branch on the predicate's result. Every element is moved to the end of
    // the kept prefix, and the prefix grows only if the element passes.
    for row in 0..values.len() {
        let passes = keep(&values[row])?;
        values.swap(kept_count, row);
        kept_rows[kept_count] = row as u32;
        kept_count += usize::from(passes);
    }
    if kept_count == values.len() {
        return Ok(Batch { values, columns });
    }
    values.truncate(kept_count);
    let columns = columns.select(&kept_rows[..kept_count]);
    Ok(Batch { values, columns })
}

impl<T: Element> PCollection<T> {
    /// Adds a step that applies `function` to each whole batch. `kind` tells validation what the
    /// function may read and change.
    #[track_caller]
    pub(super) fn each_batch<U: Element>(
        self,
        name: &str,
        kind: Kind,
        function: impl Fn(Batch<T>) -> Result<Batch<U>> + Send + Sync + 'static,
    ) -> PCollection<U> {
        let operator = EachBatch::new(move |batch| Ok(function(batch.typed()?)?.into()));
        self.then(name, kind, operator.into_body())
    }

    /// Applies a function to each whole batch, for a transform that processes columnar data. The
    /// step has the given name. `mapping` declares the kind of change that the function may make to
    /// elements, and validation relies on that declaration.
    ///
    /// The function must return metadata `columns` that match the returned values: the input's
    /// columns if there is one output for each input, and otherwise those that [`Columns::select`]
    /// gives. How elements are divided into batches varies, so an element's result must not depend
    /// on the other elements.
    ///
    /// [`Columns::select`]: crate::batch::Columns::select
    #[track_caller]
    pub fn map_batches<U: Element>(
        self,
        name: &str,
        mapping: Mapping,
        function: impl Fn(Batch<T>) -> Result<Batch<U>> + Send + Sync + 'static,
    ) -> PCollection<U> {
        self.each_batch(name, Kind::Map(mapping), function)
    }

    /// Adds a `map` step with the given name.
    #[track_caller]
    pub(super) fn map_as<U: Element>(
        self,
        name: &str,
        function: impl Fn(T) -> U + Send + Sync + 'static,
    ) -> PCollection<U> {
        self.each_batch(name, PLAIN_MAP, move |Batch { values, columns }| {
            let values = values.into_iter().map(&function).collect();
            Ok(Batch { values, columns })
        })
    }

    /// Replaces each element with the result of a closure.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let numbers = pipeline.create([2, 3, 4]);
    /// let odd_squares = numbers.filter(|n| n % 2 == 1).map(|n| n * n).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(odd_squares.take(), [9]);
    /// ```
    ///
    /// The result keeps the input element's event time, window and pane.
    #[track_caller]
    pub fn map<U: Element>(
        self,
        function: impl Fn(T) -> U + Send + Sync + 'static,
    ) -> PCollection<U> {
        self.map_as("map", function)
    }

    /// Works like [`map`](Self::map) with a closure that can fail. An error fails the job.
    ///
    /// To continue after errors, `map` to a `Result` and call
    /// [`split_results`](Self::split_results).
    #[track_caller]
    pub fn try_map<U: Element, E: Into<BoxError>>(
        self,
        function: impl Fn(T) -> Result<U, E> + Send + Sync + 'static,
    ) -> PCollection<U> {
        self.each_batch("try_map", PLAIN_MAP, move |Batch { values, columns }| {
            let values = values
                .into_iter()
                .map(&function)
                .collect::<Result<_, E>>()
                .map_err(E::into)?;
            Ok(Batch { values, columns })
        })
    }

    /// Works like [`map`](Self::map), but the closure also receives the element's event time,
    /// window and pane.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let counts = pipeline
    ///     .create([61, 62])
    ///     .with_timestamps(|&second| Timestamp::from_secs(second))
    ///     .window_into(Window::fixed(mins(1)))
    ///     .count_globally()
    ///     .map_with(|count, info| format!("{count} from {}", info.window.start))
    ///     .collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(counts.take(), ["2 from 1970-01-01T00:01:00Z"]);
    /// ```
    #[track_caller]
    pub fn map_with<U: Element>(
        self,
        function: impl Fn(T, ElementInfo) -> U + Send + Sync + 'static,
    ) -> PCollection<U> {
        let kind = Kind::Map(Mapping::WithInfo);
        self.each_batch("map_with", kind, move |Batch { values, columns }| {
            let values = values
                .into_iter()
                .enumerate()
                .map(|(row, value)| function(value, columns.info(row)))
                .collect();
            Ok(Batch { values, columns })
        })
    }

    /// Works like [`filter_map`](Self::filter_map), but the closure also receives the element's
    /// event time, window and pane.
    #[track_caller]
    pub fn filter_map_with<U: Element>(
        self,
        function: impl Fn(T, ElementInfo) -> Option<U> + Send + Sync + 'static,
    ) -> PCollection<U> {
        let kind = Kind::Map(Mapping::WithInfo);
        self.each_batch("filter_map_with", kind, move |Batch { values, columns }| {
            let mut kept_rows = Vec::new();
            let mut outputs = Vec::new();
            for (row, value) in values.into_iter().enumerate() {
                if let Some(output) = function(value, columns.info(row)) {
                    kept_rows.push(row as u32);
                    outputs.push(output);
                }
            }
            Ok(Batch {
                values: outputs,
                columns: columns.select(&kept_rows),
            })
        })
    }

    /// Keeps only the elements for which the closure returns true.
    #[track_caller]
    pub fn filter(self, keep: impl Fn(&T) -> bool + Send + Sync + 'static) -> Self {
        self.each_batch("filter", Kind::Map(Mapping::Filter), move |batch| {
            retain(batch, |value| Ok(keep(value)))
        })
    }

    /// Works like [`filter`](Self::filter) with a closure that can fail. An error fails the job.
    #[track_caller]
    pub fn try_filter<E: Into<BoxError>>(
        self,
        keep: impl Fn(&T) -> Result<bool, E> + Send + Sync + 'static,
    ) -> Self {
        self.each_batch("try_filter", Kind::Map(Mapping::Filter), move |batch| {
            Ok(retain(batch, &keep).map_err(E::into)?)
        })
    }

    /// Turns each element into a `(key, element)` pair, for a grouping or join by key.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let by_length = pipeline.create(["pane"]).key_by(|word| word.len()).collect_local();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(by_length.take(), [(4, "pane")]);
    /// ```
    #[track_caller]
    pub fn key_by<K: Element>(
        self,
        key: impl Fn(&T) -> K + Send + Sync + 'static,
    ) -> PCollection<(K, T)> {
        self.map_as("key_by", move |value| (key(&value), value))
    }
}

impl<K: Element, V: Element> PCollection<(K, V)> {
    /// Replaces the value of each pair with the result of a closure, and keeps the key.
    #[track_caller]
    pub fn map_values<U: Element>(
        self,
        function: impl Fn(V) -> U + Send + Sync + 'static,
    ) -> PCollection<(K, U)> {
        let kind = Kind::Map(Mapping::Values);
        self.each_batch("map_values", kind, move |Batch { values, columns }| {
            let values = values
                .into_iter()
                .map(|(key, value)| (key, function(value)))
                .collect();
            Ok(Batch { values, columns })
        })
    }

    /// Works like [`map_values`](Self::map_values) with a closure that can fail. An error fails the
    /// job.
    #[track_caller]
    pub fn try_map_values<U: Element, E: Into<BoxError>>(
        self,
        function: impl Fn(V) -> Result<U, E> + Send + Sync + 'static,
    ) -> PCollection<(K, U)> {
        let kind = Kind::Map(Mapping::Values);
        self.each_batch("try_map_values", kind, move |Batch { values, columns }| {
            let values = values
                .into_iter()
                .map(|(key, value)| Ok((key, function(value)?)))
                .collect::<Result<_, E>>()
                .map_err(E::into)?;
            Ok(Batch { values, columns })
        })
    }

    /// Works like [`map_values`](Self::map_values), but the closure also receives the key and the
    /// window.
    ///
    /// [`upserts`](Self::upserts), which converts panes into changes to a table with one row per
    /// key and window, may follow this step, because the keys cannot change. By contrast, `upserts`
    /// may not follow `map_with`, which could change the keys.
    #[track_caller]
    pub fn map_values_with<U: Element>(
        self,
        function: impl Fn(&K, V, Interval) -> U + Send + Sync + 'static,
    ) -> PCollection<(K, U)> {
        let kind = Kind::Map(Mapping::ValuesByWindow);
        self.each_batch("map_values_with", kind, move |Batch { values, columns }| {
            let map_pair = |(row, (key, value))| {
                let value = function(&key, value, columns.info(row).window);
                (key, value)
            };
            let values = values.into_iter().enumerate().map(map_pair).collect();
            Ok(Batch { values, columns })
        })
    }

    /// Replaces each pair with its key.
    #[track_caller]
    pub fn keys(self) -> PCollection<K> {
        self.map_as("keys", |(key, _)| key)
    }

    /// Replaces each pair with its value.
    #[track_caller]
    pub fn values(self) -> PCollection<V> {
        self.map_as("values", |(_, value)| value)
    }
}
