//! The rule by which the `combine` and `join` steps of a job file (a pipeline written in YAML) tell
//! whether two keys are equal. The rule agrees with the `==` of a job file's formulas.
//!
//! A *spelling* is the exact text in which a value is written. A key is compared by its *canonical
//! text*, which is the same for all spellings of one number, such as `1.50` and `1.5`, and for all
//! spellings of one instant, time of day or UUID. Text that is likely to be an identifier, such as `007`, `+4917` or
//! `1e5`, is not taken for a number.
//!
//! Stored state cannot be moved to other keys, so a job keeps the version of these rules that it
//! first started with, its [`StateRevision`]. Under revision 0, the *first revision*, `combine`
//! compares spellings, and `join` compares spellings without a number's trailing zeros.

use chrono::{NaiveTime, TimeDelta};
use compact_str::{CompactString, ToCompactString, format_compact};
use panewise::checkpoint::StateRevision;
use panewise::io::TextType;
use rust_decimal::Decimal;

use super::{Value, has_leading_zero, parse_time};

/// The magnitude from which an `f64` can no longer tell neighbouring integers apart.
const MIN_INEXACT_FLOAT: f64 = (1_u64 << 53) as f64;

/// Returns whether three lowercase letters start the name of a month or a weekday, with which a
/// date can start.
#[inline]
fn is_date_word(start: [u8; 3]) -> bool {
    let is_month = matches!(
        &start,
        b"jan"
            | b"feb"
            | b"mar"
            | b"apr"
            | b"may"
            | b"jun"
            | b"jul"
            | b"aug"
            | b"sep"
            | b"oct"
            | b"nov"
            | b"dec"
    );
    is_month
        || matches!(
            &start,
            b"mon" | b"tue" | b"wed" | b"thu" | b"fri" | b"sat" | b"sun"
        )
}

/// The way in which one part of a key is compared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyRule {
    /// The part is compared by its canonical text.
    ByMeaning,
    /// The part is the result of the job file's function `string(…)`, and is compared character by
    /// character.
    BySpelling,
    /// The part is compared as under revision 0.
    FirstRevision,
}

/// Returns whether the job first started under revision 0.
pub(crate) fn is_first_revision(revision: &StateRevision) -> bool {
    revision.get() == 0
}

/// Returns whether text is a UUID in its usual form, in either letter case.
#[inline]
pub(crate) fn is_uuid(text: &str) -> bool {
    let is_expected = |(position, byte): (usize, u8)| match position {
        8 | 13 | 18 | 23 => byte == b'-',
        _ => byte.is_ascii_hexdigit(),
    };
    text.len() == 36 && text.bytes().enumerate().all(is_expected)
}

/// Returns whether text is certainly its own canonical text. This test decides most keys quickly.
#[inline]
pub(crate) fn is_plain_key(text: &str) -> bool {
    match text.as_bytes() {
        _ if is_uuid(text) => !text.bytes().any(|byte| byte.is_ascii_uppercase()),
        [first, ..] if first.is_ascii_digit() => text.bytes().all(|byte| byte.is_ascii_digit()),
        // Text of eight or more bytes that starts with a letter can be a date, as `May 1 2026` is.
        [first, second, third, _, _, _, _, _, ..] if first.is_ascii_alphabetic() => {
            !is_date_word([
                first.to_ascii_lowercase(),
                second.to_ascii_lowercase(),
                third.to_ascii_lowercase(),
            ])
        }
        [first, ..] => first.is_ascii_alphabetic(),
        [] => true,
    }
}

