//! The `combine` step of a job file (a pipeline written in YAML), which groups rows by key and
//! window, and computes aggregates for each group.
//!
//! Rows are grouped by a normalized text of their key, the *group key*, in which `1.50` and `1.5`
//! are the same. If that text differs from the key that the rows had, the original is carried along
//! after the aggregates as the *typed key*, and the output shows the typed key.
//!
//! A `TableRow` refers to one row of a `RowBatch`, a group of rows that is stored by column.
//! `Selection::runs` divides elements into groups of consecutive rows that share one `RowBatch`. A
//! `Batch` is the SDK's bundle of elements. Its `columns` are not fields of the rows: they hold the
//! elements' event times, windows and panes.

mod aggregate;
mod combiner;
mod inputs;
mod key_codes;
mod partials;
mod sum;

use std::sync::Arc;

use arrow_array::Int64Array;
use panewise::Result;
use panewise::batch::{Batch, Mapping};
use panewise::combine::BatchGrouping;
use panewise::time::Zone;
use serde::Deserialize;

use super::Transform;
use crate::context::Context;
use crate::errors::invalid_job;
use crate::expression::{Expression, NamedFields};
use crate::field_types::{instant, is_duration};
use crate::row_schema::RowSchema;
use crate::rows::Rows;
use crate::table::{Column, RowBatch, Selection, TableRow};
use crate::value::Value;
use crate::value::row::{WINDOW_FIELDS, key_parts};
use aggregate::Aggregate;
use combiner::{AggregateValues, Combiner};
use inputs::Inputs;
use partials::Partials;

/// The options of a `combine` step.
#[derive(Deserialize)]
struct Combine {
    /// The parts of the key.
    #[serde(default)]
    by: NamedFields<Expression>,
    /// The aggregates to compute.
    #[serde(default)]
    fields: NamedFields<Aggregate>,
}

impl Combine {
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

/// The grouping of a `combine` step. The SDK takes its input either as key-value `pairs`, or
/// through `Partials`, which aggregates whole columns before the shuffle.
struct Grouping(Arc<Combiner>);

impl BatchGrouping<TableRow> for Grouping {
    type Key = Value;
    type Value = AggregateValues;
    type Combiner = Combiner;
    type Partials = Partials;

    fn combiner(&self) -> Combiner {
        Combiner::clone(&self.0)
    }

    fn pairs(&self, elements: &[TableRow]) -> Result<Vec<(Value, AggregateValues)>> {
        let mut pairs = Vec::with_capacity(elements.len());
        for rows in Selection::runs(elements) {
            Inputs::evaluate(&self.0, &rows)?.append_pairs(&mut pairs)?;
        }
        Ok(pairs)
    }

