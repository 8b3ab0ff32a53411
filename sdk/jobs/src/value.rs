//! The values of fields, and what they stand for where a number or a time is needed.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use chrono::{Datelike, NaiveDate};
use compact_str::{CompactString, ToCompactString};
use panewise::io::{LocalMeaning, Locale};
use panewise::time::{Spelling, Timestamp};
use rust_decimal::Decimal;

use crate::row::Row;

/// The value of a field. Its serde form is for checkpoints; see [`Record`](crate::Record) for that of inputs and outputs.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Value {
    /// Nothing.
    Null,
    /// A truth value.
    Bool(bool),
    /// An exact number of up to 28 digits.
    Number(Decimal),
    /// The bits of an `f64`. In arithmetic it is the shortest decimal that stands for it.
    Float(u64),
    /// Text, as every field of a CSV file is. It stays as it is written, and is read as a number or a time where one is needed,
    /// in the locale of its input.
    Text(CompactString, Locale),
    /// An instant.
    Time(Timestamp),
    /// A length of time, in microseconds.
    Duration(i64),
    /// A list.
    List(Arc<[Value]>),
    /// Nested fields.
    Map(Arc<Row>),
}

macro_rules! conversions {
    ($($type:ty: $make:expr),* $(,)?) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                $make(value)
            }
        }
    )*};
}

conversions! {
    bool: Self::Bool,
    Decimal: Self::Number,
    i64: |number: i64| Self::Number(number.into()),
    u64: |number: u64| Self::Number(number.into()),
    f64: |number: f64| Self::Float(number.to_bits()),
    CompactString: |text| Self::Text(text, Locale::default()),
    &str: |text: &str| CompactString::from(text).into(),
    String: |text: String| CompactString::from(text).into(),
    Timestamp: Self::Time,
    Row: |row: Row| Self::Map(row.into()),
}

/// Digits with at most a sign, a point and an exponent. The decimal crate alone would also take `1_000`.
pub(crate) fn parse_number(text: &str) -> Option<Decimal> {
    if let Ok(integer) = text.parse::<i64>() {
        return Some(integer.into());
    }
    let text = Some(text.trim()).filter(|text| {
        text.bytes()
            .all(|letter| b"0123456789+-.eE".contains(&letter))
    })?;
    if text.contains(['e', 'E']) {
        Decimal::from_scientific(text).ok()
    } else {
        text.parse().ok()
    }
}

