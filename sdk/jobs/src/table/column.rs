//! The values of one field in a `RowBatch`, a group of rows that is stored by column.
//!
//! A *locale* is an input's conventions for numbers and times: its decimal separator, its order of
//! day and month, and its time zone. Text has a *declared type* if its input says that the text is
//! a date, a UUID or another `TextType`.

use std::sync::Arc;

use arrow_array::{
    Array, BinaryViewArray, BooleanArray, Float64Array, Int64Array, StringViewArray, UInt32Array,
};
use arrow_buffer::NullBuffer;
use panewise::io::{Locale, TextType};
use panewise::time::{Timestamp, Zone};

use super::RowBatch;
use super::from_arrow::ArrowColumn;
use super::numbers::Numbers;
use crate::json;
use crate::value::Value;
use crate::verbatim::{decoded, has_verbatim};

/// The length of the longest text that an Arrow string view holds in itself, after the four bytes
/// that hold its length.
pub(crate) const MAX_INLINE_BYTES: usize = 12;

/// A column. The variants differ only in how they hold their values, and a formula over the rows
/// gives the same result for any two columns that have the same [values](Self::value).
#[derive(Clone)]
pub(crate) enum Column {
    /// The same value in every row.
    Constant(Value),
    /// Text of no declared type, with the locale of its input.
    Text(StringViewArray, Locale),
    Integers(Int64Array),
    Decimals(Numbers),
    Floats(Float64Array),
    Booleans(BooleanArray),
    /// Instants in microseconds, with the zone of their input.
    Times(Int64Array, Option<Zone>),
    /// Valid JSON text, which is parsed only where it is used. The text is null in a row that lacks
    /// the field.
    Json(BinaryViewArray, Locale),
    /// An Arrow array of any other Arrow type.
    Arrow(ArrowColumn),
    /// Nested rows, such as the right side of a join, as their positions in another batch. A
    /// position is null for a null value.
    Nested(Arc<RowBatch>, UInt32Array),
    /// Values that may be of different variants of `Value`.
    Values(Arc<[Value]>),
    /// Values of which some are [verbatim](crate::verbatim), and are decoded where they are used.
    Verbatim(Arc<[Value]>),
}

/// Returns the values of an array at the given positions. A null position gives null.
pub(super) fn take_array<A: Array + Clone + 'static>(array: &A, rows: &UInt32Array) -> A {
    let taken = arrow_select::take::take(array, rows, None).ok();
    let taken = taken.and_then(|taken| taken.as_any().downcast_ref().cloned());
    taken.expect("the positions are within the array, and the type does not change")
}

/// Parses text that has been validated as JSON.
pub(super) fn parse_json(raw: &[u8], locale: Locale) -> Value {
    let mut value = str::from_utf8(raw)
        .ok()
        .and_then(json::parse)
        .unwrap_or(Value::Null);
    if locale != Locale::default() {
        value.localize(locale);
    }
    value
}

/// Converts each value that is not null. Returns `None` as soon as `convert` does.
fn convert_all<'a, T, A: FromIterator<Option<T>>>(
    values: &'a [Value],
    convert: impl Fn(&'a Value) -> Option<T>,
) -> Option<A> {
    let converted = values.iter().map(|value| match value {
        Value::Null => Some(None),
        _ => convert(value).map(Some),
    });
    // Arrow's arrays need to know their length before they are collected.
    let converted: Option<Vec<_>> = converted.collect();
    Some(converted?.into_iter().collect())
}

impl Column {
    /// Returns a column of these values, as an Arrow array if, apart from nulls, all of them are
    /// floats or all are text of one locale and no declared type.
    pub(crate) fn from_values(values: Vec<Value>) -> Self {
        let typed = match values.iter().find(|value| **value != Value::Null) {
            Some(Value::Text(..)) => {
                // Text without digits always has the default locale, and all other text has its
                // input's locale. The default sorts first, so `max` finds the input's locale.
                let locale = values.iter().map(Value::locale).max().unwrap_or_default();
                let texts = convert_all(&values, |value| match value {
                    Value::Text(text, ..)
                        if *value == Value::typed_text(text, TextType::Plain, locale) =>
                    {
                        Some(text.as_str())
                    }
                    _ => None,
                });
                texts.map(|texts| Self::Text(texts, locale))
            }
            Some(Value::Float(_)) => convert_all(&values, |value| match value {
                Value::Float(bits) => Some(f64::from_bits(*bits)),
                _ => None,
            })
            .map(Self::Floats),
            _ => None,
        };
        typed.unwrap_or_else(|| Self::untyped(values.into()))
    }

    /// Returns a column that holds the values as they are.
    pub(super) fn untyped(values: Arc<[Value]>) -> Self {
        if values.iter().any(has_verbatim) {
            Self::Verbatim(values)
        } else {
            Self::Values(values)
        }
    }

