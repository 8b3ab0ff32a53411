//! Treats the values of fields as *quantities*, which can be ordered and added: numbers, times and
//! durations.
//!
//! A number is an exact decimal wherever 28 digits can hold it. A number that is too small or too
//! large for that, such as 1e-300 or an infinity, is a 64-bit float.

use std::cmp::Ordering;

use chrono::{NaiveTime, TimeDelta};
use compact_str::ToCompactString;
use rust_decimal::Decimal;

use super::Value;

/// The magnitude below which a decimal, which has at most 28 digits after its point, is less
/// precise than a float.
pub(crate) const MIN_PRECISE_DECIMAL: f64 = 1e-11;

/// Returns the float that is nearest to a decimal number.
pub(crate) fn to_float(number: Decimal) -> f64 {
    number.to_compact_string().parse().unwrap_or(f64::NAN)
}

impl Value {
    /// Converts the value to a `Number` or, if a decimal cannot hold the value, to a `Float`.
    pub(crate) fn to_numeric(&self) -> Result<Self, String> {
        let decimal = self.number();
        // A parsed number that uses all 28 decimals (its `scale`), or that is zero, may have been
        // rounded, and is compared with its float below.
        if let Ok(number) = decimal
            && (matches!(self, Self::Number(_))
                || (number.scale() < Decimal::MAX_SCALE && !number.is_zero()))
        {
            return Ok(Self::Number(number));
        }
        match (decimal, self.nearest_f64()) {
            (Ok(number), Some(float))
                if float.abs() < MIN_PRECISE_DECIMAL && to_float(number) != float =>
            {
                Ok(float.into())
            }
            (Ok(number), _) => Ok(Self::Number(number)),
            // A long run of digits is more likely an identifier, which a float would change.
            (Err(_), Some(float))
                if matches!(self, Self::Float(_)) || self.text().contains(['e', 'E', '.']) =>
            {
                Ok(float.into())
            }
            (Err(error), _) => Err(error),
        }
    }

    /// Returns the value unchanged, or fails if it is text whose number would be rounded to fit in
    /// 28 digits.
    pub(crate) fn unrounded(&self) -> Result<&Self, String> {
        let significant = |text: &str| {
            text.bytes()
                .filter(u8::is_ascii_digit)
                .map(char::from)
                .collect::<String>()
                .trim_matches('0')
                .len()
        };
        if let Self::Text(text, ..) = self
            && text.len() > Decimal::MAX_SCALE as usize
            && let Ok(Self::Number(number)) = self.to_numeric()
            && significant(text.split(['e', 'E']).next().unwrap_or_default())
                > significant(&number.to_string())
        {
            return Err(format!(
                "{} has more than 28 digits; shorten it with `round(FIELD, DECIMALS)` or `double(FIELD)`",
                self.quoted()
            ));
        }
        Ok(self)
    }

    /// Returns the seventh to ninth decimals of the seconds in a time's text, as nanoseconds. A
    /// `Timestamp` has only microseconds. Any other value gives 0.
    pub(crate) fn extra_nanos(&self) -> u32 {
        let Self::Text(text, ..) = self else {
            return 0;
        };
        let decimals = text
            .rsplit_once('.')
            .filter(|(before, _)| before.contains(':'))
            .map_or("", |(_, after)| after);
        let digits = decimals
            .bytes()
            .take_while(u8::is_ascii_digit)
            .chain(std::iter::repeat(b'0'));
        digits
            .skip(6)
            .take(3)
            .fold(0, |nanos, digit| nanos * 10 + u32::from(digit - b'0'))
    }

    /// Returns the float that is nearest to the value. Returns `None` for a NaN, and for text that
    /// is not a finite number.
    fn nearest_f64(&self) -> Option<f64> {
        match self {
            Self::Number(number) => Some(to_float(*number)),
            Self::Float(bits) => Some(f64::from_bits(*bits)).filter(|float| !float.is_nan()),
            Self::Text(text, locale, _) => {
                // `plain_number` rewrites a number such as `1.234,5` as `1234.5`.
                let float: f64 = if locale.decimal_comma {
                    locale.plain_number(text)?.parse().ok()?
                } else {
                    text.trim().parse().ok()?
                };
                float.is_finite().then_some(float)
            }
            _ => None,
        }
    }

    /// Returns the value as a float, or a message that says why it is not a number.
    pub(crate) fn float(&self) -> Result<f64, String> {
        Ok(self.to_numeric()?.nearest_f64().unwrap_or(f64::NAN))
    }

    /// Converts the value to a quantity. Null and empty text become null.
    pub(crate) fn to_quantity(&self) -> Result<Self, String> {
        if self.is_empty() {
            return Ok(Self::Null);
        }
        if matches!(self, Self::Time(..) | Self::Duration(_)) {
            return Ok(self.clone());
        }
        let zone = self.locale().times.zone;
        // No text is both a time and a number, and only a time can have a colon.
        if let Self::Text(text, locale, _) = self
            && text.contains(':')
            && let Some(time) = super::parse_time(text, *locale)
        {
            return Ok(Self::Time(time, zone));
        }
        let number_error = match self.to_numeric() {
            Ok(number) => return Ok(number),
            Err(error) => error,
        };
        match self.time() {
            Ok(time) => Ok(Self::Time(time, zone)),
            Err(time_error) if self.looks_like_date() => Err(time_error),
            Err(_) => Err(number_error),
        }
    }

    /// Reads text such as `9:30` or `09:30:00.5` as the time since midnight.
    pub(crate) fn time_of_day(&self) -> Result<TimeDelta, String> {
        let text = self.text();
        if matches!(&*text, "24:00" | "24:00:00") {
            return Ok(TimeDelta::days(1));
        }
        match text.parse::<NaiveTime>() {
            Ok(time) => Ok(time - NaiveTime::MIN),
            Err(_) => Err(format!(
                "{} is not a time of day, such as 14:30:00",
                self.quoted()
            )),
        }
    }

    /// Orders two quantities. Returns `None` unless both are numbers, both are times, or both are
    /// durations.
    pub(crate) fn compare_quantity(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Number(a), Self::Number(b)) => Some(a.cmp(b)),
            (Self::Number(_) | Self::Float(_), Self::Number(_) | Self::Float(_)) => {
                self.nearest_f64()?.partial_cmp(&other.nearest_f64()?)
            }
            (Self::Time(a, _), Self::Time(b, _)) => Some(a.cmp(b)),
            (Self::Duration(a), Self::Duration(b)) => Some(a.cmp(b)),
            _ => None,
        }
    }
}
