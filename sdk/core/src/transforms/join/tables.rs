//! The join of two changing tables, like a regular streaming join in Flink SQL.
//!
//! Each input is a table whose rows are its values that have not been retracted (cancelled by a
//! later copy). When either table changes, the join retracts the output rows that are no longer
//! valid and emits the new rows.
//!
//! Every output row has the event time [`Timestamp::END`], the last instant of the global window,
//! so that a retraction is an exact copy of the row that it cancels.
//!
//! An *input number* is 0 for the left input and 1 for the right input. A value's *partners* are
//! the other input's values with the same key.
//!
//! A *keyed function* (`KeyedFn`) is the SDK's internal form of a stateful `DoFn`. It is called
//! with a `key_context`, the context of one key: `key_context.state` is a small state value,
//! `key_context.rows` is a sorted map for state that may be large, and `key_context.call` gives
//! access to times, timers and the output. `call.invocation` describes the element or timer that
//! caused the call. A call returns `Ok(None)` when it has no work left. Once the batch (bundle) of
//! output elements has reached its size limit, the call returns `Ok(Some(..))` instead, and is
//! continued by `resume`. The last argument of `emit_with_sign` says whether the output is a
//! retraction.

use std::marker::PhantomData;

use super::{Either, Join, JoinedRow};
use crate::checkpoint::Encoded;
use crate::element::{Data, Key};
use crate::graph::PCollection;
use crate::model::pane::machine::unmatched_retraction;
use crate::operators::keyed::{CallResult, KeyedContext, KeyedFn, KeyedSpec};
use crate::time::Timestamp;

/// The key under which a value is stored in `key_context.rows`, as opposed to the join's key: its
/// input number, its encoding, and its sequence number. A retraction finds the value by the
/// encoding.
type RowKey = (usize, Encoded, u64);

/// The keyed function that stores both tables' values for one key, and joins each change.
struct TableJoin<K, L, R> {
    /// Whether unmatched values are emitted, indexed by input number.
    keeps_unmatched: [bool; 2],
    types: PhantomData<fn(K, L, R)>,
}

/// An inserted or retracted value that is being joined with the other input's values.
struct PendingChange<L, R> {
    value: Either<L, R>,
    /// Whether the change made its input go from empty to nonempty, or from nonempty to empty. The
    /// other input's values then switch between unmatched and matched.
    toggles_matched: bool,
    /// The row key at which to continue scanning the other input.
    next_partner: RowKey,
}

/// Adds the keyed step for a table join.
#[track_caller]
pub(super) fn join<K: Key, L: Data, R: Data>(
    join: Join<K, L, R>,
    keeps_unmatched: [bool; 2],
) -> PCollection<(K, JoinedRow<L, R>)> {
    // Checkpoints store this description, to detect that the join has changed.
    let description = format!("a join of tables that keeps {keeps_unmatched:?}");
    let spec = KeyedSpec {
        // Both inputs may have retractions, and the output has retractions.
        accepts_retractions: [true; 2],
        retracts: true,
        ..KeyedSpec::default()
    };
    let keyed_fn = TableJoin {
        keeps_unmatched,
        types: PhantomData,
    };
    join.add_keyed_step(description, spec, keyed_fn)
}

impl<K: Key, L: Data, R: Data> KeyedFn for TableJoin<K, L, R> {
    type Key = K;
    type Input = Either<L, R>;
    type Output = (K, JoinedRow<L, R>);
    /// The number of stored values, indexed by input number.
    type State = [u64; 2];
    type RowKey = RowKey;
    type Row = Either<L, R>;
    type Continuation = PendingChange<L, R>;

    fn element(
        &self,
        key_context: &mut KeyedContext<'_, Self>,
        value: Either<L, R>,
    ) -> CallResult<Self> {
        let input = value.input_number();
        let other_input = 1 - input;
        let encoding = Encoded::new(&value)?;
        let is_retraction = key_context.call.invocation.is_retraction;
        let mut counts = key_context.state.unwrap_or_default();
        if is_retraction {
            let mut row_key = (input, encoding, 0);
            let ((_, _, sequence), _) = key_context
                .rows
                .range(&row_key..)
                .next()
                .filter(|((row_input, row_encoding, _), _)| {
                    (row_input, row_encoding) == (&input, &row_key.1)
                })
                .ok_or_else(unmatched_retraction)?;
            row_key.2 = *sequence;
            key_context.rows.remove(&row_key);
            counts[input] -= 1;
        } else {
            let sequence = key_context.call.next_number();
            key_context
                .rows
                .insert((input, encoding, sequence), value.clone());
            counts[input] += 1;
        }
        *key_context.state = if counts == [0, 0] { None } else { Some(counts) };

        if counts[other_input] > 0 {
            let toggles_matched = if is_retraction {
                counts[input] == 0
            } else {
                counts[input] == 1
            };
            // This is the smallest possible row key of the other input, since no encoding is empty.
            // An empty vector would also sort before all encodings, but some CPUs compare an empty
            // vector very slowly.
            let next_partner = (other_input, Encoded(vec![0]), 0);
            return self.resume(
                key_context,
                PendingChange {
                    value,
                    toggles_matched,
                    next_partner,
                },
            );
        }
        if self.keeps_unmatched[input] {
            let row = (key_context.call.owned_key(), value.into_unmatched_row());
            key_context
                .call
                .emit_with_sign(row, Timestamp::END, is_retraction);
        }
        Ok(None)
    }

    /// Joins a change with the other input's values. Returns the remaining work if the output batch
    /// fills up.
    fn resume(
        &self,
        key_context: &mut KeyedContext<'_, Self>,
        change: PendingChange<L, R>,
    ) -> CallResult<Self> {
        let PendingChange {
            value,
            toggles_matched,
            next_partner,
        } = change;
        let (other_input, _, _) = next_partner;
        let is_retraction = key_context.call.invocation.is_retraction;
        let updates_unmatched_rows = toggles_matched && self.keeps_unmatched[other_input];
        let call = &mut key_context.call;
        let partners = key_context
            .rows
            .range(next_partner..)
            .take_while(|((input, _, _), _)| *input == other_input);
        for (row_key, partner) in partners {
            if call.is_full() {
                return Ok(Some(PendingChange {
                    value,
                    toggles_matched,
                    next_partner: row_key.clone(),
                }));
            }
            let mut emit = |row, is_retraction| {
                let key = call.owned_key();
                call.emit_with_sign((key, row), Timestamp::END, is_retraction);
            };
            // A retraction is always emitted before the row that replaces it.
            if is_retraction {
                emit(value.joined_with(partner), true);
                if updates_unmatched_rows {
                    emit(partner.clone().into_unmatched_row(), false);
                }
            } else {
                if updates_unmatched_rows {
                    emit(partner.clone().into_unmatched_row(), true);
                }
                emit(value.joined_with(partner), false);
            }
        }
        Ok(None)
    }
}
