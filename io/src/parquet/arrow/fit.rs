//! Converts one value to the type of a column, or says why the value does not fit.
//!
//! An *instant* is a timestamp with a time zone, and a *local time* is a timestamp without one. A
//! *fraction* is a number that is not whole. A decimal's *scale* is its number of digits after the
//! point.

use std::borrow::Cow;
use std::fmt::LowerExp;
use std::str::FromStr;

use arrow_schema::{DataType, Field, TimeUnit};
use chrono::{FixedOffset, NaiveTime, Timelike};
use panewise_sdk::time::{Spelling, Timestamp, Zone};
use serde::Serialize;

use super::number::Decimal;
use super::scalar::{NANOS_PER_DAY, NANOS_PER_SECOND, Scalar, nanos_per};
use super::{Misfit, is_uuid, type_name};
use crate::Locale;
use crate::local_text::TIME_AS_DATE;

/// The most characters of a value that a message shows.
const MAX_SHOWN_CHARS: usize = 64;

const NOT_A_NUMBER: &str = "is not a number of up to 38 digits";
const OUT_OF_RANGE: &str = "is out of range";
const ROUNDED: &str = "would be rounded";
const WRONG_TYPE: &str = "is of another type";

/// Which roundings a conversion may make.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rounding {
    /// A value that would be rounded is an error.
    Never,
    /// The user has chosen the column's type, so a fraction may become the nearest float, and a
    /// time may lose its digits below a microsecond, which is the precision of Panewise's
    /// `Timestamp`.
    Usual,
}

/// A value in the form that its column stores.
pub(super) enum Cell<'a> {
    Null,
    Bool(bool),
    /// An integer, the digits of a decimal, or the count of a date's or a time's units.
    Integer(i128),
    Float(f64),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
}

/// The reason why a value does not fit, such as "is out of range". In a message it follows the
/// value.
type Cause = Cow<'static, str>;

/// Converts values to the type of one column.
pub(super) struct Fitter<'a> {
    pub(super) column: &'a Field,
    /// The conventions for parsing text: the decimal separator, the order of day and month, and the
    /// time zone.
    pub(super) locale: Locale,
    pub(super) rounding: Rounding,
}

