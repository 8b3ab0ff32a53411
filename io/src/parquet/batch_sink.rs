//! The columnar Parquet sink.
//!
//! A Parquet file cannot be appended to. So `encode` first appends each record batch, as a *frame*,
//! to a hidden file. A `Packer` later converts those frames to the Parquet file.

use std::path::Path;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use panewise_sdk::{Error, Result};

use super::arrow::{Rounding, RowDecoder, cast_batch, stored_form};
use super::frames;
use super::pack::{FixedSchema, Packer};
use crate::Files;
use crate::files::format::{Encode, Pack};

/// A sink that writes a Parquet file or, with [`parts`](Files::parts), a folder of them, from
/// elements that a function converts to Arrow record batches.
///
/// Each batch may have its own columns and types. Unless you call `schema`, a file has all the
/// columns of its batches in order of first appearance, with types that hold every value:
///
/// | Types in the batches | Type in the file |
/// | --- | --- |
/// | `Null` and any type | That type |
/// | Different integers and decimals | A 64-bit integer, or a decimal of 38 digits with the largest scale |
/// | Floats and other numbers | A double, if each number prints back unchanged from its double |
/// | Timestamps, or times of day, in different units | The finest unit |
///
/// Any other mixture fails the job when the file is written.
pub type ParquetBatchSink<T> = Files<ParquetBatchFormat<T>, T>;

type ToBatch<T> = Arc<dyn Fn(&[T]) -> Result<RecordBatch> + Send + Sync>;
type Show<T> = Arc<dyn Fn(&T) -> String + Send + Sync>;

/// The format of [`ParquetBatchSink`].
pub struct ParquetBatchFormat<T> {
    to_batch: ToBatch<T>,
    show: Option<Show<T>>,
    /// The schema that the user has set, or the reason why it is invalid.
    stated: Option<Result<FixedSchema, String>>,
}

impl<T> Files<ParquetBatchFormat<T>, T> {
    /// Names the file at `path`. `to_batch` returns one row for each element.
    ///
    /// If `to_batch` returns an error of the kind `Failed`, it is called again for each element
    /// alone, and the elements for which it fails are the sink's rejects (dead letters). A file
    /// without rows gets the columns that `to_batch` returns for an empty slice.
    pub fn new(
        path: impl AsRef<Path>,
        to_batch: impl Fn(&[T]) -> Result<RecordBatch> + Send + Sync + 'static,
    ) -> Self {
        let format = ParquetBatchFormat {
            to_batch: Arc::new(to_batch),
            show: None,
            stated: None,
        };
        Self::with_format(path.as_ref(), format)
    }

    /// Sets the schema, in Parquet's own notation, such as `message row { required int32 day
    /// (DATE); }`. Each value is converted to the type of its column. A row with a value that does
    /// not fit fails the job, unless the pipeline reads the sink's rejects.
    ///
    /// Text that goes into a number or time column is parsed by a [`Locale`](crate::Locale), which
    /// sets the decimal separator, the order of day and month, and the time zone. To choose a
    /// locale, store it as JSON in the Arrow field's metadata, under the key `panewise:locale`.
    /// Empty text is null, except in a text column or a required binary column. If a timestamp in a
    /// zone other than UTC goes into a date column, the column gets the timestamp's date in that
    /// zone.
    pub fn schema(mut self, message: impl AsRef<str>) -> Self {
        self.format.stated = Some(FixedSchema::parse(message.as_ref()));
        self
    }

    /// Sets the function that turns a rejected element into the text in its dead letter. The
    /// default is the element's row as JSON, which is not available if `to_batch` fails for the
    /// element.
    pub fn show_with(mut self, show: impl Fn(&T) -> String + Send + Sync + 'static) -> Self {
        self.format.show = Some(Arc::new(show));
        self
    }
}

impl<T> ParquetBatchFormat<T> {
    /// Returns the schema that the user has set, if any, and fails if that schema is invalid.
    fn stated(&self) -> Result<Option<&FixedSchema>> {
        let stated = self.stated.as_ref().map(Result::as_ref).transpose();
        stated.map_err(|cause| {
            Error::refused(
                "invalid",
                format_args!("its Parquet schema is invalid: {cause}"),
            )
            .help("write it as in `message row { required int64 id; }`")
        })
    }
}

impl<T: 'static> Encode<T> for ParquetBatchFormat<T> {
    const EXTENSION: &'static str = "parquet";
    const IS_PACKED: bool = true;

    fn show(&self, record: &T) -> String {
        if let Some(show) = &self.show {
            return show(record);
        }
        let row = || -> Result<serde_value::Value> {
            let batch = RowDecoder::in_utc(&(self.to_batch)(std::slice::from_ref(record))?)?;
            RowDecoder::new(&batch)?.decode(0).map_err(Error::failed)
        };
        match row() {
            Ok(row) => crate::rejects::json_text(&row),
            Err(error) => format!("(it cannot be shown as JSON: {})", error.cause_text()),
        }
    }

    fn encode(&self, records: &[T], bytes: &mut Vec<u8>) -> Result<()> {
        let stated = self.stated()?;
        if records.is_empty() {
            return Ok(());
        }
        let batch = (self.to_batch)(records)?;
        // With the user's schema, `Rounding::Usual` lets a fraction become the nearest float, and a
        // time lose its digits below a microsecond. Otherwise no value changes, and `stored_form`
        // only replaces equivalent Arrow types by the one that the sink writes.
        let converted = match stated {
            Some(stated) => cast_batch(&batch, &stated.arrow, Rounding::Usual),
            None => {
                let schema = Schema::new(stored_form(batch.schema_ref().fields()));
                cast_batch(&batch, &Arc::new(schema), Rounding::Never)
            }
        };
        let batch = converted.map_err(|misfit| {
            Error::failed(format_args!("cannot write a record as Parquet: {misfit}"))
                .help("change the value, or the column with `schema`")
        })?;
        frames::append(&batch, bytes)
    }

    /// Returns a checksum of the user's schema, with which a resumed job detects a change.
    fn schema(&self) -> Result<Option<u32>> {
        Ok(self.stated()?.map(|stated| stated.checksum))
    }

    fn packer(&self) -> Result<Option<Box<dyn Pack>>> {
        let packer = match self.stated()? {
            Some(stated) => Packer::with_schema(stated.clone()),
            None => {
                let empty = (self.to_batch)(&[]);
                let fields = empty.map(|batch| stored_form(batch.schema_ref().fields()));
                // This packer gives the file the union of the batches' columns, or `fields` if
                // there are no rows.
                Packer::widening(fields.unwrap_or_default())
            }
        };
        Ok(Some(Box::new(packer)))
    }
}

// A derived implementation would require `T: Clone`.
impl<T> Clone for ParquetBatchFormat<T> {
    fn clone(&self) -> Self {
        Self {
            to_batch: Arc::clone(&self.to_batch),
            show: self.show.clone(),
            stated: self.stated.clone(),
        }
    }
}

impl<T> std::fmt::Debug for ParquetBatchFormat<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ParquetBatchFormat").finish_non_exhaustive()
    }
}