    fn partials(&self) -> Partials {
        Partials::new(Arc::clone(&self.0))
    }
}

/// The shape of a `combine` step's output.
struct Output {
    combiner: Arc<Combiner>,
    /// The names of the output fields.
    names: Vec<String>,
    /// Whether the rows start with the bounds of their windows.
    has_window_fields: bool,
    /// Whether each aggregate is known to give a duration.
    are_durations: Vec<bool>,
    /// The time zone of the windows, if those are calendar windows.
    window_zone: Option<Zone>,
}

impl Output {
    /// Converts the grouping's panes to rows.
    fn to_table(&self, panes: Batch<(Value, AggregateValues)>) -> Batch<TableRow> {
        let len = panes.values.len();
        let part_count = self.combiner.by.len();
        let aggregate_count = self.combiner.fields.len();
        let mut keys = Vec::with_capacity(len);
        let empty_columns = |count| Vec::from_iter((0..count).map(|_| Vec::with_capacity(len)));
        let mut parts = empty_columns(part_count);
        let mut results = empty_columns(aggregate_count);
        for (group_key, mut values) in panes.values {
            let typed_key = if values.len() > aggregate_count {
                values.pop()
            } else {
                None
            };
            for (column, part) in parts.iter_mut().zip(key_parts(
                typed_key.as_ref().unwrap_or(&group_key),
                part_count,
            )) {
                column.push(part.clone());
            }
            for (column, value) in results.iter_mut().zip(values) {
                column.push(value);
            }
            // A sink that writes upserts identifies each row by the text of the key that the output
            // shows.
            keys.push(typed_key.map_or(group_key, |typed_key| typed_key.to_spelling()));
        }

        let mut columns = Vec::new();
        if self.has_window_fields {
            let windows = (0..len).map(|row| panes.columns.info(row).window);
            let starts = windows.clone().map(|window| window.start.as_micros());
            let ends = windows.map(|window| window.end.as_micros());
            columns.push(Column::Times(
                Int64Array::from_iter_values(starts),
                self.window_zone,
            ));
            columns.push(Column::Times(
                Int64Array::from_iter_values(ends),
                self.window_zone,
            ));
        }
        columns.extend(
            parts
                .into_iter()
                .map(|values| Column::Values(values.into())),
        );
        let aggregates = self.combiner.fields.definitions().zip(&self.are_durations);
        for ((aggregate, &is_duration), mut values) in aggregates.zip(results) {
            if is_duration {
                // The sum of no values is the number 0, whatever their type.
                for value in &mut values {
                    if matches!(value, Value::Number(sum) if sum.is_zero()) {
                        *value = Value::Duration(0);
                    }
                }
            }
            columns.push(match aggregate {
                Aggregate::Count(_) | Aggregate::CountDistinct(_) => {
                    let count =
                        |value: &Value| value.number().map_or(0, |count| count.mantissa() as i64);
                    Column::Integers(Int64Array::from_iter_values(values.iter().map(count)))
                }
                _ => Column::from_values(values),
            });
        }
        let batch = RowBatch {
            len,
            columns: self.names.iter().map(Into::into).zip(columns).collect(),
            keys: Some(Column::Values(keys.into())),
            ..RowBatch::default()
        };
        Batch {
            values: batch.into_rows().collect(),
            columns: panes.columns,
        }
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
        let window_types = window_fields.iter().map(|_| Some(instant()));
        let key_types = self
            .by
            .definitions()
            .map(|part| part.value_type(&rows.schema));
        let result_types: Vec<_> = self
            .fields
            .definitions()
            .map(|aggregate| aggregate.result_type(&rows.schema))
            .collect();
        let are_durations = result_types
            .iter()
            .map(|result| result.as_deref().is_some_and(is_duration))
            .collect();
        // A closed schema allows no fields other than those that are added to it.
        let mut schema = RowSchema::closed([]);
        for (name, value_type) in output_names
            .iter()
            .zip(window_types.chain(key_types).chain(result_types))
        {
            schema.add(name, RowSchema::default().with_type(value_type));
        }
        // A later upsert sink may set this flag. The combiner then fails if one group's key is
        // written in two ways, such as `1.5` and `1.50`.
        let needs_one_spelling = Arc::default();

        let combiner = Arc::new(Combiner {
            by: self.by.clone(),
            fields: self.fields.clone(),
            needs_one_spelling: Arc::clone(&needs_one_spelling),
            // The version of the rules for keys that the job first started with, and must keep.
            revision: rows.table.pipeline().state_revision(),
        });
        let output = Output {
            combiner: Arc::clone(&combiner),
            names: output_names,
            are_durations,
            has_window_fields: !window_fields.is_empty(),
            window_zone: rows.window_zone,
        };
        let panes = rows.table.combine_batches(Grouping(combiner));
        let table = panes.map_batches("to_table", Mapping::ValuesByWindow, move |panes| {
            Ok(output.to_table(panes))
        });
        Ok(Rows {
            key_names: self.by.names().map(String::from).collect(),
            window_zone: rows.window_zone,
            needs_one_spelling,
            ..Rows::new(table, schema)
        })
    }
}
