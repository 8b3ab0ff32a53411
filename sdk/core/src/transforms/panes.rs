//! Transforms that turn the panes of a *grouping* (a step that groups by key and window) into
//! ordinary records, without retractions: a changelog, upserts, or each window's final value.
//!
//! A *pane* is the output of one trigger firing for a key and window. In retracting mode, each new
//! pane is preceded by a *retraction* that cancels the pane that it replaces. A window *expires*
//! when the watermark passes its end plus the allowed lateness.

use serde::{Deserialize, Serialize};

use crate::codec;
use crate::element::{Data, Element};
use crate::error::Error;
use crate::graph::{Kind, PCollection};
use crate::model::batch::Batch;
use crate::model::pane::Pane;
use crate::model::trigger::Never;
use crate::model::window::{Interval, PaneTime, Window};

impl<T: Element> PCollection<T> {
    /// Returns the collection's changelog. Every element and retraction becomes a [`Pane`] record
    /// with its value, its window, its timing, and whether it is a retraction.
    ///
    /// Later steps treat these records as ordinary data, so a retraction no longer cancels
    /// anything. To read an element's window while retractions keep working, use
    /// [`map_with`](Self::map_with).
    #[track_caller]
    pub fn with_panes(self) -> PCollection<Pane<T>> {
        self.each_batch("with_panes", Kind::ToChangelog, |batch| {
            let Batch {
                values,
                mut columns,
            } = batch;
            let values = values
                .into_iter()
                .enumerate()
                .map(|(row, value)| Pane::of(value, &columns, row))
                .collect();
            columns.retractions = Vec::new();
            Ok(Batch { values, columns })
        })
    }

    /// Implements [`final_values`](Self::final_values) for a collection without retractions.
    ///
    /// The crate `panewise-testing` calls this method directly, because `final_values` requires
    /// serializable elements and that crate's callers may not have them.
    #[doc(hidden)]
    #[track_caller]
    pub fn closing_panes(self) -> Self {
        // `origins` are the nearest groupings upstream. `Kind::FinalValues` makes those groupings
        // fire only when a window expires, so this step only has to set the event times.
        let is_grouped = !self.info().origins.is_empty();
        self.each_batch("final_values", Kind::FinalValues, move |mut batch| {
            if is_grouped {
                batch.columns.times = (0..batch.values.len())
                    .map(|row| batch.columns.info(row).window.last())
                    .collect();
            }
            Ok(batch)
        })
    }
}

/// A change to a table that has one row per key and window. See [`PCollection::upserts`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Upsert<K, V> {
    /// The row's key.
    pub key: K,
    /// The row's window.
    pub window: Interval,
    /// The row's new value, or its last value if the row is deleted.
    pub value: V,
    /// Whether the row is deleted.
    pub delete: bool,
}

impl<K: Element + PartialEq, V: Element> PCollection<(K, V)> {
    /// Converts panes into the upserts and deletes that keep a table up to date. The table has one
    /// row per key and window.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let points = TestStream::new()
    ///     .element(('a', 3), at("12:00"))
    ///     .element(('a', 4), at("12:01"));
    /// let window = Window::global().trigger(AtCount(1).repeat()).retracting();
    /// let totals = pipeline.read(points).window_into(window).sum_per_key();
    /// let low_totals = totals.filter(|&(_, total)| total < 5);
    /// let changes = low_totals.upserts().map(|row| (row.key, row.value, row.delete)).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(changes.take(), [('a', 3, false), ('a', 3, true)]);
    /// ```
    ///
    /// A retraction and the value that replaces it become one upsert. A retraction without a
    /// replacement becomes a delete.
    ///
    /// The input must come from a grouping by key or from [`latest_per_key`](Self::latest_per_key)
    /// (which keeps each key's latest value), with only `map_values` and `filter` steps in between.
    /// Only then is each row known to have a single value.
    #[track_caller]
    pub fn upserts(self) -> PCollection<Upsert<K, V>> {
        self.each_batch("upserts", Kind::Upserts, |batch| Ok(to_upserts(batch)))
    }
}

/// Converts a batch of panes and retractions into upserts and deletes.
fn to_upserts<K: PartialEq, V>(batch: Batch<(K, V)>) -> Batch<Upsert<K, V>> {
    let Batch {
        values,
        mut columns,
    } = batch;
    // A replacement directly follows its retraction, because the steps that are allowed after the
    // grouping cannot separate the two.
    let key_and_window = |row: usize| {
        values
            .get(row)
            .map(|(key, _)| (key, columns.info(row).window))
    };
    let is_replaced_retraction: Vec<bool> = (0..values.len())
        .map(|row| {
            columns.is_retraction(row)
                && !columns.is_retraction(row + 1)
                && key_and_window(row) == key_and_window(row + 1)
        })
        .collect();

    let mut kept_rows = Vec::new();
    let mut upserts = Vec::new();
    for (row, (key, value)) in values.into_iter().enumerate() {
        if is_replaced_retraction[row] {
            continue;
        }
        kept_rows.push(row as u32);
        upserts.push(Upsert {
            key,
            window: columns.info(row).window,
            value,
            delete: columns.is_retraction(row),
        });
    }
    columns.retractions = Vec::new();
    Batch {
        values: upserts,
        columns: columns.select(&kept_rows),
    }
}

impl<T: Data> PCollection<T> {
    /// Emits each window's final value once, when the window expires. The final value is what
    /// remains after all the window's panes and retractions have been applied.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let points = TestStream::new().element(3, at("12:00")).element(4, at("12:01"));
    /// let window = Window::fixed(mins(5)).trigger(AtCount(1).repeat()).retracting();
    /// let running_totals = pipeline.read(points).window_into(window).sum_globally();
    /// let totals = running_totals.final_values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(totals.take(), [7]);
    /// ```
    ///
    /// The output has one pane per window, so any sink or grouping can read it. Each value's event
    /// time is the last instant of its window. Later groupings use the trigger [`Never`], unless
    /// you set another trigger.
    ///
    /// If the input has retractions, the values that have not been retracted stay in state until
    /// the window expires. If the input has no retractions, the preceding grouping is changed to
    /// fire only when the window expires, so no other step may read that grouping's panes.
    #[track_caller]
    pub fn final_values(self) -> Self {
        if !self.info().has_retractions() {
            return self.closing_panes();
        }
        let _nesting = self.pipeline.nest("final_values");
        // The `group_by_key` below removes each retracted value, so a value and its retraction need
        // the same key. Unequal values should have different keys, because state is spilled to disk
        // key by key. The key is therefore a hash of the value.
        //
        // The state revision is the version of the rules for deriving keys at the job's first
        // start. A job with revision 0 was first started by an earlier release, and must keep that
        // release's key to match its stored state. That key is the value's key group: the same
        // hash, reduced to one of the partitions of keyed state.
        let revision = self.pipeline.state_revision();
        let key_of = move |value: &T| match revision.get() {
            0 => codec::key_group(value).map(|group| group as u64),
            _ => codec::key_hash(value),
        };
        self.try_map(move |value| Ok::<_, Error>((key_of(&value)?, value)))
            .window_into(Window::inherited().trigger(Never).pane_time(PaneTime::End))
            .group_by_key()
            .flat_map(|(_, current_values)| current_values)
            .closing_panes()
    }
}
