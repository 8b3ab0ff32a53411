//! Files and standard streams.

use std::collections::BTreeSet;
use std::sync::Arc;

use panewise::io::{Files, MAX_RECORD_BYTES, Parts, Watch};
use panewise::prelude::*;
use panewise::sink::Sink;
use panewise::source::Source;
use panewise::{Element, Error, Result};
use serde::Deserialize;

use crate::context::Context;
use crate::mistake::mistake;
use crate::reading::{Input, Item};
use crate::record::{Cells, Decimals, Record, json};
use crate::row::Row;
use crate::rows::Rows;
use crate::scope::Scope;
use crate::steps::{Reader, Writer};
use crate::value::Value;

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mode {
    #[default]
    Batch,
    Stream,
    Watch,
    WatchWholeFiles,
    Follow,
}

fn read<F, T: Item>(
    input: Input<'_>,
    files: Files<F, T>,
    mode: Mode,
    max_record_bytes: Option<usize>,
) -> Result<Rows>
where
    Files<F, T>: Source<Item = T>,
    Watch<F, T>: Source<Item = T>,
{
    let files = files.max_record_bytes(max_record_bytes.unwrap_or(MAX_RECORD_BYTES));
    match mode {
        Mode::Batch => input.read(files),
        Mode::Stream => input.read(files.unbounded()),
        Mode::Watch => input.read(files.watch()),
        Mode::WatchWholeFiles => input.read(files.watch().whole_files()),
        Mode::Follow => input.read(files.follow()),
    }
}

fn write<F, T: Element>(records: PCollection<T>, files: Files<F, T>, parts: bool) -> Result<()>
where
    Files<F, T>: Sink<T>,
    Parts<F, T>: Sink<T>,
{
    _ = if parts {
        records.write(files.parts())
    } else {
        records.write(files)
    };
    Ok(())
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
struct Separator(u8);

impl TryFrom<String> for Separator {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.as_bytes() {
            b"tab" | b"\\t" => Ok(Self(b'\t')),
            &[separator] => Ok(Self(separator)),
            _ => Err("a separator is one ASCII letter within quotes, or `tab`"),
        }
    }
}

#[derive(Deserialize)]
struct CsvInput {
    path: String,
    #[serde(default)]
    mode: Mode,
    max_record_bytes: Option<usize>,
    separator: Option<Separator>,
    skip_lines: Option<usize>,
    encoding: Option<String>,
}

#[typetag::deserialize(name = "csv")]
impl Reader for CsvInput {
    fn read(&self, input: Input<'_>) -> Result<Rows> {
        let files = Csv::<Cells>::new(input.context.pattern(&self.path)).expecting(input.wanted());
        let files = self
            .separator
            .into_iter()
            .fold(files, |files, Separator(separator)| {
                files.separator(separator)
            });
        let files = self.encoding.iter().fold(
            self.skip_lines.into_iter().fold(files, Csv::skip_lines),
            Csv::encoding,
        );
        read(
            input,
            files.with_origin(|cells, origin| cells.0.origin = Some(origin)),
            self.mode,
            self.max_record_bytes,
        )
    }
}

#[derive(Deserialize)]
struct Lines {
    path: String,
    #[serde(default)]
    mode: Mode,
    max_record_bytes: Option<usize>,
}

#[derive(Deserialize)]
struct JsonlInput(Lines);

#[typetag::deserialize(name = "jsonl")]
impl Reader for JsonlInput {
    fn read(&self, input: Input<'_>) -> Result<Rows> {
        let path = input.context.pattern(&self.0.path);
        let files = Jsonl::<Record>::new(path)
            .with_origin(|record, origin| record.row.origin = Some(origin));
        read(input, files, self.0.mode, self.0.max_record_bytes)
    }
}

#[derive(Deserialize)]
struct TextInput(Lines);

#[typetag::deserialize(name = "text")]
impl Reader for TextInput {
    fn read(&self, mut input: Input<'_>) -> Result<Rows> {
        let path = input.context.pattern(&self.0.path);
        input.scope = Scope::closed(["line"]);
        read(
            input,
            Text::<String>::new(path),
            self.0.mode,
            self.0.max_record_bytes,
        )
    }
}

#[derive(Deserialize)]
struct CsvOutput {
    path: String,
    #[serde(default)]
    parts: bool,
    separator: Option<Separator>,
    #[serde(default)]
    for_spreadsheet: bool,
    #[serde(default)]
    decimal_comma: bool,
}

/// A list is one field, of JSON.
fn fit_for_csv(value: &mut Value, decimal_comma: bool) -> Result<()> {
    match value {
        Value::Map(row) => Arc::make_mut(row)
            .values_mut()
            .try_for_each(|value| fit_for_csv(value, decimal_comma))?,
        Value::List(_) => *value = json(value).map_err(Error::failed)?.into(),
        Value::Number(_) | Value::Float(_) if decimal_comma => {
            *value = value.text().replace('.', ",").into()
        }
        _ => {}
    }
    Ok(())
}

