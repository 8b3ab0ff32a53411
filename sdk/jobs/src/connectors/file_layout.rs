//! The options `parts`, `partition_by` and `per_window`, which say how the `write` step of a job
//! file (a pipeline written in YAML) divides its rows among files, whatever the format of the
//! files.
//!
//! A *partition folder* is a folder named `field=value`, as in Hive, which holds the rows that have
//! that value. An *expression* is a formula over a row's fields. A `TableRow` refers to one row of
//! a `RowBatch`, a group of rows that is stored by column. A `Selection` is some of the rows of one
//! `RowBatch`.

use std::path::PathBuf;

use panewise::batch::{Batch, Mapping};
use panewise::io::{Files, Parts, TextType};
use panewise::sink::Sink;
use panewise::{Element, Result};

use crate::context::Context;
use crate::errors::invalid_job;
use crate::expression::{Expression, NamedFields};
use crate::field_types::is_untyped_text;
use crate::rows::{Rows, to_table};
use crate::table::{RowBatch, Selection, TableRow};
use crate::value::Value;

/// The way in which a `write` divides its rows among files.
pub(super) struct FileLayout<'a> {
    /// Whether the output is a folder in which files are published at each checkpoint, even if the
    /// input is bounded.
    pub(super) parts: bool,
    /// The name of each level of `field=value` folders, and the expression for its value.
    pub(super) partition_by: &'a NamedFields<Expression>,
    /// Whether each window gets one file.
    pub(super) per_window: bool,
    /// Whether a number in a folder's name has a decimal comma, as the numbers in the files do.
    pub(super) decimal_comma: bool,
}

/// Returns the [`FileLayout`] for a struct of options that has the fields `parts`, `partition_by`
/// and `per_window`. That struct cannot embed a `FileLayout` with serde's `flatten`, because
/// unknown options would then not be reported.
macro_rules! layout_of {
    ($options:expr) => {
        $crate::connectors::file_layout::FileLayout {
            parts: $options.parts,
            partition_by: &$options.partition_by,
            per_window: $options.per_window,
            decimal_comma: false,
        }
    };
}
pub(super) use layout_of;

/// Pairs each row with the values of its partition folders, and removes the fields that have the
/// folders' names. `is_empty_null` says for each level of folders whether empty text is null.
fn take_partitions(
    rows: &Selection<'_>,
    partition_by: &NamedFields<Expression>,
    is_empty_null: &[bool],
    decimal_comma: bool,
) -> Result<impl Iterator<Item = (Vec<Option<String>>, TableRow)> + use<>> {
    let mut folders = vec![Vec::new(); rows.len()];
    for (expression, &is_empty_null) in partition_by.definitions().zip(is_empty_null) {
        let folder_value = |value: Value| match value {
            Value::List(_) | Value::Map(_) => {
                Err("a list or a map cannot name a folder".to_owned())
            }
            Value::Null => Ok(None),
            _ if is_empty_null && value.is_empty() => Ok(None),
            Value::Number(_) | Value::Float(_) | Value::Text(_, _, TextType::Number)
                if decimal_comma =>
            {
                Ok(Some(value.text().replace('.', ",")))
            }
            _ => Ok(Some(value.text().into_owned())),
        };
        let column = expression.column(rows)?;
        for (row, values) in folders.iter_mut().enumerate() {
            values.push(expression.convert(rows, &column, row, folder_value)?);
        }
    }
    let is_kept = |field: &str| !partition_by.names().any(|name| field == name);
    let mut batch = rows.to_batch();
    let mut has_empty_row = false;
    // A batch has `records` if it holds each row as a map, as for JSON input.
    if batch.records.is_some() {
        batch = RowBatch::from_rows((0..batch.len).map(|index| {
            let mut row = batch.verbatim_row(index);
            row.fields.retain(|(field, _)| is_kept(field));
            has_empty_row |= row.fields.is_empty();
            row
        }));
    } else {
        batch.columns.retain(|(field, _)| is_kept(field));
        has_empty_row = batch.columns.is_empty();
    }
    if has_empty_row {
        return Err(invalid_job("`partition_by` leaves a row no field to write")
            .help("partition by fewer fields, or by a copy, as in `{NAME: FIELD}`"));
    }
    Ok(folders.into_iter().zip(batch.into_rows()))
}

