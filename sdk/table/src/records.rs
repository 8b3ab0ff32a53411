//! Converts between tables and collections of serde types, with the same mapping of Rust types to
//! column types as for Parquet files.
//!
//! A table's elements (`TableRow`s) each refer to one row of an Arrow record batch. A `Batch` is
//! the SDK's bundle of elements. Its `columns` are not the table's columns: they hold the elements'
//! event times, windows and panes.

use std::any::type_name;
use std::sync::Arc;

use panewise_io::parquet::arrow::{RowDecoder, RowError, columns_read_by, schema_of, to_batch};
use panewise_sdk::batch::{Batch, Mapping, RowRef};
use panewise_sdk::{Element, Error, ErrorKind, PCollection, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Table, TableRow};

/// Converts a collection of structs or tuples to a [`Table`].
pub trait ToTable {
    /// Returns a table with a column for each field. A tuple's columns are named `_1`, `_2` and so
    /// on. Fails if no schema can be derived from the element type.
    #[track_caller]
    fn to_table(self) -> Result<Table>;
}

impl<T: Element + Serialize + DeserializeOwned> ToTable for PCollection<T> {
    fn to_table(self) -> Result<Table> {
        let schema = Arc::new(schema_of::<T>()?);
        let batch_schema = Arc::clone(&schema);
        let convert = move |Batch { values, columns }: Batch<T>| {
            let batch = to_batch(&values, &batch_schema).map_err(|misfit| {
                Error::failed(format_args!(
                    "cannot make a row of a `{}`: {misfit}",
                    type_name::<T>()
                ))
                .help("map it to a struct of plain fields")
            })?;
            let values = RowRef::all_of(batch, values.len()).collect();
            Ok(Batch { values, columns })
        };
        let rows = self.map_batches("to_table", Mapping::Any, convert);
        Ok(Table { rows, schema })
    }
}

impl Table {
    /// Converts each row to a struct, whose fields are found by name in any letter case, or to a
    /// tuple of all the columns. Fails if a field has no column, but its name looks like a
    /// misspelling of a column's name. A row that does not fit `T` fails the job.
    #[track_caller]
    pub fn to_collection<T: Element + DeserializeOwned>(self) -> Result<PCollection<T>> {
        let is_read = columns_read_by::<T>(&self.schema).map_err(|error| {
            let context = format!("cannot read the table as `{}`", type_name::<T>());
            error.into_refusal("invalid").context(context)
        })?;
        let indexes: Vec<usize> = (0..is_read.len()).filter(|&index| is_read[index]).collect();
        let convert = move |batch: Batch<TableRow>| {
            let mut values = Vec::with_capacity(batch.values.len());
            // A run is a sequence of consecutive elements that refer to one record batch.
            for run in RowRef::runs(&batch.values) {
                let selected = run[0].batch().project(&indexes).map_err(Error::failed)?;
                let selected = RowDecoder::in_utc(&selected)?;
                let decoder = RowDecoder::new(&selected)?;
                for row in run {
                    values.push(decoder.decode(row.index()).map_err(does_not_fit::<T>)?);
                }
            }
            let columns = batch.columns;
            Ok(Batch { values, columns })
        };
        Ok(self
            .rows
            .map_batches("to_collection", Mapping::Any, convert))
    }
}

fn does_not_fit<T>(error: RowError) -> Error {
    let location = match &error {
        RowError::BadValue {
            column: Some(column),
            ..
        } => format!("column {column}: "),
        _ => String::new(),
    };
    let cause = format!("a row is no `{}`: {location}{error}", type_name::<T>());
    Error::new(ErrorKind::BadRecord, cause)
        .help("change the field's name or type to match the column")
}
