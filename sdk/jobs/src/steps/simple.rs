//! The built-in steps that need no key: `filter`, `compute`, `select`, `explode`, `flatten`,
//! `final_values` and `with_panes`.
//!
//! These are steps of a job file (a pipeline written in YAML), and `typetag` registers each under
//! the YAML key that selects it. An *expression* is a formula over a row's fields. `Context::check`
//! fails if an expression reads a field that the rows are known to lack.
//!
//! `Rows::table` is the collection of rows. A `TableRow` refers to one row of a `RowBatch`, a group
//! of rows that is stored by column. `Selection::runs` divides elements into groups of consecutive
//! rows that share one `RowBatch`. A `Batch` is the SDK's bundle of elements. Its `columns` are not
//! fields of the rows: they hold the elements' event times, windows and panes.

use std::sync::Arc;

use arrow_schema::DataType;
use panewise::batch::{Batch, Mapping};
use panewise::{Error, Result};
use serde::Deserialize;

use super::Transform;
use crate::context::Context;
use crate::errors::invalid_job;
use crate::expression::{Expression, NamedFields};
use crate::field_types::{item_type, typed};
use crate::row_schema::RowSchema;
use crate::rows::{Rows, WindowStatus, carried_row, to_table};
use crate::table::{Selection, TableRow};
use crate::value::Value;
use crate::verbatim::stored_items;

/// The `filter` step, which keeps the rows for which its expression is true.
#[derive(Deserialize)]
struct Filter(Expression);

#[typetag::deserialize(name = "filter")]
impl Transform for Filter {
    fn apply(&self, rows: Rows, context: &Context<'_>) -> Result<Rows> {
        let condition = self.0.clone();
        context.check(&rows, [&condition])?;
        let table = rows
            .table
            .map_batches("filter", Mapping::Filter, move |input| {
                keep_if(&condition, input)
            });
        Ok(Rows { table, ..rows })
    }
}

/// Removes the rows for which `condition` is not true.
fn keep_if(condition: &Expression, input: Batch<TableRow>) -> Result<Batch<TableRow>> {
    let Batch {
        mut values,
        columns,
    } = input;
    // `kept` has the indexes in `values` of the rows that pass, and `first` is the index at which
    // the current group of rows starts.
    let mut kept = Vec::with_capacity(values.len());
    let mut first = 0;
    for rows in Selection::runs(&values) {
        let results = condition.column(&rows)?;
        if let Some(booleans) = results.to_booleans(rows.len()) {
            let is_true = match booleans.into_parts() {
                (values, Some(nulls)) => &values & nulls.inner(),
                (values, None) => values,
            };
            kept.extend(is_true.set_indices().map(|row| (first + row) as u32));
        } else {
            for row in 0..rows.len() {
                if condition.convert(&rows, &results, row, |value| value.to_bool())? == Some(true) {
                    kept.push((first + row) as u32);
                }
            }
        }
        first += rows.len();
    }
    for (position, &row) in kept.iter().enumerate() {
        values.swap(position, row as usize);
    }
    values.truncate(kept.len());
    Ok(Batch {
        values,
        columns: columns.select(&kept),
    })
}

/// The `compute` step, which adds or replaces fields. Each expression can read the fields that the
/// expressions before it have set.
#[derive(Deserialize)]
struct Compute(NamedFields<Expression>);

#[typetag::deserialize(name = "compute")]
impl Transform for Compute {
    fn apply(&self, mut rows: Rows, context: &Context<'_>) -> Result<Rows> {
        let fields = self.0.clone();
        for (name, expression) in fields.iter() {
            context.check(&rows, [expression])?;
            // The schema of the new field's value, which lists its nested fields.
            let nested = expression.schema(&rows.schema);
            rows.schema.try_add(name, nested)?;
        }
        Ok(rows.map_columns("compute", move |rows| {
            let mut batch = rows.to_batch();
            for (name, expression) in fields.iter() {
                let column = expression.column(&Selection::all(&batch))?;
                batch.set(name, column);
            }
            Ok(batch)
        }))
    }
}

/// The `select` step, which replaces each row with a row that has only the given fields.
#[derive(Deserialize)]
struct Select(NamedFields<Expression>);

#[typetag::deserialize(name = "select")]
impl Transform for Select {
    fn apply(&self, rows: Rows, context: &Context<'_>) -> Result<Rows> {
        let fields = self.0.clone();
        context.check(&rows, fields.definitions())?;
        // A closed schema allows no fields other than those that are added to it.
        let mut schema = RowSchema::closed([]);
        for (name, expression) in fields.iter() {
            let nested = expression.schema(&rows.schema);
            // `bare_path` is set if the expression just names a field. The schema then remembers
            // that field, so that a CSV output can find its nested fields in the source.
            let path = expression.bare_path.as_deref();
            schema.try_add(name, nested.copied_from(&rows.schema, path))?;
        }
        let selected = rows.map_columns("select", move |rows| {
            let mut batch = rows.without_fields();
            for (name, expression) in fields.iter() {
                batch.columns.push((name.into(), expression.column(rows)?));
            }
            Ok(batch)
        });
        Ok(Rows { schema, ..selected })
    }
}

/// The `explode` step, which copies a row for each item of a list, and puts the item in a field.
#[derive(Deserialize)]
struct Explode(NamedFields<Expression>);

