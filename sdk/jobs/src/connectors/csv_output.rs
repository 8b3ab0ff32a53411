//! The sink for `type: csv` in a job file (a pipeline written in YAML).
//!
//! A *batch* is a `RowBatch`: a group of rows that is stored by column. A `TableRow` refers to one
//! row of a batch, and a `Record` is a row that serializes as a map. A nested field `a.b` is
//! written as the column `a_b`. *Part files* are the files that a sink publishes in a folder, one
//! after another, while the job runs.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::sync::Arc;

use arrow_schema::{DataType, Field, Fields};
use compact_str::ToCompactString;
use panewise::io::format::{CsvWriter, Encode};
use panewise::io::{Csv, CsvFormat, TextType};
use panewise::time::Timestamp;
use panewise::{Error, Result};
use serde::Deserialize;

use super::file_input::Separator;
use super::file_layout::{FileLayout, layout_of};
use crate::context::Context;
use crate::errors::invalid_job;
use crate::expression::{Expression, NamedFields};
use crate::record::{Decimals, Record, to_json};
use crate::row_schema::NullPadding;
use crate::rows::Rows;
use crate::steps::Writer;
use crate::table::numbers::Number;
use crate::table::{Column, RowBatch, TableRow};
use crate::value::Value;
use crate::value::row::Row;

/// The options for writing CSV.
#[derive(Deserialize)]
struct CsvOutput {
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
    separator: Option<Separator>,
    /// Whether to escape text that a spreadsheet would take for a formula.
    #[serde(default)]
    for_spreadsheet: bool,
    /// Whether to write numbers with a decimal comma, as in `1234,50`. Text, which includes every
    /// unconverted field of a CSV input, is written unchanged.
    #[serde(default)]
    decimal_comma: bool,
}

/// Converts the values of a row that CSV cannot take as they are. An empty map becomes null, a list
/// becomes one field of JSON text, and a number gets a decimal comma if `decimal_comma` is set.
fn prepare_for_csv(row: &mut Row, decimal_comma: bool) -> Result<()> {
    for value in row.values_mut() {
        match value {
            Value::Map(nested) if nested.fields.is_empty() => *value = Value::Null,
            Value::Map(nested) => prepare_for_csv(Arc::make_mut(nested), decimal_comma)?,
            Value::List(_) => *value = to_json(value).map_err(Error::failed)?.into(),
            Value::Number(_) | Value::Float(_) | Value::Text(_, _, TextType::Number)
                if decimal_comma =>
            {
                *value = value.text().replace('.', ",").into();
            }
            _ => {}
        }
    }
    Ok(())
}

/// Replaces each value whose Arrow type in `typed_fields` is a map with JSON text. A map's keys
/// differ from row to row, unlike a struct's fields, so they cannot be columns.
fn maps_to_json(row: &mut Row, typed_fields: &Fields) -> Result<()> {
    for field in typed_fields {
        if !field.data_type().is_nested() {
            continue;
        }
        match (field.data_type(), row.get_mut(field.name())) {
            (DataType::Map(..), Some(map @ Value::Map(_))) => {
                *map = to_json(map).map_err(Error::failed)?.into();
            }
            (DataType::Struct(fields), Some(Value::Map(nested))) => {
                maps_to_json(Arc::make_mut(nested), fields)?;
            }
            _ => {}
        }
    }
    Ok(())
}

/// Fails if two columns have the same name, as a field `a_b` and a nested field `a.b` would.
fn check_distinct_columns(columns: &[String]) -> Result<()> {
    let mut seen = BTreeSet::new();
    for name in columns {
        if !seen.insert(name) {
            return Err(
                invalid_job(format_args!("the output would have two columns `{name}`"))
                    .help("rename one of the two with `select`"),
            );
        }
    }
    Ok(())
}

#[typetag::deserialize(name = "csv")]
impl Writer for CsvOutput {
    fn write(&self, rows: Rows, context: &Context<'_>) -> Result<()> {
        // `layout_of!` gathers the options `parts`, `partition_by` and `per_window`.
        let layout = FileLayout {
            decimal_comma: self.decimal_comma,
            ..layout_of!(self)
        };
        let mut files = Csv::<Record>::new(layout.output(&self.path, &rows, context)?);
        let mut columns = rows.schema.csv_columns();
        // A `partition_by` field is stored in the folder's name, and gets no column.
        columns.names.retain(|column| !layout.leaves_out(column));
        check_distinct_columns(&columns.names)?;
        // The columns of an input without a schema are taken from a sample of its first rows. Those
        // columns only start the header, and a row may lack some of them.
        if columns.is_sampled {
            files = files.leading_columns(columns.names);
        } else {
            files = files.expecting(columns.names);
        }
        if let Some(Separator(separator)) = self.separator {
            files = files.separator(separator);
        }
        if self.for_spreadsheet {
            files = files.for_spreadsheet();
        }
        let padding = rows.schema.null_padding().into();
        let mut typed_fields = Vec::new();
        for (name, field) in rows.schema.typed_fields() {
            typed_fields.extend(field.map(|field| Field::clone(&field).with_name(name)));
        }
        let files = files.map_format(|csv| CsvRows {
            typed_fields: Fields::from(typed_fields),
            csv,
            padding,
            decimal_comma: self.decimal_comma,
        });
        layout.write(rows, files, Ok);
        Ok(())
    }
}

