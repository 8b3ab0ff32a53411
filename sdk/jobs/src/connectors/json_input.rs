//! The sources for `type: jsonl` (an object on each line) and `type: json` (one array of objects)
//! in a job file (a pipeline written in YAML).
//!
//! Each of those objects is validated and kept whole, as text. Only the fields that the job uses
//! become columns. A file is decoded in *blocks* of whole objects. A `Token` is the position of one
//! value in an object's text. Each block becomes one `RowBatch`, a group of rows that is stored by
//! column, and a `TableRow` refers to one of those rows.
//!
//! The pipeline is built several times. The first build (`FieldLookup::Skip`) opens no input, and
//! records in `Input::usage` which fields the job's steps use.

use std::collections::BTreeSet;

use arrow_array::builder::{BinaryViewBuilder, StringViewBuilder};
use compact_str::CompactString;
use panewise::io::format::{Block, Blocks, Decode, Decoded, Decoder, JsonItems};
use panewise::io::{Files, JsonArrayFormat, JsonlFormat, Locale};
use panewise::{Error, Result};
use serde::Deserialize;

use super::file_input::{LineInputOptions, ReadMode, finish_batch, read_files, text_bytes};
use crate::errors::{invalid_job, likely_misspelling};
use crate::expression::Expression;
use crate::json::{self, Token};
use crate::reading::{FieldLookup, Input, TextOptions};
use crate::record::Record;
use crate::rows::Rows;
use crate::steps::Reader;
use crate::table::{Column, RowBatch, TableRow};
use crate::value::Value;
use crate::value::row::Row;

/// The most rows that are sampled to choose the columns of a CSV or Parquet output.
const MAX_ROWS_FOR_SCHEMA: usize = 10_000;
/// The most blocks of the input that are read for those rows, which limits their memory.
const MAX_BLOCKS_FOR_SCHEMA: usize = 64;
/// The most rows whose field names are compared with the names in the job.
const MAX_ROWS_FOR_SPELLING: usize = 200;

#[derive(Deserialize)]
struct JsonlInput(LineInputOptions);

#[typetag::deserialize(name = "jsonl")]
impl Reader for JsonlInput {
    fn read(&self, input: Input<'_>) -> Result<Rows> {
        read_json::<JsonlFormat>(input, &self.0)
    }
}

#[derive(Deserialize)]
struct JsonArrayInput(LineInputOptions);

#[typetag::deserialize(name = "json")]
impl Reader for JsonArrayInput {
    fn read(&self, input: Input<'_>) -> Result<Rows> {
        read_json::<JsonArrayFormat>(input, &self.0)
    }
}

fn read_json<F: JsonItems + Decode<Record> + Default>(
    mut input: Input<'_>,
    options: &LineInputOptions,
) -> Result<Rows> {
    // `pattern` resolves the path against the job file's folder. `bytes` is the input's estimated
    // size, by which a `join` step chooses its method.
    let path = input.context.pattern(&options.path);
    input.bytes = text_bytes(&path);
    let files = Files::<F, Record>::new(path).map_format(|json| JsonColumns {
        json,
        names: input
            .usage
            .fields
            .borrow()
            .iter()
            .map(CompactString::from)
            .collect(),
        options: input.settings.text_options(),
    });
    // These two modes read only the files that exist now, as a bounded input or as a stream that
    // ends. The other modes watch for more data, so their rows cannot be inspected beforehand.
    let is_finite = matches!(options.mode, ReadMode::Batch | ReadMode::Stream);
    // `declared_fields` is set by the first build that opens the input, so this check runs once.
    if is_finite && input.lookup != FieldLookup::Skip && input.declared_fields.get().is_none() {
        check_optional_fields(
            &files,
            &input.usage.fields.borrow(),
            input.usage.optional_fields.borrow().clone(),
        )?;
    }
    // A CSV or Parquet output wants a sample of the rows, to choose its columns or their types.
    if is_finite && input.lookup != FieldLookup::Skip && input.usage.wants_sample.get() {
        let usage = input.usage;
        usage
            .sample
            .get_or_init(|| first_rows(&files, input.filters));
        #[cfg(feature = "parquet")]
        if let Some(fields) = usage
            .sample
            .get()
            .and_then(|rows| crate::table::to_arrow::fields_of_sample(rows))
        {
            input.types = crate::field_types::SourceTypes::Listed(fields);
        }
    }
    read_files(
        input,
        files,
        options.mode,
        options.max_record_bytes,
        options.old_dir.as_deref(),
    )
}

