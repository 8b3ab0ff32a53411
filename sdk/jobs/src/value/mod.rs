//! The [`Value`] of a field in a job file (a pipeline written in YAML), and its conversions to a
//! number, a time, a boolean or a key.
//!
//! A source never converts the text that it reads. Text is converted where a step needs another
//! type, and the conversion uses the *locale* of the text's input: that input's decimal separator,
//! order of day and month, and time zone. A failed conversion returns a message for the job's
//! author.

pub(crate) mod interval;
pub(crate) mod key;
pub(crate) mod quantity;
pub(crate) mod row;

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use chrono::{Datelike, NaiveDate};
use compact_str::{CompactString, ToCompactString};
use panewise::io::{Locale, TextType};
use panewise::time::{Spelling, Timestamp, Zone};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use crate::value::row::Row;

/// The most characters of a value that an error message quotes.
const MAX_QUOTED_CHARS: usize = 64;

/// The value of a field.
///
/// The serde form of a `Value` is meant for checkpoints. [`Record`](crate::Record) has the form for
/// inputs and outputs.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Value {
    /// The absence of a value.
    Null,
    /// A boolean.
    Bool(bool),
    /// An exact decimal number of up to 28 digits.
    Number(Decimal),
    /// The bits of an `f64`. They are kept as an integer so that values can be ordered and hashed.
    /// Arithmetic uses the shortest decimal that converts to this float.
    Float(u64),
    /// Text, with the locale of its input. Every field of a CSV file is text. The text stays
    /// exactly as it was written, and is parsed as a number or a time, in its locale, only where a
    /// step needs that. Values of some other types, such as dates, are held as text too, with their
    /// [`TextType`].
    Text(CompactString, Locale, TextType),
    /// An instant, with the time zone of its input if that has one. A job file's functions, such as
    /// `formatTime`, use the zone by default. The zone has no effect on comparisons.
    Time(Timestamp, Option<Zone>),
    /// A duration, in microseconds.
    Duration(i64),
    /// A list of values.
    List(Arc<[Value]>),
    /// A nested row.
    Map(Arc<Row>),
    /// A value in the form that its input stored. A step that a user has written never gets
    /// this variant.
    #[doc(hidden)]
    Verbatim(Arc<Verbatim>),
}

/// A value of a Parquet column whose stored form says more than its [`Value`] does.
#[doc(hidden)]
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Verbatim {
    pub(crate) stored: StoredForm,
    /// The value that formulas see.
    pub(crate) decoded: Value,
}

/// The form in which a Parquet input stored a [`Verbatim`] value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum StoredForm {
    /// The text of a `JSON` value, with the locale of its input. The text `null` is not a missing
    /// value, and `2.50` is not `2.5`.
    Json(CompactString, Locale),
    /// The bytes of an `INTERVAL`, in which 24 hours are not one day.
    Interval(Vec<u8>),
    /// The items of a list, of which some are or hold verbatim values.
    List(Arc<[Value]>),
}

/// Implements `From<type>` for [`Value`] with the function that follows each type.
macro_rules! impl_from {
    ($($type:ty => $convert:expr),* $(,)?) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                $convert(value)
            }
        }
    )*};
}

impl_from! {
    bool => Self::Bool,
    Decimal => Self::Number,
    i64 => |number: i64| Self::Number(number.into()),
    u64 => |number: u64| Self::Number(number.into()),
    f64 => |number: f64| Self::Float(number.to_bits()),
    CompactString => |text| Self::Text(text, Locale::default(), TextType::Plain),
    &str => |text: &str| CompactString::from(text).into(),
    String => |text: String| CompactString::from(text).into(),
    Timestamp => |time| Self::Time(time, None),
    Row => |row: Row| Self::Map(row.into()),
}

