//! The mapping from Arrow's types to the field values of a job file (a pipeline written in YAML).
//!
//! | Arrow | Value |
//! | --- | --- |
//! | Integers and decimals | A number, or beyond 28 digits text of the type `Number` |
//! | Floats | A float. A narrow float keeps its shortest digits, so 0.1 stays 0.1 |
//! | A timestamp with a zone | A time, or text if it has nanoseconds |
//! | A timestamp without a zone, a date, a time of day, a UUID, bytes | Text of that type |
//! | A Parquet interval | A duration, or text if it has months |
//! | A list, a struct, a map | A list or a map. A map's keys become text |
//! | JSON | The value that the JSON spells |
//!
//! "Text of that type" is a `Value::Text` that is marked with the matching `TextType`, such as
//! `Date`. A *locale* is an input's conventions for numbers and times: its decimal separator, its
//! order of day and month, and its time zone.
#![cfg_attr(not(feature = "parquet"), allow(dead_code))]

use std::fmt::Write;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Date64Type, Decimal32Type, Decimal64Type, Decimal128Type, Decimal256Type,
    Float16Type, Float32Type, Float64Type, Int64Type,
};
use arrow_array::{
    Array, ArrayRef, Int64Array, UInt32Array, downcast_integer_array, downcast_temporal_array,
};
use arrow_buffer::ScalarBuffer;
use arrow_schema::{DataType, Field, FieldRef, TimeUnit};
use chrono::{DateTime, NaiveTime};
use compact_str::{CompactString, ToCompactString, format_compact};
use panewise::io::{Locale, TextType};
use panewise::time::{Timestamp, Zone};
use rust_decimal::Decimal;

use super::column::Column;
use super::numbers::{Number, Numbers};
use crate::field_types::is_interval;
use crate::value::row::Row;
use crate::value::{StoredForm, Value};
use crate::verbatim::{decoded, from_stored, has_verbatim, list_of};

pub(super) const UUID_EXTENSION: &str = "arrow.uuid";
pub(super) const JSON_EXTENSION: &str = "arrow.json";
const NANOS_PER_SECOND: i64 = 1_000_000_000;
const SECONDS_PER_DAY: i64 = 86_400;

/// An Arrow array whose values are converted one at a time. A Parquet output can take the array
/// itself, without that conversion.
#[derive(Clone)]
pub(crate) struct ArrowColumn {
    pub(super) field: FieldRef,
    pub(super) array: ArrayRef,
    pub(super) locale: Locale,
}

impl Column {
    /// Returns the column for an array of an input that has the given locale.
    pub(crate) fn from_arrow(field: &FieldRef, array: &ArrayRef, locale: Locale) -> Self {
        match array.data_type() {
            DataType::Utf8View if field.extension_type_name().is_none() => {
                Self::Text(array.as_string_view().clone(), locale)
            }
            DataType::Int64 => Self::Integers(array.as_primitive().clone()),
            DataType::Float64 => Self::Floats(array.as_primitive().clone()),
            DataType::Boolean => Self::Booleans(array.as_boolean().clone()),
            DataType::Timestamp(TimeUnit::Microsecond, Some(_)) => {
                Self::Times(counts(array), locale.times.zone)
            }
            _ => Self::Arrow(ArrowColumn {
                field: Arc::clone(field),
                array: Arc::clone(array),
                locale,
            }),
        }
    }
}

/// Returns the raw integers of an array of a temporal type. Each is a count of the type's unit,
/// such as days or milliseconds.
fn counts(array: &dyn Array) -> Int64Array {
    if array.data_type().primitive_width() == Some(size_of::<i64>()) {
        // The array's own buffer serves, and nothing is copied.
        let data = array.to_data();
        return Int64Array::new(
            ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len()),
            data.nulls().cloned(),
        );
    }
    downcast_temporal_array!(
        array => array.unary::<_, Int64Type>(i64::from),
        _ => Int64Array::new_null(array.len()),
    )
}

