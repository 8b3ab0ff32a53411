//! Finds one schema that can hold the rows of Arrow record batches whose columns and types differ.

use std::sync::Arc;

use arrow_schema::{DECIMAL128_MAX_PRECISION, DataType, Field, Fields, TimeUnit};

use super::{Misfit, key_and_value, type_name};
use crate::parquet::types::{INTERVAL, JSON, UUID, in_utc, is_in_utc, with_extension};

/// Returns the fields in their *stored form*, in which equivalent Arrow types are replaced by the
/// one type that the Parquet sink writes. For example, all text becomes `Utf8View`. Every field is
/// nullable, because another batch may lack it.
pub(in crate::parquet) fn stored_form(fields: &Fields) -> Fields {
    fields
        .iter()
        .map(|field| stored_field(field.name(), field))
        .collect()
}

fn stored_field(name: &str, field: &Field) -> Field {
    let stored = Field::new(name, stored_type(field.data_type()), true);
    match (field.extension_type_name(), stored.data_type()) {
        (Some(UUID), DataType::FixedSizeBinary(16)) => with_extension(stored, UUID),
        (Some(JSON), DataType::Utf8View) => with_extension(stored, JSON),
        (Some(INTERVAL), DataType::FixedSizeBinary(12)) => with_extension(stored, INTERVAL),
        (_, DataType::Time32(_) | DataType::Time64(_)) if is_in_utc(field) => in_utc(stored),
        _ => stored,
    }
}

fn stored_type(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Utf8 | DataType::LargeUtf8 => DataType::Utf8View,
        DataType::Binary | DataType::LargeBinary => DataType::BinaryView,
        DataType::Dictionary(_, values) => stored_type(values),
        &(DataType::Decimal32(digits, scale)
        | DataType::Decimal64(digits, scale)
        | DataType::Decimal128(digits, scale)) => match scale {
            // Parquet has no negative scale.
            ..0 => DataType::Decimal128(DECIMAL128_MAX_PRECISION, 0),
            _ => DataType::Decimal128(digits, scale),
        },
        // Parquet's coarsest time unit is the millisecond. It stores only whether a timestamp is in
        // UTC, and no other time zone.
        DataType::Time32(_) => DataType::Time32(TimeUnit::Millisecond),
        DataType::Timestamp(unit, zone) => DataType::Timestamp(
            TimeUnit::Millisecond.max(*unit),
            zone.as_ref().map(|_| "UTC".into()),
        ),
        DataType::List(element)
        | DataType::LargeList(element)
        | DataType::FixedSizeList(element, _) => {
            DataType::List(Arc::new(stored_field("element", element)))
        }
        // Parquet has no group without fields.
        DataType::Struct(fields) if fields.is_empty() => DataType::Null,
        DataType::Struct(fields) => DataType::Struct(stored_form(fields)),
        DataType::Map(entry, _) => match key_and_value(entry) {
            Some((key, value)) => {
                let key = stored_field("key", key).with_nullable(false);
                let fields = vec![key, stored_field("value", value)];
                DataType::Map(
                    Arc::new(Field::new_struct("key_value", fields, false)),
                    false,
                )
            }
            None => data_type.clone(),
        },
        other => other.clone(),
    }
}

/// Returns the union of two lists of fields in their [stored form](stored_form), in order of first
/// appearance, with types that can hold the values of both.
pub(in crate::parquet) fn widen(earlier: &Fields, later: &Fields) -> Result<Fields, Misfit> {
    let mut fields = earlier.to_vec();
    for field in later {
        match earlier.find(field.name()) {
            Some((index, known)) => {
                let wider = widen_field(known, field).map_err(|misfit| misfit.within(field.name()));
                fields[index] = Arc::new(wider?);
            }
            None => fields.push(Arc::clone(field)),
        }
    }
    Ok(fields.into())
}

/// Returns a field whose type holds the values of both fields, or a `Misfit` that says why there is
/// none.
fn widen_field(one: &Field, other: &Field) -> Result<Field, Misfit> {
    let data_type = match (one.data_type(), other.data_type()) {
        _ if one == other => return Ok(one.clone()),
        (_, DataType::Null) => return Ok(one.clone()),
        (DataType::Null, _) => return Ok(other.clone()),
        (DataType::Struct(one), DataType::Struct(other)) => {
            Some(DataType::Struct(widen(one, other)?))
        }
        (DataType::List(one), DataType::List(other)) => {
            Some(DataType::List(Arc::new(widen_field(one, other)?)))
        }
        (DataType::Map(one, _), DataType::Map(other, _)) => {
            Some(DataType::Map(Arc::new(widen_field(one, other)?), false))
        }
        (one, other) => widen_scalar(one, other),
    };
    let Some(data_type) = data_type else {
        return Err(Misfit::new(format!(
            "is of type {} in some rows and of type {} in others",
            type_name(one),
            type_name(other)
        )));
    };
    let wider = Field::new(one.name(), data_type, one.is_nullable());
    if is_in_utc(one) && is_in_utc(other) {
        return Ok(in_utc(wider));
    }
    Ok(wider)
}

fn widen_scalar(one: &DataType, other: &DataType) -> Option<DataType> {
    let is_number = |data_type: &DataType| data_type.is_floating() || scale(data_type).is_some();
    Some(match (one, other) {
        // Only the extension types differ, as for JSON and other text.
        _ if one == other => one.clone(),
        (DataType::Timestamp(unit, zone), DataType::Timestamp(other_unit, other_zone)) => (zone
            == other_zone)
            .then(|| DataType::Timestamp(*unit.max(other_unit), zone.clone()))?,
        (
            DataType::Time32(unit) | DataType::Time64(unit),
            DataType::Time32(other_unit) | DataType::Time64(other_unit),
        ) => DataType::Time64(*unit.max(other_unit)),
        _ if one.is_unsigned_integer() && other.is_unsigned_integer() => DataType::UInt64,
        _ if [one, other]
            .iter()
            .all(|of| of.is_integer() && **of != DataType::UInt64) =>
        {
            DataType::Int64
        }
        _ if !is_number(one) || !is_number(other) => return None,
        _ if one.is_floating() || other.is_floating() => DataType::Float64,
        _ => DataType::Decimal128(DECIMAL128_MAX_PRECISION, scale(one)?.max(scale(other)?)),
    })
}

/// Returns the number of digits after the point, for an integer or a decimal.
fn scale(data_type: &DataType) -> Option<i8> {
    match *data_type {
        DataType::Decimal128(_, scale) => Some(scale),
        _ => data_type.is_integer().then_some(0),
    }
}