impl Fitter<'_> {
    pub(super) fn fit<'v>(&self, value: Scalar<'v>) -> Result<Cell<'v>, Misfit> {
        self.convert(value).map_err(|cause| {
            let shown = match value.text() {
                Some(text) => format!(
                    "`{}`",
                    text.chars().take(MAX_SHOWN_CHARS).collect::<String>()
                ),
                None => "the value".into(),
            };
            let column = type_name(self.column);
            Misfit::new(format!(
                "does not fit its column of type {column}: {shown} {cause}"
            ))
        })
    }

    fn convert<'v>(&self, value: Scalar<'v>) -> Result<Cell<'v>, Cause> {
        let value = match (self.column.data_type(), value) {
            (DataType::Utf8View, _) => return Ok(Cell::Text(value.text().ok_or(WRONG_TYPE)?)),
            (DataType::BinaryView, Scalar::Text("")) if self.column.is_nullable() => {
                return Ok(Cell::Null);
            }
            // Text of the form `\x` and hex digits is decoded to bytes. Any other text is stored as
            // it is, because older Parquet writers use binary columns for text.
            (DataType::BinaryView, Scalar::Text(text)) => {
                let bytes = text
                    .strip_prefix("\\x")
                    .and_then(|digits| hex::decode(digits).ok());
                return Ok(Cell::Bytes(
                    bytes.map_or(text.as_bytes().into(), Cow::Owned),
                ));
            }
            (_, Scalar::Text(text)) if text.trim().is_empty() => return Ok(Cell::Null),
            (_, Scalar::Text(text)) => Scalar::Text(text.trim()),
            _ => value,
        };
        let integer = match self.column.data_type() {
            DataType::Boolean => return boolean(value).map(Cell::Bool),
            DataType::Float32 => return self.float::<f32>(value).map(Cell::Float),
            DataType::Float64 => return self.float::<f64>(value).map(Cell::Float),
            DataType::BinaryView | DataType::FixedSizeBinary(_) => {
                return self.bytes(value).map(Cell::Bytes);
            }
            DataType::Int8 => within::<i8>(self.digits(value, 0)?),
            DataType::Int16 => within::<i16>(self.digits(value, 0)?),
            DataType::Int32 => within::<i32>(self.digits(value, 0)?),
            DataType::Int64 => within::<i64>(self.digits(value, 0)?),
            DataType::UInt8 => within::<u8>(self.digits(value, 0)?),
            DataType::UInt16 => within::<u16>(self.digits(value, 0)?),
            DataType::UInt32 => within::<u32>(self.digits(value, 0)?),
            DataType::UInt64 => within::<u64>(self.digits(value, 0)?),
            &DataType::Decimal128(precision, scale) => {
                let digits = self.digits(value, scale.into())?;
                (digits.unsigned_abs() < 10_u128.saturating_pow(precision.into())).then_some(digits)
            }
            DataType::Date32 => within::<i32>(self.date(value)?),
            &(DataType::Time32(unit) | DataType::Time64(unit)) => {
                let count = self.time_of_day(value, unit)?;
                (0..=NANOS_PER_DAY / nanos_per(unit))
                    .contains(&count)
                    .then_some(count)
            }
            DataType::Timestamp(unit, zone) => {
                within::<i64>(self.timestamp(value, *unit, zone.is_some())?)
            }
            _ => return Err(WRONG_TYPE.into()),
        };
        Ok(Cell::Integer(integer.ok_or(OUT_OF_RANGE)?))
    }

    /// Rewrites a number such as `1.234,50` as `1234.50` if the locale has a decimal comma.
    /// Otherwise returns the text unchanged.
    fn plain<'v>(&self, text: &'v str) -> Result<Cow<'v, str>, Cause> {
        if !self.locale.decimal_comma {
            return Ok(text.into());
        }
        let plain = self.locale.plain_number(text);
        Ok(plain.ok_or("is not a number under `decimal_comma`")?.into())
    }

    /// Returns a number times 10 to the power of `scale`, such as 150 for 1.5 at the scale 2. Fails
    /// if the result is not whole.
    fn digits(&self, value: Scalar<'_>, scale: i32) -> Result<i128, Cause> {
        let number = match value {
            Scalar::Number(number) => Some(number),
            Scalar::Float32(float) => Decimal::of_float(float),
            Scalar::Float64(float) => Decimal::of_float(float),
            Scalar::Text(text) => Decimal::parse(&self.plain(text)?),
            _ => return Err(WRONG_TYPE.into()),
        };
        let number = number.ok_or(NOT_A_NUMBER)?;
        let cause = if number.scale > scale {
            ROUNDED
        } else {
            OUT_OF_RANGE
        };
        Ok(number.at_scale(scale).ok_or(cause)?)
    }

    fn may_round_fractions(&self) -> bool {
        self.rounding == Rounding::Usual
    }

    /// Converts a value to a float of type `F`. A whole number that is given as an integer, a
    /// decimal or text may be an identifier, so it is an error if the float neither equals that
    /// number nor prints as it, even where fractions may be rounded. Numbers of more than 38 digits
    /// are not checked.
    fn float<F: FromStr + LowerExp + Serialize + Into<f64> + Copy>(
        &self,
        value: Scalar<'_>,
    ) -> Result<f64, Cause> {
        let text = match value {
            Scalar::Float32(float) => return Ok(float.into()),
            Scalar::Float64(float) if size_of::<F>() == size_of::<f64>() => return Ok(float),
            Scalar::Float64(float) if float.is_finite() && (float as f32).is_infinite() => {
                return Err(OUT_OF_RANGE.into());
            }
            Scalar::Float64(float) if !float.is_finite() || self.may_round_fractions() => {
                return Ok(float);
            }
            Scalar::Float64(float) if f64::from(float as f32) == float => return Ok(float),
            Scalar::Float64(float) => format!("{float:e}").into(),
            Scalar::Number(number) => number.to_string().into(),
            Scalar::Text(text) => self.plain(text)?,
            _ => return Err(WRONG_TYPE.into()),
        };
        let float: F = text.parse().map_err(|_| "is not a number")?;
        let wide: f64 = float.into();
        if !wide.is_finite() && text.contains(|letter: char| letter.is_ascii_digit()) {
            return Err(OUT_OF_RANGE.into());
        }
        let Some(number) = Decimal::parse(&text) else {
            return Ok(wide);
        };
        let is_kept = match number.at_scale(0) {
            Some(whole) if whole == wide as i128 => true,
            None if self.may_round_fractions() => true,
            _ => is_shortest_text(number, float),
        };
        if is_kept {
            Ok(wide)
        } else {
            Err(ROUNDED.into())
        }
    }

    fn bytes<'v>(&self, value: Scalar<'v>) -> Result<Cow<'v, [u8]>, Cause> {
        let bytes: Cow<'v, [u8]> = match value {
            Scalar::Bytes(bytes) | Scalar::Uuid(bytes) => bytes.into(),
            Scalar::Text(text) if is_uuid(self.column) => {
                let lengths = text.split('-').map(str::len);
                let has_form = text.len() == 32 || lengths.eq([8, 4, 4, 4, 12]);
                let bytes = hex::decode(text.replace('-', "")).ok().filter(|_| has_form);
                bytes.ok_or("is not a UUID")?.into()
            }
            _ => return Err(WRONG_TYPE.into()),
        };
        match *self.column.data_type() {
            DataType::FixedSizeBinary(length) if bytes.len() != length as usize => {
                Err(format!("does not have {length} bytes").into())
            }
            _ => Ok(bytes),
        }
    }

    /// Parses a time to nanoseconds since the Unix epoch. The locale's zone applies only to an
    /// instant, because a date or a local time is stored as it is written.
    fn parse_time(&self, text: &str, is_instant: bool) -> Result<i128, Cause> {
        // A `Spelling` holds the order of day and month, and the zone of a time that names none.
        let spelling = Spelling {
            zone: self.locale.times.zone.filter(|_| is_instant),
            ..self.locale.times
        };
        let time = if spelling == Spelling::default() {
            text.parse::<Timestamp>()
        } else {
            spelling.parse(text)
        };
        let time = time.map_err(|error| format!("cannot be read: {error}"))?;
        Ok(i128::from(time.as_micros()) * 1000)
    }

    /// Returns the days since the Unix epoch. A number is taken as that count.
    fn date(&self, value: Scalar<'_>) -> Result<i128, Cause> {
        // `is_ambiguous` says that the day depends on a time zone that has not been chosen. Such a
        // time is accepted only if it is midnight in UTC.
        let (nanos, is_ambiguous) = match value {
            Scalar::Date(days) => return Ok(days.into()),
            Scalar::Number(_) => return self.digits(value, 0),
            Scalar::Timestamp(nanos, None) => (nanos, false),
            Scalar::Timestamp(nanos, Some("UTC" | "Z" | "+00:00")) => (nanos, true),
            Scalar::Timestamp(nanos, Some(zone)) => (nanos + offset_nanos(zone, nanos)?, false),
            Scalar::Text(text) => {
                let nanos = self.parse_time(text, false)?;
                // A UTC offset in the text can put the time, in UTC, on another day than the date
                // in the text.
                let written = text.split(['T', ' ']).next().unwrap_or(text);
                let is_other_day = written.len() < text.len()
                    && self.parse_time(written, false).is_ok_and(|midnight| {
                        midnight.div_euclid(NANOS_PER_DAY) != nanos.div_euclid(NANOS_PER_DAY)
                    });
                (nanos, text.ends_with('Z') || is_other_day)
            }
            _ => return Err(WRONG_TYPE.into()),
        };
        if is_ambiguous && nanos % NANOS_PER_DAY != 0 {
            let (cause, remedy) = TIME_AS_DATE;
            return Err(format!("{cause}; {remedy}").into());
        }
        Ok(nanos.div_euclid(NANOS_PER_DAY))
    }

    /// Returns the time since midnight, counted in `unit`. A number is taken as that count.
    fn time_of_day(&self, value: Scalar<'_>, unit: TimeUnit) -> Result<i128, Cause> {
        let nanos = match value {
            Scalar::Number(_) => return self.digits(value, 0),
            Scalar::TimeOfDay(nanos) => nanos,
            // The end of the day is a valid time in SQL, but `chrono` cannot hold it.
            Scalar::Text("24:00:00") => NANOS_PER_DAY,
            Scalar::Text(text) => {
                let time: NaiveTime = text.parse().map_err(|_| "is not a time such as 14:30:00")?;
                i128::from(time.num_seconds_from_midnight()) * NANOS_PER_SECOND
                    + i128::from(time.nanosecond())
            }
            _ => return Err(WRONG_TYPE.into()),
        };
        self.in_units(nanos, unit)
    }

    /// Returns the time since the Unix epoch, counted in `unit`. A number is taken as that count.
    fn timestamp(
        &self,
        value: Scalar<'_>,
        unit: TimeUnit,
        is_instant: bool,
    ) -> Result<i128, Cause> {
        let nanos = match value {
            Scalar::Number(_) => return self.digits(value, 0),
            // A local date-time gets the time that clocks show in the instant's zone.
            Scalar::Timestamp(nanos, Some(zone)) if !is_instant && zone != "UTC" => {
                nanos + offset_nanos(zone, nanos)?
            }
            Scalar::Timestamp(nanos, _) => nanos,
            Scalar::Date(days) => i128::from(days) * NANOS_PER_DAY,
            Scalar::Text(text) if unit == TimeUnit::Nanosecond => {
                self.parse_time(text, is_instant)? + nanos_after_micros(text)
            }
            Scalar::Text(text) => self.parse_time(text, is_instant)?,
            _ => return Err(WRONG_TYPE.into()),
        };
        self.in_units(nanos, unit)
    }

    /// Converts nanoseconds to a count of `unit`. Fails if that needs more rounding than is
    /// allowed.
    fn in_units(&self, nanos: i128, unit: TimeUnit) -> Result<i128, Cause> {
        let lost = nanos.rem_euclid(nanos_per(unit));
        if lost >= 1000 || (lost > 0 && self.rounding == Rounding::Never) {
            return Err(ROUNDED.into());
        }
        Ok(nanos.div_euclid(nanos_per(unit)))
    }
}

