//! The Parquet sink for serde types.
//!
//! A Parquet file cannot be appended to. So `encode` first appends the records to a hidden file, as
//! *frames* that each hold one Arrow record batch. A `Packer` later converts those frames to the
//! Parquet file.

use std::sync::{Arc, OnceLock};

use panewise_sdk::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::arrow::to_batch;
use super::frames;
use super::pack::{FixedSchema, Packer};
use super::trace::{self, DecimalType, Decimals};
use crate::Files;
use crate::files::format::{Encode, Pack};

/// A sink that writes a Parquet file or, with [`parts`](Files::parts), a folder of them. The schema
/// is derived from the record type, and pages are compressed with zstd.
pub type ParquetSink<T> = Files<ParquetFormat, T>;

/// The format of [`ParquetSink`].
#[derive(Clone, Default)]
pub struct ParquetFormat {
    /// The fields that the user has made decimals with `decimal`.
    decimals: Decimals,
    /// The schema that the user has set with [`Files::schema`].
    stated: Option<String>,
    /// The schema, or the reason why there is none. It is resolved on first use.
    schema: Arc<OnceLock<Result<FixedSchema, String>>>,
}

impl<T> Files<ParquetFormat, T> {
    /// Writes a text or number field as a decimal with `digits` digits, of which `scale` follow the
    /// point. A value that would have to be rounded fails the job, unless the pipeline reads the
    /// sink's rejects (dead letters). Name a nested field with dots, as in `order.price`.
    pub fn decimal(mut self, field: impl Into<String>, digits: u8, scale: u8) -> Self {
        self.format
            .decimals
            .insert(field.into(), DecimalType { digits, scale });
        self
    }

    /// Sets the schema, in Parquet's own notation, such as `message row { required int32 day
    /// (DATE); }`. Use this for a record type from which no schema can be derived.
    pub fn schema(mut self, message: impl Into<String>) -> Self {
        self.format.stated = Some(message.into());
        self
    }
}

impl ParquetFormat {
    /// Returns the schema that the user has set, or else the schema derived from `T`.
    fn resolve_schema<T: DeserializeOwned>(&self) -> Result<&FixedSchema> {
        let schema = self.schema.get_or_init(|| match &self.stated {
            Some(_) if !self.decimals.is_empty() => {
                Err("it has both `decimal` and `schema`, which states the decimals too".into())
            }
            Some(message) => FixedSchema::parse(message),
            None => FixedSchema::new(trace::schema::<T>(&self.decimals)?),
        });
        schema.as_ref().map_err(|cause| {
            Error::refused(
                "invalid",
                format_args!(
                    "there is no Parquet schema for `{}`: {cause}",
                    std::any::type_name::<T>()
                ),
            )
            .help("map it to a struct of plain fields, or state one with `schema`")
        })
    }
}

impl<T: Serialize + DeserializeOwned> Encode<T> for ParquetFormat {
    const EXTENSION: &'static str = "parquet";
    const IS_PACKED: bool = true;

    fn show(&self, record: &T) -> String {
        crate::rejects::json_text(record)
    }

    fn encode(&self, records: &[T], bytes: &mut Vec<u8>) -> Result<()> {
        let batch = to_batch(records, &self.resolve_schema::<T>()?.arrow).map_err(|misfit| {
            Error::failed(format_args!("cannot write a record as Parquet: {misfit}"))
                .help("change the value, or the column with `decimal` or `schema`")
        })?;
        frames::append(&batch, bytes)
    }

    /// Returns a checksum of the schema, with which a resumed job detects a change.
    fn schema(&self) -> Result<Option<u32>> {
        Ok(Some(self.resolve_schema::<T>()?.checksum))
    }

    fn packer(&self) -> Result<Option<Box<dyn Pack>>> {
        let schema = self.resolve_schema::<T>()?.clone();
        Ok(Some(Box::new(Packer::with_schema(schema))))
    }
}

impl std::fmt::Debug for ParquetFormat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ParquetFormat")
            .field("decimals", &self.decimals)
            .field("stated", &self.stated)
            .finish_non_exhaustive()
    }
}