/// Returns those of the input's first rows that pass `filters`, the conditions of the `filter`
/// steps that directly follow the `read`. If a field is null in all of those rows, the other rows
/// follow with just that field, to show its type.
fn first_rows<F: Decode<TableRow>>(files: &Files<F, TableRow>, filters: &[Expression]) -> Vec<Row> {
    let passes = |row: &Row| {
        filters.iter().all(|filter| {
            matches!(
                filter.try_evaluate(row.into(), |value| value.to_bool()),
                Ok(Some(true))
            )
        })
    };
    let mut rows_read: Vec<Row> = Vec::new();
    let mut count = 0;
    let mut blocks = 0;
    // An input that cannot be read is reported when the job runs.
    _ = files.preview(|rows| {
        let wanted = rows.iter().take(MAX_ROWS_FOR_SCHEMA - count);
        count += wanted.len();
        blocks += 1;
        rows_read.extend(wanted.map(|row| row.batch().row(row.index())));
        count < MAX_ROWS_FOR_SCHEMA && blocks < MAX_BLOCKS_FOR_SCHEMA
    });
    let (mut kept, dropped): (Vec<Row>, Vec<Row>) = rows_read.into_iter().partition(passes);
    let untyped = always_null_fields(&kept);
    for row in dropped {
        let fields = row.fields.into_iter();
        let typed: Row = fields.filter(|(name, _)| untyped.contains(name)).collect();
        if !typed.fields.is_empty() {
            kept.push(typed);
        }
    }
    kept
}

/// Returns the fields that some of the rows have, but only as null.
fn always_null_fields(rows: &[Row]) -> BTreeSet<CompactString> {
    let fields = || rows.iter().flat_map(|row| &row.fields);
    let nulls = fields().filter(|(_, value)| *value == Value::Null);
    let mut names: BTreeSet<_> = nulls.map(|(name, _)| name.clone()).collect();
    for (name, value) in fields() {
        if *value != Value::Null {
            names.remove(name);
        }
    }
    names
}

/// Detects a misspelt name among the `optional` fields, which the job reads only within the
/// functions `has` or `coalesce`, where a missing field is no error. Fails if no row of the input
/// has one of the optional fields, while the first rows have a field of nearly the same name that
/// is not among the `used` fields. The input is read beyond its first rows only if those rows have
/// such a similar name.
fn check_optional_fields<F: Decode<TableRow>>(
    files: &Files<F, TableRow>,
    used: &[String],
    mut optional: Vec<String>,
) -> Result<()> {
    if optional.is_empty() {
        return Ok(());
    }
    let mut unused = BTreeSet::new();
    let mut sampled_rows = 0;
    let previewed = files.preview(|rows| {
        let Some(batch) = rows.first().map(TableRow::batch) else {
            return true;
        };
        for index in 0..batch.len.min(MAX_ROWS_FOR_SPELLING - sampled_rows) {
            unused.extend(
                batch
                    .row(index)
                    .names()
                    .filter(|name| !used.iter().any(|used| used == name))
                    .map(String::from),
            );
            sampled_rows += 1;
        }
        optional
            .retain(|name| !batch.has_field(name) && likely_misspelling(name, &unused).is_some());
        !optional.is_empty()
    });
    // An input that cannot be read is reported when the job runs. `Ok(true)` means that the whole
    // input has been read.
    let (Ok(true), Some(name), 1..) = (previewed, optional.first(), sampled_rows) else {
        return Ok(());
    };
    let meant = likely_misspelling(name, &unused).unwrap_or_default();
    Err(invalid_job(format_args!(
        "no row has a field `{name}`; did you mean `{meant}`?"
    ))
    .help(format_args!(
        "correct the name, or if both fields are meant, use `{meant}` in the job too"
    )))
}