/// Returns whether a number is the shortest decimal that identifies a float. If two such decimals
/// are equally near to the float, the standard library prints the greater and `serde_json` prints
/// the one with an even last digit, so both are accepted.
fn is_shortest_text(number: Decimal, float: impl LowerExp + Serialize + Copy) -> bool {
    let equals_number =
        |shortest: Option<Decimal>| shortest.is_some_and(|text| text.equals(number));
    equals_number(Decimal::of_float(float))
        || serde_json::to_string(&float).is_ok_and(|text| equals_number(Decimal::parse(&text)))
}

/// Returns a number if the integer type `I` can hold it.
fn within<I: TryFrom<i128>>(number: i128) -> Option<i128> {
    I::try_from(number).is_ok().then_some(number)
}

fn boolean(value: Scalar<'_>) -> Result<bool, Cause> {
    match value {
        Scalar::Bool(boolean) => Ok(boolean),
        Scalar::Text(text) => Ok(parse_boolean(text).ok_or("is neither true nor false")?),
        _ => Err(WRONG_TYPE.into()),
    }
}

pub(super) fn parse_boolean(text: &str) -> Option<bool> {
    match &*text.to_ascii_lowercase() {
        "true" | "yes" | "1" => Some(true),
        "false" | "no" | "0" => Some(false),
        _ => None,
    }
}

