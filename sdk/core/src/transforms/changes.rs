//! Turns users' own records into a collection that retracts.

use serde::{Deserialize, Serialize};

use crate::element::{Data, Element, Key};
use crate::error::BoxError;
use crate::graph::PCollection;
use crate::graph::{Kind, Mapping};
use crate::model::batch::Batch;
use crate::model::combine::CombineFn;
use crate::model::trigger::{AtCount, Compose};
use crate::model::window::{Emit, PaneTime, Window};
use crate::time::Timestamp;

/// An element to add to a collection, or to take out of it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change<T> {
    /// Adds the element.
    Insert(T),
    /// Takes out an equal element that was inserted earlier, and that is in the same window.
    Retract(T),
}

impl<T: Element> PCollection<Change<T>> {
    /// The collection that these changes make, in retracting mode.
    ///
    /// A retraction must follow its insertion in the same source and split, so a bounded input is read in
    /// order. One that comes too late for its window is never dropped: it fails the job, or goes to the
    /// [too-late output](Self::with_too_late).
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let edits = pipeline.create([(None, 10), (None, 5), (Some(10), 7)]); // the old price, and the new
    /// let prices = edits.flat_map(|(old, new)| old.map(Change::Retract).into_iter().chain([Change::Insert(new)]));
    /// let highest = prices.apply_changes().combine_globally(panewise::combine::Max).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(highest.take(), [Some(7)]);
    /// ```
    #[track_caller]
    pub fn apply_changes(self) -> PCollection<T> {
        self.each_batch(
            "apply_changes",
            Kind::Changes,
            |Batch {
                 values,
                 mut columns,
             }| {
                columns.retractions = values
                    .iter()
                    .map(|change| matches!(change, Change::Retract(_)))
                    .collect();
                let values = values
                    .into_iter()
                    .map(|(Change::Insert(value) | Change::Retract(value))| value);
                Ok(Batch {
                    values: values.collect(),
                    columns,
                })
            },
        )
    }
}

/// The value with the greatest time, and of those the last to arrive.
struct Latest;

impl<V: Data> CombineFn<(Timestamp, V)> for Latest {
    type Accumulator = Option<(Timestamp, V)>;
    type Output = V;

    fn empty(&self) -> Self::Accumulator {
        None
    }

    fn add(&self, latest: &mut Self::Accumulator, update: &(Timestamp, V)) {
        self.add_owned(latest, update.clone());
    }

    fn add_owned(&self, latest: &mut Self::Accumulator, update: (Timestamp, V)) {
        if latest.as_ref().is_none_or(|(time, _)| *time <= update.0) {
            *latest = Some(update);
        }
    }

    fn merge(&self, latest: &mut Self::Accumulator, other: Self::Accumulator) {
        other
            .into_iter()
            .for_each(|update| self.add_owned(latest, update));
    }

    fn result(&self, latest: &Self::Accumulator) -> Result<V, BoxError> {
        Ok(latest.as_ref().ok_or("a key has no value")?.1.clone())
    }

    fn is_exact(&self) -> bool {
        false
    }
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// A table of each key's latest value, in the global window. Each update retracts the value before it.
    ///
    /// The latest is the one with the greatest event time, and of those the last to arrive. Every key is kept
    /// until the input ends, and if the input retracts so is every value that stands.
    /// For deletions, make the value an `Option` and filter the table.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// let moves = pipeline.read(TestStream::new().element((1, 'A'), at("09:00")).element((2, 'A'), at("09:01")).element((1, 'B'), at("09:02")));
    /// let cars_by_depot = moves.latest_per_key().values().count_per_element().final_values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(cars_by_depot.take_sorted(), [('A', 1), ('B', 1)]);
    /// ```
    #[track_caller]
    pub fn latest_per_key(self) -> Self {
        let _nesting = self.pipeline.nest("latest_per_key");
        let table = Window::global()
            .trigger(AtCount(1).repeat())
            .retracting()
            .pane_time(PaneTime::End);
        let stamped = self.each_batch(
            "stamp",
            Kind::Map(Mapping::InOrder),
            |Batch { values, columns }| {
                let values = values
                    .into_iter()
                    .enumerate()
                    .map(|(row, (key, value))| (key, (columns.time(row), value)));
                Ok(Batch {
                    values: values.collect(),
                    columns,
                })
            },
        );
        stamped
            .window_into(
                table
                    .on_time_pane(Emit::IfNonempty)
                    .closing_pane(Emit::IfNonempty),
            )
            .combine_as("combine", Latest)
    }
}
