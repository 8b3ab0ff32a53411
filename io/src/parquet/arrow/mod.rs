//! Conversions between Arrow's types, and between Arrow and serde types. The Parquet connector, the
//! table API (`sdk/table`) and YAML pipelines (`sdk/jobs`) use these conversions.

mod adapter;
mod cast;
mod deserialize;
mod fit;
mod number;
mod scalar;
mod serialize;
mod widen;

use arrow_schema::{DataType, Field, Schema};
use panewise_sdk::{Error, Result};
use serde::de::DeserializeOwned;

pub use cast::cast_batch;
pub use deserialize::{RowDecoder, RowError, columns_read_by};
pub use fit::Rounding;
pub use serialize::to_batch;
pub(super) use widen::{stored_form, widen};

use super::{trace, types};

/// Returns the Arrow schema of a serde type. It is the schema that results from writing values of
/// `T` to a Parquet file and reading the file back.
pub fn schema_of<T: DeserializeOwned>() -> Result<Schema> {
    let schema = trace::schema::<T>(&trace::Decimals::new()).and_then(|root| {
        let descriptor = parquet::schema::types::SchemaDescriptor::new(root.into());
        types::to_arrow(&descriptor).map_err(|error| error.to_string())
    });
    schema.map_err(|cause| {
        let name = std::any::type_name::<T>();
        Error::refused(
            "invalid",
            format_args!("there is no schema for `{name}`: {cause}"),
        )
        .help("map it to a struct of plain fields")
    })
}

/// The reason why a value cannot be stored in a column.
#[derive(Debug)]
pub struct Misfit {
    /// The names of the column and of the structs that contain it, innermost first.
    path: Vec<String>,
    /// The rest of a sentence that starts with the column's name.
    cause: String,
}

impl Misfit {
    fn new(cause: impl Into<String>) -> Self {
        Self {
            path: Vec::new(),
            cause: cause.into(),
        }
    }

    fn missing() -> Self {
        Self::new("has no value, and its column is required")
    }

    /// Returns the misfit of a value that has a field for which there is no column.
    fn no_column(name: &str) -> Self {
        Self::new("has no column in the schema").within(name)
    }

    /// Wraps an error from another crate, such as `arrow` or `serde_arrow`.
    fn of_library(error: impl std::fmt::Display) -> Self {
        Self::new(format!("cannot be converted: {error}"))
    }

    /// Notes that the value is in the struct field with this name.
    fn within(mut self, name: &str) -> Self {
        self.path.push(name.into());
        self
    }
}

impl std::fmt::Display for Misfit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.path.is_empty() {
            return write!(f, "the row {}", self.cause);
        }
        write!(f, "`{}` {}", dotted(&self.path), self.cause)
    }
}

impl std::error::Error for Misfit {}

/// Joins names that are listed from the innermost, as in `order.price`.
fn dotted(path: &[String]) -> String {
    let names: Vec<&str> = path.iter().rev().map(String::as_str).collect();
    names.join(".")
}

/// Returns the name of a column's type, for messages.
pub fn type_name(field: &Field) -> String {
    let name = match field.data_type() {
        _ if is_uuid(field) => "UUID",
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => "text",
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView => "binary",
        DataType::Decimal128(digits, scale) => return format!("decimal({digits}, {scale})"),
        DataType::Date32 => "date",
        DataType::Time32(_) | DataType::Time64(_) => "time of day",
        DataType::Timestamp(_, Some(_)) => "timestamp",
        DataType::Timestamp(_, None) => "local timestamp",
        DataType::List(_) => "list",
        DataType::Struct(_) => "group",
        DataType::Map(..) => "map",
        other => return other.to_string().to_lowercase(),
    };
    name.into()
}

fn is_uuid(field: &Field) -> bool {
    field.extension_type_name() == Some(types::UUID)
}

/// Returns the key and the value of a map's entry.
fn key_and_value(entry: &Field) -> Option<(&Field, &Field)> {
    match entry.data_type() {
        DataType::Struct(fields) if fields.len() == 2 => Some((&fields[0], &fields[1])),
        _ => None,
    }
}

/// Converts a batch to a schema, and fails if a value would be rounded.
pub fn cast(batch: &arrow_array::RecordBatch, schema: Schema) -> Result<arrow_array::RecordBatch> {
    cast_batch(batch, &schema.into(), Rounding::Never).map_err(|misfit| {
        Error::failed(format_args!("cannot write a record as Parquet: {misfit}"))
            .help("change the value, or the column with `schema`")
    })
}
