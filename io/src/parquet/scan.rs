//! What the Parquet sources share: dividing files into splits, and reading a split as Arrow record
//! batches. A *split*, which is the part of the input that one reader reads, is a range of one
//! file's row groups.
//!
//! A *partition folder* is named `field=value`, and adds a text column to the rows of the files
//! under it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, RecordBatchOptions, StringViewArray, new_null_array};
use arrow_schema::{ArrowError, DataType, Field, Schema, SchemaRef};
use panewise_sdk::source::{Position, SourceInfo, SplitRequest};
use panewise_sdk::{Error, Result};
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use serde::{Deserialize, Serialize};

use super::file::{Fingerprint, ParquetFile, damaged, decode};
use super::listing::{self, Partition};

/// Consecutive rows of one Parquet file.
#[derive(Clone, Debug)]
pub struct ParquetBatch {
    /// The rows. The file's columns come first, and then those of its `field=value` folders.
    pub data: RecordBatch,
    /// The path of the file.
    pub path: Arc<Path>,
    /// The number of rows of the file that come before the batch.
    pub first_row: u64,
}

/// The unread part of a range of row groups. Checkpoints store this.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(unreachable_pub)]
pub struct RowGroups {
    path: PathBuf,
    /// The file's size and a checksum of its last bytes, to detect that the file has changed.
    stamp: Fingerprint,
    /// The indexes of the row groups that have not been read to their end.
    groups: Range<usize>,
    /// How many rows of the first row group in `groups` have been read.
    given: u64,
}

impl RowGroups {
    pub(super) fn summary(&self) -> String {
        format!(
            "{}, row group {}, row {}",
            self.path.display(),
            self.groups.start,
            self.given
        )
    }
}

/// A test of a file's `field=value` folders.
pub(super) type PartitionFilter = Arc<dyn Fn(&[Partition]) -> bool + Send + Sync>;

/// The files that a source reads.
#[derive(Clone)]
pub(super) struct Scan {
    /// A file, a folder or a glob pattern.
    pub(super) path: PathBuf,
    pub(super) partition_filter: Option<PartitionFilter>,
}

impl Scan {
    pub(super) fn new(path: &Path) -> Self {
        Self {
            path: path.into(),
            partition_filter: None,
        }
    }

    pub(super) fn info(&self) -> SourceInfo {
        let mut info = SourceInfo::bounded();
        // `target` is the name by which a checkpoint tells this source from the job's other
        // sources.
        info.target = Some(self.path.display().to_string());
        // This function lets validation check that no sink writes files that this source reads.
        info.would_read = Some(listing::would_read);
        info
    }

    fn passes_filter(&self, file: &Path) -> bool {
        let filter = self.partition_filter.as_ref();
        filter.is_none_or(|filter| filter(&listing::partitions(&self.path, file)))
    }

    fn files(&self) -> Result<Vec<PathBuf>> {
        let mut files = listing::files(&self.path)?;
        files.retain(|file| self.passes_filter(file));
        Ok(files)
    }

    /// Returns all the columns of the first file, or `None` if the filter passes no file.
    pub(super) fn schema(&self) -> Result<Option<Schema>> {
        let Some(path) = self.files()?.into_iter().next() else {
            return Ok(None);
        };
        let file = ParquetFile::open(&path)?;
        Ok(Some(self.columns(&path, &file).0))
    }

    /// Returns the names of the columns that the first file holds itself.
    pub(super) fn stored_columns(&self) -> Result<Option<Vec<String>>> {
        let Some(path) = self.files()?.into_iter().next() else {
            return Ok(None);
        };
        let file = ParquetFile::open(&path)?;
        Ok(Some(
            file.schema()
                .fields()
                .iter()
                .map(|field| field.name().clone())
                .collect(),
        ))
    }

