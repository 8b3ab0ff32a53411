//! Views that turn the panes of a grouping into an ordinary collection.

use serde::{Deserialize, Serialize};

use crate::codec;
use crate::element::{Data, Element};
use crate::error::Error;
use crate::graph::Kind;
use crate::graph::PCollection;
use crate::model::batch::Batch;
use crate::model::pane::Pane;
use crate::model::trigger::Never;
use crate::model::window::{Interval, PaneTime, Window};

impl<T: Element> PCollection<T> {
    /// The changelog: every pane and retraction as a plain record of its value, window, timing and sign.
    ///
    /// Later steps take retractions for data from here on. To read the window and still let retractions
    /// cancel, use [`map_with`](Self::map_with).
    #[track_caller]
    pub fn with_panes(self) -> PCollection<Pane<T>> {
        self.each_batch(
            "with_panes",
            Kind::Changelog,
            |Batch {
                 values,
                 mut columns,
             }| {
                let values = values
                    .into_iter()
                    .enumerate()
                    .map(|(row, value)| Pane::of(value, &columns, row))
                    .collect();
                columns.retractions = Vec::new();
                Ok(Batch { values, columns })
            },
        )
    }

    /// [`final_values`](Self::final_values) of a collection without retractions, for which the test kit
    /// cannot ask that its elements serialise.
    #[doc(hidden)]
    #[track_caller]
    pub fn closing_panes(self) -> Self {
        let is_grouped = !self.shape().origins.is_empty();
        self.each_batch("final_values", Kind::Finals, move |mut batch| {
            if is_grouped {
                batch.columns.times = (0..batch.values.len())
                    .map(|row| batch.columns.info(row).window.last())
                    .collect();
            }
            Ok(batch)
        })
    }
}

/// A change to the row of one key and window.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Upsert<K, V> {
    /// The key.
    pub key: K,
    /// The window.
    pub window: Interval,
    /// The row's new value, or the one that it had if it is deleted.
    pub value: V,
    /// Whether the row is deleted.
    pub delete: bool,
}

impl<K: Element + PartialEq, V: Element> PCollection<(K, V)> {
    /// The changes that keep a table with one row for each key and window up to date. A retraction with its
    /// replacement is one upsert, and a retraction without one is a delete.
    ///
    /// It must follow a grouping by key or [`latest_per_key`](Self::latest_per_key), with at most
    /// `map_values` and `filter` between, since only then is each row known to have one value.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let points = pipeline.read(TestStream::new().element(('a', 3), at("12:00")).element(('a', 4), at("12:01")));
    /// let window = Window::global().trigger(AtCount(1).repeat()).retracting();
    /// let low = points.window_into(window).sum_per_key().filter(|&(_, total)| total < 5);
    /// let changes = low.upserts().map(|row| (row.key, row.value, row.delete)).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(changes.take(), [('a', 3, false), ('a', 3, true)]);
    /// ```
    #[track_caller]
    pub fn upserts(self) -> PCollection<Upsert<K, V>> {
        self.each_batch(
            "upserts",
            Kind::Upserts,
            |Batch {
                 values,
                 mut columns,
             }| {
                // No step since the grouping can have come between a retraction and its replacement.
                let place = |row: usize| {
                    values
                        .get(row)
                        .map(|(key, _)| (key, columns.info(row).window))
                };
                let is_replaced = |row| {
                    columns.is_retraction(row)
                        && !columns.is_retraction(row + 1)
                        && place(row) == place(row + 1)
                };
                let replaced = Vec::from_iter((0..values.len()).map(is_replaced));

                let (mut rows, mut upserts) = (Vec::new(), Vec::new());
                for (row, (key, value)) in values
                    .into_iter()
                    .enumerate()
                    .filter(|&(row, _)| !replaced[row])
                {
                    rows.push(row as u32);
                    upserts.push(Upsert {
                        key,
                        window: columns.info(row).window,
                        value,
                        delete: columns.is_retraction(row),
                    });
                }
                columns.retractions = Vec::new();
                Ok(Batch {
                    values: upserts,
                    columns: columns.select(&rows),
                })
            },
        )
    }
}

impl<T: Data> PCollection<T> {
    /// Each window's final value, once, when the window expires: the net result of all its panes.
    ///
    /// The result is single-pane, so any sink or grouping can read it. Each value has the last instant
    /// of its window as its time, and the trigger is [`Never`] unless that is restated.
    ///
    /// Retractions are netted out, which keeps the standing values until then. A grouping that
    /// does not retract is told to fire only as it closes, so nothing else may read its panes.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let points = pipeline.read(TestStream::new().element(3, at("12:00")).element(4, at("12:01")));
    /// let running = points.window_into(Window::fixed(mins(5)).trigger(AtCount(1).repeat()).retracting()).sum_globally();
    /// let totals = running.final_values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(totals.take(), [7]);
    /// ```
    #[track_caller]
    pub fn final_values(self) -> Self {
        if !self.shape().has_retractions() {
            return self.closing_panes();
        }
        let _nesting = self.pipeline.nest("final_values");
        // Any key serves under which a retraction meets its original.
        self.try_map(|value| Ok::<_, Error>((codec::key_group(&value)?, value)))
            .window_into(Window::inherited().trigger(Never).pane_time(PaneTime::End))
            .group_by_key()
            .flat_map(|(_, standing)| standing)
            .closing_panes()
    }
}
