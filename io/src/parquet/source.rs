//! The Parquet source for serde types.

use std::marker::PhantomData;
use std::path::Path;

use panewise_sdk::source::{
    Chunk, Position, Read, Reader, Reject, Source, SourceInfo, SplitRequest,
};
use panewise_sdk::{Element, Error, Result};
use serde::de::DeserializeOwned;

use super::arrow::{RowDecoder, RowError, columns_read_by};
use super::scan::{ParquetBatch, RowGroups, Scan, SplitReader};
use crate::fields::RequestedFields;

/// A bounded source of the rows of Parquet files. A struct's fields are found by name, in any
/// letter case, and other columns are not read. A partition folder, which is named `field=value`,
/// adds a column too, unless `T` is a tuple.
#[derive(Debug)]
#[must_use = "pass it to `read`"]
pub struct ParquetSource<T> {
    /// The files to read.
    scan: Scan,
    rows: PhantomData<fn() -> T>,
}

impl<T> ParquetSource<T> {
    /// Reads the file at `path`, the files under the folder at `path`, or the files that match a
    /// glob pattern such as `sales/**/*.parquet`. Names that start with `_` or `.` are ignored.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self {
            scan: Scan::new(path.as_ref()),
            rows: PhantomData,
        }
    }
}

impl<T: Element + DeserializeOwned> Source for ParquetSource<T> {
    type Item = T;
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
    fn open(&self, rest: RowGroups) -> Result<Box<dyn Reader<T, RowGroups>>> {
        let split = self.scan.open(rest, |schema, file_column_count| {
            let mut is_read = columns_read_by::<T>(schema)?;
            // A tuple takes columns by position, and does not get those of the partition folders,
            // which follow the file's own.
            if matches!(RequestedFields::by::<T>(), RequestedFields::Positions) {
                is_read[file_column_count..].fill(false);
            }
            Ok(is_read)
        })?;
        Ok(Box::new(RowReader {
            split,
            batch: None,
            unread: 0,
        }))
    }

    fn summary(&self, rest: &RowGroups) -> Option<String> {
        Some(rest.summary())
    }
}

/// The reader of one split, which is a range of one file's row groups.
struct RowReader {
    split: SplitReader,
    batch: Option<ParquetBatch>,
    /// How many rows at the end of the batch have not been emitted.
    unread: usize,
}

impl<T: DeserializeOwned> Reader<T, RowGroups> for RowReader {
    fn read(&mut self, chunk: &mut Chunk<'_, T>) -> Result<Read> {
        if self.unread == 0 {
            self.batch = self.split.next_batch()?;
            self.unread = self.batch.as_ref().map_or(0, |batch| batch.data.num_rows());
        }
        let Some(batch) = &self.batch else {
            return Ok(Read::Done);
        };
        let path = batch.path.display();
        let decoder = RowDecoder::new(&batch.data).map_err(|error| error.context(&path))?;
        let count = batch.data.num_rows();
        for row in (count - self.unread..count).take(chunk.room()) {
            match decoder.decode(row) {
                Ok(record) => chunk.push(record),
                // The row becomes a dead letter, or fails the job if the pipeline does not accept
                // dead letters from this source.
                Err(RowError::BadValue { column, cause }) => chunk.reject(Reject {
                    input: format!("{path}, row {}", batch.first_row + row as u64 + 1),
                    line: None,
                    column,
                    cause,
                    record: String::new(),
                })?,
                Err(RowError::MissingColumn(field)) => return Err(missing(&batch.path, &field)),
            }
            self.unread -= 1;
        }
        Ok(Read::More)
    }

    /// Returns the unread part of the split, for a checkpoint.
    fn rest(&self) -> RowGroups {
        self.split.rest(self.unread)
    }
}

/// Returns the error for a file that has no column for a field.
fn missing(path: &Path, field: &str) -> Error {
    let help = if path.to_string_lossy().contains(&format!("{field}=")) {
        "to read a folder's name as a column, give the folder above it as the path"
    } else {
        "rename the field, or make it an `Option`"
    };
    Error::failed(format_args!(
        "{}: it has no column `{field}`",
        path.display()
    ))
    .help(help)
}
