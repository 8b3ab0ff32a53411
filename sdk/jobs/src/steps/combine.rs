//! The `combine` step, which groups rows by key and window, and computes aggregates for each group.
//!
//! Rows are grouped by the text of their key, the *group key*, so that `1` from JSON is in the same
//! group as `1` from CSV. A key that was not plain text is carried along as the *typed key*, so
//! that a number is still a number in the output.

use panewise::Result;
use panewise::prelude::*;
use serde::{Deserialize, Serialize};

use super::Transform;
use super::aggregate::{Accumulator, Aggregate, ValueCounts};
use crate::context::Context;
use crate::errors::invalid_job;
use crate::expression::{Expression, NamedFields};
use crate::row_schema::RowSchema;
use crate::rows::{Rows, WindowStatus};
use crate::value::Value;
use crate::value::row::{Row, WINDOW_FIELDS, key_parts};

/// The options of a `combine` step. This type is also the step's [`CombineFn`].
#[derive(Clone, Deserialize)]
struct Combine {
    /// The parts of the key.
    #[serde(default)]
    by: NamedFields<Expression>,
    /// The aggregates to compute.
    #[serde(default)]
    fields: NamedFields<Aggregate>,
}

/// The input or output of the combiner: one value for each aggregate, followed by the typed key if
/// that differs from the group key.
type AggregateValues = Vec<Value>;

/// The accumulator for one key and window. Checkpoints store it.
#[derive(Clone, Serialize, Deserialize)]
struct GroupAccumulator {
    /// One accumulator for each aggregate.
    fields: Vec<Accumulator>,
    /// The typed keys of the group's rows. Rows of one group can have different typed keys, so the
    /// least is chosen for the output, whatever the order of arrival.
    keys: ValueCounts,
}

impl Combine {
    /// Adds the values of one row if `weight` is 1, and retracts the values if `weight` is -1.
    fn add_weighted(&self, group: &mut GroupAccumulator, values: &[Value], weight: i64) {
        let accumulators = self.fields.definitions().zip(&mut group.fields);
        for ((aggregate, accumulator), value) in accumulators.zip(values) {
            accumulator.add(aggregate, value, weight);
        }
        if let Some(typed_key) = values.get(group.fields.len()) {
            group.keys.add(typed_key, weight);
        }
    }

    /// Returns a row's group key, and the row's input to the combiner. `Value::into_key` gives
    /// equal values, such as 1.5 and 1.50, the same form.
    fn key_and_values(&self, row: &Row) -> Result<(Value, AggregateValues)> {
        let mut values: AggregateValues = self
            .fields
            .definitions()
            .map(|aggregate| aggregate.input(row))
            .collect::<Result<_>>()?;
        let key_part = |expression: &Expression| expression.evaluate_as(row, Value::into_key);
        let typed_key = match self.by.single() {
            Some((_, expression)) => key_part(expression)?,
            None => Value::List(self.by.definitions().map(key_part).collect::<Result<_>>()?),
        };
        let group_key = typed_key.to_group_key();
        if typed_key != group_key {
            values.push(typed_key);
        }
        Ok((group_key, values))
    }

    /// Returns the names of the output fields: `window_fields`, then the key, then the aggregates.
    /// Fails if two names are the same.
    fn output_names(&self, window_fields: &[&str]) -> Result<Vec<String>> {
        let mut names: Vec<String> = Vec::new();
        let window_fields = window_fields.iter().copied();
        for name in window_fields
            .chain(self.by.names())
            .chain(self.fields.names())
        {
            if names.iter().any(|earlier| earlier == name) {
                return Err(
                    invalid_job(format_args!("the rows would have two fields `{name}`"))
                        .help("rename one of the two, as in `by: {NAME: FIELD}`"),
                );
            }
            names.push(name.into());
        }
        Ok(names)
    }
}

impl CombineFn<AggregateValues> for Combine {
    type Accumulator = GroupAccumulator;
    type Output = AggregateValues;