impl Value {
    /// Parses the value's text as a number, unless the text is likely to be an identifier.
    pub(crate) fn spelled_number(&self) -> Option<Decimal> {
        let text = self.text();
        let is_numeric = |letter: char| {
            letter.is_ascii_digit() || letter.is_whitespace() || "+-.,eE".contains(letter)
        };
        let is_like_phone_number = text.starts_with('+') && !text.contains(['.', ',']);
        // Programs write a float's exponent with a sign or after a decimal point, as in `1e-05` or
        // `1.0E7`.
        let is_like_hexadecimal = text.contains(['e', 'E']) && !text.contains(['+', '-', '.', ',']);
        if has_leading_zero(&text)
            || is_like_phone_number
            || is_like_hexadecimal
            || !text.chars().all(is_numeric)
        {
            return None;
        }
        // A number that has been rounded to 28 digits could equal a different number.
        let digits = text.bytes().filter(u8::is_ascii_digit).count();
        self.number()
            .ok()
            .filter(|_| digits <= Decimal::MAX_SCALE as usize)
    }

    /// Parses text as a time, if the text has a four-digit year.
    pub(crate) fn spelled_time(&self) -> Option<panewise::time::Timestamp> {
        let Self::Text(text, locale, _) = self else {
            return None;
        };
        let has_year = text
            .as_bytes()
            .windows(4)
            .any(|run| run.iter().all(u8::is_ascii_digit));
        // A `Timestamp` has only microseconds, so texts that differ in their nanoseconds would
        // become equal.
        if !has_year || self.extra_nanos() > 0 {
            return None;
        }
        parse_time(text, *locale)
    }

    /// Parses text such as `9:30` or `09:30:00.5` as a time of day. The hours may exceed 24, as in a
    /// timetable. The minutes must have two digits, so that a score such as `2:1` is not taken for one.
    pub(crate) fn spelled_time_of_day(&self) -> Option<TimeDelta> {
        let Self::Text(text, ..) = self else {
            return None;
        };
        let hour_digits = match text.as_bytes() {
            [b'0'..=b'9', b':', ..] => 1,
            [b'0'..=b'9', b'0'..=b'9', b':', ..] => 2,
            _ => return None,
        };
        let (hours, rest) = text.split_at(hour_digits);
        // `chrono` would also accept single digits, a leap second, and digits beyond nanoseconds.
        let is_exact = match rest.as_bytes() {
            [_, _, b'0'..=b'9'] => true,
            [_, _, _, b':', b'0'..=b'5', b'0'..=b'9', fraction @ ..] => fraction.len() <= 10,
            _ => false,
        };
        if !is_exact {
            return None;
        }
        let within_hour: NaiveTime = format_compact!("00{rest}").parse().ok()?;
        Some(TimeDelta::hours(hours.parse().ok()?) + (within_hour - NaiveTime::MIN))
    }

    /// Returns the [canonical](Self::into_canonical) form of the value, for use as a key.
    ///
    /// Fails for a float so large that it may have been rounded, because two different keys could
    /// then have become equal.
    pub(crate) fn into_key(self) -> Result<Self, String> {
        match self {
            Self::Float(bits) if f64::from_bits(bits).abs() >= MIN_INEXACT_FLOAT => Err(format!(
                "{} is too long to be exact as a key; have the input give it as text",
                self.quoted()
            )),
            _ => Ok(self.into_canonical()),
        }
    }

    /// Returns the *canonical form* of the value, which all equal values share: empty text becomes
    /// null, numbers lose trailing zeros, and fields are sorted. Other text keeps its spelling,
    /// which only `canonical_text` normalizes.
    pub(crate) fn into_canonical(self) -> Self {
        match self {
            _ if self.is_empty() => Self::Null,
            Self::Number(number) => number.normalize().into(),
            Self::Float(bits) => match Decimal::from_str_exact(&f64::from_bits(bits).to_string()) {
                Ok(number) => number.normalize().into(),
                Err(_) => self,
            },
            Self::List(items) => {
                Self::List(items.iter().cloned().map(Self::into_canonical).collect())
            }
            Self::Map(row) => {
                let mut canonical = row.map_values(|value| value.clone().into_canonical());
                canonical.fields.sort();
                canonical.into()
            }
            _ => self,
        }
    }

    /// Returns the value with `convert` applied to each value in it that is not a list or a map.
    fn map_scalars(&self, convert: &impl Fn(&Self) -> Self) -> Self {
        match self {
            Self::List(items) => {
                Self::List(items.iter().map(|item| item.map_scalars(convert)).collect())
            }
            Self::Map(row) => row.map_values(|value| value.map_scalars(convert)).into(),
            _ => convert(self),
        }
    }

