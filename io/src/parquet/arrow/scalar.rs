//! Single values of Arrow arrays, and their conversion to text.

use std::borrow::Cow;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrowPrimitiveType, types};
use arrow_schema::{DataType, Field, TimeUnit};
use chrono::{DateTime, NaiveDate, NaiveTime, SecondsFormat};
use panewise_sdk::time::Timestamp;

use super::number::Decimal;

pub(super) const NANOS_PER_SECOND: i128 = 1_000_000_000;
pub(super) const NANOS_PER_DAY: i128 = 86_400 * NANOS_PER_SECOND;

/// A value that is not null, and is not a list, a map or a struct.
#[derive(Clone, Copy)]
pub(super) enum Scalar<'a> {
    Bool(bool),
    /// An integer or a decimal.
    Number(Decimal),
    Float32(f32),
    Float64(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
    Uuid(&'a [u8]),
    /// Days since the Unix epoch.
    Date(i32),
    /// Nanoseconds since midnight.
    TimeOfDay(i128),
    /// Nanoseconds since the Unix epoch, and the column's time zone, which is `None` for a local
    /// date and time.
    Timestamp(i128, Option<&'a str>),
}

pub(super) fn nanos_per(unit: TimeUnit) -> i128 {
    match unit {
        TimeUnit::Second => NANOS_PER_SECOND,
        TimeUnit::Millisecond => 1_000_000,
        TimeUnit::Microsecond => 1_000,
        TimeUnit::Nanosecond => 1,
    }
}

impl<'a> Scalar<'a> {
    pub(super) fn integer(number: impl Into<i128>) -> Self {
        Self::Number(Decimal::integer(number.into()))
    }

    /// Returns the value as text, with dates and times in ISO 8601. Returns `None` for bytes, and
    /// for a date or time that is out of range.
    pub(super) fn text(self) -> Option<Cow<'a, str>> {
        let text = match self {
            Self::Text(text) => return Some(text.into()),
            Self::Bytes(_) => return None,
            Self::Bool(boolean) => boolean.to_string(),
            Self::Number(number) => number.to_string(),
            Self::Float32(float) => float.to_string(),
            Self::Float64(float) => float.to_string(),
            Self::Uuid(bytes) => {
                let groups =
                    [0..4, 4..6, 6..8, 8..10, 10..16].map(|at| bytes.get(at).map(hex::encode));
                groups.into_iter().collect::<Option<Vec<_>>>()?.join("-")
            }
            Self::Date(days) => date(days)?.to_string(),
            Self::TimeOfDay(nanos) => {
                let (seconds, nanos) = seconds_and_nanos(nanos)?;
                NaiveTime::from_num_seconds_from_midnight_opt(seconds.try_into().ok()?, nanos)?
                    .to_string()
            }
            Self::Timestamp(nanos, zone) => {
                let (seconds, rest) = seconds_and_nanos(nanos)?;
                match DateTime::from_timestamp(seconds, rest) {
                    Some(time) if zone.is_none() => format!("{:?}", time.naive_utc()),
                    Some(time) => time.to_rfc3339_opts(SecondsFormat::AutoSi, true),
                    // Extreme values, such as `Timestamp::MAX`, are outside the range of `chrono`.
                    None => Timestamp::from_micros((nanos / 1000).try_into().ok()?).to_string(),
                }
            }
        };
        Some(text.into())
    }
}

fn date(days: i32) -> Option<NaiveDate> {
    Some(DateTime::from_timestamp(i64::from(days) * 86_400, 0)?.date_naive())
}

fn seconds_and_nanos(nanos: i128) -> Option<(i64, u32)> {
    let seconds = nanos.div_euclid(NANOS_PER_SECOND).try_into().ok()?;
    Some((seconds, nanos.rem_euclid(NANOS_PER_SECOND) as u32))
}

/// A function that returns an array's value at a row index. The value must not be null.
pub(super) type Scalars<'a> = Box<dyn Fn(usize) -> Scalar<'a> + 'a>;

fn primitives<'a, T: ArrowPrimitiveType>(
    array: &'a dyn Array,
    convert: impl Fn(T::Native) -> Scalar<'a> + 'a,
) -> Scalars<'a> {
    let array = array.as_primitive::<T>();
    Box::new(move |row| convert(array.value(row)))
}

