//! Transforms that turn ordinary records into a collection with retractions: `apply_changes` for
//! explicit inserts and deletes, and `latest_per_key` for updates that replace a key's value.
//!
//! A *retraction* is an element that cancels an equal, earlier element.

use serde::{Deserialize, Serialize};

use crate::element::{Data, Element, Key};
use crate::error::BoxError;
use crate::graph::{Kind, Mapping, PCollection};
use crate::model::batch::Batch;
use crate::model::combine::CombineFn;
use crate::model::trigger::{AtCount, Compose};
use crate::model::window::{Emit, PaneTime, Window};
use crate::time::Timestamp;

/// An insertion into a collection, or a removal from it. See [`PCollection::apply_changes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change<T> {
    /// Adds the element.
    Insert(T),
    /// Removes an equal element that was inserted earlier in the same window.
    Retract(T),
}

impl<T: Element> PCollection<Change<T>> {
    /// Turns a collection of changes into a collection in retracting mode. Each [`Change::Insert`]
    /// becomes an element, and each [`Change::Retract`] becomes a retraction.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// // Each edit is (old price, new price).
    /// let edits = pipeline.create([(None, 10), (None, 5), (Some(10), 7)]);
    /// let changes = edits.flat_map(|(old, new)| {
    ///     old.map(Change::Retract).into_iter().chain([Change::Insert(new)])
    /// });
    /// let prices = changes.apply_changes();
    /// let highest = prices.combine_globally(panewise::combine::Max).collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(highest.take(), [Some(7)]);
    /// ```
    ///
    /// A retraction must come after its insertion, in the same source and split (the part of a
    /// source that one reader reads). For that reason a bounded input is read in order.
    ///
    /// A retraction that is *too late*, because its window has expired, is never dropped. It either
    /// fails the job or goes to the [too-late output](Self::with_too_late).
    #[track_caller]
    pub fn apply_changes(self) -> PCollection<T> {
        self.each_batch("apply_changes", Kind::FromChanges, |batch| {
            let Batch {
                values,
                mut columns,
            } = batch;
            columns.retractions = values
                .iter()
                .map(|change| matches!(change, Change::Retract(_)))
                .collect();
            let values = values
                .into_iter()
                .map(|(Change::Insert(value) | Change::Retract(value))| value)
                .collect();
            Ok(Batch { values, columns })
        })
    }
}

/// A combiner that keeps the value with the greatest event time. On a tie, the last to arrive wins.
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

    fn add_owned(&self, latest: &mut Self::Accumulator, (time, value): (Timestamp, V)) {
        if latest
            .as_ref()
            .is_none_or(|(latest_time, _)| *latest_time <= time)
        {
            *latest = Some((time, value));
        }
    }

    fn merge(&self, latest: &mut Self::Accumulator, other: Self::Accumulator) {
        if let Some(update) = other {
            self.add_owned(latest, update);
        }
    }

    fn result(&self, latest: &Self::Accumulator) -> Result<V, BoxError> {
        let (_, value) = latest.as_ref().ok_or("a key has no value")?;
        Ok(value.clone())
    }

    /// Returns false, because the result can depend on the order of the values, which decides a
    /// tie.
    fn is_exact(&self) -> bool {
        false
    }
}

impl<K: Key, V: Data> PCollection<(K, V)> {
    /// Returns a table of each key's latest value, as a collection in the global window. Each
    /// update retracts the key's previous value and emits the new one.
    ///
    /// ```
    /// # use panewise::prelude::*;
    /// # let pipeline = Pipeline::new();
    /// // Each element is (car, depot).
    /// let moves = TestStream::new()
    ///     .element((1, 'A'), at("09:00"))
    ///     .element((2, 'A'), at("09:01"))
    ///     .element((1, 'B'), at("09:02"));
    /// let depots = pipeline.read(moves).latest_per_key().values();
    /// let cars_by_depot = depots.count_per_element().final_values().collect();
    /// # pipeline.run(&RunOptions::default()).unwrap();
    /// assert_eq!(cars_by_depot.take_sorted(), [('A', 1), ('B', 1)]);
    /// ```
    ///
    /// The latest value is the value with the greatest event time. On a tie, the last to arrive
    /// wins.
    ///
    /// Every key stays in state until the input ends. If the input has retractions, every value
    /// that has not been retracted stays in state too.
    ///
    /// To support deletions, make the value an `Option`, send `None` to delete a key, and filter
    /// the `None` values out of the result.
    #[track_caller]
    pub fn latest_per_key(self) -> Self {
        // Until this guard is dropped, new steps are part of the composite transform of this name.
        let _nesting = self.pipeline.nest("latest_per_key");
        // Every update fires a pane. The on-time and closing firings, which happen at the end of
        // the input, emit only if a value has arrived since the last pane.
        let window = Window::global()
            .trigger(AtCount(1).repeat())
            .retracting()
            .pane_time(PaneTime::End)
            .on_time_pane(Emit::IfNonempty)
            .closing_pane(Emit::IfNonempty);
        // Pair each value with its event time, which a combiner cannot otherwise see. `InOrder`
        // declares that the next step depends on the order of arrival, which decides ties.
        let timestamped = self.each_batch("stamp", Kind::Map(Mapping::InOrder), |batch| {
            let Batch { values, columns } = batch;
            let values = values
                .into_iter()
                .enumerate()
                .map(|(row, (key, value))| (key, (columns.time(row), value)))
                .collect();
            Ok(Batch { values, columns })
        });
        timestamped
            .window_into(window)
            .combine_as("combine", Latest)
    }
}