/// Parses digits with an optional sign, decimal point and exponent.
pub(super) fn parse_number(text: &str) -> Option<Decimal> {
    if let Ok(integer) = text.parse::<i64>() {
        return Some(integer.into());
    }
    let text = text.trim();
    // The parser of `Decimal` would also accept `1_000`.
    if !text.bytes().all(|byte| b"0123456789+-.eE".contains(&byte)) {
        return None;
    }
    if text.contains(['e', 'E']) {
        Decimal::from_scientific(text).ok()
    } else {
        text.parse().ok()
    }
}

/// Returns the part of an input's locale that applies to text of the given `TextType`. Text that
/// its input declares to be a date, a number or the like has a fixed format, so only the time zone
/// applies to it.
pub(crate) fn locale_for(text_type: TextType, locale: Locale) -> Locale {
    match text_type {
        TextType::Plain => locale,
        _ => zone_locale(locale.times.zone),
    }
}

/// Returns the locale that has this time zone and is otherwise the default. A `Spelling` is the
/// part of a locale that applies to times, and its `dates` is the order of day and month.
pub(crate) fn zone_locale(zone: Option<Zone>) -> Locale {
    Locale {
        times: Spelling { dates: None, zone },
        decimal_comma: false,
    }
}

/// Reads text as a time, or returns `None` if [`Value::time`] would fail for that text.
#[inline]
pub(crate) fn parse_time(text: &str, locale: Locale) -> Option<Timestamp> {
    if is_time_name(text) {
        return None;
    }
    locale.times.parse(text).ok()
}

/// Returns whether text could be the name of the least or greatest `Timestamp`, such as `+inf`, or
/// a count of microseconds, such as `100us`. The parser of `Timestamp` accepts those, but in a
/// row's field neither counts as a time.
#[inline]
fn is_time_name(text: &str) -> bool {
    !has_digit(text) || text.ends_with("us")
}

#[inline]
fn has_digit(text: &str) -> bool {
    text.contains(|character: char| character.is_ascii_digit())
}

/// Returns whether text starts with a zero and another digit. Such text, like `007`, is taken for
/// an identifier, which differs from the number 7.
pub(crate) fn has_leading_zero(text: &str) -> bool {
    matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..])
}

impl Value {
    /// Returns the float that is nearest to a decimal number.
    pub(crate) fn nearest_float(number: Decimal) -> Self {
        quantity::to_float(number).into()
    }