    /// Returns the value with every scalar but null converted to its spelling, as plain text: it is
    /// not marked as a date or another `TextType`, and has the default locale (decimal separator,
    /// date order and time zone).
    pub(crate) fn to_spelling(&self) -> Self {
        self.map_scalars(&|scalar| match scalar {
            Self::Null => Self::Null,
            _ => Self::from(&*scalar.text()),
        })
    }

    /// Returns the form by which a value from [`Self::into_key`] is grouped. Every scalar but null
    /// is text in that form, so that a number from JSON is in the same group as that number from
    /// CSV.
    pub(crate) fn to_group_key(&self, rule: KeyRule) -> Self {
        if rule != KeyRule::ByMeaning {
            return self.to_spelling();
        }
        self.map_scalars(&|scalar| match scalar {
            Self::Null => Self::Null,
            _ => scalar.canonical_text().into(),
        })
    }

    fn canonical_text(&self) -> CompactString {
        if let Self::Text(text, ..) = self
            && !is_plain_key(text)
        {
            if is_uuid(text) {
                return text.to_ascii_lowercase();
            }
            if let Some(time) = self.spelled_time_of_day() {
                let minutes = time.num_minutes();
                let seconds = time.num_seconds() % 60;
                let nanos = time.subsec_nanos();
                return format_compact!(
                    "{:02}:{:02}:{seconds:02}.{nanos:09}",
                    minutes / 60,
                    minutes % 60
                );
            }
            if let Some(number) = self.spelled_number() {
                return number.normalize().to_compact_string();
            }
            if let Some(time) = self.spelled_time() {
                return time.to_compact_string();
            }
        }
        self.text().into()
    }

    /// Returns the text by which a `join` compares one part of a key.
    pub(crate) fn into_join_key(mut self, rule: KeyRule) -> Result<String, String> {
        if rule == KeyRule::FirstRevision {
            if let Self::Text(text, ..) = &self
                && text.contains(['.', ','])
                && !has_leading_zero(text)
                && let Ok(number) = self.number()
            {
                self = Self::Number(number);
            }
            return Ok(self.into_key()?.text().into_owned());
        }
        Ok(self.into_key()?.to_group_key(rule).text().into_owned())
    }

    /// Returns whether the value is or holds text of no declared type that is a number with
    /// decimals. Two such spellings of one number may mean different things, as the version numbers
    /// 1.1 and 1.10 do.
    pub(crate) fn may_be_version(&self) -> bool {
        match self {
            Self::Text(text, locale, TextType::Plain) => {
                !locale.decimal_comma
                    && !is_plain_key(text)
                    && text.contains('.')
                    && !text.contains(['e', 'E'])
                    && self.spelled_number().is_some()
            }
            Self::List(items) => items.iter().any(Self::may_be_version),
            Self::Map(row) => row.fields.iter().any(|(_, value)| value.may_be_version()),
            _ => false,
        }
    }

    /// Returns the value as revision 0 stored it: without the declared `TextType` of any text, and
    /// without the zone of any time.
    pub(crate) fn to_first_revision(&self) -> Self {
        self.map_scalars(&|scalar| match scalar {
            Self::Text(text, locale, _) => Self::Text(text.clone(), *locale, TextType::Plain),
            Self::Time(time, _) => Self::Time(*time, None),
            _ => scalar.clone(),
        })
    }
}

/// Returns the error for two spellings of a key that [may be versions](Value::may_be_version).
pub(crate) fn ambiguous_keys(first: &str, second: &str, expression: &str) -> panewise::Error {
    panewise::Error::failed(format_args!(
        "the keys `{first}` and `{second}` are equal as numbers, but different as text"
    ))
    .help(format_args!(
        "write `string({expression})` to keep such keys apart, or `decimal({expression})` to treat them as one"
    ))
}
