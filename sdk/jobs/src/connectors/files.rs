//! The types `csv`, `jsonl` and `text`, which read and write files and standard streams, and the
//! type `discard`, which writes nothing.
//!
//! `typetag` registers each `Reader` and `Writer` under the name that a `read` or `write` step
//! gives as its `type`. *Part files* are the files that a sink publishes in a folder, one after
//! another, while the job runs. `Rows::keyed` pairs each row with the key of the `combine` that
//! produced it, or with null.

use std::collections::BTreeSet;
use std::sync::Arc;

use panewise::io::{Files, MAX_RECORD_BYTES, Watch};
use panewise::prelude::*;
use panewise::source::Source;
use panewise::{Error, Result};
use serde::Deserialize;

use super::file_layout::layout_of;
use crate::context::Context;
use crate::errors::invalid_job;
use crate::expression::{Expression, NamedFields};
use crate::reading::{Input, Item};
use crate::record::{Decimals, Record, TextRow, to_json};
use crate::row_schema::RowSchema;
use crate::rows::Rows;
use crate::steps::{Reader, Writer};
use crate::value::Value;
use crate::value::row::Row;

/// The value of the `mode` option, which says how files are read.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ReadMode {
    /// The existing files are read as a bounded input.
    #[default]
    Batch,
    /// The existing files are read in order as a stream, so that triggers fire before the input
    /// ends.
    Stream,
    /// Each file that matches the path's glob pattern is read, including files that appear later.
    Watch,
    /// The same as `Watch`, for files that are complete when they appear. The last line of such a
    /// file needs no line break.
    WatchWholeFiles,
    /// A log file is read as it grows, and across rotations, as with `tail -F`.
    Follow,
    /// The same as `Watch`, but the job stops when it has read what is new since its last run.
    NewFiles,
    /// The same as `NewFiles`, for files that are complete when they appear.
    NewWholeFiles,
}

/// Reads `files` in the given mode.
pub(super) fn read_files<F, T: Item>(
    input: Input<'_>,
    files: Files<F, T>,
    mode: ReadMode,
    max_record_bytes: Option<usize>,
) -> Result<Rows>
where
    Files<F, T>: Source<Item = T>,
    Watch<F, T>: Source<Item = T>,
{
    let files = files.max_record_bytes(max_record_bytes.unwrap_or(MAX_RECORD_BYTES));
    match mode {
        ReadMode::Batch => input.read(files),
        ReadMode::Stream => input.read(files.unbounded()),
        ReadMode::Watch => input.read(files.watch()),
        ReadMode::WatchWholeFiles => input.read(files.watch().whole_files()),
        ReadMode::Follow => input.read(files.follow()),
        ReadMode::NewFiles => input.read(files.watch().until_caught_up()),
        ReadMode::NewWholeFiles => input.read(files.watch().whole_files().until_caught_up()),
    }
}

/// The byte between the fields of a CSV file.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
struct Separator(u8);

impl TryFrom<String> for Separator {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.as_bytes() {
            b"tab" | b"\\t" => Ok(Self(b'\t')),
            &[separator] => Ok(Self(separator)),
            _ => Err("a separator must be one ASCII character within quotes, or `tab`"),
        }
    }
}

/// The options for reading CSV.
#[derive(Deserialize)]
struct CsvInput {
    path: String,
    #[serde(default)]
    mode: ReadMode,
    max_record_bytes: Option<usize>,
    separator: Option<Separator>,
    /// The number of lines before the header.
    skip_lines: Option<usize>,
    /// The name of the character encoding, such as `windows-1252`.
    encoding: Option<String>,
}

#[typetag::deserialize(name = "csv")]
impl Reader for CsvInput {
    fn read(&self, input: Input<'_>) -> Result<Rows> {
        let path = input.context.pattern(&self.path);
        // The names of the fields that the job uses help the source to recognize the header.
        let mut files = Csv::<TextRow>::new(path).expecting(input.wanted());
        if let Some(Separator(separator)) = self.separator {
            files = files.separator(separator);
        }
        if let Some(lines) = self.skip_lines {
            files = files.skip_lines(lines);
        }
        if let Some(encoding) = &self.encoding {
            files = files.encoding(encoding);
        }
        // A row's origin is its file and line, for error messages.
        let files = files.with_origin(|TextRow(row), origin| row.origin = Some(origin));
        read_files(input, files, self.mode, self.max_record_bytes)
    }
}