    /// Returns whether the value is null or empty text.
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Null => true,
            Self::Text(text, _, _) => text.is_empty(),
            _ => false,
        }
    }

    /// Converts the value to a number, or returns a message that says why it is not a number.
    pub fn number(&self) -> Result<Decimal, String> {
        let number = match self {
            Self::Number(number) => Some(*number),
            Self::Float(bits) => {
                let float = f64::from_bits(*bits);
                parse_number(&float.to_compact_string()).or_else(|| Decimal::try_from(float).ok())
            }
            // `plain_number` rewrites a number such as `1.234,5` as `1234.5`.
            Self::Text(text, locale, _) if locale.decimal_comma => {
                locale.plain_number(text).as_deref().and_then(parse_number)
            }
            Self::Text(text, _, _) => parse_number(text),
            _ => None,
        };
        number.ok_or_else(|| self.not_a_number_message())
    }

    fn not_a_number_message(&self) -> String {
        let text = self.text();
        let hint = if self.locale().decimal_comma {
            " under `decimal_comma`"
        } else if text.contains(',') && parse_number(&text.replace([',', '.'], "")).is_some() {
            "; a comma could mark decimals or thousands, so state `decimal_comma` or write numbers \
             without one"
        } else if ["na", "n/a", "#n/a", "null", "none", "-", "?", "\\n"]
            .contains(&&*text.trim().to_lowercase())
        {
            "; if it stands for a missing value, list it in the `missing` option of the `read`"
        } else if text.parse::<f64>().is_ok() && has_digit(&text) {
            " that fits in 28 digits"
        } else {
            ""
        };
        format!("{} is not a number{hint}", self.quoted())
    }

    /// Converts the value to a time, or returns a message that says why it is not a time.
    pub fn time(&self) -> Result<Timestamp, String> {
        let cause = match self {
            Self::Time(time, _) => return Ok(*time),
            Self::Text(text, locale, _) if !is_time_name(text) => match locale.times.parse(text) {
                Ok(time) => return Ok(time),
                // A format does not help with a local time that the zone skips or repeats.
                Err(error) if is_time_in_utc(text, *locale) => error.to_string(),
                Err(error) => {
                    format!("{error}, or state its format with `parseTime(FIELD, PATTERN)`")
                }
            },
            _ => format!("{} is not a time", self.quoted()),
        };
        self.check_not_compact_date()?;
        if self.number().is_ok() {
            return Err(format!(
                "the number {} does not say its unit of time; use `timestamp(…)` for seconds, or \
                 `timestamp_ms(…)`",
                self.quoted()
            ));
        }
        Err(cause)
    }

    /// Returns whether the value is text that starts with three numbers, as `03/04/2013` does.
    pub(crate) fn looks_like_date(&self) -> bool {
        let Self::Text(text, _, _) = self else {
            return false;
        };
        let date = text.split([' ', 'T']).next().unwrap_or_default();
        let mut parts = date.split(['/', '-', '.']);
        parts.clone().count() == 3 && parts.all(|part| part.parse::<u16>().is_ok())
    }

    /// Returns the locale of text, or a locale with just the zone of a time. Any other value has
    /// the default locale.
    pub(crate) fn locale(&self) -> Locale {
        match self {
            Self::Text(_, locale, _) => *locale,
            Self::Time(_, zone) => zone_locale(*zone),
            _ => Locale::default(),
        }
    }

    /// Converts the value to a boolean. Null and empty text give `None`.
    pub(crate) fn to_bool(&self) -> Result<Option<bool>, String> {
        match self {
            Self::Bool(boolean) => Ok(Some(*boolean)),
            _ if self.is_empty() => Ok(None),
            _ => match &*self.text().trim().to_ascii_lowercase() {
                "true" | "yes" => Ok(Some(true)),
                "false" | "no" => Ok(Some(false)),
                _ => Err(format!(
                    "{} is neither true nor false; compare it with something",
                    self.quoted()
                )),
            },
        }
    }

    /// Returns the items of a list, or the field names of a map. Null is an empty list.
    pub(crate) fn items(&self) -> Result<Arc<[Self]>, String> {
        match self {
            Self::List(items) => Ok(Arc::clone(items)),
            Self::Map(row) => Ok(row.names().map(Self::from).collect()),
            Self::Null => Ok(Arc::default()),
            _ => Err(format!("{} is not a list", self.quoted())),
        }
    }

    /// Converts the value to text. Null becomes empty text.
    pub fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text, _, _) => text.as_str().into(),
            Self::Null => "".into(),
            _ => format!("{self:?}").into(),
        }
    }

    /// Returns the value as an error message shows it: in backticks, and shortened if it is long.
    pub(crate) fn quoted(&self) -> String {
        if self.is_empty() {
            return "an empty value".into();
        }
        let start: String = self.text().chars().take(MAX_QUOTED_CHARS).collect();
        format!("`{start}`")
    }

    /// Returns the stored form of a [`Verbatim`] value, or `None` for any other value.
    pub(crate) fn stored_form(&self) -> Option<&StoredForm> {
        match self {
            Self::Verbatim(verbatim) => Some(&verbatim.stored),
            _ => None,
        }
    }

    /// Attaches `locale` to all text in the value that still has the default locale, and the
    /// locale's zone to all times that have no zone. Text without digits is skipped, since a locale
    /// cannot change its meaning.
    pub(crate) fn localize(&mut self, locale: Locale) {
        match self {
            Self::Map(row) => {
                for value in Arc::make_mut(row).values_mut() {
                    value.localize(locale);
                }
            }
            Self::List(items) => {
                for item in Arc::make_mut(items) {
                    item.localize(locale);
                }
            }
            Self::Text(text, current, text_type)
                if *current == Locale::default() && has_digit(text) =>
            {
                *current = locale_for(*text_type, locale);
            }
            Self::Verbatim(verbatim) => {
                let Verbatim { stored, decoded } = Arc::make_mut(verbatim);
                decoded.localize(locale);
                match stored {
                    StoredForm::Json(_, current) => *current = locale,
                    StoredForm::Interval(_) => {}
                    StoredForm::List(items) => {
                        for item in Arc::make_mut(items) {
                            item.localize(locale);
                        }
                    }
                }
            }
            Self::Time(_, zone @ None) => *zone = locale.times.zone,
            _ => {}
        }
    }

    /// Returns a text value of the given `TextType` in an input's locale.
    #[inline]
    pub(crate) fn typed_text(text: &str, text_type: TextType, locale: Locale) -> Self {
        let locale = if locale != Locale::default() && has_digit(text) {
            locale_for(text_type, locale)
        } else {
            Locale::default()
        };
        Self::Text(text.into(), locale, text_type)
    }

    /// Attaches a locale to the value: the first locale among `operands` that is not the default.
    /// This lets text that is computed from other text keep the locale of its input.
    pub(crate) fn with_locale_of<'a>(
        mut self,
        operands: impl IntoIterator<Item = &'a Self>,
    ) -> Self {
        let mut locales = operands.into_iter().map(Self::locale);
        if let Some(locale) = locales.find(|locale| *locale != Locale::default()) {
            self.localize(locale);
        }
        self
    }

    /// Fails if the value is a number that is more likely a date, such as 20130131.
    pub(crate) fn check_not_compact_date(&self) -> Result<(), String> {
        let text = self.text();
        let text = text.trim();
        let is_date = text.len() == "YYYYMMDD".len()
            && NaiveDate::parse_from_str(text, "%Y%m%d")
                .is_ok_and(|date| (1900..2200).contains(&date.year()));
        if is_date {
            return Err(format!(
                "the number {} may be a date; to read it as a date, write `FIELD + \" 00:00\"`, or \
                 for seconds `timestamp_ms(FIELD * 1000)`",
                self.quoted()
            ));
        }
        Ok(())
    }
}

