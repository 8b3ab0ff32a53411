//! What a column would make of a value, as far as that can be told before the value is in a checkpoint.

use tokio_postgres::types::Type;

use super::table::Column;
use crate::local_text::{LocalMeaning, TIME_AS_DATE};

/// What a type's modifier has on top of the length or the digits that it states.
const MODIFIER_OFFSET: i32 = 4;

/// The sorts of column that are told apart here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ColumnType {
    Boolean,
    Integer {
        bits: u32,
    },
    Real,
    Double,
    /// With the most digits, and how many of those follow the point, if the type states them.
    Numeric(Option<(usize, usize)>),
    /// With the most characters, if the type states them.
    Text(Option<usize>),
    Date,
    Time {
        has_zone: bool,
    },
    Timestamp {
        has_zone: bool,
        decimals: usize,
    },
    Uuid,
    Other,
}

impl ColumnType {
    /// Returns the type of a column. An array is `Other`.
    pub(super) fn of(column: &Column) -> Self {
        if column.is_array {
            Self::Other
        } else {
            Self::base_of(column)
        }
    }

    /// Returns the type of a column or, for an array, the type of its elements.
    pub(super) fn base_of(column: &Column) -> Self {
        let (oid, modifier) = column.base;
        let size = usize::try_from(modifier - MODIFIER_OFFSET).ok();
        let decimals = usize::try_from(modifier).unwrap_or(6);
        match Type::from_oid(oid).unwrap_or(Type::UNKNOWN) {
            Type::BOOL => Self::Boolean,
            Type::INT2 => Self::Integer { bits: 16 },
            Type::INT4 => Self::Integer { bits: 32 },
            Type::INT8 => Self::Integer { bits: 64 },
            Type::FLOAT4 => Self::Real,
            Type::FLOAT8 => Self::Double,
            Type::NUMERIC => {
                let digits = size.map(|size| (size >> 16, size & 0xffff));
                Self::Numeric(digits.filter(|(all, decimals)| decimals <= all))
            }
            Type::VARCHAR | Type::BPCHAR => Self::Text(size),
            Type::DATE => Self::Date,
            Type::TIME => Self::Time { has_zone: false },
            Type::TIMETZ => Self::Time { has_zone: true },
            Type::TIMESTAMP => Self::Timestamp {
                has_zone: false,
                decimals,
            },
            Type::TIMESTAMPTZ => Self::Timestamp {
                has_zone: true,
                decimals,
            },
            Type::UUID => Self::Uuid,
            _ if column.is_text => Self::Text(None),
            _ => Self::Other,
        }
    }

    pub(super) fn is_number(self) -> bool {
        matches!(
            self,
            Self::Integer { .. } | Self::Real | Self::Double | Self::Numeric(_)
        )
    }

    pub(super) fn is_temporal(self) -> bool {
        matches!(self, Self::Date | Self::Timestamp { .. })
    }

    /// Why the server is sure to reject the value, if it is.
    pub(super) fn rejection(self, text: &str) -> Option<String> {
        match self {
            Self::Integer { bits } => match text.trim().parse::<i128>() {
                Ok(number) if !matches!(number >> (bits - 1), 0 | -1) => {
                    Some(format!("is out of range for an integer of {bits} bits"))
                }
                Err(_)
                    if text.contains('.')
                        || !text.contains(|letter: char| letter.is_ascii_digit()) =>
                {
                    Some("is not a whole number".into())
                }
                _ => None,
            },
            Self::Numeric(Some((all, decimals))) => {
                let (whole, _) = significant_digits(text)?;
                (whole > all - decimals)
                    .then(|| format!("is too large for numeric({all}, {decimals})"))
            }
            Self::Text(Some(most))
                if text.len() > most && text.trim_end_matches(' ').chars().count() > most =>
            {
                Some(format!("is too long for a column of {most} characters"))
            }
            _ => None,
        }
    }

    /// Why the server could store another value than the one that is meant, and the remedy.
    pub(super) fn misreading(
        self,
        text: &str,
        meaning: Option<LocalMeaning>,
    ) -> Option<(&'static str, &'static str)> {
        match (self, meaning) {
            (_, Some(meaning @ LocalMeaning::Number)) if self.is_number() => {
                Some(meaning.cause_and_remedy())
            }
            (Self::Date | Self::Timestamp { .. }, Some(meaning @ LocalMeaning::Date))
            | (Self::Timestamp { has_zone: true, .. }, Some(meaning @ LocalMeaning::Zone)) => {
                Some(meaning.cause_and_remedy())
            }
            (Self::Date, _)
                if has_zone_other_than_utc(text)
                    || (text.ends_with('Z') && has_time_of_day(text)) =>
            {
                Some(TIME_AS_DATE)
            }
            (Self::Date, _) if has_time_of_day(text) => Some((
                "has a time of day, and the column holds dates",
                TIME_AS_DATE.1,
            )),
            (
                Self::Timestamp {
                    has_zone: false, ..
                }
                | Self::Time { has_zone: false },
                _,
            ) if has_zone_other_than_utc(text) => Some((
                "has a time zone or an offset, which the column would drop",
                "use a column with a time zone, such as `timestamptz`, or convert the value to UTC, with `timestamp(…)` in a job file",
            )),
            _ if self.is_temporal() && has_ambiguous_date(text) => Some((
                "does not say whether the day or the month comes first",
                "write dates with the year first; in a job file, state `dates` on the `read` and convert the field with `timestamp(…)`",
            )),
            _ => None,
        }
    }

