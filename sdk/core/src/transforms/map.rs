//! Steps that give at most one element for each, as a tight loop over a whole batch.

use crate::element::Element;
use crate::error::{BoxError, Result};
use crate::graph::PCollection;
use crate::graph::{Kind, Mapping};
use crate::model::batch::{Batch, ElementInfo};
use crate::model::window::Interval;
use crate::operators::each_batch::EachBatch;

const PLAIN: Kind = Kind::Map(Mapping::Any);

/// Keeps the elements that pass, without a branch that depends on them.
#[inline]
fn retain<T, E>(
    Batch {
        mut values,
        columns,
    }: Batch<T>,
    keep: impl Fn(&T) -> Result<bool, E>,
) -> Result<Batch<T>, E> {
    let (mut rows, mut kept) = (vec![0; values.len()], 0);
    for row in 0..values.len() {
        let passes = keep(&values[row])?;
        values.swap(kept, row);
        rows[kept] = row as u32;
        kept += usize::from(passes);
    }
    if kept == values.len() {
        return Ok(Batch { values, columns });
    }
    values.truncate(kept);
    Ok(Batch {
        values,
        columns: columns.select(&rows[..kept]),
    })
}

impl<T: Element> PCollection<T> {
    /// Adds a step that changes each batch as a whole.
    #[track_caller]
    pub(crate) fn each_batch<U: Element>(
        self,
        name: &str,
        kind: Kind,
        change: impl Fn(Batch<T>) -> Result<Batch<U>> + Send + Sync + 'static,
    ) -> PCollection<U> {
        self.then(
            name,
            kind,
            EachBatch::new(move |batch| Ok(change(batch.typed()?)?.into())).into_body(),
        )
    }

    #[track_caller]
    pub(crate) fn map_as<U: Element>(
        self,
        name: &str,
        change: impl Fn(T) -> U + Send + Sync + 'static,
    ) -> PCollection<U> {
        self.each_batch(name, PLAIN, move |Batch { values, columns }| {
            Ok(Batch {
                values: values.into_iter().map(&change).collect(),
                columns,
            })
        })
    }

    /// Replaces each element. The new one keeps its time, window and pane.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let odd_squares = pipeline.create([2, 3, 4]).filter(|n| n % 2 == 1).map(|n| n * n).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(odd_squares.take(), [9]);
    /// ```
    #[track_caller]
    pub fn map<U: Element>(
        self,
        change: impl Fn(T) -> U + Send + Sync + 'static,
    ) -> PCollection<U> {
        self.map_as("map", change)
    }

    /// As [`map`](Self::map), where an error fails the job. To go on instead, map to a `Result` and call
    /// [`split_results`](Self::split_results).
    #[track_caller]
    pub fn try_map<U: Element, E: Into<BoxError>>(
        self,
        change: impl Fn(T) -> Result<U, E> + Send + Sync + 'static,
    ) -> PCollection<U> {
        self.each_batch("try_map", PLAIN, move |Batch { values, columns }| {
            let values = values
                .into_iter()
                .map(&change)
                .collect::<Result<_, E>>()
                .map_err(E::into)?;
            Ok(Batch { values, columns })
        })
    }

    /// As [`map`](Self::map), with the element's time, window and pane.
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
        change: impl Fn(T, ElementInfo) -> U + Send + Sync + 'static,
    ) -> PCollection<U> {
        self.each_batch(
            "map_with",
            Kind::Map(Mapping::WithInfo),
            move |Batch { values, columns }| {
                let values = values
                    .into_iter()
                    .enumerate()
                    .map(|(row, value)| change(value, columns.info(row)))
                    .collect();
                Ok(Batch { values, columns })
            },
        )
    }

    /// As [`filter_map`](Self::filter_map), with the element's time, window and pane.
    #[track_caller]
    pub fn filter_map_with<U: Element>(
        self,
        change: impl Fn(T, ElementInfo) -> Option<U> + Send + Sync + 'static,
    ) -> PCollection<U> {
        self.each_batch(
            "filter_map_with",
            Kind::Map(Mapping::WithInfo),
            move |Batch { values, columns }| {
                let changed = |(row, value): (u32, T)| {
                    Some((row, change(value, columns.info(row as usize))?))
                };
                let (rows, values): (Vec<_>, _) = (0..).zip(values).filter_map(changed).unzip();
                Ok(Batch {
                    values,
                    columns: columns.select(&rows),
                })
            },
        )
    }

    /// Keeps the elements that pass a test.
    #[track_caller]
    pub fn filter(self, keep: impl Fn(&T) -> bool + Send + Sync + 'static) -> Self {
        self.each_batch("filter", Kind::Map(Mapping::Filter), move |batch| {
            retain(batch, |value| Ok(keep(value)))
        })
    }

    /// As [`filter`](Self::filter), where an error fails the job.
    #[track_caller]
    pub fn try_filter<E: Into<BoxError>>(
        self,
        keep: impl Fn(&T) -> Result<bool, E> + Send + Sync + 'static,
    ) -> Self {
        self.each_batch("try_filter", Kind::Map(Mapping::Filter), move |batch| {
            Ok(retain(batch, &keep).map_err(E::into)?)
        })
    }

    /// Pairs each element with a key, ready for a grouping.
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
    /// Replaces each value, and keeps its key.
    #[track_caller]
    pub fn map_values<U: Element>(
        self,
        change: impl Fn(V) -> U + Send + Sync + 'static,
    ) -> PCollection<(K, U)> {
        self.each_batch(
            "map_values",
            Kind::Map(Mapping::Values),
            move |Batch { values, columns }| {
                Ok(Batch {
                    values: values
                        .into_iter()
                        .map(|(key, value)| (key, change(value)))
                        .collect(),
                    columns,
                })
            },
        )
    }

    /// As [`map_values`](Self::map_values), where an error fails the job.
    #[track_caller]
    pub fn try_map_values<U: Element, E: Into<BoxError>>(
        self,
        change: impl Fn(V) -> Result<U, E> + Send + Sync + 'static,
    ) -> PCollection<(K, U)> {
        self.each_batch(
            "try_map_values",
            Kind::Map(Mapping::Values),
            move |Batch { values, columns }| {
                let values = values
                    .into_iter()
                    .map(|(key, value)| Ok((key, change(value)?)));
                Ok(Batch {
                    values: values.collect::<Result<_, E>>().map_err(E::into)?,
                    columns,
                })
            },
        )
    }

    /// As [`map_values`](Self::map_values), with the key and the window. Unlike after `map_with`, `upserts` may follow.
    #[track_caller]
    pub fn map_values_with<U: Element>(
        self,
        change: impl Fn(&K, V, Interval) -> U + Send + Sync + 'static,
    ) -> PCollection<(K, U)> {
        self.each_batch(
            "map_values_with",
            Kind::Map(Mapping::ValuesByWindow),
            move |Batch { values, columns }| {
                let changed = |(row, (key, value))| {
                    let value = change(&key, value, columns.info(row).window);
                    (key, value)
                };
                Ok(Batch {
                    values: values.into_iter().enumerate().map(changed).collect(),
                    columns,
                })
            },
        )
    }

    /// The key of each pair.
    #[track_caller]
    pub fn keys(self) -> PCollection<K> {
        self.map_as("keys", |(key, _)| key)
    }

    /// The value of each pair.
    #[track_caller]
    pub fn values(self) -> PCollection<V> {
        self.map_as("values", |(_, value)| value)
    }
}
