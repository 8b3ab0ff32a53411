//! Lookup joins, which join a stream (the left input) to a table (the right input). Each left value
//! matches at most one right value. A *retraction* is an element that cancels an equal, earlier
//! element.
//!
//! A *keyed function* (`KeyedFn`) is the SDK's internal form of a stateful `DoFn`. It is called
//! with a `key_context`, the context of one key: `key_context.state` is its state, and
//! `key_context.call` gives access to times and the output. `call.invocation` describes the element
//! or timer that caused the call. A call returns `Ok(None)` when it has no work left.

use std::marker::PhantomData;

use smallvec::SmallVec;

use super::{Either, Join};
use crate::codec;
use crate::element::{Data, Key};
use crate::error::Result;
use crate::graph::PCollection;
use crate::model::pane::machine::unmatched_retraction;
use crate::model::window::Mode;
use crate::operators::keyed::{CallResult, KeyedContext, KeyedFn, KeyedSpec, Order};

/// A join of a stream to a table, from [`Join::as_of`] or [`Join::latest`]. Finish it with
/// [`inner`](Self::inner) or [`left_outer`](Self::left_outer).
///
/// Each result has the event time of its left value, and is in the global window.
#[must_use = "call `inner` or `left_outer`"]
pub struct Lookup<K, L, R> {
    join: Join<K, L, R>,
    /// Whether this is an `as_of` join instead of a `latest` join.
    is_as_of: bool,
}

impl<K: Key, L: Data, R: Data> Join<K, L, R> {
    /// Matches each left value with the right value that was in effect at the left value's event
    /// time, like an event-time temporal join in Flink.
    ///
    /// The match is the latest right value whose event time is at or before the left value's event
    /// time, however old it is. If several right values have that time, the last to arrive is used.
    /// The join goes by event time, so processing the same input again gives the same result.
    ///
    /// Each value is buffered until the watermarks of both inputs pass its event time plus the
    /// allowed lateness. A value that arrives after that is [too late](PCollection::with_too_late).
    /// Each key's latest right value stays in state forever.
    ///
    /// The pipeline fails validation if an input has retractions.
    pub fn as_of(self) -> Lookup<K, L, R> {
        Lookup {
            join: self,
            is_as_of: true,
        }
    }

    /// Matches each left value with the right value that is the latest when the left value arrives,
    /// like a processing-time temporal join in Flink.
    ///
    /// The latest right value is the one with the greatest event time that has not been retracted.
    /// On a tie, the last to arrive is used. If the table changes while the job runs, the result
    /// depends on timing.
    ///
    /// Left values wait in state until the table has been loaded, which is when its sources have
    /// ended or have delivered all the input that existed when they were opened. Left values never
    /// wait for the table's watermark, and no value is late. The table stays in state forever.
    ///
    /// The table may have retractions, but the left input may not. If a retraction equals several
    /// right values, it removes one of them: the last to arrive of those with the retraction's
    /// event time, or else the one with the greatest event time.
    pub fn latest(self) -> Lookup<K, L, R> {
        Lookup {
            join: self,
            is_as_of: false,
        }
    }
}