/// The options for reading a format that has one record on each line.
#[derive(Deserialize)]
pub(super) struct LineInputOptions {
    pub(super) path: String,
    #[serde(default)]
    pub(super) mode: ReadMode,
    pub(super) max_record_bytes: Option<usize>,
}

/// The reader of JSON Lines.
#[derive(Deserialize)]
struct JsonlInput(LineInputOptions);

#[typetag::deserialize(name = "jsonl")]
impl Reader for JsonlInput {
    fn read(&self, input: Input<'_>) -> Result<Rows> {
        let Self(options) = self;
        let files = Jsonl::<Record>::new(input.context.pattern(&options.path))
            .with_origin(|record, origin| record.row.origin = Some(origin));
        read_files(input, files, options.mode, options.max_record_bytes)
    }
}

/// The reader of text. Each line becomes a row whose only field is `line`.
#[derive(Deserialize)]
struct TextInput(LineInputOptions);

#[typetag::deserialize(name = "text")]
impl Reader for TextInput {
    fn read(&self, mut input: Input<'_>) -> Result<Rows> {
        let Self(options) = self;
        let files = Text::<String>::new(input.context.pattern(&options.path));
        input.schema = RowSchema::closed(["line"]);
        read_files(input, files, options.mode, options.max_record_bytes)
    }
}

/// The options for writing CSV.
#[derive(Deserialize)]
struct CsvOutput {
    path: String,
    /// Whether `path` is a folder, into which part files are written as the job runs.
    #[serde(default)]
    parts: bool,
    #[serde(default)]
    partition_by: NamedFields<Expression>,
    #[serde(default)]
    per_window: bool,
    separator: Option<Separator>,
    /// Whether to escape text that a spreadsheet would take for a formula.
    #[serde(default)]
    for_spreadsheet: bool,
    /// Whether to write numbers with a decimal comma, as in `1234,50`. Text, which includes every
    /// unconverted field of a CSV input, keeps its spelling.
    #[serde(default)]
    decimal_comma: bool,
}

/// Converts the values of a row that CSV cannot take as they are. A list becomes one field of JSON
/// text, and a number gets a decimal comma if `decimal_comma` is set.
fn prepare_for_csv(row: &mut Row, decimal_comma: bool) -> Result<()> {
    for value in row.values_mut() {
        match value {
            Value::Map(nested) => prepare_for_csv(Arc::make_mut(nested), decimal_comma)?,
            Value::List(_) => *value = to_json(value).map_err(Error::failed)?.into(),
            Value::Number(_) | Value::Float(_) if decimal_comma => {
                *value = value.text().replace('.', ",").into();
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
        let layout = layout_of!(self);
        let mut files = Csv::new(layout.output(&self.path, &rows, context)?);
        if let Some(mut columns) = rows.schema.csv_columns() {
            columns.retain(|column| !layout.leaves_out(column));
            check_distinct_columns(&columns)?;
            files = files.expecting(columns);
        }
        if let Some(Separator(separator)) = self.separator {
            files = files.separator(separator);
        }
        if self.for_spreadsheet {
            files = files.for_spreadsheet();
        }
        let decimal_comma = self.decimal_comma;
        layout.write(rows, Decimals::Text, files, move |mut record| {
            prepare_for_csv(&mut record.row, decimal_comma)?;
            Ok(record)
        });
        Ok(())
    }
}

/// The options for writing a format that has one record on each line.
#[derive(Deserialize)]
struct LineOutputOptions {
    path: String,
    /// Whether `path` is a folder, into which part files are written as the job runs.
    #[serde(default)]
    parts: bool,
    #[serde(default)]
    partition_by: NamedFields<Expression>,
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
        layout.write(rows, Decimals::Json, Jsonl::new(path), Ok);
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
        layout.write(rows, Decimals::Json, Text::new(path), |record| {
            text_of_only_field(&record.row)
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
        rows.keyed.discard();
        Ok(())
    }
}
