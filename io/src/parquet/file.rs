//! Opens one Parquet file, and decodes its row groups to Arrow record batches.

use std::io::{BufReader, Read as _, Seek, SeekFrom};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use arrow_schema::SchemaRef;
use panewise_sdk::{Error, Result};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
    ParquetRecordBatchReaderBuilder,
};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaDataOptions, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length};
use parquet::schema::types::SchemaDescriptor;

use super::types;
use crate::files::stored::{self, Seekable};

/// How many rows are decoded at a time.
const ROWS_PER_BATCH: usize = 8192;

/// How many of a file's last bytes its fingerprint covers. A Parquet file ends with its footer,
/// which describes the file's columns.
const FOOTER_BYTES: u64 = 64 << 10;

/// A file's size and a checksum of its last bytes, which show whether the file has changed.
/// Checkpoints store this tuple.
pub(super) type Fingerprint = (u64, u32);

/// An open Parquet file and its metadata.
pub(super) struct ParquetFile {
    bytes: SharedFile,
    metadata: ArrowReaderMetadata,
    pub(super) fingerprint: Fingerprint,
}

impl ParquetFile {
    pub(super) fn open(path: &Path) -> Result<Self> {
        decode(path, || {
            let mut file = stored::open(path)?;
            let size = file.seek(SeekFrom::End(0))?;
            let bytes = SharedFile {
                file: Arc::new(Mutex::new(file)),
                size,
                position: 0,
            };
            let end = bytes.get_bytes(
                size.saturating_sub(FOOTER_BYTES),
                size.min(FOOTER_BYTES) as usize,
            )?;
            Ok::<_, ParquetError>(Self {
                metadata: read_metadata(&bytes)?,
                fingerprint: (size, crc32fast::hash(&end)),
                bytes,
            })
        })
    }

    pub(super) fn schema(&self) -> &SchemaRef {
        self.metadata.schema()
    }

    /// Returns the number of rows in each row group.
    pub(super) fn group_sizes(&self) -> Vec<u64> {
        let groups = self.metadata.metadata().row_groups().iter();
        groups
            .map(|group| group.num_rows().max(0).unsigned_abs())
            .collect()
    }

    /// Returns a decoder for the top-level columns with the given indexes, which starts after
    /// `skipped_rows` rows of a row group.
    pub(super) fn read_group(
        &self,
        group: usize,
        columns: &[usize],
        skipped_rows: u64,
    ) -> parquet::errors::Result<ParquetRecordBatchReader> {
        let mask = ProjectionMask::roots(self.metadata.parquet_schema(), columns.iter().copied());
        let mut builder = ParquetRecordBatchReaderBuilder::new_with_metadata(
            self.bytes.clone(),
            self.metadata.clone(),
        );
        if skipped_rows > 0 {
            builder = builder.with_offset(skipped_rows as usize);
        }
        builder
            .with_row_groups(vec![group])
            .with_projection(mask)
            .with_batch_size(ROWS_PER_BATCH)
            .build()
    }
}

/// Reads a file's footer, and chooses the Arrow type of each column.
fn read_metadata(bytes: &SharedFile) -> parquet::errors::Result<ArrowReaderMetadata> {
    let mut metadata = ParquetMetaDataReader::new().parse_and_finish(bytes)?;
    let schema = types::to_arrow(metadata.file_metadata().schema_descr())?;
    // The `parquet` crate would drop an interval's months. So if the file has `INTERVAL` columns,
    // the footer is parsed again with those columns as plain bytes.
    if let Some(schema) = types::with_raw_intervals(metadata.file_metadata().schema_descr())? {
        let mut options = ParquetMetaDataOptions::new();
        options.set_schema(Arc::new(SchemaDescriptor::new(schema)));
        metadata = ParquetMetaDataReader::new()
            .with_metadata_options(Some(options))
            .parse_and_finish(bytes)?;
    }
    let options = ArrowReaderOptions::new().with_schema(Arc::new(schema));
    ArrowReaderMetadata::try_new(Arc::new(metadata), options)
}

/// Calls the `parquet` crate to decode a part of a file. That crate panics on some damaged files,
/// so a panic becomes an error too.
pub(super) fn decode<R, E: std::fmt::Display>(
    path: &Path,
    decoder: impl FnOnce() -> Result<R, E>,
) -> Result<R> {
    match catch_unwind(AssertUnwindSafe(decoder)) {
        Ok(result) => result.map_err(|error| damaged(path, error)),
        Err(panic) => {
            let message = panic.downcast_ref::<String>().map(String::as_str);
            let message = message.or_else(|| panic.downcast_ref::<&str>().copied());
            Err(damaged(path, message.unwrap_or("it is damaged")))
        }
    }
}

/// An open file whose clones each have their own position. The file stays open, so reading is not
/// affected if another file is renamed to the same path.
#[derive(Clone)]
struct SharedFile {
    file: Arc<Mutex<Box<dyn Seekable>>>,
    size: u64,
    position: u64,
}

impl std::io::Read for SharedFile {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let count = file
            .seek(SeekFrom::Start(self.position))
            .and_then(|_| file.read(buffer))?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Length for SharedFile {
    fn len(&self) -> u64 {
        self.size
    }
}

impl ChunkReader for SharedFile {
    type T = BufReader<Self>;

    fn get_read(&self, position: u64) -> parquet::errors::Result<Self::T> {
        Ok(BufReader::with_capacity(
            1 << 10,
            Self {
                position,
                ..self.clone()
            },
        ))
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<bytes::Bytes> {
        if start.saturating_add(length as u64) > self.size {
            return Err(parquet::errors::ParquetError::EOF(
                "a part lies beyond its end".into(),
            ));
        }
        let mut bytes = vec![0; length];
        self.get_read(start)?.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}

/// Returns the error for a file that cannot be read as Parquet.
pub(super) fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::failed(format_args!(
        "{}: cannot read it as Parquet: {cause}",
        path.display()
    ))
    .help("check that it is a whole Parquet file")
}

#[cfg(test)]
mod tests {
    use arrow_array::TimestampMicrosecondArray;
    use parquet::data_type::{Int96, Int96Type};
    use parquet::file::writer::SerializedFileWriter;
    use parquet::schema::parser::parse_message_type;

    use super::*;

    #[test]
    fn an_int96_is_an_instant_even_beyond_the_range_of_nanoseconds() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let schema = parse_message_type("message row { required int96 at; }").unwrap();
        let mut writer =
            SerializedFileWriter::new(file.as_file(), schema.into(), Arc::default()).unwrap();
        let mut group = writer.next_row_group().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        // One microsecond into the Julian day of 9999-12-31.
        let time = Int96::from(vec![1000, 0, 5_373_484]);
        column
            .typed::<Int96Type>()
            .write_batch(&[time], None, None)
            .unwrap();
        column.close().unwrap();
        group.close().unwrap();
        writer.close().unwrap();

        let opened = ParquetFile::open(file.path()).unwrap();
        let batch = opened
            .read_group(0, &[0], 0)
            .unwrap()
            .next()
            .unwrap()
            .unwrap();
        let expected = TimestampMicrosecondArray::from(vec![253_402_214_400_000_001]);
        assert_eq!(batch.column(0).as_ref(), &expected.with_timezone("UTC"));
    }
}