impl FileLayout<'_> {
    /// Returns whether the output is a folder.
    pub(super) fn is_folder(&self) -> bool {
        self.parts || self.per_window || !self.partition_by.is_empty()
    }

    /// Checks the options against the rows, and resolves the path of the output.
    pub(super) fn output(&self, path: &str, rows: &Rows, context: &Context<'_>) -> Result<PathBuf> {
        context.check(rows, self.partition_by.definitions())?;
        if path == "-" && (self.per_window || !self.partition_by.is_empty()) {
            return Err(invalid_job(
                "`partition_by` and `per_window` cannot write to standard output",
            )
            .help("give a folder as the `path`"));
        }
        if self.per_window && rows.is_in_global_window() {
            return Err(invalid_job("`per_window` needs rows that are in windows")
                .help("put a `window` step above, or leave out `per_window`"));
        }
        Ok(context.output(path, self.is_folder()))
    }

    /// Returns whether a field is left out of the files, because the name of a partition folder
    /// holds its value.
    pub(super) fn leaves_out(&self, field: &str) -> bool {
        self.partition_by.names().any(|name| name == field)
    }

    /// Writes the rows. `convert` turns a row without its partition fields into what the format
    /// takes.
    pub(super) fn write<F, T: Element>(
        &self,
        rows: Rows,
        files: Files<F, T>,
        convert: impl Fn(TableRow) -> Result<T> + Send + Sync + 'static,
    ) where
        Files<F, T>: Sink<T>,
        Parts<F, T>: Sink<T>,
        Parts<F, T, (Vec<Option<String>>, T)>: Sink<(Vec<Option<String>>, T)>,
    {
        // A CSV file has no other way to write null than an empty field.
        let is_csv_field = |expression: &Expression| {
            let field = expression.value_type(&rows.schema);
            field.is_some_and(|field| is_untyped_text(&field))
        };
        let is_empty_null: Vec<bool> = self.partition_by.definitions().map(is_csv_field).collect();
        let mut records = rows.table;
        if !self.is_folder() {
            records.try_map(convert).write(files);
            return;
        }
        let mut parts = files.parts();
        if !self.parts {
            // The folder is the complete output of one job, so a job with bounded inputs publishes
            // no file until it has succeeded.
            parts = parts.as_one_result();
        }
        if self.per_window {
            // The sink needs the allowed lateness to know when a window's file is complete.
            parts = parts.with_window_files(records.info().strategy.lateness);
            // One file for each window needs all rows to reach a single writer. They are sent as
            // `Row`s, which can be serialized to cross between processes.
            let rows = records.map(|row| row.batch().verbatim_row(row.index()));
            records = to_table(rows.reshuffle_locally().parallelism(1));
        }
        if self.partition_by.is_empty() {
            records.try_map(convert).write(parts);
            return;
        }
        let partition_by = self.partition_by.clone();
        let decimal_comma = self.decimal_comma;
        // A `Batch` is the SDK's bundle of elements. Its `columns` are not fields of the rows: they
        // hold the elements' event times, windows and panes.
        let keyed = records.map_batches("partition", Mapping::Any, move |input| {
            let mut values = Vec::with_capacity(input.values.len());
            for rows in Selection::runs(&input.values) {
                for (folders, row) in
                    take_partitions(&rows, &partition_by, &is_empty_null, decimal_comma)?
                {
                    values.push((folders, convert(row)?));
                }
            }
            Ok(Batch {
                values,
                columns: input.columns,
            })
        });
        keyed.write(parts.partition_by_key(self.partition_by.names()));
    }
}
