//! The type `parquet`, for reading and writing Parquet files.
//!
//! `typetag` registers each `Reader` and `Writer` under the name that a `read` or `write` step
//! gives as its `type`. *Part files* are the files that a sink publishes in a folder, one after
//! another, while the job runs.

use panewise::io::LocalMeaning;
use panewise::io::parquet::{ParquetSink, ParquetSource};
use panewise::{Error, Result};
use serde::Deserialize;

use super::file_layout::layout_of;
use crate::context::Context;
use crate::expression::{Expression, NamedFields};
use crate::reading::Input;
use crate::record::{Decimals, Record};
use crate::rows::Rows;
use crate::steps::{Reader, Writer};
use crate::value::Value;
use crate::value::row::Row;

/// The options for reading Parquet.
#[derive(Deserialize)]
struct ParquetInput {
    path: String,
}

#[typetag::deserialize(name = "parquet")]
impl Reader for ParquetInput {
    fn read(&self, input: Input<'_>) -> Result<Rows> {
        let path = input.context.pattern(&self.path);
        input.read(ParquetSource::<Record>::new(path))
    }
}

/// The options for writing Parquet.
#[derive(Deserialize)]
struct ParquetOutput {
    path: String,
    /// Whether `path` is a folder, into which part files are written as the job runs.
    #[serde(default)]
    parts: bool,
    #[serde(default)]
    partition_by: NamedFields<Expression>,
    #[serde(default)]
    per_window: bool,
    /// The schema of the files, in Parquet's own notation, `message NAME { … }`.
    schema: String,
}

#[typetag::deserialize(name = "parquet")]
impl Writer for ParquetOutput {
    fn write(&self, rows: Rows, context: &Context<'_>) -> Result<()> {
        let layout = layout_of!(self);
        let path = layout.output(&self.path, &rows, context)?;
        let files = ParquetSink::new(path).schema(&self.schema);
        let typed_columns = files.typed_columns();
        layout.write(rows, Decimals::Float, files, move |record| {
            for (field_path, holds_times) in &typed_columns {
                check_not_misread(&record.row, field_path, *holds_times)?;
            }
            Ok(record)
        });
        Ok(())
    }
}

/// Fails if a column of timestamps, dates or decimals would misread the field at `field_path`. That
/// happens to text whose meaning depends on the locale of its input (the decimal separator, the
/// order of day and month, or the time zone), such as `1,5`, since the column knows no locale. A
/// time zone matters only if the column `holds_times`.
fn check_not_misread(row: &Row, field_path: &[String], holds_times: bool) -> Result<()> {
    let Some((name, nested_path)) = field_path.split_first() else {
        return Ok(());
    };
    let Some(value) = row.get(name) else {
        return Ok(());
    };
    if let Value::Map(nested_row) = value {
        return check_not_misread(nested_row, nested_path, holds_times);
    }
    match value.local_meaning() {
        Some(meaning) if holds_times || meaning != LocalMeaning::Zone => {
            let (cause, remedy) = meaning.cause_and_remedy();
            let cause = format!("{} in `{name}` {cause}", value.quoted());
            Err(Error::refused("value_would_change", cause).help(remedy))
        }
        _ => Ok(()),
    }
}