/// The format that finds the columns `names` in the objects of the format `F`.
#[derive(Clone)]
struct JsonColumns<F> {
    json: F,
    names: Vec<CompactString>,
    /// The input's locale (its decimal separator, order of day and month, and time zone), and the
    /// texts that stand for a missing value.
    options: TextOptions,
}

impl<F: JsonItems + Decode<Record>> Decode<TableRow> for JsonColumns<F> {
    const HAS_LINES: bool = F::HAS_LINES;

    type Decoder = Self;

    fn begin(&self, blocks: &mut Blocks) -> Result<Self> {
        self.json.begin(blocks)?;
        Ok(self.clone())
    }
}

/// Returns the column of one field, given each row's object and the field's token in that object. A
/// token is empty if the object lacks the field.
fn to_column<'a>(
    fields: impl ExactSizeIterator<Item = (&'a &'a str, &'a Token)> + Clone,
    locale: Locale,
) -> Column {
    // A simple string has no escapes, so its text can be copied without parsing.
    if fields
        .clone()
        .all(|(object, token)| token.is_simple_string || &object[token.range.clone()] == "null")
    {
        let mut texts = StringViewBuilder::with_capacity(fields.len());
        for (object, token) in fields {
            texts.append_option(
                token
                    .is_simple_string
                    .then(|| &object[token.inside_quotes()]),
            );
        }
        return Column::Text(texts.finish(), locale);
    }
    let mut raw = BinaryViewBuilder::with_capacity(fields.len());
    for (object, token) in fields {
        raw.append_option(
            (!token.range.is_empty()).then(|| &object.as_bytes()[token.range.clone()]),
        );
    }
    Column::Json(raw.finish(), locale)
}

impl<F: JsonItems + Send + Sync + 'static> Decoder<TableRow> for JsonColumns<F> {
    fn decode(&self, block: &Block, decoded: &mut Decoded<TableRow>) -> Result<()> {
        let bytes = block.bytes();
        let block_text = simdutf8::basic::from_utf8(bytes).ok();
        let mut names = self.names.clone();
        // A folder named `field=value` gives that field to the rows that lack it, so those fields
        // are looked for too.
        for (name, _) in decoded.origin.partition() {
            if !names.iter().any(|other| other == name) {
                names.push(name.into());
            }
        }
        let mut records = BinaryViewBuilder::with_capacity(block.line_breaks() + 1);
        let buffer = records.append_block(bytes.to_vec().into());
        let mut objects = Vec::new();
        let mut starts = Vec::new();
        // `tokens` holds the first row's token for each of `names`, then the second row's, and so
        // on.
        let mut tokens = Vec::new();
        for item in F::items(block) {
            let first_token = tokens.len();
            tokens.resize(first_token + names.len(), Token::default());
            let object = match block_text {
                Some(text) => text.get(item.clone()),
                None => str::from_utf8(&bytes[item.clone()]).ok(),
            };
            let Some(object) = object
                .filter(|object| json::find_fields(object, &names, &mut tokens[first_token..]))
            else {
                tokens.truncate(first_token);
                // The format's own decoder says what is wrong with the record.
                match F::decode_item::<Record>(block, item) {
                    Err(bad) => decoded.bad.push(bad),
                    Ok(_) => return Err(Error::failed("two JSON parsers disagree about a record")),
                }
                continue;
            };
            records
                .try_append_view(buffer, item.start as u32, item.len() as u32)
                .map_err(Error::failed)?;
            objects.push(object);
            starts.push(item.start);
        }

        let locale = self.options.locale;
        let column_at = |position: usize| {
            to_column(
                objects
                    .iter()
                    .zip(tokens.iter().skip(position).step_by(names.len())),
                locale,
            )
        };
        // `records` holds each whole object, and `record_fields` the fields that have been found.
        let mut batch = RowBatch {
            len: objects.len(),
            records: Some(Column::Json(records.finish(), locale)),
            record_fields: names.iter().cloned().zip((0..).map(column_at)).collect(),
            ..RowBatch::default()
        };
        if !self.options.missing.is_empty() {
            batch = RowBatch::from_rows((0..batch.len).map(|index| {
                let mut row = batch.row(index);
                self.options.apply_to_row(&mut row);
                row
            }));
        }
        finish_batch(batch, block, &starts, &self.options, decoded);
        Ok(())
    }
}