impl<K: Key, L: Data, R: Data> Lookup<K, L, R> {
    /// Emits every left value, paired with its match or with `None`.
    #[track_caller]
    pub fn left_outer(self) -> PCollection<(K, (L, Option<R>))> {
        let _nesting = self.join.left.pipeline.nest("join");
        let table = self.join.right.info();
        let table_retracts = table.has_retractions();
        let keyed_fn = LookupJoin {
            table_retracts,
            types: PhantomData,
        };
        // The arrays in a `KeyedSpec` are indexed by input number: left, then right. Arrival order
        // decides ties in the table, so a bounded table must be read in order.
        let common_spec = KeyedSpec {
            needs_order: [false, true],
            ..KeyedSpec::default()
        };
        if self.is_as_of {
            let spec = KeyedSpec {
                order: Order::EventTime,
                ..common_spec
            };
            return self
                .join
                .add_keyed_step("a join as of event time".into(), spec, keyed_fn);
        }

        let spec = KeyedSpec {
            // Left values wait until the table has been loaded.
            waits_for_lookup_side: true,
            accepts_retractions: [false, true],
            // The table may have several panes per window, even if later panes do not retract
            // earlier ones.
            accepts_multiple_panes: [false, true],
            ..common_spec
        };
        // Checkpoints store this description, so its wording must not change. In the description,
        // "standing" means not retracted.
        let description = if table_retracts {
            "a join to the latest standing value"
        } else {
            "a join to the latest value"
        };
        let rows = self.join.add_keyed_step(description.into(), spec, keyed_fn);
        // An *origin* is the nearest upstream step that groups by key and window. The method below
        // finds an origin that emits several panes per window without retracting them.
        let table_has_discarding_panes = !table.bounded
            && table
                .multi_pane_origin_without_retractions()
                .is_some_and(|origin| origin.multi_pane_mode == Some(Mode::Discarding));
        if table_has_discarding_panes {
            rows.pipeline.builder().add_validation_error(
                rows.port.step,
                "partial_input",
                "the join's table comes from a grouping in discarding mode, so each pane is only a \
                 partial result, but it would replace the earlier panes",
                "make that grouping `retracting()` or `accumulating()`",
            );
        }
        rows
    }

    /// Emits only the left values that have a match, paired with that match.
    #[track_caller]
    pub fn inner(self) -> PCollection<(K, (L, R))> {
        let rows = self.left_outer();
        // Nest the filter in the same composite transform as the join.
        let _nesting = rows.pipeline.reenter(rows.port.step);
        rows.filter_map(|(key, (left, right))| Some((key, (left, right?))))
    }
}

/// The keyed function for both lookup joins. It pairs each left value with the latest right value
/// seen so far. The two joins differ in the order in which the function receives the values: by
/// event time for `as_of`, and by arrival for `latest`.
struct LookupJoin<K, L, R> {
    /// Whether the table has retractions, which can make an older value the latest again.
    table_retracts: bool,
    types: PhantomData<fn(K, L, R)>,
}

impl<K: Key, L: Data, R: Data> LookupJoin<K, L, R> {
    /// Inserts or retracts a right value.
    fn update_table(&self, key_context: &mut KeyedContext<'_, Self>, right: R) -> Result<()> {
        let versions = key_context.state.get_or_insert_default();
        let time = key_context.call.invocation.time.as_micros();
        if key_context.call.invocation.is_retraction {
            let encoding = codec::encode(&right)?;
            // Prefer a version with the same event time. On a tie, `max_by_key` returns the last.
            let (index, _) = versions
                .iter()
                .enumerate()
                .filter(|(_, (_, value))| codec::encode(value).is_ok_and(|bytes| bytes == encoding))
                .max_by_key(|&(_, &(version_time, _))| version_time == time)
                .ok_or_else(unmatched_retraction)?;
            versions.remove(index);
        } else if self.table_retracts {
            let index = versions.partition_point(|&(version_time, _)| version_time <= time);
            versions.insert(index, (time, right));
        } else if versions
            .last()
            .is_none_or(|&(latest_time, _)| latest_time <= time)
        {
            // Only the latest version can ever be matched again.
            versions.clear();
            versions.push((time, right));
        }
        if versions.is_empty() {
            *key_context.state = None;
        }
        Ok(())
    }
}

impl<K: Key, L: Data, R: Data> KeyedFn for LookupJoin<K, L, R> {
    type Key = K;
    type Input = Either<L, R>;
    type Output = (K, (L, Option<R>));
    /// The versions of the right value that are or may become the latest, oldest first. Each is an
    /// event time in microseconds and a value.
    type State = SmallVec<[(i64, R); 1]>;
    type RowKey = ();
    type Row = ();
    type Continuation = ();

    fn element(
        &self,
        key_context: &mut KeyedContext<'_, Self>,
        value: Either<L, R>,
    ) -> CallResult<Self> {
        match value {
            Either::Left(left) => {
                let latest = key_context
                    .state
                    .as_ref()
                    .and_then(|versions| versions.last());
                let right = latest.map(|(_, right)| right.clone());
                let key = key_context.call.owned_key();
                key_context.call.emit((key, (left, right)));
            }
            Either::Right(right) => self.update_table(key_context, right)?,
        }
        Ok(None)
    }
}