/// Returns the seventh to ninth digits of the fraction of a time's seconds, which a `Timestamp`
/// does not keep.
fn nanos_after_micros(text: &str) -> i128 {
    let fraction = text.rsplit_once('.').map_or("", |(_, fraction)| fraction);
    let digits = fraction.bytes().take_while(u8::is_ascii_digit).skip(6);
    let padded = digits.chain([b'0'; 3]).take(3);
    padded.fold(0, |nanos, digit| nanos * 10 + i128::from(digit - b'0'))
}

/// Returns how far the clocks of an Arrow time zone, which is a name or an offset, are ahead of UTC
/// at an instant.
fn offset_nanos(zone: &str, nanos: i128) -> Result<i128, Cause> {
    let offset = match zone.parse::<FixedOffset>() {
        Ok(offset) => offset,
        Err(_) => {
            let zone: Zone = zone
                .parse()
                .map_err(|_| format!("has the unknown zone `{zone}`"))?;
            let micros = nanos
                .div_euclid(1000)
                .try_into()
                .map_err(|_| OUT_OF_RANGE)?;
            *zone
                .local(Timestamp::from_micros(micros))
                .ok_or(OUT_OF_RANGE)?
                .offset()
        }
    };
    Ok(i128::from(offset.local_minus_utc()) * NANOS_PER_SECOND)
}