/// Leaves the locale, `TextType` and time zone out of the hash, because most values have the
/// defaults.
impl Hash for Value {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Null => {}
            Self::Bool(boolean) => boolean.hash(state),
            Self::Number(number) => number.hash(state),
            Self::Float(bits) => bits.hash(state),
            Self::Text(text, ..) => state.write(text.as_bytes()),
            Self::Time(time, _) => time.hash(state),
            Self::Duration(micros) => micros.hash(state),
            Self::List(items) => items.hash(state),
            Self::Map(row) => row.hash(state),
            Self::Verbatim(verbatim) => verbatim.stored.hash(state),
        }
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(boolean) => write!(f, "{boolean}"),
            Self::Number(number) => write!(f, "{number}"),
            Self::Float(bits) => write!(f, "{}", f64::from_bits(*bits)),
            Self::Text(text, _, _) if parse_number(text).is_some() => f.write_str(text),
            Self::Text(text, _, _) => write!(f, "{text:?}"),
            Self::Time(time, _) => write!(f, "{time}"),
            Self::Duration(micros) => write!(f, "{}s", Decimal::new(*micros, 6).normalize()),
            Self::List(items) => write!(f, "{items:?}"),
            Self::Map(row) => write!(f, "{row:?}"),
            Self::Verbatim(verbatim) => write!(f, "{:?}", verbatim.stored),
        }
    }
}

/// Returns whether text could be read as a time if its locale had no zone.
fn is_time_in_utc(text: &str, mut locale: Locale) -> bool {
    locale.times.zone = None;
    locale.times.parse(text).is_ok()
}