/// Returns one of the [`counts`] of an array.
#[allow(
    clippy::useless_conversion,
    reason = "some temporal types have 32 bits"
)]
fn count_at(array: &dyn Array, row: usize) -> i64 {
    match array.data_type() {
        DataType::Duration(_) => counts(array).value(row),
        _ => downcast_temporal_array!(array => i64::from(array.value(row)), _ => 0),
    }
}

fn units_per_second(unit: TimeUnit) -> i64 {
    match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => NANOS_PER_SECOND,
    }
}

/// Splits a count of a unit into whole seconds and nanoseconds.
fn seconds_and_nanos(count: i64, unit: TimeUnit) -> (i64, u32) {
    let per_second = units_per_second(unit);
    let nanos = count.rem_euclid(per_second) * (NANOS_PER_SECOND / per_second);
    (count.div_euclid(per_second), nanos as u32)
}

/// Converts a count of a unit to microseconds, rounding down.
#[inline]
fn to_micros(count: i64, unit: TimeUnit) -> i64 {
    match unit {
        TimeUnit::Nanosecond => count.div_euclid(1000),
        _ => count.saturating_mul(1_000_000 / units_per_second(unit)),
    }
}

/// Returns text that is marked as a date, a UUID or another `TextType`.
fn typed(text: CompactString, text_type: TextType) -> Value {
    Value::Text(text, Locale::default(), text_type)
}

/// Returns the value of a number that is written with all of its digits.
fn exact_number(text: String) -> Value {
    Decimal::from_str_exact(&text)
        .map_or_else(|_| typed(text.into(), TextType::Number), Value::from)
}

/// Returns the value of an Arrow timestamp. `is_instant` says that its type has a time zone.
fn timestamp(count: i64, unit: TimeUnit, is_instant: bool) -> Value {
    let (seconds, nanos) = seconds_and_nanos(count, unit);
    let time = Timestamp::from_micros(to_micros(count, unit));
    // A `Timestamp` has microseconds, and is formatted much faster than a `DateTime`.
    let with_nanos = if nanos.is_multiple_of(1000) {
        None
    } else {
        DateTime::from_timestamp(seconds, nanos)
    };
    match with_nanos {
        Some(instant) if is_instant => typed(format_compact!("{instant:?}"), TextType::Instant),
        Some(local) => typed(
            format_compact!("{:?}", local.naive_utc()),
            TextType::LocalDateTime,
        ),
        None if is_instant => time.into(),
        None => {
            let mut text = time.to_compact_string();
            text.truncate(text.trim_end_matches('Z').len());
            typed(text, TextType::LocalDateTime)
        }
    }
}

fn date(days: i64) -> Value {
    let midnight = Timestamp::from_micros(to_micros(days * SECONDS_PER_DAY, TimeUnit::Second))
        .to_compact_string();
    typed(
        midnight.split('T').next().unwrap_or_default().into(),
        TextType::Date,
    )
}

fn time_of_day(count: i64, unit: TimeUnit) -> Value {
    let (seconds, nanos) = seconds_and_nanos(count, unit);
    let time = u32::try_from(seconds)
        .ok()
        .and_then(|seconds| NaiveTime::from_num_seconds_from_midnight_opt(seconds, nanos));
    // Some programs write the end of the day, 24:00:00, which `chrono` cannot hold.
    let text = time.map_or_else(
        || {
            format_compact!(
                "{:02}:{:02}:{:02}",
                seconds / 3600,
                seconds / 60 % 60,
                seconds % 60
            )
        },
        |time| time.to_compact_string(),
    );
    typed(text, TextType::TimeOfDay)
}

/// Returns bytes as hexadecimal text: in the usual form of a UUID, or else after `\x`.
fn bytes(bytes: &[u8], field: &Field) -> Value {
    let is_uuid = field.extension_type_name() == Some(UUID_EXTENSION);
    let mut text = CompactString::from(if is_uuid { "" } else { "\\x" });
    for (position, byte) in bytes.iter().enumerate() {
        if is_uuid && matches!(position, 4 | 6 | 8 | 10) {
            text.push('-');
        }
        _ = write!(text, "{byte:02x}");
    }
    typed(
        text,
        if is_uuid {
            TextType::Uuid
        } else {
            TextType::Bytes
        },
    )
}