#[typetag::deserialize(name = "csv")]
impl Writer for CsvOutput {
    fn write(&self, rows: Rows, context: &Context<'_>) -> Result<()> {
        let path = context.output(&self.path, self.parts);
        let (mut files, decimal_comma) = (Csv::new(path), self.decimal_comma);
        if let Some(names) = rows.scope.columns() {
            let mut seen = BTreeSet::new();
            if let Some(name) = names.iter().find(|name| !seen.insert(*name)) {
                return Err(mistake(format_args!("it would have two columns `{name}`"))
                    .help("rename one with `select`"));
            }
            files = files.expecting(names);
        }
        if let Some(Separator(separator)) = self.separator {
            files = files.separator(separator);
        }
        let padding = rows.scope.padding();
        let records = rows.keyed.try_map(move |(_, mut row)| {
            padding.apply(&mut row);
            row.values_mut()
                .try_for_each(|value| fit_for_csv(value, decimal_comma))?;
            Ok::<_, Error>(Record {
                row,
                decimals: Decimals::Text,
            })
        });
        write(
            records,
            if self.for_spreadsheet {
                files.for_spreadsheet()
            } else {
                files
            },
            self.parts,
        )
    }
}

#[derive(Deserialize)]
struct Output {
    path: String,
    #[serde(default)]
    parts: bool,
}

#[derive(Deserialize)]
struct JsonlOutput(Output);

#[typetag::deserialize(name = "jsonl")]
impl Writer for JsonlOutput {
    fn write(&self, rows: Rows, context: &Context<'_>) -> Result<()> {
        let path = context.output(&self.0.path, self.0.parts);
        write(
            rows.into_records(Decimals::Json),
            Jsonl::new(path),
            self.0.parts,
        )
    }
}

/// The text of a row's only field.
pub(super) fn only_field(row: &Row) -> Result<String> {
    match &row.fields[..] {
        [(_, value)] => Ok(value.text().into()),
        fields => Err(mistake(format_args!(
            "text is written from rows of one field, and this has {}",
            fields.len()
        ))
        .help("put `select` before it")),
    }
}

#[derive(Deserialize)]
struct TextOutput(Output);

#[typetag::deserialize(name = "text")]
impl Writer for TextOutput {
    fn write(&self, rows: Rows, context: &Context<'_>) -> Result<()> {
        let path = context.output(&self.0.path, self.0.parts);
        write(
            rows.keyed.try_map(|(_, row)| only_field(&row)),
            Text::new(path),
            self.0.parts,
        )
    }
}

#[derive(Deserialize)]
struct Discard {}

#[typetag::deserialize(name = "discard")]
impl Writer for Discard {
    fn write(&self, rows: Rows, _: &Context<'_>) -> Result<()> {
        rows.keyed.discard();
        Ok(())
    }
}

#[cfg(feature = "parquet")]
mod parquet {
    use panewise::io::LocalMeaning;
    use panewise::io::parquet::{ParquetSink, ParquetSource};

    use super::*;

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

    #[derive(Deserialize)]
    struct ParquetOutput {
        path: String,
        #[serde(default)]
        parts: bool,
        schema: String,
    }

    #[typetag::deserialize(name = "parquet")]
    impl Writer for ParquetOutput {
        fn write(&self, rows: Rows, context: &Context<'_>) -> Result<()> {
            let path = context.output(&self.path, self.parts);
            let files = ParquetSink::new(path).schema(&self.schema);
            let typed = files.typed_columns();
            let records = rows.into_records(Decimals::Float).try_map(move |record| {
                for (path, is_time) in &typed {
                    check_meaning(&record.row, path, *is_time)?;
                }
                Ok::<_, Error>(record)
            });
            write(records, files, self.parts)
        }
    }

    /// Fails if a typed column would misread the text at the end of a path.
    fn check_meaning(row: &Row, path: &[String], is_time: bool) -> Result<()> {
        let Some((name, rest)) = path.split_first() else {
            return Ok(());
        };
        let Some(value) = row.get(name) else {
            return Ok(());
        };
        if let Value::Map(inner) = value {
            return check_meaning(inner, rest, is_time);
        }
        match value.local_meaning() {
            Some(meaning) if is_time || meaning != LocalMeaning::Zone => {
                let (cause, remedy) = meaning.cause_and_remedy();
                Err(Error::refused(
                    "value_would_change",
                    format_args!("{} in `{name}` {cause}", value.quoted()),
                )
                .help(remedy))
            }
            _ => Ok(()),
        }
    }
}
