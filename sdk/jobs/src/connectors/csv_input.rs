//! The source for `type: csv` in a job file (a pipeline written in YAML). The source copies only
//! the columns that the job uses.
//!
//! A file is decoded in *blocks* of whole records, and each block becomes one `RowBatch`, a group
//! of rows that is stored by column. A `TableRow` refers to one row of such a batch. The underlying
//! CSV format is generic over its record type, and is given `Record`, a row as a map, although no
//! `Record` is ever built.

use arrow_array::builder::StringViewBuilder;
use panewise::Result;
use panewise::io::format::{Block, Blocks, CsvDecoder, Decode, Decoded, Decoder, Encoding};
use panewise::io::{Csv, CsvFormat};
use serde::Deserialize;

use super::file_input::{ReadMode, Separator, finish_batch, read_files, text_bytes};
use crate::errors::invalid_job;
use crate::field_types::SourceTypes;
use crate::reading::{Input, TextOptions};
use crate::record::Record;
use crate::rows::Rows;
use crate::steps::Reader;
use crate::table::{Column, RowBatch, TableRow};

/// The value of the `quote` option.
#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Quote {
    /// A field may be within double quotes.
    #[default]
    Double,
    /// A quote is an ordinary character.
    None,
}

/// The options for reading CSV.
#[derive(Deserialize)]
struct CsvInput {
    path: String,
    /// Whether the existing files are read once, or the path is watched for more data.
    #[serde(default)]
    mode: ReadMode,
    max_record_bytes: Option<usize>,
    /// The folder to which rotation moves a log.
    old_dir: Option<String>,
    separator: Option<Separator>,
    /// The number of lines before the header.
    skip_lines: Option<usize>,
    /// The name of the character encoding, such as `windows-1252`.
    encoding: Option<String>,
    #[serde(default)]
    quote: Quote,
    /// Whether the file has a header. Without one, the columns are named `column_1` and so on.
    header: Option<bool>,
    /// The names of the columns of a file that has no header.
    columns: Option<Vec<String>>,
}

#[typetag::deserialize(name = "csv")]
impl Reader for CsvInput {
    fn read(&self, mut input: Input<'_>) -> Result<Rows> {
        // `pattern` resolves the path against the job file's folder. `bytes` is the input's
        // estimated size, by which a `join` step chooses its method.
        let path = input.context.pattern(&self.path);
        input.bytes = text_bytes(&path);
        input.types = SourceTypes::Text;
        // The names of the fields that the job uses help the source to recognize the header.
        let mut files = Csv::<Record>::new(path).expecting(input.wanted());
        if let Some(Separator(separator)) = self.separator {
            files = files.separator(separator);
        }
        if let Some(lines) = self.skip_lines {
            files = files.skip_lines(lines);
        }
        if let Some(encoding) = &self.encoding {
            files = files.encoding(encoding);
        }
        if self.quote == Quote::None {
            files = files.without_quotes();
        }
        if let Some(has_header) = self.header {
            files = files.has_header(has_header);
        }
        if let Some(names) = &self.columns {
            if self.header == Some(true) {
                return Err(invalid_job("`columns` is for a file without a header")
                    .help("to replace a header, skip it with `skip_lines: 1`"));
            }
            if let Some((_, name)) = names
                .iter()
                .enumerate()
                .find(|&(at, name)| names[..at].contains(name))
            {
                return Err(invalid_job(format_args!("`columns` has `{name}` twice"))
                    .help("rename one of the two"));
            }
            files = files.columns(names);
        }
        let files = files.map_format(|csv| CsvColumns {
            csv,
            used: input.only_wanted().unwrap_or_default(),
            columns_to_read: input.columns_to_read(),
            options: input.settings.text_options(),
        });
        read_files(
            input,
            files,
            self.mode,
            self.max_record_bytes,
            self.old_dir.as_deref(),
        )
    }
}

/// The format that decodes CSV to columns.
#[derive(Clone)]
struct CsvColumns {
    csv: CsvFormat,
    /// The fields that the job's steps name, or none if some step uses whole rows.
    used: Vec<String>,
    /// The columns to read, or `None` for all of them.
    columns_to_read: Option<Vec<String>>,
    /// The input's locale (its decimal separator, order of day and month, and time zone), and the
    /// texts that stand for a missing value.
    options: TextOptions,
}

/// The decoder for one file.
struct ColumnDecoder {
    csv: CsvDecoder,
    /// The positions of the columns to read.
    positions: Vec<usize>,
    reads_all_columns: bool,
    options: TextOptions,
}

impl Decode<TableRow> for CsvColumns {
    // A quoted field can contain a line break, so a file cannot be cut at every line break.
    const MULTILINE: bool = true;

    type Decoder = ColumnDecoder;

    fn encoding(&self) -> Result<Option<&'static Encoding>> {
        Decode::<Record>::encoding(&self.csv)
    }

    fn begin(&self, blocks: &mut Blocks) -> Result<ColumnDecoder> {
        let csv = Decode::<Record>::begin(&self.csv, blocks)?;
        let names = csv.names();
        // If the file lacks a field that the job uses, every column is read, so that the error for
        // that field can list them.
        let has_used_fields = self.used.iter().all(|name| names.contains(name));
        let wanted = self.columns_to_read.as_ref().filter(|_| has_used_fields);
        let positions = (0..names.len())
            .filter(|&position| wanted.is_none_or(|wanted| wanted.contains(&names[position])));
        Ok(ColumnDecoder {
            positions: positions.collect(),
            reads_all_columns: self.columns_to_read.is_none(),
            csv,
            options: self.options.clone(),
        })
    }
}

impl Decoder<TableRow> for ColumnDecoder {
    fn decode(&self, block: &Block, decoded: &mut Decoded<TableRow>) -> Result<()> {
        // Each row has a separator or a line break for each of its columns.
        let capacity =
            (block.line_breaks() + 1).min(block.bytes().len() / self.csv.names().len().max(1) + 1);
        let mut builders: Vec<_> = self
            .positions
            .iter()
            .map(|_| StringViewBuilder::with_capacity(capacity))
            .collect();
        // The offset of each row in the block, from which `finish_batch` finds the row's line. Rows
        // that cannot be parsed go to `decoded.bad` instead.
        let mut starts = Vec::with_capacity(capacity);
        self.csv
            .for_each_row(block, self.reads_all_columns, &mut decoded.bad, |row| {
                starts.push(row.start);
                for (builder, &position) in builders.iter_mut().zip(&self.positions) {
                    builder.append_value(row.field(position));
                }
            })?;
        let len = starts.len();
        let columns = builders
            .iter_mut()
            .zip(&self.positions)
            .map(|(builder, &position)| {
                let column = Column::Text(builder.finish(), self.options.locale);
                (
                    self.csv.names()[position].as_str().into(),
                    self.options.missing_to_null(column, len),
                )
            });
        let batch = RowBatch {
            len,
            columns: columns.collect(),
            ..RowBatch::default()
        };
        finish_batch(batch, block, &starts, &self.options, decoded);
        Ok(())
    }

    fn fields(&self) -> Option<Vec<String>> {
        Decoder::<Record>::fields(&self.csv)
    }
}