    /// Returns the column names of the first file.
    pub(super) fn fields(&self) -> Result<Option<Vec<String>>> {
        Ok(self.schema()?.map(|schema| {
            let fields = schema.fields().iter();
            fields.map(|field| field.name().clone()).collect()
        }))
    }

    /// Returns a schema of the file's columns followed by its partition folders' columns, and the
    /// value of each partition column.
    fn columns(&self, path: &Path, file: &ParquetFile) -> (Schema, Vec<Option<String>>) {
        let mut fields = file.schema().fields().to_vec();
        let mut values = Vec::new();
        for (name, value) in listing::partitions(&self.path, path) {
            if file.schema().column_with_name(&name).is_none() {
                fields.push(Arc::new(Field::new(name, DataType::Utf8View, true)));
                values.push(value);
            }
        }
        (Schema::new(fields), values)
    }

    pub(super) fn splits(&self, request: SplitRequest) -> Result<Vec<RowGroups>> {
        let mut splits = Vec::new();
        for path in self.files()? {
            let file = ParquetFile::open(&path)?;
            let count = file.group_sizes().len();
            // Splits that are read one after another gain nothing from cutting a file.
            let parts = if request.ordered {
                1
            } else {
                request.parallelism.min(count).max(1)
            };
            let groups = (0..parts).map(|part| count * part / parts..count * (part + 1) / parts);
            splits.extend(groups.map(|groups| RowGroups {
                path: path.clone(),
                stamp: file.fingerprint,
                groups,
                given: 0,
            }));
        }
        Ok(splits)
    }

    /// Fails unless the path names the same, unchanged files as when the checkpoint was taken. The
    /// splits of files that the partition filter now leaves out are marked as done. A checkpoint of
    /// Panewise 0.1.0 may list files that are now ignored because a name starts with `_` or `.`.
    /// Those files are still read.
    pub(super) fn resume(
        &self,
        splits: &mut [Position<RowGroups>],
        request: SplitRequest,
    ) -> Result<()> {
        let file_of = |split: &RowGroups| (split.path.clone(), split.stamp);
        let current: BTreeSet<_> = self.splits(request)?.iter().map(file_of).collect();
        let mut stored = BTreeSet::new();
        for split in splits {
            // `rest` is the unread part of the split, as the checkpoint stored it.
            let path = &split.rest.path;
            if !self.passes_filter(path) {
                split.is_done = true;
            } else if !listing::is_ignored(&self.path, path) {
                stored.insert(file_of(&split.rest));
            }
        }
        match current.symmetric_difference(&stored).next() {
            Some((path, _)) => Err(changed(path)),
            None => Ok(()),
        }
    }

    /// Opens a split. `select` is given the schema, including the partition folders' columns, and
    /// the number of leading columns that are in the file itself, and returns whether to read each
    /// column.
    pub(super) fn open(
        &self,
        rest: RowGroups,
        select: impl FnOnce(&Schema, usize) -> Result<Vec<bool>>,
    ) -> Result<SplitReader> {
        let file = ParquetFile::open(&rest.path)?;
        if file.fingerprint != rest.stamp {
            return Err(changed(&rest.path));
        }
        let (schema, partition_values) = self.columns(&rest.path, &file);
        let file_column_count = file.schema().fields().len();
        let is_selected = select(&schema, file_column_count)
            .map_err(|error| error.context(rest.path.display()))?;
        let mut fields = Vec::new();
        let mut file_columns = Vec::new();
        let mut partitions = Vec::new();
        for index in (0..is_selected.len()).filter(|&index| is_selected[index]) {
            fields.push(Arc::clone(&schema.fields()[index]));
            match index.checked_sub(file_column_count) {
                Some(partition) => partitions.push(partition_values[partition].clone()),
                None => file_columns.push(index),
            }
        }
        let group_sizes = file.group_sizes();
        Ok(SplitReader {
            path: rest.path.as_path().into(),
            schema: Arc::new(Schema::new(fields)),
            group_start: group_sizes.iter().take(rest.groups.start).sum(),
            group_sizes,
            file,
            file_columns,
            partitions,
            decoder: None,
            decoded: rest,
        })
    }
}