    /// Returns the value in a row, with its [verbatim](crate::verbatim) parts not decoded.
    pub(crate) fn verbatim(&self, row: usize) -> Value {
        match self {
            Self::Verbatim(values) => values[row].clone(),
            Self::Arrow(column) => column.verbatim(row),
            Self::Nested(batch, rows) if rows.is_valid(row) => {
                batch.verbatim_row(rows.value(row) as usize).into()
            }
            _ => self.value(row),
        }
    }

    /// Returns the value in a row. A field that the row lacks is null.
    #[inline]
    pub(crate) fn value(&self, row: usize) -> Value {
        match self {
            Self::Constant(value) => value.clone(),
            Self::Values(values) => values[row].clone(),
            Self::Verbatim(values) => decoded(&values[row]),
            Self::Arrow(column) => column.value(row),
            _ if self.nulls().is_some_and(|nulls| nulls.is_null(row)) => Value::Null,
            Self::Text(texts, locale) => {
                Value::typed_text(texts.value(row), TextType::Plain, *locale)
            }
            Self::Integers(integers) => integers.value(row).into(),
            Self::Decimals(numbers) => numbers.number(row).to_decimal().into(),
            Self::Floats(floats) => floats.value(row).into(),
            Self::Booleans(booleans) => booleans.value(row).into(),
            Self::Times(micros, zone) => {
                Value::Time(Timestamp::from_micros(micros.value(row)), *zone)
            }
            Self::Json(raw, locale) => parse_json(raw.value(row), *locale),
            Self::Nested(batch, rows) => batch.row(rows.value(row) as usize).into(),
        }
    }

    /// Returns which rows of the column's array are null, if the column is an array that has nulls.
    #[inline]
    pub(crate) fn nulls(&self) -> Option<&NullBuffer> {
        match self {
            Self::Text(texts, _) => texts.nulls(),
            Self::Integers(integers) | Self::Times(integers, _) => integers.nulls(),
            Self::Decimals(numbers) => numbers.mantissas.nulls(),
            Self::Floats(floats) => floats.nulls(),
            Self::Booleans(booleans) => booleans.nulls(),
            Self::Json(raw, _) => raw.nulls(),
            Self::Nested(_, rows) => rows.nulls(),
            Self::Constant(_) | Self::Arrow(_) | Self::Values(_) | Self::Verbatim(_) => None,
        }
    }

    /// Returns whether a row lacks the field, as opposed to having a null in it.
    #[inline]
    pub(crate) fn is_absent(&self, row: usize) -> bool {
        matches!(self, Self::Json(raw, _) if raw.is_null(row))
    }

    /// Returns `len` rows from `start` on.
    pub(super) fn slice(&self, start: usize, len: usize) -> Self {
        match self {
            Self::Constant(_) => self.clone(),
            Self::Text(texts, locale) => Self::Text(texts.slice(start, len), *locale),
            Self::Integers(integers) => Self::Integers(integers.slice(start, len)),
            Self::Decimals(numbers) => Self::Decimals(numbers.slice(start, len)),
            Self::Floats(floats) => Self::Floats(floats.slice(start, len)),
            Self::Booleans(booleans) => Self::Booleans(booleans.slice(start, len)),
            Self::Times(micros, zone) => Self::Times(micros.slice(start, len), *zone),
            Self::Json(raw, locale) => Self::Json(raw.slice(start, len), *locale),
            Self::Arrow(column) => Self::Arrow(column.slice(start, len)),
            Self::Nested(batch, rows) => Self::Nested(Arc::clone(batch), rows.slice(start, len)),
            Self::Values(values) if len == values.len() => self.clone(),
            Self::Values(values) => Self::Values(values[start..start + len].into()),
            Self::Verbatim(values) => Self::Verbatim(values[start..start + len].into()),
        }
    }

    /// Returns the rows at the given positions. A null position gives null.
    pub(crate) fn take(&self, rows: &UInt32Array) -> Self {
        match self {
            Self::Text(texts, locale) => Self::Text(take_array(texts, rows), *locale),
            Self::Integers(integers) => Self::Integers(take_array(integers, rows)),
            Self::Floats(floats) => Self::Floats(take_array(floats, rows)),
            Self::Booleans(booleans) => Self::Booleans(take_array(booleans, rows)),
            Self::Times(micros, zone) => Self::Times(take_array(micros, rows), *zone),
            Self::Nested(batch, inner) => Self::Nested(Arc::clone(batch), take_array(inner, rows)),
            Self::Constant(_) if rows.null_count() == 0 => self.clone(),
            Self::Decimals(numbers) if rows.null_count() == 0 => Self::Decimals(numbers.take(rows)),
            Self::Json(raw, locale) if rows.null_count() == 0 => {
                Self::Json(take_array(raw, rows), *locale)
            }
            Self::Arrow(column) if rows.null_count() == 0 => Self::Arrow(column.take(rows)),
            _ => {
                let value_at =
                    |row: Option<u32>| row.map_or(Value::Null, |row| self.verbatim(row as usize));
                Self::untyped(rows.iter().map(value_at).collect())
            }
        }
    }
}
