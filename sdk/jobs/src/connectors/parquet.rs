//! The source and the sink for `type: parquet` in a job file (a pipeline written in YAML).
//!
//! `typetag` registers each `Reader` and `Writer` under the name that a `read` or `write` step
//! gives as its `type`. *Part files* are the files that a sink publishes in a folder, one after
//! another, while the job runs. A `TableRow` refers to one row of a `RowBatch`, a group of rows
//! that is stored by column.
//!
//! The pipeline is built several times, and the first build (`FieldLookup::Skip`) opens no input.
//! `TextOptions` holds the input's locale (its decimal separator, order of day and month, and time
//! zone) and the texts that stand for a missing value.

use arrow_schema::FieldRef;
use panewise::io::Locale;
use panewise::io::parquet::{ParquetBatch, ParquetBatchSink, ParquetBatches};
use panewise::{Error, Result};
use serde::Deserialize;

use super::file_input::text_bytes;
use super::file_layout::layout_of;
use crate::context::Context;
use crate::errors::invalid_job;
use crate::expression::{Expression, NamedFields};
use crate::field_types::SourceTypes;
use crate::reading::{FieldLookup, Input, TextOptions};
use crate::record::to_json;
use crate::rows::Rows;
use crate::steps::{Reader, Writer};
use crate::table::from_arrow::unsupported_type;
use crate::table::to_arrow::{ArrowTarget, to_record_batch};
use crate::table::{Column, Origins, RowBatch, TableRow};
use crate::value::Value;
use crate::value::key::is_first_revision;
use crate::value::row::RowOrigin;

/// The options for reading Parquet.
#[derive(Deserialize)]
struct ParquetInput {
    path: String,
}

#[typetag::deserialize(name = "parquet")]
impl Reader for ParquetInput {
    fn read(&self, mut input: Input<'_>) -> Result<Rows> {
        // `pattern` resolves the path against the job file's folder. `bytes` is the input's
        // estimated size, by which a `join` step chooses its method.
        let path = input.context.pattern(&self.path);
        input.bytes = text_bytes(&path);
        let options = input.settings.text_options();
        let revision = input.pipeline.state_revision();
        let convert = move |batch| to_row_batch(batch, &options, is_first_revision(&revision));
        // The filter skips the `field=value` folders whose rows the job's `filter` steps would all
        // remove. This is partition pruning.
        let mut source =
            ParquetBatches::new(path, convert).partition_filter(input.partition_filter());
        if let Some(names) = input.columns_to_read() {
            source = source.columns(names);
        }
        // Pruning must know which columns the files store, because a stored column overrides a
        // folder's field of the same name. The first file also gives the types of the fields.
        if input.lookup != FieldLookup::Skip {
            input
                .pruning
                .find_own_fields(|| source.stored_columns().ok()?);
            if let Some(schema) = input.pruning.describe_first_file(|| source.schema().ok()?) {
                input.types = SourceTypes::Listed(schema.fields().clone());
            }
        }
        input.read_table(source)
    }
}

fn to_row_batch(
    batch: ParquetBatch,
    options: &TextOptions,
    is_first_revision: bool,
) -> Result<RowBatch> {
    let ParquetBatch {
        data,
        path,
        first_row,
    } = batch;
    let len = data.num_rows();
    let mut columns = Vec::new();
    for (field, array) in data.schema_ref().fields().iter().zip(data.columns()) {
        if let Some(data_type) = unsupported_type(array.data_type()) {
            let cause = format!(
                "{}: the column `{}` has values of the type {data_type}",
                path.display(),
                field.name()
            );
            return Err(Error::failed(cause).help("`select` the other columns"));
        }
        let mut column = Column::from_arrow(field, array, options.locale);
        // A job keeps the version (revision) of the rules for keys and stored values that it first
        // started with, so that its checkpoints stay valid. Revision 0 reads a date or a local time
        // as an instant in UTC.
        if is_first_revision
            && array.data_type().is_temporal()
            && let Some((micros, _)) =
                Column::from_arrow(field, array, Locale::default()).to_times(len)
        {
            column = Column::Times(micros, None);
        }
        columns.push((field.name().into(), options.missing_to_null(column, len)));
    }
    // The file and the row number of each row, for error messages. The rows are consecutive, so
    // they need no offsets.
    let origins = Origins {
        first: RowOrigin::Row(path, first_row),
        offsets: None,
    };
    Ok(RowBatch {
        len,
        columns,
        origins: Some(origins),
        ..RowBatch::default()
    })
}

/// The options for writing Parquet.
#[derive(Deserialize)]
struct ParquetOutput {
    path: String,
    /// Whether `path` is a folder, into which part files are written as the job runs.
    #[serde(default)]
    parts: bool,
    /// The name of each level of `field=value` folders, and the formula for its value.
    #[serde(default)]
    partition_by: NamedFields<Expression>,
    /// Whether each window gets one file.
    #[serde(default)]
    per_window: bool,
    /// The schema of the files, in Parquet's own notation, `message NAME { … }`. By default, the
    /// schema is inferred from the values.
    schema: Option<String>,
}

#[typetag::deserialize(name = "parquet")]
impl Writer for ParquetOutput {
    fn write(&self, rows: Rows, context: &Context<'_>) -> Result<()> {
        // `layout_of!` gathers the options `parts`, `partition_by` and `per_window`.
        let layout = layout_of!(self);
        let path = layout.output(&self.path, &rows, context)?;
        let mut columns = rows.schema.typed_fields();
        // A `partition_by` field is stored in the folder's name, and gets no column.
        columns.retain(|(name, _)| !layout.leaves_out(name));
        let has_fixed_types = layout.is_folder() && self.schema.is_none();
        if has_fixed_types && context.has_looked_up_inputs {
            check_types_are_known(&columns, rows.schema.other_fields_are_typed())?;
        }
        let target = ArrowTarget {
            has_schema: self.schema.is_some(),
            has_fixed_types,
            allows_other_columns: rows.schema.other_fields_are_text(),
            is_for_sample: false,
            columns,
        };
        let mut files = ParquetBatchSink::new(path, move |rows| to_record_batch(rows, &target))
            .show_with(row_as_json);
        if let Some(schema) = &self.schema {
            files = files.schema(schema);
        }
        layout.write(rows, files, Ok);
        Ok(())
    }
}

/// Returns a rejected row as JSON. A row that JSON cannot hold, as with a NaN, is given in its
/// `Debug` form.
fn row_as_json(row: &TableRow) -> String {
    let row = Value::Map(row.batch().row(row.index()).into());
    to_json(&row).unwrap_or_else(|_| format!("{row:?}"))
}

/// Fails unless the type of every column is known before the job runs. The files of a folder must
/// agree on their types, because a program that reads the folder would otherwise cast the values of
/// some files. `are_others_typed` is false if the rows may have further fields, beyond `columns`,
/// whose types are unknown.
fn check_types_are_known(
    columns: &[(String, Option<FieldRef>)],
    are_others_typed: bool,
) -> Result<()> {
    let cause = "all files in a folder need the same types";
    if let Some((name, _)) = columns.iter().find(|(_, field)| field.is_none()) {
        return Err(invalid_job(format_args!("{cause}, and the type of `{name}` depends on the data"))
            .help("state a `schema`, or convert the field or its argument with `string`, `int`, `decimal`, `double` or `timestamp`"));
    }
    if !are_others_typed {
        return Err(invalid_job(format_args!("{cause}, and the fields of these rows depend on the data"))
            .help("state a `schema`, or `select` the fields, each converted with `string`, `int`, `decimal`, `double` or `timestamp`"));
    }
    Ok(())
}