#[typetag::deserialize(name = "explode")]
impl Transform for Explode {
    fn apply(&self, rows: Rows, context: &Context<'_>) -> Result<Rows> {
        let Some((name, list)) = self.0.single() else {
            return Err(
                invalid_job("`explode` takes one list").help("write `explode: {NAME: LIST}`")
            );
        };
        context.check(&rows, [list])?;
        let window_status = rows.window_status;
        let window_zone = rows.window_zone;
        let mut schema = rows.schema.clone();
        let item = list.value_type(&rows.schema).and_then(item_type);
        // The type may come from the input's first rows, so later items may have further fields.
        schema.add(name, RowSchema::default().with_type(item));

        let name = name.to_owned();
        let list = list.clone();
        let revision = rows.table.pipeline().state_revision();
        let exploded = rows.table.try_flat_map(move |row| {
            let items = items_of(&list, &row)?;
            let row = carried_row(&row, &revision);
            let name = name.clone();
            Ok::<_, Error>((0..items.len()).map(move |index| {
                let mut row = row.clone();
                row.set(&name, items[index].clone());
                row
            }))
        });
        Ok(Rows {
            window_status,
            window_zone,
            ..Rows::new(to_table(exploded), schema)
        })
    }
}

/// Returns the items of a row's list. If `list` is just a field, its items keep their stored form.
fn items_of(list: &Expression, row: &TableRow) -> Result<Arc<[Value]>> {
    if let Some(field) = verbatim_field(list, row)
        && let Some(items) = stored_items(&field)
    {
        return Ok(Arc::clone(items));
    }
    list.evaluate_as(row.into(), |list| list.items())
}

/// Returns a value without decoding it, if the expression is just a field, such as `order.items`.
fn verbatim_field(expression: &Expression, row: &TableRow) -> Option<Value> {
    let (name, members) = expression.bare_path.as_deref()?.split_first()?;
    let mut value = row.batch().verbatim_field(row.index(), name)?;
    for member in members {
        let Value::Map(parent) = value else {
            return None;
        };
        value = parent.get(member)?.clone();
    }
    Some(value)
}

/// The `flatten` step, which gives the union of its input and the outputs of the named steps.
#[derive(Deserialize)]
struct Flatten(Vec<String>);

#[typetag::deserialize(name = "flatten")]
impl Transform for Flatten {
    fn apply(&self, rows: Rows, context: &Context<'_>) -> Result<Rows> {
        let pipeline = rows.table.pipeline().clone();
        let window_zone = rows.window_zone;
        let mut inputs = vec![rows];
        for name in &self.0 {
            inputs.push(context.find_rows(name)?);
        }
        let schema = RowSchema::common_to(inputs.iter().map(|input| input.schema.clone()));
        // The status says whether the rows have lost their windows in a join, or are in sliding
        // windows. The variant that restricts later steps most is the greatest.
        let window_status = inputs
            .iter()
            .map(|input| input.window_status)
            .max()
            .unwrap_or(WindowStatus::Normal);
        Ok(Rows {
            window_status,
            window_zone,
            ..Rows::new(
                pipeline.flatten(inputs.into_iter().map(|input| input.table)),
                schema,
            )
        })
    }
}

/// The `final_values` step, which gives each window's *net result* once: the rows that remain after
/// all of its panes and retractions have been applied.
#[derive(Deserialize)]
struct FinalValues;

#[typetag::deserialize(name = "final_values")]
impl Transform for FinalValues {
    fn apply(&self, rows: Rows, _: &Context<'_>) -> Result<Rows> {
        // `map_keyed` pairs each row with the key of the `combine` step that produced it, if any.
        Ok(rows.map_keyed(|keyed| keyed.final_values()))
    }
}

/// The `with_panes` step, which gives every pane and every retraction as an ordinary row, with the
/// additional fields [`PANE_FIELDS`].
#[derive(Deserialize)]
struct WithPanes;

/// The fields that `with_panes` adds: the pane's timing, such as `on_time`, its index among its
/// window's panes, and whether the row is a retraction.
const PANE_FIELDS: [&str; 3] = ["timing", "index", "retraction"];

#[typetag::deserialize(name = "with_panes")]
impl Transform for WithPanes {
    fn apply(&self, mut rows: Rows, _: &Context<'_>) -> Result<Rows> {
        for (name, data_type) in
            PANE_FIELDS
                .into_iter()
                .zip([DataType::Utf8View, DataType::Int64, DataType::Boolean])
        {
            rows.schema
                .add(name, RowSchema::of_type(Some(typed(data_type))));
        }
        Ok(rows.map_keyed(|keyed| {
            keyed.with_panes().try_map(|pane| {
                let (key, mut row) = pane.value;
                if let Some(name) = PANE_FIELDS.iter().find(|name| row.get(name).is_some()) {
                    return Err(
                        invalid_job(format_args!("a row has a field `{name}` already"))
                            .help("rename that field with `select`"),
                    );
                }
                let values: [Value; 3] = [
                    pane.timing.to_string().replace(' ', "_").into(),
                    pane.index.into(),
                    pane.retraction.into(),
                ];
                for (name, value) in PANE_FIELDS.into_iter().zip(values) {
                    row.set(name, value);
                }
                Ok((key, row))
            })
        }))
    }
}
