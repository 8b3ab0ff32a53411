//! Reads frames in the format of Panewise 0.1.0, which a job finds when it restores a checkpoint of
//! that version. A *frame* is a group of rows that a Parquet sink has *staged*: appended to a
//! hidden file, to be converted to Parquet later.
//!
//! An old frame holds Parquet's definition levels, repetition levels and values for each column. To
//! decode it, the frame is written as a small Parquet file in memory and read back.

use std::sync::Arc;

use bytes::Bytes;
use panewise_sdk::checkpoint::Encoded;
use parquet::arrow::arrow_reader::{
    ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::column::writer::ColumnWriter;
use parquet::data_type::ByteArray;
use parquet::errors::{ParquetError, Result};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::{SchemaDescriptor, TypePtr};
use serde::Deserialize;

use super::types;

/// The entries of one column.
#[derive(Deserialize)]
struct StoredColumn {
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
    /// The bits of each value if values have a fixed size, and otherwise the length of each value
    /// in `bytes`.
    numbers: Vec<i64>,
    bytes: Encoded,
}

/// Returns the rows of a frame that was staged with this schema.
pub(super) fn read(frame: &[u8], schema: &TypePtr) -> Result<ParquetRecordBatchReader> {
    let columns: Vec<StoredColumn> = Encoded(frame.into())
        .decode()
        .map_err(|error| ParquetError::General(error.to_string()))?;
    let mut file = SerializedFileWriter::new(Vec::new(), Arc::clone(schema), Arc::default())?;
    let mut group = file.next_row_group()?;
    for stored in columns {
        if let Some(mut column) = group.next_column()? {
            write_column(stored, column.untyped())?;
            column.close()?;
        }
    }
    group.close()?;
    let arrow = types::to_arrow(&SchemaDescriptor::new(Arc::clone(schema)))?;
    let options = ArrowReaderOptions::new().with_schema(Arc::new(arrow));
    ParquetRecordBatchReaderBuilder::try_new_with_options(Bytes::from(file.into_inner()?), options)?
        .build()
}

fn write_column(stored: StoredColumn, writer: &mut ColumnWriter<'_>) -> Result<usize> {
    let mut bytes = Bytes::from(stored.bytes.0);
    let mut next_bytes = |length: i64| ByteArray::from(bytes.split_to(length as usize));
    let float = |bits: i64| f64::from_bits(bits.cast_unsigned());
    macro_rules! write {
        ($writer:ident, $value:expr) => {
            $writer.write_batch(
                &stored.numbers.into_iter().map($value).collect::<Vec<_>>(),
                Some(&stored.definitions),
                Some(&stored.repetitions),
            )
        };
    }
    match writer {
        ColumnWriter::BoolColumnWriter(writer) => write!(writer, |number| number != 0),
        ColumnWriter::Int32ColumnWriter(writer) => write!(writer, |number| number as i32),
        ColumnWriter::Int64ColumnWriter(writer) => write!(writer, |number| number),
        ColumnWriter::Int96ColumnWriter(writer) => write!(writer, |_| Default::default()),
        ColumnWriter::FloatColumnWriter(writer) => write!(writer, |bits| float(bits) as f32),
        ColumnWriter::DoubleColumnWriter(writer) => write!(writer, float),
        ColumnWriter::ByteArrayColumnWriter(writer) => write!(writer, next_bytes),
        ColumnWriter::FixedLenByteArrayColumnWriter(writer) => {
            write!(writer, |length| next_bytes(length).into())
        }
    }
}