fn text(text: &str, field: &Field) -> Value {
    if field.extension_type_name() == Some(JSON_EXTENSION) {
        return from_stored(StoredForm::Json(text.into(), Locale::default()));
    }
    text.into()
}

fn list(item_field: &Field, items: &dyn Array) -> Value {
    list_of(
        (0..items.len())
            .map(|row| value_at(item_field, items, row))
            .collect(),
    )
}

/// Returns the value in one row of an array. JSON and intervals are not decoded.
fn value_at(field: &Field, array: &dyn Array, row: usize) -> Value {
    if array.is_null(row) {
        return Value::Null;
    }
    // Converts a narrow float to an `f64` through its shortest text.
    let widen = |shortest: CompactString| shortest.parse().unwrap_or(f64::NAN).into();
    match array.data_type() {
        DataType::Boolean => array.as_boolean().value(row).into(),
        DataType::Float16 => widen(
            array
                .as_primitive::<Float16Type>()
                .value(row)
                .to_compact_string(),
        ),
        DataType::Float32 => widen(
            array
                .as_primitive::<Float32Type>()
                .value(row)
                .to_compact_string(),
        ),
        DataType::Float64 => array.as_primitive::<Float64Type>().value(row).into(),
        DataType::Decimal32(..) => {
            exact_number(array.as_primitive::<Decimal32Type>().value_as_string(row))
        }
        DataType::Decimal64(..) => {
            exact_number(array.as_primitive::<Decimal64Type>().value_as_string(row))
        }
        DataType::Decimal128(_, scale) => {
            let decimals = array.as_primitive::<Decimal128Type>();
            match Number::new(decimals.value(row), *scale) {
                Some(number) => number.to_decimal().into(),
                None => exact_number(decimals.value_as_string(row)),
            }
        }
        DataType::Decimal256(..) => {
            exact_number(array.as_primitive::<Decimal256Type>().value_as_string(row))
        }
        DataType::Utf8 => text(array.as_string::<i32>().value(row), field),
        DataType::LargeUtf8 => text(array.as_string::<i64>().value(row), field),
        DataType::Utf8View => text(array.as_string_view().value(row), field),
        DataType::Binary => bytes(array.as_binary::<i32>().value(row), field),
        DataType::LargeBinary => bytes(array.as_binary::<i64>().value(row), field),
        DataType::BinaryView => bytes(array.as_binary_view().value(row), field),
        DataType::FixedSizeBinary(_) if is_interval(field) => from_stored(StoredForm::Interval(
            array.as_fixed_size_binary().value(row).into(),
        )),
        DataType::FixedSizeBinary(_) => bytes(array.as_fixed_size_binary().value(row), field),
        DataType::Timestamp(unit, zone) => timestamp(count_at(array, row), *unit, zone.is_some()),
        DataType::Date32 => date(array.as_primitive::<Date32Type>().value(row).into()),
        DataType::Date64 => date(
            array
                .as_primitive::<Date64Type>()
                .value(row)
                .div_euclid(SECONDS_PER_DAY * 1000),
        ),
        DataType::Time32(unit) | DataType::Time64(unit) => time_of_day(count_at(array, row), *unit),
        DataType::Duration(unit) => Value::Duration(to_micros(count_at(array, row), *unit)),
        DataType::List(item) => list(item, &array.as_list::<i32>().value(row)),
        DataType::LargeList(item) => list(item, &array.as_list::<i64>().value(row)),
        DataType::FixedSizeList(item, _) => list(item, &array.as_fixed_size_list().value(row)),
        DataType::Struct(fields) => {
            let columns = fields.iter().zip(array.as_struct().columns());
            let values = columns
                .map(|(field, column)| (field.name().as_str(), value_at(field, column, row)));
            values.collect::<Row>().into()
        }
        DataType::Map(..) => {
            let entries = array.as_map().value(row);
            let part =
                |part: usize, entry| value_at(&entries.fields()[part], entries.column(part), entry);
            let values = (0..entries.len())
                .map(|entry| (CompactString::from(part(0, entry).text()), part(1, entry)));
            values.collect::<Row>().into()
        }
        _ => {
            downcast_integer_array!(array => Value::Number(array.value(row).into()), _ => Value::Null)
        }
    }
}