/// Returns the values of an array, or `None` if they are not scalars.
pub(super) fn scalars<'a>(array: &'a dyn Array, field: &Field) -> Option<Scalars<'a>> {
    macro_rules! each {
        ($array:expr, $variant:path) => {{
            let array = $array;
            Box::new(move |row| $variant(array.value(row)))
        }};
    }
    let decimal = |digits: i128, scale: i8| {
        let scale = scale.into();
        Scalar::Number(Decimal { digits, scale })
    };
    Some(match array.data_type() {
        DataType::Boolean => each!(array.as_boolean(), Scalar::Bool),
        DataType::Utf8 => each!(array.as_string::<i32>(), Scalar::Text),
        DataType::LargeUtf8 => each!(array.as_string::<i64>(), Scalar::Text),
        DataType::Utf8View => each!(array.as_string_view(), Scalar::Text),
        DataType::Binary => each!(array.as_binary::<i32>(), Scalar::Bytes),
        DataType::LargeBinary => each!(array.as_binary::<i64>(), Scalar::Bytes),
        DataType::BinaryView => each!(array.as_binary_view(), Scalar::Bytes),
        DataType::FixedSizeBinary(16) if super::is_uuid(field) => {
            each!(array.as_fixed_size_binary(), Scalar::Uuid)
        }
        DataType::FixedSizeBinary(_) => each!(array.as_fixed_size_binary(), Scalar::Bytes),
        DataType::Int8 => primitives::<types::Int8Type>(array, Scalar::integer),
        DataType::Int16 => primitives::<types::Int16Type>(array, Scalar::integer),
        DataType::Int32 => primitives::<types::Int32Type>(array, Scalar::integer),
        DataType::Int64 => primitives::<types::Int64Type>(array, Scalar::integer),
        DataType::UInt8 => primitives::<types::UInt8Type>(array, Scalar::integer),
        DataType::UInt16 => primitives::<types::UInt16Type>(array, Scalar::integer),
        DataType::UInt32 => primitives::<types::UInt32Type>(array, Scalar::integer),
        DataType::UInt64 => primitives::<types::UInt64Type>(array, Scalar::integer),
        DataType::Float16 => {
            primitives::<types::Float16Type>(array, |float| Scalar::Float32(float.into()))
        }
        DataType::Float32 => primitives::<types::Float32Type>(array, Scalar::Float32),
        DataType::Float64 => primitives::<types::Float64Type>(array, Scalar::Float64),
        &DataType::Decimal32(_, scale) => {
            primitives::<types::Decimal32Type>(array, move |digits| decimal(digits.into(), scale))
        }
        &DataType::Decimal64(_, scale) => {
            primitives::<types::Decimal64Type>(array, move |digits| decimal(digits.into(), scale))
        }
        &DataType::Decimal128(_, scale) => {
            primitives::<types::Decimal128Type>(array, move |digits| decimal(digits, scale))
        }
        DataType::Date32 => primitives::<types::Date32Type>(array, Scalar::Date),
        &(DataType::Time32(unit) | DataType::Time64(unit)) => {
            let time = move |count: i64| Scalar::TimeOfDay(i128::from(count) * nanos_per(unit));
            let short = move |count: i32| time(count.into());
            match unit {
                TimeUnit::Second => primitives::<types::Time32SecondType>(array, short),
                TimeUnit::Millisecond => primitives::<types::Time32MillisecondType>(array, short),
                TimeUnit::Microsecond => primitives::<types::Time64MicrosecondType>(array, time),
                TimeUnit::Nanosecond => primitives::<types::Time64NanosecondType>(array, time),
            }
        }
        DataType::Timestamp(unit, zone) => {
            let time = move |count: i64| {
                Scalar::Timestamp(i128::from(count) * nanos_per(*unit), zone.as_deref())
            };
            match unit {
                TimeUnit::Second => primitives::<types::TimestampSecondType>(array, time),
                TimeUnit::Millisecond => primitives::<types::TimestampMillisecondType>(array, time),
                TimeUnit::Microsecond => primitives::<types::TimestampMicrosecondType>(array, time),
                TimeUnit::Nanosecond => primitives::<types::TimestampNanosecondType>(array, time),
            }
        }
        _ => return None,
    })
}
