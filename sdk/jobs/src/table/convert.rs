//! Converts whole columns to numbers, times and booleans.
//!
//! Each conversion handles only the common ways of writing a value. It gives what the conversion of
//! each [`Value`] would give, with null for empty text. It returns `None` if any value is written
//! in another way, and the caller then converts the values one at a time. Text is read in its
//! input's *locale*: its decimal separator, its order of day and month, and its time zone.

use arrow_array::{Array, BooleanArray, Int64Array, StringViewArray};
use arrow_buffer::{BooleanBuffer, NullBuffer};
use panewise::time::Zone;

use super::column::Column;
use super::numbers::{Number, Numbers, decimal_point};
use crate::value::{Value, parse_time};

/// The length of the longest JSON number that certainly keeps all of its digits as an `f64`.
const MAX_SHORT_FLOAT_BYTES: usize = 15;

/// Returns which of `len` rows are null, or `None` if `is_valid` holds for all of them.
pub(crate) fn nulls_unless(len: usize, is_valid: impl FnMut(usize) -> bool) -> Option<NullBuffer> {
    let nulls = NullBuffer::new(BooleanBuffer::collect_bool(len, is_valid));
    (nulls.null_count() > 0).then_some(nulls)
}

/// Returns which rows are null or empty text.
pub(crate) fn empty_rows(texts: &StringViewArray) -> Option<NullBuffer> {
    // The lowest 32 bits of an Arrow string view are the length of its text.
    let views = texts.views();
    let empty = nulls_unless(views.len(), |row| views[row] as u32 != 0);
    NullBuffer::union(texts.nulls(), empty.as_ref())
}

impl Column {
    /// Converts the `len` rows of the column to numbers.
    pub(crate) fn to_numbers(&self, len: usize) -> Option<Numbers> {
        match self {
            Self::Decimals(numbers) => Some(numbers.clone()),
            Self::Integers(integers) => Some(Numbers::with_scale(integers.clone(), 0)),
            Self::Floats(floats) => Numbers::from_floats(floats),
            Self::Text(texts, locale) => {
                let point = decimal_point(locale.decimal_comma);
                Numbers::try_build(len, empty_rows(texts), |row| {
                    Number::parse(texts.value(row).as_bytes(), point)
                })
            }
            Self::Json(raw, _) => {
                // The only JSON value that starts with `n` is `null`.
                let nulls = nulls_unless(len, |row| {
                    raw.is_valid(row) && raw.value(row).first() != Some(&b'n')
                });
                Numbers::try_build(len, nulls, |row| {
                    let text = raw.value(row);
                    let number = Number::parse(text, b'.')?;
                    // A short JSON number with decimals is read as a float, which loses trailing
                    // zeros. `shortest` does the same. `scale` is the number of decimals.
                    if number.scale == 0 || text.len() <= MAX_SHORT_FLOAT_BYTES {
                        return Some(number.shortest());
                    }
                    Number::from_value(&self.value(row))
                })
            }
            Self::Constant(value) => {
                let number = Number::from_value(value)?;
                Some(Numbers::with_scale(
                    Int64Array::from_value(number.mantissa, len),
                    number.scale,
                ))
            }
            Self::Arrow(column) => column.to_numbers(),
            Self::Values(values) => {
                let nulls = nulls_unless(len, |row| !values[row].is_empty());
                Numbers::try_build(len, nulls, |row| Number::from_value(&values[row]))
            }
            Self::Booleans(_) | Self::Times(..) | Self::Nested(..) | Self::Verbatim(_) => None,
        }
    }

    /// Converts the `len` rows of the column to times in microseconds, and returns those with their
    /// zone.
    pub(crate) fn to_times(&self, len: usize) -> Option<(Int64Array, Option<Zone>)> {
        match self {
            Self::Times(micros, zone) => Some((micros.clone(), *zone)),
            Self::Constant(Value::Time(time, zone)) => {
                Some((Int64Array::from_value(time.as_micros(), len), *zone))
            }
            Self::Text(texts, locale) => {
                let nulls = empty_rows(texts);
                let mut micros = vec![0; len];
                for (row, micros) in micros.iter_mut().enumerate() {
                    if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                        *micros = parse_time(texts.value(row), *locale)?.as_micros();
                    }
                }
                Some((Int64Array::new(micros.into(), nulls), locale.times.zone))
            }
            Self::Arrow(column) => column.to_times(),
            _ => None,
        }
    }

    /// Converts the `len` rows of the column to booleans.
    pub(crate) fn to_booleans(&self, len: usize) -> Option<BooleanArray> {
        if let Self::Booleans(booleans) = self {
            return Some(booleans.clone());
        }
        let booleans: Result<Vec<_>, _> = (0..len).map(|row| self.value(row).to_bool()).collect();
        Some(booleans.ok()?.into())
    }

    /// Returns whether every value that is not null is a number, as opposed to text such as `"12"`.
    pub(crate) fn is_numeric(&self) -> bool {
        let is_number =
            |value: &Value| matches!(value, Value::Null | Value::Number(_) | Value::Float(_));
        match self {
            Self::Integers(_) | Self::Decimals(_) | Self::Floats(_) => true,
            Self::Json(raw, _) => raw
                .iter()
                .flatten()
                .all(|text| matches!(text, [b'-' | b'0'..=b'9' | b'n', ..])),
            Self::Arrow(column) => column.is_numeric(),
            Self::Constant(value) => is_number(value),
            Self::Values(values) => values.iter().all(is_number),
            _ => false,
        }
    }
}
