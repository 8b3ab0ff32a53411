//! The source for `type: text` in a job file (a pipeline written in YAML). Each line becomes a row
//! with the field `line`.
//!
//! A file is decoded in *blocks* of whole lines. Each block becomes one `RowBatch`, a group of rows
//! that is stored by column, and a `TableRow` refers to one of those rows. `TextOptions` holds the
//! input's locale (its decimal separator, order of day and month, and time zone) and the texts that
//! stand for a missing value.

use arrow_array::builder::StringViewBuilder;
use panewise::Result;
use panewise::io::Text;
use panewise::io::format::{BadRecord, Block, Blocks, Decode, Decoded, Decoder};
use serde::Deserialize;

use super::file_input::{LineInputOptions, finish_batch, read_files};
use crate::field_types::SourceTypes;
use crate::reading::{FieldLookup, Input, TextOptions};
use crate::rows::Rows;
use crate::steps::Reader;
use crate::table::{Column, RowBatch, TableRow};

const LINE_FIELD: &str = "line";

#[derive(Deserialize)]
struct TextInput(LineInputOptions);

#[typetag::deserialize(name = "text")]
impl Reader for TextInput {
    fn read(&self, mut input: Input<'_>) -> Result<Rows> {
        let Self(options) = self;
        let lines = Lines(input.settings.text_options());
        let files = Text::<String>::new(input.context.pattern(&options.path)).map_format(|_| lines);
        input.types = SourceTypes::Text;
        // The pipeline is built several times, and the first build (`FieldLookup::Skip`) opens no
        // input. Later builds declare the source's fields, against which the job's steps are
        // checked.
        if input.lookup != FieldLookup::Skip {
            // A folder named `field=value` adds a field to the rows of its files. Only the folders
            // of files that exist already are known here.
            let folders = files.partition_names().unwrap_or_default();
            _ = input
                .declared_fields
                .set(Some([vec![LINE_FIELD.into()], folders].concat()));
        }
        read_files(
            input,
            files,
            options.mode,
            options.max_record_bytes,
            options.old_dir.as_deref(),
        )
    }
}

/// The format that decodes lines to a column.
#[derive(Clone)]
struct Lines(TextOptions);

impl Decode<TableRow> for Lines {
    type Decoder = Self;

    fn begin(&self, _: &mut Blocks) -> Result<Self> {
        Ok(self.clone())
    }
}

impl Decoder<TableRow> for Lines {
    fn decode(&self, block: &Block, decoded: &mut Decoded<TableRow>) -> Result<()> {
        let Self(options) = self;
        let mut texts = StringViewBuilder::with_capacity(block.line_breaks() + 1);
        // The offset of each line in the block, from which `finish_batch` finds the line's number.
        let mut starts = Vec::new();
        for line in block.lines() {
            match simdutf8::basic::from_utf8(&block.bytes()[line.clone()])
                .or_else(|_| str::from_utf8(&block.bytes()[line.clone()]))
            {
                Ok(text) => {
                    texts.append_value(text);
                    starts.push(line.start);
                }
                Err(error) => decoded.bad.push(BadRecord::not_utf8(line, error)),
            }
        }
        let len = starts.len();
        let column = options.missing_to_null(Column::Text(texts.finish(), options.locale), len);
        let batch = RowBatch {
            len,
            columns: vec![(LINE_FIELD.into(), column)],
            ..RowBatch::default()
        };
        finish_batch(batch, block, &starts, options, decoded);
        Ok(())
    }
}