/// The format that encodes the rows of batches as CSV.
#[derive(Clone)]
struct CsvRows {
    csv: CsvFormat,
    /// The fields whose Arrow types are known before the job runs.
    typed_fields: Fields,
    /// The null fields to add to a row for which a join found no match, so that the row has the
    /// same columns as a matched row.
    padding: Arc<NullPadding>,
    decimal_comma: bool,
}

/// Appends a float without an exponent, and without decimals if it is a whole number.
fn write_float(writer: &mut CsvWriter<'_>, float: f64) {
    let shortest = float.to_compact_string();
    if shortest.contains('e') {
        writer.plain(float.to_string().as_bytes());
    } else {
        writer.plain(shortest.strip_suffix(".0").unwrap_or(&shortest).as_bytes());
    }
}

/// Appends one field. Returns `None` for a list or a map. Unlike `writer.text`, `writer.plain`
/// never escapes a field that a spreadsheet would take for a formula.
#[inline]
fn write_field(
    writer: &mut CsvWriter<'_>,
    column: &Column,
    row: usize,
    scratch: &mut String,
) -> Option<()> {
    scratch.clear();
    match column {
        _ if column.nulls().is_some_and(|nulls| nulls.is_null(row)) => writer.plain(b""),
        Column::Text(texts, _) => writer.text(texts.value(row)),
        Column::Integers(integers) => {
            writer.plain(itoa::Buffer::new().format(integers.value(row)).as_bytes())
        }
        Column::Times(micros, _) => {
            write!(scratch, "{}", Timestamp::from_micros(micros.value(row))).ok()?;
            writer.text(scratch);
        }
        _ => match column.value(row) {
            Value::Null => writer.plain(b""),
            Value::Float(bits) => write_float(writer, f64::from_bits(bits)),
            Value::Text(text, ..) => writer.text(&text),
            ref value @ Value::Number(decimal) => {
                match Number::from_value(value) {
                    Some(number) => number.write_to(scratch),
                    None => write!(scratch, "{decimal}").ok()?,
                }
                writer.plain(scratch.as_bytes());
            }
            Value::List(_) | Value::Map(_) => return None,
            other => {
                write!(scratch, "{other:?}").ok()?;
                writer.text(scratch);
            }
        },
    }
    Some(())
}

impl CsvRows {
    /// Appends rows of one batch straight from its columns. Returns `None` if the rows have nested
    /// values, if they need padding or decimal commas, or if their columns are not exactly the
    /// file's columns.
    fn write_flat(&self, batch: &RowBatch, rows: &[TableRow], bytes: &mut Vec<u8>) -> Option<()> {
        // A batch has `records` if it holds each row as a map, as for JSON input.
        if batch.records.is_some() || self.decimal_comma || !self.padding.is_empty() {
            return None;
        }
        let mut writer = self.csv.writer(bytes);
        let mut scratch = String::new();
        for row in rows {
            for (_, column) in &batch.columns {
                write_field(&mut writer, column, row.index(), &mut scratch)?;
            }
            writer.end_row();
        }
        let names: Vec<&str> = batch
            .columns
            .iter()
            .map(|(name, _)| name.as_str())
            .collect();
        self.csv.has_columns(&names).then_some(())
    }

    fn record(&self, row: &TableRow) -> Result<Record> {
        let mut row = row.batch().row(row.index());
        self.padding.apply(&mut row);
        maps_to_json(&mut row, &self.typed_fields)?;
        prepare_for_csv(&mut row, self.decimal_comma)?;
        Ok(Record {
            row,
            decimals: Decimals::Text,
        })
    }
}

impl Encode<TableRow> for CsvRows {
    const EXTENSION: &'static str = <CsvFormat as Encode<Record>>::EXTENSION;

    fn encode(&self, rows: &[TableRow], bytes: &mut Vec<u8>) -> Result<()> {
        let start = bytes.len();
        // A run is a sequence of consecutive rows that share one batch. If any run cannot be
        // written straight from its columns, all rows are encoded again as records.
        if TableRow::runs(rows).all(|run| self.write_flat(run[0].batch(), run, bytes).is_some()) {
            return Ok(());
        }
        bytes.truncate(start);
        let records: Vec<Record> = rows
            .iter()
            .map(|row| self.record(row))
            .collect::<Result<_>>()?;
        self.csv.encode(&records, bytes)
    }

    /// Formats a row that could not be written, for the sink's rejects (dead letters).
    fn show(&self, row: &TableRow) -> String {
        self.csv.show(&Record {
            row: row.batch().row(row.index()),
            decimals: Decimals::Text,
        })
    }

    fn header(&self) -> Result<Vec<u8>> {
        Encode::<Record>::header(&self.csv)
    }
}
