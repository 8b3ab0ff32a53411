//! The joins of a stream to a table, in which each left value meets at most one on the right.

use std::marker::PhantomData;

use super::{Either, Join};
use crate::codec;
use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::model::pane::machine::unmatched_retraction;
use crate::model::window::Mode;
use crate::operators::keyed::{Cell, KeyedFn, KeyedSpec, Order, Outcome};

/// A join of a stream to a table. Each result has the time of its left value, and is in the global window.
#[must_use = "call `inner` or `left_outer`"]
pub struct Lookup<K, L, R> {
    join: Join<K, L, R>,
    is_as_of: bool,
}

impl<K: Key, L: Data, R: Data> Join<K, L, R> {
    /// Each left value meets the last right one whose event time is not after its own, however old. So a replay gives
    /// the same answer. Of right values with one time, the last to arrive counts.
    ///
    /// Values wait until the watermark of both inputs is the allowed lateness beyond them, and one that comes later than
    /// that is too late. One right value is then kept for each key, for ever. Retractions are refused.
    pub fn as_of(self) -> Lookup<K, L, R> {
        Lookup {
            join: self,
            is_as_of: true,
        }
    }

    /// Each left value meets the right one that is the latest when it arrives: of those that stand, the one with the
    /// greatest event time, and of those the last. If the table changes, the result depends on timing.
    ///
    /// Left values wait in state until the table has been loaded, which is when its sources have ended or first caught
    /// up. They never wait for its watermark, and nothing is late. The table is kept for ever, and may retract. The left
    /// input may not. Of equal right values, a retraction takes out the last that has its event time, or else the latest.
    pub fn latest(self) -> Lookup<K, L, R> {
        Lookup {
            join: self,
            is_as_of: false,
        }
    }
}

impl<K: Key, L: Data, R: Data> Lookup<K, L, R> {
    /// Also the left values that meet none.
    #[track_caller]
    pub fn left_outer(self) -> PCollection<(K, (L, Option<R>))> {
        let (_nesting, table) = (
            self.join.left.pipeline.nest("join"),
            self.join.right.shape(),
        );
        let (spec, retracts) = (
            KeyedSpec {
                needs_order: [false, true],
                ..KeyedSpec::default()
            },
            table.has_retractions(),
        );
        let keyed_fn = Looking {
            retracts,
            types: PhantomData,
        };
        if self.is_as_of {
            return self.join.keyed(
                "a join as of event time".into(),
                KeyedSpec {
                    order: Order::EventTime,
                    ..spec
                },
                keyed_fn,
            );
        }
        let spec = KeyedSpec {
            waits_for_table: true,
            takes_retractions: [false, true],
            takes_panes: [false, true],
            ..spec
        };
        let rows = self.join.keyed(
            format!(
                "a join to the latest {}",
                if retracts { "standing value" } else { "value" }
            ),
            spec,
            keyed_fn,
        );
        if !table.bounded
            && table
                .unretracting_origin()
                .is_some_and(|origin| origin.multi_pane == Some(Mode::Discarding))
        {
            let cause = "each discarding pane of its table is only a part, and would replace the parts before it";
            rows.pipeline.builder().refuse(
                rows.port.step,
                "partial_input",
                cause,
                "make that grouping `retracting()` or `accumulating()`",
            );
        }
        rows
    }

    /// Only the values that meet.
    #[track_caller]
    pub fn inner(self) -> PCollection<(K, (L, R))> {
        let rows = self.left_outer();
        let _nesting = rows.pipeline.reenter(rows.port.step);
        rows.filter_map(|(key, (left, right))| Some((key, (left, right?))))
    }
}

struct Looking<K, L, R> {
    retracts: bool,
    types: PhantomData<fn(K, L, R)>,
}

impl<K: Key, L: Data, R: Data> KeyedFn for Looking<K, L, R> {
    type Key = K;
    type Input = Either<L, R>;
    type Output = (K, (L, Option<R>));
    /// The right values that may yet be the latest, in order, each with its time in microseconds.
    type State = Vec<(i64, R)>;
    type Path = ();
    type Row = ();
    type Rest = ();

    fn element(&self, cell: &mut Cell<'_, Self>, value: Either<L, R>) -> Outcome<Self> {
        let right = match value {
            Either::Right(right) => right,
            Either::Left(left) => {
                let right = cell
                    .state
                    .as_ref()
                    .and_then(|standing| standing.last())
                    .map(|(_, right)| right.clone());
                cell.call.emit((cell.call.key.clone(), (left, right)));
                return Ok(None);
            }
        };
        let (standing, time) = (
            cell.state.get_or_insert_default(),
            cell.call.invocation.time.as_micros(),
        );
        if cell.call.invocation.is_retraction {
            let encoding = codec::encode(&right)?;
            let same = standing
                .iter()
                .enumerate()
                .filter(|(_, (_, other))| codec::encode(other).is_ok_and(|other| other == encoding))
                .max_by_key(|&(_, &(other, _))| other == time);
            standing.remove(same.ok_or_else(unmatched_retraction)?.0);
        } else {
            standing.insert(
                standing.partition_point(|&(other, _)| other <= time),
                (time, right),
            );
            standing.drain(..if self.retracts { 0 } else { standing.len() - 1 });
        }
        cell.state.take_if(|standing| standing.is_empty());
        Ok(None)
    }
}
