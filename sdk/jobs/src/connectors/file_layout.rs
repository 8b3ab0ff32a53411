//! The options `parts`, `partition_by` and `per_window`, which say how a `write` divides its rows
//! among files, whatever their format.

use std::path::PathBuf;

use panewise::io::{Files, Parts};
use panewise::sink::Sink;
use panewise::{Element, Error, Result};

use crate::context::Context;
use crate::errors::invalid_job;
use crate::expression::{Expression, NamedFields};
use crate::record::{Decimals, Record};
use crate::rows::Rows;
use crate::value::Value;
use crate::value::row::Row;

/// The way in which a `write` divides its rows among files.
pub(super) struct FileLayout<'a> {
    /// Whether files appear at each checkpoint, even in a batch.
    pub(super) parts: bool,
    /// The name of each level of `field=value` folders, and the expression for its value.
    pub(super) partition_by: &'a NamedFields<Expression>,
    /// Whether each window gets one file.
    pub(super) per_window: bool,
}

/// Returns the [`FileLayout`] of a struct of options that has the same three fields. The options
/// cannot hold a layout, because serde's `flatten` would let unknown options pass.
macro_rules! layout_of {
    ($options:expr) => {
        $crate::connectors::file_layout::FileLayout {
            parts: $options.parts,
            partition_by: &$options.partition_by,
            per_window: $options.per_window,
        }
    };
}
pub(super) use layout_of;

/// Returns the values of a row's partition folders, and removes the fields that have their names.
fn take_partition(row: &mut Row, partition_by: &NamedFields<Expression>) -> Result<Vec<String>> {
    let folder_value = |value: Value| match value {
        Value::List(_) | Value::Map(_) => Err("a list or a map cannot name a folder".to_owned()),
        _ => Ok(value.text().into_owned()),
    };
    let values = partition_by
        .definitions()
        .map(|expression| expression.evaluate_as(row, folder_value))
        .collect::<Result<_>>()?;
    row.fields
        .retain(|(field, _)| !partition_by.names().any(|name| field == name));
    if row.fields.is_empty() {
        return Err(invalid_job("`partition_by` leaves a row no field to write")
            .help("partition by fewer fields, or by a copy, as in `{NAME: FIELD}`"));
    }
    Ok(values)
}

impl FileLayout<'_> {
    /// Returns whether the output is a folder.
    fn is_folder(&self) -> bool {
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

    /// Returns whether a field is left out of the files, because a folder has its value.
    pub(super) fn leaves_out(&self, field: &str) -> bool {
        self.partition_by.names().any(|name| name == field)
    }

    /// Writes the rows. `convert` turns a record without its partition fields into what the format
    /// takes.
    pub(super) fn write<F, T: Element>(
        &self,
        rows: Rows,
        decimals: Decimals,
        files: Files<F, T>,
        convert: impl Fn(Record) -> Result<T> + Send + Sync + 'static,
    ) where
        Files<F, T>: Sink<T>,
        Parts<F, T>: Sink<T>,
        Parts<F, T, (Vec<String>, T)>: Sink<(Vec<String>, T)>,
    {
        let mut records = rows.into_records(decimals);
        if !self.is_folder() {
            records.try_map(convert).write(files);
            return;
        }
        let mut parts = files.parts();
        if !self.parts {
            parts = parts.as_one_result();
        }
        if self.per_window {
            parts = parts.with_window_files(records.info().strategy.lateness);
            // Rows are sent to the one writer, because a serialized record loses its types.
            let rows = records.map(|record| record.row);
            records = rows
                .reshuffle_locally()
                .parallelism(1)
                .map(move |row| Record { row, decimals });
        }
        if self.partition_by.is_empty() {
            records.try_map(convert).write(parts);
            return;
        }
        let partition_by = self.partition_by.clone();
        let keyed = records.try_map(move |mut record| {
            let values = take_partition(&mut record.row, &partition_by)?;
            Ok::<_, Error>((values, convert(record)?))
        });
        keyed.write(parts.partition_by_key(self.partition_by.names()));
    }
}