impl std::fmt::Debug for Scan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.fmt(f)
    }
}

/// Returns the validation error for a file that has changed since the splits were made.
fn changed(path: &Path) -> Error {
    Error::refused(
        "input_changed",
        format_args!("{} has changed since the job began", path.display()),
    )
    .help("put the input back as it was, or start again with a new --checkpoint-dir")
}

/// Decodes one split, a batch at a time.
pub(super) struct SplitReader {
    path: Arc<Path>,
    file: ParquetFile,
    /// The schema of the batches.
    schema: SchemaRef,
    /// The indexes of the file's columns that are read.
    file_columns: Vec<usize>,
    /// The values of the partition folders' columns that are read.
    partitions: Vec<Option<String>>,
    group_sizes: Vec<u64>,
    /// The number of rows of the file before the current row group.
    group_start: u64,
    /// The decoder of the current row group, once it is needed.
    decoder: Option<ParquetRecordBatchReader>,
    /// The position after the last batch. It moves to the next row group only when the next batch
    /// is requested, so that the method [`Self::rest`] can step back over the rows of the last
    /// batch that the source has not emitted yet.
    decoded: RowGroups,
}

impl SplitReader {
    /// Returns the next batch, which is not empty, or `None` at the end of the split.
    pub(super) fn next_batch(&mut self) -> Result<Option<ParquetBatch>> {
        let RowGroups { groups, given, .. } = &mut self.decoded;
        loop {
            match self.group_sizes.get(groups.start) {
                Some(&size) if groups.start < groups.end && *given < size => break,
                Some(&size) if groups.start < groups.end => self.group_start += size,
                _ => return Ok(None),
            }
            groups.start += 1;
            *given = 0;
            self.decoder = None;
        }
        let decoder = match &mut self.decoder {
            Some(decoder) => decoder,
            unopened => unopened.insert(decode(&self.path, || {
                self.file
                    .read_group(groups.start, &self.file_columns, *given)
            })?),
        };
        // `decode` turns an error or a panic of the `parquet` crate into an error that names the
        // file.
        let batch = decode(&self.path, || decoder.next().transpose())?;
        let unread = self.group_sizes[groups.start] - *given;
        let Some(batch) = batch.filter(|batch| (1..=unread).contains(&(batch.num_rows() as u64)))
        else {
            let cause = "a column does not have as many rows as its row group";
            return Err(damaged(&self.path, cause));
        };
        let first_row = self.group_start + *given;
        *given += batch.num_rows() as u64;
        Ok(Some(ParquetBatch {
            data: decode(&self.path, || self.with_partitions(batch))?,
            path: Arc::clone(&self.path),
            first_row,
        }))
    }

    fn with_partitions(&self, batch: RecordBatch) -> Result<RecordBatch, ArrowError> {
        let (_, mut columns, rows) = batch.into_parts();
        columns.extend(self.partitions.iter().map(|value| match value {
            Some(text) => repeated_text(text, rows),
            None => new_null_array(&DataType::Utf8View, rows),
        }));
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        RecordBatch::try_new_with_options(Arc::clone(&self.schema), columns, &options)
    }

    /// Returns the rest of the split, which starts with the last `unread` rows of the last batch.
    pub(super) fn rest(&self, unread: usize) -> RowGroups {
        RowGroups {
            given: self.decoded.given - unread as u64,
            ..self.decoded.clone()
        }
    }
}

/// Returns a column that has the same text in each row, and stores the text once.
fn repeated_text(text: &str, rows: usize) -> ArrayRef {
    let (views, buffers, _) = StringViewArray::from_iter_values([text]).into_parts();
    Arc::new(StringViewArray::new(
        vec![views[0]; rows].into(),
        buffers,
        None,
    ))
}
