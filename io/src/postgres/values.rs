//! What a column would make of a value, as far as that can be told before the value is in a checkpoint.

use tokio_postgres::types::Type;

use super::table::Column;
use crate::local_text::LocalMeaning;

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
    Time,
    Timestamp {
        has_zone: bool,
        decimals: usize,
    },
    Uuid,
    Other,
}

impl ColumnType {
    pub(super) fn of(column: &Column) -> Self {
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
            Type::TIME | Type::TIMETZ => Self::Time,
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
            (Self::Date, _) if text.ends_with('Z') && has_time_of_day(text) => {
                Some(crate::local_text::TIME_AS_DATE)
            }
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
            Self::Date => has_time_of_day(text),
            Self::Time => text.contains('T'),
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

/// Whether a date is followed by a time other than midnight.
fn has_time_of_day(text: &str) -> bool {
    let Some(colon) = text.find(':') else {
        return false;
    };
    let hour = text[..colon].rsplit(['T', ' ']).next().unwrap_or_default();
    let rest = text[colon..]
        .split(['Z', '+', '-', ' '])
        .next()
        .unwrap_or_default();
    hour.bytes()
        .chain(rest.bytes())
        .any(|letter| matches!(letter, b'1'..=b'9'))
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
