//! Reads and writes tables as Parquet files.
//!
//! A `Table` is a collection whose elements (`TableRow`s) each refer to one row of an Arrow record
//! batch.

use std::path::Path;
use std::sync::Arc;

use panewise_io::parquet::arrow::{Rounding, cast_batch};
use panewise_io::parquet::{ParquetBatch, ParquetBatchSink, ParquetBatches};
use panewise_sdk::sink::Written;
use panewise_sdk::{Error, Pipeline, Result};

use crate::rows::{gather, nullable, with_schema};
use crate::{Table, TableRow};

impl Table {
    /// Reads the Parquet file at `path`, the files under the folder at `path`, or the files that
    /// match a glob pattern. A folder named `field=value` adds a text column `field`, which has
    /// that value in the rows of the folder's files.
    ///
    /// The table has the columns of the first file, which this call opens, before the job runs.
    /// Another file may lack columns, and may have other types if its values convert without loss.
    #[track_caller]
    pub fn read(pipeline: &Pipeline, path: impl AsRef<Path>) -> Result<Self> {
        let first_file = ParquetBatches::new(&path, Ok).schema()?;
        let schema =
            nullable(&first_file.ok_or_else(|| Error::failed("there is no file to read"))?);
        let expected = Arc::clone(&schema);
        // Gives each batch the table's schema, and casts its columns if their types differ.
        let conform = move |ParquetBatch { data, path, .. }| {
            if let Some(batch) = with_schema(&data, &expected) {
                return Ok(batch);
            }
            cast_batch(&data, &expected, Rounding::Never).map_err(|misfit| {
                Error::failed(format_args!(
                    "its columns differ from the first file's: {misfit}"
                ))
                .context(path.display())
                .help("read files with different columns as separate tables")
            })
        };
        let rows = pipeline.read(ParquetBatches::new(path, conform));
        Ok(Self { rows, schema })
    }

    /// Writes the rows to one Parquet file, which appears when the job has succeeded.
    #[track_caller]
    pub fn write_parquet(self, path: impl AsRef<Path>) -> Written {
        let sink = self.parquet_sink(path);
        self.write(sink)
    }

    /// Returns a Parquet sink for this table's rows, to be given options such as `parts` (which
    /// writes a folder of files while the job runs) or `schema`, and passed to
    /// [`write`](Self::write).
    pub fn parquet_sink(&self, path: impl AsRef<Path>) -> ParquetBatchSink<TableRow> {
        let schema = Arc::clone(&self.schema);
        ParquetBatchSink::new(path, move |rows| gather(rows, &schema))
    }
}
