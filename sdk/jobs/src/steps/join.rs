//! The `join` step, which pairs each row with the rows of another step that have the same key.
//!
//! The step's own input is the *left* side, and the step that `with` names is the *right* side. An
//! output row is a left row with one more field, which holds the right row and is named after the
//! right step.

use panewise::prelude::*;
use panewise::{Error, Result};
use serde::Deserialize;

use super::Transform;
use crate::context::Context;
use crate::duration::FixedDuration;
use crate::errors::invalid_job;
use crate::expression::Expression;
use crate::rows::{Rows, WindowStatus};
use crate::value::row::Row;
use crate::value::{Value, has_leading_zero};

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

/// The key of a row: the text of each part, and a tag. Checkpoints store this tuple.
///
/// A key that has an empty part (null or empty text) must match nothing, so such a key gets a tag
/// that only its own side uses. Every other key has [`MATCHABLE_TAG`].
type JoinKey = (Vec<String>, u8);

const MATCHABLE_TAG: u8 = 0;
const LEFT_ONLY_TAG: u8 = 1;
const RIGHT_ONLY_TAG: u8 = 2;

/// Converts one part of a key to text, so that a number from JSON matches the same number from CSV.
/// As with `==`, 1.50 matches 1.5, and 007 does not match 7.
fn key_part_text(mut part: Value) -> Result<String, String> {
    if let Value::Text(text, _, _) = &part
        && text.contains(['.', ','])
        && !has_leading_zero(text)
        && let Ok(number) = part.number()
    {
        part = Value::Number(number);
    }
    Ok(part.into_key()?.text().into_owned())
}

/// Keys the rows of one side by `key_parts`. A key that has an empty part gets `side_tag`.
fn key_rows(rows: Rows, key_parts: Vec<Expression>, side_tag: u8) -> PCollection<(JoinKey, Row)> {
    rows.keyed.try_map(move |(_, row)| {
        let parts = key_parts
            .iter()
            .map(|part| part.evaluate_as(&row, key_part_text))
            .collect::<Result<Vec<_>>>()?;
        let tag = if parts.iter().any(String::is_empty) {
            side_tag
        } else {
            MATCHABLE_TAG
        };
        Ok::<_, Error>(((parts, tag), row))
    })
}

#[typetag::deserialize(name = "join")]
impl Transform for Join {
    fn apply(&self, left: Rows, context: &Context<'_>) -> Result<Rows> {
        let right = context.rows(&self.with)?;
        let right_on = self.other_on.as_ref().unwrap_or(&self.on);
        context.check(&left, &self.on)?;
        context.check(&right, right_on)?;
        if right_on.len() != self.on.len() {
            return Err(
                invalid_job("`on` and `other_on` have different numbers of fields")
                    .help("give both of them one field for each part of the key"),
            );
        }
        let right_name = self.with.clone();
        let mut schema = left.schema.clone();
        schema.try_add(&right_name, right.schema.clone())?;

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

        let left = key_rows(left, self.on.clone(), LEFT_ONLY_TAG);
        let right = key_rows(right, right_on.clone(), RIGHT_ONLY_TAG);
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
                return Err(
                    invalid_job(format_args!("a row has a field `{right_name}` already"))
                        .help("give the other step another name"),
                );
            }
            row.set(&right_name, right_row.map_or(Value::Null, Value::from));
            Ok(row)
        });
        Ok(Rows {
            window_status,
            ..Rows::new(joined, schema)
        })
    }
}
