//! The columnar Parquet source.

use std::path::Path;
use std::sync::Arc;

use arrow_schema::Schema;
use panewise_sdk::Result;
use panewise_sdk::batch::RowRef;
use panewise_sdk::source::{Chunk, Position, Read, Reader, Source, SourceInfo, SplitRequest};

use super::scan::{ParquetBatch, RowGroups, Scan, SplitReader};

type Convert<B> = Arc<dyn Fn(ParquetBatch) -> Result<B> + Send + Sync>;

/// A bounded source that reads Parquet files by column. It decodes consecutive rows as a
/// [`ParquetBatch`], and the caller's `convert` function turns that into a batch of type `B`. Each
/// element is a reference to one row of such a batch.
///
/// A partition folder, which is named `field=value`, adds a column. These Parquet types are read as
/// the following Arrow types:
///
/// | Parquet | Arrow |
/// | --- | --- |
/// | Text, an enum, a `field=value` folder | `Utf8View` |
/// | Binary | `BinaryView` |
/// | JSON, a UUID | `Utf8View` and `FixedSizeBinary(16)`, with the extension names `arrow.json` and `arrow.uuid` |
/// | A timestamp | `Timestamp`, in UTC if it is adjusted to UTC or is an `INT96`, and otherwise without a zone |
/// | An interval | `FixedSizeBinary(12)`, with the extension name `parquet.interval` |
#[must_use = "pass it to `read`"]
pub struct ParquetBatches<B> {
    /// The files to read.
    scan: Scan,
    /// The names of the columns to read, or `None` for all.
    columns: Option<Vec<String>>,
    convert: Convert<B>,
}

impl<B> ParquetBatches<B> {
    /// Reads the file at `path`, the files under the folder at `path`, or the files that match a
    /// glob pattern. `convert` must keep a batch's rows and their order.
    pub fn new(
        path: impl AsRef<Path>,
        convert: impl Fn(ParquetBatch) -> Result<B> + Send + Sync + 'static,
    ) -> Self {
        Self {
            scan: Scan::new(path.as_ref()),
            columns: None,
            convert: Arc::new(convert),
        }
    }

    /// Reads only the top-level columns that have exactly these names, in the file's order. A name
    /// that a file does not have is left out of that file's batches.
    pub fn columns(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.columns = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Opens only the files for which `filter` returns true, given the fields and values of the
    /// file's `field=value` folders. A null value is `None`.
    pub fn partition_filter(
        mut self,
        filter: impl Fn(&[(String, Option<String>)]) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.scan.partition_filter = Some(Arc::new(filter));
        self
    }

    /// Returns the names of the columns that the first file holds itself, without those that its
    /// `field=value` folders add, or `None` if no file passes the partition filter.
    pub fn stored_columns(&self) -> Result<Option<Vec<String>>> {
        self.scan.stored_columns()
    }

    /// Returns the schema of the first file with all its columns, or `None` if no file passes the
    /// partition filter.
    pub fn schema(&self) -> Result<Option<Schema>> {
        self.scan.schema()
    }
}

impl<B: Send + Sync + 'static> Source for ParquetBatches<B> {
    type Item = RowRef<B>;
    type Split = RowGroups;

    fn info(&self) -> SourceInfo {
        self.scan.info()
    }

    fn fields(&self) -> Result<Option<Vec<String>>> {
        self.scan.fields()
    }

    fn splits(&self, request: SplitRequest) -> Result<Vec<RowGroups>> {
        self.scan.splits(request)
    }

    fn resume(&self, splits: &mut Vec<Position<RowGroups>>, request: SplitRequest) -> Result<()> {
        self.scan.resume(splits, request)
    }

    /// Opens a split. `rest` is the unread part of a range of one file's row groups.
    fn open(&self, rest: RowGroups) -> Result<Box<dyn Reader<RowRef<B>, RowGroups>>> {
        let names = self.columns.as_ref();
        let split = self.scan.open(rest, |schema, _| {
            let fields = schema.fields().iter();
            Ok(fields
                .map(|field| names.is_none_or(|names| names.contains(field.name())))
                .collect())
        })?;
        Ok(Box::new(BatchReader {
            split,
            convert: Arc::clone(&self.convert),
            unread: Vec::new().into_iter(),
        }))
    }

    fn summary(&self, rest: &RowGroups) -> Option<String> {
        Some(rest.summary())
    }
}

impl<B> std::fmt::Debug for ParquetBatches<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ParquetBatches")
            .field("path", &self.scan)
            .field("columns", &self.columns)
            .finish_non_exhaustive()
    }
}

/// The reader of one split, which is a range of one file's row groups.
struct BatchReader<B> {
    split: SplitReader,
    convert: Convert<B>,
    /// The rows of the last batch that have not been emitted.
    unread: std::vec::IntoIter<RowRef<B>>,
}

impl<B: Send + Sync> Reader<RowRef<B>, RowGroups> for BatchReader<B> {
    fn read(&mut self, chunk: &mut Chunk<'_, RowRef<B>>) -> Result<Read> {
        if self.unread.len() == 0 {
            let Some(batch) = self.split.next_batch()? else {
                return Ok(Read::Done);
            };
            let count = batch.data.num_rows();
            let rows = RowRef::all_of((self.convert)(batch)?, count);
            self.unread = rows.collect::<Vec<_>>().into_iter();
        }
        let room = chunk.room();
        chunk.extend(self.unread.by_ref().take(room));
        Ok(Read::More)
    }

    /// Returns the unread part of the split, for a checkpoint.
    fn rest(&self) -> RowGroups {
        self.split.rest(self.unread.len())
    }
}
