//! The `join` step of a job file (a pipeline written in YAML), which pairs each row with the rows
//! of another step that have the same key.
//!
//! The step's own input is the *left* side, and the step that `with` names is the *right* side. An
//! output row is a left row with one more field, which holds the right row and is named after the
//! right step.

mod broadcast;
mod keys;

use panewise::Result;
use serde::Deserialize;

use super::Transform;
use crate::context::Context;
use crate::duration::FixedDuration;
use crate::errors::invalid_job;
use crate::expression::Expression;
use crate::rows::{PlainInput, Rows, WindowStatus, to_table};
use crate::value::Value;
use keys::{LEFT_ONLY_TAG, RIGHT_ONLY_TAG, check_spellings, key_rows, with_common_rules};

/// The largest right side that a join copies to every worker thread, as an estimate of its files'
/// size as uncompressed text.
const MAX_BROADCAST_BYTES: u64 = 64 << 20;

/// The options of a `join` step.
#[derive(Deserialize)]
struct Join {
    /// The name of the right step.
    with: String,
    /// The parts of the key.
    on: Vec<Expression>,
    /// The parts of the right side's key, if they differ from `on`.
    other_on: Option<Vec<Expression>>,
    #[serde(default)]
    rule: JoinRule,
    /// Whether a left row that has no match is kept, as in a left outer join.
    #[serde(default)]
    keep_unmatched: bool,
}

/// The rule that says which left and right rows with the same key match.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum JoinRule {
    /// Rows match if they are in the same window.
    #[default]
    ByWindow,
    /// Rows match if the right row's time is from `least` to `most` after the left row's time.
    Between {
        least: FixedDuration,
        most: FixedDuration,
    },
    /// Rows match if the right row is at most `before` earlier or `after` later than the left row.
    Within {
        before: FixedDuration,
        after: FixedDuration,
    },
    /// A left row matches the key's latest right row as of the left row's event time.
    AsOf,
    /// A left row matches the key's latest right row at the moment when the left row is processed.
    Latest,
    /// Both sides are tables that change over time, and all rows that have not been retracted
    /// match, whatever their event times.
    Tables,
}

impl Join {
    /// Returns whether a broadcast join can be used. Both sides must come from bounded files, the
    /// right side must be small enough for every worker thread to hold, and looking the left rows
    /// up in it must give the same output as the join's rule.
    fn can_broadcast(&self, left: &Rows, right: &Rows) -> bool {
        // `plain_input` is set for rows that come from a bounded read of files, and have been
        // neither grouped nor windowed since.
        let (Some(left), Some(right)) = (left.plain_input, right.plain_input) else {
            return false;
        };
        let has_same_output = match self.rule {
            JoinRule::Latest => true,
            JoinRule::ByWindow => !left.has_event_times && !right.has_event_times,
            _ => false,
        };
        has_same_output
            && right
                .bytes
                .is_some_and(|bytes| bytes <= MAX_BROADCAST_BYTES)
    }
}

#[typetag::deserialize(name = "join")]
impl Transform for Join {
    fn apply(&self, left: Rows, context: &Context<'_>) -> Result<Rows> {
        let right = context.find_rows(&self.with)?;
        let right_on = self.other_on.as_ref().unwrap_or(&self.on);
        context.check(&left, &self.on)?;
        context.check(&right, right_on)?;
        if right_on.len() != self.on.len() {
            return Err(
                invalid_job("`on` and `other_on` have different numbers of fields")
                    .help("give both of them one field for each part of the key"),
            );
        }
        // If either side wraps a part of the key in `string(…)`, both compare that part as text.
        let (left_on, right_on) = with_common_rules(&self.on, right_on);
        let right_name = self.with.clone();
        let mut schema = left.schema.clone();
        schema.try_add(&right_name, right.schema.clone())?;

        // The broadcast table is outside the job's state, so `may_hold_tables` is set only in a
        // single-process run with neither checkpoints nor a memory limit.
        if context.may_hold_tables && self.can_broadcast(&left, &right) {
            let lookup = broadcast::Lookup {
                left_on,
                right_on,
                right_name,
                keeps_only_latest: matches!(self.rule, JoinRule::Latest),
                keeps_unmatched: self.keep_unmatched,
            };
            // The right side is small, so its source need not leave any field out.
            right.schema.use_all_fields();
            return Ok(Rows {
                // The output can be the left side of another broadcast join, but its size is
                // unknown.
                plain_input: left.plain_input.map(|input| PlainInput {
                    bytes: None,
                    ..input
                }),
                ..Rows::new(lookup.apply(left.table, right.table), schema)
            });
        }
        // The rows are kept in state, where a later version of the job, restored from that state,
        // may need any of their fields.
        left.schema.use_all_fields();
        right.schema.use_all_fields();
        // Fail the job if a bounded right side has keys such as `1.1` and `1.10`, which are equal
        // as numbers but may be different version numbers.
        if right.plain_input.is_some() {
            check_spellings(right.table.clone(), right_on.clone());
        }
        // The time zone of calendar windows, which matters only if the rows keep their windows.
        let window_zone = left
            .window_zone
            .filter(|_| matches!(self.rule, JoinRule::ByWindow));

        // `RemovedByJoin` makes a later step that groups by window fail validation, unless a
        // `window` step comes first.
        let window_status = match self.rule {
            JoinRule::ByWindow => {
                left.check_has_windows()?;
                right.check_has_windows()?;
                left.window_status
            }
            // Every other rule gives its output in the global window.
            _ if left.is_in_global_window() => left.window_status,
            _ => WindowStatus::RemovedByJoin,
        };

        // The tags keep a key that has a null or empty part from matching the other side.
        let left = key_rows(left.table, left_on, LEFT_ONLY_TAG);
        let right = key_rows(right.table, right_on, RIGHT_ONLY_TAG);
        let join = left.join(right);
        // Completes the join as a left outer join or an inner join. This is a macro because the
        // rules give builders of different types.
        macro_rules! finish {
            ($builder:expr) => {
                if self.keep_unmatched {
                    $builder.left_outer()
                } else {
                    $builder
                        .inner()
                        .map_values(|(left, right)| (left, Some(right)))
                }
            };
        }
        let pairs = match self.rule {
            JoinRule::ByWindow => finish!(join.by_window()),
            JoinRule::Between { least, most } => finish!(join.between(least.0, most.0)),
            JoinRule::Within { before, after } => finish!(join.within(before.0, after.0)),
            JoinRule::AsOf => finish!(join.as_of()),
            JoinRule::Latest => finish!(join.latest()),
            JoinRule::Tables => finish!(join.tables()),
        };

        let joined = pairs.try_map(move |(_, (mut row, right_row))| {
            if row.get(&right_name).is_some() {
                return Err(broadcast::name_is_taken(&right_name));
            }
            row.set(&right_name, right_row.map_or(Value::Null, Value::from));
            Ok(row)
        });
        Ok(Rows {
            window_status,
            window_zone,
            ..Rows::new(to_table(joined), schema)
        })
    }
}