impl Value {
    /// Whether it is null, or an empty field.
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Null) || matches!(self, Self::Text(text, _) if text.is_empty())
    }

    /// The number that it stands for, or why it is none.
    pub fn number(&self) -> Result<Decimal, String> {
        let number = match self {
            Self::Number(number) => Some(*number),
            Self::Float(bits) => parse_number(&f64::from_bits(*bits).to_compact_string())
                .or_else(|| Decimal::try_from(f64::from_bits(*bits)).ok()),
            Self::Text(text, locale) if locale.decimal_comma => {
                locale.plain_number(text).as_deref().and_then(parse_number)
            }
            Self::Text(text, _) => parse_number(text),
            _ => None,
        };
        number.ok_or_else(|| {
            let text = self.text();
            let hint = if self.locale().decimal_comma { " under `decimal_comma`" } else if text.contains(',') && parse_number(&text.replace([',', '.'], "")).is_some() {
                "; a comma could mark decimals or thousands, so state `decimal_comma` or write numbers without one"
            } else if text.parse::<f64>().is_ok() {
                " that fits in 28 digits"
            } else {
                ""
            };
            format!("{} is not a number{hint}", self.quoted())
        })
    }

    /// The time that it stands for, or why it is none.
    pub fn time(&self) -> Result<Timestamp, String> {
        let cause = match self {
            Self::Time(time) => return Ok(*time),
            // A `Timestamp` also reads its own names for the ends of time, and a count of microseconds.
            Self::Text(text, locale)
                if text.contains(|letter: char| letter.is_ascii_digit())
                    && !text.ends_with("us") =>
            {
                match if locale.times.zone.is_none() && locale.times.dates.is_none() {
                    text.parse()
                } else {
                    locale.times.parse(text)
                } {
                    Ok(time) => return Ok(time),
                    Err(error) => error.to_string(),
                }
            }
            _ => format!("{} is not a time", self.quoted()),
        };
        self.check_not_date()?;
        Err(match self.number() {
            Ok(_) => format!(
                "the number {} does not say its unit of time; use `timestamp(…)` for seconds, or `timestamp_ms(…)`",
                self.quoted()
            ),
            Err(_) => cause,
        })
    }

    /// It as a number, a time, a duration or null.
    pub(crate) fn quantity(&self) -> Result<Self, String> {
        match self {
            _ if self.is_empty() => Ok(Self::Null),
            Self::Time(_) | Self::Duration(_) => Ok(self.clone()),
            _ => self.number().map(Self::Number).or_else(|cause| {
                self.time()
                    .map(Self::Time)
                    .map_err(|other| if self.is_like_date() { other } else { cause })
            }),
        }
    }

    /// Whether it is text that starts as a date in numbers does.
    pub(crate) fn is_like_date(&self) -> bool {
        let Self::Text(text, _) = self else {
            return false;
        };
        let parts = text
            .split([' ', 'T'])
            .next()
            .unwrap_or_default()
            .split(['/', '-', '.']);
        parts.clone().count() == 3 && parts.into_iter().all(|part| part.parse::<u16>().is_ok())
    }

    /// How its input's locale makes it mean something else than the same text would elsewhere, if it does.
    pub(crate) fn local_meaning(&self) -> Option<LocalMeaning> {
        let Self::Text(text, locale) = self else {
            return None;
        };
        if locale
            .plain_number(text)
            .is_some_and(|plain| plain != text.trim())
        {
            return Some(LocalMeaning::Number);
        } else if locale.times == Spelling::default()
            || !text.contains(|letter: char| letter.is_ascii_digit())
        {
            return None;
        }
        let time = locale.times.parse(text).ok()?;
        let without_zone = Spelling {
            zone: None,
            ..locale.times
        }
        .parse(text)
        .ok();
        if Spelling::default().parse(text).ok() != without_zone {
            Some(LocalMeaning::Date)
        } else if without_zone != Some(time) {
            Some(LocalMeaning::Zone)
        } else {
            None
        }
    }

    pub(crate) fn locale(&self) -> Locale {
        if let Self::Text(_, locale) = self {
            *locale
        } else {
            Locale::default()
        }
    }

    /// The truth value that it stands for, if it is not empty.
    pub(crate) fn truth(&self) -> Result<Option<bool>, String> {
        match self {
            Self::Bool(truth) => Ok(Some(*truth)),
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

    /// The items of a list, or the names of a map.
    pub(crate) fn items(&self) -> Result<Arc<[Self]>, String> {
        match self {
            Self::List(items) => Ok(Arc::clone(items)),
            Self::Map(row) => Ok(row.names().map(Self::from).collect()),
            Self::Null => Ok(Arc::default()),
            _ => Err(format!("{} is not a list", self.quoted())),
        }
    }

    /// It as text. Null is empty.
    pub fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text, _) => text.as_str().into(),
            Self::Null => "".into(),
            _ => format!("{self:?}").into(),
        }
    }

    /// For a message.
    pub(crate) fn quoted(&self) -> String {
        if self.is_empty() {
            "an empty value".into()
        } else {
            format!("`{}`", String::from_iter(self.text().chars().take(64)))
        }
    }

    /// It as a key, unless JSON has rounded it, and so may have made it the same as another.
    pub(crate) fn key(self) -> Result<Self, String> {
        match self {
            Self::Float(bits) if f64::from_bits(bits).abs() >= 2_f64.powi(53) => Err(format!(
                "{} is too long to be exact as a key; have the input give it as text",
                self.quoted()
            )),
            _ => Ok(self.canonical()),
        }
    }

    /// It as a grouping's key. That is its text, so that a number in JSON is in one group with the same in CSV.
    pub(crate) fn grouped(&self) -> Self {
        match self {
            Self::Null => Self::Null,
            Self::List(items) => Self::List(items.iter().map(Self::grouped).collect()),
            Self::Map(row) => Row::from_iter(
                row.fields
                    .iter()
                    .map(|(name, value)| (name.clone(), value.grouped())),
            )
            .into(),
            _ => Self::from(&*self.text()),
        }
    }

    /// Has its text remember a locale, if that could bear on it and it has none.
    pub(crate) fn localize(&mut self, locale: Locale) {
        match self {
            Self::Map(row) => Arc::make_mut(row)
                .values_mut()
                .for_each(|value| value.localize(locale)),
            Self::List(items) => Arc::make_mut(items)
                .iter_mut()
                .for_each(|value| value.localize(locale)),
            Self::Text(text, own)
                if *own == Locale::default()
                    && text.contains(|letter: char| letter.is_ascii_digit()) =>
            {
                *own = locale
            }
            _ => {}
        }
    }

    /// It in the locale of the text that it has been made of.
    pub(crate) fn made_of<'a>(mut self, parts: impl IntoIterator<Item = &'a Self>) -> Self {
        if let Some(locale) = parts
            .into_iter()
            .map(Self::locale)
            .find(|locale| *locale != Locale::default())
        {
            self.localize(locale);
        }
        self
    }

    /// Fails if it is a number that is more likely a date, such as 20130131.
    pub(crate) fn check_not_date(&self) -> Result<(), String> {
        let text = self.text();
        match text.trim().len() == 8
            && NaiveDate::parse_from_str(text.trim(), "%Y%m%d")
                .is_ok_and(|date| (1900..2200).contains(&date.year()))
        {
            true => Err(format!(
                "the number {} may be a date; to read it so, write `FIELD + \" 00:00\"`, or for seconds `timestamp_ms(FIELD * 1000)`",
                self.quoted()
            )),
            false => Ok(()),
        }
    }

    /// The one form of all values that are equal to it, since keys that are equal must serialise alike.
    pub(crate) fn canonical(self) -> Self {
        match self {
            _ if self.is_empty() => Self::Null,
            Self::Number(number) => number.normalize().into(),
            Self::Float(bits) => Decimal::from_str_exact(&f64::from_bits(bits).to_string())
                .map_or(self, |number| number.normalize().into()),
            Self::List(items) => Self::List(items.iter().cloned().map(Self::canonical).collect()),
            Self::Map(row) => {
                let mut row = Row::from_iter(
                    row.fields
                        .iter()
                        .map(|(name, value)| (name.clone(), value.clone().canonical())),
                );
                row.fields.sort();
                row.into()
            }
            _ => self,
        }
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(truth) => write!(f, "{truth}"),
            Self::Number(number) => write!(f, "{number}"),
            Self::Float(bits) => write!(f, "{}", f64::from_bits(*bits)),
            Self::Text(text, _) if parse_number(text).is_some() => f.write_str(text),
            Self::Text(text, _) => write!(f, "{text:?}"),
            Self::Time(time) => write!(f, "{time}"),
            Self::Duration(micros) => write!(f, "{}s", Decimal::new(*micros, 6).normalize()),
            Self::List(items) => write!(f, "{items:?}"),
            Self::Map(row) => write!(f, "{row:?}"),
        }
    }
}
