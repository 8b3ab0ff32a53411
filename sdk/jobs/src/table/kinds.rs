//! Checks that values which are written to Parquet are of the same kind as the columns that were
//! inferred for them. A *kind* is a family of Arrow types, such as all numeric types, within which
//! a cast keeps a value's meaning.
//!
//! A cast can also convert between kinds, as from a timestamp to a date or from the text `007` to
//! an integer. Such a cast is right only if the user has given the column's type in the `schema`
//! option.

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch};
use arrow_schema::{DataType, Schema};
use panewise::io::parquet::arrow::type_name;
use panewise::{Error, Result};

/// Fails if a column's type in `found` is of another kind than its type in `expected`. `found`
/// describes the values in `batch`, and `expected` has the types that were inferred before the job
/// ran. A column of only nulls and empty text fits any type.
pub(super) fn check_kinds(batch: &RecordBatch, found: &Schema, expected: &Schema) -> Result<()> {
    for (field, array) in found.fields().iter().zip(batch.columns()) {
        let Some((_, column)) = expected.fields().find(field.name()) else {
            continue;
        };
        if !is_same_kind(field.data_type(), column.data_type()) && !is_all_empty(array) {
            return Err(Error::failed(format_args!(
                "cannot write a record as Parquet: `{}` has the type {}, but the input's first \
                 rows gave its column the type {}",
                field.name(),
                type_name(field),
                type_name(column)
            ))
            .help("state a `schema`, or give the values one type in a `compute`"));
        }
    }
    Ok(())
}

/// Returns whether every value is null or empty text.
fn is_all_empty(array: &dyn Array) -> bool {
    match array.as_string_view_opt() {
        Some(texts) => texts.iter().flatten().all(str::is_empty),
        None => array.logical_null_count() == array.len(),
    }
}

/// Returns whether a cast keeps the meaning of each value for which the cast does not fail.
fn is_same_kind(found: &DataType, expected: &DataType) -> bool {
    use DataType::*;
    match (found, expected) {
        (Null, _) | (_, Utf8View) => true,
        (Struct(fields), Null) => fields.is_empty(),
        // A nested field that `expected` lacks passes here, because the cast itself fails for it.
        (Struct(found), Struct(expected)) => found.iter().all(|field| {
            expected
                .find(field.name())
                .is_none_or(|(_, column)| is_same_kind(field.data_type(), column.data_type()))
        }),
        (List(found), List(expected)) | (Map(found, _), Map(expected, _)) => {
            is_same_kind(found.data_type(), expected.data_type())
        }
        // An Arrow map becomes a struct when its row is stored in a step's state and converted
        // back.
        (Struct(_), Map(..)) => true,
        (Timestamp(_, found), Timestamp(_, expected)) => found.is_some() == expected.is_some(),
        (Date32, Timestamp(_, None)) => true,
        (Time32(_) | Time64(_), Time32(_) | Time64(_)) => true,
        (BinaryView | FixedSizeBinary(_), BinaryView | FixedSizeBinary(_)) => true,
        _ => found == expected || (found.is_numeric() && expected.is_numeric()),
    }
}
