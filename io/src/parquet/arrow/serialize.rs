//! Converts values of serde types to Arrow arrays.
//!
//! `serde_arrow` builds the arrays. It would drop a field that has no column and round a decimal,
//! so each value is first *fitted*: converted to its column's type, or reported as a `Misfit` if it
//! does not fit.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{DataType, Field, Fields, SchemaRef};
use serde::Serialize;
use serde_value::Value;

use super::fit::{Cell, Fitter, Rounding};
use super::number::Decimal;
use super::scalar::Scalar;
use super::{Misfit, key_and_value, type_name};
use crate::Locale;

/// Converts records to a batch with a schema such as [`schema_of`](super::schema_of) gives.
pub fn to_batch<T: Serialize>(records: &[T], schema: &SchemaRef) -> Result<RecordBatch, Misfit> {
    let row = Field::new_struct("row", schema.fields().clone(), false);
    let mut rows = Vec::with_capacity(records.len());
    for record in records {
        let value = serde_value::to_value(record).map_err(Misfit::of_library)?;
        rows.push(fit(value, &row)?);
    }
    let columns = serde_arrow::to_arrow(schema.fields(), &rows).map_err(Misfit::of_library)?;
    RecordBatch::try_new(Arc::clone(schema), columns).map_err(Misfit::of_library)
}

pub(super) fn to_array(values: Vec<Value>, field: &Field) -> Result<ArrayRef, Misfit> {
    let rows = values.into_iter().map(|value| Ok((fit(value, field)?,)));
    let rows = rows.collect::<Result<Vec<_>, Misfit>>()?;
    let columns = serde_arrow::to_arrow(&[Arc::new(field.clone())], &rows);
    Ok(columns.map_err(Misfit::of_library)?.remove(0))
}

/// Returns a value in exactly the form that its column takes.
fn fit(value: Value, column: &Field) -> Result<Value, Misfit> {
    match (column.data_type(), value) {
        (_, Value::Option(Some(value)) | Value::Newtype(value)) => fit(*value, column),
        (_, Value::Option(None) | Value::Unit) if column.is_nullable() => Ok(Value::Option(None)),
        // `Unit` stands for a field that serialization has skipped. If its column is a list or a
        // map and is not nullable, the value is empty.
        (DataType::List(_) | DataType::Map(..), Value::Unit) => fit(Value::Seq(Vec::new()), column),
        (_, Value::Option(None) | Value::Unit) => Err(Misfit::missing()),
        (DataType::Struct(fields), Value::Map(mut entries)) => {
            let values = fields.iter().map(|field| {
                let value = entries.remove(&Value::String(field.name().clone()));
                value.unwrap_or(Value::Unit)
            });
            let row = fit_fields(values, fields)?;
            match entries.into_keys().next() {
                Some(Value::String(name)) => Err(Misfit::no_column(&name)),
                Some(_) => Err(wrong_shape(column)),
                None => Ok(row),
            }
        }
        (DataType::Struct(fields), Value::Seq(values)) if fields.len() == values.len() => {
            fit_fields(values.into_iter(), fields)
        }
        (DataType::List(element), Value::Seq(values)) => {
            let values = values.into_iter().map(|value| fit(value, element));
            values.collect::<Result<_, _>>().map(Value::Seq)
        }
        (DataType::Map(entry, _), Value::Map(entries)) => fit_entries(entries, entry),
        (DataType::Map(entry, _), Value::Seq(pairs)) => {
            let pairs = pairs.into_iter().map(Value::deserialize_into);
            let pairs: Vec<_> = pairs
                .collect::<Result<_, _>>()
                .map_err(|_| wrong_shape(column))?;
            fit_entries(pairs, entry)
        }
        (DataType::BinaryView | DataType::FixedSizeBinary(_), bytes @ Value::Seq(_)) => {
            let bytes = bytes.deserialize_into().map_err(|_| wrong_shape(column))?;
            fit(Value::Bytes(bytes), column)
        }
        (DataType::Utf8View, text @ Value::String(_)) => Ok(text),
        (_, Value::Char(letter)) => fit(Value::String(letter.into()), column),
        (_, value) => fit_scalar(&value, column),
    }
}

fn wrong_shape(column: &Field) -> Misfit {
    Misfit::new(format!(
        "does not have the shape of its column of type {}",
        type_name(column)
    ))
}

fn fit_fields(values: impl Iterator<Item = Value>, fields: &Fields) -> Result<Value, Misfit> {
    let values = values
        .zip(fields)
        .map(|(value, field)| fit(value, field).map_err(|misfit| misfit.within(field.name())));
    values.collect::<Result<_, _>>().map(Value::Seq)
}

fn fit_entries(
    entries: impl IntoIterator<Item = (Value, Value)>,
    entry: &Field,
) -> Result<Value, Misfit> {
    let (key_column, value_column) = key_and_value(entry).ok_or_else(|| wrong_shape(entry))?;
    let mut fitted = std::collections::BTreeMap::new();
    for (key, value) in entries {
        if fitted
            .insert(fit(key, key_column)?, fit(value, value_column)?)
            .is_some()
        {
            return Err(Misfit::new("has the same key twice"));
        }
    }
    Ok(Value::Map(fitted))
}

fn fit_scalar(value: &Value, column: &Field) -> Result<Value, Misfit> {
    let scalar = match *value {
        Value::Bool(boolean) => Scalar::Bool(boolean),
        Value::I8(number) => Scalar::integer(number),
        Value::I16(number) => Scalar::integer(number),
        Value::I32(number) => Scalar::integer(number),
        Value::I64(number) => Scalar::integer(number),
        Value::U8(number) => Scalar::integer(number),
        Value::U16(number) => Scalar::integer(number),
        Value::U32(number) => Scalar::integer(number),
        Value::U64(number) => Scalar::integer(number),
        Value::F32(float) => Scalar::Float32(float),
        Value::F64(float) => Scalar::Float64(float),
        Value::String(ref text) => Scalar::Text(text),
        Value::Bytes(ref bytes) => Scalar::Bytes(bytes),
        _ => return Err(wrong_shape(column)),
    };
    // `Rounding::Usual` lets a fraction become the nearest float, and a time lose its digits below
    // a microsecond. The result is a `Cell`: the value in the form that its column stores.
    let fitter = Fitter {
        column,
        locale: Locale::default(),
        rounding: Rounding::Usual,
    };
    Ok(match (fitter.fit(scalar)?, column.data_type()) {
        (Cell::Null, _) => return fit(Value::Option(None), column),
        (Cell::Bool(boolean), _) => Value::Bool(boolean),
        (Cell::Float(float), DataType::Float32) => Value::F32(float as f32),
        (Cell::Float(float), _) => Value::F64(float),
        (Cell::Text(text), _) => Value::String(text.into_owned()),
        (Cell::Bytes(bytes), _) => Value::Bytes(bytes.into_owned()),
        (Cell::Integer(digits), &DataType::Decimal128(_, scale)) => {
            let scale = scale.into();
            Value::String(Decimal { digits, scale }.to_string())
        }
        (Cell::Integer(number), DataType::UInt64) => Value::U64(number as u64),
        (Cell::Integer(number), _) => Value::I64(number as i64),
    })
}
