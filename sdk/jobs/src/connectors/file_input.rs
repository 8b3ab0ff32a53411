//! The code that the file sources of a job file (a pipeline written in YAML) share.
//!
//! A file is decoded in *blocks* of whole records, and each block becomes one *batch*: a
//! `RowBatch`, which is a group of rows that is stored by column. A `TableRow` refers to one row of
//! a batch. A *partition folder* is a folder named `field=value`, as in Hive, which gives that
//! field to each row of the files in it.

use std::path::Path;

use panewise::Result;
use panewise::io::format::{Block, Decode, Decoded};
use panewise::io::{Files, MAX_RECORD_BYTES, Watch};
use panewise::source::Source;
use serde::Deserialize;

use crate::errors::invalid_job;
use crate::reading::{FieldLookup, Input, TextOptions};
use crate::rows::Rows;
use crate::table::{Column, Origins, RowBatch, TableRow};
use crate::value::row::RowOrigin;

/// The estimated ratio of the size of a compressed file's content, as text, to the file's size.
const COMPRESSION_RATIO: u64 = 10;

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
    /// The same as `Follow`, but the job stops when it has read what is new since its last run.
    NewLines,
}

/// The options for reading a format that has one record on each line.
#[derive(Deserialize)]
pub(super) struct LineInputOptions {
    pub(super) path: String,
    #[serde(default)]
    pub(super) mode: ReadMode,
    pub(super) max_record_bytes: Option<usize>,
    /// The folder to which rotation moves a log.
    pub(super) old_dir: Option<String>,
}

/// The byte between the fields of a CSV file.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Separator(pub(super) u8);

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

/// Returns an estimate of the total size, as uncompressed text, of the local files that a glob
/// pattern matches.
pub(super) fn text_bytes(pattern: &Path) -> Option<u64> {
    let mut total = None;
    for path in glob::glob(pattern.to_str()?).ok()? {
        let path = path.ok()?;
        let file = path.metadata().ok().filter(|file| file.is_file())?;
        let is_text = path.extension().is_some_and(|extension| {
            ["csv", "tsv", "txt", "json", "jsonl"]
                .iter()
                .any(|text| extension == *text)
        });
        *total.get_or_insert(0) += file.len() * if is_text { 1 } else { COMPRESSION_RATIO };
    }
    total
}

/// Returns the names of those columns of the input's first batch that are stored in the file, as
/// opposed to the constant columns that partition folders add. Returns `None` if the input has no
/// partition folders or no rows.
fn own_columns<F: Decode<TableRow>>(files: &Files<F, TableRow>) -> Option<Vec<String>> {
    files
        .partition_names()
        .ok()
        .filter(|names| !names.is_empty())?;
    let mut names = None;
    // An input that cannot be read is reported when the job runs.
    _ = files.preview(|rows| {
        names = rows.first().map(|row| {
            let columns = row
                .batch()
                .columns
                .iter()
                .filter(|(_, column)| !matches!(column, Column::Constant(_)));
            columns.map(|(name, _)| name.to_string()).collect()
        });
        names.is_none()
    });
    names
}

/// Reads `files` in the given mode.
pub(super) fn read_files<F: Decode<TableRow>>(
    input: Input<'_>,
    files: Files<F, TableRow>,
    mode: ReadMode,
    max_record_bytes: Option<usize>,
    old_dir: Option<&str>,
) -> Result<Rows>
where
    Files<F, TableRow>: Source<Item = TableRow>,
    Watch<F, TableRow>: Source<Item = TableRow>,
{
    // `partition_filter` skips the folders whose rows the job's `filter` steps would all remove.
    let files = files
        .max_record_bytes(max_record_bytes.unwrap_or(MAX_RECORD_BYTES))
        .with_partition_fields()
        .partition_filter(input.partition_filter());
    // The pipeline is built several times, and the first build (`FieldLookup::Skip`) opens no
    // input. Later builds look up which fields the files store. A stored field overrides a folder's
    // field of the same name, so such a folder must not be skipped.
    if input.lookup != FieldLookup::Skip {
        input.pruning.find_own_fields(|| own_columns(&files));
    }
    let mut watch = match mode {
        ReadMode::Batch | ReadMode::Stream if old_dir.is_some() => {
            return Err(invalid_job(
                "`old_dir` applies only to files that are followed or watched",
            )
            .help("give a `mode` such as `follow`, or leave out `old_dir`"));
        }
        ReadMode::Batch => return input.read_table(files),
        ReadMode::Stream => return input.read_table(files.unbounded()),
        ReadMode::Watch => files.watch(),
        ReadMode::WatchWholeFiles => files.watch().whole_files(),
        ReadMode::Follow => files.follow(),
        ReadMode::NewLines => files.follow().until_caught_up(),
        ReadMode::NewFiles => files.watch().until_caught_up(),
        ReadMode::NewWholeFiles => files.watch().whole_files().until_caught_up(),
    };
    if let Some(folder) = old_dir {
        watch = watch.old_dir(folder);
    }
    input.read_table(watch)
}

/// Completes the batch of a block with the file and line of each row, and with the fields of the
/// file's partition folders, and adds its rows to `decoded`. `starts` holds the offset of each row
/// in the block. `options` says how to interpret the text in a folder's name.
pub(super) fn finish_batch(
    mut batch: RowBatch,
    block: &Block,
    starts: &[usize],
    options: &TextOptions,
    decoded: &mut Decoded<TableRow>,
) {
    for (name, text) in decoded.origin.partition() {
        let folder_value = options.folder_value(text.as_deref());
        // A field in the file overrides a partition folder's field of the same name.
        if !batch.has_field(name) {
            batch.set(name, Column::Constant(folder_value));
        } else if batch.records.is_some() {
            // The batch holds each row as a map, so only some of the rows may have the field.
            let values =
                (0..batch.len).map(|row| batch.get(row, name).unwrap_or(folder_value.clone()));
            batch.set(name, Column::from_values(values.collect()));
        }
    }
    let bytes = block.bytes();
    let is_row_per_line = starts.len() == block.line_breaks()
        && starts
            .iter()
            .skip(1)
            .all(|&start| bytes[start - 1] == b'\n')
        && bytes.ends_with(b"\n");
    // The number of lines from the start of the block to each row, which is needed only if the rows
    // are not simply one on each line.
    let offsets = (!is_row_per_line).then(|| {
        let mut counted_to = 0;
        let mut lines = 0;
        let lines_before = |&start: &usize| {
            lines += memchr::memchr_iter(b'\n', &bytes[counted_to..start]).count() as u32;
            counted_to = start;
            lines
        };
        starts.iter().map(lines_before).collect::<Vec<_>>().into()
    });
    batch.origins = Some(Origins {
        first: RowOrigin::Line(decoded.origin.clone()),
        offsets,
    });
    decoded.extend(batch.into_rows());
}