    /// Whether the column would round a key or respell it, so that it could not be told from another key.
    pub(super) fn alters_key(self, text: &str) -> bool {
        match self {
            Self::Boolean => !matches!(text, "true" | "false"),
            Self::Integer { .. } => is_padded(text) || text == "-0" || text.parse::<i64>().is_err(),
            Self::Numeric(_) | Self::Real | Self::Double if is_padded(text) => true,
            Self::Numeric(Some((_, decimals))) => {
                significant_digits(text).is_some_and(|(_, own)| own > decimals)
            }
            Self::Real => {
                let stored = text
                    .parse::<f32>()
                    .ok()
                    .and_then(|stored| stored.to_string().parse::<f64>().ok());
                stored != text.parse::<f64>().ok()
            }
            Self::Text(Some(most)) => text.chars().count() > most,
            Self::Time { .. } => text.contains('T'),
            // The column would drop an offset.
            Self::Timestamp {
                has_zone: false, ..
            } if text
                .split_once(':')
                .is_some_and(|(_, rest)| rest.contains(['+', '-'])) =>
            {
                true
            }
            Self::Timestamp { decimals, .. } => {
                let fraction = text.rsplit_once('.').map_or("", |(_, fraction)| fraction);
                let digits = fraction
                    .split(|letter: char| !letter.is_ascii_digit())
                    .next()
                    .unwrap_or_default();
                digits.trim_end_matches('0').len() > decimals
            }
            Self::Uuid => {
                text.len() != 36 || text.contains(|letter: char| letter.is_ascii_uppercase())
            }
            _ => false,
        }
    }

    /// Whether a key is written in the one way that is usual for its value, so that no other such key can match it.
    pub(super) fn is_usual_spelling(self, column: &Column, text: &str) -> bool {
        match self {
            Self::Boolean | Self::Integer { .. } => !self.alters_key(text),
            Self::Text(_) => column.compares_bytes && !text.ends_with(' '),
            Self::Timestamp { .. } => {
                text.ends_with("infinity")
                    || (text.len() == "2026-01-01T00:00:00Z".len() && text.ends_with('Z'))
            }
            _ => false,
        }
    }
}

/// Whether a number starts with a plus sign, a space or a needless zero.
fn is_padded(number: &str) -> bool {
    matches!(
        number.trim_start_matches('-').as_bytes(),
        [b'+' | b' ', ..] | [b'0', b'0'..=b'9', ..]
    )
}

/// How many digits a plain decimal has before its point and after it, without the zeros at either end.
fn significant_digits(text: &str) -> Option<(usize, usize)> {
    let unsigned = text.trim().trim_start_matches(['-', '+']);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let is_plain = whole
        .bytes()
        .chain(fraction.bytes())
        .all(|letter| letter.is_ascii_digit());
    is_plain.then(|| {
        (
            whole.trim_start_matches('0').len(),
            fraction.trim_end_matches('0').len(),
        )
    })
}

/// Returns the digits of the time of day in a text, if it has one, and the text that follows them.
fn split_at_time(text: &str) -> Option<(&str, &str)> {
    let time = match text.find(':') {
        Some(colon) => {
            let separator = text[..colon].rfind(['T', 't', ' ']);
            &text[separator.map_or(0, |index| index + 1)..]
        }
        // ISO 8601's basic format, such as 20260101T2330, has no colon.
        None => {
            let (date, time) = text.split_once('T')?;
            date.ends_with(|letter: char| letter.is_ascii_digit())
                .then_some(time)?
        }
    };
    let end = time.find(|letter| !matches!(letter, '0'..='9' | ':' | '.'));
    Some(time.split_at(end.unwrap_or(time.len())))
}

/// Returns whether a text has a time other than midnight.
fn has_time_of_day(text: &str) -> bool {
    split_at_time(text).is_some_and(|(time, _)| time.contains(|digit| matches!(digit, '1'..='9')))
}

/// Returns whether a time is followed by an offset or the name of a zone, other than UTC.
fn has_zone_other_than_utc(text: &str) -> bool {
    let Some((_, suffix)) = split_at_time(text) else {
        return false;
    };
    suffix.split_whitespace().any(|word| {
        let is_year = word.bytes().all(|letter| letter.is_ascii_digit());
        let name = word.trim_end_matches(['+', '-', '0', ':']);
        let is_harmless = ["", "Z", "UTC", "GMT", "AM", "PM", "AD", "BC"]
            .iter()
            .any(|harmless| name.eq_ignore_ascii_case(harmless));
        !is_year && !is_harmless
    })
}

/// Whether text starts with a date such as 03/04/2013, which the server reads by a setting of its own.
fn has_ambiguous_date(text: &str) -> bool {
    let date = text
        .trim_start()
        .split([' ', 'T'])
        .next()
        .unwrap_or_default();
    let mut parts = date
        .split(['/', '.', '-'])
        .map(|part| part.parse::<u16>().ok());
    match (parts.next(), parts.next(), parts.next()) {
        (Some(Some(first @ 1..=12)), Some(Some(second @ 1..=12)), Some(Some(_))) => {
            first != second && !date.starts_with("00")
        }
        _ => false,
    }
}