/// Returns the first type in `data_type` that has no mapping to a value, if there is such a type.
pub(crate) fn unsupported_type(data_type: &DataType) -> Option<&DataType> {
    match data_type {
        DataType::List(inner)
        | DataType::LargeList(inner)
        | DataType::FixedSizeList(inner, _)
        | DataType::Map(inner, _) => unsupported_type(inner.data_type()),
        DataType::Struct(fields) => fields
            .iter()
            .find_map(|field| unsupported_type(field.data_type())),
        DataType::Interval(_)
        | DataType::Dictionary(..)
        | DataType::RunEndEncoded(..)
        | DataType::Union(..)
        | DataType::ListView(_)
        | DataType::LargeListView(_) => Some(data_type),
        _ => None,
    }
}

impl ArrowColumn {
    pub(super) fn value(&self, row: usize) -> Value {
        let value = self.verbatim(row);
        if has_verbatim(&value) {
            return decoded(&value);
        }
        value
    }

    /// Implements [`Column::verbatim`].
    pub(super) fn verbatim(&self, row: usize) -> Value {
        let mut value = value_at(&self.field, &self.array, row);
        if self.locale != Locale::default() {
            value.localize(self.locale);
        }
        value
    }

    pub(super) fn slice(&self, start: usize, len: usize) -> Self {
        Self {
            array: self.array.slice(start, len),
            ..self.clone()
        }
    }

    pub(super) fn take(&self, rows: &UInt32Array) -> Self {
        let taken = arrow_select::take::take(&self.array, rows, None);
        Self {
            array: taken.expect("the positions are within the array"),
            ..self.clone()
        }
    }

    pub(super) fn is_numeric(&self) -> bool {
        self.array.data_type().is_numeric()
    }

    /// Implements [`Column::to_numbers`].
    pub(super) fn to_numbers(&self) -> Option<Numbers> {
        let array = &*self.array;
        let len = array.len();
        let nulls = array.logical_nulls();
        match array.data_type() {
            DataType::Decimal128(_, scale) => {
                let mantissas = array.as_primitive::<Decimal128Type>().values();
                Numbers::try_build(len, nulls, |row| Number::new(mantissas[row], *scale))
            }
            _ => downcast_integer_array!(
                array => Numbers::try_build(len, nulls, |row| Number::new(array.value(row), 0_u8)),
                _ => Numbers::try_build(len, nulls, |row| Number::from_value(&self.value(row))),
            ),
        }
    }

    /// Implements [`Column::to_times`].
    pub(super) fn to_times(&self) -> Option<(Int64Array, Option<Zone>)> {
        let zone = self.locale.times.zone;
        let micros = match self.array.data_type() {
            // A local time or a date is converted here only if the input has no zone, and so is
            // UTC.
            DataType::Timestamp(unit, array_zone) if array_zone.is_some() || zone.is_none() => {
                match *unit {
                    TimeUnit::Microsecond => counts(&self.array),
                    TimeUnit::Millisecond => {
                        counts(&self.array).unary(|count| to_micros(count, TimeUnit::Millisecond))
                    }
                    unit => counts(&self.array).unary(|count| to_micros(count, unit)),
                }
            }
            DataType::Date32 if zone.is_none() => counts(&self.array)
                .unary(|days| to_micros(days * SECONDS_PER_DAY, TimeUnit::Second)),
            _ => return None,
        };
        Some((micros, zone))
    }
}
