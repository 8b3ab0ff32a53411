//! The sinks for `type: jsonl`, `type: text` and `type: discard` (which writes nothing) in a job
//! file (a pipeline written in YAML).
//!
//! *Part files* are the files that a sink publishes in a folder, one after another, while the job
//! runs. A `TableRow` refers to one row of a `RowBatch`, a group of rows that is stored by column.
//! `layout_of!` gathers the options `parts`, `partition_by` and `per_window`.

use arrow_array::Array;
use panewise::Result;
use panewise::prelude::*;
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use super::file_layout::layout_of;
use crate::context::Context;
use crate::errors::invalid_job;
use crate::expression::{Expression, NamedFields};
use crate::record::{Decimals, OutputValue, Record};
use crate::rows::Rows;
use crate::steps::Writer;
use crate::table::{Column, TableRow};
use crate::value::row::Row;

/// A row that serializes as a JSON object, straight from its columns.
struct JsonRow(TableRow);

impl Serialize for JsonRow {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let batch = self.0.batch();
        let row = self.0.index();
        // Rows from an input without a schema, such as JSON, keep their fields in `records` and not
        // in columns.
        if batch.records.is_some() {
            return Record {
                row: batch.row(row),
                decimals: Decimals::Json,
            }
            .serialize(serializer);
        }
        // `Decimals::Json` writes a decimal as a JSON number with all of its digits.
        let mut object = serializer.serialize_map(Some(batch.columns.len()))?;
        for (name, column) in &batch.columns {
            match column {
                Column::Text(texts, _) if texts.is_valid(row) => {
                    object.serialize_entry(name, texts.value(row))?
                }
                _ => object.serialize_entry(
                    name,
                    &OutputValue {
                        value: &column.value(row),
                        style: Decimals::Json.into(),
                    },
                )?,
            }
        }
        object.end()
    }
}

/// The options for writing a format that has one record on each line.
#[derive(Deserialize)]
struct LineOutputOptions {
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
}

/// The writer of JSON Lines.
#[derive(Deserialize)]
struct JsonlOutput(LineOutputOptions);

#[typetag::deserialize(name = "jsonl")]
impl Writer for JsonlOutput {
    fn write(&self, rows: Rows, context: &Context<'_>) -> Result<()> {
        let Self(options) = self;
        let layout = layout_of!(options);
        let path = layout.output(&options.path, &rows, context)?;
        layout.write(rows, Jsonl::new(path), |row| Ok(JsonRow(row)));
        Ok(())
    }
}

/// Returns the text of a row's only field. Fails if the row does not have exactly one field.
pub(super) fn text_of_only_field(row: &Row) -> Result<String> {
    let [(_, value)] = &row.fields[..] else {
        let count = row.fields.len();
        let cause = format!("text is written from rows of one field, and this row has {count}");
        return Err(invalid_job(cause).help("put a `select` before the `write`"));
    };
    Ok(value.text().into())
}

/// The writer of text. Each row must have one field, which becomes a line.
#[derive(Deserialize)]
struct TextOutput(LineOutputOptions);

#[typetag::deserialize(name = "text")]
impl Writer for TextOutput {
    fn write(&self, rows: Rows, context: &Context<'_>) -> Result<()> {
        let Self(options) = self;
        let layout = layout_of!(options);
        let path = layout.output(&options.path, &rows, context)?;
        layout.write(rows, Text::new(path), |row| {
            text_of_only_field(&row.batch().row(row.index()))
        });
        Ok(())
    }
}

/// The writer that drops all rows. It has no options.
#[derive(Deserialize)]
struct Discard {}

#[typetag::deserialize(name = "discard")]
impl Writer for Discard {
    fn write(&self, rows: Rows, _: &Context<'_>) -> Result<()> {
        rows.table.discard();
        Ok(())
    }
}
