//! Converts the rows of Arrow batches to values of serde types, with `serde_arrow`.

use std::cell::RefCell;

use arrow_array::{Array, RecordBatch, make_array};
use arrow_schema::{DataType, Field, Schema};
use panewise_sdk::Result;
use serde::de::DeserializeOwned;
use serde_value::{Value, ValueDeserializer};

use super::adapter::{Adapter, Column};
use super::dotted;
use crate::fields::RequestedFields;

/// Returns, for each column, whether deserializing a `T` uses it. Fails if a field of `T` has no
/// column, and its name looks like a typo for a column that no field reads.
pub fn columns_read_by<T: DeserializeOwned>(schema: &Schema) -> Result<Vec<bool>> {
    let names: Vec<&str> = schema
        .fields()
        .iter()
        .map(|field| &**field.name())
        .collect();
    let requested = RequestedFields::by::<T>();
    requested.check_spelling(&names)?;
    let is_read = |name: &&str| match requested {
        RequestedFields::Fields(fields) => {
            fields.iter().any(|field| field.eq_ignore_ascii_case(name))
        }
        RequestedFields::AnyNames | RequestedFields::Positions => true,
    };
    Ok(names.iter().map(is_read).collect())
}

/// The reason why a row is not a value of a serde type.
#[derive(Debug, thiserror::Error)]
pub enum RowError {
    /// A value does not fit its field.
    #[error("{cause}")]
    BadValue {
        /// The path of the value's column, if that is known.
        column: Option<String>,
        /// Why the value does not fit.
        cause: String,
    },
    /// The Rust type has a required field for which there is no column.
    #[error("it has no column `{0}`")]
    MissingColumn(String),
}

/// Reads single rows of a batch.
pub struct RowDecoder<'a> {
    rows: serde_arrow::Deserializer<'a>,
    /// The Arrow type of a whole row, which is a struct of the batch's columns.
    row: Field,
}

impl<'a> RowDecoder<'a> {
    /// Fails if a column has a type that no serde type can be read from.
    pub fn new(batch: &'a RecordBatch) -> Result<Self> {
        let rows = serde_arrow::Deserializer::from_record_batch(batch).map_err(|error| {
            panewise_sdk::Error::failed(format_args!("cannot read its columns: {error}"))
                .help("leave that column out of the record type")
        })?;
        let row = Field::new_struct("row", batch.schema_ref().fields().clone(), false);
        Ok(Self { rows, row })
    }

    /// Returns a copy of the batch in which each top-level timestamp column with a time zone has
    /// the zone UTC instead. UTC is the only zone that [`new`](Self::new) accepts.
    pub fn in_utc(batch: &RecordBatch) -> Result<RecordBatch> {
        let (schema, mut columns, _) = batch.clone().into_parts();
        if columns.is_empty() {
            return Ok(batch.clone());
        }
        let mut fields = schema.fields().to_vec();
        for (field, column) in fields.iter_mut().zip(&mut columns) {
            if let DataType::Timestamp(unit, Some(_)) = *column.data_type() {
                let utc = DataType::Timestamp(unit, Some("UTC".into()));
                let data = column
                    .to_data()
                    .into_builder()
                    .data_type(utc.clone())
                    .build();
                *column = make_array(data.map_err(panewise_sdk::Error::failed)?);
                *field = Field::clone(field).with_data_type(utc).into();
            }
        }
        RecordBatch::try_new(Schema::new(fields).into(), columns)
            .map_err(panewise_sdk::Error::failed)
    }

    /// Reads the row with this index.
    pub fn decode<T: DeserializeOwned>(&self, index: usize) -> Result<T, RowError> {
        // `Adapter` converts each value to the form that its Rust field asks for. After an error,
        // `error_path` has the names that lead to the column, innermost first.
        let error_path = RefCell::default();
        let column = Column {
            field: &self.row,
            error_path: &error_path,
        };
        let decoded = match self.rows.get(index) {
            Some(inner) => T::deserialize(Adapter { inner, column }),
            // A batch without columns has no rows for `serde_arrow`.
            None => T::deserialize(ValueDeserializer::new(Value::Map(Default::default()))),
        };
        decoded.map_err(|error: serde_arrow::Error| {
            let cause = error
                .message()
                .trim_start_matches("deserialization failed: ");
            if let Some(name) = cause.strip_prefix("missing field `") {
                return RowError::MissingColumn(name.trim_end_matches('`').into());
            }
            let path = error_path.take();
            RowError::BadValue {
                column: (!path.is_empty()).then(|| dotted(&path)),
                cause: cause.into(),
            }
        })
    }
}