    fn empty(&self) -> GroupAccumulator {
        GroupAccumulator {
            fields: self
                .fields
                .definitions()
                .map(Aggregate::empty_accumulator)
                .collect(),
            keys: ValueCounts::default(),
        }
    }

    fn add(&self, group: &mut GroupAccumulator, values: &AggregateValues) {
        self.add_weighted(group, values, 1);
    }

    fn merge(&self, group: &mut GroupAccumulator, other: GroupAccumulator) {
        let accumulators = self.fields.definitions().zip(&mut group.fields);
        for ((aggregate, accumulator), other) in accumulators.zip(other.fields) {
            accumulator.merge(aggregate, other);
        }
        group.keys.merge(&other.keys);
    }

    fn result(&self, group: &GroupAccumulator) -> Result<AggregateValues, BoxError> {
        let mut results = Vec::new();
        for (aggregate, accumulator) in self.fields.definitions().zip(&group.fields) {
            results.push(accumulator.result(aggregate)?);
        }
        if let Some(typed_key) = group.keys.least() {
            results.push(typed_key.clone());
        }
        Ok(results)
    }

    fn has_inverse(&self) -> bool {
        !self
            .fields
            .definitions()
            .any(|aggregate| matches!(aggregate, Aggregate::Min(_) | Aggregate::Max(_)))
    }

    fn retract(
        &self,
        group: &mut GroupAccumulator,
        values: &AggregateValues,
    ) -> Result<(), BoxError> {
        self.add_weighted(group, values, -1);
        Ok(())
    }

    /// Returns a name that lists the aggregates and the key. Checkpoints store the name, so that
    /// restoring a checkpoint that has other aggregates or another key fails validation.
    fn name(&self) -> String {
        let aggregates: Vec<String> = self.fields.definitions().map(Aggregate::describe).collect();
        let key: Vec<&Expression> = self.by.definitions().collect();
        format!("{} by {key:?}", aggregates.join(", "))
    }
}

#[typetag::deserialize(name = "combine")]
impl Transform for Combine {
    fn apply(&self, rows: Rows, context: &Context<'_>) -> Result<Rows> {
        let aggregated = self.fields.definitions().filter_map(Aggregate::expression);
        context.check(&rows, self.by.definitions().chain(aggregated))?;
        rows.check_has_windows()?;
        let window_fields: &[&str] = if rows.is_in_global_window() {
            &[]
        } else {
            &WINDOW_FIELDS
        };
        let output_names = self.output_names(window_fields)?;
        if self.by.is_empty() && self.fields.is_empty() {
            return Err(invalid_job("the `combine` has nothing to compute")
                .help("write `combine: {by: [KEY], fields: {rows: count}}`, for example"));
        }
        let schema = RowSchema::closed(output_names.iter().map(String::as_str));

        let combine = self.clone();
        let results = rows
            .keyed
            .try_map(move |(_, row)| combine.key_and_values(&row))
            .combine_per_key(self.clone());

        let key_part_count = self.by.len();
        let aggregate_count = self.fields.len();
        let keyed = results.map_values_with(move |group_key, mut results, window| {
            let typed_key = if results.len() > aggregate_count {
                results.pop()
            } else {
                None
            };
            let key = key_parts(typed_key.as_ref().unwrap_or(group_key), key_part_count);
            // In the global window, `window_fields` is empty and the window's bounds are left out.
            let values = [Value::Time(window.start), Value::Time(window.end)]
                .into_iter()
                .take(window_fields.len())
                .chain(key.iter().cloned())
                .chain(results);
            output_names
                .iter()
                .map(String::as_str)
                .zip(values)
                .collect::<Row>()
        });
        Ok(Rows {
            keyed,
            key_names: self.by.names().map(String::from).collect(),
            schema,
            window_status: WindowStatus::Normal,
        })
    }
}
